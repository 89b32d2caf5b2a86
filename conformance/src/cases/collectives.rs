//! Blocking and nonblocking collectives.

use std::sync::mpsc;
use std::time::Duration;

use farside::raw::GroupScope;
use farside::{Communicator, ErrorKind, Op, Reduction, Result, World};

use crate::support::*;
use crate::{Case, Needs, case};

pub const CASES: &[Case] = &[
    case!(collectives_are_correct_for_every_size_and_root, 7),
    case!(segmented_reductions_are_correct_in_heap_and_library_memory, 4),
    case!(large_heap_allreduce_writes_results_back_to_the_peer, 2, needs: Needs::Shm),
    case!(allreduce_gives_the_same_nan_on_all_ranks_at_every_length, 4),
    case!(nonblocking_collective_outlives_its_communicator, 2),
    case!(each_group_gets_the_reduction_of_the_other, 6),
    case!(large_broadcast_sends_less_than_two_copies_per_rank, 8, needs: Needs::Shm),
    case!(bruck_algorithms_are_correct_for_small_blocks, 19, slow: true),
    case!(nonblocking_collectives_overlap_and_progress_asynchronously, 3),
    case!(failure_ends_broadcast_whose_root_is_alive, 6, victim: Some(5)),
    case!(failure_during_large_allreduces_leaves_later_ones_correct, 4, victim: Some(3)),
    case!(failed_collective_returns_error_on_all_ranks, 5, victim: Some(2)),
];

/// Returns the block that rank `source` contributes for rank `destination`.
fn create_block(source: usize, destination: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| (source << 26 | destination << 20 | index) as u32).collect()
}

fn concat_blocks(blocks: impl Iterator<Item = Vec<u32>>) -> Vec<u32> {
    blocks.flatten().collect()
}

/// Composes affine maps `x -> a * x + b`: a reduction that is not commutative.
fn compose(input: &[[u32; 2]], inout: &mut [[u32; 2]]) {
    for ([a, b], [c, d]) in input.iter().zip(inout) {
        (*c, *d) = (c.wrapping_mul(*a), c.wrapping_mul(*b).wrapping_add(*d));
    }
}

fn collectives_are_correct_for_every_size_and_root(world: World) -> Result<()> {
    for size in 1..=world.size() {
        let Some(communicator) =
            world.split((world.rank() < size).then_some(0), -(world.rank() as i64))?
        else {
            continue;
        };
        // Lengths on both sides of each algorithm threshold.
        for (index, len) in [0, 3, 2051, scale_count(70_001)].into_iter().enumerate() {
            check_rooted_collectives(&communicator, len, (size + index) % size)?;
            check_unrooted_collectives(&communicator, len)?;
            check_reduce_scatter(&communicator, len)?;
        }
    }
    // Several segments of a large reduction, and a scatter in the broadcast.
    if let Some(communicator) = world.split((world.rank() > 0).then_some(0), 0)? {
        check_large_collectives(&communicator)?;
    }
    let zero = if world.rank() + 1 == world.size() { -0f32 } else { 0f32 };
    let (mut small, mut large) = ([zero], vec![zero; 10_000]);
    world.allreduce(&mut small, Op::Max)?;
    world.allreduce(&mut large, Op::Max)?;
    assert!(large.iter().all(|value| value.to_bits() == small[0].to_bits()));
    assert_fails(world.allreduce(&mut [1f32], Op::BitAnd), ErrorKind::InvalidInput);
    assert_fails(world.allreduce_into(&[1u8], &mut [], Op::Sum), ErrorKind::InvalidInput);
    match (world.reduce_into(&[1u8], &mut [0; 2], Op::Sum, 0), world.rank()) {
        (reduced, 0) => assert_fails(reduced, ErrorKind::InvalidInput),
        (reduced, _) => reduced?,
    }
    assert_fails(world.reduce(&mut [1u8], Op::Replace, 0), ErrorKind::InvalidInput);
    assert_fails(world.broadcast(&mut [1u8], 7), ErrorKind::InvalidInput);
    assert_fails(world.alltoall(&[0u8; 8], &mut [0; 8]), ErrorKind::InvalidInput);
    assert_fails(world.allgatherv(&[0u8], &mut [0; 7], &[1; 6]), ErrorKind::InvalidInput);
    world.barrier()
}

