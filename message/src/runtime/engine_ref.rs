//! The reference-counted pointer to a rank's engine, and every way to lock it.

use std::any::{Any, TypeId};
use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use farside_core::{Rank, get_fork_depth};
use farside_transport::RankContext;

use super::biased_lock::{BiasedLock, Guard};
use super::scratch_pool::ScratchPool;
use super::thread_state::ThreadState;
use super::wait_hints::WaitHints;
use crate::engine::deferred::DeferredAction;
use crate::engine::result::StartResult;
use crate::engine::service::{ActiveMessageHandler, State};
use crate::trace::{TraceEvent, TraceSink};

/// Revoking the bias costs about as much as this many acquisitions of the mutex.
const BIAS_THRESHOLD: u32 = 256;

/// A counted reference to a rank's engine.
///
/// The engine lock protects the count. An `Arc` would add two locked instructions to each request,
/// and each of those waits until the stores to a shared-memory ring have reached the other core.
pub struct EngineRef(NonNull<Shared>);

struct Shared {
    lock: BiasedLock,
    rank_context: Arc<RankContext>,
    wait_hints: WaitHints,
    owner_process: OwnerProcess,
    is_traced: AtomicBool,
    scratch_pool: Arc<ScratchPool>,
    handler_type: TypeId,
    /// The thread token of the progress thread.
    progress_thread: AtomicU64,
    locked: UnsafeCell<Locked>,
}

/// Everything that `Shared::lock` protects.
struct Locked {
    state: State,
    threads: ThreadState,
    /// The number of `EngineRef`s.
    ref_count: usize,
}

/// Identifies the process that created an engine, as opposed to its forked children.
#[derive(Clone, Copy)]
pub struct OwnerProcess {
    fork_depth: u32,
}

impl OwnerProcess {
    /// Runs `f`, the part of a destructor that uses the engine, except in a forked child. There the
    /// engine lock may have been held at the fork, and the shared-memory rings are not mapped.
    #[inline]
    pub fn run_destructor(self, f: impl FnOnce()) {
        if self.is_current() {
            f();
        }
    }

    #[inline]
    pub(crate) fn is_current(self) -> bool {
        self.fork_depth == get_fork_depth()
    }
}

// SAFETY: `Shared::locked` is `Send`, and is accessed only under `Shared::lock`. All other fields
// are `Send` and `Sync`.
unsafe impl Send for EngineRef where Locked: Send {}
// SAFETY: as for `Send`.
unsafe impl Sync for EngineRef where Locked: Send {}

impl EngineRef {
    pub(crate) fn new(state: State) -> Self {
        let rank_context = Arc::clone(state.engine.rank_context());
        let is_all_local = Rank::iter_all(rank_context.size)
            .all(|peer| state.engine.capabilities(peer).has_shared_memory);
        Self(NonNull::from(Box::leak(Box::new(Shared {
            lock: BiasedLock::new(rank_context.fences, BIAS_THRESHOLD),
            rank_context,
            wait_hints: WaitHints::new(state.engine.is_oversubscribed(), is_all_local),
            owner_process: OwnerProcess { fork_depth: get_fork_depth() },
            is_traced: AtomicBool::new(false),
            scratch_pool: Arc::default(),
            handler_type: (&*state.handler as &dyn Any).type_id(),
            progress_thread: AtomicU64::new(0),
            locked: UnsafeCell::new(Locked {
                state,
                threads: ThreadState::default(),
                ref_count: 1,
            }),
        }))))
    }

    #[inline]
    fn shared(&self) -> &Shared {
        // SAFETY: `self` is counted in `ref_count`, and `Shared` is freed only when that is zero.
        unsafe { self.0.as_ref() }
    }

    /// This rank's identity, memory and fences.
    #[inline]
    pub fn rank_context(&self) -> &Arc<RankContext> {
        &self.shared().rank_context
    }

    #[inline]
    pub(crate) fn scratch_pool(&self) -> &Arc<ScratchPool> {
        &self.shared().scratch_pool
    }

