//! `farside bench`. Each workload validates its own data; no test asserts a speed.

mod support;

use std::fs;
use std::path::Path;
use std::process::Command;

use farside_bench::Test;
use serde_json::{Value, json};
use support::{
    FARSIDE, STORED_DIRECTORY, assert_fails_with, build_farside_command, capture_stdout,
};
use tempfile::tempdir;

fn load_stored_results() -> Value {
    serde_json::from_slice(&fs::read(Path::new(STORED_DIRECTORY).join("results-1.json")).unwrap())
        .unwrap()
}

#[test]
fn every_workload_prints_one_number() {
    for name in Test::list_workloads().map(|test| test.name()) {
        let bytes =
            if matches!(name, "deep_match" | "fetch_add" | "create_window") { 8 } else { 72 };
        let heap = if matches!(name, "handover" | "create_window") { "" } else { "_heap" };
        for options in [&format!("{heap} --ranks 3 --transport tcp"), " --transport shm"] {
            let number = capture_stdout(&mut build_farside_command(
                ".",
                &format!("bench {name}{options} --bytes {bytes} --plain"),
            ));
            assert!(number.trim_end().parse::<f64>().unwrap() > 0.0);
        }
    }
}

#[test]
fn sweep_measures_every_test_at_every_supported_size() {
    let directory = tempdir().unwrap();
    let table = capture_stdout(&mut build_farside_command(
        &directory,
        "bench --bytes 1,8,13,4K..8K --passes 2 --save a.json --report a.html",
    ));
    let results: Value =
        serde_json::from_slice(&fs::read(directory.path().join("a.json")).unwrap()).unwrap();
    let (points, html_report) = (
        results["points"].as_array().unwrap(),
        fs::read_to_string(directory.path().join("a.html")).unwrap(),
    );
    for name in Test::list_defaults().map(|test| test.name()) {
        let sizes: &[u64] = match name {
            "fetch_add" => &[8],
            "accumulate" => &[8, 4096, 8192],
            _ => &[1, 8, 13, 4096, 8192],
        };
        for memory in ["library", "heap"] {
            let matching_points =
                points.iter().filter(|point| point["test"] == name && point["memory"] == memory);
            assert!(
                matching_points
                    .map(|point| point["bytes"].as_u64().unwrap())
                    .eq(sizes.iter().copied()),
                "{name}"
            );
        }
        assert!(table.contains(&format!("\n{name} over shm, 2 ranks\n")));
    }
    assert!(points.iter().all(|point| point["median_ns"].as_f64() <= point["p99_ns"].as_f64()));
    assert_eq!(html_report.matches("<svg").count(), Test::list_defaults().count());
    assert_eq!(capture_stdout(&mut build_farside_command(&directory, "bench show a.json")), table);
}

#[test]
fn transport_all_measures_each_usable_transport() {
    let table = capture_stdout(&mut build_farside_command(
        ".",
        "bench latency --bytes 8 --passes 1 --transport all",
    ));
    assert!(table.contains("latency over shm") && table.contains("latency over tcp"), "{table}");
}

/// MPICH's launcher is the reference for PMI-1.
#[test]
#[ignore = "needs MPICH"]
fn ranks_start_under_hydra() {
    let mut hydra = Command::new("mpiexec.hydra");
    hydra.args("-localhost 127.0.0.1 -hosts 127.0.0.1 -n 3".split(' '));
    let table = capture_stdout(hydra.args([FARSIDE, "bench", "halo", "--bytes", "8"]));
    assert_eq!(table.matches("halo over shm, 3 ranks").count(), 1, "{table}");
}

