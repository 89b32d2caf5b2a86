//! The state of this rank's own finalization or exit. No I/O.
//!
//! | Phase | New operations | Entered when |
//! |---|---|---|
//! | `Running` | Start | |
//! | `Finalizing` | Fail | `finalize` or the exit handler starts. Peers receive DISCONNECT. |
//! | `Closing` | Fail | No operation or frame is pending. The transports shut down. |
//!
//! A process exit additionally has an [`ExitStage`], which limits the buffers that are accessed.

use std::time::{Duration, Instant};

use farside_core::{Error, ErrorKind, Rank};
use rustc_hash::FxHashSet;

use crate::engine::connection::peer_left_error;
use crate::engine::result::OpId;
use crate::failure::exit_data::ExitData;

/// How long a finalizing rank keeps trying to connect to the receivers of its completed sends.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a finalizing rank starts to monitor the peers that it waits for. Most finish sooner.
const MONITORING_INTERVAL: Duration = Duration::from_millis(250);

/// Why a rank exits its job. Its peers treat every reason except `Success` as a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitReason {
    /// The world was finalized or dropped, or the process exited with status 0.
    Success,
    /// A panic dropped the world.
    Panicked,
    /// The process exited with this status. For status 0, it omitted a required `finalize`.
    Exited(u8),
}

impl ExitReason {
    /// Returns the `value` of a DISCONNECT frame.
    pub(crate) fn encode(self) -> u64 {
        match self {
            Self::Success => 0,
            Self::Panicked => 1,
            Self::Exited(status) => 3 | u64::from(status) << 8,
        }
    }

    pub(crate) fn decode(value: u64) -> Self {
        match value & 3 {
            0 => Self::Success,
            3 => Self::Exited((value >> 8) as u8),
            _ => Self::Panicked,
        }
    }

    /// Returns the error of the operations that depend on `peer`, which exited for this reason.
    pub(crate) fn to_error(self, peer: Rank) -> Error {
        let message = match self {
            Self::Success => return peer_left_error(peer),
            Self::Panicked => format!("{peer} panicked"),
            Self::Exited(0) => format!("{peer} exited without finalizing"),
            Self::Exited(status) => format!("{peer} exited with status {status}"),
        };
        Error::new(ErrorKind::PeerFailed(peer.index()), message)
    }
}

#[derive(Clone, Copy, Default)]
#[repr(u8)]
enum Phase {
    #[default]
    Running,
    Finalizing(ExitReason),
    Closing(ExitReason),
}

/// Which operations a rank still executes and waits for while its process exits.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ExitStage {
    /// All buffers are valid: matched transfers, RMA operations and freed sends continue.
    AllOperations,
    /// Only sends that the application considers complete, whose buffers the library owns.
    BufferedSends,
    /// Only frames that are already queued.
    QueuedFrames,
}

#[derive(Default)]
pub(crate) struct Shutdown {
    phase: Phase,
    /// `Some` once the process is exiting.
    exit_stage: Option<ExitStage>,
    /// The number of live `FinalizeDeferral`s.
    deferral_count: usize,
    disconnects_sent: FxHashSet<Rank>,
    /// The pending generalized requests. Finalization fails them.
    external_operations: FxHashSet<OpId>,
    /// When to discard the messages that still wait for a delayed connection.
    delivery_deadline: Option<Instant>,
    loss_warnings: Vec<String>,
    next_monitoring_time: Option<Instant>,
    pub(super) exit_data: ExitData,
}

