//! Point-to-point delivery, for every size and kind of memory.

use farside::{ErrorKind, Layout, Result, Source, Span, Tag, World};

use super::flow_control::set_small_unexpected_limit;
use crate::support::*;
use crate::{Case, Needs, case};

pub const CASES: &[Case] = &[
    case!(every_size_is_delivered::<Heap, Heap>, 3, needs: Needs::Mixed),
    case!(every_size_is_delivered::<Heap, Library>, 2),
    case!(every_size_is_delivered::<Library, Heap>, 2),
    case!(every_size_is_delivered::<Library, Library>, 2),
    case!(every_size_is_delivered::<Heap, Heap>, 2),
    case!(every_size_is_delivered::<Library, Library>, 3, needs: Needs::Mixed),
    case!(self_send_is_delivered, 1),
    case!(truncation_error_names_both_sizes::<Heap>, 2),
    case!(truncation_error_names_both_sizes::<Library>, 2),
    case!(many_sends_are_posted_before_any_receive, 2),
    case!(partial_element_error_names_message, 2),
    case!(blocking_send_waits_when_credit_is_exhausted::<32>, 2, needs: Needs::Shm),
    case!(blocking_send_waits_when_credit_is_exhausted::<1>, 2, prepare: set_small_unexpected_limit),
    case!(invalid_rank_error_returns_buffer, 2),
    case!(counters_are_per_peer, 3),
    case!(raw_memory_is_sent_and_received, 2),
];

fn every_size_is_delivered<SendMemory: Memory, RecvMemory: Memory>(world: World) -> Result<()> {
    let (next, previous) = get_neighbors(&world);
    for (size, receive_first) in list_scaled_sizes().flat_map(|size| [(size, true), (size, false)])
    {
        let (data, mut buffer) =
            (SendMemory::filled(&world, size, world.rank()), RecvMemory::zeroed(&world, size + 9));
        buffer[size..].fill(0xee);
        let (send, receive) = if receive_first {
            let receive = world.irecv(buffer, previous, 3)?;
            world.barrier()?;
            (world.isend(data, next, 3)?, receive)
        } else {
            let send = world.isend(data, next, 3)?;
            world.barrier()?;
            (send, world.irecv(buffer, previous, 3)?)
        };
        let (mut buffer, status) = receive.wait()?;
        assert_eq!((status.source, status.tag, status.bytes), (previous, 3, size));
        verify_pattern(&buffer[..size], previous);
        assert_eq!(buffer[size..], [0xee; 9]);
        let (data, _) = send.wait()?;

        // Blocking calls, from and to odd addresses.
        let offset = size.min(1);
        if world.rank() == 0 {
            world.send(&data[offset..], 1, 4)?;
        } else if world.rank() == 1 {
            assert_eq!(world.recv(&mut buffer[3..], 0, 4)?.bytes, size - offset);
            assert!(buffer[3..3 + size - offset] == Heap::filled(&world, size, 0)[offset..]);
        }
    }
    Ok(())
}

fn self_send_is_delivered(world: World) -> Result<()> {
    for size in SIZES {
        world.send(&Heap::filled(&world, size, 1), 0, 1)?;
        let second_send = world.isend(Library::filled(&world, size, 2), 0, 2)?;
        for tag in [1, 2] {
            let mut buffer = vec![0; size];
            assert_eq!(world.recv(&mut buffer, Source::Any, Tag::Any)?.tag, tag);
            verify_pattern(&buffer, tag as usize);
        }
        second_send.wait()?;
    }
    world.barrier()
}

