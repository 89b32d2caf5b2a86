//! Nodes with several verbs ports: each rank's port, and transfers that are split over two.

use std::time::{Duration, Instant};

use farside::{ErrorKind, Result, World};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::verbs::{connect_all, set_variable};
use crate::simulator::{self, Fault, PortCounts};
use crate::support::*;
use crate::{Case, case};

const TWO_RAILS: Option<&str> = Some("devices=2 ranks_per_node=1");

pub const CASES: &[Case] = &[
    case!(each_device_carries_two_ranks, 8, device: Some("devices=4")),
    case!(rank_uses_a_device_of_its_numa_node, 4, prepare: bind_cyclically, device: Some("devices=4 numa_nodes=2")),
    case!(ranks_stay_on_one_of_separate_fabrics, 4, device: Some("devices=2 fabrics=rails ranks_per_node=2")),
    case!(nodes_with_different_devices_connect, 4, prepare: hide_devices_of_second_node, device: Some("devices=4 roce ranks_per_node=2")),
    case!(large_message_uses_two_ports::<Heap>, 2, device: TWO_RAILS),
    case!(large_message_uses_two_ports::<Library>, 2, device: Some("ports=2")),
    case!(large_put_uses_two_ports, 2, device: Some("devices=2 late_visibility")),
    case!(one_rail_setting_disables_striping, 2, prepare: set_one_rail, device: TWO_RAILS),
    case!(unreachable_second_rail_is_closed, 2, prepare: select_different_second_rails, device: Some("devices=3 fabrics=rails ranks_per_node=1")),
    case!(puts_survive_second_port_going_down, 2, prepare: shorten_timeouts, device: TWO_RAILS),
    case!(puts_survive_second_device_failure, 2, prepare: shorten_timeouts, device: TWO_RAILS),
    case!(killed_peer_is_fenced_on_both_rails, 2, victim: Some(1), device: TWO_RAILS),
];

const LEN: usize = 1 << 20;

/// Binds even ranks to the first allowed CPU, and odd ranks to the last.
fn bind_cyclically(rank: usize) {
    let (mut set, mut all) = (CpuSet::new(), CpuSet::new());
    (0..get_online_cpu_count()).for_each(|cpu| all.set(cpu));
    sched_setaffinity(None, &all).unwrap();
    let cpus = list_allowed_cpus();
    set.set(cpus[rank % 2 * (cpus.len() - 1)]);
    sched_setaffinity(None, &set).unwrap();
}

fn list_allowed_cpus() -> Vec<usize> {
    let allowed = sched_getaffinity(None).unwrap();
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect()
}

fn get_online_cpu_count() -> usize {
    // SAFETY: `sysconf` takes no pointer.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) as usize }
}

fn hide_devices_of_second_node(rank: usize) {
    if rank >= 2 {
        set_variable("FARSIDE_VERBS_DEVICE", "mlx5_3");
    }
}

fn shorten_timeouts(_rank: usize) {
    set_variable("FARSIDE_SILENCE_SECONDS", "1");
}

/// For the cases whose exact counts of packets or pinned bytes a second rail would change.
pub fn set_one_rail(_rank: usize) {
    set_variable("FARSIDE_VERBS_RAILS", "1");
}

fn select_different_second_rails(rank: usize) {
    shorten_timeouts(rank);
    set_variable("FARSIDE_VERBS_DEVICE", ["mlx5_0,mlx5_1", "mlx5_0,mlx5_2"][rank]);
}

/// Connects all ranks, and returns the device of each.
fn list_devices_by_rank(world: &World) -> Result<Vec<u32>> {
    let device = connect_all(world)?.device;
    assert!(simulator::list_queue_pairs().iter().all(|queue_pair| queue_pair.device == device));
    allgather(world, device)
}

/// Runs `operation`, and returns `get_bytes` of its work on each port for which that is not zero.
fn measure_ports(
    get_bytes: fn(&PortCounts) -> u64,
    operation: impl FnOnce() -> Result<()>,
) -> Result<Vec<usize>> {
    let before = simulator::read_counts().ports;
    operation()?;
    let after = simulator::read_counts().ports;
    let pairs = before.as_flattened().iter().zip(after.as_flattened());
    let lens = pairs.map(|(before, after)| (get_bytes(after) - get_bytes(before)) as usize);
    // A probe or a flush reads one byte.
    Ok(lens.filter(|&len| len > 2).collect())
}

