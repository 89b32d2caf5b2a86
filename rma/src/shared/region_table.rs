//! A hash table of a window's regions, which the target writes and local origins read lock-free.
//!
//! A region of more than 2^(c-1) and at most 2^c bytes has size class c, and is stored under the
//! key `(c, start >> c)`. So the region that contains an address is under one of two keys in each
//! class that is in use. The table's first word is a bitmap of those classes.
//!
//! Each further cache line is an entry, and collisions are probed linearly. An entry's first word
//! is a version that is never reused, as in a seqlock: a reader that loads the same version before
//! and after the other words has a consistent entry, and the region is attached until the version
//! changes.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use farside_core::{Arena, RemoteKey, Result, Span};

use super::atomics::OwnedAtomics;
use crate::address::Generation;

const WORDS_PER_ENTRY: usize = 8;
const EMPTY: u64 = 0;
/// The version of a removed entry. Unlike `EMPTY`, it does not end a probe sequence.
const TOMBSTONE: u64 = 1;
const MIN_CAPACITY: usize = 16;

/// The table's entry for one region.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct RegionEntry {
    pub(crate) remote_key: RemoteKey,
    pub(crate) len: u64,
    pub(crate) generation: Generation,
}

impl RegionEntry {
    /// The offset of the `len` bytes at `address` in the region, if it contains them.
    #[inline]
    pub(crate) fn find_offset(&self, address: u64, len: usize) -> Option<usize> {
        let offset = address.wrapping_sub(self.remote_key.address);
        (offset < self.len && len as u64 <= self.len - offset).then_some(offset as usize)
    }

    fn get_size_class(&self) -> u32 {
        self.len.next_power_of_two().trailing_zeros()
    }
}

/// The result of a lookup, which [`RegionTable::is_current`] revalidates.
#[derive(Clone, Copy)]
pub(crate) struct LookupResult {
    pub(crate) entry: RegionEntry,
    pub(crate) version: u64,
    pub(crate) word_index: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct RegionTable<'a>(pub(crate) &'a [AtomicU64]);

impl RegionTable<'_> {
    /// The number of words in a table of `capacity` entries. `capacity` is a power of two.
    pub(crate) fn word_count(capacity: usize) -> usize {
        capacity.saturating_add(1).saturating_mul(WORDS_PER_ENTRY)
    }

    #[inline]
    fn capacity(self) -> usize {
        self.0.len() / WORDS_PER_ENTRY - 1
    }

    /// The index of the first word of each entry that may hold the key `(class, bucket)`.
    #[inline]
    fn iter_probe_sequence(self, class: u32, bucket: u64) -> impl Iterator<Item = usize> {
        let hash = (bucket ^ u64::from(class) << 56).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let (first_slot, capacity) =
            ((hash >> (64 - self.capacity().ilog2())) as usize, self.capacity());
        (first_slot..first_slot + capacity)
            .map(move |slot| WORDS_PER_ENTRY * (1 + (slot & (capacity - 1))))
    }

    /// Returns the region that contains all `len` bytes at `address`.
    pub(crate) fn find(self, address: u64, len: usize) -> Option<LookupResult> {
        // Most accesses are near the start of a region, so try the address's own bucket first.
        for bucket_offset in [0, 1] {
            let mut classes = self.0[0].load(Acquire);
            while classes != 0 {
                let class = classes.trailing_zeros();
                classes &= classes - 1;
                for word_index in
                    self.iter_probe_sequence(class, (address >> class).wrapping_sub(bucket_offset))
                {
                    let [version, start, size, key @ .., generation]: [u64; 6] =
                        std::array::from_fn(|index| self.0[word_index + index].load(Acquire));
                    let generation = Generation(generation as u32);
                    let entry = RegionEntry {
                        remote_key: RemoteKey { address: start, key },
                        len: size,
                        generation,
                    };
                    let lookup = LookupResult { entry, version, word_index };
                    if version == EMPTY {
                        break;
                    }
                    if version != TOMBSTONE
                        && entry.find_offset(address, len).is_some()
                        && self.is_current(&lookup)
                    {
                        return Some(lookup);
                    }
                }
            }
        }
        None
    }

    /// Whether the region is still attached. `SeqCst` orders the load after the hazard pointer's
    /// store.
    #[inline]
    fn is_current(self, lookup: &LookupResult) -> bool {
        self.0[lookup.word_index].load(SeqCst) == lookup.version
    }
}

/// The target's write access to a region table.
pub(crate) struct RegionTableWriter {
    table: OwnedAtomics,
    /// Local origins may still read replaced tables, so those are kept until the window is freed.
    retired_tables: Vec<OwnedAtomics>,
    /// The number of entries that are not `EMPTY`, including tombstones.
    used_count: usize,
    last_version: u64,
}

impl RegionTableWriter {
    /// Creates an empty table with capacity for `region_count` regions.
    pub(crate) fn new(arena: &Arc<Arena>, region_count: usize) -> Result<Self> {
        Ok(Self {
            table: allocate_table(arena, region_count)?,
            retired_tables: Vec::new(),
            used_count: 0,
            last_version: TOMBSTONE,
        })
    }