fn check_large_collectives(communicator: &Communicator) -> Result<()> {
    let (rank, size, len) = (communicator.rank(), communicator.size(), 140_001);
    let (mut in_place, mut result) = (create_block(rank, 0, len), vec![0; len]);
    communicator.reduce_into(&in_place, &mut result, Op::BitXor, 0)?;
    communicator.broadcast(&mut result, 0)?;
    communicator.allreduce(&mut in_place, Op::BitXor)?;
    assert!(result == xor_all_blocks(size, len) && in_place == result);
    Ok(())
}

/// Even ranks reduce in place, and odd ones into a separate buffer.
fn segmented_reductions_are_correct_in_heap_and_library_memory(world: World) -> Result<()> {
    // Two segments, the second of which is partial.
    const LEN: usize = 70_001;
    let (rank, mut heap) = (world.rank(), vec![0; 2 * LEN]);
    let (mut library, block) = (world.alloc::<u32>(2 * LEN)?, create_block(rank, 0, LEN));
    for size in 2..=4 {
        let Some(communicator) = world.split((rank < size).then_some(0), 0)? else { continue };
        let expected = xor_all_blocks(size, LEN);
        for memory in [&mut heap[..], &mut library[..]] {
            let (data, result) = memory.split_at_mut(LEN);
            data.copy_from_slice(&block);
            communicator.reduce_into(data, result, Op::BitXor, 1)?;
            assert!(rank != 1 || result == expected);

            let counts: Vec<_> =
                (0..size).map(|rank| [LEN - 3 * (size - 1), 3][rank.min(1)]).collect();
            let (part, offset) =
                (&mut result[..counts[rank]], counts[..rank].iter().sum::<usize>());
            communicator.reduce_scatter(data, part, &counts, Op::BitXor)?;
            assert!(*part == expected[offset..][..counts[rank]]);

            result.copy_from_slice(data);
            match rank % 2 {
                0 => communicator.allreduce(result, Op::BitXor)?,
                _ => communicator.allreduce_into(data, result, Op::BitXor)?,
            }
            communicator.reduce(data, Op::BitXor, 0)?;
            assert!(result == expected && *data == *if rank == 0 { &expected } else { &block });
        }
    }
    Ok(())
}

/// Each half has two segments, and the last element takes a third one in only one half.
fn large_heap_allreduce_writes_results_back_to_the_peer(world: World) -> Result<()> {
    const LEN: usize = (1 << 18) + 1;
    let (rank, expected) = (world.rank(), xor_all_blocks(2, LEN));
    let (block, mut result) = (create_block(rank, 0, LEN), vec![0; LEN]);
    let mut library = world.alloc::<u32>(LEN)?;
    library.copy_from_slice(&block);
    world.allreduce_into(if rank == 0 { &library } else { &block }, &mut result, Op::BitXor)?;
    assert!(result == expected);
    let sent_len = world.counters(1 - rank)?.bytes_sent as usize;
    // Rank 0 sends only operands, since it writes its results to the staged operands of rank 1.
    assert!(rank == 1 || sent_len < size_of_val(&block[..]) * 3 / 4);
    assert!(world.iallreduce(block, Op::BitXor)?.wait()? == expected);
    Ok(())
}

/// The sum of two NaNs has the payload of one of them, which depends on their order.
fn allreduce_gives_the_same_nan_on_all_ranks_at_every_length(world: World) -> Result<()> {
    let nan = f64::from_bits(f64::NAN.to_bits() | world.rank() as u64);
    for size in 2..=4 {
        let Some(communicator) = world.split((world.rank() < size).then_some(0), 0)? else {
            continue;
        };
        let mut expected = [nan];
        communicator.allreduce(&mut expected, Op::Sum)?;
        communicator.broadcast(&mut expected, 0)?;
        for len in [1, 11, 1000, 5000, 33_000] {
            let mut data = vec![nan; len];
            communicator.allreduce(&mut data, Op::Sum)?;
            assert!(data.iter().all(|sum| sum.to_bits() == expected[0].to_bits()));
        }
    }
    Ok(())
}

