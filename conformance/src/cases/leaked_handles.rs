//! Handles that are leaked, dropped, or dropped by a panic while their operations are pending.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use farside::{ErrorKind, RecvBuffer, Result, SendBuffer, World};

use crate::support::*;
use crate::{Case, case};

pub const CASES: &[Case] = &[
    case!(abandoned_send_is_delivered, 2),
    case!(abandoned_receive_accesses_no_freed_memory, 2),
    case!(abandoned_rget_accesses_no_freed_memory, 2),
    case!(abandoned_epoch_releases_lock, 2),
    case!(abandoned_region_accesses_no_freed_memory, 2),
    case!(failed_scope_cancels_unmatched_operations, 2),
    case!(late_cancel_does_not_affect_next_self_send, 1),
    case!(windows_are_dropped_in_any_order, 3),
];

const LEN: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq)]
enum DropMode {
    Leak,
    Drop,
    Unwind,
}

const DROP_MODES: [DropMode; 3] = [DropMode::Leak, DropMode::Drop, DropMode::Unwind];
static LEAKED: Mutex<Vec<usize>> = Mutex::new(Vec::new());

impl DropMode {
    fn apply<T>(self, value: T) {
        match self {
            // The box stays reachable, so that a leak detector reports only the library's leaks.
            Self::Leak => LEAKED.lock().unwrap().push(Box::into_raw(Box::new(value)).addr()),
            Self::Drop => drop(value),
            Self::Unwind => catch_panic(|| {
                let _value = value;
                inject_panic()
            }),
        }
    }

    /// Asserts that a leaked buffer is not freed. In the other modes, waits until it is freed,
    /// which may be done by the progress thread.
    fn assert_buffer_state(self, is_freed: &AtomicBool) {
        while self != Self::Leak && !is_freed.load(Ordering::Acquire) {
            std::thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(is_freed.load(Ordering::Acquire), self != Self::Leak);
    }
}

/// A buffer that is set to `PROT_NONE` on drop, so that a use after free is a segfault.
struct ProtectOnDrop {
    bytes: &'static mut [u8],
    is_freed: Arc<AtomicBool>,
}

impl ProtectOnDrop {
    fn new(seed: usize) -> (Self, Arc<AtomicBool>) {
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the mapping is new, has `LEN` bytes, and is never unmapped.
        let bytes = unsafe {
            let start = libc::mmap(std::ptr::null_mut(), LEN, protection, flags, -1, 0);
            assert_ne!(start, libc::MAP_FAILED);
            std::slice::from_raw_parts_mut(start.cast(), LEN)
        };
        fill_pattern(bytes, seed);
        let is_freed = Arc::<AtomicBool>::default();
        (Self { bytes, is_freed: Arc::clone(&is_freed) }, is_freed)
    }
}

impl Drop for ProtectOnDrop {
    fn drop(&mut self) {
        // SAFETY: `self.bytes` is the only reference to the mapping, and is not used again.
        let result =
            unsafe { libc::mprotect(self.bytes.as_mut_ptr().cast(), LEN, libc::PROT_NONE) };
        assert_eq!(result, 0);
        self.is_freed.store(true, Ordering::Release);
    }
}

impl Deref for ProtectOnDrop {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.bytes
    }
}

impl DerefMut for ProtectOnDrop {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.bytes
    }
}

// SAFETY: the bytes are in a separate mapping, so moving the value does not move them.
unsafe impl SendBuffer for ProtectOnDrop {
    type Element = u8;

    fn elements(&self) -> &[u8] {
        self
    }
}

// SAFETY: `bytes` is the only reference to the mapping.
unsafe impl RecvBuffer for ProtectOnDrop {
    fn elements_mut(&mut self) -> &mut [u8] {
        self
    }
}

fn abandoned_send_is_delivered(world: World) -> Result<()> {
    for drop_mode in DROP_MODES {
        let (mut buffer, is_freed) = ProtectOnDrop::new(world.rank());
        if world.rank() == 0 {
            drop_mode.apply(world.isend(buffer, 1, 0)?);
            assert!(!is_freed.load(Ordering::Acquire));
            world.barrier()?;
            world.barrier()?;
            drop_mode.assert_buffer_state(&is_freed);
        } else {
            world.barrier()?;
            world.recv(&mut buffer, 0, 0)?;
            verify_pattern(&buffer, 0);
            world.barrier()?;
        }
    }
    Ok(())
}

fn abandoned_receive_accesses_no_freed_memory(world: World) -> Result<()> {
    for (drop_mode, is_matched) in
        DROP_MODES.into_iter().flat_map(|drop_mode| [(drop_mode, false), (drop_mode, true)])
    {
        let (buffer, is_freed) = ProtectOnDrop::new(world.rank());
        if world.rank() == 0 {
            let early_send = is_matched.then(|| world.isend(buffer.to_vec(), 1, 0)).transpose()?;
            world.barrier()?;
            world.barrier()?;
            early_send
                .map_or_else(|| world.send(&buffer, 1, 0), |send| Ok(send.wait().map(drop)?))?;
            world.barrier()?;
            continue;
        }
        world.barrier()?;
        drop_mode.apply(world.irecv(buffer, 0, 0)?);
        world.barrier()?;
        if drop_mode != DropMode::Leak {
            // The dropped receive has requeued the message if it had matched it.
            verify_pattern(&world.irecv(vec![0; LEN], 0, 0)?.wait()?.0, 0);
        }
        world.barrier()?;
        drop_mode.assert_buffer_state(&is_freed);
    }
    Ok(())
}

