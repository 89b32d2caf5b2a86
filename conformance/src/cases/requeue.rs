//! A dropped receive requeues its message, in order, for the next matching receive.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;

use farside::{
    Cancellation, ErrorKind, FixedWindow, Layout, Pending, Result, Source, Status, Tag, World,
    wait_all,
};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;
use crate::{Case, Needs, case};

pub const CASES: &[Case] = &[
    case!(dropped_receives_of_every_kind_requeue_in_order, 2),
    case!(recv_vec_has_length_of_requeued_message, 2),
    case!(improbe_matches_requeued_message_in_flight, 2),
    case!(requeued_message_matches_posted_receive_or_probe, 2),
    case!(dropping_receive_does_not_wait_for_stopped_sender, 2, needs: Needs::Processes),
    case!(select_loses_no_message, 2),
    case!(zero_copy_messages_and_notifications_are_requeued, 2),
    case!(send_is_cancelled_after_matched_probe_is_dropped, 2),
    case!(requeued_message_outlives_sender, 2),
    case!(failure_seen_only_by_dropped_receives_is_reported_again, 3, victim: Some(2)),
];

const LARGE_LEN: usize = 300_001;

#[derive(Clone, Copy)]
enum ReceiveKind {
    Contiguous,
    Strided,
    Truncated,
    TruncatedStrided,
    NewVector,
    NewVectorOfWiderElements,
    NewBuffer,
    MatchedProbe,
}

const KINDS: [ReceiveKind; 8] = {
    use ReceiveKind::*;
    [
        Contiguous,
        Strided,
        Truncated,
        TruncatedStrided,
        NewVector,
        NewVectorOfWiderElements,
        NewBuffer,
        MatchedProbe,
    ]
};

/// Posts a wildcard receive for a message of `len` bytes.
fn post_receive(world: &World, kind: ReceiveKind, len: usize) -> Result<Box<dyn Pending>> {
    let (source, tag) = (Source::Any, Tag::Any);
    let post_strided = |block_count: usize| -> Result<Box<dyn Pending>> {
        let layout = Layout::strided::<u8>(block_count, 50, 60)?;
        Ok(Box::new(world.irecv_segments(vec![0u8; 60 * block_count], &layout, source, tag)?))
    };
    Ok(match kind {
        ReceiveKind::Contiguous => Box::new(world.irecv(vec![0u8; len + 9], source, tag)?),
        ReceiveKind::Strided => post_strided(len / 50 + 2)?,
        ReceiveKind::Truncated => Box::new(world.irecv(vec![0u8; len / 2], source, tag)?),
        ReceiveKind::TruncatedStrided => post_strided(len / 100)?,
        ReceiveKind::NewVector => Box::new(world.irecv_vec::<u8>(source, tag)?),
        ReceiveKind::NewVectorOfWiderElements => Box::new(world.irecv_vec::<u64>(source, tag)?),
        ReceiveKind::NewBuffer => Box::new(world.irecv_buffer::<u8>(source, tag)?),
        ReceiveKind::MatchedProbe => Box::new(world.rmprobe(source, tag)?),
    })
}

#[track_caller]
fn check_message((bytes, status): (Vec<u8>, Status), len: usize, tag: u32) {
    assert_eq!((status.source, status.tag, status.bytes), (0, tag, len));
    verify_pattern(&bytes[..len], tag as usize);
}

fn dropped_receives_of_every_kind_requeue_in_order(world: World) -> Result<()> {
    const MESSAGE_COUNT: u32 = 2 + KINDS.len() as u32;
    let mut rng = fastrand::Rng::with_seed(3);
    let timings = [(true, true), (true, false), (false, true), (false, false)];
    for len in [0, 5, 3001, LARGE_LEN] {
        for (is_posted_first, is_complete) in timings {
            let mut kinds = KINDS;
            rng.shuffle(&mut kinds);
            let post_all = || kinds.map(|kind| post_receive(&world, kind, len).unwrap());
            let early_requests = (world.rank() == 1 && is_posted_first).then(post_all);
            world.barrier()?;
            if world.rank() == 0 {
                let start_send = |tag| world.isend(Heap::filled(&world, len, tag as usize), 1, tag);
                let sends = (0..MESSAGE_COUNT).map(start_send).collect::<Result<Vec<_>, _>>()?;
                sends.into_iter().try_for_each(|send| send.wait().map(drop))?;
                continue;
            }
            world.probe(0, MESSAGE_COUNT - 1)?;
            let mut requests = early_requests.unwrap_or_else(post_all);
            if is_complete {
                wait_all(&requests.each_ref().map(|request| &**request));
            }
            rng.shuffle(&mut requests);
            drop(requests);
            for tag in 0..MESSAGE_COUNT {
                let mut buffer = vec![0u8; len];
                let message = match rng.u8(..4) {
                    0 => world.recv(&mut buffer, 0, Tag::Any).map(|status| (buffer, status))?,
                    1 => world.irecv(buffer, Source::Any, tag)?.wait()?,
                    2 => world.recv_vec(Source::Any, Tag::Any)?,
                    _ => {
                        drop(world.mprobe(0, Tag::Any)?.irecv(buffer));
                        world.irecv_vec(0, Tag::Any)?.wait()?
                    }
                };
                check_message(message, len, tag);
            }
            assert_eq!(world.iprobe(Source::Any, Tag::Any)?, None);
        }
    }
    world.barrier()
}

