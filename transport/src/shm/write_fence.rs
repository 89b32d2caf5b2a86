//! Lets a rank end a live peer's writes to its memory, by cross-memory attach or a mapping.
//!
//! Both ends modify one word, so either the peer sees `REVOKED` and does not write, or this rank
//! sees `WRITING` and waits.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

const WRITING: u8 = 1;
const REVOKED: u8 = 2;

/// Guards the writes of one rank to one peer's memory.
#[derive(Default)]
#[repr(transparent)]
pub(super) struct WriteFence(AtomicU8);

impl WriteFence {
    /// For the writer: returns the result of `write`, or false without calling it once revoked.
    pub(super) fn try_write(&self, write: impl FnOnce() -> bool) -> bool {
        let is_written = self.0.fetch_or(WRITING, AcqRel) & REVOKED == 0 && write();
        self.0.fetch_and(!WRITING, Release);
        is_written
    }

    /// For the memory's owner: prevents further writes. Returns false while one is in progress,
    /// which is forever if the writer was killed during it.
    pub(super) fn revoke(&self) -> bool {
        self.0.fetch_or(REVOKED, AcqRel) & WRITING == 0
    }

    pub(super) fn is_revoked(&self) -> bool {
        self.0.load(Acquire) & REVOKED != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn revocation_waits_for_a_write_in_progress_and_prevents_later_ones() {
        let fence = WriteFence::default();
        assert!(fence.try_write(|| !fence.revoke()));
        assert!(fence.revoke());
        assert!(!fence.try_write(|| panic!("a write started after the revocation")));
        assert!(fence.revoke());
    }
}
