//! The fast paths give the same results as the general paths, and run wherever shared memory does.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::num::NonZeroU32;
use std::thread;

use farside::{
    Buffer, Builder, Builtin, Counters, ErrorKind, FixedWindow, Result, Source, Status, Tag, World,
};
use fastrand::Rng;

use crate::support::*;
use crate::{Case, Needs, case};

pub const CASES: &[Case] = &[
    case!(fast_paths_do_not_change_results_or_counters, 1, needs: Needs::Shm),
    case!(shared_memory_receive_uses_fast_path_if_enabled, 3, needs: Needs::Builtin),
];

const RANK_COUNT: usize = 3;
const STEP_COUNT: usize = 600;
/// On both sides of the limits for a ring slot's inline payload and for eager messages.
const MESSAGE_LENS: [usize; 8] = [0, 1, 8, 8, 40, 41, 4000, 32_769];
const WORDS_PER_ORIGIN: usize = 4;

/// The result of one call, as the program sees it.
#[derive(Debug, PartialEq)]
enum CallResult {
    Sent,
    Received { status: Result<Status, ErrorKind>, buffer_hash: u64 },
    Accessed(Result<u64, ErrorKind>),
}

struct RankRecord {
    results: Vec<CallResult>,
    /// Indexed by peer.
    counters: Vec<Counters>,
}

/// Returns the counters that do not depend on timing.
fn select_deterministic_counters(counters: &Counters) -> [u64; 7] {
    [
        counters.messages_sent,
        counters.bytes_sent,
        counters.rendezvous_sent,
        counters.messages_received,
        counters.bytes_received,
        counters.accesses,
        counters.bytes_accessed,
    ]
}

/// Sends one message around the ring, with a random length, tag, and form of send and receive.
/// `rng` must yield the same sequence on all ranks.
fn pass_message(world: &World, rng: &mut Rng, results: &mut Vec<CallResult>) -> Result<()> {
    let (next, previous) = get_neighbors(world);
    let (len, tag) = (MESSAGE_LENS[rng.usize(..MESSAGE_LENS.len())], rng.u32(..4));
    let source = if rng.bool() { Source::Any } else { previous.into() };
    let recv_tag = if rng.bool() { Tag::Any } else { tag.into() };
    // The first choice truncates the message.
    let capacity = [len / 2, len, len, len + 3][rng.usize(..4)];
    let (is_send_blocking, is_recv_blocking) = (rng.bool(), rng.u8(..4) > 0);
    let data = Heap::filled(world, len, rng.usize(..1000) + world.rank());
    let send = || -> Result<_> {
        if is_send_blocking {
            world.send(&data, next, tag)?;
        } else {
            world.isend(data.clone(), next, tag)?.wait()?;
        }
        Ok(CallResult::Sent)
    };
    let receive = || -> Result<_> {
        let mut buffer = vec![0u8; capacity];
        let status;
        (status, buffer) = if is_recv_blocking {
            (world.recv(&mut buffer, source, recv_tag), buffer)
        } else {
            match world.irecv(buffer, source, recv_tag)?.wait() {
                Ok((buffer, status)) => (Ok(status), buffer),
                Err(failed) => (Err(failed.error), failed.buffer),
            }
        };
        let mut hasher = DefaultHasher::new();
        buffer.hash(&mut hasher);
        let status = status.map_err(|error| error.kind());
        Ok(CallResult::Received { status, buffer_hash: hasher.finish() })
    };
    results.extend(if world.rank() == 0 { [send()?, receive()?] } else { [receive()?, send()?] });
    Ok(())
}

/// Runs one epoch with one random access to this rank's words of a random target.
fn access_window(window: &FixedWindow<Buffer<u64>>, rng: &mut Rng) -> Result<CallResult> {
    let (target, value) = (rng.usize(..RANK_COUNT), rng.u64(..));
    let index = match rng.u8(..10) {
        0 => RANK_COUNT * WORDS_PER_ORIGIN, // Out of bounds.
        _ => window.rank() * WORDS_PER_ORIGIN + rng.usize(..WORDS_PER_ORIGIN),
    };
    let address = window.address(target)?.offset::<u64>(index)?;
    let epoch =
        if rng.bool() { window.lock_exclusive(target) } else { window.lock_shared(target) }?;
    let mut fetched = [0];
    let result = match rng.u8(..4) {
        0 => epoch.put(&[value], address).and_then(|()| epoch.flush()).map(|()| value),
        1 => epoch.get(&mut fetched, address).map(|()| fetched[0]),
        2 => epoch.fetch_add(value, address),
        _ => epoch.compare_and_swap(0, value, address),
    };
    epoch.unlock()?;
    Ok(CallResult::Accessed(result.map_err(|error| error.kind())))
}

