//! Weakly synchronized fence and access epochs, whose puts the target does not acknowledge.

use std::time::Duration;

use farside::{Epoch, ErrorKind, Fence, FixedWindow, Result, Span, World};

use crate::support::*;
use crate::{Case, case};

pub const CASES: &[Case] = &[
    case!(weak_epochs_order_all_protocols::<Heap>, 2),
    case!(weak_epochs_order_all_protocols::<Library>, 2),
    case!(weak_epochs_order_all_protocols::<Heap>, 3),
    case!(weak_epochs_send_no_lock_frames_or_replies, 2),
    case!(weak_epochs_report_bad_addresses, 2),
    case!(weak_epochs_report_failed_peer, 2, victim: Some(1)),
    case!(fence_waits_for_gets_before_it_releases_the_peer, 2),
    case!(group_fence_needs_no_reply, 4),
    case!(group_fence_orders_puts_before_a_third_rank, 3),
    case!(group_fence_orders_puts_before_a_third_rank, 5),
    case!(group_fence_reports_failed_origin, 3, victim: Some(0)),
];

/// Each epoch writes one half of the next rank's memory, and reads the other half of the previous
/// rank's, which the epoch before has written.
fn weak_epochs_order_all_protocols<M: Memory>(world: World) -> Result<()> {
    const HALF_LEN: usize = 300_000;
    const LENS: [usize; 8] = [8, 8, 8, 1000, 8, 20_000, HALF_LEN, 8];
    let ((next, previous), rank) = (get_neighbors(&world), world.rank());
    let window = FixedWindow::create(&world, M::zeroed::<u8>(&world, 2 * HALF_LEN))?;
    window.enable_weak_synchronization();
    let get_len = |round: usize| LENS[round % LENS.len()];
    let get_address = |rank, round: usize| window.address(rank)?.offset::<u8>(round % 2 * HALF_LEN);
    let access_halves = |epoch: &Epoch, round: usize| {
        if round % 3 == 2 {
            let mut received = vec![0u8; get_len(round - 1)];
            epoch.get(&mut received, get_address(previous, round - 1)?)?;
            verify_pattern(&received, round - 1 + previous);
        }
        let address = get_address(next, round)?;
        epoch.put(&[0u8; 8], address)?;
        epoch.put(&Heap::filled(&world, get_len(round), round + next), address)
    };
    let verify_half = |round: usize| {
        let mut received = vec![0u8; get_len(round)];
        window.region().read(round % 2 * HALF_LEN, &mut received)?;
        verify_pattern(&received, round + rank);
        Result::<_>::Ok(())
    };
    let (fence, round_count) = (window.fence()?, 3 * LENS.len());
    for round in 0..round_count {
        access_halves(&fence, round)?;
        if round % 5 == 0 { fence.inext().wait() } else { fence.next() }?;
        verify_half(round)?;
    }
    fence.end()?;

    let neighbors = &[next, previous][..2.min(world.size() - 1)];
    for round in round_count..2 * round_count {
        let (exposure, access) = (window.post(neighbors)?, window.start(neighbors)?);
        access_halves(&access, round)?;
        if round % 5 == 0 { access.icomplete().wait() } else { access.complete() }?;
        exposure.wait()?;
        verify_half(round)?;
    }
    Ok(window.free().map(drop)?)
}

fn weak_epochs_send_no_lock_frames_or_replies(world: World) -> Result<()> {
    const ROUND_COUNT: u64 = 50;
    let (window, peer) = (FixedWindow::create(&world, vec![0u64])?, 1 - world.rank());
    window.enable_weak_synchronization();
    let address = window.address(peer)?;
    let assert_frames_per_round = |expected: u64, run_round: &dyn Fn() -> Result<()>| {
        (0..3).try_for_each(|_| run_round())?;
        let frames_sent_before = world.counters(peer)?.frames_sent;
        (0..ROUND_COUNT).try_for_each(|_| run_round())?;
        let frame_count = world.counters(peer)?.frames_sent - frames_sent_before;
        // The division discards the few frames that return credit.
        assert!(frame_count / ROUND_COUNT <= expected, "{frame_count} frames");
        Result::<_>::Ok(())
    };
    let fence = window.fence()?;
    assert_frames_per_round(2, &|| fence.put(&[1u64], address).and_then(|()| fence.next()))?;
    // These puts exceed the memory limit, so the target must acknowledge some batches.
    (0..20_000u64).try_for_each(|value| fence.put(&[value], address))?;
    fence.next()?;
    let mut value = [0];
    window.region().read(0, &mut value)?;
    assert_eq!(value, [19_999]);
    fence.end()?;
    assert_frames_per_round(3, &|| {
        let (exposure, access) = (window.post(&[peer])?, window.start(&[peer])?);
        access.put(&[1u64], address)?;
        access.complete().and(exposure.wait())
    })?;
    Ok(window.free().map(drop)?)
}

