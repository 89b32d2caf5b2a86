//! Loading libfabric.

use std::ffi::CStr;
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::{io, ptr};

use farside_core::dlopen::{c_str_to_string, declare_functions};

use super::environment::{Platform, with_default_variables};
use super::sys::*;
use crate::rdma::device_error;
use crate::{Error, ErrorKind, Result};

/// The API version that the bindings describe. Later libraries are compatible with it.
pub(super) const VERSION: u32 = 1 << 16 | 17;
/// `FI_ERRNO_OFFSET`: libfabric's own error numbers start here; lower ones are `errno` values.
const ERRNO_OFFSET: c_int = 256;

declare_functions!(Library from "libfabric.so.1" {
    fi_getinfo @ c"FABRIC_1.3": fn(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info) -> c_int;
    fi_dupinfo @ c"FABRIC_1.3": fn(*const fi_info) -> *mut fi_info;
    fi_freeinfo @ c"FABRIC_1.3": fn(*mut fi_info);
    fi_fabric @ c"FABRIC_1.1": fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int;
    fi_strerror @ c"FABRIC_1.0": fn(c_int) -> *const c_char;
    fi_version @ c"FABRIC_1.0": fn() -> u32;
});

/// Loads and initializes libfabric once per process, for a job of `rank_count` ranks.
pub(super) fn load_library(rank_count: usize) -> Result<&'static Library> {
    static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
    let initialize = || {
        let library = with_saved_signal_handlers(Library::load)?;
        // SAFETY: `fi_version` has no preconditions.
        let version = unsafe { (library.fi_version)() };
        if version < VERSION {
            let message = format_args!("libfabric 1.{} is older than 1.17", version & 0xffff);
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        library.initialize(Platform::detect(), rank_count)?;
        Ok(library)
    };
    LIBRARY.get_or_init(initialize).as_ref().map_err(Clone::clone)
}

/// PSM, which libfabric may link, installs handlers for these signals when it is loaded.
fn with_saved_signal_handlers<R>(load: impl FnOnce() -> R) -> R {
    // SAFETY: each action is read by `sigaction`, and restored unchanged.
    unsafe {
        let actions = [SIGSEGV, SIGBUS, SIGILL, SIGABRT, SIGINT, SIGTERM].map(|signal| {
            let mut action = MaybeUninit::zeroed();
            sigaction(signal, ptr::null(), action.as_mut_ptr());
            (signal, action)
        });
        let loaded = load();
        for (signal, action) in actions {
            sigaction(signal, action.as_ptr(), ptr::null_mut());
        }
        loaded
    }
}

impl Library {
    /// The first call reads the variables. A nonexistent provider avoids a search for devices.
    pub(super) fn initialize(&self, platform: Platform, rank_count: usize) -> Result<()> {
        with_default_variables(&platform.list_library_defaults(rank_count), || {
            super::providers::list_providers(self, Some("none")).map(drop)
        })
    }

    /// Converts the result of a call that returns a negative error number.
    pub(super) fn check(&self, code: c_int, action: impl Display) -> Result<()> {
        if code >= 0 { Ok(()) } else { Err(self.make_error(-code, action)) }
    }

    pub(super) fn make_error(&self, number: c_int, action: impl Display) -> Error {
        let cause = match number {
            ..ERRNO_OFFSET => io::Error::from_raw_os_error(number),
            // SAFETY: `fi_strerror` returns a static string for any number.
            _ => io::Error::other(unsafe { c_str_to_string((self.fi_strerror)(number)) }),
        };
        device_error(action, cause)
    }
}

/// A copy of `text` that libfabric may free.
pub(super) fn duplicate_string(text: &CStr) -> *mut c_char {
    // SAFETY: a `CStr` is NUL-terminated.
    unsafe { strdup(text.as_ptr()) }
}
