use std::collections::VecDeque;
use std::sync::mpsc::channel;

use super::monitoring::EXIT_RECORD_TIMEOUT;
use super::*;
use crate::engine::connection::peer_left_error;
use crate::engine::wire::ControlHeader;
use crate::failure::shutdown::ExitReason;

impl Connections for Vec<Connection> {
    fn get_connection(&self, rank: Rank) -> &Connection {
        &self[rank.index()]
    }

    fn get_connection_mut(&mut self, rank: Rank) -> &mut Connection {
        &mut self[rank.index()]
    }
}

/// One rank's detector, and the state that the engine would pass to it.
struct TestRank {
    detector: FailureDetector,
    connections: Vec<Connection>,
    shutdown: Shutdown,
}

impl TestRank {
    fn new(rank: u32, job_size: usize, connected_ranks: &[u32]) -> Self {
        let mut connections: Vec<_> = (0..job_size).map(|_| Connection::default()).collect();
        for &peer in connected_ranks.iter().chain([&rank]) {
            connections[peer as usize].on_connected();
        }
        let detector = FailureDetector::new(Rank(rank), job_size);
        Self { detector, connections, shutdown: Shutdown::default() }
    }

    fn run<R>(
        &mut self,
        f: impl FnOnce(&mut FailureDetector, &mut DetectorContext) -> R,
    ) -> Vec<FailureAction> {
        let mut context = DetectorContext::new(&mut self.connections, &self.shutdown);
        f(&mut self.detector, &mut context);
        context.into_actions()
    }

    /// Closes the connection to `peer`, for which the transport reports an error of `kind`.
    fn close(&mut self, peer: u32, kind: fn(usize) -> ErrorKind) -> Vec<FailureAction> {
        let reason = Error::new(kind(peer as usize), "closed");
        self.run(|detector, context| {
            detector.on_connection_closed(Rank(peer), &reason, context);
            detector.on_operations_failed(Rank(peer), context);
        })
    }

    fn notify(&mut self, failed_rank: u32) -> Vec<FailureAction> {
        self.run(|detector, context| detector.on_failure_notification(Rank(failed_rank), context))
    }

    fn list_failed_ranks(&self) -> Vec<usize> {
        let group = Group::for_job(self.detector.rank, self.detector.job_size);
        self.detector.list_failed_ranks(&group, &self.connections)
    }
}

/// Returns the destinations of the frames of `expected_kind`.
fn list_destinations(actions: &[FailureAction], expected_kind: u32) -> Vec<u32> {
    let get_destination = |action: &FailureAction| match *action {
        FailureAction::SendControl { peer, kind, .. } if kind == expected_kind => Some(peer.0),
        _ => None,
    };
    actions.iter().filter_map(get_destination).collect()
}

#[test]
fn failure_is_sent_once_to_overlay_and_monitor() {
    let mut rank = TestRank::new(0, 16, &[2, 15]);
    let actions = rank.close(2, ErrorKind::PeerFailed);
    // Rank 3 replaces the failed rank at distance 2.
    assert_eq!(list_destinations(&actions, wire::FAILURE_NOTIFICATION), [1, 3, 4, 8, 15]);
    assert!(actions[..4].iter().all(|action| matches!(action, FailureAction::Connect(_))));
    assert!(matches!(&actions[4], FailureAction::HandleExit(exit) if exit.is_failure()));
    assert_eq!(rank.list_failed_ranks(), [2]);
    assert!(rank.notify(2).is_empty());
}

#[test]
fn notification_is_forwarded_but_only_own_connection_marks_failure() {
    let mut rank = TestRank::new(0, 8, &[]);
    let actions = rank.notify(5);
    assert!(matches!(actions[0], FailureAction::Connect(Rank(5))));
    assert_eq!(list_destinations(&actions, wire::FAILURE_NOTIFICATION), [1, 2, 4]);
    assert!(!rank.detector.has_failures());
    rank.close(5, ErrorKind::PeerLeft);
    assert_eq!(rank.list_failed_ranks(), [5]);
}

#[test]
fn notifications_are_resent_when_an_overlay_neighbor_exits() {
    let mut rank = TestRank::new(0, 8, &[4]);
    rank.notify(7);
    let actions = rank.run(|detector, context| {
        detector.on_disconnect(Rank(4), peer_left_error(Rank(4)), context)
    });
    assert_eq!(list_destinations(&actions, wire::FAILURE_NOTIFICATION), [5]);
}

#[test]
fn refused_connection_becomes_failure_once_reported() {
    let mut rank = TestRank::new(0, 8, &[]);
    rank.close(5, ErrorKind::PeerLeft);
    assert!(!rank.detector.has_failures());
    rank.notify(5);
    let exits = rank.detector.exits().iter().map(|exit| (exit.is_failure(), exit.is_correction));
    assert!(exits.eq([(false, false), (true, true)]));
}

#[test]
fn only_launcher_overrides_a_disconnect() {
    let mut rank = TestRank::new(0, 4, &[1]);
    rank.run(FailureDetector::monitor_neighbors);
    rank.run(|detector, context| {
        detector.on_disconnect(Rank(1), peer_left_error(Rank(1)), context)
    });
    rank.close(1, ErrorKind::PeerFailed);
    rank.notify(1);
    assert!(!rank.detector.has_failures());
    rank.run(|detector, context| detector.on_launcher_report(Rank(1), context));
    assert_eq!(rank.list_failed_ranks(), [1]);
}

#[test]
fn monitored_rank_without_disconnect_has_failed_unless_connect_was_delayed() {
    let mut rank = TestRank::new(0, 8, &[]);
    rank.run(FailureDetector::monitor_neighbors);
    rank.detector.on_connect_delayed(Rank(1));
    rank.close(1, ErrorKind::PeerLeft);
    rank.close(4, ErrorKind::PeerLeft);
    assert_eq!(rank.list_failed_ranks(), [4]);
}

