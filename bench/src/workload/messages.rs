//! Point-to-point workloads. Except in `halo` and `alltoall`, ranks above 1 only join the barriers.

use std::time::Duration;

use bytemuck::{cast_slice, cast_slice_mut};
use farside::{Buffer, Result, World};

use super::memory::{Storage, get_window_size};
use super::validation::{check_marker, check_value, write_marker};
use crate::harness::{Run, Timing, compute_percentile, spin_for};

const WINDOW: usize = 64;
const DEPTH: usize = 4096;

/// Sends a message with no data.
pub(super) fn send_empty(world: &World, to: usize, tag: u32) -> Result<()> {
    world.send::<u8>(&[], to, tag)
}

pub(super) fn recv_empty(world: &World, from: usize, tag: u32) -> Result<()> {
    world.recv::<u8>(&mut [], from, tag).map(drop)
}

pub(super) fn pingpong<M: Storage>(run: Run) -> Result<Timing> {
    let Run { world, bytes, .. } = run;
    let (mut outgoing, mut incoming) = (M::allocate(world, bytes)?, M::allocate(world, bytes)?);
    let rank = world.rank();
    run.measure(2, 2, &mut |rounds| {
        for round in rounds {
            if rank == 1 {
                world.recv(&mut incoming, 0, 0)?;
            }
            write_marker(&mut outgoing, round);
            world.send(&outgoing, 1 - rank, 0)?;
            if rank == 0 {
                world.recv(&mut incoming, 1, 0)?;
            }
            check_marker(&incoming, round)?;
        }
        Ok(())
    })
}

/// Each side updates every cache line of what it received, and sends it back.
pub(super) fn echo<M: Storage>(run: Run) -> Result<Timing> {
    let Run { world, bytes, .. } = run;
    let (mut buffer, mut hops, rank) = (M::allocate(world, bytes)?, 0, world.rank());
    run.measure(2, 2, &mut |rounds| {
        hops += 2 * rounds.total();
        for _ in rounds {
            if rank == 1 {
                world.recv(&mut buffer, 0, 0)?;
            }
            increment_cache_lines(&mut buffer);
            world.send(&buffer, 1 - rank, 0)?;
            if rank == 0 {
                world.recv(&mut buffer, 1, 0)?;
            }
        }
        check_updates(&buffer, hops)
    })
}

/// `echo` with zero-copy ownership transfer of the buffer.
pub(super) fn handover(run: Run) -> Result<Timing> {
    let Run { world, bytes, .. } = run;
    let (mut free_buffers, mut hops, rank) =
        (Buffer::allocate_many(world, 1, bytes)?, 0, world.rank());
    run.measure(2, 2, &mut |rounds| {
        hops += 2 * rounds.total();
        for _ in rounds {
            let mut buffer =
                if rank == 0 { free_buffers.remove(0) } else { world.recv_buffer(0, 0)?.0 };
            increment_cache_lines(&mut buffer);
            world.hand_over(buffer, 1 - rank, 0)?;
            if rank == 0 {
                free_buffers.push(world.recv_buffer(1, 0)?.0);
            }
        }
        if rank == 0 { check_updates(&free_buffers[0], hops) } else { Ok(()) }
    })
}

#[inline(always)]
fn increment_cache_lines(bytes: &mut [u8]) {
    cast_slice_mut::<_, u64>(bytes).iter_mut().step_by(8).for_each(|word| *word += 1);
}

fn check_updates(bytes: &[u8], count: u64) -> Result<()> {
    cast_slice(bytes).iter().step_by(8).try_for_each(|&word| check_value(word, count))
}

/// A window of messages in flight, each with its own buffers, then one acknowledgment.
pub(super) fn stream<M: Storage>(run: Run) -> Result<Timing> {
    let Run { world, bytes, .. } = run;
    let window = get_window_size(WINDOW, bytes);
    let (mut buffers, is_sender) = (M::allocate(world, window * bytes)?, world.rank() == 0);
    run.measure(2, window, &mut |rounds| {
        for round in rounds {
            world.scope(|scope| {
                for buffer in buffers.chunks_exact_mut(bytes) {
                    if is_sender {
                        write_marker(buffer, round);
                        scope.isend(buffer, 1, 0)?;
                    } else {
                        scope.irecv(buffer, 0, 0)?;
                    }
                }
                Ok(())
            })?;
            buffers.chunks_exact(bytes).try_for_each(|buffer| check_marker(buffer, round))?;
            if is_sender { recv_empty(world, 1, 1) } else { send_empty(world, 0, 1) }?;
        }
        Ok(())
    })
}

