//! Regions that are attached and detached while peers access the window.

use farside::{Address, Epoch, ErrorKind, Layout, Op, Result, Span, World};

use crate::support::*;
use crate::{Case, case};

pub const CASES: &[Case] = &[
    case!(only_attached_regions_of_many_are_readable::<Heap>, 3),
    case!(only_attached_regions_of_many_are_readable::<Library>, 3),
    case!(reattached_region_replaces_old_within_epoch::<Heap>, 3),
    case!(reattached_region_replaces_old_within_epoch::<Library>, 3),
    case!(nothing_is_written_after_detach_returns::<Heap>, 2),
    case!(nothing_is_written_after_detach_returns::<Library>, 2),
    case!(regions_in_new_segments_are_accessible, 2),
    case!(access_spans_adjacent_raw_regions::<Heap>, 2),
    case!(access_spans_adjacent_raw_regions::<Library>, 2),
    case!(access_does_not_span_owned_regions, 2),
    case!(stale_address_does_not_access_later_region::<Heap>, 2),
    case!(stale_address_does_not_access_later_region::<Library>, 2),
    case!(only_segments_of_layout_must_be_attached::<Heap>, 2),
    case!(only_segments_of_layout_must_be_attached::<Library>, 2),
];

/// Asserts that every kind of access to `len` bytes at `address` fails with `BadAddress`.
fn assert_bad_address(epoch: &Epoch, address: Address, len: usize) -> Result<()> {
    let (mut buffer, layout) = (vec![0u8; len], Layout::strided::<u8>(2, 1, len - 1)?);
    let results = [
        epoch.get(&mut buffer, address),
        epoch.put(&buffer, address).and_then(|()| epoch.flush()),
        epoch.put_notify(&buffer, address, 0).and_then(|()| epoch.flush()),
        epoch.accumulate(&buffer, Op::Replace, address).and_then(|()| epoch.flush()),
        epoch.get_segments(&mut buffer, &layout, (address, &layout)),
        epoch.fetch_add(1u8, address).map(drop),
    ];
    results.into_iter().for_each(|result| assert_fails(result, ErrorKind::BadAddress));
    Ok(())
}

fn stale_address_does_not_access_later_region<M: Memory>(world: World) -> Result<()> {
    const LEN: usize = 300_000;
    let (mut memory, mut stale_addresses) = (M::filled(&world, LEN, 1), Vec::<Address>::new());
    for _ in 0..2 {
        let window = world.dynamic_window()?;
        let epoch = window.lock_shared(1)?;
        for unpublished_count in [0, 255] {
            for _ in 0..unpublished_count {
                memory = window.attach(memory)?.detach();
            }
            let (region, addresses) = attach_and_allgather(&world, &window, memory)?;
            // These also give this rank a cached mapping or a lease of the new region.
            for address in [addresses[1], window.address_on(1, addresses[1].raw())?] {
                verify_pattern(&epoch.rget(vec![0; LEN], address)?.wait()?.0, 1);
            }
            for stale in &stale_addresses {
                assert_eq!(stale.raw(), addresses[1].raw());
                assert_bad_address(&epoch, *stale, 8)?;
                assert_bad_address(&epoch, stale.offset::<u8>(1000)?, LEN - 1000)?;
            }
            stale_addresses.push(addresses[1]);
            world.barrier()?;
            memory = region.detach();
        }
        window.free()?;
    }
    verify_pattern(&memory, 1);
    Ok(())
}

