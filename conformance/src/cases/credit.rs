//! One sender can use half of the receiver's limit for unexpected messages, at any job size.

use farside::{Cancellation, Layout, Result, World};

use super::flow_control::set_small_unexpected_limit;
use crate::support::*;
use crate::{Case, Needs, case, custom_transport};

pub const CASES: &[Case] = &[
    case!(both_ranks_send_before_receiving, 8, prepare: set_small_unexpected_limit),
    case!(both_ranks_send_before_receiving, 34, prepare: set_small_unexpected_limit, needs: Needs::Shm),
    case!(credit_moves_from_idle_senders_to_active_sender, 6, prepare: set_small_unexpected_limit),
    case!(rendezvous_data_is_buffered_once_capacity_is_free, 2, prepare: set_small_unexpected_limit),
    case!(send_without_credit_is_cancelled_by_request_or_receipt, 2, prepare: set_small_unexpected_limit),
    case!(zero_copy_sends_exceed_initial_share_of_credit, 8, prepare: set_small_unexpected_limit),
];

/// Most of one sender's maximum credit, which is 512 KiB after `set_small_unexpected_limit`.
const BURST_COST: usize = 440 << 10;
const ENVELOPE_COST: usize = 384;

fn get_burst_count(len: usize) -> usize {
    BURST_COST / (len + ENVELOPE_COST)
}

fn send_burst(world: &World, destination: usize, len: usize) -> Result<()> {
    (0..get_burst_count(len))
        .try_for_each(|index| world.send(&Heap::filled(world, len, index), destination, 0))
}

fn receive_burst(world: &World, source: usize, len: usize) -> Result<()> {
    let mut buffer = vec![0; len];
    for index in 0..get_burst_count(len) {
        assert_eq!(world.recv(&mut buffer, source, 0)?.bytes, len);
        verify_pattern(&buffer, index);
    }
    Ok(())
}

fn both_ranks_send_before_receiving(world: World) -> Result<()> {
    if world.rank() < 2 {
        let peer = 1 - world.rank();
        let eager_limit = match custom_transport::get_properties() {
            Some(properties) => properties.eager_limit.min(32 << 10),
            None if world.route(peer)? == "shm" => 32 << 10,
            None => 15 << 10,
        };
        for len in [0, 8, 4000, eager_limit] {
            send_burst(&world, peer, len)?;
            receive_burst(&world, peer, len)?;
            world.sendrecv((&[0u8], peer, 1), (&mut [0u8], peer, 1))?;
        }
        let (layout, data) = (Layout::strided::<u8>(100, 40, 50)?, [9u8; 5000]);
        for destination in [peer, world.rank()] {
            for _ in 0..get_burst_count(4000) {
                world.isend_segments(data.to_vec(), &layout, destination, 2)?.wait()?;
            }
            for _ in 0..get_burst_count(4000) {
                assert_eq!(recv_value::<[u8; 4000]>(&world, destination, 2)?, [9; 4000]);
            }
        }
    }
    world.barrier()
}

fn credit_moves_from_idle_senders_to_active_sender(world: World) -> Result<()> {
    // The bursts total twice the limit, so each sender must borrow credit from the pool.
    for sender in 1..world.size() {
        if world.rank() == sender {
            send_burst(&world, 0, 1000)?;
            let counters = world.counters(0)?;
            assert!(sender > 1 || counters.rendezvous_sent < counters.eager_sent() / 2);
        }
        world.barrier()?;
        if world.rank() == 0 {
            receive_burst(&world, sender, 1000)?;
        }
        world.barrier()?;
    }
    Ok(())
}

fn rendezvous_data_is_buffered_once_capacity_is_free(world: World) -> Result<()> {
    const COUNT: usize = 450;
    if world.rank() == 0 {
        let start_sends = |count| (0..count).map(|_| world.isend(vec![1u8; 4000], 1, 0).unwrap());
        // These exceed the limit, so no later loan is granted.
        let mut sends: Vec<_> = start_sends(2 * COUNT / 3).collect();
        // Two barriers make a round trip, after which every loan has arrived. The rest consume it.
        (0..2).try_for_each(|_| world.barrier())?;
        sends.extend(start_sends(COUNT / 3));
        let last_send = world.isend(vec![2u8; 4000], 1, 1)?;
        world.barrier()?;
        assert!(!last_send.test(), "the earlier sends must exhaust the credit");
        world.barrier()?;
        last_send.wait()?;
        world.send(&[3u8], 1, 2)?;
        return sends.into_iter().try_for_each(|send| Ok(send.wait().map(drop)?));
    }
    (0..4).try_for_each(|_| world.barrier())?;
    for _ in 0..COUNT {
        assert_eq!(recv_value::<[u8; 4000]>(&world, 0, 0)?, [1; 4000]);
    }
    assert_eq!(recv_value::<u8>(&world, 0, 2)?, 3);
    assert_eq!(recv_value::<[u8; 4000]>(&world, 0, 1)?, [2; 4000]);
    Ok(())
}

fn send_without_credit_is_cancelled_by_request_or_receipt(world: World) -> Result<()> {
    let peer = 1 - world.rank();
    for destination in [peer, world.rank()] {
        let sends = (0..1000).map(|_| world.isend_recallable(vec![0u8; 1000], destination, 0));
        let sends = sends.collect::<Result<Vec<_>, _>>()?;
        let cancel_results: Vec<_> = sends.iter().map(|send| send.0.cancel()).collect();
        assert!(cancel_results.contains(&Cancellation::Asked));
        for ((request, message_id), cancel_result) in sends.into_iter().zip(cancel_results) {
            let is_cancelled = request.wait()?.1.cancelled;
            assert_eq!(is_cancelled, cancel_result == Cancellation::Asked);
            assert_eq!(world.recall(message_id).wait()?.cancelled, !is_cancelled);
        }
        world.barrier()?;
        assert_eq!(world.iprobe(destination, 0)?, None);
        world.barrier()?;
    }
    send_burst(&world, peer, 1000)?;
    receive_burst(&world, peer, 1000)
}

fn zero_copy_sends_exceed_initial_share_of_credit(world: World) -> Result<()> {
    if world.rank() < 2 {
        let peer = 1 - world.rank();
        for index in 0..4 {
            world.hand_over(Library::filled(&world, 100_000, index), peer, 0)?;
        }
        for index in 0..4 {
            verify_pattern(&world.recv_buffer(peer, 0)?.0, index);
        }
    }
    world.barrier()
}
