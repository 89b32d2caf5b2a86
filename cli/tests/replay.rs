//! `farside replay`, and the traces that `FARSIDE_TRACE` records.

mod support;

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use farside::{Builder, Layout, Op, Result, Source, Tag, World};
use farside_launch::is_launched;
use serde_json::Value;
use support::{
    FARSIDE, STORED_DIRECTORY, assert_fails_with, build_farside_command, capture_stdout,
};
use tempfile::{TempDir, tempdir};

const RING: &str = "0 init\n1 init\n2 init\n\
    0 isend 1 3 1e6\n0 compute 1e3\n0 recv 2 3 10 1\n0 wait 0 1 3\n\
    1 recv 0 3 1e6\n1 sendRecv 5 2 7 2\n\
    2 sendRecv 7 1 5 1\n2 send 0 3 10 1\n\
    0 finalize\n1 finalize\n2 finalize";
const RING_SENT: [[u64; 2]; 3] = [[1, 1_000_000], [1, 5], [2, 47]];

fn create_directory_with(files: &[(&str, &[u8])]) -> TempDir {
    let directory = tempdir().unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(directory.path().join(name), bytes).unwrap());
    directory
}

/// Replays a trace, and returns the numbers of messages and bytes that each rank sent.
fn replay_and_count(directory: impl AsRef<Path>, arguments: &str) -> Vec<[u64; 2]> {
    let json = capture_stdout(&mut build_farside_command(
        directory,
        &format!("replay --json {arguments}"),
    ));
    let summary: Value = serde_json::from_str(&json).unwrap();
    let sent =
        |rank: &Value| ["messages_sent", "bytes_sent"].map(|key| rank[key].as_u64().unwrap());
    summary["ranks"].as_array().unwrap().iter().map(sent).collect()
}

