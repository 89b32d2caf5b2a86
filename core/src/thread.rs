//! The library's own threads.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Builder, JoinHandle, ThreadId};
use std::time::Duration;

use crate::memory::check_address_space_limit;
use crate::{Context, Result};

/// The `action` of the error for a thread that cannot be spawned.
pub const SPAWN_ACTION: &str =
    "start a thread (`ulimit -u`, `ulimit -v` and the cgroup's `pids.max` limit them)";

/// Spawns a thread that blocks all asynchronous signals, because the program's handlers expect to
/// run on the program's threads.
pub fn spawn<R: Send + 'static>(
    name: &str,
    run: impl FnOnce() -> R + Send + 'static,
) -> Result<JoinHandle<R>> {
    check_address_space_limit(0)?;
    with_signals_blocked(|| Builder::new().name(name.into()).spawn(run)).context(SPAWN_ACTION)
}

/// Runs `start` with all signals blocked except hardware faults. Threads that it spawns inherit the
/// mask. A blocked fault, as in a copy to an invalid buffer, would bypass the program's crash
/// handler.
pub fn with_signals_blocked<R>(start: impl FnOnce() -> R) -> R {
    let _blocked_signals = BlockedSignals::new();
    start()
}

/// Blocks this thread's signals, except hardware faults, until it is dropped.
pub(crate) struct BlockedSignals {
    previous_mask: libc::sigset_t,
}

impl BlockedSignals {
    pub(crate) fn new() -> Self {
        let (mut blocked_signals, mut previous_mask) =
            (MaybeUninit::uninit(), MaybeUninit::zeroed());
        // SAFETY: each set is written before it is read.
        unsafe {
            libc::sigfillset(blocked_signals.as_mut_ptr());
            for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL] {
                libc::sigdelset(blocked_signals.as_mut_ptr(), signal);
            }
            libc::pthread_sigmask(
                libc::SIG_SETMASK,
                blocked_signals.as_ptr(),
                previous_mask.as_mut_ptr(),
            );
            Self { previous_mask: previous_mask.assume_init() }
        }
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        // SAFETY: `previous_mask` is an initialized set.
        unsafe {
            libc::pthread_sigmask(libc::SIG_SETMASK, &self.previous_mask, std::ptr::null_mut())
        };
    }
}

type Task = Box<dyn FnOnce() + Send>;

/// Runs tasks in order on a thread of its own, which starts with the first task. It takes blocking
/// writes and user code away from callers that hold the engine lock.
pub struct TaskQueue {
    thread_name: &'static str,
    shared: Arc<SharedQueue>,
}

#[derive(Default)]
struct SharedQueue {
    state: Mutex<QueueState>,
    changed: Condvar,
}

#[derive(Default)]
struct QueueState {
    tasks: VecDeque<Task>,
    pushed_count: u64,
    completed_count: u64,
    thread_id: Option<ThreadId>,
    is_closed: bool,
}

impl TaskQueue {
    /// An empty queue, with no thread yet.
    pub fn new(thread_name: &'static str) -> Self {
        Self { thread_name, shared: Arc::default() }
    }

    /// Queues `task`. Never waits for another task.
    pub fn push(&self, task: impl FnOnce() + Send + 'static) {
        let mut state = self.shared.lock();
        state.tasks.push_back(Box::new(task));
        state.pushed_count += 1;
        if state.thread_id.is_none() {
            let shared = Arc::clone(&self.shared);
            // After a failure the next `push` tries again, and `flush` runs the tasks itself.
            let thread = spawn(self.thread_name, move || shared.run_tasks());
            state.thread_id = thread.ok().map(|thread| thread.thread().id());
        }
        self.shared.changed.notify_all();
    }

    /// Waits for the tasks that were pushed before this call, for at most `timeout`. Returns
    /// whether they have completed. A call from one of the tasks returns at once.
    pub fn flush(&self, timeout: Duration) -> bool {
        let mut state = self.shared.lock();
        let expected_count = state.pushed_count;
        match state.thread_id {
            Some(id) if id == thread::current().id() => false,
            Some(_) => {
                let is_pending = |state: &mut QueueState| state.completed_count < expected_count;
                let result = self.shared.changed.wait_timeout_while(state, timeout, is_pending);
                !result.unwrap_or_else(PoisonError::into_inner).1.timed_out()
            }
            None => {
                let tasks = std::mem::take(&mut state.tasks);
                state.completed_count = expected_count;
                drop(state);
                tasks.into_iter().for_each(run_task);
                true
            }
        }
    }
}

impl Drop for TaskQueue {
    /// The thread exits once it has run the remaining tasks. It is not joined, since a task may be
    /// blocked.
    fn drop(&mut self) {
        self.shared.lock().is_closed = true;
        self.shared.changed.notify_all();
    }
}

impl SharedQueue {
    fn lock(&self) -> MutexGuard<'_, QueueState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run_tasks(&self) {
        loop {
            let is_idle = |state: &mut QueueState| state.tasks.is_empty() && !state.is_closed;
            let state = self.changed.wait_while(self.lock(), is_idle);
            let next = { state.unwrap_or_else(PoisonError::into_inner) }.tasks.pop_front();
            let Some(task) = next else { return };
            run_task(task);
            self.lock().completed_count += 1;
            self.changed.notify_all();
        }
    }
}

/// The panic hook has reported a panic, and later tasks still have to run.
fn run_task(task: Task) {
    drop(catch_unwind(AssertUnwindSafe(task)));
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn a_blocked_task_delays_neither_push_nor_flush_and_order_is_kept() {
        let queue = TaskQueue::new("test");
        let ((unblock, blocked), (sender, results)) = (channel::<()>(), channel());
        queue.push(move || blocked.recv().unwrap());
        queue.push(|| std::panic::resume_unwind(Box::new(())));
        for index in 0..3 {
            let sender = sender.clone();
            queue.push(move || sender.send(index).unwrap());
        }
        assert!(!queue.flush(Duration::from_millis(1)));
        assert_eq!(results.try_iter().count(), 0);
        unblock.send(()).unwrap();
        assert!(queue.flush(Duration::MAX));
        assert_eq!(results.try_iter().collect::<Vec<_>>(), [0, 1, 2]);
    }
}