fn nonblocking_collective_outlives_its_communicator(world: World) -> Result<()> {
    let duplicate = world.dup()?;
    if world.rank() == 1 {
        recv_value::<u8>(&world, 0, 0)?;
    }
    // The later segments arrive before their receives are posted.
    let request = duplicate.iallreduce(vec![1u8; 600_000], Op::Sum)?;
    drop(duplicate);
    if world.rank() == 0 {
        world.send(&[0u8], 1, 0)?;
    }
    assert!(request.wait()? == [2; 600_000]);
    Ok(())
}

/// Rank 1 has a count of zero.
fn check_reduce_scatter(communicator: &Communicator, len: usize) -> Result<()> {
    let counts: Vec<_> =
        (0..communicator.size()).map(|rank| if rank == 1 { 0 } else { len / 4 }).collect();
    let (total_len, offset) =
        (counts.iter().sum(), counts[..communicator.rank()].iter().sum::<usize>());
    let (data, mut part) = (
        create_affine_maps(communicator.rank(), total_len),
        vec![[9; 2]; counts[communicator.rank()]],
    );
    let request = communicator.ireduce_scatter((data.clone(), part.clone()), &counts, compose)?;
    communicator.reduce_scatter(&data, &mut part, &counts, compose)?;
    assert!(
        part == compose_all_ranks(communicator.size(), total_len)[offset..][..part.len()]
            && part == request.wait()?.1
    );
    Ok(())
}

fn create_affine_maps(rank: usize, len: usize) -> Vec<[u32; 2]> {
    create_block(rank, 0, len).into_iter().map(|value| [2 * (value % 97) + 3, value]).collect()
}

fn compose_all_ranks(size: usize, len: usize) -> Vec<[u32; 2]> {
    let combine = |input: Vec<_>, mut inout: Vec<_>| {
        compose(&input, &mut inout);
        inout
    };
    (0..size).map(|rank| create_affine_maps(rank, len)).reduce(combine).unwrap()
}

fn check_rooted_collectives(communicator: &Communicator, len: usize, root: usize) -> Result<()> {
    let (rank, size) = (communicator.rank(), communicator.size());
    let mut data = create_block(rank, 0, len);
    communicator.broadcast(&mut data, root)?;
    assert!(data == create_block(root, 0, len));

    let mut reduced = create_affine_maps(rank, len);
    communicator.reduce(&mut reduced, compose, root)?;
    assert!(
        reduced
            == if rank == root {
                compose_all_ranks(size, len)
            } else {
                create_affine_maps(rank, len)
            }
    );
    let mut result = create_affine_maps(size, if rank == root { len } else { 0 });
    communicator.reduce_into(&create_affine_maps(rank, len), &mut result, compose, root)?;
    assert!(rank != root || result == reduced);
    let (mut in_place, mut out_of_place) = (create_block(rank, 0, len), vec![1; result.len()]);
    communicator.reduce_into(&in_place, &mut out_of_place, Op::BitXor, root)?;
    communicator.reduce(&mut in_place, Op::BitXor, root)?;
    assert!(
        rank != root || (out_of_place == xor_all_blocks(size, len) && in_place == out_of_place)
    );

    let mut gathered = vec![0; if rank == root { size * len } else { 0 }];
    communicator.gather(&create_block(rank, root, len), &mut gathered, root)?;
    assert!(
        rank != root
            || gathered == concat_blocks((0..size).map(|source| create_block(source, root, len)))
    );
    communicator.scatter(&gathered, &mut data, root)?;
    assert!(data == create_block(rank, root, len));
    Ok(())
}

/// Returns the XOR of the blocks of `size` ranks.
fn xor_all_blocks(size: usize, len: usize) -> Vec<u32> {
    (0..size).fold(vec![0; len], |accumulator, source| {
        accumulator.iter().zip(create_block(source, 0, len)).map(|(a, b)| a ^ b).collect()
    })
}

