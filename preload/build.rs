//! Sets the link options of the preload library.

fn main() {
    // Its constructor must register the fork handlers before another library's does.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,initfirst,-z,nodelete");
}
