//! Jobs across hosts, which must select the working network without configuration.

use std::net::TcpListener;
use std::thread;
use std::time::{Duration, Instant};

use farside::{ErrorKind, Result, World};
use farside_conformance::support::*;

use crate::jobs::*;
use crate::netns::{build_host_prefixes, create_bridged_hosts, create_two_hosts, run_shell};
use crate::{Test, tests};

pub const TESTS: &[Test] = tests![
    unreachable_bridge_addresses_are_skipped,
    ipv4_only_hosts_connect,
    ipv6_only_hosts_connect,
    either_address_family_may_be_unreachable,
    interface_setting_selects_address,
    refusal_by_other_host_does_not_fail_suspended_rank,
    listeners_use_configured_port_range,
    single_host_job_listens_on_loopback_only,
    port_exhaustion_is_reported,
    containers_with_same_hostname_select_correct_routes,
    concurrent_jobs_do_not_interfere,
    libfabric_connects_across_hosts,
    tcp_bootstrap_works_across_hosts,
    unreachable_host_fails_all_its_ranks,
    explain_route_lists_rejected_transports,
    collectives_send_one_copy_into_each_node_per_step,
];

const HOSTS: [char; 4] = ['a', 'a', 'b', 'b'];
const KEEPALIVE_SECONDS: u64 = 3;

fn assert_hosts_connect(settings: &str) -> JobOutput {
    let output =
        run_job(build_job(build_host_prefixes(&HOSTS, settings), "print_routes_within_2_seconds"));
    output.assert_printed(0, format_expected_routes(&HOSTS, "tcp"));
    output
}

fn collectives_send_one_copy_into_each_node_per_step() {
    let hosts = ['a', 'b', 'c', 'd'];
    create_bridged_hosts(&hosts);
    let prefixes = build_host_prefixes(hosts.map(|host| [host; 4]).as_flattened(), "");
    run_job(build_job(prefixes, "check_node_traffic")).assert_printed(0, ["checked"; 16]);
}

/// The working link is routed, so the unreachable same-subnet addresses score higher.
fn unreachable_bridge_addresses_are_skipped() {
    create_two_hosts(&["10.N.0.1/24"], &["172.17.0.1/16", "192.168.7.N/24", "192.168.8.N/24"]);
    run_shell("ip -n a route add 10.2.0.0/24 dev data; ip -n b route add 10.1.0.0/24 dev data");
    run_shell(
        "for host in a b; do ip netns exec $host sh -c 'echo 1 > /proc/sys/net/ipv4/conf/all/arp_ignore'; done",
    );
    assert_hosts_connect("FARSIDE_LOG=info").assert_stderr_contains("answers at 10.");
}

fn ipv4_only_hosts_connect() {
    create_two_hosts(&["10.0.0.N/24"], &["169.254.0.N/16"]);
    run_shell(
        "for host in a b; do ip netns exec $host sh -c 'echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6'; done",
    );
    assert_hosts_connect("");
}

fn ipv6_only_hosts_connect() {
    create_two_hosts(&["fd00::N/64"], &["fe80::N/64"]);
    run_shell("for host in a b; do ip -n $host address del 127.0.0.1/8 dev lo; done");
    assert_hosts_connect("");
    let all_tcp =
        run_job(build_job(build_host_prefixes(&HOSTS, "FARSIDE_TRANSPORT=tcp"), "print_routes"));
    all_tcp.assert_printed(0, format_expected_routes(&['1', '2', '3', '4'], "tcp"));
}

fn either_address_family_may_be_unreachable() {
    let both = ["10.0.0.N/24", "fd00::N/64"];
    for (link_addresses, unreachable_addresses) in [
        (&both[..], &["fe80::N/64", "169.254.0.N/16"][..]),
        (&both[..1], &both[1..]),
        (&both[1..], &both[..1]),
    ] {
        create_two_hosts(link_addresses, unreachable_addresses);
        assert_hosts_connect("");
        run_shell("ip netns del a; ip netns del b");
    }
}

fn interface_setting_selects_address() {
    create_two_hosts(&["10.0.0.N/24", "10.5.0.N/24"], &["192.168.7.N/24"]);
    assert_hosts_connect("FARSIDE_LOG=info FARSIDE_INTERFACE=10.5.0.0/16")
        .assert_stderr_contains("answers at 10.5.0.");
    assert_hosts_connect("FARSIDE_INTERFACE=data");
    run_job(build_job(build_host_prefixes(&HOSTS, "FARSIDE_INTERFACE=eth9"), "print_routes"))
        .assert_failed_with("FARSIDE_INTERFACE=eth9; there are lo");
    let unreachable = run_job(build_job(
        build_host_prefixes(&HOSTS, "FARSIDE_INTERFACE=blackhole FARSIDE_SILENCE_SECONDS=2"),
        "print_routes",
    ));
    unreachable
        .assert_stderr_contains("set FARSIDE_INTERFACE (192.168.7.")
        .assert_failed_with("its host does not answer");
}

