//! Operations that an origin executes itself in the memory of a target on its node, with loads and
//! stores or by cross-memory attach (CMA). Anything else, including a bad address, is left to the
//! caller to send as an active message.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Release, SeqCst};

use farside_core::{DestinationBuffer, DestinationSegments, Rank, RemoteKey, SourceSegments, Span};
use farside_message::service::Engine;
use farside_transport::PeerActivity;

use super::array::ArrayOp;
use super::buffer::OriginBuffer;
use super::vector::VectorOp;
use crate::address::Address;
use crate::atomic_op::AtomicOp;
use crate::element_op::{ELEMENT_SIZE_LCM, ElementOp};
use crate::memory;
use crate::shared::{
    Activity, LockWords, MAX_LOCK_SLOTS, OwnerBit, RegionEntry, RegionTable, SharedAtomics,
};
use crate::wire::SharedStateKeys;

/// Bounds how long one step holds the engine lock and delays a detach, in bytes.
pub(super) const MAX_STEP_LEN: usize = 4 << 20;
/// The bytes processed per hold of the accumulate lock. That is well within the other ranks' spin
/// time.
pub(super) const MAX_LOCKED_LEN: usize = 16 << 10;
/// From this length, a rendezvous in which a polling target copies half is faster.
pub(super) const MIN_SPLIT_COPY_LEN: usize = 512 << 10;
/// The same for an origin buffer in heap memory. The target measures whether copying half by CMA is
/// faster, and at this length the rendezvous adds little if it is not.
const MIN_HEAP_SPLIT_COPY_LEN: usize = 1 << 20;

/// The mapping of a target's shared state for one window.
pub(super) struct MappedTarget {
    target: Rank,
    lock_words: SharedAtomics<[AtomicU64; LockWords::WORD_COUNT]>,
    activity: SharedAtomics<[AtomicU64; Activity::WORD_COUNT]>,
    region_table: SharedAtomics,
    owner_bit: OwnerBit,
    is_self: bool,
    cached_region: CachedRegion,
}

/// The result of the last lookup in the target's region table.
struct CachedRegion {
    /// Has length 0 if no region was found.
    entry: RegionEntry,
    /// Empty if the region cannot be mapped.
    mapping: Span,
    /// The entry's word in the table, which equals `expected_version` until the region is detached.
    version: SharedAtomics<[AtomicU64; 1]>,
    expected_version: u64,
}

impl CachedRegion {
    fn new_empty(table: &SharedAtomics) -> Self {
        let (entry, version) = (RegionEntry::default(), table.select_array(0));
        Self { entry, mapping: Span::EMPTY, version, expected_version: 0 }
    }

    /// `SeqCst` orders the load after the store of the hazard pointer.
    #[inline]
    fn is_attached(&self) -> bool {
        self.version[0].load(SeqCst) == self.expected_version
    }
}

enum TargetMemory<'a> {
    /// Library memory, mapped into this process.
    Mapped(DestinationBuffer<'a>),
    /// Heap memory, which only CMA can access.
    Unmapped(RemoteKey),
}

impl MappedTarget {
    pub(super) fn map(engine: &mut Engine, target: Rank, keys: &SharedStateKeys) -> Option<Self> {
        let (capacity, lock_slot) = (keys.capacity as usize, keys.lock_slot as usize);
        if capacity < 2 || !capacity.is_power_of_two() || lock_slot >= MAX_LOCK_SLOTS {
            return None;
        }
        let shared_memory = engine.shared_memory(target)?;
        // SAFETY: a mapping is used only during epochs. They all close before this rank enters the
        // barrier that frees the window, and before it closes its transports.
        let mut map = |remote_key, word_count| unsafe {
            SharedAtomics::map(shared_memory, target, remote_key, word_count)
        };
        let region_table = map(keys.region_table, RegionTable::word_count(capacity))?;
        Some(Self {
            target,
            lock_words: map(keys.lock_words, LockWords::WORD_COUNT)?.select_array(0),
            activity: map(keys.activity, Activity::WORD_COUNT)?.select_array(0),
            cached_region: CachedRegion::new_empty(&region_table),
            region_table,
            owner_bit: OwnerBit::for_slot(lock_slot),
            is_self: target == engine.rank_context().rank,
        })
    }

