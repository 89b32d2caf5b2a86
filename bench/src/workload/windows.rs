//! One-sided workloads, on a dynamic window: rank 0 is the origin, and rank 1 the target.

use std::time::Duration;

use bytemuck::cast_slice;
use farside::{Address, Epoch, Op, Result, Window, World};

use super::memory::{Storage, get_window_size};
use super::messages::{recv_empty, send_empty};
use super::validation::{check_marker, check_value, write_marker};
use crate::harness::{Rounds, Run, Timing, spin_for};

const TARGET: usize = 1;
/// Region `n` initially holds the marker `FIRST_MARKER + n`.
const FIRST_MARKER: u64 = 0x5eed;
const REGION_COUNT: usize = 1000;
const BLOCK_COUNT: usize = 16;
const COMPUTATION: Duration = Duration::from_millis(10);

/// Runs `body` with a window to which the target has attached `count` regions.
fn with_attached_regions<M: Storage>(
    world: &World,
    count: usize,
    bytes: usize,
    body: impl FnOnce(&Window, &[Address]) -> Result<Timing>,
) -> Result<Timing> {
    let window = world.dynamic_window()?;
    let (mut regions, mut addresses) = (Vec::new(), vec![Address::default(); count]);
    for (address, marker) in
        addresses.iter_mut().zip(FIRST_MARKER..).filter(|_| world.rank() == TARGET)
    {
        let mut memory = M::allocate(world, bytes)?;
        write_marker(&mut memory, marker);
        let region = window.attach(memory)?;
        *address = region.address();
        regions.push(region);
    }
    world.broadcast(&mut addresses, TARGET)?;
    let time = body(&window, &addresses)?;
    window.free().map(|()| time)
}

fn get_and_check(epoch: &Epoch, buffer: &mut [u8], from: Address, expected: u64) -> Result<()> {
    write_marker(buffer, 0);
    epoch.get(buffer, from)?;
    check_marker(buffer, expected)
}

pub(super) fn put_flush<M: Storage>(run: Run) -> Result<Timing> {
    let Run { world, bytes, .. } = run;
    let (mut outgoing, mut incoming) = (M::allocate(world, bytes)?, M::allocate(world, bytes)?);
    with_attached_regions::<M>(world, 1, bytes, |window, remote| {
        run.measure(1, 1, &mut |rounds| {
            let (epoch, last) = (window.lock_shared(TARGET)?, rounds.total());
            for round in rounds {
                write_marker(&mut outgoing, round);
                epoch.put(&outgoing, remote[0])?;
                epoch.flush()?;
            }
            get_and_check(&epoch, &mut incoming, remote[0], last)?;
            epoch.unlock()
        })
    })
}

pub(super) fn lock_put<M: Storage>(run: Run) -> Result<Timing> {
    let Run { world, bytes, .. } = run;
    let (mut outgoing, mut incoming) = (M::allocate(world, bytes)?, M::allocate(world, bytes)?);
    with_attached_regions::<M>(world, 1, bytes, |window, remote| {
        run.measure(1, 1, &mut |rounds| {
            let last = rounds.total();
            for round in rounds {
                write_marker(&mut outgoing, round);
                let epoch = window.lock_exclusive(TARGET)?;
                epoch.put(&outgoing, remote[0])?;
                epoch.unlock()?;
            }
            let epoch = window.lock_shared(TARGET)?;
            get_and_check(&epoch, &mut incoming, remote[0], last)?;
            epoch.unlock()
        })
    })
}

pub(super) fn rget<M: Storage>(run: Run) -> Result<Timing> {
    measure_rget::<M, 1>(run)
}

pub(super) fn rget_regions<M: Storage>(run: Run) -> Result<Timing> {
    measure_rget::<M, REGION_COUNT>(run)
}

