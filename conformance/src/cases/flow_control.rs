//! Senders that run far ahead of their receiver.

use std::time::{Duration, Instant};

use farside::{Result, World};

use crate::support::*;
use crate::{Case, Needs, case};

pub const CASES: &[Case] = &[
    case!(unexpected_messages_stay_within_limit, 8, slow: true, needs: Needs::Processes),
    case!(last_of_many_sends_is_received_first, 2, prepare: set_small_unexpected_limit),
    case!(unexpected_messages_stay_within_limit, 3, prepare: set_small_unexpected_limit, slow: true, needs: Needs::Shm),
];

pub fn set_small_unexpected_limit(_: usize) {
    // SAFETY: this runs before initialization, while the process has one thread.
    unsafe { std::env::set_var("FARSIDE_UNEXPECTED_MIB", "1") };
}

/// Makes progress, without receiving, until no message has arrived for 200 ms.
fn poll_until_senders_stop(world: &World) -> Result<()> {
    let (mut arrival_count, mut last_arrival) = (0, Instant::now());
    while last_arrival.elapsed() < Duration::from_millis(200) {
        assert!(world.iprobe(farside::Source::Any, 1)?.is_none());
        let counters = world.counters_by_transport();
        let count = counters.iter().map(|(_, counters)| counters.messages_received).sum();
        if count == arrival_count {
            std::thread::yield_now();
        } else {
            (arrival_count, last_arrival) = (count, Instant::now());
        }
    }
    Ok(())
}

fn unexpected_messages_stay_within_limit(world: World) -> Result<()> {
    // From 7 senders, 60,000 messages each are about three times the default limit.
    let count = scale_count(600_000).min(60_000)
        / if world.route(get_neighbors(&world).0)? == "fabric" { 10 } else { 1 };
    allgather(&world, 0u8)?;
    if world.rank() > 0 {
        (0..count).try_for_each(|index| world.send(&[index; 8], 0, 0))?;
        return world.barrier();
    }
    let limit_mib: usize =
        std::env::var("FARSIDE_UNEXPECTED_MIB").map_or(64, |text| text.parse().unwrap());
    let resident_before = get_resident_bytes();
    poll_until_senders_stop(&world)?;
    let growth = get_resident_bytes().saturating_sub(resident_before);
    // The margin of 2 MiB per rank is for ring and socket buffers.
    assert!(
        growth < (limit_mib + 2 * world.size()) << 20,
        "resident memory grew by {growth} bytes"
    );
    for index in 0..count {
        for source in 1..world.size() {
            assert_eq!(recv_value::<[usize; 8]>(&world, source, 0)?, [index; 8]);
        }
    }
    world.barrier()
}

fn last_of_many_sends_is_received_first(world: World) -> Result<()> {
    let count = scale_count(100_000) as u32;
    if world.rank() == 0 {
        let sends = (0..count).map(|tag| world.isend(vec![tag; 250], 1, tag));
        let sends = sends.collect::<Result<Vec<_>, _>>()?;
        assert!(world.counters(1)?.rendezvous_sent > 0, "the sends must exhaust the credit");
        world.send(&[0u8], 1, count)?;
        return sends.into_iter().try_for_each(|send| Ok(send.wait().map(drop)?));
    }
    recv_value::<u8>(&world, 0, count)?;
    for tag in [count - 1].into_iter().chain(0..count - 1) {
        assert_eq!(recv_value::<[u32; 250]>(&world, 0, tag)?, [tag; 250]);
    }
    Ok(())
}
