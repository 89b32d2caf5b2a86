//! Tests of the frame sequences of the protocols, between two engines.

#[expect(unsafe_code, reason = "it implements a transport, and creates operation buffers")]
mod harness;

use farside_core::{Error, ErrorKind, Rank};
use farside_transport::SendHint;

use self::harness::*;
use crate::engine::result::StartResult;
use crate::engine::wire::*;
use crate::failure::shutdown::ExitReason;
use crate::matching::Envelope;
use crate::protocol::cancel::Cancellation;
use crate::protocol::recv::OnDrop;
use crate::protocol::select::SendMode::{Nonblocking, Synchronous};

/// Takes three `DATA` frames.
const LARGE_LEN: usize = 2 * MAX_PAYLOAD + 1;

/// Sends eager messages with tag 0 that consume nearly all of the initial credit.
fn exhaust_credit(job: &mut Job) {
    for _ in 0..2 {
        assert!(job.start_send(EAGER_LIMIT, 0, Nonblocking).pending_id().is_none());
    }
    assert_eq!(job.run(), [EAGER, EAGER]);
}

fn start_bufferable_send(job: &mut Job) -> StartResult {
    exhaust_credit(job);
    job.start_send(EAGER_LIMIT, 1, Nonblocking)
}

#[test]
fn every_receive_path_delivers_the_same_data_and_counts() {
    for case in 0..16 {
        let [is_posted_first, is_fast, splits_payloads, is_truncated] =
            [1, 2, 4, 8].map(|bit| case & bit != 0);
        for len in [8, EAGER_LIMIT, LARGE_LEN] {
            let mut job = Job::new();
            job.network().splits_payloads = splits_payloads;
            if !is_fast {
                job.sender.engine.disable_fast_paths();
                job.receiver.engine.disable_fast_paths();
            }
            let send = job.start_send(len, 5, Nonblocking);
            if !is_posted_first {
                job.run();
            }
            let capacity = len - usize::from(is_truncated);
            let recv = job.start_recv(capacity, 5, OnDrop::Discard);
            job.run();
            let truncated = Err(ErrorKind::Truncated { message: len, buffer: capacity });
            job.assert_received(recv, 5, if is_truncated { truncated } else { Ok(len) });
            assert_eq!(take_len(&mut job.sender, &send), Some(Ok(len)));
            let counters = job.receiver.engine.read_counters(Rank(0));
            assert_eq!((counters.messages_received, counters.bytes_received), (1, len as u64));
            assert_eq!(counters.unexpected, u64::from(!is_posted_first));
        }
    }
}

#[test]
fn rendezvous_send_waits_for_cts() {
    let mut job = Job::new();
    let send = job.start_send(LARGE_LEN, 0, Nonblocking);
    assert_eq!(job.run(), [RTS]);
    assert_eq!(take_len(&mut job.sender, &send), None);
    assert_eq!(job.recv(LARGE_LEN, 0), [CTS, DATA, DATA, DATA]);
    assert_eq!(take_len(&mut job.sender, &send), Some(Ok(LARGE_LEN)));
}

#[test]
fn small_synchronous_send_completes_on_fin() {
    let mut job = Job::new();
    let send = job.start_send(8, 0, Synchronous);
    assert_eq!(job.run(), [EAGER_SYNC]);
    assert_eq!(take_len(&mut job.sender, &send), None);
    assert_eq!(job.recv(8, 0), [FIN]);
    assert_eq!(take_len(&mut job.sender, &send), Some(Ok(8)));
}

#[test]
fn queued_eager_send_completes_when_the_transport_accepts_it() {
    let mut job = Job::new();
    job.network().is_blocked = true;
    let first = job.start_send(8, 0, Nonblocking);
    job.run();
    assert_eq!(take_len(&mut job.sender, &first), None);
    job.network().is_blocked = false;
    let second = job.start_send(9, 0, Nonblocking);
    assert_eq!(job.recv(8, 0), [EAGER, EAGER]);
    assert_eq!(
        [&first, &second].map(|send| take_len(&mut job.sender, send)),
        [Some(Ok(8)), Some(Ok(9))]
    );
}

#[test]
fn credit_returns_after_half_of_it_is_received() {
    let mut job = Job::new();
    exhaust_credit(&mut job);
    assert_eq!(job.recv(EAGER_LIMIT, 0), []);
    assert_eq!(job.recv(EAGER_LIMIT, 0), [CREDIT]);
    exhaust_credit(&mut job);
}

#[test]
fn send_without_credit_is_buffered_and_obtains_a_loan() {
    let mut job = Job::new();
    let send = start_bufferable_send(&mut job);
    assert_eq!(job.run(), [LOAN_REQUEST, RTS, CREDIT, BUFFERING_CTS, DATA]);
    assert_eq!(take_len(&mut job.sender, &send), Some(Ok(EAGER_LIMIT)));
    assert_eq!(job.recv(EAGER_LIMIT, 1), []);
    exhaust_credit(&mut job);
}

