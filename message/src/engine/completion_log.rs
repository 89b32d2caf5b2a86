//! The ids of the most recently completed operations. A caller that polls many requests reads
//! these instead of the state of each request.

/// A reader that lags by more completions must check all of its requests again.
const CAPACITY: usize = 256;

/// A ring that overwrites its oldest entry, so that it needs no knowledge of its readers.
pub(crate) struct CompletionLog {
    position: u64,
    ids: [u32; CAPACITY],
}

impl Default for CompletionLog {
    fn default() -> Self {
        Self { position: 0, ids: [0; CAPACITY] }
    }
}

impl CompletionLog {
    /// The number of completions so far.
    #[inline]
    pub(crate) fn position(&self) -> u64 {
        self.position
    }

    #[inline]
    pub(crate) fn push(&mut self, id: u32) {
        self.ids[self.position as usize % CAPACITY] = id;
        self.position += 1;
    }

    /// The ids that were pushed from position `start` on, or `None` if some are overwritten.
    #[inline]
    pub(crate) fn iter_since(&self, start: u64) -> Option<impl Iterator<Item = u32>> {
        (self.position.checked_sub(start)? <= CAPACITY as u64)
            .then(|| (start..self.position).map(|position| self.ids[position as usize % CAPACITY]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn log_returns_ids_in_order_until_they_are_overwritten() {
        let mut log = CompletionLog::default();
        let end = CAPACITY as u32 + 10;
        (0..end).for_each(|id| log.push(id));
        assert!(log.iter_since(9).is_none());
        assert!(log.iter_since(10).unwrap().eq(10..end));
        assert_eq!(log.iter_since(log.position()).unwrap().count(), 0);
    }
}