fn check_unrooted_collectives(communicator: &Communicator, len: usize) -> Result<()> {
    let (rank, size) = (communicator.rank(), communicator.size());
    let mut reduced = create_affine_maps(rank, len);
    communicator.allreduce(&mut reduced, compose)?;
    assert!(reduced == compose_all_ranks(size, len));
    let mut result = create_affine_maps(size, len);
    communicator.allreduce_into(&create_affine_maps(rank, len), &mut result, compose)?;
    assert!(result == reduced);
    let request = communicator.iallreduce_into(create_affine_maps(rank, len), result, compose)?;
    assert!(request.wait()?.1 == reduced);
    let (mut in_place, mut out_of_place) = (create_block(rank, 0, len), vec![1; len]);
    communicator.allreduce_into(&in_place, &mut out_of_place, Op::BitXor)?;
    communicator.allreduce(&mut in_place, Op::BitXor)?;
    assert!(out_of_place == xor_all_blocks(size, len) && in_place == out_of_place);
    let [mut inclusive, mut exclusive] = [(); 2].map(|()| create_affine_maps(rank, len));
    communicator.scan(&mut inclusive, compose)?;
    communicator.exscan(&mut exclusive, compose)?;
    assert!(
        inclusive == compose_all_ranks(rank + 1, len)
            && exclusive == compose_all_ranks(rank.max(1), len)
    );

    let mut output = vec![0; size * len];
    communicator.allgather(&create_block(rank, 0, len), &mut output)?;
    assert!(output == concat_blocks((0..size).map(|source| create_block(source, 0, len))));
    let mut in_place = create_block(rank, 0, len).repeat(size);
    communicator.allgather_in_place(&mut in_place)?;
    assert!(in_place == output);
    communicator.alltoall(
        &concat_blocks((0..size).map(|destination| create_block(rank, destination, len))),
        &mut output,
    )?;
    assert!(output == concat_blocks((0..size).map(|source| create_block(source, rank, len))));

    let get_count = |source: usize, destination: usize| (source + 2 * destination) % 3 * len / 2;
    let collect_counts = |count: &dyn Fn(usize) -> usize| (0..size).map(count).collect::<Vec<_>>();
    let (gather_counts, send_counts, recv_counts) = (
        collect_counts(&|peer| get_count(peer, 0)),
        collect_counts(&|peer| get_count(rank, peer)),
        collect_counts(&|peer| get_count(peer, rank)),
    );
    let mut output = vec![0; gather_counts.iter().sum()];
    communicator.allgatherv(
        &create_block(rank, 0, gather_counts[rank]),
        &mut output,
        &gather_counts,
    )?;
    assert!(
        output
            == concat_blocks((0..size).map(|source| create_block(
                source,
                0,
                gather_counts[source]
            )))
    );
    let (mut in_place, offset) = (vec![1; output.len()], gather_counts[..rank].iter().sum());
    let local_range = offset..offset + gather_counts[rank];
    in_place[local_range.clone()].copy_from_slice(&output[local_range]);
    assert!(communicator.iallgatherv_in_place(in_place, &gather_counts)?.wait()? == output);
    let (data, mut output) = (
        concat_blocks(
            (0..size).map(|destination| create_block(rank, destination, send_counts[destination])),
        ),
        vec![0; recv_counts.iter().sum()],
    );
    communicator.alltoallv((&data, &send_counts), (&mut output, &recv_counts))?;
    assert!(
        output
            == concat_blocks((0..size).map(|source| create_block(
                source,
                rank,
                recv_counts[source]
            )))
    );
    Ok(())
}

