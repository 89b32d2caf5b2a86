//! The work requests that an RDMA device receives, by its counters, and rkey leases.

use std::time::Duration;

use farside::{Bootstrap, Builder, Builtin, DeviceCounters, ErrorKind, Result, World};
use farside_launch::ThreadBootstrap;
use rustix::process::{Pid, Signal, kill_process};

use super::rails::set_one_rail;
use crate::support::*;
use crate::{Case, Needs, case, simulator};

pub const CASES: &[Case] = &[
    case!(leased_access_is_one_work_request_with_target_stopped::<Heap>, 2, prepare: set_one_rail, needs: Needs::Device),
    case!(leased_access_is_one_work_request_with_target_stopped::<Library>, 2, prepare: set_one_rail, needs: Needs::Device),
    case!(large_send_is_zero_copy::<Heap>, 2, needs: Needs::Rdma),
    case!(large_send_is_zero_copy::<Library>, 2, needs: Needs::Rdma),
    case!(leased_epoch_takes_at_most_two_round_trips, 2, needs: Needs::Rdma),
    case!(flow_control_prevents_rnr_errors, 4, needs: Needs::Verbs),
    case!(detach_does_not_wait_for_busy_or_queued_origin, 2),
    case!(detach_completes_after_origin_is_killed, 2, victim: Some(1)),
    case!(slow_start_up_does_not_fail_the_probe, 1, device: Some("")),
];

const MIB: usize = 1 << 20;

/// Returns how much `operation` adds to the peer's device counters: sends, reads, writes and bytes
/// copied.
fn measure_device_work(world: &World, operation: impl FnOnce() -> Result<()>) -> Result<[u64; 4]> {
    let read_counters = || -> Result<_> {
        let DeviceCounters { sends, reads, writes, bytes_copied, .. } =
            world.device_counters(1 - world.rank())?.unwrap();
        Ok([sends, reads, writes, bytes_copied])
    };
    let (before, (), after) = (read_counters()?, operation()?, read_counters()?);
    Ok(std::array::from_fn(|index| after[index] - before[index]))
}

fn stop_process(pid: Pid) {
    kill_process(pid, Signal::STOP).unwrap();
    let list_threads =
        || std::fs::read_dir(format!("/proc/{}/task", pid.as_raw_nonzero())).unwrap();
    let read_status =
        |thread: std::fs::DirEntry| std::fs::read_to_string(thread.path().join("status")).unwrap();
    while !list_threads().all(|thread| read_status(thread.unwrap()).contains("(stopped)")) {
        std::thread::yield_now();
    }
}

fn leased_access_is_one_work_request_with_target_stopped<M: Memory>(world: World) -> Result<()> {
    let window = world.dynamic_window()?;
    let (region, addresses) = attach_and_allgather(&world, &window, M::zeroed::<u8>(&world, MIB))?;
    let target = Pid::from_raw(allgather(&world, std::process::id() as i32)?[1]).unwrap();
    if world.rank() == 0 {
        let (epoch, mut buffer) = (window.lock_shared(1)?, M::zeroed::<u8>(&world, MIB));
        (0..4).try_for_each(|_| epoch.get(&mut buffer[..8], addresses[1]))?;
        stop_process(target);
        for len in [8, MIB] {
            fill_pattern(&mut buffer[..len], len);
            let put = measure_device_work(&world, || {
                epoch.put(&buffer[..len], addresses[1]).and(epoch.flush())
            })?;
            buffer.fill(0);
            let get = measure_device_work(&world, || epoch.get(&mut buffer[..len], addresses[1]))?;
            verify_pattern(&buffer[..len], len);
            assert_eq!([&put[..3], &get[..3]], [[0, 0, 1], [0, 1, 0]]);
            assert!(len == 8 || put[3] + get[3] == 0, "{put:?} {get:?}");
        }
        kill_process(target, Signal::CONT).unwrap();
    }
    window.free()?;
    (world.rank() == 1).then(|| verify_pattern(&region.detach(), MIB));
    Ok(())
}

