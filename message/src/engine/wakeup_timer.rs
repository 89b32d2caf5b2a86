//! Decides when a peer that has not replied is woken. It has no I/O, and reads no clock.
//!
//! | State | Event | Next state |
//! |---|---|---|
//! | Idle | A request, an RTS, or a backlog | Timing, from the next [`WakeupTimer::check`] |
//! | Timing | A reply | Idle. The delay moves toward twice the time that the reply took. |
//! | | The delay expires, and the peer is woken | Woken |
//! | Woken | `WAKEUP_ACK` | Idle, or Timing after a further request. The delay shrinks if the peer needed the wake-up, and otherwise doubles. |
//!
//! The time of a reply cannot show whether the peer was computing or the transfer was long. So only
//! the peer's report lengthens the delay, and a peer that computes cannot drive it up.

use std::time::{Duration, Instant};

/// Longer than the round trip to a local peer that is polling.
const MIN_DELAY_NS: u32 = 10_000;
/// A reply removes one part in this many of the excess delay. So a peer that keeps polling is woken
/// for about one request in this many at most.
const DECAY_DIVISOR: u32 = 256;
/// A missed wake-up costs far more than an unneeded one, so the delay shrinks faster than it grows.
const NEEDED_WAKEUP_DIVISOR: u32 = 4;
/// One wake-up costs about as much as this many accesses by cross-memory attach.
const PREDICTIONS_PER_WAKEUP: u8 = 64;

/// What this rank waits for. Each kind has its own delay, because waking a peer always produces a
/// reply, but produces a match only if the receive is posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Awaited {
    /// The response to an RTS.
    Match,
    /// A frame that the peer's engine sends without any call by its application.
    Reply,
}

/// The result of [`WakeupTimer::check`].
#[derive(Debug, PartialEq)]
pub(crate) enum TimerStatus {
    Idle,
    /// The delay expires after this time.
    Timing(Duration),
    Expired(Awaited),
    Woken,
}

/// The contents of a `WAKEUP_ACK` frame.
#[derive(Clone, Copy)]
pub(crate) struct WakeupAck {
    /// From `AsyncProgress::get_takeover_id` at the peer.
    pub(crate) takeover_id: Option<u32>,
    pub(crate) has_unexpected_messages: bool,
}

pub(crate) struct WakeupTimer {
    awaited: Option<Awaited>,
    /// Whether the peer is in the peer table's list of awaited peers.
    is_listed: bool,
    /// The reason for the wake-up that the peer has not acknowledged. There is at most one, so
    /// wake-ups cannot fill the socket of a stopped peer.
    pending_wakeup: Option<Awaited>,
    prediction_count: u8,
    /// The replies since the last check, which reads the clock for all of them.
    reply_count: u32,
    last_takeover_id: Option<u32>,
    /// The first check since the last reply, and the time from then to the latest check.
    start_time: Option<Instant>,
    elapsed_ns: u32,
    /// Indexed by `Awaited`. A `Duration` has four times the size, and each peer has a timer.
    delays_ns: [u32; 2],
}

impl Default for WakeupTimer {
    fn default() -> Self {
        Self {
            awaited: None,
            is_listed: false,
            pending_wakeup: None,
            prediction_count: 0,
            reply_count: 0,
            last_takeover_id: None,
            start_time: None,
            elapsed_ns: 0,
            delays_ns: [2 * MIN_DELAY_NS; 2],
        }
    }
}

impl WakeupTimer {
    #[inline]
    pub(crate) fn record_request(&mut self, awaited: Awaited) {
        self.awaited = self.awaited.max(Some(awaited));
    }

    /// Records a frame that shows that the peer makes progress.
    #[inline]
    pub(crate) fn record_reply(&mut self) {
        self.reply_count = self.reply_count.wrapping_add(self.awaited.take().is_some().into());
    }

    /// Records that the transport has accepted a frame of the peer's backlog.
    pub(crate) fn record_backlog_progress(&mut self) {
        self.reply_count = self.reply_count.wrapping_add(1);
    }

    /// Sets whether the peer is in the list of awaited peers, and returns the previous value.
    #[inline]
    pub(crate) fn replace_listed(&mut self, is_listed: bool) -> bool {
        std::mem::replace(&mut self.is_listed, is_listed)
    }

