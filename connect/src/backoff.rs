//! Schedules the retries of a connection for which one end lacks resources, such as file
//! descriptors.
//!
//! That does not indicate a peer failure, so the retries never stop. They are reported
//! periodically, so that operations can fail instead of waiting without bound.

use std::time::{Duration, Instant};

pub(crate) const MIN_DELAY: Duration = Duration::from_millis(10);
const MAX_DELAY: Duration = Duration::from_millis(250);
/// A shorter lack of resources is not reported.
const REPORT_INTERVAL: Duration = Duration::from_millis(250);

/// The retry schedule of one connection.
#[derive(Default)]
pub struct Backoff {
    /// The times of the first failure, and of the last report or else the first failure.
    times: Option<(Instant, Instant)>,
}

/// The result of [`Backoff::record_failure`].
pub struct Retry {
    /// When to retry.
    pub time: Instant,
    /// Whether to report the delay to the engine, as `Event::ConnectDelayed`.
    pub is_report_due: bool,
}

impl Backoff {
    /// Records a failure at `now`, and schedules the next attempt.
    pub fn record_failure(&mut self, now: Instant) -> Retry {
        let (first_failure, last_report) = self.times.get_or_insert((now, now));
        let is_report_due = now - *last_report >= REPORT_INTERVAL;
        if is_report_due {
            *last_report = now;
        }
        Retry {
            time: now + ((now - *first_failure) / 4).clamp(MIN_DELAY, MAX_DELAY),
            is_report_due,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_grows_to_a_bound_and_reports_are_spaced() {
        let (mut backoff, start) = (Backoff::default(), Instant::now());
        let retries = [0, 200, 260, 400, 5000].map(|milliseconds| {
            let now = start + Duration::from_millis(milliseconds);
            let retry = backoff.record_failure(now);
            ((retry.time - now).as_millis(), retry.is_report_due)
        });
        assert_eq!(retries, [(10, false), (50, false), (65, true), (100, false), (250, true)]);
    }
}
