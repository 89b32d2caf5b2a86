//! `fork` on a stack that is in the shared heap, such as a coroutine's. Parent and child would
//! share that stack until the child's fork handler has run.

use std::cell::Cell;
use std::mem::MaybeUninit;

use farside_core::memory::shared_heap::HEAP;
use farside_core::thread::with_signals_blocked;
use libc::pid_t;

use crate::{next, set_errno};

const STACK_LEN: usize = 1 << 20;

thread_local! {
    static RESULT: Cell<pid_t> = const { Cell::new(-1) };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fork() -> pid_t {
    // SAFETY: it has no precondition.
    let thread = unsafe { libc::pthread_self() };
    if HEAP.is_shared(thread as *const u8) {
        // The kernel and glibc would write the child's state into this thread's control block.
        set_errno(libc::ENOTSUP);
        return -1;
    }
    if HEAP.is_shared((&raw const thread).cast()) {
        // A signal must not find its alternate stack unused meanwhile.
        return with_signals_blocked(fork_on_private_stack);
    }
    // SAFETY: the caller meets its requirements.
    unsafe { next::fork() }
}

#[cold]
#[inline(never)]
fn fork_on_private_stack() -> pid_t {
    extern "C" fn run_fork() {
        // SAFETY: the caller of `fork` meets its requirements.
        RESULT.set(unsafe { next::fork() });
    }
    let (mut caller, mut callee) =
        (MaybeUninit::zeroed(), MaybeUninit::<libc::ucontext_t>::zeroed());
    let (caller, callee) = (caller.as_mut_ptr(), callee.as_mut_ptr());
    RESULT.set(-1);
    // SAFETY: both contexts and the stack stay valid until `run_fork` has returned to `caller`.
    unsafe {
        let stack = next::malloc(STACK_LEN);
        if !stack.is_null() && libc::getcontext(callee) == 0 {
            (*callee).uc_stack =
                libc::stack_t { ss_sp: stack.cast(), ss_flags: 0, ss_size: STACK_LEN };
            (*callee).uc_link = caller;
            libc::makecontext(callee, run_fork, 0);
            libc::swapcontext(caller, callee);
        }
        next::free(stack);
    }
    RESULT.get()
}
