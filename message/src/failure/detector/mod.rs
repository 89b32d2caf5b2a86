//! Decides which ranks have failed, and which ranks to notify. It does no I/O: each method updates
//! the [`Connection`]s and returns [`FailureAction`]s through a [`DetectorContext`].
//!
//! Each rank [monitors](super::ring) the next live rank. A rank `r` that detects a failure sends
//! FAILURE_NOTIFICATION to the *overlay* ranks `(r + 2^k) mod N`. Each receiver forwards it and
//! connects to the reported rank. It marks that rank failed only if its own connection fails, so a
//! rank counts as failed only where it can no longer have any effect.
//!
//! | The connection closes | Peer is not suspected | Peer is suspected |
//! |---|---|---|
//! | After DISCONNECT | As that frame says | The same |
//! | With `PeerLeft` from the transport: refused, or a clean exit | `PeerLeft` | `PeerFailed` |
//! | With any other error | `PeerFailed` | `PeerFailed` |
//!
//! `PeerLeft` is corrected to `PeerFailed` if the launcher reports the failure later, or if the
//! peer becomes suspected and was never connected.

mod monitoring;
#[cfg(test)]
mod tests;

use std::time::Instant;

use farside_core::{Error, ErrorKind, Rank};
use rustc_hash::FxHashMap;

use crate::engine::connection::{
    Connection, Connections, PeerExit, PeerStatus, closed_error, is_failure,
};
use crate::engine::result::OpId;
use crate::engine::wire;
use crate::failure::ring::Ring;
use crate::failure::shutdown::Shutdown;
use crate::group::Group;

/// Receives the rank that aborted the job, and the exit code.
pub(crate) type AbortCallback = Box<dyn FnOnce(Rank, u8) + Send>;

/// What the engine must do for the detector.
#[derive(Debug)]
pub(crate) enum FailureAction {
    /// Dial the rank. Its connection is already in the `Connecting` state.
    Connect(Rank),
    /// Have the transport report the rank's exit at once, even if its connection is idle.
    Monitor(Rank),
    SendControl {
        peer: Rank,
        kind: u32,
        id: u32,
        value: u64,
    },
    ExpectReply(Rank),
    /// Fail the receives that depend on the rank.
    HandleExit(PeerExit),
    /// Complete this failure wait.
    CompleteWait(OpId),
}

/// The detector's view of the engine during one call, and the actions that result.
pub(crate) struct DetectorContext<'a> {
    connections: &'a mut dyn Connections,
    shutdown: &'a Shutdown,
    actions: Vec<FailureAction>,
}

pub(crate) struct FailureDetector {
    /// Whether `exits` has a failure. Every send and receive of a collective tests it.
    has_failures: bool,
    rank: Rank,
    job_size: usize,
    /// Append-only, in order of detection.
    exits: Vec<PeerExit>,
    /// The ranks whose failure was detected or reported. Append-only.
    reported_failures: Vec<Rank>,
    records: FxHashMap<Rank, PeerRecord>,
    waits: FxHashMap<OpId, FailureWait>,
    ring: Ring,
    exit_record_deadline: Option<Instant>,
    /// The origin and the exit code of the first abort.
    abort: Option<(Rank, u8)>,
    abort_callback: Option<AbortCallback>,
}

#[derive(Clone, Copy, Default)]
struct PeerRecord {
    /// Whether an exit without DISCONNECT counts as a failure.
    is_suspected: bool,
    is_failed_by_launcher: bool,
    /// Whether the peer is in `reported_failures`.
    is_reported: bool,
    /// Whether the peer is in `exits`.
    has_exited: bool,
    /// How many entries of `reported_failures` have been sent to the peer.
    notifications_sent: usize,
}

/// An operation that completes once more than `known_count` ranks of `group` have failed.
struct FailureWait {
    group: Group,
    known_count: usize,
}

impl<'a> DetectorContext<'a> {
    pub(crate) fn new(connections: &'a mut dyn Connections, shutdown: &'a Shutdown) -> Self {
        Self { connections, shutdown, actions: Vec::new() }
    }

