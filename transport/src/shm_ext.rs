//! The [`SharedMemory`] trait: access to the memory of a peer on the same node.

use std::ptr::NonNull;
use std::sync::Arc;

use crate::{DestinationBuffer, Rank, RemoteKey, Segment, SourceBuffer, Span};

/// Synchronous access to the memory of peers on this node, by mapping it or by copying with the
/// CPU.
///
/// A transport returns it from [`Transport::shared_memory`](crate::Transport::shared_memory). Any
/// method may be called for a peer that has disconnected. Whatever a method declines, the engine
/// does with frames.
///
/// # Keys
/// The key of a span is [`Arena::pack_remote_key`](crate::Arena::pack_remote_key). It is the same
/// for all peers, so a window stores one key per region, and it is never released.
///
/// | Field | Library memory | Heap memory |
/// |---|---|---|
/// | `address` | The span's address in the exporting process | The same |
/// | `key[0]` | The segment: its index in the exporter's arena plus 1, or its id if it was imported | 0 |
/// | `key[1]` | The segment's address in the exporting process | 0 |
///
/// # Safety
/// A pointer from `map_memory` must refer to the bytes that the key names, and stay mapped until
/// the transport is dropped, or for an imported segment until the arena releases it. `copy_from`
/// and `copy_to` must access no other bytes, and none after they return. After a peer's
/// [`Event::Disconnected`](crate::Event::Disconnected), neither its `copy_to` nor its mappings of
/// this rank's own segments may write to this rank.
pub unsafe trait SharedMemory {
    /// Makes `span` accessible to `peer`, and returns its key. Any segment that `peer` needs for
    /// `map_memory` must arrive before a frame sent later. Returns `None` until `peer` is
    /// connected.
    fn export_memory(&mut self, peer: Rank, span: Span) -> Option<RemoteKey>;

    /// Sends `segment` to `peer`, ahead of any later frame, for a zero-copy send. The peer's arena
    /// imports it in its next `progress_control`, if it can; otherwise the engine copies the data.
    /// Returns whether it was sent.
    fn export_segment(&mut self, _peer: Rank, _segment: &Arc<Segment>) -> bool {
        false
    }

    /// Returns the local address of the `len` bytes that `peer` exported as `key`, if they can be
    /// mapped.
    fn map_memory(&mut self, _peer: Rank, _key: RemoteKey, _len: usize) -> Option<NonNull<u8>> {
        None
    }

    /// Copies the memory that `peer` exported as `source` to `destination`, as cross-memory attach
    /// does. Returns false if it cannot, in which case `destination` may be partly overwritten.
    #[must_use]
    fn copy_from(
        &mut self,
        _peer: Rank,
        _destination: DestinationBuffer<'_>,
        _source: RemoteKey,
    ) -> bool {
        false
    }

    /// Copies `source` to the memory that `peer` exported as `destination`. Returns false if it
    /// cannot, in which case that memory may be partly overwritten.
    ///
    /// # Safety
    /// `peer` must keep `source.len()` bytes at `destination` writable by this rank during the
    /// call.
    #[must_use]
    unsafe fn copy_to(
        &mut self,
        _peer: Rank,
        _source: SourceBuffer<'_>,
        _destination: RemoteKey,
    ) -> bool {
        false
    }

    /// Calls `write`, which writes part of a rendezvous to mapped memory of `peer`, unless `peer`
    /// has revoked this rank's writes. Returns whether it was called.
    #[must_use]
    fn write_mapped(&mut self, _peer: Rank, write: &mut dyn FnMut()) -> bool {
        write();
        true
    }

    /// Makes every later `copy_to` and `write_mapped` by `peer` to this rank return false. This
    /// rank is exiting, and its exported buffers may no longer be valid.
    fn revoke_writes(&mut self, _peer: Rank) {}

    /// Returns whether `peer` is polling, which decides which end copies the data of a rendezvous.
    fn get_peer_activity(&mut self, _peer: Rank) -> PeerActivity {
        PeerActivity::Unknown
    }
}

/// Whether a peer would reply to a frame quickly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerActivity {
    /// One of its threads is polling in a wait.
    Polling,
    /// It computes or sleeps, so its progress thread would have to wake up.
    NotPolling,
    /// It is between two library calls, or its state is not visible.
    Unknown,
}
