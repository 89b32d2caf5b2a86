//! An operation that waits for a finalized or failed rank returns an error that names that rank.

use std::time::Duration;

use farside::{ErrorKind, Result, Source, World};

use crate::support::*;
use crate::{Case, case};

pub const CASES: &[Case] = &[
    case!(first_rank_to_finalize_reports_no_failures, 2),
    case!(messages_are_delivered_after_sender_finalizes, 3),
    case!(exit_of_unconnected_rank_is_detected, 3),
    case!(finalize_with_unmatched_sends_does_not_hang, 3),
    case!(sending_to_finalizing_rank_loses_none_of_its_messages, 2),
    case!(panic_fails_waiting_peers, 3),
    case!(rank_failure_fails_messages_and_barriers, 4, victim: Some(1)),
    case!(lock_of_failed_holder_is_released::<Library>, 3, victim: Some(1)),
    case!(lock_of_failed_holder_is_released::<Heap>, 3, victim: Some(1)),
    case!(flush_all_reports_poisoned_local_lock, 2),
    case!(target_failure_fails_epochs, 3, victim: Some(1)),
    case!(handles_return_closed_after_finalize, 2),
];

fn messages_are_delivered_after_sender_finalizes(world: World) -> Result<()> {
    if world.rank() > 0 {
        (0..scale_count(3000))
            .try_for_each(|index| world.send(&Heap::filled(&world, 1000, index), 0, 0))?;
        drop(world.isend(Heap::filled(&world, 1 << 20, 7), 0, 1)?);
        return Ok(());
    }
    for sender in [1, 2] {
        assert_fails(recv_value::<u8>(&world, sender, 2), ErrorKind::PeerLeft(sender));
        verify_pattern(&world.irecv(vec![0; 1 << 20], sender, 1)?.wait()?.0, 7);
        for index in 0..scale_count(3000) {
            verify_pattern(&world.irecv(vec![0; 1000], sender, 0)?.wait()?.0, index);
        }
    }
    assert!(matches!(
        expect_error(world.recv(&mut [0u8], Source::Any, 0)).kind(),
        ErrorKind::PeerLeft(_)
    ));
    Ok(())
}

fn exit_of_unconnected_rank_is_detected(world: World) -> Result<()> {
    if world.rank() == 0 {
        std::thread::sleep(Duration::from_millis(100));
        assert!(matches!(
            expect_error(world.recv(&mut [0u8], Source::Any, 0)).kind(),
            ErrorKind::PeerLeft(_)
        ));
        assert_fails(world.send(&[0u8], 2, 0), ErrorKind::PeerLeft(2));
        world.send(&[1u8], 0, 0)?;
        assert_eq!(world.recv(&mut [0u8], Source::Any, 0)?.source, 0);
        assert!(expect_error(world.barrier()).to_string().starts_with("rank "));
    }
    Ok(())
}

fn finalize_with_unmatched_sends_does_not_hang(world: World) -> Result<()> {
    let start_send = |destination| world.isend(vec![0u8; 1 << 20], destination, 0);
    world.barrier()?;
    let sends = (0..world.size()).map(start_send).collect::<Result<Vec<_>, _>>()?;
    drop(world);
    for send in sends {
        assert!(matches!(
            expect_error(send.wait()).kind(),
            ErrorKind::PeerLeft(_) | ErrorKind::Cancelled
        ));
    }
    Ok(())
}

fn sending_to_finalizing_rank_loses_none_of_its_messages(world: World) -> Result<()> {
    let count = scale_count(1000);
    if world.rank() == 0 {
        return (0..count)
            .try_for_each(|index| world.send(&Heap::filled(&world, 30_000, index), 1, 0));
    }
    for index in 0..count {
        drop(world.isend(vec![0u8; 300_000], 0, 0)?);
        verify_pattern(&world.irecv(vec![0; 30_000], 0, 0)?.wait()?.0, index);
    }
    Ok(())
}