    pub(crate) fn check(&mut self, now: Instant, is_backlogged: bool) -> TimerStatus {
        if self.reply_count > 0 {
            self.decay_delays();
        }
        let Some(awaited) = self.awaited.max(is_backlogged.then_some(Awaited::Reply)) else {
            self.restart();
            return TimerStatus::Idle;
        };
        if self.pending_wakeup.is_some() {
            return TimerStatus::Woken;
        }
        self.elapsed_ns = convert_to_nanoseconds(now - *self.start_time.get_or_insert(now));
        match self.delays_ns[awaited as usize].checked_sub(self.elapsed_ns) {
            Some(time_left @ 1..) => TimerStatus::Timing(Duration::from_nanos(time_left.into())),
            _ => TimerStatus::Expired(awaited),
        }
    }

    /// Only the first of the replies was timed. The others arrived before any check.
    fn decay_delays(&mut self) {
        let mut round_trip = self.elapsed_ns;
        for _ in 0..std::mem::take(&mut self.reply_count).min(DECAY_DIVISOR) {
            let goal = MIN_DELAY_NS.max(std::mem::take(&mut round_trip).saturating_mul(2));
            for delay in &mut self.delays_ns {
                *delay -= delay.saturating_sub(goal) / DECAY_DIVISOR;
            }
        }
        self.restart();
    }

    /// Starts the delay again at the next check.
    pub(crate) fn restart(&mut self) {
        (self.start_time, self.elapsed_ns) = (None, 0);
    }

    /// Forgets the requests so far.
    pub(crate) fn stop(&mut self) {
        self.awaited = None;
        self.restart();
    }

    /// Records a wake-up, which covers the requests so far.
    pub(crate) fn record_wakeup(&mut self, awaited: Awaited) {
        self.pending_wakeup = Some(awaited);
        self.stop();
    }

    /// Adapts the delay, up to `max_delay`.
    pub(crate) fn record_ack(&mut self, ack: WakeupAck, max_delay: Duration) {
        let Some(awaited) = self.pending_wakeup.take() else { return };
        // If the id is unchanged, the progress thread was in charge before the wake-up.
        let last_id = std::mem::replace(&mut self.last_takeover_id, ack.takeover_id);
        let has_taken_over = ack.takeover_id.is_some_and(|id| Some(id) != last_id);
        let delay = &mut self.delays_ns[awaited as usize];
        *delay = if has_taken_over && (awaited == Awaited::Reply || !ack.has_unexpected_messages) {
            MIN_DELAY_NS.max(*delay / NEEDED_WAKEUP_DIVISOR)
        } else {
            convert_to_nanoseconds(max_delay).min(delay.saturating_mul(2))
        };
        self.prediction_count = if has_taken_over { PREDICTIONS_PER_WAKEUP } else { 0 };
    }

    /// Whether the peer was computing at the last wake-up. Each call decrements `prediction_count`,
    /// since a caller that sends no frames gets no further `WAKEUP_ACK`.
    #[inline]
    pub(crate) fn predict_computing(&mut self) -> bool {
        self.prediction_count.checked_sub(1).map(|count| self.prediction_count = count).is_some()
    }
}

