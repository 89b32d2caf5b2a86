//! `farside info --check`, and with it the start-up probe, on the simulated verbs device.

use std::process::Command;

use farside_verbs_sim::{Counts, Simulator};

struct Outcome {
    status: Option<i32>,
    /// Standard output, with each run of white space replaced by one space.
    page: String,
    errors: String,
    counts: Vec<Counts>,
}

/// Runs `script`, in which `$0` is the `farside` command and `$CHECK` the check, on a simulated
/// device with `profile`.
fn run_script(profile: &str, script: &str) -> Outcome {
    let farside = env!("CARGO_BIN_EXE_farside");
    let simulator = Simulator::start(&format!("unpinned no_delays {profile}"), 1).unwrap();
    let mut command = Command::new("sh");
    command.args(["-c", script, farside]).envs(simulator.get_environment());
    command.env("CHECK", format!("{farside} info --check")).env("FARSIDE_TRANSPORT", "verbs,tcp");
    let output = command.output().unwrap();
    let (page, errors) = (String::from_utf8(output.stdout), String::from_utf8(output.stderr));
    let page = page.unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
    let counts = simulator.finish().unwrap();
    Outcome { status: output.status.code(), page, errors: errors.unwrap(), counts }
}

impl Outcome {
    #[track_caller]
    fn assert_page(&self, expected_status: i32, expected_parts: &[&str]) {
        let Self { status, page, errors, .. } = self;
        assert_eq!(*status, Some(expected_status), "{page}\n{errors}");
        for part in expected_parts {
            assert!(page.contains(part), "no {part:?} in {page}\n{errors}");
        }
    }

    #[track_caller]
    fn assert_one_warning(&self, expected_start: &str) {
        let errors = &self.errors;
        assert!(errors.lines().count() == 1 && errors.starts_with(expected_start), "{errors}");
    }
}

#[test]
fn alone_it_tests_each_usable_transport() {
    let outcome = run_script("", "FARSIDE_TRANSPORT=shm,verbs,tcp $CHECK");
    let parts = [
        "shm: works for ranks 0-1 cross-memory attach",
        "verbs: works for ranks 0-1",
        "device mlx5_0 port 1 rate 200 Gb/s gid",
        "registration cache",
        "large transfers by RDMA",
        "fabric: not usable",
        "tcp: works for ranks 0-1 interface lo",
        "locked memory (ulimit -l)",
        "Result: passed.",
    ];
    outcome.assert_page(0, &parts);
}

#[test]
fn alone_it_fails_if_a_requested_transport_is_unusable() {
    let outcome = run_script("down_ports=0:1", "FARSIDE_TRANSPORT=shm,verbs $CHECK");
    outcome.assert_page(1, &["shm: works", "verbs: not usable", "Result: FAILED."]);
}

#[test]
fn port_that_is_down_causes_one_warning() {
    let outcome = run_script("down_ports=0:1", "$0 run -n 2 $CHECK");
    outcome.assert_page(0, &["tcp: works, as a fallback", "Result: passed, with a fallback."]);
    outcome.assert_one_warning("farside: rank 0 and 1 more: the verbs transport is unavailable");
}

#[test]
fn job_in_shared_memory_opens_no_device() {
    let outcome = run_script("", "FARSIDE_TRANSPORT= $0 run -n 3 $CHECK");
    outcome.assert_page(0, &["3 ranks on 1 node shm: works for ranks 0-2", "Result: passed."]);
    assert!(outcome.counts.is_empty() && outcome.errors.is_empty(), "{}", outcome.errors);
}

#[test]
fn only_a_node_on_another_fabric_falls_back() {
    let script = "VERBS_SIM_NODE=0 $0 run -n 3 $CHECK : -n 1 env VERBS_SIM_NODE=1 $CHECK";
    let outcome = run_script("fabrics=split", script);
    let parts = [
        "verbs: works for ranks 0-2",
        "tcp: works, as a fallback, for ranks 0-3 not verbs its start-up probe failed between rank 3",
        "Result: passed, with a fallback.",
    ];
    outcome.assert_page(0, &parts);
    outcome
        .assert_one_warning("farside: the verbs transport does not connect rank 3 to the other 3");
}

#[test]
fn two_fabrics_each_keep_verbs() {
    let outcome = run_script("fabrics=split ranks_per_node=1", "$0 run -n 4 $CHECK");
    let parts = ["verbs: works for ranks 0-3", "tcp: works, as a fallback, for ranks 0-3"];
    outcome.assert_page(0, &parts);
    outcome.assert_one_warning("farside: the verbs transport does not connect ranks 1, 3 to");
}

#[test]
fn forced_transport_fails_at_start_up() {
    let script = "FARSIDE_TRANSPORT=verbs $0 run -n 2 $CHECK";
    let parts =
        ["Start-up: FAILED", "the verbs transport does not work", "allows no other network"];
    run_script("fabrics=split ranks_per_node=1", script).assert_page(1, &parts);
}

#[test]
fn probe_times_out_if_packets_are_lost_without_an_error() {
    let script = "FARSIDE_SILENCE_SECONDS=1 $0 run -n 2 $CHECK";
    let outcome = run_script("fabrics=split ranks_per_node=1 black_hole", script);
    outcome.assert_page(0, &["tcp: works, as a fallback", "within 1.0s"]);
}

#[test]
fn check_times_out_on_a_link_that_hangs() {
    let script = "FARSIDE_PROBE=0 $0 run -n 2 $CHECK --timeout 500ms";
    let parts =
        ["verbs: FAILED", "the first message with rank 1: timed out", "remedy", "Result: FAILED."];
    run_script("fabrics=split ranks_per_node=1 black_hole", script).assert_page(1, &parts);
}

#[test]
fn low_locked_memory_limit_causes_one_warning() {
    let outcome = run_script("memlock=65536", "$0 run -n 3 $CHECK");
    outcome.assert_page(0, &["tcp: works, as a fallback, for ranks 0-2 not verbs"]);
    outcome.assert_one_warning("farside: rank 0 and 2 more: the verbs transport is unavailable");
}
