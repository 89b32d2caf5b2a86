use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustc_hash::FxHashMap;

use super::Segment;
use crate::{Rank, Span};

/// The segments that local peers have sent. Those of other arenas stay mapped.
#[derive(Default)]
pub(super) struct ImportedSegments {
    has_segments: AtomicBool,
    tables: RwLock<SegmentTables>,
}

#[derive(Default)]
struct SegmentTables {
    by_id: FxHashMap<u64, Arc<Segment>>,
    by_address: BTreeMap<u64, Arc<Segment>>,
    /// By sender and id, until the sender is disconnected. It includes this arena's own segments.
    by_sender: FxHashMap<(Rank, u64), (Arc<Segment>, DescriptionRef)>,
}

/// Keeps a sender's open file description, and so its [slot lock](super::holders), alive. A mapping
/// does that without using a descriptor.
struct DescriptionRef {
    _mapping: MmapRaw,
}

impl DescriptionRef {
    fn new(file: &OwnedFd) -> Option<Self> {
        let mapping = MmapOptions::new().len(1).map_raw_read_only(file).ok()?;
        mapping.advise(Advice::DontFork).ok()?;
        Some(Self { _mapping: mapping })
    }
}

impl ImportedSegments {
    /// Records that `sender` has sent segment `id`, and maps it unless it is `mapped` already.
    pub(super) fn insert(
        &self,
        sender: Rank,
        id: u64,
        file: OwnedFd,
        mapped: Option<Arc<Segment>>,
    ) -> Option<()> {
        let description = DescriptionRef::new(&file)?;
        let segment = mapped.or_else(|| self.import(id, file))?;
        self.lock_exclusive().by_sender.insert((sender, id), (segment, description));
        Some(())
    }

    fn import(&self, id: u64, file: OwnedFd) -> Option<Arc<Segment>> {
        let segment = Arc::new(Segment::import(id, file)?);
        let mut tables = self.lock_exclusive();
        tables.by_id.insert(id, Arc::clone(&segment));
        tables.by_address.insert(segment.span().address(), Arc::clone(&segment));
        self.has_segments.store(true, Release);
        Some(segment)
    }

    pub(super) fn remove_sender(&self, sender: Rank) {
        self.lock_exclusive().by_sender.retain(|&(rank, _), _| rank != sender);
    }

    pub(super) fn get(&self, id: u64) -> Option<Arc<Segment>> {
        self.lock_shared().by_id.get(&id).cloned()
    }

    pub(super) fn get_sent_by(&self, sender: Rank, id: u64) -> Option<Arc<Segment>> {
        Some(Arc::clone(&self.lock_shared().by_sender.get(&(sender, id))?.0))
    }

    /// The segments of other arenas, except those that were inherited from a parent process.
    pub(super) fn list_imported(&self) -> Vec<Arc<Segment>> {
        self.lock_shared()
            .by_id
            .values()
            .filter(|segment| !segment.is_inherited())
            .cloned()
            .collect()
    }

    fn lock_shared(&self) -> RwLockReadGuard<'_, SegmentTables> {
        self.tables.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn lock_exclusive(&self) -> RwLockWriteGuard<'_, SegmentTables> {
        self.tables.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// The id and base address of the imported segment that contains all of `span`.
    #[inline]
    pub(super) fn locate_span(&self, span: Span) -> Option<[u64; 2]> {
        if self.has_segments.load(Acquire) { self.search_by_address(span) } else { None }
    }

    #[inline(never)]
    fn search_by_address(&self, span: Span) -> Option<[u64; 2]> {
        let tables = self.lock_shared();
        let (&start, segment) = tables.by_address.range(..=span.address()).next_back()?;
        segment.span().part((span.address() - start) as usize, span.len())?;
        Some([segment.id(), start])
    }
}
