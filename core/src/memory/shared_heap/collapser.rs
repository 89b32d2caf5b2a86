//! A thread that gives huge pages to blocks that are committed on first touch, where private memory
//! would get them. It collapses only huge pages that have been touched entirely, so it commits
//! nothing, and the data stays on the NUMA node that has most of it.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::HEAP;
use super::huge_pages::{commit_huge_pages, is_collapse_available};
use crate::memory::mapping::HUGE_PAGE_LEN;
use crate::memory::ranges::{RangeSet, get_address_range, intersect};
use crate::thread::with_signals_blocked;

const MIN_INTERVAL: Duration = Duration::from_millis(100);
/// The interval doubles while no page is ready. Beyond this one, the thread exits.
const MAX_INTERVAL: Duration = Duration::from_secs(300);
/// The least ratio of an interval to the duration of the scan before it.
const INTERVAL_PER_SCAN: u32 = 50;
/// How soon a long interval ends after new pages have become pending.
const MAX_SLEEP: Duration = Duration::from_secs(1);

static HAS_NEW_PAGES: AtomicBool = AtomicBool::new(false);

/// The addresses of the huge pages that wait to be touched. It is under the heap's lock.
#[derive(Default)]
pub(super) struct PendingHugePages {
    addresses: RangeSet,
    has_thread: bool,
}

impl PendingHugePages {
    pub(super) fn remove(&mut self, huge_pages: &Range<usize>) {
        self.addresses.remove(huge_pages);
    }
}

/// Has each of `huge_pages` collapsed once it has been touched.
pub(super) fn defer_collapse(huge_pages: Range<usize>) {
    let had_thread = HEAP.with_table(|table| {
        table.pending_huge_pages.addresses.insert(huge_pages);
        std::mem::replace(&mut table.pending_huge_pages.has_thread, true)
    });
    HAS_NEW_PAGES.store(true, Relaxed);
    if had_thread == Some(false) && !start_thread() {
        HEAP.with_table(|table| table.pending_huge_pages.has_thread = false);
    }
}

/// `std::thread` uses thread-local variables and locks, which an allocator's caller may be using.
fn start_thread() -> bool {
    extern "C" fn run_thread(_: *mut c_void) -> *mut c_void {
        let _ = rustix::thread::set_name(c"farside-heap");
        let mut interval = MIN_INTERVAL;
        while let Some(next_interval) = run_round(interval) {
            interval = next_interval;
        }
        null_mut()
    }
    let mut thread = MaybeUninit::uninit();
    // SAFETY: `thread` is read only after `pthread_create` has written it.
    with_signals_blocked(|| unsafe {
        libc::pthread_create(thread.as_mut_ptr(), null_mut(), run_thread, null_mut()) == 0
            && libc::pthread_detach(thread.assume_init()) == 0
    })
}

/// Returns `interval`, or `MIN_INTERVAL` if new pages have ended it.
fn sleep_for_interval(interval: Duration) -> Duration {
    let mut remaining = interval.min(MAX_INTERVAL);
    while !remaining.is_zero() {
        std::thread::sleep(remaining.min(MAX_SLEEP));
        remaining = remaining.saturating_sub(MAX_SLEEP);
        if HAS_NEW_PAGES.swap(false, Relaxed) {
            return MIN_INTERVAL;
        }
    }
    interval
}

/// Sleeps for `interval`, and collapses what is ready. Returns `None` if the thread must exit.
fn run_round(interval: Duration) -> Option<Duration> {
    let interval = sleep_for_interval(interval);
    let pending = HEAP.with_table(|table| {
        let pending = &mut table.pending_huge_pages;
        pending.has_thread = pending.addresses.total_len() > 0
            && interval <= MAX_INTERVAL
            && is_collapse_available();
        pending.has_thread.then(|| pending.addresses.iter().collect::<Vec<_>>())
    })??;
    let scan_start = Instant::now();
    let touched = list_touched_huge_pages(&pending);
    let min_interval = scan_start.elapsed() * INTERVAL_PER_SCAN;
    for huge_pages in &touched {
        HEAP.with_table(|table| table.pending_huge_pages.remove(huge_pages));
        // A concurrent free is harmless, since the contents do not change.
        commit_huge_pages(&HEAP.segments, huge_pages.clone(), false);
    }
    Some(min_interval.max(if touched.is_empty() { 2 * interval } else { MIN_INTERVAL }))
}

fn list_touched_huge_pages(pending: &[Range<usize>]) -> Vec<Range<usize>> {
    let mut touched = Vec::new();
    for segment in HEAP.segments.iter() {
        let (bounds, mut offsets) = (get_address_range(segment.span()), RangeSet::default());
        for part in pending.iter().map(|addresses| intersect(addresses, &bounds)) {
            offsets.insert(part.start - bounds.start..part.end - bounds.start);
        }
        let to_huge_pages = |data: Range<usize>| {
            let (start, end) = (bounds.start + data.start, bounds.start + data.end);
            start.next_multiple_of(HUGE_PAGE_LEN)..end - end % HUGE_PAGE_LEN
        };
        let huge_pages = segment.list_data_ranges(&offsets).into_iter().map(to_huge_pages);
        touched.extend(huge_pages.filter(|huge_pages| !huge_pages.is_empty()));
    }
    touched
}