#[test]
fn sends_beyond_the_unexpected_limit_wait_and_then_arrive_in_order() {
    let mut job = Job::new();
    let sends: Vec<_> =
        (0..20).map(|index| job.start_send(EAGER_LIMIT - index, 0, Nonblocking)).collect();
    job.run();
    assert_eq!(take_len(&mut job.sender, &sends[19]), None);
    for (index, send) in sends.iter().enumerate() {
        job.recv(EAGER_LIMIT - index, 0);
        assert_eq!(take_len(&mut job.sender, send), Some(Ok(EAGER_LIMIT - index)));
    }
}

#[test]
fn cancelled_receive_takes_no_message() {
    let mut job = Job::new();
    let recv = job.start_recv(8, 0, OnDrop::Discard);
    assert_eq!(job.receiver.engine.cancel(get_id(&recv.started)), Cancellation::Done);
    let _ = job.start_send(8, 0, Nonblocking);
    job.recv(8, 0);
    assert_eq!(take_len(&mut job.receiver, &recv.started), Some(Err(ErrorKind::Cancelled)));
}

#[test]
fn cancel_rts_succeeds_only_before_the_match() {
    let mut job = Job::new();
    let send = job.start_send(LARGE_LEN, 0, Nonblocking);
    assert_eq!(job.sender.engine.cancel(get_id(&send)), Cancellation::Asked);
    assert_eq!(job.run(), [RTS, CANCEL_RTS, REJECT]);
    assert_eq!(take_len(&mut job.sender, &send), Some(Err(ErrorKind::Cancelled)));

    let send = job.start_send(LARGE_LEN, 0, Nonblocking);
    assert_eq!(job.sender.engine.cancel(get_id(&send)), Cancellation::Asked);
    assert_eq!(job.recv(LARGE_LEN, 0), [RTS, CANCEL_RTS, CTS, DATA, DATA, DATA]);
    assert_eq!(take_len(&mut job.sender, &send), Some(Ok(LARGE_LEN)));
}

#[test]
fn cancel_rts_that_crosses_buffering_cts_succeeds() {
    let mut job = Job::new();
    let send = start_bufferable_send(&mut job);
    job.receiver.progress(None);
    job.sender.engine.cancel(get_id(&send));
    assert_eq!(job.run()[3..], [BUFFERING_CTS, CANCEL_RTS, REJECT]);
    assert_eq!(take_len(&mut job.sender, &send), Some(Err(ErrorKind::Cancelled)));
    assert!(job.receiver.engine.try_probe(create_spec(1)).unwrap().is_none());
    assert!(!job.receiver.engine.operations.has_pending());
}

#[test]
fn cancel_rts_fails_if_a_receive_has_reserved_the_buffered_message() {
    let mut job = Job::new();
    let send = start_bufferable_send(&mut job);
    job.receiver.progress(None);
    job.sender.engine.cancel(get_id(&send));
    assert_eq!(job.recv(EAGER_LIMIT, 1)[3..], [BUFFERING_CTS, CANCEL_RTS, CTS, DATA]);
    assert_eq!(take_len(&mut job.sender, &send), Some(Ok(EAGER_LIMIT)));
}

#[test]
fn cancel_send_finds_its_message_after_the_statistics_are_reset() {
    let mut job = Job::new();
    let receipts = [0, 1, 2].map(|tag| {
        *job.sender.engine.counters(Rank(1)) = Default::default();
        let data = job.create_source(8, tag);
        job.sender.engine.start_cancellable_send(data, RECEIVER, Envelope::new(0, 0, tag)).1
    });
    job.recv(8, 0);
    let cancels = [0, 1].map(|index| job.sender.engine.start_cancel_send(receipts[index]));
    assert_eq!(job.run(), [CANCEL_SEND, CANCEL_SEND, FIN, REJECT]);
    let results = cancels.map(|cancel| take_len(&mut job.sender, &cancel));
    assert_eq!(results, [Some(Ok(0)), Some(Err(ErrorKind::Cancelled))]);
    assert!(job.receiver.engine.try_probe(create_spec(1)).unwrap().is_none());
    job.recv(8, 2);
}

