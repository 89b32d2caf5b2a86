//! The environment that loads the shared heap into a rank.

use std::env;
use std::ffi::{OsStr, OsString};

use farside::{Context, Error, ErrorKind, Result};

const LIBRARY_NAME: &str = "libfarside_heap.so";

/// Finds the library in this executable's installation or build directory, and returns the
/// variables to set.
pub(crate) fn list_preload_variables() -> Result<Vec<(&'static str, OsString)>> {
    let executable = env::current_exe().context("find the path of this executable")?;
    let (build_directory, prefix) = (executable.with_file_name(""), executable.ancestors().nth(2));
    let directories = [prefix.unwrap_or(&build_directory).join("lib"), build_directory];
    let Some(directory) = directories.iter().find(|path| path.join(LIBRARY_NAME).is_file()) else {
        let [first, second] = directories.each_ref().map(|path| path.display());
        let message = format_args!(
            "--shared-heap needs {LIBRARY_NAME} in {first} or {second}; install it with mpi/install, or use farside::SharedHeap in a Rust program"
        );
        return Err(Error::new(ErrorKind::Unavailable, message));
    };
    // A space separates the entries of LD_PRELOAD, but not those of LD_LIBRARY_PATH.
    Ok(if directory.as_os_str().as_encoded_bytes().contains(&b' ') {
        vec![prepend_entry("LD_PRELOAD", LIBRARY_NAME), prepend_entry("LD_LIBRARY_PATH", directory)]
    } else {
        vec![prepend_entry("LD_PRELOAD", directory.join(LIBRARY_NAME))]
    })
}

fn prepend_entry(name: &'static str, entry: impl AsRef<OsStr>) -> (&'static str, OsString) {
    let mut value = entry.as_ref().to_owned();
    if let Some(entries) = env::var_os(name).filter(|entries| !entries.is_empty()) {
        value.extend([OsStr::new(":"), &entries]);
    }
    (name, value)
}
