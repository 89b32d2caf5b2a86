//! The action of one trace line. All lengths are in bytes.

use std::time::Duration;

use super::CollectiveCall;
use crate::selector::{Source, Tag};

/// The actions' names, as SimGrid spells them. An action's kind is its index here.
pub const KINDS: [&str; 31] = [
    "init",
    "finalize",
    "comm_size",
    "comm_split",
    "comm_dup",
    "location",
    "compute",
    "sleep",
    "send",
    "isend",
    "recv",
    "irecv",
    "sendRecv",
    "test",
    "wait",
    "waitall",
    "barrier",
    "bcast",
    "reduce",
    "allreduce",
    "scan",
    "exscan",
    "reducescatter",
    "gather",
    "gatherv",
    "scatter",
    "scatterv",
    "allgather",
    "allgatherv",
    "alltoall",
    "alltoallv",
];

/// The source, destination and tag by which `test` and `wait` name a request.
pub type RequestKey = [i64; 3];

/// The action of one line.
#[derive(Debug, PartialEq)]
pub enum Action {
    /// A line that replay ignores.
    NoOp,
    /// Computes this many flops.
    Compute(f64),
    /// Sleeps for this long.
    Sleep(Duration),
    /// A send, which is non-blocking if it has a key.
    Send(SendArgs, Option<RequestKey>),
    /// A receive, which is non-blocking if it has a key.
    Receive(RecvArgs, Option<RequestKey>),
    /// `MPI_Sendrecv`. A half whose peer is `MPI_PROC_NULL` is `None`.
    SendReceive(Option<SendArgs>, Option<RecvArgs>),
    /// Tests the oldest request with this key.
    Test(RequestKey),
    /// Waits for the oldest request with this key.
    Wait(RequestKey),
    /// Waits for all requests.
    WaitAll,
    /// A collective, and the flops to compute after it.
    Collective(CollectiveCall, f64),
}

/// The arguments of a send.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SendArgs {
    /// The destination rank.
    pub to: usize,
    /// The message's tag.
    pub tag: u32,
    /// The message's length.
    pub len: usize,
}

/// The arguments of a receive.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RecvArgs {
    /// The source to match.
    pub from: Source,
    /// The tag to match.
    pub tag: Tag,
    /// The maximum length, if the trace specifies one.
    pub len: Option<usize>,
}

impl Action {
    /// Returns the lengths of the send and receive buffers on `rank`, in a job of `size` ranks.
    pub fn get_buffer_lens(&self, rank: usize, size: usize) -> (usize, usize) {
        let send_len = |send: Option<&SendArgs>| send.map_or(0, |send| send.len);
        let recv_len =
            |receive: Option<&RecvArgs>| receive.and_then(|receive| receive.len).unwrap_or(0);
        match self {
            Self::Send(outgoing, _) => (outgoing.len, 0),
            Self::Receive(incoming, _) => (0, recv_len(Some(incoming))),
            Self::SendReceive(send, receive) => {
                (send_len(send.as_ref()), recv_len(receive.as_ref()))
            }
            Self::Collective(collective, _) => collective.get_buffer_lens(rank, size),
            _ => (0, 0),
        }
    }
}

impl CollectiveCall {
    /// As [`Action::get_buffer_lens`].
    pub fn get_buffer_lens(&self, rank: usize, size: usize) -> (usize, usize) {
        fn sum_lens<'a>(lens: impl IntoIterator<Item = &'a usize>) -> usize {
            lens.into_iter().fold(0, |sum, &len| len.saturating_add(sum))
        }
        let for_all_ranks = |len: usize| len.saturating_mul(size);
        let get_root_len = |len, root| if rank == root { for_all_ranks(len) } else { 0 };
        match self {
            Self::Barrier => (0, 0),
            &Self::Broadcast { len, root } => (if rank == root { len } else { 0 }, len),
            &Self::Reduce { len, .. } => (len, len),
            Self::ReduceScatter { lens } => (sum_lens(lens), lens[rank]),
            &Self::Gather { len, root } => (len, get_root_len(len, root)),
            &Self::Scatter { len, root } => (get_root_len(len, root), len),
            &Self::Allgather { len } => (len, for_all_ranks(len)),
            Self::Allgatherv { lens } => (lens[rank], sum_lens(lens)),
            &Self::Alltoall { len } => (for_all_ranks(len), for_all_ranks(len)),
            Self::Alltoallv { sent, received } => (sum_lens(sent), sum_lens(received)),
            Self::Alltoallw { sent, received } => (
                sum_lens(sent.iter().map(|part| &part.1)),
                sum_lens(received.iter().map(|part| &part.1)),
            ),
        }
    }
}
