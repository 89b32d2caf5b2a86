//! The state in a segment that lets any number of local ranks hold its blocks, and outlive each
//! other.
//!
//! The *owner* is the arena that created the segment. An *importer* is another arena that maps it.
//!
//! - An importer claims a [`Slot`], and locks the byte at that index through an open file
//!   description of its own. The kernel drops the lock when the description's last reference is
//!   closed.
//! - Each block that has been exported is followed by a [`HolderSet`]: a count of the arenas that
//!   hold it, and the slots of the importers among them.
//! - An importer that is the last holder pushes the block onto the stack in the [`SegmentHeader`].
//! - The owner removes a slot from all holder sets once that slot is claimed but no longer locked.
//!
//! A peer that an importer forwards the segment to receives the locked description, and keeps a
//! reference to it until it has stopped all accesses on that importer's behalf. So an unlocked slot
//! means that the holder has exited and that no third rank still copies from or to its blocks.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::Segment;
use crate::Span;

/// With `HolderSet::link`, these fill one cache line.
const BITMAP_WORD_COUNT: usize = 7;
/// The low bits of the first word of a holder set are the count.
const COUNT_BITS: usize = 16;
const COUNT_MASK: u64 = (1 << COUNT_BITS) - 1;

pub(super) const HOLDER_SET_LEN: usize = size_of::<HolderSet>();
pub(super) const HEADER_LEN: usize = size_of::<SegmentHeader>();

/// An importer's bit index in a segment's bitmaps. There are 432; further importers are only
/// counted.
#[derive(Clone, Copy)]
pub(super) struct Slot(usize);

impl Slot {
    fn iterate_all() -> impl Iterator<Item = Self> {
        (COUNT_BITS..BITMAP_WORD_COUNT * 64).map(Self)
    }

    fn word_index(self) -> usize {
        self.0 / 64
    }

    fn mask(self) -> u64 {
        1 << (self.0 % 64)
    }

    /// Splits `slot` into its bit in the count's word, or else itself.
    fn split_first_word(slot: Option<Self>) -> (u64, Option<Self>) {
        match slot {
            Some(slot) if slot.word_index() == 0 => (slot.mask(), None),
            other => (0, other),
        }
    }
}

/// The first bytes of a segment.
#[repr(C, align(64))]
pub(super) struct SegmentHeader {
    /// The offset of the block that an importer freed last, or zero.
    remote_free_top: AtomicU64,
    /// The total length of the blocks on that stack that had pages to purge.
    remote_free_len: AtomicU64,
    claimed_slots: [AtomicU64; BITMAP_WORD_COUNT],
}

impl SegmentHeader {
    pub(super) fn from_segment(segment: &Segment) -> Option<&Self> {
        let header = segment.span().part(0, HEADER_LEN)?;
        // SAFETY: the bytes are mapped and page-aligned, and all processes access them as atomics.
        Some(unsafe { &*header.start().cast() })
    }

    /// Claims a slot for the open file description of `segment`, which must be this importer's own.
    pub(super) fn claim_slot(&self, segment: &Segment) -> Option<Slot> {
        Slot::iterate_all().filter(|&slot| !self.is_claimed(slot)).find(|&slot| {
            // Lock first: the owner treats a claimed slot without a lock as that of a dead
            // importer.
            if !segment.try_lock_byte(slot.0) {
                return false;
            }
            let previous = self.claimed_slots[slot.word_index()].fetch_or(slot.mask(), AcqRel);
            let is_new = previous & slot.mask() == 0;
            if !is_new {
                segment.unlock_byte(slot.0);
            }
            is_new
        })
    }

    /// The slots of importers that have exited.
    pub(super) fn list_abandoned_slots(&self, segment: &Segment) -> Vec<Slot> {
        Slot::iterate_all()
            .filter(|&slot| self.is_claimed(slot) && segment.is_byte_unlocked(slot.0))
            .collect()
    }

    /// Makes an abandoned slot available, after it has been removed from all holder sets.
    pub(super) fn release_slot(&self, slot: Slot) {
        self.claimed_slots[slot.word_index()].fetch_and(!slot.mask(), Release);
    }

    fn is_claimed(&self, slot: Slot) -> bool {
        self.claimed_slots[slot.word_index()].load(Acquire) & slot.mask() != 0
    }

    /// Accounts for `len` bytes that are about to be pushed. Returns the new total.
    pub(super) fn add_remote_free_len(&self, len: usize) -> usize {
        (self.remote_free_len.fetch_add(len as u64, Relaxed) as usize).saturating_add(len)
    }

    /// Returns the block at `offset`, which nobody holds, to the owner.
    pub(super) fn push_remote_free(&self, offset: usize, holders: &HolderSet, is_purged: bool) {
        let flags = if is_purged { HolderSet::PURGED } else { 0 };
        self.remote_free_top.update(Release, Relaxed, |top| {
            holders.link.store(top | flags, Relaxed);
            offset as u64
        });
    }

