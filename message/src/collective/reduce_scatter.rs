use bytemuck::{Pod, cast_slice};

use super::segments::{MIN_SEGMENTED_LEN, Segmentation};
use super::transfer::PendingTransfers;
use super::{Blocks, Collective, Operands};
use crate::reduce_op::Reduction;

impl Collective {
    /// Each rank receives its block from every other, and reduces it.
    #[inline(always)]
    pub(crate) fn reduce_scatter<T: Pod>(
        &mut self,
        (data, part): (&[T], &mut [T]),
        blocks: &Blocks,
        mut op: impl Reduction<T>,
    ) -> impl Future<Output = ()> {
        #[inline(always)]
        async move {
            let (rank, size) = self.get_rank_and_size();
            let is_large = size_of_val(data) >= size * MIN_SEGMENTED_LEN;
            let segmentation = is_large.then(|| Segmentation::new(&op));
            let operands = Operands { input: Some(get_block(data, blocks, rank)), result: part };
            // A failed allocation unwinds, so it must precede the sends.
            let mut scratch = self.allocate_scratch(self.get_scratch_len(&operands, segmentation));
            let mut pending = PendingTransfers::new();
            for to in self.iter_peers() {
                self.start_operand_send(
                    &mut pending,
                    to,
                    get_block(data, blocks, to),
                    segmentation,
                );
            }
            self.reduce_from_all((operands, &mut scratch), &mut op, segmentation).await;
            self.wait_transfers(&mut pending).await;
        }
    }
}

#[inline(always)]
fn get_block<'a, T: Pod>(data: &'a [T], blocks: &Blocks, rank: usize) -> &'a [T] {
    cast_slice(&cast_slice::<_, u8>(data)[blocks.get_block_range(rank)])
}
