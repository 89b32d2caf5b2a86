//! Communicator constructors. The new communicator's id is the maximum of its ranks' proposals.

use bytemuck::{Pod, Zeroable};
use farside_core::Result;

use super::Collective;
use crate::communicator::Communicator;
use crate::context_id::from_communicator_id;
use crate::group::Group;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SplitEntry {
    color: u64,
    key: i64,
    proposal: u64,
}

impl Collective {
    /// Creates a communicator of the same ranks.
    pub async fn into_dup(mut self) -> Result<Communicator> {
        let proposal = self.propose_context_id();
        let (communicator_id, group) = (self.allreduce_max(proposal).await, (*self.group).clone());
        self.create_communicator(group, communicator_id)
    }

    pub(crate) async fn into_split(
        mut self,
        color: Option<u32>,
        key: i64,
    ) -> Result<Option<Communicator>> {
        let local_entry = SplitEntry {
            color: color.map_or(u64::MAX, u64::from),
            key,
            proposal: self.propose_context_id(),
        };
        let entries = self.allgather_value(local_entry).await;
        if color.is_none() || self.error.is_some() {
            return self.finish().map(|()| None);
        }
        let mut ranks: Vec<_> =
            (0..entries.len()).filter(|&rank| entries[rank].color == local_entry.color).collect();
        ranks.sort_by_key(|&rank| entries[rank].key);
        let communicator_id =
            ranks.iter().fold(0, |maximum, &rank| entries[rank].proposal.max(maximum));
        let group = self.group.create_subgroup(&ranks)?;
        self.create_communicator(group, communicator_id).map(Some)
    }

    /// Splits by node. A rank's color is the lowest rank that shares memory with it.
    pub(crate) async fn into_shared_split(self) -> Result<Communicator> {
        let first = self.engine_ref.with_locked(|state| {
            (0..self.group.size()).position(|rank| {
                state.engine.capabilities(self.group.get_job_rank(rank)).has_shared_memory
            })
        });
        let color = first.expect("a rank shares memory with itself") as u32;
        Ok(self.into_split(Some(color), 0).await?.expect("this rank passed a color"))
    }

    pub(super) fn propose_context_id(&mut self) -> u64 {
        *self
            .proposal
            .insert(self.engine_ref.with_locked(|state| state.engine.propose_context_id()))
    }

    /// `self` is dropped last, so its proposal stays open until the communicator exists.
    #[inline]
    pub(super) fn create_communicator(
        mut self,
        group: Group,
        communicator_id: u64,
    ) -> Result<Communicator> {
        self.take_result().map(|()| {
            Communicator::new(
                (*self.engine_ref).clone(),
                group,
                from_communicator_id(communicator_id),
            )
        })
    }
}
