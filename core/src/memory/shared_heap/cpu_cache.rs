//! Each CPU's most recently freed blocks, so that threads that allocate in a loop share no lock.
//!
//! Unlike a cache per thread, it needs no thread-local storage and no destructor.

use std::alloc::Layout;
use std::sync::Mutex;

use super::block::Block;

/// Writing a longer block takes a hundred times as long as allocating it from the table.
const MAX_CAPACITY: usize = 1 << 20;
const SLOT_COUNT: usize = 8;
/// CPUs beyond this many share caches.
const CACHE_COUNT: usize = 256;

/// Blocks with their capacities, oldest first. The empty slots are at the end.
#[repr(align(128))]
struct Slots(Mutex<[Option<(Block, usize)>; SLOT_COUNT]>);

/// No call waits: a cache that is locked is bypassed.
pub(super) struct CpuCaches([Slots; CACHE_COUNT]);

impl CpuCaches {
    pub(super) const fn new() -> Self {
        Self([const { Slots(Mutex::new([None; SLOT_COUNT])) }; CACHE_COUNT])
    }

    fn get_current(&self) -> &Slots {
        // SAFETY: it has no precondition.
        &self.0[unsafe { libc::sched_getcpu() } as usize % CACHE_COUNT]
    }

    /// Removes the newest block that fits `layout` without wasting more than a third.
    pub(super) fn take(&self, layout: Layout) -> Option<Block> {
        let len = layout.size();
        let mut slots = self.get_current().0.try_lock().ok()?;
        let index = slots.iter().rposition(|slot| {
            slot.is_some_and(|(block, capacity)| {
                (len..=(len + len / 2).max(super::MIN_ALIGNMENT)).contains(&capacity)
                    && block.data().addr() & (layout.align() - 1) == 0
            })
        })?;
        let (block, _) = slots[index].take()?;
        close_gap(&mut slots[index..]);
        Some(block)
    }

    /// Returns the block that the caller must free instead, if any: `block` or an older one.
    pub(super) fn insert(&self, block: Block) -> Option<Block> {
        let capacity = block.capacity();
        let slots = (capacity <= MAX_CAPACITY).then(|| self.get_current().0.try_lock().ok());
        let Some(mut slots) = slots.flatten() else { return Some(block) };
        for slot in slots.iter_mut() {
            match slot {
                Some((cached, _)) if *cached == block => super::block_table::abort_invalid_free(),
                Some(_) => {}
                None => return slot.replace((block, capacity)).map(|(block, _)| block),
            }
        }
        let (oldest, _) = slots[0].take()?;
        close_gap(&mut *slots);
        slots[SLOT_COUNT - 1] = Some((block, capacity));
        Some(oldest)
    }

    /// Empties the caches of all CPUs.
    pub(super) fn drain(&self) -> impl Iterator<Item = Block> {
        let take_all = |slots: &Slots| Some(std::mem::take(&mut *slots.0.try_lock().ok()?));
        self.0.iter().filter_map(take_all).flatten().flatten().map(|(block, _)| block)
    }
}

/// Moves the empty slot at the start of `slots` behind the occupied ones.
fn close_gap<T>(slots: &mut [Option<T>]) {
    for index in 1..slots.len() {
        if slots[index].is_none() {
            return;
        }
        slots.swap(index - 1, index);
    }
}