/// Rank 1 has a second address, which from rank 0 leads to another host that refuses the
/// connection.
fn refusal_by_other_host_does_not_fail_suspended_rank() {
    create_two_hosts(&["10.0.0.N/24"], &["192.168.7.N/24"]);
    run_shell(
        "ip netns add c; ip -n a link set blackhole_peer netns c; ip -n c address add 192.168.7.2/24 dev blackhole_peer; ip -n c link set blackhole_peer up",
    );
    let resumed = build_command(
        "ip netns exec b sh -c",
        &[
            vec![
                r#""$@" & sleep 3; kill -CONT $!; wait $!"#.into(),
                "sh".into(),
                "env".into(),
                "FARSIDE_SUSPEND=1".into(),
            ],
            build_rank_argv("print_routes"),
        ]
        .concat(),
    );
    let ranks = [build_command("ip netns exec a", &build_rank_argv("print_routes")), resumed];
    run_job(farside_launch::Job::new(ranks).time_limit(WATCHDOG_TIMEOUT))
        .assert_printed(0, format_expected_routes(&['a', 'b'], "tcp"));
}

fn listeners_use_configured_port_range() {
    let _ports_in_use =
        [TcpListener::bind("127.0.0.1:7001").unwrap(), TcpListener::bind("0.0.0.0:7004").unwrap()];
    let run_ranks = |ranks| {
        run_job(build_job(
            vec!["FARSIDE_TRANSPORT=tcp FARSIDE_PORTS=7000-7007"; ranks],
            "print_listeners",
        ))
    };
    for _ in 0..2 {
        run_ranks(6).assert_printed(
            0,
            [7000, 7002, 7003, 7005, 7006, 7007].map(|port| format!("0100007F:{port:X}")),
        );
    }
    run_ranks(7).assert_failed_with("all ports of FARSIDE_PORTS=7000-7007 are taken");
}

fn single_host_job_listens_on_loopback_only() {
    create_two_hosts(&["10.0.0.N/24"], &[]);
    let list_listeners = |hosts: &[char], settings| {
        run_job(build_job(build_host_prefixes(hosts, settings), "print_listeners"))
    };
    list_listeners(&['a', 'a'], "").assert_printed(0, [""; 0]);
    list_listeners(&['a', 'a'], "FARSIDE_TRANSPORT=tcp FARSIDE_PORTS=4096-4097")
        .assert_printed(0, ["0100007F:1000", "0100007F:1001"]);
    list_listeners(&['a', 'b'], "FARSIDE_PORTS=4096")
        .assert_printed(0, vec![format!("{:032}:1000", 0); 2]);
}

fn port_exhaustion_is_reported() {
    for last_port in [40_001, 40_004] {
        run_shell(&format!("echo 40000 {last_port} > /proc/sys/net/ipv4/ip_local_port_range"));
        run_job(build_job(["FARSIDE_TRANSPORT=tcp"; 5], "print_routes"))
            .assert_failed_with("widen `sysctl net.ipv4.ip_local_port_range`");
    }
}

/// Ranks 0 and 1 share only their network namespace, as in a pod.
fn containers_with_same_hostname_select_correct_routes() {
    create_two_hosts(&["10.0.0.N/24"], &[]);
    let containers = build_host_prefixes(&HOSTS, "")
        .into_iter()
        .map(|host| host + " unshare --uts --ipc --pid --fork --kill-child --mount-proc");
    run_job(build_job(containers, "print_routes"))
        .assert_printed(0, format_expected_routes(&HOSTS, "tcp"));
}

fn concurrent_jobs_do_not_interfere() {
    create_two_hosts(&["10.0.0.N/24"], &[]);
    let spawn_job = |hosts: &[char], port| {
        let spawn_rank = |(spawn_rank, host)| {
            let variables = format!(
                "FARSIDE_ADDRESS=10.0.0.1:{port} FARSIDE_RANK={spawn_rank} FARSIDE_SIZE={}",
                hosts.len()
            );
            spawn_with_timeout(
                &format!(
                    "FARSIDE_PORTS=7000-7003 FARSIDE_SECRET=one-for-both-jobs {variables} {host}"
                ),
                &build_rank_argv("print_routes"),
            )
        };
        build_host_prefixes(hosts, "")
            .into_iter()
            .enumerate()
            .map(spawn_rank)
            .zip(format_expected_routes(hosts, "tcp"))
            .collect::<Vec<_>>()
    };
    for _ in 0..5 {
        for (rank, line) in
            [spawn_job(&HOSTS, 6000), spawn_job(&['a', 'b', 'a'], 6001)].into_iter().flatten()
        {
            wait_for_output(rank).assert_printed(0, [line]);
        }
    }
}

