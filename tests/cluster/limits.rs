//! At each resource limit, a job either succeeds or names the limit. Per-rank resource use stays
//! small in large jobs.

use farside::Result;
use farside_conformance::support::{enter_namespace, get_mapped_bytes};
use rustix::process::{Resource, Rlimit, Uid, getrlimit, setrlimit};

use crate::jobs::*;
use crate::ranks::exchange_data;
use crate::{Test, tests};

pub const TESTS: &[Test] = tests![
    file_descriptor_limit_is_reported,
    file_size_limit_is_reported,
    address_space_limit_is_reported,
    process_limit_is_reported,
    pty_exhaustion_falls_back_to_pipes,
    simultaneous_neighbor_failures_are_all_detected,
    alltoall_succeeds_on_256_ranks,
    idle_peers_cost_only_table_entry,
];

const CONCURRENT_JOB_COUNT: usize = 12;

/// A rank program that sets `resource` to `limit` if `CLUSTER_LIMITED` is set, and then
/// communicates.
pub fn run_limited(resource: &str, mut limit: u64) -> Result<()> {
    let resource = match resource {
        "-n" => Resource::Nofile,
        "-f" => Resource::Fsize,
        "-u" => Resource::Nproc,
        _ => Resource::As,
    };
    if resource == Resource::As {
        limit += get_mapped_bytes() as u64;
    }
    if resource == Resource::Nproc && rustix::process::geteuid().is_root() {
        // Root is exempt.
        rustix::thread::set_thread_uid(Uid::from_raw(60_123)).unwrap();
    }
    if std::env::var_os("CLUSTER_LIMITED").is_some() {
        let maximum = getrlimit(resource).maximum;
        // The hard limit too, because Farside raises the soft descriptor limit.
        let limit = Some(limit.min(maximum.unwrap_or(limit)));
        setrlimit(resource, Rlimit { current: limit, maximum: limit }).unwrap();
    }
    exchange_data(&farside::init()?)
}

/// Runs a job for each of `limits`, applied to all ranks and to one, on each transport. The first
/// limit must fail and the last must succeed.
fn sweep_limits(resource: &str, limits: &[u64]) {
    for transport in ["", "FARSIDE_TRANSPORT=tcp"] {
        let limited = format!("CLUSTER_LIMITED=1 {transport}");
        for ranks in [[limited.as_str(); 4], [transport, transport, &limited, transport]] {
            let run_with_limit = |limit: u64| {
                let output = run_job(
                    build_job(ranks, &format!("limited {resource} {limit}")).keep_going(true),
                );
                let names_limit =
                    output.code == 1 && output.stderr.contains(&format!("`ulimit {resource}`"));
                let has_only_error_lines = output
                    .stderr
                    .lines()
                    .all(|line| line.starts_with("error: ") || line.starts_with("farside: "));
                assert!(
                    has_only_error_lines && (output.code == 0 || names_limit),
                    "{limit} for {ranks:?}: {}\n{}",
                    output.code,
                    output.stderr
                );
                output.code == 0
            };
            // A job that lacks a resource mostly sleeps between retries.
            let run_concurrently = |limits: &[u64]| {
                std::thread::scope(|scope| {
                    let jobs: Vec<_> = limits
                        .iter()
                        .map(|&limit| scope.spawn(move || run_with_limit(limit)))
                        .collect();
                    jobs.into_iter().map(|job| job.join().unwrap()).collect::<Vec<_>>()
                })
            };
            let successes: Vec<_> =
                limits.chunks(CONCURRENT_JOB_COUNT).flat_map(run_concurrently).collect();
            assert!(!successes[0] && successes[limits.len() - 1], "{successes:?} for {ranks:?}");
        }
    }
}

fn file_descriptor_limit_is_reported() {
    sweep_limits("-n", &(4..=36).chain([64]).collect::<Vec<_>>());
}

fn file_size_limit_is_reported() {
    sweep_limits("-f", &[0, 4096, 100_000, 500_000, 1_000_000, 3_000_000]);
}

/// The limits are added to what the process has mapped when it starts.
fn address_space_limit_is_reported() {
    sweep_limits(
        "-v",
        &[1, 4, 9, 11, 13, 20, 28, 36, 40, 44, 60, 70, 100, 140, 400].map(|mib| mib << 20),
    );
}

fn process_limit_is_reported() {
    sweep_limits("-u", &[1, 1_000_000]);
}

/// A launcher program whose `/dev/pts` allows only one pseudo-terminal.
pub fn launch_with_one_pty() -> Result<()> {
    enter_namespace(libc::CLONE_NEWNS);
    crate::netns::run_shell(
        "mount --make-rprivate /; mount -t devpts -o newinstance,max=1 none /dev/pts",
    );
    let report_stdout =
        |_| build_command("sh -c", &["[ -t 1 ] && echo terminal || echo pipe".into()]);
    run_job(farside_launch::Job::new((0..2).map(report_stdout)))
        .assert_printed(0, ["pipe", "terminal"]);
    run_job(build_job([""; 3], "print_and_crash").keep_going(true))
        .assert_printed(128 + 9, ["printed before the crash"; 3]);
    println!("passed");
    Ok(())
}

fn pty_exhaustion_falls_back_to_pipes() {
    wait_for_output(spawn_with_timeout("", &build_rank_argv("launch_with_one_pty")))
        .assert_printed(0, ["passed"]);
}

/// Only the launcher knows the exit status of rank 5.
fn simultaneous_neighbor_failures_are_all_detected() {
    for transport in ["FARSIDE_TRANSPORT=shm", "FARSIDE_TRANSPORT=tcp"] {
        let output = run_job(build_job([transport; 7], "kill 2 3 4 5").keep_going(true));
        output.assert_printed(128 + 9, ["0 of 3", "1 of 3", "2 of 3"]);
    }
}

fn alltoall_succeeds_on_256_ranks() {
    run_job(build_job([""; 256], "print_routes"))
        .assert_printed(0, format_expected_routes(&['a'; 256], ""));
}

fn idle_peers_cost_only_table_entry() {
    let measure_medians = |ranks| {
        let output = run_job(build_job(vec![""; ranks], "print_footprint"));
        assert_eq!((output.code, output.stdout_lines.len()), (0, ranks), "{}", output.stderr);
        [0, 1, 2].map(|column| {
            let mut values: Vec<usize> = output
                .stdout_lines
                .iter()
                .map(|line| line.split(' ').nth(column).unwrap().parse().unwrap())
                .collect();
            values.sort();
            values[ranks / 2]
        })
    };
    let ([fd_count, mappings, kib], large) = (measure_medians(8), measure_medians(400));
    // A barrier that other ranks have already entered connects up to 16 peers. An idle peer may cost
    // 1 KiB, which is less than any buffer or page.
    assert!(
        large[0] <= fd_count + 32 && large[1] <= mappings + 32 && large[2] <= kib + 392,
        "{fd_count} {mappings} {kib}: {large:?}"
    );
}
