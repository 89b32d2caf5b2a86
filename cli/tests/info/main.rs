//! `farside info`.

mod check;

use std::process::Command;

use serde_json::{Value, json};

fn run_info_script(script: &str) -> (bool, String) {
    let output =
        Command::new("sh").args(["-c", script, env!("CARGO_BIN_EXE_farside")]).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn info_shows_transports_limits_and_settings_as_text_and_json() {
    let script = "ulimit -n 120; FARSIDE_VERBS_DEVICE=nothing FARSIDE_FABRIC_PROVIDER=nothing FARSIDE_PORTS=' 27000:27009' FARSIDE_SECRET=0123456789abcdef $0 info";
    let [(true, text), (true, json)] =
        [run_info_script(script), run_info_script(&format!("{script} --json"))]
    else {
        panic!("farside info failed")
    };
    assert!(!text.contains("0123456789abcdef") && !json.contains("0123456789abcdef"));
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in [
        "shm usable",
        "verbs not usable: ",
        "120: a rank can connect to about 50 peers",
        "FARSIDE_PORTS 27000-27009 FARSIDE_UNEXPECTED_MIB 64 (default)",
    ] {
        assert!(words.contains(part), "no {part:?} in {text}");
    }

    let json: Value = serde_json::from_str(&json).unwrap();
    let usable = json["transports"].as_array().unwrap().iter().map(|transport| {
        json!([transport["name"], transport["usable"], transport["reason"].is_null()])
    });
    assert_eq!(
        Value::from_iter(usable),
        json!([
            ["shm", true, true],
            ["verbs", false, false],
            ["fabric", false, false],
            ["tcp", true, true]
        ])
    );
    assert!(
        json["settings"]
            .as_array()
            .unwrap()
            .contains(&json!({"name": "FARSIDE_PORTS", "value": "27000-27009", "default": false}))
    );
}

#[test]
#[ignore = "needs libfabric"]
fn info_lists_libfabric_providers() {
    let (success, text) = run_info_script("$0 info");
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(success && words.contains("fabric usable"), "{text}");
    assert!(words.contains("tcp;ofi_rxm: domain lo"), "{text}");
}

#[test]
fn every_setting_is_documented() {
    let json: Value = serde_json::from_str(&run_info_script("$0 info --json").1).unwrap();
    let manual = [
        include_str!("../../../docs/running.md"),
        include_str!("../../../docs/clusters.md"),
        include_str!("../../../docs/rdma.md"),
    ]
    .concat();
    for setting in json["settings"].as_array().unwrap() {
        assert!(manual.contains(&format!("`{}`", setting["name"].as_str().unwrap())), "{setting}");
    }
}

#[test]
fn invalid_setting_is_named_in_the_error() {
    let (success, text) = run_info_script("FARSIDE_TIMEOUT=soon $0 info");
    assert!(!success && text.contains("FARSIDE_TIMEOUT is \"soon\""), "{text}");
}
