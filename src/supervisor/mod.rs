//! How a rank terminates: by `finalize`, by process exit, by an abort, or at the job's timeout.
//!
//! `exit` and `abort` may be called from a signal handler, on a thread that holds the engine lock,
//! a `malloc` arena or a stdio lock. So the caller only advances the [`Phase`] and waits with a
//! timeout, and a supervisor thread, which starts with the world, does the work.

mod abort;
mod exit;
mod phase;

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

pub(crate) use exit::ExitPolicy;
use farside_core::thread::spawn;
use farside_launch::{ExitRegistration, JobStatus};
use farside_message::Monitor;
use phase::{AtomicPhase, Phase};
use rustix::io::{retry_on_intr, write};

use crate::diagnostics::statistics;
use crate::{Bootstrap, Counters, Result};

/// Owns a rank's supervisor thread, and its connection to the launcher.
pub(crate) struct Supervisor {
    shared: Arc<SupervisorState>,
    app_number: Option<u32>,
    _exit_registration: Option<ExitRegistration>,
}

/// The supervisor thread holds a reference, so a forked child never drops it.
struct SupervisorState {
    monitor: Arc<Monitor>,
    /// Dropped by `finalize`.
    bootstrap: RwLock<Option<Box<dyn Bootstrap>>>,
    rank: usize,
    size: usize,
    deadline: Option<Instant>,
    exit_policy: ExitPolicy,
    prints_statistics: bool,
    phase: AtomicPhase,
    supervisor_thread: OnceLock<Thread>,
    join_handle: Mutex<Option<JoinHandle<()>>>,
    /// Whether `exit` or `abort` was called with the engine lock held, which is then never
    /// released.
    is_engine_interrupted: AtomicBool,
    /// Incremented while the supervisor thread works on an exit or an abort.
    heartbeat: AtomicU32,
}

impl Supervisor {
    pub(crate) fn new(
        monitor: Monitor,
        mut bootstrap: Box<dyn Bootstrap>,
        deadline: Option<Instant>,
        exit_policy: ExitPolicy,
        prints_statistics: bool,
    ) -> Result<Self> {
        // Dropping a `Monitor` takes the engine lock, and an exit holds that while the launcher's
        // `finalize` drops the sink.
        let monitor = Arc::new(monitor);
        let weak = Arc::downgrade(&monitor);
        bootstrap.started(Box::new(move |rank| {
            weak.upgrade().into_iter().for_each(|monitor| monitor.record_failure(rank))
        }))?;
        let app_number = bootstrap.app_number();
        let shared = Arc::new(SupervisorState {
            monitor,
            rank: bootstrap.rank(),
            size: bootstrap.size(),
            bootstrap: RwLock::new(Some(bootstrap)),
            deadline,
            exit_policy,
            prints_statistics,
            phase: AtomicPhase::default(),
            supervisor_thread: OnceLock::new(),
            join_handle: Mutex::new(None),
            is_engine_interrupted: AtomicBool::new(false),
            heartbeat: AtomicU32::new(0),
        });
        let supervised = Arc::clone(&shared);
        let thread = spawn("farside exit", move || supervised.supervise())?;
        shared.supervisor_thread.get_or_init(|| thread.thread().clone());
        *shared.join_handle.lock().unwrap_or_else(PoisonError::into_inner) = Some(thread);
        let weak = Arc::downgrade(&shared);
        shared.monitor.set_abort_callback(move |origin, status| {
            weak.upgrade().into_iter().for_each(|shared| shared.on_abort_frame(origin, status))
        });
        let _exit_registration = (exit_policy != ExitPolicy::Ignore)
            .then(|| ExitRegistration::new(Arc::clone(&shared) as _));
        Ok(Self { shared, app_number, _exit_registration })
    }

    pub(crate) fn monitor(&self) -> &Monitor {
        &self.shared.monitor
    }

    pub(crate) fn app_number(&self) -> Option<u32> {
        self.app_number
    }

    pub(crate) fn abort(&self, status: u8) -> ! {
        self.shared.request_abort(status)
    }

