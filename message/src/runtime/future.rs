//! Awaiting an operation: a future polls as a thread does, but returns to its executor in between.

use std::task::{Poll, Waker};

use farside_core::Result;

use super::EngineRef;
use crate::engine::deferred::DeferredAction;
use crate::engine::result::{OpId, OpResult};

impl EngineRef {
    /// One poll of the future of `id`.
    #[inline(never)]
    pub(crate) fn poll(&self, id: OpId, waker: &Waker) -> Poll<Result<OpResult>> {
        self.rank_context().set_polling(true);
        let polled = self.with_threads(
            #[inline(always)]
            |state, threads| {
                if threads.record_future_poll(id) && !state.engine.is_complete(id) {
                    state.spin_for_frame();
                }
                let has_progressed = state.progress(Some(id));
                state
                    .engine
                    .take_result(id)
                    .inspect(|_| threads.ensure_leader(&mut state.engine))
                    .ok_or(has_progressed)
            },
        );
        self.rank_context().set_polling(false);
        match polled {
            Ok(result) => Poll::Ready(result),
            Err(has_progressed) => {
                self.suspend(id, waker, has_progressed);
                Poll::Pending
            }
        }
    }

    #[inline(never)]
    fn suspend(&self, id: OpId, waker: &Waker, has_progressed: bool) {
        // Cloning, waking and dropping a waker run user code, so none happens under the lock.
        let mut wake = Some(DeferredAction::WakeFuture(waker.clone()));
        let idle_test_count = self.with_threads(|state, threads| {
            let engine = &mut state.engine;
            let must_wake = engine.is_complete(id)
                || threads.register_future(
                    engine,
                    id,
                    &mut wake,
                    has_progressed,
                    self.get_time_until_park(),
                );
            must_wake.then(|| threads.count_test(has_progressed))
        });
        if let Some(idle_test_count) = idle_test_count {
            self.handle_idle_tests(idle_test_count);
            waker.wake_by_ref();
        }
    }
}
