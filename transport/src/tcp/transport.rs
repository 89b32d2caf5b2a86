//! The [`Transport`] implementation of TCP.

use std::collections::VecDeque;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use socket2::Socket;

use super::MAX_PAYLOAD;
use super::keepalive::{KEEPALIVE_CHANNEL, KeepaliveSockets};
use super::pipe::Pipe;
use super::rx::{RxBuffer, RxEvent};
use super::tx::TxBuffer;
use crate::connect::{
    ConnectOutcome, ConnectionId, Epoll, OwnedSocket, TcpConnector, push_connected_event,
    report_connect_outcome,
};
use crate::{
    Capabilities, DestinationBuffer, Error, ErrorKind, Event, PackFn, PeerAddresses, Rank,
    RankContext, Result, SendHint, SendStatus, SourceBuffer, Transport, WaitTimeout,
};

const EAGER_LIMIT: usize = 256 << 10;
/// Up to this many connections, trying to read each is faster than calling `epoll_wait` first.
const MAX_CONNECTIONS_WITHOUT_EPOLL: usize = 1;
/// Up to this many connections, each `TxBuffer` keeps the capacity for a large frame: about 8 MiB.
const MAX_UNTRIMMED_CONNECTIONS: usize = 16;

/// The TCP transport.
pub struct Tcp {
    /// Indexed by rank.
    connections: Vec<Option<Box<Connection>>>,
    connected_peers: Vec<Rank>,
    /// The peers whose sockets are readable, and the one whose `RxBuffer` may hold more frames.
    readable_peers: VecDeque<Rank>,
    current_peer: Option<Rank>,
    /// The peers whose `TxBuffer` is not empty.
    unflushed_peers: Vec<Rank>,
    /// The peer whose `TxBuffer` had the transport's only pipe last.
    pipe_owner: Option<Rank>,
    is_pipe_denied: bool,
    poll_count: u64,
    events: VecDeque<Event<'static>>,
    is_shutting_down: bool,
    rank: Rank,
    tcp_connector: TcpConnector,
    keepalive_sockets: KeepaliveSockets,
    epoll: Epoll,
}

struct Connection {
    socket: OwnedSocket,
    rx: RxBuffer,
    tx: TxBuffer,
    is_unflushed: bool,
    has_write_interest: bool,
    has_timed_out: bool,
}

impl Tcp {
    /// Opens the listening socket for peers.
    pub fn open(context: &Arc<RankContext>) -> Result<Self> {
        let tcp_connector = TcpConnector::open(context)?;
        Ok(Self {
            connections: Rank::iter_all(context.size).map(|_| None).collect(),
            connected_peers: Vec::new(),
            readable_peers: VecDeque::new(),
            current_peer: None,
            unflushed_peers: Vec::new(),
            pipe_owner: None,
            is_pipe_denied: false,
            poll_count: 0,
            events: VecDeque::new(),
            is_shutting_down: false,
            rank: context.rank,
            keepalive_sockets: KeepaliveSockets::new(&tcp_connector)?,
            tcp_connector,
            epoll: Epoll::new()?,
        })
    }

    fn add_connection(&mut self, connection_id: ConnectionId, socket: OwnedSocket) {
        let rank = connection_id.peer;
        if let Err(error) = self.epoll.add(&socket, rank.0.into(), EventFlags::IN) {
            let report = self.tcp_connector.connector.defer(connection_id, socket, error);
            return self.events.extend(report.map(|error| Event::ConnectDelayed(rank, error)));
        }
        // These options allocate nothing, and fail only for an invalid socket.
        let _ = socket.set_tcp_nodelay(true);
        if is_within_host(&socket) {
            // With BBR, long streams are a tenth slower. A failure here only costs that speed.
            let _ = socket.set_tcp_congestion(b"reno");
        }
        // Keepalive stays on, in case the link fails before the keepalive connection exists.
        let _ = socket.set_tcp_user_timeout(None);
        if self.rank < rank {
            self.tcp_connector
                .connector
                .dial(ConnectionId { peer: rank, channel: KEEPALIVE_CHANNEL });
        }
        self.connections[rank.index()] = Some(Box::new(Connection {
            socket,
            rx: RxBuffer::new(),
            tx: TxBuffer::default(),
            is_unflushed: false,
            has_write_interest: false,
            has_timed_out: false,
        }));
        self.connected_peers.push(rank);
        push_connected_event(&mut self.events, rank);
    }

