//! Cancelling and freeing requests.

use std::thread;
use std::time::Duration;

use farside::{Cancellation, ErrorKind, FixedWindow, Receipt, Result, Source, Tag, World};

use crate::support::*;
use crate::{Case, case};

pub const CASES: &[Case] = &[
    case!(cancel_racing_with_arrival_delivers_once, 2),
    case!(recall_cancels_only_its_message, 2),
    case!(sends_are_recalled_in_any_order, 2),
    case!(cancel_result_matches_request_state, 2),
];

fn cancel_racing_with_arrival_delivers_once(world: World) -> Result<()> {
    race_cancel_with_arrival(&world, scale_count(30_000), 1)?;
    race_cancel_with_arrival(&world, scale_count(200), scale_count(10 << 20).max(300_000) / 8)
}

fn race_cancel_with_arrival(world: &World, round_count: usize, word_count: usize) -> Result<()> {
    let (mut buffer, mut rng) = (vec![0usize; word_count], fastrand::Rng::with_seed(1));
    // `max_poll_count` converges to where the cancel precedes the message half of the time.
    let (mut max_poll_count, mut outcome_counts) = (0usize, [0; 2]);
    for round in 1..=round_count {
        if world.rank() == 0 {
            (buffer[0], buffer[word_count - 1]) = (round, round);
            recv_value::<u8>(world, 1, 1)?;
            world.send(&buffer, 1, 0)?;
            continue;
        }
        let (source, tag) =
            if round % 2 == 0 { (Source::Any, Tag::Any) } else { (0.into(), 0.into()) };
        let request = world.irecv(buffer, source, tag)?;
        world.send(&[0u8], 0, 1)?;
        let poll_count =
            if round == round_count { usize::MAX } else { rng.usize(..=max_poll_count) };
        (0..poll_count).any(|_| request.test());
        let cancel_result = request.cancel();
        let status;
        (buffer, status) = request.wait()?;
        assert_eq!(status.cancelled, cancel_result == Cancellation::Done);
        outcome_counts[usize::from(status.cancelled)] += 1;
        max_poll_count = if status.cancelled {
            max_poll_count + 1 + max_poll_count / 2
        } else {
            max_poll_count / 2
        };
        if status.cancelled {
            assert_eq!((buffer[0], buffer[word_count - 1]), (round - 1, round - 1));
            world.recv(&mut buffer, source, tag)?;
        }
        assert_eq!((buffer[0], buffer[word_count - 1]), (round, round));
    }
    assert!(
        world.rank() == 0
            || (outcome_counts[0] > 0 && (outcome_counts[1] > 0 || round_count < 100))
    );
    assert_eq!(world.iprobe(Source::Any, 0)?, None);
    world.barrier()
}

fn recall_cancels_only_its_message(world: World) -> Result<()> {
    let peer = 1 - world.rank();
    // Neither a notification nor a discarded message may desynchronize the sequence numbers.
    let (window, duplicate) = (FixedWindow::create(&world, vec![0u8; 1])?, world.dup()?);
    let epoch = window.lock_shared(peer)?;
    epoch.put_notify(&[1u8], window.address(peer)?, 0)?;
    epoch.unlock()?;
    let retained = (world.rank() == 0).then_some(duplicate);
    world.barrier()?;
    retained.map(|communicator| communicator.send(&[0u8], 1, 0)).transpose()?;

    for (destination, len) in
        [(peer, 1), (peer, 1 << 20), (world.rank(), 1), (world.rank(), 1 << 20)]
    {
        let send = |value: u8| world.isend_recallable(vec![value; len], destination, 0);
        let sends = [send(1)?, send(2)?, send(3)?];
        assert!(world.recall(sends[1].1).wait()?.cancelled);
        assert!(!world.recall(sends[1].1).wait()?.cancelled);
        world.barrier()?;
        for value in [1, 3] {
            let mut buffer = vec![0u8; len];
            world.recv(&mut buffer, destination, 0)?;
            assert!(buffer == vec![value; len]);
        }
        world.barrier()?;
        for (request, message_id) in sends {
            request.wait()?;
            assert!(!world.recall(message_id).wait()?.cancelled);
        }
    }
    assert!(!world.recall(Receipt::default()).wait()?.cancelled);
    assert_eq!(world.iprobe(Source::Any, 0)?, None);
    Ok(window.free().map(drop)?)
}

