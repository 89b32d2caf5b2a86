//! The inner loops that copy between a layout's blocks and packed memory.
//!
//! Each loop selects its copy instruction once, by block length. `GATHER` copies towards the packed
//! memory, and its opposite from it.

use std::mem::{MaybeUninit, transmute_copy};

use smallvec::SmallVec;

use super::cursor::{Chunk, Cursor, Grouping, MAX_FIELDS};
use super::strided::Strided;
use super::{Layout, Pairs};
use crate::Span;
use crate::prefetch::{prefetch_for_read, prefetch_for_write};

/// An array of small elements is copied field by field, this many elements at a time: enough to
/// amortize the selection of a loop, and few enough to stay in the L1 cache between fields.
const TILE_LEN: usize = 64;
/// Scalars are copied in groups that fill one cache line of packed memory.
const GROUP_LEN: usize = 64;
/// How far ahead the loops for scalars prefetch: in packed bytes, and in scattered blocks. With
/// eight or more accesses per cache line, the CPU itself keeps too few misses in flight.
const PACKED_PREFETCH_DISTANCE: usize = 512;
const BLOCK_PREFETCH_DISTANCE: usize = 16;

/// What one store writes. On x86-64, the compiler would split an array into scalar stores.
#[cfg(target_arch = "x86_64")]
type Vector = std::arch::x86_64::__m128i;
#[cfg(not(target_arch = "x86_64"))]
type Vector = [u64; 2];

/// Copies between the next `packed.len()` bytes of `cursor` in `memory`, and `packed`.
///
/// # Safety
/// The source bytes must be readable, the destination bytes writable, and the two disjoint.
#[inline(always)]
pub(super) unsafe fn copy_packed<const GATHER: bool>(
    cursor: &mut Cursor,
    memory: *mut u8,
    mut packed: Span,
) {
    while let Some(chunk) = cursor.next_chunk(packed.len(), Grouping::Copy) {
        let (mut next, remaining) = (packed.start(), packed);
        packed = packed.split(chunk.packed_len()).1;
        // SAFETY: `chunk` is part of the caller's bytes, and is no longer than what remains of
        // `packed`.
        unsafe {
            match chunk {
                Chunk::Blocks(blocks) => copy_row::<GATHER>(memory, blocks, remaining),
                Chunk::Array(shape, element) => {
                    copy_array::<GATHER>(memory, shape, element, remaining)
                }
                Chunk::Indexed { base, list, indices, block_len: Some(len) } => {
                    let addresses = list.offsets()[indices].iter().map(|offset| {
                        let pair = [memory.wrapping_add(base + offset), next];
                        next = next.wrapping_add(len);
                        orient_pair::<GATHER, _>(pair)
                    });
                    copy_blocks(len, addresses);
                }
                Chunk::Indexed { base, list, indices, block_len: None } => {
                    let mut packed_start = list.get_packed_start(indices.start);
                    let offsets = &list.offsets()[indices.clone()];
                    for (offset, &packed_end) in offsets.iter().zip(&list.ends()[indices]) {
                        let len = packed_end - std::mem::replace(&mut packed_start, packed_end);
                        next = copy_block::<GATHER>(memory.wrapping_add(base + offset), len, next);
                    }
                }
            }
        }
    }
}

/// Converts `[unpacked, packed]` to `[source, destination]`.
#[inline]
fn orient_pair<const GATHER: bool, T>([unpacked, packed]: [T; 2]) -> [T; 2] {
    if GATHER { [unpacked, packed] } else { [packed, unpacked] }
}

/// Returns the end of the block in packed memory.
///
/// # Safety
/// As for [`copy_packed`], for `len` bytes at both addresses.
#[inline(always)]
pub(super) unsafe fn copy_block<const GATHER: bool>(
    start: *mut u8,
    len: usize,
    packed: *mut u8,
) -> *mut u8 {
    let [source, destination] = orient_pair::<GATHER, _>([start, packed]);
    // SAFETY: the caller guarantees that both ranges are valid and disjoint.
    unsafe { Span::new(source, len).copy_to(destination) };
    packed.wrapping_add(len)
}

/// # Safety
/// As for [`copy_packed`], for `blocks` and their packed length at the start of `packed`.
#[inline(always)]
unsafe fn copy_row<const GATHER: bool>(memory: *mut u8, mut blocks: Strided, mut packed: Span) {
    let (first, stride) = (memory.wrapping_add(blocks.offset), blocks.stride.cast_unsigned());
    let group_count = blocks.packed_len() / GROUP_LEN;
    // SAFETY: the groups are the first of `blocks`, and `copy_strided` gets the remaining ones.
    unsafe {
        let copied_count = match blocks.len {
            4 => copy_groups::<GATHER, 4, 4>(first, stride, packed, group_count),
            8 => copy_groups::<GATHER, 8, 2>(first, stride, packed, group_count),
            16 => copy_groups::<GATHER, 16, 1>(first, stride, packed, group_count),
            _ => 0,
        };
        packed = packed.split(blocks.take_head(copied_count).packed_len()).1;
        if blocks.count > 0 {
            copy_strided::<GATHER>(memory, blocks, packed.start(), blocks.len);
        }
    }
}

