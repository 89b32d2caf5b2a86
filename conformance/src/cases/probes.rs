//! Synchronous sends, probes, and receives that allocate their buffers.

use std::time::Duration;

use farside::{ErrorKind, Result, Source, Tag, World};

use crate::support::*;
use crate::{Case, case};

pub const CASES: &[Case] = &[
    case!(ssend_waits_for_match_and_sendrecv_does_not_deadlock, 3),
    case!(stream_of_small_messages_keeps_order_under_every_receive_form, 2),
    case!(only_matched_probe_dequeues_message, 2),
];

fn ssend_waits_for_match_and_sendrecv_does_not_deadlock(world: World) -> Result<()> {
    let (next, previous) = get_neighbors(&world);
    for size in [0, 8, 100_000] {
        let send = world.issend(Heap::filled(&world, size, 1), next, 0)?;
        assert_eq!(world.probe(previous, 0)?.bytes, size);
        world.barrier()?;
        assert!(!send.test(), "the synchronous send completed before its match");
        world.barrier()?;
        verify_pattern(&world.recv_vec(previous, 0)?.0, 1);
        send.wait()?;
    }
    let receive = world.irecv(vec![0u8], world.rank(), 1)?;
    world.ssend(&[7u8], world.rank(), 1)?;
    assert_eq!(receive.wait()?.0, [7]);

    for size in [8, 300_000] {
        let (data, mut buffer) = (Heap::filled(&world, size, world.rank()), vec![0; size]);
        let status = world.sendrecv((&data, next, 2), (&mut buffer, Source::Any, 2))?;
        assert_eq!((status.source, status.bytes), (previous, size));
        verify_pattern(&buffer, previous);
        world.barrier()?;
    }
    Ok(())
}

/// Covers the bursts of one-slot frames, and the lengths around their limit.
fn stream_of_small_messages_keeps_order_under_every_receive_form(world: World) -> Result<()> {
    const BURST_LEN: usize = 70;
    let get_len = |index: usize| if index % 23 == 22 { 41 + index % 600 } else { index % 41 };
    for (form, start) in (0..scale_count(30).max(5)).map(|burst| (burst % 5, burst * BURST_LEN)) {
        let indices = start..start + BURST_LEN;
        if world.rank() == 0 {
            for index in indices {
                world.send(&Heap::filled(&world, get_len(index), index), 1, index as u32)?;
            }
            world.barrier()?;
            continue;
        }
        let post_receive = |index| world.irecv(vec![0; get_len(index)], 0, Tag::Any);
        let posted = indices.clone().filter(|_| form == 0).map(post_receive);
        let mut posted = posted.collect::<Result<Vec<_>, _>>()?.into_iter();
        // These messages are all unexpected.
        (form == 1).then(|| world.barrier()).transpose()?;
        for index in indices {
            let mut buffer = vec![0; get_len(index)];
            let status;
            (buffer, status) = match form {
                0 => posted.next().unwrap().wait()?,
                1 | 2 => world.recv(&mut buffer, 0, Tag::Any).map(|status| (buffer, status))?,
                3 => world.recv_vec(0, Tag::Any)?,
                _ => {
                    let probed = world.probe(0, Tag::Any)?;
                    assert_eq!(world.recv(&mut buffer, 0, Tag::Any)?, probed);
                    (buffer, probed)
                }
            };
            assert_eq!((status.tag, status.bytes), (index as u32, get_len(index)));
            verify_pattern(&buffer, index);
        }
        (form != 1).then(|| world.barrier()).transpose()?;
    }
    Ok(())
}

fn only_matched_probe_dequeues_message(world: World) -> Result<()> {
    let sizes = &SIZES[..SIZES.len() - 2];
    if world.rank() == 0 {
        for (tag, &size) in (0..).zip(sizes) {
            recv_value::<u8>(&world, 1, 99)?;
            (0..6).try_for_each(|index| world.send(&Heap::filled(&world, size, index), 1, tag))?;
        }
        std::thread::sleep(Duration::from_millis(20));
        return world.send(&[1u8, 2, 3, 4, 5], 1, 0);
    }
    for (tag, &size) in (0..).zip(sizes) {
        assert!(world.iprobe(0, Tag::Any)?.is_none() && world.improbe(0, tag)?.is_none());
        // These are posted before their messages arrive, and match in this order.
        let (first, second) = (world.rmprobe(0, tag)?, world.irecv_vec(Source::Any, tag)?);
        let third = world.rprobe(0, Tag::Any)?;
        world.send(&[0u8], 0, 99)?;
        let message = first.wait()?;
        assert_eq!(
            (message.status().source, message.status().tag, message.status().bytes),
            (0, tag, size)
        );
        verify_pattern(&message.irecv(vec![0; size]).wait()?.0, 0);
        let (bytes, status) = second.wait()?;
        assert_eq!((bytes.len(), status.bytes), (size, size));
        verify_pattern(&bytes, 1);

        assert_eq!(third.wait()?, status);
        assert_eq!(world.iprobe(Source::Any, tag)?, Some(status));
        verify_pattern(&world.improbe(0, tag)?.unwrap().into_buffer()?.0, 2);
        drop(world.mprobe(0, tag)?);
        let truncated = world.mprobe(0, tag)?.recv(&mut vec![0u8; size / 2]);
        if size > 0 {
            assert_fails(truncated, ErrorKind::Truncated { message: size, buffer: size / 2 });
        }
        verify_pattern(&world.irecv_buffer(0, tag)?.wait()?.0, 5);
    }
    assert_eq!(world.recv_vec::<u8>(0, 0)?.0, [1, 2, 3, 4, 5]);
    assert_fails(world.probe(0, 0), ErrorKind::PeerLeft(0));
    assert_fails(world.iprobe(Source::Any, 0), ErrorKind::PeerLeft(0));
    Ok(())
}
