//! Selection of a rank's ports.
//!
//! All ranks agree on a *reference port* of their node, from the GID tables alone. Separate fabrics
//! often have the same subnet prefix, so a rank moves to a nearer or less used port only if a
//! loopback test shows that this port reaches the reference port.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use farside_core::CpuSet;

use super::adapter::{Adapter, Traffic};
use super::discovery::Port;
use super::gids::{self, Gid};
use super::library::Library;
use super::path::{PathSettings, Retries};
use super::rail::Rail;
use crate::rdma::Completion;
use crate::rdma::locality::{self, Locality};
use crate::{Rank, Result};

/// A failed test takes up to a second on hardware, so a rank then uses the reference port.
const MAX_FAILED_TESTS: usize = 2;
/// For a device that never reports the end of its retries.
const LOOPBACK_TIMEOUT: Duration = Duration::from_secs(2);
const LOOPBACK_POLL_INTERVAL: Duration = Duration::from_micros(100);

/// The ports that serve the peers with the GID tables `peers` best, and equally well. The first is
/// the reference port. If `preferred_devices` names some of the others, the rest are left out.
pub(super) fn list_candidates<'a>(
    ports: &'a [Port],
    peers: &[Vec<Gid>],
    preferred_devices: &[String],
) -> Vec<&'a Port> {
    let score_port = |port: &'a Port| {
        let rate = port.get_effective_rate();
        Some((port.gids.iter().map(|gid| gids::score_gid(gid, rate, peers)).max()?, port))
    };
    let mut scored: Vec<_> = ports.iter().filter_map(score_port).collect();
    scored.sort_by_key(|((score, subnet), port)| {
        Reverse((*score, *subnet, preferred_devices.contains(&port.device)))
    });
    let best_score = scored.first().map(|((score, _), _)| *score);
    let best = scored.into_iter().filter(|((score, _), _)| Some(*score) == best_score);
    let mut candidates: Vec<_> = best.map(|(_, port)| port).collect();
    if candidates.iter().any(|port| preferred_devices.contains(&port.device)) {
        let reference = candidates[0];
        candidates.retain(|port| {
            std::ptr::eq(*port, reference) || preferred_devices.contains(&port.device)
        });
    }
    candidates
}

/// Returns the index in `candidates` of the port for the first rail. `reaches_reference` is called
/// with an index other than 0.
pub(super) fn select_first_port(
    candidates: &[Locality],
    cpus: &CpuSet,
    lower_rank_cpus: &[CpuSet],
    mut reaches_reference: impl FnMut(usize) -> bool,
) -> usize {
    let mut indices: Vec<_> = (0..candidates.len()).collect();
    for _ in 0..MAX_FAILED_TESTS {
        let remaining: Vec<_> = indices.iter().map(|&index| &candidates[index]).collect();
        let index = indices.remove(locality::select_nearest(&remaining, cpus, lower_rank_cpus));
        if index == 0 || reaches_reference(index) {
            return index;
        }
    }
    0
}

/// Returns the index of the port for the second rail: one that is as near as `first`, and opposite
/// to it in the list of those. So consecutive ranks use different ports, and ranks that have the
/// same first port have the same second one.
pub(super) fn select_second_port(
    candidates: &[Locality],
    cpus: &CpuSet,
    first: usize,
) -> Option<usize> {
    let distance = candidates[first].get_distance(cpus);
    let near: Vec<_> = (0..candidates.len())
        .filter(|&index| candidates[index].get_distance(cpus) == distance)
        .collect();
    let position = near.iter().position(|&index| index == first)?;
    Some(near[(position + near.len() / 2) % near.len()]).filter(|&index| index != first)
}

