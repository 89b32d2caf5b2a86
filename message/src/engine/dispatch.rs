//! Validates each incoming frame, and routes it to its protocol.

use farside_core::Rank;
use farside_transport::Frame;

use crate::engine::Engine;
use crate::engine::partial_frame::PartialFrame;
use crate::engine::service::ActiveMessageHandler;
use crate::engine::wire::{
    self, ControlHeader, FIRST_ACTIVE_MESSAGE_KIND, ProtocolError, RtsHeader, TagHeader,
    decode_header,
};
use crate::failure::shutdown::ExitReason;
use crate::matching::message::RtsPayload;
use crate::matching::sequence::Sequencing;
use crate::protocol::collective_error::decode_error;

/// What became of a dispatched frame.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FrameStatus {
    Handled,
    /// The frame had no effect. If it is incomplete, it is dispatched again after reassembly.
    NotHandled,
}

impl Engine {
    #[inline(always)]
    pub(crate) fn on_frame(&mut self, handler: &mut dyn ActiveMessageHandler, frame: &Frame) {
        let peer = &mut self.peers[frame.peer().index()];
        peer.counters.bytes_copied += frame.total_len() as u64;
        let is_valid_sender = !peer.connection.has_protocol_error();
        self.peers.set_last_active(frame.peer());
        match bytemuck::try_pod_read_unaligned::<TagHeader>(frame.header()) {
            Ok(header) if header.kind() == wire::EAGER && is_valid_sender => {
                let status = self.on_eager(header.envelope(), frame, Sequencing::Counted);
                if status == FrameStatus::NotHandled {
                    self.on_unhandled_frame(*frame);
                }
            }
            // Passing a copy lets the eager path keep `frame` in registers.
            _ => self.on_non_eager_frame(handler, *frame),
        }
    }

    #[inline(never)]
    fn on_non_eager_frame(&mut self, handler: &mut dyn ActiveMessageHandler, frame: Frame) {
        match self.dispatch_by_kind(handler, &frame) {
            Ok(FrameStatus::Handled) => {}
            Ok(FrameStatus::NotHandled) => self.on_unhandled_frame(frame),
            Err(error) => {
                self.on_unhandled_frame(frame);
                self.on_protocol_error(frame.peer(), error);
            }
        }
    }

    /// The transport needs a destination for the rest of every incomplete frame, even an invalid
    /// one.
    #[cold]
    fn on_unhandled_frame(&mut self, frame: Frame) {
        if frame.remaining_len() > 0 {
            self.start_reassembly(&frame, PartialFrame::Reassembled);
        }
    }

    #[inline]
    fn dispatch_by_kind(
        &mut self,
        handler: &mut dyn ActiveMessageHandler,
        frame: &Frame,
    ) -> Result<FrameStatus, ProtocolError> {
        let (rank, header, payload) = (frame.peer(), frame.header(), frame.payload());
        let peer = &mut self.peers[rank.index()];
        if peer.connection.has_protocol_error() {
            return Ok(FrameStatus::NotHandled);
        }
        let kind = wire::get_frame_kind(header)
            .ok_or_else(|| ProtocolError::new("frame header is shorter than its kind field"))?;
        // These say nothing about the requests that the peer has read.
        if !matches!(kind, wire::RTS | wire::EAGER_SYNC | wire::WAKEUP | wire::WAKEUP_ACK) {
            peer.wakeup_timer.record_reply();
        }
        if self.membership.shutdown.is_exiting() && self.is_discarded_at_exit(rank, kind, header) {
            return Ok(FrameStatus::NotHandled);
        }
        match kind {
            wire::DATA => self.on_data(decode_header(header)?, frame)?,
            _ if frame.remaining_len() > 0 => return Ok(FrameStatus::NotHandled),
            FIRST_ACTIVE_MESSAGE_KIND.. => handler.on_frame(self, rank, header, payload)?,
            wire::RTS | wire::EAGER_SYNC => {
                let RtsHeader { tag_header, descriptor } = decode_header(header)?;
                let payload = RtsPayload::decode(kind, &descriptor, payload)?;
                self.on_rts(rank, tag_header.envelope(), descriptor, payload, Sequencing::Counted);
            }
            wire::CTS | wire::RNDV_GET_REQUEST | wire::BUFFERING_CTS => {
                self.on_transfer_request(rank, decode_header(header)?)?
            }
            wire::COLLECTIVE_ERROR => {
                let envelope = decode_header::<TagHeader>(header)?.envelope();
                self.on_collective_error(rank, envelope, decode_error(payload)?)
            }
            wire::RTS_DATA => self.on_unmatched_data(rank, decode_header(header)?, payload)?,
            wire::COLLECTIVE_QUERY => self.on_collective_query(rank, decode_header(header)?),
            wire::COLLECTIVE_REPLY => self.on_collective_reply(rank, decode_header(header)?),
            _ => self.on_control(rank, decode_header(header)?)?,
        }
        Ok(FrameStatus::Handled)
    }

    fn on_control(&mut self, peer: Rank, header: ControlHeader) -> Result<(), ProtocolError> {
        let ControlHeader { kind, id, value } = header;
        match kind {
            wire::FIN => self.on_fin(peer, id, value)?,
            wire::REJECT => self.on_reject(peer, id, value)?,
            wire::CANCEL_RTS => self.on_cancel_rts(peer, id),
            wire::CANCEL_SEND => self.on_cancel_send(peer, id, value),
            wire::REQUEUED => self.on_requeued(peer, id),
            wire::SKIP => self.on_skip(peer, id != 0, value),
            wire::CREDIT => self.peers[peer.index()].credit.add(value as usize),
            wire::LOAN_REQUEST => self.on_loan_request(peer, value as usize),
            wire::LOAN_RECLAIM => self.on_loan_reclaim(peer, value as usize),
            wire::LOAN_RETURN => self.on_loan_return(peer, value as usize),
            wire::WAKEUP => self.on_wakeup(peer),
            wire::WAKEUP_ACK => self.on_wakeup_ack(peer, header),
            wire::RTS_DATA_ACK => self.on_unmatched_data_stored(id),
            wire::DISCONNECT => {
                self.on_disconnect(peer, ExitReason::decode(value));
                self.advance_monitoring();
            }
            wire::FAILURE_NOTIFICATION => self.on_failure_notification(id)?,
            wire::ABORT => self.propagate_abort(Rank(id), value as u8),
            wire::MONITOR..=wire::EXIT_ACK => self.on_ring_frame(peer, header)?,
            _ => return Err(ProtocolError::new(format_args!("frame has unknown kind {kind}"))),
        }
        Ok(())
    }

    /// The transport has received the rest of `peer`'s current frame.
    pub(crate) fn on_payload_received(
        &mut self,
        handler: &mut dyn ActiveMessageHandler,
        peer: Rank,
    ) {
        match self.peers[peer.index()].partial_frame.take() {
            None => {}
            Some(PartialFrame::Direct { id, len }) => self.complete_in_flight_bytes(id, len),
            Some(PartialFrame::Staged { buffer, id, range }) => {
                self.operations.get_transfer(id).stop_bytes(range.len());
                self.recv_payload(&buffer.as_frame(peer), id, range);
            }
            Some(PartialFrame::Reassembled(buffer)) => {
                self.on_frame(handler, &buffer.as_frame(peer))
            }
        }
    }
}
