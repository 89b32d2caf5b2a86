//! The communicators of this rank: which can still receive, and from which ranks. No I/O.
//!
//! A communicator's id is the greatest of its ranks' proposals, and each later proposal of a rank
//! exceeds every id that the rank has. So an unknown id below all open proposals was dropped, and
//! any other unknown id belongs to a communicator that is still being created.
//!
//! | State of an id | `ref_count` | An unexpected message is | Next state |
//! |---|---|---|---|
//! | Future | No entry | Queued | Live, on `acquire` |
//! | Live | Above 0 | Queued | Retired or dropped, on the last `release` |
//! | Retired | 0 | Rejected | Dropped, once no receive from any source is posted on it |
//! | Dropped | No entry | Rejected | |

use std::collections::VecDeque;

use farside_core::{Error, ErrorKind, Rank, Result};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{TrafficClass, get_class, get_communicator_id};
use crate::engine::connection::PeerExit;
use crate::group::Group;
use crate::protocol::collective_table::CollectiveTable;

pub(crate) struct ContextTable {
    /// The context for which `check_any_source` last succeeded. The exit of any rank clears it.
    any_source_checked: Option<u64>,
    collectives: CollectiveTable,
    by_id: FxHashMap<u64, CommunicatorState>,
    rank: Rank,
    job_size: u64,
    /// The next proposal is `(proposal_round + 1) * job_size + rank`, which is unique in the job.
    proposal_round: u64,
    /// In ascending order.
    open_proposals: VecDeque<u64>,
    retired_ids: Vec<u64>,
}

struct CommunicatorState {
    group: Group,
    /// The number of `Communicator`s that use the id. Each counts until its collectives complete.
    ref_count: usize,
    /// Whether a receive from any source has been posted, which may outlive the last reference.
    has_any_source_receives: bool,
    /// The distance in `group` from this rank to the result of `get_monitored_source`.
    monitored_distance: usize,
    /// How many entries of the job's exit log have been applied to the two fields below.
    seen_exit_count: usize,
    /// The number of members that have finalized or failed.
    exited_count: usize,
    /// The errors of the members that have failed, in order of detection.
    failures: Vec<Error>,
    /// How many of `failures` have been reported to receives from any source.
    reported_count: usize,
    /// How many receives got the latest report, and have not been dropped.
    report_holder_count: usize,
}

/// Whether a receive can still be posted on a context.
pub(crate) enum ContextStatus<'a> {
    /// The communicator is live, or has yet to be created.
    Accepting,
    Dropped,
    /// It is a collective context, and a member has failed with this error.
    Failed(&'a Error),
}

/// The state of a communicator's id after [`ContextTable::release`].
#[derive(Debug, PartialEq)]
pub(crate) enum ReleaseResult {
    Live,
    /// Includes the number of retired ids.
    Retired(usize),
    Dropped,
}

impl ContextTable {
    pub(crate) fn new(rank: Rank, job_size: usize) -> Self {
        Self {
            any_source_checked: None,
            collectives: CollectiveTable::default(),
            by_id: FxHashMap::default(),
            rank,
            job_size: job_size as u64,
            proposal_round: 0,
            open_proposals: VecDeque::new(),
            retired_ids: Vec::new(),
        }
    }

    /// The sequence numbers and active collectives of all communicators.
    #[inline]
    pub(crate) fn collectives(&self) -> &CollectiveTable {
        &self.collectives
    }

    #[inline]
    pub(crate) fn collectives_mut(&mut self) -> &mut CollectiveTable {
        &mut self.collectives
    }

    /// Returns a communicator id that no other rank proposes. It is open until it is withdrawn.
    pub(crate) fn propose_id(&mut self) -> u64 {
        let proposal = self.get_next_proposal();
        self.proposal_round += 1;
        self.open_proposals.push_back(proposal);
        proposal
    }

    fn get_next_proposal(&self) -> u64 {
        (self.proposal_round + 1) * self.job_size + u64::from(self.rank.0)
    }

    pub(crate) fn withdraw_proposal(&mut self, proposal: u64) {
        let proposals = &mut self.open_proposals;
        if proposals.pop_front_if(|oldest| *oldest == proposal).is_none()
            && let Ok(index) = proposals.binary_search(&proposal)
        {
            proposals.remove(index);
        }
    }