    /// The process that created the engine. Destructors use the engine only through this value.
    #[inline]
    pub fn owner_process(&self) -> OwnerProcess {
        self.shared().owner_process
    }

    /// Whether the engine's active message handler is an `H`.
    pub fn has_handler<H: ActiveMessageHandler>(&self) -> bool {
        self.shared().handler_type == TypeId::of::<H>()
    }

    #[inline]
    pub(super) fn wait_hints(&self) -> &WaitHints {
        &self.shared().wait_hints
    }

    pub(super) fn register_progress_thread(&self) {
        self.shared().progress_thread.store(get_thread_token(), Relaxed);
    }

    /// Whether the caller is the progress thread, which also runs wakers and drops buffers.
    pub(super) fn is_progress_thread(&self) -> bool {
        self.shared().progress_thread.load(Relaxed) == get_thread_token()
    }

    pub(super) fn is_locked_by_current_thread(&self) -> bool {
        self.shared().lock.is_held_by(get_thread_token())
    }

    /// Whether a spinning thread must yield, to other ranks or to a thread that waits for the lock.
    #[inline]
    pub(super) fn should_yield(&self) -> bool {
        self.wait_hints().yields_when_idle() || self.shared().lock.is_contended()
    }

    pub(crate) fn start_trace(&self, sink: Box<dyn TraceSink>) {
        self.shared().is_traced.store(true, Relaxed);
        self.with_locked(|state| state.engine.tracer.start(sink));
    }

    /// Whether this rank has started a trace. It needs no lock.
    #[inline]
    pub(crate) fn is_traced(&self) -> bool {
        self.shared().is_traced.load(Relaxed)
    }

    #[cold]
    #[inline(never)]
    pub(super) fn record_trace_event(&self, event: TraceEvent<'_>) {
        self.with_locked(|state| state.engine.tracer.record_event(event));
    }

    /// Call between two acquisitions of the lock, so that a thread that waits for it is not starved.
    #[inline]
    pub fn yield_if_contended(&self) {
        if self.shared().lock.is_contended() {
            std::thread::yield_now();
        }
    }

    /// Runs `f` with the engine locked, and then the deferred actions. `f` must not block, run user
    /// code, or drop an `EngineRef`. If it panics, the process aborts.
    #[inline(always)]
    pub fn with_locked<R>(&self, f: impl FnOnce(&mut State) -> R) -> R {
        self.lock_and_run(
            #[inline(always)]
            |locked| f(&mut locked.state),
        )
    }

    /// [`EngineRef::with_locked`], with access to the waiting threads and futures.
    #[inline(always)]
    pub(super) fn with_threads<R>(&self, f: impl FnOnce(&mut State, &mut ThreadState) -> R) -> R {
        self.lock_and_run(
            #[inline(always)]
            |locked| f(&mut locked.state, &mut locked.threads),
        )
    }

    /// [`EngineRef::with_threads`] for a background thread, to which the lock must not be biased.
    pub(super) fn with_locked_unbiased<R>(
        &self,
        f: impl FnOnce(&mut State, &mut ThreadState) -> R,
    ) -> R {
        let shared = self.shared();
        let guard = shared.lock.lock_unbiased(get_thread_token());
        // SAFETY: `guard` belongs to `shared.lock`, and `self` keeps `shared` alive.
        unsafe { run_locked(self.0, guard, |locked| f(&mut locked.state, &mut locked.threads)) }
    }

    #[inline(always)]
    fn lock_and_run<R>(&self, f: impl FnOnce(&mut Locked) -> R) -> R {
        // SAFETY: the guard belongs to this engine's lock, and `self` keeps the engine alive. The
        // caller that releases `self` in `f` completes no operation, and so resumes no task.
        unsafe { run_locked(self.0, self.shared().lock.lock(get_thread_token()), f) }
    }