/// Sends `buffer` from `source` to `destination`, and returns the bytes that the latter has read on
/// each port. All ranks must call it.
fn transfer_message(
    world: &World,
    buffer: &mut [u8],
    (source, destination): (usize, usize),
    seed: usize,
) -> Result<Vec<usize>> {
    let mut lens = Vec::new();
    if world.rank() == source {
        fill_pattern(buffer, seed);
        world.send(buffer, destination, 0)?;
    } else if world.rank() == destination {
        let receive = || world.recv(buffer, source, 0).map(drop);
        lens = measure_ports(|port| port.read_bytes, receive)?;
        verify_pattern(buffer, seed);
    }
    lens.resize(2, 0);
    let mut lens = allgather(world, [lens[0], lens[1]])?[destination].to_vec();
    lens.retain(|&len| len > 0);
    Ok(lens)
}

/// Repeats `transfer` until it reports two ports, since the second rail connects asynchronously.
fn repeat_until_striped(mut transfer: impl FnMut(usize) -> Result<Vec<usize>>) -> Result<()> {
    for seed in 0..200 {
        if transfer(seed)?.len() == 2 {
            assert_eq!(transfer(seed + 1)?, [LEN / 2; 2]);
            return Ok(());
        }
    }
    panic!("no transfer has used two ports");
}

fn each_device_carries_two_ranks(world: World) -> Result<()> {
    assert_eq!(list_devices_by_rank(&world)?, [0, 1, 2, 3, 0, 1, 2, 3]);
    Ok(())
}

fn rank_uses_a_device_of_its_numa_node(world: World) -> Result<()> {
    let nodes = allgather(&world, (2 * list_allowed_cpus()[0] / get_online_cpu_count()) as u32)?;
    let get_expected_device = |rank: usize| {
        let lower_count = nodes[..rank].iter().filter(|&&node| node == nodes[rank]).count();
        2 * nodes[rank] + lower_count as u32 % 2
    };
    assert_eq!(list_devices_by_rank(&world)?, [0, 1, 2, 3].map(get_expected_device));
    Ok(())
}

fn ranks_stay_on_one_of_separate_fabrics(world: World) -> Result<()> {
    assert_eq!(list_devices_by_rank(&world)?, [0; 4]);
    let mut buffer = Library::zeroed(&world, LEN);
    repeat_until_striped(|seed| transfer_message(&world, &mut buffer, (0, 3), seed))
}

fn nodes_with_different_devices_connect(world: World) -> Result<()> {
    assert_eq!(list_devices_by_rank(&world)?, [0, 1, 3, 3]);
    let mut buffer = Library::zeroed(&world, LEN);
    for ranks in [(1, 2), (2, 1), (1, 2), (2, 1)] {
        assert_eq!(transfer_message(&world, &mut buffer, ranks, ranks.0)?, [LEN]);
    }
    Ok(())
}

fn large_message_uses_two_ports<M: Memory>(world: World) -> Result<()> {
    let mut buffer = M::zeroed(&world, LEN);
    for seed in 0..3 {
        transfer_message(&world, &mut buffer[..200_000], (0, 1), seed)?;
    }
    assert_eq!(simulator::list_queue_pairs().len(), 1, "short transfers need no second rail");
    world.barrier()?;
    repeat_until_striped(|seed| transfer_message(&world, &mut buffer, (0, 1), seed))?;
    let registration_count = simulator::read_counts().registrations;
    repeat_until_striped(|seed| transfer_message(&world, &mut buffer, (1, 0), seed))?;
    assert_eq!(simulator::read_counts().registrations, registration_count);
    world.barrier()
}

/// The target reads its memory as soon as a message on the first rail says that the put is complete.
fn large_put_uses_two_ports(world: World) -> Result<()> {
    let window = world.dynamic_window()?;
    let (region, addresses) = attach_and_allgather(&world, &window, vec![0u8; LEN])?;
    if world.rank() == 0 {
        let (epoch, mut buffer) = (window.lock_shared(1)?, Library::zeroed(&world, LEN));
        let mut last_seed = 0;
        repeat_until_striped(|seed| {
            fill_pattern(&mut buffer, seed);
            last_seed = seed;
            let put = || epoch.put(&buffer, addresses[1]).and(epoch.flush());
            measure_ports(|port| port.write_bytes, put)
        })?;
        epoch.unlock()?;
        world.send(&[last_seed], 1, 0)?;
    } else {
        let seed = recv_value(&world, 0, 0)?;
        verify_pattern(&region.detach(), seed);
    }
    window.free()
}

