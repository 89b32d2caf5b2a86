//! The out-of-band (OOB) channels to the peers, of which only a bounded number keep a socket.
//!
//! A connection needs its socket for wireup, for closing, and while the peer is monitored. In
//! between, both ends may agree to release it. They dial again when either needs it, and
//! occasionally to *probe* whether the peer is alive. A failed dial counts as a lost socket, with one
//! exception: a timeout proves nothing against a peer that is neither monitored nor closing, since
//! the listen backlog of a stopped rank may be full.
//!
//! | State | Event | Next state |
//! |---|---|---|
//! | `Open` | Wireup ends with too many open sockets, or a probe has succeeded: sends `Release` | `Releasing` |
//! | | `Release` arrives, and this end does not need the socket: replies `Release` | `Released` |
//! | | `Release` arrives, and it does: replies `Keep` | `Open` |
//! | `Releasing` | `Release` arrives | `Released` |
//! | | `Keep` arrives | `Open` |
//! | `Released` | This end needs the socket, or a probe is due | `Dialing` |
//! | `Released`, `Dialing` | Either end's dial succeeds | `Open` |
//! | `Dialing` | The dial times out, and the socket is not retained | `Released` |
//! | Any but `Released` | The socket ends, or the dial fails otherwise | `Lost` |
//!
//! Messages are written only in `Open`, and queued otherwise. So a released socket has no unread
//! data, and its end cannot be mistaken for the peer's exit.

mod probes;
mod socket;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use probes::ProbeSchedule;
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::event::epoll::EventFlags;
pub(super) use socket::OobMessage;
use socket::{OobSocket, ReleaseInfo};

use crate::connect::{
    ConnectOutcome, ConnectionId, Epoll, OwnedSocket, TcpConnector, WakeupSocket, is_unreachable,
};
use crate::{Error, ErrorKind, PeerAddresses, Rank, RankContext, Result};

/// Epoll tokens. The token of an out-of-band socket is its peer's rank.
pub(super) const CONNECTOR_TOKEN: u64 = u64::MAX;
pub(super) const WAKEUP_TOKEN: u64 = u64::MAX - 1;

const DEFAULT_MAX_SOCKETS: usize = 64;
/// A rank that shuts down has this many sockets beyond `max_sockets`, to close its connections.
const SHUTDOWN_SOCKET_COUNT: usize = 32;

pub(super) struct OobChannels {
    channels: FxHashMap<Rank, Channel>,
    /// The peers whose channel is not `Released`.
    active_peers: FxHashSet<Rank>,
    /// The peers whose socket this end needs. They may have no channel yet.
    retained_peers: FxHashSet<Rank>,
    /// The number of `Open` channels.
    open_count: usize,
    max_sockets: usize,
    probes: ProbeSchedule,
    is_shutting_down: bool,
    connector: TcpConnector,
    /// `None` if the job is too small for any socket to be released, or UDP is unavailable.
    wakeup_socket: Option<WakeupSocket>,
    epoll: Arc<Epoll>,
}

#[derive(Default)]
struct Channel {
    state: State,
    socket: Option<OobSocket>,
    /// The number of releases, on which both ends agree. It is the `ConnectionId::channel` of the
    /// current or next socket, so that a late handshake for an earlier one is recognized.
    generation: u32,
    queue: Vec<OobMessage>,
    is_wireup_complete: bool,
    /// Whether the peer has sent `Release` during this end's wireup.
    is_release_requested: bool,
    /// Whether the peer has ever replied `Keep`.
    is_kept_by_peer: bool,
    /// Whether the connection has been removed, so that only `queue` remains to be sent.
    is_removed: bool,
    /// From the peer's last `Release`.
    wakeup_address: Option<SocketAddr>,
    probed_peer_count: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum State {
    Open,
    Releasing,
    #[default]
    Released,
    Dialing,
    Lost,
}

/// Why a channel has entered `Lost`.
pub(super) struct ChannelLoss {
    pub(super) cause: String,
    /// Whether the peer's host does not answer. If it does, the peer has closed the channel.
    pub(super) is_unreachable: bool,
}

/// The result of a failed dial for a released socket.
pub(super) enum RedialFailure {
    Lost(ChannelLoss),
    /// The path may be broken, or the peer stopped. The channel is `Released` again.
    Unanswered,
}

impl OobChannels {
    /// Opens the listener. All file descriptors are watched through `epoll`.
    pub(super) fn open(
        context: &Arc<RankContext>,
        epoll: Arc<Epoll>,
        max_sockets: Option<usize>,
    ) -> Result<Self> {
        let connector = TcpConnector::open(context)?;
        epoll.add(&connector.connector, CONNECTOR_TOKEN, EventFlags::IN)?;
        let max_sockets = max_sockets.unwrap_or(DEFAULT_MAX_SOCKETS);
        let wakeup_socket = (context.size - 1 > max_sockets)
            .then(|| WakeupSocket::open(connector.listener_address()).ok())
            .flatten();
        if let Some(socket) = &wakeup_socket {
            epoll.add(socket, WAKEUP_TOKEN, EventFlags::IN)?;
        }
        Ok(Self {
            channels: FxHashMap::default(),
            active_peers: FxHashSet::default(),
            retained_peers: FxHashSet::default(),
            open_count: 0,
            max_sockets,
            probes: ProbeSchedule::default(),
            is_shutting_down: false,
            connector,
            wakeup_socket,
            epoll,
        })
    }