    /// [`EngineRef::with_locked`], and a clone of `self` in the same critical section.
    #[inline(always)]
    pub(crate) fn clone_with<R>(&self, f: impl FnOnce(&mut State) -> R) -> (Self, R) {
        let result = self.lock_and_run(
            #[inline(always)]
            |locked| {
                locked.ref_count += 1;
                f(&mut locked.state)
            },
        );
        (Self(self.0), result)
    }

    /// [`EngineRef::with_locked`] for an `f` that starts an operation. If the operation is pending,
    /// it also returns a clone of `self`, made in the same critical section.
    #[inline(always)]
    pub(crate) fn start_operation(
        &self,
        f: impl FnOnce(&mut State) -> StartResult,
    ) -> (StartResult, Option<Self>) {
        let started = self.lock_and_run(
            #[inline(always)]
            |locked| {
                let started = f(&mut locked.state);
                locked.ref_count += usize::from(started.pending_id().is_some());
                started
            },
        );
        let engine_ref = if started.pending_id().is_some() { Some(Self(self.0)) } else { None };
        (started, engine_ref)
    }

    /// Runs `f` with the engine locked if the lock is biased to the calling thread, and otherwise
    /// returns `None`. `f` must complete no operation. With no slow path, the caller needs no stack
    /// frame.
    #[inline(always)]
    pub fn try_with_biased<R>(&self, f: impl FnOnce(&mut State) -> Option<R>) -> Option<R> {
        self.try_lock_and_run(
            #[inline(always)]
            |locked| f(&mut locked.state),
        )
    }

    #[inline(always)]
    fn try_lock_and_run<R>(&self, f: impl FnOnce(&mut Locked) -> Option<R>) -> Option<R> {
        let shared = self.shared();
        shared.lock.try_with_biased(
            get_thread_token(),
            #[inline(always)]
            || {
                // SAFETY: `try_with_biased` holds the lock, and does not call this if it is re-entered.
                let (locked, abort) = (unsafe { &mut *shared.locked.get() }, AbortOnUnwind);
                let result = f(locked);
                debug_assert!(!locked.state.engine.deferred.is_pending());
                std::mem::forget(abort);
                result
            },
        )
    }

    /// [`EngineRef::try_with_biased`]. If `f` returns `Some`, it also returns a clone of `self`.
    #[inline(always)]
    pub fn try_clone_with<R>(&self, f: impl FnOnce(&mut State) -> Option<R>) -> Option<(Self, R)> {
        let shared = self.0;
        let result = self.try_lock_and_run(
            #[inline(always)]
            |locked| f(&mut locked.state).inspect(|_| locked.ref_count += 1),
        )?;
        Some((Self(shared), result))
    }

    /// [`EngineRef::try_with_biased`]. If `f` returns `Some`, it also decrements the reference
    /// count. For the last reference it returns `None` without calling `f`.
    ///
    /// # Safety
    /// If it returns `Some`, `self` must be forgotten, and neither used nor dropped.
    #[inline(always)]
    pub unsafe fn try_release_with<R>(&self, f: impl FnOnce(&mut State) -> Option<R>) -> Option<R> {
        self.try_lock_and_run(
            #[inline(always)]
            |locked| {
                let result = if locked.ref_count > 1 { f(&mut locked.state) } else { None }?;
                locked.ref_count -= 1;
                Some(result)
            },
        )
    }

    /// An inlined `drop`, without the check for a forked child.
    #[inline(always)]
    pub fn release(self) {
        // SAFETY: `self` is consumed, and its destructor does not run.
        unsafe { ManuallyDrop::new(self).decrement_ref_count() }
    }

    /// # Safety
    /// `self` must not be used or dropped afterward.
    #[inline(always)]
    unsafe fn decrement_ref_count(&mut self) {
        let was_last = self.lock_and_run(
            #[inline(always)]
            |locked| {
                locked.ref_count -= 1;
                locked.ref_count == 0
            },
        );
        if was_last {
            // SAFETY: `ref_count` is zero, so no other `EngineRef` exists.
            unsafe { free_shared(self.0) };
        }
    }
}

