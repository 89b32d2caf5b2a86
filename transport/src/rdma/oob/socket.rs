//! The out-of-band socket of a connection. It carries one `OobMessage` per line of text.

use std::cell::Cell;
use std::io::{self, Read};
use std::net::{Shutdown, SocketAddr};

use crate::connect::{OwnedSocket, has_unanswered_probe, is_unreachable};

const MAX_LINE_LEN: usize = 64 << 10;

pub(super) struct OobSocket {
    pub(super) socket: OwnedSocket,
    buffer: Vec<u8>,
    /// A timeout that a send has consumed. The socket then reads as if the peer had closed it.
    timeout_error: Cell<Option<io::Error>>,
}

pub(in crate::rdma) enum OobMessage {
    /// The connection token and initial window for packets to the sender, and its endpoint
    /// address.
    Hello(u32, u8, String),
    /// The sender accepts packets.
    Ready,
    /// The sender cannot complete the set-up yet, because of this error.
    Delayed(String),
    /// For [`Device::add_peer_connections`](super::Device::add_peer_connections).
    Connections(String),
    /// The sender closes the connection, for this reason.
    Failed(String),
    /// The sender posts nothing more, and its RDMA reads and writes have completed.
    Drained,
    /// The receiver should poll its device.
    Wakeup,
    /// The sender needs the socket no longer, and writes nothing more unless it receives `Keep`.
    Release(ReleaseInfo),
    /// The reply to `Release` from an end that needs the socket.
    Keep,
}

/// What a peer must know about the sender of `Release` while they have no socket.
pub(in crate::rdma) struct ReleaseInfo {
    pub(super) probed_peer_count: u32,
    /// The port of its `WakeupSocket`, or 0.
    pub(super) wakeup_port: u16,
}

impl OobSocket {
    pub(super) fn new(socket: OwnedSocket) -> Self {
        // It fails only for an invalid socket.
        let _ = socket.set_tcp_nodelay(true);
        Self { socket, buffer: Vec::new(), timeout_error: Cell::new(None) }
    }

    /// Never blocks: all messages of a connection fit in the socket's buffer. An error is reported
    /// by `recv_message`.
    pub(super) fn send_message(&self, message: &OobMessage) {
        self.try_send_message(message);
    }

    fn try_send_message(&self, message: &OobMessage) -> bool {
        let Err(cause) = send_message(&self.socket, message) else { return true };
        if is_unreachable(&cause) {
            self.timeout_error.set(Some(cause));
        }
        false
    }

    /// Returns whether it has sent `Wakeup`.
    pub(super) fn send_wakeup(&self) -> bool {
        !has_unanswered_probe(&self.socket) && self.try_send_message(&OobMessage::Wakeup)
    }

    /// The address of the peer's `WakeupSocket`, if it has one.
    pub(super) fn get_wakeup_address(&self, wakeup_port: u16) -> Option<SocketAddr> {
        let ip = self.socket.peer_addr().ok()?.as_socket()?.ip().to_canonical();
        (wakeup_port != 0).then_some(SocketAddr::new(ip, wakeup_port))
    }

    /// The next message, or `None` if no complete line has arrived.
    pub(super) fn recv_message(&mut self) -> io::Result<Option<OobMessage>> {
        loop {
            if let Some(end) = self.buffer.iter().position(|&byte| byte == b'\n') {
                let message = parse_message(&String::from_utf8_lossy(&self.buffer[..end]));
                self.buffer.drain(..=end);
                return message.map(Some).ok_or_else(|| {
                    io::Error::other("protocol error: malformed out-of-band message")
                });
            }
            let mut chunk = [0; 1024];
            match (&*self.socket).read(&mut chunk) {
                Ok(0) => {
                    let create_close_error = || io::Error::other("the peer closed its socket");
                    return Err(self.timeout_error.take().unwrap_or_else(create_close_error));
                }
                Ok(_) if self.buffer.len() > MAX_LINE_LEN => {
                    return Err(io::Error::other(format!(
                        "protocol error: out-of-band message exceeds {MAX_LINE_LEN} bytes"
                    )));
                }
                Ok(len) => self.buffer.extend_from_slice(&chunk[..len]),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(cause) => return Err(cause),
            }
        }
    }
}

impl Drop for OobSocket {
    fn drop(&mut self) {
        // A child created without the fork handlers may hold a copy of the file descriptor.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

pub(super) fn send_message(socket: &OwnedSocket, message: &OobMessage) -> io::Result<()> {
    let text = match message {
        OobMessage::Hello(connection_token, window, endpoint_address) => {
            format!("hello {connection_token} {window} {endpoint_address}\n")
        }
        OobMessage::Ready => "ready \n".to_owned(),
        OobMessage::Wakeup => "wakeup \n".to_owned(),
        OobMessage::Release(info) => {
            format!("release {} {}\n", info.probed_peer_count, info.wakeup_port)
        }
        OobMessage::Keep => "keep \n".to_owned(),
        OobMessage::Drained => "drained \n".to_owned(),
        OobMessage::Delayed(reason) => format!("delayed {}\n", reason.replace('\n', " ")),
        OobMessage::Connections(addresses) => format!("connections {addresses}\n"),
        OobMessage::Failed(reason) => format!("failed {}\n", reason.replace('\n', " ")),
    };
    socket.send_with_flags(text.as_bytes(), libc::MSG_NOSIGNAL).map(drop)
}

fn parse_message(line: &str) -> Option<OobMessage> {
    match line.split_once(' ')? {
        ("hello", arguments) => {
            let mut fields = arguments.splitn(3, ' ');
            let (connection_token, window) =
                (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
            Some(OobMessage::Hello(connection_token, window, fields.next()?.to_owned()))
        }
        ("delayed", reason) => Some(OobMessage::Delayed(reason.to_owned())),
        ("connections", addresses) => Some(OobMessage::Connections(addresses.to_owned())),
        ("ready", _) => Some(OobMessage::Ready),
        ("wakeup", _) => Some(OobMessage::Wakeup),
        ("release", arguments) => {
            let (count, port) = arguments.split_once(' ')?;
            let (probed_peer_count, wakeup_port) = (count.parse().ok()?, port.parse().ok()?);
            Some(OobMessage::Release(ReleaseInfo { probed_peer_count, wakeup_port }))
        }
        ("keep", _) => Some(OobMessage::Keep),
        ("drained", _) => Some(OobMessage::Drained),
        ("failed", reason) => Some(OobMessage::Failed(reason.to_owned())),
        _ => None,
    }
}
