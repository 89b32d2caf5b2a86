//! The registration cache. An entry is found only while it is known to have the current pages.
//!
//! | Memory | Registration | Ends |
//! |---|---|---|
//! | Library memory | The whole allocation | When the arena reports that it is freed |
//! | A reused heap buffer | Its bytes, without remote write access | When the `monitor` reports a change of its pages, or by eviction |
//! | A reused heap buffer that cannot be watched | With on-demand paging, if the device has it | By eviction |
//! | Any other, and heap memory that a peer may write | The requested bytes | With its last user |

mod heap_index;
mod monitor;
#[expect(unsafe_code, reason = "calls `userfaultfd`")]
mod userfaultfd;
#[expect(unsafe_code, reason = "calls `PROCMAP_QUERY` and `futex`")]
mod vma;

use std::collections::BTreeMap;
use std::sync::Arc;

use farside_core::memory::FreeNotifier;
use rustix::process::{Resource, getrlimit};

use self::heap_index::{BufferKey, CachedBuffer, Candidates, HeapIndex};
use self::monitor::{Subscription, WatchError, get_pages};
use self::vma::{VmaReader, has_ordinary_page};
use super::{Device, Limits, MemoryRegion, RegionAccess, get_memlock_limit};
use crate::{Arena, Error, ErrorKind, REGISTRATION_FRAGMENT_LEN, RemoteKey, Result, Span};

/// Reading a line of `/proc` costs at least as much as copying this many bytes.
const COPY_LEN_PER_SCANNED_LINE: usize = 1 << 10;

pub(super) struct MrCache {
    /// Indexed by `MemoryRegion::id`.
    entries: Vec<Option<Entry>>,
    /// The ids for library allocations, by start address. `None` if the registration failed.
    allocations: BTreeMap<u64, Option<usize>>,
    /// The ids of the uncached entries with a nonzero `owner_count`, by start address.
    spans: BTreeMap<u64, usize>,
    heap: HeapIndex,
    candidates: Candidates,
    /// `None` until the first heap buffer is cached.
    subscription: Option<Result<Subscription>>,
    arena: Arc<Arena>,
    /// Its `event_fd` is readable when `evict_freed` has work.
    pub(super) free_notifier: Arc<FreeNotifier>,
    pub(super) registration_count: u64,
}

struct Entry {
    span: Span,
    access: RegionAccess,
    region: MemoryRegion,
    user_count: usize,
    /// The references that keep the entry valid for all of `span`: users of the whole span, and its
    /// item in `allocations` or `heap`.
    owner_count: usize,
}

/// A counted reference to a registration. `remote` addresses the part that was requested.
#[derive(Clone, Copy)]
pub(super) struct RegistrationRef {
    pub(super) region: MemoryRegion,
    pub(super) remote: RemoteKey,
}

impl MrCache {
    /// `cache_mib` bounds the total of the cached heap buffers.
    pub(super) fn new(arena: &Arc<Arena>, cache_mib: Option<usize>) -> Result<Self> {
        let max_heap_len = cache_mib.map(|mib| mib.saturating_mul(1 << 20));
        Ok(Self {
            entries: Vec::new(),
            allocations: BTreeMap::new(),
            spans: BTreeMap::new(),
            heap: HeapIndex::new(max_heap_len.unwrap_or_else(get_default_max_heap_len)),
            candidates: Candidates::default(),
            subscription: None,
            arena: Arc::clone(arena),
            free_notifier: Arc::new(FreeNotifier::new()?),
            registration_count: 0,
        })
    }

    /// Acquires a registration of library memory, or one that is in use, without a system call.
    /// `access` is `ReadOnly`, `Local` or `RemoteWrite`, as for all requests.
    #[inline]
    pub(super) fn acquire_existing(
        &mut self,
        device: &mut dyn Device,
        span: Span,
        access: RegionAccess,
    ) -> Option<RegistrationRef> {
        self.evict_freed_allocations(device);
        let preceding = ..=span.address();
        let allocation = self.allocations.range(preceding).next_back().and_then(|(_, id)| *id);
        allocation.and_then(|id| self.acquire_entry(device, id, span, access)).or_else(|| {
            let id = *self.spans.range(preceding).next_back()?.1;
            self.acquire_entry(device, id, span, access)
        })
    }

