//! Mutual exclusion, fairness, and the variants of window locks.

use std::time::Duration;

use farside::{ErrorKind, FixedWindow, Layout, Op, Result, Run, World};

use crate::support::*;
use crate::{Case, Needs, case};

pub const CASES: &[Case] = &[
    case!(exclusive_epochs_are_mutually_exclusive::<Heap>, 4),
    case!(exclusive_epochs_are_mutually_exclusive::<Library>, 4),
    case!(exclusive_epochs_are_mutually_exclusive::<Library>, 2),
    case!(nonblocking_variants_match_blocking_calls, 2),
    case!(local_contenders_hand_off_without_frames, 3, needs: Needs::Shm),
    case!(shared_epochs_overlap, 3),
    case!(lock_all_does_not_deadlock_with_writers, 4),
    case!(eager_lock_all_does_not_deadlock_with_writers, 5),
    case!(overlapping_lock_all_epochs_do_not_starve_writer, 4),
    case!(interdependent_readers_keep_bypassing_writer, 4),
    case!(retried_shared_lock_does_not_bypass_writer, 3),
    case!(locks_acquired_in_fixed_order_do_not_deadlock, 4),
    case!(dropping_queued_lock_request_does_not_block, 2),
    case!(second_lock_on_same_target_fails, 2),
    case!(operations_wait_for_lock_grant, 3),
    case!(polling_under_local_lock_does_not_starve_writer::<Heap>, 2),
    case!(polling_under_local_lock_does_not_starve_writer::<Library>, 2),
    case!(continuous_relocking_does_not_starve_waiter::<true>, 7),
    case!(continuous_relocking_does_not_starve_waiter::<false>, 7),
];

fn nonblocking_variants_match_blocking_calls(world: World) -> Result<()> {
    assert_eq!(world.isplit_shared().wait()?.size(), world.split_shared()?.size());
    let reversed = world.isubset(&[1, 0], 0)?.wait()?;
    assert_eq!(reversed.rank(), 1 - world.rank());
    let window = FixedWindow::icreate(&reversed, vec![1u32; 2]).wait()?;
    if reversed.rank() == 0 {
        let (address, mut values) = (window.address(1)?, [0u32; 2]);
        let epoch = window.itry_lock_exclusive(1)?.wait()?.expect("the lock is free");
        let strided = Layout::from_runs([Run { offset: 0, len: 4, count: 2, stride: 8 }])?;
        let added = epoch.raccumulate_segments(vec![2u32, 9, 4], &strided, Op::Sum, address)?;
        epoch.iflush_local().wait()?;
        added.wait()?;
        epoch.iflush_rank(1).wait()?;
        epoch.unlock()?;
        window.try_lock_shared(1)?.expect("the lock is free").get(&mut values, address)?;
        assert_eq!(values, [3, 5]);
    }
    Ok(window.free().map(drop)?)
}

fn exclusive_epochs_are_mutually_exclusive<M: Memory>(world: World) -> Result<()> {
    let round_count = scale_count(1000);
    let window = world.dynamic_window()?;
    let (region, addresses) = attach_and_allgather(&world, &window, M::zeroed::<usize>(&world, 2))?;
    let (first, second, mut pair) = (addresses[0], addresses[0].offset::<usize>(1)?, [0usize; 2]);
    for round in 0..round_count {
        let epoch = window.lock_exclusive(0)?;
        epoch.get(&mut pair, first)?;
        epoch.put(&[pair[0] + 1], first)?;
        epoch.flush()?;
        epoch.put(&[pair[1] + 1], second)?;
        epoch.unlock()?;

        let epoch = if round % 2 == 0 { window.lock_shared(0) } else { window.lock_all() }?;
        epoch.get(&mut pair, first)?;
        assert_eq!(pair[0], pair[1]);
    }
    window.free()?;
    assert!(world.rank() > 0 || *region.detach() == [round_count * world.size(); 2]);
    Ok(())
}

/// Each holder unlocks once the other rank has announced its lock call. A waiter sends frames only
/// after its timeout, so one hand-off without any shows that they are not needed.
fn local_contenders_hand_off_without_frames(world: World) -> Result<()> {
    let (window, rank) = (FixedWindow::create(&world, world.alloc::<u64>(1)?)?, world.rank());
    let (address, mut has_succeeded) = (window.address(0)?, false);
    for round in (0..).take_while(|_| rank > 0) {
        let (peer, is_holder) = (3 - rank, round % 2 == rank as u64 % 2);
        world.send(&[u8::from(has_succeeded)], peer, 1)?;
        if recv_value::<u8>(&world, peer, 1)? != 0 || has_succeeded {
            break;
        }
        assert!(round < 2000, "every hand-off went through the target's engine");
        let frames_sent_before = world.counters(0)?.frames_sent;
        if !is_holder {
            recv_value::<u8>(&world, peer, 0)?;
            world.send(&[0u8], peer, 0)?;
        }
        let epoch = window.lock_exclusive(0)?;
        if is_holder {
            world.send(&[0u8], peer, 0)?;
            recv_value::<u8>(&world, peer, 0)?;
            busy_wait(Duration::from_micros(200));
        }
        assert_eq!(epoch.fetch_add(1u64, address)?, 2 * round + u64::from(!is_holder));
        epoch.unlock()?;
        has_succeeded = !is_holder && world.counters(0)?.frames_sent == frames_sent_before;
    }
    Ok(window.free().map(drop)?)
}

