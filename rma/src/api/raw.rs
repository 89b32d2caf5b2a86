//! The calls for MPI layers: operations on memory that the caller manages, and the fast paths of
//! lock and unlock.

use std::mem::ManuallyDrop;

use farside_core::{
    DestinationBuffer, DestinationSegments, Result, Segments, SourceBuffer, SourceSegments, Span,
};
use farside_message::service::MaybeDangling;
use farside_message::{Integer, Op, Raw, Request, Scalar, ScalarKind};

use super::epoch::Epoch;
use super::noncontiguous::Place;
use super::region::{RawMemory, Region};
use super::window::Window;
use crate::address::Address;
use crate::atomic_op::{AtomicOp, ResultBuffer};
use crate::element_op::ElementOp;
use crate::origin::CompletionMode;
use crate::service::{EpochKey, RmaEngineRef};

impl Window {
    /// [`attach`](Window::attach) for memory that the caller manages. The same bytes may be
    /// attached to several windows, though atomic operations are atomic only within each. One
    /// access may span several such regions: only the bytes that it reads or writes must be
    /// attached.
    ///
    /// # Errors
    /// As for `attach`.
    ///
    /// # Safety
    /// `memory` must stay writable, and free of Rust references, until a detach has completed.
    /// Dropping the region only starts one.
    pub unsafe fn attach_raw(&self, memory: Span) -> Result<Region<RawMemory>> {
        // SAFETY: the caller keeps `memory` writable until a detach has completed.
        Ok(unsafe { Region::attach_span(self, memory, MaybeDangling::new(RawMemory(())), true) }?)
    }

    /// The fast path of [`lock`](Window::lock), for a caller such as an MPI layer that keeps its
    /// own slow path out of line. It never blocks, and needs no stack frame.
    ///
    /// It succeeds when `target` is on this node and this rank has locked it recently, this rank
    /// has no other epoch on the window, and the lock is free. Even then it may return `None`,
    /// which has no effect: the caller must fall back to `lock`.
    ///
    /// # Examples
    /// ```
    /// use farside::Epoch;
    ///
    /// farside::local(1, |world| {
    ///     let window = farside::Window::dynamic(&world)?;
    ///     let mut slot = window.try_lock_fast(0, true);
    ///     if slot.is_none() {
    ///         slot = Some(window.lock(0, true)?);
    ///     }
    ///     if !Epoch::try_unlock_fast(&mut slot) {
    ///         slot.take().unwrap().unlock()?;
    ///     }
    ///     assert!(slot.is_none());
    ///     window.free()
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[inline(always)]
    pub fn try_lock_fast(&self, target: usize, is_exclusive: bool) -> Option<Epoch> {
        let (rma, key) = self.rma.try_clone_with(
            #[inline(always)]
            |engine, service| service.try_lock_fast(engine, self.key, target, is_exclusive),
        )?;
        Some(Epoch::new(rma, key))
    }
}

impl Epoch {
    /// [`put`](Epoch::put) from memory that the caller manages.
    ///
    /// # Errors
    /// As for `put`.
    ///
    /// # Safety
    /// `data` must be readable during the call.
    #[inline(always)]
    pub unsafe fn put_raw(&self, data: Span, destination: Address) -> Result<()> {
        // SAFETY: the caller keeps `data` readable during this call, which waits for the operation.
        let source = unsafe { SourceBuffer::new(data) };
        self.wait(self.start_put(CompletionMode::Blocking, source, destination)?)
    }

    /// [`put_raw`](Epoch::put_raw) with MPI's completion rule: `data` is in use until an unlock, or
    /// any flush that covers the target. It needs no request, and applies
    /// [backpressure](Epoch::apply_backpressure).
    ///
    /// # Errors
    /// As for `put`.
    ///
    /// # Safety
    /// `data` must not overlap the target memory. It must stay readable until such a flush or unlock
    /// has succeeded, or else until the window has been [freed](super::Window::free).
    #[inline(always)]
    pub unsafe fn put_deferred_raw(&self, data: Span, destination: Address) -> Result<()> {
        // SAFETY: the caller keeps `data` readable until the operation has completed.
        let source = unsafe { SourceBuffer::new(data) };
        self.start_put(CompletionMode::Deferred, source, destination).map(drop)
    }