fn only_segments_of_layout_must_be_attached<M: Memory>(world: World) -> Result<()> {
    for (block_count, block_len) in [(2, 8), (300, 200), (3, 40_000)] {
        let window = world.dynamic_window()?;
        let mut memory = M::zeroed::<u8>(&world, 2 * block_count * block_len);
        let span = Span::of_mut(&mut memory);
        let get_block = |index| span.part(2 * index * block_len, block_len).unwrap();
        // SAFETY: `memory` is not accessed until the regions are detached.
        let regions = (0..block_count).map(|index| unsafe { window.attach_raw(get_block(index)) });
        let regions = regions.collect::<Result<Vec<_>>>()?;
        let start = allgather(&world, regions[0].address())?[1 - world.rank()];
        let (epoch, len) = (window.lock_shared(start.rank())?, block_count * block_len);
        let blocks = Layout::strided::<u8>(block_count, block_len, 2 * block_len)?;
        let (packed, mut buffer) = (Layout::strided::<u8>(1, len, 0)?, vec![0u8; len]);
        epoch.put_segments(&Heap::filled(&world, len, 1), &packed, (start, &blocks))?;
        epoch.get_accumulate(
            &Heap::filled(&world, len, 2),
            &mut buffer,
            Op::Replace,
            (start, &blocks),
        )?;
        verify_pattern(&buffer, 1);
        epoch.get_segments(&mut buffer, &packed, (start, &blocks))?;
        verify_pattern(&buffer, 2);

        // The last byte of the second segment is in a gap.
        let shifted = Layout::strided::<u8>(2, block_len, 2 * block_len + 1)?;
        let result =
            epoch.get_segments(&mut vec![0u8; shifted.extent()], &shifted, (start, &shifted));
        assert_fails(result, ErrorKind::BadAddress);
        epoch.unlock()?;
        window.free()?;
        regions.into_iter().for_each(|region| _ = region.detach());
        let mut gaps = memory.chunks(block_len).skip(1).step_by(2);
        assert!(gaps.all(|gap| gap.iter().all(|&byte| byte == 0)));
    }
    Ok(())
}

fn access_spans_adjacent_raw_regions<M: Memory>(world: World) -> Result<()> {
    const REGION_LEN: usize = 100_000;
    let (window, mut memory) = (world.dynamic_window()?, M::zeroed::<u8>(&world, 5 * REGION_LEN));
    let span = Span::of_mut(&mut memory);
    // SAFETY: `memory` is not accessed or freed until the window is freed.
    let attach =
        |index| unsafe { window.attach_raw(span.part(index * REGION_LEN, REGION_LEN).unwrap()) };
    let regions = [attach(0)?, attach(1)?, attach(2)?, attach(4)?];
    let mut start = [regions[0].address()];
    world.broadcast(&mut start, 1)?;
    if world.rank() == 0 {
        let epoch = window.lock_exclusive(1)?;
        for (offset, len) in
            [(REGION_LEN - 3, 8), (5, 3 * REGION_LEN - 5), (REGION_LEN + 1, REGION_LEN)]
        {
            let (data, address) = (
                Vec::from_iter((0..len).map(|index| (index % 251) as u8)),
                start[0].offset::<u8>(offset)?,
            );
            epoch.put(&data, address)?;
            epoch.flush()?;
            epoch.accumulate(&vec![1u8; len], farside::Op::Sum, address)?;
            epoch.flush()?;
            let read_back = epoch.rget(vec![0u8; len], address)?.wait()?.0;
            assert!(read_back.iter().zip(data).all(|(&read_back, sent)| read_back == sent + 1));
        }
        for len in [2, REGION_LEN + 2] {
            let across_gap =
                epoch.get(&mut vec![0u8; len], start[0].offset::<u8>(3 * REGION_LEN - 1)?);
            assert_fails(across_gap, ErrorKind::BadAddress);
        }
    }
    window.free()?;
    for region in regions {
        region.detach();
    }
    Ok(())
}

fn access_does_not_span_owned_regions(world: World) -> Result<()> {
    let (window, mut tail) = (world.dynamic_window()?, world.alloc::<u64>(2)?);
    let regions = [window.attach(tail.split_to(1))?, window.attach(tail)?];
    let mut start = [regions[0].address()];
    world.broadcast(&mut start, 1)?;
    assert_fails(window.lock_shared(1)?.get(&mut [0u64; 2], start[0]), ErrorKind::BadAddress);
    window.free()
}

