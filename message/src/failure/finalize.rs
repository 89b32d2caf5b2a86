//! Finalization: failing what cannot complete, sending DISCONNECT, and closing the transports.

use std::time::Instant;

use farside_core::{Error, Rank, log};
use farside_transport::SendHint;

use crate::engine::Engine;
use crate::engine::connection::closed_error;
use crate::engine::result::{OpId, StartResult};
use crate::engine::service::State;
use crate::engine::wire::DISCONNECT;
use crate::failure::detector::FailureDetector;
use crate::failure::shutdown::ExitReason;

impl State {
    /// Does nothing if finalization has already started.
    pub(crate) fn start_finalize(&mut self, reason: ExitReason) {
        if !self.engine.is_open() {
            return;
        }
        // After a failed exit, epochs stay open, so that their targets poison the exclusive locks.
        if !matches!(reason, ExitReason::Exited(_)) {
            self.handler.finalize(&mut self.engine);
            self.dispatch_completions();
        }
        self.engine.finalize(reason);
    }

    /// Makes progress, and closes the transports if no data would be lost. Returns whether it did.
    pub(crate) fn try_close_transports(&mut self) -> bool {
        self.engine.router.progress_control();
        let is_drained = !self.progress(None) && self.engine.shut_down_if_drained();
        if is_drained {
            self.engine.router.close(&mut self.frame_guard);
        }
        is_drained
    }
}

impl Engine {
    /// Starts a generalized request. [`Engine::complete_external`] completes it, or else
    /// finalization fails it. The id is `None` if it has failed immediately.
    pub(crate) fn start_external(&mut self) -> (StartResult, Option<OpId>) {
        if let Err(error) = self.check_open() {
            return (self.start_failed(error), None);
        }
        let id = self.start_internal(None);
        self.membership.shutdown.add_external_operation(id);
        (StartResult::pending(id), Some(id))
    }

    pub(crate) fn complete_external(&mut self, id: OpId) {
        if self.membership.shutdown.remove_external_operation(id) {
            self.complete(id, Ok(0));
        }
    }

    /// Rejects new operations, fails those that wait for a match or for the application, and sends
    /// DISCONNECT to every connected peer.
    fn finalize(&mut self, reason: ExitReason) {
        let is_panicking = reason == ExitReason::Panicked;
        if is_panicking {
            // A peer whose first connection is refused would assume a successful exit.
            Rank::iter_all(self.peers.len()).for_each(|peer| drop(self.ensure_connected(peer)));
        }
        log!(self.rank_context, INFO, "finalizing");
        self.run_detector(FailureDetector::connect_to_monitors);
        self.membership.shutdown.start_finalize(reason);
        self.disable_fast_paths();
        self.fail_receives(|_| true, &closed_error());
        for id in self.membership.shutdown.take_external_operations() {
            self.complete(id, Err(closed_error()));
        }
        // DISCONNECT precedes the REJECT frames, so that the rejected sends can report `reason`.
        for peer in self.peers.list_active_ranks() {
            self.send_disconnect(peer);
        }
        self.reject_unmatched_rts();
        let local_rank = Some(self.rank_context.rank);
        for id in self.operations.list_pending_ids(|operation| {
            operation.is_rts_sent() && (is_panicking || operation.peer() == local_rank)
        }) {
            self.cancel(id);
        }
    }

    /// Sends DISCONNECT to `peer`, if this rank is finalizing and has not done so yet.
    pub(crate) fn send_disconnect(&mut self, peer: Rank) {
        if peer != self.rank_context.rank
            && self.peers[peer.index()].connection.accepts_frames()
            && let Some(reason) = self.membership.shutdown.take_unsent_disconnect(peer)
        {
            self.send_control(peer, DISCONNECT, 0, reason.encode(), SendHint::Flush);
        }
    }

    /// Returns the error of a send that `peer` has rejected because it exits with a failure.
    pub(crate) fn get_failed_exit_error(&self, peer: Rank) -> Error {
        // DISCONNECT has delivered the reason, unless this rank has rejected its own RTS.
        self.peers[peer.index()].connection.get_error().cloned().unwrap_or_else(|| {
            self.membership.shutdown.get_reason().unwrap_or(ExitReason::Panicked).to_error(peer)
        })
    }

    /// Advances the transports' shutdown if nothing is pending. Returns whether it is complete.
    pub(crate) fn shut_down_if_drained(&mut self) -> bool {
        let has_operations = match self.membership.shutdown.is_exiting() {
            true => self.has_operations_awaited_at_exit(),
            false => self.operations.has_pending(),
        };
        if has_operations || !self.advance_exit_record() || self.has_queued_frames() {
            self.monitor_awaited_peers();
            return false;
        }
        self.membership.shutdown.start_closing();
        self.router.poll_shutdown()
    }

    /// A finalizing rank receives no failure notifications, so it monitors the peers that delay it.
    fn monitor_awaited_peers(&mut self) {
        if self.membership.shutdown.take_monitoring_due(Instant::now()) {
            let pending_ids = self.operations.list_pending_ids(|_| true);
            let peers = pending_ids.into_iter().filter_map(|id| self.operations[id].peer());
            for peer in peers.chain(self.transfers.backlogged_peers().iter().copied()) {
                self.router.monitor_peer(peer);
            }
        }
    }
}
