//! Operations as active messages. Frames are sent with the hint that more follow, so that over a
//! network the lock, the operations and the unlock of a small epoch take one round trip.

use farside_core::{DestinationBuffer, SourceBuffer};
use farside_message::service::{Engine, OpId, PiggybackMessage, StartResult};
use farside_transport::SendHint;

use super::Origin;
use super::buffer::Direction;
use super::ordering::{Barrier, NO_BARRIER, Path, Queued};
use super::outstanding::OpKind;
use super::overlap::Footprint;
use super::select::CompletionMode;
use crate::address::Address;
use crate::atomic_op::{AtomicOp, ResultBuffer};
use crate::wire::{self, FrameHeader, Header, NotifiedHeader};

/// A put or get that has started, and will use rendezvous or RDMA.
pub(super) struct Transfer {
    pub(super) id: OpId,
    /// Its sequence number in `OutstandingOps`.
    pub(super) sequence: u32,
    pub(super) direction: Direction,
    pub(super) address: Address,
    pub(super) len: usize,
    /// For a put that may use rendezvous: the operation that the target's reply completes.
    pub(super) remote_completion: Option<OpId>,
}

impl Transfer {
    /// Sets whether the target's frames may refer to the transfer. They must not before its RTS is
    /// sent.
    pub(super) fn set_peer_visible(&self, engine: &mut Engine, is_visible: bool) {
        for id in self.remote_completion.into_iter().chain([self.id]) {
            engine.set_peer_visible(id, is_visible);
        }
    }
}

impl Origin {
    /// Sends a put of the bytes that remain after `completed_len`, with a `piggyback` notification
    /// if any.
    pub(super) fn send_put(
        &mut self,
        engine: &mut Engine,
        mode: CompletionMode,
        source: SourceBuffer<'static>,
        address: Address,
        completed_len: usize,
        piggyback: Option<PiggybackMessage>,
    ) -> StartResult {
        let (direction, len) = (Direction::Put, source.len());
        let footprint = Footprint::of_transfer(direction, address, len);
        let barrier = self.find_barrier(footprint);
        // The reply to a `PUT` reports only that frame's length, which would omit `completed_len`.
        if len > engine.capabilities(self.target).eager_limit || completed_len > 0 {
            let id = engine.start_source(self.target, source);
            let remote_completion = self.track_remote_completion(engine, direction);
            let sequence =
                self.track_user_operation(engine, id, OpKind::Transfer(0), completed_len + len);
            let transfer = Transfer { id, sequence, direction, address, len, remote_completion };
            self.send_or_enqueue_rts(engine, barrier, transfer, piggyback, mode);
            self.record_access(footprint, Path::Transfer, mode);
            return StartResult::pending(id);
        }
        self.send_eager_put(engine, mode, source, address, barrier, piggyback)
    }

    /// Like each eager operation, it sends its frame first: the bookkeeping then overlaps with the
    /// round trip.
    #[inline(always)]
    pub(super) fn send_eager_put(
        &mut self,
        engine: &mut Engine,
        mode: CompletionMode,
        source: SourceBuffer<'static>,
        address: Address,
        barrier: Option<Barrier>,
        piggyback: Option<PiggybackMessage>,
    ) -> StartResult {
        let (id, len) = (engine.start_internal(Some(self.target)), source.len());
        let flags = if self.prefers_batch(mode) { wire::REQUEST_BOUNDS } else { 0 };
        let header = Header::for_access(wire::PUT, id.to_bits(), self.context, address, flags);
        self.send_or_enqueue(engine, barrier, (header, piggyback), source);
        let start_result = if self.may_complete_early(mode) {
            self.track_and_release(engine, id, OpKind::Frame(len));
            StartResult::completed(self.make_result(len))
        } else {
            self.track_user_operation(engine, id, OpKind::Frame(len), len);
            StartResult::pending(id)
        };
        self.record_unbatched_put();
        self.record_access(Footprint::of_transfer(Direction::Put, address, len), Path::Frame, mode);
        start_result
    }

    /// Sends a get of the bytes that remain after `completed_len`.
    pub(super) fn send_get(
        &mut self,
        engine: &mut Engine,
        mode: CompletionMode,
        destination: DestinationBuffer<'static>,
        address: Address,
        completed_len: usize,
    ) -> StartResult {
        let (direction, len) = (Direction::Get, destination.len());
        let footprint = Footprint::of_transfer(direction, address, len);
        let barrier = self.find_barrier(footprint);
        if len <= engine.capabilities(self.target).eager_limit.min(u32::MAX as usize) {
            return self.send_eager_get(engine, mode, destination, address, completed_len, barrier);
        }
        let id = engine.start_destination(self.target, destination);
        let sequence =
            self.track_user_operation(engine, id, OpKind::Transfer(0), completed_len + len);
        let transfer = Transfer { id, sequence, direction, address, len, remote_completion: None };
        self.send_or_enqueue_rts(engine, barrier, transfer, None, mode);
        self.record_access(footprint, Path::Transfer, mode);
        StartResult::pending(id)
    }

