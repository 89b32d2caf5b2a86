//! Turns the buffers of the safe point-to-point calls into buffers that are valid until their
//! operation completes. There are three arguments for that:
//!
//! - A blocking call borrows its buffer, and waits for the operation before it returns. Nothing
//!   unwinds in between: a panic under the engine lock aborts, and those of wakers and destructors
//!   are caught.
//! - A request owns its buffer. It releases the buffer only after completion, also if it is dropped
//!   or freed.
//! - A [`Scope`] borrows its buffers, and waits for every registered operation before it ends.

use bytemuck::Pod;
use farside_core::{
    Buffer, DestinationBuffer, DestinationSegments, Layout, Result, Segments, SourceBuffer,
    SourceSegments, Span,
};

use super::recv::get_element_size;
use super::requeue::{DroppedBuffer, Received};
use super::{
    Communicator, Failed, Given, MaybeDangling, Message, RecvBuffer, Request, Scope, Scoped,
    SendBuffer, Source, Status, Tag,
};
use crate::engine::{OpId, OpResult, StartResult, StartState};
use crate::group::Member;
use crate::matching::{Envelope, MatchSpec};
use crate::protocol::{OnDrop, Receipt, SendMode};
use crate::runtime::{EngineRef, ExecutionMode};

impl Communicator {
    #[inline]
    pub(super) fn send_bytes(&self, data: &[u8], to: usize, tag: u32) -> Result<()> {
        // SAFETY: `data` is borrowed until the wait below returns.
        let source = unsafe { SourceBuffer::new(Span::of(data)) };
        self.engine_ref().wait(self.start_send(source, to, tag, SendMode::Blocking)?).map(drop)
    }

    #[inline]
    pub(super) fn send_borrowed<T: Pod>(
        &self,
        data: &[T],
        layout: Option<&Layout>,
        to: usize,
        tag: u32,
        mode: SendMode,
    ) -> Result<()> {
        let segments = select_segments(Span::of(data), layout)?;
        // SAFETY: `segments` is a part of `data`, which is borrowed until the wait below returns.
        let source = unsafe { SourceSegments::new(segments) };
        self.engine_ref().wait(self.start_send(source, to, tag, mode)?).map(drop)
    }

    #[inline(always)]
    pub(super) fn recv_contiguous<T: Pod>(
        &self,
        buffer: &mut [T],
        spec: MatchSpec,
    ) -> Result<Status> {
        // SAFETY: `buffer` is borrowed exclusively until the wait below returns.
        let destination = unsafe { DestinationBuffer::new(Span::of_mut(buffer)) };
        let started = self.engine_ref().with_locked(
            #[inline(always)]
            |state| state.start_traced_blocking_recv(destination, spec),
        );
        let op_result = match started.state() {
            StartState::Completed(op_result) => op_result,
            StartState::Pending(id) => self.engine_ref().block_on(id)?,
        };
        Status::from(op_result).check_elements(size_of::<T>())
    }

    pub(super) fn recv_noncontiguous<T: Pod>(
        &self,
        buffer: &mut [T],
        layout: &Layout,
        spec: MatchSpec,
    ) -> Result<Status> {
        let segments = Segments::new(Span::of_mut(buffer), layout)?;
        let element_size = get_element_size::<T>(&segments);
        // SAFETY: `segments` is a part of `buffer`, which is borrowed exclusively until the wait
        // below returns.
        let started = self.start_recv(unsafe { DestinationSegments::new(segments) }, spec);
        Status::from(self.engine_ref().wait(started)?).check_elements(element_size)
    }

    #[inline]
    pub(super) fn sendrecv_slices<T: Pod, U: Pod>(
        &self,
        (data, to, tag): (&[T], usize, u32),
        (buffer, spec): (&mut [U], MatchSpec),
    ) -> Result<Status> {
        // SAFETY: both slices are borrowed until `sendrecv_segments` has waited for both
        // operations.
        let (source, destination) = unsafe {
            (SourceBuffer::new(Span::of(data)), DestinationBuffer::new(Span::of_mut(buffer)))
        };
        self.sendrecv_segments((source.into(), to, tag), (destination.into(), spec))
    }

    pub(super) fn sendrecv_layouts<T: Pod>(
        &self,
        buffer: &mut [T],
        (send_layout, to, tag): (&Layout, usize, u32),
        (recv_layout, spec): (&Layout, MatchSpec),
    ) -> Result<Status> {
        let span = Span::of_mut(buffer);
        let (source, destination) =
            (Segments::new(span, send_layout)?, Segments::new(span, recv_layout)?);
        let element_size = get_element_size::<T>(&destination);
        // SAFETY: `buffer` is borrowed exclusively until `sendrecv_segments` has waited for both
        // operations. The parts may overlap, but no copy has one as source and the other as
        // destination: a blocking send to oneself is buffered before the receive starts.
        let (source, destination) =
            unsafe { (SourceSegments::new(source), DestinationSegments::new(destination)) };
        self.sendrecv_segments((source, to, tag), (destination, spec))?.check_elements(element_size)
    }

