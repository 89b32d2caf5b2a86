//! Selects how a ring's writer copies a payload.
//!
//! Each line must first be fetched back from the reader. Some CPUs do that fastest in `memcpy`, and
//! others with explicit prefetches. Between distant cores, writing to memory is twice as fast as
//! either. A virtual machine hides and changes the topology, so the writer periodically times each.

use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

use farside_core::copy::{copy_nontemporal, copy_with_write_prefetch};

use crate::Span;

/// Shorter copies always use `memcpy`.
const MIN_MEASURED_LEN: usize = 1024;
const BYTES_BETWEEN_TRIALS: usize = 512 << 10;
/// Only the writer is timed, and non-temporal stores also slow down the reader.
const MIN_NONTEMPORAL_SPEEDUP: f32 = 1.2;
/// A mode's cost is the median of this many trials, so one outlier has no effect.
const SAMPLE_COUNT: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum StoreMode {
    Memcpy,
    Prefetched,
    Nontemporal,
}

const MODES: [StoreMode; 3] = [StoreMode::Memcpy, StoreMode::Prefetched, StoreMode::Nontemporal];

pub(crate) struct StoreModeSelector {
    mode: StoreMode,
    bytes_since_trial: usize,
    trial_count: usize,
    /// Seconds per byte, by mode.
    samples: [[f32; SAMPLE_COUNT]; MODES.len()],
}

impl Default for StoreModeSelector {
    fn default() -> Self {
        let samples = [[f32::INFINITY; _]; _];
        Self { mode: StoreMode::Memcpy, bytes_since_trial: 0, trial_count: 0, samples }
    }
}

impl StoreModeSelector {
    pub(crate) fn is_nontemporal(&self, len: usize) -> bool {
        self.mode == StoreMode::Nontemporal && len >= MIN_MEASURED_LEN
    }

    /// Copies `source` to the start of `destination`, whose other bytes will be written next.
    ///
    /// # Safety
    /// `source` must be readable, and `destination` writable, at least as long and disjoint from it.
    #[inline]
    pub(crate) unsafe fn copy(&mut self, source: Span, destination: Span) {
        self.bytes_since_trial += source.len();
        // SAFETY: `source` is readable and `destination` writable, as this function requires.
        unsafe {
            if source.len() < MIN_MEASURED_LEN {
                source.copy_to(destination.start());
            } else if self.bytes_since_trial < BYTES_BETWEEN_TRIALS {
                self.mode.copy(source, destination);
            } else {
                self.measure_copy(source, destination);
            }
        }
    }

    /// Whether to prefetch a payload of `len` bytes. That would bias a trial.
    pub(crate) fn should_prefetch(&self, len: usize) -> bool {
        !self.is_nontemporal(len)
            && (len < MIN_MEASURED_LEN || self.bytes_since_trial + len < BYTES_BETWEEN_TRIALS)
    }

    /// # Safety
    /// As for [`StoreModeSelector::copy`].
    #[cold]
    unsafe fn measure_copy(&mut self, source: Span, destination: Span) {
        fence(Ordering::SeqCst);
        let start = Instant::now();
        // SAFETY: `source` is readable and `destination` writable, as this function requires.
        unsafe { MODES[self.trial_count % MODES.len()].copy(source, destination) };
        fence(Ordering::SeqCst);
        self.record_trial(start.elapsed().as_secs_f32() / source.len() as f32);
    }

    fn record_trial(&mut self, cost: f32) {
        let (round, mode_index) = (self.trial_count / MODES.len(), self.trial_count % MODES.len());
        self.samples[mode_index][round % SAMPLE_COUNT] = cost;
        (self.trial_count, self.bytes_since_trial) = (self.trial_count + 1, 0);
        let [memcpy_cost, prefetched_cost, nontemporal_cost] = self.samples.map(|mut samples| {
            samples.sort_unstable_by(f32::total_cmp);
            samples[SAMPLE_COUNT / 2]
        });
        self.mode = if nontemporal_cost * MIN_NONTEMPORAL_SPEEDUP < memcpy_cost.min(prefetched_cost)
        {
            StoreMode::Nontemporal
        } else if prefetched_cost < memcpy_cost {
            StoreMode::Prefetched
        } else {
            StoreMode::Memcpy
        };
    }
}

impl StoreMode {
    /// # Safety
    /// As for [`StoreModeSelector::copy`].
    #[inline]
    unsafe fn copy(self, source: Span, destination: Span) {
        // SAFETY: `source` is readable and `destination` writable, as this function requires.
        unsafe {
            match self {
                Self::Memcpy => source.copy_to(destination.start()),
                Self::Prefetched => copy_with_write_prefetch(source, destination),
                Self::Nontemporal => {
                    copy_nontemporal(source.start(), destination.start(), source.len())
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::StoreMode::{Memcpy, Nontemporal, Prefetched};
    use super::*;

    #[test]
    fn mode_changes_after_two_trials_but_not_after_one_outlier() {
        let mut selector = StoreModeSelector::default();
        for (costs, expected) in [
            ([1.0, 0.9, 0.8], Memcpy),
            ([1.0, 0.9, 0.8], Prefetched),
            ([9.0, 9.0, 0.8], Prefetched),
            ([2.0, 2.0, 0.8], Nontemporal),
            ([2.0, 2.5, 9.0], Nontemporal),
            ([2.0, 2.5, 9.0], Memcpy),
        ] {
            costs.into_iter().for_each(|cost| selector.record_trial(cost));
            assert_eq!(selector.mode, expected, "after {costs:?}");
        }
    }
}
