//! Connectors in one thread, over loopback.

use std::net::Ipv4Addr;

use super::*;
use crate::tcp_listener::create_listener;

/// A job of `rank_count` ranks that all have `address`.
struct TestAddressTable {
    rank_count: usize,
    address: SockAddr,
}

impl AddressTable for TestAddressTable {
    fn rank_count(&self) -> usize {
        self.rank_count
    }

    fn contains(&self, peer: Rank) -> bool {
        peer.index() < self.rank_count
    }

    fn get_addresses(&self, _: Rank) -> Vec<SockAddr> {
        vec![self.address.clone()]
    }
}

fn create_loopback_listener() -> (OwnedSocket, SockAddr) {
    let socket = create_listener(Some(Ipv4Addr::LOCALHOST.into()), 0).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

fn start_connector(
    (rank, rank_count): (u32, usize),
    passphrase: &str,
    listener: Option<OwnedSocket>,
    peer_address: SockAddr,
) -> Connector {
    let mut connector = Connector::new(Rank(rank), Type::STREAM, listener).unwrap();
    let address_table = TestAddressTable { rank_count, address: peer_address };
    connector.start(Secret::from_passphrase(passphrase), address_table);
    connector
}

#[test]
fn listener_of_another_job_counts_as_refusal() {
    // The listener rejects the dialed rank, the dialer's rank, and neither.
    for rank_and_count in [(0, 4), (1, 2), (1, 4)] {
        let (socket, address) = create_loopback_listener();
        let mut listener = start_connector(rank_and_count, "other", Some(socket), address.clone());
        let mut dialer = start_connector((3, 4), "job", None, address);
        dialer.dial(Rank(1));
        let outcome = loop {
            assert!(listener.progress().is_empty());
            if let Some((_, outcome)) = dialer.progress().pop() {
                break outcome;
            }
            std::thread::yield_now();
        };
        assert!(
            matches!(outcome, ConnectOutcome::Failed(error) if error.kind() == ErrorKind::PeerLeft(1)),
            "listener {rank_and_count:?}"
        );
        assert!(dialer.has_authentication_failure());
    }
}

#[test]
fn simultaneous_dials_give_one_connection_in_any_order() {
    // Bit `n` of `schedule` selects the rank that makes progress in step `n`.
    for schedule in 0..256 {
        let [(first_socket, first_address), (second_socket, second_address)] =
            [(); 2].map(|()| create_loopback_listener());
        let mut connectors = [
            start_connector((0, 2), "job", Some(first_socket), second_address),
            start_connector((1, 2), "job", Some(second_socket), first_address),
        ];
        connectors[0].dial(Rank(1));
        connectors[1].dial(Rank(0));
        let mut sockets = [None, None];
        for rank in (0..8).map(|step| schedule >> step & 1).chain((0..2).cycle()) {
            for (_, outcome) in connectors[rank].progress() {
                let ConnectOutcome::Connected(socket) = outcome else { panic!("{schedule:#b}") };
                assert!(sockets[rank].replace(socket).is_none(), "{schedule:#b}");
            }
            if let [Some(first), Some(second)] = &sockets {
                assert_eq!(first.local_addr().unwrap(), second.peer_addr().unwrap());
                assert_eq!(first.peer_addr().unwrap(), second.local_addr().unwrap());
                break;
            }
        }
    }
}

#[test]
fn evicted_client_receives_the_busy_message() {
    let (socket, address) = create_loopback_listener();
    let mut listener = start_connector((0, 2), "job", Some(socket), address.clone());
    let stream = std::net::TcpStream::connect(address.as_socket().unwrap()).unwrap();
    while listener.handshakes.len() == 0 {
        assert!(listener.progress().is_empty());
    }
    listener.evict_unauthenticated();
    let mut dialer =
        Handshake::new_dialer(&Secret::from_passphrase("job"), Rank(1), Rank(0)).unwrap();
    dialer.transfer_message(&mut &stream).unwrap();
    let error = dialer.transfer_message(&mut &stream).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::ResourceBusy);
}
