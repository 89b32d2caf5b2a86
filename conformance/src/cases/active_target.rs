//! Fixed and shared windows, active-target synchronization, and notified puts.

use std::time::Duration;

use farside::{
    Epoch, ErrorKind, FixedWindow, Op, Result, SharedWindow, Source, Span, Tag, Window, World,
};

use super::flow_control::set_small_unexpected_limit;
use crate::support::*;
use crate::{Case, Needs, case};

pub const CASES: &[Case] = &[
    case!(fence_and_pscw_order_their_epochs, 3),
    case!(complete_does_not_wait_for_credit, 2, prepare: set_small_unexpected_limit),
    case!(nocheck_epochs_ignore_locks_and_posts, 3),
    case!(nocheck_unlock_orders_puts_before_later_loads, 2, needs: Needs::Shm),
    case!(shared_window_is_contiguous, 3),
    case!(notification_arrives_after_data, 2, prepare: set_small_unexpected_limit),
    case!(try_lock_and_flush_variants_work, 3),
];

fn fence_and_pscw_order_their_epochs(world: World) -> Result<()> {
    let ((next, previous), rank) = (get_neighbors(&world), world.rank());
    let mut window = FixedWindow::iallocate(&world, 2 + rank).wait()?;
    assert_eq!(window.bytes(next)?, 8 * (2 + next));
    let (target_address, mut values) = (window.address(next)?, [0usize]);
    let fence = window.fence()?;
    for round in 1..=scale_count(200) {
        fence.put(&[round * 3 + rank], target_address)?;
        if round % 2 == 0 { fence.next() } else { fence.inext().wait() }?;
        window.region().read(0, &mut values)?;
        assert_eq!(values, [round * 3 + previous]);
        fence.next()?;
    }
    fence.end()?;
    window.ifence().wait()?.iend().wait()?;

    for round in 1..=scale_count(200) {
        if round == 1 {
            std::thread::sleep(Duration::from_millis(20 * rank as u64));
        }
        window.region_mut().write(0, &[round, 0])?;
        let exposure = window.post(&[previous])?;
        let access =
            if round % 2 == 0 { window.start(&[next]) } else { window.istart(&[next])?.wait() }?;
        assert_fails(access.put(&[0u8], window.address(previous)?), ErrorKind::BadAddress);
        assert_eq!(
            access.fetch_add(0usize, target_address)?,
            round,
            "the access preceded the post"
        );
        access.put(&[round], target_address.offset::<usize>(1)?)?;
        match round % 3 {
            0 => access.complete()?,
            1 => access.icomplete().wait()?,
            _ => drop(access),
        }
        exposure.wait()?;
        window.region().read(1, &mut values)?;
        assert_eq!(values, [round]);
    }
    let exposure = window.post(&[previous])?;
    catch_panic(|| window.start(&[next]).map(|_access| inject_panic()));
    assert_fails(exposure.wait(), ErrorKind::PeerAborted(previous));
    assert_eq!(window.ifree().wait()?.len(), 2 + rank);

    let window = FixedWindow::create(&world, vec![rank])?;
    let window = (rank > 0).then_some(window);
    world.barrier()?;
    if let Some(window) = window {
        window.lock_shared(0)?.get(&mut values, window.address(0)?)?;
        assert_eq!(values, [0], "a dropped window must stay accessible to its origins");
        window.free()?;
    }

    let kind = if rank == 1 { ErrorKind::OutOfMemory } else { ErrorKind::PeerAborted(1) };
    assert_fails(
        FixedWindow::<farside::Buffer<u8>>::allocate(&world, if rank == 1 { 1 << 50 } else { 1 }),
        kind,
    );
    Ok(())
}

fn complete_does_not_wait_for_credit(world: World) -> Result<()> {
    // These are about three times the sender's maximum credit.
    const MESSAGE_COUNT: usize = 4000;
    let (window, peer) = (world.dynamic_window()?, 1 - world.rank());
    let sends = (0..MESSAGE_COUNT).map(|_| world.isend(&[0u8][..], peer, 0));
    let sends = sends.collect::<Result<Vec<_>, _>>()?;
    window.announce_post(&[peer])?;
    window.start(&[peer])?.complete()?;
    window.wait_for_origins(&[peer])?;
    (0..MESSAGE_COUNT).try_for_each(|_| recv_value::<u8>(&world, peer, 0).map(drop))?;
    sends.into_iter().try_for_each(|send| send.wait().map(drop))?;
    window.free()
}

