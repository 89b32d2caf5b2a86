//! Error entries of the completion queue. None may leave a connection waiting.

use super::profile::Profile;
use super::strict::{Faults, STATE, report_error};
use super::*;

fn set_faults(rank: usize, faults: Faults) {
    STATE.with_borrow_mut(|state| state.endpoints[rank].faults = faults);
}

#[test]
#[ignore = "needs libfabric"]
fn failed_inject_of_the_last_frame_fails_the_connection() {
    let mut pair = Pair::connect_profile(Profile::Cxi);
    set_faults(0, Faults { failing_inject_count: 1, ..Faults::default() });
    pair.send(0, &[1]);
    pair.assert_both_disconnect("the device has lost a packet");
    assert!(pair.frames[1].is_empty());
}

#[test]
#[ignore = "needs libfabric"]
fn failed_receive_fails_the_connection() {
    for (failing_receive_count, reason) in [(1, "has lost a packet"), (usize::MAX, "repeatedly")] {
        let mut pair = Pair::connect_profile(Profile::Efa);
        set_faults(1, Faults { failing_receive_count, ..Faults::default() });
        pair.send(0, &[1]);
        pair.assert_both_disconnect(reason);
    }
}

#[test]
#[ignore = "needs libfabric"]
fn lost_last_packet_does_not_block_shutdown() {
    let mut pair = Pair::connect_profile(Profile::Cxi);
    set_faults(0, Faults { failing_inject_count: 1, ..Faults::default() });
    assert!(!pair.transports[0].poll_shutdown());
    pair.assert_both_disconnect("the device has lost a packet");
}

#[test]
#[ignore = "needs libfabric"]
fn broken_link_between_live_ranks_closes_although_a_read_never_completes() {
    let (mut target, mut copy) = (vec![0u8; 100_000], vec![0u8; 100_000]);
    let mut pair = Pair::connect_profile(Profile::Efa);
    let remote = pair.register_memory(Span::of_mut(&mut target));
    set_faults(0, Faults { is_link_down: true, ..Faults::default() });
    // SAFETY: `copy` outlives the pair.
    let destination = unsafe { DestinationBuffer::new(Span::of_mut(&mut copy)) };
    let _ = pair.transports[0].read(RANKS[1], destination, remote, WorkId(1));
    pair.wait_until(|pair| pair.transports[0].get_counters(RANKS[1]).reads > 0);
    pair.send(0, &[1]);
    pair.assert_both_disconnect("No route to host");
}

#[test]
#[ignore = "needs libfabric"]
fn iwarp_reports_a_failed_small_send() {
    let mut pair = Pair::connect_profile(Profile::Iwarp);
    set_faults(0, Faults { is_link_down: true, ..Faults::default() });
    pair.send(0, &[1]);
    pair.assert_both_disconnect("No route to host");
}

#[test]
#[ignore = "needs libfabric"]
fn error_of_another_connection_does_not_fail_a_stopped_peer() {
    let mut pair = Pair::connect_profile(Profile::Cxi);
    report_error(0, EHOSTUNREACH);
    let start = Instant::now();
    while start.elapsed() < 2 * SHORT_TIMEOUT {
        pair.progress(0);
    }
    pair.send(0, &[1]);
    pair.wait_until(|pair| pair.frames[1].pop().is_some());
    assert!(pair.events.iter().all(Vec::is_empty));
}

#[test]
#[ignore = "needs libfabric"]
fn queue_overrun_or_rejected_receive_fails_all_connections() {
    let mut pair = Pair::connect_profile(Profile::Cxi);
    report_error(0, FI_EOVERRUN as c_int);
    pair.assert_both_disconnect("read the completion queue");
    drop(pair);

    let mut pair = Pair::connect_profile(Profile::Cxi);
    set_faults(1, Faults { rejects_receives: true, ..Faults::default() });
    pair.send(0, &[1]);
    pair.assert_both_disconnect("post a receive");
}
