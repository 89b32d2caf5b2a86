//! Arenas in one process, which pass segments and buffers to each other as ranks do.

use std::alloc::{GlobalAlloc, Layout};
use std::sync::Arc;

use super::heap::MAX_CACHED_LEN;
use super::limits::CommitPolicy;
use super::shared_heap::{HEAP, SharedHeap};
use super::{Arena, Buffer, FreeNotifier};
use crate::{ErrorKind, Rank, Span};

const MIB: usize = 1 << 20;
/// Where `shmem_enabled` is `always`, touching one byte commits a huge page.
const SLACK_LEN: usize = 8 * MIB;

/// The memory that backs the segments of `arena`.
fn measure_committed_len(arena: &Arena) -> usize {
    let count_blocks = |segment: &Arc<super::Segment>| {
        rustix::fs::fstat(segment.file()).unwrap().st_blocks as usize
    };
    512 * arena.list_segments().iter().map(count_blocks).sum::<usize>()
}

fn create_lazy_arena() -> Arc<Arena> {
    Arena::with_commit_policy(None, CommitPolicy::new(1 << 40, false))
}

fn touch_pages(bytes: &mut [u8]) {
    bytes.iter_mut().step_by(4096).for_each(|byte| *byte = 1);
}

fn is_filled_with(bytes: &[u8], value: u8) -> bool {
    bytes.chunks(4096).all(|chunk| *chunk == [value; 4096][..chunk.len()])
}

/// Makes `receiver` a holder of `buffer`, and then drops the sender's reference.
fn transfer_buffer(buffer: Buffer<u8>, sender: Rank, receiver: &Arc<Arena>) -> Buffer<u8> {
    let (descriptor, segment) = buffer.export();
    if receiver.find_segment_sent_by(sender, segment.id()).is_none() {
        receiver.import_segment(sender, segment.id(), segment.file().try_clone_to_owned().unwrap());
    }
    // SAFETY: `buffer` is held during the call, and only dropped afterwards.
    unsafe { receiver.import_buffer(Some(sender), &descriptor, buffer.len()) }.unwrap()
}

#[test]
fn reused_memory_is_zeroed_and_blocks_are_disjoint() {
    let arena = Arena::new(None);
    let mut random = fastrand::Rng::with_seed(1);
    let mut buffers: Vec<(u8, Buffer<u8>)> = Vec::new();
    for round in 1..=200u8 {
        let bit_count = random.u32(1..24);
        let mut buffer = arena.alloc::<u8>(random.usize(0..1 << bit_count)).unwrap();
        assert!(is_filled_with(&buffer, 0) && arena.contains(Span::of(&buffer)));
        buffer.fill(round);
        buffers.push((round, buffer));
        if random.bool() {
            let (value, buffer) = buffers.swap_remove(random.usize(..buffers.len()));
            assert!(is_filled_with(&buffer, value));
        }
    }
    assert!(!arena.contains(Span::of(&[0u8; 8])));
}

#[test]
fn untouched_pages_are_not_committed_by_allocation_or_reuse() {
    let arena = create_lazy_arena();
    for len in [1 << 30, 30 * MIB, 30 * MIB] {
        let mut buffer = arena.alloc::<u8>(len).unwrap();
        for index in [0, len / 2 + 5, len - 1] {
            assert_eq!(std::mem::replace(&mut buffer[index], 1), 0);
        }
        assert!(measure_committed_len(&arena) < 2 * SLACK_LEN);
    }
    let pages: Vec<_> = (0..8192).map(|_| arena.alloc::<u8>(4096).unwrap()).collect();
    assert!(measure_committed_len(&arena) < 2 * SLACK_LEN, "with {} blocks", pages.len());
}

#[test]
fn strict_overcommit_commits_on_allocation() {
    let arena = Arena::with_commit_policy(None, CommitPolicy::new(1 << 40, true));
    for len in [MIB, MAX_CACHED_LEN, MAX_CACHED_LEN, 2 * MIB] {
        let _buffer = arena.alloc::<u8>(len).unwrap();
        assert!(measure_committed_len(&arena) > len);
    }
}

