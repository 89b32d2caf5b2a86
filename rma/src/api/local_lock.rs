//! The wait for a contended lock on this node, which does not involve the target's engine.
//!
//! | After | The waiter |
//! |---|---|
//! | A failed attempt | Backs off. An attempt takes the lock's cache line from the holder, and a hand-off moves the protected data too. |
//! | `RESERVATION_DELAY` | Reserves the lock, so that a holder that relocks cannot overtake it, and polls continuously |
//! | `HELD_TIMEOUT` or `QUEUED_TIMEOUT` | Joins the target's FIFO queue, where it can sleep |

use std::time::{Duration, Instant};

use farside_message::service::Member;

use super::window::Window;
use crate::service::EpochKey;
use crate::shared::{Contention, LocalWaiter};

/// Several cache line transfers. The wait doubles with each attempt.
const MIN_BACKOFF: Duration = Duration::from_micros(1);
const RESERVATION_DELAY: Duration = Duration::from_micros(8);
/// Beyond this, a hand-off by the target's engine adds little to the wait.
const HELD_TIMEOUT: Duration = Duration::from_millis(1);
/// While the queue is not empty. A queue of local origins drains in this time; if waiters joined it
/// at once, it never would.
const QUEUED_TIMEOUT: Duration = Duration::from_micros(50);

impl Window {
    /// Opens an epoch by a CAS on the lock word of `target`. Returns `None` after a timeout, or if
    /// the word cannot be used.
    pub(super) fn try_lock_locally(&self, target: Member, is_exclusive: bool) -> Option<EpochKey> {
        let (mut waiter, mut start, mut elapsed) =
            (LocalWaiter::new(is_exclusive), None, Duration::ZERO);
        while let Some(result) = self.rma.with_locked(|engine, service| {
            service.poll_local_lock(engine, self.key, target, &mut waiter)
        }) {
            match result {
                Ok(key) => return Some(key),
                Err(Contention::Held) if elapsed < HELD_TIMEOUT => {}
                Err(Contention::Queued) if elapsed < QUEUED_TIMEOUT => {}
                Err(_) => break,
            }
            let start = *start.get_or_insert_with(Instant::now);
            let next_attempt = (2 * elapsed).clamp(MIN_BACKOFF, RESERVATION_DELAY);
            loop {
                // The holder may be waiting for this rank's engine, or for its CPU.
                self.rma.engine_ref().test(None);
                elapsed = start.elapsed();
                if elapsed >= next_attempt {
                    break;
                }
            }
            if elapsed >= RESERVATION_DELAY {
                waiter.allow_reservation();
            }
        }
        if waiter.has_reservation() {
            self.rma
                .with_locked(|engine, service| service.clear_reservation(engine, self.key, target));
        }
        None
    }
}
