//! Sets the soname that the standard ABI requires.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libmpi_abi.so.1");
    // `PMPI_Send` then calls this library's `MPI_Send`, not a profiler's.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic-functions");
    // Exit handlers and the shared heap may call into it after `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
