use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use farside_core::{Context, Result};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

/// A one-shot `timerfd` that expires at the earliest of the times that were set.
pub(super) struct Timer {
    file: OwnedFd,
    deadline: Option<Instant>,
}

impl Timer {
    pub(super) fn new() -> Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let file = time::timerfd_create(TimerfdClockId::Monotonic, flags);
        Ok(Self { file: file.context("create a timer")?, deadline: None })
    }

    /// Makes the file descriptor readable at `time`, or earlier.
    pub(super) fn set_deadline(&mut self, time: Instant) {
        if self.deadline.is_some_and(|deadline| deadline <= time) {
            return;
        }
        self.deadline = Some(time);
        // Zero would disarm the timer.
        let delay = time.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
        let value = Itimerspec {
            it_interval: Default::default(),
            it_value: delay.try_into().expect("the delay fits a timespec"),
        };
        time::timerfd_settime(&self.file, TimerfdTimerFlags::empty(), &value)
            .expect("the timer and its value are valid");
    }

    /// Acknowledges an expiration. The caller must set every later deadline again.
    pub(super) fn reset(&mut self) {
        let _ = rustix::io::read(&self.file, &mut [0; 8]);
        self.deadline = None;
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
