//! The connection that a TCP provider has to one peer. Its socket needs `CLOEXEC`, and must be
//! found again to fence the peer.
//!
//! Only the lower rank connects. If both did, libfabric's `tcp` provider could take the losing
//! request for a restarted peer, close the established connection, and drop its packets.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use super::cloexec::{
    adopt_connection, get_lowest_free_fd, reset_connections, set_cloexec_on_connections,
};

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// This rank connects.
    Active,
    /// The peer connects, and has not reported that yet.
    Passive,
    /// The peer has reported its connection.
    Accepted,
}

pub(super) struct TcpPeer {
    state: State,
    local_listener: SocketAddr,
    peer_listener: SocketAddr,
    /// The peer's addresses for the connections that it has made to `local_listener`.
    peer_addresses: Vec<SocketAddr>,
    /// The lowest descriptor that was free before the provider connected.
    expected_fd: RawFd,
}

impl TcpPeer {
    pub(super) fn new(listeners: [SocketAddr; 2], is_lower_rank: bool) -> Self {
        let [local_listener, peer_listener] = listeners;
        Self {
            state: if is_lower_rank { State::Active } else { State::Passive },
            local_listener,
            peer_listener,
            peer_addresses: Vec::new(),
            expected_fd: get_lowest_free_fd(),
        }
    }

    /// Whether a post would open a connection that the peer must open.
    pub(super) fn awaits_connection(&self) -> bool {
        self.state == State::Passive
    }

    /// Sets `CLOEXEC` on the established connection. Returns its local address if this rank has
    /// opened it.
    pub(super) fn adopt_socket(&self) -> Option<SocketAddr> {
        match self.state {
            State::Active => {
                adopt_connection(self.expected_fd, |_, remote, _| remote == self.peer_listener)
            }
            // A packet has overtaken the peer's report.
            State::Passive => {
                adopt_connection(self.expected_fd, |local, _, is_inheritable| {
                    is_inheritable && local == self.local_listener
                });
                None
            }
            State::Accepted => None,
        }
    }

    /// Records the result of `adopt_socket` at the peer.
    pub(super) fn add_peer_addresses(&mut self, addresses: impl Iterator<Item = SocketAddr>) {
        if self.state == State::Passive {
            self.state = State::Accepted;
        }
        for address in addresses {
            self.peer_addresses.push(address);
            adopt_connection(self.expected_fd, |local, remote, _| {
                (local, remote) == (self.local_listener, address)
            });
        }
    }

    /// Sets `CLOEXEC` on all connections to the peer, and all accepted ones. It inspects every
    /// descriptor of the process.
    pub(super) fn adopt_all_sockets(&self) {
        set_cloexec_on_connections(|local, remote| {
            local == self.local_listener || remote == self.peer_listener
        });
    }

    /// Resets the connections, which discards their unread data.
    pub(super) fn reset(&self) {
        reset_connections(|local, remote| {
            remote == self.peer_listener
                || (local == self.local_listener && self.peer_addresses.contains(&remote))
        });
    }
}
