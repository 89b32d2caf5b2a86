//! The definitions that this library's symbols hide: glibc's, or those of another allocator.

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};

/// Defines a function for each signature, which calls the next definition of that symbol. It
/// returns the value after `else` if there is none, or if `dlsym` itself is the caller.
macro_rules! define_forwarders {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty, else $default:expr;)*) => {
        /// Each points to a function of that signature: at first, to one that resolves it.
        struct Functions {
            $($name: AtomicPtr<c_void>,)*
        }

        static FUNCTIONS: Functions = Functions {
            $($name: {
                unsafe extern "C" fn call_unresolved($($argument: $type),*) -> $result {
                    // SAFETY: the caller meets the C function's requirements.
                    if resolve_symbols() { unsafe { $name($($argument),*) } } else { $default }
                }
                AtomicPtr::new(call_unresolved as *mut c_void)
            },)*
        };

        /// Returns whether this call was the first. That is no later than this library's
        /// constructor, so the process has one thread.
        pub(crate) fn resolve_symbols() -> bool {
            static HAS_STARTED: AtomicBool = AtomicBool::new(false);
            if HAS_STARTED.swap(true, Relaxed) {
                return false;
            }
            $(
                let name = concat!(stringify!($name), "\0").as_ptr().cast();
                // SAFETY: `name` ends with NUL.
                let function = unsafe { libc::dlsym(libc::RTLD_NEXT, name) };
                if !function.is_null() {
                    FUNCTIONS.$name.store(function, Relaxed);
                }
            )*
            true
        }

        $(
            #[inline]
            pub(crate) unsafe fn $name($($argument: $type),*) -> $result {
                type Function = unsafe extern "C" fn($($type),*) -> $result;
                let function = FUNCTIONS.$name.load(Relaxed);
                // SAFETY: `function` has this type, and the caller meets its requirements.
                unsafe { std::mem::transmute::<*mut c_void, Function>(function)($($argument),*) }
            }
        )*
    };
}

define_forwarders! {
    fn malloc(len: usize) -> *mut u8, else null_mut();
    fn calloc(count: usize, len: usize) -> *mut u8, else null_mut();
    fn realloc(data: *mut u8, len: usize) -> *mut u8, else null_mut();
    fn free(data: *mut u8) -> (), else ();
    fn posix_memalign(result: *mut *mut u8, alignment: usize, len: usize) -> c_int, else libc::ENOMEM;
    fn aligned_alloc(alignment: usize, len: usize) -> *mut u8, else null_mut();
    fn memalign(alignment: usize, len: usize) -> *mut u8, else null_mut();
    fn malloc_usable_size(data: *mut u8) -> usize, else 0;
    fn malloc_trim(padding: usize) -> c_int, else 0;
    fn madvise(start: *mut u8, len: usize, advice: c_int) -> c_int, else -1;
    fn mprotect(start: *mut u8, len: usize, protection: c_int) -> c_int, else -1;
    fn fork() -> libc::pid_t, else -1;
}

/// The next `malloc`, for layouts with at most its alignment.
pub(crate) struct NextAllocator;

// SAFETY: the C functions have the same contracts, and this crate passes no greater alignment.
unsafe impl GlobalAlloc for NextAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: any length is valid.
        unsafe { malloc(layout.size()) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: any length is valid.
        unsafe { calloc(1, layout.size()) }
    }

    unsafe fn realloc(&self, data: *mut u8, _: Layout, len: usize) -> *mut u8 {
        // SAFETY: `data` is from this allocator.
        unsafe { realloc(data, len) }
    }

    unsafe fn dealloc(&self, data: *mut u8, _: Layout) {
        // SAFETY: `data` is from this allocator.
        unsafe { free(data) }
    }
}
