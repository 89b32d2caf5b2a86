//! Delivers `tracing` events on a thread of their own.
//!
//! Events arise under the engine lock. A subscriber is user code: it may block, or call Farside.
//! There are a few events for each peer, which bounds the queue.

use std::time::Duration;

use tracing::level_filters::LevelFilter;
use tracing::{Dispatch, Level, dispatcher};

use crate::thread::TaskQueue;

/// The subscriber may be waiting for a lock that the flushing thread holds.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Queues a `tracing` event, without calling the subscriber. The first argument must have the
/// fields `rank` and `logger`.
#[macro_export]
macro_rules! log {
    ($rank_context:expr, $level:ident, $($message:tt)+) => {
        if $crate::Logger::is_enabled($crate::tracing::Level::$level) {
            let (rank, message) = ($rank_context.rank.0, format!($($message)+));
            $rank_context.logger.push(move || {
                $crate::tracing::event!($crate::tracing::Level::$level, rank, "{message}")
            });
        }
    };
}

/// A rank's queue of events. Dropping it flushes it.
pub struct Logger {
    /// Replaces the program's subscriber.
    dispatch: Option<Dispatch>,
    queue: TaskQueue,
}

impl Logger {
    /// An empty queue. With a `dispatch`, events go there and not to the program's subscriber.
    pub fn new(dispatch: Option<Dispatch>) -> Self {
        Self { dispatch, queue: TaskQueue::new("farside log") }
    }

    /// Whether any subscriber may accept `level`. Unlike `tracing::enabled!`, it calls none.
    #[inline]
    pub fn is_enabled(level: Level) -> bool {
        level <= LevelFilter::current()
    }

    /// Queues `emit`, which runs with the calling thread's subscriber as the default.
    #[cold]
    pub fn push(&self, emit: impl FnOnce() + Send + 'static) {
        let dispatch =
            self.dispatch.clone().unwrap_or_else(|| dispatcher::get_default(Clone::clone));
        self.queue.push(move || dispatcher::with_default(&dispatch, emit));
    }

    /// Waits up to one second until the subscriber has received the queued events. The engine must
    /// not be locked.
    pub fn flush(&self) {
        self.queue.flush(FLUSH_TIMEOUT);
    }
}

impl Drop for Logger {
    fn drop(&mut self) {
        self.flush();
    }
}
