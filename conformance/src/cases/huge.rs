//! Lengths that do not fit in 32 bits. These cases need 9 GiB of memory.

use std::ops::Range;

use farside::{Result, World};

use crate::support::*;
use crate::{Case, case};

pub const CASES: &[Case] = &[
    case!(send_put_and_get_exceed_4_gib::<Heap>, 2, slow: true),
    case!(send_put_and_get_exceed_4_gib::<Library>, 2, slow: true),
];

/// A prime below the page size, so that every page has a marker, at a varying offset.
const MARKER_STRIDE: usize = 4093;
const MARKER_LEN: usize = 8;

/// Returns the ranges that carry a marker in `len` bytes. The last range ends at `len`.
fn list_marker_ranges(len: usize) -> impl Iterator<Item = Range<usize>> {
    let starts = (0..len - 2 * MARKER_LEN).step_by(MARKER_STRIDE).chain([len - MARKER_LEN]);
    starts.map(|start| start..start + MARKER_LEN)
}

/// Writes markers that differ for every offset and for every `step` below 4.
fn write_markers(bytes: &mut [u8], step: usize) {
    for (index, range) in list_marker_ranges(bytes.len()).enumerate() {
        fill_pattern(&mut bytes[range], 4 * index + step);
    }
}

#[track_caller]
fn verify_markers(bytes: &[u8], step: usize) {
    for (index, range) in list_marker_ranges(bytes.len()).enumerate() {
        verify_pattern(&bytes[range], 4 * index + step);
    }
}

fn send_put_and_get_exceed_4_gib<M: Memory>(world: World) -> Result<()> {
    let (window, len) = (world.dynamic_window()?, scale_count(1 << 32) + 1);
    let mut buffer = M::zeroed::<u8>(&world, len + 1);
    if world.rank() == 0 {
        write_markers(&mut buffer[..len], 0);
        world.send(&buffer[..len], 1, 0)?;

        let (address, epoch) = (recv_value(&world, 1, 0)?, window.lock_exclusive(1)?);
        epoch.get(&mut buffer[..len], address)?;
        verify_markers(&buffer[..len], 1);
        write_markers(&mut buffer[..len], 2);
        epoch.put(&buffer[..len], address)?;
        epoch.unlock()?;
        world.barrier()?;
    } else {
        assert_eq!(world.recv(&mut buffer, 0, 0)?.bytes, len);
        verify_markers(&buffer[..len], 0);

        write_markers(&mut buffer[..len], 1);
        let region = window.attach(buffer)?;
        world.send(&[region.address()], 0, 0)?;
        world.barrier()?;
        buffer = region.detach();
        verify_markers(&buffer[..len], 2);
    }
    assert_eq!(buffer[len], 0);
    window.free()
}