fn each_group_gets_the_reduction_of_the_other(world: World) -> Result<()> {
    let rank = world.rank();
    for (first_group_len, len) in [(1, 5), (2, 5), (2, 9000)] {
        let [local, remote] = match rank < first_group_len {
            true => [0..first_group_len, first_group_len..6],
            false => [first_group_len..6, 0..first_group_len],
        };
        let data = create_affine_maps(rank, len);
        let mut expected = create_affine_maps(remote.end - 1, len);
        for source in (remote.start..remote.end - 1).rev() {
            compose(&create_affine_maps(source, len), &mut expected);
        }
        // The last rank of a group gets all elements that the others leave.
        let (mut counts, index) = (vec![1; local.len()], rank - local.start);
        counts[local.len() - 1] = len - (local.len() - 1);
        for (expected_range, scope) in [
            (0..len, GroupScope::All),
            (0..if rank == 5 { len } else { 0 }, GroupScope::Root(5)),
            (index..index + counts[index], GroupScope::Scattered(counts)),
        ] {
            let mut result = vec![[0; 2]; expected_range.len()];
            let buffers = (data.clone(), result.clone());
            let request =
                world.ireduce_between_groups(buffers, first_group_len, &scope, compose)?;
            world.reduce_between_groups((&data, &mut result), first_group_len, &scope, compose)?;
            assert!(result == expected[expected_range] && result == request.wait()?.1);
        }
    }
    let rejected = world.reduce_between_groups((&[0u8], &mut [0]), 6, &GroupScope::All, Op::Sum);
    assert_fails(rejected, ErrorKind::InvalidInput);
    Ok(())
}

/// The root of a binomial tree would send three copies.
fn large_broadcast_sends_less_than_two_copies_per_rank(world: World) -> Result<()> {
    const LEN: usize = 256 << 10;
    let mut data = vec![world.rank() as u8; LEN];
    world.broadcast(&mut data, 5)?;
    let sent_lens = (0..8).map(|peer| Ok(world.counters(peer)?.bytes_sent as usize));
    assert!(data == [5; LEN] && sent_lens.sum::<Result<usize>>()? < 2 * LEN);
    Ok(())
}

fn bruck_algorithms_are_correct_for_small_blocks(world: World) -> Result<()> {
    check_unrooted_collectives(&world, 3)
}

fn nonblocking_collectives_overlap_and_progress_asynchronously(world: World) -> Result<()> {
    let (rank, len) = (world.rank(), 5000);
    let (part, create_output) = (create_block(rank, 0, len), || vec![0u32; 3 * len]);
    let send_blocks = concat_blocks((0..3).map(|destination| create_block(rank, destination, len)));
    let broadcast = world.ibroadcast(part.clone(), 1)?;
    let sum = world.ireduce(vec![rank as f64; 3], Op::Sum, 2)?;
    let gathers = [
        world.igather(part.clone(), create_output(), 0)?,
        world.iallgather(part.clone(), create_output())?,
        world.iallgatherv(part.clone(), create_output(), &[len; 3])?,
    ];
    let scatter = world.iscatter(send_blocks.clone(), part, 2)?;
    let exchanges = [
        world.ialltoall(send_blocks.clone(), create_output())?,
        world.ialltoallv((send_blocks, &[len; 3]), (create_output(), &[len; 3]))?,
    ];
    world.iallreduce(vec![1u8], Op::Max)?.free();
    let (sender, reduced) = mpsc::channel();
    let composition =
        world.iallreduce(create_affine_maps(rank, len), move |input: &[_], inout: &mut [_]| {
            compose(input, inout);
            let _ = sender.send(());
        })?;
    // The closure is dropped when the collective completes, with no library call by this thread.
    while reduced.recv().is_ok() {}

    assert!(composition.wait()? == compose_all_ranks(3, len));
    for exchange in exchanges {
        assert!(
            exchange.wait()?.1
                == concat_blocks((0..3).map(|source| create_block(source, rank, len)))
        );
    }
    assert!(scatter.wait()?.1 == create_block(2, rank, len));
    for (index, gather) in gathers.into_iter().enumerate() {
        assert!(
            (index == 0 && rank != 0)
                | (gather.wait()?.1
                    == concat_blocks((0..3).map(|source| create_block(source, 0, len))))
        );
    }
    assert_eq!(sum.wait()?, [if rank == 2 { 3.0 } else { rank as f64 }; 3]);
    assert!(broadcast.wait()? == create_block(1, 0, len));
    Ok(())
}

/// A reduction whose `commutes` panics if the field is true.
struct PanickingQuery(bool);

impl Reduction<u8> for PanickingQuery {
    fn reduce(&mut self, _: &[u8], _: &mut [u8]) {}

