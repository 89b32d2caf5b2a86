//! Detects when heap memory may have been remapped.
//!
//! A VMA can belong to only one userfaultfd, so all worlds of a process share one [`Monitor`]. A
//! thread that changes a registered VMA blocks until the monitor's thread has read the event. It may
//! hold any lock meanwhile, so that thread never allocates and never waits for a lock.
//!
//! | System call | Event | Order in the kernel |
//! |---|---|---|
//! | `munmap`, `brk`, `mmap` with `MAP_FIXED`, a shrinking `mremap` | `UNMAP` | Unmap, release `mmap_lock`, event |
//! | A moving `mremap`, also with `MREMAP_DONTUNMAP` | `REMAP` | Move, release `mmap_lock`, event |
//! | `MADV_DONTNEED`, `MADV_FREE` | `REMOVE` | Release `mmap_lock`, event, retake it, discard |
//! | `shmat` with `SHM_REMAP` | None | The new VMA is not registered |
//!
//! So another thread can reuse an address before its event is even queued. But the kernel counts a
//! change from before it starts until its event has been read, and [`Userfaultfd::query_range_state`] reports
//! that count. [`Watch::validate_pages`] therefore takes three steps, which miss no earlier change:
//!
//! 1. The query shows that every event has been read, and that the VMA is still registered.
//! 2. `batch_sequence` shows that the thread has finished the events that it has read.
//! 3. The watch's slot shows that none of them overlapped its pages.
//!
//! A discard follows its event, so it could follow a new watch too. But the pages of a new watch
//! belong to a pending transfer, which the program must not discard, or to a valid older watch.
//!
//! Only private anonymous memory is watched: the pages of a file can be replaced through any
//! descriptor or mapping, with no event. Pinned pages are not migrated, merged or swapped.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Barrier, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{JoinHandle, yield_now};
use std::time::{Duration, Instant};
use std::{fs, io};

use farside_core::memory::FreeNotifier;
use farside_core::{EventFd, get_fork_depth, thread};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use slab::Slab;

use super::userfaultfd::{RangeState, Userfaultfd};
use super::vma::{Vma, VmaReader};
use crate::{Error, ErrorKind, Result, Span};

const SLOT_COUNT: usize = 8192;
/// How long to wait for another thread's change. This is about the cost of not using the cache.
const CHANGE_TIMEOUT: Duration = Duration::from_micros(100);
const NOTIFY_RETRY_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
/// A registered VMA does not merge with later neighbors, so the VMAs are counted at this interval.
const VMA_COUNT_INTERVAL: usize = 1024;
const DEFAULT_MAX_MAP_COUNT: usize = 65530;

/// Indexed by fork depth: a child has no monitor thread, and may have inherited a locked mutex.
static MONITORS: [Mutex<Weak<Monitor>>; 4] = [const { Mutex::new(Weak::new()) }; 4];

pub(super) struct Monitor {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    fork_depth: u32,
    /// The monitor's thread does not take this lock.
    registry: Mutex<Registry>,
    /// The lines of `/proc` that the last search for a VMA has read.
    scanned_line_count: AtomicUsize,
}

/// The state that the monitor's thread accesses.
struct Shared {
    userfaultfd: Userfaultfd,
    stop_event: EventFd,
    slots: Box<[Slot]>,
    /// The slots from this index on have never been used.
    used_slot_count: AtomicUsize,
    /// Odd from before the thread reads events until it has applied them to the slots.
    batch_sequence: AtomicU64,
    /// Changes after a slot is invalidated.
    invalidation_count: AtomicU64,
    has_stopped: AtomicBool,
    /// The monitor's thread only uses `try_lock`.
    subscribers: Mutex<Vec<Arc<FreeNotifier>>>,
}

/// The pages of a watch. `end` is zero if the slot is free or invalidated.
#[derive(Default)]
struct Slot {
    start: AtomicU64,
    end: AtomicU64,
}

#[derive(Default)]
struct Registry {
    /// The indexes of the slots that a `Watch` owns.
    slots: Slab<()>,
    new_vma_count: usize,
    has_too_many_vmas: bool,
}

