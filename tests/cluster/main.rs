//! Whole jobs as users start them: under real launchers, across network namespaces, at resource
//! limits, and deadlocked.
//!
//! This program starts copies of itself as the ranks. `CLUSTER_LAUNCHERS` selects the launchers.

mod diagnostics;
mod jobs;
mod launchers;
mod limits;
mod netns;
mod networks;
mod node_traffic;
mod ranks;
mod tcp_bootstrap;

use std::env;
use std::process::ExitCode;
use std::sync::RwLock;

use libtest_mimic::{Arguments, Trial};

type Test = (&'static str, fn());

/// A list of tests, each with its name.
#[macro_export]
macro_rules! tests {
    ($($test:ident),* $(,)?) => { &[$((stringify!($test), $test)),*] };
}

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match arguments.first().map(String::as_str) {
        Some(jobs::AS_RANK) => return ranks::run_program(&arguments[1..]),
        Some(netns::IN_NAMESPACE) => {
            return netns::run_test_in_namespace(networks::TESTS, &arguments[1]);
        }
        _ => {}
    }
    let plain = [
        ("diagnostics", diagnostics::TESTS),
        ("limits", limits::TESTS),
        ("tcp_bootstrap", tcp_bootstrap::TESTS),
    ];
    let plain = plain.into_iter().flat_map(|(group, tests)| {
        tests.iter().map(move |&(name, test)| create_trial(group, name, test))
    });
    let isolated = networks::TESTS
        .iter()
        .map(|(name, _)| create_trial("networks", name, || netns::spawn_test(name)));
    let launched = launchers::select_launchers().into_iter().flat_map(|launcher| {
        launcher
            .list_tests()
            .into_iter()
            .map(move |(name, test)| create_trial(launcher.name, name, move || test(launcher)))
    });
    // Most tests mainly sleep, so several run concurrently.
    let options = Arguments { test_threads: Some(4), ..Arguments::from_args() };
    libtest_mimic::run(&options, plain.chain(isolated).chain(launched).collect()).exit_code()
}

fn create_trial(group: &str, name: &str, test: impl FnOnce() + Send + 'static) -> Trial {
    static CPU_LOCK: RwLock<()> = RwLock::new(());
    let needs_all_cpus = group == "limits";
    // The other tests need a launcher, namespaces or hundreds of processes.
    let needs_only_rust = matches!(group, "diagnostics" | "tcp_bootstrap");
    Trial::test(format!("{group}::{name}"), move || {
        let _guards =
            (needs_all_cpus.then(|| CPU_LOCK.write()), (!needs_all_cpus).then(|| CPU_LOCK.read()));
        test();
        Ok(())
    })
    .with_ignored_flag(!needs_only_rust)
}
