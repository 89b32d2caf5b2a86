//! Process exit: handlers that run after the program's own, and an exit that runs none.
//!
//! A program may finalize in an `atexit` handler or a static destructor that it registered before
//! `init`, and an `atexit` handler of the library would run too early for that. So the handlers
//! here run from an ELF destructor, and `on_exit` only records the status. `exit` may be called
//! from a signal handler, so nothing on that path allocates or waits for a lock without a timeout.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, TryLockError};
use std::time::Duration;
use std::{process, ptr, thread};

use crate::stdio::flush_c_streams;

/// Each with the id of the process that registered it, since a forked child inherits the list.
static HANDLERS: Mutex<Vec<(u32, Arc<dyn ExitHandler>)>> = Mutex::new(Vec::new());
/// The process that registered a handler last. Any other must not even take the lock.
static PROCESS_ID: AtomicU32 = AtomicU32::new(0);
static EXIT_STATUS: AtomicU8 = AtomicU8::new(0);

/// Destructors with a lower priority number run later, and those up to 100 are reserved.
#[used]
#[unsafe(link_section = ".fini_array.00101")]
static DESTRUCTOR: extern "C" fn() = run_handlers;

#[cfg(target_env = "gnu")]
unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Work for process exit. Both methods must be async-signal-safe, and return in bounded time.
pub trait ExitHandler: Send + Sync {
    /// Called on every handler before the first `complete_exit`, so that several can work in
    /// parallel.
    fn start_exit(&self, _status: u8) {}

    /// Called in reverse order of registration.
    fn complete_exit(&self, status: u8);
}

/// Unregisters its handler when dropped.
pub struct ExitRegistration(Arc<dyn ExitHandler>);

impl ExitRegistration {
    /// Runs `handler` when this process, and not a forked child, calls `exit` or returns from
    /// `main`.
    pub fn new(handler: Arc<dyn ExitHandler>) -> Self {
        static INSTALLED: Once = Once::new();
        INSTALLED.call_once(install_status_recorder);
        lock_handlers().push((process::id(), Arc::clone(&handler)));
        PROCESS_ID.store(process::id(), Relaxed);
        Self(handler)
    }
}

impl Drop for ExitRegistration {
    fn drop(&mut self) {
        lock_handlers().retain(|(_, handler)| !Arc::ptr_eq(handler, &self.0));
    }
}

fn lock_handlers() -> MutexGuard<'static, Vec<(u32, Arc<dyn ExitHandler>)>> {
    HANDLERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Without glibc's `on_exit`, every status counts as 0.
fn install_status_recorder() {
    // The reference makes the linker include the destructor.
    let destructor = *std::hint::black_box(&DESTRUCTOR);
    let mut object = MaybeUninit::<libc::Dl_info>::uninit();
    // `dlclose` would leave `on_exit` with a dangling pointer, so a shared object is kept loaded.
    // SAFETY: `object` is read only if `dladdr` has filled it, and `RTLD_NOLOAD` runs no code.
    unsafe {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        if libc::dladdr(destructor as *const c_void, object.as_mut_ptr()) != 0
            && libc::dlopen(object.assume_init().dli_fname, flags).is_null()
        {
            // It is the executable. The program must not find this error later.
            libc::dlerror();
        }
    }
    #[cfg(target_env = "gnu")]
    {
        extern "C" fn record_status(status: c_int, _: *mut c_void) {
            EXIT_STATUS.store(status as u8, Relaxed);
        }
        // SAFETY: `record_status` stays loaded, and ignores its argument.
        unsafe { on_exit(record_status, ptr::null_mut()) };
    }
}

extern "C" fn run_handlers() {
    let (process_id, status) = (process::id(), EXIT_STATUS.load(Relaxed));
    if PROCESS_ID.load(Relaxed) != process_id {
        return;
    }
    let Some(handlers) = lock_with_timeout(&HANDLERS) else { return };
    let iter_handlers =
        || handlers.iter().rev().filter(|entry| entry.0 == process_id).map(|entry| &entry.1);
    iter_handlers().for_each(|handler| handler.start_exit(status));
    iter_handlers().for_each(|handler| handler.complete_exit(status));
}

/// For an [`ExitHandler`]: makes the process exit with status 1. With glibc the remaining
/// destructors run first, since a handler that is registered by a destructor runs after all of
/// them.
pub(crate) fn override_exit_status() {
    extern "C" fn exit_with_failure(_: c_int, _: *mut c_void) {
        exit_after(1, flush_c_streams)
    }
    #[cfg(target_env = "gnu")]
    // SAFETY: `exit_with_failure` stays loaded, and ignores its argument.
    if unsafe { on_exit(exit_with_failure, ptr::null_mut()) } == 0 {
        return;
    }
    exit_with_failure(0, ptr::null_mut());
}

/// Times out after about a second: a signal handler may have interrupted the holder on this thread.
pub(crate) fn lock_with_timeout<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    for _ in 0..1000 {
        match mutex.try_lock() {
            Ok(guard) => return Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(1)),
        }
    }
    None
}

/// Gives `last_step` up to two seconds, then ends the process with `status` and runs no exit
/// handler. It works in a signal handler and in an exit handler.
pub fn exit_after(status: u8, last_step: impl FnOnce()) -> ! {
    extern "C" fn exit_on_timeout(_: c_int) {
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(EXIT_STATUS.load(Relaxed).into()) }
    }
    EXIT_STATUS.store(status, Relaxed);
    let mut mask = MaybeUninit::uninit();
    // SAFETY: `mask` is filled before it is read, and the handler is async-signal-safe.
    unsafe {
        libc::signal(libc::SIGALRM, exit_on_timeout as *const () as libc::sighandler_t);
        libc::sigfillset(mask.as_mut_ptr());
        libc::sigdelset(mask.as_mut_ptr(), libc::SIGALRM);
        libc::pthread_sigmask(libc::SIG_SETMASK, mask.as_ptr(), ptr::null_mut());
        libc::alarm(2);
    }
    last_step();
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status.into()) }
}
