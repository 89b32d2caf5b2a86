//! The events of a trace, independent of its format.

use std::io;
use std::time::Duration;

use farside_core::{Rank, Result};

use crate::engine::{OpId, OpResult};
use crate::group::Group;
use crate::signature::ResultScope;

/// Blocks until a sink has written its queued events. It must run outside the engine lock.
pub(crate) type Backpressure = Box<dyn FnOnce() + Send>;

/// Consumes the events of one rank. Its methods are called under the engine lock.
pub(crate) trait TraceSink: Send {
    /// Must neither block nor discard `event`.
    fn record_event(&mut self, event: TraceEvent<'_>);

    /// Returns `Some` if the queued events exceed the sink's memory limit.
    fn get_backpressure(&self) -> Option<Backpressure>;

    /// Writes out the events so far, for a rank that aborts. It blocks only for a bounded time.
    fn flush(&mut self);

    /// Writes out all events, once no peer waits for this rank. Calls `on_poll` periodically while
    /// it blocks. Returns the first error since the start, or `TimedOut` after `stall_timeout`
    /// without progress.
    fn close(self: Box<Self>, stall_timeout: Duration, on_poll: &dyn Fn()) -> io::Result<()>;
}

pub(crate) enum TraceEvent<'a> {
    /// The program has entered the library. The time since it last left is computation.
    CallStarted,
    CallCompleted,
    /// The last event of a rank that has not failed.
    Finalized,
    /// A thread has started to wait. Several threads may wait at a time.
    WaitStarted,
    WaitCompleted,
    /// A send, receive or matched probe has started as operation `id`.
    MessageStarted {
        id: OpId,
        message: MessageInfo,
    },
    /// A blocking send to this rank itself has completed. It is buffered, and so waits for no
    /// receive.
    MessageBuffered(MessageInfo),
    /// The result of a started message has been taken or discarded.
    MessageCompleted {
        id: OpId,
        result: &'a Result<OpResult>,
    },
    /// A blocking collective of the whole job has started. Its messages cause no events.
    CollectiveStarted,
    /// That collective has completed, or with `None` failed.
    CollectiveCompleted(Option<CollectiveCall>),
}

/// The local end of a message, as far as it is known. `None` is a wildcard.
pub(crate) struct MessageInfo {
    pub(crate) is_send: bool,
    pub(crate) peer: Option<Rank>,
    pub(crate) context: u64,
    pub(crate) tag: Option<u32>,
    /// The length in bytes of a send, or the capacity of a receive if it has a buffer.
    pub(crate) len: Option<usize>,
    /// For a receive from any source: the group, which translates the matched source to a rank of
    /// the job.
    pub(crate) sources: Option<Group>,
}

/// A collective of the whole job, with one rank's arguments. All lengths are in bytes.
#[derive(Debug, PartialEq)]
#[expect(missing_docs, reason = "the variants and their fields are MPI's calls and arguments")]
pub enum CollectiveCall {
    Barrier,
    Broadcast {
        len: usize,
        root: usize,
    },
    Reduce {
        len: usize,
        element_size: usize,
        scope: ResultScope,
    },
    ReduceScatter {
        lens: Vec<usize>,
    },
    Gather {
        len: usize,
        root: usize,
    },
    Scatter {
        len: usize,
        root: usize,
    },
    Allgather {
        len: usize,
    },
    Allgatherv {
        lens: Vec<usize>,
    },
    Alltoall {
        len: usize,
    },
    Alltoallv {
        sent: Vec<usize>,
        received: Vec<usize>,
    },
    /// A `gatherv` or `scatterv`, as pairs of peer rank and length. It is only replayed: a trace
    /// records the messages of such a call.
    Alltoallw {
        sent: Vec<(usize, usize)>,
        received: Vec<(usize, usize)>,
    },
}

/// Converts `counts` of `T`s to lengths in bytes.
pub(crate) fn to_byte_lens<T>(counts: &[usize]) -> Vec<usize> {
    counts.iter().map(|count| count * size_of::<T>()).collect()
}
