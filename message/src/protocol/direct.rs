//! Access to a transfer's buffer by something other than the engine's own copies from frames: a
//! transport that receives in place, a copy through a shared mapping, cross-memory attach, or RDMA.
//!
//! This module has the data path's `unsafe` code. It relies on two invariants:
//!
//! - The local range is counted as in flight, and an operation cannot complete while it has bytes
//!   in flight, except after its peer's `Disconnected` event.
//! - A peer keeps the memory of an rkey valid until it has accounted for all bytes of the transfer.

use std::ops::Range;

use farside_core::{DestinationBuffer, DestinationSegments, Rank, RemoteKey, SourceBuffer, Span};
use farside_transport::{
    AccessFlags, Frame, MAX_REGISTERED_FRAGMENTS, REGISTRATION_FRAGMENT_LEN, RmaStatus, WorkId,
};

use crate::engine::Engine;
use crate::engine::partial_frame::{FrameBuffer, PartialFrame};
use crate::engine::result::OpId;
use crate::engine::wire::{self, RndvDescriptor};
use crate::protocol::transfer::TransferPhase;
use crate::protocol::transfer_table::{DirectCopy, PostedRdma};

impl Engine {
    /// Fills `range` of destination transfer `id` from the start of the payload of `frame`,
    /// including the part that has not arrived. `range` must be unassigned, and no longer than the
    /// payload.
    #[inline]
    pub(crate) fn recv_payload(&mut self, frame: &Frame, id: OpId, range: Range<usize>) {
        if frame.remaining_len() > 0 {
            return self.recv_incomplete_payload(frame, id, range);
        }
        let data = &frame.payload()[..range.len()];
        if !self.try_reduce_payload(id, range.start, data.into()) {
            self.operations.get_transfer(id).write_data(range.start, data.into());
        }
        self.add_completed_bytes(id, range.len());
    }

    fn recv_incomplete_payload(&mut self, frame: &Frame, id: OpId, range: Range<usize>) {
        let (transfer, len) = (self.operations.get_transfer(id), range.len());
        transfer.start_bytes(len);
        assert!(transfer.is_destination(), "a source transfer cannot be written");
        let (peer, tail) = (frame.peer(), range.start + frame.payload().len()..range.end);
        // SAFETY: `tail` is part of a destination, and is in flight until `PayloadReceived`.
        let is_direct = len == frame.total_len()
            && unsafe {
                if let Some(span) = transfer.get_span() {
                    let span = span.part(tail.start, tail.len());
                    let span = span.expect("the payload's range is within the transfer");
                    self.router.recv_payload_into(peer, DestinationBuffer::new(span));
                    true
                } else {
                    transfer.get_destination_segments().is_some_and(|segments| {
                        let destination = DestinationSegments::new(segments.clone());
                        self.router.try_recv_payload_into_segments(peer, destination, tail)
                    })
                }
            };
        if !is_direct {
            return self.start_reassembly(frame, |buffer| PartialFrame::Staged {
                buffer,
                id,
                range,
            });
        }
        transfer.write_data(range.start, frame.payload().into());
        self.peers[peer.index()].partial_frame = Some(PartialFrame::Direct { id, len });
    }

    /// Has the transport receive the rest of `frame` into a copy, which `create_state` must keep.
    pub(crate) fn start_reassembly(
        &mut self,
        frame: &Frame,
        create_state: impl FnOnce(FrameBuffer) -> PartialFrame,
    ) {
        let mut buffer = FrameBuffer::new(frame);
        let tail = Span::of_mut(buffer.get_tail_mut(frame.remaining_len()));
        self.peers[frame.peer().index()].partial_frame = Some(create_state(buffer));
        // SAFETY: `tail` is heap memory that `partial_frame` owns, and nothing accesses or drops
        // that before `PayloadReceived` or `Disconnected`.
        self.router.recv_payload_into(frame.peer(), unsafe { DestinationBuffer::new(tail) });
    }

