//! Finds the fastest of several schemes for one class of transfers, by timing real transfers.
//!
//! | [`Phase`] | Transfers use | Next phase |
//! |---|---|---|
//! | No trial | The selected scheme, and are only counted | `Drain`, at a count that is a multiple of the trial interval |
//! | `Drain` | The selected scheme, until the untimed ones have completed | `WarmUp` of the first scheme |
//! | `WarmUp` | One scheme, until the caches and the ring are in its steady state | `Sample` |
//! | `Sample` | The same scheme, and are timed | `WarmUp` of the next scheme, or no trial |
//!
//! A trial samples every scheme. If another is faster than the selected one, those two are sampled
//! again, and the selection changes only if the result is the same.
//!
//! A cost is the elapsed time per byte, including the time *between* transfers. So it includes the
//! cache misses that a scheme causes when the program reads or rewrites its buffers.
//!
//! The schedule and the order of the schemes depend only on the number of transfers. So ranks with
//! symmetric traffic sample the same scheme at the same time, without a message.

use std::time::{Duration, Instant};

const MAX_SCHEME_COUNT: usize = 4;
/// The capacity of the largest ring. Until it is full, a sender does not run at its steady rate.
const WARM_UP_BYTES: usize = 1 << 20;
const MIN_WARM_UP_COUNT: usize = 2;
const SAMPLE_BYTES: usize = 3 << 19;
/// A sample is a multiple of this count, and so of the period of most programs' message patterns.
const SAMPLE_COUNT_STEP: usize = 6;
/// A phase ends once this many transfers have completed for each one that is still pending.
const COMPLETED_PER_PENDING: u64 = 32;
/// The time between two transfers counts for at most this many times a transfer's duration. A
/// longer one is mostly computation, whose variance would hide the difference between schemes.
const MAX_IDLE_RATIO: u32 = 16;
/// The speedup over the selected scheme that changes the selection. The prior needs none.
const MIN_SPEEDUP: f32 = 1.05;
/// The intervals between trials, in units of one warm-up and sample. The last one repeats.
const TRIAL_INTERVALS: [u64; 4] = [4, 16, 64, 256];

pub(crate) struct CostEstimator {
    scheme_count: usize,
    /// The index of the scheme that is used outside a trial. Index 0 is the prior.
    selected_index: usize,
    schedule: Schedule,
    trial: Option<Box<Trial>>,
}

/// How to start one transfer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Selection {
    pub(crate) scheme_index: usize,
    /// Whether its completion must be passed to [`CostEstimator::complete_transfer`].
    pub(crate) is_timed: bool,
}

impl CostEstimator {
    /// An estimator for transfers of about `len` bytes. Each trial is postponed by `trial_delay`
    /// units, which separates it from those of another estimator for the same transfers.
    pub(crate) fn new(scheme_count: usize, len: usize, trial_delay: u64) -> Self {
        assert!(scheme_count <= MAX_SCHEME_COUNT, "{scheme_count} schemes exceed the maximum");
        let schedule = Schedule::new(len, trial_delay);
        Self { scheme_count, selected_index: 0, schedule, trial: None }
    }

    /// Selects the scheme for a transfer of `len` bytes. Calls `read_clock` only during a trial.
    #[inline]
    pub(crate) fn start_transfer(
        &mut self,
        len: usize,
        read_clock: impl FnOnce() -> Instant,
    ) -> Selection {
        self.schedule.started_count += 1;
        if self.trial.is_none() && self.schedule.started_count <= self.schedule.next_trial_count {
            return Selection { scheme_index: self.selected_index, is_timed: false };
        }
        Selection { scheme_index: self.start_timed_transfer(len, read_clock()), is_timed: true }
    }

    #[cold]
    fn start_timed_transfer(&mut self, len: usize, now: Instant) -> usize {
        let trial = self.trial.get_or_insert_with(|| Box::new(Trial::new(self.scheme_count, now)));
        trial.meter.record_start(len, now);
        match trial.phase {
            Phase::Drain => self.selected_index,
            Phase::WarmUp | Phase::Sample => trial.get_scheme_index(),
        }
    }