/// One cache's use of the monitor. Its notifier becomes readable when any watch is invalidated.
pub(super) struct Subscription {
    monitor: Arc<Monitor>,
    notifier: Arc<FreeNotifier>,
    seen_invalidation_count: u64,
}

/// Tracks whether a range still has the pages that it had when the watch was created.
pub(super) struct Watch {
    monitor: Arc<Monitor>,
    slot_index: usize,
    /// The watched pages, divided at the boundaries of their VMAs.
    parts: Vec<Range<u64>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum WatchError {
    /// Another thread is changing the address space, so that the answer is not known yet.
    Changing,
    /// The memory cannot be watched, or its pages have changed.
    Invalid,
}

impl Subscription {
    /// Starts the process's monitor if necessary.
    ///
    /// # Errors
    /// `Unavailable` if the kernel or its policy does not allow one, and another kind for a lack of
    /// resources.
    pub(super) fn new(notifier: &Arc<FreeNotifier>) -> Result<Self> {
        let fork_depth = get_fork_depth();
        let mut current = lock(MONITORS.get(fork_depth as usize).ok_or_else(|| {
            let message = format_args!("this process is {fork_depth} forks from the first world");
            Error::new(ErrorKind::Unavailable, message)
        })?);
        let monitor = current.upgrade().map_or_else(|| Monitor::start(fork_depth), Ok)?;
        *current = Arc::downgrade(&monitor);
        lock(&monitor.shared.subscribers).push(Arc::clone(notifier));
        Ok(Self { monitor, notifier: Arc::clone(notifier), seen_invalidation_count: 0 })
    }

    /// Whether a watch may have been invalidated since the last call.
    #[inline]
    pub(super) fn take_invalidations(&mut self) -> bool {
        let count = self.monitor.shared.invalidation_count.load(SeqCst);
        std::mem::replace(&mut self.seen_invalidation_count, count) != count
    }

    /// The lines of `/proc` that the last `create_watch` has read, which dominate its cost.
    pub(super) fn get_scanned_line_count(&self) -> usize {
        self.monitor.scanned_line_count.load(SeqCst)
    }

    /// Starts to watch the pages of `span`. They must be pinned only afterwards.
    pub(super) fn create_watch(&self, span: Span) -> Result<Watch, WatchError> {
        let (monitor, pages) = (&self.monitor, get_pages(span));
        let mut reader = VmaReader::open().ok_or(WatchError::Invalid)?;
        let vmas =
            reader.list_covering(&pages, |vma| vma.is_private_anonymous() && vma.is_writable);
        monitor.scanned_line_count.store(reader.line_count(), SeqCst);
        let vmas = vmas.ok_or(WatchError::Invalid)?;
        let parts = vmas.iter().map(|vma| intersect(vma, &pages)).collect();
        // The event of this address's previous mapping would invalidate the slot needlessly.
        monitor.shared.wait_for_batch()?;
        let mut registry = lock(&monitor.registry);
        let slot_index = registry.claim_slot(&monitor.shared, &pages).ok_or(WatchError::Invalid)?;
        let watch = Watch { monitor: Arc::clone(monitor), slot_index, parts };
        let result = vmas.iter().zip(&watch.parts).try_for_each(|(vma, part)| {
            registry.register_vma(&monitor.shared, vma, part, slot_index)
        });
        // Dropping `watch` takes this lock.
        drop(registry);
        result?;
        monitor.shared.wait_for_batch()?;
        Ok(watch)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        lock(&self.monitor.shared.subscribers).retain(|other| !Arc::ptr_eq(other, &self.notifier));
    }
}

impl Watch {
    /// Checks that no watched page has changed, before a use of `span`, which is part of them.
    pub(super) fn validate_pages(&self, span: Span) -> Result<(), WatchError> {
        let (shared, pages) = (&self.monitor.shared, get_pages(span));
        let parts = self.parts.iter().map(|part| intersect(part, &pages));
        for part in parts.filter(|part| !part.is_empty()) {
            if self.is_invalidated() || !shared.is_registered(&part)? {
                return Err(WatchError::Invalid);
            }
        }
        shared.wait_for_batch()?;
        if self.is_invalidated() { Err(WatchError::Invalid) } else { Ok(()) }
    }

