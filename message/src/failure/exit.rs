//! Finalization of a rank whose process exits while its world is alive.
//!
//! Unlike `finalize`, this never waits for a call by a peer's application. The data of a completed
//! but unmatched send is pushed to its receiver in `RTS_DATA` frames. After a failed exit, the
//! buffers of all other operations may be freed memory or popped stack frames, and are not accessed.

use farside_core::{Error, ErrorKind, Rank};
use farside_transport::SendHint;
use rustc_hash::FxHashSet;

use crate::engine::Engine;
use crate::engine::result::OpId;
use crate::engine::service::State;
use crate::engine::wire::{
    self, ControlHeader, FIRST_ACTIVE_MESSAGE_KIND, ProtocolError, decode_header,
};
use crate::failure::shutdown::{ExitReason, ExitStage};
use crate::matching::message::RtsPayload;
use crate::protocol::collective_error::CollectiveError;

/// The most `RTS_DATA` frames that one progress call sends to one peer.
const MAX_FRAMES_PER_POLL: usize = 256;

impl State {
    /// Starts to finalize for a process exit. Another thread may already be in `finalize`.
    pub(crate) fn start_exit(&mut self, reason: ExitReason) {
        let is_success = reason == ExitReason::Success;
        self.start_finalize(reason);
        let engine = &mut self.engine;
        engine.set_exit_stage(if is_success {
            ExitStage::AllOperations
        } else {
            ExitStage::BufferedSends
        });
        let local_rank = Some(engine.rank_context.rank);
        let completed_sends = engine.operations.list_pending_ids(|operation| {
            operation.is_rts_sent()
                && operation.peer() != local_rank
                && (operation.is_buffered() || is_success && operation.is_released())
        });
        for id in completed_sends {
            let receiver = engine.operations[id].peer().expect("a send has a peer");
            engine.membership.shutdown.exit_data.add_send(receiver, id);
        }
    }

    /// Makes progress during an exit. Returns whether anything happened.
    pub(crate) fn progress_exit(&mut self) -> bool {
        if !self.engine.membership.shutdown.may_access_buffer(false) {
            // The handler would start transfers on buffers that may be invalid.
            self.engine.deferred.unschedule_handler();
        }
        self.engine.router.progress_control();
        self.engine.push_unmatched_data() | self.progress(None)
    }
}

impl Engine {
    /// Makes an exit deliver send `id` even if it has not matched. Returns false if it is complete.
    pub(crate) fn mark_buffered(&mut self, id: OpId) -> bool {
        let is_pending = !self.is_complete(id);
        if is_pending {
            self.operations[id].cold_fields_mut().is_buffered = true;
        }
        is_pending
    }

    /// Stops waiting for operations after a timeout. Returns whether it was waiting for any.
    pub(crate) fn abandon_operations(&mut self) -> bool {
        let has_awaited = self.has_operations_awaited_at_exit();
        self.set_exit_stage(ExitStage::QueuedFrames);
        self.membership.shutdown.exit_data.abandon_unsent();
        has_awaited
    }

    pub(crate) fn has_operations_awaited_at_exit(&mut self) -> bool {
        let shutdown = &self.membership.shutdown;
        // An operation without a peer is completed by a task or a thread, which no longer run.
        let accessible = self.operations.list_pending_ids(|operation| {
            operation.peer().is_some() && shutdown.may_access_buffer(operation.is_buffered())
        });
        accessible.into_iter().any(|id| {
            !self.operations[id].is_rts_sent()
                || self.membership.shutdown.exit_data.is_unacknowledged(id)
        })
    }

    fn set_exit_stage(&mut self, stage: ExitStage) {
        self.membership.shutdown.set_exit_stage(stage);
        let shutdown = &self.membership.shutdown;
        let abandoned: FxHashSet<_> = self
            .operations
            .list_pending_ids(|operation| !shutdown.may_access_buffer(operation.is_buffered()))
            .into_iter()
            .collect();
        let is_abandoned = |id| abandoned.contains(&id);
        self.transfers.abandon_copies(is_abandoned);
        if !shutdown.may_access_buffer(false) {
            for rank in self.peers.list_active_ranks() {
                if let Some(shared_memory) = self.router.shared_memory(rank) {
                    shared_memory.revoke_writes(rank);
                }
            }
        }
        let local_rank = self.rank_context.rank;
        let error = Error::new(ErrorKind::PeerFailed(local_rank.index()), "the process is exiting");
        let error = CollectiveError::from_error(&error, local_rank);
        for rank in self.transfers.backlogged_peers() {
            self.peers[rank.index()]
                .send_queue
                .abandon_sends(is_abandoned, bytemuck::bytes_of(&error));
        }
    }