    #[inline(always)]
    pub(super) fn send_eager_get(
        &mut self,
        engine: &mut Engine,
        mode: CompletionMode,
        destination: DestinationBuffer<'static>,
        address: Address,
        completed_len: usize,
        barrier: Option<Barrier>,
    ) -> StartResult {
        let len = destination.len();
        let id = engine.start_destination(self.target, destination);
        let header = Header::for_access(wire::GET, id.to_bits(), self.context, address, len as u32);
        self.send_or_enqueue(engine, barrier, (header, None), SourceBuffer::EMPTY);
        let start_result = if mode == CompletionMode::Deferred {
            self.track_and_release(engine, id, OpKind::Frame(len));
            self.outstanding.record_user_buffer();
            StartResult::completed(self.make_result(completed_len + len))
        } else {
            self.track_user_operation(engine, id, OpKind::Frame(len), completed_len + len);
            StartResult::pending(id)
        };
        self.record_access(Footprint::of_transfer(Direction::Get, address, len), Path::Frame, mode);
        start_result
    }

    /// In blocking `mode` the caller gets no operation: a flush completes it.
    #[inline(never)]
    pub(super) fn send_atomic(
        &mut self,
        engine: &mut Engine,
        mode: CompletionMode,
        atomic_op: AtomicOp,
        address: Address,
        result_buffer: ResultBuffer,
    ) -> StartResult {
        let footprint = Footprint::new(address.raw(), atomic_op.element_size(), true);
        // Atomic operations stay in order even if they do not overlap.
        let barrier = self
            .find_transfer_barrier(footprint)
            .or(self.ordering.has_queued().then_some(NO_BARRIER));
        let id = engine.start_internal(Some(self.target));
        let header = Header::for_access(wire::ATOMIC, id.to_bits(), self.context, address, 0);
        self.send_or_enqueue(
            engine,
            barrier,
            (header, None),
            bytemuck::bytes_of(&atomic_op).into(),
        );
        let returns_value = mode == CompletionMode::Remote || !result_buffer.is_none();
        let start_result = if mode == CompletionMode::Blocking {
            self.track_and_release(engine, id, OpKind::Atomic(result_buffer));
            StartResult::completed(self.make_result(0))
        } else {
            self.track_operation(engine, id, OpKind::Atomic(result_buffer), 0);
            StartResult::pending(id)
        };
        if returns_value {
            self.outstanding.record_user_buffer();
        }
        self.record_access(footprint, Path::Frame, mode);
        start_result
    }

    #[inline(always)]
    pub(super) fn send_frame(
        &self,
        engine: &mut Engine,
        (header, piggyback): FrameHeader,
        payload: SourceBuffer<'_>,
    ) {
        match piggyback {
            None => engine.send_frame(self.target, &header, payload, SendHint::More),
            // The target is waiting for the notification, and no flush may follow.
            Some(piggyback) => {
                let header = NotifiedHeader { header, piggyback };
                engine.send_frame(self.target, &header, payload, SendHint::Flush)
            }
        }
    }

    /// For a rendezvous put: starts the operation that the target's reply completes.
    pub(super) fn track_remote_completion(
        &mut self,
        engine: &mut Engine,
        direction: Direction,
    ) -> Option<OpId> {
        (direction == Direction::Put).then(|| self.track_reply(engine, OpKind::Transfer(0)))
    }

    fn send_or_enqueue_rts(
        &mut self,
        engine: &mut Engine,
        barrier: Option<Barrier>,
        transfer: Transfer,
        piggyback: Option<PiggybackMessage>,
        mode: CompletionMode,
    ) {
        match barrier {
            None => self.send_rts(engine, &transfer, piggyback, mode == CompletionMode::Blocking),
            Some(barrier) => {
                transfer.set_peer_visible(engine, false);
                // A transfer that has already failed needs no RTS.
                if let Some(generation) = engine.get_generation(transfer.id) {
                    self.ordering.enqueue(barrier, Queued::Rts(transfer, generation, piggyback));
                }
            }
        }
    }

    /// Sends the `PUT_RTS` or `GET_RTS` of `transfer`. A put must have its `remote_completion`.
    pub(super) fn send_rts(
        &self,
        engine: &mut Engine,
        transfer: &Transfer,
        piggyback: Option<PiggybackMessage>,
        is_blocking: bool,
    ) {
        let descriptor = engine.pack_descriptor(transfer.id, self.target, is_blocking);
        let kind = if transfer.direction == Direction::Put { wire::PUT_RTS } else { wire::GET_RTS };
        let id = transfer.remote_completion.unwrap_or(transfer.id);
        let header = Header::for_access(kind, id.to_bits(), self.context, transfer.address, 0);
        self.send_frame(engine, (header, piggyback), bytemuck::bytes_of(&descriptor).into());
    }
}
