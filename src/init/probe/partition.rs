//! The groups of ranks within which a transport works, computed from the probes of a few pairs.
//!
//! A group is a connected component of the pairs whose probe succeeded. If a probe has also failed
//! inside a component, its untested pairs are in doubt, and none of them uses the transport.

use std::collections::{HashMap, HashSet};
use std::fmt;

use super::report::{Outcome, parse_description, parse_entries};
use crate::Builtin;

/// A message lists at most this many ranks.
const MAX_LISTED_RANKS: usize = 8;

/// The result of a failed probe of one transport. It is equal on all ranks.
pub(crate) struct Partition {
    pub(crate) transport: Builtin,
    /// By rank: its group, or `None` if the transport connects it to no other rank.
    groups: Box<[Option<u32>]>,
    /// Whether a probe has failed inside a component, which a passing fault would explain.
    pub(crate) is_inconsistent: bool,
    /// From [`parse_description`].
    description: String,
}

/// A union-find structure over ranks. A component's id is its lowest rank.
struct Components(Vec<usize>);

impl Components {
    fn new(rank_count: usize, pairs: impl Iterator<Item = (usize, usize)>) -> Self {
        let mut components = Self((0..rank_count).collect());
        for (first, second) in pairs {
            let (first, second) = (components.find_id(first), components.find_id(second));
            components.0[first.max(second)] = first.min(second);
        }
        components
    }

    fn find_id(&mut self, mut rank: usize) -> usize {
        while self.0[rank] != rank {
            self.0[rank] = self.0[self.0[rank]];
            rank = self.0[rank];
        }
        rank
    }

    /// The ids of the components that contain both ranks of one of `pairs`.
    fn find_containing(&mut self, pairs: &HashSet<(usize, usize)>) -> HashSet<usize> {
        let ids = pairs.iter().map(|&(first, second)| (self.find_id(first), self.find_id(second)));
        ids.filter_map(|(first, second)| (first == second).then_some(first)).collect()
    }
}

impl Partition {
    /// Returns `None` if no probe of `transport` has failed. Both slices are indexed by rank.
    pub(crate) fn compute(transport: Builtin, reports: &[String], hosts: &[&str]) -> Option<Self> {
        let entries = parse_entries(reports).filter(|entry| entry.transport == transport);
        let failures = entries.clone().filter(|entry| entry.outcome == Outcome::Failed);
        let sort_pair = |rank: usize, peer: usize| (rank.min(peer), rank.max(peer));
        let failed_pairs: HashSet<_> =
            failures.clone().map(|entry| sort_pair(entry.rank, entry.peer)).collect();
        if failed_pairs.is_empty() {
            return None;
        }
        let pairs = entries.map(|entry| sort_pair(entry.rank, entry.peer));
        let working_pairs: Vec<_> = pairs.filter(|pair| !failed_pairs.contains(pair)).collect();
        let mut is_connected = vec![false; hosts.len()];
        for &(first, second) in &working_pairs {
            (is_connected[first], is_connected[second]) = (true, true);
        }

        // The ranks of a host do not probe each other. They are assumed to be on one fabric, unless
        // a failure contradicts that.
        let mut first_ranks = HashMap::new();
        let host_pairs = (0..hosts.len())
            .filter(|&rank| is_connected[rank])
            .map(|rank| (rank, *first_ranks.entry(hosts[rank]).or_insert(rank)));
        let mut components =
            Components::new(hosts.len(), working_pairs.iter().copied().chain(host_pairs));
        if !components.find_containing(&failed_pairs).is_empty() {
            components = Components::new(hosts.len(), working_pairs.into_iter());
        }
        let rejected_ids = components.find_containing(&failed_pairs);
        let get_group = |rank| {
            let id = components.find_id(rank);
            (is_connected[rank] && !rejected_ids.contains(&id)).then_some(id as u32)
        };
        let groups: Box<[_]> = (0..hosts.len()).map(get_group).collect();
        // An isolated rank is the likely cause, so its host is the one to name.
        let failure = failures.min_by_key(|entry| groups[entry.rank].is_some())?;
        Some(Self {
            transport,
            groups,
            is_inconsistent: !rejected_ids.is_empty(),
            description: parse_description(&reports[failure.rank]),
        })
    }

    /// Whether the transport may be used between the two ranks.
    pub(crate) fn connects(&self, rank: usize, peer: usize) -> bool {
        self.groups[rank].is_some() && self.groups[rank] == self.groups[peer]
    }

