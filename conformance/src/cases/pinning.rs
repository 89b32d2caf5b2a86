//! Memory registration under remapping, `fork`, and `RLIMIT_MEMLOCK`.

use std::process::Command;
use std::ptr;

use farside::{Address, Builder, Builtin, ErrorKind, Result, Span, Window, World};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::rails::set_one_rail;
use super::registration_cache::limit_cache;
use crate::simulator::{self, get_pinned_bytes};
use crate::support::*;
use crate::{Case, Needs, case};

pub const CASES: &[Case] = &[
    case!(remapped_address_uses_no_stale_registration, 2, needs: Needs::Processes),
    case!(reallocated_address_uses_no_stale_registration, 2),
    case!(read_only_memory_is_sent_and_put, 2),
    case!(fork_corrupts_no_transfer_and_exec_inherits_no_fd, 3, needs: Needs::Processes),
    case!(library_memory_is_registered_once_until_freed, 2, prepare: set_one_rail, needs: Needs::Device),
    case!(pending_small_sends_hold_no_registrations, 2, needs: Needs::Rdma),
    case!(registration_failure_falls_back_to_copy, 2, prepare: limit_cache::<0>, needs: Needs::Device),
    case!(peers_connect_with_locked_memory_only_for_queue_pairs, 3, needs: Needs::Verbs),
    case!(low_memlock_limit_falls_back_or_is_reported, 2, needs: Needs::Verbs),
];

/// Large enough to be registered for a single transfer, and leased on the first access.
const LEN: usize = 300_000;

/// Maps `LEN` bytes of new pages at `address`, or anywhere if `address` is null.
fn remap_pages(address: *mut u8, protection: i32) -> Span {
    let fixed = if address.is_null() { 0 } else { libc::MAP_FIXED };
    // SAFETY: `address` is null, or the start of a mapping from this function with no live
    // reference.
    let start = unsafe {
        libc::mmap(
            address.cast(),
            LEN,
            protection,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | fixed,
            -1,
            0,
        )
    };
    assert_ne!(start, libc::MAP_FAILED);
    Span::new(start.cast(), LEN)
}

/// Verifies a region by two complete gets, and then by an 8-byte get, which uses the leased rkey.
fn verify_region(window: &Window, address: Address, buffer: &mut [u8], seed: usize) -> Result<()> {
    let epoch = window.lock_shared(address.rank())?;
    for len in [buffer.len(), buffer.len(), 8] {
        buffer.fill(0);
        epoch.get(&mut buffer[..len], address)?;
        verify_pattern(&buffer[..len], seed);
    }
    epoch.unlock()
}

