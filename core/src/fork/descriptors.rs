//! File descriptors that a forked child does not inherit. Linux has no `FD_CLOFORK`.
//!
//! Peers detect a rank's failure when its connections close and new ones are refused. A child's
//! copy of a socket would delay both for as long as the child runs.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

type RegistryGuard = MutexGuard<'static, BTreeSet<RawFd>>;

static REGISTRY: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    /// Set while this thread forks. It has no destructor, so a thread that is exiting can fork too.
    static FORK_GUARD: Cell<Option<ManuallyDrop<RegistryGuard>>> = const { Cell::new(None) };
}

/// A socket that only this process holds. In a forked child, its descriptor refers to an
/// unconnected socket.
pub struct CloseOnFork<T: AsFd>(ManuallyDrop<T>);

impl<T: AsFd> CloseOnFork<T> {
    /// Registers a socket that is open already.
    pub fn new(socket: T) -> Self {
        super::install_handlers();
        Self::register(socket, &mut lock_registry())
    }

    /// Registers the socket that `open` returns, before another thread can fork. `open` must not
    /// block.
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        super::install_handlers();
        let mut registry = lock_registry();
        open().map(|socket| Self::register(socket, &mut registry))
    }

    fn register(socket: T, registry: &mut RegistryGuard) -> Self {
        registry.insert(socket.as_fd().as_raw_fd());
        Self(ManuallyDrop::new(socket))
    }

    /// Returns the socket, which children inherit from now on.
    pub fn into_inner(self) -> T {
        let mut wrapper = ManuallyDrop::new(self);
        lock_registry().remove(&wrapper.as_fd().as_raw_fd());
        // SAFETY: `wrapper` is neither used again nor dropped.
        unsafe { ManuallyDrop::take(&mut wrapper.0) }
    }
}

impl<T: AsFd> Deref for CloseOnFork<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsFd> AsFd for CloseOnFork<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<T: AsFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        let mut registry = lock_registry();
        registry.remove(&self.as_fd().as_raw_fd());
        // SAFETY: the socket is not used again. It is closed under the lock, so no child gets a
        // copy.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

fn lock_registry() -> RegistryGuard {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn lock_for_fork() {
    FORK_GUARD.set(Some(ManuallyDrop::new(lock_registry())));
}

pub(super) fn unlock_in_parent() {
    drop(FORK_GUARD.take().map(ManuallyDrop::into_inner));
}

/// The numbers stay in use, so that an owner that the child drops closes no other file.
pub(super) fn close_in_child() {
    let Some(mut registry) = FORK_GUARD.take().map(ManuallyDrop::into_inner) else { return };
    // The child may reuse the numbers and fork again. Forgetting the set avoids the allocator.
    let numbers = ManuallyDrop::new(std::mem::take(&mut *registry));
    // SAFETY: the child has one thread, and each number belongs to a `CloseOnFork`, whose owner
    // finds an open descriptor there afterwards. Closing first frees a slot under `RLIMIT_NOFILE`.
    unsafe {
        for &number in numbers.iter() {
            libc::close(number);
            let placeholder =
                libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
            if placeholder >= 0 && placeholder != number {
                libc::dup3(placeholder, number, libc::O_CLOEXEC);
                libc::close(placeholder);
            }
        }
    }
}