fn recv_vec_has_length_of_requeued_message(world: World) -> Result<()> {
    for (kind, len) in KINDS.into_iter().flat_map(|kind| [(kind, 0), (kind, 5), (kind, 3001)]) {
        if world.rank() == 0 {
            world.send(&Heap::filled(&world, len, 4), 1, 4)?;
        } else {
            world.probe(0, 4)?;
            drop(post_receive(&world, kind, len)?);
            assert_eq!(world.recv_vec::<u8>(0, 4)?.0, Heap::filled(&world, len, 4));
        }
    }
    Ok(())
}

/// The dropped receive's data is still in flight when `improbe` matches its message.
fn improbe_matches_requeued_message_in_flight(world: World) -> Result<()> {
    for tag in 0..7 {
        if world.rank() == 0 {
            world.send(&Heap::filled(&world, LARGE_LEN, tag as usize), 1, tag)?;
            continue;
        }
        world.probe(0, tag)?;
        drop(post_receive(&world, ReceiveKind::Strided, LARGE_LEN)?);
        let message = world.improbe(0, Tag::Any)?.expect("the message has been requeued");
        assert_eq!((message.status().tag, message.status().bytes), (tag, LARGE_LEN));
        match tag % 3 {
            0 => check_message(message.irecv(vec![0; LARGE_LEN]).wait()?, LARGE_LEN, tag),
            1 => drop(message),
            _ => {
                // The sender starts the next message only after it has sent this one's data.
                world.probe(0, tag + 1)?;
                check_message(message.irecv(vec![0; LARGE_LEN]).wait()?, LARGE_LEN, tag)
            }
        }
    }
    Ok(())
}

fn requeued_message_matches_posted_receive_or_probe(world: World) -> Result<()> {
    for (kind, len) in KINDS.into_iter().flat_map(|kind| [(kind, 9), (kind, LARGE_LEN)]) {
        if world.rank() == 0 {
            world.send(&Heap::filled(&world, len, 4), 1, 4)?;
        } else {
            world.probe(0, 4)?;
            let first = post_receive(&world, kind, len)?;
            let other_tag = world.irecv(vec![0u8; len], 0, 5)?;
            let second = post_receive(&world, kind, len)?;
            let probe = world.rprobe(0, 4)?;
            drop(first);
            assert!(!probe.test(), "the posted receive must match before the probe");
            drop(second);
            assert_eq!(probe.wait()?.bytes, len);

            let third = post_receive(&world, kind, len)?;
            let last = world.irecv(vec![0u8; len], 0, 4)?;
            drop(third);
            assert_eq!(last.cancel(), Cancellation::TooLate);
            check_message(last.wait()?, len, 4);
            assert_eq!(other_tag.cancel(), Cancellation::Done);
        }
        world.barrier()?;
    }
    Ok(())
}

fn dropping_receive_does_not_wait_for_stopped_sender(world: World) -> Result<()> {
    // No transport reads a strided message without its sender.
    let layout = Layout::strided::<u8>(3000, 100, 101)?;
    let sender_pid = allgather(&world, std::process::id())?[0];
    if world.rank() == 0 {
        let send = world.isend_segments(vec![6u8; 303_000], &layout, 1, 0)?;
        world.send(&[7u8], 1, 0)?;
        send.wait()?;
        return world.barrier();
    }
    while world.counters(0)?.messages_received < 3 {
        world.progress();
    }
    let pid = Pid::from_raw(sender_pid as i32).unwrap();
    kill_process(pid, Signal::STOP).unwrap();
    while !std::fs::read_to_string(format!("/proc/{sender_pid}/stat")).unwrap().contains(") T ") {
        std::thread::yield_now();
    }
    for kind in KINDS.into_iter().cycle().take(100) {
        drop(post_receive(&world, kind, 300_000)?);
    }
    let (first, second) = (world.irecv_vec::<u8>(0, 0)?, world.irecv_vec::<u8>(0, 0)?);
    assert_eq!(second.wait()?.0, [7]);
    assert!(!first.test());
    kill_process(pid, Signal::CONT).unwrap();
    assert!(first.wait()?.0 == [6; 300_000]);
    world.barrier()
}

