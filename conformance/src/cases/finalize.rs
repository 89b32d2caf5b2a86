//! `World::finalize`, and processes that exit with status 0 without it. The C programs in
//! `mpi/tests/jobs` cover nonzero exits.

use std::sync::{Arc, Barrier};
use std::time::Duration;
use std::{mem, process, thread};

use farside::{ErrorKind, Result, World};

use crate::support::*;
use crate::{Case, Needs, case};

pub const CASES: &[Case] = &[
    case!(exit_delivers_completed_sends_before_they_are_received, 3, needs: Needs::Processes),
    case!(exit_unlocks_exclusive_epoch_without_poison, 2, needs: Needs::Processes),
    case!(exit_returns_no_error_to_blocked_threads, 2, needs: Needs::Processes),
    case!(exit_from_nested_job_finalizes_outer_job, 2, needs: Needs::Processes),
    case!(forked_child_does_not_finalize_parent, 2, needs: Needs::Processes),
    case!(request_free_in_forked_child_does_not_use_the_engine, 2, needs: Needs::Processes),
    case!(finalize_from_several_threads_fails_waiting_threads, 2),
    case!(finalize_does_not_wait_for_live_or_leaked_handles, 2),
];

fn exit_successfully() -> ! {
    println!("{PASSED_LINE}");
    process::exit(0)
}