    /// Acquires a registration that covers `span`, and creates one if necessary.
    ///
    /// Except for `RemoteWrite`, it declines uncached heap memory that is faster to copy, or to
    /// register in fragments.
    pub(super) fn acquire(
        &mut self,
        device: &mut dyn Device,
        limits: &Limits,
        span: Span,
        access: RegionAccess,
    ) -> Option<RegistrationRef> {
        if let Some(registration) = self.acquire_existing(device, span, access) {
            return Some(registration);
        }
        if let Some(allocation) = self.arena.subscribe_to_free(span, &self.free_notifier) {
            if !self.allocations.contains_key(&allocation.address()) {
                let id = self.register(device, allocation, RegionAccess::RemoteWrite, 1);
                self.allocations.insert(allocation.address(), id);
                if let Some(id) = id {
                    return self.acquire_entry(device, id, span, access);
                }
            }
        } else {
            if access != RegionAccess::RemoteWrite && limits.min_registration_len > 0 {
                if let Some(id) = self.get_heap_region(device, limits, span, access) {
                    return self.acquire_entry(device, id, span, access);
                }
                if !(limits.min_registration_len..=REGISTRATION_FRAGMENT_LEN).contains(&span.len())
                {
                    return None;
                }
            }
            if !limits.is_fork_safe {
                return None;
            }
        }
        let id = self.register(device, span, access, 0)?;
        self.spans.insert(span.address(), id);
        self.acquire_entry(device, id, span, access)
    }

    /// Registers `span` without caching it, so that `release` revokes the rkey.
    pub(super) fn acquire_unshared(
        &mut self,
        device: &mut dyn Device,
        limits: &Limits,
        span: Span,
        access: RegionAccess,
    ) -> Option<RegistrationRef> {
        if !limits.is_fork_safe && self.arena.locate_span(span).is_none() {
            return None;
        }
        let id = self.register(device, span, access, 0)?;
        self.acquire_entry(device, id, span, access)
    }

    pub(super) fn get_region(&self, id: usize) -> Option<MemoryRegion> {
        Some(self.entries.get(id)?.as_ref()?.region)
    }

    /// Adds a user that is never released, and is not an owner.
    pub(super) fn leak(&mut self, id: usize) {
        self.entries[id].as_mut().expect("a region with a user has an entry").user_count += 1;
    }

    /// Releases the reference to region `id` that was acquired for `span`.
    pub(super) fn release(&mut self, device: &mut dyn Device, id: usize, span: Span) {
        let entry = self.entries[id].as_mut().expect("a region with a user has an entry");
        entry.user_count -= 1;
        entry.owner_count -= usize::from(entry.span.len() == span.len());
        self.deregister_if_unused(device, id);
    }

    /// Deregisters the memory that has been freed or unmapped.
    pub(super) fn evict_freed(&mut self, device: &mut dyn Device) {
        self.free_notifier.event_fd.drain();
        self.evict_freed_allocations(device);
        self.evict_invalidated_buffers(device);
    }

    /// Deregisters all that is not in use, to free locked memory. Returns whether there was any.
    pub(super) fn evict_idle(&mut self, device: &mut dyn Device) -> bool {
        let keys = self.heap.list_keys(|buffer| is_idle(&self.entries, buffer.region_id));
        let idle = self.allocations.iter();
        let idle = idle.filter(|(_, id)| id.is_some_and(|id| is_idle(&self.entries, id)));
        let starts: Vec<_> = idle.map(|(start, _)| *start).collect();
        keys.iter().for_each(|&key| self.evict_buffer(device, key));
        starts.iter().for_each(|&start| self.evict_allocation(device, start));
        !(keys.is_empty() && starts.is_empty())
    }

    /// Whether heap buffers are cached, and if not, why not. For `farside info`.
    pub(super) fn describe(&mut self, limits: &Limits) -> String {
        if limits.min_registration_len == 0 {
            return "not needed: the provider pins no memory".into();
        }
        if self.heap.max_len() == 0 {
            return "off: FARSIDE_RDMA_CACHE_MIB is 0".into();
        }
        match self.subscribe(limits).err() {
            None => format!("on, up to {} MiB", self.heap.max_len() >> 20),
            Some(error) if limits.has_on_demand_paging => format!("on-demand paging: {error}"),
            Some(error) => format!("off: {error}"),
        }
    }