    /// Records that a timed transfer has completed or failed.
    pub(crate) fn complete_transfer(&mut self, now: Instant) {
        let Some(trial) = &mut self.trial else { return };
        trial.meter.record_completion(now);
        if !trial.advance_phase(&self.schedule) {
            return;
        }
        let fastest_index = trial.find_fastest(self.selected_index);
        if fastest_index != self.selected_index && !trial.is_confirmation {
            return trial.start_confirmation([self.selected_index, fastest_index]);
        }
        self.selected_index = fastest_index;
        self.schedule.schedule_trial(trial.longest_phase_count);
        self.trial = None;
    }
}

/// The lengths of a trial's phases and the start of the next trial, all in transfers.
struct Schedule {
    warm_up_count: u64,
    sample_count: u64,
    trial_delay: u64,
    started_count: u64,
    next_trial_count: u64,
    /// The index in `TRIAL_INTERVALS` of the interval after the next trial.
    interval_index: usize,
}

impl Schedule {
    fn new(len: usize, trial_delay: u64) -> Self {
        let mut schedule = Self {
            warm_up_count: WARM_UP_BYTES.div_ceil(len).max(MIN_WARM_UP_COUNT) as u64,
            sample_count: SAMPLE_BYTES.div_ceil(len).next_multiple_of(SAMPLE_COUNT_STEP) as u64,
            trial_delay,
            started_count: 0,
            next_trial_count: 0,
            interval_index: 0,
        };
        schedule.schedule_trial(0);
        schedule
    }

    fn get_unit_transfer_count(&self) -> u64 {
        self.warm_up_count + self.sample_count
    }

    /// Concurrent transfers extend a phase. The interval grows by as much, which keeps the trials'
    /// share of all transfers constant.
    fn schedule_trial(&mut self, longest_phase_count: u64) {
        let unit = self.get_unit_transfer_count();
        let scale = longest_phase_count.div_ceil(unit).next_power_of_two();
        let interval = TRIAL_INTERVALS[self.interval_index] * unit * scale;
        self.next_trial_count =
            (self.started_count + 1).next_multiple_of(interval) + self.trial_delay * unit;
        self.interval_index = (self.interval_index + 1).min(TRIAL_INTERVALS.len() - 1);
    }
}

#[derive(Clone, Copy)]
enum Phase {
    Drain,
    WarmUp,
    Sample,
}

struct Trial {
    phase: Phase,
    /// One bit for each scheme that remains to be sampled. The lowest is in use.
    remaining_schemes: u8,
    is_confirmation: bool,
    /// Seconds per byte, by scheme. Infinite for one that has no sample.
    costs: [f32; MAX_SCHEME_COUNT],
    longest_phase_count: u64,
    meter: Meter,
}

impl Trial {
    fn new(scheme_count: usize, now: Instant) -> Self {
        Self {
            phase: Phase::Drain,
            remaining_schemes: (1 << scheme_count) - 1,
            is_confirmation: false,
            costs: [f32::INFINITY; MAX_SCHEME_COUNT],
            longest_phase_count: 0,
            meter: Meter::new(now),
        }
    }

    fn get_scheme_index(&self) -> usize {
        self.remaining_schemes.trailing_zeros() as usize
    }

    /// Starts the next phase if this one is complete. Returns whether all schemes have a sample.
    fn advance_phase(&mut self, schedule: &Schedule) -> bool {
        let min_count = match self.phase {
            Phase::Drain => 1,
            Phase::WarmUp => schedule.warm_up_count,
            Phase::Sample => schedule.sample_count,
        };
        let count = self.meter.completed_count;
        if count < min_count.max(self.meter.pending_count * COMPLETED_PER_PENDING) {
            return false;
        }
        self.longest_phase_count = self.longest_phase_count.max(count);
        let cost = self.meter.take_cost();
        self.phase = match self.phase {
            Phase::Drain => Phase::WarmUp,
            // A warm-up that concurrent transfers have extended beyond a unit serves as the sample.
            Phase::WarmUp if count < schedule.get_unit_transfer_count() => Phase::Sample,
            Phase::WarmUp | Phase::Sample => {
                self.costs[self.get_scheme_index()] = cost;
                self.remaining_schemes &= self.remaining_schemes - 1;
                Phase::WarmUp
            }
        };
        self.remaining_schemes == 0
    }