    /// Adds a reference to the communicator of `context`. The first one creates its entry.
    pub(crate) fn acquire(&mut self, context: u64, group: &Group) {
        let id = get_communicator_id(context);
        let communicator = self.by_id.entry(id).or_insert_with(|| {
            self.proposal_round = (id / self.job_size).max(self.proposal_round);
            CommunicatorState {
                group: group.clone(),
                ref_count: 0,
                has_any_source_receives: false,
                monitored_distance: 1,
                seen_exit_count: 0,
                exited_count: 0,
                failures: Vec::new(),
                reported_count: 0,
                report_holder_count: 0,
            }
        });
        communicator.ref_count += 1;
    }

    pub(crate) fn release(&mut self, context: u64) -> ReleaseResult {
        let id = get_communicator_id(context);
        let communicator = self.by_id.get_mut(&id).expect("`acquire` precedes `release`");
        communicator.ref_count -= 1;
        if communicator.ref_count > 0 {
            ReleaseResult::Live
        } else if communicator.has_any_source_receives {
            self.retired_ids.push(id);
            ReleaseResult::Retired(self.retired_ids.len())
        } else {
            self.by_id.remove(&id);
            ReleaseResult::Dropped
        }
    }

    /// Drops the retired communicators, except those that one of `posted_contexts` belongs to.
    pub(crate) fn drop_retired(&mut self, posted_contexts: impl Iterator<Item = u64>) {
        let used_ids: FxHashSet<_> = posted_contexts.map(get_communicator_id).collect();
        for id in self.retired_ids.extract_if(.., |id| !used_ids.contains(id)) {
            self.by_id.remove(&id);
        }
    }

    pub(crate) fn get_status(&self, context: u64) -> ContextStatus<'_> {
        let id = get_communicator_id(context);
        let min_future_id =
            || self.open_proposals.front().copied().unwrap_or_else(|| self.get_next_proposal());
        match self.by_id.get(&id) {
            None if id >= min_future_id() => ContextStatus::Accepting,
            None | Some(CommunicatorState { ref_count: 0, .. }) => ContextStatus::Dropped,
            Some(communicator) => communicator
                .get_collective_failure(context)
                .map_or(ContextStatus::Accepting, ContextStatus::Failed),
        }
    }

    pub(crate) fn get_group(&self, context: u64) -> Option<&Group> {
        Some(&self.by_id.get(&get_communicator_id(context))?.group)
    }

    /// Returns the ids of the live and the retired communicators.
    pub(crate) fn list_ids(&self) -> Vec<u64> {
        self.by_id.keys().copied().collect()
    }

    fn get_mut(&mut self, context: u64) -> Option<&mut CommunicatorState> {
        self.by_id.get_mut(&get_communicator_id(context))
    }

    /// Fails if `context` is a collective context and `exits` has the failure of a member. Only
    /// some ranks may have completed their last collective, so none can rely on the next one.
    pub(crate) fn check_collective(&mut self, context: u64, exits: &[PeerExit]) -> Result<()> {
        let Some(communicator) = self.get_mut(context) else { return Ok(()) };
        communicator.apply_exits(exits);
        communicator.get_collective_failure(context).cloned().map_or(Ok(()), Err)
    }

    /// Whether [`ContextTable::check_any_source`] is known to succeed for `context`.
    #[inline]
    pub(crate) fn is_any_source_checked(&self, context: u64) -> bool {
        self.any_source_checked == Some(context)
    }

    pub(crate) fn invalidate_any_source_check(&mut self) {
        self.any_source_checked = None;
    }

    /// Checks whether a receive from any source may be posted on `context`. It fails once after new
    /// failures of members, and always once all other members have exited.
    pub(crate) fn check_any_source(&mut self, context: u64, exits: &[PeerExit]) -> Result<()> {
        let communicator =
            self.get_mut(context).expect("an id is live or retired while it has receives");
        communicator.apply_exits(exits);
        communicator.report_new_failure()?;
        communicator.check_has_source()?;
        communicator.has_any_source_receives = true;
        self.any_source_checked = Some(context);
        Ok(())
    }

    /// Returns the member that this rank must be connected to while it receives from any source.
    /// Failures are propagated, but only a connection shows that the last member has finalized.
    pub(crate) fn get_monitored_source(&self, context: u64) -> Option<Rank> {
        let CommunicatorState { group, monitored_distance, .. } =
            self.by_id.get(&get_communicator_id(context))?;
        (*monitored_distance < group.size())
            .then(|| group.get_job_rank((group.rank() + monitored_distance) % group.size()))
    }

    /// Advances to the next member, after the monitored source has exited.
    pub(crate) fn skip_monitored_source(&mut self, context: u64) {
        if let Some(communicator) = self.get_mut(context) {
            communicator.monitored_distance += 1;
        }
    }

    /// Counts a receive that got the error of `check_any_source`. Returns the number of the report.
    pub(crate) fn add_report_holder(&mut self, context: u64) -> usize {
        self.get_mut(context).map_or(0, |communicator| {
            communicator.report_holder_count += 1;
            communicator.reported_count
        })
    }

    /// Uncounts such a receive, which was dropped. Returns true if no receive holds `report` any
    /// more, in which case `check_any_source` reports that failure again.
    pub(crate) fn remove_report_holder(&mut self, context: u64, report: usize) -> bool {
        let Some(communicator) = self.get_mut(context) else { return false };
        if communicator.reported_count != report {
            return false;
        }
        communicator.report_holder_count = communicator.report_holder_count.saturating_sub(1);
        if communicator.report_holder_count > 0 {
            return false;
        }
        communicator.reported_count = report.saturating_sub(1);
        true
    }
}

