//! What the verbs transport requests of devices with different tables and limits.

use std::env;

use farside::{Builder, Builtin, RdmaSettings, Result, World};

use crate::simulator::{self, QueuePairInfo};
use crate::support::*;
use crate::{Case, case};

pub const CASES: &[Case] = &[
    case!(completion_queue_and_pinned_memory_are_bounded, 32, device: Some("no_delays")),
    case!(bursts_overflow_no_queue, 4, device: Some("max_cqe=127")),
    case!(bursts_overflow_no_queue, 4, device: Some("no_srq")),
    case!(empty_gids_are_skipped, 2, device: Some("grh_required ranks_per_node=1")),
    case!(full_member_pkey_is_selected, 2, device: Some("limited_pkey")),
    case!(traffic_class_is::<0>, 2, device: Some("")),
    case!(traffic_class_is::<106>, 2, device: Some("roce")),
    case!(traffic_class_is::<160>, 2, device: Some("roce traffic_class=160")),
    case!(settings_reach_the_queue_pair, 2, prepare: set_path_variables, device: Some("limited_pkey")),
    case!(inline_limit_is_exact, 2, device: Some("max_inline=96")),
    case!(second_device_is_selected, 2, device: Some("devices=2 rates=400,800")),
    case!(second_device_is_selected, 2, device: Some("names=hfi1_0,mlx5_0 rates=200,100")),
    case!(exhausted_queue_pairs_are_reported, 2, device: Some("max_qp=0"), may_fall_back: true),
    case!(device_setting_names_a_port, 2, device: Some("devices=2 down_ports=0:1")),
    case!(put_is_flushed_by_a_read, 2, device: Some("late_visibility")),
    case!(fork_keeps_queues_and_buffers, 2, device: Some("no_copy_on_fork")),
];

pub fn set_variable(name: &str, value: &str) {
    // SAFETY: a `prepare` function runs while the process has one thread.
    unsafe { env::set_var(name, value) };
}

fn set_path_variables(_rank: usize) {
    set_variable("FARSIDE_VERBS_PKEY", "0x0001");
    set_variable("FARSIDE_VERBS_SL", "5");
    set_variable("FARSIDE_VERBS_TRAFFIC_CLASS", "32");
    set_variable("FARSIDE_SILENCE_SECONDS", "120");
}

/// Connects all ranks, and returns this rank's first queue pair.
pub fn connect_all(world: &World) -> Result<QueuePairInfo> {
    allgather(world, 0u8)?;
    let queue_pair = simulator::list_queue_pairs()[0];
    world.barrier()?;
    Ok(queue_pair)
}

fn completion_queue_and_pinned_memory_are_bounded(world: World) -> Result<()> {
    let counts = simulator::read_counts();
    assert_eq!(counts.completion_queue_entries, 4095);
    assert!(counts.peak_pinned_bytes < 8 << 20, "{counts:?}");
    world.barrier()
}

/// The simulated device fails the case if a queue overflows.
fn bursts_overflow_no_queue(world: World) -> Result<()> {
    const MESSAGE_COUNT: usize = 60;
    let peers = || (0..world.size()).filter(|&peer| peer != world.rank());
    let get_len = |index: usize| [8, 9000, 100][index % 3];
    let mut sends = Vec::new();
    for index in 0..MESSAGE_COUNT {
        for peer in peers() {
            sends.push(world.isend(Heap::filled(&world, get_len(index), index), peer, 0)?);
        }
    }
    for (peer, index) in peers().flat_map(|peer| (0..MESSAGE_COUNT).map(move |index| (peer, index)))
    {
        verify_pattern(&world.irecv(vec![0; get_len(index)], peer, 0)?.wait()?.0, index);
    }
    sends.into_iter().try_for_each(|send| send.wait().map(drop))?;

    let (window, len) = (world.dynamic_window()?, 1 << 19);
    let (region, addresses) = attach_and_allgather(&world, &window, vec![0u8; len])?;
    let (next, previous) = get_neighbors(&world);
    let (epoch, source) = (window.lock_shared(next)?, Heap::filled(&world, len, world.rank()));
    epoch.get(&mut vec![0u8; len], addresses[next])?;
    for (index, chunk) in source.chunks(4096).enumerate() {
        drop(epoch.rput(chunk.to_vec(), addresses[next].offset::<u8>(index * 4096)?)?);
    }
    epoch.unlock()?;
    window.free()?;
    verify_pattern(&region.detach(), previous);
    Ok(())
}

