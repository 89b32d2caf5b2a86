//! Connections to rank 0 at a known address, for ranks that have no launcher.

use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{SockAddr, Type};

use crate::tcp_listener::listen_on_free_port;
use crate::{AddressTable, ConnectOutcome, ConnectionId, Connector, OwnedSocket, Secret};
use farside_core::{Context, Error, ErrorKind, Rank, Result};

const MAX_RETRY_DELAY: Duration = Duration::from_millis(500);
const PORT_ATTEMPT_DELAY: Duration = Duration::from_millis(100);
/// A host that is still booting may drop packets, and its name may later resolve to another
/// address.
const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(10);

struct RootAddressTable {
    size: usize,
    addresses: Vec<SocketAddr>,
}

/// Connects each rank to rank 0, which listens at `address`: a host, and the first free port of a
/// list. Both ends authenticate with `secret`.
///
/// Returns the connected peers in rank order, each with a blocking stream.
pub fn connect_bootstrap(
    (rank, size): (Rank, usize),
    address: (&str, &[u16]),
    secret: &Secret,
    deadline: Instant,
) -> Result<Vec<(Rank, TcpStream)>> {
    let mut sockets = match rank {
        Rank(0) => accept_clients(size, address, secret, deadline)?,
        _ => vec![(Rank(0), connect_to_root(rank, address, secret, deadline)?)],
    };
    sockets.sort_by_key(|entry| entry.0);
    let convert_socket = |(rank, socket): (Rank, OwnedSocket)| {
        let result = socket
            .set_nonblocking(false)
            .and(socket.set_tcp_nodelay(true))
            .and(socket.set_tcp_user_timeout(None));
        result.context("set up a connection").map(|()| (rank, socket.into_inner().into()))
    };
    sockets.into_iter().map(convert_socket).collect()
}

fn accept_clients(
    size: usize,
    (host, ports): (&str, &[u16]),
    secret: &Secret,
    deadline: Instant,
) -> Result<Vec<(Rank, OwnedSocket)>> {
    // Clients may reach this host through an address that it does not have, as behind NAT.
    let literal = host.replace("localhost", "127.0.0.1").trim_matches(['[', ']']).parse().ok();
    let address = format_address(host, ports);
    let loopback_address = literal.filter(IpAddr::is_loopback);
    let Some(listener) = listen_on_free_port(loopback_address, ports.iter().copied()) else {
        let message = format_args!(
            "rank 0 cannot listen at {address}: the address is already in use; set FARSIDE_ADDRESS to a free HOST:PORT"
        );
        return Err(Error::new(ErrorKind::System, message));
    };
    let listener = listener.context(format_args!("listen at {address}"))?;
    let mut connector = Connector::new(Rank(0), Type::STREAM, Some(listener))?;
    connector.start(secret.clone(), RootAddressTable { size, addresses: Vec::new() });
    let mut clients = Vec::new();
    while clients.len() + 1 < size {
        let Some(outcomes) = wait_for_outcomes(&mut connector, deadline) else {
            let missing = Rank::iter_all(size)
                .skip(1)
                .filter(|rank| clients.iter().all(|(client, _)| client != rank));
            let missing: Vec<_> = missing.take(8).map(|rank| rank.0.to_string()).collect();
            let message = format_args!(
                "timed out waiting for {} ranks to connect to {address}, among them {}",
                size - 1 - clients.len(),
                missing.join(", ")
            );
            return Err(Error::new(ErrorKind::TimedOut, message));
        };
        connector.accept_error().cloned().map_or(Ok(()), Err)?;
        clients.extend(outcomes.into_iter().filter_map(|(id, outcome)| match outcome {
            ConnectOutcome::Connected(socket) => Some((id.peer, socket)),
            _ => None,
        }));
    }
    Ok(clients)
}

