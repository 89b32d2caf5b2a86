//! Collective calls that differ between ranks, and valid ones that must not be reported as such.

use std::sync::mpsc;
use std::thread;

use farside::{Communicator, ErrorKind, Op, Reduction, Result, World};

use crate::support::*;
use crate::{Case, case};

pub const CASES: &[Case] = &[
    case!(different_collectives_fail_with_both_signatures, 2),
    case!(lengths_that_select_different_algorithms_fail, 6),
    case!(mismatch_is_reported_after_sender_exits, 2),
    case!(unreceived_messages_of_mismatch_are_discarded, 2),
    case!(concurrent_blocking_collectives_fail_on_all_ranks, 2),
    case!(stalled_matching_collectives_succeed, 3),
    case!(separate_nonblocking_collectives_may_start_in_any_order, 3),
    case!(subsets_with_same_tag_do_not_match_each_other, 3),
    case!(program_thread_reduction_progresses_in_any_wait, 2),
];

#[track_caller]
fn assert_mismatch(result: Result<()>, expected: [&str; 2]) {
    let text = result.unwrap_err().to_string();
    for (rank, signature) in expected.into_iter().enumerate() {
        assert!(text.contains(&format!("rank {rank} called {signature}")), "{text}");
    }
}

fn different_collectives_fail_with_both_signatures(world: World) -> Result<()> {
    let rank = world.rank();
    let op = [Op::Sum, Op::Max][rank];
    let expected = ["allreduce(8 bytes, U64, Sum)", "allreduce(8 bytes, U64, Max)"];
    assert_mismatch(world.allreduce(&mut [1u64], op), expected);
    let request = world.iallreduce(vec![1u64], op)?;
    while !request.test() {}
    assert_mismatch(request.wait().map(drop).map_err(Into::into), expected);
    assert_mismatch(
        if rank == 0 {
            world.allreduce(&mut [1u64], Op::Sum)
        } else {
            world.allreduce(&mut [1f64], Op::Sum)
        },
        ["allreduce(8 bytes, U64, Sum)", "allreduce(8 bytes, F64, Sum)"],
    );
    assert_mismatch(
        if rank == 0 { world.barrier() } else { world.dup().map(drop) },
        ["barrier", "dup"],
    );
    // Neither rank sends anything.
    assert_mismatch(
        world.broadcast(&mut [0u8], 1 - rank),
        ["broadcast(1 bytes, root 1)", "broadcast(1 bytes, root 0)"],
    );
    // Neither rank receives, and both sends are a rendezvous.
    assert_mismatch(
        world.broadcast(&mut vec![0u8; 1 << 20], rank),
        ["broadcast(1048576 bytes, root 0)", "broadcast(1048576 bytes, root 1)"],
    );
    let counts = [[1, 2], [2, 1]][rank];
    assert_mismatch(
        world.allgatherv(&[0u8], &mut [0; 3], &counts),
        ["allgatherv(3 bytes, checksum"; 2],
    );
    let mut sum = [rank + 1];
    world.allreduce(&mut sum, Op::Sum)?;
    assert_eq!(sum, [3]);
    Ok(())
}

fn lengths_that_select_different_algorithms_fail(world: World) -> Result<()> {
    type Call = fn(&Communicator, usize) -> Result<()>;
    let calls: [(Call, _); 3] = [
        (|world, len| world.gather(&vec![0u8; len], &mut vec![0; 6 * len], 0), [4095, 4096]),
        (|world, len| world.scatter(&vec![0u8; 6 * len], &mut vec![0; len], 0), [0, 300_000]),
        // The first round's messages are equally long.
        (|world, len| world.allreduce(&mut vec![0u8; len], Op::Sum), [8 << 10, 16 << 10]),
    ];
    for (call, lens) in calls {
        for (mismatched_rank, mismatched_index) in [(0, 0), (0, 1), (3, 1)] {
            let len = lens[if world.rank() == mismatched_rank {
                mismatched_index
            } else {
                1 - mismatched_index
            }];
            let error = call(&world, len).err().map(|error| error.to_string());
            for text in error.iter() {
                assert!(lens.iter().all(|len| text.contains(&format!("({len} bytes"))), "{text}");
            }
            assert!(allgather(&world, u8::from(error.is_some()))?.contains(&1));
        }
    }
    Ok(())
}

fn mismatch_is_reported_after_sender_exits(world: World) -> Result<()> {
    // On an established connection the send completes immediately, so rank 0 sends no signature
    // query.
    world.barrier()?;
    if world.rank() == 0 {
        return world.reduce(&mut [1u32], Op::Min, 1);
    }
    assert_fails(recv_value::<u8>(&world, 0, 0), ErrorKind::PeerLeft(0));
    let text = expect_error(world.reduce(&mut [1u32], Op::Max, 1)).to_string();
    assert!(text.contains("rank 1 called reduce(4 bytes, U32, Max, root 1)"), "{text}");
    assert!(text.contains("rank 0 sent 4 bytes for a call of reduce(Min)"), "{text}");
    Ok(())
}

