//! Failure detection along the ring of ranks. This module does no I/O.
//!
//! A refused connection does not show whether a rank has finalized or failed. So each rank is
//! *monitored* by the nearest live rank below it, which stays connected to it. A finalizing rank
//! has its monitor record the exit, and the records are forwarded down the ring to all ranks. When
//! a monitored rank fails, its monitor connects to the ranks above it in order. A rank that refuses
//! the connection and has no record has failed too.
//!
//! | Flag of a rank | Meaning |
//! |---|---|
//! | `FINALIZED` | It has exited normally |
//! | `PASSED` | It has exited, any failure is reported, and the next live rank has a new monitor |

use std::collections::{BTreeMap, BTreeSet};

use farside_core::Rank;

use crate::engine::connection::PeerStatus;

const FINALIZED: u64 = 1;
const PASSED: u64 = 2;
const FLAG_BITS: u32 = 2;
const RANKS_PER_WORD: u32 = u64::BITS / FLAG_BITS;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RingAction {
    Connect(Rank),
    /// Notify the rank that this rank is its monitor.
    StartMonitoring(Rank),
    ReportFailed(Rank),
    /// Ask the rank to record that this rank finalizes.
    RequestRecord(Rank),
}

pub(crate) struct Ring {
    rank: Rank,
    size: u32,
    /// The flags of [`RANKS_PER_WORD`] ranks, by word index. Absent words are zero.
    words: BTreeMap<u32, u64>,
    /// The indices of the words that `monitor` lacks.
    unsent_words: BTreeSet<u32>,
    monitor: Rank,
    monitored: Rank,
    /// The distance to the next rank to examine. All ranks at smaller distances have exited.
    cursor: u32,
    /// Whether the rank at `cursor` has lost its monitor to a failure.
    is_orphaned: bool,
    exit_record: ExitRecord,
}

/// The progress of having this rank's exit recorded by its monitor.
#[derive(Default)]
struct ExitRecord {
    /// Whether the monitor has failed, so that the ranks below it are tried in order.
    is_searching: bool,
    has_contacted_monitor: bool,
    is_requested: bool,
    is_recorded: bool,
}

impl Ring {
    pub(crate) fn new(rank: Rank, size: usize) -> Self {
        let size = size as u32;
        Self {
            rank,
            size,
            words: BTreeMap::new(),
            unsent_words: BTreeSet::new(),
            monitor: Rank((rank.0 + size - 1) % size),
            monitored: Rank((rank.0 + 1) % size),
            cursor: 1,
            is_orphaned: false,
            exit_record: ExitRecord::default(),
        }
    }

    pub(crate) fn monitor(&self) -> Rank {
        self.monitor
    }

    pub(crate) fn monitored(&self) -> Rank {
        self.monitored
    }

    fn get_rank_above(&self, distance: u32) -> Rank {
        Rank((self.rank.0 + distance) % self.size)
    }

    fn get_distance_to(&self, rank: Rank) -> u32 {
        (rank.0 + self.size - self.rank.0) % self.size
    }

    fn has_flag(&self, rank: Rank, flags: u64) -> bool {
        let word = self.words.get(&(rank.0 / RANKS_PER_WORD)).unwrap_or(&0);
        word >> (rank.0 % RANKS_PER_WORD * FLAG_BITS) & flags != 0
    }

    fn set_flag(&mut self, rank: Rank, flag: u64) {
        self.merge_word(rank.0 / RANKS_PER_WORD, flag << (rank.0 % RANKS_PER_WORD * FLAG_BITS));
    }

    /// Merges flags from another rank into word `index`. Returns false if `index` is out of range.
    pub(crate) fn merge_word(&mut self, index: u32, bits: u64) -> bool {
        if index >= self.size.div_ceil(RANKS_PER_WORD) {
            return false;
        }
        let word = self.words.entry(index).or_default();
        self.unsent_words.extend((bits & !*word != 0).then_some(index));
        *word |= bits;
        true
    }

    pub(crate) fn record_exit(&mut self, rank: Rank) {
        self.set_flag(rank, FINALIZED);
    }