fn nocheck_epochs_ignore_locks_and_posts(world: World) -> Result<()> {
    let (window, rank) = (FixedWindow::allocate(&world, 1)?, world.rank());
    let (address, mut value) = (window.address(0)?, [0u64]);
    let held_epoch = (rank == 0).then(|| window.lock_exclusive(0)).transpose()?;
    world.barrier()?;
    for round in (0..4).filter(|_| rank > 0) {
        let epoch =
            if round % 2 == 0 { window.lock_nocheck(0) } else { window.lock_all_nocheck() }?;
        epoch.fetch_add(1u64, address)?;
        epoch.unlock()?;
    }
    world.barrier()?;
    held_epoch.map(Epoch::unlock).transpose()?;
    for expected in [10, 12] {
        world.barrier()?;
        if rank == 0 {
            window.wait_for_origins(&[1, 2])?;
            window.region().read(0, &mut value)?;
            assert_eq!(value, [expected]);
        } else {
            let access = window.start_nocheck(&[0])?;
            access.fetch_add(1u64, address)?;
            access.complete()?;
        }
    }
    Ok(window.free().map(drop)?)
}

/// Each rank writes the other's flag, unlocks, and reads its own. If both read the old value, a
/// load has passed a buffered store.
fn nocheck_unlock_orders_puts_before_later_loads(world: World) -> Result<()> {
    let (window, peer) = (FixedWindow::allocate(&world, 1)?, 1 - world.rank());
    let (address, mut flag, mut is_stale) = (window.address(peer)?, [0usize], Vec::new());
    for round in 1..=scale_count(5000) {
        let epoch = window.lock_nocheck(peer)?;
        epoch.put(&[round], address)?;
        epoch.unlock()?;
        window.region().read(0, &mut flag)?;
        is_stale.push(u8::from(flag[0] < round));
        while flag[0] < round {
            window.sync();
            window.region().read(0, &mut flag)?;
        }
    }
    world.allreduce(&mut is_stale, Op::BitAnd)?;
    assert_eq!(is_stale.iter().position(|&is_stale| is_stale == 1), None);
    Ok(window.free().map(drop)?)
}

fn shared_window_is_contiguous(world: World) -> Result<()> {
    let node = world.split_shared()?;
    if node.size() < world.size() {
        let kind = expect_error(SharedWindow::<u8>::allocate(&world, 1)).kind();
        assert!(matches!(kind, ErrorKind::Unavailable | ErrorKind::PeerAborted(_)));
    }
    let ((next, previous), rank) = (get_neighbors(&node), node.rank());
    let mut window = SharedWindow::<usize>::iallocate(&node, 2 + rank).wait()?;
    for rank in 1..node.size() {
        let (previous_part, part) = (window.part(rank - 1)?, window.part(rank)?);
        assert_eq!(
            (part.address(), part.len()),
            (previous_part.address() + previous_part.len() as u64, 8 * (2 + rank))
        );
    }
    window.write(next, 0, &[rank + 10])?;
    let epoch = window.lock_exclusive(next)?;
    epoch.put(&[rank + 20], window.address(next)?.offset::<usize>(1)?)?;
    epoch.unlock()?;
    window.sync();
    node.barrier()?;
    let mut values = [0; 2];
    window.read(rank, 0, &mut values)?;
    assert_eq!(values, [previous + 10, previous + 20]);
    assert_fails(window.read(rank, 1 + rank, &mut values), ErrorKind::InvalidInput);

    // The memory stays mapped after the rank that allocated it has exited.
    if rank == 0 && node.size() > 1 {
        return Ok(());
    }
    if rank > 0 {
        assert_fails(recv_value::<u8>(&node, 0, 0), ErrorKind::PeerLeft(node.job_rank(0)?));
    }
    window.read(0, 0, &mut values)?;
    assert_eq!(values[0], node.size() + 9);
    Ok(())
}

fn notification_arrives_after_data(world: World) -> Result<()> {
    check_notified_puts::<Heap>(&world)?;
    check_notified_puts::<Library>(&world)
}

