//! The bits that the barrier of a fence carries: which origin has a batch for which target.

/// The size of the largest window whose fences leave batches unflushed. A larger matrix would slow
/// every round of the barrier, while a flush matters less the more rounds there are.
pub(crate) const MAX_RANK_COUNT: usize = u32::BITS as usize;
const MAX_WORD_COUNT: usize = MAX_RANK_COUNT * MAX_RANK_COUNT / WORD_BITS;
const WORD_BITS: usize = u64::BITS as usize;

/// A set of ranks below [`MAX_RANK_COUNT`].
#[derive(Clone, Copy, Default)]
pub(crate) struct RankSet(u32);

impl RankSet {
    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn insert(&mut self, rank: usize) {
        self.0 |= 1 << rank;
    }

    pub(crate) fn extend(&mut self, other: Self) {
        self.0 |= other.0;
    }

    /// Returns whether the set contained `rank`, which may have any value.
    #[inline]
    pub(crate) fn remove(&mut self, rank: usize) -> bool {
        let bit = self.0 & 1u32.unbounded_shl(rank as u32);
        self.0 ^= bit;
        bit != 0
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = usize> {
        iter_set_bits(self.0.into())
    }
}

/// Bit `target * size + origin` is set if `origin` has a batch for `target`.
pub(crate) struct BatchMatrix {
    words: [u64; MAX_WORD_COUNT],
    size: usize,
}

impl BatchMatrix {
    /// The part that `origin` contributes, in a window of `size` ranks.
    pub(crate) fn new(size: usize, origin: usize, targets: RankSet) -> Self {
        let mut words = [0; _];
        for index in targets.iter().map(|target| target * size + origin) {
            words[index / WORD_BITS] |= 1 << (index % WORD_BITS);
        }
        Self { words, size }
    }

    /// The words to combine among the ranks. Above [`MAX_RANK_COUNT`] there are none.
    pub(crate) fn as_mut_words(&mut self) -> &mut [u64] {
        let word_count = self.get_word_count();
        &mut self.words[..word_count]
    }

    fn get_word_count(&self) -> usize {
        if self.size > MAX_RANK_COUNT { 0 } else { (self.size * self.size).div_ceil(WORD_BITS) }
    }

    /// Returns the origins that have a batch for `rank`, and the other targets of any batch.
    pub(crate) fn list_origins_and_targets(&self, rank: usize) -> (RankSet, RankSet) {
        let (mut origins, mut targets) = (RankSet::default(), RankSet::default());
        for (word_index, &word) in self.words[..self.get_word_count()].iter().enumerate() {
            for index in iter_set_bits(word).map(|bit| word_index * WORD_BITS + bit) {
                match index / self.size {
                    target if target == rank => origins.insert(index % self.size),
                    target => targets.insert(target),
                }
            }
        }
        (origins, targets)
    }
}

fn iter_set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = word.lowest_one()?;
        word &= word - 1;
        Some(bit as usize)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn combined_matrix_names_the_origins_and_targets_of_all_batches() {
        for size in [3, 9, MAX_RANK_COUNT] {
            let last = size - 1;
            let mut combined = BatchMatrix::new(size, 0, RankSet::default());
            for (origin, target) in [(0, last), (1, last), (last, 0)] {
                let mut part = BatchMatrix::new(size, origin, RankSet(1 << target));
                let pairs = combined.as_mut_words().iter_mut().zip(part.as_mut_words());
                pairs.for_each(|(word, part_word)| *word |= *part_word);
            }
            for (rank, expected) in [
                (0, (vec![last], vec![last])),
                (1, (vec![], vec![0, last])),
                (last, (vec![0, 1], vec![0])),
            ] {
                let (origins, targets) = combined.list_origins_and_targets(rank);
                assert_eq!((origins.iter().collect(), targets.iter().collect()), expected);
            }
        }
    }
}
