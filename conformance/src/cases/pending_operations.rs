//! Epochs with pending operations: dropping them, their memory limit, and their origin's failure.

use farside::{Epoch, ErrorKind, FixedWindow, Layout, Op, Result, World};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;
use crate::{Case, case};

pub const CASES: &[Case] = &[
    case!(dropping_epoch_does_not_wait_for_queued_lock::<Heap>, 2),
    case!(dropping_epoch_does_not_wait_for_queued_lock::<Library>, 2),
    case!(lock_request_is_queued_behind_dropped_epoch::<Heap>, 2),
    case!(lock_request_is_queued_behind_dropped_epoch::<Library>, 2),
    case!(try_lock_does_not_wait_behind_dropped_lock_request, 2),
    case!(dropped_access_epoch_completes_before_finalize, 2),
    case!(blocking_put_is_visible_after_epoch_drop, 3),
    case!(throttling_bounds_pending_operations, 2),
    case!(throttling_does_not_deadlock_with_lock_holder, 2, slow: true),
    case!(small_accumulates_do_not_wait_for_queued_lock, 2),
    case!(rank_killed_during_accumulate_poisons_lock::<Heap, true>, 3, victim: Some(1)),
    case!(rank_killed_during_accumulate_poisons_lock::<Library, true>, 3, victim: Some(1)),
    case!(rank_killed_during_accumulate_poisons_lock::<Library, false>, 3, victim: Some(1)),
];

/// Above every eager limit.
const LARGE_LEN: usize = 300_000;

/// Rank 0 holds its own lock until rank 1 has returned from `issue`.
fn run_while_locked<B: Send, T>(
    world: &World,
    window: &FixedWindow<B>,
    issue: impl FnOnce() -> Result<T>,
) -> Result<Option<T>> {
    let held_epoch = (world.rank() == 0).then(|| window.lock_exclusive(0)).transpose()?;
    world.barrier()?;
    let result = held_epoch.is_none().then(issue).transpose()?;
    world.barrier()?;
    held_epoch.map(Epoch::unlock).transpose()?;
    Ok(result)
}

fn dropping_epoch_does_not_wait_for_queued_lock<M: Memory>(world: World) -> Result<()> {
    let window = FixedWindow::create(&world, M::zeroed::<u8>(&world, LARGE_LEN))?;
    let address = window.address(0)?;
    for kind in 0..5u8 {
        let issue = |epoch: &Epoch| {
            epoch.rput(vec![kind; LARGE_LEN], address)?.free();
            epoch.put(&[kind + 100], address)?;
            Result::<_>::Ok(epoch.rget(vec![0u8; 2], address)?)
        };
        let fence = (kind == 3).then(|| window.ifence().wait()).transpose()?;
        let fence = fence.filter(|_| world.rank() == 1);
        let exposure = (kind == 4 && world.rank() == 0).then(|| window.post(&[1])).transpose()?;
        let get = run_while_locked(&world, &window, || match kind {
            0 => issue(&window.ilock_exclusive(0)?.0),
            1 => issue(&window.ilock_all()?.0),
            2 => issue(&window.lock_all()?),
            3 => issue(&fence.unwrap()),
            _ => issue(&*window.istart(&[0])?.wait()?),
        })?;
        if let Some(get) = get {
            assert_eq!(get.wait()?.0, [kind + 100, kind]);
        }
        exposure.map(farside::Request::wait).transpose()?;
        world.barrier()?;
    }
    Ok(window.free().map(drop)?)
}