    /// Returns an rkey by which `peer` can access the buffer of transfer `id` until that completes,
    /// or `RemoteKey::NONE` if the buffer is noncontiguous or is not worth a registration.
    pub(crate) fn register_buffer(&mut self, id: OpId, peer: Rank) -> RemoteKey {
        self.try_register_buffer(id, peer).unwrap_or(RemoteKey::NONE)
    }

    fn try_register_buffer(&mut self, id: OpId, peer: Rank) -> Option<RemoteKey> {
        let transfer = self.operations.get_transfer(id);
        let span = transfer.get_span()?;
        let access =
            if transfer.is_destination() { AccessFlags::ReadWrite } else { AccessFlags::Read };
        let Some(thresholds) = self.capabilities(peer).rdma else {
            return self.router.shared_memory(peer)?.export_memory(peer, span);
        };
        // A heap destination reads its data instead, after `request_reads` at the source.
        if thresholds.min_registration_len > 0
            && (span.len() < thresholds.min_registration_len || access == AccessFlags::ReadWrite)
            && !self.rank_context.arena.contains(span)
        {
            return None;
        }
        self.register_span(id, peer, span, access)
    }

    /// Registers `span`, which is part of the buffer of transfer `id`, until that completes.
    fn register_span(
        &mut self,
        id: OpId,
        peer: Rank,
        span: Span,
        access: AccessFlags,
    ) -> Option<RemoteKey> {
        let rkey = self.router.rdma(peer)?.register_memory(peer, span, access)?;
        self.operations[id].cold_fields_mut().registrations.push((span, rkey));
        Some(rkey)
    }

    /// Has the peer read `copy.range`, which is in flight at a source, by RDMA. Returns the part
    /// that must be sent as `DATA` frames instead.
    ///
    /// A buffer that cannot be registered whole is registered in fragments, each while the peer
    /// reads the previous ones. After a batch of them, the rest waits for `continue_reads`.
    pub(crate) fn request_reads(&mut self, mut copy: DirectCopy) -> Option<DirectCopy> {
        let (id, len) = (copy.local_id, copy.range.len());
        let min_len = self.capabilities(copy.peer).rdma.map_or(0, |rdma| rdma.min_registration_len);
        if min_len == 0 {
            return Some(copy);
        }
        let fields = self.operations[id].cold_fields_mut();
        if !fields.registrations.is_empty() {
            // The peer could not use an rkey, so the `FIN` that `continue_reads` needs may not come.
            if let Some(unrequested) = fields.unrequested_copy.take() {
                self.send_as_data(*unrequested);
            }
            return Some(copy);
        }
        if len < min_len || copy.is_noncontiguous {
            return Some(copy);
        }
        let is_first_batch = copy.range.start == 0;
        // `pack_descriptor` has tried the whole buffer already.
        let is_described = self.operations.get_transfer(id).is_described();
        if is_first_batch && !is_described && self.request_read(&mut copy, len) {
            return None;
        }
        if is_first_batch && len <= REGISTRATION_FRAGMENT_LEN {
            return Some(copy);
        }
        for _ in 0..MAX_REGISTERED_FRAGMENTS {
            if !self.request_read(&mut copy, REGISTRATION_FRAGMENT_LEN) {
                return Some(copy);
            }
            self.router.flush();
            if copy.range.is_empty() {
                return None;
            }
        }
        self.operations[id].cold_fields_mut().unrequested_copy = Some(Box::new(copy));
        None
    }

    /// Replaces the batch of fragments of transfer `id`, all of which the peer has read, by the
    /// next. A `FIN` does not identify its fragment, so none can be deregistered earlier.
    pub(crate) fn continue_reads(&mut self, id: OpId) {
        let operation = &mut self.operations[id];
        if operation.cold_fields().is_none()
            || !self.membership.shutdown.may_access_buffer(operation.is_buffered())
        {
            return;
        }
        let fields = operation.cold_fields_mut();
        let Some(copy) = fields.unrequested_copy.take() else { return };
        for (span, rkey) in std::mem::take(&mut fields.registrations) {
            self.deregister_buffer(copy.peer, span, rkey);
        }
        if let Some(copy) = self.request_reads(*copy) {
            self.send_as_data(copy);
        }
    }

