//! A rank's TCP listener, and the addresses of its peers' listeners.

use std::net::SocketAddr;
use std::sync::Arc;

use farside_core::{Context, Rank, Result, log};
use socket2::{SockAddr, Type};

use super::{AddressTable, Connector};
use crate::{PeerAddresses, RankContext};

/// A [`Connector`] for TCP. It listens on loopback only, unless the job has other hosts.
pub(crate) struct TcpConnector {
    pub(crate) connector: Connector,
    context: Arc<RankContext>,
    listener_address: SocketAddr,
}

struct TcpAddressTable {
    context: Arc<RankContext>,
    /// By rank: the index of its host in `host_ids`, and its port, which is zero if it has none.
    endpoints: Vec<(u32, u16)>,
    host_ids: Vec<String>,
}

impl TcpConnector {
    pub(crate) fn open(context: &Arc<RankContext>) -> Result<Self> {
        let listener = context.host_table.open_listener(context.rank)?;
        let bound = listener.local_addr().context("read a socket's address")?;
        let bound = bound.as_socket().expect("a TCP socket has an IP address");
        log!(context, DEBUG, "listening at {bound}");
        let connector = Connector::new(context.rank, Type::STREAM, Some(listener))?;
        Ok(Self { connector, context: Arc::clone(context), listener_address: bound })
    }

    pub(crate) fn listener_address(&self) -> SocketAddr {
        self.listener_address
    }

    pub(crate) fn format_address(&self) -> String {
        format!("{}/{}", self.context.host_table.id, self.listener_address.port())
    }

    pub(crate) fn is_reachable(&self, address: &str) -> bool {
        parse_address(address).is_some_and(|(id, _)| self.context.host_table.is_reachable(id))
    }

    /// The name of the interface that has the local address of `socket`, if it is advertised.
    pub(crate) fn find_interface(&self, socket: &socket2::Socket) -> Option<String> {
        let address = socket.local_addr().ok()?.as_socket()?.ip().to_canonical();
        if address.is_loopback() {
            return Some("lo".into());
        }
        let (prefix, mut subnets) =
            (format!("{address}/"), self.context.host_table.advertised_addresses());
        subnets.find(|(_, subnet)| subnet.starts_with(&prefix)).map(|(name, _)| name.into())
    }

    /// Sets each rank's address. Only ranks that have one may connect.
    pub(crate) fn start<'a>(
        &mut self,
        peer_addresses: &PeerAddresses,
        addresses: impl Iterator<Item = Option<&'a str>>,
    ) {
        let mut host_ids = Vec::<String>::new();
        let parse_endpoint = |address: Option<&str>| {
            let Some((id, port)) = address.and_then(parse_address) else { return (0, 0) };
            host_ids.extend(host_ids.last().is_none_or(|last| last != id).then(|| id.to_owned()));
            (host_ids.len() as u32 - 1, port)
        };
        let endpoints = addresses.map(parse_endpoint).collect();
        self.connector.start(
            peer_addresses.secret.clone(),
            TcpAddressTable { context: Arc::clone(&self.context), endpoints, host_ids },
        );
        self.connector.set_keepalive_timeout(peer_addresses.keepalive_timeout);
    }
}

impl AddressTable for TcpAddressTable {
    fn rank_count(&self) -> usize {
        self.endpoints.len()
    }

    fn contains(&self, peer: Rank) -> bool {
        self.endpoints.get(peer.index()).is_some_and(|endpoint| endpoint.1 != 0)
    }

    fn get_addresses(&self, peer: Rank) -> Vec<SockAddr> {
        let (host_index, port) = self.endpoints[peer.index()];
        let addresses = self.context.host_table.get_addresses(&self.host_ids[host_index as usize]);
        addresses.into_iter().map(|address| SocketAddr::new(address, port).into()).collect()
    }

    fn confirm_address(&self, peer: Rank, address: &SockAddr) {
        let address = address.as_socket().expect("a TCP socket has an IP address").ip();
        if self
            .context
            .host_table
            .confirm_address(&self.host_ids[self.endpoints[peer.index()].0 as usize], address)
        {
            log!(self.context, INFO, "the host of {peer} answers at {address}");
        }
    }
}

fn parse_address(address: &str) -> Option<(&str, u16)> {
    address.split_once('/').and_then(|(id, port)| Some((id, port.parse().ok()?)))
}
