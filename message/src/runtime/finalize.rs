//! The polling loops of a rank that finalizes, explicitly or at process exit.

use std::io;
use std::thread;
use std::time::{Duration, Instant};

use super::EngineRef;
use crate::engine::counters::Counters;
use crate::engine::service::State;
use crate::failure::shutdown::ExitReason;
use crate::trace::TraceEvent;

/// Keeps `finalize` from starting, for a task whose last step is a send that peers wait for.
pub struct FinalizeDeferral(EngineRef);

impl Drop for FinalizeDeferral {
    fn drop(&mut self) {
        self.0.owner_process().run_destructor(|| {
            self.0.with_locked(|state| state.engine.membership.shutdown.remove_deferral())
        });
    }
}

impl EngineRef {
    /// Delays finalization while the result exists. Its owner must complete without any further
    /// call by the application.
    pub fn defer_finalize(&self) -> FinalizeDeferral {
        FinalizeDeferral(self.clone_with(|state| state.engine.membership.shutdown.add_deferral()).0)
    }

    /// Finalizes, and returns once the transports are closed. Any number of threads may call it.
    pub(crate) fn finalize(&self, reason: ExitReason) {
        let wake_peers = || _ = self.wake_unresponsive_peers();
        let mut backoff = Backoff::default();
        self.with_locked(State::prepare_to_finalize);
        while self.with_locked(|state| state.engine.membership.shutdown.is_deferred(reason)) {
            backoff.pause(self.with_locked(|state| state.progress(None)), wake_peers);
        }
        self.with_locked(|state| state.start_finalize(reason));
        loop {
            let (has_progressed, is_closed) =
                self.with_locked(|state| (state.progress(None), state.try_close_transports()));
            if is_closed {
                return;
            }
            backoff.pause(has_progressed, wake_peers);
        }
    }
}

impl State {
    fn prepare_to_finalize(&mut self) {
        self.engine.tracer.record_event(TraceEvent::CallStarted);
        self.engine.disable_async_progress();
    }
}

/// The locked engine of an exiting process. The application's other threads block on the lock, so
/// they do not see their operations fail.
pub struct ExitingEngine<'a>(pub(super) &'a mut State);

impl ExitingEngine<'_> {
    /// Delivers the completed sends, and sends `reason` to the peers. Calls `on_poll` after each poll.
    /// Returns false if there was no progress for `timeout`.
    pub fn finalize(&mut self, reason: ExitReason, timeout: Duration, on_poll: impl Fn()) -> bool {
        let state = &mut *self.0;
        state.prepare_to_finalize();
        state.start_exit(reason);
        let (mut backoff, mut last_progress) = (Backoff::default(), Instant::now());
        let (mut timeout, mut has_timed_out) = (timeout, false);
        loop {
            let has_progressed = state.progress_exit();
            on_poll();
            if has_progressed {
                last_progress = Instant::now();
            } else if state.engine.shut_down_if_drained() {
                return !has_timed_out;
            } else if last_progress.elapsed() >= timeout {
                // The connections to responsive peers must still be closed in order.
                if !state.engine.abandon_operations() {
                    return false;
                }
                (has_timed_out, timeout, last_progress) = (true, timeout / 5, Instant::now());
            }
            backoff.pause(has_progressed, || _ = state.engine.wake_unresponsive_peers());
        }
    }

    /// As [`Monitor::get_failed_ranks`](super::Monitor::get_failed_ranks).
    pub fn get_failed_ranks(&self) -> Vec<usize> {
        self.0.engine.list_failed_job_ranks()
    }

    /// As [`Monitor::take_loss_warnings`](super::Monitor::take_loss_warnings).
    pub fn take_loss_warnings(&mut self) -> Vec<String> {
        self.0.engine.membership.shutdown.take_loss_warnings()
    }

    /// Writes out the trace, which ends with `finalize` only if `reason` is `Success`. Calls
    /// `on_poll` periodically while it blocks. Fails after `timeout` without progress.
    pub fn stop_trace(
        &mut self,
        reason: ExitReason,
        timeout: Duration,
        on_poll: impl Fn(),
    ) -> io::Result<()> {
        if reason == ExitReason::Success {
            self.0.engine.trace_finalize();
        }
        self.0.engine.tracer.close(timeout, &on_poll)
    }

    /// As [`Monitor::collect_traffic`](super::Monitor::collect_traffic).
    pub fn collect_traffic(&mut self) -> Vec<(usize, &'static str, Counters)> {
        self.0.engine.collect_traffic()
    }
}

/// Yields between polls that make no progress, and then sleeps for up to 5 ms.
#[derive(Default)]
struct Backoff {
    idle_polls: u64,
}

impl Backoff {
    const YIELD_COUNT: u64 = 200;

    fn pause(&mut self, has_progressed: bool, wake_peers: impl FnOnce()) {
        self.idle_polls = if has_progressed { 0 } else { self.idle_polls + 1 };
        if !has_progressed {
            wake_peers();
        }
        match self.idle_polls.checked_sub(Self::YIELD_COUNT) {
            None => thread::yield_now(),
            Some(count) => thread::sleep(Duration::from_micros((50 * count).min(5000))),
        }
    }
}
