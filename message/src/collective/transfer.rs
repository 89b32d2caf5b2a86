//! The sends and receives of a collective's steps.
//!
//! A transfer starts in the call that returns its future, or that adds it to a list of
//! [`PendingTransfers`]. That future or list borrows the buffer until the transfer is complete. The
//! constructors of [`Collective`] require that no future is dropped before it completes.

use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use farside_core::{
    DestinationBuffer, DestinationSegments, Result, Segments, SourceBuffer, SourceSegments, Span,
};
use smallvec::SmallVec;

use super::state::PayloadMode;
use super::{Collective, Operands};
use crate::engine::service::State;
use crate::engine::{OpId, OpResult, StartResult, StartState};
use crate::group::Member;
use crate::matching::{Envelope, MatchSpec, Pattern};
use crate::protocol::reducing_recv::{OperandLocation, RecvReduction};
use crate::protocol::{OnDrop, SendMode};
use crate::reduce_op::{Op, ScalarKind};
use crate::runtime::{ExecutionMode, suspend_task};

/// One send or receive, with the peer's rank in the group.
#[derive(Clone, Copy)]
pub(super) enum Transfer {
    Send { to: usize },
    Receive { from: usize, len: usize },
}

/// Transfers that are in flight, and that borrow their buffers for `'a`. Once it has one, the
/// algorithm must not unwind before [`Collective::wait_transfers`] has completed.
#[must_use = "the transfers must be waited for before their buffers are released"]
pub(crate) struct PendingTransfers<'a>(SmallVec<(OpId, Transfer), 2>, PhantomData<&'a mut [u8]>);

impl PendingTransfers<'_> {
    #[inline(always)]
    pub(crate) fn new() -> Self {
        Self(SmallVec::new(), PhantomData)
    }

    #[inline(never)]
    fn push(&mut self, id: OpId, transfer: Transfer) {
        self.0.push((id, transfer));
    }
}

/// Waits for one send or receive, and records its result.
#[must_use = "the transfer must be waited for before its buffer is released"]
pub(super) struct TransferWait<'a> {
    collective: &'a mut Collective,
    started: StartResult,
    transfer: Transfer,
}

impl Future for TransferWait<'_> {
    type Output = ();

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<()> {
        let Self { collective, started, transfer } = self.get_mut();
        match started.state() {
            StartState::Completed(op_result) => collective.record_result(Ok(op_result), *transfer),
            StartState::Pending(id) => return collective.poll_transfer(id, *transfer),
        }
        Poll::Ready(())
    }
}

/// Single transfers.
impl Collective {
    #[inline(always)]
    pub(super) fn send<'a>(&'a mut self, to: usize, data: &'a [u8]) -> TransferWait<'a> {
        // SAFETY: the result borrows `data` until it has waited for the send.
        let send = unsafe { self.start_send_unchecked(Span::of(data), to) };
        self.wait_transfer(send, Transfer::Send { to })
    }

    #[inline(always)]
    pub(super) fn receive<'a>(&'a mut self, from: usize, buffer: &'a mut [u8]) -> TransferWait<'a> {
        self.receive_during(from, buffer, |_| {})
    }

