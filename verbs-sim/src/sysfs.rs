//! The sysfs tree around each device's `ibdev_path`. All nodes share it, so it omits addresses.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::profile::Profile;
use crate::topology::{self, Adapter};

pub fn get_device_path(directory: &Path, device_name: &str) -> PathBuf {
    directory.join("class/infiniband").join(device_name)
}

fn write_line(path: &Path, line: &str) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap())?;
    fs::write(path, format!("{line}\n"))
}

pub fn create_tree(directory: &Path, profile: &Profile) -> io::Result<()> {
    // SAFETY: `sysconf` takes no pointer.
    let cpu_count = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) } as usize;
    let node_count = profile.numa_node_count;
    let list_cpus = |node| -> Vec<_> {
        (0..cpu_count).filter(|cpu| cpu * node_count / cpu_count == node).collect()
    };
    for node in 0..node_count {
        let node_path = directory.join(format!("devices/system/node/node{node}"));
        let distances = (0..node_count).map(|other| if other == node { "10" } else { "20" });
        write_line(&node_path.join("cpulist"), &format_cpu_range(&list_cpus(node)))?;
        write_line(&node_path.join("distance"), &distances.collect::<Vec<_>>().join(" "))?;
    }
    for (device, name) in profile.device_names.iter().enumerate() {
        let device_path = get_device_path(directory, name);
        let write_file = |file: &str, line: &str| write_line(&device_path.join(file), line);
        let adapter = Adapter { node: 0, device: device as u8 };
        let driver = name.trim_end_matches(|character: char| character.is_ascii_digit());
        let driver = driver.trim_end_matches('_');
        write_file("node_desc", driver)?;
        // A software device has no PCI device.
        if let (_, pci_vendor @ 1.., _) = adapter.get_vendor_ids(profile) {
            let node = device * node_count / profile.device_names.len();
            write_file("device/vendor", &format!("{pci_vendor:#06x}"))?;
            write_file("device/numa_node", &node.to_string())?;
            write_file("device/local_cpulist", &format_cpu_range(&list_cpus(node)))?;
            write_file("device/local_cpus", &format_cpu_mask(&list_cpus(node), cpu_count))?;
            let driver_path =
                directory.join("bus/pci/drivers").join(driver.replace("qib", "ib_qib"));
            fs::create_dir_all(&driver_path)?;
            symlink(driver_path, device_path.join("device/driver"))?;
        }
        for port in 1..=profile.port_count {
            let is_down = profile.down_ports.contains(&(adapter.device, port));
            let write_port_file =
                |file: &str, contents: &str| write_file(&format!("ports/{port}/{file}"), contents);
            write_port_file("state", if is_down { "1: DOWN" } else { "4: ACTIVE" })?;
            write_port_file("rate", &format!("{} Gb/sec", adapter.get_rate(profile)))?;
            write_port_file("link_layer", if profile.is_roce { "Ethernet" } else { "InfiniBand" })?;
            if let Some(value) = profile.traffic_class {
                write_file(&format!("tc/{port}/traffic_class"), &format!("Global tclass={value}"))?;
            }
            let pkeys = (0..).map_while(|index| topology::get_pkey(index, profile));
            for (index, pkey) in pkeys.enumerate() {
                write_port_file(&format!("pkeys/{index}"), &format!("{pkey:#06x}"))?;
            }
        }
    }
    Ok(())
}

fn format_cpu_range(cpus: &[usize]) -> String {
    match cpus {
        [] => String::new(),
        [cpu] => cpu.to_string(),
        [first, .., last] => format!("{first}-{last}"),
    }
}

fn format_cpu_mask(cpus: &[usize], cpu_count: usize) -> String {
    let mut words = vec![0u32; cpu_count.div_ceil(32)];
    cpus.iter().for_each(|cpu| words[cpu / 32] |= 1 << (cpu % 32));
    words.iter().rev().map(|word| format!("{word:08x}")).collect::<Vec<_>>().join(",")
}
