//! The [`Transport`] implementation of shared memory.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use farside_core::DestinationSegments;
use rustix::event::epoll::EventFlags;
use socket2::Type;

use super::address::{self, SocketName, SocketNames};
use super::channel::Channel;
use super::cma::IdentityPage;
use super::connection::CONNECTOR_TOKEN;
use super::control::{ControlMessage, send_control_message};
use super::layout::RingSize;
use super::peer::Peer;
use super::ring::{WRITE_PREFETCH_LEN, Writer};
use crate::connect::{Connector, Epoll, generate_random_bytes};
use crate::{
    Capabilities, DestinationBuffer, Error, Event, PackFn, PeerAddresses, Rank, RankContext,
    Result, Segment, SendHint, SendStatus, SharedMemory, SourceBuffer, Transport, WaitTimeout,
};

const EAGER_LIMIT: usize = 32 << 10;
/// Packing this many bytes takes several times as long as publishing them.
const PACKED_FRAGMENT_LEN: usize = 4 << 10;

/// The shared-memory transport.
pub struct Shm {
    pub(super) context: Arc<RankContext>,
    /// Indexed by rank. Disconnected peers stay, since pointers into their segments may be in use.
    pub(super) peers: Vec<Option<Box<Peer>>>,
    /// The peers whose rings are polled, and the index of the one polled last.
    pub(super) poll_set: Vec<Rank>,
    pub(super) poll_index: usize,
    pub(super) poll_count: u32,
    /// The peer in whose ring the next payload may not be fully prefetched.
    pub(super) prefetch_peer: Option<Rank>,
    pub(super) is_armed: bool,
    pub(super) events: VecDeque<Event<'static>>,
    /// Peers whose set-up has failed locally, and is retried on the connector's timer.
    pub(super) setups_to_retry: BTreeSet<Rank>,
    /// Segments to send once a peer's set-up completes, by rank and segment id.
    pub(super) queued_segments: BTreeMap<(Rank, u64), Arc<Segment>>,
    pub(super) identity_page: IdentityPage,
    address: String,
    pub(super) connector: Connector,
    pub(super) epoll: Epoll,
}

impl Shm {
    /// Opens the listening socket for local peers.
    pub fn open(context: &Arc<RankContext>) -> Result<Self> {
        let name = SocketName::from_ne_bytes(generate_random_bytes()?);
        let connector =
            Connector::new(context.rank, Type::SEQPACKET, Some(address::open_listener(name)?))?;
        let epoll = Epoll::new()?;
        epoll.add(&connector, CONNECTOR_TOKEN, EventFlags::IN)?;
        Ok(Self {
            context: Arc::clone(context),
            peers: Rank::iter_all(context.size).map(|_| None).collect(),
            poll_set: Vec::new(),
            poll_index: 0,
            poll_count: 0,
            prefetch_peer: None,
            is_armed: false,
            events: VecDeque::new(),
            setups_to_retry: BTreeSet::new(),
            queued_segments: BTreeMap::new(),
            identity_page: IdentityPage::new()?,
            address: address::format_address(context, name),
            connector,
            epoll,
        })
    }

    #[inline]
    pub(super) fn get_peer(&mut self, rank: Rank) -> Option<&mut Peer> {
        self.peers[rank.index()].as_deref_mut()
    }

    /// [`Transport::send_packed`], but `pack` writes one fragment at a time, at the given offset.
    pub(crate) fn send_fragments(
        &mut self,
        rank: Rank,
        header: &[u8],
        len: usize,
        pack: impl Fn(usize, DestinationBuffer),
    ) -> SendStatus {
        self.prefetch_peer = Some(rank);
        self.push(rank, |writer| writer.push_fragments(header, len, PACKED_FRAGMENT_LEN, pack))
    }

    /// [`Transport::recv_payload_into`] for the packed `range` of `destination`.
    pub(crate) fn recv_payload_into_segments(
        &mut self,
        rank: Rank,
        destination: DestinationSegments<'static>,
        range: Range<usize>,
    ) {
        if let Some(Peer { channel: Some(channel), .. }) = self.get_peer(rank) {
            channel.payload_destination = Some((destination, range));
        }
    }

    #[inline(always)]
    fn push(&mut self, rank: Rank, push: impl FnOnce(&mut Writer) -> bool) -> SendStatus {
        let Some(Peer { channel: Some(channel), socket, .. }) = self.get_peer(rank) else {
            return SendStatus::WouldBlock;
        };
        if channel.send(socket, push) { SendStatus::Sent } else { SendStatus::WouldBlock }
    }
}

