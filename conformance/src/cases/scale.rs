//! What the RDMA transports hold for each peer: credits, sockets and memory.

use std::time::Duration;

use farside::{ErrorKind, Result, World};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;
use crate::{Case, Needs, case, simulator};

pub const CASES: &[Case] = &[
    case!(busy_peer_gets_a_large_window_after_all_were_active, 6, device: Some("")),
    case!(further_peers_pin_only_their_queue_pairs, 14, device: Some("")),
    case!(incast_beyond_the_receive_pool_starves_no_sender, 14, device: Some("max_srq_wr=36")),
    case!(released_peers_communicate_and_finalize, 7, prepare: release_all_sockets, needs: Needs::Rdma),
    case!(killed_rank_is_detected_without_a_socket, 7, prepare: release_all_sockets, victim: Some(2), needs: Needs::Rdma),
    case!(finalizing_rank_detects_exit_without_a_socket, 7, prepare: release_all_sockets, victim: Some(2), needs: Needs::Rdma),
    case!(stopped_rank_is_not_failed_by_probes, 6, prepare: release_all_sockets_and_probe_often, slow: true, device: Some("")),
];

/// A rank monitors two ranks, and two monitor it. Of 6 or 7 ranks, 0 and 2 are no such pair.
const MONITORING_SOCKET_COUNT: usize = 4;

fn release_all_sockets(_rank: usize) {
    // SAFETY: the process has one thread.
    unsafe {
        std::env::set_var("FARSIDE_RDMA_SOCKETS", "0");
        // No probe is due before the watchdog fails the case.
        std::env::set_var("FARSIDE_SILENCE_SECONDS", "3000");
    }
}

fn release_all_sockets_and_probe_often(rank: usize) {
    release_all_sockets(rank);
    // SAFETY: the process has one thread.
    unsafe {
        std::env::set_var("FARSIDE_SILENCE_SECONDS", "1");
        // The start-up probe has the same timeout, which a loaded machine could exceed.
        std::env::set_var("FARSIDE_PROBE", "0");
    }
}

/// Of this process's TCP sockets, only the out-of-band ones have a keepalive timer.
fn count_oob_sockets() -> usize {
    let is_keepalive_on = |fd: &i32| {
        let (mut value, mut len) = (0i32, size_of::<i32>() as libc::socklen_t);
        // SAFETY: `value` is writable for `len` bytes. The call only fails if `fd` is no socket.
        unsafe {
            libc::getsockopt(
                *fd,
                libc::SOL_SOCKET,
                libc::SO_KEEPALIVE,
                (&raw mut value).cast(),
                &mut len,
            )
        };
        value != 0
    };
    let entries = std::fs::read_dir("/proc/self/fd").unwrap();
    let fds = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    fds.filter(is_keepalive_on).count()
}

/// Sends `count` messages of `len` bytes to every peer, and receives as many from each.
fn exchange_with_all(world: &World, count: usize, len: usize) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let list_messages =
        || (1..size).flat_map(|distance| (0..count).map(move |index| (distance, index)));
    let sends = list_messages().map(|(distance, index)| {
        world.isend(Heap::filled(world, len, index), (rank + distance) % size, 0)
    });
    let (sends, mut buffer) = (sends.collect::<Result<Vec<_>, _>>()?, vec![0; len]);
    for (distance, index) in list_messages() {
        world.recv(&mut buffer, (rank + size - distance) % size, 0)?;
        verify_pattern(&buffer, index);
    }
    sends.into_iter().try_for_each(|send| Ok(send.wait().map(drop)?))
}

/// If the sockets stay open, the watchdog fails the case.
fn connect_all_and_wait_for_release(world: &World) -> Result<()> {
    exchange_with_all(world, 1, 8)?;
    while count_oob_sockets() > MONITORING_SOCKET_COUNT {
        std::thread::sleep(Duration::from_millis(5));
    }
    assert!(count_oob_sockets() > 0);
    world.barrier()
}

/// The sender stops the receiver during each burst, so that it always runs out of credits.
fn busy_peer_gets_a_large_window_after_all_were_active(world: World) -> Result<()> {
    const LEN: usize = 9000;
    // Twice the largest initial window. A low `RLIMIT_MEMLOCK` may prevent the maximum of 128.
    const LARGE_WINDOW: u64 = 64;
    exchange_with_all(&world, 40, LEN)?;
    let receiver = Pid::from_raw(allgather(&world, std::process::id() as i32)?[0]).unwrap();
    if world.rank() == 0 {
        while world.recv(&mut [0u8; LEN], 1, 0)?.bytes > 0 {}
    } else if world.rank() == 1 {
        let get_window = || world.device_counters(0).map(|counters| counters.unwrap().send_window);
        for _ in 0..100 {
            let window = get_window()?;
            if window >= LARGE_WINDOW {
                break;
            }
            kill_process(receiver, Signal::STOP).unwrap();
            let sends = (0..2 * window).map(|_| world.isend(vec![0u8; LEN], 0, 0));
            let sends = sends.collect::<Result<Vec<_>, _>>()?;
            kill_process(receiver, Signal::CONT).unwrap();
            sends.into_iter().try_for_each(|send| send.wait().map(drop))?;
        }
        assert!(get_window()? >= LARGE_WINDOW, "the window is {:?}", get_window());
        world.send(&[0u8; 0], 0, 0)?;
    }
    world.barrier()
}

