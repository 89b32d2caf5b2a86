use farside_core::{CpuSet, Error, ErrorKind, Result};

#[cfg(feature = "hwloc")]
use crate::topology::list_cpu_sets;

/// The CPU binding of each rank. It is always within the launcher's affinity mask.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Binding {
    /// An equal number of CPUs, if there is at least one for each rank.
    #[default]
    Even,
    /// A core. This and the next two need the `hwloc` feature.
    Core,
    /// The cores that share an L3 cache.
    L3,
    /// The cores of a NUMA node.
    Numa,
    /// No binding.
    None,
}

impl Binding {
    /// Each rank's CPU set, or `None` if the ranks stay unbound.
    pub(super) fn assign_cpus(self, rank_count: usize) -> Result<Option<Vec<CpuSet>>> {
        let cpu_sets = match self {
            Self::Even => return Ok(divide_allowed_cpus(rank_count)),
            Self::None => return Ok(None),
            _ => list_cpu_sets(self)?,
        };
        if cpu_sets.is_empty() {
            return Err(Error::new(
                ErrorKind::Unavailable,
                format_args!("hwloc finds no {self:?} on this node"),
            ));
        }
        Ok(Some(
            (0..rank_count)
                .map(|rank| cpu_sets[rank * cpu_sets.len() / rank_count].clone())
                .collect(),
        ))
    }
}

#[cfg(not(feature = "hwloc"))]
fn list_cpu_sets(binding: Binding) -> Result<Vec<CpuSet>> {
    let message = format_args!("binding to {binding:?} needs a build with `--features hwloc`");
    Err(Error::new(ErrorKind::Unavailable, message))
}

/// Divides this process's CPUs evenly, or returns `None` if there are fewer than `rank_count`.
fn divide_allowed_cpus(rank_count: usize) -> Option<Vec<CpuSet>> {
    let mut cpus: Vec<usize> = CpuSet::read_affinity().ok()?.iter().collect();
    // With a core's hardware threads adjacent, a rank gets whole cores wherever possible.
    cpus.sort_by_cached_key(|&cpu| read_first_sibling(cpu).unwrap_or(cpu));
    divide_cpus(&cpus, rank_count)
}

fn read_first_sibling(cpu: usize) -> Option<usize> {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
    std::fs::read_to_string(path).ok()?.split([',', '-', '\n']).next()?.parse().ok()
}

fn divide_cpus(cpus: &[usize], rank_count: usize) -> Option<Vec<CpuSet>> {
    let cpus_per_rank =
        cpus.len().checked_div(rank_count).filter(|&cpus_per_rank| cpus_per_rank > 0)?;
    Some(
        cpus.chunks(cpus_per_rank)
            .take(rank_count)
            .map(|chunk| chunk.iter().copied().collect())
            .collect(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpus_are_divided_evenly_or_not_at_all() {
        let list_members = |set: &CpuSet| set.iter().collect::<Vec<_>>();
        let cpu_sets = divide_cpus(&[0, 2048, 1, 2049, 2], 2).unwrap();
        assert_eq!(cpu_sets.iter().map(list_members).collect::<Vec<_>>(), [[0, 2048], [1, 2049]]);
        assert!(divide_cpus(&[0, 1], 3).is_none());
    }
}
