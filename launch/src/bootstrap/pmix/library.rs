//! The few calls of libpmix that a rank needs. The library keeps one connection for the process.

use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};

use farside_core::dlopen::{c_str_to_string, declare_functions};
use farside_core::thread::{spawn, with_signals_blocked};
use farside_core::{Error, ErrorKind, Result};

use super::sys::*;
use crate::FailureSink;

/// The rank under which job-level values are stored.
pub(super) const PMIX_RANK_WILDCARD: pmix_rank_t = u32::MAX - 1;

declare_functions!(Functions from "libpmix.so.2" {
    PMIx_Init: fn(*mut pmix_proc_t, *mut pmix_info_t, usize) -> pmix_status_t;
    PMIx_Finalize: fn(*const pmix_info_t, usize) -> pmix_status_t;
    PMIx_Abort: fn(c_int, *const c_char, *mut pmix_proc_t, usize) -> pmix_status_t;
    PMIx_Put: fn(pmix_scope_t, *const c_char, *mut pmix_value_t) -> pmix_status_t;
    PMIx_Commit: fn() -> pmix_status_t;
    PMIx_Fence_nb: fn(*const pmix_proc_t, usize, *const pmix_info_t, usize, pmix_op_cbfunc_t, *mut c_void) -> pmix_status_t;
    PMIx_Get: fn(*const pmix_proc_t, *const c_char, *const pmix_info_t, usize, *mut *mut pmix_value_t) -> pmix_status_t;
    PMIx_Register_event_handler: fn(*mut pmix_status_t, usize, *mut pmix_info_t, usize, pmix_notification_fn_t, pmix_hdlr_reg_cbfunc_t, *mut c_void) -> pmix_status_t;
    PMIx_Error_string: fn(pmix_status_t) -> *const c_char;
});

/// The job's namespace and the callback. It is static because an event handler gets no context.
static FAILURE_CALLBACK: Mutex<Option<(pmix_nspace_t, Arc<FailureSink>)>> = Mutex::new(None);

#[derive(Clone, Copy)]
pub(super) struct Library {
    functions: Functions,
    process: pmix_proc_t,
}

impl Library {
    pub(super) fn connect() -> Result<Self> {
        let functions = Functions::load().map_err(|cause| {
            let message = format_args!(
                "the launcher uses PMIx, but libpmix cannot be loaded: {cause}; install it on every node (`apt install libpmix2` or `dnf install pmix`), or add a directory with libpmix.so.2 to LD_LIBRARY_PATH. It need not be the launcher's own: Open MPI 4 with its bundled PMIx installs none"
            );
            Error::new(ErrorKind::Unavailable, message)
        })?;
        let mut library = Self { functions, process: pmix_proc_t::default() };
        // SAFETY: `library.process` is writable, and no info array is passed.
        let status = with_signals_blocked(|| unsafe {
            (functions.PMIx_Init)(&mut library.process, ptr::null_mut(), 0)
        });
        library.check_status(status, "connect to the launcher").map(|()| library)
    }

    pub(super) fn rank(&self) -> pmix_rank_t {
        self.process.rank
    }

    pub(super) fn check_status(&self, status: pmix_status_t, action: &str) -> Result<()> {
        if status == PMIX_SUCCESS as pmix_status_t {
            return Ok(());
        }
        // SAFETY: `PMIx_Error_string` returns a static string for any status.
        let cause = unsafe { c_str_to_string((self.functions.PMIx_Error_string)(status)) };
        Err(Error::new(ErrorKind::Protocol, format_args!("PMIx cannot {action}: {cause}")))
    }

    pub(super) fn put_and_commit(&self, key: &CStr, string: &str) -> Result<()> {
        let string =
            CString::new(string).map_err(|cause| Error::new(ErrorKind::InvalidInput, cause))?;
        let mut value =
            pmix_value_t { type_: PMIX_STRING as pmix_data_type_t, ..Default::default() };
        value.data.string = string.as_ptr().cast_mut();
        // SAFETY: the library copies the key and the string.
        unsafe {
            self.check_status(
                (self.functions.PMIx_Put)(PMIX_GLOBAL as pmix_scope_t, key.as_ptr(), &mut value),
                "put a value",
            )?;
            self.check_status((self.functions.PMIx_Commit)(), "commit")
        }
    }