/// Locks and drops repeatedly, like a retry loop around a timeout.
fn lock_request_is_queued_behind_dropped_epoch<M: Memory>(world: World) -> Result<()> {
    let window = FixedWindow::create(&world, M::zeroed::<u8>(&world, LARGE_LEN))?;
    let address = window.address(0)?;
    let attempts = run_while_locked(&world, &window, || {
        let mut gets = Vec::new();
        for attempt in 1..=4u8 {
            let (epoch, _) = match attempt {
                2 => window.ilock_all(),
                3 => window.ilock_exclusive(0),
                _ => window.ilock_shared(0),
            }?;
            let len = if attempt % 2 == 0 { 1 } else { LARGE_LEN };
            gets.push(epoch.rget(vec![9u8; len], address)?);
            epoch.rput(vec![attempt; len], address)?.free();
            // This error must not be reported to a later epoch.
            epoch.rput(vec![0u8; 2], address.offset::<u8>(LARGE_LEN)?)?.free();
        }
        Ok((gets, window.ilock_exclusive(0)?))
    })?;
    if let Some((gets, (epoch, granted))) = attempts {
        assert_fails(window.ilock_shared(0), ErrorKind::AlreadyLocked);
        granted.wait()?;
        assert_eq!(epoch.fetch_add(0u8, address)?, 4);
        epoch.unlock()?;
        for (expected, get) in (0..).zip(gets) {
            assert_eq!(get.wait()?.0[0], expected);
        }
    }
    Ok(window.free().map(drop)?)
}

fn blocking_put_is_visible_after_epoch_drop(world: World) -> Result<()> {
    let window = FixedWindow::create(&world, vec![0u8; LARGE_LEN])?;
    for (value, len) in (1..).zip([1, 1, LARGE_LEN, LARGE_LEN]) {
        if world.rank() == 1 {
            let epoch =
                if value % 2 == 0 { window.ilock_shared(0)?.0 } else { window.lock_all()? };
            epoch.put(&vec![value; len], window.address(0)?)?;
            drop(epoch);
            world.send(&[0u8], 2, 0)?;
        } else if world.rank() == 2 {
            recv_value::<u8>(&world, 1, 0)?;
            let mut last = [0u8];
            window.lock_shared(0)?.get(&mut last, window.address(0)?.offset::<u8>(len - 1)?)?;
            assert_eq!(last, [value]);
        }
        world.barrier()?;
    }
    Ok(window.free().map(drop)?)
}

fn throttling_bounds_pending_operations(world: World) -> Result<()> {
    // Within every eager limit. The data of a rendezvous does not count toward the memory limit.
    const LEN: usize = 8 << 10;
    const MAX_PENDING_COUNT: usize = (4 << 20) / LEN;
    let window = FixedWindow::create(&world, vec![7u8; LEN])?;
    let held_epoch = (world.rank() == 0).then(|| window.lock_exclusive(0)).transpose()?;
    world.barrier()?;
    if let Some(epoch) = held_epoch {
        // Rank 1 reaches the limit while its lock is queued.
        recv_value::<u8>(&world, 1, 0)?;
        std::thread::sleep(std::time::Duration::from_millis(30));
        epoch.unlock()?;
    } else {
        let ((epoch, _), mut gets) = (window.ilock_shared(0)?, Vec::new());
        world.send(&[0u8], 0, 0)?;
        for index in 0..4 * MAX_PENDING_COUNT {
            gets.push(epoch.rget(vec![0u8; LEN], window.address(0)?)?);
            epoch.apply_backpressure(0);
            // Twice the limit, in case load delays the unlock beyond the timeout.
            let oldest = index.checked_sub(2 * MAX_PENDING_COUNT);
            assert!(oldest.is_none_or(|oldest| gets[oldest].has_ended()), "get {index}");
        }
        epoch.unlock()?;
        assert!(gets.into_iter().all(|get| get.wait().unwrap().0 == [7; LEN]));
    }
    Ok(window.free().map(drop)?)
}

fn throttling_does_not_deadlock_with_lock_holder(world: World) -> Result<()> {
    const LEN: usize = 1000;
    // 5 MB with the overhead of each put, which exceeds the limit once.
    const PUT_COUNT: usize = 4000;
    let window = FixedWindow::create(&world, vec![0u8; PUT_COUNT * LEN])?;
    let epoch = run_while_locked(&world, &window, || {
        let (epoch, _) = window.ilock_shared(0)?;
        for index in 0..PUT_COUNT {
            epoch.put(&[index as u8; LEN], window.address(0)?.offset::<u8>(index * LEN)?)?;
        }
        Ok(epoch)
    })?;
    epoch.map(Epoch::unlock).transpose()?;
    let memory = window.free()?;
    let is_complete = memory.chunks(LEN).enumerate().all(|(index, put)| put == [index as u8; LEN]);
    assert!(world.rank() == 1 || is_complete);
    Ok(())
}

