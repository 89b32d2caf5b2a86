//! The transport from a rank to itself.

use std::collections::VecDeque;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use crate::{
    Capabilities, Error, Event, Frame, PeerAddresses, Rank, RemoteKey, Result, Segment, SendHint,
    SendStatus, SharedMemory, SourceBuffer, Span, Transport, WaitTimeout,
};

/// A queue of frames. All of the rank's memory counts as mapped.
pub(crate) struct Loopback {
    rank: Rank,
    /// The header length and the bytes of each queued frame.
    frames: VecDeque<(usize, Vec<u8>)>,
    current_frame: Vec<u8>,
    /// The allocation of the previous frame, which the next send reuses.
    free_buffer: Vec<u8>,
}

impl Loopback {
    pub(crate) fn new(rank: Rank) -> Self {
        Self { rank, frames: VecDeque::new(), current_frame: Vec::new(), free_buffer: Vec::new() }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }
}

// SAFETY: only `poll` modifies `current_frame`, and no buffer of the caller is stored.
unsafe impl Transport for Loopback {
    fn capabilities(&self) -> Capabilities {
        Capabilities { name: "self", max_payload: 64 << 10, eager_limit: 4 << 10 }
    }

    fn address(&self) -> String {
        String::new()
    }

    fn is_reachable(&self, _: &str) -> bool {
        false
    }

    fn start(&mut self, _: PeerAddresses) -> Result<()> {
        Ok(())
    }

    fn connect(&mut self, _: Rank) {}

    fn disconnect(&mut self, peer: Rank, reason: Error) {
        panic!("protocol error in a frame from {peer} to itself: {reason}");
    }

    fn send(&mut self, _: Rank, header: &[u8], payload: SourceBuffer, _: SendHint) -> SendStatus {
        let mut bytes = std::mem::take(&mut self.free_buffer);
        bytes.clear();
        bytes.extend_from_slice(header);
        payload.append_to(&mut bytes);
        self.frames.push_back((header.len(), bytes));
        // `Buffered` makes the engine wake a sleeping progress thread, which nothing else would.
        SendStatus::Buffered
    }

    #[inline]
    fn poll(&mut self) -> Option<Event<'_>> {
        let (header_len, bytes) = self.frames.pop_front()?;
        self.free_buffer = std::mem::replace(&mut self.current_frame, bytes);
        let (header, payload) = self.current_frame.split_at(header_len);
        Some(Event::Frame(Frame::new(self.rank, header, payload)))
    }

    fn flush(&mut self) -> bool {
        self.is_empty()
    }

    fn arm(&mut self) -> WaitTimeout {
        WaitTimeout::zero_if(!self.is_empty())
    }

    fn poll_shutdown(&mut self) -> bool {
        self.is_empty()
    }

    fn shared_memory(&mut self) -> Option<&mut dyn SharedMemory> {
        Some(self)
    }
}

// SAFETY: the address in a key of this rank is the address of those bytes in this process.
unsafe impl SharedMemory for Loopback {
    /// The segment is left out of the key, since `map_memory` needs only the address.
    fn export_memory(&mut self, _: Rank, span: Span) -> Option<RemoteKey> {
        Some(RemoteKey { address: span.address(), key: [0; 2] })
    }

    fn export_segment(&mut self, _: Rank, _: &Arc<Segment>) -> bool {
        true
    }

    fn map_memory(&mut self, _: Rank, key: RemoteKey, _: usize) -> Option<NonNull<u8>> {
        NonNull::new(ptr::with_exposed_provenance_mut(key.address as usize))
            .filter(|_| key != RemoteKey::NONE)
    }
}
