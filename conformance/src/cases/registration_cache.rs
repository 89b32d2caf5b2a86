//! Cached registrations of heap memory: they are reused, bounded, and never stale.

use std::ops::{Deref, DerefMut};
use std::time::Duration;
use std::{ptr, slice, thread};

use farside::{Builder, Builtin, Op, Result, World};
use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE};

use super::pinning::with_memlock_limit;
use super::restricted_system::apply_syscall_filter;
use crate::simulator::{self, get_pinned_bytes};
use crate::support::*;
use crate::{Case, Needs, case};

pub const CASES: &[Case] = &[
    case!(round_trips_register_once_and_copy_nothing, 2, needs: Needs::Device),
    case!(racing_changes_of_pages_leave_no_stale_registration, 2, needs: Needs::Device),
    case!(racing_changes_need_no_userfaultfd, 2, prepare: deny_userfaultfd, needs: Needs::Device),
    case!(reused_buffers_of_all_operations_become_zero_copy, 2, device: Some("")),
    case!(worlds_of_one_process_each_register_once, 2, device: Some("")),
    case!(fork_and_mprotect_keep_a_registration_valid, 2, device: Some("")),
    case!(hole_in_shared_mapping_leaves_no_stale_registration, 2, device: Some("")),
    case!(partly_cached_mapping_can_be_remapped_and_is_then_unpinned, 2, device: Some("")),
    case!(cache_stays_within_its_bound, 2, prepare: limit_cache::<1>, device: Some("")),
    case!(cache_evicts_when_locked_memory_runs_out, 2, device: Some("")),
    case!(buffer_larger_than_the_cache_is_pinned_in_batches, 2, prepare: limit_cache::<0>, device: Some("")),
    case!(uncached_buffers_are_registered_in_fragments, 2, prepare: deny_userfaultfd, device: Some("")),
    case!(on_demand_paging_replaces_userfaultfd, 2, prepare: deny_userfaultfd, device: Some("odp")),
];

/// Large enough to be cached at its first use.
const LEN: usize = 160 << 10;

pub(super) fn limit_cache<const MIB: usize>(_: usize) {
    // SAFETY: the process has one thread.
    unsafe { std::env::set_var("FARSIDE_RDMA_CACHE_MIB", MIB.to_string()) };
}

fn deny_userfaultfd(rank: usize) {
    apply_syscall_filter(&[libc::SYS_userfaultfd], [libc::EPERM, libc::ENOSYS][rank]);
}

/// Gives `malloc` so much spare heap that it does not move the program break during a case.
fn reserve_heap() {
    // SAFETY: `mallopt` has no preconditions.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 16 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
        libc::mallopt(libc::M_TOP_PAD, 32 << 20);
    }
    std::hint::black_box(Vec::<u8>::with_capacity(15 << 20));
}

/// An anonymous mapping.
struct Mapping {
    start: *mut libc::c_void,
    len: usize,
}

impl Mapping {
    fn new(len: usize, flags: i32) -> Self {
        let (protection, flags) = (PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS);
        // SAFETY: the mapping is new.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, -1, 0) };
        assert_ne!(start, MAP_FAILED);
        Self { start, len }
    }

    /// Calls `mremap`, and returns the address of the pages.
    fn remap(&mut self, new_len: usize, flags: i32) -> *mut libc::c_void {
        let (flags, hint) = (flags | libc::MREMAP_MAYMOVE, ptr::null_mut::<libc::c_void>());
        // SAFETY: `&mut self` excludes references to the pages.
        let start = unsafe { libc::mremap(self.start, self.len, new_len, flags, hint) };
        assert_ne!(start, MAP_FAILED, "{}", std::io::Error::last_os_error());
        start
    }

    fn discard(&mut self) {
        // SAFETY: `&mut self` excludes references to the pages.
        assert_eq!(unsafe { libc::madvise(self.start, self.len, libc::MADV_DONTNEED) }, 0);
    }
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `self` owns `len` initialized bytes at `start`.
        unsafe { slice::from_raw_parts(self.start.cast(), self.len) }
    }
}

impl DerefMut for Mapping {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: `self` owns `len` initialized bytes at `start`.
        unsafe { slice::from_raw_parts_mut(self.start.cast(), self.len) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `self` owns the pages.
        assert_eq!(unsafe { libc::munmap(self.start, self.len) }, 0);
    }
}

