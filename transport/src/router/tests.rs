//! The polling schedule, on routers that are connected within this process.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::poll::NETWORK_POLL_INTERVAL;
use super::*;
use crate::{Builtin, Event, ProviderFilter, RankConfig, RankContext, RdmaSettings};

const TIMEOUT: Duration = Duration::from_secs(60);
/// All frames of a test fit into a ring.
const FRAME_COUNT: u8 = 200;
const PAYLOAD_LEN: usize = 16;

struct TestRank {
    /// Dropped before `payloads`, to which it may write.
    router: Router,
    guard: FrameGuard,
    connection_count: usize,
    /// The sender and the payload of each frame.
    payloads: Vec<(Rank, Box<[u8]>)>,
    fast_frame_count: usize,
    split_frame_count: usize,
    has_partial_frame: bool,
}

impl TestRank {
    /// Polls once, as the engine does.
    fn poll(&mut self) {
        let event = if let Some(frame) = self.router.poll_frame(&mut self.guard) {
            self.fast_frame_count += 1;
            Some(Event::Frame(frame))
        } else if self.router.may_have_events() {
            self.router.poll(&mut self.guard)
        } else {
            None
        };
        match event {
            Some(Event::Frame(frame)) => {
                assert!(!self.has_partial_frame, "a frame overtook Event::PayloadReceived");
                let mut payload = frame.payload().to_vec();
                payload.resize(frame.total_len(), 0);
                let (_, payload) = self.payloads.push_mut((frame.peer(), payload.into()));
                if frame.remaining_len() > 0 {
                    let tail = crate::Span::of_mut(&mut payload[frame.payload().len()..]);
                    // SAFETY: the boxed payload outlives the router, and is read only when
                    // complete.
                    let destination = unsafe { DestinationBuffer::new(tail) };
                    self.router.recv_payload_into(frame.peer(), destination);
                    self.split_frame_count += 1;
                    self.has_partial_frame = true;
                }
            }
            Some(Event::PayloadReceived(_)) => self.has_partial_frame = false,
            Some(Event::Connected(_)) => self.connection_count += 1,
            Some(event) => panic!("unexpected {event:?}"),
            None => {}
        }
    }

    fn poll_until(&mut self, condition: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + TIMEOUT;
        while !condition(self) {
            assert!(Instant::now() < deadline, "only {} frames arrived", self.payloads.len());
            self.poll();
        }
    }

    /// Sends `count` numbered frames to rank 0.
    fn send_frames(&mut self, count: u8) {
        for number in 0..count {
            let payload = [number; PAYLOAD_LEN];
            while self.router.send(Rank(0), b"h", (&payload).into(), SendHint::More)
                == SendStatus::WouldBlock
            {}
        }
        self.router.flush();
    }

    fn assert_received_in_order(&self, sender: Rank, count: u8) {
        let payloads = self.payloads.iter().filter(|(peer, _)| *peer == sender);
        let actual: Vec<_> = payloads.map(|(_, payload)| payload.to_vec()).collect();
        let expected: Vec<_> = (0..count).map(|number| vec![number; PAYLOAD_LEN]).collect();
        assert_eq!(actual, expected);
    }
}

/// Creates a rank for each list of transports, and connects rank 0 to all the others.
fn connect_ranks<const N: usize>(
    builtins: [&[Builtin]; N],
    fault_seed: Option<u64>,
) -> [TestRank; N] {
    let mut transports = std::array::from_fn::<Vec<_>, N, _>(|index| {
        let context = RankContext::new(Rank(index as u32), N, RankConfig::default()).unwrap();
        let open_transport = |builtin: &Builtin| {
            let transport = OpenTransport::open_builtin(
                *builtin,
                &context,
                &RdmaSettings::default(),
                ProviderFilter::Any,
            );
            fault_seed.into_iter().fold(transport.unwrap().0, OpenTransport::with_faults)
        };
        builtins[index].iter().map(open_transport).collect()
    });
    let address_lists = transports.each_mut().map(|transports| {
        transports.iter_mut().map(OpenTransport::format_address).collect::<Vec<_>>().join(";")
    });
    let (address_lists, secret) =
        (address_lists.each_ref().map(String::as_str), Secret::generate().unwrap());
    let mut ranks = std::array::from_fn::<_, N, _>(|index| {
        let (rank, transports) = (Rank(index as u32), std::mem::take(&mut transports[index]));
        TestRank {
            router: Router::new(rank, transports, &address_lists, &secret, TIMEOUT).unwrap(),
            // SAFETY: it is this router's only guard, and frames live only within `TestRank::poll`.
            guard: unsafe { FrameGuard::new() },
            connection_count: 0,
            payloads: Vec::new(),
            fast_frame_count: 0,
            split_frame_count: 0,
            has_partial_frame: false,
        }
    });
    (1..N).for_each(|peer| ranks[0].router.connect(Rank(peer as u32)));
    let deadline = Instant::now() + TIMEOUT;
    while ranks.iter().map(|rank| rank.connection_count).sum::<usize>() < 2 * (N - 1) {
        assert!(Instant::now() < deadline, "the ranks did not connect");
        for rank in &mut ranks {
            rank.router.progress_control();
            rank.poll();
        }
    }
    ranks
}

