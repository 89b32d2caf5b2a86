use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::transfer::PendingTransfers;
use super::{Collective, iter_distances};
use crate::reduce_op::Reduction;

impl Collective {
    /// In each round a rank has the reduction of the `distance` ranks up to its own, and receives
    /// that of as many ranks below them.
    pub(crate) async fn scan<T: Pod>(
        &mut self,
        data: &mut [T],
        mut op: impl Reduction<T>,
        is_inclusive: bool,
    ) {
        let (rank, size) = self.get_rank_and_size();
        let mut received = self.allocate_scratch(if rank > 0 { data.len() } else { 0 });
        // Rank 0 never overwrites `data`, so it needs no copy of its inclusive reduction.
        let mut inclusive = (!is_inclusive && rank > 0).then(|| self.allocate_scratch(data.len()));
        inclusive.iter_mut().for_each(|inclusive| inclusive.copy_from_slice(data));
        for distance in iter_distances(size) {
            let mut pending = PendingTransfers::new();
            if rank + distance < size {
                let outgoing = cast_slice(inclusive.as_deref().unwrap_or(data));
                self.start_send(&mut pending, rank + distance, outgoing);
            }
            if rank >= distance {
                self.start_recv(&mut pending, rank - distance, cast_slice_mut(&mut received));
            }
            self.wait_transfers(&mut pending).await;
            if rank < distance {
                continue;
            }
            if let Some(inclusive) = &mut inclusive {
                self.apply_op(&mut op, &received, inclusive);
            }
            if distance == 1 && !is_inclusive {
                data.copy_from_slice(&received);
            } else {
                self.apply_op(&mut op, &received, data);
            }
        }
    }
}