fn one_rail_setting_disables_striping(world: World) -> Result<()> {
    let mut buffer = Library::zeroed(&world, LEN);
    for seed in 0..3 {
        assert_eq!(transfer_message(&world, &mut buffer, (0, 1), seed)?, [LEN]);
    }
    assert_eq!(simulator::read_counts().queue_pairs, 1);
    world.barrier()
}

fn unreachable_second_rail_is_closed(world: World) -> Result<()> {
    let mut buffer = Library::zeroed(&world, LEN);
    let start = Instant::now();
    for seed in 0.. {
        assert!(start.elapsed() < Duration::from_secs(30), "the second rail is still open");
        assert_eq!(transfer_message(&world, &mut buffer, (0, 1), seed)?, [LEN]);
        let counts = simulator::read_counts();
        let has_connected = world.rank() == 1 || counts.ports[1][0].queue_pairs == 1;
        if allgather(&world, u8::from(has_connected && counts.queue_pairs == 1))? == [1, 1] {
            break;
        }
    }
    assert_eq!(transfer_message(&world, &mut buffer, (1, 0), 0)?, [LEN]);
    Ok(())
}

fn puts_survive_second_port_going_down(world: World) -> Result<()> {
    put_during_fault(world, Fault::PortDown { device: 1, port: 1 })
}

fn puts_survive_second_device_failure(world: World) -> Result<()> {
    put_during_fault(world, Fault::DeviceFatal { device: 1 })
}

/// Injects `fault` at rank 0, while both ranks have striped puts in flight.
fn put_during_fault(world: World, fault: Fault) -> Result<()> {
    const PUT_LEN: usize = LEN / 4;
    let (window, peer) = (world.dynamic_window()?, 1 - world.rank());
    let mut buffer = Library::zeroed::<u8>(&world, LEN);
    let (_region, addresses) = attach_and_allgather(&world, &window, vec![0u8; LEN])?;
    let epoch = window.lock_shared(peer)?;
    repeat_until_striped(|_| {
        measure_ports(|port| port.read_bytes, || epoch.get(&mut buffer, addresses[peer]))
    })?;
    // Under the usual `ulimit -l` of 8 MiB, the second rail registers only 2 MiB.
    drop(buffer);
    let sources = [0, 1, 2, 3].map(|seed| Library::filled(&world, PUT_LEN, seed));
    world.barrier()?;
    for (index, source) in sources.into_iter().enumerate() {
        if (world.rank(), index) == (0, 2) {
            simulator::inject_fault(fault);
        }
        drop(epoch.rput(source, addresses[peer].offset::<u8>(index * PUT_LEN)?)?);
    }
    epoch.flush()?;
    world.barrier()?;
    let mut buffer = Library::zeroed(&world, LEN);
    let get = || epoch.get(&mut buffer, addresses[peer]);
    assert_eq!(measure_ports(|port| port.read_bytes, get)?, [LEN]);
    buffer.chunks(PUT_LEN).enumerate().for_each(|(seed, chunk)| verify_pattern(chunk, seed));
    assert_eq!(simulator::read_counts().queue_pairs, 1);
    epoch.unlock()?;
    window.free()
}

fn killed_peer_is_fenced_on_both_rails(world: World) -> Result<()> {
    let mut buffer = Library::zeroed(&world, LEN);
    repeat_until_striped(|seed| transfer_message(&world, &mut buffer, (1, 0), seed))?;
    if world.rank() == 1 {
        recv_value::<u8>(&world, 0, 1)?;
        let _send = world.isend(buffer, 0, 0)?;
        return kill_self();
    }
    world.send(&[0u8], 1, 1)?;
    let error = loop {
        if let Err(error) = world.recv(&mut buffer, 1, 0) {
            break error;
        }
    };
    assert_eq!(error.kind(), ErrorKind::PeerFailed(1));
    assert_eq!(simulator::read_counts().queue_pairs, 0);
    Ok(())
}
