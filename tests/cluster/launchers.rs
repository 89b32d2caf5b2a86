//! The same binary under each cluster launcher. Slurm's need `ci/slurm`.

use std::io::{BufRead, BufReader};
use std::time::Duration;
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process};

use crate::diagnostics::assert_deadlock_report;
use crate::jobs::*;
use crate::tests;

/// The launchers that need no cluster.
const DEFAULT: &str = "mpich,openmpi";

#[derive(Clone, Copy)]
pub struct Launcher {
    pub name: &'static str,
    /// The command line, to which `-n` and the rank count are appended.
    command: &'static str,
    /// The option that keeps the job running after a rank fails, if the launcher has one.
    recovery_option: Option<&'static str>,
}

const ALL: [Launcher; 5] = [
    Launcher { name: "mpich", command: "mpiexec.mpich", recovery_option: None },
    Launcher {
        name: "openmpi",
        command: "mpirun.openmpi --allow-run-as-root --oversubscribe",
        recovery_option: Some("--enable-recovery"),
    },
    Launcher {
        name: "srun_pmi2",
        command: "srun --overcommit --mpi=pmi2",
        recovery_option: Some("--kill-on-bad-exit=0"),
    },
    Launcher {
        name: "srun_pmix",
        command: "srun --overcommit --mpi=pmix",
        recovery_option: Some("--kill-on-bad-exit=0"),
    },
    Launcher { name: "srun_plain", command: "srun --overcommit --mpi=none", recovery_option: None },
];

