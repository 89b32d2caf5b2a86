//! Simulated hosts: network namespaces, nested in namespaces that are destroyed with the test.

use std::process::ExitCode;

use farside_conformance::support::enter_namespace;

use crate::Test;
use crate::jobs::{build_command, spawn_with_timeout, wait_for_output};

pub const IN_NAMESPACE: &str = "in-namespace";

/// Runs the test `name` in a child process.
pub fn spawn_test(name: &str) {
    let executable = std::env::current_exe().unwrap().display().to_string();
    wait_for_output(spawn_with_timeout("", &[executable, IN_NAMESPACE.into(), name.into()]))
        .assert_printed(0, ["passed"]);
}

pub fn run_test_in_namespace(tests: &[Test], name: &str) -> ExitCode {
    enter_namespace(libc::CLONE_NEWNET | libc::CLONE_NEWNS);
    run_shell("mount --make-rprivate /; mount -t tmpfs none /run; ip link set lo up");
    tests.iter().find(|test| test.0 == name).unwrap().1();
    println!("passed");
    ExitCode::SUCCESS
}

#[track_caller]
pub fn run_shell(script: &str) {
    assert!(build_command("sh -ec", &[script.into()]).status().unwrap().success(), "{script}");
}

/// Creates the hosts `a` and `b`, each with a working link to the other and a link that drops all
/// packets. In the addresses of the two links, `N` is replaced by 1 on `a` and 2 on `b`.
pub fn create_two_hosts(link_addresses: &[&str], unreachable_addresses: &[&str]) {
    let mut script =
        "ip netns add a; ip netns add b; ip -n a link add data type veth peer data netns b"
            .to_owned();
    for (host, number) in [("a", "1"), ("b", "2")] {
        // The peer of this veth has no address, so it drops every packet.
        script += &format!("\nip -n {host} link add blackhole type veth peer blackhole_peer");
        for (device, addresses) in [("blackhole", unreachable_addresses), ("data", link_addresses)]
        {
            for address in addresses.iter().map(|address| address.replace('N', number)) {
                let flags = if address.contains(':') { "nodad" } else { "" };
                script += &format!("\nip -n {host} address add {address} dev {device} {flags}");
            }
        }
        script += &format!(
            "\nfor device in lo blackhole blackhole_peer data; do ip -n {host} link set $device up; done"
        );
    }
    // The kernel reports a new link as up only after a delay.
    run_shell(
        &(script
            + "\nfor host in a b; do while ip -n $host -brief link | grep -q DOWN; do sleep 0.02; done; done"),
    );
}

/// Creates `hosts`, each with a link to one bridge.
pub fn create_bridged_hosts(hosts: &[char]) {
    let mut script = "ip link add switch type bridge; ip link set switch up".to_owned();
    for (number, host) in (1..).zip(hosts) {
        script += &format!(
            "
            ip netns add {host}
            ip link add port_{host} type veth peer data netns {host}
            ip link set port_{host} master switch up
            ip -n {host} address add 10.0.0.{number}/24 dev data
            for device in lo data; do ip -n {host} link set $device up; done"
        );
    }
    for host in hosts {
        script += &format!("\nwhile ip -n {host} -brief link | grep -q DOWN; do sleep 0.02; done");
    }
    run_shell(&(script + "\nwhile ip -brief link | grep -q DOWN; do sleep 0.02; done"));
}

/// Returns a command prefix for a rank on each of `hosts`.
pub fn build_host_prefixes(hosts: &[char], settings: &str) -> Vec<String> {
    hosts.iter().map(|host| format!("{settings} ip netns exec {host}")).collect()
}