    /// Whether an event has been applied. Unlike `validate_pages`, it does not prove the opposite.
    pub(super) fn is_invalidated(&self) -> bool {
        self.monitor.shared.slots[self.slot_index].end.load(SeqCst) == 0
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.monitor.shared.slots[self.slot_index].end.store(0, SeqCst);
        lock(&self.monitor.registry).slots.remove(self.slot_index);
    }
}

impl Monitor {
    fn start(fork_depth: u32) -> Result<Arc<Self>> {
        let mut monitor = Self::new(fork_depth)?;
        let started = Arc::new(Barrier::new(2));
        let (thread_shared, thread_started) = (Arc::clone(&monitor.shared), Arc::clone(&started));
        let thread = thread::spawn("farside-unmap", move || {
            thread_started.wait();
            thread_shared.run();
        })?;
        // A starting thread allocates, so no VMA may be registered before it runs.
        started.wait();
        monitor.thread = Some(thread);
        Ok(Arc::new(monitor))
    }

    /// A monitor that has no thread yet.
    fn new(fork_depth: u32) -> Result<Self> {
        let shared = Arc::new(Shared {
            userfaultfd: Userfaultfd::open().map_err(describe_open_error)?,
            stop_event: EventFd::new()?,
            slots: (0..SLOT_COUNT).map(|_| Slot::default()).collect(),
            used_slot_count: AtomicUsize::new(0),
            batch_sequence: AtomicU64::new(0),
            invalidation_count: AtomicU64::new(0),
            has_stopped: AtomicBool::new(false),
            subscribers: Mutex::default(),
        });
        let (registry, scanned_line_count) = Default::default();
        Ok(Self { shared, thread: None, fork_depth, registry, scanned_line_count })
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.fork_depth != get_fork_depth() {
            return std::mem::forget(thread);
        }
        // Closing is not enough: a child from a raw `clone` keeps the userfaultfd open, and the
        // next `munmap` would then wait forever.
        let (userfaultfd, vmas) = (&self.shared.userfaultfd, VmaReader::open());
        for vma in vmas.into_iter().flatten().filter(Vma::is_private_anonymous) {
            if userfaultfd.query_range_state(&vma.range) != RangeState::Unregistered {
                let _ = userfaultfd.unregister(&vma.range);
            }
        }
        self.shared.stop_event.notify();
        drop(thread.map(JoinHandle::join));
    }
}

impl Registry {
    fn claim_slot(&mut self, shared: &Shared, pages: &Range<u64>) -> Option<usize> {
        let slot = shared.slots.get(self.slots.vacant_key())?;
        let index = self.slots.insert(());
        shared.used_slot_count.fetch_max(index + 1, SeqCst);
        slot.start.store(pages.start, SeqCst);
        slot.end.store(pages.end, SeqCst);
        Some(index)
    }

    /// Registers `vma`, of which slot `slot_index` watches `part`. Registering only that part would
    /// split the VMA, and the program's `mremap` of it would then fail.
    fn register_vma(
        &mut self,
        shared: &Shared,
        vma: &Range<u64>,
        part: &Range<u64>,
        slot_index: usize,
    ) -> Result<(), WatchError> {
        if !shared.is_registered(part)? {
            if !self.admit_new_vma() {
                return Err(WatchError::Invalid);
            }
            // If this VMA has replaced a watched one without an event, queries can no longer tell.
            shared.invalidate(vma, Some(slot_index));
        }
        shared.userfaultfd.register(vma).map_err(|_| WatchError::Invalid)
    }