fn weak_epochs_report_bad_addresses(world: World) -> Result<()> {
    let (window, peer) = (world.dynamic_window()?, 1 - world.rank());
    window.enable_weak_synchronization();
    let (region, addresses) = attach_and_allgather(&world, &window, vec![0u64])?;
    let fence = window.fence()?;
    let put_and_fence = |index| {
        fence.put(&[1u64], addresses[peer].offset::<u64>(index)?)?;
        fence.next()
    };
    (0..3).try_for_each(|_| put_and_fence(0))?;
    assert_fails(put_and_fence(1), ErrorKind::BadAddress);
    // An empty access has no bytes that must be attached.
    fence.put::<u8>(&[], addresses[peer].offset::<u64>(9)?)?;
    fence.get::<u8>(&mut [], addresses[peer].offset::<u64>(9)?)?;
    put_and_fence(0)?;
    assert_eq!(region.detach(), [1]);
    fence.next()?;
    assert_fails(put_and_fence(0), ErrorKind::BadAddress);

    // A put that races with a detach is either written or reported.
    for value in 1..=scale_count(50) {
        let (region, addresses) = attach_and_allgather(&world, &window, vec![0usize])?;
        for _ in 0..2 {
            fence.put(&[0usize], addresses[peer])?;
            fence.next()?;
        }
        let put = (world.rank() == 0).then(|| fence.put(&[value], addresses[1]));
        let is_written = region.detach() == [value];
        let is_reported = fence.next().and(fence.flush()).and(put.unwrap_or(Ok(()))).is_err();
        let outcomes = allgather(&world, u8::from(is_written) + u8::from(is_reported))?;
        assert_eq!(outcomes[0] + outcomes[1], 1, "{outcomes:?}");
    }
    fence.end()?;
    window.free()
}

fn weak_epochs_report_failed_peer(world: World) -> Result<()> {
    let (window, peer) = (FixedWindow::create(&world, vec![0u64])?, 1 - world.rank());
    window.enable_weak_synchronization();
    let (fence, address) = (window.fence()?, window.address(peer)?);
    for _ in 0..3 {
        fence.put(&[1u64], address)?;
        fence.next()?;
    }
    if world.rank() == 1 {
        recv_value::<u8>(&world, 0, 0)?;
        return kill_self();
    }
    let exposure = window.post(&[1])?;
    world.send(&[0u8], 1, 0)?;
    assert_fails(exposure.wait(), ErrorKind::PeerFailed(1));
    assert_fails(fence.next(), ErrorKind::PeerFailed(1));
    assert_fails(fence.leave(), ErrorKind::PeerFailed(1));
    assert_fails(window.start(&[1]), ErrorKind::PeerFailed(1));
    Ok(())
}

/// Rank 0 gets a value into its own window memory, which rank 1 reads in the next epoch. That read
/// may be a load, and so would overtake the get's reply.
fn fence_waits_for_gets_before_it_releases_the_peer(world: World) -> Result<()> {
    let window = world.dynamic_window()?;
    window.enable_weak_synchronization();
    let (mut source, sources) = attach_and_allgather(&world, &window, vec![0usize])?;
    let mut copy = world.alloc::<usize>(1)?;
    let span = Span::of_mut(&mut copy);
    // SAFETY: `copy` is not accessed or freed until the region is detached.
    let copy_region = unsafe { window.attach_raw(span) }?;
    let copies = allgather(&world, copy_region.address())?;
    let fence = window.fence()?;
    for round in 1..=5 {
        source.write(0, &[round])?;
        fence.next()?;
        if world.rank() == 0 {
            // A target that is not polling would be read by cross-memory attach.
            std::thread::sleep(Duration::from_micros(200));
            // SAFETY: no other access to `copy` precedes the fence, which completes the get.
            unsafe { fence.get_deferred_raw(span, sources[1]) }?;
            let request = fence.inext();
            std::thread::sleep(Duration::from_millis(5));
            request.wait()?;
        } else {
            fence.next()?;
            let mut value = [0usize];
            fence.get(&mut value, copies[0])?;
            assert_eq!(value, [round]);
        }
    }
    fence.end()?;
    copy_region.detach();
    window.free()
}

