//! Probes, which leave a message in the unexpected queue, and matched probes (`MPI_Mprobe`), which
//! move it to a slot. From there it is received, imported without a copy, or discarded.

use std::any::Any;

use farside_core::{DestinationSegments, Rank, Result};
use farside_transport::SendHint;

use crate::engine::Engine;
use crate::engine::operation::{OpState, RecvTarget};
use crate::engine::result::{OpId, OpResult, StartResult};
use crate::engine::service::State;
use crate::engine::wire;
use crate::matching::message::{MessageBody, UnexpectedMessage};
use crate::matching::{Envelope, MatchSpec, Pattern};
use crate::protocol::recv::OnDrop;
use crate::protocol::transfer::{HeapConsumer, Transfer, TransferBuffer, TransferPhase};

impl State {
    /// Runs `start`, which starts a probe for which the caller waits immediately. If no message is
    /// unexpected, it first polls for one frame, so that the probe usually needs no table entry.
    #[inline(always)]
    pub(crate) fn start_blocking_probe<R>(
        &mut self,
        spec: MatchSpec,
        start: impl FnOnce(&mut Engine) -> R,
    ) -> R {
        let mut incomplete_frame = None;
        if !self.engine.matching.has_unexpected() && self.may_poll_directly(spec) {
            self.engine.count_poll();
            self.spin_for_frame();
            match self.engine.router.poll_frame(&mut self.frame_guard) {
                // A matched probe that is posted first receives the rest without reassembly.
                Some(frame) if frame.remaining_len() > 0 => incomplete_frame = Some(frame),
                Some(frame) => self.engine.dispatch_polled_frame(&mut *self.handler, frame),
                None => {}
            }
        }
        let started = start(&mut self.engine);
        if let Some(frame) = incomplete_frame {
            self.engine.dispatch_polled_frame(&mut *self.handler, frame);
        }
        started
    }
}

impl Engine {
    #[inline(always)]
    fn peek_unexpected(&mut self, spec: MatchSpec) -> Option<OpResult> {
        if !self.matching.has_unexpected() {
            return None;
        }
        let (envelope, message) = self.matching.peek_unexpected(&spec.pattern)?;
        Some(envelope.to_result(message.body.len()))
    }

    /// The status of the earliest unexpected message that `spec` accepts.
    pub(crate) fn try_probe(&mut self, spec: MatchSpec) -> Result<Option<OpResult>> {
        match self.peek_unexpected(spec) {
            Some(result) => Ok(Some(result)),
            None => self.check_source(spec).map(|()| None),
        }
    }

    /// Completes when [`Engine::try_probe`] would find a message.
    #[inline(always)]
    pub(crate) fn start_probe(&mut self, spec: MatchSpec) -> StartResult {
        match self.peek_unexpected(spec) {
            Some(result) => StartResult::completed(result),
            None => self.post_probe(spec.pattern, spec.peer),
        }
    }

    #[inline(never)]
    fn post_probe(&mut self, pattern: Pattern, peer: Option<Rank>) -> StartResult {
        let spec = MatchSpec { pattern, peer };
        // A probe consumes no message, but it may consume the report of a failure.
        let id = self.add_probe(spec.peer);
        if self.check_source_or_fail(id, spec) {
            self.matching.post_probe(spec.pattern, id);
        }
        StartResult::pending(id)
    }

    /// Completes the probes that accept a message of `len` bytes, which is becoming unexpected.
    pub(crate) fn complete_probes(&mut self, envelope: Envelope, len: usize) {
        while let Some(id) = self.matching.take_posted_probe(&envelope) {
            self.set_result(id, envelope.to_result(len));
            self.complete_operation(id);
        }
    }

    /// Also returns the key of the probe's slot, for [`Engine::discard_matched_message`] to free
    /// after the operation has completed.
    #[inline]
    pub(crate) fn start_matched_probe(&mut self, spec: MatchSpec) -> (usize, StartResult) {
        if self.are_fast_paths_enabled()
            && let Some((key, sender, result)) = self.matching.try_match_oldest_eager(&spec.pattern)
        {
            self.release_credit(sender, result.value as usize);
            return (key, StartResult::completed(result));
        }
        self.post_matched_probe(spec, None)
    }