impl Shutdown {
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Running)
    }

    /// Whether this rank is closing its connections. Peers then close theirs without DISCONNECT.
    pub(crate) fn is_closing(&self) -> bool {
        matches!(self.phase, Phase::Closing(_))
    }

    pub(crate) fn get_reason(&self) -> Option<ExitReason> {
        match self.phase {
            Phase::Running => None,
            Phase::Finalizing(reason) | Phase::Closing(reason) => Some(reason),
        }
    }

    /// Whether this rank is finalizing for a reason that its peers treat as a failure.
    pub(crate) fn is_failing(&self) -> bool {
        self.get_reason().is_some_and(|reason| reason != ExitReason::Success)
    }

    pub(crate) fn start_finalize(&mut self, reason: ExitReason) {
        if self.is_open() {
            self.phase = Phase::Finalizing(reason);
        }
    }

    pub(crate) fn start_closing(&mut self) {
        if let Phase::Finalizing(reason) = self.phase {
            self.phase = Phase::Closing(reason);
        }
    }

    #[inline]
    pub(crate) fn is_exiting(&self) -> bool {
        self.exit_stage.is_some()
    }

    pub(crate) fn set_exit_stage(&mut self, stage: ExitStage) {
        self.exit_stage = Some(stage);
    }

    /// Whether an operation's buffer may be accessed. `is_buffered` means the library owns it.
    pub(crate) fn may_access_buffer(&self, is_buffered: bool) -> bool {
        match self.exit_stage {
            None | Some(ExitStage::AllOperations) => true,
            Some(ExitStage::BufferedSends) => is_buffered,
            Some(ExitStage::QueuedFrames) => false,
        }
    }

    pub(crate) fn add_deferral(&mut self) {
        self.deferral_count += 1;
    }

    pub(crate) fn remove_deferral(&mut self) {
        self.deferral_count -= 1;
    }

    /// Whether finalizing for `reason` must wait. A failing rank never does.
    pub(crate) fn is_deferred(&self, reason: ExitReason) -> bool {
        reason == ExitReason::Success && self.deferral_count > 0
    }

    /// Returns the reason to send to `peer`, if this rank is finalizing and has not yet sent it.
    pub(crate) fn take_unsent_disconnect(&mut self, peer: Rank) -> Option<ExitReason> {
        self.get_reason().filter(|_| self.disconnects_sent.insert(peer))
    }

    /// Returns true once in each `MONITORING_INTERVAL` after the first call.
    pub(crate) fn take_monitoring_due(&mut self, now: Instant) -> bool {
        let next_time = self.next_monitoring_time.get_or_insert(now + MONITORING_INTERVAL);
        (now >= *next_time).then(|| *next_time = now + MONITORING_INTERVAL).is_some()
    }

    pub(crate) fn add_external_operation(&mut self, id: OpId) {
        self.external_operations.insert(id);
    }

    /// Returns false if finalization has already failed operation `id`.
    pub(crate) fn remove_external_operation(&mut self, id: OpId) -> bool {
        self.external_operations.remove(&id)
    }

    pub(crate) fn take_external_operations(&mut self) -> FxHashSet<OpId> {
        std::mem::take(&mut self.external_operations)
    }

    /// Returns whether to discard the backlog of `peer`, whose connection is delayed by `error`.
    /// That includes its DISCONNECT. The loss of `message_count` messages adds a warning.
    pub(crate) fn try_discard_backlog(
        &mut self,
        peer: Rank,
        message_count: usize,
        error: &Error,
        now: Instant,
    ) -> bool {
        if message_count > 0 {
            if now < *self.delivery_deadline.get_or_insert(now + DELIVERY_TIMEOUT) {
                return false;
            }
            self.loss_warnings.push(format!(
                "{message_count} completed send(s) are lost, after {DELIVERY_TIMEOUT:?} of retries: {error}"
            ));
        }
        self.disconnects_sent.remove(&peer);
        true
    }

    /// Returns one warning for each peer whose completed sends were discarded.
    pub(crate) fn take_loss_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.loss_warnings)
    }
}

#[cfg(test)]
mod tests {
    use super::ExitReason::*;
    use super::*;

    #[test]
    fn exit_reason_round_trips_through_encoding() {
        for reason in [Success, Panicked, Exited(0), Exited(1), Exited(255)] {
            assert_eq!(ExitReason::decode(reason.encode()), reason);
        }
    }

    #[test]
    fn first_reason_persists_through_all_phases() {
        let mut shutdown = Shutdown::default();
        shutdown.start_closing();
        assert!(shutdown.is_open() && !shutdown.is_failing());
        shutdown.start_finalize(Panicked);
        shutdown.start_finalize(Success);
        assert!(!shutdown.is_open() && !shutdown.is_closing() && shutdown.is_failing());
        shutdown.start_closing();
        assert_eq!((shutdown.is_closing(), shutdown.get_reason()), (true, Some(Panicked)));
    }

    #[test]
    fn disconnect_is_sent_once_unless_it_was_discarded() {
        let (mut shutdown, peer) = (Shutdown::default(), Rank(3));
        assert_eq!(shutdown.take_unsent_disconnect(peer), None);
        shutdown.start_finalize(Success);
        assert_eq!(
            [peer; 2].map(|peer| shutdown.take_unsent_disconnect(peer)),
            [Some(Success), None]
        );
        assert!(shutdown.try_discard_backlog(peer, 0, &peer_left_error(peer), Instant::now()));
        assert_eq!(shutdown.take_unsent_disconnect(peer), Some(Success));
    }

    #[test]
    fn deferral_delays_only_successful_finalization() {
        let mut shutdown = Shutdown::default();
        shutdown.add_deferral();
        assert_eq!([Success, Panicked].map(|reason| shutdown.is_deferred(reason)), [true, false]);
        shutdown.remove_deferral();
        assert!(!shutdown.is_deferred(Success));
    }

    #[test]
    fn exit_stage_limits_buffer_access() {
        let mut shutdown = Shutdown::default();
        for (stage, expected) in [
            (ExitStage::AllOperations, [true, true]),
            (ExitStage::BufferedSends, [false, true]),
            (ExitStage::QueuedFrames, [false, false]),
        ] {
            shutdown.set_exit_stage(stage);
            assert_eq!(
                [false, true].map(|is_buffered| shutdown.may_access_buffer(is_buffered)),
                expected
            );
        }
    }

    #[test]
    fn queued_messages_are_discarded_with_warning_after_timeout() {
        let (mut shutdown, start) = (Shutdown::default(), Instant::now());
        let error = Error::new(ErrorKind::System, "cannot connect to rank 3");
        let results = [Duration::ZERO, DELIVERY_TIMEOUT / 2, DELIVERY_TIMEOUT]
            .map(|elapsed| shutdown.try_discard_backlog(Rank(3), 2, &error, start + elapsed));
        assert_eq!(results, [false, false, true]);
        assert_eq!(
            shutdown.take_loss_warnings(),
            ["2 completed send(s) are lost, after 5s of retries: cannot connect to rank 3"]
        );
    }
}