// SAFETY: only a poll releases a frame to its writer, or drops a channel, and with it the channel's
// `payload_destination`.
unsafe impl Transport for Shm {
    fn capabilities(&self) -> Capabilities {
        let max_payload = RingSize::for_job(self.context.size).max_payload();
        let eager_limit = EAGER_LIMIT.min(max_payload);
        Capabilities { name: "shm", max_payload, eager_limit }
    }

    fn address(&self) -> String {
        self.address.clone()
    }

    fn is_reachable(&self, address: &str) -> bool {
        address::is_reachable(&self.address, address)
    }

    fn start(&mut self, peers: PeerAddresses) -> Result<()> {
        let names = peers
            .addresses
            .iter()
            .map(|address| address.as_deref().and_then(address::parse_socket_name));
        self.connector.start(peers.secret, SocketNames(names.collect()));
        Ok(())
    }

    fn connect(&mut self, peer: Rank) {
        self.connector.dial(peer);
    }

    fn disconnect(&mut self, rank: Rank, reason: Error) {
        self.close_connection(rank, reason);
    }

    #[inline(always)]
    fn send(
        &mut self,
        rank: Rank,
        header: &[u8],
        payload: SourceBuffer,
        _: SendHint,
    ) -> SendStatus {
        if payload.len() > WRITE_PREFETCH_LEN {
            self.prefetch_peer = Some(rank);
        }
        self.push(
            rank,
            #[inline(always)]
            |writer| writer.push(header, payload),
        )
    }

    fn send_packed(
        &mut self,
        rank: Rank,
        header: &[u8],
        len: usize,
        pack: PackFn,
        _: SendHint,
    ) -> SendStatus {
        self.push(rank, |writer| writer.push_packed(header, len, pack))
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        match self.poll_frame() {
            // SAFETY: the result borrows `self`, so there is no poll or drop while it is in use.
            Some(frame) => Some(Event::Frame(unsafe { frame.detach() })),
            None => self.events.pop_front(),
        }
    }

    fn recv_payload_into(&mut self, rank: Rank, destination: DestinationBuffer<'static>) {
        let range = 0..destination.len();
        self.recv_payload_into_segments(rank, destination.into(), range);
    }

    fn control_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn progress_control(&mut self) {
        self.progress_connections();
    }

    fn arm(&mut self) -> WaitTimeout {
        fn iter_blocked_channels(
            peers: &mut [Option<Box<Peer>>],
        ) -> impl Iterator<Item = &mut Channel> {
            let channels = peers.iter_mut().flatten().filter_map(|peer| peer.channel.as_mut());
            channels.filter(|channel| channel.is_blocked)
        }
        self.is_armed = true;
        let request_count = iter_blocked_channels(&mut self.peers)
            .filter(|channel| channel.rings.outgoing().request_space_notification())
            .count();
        let has_fenced = self.remove_idle_peers(request_count > 0, |_| true);
        let has_space = iter_blocked_channels(&mut self.peers)
            .any(|channel| channel.rings.writer.refresh_tail());
        let mut polled_peers =
            self.poll_set.iter().filter_map(|rank| self.peers[rank.index()].as_deref());
        if !self.context.wakeup_flags.arm()
            || has_space
            || polled_peers.any(Peer::has_event)
            || !self.events.is_empty()
        {
            return WaitTimeout::Zero;
        }
        if has_fenced { WaitTimeout::POLL_INTERVAL } else { WaitTimeout::Infinite }
    }

    fn disarm(&mut self) {
        self.is_armed = false;
        self.context.wakeup_flags.disarm();
    }

    fn describe_connection(&mut self, rank: Rank) -> Vec<(&'static str, String)> {
        let state = self.get_set_up_peer(rank).map(|peer| peer.process.describe_cma());
        Vec::from_iter(state.map(|state| ("cross-memory attach", state.into())))
    }

    fn wake_peer(&mut self, rank: Rank) -> bool {
        let Some(peer) = self.get_set_up_peer(rank) else { return false };
        // This fails if the socket is full, which also wakes the peer, or if the peer has exited.
        let _ = send_control_message(&peer.socket, ControlMessage::Wakeup, &[]);
        true
    }

    fn poll_shutdown(&mut self) -> bool {
        self.connector.close();
        // The peer may consider itself connected, and would treat the closed socket as a failure.
        let mut setups = self.peers.iter().flatten().filter_map(|peer| peer.setup.as_ref());
        self.events.is_empty() && setups.all(|setup| setup.is_delayed)
    }

    fn shared_memory(&mut self) -> Option<&mut dyn SharedMemory> {
        Some(self)
    }
}

impl Drop for Shm {
    fn drop(&mut self) {
        // A child that was created without the fork handlers may hold a copy of the descriptor.
        for peer in self.peers.iter().flatten() {
            let _ = peer.socket.shutdown(Shutdown::Both);
        }
    }
}