    /// Returns the next event from `rank`. It reads the socket first if `should_read` is set.
    /// As a call, it would add 50 instructions to each frame of a burst.
    #[inline(always)]
    fn poll_peer(&mut self, rank: Rank, should_read: bool) -> Option<io::Result<RxEvent>> {
        let Connection { socket, rx, .. } = self.connections[rank.index()].as_deref_mut()?;
        let has_data = if should_read { rx.read_socket(socket) } else { Ok(true) };
        let event =
            has_data.and_then(|has_data| if has_data { rx.parse_event() } else { Ok(None) });
        self.current_peer = matches!(event, Ok(Some(_))).then_some(rank);
        event.transpose()
    }

    /// Returns the next event of any connection. Buffered frames come before a system call.
    #[inline]
    fn poll_connections(&mut self) -> Option<(Rank, io::Result<RxEvent>)> {
        if let Some(rank) = self.current_peer.take() {
            if let Some(event) = self.poll_peer(rank, false) {
                return Some((rank, event));
            }
            // A system call now would delay the replies to the frames just read.
            if self.unflushed_peers.iter().any(|&peer| self.has_coalesced_frames(peer)) {
                return None;
            }
        }
        if self.readable_peers.is_empty() {
            match self.connected_peers.len() {
                ..=MAX_CONNECTIONS_WITHOUT_EPOLL => {
                    self.readable_peers.extend(&self.connected_peers)
                }
                _ => self
                    .readable_peers
                    .extend(self.epoll.poll_ready().map(|token| Rank(token as u32))),
            }
        }
        while let Some(rank) = self.readable_peers.pop_front() {
            if let Some(event) = self.poll_peer(rank, true) {
                return Some((rank, event));
            }
        }
        None
    }

    /// Closes the connection to `rank` after a read has failed with `cause`.
    #[cold]
    fn fail_connection(&mut self, rank: Rank, cause: &io::Error) -> Event<'static> {
        let kind = ErrorKind::PeerFailed(rank.index());
        let error = match self.connections[rank.index()].as_deref() {
            Some(Connection { has_timed_out: true, .. }) => {
                Error::new(kind, "its host did not answer keepalive probes within the timeout")
            }
            _ => Error::new(kind, cause),
        };
        self.close_connection(rank);
        Event::Disconnected(rank, error)
    }

    #[inline]
    fn with_tx_buffer(
        &mut self,
        rank: Rank,
        send: impl FnOnce(&mut TxBuffer, &Socket, u64) -> SendStatus,
    ) -> SendStatus {
        let Some(connection) = self.connections[rank.index()].as_deref_mut() else {
            return SendStatus::WouldBlock;
        };
        if self.is_shutting_down {
            // A failed write would close the socket and discard unsent data. The end of the stream
            // completes whatever the peer has requested.
            return SendStatus::Sent;
        }
        let status = send(&mut connection.tx, &connection.socket, self.poll_count);
        if status == SendStatus::Buffered && !std::mem::replace(&mut connection.is_unflushed, true)
        {
            self.unflushed_peers.push(rank);
        } else if self.connected_peers.len() > MAX_UNTRIMMED_CONNECTIONS {
            connection.tx.trim();
        }
        status
    }

    /// Returns the transport's pipe with the pages of `payload`, unless another payload is in it.
    fn fill_pipe(&mut self, payload: &[u8]) -> Option<Pipe> {
        let owner = self.pipe_owner.and_then(|owner| self.connections[owner.index()].as_mut());
        let pipe = match owner.map(|connection| &mut connection.tx.pipe) {
            Some(pipe @ Some(_)) => Ok(pipe.take_if(|pipe| pipe.is_empty())?),
            _ => Pipe::new(),
        };
        let result = pipe.and_then(|pipe| pipe.add_pages(payload));
        self.is_pipe_denied = matches!(result, Err(Errno::PERM | Errno::NOSYS));
        result.ok()
    }

    fn has_coalesced_frames(&self, rank: Rank) -> bool {
        self.connections[rank.index()]
            .as_ref()
            .is_some_and(|connection| connection.tx.is_coalescing())
    }

    fn close_connection(&mut self, rank: Rank) {
        let Some(connection) = self.connections[rank.index()].take() else { return };
        self.epoll.remove(&connection.socket);
        self.keepalive_sockets.remove(rank);
        // A child that was created without the fork handlers may hold a copy of the descriptor.
        let _ = connection.socket.shutdown(Shutdown::Both);
        self.connected_peers.retain(|&peer| peer != rank);
        self.current_peer = self.current_peer.filter(|&current_peer| current_peer != rank);
    }
}