fn large_send_is_zero_copy<M: Memory>(world: World) -> Result<()> {
    let mut buffer = M::filled(&world, MIB, world.rank());
    let [_, reads, writes, copied] = measure_device_work(&world, || match world.rank() {
        0 => world.send(&buffer, 1, 0),
        _ => world.recv(&mut buffer, 0, 0).map(drop),
    })?;
    verify_pattern(&buffer, 0);
    assert_eq!([reads, writes, copied], [world.rank() as u64, 0, 0]);
    Ok(())
}

fn leased_epoch_takes_at_most_two_round_trips(world: World) -> Result<()> {
    let window = world.dynamic_window()?;
    let (_region, addresses) = attach_and_allgather(&world, &window, Heap::filled(&world, MIB, 1))?;
    if world.rank() == 1 {
        recv_value::<u8>(&world, 0, 0)?;
        return window.free();
    }
    let get_round_trips = || world.device_counters(1).map(|counters| counters.unwrap().round_trips);
    let get_wakeups = || world.counters(1).map(|counters| counters.wakeups_sent);
    let mut round_trip_counts = Vec::new();
    for len in [8, MIB].into_iter().cycle().take(20) {
        let (mut buffer, before) = (vec![0; len], get_round_trips()?);
        let wakeups_before = get_wakeups()?;
        let epoch = window.lock_exclusive(1)?;
        epoch.get(&mut buffer, addresses[1])?;
        epoch.unlock()?;
        verify_pattern(&buffer, 1);
        // A wake-up is acknowledged, which may count as a round trip.
        let (count, wakeup_count) = (get_round_trips()? - before, get_wakeups()? - wakeups_before);
        round_trip_counts.push(count.saturating_sub(wakeup_count).max(count.min(1)));
    }
    // A small get is coalesced with the lock request, unless this thread is preempted and the
    // progress thread flushes the request first.
    let steady_state = &round_trip_counts[2..];
    assert!(
        steady_state.iter().all(|&count| count <= 2) && steady_state.contains(&1),
        "round trips per epoch: {round_trip_counts:?}"
    );
    world.send(&[0u8], 1, 0)?;
    window.free()
}

/// Counts the RNR NAKs to this process on the simulated device, or those sent by soft-RoCE.
fn read_rnr_count() -> u64 {
    if simulator::is_active() {
        return simulator::read_counts().rnr_naks;
    }
    let devices = std::fs::read_dir("/sys/class/infiniband").unwrap();
    let paths =
        devices.map(|device| device.unwrap().path().join("ports/1/hw_counters/send_rnr_err"));
    let counts = paths.flat_map(std::fs::read_to_string).map(|text| text.trim().parse().unwrap());
    counts.reduce(|total, count| total + count).expect("no device has the counter send_rnr_err")
}

/// The receiver is stopped, so it reposts no receive buffer while the senders use all their credit.
fn flow_control_prevents_rnr_errors(world: World) -> Result<()> {
    const COUNT: usize = 100;
    let (before, receiver) = (read_rnr_count(), allgather(&world, std::process::id() as i32)?[0]);
    world.barrier()?;
    if world.rank() > 0 {
        let receiver = Pid::from_raw(receiver).unwrap();
        let synchronize_senders = || {
            (1..4).try_for_each(|rank| world.send(&[0u8], rank, 1))?;
            (1..4).try_for_each(|rank| recv_value::<u8>(&world, rank, 1).map(drop))
        };
        synchronize_senders()?;
        stop_process(receiver);
        let sends = (0..COUNT).map(|index| world.isend(Heap::filled(&world, 9000, index), 0, 0));
        let sends = sends.collect::<Result<Vec<_>, _>>()?;
        std::thread::sleep(Duration::from_millis(200));
        assert!(!farside::test_all(&sends));
        synchronize_senders()?;
        kill_process(receiver, Signal::CONT).unwrap();
        sends.into_iter().try_for_each(|send| send.wait().map(drop))?;
    } else {
        for (sender, index) in
            (1..4).flat_map(|sender| (0..COUNT).map(move |index| (sender, index)))
        {
            verify_pattern(&world.irecv(vec![0; 9000], sender, 0)?.wait()?.0, index);
        }
    }
    assert_eq!(read_rnr_count(), before);
    Ok(())
}

