//! Progress while a rank computes, sleeps, or is oversubscribed.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use farside::{Result, World};

use crate::support::*;
use crate::{Case, Needs, case};

pub const CASES: &[Case] = &[
    case!(first_epoch_completes_while_target_computes, 3),
    case!(sends_complete_while_sender_computes, 3),
    case!(late_reply_wakes_computing_target, 2, needs: Needs::Builtin),
    case!(rendezvous_wakes_computing_receiver, 2, needs: Needs::Builtin),
    case!(token_ring_progresses_when_oversubscribed, 8, slow: true),
    case!(blocked_rank_uses_no_cpu, 2, slow: true, needs: Needs::Builtin),
    case!(sleeping_ranks_miss_no_wakeup, 3),
];

/// Rank 0 runs `start`, and then makes no library call until every other rank has finished `work`.
/// They notify it through a separate Unix socket, so the case hangs if `work` needs rank 0 to call.
fn run_while_rank_0_computes(
    world: &World,
    start: impl FnOnce() -> Result<()>,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let create_address =
        |tid| SocketAddr::from_abstract_name(format!("farside-conformance-{tid}")).unwrap();
    let tid = rustix::thread::gettid().as_raw_nonzero().get();
    let socket = UnixDatagram::bind_addr(&create_address(tid)).unwrap();
    let tids = allgather(world, tid)?;
    let notify = |rank: usize| socket.send_to_addr(&[0], &create_address(tids[rank])).unwrap();
    if world.rank() == 0 {
        start()?;
        socket.set_nonblocking(true).unwrap();
        (1..world.size()).for_each(|rank| _ = notify(rank));
        (1..world.size()).for_each(|_| while socket.recv(&mut [0]).is_err() {});
    } else {
        socket.recv(&mut [0]).unwrap();
        work()?;
        notify(0);
    }
    Ok(())
}

/// Rank 1 reads heap memory, and rank 2 library memory; then each reads the other kind.
pub fn first_epoch_completes_while_target_computes(world: World) -> Result<()> {
    let len = scale_count(16 << 20).max(1 << 20);
    let windows = [world.dynamic_window()?, world.dynamic_window()?];
    let (_heap, heap) = attach_and_allgather(&world, &windows[0], Heap::filled(&world, len, 0))?;
    let (_library, library) =
        attach_and_allgather(&world, &windows[1], Library::filled(&world, len, 1))?;
    run_while_rank_0_computes(
        &world,
        || Ok(()),
        || {
            for kind in [world.rank() - 1, 2 - world.rank()] {
                let (epoch, address) =
                    (windows[kind].lock_exclusive(0)?, [heap[0], library[0]][kind]);
                verify_pattern(&epoch.rget(vec![0; len], address)?.wait()?.0, kind);
                epoch.fetch_add(0u64, address)?;
                epoch.put(&Heap::filled(&world, len, kind), address)?;
                epoch.unlock()?;
            }
            Ok(())
        },
    )?;
    windows.into_iter().try_for_each(farside::Window::free)
}

fn sends_complete_while_sender_computes(world: World) -> Result<()> {
    let list_sizes =
        || [8].into_iter().chain([100; 100]).chain([scale_count(32 << 20)]).enumerate();
    let mut sends = Vec::new();
    let start_sends = || {
        for (destination, (index, size)) in [1, 2]
            .into_iter()
            .flat_map(|destination| list_sizes().map(move |entry| (destination, entry)))
        {
            sends.push(world.isend(Heap::filled(&world, size, index), destination, 0)?);
        }
        Ok(())
    };
    run_while_rank_0_computes(&world, start_sends, || {
        for (index, size) in list_sizes() {
            verify_pattern(&world.irecv(vec![0; size], 0, 0)?.wait()?.0, index);
        }
        Ok(())
    })?;
    sends.into_iter().try_for_each(|send| Ok(send.wait().map(drop)?))
}

