//! What the application's threads and futures are waiting for. The engine lock protects it.

use std::thread::Thread;
use std::time::{Duration, Instant};

use super::pending_futures::{PendingFutures, ProgressSource};
use crate::engine::Engine;
use crate::engine::deferred::DeferredAction;
use crate::engine::result::OpId;

#[derive(Default)]
pub(super) struct ThreadState {
    futures: PendingFutures,
    /// The threads that are parked in a wait.
    parked_threads: Vec<Thread>,
    /// The number of consecutive tests that made no progress.
    idle_test_count: u32,
}

impl ThreadState {
    /// Counts a test, and returns the number of consecutive ones that made no progress.
    #[inline]
    pub(super) fn count_test(&mut self, has_progressed: bool) -> u32 {
        self.idle_test_count =
            if has_progressed { 0 } else { self.idle_test_count.wrapping_add(1) };
        self.idle_test_count
    }

    pub(super) fn has_parked_threads(&self) -> bool {
        !self.parked_threads.is_empty()
    }

    /// Registers a `thread` that is about to park. Returns false if it must run a task instead.
    pub(super) fn try_add_parked_thread(&mut self, engine: &Engine, thread: &Thread) -> bool {
        let may_park = !engine.deferred.has_application_tasks();
        self.parked_threads.extend(may_park.then(|| thread.clone()));
        may_park
    }

    pub(super) fn remove_parked_thread(&mut self, thread: &Thread) {
        self.parked_threads.retain(|parked| parked.id() != thread.id());
    }

    /// Has the next wait or test call `poll`, and wakes the threads and a future that could do so.
    pub(super) fn add_application_task(
        &mut self,
        engine: &mut Engine,
        poll: Box<dyn FnOnce() + Send>,
    ) {
        engine.deferred.push_application_task(poll);
        engine.deferred.extend(self.parked_threads.drain(..).map(DeferredAction::Unpark));
        self.ensure_leader(engine);
    }

    /// Counts a poll of the future of `id`. Returns whether that poll may spin briefly.
    #[inline]
    pub(super) fn record_future_poll(&mut self, id: OpId) -> bool {
        self.futures.record_poll(id)
    }

    /// Stores `wake` in the pending operation `id`, and leaves the previous action in `wake`.
    /// Returns whether the future must wake itself, which it does for at most `timeout`.
    pub(super) fn register_future(
        &mut self,
        engine: &mut Engine,
        id: OpId,
        wake: &mut Option<DeferredAction>,
        has_progressed: bool,
        timeout: Duration,
    ) -> bool {
        engine.swap_waker(id, wake);
        let source =
            self.futures.select_progress_source(id, has_progressed, Instant::now(), timeout);
        if source == ProgressSource::ProgressThread {
            engine.prepare_to_sleep();
        }
        source == ProgressSource::OwnPolls
    }

    /// Call when a future completes. Its polls may have disabled async progress, on which the
    /// other futures relied.
    #[inline]
    pub(super) fn ensure_leader(&mut self, engine: &mut Engine) {
        // A completed operation must not be elected.
        if engine.deferred.has_removed_futures() {
            self.remove_futures(engine);
        }
        if let Some(elected) = self.futures.elect_leader() {
            engine.wake_early(elected);
        }
    }

    /// Call before each unlock with deferred work: replaces a leader that has been removed.
    #[inline]
    pub(super) fn update_futures(&mut self, engine: &mut Engine) {
        if engine.deferred.has_removed_futures() && self.remove_futures(engine) {
            self.ensure_leader(engine);
        }
    }

    /// Returns whether the leader was among the futures that the engine has recorded as removed.
    #[inline(never)]
    fn remove_futures(&mut self, engine: &mut Engine) -> bool {
        let mut has_removed_leader = false;
        while let Some(id) = engine.deferred.pop_removed_future() {
            has_removed_leader |= self.futures.remove(id);
        }
        has_removed_leader
    }
}
