//! Puts and gets, and the errors that leave a window usable.

use std::collections::VecDeque;

use farside::{Address, Buffer, Epoch, ErrorKind, Region, Request, Result, Span, Window, World};

use crate::support::*;
use crate::{Case, Needs, case};

pub const CASES: &[Case] = &[
    case!(put_and_get_work_for_every_size::<Heap, Heap>, 2),
    case!(put_and_get_work_for_every_size::<Heap, Library>, 2),
    case!(put_and_get_work_for_every_size::<Library, Heap>, 2),
    case!(put_and_get_work_for_every_size::<Library, Library>, 2),
    case!(put_and_get_work_for_every_size::<Heap, Library>, 3, needs: Needs::Mixed),
    case!(put_and_get_work_for_every_size::<Library, Heap>, 3, needs: Needs::Mixed),
    case!(rank_accesses_its_local_window::<Heap>, 1),
    case!(rank_accesses_its_local_window::<Heap>, 2),
    case!(rank_accesses_its_local_window::<Heap>, 4, needs: Needs::Mixed),
    case!(rank_accesses_its_local_window::<Library>, 1),
    case!(rank_accesses_its_local_window::<Library>, 2),
    case!(rank_accesses_its_local_window::<Library>, 4, needs: Needs::Mixed),
    case!(bad_address_fails_and_epoch_stays_usable::<Heap>, 2),
    case!(bad_address_fails_and_epoch_stays_usable::<Library>, 2),
    case!(every_flush_covering_bad_put_fails, 2),
    case!(overlapping_attach_fails, 2),
    case!(flush_makes_many_puts_visible::<Heap>, 2),
    case!(flush_makes_many_puts_visible::<Library>, 2),
    case!(stream_of_puts_needs_few_replies_and_reports_bad_addresses, 2),
    case!(event_loop_polls_handles_stored_in_one_struct, 3),
    case!(many_windows_are_independent, 3),
];

fn put_and_get_work_for_every_size<Local: Memory, Remote: Memory>(world: World) -> Result<()> {
    let (window, (next, previous)) = (world.dynamic_window()?, get_neighbors(&world));
    for size in list_scaled_sizes() {
        let (region, addresses) =
            attach_and_allgather(&world, &window, Remote::zeroed::<u8>(&world, size + 6))?;
        let address = addresses[next].offset::<u8>(3)?;
        // One origin at a time, so that its target is polling.
        for origin in 0..world.size() {
            if world.rank() == origin {
                let epoch = window.lock_exclusive(next)?;
                epoch.put(&Local::filled(&world, size, 99), address)?;
                epoch.flush()?;
                let (buffer, status) = epoch.rget(Local::zeroed(&world, size), address)?.wait()?;
                assert_eq!((status.source, status.bytes), (next, size));
                verify_pattern(&buffer, 99);

                let put = epoch.rput(Local::filled(&world, size, origin), address)?;
                epoch.unlock()?;
                assert!(put.test(), "an unlock completes the epoch's requests");
                let (mut buffer, _) = put.wait()?;
                buffer.fill(0);
                window.lock_shared(next)?.get(&mut buffer, address)?;
                verify_pattern(&buffer, origin);
            }
            world.barrier()?;
        }
        let buffer = region.detach();
        verify_pattern(&buffer[3..3 + size], previous);
        assert_eq!((&buffer[..3], &buffer[3 + size..]), (&[0; 3][..], &[0; 3][..]));
    }
    window.free()
}

fn rank_accesses_its_local_window<M: Memory>(world: World) -> Result<()> {
    let window = world.dynamic_window()?;
    let mut region = window.attach(M::zeroed::<u64>(&world, 3))?;
    let (rank, second) = (world.rank(), region.address().offset::<u64>(1)?);
    region.write(2, &[5])?;
    for (round, lock) in
        (1..).zip([Window::lock_exclusive, Window::lock_shared, |window: &Window, _| {
            window.lock_all()
        }])
    {
        let (epoch, mut contents) = (lock(&window, rank)?, [0u64; 3]);
        epoch.put(&[round], region.address())?;
        assert_eq!(epoch.fetch_add(10u64, second)?, 10 * (round - 1));
        epoch.flush()?;
        epoch.get(&mut contents, region.address())?;
        assert_eq!(contents, [round, 10 * round, 5]);
        epoch.unlock()?;
    }
    window.free()?;
    let mut last = [0; 2];
    region.read(1, &mut last)?;
    assert_eq!((last, region.len()), ([30, 5], 3));
    assert_fails(region.read(2, &mut last), ErrorKind::InvalidInput);
    assert_eq!(*region.detach(), [3, 30, 5]);
    Ok(())
}

