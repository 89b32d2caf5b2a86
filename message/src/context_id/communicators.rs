//! Applies the decisions of the [`ContextTable`](super::table::ContextTable) to posted receives and
//! unexpected messages.

use farside_core::Result;
use rustc_hash::FxHashMap;

use super::table::{ContextStatus, ReleaseResult};
use super::{TrafficClass, get_class, get_communicator_id, list_contexts};
use crate::engine::Engine;
use crate::engine::result::OpId;
use crate::group::Group;
use crate::matching::Pattern;
use crate::matching::message::MessageBody;
use crate::protocol::collective_error::CollectiveError;
use crate::protocol::reject::RejectReason;

impl Engine {
    /// Returns a communicator id to propose. Call [`Engine::withdraw_proposal`] after the agreement.
    pub(crate) fn propose_context_id(&mut self) -> u64 {
        self.contexts.propose_id()
    }

    pub(crate) fn withdraw_proposal(&mut self, proposal: u64) {
        self.contexts.withdraw_proposal(proposal);
    }

    /// Adds a reference to the communicator of `context`, until [`Engine::release_context`].
    pub(crate) fn acquire_context(&mut self, context: u64, group: &Group) {
        self.contexts.acquire(context, group);
    }

    /// Removes a reference. After the last one, messages that match no posted receive are discarded.
    pub(crate) fn release_context(&mut self, context: u64) {
        match self.contexts.release(context) {
            ReleaseResult::Live => return,
            // The scan of all operations is amortized over this many communicators.
            ReleaseResult::Retired(count)
                if count.is_multiple_of(8 + self.operations.capacity() / 16) =>
            {
                let receives = self.list_posted_receives();
                self.contexts.drop_retired(receives.into_iter().map(|(_, context)| context));
            }
            ReleaseResult::Retired(_) | ReleaseResult::Dropped => {}
        }
        if self.matching.has_unexpected() {
            for context in list_contexts(get_communicator_id(context)) {
                let pattern = Pattern::new(context, None, None);
                self.discard_unexpected(&pattern, RejectReason::CommunicatorDropped);
            }
        }
    }

    /// Discards the unexpected messages that `pattern` accepts, and rejects each RTS among them.
    pub(crate) fn discard_unexpected(&mut self, pattern: &Pattern, reason: RejectReason) {
        while let Some((_, message)) = self.take_unexpected(pattern) {
            if let MessageBody::Rts(descriptor, _) = message.body {
                self.send_reject(message.peer, descriptor.id, reason);
            }
        }
    }

    /// Returns why no receive will ever be posted on `context`, or `None` if one may be.
    #[inline]
    pub(crate) fn get_reject_reason(&mut self, context: u64) -> Option<RejectReason> {
        if context == 0 { None } else { self.get_reject_reason_slow(context) }
    }

    #[inline(never)]
    fn get_reject_reason_slow(&self, context: u64) -> Option<RejectReason> {
        match self.contexts.get_status(context) {
            ContextStatus::Accepting => None,
            ContextStatus::Dropped => Some(RejectReason::CommunicatorDropped),
            ContextStatus::Failed(error) => Some(RejectReason::CollectiveError(
                CollectiveError::from_error(error, self.rank_context.rank),
            )),
        }
    }

    pub(crate) fn get_group(&self, context: u64) -> Option<&Group> {
        self.contexts.get_group(context)
    }

    /// Fails if `context` is a collective context, and a member of its communicator has failed.
    #[inline]
    pub(crate) fn check_collective(&mut self, context: u64) -> Result<()> {
        if !self.membership.detector.has_failures() {
            return Ok(());
        }
        self.contexts.check_collective(context, self.membership.detector.exits())
    }

    /// Checks whether a receive from any source may be posted on `context`. It fails once after new
    /// failures of members, and always once all other members have exited.
    #[inline(always)]
    pub(crate) fn check_any_source(&mut self, context: u64) -> Result<()> {
        if self.is_any_source_checked(context) {
            Ok(())
        } else {
            self.check_any_source_slow(context)
        }
    }

    /// Whether [`Engine::check_any_source`] would succeed without side effects.
    #[inline]
    pub(crate) fn is_any_source_checked(&self, context: u64) -> bool {
        self.contexts.is_any_source_checked(context) && self.is_open()
    }

    #[inline(never)]
    fn check_any_source_slow(&mut self, context: u64) -> Result<()> {
        self.check_open()?;
        self.contexts.check_any_source(context, self.membership.detector.exits())?;
        while let Some(source) = self.contexts.get_monitored_source(context)
            && self.ensure_connected(source).is_err()
        {
            self.contexts.skip_monitored_source(context);
        }
        Ok(())
    }

    /// Counts a receive from any source that reports a failure. Returns the number of the report.
    pub(crate) fn add_report_holder(&mut self, context: u64) -> usize {
        self.contexts.add_report_holder(context)
    }

    /// Call when such a receive is dropped. Once all holders of `report` are, other receives get it.
    pub(crate) fn remove_report_holder(&mut self, context: u64, report: usize) {
        if self.contexts.remove_report_holder(context, report) {
            self.fail_dependent_receives();
        }
    }

    /// After a rank has exited: fails the affected receives from any source and of collectives.
    pub(crate) fn fail_dependent_receives(&mut self) {
        self.contexts.invalidate_any_source_check();
        let mut any_source_results = FxHashMap::default();
        for (id, context) in self.list_posted_receives() {
            let result = match self.operations[id].peer() {
                None => any_source_results
                    .entry(context)
                    .or_insert_with(|| self.check_any_source(context))
                    .clone(),
                Some(_) => self.check_collective(context),
            };
            if let Err(error) = result {
                self.record_failure_report(id, context, &error);
                self.fail_receive(id, || error);
            }
        }
    }

    /// After a rank has failed: discards the unexpected messages of its communicators' collectives.
    pub(crate) fn discard_failed_collective_messages(&mut self) {
        let contexts = self.contexts.list_ids().into_iter().flat_map(list_contexts);
        for context in contexts.filter(|&context| get_class(context) == TrafficClass::Collective) {
            if let Err(error) = self.check_collective(context) {
                let error = CollectiveError::from_error(&error, self.rank_context.rank);
                let pattern = Pattern::new(context, None, None);
                self.discard_unexpected(&pattern, RejectReason::CollectiveError(error));
            }
        }
    }

    /// Returns the unmatched receives and probes, each with its context.
    fn list_posted_receives(&mut self) -> Vec<(OpId, u64)> {
        let ids = self.operations.list_pending_ids(|_| true);
        let with_context = |id| Some((id, self.get_posted_pattern(id)?.context()));
        ids.into_iter().filter_map(with_context).collect()
    }
}
