//! Bulk copies.

use std::ptr;

use crate::Span;
use crate::prefetch::prefetch_for_write;

/// glibc does not use `rep movsb` for shorter copies.
const MIN_REP_MOVSB_LEN: usize = 2048;
const TAIL_LEN: usize = 64;
const CACHE_LINE_LEN: usize = 64;
/// About as many lines as a core can have in flight.
const WRITE_PREFETCH_DISTANCE: usize = 16 * CACHE_LINE_LEN;

/// [`ptr::copy_nonoverlapping`], with workarounds for two slow cases of `rep movsb`.
///
/// glibc copies a few kilobytes or more with `rep movsb`. On some CPUs that runs at a tenth of its
/// speed when the two addresses differ modulo 32, as those of a `Vec` and a ring slot do. On others
/// it is faster than any loop, so that is measured. It also takes 100 ns longer if it ends at a page
/// that is not resident, as a block of library memory does, so the tail is copied separately.
///
/// # Safety
/// `source` must be readable and `destination` writable for `len` bytes, without overlap.
#[inline]
pub unsafe fn copy_bytes(source: *const u8, destination: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if len >= 1024
        && (source.addr() ^ destination.addr()) & 31 != 0
        && x86::is_misaligned_copy_slow()
    {
        // SAFETY: both ranges are valid and disjoint, `len >= 64`, and only a CPU with AVX2 is
        // reported as slow.
        return unsafe { x86::copy_cache_lines::<false>(source, destination, len) };
    }
    // SAFETY: the caller guarantees that both ranges are valid and disjoint, and each copy is within
    // their `len` bytes.
    unsafe {
        if len < MIN_REP_MOVSB_LEN {
            return ptr::copy_nonoverlapping(source, destination, len);
        }
        let head_len = len - TAIL_LEN;
        ptr::copy_nonoverlapping(source, destination, head_len);
        ptr::copy_nonoverlapping(source.add(head_len), destination.add(head_len), TAIL_LEN);
    }
}

/// [`copy_bytes`] with non-temporal stores, which bypass the cache, if the CPU has AVX2.
///
/// # Safety
/// As for [`copy_bytes`].
pub unsafe fn copy_nontemporal(source: *const u8, destination: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if len >= 64 && is_x86_feature_detected!("avx2") {
        // SAFETY: both ranges are valid and disjoint, `len >= 64`, and the CPU has AVX2.
        return unsafe { x86::copy_cache_lines::<true>(source, destination, len) };
    }
    // SAFETY: the caller guarantees that both ranges are valid and disjoint.
    unsafe { copy_bytes(source, destination, len) }
}