    /// The next word to send to the monitor, with its index.
    pub(crate) fn pop_unsent_word(&mut self) -> Option<(u32, u64)> {
        self.unsent_words.pop_first().map(|index| (index, self.words[&index]))
    }

    /// Each new monitor is farther below than the last, so a late frame from an old one is ignored.
    pub(crate) fn set_monitor(&mut self, monitor: Rank) {
        if self.get_distance_to(monitor) < self.get_distance_to(self.monitor) {
            self.monitor = monitor;
            self.unsent_words = self.words.keys().copied().collect();
            self.exit_record =
                ExitRecord { is_searching: self.exit_record.is_searching, ..ExitRecord::default() };
        }
    }

    pub(crate) fn acknowledge_exit_record(&mut self) {
        self.exit_record.is_recorded = true;
    }

    /// Returns the next action toward monitoring the nearest live rank above. If `is_finalizing`,
    /// it only examines ranks whose monitor has failed.
    pub(crate) fn advance_monitoring(
        &mut self,
        is_finalizing: bool,
        get_status: impl Fn(Rank) -> PeerStatus,
    ) -> Option<RingAction> {
        while self.cursor < self.size {
            let rank = self.get_rank_above(self.cursor);
            match get_status(rank) {
                _ if self.has_flag(rank, PASSED) => {}
                PeerStatus::Alive => return self.start_monitoring(rank),
                PeerStatus::Failed => self.is_orphaned |= rank == self.monitored,
                status if status == PeerStatus::Finalized || self.has_flag(rank, FINALIZED) => {
                    self.is_orphaned = false
                }
                PeerStatus::Unconnected if self.is_orphaned || !is_finalizing => {
                    return Some(RingAction::Connect(rank));
                }
                PeerStatus::Refused if self.is_orphaned => {
                    self.cursor += 1;
                    return Some(RingAction::ReportFailed(rank));
                }
                // Its monitor has finalized, possibly at the same time as `rank`.
                PeerStatus::Refused => {}
                _ => return None,
            }
            self.cursor += 1;
        }
        None
    }

    fn start_monitoring(&mut self, rank: Rank) -> Option<RingAction> {
        self.is_orphaned = false;
        let previous = std::mem::replace(&mut self.monitored, rank);
        for distance in self.get_distance_to(previous)..self.cursor {
            self.set_flag(self.get_rank_above(distance), PASSED);
        }
        (previous != rank).then_some(RingAction::StartMonitoring(rank))
    }

    /// Returns the next action of a finalizing rank toward having its exit recorded.
    pub(crate) fn advance_exit_record(
        &mut self,
        get_status: impl Fn(Rank) -> PeerStatus,
    ) -> Option<RingAction> {
        while !self.exit_record.is_recorded {
            let (monitor, is_known_exited) =
                (self.monitor, self.has_flag(self.monitor, FINALIZED | PASSED));
            let exit_record = &mut self.exit_record;
            match get_status(monitor) {
                _ if monitor == self.rank => exit_record.is_recorded = true,
                PeerStatus::Delayed => exit_record.is_recorded = true,
                PeerStatus::Finalized
                    if exit_record.has_contacted_monitor || !exit_record.is_searching =>
                {
                    exit_record.is_recorded = true
                }
                status @ (PeerStatus::Alive | PeerStatus::Connecting) => {
                    exit_record.has_contacted_monitor = true;
                    let is_due = status == PeerStatus::Alive
                        && !std::mem::replace(&mut exit_record.is_requested, true);
                    return is_due.then_some(RingAction::RequestRecord(monitor));
                }
                PeerStatus::Unconnected if !is_known_exited => {
                    return Some(RingAction::Connect(monitor));
                }
                _ => {
                    exit_record.is_searching = true;
                    self.set_monitor(Rank((monitor.0 + self.size - 1) % self.size));
                }
            }
        }
        None
    }

    /// Whether this rank may close its connections, once both `advance_*` methods return `None`.
    pub(crate) fn can_close(&self, get_status: impl Fn(Rank) -> PeerStatus) -> bool {
        let is_examining = self.is_orphaned
            && self.cursor < self.size
            && get_status(self.get_rank_above(self.cursor)) == PeerStatus::Connecting;
        self.exit_record.is_recorded && !is_examining
    }
}