    /// [`Collective::receive`] that runs `after_start` before it waits. That must not panic.
    #[inline(always)]
    pub(super) fn receive_during<'a>(
        &'a mut self,
        from: usize,
        buffer: &'a mut [u8],
        after_start: impl FnOnce(&mut Self),
    ) -> TransferWait<'a> {
        let len = buffer.len();
        // SAFETY: the result borrows `buffer` until it has waited for the receive.
        let receive = unsafe { self.start_recv_unchecked(Span::of_mut(buffer), from) };
        after_start(self);
        self.wait_transfer(receive, Transfer::Receive { from, len })
    }

    #[inline(always)]
    pub(super) fn sendrecv<'a>(
        &'a mut self,
        (to, data): (usize, &'a [u8]),
        (from, buffer): (usize, &'a mut [u8]),
    ) -> impl Future<Output = ()> {
        // SAFETY: the result borrows `data` until it has waited for the send.
        let mut send_id = unsafe { self.start_send_unchecked(Span::of(data), to) }.pending_id();
        let mut receive = self.receive(from, buffer);
        poll_fn(
            #[inline(always)]
            move |context| {
                if let Some(id) = send_id {
                    ready!(receive.collective.poll_transfer(id, Transfer::Send { to }));
                    send_id = None;
                }
                Pin::new(&mut receive).poll(context)
            },
        )
    }

    /// Whether [`Collective::receive_and_reduce`] may be used, and can save a copy.
    pub(super) fn can_reduce_in_receive(&self, from: usize) -> bool {
        let peer = self.group.get_job_rank(from);
        self.payload_mode == PayloadMode::Data
            && !self.engine_ref.is_traced()
            && self
                .engine_ref
                .with_locked(|state| state.engine.capabilities(peer).has_shared_memory)
    }

    /// A receive followed by [`Collective::combine_received`], in one pass over the data where
    /// possible. With `write_back`, the message must be from [`Collective::start_staged_send`], and
    /// the flag is set if the result has also been written to that send's buffer.
    pub(super) fn receive_and_reduce<'a>(
        &'a mut self,
        from: usize,
        (operands, scratch): (Operands<'a, u8>, &'a mut [u8]),
        (builtin, is_received_left): ((Op, ScalarKind), bool),
        write_back: Option<&'a mut bool>,
    ) -> TransferWait<'a> {
        let len = operands.result.len();
        let location = match operands.input {
            Some(input) => OperandLocation::Input(Span::of(&input[..len])),
            None => OperandLocation::Scratch(Span::of_mut(&mut scratch[..len])),
        };
        let write_back = write_back.map(|flag| Span::of_mut(std::slice::from_mut(flag)));
        let (result, spec) = (Span::of_mut(operands.result), self.create_match_spec(from));
        // SAFETY: the returned future borrows both buffers and the flag until it has waited for the
        // receive. `start_staged_send` lets the receiver write its buffer.
        let reduction = unsafe {
            RecvReduction::new(builtin, is_received_left, (result, location), write_back)
        };
        let started = self.start_checked(|state| state.engine.start_reducing_recv(reduction, spec));
        self.wait_transfer(started, Transfer::Receive { from, len })
    }

    /// [`Collective::receive`] that also accepts an empty message. Returns false if the
    /// message is empty.
    pub(super) async fn receive_or_empty(&mut self, from: usize, buffer: &mut [u8]) -> bool {
        let transfer = Transfer::Receive { from, len: buffer.len() };
        // SAFETY: this future borrows `buffer` until it has waited for the receive.
        let result = match unsafe { self.start_recv_unchecked(Span::of_mut(buffer), from) }.state()
        {
            StartState::Completed(op_result) => Ok(op_result),
            StartState::Pending(id) => poll_fn(|_| self.poll_operation(id, transfer)).await,
        };
        if result.as_ref().is_ok_and(|op_result| op_result.value == 0) {
            return false;
        }
        self.record_result(result, transfer);
        true
    }

    /// [`Collective::receive`] that returns its error instead of failing the collective.
    pub(super) async fn try_receive(&mut self, from: usize, buffer: &mut [u8]) -> Result<()> {
        // SAFETY: this future borrows `buffer` until it has waited for the receive.
        let receive = unsafe { self.start_recv_unchecked(Span::of_mut(buffer), from) };
        self.mode.wait(&self.engine_ref, receive).await.map(drop)
    }

    #[inline(always)]
    fn wait_transfer(&mut self, started: StartResult, transfer: Transfer) -> TransferWait<'_> {
        TransferWait { collective: self, started, transfer }
    }

    #[inline(never)]
    fn poll_transfer(&mut self, id: OpId, transfer: Transfer) -> Poll<()> {
        self.poll_operation(id, transfer).map(|result| self.record_result(result, transfer))
    }

    /// One poll of operation `id`. If its wait stalls, the engine compares signatures with the peer.
    #[inline(always)]
    fn poll_operation(&mut self, id: OpId, transfer: Transfer) -> Poll<Result<OpResult>> {
        let result = self.engine_ref.with_locked(
            #[inline(always)]
            |State { engine, .. }| {
                let result = engine.take_result(id);
                if let (None, Some(key)) = (&result, self.active_key) {
                    let (Transfer::Send { to: rank } | Transfer::Receive { from: rank, .. }) =
                        transfer;
                    let peer = self.group.get_job_rank(rank);
                    engine.contexts.collectives_mut().record_wait(key, peer, self.is_last_step);
                }
                result
            },
        );
        match (result, self.mode) {
            (Some(result), _) => Poll::Ready(result),
            (None, ExecutionMode::Blocking) => Poll::Ready(self.engine_ref.block_on(id)),
            (None, ExecutionMode::Task) => suspend_task(id),
        }
    }
}

