//! Two transports in one thread.

use std::time::Duration;

use super::Shm;
use crate::{
    Error, ErrorKind, Event, PeerAddresses, Rank, RankConfig, RankContext, Secret, SharedMemory,
    Span, Transport,
};

fn poll_event(transport: &mut Shm) -> Option<Event<'_>> {
    transport.progress_control();
    transport.poll()
}

fn connect_pair() -> [Shm; 2] {
    let mut transports = [Rank(0), Rank(1)]
        .map(|rank| Shm::open(&RankContext::new(rank, 2, RankConfig::default()).unwrap()).unwrap());
    let addresses: Vec<_> = transports.iter().map(|transport| Some(transport.address())).collect();
    let secret = Secret::generate().unwrap();
    for transport in &mut transports {
        let (secret, addresses) = (secret.clone(), addresses.clone());
        transport
            .start(PeerAddresses { secret, addresses, keepalive_timeout: Duration::MAX })
            .unwrap();
    }
    transports[0].connect(Rank(1));
    let mut connected_count = 0;
    while connected_count < 2 {
        for transport in &mut transports {
            connected_count +=
                u32::from(matches!(poll_event(transport), Some(Event::Connected(_))));
        }
    }
    transports
}

#[test]
fn revoked_peer_cannot_write() {
    let [mut writer, mut owner] = connect_pair();
    let mut word = [0u64];
    let key = owner.export_memory(Rank(0), Span::of_mut(&mut word)).unwrap();
    // SAFETY: `word` is a local that is not borrowed during the calls.
    let mut write = |value: u64| unsafe { writer.copy_to(Rank(1), (&[value]).into(), key) };
    assert!(write(1));
    owner.revoke_writes(Rank(0));
    assert!(!write(2));
    assert!(!writer.write_mapped(Rank(1), &mut || panic!("a write started after the revocation")));
    assert_eq!(word, [1]);
}

#[test]
fn disconnection_is_reported_after_the_peers_write_has_ended() {
    let [mut writer, mut owner] = connect_pair();
    let channel = writer.get_peer(Rank(1)).unwrap().channel.as_ref().unwrap();
    assert!(channel.rings.outgoing_fence().try_write(|| {
        owner.disconnect(Rank(0), Error::new(ErrorKind::Protocol, "test"));
        (0..10).all(|_| poll_event(&mut owner).is_none())
    }));
    assert!(matches!(poll_event(&mut owner), Some(Event::Disconnected(Rank(0), _))));
}

#[test]
fn peer_that_closes_its_socket_during_a_write_is_reported() {
    let [mut writer, mut owner] = connect_pair();
    let peer = writer.get_peer(Rank(1)).unwrap();
    assert!(peer.channel.as_ref().unwrap().rings.outgoing_fence().try_write(|| {
        peer.socket.shutdown(std::net::Shutdown::Both).unwrap();
        matches!(poll_event(&mut owner), Some(Event::Disconnected(Rank(0), _)))
    }));
}

#[test]
fn disconnection_is_reported_after_both_ends_have_lost_their_mappings() {
    for is_simultaneous in [false, true] {
        let mut transports = connect_pair();
        let mut buffers =
            [0, 1].map(|index| transports[index].context.arena.alloc::<u8>(1).unwrap());
        let ranks = [Rank(0), Rank(1)];
        let [(first_key, first), (second_key, second)] = [(0, 1), (1, 0)].map(|(owner, writer)| {
            let span = Span::of_mut(&mut buffers[owner]);
            let key = transports[owner].export_memory(ranks[writer], span).unwrap();
            (key, transports[writer].map_memory(ranks[owner], key, 1).unwrap())
        });
        // SAFETY: both bytes stay mapped until the transports are dropped, and are not borrowed.
        let write = |value: u8| [first, second].map(|byte| unsafe { byte.write_volatile(value) });
        write(1);

        let reason = Error::new(ErrorKind::Protocol, "test");
        transports[0].disconnect(Rank(1), reason.clone());
        assert!((0..10).all(|_| poll_event(&mut transports[0]).is_none()));
        assert!(!transports[0].copy_from(Rank(1), (&mut [0u8][..]).into(), second_key));
        if is_simultaneous {
            transports[1].disconnect(Rank(0), reason);
        }
        for transport in transports.iter_mut().rev() {
            assert!(matches!(poll_event(transport), Some(Event::Disconnected(..))));
        }
        write(2);
        assert_eq!([buffers[0][0], buffers[1][0]], [1, 1]);
        assert_eq!(transports[1].map_memory(Rank(0), first_key, 1), None);
        assert_eq!(transports[0].map_memory(Rank(1), second_key, 1), None);
    }
}
