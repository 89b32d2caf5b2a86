//! Two transports on one thread, over real providers and over the strict wrapper.

mod errors;
mod hardware;
mod profile;
mod strict;

use std::sync::Arc;
use std::time::{Duration, Instant};

use profile::Profile;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use strict::{STATE, create_strict_library};

use super::Fabric;
use super::cloexec::FULL_SCAN_COUNT;
use super::library::{Library, load_library};
use super::sys::{EHOSTUNREACH, ENOBUFS, FI_EOVERRUN, c_int};
use crate::rdma::{Device, RdmaTransport};
use crate::*;

const RANKS: [Rank; 2] = [Rank(0), Rank(1)];

const JOB_ID: &str = "0123456789abcdef0123456789abcdef";
/// The keepalive timeout of the pairs with a hardware profile, some of which wait for it.
const SHORT_TIMEOUT: Duration = Duration::from_millis(300);

fn create_context(rank: Rank) -> Arc<RankContext> {
    let context = RankContext::new(rank, 2, Default::default()).unwrap();
    context.job_id.get_or_init(|| JOB_ID.into());
    context
}

fn create_settings(provider: &str) -> RdmaSettings {
    RdmaSettings { provider: Some(provider.into()), ..Default::default() }
}

struct Pair {
    transports: [RdmaTransport<Fabric>; 2],
    /// By rank: the received payloads, and the other events.
    frames: [Vec<Vec<u8>>; 2],
    events: [Vec<Event<'static>>; 2],
    deadline: Instant,
}

impl Pair {
    fn connect_strict() -> Self {
        Self::connect(create_strict_library(Profile::Strictest), "tcp;ofi_rxm")
    }

    /// Also exchanges a frame each way, so that the wrapped provider has connected.
    fn connect_profile(profile: Profile) -> Self {
        let mut pair = Self::connect(create_strict_library(profile), "tcp;ofi_rxm");
        for rank in 0..2 {
            pair.transports[rank].set_keepalive_timeout(SHORT_TIMEOUT);
            pair.send(rank, &[]);
            pair.wait_until(|pair| pair.frames[1 - rank].pop().is_some());
        }
        pair
    }

    fn connect(library: &'static Library, provider: &str) -> Self {
        let settings = create_settings(provider);
        let mut transports = RANKS.map(|rank| {
            let context = create_context(rank);
            let device = Fabric::open_with(library, &context, &settings, ProviderFilter::Any);
            RdmaTransport::open(&context, device.unwrap(), &settings).unwrap()
        });
        let (secret, all_addresses) =
            (Secret::generate().unwrap(), transports.each_ref().map(RdmaTransport::address));
        for (rank, transport) in transports.iter_mut().enumerate() {
            let addresses =
                (0..2).map(|peer| (peer != rank).then(|| all_addresses[peer].clone())).collect();
            transport
                .start(PeerAddresses {
                    secret: secret.clone(),
                    addresses,
                    keepalive_timeout: std::time::Duration::from_secs(20),
                })
                .unwrap();
            // A raw key could not be sent yet.
            if STATE.with_borrow(|state| state.profile) == Profile::Strictest {
                let (peer, span) = (RANKS[1 - rank], Span::of(&[0u8]));
                assert_eq!(transport.register_memory(peer, span, AccessFlags::Read), None);
            }
            transport.connect(RANKS[1 - rank]);
        }
        let deadline = Instant::now() + Duration::from_secs(60);
        let mut pair =
            Self { transports, frames: Default::default(), events: Default::default(), deadline };
        assert!((0..2).all(|rank| matches!(pair.wait_event(rank), Event::Connected(_))));
        pair
    }

    fn progress(&mut self, rank: usize) {
        assert!(Instant::now() < self.deadline, "the test has timed out");
        self.transports[rank].progress_control();
        self.transports[rank].flush();
        while let Some(event) = self.transports[rank].poll() {
            match event {
                Event::Frame(frame) => self.frames[rank].push(frame.payload().to_vec()),
                // SAFETY: only a frame borrows from the transport.
                event => self.events[rank].push(unsafe { event.detach() }),
            }
        }
    }

