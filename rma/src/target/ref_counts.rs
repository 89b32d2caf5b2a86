//! Reference counts of regions. A rendezvous or an rkey revocation holds a reference, which delays
//! the region's detach. The counts belong to the service, because such an operation may outlive its
//! window.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// Identifies one attachment among all of a rank's windows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RegionId(u64);

/// One counted reference, which [`RegionRefCounts::release`] consumes.
#[must_use]
pub(crate) struct RegionRef(RegionId);

pub(crate) type RegionRefs = SmallVec<RegionRef, 1>;

#[derive(Default)]
pub(crate) struct RegionRefCounts {
    /// Only nonzero counts are stored.
    ref_counts: FxHashMap<RegionId, usize>,
    last_id: u64,
}

impl RegionRefCounts {
    pub(super) fn allocate_id(&mut self) -> RegionId {
        self.last_id += 1;
        RegionId(self.last_id)
    }

    pub(super) fn acquire(&mut self, id: RegionId) -> RegionRef {
        *self.ref_counts.entry(id).or_default() += 1;
        RegionRef(id)
    }

    /// Returns the region's id if this was its last reference.
    pub(crate) fn release(&mut self, RegionRef(id): RegionRef) -> Option<RegionId> {
        let ref_count = self.ref_counts.get_mut(&id).expect("a `RegionRef` is counted");
        *ref_count -= 1;
        if *ref_count > 0 {
            return None;
        }
        self.ref_counts.remove(&id);
        Some(id)
    }

    pub(crate) fn is_referenced(&self, id: RegionId) -> bool {
        self.ref_counts.contains_key(&id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_release_returns_the_region() {
        let mut ref_counts = RegionRefCounts::default();
        let (id, other_id) = (ref_counts.allocate_id(), ref_counts.allocate_id());
        let [first, second, _other] = [id, id, other_id].map(|id| ref_counts.acquire(id));
        assert_eq!(ref_counts.release(first), None);
        assert!(ref_counts.is_referenced(id));
        assert_eq!(ref_counts.release(second), Some(id));
        assert!(!ref_counts.is_referenced(id) && ref_counts.is_referenced(other_id));
    }
}