/// Concurrent transfers.
impl Collective {
    #[inline(always)]
    pub(super) fn start_send<'a>(
        &self,
        pending: &mut PendingTransfers<'a>,
        to: usize,
        data: &'a [u8],
    ) {
        // SAFETY: `pending` borrows `data` until it has been waited for.
        if let Some(id) = unsafe { self.start_send_unchecked(Span::of(data), to) }.pending_id() {
            pending.push(id, Transfer::Send { to });
        }
    }

    /// [`Collective::start_send`] of a buffer that the receiver may overwrite through a mapping. The
    /// send is synchronous, since an eager message would not be mapped.
    pub(super) fn start_staged_send<'a>(
        &mut self,
        pending: &mut PendingTransfers<'a>,
        to: usize,
        data: &'a mut [u8],
    ) {
        // SAFETY: `pending` borrows `data` until it has been waited for. The receiver writes a byte
        // only after it has read it, and no other scheme then reads that byte. No write follows
        // the wait: once its RTS is sent, a send completes or fails only on `FIN`, on `REJECT`, or on
        // the `Disconnected` event, which revokes the receiver's writes.
        let source = unsafe { SourceBuffer::new(Span::of_mut(data)) };
        let started = self.start_send_segments(source, to, SendMode::Synchronous);
        self.add_transfer(pending, started, Transfer::Send { to });
    }

    #[inline(always)]
    pub(super) fn start_recv<'a>(
        &mut self,
        pending: &mut PendingTransfers<'a>,
        from: usize,
        buffer: &'a mut [u8],
    ) {
        let transfer = Transfer::Receive { from, len: buffer.len() };
        // SAFETY: `pending` borrows `buffer` until it has been waited for.
        let started = unsafe { self.start_recv_unchecked(Span::of_mut(buffer), from) };
        self.add_transfer(pending, started, transfer);
    }

    #[inline(always)]
    fn add_transfer(
        &mut self,
        pending: &mut PendingTransfers,
        started: StartResult,
        transfer: Transfer,
    ) {
        match started.state() {
            StartState::Completed(op_result) => self.record_result(Ok(op_result), transfer),
            StartState::Pending(id) => pending.push(id, transfer),
        }
    }

    /// Waits for all of `pending`, and records their results.
    #[inline(always)]
    pub(crate) fn wait_transfers(
        &mut self,
        pending: &mut PendingTransfers,
    ) -> impl Future<Output = ()> {
        poll_fn(
            #[inline(always)]
            move |_| match pending.0.is_empty() {
                true => Poll::Ready(()),
                false => self.poll_transfers(pending),
            },
        )
    }

    /// The latest transfer usually completes last, so a task that starts there is resumed once.
    #[inline(never)]
    fn poll_transfers(&mut self, pending: &mut PendingTransfers) -> Poll<()> {
        while let Some(&(id, transfer)) = pending.0.last() {
            ready!(self.poll_transfer(id, transfer));
            pending.0.pop();
        }
        Poll::Ready(())
    }

    pub(super) async fn wait_transfers_ignoring_errors(&mut self, pending: PendingTransfers<'_>) {
        for (id, _) in pending.0 {
            let _ = self.mode.wait(&self.engine_ref, StartResult::pending(id)).await;
        }
    }

    /// Starts all transfers of a collective of one step, and copies those between this rank and
    /// itself.
    ///
    /// # Safety
    /// Until `pending` has been waited for, the buffers of `sends` must stay readable and
    /// unchanged. Those of `receives` must stay writable, and must not be accessed otherwise.
    pub(crate) unsafe fn start_exchange(
        &mut self,
        pending: &mut PendingTransfers,
        sends: &[(usize, Segments)],
        receives: &[(usize, Segments)],
    ) {
        let rank = self.group.rank();
        for &(to, ref data) in sends.iter().filter(|send| send.0 != rank) {
            // SAFETY: the caller keeps `data` readable and unchanged until completion.
            let started = unsafe {
                match data.contiguous() {
                    Some(span) => self.start_send_unchecked(span, to),
                    None => self.start_send_segments(
                        SourceSegments::new(data.clone()),
                        to,
                        self.get_send_mode(),
                    ),
                }
            };
            self.add_transfer(pending, started, Transfer::Send { to });
        }
        // SAFETY: the caller guarantees the same of all buffers.
        unsafe { self.copy_local_parts(sends, receives) };
        for &(from, ref destination) in receives.iter().filter(|receive| receive.0 != rank) {
            // SAFETY: the caller grants exclusive access to `destination` until completion.
            let started = unsafe {
                match destination.contiguous() {
                    Some(span) => self.start_recv_unchecked(span, from),
                    None => self
                        .start_recv_segments(DestinationSegments::new(destination.clone()), from),
                }
            };
            self.add_transfer(pending, started, Transfer::Receive { from, len: destination.len() });
        }
        self.is_last_step = true;
    }

    /// Copies each of this rank's `sends` to itself into the corresponding one of `receives`.
    ///
    /// # Safety
    /// As for [`Collective::start_exchange`].
    #[inline(always)]
    unsafe fn copy_local_parts(
        &mut self,
        sends: &[(usize, Segments)],
        receives: &[(usize, Segments)],
    ) {
        let rank = self.group.rank();
        let is_local = |part: &&(usize, Segments)| part.0 == rank;
        let mut local_sends = sends.iter().filter(is_local);
        let mut local_receives = receives.iter().filter(is_local);
        loop {
            match (local_sends.next(), local_receives.next()) {
                (None, None) => break,
                (Some((_, data)), Some((_, destination)))
                    if data.len() == destination.len()
                        || self.accepts_shorter_messages && data.len() < destination.len() =>
                {
                    if self.payload_mode == PayloadMode::Data {
                        // SAFETY: the caller keeps `data` readable, `destination` writable and the
                        // two disjoint, and `data` fits in `destination`.
                        unsafe { data.copy_to(destination, 0..data.len()) };
                    }
                }
                (send, receive) => {
                    let [sent, expected] =
                        [send, receive].map(|part| part.map_or(0, |part| part.1.len()));
                    self.reject_length(rank, sent, expected);
                }
            }
        }
    }
}