/// Rank 0 connects to one peer after another. They send to it only after its first message.
fn further_peers_pin_only_their_queue_pairs(world: World) -> Result<()> {
    let read_usage = || {
        let counts = simulator::read_counts();
        // SAFETY: `mallinfo2` has no preconditions.
        let heap_bytes = unsafe { libc::mallinfo2() }.uordblks as u64;
        (counts.pinned_bytes - counts.queue_pair_bytes, heap_bytes, counts.queue_pairs)
    };
    assert!(simulator::read_counts().peak_pinned_bytes < 8 << 20);
    let mut buffer = [0u8; 9000];
    if world.rank() > 0 {
        world.recv(&mut buffer, farside::Source::Any, 0)?;
        world.send(&buffer, 0, 0)?;
        return recv_value::<u8>(&world, 0, 1).map(drop);
    }
    let (pinned_before, heap_before, queue_pairs_before) = read_usage();
    for peer in 1..world.size() {
        world.send(&buffer, peer, 0)?;
        world.recv(&mut buffer, peer, 0)?;
    }
    let (pinned_bytes, heap_bytes, queue_pairs) = read_usage();
    let heap_per_peer = heap_bytes.saturating_sub(heap_before) / (queue_pairs - queue_pairs_before);
    assert_eq!((pinned_bytes, queue_pairs), (pinned_before, world.size() as u64 - 1));
    assert!(heap_per_peer < 16 << 10, "{heap_per_peer} bytes of heap per peer");
    (1..world.size()).try_for_each(|peer| world.send(&[0u8], peer, 1))
}

/// While rank 0 is stopped, the windows of its peers together exceed its receive slots.
fn incast_beyond_the_receive_pool_starves_no_sender(world: World) -> Result<()> {
    const COUNT: usize = 20;
    const LEN: usize = 9000;
    let senders = world.split(Some((world.rank() > 0).into()), 0)?.unwrap();
    let receiver = Pid::from_raw(allgather(&world, std::process::id() as i32)?[0]).unwrap();
    if world.rank() == 0 {
        (1..world.size()).try_for_each(|sender| world.send(&[0u8], sender, 1))?;
        for (index, sender) in
            (0..COUNT).flat_map(|index| (1..world.size()).map(move |sender| (index, sender)))
        {
            verify_pattern(&world.irecv(vec![0; LEN], sender, 0)?.wait()?.0, index);
        }
        return Ok(());
    }
    recv_value::<u8>(&world, 0, 1)?;
    senders.barrier()?;
    kill_process(receiver, Signal::STOP).unwrap();
    let sends = (0..COUNT).map(|index| world.isend(Heap::filled(&world, LEN, index), 0, 0));
    let sends = sends.collect::<Result<Vec<_>, _>>()?;
    let mut has_overflowed = false;
    for _ in 0..1000 {
        has_overflowed =
            allgather(&senders, simulator::read_counts().rnr_naks)?.iter().any(|&count| count > 0);
        if has_overflowed {
            break;
        }
    }
    kill_process(receiver, Signal::CONT).unwrap();
    assert!(has_overflowed, "no sender was told to retry");
    sends.into_iter().try_for_each(|send| Ok(send.wait().map(drop)?))
}

fn released_peers_communicate_and_finalize(world: World) -> Result<()> {
    connect_all_and_wait_for_release(&world)?;
    exchange_with_all(&world, 2, 200_000)?;
    if world.rank() == 2 {
        return (0..100).try_for_each(|index| world.send(&Heap::filled(&world, 1000, index), 0, 1));
    }
    if world.rank() == 0 {
        assert_fails(recv_value::<u8>(&world, 2, 2), ErrorKind::PeerLeft(2));
        for index in 0..100 {
            verify_pattern(&world.irecv(vec![0; 1000], 2, 1)?.wait()?.0, index);
        }
    }
    assert_eq!(world.failed(), [0usize; 0]);
    Ok(())
}

fn killed_rank_is_detected_without_a_socket(world: World) -> Result<()> {
    connect_all_and_wait_for_release(&world)?;
    if world.rank() == 2 {
        (1..world.size())
            .try_for_each(|_| world.recv(&mut [0u8], farside::Source::Any, 1).map(drop))?;
        return kill_self();
    }
    let receive = world.irecv(vec![0u8], 2, 0)?;
    world.send(&[0u8], 2, 1)?;
    assert_fails(receive.wait(), ErrorKind::PeerFailed(2));
    assert_eq!(world.wait_for_failure(0)?, [2]);
    world.shrink()?.barrier()
}

/// Rank 0 finalizes with a send that only rank 2's exit can end.
fn finalizing_rank_detects_exit_without_a_socket(world: World) -> Result<()> {
    connect_all_and_wait_for_release(&world)?;
    if world.rank() == 0 {
        let send = world.isend(vec![0u8; 1 << 20], 2, 0)?;
        drop(world);
        assert_fails(send.wait(), ErrorKind::PeerFailed(2));
    } else if world.rank() == 2 {
        assert_fails(recv_value::<u8>(&world, 0, 1), ErrorKind::PeerLeft(0));
        return kill_self();
    }
    Ok(())
}

fn stopped_rank_is_not_failed_by_probes(world: World) -> Result<()> {
    connect_all_and_wait_for_release(&world)?;
    let stopped = Pid::from_raw(allgather(&world, std::process::id() as i32)?[2]).unwrap();
    if world.rank() == 0 {
        kill_process(stopped, Signal::STOP).unwrap();
        // Of 6 ranks, three have a monitoring socket to this one. The probe of rank 2 stays pending.
        while count_oob_sockets() <= 3 {
            std::thread::sleep(Duration::from_millis(5));
        }
        // Longer than the timeout after which a silent peer fails.
        std::thread::sleep(Duration::from_millis(2000));
        kill_process(stopped, Signal::CONT).unwrap();
    }
    exchange_with_all(&world, 1, 8)?;
    assert_eq!(world.failed(), [0usize; 0]);
    Ok(())
}
