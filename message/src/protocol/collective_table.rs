//! The collectives that this rank has started and completed, for mismatch detection.

use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use farside_core::{Error, Rank};
use slab::Slab;

use crate::signature::{CollectiveSignature, NUMBER_MASK};

/// A wait is stalled if two consecutive scans find it. A query then adds about 0.1% to its time.
const SCAN_INTERVAL: Duration = Duration::from_millis(10);
/// Added to the interval for each active collective, which bounds the CPU share of the scans.
const SCAN_INTERVAL_PER_ENTRY: Duration = Duration::from_micros(2);
/// Limits the unanswered queries of non-blocking collectives, since peers search them linearly.
const MAX_QUERIES: usize = 64;
/// How many collectives after a failed one scan for its messages. A message that arrives later
/// holds its credit until the communicator is dropped.
const STALE_SCAN_COUNT: u32 = 1024;
const HISTORY_LEN: usize = 16;

/// Identifies a collective on all of its ranks.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct CollectiveId {
    pub(crate) context: u64,
    /// Twice the index in its sequence, plus one in the separate non-blocking sequence.
    pub(crate) number: u64,
}

/// A communicator's entry in the table.
#[derive(Clone, Copy)]
pub(crate) struct SequenceKey(usize);

/// An active collective's entry in the table.
#[derive(Clone, Copy)]
pub(crate) struct ActiveKey(usize);

/// The key of [`CollectiveTable::first_active`].
const FIRST_KEY: usize = usize::MAX;

struct Sequence {
    context: u64,
    /// Indexed by the parity of the number.
    next_numbers: [u64; 2],
    separates_nonblocking: bool,
    /// Counts the communicator, and the collectives that may outlive it.
    ref_count: usize,
}

pub(crate) struct ActiveCollective {
    pub(crate) id: CollectiveId,
    pub(crate) signature: CollectiveSignature,
    /// The first mismatch that was detected.
    pub(crate) mismatch: Option<Error>,
    is_blocking: bool,
    wait: Option<Wait>,
}

#[derive(Clone, Copy)]
struct Wait {
    peer: Rank,
    stage: WaitStage,
    /// Whether the collective will start no more sends or receives.
    is_last_step: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum WaitStage {
    New,
    Scanned,
    Queried,
}

/// A collective with one rank's signature, and the destination or source of the query.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Query {
    pub(crate) peer: Rank,
    pub(crate) id: CollectiveId,
    pub(crate) signature: CollectiveSignature,
}

/// This rank's progress in a collective.
#[derive(Debug, PartialEq)]
pub(crate) enum CollectiveStatus {
    NoCommunicator,
    NotStarted,
    /// The collective may start more sends and receives.
    Running(CollectiveSignature),
    /// The collective has started all its sends and receives, and may be complete.
    AllStarted(CollectiveSignature),
}

pub(crate) struct CollectiveTable {
    sequences: Slab<Sequence>,
    /// Usually only one collective is active. It is stored here, which is cheaper than a slab entry.
    first_active: Option<ActiveCollective>,
    other_active: Slab<ActiveCollective>,
    blocking_count: usize,
    /// A ring buffer of the most recently started collectives. Copying an entry here at completion
    /// would be a wide load after narrow stores, which stalls until the shared-memory stores drain.
    history: [(CollectiveId, CollectiveSignature); HISTORY_LEN],
    started_count: usize,
    next_scan: Option<Instant>,
    /// Peers' queries that cannot be answered yet.
    held_queries: Vec<Query>,
    /// The contexts on which messages of a failed collective may still arrive, each with the number
    /// of its collectives that will still scan for them.
    failed_contexts: Vec<(u64, u32)>,
}

impl Default for CollectiveTable {
    fn default() -> Self {
        Self {
            sequences: Slab::new(),
            first_active: None,
            other_active: Slab::new(),
            blocking_count: 0,
            history: [(CollectiveId::zeroed(), CollectiveSignature::UNKNOWN); HISTORY_LEN],
            started_count: 0,
            next_scan: None,
            held_queries: Vec::new(),
            failed_contexts: Vec::new(),
        }
    }
}

