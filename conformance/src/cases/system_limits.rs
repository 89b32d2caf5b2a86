//! The soft file descriptor limit, and kernels with more than 1,024 possible CPUs.

use std::fs::File;
use std::iter;
use std::os::fd::AsRawFd;

use farside::{Result, World};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::support::*;
use crate::{Case, Needs, case};

pub const CASES: &[Case] = &[
    case!(all_pairs_exchange_library_buffers, 6, prepare: set_soft_descriptor_limit::<8>, needs: Needs::Builtin),
    case!(all_pairs_exchange_library_buffers, 3, prepare: simulate_4096_possible_cpus, needs: Needs::Builtin),
    case!(peers_connect_after_program_exhausts_descriptors, 6, prepare: set_soft_descriptor_limit::<256>, needs: Needs::Builtin),
    case!(sufficient_descriptor_limit_is_unchanged, 3, prepare: set_soft_descriptor_limit::<1024>, needs: Needs::Builtin),
];

fn set_soft_descriptor_limit<const LIMIT: u64>(_rank: usize) {
    let limit = Rlimit { current: Some(LIMIT), ..getrlimit(Resource::Nofile) };
    setrlimit(Resource::Nofile, limit).unwrap();
}

/// Like such a kernel, fails `sched_getaffinity` with `EINVAL` for a mask of fewer than 4,096 bits.
fn simulate_4096_possible_cpus(_rank: usize) {
    let is_too_short =
        SeccompCondition::new(1, SeccompCmpArgLen::Dword, SeccompCmpOp::Lt, 4096 / 8);
    let rule = SeccompRule::new(vec![is_too_short.unwrap()]).unwrap();
    let filter = SeccompFilter::new(
        [(libc::SYS_sched_getaffinity, vec![rule])].into(),
        SeccompAction::Allow,
        SeccompAction::Errno(libc::EINVAL as u32),
        std::env::consts::ARCH.try_into().unwrap(),
    );
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
    assert!(rustix::thread::sched_getaffinity(None).is_err());
}

fn all_pairs_exchange_library_buffers(world: World) -> Result<()> {
    const LEN: usize = 100_000;
    let (rank, size) = (world.rank(), world.size());
    let (mut send_buffer, mut receive_buffer) = (world.alloc(LEN)?, vec![0; LEN]);
    fill_pattern(&mut send_buffer, rank);
    for distance in 1..size {
        let (destination, source) = ((rank + distance) % size, (rank + size - distance) % size);
        world.sendrecv((&send_buffer, destination, 0), (&mut receive_buffer, source, 0))?;
        verify_pattern(&receive_buffer, source);
    }
    world.barrier()
}

fn peers_connect_after_program_exhausts_descriptors(world: World) -> Result<()> {
    let soft_limit = getrlimit(Resource::Nofile).current.unwrap();
    let files = iter::from_fn(|| File::open("/dev/null").ok());
    // A few stay free, for a connection that the progress thread is setting up concurrently.
    let _files: Vec<_> =
        files.take_while(|file| file.as_raw_fd() as u64 + 4 < soft_limit).collect();
    all_pairs_exchange_library_buffers(world)
}

fn sufficient_descriptor_limit_is_unchanged(world: World) -> Result<()> {
    all_pairs_exchange_library_buffers(world)?;
    assert_eq!(getrlimit(Resource::Nofile).current, Some(1024));
    Ok(())
}
