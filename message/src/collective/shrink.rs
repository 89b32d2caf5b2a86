//! Shrink: agreement on the surviving ranks, while more ranks may fail.
//!
//! First every rank sends its context id proposal to every other, and lists the ranks from which it
//! receives one. Then each rank adopts the list of the highest rank below it from which it receives
//! one, and sends its list to all higher ranks. Every survivor receives the list of the lowest
//! survivor, and from that rank on the list no longer changes. Every list contains all survivors.

use bytemuck::{bytes_of, bytes_of_mut, cast_slice, cast_slice_mut};
use farside_core::{ErrorKind, Result};

use super::Collective;
use super::transfer::PendingTransfers;
use crate::communicator::Communicator;

impl Collective {
    pub(crate) async fn shrink(mut self) -> Result<Communicator> {
        let ((rank, size), proposal) = (self.get_rank_and_size(), self.propose_context_id());
        // The new communicator's id, followed by one bit per rank.
        let mut list = vec![0u64; 1 + size.div_ceil(64)];
        let mut proposal_sends = PendingTransfers::new();
        for to in self.iter_peers() {
            self.start_send(&mut proposal_sends, to, bytes_of(&proposal));
        }
        for from in 0..size {
            let mut received = proposal;
            if from == rank || self.receive_if_alive(from, bytes_of_mut(&mut received)).await {
                list[0] = received.max(list[0]);
                list[1 + from / 64] |= 1 << (from % 64);
            }
        }
        for from in 0..rank {
            let mut received = vec![0; list.len()];
            if self.receive_if_alive(from, cast_slice_mut(&mut received)).await {
                list = received;
            }
        }
        let mut list_sends = PendingTransfers::new();
        for to in rank + 1..size {
            self.start_send(&mut list_sends, to, cast_slice(&list));
        }
        // These sends fail only if their destination has failed or finalized.
        self.wait_transfers_ignoring_errors(proposal_sends).await;
        self.wait_transfers_ignoring_errors(list_sends).await;

        self.engine_ref.with_locked(|state| state.engine.check_open())?;
        let ranks: Vec<_> =
            (0..size).filter(|rank| list[1 + rank / 64] >> (rank % 64) & 1 == 1).collect();
        let group = self.group.create_subgroup(&ranks)?;
        self.create_communicator(group, list[0])
    }

    /// Returns whether it has received from `from`. An error fails the collective, unless it is
    /// that `from` has failed or finalized.
    async fn receive_if_alive(&mut self, from: usize, buffer: &mut [u8]) -> bool {
        let Err(error) = self.try_receive(from, buffer).await else { return true };
        if !matches!(error.kind(), ErrorKind::PeerFailed(_) | ErrorKind::PeerLeft(_)) {
            self.set_local_error(error);
        }
        false
    }
}
