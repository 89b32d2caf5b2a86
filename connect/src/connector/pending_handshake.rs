//! The sockets whose handshake is in progress.

use std::io::{self, Read, Write};
use std::ops::{Index, IndexMut};
use std::time::Duration;

use farside_core::Result;
use rustix::event::epoll::EventFlags;
use slab::Slab;
use socket2::{SockAddr, Socket, TcpKeepalive};

use super::ConnectionId;
use crate::handshake::{MESSAGE_LEN, Step, create_busy_message};
use crate::{Epoll, Handshake, OwnedSocket};

pub(super) struct PendingHandshake {
    socket: OwnedSocket,
    handshake: Handshake,
    origin: Origin,
}

pub(super) enum Origin {
    /// The peer dialed. The value is the sequence number of the `accept`.
    Accepted(u64),
    Dialed(SockAddr),
}

impl PendingHandshake {
    pub(super) fn new(socket: OwnedSocket, handshake: Handshake, origin: Origin) -> Self {
        Self { socket, handshake, origin }
    }

    pub(super) fn into_socket(self) -> OwnedSocket {
        self.socket
    }

    pub(super) fn step(&self) -> Step {
        self.handshake.step()
    }

    pub(super) fn connection_id(&self) -> ConnectionId {
        self.handshake.connection_id()
    }

    /// `None` if the peer dialed.
    pub(super) fn dialed_address(&self) -> Option<&SockAddr> {
        match &self.origin {
            Origin::Accepted(_) => None,
            Origin::Dialed(address) => Some(address),
        }
    }

    pub(super) fn is_connected(&self) -> bool {
        self.socket.peer_addr().is_ok()
    }

    /// A TCP socket connects to itself if it dials a closed local port that is also its source
    /// port.
    pub(super) fn is_self_connection(&self) -> bool {
        self.socket.local_addr().is_ok_and(|address| self.dialed_address() == Some(&address))
    }

    /// For TCP. The kernel checks `TCP_USER_TIMEOUT` only when a probe is due, so that is set to
    /// one interval less than `timeout`.
    pub(super) fn enable_keepalive(&self, timeout: Duration) -> io::Result<()> {
        const PROBE_COUNT: u32 = 4;
        const MAX_USER_TIMEOUT: Duration = Duration::from_millis(i32::MAX as u64);
        let seconds = timeout.as_secs() / u64::from(PROBE_COUNT + 1);
        let interval = Duration::from_secs(seconds.clamp(1, 600));
        let keepalive = TcpKeepalive::new().with_time(interval).with_interval(interval);
        self.socket.set_tcp_keepalive(&keepalive.with_retries(PROBE_COUNT))?;
        let user_timeout = timeout.saturating_sub(interval).clamp(interval, MAX_USER_TIMEOUT);
        self.socket.set_tcp_user_timeout(Some(user_timeout))
    }

    /// Sends or receives the message of the current step. A send never blocks once the socket is
    /// connected, because a new socket's buffer has space for one message.
    pub(super) fn transfer_message(&mut self) -> io::Result<()> {
        self.handshake.transfer_message(&mut SocketStream(&self.socket))
    }

    /// For a readable socket whose peer must be waiting for `Ack`. Returns why it is unusable, or
    /// `WouldBlock`.
    pub(super) fn read_unexpected_input(&self) -> io::Error {
        SocketStream(&self.socket).read(&mut [0]).err().unwrap_or(io::ErrorKind::BrokenPipe.into())
    }

    /// Answers an invalid `Hello` with an invalid message, which the dialer counts as a refusal.
    /// After a plain close it would retry until its timeout.
    pub(super) fn send_rejection(&self) {
        let _ = SocketStream(&self.socket).write_all(&[0; MESSAGE_LEN]);
    }

    /// [`send_busy_message`], if the peer dialed.
    pub(super) fn send_busy_message(&self) {
        if self.dialed_address().is_none() {
            send_busy_message(&self.socket);
        }
    }
}

/// Tells the dialer to retry. `socket` must be non-blocking, and is about to be closed.
pub(super) fn send_busy_message(socket: &Socket) {
    // Closing a socket with unread input resets the connection, which may discard the message.
    let _ = SocketStream(socket).read(&mut [0; MESSAGE_LEN]);
    let _ = SocketStream(socket).write_all(&create_busy_message());
}

/// A socket whose writes raise no `SIGPIPE`.
struct SocketStream<'a>(&'a Socket);

impl Read for SocketStream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for SocketStream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.send_with_flags(bytes, libc::MSG_NOSIGNAL)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Pending handshakes by key. A key is also the socket's token in the connector's epoll set.
#[derive(Default)]
pub(super) struct HandshakeTable(Slab<PendingHandshake>);

impl HandshakeTable {
    /// A dialed socket is first polled for the completion of `connect`.
    pub(super) fn insert(&mut self, pending: PendingHandshake, epoll: &Epoll) -> Result<usize> {
        let flags = match pending.origin {
            Origin::Accepted(_) => EventFlags::IN,
            Origin::Dialed(_) => EventFlags::OUT,
        };
        epoll
            .add(&pending.socket, self.0.vacant_key() as u64, flags)
            .inspect_err(|_| pending.send_busy_message())?;
        Ok(self.0.insert(pending))
    }

    pub(super) fn poll_for_input(&self, key: usize, epoll: &Epoll) {
        epoll.modify(&self[key].socket, key as u64, EventFlags::IN);
    }

    pub(super) fn remove(&mut self, key: usize, epoll: &Epoll) -> PendingHandshake {
        epoll.remove(&self[key].socket);
        self.0.remove(key)
    }

    pub(super) fn clear(&mut self, epoll: &Epoll) {
        self.0.drain().for_each(|pending| epoll.remove(&pending.socket));
    }

    pub(super) fn contains(&self, key: usize) -> bool {
        self.0.contains(key)
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// The accepted handshake of `id` whose `Ack` is withheld in favor of this rank's dial.
    pub(super) fn find_deferred_ack(&self, id: ConnectionId) -> Option<usize> {
        self.0.iter().find_map(|(key, pending)| {
            let is_ack_deferred = pending.step() == Step::Ack && pending.dialed_address().is_none();
            (is_ack_deferred && pending.connection_id() == id).then_some(key)
        })
    }

    pub(super) fn find_oldest_unauthenticated(&self) -> Option<usize> {
        let clients = self.0.iter().filter_map(|(key, pending)| match pending.origin {
            Origin::Accepted(order) if pending.step() != Step::Ack => Some((order, key)),
            _ => None,
        });
        clients.min().map(|(_, key)| key)
    }
}

impl Index<usize> for HandshakeTable {
    type Output = PendingHandshake;

    fn index(&self, key: usize) -> &PendingHandshake {
        &self.0[key]
    }
}

impl IndexMut<usize> for HandshakeTable {
    fn index_mut(&mut self, key: usize) -> &mut PendingHandshake {
        &mut self.0[key]
    }
}
