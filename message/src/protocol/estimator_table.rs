//! One [`CostEstimator`] for each class of transfers that this rank has had with a peer.

use std::time::Instant;

use farside_core::Rank;
use rustc_hash::FxHashMap;

use crate::protocol::estimator::CostEstimator;
use crate::protocol::select::{BufferKind, RndvConditions};

/// A sender's trial starts after the receiver's has ended, so that it samples the best rendezvous.
const SEND_TRIAL_DELAY: u64 = 8;

/// The decision that an estimator makes. Each value has a fixed list of schemes per size class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Decision {
    /// Between the eager and rendezvous protocols, at the sender.
    Protocol(BufferKind),
    /// Among the rendezvous schemes.
    RndvScheme(RndvConditions),
    /// Between sending `DATA` frames by reference and copying them, at the source.
    PayloadMode { is_backlogged: bool },
    /// Between an active message and direct access, at the origin of a put or get.
    Access { is_put: bool },
}

/// Transfers that are expected to have the same fastest scheme. The peer is part of it, since the
/// costs depend on which caches the two CPUs share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TransferClass {
    peer: Rank,
    /// The base-2 logarithm of the length, rounded up.
    size_class: u8,
    decision: Decision,
}

impl TransferClass {
    pub(crate) fn new(peer: Rank, len: usize, decision: Decision) -> Self {
        Self { peer, size_class: len.next_power_of_two().ilog2() as u8, decision }
    }
}

#[derive(Default)]
pub(crate) struct EstimatorTable {
    estimators: FxHashMap<TransferClass, CostEstimator>,
}

impl EstimatorTable {
    /// Selects one of `schemes`, of which the first is the prior, for a transfer of `len` bytes.
    /// Also returns `class` if [`EstimatorTable::complete_transfer`] must follow.
    pub(crate) fn select_scheme<S: Copy>(
        &mut self,
        class: TransferClass,
        len: usize,
        schemes: &[S],
        read_clock: impl FnOnce() -> Instant,
    ) -> (S, Option<TransferClass>) {
        let estimator = self.estimators.entry(class).or_insert_with(|| {
            let trial_delay = match class.decision {
                Decision::Protocol(_) | Decision::Access { .. } => SEND_TRIAL_DELAY,
                Decision::RndvScheme(_) | Decision::PayloadMode { .. } => 0,
            };
            CostEstimator::new(schemes.len(), 1 << class.size_class, trial_delay)
        });
        let selection = estimator.start_transfer(len, read_clock);
        (schemes[selection.scheme_index], selection.is_timed.then_some(class))
    }

    pub(crate) fn complete_transfer(&mut self, class: TransferClass, now: Instant) {
        if let Some(estimator) = self.estimators.get_mut(&class) {
            estimator.complete_transfer(now);
        }
    }

    pub(crate) fn remove_peer(&mut self, peer: Rank) {
        self.estimators.retain(|class, _| class.peer != peer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 1 << 20;

    fn is_timed(table: &mut EstimatorTable, peer: u32, len: usize) -> bool {
        let class = TransferClass::new(Rank(peer), len, Decision::Protocol(BufferKind::Heap));
        table.select_scheme(class, len, &[0, 1], Instant::now).1.is_some()
    }

    #[test]
    fn estimator_is_per_peer_and_power_of_two() {
        let mut table = EstimatorTable::default();
        assert!((0..100).any(|_| is_timed(&mut table, 1, LEN)));
        assert!(is_timed(&mut table, 1, LEN / 2 + 1));
        assert!(!is_timed(&mut table, 1, LEN / 2) && !is_timed(&mut table, 2, LEN));
        table.remove_peer(Rank(1));
        assert!(!is_timed(&mut table, 1, LEN));
    }
}
