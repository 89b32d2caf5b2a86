//! Segment lists and strides, in messages and in windows.

use farside::{ErrorKind, Layout, LayoutPart, Result, World};

use crate::support::*;
use crate::{Case, case};

pub const CASES: &[Case] = &[
    case!(messages_convert_between_any_two_layouts, 2),
    case!(puts_and_gets_convert_between_any_two_layouts, 2),
];

/// A layout of bytes, and the expected offset of each byte.
type LayoutWithOffsets = (Layout, Vec<usize>);

/// Returns layouts of `len` bytes, a multiple of 24: contiguous, small blocks, nested, irregular,
/// large blocks, and a struct whose larger member is an array in reverse order.
fn create_layouts(len: usize) -> Result<[LayoutWithOffsets; 6]> {
    let mut rng = fastrand::Rng::with_seed(len as u64);
    let mut boundaries: Vec<_> = (0..len / 40).map(|_| rng.usize(..len)).chain([0, len]).collect();
    boundaries.sort_unstable();
    let mut ranges: Vec<_> = (0..)
        .zip(boundaries.windows(2))
        .map(|(gap, bounds)| bounds[0] + gap..bounds[1] + gap)
        .collect();
    rng.shuffle(&mut ranges);
    let collect_offsets = |get_offset: &dyn Fn(usize) -> usize| (0..len).map(get_offset).collect();
    let (element, count) = (&Layout::segments::<u8>([6..10, 0..2])?, len / 6 - 1);
    let header_and_reversed_array = Layout::from_parts([
        LayoutPart { layout: element, offset: 0, count: 1, stride: 0 },
        LayoutPart { layout: element, offset: 12 * count, count, stride: -12 },
    ])?;
    let element_indices = [0].into_iter().chain((1..=count).rev());
    let reversed_offsets =
        element_indices.flat_map(|index| [6, 7, 8, 9, 0, 1].map(|offset| 12 * index + offset));
    Ok([
        (Layout::strided::<u8>(1, len, 0)?, collect_offsets(&|index| index)),
        (
            Layout::strided::<u64>(len / 8, 1, 3)?,
            collect_offsets(&|index| index / 8 * 24 + index % 8),
        ),
        (
            Layout::strided::<u32>(3, 1, 2)?.repeat::<u8>(len / 12, 30)?,
            collect_offsets(&|index| index / 12 * 30 + index % 12 / 4 * 8 + index % 4),
        ),
        (Layout::segments::<u8>(ranges.clone())?, ranges.into_iter().flatten().collect()),
        (
            Layout::strided::<u8>(3, len / 3, len / 3 + 1)?,
            collect_offsets(&|index| index + index / (len / 3)),
        ),
        (header_and_reversed_array, reversed_offsets.collect()),
    ])
}

fn get_lengths() -> [usize; 4] {
    [24, 2400, 24_000, 24 * scale_count(60_000).max(4200)]
}

/// Asserts that `buffer` is zero, except that the offsets `destination` hold the bytes of `data` at
/// the offsets `source`.
#[track_caller]
fn verify_copied(data: &[u8], source: &[usize], buffer: &[u8], destination: &[usize]) {
    let mut expected = vec![0; buffer.len()];
    source
        .iter()
        .zip(destination)
        .for_each(|(&source, &destination)| expected[destination] = data[source]);
    assert!(
        buffer == expected,
        "{} bytes were not copied to the offsets of their layouts",
        source.len()
    );
}

fn messages_convert_between_any_two_layouts(world: World) -> Result<()> {
    exchange_messages::<Heap>(&world, 1 - world.rank(), 0)?;
    exchange_messages::<Library>(&world, 1 - world.rank(), 2)?;
    exchange_messages::<Heap>(&world, world.rank(), 1)?;
    let column = Layout::strided::<u8>(4, 1, 4)?;
    assert_fails(world.send_segments(&[0u8; 12], &column, 0, 0), ErrorKind::InvalidInput);
    world.send(&[1u8; 5], 1 - world.rank(), 0)?;
    let mut matrix = [0u8; 13];
    let truncated = world.recv_segments(&mut matrix, &column, 1 - world.rank(), 0);
    assert_fails(truncated, ErrorKind::Truncated { message: 5, buffer: 4 });
    assert_eq!(matrix, [1, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 1]);
    let (peer, recv_layout) = (1 - world.rank(), Layout::segments::<u8>([1..3, 5..7])?);
    matrix[4] = world.rank() as u8 + 5;
    world.sendrecv_within(&mut matrix, (&column, peer, 0), (&recv_layout, peer, 0))?;
    assert_eq!(matrix[..8], [1, 1, peer as u8 + 5, 0, world.rank() as u8 + 5, 1, 1, 0]);
    Ok(())
}

