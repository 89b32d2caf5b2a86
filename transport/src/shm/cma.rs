//! The process of a local peer: detection of its exit, and cross-memory attach (CMA).
//!
//! `process_vm_readv` and `process_vm_writev` take a pid, which the kernel reuses once the peer has
//! exited. So each call accesses the peer's [`IdentityPage`] first. The kernel resolves the pid
//! once for a call and stops at the first fault, so a process without that page is never accessed.
//!
//! That page adds a tenth to the time of a 16 KiB read. A read can be undone, so after the first it
//! omits the page while the peer's [`LivenessLock`] is held, and checks that lock again afterward.

use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::{self, NonNull};

use bytemuck::{Pod, Zeroable};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, geteuid, pidfd_open};
use socket2::Socket;

use super::liveness::LivenessLock;
use crate::connect::generate_random_bytes;
use crate::{Context, DestinationBuffer, Error, ErrorKind, Result, SourceBuffer, Span};

/// The identity page has a word that peers read, and then one that they overwrite.
const WORD_LEN: usize = size_of::<u64>();

/// The address of a process's identity page, and the nonce in it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Identity {
    address: u64,
    nonce: u64,
}

/// A page at a random address, which neither another process nor a forked child has.
pub(super) struct IdentityPage {
    start: NonNull<u64>,
    nonce: u64,
}

// SAFETY: it owns the mapping, and this process does not access it after `new`.
unsafe impl Send for IdentityPage {}

impl IdentityPage {
    pub(super) fn new() -> Result<Self> {
        let [hint, nonce]: [u64; 2] = bytemuck::cast(generate_random_bytes::<{ 2 * WORD_LEN }>()?);
        // The stack is at the top of the address space, whose width varies. The kernel maps
        // nothing by itself in the second quarter.
        let quarter = (&raw const hint).addr().next_power_of_two() / 4;
        let hint = (quarter + hint as usize % quarter) & !(rustix::param::page_size() - 1);
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: without `MAP_FIXED` no mapping is replaced. The new one is writable and aligned.
        unsafe {
            let hint = ptr::without_provenance_mut(hint);
            let start = libc::mmap(hint, 2 * WORD_LEN, protection, flags, -1, 0);
            let Some(start) = NonNull::new(start).filter(|_| start != libc::MAP_FAILED) else {
                return Err(std::io::Error::last_os_error()).context("map a page");
            };
            libc::madvise(start.as_ptr(), 2 * WORD_LEN, libc::MADV_DONTFORK);
            start.cast().write(nonce);
            Ok(Self { start: start.cast(), nonce })
        }
    }

    pub(super) fn get_identity(&self) -> Identity {
        Identity { address: self.start.addr().get() as u64, nonce: self.nonce }
    }
}

impl Drop for IdentityPage {
    fn drop(&mut self) {
        // SAFETY: `new` mapped these bytes, and nothing refers to them.
        unsafe { libc::munmap(self.start.as_ptr().cast(), 2 * WORD_LEN) };
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Read,
    Write,
}

pub(super) struct Process {
    /// `None` if CMA is unavailable: the peer is in another PID namespace, or a call was denied.
    pid: Option<Pid>,
    /// Readable once the process has exited, even if a child made by a raw `clone` holds its
    /// socket.
    pub(super) pidfd: Option<OwnedFd>,
    /// From the peer's `Setup` message.
    pub(super) identity: Option<Identity>,
    /// Whether a read has found the nonce, which shows that `pid` is the peer's while that lives.
    is_pid_verified: bool,
}

impl Process {
    /// Returns the process at the other end of `socket`, which must run as the same user.
    pub(super) fn from_peer_credentials(socket: &Socket) -> Result<Self> {
        // rustix's wrapper cannot express the zero that stands for another PID namespace.
        let mut peer = libc::ucred { pid: 0, uid: !0, gid: !0 };
        let (value, mut len) = ((&raw mut peer).cast(), size_of_val(&peer) as libc::socklen_t);
        // SAFETY: the pointer and the length describe `peer`.
        unsafe {
            libc::getsockopt(
                socket.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERCRED,
                value,
                &mut len,
            )
        };
        if peer.uid != geteuid().as_raw() {
            let message =
                format_args!("the peer runs as user {}, not as this rank's user", peer.uid);
            return Err(Error::new(ErrorKind::Protocol, message));
        }
        let pid = Pid::from_raw(peer.pid);
        let pidfd = pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        Ok(Self { pid, pidfd, identity: None, is_pid_verified: false })
    }

