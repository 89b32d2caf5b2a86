//! Passes the application's buffers to operations.
//!
//! The engine takes buffers that are valid until their operation completes. Each function here
//! makes that true in one of three ways: it waits, its request owns the buffer, or a scope borrows
//! it. The operations are passed as data, so that no other module can keep a buffer.

use bytemuck::Pod;
use farside_core::{
    DestinationBuffer, DestinationSegments, Layout, Result, Segments, SourceBuffer, SourceSegments,
    Span,
};
use farside_message::service::{MaybeDangling, StartResult};
use farside_message::{Failed, Kept, RecvBuffer, Request, Scope, Scoped, SendBuffer};

use super::epoch::Epoch;
use super::noncontiguous::Place;
use crate::address::Address;
use crate::element_op::ElementOp;
use crate::origin::CompletionMode;

/// An operation that reads an application buffer.
pub(super) enum WriteOp<'a> {
    Put(Address),
    /// With the notification's tag.
    PutNotify(Address, u32),
    /// A noncontiguous put or an accumulate, of the part of the buffer that the layout selects.
    Vector(ElementOp, Option<&'a Layout>, Place<'a>),
}

/// An operation that fills an application buffer.
pub(super) enum ReadOp<'a> {
    Get(Address),
    /// A get into the part of the buffer that the layout selects.
    Vector(&'a Layout, Place<'a>),
}

impl Epoch {
    #[inline(always)]
    pub(super) fn write_blocking(&self, data: &[u8], op: WriteOp) -> Result<()> {
        // SAFETY: the borrow of `data` lasts until the wait has returned.
        self.wait(unsafe { self.start_write(CompletionMode::Blocking, Span::of(data), op) }?)
    }

    #[inline(always)]
    pub(super) fn read_blocking(&self, buffer: &mut [u8], op: ReadOp) -> Result<()> {
        // SAFETY: the borrow of `buffer` lasts until the wait has returned.
        self.wait(unsafe { self.start_read(CompletionMode::Blocking, Span::of_mut(buffer), op) }?)
    }

    #[inline(always)]
    pub(super) fn write_owned<B: SendBuffer>(
        &self,
        data: B,
        op: WriteOp,
    ) -> Result<Request<B>, Failed<B>> {
        let data = MaybeDangling::new(data);
        // SAFETY: the request owns `data` until the operation has completed.
        let start_result = unsafe { self.start_write(CompletionMode::Remote, data.as_span(), op) };
        self.rma.engine_ref().try_create_request(start_result, data)
    }

    #[inline(always)]
    pub(super) fn read_owned<B: RecvBuffer>(
        &self,
        buffer: B,
        op: ReadOp,
    ) -> Result<Request<B>, Failed<B>> {
        let mut buffer = MaybeDangling::new(buffer);
        // SAFETY: the request owns `buffer` until the operation has completed.
        let start_result =
            unsafe { self.start_read(CompletionMode::Remote, buffer.as_mut_span(), op) };
        self.rma.engine_ref().try_create_request(start_result, buffer)
    }