impl CollectiveTable {
    pub(crate) fn add_sequence(&mut self, context: u64) -> SequenceKey {
        let sequence =
            Sequence { context, next_numbers: [0, 1], separates_nonblocking: false, ref_count: 1 };
        SequenceKey(self.sequences.insert(sequence))
    }

    #[inline]
    pub(crate) fn acquire_sequence(&mut self, key: SequenceKey) {
        self.sequences[key.0].ref_count += 1;
    }

    /// Removes a reference. After the last one it removes the sequence, and returns its context.
    #[inline]
    pub(crate) fn release_sequence(&mut self, key: SequenceKey) -> Option<u64> {
        let sequence = &mut self.sequences[key.0];
        sequence.ref_count -= 1;
        (sequence.ref_count == 0).then(|| self.remove_sequence(key))
    }

    #[inline(never)]
    fn remove_sequence(&mut self, key: SequenceKey) -> u64 {
        let context = self.sequences.remove(key.0).context;
        self.failed_contexts.retain(|entry| entry.0 != context);
        context
    }

    pub(crate) fn separate_nonblocking(&mut self, key: SequenceKey) {
        self.sequences[key.0].separates_nonblocking = true;
    }

    /// The number that the next blocking collective gets.
    pub(crate) fn get_next_number(&self, key: SequenceKey) -> u64 {
        self.sequences[key.0].next_numbers[0]
    }

    /// Returns the new collective's key and id, and whether another blocking collective is active
    /// on the same communicator.
    #[inline(always)]
    pub(crate) fn start(
        &mut self,
        key: SequenceKey,
        signature: CollectiveSignature,
        is_blocking: bool,
    ) -> (ActiveKey, CollectiveId, bool) {
        let sequence = &mut self.sequences[key.0];
        let next_number =
            &mut sequence.next_numbers[usize::from(!is_blocking && sequence.separates_nonblocking)];
        let id = CollectiveId { context: sequence.context, number: *next_number };
        *next_number += 2;
        let is_concurrent = is_blocking && self.blocking_count > 0 && self.has_blocking(id.context);
        self.blocking_count += usize::from(is_blocking);
        self.history[self.started_count % HISTORY_LEN] = (id, signature);
        self.started_count = self.started_count.wrapping_add(1);
        let create_entry =
            move || ActiveCollective { id, signature, mismatch: None, is_blocking, wait: None };
        if self.first_active.is_some() {
            return (self.insert_other(create_entry()), id, is_concurrent);
        }
        self.first_active = Some(create_entry());
        (ActiveKey(FIRST_KEY), id, is_concurrent)
    }

    #[inline(never)]
    fn insert_other(&mut self, active: ActiveCollective) -> ActiveKey {
        ActiveKey(self.other_active.insert(active))
    }

    #[inline(never)]
    fn remove_other(&mut self, key: ActiveKey) {
        self.other_active.remove(key.0);
    }

    fn iter_active(&mut self) -> impl Iterator<Item = &mut ActiveCollective> {
        self.first_active.iter_mut().chain(self.other_active.iter_mut().map(|entry| entry.1))
    }

    #[cold]
    fn has_blocking(&mut self, context: u64) -> bool {
        self.iter_active().any(|active| active.is_blocking && active.id.context == context)
    }

    #[inline(always)]
    pub(crate) fn complete(&mut self, key: ActiveKey) -> CollectiveId {
        let ActiveCollective { id, is_blocking, .. } = *self.get_active(key);
        self.blocking_count -= usize::from(is_blocking);
        match key.0 {
            FIRST_KEY => self.first_active = None,
            _ => self.remove_other(key),
        }
        id
    }

    /// Records that the collective is about to wait for an operation with `peer`.
    #[inline]
    pub(crate) fn record_wait(&mut self, key: ActiveKey, peer: Rank, is_last_step: bool) {
        self.get_active(key).wait = Some(Wait { peer, stage: WaitStage::New, is_last_step });
    }

    #[inline]
    pub(crate) fn has_active(&self) -> bool {
        self.first_active.is_some() || !self.other_active.is_empty()
    }

    #[inline(always)]
    pub(crate) fn get_active(&mut self, key: ActiveKey) -> &mut ActiveCollective {
        match key.0 {
            FIRST_KEY => self.first_active.as_mut(),
            index => self.other_active.get_mut(index),
        }
        .expect("the collective is active")
    }