/// Returns the registrations that `body` makes, and the whole KiB that it copies. That omits the few
/// bytes of the peer's next barrier.
fn count_costs(world: &World, body: impl FnOnce() -> Result<()>) -> Result<(u64, u64)> {
    let read_counters = || world.device_counters(1 - world.rank()).map(Option::unwrap);
    world.barrier()?;
    let before = read_counters()?;
    body()?;
    let after = read_counters()?;
    Ok((
        after.registrations - before.registrations,
        (after.bytes_copied - before.bytes_copied) >> 10,
    ))
}

/// Sends a new pattern in each direction, from and into `buffer`.
fn run_round_trip(world: &World, buffer: &mut [u8], tag: u32, round: usize) -> Result<()> {
    for sender in 0..2 {
        let seed = (round * 2 + sender) * 8 + tag as usize;
        if world.rank() == sender {
            fill_pattern(buffer, seed);
            world.send(buffer, 1 - sender, tag)?;
        } else {
            world.recv(buffer, sender, tag)?;
            verify_pattern(buffer, seed);
        }
    }
    Ok(())
}

fn run_round_trips(world: &World, buffer: &mut [u8], round_count: usize) -> Result<()> {
    (0..round_count).try_for_each(|round| run_round_trip(world, buffer, 0, round))
}

fn round_trips_register_once_and_copy_nothing(world: World) -> Result<()> {
    let round_count = if simulator::is_active() { 100 } else { scale_count(100) };
    let (mut buffer, peer) = (vec![0u8; 1 << 20], 1 - world.rank());
    let costs = count_costs(&world, || {
        for hop in 0..2 * round_count {
            if hop % 2 == world.rank() {
                buffer[hop * 4096] = 1;
                world.send(&buffer, peer, 0)?;
            } else {
                world.recv(&mut buffer, peer, 0)?;
            }
        }
        Ok(())
    })?;
    assert_eq!(costs, (1, 0));
    assert!((0..2 * round_count).all(|hop| buffer[hop * 4096] == 1));
    Ok(())
}

fn reused_buffers_of_all_operations_become_zero_copy(world: World) -> Result<()> {
    let (window, peer) = (world.dynamic_window()?, 1 - world.rank());
    let (_region, addresses) = attach_and_allgather(&world, &window, vec![0u8; LEN])?;
    let [mut message, mut broadcast, mut local] = [(); 3].map(|()| vec![0u8; (16 << 10) + 1]);
    let mut sums = vec![0u64; LEN / 8];
    let mut run_operations = |round| {
        run_round_trip(&world, &mut message, 0, round)?;
        world.broadcast(&mut broadcast, round % 2)?;
        world.allreduce(&mut sums, Op::Sum)?;
        let epoch = window.lock_exclusive(peer)?;
        fill_pattern(&mut local, round);
        epoch.put(&local, addresses[peer])?;
        epoch.flush()?;
        local.fill(0);
        epoch.get(&mut local, addresses[peer])?;
        verify_pattern(&local, round);
        epoch.unlock()?;
        world.barrier()
    };
    (0..18).try_for_each(&mut run_operations)?;
    assert_eq!(count_costs(&world, || (18..20).try_for_each(&mut run_operations))?, (0, 0));

    // A region's first access has no lease. The origin still reads, so it exposes no buffer.
    let (_region, addresses) = attach_and_allgather(&world, &window, Heap::filled(&world, LEN, 5))?;
    let mut local = vec![0u8; LEN];
    let count_writes = || world.device_counters(peer).map(|counters| counters.unwrap().writes);
    let write_count = count_writes()?;
    let (_, copied_kib) = count_costs(&world, || {
        window.lock_shared(peer)?.get(&mut local, addresses[peer])?;
        world.barrier()
    })?;
    verify_pattern(&local, 5);
    assert_eq!((copied_kib, count_writes()?), (0, write_count));
    window.free()
}

fn worlds_of_one_process_each_register_once(world: World) -> Result<()> {
    let run = |world: World| {
        let mut buffer = Mapping::new(LEN, MAP_PRIVATE);
        let costs = count_costs(&world, || run_round_trips(&world, &mut buffer, 3))?;
        world.barrier()?;
        buffer.discard();
        run_round_trip(&world, &mut buffer, 0, 3)?;
        Ok(costs)
    };
    // The second pair of worlds starts a new monitor.
    for _ in 0..2 * usize::from(world.rank() == 0) {
        assert_eq!(Builder::new().transport(Builtin::Verbs).local(2, run)?, [(1, 0); 2]);
    }
    Ok(())
}

