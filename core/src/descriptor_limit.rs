//! Raises the soft `RLIMIT_NOFILE` when file descriptors run short.
//!
//! It is not raised to the hard limit up front: child processes inherit it, and those that use
//! `select` rely on descriptor numbers below 1,024.

use std::sync::OnceLock;

use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

/// Enough for one connection or shared-memory segment, and for other threads' concurrent use.
const HEADROOM: usize = 32;

static INITIAL_LIMIT: OnceLock<Rlimit> = OnceLock::new();

/// Makes `count` more file descriptors available, as far as the hard limit allows. At the hard
/// limit the call that needs a descriptor reports the error.
pub fn reserve_descriptors(count: usize) {
    let limit = getrlimit(Resource::Nofile);
    let Some(soft_limit) = limit.current.filter(|_| limit.current != limit.maximum) else { return };
    if !are_highest_descriptors_free(soft_limit, count) {
        let mut raised_limit = (soft_limit + count as u64).min(limit.maximum.unwrap_or(u64::MAX));
        INITIAL_LIMIT.get_or_init(|| limit);
        // Restores a higher limit that another thread has set meanwhile. A lock would be inherited,
        // held, by a forked child.
        while let Ok(replaced) =
            prlimit(None, Resource::Nofile, Rlimit { current: Some(raised_limit), ..limit })
            && let Some(higher_limit) = replaced.current.filter(|&current| current > raised_limit)
        {
            raised_limit = higher_limit;
        }
    }
}

/// Call this before creating or receiving a few file descriptors after start-up.
pub fn reserve_descriptor_headroom() {
    reserve_descriptors(HEADROOM);
}

/// The limit before [`reserve_descriptors`] first raised it, or `None` if it has not.
pub fn get_initial_descriptor_limit() -> Option<Rlimit> {
    INITIAL_LIMIT.get().copied()
}

/// Whether the `count` numbers below `soft_limit` are unused. The kernel assigns the lowest free
/// number, so these are the last to be taken.
fn are_highest_descriptors_free(soft_limit: u64, count: usize) -> bool {
    let Some(first_number) = soft_limit.checked_sub(count as u64) else { return false };
    let mut entries: Vec<_> = (first_number..soft_limit)
        .map(|number| libc::pollfd { fd: number as i32, events: 0, revents: 0 })
        .collect();
    // SAFETY: `entries` has `count` elements, and polling for no events changes no descriptor.
    unsafe { libc::poll(entries.as_mut_ptr(), count as libc::nfds_t, 0) };
    entries.iter().all(|entry| entry.revents == libc::POLLNVAL)
}