    pub(crate) fn find_active(&mut self, id: CollectiveId) -> Option<&mut ActiveCollective> {
        self.iter_active().find(|active| active.id == id)
    }

    pub(crate) fn get_status(&mut self, id: CollectiveId) -> CollectiveStatus {
        if let Some(active) = self.find_active(id) {
            return match active.wait {
                Some(Wait { is_last_step: true, .. }) => {
                    CollectiveStatus::AllStarted(active.signature)
                }
                _ => CollectiveStatus::Running(active.signature),
            };
        }
        if let Some(&(_, signature)) = self.history.iter().find(|entry| entry.0 == id) {
            return CollectiveStatus::AllStarted(signature);
        }
        match self.get_next_in_sequence(id) {
            Some(next) if id.number < next => {
                CollectiveStatus::AllStarted(CollectiveSignature::UNKNOWN)
            }
            Some(_) => CollectiveStatus::NotStarted,
            None => CollectiveStatus::NoCommunicator,
        }
    }

    fn get_next_in_sequence(&self, id: CollectiveId) -> Option<u64> {
        let (_, sequence) = self.sequences.iter().find(|entry| entry.1.context == id.context)?;
        Some(sequence.next_numbers[id.number as usize % 2])
    }

    #[inline]
    pub(crate) fn has_held_queries(&self) -> bool {
        !self.held_queries.is_empty()
    }

    pub(crate) fn hold_query(&mut self, query: Query) {
        self.held_queries.push(query);
    }

    pub(crate) fn take_held_queries(&mut self) -> Vec<Query> {
        std::mem::take(&mut self.held_queries)
    }

    pub(crate) fn record_failure(&mut self, id: CollectiveId) {
        if self.get_next_in_sequence(id).is_some() {
            self.failed_contexts.retain(|entry| entry.0 != id.context);
            self.failed_contexts.push((id.context, STALE_SCAN_COUNT));
        }
    }

    #[inline]
    pub(crate) fn has_cleanup_work(&self) -> bool {
        self.held_queries.len() | self.failed_contexts.len() != 0
    }

    /// Whether a collective that completes on `context` must scan for stale messages. If so, the
    /// scan is counted.
    pub(crate) fn start_stale_scan(&mut self, context: u64) -> bool {
        let Some(index) = self.failed_contexts.iter().position(|entry| entry.0 == context) else {
            return false;
        };
        self.failed_contexts[index].1 -= 1;
        self.failed_contexts.retain(|entry| entry.1 > 0);
        true
    }

    /// Whether a message with `tag` belongs to a completed collective.
    pub(crate) fn is_stale(&mut self, context: u64, tag: u32) -> bool {
        let truncated = CollectiveId { context, number: (tag & NUMBER_MASK).into() };
        let Some(next) = self.get_next_in_sequence(truncated) else { return false };
        let age = next.wrapping_sub(truncated.number) & u64::from(NUMBER_MASK);
        (1..=next.min(u64::from(NUMBER_MASK) / 8)).contains(&age)
            && self.find_active(CollectiveId { context, number: next - age }).is_none()
    }