fn shared_epochs_overlap(world: World) -> Result<()> {
    let window = world.dynamic_window()?;
    for _ in 0..2 {
        let (epoch, granted) = window.ilock_all()?;
        granted.wait()?;
        epoch.acquire()?;
        world.barrier()?;
        epoch.unlock()?;
    }
    window.free()
}

fn lock_all_does_not_deadlock_with_writers(world: World) -> Result<()> {
    let (window, rank) = (world.dynamic_window()?, world.rank());
    let reader = (rank < 2).then(|| window.lock_all()).transpose()?;
    world.barrier()?;
    let writer = (rank >= 2).then(|| window.ilock_exclusive(rank - 2)).transpose()?;
    // Frames arrive in order, so a writer is queued once its target has received its message.
    allgather(&world, 0u8)?;
    world.barrier()?;
    for epoch in reader.into_iter().chain(writer.map(|(epoch, _)| epoch)) {
        epoch.acquire()?;
        epoch.unlock()?;
    }
    window.free()
}

fn eager_lock_all_does_not_deadlock_with_writers(world: World) -> Result<()> {
    let (window, rank) = (world.dynamic_window()?, world.rank());
    let synchronize = || allgather(&world, 0u8).and_then(|_| world.barrier());
    let blocker = (rank == 4).then(|| window.lock_all()).transpose()?;
    blocker.iter().try_for_each(|epoch| epoch.acquire())?;
    synchronize()?;
    let writer = matches!(rank, 2 | 3).then(|| window.ilock_exclusive(rank - 2)).transpose()?;
    synchronize()?;
    let reader = (rank < 2).then(|| window.ilock_all()).transpose()?;
    let acquired = reader.as_ref().map(|(epoch, _)| epoch.iacquire());
    // Long enough for each reader to bypass the writer that is queued on the other rank.
    std::thread::sleep(Duration::from_millis(100));
    drop(blocker);
    acquired.map(farside::Request::wait).transpose()?;
    drop(reader);
    writer.map(|(epoch, _)| epoch.unlock()).transpose()?;
    window.free()
}

fn overlapping_lock_all_epochs_do_not_starve_writer(world: World) -> Result<()> {
    const HOLD_TIME: Duration = Duration::from_millis(60);
    const MAX_EPOCH_COUNT: usize = 30;
    let window = FixedWindow::create(&world, vec![0u8])?;
    let (flag_address, mut flag) = (window.address(0)?, [0u8]);
    // The readers are half an epoch apart, and the writer starts after both.
    std::thread::sleep(HOLD_TIME / 2 * world.rank() as u32);
    if world.rank() == 3 {
        let epoch = window.lock_exclusive(0)?;
        epoch.put(&[1u8], flag_address)?;
        epoch.unlock()?;
    }
    for epoch_count in (0..).take_while(|_| matches!(world.rank(), 1 | 2)) {
        assert!(epoch_count < MAX_EPOCH_COUNT, "the writer is starved");
        let epoch = window.lock_all()?;
        epoch.get(&mut flag, flag_address)?;
        if flag == [1] {
            break;
        }
        std::thread::sleep(HOLD_TIME);
    }
    Ok(window.free().map(drop)?)
}

