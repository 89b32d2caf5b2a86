//! The rank program. Each rank runs every round even after errors, so that no survivor waits
//! forever for another.

use std::ops::Range;
use std::thread;
use std::time::Duration;

use farside::{Address, ErrorKind, Op, Result, Window, World};
use farside_conformance::support::{Heap, Library, Memory, verify_pattern};
use fastrand::Rng;

const ROUND_COUNT: usize = 30;
const MAX_LEN: usize = 400_000;

pub(super) fn park_until_killed() -> ! {
    loop {
        thread::park();
    }
}

pub(super) fn run_rank(seed: u64, victims: Range<usize>, kill_delay: Duration) {
    let is_victim = victims.contains(&std::env::var("PMI_RANK").unwrap().parse::<usize>().unwrap());
    if is_victim {
        thread::spawn(move || {
            thread::sleep(kill_delay);
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
        });
    }
    let world = match farside::init() {
        Ok(world) => world,
        Err(error) => {
            assert!(error.to_string().contains("exited during start-up"), "{error}");
            // The second of two victims may detect the first one's failure.
            return if is_victim { park_until_killed() } else { println!("init failed") };
        }
    };
    let chaos = ChaosRank { world: &world, victims };
    if seed.is_multiple_of(2) {
        chaos.run_rounds::<Heap>(seed)
    } else {
        chaos.run_rounds::<Library>(seed)
    }
    if is_victim {
        park_until_killed();
    }
    chaos.recover().unwrap();
    println!("survived");
}

struct ChaosRank<'a> {
    world: &'a World,
    victims: Range<usize>,
}

impl ChaosRank<'_> {
    /// Returns the value of `result`, or `None` for an error that a victim caused. Panics on other
    /// errors.
    #[track_caller]
    fn ignore_victim_error<T>(&self, result: Result<T, impl Into<farside::Error>>) -> Option<T> {
        let error = match result {
            Ok(value) => return Some(value),
            Err(error) => error.into(),
        };
        // A rank that is already dead at the first connection is reported as `PeerLeft`, until its
        // monitor's failure notification arrives.
        assert!(
            matches!(error.kind(), ErrorKind::PeerFailed(rank) | ErrorKind::PeerLeft(rank) if self.victims.contains(&rank)),
            "{error:?}"
        );
        None
    }

    fn run_rounds<M: Memory>(&self, seed: u64) {
        let (world, rank, size) = (self.world, self.world.rank(), self.world.size());
        let window = self.ignore_victim_error(Window::dynamic(world));
        let region =
            window.as_ref().map(|window| window.attach(M::filled(world, MAX_LEN, rank)).unwrap());
        // `shared_rng` yields the same sequence on all ranks.
        let (mut shared_rng, mut local_rng) =
            (Rng::with_seed(seed), Rng::with_seed(seed << 8 | rank as u64));
        for round in 0..ROUND_COUNT {
            let (distance, bits) = (shared_rng.usize(1..size), shared_rng.u32(3..19));
            let (destination, source, len) = (
                (rank + distance) % size,
                (rank + size - distance) % size,
                shared_rng.usize(..1 << bits),
            );
            let address = region.as_ref().map_or(Address::default(), |region| region.address());
            let sends = (
                world.isend(M::filled(world, len, round), destination, 0),
                world.isend(vec![address], destination, 1),
            );
            if let Some((data, status)) = self.ignore_victim_error(world.recv_buffer(source, 0)) {
                assert_eq!(status.bytes, len);
                verify_pattern(&data, round);
            }
            let remote_address = self
                .ignore_victim_error(world.recv_vec::<Address>(source, 1))
                .map(|received| received.0[0]);
            if let (Some(window), Some(target_address)) =
                (&window, remote_address.filter(|&address| address != Address::default()))
            {
                self.ignore_victim_error(access_region(
                    window,
                    target_address,
                    local_rng.usize(..MAX_LEN),
                    local_rng.bool(),
                ));
            }
            self.ignore_victim_error(sends.0.and_then(|send| send.wait()));
            self.ignore_victim_error(sends.1.and_then(|send| send.wait()));
            let mut sum = vec![rank; shared_rng.usize(1..3000)];
            if shared_rng.bool()
                && self.ignore_victim_error(world.allreduce(&mut sum, Op::Sum)).is_some()
            {
                assert!(sum.iter().all(|&value| value == size * (size - 1) / 2));
            }
        }
        // The region stays attached for ranks that are still in their rounds.
        std::mem::forget(region);
        self.ignore_victim_error(window.map(Window::free).transpose());
    }

    fn recover(&self) -> Result<()> {
        assert_eq!(
            self.world.wait_for_failure(self.victims.len() - 1)?,
            self.victims.clone().collect::<Vec<_>>()
        );
        let (survivors, mut count) = (self.world.shrink()?, [1usize]);
        survivors.allreduce(&mut count, Op::Sum)?;
        assert_eq!(count, [self.world.size() - self.victims.len()]);
        Window::dynamic(&survivors)?.free()
    }
}

/// Gets and verifies the first `len` bytes of a region, and writes them back: by a put under an
/// exclusive lock, else by an accumulate.
fn access_region(
    window: &Window,
    target_address: Address,
    len: usize,
    exclusive: bool,
) -> Result<()> {
    let epoch = if exclusive {
        window.lock_exclusive(target_address.rank())
    } else {
        window.lock_shared(target_address.rank())
    }?;
    let (data, _) = epoch.rget(vec![0u8; len], target_address)?.wait()?;
    verify_pattern(&data, target_address.rank());
    if exclusive {
        epoch.put(&data, target_address)?;
    } else {
        epoch.accumulate(&data, Op::BitOr, target_address)?;
    }
    match epoch.unlock() {
        Err(error) if matches!(error.kind(), ErrorKind::Poisoned(_)) => Ok(()),
        unlocked => unlocked,
    }
}
