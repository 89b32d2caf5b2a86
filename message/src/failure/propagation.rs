//! Routes exits, failure notifications and aborts to the [`FailureDetector`], and executes the
//! actions that it returns.

use std::sync::Arc;
use std::time::Instant;

use farside_core::{Error, ErrorKind, Rank, log};
use farside_transport::SendHint;

use crate::engine::Engine;
use crate::engine::connection::PeerExit;
use crate::engine::deferred::DeferredAction;
use crate::engine::operation::OpState;
use crate::engine::result::{OpResult, StartResult};
use crate::engine::service::State;
use crate::engine::wire::{self, ControlHeader, ProtocolError};
use crate::failure::detector::{AbortCallback, DetectorContext, FailureAction, FailureDetector};
use crate::failure::shutdown::ExitReason;
use crate::group::Group;

impl State {
    /// Handles the transport's `Disconnected` event: fails everything that depends on `peer`.
    #[cold]
    pub(crate) fn on_connection_closed(&mut self, peer: Rank, reason: &Error) {
        let engine = &mut self.engine;
        engine.peers.set_last_active(peer);
        let error = engine
            .run_detector(|detector, context| detector.on_connection_closed(peer, reason, context));
        engine.membership.shutdown.exit_data.discard_fragments(peer);
        engine.fail_peer_operations(peer, &error);
        engine.run_detector(|detector, context| detector.on_operations_failed(peer, context));
        self.dispatch_completions();
        self.handler.on_peer_closed(&mut self.engine, peer, &error);
        self.engine.release_peer_memory(peer);
        self.engine.advance_monitoring();
    }
}

impl Engine {
    /// Calls `f`, and executes the resulting actions.
    pub(crate) fn run_detector<R>(
        &mut self,
        f: impl FnOnce(&mut FailureDetector, &mut DetectorContext) -> R,
    ) -> R {
        let (result, actions) = self.membership.run_detector(&mut self.peers, f);
        for action in actions {
            self.execute_failure_action(action);
        }
        result
    }

    fn execute_failure_action(&mut self, action: FailureAction) {
        match action {
            FailureAction::Connect(peer) => self.router.connect(peer),
            FailureAction::Monitor(peer) => self.router.monitor_peer(peer),
            FailureAction::SendControl { peer, kind, id, value } => {
                self.send_control(peer, kind, id, value, SendHint::Flush);
            }
            FailureAction::ExpectReply(peer) => self.expect_reply(peer),
            FailureAction::HandleExit(exit) => self.on_peer_exit(&exit),
            FailureAction::CompleteWait(id) => self.complete(id, Ok(0)),
        }
    }

    /// Fails the receives that can no longer match. Transfers in progress continue.
    fn on_peer_exit(&mut self, exit @ PeerExit { peer, error, .. }: &PeerExit) {
        self.fail_receives(|source| source == Some(*peer), error);
        self.fail_dependent_receives();
        if exit.is_failure() {
            log!(self.rank_context, WARN, "{error}");
            self.discard_failed_collective_messages();
        } else {
            log!(self.rank_context, DEBUG, "{error}");
        }
        self.close_loan(*peer);
        let has_operations = || {
            !self
                .operations
                .list_pending_ids(|operation| operation.peer() == Some(*peer))
                .is_empty()
        };
        if exit.is_failure() || has_operations() {
            self.monitor_if_finalizing(*peer);
        }
    }

    /// Call for a transfer with `peer`. No rank reports it if `peer` is killed after its DISCONNECT.
    #[inline]
    pub(crate) fn monitor_if_finalizing(&mut self, peer: Rank) {
        let connection = &self.peers[peer.index()].connection;
        if !connection.is_open() && connection.accepts_frames() {
            self.router.monitor_peer(peer);
        }
    }

    /// Fails the unmatched receives, probes and failure waits whose source `is_affected` accepts.
    pub(crate) fn fail_receives(
        &mut self,
        is_affected: impl Fn(Option<Rank>) -> bool,
        error: &Error,
    ) {
        for id in self.operations.list_pending_ids(|operation| is_affected(operation.peer())) {
            self.fail_receive(id, || error.clone());
        }
    }

    /// Lets the buffers that `peer` held return to their owners. Neither the engine nor the handler
    /// may access them afterward.
    fn release_peer_memory(&mut self, peer: Rank) {
        let arena = Arc::clone(&self.rank_context.arena);
        arena.release_peer(peer);
        self.deferred.push(DeferredAction::Call(Box::new(move || arena.collect_remote_frees())));
    }

