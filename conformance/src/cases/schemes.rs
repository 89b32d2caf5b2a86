//! Transfers are correct with every protocol and scheme that a rank samples while it measures them.

use std::collections::BTreeSet;

use farside::{ErrorKind, FixedWindow, Result, World, wait_all};
use rustix::process::getppid;
use rustix::thread::sched_getaffinity;

use super::restricted_system::{apply_syscall_filter, deny_syscalls};
use crate::support::*;
use crate::{Case, Needs, case};

pub const CASES: &[Case] = &[
    case!(messages_arrive_with_every_scheme::<Heap, Heap>, 2, needs: Needs::Shm),
    case!(messages_arrive_with_every_scheme::<Heap, Heap>, 2, prepare: deny_syscalls::<{ libc::EPERM }, false>, needs: Needs::Shm),
    case!(messages_arrive_with_every_scheme::<Heap, Library>, 2, needs: Needs::Shm),
    case!(messages_arrive_with_every_scheme::<Library, Library>, 2, needs: Needs::Shm),
    case!(puts_and_gets_arrive_with_every_scheme, 2, needs: Needs::Shm),
    case!(dropped_and_truncated_receives_work_with_every_scheme, 2, needs: Needs::Shm),
    case!(sends_within_eager_limit_never_wait_for_a_receive::<Heap, { 32 << 10 }>, 2, needs: Needs::Shm),
    case!(sends_within_eager_limit_never_wait_for_a_receive::<Library, { 32 << 10 }>, 2, needs: Needs::Shm),
    case!(sends_within_eager_limit_never_wait_for_a_receive::<Library, { 8 << 10 }>, 2, needs: Needs::Shm),
    case!(send_with_credit_requests_no_loan, 2, needs: Needs::Shm),
    case!(trials_sample_every_candidate, 2, needs: Needs::Shm),
    case!(send_buffer_is_reusable_after_completion, 3),
    case!(send_buffer_is_reusable_after_completion, 3, prepare: deny_splicing, needs: Needs::Processes),
];

/// A length, and a number of transfers that includes their first trial: one among the rendezvous
/// schemes, and one that also compares eager with rendezvous.
const LARGE: (usize, usize) = (300_001, 90);
const MEDIUM: (usize, usize) = (50_001, 700);

/// Three different payloads, so that neither stale data nor a missing part goes unnoticed.
fn create_payloads<M: Memory>(world: &World, len: usize) -> [M::Buffer<u8>; 3] {
    [0, 1, 2].map(|seed| M::filled(world, len, seed))
}

/// Rank 0 has buffers in `A`, and rank 1 in `B`.
fn messages_arrive_with_every_scheme<A: Memory, B: Memory>(world: World) -> Result<()> {
    if world.rank() == 0 { exchange_messages::<A>(&world) } else { exchange_messages::<B>(&world) }
}

fn exchange_messages<M: Memory>(world: &World) -> Result<()> {
    let peer = 1 - world.rank();
    for ((len, count), is_two_way) in [(LARGE, false), (LARGE, true), (MEDIUM, false)] {
        let (payloads, mut buffer) =
            (create_payloads::<M>(world, len), M::zeroed::<u8>(world, len));
        for (index, payload) in payloads.iter().cycle().take(count).enumerate() {
            if is_two_way {
                world.sendrecv((&payload[..], peer, 0), (&mut buffer[..], peer, 0))?;
            } else if world.rank() == 0 {
                world.send(&payload[..], peer, 0)?;
                world.recv(&mut buffer[..], peer, 0)?;
            } else {
                world.recv(&mut buffer[..], peer, 0)?;
                world.send(&payload[..], peer, 0)?;
            }
            assert!(buffer[..] == payload[..], "message {index} of {len} bytes differs");
        }
    }
    Ok(())
}

/// Denies `vmsplice` on rank 0, and `splice` on rank 1.
fn deny_splicing(rank: usize) {
    if let Some(&syscall) = [libc::SYS_vmsplice, libc::SYS_splice].get(rank) {
        apply_syscall_filter(&[syscall], libc::EPERM);
    }
}

/// Each rank sends to both neighbors at once, and overwrites its buffer as soon as it may.
fn send_buffer_is_reusable_after_completion(world: World) -> Result<()> {
    let (len, (left, right)) = (600_001, get_neighbors(&world));
    let payloads = create_payloads::<Heap>(&world, len);
    let (mut source, mut destinations) = (vec![0u8; len], [vec![0u8; len], vec![0u8; len]]);
    for (index, payload) in payloads.iter().cycle().take(scale_count(300).max(6)).enumerate() {
        source.copy_from_slice(payload);
        world.scope(|receives| {
            for (destination, peer) in destinations.iter_mut().zip([left, right]) {
                receives.irecv(&mut destination[..], peer, 0)?;
            }
            world.scope(|sends| {
                [left, right]
                    .into_iter()
                    .try_for_each(|peer| sends.isend(&source[..], peer, 0).map(drop))
            })?;
            source.fill(0);
            Ok(())
        })?;
        assert!(destinations.iter().all(|data| data == payload), "message {index} differs");
    }
    Ok(())
}

