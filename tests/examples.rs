//! Runs every example as a job of real processes, and checks what it prints.
//!
//! `cargo test` builds the examples. To run this file alone, first run
//! `cargo build --profile test --examples`.

use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use farside_launch::{Job, JobStatus};

const TRANSPORTS: [&str; 2] = ["shm", "tcp"];
const WATCHDOG_TIMEOUT: Duration = Duration::from_secs(60);

#[test]
fn every_example_has_test() {
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples")).unwrap() {
        let path = entry.unwrap().path();
        let test = format!("#[test]\nfn {}() {{", path.file_stem().unwrap().display());
        assert!(include_str!("examples.rs").contains(&test), "{} has no test", path.display());
    }
}

#[test]
fn ping_pong() {
    for transport in TRANSPORTS {
        let output = run_example("ping_pong", &[], 2, transport);
        assert!(output.starts_with(&format!("10000 round trips over {transport}, ")), "{output}");
    }
}

#[test]
fn halo() {
    for (rank_count, tiles) in [(1, "1 x 1"), (4, "2 x 2"), (9, "3 x 3")] {
        for transport in TRANSPORTS {
            let expected = format!("20 steps on {tiles} tiles match the serial result\n");
            assert_eq!(run_example("halo", &[], rank_count, transport), expected);
        }
    }
}

#[test]
fn linked_list() {
    for transport in TRANSPORTS {
        assert_eq!(
            run_example("linked_list", &[], 4, transport),
            "the list has 800 nodes from 4 ranks\n"
        );
    }
}

#[test]
fn tokio() {
    for transport in TRANSPORTS {
        let output = run_example("tokio", &[], 2, transport);
        assert!(
            parse_number_after(&output, "the answer 5000050000 came after one timeout and ") >= 3.0
        );
    }
}

#[test]
fn outside_transport() {
    let output = run_example("outside_transport", &[], 1, "");
    assert_eq!(output, "3 ranks sent messages and read windows over unix\n");
}

#[test]
fn outside_transport_passes_conformance_subset() {
    for case in [
        "messages::truncation_error_names_both_sizes<Heap>",
        "windows::bad_address_fails_and_epoch_stays_usable<Library>",
        "peer_exit::panic_fails_waiting_peers",
    ] {
        // It runs once without and once with fault injection.
        let output = run_example("outside_transport", &["conformance", case], 1, "");
        assert!(output.contains("2 passed; 0 failed"), "{output}");
    }
}

#[test]
fn io_server() {
    for transport in TRANSPORTS {
        assert!(!run_io_server(&[], transport).contains("stopped"));
    }
}

#[test]
fn io_server_progresses_while_client_is_stopped() {
    for transport in TRANSPORTS {
        let output = run_io_server(&["--stop"], transport);
        let line =
            "while client 1 was stopped, the server fetched events 500 to 512 from the others";
        assert!(output.contains(line), "{output}");
    }
}

/// Runs `io_server`, and checks what it prints in either mode.
fn run_io_server(arguments: &[&str], transport: &str) -> String {
    let output = run_example("io_server", arguments, 4, transport);
    let verified = format!("verified 1000 events from 3 clients over {transport}\n");
    assert!(output.contains(&verified), "{output}");
    // Each client has replaced its first ring by a larger one, and has one ring left at exit.
    let (attached, detached) =
        (parse_number_after(&output, "rings: "), parse_number_after(&output, " attached, "));
    assert!(attached >= 6.0 && detached == attached - 3.0, "{output}");
    assert!(parse_number_after(&output, " detached, ") > 0.0, "no block wrapped: {output}");
    assert!(parse_number_after(&output, "throughput: ").is_finite(), "{output}");
    assert!((0.0..=100.0).contains(&parse_number_after(&output, "clients blocked: ")), "{output}");
    output
}

/// Parses the number that follows `label` in `output`.
fn parse_number_after(output: &str, label: &str) -> f64 {
    let word =
        output.split_once(label).and_then(|(_, remainder)| remainder.split([' ', '%']).next());
    word.and_then(|word| word.parse().ok()).unwrap_or_else(|| panic!("no {label:?} in: {output}"))
}

/// Runs `example` as a job, which must succeed, and returns its standard output.
fn run_example(example: &str, arguments: &[&str], rank_count: usize, transport: &str) -> String {
    let test = env::current_exe().unwrap();
    let mut candidates = test.ancestors().map(|directory| directory.join("examples").join(example));
    let program = candidates.find(|path| path.is_file()).unwrap_or_else(|| {
        panic!("{example} is missing: run `cargo build --profile test --examples`")
    });
    let command = |_| {
        let mut command = Command::new(&program);
        command.args(arguments).env("FARSIDE_TRANSPORT", transport);
        command
    };
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    let job = Job::new((0..rank_count).map(command)).time_limit(WATCHDOG_TIMEOUT);
    let status = job.run(&mut stdout, &mut stderr).unwrap();
    let (stdout, stderr) = (String::from_utf8_lossy(&stdout), String::from_utf8_lossy(&stderr));
    assert!(
        status == JobStatus::Success,
        "{example} over {transport:?}: {status}\n{stdout}{stderr}"
    );
    stdout.into_owned()
}