    /// The id of a cached region that covers the heap buffer `span`, which may be new.
    fn get_heap_region(
        &mut self,
        device: &mut dyn Device,
        limits: &Limits,
        span: Span,
        access: RegionAccess,
    ) -> Option<usize> {
        self.evict_invalidated_buffers(device);
        if let Some((key, buffer)) = self.heap.find(RegionAccess::RemoteRead, span) {
            match buffer.watch.as_ref().expect("a pinned buffer has a watch").validate_pages(span) {
                Ok(()) => return Some(buffer.region_id),
                Err(WatchError::Changing) => return None,
                Err(WatchError::Invalid) => self.evict_buffer(device, key),
            }
        }
        // A region that is writable would make the device fault if the memory became read-only.
        let on_demand_access = match access {
            RegionAccess::ReadOnly => RegionAccess::OnDemandReadOnly,
            _ => RegionAccess::OnDemandLocal,
        };
        if let Some((_, buffer)) = self.heap.find(on_demand_access, span) {
            // The region outlives its mapping, and the address may now be a device's memory.
            return has_ordinary_page(span.address()).then_some(buffer.region_id);
        }
        if !(limits.min_heap_rma_len()..=self.heap.max_len()).contains(&span.len()) {
            return None;
        }
        // Registering once the copies have cost as much at most doubles the cost of any program.
        let transferred_len = self.candidates.record_use(span)?;
        let subscription = self.subscription.iter().flatten().next();
        let line_count = subscription.map_or(0, Subscription::get_scanned_line_count);
        if transferred_len < limits.min_registration_len.max(line_count * COPY_LEN_PER_SCANNED_LINE)
        {
            return None;
        }
        let id = match self.cache_pinned(device, limits, span) {
            Ok(id) => Some(id),
            Err(WatchError::Changing) => return None,
            Err(WatchError::Invalid) if !limits.has_on_demand_paging => None,
            // For one transfer, the device's page faults are slower than pinning.
            Err(WatchError::Invalid) if transferred_len == span.len() => return None,
            Err(WatchError::Invalid) => self.cache_on_demand(device, span, on_demand_access),
        };
        match id {
            Some(_) => self.candidates.remove(span),
            None => self.candidates.defer_caching(span),
        }
        id
    }

    fn cache_pinned(
        &mut self,
        device: &mut dyn Device,
        limits: &Limits,
        span: Span,
    ) -> Result<usize, WatchError> {
        let access = RegionAccess::RemoteRead;
        self.subscribe(limits).map_err(|_| WatchError::Invalid)?;
        let (merged, replaced) = self.merge_buffers(device, access, span);
        if !self.evict_for_capacity(device, merged.len()) {
            return Err(WatchError::Invalid);
        }
        let watch =
            self.subscribe(limits).map_err(|_| WatchError::Invalid)?.create_watch(merged)?;
        // The caller owns only `span`. The rest is covered by the old watches until the new one.
        if merged.len() > span.len() && replaced.iter().any(CachedBuffer::is_invalidated) {
            return Err(WatchError::Changing);
        }
        let id = self.register(device, merged, access, 1).ok_or(WatchError::Invalid)?;
        self.heap.insert(access, merged, id, Some(watch));
        Ok(id)
    }

    fn cache_on_demand(
        &mut self,
        device: &mut dyn Device,
        span: Span,
        access: RegionAccess,
    ) -> Option<usize> {
        // A shared mapping may be a device's memory, on which a fault would break the connection.
        VmaReader::open()?.list_covering(&get_pages(span), |vma| !vma.is_shared)?;
        let (merged, _) = self.merge_buffers(device, access, span);
        self.evict_for_capacity(device, merged.len()).then_some(())?;
        let id = self.register(device, merged, access, 1)?;
        self.heap.insert(access, merged, id, None);
        Some(id)
    }

    /// Returns this cache's subscription to the monitor. Only a lack of resources is retried.
    fn subscribe(&mut self, limits: &Limits) -> Result<&Subscription> {
        self.subscription.take_if(
            |result| matches!(result, Err(error) if error.kind() != ErrorKind::Unavailable),
        );
        let subscribe = || match limits.is_fork_safe {
            true => Subscription::new(&self.free_notifier),
            false => Err(Error::new(
                ErrorKind::Unavailable,
                "this kernel does not copy pinned pages at `fork`; use library memory",
            )),
        };
        self.subscription.get_or_insert_with(subscribe).as_ref().map_err(Clone::clone)
    }

    /// As [`HeapIndex::merge`], and releases the regions of the replaced buffers.
    fn merge_buffers(
        &mut self,
        device: &mut dyn Device,
        access: RegionAccess,
        span: Span,
    ) -> (Span, Vec<CachedBuffer>) {
        let (merged, replaced) = self.heap.merge(access, span);
        replaced.iter().for_each(|buffer| self.remove_owner(device, buffer.region_id));
        (merged, replaced)
    }

    /// Evicts idle heap buffers until one of `len` bytes fits. Returns whether it does.
    fn evict_for_capacity(&mut self, device: &mut dyn Device, len: usize) -> bool {
        while !self.heap.has_capacity(len) {
            if len > self.heap.max_len() || self.evict_oldest_buffer(device).is_none() {
                return false;
            }
        }
        true
    }