fn measure_rget<M: Storage, const COUNT: usize>(run: Run) -> Result<Timing> {
    let Run { world, bytes, .. } = run;
    let mut free_buffers = M::allocate_many(world, 1, bytes)?;
    with_attached_regions::<M>(world, COUNT, bytes, |window, remote| {
        run.measure(1, 1, &mut |rounds| {
            let (epoch, mut buffer) = (window.lock_shared(TARGET)?, free_buffers.remove(0));
            for round in rounds {
                let region = round as usize * 7 % COUNT;
                write_marker(&mut buffer, 0);
                (buffer, _) = epoch.rget(buffer, remote[region])?.wait()?;
                check_marker(&buffer, FIRST_MARKER + region as u64)?;
            }
            free_buffers.push(buffer);
            epoch.unlock()
        })
    })
}

pub(super) fn put_stream<M: Storage>(run: Run) -> Result<Timing> {
    measure_stream::<M, true>(run)
}

pub(super) fn get_stream<M: Storage>(run: Run) -> Result<Timing> {
    measure_stream::<M, false>(run)
}

/// Many puts or gets in flight, each with a buffer and a region of its own, then one flush.
fn measure_stream<M: Storage, const PUTS: bool>(run: Run) -> Result<Timing> {
    let Run { world, bytes, .. } = run;
    let count = get_window_size(BLOCK_COUNT, bytes);
    let (mut blocks, mut requests) = (M::allocate_many(world, count, bytes)?, Vec::new());
    with_attached_regions::<M>(world, count, bytes, |window, remote| {
        let time = run.measure(1, count, &mut |rounds| {
            let epoch = window.lock_shared(TARGET)?;
            for _ in rounds {
                for ((mut block, &address), marker) in
                    blocks.drain(..).zip(remote).zip(FIRST_MARKER..)
                {
                    write_marker(&mut block, if PUTS { !marker } else { 0 });
                    requests.push(if PUTS {
                        epoch.rput(block, address)
                    } else {
                        epoch.rget(block, address)
                    }?);
                }
                epoch.flush()?;
                for (request, marker) in requests.drain(..).zip(FIRST_MARKER..) {
                    let (block, _) = request.wait()?;
                    check_marker(&block, if PUTS { !marker } else { marker })?;
                    blocks.push(block);
                }
            }
            epoch.unlock()
        })?;
        for (&address, marker) in
            remote.iter().zip(FIRST_MARKER..).filter(|_| PUTS && world.rank() == 0)
        {
            get_and_check(&window.lock_shared(TARGET)?, &mut blocks[0], address, !marker)?;
        }
        Ok(time)
    })
}

pub(super) fn fetch_add<M: Storage>(run: Run) -> Result<Timing> {
    let Run { world, bytes, .. } = run;
    let mut expected = FIRST_MARKER..;
    with_attached_regions::<M>(world, 1, bytes, |window, remote| {
        run.measure(1, 1, &mut |rounds| {
            let epoch = window.lock_shared(TARGET)?;
            for (_, expected) in rounds.zip(&mut expected) {
                let before = epoch.rfetch_add(1u64, remote[0])?;
                epoch.flush()?;
                check_value(before.wait()?, expected)?;
            }
            epoch.unlock()
        })
    })
}

pub(super) fn accumulate<M: Storage>(run: Run) -> Result<Timing> {
    let Run { world, bytes, .. } = run;
    let (mut outgoing, mut incoming) = (M::allocate(world, bytes)?, M::allocate(world, bytes)?);
    let mut expected = FIRST_MARKER;
    write_marker(&mut outgoing, 1);
    with_attached_regions::<M>(world, 1, bytes, |window, remote| {
        run.measure(1, 1, &mut |rounds| {
            let epoch = window.lock_shared(TARGET)?;
            expected += rounds.total();
            for _ in rounds {
                epoch.accumulate(cast_slice::<_, u64>(&outgoing), Op::Sum, remote[0])?;
                epoch.flush()?;
            }
            get_and_check(&epoch, &mut incoming, remote[0], expected)?;
            epoch.unlock()
        })
    })
}