fn select_loses_no_message(world: World) -> Result<()> {
    let get_len = |tag| if tag % 8 == 0 { LARGE_LEN } else { tag as usize };
    if world.rank() == 0 {
        return (0..100).try_for_each(|tag| {
            world.send(&Heap::filled(&world, get_len(tag), tag as usize), 1, tag)
        });
    }
    let mut rng = fastrand::Rng::with_seed(4);
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        let mut next_tag = 0;
        while next_tag < 100 {
            let mut request: Pin<Box<dyn Future<Output = Result<_>>>> = if rng.bool() {
                Box::pin(world.irecv_vec(0, Tag::Any)?)
            } else {
                Box::pin(async { Ok(world.irecv(vec![0; LARGE_LEN], 0, Tag::Any)?.await?) })
            };
            // The other branch wins after a random number of polls, whatever the receive's state.
            let mut poll_count = rng.u32(..3);
            let other_branch = poll_fn(|context| {
                context.waker().wake_by_ref();
                poll_count = poll_count.wrapping_sub(1);
                if poll_count == u32::MAX { Poll::Ready(()) } else { Poll::Pending }
            });
            tokio::select! {
                biased;
                () = other_branch => std::thread::yield_now(),
                message = &mut request => {
                    check_message(message?, get_len(next_tag), next_tag);
                    next_tag += 1;
                }
            }
        }
        Ok(())
    })
}

fn zero_copy_messages_and_notifications_are_requeued(world: World) -> Result<()> {
    let window = FixedWindow::create(&world, vec![0u8; 1])?;
    if world.rank() == 0 {
        world.hand_over(Library::filled(&world, 100_000, 8), 1, 0)?;
        let epoch = window.lock_shared(1)?;
        (0..3).try_for_each(|tag| epoch.put_notify(&[1u8], window.address(1)?, tag))?;
        epoch.unlock()?;
    } else {
        for _ in 0..2 {
            wait_all(&[world.irecv_buffer::<u8>(0, 0)?]);
        }
        let copied_bytes = world.counters(0)?.bytes_copied;
        verify_pattern(&world.recv_buffer(0, 0)?.0, 8);
        assert!(world.route(0)? != "shm" || copied_bytes < 100_000, "the buffer was copied");

        let requests = [(); 2].map(|()| window.inotification(0, Tag::Any).unwrap());
        wait_all(&requests);
        drop(requests);
        for tag in 0..3 {
            assert_eq!(window.notification(0, Tag::Any)?.tag, tag);
        }
    }
    Ok(window.free().map(drop)?)
}

fn send_is_cancelled_after_matched_probe_is_dropped(world: World) -> Result<()> {
    if world.rank() == 0 {
        let send = world.isend(vec![0u8; LARGE_LEN], 1, 0)?;
        world.barrier()?;
        assert_eq!(send.cancel(), Cancellation::Asked);
        world.barrier()?;
        assert!(send.wait()?.1.cancelled);
    } else {
        let probe = world.rmprobe(0, 0)?;
        wait_all(&[&probe]);
        world.barrier()?;
        world.barrier()?;
        drop(probe);
    }
    world.barrier()?;
    assert_eq!(world.iprobe(Source::Any, Tag::Any)?, None);
    world.barrier()
}

fn requeued_message_outlives_sender(world: World) -> Result<()> {
    if world.rank() == 0 {
        return world.send(&Heap::filled(&world, LARGE_LEN, 1), 1, 1);
    }
    let request = world.irecv(vec![0u8; 1], 0, 1)?;
    assert_fails(world.probe(0, 2), ErrorKind::PeerLeft(0));
    drop(request);
    check_message(world.recv_vec(Source::Any, 1)?, LARGE_LEN, 1);
    Ok(())
}

fn failure_seen_only_by_dropped_receives_is_reported_again(world: World) -> Result<()> {
    match world.rank() {
        0 => {}
        1 => {
            return world
                .ssend(&[1u8], 0, 1)
                .and_then(|()| recv_value::<u8>(&world, 0, 0).map(drop));
        }
        _ => return recv_value::<u8>(&world, 0, 0).and_then(|_| kill_self()),
    }
    recv_value::<u8>(&world, 1, 1)?;
    let requests = KINDS.map(|kind| post_receive(&world, kind, 1).unwrap());
    world.send(&[0u8], 2, 0)?;
    wait_all(&requests.each_ref().map(|request| &**request));
    drop(requests);
    for kind in KINDS {
        drop(post_receive(&world, kind, 1)?);
    }
    drop(world.rprobe(Source::Any, 0)?);

    let holder = world.irecv(vec![0u8], Source::Any, 0)?;
    let pending = [(); 2].map(|()| world.irecv(vec![0u8], Source::Any, 0).unwrap());
    assert!(holder.test() && !pending[0].test());
    drop(holder);
    let [observed, unobserved] = pending;
    assert_fails(observed.wait(), ErrorKind::PeerFailed(2));
    drop(unobserved);
    assert!(!world.irecv(vec![0u8], Source::Any, 0)?.test(), "the failure has been observed");
    world.send(&[0u8], 1, 0)
}