#[test]
fn replay_is_independent_of_encoding_and_line_endings() {
    let utf16: Vec<_> =
        format!("\u{feff}{RING}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let commented = RING.replace('\n', " # one\n\n  # two\n");
    for bytes in [
        RING.as_bytes(),
        format!("\u{feff}{}\r\n", RING.replace('\n', "\r\n")).as_bytes(),
        RING.replace('\n', "\r").as_bytes(),
        RING.replace(' ', " \t").to_uppercase().as_bytes(),
        &[b"# caf\xe9\n", commented.as_bytes()].concat(),
        &utf16,
    ] {
        assert_eq!(
            replay_and_count(create_directory_with(&[("t", bytes)]).as_ref(), "t"),
            RING_SENT
        );
    }
}

#[test]
fn replay_accepts_per_rank_files_and_file_lists() {
    let [a, b, c] = ['0', '1', '2'].map(|rank| {
        RING.lines().filter(|line| line.starts_with(rank)).collect::<Vec<_>>().join("\n")
    });
    let directory = create_directory_with(&[
        ("0", a.as_bytes()),
        ("b", b.as_bytes()),
        ("c", c.as_bytes()),
        ("list", b"0\r\nb\r\nc"),
    ]);
    assert_eq!(replay_and_count(&directory, "c 0 b"), RING_SENT);
    assert_eq!(replay_and_count(&directory, "0 b c list"), RING_SENT);
    assert_eq!(
        replay_and_count(
            "/",
            &format!("{} --transport tcp", directory.path().join("list").display())
        ),
        RING_SENT
    );
    assert_fails_with(
        &mut build_farside_command(&directory, "replay 0 c"),
        &["no line for rank 1"],
    );
}

#[test]
fn stored_trace_replays_and_lists_ranks_and_actions() {
    assert_eq!(replay_and_count(STORED_DIRECTORY, "trace-1"), [[2, 100_024], [2, 40]]);
    let table = capture_stdout(&mut build_farside_command(STORED_DIRECTORY, "replay trace-1"));
    let first_words: Vec<_> =
        table.lines().filter_map(|line| line.split_whitespace().next()).collect();
    assert_eq!(
        first_words.join(" "),
        "rank 0 1 action init finalize compute send recv irecv wait allreduce"
    );
}

#[test]
fn no_payload_sends_the_same_messages_with_zero_bytes() {
    let collectives = "bcast 1e5 1|reduce 1e4 1e3 2 0|allreduce 1e4 0 0|scan 9 0|exscan 9 0|gather 9 9|\
        scatter 1e4 1e4 1|allgather 7 7|alltoall 1e5 1e5|gatherv 2 2 2 2|scatterv 3 3 3 3|\
        allgatherv 4 4 4 4|alltoallv 0 5 5 5 0 5 5 5|reducescatter 1 2 3 0";
    let lines: Vec<_> = collectives
        .split('|')
        .flat_map(|action| (0..3).map(move |rank| format!("\n{rank} {action}")))
        .collect();
    let directory = create_directory_with(&[("t", (RING.to_owned() + &lines.concat()).as_bytes())]);
    let expected: Vec<_> =
        replay_and_count(&directory, "t").iter().map(|sent| [sent[0], 0]).collect();
    assert_eq!(replay_and_count(&directory, "t --no-payload"), expected);
}

#[test]
fn deadlock_report_lists_the_blocked_action_of_each_rank() {
    let head_to_head =
        b"0 send 1 0 1e7\n0 recv 1 0 1e7\n1 send 0 0 1e7\n1 recv 0 0 1e7\n2 irecv 3 5 8\n3 init";
    let causes = [
        "rank 0 waits at t:1: \"0 send 1 0 1e7\"",
        "rank 1 waits at t:3: \"1 send 0 0 1e7\"",
        "rank 2 waits after its last line",
        "posted receive of up to 8 bytes from rank 3, tag 5",
    ];
    for arguments in ["replay t", "replay t --no-payload"] {
        assert_fails_with(
            &mut build_farside_command(
                create_directory_with(&[("t", head_to_head)]).as_ref(),
                arguments,
            ),
            &causes,
        );
    }
}

#[test]
fn sleep_and_compute_are_not_reported_as_deadlock() {
    let directory = create_directory_with(&[(
        "t",
        b"0 sleep 1.6\n0 compute 3.2e9\n0 send 1 0 1\n1 recv -555 -444 -1\n2 init",
    )]);
    assert_eq!(replay_and_count(&directory, "t --speed 2e9"), [[1, 1], [0, 0], [0, 0]]);
}

#[test]
fn invalid_traces_are_rejected_with_file_line_and_cause() {
    for (text, causes) in [
        ("0 init\r\n\r\n# x\r\n0 sned 0 0 1", ["t:4: ", "no action \"sned\""]),
        ("0 init\n0 send 1 0 1", ["t:2: ", "no rank 1"]),
        ("0 init\nx init", ["t:2: ", "\"x\" is not a rank"]),
        ("O init", ["t:1: ", "neither `rank action ...` nor a file"]),
        ("99999 init", ["t:1: ", "at most 4096 ranks"]),
        ("0 send 1 0 9\n1 recv 0 0 7", ["t:2: ", "9 bytes"]),
        (&"0".repeat(3 << 20), ["t:1: ", "longer than"]),
        ("# nothing", ["t ", "no actions"]),
    ] {
        assert_fails_with(
            &mut build_farside_command(
                create_directory_with(&[("t", text.as_bytes())]).as_ref(),
                "replay t",
            ),
            &causes,
        );
    }
    assert_fails_with(
        build_farside_command(STORED_DIRECTORY, "replay trace-1").env("FARSIDE_TRACE", "trace-1"),
        &["FARSIDE_TRACE names"],
    );
}

/// Uses every kind of send and receive, on two communicators and a window.
fn run_varied_traffic(world: &World) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let (left, right, mut large) =
        ((rank + size - 1) % size, (rank + 1) % size, vec![1u64; 50_000]);
    let (wildcard_receive, unmatched_receive) =
        (world.irecv(vec![0u8; 99], Source::Any, 9)?, world.irecv(vec![0u8], left, 77)?);
    // Enough lines that the record of `wildcard_receive` is patched in the file, not in memory.
    for _ in 0..3000 {
        world.sendrecv((&[0u8; 3], right, 1), (&mut [0u8; 9], left, 1))?;
    }
    world.send(&[0u8; 11], right, 9)?;
    wildcard_receive.wait()?;
    drop(unmatched_receive);
    // A small send completes before the earlier large one, which is received only after a barrier.
    let unreceived = world.isend(large.clone(), right, 5)?;
    let small = world.isend(vec![0u64], right, 5)?;
    world.send(&large, rank, 6)?;
    small.wait()?;
    world.barrier()?;
    world.recv(&mut large, left, 5)?;
    world.recv(&mut large, left, 5)?;
    unreceived.wait()?;
    assert!(world.recv(&mut [0u8], rank, 6).is_err(), "the message is truncated");
    let reversed = world.split(Some(0), -(rank as i64))?.expect("the color is Some");
    let column = reversed.isend_segments(
        large.clone(),
        &Layout::strided::<u64>(100, 1, 5)?,
        size - 1 - right,
        1,
    )?;
    world.isend(large.clone(), right, 1)?.free();
    world.recv_vec::<u64>(left, 1)?;
    reversed.recv(&mut large, Source::Any, Tag::Any)?;
    column.wait()?;
    world.hand_over(world.alloc::<u8>(4096)?, right, 2)?;
    world.recv_buffer::<u8>(left, 2)?;
    let background = world.iallreduce(vec![1u32; 10], Op::Sum)?;
    world.allreduce(&mut large, Op::Max)?;
    background.wait()?;
    reversed.broadcast(&mut large, 1)?;
    world.broadcast(&mut large, 1)?;
    world.reduce(&mut [1f32; 5], Op::Sum, 2)?;
    world.scan(&mut [1u16; 5], Op::Sum)?;
    world.exscan(&mut [1u8; 5], Op::Sum)?;
    world.gather(&[1u64; 2], &mut large[..2 * size], 1)?;
    world.scatter(&large[..3 * size], &mut [0; 3], 2)?;
    world.allgather(&[1u64; 2], &mut large[..2 * size])?;
    world.alltoall(&vec![1u64; size], &mut large[..size])?;
    let counts: Vec<_> = (0..size).collect();
    let data = vec![1u64; counts.iter().sum()];
    world.allgatherv(&data[..rank], &mut large[..data.len()], &counts)?;
    world.alltoallv((&data, &counts), (&mut large[..rank * size], &vec![rank; size]))?;
    world.reduce_scatter(&data, &mut large[..rank], &counts, Op::Sum)?;
    world.dynamic_window()?.free()?;
    world.barrier()
}

