//! Which thread makes progress: the application's while they poll, otherwise the progress thread.
//!
//! | State | The progress thread | Next state |
//! |---|---|---|
//! | Disabled | Samples the [`ProgressHints`] on a timer | Enabled, when polls stall, a thread parks, or a peer wakes it |
//! | Enabled, awake | Polls the transports | Asleep, when idle |
//! | Enabled, asleep | Blocks on the armed file descriptors | Awake, on an event or on `wake_progress_thread` |
//!
//! [`ACTIVE_POLLS`] polls by the application lead from either enabled state to disabled.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use farside_transport::RankContext;

/// An application that polls this often between two samples needs no progress thread.
pub(crate) const ACTIVE_POLLS: u32 = 32;

/// What the progress thread reads without the engine lock. No field guards any other data.
#[derive(Default)]
pub(crate) struct ProgressHints {
    poll_count: CachePadded<AtomicU32>,
    buffering_generation: AtomicU32,
    is_flush_timer_on: AtomicBool,
    is_takeover_requested: AtomicBool,
    /// The sample interval that the measured cost of a sample requires, in microseconds.
    min_sample_interval_us: AtomicU32,
}

impl ProgressHints {
    /// The number of progress calls by the application, modulo 2^32.
    pub(crate) fn poll_count(&self) -> u32 {
        self.poll_count.load(Relaxed)
    }

    /// Increments when the transports start or stop buffering frames. It is odd while they do.
    pub(crate) fn buffering_generation(&self) -> u32 {
        self.buffering_generation.load(Relaxed)
    }

    /// Whether the progress thread must sample often, to flush frames that stay buffered.
    pub(crate) fn is_flush_timer_on(&self) -> bool {
        self.is_flush_timer_on.load(Relaxed)
    }

    pub(crate) fn stop_flush_timer(&self) {
        self.is_flush_timer_on.store(false, Relaxed);
    }

    pub(crate) fn set_min_sample_interval(&self, interval: Duration) {
        self.min_sample_interval_us.store(interval.as_micros() as u32, Relaxed);
    }

    /// Returns whether a thread has enabled async progress in order to sleep, and clears that flag.
    pub(crate) fn take_takeover_request(&self) -> bool {
        self.is_takeover_requested.swap(false, Relaxed)
    }
}

pub(crate) struct AsyncProgress {
    hints: Arc<ProgressHints>,
    /// Copies of the two hints, so that an update is a plain store.
    poll_count: u32,
    buffering_generation: u32,
    /// How many more polls by the application disable async progress; 0 while it is disabled.
    polls_until_handback: u32,
    /// How often async progress has been enabled, modulo 2^32.
    takeover_count: u32,
    is_thread_asleep: bool,
    /// Whether a progress call is executing. It flushes buffered frames before it returns.
    is_in_progress_call: bool,
    /// Whether ranks outnumber the node's CPUs.
    is_oversubscribed: bool,
    /// Whether a waiting thread may spin on a shared-memory ring while it holds the engine lock.
    may_spin: bool,
}

impl AsyncProgress {
    pub(crate) fn new(hints: Arc<ProgressHints>, is_oversubscribed: bool) -> Self {
        Self {
            hints,
            poll_count: 0,
            buffering_generation: 0,
            polls_until_handback: 0,
            takeover_count: 0,
            is_thread_asleep: false,
            is_in_progress_call: false,
            is_oversubscribed,
            may_spin: !is_oversubscribed,
        }
    }

    #[inline]
    pub(crate) fn is_oversubscribed(&self) -> bool {
        self.is_oversubscribed
    }

    #[inline]
    pub(crate) fn may_spin(&self) -> bool {
        self.may_spin
    }

    /// The sample interval that the measured cost of waking the progress thread requires.
    pub(crate) fn get_min_sample_interval(&self) -> Duration {
        Duration::from_micros(self.hints.min_sample_interval_us.load(Relaxed).into())
    }

    pub(crate) fn set_may_spin(&mut self, may_spin: bool) {
        self.may_spin = may_spin;
    }

    #[inline]
    pub(crate) fn set_in_progress_call(&mut self, is_in_progress_call: bool) {
        self.is_in_progress_call = is_in_progress_call;
    }

    pub(crate) fn is_enabled(&self) -> bool {
        self.polls_until_handback > 0
    }

    /// Enables async progress, or restarts the countdown. Returns whether it was disabled.
    pub(crate) fn enable(&mut self) -> bool {
        let was_disabled = std::mem::replace(&mut self.polls_until_handback, ACTIVE_POLLS) == 0;
        self.takeover_count = self.takeover_count.wrapping_add(was_disabled.into());
        was_disabled
    }

    /// Identifies the progress thread's current takeover, unless the application has polled since.
    pub(crate) fn get_takeover_id(&self) -> Option<u32> {
        (self.polls_until_handback == ACTIVE_POLLS).then_some(self.takeover_count)
    }