fn truncation_error_names_both_sizes<M: Memory>(world: World) -> Result<()> {
    let list_truncations = |message| [0, message / 2, message - 1].map(|buffer| (message, buffer));
    for (message, buffer) in list_scaled_sizes().skip(1).flat_map(list_truncations) {
        if world.rank() == 0 {
            let early_send = world.isend(M::filled(&world, message, 5), 1, 0)?;
            world.barrier()?;
            world.send(&M::filled(&world, message, 5), 1, 1)?;
            world.send(&[message], 1, 2)?;
            early_send.wait()?;
            continue;
        }
        let posted = world.irecv(M::zeroed::<u8>(&world, buffer), 0, 1)?;
        world.barrier()?;
        for request in [posted, world.irecv(M::zeroed(&world, buffer), 0, 0)?] {
            let failed = request.wait().err().expect("the message exceeds the buffer");
            assert_eq!(failed.error.kind(), ErrorKind::Truncated { message, buffer });
            assert!(matches!(failed.error.source_and_tag(), Some((0, 0 | 1))));
            let text = failed.to_string();
            assert!(
                text.contains(&format!("{message} bytes")) && text.ends_with(&format!(" {buffer}"))
            );
            verify_pattern(&failed.buffer, 5);
        }
        assert_eq!(recv_value::<usize>(&world, 0, 2)?, message);
    }
    Ok(())
}

fn partial_element_error_names_message(world: World) -> Result<()> {
    type Element = [u32; 3];
    const COUNT: usize = 30_000;
    let layout = Layout::strided::<Element>(COUNT, 1, 2)?;
    let create_buffer = || vec![Element::default(); 2 * COUNT];
    let (source, tag) = (Source::Any, Tag::Any);
    let receives: [&dyn Fn() -> Result<()>; 13] = [
        &|| world.recv(&mut create_buffer(), source, tag).map(drop),
        &|| world.recv_segments(&mut create_buffer(), &layout, source, tag).map(drop),
        &|| Ok(world.irecv(create_buffer(), source, tag)?.wait().map(drop)?),
        &|| Ok(world.irecv_segments(create_buffer(), &layout, source, tag)?.wait().map(drop)?),
        &|| world.recv_vec::<Element>(source, tag).map(drop),
        &|| world.irecv_vec::<Element>(source, tag)?.wait().map(drop),
        &|| world.recv_buffer::<Element>(source, tag).map(drop),
        &|| world.irecv_buffer::<Element>(source, tag)?.wait().map(drop),
        &|| world.mprobe(source, tag)?.recv(&mut create_buffer()).map(drop),
        &|| Ok(world.mprobe(source, tag)?.irecv(create_buffer()).wait().map(drop)?),
        &|| world.sendrecv((&[0u8], 0, 0), (&mut create_buffer(), source, tag)).map(drop),
        &|| {
            let mut buffer = create_buffer();
            world.scope(|scope| scope.irecv(&mut buffer, source, tag).map(drop))
        },
        &|| {
            let mut buffer = create_buffer();
            world.scope(|scope| scope.irecv(&mut buffer, source, tag)?.wait().map(drop))
        },
    ];
    for len in [4, 24, 300_000, 300_004] {
        for (tag, receive) in (0..).zip(receives) {
            if world.rank() == 0 {
                world.send(&vec![1u8; len], 1, tag)?;
            } else if len % 12 == 0 {
                receive()?;
            } else {
                let error = expect_error(receive());
                assert_eq!(error.kind(), ErrorKind::PartialElement { message: len, element: 12 });
                assert_eq!(error.source_and_tag(), Some((0, tag)));
            }
        }
    }
    // A layout that selects fields of the elements takes any length.
    if world.rank() == 0 {
        world.send(&[7u32, 8], 1, 0)?;
    } else {
        let (mut buffer, fields) = ([Element::default(); 3], Layout::strided::<u32>(3, 1, 3)?);
        world.recv_segments(&mut buffer, &fields, 0, 0)?;
        assert_eq!(buffer, [[7, 0, 0], [8, 0, 0], [0, 0, 0]]);
    }
    world.barrier()
}