// SAFETY: only a poll reads into an `RxBuffer`, or drops it and with it its `payload_destination`.
unsafe impl Transport for Tcp {
    fn capabilities(&self) -> Capabilities {
        Capabilities { name: "tcp", max_payload: MAX_PAYLOAD, eager_limit: EAGER_LIMIT }
    }

    fn address(&self) -> String {
        self.tcp_connector.format_address()
    }

    fn is_reachable(&self, address: &str) -> bool {
        self.tcp_connector.is_reachable(address)
    }

    fn start(&mut self, peers: PeerAddresses) -> Result<()> {
        self.tcp_connector.start(&peers, peers.addresses.iter().map(Option::as_deref));
        Ok(())
    }

    fn connect(&mut self, peer: Rank) {
        self.tcp_connector.connector.dial(peer);
    }

    fn disconnect(&mut self, rank: Rank, _: Error) {
        // The next poll reads the end of the stream, and reports the disconnection.
        if let Some(connection) = &self.connections[rank.index()] {
            let _ = connection.socket.shutdown(Shutdown::Both);
        }
    }

    #[inline]
    fn send(
        &mut self,
        rank: Rank,
        header: &[u8],
        payload: SourceBuffer,
        hint: SendHint,
    ) -> SendStatus {
        let frame = [header, payload.as_bytes()];
        self.with_tx_buffer(rank, |tx, socket, poll_count| tx.send(socket, frame, hint, poll_count))
    }

    fn send_packed(
        &mut self,
        rank: Rank,
        header: &[u8],
        len: usize,
        pack: PackFn,
        hint: SendHint,
    ) -> SendStatus {
        self.with_tx_buffer(rank, |tx, socket, poll_count| {
            tx.send_packed(socket, header, (len, pack), hint, poll_count)
        })
    }

    fn get_max_referenced_payload(&self) -> Option<usize> {
        (!self.is_pipe_denied).then(Pipe::get_max_payload)
    }

    fn send_by_reference(
        &mut self,
        rank: Rank,
        header: &[u8],
        payload: SourceBuffer,
    ) -> Option<SendStatus> {
        let connection = self.connections[rank.index()].as_deref_mut()?;
        if !connection.tx.try_unblock(&connection.socket) {
            return Some(SendStatus::WouldBlock);
        }
        let pipe = self.fill_pipe(payload.as_bytes())?;
        self.pipe_owner = Some(rank);
        Some(self.with_tx_buffer(rank, |tx, socket, poll_count| {
            tx.send_piped(socket, header, pipe, poll_count)
        }))
    }

    fn flush(&mut self) -> bool {
        self.unflushed_peers.retain(|rank| {
            let Some(connection) = self.connections[rank.index()].as_deref_mut() else {
                return false;
            };
            connection.is_unflushed = !connection.tx.flush(&connection.socket);
            if self.connected_peers.len() > MAX_UNTRIMMED_CONNECTIONS {
                connection.tx.trim();
            }
            if !connection.is_unflushed && std::mem::take(&mut connection.has_write_interest) {
                self.epoll.modify(&connection.socket, rank.0.into(), EventFlags::IN);
            }
            connection.is_unflushed
        });
        self.unflushed_peers.is_empty()
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        self.poll_count += 1;
        if let Some(event) = self.events.pop_front() {
            return Some(event);
        }
        Some(match self.poll_connections()? {
            (rank, Ok(RxEvent::Frame(ranges))) => {
                Event::Frame(self.connections[rank.index()].as_ref()?.rx.get_frame(rank, ranges))
            }
            (rank, Ok(RxEvent::PayloadReceived)) => Event::PayloadReceived(rank),
            (rank, Err(cause)) => self.fail_connection(rank, &cause),
        })
    }

