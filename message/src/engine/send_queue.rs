//! The frames and pipelined transfers that one peer's transport has not yet accepted.

use std::collections::VecDeque;
use std::ops::Range;

use farside_transport::MAX_HEADER;

use crate::engine::result::OpId;
use crate::engine::wire::{self, TagHeader};
use crate::matching::Envelope;

pub(crate) struct QueuedFrame {
    header: [u8; MAX_HEADER],
    header_len: usize,
    payload: QueuedPayload,
}

pub(crate) enum QueuedPayload {
    Copied(Box<[u8]>),
    /// The buffer of this `EagerQueued` operation, which completes when the frame is accepted.
    Borrowed(OpId),
}

impl QueuedFrame {
    pub(crate) fn new(header: &[u8], payload: QueuedPayload) -> Self {
        let mut frame = Self { header: [0; MAX_HEADER], header_len: header.len(), payload };
        frame.header[..header.len()].copy_from_slice(header);
        frame
    }

    pub(crate) fn header(&self) -> &[u8] {
        &self.header[..self.header_len]
    }

    pub(crate) fn payload(&self) -> &QueuedPayload {
        &self.payload
    }

    pub(crate) fn get_kind(&self) -> u32 {
        wire::get_frame_kind(self.header()).expect("every header starts with its kind")
    }

    /// The envelope of a frame whose header starts with a [`TagHeader`].
    pub(crate) fn get_envelope(&self) -> Envelope {
        bytemuck::pod_read_unaligned::<TagHeader>(&self.header[..size_of::<TagHeader>()]).envelope()
    }
}

/// A range of a transfer that is sent as `DATA` frames. Each has its offset, so other frames may
/// overtake them.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PipelinedSend {
    pub(crate) local_id: OpId,
    pub(crate) remote_id: u32,
    pub(crate) range: Range<usize>,
    pub(crate) mode: PayloadMode,
}

/// How the payloads of a [`PipelinedSend`] reach the transport.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PayloadMode {
    Copied,
    /// In shorter frames, since the buffer at either end is noncontiguous.
    Packed,
    /// [Without a copy](crate::protocol::by_reference).
    ByReference,
    /// Copied. They are the last bytes of a transfer that was sent by reference.
    Withheld,
}

#[derive(Default)]
pub(crate) struct SendQueue {
    /// In sending order. While it is not empty, no frame may go directly to the transport.
    frames: VecDeque<QueuedFrame>,
    pipelined_sends: VecDeque<PipelinedSend>,
    /// Whether the peer is in the engine's list of backlogged peers.
    is_scheduled: bool,
}

impl SendQueue {
    #[inline]
    pub(crate) fn has_frames(&self) -> bool {
        !self.frames.is_empty()
    }

    pub(crate) fn frame_count(&self) -> usize {
        self.frames.len()
    }

    /// The number of queued frames that start a message.
    pub(crate) fn count_messages(&self) -> usize {
        let is_message = |kind| matches!(kind, wire::EAGER | wire::RTS | wire::EAGER_SYNC);
        self.frames.iter().filter(|frame| is_message(frame.get_kind())).count()
    }

    pub(crate) fn push_frame(&mut self, frame: QueuedFrame) {
        self.frames.push_back(frame);
    }

    pub(crate) fn peek_frame(&self) -> Option<&QueuedFrame> {
        self.frames.front()
    }

    pub(crate) fn pop_frame(&mut self) -> Option<QueuedFrame> {
        self.frames.pop_front()
    }

    /// Removes the frames for which `predicate` returns false. It may also replace a frame.
    pub(crate) fn retain_frames(&mut self, predicate: impl FnMut(&mut QueuedFrame) -> bool) {
        self.frames.retain_mut(predicate);
    }

    /// The [withheld bytes](crate::protocol::by_reference) of a transfer overtake later transfers.
    pub(crate) fn push_pipelined_send(&mut self, send: PipelinedSend) {
        match send.mode {
            PayloadMode::Withheld => self.pipelined_sends.push_front(send),
            _ => self.pipelined_sends.push_back(send),
        }
    }

