use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use farside_core::{Context, Result};

/// A level-triggered epoll set. Threads block on its file descriptor, never in `epoll_wait`.
pub struct Epoll(OwnedFd);

impl Epoll {
    /// An empty set.
    pub fn new() -> Result<Self> {
        epoll::create(CreateFlags::CLOEXEC).map(Self).context("create an epoll set")
    }

    /// Adds `source`, which [`poll_ready`](Epoll::poll_ready) then reports as `token`.
    pub fn add(&self, source: impl AsFd, token: u64, flags: EventFlags) -> Result<()> {
        epoll::add(&self.0, source, EventData::new_u64(token), flags).context("watch a descriptor")
    }

    /// Changes the token and the events of `source`, which must have been added.
    pub fn modify(&self, source: impl AsFd, token: u64, flags: EventFlags) {
        epoll::modify(&self.0, source, EventData::new_u64(token), flags)
            .expect("the descriptor was added");
    }

    /// Removes `source`. Closing it is not enough: a forked child may hold a copy of the
    /// descriptor.
    pub fn remove(&self, source: impl AsFd) {
        // Fails only if it was never added.
        let _ = epoll::delete(&self.0, source);
    }

    /// The tokens of up to 32 ready file descriptors. It does not block.
    pub fn poll_ready(&self) -> impl Iterator<Item = u64> + use<> {
        const MAX_EVENTS: usize = 32;
        let mut events = [MaybeUninit::uninit(); MAX_EVENTS];
        let (mut tokens, mut count) = ([0; MAX_EVENTS], 0);
        if let Ok((ready, _)) = epoll::wait(&self.0, &mut events, Some(&Timespec::default())) {
            count = ready.len();
            tokens.iter_mut().zip(ready).for_each(|(token, event)| *token = event.data.u64());
        }
        tokens.into_iter().take(count)
    }
}

impl AsFd for Epoll {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
