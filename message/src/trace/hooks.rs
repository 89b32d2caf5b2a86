//! The calls at the API boundary. Each wraps one entry point of the engine, and costs one branch if
//! the rank is not traced.

use farside_core::{DestinationSegments, Rank, SourceSegments};

use super::{MessageInfo, TraceEvent};
use crate::engine::deferred::DeferredAction;
use crate::engine::service::State;
use crate::engine::{Engine, OpId, StartResult, StartState};
use crate::group::Member;
use crate::matching::{Envelope, MatchSpec, Pattern};
use crate::protocol::{OnDrop, Receipt, SendMode};

impl Engine {
    /// [`Engine::start_send`], traced.
    #[inline(always)]
    pub(crate) fn start_traced_send(
        &mut self,
        data: impl Into<SourceSegments<'static>>,
        to: Member,
        envelope: Envelope,
        mode: SendMode,
    ) -> StartResult {
        let data = data.into();
        if self.tracer.is_enabled() {
            // Passing `data` itself would keep it in memory on the fast path too.
            let data = data.contiguous().map_or(data, Into::into);
            return self.start_traced_send_slow(data, to, envelope, mode);
        }
        self.start_send(data, to, envelope, mode)
    }

    #[cold]
    #[inline(never)]
    fn start_traced_send_slow(
        &mut self,
        data: SourceSegments<'static>,
        to: Member,
        envelope: Envelope,
        mode: SendMode,
    ) -> StartResult {
        self.trace_send((to.peer, envelope, data.len()), mode, |engine| {
            engine.start_send(data, to, envelope, mode)
        })
    }

    /// [`Engine::start_cancellable_send`], traced.
    #[inline(always)]
    pub(crate) fn start_traced_cancellable_send(
        &mut self,
        data: SourceSegments<'static>,
        to: Member,
        envelope: Envelope,
    ) -> (StartResult, Receipt) {
        if self.tracer.is_enabled() {
            // Returned in registers, unlike a tuple that the fast path would then share.
            let mut receipt = Receipt::default();
            // Passing `data` itself would keep it in memory on the fast path too.
            let data = data.contiguous().map_or(data, Into::into);
            let started = self.start_traced_cancellable_send_slow(data, to, envelope, &mut receipt);
            return (started, receipt);
        }
        self.start_cancellable_send(data, to, envelope)
    }

    #[cold]
    #[inline(never)]
    fn start_traced_cancellable_send_slow(
        &mut self,
        data: SourceSegments<'static>,
        to: Member,
        envelope: Envelope,
        receipt: &mut Receipt,
    ) -> StartResult {
        self.trace_send((to.peer, envelope, data.len()), SendMode::Nonblocking, |engine| {
            let started;
            (started, *receipt) = engine.start_cancellable_send(data, to, envelope);
            started
        })
    }

    /// [`Engine::start_send_without_payload`], traced as the empty message that it is.
    #[cold]
    pub(crate) fn start_traced_send_without_payload(
        &mut self,
        len: usize,
        to: Member,
        envelope: Envelope,
    ) -> StartResult {
        self.trace_send((to.peer, envelope, 0), SendMode::Nonblocking, |engine| {
            engine.start_send_without_payload(len, to, envelope)
        })
    }

    /// Runs `start`, and traces the send of `len` bytes that it starts.
    #[inline]
    pub(crate) fn trace_send(
        &mut self,
        (to, envelope, len): (Rank, Envelope, usize),
        mode: SendMode,
        start: impl FnOnce(&mut Self) -> StartResult,
    ) -> StartResult {
        if !self.tracer.is_enabled() {
            return start(self);
        }
        std::hint::cold_path();
        let (context, tag) = (envelope.context, Some(envelope.tag()));
        let message = MessageInfo {
            is_send: true,
            peer: Some(to),
            context,
            tag,
            len: Some(len),
            sources: None,
        };
        self.tracer.record_event(TraceEvent::CallStarted);
        let started = start(self);
        if mode == SendMode::Blocking && to == self.rank_context().rank {
            self.tracer.record_event(TraceEvent::MessageBuffered(message));
            self.tracer.record_event(TraceEvent::CallCompleted);
            self.apply_trace_backpressure();
            return started;
        }
        self.complete_traced_call(message, started)
    }

    /// [`Engine::start_recv`], traced.
    #[inline(always)]
    pub(crate) fn start_traced_recv(
        &mut self,
        destination: impl Into<DestinationSegments<'static>>,
        spec: MatchSpec,
        on_drop: OnDrop,
    ) -> StartResult {
        if self.tracer.is_enabled() {
            return self.forward_traced_recv(destination.into(), spec, on_drop);
        }
        self.start_recv(destination, spec, on_drop)
    }

