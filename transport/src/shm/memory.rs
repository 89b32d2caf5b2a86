//! The [`SharedMemory`] implementation: segments passed over the socket, and cross-memory attach.

use std::ptr::NonNull;
use std::sync::Arc;

use super::Shm;
use super::channel::Channel;
use super::key::{SegmentRef, get_segment_offset};
use super::peer::Peer;
use crate::sync::Ordering::Relaxed;
use crate::{
    DestinationBuffer, PeerActivity, Rank, RemoteKey, Segment, SharedMemory, SourceBuffer, Span,
};

impl Shm {
    /// Returns the peer of `rank` once its set-up has ended, so that it can be sent segments.
    #[inline]
    pub(super) fn get_set_up_peer(&mut self, rank: Rank) -> Option<&mut Peer> {
        self.get_peer(rank).filter(|peer| peer.setup.is_none())
    }

    /// Whether the progress thread of `rank` is enabled, which rarely changes.
    #[inline]
    pub(crate) fn has_async_progress(&mut self, rank: Rank) -> bool {
        let channel = self.get_peer(rank).and_then(|peer| peer.channel.as_ref());
        channel.is_some_and(|channel| channel.peer_flags.is_not_polling.load(Relaxed))
    }

    #[inline]
    fn find_segment(&self, rank: Rank, segment: SegmentRef) -> Option<Span> {
        let peer = self.peers[rank.index()].as_ref().filter(|peer| !peer.are_mappings_revoked)?;
        match segment {
            SegmentRef::Owned(index) => peer.get_segment(index),
            SegmentRef::Imported(id) => {
                Some(self.context.arena.find_segment_sent_by(rank, id)?.span())
            }
        }
    }

    /// The segment may still be queued on the socket, since a frame can overtake it.
    #[cold]
    fn find_segment_slow(&mut self, rank: Rank, segment: SegmentRef) -> Option<Span> {
        self.progress_peer(rank);
        if self.is_armed {
            // The messages just read may have included the `Wakeup` for the progress thread.
            self.context.event_fd.notify();
        }
        self.find_segment(rank, segment)
    }
}

// SAFETY: `map_memory` checks the bounds, a peer's own segments stay mapped in `peers` until the
// transport is dropped, and cross-memory attach is synchronous.
unsafe impl SharedMemory for Shm {
    fn export_memory(&mut self, rank: Rank, span: Span) -> Option<RemoteKey> {
        let peer = self.peers[rank.index()].as_mut().filter(|peer| peer.setup.is_none())?;
        Some(peer.export_memory(&self.context, span))
    }

    fn export_segment(&mut self, rank: Rank, segment: &Arc<Segment>) -> bool {
        if let Some(peer) = self.get_set_up_peer(rank) {
            return peer.export_segment(segment);
        }
        self.queued_segments.entry((rank, segment.id())).or_insert_with(|| Arc::clone(segment));
        true
    }

    fn map_memory(&mut self, rank: Rank, key: RemoteKey, len: usize) -> Option<NonNull<u8>> {
        let segment = SegmentRef::from_key(key)?;
        let mapping =
            self.find_segment(rank, segment).or_else(|| self.find_segment_slow(rank, segment))?;
        NonNull::new(mapping.part(get_segment_offset(key), len)?.start())
    }

    fn copy_from(&mut self, rank: Rank, destination: DestinationBuffer, source: RemoteKey) -> bool {
        // After the revocation the peer may report the disconnection, and reuse `source`.
        let Some(Peer { process, channel: Some(channel), are_mappings_revoked: false, .. }) =
            self.get_peer(rank)
        else {
            return false;
        };
        process.read(channel.peer_flags.liveness(), destination, source.address)
    }

    unsafe fn copy_to(&mut self, rank: Rank, source: SourceBuffer, destination: RemoteKey) -> bool {
        let Some(Peer { process, socket, channel: Some(channel), disconnect_reason: None, .. }) =
            self.get_peer(rank)
        else {
            return false;
        };
        let liveness = channel.peer_flags.liveness();
        // SAFETY: the peer keeps `source.len()` bytes at `destination` writable during the call.
        let write = || unsafe { process.write(liveness, socket, source, destination.address) };
        channel.rings.outgoing_fence().try_write(write)
    }

    fn write_mapped(&mut self, rank: Rank, write: &mut dyn FnMut()) -> bool {
        let Some(Peer { channel: Some(channel), .. }) = self.get_peer(rank) else { return false };
        channel.rings.outgoing_fence().try_write(|| {
            write();
            true
        })
    }

    fn revoke_writes(&mut self, rank: Rank) {
        if let Some(Peer { channel: Some(channel), .. }) = self.get_peer(rank) {
            channel.rings.incoming_fence().revoke();
        }
    }

    #[inline]
    fn get_peer_activity(&mut self, rank: Rank) -> PeerActivity {
        let channel = self.get_peer(rank).and_then(|peer| peer.channel.as_ref());
        channel.map_or(PeerActivity::Unknown, Channel::get_peer_activity)
    }
}