fn unreceived_messages_of_mismatch_are_discarded(world: World) -> Result<()> {
    // Rank 0 is the root of more broadcasts than its signature history holds.
    let results: Vec<_> = (0..20)
        .map(|index| {
            world.broadcast(&mut vec![0u8; if index == 0 { 8 + world.rank() } else { 8 }], 0)
        })
        .collect();
    if world.rank() == 1 {
        let text = expect_error(results[0].clone()).to_string();
        assert!(text.contains("broadcast(9 bytes, root 0)") && text.contains("8 bytes"), "{text}");
    }
    assert!(results[1..].iter().all(Result::is_ok));
    world.barrier()?;
    let report = world.pending();
    assert!(!report.iter().any(|line| line.contains("unexpected message")), "{report:?}");
    Ok(())
}

fn concurrent_blocking_collectives_fail_on_all_ranks(world: World) -> Result<()> {
    if world.rank() == 1 {
        world.allreduce(&mut [1u8], |_: &[u8], _: &mut [u8]| {})?;
        let error = expect_error(world.barrier());
        assert_eq!(error.kind(), ErrorKind::PeerAborted(0));
        assert!(error.to_string().contains("during another blocking collective"), "{error}");
        return recv_value::<u8>(&world, 0, 0).map(drop);
    }
    let run_second_thread = |_: &[u8], _: &mut [u8]| {
        let result = thread::scope(|scope| scope.spawn(|| world.barrier()).join().unwrap());
        assert_fails(result, ErrorKind::InvalidInput);
    };
    world.allreduce(&mut [1u8], run_second_thread)?;
    world.send(&[0u8], 1, 0)
}

/// Each rank in turn is late enough for the others to query it.
fn stalled_matching_collectives_succeed(world: World) -> Result<()> {
    let rank = world.rank();
    for late_rank in 0..3 {
        if rank == late_rank {
            thread::sleep(std::time::Duration::from_millis(40));
        }
        let mut data = vec![rank; 20_000];
        match rank {
            0 => data = world.ibroadcast(data, 1)?.wait()?,
            _ => world.broadcast(&mut data, 1)?,
        }
        let mut sum = [rank];
        world.allreduce(&mut sum, Op::Sum)?;
        assert!(data == [1; 20_000] && sum == [3]);
    }
    Ok(())
}

fn separate_nonblocking_collectives_may_start_in_any_order(world: World) -> Result<()> {
    world.separate_nonblocking_collectives();
    let start = || world.iallreduce(vec![100u32], Op::Sum);
    let early_request = (world.rank() == 0).then(start);
    let mut sum = [1u32];
    world.allreduce(&mut sum, Op::Sum)?;
    assert_eq!((sum[0], early_request.unwrap_or_else(start)?.wait()?[0]), (3, 300));
    Ok(())
}

fn subsets_with_same_tag_do_not_match_each_other(world: World) -> Result<()> {
    let mut lists = [[0, 1, 2], [1, 2, 0]];
    lists.rotate_left(world.rank() % 2);
    let requests = lists.map(|list| world.isubset(&list, 7));
    let mut subsets = Vec::new();
    for (list, request) in lists.into_iter().zip(requests) {
        let subset = request?.wait()?;
        subset.send(&list, get_neighbors(&subset).0, 0)?;
        subsets.push((list, subset));
    }
    for (list, subset) in &subsets {
        assert_eq!(recv_value::<[usize; 3]>(subset, get_neighbors(subset).1, 0)?, *list);
    }
    world.barrier()
}

/// Adds, and reports the thread that it runs on.
struct ThreadBoundSum(mpsc::Sender<thread::ThreadId>);

impl Reduction<u8> for ThreadBoundSum {
    fn reduce(&mut self, input: &[u8], inout: &mut [u8]) {
        self.0.send(thread::current().id()).unwrap();
        Op::Sum.reduce(input, inout);
    }

    fn needs_program_thread(&self) -> bool {
        true
    }
}

/// Rank 1 needs rank 0's half of the result before it sends the message that rank 0 waits for.
fn program_thread_reduction_progresses_in_any_wait(world: World) -> Result<()> {
    let waits: [fn(&World) -> Result<()>; 3] = [
        |world| world.probe(1, 0).map(drop),
        |world| {
            while world.iprobe(1, 0)?.is_none() {}
            Ok(())
        },
        |world| {
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            runtime.block_on(world.rprobe(1, 0)?).map(drop)
        },
    ];
    for wait in waits {
        let (sender, thread_ids) = mpsc::channel();
        if world.rank() == 1 {
            // Long enough for rank 0 to park.
            thread::sleep(std::time::Duration::from_millis(30));
        }
        let request = world.iallreduce(vec![1u8; 100_000], ThreadBoundSum(sender))?;
        if world.rank() == 0 {
            wait(&world).and_then(|()| recv_value::<u8>(&world, 1, 0))?;
        }
        assert!(request.wait()? == [2; 100_000]);
        if world.rank() == 1 {
            world.send(&[0u8], 0, 0)?;
        }
        assert_eq!(thread_ids.try_iter().collect::<Vec<_>>(), [thread::current().id()]);
    }
    Ok(())
}
