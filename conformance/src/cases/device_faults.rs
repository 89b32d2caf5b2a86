//! Failures of a link, a queue pair or a device while both processes stay alive.

use std::thread;
use std::time::Duration;

use farside::{ErrorKind, Result, World};

use crate::simulator::{self, Fault};
use crate::support::*;
use crate::{Case, case};

pub const CASES: &[Case] = &[
    case!(short_port_outage_loses_nothing, 2, device: Some("ranks_per_node=1")),
    case!(permanent_port_outage_fails_both_ranks, 2, device: Some("ranks_per_node=1")),
    case!(fatal_queue_pair_error_fails_both_ranks, 2, device: Some("")),
    case!(fatal_queue_pair_error_fails_both_ranks, 2, device: Some("no_srq")),
    case!(fatal_device_error_fails_both_ranks, 2, device: Some("")),
];

const PORT_DOWN: Fault = Fault::PortDown { device: 0, port: 1 };

/// Exchanges an eager and a rendezvous message with the other rank.
fn exchange_messages(world: &World) -> Result<()> {
    let peer = 1 - world.rank();
    for len in [100, 300_000] {
        let (data, mut buffer) = (Heap::filled(world, len, world.rank()), vec![0; len]);
        world.sendrecv((&data, peer, 0), (&mut buffer, peer, 0))?;
        verify_pattern(&buffer, peer);
    }
    Ok(())
}

fn short_port_outage_loses_nothing(world: World) -> Result<()> {
    exchange_messages(&world)?;
    let restorer = (world.rank() == 0).then(|| {
        let previous_count = simulator::read_counts().ack_timeouts;
        simulator::inject_fault(PORT_DOWN);
        thread::spawn(move || {
            while simulator::read_counts().ack_timeouts == previous_count {
                thread::sleep(Duration::from_millis(1));
            }
            simulator::inject_fault(Fault::PortUp { device: 0, port: 1 });
        })
    });
    exchange_messages(&world)?;
    if let Some(restorer) = restorer {
        restorer.join().unwrap();
    }
    assert!(world.failed().is_empty());
    Ok(())
}

/// Rank 0 injects the fault that `get_fault` returns. Each rank must then see the other fail.
fn assert_fault_fails_both_ranks(world: &World, get_fault: fn() -> Fault) -> Result<()> {
    if world.rank() == 0 {
        exchange_messages(world)?;
        simulator::inject_fault(get_fault());
    }
    let error = std::iter::repeat_with(|| exchange_messages(world)).find_map(Result::err).unwrap();
    assert_eq!(error.kind(), ErrorKind::PeerFailed(1 - world.rank()), "{error}");
    Ok(())
}

fn permanent_port_outage_fails_both_ranks(world: World) -> Result<()> {
    assert_fault_fails_both_ranks(&world, || PORT_DOWN)
}

fn fatal_queue_pair_error_fails_both_ranks(world: World) -> Result<()> {
    let get_fault = || Fault::QueuePairFatal { qp_num: simulator::list_queue_pairs()[0].qp_num };
    assert_fault_fails_both_ranks(&world, get_fault)
}

fn fatal_device_error_fails_both_ranks(world: World) -> Result<()> {
    assert_fault_fails_both_ranks(&world, || Fault::DeviceFatal { device: 0 })
}
