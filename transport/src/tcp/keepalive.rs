//! An idle connection beside each data connection, which carries only TCP keepalive probes and
//! wake-ups.
//!
//! A timeout on the data connection would also fail a peer that has only stopped reading, as in a
//! debugger. A connection whose data always fits in the peer's socket times out only if the peer's
//! host is unreachable.

use std::io::{ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd};

use rustc_hash::FxHashMap;
use rustix::event::epoll::EventFlags;

use crate::connect::{Epoll, OwnedSocket, TcpConnector, has_unanswered_probe, is_unreachable};
use crate::{Rank, Result};

/// The `ConnectionId::channel` of a keepalive connection.
pub(super) const KEEPALIVE_CHANNEL: u32 = 1;
const CONNECTOR_TOKEN: u64 = u64::MAX;

pub(super) struct KeepaliveSockets {
    sockets: FxHashMap<Rank, OwnedSocket>,
    timed_out_peers: Vec<Rank>,
    epoll: Epoll,
}

impl KeepaliveSockets {
    pub(super) fn new(tcp_connector: &TcpConnector) -> Result<Self> {
        let epoll = Epoll::new()?;
        epoll.add(&tcp_connector.connector, CONNECTOR_TOKEN, EventFlags::IN)?;
        Ok(Self { sockets: FxHashMap::default(), timed_out_peers: Vec::new(), epoll })
    }

    pub(super) fn insert(&mut self, rank: Rank, socket: OwnedSocket) {
        // It fails only for an invalid socket.
        let _ = socket.set_tcp_nodelay(true);
        if self.epoll.add(&socket, rank.0.into(), EventFlags::IN).is_ok() {
            self.sockets.insert(rank, socket);
        }
    }

    /// Sends one byte to `rank`. Returns whether it was sent.
    pub(super) fn send_wakeup(&mut self, rank: Rank) -> bool {
        let socket = self.sockets.get(&rank).filter(|socket| !has_unanswered_probe(socket));
        let Some(socket) = socket else { return false };
        let result = socket.send_with_flags(&[0], libc::MSG_NOSIGNAL);
        // The socket reports its error only once, and from then on reads as closed.
        self.timed_out_peers.extend(result.as_ref().is_err_and(is_unreachable).then_some(rank));
        result.is_ok()
    }

    /// Discards the wake-ups that have arrived, and returns the peers whose connections timed out.
    /// The data connection reports a peer that has closed.
    pub(super) fn poll_timeouts(&mut self) -> Vec<Rank> {
        let mut timed_out_peers = std::mem::take(&mut self.timed_out_peers);
        for rank in self
            .epoll
            .poll_ready()
            .filter(|&token| token != CONNECTOR_TOKEN)
            .map(|token| Rank(token as u32))
        {
            let Some(mut socket) = self.sockets.get(&rank).map(|socket| &**socket) else {
                continue;
            };
            match socket.read(&mut [0; 64]) {
                Ok(1..) => continue,
                Err(cause)
                    if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    continue;
                }
                Err(cause) if is_unreachable(&cause) => timed_out_peers.push(rank),
                _ => {}
            }
            self.remove(rank);
        }
        timed_out_peers
    }

    pub(super) fn remove(&mut self, rank: Rank) {
        self.sockets.remove(&rank).inspect(|socket| self.epoll.remove(socket));
    }
}

impl AsFd for KeepaliveSockets {
    /// Readable when `poll_timeouts` or the connector has work.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