/// A dropped epoch that is still closing must not make the next lock request count as nested.
fn retried_shared_lock_does_not_bypass_writer(world: World) -> Result<()> {
    const LEN: usize = 1 << 20;
    let window = FixedWindow::create(&world, vec![0u8; LEN])?;
    let address = window.address(0)?;
    match world.rank() {
        0 => {
            let epoch = window.lock_shared(0)?;
            for peer in [1, 2] {
                // The peer's message follows its lock request.
                world.send(&[0u8], peer, 0)?;
                recv_value::<u8>(&world, peer, 0)?;
            }
            // A nested reader would bypass the writer after 20 ms.
            std::thread::sleep(Duration::from_millis(80));
            epoch.unlock()?;
        }
        1 => {
            recv_value::<u8>(&world, 0, 0)?;
            let (epoch, _) = window.ilock_exclusive(0)?;
            world.send(&[0u8], 0, 0)?;
            epoch.put(&[1u8], address)?;
            epoch.unlock()?;
        }
        _ => {
            recv_value::<u8>(&world, 0, 0)?;
            let (epoch, _) = window.ilock_shared(0)?;
            drop((epoch.rget(vec![0u8; LEN], address)?, epoch));
            let ((epoch, _), mut flag) = (window.ilock_shared(0)?, [0u8]);
            world.send(&[0u8], 0, 0)?;
            epoch.get(&mut flag, address)?;
            assert_eq!(flag, [1], "the reader bypassed the writer");
            epoch.unlock()?;
        }
    }
    Ok(window.free().map(drop)?)
}

/// Each reader unlocks only after the other has locked, so every epoch must bypass the writer.
fn interdependent_readers_keep_bypassing_writer(world: World) -> Result<()> {
    let (window, rank) = (FixedWindow::create(&world, vec![0u8])?, world.rank());
    let lock_and_read = || {
        let epoch = window.lock_all()?;
        assert_eq!(epoch.fetch_add(0u8, window.address(0)?)?, 0);
        Result::<_>::Ok(epoch)
    };
    let mut reader = (rank == 1).then(lock_and_read).transpose()?;
    world.barrier()?;
    let writer = (rank == 3).then(|| window.ilock_exclusive(0)).transpose()?;
    // Frames arrive in order, so the writer is queued once its target has received from it.
    allgather(&world, 0u8)?;
    world.barrier()?;
    for locking_rank in [2, 1, 2, 1].into_iter().filter(|_| matches!(rank, 1 | 2)) {
        if rank == locking_rank {
            reader = Some(lock_and_read()?);
            world.send(&[0u8], 3 - rank, 0)?;
        } else {
            recv_value::<u8>(&world, locking_rank, 0)?;
            reader.take().unwrap().unlock()?;
        }
    }
    drop(reader);
    if let Some((epoch, _)) = writer {
        assert_eq!(epoch.fetch_add(1u8, window.address(0)?)?, 0);
    }
    Ok(window.free().map(drop)?)
}

fn locks_acquired_in_fixed_order_do_not_deadlock(world: World) -> Result<()> {
    let window = world.dynamic_window()?;
    let (_region, addresses) = attach_and_allgather(&world, &window, vec![0u64])?;
    for _ in 0..scale_count(300) {
        let epochs = [window.lock_exclusive(1)?, window.lock_exclusive(2)?];
        assert_eq!(
            epochs[0].fetch_add(1u64, addresses[1])?,
            epochs[1].fetch_add(1u64, addresses[2])?
        );
    }
    window.free()
}

fn dropping_queued_lock_request_does_not_block(world: World) -> Result<()> {
    let window = world.dynamic_window()?;
    let held_epoch = (world.rank() == 0).then(|| window.lock_exclusive(0)).transpose()?;
    world.barrier()?;
    if held_epoch.is_none() {
        drop(window.ilock_exclusive(0)?);
    }
    world.barrier()?;
    drop(held_epoch);
    window.lock_exclusive(0)?.acquire()?;
    window.free()
}

fn second_lock_on_same_target_fails(world: World) -> Result<()> {
    let (window, peer) = (world.dynamic_window()?, 1 - world.rank());
    let (_region, addresses) = attach_and_allgather(&world, &window, vec![7u8])?;
    assert_fails(window.lock_shared(2), ErrorKind::InvalidInput);
    let epoch = window.lock_shared(peer)?;
    assert_fails(window.lock_shared(peer), ErrorKind::AlreadyLocked);
    assert_fails(window.ilock_exclusive(peer), ErrorKind::AlreadyLocked);
    assert_fails(window.lock_all(), ErrorKind::AlreadyLocked);
    window.lock_shared(world.rank())?.unlock()?;
    assert_eq!(epoch.fetch_add(0u8, addresses[peer])?, 7);

    // A pending unlock whose request was dropped does not cause `AlreadyLocked`.
    epoch.put(&[8u8], addresses[peer])?;
    drop(epoch.iunlock());
    let epoch = window.lock_all()?;
    assert_fails(window.lock_shared(peer), ErrorKind::AlreadyLocked);
    assert_fails(window.lock_all(), ErrorKind::AlreadyLocked);
    assert_eq!(epoch.fetch_add(0u8, addresses[peer])?, 8);
    window.free()?;
    assert_fails(epoch.flush(), ErrorKind::Closed);
    Ok(())
}

