//! Starting and completing operations, and delivering their results.

use std::thread::Thread;

use farside_core::{Error, Rank, Result};

use crate::engine::Engine;
use crate::engine::deferred::{CompletionEvent, DeferredAction};
use crate::engine::operation::{ColdFields, Listeners, OpState, Operation};
use crate::engine::result::{OpId, OpResult, StartResult};
use crate::engine::task::Task;
use crate::engine::wire::ProtocolError;
use crate::protocol::transfer::{HeapBuffer, HeapConsumer, Transfer};

impl Engine {
    #[inline]
    pub(crate) fn start_operation(
        &mut self,
        state: OpState,
        peer: Option<Rank>,
        result: OpResult,
    ) -> OpId {
        let (id, operation) = self.operations.insert(state, peer);
        *operation.result_mut() = result;
        id
    }

    /// Starts an operation without a buffer, for [`Engine::complete`] or
    /// [`Engine::complete_from_peer`]. It fails if `peer` disconnects first.
    #[inline]
    pub fn start_internal(&mut self, peer: Option<Rank>) -> OpId {
        self.start_operation(OpState::Internal { is_peer_visible: true }, peer, OpResult::NONE)
    }

    /// Adds an operation that has already succeeded with `result`.
    pub(crate) fn start_completed(&mut self, result: OpResult) -> OpId {
        self.start_operation(OpState::Completed, None, result)
    }

    /// Adds an operation that has already failed with `error`.
    #[cold]
    pub fn start_failed(&mut self, error: Error) -> StartResult {
        let id = self.start_completed(OpResult::NONE);
        self.operations[id].set_error(error);
        StartResult::pending(id)
    }

    /// Sets the result that pending operation `id` has if it succeeds.
    #[inline]
    pub fn set_result(&mut self, id: OpId, result: OpResult) {
        *self.operations[id].result_mut() = result;
    }

    /// While operation `id` is not visible, a frame that names it is a protocol error.
    pub fn set_peer_visible(&mut self, id: OpId, is_visible: bool) {
        self.operations[id].set_peer_visible(is_visible);
    }

    /// Completes operation `id` with a value or an error.
    ///
    /// # Panics
    /// Unless `id` is pending, and is from [`Engine::start_internal`].
    #[inline]
    pub fn complete(&mut self, id: OpId, result: Result<u64>) {
        let operation = self.operations.mark_internal_completed(id);
        match result {
            Ok(value) => operation.result_mut().value = value,
            Err(error) => operation.set_error(error),
        }
        if operation.has_listeners() {
            self.notify_listeners(id);
        }
    }

    /// The fast path of a successful reply from `peer`: removes the internal operation `id` if it
    /// has been released with a callback, and returns the token. The handler then acts as in
    /// `on_completion`. On `None` it must call [`Engine::complete_from_peer`].
    #[inline]
    pub fn try_take_callback(&mut self, peer: Rank, id: u32) -> Option<u64> {
        let id = self.operations.resolve_peer_id(peer, id)?;
        let token = self.operations[id].take_sole_callback()?;
        self.operations.mark_internal_completed(id);
        self.operations.remove_completed(id);
        Some(token)
    }

    /// Completes the operation `id` that a reply from `peer` names.
    ///
    /// # Errors
    /// If it is not a pending operation with `peer`, or if this rank is accessing its buffer.
    #[inline]
    pub fn complete_from_peer(
        &mut self,
        peer: Rank,
        id: u32,
        result: Result<u64>,
    ) -> Result<(), ProtocolError> {
        let reason = match self.operations.resolve_peer_id(peer, id) {
            None => "is not pending",
            Some(id) if self.has_bytes_in_flight(id) => "has a transfer in progress",
            Some(id) => {
                self.complete_with_result(id, result);
                return Ok(());
            }
        };
        Err(ProtocolError::new(format_args!("reply refers to operation {id}, which {reason}")))
    }

    #[inline]
    fn has_bytes_in_flight(&self, id: OpId) -> bool {
        self.operations[id].transfer().is_some_and(Transfer::has_bytes_in_flight)
    }

    /// Fails operation `id`, which must be in no queue. A send whose RTS has been sent must not fail
    /// before its `FIN` or `REJECT`, or the peer's `Disconnected` event: the peer may be reading its
    /// buffer, or [writing it](crate::protocol::reducing_recv).
    pub(crate) fn fail_operation(&mut self, id: OpId, error: Error) {
        self.complete_with_result(id, Err(error));
    }

