//! The two rings to and from one local peer, and that peer's wake-up flags.

use std::ops::Range;

use farside_core::{AsymmetricFence, DestinationSegments};
use socket2::Socket;

use super::control::{ControlMessage, send_control_message};
use super::layout::{Rings, SharedWakeupFlags};
use super::ring::{CorruptRing, FrameView, SLOT_BODY_LEN, Writer};
use crate::sync::Ordering::Relaxed;
use crate::{PeerActivity, SourceBuffer, Span};

pub(super) struct Channel {
    pub(super) rings: Rings,
    pub(super) peer_flags: SharedWakeupFlags,
    pub(super) fences: AsymmetricFence,
    /// This rank's bit in `peer_flags`.
    pub(super) ready_bit: usize,
    /// Where the remaining payload of the frame at the head of the incoming ring is copied: a
    /// buffer, and a range of its packed bytes.
    pub(super) payload_destination: Option<(DestinationSegments<'static>, Range<usize>)>,
    /// Whether the last send found the outgoing ring full.
    pub(super) is_blocked: bool,
}

impl Channel {
    /// Writes a frame with `push`, and notifies the peer if needed. Returns false if the ring is
    /// full.
    #[inline(always)]
    pub(super) fn send(&mut self, socket: &Socket, push: impl FnOnce(&mut Writer) -> bool) -> bool {
        let is_pushed = push(&mut self.rings.writer);
        self.is_blocked = !is_pushed;
        if is_pushed && self.rings.outgoing().needs_write_notification(self.fences) {
            self.notify_peer(socket);
        }
        is_pushed
    }

    /// Returns the next frame, whose written part stays readable until the next call.
    #[inline(always)]
    pub(super) fn poll_frame(&mut self, socket: &Socket) -> Result<Option<FrameView>, CorruptRing> {
        if self.rings.reader.publish_tail()
            && self.rings.incoming().needs_space_notification(self.fences)
        {
            self.notify_peer(socket);
        }
        let Some(view) = self.rings.reader.peek()? else { return Ok(None) };
        // Frames that arrive with no send in between are a stream, so read ahead.
        match (self.rings.writer.prefetch_next_slot(), view.payload.len() <= SLOT_BODY_LEN) {
            (false, true) => self.rings.reader.prefetch_slots(),
            (true, false) => view.prefetch_payload(),
            _ => {}
        }
        if view.written_len == view.payload.len() {
            self.rings.reader.pop(&view);
        }
        Ok(Some(view))
    }

    /// [`Channel::poll_frame`] for a frame that [`Reader::pop_inline`](super::ring::Reader::pop_inline)
    /// accepts.
    #[inline(always)]
    pub(super) fn poll_small_frame(&mut self, header_len: usize) -> Option<(Span, Span)> {
        // The head of the ring is a large frame for as long as `payload_destination` is set.
        let frame = self.rings.reader.pop_inline(header_len)?;
        if !self.rings.writer.prefetch_next_slot() {
            self.rings.reader.prefetch_slots();
        }
        Some(frame)
    }

    /// Copies the payload bytes written since the last call. Returns whether that completed a
    /// payload.
    pub(super) fn continue_payload(&mut self) -> Result<bool, CorruptRing> {
        let view = self.rings.reader.peek()?;
        let Some((destination, range)) = &mut self.payload_destination else { return Ok(false) };
        let view = view.ok_or(CorruptRing)?;
        let copied_len = view.payload.len().checked_sub(range.len()).ok_or(CorruptRing)?;
        let new_bytes = view.payload.split(view.written_len).0.split(copied_len).1;
        // SAFETY: the writer has published these bytes, and the frame has not been released to it.
        destination.copy_from(range.start, unsafe { SourceBuffer::new(new_bytes) });
        range.start += new_bytes.len();
        if range.start < range.end {
            return Ok(false);
        }
        self.payload_destination = None;
        self.rings.reader.pop(&view);
        Ok(true)
    }

    /// Whether a poll would return an event. A partial frame has none: the writer notifies at its
    /// end.
    pub(super) fn has_event(&self) -> bool {
        match self.rings.reader.peek() {
            Ok(Some(view)) => {
                self.payload_destination.is_none() || view.written_len == view.payload.len()
            }
            Ok(None) => false,
            Err(CorruptRing) => true,
        }
    }

    #[cold]
    fn notify_peer(&self, socket: &Socket) {
        if self.peer_flags.set_ready(self.ready_bit) {
            // This fails if the socket is full, which also wakes the peer, or if the peer has
            // exited.
            let _ = send_control_message(socket, ControlMessage::Wakeup, &[]);
        }
    }

    pub(super) fn get_peer_activity(&self) -> PeerActivity {
        if self.peer_flags.is_polling.load(Relaxed) {
            PeerActivity::Polling
        } else if self.peer_flags.is_not_polling.load(Relaxed) {
            PeerActivity::NotPolling
        } else {
            PeerActivity::Unknown
        }
    }
}
