//! Work that cannot run where it arises: user code and system calls wait until the engine is
//! unlocked, and the active message handler until the next progress call.

use std::collections::VecDeque;
use std::task::Waker;
use std::thread::Thread;

use farside_core::Result;
use smallvec::SmallVec;

use crate::engine::result::{OpId, OpResult};
use crate::engine::task::{SuspendedTasks, Task};

/// An unlock usually has one or two actions, which need no allocation.
type Actions = SmallVec<DeferredAction, 2>;

/// An action that runs after the engine has been unlocked.
pub(crate) enum DeferredAction {
    Unpark(Thread),
    /// Polls one of the library's own tasks.
    ResumeTask(Task),
    /// Wakes an application's future.
    WakeFuture(Waker),
    Call(Box<dyn FnOnce() + Send>),
    Drop(#[expect(dead_code, reason = "only its destructor is used")] Box<dyn Send>),
    /// Blocks until the queued trace events are written. The progress thread skips it.
    Backpressure(Box<dyn FnOnce() + Send>),
}

impl DeferredAction {
    /// Lower values run first. User code may wait for the effects of the actions before it, and
    /// backpressure must delay no other action.
    fn get_priority(&self) -> u8 {
        match self {
            Self::Unpark(_) => 0,
            Self::ResumeTask(_) => 1,
            Self::WakeFuture(_) | Self::Call(_) | Self::Drop(_) => 2,
            Self::Backpressure(_) => 3,
        }
    }

    /// Runs `actions` in order of priority. The caller must not hold the engine lock.
    #[inline]
    pub(crate) fn run_all(mut actions: Actions, resume_task: impl Fn(Task)) {
        actions.sort_by_key(Self::get_priority);
        for action in actions {
            // Unwinding would end the buffer borrows of the caller's pending operation. The panic
            // belongs to another task, and the panic hook has already printed it.
            let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| match action {
                Self::WakeFuture(waker) => waker.wake(),
                Self::ResumeTask(task) => resume_task(task),
                Self::Call(call) | Self::Backpressure(call) => call(),
                Self::Unpark(thread) => thread.unpark(),
                Self::Drop(_) => drop(action),
            }));
            // The destructor of the panic's payload could panic too.
            std::mem::forget(result);
        }
    }
}

/// The arguments of the active message handler's `on_completion`.
pub(crate) struct CompletionEvent {
    pub(crate) token: u64,
    pub(crate) result: Result<OpResult>,
    pub(crate) is_released: bool,
}

#[derive(Default)]
pub(crate) struct DeferredWork {
    /// Whether there may be actions, removed futures, or completion events for the handler. It is
    /// the only field that an unlock tests.
    is_pending: bool,
    /// Whether the handler has asked for a call of its `progress` method.
    is_handler_scheduled: bool,
    actions: Actions,
    suspended_tasks: SuspendedTasks,
    completions: VecDeque<CompletionEvent>,
    /// The operations that no future awaits any more. The runtime re-elects the leader from this.
    removed_futures: Vec<OpId>,
    /// Each polls a woken task that only an application thread may run, in a wait or test.
    application_tasks: Vec<DeferredAction>,
}

impl DeferredWork {
    #[inline]
    pub(crate) fn is_pending(&self) -> bool {
        self.is_pending
    }

    #[inline]
    pub(crate) fn push_completion(&mut self, event: CompletionEvent) {
        self.completions.push_back(event);
        self.is_pending = true;
    }

    #[inline]
    pub(crate) fn pop_completion(&mut self) -> Option<CompletionEvent> {
        self.completions.pop_front()
    }

    /// Call after the handler has received all completion events.
    pub(crate) fn update_pending(&mut self) {
        self.is_pending = !self.actions.is_empty() || self.has_removed_futures();
    }

    #[inline]
    pub(crate) fn push(&mut self, action: DeferredAction) {
        self.actions.push(action);
        self.is_pending = true;
    }

    /// Keeps `task` until [`DeferredWork::resume_task`] is called with `awaited_id`.
    #[inline]
    pub(crate) fn suspend_task(&mut self, awaited_id: OpId, task: Task) {
        self.suspended_tasks.insert(awaited_id, task);
    }

