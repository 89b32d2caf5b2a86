//! Peers may write attached memory at any time, so it is never a slice.

use farside::{Buffer, Region, Result, Window};

fn borrow_region(region: &Region<Buffer<u8>>) -> &[u8] {
    region
}

fn index_region(region: &mut Region<Buffer<u8>>) {
    region[0] = 1;
}

fn use_borrow_after_attach(window: &Window, buffer: Buffer<u8>) -> Result<u8> {
    let slice: &[u8] = &buffer;
    let _region = window.attach(buffer)?;
    Ok(slice[0])
}

fn main() {}
