//! Zero-copy sends: the RTS names a library buffer, and a receiver on the same node takes ownership
//! of it and replies with `FIN`. Any other receive gets the data by rendezvous.

use std::sync::Arc;

use bytemuck::Pod;
use farside_core::{Buffer, BufferDescriptor, Rank, Segment, SourceBuffer};
use farside_transport::SendHint;

use crate::Member;
use crate::engine::Engine;
use crate::engine::result::{OpResult, StartResult};
use crate::engine::wire;
use crate::matching::Envelope;
use crate::matching::message::{MessageBody, RtsPayload};
use crate::matching::sequence::Sequencing;
use crate::protocol::select::SendMode;

impl Engine {
    /// Sends a library buffer. Also returns whether the receiver may take ownership of it.
    ///
    /// # Safety
    /// `data` must be the buffer that `buffer` describes. If the receiver may have taken ownership,
    /// the caller must never access the buffer again, but only drop it after the operation
    /// completes.
    pub(crate) unsafe fn start_send_owned(
        &mut self,
        data: SourceBuffer<'static>,
        (buffer, segment): (BufferDescriptor, &Arc<Segment>),
        to: Member,
        envelope: Envelope,
    ) -> (StartResult, bool) {
        let is_shared = self.ensure_connected(to.peer).is_ok()
            && self
                .router
                .shared_memory(to.peer)
                .is_some_and(|shm| shm.export_segment(to.peer, segment));
        let started = if is_shared {
            let id = self.start_rendezvous_send(data.into(), to, envelope, Sequencing::Counted);
            let descriptor = self.pack_descriptor(id, to.peer, false);
            self.send_rts(to.peer, envelope, descriptor, Some(buffer));
            StartResult::pending(id)
        } else {
            self.start_send(data, to, envelope, SendMode::Nonblocking)
        };
        if let Some(id) = started.pending_id().filter(|&id| !self.is_complete(id)) {
            self.add_unreceived_cost(id, to.peer, data.len());
        }
        (started, is_shared)
    }

    /// Completes when the buffers that `peer` has not received are within the limit, or are only
    /// the last one, of `len` bytes.
    pub(crate) fn start_send_budget_wait(&mut self, peer: Rank, len: usize) -> StartResult {
        let peer_cost = self.peers[peer.index()].credit.unreceived_cost();
        // A rank that is blocked here cannot receive from itself.
        if self.peers.flow_control_mut().owned_send_limit().allows(peer_cost, len)
            || peer == self.rank_context.rank
        {
            return StartResult::completed(OpResult::NONE);
        }
        let id = self.start_internal(None);
        self.peers.flow_control_mut().owned_send_limit().add_waiter(id, peer, len);
        StartResult::pending(id)
    }

    /// Takes ownership of the buffer that the message in slot `key` names, if that is possible.
    pub(crate) fn import_matched_buffer<T: Pod>(&mut self, key: usize) -> Option<Buffer<T>> {
        let message = self.matching.get_matched(key)?;
        let MessageBody::Rts(rts, Some(payload)) = &message.body else { return None };
        let RtsPayload::OwnedBuffer(descriptor) = **payload else { return None };
        let (peer, rts) = (message.peer, *rts);
        let sender = (peer != self.rank_context.rank).then_some(peer);
        let try_import = |engine: &Self| {
            engine.check_alive(peer).ok()?;
            // SAFETY: the descriptor is from `start_send_owned`, whose caller keeps the buffer
            // until it gets `FIN`, and then only drops it. The message is removed below, so this is
            // the only import.
            unsafe {
                engine.rank_context.arena.import_buffer(sender, &descriptor, rts.len as usize)
            }
        };
        let buffer = try_import(self).or_else(|| {
            // The buffer's segment may still be in the control socket.
            self.progress_control();
            try_import(self)
        })?;
        self.matching.take_matched(key);
        self.send_control(peer, wire::FIN, rts.id, rts.len, SendHint::More);
        Some(buffer)
    }
}