    /// Notifies the launcher before and after `finalize_engine`, closes the trace, and prints the
    /// statistics.
    pub(crate) fn finalize(&self, finalize_engine: impl FnOnce()) {
        let shared = &self.shared;
        let failed_ranks = shared.monitor.get_failed_ranks();
        shared.with_bootstrap(|bootstrap| bootstrap.announce_finalize(&failed_ranks));
        finalize_engine();
        shared.print_lines(shared.monitor.take_loss_warnings());
        if !shared.phase.try_enter(Phase::Finalizing) {
            // Returning would let the program exit with a status other than that of the abort.
            return shared
                .phase
                .load()
                .abort_status()
                .map_or((), |status| shared.wait_for_abort(status));
        }
        shared.print_summary(shared.monitor.stop_trace(), || shared.monitor.collect_traffic());
        let bootstrap = shared.bootstrap.write().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(bootstrap) = bootstrap
            && shared.exit_policy == ExitPolicy::RequireFinalize
            && !thread::panicking()
        {
            bootstrap.finalize();
        }
        shared.phase.set_finalized();
        shared.wake_supervisor();
        let thread = shared.join_handle.lock().unwrap_or_else(PoisonError::into_inner).take();
        let _ = thread.map(JoinHandle::join);
    }
}

impl SupervisorState {
    fn supervise(self: Arc<Self>) {
        loop {
            let time_left =
                self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let has_timed_out = time_left.is_some_and(|time_left| time_left.is_zero())
                && self.phase.try_enter(Phase::Aborting(JobStatus::TIMEOUT_EXIT_CODE));
            match self.phase.load() {
                Phase::Running => time_left.map_or_else(thread::park, thread::park_timeout),
                Phase::Finalizing | Phase::Finalized => return,
                Phase::Exiting(status) => return self.finalize_at_exit(status),
                Phase::Aborting(status) => self.abort_job(status, has_timed_out),
                Phase::AbortedByPeer(status) => self.on_remote_abort(status),
            }
        }
    }

    /// Enters `phase` and wakes the supervisor thread, unless the rank has left `Running` already.
    /// Async-signal-safe.
    fn request_phase(&self, phase: Phase) {
        self.is_engine_interrupted.fetch_or(self.monitor.is_locked_by_current_thread(), SeqCst);
        if self.phase.try_enter(phase) {
            self.wake_supervisor();
        }
    }

    /// Returns once `is_done`, or after `timeout` without a heartbeat. It counts sleeps and reads
    /// no clock, so that stopping the whole process causes no timeout. Async-signal-safe.
    fn wait_for_supervisor(&self, timeout: Duration, is_done: impl Fn() -> bool) {
        const POLL_INTERVAL: Duration = Duration::from_millis(1);
        let (mut heartbeat, mut idle_time) = (0, Duration::ZERO);
        while !is_done() && idle_time < timeout {
            thread::sleep(POLL_INTERVAL);
            let previous = std::mem::replace(&mut heartbeat, self.heartbeat.load(SeqCst));
            idle_time =
                if heartbeat == previous { idle_time + POLL_INTERVAL } else { Duration::ZERO };
        }
    }

    fn send_heartbeat(&self) {
        self.heartbeat.fetch_add(1, SeqCst);
    }

    fn wake_supervisor(&self) {
        self.supervisor_thread.get().into_iter().for_each(Thread::unpark);
    }

    fn with_bootstrap(&self, call: impl FnOnce(&dyn Bootstrap)) {
        self.bootstrap.read().unwrap_or_else(PoisonError::into_inner).as_deref().map(call);
    }

    fn print_summary(
        &self,
        trace_result: io::Result<()>,
        get_traffic: impl FnOnce() -> Vec<(usize, &'static str, Counters)>,
    ) {
        self.monitor.flush_log();
        if let Err(cause) = trace_result {
            self.print_lines([format!("the trace is incomplete: {cause}")]);
        }
        if self.prints_statistics {
            self.print_lines(statistics::format_table(&get_traffic()));
        }
    }

    /// Prints `lines` in one write, so that the output of ranks does not interleave. It bypasses
    /// the lock of `Stderr`, which the thread that exits or aborts may hold.
    fn print_lines(&self, lines: impl IntoIterator<Item = String>) {
        let rank = self.rank;
        let text: String =
            lines.into_iter().map(|line| format!("farside: rank {rank}: {line}\n")).collect();
        let mut remaining = text.as_bytes();
        while !remaining.is_empty()
            && let Ok(count @ 1..) = retry_on_intr(|| write(io::stderr(), remaining))
        {
            remaining = &remaining[count..];
        }
    }
}