    /// [`get`](Epoch::get) with the completion rule of
    /// [`put_deferred_raw`](Epoch::put_deferred_raw).
    ///
    /// # Errors
    /// As for `get`. The next flush or unlock may be the first to report them.
    ///
    /// # Safety
    /// As for `put_deferred_raw`, but `destination` must stay writable.
    ///
    /// # Examples
    /// ```
    /// farside::local(2, |world| {
    ///     let window = farside::FixedWindow::create(&world, vec![world.rank()])?;
    ///     let (peer, mut value) = (1 - world.rank(), [0usize]);
    ///     let (epoch, span) = (window.lock_shared(peer)?, farside::Span::of_mut(&mut value));
    ///     // SAFETY: `value` is not used or dropped before the unlock has succeeded.
    ///     unsafe { epoch.get_deferred_raw(span, window.address(peer)?) }.unwrap();
    ///     epoch.unlock().unwrap();
    ///     assert_eq!(value, [peer]);
    ///     Ok(window.free().map(drop)?)
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[inline(always)]
    pub unsafe fn get_deferred_raw(&self, destination: Span, source: Address) -> Result<()> {
        // SAFETY: the caller keeps `destination` writable until the operation has completed.
        let destination = unsafe { DestinationBuffer::new(destination) };
        self.start_get(CompletionMode::Deferred, destination, source).map(drop)
    }

    /// [`rput`](Epoch::rput) from memory that the caller manages. Like [`put`](Epoch::put), it may
    /// complete as soon as `data` is reusable.
    ///
    /// # Errors
    /// The [access errors](Epoch#errors), from the call, its request, or the next flush or unlock.
    ///
    /// # Cancel safety
    /// As for [`rput`](Epoch::rput): the operation still happens if the request is dropped.
    ///
    /// # Safety
    /// `data` must not overlap the target memory, and must stay readable until the operation
    /// completes, even if the request is dropped.
    #[inline(always)]
    pub unsafe fn rput_raw(&self, data: Span, destination: Address) -> Result<Request<Raw>> {
        // SAFETY: the caller keeps `data` readable until the operation completes.
        let source = unsafe { SourceBuffer::new(data) };
        Ok(self.make_request(self.start_put(CompletionMode::Local, source, destination)?, Raw))
    }

    /// [`rget`](Epoch::rget) into memory that the caller manages.
    ///
    /// # Errors
    /// The [access errors](Epoch#errors), from the call or from its request.
    ///
    /// # Cancel safety
    /// If the request is dropped the get still happens, and its error goes to the next flush or
    /// unlock.
    ///
    /// # Safety
    /// `destination` must not overlap the target memory, and must stay writable until the operation
    /// completes, even if the request is dropped.
    #[inline(always)]
    pub unsafe fn rget_raw(&self, destination: Span, source: Address) -> Result<Request<Raw>> {
        // SAFETY: the caller keeps `destination` writable until the operation completes.
        let destination = unsafe { DestinationBuffer::new(destination) };
        Ok(self.make_request(self.start_get(CompletionMode::Remote, destination, source)?, Raw))
    }

    /// [`rput_segments`](Epoch::rput_segments) from memory that the caller manages. It completes as
    /// [`rput_raw`](Epoch::rput_raw) does.
    ///
    /// # Errors
    /// As for [`put_segments`](Epoch::put_segments), from the call or from its request.
    ///
    /// # Cancel safety
    /// As for [`rput`](Epoch::rput): the operation still happens if the request is dropped.
    ///
    /// # Safety
    /// As for [`rput_raw`](Epoch::rput_raw).
    pub unsafe fn rput_segments_raw(
        &self,
        data: Segments,
        destination: Place,
    ) -> Result<Request<Raw>> {
        // SAFETY: the caller keeps `data` readable until the operation completes.
        let operands = unsafe { SourceSegments::new(data) };
        let (mode, result) = (CompletionMode::Local, DestinationBuffer::EMPTY.into());
        let start_result =
            self.start_vector_op(ElementOp::PUT, mode, operands, result, destination)?;
        Ok(self.make_request(start_result, Raw))
    }

    /// [`rget_segments`](Epoch::rget_segments) into memory that the caller manages.
    ///
    /// # Errors
    /// As for [`get_segments`](Epoch::get_segments), from the call or from its request.
    ///
    /// # Cancel safety
    /// If the request is dropped the get still happens, and its error goes to the next flush or
    /// unlock.
    ///
    /// # Safety
    /// As for [`rget_raw`](Epoch::rget_raw).
    pub unsafe fn rget_segments_raw(
        &self,
        destination: Segments,
        source: Place,
    ) -> Result<Request<Raw>> {
        // SAFETY: the caller keeps `destination` writable until the operation completes.
        let result = unsafe { DestinationSegments::new(destination) };
        let (mode, operands) = (CompletionMode::Remote, SourceBuffer::EMPTY.into());
        let start_result = self.start_vector_op(ElementOp::GET, mode, operands, result, source)?;
        Ok(self.make_request(start_result, Raw))
    }

