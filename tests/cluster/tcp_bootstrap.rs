//! Ranks with no launcher, or with one whose protocol Farside does not support.

use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Child;
use std::thread;
use std::time::Duration;

use crate::diagnostics::assert_deadlock_report;
use crate::jobs::*;
use crate::{Test, tests};

pub const TESTS: &[Test] = tests![
    bootstrap_tolerates_late_root_and_unauthenticated_clients,
    torchrun_ranks_avoid_store_and_skip_ports_in_use,
    farside_address_overrides_exhausted_torchrun_ports,
    inner_launcher_overrides_inherited_torchrun_variables,
    torchrun_inside_another_launcher_defines_job,
    pals_is_rejected_only_for_multiple_ranks,
    invalid_bootstrap_settings_are_reported,
    abort_works_without_launcher,
    recovery_works_without_launcher,
    rank_of_larger_job_never_runs_as_singleton,
];

const SECRET: &str = "FARSIDE_SECRET=correct-horse-battery";

fn find_free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

fn spawn_rank(port: u16, (rank, size): (usize, usize), settings: &str, program: &str) -> Child {
    spawn_with_timeout(
        &format!(
            "{SECRET} FARSIDE_ADDRESS=localhost:{port} FARSIDE_RANK={rank} FARSIDE_SIZE={size} {settings}"
        ),
        &build_rank_argv(program),
    )
}

fn run_all_ranks(size: usize, program: &str) -> Vec<JobOutput> {
    let port = find_free_port();
    (0..size)
        .map(|rank| spawn_rank(port, (rank, size), "", program))
        .collect::<Vec<_>>()
        .into_iter()
        .map(wait_for_output)
        .collect()
}

fn bootstrap_tolerates_late_root_and_unauthenticated_clients() {
    let port = find_free_port();
    let early_rank = spawn_rank(port, (1, 3), "", "print_routes");
    thread::sleep(Duration::from_millis(100));
    let root = spawn_rank(port, (0, 3), "", "print_routes");
    wait_for_output(spawn_rank(port, (2, 3), "FARSIDE_SECRET=that-of-another-job", "print_routes"))
        .assert_failed_with("is not rank 0 of a job with this secret");
    let mut unauthenticated_clients =
        [0, 1].map(|_| TcpStream::connect(("127.0.0.1", port)).unwrap());
    unauthenticated_clients[0].write_all(&[0xff; 500]).unwrap();
    for (rank, line) in [root, early_rank, spawn_rank(port, (2, 3), "", "print_routes")]
        .into_iter()
        .zip(format_expected_routes(&['a'; 3], ""))
    {
        wait_for_output(rank).assert_printed(0, [line]);
    }
}

/// Returns a listener on a `MASTER_PORT`, and listeners on the four ports that Farside derives from it.
fn bind_torchrun_ports() -> (TcpListener, Vec<TcpListener>) {
    loop {
        let store = TcpListener::bind("127.0.0.1:0").unwrap();
        let first_port = 20_000 + store.local_addr().unwrap().port() % 2000 * 4;
        let listeners =
            (first_port..first_port + 4).map(|port| TcpListener::bind(("127.0.0.1", port)));
        if let Ok(listeners) = listeners.collect() {
            return (store, listeners);
        }
    }
}

fn format_torchrun_variables(store: &TcpListener, world_size: usize) -> String {
    let port = store.local_addr().unwrap().port();
    format!(
        "{SECRET} TORCHELASTIC_RUN_ID=x MASTER_ADDR=127.0.0.1 MASTER_PORT={port} WORLD_SIZE={world_size}"
    )
}

fn torchrun_ranks_avoid_store_and_skip_ports_in_use() {
    let (store, mut listeners) = bind_torchrun_ports();
    // The remaining listener never answers.
    listeners.truncate(1);
    // As under `srun --mpi=pmi2 -n 2 torchrun`, which closes `PMI_FD`.
    let variables =
        format_torchrun_variables(&store, 2) + " PMI_FD=99 PMI_SIZE=2 SLURM_STEP_NUM_TASKS=2";
    let start_rank = |rank| {
        spawn_with_timeout(&format!("{variables} RANK={rank}"), &build_rank_argv("print_routes"))
    };
    let early_rank = start_rank(1);
    let _unanswered_connection = listeners[0].accept().unwrap();
    for (rank, line) in
        [start_rank(0), early_rank].into_iter().zip(format_expected_routes(&['a'; 2], ""))
    {
        wait_for_output(rank).assert_printed(0, [line]);
    }
    store.set_nonblocking(true).unwrap();
    assert_eq!(store.accept().unwrap_err().kind(), io::ErrorKind::WouldBlock);
}