    /// Returns the actions in order, but each `Connect` first: any other action may send to its rank.
    pub(crate) fn into_actions(mut self) -> Vec<FailureAction> {
        self.actions.sort_by_key(|action| !matches!(action, FailureAction::Connect(_)));
        self.actions
    }

    fn get_connection(&self, rank: Rank) -> &Connection {
        self.connections.get_connection(rank)
    }

    fn get_status(&self, rank: Rank) -> PeerStatus {
        self.get_connection(rank).get_status()
    }

    fn connect(&mut self, rank: Rank) {
        if self.connections.get_connection_mut(rank).start_connect() {
            self.actions.push(FailureAction::Connect(rank));
        }
    }

    /// Connects unless this rank is finalizing. Returns whether new operations with `rank` can start.
    fn try_connect(&mut self, rank: Rank) -> bool {
        self.shutdown.is_open() && {
            self.connect(rank);
            self.get_connection(rank).is_open()
        }
    }

    fn monitor(&mut self, rank: Rank) {
        if self.get_connection(rank).accepts_frames() {
            self.actions.push(FailureAction::Monitor(rank));
        }
    }

    fn send_control(&mut self, peer: Rank, kind: u32, id: u32, value: u64) {
        self.actions.push(FailureAction::SendControl { peer, kind, id, value });
    }
}

impl FailureDetector {
    pub(crate) fn new(rank: Rank, job_size: usize) -> Self {
        Self {
            has_failures: false,
            rank,
            job_size,
            exits: Vec::new(),
            reported_failures: Vec::new(),
            records: FxHashMap::default(),
            waits: FxHashMap::default(),
            ring: Ring::new(rank, job_size),
            exit_record_deadline: None,
            abort: None,
            abort_callback: None,
        }
    }

    #[inline]
    pub(crate) fn has_failures(&self) -> bool {
        self.has_failures
    }

    /// The append-only log of the ranks that have finalized or failed.
    pub(crate) fn exits(&self) -> &[PeerExit] {
        &self.exits
    }

    fn get_record(&mut self, rank: Rank) -> &mut PeerRecord {
        self.records.entry(rank).or_default()
    }

    fn get_rank_above(&self, distance: usize) -> Rank {
        Rank(((self.rank.index() + distance) % self.job_size) as u32)
    }

    /// The distances to the ranks that are monitored from the start. Adjacent ranks often fail
    /// together with their node, so the opposite rank is monitored too.
    fn get_monitored_distances(&self) -> [usize; 2] {
        [1, self.job_size / 2]
    }

    /// Call at start-up. The monitored ranks always send DISCONNECT, so they can be suspected.
    pub(crate) fn monitor_neighbors(&mut self, context: &mut DetectorContext) {
        for distance in self.get_monitored_distances() {
            self.suspect_peer(self.get_rank_above(distance), context);
        }
    }

    /// Call before finalizing, so that the ranks that monitor this one receive its DISCONNECT.
    pub(crate) fn connect_to_monitors(&mut self, context: &mut DetectorContext) {
        for distance in self.get_monitored_distances() {
            context.try_connect(self.get_rank_above(self.job_size - distance));
        }
    }

    /// Handles a DISCONNECT frame, whose reason `error` describes.
    pub(crate) fn on_disconnect(
        &mut self,
        peer: Rank,
        error: Error,
        context: &mut DetectorContext,
    ) {
        if context.connections.get_connection_mut(peer).on_disconnect(error.clone()) {
            self.record_exit(peer, error, context);
        }
    }

    pub(crate) fn on_protocol_error(
        &mut self,
        peer: Rank,
        error: Error,
        context: &mut DetectorContext,
    ) {
        if context.connections.get_connection_mut(peer).on_protocol_error(error.clone()) {
            self.record_exit(peer, error, context);
        }
    }

    /// A peer that finalizes while its connection is delayed cannot send DISCONNECT. So it is no
    /// longer suspected, unless its failure has been reported.
    pub(crate) fn on_connect_delayed(&mut self, peer: Rank) {
        let record = self.get_record(peer);
        record.is_suspected &= record.is_reported;
    }

