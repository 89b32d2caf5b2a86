//! Which rank's failure caused the others.
//!
//! The order of process exits does not show it: a rank that returns an error finalizes first, and a
//! peer that then gets `PeerLeft` may exit before it. So failures are ordered by each rank's *exit
//! time*: the earliest known time at which it began to finalize, abort or exit, which is when its
//! peers could notice. All times are on `CLOCK_MONOTONIC`.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use super::JobStatus;

pub(super) struct FailureLog {
    /// By rank.
    exit_times: Vec<Option<Duration>>,
    /// In the order of observation, each with its rank.
    failures: Vec<(usize, JobStatus)>,
}

impl FailureLog {
    pub(super) fn new(rank_count: usize) -> Self {
        Self { exit_times: vec![None; rank_count], failures: Vec::new() }
    }

    /// Records that `rank` had begun to finalize, abort or exit by `time`.
    pub(super) fn record_exit_time(&mut self, rank: usize, time: Duration) {
        let earliest_time = self.exit_times[rank].get_or_insert(time);
        *earliest_time = time.min(*earliest_time);
    }

    /// Records that `rank` began to finalize at `time`, and had seen `failed_ranks` fail before.
    pub(super) fn record_finalize(&mut self, rank: usize, time: Duration, failed_ranks: &[usize]) {
        self.record_exit_time(rank, time);
        for &failed_rank in failed_ranks {
            self.record_exit_time(failed_rank, time.saturating_sub(Duration::from_nanos(1)));
        }
    }

    /// `rank` must have an exit time already.
    pub(super) fn record_failure(&mut self, rank: usize, job_status: JobStatus) {
        self.failures.push((rank, job_status));
    }

    pub(super) fn find_first_failure(&self) -> Option<(usize, JobStatus)> {
        // Among simultaneous failures, an exit status or SIGABRT is how programs react to an error.
        let is_reaction = |job_status: &JobStatus| match job_status {
            JobStatus::Failed(_, status) => {
                status.signal().is_none_or(|signal| signal == libc::SIGABRT)
            }
            _ => true,
        };
        let failures = self.failures.iter().copied();
        failures.min_by_key(|(rank, job_status)| (self.exit_times[*rank], is_reaction(job_status)))
    }

    /// The ranks whose exit time precedes the first known failure, and which so may be its cause.
    pub(super) fn list_earlier_exits(&self) -> impl Iterator<Item = usize> {
        let failure_time = self.find_first_failure().and_then(|(rank, _)| self.exit_times[rank]);
        (0..self.exit_times.len()).filter(move |&rank| {
            self.exit_times[rank].is_some() && self.exit_times[rank] < failure_time
        })
    }
}

#[cfg(test)]
mod tests {
    use std::process::ExitStatus;

    use super::*;

    const EXIT_STATUS_1: i32 = 1 << 8;

    fn record_exit(log: &mut FailureLog, rank: usize, seconds: u64, wait_status: i32) {
        log.record_exit_time(rank, Duration::from_secs(seconds));
        log.record_failure(rank, JobStatus::Failed(rank, ExitStatus::from_raw(wait_status)));
    }

    #[test]
    fn the_rank_that_finalized_first_is_the_cause_although_it_exits_last() {
        let mut log = FailureLog::new(3);
        log.record_finalize(0, Duration::from_secs(2), &[]);
        log.record_finalize(1, Duration::from_secs(1), &[]);
        record_exit(&mut log, 0, 3, EXIT_STATUS_1);
        assert_eq!(log.list_earlier_exits().collect::<Vec<_>>(), [1]);
        record_exit(&mut log, 1, 4, EXIT_STATUS_1);
        assert_eq!(log.find_first_failure().unwrap().0, 1);
        assert_eq!(log.list_earlier_exits().count(), 0);
    }

    #[test]
    fn a_crash_that_a_peer_reported_is_the_cause_although_it_is_reaped_last() {
        let mut log = FailureLog::new(2);
        log.record_finalize(0, Duration::from_secs(1), &[1]);
        record_exit(&mut log, 0, 2, EXIT_STATUS_1);
        record_exit(&mut log, 1, 3, libc::SIGSEGV);
        assert_eq!(log.find_first_failure().unwrap().0, 1);
    }

    #[test]
    fn among_simultaneous_failures_a_crash_is_the_cause() {
        let mut log = FailureLog::new(3);
        for (rank, status) in [EXIT_STATUS_1, libc::SIGABRT, libc::SIGKILL].into_iter().enumerate()
        {
            record_exit(&mut log, rank, 1, status);
        }
        assert_eq!(log.find_first_failure().unwrap().0, 2);
    }
}
