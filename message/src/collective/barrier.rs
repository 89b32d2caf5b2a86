use bytemuck::{bytes_of, bytes_of_mut};
use farside_core::Result;

use super::transfer::PendingTransfers;
use super::{Collective, Operands, iter_distances, wrap_rank};
use crate::reduce_op::Op;

impl Collective {
    /// A [`barrier`](Collective::barrier) that also replaces `bits` by their OR over all ranks.
    pub async fn barrier_with_bits(mut self, bits: &mut [u64]) -> Result<()> {
        if bits.is_empty() {
            return self.barrier().await;
        }
        self.allreduce(Operands::in_place(bits), Op::BitOr).await;
        self.finish()
    }

    /// A barrier. It completes when every rank has entered it.
    pub async fn barrier(mut self) -> Result<()> {
        self.allreduce_max(0).await;
        self.take_result()
    }

    /// Returns the maximum of `value` over all ranks.
    #[inline(always)]
    pub(crate) fn allreduce_max(&mut self, value: u64) -> impl Future<Output = u64> {
        #[inline(always)]
        async move {
            if !self.is_direct() {
                return Box::pin(self.disseminate_max(value)).await;
            }
            let (mut pending, mut maximum) = (PendingTransfers::new(), value);
            for to in self.iter_peers() {
                self.start_send(&mut pending, to, bytes_of(&value));
            }
            for from in self.iter_peers() {
                let mut received = 0u64;
                self.receive(from, bytes_of_mut(&mut received)).await;
                maximum = maximum.max(received);
            }
            self.wait_transfers(&mut pending).await;
            maximum
        }
    }

    /// In each round a rank sends its current `maximum` to the rank `distance` above it. Across
    /// nodes that would send one message per rank and round, so it runs the node-aware allreduce.
    async fn disseminate_max(&mut self, mut maximum: u64) -> u64 {
        if self.group.nodes().is_some() {
            self.allreduce(Operands::in_place(std::slice::from_mut(&mut maximum)), Op::Max).await;
            return maximum;
        }
        let (rank, size) = self.get_rank_and_size();
        for distance in iter_distances(size) {
            let (destination, source, mut received) =
                (wrap_rank(rank + distance, size), wrap_rank(rank + size - distance, size), 0u64);
            self.sendrecv((destination, bytes_of(&maximum)), (source, bytes_of_mut(&mut received)))
                .await;
            maximum = maximum.max(received);
        }
        maximum
    }
}