    /// Whether a frame would make this exiting rank access a buffer that may be invalid.
    #[cold]
    pub(crate) fn is_discarded_at_exit(&mut self, peer: Rank, kind: u32, header: &[u8]) -> bool {
        match kind {
            FIRST_ACTIVE_MESSAGE_KIND.. => !self.membership.shutdown.may_access_buffer(false),
            wire::DATA | wire::CTS | wire::RNDV_GET_REQUEST | wire::BUFFERING_CTS => {
                let id = header
                    .get(..size_of::<ControlHeader>())
                    .and_then(|bytes| decode_header::<ControlHeader>(bytes).ok());
                id.and_then(|control| self.operations.resolve_peer_id(peer, control.id))
                    .is_some_and(|id| {
                        !self
                            .membership
                            .shutdown
                            .may_access_buffer(self.operations[id].is_buffered())
                    })
            }
            _ => false,
        }
    }

    /// Sends the next `RTS_DATA` frames to each peer without a backlog. Returns whether anything changed.
    fn push_unmatched_data(&mut self) -> bool {
        let mut has_progressed = false;
        for peer in self.membership.shutdown.exit_data.list_receivers() {
            for _ in 0..MAX_FRAMES_PER_POLL {
                if self.peers[peer.index()].send_queue.has_frames() {
                    break;
                }
                let Some((id, offset)) = self.membership.shutdown.exit_data.pop_unsent(peer) else {
                    break;
                };
                // A send that has matched in the meantime continues by rendezvous.
                if self.operations[id].is_rts_sent()
                    && let Some(next_offset) = self.send_unmatched_data(peer, id, offset)
                {
                    self.membership.shutdown.exit_data.resume_send(peer, id, next_offset);
                }
                has_progressed = true;
            }
        }

        has_progressed
    }

    /// Sends one `RTS_DATA` frame of send `id`. Returns the offset of the next, if there is one.
    fn send_unmatched_data(&mut self, peer: Rank, id: OpId, offset: usize) -> Option<usize> {
        let max_len = self.get_packed_frame_len(peer);
        let source = self.operations.get_transfer(id).get_source();
        let total_len = source.len();
        let mut payload = vec![0u8; max_len.min(total_len - offset)];
        source.copy_to(offset, &mut payload[..]);
        let header = ControlHeader { kind: wire::RTS_DATA, id: id.0, value: offset as u64 };
        self.send_frame(peer, &header, &payload, SendHint::More);
        Some(offset + payload.len()).filter(|&next_offset| next_offset < total_len)
    }

    /// Stores part of the data of an unmatched RTS, whose sender is exiting.
    pub(crate) fn on_unmatched_data(
        &mut self,
        peer: Rank,
        ControlHeader { id, value: offset, .. }: ControlHeader,
        payload: &[u8],
    ) -> Result<(), ProtocolError> {
        let exit_data = &mut self.membership.shutdown.exit_data;
        let Some((descriptor, rts_payload)) = self.matching.find_unreceived_rts(peer, id) else {
            exit_data.discard_fragments(peer);
            return Ok(());
        };
        if let Some(data) =
            exit_data.append_fragment(peer, (id, descriptor.len), offset, payload)?
        {
            *rts_payload = Some(Box::new(RtsPayload::Data(data.into())));
            self.send_control(peer, wire::RTS_DATA_ACK, id, 0, SendHint::Flush);
        }
        Ok(())
    }

    pub(crate) fn on_unmatched_data_stored(&mut self, id: u32) {
        self.membership.shutdown.exit_data.acknowledge(OpId(id));
    }
}
