//! Translates between the [`Ring`](crate::failure::ring::Ring) and frames and connections.

use std::time::{Duration, Instant};

use farside_core::Rank;

use super::{DetectorContext, FailureAction, FailureDetector};
use crate::engine::wire::{self, ControlHeader, ProtocolError};
use crate::failure::ring::RingAction;

/// The longest that a finalizing rank waits for a stopped monitor, or for unreachable nodes.
pub(super) const EXIT_RECORD_TIMEOUT: Duration = Duration::from_secs(3);

impl FailureDetector {
    /// Takes one step toward monitoring the nearest live rank. Returns whether to call it again,
    /// after the actions have been executed.
    pub(crate) fn advance_monitoring(&mut self, context: &mut DetectorContext) -> bool {
        if context.shutdown.is_closing() {
            return false;
        }
        let is_finalizing = !context.shutdown.is_open();
        let action = self.ring.advance_monitoring(is_finalizing, |rank| context.get_status(rank));
        match action {
            Some(action) => self.apply_ring_action(action, context),
            None if is_finalizing => {}
            None => self.send_ring_records(context),
        }
        action.is_some()
    }

    /// Takes one step toward having this rank's exit recorded. Returns whether to call it again.
    pub(crate) fn advance_exit_record(&mut self, context: &mut DetectorContext) -> bool {
        let action = self.ring.advance_exit_record(|rank| context.get_status(rank));
        action.map(|action| self.apply_ring_action(action, context)).is_some()
    }

    /// Whether this rank may close its connections, once both `advance_*` methods return false.
    pub(crate) fn can_close(&mut self, now: Instant, context: &DetectorContext) -> bool {
        self.ring.can_close(|rank| context.get_status(rank))
            || now >= *self.exit_record_deadline.get_or_insert(now + EXIT_RECORD_TIMEOUT)
    }

    /// Handles a MONITOR, RING_RECORDS, EXIT_NOTIFICATION or EXIT_ACK frame.
    pub(crate) fn on_ring_frame(
        &mut self,
        peer: Rank,
        ControlHeader { kind, id, value }: ControlHeader,
    ) -> Result<(), ProtocolError> {
        match kind {
            wire::MONITOR => self.ring.set_monitor(peer),
            wire::EXIT_NOTIFICATION => self.ring.record_exit(peer),
            wire::EXIT_ACK => self.ring.acknowledge_exit_record(),
            _ => self
                .ring
                .merge_word(id, value)
                .ok_or_else(|| ProtocolError::new(format_args!("RING_RECORDS frame has word {id} with value {value:#x}, which names ranks outside the job")))?,
        }
        Ok(())
    }

    fn apply_ring_action(&mut self, action: RingAction, context: &mut DetectorContext) {
        match action {
            RingAction::Connect(rank) => context.connect(rank),
            RingAction::StartMonitoring(rank) => {
                context.monitor(rank);
                context.send_control(rank, wire::MONITOR, 0, 0);
                self.propagate_failures(context);
            }
            RingAction::ReportFailed(rank) => self.suspect_peer(rank, context),
            RingAction::RequestRecord(rank) => {
                context.monitor(rank);
                self.send_ring_records(context);
                context.send_control(rank, wire::EXIT_NOTIFICATION, 0, 0);
                context.actions.push(FailureAction::ExpectReply(rank));
            }
        }
    }

    fn send_ring_records(&mut self, context: &mut DetectorContext) {
        let monitor = self.ring.monitor();
        if self.is_live_peer(monitor, context) {
            // The monitor skips a rank with the `PASSED` flag, so it needs the notifications first.
            self.send_failures(monitor, context);
            while let Some((index, bits)) = self.ring.pop_unsent_word() {
                context.send_control(monitor, wire::RING_RECORDS, index, bits);
            }
        }
    }
}
