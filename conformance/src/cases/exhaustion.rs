//! A rank that lacks the resources for a connection fails operations, but marks no peer as failed.

use std::fs::File;
use std::thread;
use std::time::Duration;

use farside::{FixedWindow, Result, World};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::*;
use crate::{Case, Needs, case};

pub const CASES: &[Case] = &[
    case!(errors_name_exhausted_limit_and_retry_succeeds::<FileDescriptors>, 9, slow: true, needs: Needs::Builtin),
    case!(errors_name_exhausted_limit_and_retry_succeeds::<AddressSpace>, 9, needs: Needs::Shm),
    case!(completed_sends_are_delivered_after_exhaustion::<false>, 9, slow: true, needs: Needs::Builtin),
    case!(completed_sends_are_delivered_after_exhaustion::<true>, 9, slow: true, needs: Needs::Builtin),
];

const EXHAUSTED_RANK: usize = 4;
/// Forwards tokens between the other ranks, which start with no connection to `EXHAUSTED_RANK`.
const RELAY_RANK: usize = 3;
const PARTNERS: [usize; 2] = [1, 7];

/// An exhausted resource, which is released on drop.
trait Exhaustion {
    const LIMIT_NAME: &str;

    fn exhaust(route: &str) -> Self;
}

struct FileDescriptors(#[expect(dead_code, reason = "the files only have to stay open")] Vec<File>);

impl Exhaustion for FileDescriptors {
    const LIMIT_NAME: &str = "`ulimit -n`";

    fn exhaust(route: &str) -> Self {
        setrlimit(Resource::Nofile, Rlimit { current: Some(128), maximum: Some(128) }).unwrap();
        let mut files: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        // With one free file descriptor the socket opens, and the ring or provider setup fails
        // instead.
        let provider = std::env::var("FARSIDE_FABRIC_PROVIDER").unwrap_or_default();
        if route == "shm" || (route == "fabric" && provider == "tcp;ofi_rxm") {
            files.pop();
        }
        Self(files)
    }
}

struct AddressSpace(Rlimit);

impl Exhaustion for AddressSpace {
    const LIMIT_NAME: &str = "`ulimit -v`";

    fn exhaust(_: &str) -> Self {
        let original = getrlimit(Resource::As);
        let limit = get_mapped_bytes() + (4 << 20);
        setrlimit(Resource::As, Rlimit { current: Some(limit as u64), ..original }).unwrap();
        Self(original)
    }
}

impl Drop for AddressSpace {
    fn drop(&mut self) {
        setrlimit(Resource::As, self.0).unwrap();
    }
}

/// Returns whether `result` is an error, and asserts that such an error names the limit.
#[track_caller]
fn is_limit_error<S: Exhaustion, T>(result: &Result<T>) -> bool {
    let Err(error) = result else { return false };
    assert!(error.to_string().contains(S::LIMIT_NAME), "{error:?}");
    true
}

/// Repeats `attempt`, which an error reported before the resource was released may still fail.
fn retry_on_limit_error<S: Exhaustion, T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    loop {
        match attempt() {
            result if is_limit_error::<S, T>(&result) => thread::sleep(Duration::from_millis(1)),
            result => return result,
        }
    }
}