/// The accumulates total more chunks than may be in flight.
fn small_accumulates_do_not_wait_for_queued_lock(world: World) -> Result<()> {
    const LEN: usize = 500;
    const ACCUMULATE_COUNT: u64 = 200;
    let window = FixedWindow::create(&world, vec![0u64; LEN])?;
    let epoch = run_while_locked(&world, &window, || {
        let ((epoch, _), mut operands) = (window.ilock_shared(0)?, [0u64; LEN]);
        for value in 1..=ACCUMULATE_COUNT {
            operands.fill(value);
            epoch.accumulate(&operands, Op::Sum, window.address(0)?)?;
        }
        Ok(epoch)
    })?;
    epoch.map(Epoch::unlock).transpose()?;
    let memory = window.free()?;
    assert!(world.rank() == 1 || memory == [(1..=ACCUMULATE_COUNT).sum::<u64>(); LEN]);
    Ok(())
}

/// Unless `IS_PARTIAL`, rank 1 is killed after its accumulate, which must not poison the lock.
fn rank_killed_during_accumulate_poisons_lock<M: Memory, const IS_PARTIAL: bool>(
    world: World,
) -> Result<()> {
    const LEN: usize = 20_000;
    let window = FixedWindow::create(&world, M::zeroed::<u64>(&world, LEN))?;
    let (address, epoch) = (window.address(0)?, window.lock_shared(0)?);
    epoch.acquire()?;
    let victim = Pid::from_raw(allgather(&world, std::process::id() as i32)?[1]).unwrap();
    if world.rank() == 1 {
        let ones = vec![1u64; LEN];
        epoch.accumulate(&ones, Op::Sum, address)?;
        epoch.flush()?;
        if IS_PARTIAL {
            // With a stride of zero, one accumulate repeats over the same memory until the kill.
            let repeated = Layout::strided::<u64>(1 << 30, LEN, 0)?;
            epoch.accumulate_segments(&ones, &repeated, Op::Sum, (address, &repeated))?;
        }
        return kill_self();
    }
    if IS_PARTIAL && world.rank() == 0 {
        let mut first = [0];
        while first[0] < 2 {
            window.sync();
            window.region().read(0, &mut first)?;
        }
        kill_process(victim, Signal::KILL).unwrap();
    }
    world.wait_for_failure(0)?;
    let survivors = world.shrink()?;
    // Rank 0 has detected the failure by now, and its frames arrive in order.
    allgather(&survivors, 0u8)?;
    let get_error_kind = |result: Result<()>| result.err().map(|error| error.kind());
    let expected = IS_PARTIAL.then_some(ErrorKind::Poisoned(1));
    assert_eq!(get_error_kind(epoch.flush()), expected, "in the epoch that was open");
    assert_ne!(epoch.fetch_add(0u64, address)?, 0);
    epoch.unlock()?;
    survivors.barrier()?;
    if world.rank() == 2 {
        for expected in [expected, None] {
            assert_eq!(get_error_kind(window.lock_exclusive(0)?.acquire()), expected);
        }
    }
    survivors.barrier()
}

fn try_lock_does_not_wait_behind_dropped_lock_request(world: World) -> Result<()> {
    let window = world.dynamic_window()?;
    let epoch = (world.rank() == 0).then(|| window.lock_exclusive(0)).transpose()?;
    world.barrier()?;
    if world.rank() == 1 {
        drop(window.ilock_exclusive(0)?);
        assert!(window.try_lock_exclusive(0)?.is_none());
    }
    world.barrier()?;
    drop(epoch);
    window.free()
}

fn dropped_access_epoch_completes_before_finalize(world: World) -> Result<()> {
    const LEN: usize = 1 << 20;
    let window = world.dynamic_window()?;
    let (region, addresses) = attach_and_allgather(&world, &window, vec![0u8; LEN])?;
    if world.rank() == 0 {
        window.post(&[1])?.wait()?;
        verify_pattern(&region.detach(), 5);
    } else {
        let access = window.istart(&[0])?.wait()?;
        access.rput(Heap::filled(&world, LEN, 5), addresses[0])?.free();
    }
    Ok(())
}
