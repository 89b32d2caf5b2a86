use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, PoisonError};

use crate::{EventFd, Result};

/// Notifies a transport when allocations that it has [subscribed](super::Arena::subscribe_to_free)
/// to are freed, so that it can deregister them.
pub struct FreeNotifier {
    addresses: Mutex<Vec<u64>>,
    has_addresses: AtomicBool,
    /// Readable after each free, so that an idle rank wakes and unpins the pages.
    pub event_fd: EventFd,
}

impl FreeNotifier {
    /// A notifier with no subscriptions.
    pub fn new() -> Result<Self> {
        Ok(Self {
            addresses: Mutex::default(),
            has_addresses: AtomicBool::new(false),
            event_fd: EventFd::new()?,
        })
    }

    pub(super) fn push(&self, address: u64) {
        let mut addresses = self.addresses.lock().unwrap_or_else(PoisonError::into_inner);
        addresses.push(address);
        self.has_addresses.store(true, Release);
        self.event_fd.notify();
    }

    /// The start addresses of the freed allocations. Each is reported before its memory is reused.
    #[inline]
    pub fn take_freed_addresses(&self) -> Vec<u64> {
        if !self.has_addresses.load(Acquire) {
            return Vec::new();
        }
        let mut addresses = self.addresses.lock().unwrap_or_else(PoisonError::into_inner);
        self.has_addresses.store(false, Release);
        self.event_fd.drain();
        std::mem::take(&mut addresses)
    }
}
