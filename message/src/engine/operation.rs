//! The operation table. An operation has an entry unless it succeeds within the call that starts
//! it.
//!
//! | [`OpState`] | Meaning | Next state | A peer's frame may name it |
//! |---|---|---|---|
//! | `Free` | The slot is in the free list | Any | No |
//! | `PostedRecv`, `PostedGeneralRecv` | In the posted receive queue | `Transfer`, `ReservedRecv`, `Completed` | No |
//! | `PostedProbe` | In the posted probe queue | `Completed` | No |
//! | `ReservedRecv` | Has matched a message whose data is in flight | `Transfer`, `Completed` | No |
//! | `EagerQueued` | An eager send in the peer's send queue | `Completed` | No |
//! | `Transfer` | A rendezvous send, a matched receive, a put or a get | `Completed` | If visible, and not `RdmaPosted` |
//! | `Internal` | Has no buffer; a task, the handler or a reply completes it | `Completed` | If visible |
//! | `FailureWait` | Waits for the failure detector | `Completed` | No |
//! | `Completed` | Holds its result until that is taken | `Free` | No |
//!
//! Only [`OperationTable`] completes a pending operation, because it must add each to its
//! [`CompletionLog`]: a poll of a request array relies on that.
//!
//! The state owns the operation's buffer. Queues refer to an operation by id and byte range, so
//! completing it removes the engine's only means of accessing the buffer.

use std::mem::ManuallyDrop;
use std::ops::{Index, IndexMut};
use std::thread::Thread;
use std::time::Instant;

use farside_core::{
    DestinationBuffer, DestinationSegments, Error, Rank, RemoteKey, Result, SourceBuffer, Span,
};
use smallvec::SmallVec;

use crate::engine::completion_log::CompletionLog;
use crate::engine::deferred::DeferredAction;
use crate::engine::result::{OpId, OpResult};
use crate::engine::wire::ProtocolError;
use crate::protocol::estimator_table::TransferClass;
use crate::protocol::reducing_recv::RecvReduction;
use crate::protocol::requeue::RequeueBuffer;
use crate::protocol::transfer::{HeapBuffer, Transfer, TransferPhase};
use crate::protocol::transfer_table::DirectCopy;