    /// [`Engine::start_matched_probe`] if a message has arrived. The operation is then complete.
    pub(crate) fn try_matched_probe(
        &mut self,
        spec: MatchSpec,
    ) -> Result<Option<(usize, StartResult)>> {
        if self.try_probe(spec)?.is_none() {
            return Ok(None);
        }
        let (key, started) = self.start_matched_probe(spec);
        if let Some(id) = started.pending_id()
            && let Some((envelope, message)) = self.matching.remove_reservation(id)
        {
            // The caller cannot wait for the data of an in-flight message.
            self.matching.set_in_flight_slot(message.arrival_sequence, key);
            self.omit_requeued_from_trace(id, &message);
            self.complete_matched_probe(id, key, envelope, message);
        }
        Ok(Some((key, started)))
    }

    /// [`Engine::start_matched_probe`] as the first step of a request. Also returns the request's
    /// operation, which the caller must complete. It is requeueable, and cancellable until the
    /// match.
    pub(crate) fn start_matched_probe_request(
        &mut self,
        spec: MatchSpec,
    ) -> (OpId, usize, StartResult) {
        let request = self.add_matched_probe_request();
        self.set_result(request, OpResult::NONE);
        let (key, started) = self.post_matched_probe(spec, Some(request));
        let probe = started.pending_id().and_then(|id| self.operations.get_generation(id));
        self.operations[request].cold_fields_mut().cancel_target = probe;
        (request, key, started)
    }

    fn post_matched_probe(
        &mut self,
        spec: MatchSpec,
        request: Option<OpId>,
    ) -> (usize, StartResult) {
        let key = self.matching.add_matched_slot();
        (key, self.match_or_post(RecvTarget::MatchedProbe { key }, spec, OnDrop::Discard, request))
    }

    pub(crate) fn complete_matched_probe(
        &mut self,
        id: OpId,
        key: usize,
        envelope: Envelope,
        message: UnexpectedMessage,
    ) {
        self.store_matched_message(id, key, envelope, message);
        self.complete_operation(id);
    }

    /// Makes matched probe `id` a transfer of the eager `message` into a heap buffer. Returns its
    /// length.
    pub(crate) fn bind_matched_probe(
        &mut self,
        id: OpId,
        key: usize,
        envelope: Envelope,
        message: UnexpectedMessage,
    ) -> usize {
        let (peer, len) = (message.peer, message.body.len());
        self.store_matched_message(id, key, envelope, message);
        let buffer = TransferBuffer::allocate(len, HeapConsumer::MatchedProbe { key });
        let transfer = Transfer::new(buffer, TransferPhase::Active);
        self.operations[id].set_matched_state(OpState::Transfer(transfer), Some(peer));
        len
    }

    fn store_matched_message(
        &mut self,
        id: OpId,
        key: usize,
        envelope: Envelope,
        message: UnexpectedMessage,
    ) {
        self.set_result(id, envelope.to_result(message.body.len()));
        if let Some(request) = self.operations[id].get_probe_request() {
            self.matching.record_match(request, envelope, &message, None);
        }
        self.matching.set_matched(key, envelope, message);
    }

    /// Receives the message of the successful matched probe with `key` (`MPI_Imrecv`).
    #[inline]
    pub(crate) fn start_matched_recv(
        &mut self,
        key: usize,
        destination: impl Into<DestinationSegments<'static>>,
        on_drop: OnDrop,
    ) -> StartResult {
        let (envelope, message) = self.matching.take_matched(key);
        let destination = match destination.into().into_contiguous() {
            Ok(buffer) if on_drop == OnDrop::Discard => {
                return self.recv_contiguous_message(buffer, envelope, message);
            }
            Ok(buffer) => buffer.into(),
            Err(segments) => segments,
        };
        self.recv_message(RecvTarget::Buffer(destination), envelope, message, on_drop, None)
    }

    /// Takes the message of slot `key` without a copy, if a dropped receive has left it in an `S`.
    pub(crate) fn take_requeued_storage<S: Any>(&mut self, key: usize) -> Option<S> {
        self.matching.take_requeued_storage(key)
    }

    /// Frees slot `key`. If it still has a message, the send of that message succeeds.
    pub(crate) fn discard_matched_message(&mut self, key: usize) {
        if let Some(message) = self.matching.remove_matched_slot(key)
            && let MessageBody::Rts(descriptor, _) = message.body
        {
            self.send_control(
                message.peer,
                wire::FIN,
                descriptor.id,
                descriptor.len,
                SendHint::More,
            );
        }
    }
}
