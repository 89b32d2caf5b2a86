//! `farside run`, with shell scripts as ranks.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

const FARSIDE: &str = env!("CARGO_BIN_EXE_farside");

fn build_job_command(ranks: usize, script: &str) -> Command {
    let mut command = Command::new(FARSIDE);
    command.args(["run", "-n", &ranks.to_string(), "sh", "-c", script]);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn as_text(bytes: &[u8]) -> &str {
    std::str::from_utf8(bytes).unwrap()
}

fn sort_lines(output: &Output) -> Vec<&str> {
    let mut lines: Vec<_> = as_text(&output.stdout).lines().collect();
    lines.sort_unstable();
    lines
}

/// Starts a job, and returns its launcher and the first output line of each rank.
fn start_job(ranks: usize, script: &str) -> (Child, Vec<String>) {
    let mut launcher = build_job_command(ranks, script).spawn().unwrap();
    let lines = BufReader::new(launcher.stdout.as_mut().unwrap()).lines().take(ranks);
    let lines = lines.map(Result::unwrap).collect();
    (launcher, lines)
}

fn send_signal(launcher: &Child, name: &str) {
    let kill = format!("kill -{name} {}", launcher.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

fn assert_all_exit(lines: &[String]) {
    let start = Instant::now();
    for pid in lines.iter().flat_map(|line| line.split(' ')) {
        // A zombie has exited; a container's init process may never reap it.
        while std::fs::read_to_string(format!("/proc/{pid}/stat"))
            .is_ok_and(|stat| !stat.contains(") Z "))
        {
            assert!(start.elapsed() < Duration::from_secs(30), "process {pid} is still running");
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

#[test]
fn lines_of_different_ranks_never_mix() {
    let script = r#"for i in 1 2 3; do printf "$PMI_RANK"; sleep 0.02; echo "$PMI_RANK"; done; printf "end"; echo "of $PMI_SIZE" >&2"#;
    let output = build_job_command(2, script).output().unwrap();
    assert_eq!(sort_lines(&output), ["00", "00", "00", "11", "11", "11", "end", "end"]);
    assert_eq!((as_text(&output.stderr), output.status.code()), ("of 2\nof 2\n", Some(0)));
}

#[test]
fn rank_0_receives_stdin_and_output_is_unchanged() {
    let input: Vec<u8> = (0..3_000_000u32).map(|index| (index % 257) as u8).collect();
    let mut launcher = build_job_command(3, "cat").stdin(Stdio::piped()).spawn().unwrap();
    let mut stdin = launcher.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        let input = &input;
        scope.spawn(move || stdin.write_all(input).unwrap());
        launcher.wait_with_output().unwrap()
    });
    assert!(output.stdout == input);
}

#[test]
fn arguments_after_the_program_are_passed_to_it() {
    let arguments =
        ["run", "-n", "1", "--transport", "tcp", "sh", "-c", r#"echo "$FARSIDE_TRANSPORT $*""#];
    let output = Command::new(FARSIDE)
        .args(arguments)
        .args(["sh", "-n", "5", "--help", "a  $b"])
        .output()
        .unwrap();
    assert_eq!(as_text(&output.stdout), "tcp -n 5 --help a  $b\n");
}

#[test]
fn first_failure_terminates_the_job_with_its_status() {
    let output = build_job_command(3, "trap '' TERM; [ $PMI_RANK = 1 ] && exit 7; sleep 600")
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(7));
    assert_eq!(as_text(&output.stderr), "farside: rank 1 ended with exit status: 7\n");
    assert_eq!(
        build_job_command(2, "kill -KILL $$").output().unwrap().status.code(),
        Some(128 + 9)
    );
}

#[test]
fn signals_reach_every_rank() {
    let (launcher, _) = start_job(2, "trap 'echo caught; exit' USR1; sleep 600 & echo ready; wait");
    send_signal(&launcher, "USR1");
    assert_eq!(sort_lines(&launcher.wait_with_output().unwrap()), ["caught"; 2]);
}

#[test]
fn no_process_outlives_a_job_or_a_killed_launcher() {
    let (mut launcher, processes) = start_job(2, "sleep 600 & echo $$ $!");
    assert!(launcher.wait().unwrap().success());
    assert_all_exit(&processes);

    let (mut launcher, processes) = start_job(3, "trap '' TERM HUP; sleep 600 & echo $$ $!; wait");
    launcher.kill().unwrap();
    launcher.wait().unwrap();
    assert_all_exit(&processes);
}

#[test]
fn rank_in_its_own_process_group_is_terminated() {
    let (mut launcher, processes) =
        start_job(2, "exec timeout 600 sh -c 'echo $$ $PPID; exec sleep 600'");
    launcher.kill().unwrap();
    launcher.wait().unwrap();
    assert_all_exit(&processes);
}

#[test]
fn ignored_sighup_stays_ignored() {
    let rank = "kill -HUP $PPID $$; sleep 0.1; echo alive";
    let output =
        Command::new("nohup").args([FARSIDE, "run", "-n", "2", "sh", "-c", rank]).output().unwrap();
    assert_eq!(sort_lines(&output), ["alive"; 2]);
}

#[test]
fn signals_are_forwarded_while_the_output_is_blocked() {
    let (mut launcher, processes) = start_job(1, "echo $$; exec yes");
    std::thread::sleep(Duration::from_millis(100));
    send_signal(&launcher, "TERM");
    assert_all_exit(&processes);
    drop(launcher.stdout.take());
    assert_eq!(launcher.wait().unwrap().code(), Some(128 + 15));
}

#[test]
fn ranks_are_bound_only_with_enough_cpus() {
    let count_cpus = |ranks| {
        let output = build_job_command(ranks, "env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc")
            .output()
            .unwrap();
        sort_lines(&output).iter().map(|line| line.parse().unwrap()).collect::<Vec<usize>>()
    };
    let cpu_count = count_cpus(1)[0];
    assert_eq!(count_cpus(cpu_count), vec![1; cpu_count]);
    assert_eq!(count_cpus(cpu_count + 1), vec![cpu_count; cpu_count + 1]);
}

#[test]
fn a_rank_that_never_joins_fails_the_others() {
    let output = build_job_command(2, r#"[ $PMI_RANK = 1 ] || exec "$0" bench pingpong"#)
        .arg(FARSIDE)
        .output()
        .unwrap();
    assert!(as_text(&output.stderr).contains("rank 1 exited during start-up"));
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn invalid_arguments_report_their_cause() {
    let ranks =
        r#"FARSIDE_TRANSPORT=$(echo $1 | cut -d, -f$((PMI_RANK + 1))) exec "$0" bench pingpong"#;
    for (arguments, cause) in [
        (&["-n", "0", "true"][..], "0 is not in 1..="),
        (&["-n", "2", "/no/such/program"], "cannot start \"/no/such/program\""),
        (&["-n", "2", "--transport", "invalid", "true"], "shm, verbs, fabric, tcp"),
        (&["-n", "2", "--transport", "verbs", "true"], "the verbs transport is unavailable"),
        (&["-n", "2", "sh", "-c", ranks, FARSIDE, "invalid"], "FARSIDE_TRANSPORT is \"invalid\""),
        (&["-n", "2", "sh", "-c", ranks, FARSIDE, "shm,tcp"], "no transport connects"),
    ] {
        let mut command = Command::new(FARSIDE);
        let output = command
            .env("FARSIDE_VERBS_DEVICE", "nothing")
            .arg("run")
            .args(arguments)
            .output()
            .unwrap();
        assert!(!output.status.success() && as_text(&output.stderr).contains(cause), "{output:?}");
    }
}

fn run_farside(arguments: &[&str], variables: &[(&str, &str)]) -> Output {
    Command::new(FARSIDE).args(arguments).envs(variables.iter().copied()).output().unwrap()
}

#[test]
fn with_keep_going_survivors_finish_unless_one_aborts() {
    let run = |script| run_farside(&["run", "-n", "3", "--keep-going", "bash", "-c", script], &[]);
    let output = run("[[ $PMI_RANK != 1 ]] || kill -KILL $$; sleep 0.6; echo $PMI_RANK");
    assert_eq!((sort_lines(&output), output.status.code()), (vec!["0", "2"], Some(137)));
    assert!(as_text(&output.stderr).contains("rank 1 ended with signal: 9"));

    let output = run("[[ $PMI_RANK == 2 ]] || exec sleep 600; echo cmd=abort exitcode=7 >&$PMI_FD");
    assert_eq!(output.status.code(), Some(7));
    assert_eq!(as_text(&output.stderr), "farside: rank 2 aborted the job with status 7\n");
}

#[test]
fn startup_reports_invalid_settings_and_missing_ranks() {
    let script = format!("[ $PMI_RANK = 0 ] || exec sleep 600; exec {FARSIDE} bench pingpong");
    for (variable, expected_message) in [
        (("FARSIDE_TRANSPROT", "shm"), "no setting FARSIDE_TRANSPROT"),
        (("FARSIDE_UNEXPECTED_MIB", "lots"), "FARSIDE_UNEXPECTED_MIB is \"lots\""),
        (("FARSIDE_START_SECONDS", "1"), "the address exchange timed out after 1s"),
    ] {
        let output = run_farside(&["run", "-n", "2", "sh", "-c", &script], &[variable]);
        assert!(
            !output.status.success() && as_text(&output.stderr).contains(expected_message),
            "{output:?}"
        );
    }
}

#[test]
fn killed_job_leaves_no_processes_or_shared_memory_files() {
    let listing = || {
        std::fs::read_dir("/dev/shm")
            .unwrap()
            .map(|entry| entry.unwrap().file_name())
            .collect::<Vec<_>>()
    };
    let before = listing();
    let (mut launcher, pids) =
        start_job(3, &format!("echo $$; exec {FARSIDE} bench pull_busy --ranks 3"));
    let maps =
        |pid: &String| std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
    while !pids.iter().all(|pid| maps(pid).matches("memfd:farside").count() > 2) {
        assert!(launcher.try_wait().unwrap().is_none(), "the job exited too early");
    }
    let kill = format!("kill -KILL {} {}", launcher.id(), pids.join(" "));
    Command::new("sh").args(["-c", &kill]).status().unwrap();
    launcher.wait().unwrap();
    assert_all_exit(&pids);
    assert_eq!(listing(), before);
    assert!(run_farside(&["bench", "pingpong", "--plain"], &[]).status.success());
}

#[test]
fn different_programs_are_one_job_and_lines_can_be_tagged() {
    let line = "run --tag-output -n 1 sh -c SERVER : -n 2 sh -c CLIENT";
    let scripts = |word| match word {
        "SERVER" => "printf 'server of '; sleep 0.05; echo $PMI_SIZE; echo",
        "CLIENT" => "echo client; printf last >&2",
        word => word,
    };
    let output = run_farside(&line.split(' ').map(scripts).collect::<Vec<_>>(), &[]);
    assert_eq!(sort_lines(&output), ["[0] ", "[0] server of 3", "[1] client", "[2] client"]);
    assert!(["[1] last\n[2] last", "[2] last\n[1] last"].contains(&as_text(&output.stderr)));
    for (line, cause) in [
        ("run -n 1 true : true", "--ranks <N>"),
        ("run -n 1 true : -n 2", "<PROGRAM>"),
        ("run -n 4096 true : -n 1 true", "at most 4096"),
    ] {
        let output = run_farside(&line.split(' ').collect::<Vec<_>>(), &[]);
        assert!(!output.status.success() && as_text(&output.stderr).contains(cause), "{output:?}");
    }
}

#[test]
fn timeout_during_startup_exits_with_status_124() {
    let waiting = ["run", "--timeout", "300ms", "-n", "1", FARSIDE, "bench"];
    let output = run_farside(&[&waiting[..], &[":", "-n", "1", "sleep", "600"]].concat(), &[]);
    assert_eq!(output.status.code(), Some(124), "{output:?}");
}

#[test]
fn timeout_terminates_ranks_that_cannot_report() {
    let output = run_farside(&["run", "--timeout", "100ms", "-n", "2", "sleep", "600"], &[]);
    assert_eq!(
        (output.status.code(), as_text(&output.stderr)),
        (Some(124), "farside: the job ran out of time\n")
    );
}

#[test]
fn binding_stays_inside_the_inherited_mask() {
    let masks = |binding| {
        let mut command = Command::new("taskset");
        command
            .args([
                "-c",
                "1",
                FARSIDE,
                "run",
                "-n",
                "2",
                "--bind-to",
                binding,
                "grep",
                "Cpus_allowed_list",
                "/proc/self/status",
            ])
            .output()
            .unwrap()
    };
    for binding in ["none", "core", "l3", "numa"] {
        let output = masks(binding);
        match binding == "none" || cfg!(feature = "hwloc") {
            true => assert_eq!(sort_lines(&output), ["Cpus_allowed_list:\t1"; 2], "{output:?}"),
            false => {
                assert!(as_text(&output.stderr).contains("needs a build with `--features hwloc`"))
            }
        }
    }
}

#[cfg(feature = "hwloc")]
#[test]
fn hwloc_binds_ranks_to_cores_and_memory_to_numa_nodes() {
    let topology =
        [("HWLOC_SYNTHETIC", "package:1 [numa] l3:1 core:2 pu:1"), ("HWLOC_THISSYSTEM", "1")];
    let masks = |binding| {
        run_farside(
            &[
                "run",
                "-n",
                "4",
                "--tag-output",
                "--bind-to",
                binding,
                "sh",
                "-c",
                "grep Cpus_allowed_list /proc/self/status | cut -f2",
            ],
            &topology,
        )
    };
    assert_eq!(sort_lines(&masks("core")), ["[0] 0", "[1] 0", "[2] 1", "[3] 1"]);
    assert_eq!(sort_lines(&masks("l3")), ["[0] 0-1", "[1] 0-1", "[2] 0-1", "[3] 0-1"]);

    let policies = farside::local(1, |world| {
        let memory = world.alloc::<u8>(1 << 20)?;
        let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
        Ok((
            maps.lines()
                .filter(|line| line.contains("memfd:farside") && line.contains(" prefer:"))
                .count(),
            drop(memory),
        )
            .0)
    });
    assert_eq!(policies.unwrap(), [1]);
}

#[test]
fn the_launcher_raises_its_descriptor_limit_but_not_that_of_the_ranks() {
    let script = r#"ulimit -Sn 40; exec "$0" run -n 30 sh -c 'ulimit -Sn'"#;
    let output = Command::new("sh").args(["-c", script, FARSIDE]).output().unwrap();
    assert_eq!(sort_lines(&output), ["40"; 30], "{output:?}");
}

#[test]
fn standard_output_is_a_terminal_without_escape_sequences() {
    let output =
        build_job_command(2, "[ -t 1 ] && echo $TERM").env("TERM", "xterm").output().unwrap();
    assert_eq!(as_text(&output.stdout), "dumb\ndumb\n");
}

#[test]
fn a_prompt_and_a_progress_bar_appear_before_their_lines_end() {
    let script =
        r#"[ $PMI_RANK = 1 ] || { printf 'size? '; printf '5%%\r' >&2; read n; echo $n; }"#;
    let mut launcher = build_job_command(2, script).stdin(Stdio::piped()).spawn().unwrap();
    let (mut prompt, mut progress) = ([0; 6], [0; 3]);
    launcher.stdout.as_mut().unwrap().read_exact(&mut prompt).unwrap();
    launcher.stderr.as_mut().unwrap().read_exact(&mut progress).unwrap();
    assert_eq!((as_text(&prompt), as_text(&progress)), ("size? ", "5%\r"));
    launcher.stdin.take().unwrap().write_all(b"42\n").unwrap();
    assert_eq!(as_text(&launcher.wait_with_output().unwrap().stdout), "42\n");
}

#[test]
fn output_and_errors_to_one_file_keep_their_order() {
    let script = "for i in 1 2 3; do echo e$i >&2; echo o$i; done; printf incomplete; exit 3";
    let (reader, writer) = io::pipe().unwrap();
    let status = build_job_command(1, script)
        .stdout(writer.try_clone().unwrap())
        .stderr(writer)
        .status()
        .unwrap();
    let expected =
        "e1\no1\ne2\no2\ne3\no3\nincomplete\nfarside: rank 0 ended with exit status: 3\n";
    assert_eq!((io::read_to_string(reader).unwrap().as_str(), status.code()), (expected, Some(3)));
}

#[test]
fn a_rank_gets_sigpipe_when_the_reader_closes_the_output() {
    let (mut launcher, _) = start_job(1, "while :; do echo line; done");
    drop(launcher.stdout.take());
    assert_eq!(launcher.wait().unwrap().code(), Some(128 + 13));
}

/// Runs `script` in two ranks. `request` sends a PMI request and waits for its reply.
fn run_pmi_script(options: &[&str], script: &str) -> (Option<i32>, String) {
    let script = format!("request() {{ echo cmd=$1 >&$PMI_FD; read <&$PMI_FD; }}; {script}");
    let output =
        run_farside(&[&["run", "-n", "2"], options, &["bash", "-c", &script]].concat(), &[]);
    (output.status.code(), as_text(&output.stderr).to_owned())
}

#[test]
fn first_finalized_rank_is_reported_although_it_exits_last() {
    // The second barrier fails once rank 0 has exited.
    let script = r#"
        echo cmd=farside_finalizing time_ns=$((2 - PMI_RANK)) >&$PMI_FD
        request barrier_in
        [[ $PMI_RANK == 1 ]] || exit 1
        request barrier_in
        exit 5"#;
    let expected_message = "farside: rank 1 ended with exit status: 5\n";
    assert_eq!(run_pmi_script(&[], script), (Some(5), expected_message.into()));
}

#[test]
fn crash_is_reported_although_a_peer_then_aborts() {
    let script = r#"
        [[ $PMI_RANK == 0 ]] || kill -KILL $$
        request barrier_in
        echo cmd=abort exitcode=7 >&$PMI_FD"#;
    let crash_message = "farside: rank 1 ended with signal: 9 (SIGKILL)\n";
    assert_eq!(run_pmi_script(&[], script), (Some(137), crash_message.into()));
    let both_messages = format!("{crash_message}farside: rank 0 aborted the job with status 7\n");
    assert_eq!(run_pmi_script(&["--keep-going"], script), (Some(7), both_messages));
}

#[test]
fn an_exit_without_finalize_fails_the_job() {
    let (code, errors) =
        run_pmi_script(&[], "request init; [[ $PMI_RANK == 1 ]] || exec sleep 600");
    assert_eq!(code, Some(1));
    assert!(
        errors.starts_with("farside: rank 1 exited with status 0 without finalizing"),
        "{errors}"
    );
    assert_eq!(run_pmi_script(&[], "request init; request finalize"), (Some(0), String::new()));
}