/// Repeats [`run_while_rank_0_computes`] until `work` has woken rank 0. In any one round, the
/// progress thread's sample may come first.
fn repeat_until_wakeup(
    world: &World,
    mut start: impl FnMut() -> Result<()>,
    mut work: impl FnMut() -> Result<()>,
) -> Result<()> {
    let get_wakeup_count = || world.counters(0).map(|counters| counters.wakeups_sent);
    for _ in 0..500 {
        // These polls take progress back from the progress thread.
        (0..40).try_for_each(|_| world.barrier())?;
        let mut wakeup_count = 0;
        run_while_rank_0_computes(world, &mut start, || {
            let before = get_wakeup_count()?;
            work()?;
            wakeup_count = get_wakeup_count()? - before;
            Ok(())
        })?;
        if allgather(world, wakeup_count)?[1] > 0 {
            return Ok(());
        }
    }
    panic!("rank 1 has not woken rank 0 in 500 rounds");
}

fn late_reply_wakes_computing_target(world: World) -> Result<()> {
    let window = world.dynamic_window()?;
    let (_region, addresses) = attach_and_allgather(&world, &window, vec![0u64])?;
    let mut expected = 0;
    repeat_until_wakeup(
        &world,
        || Ok(()),
        || {
            let epoch = window.lock_shared(0)?;
            assert_eq!(epoch.fetch_add(1u64, addresses[0])?, expected);
            expected += 1;
            epoch.unlock()
        },
    )?;
    window.free()
}

fn rendezvous_wakes_computing_receiver(world: World) -> Result<()> {
    const LEN: usize = 300_000;
    let (data, mut receives) = (Heap::filled(&world, LEN, 1), Vec::new());
    let post_receive = || {
        receives.push(world.irecv(vec![0; LEN], 1, 0)?);
        Ok(())
    };
    repeat_until_wakeup(&world, post_receive, || world.send(&data, 0, 0))?;
    for receive in receives {
        verify_pattern(&receive.wait()?.0, 1);
    }
    Ok(())
}

fn token_ring_progresses_when_oversubscribed(world: World) -> Result<()> {
    let (start, (next, previous)) = (get_monotonic_seconds(), get_neighbors(&world));
    for round in 0..scale_count(3000) {
        if world.rank() == 0 {
            world.send(&[8 * round + 1], next, 0)?;
            assert_eq!(recv_value::<usize>(&world, previous, 0)?, 8 * round + 8);
        } else {
            world.send(&[recv_value::<usize>(&world, previous, 0)? + 1], next, 0)?;
        }
    }
    // If each rank spun for its whole time slice at each hop, this would take over a minute.
    assert!(get_monotonic_seconds() - start < 30.0);
    Ok(())
}

fn blocked_rank_uses_no_cpu(world: World) -> Result<()> {
    world.barrier()?;
    let (start, cpu_start) =
        (get_monotonic_seconds(), read_clock_seconds(libc::CLOCK_PROCESS_CPUTIME_ID));
    if world.rank() == 0 {
        // Long enough that the initial spin is a small part of it, also on an emulated CPU.
        std::thread::sleep(Duration::from_secs(5));
        world.send(&[1u8], 1, 0)?;
    } else {
        recv_value::<u8>(&world, 0, 0)?;
    }
    let cpu_fraction = (read_clock_seconds(libc::CLOCK_PROCESS_CPUTIME_ID) - cpu_start)
        / (get_monotonic_seconds() - start);
    // A guest counts the time for which its emulator is preempted as CPU time.
    let max_fraction = if std::env::var_os("SOFT_ROCE_GUEST").is_some() { 0.1 } else { 0.02 };
    assert!(cpu_fraction < max_fraction, "the rank used {cpu_fraction} of a CPU");
    Ok(())
}

/// The random delays are near the time after which a waiter parks and the progress thread takes
/// over.
fn sleeping_ranks_miss_no_wakeup(world: World) -> Result<()> {
    let (mut rng, (next, previous)) =
        (fastrand::Rng::with_seed(world.rank() as u64), get_neighbors(&world));
    for round in 0..scale_count(150) {
        let size = [8, 30_000, 600_000][round % 3];
        let sends = (0..12).map(|index| world.isend(Heap::filled(&world, size, index), next, 0));
        let sends = sends.collect::<Result<Vec<_>, _>>()?;
        std::thread::sleep(Duration::from_micros(rng.u64(0..6000)));
        for (index, send) in sends.into_iter().enumerate() {
            verify_pattern(&world.irecv(vec![0; size], previous, 0)?.wait()?.0, index);
            send.wait()?;
        }
    }
    Ok(())
}