/// # Safety
/// `guard` must belong to the lock of `shared`. If `f` completes an operation, an `EngineRef` must
/// keep `shared` alive during the call.
#[inline(always)]
unsafe fn run_locked<R>(
    shared: NonNull<Shared>,
    guard: Guard,
    f: impl FnOnce(&mut Locked) -> R,
) -> R {
    // SAFETY: `guard` holds the lock, which cannot be re-entered.
    let locked = unsafe { &mut *shared.as_ref().locked.get() };
    let abort = AbortOnUnwind;
    // A value that unwinding would drop is kept in memory, and copying it from there stalls.
    let result = ManuallyDrop::new(f(locked));
    std::mem::forget(abort);
    if locked.state.engine.deferred.is_pending() {
        // SAFETY: this function has the same requirements, and `locked` is not used again.
        unsafe { unlock_and_run_deferred(shared, guard) };
    }
    ManuallyDrop::into_inner(result)
}

/// # Safety
/// As for [`run_locked`], and no reference to the `locked` field of `shared` may be live.
#[cold]
#[inline(never)]
unsafe fn unlock_and_run_deferred(shared: NonNull<Shared>, guard: Guard) {
    let engine_ref = ManuallyDrop::new(EngineRef(shared));
    // SAFETY: `guard` holds the lock, and this is the only reference.
    let Locked { state, threads, .. } = unsafe { &mut *engine_ref.shared().locked.get() };
    let abort = AbortOnUnwind;
    state.dispatch_completions();
    threads.update_futures(&mut state.engine);
    std::mem::forget(abort);
    let mut actions = state.engine.deferred.take_actions();
    if engine_ref.is_progress_thread() {
        // A slow file system must not delay the replies to peers, or an abort.
        actions.retain(|action| !matches!(action, DeferredAction::Backpressure(_)));
    }
    drop(guard);
    DeferredAction::run_all(actions, |task| engine_ref.resume_task(task));
}

/// Unwinding out of the engine would end the buffer borrows of operations that are still pending.
struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        std::process::abort();
    }
}

/// Returns a value that differs from that of every other running thread. It is the thread pointer,
/// because in a shared library a `thread_local!` would cost a call.
#[inline(always)]
fn get_thread_token() -> u64 {
    let token;
    cfg_select! {
        target_arch = "x86_64" => {
            // SAFETY: by the ELF TLS ABI, the first word of a thread's control block is its own address.
            unsafe {
                std::arch::asm!("mov {}, fs:0", out(reg) token, options(pure, nomem, nostack, preserves_flags));
            }
        }
        target_arch = "aarch64" => {
            // SAFETY: `mrs` only reads a register. `ubfx` removes the top byte, which may be a
            // pointer tag.
            unsafe {
                std::arch::asm!("mrs {0}, tpidr_el0", "ubfx {0}, {0}, #0, #56", out(reg) token, options(pure, nomem, nostack, preserves_flags));
            }
        }
        _ => {
            thread_local!(static THREAD_MARKER: u8 = const { 0 });
            token = THREAD_MARKER.with(|marker| std::ptr::from_ref(marker).addr() as u64);
        }
    }
    token
}

impl Clone for EngineRef {
    #[inline(always)]
    fn clone(&self) -> Self {
        self.clone_with(|_| {}).0
    }
}

impl Drop for EngineRef {
    fn drop(&mut self) {
        // SAFETY: `self` is being dropped, so its reference is not used again.
        self.owner_process().run_destructor(|| unsafe { self.decrement_ref_count() });
    }
}

/// # Safety
/// `shared` must come from an `EngineRef`, and must not be used afterward.
#[cold]
#[inline(never)]
unsafe fn free_shared(shared: NonNull<Shared>) {
    // SAFETY: `EngineRef::new` has leaked the pointer from a `Box`.
    drop(unsafe { Box::from_raw(shared.as_ptr()) });
}