#[test]
fn a_freed_block_is_reused_with_its_pages() {
    let arena = Arena::new(None);
    for len in [100, 64 << 10, 4 * MIB, 16 * MIB] {
        let mut buffer = arena.alloc::<u8>(len).unwrap();
        buffer.fill(7);
        drop(buffer);
        assert!(is_filled_with(&arena.alloc_unzeroed(len).unwrap(), 7));
    }
}

#[test]
fn freed_pages_beyond_the_cache_return_to_the_system() {
    const TOTAL_LEN: usize = 2 * MAX_CACHED_LEN;
    let arena = create_lazy_arena();
    for (len, max_committed_len) in [(TOTAL_LEN, 0), (MIB, MAX_CACHED_LEN), (3000, MAX_CACHED_LEN)]
    {
        let mut buffers: Vec<_> = (0..TOTAL_LEN / len).map(|_| arena.alloc(len).unwrap()).collect();
        buffers.iter_mut().for_each(|buffer| touch_pages(buffer));
        assert!(measure_committed_len(&arena) >= TOTAL_LEN);
        fastrand::Rng::with_seed(1).shuffle(&mut buffers);
        drop(buffers);
        assert!(measure_committed_len(&arena) < max_committed_len + SLACK_LEN);
    }
}

#[test]
fn an_importer_purges_blocks_that_an_idle_owner_does_not_collect() {
    let (owner, importer) = (create_lazy_arena(), create_lazy_arena());
    // One segment holds all of the blocks.
    drop(owner.alloc::<u8>(65 * MIB).unwrap());
    let mut buffers: Vec<_> = (0..64).map(|_| owner.alloc(MIB).unwrap()).collect();
    buffers.iter_mut().for_each(|buffer| touch_pages(buffer));
    let transfer = |buffer| transfer_buffer(buffer, Rank(0), &importer);
    drop(buffers.into_iter().map(transfer).collect::<Vec<_>>());
    assert!(measure_committed_len(&owner) < MAX_CACHED_LEN);
    assert!(is_filled_with(&owner.alloc(64 * MIB).unwrap(), 0));
}

#[test]
fn free_notifier_reports_a_block_before_it_is_reused() {
    let (arena, notifier) = (Arena::new(None), Arc::new(FreeNotifier::new().unwrap()));
    for len in [8192, MAX_CACHED_LEN] {
        let buffer = arena.alloc::<u8>(len).unwrap();
        let block = arena.subscribe_to_free(Span::of(&buffer[100..200]), &notifier).unwrap();
        assert_eq!((block.start().cast_const(), block.len()), (buffer.as_ptr(), len));
        assert!(notifier.take_freed_addresses().is_empty());
        drop(buffer);
        assert_eq!(notifier.take_freed_addresses(), [block.address()]);
    }
}

#[test]
fn a_block_returns_to_its_owner_after_the_last_piece_is_dropped() {
    let (owner, importer) = (Arena::new(None), Arena::new(None));
    let mut head = owner.alloc::<u8>(256).unwrap();
    head.fill(7);
    let (start, tail) = (head.as_ptr(), head.split_off(64));
    let (descriptor, _) = tail.export();
    let [head, tail] = [head, tail].map(|part| transfer_buffer(part, Rank(0), &importer));
    for (sender, len) in [(0, 196), (0, 3), (1, 192)] {
        // SAFETY: the block is held, and no buffer results.
        let result = unsafe { importer.import_buffer::<u32>(Some(Rank(sender)), &descriptor, len) };
        assert!(result.is_none());
    }
    drop(head);
    assert_ne!(owner.alloc::<u8>(256).unwrap().as_ptr(), start);
    assert!(*tail == [7; 192] && importer.contains(Span::of(&tail)));
    drop(tail);
    assert_eq!(owner.alloc::<u8>(256).unwrap().as_ptr(), start);
}