    pub(super) fn invalidate(&mut self) {
        *self = Self { pid: None, pidfd: None, identity: None, is_pid_verified: false };
    }

    /// Whether the process has exited, or `None` if that cannot be determined now. `socket` is the
    /// connection to it.
    pub(super) fn has_exited(&self, socket: &Socket) -> Option<bool> {
        let pidfd = self.pidfd.as_ref().map(|pidfd| PollFd::new(pidfd, PollFlags::IN));
        let mut exit_fds = [pidfd.unwrap_or_else(|| PollFd::new(socket, PollFlags::RDHUP))];
        let ready_count = retry_on_intr(|| poll(&mut exit_fds, Some(&Timespec::default())));
        ready_count.ok().map(|ready_count| ready_count > 0)
    }

    /// Tries a read, and returns "on", or "off" with the remedy.
    pub(super) fn describe_cma(&mut self) -> &'static str {
        let (address, mut byte) = (self.identity.map_or(0, |identity| identity.address), [0u8]);
        // SAFETY: `byte` is writable.
        if unsafe { self.cma_copy(Direction::Read, Span::of_mut(&mut byte), address) } {
            return "on";
        }
        "off: large heap messages are slower; the ranks need one PID namespace, a Yama ptrace_scope \
         below 2, and a seccomp filter that allows process_vm_readv"
    }

    /// Copies the peer's memory at `address` to `destination`. Returns whether it succeeded.
    pub(super) fn read(
        &mut self,
        liveness: &LivenessLock,
        destination: DestinationBuffer<'_>,
        address: u64,
    ) -> bool {
        let local = destination.as_span();
        // SAFETY: `destination` is writable, as both calls require.
        unsafe {
            self.try_read_fast(|| liveness.is_held(), local, address)
                || self.cma_copy(Direction::Read, local, address)
        }
    }

    /// Reads without the identity page. Returns whether it has read all bytes from a live peer.
    ///
    /// # Safety
    /// `local` must be writable.
    unsafe fn try_read_fast(&self, is_alive: impl Fn() -> bool, local: Span, address: u64) -> bool {
        let Some(pid) = self.pid.filter(|_| self.is_pid_verified && is_alive()) else {
            return false;
        };
        let [local_part, remote_part] = [local.start().cast(), address as *mut _]
            .map(|iov_base| libc::iovec { iov_base, iov_len: local.len() });
        // SAFETY: `local` is writable, and the kernel checks the rest.
        let result =
            unsafe { libc::process_vm_readv(pid.as_raw_pid(), &local_part, 1, &remote_part, 1, 0) };
        let copied_len = result.max(0) as usize;
        if !is_alive() {
            // SAFETY: the kernel has just written these bytes, which may be another process's data.
            unsafe { local.start().write_bytes(0, copied_len) };
            return false;
        }
        copied_len == local.len()
    }

    /// Copies `source` to the peer's memory at `address`. Returns whether it succeeded. `socket` is
    /// the connection to the peer.
    ///
    /// # Safety
    /// The peer must keep `source.len()` bytes at `address` writable by this rank during the call.
    pub(super) unsafe fn write(
        &mut self,
        liveness: &LivenessLock,
        socket: &Socket,
        source: SourceBuffer<'_>,
        address: u64,
    ) -> bool {
        // A write cannot compare the nonce, and another process may have memory at that address.
        if !liveness.is_held() && self.has_exited(socket) != Some(false) {
            return false;
        }
        // SAFETY: `source` is readable, and the peer keeps the bytes at `address` writable.
        unsafe { self.cma_copy(Direction::Write, source.as_span(), address) }
    }

