//! The empty messages that separate a window's active-target epochs.
//!
//! On a node each is one cache line, as a shared counter would be. It also follows its sender's
//! frames, wakes a sleeping rank, and reports a failed one.

use farside_core::{Error, Result};
use farside_message::Communicator;
use farside_message::service::{CommunicatorExt, ExecutionMode, StartResult};
use smallvec::SmallVec;

use crate::service::{RmaEngineRef, WindowKey};

/// The messages on a window's internal communicator.
#[derive(Clone, Copy)]
pub(super) enum ControlMessage {
    Post,
    Complete,
    /// The memory of a shared window.
    Allocation,
    PairFence,
    /// Follows a batch, in the group fence with this number.
    BatchEnd(u64),
}

impl ControlMessage {
    /// Nonblocking fences may overlap, so each needs its own tag.
    const BATCH_END_TAG_COUNT: u64 = 1 << 16;

    #[inline]
    pub(super) fn to_tag(self) -> u32 {
        match self {
            Self::Post => 0,
            Self::Complete => 1,
            Self::Allocation => 2,
            Self::PairFence => 3,
            Self::BatchEnd(number) => 4 + (number % Self::BATCH_END_TAG_COUNT) as u32,
        }
    }
}

/// A window's internal communicator. Epochs and tasks share it, because they may outlive the
/// [`Window`](super::Window).
pub(super) struct ControlChannel {
    pub(super) communicator: Communicator,
    pub(super) rma: RmaEngineRef,
    pub(super) window: WindowKey,
}

impl ControlChannel {
    /// Sends `message`, and fails if rank `to` is known to have exited. It must not wait: without
    /// credit the send completes only when `to` receives it.
    #[inline]
    pub(super) fn send(&self, to: usize, message: ControlMessage) -> Result<()> {
        let Some(id) = self.start_send(to, message).pending_id() else { return Ok(()) };
        self.rma.with_locked(|engine, _| {
            engine.release(id, None);
            engine.ensure_connected(self.communicator.group().get_job_rank(to))
        })
    }

    #[inline]
    pub(super) fn start_send(&self, to: usize, message: ControlMessage) -> StartResult {
        self.communicator.start_empty_send(to, message.to_tag())
    }

    /// Fails the receive of `message` at each of `ranks` with `error`.
    #[cold]
    pub(super) fn send_error(
        &self,
        ranks: impl IntoIterator<Item = usize>,
        message: ControlMessage,
        error: &Error,
    ) {
        for rank in ranks {
            // A rank that has exited needs no error.
            let _ = self.communicator.send_failure(error, rank, message.to_tag());
        }
    }

    /// In blocking `mode` the caller must wait immediately.
    #[inline]
    pub(super) fn start_recv(
        &self,
        from: usize,
        message: ControlMessage,
        mode: ExecutionMode,
    ) -> StartResult {
        self.communicator.start_empty_recv(from, message.to_tag(), mode)
    }

    pub(super) fn start_recv_from_each(
        &self,
        sources: &[usize],
        message: ControlMessage,
    ) -> SmallVec<StartResult, 6> {
        sources.iter().map(|&from| self.start_recv(from, message, ExecutionMode::Task)).collect()
    }

    /// Receives `message` from each of `sources`, and returns the first error.
    pub(super) fn recv_from_each(&self, sources: &[usize], message: ControlMessage) -> Result<()> {
        let mut result = Ok(());
        for &source in sources {
            if let Err(error) = self.communicator.recv::<u8>(&mut [], source, message.to_tag()) {
                result = result.and(Err(error));
            }
        }
        result
    }
}
