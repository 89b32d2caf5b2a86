//! The memory that window handles point to. It is reused but never freed, so a stale handle can be
//! checked.

use std::collections::VecDeque;
use std::ptr;
use std::sync::LazyLock;

use super::Window;
use crate::optional_mutex::OptionalMutex;

/// The number of later frees before which an address is not used again.
const QUARANTINE_LEN: usize = 16;

/// Addresses of entries that hold `None`, oldest first.
static FREE_ENTRIES: LazyLock<OptionalMutex<VecDeque<usize>>> =
    LazyLock::new(OptionalMutex::default);

/// Owns one entry, and returns it to the pool when dropped.
pub(super) struct Entry(&'static mut Option<Window>);

impl Entry {
    #[inline(always)]
    pub(super) fn allocate() -> Self {
        let address = FREE_ENTRIES
            .with_locked(|free| if free.len() > QUARANTINE_LEN { free.pop_front() } else { None });
        // SAFETY: `drop` queued the address, and this call has removed it from the queue.
        address.map_or_else(
            || Self(Box::leak(Box::new(None))),
            |address| unsafe { Self::from_address(address) },
        )
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, window: Window) {
        // The entry holds `None`, which needs no drop.
        std::mem::forget(self.0.replace(window));
    }

    #[inline]
    pub(super) fn window(&mut self) -> &mut Window {
        self.0.as_mut().expect("the entry has been filled")
    }

    #[inline]
    pub(super) fn take_window(&mut self) -> Window {
        self.0.take().expect("the entry has been filled")
    }

    pub(super) fn into_address(self) -> usize {
        ptr::from_mut(std::mem::ManuallyDrop::new(self).0).expose_provenance()
    }

    /// # Safety
    /// `address` must be that of an entry which no other `Entry` owns and no call is using.
    pub(super) unsafe fn from_address(address: usize) -> Self {
        // SAFETY: entries are never freed, and the caller has exclusive access to this one.
        Self(unsafe { &mut *ptr::with_exposed_provenance_mut(address) })
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        *self.0 = None;
        FREE_ENTRIES.with_locked(|free| free.push_back(ptr::from_mut(self.0).expose_provenance()));
    }
}
