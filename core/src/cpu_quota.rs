//! The CPU quota of this process's cgroup, version 1 or 2.

use std::fs::{read_link, read_to_string};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::thread::available_parallelism;

use crate::CpuSet;

/// Returns a value that is equal in the processes of one node that are in the same cgroups.
pub fn read_cgroup_id() -> u32 {
    let mut hasher = DefaultHasher::new();
    // The paths are relative to the namespace, so they are equal in different containers.
    read_link("/proc/self/ns/cgroup").ok().hash(&mut hasher);
    read_to_string("/proc/self/cgroup").ok().hash(&mut hasher);
    hasher.finish() as u32
}

/// Returns how many of `cpus` this process's cgroup may keep busy, if that is not all of them.
pub fn read_cpu_quota(cpus: &CpuSet) -> Option<u32> {
    // The standard library returns the lesser of the quota and of this thread's affinity.
    let affinity = CpuSet::read_affinity().ok()?;
    let is_widened = affinity != *cpus && cpus.set_affinity().is_ok();
    let cpu_count = (is_widened || affinity == *cpus).then(available_parallelism);
    if is_widened {
        let _ = affinity.set_affinity();
    }
    u32::try_from(cpu_count?.ok()?.get()).ok().filter(|&count| count < cpus.count())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quota_ignores_and_preserves_the_affinity_of_a_bound_thread() {
        let cpus = CpuSet::read_affinity().unwrap();
        let expected = read_cpu_quota(&cpus);
        let first_cpu = CpuSet::from_iter(cpus.iter().next());
        first_cpu.set_affinity().unwrap();
        assert_eq!(read_cpu_quota(&cpus), expected);
        assert_eq!(CpuSet::read_affinity().unwrap(), first_cpu);
    }
}