fn errors_name_exhausted_limit_and_retry_succeeds<S: Exhaustion>(world: World) -> Result<()> {
    let (rank, window) = (world.rank(), FixedWindow::create(&world, vec![world.rank()])?);
    let get = |target| {
        let epoch = window.lock_shared(target)?;
        let (value, _) = epoch.rget(vec![0usize], window.address(target)?)?.wait()?;
        epoch.unlock().map(|()| value[0])
    };
    let send_token = |destination| world.send(&[0u8], destination, 1);
    // A connection from initialization may close late and free a file descriptor, so some attempts
    // may succeed.
    let mut error_count = 0;
    for partner in PARTNERS {
        if rank == RELAY_RANK {
            for (source, destination) in [
                (EXHAUSTED_RANK, EXHAUSTED_RANK),
                (EXHAUSTED_RANK, partner),
                (partner, EXHAUSTED_RANK),
            ] {
                recv_value::<u8>(&world, source, 1)?;
                send_token(destination)?;
            }
        } else if rank == EXHAUSTED_RANK {
            send_token(RELAY_RANK)?;
            recv_value::<u8>(&world, RELAY_RANK, 1)?;
            let exhaustion = S::exhaust(world.route(partner)?);
            let eager_send = world.isend(vec![1u8], partner, 0)?;
            let get_result = get(partner);
            let has_send_failed = is_limit_error::<S, _>(&eager_send.wait().map_err(Into::into));
            error_count += usize::from(has_send_failed && is_limit_error::<S, _>(&get_result));
            send_token(RELAY_RANK)?;
            recv_value::<u8>(&world, RELAY_RANK, 1)?;
            drop(exhaustion);
            retry_on_limit_error::<S, _>(|| world.send(&[has_send_failed as u8], partner, 2))?;
            world.send(&[2u8], partner, 0)?;
            assert_eq!(get(partner)?, partner);
            recv_value::<u8>(&world, partner, 1)?;
        } else if rank == partner {
            recv_value::<u8>(&world, RELAY_RANK, 1)?;
            error_count += usize::from(is_limit_error::<S, _>(&get(EXHAUSTED_RANK)));
            send_token(RELAY_RANK)?;
            if retry_on_limit_error::<S, _>(|| recv_value::<u8>(&world, EXHAUSTED_RANK, 2))? == 0 {
                assert_eq!(recv_value::<u8>(&world, EXHAUSTED_RANK, 0)?, 1);
            }
            assert_eq!(
                recv_value::<u8>(&world, EXHAUSTED_RANK, 0)?,
                2,
                "a failed send was delivered"
            );
            assert_eq!(get(EXHAUSTED_RANK)?, EXHAUSTED_RANK);
            send_token(EXHAUSTED_RANK)?;
        }
    }
    // The other ranks must not connect to `EXHAUSTED_RANK` until it has released the resource.
    if rank == EXHAUSTED_RANK {
        (0..world.size()).try_for_each(|destination| world.send(&[0u8], destination, 3))?;
    }
    world.recv(&mut [0u8], farside::Source::Any, 3)?;
    let error_counts = allgather(&world, error_count)?;
    assert!(
        error_counts[EXHAUSTED_RANK] > 0
            && PARTNERS.iter().any(|&partner| error_counts[partner] > 0),
        "{error_counts:?}"
    );
    assert_eq!(world.failed(), [0usize; 0]);
    Ok(window.free().map(drop)?)
}

/// With `IS_FINALIZING`, the resource is released while the sender is in `finalize`.
fn completed_sends_are_delivered_after_exhaustion<const IS_FINALIZING: bool>(
    world: World,
) -> Result<()> {
    const LENGTHS: [usize; 3] = [8, 1 << 20, 100_000];
    let (rank, receiver) = (world.rank(), PARTNERS[0]);
    if rank == EXHAUSTED_RANK {
        let owned_buffer = Library::filled(&world, LENGTHS[2], 2);
        // Initialization starts these connections. They must be established before the exhaustion.
        for neighbor in [0, RELAY_RANK, EXHAUSTED_RANK + 1, 8] {
            world.send(&[0u8], neighbor, 1)?;
            recv_value::<u8>(&world, neighbor, 1)?;
        }
        let exhaustion = FileDescriptors::exhaust(world.route(receiver)?);
        drop(world.isend(Heap::filled(&world, LENGTHS[0], 0), receiver, 0)?);
        world.isend(Heap::filled(&world, LENGTHS[1], 1), receiver, 0)?.free();
        world.hand_over(owned_buffer, receiver, 0)?;
        // This waits for the first exhaustion error. It succeeds only if a file descriptor from
        // initialization closes late.
        is_limit_error::<FileDescriptors, _>(&world.send(&[0u8], receiver, 3));
        return thread::scope(|scope| {
            scope.spawn(|| {
                // Long enough for two more exhaustion errors.
                thread::sleep(Duration::from_millis(if IS_FINALIZING { 800 } else { 0 }));
                drop(exhaustion);
            });
            if IS_FINALIZING {
                world.finalize();
                return Ok(());
            }
            retry_on_limit_error::<FileDescriptors, _>(|| recv_value::<u8>(&world, receiver, 1))
                .map(drop)
        });
    }
    if [0, RELAY_RANK, EXHAUSTED_RANK + 1, 8].contains(&rank) {
        recv_value::<u8>(&world, EXHAUSTED_RANK, 1)?;
        world.send(&[0u8], EXHAUSTED_RANK, 1)?;
    }
    if rank != receiver {
        // A rank that finalized early would free a file descriptor of `EXHAUSTED_RANK`.
        return recv_value::<u8>(&world, receiver, 2).map(drop);
    }
    // A receive that named `EXHAUSTED_RANK` as its source would connect before the exhaustion.
    for (seed, len) in LENGTHS.into_iter().enumerate() {
        let mut buffer = vec![0u8; len];
        world.recv(&mut buffer, farside::Source::Any, 0)?;
        verify_pattern(&buffer, seed);
    }
    if !IS_FINALIZING {
        world.send(&[0u8], EXHAUSTED_RANK, 1)?;
    }
    let mut others = (0..world.size()).filter(|peer| ![EXHAUSTED_RANK, receiver].contains(peer));
    others.try_for_each(|peer| world.send(&[0u8], peer, 2))
}
