//! A direct-mapped cache of origins, so that alternating between targets needs no hash lookup.

const ENTRY_COUNT: usize = 256;
/// Separates the entries of neighboring windows.
const WINDOW_STRIDE: usize = 16;
/// No origin has this key.
const VACANT: u32 = u32::MAX;

/// The key of the newest origin for each window index and rank. Entries collide, so the caller
/// checks the origin that it finds.
pub(super) struct OriginCache([u32; ENTRY_COUNT]);

impl Default for OriginCache {
    fn default() -> Self {
        Self([VACANT; _])
    }
}

impl OriginCache {
    #[inline]
    pub(super) fn get(&self, window: usize, rank: usize) -> usize {
        self.0[to_entry_index(window, rank)] as usize
    }

    #[inline]
    pub(super) fn insert(&mut self, window: usize, rank: usize, key: usize) {
        self.0[to_entry_index(window, rank)] = key as u32;
    }

    #[inline]
    pub(super) fn remove(&mut self, window: usize, rank: usize) {
        self.0[to_entry_index(window, rank)] = VACANT;
    }
}

#[inline]
fn to_entry_index(window: usize, rank: usize) -> usize {
    rank.wrapping_add(window * WINDOW_STRIDE) % ENTRY_COUNT
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighboring_ranks_and_windows_have_separate_entries() {
        let (mut cache, entries) = (OriginCache::default(), [(0, 0), (0, 1), (1, 0), (1, 1)]);
        (0..).zip(entries).for_each(|(key, (window, rank))| cache.insert(window, rank, key));
        cache.remove(1, 0);
        let keys = entries.map(|(window, rank)| cache.get(window, rank));
        assert_eq!(keys, [0, 1, VACANT as usize, 3]);
    }
}