/// The calls into the engine.
impl Collective {
    /// Runs `start` under the engine lock, unless a rank of the communicator has failed.
    #[inline(always)]
    fn start_checked(&self, start: impl FnOnce(&mut State) -> StartResult) -> StartResult {
        self.engine_ref.with_locked(
            #[inline(always)]
            move |state| match state.engine.check_collective(self.context) {
                Ok(()) => start(state),
                Err(error) => state.engine.start_failed(error),
            },
        )
    }

    /// # Safety
    /// `data` must stay readable and unchanged until the operation completes.
    #[inline(never)]
    unsafe fn start_send_unchecked(&self, data: Span, to: usize) -> StartResult {
        // SAFETY: the caller keeps `data` readable and unchanged until the send completes.
        self.start_send_segments(unsafe { SourceBuffer::new(data) }, to, self.get_send_mode())
    }

    #[inline(always)]
    fn get_send_mode(&self) -> SendMode {
        match self.mode {
            ExecutionMode::Blocking => SendMode::Blocking,
            ExecutionMode::Task => SendMode::Nonblocking,
        }
    }

    /// The envelope has the sender's rank in the job, since all subgroups that are being created
    /// share one context. `data` is converted under the lock: a closure that captures a value with
    /// a destructor is copied through memory.
    #[inline]
    fn start_send_segments(
        &self,
        data: impl Into<SourceSegments<'static>>,
        to: usize,
        send_mode: SendMode,
    ) -> StartResult {
        let to = Member { peer: self.group.get_job_rank(to), rank: to as u32 };
        let source = self.match_key.get_source(self.engine_ref.rank_context().rank);
        let envelope = Envelope::new(self.context, source, self.match_key.tag);
        self.start_checked(
            #[inline(always)]
            move |State { engine, .. }| match self.payload_mode {
                PayloadMode::Data => engine.start_traced_send(data, to, envelope, send_mode),
                PayloadMode::Omitted => {
                    engine.start_traced_send_without_payload(data.into().len(), to, envelope)
                }
                PayloadMode::Error => {
                    let error = self.error.as_ref().expect("`set_error` has recorded an error");
                    engine.send_collective_error(error, to.peer, envelope);
                    StartResult::completed(OpResult::NONE)
                }
            },
        )
    }

    /// # Safety
    /// `buffer` must stay writable, and must not be accessed otherwise, until the operation
    /// completes.
    #[inline(never)]
    unsafe fn start_recv_unchecked(&self, buffer: Span, from: usize) -> StartResult {
        // SAFETY: the caller grants exclusive access to `buffer` until completion.
        let destination = unsafe { DestinationBuffer::new(buffer) };
        let (spec, sender) = (self.create_match_spec(from), self.group.get_job_rank(from));
        self.start_checked(
            #[inline(always)]
            move |state| match self.mode {
                ExecutionMode::Task if !state.engine.tracer.is_enabled() => {
                    state.start_task_recv(destination, spec.pattern, sender)
                }
                // With a trace, this posts the receive without polling.
                _ => state.start_traced_blocking_recv(destination, spec),
            },
        )
    }

    #[inline(never)]
    fn start_recv_segments(
        &self,
        destination: DestinationSegments<'static>,
        from: usize,
    ) -> StartResult {
        let spec = self.create_match_spec(from);
        self.start_checked(|state| {
            state.engine.start_traced_recv(destination, spec, OnDrop::Discard)
        })
    }

    #[inline(always)]
    fn create_match_spec(&self, from: usize) -> MatchSpec {
        let peer = self.group.get_job_rank(from);
        let (source, tag) = (self.match_key.get_source(peer), self.match_key.tag);
        MatchSpec { pattern: Pattern::new(self.context, Some(source), Some(tag)), peer: Some(peer) }
    }
}
