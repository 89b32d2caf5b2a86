use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};

use crate::{Context, Result};

/// A non-blocking `eventfd`, which is readable from `notify` until `drain`.
pub struct EventFd(OwnedFd);

impl EventFd {
    /// An eventfd that is not readable yet.
    pub fn new() -> Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        eventfd(0, flags).map(Self).context("create an eventfd")
    }

    /// Makes the file descriptor readable.
    pub fn notify(&self) {
        // Fails only if the counter is about to overflow, and then it is readable already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Resets the counter, so that the file descriptor is no longer readable.
    pub fn drain(&self) {
        // Fails only if the counter is zero already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
