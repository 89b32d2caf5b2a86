//! Surviving ranks detect failures and continue without the failed ranks.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use farside::{ErrorKind, FixedWindow, Op, Result, Source, World};

use crate::support::*;
use crate::{Case, case};

pub const CASES: &[Case] = &[
    case!(survivors_detect_unconnected_failed_rank_and_shrink, 6, victim: Some(3)),
    case!(failure_of_queued_lock_requester_blocks_no_rank, 3, victim: Some(1)),
    case!(panic_poisons_lock_without_masking_other_errors, 2),
    case!(forked_child_does_not_mask_parent_failure, 6, victim: Some(3)),
    case!(blocked_log_subscriber_does_not_block_progress, 3, victim: Some(1)),
];

pub fn survivors_detect_unconnected_failed_rank_and_shrink(world: World) -> Result<()> {
    match world.rank() {
        3 => return kill_self(),
        5 => return Ok(()),
        _ => {}
    }
    drop(world.ifailure(0));
    let second_failure = world.ifailure(1);
    assert_eq!(world.wait_for_failure(0)?, [3]);
    assert_fails(world.recv(&mut [0u8], Source::Any, 0), ErrorKind::PeerFailed(3));
    let later_receive = world.irecv(vec![0usize], Source::Any, 0)?;

    let survivors = if world.rank() == 1 { world.ishrink().wait() } else { world.shrink() }?;
    let members = (0..survivors.size()).map(|rank| survivors.job_rank(rank));
    assert_eq!(members.collect::<Result<Vec<_>>>()?, [0, 1, 2, 4]);
    let (next, previous) = get_neighbors(&survivors);
    world.send(&[survivors.rank()], survivors.job_rank(next)?, 0)?;
    assert_eq!(later_receive.wait()?.0, [previous]);

    let (window, mut sum) = (FixedWindow::create(&survivors, vec![world.rank()])?, [0usize]);
    window.lock_shared(next)?.get(&mut sum, window.address(next)?)?;
    window.free()?;
    survivors.allreduce(&mut sum, Op::Sum)?;
    assert_eq!((sum, world.failed(), survivors.failed()), ([7], vec![3], vec![]));
    assert!(!second_failure.test(), "a finalized rank was reported as failed");
    Ok(())
}

fn failure_of_queued_lock_requester_blocks_no_rank(world: World) -> Result<()> {
    let window = FixedWindow::create(&world, vec![0u8; 8])?;
    let held_epoch = (world.rank() == 0).then(|| window.lock_exclusive(0)).transpose()?;
    allgather(&world, 0u8)?;
    if world.rank() == 1 {
        let (epoch, _) = window.ilock_exclusive(0)?;
        let _put = epoch.rput(vec![1u8; 8], window.address(0)?)?;
        world.send(&[0u8], 0, 0)?;
        return kill_self();
    }
    if let Some(epoch) = held_epoch {
        recv_value::<u8>(&world, 1, 0)?;
        world.wait_for_failure(0)?;
        std::thread::sleep(Duration::from_millis(20));
        epoch.unlock()?;
    }
    let epoch = window.lock_exclusive(0)?;
    assert_eq!(epoch.rget(vec![9u8; 8], window.address(0)?)?.wait()?.0, [0; 8]);
    epoch.unlock()?;
    world.shrink()?.barrier()
}

fn panic_poisons_lock_without_masking_other_errors(world: World) -> Result<()> {
    let window = FixedWindow::create(&world, vec![0u8; 8])?;
    let address = window.address(0)?;
    // A local origin requests its first lock by a frame, and acquires later ones by
    // compare-and-swap.
    for exclusive in [true, true, false] {
        if world.rank() == 1 {
            catch_panic(|| {
                let epoch =
                    if exclusive { window.lock_exclusive(0) } else { window.lock_shared(0) }?;
                epoch.acquire()?;
                inject_panic()
            });
            let epoch = window.lock_exclusive(0)?;
            assert_fails(
                epoch.put(&[1u8; 9], address).and_then(|_| epoch.flush()),
                ErrorKind::BadAddress,
            );
            assert_eq!(
                epoch.unlock().err().map(|error| error.kind()),
                exclusive.then_some(ErrorKind::Poisoned(1))
            );
        }
        world.barrier()?;
    }
    Ok(window.free().map(drop)?)
}

/// Rank 2 has a connection to the victim. Ranks 1 and 5 first connect after it is killed.
fn forked_child_does_not_mask_parent_failure(world: World) -> Result<()> {
    if world.rank() == 3 {
        let survivor_pid = recv_value::<i32>(&world, 2, 0)?;
        // SAFETY: the child calls only async-signal-safe functions, with no pointers.
        unsafe {
            if libc::fork() == 0 {
                libc::close(libc::STDOUT_FILENO);
                libc::close(libc::STDERR_FILENO);
                while libc::kill(survivor_pid, 0) == 0 {
                    libc::usleep(10_000);
                }
                libc::_exit(0);
            }
        }
        return kill_self();
    }
    if world.rank() == 2 {
        world.send(&[std::process::id() as i32], 3, 0)?;
        assert_fails(recv_value::<u8>(&world, 3, 0), ErrorKind::PeerFailed(3));
    }
    assert_eq!(world.wait_for_failure(0)?, [3]);
    world.shrink()?.barrier()
}

fn blocked_log_subscriber_does_not_block_progress(world: World) -> Result<()> {
    let (communicator, subscriber_mutex) = (world.dup()?, Arc::new(Mutex::new(())));
    let (subscriber_guard, (sender, failed_ranks)) =
        (subscriber_mutex.lock().unwrap(), mpsc::channel());
    let writer_mutex = Arc::clone(&subscriber_mutex);
    let create_writer = move || {
        drop(writer_mutex.lock());
        let _ = sender.send(communicator.failed());
        std::io::sink()
    };
    let subscriber =
        tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_writer(create_writer);
    tracing::subscriber::set_global_default(subscriber.finish()).unwrap();
    allgather(&world, 0u8)?;
    if world.rank() == 1 {
        return kill_self();
    }
    assert_fails(recv_value::<u8>(&world, 1, 0), ErrorKind::PeerFailed(1));
    world.shrink()?.barrier()?;
    drop(subscriber_guard);
    assert_eq!(failed_ranks.recv().unwrap(), [1]);
    Ok(())
}