impl CommunicatorState {
    /// Applies the new entries of `exits`, the job's append-only exit log.
    fn apply_exits(&mut self, exits: &[PeerExit]) {
        let new_exits = &exits[std::mem::replace(&mut self.seen_exit_count, exits.len())..];
        for exit in new_exits.iter().filter(|exit| self.group.contains(exit.peer)) {
            self.exited_count += usize::from(!exit.is_correction);
            self.failures.extend(exit.is_failure().then(|| exit.error.clone()));
        }
    }

    fn get_collective_failure(&self, context: u64) -> Option<&Error> {
        self.failures.first().filter(|_| get_class(context) == TrafficClass::Collective)
    }

    /// Returns the first unreported failure as an error, and marks all failures as reported.
    fn report_new_failure(&mut self) -> Result<()> {
        let first_new = std::mem::replace(&mut self.reported_count, self.failures.len());
        let Some(failure) = self.failures.get(first_new) else { return Ok(()) };
        self.report_holder_count = 0;
        Err(failure.clone())
    }

    /// Fails if there are other members, and all of them have exited.
    fn check_has_source(&self) -> Result<()> {
        if self.exited_count == 0 || self.exited_count + 1 < self.group.size() {
            return Ok(());
        }
        Err(self.failures.last().cloned().unwrap_or_else(|| {
            let member = self.group.get_job_rank(usize::from(self.group.rank() == 0));
            Error::new(ErrorKind::PeerLeft(member.index()), "cannot receive from any source: all other ranks of the communicator have finalized")
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::ContextStatus::*;
    use super::*;
    use crate::context_id::{from_communicator_id, with_class};

    const CONTEXT: u64 = 5 << 3;
    const COLLECTIVE: u64 = with_class(CONTEXT, TrafficClass::Collective);

    /// The table of rank 1 of 4, with a communicator of ranks 1, 2 and 3 on `CONTEXT`.
    fn create_table() -> ContextTable {
        let mut table = ContextTable::new(Rank(1), 4);
        table.acquire(CONTEXT, &Group::for_job(Rank(1), 4).create_subgroup(&[1, 2, 3]).unwrap());
        table
    }

    fn create_exit(kind: fn(usize) -> ErrorKind, rank: u32) -> PeerExit {
        let error = Error::new(kind(rank as usize), "exited");
        PeerExit { peer: Rank(rank), error, is_correction: false }
    }

    fn check_any_source(table: &mut ContextTable, exits: &[PeerExit]) -> Option<ErrorKind> {
        table.check_any_source(CONTEXT, exits).err().map(|error| error.kind())
    }

    #[test]
    fn proposals_are_unique_and_exceed_every_acquired_id() {
        let mut tables = [0, 1, 2].map(|rank| ContextTable::new(Rank(rank), 3));
        assert_eq!(tables.each_mut().map(ContextTable::propose_id), [3, 4, 5]);
        tables[0].acquire(from_communicator_id(302), &Group::for_job(Rank(0), 3));
        assert_eq!(tables.each_mut().map(ContextTable::propose_id), [303, 7, 8]);
    }

    #[test]
    fn unknown_id_is_dropped_only_below_all_open_proposals() {
        let mut table = ContextTable::new(Rank(1), 4);
        let (first, second) = (table.propose_id(), table.propose_id());
        assert!(matches!(table.get_status(from_communicator_id(first - 1)), Dropped));
        assert!(matches!(table.get_status(from_communicator_id(first)), Accepting));
        table.withdraw_proposal(first);
        assert!(matches!(table.get_status(from_communicator_id(first)), Dropped));
        assert!(matches!(table.get_status(from_communicator_id(second)), Accepting));
    }

    #[test]
    fn last_release_drops_the_communicator() {
        let mut table = create_table();
        table.acquire(COLLECTIVE, &Group::for_job(Rank(1), 4));
        assert_eq!(table.release(CONTEXT), ReleaseResult::Live);
        assert!(matches!(table.get_status(CONTEXT), Accepting));
        assert_eq!(table.release(COLLECTIVE), ReleaseResult::Dropped);
        assert!(matches!(table.get_status(CONTEXT), Dropped));
    }

    #[test]
    fn retired_communicator_stays_while_a_receive_is_posted() {
        let mut table = create_table();
        assert_eq!(check_any_source(&mut table, &[]), None);
        assert_eq!(table.release(CONTEXT), ReleaseResult::Retired(1));
        assert!(matches!(table.get_status(CONTEXT), Dropped));
        table.drop_retired([CONTEXT].into_iter());
        assert!(table.get_group(CONTEXT).is_some());
        table.drop_retired([0].into_iter());
        assert!(table.get_group(CONTEXT).is_none());
    }

    #[test]
    fn only_failure_of_a_member_fails_collectives() {
        let mut table = create_table();
        let exits = [
            create_exit(ErrorKind::PeerFailed, 0),
            create_exit(ErrorKind::PeerLeft, 2),
            create_exit(ErrorKind::PeerFailed, 3),
        ];
        assert!(table.check_collective(COLLECTIVE, &exits[..2]).is_ok());
        let error = table.check_collective(COLLECTIVE, &exits).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PeerFailed(3));
        assert!(matches!(table.get_status(COLLECTIVE), Failed(_)));
        for context in [CONTEXT, with_class(CONTEXT, TrafficClass::Recovery)] {
            assert!(table.check_collective(context, &exits).is_ok());
            assert!(matches!(table.get_status(context), Accepting));
        }
    }

    #[test]
    fn any_source_fails_once_per_failure_and_always_without_sources() {
        let mut table = create_table();
        let exits = [create_exit(ErrorKind::PeerFailed, 2), create_exit(ErrorKind::PeerLeft, 3)];
        let results = [1, 1, 2, 2].map(|len| check_any_source(&mut table, &exits[..len]));
        let failed = Some(ErrorKind::PeerFailed(2));
        assert_eq!(results, [failed, None, failed, failed]);

        let exits = [2, 3].map(|rank| create_exit(ErrorKind::PeerLeft, rank));
        assert_eq!(check_any_source(&mut create_table(), &exits), Some(ErrorKind::PeerLeft(2)));
    }

    #[test]
    fn corrected_exit_counts_once() {
        let correction = PeerExit { is_correction: true, ..create_exit(ErrorKind::PeerFailed, 2) };
        let (mut table, exits) =
            (create_table(), [create_exit(ErrorKind::PeerLeft, 2), correction]);
        assert_eq!(check_any_source(&mut table, &exits), Some(ErrorKind::PeerFailed(2)));
        assert_eq!(check_any_source(&mut table, &exits), None);
    }

    #[test]
    fn failure_is_reported_again_once_all_holders_are_dropped() {
        let (mut table, exits) = (create_table(), [create_exit(ErrorKind::PeerFailed, 2)]);
        assert!(check_any_source(&mut table, &exits).is_some());
        let reports = [(); 2].map(|()| table.add_report_holder(CONTEXT));
        assert!(!table.remove_report_holder(CONTEXT, reports[0]));
        assert_eq!(check_any_source(&mut table, &exits), None);
        assert!(table.remove_report_holder(CONTEXT, reports[1]));
        assert_eq!(check_any_source(&mut table, &exits), Some(ErrorKind::PeerFailed(2)));
    }

    #[test]
    fn monitored_source_is_each_other_member_in_order() {
        let mut table = create_table();
        for expected in [Some(Rank(2)), Some(Rank(3)), None] {
            assert_eq!(table.get_monitored_source(CONTEXT), expected);
            table.skip_monitored_source(CONTEXT);
        }
    }
}