fn group_fence_needs_no_reply(world: World) -> Result<()> {
    const ROUND_COUNT: u64 = 50;
    let (window, (next, previous)) =
        (FixedWindow::create(&world, vec![0u64])?, get_neighbors(&world));
    window.enable_weak_synchronization();
    let (fence, address) = (window.fence()?, window.address(next)?);
    let count_frames_to_origin = |data: &[u64]| {
        let run_round = |_| fence.put(data, address).and_then(|()| fence.next());
        (0..3).try_for_each(run_round)?;
        let frames_sent_before = world.counters(previous)?.frames_sent;
        (0..ROUND_COUNT).try_for_each(run_round)?;
        Result::<_>::Ok(world.counters(previous)?.frames_sent - frames_sent_before)
    };
    let (without_puts, with_puts) = (count_frames_to_origin(&[])?, count_frames_to_origin(&[1])?);
    assert!(with_puts < without_puts + ROUND_COUNT / 2, "{with_puts} and {without_puts} frames");
    fence.end()?;
    Ok(window.free().map(drop)?)
}

/// Each rank writes the next rank's memory, and after the fence reads that of the previous rank:
/// in the fence epoch, or under a lock after it has left that. Rank 1 is not weakly synchronized.
fn group_fence_orders_puts_before_a_third_rank(world: World) -> Result<()> {
    const PUT_COUNT: usize = 100;
    let (window, (next, previous)) =
        (FixedWindow::create(&world, vec![0usize])?, get_neighbors(&world));
    if world.rank() != 1 {
        window.enable_weak_synchronization();
    }
    let (mut fence, mut value) = (window.fence()?, [0usize]);
    for round in 1..=12 {
        let values = (round - 1) * PUT_COUNT + 1..=round * PUT_COUNT;
        values.into_iter().try_for_each(|value| fence.put(&[value], window.address(next)?))?;
        if (round + world.rank()).is_multiple_of(5) { fence.inext().wait() } else { fence.next() }?;
        if (round + world.rank()).is_multiple_of(3) {
            fence.leave()?;
            let epoch = window.lock_shared(previous)?;
            epoch.get(&mut value, window.address(previous)?)?;
            epoch.unlock()?;
            fence = window.fence()?;
        } else {
            fence.get(&mut value, window.address(previous)?)?;
            fence.next()?;
        }
        assert_eq!(value, [round * PUT_COUNT]);
    }
    fence.end()?;
    Ok(window.free().map(drop)?)
}

fn group_fence_reports_failed_origin(world: World) -> Result<()> {
    let window = FixedWindow::create(&world, vec![0u64])?;
    window.enable_weak_synchronization();
    let (fence, address) = (window.fence()?, window.address(get_neighbors(&world).0)?);
    let run_round = |fence: &Fence| fence.put(&[1u64], address).and(fence.next());
    (0..3).try_for_each(|_| run_round(&fence))?;
    if world.rank() == 0 {
        (1..3).try_for_each(|rank| recv_value::<u8>(&world, rank, 0).map(drop))?;
        fence.put(&[1u64], address)?;
        return kill_self();
    }
    world.send(&[0u8], 0, 0)?;
    assert_fails(run_round(&fence), ErrorKind::PeerFailed(0));
    // A survivor is still accessible, although it had a batch in the last successful fence.
    drop(fence);
    let (peer, mut value) = (3 - world.rank(), [0u64]);
    let epoch = window.lock_shared(peer)?;
    epoch.get(&mut value, window.address(peer)?)?;
    assert_eq!(value, [1]);
    epoch.unlock()?;
    world.sendrecv((&[0u8][..], peer, 0), (&mut [0u8][..], peer, 0)).map(drop)
}