/// Drops `arena`, the importer of `buffer`, without releasing the buffer: the effect of SIGKILL.
fn abandon_buffer(arena: Arc<Arena>, buffer: Buffer<u8>) {
    let segment = Arc::clone(buffer.export().1);
    // An inherited block is dropped without an update of its holder set.
    segment.mark_inherited();
    drop((arena, buffer, segment));
}

/// Another test's forked child may briefly hold an open file description, so this retries.
fn wait_until_reused(owner: &Arc<Arena>, start: *const u8, len: usize) -> Buffer<u8> {
    let attempts = (0..10_000).map(|_| {
        std::thread::sleep(std::time::Duration::from_millis(1));
        owner.alloc(len).unwrap()
    });
    { attempts }.find(|buffer| buffer.as_ptr() == start).expect("the block was not reclaimed")
}

#[test]
fn a_dead_holders_block_is_reclaimed_once_no_third_rank_can_access_it() {
    let [owner, holder, third] = [(); 3].map(|()| Arena::new(None));
    let [mut lost, mut forwarded] = [(); 2].map(|()| owner.alloc::<u8>(MIB).unwrap());
    lost.fill(1);
    forwarded.fill(2);
    let start = lost.as_ptr();
    let [lost, forwarded] =
        [lost, forwarded].map(|buffer| transfer_buffer(buffer, Rank(0), &holder));
    let forwarded = transfer_buffer(forwarded, Rank(1), &third);

    owner.release_peer(Rank(1));
    assert_ne!(owner.alloc::<u8>(MIB).unwrap().as_ptr(), start, "the holder is still running");
    abandon_buffer(holder, lost);
    owner.release_peer(Rank(1));
    assert_ne!(owner.alloc::<u8>(MIB).unwrap().as_ptr(), start, "the third rank may access it");
    third.release_peer(Rank(1));
    assert!(is_filled_with(&wait_until_reused(&owner, start, MIB), 0));
    assert!(is_filled_with(&forwarded, 2));
}

#[test]
fn allocation_above_node_memory_fails() {
    let arena = Arena::new(None);
    for len in [1 << 42, 1 << 50, usize::MAX / 16, usize::MAX] {
        assert_eq!(arena.alloc::<u64>(len).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(arena.alloc_unzeroed::<u64>(len).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
}

#[test]
fn a_block_of_the_shared_heap_is_library_memory_until_it_changes() {
    let (arena, notifier) = (Arena::new(None), Arc::new(FreeNotifier::new().unwrap()));
    let (heap, layout) = (SharedHeap::new(), Layout::array::<u8>(MIB).unwrap());
    let subscribe = |data: *mut u8| {
        let span = Span::new(data.wrapping_add(100), 100);
        assert_eq!(arena.subscribe_to_free(span, &notifier).unwrap().start(), data);
        assert!(arena.contains(span) && notifier.take_freed_addresses().is_empty());
    };
    // SAFETY: the block is resized and freed with its current layout.
    unsafe {
        // While another test forks, allocations go to the system allocator.
        let mut attempts = std::iter::repeat_with(|| HEAP.allocate(layout, false));
        let data = attempts.find_map(|data| data).unwrap();
        subscribe(data);
        assert_eq!(heap.realloc(data, layout, MIB / 2), data);
        assert_eq!(notifier.take_freed_addresses(), [data.addr() as u64]);
        subscribe(data);
        assert!(
            HEAP.discard(Span::new(data.map_addr(|address| address.next_multiple_of(1 << 16)), 1))
        );
        assert_eq!(notifier.take_freed_addresses(), [data.addr() as u64]);
        [data; 2].into_iter().for_each(subscribe);
        heap.dealloc(data, Layout::array::<u8>(MIB / 2).unwrap());
        assert_eq!(notifier.take_freed_addresses(), [data.addr() as u64]);
    }
    assert!(arena.list_segments().is_empty(), "the heap takes its own snapshot");
}
