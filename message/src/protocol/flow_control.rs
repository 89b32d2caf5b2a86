//! The frames that return, loan and reclaim credit, and the buffering of unmatched RTS messages.
//! [`credit`](super::credit) holds the state and makes the decisions.
//!
//! A receiver buffers an RTS by requesting its data with `BUFFERING_CTS`. The send then completes
//! as an eager send would. A sender that has sent `CANCEL_RTS` ignores that request, so a
//! cancellation succeeds whenever no receive has matched.

use farside_core::{Rank, Result};
use farside_transport::SendHint;

use crate::engine::Engine;
use crate::engine::result::OpId;
use crate::engine::wire::{self, RndvDescriptor};
use crate::matching::in_flight::Location;
use crate::matching::message::{MessageBody, UnexpectedMessage};
use crate::protocol::credit::{Buffering, PoolAction, get_message_cost};
use crate::protocol::reject::{RejectReason, cancelled_error};
use crate::protocol::transfer::{HeapConsumer, TransferBuffer};

impl Engine {
    /// Releases what flow control holds for `message`, which has left the unexpected queue.
    #[inline]
    pub(crate) fn release_message_resources(&mut self, message: &UnexpectedMessage) {
        let peer = message.peer;
        match &message.body {
            MessageBody::Inline(_, len) => self.release_credit(peer, usize::from(*len)),
            MessageBody::Heap(data) => self.release_credit(peer, data.len()),
            MessageBody::Buffered(data) => self.release_buffered(peer, data.len()),
            MessageBody::Rts(..) => self.unschedule_buffering(peer, message.arrival_sequence),
            MessageBody::InFlight(_) | MessageBody::Requeued(_) | MessageBody::Failed(_) => {}
        }
    }

    /// Releases the credit of an eager message of `len` bytes from `rank`. A message that matches
    /// on arrival uses `count_matched_eager` instead.
    #[inline]
    pub(crate) fn release_credit(&mut self, rank: Rank, len: usize) {
        if self.peers[rank.index()].credit.release_message(len) {
            self.return_credit(rank);
        }
    }

    /// Returns the released credit of `rank`, which has reached its threshold, in one `CREDIT`
    /// frame.
    #[cold]
    #[inline(never)]
    pub(crate) fn return_credit(&mut self, rank: Rank) {
        self.send_released_credit(rank);
        self.progress_buffering();
    }

    fn send_released_credit(&mut self, rank: Rank) {
        let amount = self.peers.collect_released_credit(rank);
        if amount > 0 {
            self.send_control(rank, wire::CREDIT, 0, amount as u64, SendHint::More);
        }
    }

    /// Precedes a bufferable RTS of `len` bytes. Requests a loan if the message lacked only credit.
    pub(crate) fn request_buffering(&mut self, rank: Rank, len: usize) {
        let peer = &mut self.peers[rank.index()];
        if len <= peer.capabilities.eager_limit
            && !peer.credit.covers(len)
            && peer.credit.try_start_loan_request()
        {
            self.send_control(rank, wire::LOAN_REQUEST, 0, len as u64, SendHint::More);
        }
        self.expect_reply(rank);
    }

    pub(crate) fn on_loan_request(&mut self, rank: Rank, len: usize) {
        if self.is_open() {
            let amount = self.peers.flow_control_mut().grant_loan(rank, len);
            self.send_control(rank, wire::CREDIT, 0, amount as u64, SendHint::More);
        }
    }

    pub(crate) fn on_loan_reclaim(&mut self, rank: Rank, loan: usize) {
        if self.is_open() {
            let amount = self.peers[rank.index()].credit.take_unused(loan);
            self.send_control(rank, wire::LOAN_RETURN, 0, amount as u64, SendHint::More);
        }
    }

    pub(crate) fn on_loan_return(&mut self, rank: Rank, amount: usize) {
        self.peers[rank.index()].credit.release(amount.min(isize::MAX as usize));
        self.return_credit(rank);
    }

    /// Reclaims the loan of `rank`, which has exited and so will not reply to `LOAN_RECLAIM`.
    pub(crate) fn close_loan(&mut self, rank: Rank) {
        let messages = self.matching.iter_unexpected().filter(|(_, message)| message.peer == rank);
        let eager_data = messages.filter_map(|(_, message)| message.body.get_eager_data());
        self.peers
            .flow_control_mut()
            .close_loan(rank, || eager_data.map(|data| get_message_cost(data.len())).sum());
        self.peers.collect_released_credit(rank);
        self.progress_buffering();
    }

    /// Queues the unexpected message with `key` for buffering, if it is a bufferable RTS.
    pub(crate) fn schedule_buffering(&mut self, key: u32) {
        let message = self.matching.get_unexpected(key);
        if let MessageBody::Rts(descriptor, _) = &message.body
            && descriptor.is_bufferable != 0
        {
            let len = descriptor.len as usize;
            self.peers.flow_control_mut().add_rts(message.peer, message.arrival_sequence, key, len);
            self.progress_buffering();
        }
    }

