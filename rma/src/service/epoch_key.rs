//! The key by which an epoch's handle finds its state.

use farside_core::{Error, ErrorKind};
use farside_message::service::ExecutionMode;

/// Identifies an epoch, for a handle that may outlive it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct EpochKey {
    pub(super) number: u64,
    /// An [`EpochScope`] and the `NONBLOCKING` bit in one word, so that the key is passed in
    /// registers.
    scope: usize,
}

impl EpochKey {
    /// The key of no epoch.
    pub(crate) const NONE: Self = Self { number: u64::MAX, scope: 0 };
    const NONBLOCKING: usize = 2;

    #[inline]
    pub(super) fn new(number: u64, scope: EpochScope) -> Self {
        match scope {
            EpochScope::Origin(key) => Self { number, scope: key << 2 },
            EpochScope::Window(index) => Self { number, scope: index << 2 | 1 },
        }
    }

    #[inline]
    pub(super) fn scope(self) -> EpochScope {
        if self.scope & 1 == 0 {
            EpochScope::Origin(self.scope >> 2)
        } else {
            EpochScope::Window(self.scope >> 2)
        }
    }

    pub(crate) fn with_execution_mode(self, mode: ExecutionMode) -> Self {
        let flag = if mode == ExecutionMode::Task { Self::NONBLOCKING } else { 0 };
        Self { scope: self.scope | flag, ..self }
    }

    /// Whether a request form opened the epoch.
    pub(crate) fn is_nonblocking(self) -> bool {
        self.scope & Self::NONBLOCKING != 0
    }
}

#[derive(Clone, Copy)]
pub(super) enum EpochScope {
    /// An epoch on one target, with the key of its origin.
    Origin(usize),
    /// A multi-target epoch, with the index of its window.
    Window(usize),
}

#[cold]
pub(crate) fn epoch_closed_error() -> Error {
    Error::new(ErrorKind::Closed, "the epoch is closed, because its window or world was dropped")
}
