//! Prefetch hints. They are valid for any address.

use crate::Span;

macro_rules! prefetch {
    ($address:ident, x86_64: $x86_64:literal, aarch64: $aarch64:literal) => {
        // SAFETY: a prefetch never faults, and changes nothing that a program can see.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!($x86_64, in(reg) $address, options(nostack, readonly, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!($aarch64, in(reg) $address, options(nostack, readonly, preserves_flags));
        }
    };
}

/// Prefetches the cache line at `address` in exclusive state.
#[inline]
pub fn prefetch_for_write<T>(address: *const T) {
    prefetch!(address, x86_64: "prefetchw [{}]", aarch64: "prfm pstl1keep, [{}]");
}

/// Prefetches the cache line at `address` for reading.
#[inline]
pub fn prefetch_for_read<T>(address: *const T) {
    prefetch!(address, x86_64: "prefetcht0 [{}]", aarch64: "prfm pldl1keep, [{}]");
}

/// Maps the pages of `span` writable, to avoid page faults. Before Linux 5.14 this does nothing.
#[cold]
pub fn prefault_pages(span: Span) {
    let page_offset = span.start().addr() % rustix::param::page_size();
    // SAFETY: `MADV_POPULATE_WRITE` changes no contents, and fails for unmapped addresses.
    unsafe {
        libc::madvise(
            span.start().wrapping_sub(page_offset).cast(),
            span.len() + page_offset,
            libc::MADV_POPULATE_WRITE,
        )
    };
}
