//! A UDP socket through which any number of peers wake a rank.
//!
//! A wake-up only makes the rank poll sooner. So it may be lost, and needs no authentication: its
//! content is never read, and a connection attempt at the listener has the same effect.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use socket2::{Domain, Socket, Type};

use super::OwnedSocket;

/// Bounds the time for which a flood of datagrams holds the engine lock.
const MAX_DISCARD_COUNT: usize = 64;

pub(crate) struct WakeupSocket {
    socket: OwnedSocket,
    port: u16,
}

impl WakeupSocket {
    /// Binds to the IP address of a TCP listener, and to its port number if that is free.
    pub(crate) fn open(listener_address: SocketAddr) -> io::Result<Self> {
        let (domain, ip) = (Domain::for_address(listener_address), listener_address.ip());
        let socket = OwnedSocket::open(|| Socket::new(domain, Type::DGRAM.nonblocking(), None))?;
        if ip.is_ipv6() && ip.is_unspecified() {
            socket.set_only_v6(false)?;
        }
        socket
            .bind(&listener_address.into())
            .or_else(|_| socket.bind(&SocketAddr::new(ip, 0).into()))?;
        let port = socket.local_addr()?.as_socket().map_or(0, |address| address.port());
        Ok(Self { socket, port })
    }

    pub(crate) fn port(&self) -> u16 {
        self.port
    }

    /// Returns whether the datagram was sent.
    pub(crate) fn send_wakeup(&self, address: SocketAddr) -> bool {
        self.socket.send_to(&[0], &address.into()).is_ok()
    }

    pub(crate) fn discard_wakeups(&self) {
        let _ = (0..MAX_DISCARD_COUNT).try_for_each(|_| (&*self.socket).read(&mut [0]).map(drop));
    }
}

impl AsFd for WakeupSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