    fn wait_until(&mut self, mut predicate: impl FnMut(&mut Self) -> bool) {
        while !predicate(self) {
            (0..2).for_each(|rank| self.progress(rank));
        }
    }

    fn wait_event(&mut self, rank: usize) -> Event<'static> {
        self.wait_until(|pair| !pair.events[rank].is_empty());
        self.events[rank].remove(0)
    }

    fn assert_both_disconnect(&mut self, expected_reason: &str) {
        for rank in 0..2 {
            let Event::Disconnected(_, reason) = self.wait_event(rank) else {
                panic!("rank {rank}")
            };
            assert!(reason.to_string().contains(expected_reason), "rank {rank}: {reason}");
        }
    }

    fn send(&mut self, sender: usize, payload: &[u8]) {
        self.wait_until(|pair| {
            pair.transports[sender].send(RANKS[1 - sender], &[], payload.into(), SendHint::Flush)
                != SendStatus::WouldBlock
        });
    }

    /// Registers `span` at rank 1, and returns once rank 0 has imported the rkey.
    fn register_memory(&mut self, span: Span) -> RemoteKey {
        let remote =
            self.transports[1].register_memory(RANKS[0], span, AccessFlags::ReadWrite).unwrap();
        self.send(1, &[]);
        self.wait_until(|pair| pair.frames[0].pop().is_some());
        remote
    }
}

#[test]
#[ignore = "needs libfabric"]
fn only_lower_rank_opens_provider_connection() {
    let settings = RdmaSettings { provider: Some("tcp;ofi_rxm".into()), ..Default::default() };
    let mut devices = RANKS.map(|rank| {
        let context = RankContext::new(rank, 2, Default::default()).unwrap();
        Fabric::open(&context, &settings, ProviderFilter::Any).unwrap()
    });
    let addresses = [0, 1].map(|rank| devices[rank].create_endpoint(RANKS[1 - rank]).unwrap());
    let has_connection = [1, 0].map(|rank| {
        let (device, peer) = (&mut devices[rank], RANKS[1 - rank]);
        device.connect_endpoint(peer, &addresses[peer.index()]).unwrap();
        assert!(!device.poll_connect(peer).unwrap());
        !device.list_connections(peer).unwrap().is_empty()
    });
    assert_eq!(has_connection, [false, true]);
}

#[test]
#[ignore = "needs libfabric"]
fn new_connection_does_not_scan_all_descriptors() {
    for profile in [Profile::Strictest, Profile::Cxi] {
        FULL_SCAN_COUNT.set(0);
        drop(Pair::connect_profile(profile));
        assert_eq!(FULL_SCAN_COUNT.get(), 0, "{profile:?}");
    }
}

#[test]
#[ignore = "needs libfabric"]
fn strict_provider_preserves_frame_order_and_supports_rma() {
    let (mut pair, mut random) = (Pair::connect_strict(), fastrand::Rng::with_seed(1));
    let mut bytes = |len| std::iter::repeat_with(|| random.u8(..)).take(len).collect::<Vec<_>>();
    let frames: Vec<_> = (0..1000).map(|index| bytes(index * index % 16_000)).collect();
    frames.iter().for_each(|frame| pair.send(0, frame));
    pair.wait_until(|pair| pair.frames[1].len() == frames.len());
    assert!(pair.frames[1] == frames);

    for len in [1, 50_000, 1_000_000] {
        let (data, mut target, mut copy) = (bytes(len), vec![0u8; len + 7], vec![0u8; len]);
        let span = Span::of_mut(&mut target);
        let remotes = [pair.register_memory(span), pair.register_memory(span)];
        pair.transports[1].deregister_memory(RANKS[0], span, remotes[0]);
        // SAFETY: the vectors outlive both accesses.
        unsafe {
            let _ = pair.transports[0].write(
                RANKS[1],
                SourceBuffer::new(Span::of(&data)),
                remotes[1].offset(7),
                WorkId(1),
            );
            assert!(matches!(pair.wait_event(0), Event::Completed(WorkId(1))));
            let _ = pair.transports[0].read(
                RANKS[1],
                DestinationBuffer::new(Span::of_mut(&mut copy)),
                remotes[1].offset(7),
                WorkId(2),
            );
            assert!(matches!(pair.wait_event(0), Event::Completed(WorkId(2))));
        }
        pair.transports[1].deregister_memory(RANKS[0], span, remotes[1]);
        assert!(target[7..] == data && copy == data);
        pair.wait_until(|_| STATE.with_borrow(|state| state.mapped.is_empty()));
    }
    pair.wait_until(|pair| pair.transports[0].poll_shutdown() & pair.transports[1].poll_shutdown());
    drop(pair);
    STATE.with_borrow(|state| assert!(state.map_count == 3 && state.regions.is_empty()));
}