    pub(crate) fn peek_pipelined_send(&self) -> Option<&PipelinedSend> {
        self.pipelined_sends.front()
    }

    /// Removes `len` sent bytes from the oldest pipelined send.
    pub(crate) fn advance_pipelined_send(&mut self, len: usize) {
        let range = &mut self.pipelined_sends[0].range;
        range.start += len;
        if range.start == range.end {
            self.pipelined_sends.pop_front();
        }
    }

    /// Whether the peer is backlogged.
    pub(crate) fn is_scheduled(&self) -> bool {
        self.is_scheduled
    }

    /// Returns true if the caller must add the peer to the list of backlogged peers.
    pub(crate) fn try_schedule(&mut self) -> bool {
        !std::mem::replace(&mut self.is_scheduled, true)
    }

    /// Returns true if the queue is empty, and the caller must remove the peer from that list.
    pub(crate) fn try_unschedule(&mut self) -> bool {
        self.is_scheduled = self.has_frames() || !self.pipelined_sends.is_empty();
        !self.is_scheduled
    }

    pub(crate) fn clear(&mut self) {
        (self.frames, self.pipelined_sends) = Default::default();
    }

    /// Stops reading the buffers of the operations that `is_abandoned` accepts. A queued eager
    /// message becomes a `COLLECTIVE_ERROR` frame with `error_payload`, so that its receive fails
    /// and does not match a later message.
    pub(crate) fn abandon_sends(
        &mut self,
        is_abandoned: impl Fn(OpId) -> bool,
        error_payload: &[u8],
    ) {
        self.pipelined_sends.retain(|send| !is_abandoned(send.local_id));
        for frame in &mut self.frames {
            if matches!(frame.payload, QueuedPayload::Borrowed(id) if is_abandoned(id)) {
                let header = TagHeader::new(wire::COLLECTIVE_ERROR, &frame.get_envelope());
                let payload = QueuedPayload::Copied(error_payload.into());
                *frame = QueuedFrame::new(bytemuck::bytes_of(&header), payload);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_eager_frame(id: u32) -> QueuedFrame {
        let header = TagHeader::new(wire::EAGER, &Envelope::new(0, 0, id));
        QueuedFrame::new(bytemuck::bytes_of(&header), QueuedPayload::Borrowed(OpId(id)))
    }

    fn create_pipelined_send(id: u32, range: Range<usize>) -> PipelinedSend {
        PipelinedSend { local_id: OpId(id), remote_id: 0, range, mode: PayloadMode::Copied }
    }

    #[test]
    fn peer_is_scheduled_once_and_until_both_queues_are_empty() {
        let mut queue = SendQueue::default();
        queue.push_frame(create_eager_frame(0));
        queue.push_pipelined_send(create_pipelined_send(1, 10..30));
        assert!(queue.try_schedule() && !queue.try_schedule());
        queue.pop_frame();
        queue.advance_pipelined_send(15);
        assert_eq!(queue.peek_pipelined_send(), Some(&create_pipelined_send(1, 25..30)));
        assert!(!queue.try_unschedule());
        queue.advance_pipelined_send(5);
        assert!(queue.try_unschedule() && queue.try_schedule());
    }

    #[test]
    fn abandoned_message_is_replaced_in_order_by_an_error_with_its_envelope() {
        let mut queue = SendQueue::default();
        (0..3).for_each(|id| queue.push_frame(create_eager_frame(id)));
        queue.push_pipelined_send(create_pipelined_send(3, 0..8));
        queue.abandon_sends(|id| id.0 % 2 == 1, &[7]);
        assert_eq!((queue.count_messages(), queue.peek_pipelined_send()), (2, None));
        let frames = std::iter::from_fn(|| queue.pop_frame());
        let summary = frames.map(|frame| (frame.get_kind(), frame.get_envelope().tag()));
        assert!(summary.eq([(wire::EAGER, 0), (wire::COLLECTIVE_ERROR, 1), (wire::EAGER, 2)]));
    }
}