/// Retries until `deadline`, since rank 0 may start last, and its name may not resolve before then.
/// Each port has its own connector, because an unrelated listener on one may never respond.
fn connect_to_root(
    rank: Rank,
    (host, ports): (&str, &[u16]),
    secret: &Secret,
    deadline: Instant,
) -> Result<OwnedSocket> {
    let (start, address) = (Instant::now(), format_address(host, ports));
    let mut failure = "no response".to_owned();
    let mut connectors: Vec<Option<Connector>> = ports.iter().map(|_| None).collect();
    let (mut retry_time, mut authentication_failed) = (start, false);
    while Instant::now() < deadline {
        if retry_time <= Instant::now() {
            // Further ports are added one at a time, since the first is usually the right one.
            let port_count =
                1 + (start.elapsed().as_millis() / PORT_ATTEMPT_DELAY.as_millis()) as usize;
            let due_ports = connectors.iter_mut().zip(ports).take(port_count);
            for (connector, port) in due_ports.filter(|(connector, _)| connector.is_none()) {
                match format!("{host}:{port}").to_socket_addrs() {
                    Ok(addresses) => {
                        *connector = Some(dial_root(rank, addresses.collect(), secret)?)
                    }
                    Err(cause) => failure = cause.to_string(),
                }
            }
            let delay = (start.elapsed() / 4).clamp(Duration::from_millis(1), MAX_RETRY_DELAY);
            retry_time = Instant::now() + delay;
        }
        wait_until_readable(connectors.iter().flatten(), retry_time.min(deadline));
        for slot in &mut connectors {
            let Some(connector) = slot else { continue };
            match connector.progress().pop() {
                None => continue,
                Some((_, ConnectOutcome::Connected(socket))) => return Ok(socket),
                Some(_) if connector.has_authentication_failure() && ports.len() == 1 => {
                    let message = format_args!(
                        "authentication failed: the listener at {address} is not rank 0 of a job with this secret"
                    );
                    return Err(Error::new(ErrorKind::Protocol, message));
                }
                // A wrong secret is more informative than the other ports' refusals.
                Some((_, ConnectOutcome::Delayed(error) | ConnectOutcome::Failed(error))) => {
                    authentication_failed |= connector.has_authentication_failure();
                    if connector.has_authentication_failure() || !authentication_failed {
                        failure = error.to_string();
                    }
                }
            }
            *slot = None;
        }
    }
    Err(Error::new(
        ErrorKind::TimedOut,
        format_args!("timed out connecting to rank 0 at {address}: {failure}"),
    ))
}

fn dial_root(rank: Rank, addresses: Vec<SocketAddr>, secret: &Secret) -> Result<Connector> {
    let mut connector = Connector::new(rank, Type::STREAM, None)?;
    connector.start(secret.clone(), RootAddressTable { size: 1, addresses });
    connector.set_keepalive_timeout(KEEPALIVE_TIMEOUT);
    connector.dial(Rank(0));
    Ok(connector)
}

fn format_address(host: &str, ports: &[u16]) -> String {
    format!("{host}:{}", ports.iter().map(u16::to_string).collect::<Vec<_>>().join(" or "))
}

/// A signal makes it return early.
fn wait_until_readable<'a>(connectors: impl Iterator<Item = &'a Connector>, deadline: Instant) {
    let mut entries: Vec<_> =
        connectors.map(|connector| PollFd::new(connector, PollFlags::IN)).collect();
    let timeout = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
    let _ = poll(&mut entries, timeout.as_ref());
}

/// Waits for an outcome or for file descriptor exhaustion. Returns `None` at `deadline`.
fn wait_for_outcomes(
    connector: &mut Connector,
    deadline: Instant,
) -> Option<Vec<(ConnectionId, ConnectOutcome)>> {
    while Instant::now() < deadline {
        wait_until_readable([&*connector].into_iter(), deadline);
        let outcomes = connector.progress();
        if !outcomes.is_empty() || connector.accept_error().is_some() {
            return Some(outcomes);
        }
    }
    None
}

impl AddressTable for RootAddressTable {
    fn rank_count(&self) -> usize {
        self.size
    }

    /// Accepts any rank, so that a mismatch of the job size is reported by the address exchange.
    fn contains(&self, peer: Rank) -> bool {
        peer != Rank(0)
    }

    fn get_addresses(&self, _: Rank) -> Vec<SockAddr> {
        self.addresses.iter().map(|&address| address.into()).collect()
    }
}
