//! C libraries that are loaded at run time, so that the program starts without them.

use std::ffi::{CStr, c_char, c_void};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::{Error, ErrorKind, Result};

/// Declares a table of function pointers, and its `load`. If the library has symbol versions, each
/// function is bound to the version whose structures the bindings describe.
#[macro_export]
macro_rules! declare_functions {
    ($table:ident from $file:literal {
        $($name:ident $(@ $version:literal)?: fn($($argument:ty),*) $(-> $result:ty)?;)*
    }) => {
        #[derive(Clone, Copy)]
        pub(super) struct $table {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            fn load() -> $crate::Result<Self> {
                let library = $crate::dlopen::DynamicLibrary::open($file)?;
                Ok(Self {
                    // SAFETY: the signature is the header's for that version.
                    $($name: unsafe { library.get_function(concat!(stringify!($name), "\0"), None$(.or(Some($version)))?) }?,)*
                })
            }
        }
    };
}
pub use declare_functions;

/// A library that is never unloaded: its providers start threads and register exit handlers.
pub struct DynamicLibrary {
    file: &'static str,
    handle: *mut c_void,
}

impl DynamicLibrary {
    /// Loads `file` with `dlopen`.
    ///
    /// # Errors
    /// `Unavailable`, with the text of `dlerror`.
    pub fn open(file: &'static str) -> Result<Self> {
        // SAFETY: the libraries that Farside loads have initializers that may run at any time.
        match unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) } {
            Ok(library) => Ok(Self { file, handle: library.into_raw() }),
            // Only the error's source has the text of `dlerror`.
            Err(cause) => Err(Error::new(
                ErrorKind::Unavailable,
                std::error::Error::source(&cause).unwrap_or(&cause),
            )),
        }
    }

    /// Looks up the function `name`, in `version` if that is given.
    ///
    /// # Errors
    /// `Unavailable` if the library has no such symbol.
    ///
    /// # Safety
    /// `name` must end with a NUL, and `F` must be a function pointer with the symbol's signature.
    pub unsafe fn get_function<F>(&self, name: &str, version: Option<&CStr>) -> Result<F> {
        // SAFETY: `handle` is never closed, and both strings end with a NUL.
        let address = unsafe {
            match version {
                Some(version) => libc::dlvsym(self.handle, name.as_ptr().cast(), version.as_ptr()),
                None => libc::dlsym(self.handle, name.as_ptr().cast()),
            }
        };
        if address.is_null() {
            let (file, name) = (self.file, name.trim_end_matches('\0'));
            let version = version.map_or(String::new(), |version| format!(" of {version:?}"));
            let message = format_args!("{file} is too old: it has no {name}{version}");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        // SAFETY: `address` is not null, and the caller guarantees that `F` is its pointer type.
        Ok(unsafe { std::mem::transmute_copy(&address) })
    }
}

/// Copies a C string. A null pointer gives an empty string.
///
/// # Safety
/// `string` must be null, or point to readable bytes that end with a NUL.
pub unsafe fn c_str_to_string(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: `string` is not null, so the caller guarantees that it ends with a NUL.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn open_error_includes_file_name_and_cause() {
        let error = DynamicLibrary::open("libabsent.so.9").err().unwrap().to_string();
        assert!(error.contains("libabsent.so.9") && error.contains("No such file"), "{error}");
    }
}
