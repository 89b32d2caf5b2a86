//! Cancellation of receives and sends that have not matched.
//!
//! | What is cancelled | Request | Reply if unmatched | Reply if matched |
//! |---|---|---|---|
//! | A posted receive or probe | None: it is removed from its queue | | |
//! | A pending rendezvous send | `CANCEL_RTS` with the send's id | `REJECT` | None: the transfer continues |
//! | Any message, even after its send has completed | `CANCEL_SEND` with its sequence number | `REJECT` | `FIN` |

use farside_core::{Error, ErrorKind, Rank, SourceBuffer, SourceSegments};
use farside_transport::SendHint;

use crate::Member;
use crate::engine::Engine;
use crate::engine::connection::peer_left_error;
use crate::engine::operation::{OpGeneration, OpState};
use crate::engine::result::{OpId, OpResult, StartResult};
use crate::engine::wire::{self, ProtocolError};
use crate::matching::message::MessageBody;
use crate::matching::sequence::{Receipt, Sequencing};
use crate::matching::{Envelope, Pattern};
use crate::protocol::reject::{RejectReason, cancelled_error};
use crate::protocol::select::SendMode;
use crate::protocol::transfer::{Transfer, TransferBuffer, TransferPhase};

/// The result of an attempt to cancel an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "CancelResult")]
pub enum Cancellation {
    /// The receive had not matched, and has now completed as cancelled.
    #[doc(alias = "Cancelled")]
    Done,
    /// A cancel request has been sent to the receiver. The send completes without a call by that
    /// rank, unless a matched probe holds the message. Its status tells whether it was cancelled.
    #[doc(alias = "Requested")]
    Asked,
    /// The operation has matched or completed, or is of a kind that cannot be cancelled. It is
    /// unchanged.
    #[doc(alias = "NotCancellable")]
    TooLate,
}

impl Engine {
    /// Returns `None` if operation `id` is complete.
    pub fn get_generation(&mut self, id: OpId) -> Option<OpGeneration> {
        self.operations.get_generation(id)
    }

    /// Whether the operation of `generation` is pending, and not a later one with the same id.
    pub fn is_generation_pending(&self, generation: OpGeneration) -> bool {
        self.operations.resolve_generation(generation).is_some()
    }

    pub(crate) fn cancel_generation(&mut self, generation: OpGeneration) -> Cancellation {
        let id = self.operations.resolve_generation(generation);
        id.map_or(Cancellation::TooLate, |id| self.cancel(id))
    }

    /// Makes send or receive `id` complete without any further call by the peer's application.
    pub(crate) fn cancel(&mut self, id: OpId) -> Cancellation {
        if self.cancel_receive(id) {
            return Cancellation::Done;
        }
        let operation = &self.operations[id];
        let Some(peer) = operation.peer().filter(|_| operation.is_rts_sent()) else {
            return Cancellation::TooLate;
        };
        self.send_cancel_rts(peer, id);
        Cancellation::Asked
    }

    /// Cancels operation `id` if it is an unmatched receive, and returns whether it was.
    pub(crate) fn cancel_receive(&mut self, id: OpId) -> bool {
        self.fail_receive(self.operations.resolve_cancel_target(id), cancelled_error)
    }

    /// Fails operation `id` if it is a posted receive or probe, or a failure wait. Returns whether
    /// it was.
    pub(crate) fn fail_receive(&mut self, id: OpId, create_error: impl FnOnce() -> Error) -> bool {
        let operation = &self.operations[id];
        match operation.state() {
            OpState::PostedProbe => self.matching.remove_posted(id, true),
            OpState::FailureWait => self.membership.detector.remove_wait(id),
            _ if operation.is_posted_recv() => self.matching.remove_posted(id, false),
            _ => return false,
        }
        self.fail_operation(id, create_error());
        true
    }

    /// The pattern of operation `id`, if it is a posted receive or probe.
    pub(crate) fn get_posted_pattern(&mut self, id: OpId) -> Option<Pattern> {
        let operation = &self.operations[id];
        let is_probe = matches!(operation.state(), OpState::PostedProbe);
        (is_probe || operation.is_posted_recv())
            .then(|| self.matching.get_posted_pattern(id, is_probe))
    }

    fn send_cancel_rts(&mut self, peer: Rank, id: OpId) {
        self.operations[id].cold_fields_mut().is_cancel_requested = true;
        if peer == self.rank_context.rank {
            // An RTS to self bypasses the frame queue, so a frame could meet a later RTS with this
            // id.
            self.on_cancel_rts(peer, id.0);
        } else {
            self.send_control(peer, wire::CANCEL_RTS, id.0, 0, SendHint::Flush);
            self.expect_reply(peer);
        }
    }

    pub(crate) fn on_cancel_rts(&mut self, peer: Rank, send_id: u32) {
        if !self.reject_unexpected_rts(peer, send_id, RejectReason::Cancelled) {
            self.cancel_buffering(peer, send_id);
        }
    }

    pub(crate) fn on_requeued(&mut self, peer: Rank, send_id: u32) {
        if let Some(id) = self.operations.resolve_peer_id(peer, send_id)
            && self.operations[id].is_rts_sent()
            && self.operations[id].is_cancel_requested()
        {
            self.send_cancel_rts(peer, id);
        }
    }

