//! The [`Rdma`] trait: reads and writes of a peer's registered memory by a device.

use crate::{DestinationBuffer, Rank, RemoteKey, SourceBuffer, Span};

/// If [`Rdma::register_memory`] declines a longer source, the engine registers it in fragments of
/// this length, each while the peer reads the previous ones.
pub const REGISTRATION_FRAGMENT_LEN: usize = 512 << 10;
/// The maximum number of one transfer's fragments that are registered at a time.
pub const MAX_REGISTERED_FRAGMENTS: usize = 4;

/// Memory registration, and one-sided reads and writes that complete asynchronously.
///
/// A transport returns it from [`Transport::rdma`](crate::Transport::rdma). Any method may be
/// called for a peer that has disconnected. Whatever a method declines, the engine does with
/// frames.
///
/// # Safety
/// Once [`Event::Disconnected`](crate::Event::Disconnected) has been returned for a peer, that peer
/// must be unable to write the memory that was registered for it. The buffers of `read` and
/// `write` are subject to the rules of [`Transport`](crate::Transport).
pub unsafe trait Rdma {
    /// Returns the lengths from which RDMA is faster than frames. They must not change after
    /// `start`.
    fn get_thresholds(&mut self) -> RdmaThresholds;

    /// Registers `span` for access by `peer`, and returns the key that the engine sends to it.
    ///
    /// Each `Some` is followed by one `deregister_memory`, before the memory is freed.
    fn register_memory(&mut self, peer: Rank, span: Span, access: AccessFlags)
    -> Option<RemoteKey>;

    /// Releases the registration for which `register_memory` returned `key`.
    fn deregister_memory(&mut self, peer: Rank, span: Span, key: RemoteKey);

    /// Posts an RDMA read of the memory that `peer` registered as `source`, into `destination`.
    fn read(
        &mut self,
        peer: Rank,
        destination: DestinationBuffer<'static>,
        source: RemoteKey,
        work_id: WorkId,
    ) -> RmaStatus;

    /// Posts an RDMA write of `source` to the memory that `peer` registered as `destination`. It
    /// completes once the data is visible to `peer`.
    ///
    /// # Safety
    /// `peer` must keep `source.len()` bytes at `destination` registered for this write until it
    /// completes. A cached registration may otherwise let it overwrite reused memory.
    unsafe fn write(
        &mut self,
        peer: Rank,
        source: SourceBuffer<'static>,
        destination: RemoteKey,
        work_id: WorkId,
    ) -> RmaStatus;

    /// Returns the totals of the device's work with `peer`.
    fn get_counters(&mut self, _peer: Rank) -> DeviceCounters {
        DeviceCounters::default()
    }
}

/// The lengths, in bytes, from which an RDMA read or write is faster than frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RdmaThresholds {
    /// For memory that is registered already.
    pub min_rma_len: usize,
    /// For heap memory that must be registered first. If it is not zero, transfers of heap memory
    /// use only [`AccessFlags::Read`], so that a cached registration need not allow remote writes.
    pub min_registration_len: usize,
}

/// The access that a registration grants to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AccessFlags {
    /// Remote reads. The memory need not be writable.
    Read,
    /// Remote reads and writes.
    ReadWrite,
}

/// The result of [`Rdma::read`] and [`Rdma::write`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum RmaStatus {
    /// The data has been transferred. No event follows.
    Completed,
    /// [`Event::Completed`](crate::Event::Completed) or
    /// [`Event::Disconnected`](crate::Event::Disconnected) follows.
    InProgress,
    /// Like `InProgress`, but it needs [`Transport::flush`](crate::Transport::flush).
    Buffered,
    /// Nothing was posted. The engine uses frames instead.
    Unsupported,
}

/// The caller's identifier of an RDMA read or write, like `wr_id` in verbs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkId(pub u64);

/// Totals of an RDMA device's work with one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceCounters {
    /// Send work requests, each of which carries a packet of frames or of credits.
    pub sends: u64,
    /// RDMA read work requests.
    pub reads: u64,
    /// RDMA write work requests.
    pub writes: u64,
    /// Payload bytes that this rank's CPU copied into or out of the transport's buffers.
    pub bytes_copied: u64,
    /// How often a packet or a completion from the peer followed a work request to it.
    pub round_trips: u64,
    /// How many packets may be in flight to the peer at present. It is 0 without a connection.
    pub send_window: u64,
    /// Registrations of the application's memory, for all peers together.
    pub registrations: u64,
}
