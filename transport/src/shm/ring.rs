//! A single-producer, single-consumer queue of frames between two processes.
//!
//! Each frame takes one slot, which is one cache line: a slot header, the frame header, and the
//! payload if it fits. A larger payload is stored in a separate data ring, at an offset that both
//! ends compute. The reader polls the next slot's header, so no shared head or tail is read per
//! frame.
//!
//! The slot header holds the number of payload bytes written, and is updated while a large payload
//! is copied in: the reader copies out the first fragments while the writer writes the last.
//!
//! The reader publishes its tail after each quarter of either ring. A payload takes at most a
//! quarter, and so does the gap that it may leave at the wrap: a drained ring always has space.

use std::ptr::NonNull;

use crossbeam_utils::CachePadded;
use farside_core::prefetch;

use super::store_mode::StoreModeSelector;
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicU64, UnsafeCell};
use crate::{DestinationBuffer, PackFn, SourceBuffer, Span};

pub(crate) const SLOT_BODY_LEN: usize = 56;
const CACHE_LINE_LEN: usize = 64;
/// Updating the slot header costs a cache line transfer, so it is done once per this many bytes.
const FRAGMENT_LEN: usize = 8 << 10;
/// How many slots ahead each end prefetches. The reader stays close, or it would take back cache
/// lines that the writer has prefetched and not yet written.
const WRITE_PREFETCH_SLOTS: u64 = 16;
const READ_PREFETCH_SLOTS: u64 = 3;
/// After this many payload bytes, all pages of the data ring are prefaulted. Faulting them in one
/// by one makes the first pass three times slower.
const PREFAULT_THRESHOLD: u64 = 8 << 10;
/// How much of a payload each end prefetches. More cache lines than the CPU has fill buffers would
/// stall the reader, whose hardware prefetcher continues from these. The writer prefetches the rest
/// while it is idle.
pub(crate) const WRITE_PREFETCH_LEN: usize = 2 << 10;
const READ_PREFETCH_LEN: usize = 512;
/// `pop_inline` leaves one frame in this many to the general poll, which publishes the tail and
/// serves the other peers. It is at most a quarter of the smallest ring's slots.
const GENERAL_POLL_INTERVAL: u64 = 16;

#[repr(C, align(64))]
pub(crate) struct Slot {
    pub(crate) header: AtomicU64,
    pub(crate) body: UnsafeCell<[u8; SLOT_BODY_LEN]>,
}

/// The reader's published position, in slots and in data bytes.
pub(crate) type SharedTail = CachePadded<[AtomicU64; 2]>;

/// The memory of one ring. The slot count and the data length are powers of two, below 2^16 and
/// 2^22.
#[derive(Clone, Copy)]
pub(crate) struct RingMemory {
    pub(crate) tail: NonNull<SharedTail>,
    pub(crate) slots: NonNull<[Slot]>,
    pub(crate) data: Span,
}

// SAFETY: the ring's protocol gives each slot body and data byte to one end at a time.
unsafe impl Send for RingMemory {}

impl RingMemory {
    pub(crate) fn max_payload(&self) -> usize {
        self.data.len() / 4
    }

    #[inline]
    fn slot(&self, position: Position) -> &Slot {
        let index = position.slots as usize & (self.slots.len() - 1);
        // SAFETY: `index` is in range, and the memory outlives its `Writer` and `Reader`.
        unsafe { self.slots.cast::<Slot>().add(index).as_ref() }
    }

    #[inline]
    fn tail(&self) -> &SharedTail {
        // SAFETY: the memory outlives its `Writer` and `Reader`.
        unsafe { self.tail.as_ref() }
    }

