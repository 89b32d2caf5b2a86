//! Blocking waits: a thread spins, then yields, then parks and enables the progress thread.

use std::mem::ManuallyDrop;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use farside_core::Result;

use super::EngineRef;
use crate::engine::peer_wakeup::WakeupCheck;
use crate::engine::result::{OpId, OpResult, StartResult, StartState};
use crate::trace::TraceEvent;

/// Longer than the reply time of a local peer that is polling.
const SPIN_DURATION: Duration = Duration::from_micros(20);
/// Over a network, slow polls (TCP, emulation) imply slow replies, so the spin is counted in polls.
const MIN_NETWORK_SPIN_POLLS: u32 = 1024;
/// Long enough that the two wake-ups after parking add little to the wait. It is extended where
/// wake-ups are slow, or each of two ranks would park while the other is waking.
const YIELD_DURATION: Duration = Duration::from_millis(2);
const POLLS_PER_CLOCK_READ: u32 = 16;
const IDLE_TESTS_PER_CONTROL_POLL: u32 = 256;

/// The result of one poll in [`EngineRef::wait_until`].
pub(crate) enum Attempt<R> {
    Ready(R),
    /// Holds whether the poll made progress on anything else.
    Pending(bool),
}

impl EngineRef {
    /// Blocks until the operation `started` is complete, and returns its result.
    #[inline(always)]
    pub fn wait(&self, started: StartResult) -> Result<OpResult> {
        match started.state() {
            StartState::Completed(op_result) => Ok(op_result),
            StartState::Pending(id) => self.wait_for(id),
        }
    }

    #[inline(always)]
    pub(crate) fn wait_for(&self, id: OpId) -> Result<OpResult> {
        match self.with_locked(
            #[inline(always)]
            |state| state.engine.take_result(id),
        ) {
            Some(result) => result,
            None => self.block_on(id),
        }
    }

    /// [`EngineRef::wait_for`], followed by dropping `self`.
    #[cold]
    #[inline(never)]
    pub(crate) fn block_and_release(self, id: OpId) -> Result<OpResult> {
        let result = self.wait_for(id);
        self.release();
        result
    }

    /// [`EngineRef::wait_for`], for an operation that is probably still pending.
    #[inline(never)]
    pub(crate) fn block_on(&self, id: OpId) -> Result<OpResult> {
        self.wait_until(
            #[inline(always)]
            |parking_thread| {
                self.with_locked(
                    #[inline(always)]
                    |state| {
                        if !state.engine.is_complete(id) {
                            state.spin_for_frame();
                        }
                        let has_progressed = state.progress(Some(id));
                        if let Some(result) = state.engine.take_result(id) {
                            return Attempt::Ready(result);
                        }
                        if let Some(thread) = parking_thread {
                            state.engine.unpark_on_completion(id, thread);
                        }
                        Attempt::Pending(has_progressed)
                    },
                )
            },
        )
    }

    /// Calls `attempt` until it is ready. If `attempt` receives a thread, it must arrange for that
    /// thread to be unparked when it becomes ready.
    #[inline(always)]
    pub(crate) fn wait_until<R>(
        &self,
        mut attempt: impl FnMut(Option<&Thread>) -> Attempt<R>,
    ) -> R {
        let mut idle = IdleState::default();
        let is_traced = self.is_traced();
        if is_traced {
            self.trace_wait_start();
        }
        self.rank_context().set_polling(true);
        let result = loop {
            match attempt(idle.parking_thread.as_ref()) {
                Attempt::Ready(result) => break result,
                Attempt::Pending(true) => {
                    idle = IdleState {
                        earlier_nanoseconds: idle.earlier_nanoseconds + idle.idle_nanoseconds,
                        ..IdleState::default()
                    };
                    self.yield_if_contended();
                }
                Attempt::Pending(false) => {
                    idle.poll_count += 1;
                    if idle.poll_count < POLLS_PER_CLOCK_READ && !self.should_yield() {
                        // The spin hint helps a local peer to acquire the polled cache line. A
                        // device does not benefit, and under a hypervisor it may cause a VM exit.
                        if self.wait_hints().is_all_local() {
                            std::hint::spin_loop();
                        } else if !idle.has_no_wakeup_timer {
                            // One poll of a network may take much of the timer's delay.
                            idle.check_wakeup_timers(self);
                        }
                    } else {
                        idle.pause(self);
                    }
                }
            }
        };
        self.rank_context().set_polling(false);
        let result = ManuallyDrop::new(result);
        if idle.earlier_nanoseconds | idle.idle_nanoseconds | u64::from(is_traced) != 0 {
            self.count_wait(idle.earlier_nanoseconds + idle.idle_nanoseconds, is_traced);
        }
        ManuallyDrop::into_inner(result)
    }

    #[cold]
    #[inline(never)]
    fn trace_wait_start(&self) {
        self.with_locked(|state| {
            state.engine.tracer.record_event(TraceEvent::WaitStarted);
            state.engine.apply_trace_backpressure();
        });
    }

    #[inline(never)]
    fn count_wait(&self, nanoseconds: u64, is_traced: bool) {
        if is_traced {
            self.record_trace_event(TraceEvent::WaitCompleted);
        }
        self.with_locked(|state| state.engine.record_wait_time(Duration::from_nanos(nanoseconds)));
    }

