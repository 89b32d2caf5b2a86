use super::direct::copy_block;
use super::transfer::PendingTransfers;
use super::{Blocks, Collective, iter_distances};
use crate::group::Interconnect;

/// Bruck's algorithm forwards each block about `log2(size) / 2` times. That is faster than direct
/// messages for blocks up to the first value in bytes, from the second value in ranks.
const BRUCK_LIMITS: (usize, usize) = (256, 17);
/// Over TCP each message costs a system call, in which a network transfers several kilobytes.
const TCP_BRUCK_LIMITS: (usize, usize) = (2 << 10, 8);

impl Collective {
    #[inline(always)]
    pub(crate) fn alltoall(
        &mut self,
        data: &[u8],
        buffer: &mut [u8],
        [send_blocks, recv_blocks]: &[Blocks; 2],
    ) -> impl Future<Output = ()> {
        #[inline(always)]
        async move {
            let (max_len, min_size) = match self.group.interconnect() {
                Interconnect::Tcp => TCP_BRUCK_LIMITS,
                Interconnect::Local | Interconnect::Network => BRUCK_LIMITS,
            };
            if let Blocks::Equal(len) = send_blocks
                && self.group.size() >= min_size
                && (1..=max_len).contains(len)
            {
                return Box::pin(self.alltoall_bruck(data, buffer, *len)).await;
            }
            // By default an empty block is sent too, since that detects ranks whose counts disagree.
            let is_sparse = self.skips_empty_blocks && matches!(send_blocks, Blocks::Offsets(_));
            let mut pending = PendingTransfers::new();
            for to in self.iter_peers() {
                let block = &data[send_blocks.get_block_range(to)];
                if !(is_sparse && block.is_empty()) {
                    self.start_send(&mut pending, to, block);
                }
            }
            let (local_block, other_blocks) = self.split_local_block(buffer, recv_blocks);
            copy_block(&data[send_blocks.get_block_range(self.group.rank())], local_block);
            self.start_block_recvs(&mut pending, other_blocks, recv_blocks, is_sparse);
            self.wait_transfers(&mut pending).await;
        }
    }

    /// Bruck's algorithm: a block makes one hop for each set bit of the distance to its
    /// destination.
    async fn alltoall_bruck(&mut self, data: &[u8], buffer: &mut [u8], len: usize) {
        let (rank, size) = self.get_rank_and_size();
        let mut by_distance = [&data[rank * len..], &data[..rank * len]].concat();
        for hop in iter_distances(size) {
            let outgoing =
                by_distance.chunks(hop * len).skip(1).step_by(2).collect::<Vec<_>>().concat();
            let mut incoming = vec![0; outgoing.len()];
            self.sendrecv(
                ((rank + hop) % size, &outgoing),
                ((rank + size - hop) % size, &mut incoming),
            )
            .await;
            for (destination, blocks) in
                by_distance.chunks_mut(hop * len).skip(1).step_by(2).zip(incoming.chunks(hop * len))
            {
                destination.copy_from_slice(blocks);
            }
        }
        for (distance, block) in by_distance.chunks(len).enumerate() {
            buffer[(rank + size - distance) % size * len..][..len].copy_from_slice(block);
        }
    }
}
