//! The entry points for sending a tagged message. [`Engine::select_send_protocol`] chooses between the
//! [eager](super::eager) and [rendezvous](super::rendezvous) protocols.

use farside_core::{BufferDescriptor, Rank, SourceBuffer, SourceSegments};
use farside_transport::SendHint;

use crate::Member;
use crate::engine::Engine;
use crate::engine::operation::OpState;
use crate::engine::result::{OpId, OpResult, StartResult};
use crate::engine::wire::{self, PiggybackMessage, RndvDescriptor, RtsHeader, TagHeader};
use crate::matching::Envelope;
use crate::matching::message::RtsPayload;
use crate::matching::sequence::Sequencing;
use crate::protocol::estimator_table::{Decision, TransferClass};
use crate::protocol::select::{BufferKind, SendMode, SendProtocol, SendRoute, list_send_protocols};
use crate::protocol::transfer::{Transfer, TransferBuffer, TransferPhase};

impl Engine {
    /// Starts a send by the eager fast path, or else by `start_send_slow`.
    #[inline(always)]
    pub(crate) fn start_send(
        &mut self,
        data: impl Into<SourceSegments<'static>>,
        to: Member,
        envelope: Envelope,
        mode: SendMode,
    ) -> StartResult {
        let segments = data.into();
        let Some(data) = segments.contiguous() else {
            return self.start_send_slow(segments, to, envelope, mode);
        };
        drop(segments);
        if self.peers.are_fast_paths_enabled()
            && let Some(started) = self.try_send_eager(data, to, envelope, mode)
        {
            return started;
        }
        std::hint::cold_path();
        self.start_contiguous_send_slow(data, to, envelope, mode)
    }

    /// Converts `data` out of line, so that the fast path passes it in registers.
    #[inline(never)]
    fn start_contiguous_send_slow(
        &mut self,
        data: SourceBuffer<'static>,
        to: Member,
        envelope: Envelope,
        mode: SendMode,
    ) -> StartResult {
        self.start_send_slow(data.into(), to, envelope, mode)
    }

    /// Connects to `to` if necessary, selects the protocol, and starts it.
    #[inline(never)]
    fn start_send_slow(
        &mut self,
        data: SourceSegments<'static>,
        to: Member,
        envelope: Envelope,
        mode: SendMode,
    ) -> StartResult {
        if let Err(error) = self.ensure_connected(to.peer) {
            return self.start_failed(error);
        }
        let (len, contiguous) = (data.len(), data.contiguous());
        let (protocol, timed_class) = self.select_send_protocol(to.peer, len, contiguous, mode);
        let started = match (protocol, contiguous) {
            (SendProtocol::Eager, Some(data)) => {
                self.send_eager_if(data, to, envelope, |_, _| true).expect("the connection is open")
            }
            (SendProtocol::Eager, None) => self.send_eager_packed(&data, to, envelope),
            (SendProtocol::SelfCopy, _) => self.send_eager_to_self(&data, to, envelope),
            (SendProtocol::EagerSync, data) => {
                let data = data.expect("EAGER_SYNC is selected only for contiguous data");
                self.send_eager_sync(data, to, envelope)
            }
            (SendProtocol::Rendezvous { is_bufferable }, _) => {
                let id = self.start_rendezvous_send(data, to, envelope, Sequencing::Counted);
                let mut descriptor = self.pack_descriptor(id, to.peer, mode == SendMode::Blocking);
                descriptor.is_bufferable = is_bufferable.into();
                self.send_rts(to.peer, envelope, descriptor, None);
                StartResult::pending(id)
            }
        };
        self.time_transfer(started.pending_id(), timed_class);
        started
    }

    /// Selects the protocol for `len` bytes. `data` is `None` if they are noncontiguous.
    #[inline]
    fn select_send_protocol(
        &mut self,
        peer: Rank,
        len: usize,
        data: Option<SourceBuffer>,
        mode: SendMode,
    ) -> (SendProtocol, Option<TransferClass>) {
        let kind = BufferKind::classify(&self.rank_context.arena, data);
        let sync_limit = self.peers.flow_control().initial_credit();
        let protocols = list_send_protocols(self.get_send_route(peer), len, mode, kind, sync_limit);
        let (protocol, timed_class) =
            self.select_scheme(peer, len, protocols, Decision::Protocol(kind));
        // A send within the eager limit must not wait for a peer that computes or is descheduled.
        let needs_eager = protocol == SendProtocol::Rendezvous { is_bufferable: true }
            && protocols.contains(&SendProtocol::Eager)
            && (self.is_oversubscribed()
                || self.router.is_peer_not_polling(peer)
                || self.peers[peer.index()].wakeup_timer.predict_computing());
        (if needs_eager { SendProtocol::Eager } else { protocol }, timed_class)
    }