    /// Makes progress once, and returns whether `until` is complete. Repeated calls without
    /// progress yield and wake peers, as a wait does.
    #[inline(never)]
    pub fn test(&self, until: Option<OpId>) -> bool {
        let (is_complete, idle_test_count) = self.with_threads(|state, threads| {
            let has_progressed = state.progress(until);
            let is_complete = until.is_some_and(|id| state.engine.is_complete(id));
            (is_complete, threads.count_test(has_progressed || is_complete))
        });
        self.handle_idle_tests(idle_test_count);
        is_complete
    }

    #[inline(always)]
    pub(super) fn handle_idle_tests(&self, idle_test_count: u32) {
        if idle_test_count > 0
            && (idle_test_count.is_multiple_of(POLLS_PER_CLOCK_READ) || self.should_yield())
        {
            self.pause_between_tests(idle_test_count);
        }
    }

    #[inline(never)]
    fn pause_between_tests(&self, idle_test_count: u32) {
        let has_woken_peer = idle_test_count.is_multiple_of(POLLS_PER_CLOCK_READ)
            && self.wake_unresponsive_peers().has_woken_peer;
        let is_control_due = idle_test_count.is_multiple_of(IDLE_TESTS_PER_CONTROL_POLL);
        if is_control_due {
            self.progress_control();
            self.enable_yield();
        }
        if has_woken_peer || is_control_due || self.should_yield() {
            self.yield_thread();
        }
    }

    pub(super) fn wake_unresponsive_peers(&self) -> WakeupCheck {
        self.with_locked(|state| state.engine.wake_unresponsive_peers())
    }

    /// How long a thread waits without progress before it parks.
    pub(super) fn get_time_until_park(&self) -> Duration {
        YIELD_DURATION.max(self.wait_hints().sleep_threshold())
    }

    /// The infrequent work of a long wait.
    fn progress_control(&self) {
        self.with_locked(|state| {
            state.engine.progress_control();
            state.engine.query_stalled_collectives();
        });
    }
}

#[derive(Default)]
struct IdleState {
    poll_count: u32,
    idle_since: Option<Instant>,
    /// From `idle_since` to the last clock read, and the sum of this wait's earlier idle periods.
    idle_nanoseconds: u64,
    earlier_nanoseconds: u64,
    clock_read_count: u32,
    yield_count: u32,
    /// Whether the last `check_wakeup_timers` found no timer running.
    has_no_wakeup_timer: bool,
    /// Set once the thread has been idle long enough to park.
    parking_thread: Option<Thread>,
}

impl IdleState {
    fn update_idle_time(&mut self) -> Duration {
        let now = Instant::now();
        let idle_time = now - *self.idle_since.get_or_insert(now);
        self.idle_nanoseconds = idle_time.as_nanos() as u64;
        idle_time
    }

    #[inline(never)]
    fn check_wakeup_timers(&mut self, engine_ref: &EngineRef) {
        let check = engine_ref.wake_unresponsive_peers();
        self.has_no_wakeup_timer = check.timeout.is_none();
        if check.has_woken_peer {
            // Its progress thread may have been queued on this CPU, so the wait starts to yield.
            (self.poll_count, self.yield_count) = (POLLS_PER_CLOCK_READ, self.yield_count.max(1));
        }
    }

    #[inline(never)]
    fn pause(&mut self, engine_ref: &EngineRef) {
        if self.parking_thread.is_some() && engine_ref.is_progress_thread() {
            // The progress thread must not park: no other thread would make progress.
            engine_ref.progress_control();
            engine_ref.wake_unresponsive_peers();
            return thread::sleep(YIELD_DURATION / 4);
        }
        if let Some(parking_thread) = &self.parking_thread {
            engine_ref.rank_context().set_polling(false);
            let may_park = engine_ref.with_threads(|state, threads| {
                state.engine.prepare_to_sleep();
                threads.try_add_parked_thread(&state.engine, parking_thread)
            });
            may_park.then(thread::park);
            engine_ref.with_threads(|_, threads| threads.remove_parked_thread(parking_thread));
            engine_ref.rank_context().set_polling(true);
            self.update_idle_time();
            return;
        }
        if self.yield_count > 0 || engine_ref.should_yield() {
            engine_ref.yield_thread();
        }
        if self.poll_count < POLLS_PER_CLOCK_READ {
            return;
        }
        self.poll_count = if self.yield_count > 0 { POLLS_PER_CLOCK_READ } else { 0 };
        // Another thread may have cleared the flag when its own wait completed.
        if !engine_ref.rank_context().is_polling() {
            engine_ref.rank_context().set_polling(true);
        }
        let idle_time = self.update_idle_time();
        self.check_wakeup_timers(engine_ref);
        self.clock_read_count += 1;
        if idle_time >= SPIN_DURATION {
            engine_ref.enable_yield();
        }
        if idle_time >= engine_ref.get_time_until_park() {
            self.parking_thread = Some(thread::current());
            return;
        }
        engine_ref.sleep_if_throttled(idle_time);
        if idle_time >= SPIN_DURATION
            && (engine_ref.wait_hints().is_all_local()
                || self.clock_read_count * POLLS_PER_CLOCK_READ >= MIN_NETWORK_SPIN_POLLS
                || engine_ref.wait_hints().sleeps_when_idle()
                || engine_ref.should_yield())
        {
            if self.yield_count.is_multiple_of(64) {
                engine_ref.progress_control();
            }
            self.yield_count += 1;
        }
    }
}
