//! Fails the operations that wait for a connection for which one side lacks resources.
//!
//! The peer is not marked failed and the transport keeps retrying, so later operations can succeed.
//! No frame has reached the peer yet, so the frames of the failed operations are removed from the
//! backlog. Sends that the application considers complete (copied, buffered, or with a dropped
//! request) stay in the backlog, since their error could not be reported, unless their
//! `connect_deadline` has passed.

use std::time::Instant;

use farside_core::{Error, Rank, log};
use rustc_hash::FxHashSet;

use crate::context_id::{self, TrafficClass};
use crate::engine::Engine;
use crate::engine::operation::Operation;
use crate::engine::result::OpId;
use crate::engine::send_queue::{QueuedFrame, QueuedPayload};
use crate::engine::service::State;
use crate::engine::wire::{self, ControlHeader, FIRST_ACTIVE_MESSAGE_KIND, RtsHeader};
use crate::failure::membership::Membership;

/// A finalizing rank discards a backlog after at least this many `ConnectDelayed` events. By then the
/// peer has had one too, and does not treat a refused connection as a failure.
const MIN_DELAYS_BEFORE_DISCARD: u8 = 2;

/// Which sends stay pending when a connection is delayed.
#[derive(Clone, Copy, PartialEq)]
enum RetainedSends {
    Completed,
    None,
}

impl State {
    #[cold]
    pub(crate) fn on_connect_delayed(&mut self, rank: Rank, reason: &Error) {
        let engine = &mut self.engine;
        let Some(delay_count) = engine.peers[rank.index()].connection.on_connect_delayed() else {
            return;
        };
        engine.membership.detector.on_connect_delayed(rank);
        let error =
            reason.with_message(reason.kind(), format_args!("cannot connect to {rank}: {reason}"));
        if delay_count == 1 {
            log!(engine.rank_context, WARN, "{error}");
        }
        self.fail_waiting_operations(rank, &error, RetainedSends::Completed);
        let Engine { peers, membership: Membership { shutdown, .. }, .. } = &mut self.engine;
        let peer = &peers[rank.index()];
        if shutdown.is_open() || delay_count < MIN_DELAYS_BEFORE_DISCARD {
            return;
        }
        let message_count = peer.send_queue.count_messages();
        if shutdown.try_discard_backlog(rank, message_count, &error, Instant::now()) {
            self.fail_waiting_operations(rank, &error, RetainedSends::None);
            let peer = &mut self.engine.peers[rank.index()];
            peer.connection.abandon_connect();
            peer.send_queue.clear();
        }
    }

    fn fail_waiting_operations(
        &mut self,
        rank: Rank,
        error: &Error,
        retained_sends: RetainedSends,
    ) {
        // The handler may react to an error with more frames and operations, such as an unlock.
        while self.engine.fail_queued_operations(rank, error, retained_sends) {
            self.dispatch_completions();
        }
    }
}

impl Engine {
    /// From `deadline` on, a delayed connection fails send `id` even if it is buffered.
    pub(crate) fn set_connect_deadline(&mut self, id: OpId, deadline: Option<Instant>) {
        if !self.is_complete(id) {
            self.operations[id].cold_fields_mut().connect_deadline = deadline;
        }
    }

    /// Fails the operations with `rank`, except `retained_sends`. Returns whether there was any.
    fn fail_queued_operations(
        &mut self,
        rank: Rank,
        error: &Error,
        retained_sends: RetainedSends,
    ) -> bool {
        let (mut collective_envelopes, mut retained_ids) = (Vec::new(), FxHashSet::default());
        // A rank that exits with a failure does not deliver the sends whose request was dropped.
        let is_completed = |send: &Operation| {
            let deadline = send.cold_fields().and_then(|fields| fields.connect_deadline);
            !send.is_cancel_requested()
                && deadline.is_none_or(|deadline| Instant::now() < deadline)
                && (send.is_buffered()
                    || send.is_result_discarded() && !self.membership.shutdown.is_failing())
        };
        self.peers[rank.index()].send_queue.retain_frames(|frame| {
            let header = frame.header();
            let (send_id, eager_len) = match (frame.payload(), frame.get_kind()) {
                (&QueuedPayload::Borrowed(id), _) => (id, Some(self.operations[id].result().value)),
                (_, wire::RTS | wire::EAGER_SYNC) => {
                    (OpId(bytemuck::pod_read_unaligned::<RtsHeader>(header).descriptor.id), None)
                }
                (
                    _,
                    wire::CANCEL_RTS
                    | wire::CANCEL_SEND
                    | wire::RTS_DATA
                    | FIRST_ACTIVE_MESSAGE_KIND..,
                ) => {
                    return false;
                }
                (_, _) => return true,
            };
            let envelope = frame.get_envelope();
            if context_id::get_class(envelope.context) == TrafficClass::Collective {
                collective_envelopes.push(envelope);
            } else if retained_sends == RetainedSends::Completed
                && is_completed(&self.operations[send_id])
            {
                retained_ids.insert(send_id);
                return true;
            }
            let (id, value) = (eager_len.is_some().into(), eager_len.unwrap_or(0));
            let header = ControlHeader { kind: wire::SKIP, id, value };
            *frame = QueuedFrame::new(
                bytemuck::bytes_of(&header),
                QueuedPayload::Copied(Box::default()),
            );
            true
        });
        // A collective is never retried, so the matching receive at the peer must fail too.
        for envelope in collective_envelopes {
            self.send_collective_error(error, rank, envelope);
        }
        let mut operations =
            self.operations.list_pending_ids(|operation| operation.peer() == Some(rank));
        operations.retain(|id| !retained_ids.contains(id));
        for &id in &operations {
            if !self.fail_receive(id, || error.clone()) {
                self.fail_operation(id, error.clone());
            }
        }
        !operations.is_empty()
    }
}