    pub(crate) fn disable(&mut self) {
        self.polls_until_handback = 0;
    }

    /// Counts a poll by the application. Returns whether async progress must now be disabled.
    #[inline]
    pub(crate) fn count_poll(&mut self) -> bool {
        self.poll_count = self.poll_count.wrapping_add(1);
        self.hints.poll_count.store(self.poll_count, Relaxed);
        if self.polls_until_handback == 0 {
            return false;
        }
        self.polls_until_handback -= 1;
        self.polls_until_handback == 0
    }

    /// Makes the progress thread notice [`AsyncProgress::enable`] before its next sample.
    pub(crate) fn request_takeover(&self, rank_context: &RankContext) {
        self.hints.is_takeover_requested.store(true, Relaxed);
        rank_context.event_fd.notify();
    }

    pub(crate) fn set_thread_asleep(&mut self, is_asleep: bool) {
        self.is_thread_asleep = is_asleep;
    }

    /// Call after creating work that the armed file descriptors may not signal.
    #[inline]
    pub(crate) fn wake_progress_thread(&mut self, rank_context: &RankContext) {
        if self.is_thread_asleep {
            self.is_thread_asleep = false;
            rank_context.event_fd.notify();
        }
    }

    #[inline]
    pub(crate) fn has_buffered_frames(&self) -> bool {
        self.buffering_generation & 1 == 1
    }

    /// Records that a transport has buffered a frame. The progress thread flushes it, unless the
    /// application does so first.
    #[inline]
    pub(crate) fn record_buffered_frame(&mut self, rank_context: &RankContext) {
        self.wake_progress_thread(rank_context);
        if self.start_buffering() {
            rank_context.event_fd.notify();
        }
    }

    /// Returns whether it has started the flush timer, which the progress thread must then notice.
    #[inline]
    fn start_buffering(&mut self) -> bool {
        if self.has_buffered_frames() {
            return false;
        }
        self.increment_buffering_generation();
        !self.is_in_progress_call
            && !self.is_enabled()
            && !self.hints.is_flush_timer_on.swap(true, Relaxed)
    }

    /// Records that the transports have transmitted all buffered frames.
    pub(crate) fn record_flush(&mut self) {
        debug_assert!(self.has_buffered_frames());
        self.increment_buffering_generation();
    }

    fn increment_buffering_generation(&mut self) {
        self.buffering_generation = self.buffering_generation.wrapping_add(1);
        self.hints.buffering_generation.store(self.buffering_generation, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_state() -> (AsyncProgress, Arc<ProgressHints>) {
        let hints = Arc::new(ProgressHints::default());
        (AsyncProgress::new(Arc::clone(&hints), false), hints)
    }

    #[test]
    fn application_polls_disable_async_progress_once() {
        let (mut progress, hints) = create_state();
        assert!(progress.enable());
        assert!(!progress.count_poll());
        assert!(!progress.enable(), "it is still enabled, and the countdown restarts");
        let handbacks: Vec<_> = (1..=2 * ACTIVE_POLLS).filter(|_| progress.count_poll()).collect();
        assert_eq!(handbacks, [ACTIVE_POLLS]);
        assert!(!progress.is_enabled());
        assert_eq!(hints.poll_count(), 2 * ACTIVE_POLLS + 1);
    }

    #[test]
    fn each_takeover_has_an_id_until_the_application_polls() {
        let (mut progress, _) = create_state();
        assert_eq!(progress.get_takeover_id(), None);
        for id in [1, 2] {
            (0..2).for_each(|_| _ = progress.enable());
            assert_eq!(progress.get_takeover_id(), Some(id));
            progress.count_poll();
            assert_eq!(progress.get_takeover_id(), None);
            progress.disable();
        }
    }

    #[test]
    fn buffered_frame_starts_flush_timer_once() {
        let (mut progress, hints) = create_state();
        assert_eq!([progress.start_buffering(), progress.start_buffering()], [true, false]);
        assert_eq!((hints.buffering_generation(), hints.is_flush_timer_on()), (1, true));
        progress.record_flush();
        assert!(!progress.has_buffered_frames());
        assert!(!progress.start_buffering(), "the timer is still on");
        progress.record_flush();
        hints.stop_flush_timer();
        assert!(progress.start_buffering());
        assert_eq!(hints.buffering_generation(), 5);
    }

    #[test]
    fn flush_timer_stays_off_while_a_thread_makes_progress() {
        for is_enabled in [false, true] {
            let (mut progress, hints) = create_state();
            progress.set_in_progress_call(!is_enabled);
            if is_enabled {
                progress.enable();
            }
            assert!(!progress.start_buffering());
            assert!(progress.has_buffered_frames() && !hints.is_flush_timer_on());
        }
    }
}