fn empty_gids_are_skipped(world: World) -> Result<()> {
    let QueuePairInfo { is_global, sgid_index, .. } = connect_all(&world)?;
    assert_eq!((is_global, sgid_index), (1, 0));
    Ok(())
}

fn full_member_pkey_is_selected(world: World) -> Result<()> {
    assert_eq!(connect_all(&world)?.pkey_index, 1);
    Ok(())
}

fn traffic_class_is<const EXPECTED: u32>(world: World) -> Result<()> {
    let QueuePairInfo { service_level, traffic_class, timeout, .. } = connect_all(&world)?;
    assert_eq!((service_level, traffic_class, timeout), (0, EXPECTED, 18));
    Ok(())
}

fn settings_reach_the_queue_pair(world: World) -> Result<()> {
    let QueuePairInfo { pkey_index, service_level, traffic_class, timeout, .. } =
        connect_all(&world)?;
    assert_eq!((pkey_index, service_level, traffic_class, timeout), (1, 5, 32, 20));
    Ok(())
}

fn inline_limit_is_exact(world: World) -> Result<()> {
    assert_eq!(connect_all(&world)?.max_inline_data, 96);
    Ok(())
}

fn second_device_is_selected(world: World) -> Result<()> {
    assert_eq!(connect_all(&world)?.device, 1);
    Ok(())
}

fn exhausted_queue_pairs_are_reported(world: World) -> Result<()> {
    assert_eq!(world.route(1 - world.rank())?, "tcp");
    let forced = Builder::new().transport(Builtin::Verbs);
    let error = expect_error(forced.local(1, |_| Ok(()))).to_string();
    assert!(error.contains("the device's 0 queue pairs (max_qp)"), "{error}");
    Ok(())
}

fn device_setting_names_a_port(world: World) -> Result<()> {
    if world.rank() > 0 {
        return Ok(());
    }
    let run_job = |device: &str| {
        let settings = RdmaSettings { device: Some(device.into()), ..Default::default() };
        Builder::new().transport(Builtin::Verbs).rdma(settings).local(2, |world| world.barrier())
    };
    run_job("mlx5_1:1")?;
    let error = expect_error(run_job("mlx5_0")).to_string();
    assert!(error.contains("FARSIDE_VERBS_DEVICE=mlx5_0: mlx5_0:1 is down"), "{error}");
    Ok(())
}

fn put_is_flushed_by_a_read(world: World) -> Result<()> {
    let window = world.dynamic_window()?;
    let (_region, addresses) = attach_and_allgather(&world, &window, vec![0u8; 4096])?;
    if world.rank() == 0 {
        let epoch = window.lock_shared(1)?;
        let read_port_counts = || simulator::read_counts().ports[0][0];
        while read_port_counts().reads == 0 {
            epoch.get(&mut [0u8; 8], addresses[1])?;
        }
        let before = read_port_counts();
        epoch.put(&[1u8; 1000], addresses[1])?;
        epoch.flush()?;
        let after = read_port_counts();
        assert_eq!((after.writes - before.writes, after.read_bytes - before.read_bytes), (1, 1));
        epoch.unlock()?;
    }
    window.free()
}

/// The simulated device fails the case if the rank forks without `ibv_fork_init`.
fn fork_keeps_queues_and_buffers(world: World) -> Result<()> {
    const LEN: usize = 300_000;
    let (mut heap, mut library) = (Heap::filled(&world, LEN, 0), Library::filled(&world, LEN, 0));
    for round in 1..3 {
        for buffer in [&mut heap[..], &mut library[..]] {
            if world.rank() == 0 {
                fill_pattern(buffer, round);
                world.send(buffer, 1, 0)?;
            } else {
                world.recv(buffer, 0, 0)?;
                verify_pattern(buffer, round);
            }
        }
        let mut status = -1;
        // SAFETY: the child only reads memory and exits, and `status` is writable.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(i32::from(heap[..] != library[..])),
                child => libc::waitpid(child, &mut status, 0),
            }
        };
        assert_eq!(status, 0);
    }
    assert_eq!(world.device_counters(1 - world.rank())?.unwrap().registrations, 1);
    Ok(())
}
