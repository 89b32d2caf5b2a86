//! Data patterns and helper functions for tests that run as ranks.
//!
//! They panic where a test should fail, and return Farside's errors unchanged.

use std::collections::HashSet;
use std::fmt::Debug;
use std::fs;
use std::ops::DerefMut;
use std::time::{Duration, Instant};

use farside::{
    Address, Buffer, Communicator, Error, ErrorKind, Pod, RecvBuffer, Region, Result, Window,
};

/// Message sizes on both sides of every protocol threshold.
pub const SIZES: [usize; 17] = [
    0, 1, 8, 40, 41, 1000, 4096, 4097, 8193, 16_384, 32_768, 32_769, 100_000, 262_144, 262_145,
    1_048_579, 5_000_001,
];

/// The line that a rank prints when it has passed its case.
pub(crate) const PASSED_LINE: &str = "passed";

/// Parses the environment variable `name`, or returns `default` if it is not set.
pub fn read_number_variable(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| {
        text.parse().unwrap_or_else(|_| panic!("{name} is {text:?}, but must be a number"))
    })
}

/// Returns `CONFORMANCE_SEED` (default 1).
pub fn get_seed() -> u64 {
    read_number_variable("CONFORMANCE_SEED", 1)
}

/// Returns `CONFORMANCE_SCALE` (default 10).
pub fn get_scale() -> usize {
    read_number_variable("CONFORMANCE_SCALE", 10) as usize
}

/// Divides `count` by `CONFORMANCE_SCALE`. The result is at least `count.min(8)`.
pub fn scale_count(count: usize) -> usize {
    count.div_ceil(get_scale()).max(count.min(8))
}

/// Returns `SIZES`, without the sizes of megabytes if `CONFORMANCE_SCALE` is 100 or more.
pub fn list_scaled_sizes() -> impl Iterator<Item = usize> {
    let max_size = scale_count(60_000_000).max(300_000);
    SIZES.into_iter().filter(move |&size| size <= max_size)
}

/// A kind of memory to allocate buffers from: the heap, or library memory.
pub trait Memory: 'static {
    /// A buffer in this kind of memory.
    type Buffer<T: Pod + Send + Sync>: RecvBuffer<Element = T> + DerefMut<Target = [T]>;

    /// Allocates `len` zeroed elements.
    fn zeroed<T: Pod + Send + Sync>(world: &Communicator, len: usize) -> Self::Buffer<T>;

    /// Allocates `len` bytes of the pattern for `seed`.
    fn filled(world: &Communicator, len: usize, seed: usize) -> Self::Buffer<u8> {
        let mut bytes = Self::zeroed(world, len);
        fill_pattern(&mut bytes, seed);
        bytes
    }
}

/// The Rust heap.
pub struct Heap;

/// Library memory, from [`Communicator::alloc`].
pub struct Library;

impl Memory for Heap {
    type Buffer<T: Pod + Send + Sync> = Vec<T>;

    fn zeroed<T: Pod + Send + Sync>(_: &Communicator, len: usize) -> Vec<T> {
        vec![T::zeroed(); len]
    }
}

impl Memory for Library {
    type Buffer<T: Pod + Send + Sync> = Buffer<T>;

    fn zeroed<T: Pod + Send + Sync>(world: &Communicator, len: usize) -> Buffer<T> {
        world.alloc(len).unwrap()
    }
}

/// Returns word `index` of the pattern for `seed`. The pattern never repeats, so a fragment at a
/// wrong offset is detected.
fn get_pattern_word(seed: usize, index: usize) -> [u8; 8] {
    (index as u64 + 1 + ((seed as u64) << 40))
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .rotate_left(24)
        .to_le_bytes()
}

/// Fills `bytes` with the pattern for `seed`.
pub fn fill_pattern(bytes: &mut [u8], seed: usize) {
    let (words, remainder) = bytes.as_chunks_mut();
    remainder.copy_from_slice(&get_pattern_word(seed, words.len())[..remainder.len()]);
    words.iter_mut().enumerate().for_each(|(index, bytes)| *bytes = get_pattern_word(seed, index));
}

/// Asserts that `bytes` hold the pattern for `seed`.
#[track_caller]
pub fn verify_pattern(bytes: &[u8], seed: usize) {
    let (words, remainder) = bytes.as_chunks();
    let mismatch_index =
        words.iter().enumerate().position(|(index, bytes)| *bytes != get_pattern_word(seed, index));
    assert_eq!(mismatch_index, None, "wrong word in {} bytes with seed {seed}", bytes.len());
    assert_eq!(remainder, &get_pattern_word(seed, words.len())[..remainder.len()]);
}

/// Returns the next and the previous rank in a ring.
pub fn get_neighbors(world: &Communicator) -> (usize, usize) {
    ((world.rank() + 1) % world.size(), (world.rank() + world.size() - 1) % world.size())
}

/// Receives a message of exactly one `T`.
pub fn recv_value<T: Pod>(world: &Communicator, source: usize, tag: u32) -> Result<T> {
    let mut value = [T::zeroed()];
    assert_eq!(world.recv(&mut value, source, tag)?.bytes, size_of::<T>());
    Ok(value[0])
}

