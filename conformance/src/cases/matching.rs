//! The rules and the cost of message matching.

use farside::{Result, Source, Tag, World};

use crate::support::*;
use crate::{Case, case};

pub const CASES: &[Case] = &[
    case!(deep_queues_match_tags_in_reverse_order, 2),
    case!(earliest_posted_receive_matches_first, 2),
    case!(sender_order_holds_across_sizes_and_wildcards, 4),
    case!(communicators_do_not_match_each_other, 3),
    case!(barrier_completes_only_after_all_ranks_enter, 5),
];

fn deep_queues_match_tags_in_reverse_order(world: World) -> Result<()> {
    // At full scale, a linear search would take 2 * 10^10 steps for each of the two queues.
    let depth = scale_count(200_000) as u32;
    let start = read_clock_seconds(libc::CLOCK_THREAD_CPUTIME_ID);
    if world.rank() == 0 {
        world.barrier()?;
        (0..depth).rev().try_for_each(|tag| world.send(&[tag], 1, tag))?;
        let sends =
            (0..depth).map(|tag| world.isend(vec![tag], 1, tag)).collect::<Result<Vec<_>, _>>()?;
        world.barrier()?;
        return sends.into_iter().try_for_each(|send| Ok(send.wait().map(drop)?));
    }
    let posted =
        (0..depth).map(|tag| world.irecv(vec![0u32], 0, tag)).collect::<Result<Vec<_>, _>>()?;
    world.barrier()?;
    for (tag, request) in (0..).zip(posted) {
        assert_eq!(request.wait()?.0, [tag]);
    }
    world.barrier()?;
    for tag in (0..depth).rev() {
        assert_eq!(recv_value::<u32>(&world, 0, tag)?, tag);
    }
    assert!(read_clock_seconds(libc::CLOCK_THREAD_CPUTIME_ID) - start < 10.0);
    Ok(())
}

fn earliest_posted_receive_matches_first(world: World) -> Result<()> {
    let (source, tag) = (Source::Rank(0), Tag::Exactly(7));
    let mut patterns =
        [(source, tag), (Source::Any, tag), (source, Tag::Any), (Source::Any, Tag::Any)];
    for unrelated_count in [0, 0, 0, 0, 50, 50, 50, 50] {
        patterns.rotate_left(1);
        if world.rank() == 0 {
            world.barrier()?;
            (0..4u32).try_for_each(|index| world.send(&[index], 1, 7))?;
            continue;
        }
        let unrelated = (0..unrelated_count).map(|_| world.irecv(vec![0u32], 0, 8));
        let _unrelated = unrelated.collect::<Result<Vec<_>, _>>()?;
        let requests = patterns.map(|(source, tag)| world.irecv(vec![9u32], source, tag));
        world.barrier()?;
        for (index, request) in (0..).zip(requests) {
            assert_eq!(request?.wait()?.0, [index]);
        }
    }
    Ok(())
}

fn sender_order_holds_across_sizes_and_wildcards(world: World) -> Result<()> {
    let count = scale_count(300).max(30);
    let get_size = |index: usize| SIZES[index * 7 % (SIZES.len() - 2)];
    if world.rank() > 0 {
        let send = |index| {
            world.isend(
                Heap::filled(&world, get_size(index), index + world.rank()),
                0,
                index as u32,
            )
        };
        let sends = (0..count).map(send).collect::<Result<Vec<_>, _>>()?;
        return sends.into_iter().try_for_each(|send| Ok(send.wait().map(drop)?));
    }
    let (mut next_indices, mut buffer) = (vec![0; world.size()], vec![0; 1 << 20]);
    for _ in 0..count * (world.size() - 1) {
        let status = world.recv(&mut buffer, Source::Any, Tag::Any)?;
        let index = next_indices[status.source];
        assert_eq!((status.tag as usize, status.bytes), (index, get_size(index)));
        verify_pattern(&buffer[..status.bytes], index + status.source);
        next_indices[status.source] += 1;
    }
    Ok(())
}

fn communicators_do_not_match_each_other(world: World) -> Result<()> {
    let (next, previous) = get_neighbors(&world);
    let (first, second) = (world.dup()?, world.dup()?);
    let nested = first.dup()?;
    let communicators = [&*world, &first, &second, &nested];
    let wildcards =
        communicators.map(|communicator| communicator.irecv(vec![0usize], Source::Any, Tag::Any));
    for (index, communicator) in communicators.iter().enumerate().rev() {
        communicator.barrier()?;
        communicator.send(&[index], next, 0)?;
    }
    for (index, request) in wildcards.into_iter().enumerate() {
        let (buffer, status) = request?.wait()?;
        assert_eq!((buffer[0], status.source), (index, previous));
    }
    Ok(())
}

fn barrier_completes_only_after_all_ranks_enter(world: World) -> Result<()> {
    for late_rank in 0..world.size() {
        if world.rank() == late_rank {
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        let entry_time = get_monotonic_seconds();
        let (first, second) = (world.ibarrier(), world.ibarrier());
        second.wait()?;
        let exit_time = get_monotonic_seconds();
        first.wait()?;
        assert!(allgather(&world, entry_time)?.iter().all(|&entry_time| entry_time <= exit_time));
    }
    Ok(())
}