fn libfabric_connects_across_hosts() {
    create_two_hosts(&["10.0.0.N/24"], &["172.17.0.1/16"]);
    let settings = "FARSIDE_TRANSPORT=shm,fabric FARSIDE_FABRIC_PROVIDER=tcp;ofi_rxm";
    run_job(build_job(build_host_prefixes(&HOSTS, settings), "print_routes"))
        .assert_printed(0, format_expected_routes(&HOSTS, "fabric"));
}

fn tcp_bootstrap_works_across_hosts() {
    create_two_hosts(&["fd00::N/64"], &[]);
    let spawn_rank = |(spawn_rank, host)| {
        let variables =
            format!("MASTER_ADDR=fd00::1 MASTER_PORT=29500 RANK={spawn_rank} WORLD_SIZE=4");
        spawn_with_timeout(
            &format!("FARSIDE_SECRET=0123456789abcdef {variables} {host}"),
            &build_rank_argv("print_routes"),
        )
    };
    let ranks: Vec<_> =
        build_host_prefixes(&HOSTS, "").into_iter().enumerate().rev().map(spawn_rank).collect();
    for (rank, line) in ranks.into_iter().rev().zip(format_expected_routes(&HOSTS, "tcp")) {
        wait_for_output(rank).assert_printed(0, [line]);
    }
}

fn unreachable_host_fails_all_its_ranks() {
    create_two_hosts(&["10.0.0.N/24"], &[]);
    for remote_transport in ["tcp", "fabric"] {
        let settings = format!(
            "FARSIDE_SILENCE_SECONDS={KEEPALIVE_SECONDS} FARSIDE_TRANSPORT=shm,{remote_transport} FARSIDE_FABRIC_PROVIDER=tcp;ofi_rxm"
        );
        let output = run_job(build_job(
            build_host_prefixes(&['a', 'a', 'a', 'b', 'b', 'b'], &settings),
            "partition_network",
        ));
        output.assert_printed(0, [["[0, 1, 2]"; 3], ["[3, 4, 5]"; 3]].concat());
    }
}

/// The rank program of `unreachable_host_fails_all_its_ranks`. The link fails during a large put,
/// and is restored after all remote ranks are marked failed.
pub fn partition_network(world: &World) -> Result<()> {
    let (window, opposite) = (world.dynamic_window()?, (world.rank() + 3) % 6);
    let (region, addresses) = attach_and_allgather(world, &window, world.alloc::<u8>(16 << 20)?)?;
    let (epoch, same_host) =
        (window.lock_shared(opposite)?, world.split(Some(world.rank() as u32 / 3), 0)?.unwrap());
    (0..2).try_for_each(|_| {
        epoch.put(&vec![0u8; 1 << 20], addresses[opposite]).and_then(|()| epoch.flush())
    })?;
    let run_on_both_hosts = |script| {
        (world.rank() == 0).then(|| run_shell(&format!("for pair in a:2 b:1; do host=${{pair%:*}} other=10.0.0.${{pair#*:}}; {script}; done")))
    };
    run_on_both_hosts("tc -n $host qdisc add dev data root tbf rate 20mbit burst 100k limit 1m");
    world.barrier()?;
    let put = epoch.rput(vec![1u8; 16 << 20], addresses[opposite])?;
    thread::sleep(Duration::from_millis(300));
    run_on_both_hosts("ip -n $host neighbor replace $other dev data lladdr 02:00:00:00:00:99");
    let start = Instant::now();
    assert_fails(
        put.wait().map_err(Into::into).and_then(|_| epoch.flush()),
        ErrorKind::PeerFailed(opposite),
    );
    let failed = world.wait_for_failure(2)?;
    assert!(start.elapsed() < Duration::from_secs(2 * KEEPALIVE_SECONDS + 3));
    let _ = epoch.unlock();
    let memory = region.detach();
    let before = memory.to_vec();
    same_host.barrier()?;
    thread::sleep(Duration::from_millis(1000));
    run_on_both_hosts(
        "tc -n $host qdisc del dev data root; ip -n $host neighbor del $other dev data",
    );
    thread::sleep(Duration::from_millis(2500));
    assert!(*memory == before, "a rank wrote after it was marked failed");
    println!("{failed:?}");
    Ok(())
}

fn explain_route_lists_rejected_transports() {
    create_two_hosts(&["10.0.0.N/24"], &[]);
    let mut ranks = build_host_prefixes(&['a', 'a', 'b'], "FARSIDE_VERBS_DEVICE=nothing");
    ranks.push("FARSIDE_TRANSPORT=tcp ip netns exec a".into());
    let JobOutput { code: 0, stdout_lines: lines, .. } =
        run_job(build_job(ranks, "print_route_explanations"))
    else {
        panic!("the job failed")
    };
    let expected_remote = "2: tcp; not shm: rank 2 has another host, network namespace or user; not verbs: the verbs transport is unavailable: ";
    assert!(lines[0] == "1: shm" && lines[1].starts_with(expected_remote), "{lines:?}");
    assert!(
        lines[2].starts_with("3: tcp; not shm: FARSIDE_TRANSPORT of rank 3 excludes it"),
        "{lines:?}"
    );
}