/// Reads one byte from `target` through `source`, which are both local ports.
pub(super) fn test_loopback(
    library: &'static Library,
    mut settings: PathSettings,
    source: &Port,
    target: &Port,
) -> Result<()> {
    const PEER: Rank = Rank(0);
    settings.retries = Retries::LOOPBACK;
    let open_rail = |port| -> Result<_> {
        let mut rail = Rail::new(Adapter::open(library, port, settings, Traffic::RmaOnly)?, 1);
        Ok((rail.create_endpoint(PEER)?, rail))
    };
    // The source is dropped first, so that no read is in flight when the target is.
    let (target_address, mut target) = open_rail(target)?;
    let (source_address, mut source) = open_rail(source)?;
    target.connect_endpoint(PEER, &source_address)?;
    source.connect_endpoint(PEER, &target_address)?;
    source.post_probe(PEER, target.adapter.get_scratch_key())?;
    let (mut completions, start) = (VecDeque::new(), Instant::now());
    loop {
        let has_expired = start.elapsed() > LOOPBACK_TIMEOUT;
        source.poll(&mut completions);
        match completions.pop_front() {
            Some(Completion::Error(_, error)) => return Err(error),
            Some(_) => return Ok(()),
            None if has_expired => return Err(source.adapter.create_error("no completion")),
            None => std::thread::sleep(LOOPBACK_POLL_INTERVAL),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_port(table: &str, rate_gbps: u32, is_software: bool) -> Port {
        let gids = gids::parse_table(table);
        Port { device: gids[0].device.clone(), gids, rate_gbps, is_software, ..Port::default() }
    }

    /// The first and second port of each of `rank_count` unbound ranks.
    fn assign_ports(rank_count: usize, connected: [bool; 4]) -> Vec<(usize, Option<usize>)> {
        let (ports, cpus) = (vec![Locality::default(); 4], vec![CpuSet::from_iter([0]); 8]);
        let assign = |rank| {
            let first = select_first_port(&ports, &cpus[0], &cpus[..rank], |port| connected[port]);
            (first, select_second_port(&ports, &cpus[0], first))
        };
        (0..rank_count).map(assign).collect()
    }

    #[test]
    fn candidates_are_the_fastest_hardware_ports_in_subnet_order() {
        let ports = [
            create_port("soft/1/1/v2/10.0.0.1/24", 400, true),
            create_port("slow/1/3/v2/10.1.0.1/24", 100, false),
            create_port("a/1/3/v2/10.4.0.1/24", 200, false),
            create_port("b/1/3/v2/10.3.0.1/24", 200, false),
            create_port("c/1/3/v2/10.2.0.1/24", 200, false),
        ];
        let peers = [ports.iter().flat_map(|port| port.gids.clone()).collect()];
        let list_names = |preferred: &[String]| -> Vec<_> {
            let candidates = list_candidates(&ports, &peers, preferred);
            candidates.iter().map(|port| port.device.as_str()).collect()
        };
        assert_eq!(list_names(&[]), ["c", "b", "a"]);
        assert_eq!(list_names(&["a".into(), "slow".into()]), ["c", "a"]);
    }

    #[test]
    fn two_ranks_use_all_of_four_ports() {
        assert_eq!(assign_ports(2, [true; 4]), [(0, Some(2)), (1, Some(3))]);
    }

    #[test]
    fn ranks_on_separate_fabrics_agree_on_both_ports() {
        assert_eq!(assign_ports(8, [true, false, false, false]), [(0, Some(2)); 8]);
    }

    #[test]
    fn ranks_of_both_packages_have_the_same_second_port_for_the_reference_port() {
        let ports = [0, 0, 1, 1].map(|cpu| Locality::from_cpus(&[cpu]));
        let select = |cpu| select_second_port(&ports, &CpuSet::from_iter([cpu]), 0);
        assert_eq!([0, 1].map(select), [Some(1); 2]);
    }

    #[test]
    fn distant_port_is_not_a_second_rail() {
        let ports = [Locality::from_cpus(&[0]), Locality::from_cpus(&[1])];
        assert_eq!(select_second_port(&ports, &CpuSet::from_iter([1]), 1), None);
        assert_eq!(select_second_port(&ports, &CpuSet::from_iter([0, 1]), 1), Some(0));
    }
}