    /// The failure and the remedy, which are the same for all pairs that it does not connect.
    pub(crate) fn describe_failure(&self) -> String {
        let remedy = match self.transport {
            Builtin::Verbs => "select a port with FARSIDE_VERBS_DEVICE, _PORT, _GID or _MTU",
            _ => "select a device with FARSIDE_FABRIC_PROVIDER or _DOMAIN",
        };
        format!("its start-up probe failed {}; check that link, or {remedy}", self.description)
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut sizes = HashMap::<_, usize>::new();
        self.groups.iter().flatten().for_each(|&group| *sizes.entry(group).or_default() += 1);
        write!(formatter, "the {} transport ", self.transport.name())?;
        match sizes.into_iter().max_by_key(|&(group, size)| (size, std::cmp::Reverse(group))) {
            None => write!(formatter, "does not work")?,
            Some((largest, size)) => {
                let others =
                    (0..self.groups.len()).filter(|&rank| self.groups[rank] != Some(largest));
                let listed: Vec<_> =
                    others.take(MAX_LISTED_RANKS).map(|rank| rank.to_string()).collect();
                let (other_count, listed) = (self.groups.len() - size, listed.join(", "));
                let noun = if other_count == 1 { "rank" } else { "ranks" };
                write!(formatter, "does not connect {noun} {listed} ")?;
                if other_count > MAX_LISTED_RANKS {
                    write!(formatter, "and {} more ", other_count - MAX_LISTED_RANKS)?;
                }
                write!(formatter, "to the other {size}")?;
            }
        }
        write!(formatter, ": {}", self.describe_failure())
    }
}

#[cfg(test)]
mod tests {
    use farside_core::Rank;
    use farside_transport::ProbeResult;

    use super::super::partners::list_partners;
    use super::super::report::format_report;
    use super::*;
    use crate::{Error, ErrorKind};

    /// Probes a job in which a frame arrives if `is_delivered(sender, receiver)`.
    fn simulate_probe(
        (host_count, ranks_per_host): (usize, usize),
        is_delivered: impl Fn(usize, usize) -> bool,
    ) -> Option<Partition> {
        let ranks = 0..host_count * ranks_per_host;
        let hosts: Vec<_> = ranks.clone().map(|rank| (rank / ranks_per_host).to_string()).collect();
        let hosts: Vec<_> = hosts.iter().map(String::as_str).collect();
        let create_report = |rank| {
            let probe = |peer| {
                let result = match (is_delivered(peer, rank), is_delivered(rank, peer)) {
                    (true, true) => ProbeResult::Complete,
                    (true, false) => ProbeResult::Inconclusive,
                    (false, _) => ProbeResult::Failed(Error::new(ErrorKind::TimedOut, "timeout")),
                };
                (Rank(peer as u32), Builtin::Verbs, result)
            };
            let partners = list_partners(rank, hosts.iter().copied().enumerate());
            format_report(Rank(rank as u32), &partners.into_iter().map(probe).collect::<Vec<_>>())
        };
        Partition::compute(Builtin::Verbs, &ranks.map(create_report).collect::<Vec<_>>(), &hosts)
    }

    /// Asserts that the partition connects exactly the pairs on different hosts that `get_fabric`
    /// does.
    fn assert_finds_fabrics(layout: (usize, usize), get_fabric: impl Fn(usize) -> usize) {
        let is_delivered = |sender, receiver| get_fabric(sender) == get_fabric(receiver);
        let partition = simulate_probe(layout, is_delivered).unwrap();
        for rank in 0..layout.0 * layout.1 {
            for peer in 0..rank / layout.1 * layout.1 {
                let expected = is_delivered(rank, peer);
                assert_eq!(partition.connects(rank, peer), expected, "{layout:?}: {rank}, {peer}");
            }
        }
    }

    #[test]
    fn working_fabric_has_no_partition() {
        assert!(simulate_probe((5, 3), |_, _| true).is_none());
    }

    #[test]
    fn only_the_faulty_host_or_port_is_isolated() {
        for layout @ (_, ranks_per_host) in [(3, 1), (3, 4), (8, 1), (9, 2), (16, 8)] {
            assert_finds_fabrics(layout, |rank| usize::from(rank / ranks_per_host == 1));
            assert_finds_fabrics(layout, |rank| usize::from(rank == 2));
        }
    }

    #[test]
    fn unconnected_fabrics_are_separate_groups() {
        for layout @ (host_count, ranks_per_host) in [(4, 1), (4, 4), (8, 2), (16, 8)] {
            assert_finds_fabrics(layout, |rank| 2 * (rank / ranks_per_host) / host_count);
            assert_finds_fabrics(layout, |rank| rank / ranks_per_host % 2);
        }
        // Each of a host's two ranks uses another rail.
        assert_finds_fabrics((6, 2), |rank| rank % 2);
    }

    #[test]
    fn host_that_only_receives_is_isolated_and_named() {
        let partition = simulate_probe((6, 2), |sender, _| sender / 2 != 3).unwrap();
        assert!(partition.connects(0, 11) && !partition.connects(0, 6));
        let expected = "the verbs transport does not connect ranks 6, 7 to the other 10: ";
        assert!(partition.to_string().starts_with(expected), "{partition}");
    }

    #[test]
    fn failure_inside_a_component_rejects_all_its_pairs() {
        let partition = simulate_probe((6, 1), |sender, receiver| sender + receiver != 1).unwrap();
        assert!(partition.is_inconsistent);
        assert!((0..5).all(|rank| !partition.connects(rank, rank + 1)));
        assert!(partition.to_string().starts_with("the verbs transport does not work: "));
    }
}