fn remapped_address_uses_no_stale_registration(world: World) -> Result<()> {
    let (window, start) =
        (world.dynamic_window()?, remap_pages(ptr::null_mut(), libc::PROT_NONE).start());
    for round in 0..2 * scale_count(200) {
        let span = remap_pages(start, libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the pages stay mapped for this iteration, and `bytes` is unused while they are
        // attached.
        let bytes = unsafe { std::slice::from_raw_parts_mut(span.start(), LEN) };
        match (world.rank(), round % 2) {
            (0, 0) => {
                fill_pattern(bytes, round);
                // SAFETY: `span` stays mapped, and is not accessed locally, until
                // `region.detach()`.
                let region = unsafe { window.attach_raw(span) }?;
                world.send(&[region.address()], 1, 0)?;
                recv_value::<u8>(&world, 1, 0)?;
                region.detach();
            }
            (_, 0) => {
                verify_region(&window, recv_value(&world, 0, 0)?, bytes, round)?;
                world.send(&[0u8], 0, 0)?;
            }
            (0, _) => {
                fill_pattern(bytes, round);
                world.send(bytes, 1, 0)?;
            }
            _ => {
                world.recv(bytes, 0, 0)?;
                verify_pattern(bytes, round);
            }
        }
        // SAFETY: `bytes` is not used again, and no operation on the pages is pending.
        assert_eq!(unsafe { libc::munmap(start.cast(), LEN) }, 0);
        remap_pages(start, libc::PROT_NONE);
    }
    window.free()
}

/// Each round's buffer is purged after it is registered and freed, so the next gets new pages.
fn reallocated_address_uses_no_stale_registration(world: World) -> Result<()> {
    let mut first_address = None;
    for round in 0..5 {
        let mut buffer = world.alloc::<u8>(4 << 20)?;
        assert_eq!(buffer.as_ptr(), *first_address.get_or_insert(buffer.as_ptr()));
        if world.rank() == 0 {
            fill_pattern(&mut buffer[..LEN], round);
            world.send(&buffer[..LEN], 1, 0)?;
        } else {
            world.recv(&mut buffer, 0, 0)?;
            verify_pattern(&buffer[..LEN], round);
        }
        // Together they exceed the cache of free pages, which then keeps only the one freed last.
        let evicting = world.alloc::<u8>(31 << 20)?;
        drop((buffer, evicting));
    }
    Ok(())
}

fn read_only_memory_is_sent_and_put(world: World) -> Result<()> {
    static CONSTANT: [u8; LEN] = [7; LEN];
    let (window, peer) = (world.dynamic_window()?, 1 - world.rank());
    let (region, addresses) = attach_and_allgather(&world, &window, vec![0u8; LEN])?;
    let received = world.irecv(vec![0u8; LEN], peer, 0)?;
    world.send(&CONSTANT, peer, 0)?;
    (0..2).try_for_each(|_| window.lock_shared(peer)?.put(&CONSTANT, addresses[peer]))?;
    window.free()?;
    assert!(received.wait()?.0 == CONSTANT && region.detach() == CONSTANT);
    Ok(())
}

fn fork_corrupts_no_transfer_and_exec_inherits_no_fd(world: World) -> Result<()> {
    let (window, (next, previous)) = (world.dynamic_window()?, get_neighbors(&world));
    let mut memory = vec![0u8; LEN];
    let attached = Span::of_mut(&mut memory);
    let (mut region, addresses) = attach_and_allgather(&world, &window, memory)?;
    let (mut buffer, mut read_back) = (vec![0u8; LEN], vec![0u8; LEN]);
    for round in 0..4 {
        let mut data = Heap::filled(&world, LEN, round);
        let spans = [attached, Span::of_mut(&mut buffer), Span::of_mut(&mut data)];
        let (send, receive) = (world.isend(data, next, 0)?, world.irecv(buffer, previous, 0)?);
        // SAFETY: the child only sleeps, writes its private copy of `spans`, and calls `_exit`.
        let child = unsafe {
            let child = libc::fork();
            if child == 0 {
                // In odd rounds the parent is the first to write.
                libc::usleep(round as u32 % 2 * 300_000);
                spans.iter().for_each(|span| span.start().write_bytes(0xff, LEN));
                libc::_exit(0);
            }
            child
        };
        region.write(0, &Heap::filled(&world, LEN, round + 10))?;
        (buffer, _) = receive.wait()?;
        verify_pattern(&buffer, round);
        send.wait()?;
        world.barrier()?;
        verify_region(&window, addresses[next], &mut read_back, round + 10)?;
        let mut status = -1;
        // SAFETY: `status` is writable.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        world.barrier()?;
    }
    let listing = Command::new("ls").args(["-l", "/proc/self/fd"]).output().unwrap().stdout;
    let listing = String::from_utf8_lossy(&listing);
    let is_standard = |line: &&str| {
        [" 0 ->", " 1 ->", " 2 ->", "/proc/"].iter().any(|pattern| line.contains(pattern))
    };
    let (standard, others): (Vec<_>, Vec<_>) =
        listing.lines().filter(|line| line.contains("->")).partition(is_standard);
    let library_patterns = ["socket:", "anon_inode:", "infiniband", "memfd:", "/dev/shm"];
    assert!(
        standard.len() == 4
            && !others
                .iter()
                .any(|line| library_patterns.iter().any(|pattern| line.contains(pattern))),
        "{listing}"
    );
    window.free()
}

fn get_registration_count(world: &World) -> Result<u64> {
    Ok(world.device_counters(1 - world.rank())?.unwrap().registrations)
}

fn library_memory_is_registered_once_until_freed(world: World) -> Result<()> {
    world.barrier()?;
    let (before, mut buffer) = (get_pinned_bytes(), world.alloc::<u8>(2 << 20)?);
    for chunk in buffer.chunks_mut(LEN) {
        if world.rank() == 0 {
            world.send(chunk, 1, 0)
        } else {
            world.recv(chunk, 0, 0).map(drop)
        }?;
    }
    assert_eq!((get_registration_count(&world)?, get_pinned_bytes()), (1, before + (2 << 20)));
    drop(buffer);
    // Deregistration needs no library call. If the pages stay pinned, the watchdog fails the case.
    while get_pinned_bytes() > before {
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    world.barrier()
}

/// Runs `body` with `RLIMIT_MEMLOCK` set to `bytes`.
pub(super) fn with_memlock_limit<R>(bytes: u64, body: impl FnOnce() -> R) -> R {
    let before = getrlimit(Resource::Memlock);
    let current = Some(bytes.min(before.maximum.unwrap_or(u64::MAX)));
    setrlimit(Resource::Memlock, Rlimit { current, ..before }).unwrap();
    simulator::is_active().then(|| simulator::override_memlock_limit(Some(bytes)));
    let result = body();
    simulator::is_active().then(|| simulator::override_memlock_limit(None));
    setrlimit(Resource::Memlock, before).unwrap();
    result
}

/// In each step rank 1 registers memory. One registration at a time fails, and the transfer must
/// fall back to copying.
fn registration_failure_falls_back_to_copy(world: World) -> Result<()> {
    const STEP_COUNT: usize = 6;
    fn run_step(
        world: &World,
        window: &Window,
        existing_region: Address,
        step_index: usize,
    ) -> Result<()> {
        fn expose_and_read<M: Memory>(world: &World, window: &Window) -> Result<()> {
            let (_region, addresses) =
                attach_and_allgather(world, window, M::filled(world, LEN, 3))?;
            if world.rank() == 0 {
                verify_region(window, addresses[1], &mut vec![0; LEN], 3)?;
            }
            world.barrier()
        }
        match (step_index, world.rank()) {
            (0, _) => expose_and_read::<Heap>(world, window),
            (1, _) => expose_and_read::<Library>(world, window),
            (2, 0) | (3, 1) => {
                world.send(&Heap::filled(world, LEN, step_index), 1 - world.rank(), 0)
            }
            (2 | 3, rank) => {
                verify_pattern(&world.irecv(vec![0; LEN], 1 - rank, 0)?.wait()?.0, step_index);
                Ok(())
            }
            (4, 1) => window.lock_shared(0)?.put(&Heap::filled(world, LEN, 0), existing_region),
            (5, 1) => verify_region(window, existing_region, &mut vec![0; LEN], 0),
            _ => Ok(()),
        }
    }
    let window = world.dynamic_window()?;
    let (_region, existing_region) =
        attach_and_allgather(&world, &window, Heap::filled(&world, LEN, world.rank()))?;
    let peer = 1 - world.rank();
    for failing_step in 0..STEP_COUNT {
        verify_region(&window, existing_region[peer], &mut vec![0; LEN], peer)?;
        for step_index in failing_step.saturating_sub(1)..STEP_COUNT.min(failing_step + 2) {
            world.barrier()?;
            let (before, fails) =
                (get_registration_count(&world)?, world.rank() == 1 && step_index == failing_step);
            let run =
                || run_step(&world, &window, existing_region[0], step_index).and(world.barrier());
            if fails { with_memlock_limit(1, run) } else { run() }?;
            assert!(
                world.rank() == 0 || (get_registration_count(&world)? == before) == fails,
                "step {step_index}"
            );
        }
    }
    window.free()
}

fn peers_connect_with_locked_memory_only_for_queue_pairs(world: World) -> Result<()> {
    // mlx5 pins each queue pair's send queue.
    const SEND_QUEUE_LEN: u64 = 64 << 10;
    with_memlock_limit(get_pinned_bytes() + 2 * SEND_QUEUE_LEN, || {
        for round in 0..200 {
            assert_eq!(allgather(&world, [round; 512])?, [[round; 512]; 3]);
        }
        Ok(())
    })
}

fn low_memlock_limit_falls_back_or_is_reported(world: World) -> Result<()> {
    if world.rank() > 0 {
        return Ok(());
    }
    let get_route = |world: World| {
        world.barrier()?;
        let route = world.explain_route(1 - world.rank())?;
        let reasons =
            route.passed_over.into_iter().filter(|rejection| rejection.0 == Builtin::Verbs);
        Ok((route.transport, reasons.map(|rejection| rejection.1).collect::<String>()))
    };
    // Shared memory is excluded, as between two nodes.
    let automatic = Builder::new().transports([Builtin::Verbs, Builtin::Tcp]);
    let forced = Builder::new().transport(Builtin::Verbs);
    assert_eq!(automatic.local(2, get_route)?[0], ("verbs", String::new()));

    let hint = "locked memory is limited to 64 KiB, so raise `ulimit -l`";
    for (route, reasons) in with_memlock_limit(64 << 10, || automatic.local(2, get_route))? {
        assert!(
            route == "tcp" && reasons.contains("verbs") && reasons.contains(hint),
            "{route}: {reasons}"
        );
    }
    let error = expect_error(with_memlock_limit(64 << 10, || forced.local(2, get_route)));
    assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains(hint), "{error}");

    // Each registration during initialization fails in turn.
    let limits = (0..).map(|steps| get_pinned_bytes() + steps * (400 << 10));
    let failures =
        limits.map_while(|limit| with_memlock_limit(limit, || forced.local(2, get_route)).err());
    assert!(
        failures
            .inspect(|error| assert!(error.to_string().contains("ulimit -l"), "{error}"))
            .count()
            >= 5
    );
    Ok(())
}

/// One registration per pending send would make each send slower than the previous one.
fn pending_small_sends_hold_no_registrations(world: World) -> Result<()> {
    // The total exceeds the credit for synchronous sends with inline payload.
    let (message_count, len) = (1500, 8000);
    if world.rank() == 1 {
        recv_value::<u8>(&world, 0, 1)?;
        let start_receive = |_| world.irecv(vec![0u8; len], 0, 0);
        for (index, request) in (0..message_count)
            .map(start_receive)
            .collect::<Result<Vec<_>, _>>()?
            .into_iter()
            .enumerate()
        {
            assert_eq!(request.wait()?.0, vec![index as u8; len]);
        }
        return Ok(());
    }
    let start_send = |index| world.issend(vec![index as u8; len], 1, 0);
    let requests = (0..message_count).map(start_send).collect::<Result<Vec<_>, _>>()?;
    world.send(&[0u8], 1, 1)?;
    for request in requests {
        request.wait()?;
    }
    assert_eq!(world.device_counters(1)?.unwrap().registrations, 0);
    Ok(())
}
