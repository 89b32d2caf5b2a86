//! `libfarside_heap.so`: the C allocation functions on the shared heap, for `LD_PRELOAD`.
//!
//! Each function has the contract of glibc's, and passes what the heap does not serve to the next
//! definition. The heap is enabled at start-up in a program that is linked to MPI, and otherwise
//! when it initializes Farside. So shells and tools that inherit `LD_PRELOAD` are unaffected.

mod fork;
mod next;

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use farside_core::memory::shared_heap::interface::{HeapInterface, LOCAL_INTERFACE};
use farside_core::memory::shared_heap::{HEAP, MIN_LEN};
use farside_core::{SharedHeap, Span};
use next::NextAllocator;

const MALLOC_ALIGNMENT: usize = 16;

static IS_ENABLED: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = initialize;

extern "C" fn initialize() {
    next::resolve_symbols();
    HEAP.install_fork_handlers();
    // SAFETY: the name ends with NUL. `dlerror` clears the error of a failed search.
    let (symbol, _) =
        unsafe { (libc::dlsym(libc::RTLD_DEFAULT, c"MPI_Init".as_ptr()), libc::dlerror()) };
    if !symbol.is_null() {
        farside_enable_shared_heap_1();
    }
    // C guarantees this value at the start of `main`.
    set_errno(0);
}

#[unsafe(no_mangle)]
extern "C" fn farside_enable_shared_heap_1() -> &'static HeapInterface {
    // Before an OpenMP runtime binds this thread to one of the process's CPUs.
    HEAP.initialize();
    IS_ENABLED.store(true, Relaxed);
    &LOCAL_INTERFACE
}

fn set_errno(value: c_int) {
    // SAFETY: the pointer is to this thread's `errno`.
    unsafe { *libc::__errno_location() = value };
}

/// Returns `None` if the next allocator must serve the request, or reject its arguments.
#[inline]
fn allocate(len: usize, alignment: usize, is_zeroed: bool) -> Option<*mut u8> {
    IS_ENABLED
        .load(Relaxed)
        .then(|| HEAP.allocate(Layout::from_size_align(len, alignment).ok()?, is_zeroed))?
}

#[unsafe(no_mangle)]
unsafe extern "C" fn malloc(len: usize) -> *mut c_void {
    #[inline(never)]
    extern "C" fn allocate_large(len: usize) -> *mut u8 {
        // SAFETY: any length is valid.
        allocate(len, MALLOC_ALIGNMENT, false).unwrap_or_else(|| unsafe { next::malloc(len) })
    }
    // SAFETY: any length is valid.
    let data = if len < MIN_LEN { unsafe { next::malloc(len) } } else { allocate_large(len) };
    data.cast()
}

#[unsafe(no_mangle)]
extern "C" fn calloc(count: usize, len: usize) -> *mut u8 {
    let data = count.checked_mul(len).and_then(|len| allocate(len, MALLOC_ALIGNMENT, true));
    // SAFETY: any lengths are valid.
    data.unwrap_or_else(|| unsafe { next::calloc(count, len) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn free(data: *mut c_void) {
    #[inline(never)]
    unsafe extern "C" fn free_within_bounds(data: *mut u8) {
        // SAFETY: `data` is allocated, by the heap if that contains it.
        unsafe { if HEAP.contains(data) { HEAP.free(data) } else { next::free(data) } }
    }
    let data = data.cast::<u8>();
    // SAFETY: `data` is null or allocated.
    unsafe { if HEAP.may_contain(data) { free_within_bounds(data) } else { next::free(data) } }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn realloc(data: *mut c_void, len: usize) -> *mut c_void {
    let data = data.cast::<u8>();
    // SAFETY: `data` is null or allocated. The layouts have the alignment of `malloc`.
    unsafe {
        if !HEAP.contains(data) && (len < MIN_LEN || !IS_ENABLED.load(Relaxed)) {
            return next::realloc(data, len).cast();
        }
        if data.is_null() {
            return malloc(len);
        }
        if len == 0 {
            HEAP.free(data);
            return null_mut();
        }
        if Layout::from_size_align(len, MALLOC_ALIGNMENT).is_err() {
            set_errno(libc::ENOMEM);
            return null_mut();
        }
        let layout = Layout::from_size_align_unchecked(malloc_usable_size(data), MALLOC_ALIGNMENT);
        SharedHeap::with_fallback(NextAllocator).realloc(data, layout, len).cast()
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_memalign(result: *mut *mut u8, alignment: usize, len: usize) -> c_int {
    let data = (alignment >= size_of::<usize>()).then(|| allocate(len, alignment, false)).flatten();
    // SAFETY: `result` is writable.
    unsafe {
        let Some(data) = data else { return next::posix_memalign(result, alignment, len) };
        result.write(data);
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn aligned_alloc(alignment: usize, len: usize) -> *mut u8 {
    // SAFETY: it checks its arguments.
    allocate(len, alignment, false)
        .unwrap_or_else(|| unsafe { next::aligned_alloc(alignment, len) })
}

#[unsafe(no_mangle)]
extern "C" fn memalign(alignment: usize, len: usize) -> *mut u8 {
    // SAFETY: it checks its arguments.
    allocate(len, alignment, false).unwrap_or_else(|| unsafe { next::memalign(alignment, len) })
}

#[unsafe(no_mangle)]
extern "C" fn valloc(len: usize) -> *mut u8 {
    memalign(get_page_size(), len)
}

#[unsafe(no_mangle)]
extern "C" fn pvalloc(len: usize) -> *mut u8 {
    valloc(len.checked_next_multiple_of(get_page_size()).unwrap_or(usize::MAX))
}

fn get_page_size() -> usize {
    // SAFETY: it has no precondition.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn malloc_usable_size(data: *mut u8) -> usize {
    // SAFETY: `data` is null or allocated, by the heap if that contains it.
    unsafe {
        if HEAP.contains(data) { HEAP.get_usable_len(data) } else { next::malloc_usable_size(data) }
    }
}

#[unsafe(no_mangle)]
extern "C" fn malloc_trim(padding: usize) -> c_int {
    // SAFETY: any padding is valid.
    c_int::from(HEAP.trim()) | unsafe { next::malloc_trim(padding) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn madvise(start: *mut u8, len: usize, advice: c_int) -> c_int {
    if advice == libc::MADV_HUGEPAGE {
        HEAP.request_huge_pages(Span::new(start, len));
    }
    let is_discard =
        matches!(advice, libc::MADV_DONTNEED | libc::MADV_DONTNEED_LOCKED | libc::MADV_FREE);
    // SAFETY: the caller owns the pages, and with such advice gives up their contents.
    unsafe {
        if is_discard && HEAP.discard(Span::new(start, len)) {
            return 0;
        }
        next::madvise(start, len, advice)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mprotect(start: *mut u8, len: usize, protection: c_int) -> c_int {
    HEAP.record_protection(start);
    // SAFETY: the caller meets its requirements.
    unsafe { next::mprotect(start, len, protection) }
}