    pub(super) fn write_scoped<'scope, T: Pod>(
        &self,
        scope: &Scope<'scope, '_>,
        data: &'scope [T],
        op: WriteOp,
    ) -> Result<Scoped<'scope, &'scope [T]>> {
        // SAFETY: `scope` borrows `data` until the operation, which this closure starts, has
        // completed.
        unsafe {
            self.rma.engine_ref().start_in_scope(scope, data, |data| {
                self.start_write(CompletionMode::Remote, Span::of(data), op)
            })
        }
    }

    pub(super) fn read_scoped<'scope, T: Pod>(
        &self,
        scope: &Scope<'scope, '_>,
        buffer: &'scope mut [T],
        op: ReadOp,
    ) -> Result<Scoped<'scope, &'scope mut [T]>> {
        // SAFETY: `scope` borrows `buffer` until the operation, which this closure starts, has
        // completed.
        unsafe {
            self.rma.engine_ref().start_in_scope(scope, buffer, |buffer| {
                self.start_read(CompletionMode::Remote, Span::of_mut(buffer), op)
            })
        }
    }

    pub(super) fn get_accumulate_blocking(
        &self,
        data: &[u8],
        previous: &mut [u8],
        element_op: ElementOp,
        target: Place,
    ) -> Result<()> {
        let (mode, spans) = (CompletionMode::Blocking, [Span::of(data), Span::of_mut(previous)]);
        // SAFETY: both borrows last until the wait has returned.
        self.wait(unsafe { self.start_get_accumulate(mode, spans, element_op, target) }?)
    }

    #[expect(
        clippy::type_complexity,
        reason = "the request and error types of any operation, for two buffers"
    )]
    pub(super) fn get_accumulate_owned<S: SendBuffer, R: RecvBuffer>(
        &self,
        buffers: (S, R),
        element_op: ElementOp,
        target: Place,
    ) -> Result<Request<Kept<(S, R)>>, Failed<(S, R)>> {
        let mut buffers = MaybeDangling::new(buffers);
        let (mode, spans) = (CompletionMode::Remote, buffers.as_span_pair());
        // SAFETY: the request owns both buffers until the operation has completed.
        let start_result = unsafe { self.start_get_accumulate(mode, spans, element_op, target) };
        self.rma.engine_ref().try_create_kept_request(start_result, buffers)
    }

    /// # Safety
    /// `data` must stay readable until the returned operation completes.
    #[inline(always)]
    unsafe fn start_write(
        &self,
        mode: CompletionMode,
        data: Span,
        op: WriteOp,
    ) -> Result<StartResult> {
        // SAFETY: the caller keeps `data` readable until the operation completes.
        let source = unsafe { SourceBuffer::new(data) };
        match op {
            WriteOp::Put(address) => self.start_put(mode, source, address),
            WriteOp::PutNotify(address, tag) => self.start_put_notify(mode, source, address, tag),
            WriteOp::Vector(element_op, layout, target) => {
                let operands = match layout {
                    // SAFETY: the segments are inside `data`, which the caller keeps readable until
                    // the operation completes.
                    Some(layout) => unsafe { SourceSegments::new(Segments::new(data, layout)?) },
                    None => source.into(),
                };
                self.start_vector_op(
                    element_op,
                    mode,
                    operands,
                    DestinationBuffer::EMPTY.into(),
                    target,
                )
            }
        }
    }

    /// # Safety
    /// `buffer` must stay writable, and otherwise unused, until the returned operation completes.
    #[inline(always)]
    unsafe fn start_read(
        &self,
        mode: CompletionMode,
        buffer: Span,
        op: ReadOp,
    ) -> Result<StartResult> {
        match op {
            ReadOp::Get(address) => {
                // SAFETY: the caller keeps `buffer` writable until the operation completes.
                self.start_get(mode, unsafe { DestinationBuffer::new(buffer) }, address)
            }
            ReadOp::Vector(layout, target) => {
                // SAFETY: the segments are inside `buffer`, which the caller keeps writable until
                // the operation completes.
                let result = unsafe { DestinationSegments::new(Segments::new(buffer, layout)?) };
                self.start_vector_op(
                    ElementOp::GET,
                    mode,
                    SourceBuffer::EMPTY.into(),
                    result,
                    target,
                )
            }
        }
    }

    /// # Safety
    /// As for `start_write` with `data`, and for `start_read` with `previous`.
    unsafe fn start_get_accumulate(
        &self,
        mode: CompletionMode,
        [data, previous]: [Span; 2],
        element_op: ElementOp,
        target: Place,
    ) -> Result<StartResult> {
        // SAFETY: the caller keeps `data` readable and `previous` writable until the operation
        // completes.
        let (operands, result) =
            unsafe { (SourceBuffer::new(data), DestinationBuffer::new(previous)) };
        self.start_vector_op(element_op, mode, operands.into(), result.into(), target)
    }
}