/// Copies `source` to the start of `destination`, whose lines it prefetches for writing. It
/// prefetches nothing beyond `destination`, which another core may be reading.
///
/// # Safety
/// `source` must be readable, and `destination` writable, at least as long and disjoint from it.
pub unsafe fn copy_with_write_prefetch(source: Span, destination: Span) {
    let prefetchable_len = destination.len().saturating_sub(WRITE_PREFETCH_DISTANCE);
    let line_count = source.len().min(prefetchable_len) / CACHE_LINE_LEN;
    let (head, tail) = source.split(line_count * CACHE_LINE_LEN);
    // SAFETY: `head` and `tail` are copied to their own offsets in `destination`, which is writable.
    unsafe {
        for offset in (0..line_count).map(|index| index * CACHE_LINE_LEN) {
            let line = destination.start().add(offset);
            prefetch_for_write(line.add(WRITE_PREFETCH_DISTANCE));
            ptr::copy_nonoverlapping(head.start().add(offset), line, CACHE_LINE_LEN);
        }
        tail.copy_to(destination.start().add(head.len()));
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;
    use std::hint::black_box;
    use std::sync::atomic::AtomicU8;
    use std::sync::atomic::Ordering::Relaxed;
    use std::time::{Duration, Instant};

    type CopyFn = unsafe fn(*const u8, *mut u8, usize);

    /// Beyond the length from which glibc uses `rep movsb`, and a multiple of the page size.
    const PROBE_LEN: usize = 12 << 10;
    const PROBE_MISALIGNMENT: usize = 16;
    const PROBE_REPETITION_COUNT: usize = 4;
    /// The slowdown is tenfold where it occurs, so this is far from both cases.
    const MIN_SLOWDOWN: u32 = 3;

    const UNMEASURED: u8 = 0;
    const FAST: u8 = 1;
    const SLOW: u8 = 2;
    /// Not a `LazyLock`, on which a child that was forked during the measurement would block.
    static MISALIGNED_COPY_SPEED: AtomicU8 = AtomicU8::new(UNMEASURED);

    /// Whether `copy_cache_lines` is available, and much faster than a misaligned `memcpy`.
    #[inline]
    pub(super) fn is_misaligned_copy_slow() -> bool {
        let speed = MISALIGNED_COPY_SPEED.load(Relaxed);
        speed == SLOW || (speed == UNMEASURED && measure_misaligned_copy())
    }

    /// Stores and returns whether a copy is slow with either sign of the misalignment.
    #[cold]
    fn measure_misaligned_copy() -> bool {
        // A copy may run inside the allocator's fork handler, or on a small stack.
        static mut MEMORY: [u8; 3 * PROBE_LEN] = [0; _];
        if MISALIGNED_COPY_SPEED.compare_exchange(UNMEASURED, FAST, Relaxed, Relaxed).is_err() {
            return false;
        }
        let first = (&raw mut MEMORY).cast::<u8>();
        let second = first.wrapping_add(PROBE_LEN + PROBE_MISALIGNMENT);
        let is_slow = is_x86_feature_detected!("avx2")
            && [(first, second), (second, first)].into_iter().any(|(source, destination)| {
                let [memcpy_time, loop_time] =
                    [std::ptr::copy_nonoverlapping::<u8> as CopyFn, copy_cache_lines::<false>].map(
                        |copy| {
                            // SAFETY: `MEMORY` has `PROBE_LEN` disjoint bytes at each pointer, only
                            // one thread ever gets here, and the CPU has AVX2.
                            measure_min_time(|| unsafe {
                                black_box(copy)(source, destination, PROBE_LEN)
                            })
                        },
                    );
                memcpy_time > loop_time * MIN_SLOWDOWN
            });
        MISALIGNED_COPY_SPEED.store(if is_slow { SLOW } else { FAST }, Relaxed);
        is_slow
    }

    fn measure_min_time(run: impl Fn()) -> Duration {
        (0..PROBE_REPETITION_COUNT).fold(Duration::MAX, |min_time, _| {
            let start_time = Instant::now();
            run();
            min_time.min(start_time.elapsed())
        })
    }

    /// Stores whole, aligned cache lines. It is assembly because the compiler would turn a loop
    /// back into `memcpy`.
    ///
    /// # Safety
    /// As for [`copy_bytes`](super::copy_bytes). Also, `len >= 64`, and the CPU must have AVX2.
    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn copy_cache_lines<const NONTEMPORAL: bool>(
        source: *const u8,
        destination: *mut u8,
        len: usize,
    ) {
        let first = destination.align_offset(64);
        let end = first + (len - first) / 64 * 64;
        macro_rules! copy_loop {
            ($store:literal, $fence:literal) => {
                asm!(
                    "2:",
                    "vmovdqu ymm0, [{source} + {offset}]",
                    "vmovdqu ymm1, [{source} + {offset} + 32]",
                    concat!($store, " [{destination} + {offset}], ymm0"),
                    concat!($store, " [{destination} + {offset} + 32], ymm1"),
                    "add {offset}, 64",
                    "cmp {offset}, {end}",
                    "jb 2b",
                    $fence,
                    source = in(reg) source,
                    destination = in(reg) destination,
                    offset = inout(reg) first => _,
                    end = in(reg) end,
                    out("ymm0") _,
                    out("ymm1") _,
                    options(nostack),
                )
            };
        }
        // SAFETY: the head, the tail and the aligned cache lines all lie within `len` bytes.
        unsafe {
            if first > 0 {
                std::ptr::copy_nonoverlapping(source, destination, 64);
            }
            if end < len {
                std::ptr::copy_nonoverlapping(source.add(len - 64), destination.add(len - 64), 64);
            }
            match (first < end, NONTEMPORAL) {
                (false, _) => {}
                (true, false) => copy_loop!("vmovdqa", ""),
                // Without the fence, a later store could be seen before these.
                (true, true) => copy_loop!("vmovntdq", "sfence"),
            }
            std::arch::x86_64::_mm256_zeroupper();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_copies_are_exact_at_every_alignment() {
        let source: Vec<u8> = (0..2300).map(|index| (index % 251) as u8 + 1).collect();
        #[cfg(target_arch = "x86_64")]
        let copy_cached =
            |source, destination, len| match len >= 64 && is_x86_feature_detected!("avx2") {
                // SAFETY: the loop below passes valid ranges, `len >= 64`, and the CPU has AVX2.
                true => unsafe { x86::copy_cache_lines::<false>(source, destination, len) },
                // SAFETY: the loop below passes valid and disjoint ranges.
                false => unsafe { copy_bytes(source, destination, len) },
            };
        #[cfg(not(target_arch = "x86_64"))]
        let copy_cached = copy_bytes;
        // SAFETY: the loop below passes valid and disjoint ranges.
        let copy_prefetched = |source: *const u8, destination, len| unsafe {
            copy_with_write_prefetch(Span::new(source.cast_mut(), len), Span::new(destination, len))
        };
        for function in
            [copy_bytes as unsafe fn(_, _, _), copy_nontemporal, copy_cached, copy_prefetched]
        {
            let lens = (0..200).chain(1020..1160).chain(2040..2060);
            for (len, offset) in lens.flat_map(|len| (0..64).map(move |offset| (len, offset))) {
                let mut copied = [0; 2300];
                // SAFETY: both arrays hold the range.
                unsafe { function(source[3..].as_ptr(), copied[offset..].as_mut_ptr(), len) };
                assert!(copied[offset..offset + len] == source[3..3 + len]);
                assert!(
                    copied[..offset].iter().chain(&copied[offset + len..]).all(|&byte| byte == 0)
                );
            }
        }
    }
}