fn only_attached_regions_of_many_are_readable<M: Memory>(world: World) -> Result<()> {
    let count = scale_count(10_000);
    let window = world.dynamic_window()?;
    let mut addresses = vec![Address::default(); count];
    if world.rank() > 0 {
        // This origin maps the region table before it grows.
        let epoch = window.lock_shared(0)?;
        epoch.acquire()?;
        world.barrier()?;
        world.recv(&mut addresses, 0, 0)?;
        for (index, address) in addresses.into_iter().enumerate() {
            let mut words = [0; 3];
            if index % 2 == 0 {
                epoch.get(&mut words, address)?;
                assert_eq!(words, [3 * index, 3 * index + 1, 3 * index + 2]);
                assert_fails(
                    epoch.get(&mut words, address.offset::<u8>(1)?),
                    ErrorKind::BadAddress,
                );
            } else {
                assert_fails(epoch.get(&mut words, address), ErrorKind::BadAddress);
            }
        }
        return window.free();
    }
    world.barrier()?;
    let mut memory = M::zeroed::<usize>(&world, 3 * count);
    memory.iter_mut().enumerate().for_each(|(index, word)| *word = index);
    let (span, mut order) = (Span::of_mut(&mut memory), Vec::from_iter(0..count));
    fastrand::Rng::with_seed(1).shuffle(&mut order);
    let mut regions = Vec::new();
    for index in order {
        // SAFETY: `memory` is not accessed or freed until the window is freed.
        let region = unsafe { window.attach_raw(span.part(24 * index, 24).unwrap()) }?;
        addresses[index] = region.address();
        regions.push((index, region));
    }
    for (_, region) in regions.extract_if(.., |(index, _)| *index % 2 == 1) {
        region.detach();
    }
    (1..world.size()).try_for_each(|rank| world.send(&addresses, rank, 0))?;
    window.free()
}

fn reattached_region_replaces_old_within_epoch<M: Memory>(world: World) -> Result<()> {
    let window = world.dynamic_window()?;
    let epoch = window.lock_shared(0)?;
    let (mut memory, mut first_address) = (M::zeroed::<u8>(&world, 1 << 20), None);
    for (round, size) in
        [4096, 24, 1 << 20, 4095, 4096, 1].into_iter().cycle().take(scale_count(60)).enumerate()
    {
        fill_pattern(&mut memory, round);
        // SAFETY: `memory` is not accessed or freed until `region.detach()`.
        let region = unsafe { window.attach_raw(Span::of_mut(&mut memory[..size])) }?;
        let address = allgather(&world, region.address())?[0];
        assert_eq!(address, *first_address.get_or_insert(address));
        let mut buffer = vec![0; size + 1];
        epoch.get(&mut buffer[..size], address)?;
        verify_pattern(&buffer[..size], round);
        assert_fails(epoch.get(&mut buffer, address), ErrorKind::BadAddress);
        world.barrier()?;
        region.detach();
        world.barrier()?;
        assert_fails(epoch.get(&mut buffer[..1], address), ErrorKind::BadAddress);
        world.barrier()?;
    }
    epoch.unlock()?;
    window.free()
}

fn nothing_is_written_after_detach_returns<M: Memory>(world: World) -> Result<()> {
    let window = world.dynamic_window()?;
    let epoch = window.lock_shared(1)?;
    for size in [8, 4096, 400_000, 6_000_000].into_iter().cycle().take(scale_count(80)) {
        let mut memory = M::zeroed::<u8>(&world, size);
        if world.rank() == 0 {
            memory.fill(1);
            let address = recv_value(&world, 1, 0)?;
            let put = || epoch.put(&memory, address).and_then(|()| epoch.flush());
            assert_eq!(
                std::iter::repeat_with(put).find_map(Result::err).unwrap().kind(),
                ErrorKind::BadAddress
            );
            world.barrier()?;
            continue;
        }
        let (region, mut value) = (window.attach(memory)?, [0]);
        world.send(&[region.address()], 0, 0)?;
        while value == [0] {
            std::thread::yield_now();
            region.read(size / 2, &mut value)?;
        }
        let mut memory = region.detach();
        memory.iter_mut().rev().for_each(|byte| *byte = 2);
        world.barrier()?;
        assert!(memory.iter().all(|&byte| byte == 2));
    }
    epoch.unlock()?;
    window.free()
}

fn regions_in_new_segments_are_accessible(world: World) -> Result<()> {
    let (window, peer) = (world.dynamic_window()?, 1 - world.rank());
    let (epoch, mut regions) = (window.lock_shared(peer)?, Vec::new());
    for (index, size) in [1, 3, 3, 3, 3, 3, 3, 20, 50].into_iter().map(|mib| mib << 20).enumerate()
    {
        let (mut buffer, read_len) = (world.alloc(size)?, scale_count(size));
        fill_pattern(&mut buffer[..read_len], index);
        let (region, addresses) = attach_and_allgather(&world, &window, buffer)?;
        verify_pattern(&epoch.rget(vec![0; read_len], addresses[peer])?.wait()?.0, index);
        regions.push(region);
    }
    epoch.unlock()?;
    window.free()
}
