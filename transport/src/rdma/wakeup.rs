//! Sleep and wake-up for a device without an event file descriptor.
//!
//! A sleeping rank polls at an interval that grows with its idle time. A peer that sends after an
//! idle period, or needs it to progress RDMA reads and writes, wakes it out of band.

use std::time::{Duration, Instant};

use super::oob::OobChannels;
use crate::{Rank, WaitTimeout};

/// No rank sleeps sooner than this after a packet, so no `Wakeup` is needed before then.
const WAKEUP_INTERVAL: Duration = Duration::from_millis(2);
/// The poll interval is the idle time divided by this, within `POLL_INTERVAL_BOUNDS`.
const IDLE_TIME_DIVISOR: u32 = 16;
const POLL_INTERVAL_BOUNDS: (Duration, Duration) =
    (Duration::from_micros(50), Duration::from_millis(20));
/// Bounds the unanswered `Wakeup` messages, so that they cannot fill a stopped peer's socket.
const MAX_UNANSWERED: u32 = 1000;

pub(super) fn get_poll_timeout(last_activity_time: Instant) -> WaitTimeout {
    WaitTimeout::After(
        (last_activity_time.elapsed() / IDLE_TIME_DIVISOR)
            .clamp(POLL_INTERVAL_BOUNDS.0, POLL_INTERVAL_BOUNDS.1),
    )
}

pub(super) struct OobWaker {
    /// When the peer was last sent a packet or a `Wakeup`.
    last_wakeup_time: Instant,
    pub(super) unanswered_count: u32,
}

impl OobWaker {
    pub(super) fn new() -> Self {
        Self { last_wakeup_time: Instant::now(), unanswered_count: 0 }
    }

    /// Whether the peer is likely to be running.
    pub(super) fn is_responsive(&self) -> bool {
        self.unanswered_count < MAX_UNANSWERED
    }

    /// Called for work that needs the peer's progress. A packet resets the peer's idle time; an
    /// RDMA read or write does not.
    pub(super) fn wake_if_due(&mut self, oob: &OobChannels, peer: Rank, is_packet: bool) {
        let now = Instant::now();
        let is_due = now - self.last_wakeup_time >= WAKEUP_INTERVAL && self.is_responsive();
        if is_due {
            oob.send_wakeup(peer);
            self.unanswered_count += 1;
        }
        if is_due || is_packet {
            self.last_wakeup_time = now;
        }
    }
}