    /// An accumulate on elements of `kind` in memory that the caller manages. With `previous` it is
    /// a get-accumulate. Without, it completes as [`rput_raw`](Epoch::rput_raw) does.
    ///
    /// # Errors
    /// As for [`get_accumulate`](Epoch::get_accumulate), from the call or from its request.
    ///
    /// # Cancel safety
    /// As for [`rput`](Epoch::rput): the operation still happens if the request is dropped.
    ///
    /// # Safety
    /// `data` must stay readable and `previous` writable until the operation completes, even if the
    /// request is dropped. They must not overlap each other or the target memory.
    #[inline(always)]
    pub unsafe fn raccumulate_raw(
        &self,
        data: Segments,
        previous: Option<Segments>,
        (op, kind): (Op, ScalarKind),
        target: Place,
    ) -> Result<Request<Raw>> {
        let element_op = ElementOp::new_atomic(op, kind, previous.is_some());
        let previous = previous.unwrap_or(Span::EMPTY.into());
        // SAFETY: the caller keeps `data` readable and `previous` writable until the operation
        // completes.
        let (operands, result) =
            unsafe { (SourceSegments::new(data), DestinationSegments::new(previous)) };
        let start_result =
            self.start_vector_op(element_op, CompletionMode::Local, operands, result, target)?;
        Ok(self.make_request(start_result, Raw))
    }

    /// [`fetch_and_op`](Epoch::fetch_and_op) with MPI's completion rule: it does not wait, so many
    /// can be in flight. `previous` has been written after an unlock, or after any flush that
    /// covers the target.
    ///
    /// # Errors
    /// As for `fetch_and_op`. The next flush or unlock may be the first to report a bad address.
    ///
    /// # Safety
    /// `previous` must stay writable until such a flush or unlock has succeeded, or else until the
    /// window has been [freed](super::Window::free). It need not be aligned.
    #[inline(always)]
    pub unsafe fn fetch_and_op_raw<T: Scalar>(
        &self,
        operand: T,
        previous: *mut T,
        op: Op,
        address: Address,
    ) -> Result<()> {
        op.check(T::KIND)?;
        // SAFETY: the caller keeps `previous` writable until the operation has completed.
        let result = unsafe { DestinationBuffer::new(Span::new(previous.cast(), size_of::<T>())) };
        self.start_atomic_deferred(AtomicOp::new(op, operand), address, ResultBuffer::new(result))
    }

    /// [`compare_and_swap`](Epoch::compare_and_swap) with the completion rule of
    /// [`fetch_and_op_raw`](Epoch::fetch_and_op_raw).
    ///
    /// # Errors
    /// As for `compare_and_swap`. The next flush or unlock may be the first to report a bad
    /// address.
    ///
    /// # Safety
    /// As for [`fetch_and_op_raw`](Epoch::fetch_and_op_raw).
    #[inline(always)]
    pub unsafe fn compare_and_swap_raw<T: Integer>(
        &self,
        expected: T,
        new: T,
        previous: *mut T,
        address: Address,
    ) -> Result<()> {
        // SAFETY: the caller keeps `previous` writable until the operation has completed.
        let result = unsafe { DestinationBuffer::new(Span::new(previous.cast(), size_of::<T>())) };
        let atomic_op = AtomicOp::compare_and_swap(expected, new);
        self.start_atomic_deferred(atomic_op, address, ResultBuffer::new(result))
    }

    /// The fast path of [`unlock`](Epoch::unlock), for an epoch that is stored in `slot`. It never
    /// blocks, and needs no stack frame. [`Window::try_lock_fast`] has an example.
    ///
    /// If it returns `true`, the unlock has succeeded and `slot` is `None`. Otherwise nothing has
    /// changed, and the caller must fall back to `unlock`. It can succeed only if this rank
    /// acquired the lock in shared memory, and has no pending operation or unreported error.
    #[inline(always)]
    pub fn try_unlock_fast(slot: &mut Option<Self>) -> bool {
        let Some(epoch) = slot else { return false };
        let key = epoch.key;
        // SAFETY: if this releases the reference, the epoch that owns it is forgotten below.
        let is_unlocked = unsafe {
            epoch.rma.try_release_with(
                #[inline(always)]
                |engine, service| service.try_unlock_fast(engine, key),
            )
        }
        .is_some();
        if is_unlocked {
            std::mem::forget(slot.take());
        }
        is_unlocked
    }

    /// Takes the epoch apart without unlocking it.
    #[inline]
    pub(super) fn into_parts(self) -> (RmaEngineRef, EpochKey) {
        let epoch = ManuallyDrop::new(self);
        // SAFETY: `epoch` is never dropped or used again, so `rma` is moved exactly once.
        (unsafe { std::ptr::read(&epoch.rma) }, epoch.key)
    }
}
