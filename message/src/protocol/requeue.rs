//! Cancel safety: returning the message of a receive that is dropped before its result is taken.
//!
//! A requeueable receive records the envelope and arrival sequence of the message that it matches.
//! Dropping it immediately requeues an [in-flight](crate::matching::in_flight) message with those,
//! so that no later message overtakes it. The data follows when the dropped operation has
//! completed.
//!
//! [`OnDrop::requeue`] extends the validity of a receive's buffer from its completion until its
//! result is taken, or until its [`DroppedReceive`] is dropped. A [`RequeueBuffer`] is owned by the
//! operation or by the `DroppedReceive`, so it never outlives that period.

use farside_core::{
    DestinationBuffer, DestinationSegments, Error, ErrorKind, Rank, Result, Segments,
    SourceSegments, Span,
};
use farside_transport::SendHint;

use crate::engine::Engine;
use crate::engine::operation::OpState;
use crate::engine::result::{OpId, OpResult};
use crate::engine::wire;
use crate::matching::Envelope;
use crate::matching::matcher::{CompletedMessage, MatchRecord, RequeueRecord};
use crate::matching::message::{MessageBody, RequeuedData, UnexpectedMessage};
use crate::protocol::recv::OnDrop;
use crate::protocol::reject::{RejectReason, cancelled_error};

/// Proves that the caller of [`OnDrop::requeue`] has accepted its contract.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct ExtendedLifetime(());

/// For an operation that has no buffer.
const REQUEUE_WITHOUT_BUFFER: OnDrop = OnDrop::Requeue(ExtendedLifetime(()));

impl OnDrop {
    /// Returns [`OnDrop::Requeue`], for one receive.
    ///
    /// # Safety
    /// That receive's buffer, if any, must stay valid and unused after completion: until the result
    /// is taken, or until the receive's `DroppedReceive` is dropped.
    #[inline]
    pub(crate) const unsafe fn requeue() -> Self {
        Self::Requeue(ExtendedLifetime(()))
    }
}

pub(crate) struct RequeueBuffer {
    /// The application's buffer.
    destination: Segments,
    /// The whole message, if it is longer than `destination`. The transfer then writes here.
    overflow: Option<Vec<u8>>,
}

impl RequeueBuffer {
    /// # Safety
    /// `destination` must be valid for reads and writes during every method call on the result.
    /// Only the receive may access it otherwise.
    unsafe fn new(destination: Segments) -> Self {
        Self { destination, overflow: None }
    }

    /// Allocates a buffer for a message of `len` bytes that would be truncated, for the receive to
    /// use in place of its own.
    ///
    /// # Safety
    /// Until the result's last use, `self` must not be dropped, and no method may be called on it.
    unsafe fn allocate_overflow(&mut self, len: usize) -> Option<DestinationBuffer<'static>> {
        let overflow = self.overflow.insert(bytemuck::allocation::try_zeroed_vec(len).ok()?);
        // SAFETY: `self` owns this heap memory, and neither frees nor accesses it until the
        // result's last use.
        Some(unsafe { DestinationBuffer::new(Span::of_mut(overflow)) })
    }

    /// Copies the start of a truncated message to the application's buffer, after completion.
    pub(crate) fn copy_overflow(self) {
        if let Some(overflow) = &self.overflow {
            // SAFETY: `destination` is writable by the contract of `new`, and a receive that has an
            // overflow buffer does not access it.
            let mut destination = unsafe { DestinationSegments::new(self.destination) };
            destination.copy_from(0, &overflow[..destination.len()]);
        }
    }

    /// Takes the whole of a truncated message, after completion.
    fn take_overflow(&mut self) -> Option<Vec<u8>> {
        self.overflow.take()
    }

    /// Fills `packed` from the start of the application's buffer.
    ///
    /// # Safety
    /// The receive must have completed.
    unsafe fn copy_to(&self, packed: &mut [u8]) {
        // SAFETY: `destination` is readable by the contract of `new`, and the receive no longer
        // writes it.
        unsafe { SourceSegments::new(self.destination.clone()) }.copy_to(0, packed);
    }
}

/// A dropped receive whose message has been requeued, and still lacks its data.
pub(crate) struct DroppedReceive {
    record: MatchRecord,
    buffer: RequeueBuffer,
}

