//! The channels of a few ranks on one thread, over loopback.

use std::time::Duration;

use super::*;
use crate::Secret;

const NO_PROBES: Duration = Duration::from_secs(3000);

struct TestRank {
    oob: OobChannels,
    /// The reasons of the received `Failed` messages, and the causes of the losses.
    failures: Vec<String>,
    losses: Vec<ChannelLoss>,
    wakeup_count: usize,
}

impl TestRank {
    fn progress(&mut self) {
        for token in self.oob.epoll.poll_ready() {
            match token {
                CONNECTOR_TOKEN => {
                    for (id, outcome) in self.oob.progress_connector() {
                        self.on_outcome(id, outcome);
                    }
                }
                WAKEUP_TOKEN => {
                    self.oob.discard_wakeups();
                    self.wakeup_count += 1;
                }
                peer => {
                    while let Some(result) = self.oob.recv_message(Rank(peer as u32)) {
                        match result {
                            Ok(OobMessage::Failed(reason)) => self.failures.push(reason),
                            Ok(_) => panic!("unexpected message from rank {peer}"),
                            Err(loss) => self.losses.push(loss),
                        }
                    }
                }
            }
        }
    }

    fn on_outcome(&mut self, id: ConnectionId, outcome: ConnectOutcome) {
        match (id.channel, outcome) {
            (ConnectionId::DATA, ConnectOutcome::Connected(socket)) => {
                self.oob.add_channel(id.peer, socket, || Ok(())).unwrap()
            }
            (_, outcome) => {
                if let Some(RedialFailure::Lost(loss)) = self.oob.finish_redial(id, outcome) {
                    self.losses.push(loss);
                }
            }
        }
    }

    fn count_sockets(&self) -> usize {
        self.oob.channels.values().filter(|channel| channel.socket.is_some()).count()
    }
}

/// Connects rank 0 to all others. No wireup is complete.
fn connect_star(size: usize, max_sockets: usize, keepalive_timeout: Duration) -> Vec<TestRank> {
    let open = |rank| {
        let context = RankContext::new(rank, size, Default::default()).unwrap();
        let oob = OobChannels::open(&context, Arc::new(Epoll::new().unwrap()), Some(max_sockets));
        TestRank { oob: oob.unwrap(), failures: Vec::new(), losses: Vec::new(), wakeup_count: 0 }
    };
    let mut ranks: Vec<_> = Rank::iter_all(size).map(open).collect();
    let addresses: Vec<_> = ranks.iter().map(|rank| rank.oob.connector.format_address()).collect();
    let secret = Secret::generate().unwrap();
    let peers = PeerAddresses { secret, addresses: Vec::new(), keepalive_timeout };
    for rank in &mut ranks {
        rank.oob.start(&peers, addresses.iter().map(|address| Some(address.as_str())));
    }
    ranks[1..].iter_mut().for_each(|rank| rank.oob.connect(Rank(0)));
    wait_until(&mut ranks, |ranks| {
        ranks[0].count_sockets() == size - 1 && ranks.iter().all(|rank| rank.count_sockets() > 0)
    });
    ranks
}

fn connect_and_release(size: usize, keepalive_timeout: Duration) -> Vec<TestRank> {
    let mut ranks = connect_star(size, 0, keepalive_timeout);
    for peer in Rank::iter_all(size).skip(1) {
        ranks[0].oob.finish_wireup(peer);
        ranks[peer.index()].oob.finish_wireup(Rank(0));
    }
    wait_until(&mut ranks, |ranks| ranks.iter().all(|rank| rank.count_sockets() == 0));
    ranks
}

#[track_caller]
fn wait_until(ranks: &mut [TestRank], mut predicate: impl FnMut(&mut [TestRank]) -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !predicate(ranks) {
        assert!(Instant::now() < deadline, "the condition did not hold within 60 s");
        ranks.iter_mut().for_each(TestRank::progress);
        std::thread::yield_now();
    }
}

#[test]
fn sockets_beyond_the_limit_are_released_once_both_ends_have_finished_wireup() {
    let mut ranks = connect_star(6, 2, NO_PROBES);
    Rank::iter_all(6).skip(1).for_each(|peer| ranks[0].oob.finish_wireup(peer));
    wait_until(&mut ranks, |ranks| ranks[0].oob.open_count == 5);
    ranks[1..].iter_mut().for_each(|rank| rank.oob.finish_wireup(Rank(0)));
    wait_until(&mut ranks, |ranks| {
        ranks.iter().map(TestRank::count_sockets).eq([2, 0, 0, 0, 1, 1])
    });
    assert!(ranks.iter().all(|rank| rank.losses.is_empty()));
}