/// Returns every rank's `value`, indexed by rank. It uses point-to-point messages, so afterwards
/// all pairs are connected and all earlier frames have arrived.
pub fn allgather<T: Pod>(world: &Communicator, value: T) -> Result<Vec<T>> {
    const TAG: u32 = 0xa11;
    (0..world.size()).try_for_each(|rank| world.send(&[value], rank, TAG))?;
    (0..world.size()).map(|rank| recv_value(world, rank, TAG)).collect()
}

/// Attaches `buffer` on every rank. Returns the local region and all ranks' addresses.
pub fn attach_and_allgather<B: RecvBuffer>(
    world: &Communicator,
    window: &Window,
    buffer: B,
) -> Result<(Region<B>, Vec<Address>)> {
    let region = window.attach(buffer)?;
    let addresses = allgather(world, region.address())?;
    Ok((region, addresses))
}

/// Returns the error of `result`, which must be one.
#[track_caller]
pub fn expect_error<T: Debug>(result: Result<T, impl Into<Error>>) -> Error {
    result.map_err(Into::into).unwrap_err()
}

/// Asserts that `result` is an error of `kind`.
#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T, impl Into<Error>>, kind: ErrorKind) {
    assert_eq!(expect_error(result).kind(), kind);
}

/// Spins for `duration` without calling the library.
pub fn busy_wait(duration: Duration) {
    let start = Instant::now();
    while start.elapsed() < duration {}
}

/// Reads `clock`, in seconds. `CLOCK_MONOTONIC` is comparable between the ranks of a node.
pub fn read_clock_seconds(clock: libc::clockid_t) -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    assert_eq!(unsafe { libc::clock_gettime(clock, &mut time) }, 0);
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

/// Reads `CLOCK_MONOTONIC`, in seconds.
pub fn get_monotonic_seconds() -> f64 {
    read_clock_seconds(libc::CLOCK_MONOTONIC)
}

/// Runs `body`, which must call [`inject_panic`], and catches that panic. Nothing is printed.
pub fn catch_panic(body: impl FnOnce() -> Result<()>) {
    let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
    assert!(result.is_err_and(|panic| panic.is::<InjectedPanic>()));
}

struct InjectedPanic;

/// Starts unwinding for [`catch_panic`], without running the panic hook.
pub fn inject_panic() -> ! {
    std::panic::resume_unwind(Box::new(InjectedPanic))
}

/// Raises `SIGKILL` after 50 ms, in which the progress thread can send buffered frames.
pub fn kill_self() -> Result<()> {
    std::thread::sleep(Duration::from_millis(50));
    // SAFETY: `raise` takes no pointer, and SIGKILL runs no handler.
    unsafe { libc::raise(libc::SIGKILL) };
    unreachable!("SIGKILL cannot be caught")
}

/// Returns the size of this process's address space, which `RLIMIT_AS` limits.
pub fn get_mapped_bytes() -> usize {
    read_statm_bytes(0)
}

/// Returns this process's resident set size.
pub fn get_resident_bytes() -> usize {
    read_statm_bytes(1)
}

fn read_statm_bytes(column: usize) -> usize {
    let statm = fs::read_to_string("/proc/self/statm").unwrap();
    statm.split(' ').nth(column).unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
}

/// Enters a new namespace of the type `namespace_flag`. An unprivileged process first becomes root
/// of a new user namespace.
pub fn enter_namespace(namespace_flag: i32) {
    let (user, group) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    // SAFETY: `unshare` takes no pointer, and these flags do not affect the file descriptor table.
    let try_unshare = |flags| unsafe { libc::unshare(flags) } == 0;
    if !try_unshare(namespace_flag) {
        assert!(
            try_unshare(namespace_flag | libc::CLONE_NEWUSER),
            "unshare({namespace_flag:#x}) failed: run as root, or allow user namespaces"
        );
        let maps = [
            ("setgroups", "deny".into()),
            ("uid_map", format!("0 {user} 1")),
            ("gid_map", format!("0 {group} 1")),
        ];
        maps.into_iter()
            .for_each(|(file, text)| std::fs::write(format!("/proc/self/{file}"), text).unwrap());
    }
}

/// Returns the rows of `/proc/net/{table}` for this process's sockets, split into fields.
pub fn list_process_sockets(table: &str, inode_column: usize) -> Vec<Vec<String>> {
    let links = fs::read_dir("/proc/self/fd")
        .unwrap()
        .filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    let links: HashSet<_> = links.map(|link| link.to_string_lossy().into_owned()).collect();
    let table = fs::read_to_string(format!("/proc/net/{table}")).unwrap();
    let lines =
        table.lines().map(|line| line.split_whitespace().map(String::from).collect::<Vec<_>>());
    lines
        .filter(|line| {
            line.get(inode_column).is_some_and(|inode| links.contains(&format!("socket:[{inode}]")))
        })
        .collect()
}