#[test]
fn closing_rank_detects_no_failures() {
    let mut rank = TestRank::new(0, 4, &[1]);
    rank.shutdown.start_finalize(ExitReason::Success);
    rank.shutdown.start_closing();
    assert!(rank.close(1, ErrorKind::PeerFailed).is_empty());
    assert!(rank.detector.exits().is_empty());
}

#[test]
fn wait_completes_once_a_new_failure_in_its_group_is_fenced() {
    let mut rank = TestRank::new(0, 4, &[1, 2, 3]);
    let job = Group::for_job(Rank(0), 4);
    let subgroup = job.create_subgroup(&[0, 3]).unwrap();
    for (id, group, known_count) in [(0, &job, 0), (1, &job, 1), (2, &subgroup, 0), (3, &job, 0)] {
        rank.detector.add_wait(OpId(id), group.clone(), known_count);
    }
    rank.detector.remove_wait(OpId(3));
    let list_completed = |actions: Vec<FailureAction>| -> Vec<OpId> {
        let get_id = |action| match action {
            FailureAction::CompleteWait(id) => Some(id),
            _ => None,
        };
        actions.into_iter().filter_map(get_id).collect()
    };
    let error = ExitReason::Panicked.to_error(Rank(1));
    let actions = rank.run(|detector, context| detector.on_disconnect(Rank(1), error, context));
    assert_eq!(list_completed(actions), [], "rank 1 can still send frames");
    for (peer, expected) in [(1, 0), (2, 1), (3, 2)] {
        assert_eq!(list_completed(rank.close(peer, ErrorKind::PeerFailed)), [OpId(expected)]);
    }
}

#[test]
fn first_abort_is_forwarded_and_reaches_a_later_callback() {
    let (mut rank, (sender, receiver)) = (TestRank::new(0, 8, &[7]), channel());
    let actions = rank.run(|detector, context| detector.on_abort(Rank(7), 9, context));
    assert_eq!(list_destinations(&actions, wire::ABORT), [0, 1, 2, 4, 7]);
    assert!(rank.run(|detector, context| detector.on_abort(Rank(1), 2, context)).is_empty());
    assert!(rank.detector.take_abort_call().is_none());
    rank.detector
        .set_abort_callback(Box::new(move |rank, code| sender.send((rank, code)).unwrap()));
    rank.detector.take_abort_call().unwrap()();
    assert_eq!(receiver.try_recv(), Ok((Rank(7), 9)));
}

#[test]
fn finalizing_rank_waits_for_its_monitor_until_the_timeout() {
    let (mut rank, start) = (TestRank::new(1, 4, &[0]), Instant::now());
    rank.shutdown.start_finalize(ExitReason::Success);
    let actions = rank.run(FailureDetector::advance_exit_record);
    assert_eq!(list_destinations(&actions, wire::EXIT_NOTIFICATION), [0]);
    rank.run(|detector, context| {
        assert!(!detector.can_close(start, context));
        assert!(detector.can_close(start + EXIT_RECORD_TIMEOUT, context));
    });
}

/// Kills the ranks of `failed_mask` in a simulated job, and delivers all frames and connection
/// events. Returns the surviving ranks.
fn simulate_failures(job_size: u32, failed_mask: u32) -> Vec<TestRank> {
    let has_failed = |rank: Rank| failed_mask >> rank.0 & 1 == 1;
    let mut ranks: Vec<_> =
        (0..job_size).map(|rank| TestRank::new(rank, job_size as usize, &[])).collect();
    let mut queue = VecDeque::new();
    for source in (0..job_size).map(Rank).filter(|&rank| !has_failed(rank)) {
        let actions = ranks[source.index()].run(FailureDetector::monitor_neighbors);
        queue.extend(actions.into_iter().map(|action| (source, action)));
    }
    while let Some((source, action)) = queue.pop_front() {
        let results = match action {
            FailureAction::Connect(peer) if has_failed(peer) => {
                vec![(source, ranks[source.index()].close(peer.0, ErrorKind::PeerLeft))]
            }
            FailureAction::Connect(peer) => {
                ranks[source.index()].connections[peer.index()].on_connected();
                ranks[peer.index()].connections[source.index()].on_connected();
                vec![(source, Vec::new()), (peer, Vec::new())]
            }
            FailureAction::SendControl { peer, .. } if has_failed(peer) => continue,
            FailureAction::SendControl { peer, kind: wire::FAILURE_NOTIFICATION, id, .. } => {
                vec![(peer, ranks[peer.index()].notify(id))]
            }
            FailureAction::SendControl { peer, kind, id, value } => {
                let header = ControlHeader { kind, id, value };
                assert!(ranks[peer.index()].detector.on_ring_frame(source, header).is_ok());
                vec![(peer, Vec::new())]
            }
            _ => continue,
        };
        for (rank, mut actions) in results {
            actions.extend(
                ranks[rank.index()]
                    .run(|detector, context| while detector.advance_monitoring(context) {}),
            );
            queue.extend(actions.into_iter().map(|action| (rank, action)));
        }
    }
    ranks.retain(|rank| !has_failed(rank.detector.rank));
    ranks
}

#[test]
fn every_survivor_detects_every_set_of_failures() {
    for job_size in 2..=7 {
        for failed_mask in 0..1 << job_size {
            let expected: Vec<_> =
                (0..job_size as usize).filter(|rank| failed_mask >> rank & 1 == 1).collect();
            for survivor in simulate_failures(job_size, failed_mask) {
                let rank = survivor.detector.rank;
                assert_eq!(survivor.list_failed_ranks(), expected, "{rank} of {job_size}");
            }
        }
    }
}
