//! The interface for the supervisor, the launcher's callbacks and diagnostics.

use std::io;
use std::time::Duration;

use farside_core::Rank;

use super::EngineRef;
use super::finalize::ExitingEngine;
use crate::engine::counters::Counters;

/// A supervising thread's view of a rank's engine. It stays valid during and after finalization.
#[derive(Clone)]
pub struct Monitor(pub(crate) EngineRef);

impl Monitor {
    /// Returns one line for each pending operation, unexpected message and backlog.
    pub fn list_pending(&self) -> Vec<String> {
        self.0.with_locked_unbiased(|state, _| state.list_pending())
    }

    /// Whether a thread is parked in a wait while no data is being transferred.
    pub fn is_stalled(&self) -> bool {
        self.0.with_locked_unbiased(|state, threads| {
            threads.has_parked_threads() && state.engine.is_stalled()
        })
    }

    /// Flushes the trace file.
    pub fn flush_trace(&self) {
        self.0.with_locked(|state| state.engine.tracer.flush());
    }

    /// Waits up to a second for the queued `tracing` events. It does not take the engine lock.
    pub fn flush_log(&self) {
        self.0.rank_context().logger.flush();
    }

    /// Completes the trace of a rank that has finalized.
    pub fn stop_trace(&self) -> io::Result<()> {
        self.0.with_locked(|state| {
            state.engine.trace_finalize();
            state.engine.tracer.close(Duration::MAX, &|| {})
        })
    }

    /// After finalization: returns one warning for each peer that did not get its completed sends.
    pub fn take_loss_warnings(&self) -> Vec<String> {
        self.0.with_locked(|state| state.engine.membership.shutdown.take_loss_warnings())
    }

    /// Returns the rank, transport name and counters of each peer that has had traffic.
    pub fn collect_traffic(&self) -> Vec<(usize, &'static str, Counters)> {
        self.0.with_locked(|state| state.engine.collect_traffic())
    }

    /// The attributes of the connection to `job_rank`, which must be in range.
    pub fn describe_connection(&self, job_rank: usize) -> Vec<(&'static str, String)> {
        let peer = Rank(job_rank as u32);
        self.0.with_locked(|state| state.engine.router.describe_connection(peer))
    }

    /// The ranks of the job that are known to have failed.
    pub fn get_failed_ranks(&self) -> Vec<usize> {
        self.0.with_locked(|state| state.engine.list_failed_job_ranks())
    }

    /// Whether the calling thread holds the engine lock, as in a signal handler that has interrupted a
    /// call. It is async-signal-safe.
    pub fn is_locked_by_current_thread(&self) -> bool {
        self.0.is_locked_by_current_thread()
    }

    /// Runs `f` during process exit, with the engine lock held throughout.
    pub fn lock_for_exit(&self, f: impl FnOnce(ExitingEngine)) {
        self.0.with_locked_unbiased(|state, _| f(ExitingEngine(state)));
    }

    /// Records that the launcher saw `rank` exit without finalizing.
    pub fn record_failure(&self, rank: usize) {
        self.0.with_locked_unbiased(|state, _| {
            state.engine.mark_failed_by_launcher(rank);
            state.engine.progress_control();
        });
    }

    /// Sets a `callback` that is called once, with the rank and its exit code, when any rank aborts.
    pub fn set_abort_callback(&self, callback: impl FnOnce(usize, u8) + Send + 'static) {
        self.0.with_locked(|state| {
            state
                .engine
                .set_abort_callback(Box::new(move |rank, code| callback(rank.index(), code)))
        });
    }

    /// Starts to notify all ranks that this rank aborts the job with exit `code`.
    pub fn propagate_abort(&self, code: u8) {
        self.0.with_locked(|state| state.engine.propagate_abort(self.0.rank_context().rank, code));
    }

    /// Makes progress, from any thread. Returns whether frames are still queued for sending.
    pub fn progress(&self) -> bool {
        self.0.with_locked(|state| {
            state.engine.progress_control();
            state.progress(None);
            state.engine.has_queued_frames()
        })
    }
}