    /// Returns false if the RTS of `peer`'s send `send_id` is not in the unexpected queue.
    fn reject_unexpected_rts(&mut self, peer: Rank, send_id: u32, reason: RejectReason) -> bool {
        let Some(key) = self.matching.find_rts_key(peer, send_id) else { return false };
        self.remove_unexpected(key);
        self.send_reject(peer, send_id, reason);
        true
    }

    /// Rejects every RTS in the unexpected queue or in a matched probe, since this rank is
    /// finalizing.
    pub(crate) fn reject_unmatched_rts(&mut self) {
        for (peer, send_id) in self.matching.list_unexpected_rts() {
            self.reject_unexpected_rts(peer, send_id, RejectReason::Finalizing);
        }
        let Err(error) = self.check_open() else { return };
        for (peer, send_id) in self.matching.fail_matched_rts(&error) {
            self.send_reject(peer, send_id, RejectReason::Finalizing);
        }
    }

    pub(crate) fn send_reject(&mut self, peer: Rank, send_id: u32, reason: RejectReason) {
        let reason = match reason {
            RejectReason::Finalizing if self.membership.shutdown.is_failing() => {
                RejectReason::Failing
            }
            reason => reason,
        };
        self.send_control(peer, wire::REJECT, send_id, reason.encode(), SendHint::More);
    }

    pub(crate) fn on_reject(
        &mut self,
        peer: Rank,
        send_id: u32,
        value: u64,
    ) -> Result<(), ProtocolError> {
        let id = self.operations.resolve_peer_id(peer, send_id);
        let id = id.filter(|&id| self.operations[id].is_rts_sent()).ok_or_else(|| {
            ProtocolError::new(format_args!(
                "REJECT frame refers to operation {send_id}, which is not an unmatched send"
            ))
        })?;
        let error = match RejectReason::decode(value) {
            RejectReason::Cancelled => cancelled_error(),
            RejectReason::Finalizing => peer_left_error(peer),
            RejectReason::CommunicatorDropped => Error::new(
                ErrorKind::Closed,
                format_args!("{peer} has dropped the communicator without receiving the message"),
            ),
            RejectReason::Failing => self.get_failed_exit_error(peer),
            RejectReason::CollectiveError(error) => error.to_error(),
        };
        self.fail_operation(id, error);
        Ok(())
    }

    /// [`Engine::start_send`] that also returns the message's id, for
    /// [`Engine::start_cancel_send`].
    #[inline(always)]
    pub(crate) fn start_cancellable_send(
        &mut self,
        data: impl Into<SourceSegments<'static>>,
        to: Member,
        envelope: Envelope,
    ) -> (StartResult, Receipt) {
        let started = self.start_send(data, to, envelope, SendMode::Nonblocking);
        // A send that fails immediately may have no sequence number.
        if started.pending_id().is_some_and(|id| self.get_result(id).is_err()) {
            return (started, Receipt::default());
        }
        (started, Receipt::new(to.peer, self.peers[to.peer.index()].sequences.send_sequence()))
    }

    /// Starts an operation that completes as cancelled if it removes the unmatched `message`.
    pub(crate) fn start_cancel_send(&mut self, message: Receipt) -> StartResult {
        let (peer, sequence) = (message.peer(), message.sequence());
        if sequence == 0
            || peer.index() >= self.rank_context.size
            || self.ensure_connected(peer).is_err()
        {
            return StartResult::completed(OpResult::NONE);
        }
        // The replies are those to an empty RTS.
        let buffer = TransferBuffer::Source(SourceBuffer::EMPTY.into());
        let transfer = Transfer::new(buffer, TransferPhase::RtsSent { context: 0 });
        let id = self.start_operation(OpState::Transfer(transfer), Some(peer), OpResult::NONE);
        if peer == self.rank_context.rank {
            // A receive that is posted later could overtake a frame.
            self.on_cancel_send(peer, id.0, sequence);
        } else {
            self.send_control(peer, wire::CANCEL_SEND, id.0, sequence, SendHint::Flush);
            self.expect_reply(peer);
        }
        StartResult::pending(id)
    }

    pub(crate) fn on_cancel_send(&mut self, peer: Rank, cancel_id: u32, sequence: u64) {
        let Some(key) = self.matching.find_message_key(Receipt::new(peer, sequence)) else {
            return self.send_control(peer, wire::FIN, cancel_id, 0, SendHint::More);
        };
        if let MessageBody::Rts(descriptor, _) = self.remove_unexpected(key).body {
            self.send_reject(peer, descriptor.id, RejectReason::Cancelled);
        }
        self.send_reject(peer, cancel_id, RejectReason::Cancelled);
    }

    /// Accounts for a message that `peer` has counted but never sent. If it `was_eager`, the peer
    /// has also consumed the credit for `len` bytes.
    pub(crate) fn on_skip(&mut self, peer: Rank, was_eager: bool, len: u64) {
        self.peers[peer.index()].sequences.count_received(Sequencing::Counted);
        if was_eager {
            self.release_credit(peer, self.capabilities(peer).max_payload.min(len as usize));
        }
    }
}