    pub(super) fn connector(&self) -> &TcpConnector {
        &self.connector
    }

    /// `addresses` has each rank's [`TcpConnector::format_address`].
    pub(super) fn start<'a>(
        &mut self,
        peers: &PeerAddresses,
        addresses: impl Iterator<Item = Option<&'a str>>,
    ) {
        self.connector.start(peers, addresses);
        self.probes = ProbeSchedule::new(peers.keepalive_timeout);
    }

    /// Dials the first socket to `peer`.
    pub(super) fn connect(&mut self, peer: Rank) {
        self.connector.connector.dial(peer);
    }

    /// Handles `CONNECTOR_TOKEN`. An outcome for a first socket leads to `add_channel`, and any
    /// other must be passed to `finish_redial`.
    pub(super) fn progress_connector(&mut self) -> Vec<(ConnectionId, ConnectOutcome)> {
        let mut outcomes = self.connector.connector.progress();
        outcomes.retain(|(id, _)| !self.is_shutting_down || id.channel != ConnectionId::DATA);
        // The rejected client may be a released peer, which cannot finalize without a socket.
        if self.connector.connector.take_is_out_of_descriptors()
            && self.active_peers.len() < self.channels.len()
        {
            self.release_idle_socket();
        }
        self.discard_stale_probes();
        if self.probes.take_due(Instant::now()) {
            self.dial_next_probe();
        }
        self.set_probe_timer();
        outcomes
    }

    /// Creates the channel for a first socket. `prepare` runs first. If either fails, the peer is
    /// notified, the socket returns later from `progress_connector`, and the error is `Some` if a
    /// report is due.
    pub(super) fn add_channel<T>(
        &mut self,
        peer: Rank,
        socket: OwnedSocket,
        prepare: impl FnOnce() -> Result<T>,
    ) -> Result<T, Option<Error>> {
        match self.epoll.add(&socket, peer.0.into(), EventFlags::IN).and_then(|()| prepare()) {
            Ok(prepared) => {
                self.channels.entry(peer).or_default().socket = Some(OobSocket::new(socket));
                self.set_state(peer, State::Open);
                Ok(prepared)
            }
            Err(error) => {
                self.epoll.remove(&socket);
                let notify = |socket: &_, error: &Error| {
                    let _ = socket::send_message(socket, &OobMessage::Delayed(error.to_string()));
                };
                Err(self.connector.connector.defer_and_notify(peer.into(), socket, error, notify))
            }
        }
    }

    /// Handles the outcome of a dial for a released socket, by either end.
    pub(super) fn finish_redial(
        &mut self,
        id: ConnectionId,
        outcome: ConnectOutcome,
    ) -> Option<RedialFailure> {
        // Without a channel the socket is dropped, which the peer takes as a closed connection.
        let channel = self
            .channels
            .get_mut(&id.peer)
            .filter(|channel| id.channel >= channel.generation && channel.state != State::Lost)?;
        let socket = match outcome {
            ConnectOutcome::Connected(socket) => socket,
            ConnectOutcome::Delayed(_) => {
                self.release_idle_socket();
                return None;
            }
            ConnectOutcome::Failed(error)
                if error.kind() == ErrorKind::TimedOut
                    && !self.retained_peers.contains(&id.peer) =>
            {
                self.connector.connector.forget(id);
                self.schedule_probe(id.peer);
                return Some(RedialFailure::Unanswered);
            }
            ConnectOutcome::Failed(error) => {
                let is_unreachable = !matches!(error.kind(), ErrorKind::PeerLeft(_));
                let loss = ChannelLoss { cause: error.to_string(), is_unreachable };
                return self.mark_lost(id.peer, loss).map(RedialFailure::Lost);
            }
        };
        let result = match channel.socket {
            Some(_) => Err(Error::new(ErrorKind::System, "the peer's `release` has not arrived")),
            None => self.epoll.add(&socket, id.peer.0.into(), EventFlags::IN),
        };
        if let Err(error) = result {
            self.connector.connector.defer(id, socket, error);
            return None;
        }
        let has_dialed = channel.state == State::Dialing;
        channel.socket = Some(OobSocket::new(socket));
        self.set_state(id.peer, State::Open);
        if has_dialed {
            self.propose_release(id.peer);
        }
        None
    }