    #[inline]
    pub(super) fn lock_words(&self) -> LockWords<'_> {
        LockWords::new(&*self.lock_words)
    }

    #[inline]
    pub(super) fn owner_bit(&self) -> OwnerBit {
        self.owner_bit
    }

    #[inline]
    fn activity(&self) -> Activity<'_> {
        Activity::new(&*self.activity)
    }

    /// Runs `access` on the `len` bytes at `address`, while the hazard pointer blocks their detach.
    #[inline(always)]
    fn with_hazard_pointer<R>(
        &mut self,
        engine: &mut Engine,
        address: Address,
        len: usize,
        access: impl FnOnce(&Self, &mut Engine, TargetMemory<'_>) -> Option<R>,
    ) -> Option<R> {
        self.activity().hazard.store(address.raw(), SeqCst);
        // SAFETY: the hazard pointer is `address` until `access` has returned, and `access` cannot
        // keep the buffer.
        let mut target_memory = unsafe { self.resolve_cached(address, len) };
        if target_memory.is_none() {
            std::hint::cold_path();
            self.refresh_cached_region(engine, address.raw(), len);
            // SAFETY: the hazard pointer is still `address`, and `access` cannot keep the buffer.
            target_memory = unsafe { self.resolve_cached(address, len) };
        }
        let result = if let Some(target_memory) = target_memory {
            access(self, engine, target_memory)
        } else {
            None
        };
        self.activity().hazard.store(0, Release);
        result
    }

    /// Returns the `len` bytes at `address` if the cached region contains them and is still
    /// attached.
    ///
    /// # Safety
    /// The hazard pointer must be `address` from before the call until the end of `'a`.
    #[inline(always)]
    unsafe fn resolve_cached<'a>(&self, address: Address, len: usize) -> Option<TargetMemory<'a>> {
        let region = &self.cached_region;
        if !address.generation().matches(region.entry.generation) {
            return None;
        }
        let address = address.raw();
        let offset = region.entry.find_offset(address, len)?;
        region.is_attached().then(|| {
            if region.mapping.is_empty() {
                return TargetMemory::Unmapped(RemoteKey {
                    address,
                    key: region.entry.remote_key.key,
                });
            }
            let span = Span::new(region.mapping.start().wrapping_add(offset), len);
            // SAFETY: `span` is inside the mapping of a region that was still attached after the
            // hazard pointer was stored, so its detach waits until `'a` has ended.
            TargetMemory::Mapped(unsafe { DestinationBuffer::new(span) })
        })
    }

    #[inline(never)]
    fn refresh_cached_region(&mut self, engine: &mut Engine, address: u64, len: usize) {
        let Some(lookup) = RegionTable(&self.region_table).find(address, len) else {
            self.cached_region = CachedRegion::new_empty(&self.region_table);
            return;
        };
        let len = lookup.entry.len as usize;
        let start = engine.shared_memory(self.target).and_then(|shared_memory| {
            shared_memory.map_memory(self.target, lookup.entry.remote_key, len)
        });
        self.cached_region = CachedRegion {
            entry: lookup.entry,
            mapping: start.map_or(Span::EMPTY, |start| Span::new(start.as_ptr(), len)),
            version: self.region_table.select_array(lookup.word_index),
            expected_version: lookup.version,
        };
    }

    /// Whether the most recently used region is mapped, which predicts that the next one is.
    #[inline]
    pub(super) fn is_cached_region_mapped(&self) -> bool {
        !self.cached_region.mapping.is_empty()
    }

    /// Predicts, without a table lookup, whether `address` is in library memory. A raw address has
    /// no such hint, so the cached region decides if it contains the address.
    #[inline]
    pub(super) fn is_likely_mappable(&self, address: Address) -> bool {
        address.is_mappable()
            && (self.is_cached_region_mapped()
                || self.cached_region.entry.find_offset(address.raw(), 1).is_none())
    }

    /// Copies `buffer` to or from the start of the `total_len` bytes at `address`, if those are all
    /// attached. An unmapped region needs `allows_cma`. Returns whether it has copied.
    #[inline(always)]
    pub(super) fn try_copy(
        &mut self,
        engine: &mut Engine,
        buffer: OriginBuffer<'_>,
        address: Address,
        total_len: usize,
        allows_cma: impl FnOnce(&Self, &mut Engine) -> bool,
    ) -> bool {
        self.with_hazard_pointer(
            engine,
            address,
            total_len,
            #[inline(always)]
            |mapping, engine, target_memory| match target_memory {
                TargetMemory::Mapped(target) => {
                    let target = target.split_at(buffer.len()).0;
                    buffer.copy_mapped(target);
                    Some(())
                }
                TargetMemory::Unmapped(remote_key) if allows_cma(mapping, engine) => {
                    let buffer = buffer.split_at(total_len).0;
                    // SAFETY: the hazard pointer keeps the `total_len` bytes at `remote_key`
                    // attached.
                    unsafe { copy_by_cma(engine, mapping.target, buffer, remote_key) }
                }
                TargetMemory::Unmapped(_) => None,
            },
        )
        .is_some()
    }

    /// Performs one step of a put or get, and returns the number of bytes copied from the start of
    /// `buffer`. It calls `has_conflict` only if it would otherwise copy.
    #[inline]
    pub(super) fn try_transfer(
        &mut self,
        engine: &mut Engine,
        buffer: OriginBuffer<'_>,
        address: Address,
        has_conflict: impl FnOnce() -> bool,
    ) -> usize {
        let (local, is_likely_mappable) = (buffer.as_span(), self.is_likely_mappable(address));
        if ((local.len() >= MIN_SPLIT_COPY_LEN || !is_likely_mappable)
            && self.prefers_active_message(engine, local, is_likely_mappable))
            || has_conflict()
        {
            return 0;
        }
        // If the prediction was wrong, choose again.
        let allows_cma = |mapping: &Self, engine: &mut Engine| {
            !is_likely_mappable || !mapping.prefers_active_message(engine, local, false)
        };
        let step_len = local.len().min(MAX_STEP_LEN);
        let is_copied =
            self.try_copy(engine, buffer.split_at(step_len).0, address, local.len(), allows_cma);
        if is_copied { step_len } else { 0 }
    }

    /// Whether [`try_transfer`](MappedTarget::try_transfer) leaves a small access of heap memory to
    /// the target.
    #[inline]
    pub(super) fn prefers_frame(&self, engine: &mut Engine, address: Address) -> bool {
        !self.is_likely_mappable(address) && self.prefers_active_message(engine, Span::EMPTY, false)
    }

    /// Whether an active message would be faster. CMA takes as long as several round trips.
    #[inline]
    fn prefers_active_message(&self, engine: &mut Engine, local: Span, is_mappable: bool) -> bool {
        if self.is_self || engine.is_oversubscribed() {
            return false;
        }
        let peer_activity = engine.predict_peer_activity(self.target);
        match is_mappable {
            true => {
                peer_activity == PeerActivity::Polling
                    && (local.len() >= MIN_HEAP_SPLIT_COPY_LEN
                        || engine.rank_context().arena.contains(local))
            }
            false => peer_activity != PeerActivity::NotPolling,
        }
    }

    /// Executes up to `MAX_STEP_LEN` more bytes of `vector_op` if its region is mapped, unless
    /// `has_conflict`.
    pub(super) fn execute_vector_op(
        &mut self,
        engine: &mut Engine,
        vector_op: &mut VectorOp,
        has_conflict: impl FnOnce() -> bool,
    ) {
        const STEP_LEN: usize = MAX_STEP_LEN - MAX_STEP_LEN % ELEMENT_SIZE_LCM;
        const LOCKED_LEN: usize = MAX_LOCKED_LEN - MAX_LOCKED_LEN % ELEMENT_SIZE_LCM;
        let VectorOp { element_op, operands, result, target, address, completed_len, is_published } =
            vector_op;
        if !address.is_mappable() && !self.is_self {
            return;
        }
        let (extent, end) = (target.memory().len(), target.len().min(*completed_len + STEP_LEN));
        self.with_hazard_pointer(engine, *address, extent, |mapping, _, target_memory| {
            let TargetMemory::Mapped(mapped) = target_memory else { return None };
            if has_conflict() {
                return None;
            }
            if element_op.is_accumulate() && !std::mem::replace(is_published, true) {
                mapping.activity().start_accumulate();
            }
            let mut target = memory::select_segments(mapped, target);
            while *completed_len < end {
                let range = *completed_len..end.min(*completed_len + LOCKED_LEN);
                mapping.execute_range(*element_op, operands, result, &mut target, range.clone())?;
                *completed_len = range.end;
            }
            Some(())
        });
        if vector_op.completed_len == vector_op.target.len() {
            self.complete_vector_op(vector_op);
        }
    }

    /// Executes `array_op` if its region is mapped.
    #[inline]
    pub(super) fn try_array_op(
        &mut self,
        engine: &mut Engine,
        array_op: &mut ArrayOp<'_>,
    ) -> Option<()> {
        let ArrayOp { element_op, operands, ref mut result, address, len } = *array_op;
        self.with_hazard_pointer(engine, address, len, |mapping, _, target_memory| {
            let TargetMemory::Mapped(target) = target_memory else { return None };
            let (mut result, mut target) = (result.reborrow().into(), target.into());
            element_op.is_accumulate().then(|| mapping.activity().start_accumulate());
            let executed = mapping.execute_range(
                element_op,
                &operands.into(),
                &mut result,
                &mut target,
                0..len,
            );
            element_op.is_accumulate().then(|| mapping.activity().complete_accumulate());
            executed
        })
    }

    /// Applies `element_op` to the packed bytes in `range`. Fails if the accumulate lock stays busy.
    #[inline(always)]
    fn execute_range(
        &self,
        element_op: ElementOp,
        operands: &SourceSegments<'_>,
        result: &mut DestinationSegments<'_>,
        target: &mut DestinationSegments<'_>,
        range: Range<usize>,
    ) -> Option<()> {
        let guard = match element_op.is_atomic() {
            true => Some(self.lock_words().try_lock_accumulate(self.owner_bit)?),
            false => None,
        };
        if element_op.fetches() {
            memory::fetch_elements(target, result, range.clone());
        }
        element_op.apply(operands, target, range);
        drop(guard);
        Some(())
    }

    /// Call it once, when the origin or the target has executed the last element of `vector_op`.
    #[inline]
    pub(super) fn complete_vector_op(&self, vector_op: &VectorOp) {
        if vector_op.is_published {
            self.activity().complete_accumulate();
        }
    }

    /// Whether [`try_atomic`](MappedTarget::try_atomic) looks for the region of `address`.
    #[inline(always)]
    pub(super) fn may_map_atomic(&self, address: Address) -> bool {
        // A stale cached region would mispredict forever, because only a lookup replaces it.
        self.is_self
            || self.is_likely_mappable(address)
            || (address.is_mappable() && !self.cached_region.is_attached())
    }

    /// Executes `atomic_op` if its region is mapped, and returns the previous value.
    #[inline(always)]
    pub(super) fn try_atomic(
        &mut self,
        engine: &mut Engine,
        atomic_op: &AtomicOp,
        address: Address,
    ) -> Option<u64> {
        if !self.may_map_atomic(address) {
            return None;
        }
        self.with_hazard_pointer(
            engine,
            address,
            atomic_op.element_size(),
            #[inline(always)]
            |mapping, _, target_memory| match target_memory {
                TargetMemory::Mapped(target) => {
                    let _guard = mapping.lock_words().try_lock_accumulate(mapping.owner_bit)?;
                    Some(atomic_op.apply(target))
                }
                TargetMemory::Unmapped(_) => None,
            },
        )
    }
}

/// Executes a put or get by cross-memory attach, which the system may refuse.
///
/// # Safety
/// `target` must keep `buffer.len()` bytes at `remote_key` attached during the call.
#[cold]
unsafe fn copy_by_cma(
    engine: &mut Engine,
    target: Rank,
    buffer: OriginBuffer<'_>,
    remote_key: RemoteKey,
) -> Option<()> {
    let shared_memory = engine.shared_memory(target)?;
    let is_copied = match buffer {
        // SAFETY: the remote bytes are attached, so peers may write them.
        OriginBuffer::Source(source) => unsafe {
            shared_memory.copy_to(target, source, remote_key)
        },
        OriginBuffer::Destination(destination) => {
            shared_memory.copy_from(target, destination, remote_key)
        }
    };
    is_copied.then_some(())
}
