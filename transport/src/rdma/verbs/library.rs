//! libibverbs, and ownership of its objects.

use std::fmt::Display;
use std::io;
use std::ptr::NonNull;
use std::sync::OnceLock;

use farside_core::dlopen::declare_functions;

use super::sys::*;
use crate::Result;
use crate::rdma::device_error;

declare_functions!(Library from "libibverbs.so.1" {
    ibv_get_device_list @ c"IBVERBS_1.1": fn(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list @ c"IBVERBS_1.1": fn(*mut *mut ibv_device);
    ibv_open_device @ c"IBVERBS_1.1": fn(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device @ c"IBVERBS_1.1": fn(*mut ibv_context) -> c_int;
    ibv_query_device @ c"IBVERBS_1.1": fn(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port @ c"IBVERBS_1.1": fn(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    _ibv_query_gid_table @ c"IBVERBS_1.11": fn(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
    ibv_query_pkey @ c"IBVERBS_1.1": fn(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    ibv_fork_init @ c"IBVERBS_1.1": fn() -> c_int;
    ibv_is_fork_initialized @ c"IBVERBS_1.13": fn() -> ibv_fork_status;
    ibv_alloc_pd @ c"IBVERBS_1.1": fn(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd @ c"IBVERBS_1.1": fn(*mut ibv_pd) -> c_int;
    ibv_reg_mr_iova2 @ c"IBVERBS_1.8": fn(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
    ibv_dereg_mr @ c"IBVERBS_1.1": fn(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel @ c"IBVERBS_1.0": fn(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel @ c"IBVERBS_1.0": fn(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq @ c"IBVERBS_1.1": fn(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq @ c"IBVERBS_1.1": fn(*mut ibv_cq) -> c_int;
    ibv_get_cq_event @ c"IBVERBS_1.1": fn(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events @ c"IBVERBS_1.1": fn(*mut ibv_cq, c_uint);
    ibv_create_srq @ c"IBVERBS_1.1": fn(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    ibv_destroy_srq @ c"IBVERBS_1.1": fn(*mut ibv_srq) -> c_int;
    ibv_create_qp @ c"IBVERBS_1.1": fn(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp @ c"IBVERBS_1.1": fn(*mut ibv_qp, *mut ibv_qp_attr, c_uint) -> c_int;
    ibv_destroy_qp @ c"IBVERBS_1.1": fn(*mut ibv_qp) -> c_int;
    ibv_get_async_event @ c"IBVERBS_1.1": fn(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event @ c"IBVERBS_1.1": fn(*mut ibv_async_event);
    ibv_wc_status_str @ c"IBVERBS_1.1": fn(ibv_wc_status) -> *const c_char;
    ibv_event_type_str @ c"IBVERBS_1.1": fn(ibv_event_type) -> *const c_char;
});

pub(super) fn load_library() -> Result<&'static Library> {
    static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
    let load = || Library::load().inspect(Library::enable_fork_protection);
    LIBRARY.get_or_init(load).as_ref().map_err(Clone::clone)
}

impl Library {
    /// On a kernel that does not copy pinned pages at `fork`, the parent's next write would move it
    /// to a new page, which the device does not see. That includes the provider's own queues, so
    /// the library must mark all pinned pages with `MADV_DONTFORK`. It refuses if the process has
    /// already pinned some.
    fn enable_fork_protection(&self) {
        if self.get_fork_status() == IBV_FORK_DISABLED {
            // SAFETY: `ibv_fork_init` has no preconditions.
            unsafe { (self.ibv_fork_init)() };
        }
    }

    pub(super) fn get_fork_status(&self) -> ibv_fork_status {
        // SAFETY: `ibv_is_fork_initialized` has no preconditions.
        unsafe { (self.ibv_is_fork_initialized)() }
    }
}

/// An object that is destroyed on drop. It must be dropped before its parents.
pub(super) struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl<T> Send for Owned<T> {}

impl<T> Owned<T> {
    /// Takes ownership of `created`. If it is null, `errno` must still say why `action` failed.
    ///
    /// # Safety
    /// `destroy` must be the function for such an object.
    pub(super) unsafe fn new(
        created: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        action: impl Display,
    ) -> Result<Self> {
        match NonNull::new(created) {
            Some(object) => Ok(Self { object, destroy }),
            None => Err(device_error(action, io::Error::last_os_error())),
        }
    }

    #[inline]
    pub(super) fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: `new` requires `destroy` to be the object's destructor. It fails only on a device
        // with a fatal error.
        unsafe { (self.destroy)(self.as_ptr()) };
    }
}

/// Converts the result of a call that returns an error number.
#[inline]
pub(super) fn check_errno(code: c_int, action: impl Display) -> Result<()> {
    if code == 0 {
        Ok(())
    } else {
        Err(device_error(action, io::Error::from_raw_os_error(code.abs())))
    }
}
