//! A [`Transport`] from outside Farside: Unix stream sockets, authenticated by Farside's handshake.
//!
//! It only carries frames. Rendezvous, collectives and windows all come from the layers above.
//!
//! `cargo run --example outside_transport` runs a small job over it, and
//! `cargo run --example outside_transport -- conformance [FILTER]` runs the conformance suite.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::process::{self, ExitCode};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use std::{env, mem, thread};

use farside::transport::{
    Capabilities, Event, Frame, Handshake, MAX_HEADER, PeerAddresses, Rank, RankContext, SendHint,
    SendStatus, SourceBuffer, Transport, WaitTimeout,
};
use farside::{Address, Builder, Context, Error, ErrorKind, Result, World};
use farside_conformance::Suite;

const NAME: &str = "unix";
const MAX_PAYLOAD: usize = 32 << 10;
/// On the wire, a frame starts with its header length (one byte) and payload length (two bytes).
const PREFIX_LEN: usize = 3;
const RANK_COUNT: usize = 3;
const WORD_COUNT: usize = 100_000;

fn main() -> Result<ExitCode> {
    if env::args().nth(1).is_some_and(|argument| argument == "conformance") {
        let suite = Suite::new(NAME, UnixTransport::open).ranks_as_threads();
        return Ok(suite.run(env::args().skip(2)));
    }
    let builder = Builder::new().custom_transport(UnixTransport::open);
    let routes = builder.local(RANK_COUNT, read_from_neighbor)?;
    assert_eq!(routes, [NAME; RANK_COUNT]);
    println!("{RANK_COUNT} ranks sent messages and read windows over {}", routes[0]);
    Ok(ExitCode::SUCCESS)
}

fn read_from_neighbor(world: World) -> Result<&'static str> {
    let (neighbor, window) = ((world.rank() + 1) % RANK_COUNT, world.dynamic_window()?);
    let region = window.attach(vec![world.rank(); WORD_COUNT])?;
    let mut addresses = [Address::default(); RANK_COUNT];
    world.allgather(&[region.address()], &mut addresses)?;

    let epoch = window.lock_shared(neighbor)?;
    let (words, _) = epoch.rget(vec![RANK_COUNT; WORD_COUNT], addresses[neighbor])?.wait()?;
    epoch.unlock()?;
    assert!(words.iter().all(|&word| word == neighbor));
    window.free()?;
    world.route(neighbor)
}

struct UnixTransport {
    context: Arc<RankContext>,
    /// The node id and a unique suffix. It is also the listener's name in the abstract namespace.
    address: String,
    listener: UnixListener,
    /// Indexed by rank.
    connections: Vec<Option<Connection>>,
    /// The connection that was read last. Rotating it keeps one peer from starving the others.
    poll_index: usize,
    events: VecDeque<Event<'static>>,
    /// The bytes of the frame that `poll` returned last.
    current_frame: Vec<u8>,
}

impl UnixTransport {
    fn open(context: &Arc<RankContext>) -> Result<Box<dyn Transport>> {
        static LISTENER_COUNT: AtomicU32 = AtomicU32::new(0);
        let number = LISTENER_COUNT.fetch_add(1, Ordering::Relaxed);
        let address = format!("{}/{}.{number}", context.node_id, process::id());
        let listener = SocketAddr::from_abstract_name(&address)
            .and_then(|name| UnixListener::bind_addr(&name))
            .context(format_args!("listen at {address}"))?;
        listener.set_nonblocking(true).context("make the listener nonblocking")?;
        Ok(Box::new(Self {
            context: Arc::clone(context),
            address,
            listener,
            connections: (0..context.size).map(|_| None).collect(),
            poll_index: 0,
            events: VecDeque::new(),
            current_frame: Vec::new(),
        }))
    }

    /// Runs `handshake` on `stream`, and adds the connection if the peer knows the job's secret.
    fn authenticate(
        &mut self,
        mut handshake: Handshake,
        stream: UnixStream,
        peers: &PeerAddresses,
    ) -> Result<()> {
        stream.set_read_timeout(Some(peers.keepalive_timeout)).context("set a timeout")?;
        let Some(peer) = handshake.advance(&stream)? else {
            return Err(Error::new(ErrorKind::TimedOut, "the handshake timed out"));
        };
        stream.set_nonblocking(true).context("make a socket nonblocking")?;
        self.connections[peer.index()] =
            Some(Connection { stream, rx_buffer: Vec::new(), tx_buffer: Vec::new() });
        self.events.push_back(Event::Connected(peer));
        Ok(())
    }
}

// SAFETY: only `poll` modifies `current_frame`, and no buffer of the caller is stored.
unsafe impl Transport for UnixTransport {
    fn capabilities(&self) -> Capabilities {
        Capabilities { name: NAME, max_payload: MAX_PAYLOAD, eager_limit: 8 << 10 }
    }

    fn address(&self) -> String {
        self.address.clone()
    }

    fn is_reachable(&self, address: &str) -> bool {
        address.rsplit_once('/').is_some_and(|(node_id, _)| node_id == self.context.node_id)
    }