#[test]
fn a_recorded_run_replays_with_the_same_messages_and_bytes() {
    let directory = tempdir().unwrap();
    let live = Builder::new().trace(directory.path().join("run")).local(5, |world| {
        run_varied_traffic(&world)?;
        let mut counters = (0..world.size()).map(|rank| world.counters(rank));
        counters.try_fold([0, 0], |sum, counters| {
            counters.map(|peer| [sum[0] + peer.messages_sent, sum[1] + peer.bytes_sent])
        })
    });
    let live = live.unwrap();
    assert_eq!(replay_and_count(&directory, "run --speed inf"), live);
    assert_eq!(replay_and_count(&directory, "run --speed inf --transport tcp"), live);
    let text = fs::read_to_string(directory.path().join("run/rank-0.txt")).unwrap();
    assert!(text.contains("\n0 irecv 4 9 11 ") && text.contains("\n0 bcast 400000 1\n"));
}

/// Ranks 0 and 3 are live, so the default algorithm would combine their values at replayed ranks.
fn run_live_rank(world: &World) -> Result<()> {
    if world.rank() == 0 {
        for _ in 0..2 {
            let mut request = vec![9u8; 100_000];
            let status = world.recv(&mut request, Source::Any, 1)?;
            assert!(status.bytes == request.len() && request.iter().all(|&byte| byte == 0));
            world.send(&request[..64], status.source, 2)?;
        }
    }
    let value = world.rank() as u64 + 10;
    let (mut greatest, mut prefix, mut all) = (vec![value; 5000], [value], [9; 4]);
    world.broadcast(&mut vec![value; 5000], 0)?;
    world.allreduce(&mut greatest, Op::Max)?;
    world.scan(&mut prefix, Op::BitXor)?;
    world.allgather(&[value], &mut all)?;
    assert_eq!((greatest, all), (vec![13; 5000], [10, 0, 0, 13]));
    assert_eq!(prefix, [if value == 10 { 10 } else { 10 ^ 13 }]);
    let (mut below, mut sum) = ([value], [value]);
    world.exscan(&mut below, Op::Max)?;
    world.reduce(&mut sum, Op::Sum, 3)?;
    assert_eq!((below, sum), ([10], [if value == 10 { 10 } else { 23 }]));
    Ok(())
}

#[test]
fn live_and_replayed_ranks_share_a_job() {
    if is_launched() {
        return run_live_rank(&farside::init().unwrap()).unwrap();
    }
    let script = "send 0 1 1e5|recv 0 2 64|sendRecv 1e6 OTHER 1e6 OTHER|bcast 5000 0 0|allreduce 5000 0 0|\
        scan 8 0|allgather 8 8|exscan 8 0|reduce 8 0 3";
    let lines = [(1, "2"), (2, "1")].map(|(rank, other)| {
        script
            .split('|')
            .map(|action| format!("{rank} {}\n", action.replace("OTHER", other)))
            .collect::<Vec<_>>()
            .concat()
    });
    let (directory, test) =
        (create_directory_with(&[("t", lines.concat().as_bytes())]), env::current_exe().unwrap());
    let live = |command: &mut Command| {
        command
            .args(["-n", "1"])
            .arg(&test)
            .args(["--exact", "live_and_replayed_ranks_share_a_job"]);
    };
    for options in [&[][..], &["--no-payload"]] {
        let mut job = build_farside_command(&directory, "run");
        live(&mut job);
        job.args([":", "-n", "2", FARSIDE, "replay", "t"]).args(options).arg(":");
        live(&mut job);
        assert_eq!(capture_stdout(&mut job).matches("1 passed").count(), 2);
    }
}