    /// One step of `request_reads`, for at most `max_len` bytes. Returns whether it succeeded.
    fn request_read(&mut self, copy: &mut DirectCopy, max_len: usize) -> bool {
        let (id, offset, len) = (copy.local_id, copy.range.start, copy.range.len().min(max_len));
        let span = self.operations.get_transfer(id).get_span();
        let span =
            span.and_then(|span| span.part(offset, len)).expect("the range has been checked");
        let Some(rkey) = self.register_span(id, copy.peer, span, AccessFlags::Read) else {
            return false;
        };
        self.operations.get_transfer(id).stop_bytes(len);
        copy.range.start += len;
        let descriptor = RndvDescriptor { rkey, ..RndvDescriptor::without_rkey(id.0, len) };
        self.send_transfer_request(
            copy.peer,
            wire::RNDV_GET_REQUEST,
            copy.remote_id,
            offset,
            descriptor,
        );
        true
    }

    pub(crate) fn deregister_buffer(&mut self, peer: Rank, span: Span, rkey: RemoteKey) {
        if let Some(rdma) = self.router.rdma(peer) {
            rdma.deregister_memory(peer, span, rkey);
        }
    }

    /// The local address of `len` bytes at `peer`'s `rkey`, if they can be mapped into this
    /// process.
    pub(crate) fn map_peer_memory(
        &mut self,
        peer: Rank,
        rkey: RemoteKey,
        len: usize,
    ) -> Option<Span> {
        let start = self.router.shared_memory(peer)?.map_memory(peer, rkey, len)?;
        Some(Span::new(start.as_ptr(), len))
    }

    /// Copies the first `len` bytes of `copy.range`, which must be in flight. If the status is
    /// `InProgress` or `Buffered`, the caller must add the copy to the posted RDMA operations.
    pub(crate) fn copy_directly(&mut self, copy: &DirectCopy, len: usize) -> RmaStatus {
        if copy.rkey == RemoteKey::NONE {
            return RmaStatus::Unsupported;
        }
        let mapped = self.map_peer_memory(copy.peer, copy.rkey, len);
        // SAFETY: the peer's range is valid until this rank sends `FIN`, and a sender does not write it.
        if mapped.is_some_and(|remote| unsafe { self.try_reduce_mapped(copy, remote) }) {
            return RmaStatus::Completed;
        }
        let (transfer, offset) = (self.operations.get_transfer(copy.local_id), copy.range.start);
        let (is_read, total_len) = (transfer.is_destination(), transfer.len());
        let local = transfer.get_span().filter(|_| !copy.is_noncontiguous);
        let local = local.map(|span| span.part(offset, len).expect("the range has been checked"));
        let Some(remote) = mapped else {
            let Some(local) = local else { return RmaStatus::Unsupported };
            // SAFETY: by the module's invariants, `local` is valid until `copy.range` is completed,
            // and the peer's range until this rank sends `FIN`.
            return unsafe { self.start_remote_access(copy.peer, local, copy.rkey, is_read) };
        };
        // SAFETY: by the module's invariants, `local` is valid until `copy.range` is completed, and
        // the peer's range, of which `remote` is a mapping, is valid until this rank sends `FIN`.
        // Both have `len` bytes, and the source is readable and the destination writable.
        let mut copy_mapped = || unsafe {
            match (local, is_read) {
                (Some(local), true) => remote.copy_part_to(local.start(), total_len),
                (Some(local), false) => local.copy_part_to(remote.start(), total_len),
                (None, true) => transfer.write_data(offset, SourceBuffer::new(remote)),
                (None, false) => {
                    transfer.get_source().copy_to(offset, DestinationBuffer::new(remote))
                }
            }
        };
        if is_read {
            copy_mapped();
            return RmaStatus::Completed;
        }
        let shared_memory = self.router.shared_memory(copy.peer);
        match shared_memory.is_some_and(|memory| memory.write_mapped(copy.peer, &mut copy_mapped)) {
            true => RmaStatus::Completed,
            false => RmaStatus::Unsupported,
        }
    }