    /// Fails all operations with `rank`, and discards the work that is queued for it. The transport
    /// must have reported the disconnection, after which it accesses no buffer for `rank`.
    pub(crate) fn fail_peer_operations(&mut self, rank: Rank, error: &Error) {
        assert!(self.check_alive(rank).is_err(), "{rank} is still connected");
        let peer = &mut self.peers[rank.index()];
        peer.partial_frame = None;
        peer.send_queue.clear();
        self.transfers.remove_peer(rank);
        for id in self.operations.list_pending_ids(|operation| operation.peer() == Some(rank)) {
            if let Some(transfer) = self.operations[id].transfer_mut() {
                transfer.stop_bytes(transfer.remaining_len() - transfer.unassigned_len());
            }
            if !self.fail_receive(id, || error.clone()) {
                self.fail_operation(id, error.clone());
            }
        }
    }

    #[inline]
    fn complete_with_result(&mut self, id: OpId, result: Result<u64>) {
        match result {
            Ok(value) => self.operations[id].result_mut().value = value,
            Err(error) => self.operations[id].set_error(error),
        }
        self.complete_operation(id);
    }

    /// Completes operation `id` with the result or error that it holds.
    pub(crate) fn complete_operation(&mut self, id: OpId) {
        assert!(!self.has_bytes_in_flight(id), "the buffer of operation {} is in use", id.0);
        match self.operations.mark_completed(id) {
            Some(buffer) => self.complete_heap_transfer(id, *buffer),
            None if self.operations[id].has_listeners() => self.notify_listeners(id),
            None => {}
        }
    }

    #[cold]
    fn complete_heap_transfer(&mut self, id: OpId, HeapBuffer { data, consumer }: HeapBuffer) {
        let operation = &self.operations[id];
        let peer = operation.peer().expect("a transfer has a peer");
        let data = operation.get_result().map(|_| data);
        self.notify_listeners(id);
        match consumer {
            HeapConsumer::Buffering { send_id } => self.on_buffering_complete(peer, send_id, data),
            HeapConsumer::MatchedProbe { key } => self.matching.set_matched_data(key, data),
        }
    }

    /// Runs once when operation `id` completes, if it has listeners.
    pub(crate) fn notify_listeners(&mut self, id: OpId) {
        let operation = &mut self.operations[id];
        let peer = operation.peer();
        let Listeners { is_released, callback_token, cold_fields } = operation.take_listeners();
        if let Some(token) = callback_token {
            let result = operation.get_result();
            self.deferred.push_completion(CompletionEvent { token, result, is_released });
        }
        if let Some(cold_fields) = cold_fields {
            self.release_cold_fields(id, peer, *cold_fields);
        }
        if is_released {
            self.take_result(id);
        } else {
            self.deferred.resume_task(id);
        }
    }

    fn release_cold_fields(&mut self, id: OpId, peer: Option<Rank>, fields: ColdFields) {
        if let Some(peer) = peer {
            for &(span, rkey) in &fields.registrations {
                self.deregister_buffer(peer, span, rkey);
            }
        }
        if let Some(reduction) = fields.reduction.filter(|_| self.get_result(id).is_ok()) {
            reduction.finish();
        }
        if let Some(class) = fields.timed_class {
            self.complete_timed_transfer(class);
        }
        let unparks = fields.parked_threads.into_iter().map(DeferredAction::Unpark);
        let owner = fields.buffer_owner.map(DeferredAction::Drop);
        self.deferred.extend(unparks.chain(fields.waker).chain(owner));
        self.deferred.record_future_removal(id);
        if let (Some(peer), cost @ 1..) = (peer, fields.unreceived_cost) {
            self.release_unreceived_cost(peer, cost);
        }
    }

    /// Has the handler's `on_completion` called with `token` when operation `id` completes.
    #[inline]
    pub fn set_completion_callback(&mut self, id: OpId, token: u64) {
        let operation = &mut self.operations[id];
        operation.set_callback_token(token);
        if operation.is_complete() {
            self.notify_listeners(id);
        }
    }

    /// [`Engine::set_completion_callback`] for an operation whose result nothing else takes.
    #[inline]
    pub fn release_with_callback(&mut self, id: OpId, token: u64) {
        self.operations[id].set_released();
        self.set_completion_callback(id, token);
    }

