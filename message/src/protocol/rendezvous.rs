//! The rendezvous protocol, for large messages and for puts and gets.
//!
//! 1. One rank sends an [`RndvDescriptor`] of its buffer: for a message, in an `RTS` frame.
//! 2. The other rank calls [`Engine::start_rendezvous`], which selects a scheme. It copies its own
//!    part directly, and requests the rest by `CTS` (as destination) or `RNDV_GET_REQUEST` (as
//!    source).
//! 3. A rank that has copied a part directly reports its length in a `FIN` frame. If it cannot
//!    access the peer's buffer, the source sends that part as `DATA` frames instead.
//!
//! Each operation completes when its [`Transfer`] has accounted for every byte.

use std::ops::Range;
use std::time::{Duration, Instant};

use farside_core::{
    DestinationBuffer, DestinationSegments, Rank, RemoteKey, SourceBuffer, SourceSegments,
};
use farside_transport::{Frame, PeerActivity, RmaStatus, SendHint};

use crate::engine::Engine;
use crate::engine::operation::{OpState, Operation};
use crate::engine::result::{OpId, OpResult};
use crate::engine::send_queue::{PayloadMode, PipelinedSend};
use crate::engine::wire::{self, ControlHeader, ProtocolError, RndvDescriptor, TransferRequest};
use crate::protocol::estimator_table::Decision;
use crate::protocol::select::{
    BufferKind, PeerAccess, RndvConditions, RndvRanges, RndvScheme, list_rndv_schemes,
};
use crate::protocol::transfer::{Transfer, TransferBuffer, TransferPhase};
use crate::protocol::transfer_table::{DirectCopy, PostedRdma};

/// Bounds how long one copy by the CPU holds the engine lock.
const MAX_COPY_LEN_PER_STEP: usize = 1 << 20;
/// How long to wait for a peer that is between two calls to poll again. This is about the extra
/// cost of copying without it.
const PEER_POLL_TIMEOUT: Duration = Duration::from_micros(2);

impl Engine {
    #[inline]
    pub(crate) fn start_transfer(&mut self, peer: Rank, buffer: TransferBuffer) -> OpId {
        let state = OpState::Transfer(Transfer::new(buffer, TransferPhase::Active));
        self.start_operation(state, Some(peer), OpResult::NONE)
    }

    /// Starts an operation that sends `data` to `peer`. Follow it by [`Engine::pack_descriptor`] or
    /// [`Engine::post_rdma`].
    #[inline]
    pub fn start_source(&mut self, peer: Rank, data: SourceBuffer<'static>) -> OpId {
        self.start_transfer(peer, TransferBuffer::Source(data.into()))
    }

    /// [`Engine::start_source`] for receiving. `peer` may also fill `destination` by
    /// [`Engine::send_data_frame`].
    #[inline]
    pub fn start_destination(
        &mut self,
        peer: Rank,
        destination: impl Into<DestinationSegments<'static>>,
    ) -> OpId {
        self.start_transfer(peer, TransferBuffer::Destination(destination.into()))
    }

    /// Starts an operation that fills `destination` from the `source` that `peer` has described.
    ///
    /// # Panics
    /// If `destination` is longer than `source`.
    pub fn start_recv_transfer(
        &mut self,
        peer: Rank,
        source: RndvDescriptor,
        destination: DestinationBuffer<'static>,
    ) -> OpId {
        let id = self.start_destination(peer, destination);
        self.start_rendezvous(id, peer, source);
        id
    }

    /// Starts an operation that copies `data` to the `destination` that `peer` has described.
    ///
    /// # Panics
    /// If `data` is longer than `destination`.
    pub fn start_send_transfer(
        &mut self,
        peer: Rank,
        destination: RndvDescriptor,
        data: SourceBuffer<'static>,
    ) -> OpId {
        let id = self.start_source(peer, data);
        self.start_rendezvous(id, peer, destination);
        id
    }