impl DroppedReceive {
    /// Copies the message out of the buffer of the receive.
    ///
    /// # Safety
    /// The receive must have completed, with `result`.
    pub(crate) unsafe fn copy_message(&mut self, result: Result<OpResult>) -> Result<RequeuedData> {
        let len = self.record.len;
        if let Err(error) = result {
            let is_truncated = matches!(error.kind(), ErrorKind::Truncated { .. });
            let overflow = self.buffer.take_overflow().filter(|_| is_truncated);
            return overflow.map(|data| RequeuedData::new(data, len)).ok_or(error);
        }
        let mut data = bytemuck::allocation::try_zeroed_vec::<u8>(len).map_err(|()| {
            let text =
                format_args!("cannot allocate {len} bytes for the message of a dropped receive");
            Error::new(ErrorKind::OutOfMemory, text)
        })?;
        // SAFETY: the receive has completed.
        unsafe { self.buffer.copy_to(&mut data) };
        Ok(RequeuedData::new(data, len))
    }
}

impl Engine {
    /// Adds a requeueable probe of `source`.
    pub(super) fn add_probe(&mut self, source: Option<Rank>) -> OpId {
        self.add_recv(OpState::PostedProbe, source, REQUEUE_WITHOUT_BUFFER)
    }

    /// Adds the requeueable operation of a request whose first step is a matched probe.
    pub(super) fn add_matched_probe_request(&mut self) -> OpId {
        self.add_recv(OpState::Internal { is_peer_visible: false }, None, REQUEUE_WITHOUT_BUFFER)
    }