/// Rank 1 has no connection yet, and ranks 0 and 2 would otherwise wait for each other.
fn panic_fails_waiting_peers(world: World) -> Result<()> {
    if world.rank() == 1 {
        catch_panic(move || {
            let world = world;
            let _unmatched = world.isend(vec![0u8; 1 << 20], 0, 1)?;
            world.probe(0, 2)?;
            inject_panic()
        });
        return Ok(());
    }
    if world.rank() == 0 {
        assert_fails(world.send(&vec![0u8; 1 << 20], 1, 2), ErrorKind::PeerFailed(1));
    }
    let error = expect_error(world.recv(&mut [0u8], Source::Any, 0));
    assert_eq!(
        (error.kind(), error.to_string()),
        (ErrorKind::PeerFailed(1), "rank 1 panicked".into())
    );
    Ok(())
}

fn rank_failure_fails_messages_and_barriers(world: World) -> Result<()> {
    let peer_failed = ErrorKind::PeerFailed(1);
    allgather(&world, 0u8)?;
    if world.rank() == 1 {
        world.send(&[5u8], 0, 1)?;
        let _unmatched_send = world.isend(vec![0u8; 1 << 20], 0, 2)?;
        (0..4)
            .filter(|&rank| rank != 1)
            .try_for_each(|rank| recv_value::<u8>(&world, rank, 3).map(drop))?;
        return kill_self();
    }
    let send = world.isend(vec![3u8; 1 << 20], 1, 0)?;
    let (specific_receive, wildcard_receive) =
        (world.irecv(vec![0u8], 1, 0)?, world.irecv(vec![0u8], Source::Any, 0)?);
    world.send(&[0u8], 1, 3)?;
    assert_fails(world.barrier(), peer_failed);
    let failed = send.wait().unwrap_err();
    assert_eq!((failed.error.kind(), failed.buffer.len()), (peer_failed, 1 << 20));
    assert_fails(specific_receive.wait(), peer_failed);
    assert_fails(wildcard_receive.wait(), peer_failed);
    assert_fails(world.dynamic_window(), peer_failed);
    if world.rank() == 0 {
        assert_eq!(recv_value::<u8>(&world, 1, 1)?, 5);
        assert_fails(world.irecv(vec![0u8; 1 << 20], 1, 2)?.wait(), peer_failed);
    }
    let survivors = [0, 2, 3];
    survivors.iter().try_for_each(|&rank| world.send(&[world.rank()], rank, 4))?;
    assert!(survivors.iter().all(|&rank| recv_value::<usize>(&world, rank, 4).unwrap() == rank));
    Ok(())
}

fn lock_of_failed_holder_is_released<M: Memory>(world: World) -> Result<()> {
    let window = world.dynamic_window()?;
    let (region, addresses) = attach_and_allgather(&world, &window, M::zeroed::<u64>(&world, 1))?;
    if world.rank() == 1 {
        // From its second epoch on, a local origin acquires the lock word by compare-and-swap.
        window.lock_exclusive(0)?.unlock()?;
        let epoch = window.lock_exclusive(0)?;
        epoch.fetch_add(1u64, addresses[0])?;
        allgather(&world, 0u8)?;
        return kill_self();
    }
    allgather(&world, 0u8)?;
    let poisoned = ErrorKind::Poisoned(1);
    // Shared epochs report the poison until an exclusive epoch has. Both kinds still get the lock.
    let epoch = window.lock_shared(0)?;
    assert_eq!(epoch.fetch_add(0u64, addresses[0])?, 1);
    assert_fails(epoch.unlock(), poisoned);
    let survivors = world.shrink()?;
    for turn in [1, 0] {
        if survivors.rank() == turn {
            let epoch = window.lock_exclusive(0)?;
            assert_eq!(
                epoch.acquire().err().map(|error| error.kind()),
                (turn == 1).then_some(poisoned)
            );
            assert_eq!(epoch.fetch_add(1u64, addresses[0])?, 2 - turn as u64);
            epoch.unlock()?;
        }
        survivors.barrier()?;
    }
    let peer = 2 - world.rank();
    world.send(&[0u8], peer, 0)?;
    recv_value::<u8>(&world, peer, 0)?;
    assert_fails(window.free(), ErrorKind::PeerFailed(1));
    assert!(world.rank() > 0 || *region.detach() == [3]);
    world.send(&[0u8], peer, 0)?;
    recv_value::<u8>(&world, peer, 0).map(drop)
}