    /// Allows the socket of `peer` to be released. No further wireup message may be sent.
    pub(super) fn finish_wireup(&mut self, peer: Rank) {
        let Some(channel) = self.channels.get_mut(&peer) else { return };
        channel.is_wireup_complete = true;
        if channel.is_release_requested || self.open_count > self.max_sockets {
            self.propose_release(peer);
        }
    }

    /// Keeps a socket to `peer` from now on, so that its exit is detected at once.
    pub(super) fn retain_socket(&mut self, peer: Rank) {
        self.retained_peers.insert(peer);
        if self.get_state(peer) == Some(State::Released) {
            self.redial(peer);
        }
    }

    /// Closes the channel to `peer`, once the queued messages have been sent.
    pub(super) fn remove_channel(&mut self, peer: Rank) {
        self.retain_socket(peer);
        let Some(channel) = self.channels.get_mut(&peer) else { return };
        channel.is_removed = true;
        let state = channel.state;
        self.set_state(peer, state);
    }

    pub(super) fn send_message(&mut self, peer: Rank, message: OobMessage) {
        match self.channels.get_mut(&peer) {
            Some(Channel { state: State::Open, socket: Some(socket), .. }) => {
                socket.send_message(&message);
            }
            None | Some(Channel { state: State::Lost, .. }) => {}
            Some(channel) => {
                channel.queue.push(message);
                self.retain_socket(peer);
            }
        }
    }

    /// Returns the next message from `peer` for its connection, or `None` if none has arrived.
    pub(super) fn recv_message(&mut self, peer: Rank) -> Option<Result<OobMessage, ChannelLoss>> {
        loop {
            let channel =
                self.channels.get_mut(&peer).filter(|channel| channel.state != State::Lost)?;
            match channel.socket.as_mut()?.recv_message() {
                Ok(None) => return None,
                Ok(Some(OobMessage::Release(info))) => self.on_release(peer, info),
                Ok(Some(OobMessage::Keep)) => {
                    channel.is_kept_by_peer = true;
                    self.set_state(peer, State::Open);
                }
                Ok(Some(_)) if channel.is_removed => {}
                Ok(Some(message)) => return Some(Ok(message)),
                Err(cause) => {
                    let is_unreachable = is_unreachable(&cause);
                    let loss = ChannelLoss { cause: cause.to_string(), is_unreachable };
                    return self.mark_lost(peer, loss).map(Err);
                }
            }
        }
    }

    /// Makes the epoll set of `peer` readable. Returns whether it has sent anything. An open socket
    /// is preferred, because a firewall may drop datagrams.
    pub(super) fn send_wakeup(&self, peer: Rank) -> bool {
        match (self.channels.get(&peer), &self.wakeup_socket) {
            (Some(Channel { state: State::Open, socket: Some(socket), .. }), _) => {
                socket.send_wakeup()
            }
            (Some(Channel { wakeup_address: Some(address), .. }), Some(socket)) => {
                socket.send_wakeup(*address)
            }
            _ => false,
        }
    }

    /// Handles `WAKEUP_TOKEN`.
    pub(super) fn discard_wakeups(&self) {
        self.wakeup_socket.iter().for_each(WakeupSocket::discard_wakeups);
    }

    /// Rejects new peers from now on, and dials the released sockets a few at a time. Returns the
    /// peers whose socket is open: it stays so until either end closes the connection.
    pub(super) fn progress_shutdown(&mut self) -> Vec<Rank> {
        self.is_shutting_down = true;
        while self.active_peers.len() < self.max_sockets.saturating_add(SHUTDOWN_SOCKET_COUNT)
            && self.dial_next_probe()
        {}
        let (mut open_peers, mut needs_listener) =
            (Vec::new(), self.active_peers.len() < self.channels.len());
        for &peer in &self.active_peers {
            match self.channels[&peer].state {
                State::Open => open_peers.push(peer),
                state => needs_listener |= state != State::Lost,
            }
        }
        // A peer whose dial is refused assumes that this rank has exited.
        if !needs_listener {
            self.connector.connector.close();
        }
        open_peers
    }

    fn get_state(&self, peer: Rank) -> Option<State> {
        self.channels.get(&peer).map(|channel| channel.state)
    }