fn farside_address_overrides_exhausted_torchrun_ports() {
    let (store, _listeners) = bind_torchrun_ports();
    let variables = format_torchrun_variables(&store, 2);
    wait_for_output(spawn_with_timeout(
        &format!("{variables} RANK=0"),
        &build_rank_argv("print_routes"),
    ))
    .assert_failed_with("set FARSIDE_ADDRESS to a free HOST:PORT");
    let variables = format!("{variables} FARSIDE_ADDRESS=127.0.0.1:{}", find_free_port());
    let ranks = [0, 1].map(|rank| {
        spawn_with_timeout(&format!("{variables} RANK={rank}"), &build_rank_argv("print_routes"))
    });
    for (rank, line) in ranks.into_iter().zip(format_expected_routes(&['a'; 2], "")) {
        wait_for_output(rank).assert_printed(0, [line]);
    }
}

fn inner_launcher_overrides_inherited_torchrun_variables() {
    run_job(build_job([SINGLE_TORCHRUN_WORKER; 2], "print_routes"))
        .assert_printed(0, format_expected_routes(&['a'; 2], ""));
    for variables in [SINGLE_TORCHRUN_WORKER, "MASTER_ADDR=127.0.0.1 RANK=0 WORLD_SIZE=1"] {
        wait_for_output(spawn_with_timeout(
            &format!("{variables} SLURM_STEP_NUM_TASKS=4"),
            &build_rank_argv("print_routes"),
        ))
        .assert_failed_with("use `srun --mpi=pmix`");
    }
}

fn torchrun_inside_another_launcher_defines_job() {
    let outer_variables = "SLURM_STEP_NUM_TASKS=4 PMIX_NAMESPACE=slurm.pmix.1.0 PMIX_RANK=3";
    wait_for_output(spawn_with_timeout(
        outer_variables,
        &wrap_in_parent_shell(SINGLE_TORCHRUN_WORKER, "print_routes"),
    ))
    .assert_printed(0, ["0: self"]);
}

fn pals_is_rejected_only_for_multiple_ranks() {
    for variables in ["PALS_RANKID=0 PMI_SIZE=1", "PALS_RANKID=0 SLURM_STEP_NUM_TASKS=1"] {
        wait_for_output(spawn_with_timeout(variables, &build_rank_argv("print_routes")))
            .assert_printed(0, ["0: self"]);
    }
    for variables in ["PALS_RANKID=0 PMI_SIZE=2", "PALS_RANKID=1 PMI_SIZE=1", "PALS_RANKID=0"] {
        wait_for_output(spawn_with_timeout(variables, &build_rank_argv("print_routes")))
            .assert_failed_with("set PALS_PMI=pmix");
    }
}

fn invalid_bootstrap_settings_are_reported() {
    for (rank_and_size, settings, cause) in [
        ((0, 2), "FARSIDE_SECRET=", "give all ranks the same FARSIDE_SECRET"),
        ((0, 2), "FARSIDE_ADDRESS=localhost", "should be HOST:PORT"),
        ((2, 2), "", "FARSIDE_RANK is 2, but FARSIDE_SIZE is only 2"),
        ((0, 3), "FARSIDE_START_SECONDS=1", "waiting for 2 ranks to connect to localhost:"),
        ((1, 3), "FARSIDE_START_SECONDS=1", "timed out connecting to rank 0 at localhost:"),
    ] {
        wait_for_output(spawn_rank(find_free_port(), rank_and_size, settings, "print_routes"))
            .assert_failed_with(cause);
    }
    let port = find_free_port();
    let [root, client] = [(0, 2), (1, 3)]
        .map(|rank_and_size| spawn_rank(port, rank_and_size, "", "print_routes"))
        .map(wait_for_output);
    root.assert_failed_with("its job size is 3, but that of rank 0 is 2");
    client.assert_failed_with("rank 0 has failed during start-up");
}

fn abort_works_without_launcher() {
    let ranks = run_all_ranks(3, "deadlock 7");
    assert!(ranks.iter().all(|rank| rank.code == 7), "{ranks:?}");
    assert_deadlock_report(&JobOutput {
        code: 7,
        stdout_lines: Vec::new(),
        stderr: ranks.into_iter().map(|output| output.stderr).collect(),
    });
}

fn recovery_works_without_launcher() {
    let ranks = run_all_ranks(4, "kill 0");
    for (index, rank) in ranks[1..].iter().enumerate() {
        rank.assert_printed(0, [format!("{index} of 3")]);
    }
}

fn rank_of_larger_job_never_runs_as_singleton() {
    for variable in [
        "SLURM_STEP_NUM_TASKS=2",
        "OMPI_COMM_WORLD_SIZE=2",
        "PMI_SIZE=2",
        "WORLD_SIZE=2",
        "FARSIDE_SIZE=2",
    ] {
        wait_for_output(spawn_with_timeout(variable, &build_rank_argv("print_routes")))
            .assert_failed_with("this process is one of several");
    }
    // A batch script's process is not one of its job's tasks.
    wait_for_output(spawn_with_timeout(
        "SLURM_NTASKS=8 WORLD_SIZE=1",
        &build_rank_argv("print_routes"),
    ))
    .assert_printed(0, ["0: self"]);
}
