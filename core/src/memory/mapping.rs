use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::null_mut;

use super::check_address_space_limit;
use crate::{Context, Result, Span};

/// The length of a transparent huge page where the base page has 4 KiB.
pub(super) const HUGE_PAGE_LEN: usize = 2 << 20;

/// A mapping of a whole segment, which forked children do not inherit.
pub struct Mapping(Span);

impl Mapping {
    /// Maps all of `file`. If it consists of whole huge pages, the mapping is aligned to them.
    pub fn from_file(file: &OwnedFd) -> Result<Self> {
        let len = rustix::fs::fstat(file).context("read the size of shared memory")?.st_size;
        check_address_space_limit(len as u64)?;
        let mapping = Self::reserve(len as usize).context("map shared memory")?;
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        let (start, len) = (mapping.0.start().cast(), mapping.0.len());
        // SAFETY: it replaces only the reservation, which `mapping` owns.
        check_mapped(unsafe { libc::mmap(start, len, protection, flags, file.as_raw_fd(), 0) })
            .context("map shared memory")?;
        mapping.set_inheritable(false).context("set MADV_DONTFORK on shared memory")?;
        Ok(mapping)
    }

    /// Inaccessible address space. The kernel itself aligns a `memfd` only if `shmem_enabled` is
    /// set.
    fn reserve(len: usize) -> io::Result<Self> {
        let padding = if len.is_multiple_of(HUGE_PAGE_LEN) { HUGE_PAGE_LEN } else { 0 };
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the kernel chooses an unused range.
        let start = unsafe { libc::mmap(null_mut(), len + padding, libc::PROT_NONE, flags, -1, 0) };
        let reservation = Span::new(check_mapped(start)?, len + padding);
        let (head, remaining) = reservation.split(start.addr().wrapping_neg() % padding.max(1));
        let (aligned, tail) = remaining.split(len);
        drop((Self(head), Self(tail)));
        Ok(Self(aligned))
    }

    /// # Safety
    /// `span` must be mapped for the life of the process, and the result must never be dropped.
    pub(super) unsafe fn from_span(span: Span) -> Self {
        Self(span)
    }

    /// A second, readable mapping of the same file, for which no descriptor is needed.
    pub(super) fn duplicate(&self) -> io::Result<Self> {
        let (start, len) = (self.0.start().cast(), self.0.len());
        // SAFETY: with an old length of zero, the existing mapping does not change.
        let duplicate = unsafe { libc::mremap(start, 0, len, libc::MREMAP_MAYMOVE) };
        Ok(Self(Span::new(check_mapped(duplicate)?, len)))
    }

    /// Replaces the pages of `mappings` by zeroed ones that no other process maps. Pointers into
    /// them stay valid.
    ///
    /// # Errors
    /// If the system cannot provide that much memory. No mapping has then changed.
    pub fn make_private(mappings: &mut [&mut Self]) -> io::Result<()> {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let replacements = mappings.iter().map(|mapping| {
            // SAFETY: the kernel chooses an unused range.
            let start =
                unsafe { libc::mmap(null_mut(), mapping.0.len(), protection, flags, -1, 0) };
            Ok(Self(Span::new(check_mapped(start)?, mapping.0.len())))
        });
        let replacements = replacements.collect::<io::Result<Vec<_>>>()?;
        for (mapping, replacement) in mappings.iter().zip(replacements) {
            let (source, len) = (replacement.0.start().cast(), replacement.0.len());
            let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
            // SAFETY: `replacement` owns the source range, and `mapping` the destination range.
            check_mapped(unsafe { libc::mremap(source, len, len, flags, mapping.0.start()) })?;
            std::mem::forget(replacement);
        }
        Ok(())
    }

    /// Sets whether `fork` copies the mapping.
    pub(super) fn set_inheritable(&self, is_inheritable: bool) -> io::Result<()> {
        let advice = if is_inheritable { libc::MADV_DOFORK } else { libc::MADV_DONTFORK };
        // SAFETY: neither advice changes the contents.
        unsafe { self.advise(&(0..self.0.len()), advice) }
    }

    /// Calls `madvise` for the pages at `offsets`.
    ///
    /// # Safety
    /// If `advice` discards data, nothing may depend on the contents of those pages.
    pub(super) unsafe fn advise(&self, offsets: &Range<usize>, advice: i32) -> io::Result<()> {
        let pages = self.0.part(offsets.start, offsets.len()).ok_or(io::ErrorKind::InvalidInput)?;
        // SAFETY: the pages are in the mapping, and the caller permits the effect of `advice`.
        match unsafe { libc::madvise(pages.start().cast(), pages.len(), advice) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// For each page at `offsets`, whether it is in RAM.
    pub(super) fn query_residency(
        &self,
        offsets: &Range<usize>,
    ) -> Option<impl Iterator<Item = bool> + use<>> {
        let pages = self.0.part(offsets.start, offsets.len())?;
        let mut flags = vec![0u8; pages.len().div_ceil(rustix::param::page_size())];
        // SAFETY: `flags` has one byte for each page.
        let status =
            unsafe { libc::mincore(pages.start().cast(), pages.len(), flags.as_mut_ptr()) };
        (status == 0).then(|| flags.into_iter().map(|flags| flags & 1 != 0))
    }

    /// The mapped bytes.
    #[inline]
    pub fn span(&self) -> Span {
        self.0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            // SAFETY: this value owns the range.
            unsafe { libc::munmap(self.0.start().cast(), self.0.len()) };
        }
    }
}

fn check_mapped(start: *mut libc::c_void) -> io::Result<*mut u8> {
    if start == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(start.cast()) }
}