/// Copies `group_count` groups of blocks of `LEN` bytes, of which `LANES` fill a [`Vector`]. Returns
/// the number of blocks. It prefetches only inside `packed`, since a peer may be using what follows.
///
/// # Safety
/// As for [`copy_packed`], for those blocks from `block` on and the start of `packed`.
#[inline(always)]
unsafe fn copy_groups<const GATHER: bool, const LEN: usize, const LANES: usize>(
    mut block: *mut u8,
    stride: usize,
    packed: Span,
    group_count: usize,
) -> usize {
    const { assert!(LEN * LANES == size_of::<Vector>()) };
    for group_offset in (0..group_count).map(|index| index * GROUP_LEN) {
        let group = packed.start().wrapping_add(group_offset);
        let (packed_distance, block_distance) =
            match group_offset + PACKED_PREFETCH_DISTANCE < packed.len() {
                true => (PACKED_PREFETCH_DISTANCE, stride.wrapping_mul(BLOCK_PREFETCH_DISTANCE)),
                false => (0, 0),
            };
        if GATHER {
            prefetch_for_write(group.wrapping_add(packed_distance));
            for index in 0..GROUP_LEN / size_of::<Vector>() {
                // Wider stores let the store buffer span more cache lines. A block may contain
                // uninitialized padding.
                let mut lanes = [MaybeUninit::<[u8; LEN]>::uninit(); LANES];
                for lane in &mut lanes {
                    // SAFETY: `block` is the next of the caller's blocks.
                    *lane = unsafe { block.cast::<MaybeUninit<[u8; LEN]>>().read() };
                    block = block.wrapping_add(stride);
                }
                // SAFETY: `lanes` has the size of a `Vector`, and `group` is within `packed`.
                unsafe {
                    group
                        .cast::<MaybeUninit<Vector>>()
                        .add(index)
                        .write_unaligned(transmute_copy(&lanes))
                };
            }
        } else {
            prefetch_for_read(group.wrapping_add(packed_distance));
            for index in 0..GROUP_LEN / LEN {
                prefetch_for_write(block.wrapping_add(block_distance));
                // SAFETY: `block` is the next of the caller's blocks, and `group` is within `packed`.
                unsafe { block.copy_from_nonoverlapping(group.add(index * LEN), LEN) };
                block = block.wrapping_add(stride);
            }
        }
    }
    group_count * (GROUP_LEN / LEN)
}

/// # Safety
/// As for [`copy_packed`], for `blocks` and as many blocks at `packed_stride` from `packed`.
#[inline(always)]
unsafe fn copy_strided<const GATHER: bool>(
    memory: *mut u8,
    blocks: Strided,
    packed: *mut u8,
    packed_stride: usize,
) {
    let starts = orient_pair::<GATHER, _>([memory.wrapping_add(blocks.offset), packed]);
    let pairs = Pairs {
        first: starts.map(|start| Span::new(start, blocks.len)),
        count: blocks.count,
        strides: orient_pair::<GATHER, _>([blocks.stride.cast_unsigned(), packed_stride]),
    };
    // SAFETY: `pairs` describes exactly the caller's blocks.
    unsafe { pairs.copy() }
}

/// # Safety
/// As for [`copy_packed`], for the elements of `shape` and their packed length at the start of
/// `packed`.
#[inline(never)]
unsafe fn copy_array<const GATHER: bool>(
    memory: *mut u8,
    mut shape: Strided,
    element: &Layout,
    mut packed: Span,
) {
    if let Some(row) = element.as_strided_blocks()
        && row.count >= shape.count.min(MAX_FIELDS)
    {
        for index in 0..shape.count {
            let blocks = Strided { offset: shape.offset_of(index) + row.offset, ..row };
            // SAFETY: `blocks` is element `index` of `shape`, and `packed` starts with its packed bytes.
            unsafe { copy_row::<GATHER>(memory, blocks, packed) };
            packed = packed.split(shape.len).1;
        }
        return;
    }
    let (mut fields, mut min_offset) = (SmallVec::<_, MAX_FIELDS>::new(), usize::MAX);
    element.for_each_block(|offset, len| {
        fields.push((offset, len));
        min_offset = min_offset.min(offset);
    });
    // If destination elements may overlap, the last in packed order must be written last.
    let may_reorder = GATHER || shape.stride.unsigned_abs() >= element.extent() - min_offset;
    while shape.count > 0 {
        let tile = shape.take_head(shape.count.min(if may_reorder { TILE_LEN } else { 1 }));
        let mut next = packed.start();
        for &(offset, len) in &fields {
            let blocks = Strided { offset: tile.offset + offset, len, ..tile };
            // SAFETY: `blocks` is one field of each element of `tile`, and `next` is the packed
            // address of that field in the first element.
            unsafe {
                match tile.count {
                    1 => _ = copy_block::<GATHER>(memory.wrapping_add(blocks.offset), len, next),
                    _ => copy_strided::<GATHER>(memory, blocks, next, tile.len),
                }
            }
            next = next.wrapping_add(len);
        }
        packed = packed.split(tile.packed_len()).1;
    }
}

/// Copies `len` bytes for each `[source, destination]`. Up to 64 bytes, that is one or two moves of
/// a constant size.
///
/// # Safety
/// Each source must be readable, and each destination writable and disjoint from its source.
#[inline(always)]
pub(super) unsafe fn copy_blocks(len: usize, addresses: impl Iterator<Item = [*mut u8; 2]>) {
    macro_rules! select_loop {
        ($($exact:literal),*; $($lens:pat => $half:literal),*) => {
            match len {
                $($exact => for [source, destination] in addresses {
                    source.copy_to_nonoverlapping(destination, $exact);
                },)*
                $($lens => for [source, destination] in addresses {
                    Span::new(source, len).copy_ends::<$half>(destination);
                },)*
                _ => for [source, destination] in addresses {
                    crate::copy::copy_bytes(source, destination, len);
                },
            }
        };
    }
    // SAFETY: the caller guarantees `len` bytes at each address, and `copy_ends::<N>` is selected
    // only for `N <= len <= 2 * N`.
    unsafe {
        select_loop!(1, 2, 4, 8, 16; 3 => 2, 5..=7 => 4, 9..=15 => 8, 17..=32 => 16, 33..=64 => 32)
    }
}