    /// Returns the address of a payload of `len` bytes that follows position `bytes`, and its end.
    ///
    /// Payloads are stacked downward. The reader's CPU prefetches lines beyond the end of each, and
    /// would otherwise take those that the writer is about to write.
    #[inline(always)]
    fn locate_payload(&self, bytes: u64, len: usize) -> (*mut u8, u64) {
        let padded_len = len.next_multiple_of(CACHE_LINE_LEN);
        let len_to_wrap = self.data.len() - (bytes as usize & (self.data.len() - 1));
        let (top, skipped_len) = if padded_len <= len_to_wrap {
            (len_to_wrap, 0)
        } else {
            (self.data.len(), len_to_wrap)
        };
        (
            self.data.start().wrapping_add(top - padded_len),
            bytes + (skipped_len + padded_len) as u64,
        )
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Position {
    slots: u64,
    bytes: u64,
}

impl Position {
    /// Differs from the sequence number of the slot's previous use, and from a new slot's zero.
    #[inline]
    fn sequence(self) -> u16 {
        (self.slots as u16).wrapping_add(1)
    }
}

/// From the low end: sequence (16 bits), header length (6), payload length (21), written (21).
#[derive(Clone, Copy)]
struct SlotHeader(u64);

impl SlotHeader {
    #[inline]
    fn new(position: Position, header_len: usize, payload_len: usize, written_len: usize) -> Self {
        Self(
            u64::from(position.sequence())
                | (header_len << 16 | payload_len << 22 | written_len << 43) as u64,
        )
    }

    /// Compares the sequence number and the header length at once.
    #[inline]
    fn has_prefix(self, position: Position, header_len: usize) -> bool {
        self.0 & 0x3f_ffff == Self::new(position, header_len, 0, 0).0
    }

    #[inline]
    fn header_len(self) -> usize {
        (self.0 >> 16) as usize & 0x3f
    }

    #[inline]
    fn payload_len(self) -> usize {
        (self.0 >> 22) as usize & 0x1f_ffff
    }

    #[inline]
    fn written_len(self) -> usize {
        (self.0 >> 43) as usize
    }
}

pub(crate) struct Writer {
    memory: RingMemory,
    next: Position,
    tail: Position,
    store_mode: StoreModeSelector,
    /// The slot that `prefetch_next_slot` last prefetched.
    prefetched_slot: u64,
    /// The part of the expected next payload that has not been prefetched.
    unprefetched: Span,
}

impl Writer {
    /// # Safety
    /// `memory` must be zeroed, have no other writer, and outlive the result.
    pub(crate) unsafe fn new(memory: RingMemory) -> Self {
        Self {
            memory,
            next: Position::default(),
            tail: Position::default(),
            store_mode: StoreModeSelector::default(),
            prefetched_slot: 0,
            unprefetched: Span::EMPTY,
        }
    }

    /// Appends a frame. Returns false if the ring is full.
    #[inline(always)]
    pub(crate) fn push(&mut self, header: &[u8], payload: SourceBuffer<'_>) -> bool {
        assert!(header.len() <= SLOT_BODY_LEN);
        if payload.len() > SLOT_BODY_LEN - header.len() {
            return self.push_large(header, payload);
        }
        if !self.has_space(self.next.bytes) {
            return false;
        }
        let slot = self.memory.slot(self.next);
        // SAFETY: the reader has released the slot, and both parts fit its body.
        slot.body.with_mut(
            #[inline(always)]
            |body| unsafe {
                Span::of(header).copy_to(body.cast());
                payload.as_span().copy_to(body.cast::<u8>().add(header.len()));
            },
        );
        let slot_header = SlotHeader::new(self.next, header.len(), payload.len(), payload.len());
        slot.header.store(slot_header.0, Release);
        self.advance(self.next.bytes);
        true
    }

    /// [`push`](Writer::push), with a payload of `len` bytes that `pack` writes in place.
    pub(crate) fn push_packed(&mut self, header: &[u8], len: usize, pack: PackFn) -> bool {
        self.push_fragments(header, len, usize::MAX, |_, payload| pack(payload))
    }

    /// [`push_packed`](Writer::push_packed), published after each `fragment_len` bytes, which must
    /// exceed a slot. `pack` gets each fragment with its offset.
    pub(crate) fn push_fragments(
        &mut self,
        header: &[u8],
        len: usize,
        fragment_len: usize,
        pack: impl Fn(usize, DestinationBuffer),
    ) -> bool {
        assert!(header.len() <= SLOT_BODY_LEN && len <= self.memory.max_payload());
        let external_payload = (len > SLOT_BODY_LEN - header.len())
            .then(|| self.memory.locate_payload(self.next.bytes, len));
        let end = external_payload.map_or(self.next.bytes, |(_, end)| end);
        if !self.has_space(end) {
            return false;
        }
        self.prefault_if_due(end);
        let slot = self.memory.slot(self.next);
        let mut remaining = slot.body.with_mut(|body| {
            let inline_payload = body.cast::<u8>().wrapping_add(header.len());
            let payload = Span::new(external_payload.map_or(inline_payload, |(data, _)| data), len);
            let (fragment, remaining) = payload.split(fragment_len);
            // SAFETY: the reader has released these bytes, and does not read them before the store.
            pack(0, unsafe { DestinationBuffer::new(fragment) });
            // SAFETY: the reader has released the slot, and the header fits its body.
            unsafe { Span::of(header).copy_to(body.cast()) };
            remaining
        });
        loop {
            let written_len = len - remaining.len();
            slot.header
                .store(SlotHeader::new(self.next, header.len(), len, written_len).0, Release);
            if remaining.is_empty() {
                break;
            }
            let fragment;
            (fragment, remaining) = remaining.split(fragment_len);
            // SAFETY: the reader has released these bytes, and reads only the first `written_len`.
            pack(written_len, unsafe { DestinationBuffer::new(fragment) });
        }
        self.advance(end);
        if external_payload.is_some() {
            self.prefetch_next_payload(len);
        }
        true
    }

    fn push_large(&mut self, header: &[u8], payload: SourceBuffer<'_>) -> bool {
        assert!(payload.len() <= self.memory.max_payload());
        let (data, end) = self.memory.locate_payload(self.next.bytes, payload.len());
        if !self.has_space(end) {
            return false;
        }
        self.prefault_if_due(end);
        let slot = self.memory.slot(self.next);
        // With non-temporal stores each fragment ends in a fence, so a large payload uses fewer.
        let is_fenced =
            payload.len() > 4 * FRAGMENT_LEN && self.store_mode.is_nontemporal(payload.len());
        let (mut remaining, fragment_len) =
            (payload.as_span(), if is_fenced { 2 * FRAGMENT_LEN } else { FRAGMENT_LEN });
        while !remaining.is_empty() {
            let offset = payload.len() - remaining.len();
            let destination = Span::new(data.wrapping_add(offset), remaining.len());
            let fragment;
            (fragment, remaining) = remaining.split(fragment_len);
            // SAFETY: the reader has released these bytes, and `locate_payload` keeps them in the
            // ring.
            unsafe { self.store_mode.copy(fragment, destination) };
            if offset == 0 {
                // After the data, so that the polling reader takes the slot's line only once.
                // SAFETY: the reader has released the slot, and the header fits its body.
                slot.body.with_mut(|body| unsafe { Span::of(header).copy_to(body.cast()) });
            }
            let slot_header =
                SlotHeader::new(self.next, header.len(), payload.len(), offset + fragment.len());
            slot.header.store(slot_header.0, Release);
        }
        self.advance(end);
        let should_prefetch = self.store_mode.should_prefetch(payload.len());
        self.prefetch_next_payload(if should_prefetch { payload.len() } else { 0 });
        true
    }

    /// The next payload is likely to have `len` bytes too, and its lines are in the reader's cache.
    #[inline]
    fn prefetch_next_payload(&mut self, len: usize) {
        let (next, end) = self.memory.locate_payload(self.next.bytes, len);
        let is_released = end.wrapping_sub(self.tail.bytes) <= self.memory.data.len() as u64;
        self.unprefetched = if is_released { Span::new(next, len) } else { Span::EMPTY };
        self.continue_prefetch(WRITE_PREFETCH_LEN);
    }

    /// Prefetches up to `len` more bytes of the expected next payload. Returns whether any remain.
    #[inline]
    pub(crate) fn continue_prefetch(&mut self, len: usize) -> bool {
        let part;
        (part, self.unprefetched) = self.unprefetched.split(len);
        iter_cache_lines(part).for_each(prefetch::prefetch_for_write);
        !self.unprefetched.is_empty()
    }

    #[inline]
    fn prefault_if_due(&self, end: u64) {
        if (self.next.bytes..end).contains(&PREFAULT_THRESHOLD) {
            prefetch::prefault_pages(self.memory.data);
        }
    }

    /// Prefetches the next slot, on which the reader may be spinning, while a reply is computed.
    /// Returns whether a frame has been written since the last call.
    #[inline(always)]
    pub(crate) fn prefetch_next_slot(&mut self) -> bool {
        let has_written = self.prefetched_slot != self.next.slots;
        if has_written {
            prefetch::prefetch_for_write(self.memory.slot(self.next));
            self.prefetched_slot = self.next.slots;
        }
        has_written
    }

    #[inline(always)]
    fn advance(&mut self, bytes: u64) {
        self.next = Position { slots: self.next.slots + 1, bytes };
        // Without the prefetch, stores would take the lines back from the reader one at a time.
        prefetch::prefetch_for_write(
            self.memory.slot(Position { slots: self.next.slots + WRITE_PREFETCH_SLOTS, bytes }),
        );
    }

    #[inline(always)]
    fn has_space(&mut self, end: u64) -> bool {
        let fits = |writer: &Self| {
            writer.next.slots.wrapping_sub(writer.tail.slots) < writer.memory.slots.len() as u64
                && end.wrapping_sub(writer.tail.bytes) <= writer.memory.data.len() as u64
        };
        fits(self) || (self.refresh_tail() && fits(self))
    }

    /// Loads the reader's published tail. Returns whether it has changed.
    #[cold]
    pub(crate) fn refresh_tail(&mut self) -> bool {
        let [slots, bytes] = &**self.memory.tail();
        let tail = Position { slots: slots.load(Acquire), bytes: bytes.load(Acquire) };
        std::mem::replace(&mut self.tail, tail) != tail
    }
}

/// The frame at the head of a ring.
pub(crate) struct FrameView {
    pub(crate) header: Span,
    pub(crate) payload: Span,
    /// The number of payload bytes that the writer has written so far.
    pub(crate) written_len: usize,
    end: u64,
}

impl FrameView {
    /// Prefetches the start of the payload, while the frame is being matched.
    #[inline]
    pub(crate) fn prefetch_payload(&self) {
        iter_cache_lines(self.payload.split(self.written_len.min(READ_PREFETCH_LEN)).0)
            .for_each(prefetch::prefetch_for_read);
    }
}

/// The ring has a slot header with invalid lengths.
#[derive(Debug)]
pub(crate) struct CorruptRing;

#[derive(Clone, Copy)]
pub(crate) struct ReadyCheck<'a>(&'a AtomicU64, u16);

impl ReadyCheck<'_> {
    #[inline]
    pub(crate) fn has_frame(self) -> bool {
        self.0.load(Relaxed) as u16 == self.1
    }
}