    /// # Safety
    /// For a read, `local` must be writable. For a write, it must be readable, and the peer must
    /// keep the bytes at `address` writable by this rank.
    unsafe fn cma_copy(&mut self, direction: Direction, mut local: Span, mut address: u64) -> bool {
        let (Some(pid), Some(identity)) = (self.pid, self.identity) else {
            return false;
        };
        let (system_call, word_address): (unsafe extern "C" fn(_, _, _, _, _, _) -> _, _) =
            match direction {
                Direction::Read => (libc::process_vm_readv, identity.address),
                Direction::Write => (libc::process_vm_writev, identity.address + WORD_LEN as u64),
            };
        let iovec = |iov_base, iov_len| libc::iovec { iov_base, iov_len };
        while !local.is_empty() {
            let mut word = identity.nonce;
            let local_parts =
                [iovec((&raw mut word).cast(), WORD_LEN), iovec(local.start().cast(), local.len())];
            let remote_parts =
                [iovec(word_address as *mut _, WORD_LEN), iovec(address as *mut _, local.len())];
            // SAFETY: `word` is a local, `local` is valid for `direction`, and the kernel checks
            // the rest.
            let result = unsafe {
                system_call(pid.as_raw_pid(), local_parts.as_ptr(), 2, remote_parts.as_ptr(), 2, 0)
            };
            let copied_len = (result.max(0) as usize).saturating_sub(WORD_LEN);
            if word != identity.nonce {
                // SAFETY: the kernel has just written these bytes, which are another process's
                // data.
                unsafe { local.start().write_bytes(0, copied_len) };
            }
            let is_transient =
                || std::io::Error::last_os_error().raw_os_error() == Some(libc::ENOMEM);
            if word != identity.nonce || (result < 0 && !is_transient()) {
                self.pid = None;
            }
            // A fault after the identity page concerns these bytes alone, as with device memory.
            if copied_len == 0 || self.pid.is_none() {
                return false;
            }
            self.is_pid_verified |= direction == Direction::Read;
            local = local.split(copied_len).1;
            address += copied_len as u64;
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use socket2::{Domain, Type};

    use super::*;

    /// Reads or writes one word of this process, as a peer with `identity` would. Returns the
    /// result, the local word that held 1, and the remote word that held 2.
    fn access_self(identity: Identity, direction: Direction) -> (bool, u64, u64) {
        let (socket, _other_end) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None).unwrap();
        let mut process = Process {
            identity: Some(identity),
            ..Process::from_peer_credentials(&socket).unwrap()
        };
        let (mut local, mut remote, liveness) = ([1u64], [2u64], LivenessLock::new());
        let (span, address) =
            (Span::of_mut(&mut local), remote.as_mut_ptr().expose_provenance() as u64);
        // SAFETY: both words are locals, and neither is borrowed.
        let is_copied = unsafe {
            match direction {
                Direction::Read => process.read(&liveness, DestinationBuffer::new(span), address),
                Direction::Write => {
                    process.write(&liveness, &socket, SourceBuffer::new(span), address)
                }
            }
        };
        (is_copied, local[0], remote[0])
    }

    #[test]
    fn fast_read_keeps_only_data_of_a_peer_that_is_alive_before_and_after() {
        let (socket, _other_end) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None).unwrap();
        let (mut process, remote) = (Process::from_peer_credentials(&socket).unwrap(), [2u64]);
        // SAFETY: the span is empty.
        let is_read = unsafe { process.try_read_fast(|| true, Span::EMPTY, 0) };
        assert!(!is_read, "the pid is unverified");
        process.is_pid_verified = true;
        let results = [0, 1, 2].map(|alive_check_count| {
            let (mut local, check_count) = ([1u64], std::cell::Cell::new(0));
            let is_alive = || check_count.replace(check_count.get() + 1) < alive_check_count;
            let (span, address) = (Span::of_mut(&mut local), Span::of(&remote).address());
            // SAFETY: `local` is not borrowed during the call.
            let is_read = unsafe { process.try_read_fast(is_alive, span, address) };
            (is_read, local[0])
        });
        assert_eq!(results, [(false, 1), (false, 0), (true, 2)]);
    }

    #[test]
    fn cma_accesses_only_the_process_with_the_identity_page() {
        let page = IdentityPage::new().unwrap();
        let identity = page.get_identity();
        assert_eq!(access_self(identity, Direction::Write), (true, 1, 1));
        assert_eq!(access_self(identity, Direction::Read), (true, 2, 2));

        let other_nonce = Identity { nonce: !identity.nonce, ..identity };
        assert_eq!(access_self(other_nonce, Direction::Read), (false, 0, 2));

        // The pid is valid and the pidfd is not readable, as if the pid were reused after the
        // check.
        drop(page);
        assert_eq!(access_self(identity, Direction::Read), (false, 1, 2));
        assert_eq!(access_self(identity, Direction::Write), (false, 1, 2));
    }
}
