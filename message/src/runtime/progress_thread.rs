//! The async progress thread, which makes progress while the application computes or sleeps.
//!
//! Waking it at every return from the library would cost a system call each time. Instead it samples
//! the application's poll count on a coarse timer, and takes over when that count stalls.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use farside_core::thread::spawn;
use farside_core::{CpuSet, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::time::{ClockId, clock_gettime};

use super::EngineRef;
use crate::engine::async_progress::{ACTIVE_POLLS, ProgressHints};
use crate::engine::handoff::NextWait;

/// Each sample takes several microseconds from a CPU that the application may be using.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(2);
/// Where a sample is slow, as under emulation, the interval is this multiple of its CPU time.
const INTERVAL_TO_COST_RATIO: u32 = 200;
const MAX_SAMPLE_INTERVAL: Duration = Duration::from_millis(40);
/// The interval while transports buffer frames. A frame is flushed after at most two intervals.
const FLUSH_INTERVAL: Duration = Duration::from_micros(250);
const IDLE_SAMPLES_TO_STOP_FLUSH_TIMER: u32 = 40;

/// Stops and joins the thread when dropped.
pub(crate) struct ProgressThread {
    thread: Option<JoinHandle<()>>,
    should_stop: Arc<AtomicBool>,
    engine_ref: EngineRef,
}

struct ProgressLoop {
    engine_ref: EngineRef,
    hints: Arc<ProgressHints>,
    should_stop: Arc<AtomicBool>,
    control_fds: Vec<OwnedFd>,
    event_fds: Vec<OwnedFd>,
    interval: Duration,
}

impl ProgressThread {
    /// `cpus` are those of all the node's ranks.
    pub(crate) fn spawn(
        engine_ref: EngineRef,
        hints: Arc<ProgressHints>,
        [control_fds, event_fds]: [Vec<OwnedFd>; 2],
        cpus: CpuSet,
        ranks_per_cpu: u32,
    ) -> Result<Self> {
        let should_stop = Arc::new(AtomicBool::new(false));
        // A rank that is descheduled on an oversubscribed node is still inside the library.
        let interval = SAMPLE_INTERVAL * ranks_per_cpu;
        let progress_loop = ProgressLoop {
            engine_ref: engine_ref.clone(),
            hints,
            should_stop: Arc::clone(&should_stop),
            control_fds,
            event_fds,
            interval,
        };

        let run = move || {
            // Use all the job's CPUs: this rank's own is the most likely to be busy.
            let _ = cpus.set_affinity();
            progress_loop.engine_ref.register_progress_thread();
            progress_loop.engine_ref.rank_context().hold_liveness_lock(|| progress_loop.run());
        };
        let thread = spawn("farside", run)?;
        Ok(Self { thread: Some(thread), should_stop, engine_ref })
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        self.should_stop.store(true, Release);
        self.engine_ref.rank_context().event_fd.notify();
        // A waker or a buffer may drop the world, in which case this runs on the progress thread.
        if let Some(thread) =
            self.thread.take().filter(|thread| thread.thread().id() != thread::current().id())
        {
            let _ = thread.join();
        }
    }
}

impl ProgressLoop {
    fn run(&self) {
        let hints = &self.hints;
        let (mut poll_count, mut sample_time) = (0, Instant::now());
        let (mut generation, mut idle_samples) = (0, 0);
        let mut cost = SampleCost::default();
        while !self.should_stop.load(Acquire) {
            if hints.take_takeover_request() {
                self.progress_until_disabled(true);
                continue;
            }
            let min_interval = cost.get_min_interval();
            self.engine_ref.wait_hints().set_sleep_threshold(min_interval);
            hints.set_min_sample_interval(min_interval);
            let interval = if hints.is_flush_timer_on() {
                FLUSH_INTERVAL
            } else {
                self.interval.max(min_interval)
            };
            let has_control_event = cost.measure(|| self.wait_for_events(&[], Some(interval)));

            let mut is_stalled = false;
            if sample_time.elapsed() >= self.interval {
                let before = std::mem::replace(&mut poll_count, hints.poll_count());
                is_stalled = poll_count.wrapping_sub(before) < ACTIVE_POLLS;
                sample_time = Instant::now();
            }
            let is_unchanged =
                std::mem::replace(&mut generation, hints.buffering_generation()) == generation;
            idle_samples = if is_unchanged { idle_samples + 1 } else { 0 };
            if idle_samples >= IDLE_SAMPLES_TO_STOP_FLUSH_TIMER {
                hints.stop_flush_timer();
                idle_samples = 0;
            }
            let has_unflushed_frames = is_unchanged && generation & 1 == 1;

            if (has_control_event || is_stalled || has_unflushed_frames)
                && !self.engine_ref.rank_context().is_polling()
            {
                self.engine_ref.with_locked_unbiased(|state, _| state.take_over_progress());
                self.progress_until_disabled(has_control_event);
                (poll_count, sample_time) = (hints.poll_count(), Instant::now());
            } else if has_control_event {
                self.engine_ref
                    .with_locked_unbiased(|state, _| state.engine.router.progress_control());
            }
        }
    }

    /// Makes progress until the application polls again.
    fn progress_until_disabled(&self, mut has_control_event: bool) {
        for iteration in 1u64.. {
            if self.should_stop.load(Acquire) {
                return;
            }
            has_control_event = match self
                .engine_ref
                .with_locked_unbiased(|state, _| state.progress_async(has_control_event))
            {
                NextWait::Disabled => return,
                NextWait::Sleep(timeout) => self.wait_for_events(&self.event_fds, timeout),
                NextWait::Poll => {
                    self.engine_ref.yield_if_contended();
                    iteration.is_multiple_of(256)
                }
            };
        }
    }

    /// Blocks on the rank's eventfd, `control_fds` and `extra_fds`. Returns whether one of
    /// `control_fds` is readable.
    fn wait_for_events(&self, extra_fds: &[OwnedFd], timeout: Option<Duration>) -> bool {
        let wakeup_fd = &self.engine_ref.rank_context().event_fd;
        let transport_fds =
            self.control_fds.iter().chain(extra_fds).map(|fd| PollFd::new(fd, PollFlags::IN));
        let mut poll_fds: Vec<_> =
            [PollFd::new(wakeup_fd, PollFlags::IN)].into_iter().chain(transport_fds).collect();
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        // After an error no file descriptor counts as ready, and the caller retries.
        let _ = poll(&mut poll_fds, timeout.as_ref());
        if !poll_fds[0].revents().is_empty() {
            wakeup_fd.drain();
        }
        poll_fds[1..=self.control_fds.len()]
            .iter()
            .any(|control_fd| !control_fd.revents().is_empty())
    }
}

/// The CPU time of the last three samples.
#[derive(Default)]
struct SampleCost([Duration; 3]);

impl SampleCost {
    fn measure<R>(&mut self, sleep: impl FnOnce() -> R) -> R {
        let get_cpu_time =
            || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let (before, result) = (get_cpu_time(), sleep());
        self.0 = [get_cpu_time() - before, self.0[0], self.0[1]];
        result
    }

    fn get_min_interval(&self) -> Duration {
        let mut costs = self.0;
        costs.sort();
        (costs[1] * INTERVAL_TO_COST_RATIO).min(MAX_SAMPLE_INTERVAL)
    }
}