type Test = (&'static str, fn(Launcher));

pub fn select_launchers() -> Vec<Launcher> {
    let names = env::var("CLUSTER_LAUNCHERS").unwrap_or(DEFAULT.into());
    let find = |name| {
        ALL.into_iter()
            .find(|launcher| launcher.name == name)
            .unwrap_or_else(|| panic!("CLUSTER_LAUNCHERS has the unknown launcher {name:?}"))
    };
    names.split(',').map(find).collect()
}

impl Launcher {
    pub fn list_tests(self) -> Vec<Test> {
        let without_pmi: &[Test] = tests![
            launch_without_pmi_fails_with_hint,
            torchrun_variables_do_not_mask_other_tasks,
            program_in_pty_shell_is_singleton,
        ];
        let common: &[Test] = tests![
            all_ranks_communicate,
            long_addresses_are_not_truncated,
            successful_exit_does_not_kill_other_ranks,
            failed_exit_terminates_job,
            keep_going_survives_failed_exit,
            failed_init_gives_nonzero_status,
            abort_sets_job_status,
            timeout_prints_pending_operations,
            examples_run,
            ranks_get_app_number,
            inherited_torchrun_variables_are_ignored,
            crash_loses_no_stdout_line,
        ];
        let recovery: &[Test] = tests![survivors_continue_after_kill];
        let slurm: &[Test] = tests![program_in_pty_shell_is_singleton];
        let debugger: &[Test] = tests![suspended_rank_waits_for_debugger];
        match self.name {
            "srun_pmi2" | "srun_pmix" => [common, recovery, slurm].concat(),
            "mpich" => [common, debugger].concat(),
            "srun_plain" => without_pmi.to_vec(),
            _ => [common, recovery].concat(),
        }
    }

    fn launch(
        self,
        settings: &str,
        options: &str,
        rank_count: usize,
        argv: &[String],
    ) -> JobOutput {
        wait_for_output(spawn_with_timeout(
            &format!("{settings} {} {options} -n {rank_count}", self.command),
            argv,
        ))
    }

    fn run_program(self, rank_count: usize, program: &str) -> JobOutput {
        self.launch("", "", rank_count, &build_rank_argv(program))
    }
}

fn launch_without_pmi_fails_with_hint(launcher: Launcher) {
    launcher
        .run_program(2, "print_routes")
        .assert_failed_with("use `srun --mpi=pmix` or `srun --mpi=pmi2`");
    launcher.run_program(1, "print_routes").assert_printed(0, ["0: self"]);
}

fn all_ranks_communicate(launcher: Launcher) {
    launcher
        .run_program(20, "print_routes")
        .assert_printed(0, format_expected_routes(&['a'; 20], ""));
    launcher
        .launch("FARSIDE_TRANSPORT=tcp", "", 3, &build_rank_argv("print_routes"))
        .assert_printed(0, format_expected_routes(&['a', 'b', 'c'], "tcp"));
}

fn long_addresses_are_not_truncated(launcher: Launcher) {
    launcher.run_program(2, "exchange_long_addresses").assert_printed(0, ["intact"; 2]);
    launcher.run_program(17, "exchange_long_addresses").assert_printed(0, ["intact"; 17]);
}

fn successful_exit_does_not_kill_other_ranks(launcher: Launcher) {
    launcher.run_program(3, "exit_early").assert_printed(0, ["0 continued", "2 continued"]);
}

fn failed_exit_terminates_job(launcher: Launcher) {
    for mode in ["unfinalized", "exit", "error"] {
        let output = launcher.run_program(2, &format!("fail_early {mode}"));
        let has_survivor = output.stdout_lines.iter().any(|line| line.contains("continued"));
        assert!(![0, 124].contains(&output.code) && !has_survivor, "{mode}: {output:?}");
    }
}

fn keep_going_survives_failed_exit(launcher: Launcher) {
    let option = launcher.recovery_option.unwrap_or_default();
    let output =
        launcher.launch("FARSIDE_KEEP_GOING=1", option, 2, &build_rank_argv("fail_early exit"));
    assert!(output.stdout_lines.iter().any(|line| line == "0 continued"), "{output:?}");
}

/// Only rank 1 has an invalid setting.
fn failed_init_gives_nonzero_status(launcher: Launcher) {
    let script = r#"[ "${PMI_RANK:-$PMIX_RANK}" != 1 ] || export FARSIDE_PORTS=none; exec "$@""#;
    let argv =
        [["sh", "-c", script, "sh"].map(String::from).to_vec(), build_rank_argv("print_routes")]
            .concat();
    assert_ne!(
        launcher
            .launch("FARSIDE_START_SECONDS=2", "", 3, &argv)
            .assert_stderr_contains("FARSIDE_PORTS is \"none\"")
            .code,
        0
    );
}

fn abort_sets_job_status(launcher: Launcher) {
    let output = launcher.run_program(3, "deadlock 7");
    assert_deadlock_report(&output);
    // Slurm kills the step, and returns the status of the killed step.
    assert!(
        output.code == 7 || launcher.name.starts_with("srun") && output.code != 0,
        "{output:?}"
    );
}

fn timeout_prints_pending_operations(launcher: Launcher) {
    let output = launcher.launch("FARSIDE_TIMEOUT=1500ms", "", 3, &build_rank_argv("deadlock"));
    assert_deadlock_report(output.assert_stderr_contains("the job has run out of time"));
    assert_ne!(output.code, 0);
}

/// Slurm's PMIx plugin would cancel the step about 1 s after a rank is killed, so the survivors run
/// for longer than that.
fn survivors_continue_after_kill(launcher: Launcher) {
    let (option, argv) =
        (launcher.recovery_option.unwrap(), build_rank_argv("kill_and_wait 2 3 4"));
    let output = launcher.launch("FARSIDE_KEEP_GOING=1", option, 6, &argv);
    assert_eq!(output.stdout_lines, ["0 of 3", "1 of 3", "2 of 3"], "{}", output.stderr);
}

fn ranks_get_app_number(launcher: Launcher) {
    let program = build_rank_argv("app_number");
    let two_programs = [&program[..], &[":", "-n", "2"].map(String::from), &program].concat();
    // For `srun`, a colon starts a heterogeneous job, which needs a second node.
    let (argv, expected_lines): (_, &[_]) = match launcher.name {
        "srun_pmi2" => (program, &["0: None"]),
        "srun_pmix" => (program, &["0: Some(0)"]),
        _ => (two_programs, &["0: Some(0)", "1: Some(1)", "2: Some(1)"]),
    };
    launcher.launch("", "", 1, &argv).assert_printed(0, expected_lines);
}

fn inherited_torchrun_variables_are_ignored(launcher: Launcher) {
    let output = launcher.launch(SINGLE_TORCHRUN_WORKER, "", 2, &build_rank_argv("print_routes"));
    output.assert_printed(0, format_expected_routes(&['a'; 2], ""));
}

fn torchrun_variables_do_not_mask_other_tasks(launcher: Launcher) {
    for world_size in [1, 2] {
        let variables = format!("{SINGLE_TORCHRUN_WORKER} WORLD_SIZE={world_size}");
        launcher
            .launch(&variables, "", 2, &build_rank_argv("print_routes"))
            .assert_failed_with("use `srun --mpi=");
    }
    // Here each task runs a `torchrun` of its own.
    let argv = wrap_in_parent_shell(SINGLE_TORCHRUN_WORKER, "print_routes");
    launcher.launch("", "", 2, &argv).assert_printed(0, ["0: self"; 2]);
}

fn program_in_pty_shell_is_singleton(launcher: Launcher) {
    // `script` gives `srun` a terminal, and types its own input there.
    let (input, srun) = (build_rank_argv("print_routes").join(" "), launcher.command);
    let script = format!("echo '{input}; exit' | script -qec '{srun} -n 2 --pty sh' /dev/null");
    let output = wait_for_output(spawn_with_timeout("sh -c", &[script]));
    assert!(
        output.stdout_lines.iter().any(|line| line.trim_end().ends_with("0: self")),
        "{output:?}"
    );
}

fn crash_loses_no_stdout_line(launcher: Launcher) {
    let output = launcher.run_program(1, "print_and_crash");
    assert!(
        output.stdout_lines.iter().any(|line| line == "printed before the crash"),
        "{output:?}"
    );
}

fn examples_run(launcher: Launcher) {
    let test = env::current_exe().unwrap();
    let directory =
        test.ancestors().map(|path| path.join("examples")).find(|path| path.is_dir()).unwrap();
    for (example, rank_count, line) in [
        ("ping_pong", 2, "10000 round trips over shm"),
        ("halo", 4, "20 steps on 2 x 2 tiles match the serial result"),
        ("linked_list", 4, "the list has 800 nodes from 4 ranks"),
        ("tokio", 2, "the answer 5000050000 came"),
        ("io_server", 4, "verified 1000 events from 3 clients over shm"),
        ("outside_transport", 1, "3 ranks sent messages"),
    ] {
        let output =
            launcher.launch("", "", rank_count, &[directory.join(example).display().to_string()]);
        assert!(
            output.code == 0
                && output.stdout_lines.iter().filter(|printed| printed.starts_with(line)).count()
                    == 1,
            "{example}: {output:?}"
        );
    }
}

/// The rank stays suspended for longer than the job's initialization and keepalive timeouts.
fn suspended_rank_waits_for_debugger(launcher: Launcher) {
    let settings =
        "FARSIDE_SUSPEND=1 FARSIDE_START_SECONDS=2 FARSIDE_SILENCE_SECONDS=1 FARSIDE_TRANSPORT=tcp";
    let mut job = spawn_with_timeout(
        &format!("{settings} {} -n 2", launcher.command),
        &build_rank_argv("print_routes"),
    );
    let mut line = String::new();
    BufReader::new(job.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
    let pid = line
        .strip_prefix("farside: rank 1 is suspended as pid ")
        .unwrap()
        .split(' ')
        .next()
        .unwrap();
    thread::sleep(Duration::from_millis(2500));
    assert!(job.try_wait().unwrap().is_none());
    kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), Signal::CONT).unwrap();
    wait_for_output(job).assert_printed(0, format_expected_routes(&['a', 'b'], "tcp"));
    run_job(build_job(["FARSIDE_SUSPEND=1"], "print_routes"))
        .assert_failed_with("names rank 1, but the job has only 1");
}