    // Each rank dials the lower ranks and then accepts the higher ones. A transport for large jobs
    // would connect on first use, with nonblocking handshakes in `progress_control`.
    fn start(&mut self, peers: PeerAddresses) -> Result<()> {
        let rank = self.context.rank;
        for (peer, address) in (0..rank.0).map(Rank).zip(&peers.addresses) {
            let Some(address) = address else { continue };
            let stream = SocketAddr::from_abstract_name(address)
                .and_then(|name| UnixStream::connect_addr(&name))
                .context(format_args!("connect to {peer}"))?;
            self.authenticate(Handshake::new_dialer(&peers.secret, rank, peer)?, stream, &peers)?;
        }
        let deadline = Instant::now() + peers.keepalive_timeout;
        while self.connections.iter().flatten().count() < peers.addresses.iter().flatten().count() {
            if Instant::now() > deadline {
                return Err(Error::new(ErrorKind::TimedOut, "a higher rank did not connect"));
            }
            let Ok((stream, _)) = self.listener.accept() else {
                thread::sleep(Duration::from_millis(1));
                continue;
            };
            // A client that fails to authenticate is dropped, and does not fail the job.
            let _ =
                self.authenticate(Handshake::new_listener(&peers.secret, rank)?, stream, &peers);
        }
        Ok(())
    }

    // `start` has connected every peer.
    fn connect(&mut self, _: Rank) {}

    fn disconnect(&mut self, peer: Rank, reason: Error) {
        if self.connections[peer.index()].take().is_some() {
            self.events.push_back(Event::Disconnected(peer, reason));
        }
    }

    fn send(
        &mut self,
        peer: Rank,
        header: &[u8],
        payload: SourceBuffer,
        _: SendHint,
    ) -> SendStatus {
        let Some(connection) = &mut self.connections[peer.index()] else {
            return SendStatus::WouldBlock;
        };
        if !connection.flush() {
            return SendStatus::WouldBlock;
        }
        connection.tx_buffer.push(header.len() as u8);
        connection.tx_buffer.extend((payload.len() as u16).to_le_bytes());
        connection.tx_buffer.extend(header);
        payload.append_to(&mut connection.tx_buffer);
        if connection.flush() { SendStatus::Sent } else { SendStatus::Buffered }
    }

    fn flush(&mut self) -> bool {
        let connections = self.connections.iter_mut().flatten();
        connections.fold(true, |is_flushed, connection| connection.flush() & is_flushed)
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        for _ in 0..self.connections.len() {
            if !self.events.is_empty() {
                break;
            }
            self.poll_index = (self.poll_index + 1) % self.connections.len();
            let peer = Rank(self.poll_index as u32);
            match self.connections[peer.index()].as_mut().map(Connection::read_frame) {
                Some(Ok((header_len, bytes))) => {
                    self.current_frame = bytes;
                    let (header, payload) = self.current_frame[PREFIX_LEN..].split_at(header_len);
                    return Some(Event::Frame(Frame::new(peer, header, payload)));
                }
                Some(Err(cause)) if cause.kind() != io::ErrorKind::WouldBlock => {
                    self.disconnect(peer, Error::new(ErrorKind::PeerFailed(peer.index()), cause));
                }
                _ => {}
            }
        }
        self.events.pop_front()
    }

    // With an epoll instance over the sockets as `event_fd`, the timeout could be infinite.
    fn arm(&mut self) -> WaitTimeout {
        WaitTimeout::zero_if(!self.events.is_empty()).min(WaitTimeout::POLL_INTERVAL)
    }

    // Bytes written to a Unix socket stay readable by the peer after the socket is closed.
    fn poll_shutdown(&mut self) -> bool {
        self.flush() && self.events.is_empty()
    }
}

struct Connection {
    stream: UnixStream,
    /// The part of the next frame that has been read.
    rx_buffer: Vec<u8>,
    /// The part of the last frame that has not been written.
    tx_buffer: Vec<u8>,
}

impl Connection {
    /// Writes as much of `tx_buffer` as the socket accepts. Returns whether it is empty.
    fn flush(&mut self) -> bool {
        if !self.tx_buffer.is_empty() {
            match self.stream.write(&self.tx_buffer) {
                Ok(written_len) => drop(self.tx_buffer.drain(..written_len)),
                // The peer has closed the socket, which `read_frame` reports after its last frame.
                Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => self.tx_buffer.clear(),
                Err(_) => {}
            }
        }
        self.tx_buffer.is_empty()
    }

    /// Returns the header length and the bytes of the next frame, or `WouldBlock` if it is
    /// incomplete.
    fn read_frame(&mut self) -> io::Result<(usize, Vec<u8>)> {
        self.fill_rx_buffer(PREFIX_LEN)?;
        let header_len = usize::from(self.rx_buffer[0]);
        let payload_len = usize::from(u16::from_le_bytes([self.rx_buffer[1], self.rx_buffer[2]]));
        if header_len > MAX_HEADER || payload_len > MAX_PAYLOAD {
            let message = format!("invalid frame lengths {header_len} and {payload_len}");
            return Err(io::Error::other(message));
        }
        self.fill_rx_buffer(PREFIX_LEN + header_len + payload_len)?;
        Ok((header_len, mem::take(&mut self.rx_buffer)))
    }

    fn fill_rx_buffer(&mut self, len: usize) -> io::Result<()> {
        let missing_len = len.saturating_sub(self.rx_buffer.len());
        (&self.stream).take(missing_len as u64).read_to_end(&mut self.rx_buffer)?;
        if self.rx_buffer.len() < len {
            return Err(io::Error::other("the peer closed the connection"));
        }
        Ok(())
    }
}