/// The target selects among the rendezvous schemes, and the origin between those and cross-memory
/// attach.
fn puts_and_gets_arrive_with_every_scheme(world: World) -> Result<()> {
    for (len, count) in [(LARGE.0, 2 * LARGE.1), (20_001, 1300)] {
        let window = FixedWindow::create(&world, vec![0u8; len])?;
        if world.rank() == 0 {
            let (payloads, mut buffer) = (create_payloads::<Heap>(&world, len), vec![0u8; len]);
            let (epoch, address) = (window.lock_shared(1)?, window.address(1)?);
            for (index, payload) in payloads.iter().cycle().take(count).enumerate() {
                epoch.put(payload, address)?;
                epoch.get(&mut buffer, address)?;
                assert!(buffer == *payload, "get {index} differs from the preceding put");
            }
            epoch.unlock()?;
        }
        window.free()?;
    }
    Ok(())
}

fn dropped_and_truncated_receives_work_with_every_scheme(world: World) -> Result<()> {
    let (len, count) = LARGE;
    let payloads = create_payloads::<Heap>(&world, len);
    for is_dropped in [true, false] {
        // The shorter buffer has its own size class, and so its own first trial.
        let mut buffer = vec![0u8; if is_dropped { len } else { len / 2 }];
        for (index, payload) in payloads.iter().cycle().take(2 * count).enumerate() {
            if world.rank() == 0 {
                world.send(payload, 1, 0)?;
                continue;
            }
            if is_dropped {
                world.probe(0, 0)?;
                let request = world.irecv(vec![0u8; len], 0, 0)?;
                if index.is_multiple_of(2) {
                    wait_all(std::slice::from_ref(&request));
                }
                drop(request);
                world.recv(&mut buffer, 0, 0)?;
            } else {
                let expected = ErrorKind::Truncated { message: len, buffer: buffer.len() };
                assert_fails(world.recv(&mut buffer, 0, 0), expected);
            }
            assert!(buffer[..] == payload[..buffer.len()], "message {index} differs");
        }
    }
    Ok(())
}

fn sends_within_eager_limit_never_wait_for_a_receive<M: Memory, const LEN: usize>(
    world: World,
) -> Result<()> {
    let (peer, payloads) = (1 - world.rank(), create_payloads::<M>(&world, LEN));
    let mut buffer = vec![0u8; LEN];
    for (index, payload) in payloads.iter().cycle().take((36 << 20) / LEN).enumerate() {
        world.send(&payload[..], peer, 0)?;
        world.recv(&mut buffer, peer, 0)?;
        assert!(buffer[..] == payload[..], "message {index} differs");
    }
    Ok(())
}

fn send_with_credit_requests_no_loan(world: World) -> Result<()> {
    const COUNT: u64 = 100;
    let (peer, mut buffer) = (1 - world.rank(), world.alloc::<u8>(16 << 10)?);
    for _ in 0..COUNT {
        if world.rank() == 0 {
            world.send(&buffer, peer, 0)?;
        } else {
            world.recv(&mut buffer, peer, 0)?;
        }
    }
    // Each rank sends at most two frames per message: RTS or CTS, and FIN or DATA.
    let frame_count = world.counters(peer)?.frames_sent;
    assert!(frame_count < 2 * COUNT + 20, "{frame_count} frames for {COUNT} messages");
    Ok(())
}

/// Whether the system permits cross-memory attach to the other rank.
fn can_read_peer_memory(world: &World) -> Result<bool> {
    static REMOTE_BYTE: u8 = 1;
    let local_info = [std::process::id() as usize, (&raw const REMOTE_BYTE).expose_provenance()];
    let [pid, address] = allgather(world, local_info)?[1 - world.rank()];
    let mut byte = 0u8;
    let [local, remote] = [(&raw mut byte).cast(), address as *mut _]
        .map(|iov_base| libc::iovec { iov_base, iov_len: 1 });
    // SAFETY: `local` describes `byte`, and the kernel checks `remote`.
    let copied_len = unsafe { libc::process_vm_readv(pid as i32, &local, 1, &remote, 1, 0) };
    world.barrier()?;
    Ok(copied_len == 1)
}

fn trials_sample_every_candidate(world: World) -> Result<()> {
    let mut observations = Vec::new();
    for (len, count) in [LARGE, MEDIUM] {
        let mut buffer = vec![0u8; len];
        // For each message: whether it was a rendezvous, and the halves that this rank copied.
        let mut variants = BTreeSet::new();
        for _ in 0..count {
            let before = world.counters(1 - world.rank())?;
            if world.rank() == 0 {
                world.send(&buffer, 1, 0)?;
            } else {
                world.recv(&mut buffer, 0, 0)?;
            }
            let after = world.counters(1 - world.rank())?;
            let half_count = (after.bytes_copied - before.bytes_copied + 1000) / (len as u64 / 2);
            variants.insert((after.rendezvous_sent > before.rendezvous_sent, half_count));
        }
        observations.push(variants);
    }
    let has_cma = can_read_peer_memory(&world)?;
    // An oversubscribed node runs no trial.
    if world.rank() == 0 && sched_getaffinity(getppid()).is_ok_and(|cpus| cpus.count() > 1) {
        let expected = if has_cma { 0..=2 } else { 2..=2 };
        assert_eq!(observations[0], expected.map(|half_count| (true, half_count)).collect());
        assert!(observations[1].contains(&(false, 2)), "no medium message was eager");
    }
    Ok(())
}