    /// Has the next unlock poll the task that awaits `awaited_id`, if there is one.
    #[inline]
    pub(crate) fn resume_task(&mut self, awaited_id: OpId) {
        if let Some(task) = self.suspended_tasks.remove(awaited_id) {
            self.push(DeferredAction::ResumeTask(task));
        }
    }

    /// Whether the latest action resumes a task.
    #[inline]
    pub(crate) fn has_resumed_task(&self) -> bool {
        matches!(self.actions.last(), Some(DeferredAction::ResumeTask(_)))
    }

    pub(crate) fn extend(&mut self, actions: impl IntoIterator<Item = DeferredAction>) {
        self.actions.extend(actions);
        self.is_pending = true;
    }

    /// Returns the actions for [`DeferredAction::run_all`]. No completion event may be queued.
    #[inline]
    pub(crate) fn take_actions(&mut self) -> Actions {
        self.is_pending = self.has_removed_futures();
        std::mem::take(&mut self.actions)
    }

    /// Records that operation `id`, which a future may await, has completed or been released.
    pub(crate) fn record_future_removal(&mut self, id: OpId) {
        self.removed_futures.push(id);
        self.is_pending = true;
    }

    #[inline]
    pub(crate) fn has_removed_futures(&self) -> bool {
        !self.removed_futures.is_empty()
    }

    pub(crate) fn pop_removed_future(&mut self) -> Option<OpId> {
        self.removed_futures.pop()
    }

    #[inline]
    pub(crate) fn is_handler_scheduled(&self) -> bool {
        self.is_handler_scheduled
    }

    pub(crate) fn schedule_handler(&mut self) {
        self.is_handler_scheduled = true;
    }

    /// Returns whether the handler was scheduled.
    pub(crate) fn unschedule_handler(&mut self) -> bool {
        std::mem::take(&mut self.is_handler_scheduled)
    }

    pub(crate) fn push_application_task(&mut self, poll: Box<dyn FnOnce() + Send>) {
        self.application_tasks.push(DeferredAction::Call(poll));
    }

    #[inline]
    pub(crate) fn has_application_tasks(&self) -> bool {
        !self.application_tasks.is_empty()
    }

    /// Makes the current thread run the application tasks when it unlocks the engine.
    pub(crate) fn release_application_tasks(&mut self) {
        self.actions.extend(self.application_tasks.drain(..));
        self.is_pending = true;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::mpsc::{Sender, channel};
    use std::task::Wake;

    use super::*;
    use crate::engine::task::TaskThreads;

    struct LoggingWaker(Sender<&'static str>, &'static str);

    impl Wake for LoggingWaker {
        fn wake(self: Arc<Self>) {
            self.0.send(self.1).unwrap();
        }
    }

    #[test]
    fn library_tasks_run_before_user_code_and_panics_are_contained() {
        let (mut work, (sender, log)) = (DeferredWork::default(), channel());
        let create_waker = |name| Waker::from(Arc::new(LoggingWaker(sender.clone(), name)));
        work.push(DeferredAction::Call(Box::new(|| std::panic::resume_unwind(Box::new(())))));
        work.push(DeferredAction::WakeFuture(create_waker("future")));
        let future = Box::pin(std::future::pending());
        work.suspend_task(OpId(3), Task { future, id: OpId(0), threads: TaskThreads::Any });
        work.resume_task(OpId(2));
        assert!(!work.has_resumed_task());
        work.resume_task(OpId(3));
        assert!(work.is_pending() && work.has_resumed_task());
        DeferredAction::run_all(work.take_actions(), |_| create_waker("task").wake());
        assert_eq!(log.try_iter().collect::<Vec<_>>(), ["task", "future"]);
        assert!(!work.is_pending());
    }

    #[test]
    fn removed_future_keeps_work_pending_until_popped() {
        let mut work = DeferredWork::default();
        work.record_future_removal(OpId(3));
        work.update_pending();
        assert!(work.is_pending());
        assert_eq!(work.pop_removed_future(), Some(OpId(3)));
        work.update_pending();
        assert!(!work.is_pending());
    }

    #[test]
    fn application_task_is_held_until_released() {
        let mut work = DeferredWork::default();
        work.push_application_task(Box::new(|| {}));
        assert!(!work.is_pending() && work.take_actions().is_empty());
        work.release_application_tasks();
        assert!(work.is_pending() && !work.has_application_tasks());
        assert_eq!(work.take_actions().len(), 1);
    }
}