    /// Refuses new VMAs while the process has over a quarter of `vm.max_map_count`.
    fn admit_new_vma(&mut self) -> bool {
        self.new_vma_count += 1;
        if self.new_vma_count.is_multiple_of(VMA_COUNT_INTERVAL) {
            let text = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
            let limit = text.trim().parse().unwrap_or(usize::MAX).min(DEFAULT_MAX_MAP_COUNT);
            self.has_too_many_vmas = VmaReader::open().is_none_or(|vmas| vmas.count() > limit / 4);
        }
        !self.has_too_many_vmas
    }
}

impl Shared {
    /// The monitor's thread.
    fn run(&self) {
        let mut notified_count = 0;
        loop {
            let count = self.invalidation_count.load(SeqCst);
            if count != notified_count
                && let Ok(subscribers) = self.subscribers.try_lock()
            {
                subscribers.iter().for_each(|notifier| notifier.event_fd.notify());
                notified_count = count;
            }
            let mut fds = [self.userfaultfd.as_fd(), self.stop_event.as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            let _ = poll(&mut fds, (count != notified_count).then_some(&NOTIFY_RETRY_INTERVAL));
            if !fds[1].revents().is_empty() || !self.apply_events() {
                break;
            }
        }
        self.has_stopped.store(true, SeqCst);
        // An exiting thread frees memory, and must not wait for itself.
        self.userfaultfd.replace_with(self.stop_event.as_fd());
    }

    /// Returns false if events can no longer be read.
    fn apply_events(&self) -> bool {
        self.batch_sequence.fetch_add(1, SeqCst);
        let result = self.userfaultfd.read_events(|pages| self.invalidate(&pages, None));
        self.batch_sequence.fetch_add(1, SeqCst);
        result.err().is_none_or(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// Invalidates the slots that overlap `pages`. A slot that is being claimed may be invalidated
    /// needlessly or missed, which is harmless because its pages are not pinned yet.
    fn invalidate(&self, pages: &Range<u64>, exempt_index: Option<usize>) {
        let slots = &self.slots[..self.used_slot_count.load(SeqCst)];
        for (index, Slot { start, end }) in slots.iter().enumerate() {
            if pages.start < end.load(SeqCst)
                && start.load(SeqCst) < pages.end
                && Some(index) != exempt_index
            {
                end.store(0, SeqCst);
                self.invalidation_count.fetch_add(1, SeqCst);
            }
        }
    }

    /// Whether `pages` are within one registered VMA, at a moment when every event has been read.
    fn is_registered(&self, pages: &Range<u64>) -> Result<bool, WatchError> {
        let mut state = RangeState::Changing;
        wait_until(|| {
            state = self.userfaultfd.query_range_state(pages);
            state != RangeState::Changing
        })?;
        Ok(state == RangeState::Registered && !self.has_stopped.load(SeqCst))
    }

    /// Waits until the events that have been read are applied.
    fn wait_for_batch(&self) -> Result<(), WatchError> {
        let sequence = self.batch_sequence.load(SeqCst);
        wait_until(|| sequence.is_multiple_of(2) || self.batch_sequence.load(SeqCst) != sequence)
    }
}

/// Yields until `predicate` holds, for at most `CHANGE_TIMEOUT`.
fn wait_until(mut predicate: impl FnMut() -> bool) -> Result<(), WatchError> {
    let mut start_time = None;
    while !predicate() {
        if start_time.get_or_insert_with(Instant::now).elapsed() > CHANGE_TIMEOUT {
            return Err(WatchError::Changing);
        }
        yield_now();
    }
    Ok(())
}

fn describe_open_error(cause: io::Error) -> Error {
    let (kind, hint) = match cause.raw_os_error() {
        Some(libc::EINVAL) => (
            ErrorKind::Unavailable,
            "; it needs the write-protect mode of Linux 5.19 on x86-64, or 6.10 on arm64",
        ),
        Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => {
            (ErrorKind::Unavailable, "; allow that system call in the container's seccomp profile")
        }
        _ => (ErrorKind::System, ""),
    };
    Error::new(kind, format_args!("cannot open a userfaultfd: {cause}{hint}")).with_source(cause)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The addresses of the pages that `span` touches.
pub(super) fn get_pages(span: Span) -> Range<u64> {
    let (start, page_size) = (span.address(), rustix::param::page_size() as u64);
    start / page_size * page_size..(start + span.len() as u64).next_multiple_of(page_size)
}

fn intersect(first: &Range<u64>, second: &Range<u64>) -> Range<u64> {
    first.start.max(second.start)..first.end.min(second.end)
}

#[cfg(test)]
#[expect(unsafe_code, reason = "changes mappings")]
mod tests;