/// `stream` in both directions at once.
pub(super) fn exchange<M: Storage>(run: Run) -> Result<Timing> {
    let Run { world, bytes, .. } = run;
    let (window, other) = (get_window_size(WINDOW, bytes), world.rank() ^ 1);
    let (mut outgoing, mut incoming) =
        (M::allocate(world, window * bytes)?, M::allocate(world, window * bytes)?);
    run.measure(2, 2 * window, &mut |rounds| {
        for round in rounds {
            world.scope(|scope| {
                for buffer in incoming.chunks_exact_mut(bytes) {
                    scope.irecv(buffer, other, 0)?;
                }
                for buffer in outgoing.chunks_exact_mut(bytes) {
                    write_marker(buffer, round);
                    scope.isend(buffer, other, 0)?;
                }
                Ok(())
            })?;
            incoming.chunks_exact(bytes).try_for_each(|buffer| check_marker(buffer, round))?;
        }
        Ok(())
    })
}

/// A send and its acknowledgment, while the sender computes for as long as they take by themselves.
pub(super) fn overlap<M: Storage>(run: Run) -> Result<Timing> {
    let Run { world, bytes, .. } = run;
    let mut buffer = M::allocate(world, bytes)?;
    let mut measure_with = |computation: Option<Duration>| {
        run.measure(2, 1, &mut |rounds| {
            for round in rounds {
                if world.rank() == 1 {
                    world.recv(&mut buffer, 0, 0)?;
                    check_marker(&buffer, round)?;
                    send_empty(world, 0, 1)?;
                    continue;
                }
                write_marker(&mut buffer, round);
                world.scope(|scope| {
                    scope.isend(&buffer, 1, 0)?;
                    computation.into_iter().for_each(spin_for);
                    Ok(())
                })?;
                recv_empty(world, 1, 1)?;
            }
            Ok(())
        })
    };
    let transfer_only_ns = compute_percentile(&mut measure_with(None)?.samples, 0.5);
    Ok(Timing {
        transfer_only_ns: Some(transfer_only_ns),
        ..measure_with(Some(Duration::from_nanos(transfer_only_ns as u64)))?
    })
}

/// Many 8-byte receives with distinct tags, matched in the reverse of the order of posting.
pub(super) fn deep_match<M: Storage>(run: Run) -> Result<Timing> {
    let world = run.world;
    let (mut outgoing, mut incoming) = (M::allocate(world, 8)?, M::allocate(world, 8 * DEPTH)?);
    let (outgoing, incoming) =
        (cast_slice_mut::<_, u64>(&mut outgoing), cast_slice_mut::<_, u64>(&mut incoming));
    let rank = world.rank();
    run.measure(world.size(), DEPTH, &mut |rounds| {
        for round in rounds {
            world.scope(|scope| {
                for (tag, word) in (0..).zip(incoming.as_chunks_mut::<1>().0).filter(|_| rank == 1)
                {
                    scope.irecv(word, 0, tag)?;
                }
                world.barrier()
            })?;
            if rank == 0 {
                for tag in (0..DEPTH as u32).rev() {
                    outgoing[0] = u64::from(tag) + round;
                    world.send(outgoing, 1, tag)?;
                }
            } else if rank == 1 {
                incoming
                    .iter()
                    .zip(round..)
                    .try_for_each(|(&word, expected)| check_value(word, expected))?;
            }
            world.barrier()?;
        }
        Ok(())
    })
}

/// Every rank sends a buffer to its right neighbor, and returns the received one to its left.
pub(super) fn halo<M: Storage>(run: Run) -> Result<Timing> {
    let Run { world, bytes, .. } = run;
    let (mut outgoing, mut incoming) = (M::allocate(world, bytes)?, M::allocate(world, bytes)?);
    let (rank, size) = (world.rank(), world.size());
    let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);
    let exchange = |data: &[u8], to, buffer: &mut [u8], from: usize, tag: u32| {
        world.sendrecv((data, to, tag), (buffer, from, tag))
    };
    run.measure(world.size(), 1, &mut |rounds| {
        for round in rounds {
            write_marker(&mut outgoing, round);
            exchange(&outgoing, right, &mut incoming, left, 0)?;
            exchange(&incoming, left, &mut outgoing, right, 1)?;
            check_marker(&incoming, round)?;
            check_marker(&outgoing, round)?;
        }
        Ok(())
    })
}

pub(super) fn alltoall<M: Storage>(run: Run) -> Result<Timing> {
    let Run { world, bytes, .. } = run;
    let (rank, total_bytes) = (world.rank() as u64, bytes * world.size());
    let (mut outgoing, mut incoming) =
        (M::allocate(world, total_bytes)?, M::allocate(world, total_bytes)?);
    run.measure(world.size(), 1, &mut |rounds| {
        for round in rounds {
            outgoing.chunks_exact_mut(bytes).for_each(|block| write_marker(block, round + rank));
            world.alltoall(&outgoing, &mut incoming)?;
            incoming
                .chunks_exact(bytes)
                .zip(round..)
                .try_for_each(|(block, expected)| check_marker(block, expected))?;
        }
        Ok(())
    })
}
