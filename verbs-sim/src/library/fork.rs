//! `fork`, on kernels that do and do not copy pinned pages for the child.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{LazyLock, Mutex, Once};
use std::{env, ptr};

use super::abort_process;
use super::devices::read_profile;
use crate::monitor::DIRECTORY_VARIABLE;
use crate::sys::*;

static GENERATION: AtomicU32 = AtomicU32::new(0);
static HAS_COPY_ON_FORK: LazyLock<bool> = LazyLock::new(|| {
    let profile = env::var_os(DIRECTORY_VARIABLE).and_then(|path| read_profile(path.as_ref()).ok());
    profile.is_none_or(|profile| profile.has_copy_on_fork)
});
static IS_INITIALIZED: LazyLock<AtomicBool> = LazyLock::new(|| {
    ["RDMAV_FORK_SAFE", "IBV_FORK_SAFE"].iter().any(|name| env::var_os(name).is_some()).into()
});
/// Once a queue or a region has been created, `ibv_fork_init` fails.
static HAS_PINNED_MEMORY: AtomicBool = AtomicBool::new(false);
static COMPLETION_QUEUE_COUNT: AtomicUsize = AtomicUsize::new(0);
/// The pages of the regions that have `MADV_DONTFORK`.
static PROTECTED_RANGES: Mutex<Vec<Range<usize>>> = Mutex::new(Vec::new());

/// Differs between a process and its forked child.
pub fn get_generation() -> u32 {
    GENERATION.load(SeqCst)
}

pub fn install_handlers() {
    extern "C" fn check_fork() {
        if COMPLETION_QUEUE_COUNT.load(SeqCst) > 0
            && sim_ibv_is_fork_initialized() == IBV_FORK_DISABLED
        {
            abort_process(
                "verbs violation: fork without ibv_fork_init or copy-on-fork, so the parent may \
                 lose the pages of its queues",
            );
        }
    }
    extern "C" fn enter_child() {
        GENERATION.fetch_add(1, SeqCst);
        COMPLETION_QUEUE_COUNT.store(0, SeqCst);
    }
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        LazyLock::force(&HAS_COPY_ON_FORK);
        LazyLock::force(&IS_INITIALIZED);
        // SAFETY: the handlers only access atomics, unless they abort.
        unsafe { pthread_atfork(Some(check_fork), None, Some(enter_child)) };
    });
}

#[unsafe(no_mangle)]
extern "C" fn sim_ibv_is_fork_initialized() -> ibv_fork_status {
    match (*HAS_COPY_ON_FORK, IS_INITIALIZED.load(SeqCst)) {
        (true, _) => IBV_FORK_UNNEEDED,
        (false, true) => IBV_FORK_ENABLED,
        (false, false) => IBV_FORK_DISABLED,
    }
}

#[unsafe(no_mangle)]
extern "C" fn sim_ibv_fork_init() -> c_int {
    if sim_ibv_is_fork_initialized() == IBV_FORK_DISABLED && HAS_PINNED_MEMORY.load(SeqCst) {
        return EINVAL;
    }
    IS_INITIALIZED.store(true, SeqCst);
    0
}

pub fn on_completion_queue_created() {
    HAS_PINNED_MEMORY.store(true, SeqCst);
    COMPLETION_QUEUE_COUNT.fetch_add(1, SeqCst);
}

pub fn on_completion_queue_destroyed() {
    COMPLETION_QUEUE_COUNT.fetch_sub(1, SeqCst);
}

/// After `ibv_fork_init`, keeps the pages of a region out of forked children until it is dropped.
pub struct ForkProtection(Range<usize>);

fn advise_range(range: &Range<usize>, advice: c_int) {
    // SAFETY: this advice changes no memory of this process.
    unsafe { madvise(ptr::without_provenance_mut(range.start), range.len(), advice) };
}

impl ForkProtection {
    pub fn new(pages: Range<usize>) -> Option<Self> {
        HAS_PINNED_MEMORY.store(true, SeqCst);
        (sim_ibv_is_fork_initialized() == IBV_FORK_ENABLED).then(|| {
            let mut ranges = PROTECTED_RANGES.lock().unwrap();
            advise_range(&pages, MADV_DONTFORK);
            ranges.push(pages.clone());
            Self(pages)
        })
    }
}

impl Drop for ForkProtection {
    fn drop(&mut self) {
        let mut ranges = PROTECTED_RANGES.lock().unwrap();
        let index = ranges.iter().position(|range| *range == self.0).unwrap();
        ranges.swap_remove(index);
        advise_range(&self.0, MADV_DOFORK);
        let overlapping =
            ranges.iter().filter(|range| range.start < self.0.end && self.0.start < range.end);
        overlapping.for_each(|range| advise_range(range, MADV_DONTFORK));
    }
}