    fn unschedule_buffering(&mut self, rank: Rank, arrival_sequence: u64) {
        if self.peers.flow_control_mut().remove_rts(rank, arrival_sequence) {
            self.progress_buffering();
        }
    }

    /// Returns the charge for a buffered message of `len` bytes to the pool.
    pub(crate) fn release_buffered(&mut self, rank: Rank, len: usize) {
        self.peers.flow_control_mut().release_buffered(rank, len);
        self.progress_buffering();
    }

    /// Buffers each waiting RTS that the pool has capacity for, and reclaims loans for the others.
    fn progress_buffering(&mut self) {
        while self.is_open()
            && let Some(action) = self.peers.flow_control_mut().pop_action()
        {
            match action {
                PoolAction::Buffer(key) => self.buffer_rts_data(key),
                PoolAction::Reclaim(rank) => {
                    let loan = self.peers.flow_control_mut().reclaim_loan(rank);
                    self.send_released_credit(rank);
                    self.send_control(rank, wire::LOAN_RECLAIM, 0, loan as u64, SendHint::More);
                    self.expect_reply(rank);
                }
            }
        }
    }

    fn buffer_rts_data(&mut self, key: u32) {
        let message = self.matching.get_unexpected(key);
        let MessageBody::Rts(descriptor, payload) = &message.body else {
            unreachable!("an RTS stops waiting for the pool when it leaves the unexpected queue")
        };
        let UnexpectedMessage { peer, arrival_sequence, .. } = *message;
        let (send_id, len) = (descriptor.id, descriptor.len as usize);
        if payload.is_some()
            || self.check_alive(peer).is_err()
            || self.peers.flow_control_mut().get_buffering(peer, send_id).is_some()
        {
            return self.peers.flow_control_mut().release_buffered(peer, len);
        }
        if peer == self.rank_context.rank {
            let mut data = vec![0u8; len];
            self.operations.get_transfer(OpId(send_id)).get_source().copy_to(0, &mut data[..]);
            self.matching.replace_body(key, MessageBody::Buffered(data));
            return self.complete_operation(OpId(send_id));
        }
        self.matching.replace_body(key, MessageBody::InFlight(len));
        let id = self.start_transfer(
            peer,
            TransferBuffer::allocate(len, HeapConsumer::Buffering { send_id }),
        );
        self.operations[id].set_released();
        let buffering = Buffering { transfer_id: id, len, arrival_sequence, is_confirmed: false };
        self.peers.flow_control_mut().add_buffering(peer, send_id, buffering);
        let descriptor = RndvDescriptor::without_rkey(id.0, len);
        self.send_transfer_request(peer, wire::BUFFERING_CTS, send_id, 0, descriptor);
    }

    /// The transfer that buffers `peer`'s send `send_id` has completed.
    pub(crate) fn on_buffering_complete(
        &mut self,
        peer: Rank,
        send_id: u32,
        data: Result<Vec<u8>>,
    ) {
        let Buffering { len, arrival_sequence, .. } =
            self.peers.flow_control_mut().remove_buffering(peer, send_id);
        if data.is_err() {
            self.peers.flow_control_mut().release_buffered(peer, len);
        }
        let body = data.map_or_else(MessageBody::Failed, MessageBody::Buffered);
        self.complete_in_flight(peer, arrival_sequence, body);
        self.progress_buffering();
    }

    /// Handles a `CANCEL_RTS` that crossed a `BUFFERING_CTS`, which the sender therefore ignores.
    pub(crate) fn cancel_buffering(&mut self, peer: Rank, send_id: u32) {
        let buffering = self.peers.flow_control_mut().get_buffering(peer, send_id);
        let Some(buffering) = buffering.filter(|buffering| !buffering.is_confirmed) else { return };
        let Buffering { transfer_id, len, arrival_sequence, .. } = *buffering;
        match self.matching.get_in_flight_location(arrival_sequence) {
            Some(Location::Reserved(..) | Location::MatchedProbe { .. }) => {
                buffering.is_confirmed = true;
                let descriptor = RndvDescriptor::without_rkey(transfer_id.0, len);
                return self.send_transfer_request(peer, wire::CTS, send_id, 0, descriptor);
            }
            Some(&Location::Queued { key }) => drop(self.remove_unexpected(key)),
            None => {}
        }
        self.fail_operation(transfer_id, cancelled_error());
        self.send_reject(peer, send_id, RejectReason::Cancelled);
    }

    /// Counts the `len` bytes of send `id` as unreceived by `rank`, until the send completes.
    pub(crate) fn add_unreceived_cost(&mut self, id: OpId, rank: Rank, len: usize) {
        let cost = get_message_cost(len);
        self.operations[id].cold_fields_mut().unreceived_cost = cost;
        self.peers.add_unreceived_cost(rank, cost);
    }

    pub(crate) fn release_unreceived_cost(&mut self, rank: Rank, cost: usize) {
        for id in self.peers.remove_unreceived_cost(rank, cost) {
            self.complete_operation(id);
        }
    }
}
