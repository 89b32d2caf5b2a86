//! The file descriptors of providers, which open them without `CLOEXEC` and do not expose them.
//!
//! A program that a rank executes would otherwise keep a connection open after the rank exits.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd};
use rustix::process::{Resource, getrlimit};
use socket2::SockRef;

/// How far a search goes to each side of the expected descriptor before it lists all.
const NEARBY_FD_COUNT: RawFd = 1024;

#[cfg(test)]
thread_local! {
    pub(super) static FULL_SCAN_COUNT: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// Runs `open`, and sets `CLOEXEC` on the file descriptors that appear meanwhile.
pub(super) fn with_cloexec<R>(open: impl FnOnce() -> R) -> R {
    let before = list_inheritable_fds();
    let opened = open();
    set_cloexec(|raw_fd| !before.contains(&raw_fd));
    opened
}

/// The number that the next new file descriptor of this process will have.
pub(super) fn get_lowest_free_fd() -> RawFd {
    eventfd(0, EventfdFlags::CLOEXEC).map_or(0, |fd| fd.as_raw_fd())
}

/// Sets `CLOEXEC` on the TCP connections for whose local and remote address `predicate` holds.
pub(super) fn set_cloexec_on_connections(predicate: impl Fn(SocketAddr, SocketAddr) -> bool) {
    set_cloexec(|raw_fd| {
        get_connection_addresses(raw_fd).is_some_and(|(local, remote)| predicate(local, remote))
    });
}

/// Finds one TCP connection for which `predicate` holds, given its local and remote address and
/// whether it lacks `CLOEXEC`. Sets that flag, and returns the local address.
///
/// The search starts at `expected_fd`, so its cost does not grow with the older connections.
pub(super) fn adopt_connection(
    expected_fd: RawFd,
    predicate: impl Fn(SocketAddr, SocketAddr, bool) -> bool,
) -> Option<SocketAddr> {
    let nearby_fds = (0..NEARBY_FD_COUNT)
        .flat_map(|distance| [expected_fd + distance, expected_fd - distance - 1]);
    let all_fds = std::iter::once_with(list_fds).flatten();
    nearby_fds.filter(|&raw_fd| raw_fd >= 0).chain(all_fds).find_map(|raw_fd| {
        let (local, remote) = get_connection_addresses(raw_fd)?;
        predicate(local, remote, is_inheritable(raw_fd)).then(|| {
            set_cloexec_flag(raw_fd);
            local
        })
    })
}

/// Resets the TCP connections for whose local and remote address `predicate` holds. What has
/// arrived on them and is unread is discarded.
pub(super) fn reset_connections(predicate: impl Fn(SocketAddr, SocketAddr) -> bool) {
    let unspecified = libc::sockaddr { sa_family: libc::AF_UNSPEC as _, sa_data: [0; 14] };
    for raw_fd in list_fds() {
        if get_connection_addresses(raw_fd).is_some_and(|(local, remote)| predicate(local, remote))
        {
            // SAFETY: the pointer and length describe `unspecified`. The descriptor stays open for
            // its owner.
            unsafe { libc::connect(raw_fd, &unspecified, size_of_val(&unspecified) as _) };
        }
    }
}

/// The local and the remote address of an IP socket. Unlike `getpeername`, `SO_PEERNAME` also works
/// after a reset, when data may still be unread.
fn get_connection_addresses(raw_fd: RawFd) -> Option<(SocketAddr, SocketAddr)> {
    // SAFETY: if `raw_fd` has been closed meanwhile, the calls on it only fail.
    let fd = unsafe { BorrowedFd::borrow_raw(raw_fd) };
    let local = SockRef::from(&fd).local_addr().ok()?;
    let mut name = [0u8; size_of::<libc::sockaddr_storage>()];
    let (value, mut len) = (name.as_mut_ptr().cast(), local.len());
    // SAFETY: `name` can hold any address, so it has `len` bytes.
    let result =
        unsafe { libc::getsockopt(raw_fd, libc::SOL_SOCKET, libc::SO_PEERNAME, value, &mut len) };
    let remote = parse_socket_address(name.get(..len as usize)?).filter(|_| result == 0)?;
    Some((local.as_socket().map(|local| SocketAddr::new(local.ip(), local.port()))?, remote))
}

/// Parses an endpoint's `name`, if it is a `sockaddr_in` or `sockaddr_in6`.
pub(super) fn parse_socket_address(name: &[u8]) -> Option<SocketAddr> {
    let (&[low, high, port @ ..], remaining) = name.split_first_chunk::<4>()?;
    let address = match (u16::from_ne_bytes([low, high]).into(), name.len()) {
        (libc::AF_INET, 16) => Ipv4Addr::from(*remaining.first_chunk::<4>()?).into(),
        (libc::AF_INET6, 28) => Ipv6Addr::from(*remaining[4..].first_chunk::<16>()?).into(),
        _ => return None,
    };
    Some(SocketAddr::new(address, u16::from_be_bytes(port)))
}

fn set_cloexec(predicate: impl Fn(RawFd) -> bool) {
    list_inheritable_fds()
        .into_iter()
        .filter(|&raw_fd| predicate(raw_fd))
        .for_each(set_cloexec_flag);
}

fn set_cloexec_flag(raw_fd: RawFd) {
    // SAFETY: if `raw_fd` has been closed meanwhile, `fcntl` only fails.
    let _ = fcntl_setfd(unsafe { BorrowedFd::borrow_raw(raw_fd) }, FdFlags::CLOEXEC);
}

fn is_inheritable(raw_fd: RawFd) -> bool {
    // SAFETY: if `raw_fd` has been closed meanwhile, `fcntl` only fails.
    fcntl_getfd(unsafe { BorrowedFd::borrow_raw(raw_fd) }).is_ok_and(|flags| flags.is_empty())
}

fn list_fds() -> impl Iterator<Item = RawFd> {
    #[cfg(test)]
    FULL_SCAN_COUNT.set(FULL_SCAN_COUNT.get() + 1);
    let entries = std::fs::read_dir("/proc/self/fd");
    // Reading the directory needs a file descriptor. If none is left, try every number.
    let limit = getrlimit(Resource::Nofile).current.filter(|_| entries.is_err());
    let listed = entries
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    listed.chain(0..limit.unwrap_or(0).min(1 << 20) as RawFd)
}

fn list_inheritable_fds() -> Vec<RawFd> {
    list_fds().filter(|&raw_fd| is_inheritable(raw_fd)).collect()
}