fn detach_does_not_wait_for_busy_or_queued_origin(world: World) -> Result<()> {
    let window = world.dynamic_window()?;
    let (region, addresses) = attach_and_allgather(&world, &window, vec![0u8; MIB])?;
    if world.rank() == 0 {
        world.barrier()?;
        let held_epoch = window.lock_exclusive(0)?;
        world.barrier()?;
        recv_value::<u8>(&world, 1, 0)?;
        let (memory, detach_time) = (region.detach(), get_monotonic_seconds());
        held_epoch.unlock()?;
        assert!(detach_time < recv_value(&world, 1, 0)?);
        verify_pattern(&memory, 1);
        return window.free();
    }
    (0..2).try_for_each(|_| {
        window.lock_shared(0)?.put(&Heap::filled(&world, MIB, 1), addresses[0])
    })?;
    world.barrier()?;
    world.barrier()?;
    let (epoch, _) = window.ilock_shared(0)?;
    let (put, get) =
        (epoch.rput(vec![0u8; MIB], addresses[0])?, epoch.rget(vec![0u8; MIB], addresses[0])?);
    let flushed = epoch.iflush();
    world.send(&[0u8], 0, 0)?;
    busy_wait(Duration::from_secs(1));
    world.send(&[get_monotonic_seconds()], 0, 0)?;
    flushed.wait()?;
    assert!(put.test() && get.test());
    assert_fails(put.wait(), ErrorKind::BadAddress);
    assert_fails(get.wait(), ErrorKind::BadAddress);
    window.free()
}

fn detach_completes_after_origin_is_killed(world: World) -> Result<()> {
    let window = world.dynamic_window()?;
    let (region, addresses) = attach_and_allgather(&world, &window, vec![0u8; MIB])?;
    let origin = Pid::from_raw(allgather(&world, std::process::id() as i32)?[1]).unwrap();
    if world.rank() == 1 {
        let (epoch, data) = (window.lock_shared(0)?, vec![1u8; MIB]);
        (0..3).try_for_each(|_| epoch.put(&data, addresses[0]))?;
        world.send(&[0u8], 0, 0)?;
        loop {
            epoch.put(&data, addresses[0])?;
        }
    }
    recv_value::<u8>(&world, 1, 0)?;
    stop_process(origin);
    let detached = region.idetach();
    kill_process(origin, Signal::KILL).unwrap();
    let Ok(mut memory) = detached.wait();
    memory.fill(2);
    assert_fails(world.barrier(), ErrorKind::PeerFailed(1));
    assert!(memory.iter().all(|&byte| byte == 2));
    Ok(())
}

/// Delays rank 1 between the second exchange, which has the verbs addresses, and its probe.
struct SlowBootstrap {
    inner: ThreadBootstrap,
    exchange_count: usize,
}

impl Bootstrap for SlowBootstrap {
    fn rank(&self) -> usize {
        self.inner.rank()
    }

    fn size(&self) -> usize {
        self.inner.size()
    }

    fn allows_further_exchanges(&self) -> bool {
        true
    }

    fn exchange(&mut self, address: &str, timeout: Duration) -> Result<Vec<String>> {
        let lines = self.inner.exchange(address, timeout);
        self.exchange_count += 1;
        if self.rank() == 1 && self.exchange_count == 2 {
            std::thread::sleep(Duration::from_millis(2500));
        }
        lines
    }
}

fn slow_start_up_does_not_fail_the_probe(_: World) -> Result<()> {
    let builder = Builder::new().transport(Builtin::Verbs).silence_seconds(2.try_into().unwrap());
    let run_rank =
        |inner| builder.join(Box::new(SlowBootstrap { inner, exchange_count: 0 }))?.barrier();
    std::thread::scope(|scope| {
        let bootstraps = ThreadBootstrap::create_job(2).into_iter();
        let threads: Vec<_> = bootstraps.map(|rank| scope.spawn(|| run_rank(rank))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}