    /// Fills `peer`'s destination `remote_id` with one `DATA` frame.
    ///
    /// # Panics
    /// If `data` is longer than the route's `max_payload`.
    #[inline]
    pub fn send_data_frame<'a>(
        &mut self,
        peer: Rank,
        remote_id: u32,
        data: impl Into<SourceSegments<'a>>,
    ) {
        let (header, data) =
            (ControlHeader { kind: wire::DATA, id: remote_id, value: 0 }, data.into());
        match data.contiguous() {
            Some(payload) => self.send_frame(peer, &header, payload, SendHint::More),
            None => {
                let pack = |payload: DestinationBuffer| data.copy_to(0, payload);
                self.send_packed(peer, &header, data.len(), &pack, SendHint::More)
            }
        }
    }

    /// Describes transfer `id` to `peer`, and registers its buffer if that is worthwhile.
    /// `is_blocking` means that the caller waits for the operation immediately.
    pub fn pack_descriptor(&mut self, id: OpId, peer: Rank, is_blocking: bool) -> RndvDescriptor {
        self.transfers.set_last_described_id(id);
        let transfer = self.operations.get_transfer(id);
        transfer.set_described();
        RndvDescriptor {
            id: id.0,
            is_blocking: is_blocking.into(),
            is_noncontiguous: transfer.get_span().is_none().into(),
            is_bufferable: 0,
            len: transfer.len() as u64,
            rkey: self.register_buffer(id, peer),
        }
    }

    /// Starts to move the data between transfer `id` and the `remote` buffer, which may be longer.
    pub(crate) fn start_rendezvous(&mut self, id: OpId, peer: Rank, remote: RndvDescriptor) {
        let transfer = self.operations.get_transfer(id);
        let (span, len, is_destination) =
            (transfer.get_span(), transfer.len(), transfer.is_destination());
        let truncated_len = (remote.len as usize).strict_sub(len);
        let is_noncontiguous = remote.is_noncontiguous != 0 || span.is_none();
        let has_shared_memory = self.capabilities(peer).has_shared_memory;
        let conditions = RndvConditions {
            peer_access: self.get_peer_access(peer, remote.rkey, len),
            local_kind: match span {
                None => BufferKind::Noncontiguous,
                Some(span) if has_shared_memory && self.rank_context.arena.contains(span) => {
                    BufferKind::Library
                }
                Some(_) => BufferKind::Heap,
            },
            is_destination,
            is_two_way: self.has_described_transfer(),
            is_reducing: self.operations[id].is_reducing_recv(),
        };
        let scheme = self.select_rndv_scheme(id, peer, conditions, remote.is_blocking != 0);
        let RndvRanges { local: local_range, peer: peer_range } =
            scheme.divide(len, is_destination, self.rank_context.rank < peer);
        self.operations.get_transfer(id).start_bytes(local_range.len());

        if !peer_range.is_empty() {
            let mut descriptor = RndvDescriptor::without_rkey(id.0, peer_range.len());
            descriptor.is_noncontiguous = is_noncontiguous.into();
            // A noncontiguous source is packed straight into a destination that it can map.
            if scheme != RndvScheme::Pipeline || conditions.local_kind == BufferKind::Library {
                descriptor.rkey = self.register_buffer(id, peer).offset(peer_range.start);
            }
            let kind = if is_destination { wire::CTS } else { wire::RNDV_GET_REQUEST };
            self.send_transfer_request(peer, kind, remote.id, peer_range.start, descriptor);
            if local_range.is_empty() && truncated_len == 0 {
                return;
            }
        }
        let rkey = match scheme {
            RndvScheme::Pipeline => RemoteKey::NONE,
            _ => remote.rkey.offset(local_range.start),
        };
        self.progress_copy(DirectCopy {
            peer,
            local_id: id,
            remote_id: remote.id,
            range: local_range,
            rkey,
            copied_len: 0,
            truncated_len,
            is_noncontiguous,
        });
    }

    /// Selects the fastest scheme for transfer `id`, of those that `peer` is ready to take part in.
    fn select_rndv_scheme(
        &mut self,
        id: OpId,
        peer: Rank,
        conditions: RndvConditions,
        is_peer_blocking: bool,
    ) -> RndvScheme {
        if peer == self.rank_context.rank && conditions.peer_access != PeerAccess::None {
            return RndvScheme::LocalCopy;
        }
        let len = self.operations.get_transfer(id).len();
        let schemes = list_rndv_schemes(conditions, len);
        let (scheme, timed_class) =
            self.select_scheme(peer, len, schemes, Decision::RndvScheme(conditions));
        self.time_transfer(Some(id), timed_class);
        let is_usable = scheme == RndvScheme::LocalCopy
            || conditions.peer_access == PeerAccess::None
            || self.is_peer_polling(peer, is_peer_blocking);
        if is_usable { scheme } else { RndvScheme::LocalCopy }
    }

    /// Whether the latest rendezvous that this rank has initiated is pending, as in an exchange.
    fn has_described_transfer(&self) -> bool {
        let operation = self.transfers.last_described_id().map(|id| &self.operations[id]);
        operation.and_then(Operation::transfer).is_some_and(Transfer::is_described)
    }

    fn get_peer_access(&mut self, peer: Rank, rkey: RemoteKey, len: usize) -> PeerAccess {
        if rkey == RemoteKey::NONE {
            PeerAccess::None
        } else if !self.capabilities(peer).has_shared_memory {
            PeerAccess::Rdma
        } else if self.map_peer_memory(peer, rkey, len).is_some() {
            PeerAccess::Mapped
        } else {
            PeerAccess::CrossMemoryAttach
        }
    }

    /// Whether `peer`, which is on this node, would start its part of a copy immediately.
    /// `is_blocking` means that `peer` waits for this transfer, and therefore polls.
    fn is_peer_polling(&mut self, peer: Rank, is_blocking: bool) -> bool {
        if self.is_oversubscribed() {
            return false;
        }
        if is_blocking {
            return true;
        }
        let mut start_time = None;
        loop {
            match self.router.get_peer_activity(peer) {
                PeerActivity::Polling => return true,
                PeerActivity::Unknown
                    if start_time.get_or_insert_with(Instant::now).elapsed()
                        < PEER_POLL_TIMEOUT => {}
                _ => return false,
            }
        }
    }

    pub(crate) fn send_transfer_request(
        &mut self,
        peer: Rank,
        kind: u32,
        remote_id: u32,
        offset: usize,
        descriptor: RndvDescriptor,
    ) {
        let request = TransferRequest { kind, id: remote_id, offset: offset as u64, descriptor };
        self.send_header(peer, &request, SendHint::More);
        self.expect_reply(peer);
    }

    /// Handles `CTS`, `BUFFERING_CTS` and `RNDV_GET_REQUEST`.
    pub(crate) fn on_transfer_request(
        &mut self,
        peer: Rank,
        TransferRequest { kind, id, offset, descriptor }: TransferRequest,
    ) -> Result<(), ProtocolError> {
        let is_get_request = kind == wire::RNDV_GET_REQUEST;
        let frame_name = if is_get_request { "RNDV_GET_REQUEST" } else { "CTS" };
        let (id, _) = self.operations.resolve_peer_transfer(peer, id, frame_name)?;
        if kind == wire::BUFFERING_CTS && self.operations[id].is_cancel_requested() {
            return Ok(());
        }
        let transfer = self.operations.get_transfer(id);
        let range =
            check_frame_range(transfer, frame_name, is_get_request, offset, descriptor.len)?;
        transfer.start_bytes(range.len());
        transfer.set_phase(TransferPhase::Active);
        let is_noncontiguous = descriptor.is_noncontiguous != 0 || transfer.get_span().is_none();
        self.progress_copy(DirectCopy {
            peer,
            local_id: id,
            remote_id: descriptor.id,
            range,
            rkey: descriptor.rkey,
            copied_len: 0,
            truncated_len: 0,
            is_noncontiguous,
        });
        Ok(())
    }

    /// Runs one step of a copy that needs several. Returns whether there was one.
    pub(crate) fn progress_copies(&mut self) -> bool {
        self.transfers.pop_copy().map(|copy| self.progress_copy(copy)).is_some()
    }

    /// Copies the next part of `copy.range`, which is in flight, or has it sent as `DATA` frames.
    fn progress_copy(&mut self, copy: DirectCopy) {
        let len = match self.capabilities(copy.peer).has_shared_memory {
            true => copy.range.len().min(MAX_COPY_LEN_PER_STEP),
            false => copy.range.len(),
        };
        match if len == 0 { RmaStatus::Completed } else { self.copy_directly(&copy, len) } {
            RmaStatus::Completed => {
                self.counters(copy.peer).bytes_copied += len as u64;
                self.advance_copy(len, copy);
            }
            RmaStatus::InProgress | RmaStatus::Buffered => {
                self.transfers.add_posted_rdma(PostedRdma::Rendezvous(copy))
            }
            RmaStatus::Unsupported => self.fall_back_to_pipeline(copy),
        }
    }

    /// Records that `len` more bytes of `copy` have been copied.
    pub(crate) fn advance_copy(&mut self, len: usize, mut copy: DirectCopy) {
        copy.advance(len);
        if copy.range.is_empty() {
            return self.send_fin(&copy);
        }
        self.transfers.push_copy(copy);
        self.async_progress.wake_progress_thread(&self.rank_context);
    }

    /// Has the rest of `copy` transferred as `DATA` frames, unless its destination can read it.
    fn fall_back_to_pipeline(&mut self, copy: DirectCopy) {
        if copy.get_fin_len() > 0 {
            self.send_fin(&copy);
        }
        let transfer = self.operations.get_transfer(copy.local_id);
        if transfer.is_destination() {
            let DirectCopy { peer, local_id, remote_id, range, is_noncontiguous, .. } = copy;
            transfer.stop_bytes(range.len());
            let mut descriptor = RndvDescriptor::without_rkey(local_id.0, range.len());
            descriptor.is_noncontiguous = is_noncontiguous.into();
            self.send_transfer_request(peer, wire::CTS, remote_id, range.start, descriptor);
        } else if let Some(copy) = self.request_reads(copy) {
            self.send_as_data(copy);
        }
    }

    /// Sends `copy.range`, which is in flight at a source, as `DATA` frames.
    pub(crate) fn send_as_data(&mut self, copy: DirectCopy) {
        let DirectCopy { peer, local_id, remote_id, range, is_noncontiguous, .. } = copy;
        let send = |mode| PipelinedSend { local_id, remote_id, range, mode };
        match is_noncontiguous {
            true => self.enqueue_pipelined_send(peer, send(PayloadMode::Packed)),
            false => self.enqueue_contiguous_send(peer, send(PayloadMode::Copied)),
        }
    }

    /// Reports `copy` to the peer by `FIN`, and completes its copied bytes at this rank, which may
    /// complete the local operation.
    fn send_fin(&mut self, copy: &DirectCopy) {
        let len = copy.get_fin_len() as u64;
        self.send_control(copy.peer, wire::FIN, copy.remote_id, len, SendHint::More);
        self.complete_in_flight_bytes(copy.local_id, copy.copied_len);
    }

    /// Handles `FIN`: completes `len` bytes of transfer `id`, which `peer` no longer accesses.
    pub(crate) fn on_fin(&mut self, peer: Rank, id: u32, len: u64) -> Result<(), ProtocolError> {
        let (id, transfer) = self.operations.resolve_peer_transfer(peer, id, "FIN")?;
        if len > transfer.unassigned_len() as u64 {
            return Err(ProtocolError::new(format_args!(
                "FIN frame reports {len} bytes, but operation {} expects at most {}",
                id.0,
                transfer.unassigned_len()
            )));
        }
        let ends_batch = len == transfer.unassigned_len() as u64 && transfer.has_bytes_in_flight();
        self.add_completed_bytes(id, len as usize);
        if ends_batch {
            self.continue_reads(id);
        }
        Ok(())
    }

    pub(crate) fn on_data(
        &mut self,
        header: ControlHeader,
        frame: &Frame,
    ) -> Result<(), ProtocolError> {
        let (id, transfer) =
            self.operations.resolve_peer_transfer(frame.peer(), header.id, "DATA")?;
        let range =
            check_frame_range(transfer, "DATA", true, header.value, frame.total_len() as u64)?;
        self.recv_payload(frame, id, range);
        Ok(())
    }

    /// Completes `len` in-flight bytes of transfer `id`.
    pub(crate) fn complete_in_flight_bytes(&mut self, id: OpId, len: usize) {
        self.operations.get_transfer(id).stop_bytes(len);
        self.add_completed_bytes(id, len);
    }

    /// Completes `len` unassigned bytes of transfer `id`, and the operation if they are its last.
    #[inline]
    pub(crate) fn add_completed_bytes(&mut self, id: OpId, len: usize) {
        if self.operations.get_transfer(id).complete_bytes(len) {
            self.complete_operation(id);
        }
    }
}

/// Validates the direction of `transfer`, and the `len` bytes at `offset` that a frame names.
#[inline]
fn check_frame_range(
    transfer: &Transfer,
    frame_name: &str,
    expects_destination: bool,
    offset: u64,
    len: u64,
) -> Result<Range<usize>, ProtocolError> {
    let is_valid_direction = transfer.is_destination() == expects_destination;
    transfer.check_range(offset, len).filter(|_| is_valid_direction).ok_or_else(|| {
        ProtocolError::new(format_args!(
            "{frame_name} frame names {len} bytes at offset {offset} of a {} of {} bytes, \
             of which {} are outstanding",
            if transfer.is_destination() { "destination" } else { "source" },
            transfer.len(),
            transfer.unassigned_len(),
        ))
    })
}