#[test]
#[expect(unsafe_code, reason = "it drops a receive, as a request does")]
fn dropped_receive_requeues_its_whole_message_ahead_of_later_ones() {
    for (len, capacity) in [(8, 8), (8, 4), (LARGE_LEN, LARGE_LEN), (LARGE_LEN, 4)] {
        let mut job = Job::new();
        // SAFETY: `job` owns the receive's buffer, and outlives `dropped`.
        let id = get_id(&job.start_recv(capacity, 0, unsafe { OnDrop::requeue() }).started);
        let _ = [len, 9].map(|len| job.start_send(len, 0, Nonblocking));
        job.receiver.progress(None);
        // SAFETY: `dropped` is kept until `run` has completed the receive.
        let mut dropped = unsafe { job.receiver.engine.start_requeue(id) }.unwrap();
        let next_recv = job.start_recv(len, 0, OnDrop::Discard);
        job.run();
        // SAFETY: the receive has completed, since it has a result.
        let data = unsafe { dropped.copy_message(job.receiver.engine.take_result(id).unwrap()) };
        job.receiver.engine.complete_requeue(&dropped, data);
        job.assert_received(next_recv, 0, Ok(len));
        job.recv(9, 0);
    }
}

#[test]
fn invalid_frame_fails_the_peer_and_its_operations() {
    for (kind, id_offset, value, expected) in [
        (FIN, 17, 0, "FIN frame refers to operation 17, which is not a pending transfer"),
        (FIN, 0, 9999, "FIN frame reports 9999 bytes, but operation 0 expects at most 4097"),
        (DATA, 0, 0, "DATA frame names 0 bytes at offset 0 of a source of 4097 bytes"),
        (63, 0, 0, "frame has unknown kind 63"),
    ] {
        let mut job = Job::new();
        let id = get_id(&job.start_send(LARGE_LEN, 0, Nonblocking));
        job.receiver.engine.send_control(Rank(0), kind, id.0 + id_offset, value, SendHint::Flush);
        job.run();
        let error = job.sender.engine.take_result(id).unwrap().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PeerFailed(1));
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
#[should_panic(expected = "is not a pending internal operation")]
fn complete_rejects_an_operation_that_has_a_buffer() {
    let mut job = Job::new();
    let id = get_id(&job.start_send(LARGE_LEN, 0, Nonblocking));
    job.sender.engine.complete(id, Ok(0));
}

#[test]
fn generation_of_a_failed_transfer_does_not_match_a_hidden_transfer_with_its_id() {
    let mut job = Job::new();
    let start_hidden_transfer = |job: &mut Job| {
        let source = job.create_source(LARGE_LEN, 0);
        let id = job.sender.engine.start_source(Rank(1), source);
        job.sender.engine.set_peer_visible(id, false);
        (id, job.sender.engine.get_generation(id).unwrap())
    };
    let (first_id, first_generation) = start_hidden_transfer(&mut job);
    job.sender.engine.fail_operation(first_id, Error::new(ErrorKind::System, "cannot connect"));
    assert!(job.sender.engine.take_result(first_id).unwrap().is_err());
    let (second_id, second_generation) = start_hidden_transfer(&mut job);
    assert_eq!(second_id, first_id);
    assert!(!job.sender.engine.is_generation_pending(first_generation));
    assert!(job.sender.engine.is_generation_pending(second_generation));
}

#[test]
fn release_keeps_every_buffer_owner_until_completion() {
    let (mut job, owner) = (Job::new(), std::sync::Arc::new(()));
    let id = get_id(&job.start_send(LARGE_LEN, 0, Nonblocking));
    for _ in 0..2 {
        job.sender.engine.release(id, Some(Box::new(owner.clone())));
    }
    job.sender.engine.deferred.take_actions();
    assert_eq!(std::sync::Arc::strong_count(&owner), 3);
    job.recv(LARGE_LEN, 0);
    job.sender.engine.deferred.take_actions();
    assert_eq!(std::sync::Arc::strong_count(&owner), 1);
}

#[test]
fn exiting_sender_pushes_the_data_of_a_buffered_send() {
    let mut job = Job::new();
    let id = get_id(&job.start_send(LARGE_LEN, 0, Nonblocking));
    assert!(job.sender.engine.mark_buffered(id));
    job.sender.start_exit(crate::ExitReason::Success);
    job.sender.progress_exit();
    let frames = job.run();
    let data_frame_count = frames.iter().filter(|&&kind| kind == RTS_DATA).count();
    assert_eq!(data_frame_count, LARGE_LEN.div_ceil(EAGER_LIMIT));
    assert!(frames.contains(&RTS_DATA_ACK));
    assert_eq!(job.recv(LARGE_LEN, 0), [FIN]);
}

#[test]
fn exiting_sender_pushes_the_data_of_an_unmatched_buffered_send() {
    let mut job = Job::new();
    let send = job.start_send(LARGE_LEN, 0, Nonblocking);
    assert!(job.sender.engine.mark_buffered(get_id(&send)));
    job.sender.start_exit(ExitReason::Exited(1));
    job.sender.progress_exit();
    assert!(job.sender.engine.has_operations_awaited_at_exit());
    assert!(job.run().contains(&RTS_DATA_ACK));
    assert!(!job.sender.engine.has_operations_awaited_at_exit());
    assert!(!job.recv(LARGE_LEN, 0).contains(&CTS), "the receiver already has the data");
}
