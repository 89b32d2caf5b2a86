//! The rank program that counts the bytes which collectives send between four nodes of four ranks.

use farside::{Communicator, Op, Result};

const NODE_COUNT: usize = 4;
const RANKS_PER_NODE: usize = 4;
const LENS: [usize; 2] = [1 << 10, 256 << 10];

pub fn check_node_traffic(world: &Communicator) -> Result<()> {
    let round_robin = world.split(Some(0), (world.rank() % RANKS_PER_NODE) as i64)?.unwrap();
    for communicator in [world, &round_robin] {
        // Four nodes take two steps. With halving they take four, of 1/2, 1/4, 1/4 and 1/2.
        for (len, allreduce_len) in LENS.into_iter().zip([2 * LENS[0], LENS[1] * 3 / 2]) {
            let mut data = vec![1u8; len];
            let lens = count_entering_bytes(world, || communicator.allreduce(&mut data, Op::Sum))?;
            assert_eq!(lens, [allreduce_len; NODE_COUNT]);
            assert!(data.iter().all(|&sum| sum == 16));

            // Rank 5 is on node 1 in both communicators.
            data.fill(communicator.rank() as u8);
            let lens = count_entering_bytes(world, || communicator.broadcast(&mut data, 5))?;
            assert_eq!(lens, [len, 0, len, len]);
            assert!(data.iter().all(|&value| value == 5));
        }
        check_block_traffic(world, communicator)?;
    }
    // Three nodes, of 3, 4 and 2 ranks.
    if let Some(uneven) = world.split((1..10).contains(&world.rank()).then_some(0), 0)? {
        for (len, root) in LENS.into_iter().flat_map(|len| [0, 4, 8].map(|root| (len, root))) {
            let mut data = vec![1u8; len];
            uneven.reduce(&mut data, Op::Sum, root)?;
            uneven.broadcast(&mut data, root)?;
            uneven.allreduce(&mut data, Op::Sum)?;
            assert!(data.iter().all(|&sum| sum == 81));

            let counts: Vec<_> = (0..9).map(|rank| rank % 3 * len / 8).collect();
            let expected: Vec<_> = (0..9).flat_map(|rank| vec![rank as u8; counts[rank]]).collect();
            let mut all = vec![9; expected.len()];
            uneven.allgatherv(
                &vec![uneven.rank() as u8; counts[uneven.rank()]],
                &mut all,
                &counts,
            )?;
            assert!(all == expected);
        }
    }
    println!("checked");
    world.barrier()
}

/// Each rank's block is one byte: its rank in `communicator`.
fn check_block_traffic(world: &Communicator, communicator: &Communicator) -> Result<()> {
    let (mut part, mut all) = ([communicator.rank() as u8], [0; NODE_COUNT * RANKS_PER_NODE]);
    let expected = std::array::from_fn(|rank| rank as u8);
    let lens = count_entering_bytes(world, || communicator.allgather(&part, &mut all))?;
    assert_eq!((lens, all), ([all.len() - RANKS_PER_NODE; NODE_COUNT], expected));

    // The blocks of node 3 pass through node 2, and the root is on node 1.
    all.fill(0);
    let lens = count_entering_bytes(world, || communicator.gather(&part, &mut all, 5))?;
    assert_eq!(lens, [0, 12, 4, 0]);
    assert!(communicator.rank() != 5 || all == expected);
    part.fill(u8::MAX);
    let lens = count_entering_bytes(world, || communicator.scatter(&all, &mut part, 5))?;
    assert_eq!((lens, part), ([4, 0, 8, 4], [communicator.rank() as u8]));
    Ok(())
}

/// Returns the bytes that `collective` sends to each node from the other nodes.
fn count_entering_bytes(
    world: &Communicator,
    collective: impl FnOnce() -> Result<()>,
) -> Result<[usize; NODE_COUNT]> {
    let read_sent_bytes = || -> Result<Vec<_>> {
        (0..world.size()).map(|peer| Ok(world.counters(peer)?.bytes_sent)).collect()
    };
    let before = read_sent_bytes()?;
    collective()?;
    let mut lens = [0; NODE_COUNT];
    for (peer, after) in read_sent_bytes()?.into_iter().enumerate() {
        lens[peer / RANKS_PER_NODE] += (after - before[peer]) as usize;
    }
    lens[world.rank() / RANKS_PER_NODE] = 0;
    world.allreduce(&mut lens, Op::Sum).map(|()| lens)
}