pub(crate) struct Reader {
    memory: RingMemory,
    next: Position,
    published: Position,
}

impl Reader {
    /// # Safety
    /// `memory` must have had no other reader, and outlive the result.
    pub(crate) unsafe fn new(memory: RingMemory) -> Self {
        Self { memory, next: Position::default(), published: Position::default() }
    }

    #[inline(always)]
    pub(crate) fn peek(&self) -> Result<Option<FrameView>, CorruptRing> {
        let slot = self.memory.slot(self.next);
        let slot_header = SlotHeader(slot.header.load(Acquire));
        if slot_header.0 as u16 != self.next.sequence() {
            return Ok(None);
        }
        let body = slot.body.with(|body| body.cast::<u8>().cast_mut());
        let (header_len, len, written_len) =
            (slot_header.header_len(), slot_header.payload_len(), slot_header.written_len());
        let (data, end) = if header_len + len <= SLOT_BODY_LEN {
            (body.wrapping_add(header_len), self.next.bytes)
        } else if header_len <= SLOT_BODY_LEN && len <= self.memory.max_payload() {
            self.memory.locate_payload(self.next.bytes, len)
        } else {
            return Err(CorruptRing);
        };
        let (header, payload) = (Span::new(body, header_len), Span::new(data, len));
        Ok(Some(FrameView { header, payload, written_len: written_len.min(len), end }))
    }

