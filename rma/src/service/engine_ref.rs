//! A reference to the engine that also gives access to its [`RmaService`].

use std::mem::ManuallyDrop;

use farside_core::{Error, ErrorKind, Result};
use farside_message::Communicator;
use farside_message::service::{CommunicatorExt, Engine, EngineRef, State};

use super::RmaService;

/// A counted reference to an engine whose active-message handler is an [`RmaService`].
#[derive(Clone)]
pub(crate) struct RmaEngineRef(EngineRef);

impl RmaEngineRef {
    pub(crate) fn new(communicator: &Communicator) -> Result<Self> {
        // SAFETY: this crate waits for, and creates requests of, only operations that it has
        // started.
        let engine_ref = unsafe { communicator.engine() };
        if !engine_ref.has_handler::<RmaService>() {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "cannot create a window: the engine was started without the RMA service",
            ));
        }
        Ok(Self(engine_ref.clone()))
    }

    #[inline]
    pub(crate) fn engine_ref(&self) -> &EngineRef {
        &self.0
    }

    /// Drops the reference inline, as [`EngineRef::release`] does.
    #[inline]
    pub(crate) fn release(self) {
        self.0.release();
    }

    /// Runs `f` under the engine lock. Every `CALLS_PER_PROGRESS`th call also makes progress.
    #[inline(always)]
    pub(crate) fn with_locked<R>(&self, f: impl FnOnce(&mut Engine, &mut RmaService) -> R) -> R {
        self.0.with_locked(
            #[inline(always)]
            |state| {
                // SAFETY: `new` has checked the service's type.
                let (engine, service) = unsafe { state.split::<RmaService>() };
                // A value that unwinding would drop is kept in memory instead of registers.
                let result = ManuallyDrop::new(f(engine, service));
                if service.count_call() {
                    state.progress_once();
                }
                ManuallyDrop::into_inner(result)
            },
        )
    }

    /// Runs the fast path `f` if this thread owns the biased lock. `f` must complete no operation.
    #[inline(always)]
    pub(crate) fn try_with_biased<R>(
        &self,
        f: impl FnOnce(&mut Engine, &mut RmaService) -> Option<R>,
    ) -> Option<R> {
        self.0.try_with_biased(self.wrap_fast_path(f))
    }

    /// [`try_with_biased`](RmaEngineRef::try_with_biased) that also clones the reference if `f`
    /// succeeds.
    #[inline(always)]
    pub(crate) fn try_clone_with<R>(
        &self,
        f: impl FnOnce(&mut Engine, &mut RmaService) -> Option<R>,
    ) -> Option<(Self, R)> {
        self.0
            .try_clone_with(self.wrap_fast_path(f))
            .map(|(engine_ref, result)| (Self(engine_ref), result))
    }

    /// [`try_with_biased`](RmaEngineRef::try_with_biased) that also releases the reference if `f`
    /// succeeds.
    ///
    /// # Safety
    /// If the result is `Some`, `self` must be forgotten without being used or dropped.
    #[inline(always)]
    pub(crate) unsafe fn try_release_with<R>(
        &self,
        f: impl FnOnce(&mut Engine, &mut RmaService) -> Option<R>,
    ) -> Option<R> {
        // SAFETY: the caller forgets `self` if the result is `Some`.
        unsafe { self.0.try_release_with(self.wrap_fast_path(f)) }
    }

    /// Adapts `f` to the state of this reference's engine, and counts the call. It declines a call
    /// that must make progress, and every call if fast paths are disabled.
    #[inline(always)]
    fn wrap_fast_path<R>(
        &self,
        f: impl FnOnce(&mut Engine, &mut RmaService) -> Option<R>,
    ) -> impl FnOnce(&mut State) -> Option<R> {
        #[inline(always)]
        |state| {
            // SAFETY: `new` has checked the service's type.
            let (engine, service) = unsafe { state.split::<RmaService>() };
            let call_count = service.call_count.wrapping_add(1);
            if call_count & service.fast_path_mask == 0 {
                return None;
            }
            service.call_count = call_count;
            f(engine, service)
        }
    }
}