#[test]
#[ignore = "needs libfabric"]
fn live_peer_is_not_disconnected_before_its_write_completes() {
    let (mut pair, data, mut target) =
        (Pair::connect_strict(), vec![1u8; 32 << 20], vec![0u8; 32 << 20]);
    let remote = pair.register_memory(Span::of_mut(&mut target));
    pair.send(0, &[]);
    pair.wait_until(|pair| pair.frames[1].pop().is_some());
    // SAFETY: both vectors outlive the connection.
    let _ = unsafe {
        pair.transports[0].write(RANKS[1], SourceBuffer::new(Span::of(&data)), remote, WorkId(1))
    };
    pair.wait_until(|pair| pair.transports[0].get_counters(RANKS[1]).writes == 1);
    pair.transports[1].disconnect(RANKS[0], Error::new(ErrorKind::Protocol, "the reason"));
    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(400) {
        pair.progress(1);
    }
    assert!(pair.events[1].is_empty());
    assert!(matches!(pair.wait_event(1), Event::Disconnected(..)) && target == data);
    assert!(
        matches!(pair.wait_event(0), Event::Disconnected(_, reason) if reason.to_string().ends_with("the reason"))
    );
}

#[test]
#[ignore = "needs libfabric"]
fn wakeup_makes_the_control_fd_readable() {
    let mut pair = Pair::connect(load_library(2).unwrap(), "tcp;ofi_rxm");
    let poll_control_fd = |pair: &Pair, tv_sec| {
        let fd = pair.transports[1].control_fd().unwrap();
        poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec { tv_sec, tv_nsec: 0 }))
            == Ok(1)
    };
    pair.wait_until(|pair| !poll_control_fd(pair, 0));
    assert!(pair.transports[0].wake_peer(RANKS[1]) && poll_control_fd(&pair, 60));
    pair.wait_until(|pair| !poll_control_fd(pair, 0));
    assert!(pair.events.iter().all(Vec::is_empty));
}

/// Rank 0's provider simulates the kernel of a killed rank, which continues to send.
#[test]
#[ignore = "needs libfabric"]
fn no_data_arrives_after_disconnected_event() {
    for provider in ["tcp;ofi_rxm", "sockets"] {
        let (data, mut target) = (vec![1u8; 16 << 20], vec![0u8; 16 << 20]);
        let mut pair = Pair::connect(load_library(2).unwrap(), provider);
        let remote = pair.register_memory(Span::of_mut(&mut target));
        pair.send(0, &[]);
        pair.wait_until(|pair| pair.frames[1].pop().is_some());
        // SAFETY: both vectors outlive the pair.
        let _ = unsafe {
            pair.transports[0].write(
                RANKS[1],
                SourceBuffer::new(Span::of(&data)),
                remote,
                WorkId(1),
            )
        };
        pair.wait_until(|pair| pair.transports[0].get_counters(RANKS[1]).writes == 1);
        pair.transports[0].shut_down_socket(RANKS[1]);
        while pair.events[1].is_empty() {
            pair.progress(1);
        }
        assert!(matches!(pair.wait_event(1), Event::Disconnected(..)));
        let snapshot = target.clone();
        assert_eq!(snapshot.last(), Some(&0), "the write must be in progress on {provider}");
        for _ in 0..500 {
            drop(pair.transports[0].poll());
            pair.progress(1);
        }
        assert!(target == snapshot, "{provider} delivered data after `Disconnected`");
    }
}