fn many_sends_are_posted_before_any_receive(world: World) -> Result<()> {
    let peer = 1 - world.rank();
    let data = Heap::filled(&world, 262_145 + 10_000, 0);
    let mut buffer = vec![0; 262_145];
    for size in [8, 16_000, 32_768, 32_769, 262_144, 262_145] {
        let count = scale_count(if size < 100_000 { 10_000 } else { 1000 });
        world.scope(|scope| {
            for index in 0..count {
                scope.isend(&data[index..index + size], peer, 0)?;
            }
            world.barrier()?;
            for index in 0..count {
                assert_eq!(world.recv(&mut buffer, peer, 0)?.bytes, size);
                assert!(buffer[..size] == data[index..index + size]);
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// `LIMIT_MIB` is the most that one sender's unexpected messages may occupy.
fn blocking_send_waits_when_credit_is_exhausted<const LIMIT_MIB: usize>(
    world: World,
) -> Result<()> {
    // A message has 4 KiB, so this is twice the limit.
    let count = LIMIT_MIB * 512;
    let mut message = [0; 512];
    if world.rank() == 0 {
        return (0..count).try_for_each(|index| world.send(&[index; 512], 1, 0));
    }
    let get_bytes_received = || world.counters(0).map(|counters| counters.bytes_received);
    let mut before = 0;
    while before == 0 || before != get_bytes_received()? {
        before = get_bytes_received()?;
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
    let limit = (LIMIT_MIB as u64) << 20;
    assert!(before <= limit, "{before} bytes of unexpected messages exceed {limit}");
    for index in 0..count {
        world.recv(&mut message, 0, 0)?;
        assert_eq!(message, [index; 512]);
    }
    Ok(())
}

fn invalid_rank_error_returns_buffer(world: World) -> Result<()> {
    assert_eq!(
        expect_error(world.send(&[1u8], 2, 0)).to_string(),
        "there is no rank 2: ranks go from 0 to 1"
    );
    assert_fails(world.recv(&mut [1u8], usize::MAX, 0), ErrorKind::InvalidInput);
    assert_eq!(world.isend(vec![7u8], 1 << 32, 0).unwrap_err().buffer, [7]);
    assert_eq!(world.irecv(vec![8u8], 2, 0).unwrap_err().buffer, [8]);
    world.barrier()
}

fn counters_are_per_peer(world: World) -> Result<()> {
    let large = vec![0u8; 1 << 20];
    match world.rank() {
        0 => {
            world.send(&[0u8; 10], 2, 0)?;
            world.send(&[0u8; 20], 2, 1)?;
            world.send(&large, 2, 2)?;
            let sent = world.counters(2)?;
            assert_eq!(
                (sent.messages_sent, sent.rendezvous_sent, sent.bytes_sent),
                (3, 1, 30 + (1 << 20))
            );
            assert_eq!(world.counters(1)?.messages_sent, 0);
        }
        2 => {
            for tag in [2, 1, 0] {
                world.recv(&mut large.clone(), 0, tag)?;
            }
            let received = world.counters(0)?;
            assert_eq!((received.messages_received, received.bytes_received), (3, 30 + (1 << 20)));
            assert!(received.unexpected >= 2);
        }
        _ => {}
    }
    Ok(())
}

fn raw_memory_is_sent_and_received(world: World) -> Result<()> {
    let peer = 1 - world.rank();
    let (data, mut buffer) = (Heap::filled(&world, 1 << 20, world.rank()), vec![0u8; 1 << 20]);
    // SAFETY: `data` and `buffer` are not accessed or freed until both requests have completed.
    let (send, receive) = unsafe {
        let receive =
            world.irecv_raw(Span::of_mut(&mut buffer), Source::Any, Tag::Exactly(u32::MAX))?;
        (world.isend_raw(Span::of(&data), peer, u32::MAX)?, receive)
    };
    assert_eq!((send.wait()?.bytes, receive.wait()?.source), (1 << 20, peer));
    verify_pattern(&buffer, peer);
    Ok(())
}
