//! Jobs of 4 to 8 ranks with random traffic, in which one rank is killed at a random time. In every
//! fourth job its neighbor is killed too.
//!
//! A quarter as many jobs check [failure detection](monitors).
//!
//! `CHAOS_RUNS` is the number of jobs, and `CHAOS_SEED` the first job's seed. The jobs run on each
//! transport in `CHAOS_TRANSPORTS`.

mod monitors;
mod traffic;

use std::ops::Range;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, fs};

use farside_conformance::support::read_number_variable;
use farside_launch::{Job, JobStatus};
use libtest_mimic::{Arguments, Failed, Trial};

const RUN_VARIABLE: &str = "CHAOS_RUN";
const MONITORS_VARIABLE: &str = "CHAOS_MONITORS_SEED";
const WATCHDOG_TIMEOUT: Duration = Duration::from_secs(60);

fn main() -> ExitCode {
    if let Ok(run) = env::var(RUN_VARIABLE) {
        let [seed, first, end, micros] =
            [0, 1, 2, 3].map(|index| run.split(' ').nth(index).unwrap().parse::<u64>().unwrap());
        traffic::run_rank(seed, first as usize..end as usize, Duration::from_micros(micros));
        return ExitCode::SUCCESS;
    }
    if let Ok(seed) = env::var(MONITORS_VARIABLE) {
        monitors::run_rank(seed.parse().unwrap()).unwrap();
        println!("passed");
        return ExitCode::SUCCESS;
    }
    let transports = env::var("CHAOS_TRANSPORTS").unwrap_or("shm,tcp".into());
    let create_trials = |transport: String| {
        let monitor_transport = transport.clone();
        [
            Trial::test(format!("survivors_continue::{transport}"), move || {
                run_traffic_jobs(&transport)
            }),
            Trial::test(
                format!("exactly_killed_ranks_are_detected::{monitor_transport}"),
                move || run_monitor_jobs(&monitor_transport),
            ),
        ]
    };
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(
        &arguments,
        transports.split(',').map(String::from).flat_map(create_trials).collect(),
    )
    .exit_code()
}

fn run_traffic_jobs(transport: &str) -> Result<(), Failed> {
    let (first_seed, shm_file_count) =
        (read_number_variable("CHAOS_SEED", 1), fs::read_dir("/dev/shm")?.count());
    // Kill times are spread over `job_duration`, a moving average of the earlier jobs.
    let (mut job_duration, mut early_kill_count) = (Duration::ZERO, 0);
    for seed in first_seed..first_seed + read_number_variable("CHAOS_RUNS", 20) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (rank_count, start) = (rng.usize(4..=8), Instant::now());
        let victim_count = if rng.u8(..4) == 0 { 2 } else { 1 };
        let (first_victim, kill_delay) =
            (rng.usize(..=rank_count - victim_count), job_duration.mul_f64(rng.f64()));
        let has_started = run_traffic_job(
            transport,
            rank_count,
            first_victim..first_victim + victim_count,
            &format!(
                "{seed} {first_victim} {} {}",
                first_victim + victim_count,
                kill_delay.as_micros()
            ),
        )?;
        early_kill_count += usize::from(!has_started);
        job_duration = if has_started {
            (job_duration * 3 + start.elapsed()) / 4
        } else {
            job_duration.max(start.elapsed())
        };
    }
    println!("{early_kill_count} of the kills happened during initialization");
    (fs::read_dir("/dev/shm")?.count() <= shm_file_count)
        .then_some(())
        .ok_or("files were left in /dev/shm".into())
}

fn run_monitor_jobs(transport: &str) -> Result<(), Failed> {
    let (first_seed, program) = (read_number_variable("CHAOS_SEED", 1), env::current_exe()?);
    for seed in first_seed..first_seed + read_number_variable("CHAOS_RUNS", 20).div_ceil(4) {
        let roles = monitors::draw_roles(seed);
        let create_command = |_| {
            let mut command = Command::new(&program);
            command.env(MONITORS_VARIABLE, seed.to_string()).env("FARSIDE_TRANSPORT", transport);
            command.env("FARSIDE_RDMA_SOCKETS", if seed.is_multiple_of(3) { "" } else { "0" });
            command
        };
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let job = Job::new((0..roles.len()).map(create_command))
            .keep_going(true)
            .time_limit(WATCHDOG_TIMEOUT);
        let status = job.run(&mut stdout, &mut stderr)?;
        let expected_count = roles.iter().filter(|&&role| role != monitors::Role::Victim).count();
        if String::from_utf8_lossy(&stdout).matches("passed").count() != expected_count {
            return Err(
                format!("seed {seed}: {status}\n{}", String::from_utf8_lossy(&stderr)).into()
            );
        }
    }
    Ok(())
}

/// Returns whether the job completed initialization.
fn run_traffic_job(
    transport: &str,
    rank_count: usize,
    victims: Range<usize>,
    parameters: &str,
) -> Result<bool, Failed> {
    let program = env::current_exe()?;
    let create_command = |_| {
        let mut command = Command::new(&program);
        command.env(RUN_VARIABLE, parameters).env("FARSIDE_TRANSPORT", transport);
        // From 6 ranks on, some pairs on verbs and libfabric then have no out-of-band socket.
        command.env("FARSIDE_RDMA_SOCKETS", if victims.start.is_multiple_of(3) { "" } else { "0" });
        command
    };
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    let job =
        Job::new((0..rank_count).map(create_command)).keep_going(true).time_limit(WATCHDOG_TIMEOUT);
    let status = job.run(&mut stdout, &mut stderr)?;
    let (stdout, stderr) = (String::from_utf8_lossy(&stdout), String::from_utf8_lossy(&stderr));
    let all_survivors_printed =
        |word| stdout.lines().filter(|line| *line == word).count() == rank_count - victims.len();
    if matches!(status, JobStatus::Failed(rank, _) if victims.contains(&rank))
        && (all_survivors_printed("survived") || all_survivors_printed("init failed"))
    {
        return Ok(all_survivors_printed("survived"));
    }
    Err(format!(
        "seed, victim range and kill delay in microseconds {parameters}, of {rank_count} ranks: {status}\n{stdout}{stderr}"
    )
    .into())
}