    pub(crate) fn span(&self) -> Span {
        self.table.span()
    }

    pub(crate) fn capacity(&self) -> usize {
        RegionTable(&self.table).capacity()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.used_count >= self.capacity() / 2
    }

    /// Clears the table, and grows it to hold `region_count` regions. Returns whether it was
    /// reallocated.
    pub(crate) fn reset(&mut self, arena: &Arc<Arena>, region_count: usize) -> Result<bool> {
        let larger_table = (4 * region_count > self.capacity())
            .then(|| allocate_table(arena, region_count))
            .transpose()?;
        self.clear();
        let is_reallocated = larger_table.is_some();
        self.retired_tables.extend(
            larger_table.map(|larger_table| std::mem::replace(&mut self.table, larger_table)),
        );
        Ok(is_reallocated)
    }

    pub(crate) fn clear(&mut self) {
        self.table.iter().step_by(WORDS_PER_ENTRY).for_each(|word| word.store(EMPTY, Release));
        self.used_count = 0;
    }

    /// The table must not be full.
    pub(crate) fn insert(&mut self, entry: RegionEntry) {
        let (table, class) = (&*self.table, entry.get_size_class());
        let RegionEntry { remote_key: RemoteKey { address, key }, len, generation } = entry;
        if table[0].load(Relaxed) & 1 << class == 0 {
            table[0].fetch_or(1 << class, Release);
        }
        let mut probe_sequence = RegionTable(table).iter_probe_sequence(class, address >> class);
        let word_index = probe_sequence
            .find(|&word_index| table[word_index].load(Relaxed) <= TOMBSTONE)
            .expect("the region table has a free entry");
        self.used_count += usize::from(table[word_index].load(Relaxed) == EMPTY);
        self.last_version += 1;
        for (offset, value) in (1..).zip([address, len, key[0], key[1], generation.0.into()]) {
            table[word_index + offset].store(value, Release);
        }
        table[word_index].store(self.last_version, Release);
    }

    pub(crate) fn remove(&mut self, entry: RegionEntry) {
        let (table, class, address) =
            (&*self.table, entry.get_size_class(), entry.remote_key.address);
        let load_version = |word_index: usize| table[word_index].load(Relaxed);
        let probe_sequence = RegionTable(table).iter_probe_sequence(class, address >> class);
        let mut candidates =
            probe_sequence.take_while(|&word_index| load_version(word_index) != EMPTY);
        let is_match = |&word_index: &usize| {
            load_version(word_index) != TOMBSTONE && table[word_index + 1].load(Relaxed) == address
        };
        let Some(word_index) = candidates.find(is_match) else { return };
        // If the next entry is empty, no probe sequence continues past this one, so it needs no
        // tombstone.
        let is_last = candidates.next().is_none();
        table[word_index].store(if is_last { EMPTY } else { TOMBSTONE }, Release);
        self.used_count -= usize::from(is_last);
    }
}

fn allocate_table(arena: &Arc<Arena>, region_count: usize) -> Result<OwnedAtomics> {
    OwnedAtomics::new(
        arena,
        RegionTable::word_count((4 * region_count).next_power_of_two().max(MIN_CAPACITY)),
    )
}

#[cfg(test)]
mod tests {
    use farside_core::Rank;
    use farside_transport::RankContext;

    use super::*;

    #[test]
    fn lookups_match_a_linear_search_across_inserts_removals_and_growth() {
        let arena = &RankContext::new(Rank(0), 1, Default::default()).unwrap().arena;
        let mut writer = RegionTableWriter::new(arena, 0).unwrap();
        let mut random = fastrand::Rng::with_seed(3);
        let mut attached: Vec<RegionEntry> = Vec::new();
        for round in 0..20_000 {
            let bits = random.u32(0..10);
            let (address, len) = (random.u64(..1 << 16), random.u64(1..=1 << bits));
            let is_disjoint = |entry: &RegionEntry| {
                address + len <= entry.remote_key.address
                    || entry.remote_key.address + entry.len <= address
            };
            if attached.iter().all(is_disjoint) {
                if writer.is_full() {
                    writer.reset(arena, attached.len() + 1).unwrap();
                    attached.iter().for_each(|&entry| writer.insert(entry));
                }
                let generation = Generation(round as u32);
                attached.push(RegionEntry {
                    remote_key: RemoteKey { address, key: [round, 7] },
                    len,
                    generation,
                });
                writer.insert(attached[attached.len() - 1]);
            } else if random.u8(..3) == 0 {
                let removed = attached.swap_remove(random.usize(..attached.len()));
                let lookup =
                    RegionTable(&writer.table).find(removed.remote_key.address, 1).unwrap();
                writer.remove(removed);
                assert!(!RegionTable(&writer.table).is_current(&lookup));
            }
            let (address, len) = (random.u64(..1 << 16), random.usize(1..20));
            let expected = attached.iter().find(|entry| entry.find_offset(address, len).is_some());
            let lookup = RegionTable(&writer.table).find(address, len).map(|lookup| lookup.entry);
            assert_eq!(lookup.as_ref(), expected);
        }
        assert!(attached.len() > 100);
    }
}
