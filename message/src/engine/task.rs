//! The suspended tasks. The [runtime](crate::runtime) polls them, outside the engine lock.

use std::pin::Pin;

use farside_core::Result;

use crate::engine::result::{OpId, OpResult};

pub(crate) type TaskFuture = Pin<Box<dyn Future<Output = Result<OpResult>> + Send>>;

/// The threads that may poll a task.
#[derive(Clone, Copy)]
pub(crate) enum TaskThreads {
    Any,
    /// The task advances only while an application thread waits for or tests any operation.
    Program,
}

pub(crate) struct Task {
    pub(crate) future: TaskFuture,
    /// The operation that completes with the output of `future`.
    pub(crate) id: OpId,
    pub(crate) threads: TaskThreads,
}

/// Indexed by the id of the awaited operation, so that suspending a task allocates nothing.
#[derive(Default)]
pub(crate) struct SuspendedTasks(Vec<Option<Task>>);

impl SuspendedTasks {
    /// At most one task may await an operation.
    #[inline]
    pub(crate) fn insert(&mut self, awaited_id: OpId, task: Task) {
        let index = awaited_id.0 as usize;
        if index >= self.0.len() {
            self.0.resize_with(index + 1, || None);
        }
        assert!(self.0[index].replace(task).is_none(), "two tasks await operation {index}");
    }

    #[inline]
    pub(crate) fn remove(&mut self, awaited_id: OpId) -> Option<Task> {
        self.0.get_mut(awaited_id.0 as usize)?.take()
    }
}