fn bad_address_fails_and_epoch_stays_usable<M: Memory>(world: World) -> Result<()> {
    const LEN: usize = 1 << 20;
    let (window, other_window, peer) =
        (world.dynamic_window()?, world.dynamic_window()?, 1 - world.rank());
    let (region, addresses) = attach_and_allgather(&world, &window, M::filled(&world, LEN, 1))?;
    let (_other_region, other_addresses) =
        attach_and_allgather(&world, &other_window, M::filled(&world, LEN, 2))?;
    let (start, epoch) = (addresses[peer], window.lock_shared(peer)?);
    assert_fails(start.offset::<u64>(usize::MAX / 8), ErrorKind::BadAddress);
    let bad_accesses = [
        (start.offset::<u8>(LEN)?, 1),
        (start.offset::<u8>(LEN - 7)?, 8),
        (start.offset::<u8>(1)?, LEN),
        (start.offset::<u8>(1 << 60)?, 8),
        (other_addresses[peer], 8),
        (addresses[world.rank()], 8),
        (Address::default(), 8),
    ];
    for (address, len) in bad_accesses {
        let mut buffer = vec![0u8; len];
        assert_fails(epoch.get(&mut buffer, address), ErrorKind::BadAddress);
        assert_fails(
            epoch.put(&buffer, address).and_then(|()| epoch.flush()),
            ErrorKind::BadAddress,
        );
        let failed = epoch.rput(buffer, address).and_then(Request::wait).unwrap_err();
        assert_eq!((failed.error.kind(), failed.buffer.len()), (ErrorKind::BadAddress, len));
        if len == 8 {
            assert_fails(epoch.fetch_add(1u64, address), ErrorKind::BadAddress);
        }
        epoch.flush()?;
    }
    for (address, expected) in [
        (other_addresses[peer], "was detached, or belongs to another window"),
        (window.address_on(peer, 64)?, "not inside one region that is attached"),
    ] {
        let message = expect_error(epoch.get(&mut [0u8; 8], address)).to_string();
        assert!(message.contains("8 bytes") && message.contains(expected), "{message}");
    }
    let mut buffer = vec![0; LEN];
    epoch.get(&mut buffer, start)?;
    verify_pattern(&buffer, 1);
    let result = epoch.put(&[0u8; 2], start.offset::<u8>(LEN - 1)?).and_then(|()| epoch.unlock());
    let message = expect_error(result).to_string();
    assert!(message.contains(&format!("on rank {peer}: they exceed the bounds")), "{message}");
    window.lock_exclusive(peer)?.unlock()?;
    window.free()?;
    verify_pattern(&region.detach(), 1);
    Ok(())
}

fn every_flush_covering_bad_put_fails(world: World) -> Result<()> {
    let window = world.dynamic_window()?;
    let (_region, addresses) = attach_and_allgather(&world, &window, vec![0u8])?;
    let held_epoch = (world.rank() == 0).then(|| window.lock_exclusive(0)).transpose()?;
    world.barrier()?;
    if held_epoch.is_some() {
        world.barrier()?;
        return window.free();
    }
    let (epoch, _) = window.ilock_shared(0)?;
    let before = epoch.iflush();
    epoch.put(&[0u8; 2], addresses[0])?;
    let covering = [epoch.iflush(), epoch.iflush()];
    world.barrier()?;
    before.wait()?;
    covering.into_iter().for_each(|flush| assert_fails(flush.wait(), ErrorKind::BadAddress));
    epoch.unlock()?;
    window.free()
}

fn overlapping_attach_fails(world: World) -> Result<()> {
    let (window, mut memory) = (world.dynamic_window()?, Heap::filled(&world, 100, 3));
    let span = Span::of_mut(&mut memory);
    // SAFETY: `memory` is not accessed or freed until the window is freed.
    let attach = |offset, len| unsafe { window.attach_raw(span.part(offset, len).unwrap()) };
    let middle = attach(40, 20)?;
    for (offset, len) in [(40, 20), (39, 2), (59, 1), (45, 5), (0, 100)] {
        assert_fails(attach(offset, len), ErrorKind::Overlap);
    }
    let (head, _tail, _empty) = (attach(0, 40)?, attach(60, 40)?, attach(50, 0)?);
    let (start, mut buffer) = (allgather(&world, head.address())?[1 - world.rank()], [0; 41]);
    let epoch = window.lock_shared(start.rank())?;
    epoch.get(&mut buffer, start)?;
    verify_pattern(&buffer, 3);
    world.barrier()?;
    middle.detach();
    let _reattached = attach(45, 5)?;
    window.free()
}

fn flush_makes_many_puts_visible<M: Memory>(world: World) -> Result<()> {
    let count = scale_count(100_000);
    let (window, peer) = (world.dynamic_window()?, 1 - world.rank());
    let (region, addresses) =
        attach_and_allgather(&world, &window, M::zeroed::<usize>(&world, count))?;
    let epoch = window.lock_all()?;
    (0..count)
        .try_for_each(|index| epoch.put(&[index + 1], addresses[peer].offset::<usize>(index)?))?;
    epoch.iflush().wait()?;
    world.barrier()?;
    let mut contents = vec![0; count];
    region.read(0, &mut contents)?;
    assert!(contents.into_iter().eq(1..=count));
    let counters = world.counters(peer)?;
    assert_eq!((counters.accesses, counters.bytes_accessed), (count as u64, 8 * count as u64));
    window.free()
}

