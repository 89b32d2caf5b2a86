//! The node's cores, caches, NUMA nodes and network adapters, from hwloc.

use farside_core::{Context, CpuSet, Error, ErrorKind, Result};
use hwlocality::Topology;
use hwlocality::object::TopologyObject;
use hwlocality::object::types::ObjectType;
use hwlocality::topology::builder::TypeFilter;

use crate::Binding;

/// The NUMA node that contains all CPUs that this thread may use, if there is one.
pub fn find_numa_node() -> Result<Option<u32>> {
    Ok(find_numa_node_in(&load_topology(TypeFilter::KeepNone)?, &read_allowed_cpus()?))
}

/// The devices, such as `mlx5_0`, that are local to this thread's CPUs.
pub fn list_nearest_devices() -> Result<Vec<String>> {
    Ok(list_nearest_devices_in(&load_topology(TypeFilter::KeepImportant)?, &read_allowed_cpus()?))
}

/// The CPUs that this thread may use, grouped by core, L3 cache or NUMA node.
pub(crate) fn list_cpu_sets(binding: Binding) -> Result<Vec<CpuSet>> {
    Ok(list_cpu_sets_in(&load_topology(TypeFilter::KeepNone)?, &read_allowed_cpus()?, binding))
}

fn load_topology(device_filter: TypeFilter) -> Result<Topology> {
    let create_error = |cause: &dyn std::fmt::Display| {
        Error::new(ErrorKind::System, format_args!("hwloc cannot read the topology: {cause}"))
    };
    Topology::builder()
        .with_io_type_filter(device_filter)
        .map_err(|cause| create_error(&cause))?
        .build()
        .map_err(|cause| create_error(&cause))
}

fn read_allowed_cpus() -> Result<CpuSet> {
    CpuSet::read_affinity().context("read this thread's CPU affinity")
}

/// The CPUs of `object` that are in `allowed`, or `None` if there are none.
fn intersect_cpus(object: &TopologyObject, allowed: &CpuSet) -> Option<CpuSet> {
    let object_cpus = object.cpuset()?;
    let set: CpuSet = allowed.iter().filter(|&cpu| object_cpus.is_set(cpu)).collect();
    (set.count() > 0).then_some(set)
}

fn list_cpu_sets_in(topology: &Topology, allowed: &CpuSet, binding: Binding) -> Vec<CpuSet> {
    let kind = match binding {
        Binding::L3 => ObjectType::L3Cache,
        Binding::Numa => ObjectType::NUMANode,
        _ => ObjectType::Core,
    };
    topology.objects_with_type(kind).filter_map(|object| intersect_cpus(object, allowed)).collect()
}

fn find_numa_node_in(topology: &Topology, allowed: &CpuSet) -> Option<u32> {
    // Among NUMA nodes with the same CPUs, hwloc lists DRAM before other kinds of memory.
    let mut nodes = topology.objects_with_type(ObjectType::NUMANode);
    nodes
        .find(|node| intersect_cpus(node, allowed).as_ref() == Some(allowed))?
        .os_index()
        .map(|index| index as u32)
}

fn list_nearest_devices_in(topology: &Topology, allowed: &CpuSet) -> Vec<String> {
    let is_near = |device: &&TopologyObject| {
        device
            .first_non_io_ancestor()
            .and_then(|ancestor| intersect_cpus(ancestor, allowed))
            .is_some()
    };
    topology
        .os_devices()
        .filter(is_near)
        .filter_map(|device| Some(device.name()?.to_string_lossy().into_owned()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_set(cpus: &[usize]) -> CpuSet {
        cpus.iter().copied().collect()
    }

    fn create_two_package_topology() -> Topology {
        Topology::builder()
            .from_synthetic("package:2 [numa] l3:2 core:2 pu:2")
            .unwrap()
            .build()
            .unwrap()
    }

    #[test]
    fn cpu_sets_are_within_the_affinity_mask() {
        let list_sets = |binding| {
            list_cpu_sets_in(&create_two_package_topology(), &create_set(&[1, 2, 3, 5, 9]), binding)
        };
        assert_eq!(
            list_sets(Binding::Core),
            [create_set(&[1]), create_set(&[2, 3]), create_set(&[5]), create_set(&[9])]
        );
        assert_eq!(
            list_sets(Binding::L3),
            [create_set(&[1, 2, 3]), create_set(&[5]), create_set(&[9])]
        );
        assert_eq!(list_sets(Binding::Numa), [create_set(&[1, 2, 3, 5]), create_set(&[9])]);
    }

    #[test]
    fn numa_node_is_found_only_if_it_contains_all_cpus() {
        assert_eq!(
            [&[0, 7][..], &[9], &[7, 8]]
                .map(|cpus| find_numa_node_in(&create_two_package_topology(), &create_set(cpus))),
            [Some(0), Some(1), None]
        );
    }

    #[test]
    fn device_is_nearest_to_its_parent_package() {
        let mut xml = create_two_package_topology()
            .export_xml(Default::default())
            .unwrap()
            .as_str()
            .to_owned();
        let packages: Vec<_> =
            xml.match_indices("<object type=\"Package\"").map(|entry| entry.0).collect();
        for (index, start) in packages.into_iter().enumerate().rev() {
            let device = format!(
                "<object type=\"OSDev\" gp_index=\"90{index}\" name=\"mlx5_{index}\" osdev_type=\"3\"/>"
            );
            xml.insert_str(start + xml[start..].find('>').unwrap() + 1, &device);
        }
        let builder = Topology::builder().with_io_type_filter(TypeFilter::KeepImportant).unwrap();
        assert_eq!(
            list_nearest_devices_in(
                &builder.from_xml(&xml).unwrap().build().unwrap(),
                &create_set(&[9])
            ),
            ["mlx5_1"]
        );
    }
}
