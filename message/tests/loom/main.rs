//! Loom models of the biased lock, compiled from its own source. Loom reports any two accesses to
//! the protected data that the lock fails to order.

#[path = "../../src/runtime/biased_lock.rs"]
#[expect(dead_code, reason = "the models use only the protocol")]
mod biased_lock;

use std::cell::Cell;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;

use crate::biased_lock::{BiasedLock, Guard};

std::thread_local!(static COMPILER_FENCE_COUNT: Cell<usize> = const { Cell::new(0) });

mod sync {
    pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU64, Ordering};
    pub(crate) use loom::sync::{Mutex, MutexGuard};
    pub(crate) use loom::thread::yield_now;

    pub(crate) fn sleep(_: std::time::Duration) {
        yield_now();
    }

    /// `membarrier` guarantees that a light and a heavy fence together act as two full fences.
    pub(crate) struct AsymmetricFence;

    pub(crate) fn compiler_fence() {
        crate::COMPILER_FENCE_COUNT.set(crate::COMPILER_FENCE_COUNT.get() + 1);
        loom::sync::atomic::fence(Ordering::SeqCst);
    }

    impl AsymmetricFence {
        pub(crate) fn is_asymmetric(&self) -> bool {
            true
        }

        pub(crate) fn light(&self) {
            loom::sync::atomic::fence(Ordering::SeqCst);
        }

        pub(crate) fn heavy_within_process(&self) {
            self.light();
        }
    }
}

struct Engine {
    lock: BiasedLock,
    counter: UnsafeCell<usize>,
}

impl Engine {
    /// Returns an engine whose lock is biased to thread 1, and whose counter is 1.
    fn new() -> Arc<Self> {
        let engine =
            Self { lock: BiasedLock::new(sync::AsymmetricFence, 1), counter: UnsafeCell::new(0) };
        drop(engine.lock.lock(1));
        COMPILER_FENCE_COUNT.set(0);
        let guard = engine.lock.lock(1);
        assert_eq!(COMPILER_FENCE_COUNT.with(Cell::take), 1, "the thread is the owner");
        engine.increment_locked(guard);
        Arc::new(engine)
    }

    fn increment_locked(&self, _guard: Guard) -> usize {
        self.increment()
    }

    fn increment(&self) -> usize {
        // SAFETY: the caller holds the lock. Loom panics if another thread accesses `counter` too.
        self.counter.with_mut(|counter| unsafe {
            *counter += 1;
            *counter
        })
    }
}

#[test]
fn unbiased_lock_excludes_owner() {
    loom::model(|| {
        let engine = Engine::new();
        let progress_engine = Arc::clone(&engine);
        let progress_thread = thread::spawn(move || {
            progress_engine.increment_locked(progress_engine.lock.lock_unbiased(9))
        });
        for _ in 0..3 {
            engine.increment_locked(engine.lock.lock(1));
        }
        progress_thread.join().unwrap();
        assert_eq!(engine.increment_locked(engine.lock.lock(1)), 6);
    });
}

#[test]
fn try_with_biased_succeeds_only_for_owner() {
    loom::model(|| {
        let engine = Engine::new();
        let try_increment = |token| engine.lock.try_with_biased(token, || Some(engine.increment()));
        assert_eq!([try_increment(2), try_increment(1)], [None, Some(2)]);
        let progress_engine = Arc::clone(&engine);
        let progress_thread = thread::spawn(move || {
            progress_engine.increment_locked(progress_engine.lock.lock_unbiased(9))
        });
        let success_count = (0..2).filter_map(|_| try_increment(1)).count();
        progress_thread.join().unwrap();
        assert_eq!(engine.increment_locked(engine.lock.lock(1)), 4 + success_count);
    });
}

#[test]
fn former_owner_does_not_clear_flag_of_next_owner() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let engine = Engine::new();
        let (second_engine, progress_engine) = (Arc::clone(&engine), Arc::clone(&engine));
        let second = thread::spawn(move || {
            (0..3).map(|_| second_engine.increment_locked(second_engine.lock.lock(2))).max()
        });
        let progress_thread = thread::spawn(move || {
            progress_engine.increment_locked(progress_engine.lock.lock_unbiased(9))
        });
        engine.increment_locked(engine.lock.lock(1));
        second.join().unwrap();
        progress_thread.join().unwrap();
        assert_eq!(engine.increment_locked(engine.lock.lock(1)), 7);
    });
}
