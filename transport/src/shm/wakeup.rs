//! How a writer notifies a reader, whether that reader polls, computes or sleeps.
//!
//! A reader polls only the rings whose `is_polled` flag it has set. After a write to any other
//! ring, the writer sets its ready bit in the reader's [`WakeupFlags`]; if those are armed, it also
//! sends a `Wakeup` message. So a write normally costs one load of a constant line, and idle peers
//! are free.
//!
//! To stop polling, a reader clears the flag, issues a heavy fence, and checks the ring once more.
//! A writer publishes, issues a light fence, and reads the flag. One of them sees the other's
//! store. A writer that waits for space uses the same protocol in the other direction.
//!
//! Linux can omit a CPU from a `membarrier` between processes, when its run queue's copy of the
//! registration is stale after a lazy switch of address spaces. So after each heavy fence the
//! transport checks the rings again, after `WaitTimeout::POLL_INTERVAL`.

use crossbeam_utils::CachePadded;

use crate::sync::Ordering::{AcqRel, Relaxed};
use crate::sync::{AsymmetricFence, AtomicBool, AtomicU64};

/// The number of ready bits. In a larger job, several peers share a bit.
pub(crate) const READY_BIT_COUNT: usize = 63;
const ARMED: u64 = 1 << READY_BIT_COUNT;

/// The flags that a rank shares with all its local peers.
#[derive(Default)]
#[repr(C)]
pub(crate) struct WakeupFlags {
    ready: CachePadded<AtomicU64>,
    pub(crate) is_polling: CachePadded<AtomicBool>,
    pub(crate) is_not_polling: CachePadded<AtomicBool>,
}

impl WakeupFlags {
    /// Sets a peer's ready bit. Returns whether that peer must send a `Wakeup` message.
    #[cold]
    pub(crate) fn set_ready(&self, bit: usize) -> bool {
        self.ready.fetch_or(1 << bit, AcqRel) & (ARMED | 1 << bit) == ARMED
    }

    #[inline]
    pub(crate) fn has_ready_bits(&self) -> bool {
        self.ready.load(Relaxed) & !ARMED != 0
    }

    /// Clears and returns the ready bits. If any was set, a `Wakeup` has been sent, so this
    /// disarms.
    #[inline(always)]
    pub(crate) fn take_ready_bits(&self) -> u64 {
        if !self.has_ready_bits() {
            return 0;
        }
        self.ready.swap(0, AcqRel) & !ARMED
    }

    /// Requests a `Wakeup` message for the next ready bit. Returns false if one is set already.
    pub(crate) fn arm(&self) -> bool {
        self.ready.fetch_or(ARMED, AcqRel) & !ARMED == 0
    }

    pub(crate) fn disarm(&self) {
        self.ready.fetch_and(!ARMED, AcqRel);
    }
}

/// The notification requests of one ring.
#[derive(Default)]
#[repr(C)]
pub(crate) struct RingFlags {
    is_polled: CachePadded<AtomicBool>,
    is_space_requested: CachePadded<AtomicBool>,
}

impl RingFlags {
    /// For the reader. After clearing the flag, issue a heavy fence and check the ring again.
    pub(crate) fn set_polled(&self, is_polled: bool) {
        self.is_polled.store(is_polled, Relaxed);
    }

    /// For the writer, after a write: whether to set its ready bit in the reader's flags.
    #[inline]
    pub(crate) fn needs_write_notification(&self, fences: AsymmetricFence) -> bool {
        fences.light();
        !self.is_polled.load(Relaxed)
    }

    /// For the writer. If this returns true, issue a heavy fence. Then load the tail again.
    pub(crate) fn request_space_notification(&self) -> bool {
        !self.is_space_requested.swap(true, AcqRel)
    }

    /// For the reader, after publishing its tail: whether to set its ready bit in the writer's
    /// flags.
    pub(crate) fn needs_space_notification(&self, fences: AsymmetricFence) -> bool {
        fences.light();
        self.is_space_requested.load(Relaxed) && self.is_space_requested.swap(false, AcqRel)
    }
}