    /// Records that requeueable receive `id` has matched `message`. Returns the buffer to receive
    /// into, which is a new one if `destination` is too short. If that cannot be allocated, a later
    /// receive of the requeued message gets the truncation error too.
    pub(crate) fn prepare_requeue(
        &mut self,
        id: OpId,
        destination: DestinationSegments<'static>,
        envelope: Envelope,
        message: &UnexpectedMessage,
    ) -> DestinationSegments<'static> {
        let (segments, len) = (destination.as_segments(), message.body.len());
        let span = segments.contiguous().filter(|span| len <= span.len());
        self.matching.record_match(id, envelope, message, span);
        if span.is_some() {
            return destination;
        }
        assert!(self.operations[id].is_requeueable(), "receive {} is not requeueable", id.0);
        // SAFETY: by the contract of `OnDrop::requeue`, `segments` are valid for as long as the
        // operation or its `DroppedReceive` owns `buffer`.
        let mut buffer = unsafe { RequeueBuffer::new(segments.clone()) };
        let overflow = if len > destination.len() {
            // SAFETY: both owners keep `buffer` unused until the receive has completed.
            unsafe { buffer.allocate_overflow(len) }
        } else {
            None
        };
        self.operations[id].cold_fields_mut().requeue_buffer = Some(buffer);
        overflow.map_or(destination, Into::into)
    }

    /// Records that receive `id` on `context` is about to fail with `error`, without a match.
    pub(crate) fn record_failure_report(&mut self, id: OpId, context: u64, error: &Error) {
        let operation = &self.operations[id];
        if operation.peer().is_some() || !matches!(error.kind(), ErrorKind::PeerFailed(_)) {
            return;
        }
        let request = operation.get_probe_request().unwrap_or(id);
        let report = self.add_report_holder(context);
        if self.operations[request].is_requeueable() {
            self.matching
                .set_requeue_record(request, RequeueRecord::FailureReport { context, report });
        }
    }

    /// Handles the drop of a request. An unmatched receive is cancelled. A requeueable one that has
    /// matched returns its message to matching: the caller must then take the operation's result,
    /// and call [`Engine::complete_requeue`].
    ///
    /// # Safety
    /// The result must not be dropped before the operation has completed, since it may own the
    /// memory that the transfer writes.
    pub(crate) unsafe fn start_requeue(&mut self, id: OpId) -> Option<DroppedReceive> {
        let first_step = self.operations.resolve_cancel_target(id);
        if self.cancel_receive(id)
            || !self.operations[id].is_requeueable()
            || self.cancel_reservation(first_step)
        {
            return None;
        }
        let record = match self.matching.take_requeue_record(id)? {
            RequeueRecord::Match(record) => record,
            RequeueRecord::FailureReport { context, report } => {
                self.remove_report_holder(context, report);
                return None;
            }
        };
        self.deferred.record_future_removal(id);
        // The request of a matched probe has no buffer.
        let buffer = self.operations[id].take_requeue_buffer();
        let span = record.buffer.unwrap_or(Span::EMPTY);
        // SAFETY: the receive is requeueable, so by the contract of `OnDrop::requeue`, `span` is
        // valid until the `DroppedReceive` is dropped.
        let buffer = buffer.unwrap_or_else(|| unsafe { RequeueBuffer::new(span.into()) });
        let MatchRecord { envelope, arrival_sequence, peer, len, .. } = record;
        let body = MessageBody::InFlight(len);
        let message = UnexpectedMessage {
            peer,
            send_sequence: None,
            arrival_sequence,
            is_requeued: true,
            body,
        };
        self.requeue_in_flight(envelope, message);
        Some(DroppedReceive { record, buffer })
    }

    /// Cancels receive `id` and requeues its message, if it has reserved one. Returns whether it
    /// had.
    fn cancel_reservation(&mut self, id: OpId) -> bool {
        let Some((envelope, message)) = self.matching.remove_reservation(id) else { return false };
        self.fail_operation(id, cancelled_error());
        self.requeue_in_flight(envelope, message);
        true
    }

    /// Matches an in-flight `message` again, ahead of all that arrived after it.
    fn requeue_in_flight(&mut self, envelope: Envelope, message: UnexpectedMessage) {
        if let Some(id) = self.matching.take_posted_recv(&envelope) {
            self.deliver_message(id, envelope, message);
        } else if self.get_reject_reason(envelope.context).is_none() {
            self.complete_probes(envelope, message.body.len());
            self.matching.requeue_unexpected(envelope, message);
        }
    }

    /// Gives the requeued message its `data`, or the error that its next receive reports.
    pub(crate) fn complete_requeue(
        &mut self,
        dropped: &DroppedReceive,
        data: Result<RequeuedData>,
    ) {
        let body = data.map_or_else(MessageBody::Failed, MessageBody::Requeued);
        self.complete_in_flight(dropped.record.peer, dropped.record.arrival_sequence, body);
    }

    /// [`Engine::complete_requeue`] with the message in the matched probe's slot `key`, whose data
    /// may still be at the sender.
    pub(crate) fn complete_requeue_of_matched_message(
        &mut self,
        dropped: &DroppedReceive,
        key: usize,
    ) {
        let MatchRecord { peer, arrival_sequence, len, .. } = dropped.record;
        // The match has released the message's credit, so its new body must not hold any.
        let body = match self.matching.take_matched(key).1.body {
            MessageBody::Inline(data, _) => {
                MessageBody::Requeued(RequeuedData::new(data.to_vec(), len))
            }
            MessageBody::Heap(data) | MessageBody::Buffered(data) => {
                MessageBody::Requeued(RequeuedData::new(data, len))
            }
            body => body,
        };
        if let MessageBody::Rts(descriptor, _) = &body {
            self.send_control(peer, wire::REQUEUED, descriptor.id, 0, SendHint::More);
        }
        self.complete_in_flight(peer, arrival_sequence, body);
    }

    /// Gives the in-flight message from `peer` with `arrival_sequence` its final `body`.
    pub(crate) fn complete_in_flight(
        &mut self,
        peer: Rank,
        arrival_sequence: u64,
        body: MessageBody,
    ) {
        let buffered_len = matches!(body, MessageBody::Buffered(_)).then(|| body.len());
        let completed = self.matching.complete_in_flight(arrival_sequence, body);
        if let CompletedMessage::Queued(key) = completed {
            return self.schedule_buffering(key);
        }
        // The pool is charged only for messages in the unexpected queue.
        if let Some(len) = buffered_len {
            self.release_buffered(peer, len);
        }
        match completed {
            CompletedMessage::Reserved(id, envelope, message) => {
                self.deliver_message(id, envelope, message)
            }
            CompletedMessage::Discarded(MessageBody::Rts(descriptor, _)) => {
                self.send_reject(peer, descriptor.id, RejectReason::CommunicatorDropped)
            }
            _ => {}
        }
    }

    /// A trace attributes a requeued `message` to the dropped receive, so it omits receive `id`.
    #[inline]
    pub(crate) fn omit_requeued_from_trace(&mut self, id: OpId, message: &UnexpectedMessage) {
        if message.is_requeued {
            self.tracer.omit_operation(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn truncated_message_fills_the_application_buffer_from_the_overflow() {
        let mut memory = [0u8; 2];
        // SAFETY: `memory` is not used until `buffer` is consumed.
        let mut buffer = unsafe { RequeueBuffer::new(Span::of_mut(&mut memory).into()) };
        // SAFETY: the overflow buffer is used only in this statement.
        unsafe { buffer.allocate_overflow(3) }.unwrap().copy_from(&[1u8, 2, 3]);
        buffer.copy_overflow();
        assert_eq!(memory, [1, 2]);
    }
}
