//! Leases of rkeys, with which an origin reads and writes a region by RDMA without the target's
//! CPU.
//!
//! A lease costs a memory registration, and a round trip to revoke it before a detach: an access
//! with a stale rkey would break the connection or, worse, succeed. So an origin's first access is
//! an active message. It gets a lease once its access score reaches the region's length.

use std::collections::BTreeMap;
use std::ops::RangeBounds;

use farside_core::{Rank, RemoteKey};
use farside_message::service::Engine;
use farside_transport::{AccessFlags, SendHint};

use super::Target;
use super::handlers::{HandlerContext, TargetTransfer, TransferKind};
use super::ref_counts::RegionRefs;
use super::regions::AttachedRegion;
use crate::wire::{self, Header};

/// An access of this length registers target memory anyway, so even a first access may get a lease.
const IMMEDIATE_LEASE_LEN: usize = 256 << 10;
/// A lease pins the whole region. Each access by active message adds this much to the score, plus
/// `SCORE_PER_BYTE` times its length.
const SCORE_PER_ACCESS: usize = 16 << 20;
const SCORE_PER_BYTE: usize = 16;

/// Keyed by the region's start address and the origin.
pub(super) type Leases = BTreeMap<(u64, Rank), LeaseState>;

pub(super) enum LeaseState {
    /// The origin has no lease yet. The value is its access score, in bytes.
    Candidate(usize),
    Granted(LeasedKey),
    /// The device could not register the region.
    RegistrationFailed,
}

/// The registration of one region for one origin.
pub(super) struct LeasedKey {
    origin: Rank,
    region: AttachedRegion,
    remote_key: RemoteKey,
}

impl LeasedKey {
    pub(super) fn deregister(&self, engine: &mut Engine) {
        if let Some(rdma) = engine.rdma(self.origin) {
            rdma.deregister_memory(self.origin, self.region.span, self.remote_key);
        }
    }
}

impl Target {
    /// Scores a put or get of `len` bytes that arrived as an active message, and grants a lease if
    /// due.
    #[inline]
    pub(super) fn record_access_for_lease(
        &mut self,
        engine: &mut Engine,
        origin: Rank,
        header: &Header,
        len: usize,
    ) {
        if engine.capabilities(origin).rdma.is_some_and(|thresholds| len >= thresholds.min_rma_len)
        {
            self.score_access(engine, origin, header, len);
        }
    }

    #[inline(never)]
    fn score_access(&mut self, engine: &mut Engine, origin: Rank, header: &Header, len: usize) {
        if self.check_access(origin, header).is_err() {
            return;
        }
        let Some(&region) = self.regions.find_region(header.address, len, header.get_generation())
        else {
            return;
        };
        let lease_id = (region.span.address(), origin);
        let previous_score = match self.leases.get(&lease_id) {
            None => 0,
            Some(LeaseState::Candidate(access_score)) => *access_score,
            Some(_) => return,
        };
        let access_score = previous_score + SCORE_PER_ACCESS + SCORE_PER_BYTE * len;
        let is_due =
            (previous_score > 0 || len >= IMMEDIATE_LEASE_LEN) && access_score >= region.span.len();
        let state = if is_due {
            self.grant_lease(engine, origin, region)
                .map_or(LeaseState::RegistrationFailed, LeaseState::Granted)
        } else {
            LeaseState::Candidate(access_score)
        };
        self.leases.insert(lease_id, state);
    }

    /// Registers `region`, and sends its rkey to `origin`.
    fn grant_lease(
        &self,
        engine: &mut Engine,
        origin: Rank,
        region: AttachedRegion,
    ) -> Option<LeasedKey> {
        let remote_key =
            engine.rdma(origin)?.register_memory(origin, region.span, AccessFlags::ReadWrite)?;
        let header = Header {
            address: region.span.address(),
            value: region.span.len() as u64,
            ..Header::new(wire::LEASE, region.generation.0, self.context)
        };
        engine.send_frame(origin, &header, bytemuck::bytes_of(&remote_key), SendHint::More);
        Some(LeasedKey { origin, region, remote_key })
    }

    /// Sends `REVOKE_KEY` for the leases in `lease_ids`. Each keeps a reference to its region until
    /// the origin has replied.
    pub(super) fn revoke_leases(
        &mut self,
        handler: &mut HandlerContext,
        lease_ids: impl RangeBounds<(u64, Rank)>,
    ) {
        for ((address, origin), state) in self.leases.extract_if(lease_ids, |_, _| true) {
            let LeaseState::Granted(leased_key) = state else { continue };
            let region_refs =
                RegionRefs::from_iter([handler.ref_counts.acquire(leased_key.region.id)]);
            let id = handler.engine.start_internal(Some(origin));
            handler.track_transfer(
                id,
                TargetTransfer { kind: TransferKind::Revocation(leased_key), region_refs },
            );
            let header =
                Header { address, ..Header::new(wire::REVOKE_KEY, id.to_bits(), self.context) };
            handler.engine.send_header(origin, &header, SendHint::Flush);
            handler.engine.expect_reply(origin);
        }
    }

    /// Deregisters, without a revocation, the keys of the origins that match `predicate`. Those
    /// origins must be unable to use them.
    pub(crate) fn remove_leases(&mut self, engine: &mut Engine, predicate: impl Fn(Rank) -> bool) {
        self.leases.retain(|&(_, origin), state| {
            if let (true, LeaseState::Granted(key)) = (predicate(origin), state) {
                key.deregister(engine);
            }
            !predicate(origin)
        });
    }
}
