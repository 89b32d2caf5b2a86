use std::io;
use std::net::Shutdown;

use farside_core::{Context, Error, EventFd, Result, reserve_descriptor_headroom};
use rustix::event::epoll::EventFlags;

use super::pending_handshake::send_busy_message;
use crate::{Epoll, OwnedSocket};

pub(super) const LISTENER_TOKEN: u64 = u64::MAX;

/// A listening socket that can reject clients when file descriptors have run out.
pub(super) struct Listener {
    socket: OwnedSocket,
    /// Closed for a moment, so that `accept` can take a client off the backlog.
    reserve_fd: Option<EventFd>,
    accept_count: u64,
}

pub(super) enum AcceptResult {
    /// With the sequence number of the `accept`.
    Accepted(OwnedSocket, u64),
    /// Unless `is_rejected`, the client is still in the backlog.
    OutOfDescriptors {
        error: Error,
        is_rejected: bool,
    },
    /// The client is still in the backlog.
    OutOfMemory,
    NoClient,
}

impl Listener {
    /// `socket` must be listening already.
    pub(super) fn new(socket: OwnedSocket, epoll: &Epoll) -> Result<Self> {
        epoll.add(&socket, LISTENER_TOKEN, EventFlags::IN)?;
        Ok(Self { socket, reserve_fd: Some(EventFd::new()?), accept_count: 0 })
    }

    pub(super) fn accept_client(&mut self) -> AcceptResult {
        reserve_descriptor_headroom();
        match self.accept_socket() {
            Ok(socket) => {
                self.accept_count += 1;
                AcceptResult::Accepted(socket, self.accept_count)
            }
            Err(cause) => match cause.raw_os_error() {
                Some(libc::EMFILE | libc::ENFILE) => {
                    self.reserve_fd = None;
                    let is_rejected =
                        self.accept_socket().map(|socket| send_busy_message(&socket)).is_ok();
                    self.reserve_fd = EventFd::new().ok();
                    let result: io::Result<()> = Err(cause);
                    let error = result.context("accept a connection").unwrap_err();
                    AcceptResult::OutOfDescriptors { error, is_rejected }
                }
                Some(libc::ENOMEM | libc::ENOBUFS) => AcceptResult::OutOfMemory,
                _ => AcceptResult::NoClient,
            },
        }
    }

    fn accept_socket(&self) -> io::Result<OwnedSocket> {
        OwnedSocket::open(|| Ok(self.socket.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)?.0))
    }

    /// Sets whether `epoll` reports waiting clients.
    pub(super) fn set_polled(&self, is_polled: bool, epoll: &Epoll) {
        let flags = if is_polled { EventFlags::IN } else { EventFlags::empty() };
        epoll.modify(&self.socket, LISTENER_TOKEN, flags);
    }

    pub(super) fn close(self, epoll: &Epoll) {
        epoll.remove(&self.socket);
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}