/// Pairs the index of each noncontiguous layout with that of a noncontiguous one, chosen by
/// `shift`, and with that of the contiguous one, in alternating directions.
fn list_layout_pairs(shift: usize) -> impl Iterator<Item = (usize, usize)> {
    (1..6).flat_map(move |index| {
        [
            (index, 1 + (index + shift) % 5),
            if (index + shift).is_multiple_of(2) { (index, 0) } else { (0, index) },
        ]
    })
}

fn exchange_messages<M: Memory>(world: &World, peer: usize, shift: usize) -> Result<()> {
    for len in get_lengths() {
        let layouts = create_layouts(len)?;
        for (index, (source, destination)) in list_layout_pairs(shift).enumerate() {
            let ((source, source_offsets), (destination, destination_offsets)) =
                (&layouts[source], &layouts[destination]);
            let (data, mut buffer) = (
                M::filled(world, source.extent(), index),
                M::zeroed::<u8>(world, destination.extent()),
            );
            world.scope(|scope| {
                if index % 3 == 0 {
                    scope.isend_segments(&data, source, peer, 0)?;
                    world.probe(peer, 0)?;
                    return world.recv_segments(&mut buffer, destination, peer, 0).map(drop);
                }
                scope.irecv_segments(&mut buffer, destination, peer, 0)?;
                world.send_segments(&data, source, peer, 0)
            })?;
            verify_copied(&data, source_offsets, &buffer, destination_offsets);
        }
    }
    Ok(())
}

fn puts_and_gets_convert_between_any_two_layouts(world: World) -> Result<()> {
    check_puts_and_gets::<Heap>(&world, 0)?;
    check_puts_and_gets::<Library>(&world, 1)
}

fn check_puts_and_gets<M: Memory>(world: &World, shift: usize) -> Result<()> {
    let (window, peer, region_len) =
        (world.dynamic_window()?, 1 - world.rank(), 3 * get_lengths()[3]);
    let (_region, addresses) =
        attach_and_allgather(world, &window, M::zeroed::<u8>(world, region_len))?;
    let (epoch, address) = (window.lock_exclusive(peer)?, addresses[peer]);
    for len in get_lengths() {
        let layouts = create_layouts(len)?;
        for (index, (local, remote)) in list_layout_pairs(shift).enumerate() {
            let ((local, local_offsets), (remote, remote_offsets)) =
                (&layouts[local], &layouts[remote]);
            let (data, mut target_contents) =
                (Heap::filled(world, local.extent(), index), vec![0u8; remote.extent()]);
            epoch.put(&target_contents, address)?;
            epoch.flush()?;
            let put = epoch.rput_segments(data.clone(), local, (address, remote))?;
            epoch.flush()?;
            assert_eq!(put.wait()?.1.bytes, len);
            epoch.get(&mut target_contents, address)?;
            verify_copied(&data, local_offsets, &target_contents, remote_offsets);
            let (read_back, _) =
                epoch.rget_segments(vec![0u8; local.extent()], local, (address, remote))?.wait()?;
            verify_copied(&target_contents, remote_offsets, &read_back, local_offsets);
        }
    }
    let (out_of_bounds, mut buffer) = (Layout::strided::<u8>(2, 1, region_len)?, [0u8; 2]);
    let (contiguous, before) = (Layout::strided::<u8>(1, 2, 0)?, epoch.fetch_add(0u8, address)?);
    assert_fails(
        epoch.get_segments(&mut buffer, &contiguous, (address, &out_of_bounds)),
        ErrorKind::BadAddress,
    );
    let put = epoch.put_segments(&[!before; 2], &contiguous, (address, &out_of_bounds));
    assert_fails(put.and(epoch.flush()), ErrorKind::BadAddress);
    assert_eq!(epoch.fetch_add(0u8, address)?, before, "a rejected put wrote data");
    assert_fails(
        epoch.put_segments(&[0u8; 3], &Layout::strided::<u8>(1, 3, 0)?, (address, &out_of_bounds)),
        ErrorKind::InvalidInput,
    );
    window.free()
}
