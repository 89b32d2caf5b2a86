use crate::{Context, Result};

/// `N` bytes from the kernel's cryptographic random number generator.
pub fn generate_random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).context("get random bytes")?;
    Ok(bytes)
}
