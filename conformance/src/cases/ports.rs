//! Two differently configured soft-RoCE devices on a veth pair, which simulate two nodes.

use std::process::Command;

use farside::{Bootstrap, Builder, Builtin, ErrorKind, RdmaSettings, Result, World};
use farside_launch::ThreadBootstrap;

use crate::support::*;
use crate::{Case, Needs, case};

pub const CASES: &[Case] =
    &[case!(different_ports_negotiate_or_report_both_gid_tables, 2, needs: Needs::Guest)];

/// The ports' MTUs are 4096 and 1024, and their IPv4 GIDs have the indices 1 and 2.
const NETWORK_SCRIPT: &str = "
    ip link add wide mtu 9000 type veth peer name narrow mtu 1500
    for end in all wide narrow; do
        echo 1 >/proc/sys/net/ipv4/conf/$end/accept_local
        echo 0 >/proc/sys/net/ipv4/conf/$end/rp_filter
    done
    for end in wide narrow; do ip link set $end up; rdma link add rxe_$end type rxe netdev $end; done
    await() { until grep -qs $2 /sys/class/infiniband/$1; do sleep 0.1; done; }
    ip address add fd77::2/64 dev narrow nodad
    await rxe_narrow/ports/1/gids/1 fd77
    ip address add 10.78.0.1/24 dev wide
    ip address add 10.78.0.2/24 dev narrow
    await rxe_wide/ports/1/gids/1 0a4e:0001
    await rxe_narrow/ports/1/gids/2 0a4e:0002
    await rxe_wide/ports/1/state ACTIVE
    await rxe_narrow/ports/1/state ACTIVE
";

/// Exchanges messages between two ranks with these `settings`, and returns each rank's result.
fn exchange_messages(settings: [RdmaSettings; 2]) -> Vec<Result<()>> {
    let run_rank = |rank: ThreadBootstrap| {
        let builder = Builder::new().transport(Builtin::Verbs).rdma(settings[rank.rank()].clone());
        let world = builder.join(Box::new(rank))?;
        let peer = 1 - world.rank();
        for len in [8, 3000, 300_000] {
            let send = world.isend(Heap::filled(&world, len, world.rank()), peer, 0)?;
            verify_pattern(&world.irecv(vec![0; len], peer, 0)?.wait()?.0, peer);
            send.wait()?;
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = ThreadBootstrap::create_job(2)
            .into_iter()
            .map(|rank| scope.spawn(|| run_rank(rank)))
            .collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn different_ports_negotiate_or_report_both_gid_tables(world: World) -> Result<()> {
    if world.rank() > 0 {
        return Ok(());
    }
    assert!(std::env::var_os("SOFT_ROCE_GUEST").is_some(), "run it with `ci/soft-roce --guest`");
    assert!(Command::new("sh").args(["-ec", NETWORK_SCRIPT]).status().unwrap().success());
    let select_device =
        |device: &str| RdmaSettings { device: Some(device.into()), ..Default::default() };
    let (wide, narrow) = (select_device("rxe_wide"), select_device("rxe_narrow"));
    let read_sent_packets = || -> u64 {
        let counter =
            std::fs::read_to_string("/sys/class/infiniband/rxe_wide/ports/1/hw_counters/sent_pkts");
        counter.unwrap().trim().parse().unwrap()
    };
    // With default settings, rank 0 must select the device that shares a subnet with rank 1's.
    let small = RdmaSettings { mtu: Some(256), port: Some(1), gid: Some(1), ..wide.clone() };
    for (first, mtu) in [(wide.clone(), 1024), (small, 256), (RdmaSettings::default(), 0)] {
        let before = read_sent_packets();
        exchange_messages([first, narrow.clone()]).into_iter().collect::<Result<()>>()?;
        let expected = 303_000u64.checked_div(mtu).map_or(0..u64::MAX, |data| data..2 * data);
        assert!(
            expected.contains(&(read_sent_packets() - before)),
            "{} packets of {mtu}",
            read_sent_packets() - before
        );
    }

    let with_gid =
        |index, settings: &RdmaSettings| RdmaSettings { gid: Some(index), ..settings.clone() };
    for result in exchange_messages([with_gid(1, &wide), with_gid(1, &narrow)]) {
        let error = expect_error(result).to_string();
        let tables = ["rxe_wide/1/1/v2/10.78.0.1/24", "rxe_narrow/1/1/v2/fd77::2/64"];
        assert!(tables.iter().all(|table| error.contains(table)), "{error}");
    }
    let error = expect_error(exchange_messages([with_gid(9, &wide), narrow]).remove(0));
    assert!(
        error.kind() == ErrorKind::Unavailable
            && error.to_string().contains("rxe_wide/1/1/v2/10.78.0.1"),
        "{error}"
    );
    Ok(())
}