    /// Classifies the transport's `reason`, and returns the error for the operations with `peer`.
    /// Call [`FailureDetector::on_operations_failed`] once they have been failed.
    pub(crate) fn on_connection_closed(
        &mut self,
        peer: Rank,
        reason: &Error,
        context: &mut DetectorContext,
    ) -> Error {
        let connection = context.connections.get_connection_mut(peer);
        let known_error = connection.get_error().cloned();
        if let Some(error) =
            known_error.or_else(|| context.shutdown.is_closing().then(closed_error))
        {
            connection.close(error.clone());
            return error;
        }
        let is_suspected = self.get_record(peer).is_suspected;
        let (kind, description) = match reason.kind() {
            kind @ ErrorKind::PeerLeft(_) if !is_suspected => (kind, "has exited"),
            _ if connection.was_connected() || is_suspected => {
                (ErrorKind::PeerFailed(peer.index()), "has failed")
            }
            _ => (ErrorKind::PeerFailed(peer.index()), "is unreachable"),
        };
        let error = Error::new(kind, format_args!("{peer} {description}: {reason}"));
        connection.close(error.clone());
        self.record_exit(peer, error.clone(), context);
        error
    }

    /// Call once the connection to `peer` is closed, and no operation with it is pending.
    pub(crate) fn on_operations_failed(&mut self, peer: Rank, context: &mut DetectorContext) {
        if is_fenced_failure(context.get_connection(peer)) {
            self.complete_waits(context);
        }
        self.reclassify_exit(peer, context);
    }

    /// Handles a FAILURE_NOTIFICATION for `rank`, which must be in the job.
    pub(crate) fn on_failure_notification(&mut self, rank: Rank, context: &mut DetectorContext) {
        self.suspect_peer(rank, context);
        if self.record_reported_failure(rank) {
            self.propagate_failures(context);
        }
    }

    /// The launcher has seen `rank` exit without finalizing, possibly together with its monitors.
    pub(crate) fn on_launcher_report(&mut self, rank: Rank, context: &mut DetectorContext) {
        self.get_record(rank).is_failed_by_launcher = true;
        self.suspect_peer(rank, context);
    }

    fn suspect_peer(&mut self, rank: Rank, context: &mut DetectorContext) {
        self.get_record(rank).is_suspected = true;
        context.try_connect(rank);
        context.monitor(rank);
        self.reclassify_exit(rank, context);
    }

    /// Corrects `PeerLeft` to `PeerFailed`. A refused connection does not show how a rank exited.
    fn reclassify_exit(&mut self, rank: Rank, context: &mut DetectorContext) {
        let record = *self.get_record(rank);
        let connection = context.connections.get_connection_mut(rank);
        let kind = connection.get_closed_error().map(Error::kind);
        if kind == Some(ErrorKind::PeerLeft(rank.index()))
            && (record.is_failed_by_launcher || record.is_suspected && !connection.was_connected())
        {
            let error =
                Error::new(ErrorKind::PeerFailed(rank.index()), format_args!("{rank} has failed"));
            connection.close(error.clone());
            self.record_exit(rank, error, context);
            self.complete_waits(context);
        }
    }

    fn record_exit(&mut self, peer: Rank, error: Error, context: &mut DetectorContext) {
        let is_correction = std::mem::replace(&mut self.get_record(peer).has_exited, true);
        let exit = PeerExit { peer, error, is_correction };
        if exit.is_failure() {
            self.has_failures = true;
            self.record_reported_failure(peer);
        }
        self.exits.push(exit.clone());
        context.actions.push(FailureAction::HandleExit(exit));
        // Even after a normal exit: `peer` may not have forwarded the notifications that it got.
        self.propagate_failures(context);
    }

    /// Returns whether it is the first report for `rank`.
    fn record_reported_failure(&mut self, rank: Rank) -> bool {
        let is_new = !std::mem::replace(&mut self.get_record(rank).is_reported, true);
        self.reported_failures.extend(is_new.then_some(rank));
        is_new
    }

    fn propagate_failures(&mut self, context: &mut DetectorContext) {
        let is_full_overlay = !self.reported_failures.is_empty();
        let mut neighbors = self.connect_overlay_neighbors(is_full_overlay, context);
        // A finalizing rank has no overlay, so it relies on these.
        if !context.shutdown.is_closing() {
            let ring_neighbors = [self.ring.monitor(), self.ring.monitored()];
            neighbors.extend(
                ring_neighbors.into_iter().filter(|&rank| self.is_live_peer(rank, context)),
            );
        }
        for peer in neighbors {
            self.send_failures(peer, context);
        }
    }

