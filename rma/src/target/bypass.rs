//! Bounds how long readers that bypass the lock's queue can keep a writer waiting.
//!
//! The target cannot tell a holder that is slow from one that waits for a queued reader. So it must
//! admit every such reader eventually, but it can suspend admissions to find out whether the
//! holders finish without them. Admissions are counted in rounds. Rounds 1, 4, 16, ... start with a
//! suspension of twice the time since the first bypass. That exceeds any bounded hold time after a
//! few rounds, and the writer gets the lock. Readers that do depend on each other are slowed by a
//! constant factor only. Early suspensions are capped, so that one long epoch does not make the
//! next reader wait twice as long.

use std::time::{Duration, Instant};

/// How long a nested reader waits before it may bypass a writer. It is also the length of a round.
pub(super) const READER_BYPASS_DELAY: Duration = Duration::from_millis(20);
const SUSPENSION_PERIOD_FACTOR: u64 = 4;

pub(super) struct BypassThrottle {
    first_bypass: Instant,
    /// The start of the current round. During a suspension it is in the future.
    round_start: Instant,
    round_count: u64,
    next_suspended_round: u64,
}

impl BypassThrottle {
    pub(super) fn new(first_bypass: Instant) -> Self {
        Self { first_bypass, round_start: first_bypass, round_count: 0, next_suspended_round: 1 }
    }

    /// Returns whether a reader may bypass the writer at `now`.
    pub(super) fn try_admit(&mut self, now: Instant) -> bool {
        if now >= self.round_start + READER_BYPASS_DELAY {
            self.round_count += 1;
            self.round_start = now;
            if self.round_count == self.next_suspended_round {
                self.next_suspended_round *= SUSPENSION_PERIOD_FACTOR;
                let longest_suspension = READER_BYPASS_DELAY * (1 << self.round_count.min(24));
                self.round_start += (2 * (now - self.first_bypass)).min(longest_suspension);
            }
        }
        now >= self.round_start
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POLL_INTERVAL: Duration = Duration::from_millis(1);

    /// Returns the time at which a reader that starts polling at `eligible_time` is admitted.
    fn poll_until_admitted(throttle: &mut BypassThrottle, eligible_time: Instant) -> Instant {
        let mut times =
            std::iter::successors(Some(eligible_time), |&time| Some(time + POLL_INTERVAL));
        times.find(|&time| throttle.try_admit(time)).unwrap()
    }

    #[test]
    fn writer_waits_at_most_a_few_reader_hold_times() {
        for hold_time in [50, 100, 1000, 30_000].map(Duration::from_millis) {
            for reader_count in [2, 3, 16, 100] {
                let start = Instant::now();
                let mut throttle = BypassThrottle::new(start);
                let (mut admission_time, mut last_unlock) = (start, start + hold_time);
                while admission_time < last_unlock {
                    assert!(
                        admission_time - start < 16 * hold_time,
                        "{reader_count} x {hold_time:?}"
                    );
                    last_unlock = admission_time + hold_time;
                    let eligible_time = admission_time + hold_time / reader_count;
                    admission_time = poll_until_admitted(&mut throttle, eligible_time);
                }
            }
        }
    }

    #[test]
    fn one_long_epoch_does_not_cause_a_long_suspension() {
        let start = Instant::now();
        let (mut throttle, eligible_time) =
            (BypassThrottle::new(start), start + Duration::from_secs(600));
        assert_eq!(
            poll_until_admitted(&mut throttle, eligible_time) - eligible_time,
            2 * READER_BYPASS_DELAY
        );
    }

    #[test]
    fn readers_that_depend_on_each_other_are_slowed_by_a_constant_factor() {
        let start = Instant::now();
        let (mut throttle, mut now) = (BypassThrottle::new(start), start);
        for epoch_count in 1..=2000 {
            now = poll_until_admitted(&mut throttle, now + READER_BYPASS_DELAY);
            assert!(now - start <= 10 * epoch_count * READER_BYPASS_DELAY, "epoch {epoch_count}");
        }
    }
}
