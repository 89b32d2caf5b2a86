use std::ops::Range;

use super::Collective;
use super::schedule::{Schedule, StepKind};
use super::transfer::PendingTransfers;

/// From this many bytes on, a scatter and an allgather are worth twice as many steps as a tree.
const MIN_HALVING_LEN: usize = 128 << 10;
/// A tree of up to this many ranks is at most two copies deep, as a scatter and an allgather are.
const MAX_SHALLOW_TREE_SIZE: usize = 4;

pub(super) fn select_broadcast_kind(len: usize, rank_count: usize) -> StepKind {
    let is_large = len >= MIN_HALVING_LEN && rank_count > MAX_SHALLOW_TREE_SIZE;
    if is_large { StepKind::Halve } else { StepKind::Tree }
}

impl Collective {
    #[inline(always)]
    pub(crate) fn broadcast(&mut self, data: &mut [u8], root: usize) -> impl Future<Output = ()> {
        #[inline(always)]
        async move {
            if !self.is_direct() {
                return Box::pin(self.broadcast_among(0..self.group.size(), data, root)).await;
            }
            if self.group.rank() != root {
                return self.receive(root, data).await;
            }
            let mut pending = PendingTransfers::new();
            for to in self.iter_peers() {
                self.start_send(&mut pending, to, data);
            }
            self.wait_transfers(&mut pending).await;
        }
    }

    /// Sends `data` to `ranks` down a binomial tree, or by recursive halving if it is large.
    pub(super) async fn broadcast_among(
        &mut self,
        ranks: Range<usize>,
        data: &mut [u8],
        root: usize,
    ) {
        let (mut schedule, kind) =
            (Schedule::default(), select_broadcast_kind(data.len(), ranks.len()));
        let participants = self.select_participants(ranks, || true);
        schedule.add_steps(participants, (self.group.rank(), root), kind);
        self.run_broadcast(&schedule, kind, data).await;
    }

    /// `kind` is the one that `schedule` was created with.
    pub(super) async fn run_broadcast(
        &mut self,
        schedule: &Schedule,
        kind: StepKind,
        data: &mut [u8],
    ) {
        match kind {
            StepKind::Halve => Box::pin(self.broadcast_by_halving(schedule, data)).await,
            _ => self.broadcast_undivided(schedule, data).await,
        }
    }

    /// Runs the `Tree` steps of `schedule` in reverse, so the largest subtree comes first.
    pub(super) async fn broadcast_undivided(&mut self, schedule: &Schedule, data: &mut [u8]) {
        if let Some(parent) = schedule.find_parent() {
            self.receive(parent, data).await;
        }
        let mut pending = PendingTransfers::new();
        for step in schedule.iter().rev().filter(|step| step.is_to_child()) {
            self.start_send(&mut pending, step.peer(), data);
        }
        self.wait_transfers(&mut pending).await;
    }
}
