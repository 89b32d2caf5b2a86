//! The distance between a network adapter and a rank's CPUs, from sysfs.

use std::fs;
use std::path::Path;

use farside_core::CpuSet;

/// The position of a device in the NUMA topology. The default is near all CPUs.
#[derive(Clone, Debug, Default)]
pub(super) struct Locality {
    /// Sets of CPUs, and their distance from the device.
    distances: Vec<(CpuSet, u32)>,
}

impl Locality {
    /// Reads the locality of the device at `device_path`, such as `/sys/class/infiniband/mlx5_0`.
    pub(super) fn read(device_path: &Path) -> Self {
        let local_cpus = read_cpu_list(&device_path.join("device/local_cpulist"));
        let mut distances = read_node_distances(device_path).unwrap_or_default();
        distances.extend(local_cpus.map(|cpus| (cpus, 0)));
        Self { distances }
    }

    /// The locality of a device that is local to `cpus`, and far from all others.
    pub(super) fn from_cpus(cpus: &[usize]) -> Self {
        Self { distances: vec![(cpus.iter().copied().collect(), 0)] }
    }

    /// The distance to the nearest of `cpus`: 0 if it is local, else as the firmware reports it.
    pub(super) fn get_distance(&self, cpus: &CpuSet) -> u32 {
        let default = if self.distances.is_empty() { 0 } else { u32::MAX };
        let overlapping =
            self.distances.iter().filter(|(set, _)| cpus.iter().any(|cpu| set.contains(cpu)));
        overlapping.map(|(_, distance)| *distance).min().unwrap_or(default)
    }
}

/// Returns the index of the device that a rank on `cpus` should use. The ranks of a node that have
/// the same nearest devices take them in turn, so that any binding spreads them evenly.
///
/// # Panics
/// If `devices` is empty.
pub(super) fn select_nearest(
    devices: &[&Locality],
    cpus: &CpuSet,
    lower_rank_cpus: &[CpuSet],
) -> usize {
    let list_nearest = |cpus: &CpuSet| -> Vec<usize> {
        let distances: Vec<_> = devices.iter().map(|device| device.get_distance(cpus)).collect();
        let minimum = distances.iter().min();
        (0..devices.len()).filter(|&index| Some(&distances[index]) == minimum).collect()
    };
    let nearest = list_nearest(cpus);
    let lower_count = lower_rank_cpus.iter().filter(|cpus| list_nearest(cpus) == nearest).count();
    nearest[lower_count % nearest.len()]
}

/// The CPUs of each NUMA node, and its distance from the device's node.
fn read_node_distances(device_path: &Path) -> Option<Vec<(CpuSet, u32)>> {
    let device_node = fs::read_to_string(device_path.join("device/numa_node")).ok()?;
    let node_directory = device_path.ancestors().nth(3)?.join("devices/system/node");
    let mut nodes: Vec<u32> = fs::read_dir(&node_directory)
        .ok()?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.strip_prefix("node")?.parse().ok())
        .collect();
    nodes.sort_unstable();
    // The file has one distance for each online node, in ascending order of nodes.
    let distance_path = node_directory.join(format!("node{}/distance", device_node.trim()));
    let distances = fs::read_to_string(distance_path).ok()?;
    let read_node = |(node, distance): (&u32, &str)| {
        let cpus = read_cpu_list(&node_directory.join(format!("node{node}/cpulist")))?;
        Some((cpus, distance.parse().ok()?))
    };
    Some(nodes.iter().zip(distances.split_whitespace()).filter_map(read_node).collect())
}

/// Reads a list such as `0-3,8`. Returns `None` if it is missing or empty.
fn read_cpu_list(path: &Path) -> Option<CpuSet> {
    let parse_range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    let ranges: Option<Vec<_>> =
        fs::read_to_string(path).ok()?.trim().split(',').map(parse_range).collect();
    Some(ranges?.into_iter().flatten().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the device of each rank, where rank `i` is bound to `rank_cpus[i]`.
    fn assign_devices(devices: &[Locality], rank_cpus: &[&[usize]]) -> Vec<usize> {
        let devices: Vec<_> = devices.iter().collect();
        let sets: Vec<CpuSet> =
            rank_cpus.iter().map(|cpus| cpus.iter().copied().collect()).collect();
        (0..sets.len()).map(|rank| select_nearest(&devices, &sets[rank], &sets[..rank])).collect()
    }

    #[test]
    fn ties_are_spread_for_block_cyclic_and_no_binding() {
        let devices = [[0, 1], [0, 1], [2, 3], [2, 3]].map(|cpus| Locality::from_cpus(&cpus));
        assert_eq!(assign_devices(&devices, &[&[0], &[1], &[2], &[3]]), [0, 1, 2, 3]);
        assert_eq!(assign_devices(&devices, &[&[0], &[2], &[1], &[3]]), [0, 2, 1, 3]);
        assert_eq!(assign_devices(&devices, &[&[0, 1, 2, 3][..]; 5]), [0, 1, 2, 3, 0]);
    }

    #[test]
    fn numa_node_without_a_device_uses_the_device_of_its_package() {
        let root = std::env::temp_dir().join(format!("farside-sysfs-{}", std::process::id()));
        let write_file = |path: String, text: &str| {
            fs::create_dir_all(root.join(&path).parent().unwrap()).unwrap();
            fs::write(root.join(path), format!("{text}\n")).unwrap();
        };
        for (node, cpus) in [(0, "0,8-9"), (1, "1"), (2, "2"), (10, "3")] {
            write_file(format!("devices/system/node/node{node}/cpulist"), cpus);
        }
        let devices = [(0, "0,8-9", "10 12 32 32"), (10, "3", "32 32 12 10")].map(
            |(node, cpus, distances)| {
                let device = format!("class/infiniband/device{node}");
                write_file(format!("devices/system/node/node{node}/distance"), distances);
                write_file(format!("{device}/device/numa_node"), &node.to_string());
                write_file(format!("{device}/device/local_cpulist"), cpus);
                Locality::read(&root.join(device))
            },
        );
        fs::remove_dir_all(&root).unwrap();
        assert_eq!(assign_devices(&devices, &[&[2], &[1], &[9], &[3], &[2]]), [1, 0, 0, 1, 1]);
        assert_eq!(Locality::read(&root).get_distance(&CpuSet::from_iter([5])), 0);
    }
}