fn operations_wait_for_lock_grant(world: World) -> Result<()> {
    const LEN: usize = 1 << 20;
    let window = world.dynamic_window()?;
    let (region, addresses) = attach_and_allgather(&world, &window, world.alloc::<u8>(LEN)?)?;
    for (holder, waiter) in [(1, 2), (2, 1), (0, 1), (2, 0)] {
        let held_epoch = (world.rank() == holder).then(|| window.lock_exclusive(0)).transpose()?;
        held_epoch.iter().try_for_each(|epoch| epoch.acquire())?;
        world.barrier()?;
        if let Some(epoch) = held_epoch {
            recv_value::<u8>(&world, waiter, 0)?;
            epoch.put(&Heap::filled(&world, LEN, holder), addresses[0])?;
            epoch.unlock()?;
        } else if world.rank() == waiter {
            let (epoch, granted) = window.ilock_shared(0)?;
            let gets =
                [epoch.rget(vec![0; 8], addresses[0])?, epoch.rget(vec![0; LEN], addresses[0])?];
            let unlocked = epoch.iunlock();
            std::thread::sleep(Duration::from_millis(30));
            assert!(!granted.test() && !unlocked.test() && farside::test_any(&gets).is_none());
            // The queued lock request does not block messages to the target.
            world.send(&[0u8], 0, 1)?;
            world.send(&[0u8], holder, 0)?;
            unlocked.wait()?;
            assert!(granted.test() && farside::test_all(&gets));
            gets.into_iter().for_each(|get| verify_pattern(&get.wait().unwrap().0, holder));
        }
        world.barrier()?;
    }
    window.free()?;
    drop(region);
    Ok(())
}

fn polling_under_local_lock_does_not_starve_writer<M: Memory>(world: World) -> Result<()> {
    let (flags, data) = (world.dynamic_window()?, world.dynamic_window()?);
    let (flag, flag_addresses) = attach_and_allgather(&world, &flags, M::zeroed::<u32>(&world, 1))?;
    let (mut turn, turn_addresses) =
        attach_and_allgather(&world, &data, M::zeroed::<u32>(&world, 1))?;
    for round in 1..=scale_count(2000) as u32 {
        let mut values = [0];
        if world.rank() == 0 {
            turn.write(0, &[round])?;
        }
        while values != [round] {
            if world.rank() == 0 {
                let epoch = flags.lock_shared(0)?;
                flag.read(0, &mut values)?;
                epoch.unlock()?;
            } else {
                data.lock_shared(0)?.get(&mut values, turn_addresses[0])?;
            }
        }
        if world.rank() == 1 {
            flags.lock_exclusive(0)?.put(&[round], flag_addresses[0])?;
        }
    }
    flags.free().and(data.free())
}

/// Six ranks relock in a loop. Rank 6 is a writer among readers if `IS_WRITER`, else a reader among
/// writers.
fn continuous_relocking_does_not_starve_waiter<const IS_WRITER: bool>(world: World) -> Result<()> {
    let (window, counter_window) = (world.dynamic_window()?, world.dynamic_window()?);
    let (_region, addresses) =
        attach_and_allgather(&world, &counter_window, world.alloc::<u64>(2)?)?;
    let (grant_count_address, stop_address, counter_epoch) =
        (addresses[0], addresses[0].offset::<u64>(1)?, counter_window.lock_shared(0)?);
    let ilock =
        |exclusive| if exclusive { window.ilock_exclusive(0) } else { window.ilock_shared(0) };
    if world.rank() < 6 {
        while counter_epoch.fetch_add(0u64, stop_address)? == 0 {
            let (epoch, granted) = ilock(!IS_WRITER)?;
            granted.wait()?;
            counter_epoch.fetch_add(1u64, grant_count_address)?;
            epoch.unlock()?;
        }
    } else {
        for _ in 0..scale_count(50) {
            let start = counter_epoch.fetch_add(0u64, grant_count_address)?;
            while counter_epoch.fetch_add(0u64, grant_count_address)? < start + 20 {
                std::thread::yield_now();
            }
            let (epoch, granted) = ilock(IS_WRITER)?;
            // Frames arrive in order, so after this round trip the lock request is queued.
            assert_fails(
                counter_epoch.fetch_add(0u64, stop_address.offset::<u64>(1)?),
                ErrorKind::BadAddress,
            );
            let before = counter_epoch.fetch_add(0u64, grant_count_address)?;
            granted.wait()?;
            let bypass_count = counter_epoch.fetch_add(0u64, grant_count_address)? - before;
            assert!(bypass_count <= 6, "{bypass_count} grants bypassed the waiter");
            epoch.unlock()?;
        }
        counter_epoch.fetch_add(1u64, stop_address)?;
    }
    window.free().and(counter_window.free())
}