    /// Starts a fence that collects every rank's values. The channel delivers its status.
    pub(super) fn start_fence(&self) -> Receiver<pmix_status_t> {
        type PendingFence = (pmix_info_t, Sender<pmix_status_t>);
        unsafe extern "C" fn on_fence_complete(status: pmix_status_t, pending: *mut c_void) {
            // SAFETY: `pending` is from `Box::into_raw` below, and this is called once.
            let _ = unsafe { Box::from_raw(pending.cast::<PendingFence>()) }.1.send(status);
        }
        let (mut collect, (sender, receiver)) = (pmix_info_t::default(), channel());
        collect
            .key
            .iter_mut()
            .zip(PMIX_COLLECT_DATA)
            .for_each(|(destination, &source)| *destination = source as c_char);
        (collect.value.type_, collect.value.data.flag) = (PMIX_BOOL as pmix_data_type_t, true);
        let pending: *mut PendingFence = Box::into_raw(Box::new((collect, sender)));
        // SAFETY: the info stays allocated until the callback, which follows only `PMIX_SUCCESS`.
        unsafe {
            match (self.functions.PMIx_Fence_nb)(
                ptr::null(),
                0,
                &raw const (*pending).0,
                1,
                Some(on_fence_complete),
                pending.cast(),
            ) {
                0 => {}
                PMIX_OPERATION_SUCCEEDED => on_fence_complete(0, pending.cast()),
                failure => on_fence_complete(failure, pending.cast()),
            }
        }
        receiver
    }

    /// Returns a string value, or a 32-bit integer value in decimal.
    pub(super) fn get_value(&self, rank: pmix_rank_t, key: &CStr) -> Result<String> {
        let mut value = ptr::null_mut();
        // SAFETY: on success the value and its string come from `malloc`, and are the caller's.
        unsafe {
            let status = (self.functions.PMIx_Get)(
                &pmix_proc_t { rank, ..self.process },
                key.as_ptr(),
                ptr::null(),
                0,
                &mut value,
            );
            self.check_status(status, &format!("get {}", key.to_string_lossy()))?;
            let pmix_value_t { type_, data } = value.as_ref().copied().unwrap_or_default();
            free(value.cast());
            match type_.into() {
                PMIX_INT => Ok(data.integer.to_string()),
                PMIX_UINT32 => Ok(data.uint32.to_string()),
                PMIX_STRING => Ok((c_str_to_string(data.string), free(data.string.cast())).0),
                other => Err(Error::new(
                    ErrorKind::Protocol,
                    format_args!("PMIx returned a value of the unexpected type {other}"),
                )),
            }
        }
    }

    /// If the launcher sends no failure events or rejects the handler, `callback` is never called.
    pub(super) fn register_failure_callback(&self, callback: FailureSink) {
        static CODES: [pmix_status_t; 3] =
            [PMIX_ERR_PROC_ABORTED, PMIX_ERR_PROC_ABORTED_BY_SIG, PMIX_ERR_PROC_TERM_WO_SYNC];
        unsafe extern "C" fn on_registered(_: pmix_status_t, _: usize, _: *mut c_void) {}
        *FAILURE_CALLBACK.lock().unwrap_or_else(PoisonError::into_inner) =
            Some((self.process.nspace, Arc::new(callback)));
        let (codes, register) =
            (CODES.as_ptr().cast_mut(), self.functions.PMIx_Register_event_handler);
        // SAFETY: the codes are static, and only read.
        unsafe {
            register(
                codes,
                CODES.len(),
                ptr::null_mut(),
                0,
                Some(on_failure),
                Some(on_registered),
                ptr::null_mut(),
            )
        };
    }

    pub(super) fn abort(&self, code: u8) {
        // SAFETY: the message ends with a NUL, and an empty process array selects the whole job.
        unsafe {
            (self.functions.PMIx_Abort)(
                code.into(),
                c"the job was aborted".as_ptr(),
                ptr::null_mut(),
                0,
            )
        };
    }

    /// # Safety
    /// No other call may follow.
    pub(super) unsafe fn finalize(&self) {
        // SAFETY: `PMIx_Init` has succeeded, and the caller guarantees that no call follows.
        unsafe { (self.functions.PMIx_Finalize)(ptr::null(), 0) };
        *FAILURE_CALLBACK.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

unsafe extern "C" fn on_failure(
    _: usize,
    _: pmix_status_t,
    _: *const pmix_proc_t,
    infos: *mut pmix_info_t,
    count: usize,
    _: *mut pmix_info_t,
    _: usize,
    done: pmix_event_notification_cbfunc_fn_t,
    token: *mut c_void,
) {
    // SAFETY: `infos` has `count` elements until `done` is called, and `type_` tags each union.
    unsafe {
        for pmix_info_t { key, value, .. } in (0..count).map(|index| &*infos.add(index)) {
            if CStr::from_ptr(key.as_ptr()).to_bytes_with_nul() == PMIX_EVENT_AFFECTED_PROC
                && u32::from(value.type_) == PMIX_PROC
                && let Some(failed) = value.data.proc_.as_ref()
                && let Some((namespace, callback)) =
                    &*FAILURE_CALLBACK.lock().unwrap_or_else(PoisonError::into_inner)
                && CStr::from_ptr(namespace.as_ptr()) == CStr::from_ptr(failed.nspace.as_ptr())
            {
                // The callback may run a waker that drops the world, and this thread cannot
                // finalize.
                let (callback, rank) = (Arc::clone(callback), failed.rank as usize);
                let _ = spawn("farside failure", move || callback(rank));
            }
        }
        done.inspect(|done| done(0, ptr::null_mut(), 0, None, ptr::null_mut(), token));
    }
}