    fn commutes(&self) -> bool {
        if self.0 {
            inject_panic()
        }
        true
    }
}

fn failed_collective_returns_error_on_all_ranks(world: World) -> Result<()> {
    let rank = world.rank();
    let panicking_op = move |_: &[u8], _: &mut [u8]| {
        if rank == 1 {
            inject_panic()
        }
    };
    let kind = if rank == 1 { ErrorKind::InvalidInput } else { ErrorKind::PeerAborted(1) };
    assert_fails(world.iallreduce(vec![0u8; 100_000], panicking_op)?.wait(), kind);
    assert_fails(world.iallreduce(vec![0u8; 100_000], PanickingQuery(rank == 1))?.wait(), kind);
    match rank {
        1 => catch_panic(|| world.allreduce(&mut [0u8], panicking_op)),
        _ => assert_fails(world.allreduce(&mut [0u8], panicking_op), kind),
    }
    let truncated = world.broadcast(&mut vec![0u8; if rank == 4 { 9 } else { 8 }], 0);
    assert_eq!(truncated.is_err(), rank == 4);
    let kind = if rank == 1 { ErrorKind::InvalidInput } else { ErrorKind::PeerAborted(1) };
    assert_fails(world.scatter(&[0u8; 4], &mut [0], 1), kind);
    assert_eq!(world.gather(&[0u8], &mut [0; 4], 1).is_err(), rank == 1);

    allgather(&world, 0u8)?;
    if rank == 2 {
        return kill_self();
    }
    std::thread::sleep(Duration::from_millis(10));
    let failed = world.iallreduce(vec![rank; 50_000], Op::Sum)?.wait().unwrap_err();
    assert_eq!((failed.error.kind(), failed.buffer.len()), (ErrorKind::PeerFailed(2), 50_000));
    assert_fails(world.allgather(&[0u8], &mut [0; 5]), ErrorKind::PeerFailed(2));
    assert_fails(world.alltoall(&[0u8; 5], &mut [0; 5]), ErrorKind::PeerFailed(2));
    assert_fails(world.broadcast(&mut [0u8], 2), ErrorKind::PeerFailed(2));
    assert_fails(world.split(Some(0), 0), ErrorKind::PeerFailed(2));
    world.subset(&[0, 1, 3, 4], 0)?.barrier()
}

/// Within a node, ranks 0 and 2 write to each other's staging buffers when rank 3 is killed. The
/// allreduce on the shrunk communicator reuses those buffers.
fn failure_during_large_allreduces_leaves_later_ones_correct(world: World) -> Result<()> {
    const LEN: usize = 100_000;
    let (block, mut result) = (create_block(world.rank(), 0, LEN), vec![0; LEN]);
    let expected = xor_all_blocks(4, LEN);
    world.allreduce_into(&block, &mut result, Op::BitXor)?;
    allgather(&world, 0u8)?;
    if world.rank() == 3 {
        std::thread::spawn(kill_self);
    }
    let error = loop {
        match world.allreduce_into(&block, &mut result, Op::BitXor) {
            Ok(()) => assert!(result == expected),
            Err(error) => break error,
        }
    };
    assert_eq!(error.kind(), ErrorKind::PeerFailed(3));
    world.shrink()?.allreduce_into(&block, &mut result, Op::BitXor)?;
    assert!(result == xor_all_blocks(3, LEN));
    Ok(())
}

/// Only rank 4 communicates with the victim. It starts recovery immediately, while the others wait
/// for it in a broadcast.
fn failure_ends_broadcast_whose_root_is_alive(world: World) -> Result<()> {
    match world.rank() {
        5 => return recv_value::<u8>(&world, 4, 0).and_then(|_| kill_self()),
        4 => {
            world.send(&[0u8], 5, 0)?;
            assert_fails(recv_value::<u8>(&world, 5, 0), ErrorKind::PeerFailed(5));
        }
        _ => assert_fails(world.broadcast(&mut [0u8], 4), ErrorKind::PeerFailed(5)),
    }
    world.subset(&[0, 1, 2, 3, 4], 0)?.barrier()
}
