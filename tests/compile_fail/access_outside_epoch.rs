//! Remote memory can be accessed only through an open epoch.

use farside::{Address, Result, Window};

fn put_without_lock(window: &Window, address: Address) -> Result<()> {
    window.put(&[1u8], address)
}

fn put_after_unlock(window: &Window, address: Address) -> Result<()> {
    let epoch = window.lock_shared(1)?;
    epoch.unlock()?;
    epoch.put(&[1u8], address)
}

fn put_while_unlocking(window: &Window, address: Address) -> Result<()> {
    let epoch = window.lock_shared(1)?;
    let _unlock = epoch.iunlock();
    epoch.put(&[1u8], address)
}

fn main() {}