/// The explicit tag makes each test of the state one comparison.
#[repr(u8)]
pub(crate) enum OpState {
    Free {
        next: u32,
    },
    /// A receive that is eligible for the eager fast path.
    PostedRecv(DestinationBuffer<'static>),
    PostedGeneralRecv(RecvTarget),
    PostedProbe,
    ReservedRecv(RecvTarget),
    EagerQueued(SourceBuffer<'static>),
    Transfer(Transfer),
    Internal {
        is_peer_visible: bool,
    },
    FailureWait,
    Completed,
}

/// Where a receive puts the message that it matches.
pub(crate) enum RecvTarget {
    Buffer(DestinationSegments<'static>),
    /// The matcher's slot `key`.
    MatchedProbe {
        key: usize,
    },
}

/// Identifies one operation, and never a later one with the same id.
#[derive(Clone, Copy)]
pub struct OpGeneration {
    id: OpId,
    generation: u64,
}

/// The fields that a small receive uses are adjacent, so that it touches fewer cache lines.
#[repr(C)]
pub(crate) struct Operation {
    /// The token of the active message handler's completion callback.
    callback_token: Option<u64>,
    cold_fields: Option<Box<ColdFields>>,
    error: Option<Error>,
    result: OpResult,
    /// The rank whose exit or failure fails the operation.
    peer: Option<Rank>,
    /// Whether it is a receive that requeues its message if its request is dropped.
    is_requeueable: bool,
    /// Whether `is_released`, `callback_token` or `cold_fields` is set, or a task awaits it. If not,
    /// completion only changes `state`.
    has_listeners: bool,
    /// Whether no request will take the result.
    is_released: bool,
    state: OpState,
}

/// Optional attributes, which a small blocking send or receive never needs.
#[derive(Default)]
pub(crate) struct ColdFields {
    generation: Option<u64>,
    /// The operation that cancelling this one cancels: its first step.
    pub(crate) cancel_target: Option<OpGeneration>,
    /// For a matched probe: the requeueable request whose first step it is.
    pub(crate) probe_request: Option<OpId>,
    /// The only field that is kept after completion, until the result is taken.
    pub(crate) requeue_buffer: Option<RequeueBuffer>,
    /// For a rendezvous send: whether `CANCEL_RTS` has been sent.
    pub(crate) is_cancel_requested: bool,
    /// For a send: its part of the peer's `CreditAccount::unreceived_cost`.
    pub(crate) unreceived_cost: usize,
    /// Whether it is a send that the application considers complete.
    pub(crate) is_buffered: bool,
    /// For a buffered send: from this time on, a delayed connection fails it.
    pub(crate) connect_deadline: Option<Instant>,
    /// The RDMA registrations of the buffer or its fragments, to be released on completion.
    pub(crate) registrations: SmallVec<(Span, RemoteKey), 1>,
    /// For a source: the part that waits until the peer has read the fragments in `registrations`.
    pub(crate) unrequested_copy: Option<Box<DirectCopy>>,
    /// For a transfer in a trial: the estimator that times it.
    pub(crate) timed_class: Option<TransferClass>,
    /// For a reducing receive.
    pub(crate) reduction: Option<Box<RecvReduction>>,
    /// Wakes the future that awaits the operation.
    pub(crate) waker: Option<DeferredAction>,
    /// Owns the buffer of a released operation, and is dropped after completion.
    pub(crate) buffer_owner: Option<Box<dyn Send>>,
    pub(crate) parked_threads: Vec<Thread>,
}

/// What must be notified or released because an operation has completed.
pub(crate) struct Listeners {
    pub(crate) is_released: bool,
    pub(crate) callback_token: Option<u64>,
    pub(crate) cold_fields: Option<Box<ColdFields>>,
}

impl Operation {
    #[inline]
    pub(crate) fn state(&self) -> &OpState {
        &self.state
    }

    #[inline]
    pub(crate) fn peer(&self) -> Option<Rank> {
        self.peer
    }

    #[inline]
    pub(crate) fn is_complete(&self) -> bool {
        matches!(self.state, OpState::Completed)
    }

    #[inline]
    pub(crate) fn is_pending(&self) -> bool {
        !matches!(self.state, OpState::Completed | OpState::Free { .. })
    }

    /// Whether it is in the posted receive queue.
    pub(crate) fn is_posted_recv(&self) -> bool {
        matches!(self.state, OpState::PostedRecv(_) | OpState::PostedGeneralRecv(_))
    }

    /// Whether it is a send whose RTS has had no reply.
    pub(crate) fn is_rts_sent(&self) -> bool {
        self.transfer().is_some_and(|send| matches!(send.phase(), TransferPhase::RtsSent { .. }))
    }

    #[inline]
    pub(crate) fn transfer(&self) -> Option<&Transfer> {
        match &self.state {
            OpState::Transfer(transfer) => Some(transfer),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn transfer_mut(&mut self) -> Option<&mut Transfer> {
        match &mut self.state {
            OpState::Transfer(transfer) => Some(transfer),
            _ => None,
        }
    }

    /// Whether a frame from its peer may name it, or `None` in a state where that never applies.
    #[inline]
    pub(crate) fn get_peer_visibility(&self) -> Option<bool> {
        match &self.state {
            OpState::Transfer(transfer) if transfer.phase() != TransferPhase::RdmaPosted => {
                Some(transfer.is_peer_visible())
            }
            OpState::Internal { is_peer_visible } => Some(*is_peer_visible),
            _ => None,
        }
    }

    pub(crate) fn set_peer_visible(&mut self, is_visible: bool) {
        match &mut self.state {
            OpState::Transfer(transfer) => transfer.set_peer_visible(is_visible),
            OpState::Internal { is_peer_visible } => *is_peer_visible = is_visible,
            _ => {}
        }
    }

    #[inline]
    fn try_complete_posted_recv(&mut self, len: usize) -> Option<DestinationBuffer<'static>> {
        if !matches!(&self.state, OpState::PostedRecv(buffer) if len <= buffer.len()) {
            return None;
        }
        match &mut *self.replace_state(OpState::Completed) {
            OpState::PostedRecv(buffer) => {
                Some(std::mem::replace(buffer, DestinationBuffer::EMPTY))
            }
            _ => None,
        }
    }

    /// Replaces a state that owns nothing, without the call to its drop glue.
    #[inline]
    fn replace_state(&mut self, state: OpState) -> ManuallyDrop<OpState> {
        ManuallyDrop::new(std::mem::replace(&mut self.state, state))
    }

    /// Takes the target of a receive that has just matched. The receive is then `Internal`.
    pub(crate) fn take_recv_target(&mut self) -> RecvTarget {
        match std::mem::replace(&mut self.state, OpState::Internal { is_peer_visible: false }) {
            OpState::PostedRecv(buffer) => RecvTarget::Buffer(buffer.into()),
            OpState::PostedGeneralRecv(target) | OpState::ReservedRecv(target) => target,
            _ => panic!("only a receive can match a message"),
        }
    }

    /// Sets the next state of a receive, after [`Operation::take_recv_target`].
    #[inline]
    pub(crate) fn set_matched_state(&mut self, state: OpState, peer: Option<Rank>) {
        assert!(matches!(self.state, OpState::Internal { .. }), "the receive still has its target");
        self.replace_state(state);
        self.peer = peer;
    }

    #[inline]
    fn mark_completed(&mut self) -> Option<Box<HeapBuffer>> {
        match std::mem::replace(&mut self.state, OpState::Completed) {
            OpState::Transfer(transfer) => transfer.into_heap_buffer(),
            _ => None,
        }
    }

    #[inline]
    fn mark_internal_completed(&mut self) {
        let state = self.replace_state(OpState::Completed);
        assert!(
            matches!(*state, OpState::Internal { .. } | OpState::FailureWait),
            "the operation is not a pending internal operation"
        );
    }

    /// Takes the callback token of a pending internal operation that has no other listener.
    #[inline]
    pub(crate) fn take_sole_callback(&mut self) -> Option<u64> {
        let is_internal = matches!(self.state, OpState::Internal { .. });
        if !is_internal || !self.is_released || self.cold_fields.is_some() {
            return None;
        }
        let token = self.callback_token.take()?;
        (self.is_released, self.has_listeners) = (false, false);
        Some(token)
    }

    /// The result that the operation has if it does not fail.
    #[inline]
    pub(crate) fn result(&self) -> OpResult {
        self.result
    }

    #[inline]
    pub(crate) fn result_mut(&mut self) -> &mut OpResult {
        &mut self.result
    }

    #[inline]
    pub(crate) fn set_error(&mut self, error: Error) {
        self.error = Some(error);
    }

    pub(crate) fn get_result(&self) -> Result<OpResult> {
        self.error.clone().map_or(Ok(self.result), Err)
    }

    #[inline]
    pub(crate) fn is_requeueable(&self) -> bool {
        self.is_requeueable
    }

    #[inline]
    pub(crate) fn set_requeueable(&mut self) {
        self.is_requeueable = true;
    }

    pub(crate) fn is_released(&self) -> bool {
        self.is_released
    }

    #[inline]
    pub(crate) fn set_released(&mut self) {
        (self.is_released, self.has_listeners) = (true, true);
    }

    #[inline]
    pub(crate) fn set_callback_token(&mut self, token: u64) {
        (self.callback_token, self.has_listeners) = (Some(token), true);
    }

    /// Whether neither a request nor the active message handler will get the result.
    pub(crate) fn is_result_discarded(&self) -> bool {
        self.is_released && self.callback_token.is_none()
    }

    pub(crate) fn is_buffered(&self) -> bool {
        self.cold_fields().is_some_and(|fields| fields.is_buffered)
    }

    #[inline]
    pub(crate) fn is_reducing_recv(&self) -> bool {
        self.cold_fields().is_some_and(|fields| fields.reduction.is_some())
    }

    pub(crate) fn is_cancel_requested(&self) -> bool {
        self.cold_fields().is_some_and(|fields| fields.is_cancel_requested)
    }

    pub(crate) fn get_probe_request(&self) -> Option<OpId> {
        self.cold_fields()?.probe_request
    }

    #[inline]
    pub(crate) fn cold_fields(&self) -> Option<&ColdFields> {
        self.cold_fields.as_deref()
    }

    /// Allocates the cold fields on first use.
    pub(crate) fn cold_fields_mut(&mut self) -> &mut ColdFields {
        debug_assert!(self.is_pending());
        self.has_listeners = true;
        self.cold_fields.get_or_insert_default()
    }

    pub(crate) fn take_waker(&mut self) -> Option<DeferredAction> {
        self.cold_fields.as_mut()?.waker.take()
    }

    /// Records that a suspended task awaits the operation.
    #[inline]
    pub(crate) fn set_awaited(&mut self) {
        self.has_listeners = true;
    }

    pub(crate) fn take_requeue_buffer(&mut self) -> Option<RequeueBuffer> {
        let buffer = self.cold_fields.as_mut()?.requeue_buffer.take();
        if self.is_complete() {
            self.cold_fields = None;
        }
        buffer
    }

    #[inline]
    pub(crate) fn has_listeners(&self) -> bool {
        self.has_listeners
    }

    #[inline]
    pub(crate) fn take_listeners(&mut self) -> Listeners {
        self.has_listeners = false;
        let mut cold_fields = self.cold_fields.take();
        if let Some(buffer) = cold_fields.as_mut().and_then(|fields| fields.requeue_buffer.take()) {
            self.cold_fields.insert(Box::default()).requeue_buffer = Some(buffer);
        }
        let is_released = std::mem::take(&mut self.is_released);
        Listeners { is_released, callback_token: self.callback_token.take(), cold_fields }
    }
}

/// Unlike a slab, it reuses its slots in place, so starting an operation writes only a few fields.
#[derive(Default)]
pub(crate) struct OperationTable {
    slots: Vec<Operation>,
    /// The head of the free list, which ends with `slots.len()`.
    first_free: u32,
    last_generation: u64,
    completion_log: CompletionLog,
}

impl OperationTable {
    /// Adds an operation. Its result is unspecified until it is set.
    #[inline(always)]
    pub(crate) fn insert(&mut self, state: OpState, peer: Option<Rank>) -> (OpId, &mut Operation) {
        // Without a destructor to run on unwinding, `state` is built in its slot and not on the
        // stack.
        let (id, state) = (OpId(self.first_free), ManuallyDrop::new(state));
        if id.0 as usize >= self.slots.len() {
            self.grow();
        }
        let operation = &mut self.slots[id.0 as usize];
        let OpState::Free { next } = *operation.replace_state(ManuallyDrop::into_inner(state))
        else {
            unreachable!("the free list has only free slots")
        };
        (self.first_free, operation.peer) = (next, peer);
        (id, operation)
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) {
        let next = u32::try_from(self.slots.len() + 1).expect("fewer than 2^32 operations exist");
        self.slots.push(Operation {
            state: OpState::Free { next },
            peer: None,
            result: OpResult::NONE,
            error: None,
            is_requeueable: false,
            has_listeners: false,
            is_released: false,
            callback_token: None,
            cold_fields: None,
        });
    }

    /// Completes `id` if it is a `PostedRecv` with capacity for `len` bytes. The caller fills the
    /// returned buffer before it unlocks the engine.
    #[inline(always)]
    pub(crate) fn try_complete_posted_recv(
        &mut self,
        id: OpId,
        len: usize,
    ) -> Option<(&mut Operation, DestinationBuffer<'static>)> {
        let operation = &mut self.slots[id.0 as usize];
        let destination = operation.try_complete_posted_recv(len)?;
        self.completion_log.push(id.0);
        Some((operation, destination))
    }

    /// Completes operation `id`. Drops its buffer, or returns it if it is a heap buffer.
    #[inline]
    pub(crate) fn mark_completed(&mut self, id: OpId) -> Option<Box<HeapBuffer>> {
        self.completion_log.push(id.0);
        self[id].mark_completed()
    }

    /// [`OperationTable::mark_completed`] for an operation without a buffer.
    #[inline]
    pub(crate) fn mark_internal_completed(&mut self, id: OpId) -> &mut Operation {
        self.completion_log.push(id.0);
        let operation = &mut self[id];
        operation.mark_internal_completed();
        operation
    }

    #[inline]
    pub(crate) fn completion_log(&self) -> &CompletionLog {
        &self.completion_log
    }

    /// Removes operation `id` and returns its result, if it is complete.
    #[inline(always)]
    pub(crate) fn remove_completed(&mut self, id: OpId) -> Option<Result<OpResult>> {
        let operation = self.slots.get_mut(id.0 as usize).filter(|slot| slot.is_complete())?;
        operation.replace_state(OpState::Free { next: self.first_free });
        (self.first_free, operation.is_requeueable) = (id.0, false);
        Some(operation.error.take().map_or(Ok(operation.result), Err))
    }

    /// Whether operation `id` has succeeded, and has no cold fields to process.
    #[inline]
    pub(crate) fn is_plain_success(&self, id: OpId) -> bool {
        self.slots.get(id.0 as usize).is_some_and(|operation| {
            operation.is_complete() && operation.error.is_none() && operation.cold_fields.is_none()
        })
    }

    /// Validates the operation `id` that a frame from `peer` names.
    #[inline]
    pub(crate) fn resolve_peer_id(&self, peer: Rank, id: u32) -> Option<OpId> {
        let operation = self.slots.get(id as usize)?;
        (operation.peer == Some(peer) && operation.get_peer_visibility()?).then_some(OpId(id))
    }

    /// [`OperationTable::resolve_peer_id`] for a frame of kind `frame_name`, which needs a
    /// transfer.
    #[inline]
    pub(crate) fn resolve_peer_transfer(
        &mut self,
        peer: Rank,
        id: u32,
        frame_name: &str,
    ) -> Result<(OpId, &mut Transfer), ProtocolError> {
        let transfer = self.resolve_peer_id(peer, id).and_then(|id| self[id].transfer_mut());
        transfer.map(|transfer| (OpId(id), transfer)).ok_or_else(|| {
            ProtocolError::new(format_args!(
                "{frame_name} frame refers to operation {id}, which is not a pending transfer"
            ))
        })
    }

    /// The transfer of operation `id`, which must be in that state.
    #[inline]
    pub(crate) fn get_transfer(&mut self, id: OpId) -> &mut Transfer {
        self[id].transfer_mut().expect("the operation is a pending transfer")
    }

    /// Returns `None` if operation `id` is complete.
    pub(crate) fn get_generation(&mut self, id: OpId) -> Option<OpGeneration> {
        let operation = self.slots.get_mut(id.0 as usize).filter(|slot| slot.is_pending())?;
        self.last_generation += 1;
        let generation = operation.cold_fields_mut().generation.get_or_insert(self.last_generation);
        Some(OpGeneration { id, generation: *generation })
    }

    /// Returns `None` once that operation has completed.
    pub(crate) fn resolve_generation(&self, key: OpGeneration) -> Option<OpId> {
        (self[key.id].cold_fields()?.generation == Some(key.generation)).then_some(key.id)
    }

    /// The cancel target of operation `id` while that is pending, and otherwise `id`.
    pub(crate) fn resolve_cancel_target(&self, id: OpId) -> OpId {
        let target = self[id].cold_fields().and_then(|fields| fields.cancel_target);
        target.and_then(|target| self.resolve_generation(target)).unwrap_or(id)
    }

    pub(crate) fn capacity(&self) -> usize {
        self.slots.len()
    }

    pub(crate) fn iter_pending(&self) -> impl Iterator<Item = (OpId, &Operation)> {
        (0..).map(OpId).zip(&self.slots).filter(|(_, operation)| operation.is_pending())
    }

    pub(crate) fn has_pending(&self) -> bool {
        self.iter_pending().next().is_some()
    }

    /// The ids of the pending operations that `predicate` accepts.
    pub(crate) fn list_pending_ids(&self, predicate: impl Fn(&Operation) -> bool) -> Vec<OpId> {
        self.iter_pending()
            .filter(|(_, operation)| predicate(operation))
            .map(|(id, _)| id)
            .collect()
    }
}

impl Index<OpId> for OperationTable {
    type Output = Operation;

    #[inline]
    fn index(&self, id: OpId) -> &Operation {
        &self.slots[id.0 as usize]
    }
}

impl IndexMut<OpId> for OperationTable {
    #[inline]
    fn index_mut(&mut self, id: OpId) -> &mut Operation {
        &mut self.slots[id.0 as usize]
    }
}

#[cfg(test)]
mod tests {
    use farside_core::ErrorKind;

    use super::*;
    use crate::protocol::transfer::TransferBuffer;

    const PEER: Rank = Rank(1);

    fn insert_internal(table: &mut OperationTable) -> OpId {
        table.insert(OpState::Internal { is_peer_visible: true }, Some(PEER)).0
    }

    fn complete_and_remove(table: &mut OperationTable, id: OpId) -> Result<OpResult> {
        table[id].mark_completed();
        table[id].take_listeners();
        table.remove_completed(id).unwrap()
    }

    #[test]
    fn slot_is_reused_only_after_its_result_is_taken() {
        let mut table = OperationTable::default();
        let first = insert_internal(&mut table);
        assert!(table.remove_completed(first).is_none());
        table[first].mark_completed();
        assert!(!table.has_pending());
        assert_ne!(insert_internal(&mut table), first);
        assert!(table.remove_completed(first).is_some());
        assert!(table.remove_completed(first).is_none());
        assert_eq!((insert_internal(&mut table), table.capacity()), (first, 2));
    }

    #[test]
    fn reused_slot_keeps_no_error_or_flag() {
        let mut table = OperationTable::default();
        let id = insert_internal(&mut table);
        table[id].set_error(Error::new(ErrorKind::Closed, "closed"));
        table[id].set_requeueable();
        table[id].set_released();
        table[id].set_callback_token(7);
        table[id].cold_fields_mut().is_buffered = true;
        assert!(complete_and_remove(&mut table, id).is_err());

        let id = insert_internal(&mut table);
        let operation = &table[id];
        assert!(!operation.is_requeueable() && !operation.is_released());
        assert!(!operation.has_listeners() && !operation.is_buffered());
        table[id].mark_completed();
        assert!(table.is_plain_success(id));
    }

    #[test]
    fn frame_can_name_only_a_visible_pending_operation_of_its_sender() {
        let mut table = OperationTable::default();
        let id = insert_internal(&mut table);
        assert_eq!(table.resolve_peer_id(PEER, id.0), Some(id));
        assert_eq!(table.resolve_peer_id(Rank(2), id.0), None);
        assert_eq!(table.resolve_peer_id(PEER, 99), None);
        table[id].set_peer_visible(false);
        assert_eq!(table.resolve_peer_id(PEER, id.0), None);

        let source = TransferBuffer::Source(SourceBuffer::EMPTY.into());
        for state in [
            OpState::PostedRecv(DestinationBuffer::EMPTY),
            OpState::PostedProbe,
            OpState::EagerQueued(SourceBuffer::EMPTY),
            OpState::Transfer(Transfer::new(source, TransferPhase::RdmaPosted)),
            OpState::FailureWait,
            OpState::Completed,
        ] {
            let id = table.insert(state, Some(PEER)).0;
            assert_eq!(table.resolve_peer_id(PEER, id.0), None);
        }
    }

    #[test]
    fn generation_does_not_resolve_to_a_later_operation_in_the_slot() {
        let mut table = OperationTable::default();
        let id = insert_internal(&mut table);
        let generation = table.get_generation(id).unwrap();
        assert_eq!(table.resolve_generation(generation), Some(id));
        complete_and_remove(&mut table, id).unwrap();
        assert_eq!(insert_internal(&mut table), id);
        table.get_generation(id).unwrap();
        assert_eq!(table.resolve_generation(generation), None);
    }

    #[test]
    fn cancel_target_applies_only_while_it_is_pending() {
        let mut table = OperationTable::default();
        let (request, first_step) = (insert_internal(&mut table), insert_internal(&mut table));
        table[request].cold_fields_mut().cancel_target = table.get_generation(first_step);
        assert_eq!(table.resolve_cancel_target(request), first_step);
        complete_and_remove(&mut table, first_step).unwrap();
        assert_eq!(table.resolve_cancel_target(request), request);
    }

    #[test]
    fn posted_recv_completes_directly_only_if_the_message_fits() {
        let mut table = OperationTable::default();
        let (_, operation) = table.insert(OpState::PostedRecv(DestinationBuffer::EMPTY), None);
        assert!(operation.try_complete_posted_recv(1).is_none() && operation.is_posted_recv());
        assert!(operation.try_complete_posted_recv(0).is_some() && operation.is_complete());
    }
}