/// A program whose results depend only on the seed.
fn run_seeded_program(world: World) -> Result<RankRecord> {
    let window = FixedWindow::allocate(&world, RANK_COUNT * WORDS_PER_ORIGIN)?;
    let mut shared_rng = Rng::with_seed(get_seed());
    let mut local_rng = Rng::with_seed(get_seed() << 8 | world.rank() as u64);
    let mut results = Vec::new();
    for _ in 0..STEP_COUNT {
        pass_message(&world, &mut shared_rng, &mut results)?;
        results.push(access_window(&window, &mut local_rng)?);
    }
    results.extend(window.free()?.iter().map(|&word| CallResult::Accessed(Ok(word))));
    let counters = (0..RANK_COUNT).map(|peer| world.counters(peer)).collect::<Result<_>>()?;
    Ok(RankRecord { results, counters })
}

fn fast_paths_do_not_change_results_or_counters(_: World) -> Result<()> {
    // The traffic exceeds this limit, so a path that returned no credit would force rendezvous.
    let builder = Builder::new().transport(Builtin::Shm).unexpected_mib(NonZeroU32::MIN);
    let expected = builder.clone().fast_paths(false).local(RANK_COUNT, run_seeded_program)?;
    let mut disabled_counters = expected.iter().flat_map(|record| &record.counters);
    assert!(disabled_counters.all(|counters| counters.fast_path_received == 0));
    for (name, builder) in [("shm", builder.clone()), ("faulty shm", builder.faults(get_seed()))] {
        let actual = builder.fast_paths(true).local(RANK_COUNT, run_seeded_program)?;
        for (rank, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
            assert_eq!(actual.results.len(), expected.results.len());
            for (index, (actual, expected)) in
                actual.results.iter().zip(&expected.results).enumerate()
            {
                assert_eq!(actual, expected, "call {index} of rank {rank} on {name}");
            }
            for (peer, (actual, expected)) in
                actual.counters.iter().zip(&expected.counters).enumerate()
            {
                assert_eq!(
                    select_deterministic_counters(actual),
                    select_deterministic_counters(expected),
                    "counters of rank {rank} for rank {peer} on {name}"
                );
            }
        }
    }
    Ok(())
}

/// In the mixed setups, ranks 0 and 1 also have a connection to rank 2 on another transport.
fn shared_memory_receive_uses_fast_path_if_enabled(world: World) -> Result<()> {
    const MIN_ROUND_COUNT: usize = 100;
    const MAX_ROUND_COUNT: usize = 100_000;
    allgather(&world, 0u8)?;
    if world.rank() < 2 {
        let peer = 1 - world.rank();
        let is_enabled = !std::env::var("FARSIDE_FAST_PATHS").is_ok_and(|value| value == "0");
        let is_expected = is_enabled && world.route(peer)? == "shm";
        let initial_count = world.counters(peer)?.fast_path_received;
        // A receive takes the fast path only if its message is the next frame in the ring. That
        // depends on scheduling, so the ranks continue until one of them has seen it.
        for round in 0.. {
            let has_hit = world.counters(peer)?.fast_path_received > initial_count;
            world.send(&[u8::from(has_hit)], peer, 0)?;
            thread::yield_now();
            let has_any_hit = (recv_value::<u8>(&world, peer, 0)? == 1) | has_hit;
            if round >= MIN_ROUND_COUNT && (has_any_hit || !is_expected) {
                assert_eq!(has_any_hit, is_expected, "whether a receive took the fast path");
                break;
            }
            assert!(round < MAX_ROUND_COUNT, "no receive took the fast path in {round} rounds");
        }
        world.send(&[0u8], 2, 0)?;
    } else {
        // An unexpected message of the barrier would disable the fast path.
        (0..2).try_for_each(|rank| recv_value::<u8>(&world, rank, 0).map(drop))?;
    }
    world.barrier()
}