    /// Passes new values to the slow path. Passing `destination` and `spec` themselves would keep
    /// them in memory on the fast path too.
    #[inline(always)]
    fn forward_traced_recv(
        &mut self,
        destination: DestinationSegments<'static>,
        MatchSpec { pattern, peer }: MatchSpec,
        on_drop: OnDrop,
    ) -> StartResult {
        std::hint::cold_path();
        let destination =
            destination.into_contiguous().map_or_else(|segments| segments, Into::into);
        self.start_traced_recv_slow(destination, pattern, peer, on_drop)
    }

    #[cold]
    #[inline(never)]
    fn start_traced_recv_slow(
        &mut self,
        destination: DestinationSegments<'static>,
        pattern: Pattern,
        peer: Option<Rank>,
        on_drop: OnDrop,
    ) -> StartResult {
        let spec = MatchSpec { pattern, peer };
        let message = self.describe_recv(spec, Some(destination.len()));
        self.tracer.record_event(TraceEvent::CallStarted);
        let started = self.start_recv(destination, spec, on_drop);
        self.complete_traced_call(message, started)
    }

    /// Traces the matched probe that has just `started` as a receive of any length. Returns what
    /// the caller must wait for.
    #[inline]
    pub(crate) fn trace_matched_probe(
        &mut self,
        spec: MatchSpec,
        started: StartResult,
    ) -> StartResult {
        if !self.tracer.is_enabled() {
            return started;
        }
        let message = self.describe_recv(spec, None);
        self.tracer.record_event(TraceEvent::CallStarted);
        self.complete_traced_call(message, started)
    }

    fn describe_recv(
        &mut self,
        MatchSpec { pattern, peer }: MatchSpec,
        len: Option<usize>,
    ) -> MessageInfo {
        let (context, tag) = (pattern.context(), pattern.tag());
        let sources = self.get_group(context).filter(|_| peer.is_none()).cloned();
        MessageInfo { is_send: false, peer, context, tag, len, sources }
    }

    /// An operation that has completed immediately is added to the table, so that taking its result
    /// is traced too.
    #[cold]
    fn complete_traced_call(
        &mut self,
        message: MessageInfo,
        mut started: StartResult,
    ) -> StartResult {
        if !self.tracer.is_part_of_collective(&message) {
            let id = match started.state() {
                StartState::Completed(op_result) => self.start_completed(op_result),
                StartState::Pending(id) => id,
            };
            self.tracer.start_message(id, message);
            started = StartResult::pending(id);
        }
        self.tracer.record_event(TraceEvent::CallCompleted);
        self.apply_trace_backpressure();
        started
    }

    /// If the sink is over its memory limit, makes the current thread wait for it after unlocking
    /// the engine. Call when a message, collective or wait starts. Completions need no call: each
    /// follows a start, and the progress thread cannot take over from a thread that is polling.
    #[cold]
    pub(crate) fn apply_trace_backpressure(&mut self) {
        if let Some(wait) = self.tracer.get_backpressure() {
            self.deferred.push(DeferredAction::Backpressure(wait));
        }
    }

    /// Traces the completed operation `id`, which is about to leave the table.
    #[cold]
    #[inline(never)]
    pub(crate) fn trace_completion(&mut self, id: OpId) {
        let result = self.get_result(id);
        self.tracer.record_event(TraceEvent::CallStarted);
        self.tracer.complete_operation(id, result);
        self.tracer.record_event(TraceEvent::CallCompleted);
    }

    /// Records the last events of a rank that has finalized. No operation may be pending.
    pub(crate) fn trace_finalize(&mut self) {
        for id in self.tracer.list_pending_operations() {
            let result = self.get_result(id);
            self.tracer.complete_operation(id, result);
        }
        self.tracer.record_event(TraceEvent::Finalized);
    }
}

impl State {
    /// [`State::start_blocking_recv`], traced.
    #[inline(always)]
    pub(crate) fn start_traced_blocking_recv(
        &mut self,
        destination: impl Into<DestinationSegments<'static>>,
        spec: MatchSpec,
    ) -> StartResult {
        if self.engine.tracer.is_enabled() {
            return self.engine.forward_traced_recv(destination.into(), spec, OnDrop::Discard);
        }
        self.start_blocking_recv(destination, spec)
    }
}