/// Each thread gives its buffer new pages between its round trips. The threads also reuse each
/// other's addresses, possibly before the event of their unmapping has been read.
fn run_racing_changes(world: &World, round_count: usize) -> Result<()> {
    let changes: [fn(&mut Mapping); 4] = [
        |buffer| *buffer = Mapping::new(LEN, MAP_PRIVATE),
        |buffer| drop(Mapping { start: buffer.remap(LEN, libc::MREMAP_DONTUNMAP), len: LEN }),
        |buffer| {
            for len in [4096, 2 * LEN, LEN] {
                (buffer.start, buffer.len) = (buffer.remap(len, 0), len);
            }
        },
        Mapping::discard,
    ];
    reserve_heap();
    thread::scope(|scope| {
        for (tag, change) in (1..).zip(changes) {
            scope.spawn(move || {
                let mut buffer = Mapping::new(LEN, MAP_PRIVATE);
                for round in 0..round_count {
                    run_round_trip(world, &mut buffer, tag, round).unwrap();
                    change(&mut buffer);
                }
            });
        }
        for round in 0..round_count {
            // SAFETY: only this thread moves the program break, and it returns the bytes that it took.
            unsafe {
                let start = libc::sbrk(LEN as isize);
                run_round_trip(world, slice::from_raw_parts_mut(start.cast(), LEN), 0, round)?;
                assert_eq!(libc::sbrk(-(LEN as isize)), start.byte_add(LEN));
            }
        }
        Ok(())
    })
}

fn racing_changes_of_pages_leave_no_stale_registration(world: World) -> Result<()> {
    let round_count = scale_count(400);
    let (registration_count, _) = count_costs(&world, || run_racing_changes(&world, round_count))?;
    // Without a cache, each of the 5 threads would register twice in each round.
    assert!(registration_count < 10 * round_count as u64, "{registration_count}");
    Ok(())
}

fn racing_changes_need_no_userfaultfd(world: World) -> Result<()> {
    assert_eq!(count_costs(&world, || run_racing_changes(&world, 2))?, (20, 0));
    Ok(())
}

/// Both make the parent's next write fault, and that must not replace a pinned page.
fn fork_and_mprotect_keep_a_registration_valid(world: World) -> Result<()> {
    let mut buffer = Mapping::new(LEN, MAP_PRIVATE);
    let costs = count_costs(&world, || {
        run_round_trip(&world, &mut buffer, 0, 0)?;
        // SAFETY: the child only unmaps its copy of `buffer`, to which the parent has no reference.
        unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                libc::_exit(libc::munmap(buffer.start, LEN));
            }
            assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
            assert_eq!(libc::mprotect(buffer.start, LEN, PROT_READ), 0);
            assert_eq!(libc::mprotect(buffer.start, LEN, PROT_READ | PROT_WRITE), 0);
        }
        run_round_trip(&world, &mut buffer, 0, 1)
    });
    assert_eq!(costs?, (1, 0));
    Ok(())
}

/// `MADV_REMOVE` through a second mapping replaces the pages of the first, with no event for it.
fn hole_in_shared_mapping_leaves_no_stale_registration(world: World) -> Result<()> {
    let mut buffer = Mapping::new(LEN, MAP_SHARED);
    // SAFETY: an old length of zero maps the same pages again.
    let start = unsafe { libc::mremap(buffer.start, 0, LEN, libc::MREMAP_MAYMOVE) };
    let alias = Mapping { start, len: LEN };
    (0..3).try_for_each(|round| {
        // SAFETY: nothing refers to the pages.
        assert_eq!(unsafe { libc::madvise(alias.start, LEN, libc::MADV_REMOVE) }, 0);
        run_round_trip(&world, &mut buffer, 0, round)
    })
}

/// `mremap` fails for a range of several VMAs, so the cache must not split one.
fn partly_cached_mapping_can_be_remapped_and_is_then_unpinned(world: World) -> Result<()> {
    world.barrier()?;
    let (before, mut buffer) = (get_pinned_bytes(), Mapping::new(3 * LEN, MAP_PRIVATE));
    run_round_trip(&world, &mut buffer[LEN..2 * LEN], 0, 0)?;
    assert_eq!(get_pinned_bytes(), before + LEN as u64);
    (buffer.start, buffer.len) = (buffer.remap(64 << 20, 0), 64 << 20);
    drop(buffer);
    // Deregistration needs no library call. If the pages stay pinned, the watchdog fails the case.
    while get_pinned_bytes() > before {
        thread::sleep(Duration::from_millis(5));
    }
    world.barrier()
}

