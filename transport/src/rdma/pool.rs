//! Registered packet buffers, and who may access each.
//!
//! A buffer is either free, or owned through a [`Slot`], or posted as a receive. A posted receive
//! has no `Slot`, so safe code cannot access it while the device may write it.

use std::marker::PhantomData;

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::{Device, MemoryRegion, RegionAccess};
use crate::{Context, Rank, Result, Span};

/// The direction of the pool for sends and bounce buffers.
pub(super) enum Tx {}
/// The direction of the pool for receives.
pub(super) enum Rx {}

/// Buffers of equal length. A transport has one pool for each direction, which outlives its device.
pub(super) struct Pool<Direction> {
    blocks: Vec<(MmapRaw, MemoryRegion)>,
    buffers: Vec<Buffer>,
    /// A stack, so that a buffer is reused while it is in the CPU cache.
    free: Vec<Slot<Direction>>,
}

#[derive(Clone, Copy)]
struct Buffer {
    span: Span,
    lkey: u64,
}

/// Exclusive ownership of one buffer of the pool.
pub(super) struct Slot<Direction>(u32, PhantomData<Direction>);

impl<Direction> Pool<Direction> {
    pub(super) fn new() -> Self {
        Self { blocks: Vec::new(), buffers: Vec::new(), free: Vec::new() }
    }

    /// Allocates and registers `count` more buffers.
    pub(super) fn grow(&mut self, device: &mut dyn Device, count: usize) -> Result<()> {
        let len = device.limits().max_packet_len;
        let memory =
            MmapOptions::new().len(count * len).map_anon().context("map packet buffers")?;
        memory.advise(Advice::DontFork).context("keep packet buffers from child processes")?;
        let memory = MmapRaw::from(memory);
        let start = memory.as_mut_ptr();
        let region = device.register(Span::new(start, count * len), RegionAccess::Local)?;
        self.blocks.push((memory, region));
        for index in 0..count {
            self.free.push(Slot(self.buffers.len() as u32, PhantomData));
            let span = Span::new(start.wrapping_add(index * len), len);
            self.buffers.push(Buffer { span, lkey: region.lkey });
        }
        Ok(())
    }

    /// The number of buffers, free or not.
    pub(super) fn len(&self) -> usize {
        self.buffers.len()
    }

    #[inline]
    pub(super) fn free_count(&self) -> usize {
        self.free.len()
    }

    #[inline]
    pub(super) fn release(&mut self, slot: Slot<Direction>) {
        self.free.push(slot);
    }

    #[inline]
    pub(super) fn get_bytes(&self, slot: &Slot<Direction>) -> &[u8] {
        // SAFETY: `blocks` keeps the buffer mapped, and no receive is posted for a buffer that has
        // a `Slot`. The slot of a posted RDMA read is in `in_flight`, and unused until it
        // completes.
        unsafe { self.buffers[slot.0 as usize].span.bytes() }
    }

    #[inline]
    pub(super) fn get_bytes_mut(&mut self, slot: &Slot<Direction>) -> &mut [u8] {
        let span = self.buffers[slot.0 as usize].span;
        // SAFETY: as for `get_bytes`, and `&mut self` excludes every other slice of the pool.
        unsafe { std::slice::from_raw_parts_mut(span.start(), span.len()) }
    }

    /// Deregisters the pool. None of its buffers may have been posted.
    pub(super) fn deregister(self, device: &mut dyn Device) {
        self.blocks.iter().for_each(|(_, region)| device.deregister(*region));
    }
}

impl Pool<Tx> {
    #[inline]
    pub(super) fn take_slot(&mut self) -> Option<Slot<Tx>> {
        self.free.pop()
    }

    /// The first `len` bytes of `slot` and their lkey, for a work request.
    #[inline]
    pub(super) fn get_segment(&self, slot: &Slot<Tx>, len: usize) -> (Span, u64) {
        let Buffer { span, lkey } = self.buffers[slot.0 as usize];
        (span.split(len).0, lkey)
    }
}

impl Pool<Rx> {
    /// Posts a free buffer as a receive. Returns false if there is none, or the device rejects it.
    #[inline]
    pub(super) fn post_slot(&mut self, device: &mut impl Device, peer: Option<Rank>) -> bool {
        let post = |&mut Slot(index, _): &mut Slot<Rx>| {
            let Buffer { span, lkey } = self.buffers[index as usize];
            // SAFETY: the buffer is registered with `lkey` and outlives the device. Its `Slot` is
            // dropped if it is posted, so nothing accesses it before `reclaim`.
            unsafe { device.post_receive(peer, span, lkey, index) }
        };
        self.free.pop_if(post).is_some()
    }

    /// Takes ownership of the buffer of a completed receive.
    ///
    /// # Safety
    /// `wr_id` must be from a [`Completion::Received`](super::Completion::Received), and each such
    /// completion may be passed only once.
    #[inline]
    pub(super) unsafe fn reclaim(&self, wr_id: u32) -> Slot<Rx> {
        Slot(wr_id, PhantomData)
    }
}
