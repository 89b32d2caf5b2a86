//! One end of a data transfer: its buffer, and the byte accounting that decides when it completes.
//!
//! Each byte is in one of three states:
//!
//! | State | Meaning | Changes when |
//! |---|---|---|
//! | Unassigned | The peer may still request, send or report it | This rank starts to transfer it, or a `DATA` or `FIN` frame covers it |
//! | In flight | This rank is copying it, has queued it, or has posted it to the device | That local work completes |
//! | Completed | Neither rank accesses it any more | |
//!
//! A frame can complete only unassigned bytes. So a faulty peer cannot complete an operation, and
//! thereby release its buffer, while this rank or its device still accesses that buffer.

use std::ops::Range;

use farside_core::{
    DestinationBuffer, DestinationSegments, Segments, SourceBuffer, SourceSegments, Span,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TransferPhase {
    /// A send whose RTS has had no reply. `context` is the low half of its context id, for reports.
    RtsSent { context: u32 },
    /// The peer may refer to the transfer in `CTS`, `RNDV_GET_REQUEST`, `DATA` and `FIN` frames.
    Active,
    /// A one-sided RDMA read or write, of which the peer's engine is not informed.
    RdmaPosted,
}

pub(crate) enum TransferBuffer {
    Source(SourceSegments<'static>),
    Destination(DestinationSegments<'static>),
    /// A destination that the transfer owns, for a message that has no receive buffer yet.
    Heap(Box<HeapBuffer>),
}

pub(crate) struct HeapBuffer {
    pub(crate) data: Vec<u8>,
    pub(crate) consumer: HeapConsumer,
}

/// What gets the data of a [`HeapBuffer`] when its transfer completes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum HeapConsumer {
    /// The unexpected message that is being buffered for the peer's send `send_id`.
    Buffering { send_id: u32 },
    /// The message of the matched probe with `key`.
    MatchedProbe { key: usize },
}

impl TransferBuffer {
    pub(crate) fn allocate(len: usize, consumer: HeapConsumer) -> Self {
        Self::Heap(Box::new(HeapBuffer { data: vec![0; len], consumer }))
    }

    #[inline]
    fn len(&self) -> usize {
        match self {
            Self::Source(source) => source.len(),
            Self::Destination(destination) => destination.len(),
            Self::Heap(heap) => heap.data.len(),
        }
    }
}

pub(crate) struct Transfer {
    buffer: TransferBuffer,
    /// The number of bytes to transfer, at the start of `buffer`.
    len: usize,
    /// Bytes that are unassigned or in flight.
    remaining_len: usize,
    in_flight_len: usize,
    phase: TransferPhase,
    /// False while the frame that announces the transfer is withheld from the peer.
    is_peer_visible: bool,
    /// Whether this rank has described it, so that the peer selects its scheme.
    is_described: bool,
}

impl Transfer {
    /// A transfer of the whole `buffer`.
    #[inline]
    pub(crate) fn new(buffer: TransferBuffer, phase: TransferPhase) -> Self {
        let len = buffer.len();
        Self {
            buffer,
            len,
            remaining_len: len,
            in_flight_len: 0,
            phase,
            is_peer_visible: true,
            is_described: false,
        }
    }

    /// A transfer of as much of a message of `message_len` bytes as fits `buffer`.
    #[inline]
    pub(crate) fn for_message(buffer: TransferBuffer, message_len: usize) -> Self {
        let len = buffer.len().min(message_len);
        Self { len, remaining_len: len, ..Self::new(buffer, TransferPhase::Active) }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn remaining_len(&self) -> usize {
        self.remaining_len
    }

    pub(crate) fn phase(&self) -> TransferPhase {
        self.phase
    }

    pub(crate) fn set_phase(&mut self, phase: TransferPhase) {
        self.phase = phase;
    }

    pub(crate) fn is_peer_visible(&self) -> bool {
        self.is_peer_visible
    }

    pub(crate) fn set_peer_visible(&mut self, is_visible: bool) {
        self.is_peer_visible = is_visible;
    }

    pub(crate) fn is_described(&self) -> bool {
        self.is_described
    }

    pub(crate) fn set_described(&mut self) {
        self.is_described = true;
    }

    pub(crate) fn is_destination(&self) -> bool {
        !matches!(self.buffer, TransferBuffer::Source(_))
    }

    pub(crate) fn has_bytes_in_flight(&self) -> bool {
        self.in_flight_len > 0
    }

    pub(crate) fn unassigned_len(&self) -> usize {
        self.remaining_len - self.in_flight_len
    }

    /// Validates a range that a frame names: it must be in bounds, and no longer than
    /// [`Transfer::unassigned_len`].
    pub(crate) fn check_range(&self, offset: u64, len: u64) -> Option<Range<usize>> {
        let end = offset.checked_add(len).filter(|&end| end <= self.len as u64)?;
        (len <= self.unassigned_len() as u64).then_some(offset as usize..end as usize)
    }

    /// Changes `len` bytes from unassigned to in flight.
    pub(crate) fn start_bytes(&mut self, len: usize) {
        assert!(len <= self.unassigned_len(), "{len} bytes exceed the unassigned length");
        self.in_flight_len += len;
    }

    /// Changes `len` bytes from in flight to unassigned.
    pub(crate) fn stop_bytes(&mut self, len: usize) {
        self.in_flight_len = self.in_flight_len.strict_sub(len);
    }

    /// Changes `len` bytes from unassigned to completed. Returns whether the transfer is complete.
    #[inline]
    pub(crate) fn complete_bytes(&mut self, len: usize) -> bool {
        assert!(len <= self.unassigned_len(), "{len} bytes exceed the unassigned length");
        self.remaining_len -= len;
        self.remaining_len == 0
    }

    /// The address of the transfer's bytes, if they are contiguous.
    #[inline]
    pub(crate) fn get_span(&mut self) -> Option<Span> {
        let span = match &mut self.buffer {
            TransferBuffer::Source(source) => source.as_segments().contiguous()?,
            TransferBuffer::Destination(destination) => destination.as_segments().contiguous()?,
            TransferBuffer::Heap(heap) => Span::new(heap.data.as_mut_ptr(), heap.data.len()),
        };
        Some(span.split(self.len).0)
    }

    /// The data of a source. The borrow keeps the operation from completing while it is used.
    pub(crate) fn get_source(&self) -> &SourceSegments<'_> {
        match &self.buffer {
            TransferBuffer::Source(source) => source,
            _ => panic!("a destination transfer cannot be read"),
        }
    }

    /// The memory of a destination, unless it is a heap buffer.
    pub(crate) fn get_destination_segments(&self) -> Option<&Segments> {
        match &self.buffer {
            TransferBuffer::Destination(destination) => Some(destination.as_segments()),
            _ => None,
        }
    }

    /// Copies `data` into a destination at `offset`.
    #[inline]
    pub(crate) fn write_data(&mut self, offset: usize, data: SourceBuffer) {
        match &mut self.buffer {
            TransferBuffer::Destination(destination) => destination.copy_from(offset, data),
            TransferBuffer::Heap(heap) => {
                DestinationBuffer::from(&mut heap.data[offset..]).copy_from(data)
            }
            TransferBuffer::Source(_) => panic!("a source transfer cannot be written"),
        }
    }

    #[inline]
    pub(crate) fn into_heap_buffer(self) -> Option<Box<HeapBuffer>> {
        match self.buffer {
            TransferBuffer::Heap(heap) => Some(heap),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_transfer(buffer_len: usize, message_len: usize) -> Transfer {
        let buffer = TransferBuffer::allocate(buffer_len, HeapConsumer::MatchedProbe { key: 0 });
        Transfer::for_message(buffer, message_len)
    }

    #[test]
    fn transfer_completes_when_local_and_peer_parts_are_both_complete() {
        let mut transfer = create_transfer(100, 100);
        transfer.start_bytes(40);
        assert!(!transfer.complete_bytes(60));
        assert_eq!((transfer.remaining_len(), transfer.unassigned_len()), (40, 0));
        transfer.stop_bytes(40);
        assert!(transfer.complete_bytes(40));
    }

    #[test]
    fn check_range_rejects_out_of_bounds_and_in_flight_bytes() {
        let mut transfer = create_transfer(100, 100);
        assert_eq!(transfer.check_range(40, 60), Some(40..100));
        assert_eq!(transfer.check_range(41, 60), None);
        assert_eq!(transfer.check_range(u64::MAX, 2), None);
        transfer.start_bytes(41);
        assert_eq!(transfer.check_range(40, 60), None);
    }

    #[test]
    #[should_panic(expected = "exceed the unassigned length")]
    fn in_flight_bytes_cannot_be_completed() {
        let mut transfer = create_transfer(8, 8);
        transfer.start_bytes(1);
        transfer.complete_bytes(8);
    }

    #[test]
    fn length_is_the_minimum_of_buffer_and_message() {
        assert_eq!(create_transfer(10, 4).get_span().map(Span::len), Some(4));
        assert_eq!(create_transfer(4, 10).remaining_len(), 4);
    }

    #[test]
    fn heap_buffer_returns_the_written_data() {
        let mut transfer = create_transfer(4, 4);
        transfer.write_data(1, (&[7u8, 8]).into());
        assert_eq!(transfer.into_heap_buffer().unwrap().data, [0, 7, 8, 0]);
    }
}