    fn get_send_route(&self, rank: Rank) -> SendRoute<'_> {
        let (peer, is_self) = (&self.peers[rank.index()], rank == self.rank_context.rank);
        SendRoute { capabilities: &peer.capabilities, credit: &peer.credit, is_self }
    }

    /// Counts a rendezvous message, and adds its operation. The caller sends the RTS.
    pub(crate) fn start_rendezvous_send(
        &mut self,
        data: SourceSegments<'static>,
        to: Member,
        envelope: Envelope,
        sequencing: Sequencing,
    ) -> OpId {
        let (peer, len) = (&mut self.peers[to.peer.index()], data.len());
        peer.sequences.count_sent(sequencing);
        peer.counters.count_sent_message(len);
        peer.counters.rendezvous_sent += 1;
        self.expect_match(to.peer);
        let phase = TransferPhase::RtsSent { context: envelope.context as u32 };
        let state = OpState::Transfer(Transfer::new(TransferBuffer::Source(data), phase));
        self.start_operation(
            state,
            Some(to.peer),
            OpResult::for_message(to.rank, envelope.tag(), len),
        )
    }

    /// Sends the RTS, which `on_rts` handles. `owned_buffer` is the buffer of a zero-copy send.
    pub(crate) fn send_rts(
        &mut self,
        to: Rank,
        envelope: Envelope,
        descriptor: RndvDescriptor,
        owned_buffer: Option<BufferDescriptor>,
    ) {
        if descriptor.is_bufferable != 0 {
            self.request_buffering(to, descriptor.len as usize);
        }
        if to == self.rank_context.rank {
            let payload = owned_buffer.map(|buffer| Box::new(RtsPayload::OwnedBuffer(buffer)));
            self.on_rts(to, envelope, descriptor, payload, Sequencing::Counted);
        } else {
            let header = RtsHeader { tag_header: TagHeader::new(wire::RTS, &envelope), descriptor };
            self.send_frame(to, &header, owned_buffer.as_slice(), SendHint::Flush);
        }
    }

    fn send_eager_sync(
        &mut self,
        data: SourceBuffer<'static>,
        to: Member,
        envelope: Envelope,
    ) -> StartResult {
        let id = self.start_rendezvous_send(data.into(), to, envelope, Sequencing::Counted);
        self.add_unreceived_cost(id, to.peer, data.len());
        let header = RtsHeader {
            tag_header: TagHeader::new(wire::EAGER_SYNC, &envelope),
            descriptor: RndvDescriptor::without_rkey(id.0, data.len()),
        };
        self.send_frame(to.peer, &header, data, SendHint::Flush);
        StartResult::pending(id)
    }

    /// Sends an empty message, which waits for its receive if a message of `len` bytes would.
    #[cold]
    pub(crate) fn start_send_without_payload(
        &mut self,
        len: usize,
        to: Member,
        envelope: Envelope,
    ) -> StartResult {
        let is_bufferable = self.get_send_route(to.peer).is_bufferable(len);
        let mode = if is_bufferable { SendMode::Nonblocking } else { SendMode::Synchronous };
        self.start_contiguous_send_slow(SourceBuffer::EMPTY, to, envelope, mode)
    }

    /// Sends an empty message. `is_blocking` means that the caller waits for it immediately.
    pub fn send_empty_message(
        &mut self,
        to: Member,
        context: u64,
        (source, tag): (u32, u32),
        is_blocking: bool,
    ) -> StartResult {
        let envelope = Envelope::new(context, source, tag);
        let mode = if is_blocking { SendMode::Blocking } else { SendMode::Nonblocking };
        self.start_traced_send(SourceBuffer::EMPTY, to, envelope, mode)
    }

    /// Creates an empty message for the caller to embed in an active message, whose handler at `to`
    /// must call [`Engine::deliver_piggyback`]. Without credit, the send completes when the message
    /// has been matched or buffered.
    pub fn piggyback_message(
        &mut self,
        to: Member,
        context: u64,
        (source, tag): (u32, u32),
    ) -> (PiggybackMessage, StartResult) {
        let envelope = Envelope::new(context, source, tag);
        let mut message = PiggybackMessage { source, tag, is_rts: 0, send_id: 0 };
        let started = self.trace_send((to.peer, envelope, 0), SendMode::Nonblocking, |engine| {
            if engine.get_send_route(to.peer).fits_eager(0) {
                engine.record_eager_send(to.peer, 0, Sequencing::NotCounted);
                return StartResult::completed(OpResult::new(to.rank, 0));
            }
            let data = SourceBuffer::EMPTY.into();
            let id = engine.start_rendezvous_send(data, to, envelope, Sequencing::NotCounted);
            engine.request_buffering(to.peer, 0);
            (message.is_rts, message.send_id) = (1, id.0);
            StartResult::pending(id)
        });
        (message, started)
    }
}
