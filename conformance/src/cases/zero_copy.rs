//! Zero-copy sends, which transfer the ownership of a library buffer.

use farside::{Buffer, ErrorKind, Result, World};

use crate::support::*;
use crate::{Case, Needs, case};

pub const CASES: &[Case] = &[
    case!(buffer_returns_around_ring_without_copy, 3),
    case!(zero_copy_sends_use_bounded_memory_and_outlive_sender, 2, slow: true, needs: Needs::Processes),
];

fn buffer_returns_around_ring_without_copy(world: World) -> Result<()> {
    let (next, previous) = get_neighbors(&world);
    let routes = allgather(&world, u8::from(world.route(next)? == "shm"))?;
    for size in [0, 8, 1000, 100_000, scale_count(5_000_000)] {
        let mut buffer = Library::filled(&world, size, world.rank());
        let original_address = buffer.as_ptr();
        for hop in 1..=2 * world.size() {
            world.hand_over(buffer, next, 0)?;
            buffer = if hop % 2 == 0 {
                world.recv_buffer(previous, 0)?
            } else {
                world.irecv_buffer(previous, 0)?.wait()?
            }
            .0;
            assert_eq!(buffer.len(), size);
            verify_pattern(&buffer, (world.rank() + 2 * world.size() - hop) % world.size());
        }
        assert!(
            routes.contains(&0) || buffer.as_ptr() == original_address,
            "the buffer was copied"
        );
    }

    // Received parts of one buffer can be joined, and can be attached like any library memory.
    let mut tail = Library::filled(&world, 40_000, 1);
    world.hand_over(tail.split_to(16_000), next, 1)?;
    world.hand_over(tail, next, 1)?;
    let [mut head, tail] = [(); 2].map(|()| world.recv_buffer::<u8>(previous, 1).unwrap().0);
    if world.route(previous)? == "shm" {
        head.join(tail).unwrap();
    }
    let window = world.dynamic_window()?;
    let (region, addresses) = attach_and_allgather(&world, &window, head)?;
    verify_pattern(&window.lock_shared(next)?.rget(vec![0; 16_000], addresses[next])?.wait()?.0, 1);
    window.free()?;

    let send = world.ihand_over(region.detach(), next, 2)?;
    verify_pattern(&world.recv_vec(previous, 2)?.0, 1);
    send.wait()?;
    world.hand_over(Library::filled(&world, 24, 3), world.rank(), 3)?;
    verify_pattern(&world.recv_buffer(world.rank(), 3)?.0, 3);

    let cancelled_send = world.ihand_over(Library::filled(&world, 1 << 20, 4), next, 4)?;
    cancelled_send.cancel();
    let failed = cancelled_send.wait().unwrap_err();
    assert_eq!(failed.error.kind(), ErrorKind::Cancelled);
    verify_pattern(&failed.buffer.unwrap(), 4);
    world.barrier()
}

fn zero_copy_sends_use_bounded_memory_and_outlive_sender(world: World) -> Result<()> {
    const WORD_COUNT: usize = 125;
    let (count, mut last_buffer) = (scale_count(300_000), None::<Buffer<usize>>);
    world.barrier()?;
    let resident_before = get_resident_bytes();
    for index in 0..count {
        if world.rank() == 0 {
            let mut buffer = world.alloc(WORD_COUNT)?;
            buffer[WORD_COUNT - 1] = index;
            world.hand_over(buffer, 1, 0)?;
        } else {
            assert_eq!(last_buffer.insert(world.recv_buffer(0, 0)?.0)[WORD_COUNT - 1], index);
        }
    }
    // At full scale 300 MB were sent, of which at most 32 MiB may be unreceived at a time.
    assert!(get_resident_bytes().saturating_sub(resident_before) < 128 << 20);
    let Some(mut last_buffer) = last_buffer else { return world.send(&[std::process::id()], 1, 1) };

    let sender_pid = recv_value::<u32>(&world, 0, 1)?;
    drop(world);
    while std::fs::read_link(format!("/proc/{sender_pid}/exe")).is_ok() {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    last_buffer[0] += 1;
    assert_eq!((last_buffer[0], last_buffer[WORD_COUNT - 1]), (1, count - 1));
    Ok(())
}
