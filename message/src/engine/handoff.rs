//! Hands progress to the progress thread and back, as
//! [`AsyncProgress`](super::async_progress::AsyncProgress) decides.

use std::time::Duration;

use farside_transport::WaitTimeout;

use crate::engine::Engine;
use crate::engine::service::State;

/// The polling interval while the handler waits for something that no file descriptor signals.
const HANDLER_POLL_INTERVAL: Duration = Duration::from_micros(200);

/// What the progress thread does after [`State::progress_async`].
pub(crate) enum NextWait {
    Poll,
    /// Block on the file descriptors, with this timeout.
    Sleep(Option<Duration>),
    Disabled,
}

impl Engine {
    /// Counts a poll by an application thread.
    #[inline(always)]
    pub(crate) fn count_poll(&mut self) {
        if self.async_progress.count_poll() {
            self.disable_async_progress();
        }
    }

    #[cold]
    pub(crate) fn disable_async_progress(&mut self) {
        self.async_progress.disable();
        self.router.disarm();
        self.rank_context.set_not_polling(false);
        self.async_progress.wake_progress_thread(&self.rank_context);
    }

    /// Returns whether it was disabled, in which case the progress thread may not notice yet.
    pub(crate) fn enable_async_progress(&mut self) -> bool {
        self.rank_context.set_not_polling(true);
        self.async_progress.enable()
    }

    /// Call before a thread or future stops polling until its operation completes.
    pub(crate) fn prepare_to_sleep(&mut self) {
        let has_running_timer = self.wake_unresponsive_peers().timeout.is_some();
        if has_running_timer || self.contexts.collectives().has_active() {
            // The progress thread may be asleep with no timeout for that, or for a mismatch scan.
            self.async_progress.wake_progress_thread(&self.rank_context);
        }
        if self.enable_async_progress() {
            self.async_progress.request_takeover(&self.rank_context);
        }
    }
}

impl State {
    /// Enables async progress, and handles the frames that have arrived. A peer may be waiting for
    /// the replies, so they precede the system calls of `progress_control`.
    pub(crate) fn take_over_progress(&mut self) {
        self.engine.enable_async_progress();
        self.engine.router.schedule_full_poll();
        self.poll_transports(None);
    }

    /// One iteration of the progress thread.
    pub(crate) fn progress_async(&mut self, has_control_event: bool) -> NextWait {
        self.engine.async_progress.set_thread_asleep(false);
        if has_control_event {
            self.engine.router.progress_control();
        }
        if !self.engine.async_progress.is_enabled() {
            return NextWait::Disabled;
        }
        let next_scan = self.engine.query_stalled_collectives();
        if self.poll_transports(None) {
            return NextWait::Poll;
        }
        let wakeup_check = self.engine.wake_unresponsive_peers();
        if wakeup_check.has_woken_peer {
            return NextWait::Poll;
        }
        let transport_timeout = match self.engine.router.arm() {
            WaitTimeout::Zero => return NextWait::Poll,
            WaitTimeout::After(timeout) => Some(timeout),
            WaitTimeout::Infinite => None,
        };
        self.engine.async_progress.set_thread_asleep(true);
        let handler_timeout =
            self.engine.deferred.is_handler_scheduled().then_some(HANDLER_POLL_INTERVAL);
        let timeouts = [handler_timeout, transport_timeout, next_scan, wakeup_check.timeout];
        NextWait::Sleep(timeouts.into_iter().flatten().min())
    }
}
