//! Counts a window's epochs on this rank, and decides which lock requests are nested.
//!
//! A request is *nested* if this rank has an open epoch on another target of the window. Only such
//! a request can be part of a deadlock, so only it may bypass a queued writer (see
//! `target/lock_queue.rs`). A closing epoch does not count: it releases its lock whether or not the
//! new request is granted.

#[derive(Default)]
pub(super) struct EpochCounts {
    /// The number of origins with an open or closing epoch.
    busy_count: usize,
    /// The number of origins with a closing epoch.
    closing_count: usize,
    /// The key of the origin whose lock was not nested, until a nested lock follows it.
    outermost_origin: Option<usize>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Nesting {
    Outermost,
    /// If `outermost_origin` is set, that origin's request must be marked nested too.
    Nested {
        outermost_origin: Option<usize>,
    },
}

impl EpochCounts {
    #[inline]
    pub(super) fn busy_count(&self) -> usize {
        self.busy_count
    }

    #[inline]
    pub(super) fn has_open_epoch(&self) -> bool {
        self.busy_count > self.closing_count
    }

    /// Records that origin `key` opens an epoch.
    #[inline]
    pub(super) fn record_lock(&mut self, key: usize) -> Nesting {
        if self.has_open_epoch() {
            self.busy_count += 1;
            Nesting::Nested { outermost_origin: self.outermost_origin.take() }
        } else {
            self.record_outermost_lock(key);
            Nesting::Outermost
        }
    }

    /// [`record_lock`](EpochCounts::record_lock) when no epoch is open.
    #[inline]
    pub(super) fn record_outermost_lock(&mut self, key: usize) {
        self.busy_count += 1;
        self.outermost_origin = Some(key);
    }

    /// Records that an open epoch has ended and released its lock.
    #[inline]
    pub(super) fn record_unlock(&mut self) {
        self.busy_count -= 1;
    }

    /// Records that an open epoch has ended, but is still closing.
    #[inline]
    pub(super) fn record_closing(&mut self) {
        self.closing_count += 1;
    }

    /// Records that a closing epoch has released its lock.
    pub(super) fn record_closed(&mut self) {
        self.closing_count -= 1;
        self.record_unlock();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn second_open_epoch_nests_itself_and_the_first() {
        let mut counts = EpochCounts::default();
        assert_eq!(counts.record_lock(7), Nesting::Outermost);
        assert_eq!(counts.record_lock(8), Nesting::Nested { outermost_origin: Some(7) });
        assert_eq!(counts.record_lock(9), Nesting::Nested { outermost_origin: None });
        (0..3).for_each(|_| counts.record_unlock());
        assert_eq!(counts.record_lock(8), Nesting::Outermost);
    }

    #[test]
    fn closing_epoch_does_not_nest_a_retried_lock() {
        let mut counts = EpochCounts::default();
        for key in 0..3 {
            assert_eq!(counts.record_lock(key), Nesting::Outermost);
            counts.record_closing();
        }
        assert_eq!(counts.record_lock(3), Nesting::Outermost);
        assert_eq!(counts.record_lock(4), Nesting::Nested { outermost_origin: Some(3) });
        (0..3).for_each(|_| counts.record_closed());
        assert_eq!(counts.busy_count(), 2);
        assert!(counts.has_open_epoch());
    }
}