    /// If a scan is due, returns a query for each stalled wait. Also returns the time until the
    /// next scan, if one is needed.
    pub(crate) fn scan(&mut self, now: Instant) -> (Vec<Query>, Option<Duration>) {
        if let Some(next_scan) = self.next_scan.filter(|&next_scan| now < next_scan) {
            return (Vec::new(), Some(next_scan - now));
        }
        let interval = SCAN_INTERVAL + SCAN_INTERVAL_PER_ENTRY * self.other_active.len() as u32;
        self.next_scan = Some(now + interval);
        let is_queried = |active: &ActiveCollective| {
            active.wait.is_some_and(|wait| wait.stage == WaitStage::Queried)
        };
        let queried_count = self.iter_active().filter(|active| is_queried(active)).count();
        let (mut queries, mut needs_scan) = (Vec::new(), false);
        for ActiveCollective { id, signature, is_blocking, wait, .. } in self.iter_active() {
            let Some(Wait { peer, stage, .. }) = wait else { continue };
            match stage {
                WaitStage::New => (*stage, needs_scan) = (WaitStage::Scanned, true),
                WaitStage::Scanned
                    if *is_blocking || queried_count + queries.len() < MAX_QUERIES =>
                {
                    *stage = WaitStage::Queried;
                    queries.push(Query { peer: *peer, id: *id, signature: *signature });
                }
                WaitStage::Scanned | WaitStage::Queried => {}
            }
        }
        (queries, needs_scan.then_some(interval))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::CollectiveKind;

    const BARRIER: CollectiveSignature = CollectiveSignature::new(CollectiveKind::Barrier);

    fn create_table() -> (CollectiveTable, SequenceKey) {
        let mut table = CollectiveTable::default();
        let sequence = table.add_sequence(1);
        (table, sequence)
    }

    #[test]
    fn status_has_signature_until_history_is_overwritten() {
        let ((mut table, sequence), id) = (create_table(), CollectiveId { context: 1, number: 0 });
        assert_eq!(
            table.get_status(CollectiveId { context: 9, number: 0 }),
            CollectiveStatus::NoCommunicator
        );
        assert_eq!(table.get_status(id), CollectiveStatus::NotStarted);
        let key = table.start(sequence, BARRIER, true).0;
        assert_eq!(
            (table.get_status(id), table.is_stale(1, 0)),
            (CollectiveStatus::Running(BARRIER), false)
        );
        table.complete(key);
        assert_eq!(table.get_status(id), CollectiveStatus::AllStarted(BARRIER));
        assert_eq!(
            [0, 1, 2, NUMBER_MASK - 1].map(|tag| table.is_stale(1, tag)),
            [true, false, false, false]
        );
        for _ in 0..HISTORY_LEN {
            let key = table.start(sequence, BARRIER, true).0;
            table.complete(key);
        }
        assert_eq!(
            table.get_status(id),
            CollectiveStatus::AllStarted(CollectiveSignature::UNKNOWN)
        );
    }

    #[test]
    fn sequence_is_removed_with_its_last_reference() {
        let ((mut table, sequence), id) = (create_table(), CollectiveId { context: 1, number: 0 });
        table.acquire_sequence(sequence);
        assert_eq!(table.release_sequence(sequence), None);
        assert_eq!(table.get_status(id), CollectiveStatus::NotStarted);
        assert_eq!(table.release_sequence(sequence), Some(1));
        assert_eq!(table.get_status(id), CollectiveStatus::NoCommunicator);
    }

    #[test]
    fn only_blocking_collectives_of_one_communicator_are_concurrent() {
        let (mut table, sequence) = create_table();
        let other_sequence = table.add_sequence(9);
        table.separate_nonblocking(sequence);
        let calls = [
            (sequence, false),
            (sequence, true),
            (other_sequence, true),
            (sequence, false),
            (sequence, true),
        ];
        let started = calls.map(|(sequence, is_blocking)| {
            let (_, id, is_concurrent) = table.start(sequence, BARRIER, is_blocking);
            (id.number, is_concurrent)
        });
        assert_eq!(started, [(1, false), (0, false), (0, false), (3, false), (2, true)]);
    }

    #[test]
    fn wait_is_queried_once_after_full_interval() {
        let ((mut table, sequence), start) = (create_table(), Instant::now());
        let key = table.start(sequence, BARRIER, true).0;
        table.record_wait(key, Rank(1), false);
        let scans = [0, 5, 11, 30].map(|milliseconds| {
            let (queries, timeout) = table.scan(start + Duration::from_millis(milliseconds));
            (queries.len(), timeout.is_some())
        });
        assert_eq!(scans, [(0, true), (0, true), (1, false), (0, false)]);
    }

    #[test]
    fn query_limit_applies_only_to_nonblocking_collectives() {
        let ((mut table, sequence), start) = (create_table(), Instant::now());
        for index in 0..=2 * MAX_QUERIES {
            let key = table.start(sequence, BARRIER, index == 2 * MAX_QUERIES).0;
            table.record_wait(key, Rank(1), false);
        }
        let counts =
            [0, 1, 2].map(|seconds| table.scan(start + Duration::from_secs(seconds)).0.len());
        assert_eq!(counts, [0, MAX_QUERIES + 1, 0]);
    }
}