    /// Empties the stack, and returns the offset of its top block, or zero.
    #[inline]
    pub(super) fn take_remote_frees(&self) -> usize {
        if self.remote_free_top.load(Relaxed) == 0 {
            return 0;
        }
        self.remote_free_len.store(0, Relaxed);
        self.remote_free_top.swap(0, Acquire) as usize
    }
}

/// The arenas that hold a block. It is uninitialized until the block is first exported.
///
/// A slot's bit is set only while it is counted, so a holder that is killed between two updates can
/// only leak the block. The exception is the last holder, whose bit stays set with a count of zero:
/// if it is killed before it has pushed the block, the owner still finds it.
#[repr(C, align(64))]
pub(super) struct HolderSet {
    words: [AtomicU64; BITMAP_WORD_COUNT],
    /// Flags, and on the stack of remote frees also the offset of the next block.
    link: AtomicU64,
}

impl HolderSet {
    /// The block stays shared with a forked child.
    const SHARED: u64 = 1;
    /// The last holder has purged the block's pages.
    const PURGED: u64 = 2;

    /// The holder set that follows `block`, if that position is valid in `segment`.
    pub(super) fn from_block(segment: &Segment, block: Span) -> Option<&Self> {
        let offset = segment.get_offset(block).checked_add(block.len())?;
        let holders = segment.span().part(offset, HOLDER_SET_LEN)?.start().cast::<Self>();
        // SAFETY: the bytes are mapped and aligned, and every holder accesses them as atomics.
        holders.is_aligned().then(|| unsafe { &*holders })
    }

    /// Makes the owner the only holder. The frame with the block's descriptor publishes these
    /// stores.
    pub(super) fn initialize(&self, is_shared: bool) {
        self.words.iter().for_each(|word| word.store(0, Relaxed));
        self.words[0].store(1, Relaxed);
        self.link.store(if is_shared { Self::SHARED } else { 0 }, Relaxed);
    }

    pub(super) fn is_shared(&self) -> bool {
        self.link.load(Relaxed) & Self::SHARED != 0
    }

    /// For a block on the stack of remote frees: the next block's offset, and whether this one is
    /// purged.
    pub(super) fn read_link(&self) -> (usize, bool) {
        let link = self.link.load(Relaxed);
        ((link & !Self::PURGED) as usize, link & Self::PURGED != 0)
    }

    /// Adds an arena that is not yet a holder. Returns false if the block has no holder, or too
    /// many.
    pub(super) fn try_insert(&self, slot: Option<Slot>) -> bool {
        let (mask, later_slot) = Slot::split_first_word(slot);
        let increment =
            |word: u64| (1..COUNT_MASK).contains(&(word & COUNT_MASK)).then(|| (word + 1) | mask);
        let is_inserted = self.words[0].try_update(Relaxed, Relaxed, increment).is_ok();
        if is_inserted && let Some(slot) = later_slot {
            self.words[slot.word_index()].fetch_or(slot.mask(), Release);
        }
        is_inserted
    }

    /// Removes a holder. Returns whether it was the last.
    pub(super) fn remove(&self, slot: Option<Slot>) -> bool {
        let (mask, later_slot) = Slot::split_first_word(slot);
        if let Some(slot) = later_slot
            && self.words[0].load(Relaxed) & COUNT_MASK > 1
        {
            self.words[slot.word_index()].fetch_and(!slot.mask(), Relaxed);
        }
        let previous = self.words[0].update(AcqRel, Relaxed, |word| match word & COUNT_MASK {
            0 => word,
            1 => word - 1,
            _ => (word - 1) & !mask,
        });
        previous & COUNT_MASK == 1
    }

    /// Removes an importer that has exited, if it is a holder. Returns whether it was the last. The
    /// block must not be on the stack of remote frees.
    pub(super) fn remove_abandoned(&self, slot: Slot) -> bool {
        self.words[slot.word_index()].load(Acquire) & slot.mask() != 0
            && (self.words[0].load(Acquire) & COUNT_MASK == 0 || self.remove(Some(slot)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_holder_set() -> HolderSet {
        let holders = HolderSet { words: Default::default(), link: AtomicU64::new(u64::MAX) };
        holders.initialize(false);
        holders
    }

    #[test]
    fn only_the_last_holder_frees_the_block() {
        for (dead, live) in [(Slot(16), Slot(447)), (Slot(64), Slot(63)), (Slot(70), Slot(71))] {
            let holders = create_holder_set();
            assert!(holders.try_insert(Some(dead)) && holders.try_insert(Some(live)));
            assert!(!holders.remove(None));
            assert!(!holders.remove_abandoned(dead));
            assert!(!holders.remove_abandoned(dead), "the slot is counted only once");
            assert!(holders.remove(Some(live)));
            assert!(!holders.try_insert(Some(dead)));
        }
    }

    #[test]
    fn a_last_holder_that_dies_before_its_push_is_found() {
        for slot in [Slot(16), Slot(200)] {
            let holders = create_holder_set();
            assert!(holders.try_insert(Some(slot)) && !holders.remove(None));
            assert!(holders.remove(Some(slot)));
            assert!(!holders.remove_abandoned(Slot(17)) && holders.remove_abandoned(slot));
        }
    }
}