fn flush_all_reports_poisoned_local_lock(world: World) -> Result<()> {
    let window = world.dynamic_window()?;
    let (_region, addresses) = attach_and_allgather(&world, &window, world.alloc::<u8>(1)?)?;
    let read_local = || {
        let epoch = window.lock_all()?;
        epoch.get(&mut [0u8], addresses[0])?;
        epoch.flush()
    };
    (0..2).filter(|_| world.rank() == 0).try_for_each(|_| read_local())?;
    world.barrier()?;
    if world.rank() == 1 {
        catch_panic(|| {
            let epoch = window.lock_exclusive(0)?;
            epoch.acquire()?;
            inject_panic()
        });
        // This waits for the unlock. A shared lock does not clear the poison.
        assert_fails(window.lock_shared(0)?.acquire(), ErrorKind::Poisoned(1));
    }
    world.barrier()?;
    if world.rank() == 0 {
        assert_fails(read_local(), ErrorKind::Poisoned(1));
    }
    window.free()
}

fn target_failure_fails_epochs(world: World) -> Result<()> {
    let (peer_failed, locked_window, unlocked_window) =
        (ErrorKind::PeerFailed(1), world.dynamic_window()?, world.dynamic_window()?);
    let (_region, addresses) =
        attach_and_allgather(&world, &unlocked_window, world.alloc::<u8>(1 << 20)?)?;
    let epoch = if world.rank() == 1 {
        locked_window.lock_exclusive(1)
    } else {
        unlocked_window.lock_shared(1)
    }?;
    epoch.acquire()?;
    world.barrier()?;
    if world.rank() == 1 {
        [0, 2].into_iter().try_for_each(|rank| recv_value::<u8>(&world, rank, 0).map(drop))?;
        return kill_self();
    }
    let (queued_epoch, granted) = locked_window.ilock_shared(1)?;
    let get = queued_epoch.rget(vec![0u8; 1 << 20], addresses[1])?;
    world.send(&[0u8], 1, 0)?;
    let put = || epoch.put(&[1u8; 1000], addresses[1]).and_then(|()| epoch.flush());
    assert_eq!(std::iter::repeat_with(put).find_map(Result::err).unwrap().kind(), peer_failed);
    assert_fails(granted.wait(), peer_failed);
    assert_fails(get.wait(), peer_failed);
    assert_fails(queued_epoch.unlock(), peer_failed);
    drop(epoch);
    assert_fails(unlocked_window.lock_shared(1), peer_failed);
    Ok(())
}

fn handles_return_closed_after_finalize(world: World) -> Result<()> {
    let (window, duplicate, peer) = (world.dynamic_window()?, world.dup()?, 1 - world.rank());
    let (region, addresses) =
        attach_and_allgather(&world, &window, Library::filled(&world, 64, 1))?;
    let (epoch, receive) = (window.lock_shared(peer)?, world.irecv(vec![0u8], world.rank(), 0)?);
    epoch.acquire()?;
    world.barrier()?;
    drop(world);
    assert_fails(receive.wait(), ErrorKind::Closed);
    assert_fails(duplicate.send(&[0u8], peer, 0), ErrorKind::Closed);
    assert_fails(duplicate.barrier(), ErrorKind::Closed);
    assert_fails(epoch.get(&mut [0u8], addresses[peer]), ErrorKind::Closed);
    assert_fails(window.lock_shared(peer), ErrorKind::Closed);
    assert_fails(window.attach(vec![0u8]), ErrorKind::Closed);
    assert_fails(window.free(), ErrorKind::Closed);
    verify_pattern(&region.detach(), 1);
    Ok(())
}

fn first_rank_to_finalize_reports_no_failures(world: World) -> Result<()> {
    let duplicate = world.dup()?;
    world.barrier()?;
    if world.rank() == 1 {
        assert_fails(world.recv(&mut [0u8], 0, 0), ErrorKind::PeerLeft(0));
        // Long enough to close the connection in response, without sending DISCONNECT itself.
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    drop(world);
    assert!(duplicate.failed().is_empty());
    Ok(())
}
