//! The state of a frame whose payload the transport is still receiving.

use std::ops::Range;

use farside_core::Rank;
use farside_transport::Frame;

use crate::engine::result::OpId;

/// Where the transport is writing the rest of a peer's current frame. The transport accesses that
/// memory until `PayloadReceived` or `Disconnected`, so only those events may drop this value.
pub(crate) enum PartialFrame {
    /// Into the buffer of transfer `id`. The whole payload has `len` bytes.
    Direct { id: OpId, len: usize },
    /// Into `buffer`, for `range` of transfer `id`, which truncates the payload, or is
    /// noncontiguous where the transport needs contiguous memory.
    Staged { buffer: FrameBuffer, id: OpId, range: Range<usize> },
    /// Into a buffer, from which the complete frame is dispatched.
    Reassembled(FrameBuffer),
}

/// A copy of a frame's header and payload.
pub(crate) struct FrameBuffer {
    bytes: Vec<u8>,
    header_len: usize,
}

impl FrameBuffer {
    /// Copies `frame`, and appends zeros in place of the bytes that have not arrived.
    pub(crate) fn new(frame: &Frame) -> Self {
        let header_len = frame.header().len();
        let mut bytes = Vec::with_capacity(header_len + frame.total_len());
        bytes.extend_from_slice(frame.header());
        bytes.extend_from_slice(frame.payload());
        bytes.resize(header_len + frame.total_len(), 0);
        Self { bytes, header_len }
    }

    /// The last `len` bytes.
    pub(crate) fn get_tail_mut(&mut self, len: usize) -> &mut [u8] {
        let start = self.bytes.len() - len;
        &mut self.bytes[start..]
    }

    pub(crate) fn as_frame(&self, peer: Rank) -> Frame<'_> {
        let (header, payload) = self.bytes.split_at(self.header_len);
        Frame::new(peer, header, payload)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reassembled_frame_has_the_head_followed_by_the_tail() {
        let mut buffer =
            FrameBuffer::new(&Frame::new(Rank(1), &[1, 2], &[3]).with_remaining_len(2));
        buffer.get_tail_mut(2).copy_from_slice(&[4, 5]);
        let frame = buffer.as_frame(Rank(1));
        assert_eq!((frame.header(), frame.payload()), (&[1, 2][..], &[3, 4, 5][..]));
        assert_eq!(frame.remaining_len(), 0);
    }
}