    /// Returns `selected_index` unless another scheme is sufficiently faster.
    fn find_fastest(&self, selected_index: usize) -> usize {
        let get_weighted_cost = |index: usize| match index == 0 || index == selected_index {
            true => self.costs[index],
            false => self.costs[index] * MIN_SPEEDUP,
        };
        (0..MAX_SCHEME_COUNT).fold(selected_index, |fastest, index| {
            if get_weighted_cost(index) < get_weighted_cost(fastest) { index } else { fastest }
        })
    }

    fn start_confirmation(&mut self, [first_index, second_index]: [usize; 2]) {
        self.remaining_schemes = 1 << first_index | 1 << second_index;
        self.costs = [f32::INFINITY; MAX_SCHEME_COUNT];
        self.is_confirmation = true;
    }
}

/// Measures one phase: the time during which a transfer is pending, and the time between those.
struct Meter {
    pending_count: u64,
    completed_count: u64,
    started_bytes: u64,
    busy_time: Duration,
    idle_time: Duration,
    /// The limit on one addition to `idle_time`.
    max_idle_time: Duration,
    last_event_time: Instant,
}

impl Meter {
    fn new(now: Instant) -> Self {
        Self {
            pending_count: 0,
            completed_count: 0,
            started_bytes: 0,
            busy_time: Duration::ZERO,
            idle_time: Duration::ZERO,
            max_idle_time: Duration::ZERO,
            last_event_time: now,
        }
    }

    fn record_start(&mut self, len: usize, now: Instant) {
        self.advance_time(now);
        self.pending_count += 1;
        self.started_bytes += len as u64;
    }

    fn record_completion(&mut self, now: Instant) {
        self.advance_time(now);
        // The previous trial may have left the transfer pending.
        self.pending_count = self.pending_count.saturating_sub(1);
        self.completed_count += 1;
        let count = u32::try_from(self.completed_count).unwrap_or(u32::MAX);
        self.max_idle_time = self.busy_time * MAX_IDLE_RATIO / count;
    }

    fn advance_time(&mut self, now: Instant) {
        let elapsed = now - std::mem::replace(&mut self.last_event_time, now);
        match self.pending_count {
            0 => self.idle_time += elapsed.min(self.max_idle_time),
            _ => self.busy_time += elapsed,
        }
    }