    #[inline]
    pub(crate) fn is_complete(&self, id: OpId) -> bool {
        self.operations[id].is_complete()
    }

    /// The result of completed operation `id`, which stays in the table.
    pub(crate) fn get_result(&self, id: OpId) -> Result<OpResult> {
        self.operations[id].get_result()
    }

    /// Removes operation `id` and returns its result, if it is complete.
    #[inline(always)]
    pub(crate) fn take_result(&mut self, id: OpId) -> Option<Result<OpResult>> {
        let operation = &self.operations[id];
        if !operation.is_complete() {
            return None;
        }
        if operation.cold_fields().is_some() || self.tracer.is_enabled() {
            self.prepare_removal(id);
            // A separate call lets the common case skip the second test of the state.
            return self.operations.remove_completed(id);
        }
        self.operations.remove_completed(id)
    }

    #[cold]
    #[inline(never)]
    fn prepare_removal(&mut self, id: OpId) {
        if self.tracer.is_enabled() {
            self.trace_completion(id);
        }
        if let Some(buffer) = self.operations[id].take_requeue_buffer() {
            buffer.copy_overflow();
        }
    }

    /// [`Engine::take_result`], if the operation has succeeded and its removal needs no other work.
    #[inline(always)]
    pub(crate) fn try_take_success(&mut self, id: OpId) -> Option<OpResult> {
        if !self.operations.is_plain_success(id) || self.tracer.is_enabled() {
            return None;
        }
        self.operations.remove_completed(id)?.ok()
    }

    /// Has `task` polled once operation `id` is complete, which it may already be.
    #[inline]
    pub(crate) fn resume_on_completion(&mut self, id: OpId, task: Task) {
        if self.is_complete(id) {
            return self.deferred.push(DeferredAction::ResumeTask(task));
        }
        self.operations[id].set_awaited();
        self.deferred.suspend_task(id, task);
    }

    /// Runs `waker` when pending operation `id` completes. Leaves the previous one in `waker`, for
    /// the caller to drop outside the engine lock.
    pub(crate) fn swap_waker(&mut self, id: OpId, waker: &mut Option<DeferredAction>) {
        std::mem::swap(&mut self.operations[id].cold_fields_mut().waker, waker);
    }

    /// Wakes the future of operation `id`, which is still pending.
    #[cold]
    pub(crate) fn wake_early(&mut self, id: OpId) {
        self.deferred.extend(self.operations[id].take_waker());
    }

    /// Unparks `thread` when pending operation `id` completes.
    #[cold]
    pub(crate) fn unpark_on_completion(&mut self, id: OpId, thread: &Thread) {
        let threads = &mut self.operations[id].cold_fields_mut().parked_threads;
        if threads.iter().all(|parked| parked.id() != thread.id()) {
            threads.push(thread.clone());
        }
    }

    /// Discards the result of operation `id`, which continues. `buffer_owner` is dropped after it
    /// has completed, outside the engine lock.
    pub fn release(&mut self, id: OpId, buffer_owner: Option<Box<dyn Send>>) {
        self.deferred.record_future_removal(id);
        if self.take_result(id).is_some() {
            return self.deferred.extend(buffer_owner.map(DeferredAction::Drop));
        }
        let operation = &mut self.operations[id];
        assert!(operation.is_pending(), "operation {} was released after its removal", id.0);
        operation.set_released();
        let Some(owner) = buffer_owner else { return };
        let fields = operation.cold_fields_mut();
        fields.buffer_owner = Some(match fields.buffer_owner.take() {
            Some(earlier_owner) => Box::new((earlier_owner, owner)),
            None => owner,
        });
        self.deferred
            .extend(fields.waker.take().map(|waker| DeferredAction::Drop(Box::new(waker))));
    }

    /// Whether a thread is parked on an operation, while no data is being transferred or queued.
    pub(crate) fn is_stalled(&self) -> bool {
        let has_parked_thread = |operation: &Operation| {
            operation.cold_fields().is_some_and(|fields| !fields.parked_threads.is_empty())
        };
        let is_transferring =
            |operation: &Operation| operation.transfer().is_some() && !operation.is_rts_sent();
        let iter_pending = || self.operations.iter_pending().map(|(_, operation)| operation);
        iter_pending().any(has_parked_thread)
            && !iter_pending().any(is_transferring)
            && !self.has_queued_frames()
    }
}