#[cfg(test)]
mod tests {
    use super::RingAction::*;
    use super::*;
    use crate::engine::connection::PeerStatus::*;

    /// Calls `advance` until it returns `None`. Connecting to rank `r` results in `outcomes[r]`.
    fn collect_actions(
        statuses: &mut [PeerStatus],
        outcomes: &[PeerStatus],
        mut advance: impl FnMut(&dyn Fn(Rank) -> PeerStatus) -> Option<RingAction>,
    ) -> Vec<RingAction> {
        let mut actions = Vec::new();
        while let Some(action) = advance(&|rank| statuses[rank.index()]) {
            if let Connect(rank) = action {
                statuses[rank.index()] = outcomes[rank.index()];
            }
            actions.push(action);
        }
        actions
    }

    /// The actions of rank 0 of 5, once rank 1 has `status`. Ranks 2 and 3 refuse connections.
    fn collect_monitoring_actions(
        ring: &mut Ring,
        status: PeerStatus,
        is_finalizing: bool,
    ) -> Vec<RingAction> {
        let mut statuses = [Alive, status, Unconnected, Unconnected, Unconnected];
        let outcomes = [Alive, Alive, Refused, Refused, Alive];
        let mut actions = collect_actions(&mut statuses, &outcomes, |get_status| {
            ring.advance_monitoring(is_finalizing, get_status)
        });
        actions.retain(|action| !matches!(action, Connect(_)));
        actions
    }

    #[test]
    fn ranks_that_exit_with_failed_monitor_are_failed() {
        for is_finalizing in [false, true] {
            let actions =
                collect_monitoring_actions(&mut Ring::new(Rank(0), 5), Failed, is_finalizing);
            assert_eq!(
                actions,
                [ReportFailed(Rank(2)), ReportFailed(Rank(3)), StartMonitoring(Rank(4))]
            );
        }
    }

    #[test]
    fn ranks_that_exit_after_finalized_monitor_are_finalized() {
        assert_eq!(
            collect_monitoring_actions(&mut Ring::new(Rank(0), 5), Finalized, false),
            [StartMonitoring(Rank(4))]
        );
        assert_eq!(collect_monitoring_actions(&mut Ring::new(Rank(0), 5), Finalized, true), []);
    }

    #[test]
    fn records_of_failed_monitor_identify_finalized_ranks() {
        let (mut failed_monitor, mut ring) = (Ring::new(Rank(1), 5), Ring::new(Rank(0), 5));
        failed_monitor.record_exit(Rank(2));
        let action = failed_monitor
            .advance_monitoring(false, |rank| if rank.0 == 2 { Finalized } else { Alive });
        assert_eq!(action, Some(StartMonitoring(Rank(3))));
        while let Some((index, bits)) = failed_monitor.pop_unsent_word() {
            assert!(ring.merge_word(index, bits));
        }
        assert_eq!(
            collect_monitoring_actions(&mut ring, Failed, false),
            [ReportFailed(Rank(3)), StartMonitoring(Rank(4))]
        );
        assert!(!ring.merge_word(1, FINALIZED));
    }

    #[test]
    fn finalizing_rank_replaces_failed_monitor() {
        let (mut ring, mut statuses) =
            (Ring::new(Rank(4), 5), [Unconnected, Finalized, Unconnected, Failed, Alive]);
        let outcomes = [Alive, Alive, Refused, Alive, Alive];
        let actions = collect_actions(&mut statuses, &outcomes, |get_status| {
            ring.advance_exit_record(get_status)
        });
        assert_eq!(actions, [Connect(Rank(2)), Connect(Rank(0)), RequestRecord(Rank(0))]);
        assert!(!ring.can_close(|_| Alive));
        ring.acknowledge_exit_record();
        assert!(ring.can_close(|_| Alive));
    }

    #[test]
    fn ranks_that_finalize_together_make_no_connection() {
        let mut ring = Ring::new(Rank(4), 5);
        assert_eq!(ring.advance_exit_record(|_| Finalized), None);
        assert!(ring.can_close(|_| Finalized));
    }
}