    /// Also sends the queued messages in `Open`, and drops a removed channel that has no more use.
    fn set_state(&mut self, peer: Rank, state: State) {
        let channel = self.channels.get_mut(&peer).expect("the caller has found the channel");
        self.open_count -= usize::from(std::mem::replace(&mut channel.state, state) == State::Open);
        if let (State::Open, Some(socket)) = (state, &channel.socket) {
            std::mem::take(&mut channel.queue)
                .iter()
                .for_each(|message| socket.send_message(message));
        }
        let is_finished = channel.is_removed && matches!(state, State::Open | State::Lost);
        if is_finished || state == State::Lost {
            channel.socket.iter().for_each(|socket| self.epoll.remove(&socket.socket));
        }
        if is_finished {
            self.channels.remove(&peer);
            self.retained_peers.remove(&peer);
        }
        if is_finished || state == State::Released {
            self.active_peers.remove(&peer);
        } else {
            self.active_peers.insert(peer);
            self.open_count += usize::from(state == State::Open);
        }
    }

    /// Returns `loss`, unless the connection has been removed.
    fn mark_lost(&mut self, peer: Rank, loss: ChannelLoss) -> Option<ChannelLoss> {
        self.set_state(peer, State::Lost);
        self.channels.contains_key(&peer).then_some(loss)
    }

    fn needs_socket(&self, peer: Rank) -> bool {
        self.is_shutting_down || self.retained_peers.contains(&peer)
    }

    /// The number of channels that are not `Open`.
    fn count_probed_peers(&self) -> u32 {
        (self.channels.len() - self.open_count) as u32
    }

    fn propose_release(&mut self, peer: Rank) {
        if self.get_state(peer) == Some(State::Open) && !self.needs_socket(peer) {
            let wakeup_port = self.wakeup_socket.as_ref().map_or(0, WakeupSocket::port);
            let info =
                ReleaseInfo { probed_peer_count: self.count_probed_peers() + 1, wakeup_port };
            self.send_message(peer, OobMessage::Release(info));
            self.set_state(peer, State::Releasing);
        }
    }

    /// Frees a file descriptor, for lack of which a dial could not detect an exit.
    fn release_idle_socket(&mut self) {
        let is_idle = |peer: &Rank| {
            let channel = &self.channels[peer];
            channel.state == State::Open
                && channel.is_wireup_complete
                && !channel.is_kept_by_peer
                && !self.needs_socket(*peer)
        };
        if let Some(peer) = self.active_peers.iter().copied().find(is_idle) {
            self.propose_release(peer);
        }
    }

    fn on_release(&mut self, peer: Rank, info: ReleaseInfo) {
        if self.channels[&peer].is_wireup_complete {
            self.propose_release(peer);
        }
        let channel = self.channels.get_mut(&peer).expect("the caller has found the channel");
        if channel.state == State::Open {
            channel.is_release_requested = true;
            return self.send_message(peer, OobMessage::Keep);
        }
        let (socket, generation) = (channel.socket.take(), channel.generation);
        let socket = socket.expect("a `Releasing` channel has a socket");
        self.epoll.remove(&socket.socket);
        channel.generation += 1;
        channel.wakeup_address = socket.get_wakeup_address(info.wakeup_port);
        channel.probed_peer_count = info.probed_peer_count;
        // The first socket stays completed, so that no late handshake starts a second connection.
        if generation != ConnectionId::DATA {
            self.connector.connector.forget(ConnectionId { peer, channel: generation });
        }
        if self.needs_socket(peer) { self.redial(peer) } else { self.schedule_probe(peer) }
    }

    fn schedule_probe(&mut self, peer: Rank) {
        self.set_state(peer, State::Released);
        let Channel { generation, probed_peer_count, .. } = self.channels[&peer];
        let peer_count = self.count_probed_peers().max(probed_peer_count);
        self.probes.add(ConnectionId { peer, channel: generation }, peer_count, Instant::now());
        self.set_probe_timer();
    }

    fn redial(&mut self, peer: Rank) {
        self.set_state(peer, State::Dialing);
        self.connector
            .connector
            .dial(ConnectionId { peer, channel: self.channels[&peer].generation });
    }

    /// Dials the released channel whose probe is first in the schedule. Returns whether there is one.
    fn dial_next_probe(&mut self) -> bool {
        self.discard_stale_probes();
        self.probes.pop().map(|id| self.redial(id.peer)).is_some()
    }

    fn set_probe_timer(&mut self) {
        self.discard_stale_probes();
        if let Some(time) = self.probes.get_next_time() {
            self.connector.connector.set_timer(time);
        }
    }

    fn discard_stale_probes(&mut self) {
        self.probes.discard_while(|id| {
            self.channels.get(&id.peer).is_none_or(|channel| {
                (channel.state, channel.generation) != (State::Released, id.channel)
            })
        });
    }

    /// Simulates this rank's death for `peer`.
    #[cfg(test)]
    pub(super) fn shut_down_socket(&self, peer: Rank) {
        let socket = self.channels[&peer].socket.as_ref().unwrap();
        socket.socket.shutdown(std::net::Shutdown::Both).unwrap();
    }
}
