//! The information that ranks exchange at start-up (the modex), as the fields of one line.

use std::fmt;
use std::time::Duration;

use farside_core::CpuSet;
use farside_message::Placement;
use farside_transport::parse_addresses;

use crate::{Bootstrap, Builtin, Error, ErrorKind, Result, Role};

const BITS_PER_DIGIT: usize = 4;
/// Indexed by `role as usize`.
const ROLES: [Role; 3] = [Role::Live, Role::Replayed, Role::Hollow];

#[derive(Clone, Copy)]
pub(crate) struct RankInfo<'a> {
    pub(crate) unexpected_mib: u32,
    pub(crate) role: Role,
    /// Whether the rank records a trace.
    pub(crate) is_traced: bool,
    /// The job's secret in hexadecimal. Empty except on rank 0.
    pub(crate) secret: &'a str,
    pub(crate) node_id: &'a str,
    pub(crate) host_addresses: &'a str,
    /// From [`format_cpu_mask`].
    pub(crate) cpus: &'a str,
    /// From `read_cgroup_id`.
    pub(crate) cgroup_id: u32,
    /// The address list of this rank's transports.
    pub(crate) transports: &'a str,
}

/// Sends `line` to all ranks, and returns the lines of all ranks.
pub(crate) fn allgather_lines(
    bootstrap: &mut dyn Bootstrap,
    line: &str,
    timeout: Duration,
) -> Result<Vec<String>> {
    let (rank, size, lines) =
        (bootstrap.rank(), bootstrap.size(), bootstrap.exchange(line, timeout)?);
    if lines.len() != size {
        let message = format_args!(
            "the bootstrap of rank {rank} of {size} returned {} addresses; it must return one per rank",
            lines.len()
        );
        return Err(Error::new(ErrorKind::Protocol, message));
    }
    Ok(lines)
}

/// Formats `cpus` in hexadecimal, the lowest CPUs first.
pub(crate) fn format_cpu_mask(cpus: &CpuSet) -> String {
    let end = cpus.iter().next_back().map_or(0, |last| last + 1);
    let digit =
        |first| (0..BITS_PER_DIGIT).map(|bit| u32::from(cpus.contains(first + bit)) << bit).sum();
    (0..end)
        .step_by(BITS_PER_DIGIT)
        .filter_map(|first| char::from_digit(digit(first), 16))
        .collect()
}

impl<'a> RankInfo<'a> {
    pub(crate) fn parse_all(lines: &'a [String]) -> Result<Vec<Self>> {
        let parse = |(rank, line): (usize, &'a String)| {
            Self::parse(line).ok_or_else(|| {
                Error::new(
                    ErrorKind::Protocol,
                    format_args!("the start-up information of rank {rank} is invalid: it does not run this version of Farside"),
                )
            })
        };
        lines.iter().enumerate().map(parse).collect()
    }

    fn parse(line: &'a str) -> Option<Self> {
        let mut fields = line.strip_prefix("farside1,")?.splitn(9, ',');
        let mut next = || fields.next();
        Some(Self {
            unexpected_mib: next()?.parse().ok()?,
            role: *ROLES.get(next()?.parse::<usize>().ok()?)?,
            is_traced: next()? == "1",
            secret: next()?,
            node_id: next()?,
            host_addresses: next()?,
            cpus: next()?,
            cgroup_id: u32::from_str_radix(next()?, 16).ok()?,
            transports: next()?,
        })
    }

    /// The id of the rank's network namespace.
    pub(crate) fn get_host_id(&self) -> &'a str {
        self.host_addresses.split('+').next().unwrap_or_default()
    }

    /// Returns a value that is equal for the ranks that collectives treat as one node: those in one
    /// network namespace that all use shared memory, or all do not.
    pub(crate) fn get_node_key(&self) -> (&'a str, bool) {
        let mut names = parse_addresses(self.transports).map(|(name, _)| name);
        (self.get_host_id(), names.any(|name| name == Builtin::Shm.name()))
    }

    fn iter_cpus(&self) -> impl Iterator<Item = usize> {
        self.cpus.chars().enumerate().flat_map(|(index, digit)| {
            let bits = digit.to_digit(16).unwrap_or(0);
            let set_bits = (0..BITS_PER_DIGIT).filter(move |bit| bits >> bit & 1 == 1);
            set_bits.map(move |bit| BITS_PER_DIGIT * index + bit)
        })
    }

    /// Returns the CPUs of each of `others` that is on this rank's node.
    pub(crate) fn list_neighbor_cpus(&self, others: &[RankInfo]) -> Vec<CpuSet> {
        let neighbors = others.iter().filter(|info| info.node_id == self.node_id);
        neighbors.map(|info| info.iter_cpus().collect()).collect()
    }

    /// Returns the CPUs and the number of ranks of this rank's node.
    pub(crate) fn compute_placement(&self, all: &[RankInfo]) -> Placement {
        let neighbors = all.iter().filter(|info| info.node_id == self.node_id);
        let cpus = neighbors.clone().flat_map(RankInfo::iter_cpus);
        let cgroup_rank_count =
            neighbors.clone().filter(|info| info.cgroup_id == self.cgroup_id).count();
        Placement { cpus: cpus.collect(), rank_count: neighbors.count(), cgroup_rank_count }
    }
}

impl fmt::Display for RankInfo<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            unexpected_mib,
            role,
            is_traced,
            secret,
            node_id,
            host_addresses,
            cpus,
            cgroup_id,
            transports,
        } = self;
        let (role, is_traced) = (*role as usize, u8::from(*is_traced));
        write!(
            formatter,
            "farside1,{unexpected_mib},{role},{is_traced},{secret},{node_id},{host_addresses},{cpus},{cgroup_id:x},{transports}"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placement_has_the_cpus_of_all_ranks_on_the_node() {
        let line = |node_id, cpu, cgroup_id| {
            let cpus = CpuSet::from_iter([cpu]);
            RankInfo {
                unexpected_mib: 1,
                role: Role::Live,
                is_traced: cgroup_id == 11,
                secret: "",
                node_id,
                host_addresses: "n",
                cpus: &format_cpu_mask(&cpus),
                cgroup_id,
                transports: "a@1,2;b@3",
            }
            .to_string()
        };
        let lines = [line("node0", 0, 10), line("node1", 5, 10), line("node0", 8191, 11)];
        let infos = RankInfo::parse_all(&lines).unwrap();
        let Placement { cpus, rank_count, cgroup_rank_count } = infos[0].compute_placement(&infos);
        assert_eq!((rank_count, cgroup_rank_count, cpus), (2, 1, CpuSet::from_iter([0, 8191])));
        assert_eq!([infos[0].is_traced, infos[2].is_traced], [false, true]);
        assert_eq!(infos[1].transports, "a@1,2;b@3");
        assert!(RankInfo::parse("farside0,1,,node0,n,1,").is_none());
    }
}