/// Rank 0 reaches rank 1 by shared memory, and rank 2 by TCP.
fn connect_mixed_ranks(fault_seed: Option<u64>) -> [TestRank; 3] {
    let both = &[Builtin::Shm, Builtin::Tcp];
    connect_ranks([both, both, &[Builtin::Tcp]], fault_seed)
}

#[test]
fn fast_path_returns_every_frame_with_only_shared_memory() {
    let [mut receiver, mut sender] = connect_ranks([&[Builtin::Shm]; 2], None);
    sender.send_frames(FRAME_COUNT);
    (0..FRAME_COUNT).for_each(|_| receiver.poll());
    receiver.assert_received_in_order(Rank(1), FRAME_COUNT);
    assert_eq!(receiver.fast_frame_count, FRAME_COUNT.into());
    assert!(!receiver.router.may_have_events());
}

#[test]
fn fast_path_returns_most_frames_beside_an_idle_network() {
    let [mut receiver, mut local_sender, _remote_sender] = connect_mixed_ranks(None);
    local_sender.send_frames(FRAME_COUNT);
    receiver.router.progress_control();
    (0..FRAME_COUNT).for_each(|_| receiver.poll());
    receiver.assert_received_in_order(Rank(1), FRAME_COUNT);
    let round_count = FRAME_COUNT.div_ceil(NETWORK_POLL_INTERVAL);
    assert_eq!(receiver.fast_frame_count, (FRAME_COUNT - round_count).into());
}

#[test]
fn busy_shared_memory_and_busy_network_alternate() {
    let [mut receiver, mut local_sender, mut remote_sender] = connect_mixed_ranks(None);
    // They are sent in one segment, so they are all buffered once the first has arrived.
    remote_sender.send_frames(20);
    receiver.poll_until(|rank| !rank.payloads.is_empty());
    local_sender.send_frames(FRAME_COUNT);
    (0..2 * 19).for_each(|_| receiver.poll());
    receiver.assert_received_in_order(Rank(1), 19);
    receiver.assert_received_in_order(Rank(2), 20);
}

#[test]
fn fast_path_and_split_frames_keep_order_under_fault_injection() {
    for seed in 0..4 {
        let [mut receiver, mut sender] = connect_ranks([&[Builtin::Shm]; 2], Some(seed));
        assert!(receiver.router.dynamic_transports.is_empty());
        sender.send_frames(FRAME_COUNT);
        receiver.poll_until(|rank| {
            rank.payloads.len() == FRAME_COUNT.into() && !rank.has_partial_frame
        });
        receiver.assert_received_in_order(Rank(1), FRAME_COUNT);
        let (fast_count, split_count) = (receiver.fast_frame_count, receiver.split_frame_count);
        assert!(fast_count >= 50 && split_count >= 3, "{fast_count} fast, {split_count} split");
    }
}

#[test]
fn each_route_has_the_interfaces_of_its_transport() {
    for fault_seed in [None, Some(1)] {
        let [mut rank, ..] = connect_mixed_ranks(fault_seed);
        let routes = [0, 1, 2].map(Rank).map(|peer| {
            let capabilities = rank.router.get_capabilities(peer);
            assert_eq!(capabilities.has_shared_memory, rank.router.shared_memory(peer).is_some());
            assert!(capabilities.rdma.is_none() && rank.router.rdma(peer).is_none());
            (capabilities.name, capabilities.has_shared_memory)
        });
        assert_eq!(routes, [("self", true), ("shm", true), ("tcp", false)]);
    }
}

#[test]
fn wakeup_makes_a_control_fd_readable_until_progress_control() {
    for builtin in [Builtin::Shm, Builtin::Tcp] {
        let mut ranks = connect_ranks([&[builtin]; 2], None);
        for (waker, target) in [(0, 1), (1, 0), (0, 1)] {
            let [control_fds, _] = ranks[target].router.clone_fds().unwrap();
            let poll_control_fd = |tv_sec| {
                let timeout = Timespec { tv_sec, tv_nsec: 0 };
                poll(&mut [PollFd::new(&control_fds[0], PollFlags::IN)], Some(&timeout)) == Ok(1)
            };
            // The keepalive connection of TCP is established after the data connection.
            let deadline = Instant::now() + TIMEOUT;
            while !ranks[waker].router.wake_peer(Rank(target as u32)) {
                assert!(Instant::now() < deadline, "no wake-up was sent on {builtin:?}");
                ranks.iter_mut().for_each(|rank| rank.router.progress_control());
            }
            assert!(poll_control_fd(TIMEOUT.as_secs() as i64));
            // The first call may only complete the handshake.
            (0..2).for_each(|_| ranks[target].router.progress_control());
            assert!(!poll_control_fd(0));
        }
        ranks.iter_mut().for_each(TestRank::poll);
    }
}

#[test]
fn frame_stays_readable_while_the_router_sends() {
    let [mut rank] = connect_ranks([&[]], None);
    rank.send_frames(1);
    let Some(Event::Frame(frame)) = rank.router.poll(&mut rank.guard) else { panic!("no frame") };
    let status = rank.router.send(Rank(0), b"reply", (&[9u8; 64]).into(), SendHint::Flush);
    assert_eq!(status, SendStatus::Buffered);
    assert_eq!((frame.header(), frame.payload()), (&b"h"[..], &[0; PAYLOAD_LEN][..]));
}
