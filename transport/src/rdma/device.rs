//! What the RDMA transport needs from verbs or libfabric.

use std::collections::VecDeque;
use std::fmt::Display;
use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::{Context, Error, ErrorKind, Rank, RemoteKey, Result, Span, WaitTimeout};

/// The length of a packet slot, unless the device's maximum message is smaller.
pub(crate) const MAX_PACKET_LEN: usize = (16 << 10) + super::packet::MAX_OVERHEAD;
/// Pinning costs tens of microseconds, in which both sides can copy this many bytes.
pub(crate) const MIN_PINNED_LEN: usize = 128 << 10;

/// Reliable sends, RDMA reads and RDMA writes, which may complete in any order.
///
/// # Safety
/// The device accesses the memory of a posted request only until it reports the completion or is
/// dropped; with [`Limits::close_cancels_work`], only until `destroy_endpoint` for that peer. It
/// reports at most one completion for each request, with the `wr_id` that was posted.
pub(crate) unsafe trait Device: Send {
    fn limits(&self) -> Limits;

    /// The link that the device would use. It is valid before `start`.
    fn get_link(&self) -> Link;

    /// As [`Transport::describe_connection`](crate::Transport::describe_connection).
    fn describe(&self, _peer: Rank) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    /// As [`Transport::address`](crate::Transport::address).
    fn address(&self) -> String;

    fn is_reachable(&self, address: &str) -> bool;

    /// Sets how long a request may go unacknowledged before it fails. It is called before `start`.
    fn set_retry_timeout(&mut self, _timeout: Duration) {}

    /// Prepares for peers with these distinct addresses, and for a shared receive queue of
    /// `_receive_count` slots. It is called before any memory is registered, and must pin no more
    /// than the open device already does.
    fn start(&mut self, _peers: &[&str], _receive_count: usize) -> Result<()> {
        Ok(())
    }

    /// Creates the local endpoint for `peer`, and returns its address as one line of text.
    fn create_endpoint(&mut self, peer: Rank) -> Result<String>;

    /// Connects to the result of `create_endpoint` at `peer`. It may be retried after an
    /// `OutOfMemory` error.
    fn connect_endpoint(&mut self, peer: Rank, endpoint_address: &str) -> Result<()>;

    /// Establishes any connection that the first packet would need, and returns whether it is up.
    /// Once both sides have called `connect_endpoint`, it is called between polls until it returns
    /// true, also after an error.
    fn poll_connect(&mut self, _peer: Rank) -> Result<bool> {
        Ok(true)
    }

    /// Lists the local connections to `peer` in one line, if the peer needs them for `fence`.
    fn list_connections(&self, _peer: Rank) -> Option<String> {
        None
    }

    /// Records the result of `list_connections` at `peer`, which sends it once it has connected.
    fn add_peer_connections(&mut self, _peer: Rank, _addresses: &str) {}

    /// Called for the first packet from `peer`, which shows that the device has connected.
    fn on_first_packet(&mut self, _peer: Rank) {}

    /// Resets the connection to a peer that has exited or is unreachable, so that none of its data
    /// arrives after a few more polls. Returns false if the device cannot. Only called without
    /// [`Limits::close_cancels_work`].
    fn fence(&mut self, _peer: Rank) -> bool {
        false
    }

    /// Destroys the endpoint for `peer`, in any state.
    fn destroy_endpoint(&mut self, peer: Rank);

    /// Registers exactly the bytes of `span`, which is not empty.
    fn register(&mut self, span: Span, access: RegionAccess) -> Result<MemoryRegion>;

    /// Called before a transfer of `_transfer_len` bytes uses `_region`, the registration of
    /// `_span`. The device may add the keys of a further port to it.
    fn extend_region(
        &mut self,
        _region: &mut MemoryRegion,
        _span: Span,
        _access: RegionAccess,
        _transfer_len: usize,
    ) {
    }

    fn deregister(&mut self, region: MemoryRegion);

    /// The message that a peer must pass to `import_rkey` before it uses the region's rkey, or, if
    /// `_is_registered` is false, to release it. `None` if the rkey fits in a `RemoteKey`.
    fn pack_rkey(&self, _region: &MemoryRegion, _is_registered: bool) -> Option<Vec<u8>> {
        None
    }

    fn import_rkey(&mut self, _peer: Rank, _packed_rkey: &[u8]) -> Result<()> {
        Ok(())
    }

    /// Posts `slot` for a packet from `peer`, whose endpoint is connected. `peer` is `None` if and only
    /// if [`Limits::has_shared_receive_queue`] is set. Returns whether the device accepted it.
    ///
    /// # Safety
    /// `slot` must be registered with `lkey`, and stay writable until its completion.
    unsafe fn post_receive(
        &mut self,
        peer: Option<Rank>,
        slot: Span,
        lkey: u64,
        wr_id: u32,
    ) -> bool;

    /// Sends a packet of at most `max_inline_send` bytes, without a completion. If it returns
    /// false, the caller uses `post`, which reports any error.
    fn inject(&mut self, peer: Rank, packet: &[u8]) -> bool;

    /// Posts the longest prefix of `requests` that fits in the send queue, and returns its length.
    /// After an error nothing was posted, unless [`Limits::close_cancels_work`] is set.
    ///
    /// # Safety
    /// The local buffer of each request must stay valid until its completion.
    unsafe fn post(&mut self, peer: Rank, requests: &[WorkRequest]) -> Result<usize>;

    /// Appends a batch to `completions`. Returns whether the completion queue is now empty.
    fn poll(&mut self, completions: &mut VecDeque<Completion>) -> bool;

    /// Readable when `progress_control` has work.
    fn control_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn progress_control(&mut self, _completions: &mut VecDeque<Completion>) {}

