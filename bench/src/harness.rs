//! Timing. A workload is a *batch* of rounds that every rank runs, timed by the clock of rank 0.

use std::time::{Duration, Instant};

use farside::{Result, World};

const BATCH_COUNT: usize = 5;
const MIN_BATCH_TIME: Duration = Duration::from_millis(20);
/// A batch has its own lock or validation, and its first round is cold. So it needs this many
/// rounds, unless it takes `LONG_BATCH_TIME`.
const MIN_ROUNDS: u64 = 16;
const LONG_BATCH_TIME: Duration = Duration::from_millis(500);

/// Reading the clock adds 2 to 3% to a lap of this length.
const MIN_LAP_TIME: Duration = Duration::from_micros(1);
const WARMUP_TIME: Duration = Duration::from_millis(2);
const SAMPLING_TIME: Duration = Duration::from_millis(20);
const MIN_LAPS: u64 = 3;
const MAX_LAPS: u64 = 4000;

/// The interval that one sample averages over.
#[derive(Clone, Copy)]
pub(crate) enum Method {
    /// A long batch, as in the MPI baseline in `peers/`.
    Batches,
    /// One round, or as many as take `MIN_LAP_TIME`.
    Laps,
}

/// The parameters of a workload.
#[derive(Clone, Copy)]
pub(crate) struct Run<'a> {
    pub(crate) world: &'a World,
    pub(crate) bytes: usize,
    pub(crate) method: Method,
}

#[derive(Default)]
pub(crate) struct Timing {
    /// Nanoseconds per operation.
    pub(crate) samples: Vec<f64>,
    pub(crate) operations_per_sample: u64,
    /// For `overlap`: the time of the transfer without computation, and also the computation's time.
    pub(crate) transfer_only_ns: Option<f64>,
}

/// Yields round numbers from 1, and reads the clock after each lap.
pub(crate) struct Rounds<'a> {
    completed_count: u64,
    lap_end: u64,
    clock: &'a mut Clock,
}

struct Clock {
    rounds: u64,
    rounds_per_lap: u64,
    timestamps: Vec<Instant>,
}

impl Rounds<'_> {
    pub(crate) fn total(&self) -> u64 {
        self.clock.rounds
    }
}

impl Iterator for Rounds<'_> {
    type Item = u64;

    #[inline(always)]
    fn next(&mut self) -> Option<u64> {
        if self.completed_count == self.lap_end {
            self.lap_end = self.clock.record_lap(self.completed_count)?;
        }
        self.completed_count += 1;
        Some(self.completed_count)
    }
}

impl Clock {
    /// Returns the last round of the next lap, if there is one.
    #[inline(never)]
    fn record_lap(&mut self, completed_count: u64) -> Option<u64> {
        self.timestamps.push(Instant::now());
        (completed_count < self.rounds).then_some(completed_count + self.rounds_per_lap)
    }
}

type Batch<'a> = &'a mut dyn FnMut(Rounds) -> Result<()>;

impl Run<'_> {
    /// Times `batch` on the first `rank_count` ranks.
    pub(crate) fn measure(
        self,
        rank_count: usize,
        operations_per_round: usize,
        batch: Batch,
    ) -> Result<Timing> {
        let batch: Batch =
            &mut |rounds| if self.world.rank() < rank_count { batch(rounds) } else { Ok(()) };
        let (times, rounds) = match self.method {
            Method::Batches => self.time_batches(batch),
            Method::Laps => self.time_laps(batch),
        }?;
        let operations_per_sample = rounds * operations_per_round as u64;
        let samples =
            times.iter().map(|time| time.as_nanos() as f64 / operations_per_sample as f64);
        Ok(Timing { samples: samples.collect(), operations_per_sample, transfer_only_ns: None })
    }

    /// Returns the time of each batch, and the number of rounds per batch.
    fn time_batches(self, batch: Batch) -> Result<(Vec<Duration>, u64)> {
        let (mut times, mut rounds) = (Vec::new(), 1);
        while times.len() < BATCH_COUNT {
            let time = self.time_batch(batch, 1, rounds)?.0;
            let min_time = if rounds < MIN_ROUNDS { LONG_BATCH_TIME } else { MIN_BATCH_TIME };
            // If a later batch is much shorter, the first was delayed, so calibration restarts.
            if time < if times.is_empty() { min_time } else { min_time / 2 } {
                times.clear();
                rounds *= 2;
            } else {
                times.push(time);
            }
        }
        Ok((times, rounds))
    }

    fn time_laps(self, batch: Batch) -> Result<(Vec<Duration>, u64)> {
        // The first round connects, and faults pages in.
        self.time_batch(batch, 1, 1)?;
        let (mut rounds, mut warmup_time, mut round_seconds) = (1, Duration::ZERO, f64::MAX);
        while warmup_time < WARMUP_TIME {
            let time = self.time_batch(batch, 1, rounds)?.0;
            (warmup_time, round_seconds) =
                (warmup_time + time, round_seconds.min(time.as_secs_f64() / rounds as f64));
            rounds *= 2;
        }
        let per_lap = (MIN_LAP_TIME.as_secs_f64() / round_seconds).ceil().min(rounds as f64);
        let laps = ((SAMPLING_TIME.as_secs_f64() / round_seconds / per_lap) as u64)
            .clamp(MIN_LAPS, MAX_LAPS);
        // In the first lap, the other ranks may still be leaving the barrier.
        let timestamps = self.time_batch(batch, laps + 1, per_lap as u64)?.1;
        Ok((timestamps.windows(2).skip(1).map(|pair| pair[1] - pair[0]).collect(), per_lap as u64))
    }

    /// Returns the batch's time on rank 0, and this rank's timestamps.
    fn time_batch(
        self,
        batch: Batch,
        laps: u64,
        rounds_per_lap: u64,
    ) -> Result<(Duration, Vec<Instant>)> {
        let timestamps = Vec::with_capacity(laps as usize + 1);
        let mut clock = Clock { rounds: laps * rounds_per_lap, rounds_per_lap, timestamps };
        self.world.barrier()?;
        let start = Instant::now();
        batch(Rounds { completed_count: 0, lap_end: 0, clock: &mut clock })?;
        let mut time = [start.elapsed().as_nanos() as u64];
        self.world.broadcast(&mut time, 0)?;
        Ok((Duration::from_nanos(time[0]), clock.timestamps))
    }
}

/// Returns the smallest sample that at least `fraction` of `samples` do not exceed.
pub(crate) fn compute_percentile(samples: &mut [f64], fraction: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples
        .get(((samples.len() as f64 * fraction).ceil() as usize).saturating_sub(1))
        .map_or(0.0, |sample| *sample)
}

/// Simulates computation by busy-waiting for `time`.
pub(crate) fn spin_for(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentile_uses_nearest_rank_method() {
        let mut samples: Vec<_> = (1..=200).rev().map(f64::from).collect();
        assert_eq!(
            [0.5, 0.99].map(|fraction| compute_percentile(&mut samples, fraction)),
            [100.0, 198.0]
        );
        assert_eq!(compute_percentile(&mut [3.0, 1.0, 2.0], 0.5), 2.0);
    }

    #[test]
    fn clock_is_read_before_and_after_each_lap() {
        let mut clock = Clock { rounds: 6, rounds_per_lap: 2, timestamps: Vec::new() };
        assert!(Rounds { completed_count: 0, lap_end: 0, clock: &mut clock }.eq(1..=6));
        assert_eq!(clock.timestamps.len(), 4);
    }
}
