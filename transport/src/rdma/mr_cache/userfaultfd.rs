//! A userfaultfd that only reports changes of the address space.
//!
//! Ranges are registered in write-protect mode, and no page is ever protected. So no page fault is
//! delivered, and none is delayed or fails, in user mode or in a system call.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use farside_core::CloseOnFork;
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_REGISTER, UFFDIO_UNREGISTER};

/// `WP_HUGETLBFS_SHMEM` is not used, but identifies the memory management of Linux 5.19, also in a
/// distribution's older kernel. Before it, a write after `mprotect` replaces a pinned page without
/// an event. Before 5.15, `query_range_state` can also miss one of two concurrent events.
const REQUIRED_FEATURES: u32 = UFFD_FEATURE_EVENT_UNMAP
    | UFFD_FEATURE_EVENT_REMOVE
    | UFFD_FEATURE_EVENT_REMAP
    | UFFD_FEATURE_PAGEFAULT_FLAG_WP
    | UFFD_FEATURE_WP_HUGETLBFS_SHMEM;
const EVENT_BATCH_LEN: usize = 16;

pub(super) struct Userfaultfd(CloseOnFork<OwnedFd>);

/// The result of [`Userfaultfd::query_range_state`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum RangeState {
    /// The range is within one registered VMA, and every earlier event has been read.
    Registered,
    /// It is not within one registered VMA.
    Unregistered,
    /// A thread is changing a registered range, which need not be this one.
    Changing,
}

impl Userfaultfd {
    pub(super) fn open() -> io::Result<Self> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | UFFD_USER_MODE_ONLY as i32;
        // SAFETY: the system call takes no pointer, and returns a new file descriptor or -1.
        let open = || unsafe {
            match libc::syscall(libc::SYS_userfaultfd, flags) {
                -1 => Err(io::Error::last_os_error()),
                fd => Ok(OwnedFd::from_raw_fd(fd as i32)),
            }
        };
        let userfaultfd = Self(CloseOnFork::open(open)?);
        let mut api =
            uffdio_api { api: UFFD_API.into(), features: REQUIRED_FEATURES.into(), ioctls: 0 };
        // SAFETY: `UFFDIO_API` takes a `uffdio_api`.
        unsafe { userfaultfd.call_ioctl(UFFDIO_API, &mut api) }?;
        // `query_range_state` relies on the order of the kernel's checks. This page of code is not registered.
        let page_size = rustix::param::page_size() as u64;
        let page = (Self::open as *const ()).addr() as u64 / page_size * page_size;
        match userfaultfd.query_range_state(&(page..page + page_size)) {
            RangeState::Unregistered => Ok(userfaultfd),
            _ => Err(io::Error::from_raw_os_error(libc::EINVAL)),
        }
    }

    /// Requests events for `pages`. It fails with `EBUSY` if another userfaultfd has any of them.
    pub(super) fn register(&self, pages: &Range<u64>) -> io::Result<()> {
        let (range, mode) = (encode_range(pages), UFFDIO_REGISTER_MODE_WP.into());
        // SAFETY: `UFFDIO_REGISTER` takes a `uffdio_register`, and does not change the memory.
        unsafe { self.call_ioctl(UFFDIO_REGISTER, &mut uffdio_register { range, mode, ioctls: 0 }) }
    }

    /// Ends the events for `pages`, unless they belong to another userfaultfd.
    pub(super) fn unregister(&self, pages: &Range<u64>) -> io::Result<()> {
        // Unlike `UFFDIO_REGISTER`, `UFFDIO_UNREGISTER` does not check the owner on all kernels.
        self.register(pages)?;
        // SAFETY: `UFFDIO_UNREGISTER` takes a `uffdio_range`, and does not change the memory.
        unsafe { self.call_ioctl(UFFDIO_UNREGISTER, &mut encode_range(pages)) }
    }

    /// Returns the state of `pages`, which were private anonymous memory when last seen.
    ///
    /// `UFFDIO_CONTINUE` does not apply to such memory, so it always fails: with `EAGAIN` from
    /// before a registered range changes until its event has been read, with `ENOENT` outside a
    /// registered VMA, and only then with `EINVAL`.
    pub(super) fn query_range_state(&self, pages: &Range<u64>) -> RangeState {
        let mut request = uffdio_continue { range: encode_range(pages), mode: 0, mapped: 0 };
        // SAFETY: `UFFDIO_CONTINUE` takes a `uffdio_continue`, and changes no page's content.
        let result = unsafe { self.call_ioctl(UFFDIO_CONTINUE, &mut request) };
        match result.err().and_then(|error| error.raw_os_error()) {
            Some(libc::EINVAL) => RangeState::Registered,
            Some(libc::EAGAIN) => RangeState::Changing,
            _ => RangeState::Unregistered,
        }
    }

    /// Reads a batch of events, which resumes the threads that caused them. Calls `on_change` for
    /// each range whose pages are unmapped, moved or discarded. It does not allocate.
    pub(super) fn read_events(&self, mut on_change: impl FnMut(Range<u64>)) -> io::Result<()> {
        let mut bytes = [0; EVENT_BATCH_LEN * size_of::<uffd_msg>()];
        let len = rustix::io::read(self, &mut bytes)?;
        for message in bytes[..len].as_chunks::<{ size_of::<uffd_msg>() }>().0 {
            // SAFETY: the chunk has the size of a `uffd_msg`, for whose fields any bits are valid.
            unsafe {
                let uffd_msg { event, arg, .. } = message.as_ptr().cast::<uffd_msg>().read();
                match event.into() {
                    UFFD_EVENT_REMAP => [arg.remap.from, arg.remap.to]
                        .into_iter()
                        .for_each(|start| on_change(start..start + arg.remap.len)),
                    _ => on_change(arg.remove.start..arg.remove.end),
                }
            }
        }
        Ok(())
    }

    /// Closes the userfaultfd without allocating or locking. Its number then refers to
    /// `replacement`, which must support no ioctl.
    pub(super) fn replace_with(&self, replacement: BorrowedFd) {
        // SAFETY: both descriptors are open, and `self` still owns an open one afterwards.
        unsafe { libc::dup3(replacement.as_raw_fd(), self.0.as_raw_fd(), libc::O_CLOEXEC) };
    }

    /// # Safety
    /// `request` must take a pointer to a `T`.
    unsafe fn call_ioctl<T>(&self, request: u32, argument: &mut T) -> io::Result<()> {
        // SAFETY: `argument` is valid for the call, and has the type that `request` takes.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), request as _, &raw mut *argument) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }
}

impl AsFd for Userfaultfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn encode_range(pages: &Range<u64>) -> uffdio_range {
    uffdio_range { start: pages.start, len: pages.end - pages.start }
}