    /// Evicts the least recently used heap buffer that is idle, and returns its length.
    fn evict_oldest_buffer(&mut self, device: &mut dyn Device) -> Option<usize> {
        let key = self.heap.find_oldest(|id| is_idle(&self.entries, id))?;
        let buffer = self.heap.remove(key);
        self.remove_owner(device, buffer.region_id);
        Some(buffer.span.len())
    }

    fn evict_invalidated_buffers(&mut self, device: &mut dyn Device) {
        if self.subscription.iter_mut().flatten().any(Subscription::take_invalidations) {
            for key in self.heap.list_keys(CachedBuffer::is_invalidated) {
                self.evict_buffer(device, key);
            }
        }
    }

    fn evict_buffer(&mut self, device: &mut dyn Device, key: BufferKey) {
        let id = self.heap.remove(key).region_id;
        self.remove_owner(device, id);
    }

    #[inline]
    fn evict_freed_allocations(&mut self, device: &mut dyn Device) {
        for start in self.free_notifier.take_freed_addresses() {
            self.evict_allocation(device, start);
        }
    }

    fn evict_allocation(&mut self, device: &mut dyn Device, start: u64) {
        if let Some(Some(id)) = self.allocations.remove(&start) {
            self.remove_owner(device, id);
        }
    }

    fn remove_owner(&mut self, device: &mut dyn Device, id: usize) {
        self.entries[id].as_mut().expect("a cached region has an entry").owner_count -= 1;
        self.deregister_if_unused(device, id);
    }

    #[inline]
    fn acquire_entry(
        &mut self,
        device: &mut dyn Device,
        id: usize,
        span: Span,
        access: RegionAccess,
    ) -> Option<RegistrationRef> {
        let entry = self.entries[id].as_mut().filter(|entry| is_allowed(entry.access, access))?;
        let offset = (span.address() - entry.span.address()) as usize;
        entry.span.part(offset, span.len())?;
        device.extend_region(&mut entry.region, entry.span, entry.access, span.len());
        entry.user_count += 1;
        entry.owner_count += usize::from(entry.span.len() == span.len());
        Some(RegistrationRef { region: entry.region, remote: entry.region.remote.offset(offset) })
    }

    /// Registers `span`. While locked memory or the device's table is full, it evicts idle regions.
    fn register(
        &mut self,
        device: &mut dyn Device,
        span: Span,
        access: RegionAccess,
        owner_count: usize,
    ) -> Option<usize> {
        let may_fit =
            || getrlimit(Resource::Memlock).current.is_none_or(|limit| span.len() as u64 <= limit);
        let region = loop {
            match device.register(span, access) {
                Ok(region) => break region,
                Err(error) if error.kind() == ErrorKind::OutOfMemory && may_fit() => {}
                Err(_) => return None,
            }
            let mut evicted_len = 0;
            while evicted_len < span.len()
                && let Some(len) = self.evict_oldest_buffer(device)
            {
                evicted_len += len;
            }
            if evicted_len == 0 && !self.evict_idle(device) {
                return None;
            }
        };
        self.registration_count += 1;
        if self.entries.len() <= region.id {
            self.entries.resize_with(region.id + 1, || None);
        }
        self.entries[region.id] = Some(Entry { span, access, region, user_count: 0, owner_count });
        Some(region.id)
    }

    fn deregister_if_unused(&mut self, device: &mut dyn Device, id: usize) {
        let Some(entry) = self.entries[id].as_ref().filter(|entry| entry.owner_count == 0) else {
            return;
        };
        if self.spans.get(&entry.span.address()) == Some(&id) {
            self.spans.remove(&entry.span.address());
        }
        if entry.user_count == 0 {
            device.deregister(entry.region);
            self.entries[id] = None;
        }
    }
}

fn is_idle(entries: &[Option<Entry>], id: usize) -> bool {
    entries[id].as_ref().is_some_and(|entry| entry.user_count == 0)
}

/// Whether a region with the `granted` access can serve a request.
#[inline]
fn is_allowed(granted: RegionAccess, requested: RegionAccess) -> bool {
    match granted {
        RegionAccess::RemoteWrite => true,
        RegionAccess::RemoteRead => requested != RegionAccess::RemoteWrite,
        RegionAccess::ReadOnly | RegionAccess::OnDemandReadOnly => {
            requested == RegionAccess::ReadOnly
        }
        RegionAccess::Local | RegionAccess::OnDemandLocal => requested == RegionAccess::Local,
    }
}

/// A quarter of the node's memory, and at most half of a limit on locked memory. The other half is
/// for connections, leases and other libraries.
fn get_default_max_heap_len() -> usize {
    let system = rustix::system::sysinfo();
    (system.totalram as usize * system.mem_unit as usize / 4)
        .min(get_memlock_limit().map_or(usize::MAX, |limit| limit / 2))
}
