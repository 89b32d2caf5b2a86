//! Aborting the job: each rank reports its pending operations, and the launcher then kills all
//! ranks.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::thread;
use std::time::{Duration, Instant};

use farside_core::thread::{spawn, with_signals_blocked};
use farside_launch::{JobStatus, exit_after, flush_c_streams, try_flush_c_stdout};

use super::{Phase, SupervisorState};

const TIMEOUT_REASON: &str = "the job has run out of time";

/// The time for other ranks to receive the ABORT frame and report, before the launcher is notified.
const REPORT_PERIOD: Duration = Duration::from_millis(300);
/// How long they then wait to be killed. Without a launcher, they exit by themselves.
const KILL_WAIT_PERIOD: Duration = Duration::from_millis(1500);
/// Either period is extended to this while frames are queued for a connection.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// For a step that needs a lock which an interrupted or blocked thread may never release.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
const ENGINE_TIMEOUT: Duration = Duration::from_secs(5);
/// After this long without a heartbeat, the thread that called `abort` terminates the job itself.
const SUPERVISOR_TIMEOUT: Duration = Duration::from_secs(1);
const STEP_INTERVAL: Duration = Duration::from_millis(5);

impl SupervisorState {
    /// Async-signal-safe.
    pub(super) fn request_abort(&self, status: u8) -> ! {
        with_signals_blocked(|| {
            self.request_phase(Phase::Aborting(status));
            match self.phase.load().abort_status() {
                Some(first_status) => self.wait_for_abort(first_status),
                None => exit_after(status, flush_c_streams),
            }
        })
    }

    /// Waits for the supervisor thread to terminate the process. That thread blocks if it frees
    /// memory of a `malloc` arena that this one has locked, hence the timeout. Async-signal-safe.
    pub(super) fn wait_for_abort(&self, status: u8) -> ! {
        try_flush_c_stdout();
        self.wait_for_supervisor(SUPERVISOR_TIMEOUT, || false);
        exit_after(status, || {
            self.with_bootstrap(|bootstrap| bootstrap.abort(status));
            flush_c_streams();
        })
    }

    /// Reports immediately, since the pending operations fail as soon as `origin` exits.
    pub(super) fn on_abort_frame(&self, origin: usize, status: u8) {
        if origin == self.rank || !self.phase.try_enter(Phase::AbortedByPeer(status)) {
            return;
        }
        self.report_pending(&match status {
            JobStatus::TIMEOUT_EXIT_CODE if self.deadline.is_some() => TIMEOUT_REASON.into(),
            _ => format!("rank {origin} aborts the job with status {status}"),
        });
        self.wake_supervisor();
    }

    pub(super) fn abort_job(self: Arc<Self>, status: u8, has_timed_out: bool) -> ! {
        let reason = match has_timed_out {
            true => TIMEOUT_REASON.into(),
            false => format!("this rank aborts the job with status {status}"),
        };
        self.terminate_job(status, move |shared| {
            if shared.is_engine_interrupted.load(SeqCst) {
                return shared
                    .print_lines([reason + ", in a signal handler that interrupted a call"]);
            }
            let failed_ranks = shared.monitor.get_failed_ranks();
            shared.with_bootstrap(|bootstrap| bootstrap.announce_finalize(&failed_ranks));
            shared.report_pending(&reason);
            shared.monitor.propagate_abort(status);
            shared.progress_for(if shared.size > 1 { REPORT_PERIOD } else { Duration::ZERO });
        })
    }

    pub(super) fn on_remote_abort(self: Arc<Self>, status: u8) -> ! {
        self.terminate_job(status, |shared| shared.progress_for(KILL_WAIT_PERIOD))
    }

    /// Flushes the program's output and runs `use_engine`, then asks the launcher to kill the job.
    /// Any of these steps may block forever, so each has its own thread.
    fn terminate_job(
        self: Arc<Self>,
        status: u8,
        use_engine: impl FnOnce(&Self) + Clone + Send + 'static,
    ) -> ! {
        let (start, shared) = (Instant::now(), Arc::clone(&self));
        let logging = Arc::clone(&self);
        let steps = [
            (spawn_step(flush_c_streams), FLUSH_TIMEOUT),
            (spawn_step(|| drop(io::stdout().flush())), FLUSH_TIMEOUT),
            (spawn_step(move || logging.monitor.flush_log()), FLUSH_TIMEOUT),
            (spawn_step(move || use_engine(&shared)), ENGINE_TIMEOUT),
        ];
        for (completion, timeout) in steps {
            while completion.recv_timeout(STEP_INTERVAL) == Err(RecvTimeoutError::Timeout)
                && start.elapsed() < timeout
            {
                self.send_heartbeat();
            }
        }
        exit_after(status, || self.with_bootstrap(|bootstrap| bootstrap.abort(status)))
    }

    fn report_pending(&self, reason: &str) {
        self.monitor.flush_trace();
        let pending = self.monitor.list_pending();
        let suffix = if pending.is_empty() {
            "this rank has no pending operations"
        } else {
            "pending operations of this rank:"
        };
        let details = pending.iter().map(|line| format!("  {line}"));
        self.print_lines([format!("{reason}; {suffix}")].into_iter().chain(details));
    }

    /// Makes progress for `period`, which forwards ABORT frames.
    fn progress_for(&self, period: Duration) {
        let start = Instant::now();
        while start.elapsed() < if self.monitor.progress() { CONNECT_TIMEOUT } else { period } {
            thread::sleep(STEP_INTERVAL);
        }
    }
}

/// The receiver is disconnected once `step` has returned. If no thread can start, it runs on this
/// one.
fn spawn_step(step: impl FnOnce() + Clone + Send + 'static) -> Receiver<()> {
    let ((sender, completion), fallback) = (channel(), step.clone());
    let run_step = move || {
        step();
        drop(sender);
    };
    if spawn("farside abort", run_step).is_err() {
        fallback();
    }
    completion
}
