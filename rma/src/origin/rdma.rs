//! Puts and gets as RDMA writes and reads, with an rkey that the target has leased.

use std::collections::BTreeMap;

use farside_core::SourceBuffer;
use farside_core::{RemoteKey, Span};
use farside_message::service::{Engine, StartResult};
use farside_transport::SendHint;

use super::Origin;
use super::am::Transfer;
use super::buffer::OriginBuffer;
use super::ordering::Path;
use super::outstanding::OpKind;
use super::overlap::Footprint;
use super::select::CompletionMode;
use crate::address::{Address, Generation};
use crate::wire::{self, Header};

#[derive(Default)]
pub(super) struct Leases {
    /// Keyed by the region's start address.
    regions: BTreeMap<u64, Lease>,
    /// The ids of `REVOKE_KEY` frames to acknowledge once no RDMA operation is in flight. None
    /// starts until then.
    pending_revocations: Vec<u32>,
    /// Large transfers that have an rkey, and wait for the lock's grant.
    awaiting_grant: Vec<Transfer>,
}

struct Lease {
    len: u64,
    generation: Generation,
    remote_key: RemoteKey,
}

impl Leases {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.regions.is_empty()
    }

    #[inline]
    fn find_remote_key(&self, address: Address, len: usize) -> Option<RemoteKey> {
        let (start, lease) = self.regions.range(..=address.raw()).next_back()?;
        let offset = address.raw() - start;
        let is_inside = len as u64 <= lease.len.checked_sub(offset)?;
        (is_inside
            && address.generation().matches(lease.generation)
            && self.pending_revocations.is_empty())
        .then(|| lease.remote_key.offset(offset as usize))
    }
}

impl Origin {
    pub(crate) fn on_lease(&mut self, header: &Header, remote_key: RemoteKey) {
        let lease = Lease { len: header.value, generation: Generation(header.id), remote_key };
        self.leases.regions.insert(header.address, lease);
    }

    pub(crate) fn on_revoke_key(&mut self, engine: &mut Engine, header: &Header) {
        self.leases.regions.remove(&header.address);
        self.leases.pending_revocations.push(header.id);
        self.acknowledge_revocations(engine);
    }

    #[inline]
    pub(super) fn acknowledge_revocations(&mut self, engine: &mut Engine) {
        if !self.leases.pending_revocations.is_empty() && !self.outstanding.has_rdma() {
            self.send_revocation_replies(engine);
        }
    }

    #[cold]
    fn send_revocation_replies(&mut self, engine: &mut Engine) {
        for id in self.leases.pending_revocations.drain(..) {
            let header = Header::new(wire::REPLY, id, self.context);
            engine.send_header(self.target, &header, SendHint::More);
        }
    }

    /// Whether a put or get has an rkey and no conflict, and RDMA is faster than an active message.
    #[inline]
    pub(super) fn can_use_rdma(
        &mut self,
        engine: &Engine,
        buffer: &OriginBuffer<'_>,
        address: Address,
    ) -> bool {
        let (len, capabilities) = (buffer.len(), engine.capabilities(self.target));
        let footprint = Footprint::of_transfer(buffer.direction(), address, len);
        self.leases.find_remote_key(address, len).is_some()
            // Before the grant, an eager frame that follows the `LOCK` saves a round trip.
            && (self.lock.is_granted() || (self.is_awaiting_grant() && len > capabilities.eager_limit))
            && capabilities.rdma.is_some_and(|thresholds| len >= thresholds.min_rma_len)
            && !self.ordering.has_conflict(footprint, self.outstanding.oldest_pending())
    }

    /// Starts a put or get for which `can_use_rdma` holds.
    pub(super) fn start_rdma(
        &mut self,
        engine: &mut Engine,
        mode: CompletionMode,
        buffer: OriginBuffer<'static>,
        address: Address,
    ) -> StartResult {
        let (direction, len) = (buffer.direction(), buffer.len());
        let is_eager = len <= engine.capabilities(self.target).eager_limit;
        let (id, copy) = match buffer {
            // A small blocking put returns without waiting for the device.
            OriginBuffer::Source(source) if mode == CompletionMode::Blocking && is_eager => {
                let copy = source.to_vec();
                // SAFETY: `release` below keeps the allocation of `copy` until the operation
                // completes.
                let source = unsafe { SourceBuffer::new(Span::of(&copy)) };
                (engine.start_source(self.target, source), Some(copy))
            }
            OriginBuffer::Source(source) => (engine.start_source(self.target, source), None),
            OriginBuffer::Destination(destination) => {
                (engine.start_destination(self.target, destination), None)
            }
        };
        let kind = OpKind::Transfer(copy.as_ref().map_or(0, Vec::len));
        let sequence = self.track_without_reply(engine, id, kind, len);
        self.outstanding.record_user_buffer();
        let start_result = match copy {
            Some(copy) => {
                engine.release(id, Some(Box::new(copy)));
                StartResult::completed(self.make_result(len))
            }
            None => StartResult::pending(id),
        };
        let mut transfer =
            Transfer { id, sequence, direction, address, len, remote_completion: None };
        if self.lock.is_granted() {
            self.post_rdma_or_send_rts(engine, transfer);
        } else {
            // A flush that starts before the grant must also wait for the remote completion.
            transfer.remote_completion = self.track_remote_completion(engine, direction);
            transfer.set_peer_visible(engine, false);
            self.leases.awaiting_grant.push(transfer);
        }
        self.record_access(Footprint::of_transfer(direction, address, len), Path::Transfer, mode);
        start_result
    }

    /// Call it when the lock has been granted or denied.
    pub(super) fn post_transfers_awaiting_grant(&mut self, engine: &mut Engine) {
        for transfer in std::mem::take(&mut self.leases.awaiting_grant) {
            // If the target has disconnected, the engine fails these operations.
            if engine.check_alive(self.target).is_ok() {
                transfer.set_peer_visible(engine, true);
                self.post_rdma_or_send_rts(engine, transfer);
            }
        }
    }

    /// Falls back to rendezvous if the lock was denied, the rkey was revoked, or the device cannot
    /// register the origin's buffer.
    fn post_rdma_or_send_rts(&mut self, engine: &mut Engine, mut transfer: Transfer) {
        if self.lock.is_granted()
            && let Some(remote_key) = self.leases.find_remote_key(transfer.address, transfer.len)
            // SAFETY: the target keeps a leased rkey registered until this rank acknowledges its
            // revocation, which `acknowledge_revocations` delays while any RDMA operation is
            // outstanding.
            && unsafe { engine.post_rdma(transfer.id, self.target, remote_key) }
        {
            self.outstanding.mark_rdma(transfer.sequence);
            // The completion of an RDMA write implies remote completion.
            if let Some(remote_completion) = transfer.remote_completion {
                engine.complete(remote_completion, Ok(0));
            }
            return;
        }
        if transfer.remote_completion.is_none() {
            transfer.remote_completion = self.track_remote_completion(engine, transfer.direction);
        }
        self.send_rts(engine, &transfer, None, false);
        engine.expect_reply(self.target);
    }
}