    /// Handles a DISCONNECT frame.
    pub(crate) fn on_disconnect(&mut self, peer: Rank, reason: ExitReason) {
        if matches!(reason, ExitReason::Exited(_)) {
            self.matching.invalidate_rkeys(peer);
        }
        let error = reason.to_error(peer);
        self.run_detector(|detector, context| detector.on_disconnect(peer, error, context));
    }

    /// Marks `peer` failed and disconnects it, after it has sent a malformed frame.
    pub fn on_protocol_error(&mut self, peer: Rank, description: ProtocolError) {
        let message = format_args!("protocol error from {peer}: {description}");
        let error = Error::new(ErrorKind::PeerFailed(peer.index()), message);
        self.run_detector(|detector, context| {
            detector.on_protocol_error(peer, error.clone(), context)
        });
        self.router.disconnect(peer, error);
    }

    pub(crate) fn on_failure_notification(&mut self, rank: u32) -> Result<(), ProtocolError> {
        if rank as usize >= self.peers.len() {
            return Err(ProtocolError::new(format_args!(
                "FAILURE_NOTIFICATION frame names rank {rank}, which is not in the job"
            )));
        }
        self.run_detector(|detector, context| {
            detector.on_failure_notification(Rank(rank), context)
        });
        Ok(())
    }

    /// Records that the launcher has seen `rank` exit without finalizing.
    pub(crate) fn mark_failed_by_launcher(&mut self, rank: usize) {
        if rank < self.peers.len() {
            let rank = Rank(rank as u32);
            self.run_detector(|detector, context| detector.on_launcher_report(rank, context));
        }
    }

    /// Call at start-up.
    pub(crate) fn monitor_neighbors(&mut self) {
        self.run_detector(FailureDetector::monitor_neighbors);
    }

    /// Call after a connection has changed state.
    pub(crate) fn advance_monitoring(&mut self) {
        while self.run_detector(FailureDetector::advance_monitoring) {}
    }

    /// Has this finalizing rank's exit recorded. Returns whether it may close its connections.
    pub(crate) fn advance_exit_record(&mut self) -> bool {
        // If this rank exits with a failure, its monitor proceeds as after a kill.
        if self.membership.shutdown.is_closing() || self.membership.shutdown.is_failing() {
            return true;
        }
        self.advance_monitoring();
        while self.run_detector(FailureDetector::advance_exit_record) {}
        self.run_detector(|detector, context| detector.can_close(Instant::now(), context))
    }

    pub(crate) fn on_ring_frame(
        &mut self,
        peer: Rank,
        header: ControlHeader,
    ) -> Result<(), ProtocolError> {
        self.membership.detector.on_ring_frame(peer, header)?;
        self.advance_monitoring();
        // The acknowledgment follows the forwarded record, so the record survives this rank. A
        // finalizing rank forwards none: its DISCONNECT ends the peer's wait or, after a failure,
        // makes the peer find another monitor.
        if header.kind == wire::EXIT_NOTIFICATION && self.is_open() {
            self.send_control(peer, wire::EXIT_ACK, 0, 0, SendHint::Flush);
        }
        Ok(())
    }

    /// Returns the ranks of `group` that have failed, and whose connection is closed.
    pub(crate) fn list_failed_ranks(&self, group: &Group) -> Vec<usize> {
        self.membership.detector.list_failed_ranks(group, &self.peers)
    }

    /// Starts an operation that completes once more than `known_count` ranks of the communicator of
    /// `context` have failed. It can be cancelled like a receive.
    pub(crate) fn start_failure_wait(&mut self, context: u64, known_count: usize) -> StartResult {
        let group = self.get_group(context).expect("the caller holds the communicator").clone();
        if self.list_failed_ranks(&group).len() > known_count {
            return StartResult::completed(OpResult::NONE);
        }
        if let Err(error) = self.check_open() {
            return self.start_failed(error);
        }
        let id = self.start_operation(OpState::FailureWait, None, OpResult::NONE);
        self.membership.detector.add_wait(id, group, known_count);
        StartResult::pending(id)
    }

    /// Notifies all ranks that `origin` aborts the job with exit `code`.
    pub(crate) fn propagate_abort(&mut self, origin: Rank, code: u8) {
        self.run_detector(|detector, context| detector.on_abort(origin, code, context));
        self.schedule_abort_callback();
    }

    pub(crate) fn set_abort_callback(&mut self, callback: AbortCallback) {
        self.membership.detector.set_abort_callback(callback);
        self.schedule_abort_callback();
    }

    fn schedule_abort_callback(&mut self) {
        if let Some(call) = self.membership.detector.take_abort_call() {
            self.deferred.push(DeferredAction::Call(call));
        }
    }
}
