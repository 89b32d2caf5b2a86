//! Exports a window's lock words, region table and regions to *local origins*: those on this node.

use farside_core::{Rank, RemoteKey, Result, Span};
use farside_message::service::Engine;
use farside_transport::SendHint;

use super::regions::AttachedRegion;
use super::{LocalOrigin, Target};
use crate::shared::{Activity, MAX_LOCK_SLOTS, OwnedAtomics, RegionEntry, RegionTableWriter};
use crate::wire::{self, Header, SharedStateKeys};

impl Target {
    /// Sends `MAP_INFO` to the local origin `rank`, unless lock slots or library memory are
    /// exhausted.
    pub(super) fn register_local_origin(&mut self, engine: &mut Engine, rank: Rank) {
        if let Some(lock_slot) =
            self.find_lock_slot(rank).or_else(|| self.assign_lock_slot(engine, rank))
        {
            self.send_map_info(engine, lock_slot);
        }
    }

    fn assign_lock_slot(&mut self, engine: &mut Engine, rank: Rank) -> Option<usize> {
        if self.local_origins.len() == MAX_LOCK_SLOTS {
            return None;
        }
        if self.region_table.is_none() {
            let mut region_table =
                RegionTableWriter::new(&engine.rank_context().arena, self.regions.len()).ok()?;
            self.regions
                .iter()
                .for_each(|region| region_table.insert(to_table_entry(engine, region)));
            self.region_table = Some(region_table);
        }
        let activity =
            OwnedAtomics::new(&engine.rank_context().arena, Activity::WORD_COUNT).ok()?;
        self.local_origins.push(LocalOrigin { rank, activity });
        for region in self.regions.iter() {
            export_memory(engine, rank, region.span);
        }
        Some(self.local_origins.len() - 1)
    }

    fn send_map_info(&self, engine: &mut Engine, lock_slot: usize) {
        let (Some(lock_words), Some(table)) = (&self.lock_words, &self.region_table) else {
            return;
        };
        let LocalOrigin { rank, activity } = &self.local_origins[lock_slot];
        let spans = [lock_words.span(), activity.span(), table.span()];
        let [Some(lock_words), Some(activity), Some(region_table)] =
            spans.map(|span| export_memory(engine, *rank, span))
        else {
            return;
        };
        let (capacity, lock_slot) = (table.capacity() as u64, lock_slot as u64);
        let keys = SharedStateKeys { lock_words, activity, region_table, capacity, lock_slot };
        let header = Header::new(wire::MAP_INFO, 0, self.context);
        engine.send_frame(*rank, &header, bytemuck::bytes_of(&keys), SendHint::More);
    }

    /// Rebuilds the region table if it has no capacity for one more region.
    pub(super) fn reserve_table_entry(&mut self, engine: &mut Engine) -> Result<()> {
        let Some(region_table) = self.region_table.as_mut().filter(|table| table.is_full()) else {
            return Ok(());
        };
        let is_reallocated =
            region_table.reset(&engine.rank_context().arena, self.regions.len() + 1)?;
        self.regions.iter().for_each(|region| region_table.insert(to_table_entry(engine, region)));
        if is_reallocated {
            (0..self.local_origins.len())
                .for_each(|lock_slot| self.send_map_info(engine, lock_slot));
        }
        Ok(())
    }

    /// Makes a new `region` accessible to local origins. Call `reserve_table_entry` first.
    pub(super) fn publish_region(&mut self, engine: &mut Engine, region: &AttachedRegion) {
        let Some(region_table) = &mut self.region_table else { return };
        for local_origin in &self.local_origins {
            export_memory(engine, local_origin.rank, region.span);
        }
        region_table.insert(to_table_entry(engine, region));
    }
}

pub(super) fn to_table_entry(engine: &Engine, region: &AttachedRegion) -> RegionEntry {
    let remote_key = engine.rank_context().arena.pack_remote_key(region.span);
    RegionEntry { remote_key, len: region.span.len() as u64, generation: region.generation }
}

/// Sends `rank` the segment that contains `span`, if it is library memory and `rank` lacks it.
fn export_memory(engine: &mut Engine, rank: Rank, span: Span) -> Option<RemoteKey> {
    engine.shared_memory(rank)?.export_memory(rank, span)
}