    /// Readable, after `arm`, when `poll` has work.
    fn event_fd(&self) -> Option<BorrowedFd<'_>>;

    /// Prepares to sleep on `event_fd`, then polls for completions that arrived before arming.
    fn arm(&mut self, completions: &mut VecDeque<Completion>) -> WaitTimeout;
}

/// The properties of an RDMA device by which transports are ranked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    /// The link's rate in Gb/s, or zero if it is unknown.
    pub rate_gbps: u32,
    /// Whether the kernel executes the work requests.
    pub is_software: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) name: &'static str,
    /// The length of a packet slot.
    pub(crate) max_packet_len: usize,
    /// The longest send, and RDMA write, whose payload the device copies when it is posted.
    pub(crate) max_inline_send: usize,
    pub(crate) max_inline_write: usize,
    /// The longest RDMA read or write.
    pub(crate) max_rma_len: usize,
    /// Whether a receive completion identifies the sender.
    pub(crate) reports_sender: bool,
    /// How many receives may be posted.
    pub(crate) max_receives: usize,
    /// Whether a posted receive serves all peers. If not, each endpoint has its own.
    pub(crate) has_shared_receive_queue: bool,
    /// Whether RDMA reads and writes bypass the peer's CPU. If not, small transfers are faster as
    /// frames, which share packets and keep the peer polling.
    pub(crate) has_hardware_rma: bool,
    /// Whether the local buffer of an RDMA read or write must be registered (`FI_MR_LOCAL`).
    pub(crate) needs_local_registration: bool,
    /// The smallest heap buffer that is worth registering for one transfer. Zero if a registration
    /// pins nothing, so that none is cached.
    pub(crate) min_registration_len: usize,
    /// Whether `fork` leaves pinned heap pages with the parent, and gives the child a copy.
    pub(crate) is_fork_safe: bool,
    /// Whether `register` accepts the on-demand kinds of [`RegionAccess`].
    pub(crate) has_on_demand_paging: bool,
    /// Whether `destroy_endpoint` cancels that peer's posted requests, without completions.
    pub(crate) close_cancels_work: bool,
    /// Whether only revoking an rkey stops a peer's writes, so that peers cannot share one.
    pub(crate) needs_key_per_peer: bool,
}

impl Limits {
    /// The shortest RDMA read or write that is faster than a frame.
    pub(super) fn min_rma_len(&self) -> usize {
        if self.has_hardware_rma { 0 } else { self.min_heap_rma_len() }
    }

    /// The shortest heap buffer that is worth a cached registration: one that exceeds a packet.
    pub(super) fn min_heap_rma_len(&self) -> usize {
        self.max_packet_len - super::packet::MAX_OVERHEAD + 1
    }
}

/// What the device may do with a region. All but `RemoteWrite` allow relaxed ordering, because the
/// CPU reads their data only after a local completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RegionAccess {
    /// Local reads and writes.
    Local,
    /// Local and remote reads. The memory need not be writable.
    ReadOnly,
    /// Local reads and writes, and remote reads.
    RemoteRead,
    /// As `ReadOnly`, but the device follows the page tables and pins nothing.
    OnDemandReadOnly,
    /// As `Local`, but the device follows the page tables and pins nothing.
    OnDemandLocal,
    /// Local and remote reads and writes.
    RemoteWrite,
}

/// A memory registration.
#[derive(Clone, Copy)]
pub(crate) struct MemoryRegion {
    /// A small index, unique among the device's regions. It is also `remote.key[1]`.
    pub(crate) id: usize,
    pub(crate) lkey: u64,
    /// The remote address and rkey of the region's first byte.
    pub(crate) remote: RemoteKey,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Opcode {
    Send,
    Read,
    Write,
}

/// A send, RDMA read or RDMA write with one local buffer.
#[derive(Clone, Copy)]
pub(crate) struct WorkRequest {
    pub(crate) opcode: Opcode,
    pub(crate) local: Span,
    /// Ignored if `local` needs no registration.
    pub(crate) lkey: u64,
    pub(crate) remote: RemoteKey,
    pub(crate) inline: bool,
    pub(crate) wr_id: u32,
}

pub(crate) enum Completion {
    /// The slot index, the packet's length (zero if the receive failed), and the sender if known.
    Received(u32, u32, Option<Rank>),
    /// The request with this `wr_id` has completed; an RDMA write, at the target. If it failed, an
    /// `Error` precedes this.
    Done(u32),
    /// A message for `import_rkey` at this peer, to be sent before any later frame.
    Message(Rank, Vec<u8>),
    /// The connection to this peer has failed, or with `None` the whole device.
    Error(Option<Rank>, Error),
    /// A packet to or from an unknown peer may have been lost.
    PacketLost(Error),
}

/// How many bytes this process may pin, or `None` if the kernel enforces no limit.
pub(crate) fn get_memlock_limit() -> Option<usize> {
    let is_exempt =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !is_exempt).map(|limit| limit as usize)
}

/// The error for a device call, with a hint if `RLIMIT_MEMLOCK` may be the cause. `action`
/// completes the sentence "cannot ...".
#[cold]
pub(crate) fn device_error(action: impl Display, cause: io::Error) -> Error {
    match (cause.raw_os_error(), getrlimit(Resource::Memlock).current) {
        (Some(libc::ENOMEM | libc::EPERM | libc::EAGAIN), Some(limit)) => Error::new(
            ErrorKind::OutOfMemory,
            format_args!(
                "cannot {action}: {cause}; locked memory is limited to {} KiB, so raise `ulimit -l`",
                limit >> 10
 ), ).with_source(cause),
        _ => Err::<(), _>(cause).context(action).unwrap_err(),
    }
}
