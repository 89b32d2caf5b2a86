//! Attaching and detaching regions.
//!
//! A detach completes when the region's reference count is zero and no hazard pointer is inside it.
//! A local origin stores the address that it will access in its hazard pointer, fences, and checks
//! the region table. A detach removes the entry, fences, and reads the hazard pointers. So at least
//! one of them sees the other's store. Both are CPU fences: memory safety depends on them, and
//! `membarrier` between processes can miss a CPU.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::fence;

use farside_core::{DestinationBuffer, Rank, Result};

use super::Target;
use super::handlers::HandlerContext;
use super::mapping::to_table_entry;
use super::ref_counts::RegionId;
use super::regions::AttachedRegion;
use crate::address::Generation;
use crate::shared::RegionTableWriter;

/// A region that accepts no new access. Earlier accesses may still be in progress.
pub(crate) struct DetachingRegion {
    pub(crate) id: RegionId,
    addresses: Range<u64>,
}

impl From<&AttachedRegion> for DetachingRegion {
    fn from(region: &AttachedRegion) -> Self {
        Self { id: region.id, addresses: region.address_range() }
    }
}

impl Target {
    /// `memory` is not empty, and stays valid until its detach has completed.
    pub(crate) fn attach(
        &mut self,
        handler: &mut HandlerContext,
        memory: DestinationBuffer<'static>,
        generation: Generation,
    ) -> Result<()> {
        self.reserve_table_entry(handler.engine)?;
        let region = self.regions.insert(handler.ref_counts.allocate_id(), memory, generation)?;
        self.publish_region(handler.engine, &region);
        Ok(())
    }

    /// Closes the region that starts at `start` to new accesses.
    pub(crate) fn detach(
        &mut self,
        handler: &mut HandlerContext,
        start: u64,
    ) -> Option<DetachingRegion> {
        if !self.leases.is_empty() {
            self.revoke_leases(handler, (start, Rank(0))..=(start, Rank(u32::MAX)));
        }
        if !self.bounds_recipients.is_empty() {
            self.invalidate_bounds(handler.engine);
        }
        let region = self.regions.remove(start)?;
        if let Some(region_table) = &mut self.region_table {
            region_table.remove(to_table_entry(handler.engine, &region));
            fence(SeqCst);
        }
        Some((&region).into())
    }

    /// Permanently closes every region to peers. They stay in `regions` until their owners detach
    /// them.
    pub(crate) fn detach_all(&mut self, handler: &mut HandlerContext) -> Vec<DetachingRegion> {
        self.revoke_leases(handler, ..);
        self.is_closed = true;
        self.region_table.iter_mut().for_each(RegionTableWriter::clear);
        fence(SeqCst);
        self.regions.iter().map(DetachingRegion::from).collect()
    }

    /// Whether a local origin may be accessing `region`.
    pub(crate) fn has_hazard_pointer_in(&self, region: &DetachingRegion) -> bool {
        self.local_origins.iter().any(|local_origin| {
            region.addresses.contains(&local_origin.activity().hazard.load(Acquire))
        })
    }
}
