//! Timeout reports, statistics and logs.

use std::time::Duration;

use crate::jobs::*;
use crate::{Test, tests};

pub const TESTS: &[Test] = tests![
    timeout_prints_pending_operations,
    abort_prints_pending_operations,
    timeout_applies_during_init,
    job_status_is_that_of_first_failed_rank,
    statistics_are_printed_at_exit,
    log_is_printed_only_on_request,
];

/// Asserts that `output` lists the pending operations of each rank of the deadlock program.
#[track_caller]
pub fn assert_deadlock_report(output: &JobOutput) {
    for line in [
        "rank 0:   posted receive of up to 8 bytes from any rank, tag 5",
        "rank 0:   unexpected message of 1048576 bytes from rank 1, tag 3",
        "rank 0:   unexpected message of 4 bytes from rank 2, tag 4",
        "rank 0:   held exclusive lock on rank 2, window ",
        "rank 1:   unmatched send of 1048576 bytes to rank 0, tag 3",
        "rank 2:   requested shared lock on rank 2, window ",
        "rank 2:   lock granted to rank 0, window ",
        "rank 2:   queued lock request from rank 2, window ",
    ] {
        assert_eq!(
            output.stderr.matches(&format!("farside: {line}")).count(),
            1,
            "{line:?} in:\n{}",
            output.stderr
        );
    }
    assert_eq!(output.stderr.matches("; pending operations of this rank:\n").count(), 3);
    assert!(
        output.stderr.lines().any(|line| line.starts_with("farside: rank 2:   posted receive")
            && line.ends_with("in a collective"))
    );
}

fn timeout_prints_pending_operations() {
    let by_launcher = build_job([""; 3], "deadlock").time_limit(Duration::from_secs(1));
    let by_one_rank = build_job(["FARSIDE_TRANSPORT=tcp", "FARSIDE_TIMEOUT=1", ""], "deadlock");
    for output in [by_launcher, by_one_rank].map(run_job) {
        assert_deadlock_report(
            output
                .assert_printed(124, [""; 0])
                .assert_stderr_contains("rank 2: the job has run out of time"),
        );
    }
}

fn abort_prints_pending_operations() {
    let output = run_job(build_job([""; 3], "deadlock 7").keep_going(true));
    assert_deadlock_report(
        output
            .assert_printed(7, [""; 0])
            .assert_stderr_contains("rank 2: rank 0 aborts the job with status 7"),
    );
}

fn timeout_applies_during_init() {
    let ranks = [
        build_command("FARSIDE_TIMEOUT=0.3s", &build_rank_argv("print_routes")),
        build_command("sleep 100", &[]),
    ];
    run_job(farside_launch::Job::new(ranks))
        .assert_failed_with("the job ran out of time before all ranks had joined");
}

fn job_status_is_that_of_first_failed_rank() {
    for transport in ["FARSIDE_TRANSPORT=shm", "FARSIDE_TRANSPORT=tcp"] {
        let output = run_job(build_job([transport; 3], "finalize_early"));
        assert_eq!(output.assert_stderr_contains("rank 1").code, 5, "{output:?}");
    }
}

fn statistics_are_printed_at_exit() {
    let output =
        run_job(build_job(["FARSIDE_STATS=1", "", "FARSIDE_TRANSPORT=tcp"], "print_routes"));
    let rows = output.stderr.lines().map(|line| {
        line.strip_prefix("farside: rank 0:").unwrap().split_whitespace().collect::<Vec<_>>()
    });
    let rows: Vec<_> = rows.filter(|row| row[1] != "self").collect();
    let names: Vec<_> = rows.iter().map(|row| row[..2].join(" ")).collect();
    assert_eq!(names, ["peer route", "1 shm", "2 tcp", "all shm", "all tcp"]);
    let get_cell = |row: usize, heading| {
        rows[row][rows[0].iter().position(|column| *column == heading).unwrap()]
    };
    assert_eq!(
        [get_cell(1, "rendezvous"), get_cell(1, "accesses"), get_cell(2, "accesses")],
        ["1", "1", "0"]
    );
    assert_eq!(rows[1][2..], rows[3][2..]);
}

fn log_is_printed_only_on_request() {
    let output = run_job(build_job(["", "FARSIDE_LOG=debug"], "print_routes"));
    output
        .assert_stderr_contains("connected to rank 0 over shm rank=1")
        .assert_stderr_contains("joined a job of 2 ranks");
    assert!(output.stderr.lines().all(|line| line.ends_with("rank=1")), "{}", output.stderr);
    run_job(build_job(["FARSIDE_LOG=loud"], "print_routes"))
        .assert_failed_with("FARSIDE_LOG is \"loud\"");
}
