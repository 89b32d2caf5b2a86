//! Multi-step operations, each written once as an `async fn`.
//!
//! A blocking call runs the future on the caller's stack, where each await is a blocking wait. A
//! request runs it as a task, which awaits one operation at a time and only through
//! [`ExecutionMode`]. The engine keeps the task under that operation's id, so a task needs no waker
//! and no reference count. The thread that completes the operation polls the task, after it has
//! unlocked the engine.

use std::cell::Cell;
use std::future::poll_fn;
use std::ops::ControlFlow::{self, Break, Continue};
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use farside_core::{Error, Result};

use super::EngineRef;
use crate::engine::result::{OpId, OpResult, StartResult, StartState};
use crate::engine::task::{Task, TaskFuture, TaskThreads};

thread_local! {
    /// The operation that a task awaits, from [`suspend_task`] until that task's poll has returned.
    static AWAITED_OPERATION: Cell<Option<OpId>> = const { Cell::new(None) };
}

/// How the future of a multi-step operation is executed.
#[derive(Clone, Copy, PartialEq)]
pub enum ExecutionMode {
    /// On the calling thread, by [`run_blocking`].
    Blocking,
    /// As a task that progress drives, by [`EngineRef::spawn`].
    Task,
}

impl ExecutionMode {
    /// Awaits the operation `started`, and returns its result.
    #[inline(always)]
    pub fn wait(
        self,
        engine_ref: &EngineRef,
        started: StartResult,
    ) -> impl Future<Output = Result<OpResult>> {
        poll_fn(
            #[inline(always)]
            move |_| match (started.state(), self) {
                (StartState::Completed(success), _) => Poll::Ready(Ok(success)),
                (StartState::Pending(id), Self::Blocking) => Poll::Ready(engine_ref.wait_for(id)),
                (StartState::Pending(id), Self::Task) => poll_in_task(engine_ref, id),
            },
        )
    }

    /// Awaits all `parts`, and returns the first error.
    pub async fn wait_all(
        self,
        engine_ref: &EngineRef,
        parts: impl IntoIterator<Item = StartResult>,
    ) -> Result<OpResult> {
        let mut result = Ok(OpResult::NONE);
        for part in parts {
            let part_result = self.wait(engine_ref, part).await;
            result = result.and_then(|success| part_result.map(|_| success));
        }
        result
    }
}

fn poll_in_task(engine_ref: &EngineRef, id: OpId) -> Poll<Result<OpResult>> {
    let result = engine_ref.with_locked(|state| state.engine.take_result(id));
    result.map_or_else(|| suspend_task(id), Poll::Ready)
}

/// Has the current task polled again when operation `id` is complete.
#[inline]
pub(crate) fn suspend_task<T>(id: OpId) -> Poll<T> {
    AWAITED_OPERATION.set(Some(id));
    Poll::Pending
}

/// Returns the result of `future`, or the operation that it awaits.
#[inline]
fn poll_task(future: &mut TaskFuture) -> ControlFlow<Result<OpResult>, OpId> {
    match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => Break(result),
        Poll::Pending => {
            Continue(AWAITED_OPERATION.take().expect("a task awaits only through `ExecutionMode`"))
        }
    }
}

/// Runs a future that uses [`ExecutionMode::Blocking`].
#[inline(always)]
pub fn run_blocking<F: Future>(future: F) -> F::Output {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => unreachable!("the caller waits wherever it awaits"),
    }
}

impl EngineRef {
    /// Starts an operation that completes with the output of `future`, which must use
    /// [`ExecutionMode::Task`]. The future is polled once during the call.
    pub fn spawn(
        &self,
        future: impl Future<Output = Result<OpResult>> + Send + 'static,
    ) -> StartResult {
        self.spawn_boxed(Box::pin(future), TaskThreads::Any)
    }

    /// [`EngineRef::spawn`] for a future that is already boxed.
    pub(crate) fn spawn_boxed(&self, mut future: TaskFuture, threads: TaskThreads) -> StartResult {
        match poll_task(&mut future) {
            Break(Ok(success)) => StartResult::completed(success),
            Break(Err(error)) => self.with_locked(|state| state.engine.start_failed(error)),
            Continue(awaited_id) => self.with_locked(|state| {
                let id = state.engine.start_internal(None);
                state.engine.resume_on_completion(awaited_id, Task { future, id, threads });
                StartResult::pending(id)
            }),
        }
    }

    /// [`EngineRef::spawn`] for an operation `id` that the caller has started.
    pub(crate) fn spawn_for(
        &self,
        id: OpId,
        future: impl Future<Output = Result<OpResult>> + Send + 'static,
    ) -> StartResult {
        self.run_task(Task { future: Box::pin(future), id, threads: TaskThreads::Any });
        StartResult::pending(id)
    }

    /// Returns an operation that completes once all `parts` have. Its result is the first error, or
    /// else `success`; with `None`, the result of a success is unspecified.
    pub fn join(&self, mut parts: Vec<StartResult>, success: Option<OpResult>) -> StartResult {
        parts.retain(|part| part.pending_id().is_some());
        if parts.len() <= usize::from(success.is_none()) {
            return parts
                .pop()
                .unwrap_or(StartResult::completed(success.unwrap_or(OpResult::NONE)));
        }
        let engine_ref = self.clone();
        self.spawn(async move {
            ExecutionMode::Task
                .wait_all(&engine_ref, parts)
                .await
                .map(|empty| success.unwrap_or(empty))
        })
    }

    /// Continues a `task` whose awaited operation is complete.
    pub(super) fn resume_task(&self, task: Task) {
        match task.threads {
            TaskThreads::Any => self.run_task(task),
            TaskThreads::Program => self.defer_to_application(task),
        }
    }

    fn run_task(&self, task: Task) {
        let mut guard = CompletionGuard { engine_ref: self, id: task.id, result: None };
        // The future is dropped before `guard` completes the operation, which releases the buffers.
        let mut task = { task };
        match poll_task(&mut task.future) {
            Break(result) => guard.result = Some(result),
            Continue(awaited_id) => {
                std::mem::forget(guard);
                self.with_locked(|state| state.engine.resume_on_completion(awaited_id, task));
            }
        }
    }

    /// Never runs the task directly: the current thread may be a launcher callback or a monitor.
    #[inline(never)]
    fn defer_to_application(&self, task: Task) {
        let engine_ref = self.clone();
        // The progress thread also calls `progress`, inside the tasks and wakers that it runs.
        let poll = Box::new(move || match engine_ref.is_progress_thread() {
            true => engine_ref.defer_to_application(task),
            false => engine_ref.run_task(task),
        });
        self.with_threads(|state, threads| threads.add_application_task(&mut state.engine, poll));
    }
}

/// Completes a task's operation, even if a panic in a user's destructor has unwound the task.
struct CompletionGuard<'a> {
    engine_ref: &'a EngineRef,
    id: OpId,
    result: Option<Result<OpResult>>,
}

impl Drop for CompletionGuard<'_> {
    fn drop(&mut self) {
        let result = self
            .result
            .take()
            .unwrap_or_else(|| Err(Error::invalid_input("the operation's task panicked")));
        self.engine_ref.with_locked(|state| {
            let result = result.inspect(|&success| state.engine.set_result(self.id, success));
            state.engine.complete(self.id, result.map(|success| success.value));
        });
    }
}