fn abandoned_rget_accesses_no_freed_memory(world: World) -> Result<()> {
    let (window, peer) = (world.dynamic_window()?, 1 - world.rank());
    let (_region, addresses) = attach_and_allgather(&world, &window, Heap::filled(&world, LEN, 0))?;
    for drop_mode in DROP_MODES {
        let ((buffer, is_freed), (epoch, _)) = (ProtectOnDrop::new(1), window.ilock_shared(peer)?);
        drop_mode.apply(epoch.rget(buffer, addresses[peer])?);
        epoch.unlock()?;
        drop_mode.assert_buffer_state(&is_freed);
    }
    window.free()
}

fn abandoned_epoch_releases_lock(world: World) -> Result<()> {
    for drop_mode in DROP_MODES {
        let window = world.dynamic_window()?;
        let (_region, addresses) = attach_and_allgather(&world, &window, vec![0u8; LEN])?;
        if world.rank() == 0 {
            let epoch = window.lock_exclusive(1)?;
            epoch.acquire()?;
            world.barrier()?;
            drop(epoch.rput(ProtectOnDrop::new(4).0, addresses[1])?);
            drop_mode.apply(epoch);
            // Only dropping the window releases the lock of a leaked epoch.
            let retained_window = (drop_mode != DropMode::Leak).then_some(window);
            world.barrier()?;
            drop(retained_window);
        } else {
            world.barrier()?;
            verify_pattern(&window.lock_shared(1)?.rget(vec![0; LEN], addresses[1])?.wait()?.0, 4);
            world.barrier()?;
            window.free()?;
        }
    }
    world.barrier()
}

fn abandoned_region_accesses_no_freed_memory(world: World) -> Result<()> {
    let window = world.dynamic_window()?;
    for drop_mode in DROP_MODES {
        let (buffer, is_freed) = ProtectOnDrop::new(6);
        if world.rank() == 1 {
            let region = window.attach(buffer)?;
            world.send(&[region.address()], 0, 0)?;
            recv_value::<u8>(&world, 0, 1)?;
            drop_mode.apply(region);
            world.barrier()?;
            drop_mode.assert_buffer_state(&is_freed);
            continue;
        }
        let (address, epoch) = (recv_value(&world, 1, 0)?, window.lock_shared(1)?);
        let first_get = epoch.rget(vec![0; LEN], address)?;
        world.send(&[0u8], 1, 1)?;
        let racing_gets =
            (0..8).map(|_| epoch.rget(vec![0; LEN], address)).collect::<Result<Vec<_>, _>>()?;
        for request in racing_gets.into_iter().chain([first_get]) {
            match request.wait() {
                Ok((bytes, _)) => verify_pattern(&bytes, 6),
                Err(failed) => assert_eq!(failed.error.kind(), ErrorKind::BadAddress),
            }
        }
        world.barrier()?;
        assert_eq!(epoch.get(&mut [0u8], address).is_ok(), drop_mode == DropMode::Leak);
    }
    window.free()
}

fn failed_scope_cancels_unmatched_operations(world: World) -> Result<()> {
    let peer = 1 - world.rank();
    for panics in [true, false] {
        let ((data, _), (mut buffer, _)) = (ProtectOnDrop::new(0), ProtectOnDrop::new(0));
        let mut run_failing_scope = || {
            world.scope(|scope| {
                DropMode::Leak.apply(scope.isend(&data, peer, 1)?);
                DropMode::Leak.apply(scope.irecv(&mut buffer, peer, 2)?);
                if panics { inject_panic() } else { world.send(&[0u8], 99, 0) }
            })
        };
        if panics {
            catch_panic(run_failing_scope)
        } else {
            assert_fails(run_failing_scope(), ErrorKind::InvalidInput)
        }
        drop((data, buffer));
        world.barrier()?;
        for tag in [1, 2] {
            world.send(&[tag], peer, tag)?;
            assert_eq!(recv_value::<u32>(&world, peer, tag)?, tag);
        }
        world.barrier()?;
    }
    Ok(())
}

fn late_cancel_does_not_affect_next_self_send(world: World) -> Result<()> {
    let (data, mut buffer) = (Heap::filled(&world, 10_000, 0), vec![0u8; 10_000]);
    let result = world.scope(|scope| {
        scope.irecv(&mut buffer, 0, 0)?;
        scope.isend(&data, 0, 0)?;
        world.send(&[0u8], 99, 0)
    });
    assert_fails(result, ErrorKind::InvalidInput);
    let send = world.isend(data, 0, 0)?;
    assert!(!send.test());
    world.recv(&mut buffer, 0, 0)?;
    Ok(send.wait().map(drop)?)
}

fn windows_are_dropped_in_any_order(world: World) -> Result<()> {
    let mut windows = Vec::new();
    for index in 0..6 {
        let window = world.dynamic_window()?;
        let (region, addresses) =
            attach_and_allgather(&world, &window, Library::filled(&world, 64, index))?;
        windows.push((index, window, region, addresses));
    }
    fastrand::Rng::with_seed(world.rank() as u64).shuffle(&mut windows);
    let mut regions = Vec::new();
    for (index, window, region, addresses) in windows {
        // A rank still handles accesses to a window after it has dropped its handle.
        let epoch = window.lock_all()?;
        for address in addresses {
            verify_pattern(&epoch.rget(vec![0; 64], address)?.wait()?.0, index);
        }
        drop(window);
        assert_fails(epoch.unlock(), ErrorKind::Closed);
        regions.push(region);
        world.barrier()?;
    }
    Ok(())
}
