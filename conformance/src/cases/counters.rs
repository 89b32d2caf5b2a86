//! Counter values for known traffic.

use std::time::Duration;

use farside::{Result, World};

use crate::support::*;
use crate::{Case, case, custom_transport};

pub const CASES: &[Case] = &[case!(counters_match_known_traffic, 2)];

const LARGE_LEN: u64 = 1 << 20;

fn counters_match_known_traffic(world: World) -> Result<()> {
    let (peer, mut large) = (1 - world.rank(), world.alloc::<u8>(LARGE_LEN as usize)?);
    if world.rank() == 0 {
        recv_value::<u8>(&world, peer, 0)?;
        std::thread::sleep(Duration::from_millis(200));
        (1..4).try_for_each(|tag| world.send(&[0u8; 100], peer, tag))?;
        world.send(&large, peer, 4)?;
    } else {
        world.send(&[0u8], peer, 0)?;
        [3, 2, 1]
            .into_iter()
            .try_for_each(|tag| recv_value::<[u32; 25]>(&world, peer, tag).map(drop))?;
        world.recv(&mut large, peer, 4)?;
    }
    let (counters, route) = (world.counters(peer)?, world.route(peer)?);
    assert_eq!(
        world
            .counters_by_transport()
            .iter()
            .map(|entry| (entry.0, entry.1.bytes_sent))
            .collect::<Vec<_>>(),
        [(route, counters.bytes_sent)]
    );
    if world.rank() == 0 {
        assert_eq!(
            (counters.eager_sent(), counters.rendezvous_sent, counters.bytes_sent),
            (3, 1, 300 + LARGE_LEN)
        );
    } else {
        assert!(
            counters.messages_received >= 4
                && counters.unexpected >= 2
                && counters.waited >= Duration::from_millis(100)
        );
    }
    // The large message is copied once over shared memory and TCP, and never over RDMA.
    // Injected faults and custom transports may select any of these paths.
    let copy_count = allgather(&world, counters.bytes_copied)?.iter().sum::<u64>() / LARGE_LEN;
    let expected = match route {
        _ if std::env::var("FARSIDE_FAULTS").is_ok_and(|seed| !seed.is_empty()) => 0..=2,
        _ if custom_transport::get_properties().is_some() => 0..=2,
        "tcp" if is_vmsplice_denied() => 2..=2,
        "shm" | "tcp" => 1..=1,
        _ => 0..=0,
    };
    assert!(expected.contains(&copy_count), "{copy_count} copies over {route}, not {expected:?}");
    Ok(())
}

fn is_vmsplice_denied() -> bool {
    // SAFETY: the call has no valid descriptor and no buffers.
    unsafe { libc::vmsplice(-1, std::ptr::null(), 0, 0) };
    matches!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EPERM | libc::ENOSYS))
}
