//! A random subset of a job is killed simultaneously, after another subset has finalized, under a
//! launcher that reports no failures. The survivors must list exactly the killed ranks. Only ring
//! neighbors communicate.

use std::time::Duration;

use farside::{Bootstrap, Builder, ErrorKind, Result, World};
use farside_launch::FailureSink;
use rustix::process::{Pid, Signal, kill_process};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Survivor,
    Victim,
    FinalizesEarly,
}

/// Rank 0 survives, and at least one rank is a victim.
pub(super) fn draw_roles(seed: u64) -> Vec<Role> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let choices = [Role::Survivor, Role::Victim, Role::Victim, Role::FinalizesEarly];
    let mut roles: Vec<_> =
        (0..rng.usize(6..=10)).map(|_| choices[rng.usize(..choices.len())]).collect();
    let victim = rng.usize(1..roles.len());
    (roles[0], roles[victim]) = (Role::Survivor, Role::Victim);
    roles
}

/// Drops the launcher's failure notifications, as most launchers send none.
struct WithoutNotifications(Box<dyn Bootstrap>);

impl Bootstrap for WithoutNotifications {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn exchange(&mut self, address: &str, timeout: Duration) -> Result<Vec<String>> {
        self.0.exchange(address, timeout)
    }

    fn started(&mut self, _: FailureSink) -> Result<()> {
        self.0.started(Box::new(drop))
    }
}

pub(super) fn run_rank(seed: u64) -> Result<()> {
    let bootstrap = WithoutNotifications(farside_launch::create_bootstrap()?);
    let (world, roles) = (Builder::new().join(Box::new(bootstrap))?, draw_roles(seed));
    let (rank, size) = (world.rank(), world.size());
    if roles[rank] == Role::FinalizesEarly {
        return Ok(());
    }
    let list_peers = || (1..size).map(|distance| (rank + distance) % size);
    let is_long_lived = |&peer: &usize| roles[peer] != Role::FinalizesEarly;
    let (next, previous) =
        (list_peers().find(is_long_lived).unwrap(), list_peers().rfind(is_long_lived).unwrap());
    list_peers()
        .take_while(|&peer| peer != next)
        .for_each(|peer| assert_peer_finalized(&world, peer));

    // The tokens follow the frames that assign monitors and carry their records.
    let mut pids = vec![0; size];
    for (source, destination) in [(previous, next), (next, previous), (next, previous)] {
        if rank != 0 {
            world.recv(&mut pids, source, 0)?;
        }
        pids[rank] = std::process::id() as i32;
        world.send(&pids, destination, 0)?;
        if rank == 0 {
            world.recv(&mut pids, source, 0)?;
        }
    }
    let victims: Vec<_> = (0..size).filter(|&peer| roles[peer] == Role::Victim).collect();
    if rank == 0 {
        // All victims are stopped first, so that none detects another's failure.
        for signal in [Signal::STOP, Signal::KILL] {
            for &victim in &victims {
                kill_process(Pid::from_raw(pids[victim]).unwrap(), signal).unwrap();
            }
        }
    } else if roles[rank] == Role::Victim {
        crate::traffic::park_until_killed();
    } else if roles[previous] == Role::Victim && roles[next] == Role::Survivor {
        // This rank finalizes while it has no monitor.
        return world.wait_for_failure(0).map(drop);
    }
    assert_eq!(world.wait_for_failure(victims.len() - 1)?, victims);
    if rank == 0 {
        list_peers()
            .filter(|peer| !victims.contains(peer))
            .for_each(|peer| assert_peer_finalized(&world, peer));
        assert_eq!(world.failed(), victims);
    }
    Ok(())
}

fn assert_peer_finalized(world: &World, rank: usize) {
    assert_eq!(world.recv(&mut [0u8], rank, 1).unwrap_err().kind(), ErrorKind::PeerLeft(rank));
}
