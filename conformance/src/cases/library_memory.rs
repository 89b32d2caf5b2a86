//! Library memory: lazy commit, forked children, and holders that are killed.

use std::io::{Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use farside::{Buffer, FixedWindow, Result, SharedWindow, Span, World};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::*;
use crate::{Case, Needs, case};

pub const CASES: &[Case] = &[
    case!(untouched_pages_are_not_resident, 2, needs: Needs::Processes),
    case!(forked_child_gets_snapshot_of_private_memory, 2, needs: Needs::Processes),
    case!(forked_child_gets_private_mapping_if_snapshot_does_not_fit, 1, needs: Needs::Processes),
    case!(forked_child_drops_handles_without_effect, 2, needs: Needs::Processes),
    case!(forked_child_shares_shared_window, 2, needs: Needs::Processes),
    case!(buffers_of_killed_holder_return_to_owner, 3, victim: Some(1)),
];

const LARGE_LEN: usize = 256 << 20;

fn measure_resident_len(span: Span) -> usize {
    let page_size = rustix::param::page_size();
    let mut flags = vec![0u8; span.len().div_ceil(page_size)];
    // SAFETY: `flags` has one byte for each page of `span`.
    assert_eq!(unsafe { libc::mincore(span.start().cast(), span.len(), flags.as_mut_ptr()) }, 0);
    page_size * flags.iter().filter(|&&flags| flags & 1 != 0).count()
}

/// A forked process that waits for [`ForkedChild::run_to_exit`].
pub(super) struct ForkedChild {
    pid: libc::pid_t,
    start_signal: std::io::PipeWriter,
}

impl ForkedChild {
    pub(super) fn fork(body: impl FnOnce()) -> Self {
        let (mut reader, start_signal) = std::io::pipe().unwrap();
        // SAFETY: the child makes no communication call, and exits without running destructors.
        let pid = unsafe { libc::fork() };
        assert!(pid >= 0);
        if pid == 0 {
            drop(start_signal);
            let is_ok =
                reader.read_exact(&mut [0]).is_ok() && catch_unwind(AssertUnwindSafe(body)).is_ok();
            // SAFETY: `_exit` takes no pointer, and terminates only the child.
            unsafe { libc::_exit(i32::from(!is_ok)) };
        }
        Self { pid, start_signal }
    }

    pub(super) fn run_to_exit(mut self) {
        self.start_signal.write_all(&[0]).unwrap();
        let mut status = -1;
        // SAFETY: `status` is writable.
        assert_eq!((unsafe { libc::waitpid(self.pid, &mut status, 0) }, status), (self.pid, 0));
    }
}

fn untouched_pages_are_not_resident(world: World) -> Result<()> {
    let mut buffer = world.alloc::<u8>(LARGE_LEN)?;
    buffer[LARGE_LEN / 2] = 1;
    let fixed = FixedWindow::<Buffer<u8>>::allocate(&world, LARGE_LEN)?.free()?;
    let shared = SharedWindow::<u8>::allocate(&world.split_shared()?, LARGE_LEN)?;
    let spans = [Span::of(&buffer), Span::of(&fixed), shared.part(shared.rank())?];
    let assert_sparse =
        || spans.iter().for_each(|&span| assert!(measure_resident_len(span) < LARGE_LEN / 16));
    ForkedChild::fork(assert_sparse).run_to_exit();
    assert_sparse();
    shared.free()
}

fn forked_child_gets_snapshot_of_private_memory(world: World) -> Result<()> {
    const LENS: [usize; 3] = [100, 5000, 300_000];
    let peer = 1 - world.rank();
    let mut buffers = Vec::new();
    for len in LENS {
        buffers.push(Library::filled(&world, len, 1));
        world.hand_over(Library::filled(&world, len, 1), peer, 0)?;
        buffers.push(world.recv_buffer(peer, 0)?.0);
    }
    let mut untouched = world.alloc::<u8>(LENS[2])?;
    let window = world.dynamic_window()?;
    let (region, addresses) =
        attach_and_allgather(&world, &window, Library::filled(&world, 9000, 1))?;

    let child = ForkedChild::fork(|| {
        let mut attached = [0; 9000];
        region.read(0, &mut attached).unwrap();
        verify_pattern(&attached, 1);
        assert!(untouched.iter().all(|&byte| byte == 0));
        for buffer in &mut buffers {
            verify_pattern(buffer, 1);
            fill_pattern(buffer, 3);
        }
        let allocated = LENS.map(|len| Library::filled(&world, len, 4));
        let grandchild = ForkedChild::fork(|| {
            buffers.iter().for_each(|buffer| verify_pattern(buffer, 3));
            allocated.iter().for_each(|buffer| verify_pattern(buffer, 4));
        });
        buffers.clear();
        drop(allocated);
        grandchild.run_to_exit();
    });
    buffers.iter_mut().for_each(|buffer| fill_pattern(buffer, 2));
    untouched.fill(2);
    world.barrier()?;
    window.lock_shared(peer)?.put(&Heap::filled(&world, 9000, 2), addresses[peer])?;
    world.barrier()?;
    child.run_to_exit();

    // If a child's frees had reached this rank or its peer, these would reuse live blocks.
    world.barrier()?;
    for buffer in LENS.map(|len| world.alloc::<u8>(len)) {
        assert!(buffer?.iter().all(|&byte| byte == 0));
    }
    window.free()?;
    buffers.iter().chain([&region.detach()]).for_each(|buffer| verify_pattern(buffer, 2));
    Ok(())
}

fn forked_child_gets_private_mapping_if_snapshot_does_not_fit(world: World) -> Result<()> {
    let mut buffer = world.alloc::<u8>(LARGE_LEN)?;
    fill_pattern(&mut buffer[..5000], 1);
    let max_len = get_mapped_bytes() + LARGE_LEN - (16 << 20);
    let limit = getrlimit(Resource::As);
    setrlimit(Resource::As, Rlimit { current: Some(max_len as u64), ..limit }).unwrap();
    let child = ForkedChild::fork(|| {
        verify_pattern(&buffer[..5000], 1);
        fill_pattern(&mut buffer[..5000], 2);
    });
    setrlimit(Resource::As, limit).unwrap();
    child.run_to_exit();
    verify_pattern(&buffer[..5000], 1);
    Ok(())
}

fn forked_child_shares_shared_window(world: World) -> Result<()> {
    let mut before = world.alloc::<u64>(1)?;
    let node = world.split_shared()?;
    let mut window = SharedWindow::<u64>::allocate(&node, 2)?;
    let mut after = world.alloc::<u64>(1)?;
    let (rank, next) = (node.rank(), get_neighbors(&node).0);
    let child = ForkedChild::fork(|| {
        let mut value = [0];
        window.read(next, 0, &mut value).unwrap();
        window.write(rank, 1, &[value[0] + 100]).unwrap();
        (before[0], after[0]) = (1, 1);
    });
    window.write(rank, 0, &[rank as u64 + 1])?;
    node.barrier()?;
    child.run_to_exit();
    node.barrier()?;
    let mut values = [0; 2];
    window.read(next, 0, &mut values)?;
    assert_eq!(values, [next as u64 + 1, ((next + 1) % node.size()) as u64 + 101]);
    assert_eq!((before[0], after[0]), (0, 0), "neighboring allocations are private");
    window.free()
}

/// The child drops all its handles, as it would by returning from `main`.
fn forked_child_drops_handles_without_effect(world: World) -> Result<()> {
    let (window, peer) = (world.dynamic_window()?, 1 - world.rank());
    let fixed = farside::FixedWindow::<farside::Buffer<u64>>::allocate(&world, 1)?;
    let (region, addresses) = attach_and_allgather(&world, &window, Library::filled(&world, 8, 3))?;
    let (epoch, receive) = (window.lock_exclusive(peer)?, world.irecv(vec![0u8; 1], peer, 0)?);
    let mut handles = Some((receive, epoch, region, window, fixed, world.dup()?, world));
    ForkedChild::fork(|| drop(handles.take())).run_to_exit();

    let (receive, epoch, _region, window, fixed, duplicate, world) = handles.unwrap();
    duplicate.barrier()?;
    world.send(&[7u8], peer, 0)?;
    assert_eq!(receive.wait()?.0, [7]);
    verify_pattern(&epoch.rget(vec![0; 8], addresses[peer])?.wait()?.0, 3);
    epoch.unlock()?;
    fixed.free()?;
    window.free()
}

/// Rank 1 is killed while it holds two buffers of rank 0, after it has forwarded a third to rank 2.
fn buffers_of_killed_holder_return_to_owner(world: World) -> Result<()> {
    const LENS: [usize; 3] = [1000, 1 << 20, 1 << 20];
    match world.rank() {
        0 => {
            let buffers = LENS.map(|len| Library::filled(&world, len, 1));
            let [small, large, forwarded] = buffers.each_ref().map(|buffer| buffer.as_ptr());
            let is_shared = world.route(1)? == "shm" && world.route(2)? == "shm";
            buffers.into_iter().try_for_each(|buffer| {
                world.ihand_over(buffer, 1, 0)?.wait().map_err(|failed| failed.error)
            })?;
            world.send(&[0u8], 1, 1)?;
            assert_eq!(world.wait_for_failure(0)?, [1]);
            // Rank 2 may detect the failure later. If the buffers leak, the watchdog fails the
            // case.
            loop {
                let reused = LENS.map(|len| world.alloc::<u8>(len).unwrap());
                assert!(!is_shared || reused[2].as_ptr() != forwarded);
                if [reused[0].as_ptr(), reused[1].as_ptr()] == [small, large] {
                    assert!(reused.iter().all(|buffer| buffer.iter().all(|&byte| byte == 0)));
                    break;
                }
                drop(reused);
                std::thread::sleep(Duration::from_millis(1));
            }
            world.send(&[0u8], 2, 1)
        }
        1 => {
            let [_small, _large, forwarded] =
                LENS.map(|_| world.recv_buffer::<u8>(0, 0).unwrap().0);
            world.ihand_over(forwarded, 2, 0)?.wait()?;
            recv_value::<u8>(&world, 0, 1)?;
            kill_self()
        }
        _ => {
            let forwarded = world.recv_buffer::<u8>(1, 0)?.0;
            recv_value::<u8>(&world, 0, 1)?;
            verify_pattern(&forwarded, 1);
            Ok(())
        }
    }
}