#[test]
fn stored_results_are_shown_in_every_format() {
    let show = |format| {
        capture_stdout(&mut build_farside_command(
            STORED_DIRECTORY,
            &format!("bench show results-1.json --format {format}"),
        ))
    };
    assert_eq!(serde_json::from_str::<Value>(&show("json")).unwrap(), load_stored_results());
    let rows = |text: String| -> Vec<String> {
        text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
    };
    let assert_has_row = |format, row: &str| {
        assert!(rows(show(format)).iter().any(|line| line.starts_with(row)), "{}", show(format))
    };
    assert_has_row("table", "8 B 100 ns 1.50 µs");
    assert_has_row("table", "1 MiB 26.2 GB/s 13.1 GB/s");
    assert_has_row("table", "64 KiB 75 % 0 %");
    assert_has_row("osu", "8 0.1000");
    assert_has_row("osu", "1048576 26214.4000");
    assert_has_row("csv", "latency,shm,heap,2,8,100.0,1500.0,ns,100.0,1500.0,0.1.0,");
}

#[test]
fn stored_strings_are_escaped_in_csv_and_html() {
    let (directory, mut results) = (tempdir().unwrap(), load_stored_results());
    results["points"][0]["route"] = json!("=1+1,\"</svg><script>\u{1b}");
    results["points"][0]["test"] = json!("<script>");
    results["machines"][0]["host"] = json!("@<script>");
    fs::write(directory.path().join("a.json"), format!("\u{feff}{results}")).unwrap();
    let csv = capture_stdout(&mut build_farside_command(
        &directory,
        "bench show a.json --format csv --report a.html",
    ));
    assert!(
        csv.contains(",\"'=1+1,\"\"</svg><script>\u{fffd}\",") && csv.contains(",'@<script>,"),
        "{csv}"
    );
    assert!(!fs::read_to_string(directory.path().join("a.html")).unwrap().contains("<script"));
}

#[test]
fn compare_reports_only_changes_beyond_noise() {
    let directory = tempdir().unwrap();
    for (passes, code, expected_summary) in [
        ([105.0, 108.0, 110.0], 0, "0 slower, 0 faster, 3 within noise"),
        ([100.0, 300.0, 300.0], 0, "0 slower, 0 faster, 3 within noise"),
        ([50.0, 60.0, 70.0], 0, "0 slower, 1 faster, 2 within noise"),
        ([150.0, 200.0, 200.0], 1, "2.00x slower"),
    ] {
        let mut results = load_stored_results();
        results["points"][0]["median_ns"] = json!(passes[1]);
        results["points"][0]["pass_medians_ns"] = json!(passes);
        fs::write(directory.path().join("b.json"), results.to_string()).unwrap();
        let mut compare = build_farside_command(STORED_DIRECTORY, "bench compare results-1.json");
        let output = compare.arg(directory.path().join("b.json")).output().unwrap();
        assert_eq!(output.status.code(), Some(code), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stdout).contains(expected_summary), "{output:?}");
    }
}

#[test]
fn invalid_arguments_report_their_cause() {
    let directory = tempdir().unwrap();
    fs::write(directory.path().join("later.json"), r#"{"format": 2}"#).unwrap();
    fs::write(directory.path().join("other.json"), "{}").unwrap();
    fs::write(directory.path().join("stored.json"), load_stored_results().to_string()).unwrap();
    for (arguments, cause) in [
        ("pingpang", "choose among latency, bandwidth"),
        ("accumulate --bytes 12", "a multiple of 8"),
        ("rget_regions --bytes 2M", "at most 1048576"),
        ("handover_heap", "only on library memory"),
        ("show stored.json --report ./stored.json", "would overwrite the input file"),
        ("show stored.json --report a --save a", "the same file"),
        ("rget --bytes 0", "a size must be at least 1"),
        ("rget --bytes 2T", "sizes go from 1 to"),
        ("rget --ranks 1", "at least 2 ranks"),
        ("--plain", "<TEST>"),
        ("rget --plain --bytes 8,16", "one size"),
        ("stream --bytes 1T --save later.json", "the node has"),
        ("--report missing/a.html", "cannot write missing/a.html"),
        ("show later.json", "has format 2"),
        ("compare other.json other.json", "other.json is not a result"),
    ] {
        assert_fails_with(
            &mut build_farside_command(&directory, &format!("bench {arguments}")),
            &[cause],
        );
    }
}
