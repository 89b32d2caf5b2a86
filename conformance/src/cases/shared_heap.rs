//! `SharedHeap` as the global allocator. `mpi/tests/jobs/shared_heap.c` tests it as `malloc`.

use std::alloc::{Layout, alloc, alloc_zeroed, dealloc, realloc};

use farside::{Result, SharedHeap, World};

use super::library_memory::ForkedChild;
use crate::support::*;
use crate::{Case, Needs, case};

pub const CASES: &[Case] = &[
    case!(attached_vec_is_accessed_without_frames, 2, needs: Needs::SharedHeap),
    case!(reallocated_and_purged_buffers_transfer_their_data, 2, needs: Needs::SharedHeap),
    case!(forked_child_gets_snapshot_of_vec, 1, needs: Needs::SharedHeap),
    case!(thread_ranks_allocate_concurrently, 1, needs: Needs::SharedHeap),
];

const MIB: usize = 1 << 20;

fn attached_vec_is_accessed_without_frames(world: World) -> Result<()> {
    let (window, peer) = (world.dynamic_window()?, 1 - world.rank());
    let (region, addresses) = attach_and_allgather(&world, &window, vec![0u64; MIB / 8])?;
    if world.rank() == 0 {
        let epoch = window.lock_shared(peer)?;
        let frame_count = world.counters(peer)?.frames_sent;
        for expected in 0..1000 {
            assert_eq!(epoch.fetch_add(1u64, addresses[peer])?, expected);
        }
        epoch.unlock()?;
        // The first accesses may precede the mapping.
        let frame_count = world.counters(peer)?.frames_sent - frame_count;
        assert!(world.route(peer)? != "shm" || frame_count < 500, "{frame_count} frames");
    }
    window.free()?;
    let buffer = region.detach();
    assert!(SharedHeap::contains(buffer.as_ptr()) && buffer[0] == 1000 * world.rank() as u64);
    Ok(())
}

/// A registration that outlived its pages would transfer stale data.
fn reallocated_and_purged_buffers_transfer_their_data(world: World) -> Result<()> {
    let (peer, mut buffers) = (1 - world.rank(), [Vec::new(), Vec::new()]);
    for (seed, len) in [MIB / 4, MIB, MIB / 8, 0, MIB / 4, 2 * MIB].into_iter().enumerate() {
        for buffer in &mut buffers {
            buffer.resize(len, 0u8);
            buffer.shrink_to_fit();
        }
        SharedHeap::trim_cache();
        let [outgoing, incoming] = &mut buffers;
        fill_pattern(outgoing, seed);
        world.scope(|scope| {
            scope.irecv(incoming, peer, 0)?;
            scope.isend(outgoing, peer, 0).map(drop)
        })?;
        verify_pattern(incoming, seed);
    }
    Ok(())
}

fn forked_child_gets_snapshot_of_vec(_: World) -> Result<()> {
    let mut buffer = vec![1u8; MIB];
    let child = ForkedChild::fork(|| {
        buffer.resize(2 * MIB, 1);
        assert!(buffer == vec![1; 2 * MIB]);
        buffer.fill(3);
    });
    buffer.fill(2);
    child.run_to_exit();
    assert!(buffer == vec![2; MIB]);
    Ok(())
}

/// Each of three further ranks runs a random program of allocations, and sends from them.
fn thread_ranks_allocate_concurrently(_: World) -> Result<()> {
    farside::local(3, |world| {
        let mut random = fastrand::Rng::with_seed(get_seed() + world.rank() as u64);
        let ((next, previous), mut blocks) = (get_neighbors(&world), Vec::new());
        for seed in 0..scale_count(300) {
            let [len, new_len] = [(); 2].map(|()| random.usize(1..2 << (8 + seed % 11)));
            let layout = Layout::from_size_align(len, 1 << random.u32(..23)).unwrap();
            let is_zeroed = random.bool();
            // SAFETY: each block is accessed within its current layout, and is freed once.
            let block = unsafe {
                let data = if is_zeroed { alloc_zeroed(layout) } else { alloc(layout) };
                assert!(!is_zeroed || std::slice::from_raw_parts(data, len) == vec![0; len]);
                data.write_bytes(seed as u8, len);
                let data = realloc(data, layout, new_len);
                assert!(data.addr().is_multiple_of(layout.align()));
                std::slice::from_raw_parts(data, len.min(new_len))
            };
            let request = world.irecv(vec![0u8; MIB], previous, 0)?;
            world.send(block, next, 0)?;
            let (received, status) = request.wait()?;
            assert!(received[..status.bytes] == vec![seed as u8; status.bytes]);
            let new_layout = Layout::from_size_align(new_len, layout.align()).unwrap();
            blocks.push((block.as_ptr().cast_mut(), block.len(), new_layout, seed as u8));
        }
        random.shuffle(&mut blocks);
        for (data, len, layout, value) in blocks {
            // SAFETY: the block is allocated with `layout`, and has `len` initialized bytes.
            unsafe {
                assert!(std::slice::from_raw_parts(data, len) == vec![value; len]);
                dealloc(data, layout);
            }
        }
        Ok(())
    })
    .map(drop)
}
