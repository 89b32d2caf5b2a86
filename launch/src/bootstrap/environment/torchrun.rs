//! The variables of `torchrun`, which other launchers and scripts for PyTorch set too.

use std::net::Ipv6Addr;

use farside_core::Result;

use super::process::Process;
use super::{SECRET, is_set, parse_variable, read_variable, slurm};
use crate::Meeting;

/// Only `torchrun` itself sets this one.
pub(super) const RUN_ID: &str = "TORCHELASTIC_RUN_ID";

/// PyTorch's store listens on `MASTER_PORT`, and the ports next to it are those of other jobs'
/// stores or ephemeral. So each `MASTER_PORT` maps to a block of ports below both.
const FIRST_PORT: u16 = 20_000;
const PORTS_PER_BLOCK: u16 = 4;
const BLOCK_COUNT: u16 = 2000;

/// Whether `torchrun` started this process, and was itself started with the variables
/// `outer_names`.
pub(super) fn is_nested_in(outer_names: &[&str]) -> bool {
    let has_outer_variables =
        |ancestor: &Process| outer_names.iter().all(|name| ancestor.has_same_variable(name));
    is_set(RUN_ID)
        && Process::list_ancestors()
            .take_while(has_outer_variables)
            .any(|ancestor| !ancestor.has_same_variable(RUN_ID))
}

/// Whether the variables only passed through the launcher that set `launcher_variable`, and that
/// started at least `process_count` processes. They then do not describe this process.
pub(super) fn is_inherited(launcher_variable: &str, process_count: u64) -> bool {
    let was_passed_to_slurm_task = launcher_variable == slurm::TASK_COUNT
        && is_set(RUN_ID)
        && slurm::find_task().is_some_and(|task| task.has_same_variable(RUN_ID));
    let is_too_small = parse_variable::<u64>("WORLD_SIZE").is_ok_and(|size| size < process_count);
    (was_passed_to_slurm_task || is_too_small) && !is_nested_in(&[launcher_variable])
}

pub(super) fn create_torchrun_bootstrap(rank: usize, size: usize) -> Result<Meeting> {
    let (host, master_port) =
        (read_variable("MASTER_ADDR").unwrap_or_default(), parse_variable("MASTER_PORT")?);
    let address = match host.parse::<Ipv6Addr>() {
        Ok(_) => format!("[{host}]:{master_port}"),
        Err(_) => format!("{host}:{master_port}"),
    };
    let bootstrap = Meeting::new(&address, rank, size, &read_variable(SECRET).unwrap_or_default())?;
    Ok(bootstrap.with_substitute_ports(list_ports(master_port)))
}

fn list_ports(master_port: u16) -> Vec<u16> {
    let first_port = FIRST_PORT + master_port % BLOCK_COUNT * PORTS_PER_BLOCK;
    (first_port..first_port + PORTS_PER_BLOCK).filter(|&port| port != master_port).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_avoid_the_store_and_the_ephemeral_range() {
        assert_eq!(list_ports(29500), [26000, 26001, 26002, 26003]);
        for master_port in 1..=u16::MAX {
            let ports = list_ports(master_port);
            let is_allowed = |port: &u16| *port != master_port && (20_000..28_000).contains(port);
            assert!(ports.len() >= 3 && ports.iter().all(is_allowed), "{master_port}: {ports:?}");
        }
    }
}