    fn recv_payload_into(&mut self, rank: Rank, destination: DestinationBuffer<'static>) {
        if let Some(connection) = &mut self.connections[rank.index()] {
            connection.rx.payload_destination = Some(destination);
        }
    }

    fn control_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.keepalive_sockets.as_fd())
    }

    fn progress_control(&mut self) {
        let mut timed_out_peers = self.keepalive_sockets.poll_timeouts();
        for (connection_id @ ConnectionId { peer, channel }, outcome) in
            self.tcp_connector.connector.progress()
        {
            match (channel, outcome) {
                (ConnectionId::DATA, outcome) => {
                    if let Some(socket) = report_connect_outcome(&mut self.events, peer, outcome) {
                        self.add_connection(connection_id, socket);
                    }
                }
                (_, ConnectOutcome::Connected(socket)) => {
                    self.keepalive_sockets.insert(peer, socket)
                }
                (_, ConnectOutcome::Delayed(_)) => {}
                (_, ConnectOutcome::Failed(error)) => {
                    timed_out_peers.extend((error.kind() == ErrorKind::TimedOut).then_some(peer))
                }
            }
        }
        for rank in timed_out_peers {
            // The engine may hold a frame from this connection, so the next poll closes it.
            if let Some(connection) = self.connections[rank.index()].as_deref_mut() {
                connection.has_timed_out = true;
                // If the link recovers, the kernel must not transmit pages that have been reused.
                let _ = connection.socket.set_linger(Some(Duration::ZERO));
                let _ = connection.socket.shutdown(Shutdown::Both);
            }
        }
    }

    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn arm(&mut self) -> WaitTimeout {
        for rank in &self.unflushed_peers {
            if let Some(connection) = self.connections[rank.index()].as_deref_mut()
                && !std::mem::replace(&mut connection.has_write_interest, true)
            {
                let flags = EventFlags::IN | EventFlags::OUT;
                self.epoll.modify(&connection.socket, rank.0.into(), flags);
            }
        }
        WaitTimeout::zero_if(!self.events.is_empty() || self.current_peer.is_some())
    }

    fn describe_connection(&mut self, peer: Rank) -> Vec<(&'static str, String)> {
        let connection = self.connections[peer.index()].as_ref();
        let name =
            connection.and_then(|connection| self.tcp_connector.find_interface(&connection.socket));
        Vec::from_iter(name.map(|name| ("interface", name)))
    }

    fn wake_peer(&mut self, peer: Rank) -> bool {
        self.keepalive_sockets.send_wakeup(peer)
    }

    /// Closing a socket that still receives resets it, and discards its unsent data. So this waits
    /// until each peer has read to the end of the stream, and closed its own side.
    fn poll_shutdown(&mut self) -> bool {
        self.tcp_connector.connector.close();
        if self.events.is_empty()
            && self.flush()
            && !std::mem::replace(&mut self.is_shutting_down, true)
        {
            for connection in self.connections.iter().flatten() {
                let _ = connection.socket.shutdown(Shutdown::Write);
            }
        }
        self.events.is_empty() && self.connected_peers.is_empty()
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        while let Some(&rank) = self.connected_peers.last() {
            self.close_connection(rank);
        }
    }
}

fn is_within_host(socket: &Socket) -> bool {
    let [local_ip, remote_ip] = [socket.local_addr(), socket.peer_addr()]
        .map(|address| Some(address.ok()?.as_socket()?.ip()));
    local_ip.is_some() && local_ip == remote_ip
}
