//! Starting a collective, and running its future as a task that owns the buffers.

use farside_core::Result;

use crate::api::{Communicator, Failed, Kept, MaybeDangling, RecvBuffer, Request, SendBuffer};
use crate::collective::Collective;
use crate::engine::OpResult;
use crate::engine::task::{TaskFuture, TaskThreads};
use crate::reduce_op::Reduction;
use crate::runtime::ExecutionMode;
use crate::signature::CollectiveSignature;

pub(super) type StartedRequest<B> = Result<Request<Kept<B>>, Failed<B>>;

/// Allocates before it creates the future, which is then built in place. `Box::pin` would copy all
/// of its uninitialized state.
#[inline(always)]
pub(super) fn box_task<F: Future<Output = Result<OpResult>> + Send + 'static>(
    create_future: impl FnOnce() -> F,
) -> TaskFuture {
    Box::<F>::into_pin(Box::write(Box::new_uninit(), create_future()))
}

impl TaskThreads {
    pub(super) fn for_reduction<T>(reduction: &impl Reduction<T>) -> Self {
        if reduction.needs_program_thread() { Self::Program } else { Self::Any }
    }
}

impl Communicator {
    /// Starts this communicator's next collective. Its future must go to `run_blocking` in blocking
    /// mode, and be spawned in task mode.
    #[inline(always)]
    pub(in crate::api) fn start_collective(
        &self,
        signature: CollectiveSignature,
        mode: ExecutionMode,
    ) -> Collective {
        // SAFETY: every caller is in `api`, and passes the future to `run_blocking` or `spawn`,
        // which run it to completion. A blocking caller drops the collective before it returns.
        unsafe { Collective::with_signature(self, signature, mode) }
    }

    /// [`start_collective`](Self::start_collective) for a collective that transfers the program's
    /// data.
    #[inline(always)]
    pub(in crate::api) fn start_data_collective(
        &self,
        signature: CollectiveSignature,
        mode: ExecutionMode,
    ) -> Collective {
        let mut collective =
            self.start_collective(self.replay_mode.adapt_signature(signature), mode);
        self.replay_mode.configure_collective(&mut collective, signature);
        collective
    }

    /// Spawns the future that `prepare` creates for the elements of `data`. Only that future may
    /// use them.
    #[inline]
    pub(super) fn spawn_with_buffer<B: RecvBuffer>(
        &self,
        data: B,
        threads: TaskThreads,
        prepare: impl FnOnce(&'static mut [B::Element]) -> Result<TaskFuture>,
    ) -> StartedRequest<B> {
        let mut owned = MaybeDangling::new(data);
        // SAFETY: the request keeps `owned`, and does not access it, until the future has
        // completed.
        let elements = unsafe { &mut *std::ptr::from_mut(owned.get_mut().elements_mut()) };
        self.create_collective_request(prepare(elements), threads, owned)
    }

    /// [`spawn_with_buffer`](Self::spawn_with_buffer) for the bytes of a send buffer and a receive
    /// buffer.
    #[inline]
    pub(super) fn spawn_with_buffers<S: SendBuffer, R: RecvBuffer>(
        &self,
        buffers: (S, R),
        threads: TaskThreads,
        prepare: impl FnOnce(&'static [u8], &'static mut [u8]) -> Result<TaskFuture>,
    ) -> StartedRequest<(S, R)> {
        let mut owned = MaybeDangling::new(buffers);
        let [source, destination] = owned.as_span_pair();
        // SAFETY: the request keeps `owned`, and does not access it, until the future has
        // completed. A `RecvBuffer` has exclusive access to its elements, so the spans do not
        // overlap.
        let (source, destination) = unsafe {
            (source.bytes(), std::slice::from_raw_parts_mut(destination.start(), destination.len()))
        };
        let future = prepare(source, destination);
        self.create_collective_request(future, threads, owned)
    }

    #[inline]
    fn create_collective_request<B: Send + 'static>(
        &self,
        future: Result<TaskFuture>,
        threads: TaskThreads,
        owned: MaybeDangling<B>,
    ) -> StartedRequest<B> {
        let started = future.map(|future| self.engine_ref().spawn_boxed(future, threads));
        self.engine_ref().try_create_kept_request(started, owned)
    }
}