/// The target attaches a buffer, the origin reads it once, and the target detaches it.
pub(super) fn attach_get<M: Storage>(run: Run) -> Result<Timing> {
    let Run { world, bytes, .. } = run;
    let mut free_buffers = M::allocate_many(world, 1, bytes)?;
    with_attached_regions::<M>(world, 0, bytes, |window, _| {
        run.measure(2, 1, &mut |rounds| {
            let (mut buffer, mut remote) = (free_buffers.remove(0), [Address::default()]);
            for round in rounds {
                if world.rank() == TARGET {
                    write_marker(&mut buffer, round);
                    let region = window.attach(buffer)?;
                    world.send(&[region.address()], 0, 0)?;
                    recv_empty(world, 0, 1)?;
                    buffer = region.detach();
                } else {
                    world.recv(&mut remote, TARGET, 0)?;
                    let epoch = window.lock_shared(TARGET)?;
                    write_marker(&mut buffer, 0);
                    (buffer, _) = epoch.rget(buffer, remote[0])?.wait()?;
                    epoch.unlock()?;
                    check_marker(&buffer, round)?;
                    send_empty(world, TARGET, 1)?;
                }
            }
            free_buffers.push(buffer);
            Ok(())
        })
    })
}

/// An I/O server's cycle: pull blocks under a shared lock, then report them free under an
/// exclusive one.
fn run_pull_cycles<M: Storage>(
    window: &Window,
    remote: &[Address],
    blocks: &mut Vec<M>,
    rounds: Rounds,
) -> Result<()> {
    let mut requests = Vec::with_capacity(BLOCK_COUNT);
    for round in rounds {
        let epoch = window.lock_shared(TARGET)?;
        for (mut block, &address) in blocks.drain(..).zip(remote) {
            write_marker(&mut block, 0);
            requests.push(epoch.rget(block, address)?);
        }
        while !farside::test_all(&requests) {}
        epoch.unlock()?;
        for (request, marker) in requests.drain(..).zip(FIRST_MARKER..) {
            let (block, _) = request.wait()?;
            check_marker(&block, marker)?;
            blocks.push(block);
        }
        let epoch = window.lock_exclusive(TARGET)?;
        epoch.put(&[round], remote[BLOCK_COUNT])?;
        epoch.unlock()?;
    }
    Ok(())
}

pub(super) fn pull<M: Storage>(run: Run) -> Result<Timing> {
    let Run { world, bytes, .. } = run;
    let mut blocks = M::allocate_many(world, BLOCK_COUNT, bytes)?;
    with_attached_regions::<M>(world, BLOCK_COUNT + 1, bytes, |window, remote| {
        run.measure(1, 1, &mut |rounds| run_pull_cycles(window, remote, &mut blocks, rounds))
    })
}

/// `pull`, while the target computes and rarely calls the library.
pub(super) fn pull_busy<M: Storage>(run: Run) -> Result<Timing> {
    let Run { world, bytes, .. } = run;
    let mut blocks = M::allocate_many(world, BLOCK_COUNT, bytes)?;
    with_attached_regions::<M>(world, BLOCK_COUNT + 1, bytes, |window, remote| {
        run.measure(2, 1, &mut |rounds| {
            if world.rank() == 0 {
                run_pull_cycles(window, remote, &mut blocks, rounds)?;
                return send_empty(world, TARGET, 0);
            }
            let finished = world.irecv(Vec::<u8>::new(), 0, 0)?;
            loop {
                spin_for(COMPUTATION);
                if finished.test() {
                    return Ok(finished.wait().map(drop)?);
                }
            }
        })
    })
}

pub(super) fn create_window(run: Run) -> Result<Timing> {
    let world = run.world;
    run.measure(world.size(), 1, &mut |mut rounds| {
        rounds.try_for_each(|_| world.dynamic_window()?.free())
    })
}