    fn is_live_peer(&self, rank: Rank, context: &DetectorContext) -> bool {
        rank != self.rank && context.get_status(rank) == PeerStatus::Alive
    }

    /// Sends `peer` the notifications that this rank has not sent to it before.
    fn send_failures(&mut self, peer: Rank, context: &mut DetectorContext) {
        let count = self.reported_failures.len();
        let sent_count = std::mem::replace(&mut self.get_record(peer).notifications_sent, count);
        for failed_rank in &self.reported_failures[sent_count..] {
            context.send_control(peer, wire::FAILURE_NOTIFICATION, failed_rank.0, 0);
        }
    }

    /// Connects to the first live rank from distance 1 on and, if `is_full_overlay`, from each
    /// distance 2^k on. Returns those ranks.
    fn connect_overlay_neighbors(
        &self,
        is_full_overlay: bool,
        context: &mut DetectorContext,
    ) -> Vec<Rank> {
        let size = if context.shutdown.is_open() { self.job_size } else { 0 };
        let powers =
            (0..size.next_power_of_two().ilog2()).filter(|&power| power == 0 || is_full_overlay);
        let find_neighbor = |power: u32| {
            let mut candidates = (1 << power..size).map(|distance| self.get_rank_above(distance));
            candidates.find(|&rank| context.try_connect(rank))
        };
        powers.filter_map(find_neighbor).collect()
    }

    /// Returns the ranks of `group` that have failed, and whose connection is closed.
    pub(crate) fn list_failed_ranks(
        &self,
        group: &Group,
        connections: &dyn Connections,
    ) -> Vec<usize> {
        if self.has_failures { list_fenced_failures(group, connections) } else { Vec::new() }
    }

    /// Has operation `id` completed once more than `known_count` ranks of `group` have failed.
    pub(crate) fn add_wait(&mut self, id: OpId, group: Group, known_count: usize) {
        self.waits.insert(id, FailureWait { group, known_count });
    }

    pub(crate) fn remove_wait(&mut self, id: OpId) {
        self.waits.remove(&id);
    }

    fn complete_waits(&mut self, context: &mut DetectorContext) {
        let completed = self.waits.extract_if(|_, wait| {
            list_fenced_failures(&wait.group, context.connections).len() > wait.known_count
        });
        context.actions.extend(completed.map(|(id, _)| FailureAction::CompleteWait(id)));
    }

    pub(crate) fn is_aborted(&self) -> bool {
        self.abort.is_some()
    }

    /// Sends ABORT to the overlay and to every connected rank. Only the first abort has an effect.
    pub(crate) fn on_abort(&mut self, origin: Rank, code: u8, context: &mut DetectorContext) {
        if self.is_aborted() {
            return;
        }
        self.abort = Some((origin, code));
        self.connect_overlay_neighbors(true, context);
        for peer in Rank::iter_all(self.job_size) {
            if context.get_connection(peer).accepts_frames() {
                context.send_control(peer, wire::ABORT, origin.0, code.into());
            }
        }
    }

    pub(crate) fn set_abort_callback(&mut self, callback: AbortCallback) {
        self.abort_callback = Some(callback);
    }

    /// Returns the call of the abort callback, once there is both a callback and an abort.
    pub(crate) fn take_abort_call(&mut self) -> Option<Box<dyn FnOnce() + Send>> {
        let (origin, code) = self.abort?;
        let callback = self.abort_callback.take()?;
        Some(Box::new(move || callback(origin, code)))
    }
}

/// Whether the peer has failed, and can no longer send frames or access this rank's memory.
fn is_fenced_failure(connection: &Connection) -> bool {
    connection.get_closed_error().is_some_and(is_failure)
}

fn list_fenced_failures(group: &Group, connections: &dyn Connections) -> Vec<usize> {
    let has_failed =
        |&rank: &usize| is_fenced_failure(connections.get_connection(group.get_job_rank(rank)));
    (0..group.size()).filter(has_failed).collect()
}
