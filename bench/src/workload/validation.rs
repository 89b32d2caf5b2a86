//! Validation of the transferred data.

use farside::{Error, ErrorKind, Result};

const WORD: usize = size_of::<u64>();

/// Writes `value` to both ends of `bytes`, or as much of it as fits.
#[inline(always)]
pub(super) fn write_marker(bytes: &mut [u8], value: u64) {
    let Some(last) = bytes.last_chunk_mut() else { return write_short_marker(bytes, value) };
    *last = value.to_le_bytes();
    bytes[..WORD].copy_from_slice(&value.to_le_bytes());
}

#[inline(never)]
fn write_short_marker(bytes: &mut [u8], value: u64) {
    bytes.iter_mut().zip(value.to_le_bytes()).for_each(|(destination, byte)| *destination = byte);
}

#[inline(always)]
pub(super) fn check_marker(bytes: &[u8], value: u64) -> Result<()> {
    match bytes.split_first_chunk() {
        Some((&first, remaining)) => {
            check_value(u64::from_le_bytes(first), value)?;
            remaining
                .last_chunk()
                .map_or(Ok(()), |&last| check_value(u64::from_le_bytes(last), value))
        }
        None => {
            let actual = bytes.iter().rfold(0, |actual, &byte| actual << 8 | u64::from(byte));
            check_value(actual, value & !(u64::MAX << (8 * bytes.len())))
        }
    }
}

#[inline(always)]
pub(super) fn check_value(actual: u64, expected: u64) -> Result<()> {
    if actual == expected { Ok(()) } else { Err(validation_error(actual, expected)) }
}

#[cold]
fn validation_error(actual: u64, expected: u64) -> Error {
    Error::new(
        ErrorKind::Protocol,
        format_args!("data validation failed: received {actual}, expected {expected}"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marker_of_any_length_distinguishes_consecutive_values() {
        for len in 1..40 {
            let mut bytes = vec![0; len];
            write_marker(&mut bytes, 0x1234_5678_9abc);
            assert!(check_marker(&bytes, 0x1234_5678_9abc).is_ok());
            assert!(check_marker(&bytes, 0x1234_5678_9abd).is_err());
        }
    }
}
