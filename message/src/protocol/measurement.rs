//! Connects the [estimators](super::estimator) to the clock and to the engine's operations.

use std::time::Instant;

use farside_core::Rank;

use crate::engine::Engine;
use crate::engine::result::OpId;
use crate::protocol::estimator_table::{Decision, TransferClass};

impl Engine {
    /// Selects one of `schemes`, of which the first is the prior, for a transfer of `len` bytes
    /// with `peer`. The caller passes the second result to [`Engine::time_transfer`].
    #[inline]
    pub(crate) fn select_scheme<S: Copy>(
        &mut self,
        peer: Rank,
        len: usize,
        schemes: &[S],
        decision: Decision,
    ) -> (S, Option<TransferClass>) {
        // On an oversubscribed node, the times would be those of the scheduler.
        if schemes.len() == 1 || self.is_oversubscribed() {
            return (schemes[0], None);
        }
        let class = TransferClass::new(peer, len, decision);
        self.transfers.estimators_mut().select_scheme(class, len, schemes, Instant::now)
    }

    /// Selects one of `schemes`, of which the first is the prior, for a put or get of `len` bytes
    /// with `peer`. The caller passes the second result to [`Engine::time_transfer`].
    pub fn select_access_scheme<S: Copy>(
        &mut self,
        peer: Rank,
        len: usize,
        is_put: bool,
        schemes: &[S],
    ) -> (S, Option<TransferClass>) {
        self.select_scheme(peer, len, schemes, Decision::Access { is_put })
    }

    /// Reports the completion of a transfer to the estimator of `timed_class`, if there is one.
    /// `id` is its operation, or `None` if it needed none.
    #[inline]
    pub fn time_transfer(&mut self, id: Option<OpId>, timed_class: Option<TransferClass>) {
        let Some(class) = timed_class else { return };
        match id.filter(|&id| !self.is_complete(id)) {
            Some(id) => self.operations[id].cold_fields_mut().timed_class = Some(class),
            None => self.complete_timed_transfer(class),
        }
    }

    #[cold]
    pub(crate) fn complete_timed_transfer(&mut self, class: TransferClass) {
        self.transfers.estimators_mut().complete_transfer(class, Instant::now());
    }
}