/// All the state of an event loop. No field has a lifetime parameter.
struct ChunkedReader {
    window: Window,
    region: Region<Buffer<u8>>,
    epoch: Epoch,
    source: Address,
    unfilled: Buffer<u8>,
    requests: VecDeque<Request<Buffer<u8>>>,
    received: Buffer<u8>,
}

impl ChunkedReader {
    const CHUNK_LEN: usize = 70_001;

    /// Makes progress without blocking. Returns whether the whole region has been read.
    fn poll(&mut self) -> Result<bool> {
        while self.requests.len() < 4 && !self.unfilled.is_empty() {
            let chunk = self.unfilled.split_to(Self::CHUNK_LEN.min(self.unfilled.len()));
            self.requests.push_back(self.epoch.rget(chunk, self.source)?);
            self.source = self.source.offset::<u8>(Self::CHUNK_LEN)?;
        }
        while self.requests.front().is_some_and(Request::test) {
            let (chunk, _) = self.requests.pop_front().unwrap().wait()?;
            self.received.join(chunk).unwrap();
        }
        Ok(self.requests.is_empty() && self.unfilled.is_empty())
    }
}

fn event_loop_polls_handles_stored_in_one_struct(world: World) -> Result<()> {
    const LEN: usize = 3 << 20;
    let (window, (next, _)) = (world.dynamic_window()?, get_neighbors(&world));
    let (region, addresses) =
        attach_and_allgather(&world, &window, Library::filled(&world, LEN, world.rank()))?;
    let ((epoch, _), mut unfilled) = (window.ilock_shared(next)?, world.alloc(LEN)?);
    let (received, requests) = (unfilled.split_to(0), VecDeque::new());
    let mut reader = Box::new(ChunkedReader {
        window,
        region,
        epoch,
        source: addresses[next],
        unfilled,
        requests,
        received,
    });
    while !reader.poll()? {}
    assert_eq!((reader.received.len(), reader.region.len()), (LEN, LEN));
    verify_pattern(&reader.received, next);
    let (unlocked, freed) = (reader.epoch.iunlock(), reader.window.ifree());
    while !farside::test_all(&[&unlocked, &freed]) {}
    unlocked.wait().and(freed.wait())
}

fn many_windows_are_independent(world: World) -> Result<()> {
    let count_file_descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let (before, (next, _)) = (count_file_descriptors(), get_neighbors(&world));
    let mut windows = Vec::new();
    for index in 0..scale_count(1000) {
        let window = world.dynamic_window()?;
        let (region, addresses) =
            attach_and_allgather(&world, &window, Library::filled(&world, 16, index))?;
        windows.push((window.lock_exclusive(next)?, addresses[next], window, region));
    }
    assert!(count_file_descriptors() < before + 20);
    for (index, (epoch, address, window, _region)) in windows.into_iter().enumerate().rev() {
        verify_pattern(&epoch.rget(vec![0; 16], address)?.wait()?.0, index);
        window.free()?;
    }
    Ok(())
}

fn stream_of_puts_needs_few_replies_and_reports_bad_addresses(world: World) -> Result<()> {
    const PUT_COUNT: usize = 1000;
    let window = world.dynamic_window()?;
    let (region, addresses) = attach_and_allgather(&world, &window, vec![0usize; PUT_COUNT])?;
    let put_stream = |epoch: &Epoch, round: usize| {
        (0..PUT_COUNT).try_for_each(|index| {
            epoch.put(&[round + index], addresses[1].offset::<usize>(index)?)?;
            epoch.flush_local()
        })
    };
    let (mut values, mut frame_count) = (vec![0usize; PUT_COUNT], u64::MAX);
    for round in 0..4 {
        let frames_sent_before = world.counters(1 - world.rank())?.frames_sent;
        world.barrier()?;
        if world.rank() == 0 {
            let epoch = if round % 2 == 0 { window.lock_shared(1) } else { window.lock_all() }?;
            put_stream(&epoch, round)?;
            if round == 2 {
                let put = epoch.put(&[0usize], addresses[1].offset::<usize>(PUT_COUNT)?);
                assert_fails(put.and(epoch.flush()), ErrorKind::BadAddress);
                put_stream(&epoch, round)?;
            }
            epoch.get(&mut values, addresses[1])?;
            assert!(values.iter().copied().eq(round..round + PUT_COUNT));
            epoch.unlock()?;
        }
        world.barrier()?;
        // A batch ends if the target stops polling, so not every round has one.
        let frames_sent = world.counters(1 - world.rank())?.frames_sent;
        frame_count = frame_count.min(frames_sent - frames_sent_before);
    }
    assert!(world.rank() == 0 || frame_count < PUT_COUNT as u64 / 2, "{frame_count} replies");
    assert_eq!(region.detach()[0], 3 * world.rank());
    window.free()
}