    /// Returns the seconds per byte since the last call, which are infinite if no transfer started.
    fn take_cost(&mut self) -> f32 {
        let time = std::mem::take(&mut self.busy_time) + std::mem::take(&mut self.idle_time);
        self.completed_count = 0;
        match std::mem::take(&mut self.started_bytes) {
            0 => f32::INFINITY,
            bytes => time.as_secs_f32() / bytes as f32,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A warm-up has 2 transfers of this length and a sample 6, so trials start after 32, 128 and
    /// 512 transfers, and then after each multiple of 2,048.
    const LEN: usize = 1 << 20;

    /// Drives an estimator of three schemes with a simulated clock.
    struct Simulation {
        estimator: CostEstimator,
        now: Instant,
        selections: Vec<Selection>,
    }

    impl Simulation {
        fn new() -> Self {
            let estimator = CostEstimator::new(3, LEN, 0);
            Self { estimator, now: Instant::now(), selections: Vec::new() }
        }

        /// Runs `count` bursts of `burst_len` concurrent transfers. `get_times` maps a transfer's
        /// index and scheme to its microseconds, and to those that the program takes after a burst.
        fn run(
            &mut self,
            count: usize,
            burst_len: usize,
            get_times: impl Fn(usize, usize) -> (u64, u64),
        ) {
            for _ in 0..count {
                let (first_index, mut idle_micros) = (self.selections.len(), 0);
                for _ in 0..burst_len {
                    self.selections.push(self.estimator.start_transfer(LEN, || self.now));
                }
                for (index, selection) in self.selections.iter().enumerate().skip(first_index) {
                    let busy_micros;
                    (busy_micros, idle_micros) = get_times(index, selection.scheme_index);
                    self.now += Duration::from_micros(busy_micros);
                    if selection.is_timed {
                        self.estimator.complete_transfer(self.now);
                    }
                }
                self.now += Duration::from_micros(idle_micros);
            }
        }

        /// Runs `count` consecutive transfers, and returns the selected scheme.
        fn run_with_costs(&mut self, count: usize, micros: [u64; 3]) -> usize {
            self.run(count, 1, |_, scheme| (micros[scheme], 0));
            self.estimator.selected_index
        }

        fn count_uses(&self, scheme_index: usize) -> usize {
            self.selections.iter().filter(|entry| entry.scheme_index == scheme_index).count()
        }
    }

    #[test]
    fn first_transfers_use_the_prior_and_read_no_clock() {
        let mut estimator = CostEstimator::new(3, LEN, 0);
        for _ in 0..32 {
            let selection = estimator.start_transfer(LEN, || panic!("the clock was read"));
            assert_eq!(selection, Selection { scheme_index: 0, is_timed: false });
        }
        assert!(estimator.start_transfer(LEN, Instant::now).is_timed);
    }

    #[test]
    fn selection_follows_changing_costs() {
        let mut simulation = Simulation::new();
        assert_eq!(simulation.run_with_costs(128, [100, 80, 50]), 2);
        assert_eq!(simulation.run_with_costs(384, [100, 40, 50]), 1);
    }

    #[test]
    fn cost_includes_the_time_between_transfers() {
        let mut simulation = Simulation::new();
        simulation.run(128, 1, |_, scheme| [(50, 200), (100, 100), (40, 300)][scheme]);
        assert_eq!(simulation.estimator.selected_index, 1);
    }

    #[test]
    fn long_computation_does_not_hide_the_faster_scheme() {
        let mut simulation = Simulation::new();
        let get_idle_micros = |index| 10_000 + index as u64 * 7919 % 90_000;
        simulation.run(128, 1, |index, scheme| ([100, 70, 90][scheme], get_idle_micros(index)));
        assert_eq!(simulation.estimator.selected_index, 1);
    }

    #[test]
    fn selection_has_hysteresis() {
        let mut simulation = Simulation::new();
        assert_eq!(simulation.run_with_costs(128, [100, 97, 200]), 0);
        assert_eq!(simulation.run_with_costs(384, [100, 90, 200]), 1);
        assert_eq!(simulation.run_with_costs(1536, [100, 97, 95]), 1);
        assert_eq!(simulation.run_with_costs(2048, [96, 97, 95]), 0);
    }

    #[test]
    fn one_delayed_transfer_does_not_change_the_selection() {
        for delayed_index in 32..80 {
            let mut simulation = Simulation::new();
            simulation.run(128, 1, |index, scheme| {
                (if index == delayed_index { 50_000 } else { [50, 100, 100][scheme] }, 0)
            });
            assert_eq!(simulation.estimator.selected_index, 0, "transfer {delayed_index}");
        }
    }

    #[test]
    fn concurrent_transfers_are_sampled_in_whole_bursts() {
        let mut simulation = Simulation::new();
        simulation.run(16, 64, |_, scheme| ([100, 120, 60][scheme], 5000));
        assert_eq!(simulation.estimator.selected_index, 2);
        assert_eq!(simulation.count_uses(1), 64);
    }

    #[test]
    fn trial_ends_although_a_transfer_stays_pending() {
        let mut simulation = Simulation::new();
        simulation.run_with_costs(32, [100, 50, 100]);
        assert!(simulation.estimator.start_transfer(LEN, || simulation.now).is_timed);
        assert_eq!(simulation.run_with_costs(400, [100, 50, 100]), 1);
        assert!(simulation.estimator.trial.is_none());
    }

    #[test]
    fn trials_take_under_two_percent_of_a_long_run() {
        for burst_len in [1, 64] {
            let mut simulation = Simulation::new();
            simulation.run(51_200 / burst_len, burst_len, |_, scheme| ([50, 90, 70][scheme], 0));
            assert!((1..1024).contains(&(simulation.count_uses(1) + simulation.count_uses(2))));
        }
    }

    #[test]
    fn estimators_with_different_selections_start_their_trials_together() {
        let [first, second] = [[50, 90, 70], [90, 70, 50]].map(|micros| {
            let mut simulation = Simulation::new();
            simulation.run_with_costs(512 + 25, micros);
            simulation.selections
        });
        assert_ne!(first[511], second[511]);
        assert_eq!(first[513..], second[513..]);
    }
}