/// Receives the process id of `rank`, and waits until the launcher has reaped that process.
fn wait_for_exit(world: &World, rank: usize) -> Result<()> {
    let process_id = rustix::process::Pid::from_raw(recv_value(world, rank, 0)?).unwrap();
    while rustix::process::test_kill_process(process_id).is_ok() {
        thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

fn exit_delivers_completed_sends_before_they_are_received(world: World) -> Result<()> {
    const MESSAGE_COUNT: usize = 200;
    const LARGE_LEN: usize = 700_001;
    if world.rank() > 0 {
        world.send(&[process::id()], 0, 0)?;
        world.hand_over(Library::filled(&world, LARGE_LEN, 1), 0, 1)?;
        drop(world.isend(Heap::filled(&world, LARGE_LEN, 2), 0, 1)?);
        let _incomplete = world.isend(Heap::filled(&world, LARGE_LEN, 3), 0, 2)?;
        (0..MESSAGE_COUNT).try_for_each(|index| world.send(&[index], 0, 2))?;
        exit_successfully();
    }
    for sender in [1, 2] {
        wait_for_exit(&world, sender)?;
        assert_fails(recv_value::<u8>(&world, sender, 3), ErrorKind::PeerLeft(sender));
        let (buffer, _) = world.recv_buffer::<u8>(sender, 1)?;
        assert_eq!(buffer.len(), LARGE_LEN);
        verify_pattern(&buffer, 1);
        verify_pattern(&world.irecv(vec![0; LARGE_LEN], sender, 1)?.wait()?.0, 2);
        // The receive of the incomplete send must not match the next message. A device may still
        // have its data.
        match world.irecv(vec![0; LARGE_LEN], sender, 2)?.wait() {
            Ok((data, _)) => verify_pattern(&data, 3),
            Err(failed) => assert_eq!(failed.error.kind(), ErrorKind::PeerLeft(sender)),
        }
        for index in 0..MESSAGE_COUNT {
            assert_eq!(recv_value::<usize>(&world, sender, 2)?, index);
        }
    }
    assert_eq!(world.failed(), [0usize; 0]);
    Ok(())
}

fn exit_unlocks_exclusive_epoch_without_poison(world: World) -> Result<()> {
    let window = world.dynamic_window()?;
    let (_region, addresses) = attach_and_allgather(&world, &window, vec![0u64])?;
    if world.rank() == 1 {
        let epoch = window.lock_exclusive(0)?;
        epoch.put(&[77u64], addresses[0])?;
        world.send(&[process::id()], 0, 0)?;
        exit_successfully();
    }
    wait_for_exit(&world, 1)?;
    let epoch = window.lock_exclusive(0)?;
    assert_eq!(epoch.fetch_add(0u64, addresses[0])?, 77);
    epoch.unlock()
}

fn exit_returns_no_error_to_blocked_threads(world: World) -> Result<()> {
    if world.rank() == 0 {
        wait_for_exit(&world, 1)?;
        assert_fails(recv_value::<u8>(&world, 1, 0), ErrorKind::PeerLeft(1));
        return Ok(());
    }
    let started = Barrier::new(3);
    thread::scope(|scope| {
        scope.spawn(|| {
            started.wait();
            while world.send(&[0u8], 1, 1).and_then(|()| recv_value::<u8>(&world, 1, 1)).is_ok() {}
            process::abort()
        });
        scope.spawn(|| {
            started.wait();
            thread::sleep(Duration::from_millis(10));
            world.send(&[process::id()], 0, 0).unwrap();
            exit_successfully()
        });
        started.wait();
        let _ = recv_value::<u8>(&world, 0, 0);
        process::abort()
    })
}

fn exit_from_nested_job_finalizes_outer_job(world: World) -> Result<()> {
    if world.rank() == 0 {
        assert_eq!(recv_value::<u8>(&world, 1, 0)?, 5);
        assert_fails(recv_value::<u8>(&world, 1, 0), ErrorKind::PeerLeft(1));
        return Ok(());
    }
    let builder = farside::Builder::new().transport(farside::Builtin::Tcp);
    builder.local::<()>(2, |inner| {
        if inner.rank() == 0 {
            recv_value::<u8>(&inner, 1, 0)?;
            world.send(&[5u8], 0, 0)?;
            exit_successfully();
        }
        inner.send(&[0u8], 0, 0)?;
        let _ = recv_value::<u8>(&inner, 0, 0);
        process::abort()
    })?;
    unreachable!("inner rank 0 exits")
}

fn forked_child_does_not_finalize_parent(world: World) -> Result<()> {
    world.barrier()?;
    for drops_world in [false, true] {
        // SAFETY: the child only finalizes and drops `world`, which do nothing after a fork, and
        // exits.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let status = if world.is_accessible() { 1 } else { 7 };
            drops_world.then(|| world.finalize());
            if drops_world {
                drop(world);
            }
            process::exit(status);
        }
        let mut status = 0;
        // SAFETY: `status` is writable.
        assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
        assert_eq!((libc::WIFEXITED(status), libc::WEXITSTATUS(status)), (true, 7));
        assert_eq!(allgather(&world, world.rank())?, [0, 1]);
    }
    Ok(())
}

fn request_free_in_forked_child_does_not_use_the_engine(world: World) -> Result<()> {
    let (data, peer) = (Arc::<[u8]>::from([5]), 1 - world.rank());
    let request = world.issend(Arc::clone(&data), peer, 0)?;
    // SAFETY: the child only frees `request`, which uses no lock after a fork, and exits.
    let child = unsafe { libc::fork() };
    if child == 0 {
        request.free();
        // The engine would have kept the buffer of the unmatched send.
        process::exit(Arc::strong_count(&data) as i32);
    }
    let mut status = 0;
    // SAFETY: `status` is writable.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!((libc::WIFEXITED(status), libc::WEXITSTATUS(status)), (true, 1));
    world.barrier()?;
    assert_eq!(recv_value::<u8>(&world, peer, 0)?, 5);
    request.wait()?;
    Ok(())
}

fn finalize_from_several_threads_fails_waiting_threads(world: World) -> Result<()> {
    if world.rank() == 0 {
        assert_eq!(recv_value::<u8>(&world, 1, 0)?, 9);
        assert_fails(recv_value::<u8>(&world, 1, 0), ErrorKind::PeerLeft(1));
        return Ok(());
    }
    let request = world.irecv(vec![0u8], 1, 0)?;
    world.send(&[9u8], 0, 0)?;
    thread::scope(|scope| {
        scope.spawn(|| assert_fails(request.wait(), ErrorKind::Closed));
        scope.spawn(|| world.finalize());
        world.finalize();
    });
    world.finalize();
    assert_eq!((world.rank(), world.size()), (1, 2));
    assert_fails(world.send(&[0u8], 0, 0), ErrorKind::Closed);
    Ok(())
}

fn finalize_does_not_wait_for_live_or_leaked_handles(world: World) -> Result<()> {
    let (rank, peer) = (world.rank(), 1 - world.rank());
    let (window, duplicate) = (world.dynamic_window()?, world.dup()?);
    let (region, _) = attach_and_allgather(&world, &window, vec![0u8; 8])?;
    let epoch = window.lock_exclusive(peer)?;
    epoch.acquire()?;
    let sends =
        (world.isend(vec![0u8; 1 << 20], peer, 1)?, world.isend(vec![0u8; 1 << 20], rank, 2)?);
    let matched_message = world.mprobe(peer, 1)?;
    world.barrier()?;
    let queued_lock = window.ilock_exclusive(rank)?;
    let unmatched = (world.irecv(vec![0u8], peer, 3)?, world.ifailure(0));
    let collective = if rank == 0 { Some(duplicate.ibarrier()) } else { None };
    mem::forget((region, epoch, sends, matched_message, queued_lock, unmatched, collective));
    mem::forget(world.external_request());
    let (request, completer) = world.external_request();

    world.finalize();
    assert_fails(request.wait(), ErrorKind::Closed);
    // This reuses the first request's slot, which dropping `completer` must not complete again.
    let (late_request, late_completer) = world.external_request();
    drop((completer, late_completer));
    assert_fails(late_request.wait(), ErrorKind::Closed);
    Ok(())
}
