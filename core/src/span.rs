use std::ptr::{self, NonNull};

/// Approximately the L3 cache size that is available to one core.
const MIN_NONTEMPORAL_LEN: usize = 32 << 20;

/// A raw byte slice: a pointer and a length with no lifetime, for the buffer of a pending
/// operation.
///
/// Creating one is safe. Code that reads or writes through it must ensure that the memory is valid.
#[doc(alias = "RawSlice")]
#[derive(Clone, Copy, Debug)]
pub struct Span {
    start: *mut u8,
    len: usize,
}

// SAFETY: a span is only an address; every access through it is `unsafe`.
unsafe impl Send for Span {}
// SAFETY: `&Span` exposes only the address and the length.
unsafe impl Sync for Span {}

impl Span {
    /// A span of length zero.
    pub const EMPTY: Self = Self::new(NonNull::dangling().as_ptr(), 0);

    /// The `len` bytes at `start`.
    #[inline]
    pub const fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    /// The bytes of `items`, for reading only.
    #[doc(alias = "from_slice")]
    #[inline]
    pub const fn of<T>(items: &[T]) -> Self {
        Self::new(items.as_ptr().cast_mut().cast(), size_of_val(items))
    }

    /// The bytes of `items`, for reading and writing.
    #[doc(alias = "from_mut_slice")]
    #[inline]
    pub const fn of_mut<T>(items: &mut [T]) -> Self {
        Self::new(items.as_mut_ptr().cast(), size_of_val(items))
    }

    /// The pointer to the first byte.
    #[inline]
    pub const fn start(self) -> *mut u8 {
        self.start
    }

    /// The address of the first byte, as it is sent to peers.
    #[inline]
    pub fn address(self) -> u64 {
        self.start.expose_provenance() as u64
    }

    /// The number of bytes.
    #[inline]
    pub const fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub const fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The subslice of `len` bytes at `offset`, or `None` if it is out of bounds.
    #[doc(alias = "subslice")]
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Option<Self> {
        (offset <= self.len && len <= self.len - offset)
            .then(|| Self::new(self.start.wrapping_add(offset), len))
    }

    /// Splits the span after `len` bytes. `len` is clamped to the span's length.
    #[inline]
    pub fn split(self, len: usize) -> (Self, Self) {
        let len = len.min(self.len);
        (Self::new(self.start, len), Self::new(self.start.wrapping_add(len), self.len - len))
    }

    /// The bytes as a slice.
    ///
    /// # Safety
    /// The bytes must stay readable and unchanged for `'a`.
    #[inline]
    pub unsafe fn bytes<'a>(self) -> &'a [u8] {
        // SAFETY: the caller guarantees that `len` bytes at `start` are readable and unchanged.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// Copies these bytes to `destination`.
    ///
    /// # Safety
    /// The span must be readable, and `destination` writable for as many bytes, without overlap.
    #[inline(always)]
    pub unsafe fn copy_to(self, destination: *mut u8) {
        // SAFETY: both ranges are valid and disjoint, and `copy_ends::<N>` gets `N <= len <= 2 *
        // N`.
        unsafe {
            // A call to memcpy costs as much as the rest of a small operation.
            match self.len {
                8..=16 => self.copy_ends::<8>(destination),
                17..=32 => self.copy_ends::<16>(destination),
                33..=64 => self.copy_ends::<32>(destination),
                4..=7 => self.copy_ends::<4>(destination),
                0 => {}
                len => crate::copy::copy_bytes(self.start, destination, len),
            }
        }
    }

    /// [`copy_to`](Span::copy_to), for a fragment of a transfer of `total_len` bytes. From 32 MiB,
    /// which exceeds the caches, it uses non-temporal stores, which are 25% faster.
    ///
    /// # Safety
    /// As for [`copy_to`](Span::copy_to).
    #[inline(always)]
    pub unsafe fn copy_part_to(self, destination: *mut u8, total_len: usize) {
        // SAFETY: the caller guarantees that both ranges are valid and disjoint.
        unsafe {
            if total_len >= MIN_NONTEMPORAL_LEN {
                crate::copy::copy_nontemporal(self.start, destination, self.len)
            } else {
                self.copy_to(destination)
            }
        }
    }

    /// Copies the first and the last `N` bytes, which covers any length from `N` to `2 * N`.
    ///
    /// # Safety
    /// As for [`copy_to`](Span::copy_to), and the span must have at least `N` bytes.
    #[inline]
    pub(crate) unsafe fn copy_ends<const N: usize>(self, destination: *mut u8) {
        let last = self.len - N;
        // SAFETY: `len >= N`, so both copies lie within the ranges that the caller guarantees.
        unsafe {
            ptr::copy_nonoverlapping(self.start, destination, N);
            ptr::copy_nonoverlapping(self.start.add(last), destination.add(last), N);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copy_to_writes_exactly_len_bytes() {
        let source: Vec<u8> = (1..=130).collect();
        for len in 0..source.len() {
            let mut copy = [0; 130];
            // SAFETY: both arrays hold `len` bytes.
            unsafe { Span::of(&source[..len]).copy_to(copy.as_mut_ptr()) };
            assert_eq!(copy[..len], source[..len]);
            assert!(copy[len..].iter().all(|&byte| byte == 0));
        }
    }

    #[test]
    fn parts_are_checked_without_overflow() {
        let span = Span::of(&[0u8; 8]);
        assert_eq!(span.part(8, 0).map(Span::len), Some(0));
        assert!(span.part(1, 8).is_none());
        assert!(span.part(2, usize::MAX).is_none());
    }
}