    /// Advances past `view`, which stays readable until the next `publish_tail`.
    #[inline(always)]
    pub(crate) fn pop(&mut self, view: &FrameView) {
        self.next = Position { slots: self.next.slots + 1, bytes: view.end };
        if view.payload.len() > SLOT_BODY_LEN {
            self.prefetch_next_payload();
        }
    }

    /// `peek` and `pop` for a frame that fits its slot and has a header of `header_len` bytes.
    /// Returns its header and payload.
    #[inline(always)]
    pub(crate) fn pop_inline(&mut self, header_len: usize) -> Option<(Span, Span)> {
        let (position, slot) = (self.next, self.memory.slot(self.next));
        let slot_header = SlotHeader(slot.header.load(Acquire));
        let len = slot_header.payload_len();
        if !slot_header.has_prefix(position, header_len)
            || header_len + len > SLOT_BODY_LEN
            || position.slots.is_multiple_of(GENERAL_POLL_INTERVAL)
        {
            return None;
        }
        let body = slot.body.with(|body| body.cast::<u8>().cast_mut());
        self.next.slots += 1;
        Some((Span::new(body, header_len), Span::new(body.wrapping_add(header_len), len)))
    }

    /// Prefetches a later slot, for a reader that lags behind a stream of frames.
    #[inline]
    pub(crate) fn prefetch_slots(&self) {
        prefetch::prefetch_for_read(
            self.memory.slot(Position { slots: self.next.slots + READ_PREFETCH_SLOTS, bytes: 0 }),
        );
    }

    fn prefetch_next_payload(&self) {
        if let Ok(Some(next)) = self.peek() {
            self.prefetch_slots();
            next.prefetch_payload();
        }
    }

    /// Returns a test for the next frame that costs one load.
    #[inline]
    pub(crate) fn get_ready_check(&self) -> ReadyCheck<'_> {
        ReadyCheck(&self.memory.slot(self.next).header, self.next.sequence())
    }

    /// Releases popped frames to the writer after a quarter of the ring. Returns whether it did.
    #[inline(always)]
    pub(crate) fn publish_tail(&mut self) -> bool {
        let is_due = self.next.slots - self.published.slots >= self.memory.slots.len() as u64 / 4
            || self.next.bytes - self.published.bytes >= self.memory.data.len() as u64 / 4;
        if is_due {
            let [slots, bytes] = &**self.memory.tail();
            bytes.store(self.next.bytes, Release);
            slots.store(self.next.slots, Release);
            self.published = self.next;
        }
        is_due
    }
}

fn iter_cache_lines(span: Span) -> impl Iterator<Item = *const u8> {
    (0..span.len())
        .step_by(CACHE_LINE_LEN)
        .map(move |offset| span.start().wrapping_add(offset).cast_const())
}
