use farside::{RawMemory, Region};
use rustc_hash::FxHashMap;

use crate::abi::*;

/// The attached regions, by base address. Empty regions may be attached any number of times, and
/// the most recent region at an address is detached first.
#[derive(Default)]
pub(super) struct Regions {
    /// Each region, with the number of empty ones that were attached at its address before it.
    attached: FxHashMap<usize, (Region<RawMemory>, usize)>,
    empty_counts: FxHashMap<usize, usize>,
}

impl Regions {
    pub(super) fn insert(&mut self, base: usize, size: usize, region: Region<RawMemory>) {
        match size {
            0 => *self.empty_counts.entry(base).or_default() += 1,
            _ => drop(self.attached.insert(base, (region, self.count_empty(base)))),
        }
    }

    /// Returns `None` for an empty region.
    pub(super) fn remove(&mut self, base: usize) -> Result<Option<Region<RawMemory>>> {
        let empty_count = self.count_empty(base);
        if empty_count == 0 || self.attached.get(&base).is_some_and(|entry| entry.1 == empty_count)
        {
            let region = self.attached.remove(&base).map(|entry| Some(entry.0));
            return region.ok_or_else(|| {
                mpi_error(
                    ERR_RMA_ATTACH,
                    format_args!("no region is attached at address {base:#x}"),
                )
            });
        }
        match empty_count {
            1 => self.empty_counts.remove(&base),
            _ => self.empty_counts.insert(base, empty_count - 1),
        };
        Ok(None)
    }

    pub(super) fn detach_all(self) {
        for (region, _) in self.attached.into_values() {
            region.detach();
        }
    }

    fn count_empty(&self, base: usize) -> usize {
        self.empty_counts.get(&base).copied().unwrap_or(0)
    }
}
