//! Yielding on an oversubscribed node, where ranks outnumber CPUs.
//!
//! A waiting thread then yields after every poll. But the other ranks may all be asleep, so a thread
//! that is never descheduled returns to spinning.
//!
//! Where ranks outnumber the CPUs of their cgroup's quota, a yield finds no other thread to run and
//! saves nothing. There a waiting thread sleeps between polls.

use std::cell::Cell;
use std::thread;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::EngineRef;

/// This many yields take longer than one spin phase, which bounds the cost of spinning by mistake.
const YIELDS_PER_SAMPLE: u32 = 128;

/// About the duration of the shortest sleep. With less, two ranks would keep each other sleeping.
const MIN_IDLE_TIME_TO_SLEEP: Duration = Duration::from_micros(100);
/// A sleep lasts the idle time divided by this, which bounds what it adds to the wait.
const IDLE_TIME_DIVISOR: u32 = 4;

thread_local! {
    static YIELD_COUNT: Cell<u32> = const { Cell::new(0) };
    /// The wall-clock time and this thread's CPU time.
    static LAST_SAMPLE: Cell<Option<(Instant, Duration)>> = const { Cell::new(None) };
}

impl EngineRef {
    /// Yields, and switches to spinning if no other thread competes for the CPU.
    pub(super) fn yield_thread(&self) {
        thread::yield_now();
        YIELD_COUNT.set(YIELD_COUNT.get().wrapping_add(1));
        if self.wait_hints().yields_when_idle()
            && YIELD_COUNT.get().is_multiple_of(YIELDS_PER_SAMPLE)
            && has_exclusive_cpu()
        {
            self.set_yields_when_idle(false);
        }
    }

    /// Call after a spin phase without progress: the awaited rank may need this CPU.
    pub(super) fn enable_yield(&self) {
        if self.wait_hints().is_oversubscribed() && !self.wait_hints().yields_when_idle() {
            self.set_yields_when_idle(true);
        }
    }

    /// Call if the ranks exceed their CPU quota.
    pub(crate) fn enable_idle_sleep(&self) {
        self.wait_hints().enable_idle_sleep();
    }

    /// Sleeps if the ranks exceed their CPU quota, in a wait without progress for `idle_time`.
    pub(super) fn sleep_if_throttled(&self, idle_time: Duration) {
        if self.wait_hints().sleeps_when_idle() && idle_time >= MIN_IDLE_TIME_TO_SLEEP {
            thread::sleep(idle_time / IDLE_TIME_DIVISOR);
        }
    }

    fn set_yields_when_idle(&self, yields_when_idle: bool) {
        self.with_locked(|state| {
            state.engine.async_progress.set_may_spin(!yields_when_idle);
            self.wait_hints().set_yields_when_idle(yields_when_idle);
        });
    }
}

/// Whether this thread was on a CPU for at least 90% of the time since its last call.
fn has_exclusive_cpu() -> bool {
    let (now, cpu_time) = (Instant::now(), clock_gettime(ClockId::ThreadCPUTime));
    let cpu_time = Duration::try_from(cpu_time).unwrap_or_default();
    LAST_SAMPLE.replace(Some((now, cpu_time))).is_some_and(|(last_time, last_cpu_time)| {
        cpu_time.saturating_sub(last_cpu_time) * 10 >= (now - last_time) * 9
    })
}