    /// Returns only after both operations have completed.
    #[inline]
    fn sendrecv_segments(
        &self,
        (source, to, tag): (SourceSegments<'static>, usize, u32),
        (destination, spec): (DestinationSegments<'static>, MatchSpec),
    ) -> Result<Status> {
        let engine_ref = self.engine_ref();
        let send = self.start_send(source, to, tag, SendMode::Blocking)?;
        let receive =
            engine_ref.with_locked(|state| state.start_traced_blocking_recv(destination, spec));
        let send_result = engine_ref.wait(send);
        if let (Err(_), Some(id)) = (&send_result, receive.pending_id()) {
            engine_ref.with_locked(|state| state.engine.cancel_receive(id));
        }
        send_result.and(engine_ref.wait(receive)).map(Status::from)
    }

    #[inline(always)]
    pub(super) fn create_send_request<B: SendBuffer>(
        &self,
        data: B,
        layout: Option<&Layout>,
        to: usize,
        tag: u32,
        mode: SendMode,
    ) -> Result<Request<B>, Failed<B>> {
        let owned = MaybeDangling::new(data);
        let started = match select_segments(owned.as_span(), layout) {
            Ok(segments) => {
                // SAFETY: `segments` is a part of `owned`, which the request keeps until completion.
                let source = unsafe { SourceSegments::new(segments) };
                self.start_send(source, to, tag, mode)
            }
            Err(error) => Err(error),
        };
        Request::try_new(self.engine_ref(), started, owned)
    }

    pub(super) fn create_cancellable_send_request<B: SendBuffer>(
        &self,
        data: B,
        to: usize,
        tag: u32,
    ) -> Result<(Request<B>, Receipt), Failed<B>> {
        let owned = MaybeDangling::new(data);
        // SAFETY: the request keeps `owned` until completion.
        let source = unsafe { SourceBuffer::new(owned.as_span()) };
        match self.start_cancellable_send(|| source.into(), to, tag) {
            Ok((started, receipt)) => {
                Ok((Request::new(self.engine_ref(), started, owned), receipt))
            }
            Err(error) => Err(Failed { error, buffer: owned.into_inner() }),
        }
    }

    pub(super) fn create_owned_send_request<T: Pod + Send>(
        &self,
        buffer: Buffer<T>,
        to: Member,
        envelope: Envelope,
    ) -> Request<Given<T>> {
        let (span, mut is_shared) = (buffer.span(), false);
        let started = self.engine_ref().with_locked(|state| {
            state.engine.trace_send(
                (to.peer, envelope, span.len()),
                SendMode::Nonblocking,
                |engine| {
                    // SAFETY: the span and the descriptor are those of `buffer`. The request keeps
                    // it until completion, and returns it only if the receiver cannot have taken
                    // it.
                    let result = unsafe {
                        engine.start_send_owned(
                            SourceBuffer::new(span),
                            buffer.export(),
                            to,
                            envelope,
                        )
                    };
                    is_shared = result.1;
                    result.0
                },
            )
        });
        Request::new(self.engine_ref(), started, MaybeDangling::new(Given { buffer, is_shared }))
    }

    #[inline(always)]
    pub(super) fn create_recv_request<B: RecvBuffer>(
        &self,
        buffer: B,
        layout: Option<&Layout>,
        from: Source,
        tag: Tag,
    ) -> Result<Request<B>, Failed<B>> {
        let spec = match self.create_match_spec(from, tag) {
            Ok(spec) => spec,
            Err(error) => return Err(Failed { error, buffer }),
        };
        // SAFETY: the request owns `buffer`, and its destructor keeps it for the `DroppedReceive`.
        let on_drop = unsafe { select_drop_action(&buffer) };
        let mut owned = MaybeDangling::new(buffer);
        let segments = match select_segments(owned.as_mut_span(), layout) {
            Ok(segments) => segments,
            Err(error) => return Err(Failed { error, buffer: owned.into_inner() }),
        };
        let checks_elements = layout.is_none() || get_element_size::<B::Element>(&segments) > 1;
        // SAFETY: `segments` is a part of `owned`, which the request keeps until completion.
        let destination = unsafe { DestinationSegments::new(segments) };
        Ok(self
            .start_recv_request(destination, spec, on_drop, owned)
            .with_element_check(checks_elements))
    }
}

impl Message {
    pub(super) fn create_recv_request<B: RecvBuffer>(self, buffer: B) -> Request<B> {
        // SAFETY: the request owns `buffer`, and its destructor keeps it for the `DroppedReceive`.
        let on_drop = unsafe { select_drop_action(&buffer) };
        let mut owned = MaybeDangling::new(buffer);
        // SAFETY: the request keeps `owned` until completion.
        let destination = unsafe { DestinationBuffer::new(owned.as_mut_span()) };
        Request::new(&self.engine_ref, self.start_recv(destination.into(), on_drop), owned)
            .with_element_check(true)
    }

    /// The future must be run to completion, by [`run_blocking`](crate::runtime::run_blocking) or
    /// as a task.
    pub(super) async fn recv_into<T: Pod>(
        self,
        mode: ExecutionMode,
        buffer: &mut [T],
    ) -> Result<Status> {
        // SAFETY: this future borrows `buffer` exclusively, and neither execution mode drops a
        // future before it has completed.
        let destination = unsafe { DestinationBuffer::new(Span::of_mut(buffer)) };
        let started = self.start_recv(destination.into(), OnDrop::Discard);
        mode.wait(&self.engine_ref, started).await.map(Status::from)
    }
}

impl<'scope> Scope<'scope, '_> {
    #[inline(always)]
    pub(super) fn start_send<T: Pod>(
        &self,
        data: &'scope [T],
        layout: Option<&Layout>,
        to: usize,
        tag: u32,
        mode: SendMode,
    ) -> Result<Scoped<'scope, &'scope [T]>> {
        let segments = select_segments(Span::of(data), layout)?;
        // SAFETY: `data` is borrowed for `'scope`, and the operation is registered below.
        let source = unsafe { SourceSegments::new(segments) };
        let started = self.communicator().start_send(source, to, tag, mode)?;
        Ok(self.register_operation(started, MaybeDangling::new(data), 1))
    }

    #[inline(always)]
    pub(super) fn start_recv<T: Pod>(
        &self,
        buffer: &'scope mut [T],
        layout: Option<&Layout>,
        from: Source,
        tag: Tag,
    ) -> Result<Scoped<'scope, &'scope mut [T]>> {
        let spec = self.communicator().create_match_spec(from, tag)?;
        let mut borrowed = MaybeDangling::new(buffer);
        let segments = select_segments(Span::of_mut(borrowed.get_mut()), layout)?;
        let element_size =
            if layout.is_some() { get_element_size::<T>(&segments) } else { size_of::<T>() };
        // SAFETY: `buffer` is borrowed exclusively for `'scope`, and the operation is registered
        // below.
        let destination = unsafe { DestinationSegments::new(segments) };
        Ok(self.register_operation(
            self.communicator().start_recv(destination, spec),
            borrowed,
            element_size,
        ))
    }
}

/// Releases operation `id` without waiting. `buffer` is dropped after the operation has
/// completed, and after the message of a receive has been copied out of it.
#[cold]
pub(super) fn release_dropped_operation(
    engine_ref: &EngineRef,
    id: OpId,
    buffer: Box<dyn DroppedBuffer>,
) {
    engine_ref.owner_process().run_destructor(|| requeue_or_release(engine_ref, id, buffer));
}

fn requeue_or_release(engine_ref: &EngineRef, id: OpId, mut buffer: Box<dyn DroppedBuffer>) {
    // SAFETY: the task below owns `dropped` until operation `id` has completed.
    let dropped = engine_ref.with_locked(|state| unsafe { state.engine.start_requeue(id) });
    let Some(mut dropped) = dropped else {
        return engine_ref.with_locked(|state| state.engine.release(id, Some(buffer)));
    };
    let task_engine_ref = engine_ref.clone();
    let task = engine_ref.spawn(async move {
        let engine_ref = task_engine_ref;
        let result = ExecutionMode::Task.wait(&engine_ref, StartResult::pending(id)).await;
        let received = buffer
            .take_received()
            // SAFETY: the wait has returned `result`, so the receive has completed.
            .unwrap_or_else(|| unsafe { dropped.copy_message(result) }.map(Received::Data));
        let complete =
            |data| engine_ref.with_locked(|state| state.engine.complete_requeue(&dropped, data));
        match received {
            Ok(Received::Matched(message)) => message.requeue(&dropped),
            Ok(Received::Data(data)) => complete(Ok(data)),
            Err(error) => complete(Err(error)),
        }
        // `dropped` points into `buffer`.
        drop(dropped);
        drop(buffer);
        Ok(OpResult::NONE)
    });
    if let Some(task) = task.pending_id() {
        engine_ref.with_locked(|state| state.engine.release(task, None));
    }
}

/// Returns the part of `span` that `layout` selects, or all of it.
#[inline(always)]
fn select_segments(span: Span, layout: Option<&Layout>) -> Result<Segments> {
    match layout {
        Some(layout) => Segments::new(span, layout),
        None => Ok(span.into()),
    }
}

/// Requeueing copies the message out of `buffer` after completion, so `buffer` must own its
/// elements.
///
/// # Safety
/// The result is only for a receive into `buffer`, which must be kept, unused, until the receive's
/// result is taken or its `DroppedReceive` is dropped.
#[inline]
unsafe fn select_drop_action(buffer: &impl RecvBuffer) -> OnDrop {
    // SAFETY: elements that `buffer` owns are valid for as long as it is kept.
    if buffer.owns_elements() { unsafe { OnDrop::requeue() } } else { OnDrop::Discard }
}
