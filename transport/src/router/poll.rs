//! Polling: the inlined fast path for shared-memory frames, and a round robin over the rest.
//!
//! The engine calls [`Router::poll_frame`], and if that has no frame and
//! [`Router::may_have_events`] holds, [`Router::poll`]. Between two rounds of the round robin, this
//! many calls of `poll_frame` read shared memory:
//!
//! | Beside shared memory | Calls |
//! |---|---|
//! | Nothing | All: there is no round robin |
//! | Other transports, which had no event | `NETWORK_POLL_INTERVAL - 1` |
//! | Other transports, which had an event | 1, so that neither side starves |
//! | Its fault injector, which joins the round robin | A random number, chosen by the injector |

use super::Router;
use crate::{Event, Frame, FrameGuard, Rank, Transport};

/// Beside shared memory, idle transports are polled once in this many polls, since each of their
/// polls may be a system call.
pub(super) const NETWORK_POLL_INTERVAL: u8 = 16;

pub(super) struct PollSchedule {
    /// Whether there are dynamic transports, or faults on shared memory.
    has_round_robin: bool,
    /// How many more calls of `poll_frame` precede the next round. Always 0 without shared memory.
    fast_poll_count: u8,
    /// The transport that was polled first in the last round.
    first_index: usize,
}

impl PollSchedule {
    pub(super) fn new(has_round_robin: bool) -> Self {
        Self { has_round_robin, fast_poll_count: 0, first_index: 0 }
    }

    /// Makes the next round due.
    pub(super) fn expire(&mut self) {
        self.fast_poll_count = 0;
    }

    #[inline]
    fn is_round_due(&self) -> bool {
        self.has_round_robin && self.fast_poll_count == 0
    }
}

impl Router {
    /// The most bytes of header and payload that [`poll_small_frame`](Router::poll_small_frame)
    /// returns.
    pub const MAX_SMALL_FRAME_LEN: usize = crate::shm::SLOT_BODY_LEN;

    /// The fast path of [`poll`](Router::poll): returns the next frame from shared memory, unless
    /// another event or another transport comes first.
    #[inline(always)]
    pub fn poll_frame<'a>(&mut self, _guard: &'a mut FrameGuard) -> Option<Frame<'a>> {
        let shm = self.shm.as_mut()?;
        if self.schedule.has_round_robin {
            self.schedule.fast_poll_count = self.schedule.fast_poll_count.checked_sub(1)?;
        }
        let frame = shm.inner_mut().poll_frame()?;
        // SAFETY: polling or dropping a transport needs the guard, which is borrowed for `'a`.
        Some(unsafe { frame.detach() })
    }

    /// [`poll_frame`](Router::poll_frame) in half the instructions, for a caller that expects a small
    /// frame from `peer` with a header of `header_len` bytes. It returns only such frames, and not
    /// all of them: after `None`, the caller must use `poll_frame` before it waits.
    #[inline(always)]
    pub fn poll_small_frame<'a>(
        &mut self,
        peer: Rank,
        header_len: usize,
        _guard: &'a mut FrameGuard,
    ) -> Option<Frame<'a>> {
        let shm = self.shm.as_mut().filter(|_| !self.schedule.is_round_due())?;
        let frame = shm.inner_mut().poll_small_frame(peer, header_len)?;
        if self.schedule.has_round_robin {
            self.schedule.fast_poll_count -= 1;
        }
        // SAFETY: polling or dropping a transport needs the guard, which is borrowed for `'a`.
        Some(unsafe { frame.detach() })
    }

    /// After `poll_frame` has returned `None`: whether `poll` might return an event.
    #[inline(always)]
    pub fn may_have_events(&self) -> bool {
        self.schedule.is_round_due() || self.has_queued_events()
    }

    #[inline]
    fn has_queued_events(&self) -> bool {
        self.shm.as_ref().is_some_and(|shm| shm.inner().has_events()) || !self.loopback.is_empty()
    }

    /// Spins for under a microsecond, until `poll_frame` may have a frame. It does not spin if
    /// there is a round robin, which that would delay.
    #[inline(always)]
    pub fn spin_for_frame(&mut self) {
        if !self.schedule.has_round_robin
            && !self.has_queued_events()
            && let Some(shm) = &mut self.shm
        {
            shm.inner_mut().spin_for_frame();
        }
    }

    /// Returns the next event of any transport whose turn it is.
    #[inline]
    pub fn poll<'a>(&mut self, guard: &'a mut FrameGuard) -> Option<Event<'a>> {
        match (&mut self.dynamic_transports[..], &self.shm) {
            ([transport], None) if self.loopback.is_empty() => {
                // SAFETY: polling or dropping a transport needs the guard, which is borrowed for
                // `'a`.
                unsafe { poll_detached(&mut **transport) }
            }
            _ => self.poll_in_order(guard),
        }
    }

    fn poll_in_order<'a>(&mut self, _guard: &'a mut FrameGuard) -> Option<Event<'a>> {
        // SAFETY: at most one event is returned, and then no transport is polled. After that,
        // polling or dropping one needs the guard, which is borrowed for `'a`.
        unsafe {
            if self.schedule.is_round_due()
                && let Some(event) = self.poll_round_robin()
            {
                return Some(event);
            }
            if let Some(shm) = &mut self.shm
                && !self.has_shm_faults
                && let Some(event) = poll_detached(shm.inner_mut())
            {
                return Some(event);
            }
            poll_detached(&mut self.loopback)
        }
    }

    /// Polls the transports of the round robin until one has an event, and schedules the next
    /// round.
    ///
    /// # Safety
    /// No transport may be polled or dropped while the result is in use.
    unsafe fn poll_round_robin<'a>(&mut self) -> Option<Event<'a>> {
        let Self { dynamic_transports, shm, has_shm_faults, schedule, .. } = self;
        let count = dynamic_transports.len() + usize::from(*has_shm_faults);
        let first_index =
            if schedule.first_index + 1 < count { schedule.first_index + 1 } else { 0 };
        schedule.first_index = first_index;
        // SAFETY: the search stops at the first event, which the caller uses before any other poll.
        let event = (first_index..count).chain(0..first_index).find_map(|index| unsafe {
            match dynamic_transports.get_mut(index) {
                Some(transport) => poll_detached(&mut **transport),
                None => poll_detached(shm.as_mut()?),
            }
        });
        schedule.fast_poll_count = match shm {
            None => 0,
            Some(shm) if *has_shm_faults => shm.choose_bypass_count(),
            Some(_) if event.is_some() => 1,
            Some(_) => NETWORK_POLL_INTERVAL - 1,
        };
        event
    }
}

/// # Safety
/// `transport` must be neither polled nor dropped while the result is in use.
#[inline]
unsafe fn poll_detached<'a>(transport: &mut (impl Transport + ?Sized)) -> Option<Event<'a>> {
    // SAFETY: `transport` is neither polled nor dropped while the event is in use.
    transport.poll().map(|event| unsafe { event.detach() })
}