fn sends_are_recalled_in_any_order(world: World) -> Result<()> {
    let (count, peer) = (scale_count(20_000), 1 - world.rank());
    let mut rng = fastrand::Rng::with_seed(2);
    // Each round reuses the receiver's queue entries, and recalls only even values.
    for _ in 0..3 {
        let sends = (0..count).map(|value| world.isend_recallable(vec![value], peer, 0));
        let sends = sends.collect::<Result<Vec<_>, _>>()?;
        let mut message_ids: Vec<_> = sends.iter().step_by(2).map(|send| send.1).collect();
        rng.shuffle(&mut message_ids);
        let cancel_requests: Vec<_> =
            message_ids.iter().map(|&message_id| world.recall(message_id)).collect();
        for request in cancel_requests {
            assert!(request.wait()?.cancelled);
        }
        world.barrier()?;
        for value in (1..count).step_by(2) {
            assert_eq!(recv_value::<usize>(&world, peer, 0)?, value);
        }
        for (request, _) in sends {
            request.wait()?;
        }
    }
    assert_eq!(world.iprobe(peer, 0)?, None);
    world.barrier()
}

fn cancel_result_matches_request_state(world: World) -> Result<()> {
    let peer = 1 - world.rank();
    let (receive, vec_receive) =
        (world.irecv(vec![5u8], peer, 0)?, world.irecv_vec::<u8>(peer, 0)?);
    let cancellers = [receive.canceller(), vec_receive.canceller()];
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_millis(50));
            assert!(cancellers.iter().all(|canceller| canceller.cancel() == Cancellation::Done));
        });
        let (buffer, status) = receive.wait().unwrap();
        assert!(status.cancelled && buffer == [5]);
        assert_fails(vec_receive.wait(), ErrorKind::Cancelled);
    });
    // These reuse the operation slots of the cancelled receives. The dropped one consumes no
    // message.
    drop(world.irecv_vec::<u8>(peer, 0)?);
    let later_receives = [world.irecv(vec![0u8], peer, 0)?, world.irecv(vec![0u8], peer, 0)?];
    assert!(cancellers.iter().all(|canceller| canceller.cancel() == Cancellation::TooLate));
    world.irecv(vec![0u8], peer, 0)?.free();
    world.barrier()?;
    for value in 1..=4u8 {
        let send = world.isend(vec![value], peer, 0)?;
        assert_eq!(send.cancel(), Cancellation::TooLate);
        assert!(!send.wait()?.1.cancelled);
    }
    assert_eq!(recv_value::<u8>(&world, peer, 0)?, 4, "the freed receive must consume message 3");
    for (request, value) in later_receives.into_iter().zip(1..) {
        assert!(request.test() && request.cancel() == Cancellation::TooLate);
        assert_eq!(request.wait()?.0, [value]);
    }

    for destination in [peer, world.rank()] {
        let large_send = world.isend(vec![1u8; 1 << 20], destination, 1)?;
        assert_eq!(large_send.cancel(), Cancellation::Asked);
        assert!(large_send.wait()?.1.cancelled);
    }
    // Without it, the next receive could match the peer's send before that is cancelled.
    world.barrier()?;
    world.scope(|scope| scope.irecv(&mut [0u8; 0], peer, 1).map(|request| request.cancel()))?;
    world.barrier()?;
    assert_eq!(world.iprobe(Source::Any, Tag::Any)?, None);
    world.barrier()
}