fn cache_stays_within_its_bound(world: World) -> Result<()> {
    world.barrier()?;
    let (before, mut memory) = (get_pinned_bytes(), Mapping::new(8 * LEN, MAP_PRIVATE));
    memory.chunks_mut(LEN).try_for_each(|buffer| run_round_trip(&world, buffer, 0, 0))?;
    assert_eq!(get_pinned_bytes(), before + 6 * LEN as u64);
    // The two oldest have been evicted.
    for (index, expected) in [(2, (0, 0)), (1, (1, 0))] {
        let buffer = &mut memory[index * LEN..][..LEN];
        assert_eq!(count_costs(&world, || run_round_trip(&world, buffer, 0, 1))?, expected);
    }
    Ok(())
}

fn cache_evicts_when_locked_memory_runs_out(world: World) -> Result<()> {
    world.barrier()?;
    let mut memory = Mapping::new(5 * LEN, MAP_PRIVATE);
    let costs = with_memlock_limit(get_pinned_bytes() + 2 * LEN as u64, || {
        count_costs(&world, || {
            memory.chunks_mut(LEN).try_for_each(|buffer| run_round_trip(&world, buffer, 0, 0))
        })
    });
    assert_eq!(costs?, (5, 0));
    // A registration that can never succeed evicts nothing.
    let (pinned_len, mut allocation) = (get_pinned_bytes(), world.alloc::<u8>(32 << 20)?);
    with_memlock_limit(pinned_len + LEN as u64, || {
        run_round_trip(&world, &mut allocation[..LEN], 0, 0)
    })?;
    assert_eq!(get_pinned_bytes(), pinned_len);
    Ok(())
}

fn buffer_larger_than_the_cache_is_pinned_in_batches(world: World) -> Result<()> {
    world.barrier()?;
    let max_pinned_len =
        simulator::read_counts().peak_pinned_bytes.max(get_pinned_bytes() + (2100 << 10));
    let mut buffer = vec![0u8; 9 << 20];
    assert_eq!(count_costs(&world, || run_round_trip(&world, &mut buffer, 0, 0))?, (36, 0));
    assert!(simulator::read_counts().peak_pinned_bytes <= max_pinned_len);
    Ok(())
}

fn uncached_buffers_are_registered_in_fragments(world: World) -> Result<()> {
    // Five fragments, which is more than one batch.
    let len = (2 << 20) + LEN;
    let (window, mut buffer) = (world.dynamic_window()?, vec![0u8; len]);
    world.barrier()?;
    let before = get_pinned_bytes();
    assert_eq!(count_costs(&world, || run_round_trip(&world, &mut buffer, 0, 0))?, (10, 0));
    assert_eq!(get_pinned_bytes(), before);

    let (_region, addresses) = attach_and_allgather(&world, &window, vec![0u8; len])?;
    if world.rank() == 0 {
        // This access leases the region.
        window.lock_shared(1)?.get(&mut buffer[..2 * LEN], addresses[1])?;
        fill_pattern(&mut buffer, 1);
        let read_counters = || world.device_counters(1).map(Option::unwrap);
        let (before, epoch) = (read_counters()?, window.lock_exclusive(1)?);
        epoch.put(&buffer, addresses[1])?;
        epoch.flush()?;
        buffer.fill(0);
        epoch.get(&mut buffer, addresses[1])?;
        epoch.unlock()?;
        verify_pattern(&buffer, 1);
        let after = read_counters()?;
        assert_eq!(after.registrations - before.registrations, 10);
        assert_eq!((after.bytes_copied - before.bytes_copied) >> 10, 0);
    }
    window.free()
}

fn on_demand_paging_replaces_userfaultfd(world: World) -> Result<()> {
    let mut buffer = Mapping::new(LEN, MAP_PRIVATE);
    run_round_trips(&world, &mut buffer, 3)?;
    buffer.discard();
    assert_eq!(count_costs(&world, || run_round_trip(&world, &mut buffer, 0, 3))?, (0, 0));
    assert_eq!(simulator::read_counts().on_demand_registrations, 2);
    Ok(())
}
