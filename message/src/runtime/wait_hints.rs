//! What a waiting thread reads without the engine lock, to choose between spinning, yielding and
//! parking. No field guards any other data.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

pub(super) struct WaitHints {
    /// Whether ranks outnumber the node's CPUs.
    is_oversubscribed: bool,
    /// Whether every peer is reached by shared memory.
    is_all_local: bool,
    /// Whether other ranks seem to be competing for this rank's CPU.
    yields_when_idle: AtomicBool,
    /// Whether a CPU quota makes the time that one rank spins unavailable to the others.
    sleeps_when_idle: AtomicBool,
    sleep_threshold_ns: AtomicU64,
}

impl WaitHints {
    pub(super) fn new(is_oversubscribed: bool, is_all_local: bool) -> Self {
        Self {
            is_oversubscribed,
            is_all_local,
            yields_when_idle: is_oversubscribed.into(),
            sleeps_when_idle: AtomicBool::new(false),
            sleep_threshold_ns: AtomicU64::new(0),
        }
    }

    pub(super) fn is_oversubscribed(&self) -> bool {
        self.is_oversubscribed
    }

    #[inline]
    pub(super) fn is_all_local(&self) -> bool {
        self.is_all_local
    }

    #[inline]
    pub(super) fn yields_when_idle(&self) -> bool {
        self.yields_when_idle.load(Relaxed)
    }

    pub(super) fn set_yields_when_idle(&self, yields_when_idle: bool) {
        self.yields_when_idle.store(yields_when_idle, Relaxed);
    }

    pub(super) fn sleeps_when_idle(&self) -> bool {
        self.sleeps_when_idle.load(Relaxed)
    }

    pub(super) fn enable_idle_sleep(&self) {
        self.sleeps_when_idle.store(true, Relaxed);
    }

    /// A duration to which waking a thread adds little, as measured by the progress thread.
    pub(super) fn sleep_threshold(&self) -> Duration {
        Duration::from_nanos(self.sleep_threshold_ns.load(Relaxed))
    }

    pub(super) fn set_sleep_threshold(&self, threshold: Duration) {
        self.sleep_threshold_ns.store(threshold.as_nanos() as u64, Relaxed);
    }
}
