//! Reductions between two groups of ranks, as on MPI's intercommunicators.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::transfer::PendingTransfers;
use super::{Blocks, Collective, Operands};
use crate::reduce_op::Reduction;

/// The ranks that get the reduction of the other group's data.
pub(crate) enum Receivers {
    Root(usize),
    All,
    /// Each rank of this rank's group gets one block.
    Scattered(Blocks),
}

impl Collective {
    /// Each group reduces to its lowest rank, which sends the result to the other group. In the
    /// root's group, only the root takes part.
    pub(crate) async fn reduce_between_groups<T: Pod>(
        &mut self,
        [local, remote]: [Range<usize>; 2],
        (data, result): (&[T], &mut [u8]),
        receivers: Receivers,
        op: impl Reduction<T>,
    ) {
        let (rank, leader) = (self.group.rank(), local.start);
        if let Receivers::Root(root) = receivers
            && local.contains(&root)
        {
            if rank == root {
                self.receive(remote.start, result).await;
            }
            return;
        }
        let mut total = self.allocate_scratch(if rank == leader { data.len() } else { 0 });
        let operands = Operands { input: Some(data), result: &mut total };
        self.reduce_among(local.clone(), operands, op, leader).await;
        let total: &[u8] = cast_slice(&total);
        match receivers {
            Receivers::Root(root) if rank == leader => self.send(root, total).await,
            Receivers::Root(_) => {}
            Receivers::All => {
                if rank == leader {
                    self.sendrecv((remote.start, total), (remote.start, result)).await;
                }
                self.broadcast_among(local, result, leader).await;
            }
            Receivers::Scattered(blocks) if rank == leader => {
                let mut received = self.allocate_scratch::<T>(data.len());
                let received: &mut [u8] = cast_slice_mut(&mut received);
                self.sendrecv((remote.start, total), (remote.start, received)).await;
                let mut pending = PendingTransfers::new();
                for index in 1..local.len() {
                    self.start_send(
                        &mut pending,
                        leader + index,
                        &received[blocks.get_block_range(index)],
                    );
                }
                result.copy_from_slice(&received[blocks.get_block_range(0)]);
                self.wait_transfers(&mut pending).await;
            }
            Receivers::Scattered(_) => self.receive(leader, result).await,
        }
    }
}
