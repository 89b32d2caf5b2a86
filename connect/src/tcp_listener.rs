use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::{Domain, Socket, Type};

use crate::OwnedSocket;

/// Listens on `address`, or if that is `None` on all addresses: dual-stack, if the kernel has IPv6.
pub(crate) fn create_listener(address: Option<IpAddr>, port: u16) -> io::Result<OwnedSocket> {
    let local_address = SocketAddr::new(address.unwrap_or(Ipv6Addr::UNSPECIFIED.into()), port);
    let open = || Socket::new(Domain::for_address(local_address), Type::STREAM.nonblocking(), None);
    let socket = match OwnedSocket::open(open) {
        Err(_) if address.is_none() => {
            return create_listener(Some(Ipv4Addr::UNSPECIFIED.into()), port);
        }
        socket => socket?,
    };
    if address.is_none() {
        socket.set_only_v6(false)?;
    }
    // The previous job's connections stay in TIME_WAIT for a minute.
    socket.set_reuse_address(port != 0)?;
    socket.bind(&local_address.into()).and_then(|()| socket.listen(i32::MAX)).map(|()| socket)
}

/// [`create_listener`] on the first of `ports` that is not in use. Returns `None` if all are.
pub(crate) fn listen_on_free_port(
    address: Option<IpAddr>,
    ports: impl Iterator<Item = u16>,
) -> Option<io::Result<OwnedSocket>> {
    let mut results = ports.map(|port| create_listener(address, port));
    results.find(|result| !matches!(result, Err(error) if error.kind() == io::ErrorKind::AddrInUse))
}
