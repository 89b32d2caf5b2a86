//! Queues in the memory that a context shares with the device.

use std::io;
use std::marker::PhantomData;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

/// Enough for a completion queue of `max_cqe` entries. Only the pages in use are committed.
pub const ARENA_LEN: usize = 256 << 20;

/// The mapping that holds a context's rings.
#[derive(Clone)]
pub struct Arena(Arc<MmapRaw>);

impl Arena {
    pub fn map(file: &OwnedFd) -> io::Result<Self> {
        Ok(Self(Arc::new(MmapOptions::new().len(ARENA_LEN).map_raw(file)?)))
    }
}

#[repr(C, align(64))]
struct Header {
    pushed_count: AtomicU64,
    popped_count: AtomicU64,
    flag: AtomicU32,
}

/// One end of a queue with a single producer and a single consumer, in different processes.
pub struct Ring<T> {
    arena: Arena,
    offset: usize,
    capacity: usize,
    entry_type: PhantomData<T>,
}

impl<T: Pod> Ring<T> {
    /// The number of arena bytes that a ring of `capacity` entries needs.
    pub fn get_footprint(capacity: usize) -> usize {
        (size_of::<Header>() + capacity * size_of::<T>()).next_multiple_of(align_of::<Header>())
    }

    /// `offset` must be that of zeroed memory which no other ring uses, or of this ring's other end.
    pub fn attach(arena: &Arena, offset: usize, capacity: usize) -> Self {
        assert!(offset.is_multiple_of(align_of::<Header>()));
        assert!(offset + Self::get_footprint(capacity) <= ARENA_LEN);
        Self { arena: arena.clone(), offset, capacity, entry_type: PhantomData }
    }

    fn get_header(&self) -> &Header {
        // SAFETY: `attach` checked the bounds and the alignment, and all fields are atomic.
        unsafe { &*self.arena.0.as_ptr().add(self.offset).cast() }
    }

    fn get_entry(&self, sequence_number: u64) -> *mut T {
        let entries = self.arena.0.as_mut_ptr().wrapping_add(self.offset + size_of::<Header>());
        entries.cast::<T>().wrapping_add(sequence_number as usize % self.capacity)
    }

    pub fn get_offset(&self) -> usize {
        self.offset
    }

    pub fn get_capacity(&self) -> usize {
        self.capacity
    }

    /// A word whose meaning depends on the kind of queue.
    pub fn get_flag(&self) -> &AtomicU32 {
        &self.get_header().flag
    }

    pub fn len(&self) -> usize {
        let popped_count = self.get_header().popped_count.load(SeqCst);
        (self.get_header().pushed_count.load(SeqCst) - popped_count) as usize
    }

    /// Returns `false` if the ring is full.
    pub fn push(&mut self, entry: T) -> bool {
        if self.len() == self.capacity {
            return false;
        }
        let pushed_count = &self.get_header().pushed_count;
        // SAFETY: the entry is within the ring, and the consumer does not access a free entry.
        unsafe { self.get_entry(pushed_count.load(SeqCst)).write(entry) };
        pushed_count.fetch_add(1, SeqCst);
        true
    }

    pub fn pop(&mut self) -> Option<T> {
        if self.len() == 0 {
            return None;
        }
        let popped_count = &self.get_header().popped_count;
        // SAFETY: the entry is within the ring, and the producer does not access a pushed entry.
        let entry = unsafe { self.get_entry(popped_count.load(SeqCst)).read() };
        popped_count.fetch_add(1, SeqCst);
        Some(entry)
    }

    /// Lets the consumer modify the entries that it has not popped.
    pub fn update_entries(&mut self, mut update: impl FnMut(&mut T)) {
        let header = self.get_header();
        for sequence_number in header.popped_count.load(SeqCst)..header.pushed_count.load(SeqCst) {
            // SAFETY: the entry is within the ring, and the producer does not access a pushed entry.
            update(unsafe { &mut *self.get_entry(sequence_number) });
        }
    }
}