#[test]
fn released_peer_is_woken_without_a_socket() {
    let mut ranks = connect_and_release(2, NO_PROBES);
    assert!(ranks[0].oob.send_wakeup(Rank(1)));
    wait_until(&mut ranks, |ranks| ranks[1].wakeup_count == 1);
    assert_eq!(ranks[0].oob.get_state(Rank(1)), Some(State::Released));
}

#[test]
fn message_of_removed_channel_is_delivered_from_any_state() {
    for state in [State::Releasing, State::Released] {
        let mut ranks = connect_star(2, 0, NO_PROBES);
        ranks[0].oob.finish_wireup(Rank(1));
        ranks[1].oob.finish_wireup(Rank(0));
        wait_until(&mut ranks, |ranks| ranks[0].oob.get_state(Rank(1)) == Some(state));
        ranks[0].oob.send_message(Rank(1), OobMessage::Failed("reason".into()));
        ranks[0].oob.remove_channel(Rank(1));
        wait_until(&mut ranks, |ranks| ranks[1].losses.len() == 1);
        assert_eq!(ranks[1].failures, ["reason"]);
        assert!(ranks[0].oob.channels.is_empty() && ranks[0].losses.is_empty());
    }
}

#[test]
fn retained_socket_reports_an_exit_before_or_after_the_dial() {
    let mut ranks = connect_and_release(3, NO_PROBES);
    ranks[0].oob.retain_socket(Rank(1));
    wait_until(&mut ranks, |ranks| ranks[0].oob.open_count == 1);
    ranks.truncate(1);
    ranks[0].oob.retain_socket(Rank(2));
    wait_until(&mut ranks, |ranks| ranks[0].losses.len() == 2);
    assert!(ranks[0].losses.iter().all(|loss| !loss.is_unreachable));
}

#[test]
fn delayed_dial_releases_an_idle_socket() {
    let mut ranks = connect_star(3, 1, NO_PROBES);
    for peer in [Rank(1), Rank(2)] {
        ranks[peer.index()].oob.finish_wireup(Rank(0));
        ranks[0].oob.finish_wireup(peer);
    }
    wait_until(&mut ranks, |ranks| ranks[0].count_sockets() == 1);
    let delay = ConnectOutcome::Delayed(Error::new(ErrorKind::System, "EMFILE"));
    ranks[0].on_outcome(ConnectionId { peer: Rank(1), channel: 1 }, delay);
    wait_until(&mut ranks, |ranks| ranks[0].count_sockets() == 0);
}

#[test]
fn dial_timeout_is_a_loss_only_if_the_socket_is_retained() {
    let (mut ranks, id) =
        (connect_and_release(2, NO_PROBES), ConnectionId { peer: Rank(1), channel: 1 });
    let create_timeout = || ConnectOutcome::Failed(Error::new(ErrorKind::TimedOut, "no answer"));
    let oob = &mut ranks[0].oob;
    assert!(oob.dial_next_probe());
    assert!(matches!(oob.finish_redial(id, create_timeout()), Some(RedialFailure::Unanswered)));
    assert!(
        oob.get_state(id.peer) == Some(State::Released) && oob.probes.get_next_time().is_some()
    );
    oob.retain_socket(id.peer);
    let failure = oob.finish_redial(id, create_timeout());
    assert!(matches!(failure, Some(RedialFailure::Lost(loss)) if loss.is_unreachable));
}

#[test]
fn probes_leave_a_live_peer_connected_and_detect_its_exit() {
    let mut ranks = connect_and_release(2, Duration::from_millis(10));
    wait_until(&mut ranks, |ranks| ranks[0].oob.channels[&Rank(1)].generation >= 10);
    assert!(ranks.iter().all(|rank| rank.losses.is_empty()));
    ranks.truncate(1);
    wait_until(&mut ranks, |ranks| ranks[0].losses.len() == 1);
}

#[test]
fn ranks_that_shut_down_together_reopen_a_bounded_number_of_sockets() {
    const SIZE: usize = SHUTDOWN_SOCKET_COUNT + 4;
    let mut ranks = connect_and_release(SIZE, NO_PROBES);
    ranks[1].oob.progress_shutdown();
    wait_until(&mut ranks, |ranks| {
        for peer in ranks[0].oob.progress_shutdown() {
            ranks[0].oob.remove_channel(peer);
        }
        assert!(ranks[0].oob.active_peers.len() <= SHUTDOWN_SOCKET_COUNT + 1);
        ranks[0].oob.channels.is_empty() && ranks[1..].iter().all(|rank| rank.losses.len() == 1)
    });
    assert!(ranks[0].losses.is_empty());
}
