//! A shared-memory address is `NAMESPACE.UID/NAME`: the network namespace and user that can reach
//! the rank's Unix socket, and the socket's name in the abstract namespace.

use socket2::{Domain, SockAddr, Socket, Type};

use crate::connect::{AddressTable, OwnedSocket};
use crate::{Context, Rank, RankContext, Result};

/// Random, so that no other process can bind it first.
pub(super) type SocketName = u64;

/// The socket name of each peer, indexed by rank.
pub(super) struct SocketNames(pub(super) Vec<Option<SocketName>>);

pub(super) fn format_address(context: &RankContext, name: SocketName) -> String {
    format!("{}.{}/{name:x}", context.host_table.id, rustix::process::geteuid().as_raw())
}

pub(super) fn parse_socket_name(address: &str) -> Option<SocketName> {
    SocketName::from_str_radix(address.split_once('/')?.1, 16).ok()
}

pub(super) fn is_reachable(local_address: &str, remote_address: &str) -> bool {
    local_address.split('/').next() == remote_address.split('/').next()
        && parse_socket_name(remote_address).is_some()
}

pub(super) fn open_listener(name: SocketName) -> Result<OwnedSocket> {
    let listener =
        OwnedSocket::open(|| Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None))
            .context("open a socket")?;
    listener
        .bind(&to_socket_address(name))
        .and_then(|()| listener.listen(i32::MAX))
        .context("listen")?;
    Ok(listener)
}

fn to_socket_address(name: SocketName) -> SockAddr {
    SockAddr::unix(format!("\0farside-{name:x}")).expect("the name fits a socket address")
}

impl AddressTable for SocketNames {
    fn rank_count(&self) -> usize {
        self.0.len()
    }

    fn contains(&self, peer: Rank) -> bool {
        matches!(self.0.get(peer.index()), Some(Some(_)))
    }

    fn get_addresses(&self, peer: Rank) -> Vec<SockAddr> {
        self.0[peer.index()].into_iter().map(to_socket_address).collect()
    }
}