fn convert_to_nanoseconds(duration: Duration) -> u32 {
    duration.as_nanos().try_into().unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIN_DELAY: Duration = Duration::from_nanos(MIN_DELAY_NS as u64);
    const MAX_DELAY: Duration = Duration::from_millis(1);
    const POLLING: WakeupAck = WakeupAck { takeover_id: None, has_unexpected_messages: false };

    fn create_takeover_ack(id: u32) -> WakeupAck {
        WakeupAck { takeover_id: Some(id), ..POLLING }
    }

    /// Simulates a request whose reply takes `reply_time` microseconds, with a check in each.
    /// Returns after how many the peer was woken, if it was.
    fn run_request(
        timer: &mut WakeupTimer,
        awaited: Awaited,
        reply_time: u64,
        ack: WakeupAck,
    ) -> Option<u64> {
        let start = Instant::now();
        timer.record_request(awaited);
        let wakeup_time = (0..reply_time).find(|&time| {
            timer.check(start + Duration::from_micros(time), false) == TimerStatus::Expired(awaited)
        });
        wakeup_time.inspect(|_| timer.record_wakeup(awaited));
        timer.record_reply();
        wakeup_time.inspect(|_| timer.record_ack(ack, MAX_DELAY));
        wakeup_time
    }

    #[test]
    fn polling_peer_is_woken_only_until_the_delay_exceeds_the_round_trip() {
        for (reply_time, expected) in [(5, &[][..]), (30, &[20]), (300, &[20, 40, 80, 160])] {
            let mut timer = WakeupTimer::default();
            let wakeup_times: Vec<_> = (0..1000)
                .filter_map(|_| run_request(&mut timer, Awaited::Reply, reply_time, POLLING))
                .collect();
            assert_eq!(wakeup_times, expected);
        }
    }

    #[test]
    fn computing_peer_shortens_the_maximum_delay() {
        let mut timer = WakeupTimer::default();
        (0..10).for_each(|_| _ = run_request(&mut timer, Awaited::Reply, 5000, POLLING));
        let wakeup_times = [1, 2, 3, 4, 5, 6]
            .map(|id| run_request(&mut timer, Awaited::Reply, 5000, create_takeover_ack(id)));
        assert_eq!(wakeup_times, [1000, 250, 63, 16, 10, 10].map(Some));
    }

    #[test]
    fn delay_decays_to_twice_the_round_trip() {
        let mut timer = WakeupTimer::default();
        (0..10).for_each(|_| _ = run_request(&mut timer, Awaited::Reply, 5000, POLLING));
        assert!((0..3000).all(|_| run_request(&mut timer, Awaited::Reply, 31, POLLING).is_none()));
        assert_eq!(run_request(&mut timer, Awaited::Reply, 5000, POLLING), Some(61));
    }

    #[test]
    fn wakeup_is_unneeded_if_the_progress_thread_was_in_charge() {
        let mut timer = WakeupTimer::default();
        let wakeup_times =
            [(); 4].map(|()| run_request(&mut timer, Awaited::Reply, 5000, create_takeover_ack(7)));
        assert_eq!(wakeup_times, [20, 10, 20, 40].map(Some));
    }

    #[test]
    fn unmatched_sends_do_not_delay_the_wakeup_for_a_reply() {
        let mut timer = WakeupTimer::default();
        let wakeup_times = [1, 2, 3].map(|id| {
            let ack = WakeupAck { has_unexpected_messages: true, ..create_takeover_ack(id) };
            run_request(&mut timer, Awaited::Match, 5000, ack)
        });
        assert_eq!(wakeup_times, [20, 40, 80].map(Some));
        assert_eq!(run_request(&mut timer, Awaited::Reply, 5000, POLLING), Some(20));
    }

    #[test]
    fn peer_is_not_woken_again_before_it_acknowledges() {
        let (mut timer, start) = (WakeupTimer::default(), Instant::now());
        let check = |timer: &mut WakeupTimer, seconds| {
            timer.check(start + Duration::from_secs(seconds), true)
        };
        assert_eq!(check(&mut timer, 0), TimerStatus::Timing(2 * MIN_DELAY));
        assert_eq!(check(&mut timer, 1), TimerStatus::Expired(Awaited::Reply));
        timer.record_wakeup(Awaited::Reply);
        timer.record_request(Awaited::Reply);
        assert_eq!(check(&mut timer, 2), TimerStatus::Woken);
        timer.record_ack(POLLING, MAX_DELAY);
        assert_eq!(check(&mut timer, 3), TimerStatus::Timing(4 * MIN_DELAY));
    }

    #[test]
    fn needed_wakeup_supports_a_limited_number_of_predictions() {
        let mut timer = WakeupTimer::default();
        assert!(!timer.predict_computing());
        run_request(&mut timer, Awaited::Reply, 5000, create_takeover_ack(1));
        let prediction_count = (0..1000).filter(|_| timer.predict_computing()).count();
        assert_eq!(prediction_count, PREDICTIONS_PER_WAKEUP.into());
    }
}