    /// Performs all of transfer `id` as a one-sided RDMA read or write at `rkey`. Returns false,
    /// and leaves the operation unchanged, if the route or the buffer does not support that.
    ///
    /// # Safety
    /// `peer` must keep as many bytes at `rkey` registered until the operation completes.
    ///
    /// # Panics
    /// Unless `id` is a pending transfer of which no byte has been started.
    pub unsafe fn post_rdma(&mut self, id: OpId, peer: Rank, rkey: RemoteKey) -> bool {
        let transfer = self.operations.get_transfer(id);
        let (Some(span), is_read) = (transfer.get_span(), transfer.is_destination()) else {
            return false;
        };
        transfer.start_bytes(span.len());
        // SAFETY: `span` is in flight until the work request completes, and the caller keeps `rkey`
        // valid.
        match unsafe { self.start_remote_access(peer, span, rkey, is_read) } {
            RmaStatus::Completed => self.complete_in_flight_bytes(id, span.len()),
            RmaStatus::InProgress | RmaStatus::Buffered => {
                self.operations.get_transfer(id).set_phase(TransferPhase::RdmaPosted);
                self.transfers.add_posted_rdma(PostedRdma::OneSided { peer, id, len: span.len() });
            }
            RmaStatus::Unsupported => {
                self.operations.get_transfer(id).stop_bytes(span.len());
                return false;
            }
        }
        true
    }

    /// Reads or writes by cross-memory attach or RDMA, with the transfer table's next work id.
    ///
    /// # Safety
    /// `local`, and as many bytes at `rkey`, must be valid until the access completes.
    unsafe fn start_remote_access(
        &mut self,
        peer: Rank,
        local: Span,
        rkey: RemoteKey,
        is_read: bool,
    ) -> RmaStatus {
        if let Some(shared_memory) = self.router.shared_memory(peer) {
            // SAFETY: both ranges are valid during this synchronous copy.
            let is_copied = unsafe {
                match is_read {
                    true => shared_memory.copy_from(peer, DestinationBuffer::new(local), rkey),
                    false => shared_memory.copy_to(peer, SourceBuffer::new(local), rkey),
                }
            };
            return if is_copied { RmaStatus::Completed } else { RmaStatus::Unsupported };
        }
        let Some(rdma) = self.router.rdma(peer) else { return RmaStatus::Unsupported };
        let work_id = self.transfers.get_next_work_id();
        // SAFETY: both ranges are valid until the `Completed` or `Disconnected` event.
        let status = unsafe {
            match is_read {
                true => rdma.read(peer, DestinationBuffer::new(local), rkey, work_id),
                false => rdma.write(peer, SourceBuffer::new(local), rkey, work_id),
            }
        };
        match status {
            RmaStatus::Buffered => self.async_progress.record_buffered_frame(&self.rank_context),
            // Some devices make progress only while they are polled.
            RmaStatus::InProgress => self.async_progress.wake_progress_thread(&self.rank_context),
            RmaStatus::Completed | RmaStatus::Unsupported => return status,
        }
        if self.is_rdma_emulated(peer) {
            self.expect_reply(peer);
        }
        status
    }

    /// Whether RDMA needs the progress of `peer`, as frames do. Only then can frames be faster.
    fn is_rdma_emulated(&self, peer: Rank) -> bool {
        self.capabilities(peer).rdma.is_some_and(|thresholds| thresholds.min_rma_len > 0)
    }

    pub(crate) fn on_rdma_completed(&mut self, work_id: WorkId) {
        let Some(posted) = self.transfers.remove_posted_rdma(work_id) else { return };
        self.peers.set_last_active(posted.peer());
        if self.is_rdma_emulated(posted.peer()) {
            self.peers[posted.peer().index()].wakeup_timer.record_reply();
        }
        match posted {
            PostedRdma::Rendezvous(copy) => self.advance_copy(copy.range.len(), copy),
            PostedRdma::OneSided { id, len, .. } => self.complete_in_flight_bytes(id, len),
        }
    }
}