fn check_notified_puts<M: Memory>(world: &World) -> Result<()> {
    let sizes = SIZES.map(|size| size.min(scale_count(SIZES[16]).max(300_000)));
    let window = FixedWindow::create(world, M::zeroed::<u8>(world, sizes[16]))?;
    let address = window.address(1)?;
    // These are about three times the sender's maximum credit.
    let notification_count = 4000u32;
    if world.rank() == 0 {
        let epoch = window.lock_shared(1)?;
        for (tag, size) in (0..).zip(sizes) {
            let data = M::filled(world, size, size);
            let frames_sent_before = world.counters(1)?.frames_sent;
            if tag % 2 == 0 {
                epoch.put_notify(&data, address, tag)?
            } else {
                epoch.rput_notify(data, address, tag)?.wait().map(drop)?
            }
            recv_value::<u8>(world, 1, 0)?;
            assert!(
                size != 8 || world.counters(1)?.frames_sent == frames_sent_before + 1,
                "the notification needed a second frame"
            );
        }
        for size in [8, sizes[16]] {
            let out_of_bounds =
                epoch.put_notify(&vec![0u8; size], address.offset::<u8>(sizes[16] - 1)?, 98);
            assert_fails(out_of_bounds.and(epoch.flush()), ErrorKind::BadAddress);
        }
        let puts = (0..notification_count).map(|tag| epoch.rput_notify(&[1u8][..], address, tag));
        let puts = puts.collect::<Result<Vec<_>, _>>()?;
        epoch.flush()?;
        world.send(&[0u8], 1, 0)?;
        puts.into_iter().try_for_each(|put| put.wait().map(drop))?;
    } else {
        for (tag, size) in (0..).zip(sizes) {
            let status = if tag % 2 == 0 {
                window.notification(0, tag)
            } else {
                window.inotification(Source::Any, Tag::Any)?.wait()
            }?;
            assert_eq!((status.source, status.tag), (0, tag));
            let mut received = vec![0; size];
            window.region().read(0, &mut received)?;
            verify_pattern(&received, size);
            world.send(&[0u8], 0, 0)?;
        }
        recv_value::<u8>(world, 0, 0)?;
        (0..notification_count).try_for_each(|tag| {
            window.notification(0, Tag::Any).map(|status| assert_eq!(status.tag, tag))
        })?;
    }
    Ok(window.free().map(drop)?)
}

fn try_lock_and_flush_variants_work(world: World) -> Result<()> {
    const LEN: usize = 300_000;
    let (rank, mut memory) = (world.rank(), vec![0u8; 3 * LEN]);
    let (span, windows) =
        (Span::of_mut(&mut memory), [world.dynamic_window()?, world.dynamic_window()?]);
    // SAFETY: `memory` is not accessed or freed until both regions are detached.
    let regions = unsafe { [windows[0].attach_raw(span)?, windows[1].attach_raw(span)?] };
    let (addresses, window) = (allgather(&world, regions[0].address())?, &windows[0]);

    // From the second iteration on, local origins have lock slots and use compare-and-swap.
    for exclusive in [true, false, true] {
        let held_epoch = (rank == 0)
            .then(|| if exclusive { window.lock_exclusive(1) } else { window.lock_shared(1) })
            .transpose()?;
        held_epoch.iter().try_for_each(|epoch| epoch.acquire())?;
        world.barrier()?;
        if rank > 0 {
            assert!(window.try_lock_exclusive(1)?.is_none());
            assert_eq!(
                window
                    .itry_lock_shared(1)?
                    .wait()?
                    .map(|epoch| epoch.unlock())
                    .transpose()?
                    .is_none(),
                exclusive
            );
        }
        world.barrier()?;
        drop(held_epoch);
        window.lock_shared(1)?.unlock()?;
        world.barrier()?;
    }
    if rank == 2 {
        while window.try_lock_exclusive(1)?.map(|epoch| epoch.unlock()).transpose()?.is_none() {}
    }
    world.barrier()?;

    let (epoch, data) = (window.lock_all()?, Heap::filled(&world, LEN, rank));
    let get_slot_address = |target: usize| addresses[target].offset::<u8>(rank * LEN);
    let put = epoch.rput(data.clone(), get_slot_address(0)?)?;
    epoch.flush_local()?;
    assert!(put.test());
    epoch.flush_rank(0)?;
    world.scope(|scope| {
        (1..3)
            .try_for_each(|target| epoch.rput_in(scope, &data, get_slot_address(target)?).map(drop))
    })?;
    window.flush_all()?;
    world.barrier()?;

    // `windows[1]` exposes the same memory.
    let (other_epoch, mut contents) =
        (windows[1].lock_shared(get_neighbors(&world).0)?, vec![0; 3 * LEN]);
    world.scope(|scope| {
        other_epoch.rget_in(scope, &mut contents, addresses[get_neighbors(&world).0]).map(drop)
    })?;
    contents.chunks(LEN).enumerate().for_each(|(rank, part)| verify_pattern(part, rank));
    windows.into_iter().try_for_each(Window::free)?;
    regions.into_iter().for_each(|region| _ = region.detach());
    Ok(())
}
