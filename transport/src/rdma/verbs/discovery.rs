//! Finds the local ports that support reliable connections.

use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use farside_core::dlopen::c_str_to_string;
use if_addrs::IfAddr;

use super::gids::{Gid, Kind};
use super::library::{Library, Owned, check_errno, load_library};
use super::partition::{self, DEFAULT_PKEY, Pkey};
use super::sys::*;
use crate::{DeviceInfo, Error, ErrorKind, RdmaSettings, Result};

/// The devices whose verbs run in the kernel: soft-RoCE, Omni-Path and TrueScale. A device may be
/// renamed, so they are identified by `vendor_id`, or by the driver.
const SOFTWARE_VENDOR_IDS: [u32; 2] = [0xff_ffff, 0x1175];
const SOFTWARE_DRIVERS: [&str; 2] = ["hfi1", "ib_qib"];

#[derive(Clone, Default)]
pub(super) struct Port {
    pub(super) device: String,
    /// The device's directory, such as `/sys/class/infiniband/mlx5_0`.
    pub(super) sysfs_path: PathBuf,
    pub(super) number: u8,
    pub(super) attributes: ibv_port_attr,
    pub(super) gids: Vec<Gid>,
    pub(super) rate_gbps: u32,
    /// Whether each post is a system call, and the CPU moves the data.
    pub(super) is_software: bool,
    /// Whether the provider accepts any inline limit, but does not implement `IBV_SEND_INLINE`.
    pub(super) ignores_inline_flag: bool,
    /// The traffic class that the administrator has set for the whole port.
    pub(super) traffic_class: Option<u8>,
}

impl Port {
    pub(super) fn needs_grh(&self) -> bool {
        u32::from(self.attributes.flags) & IB_UVERBS_QPF_GRH_REQUIRED != 0
    }

    /// Whether `name`, which is a device or `device:port`, includes this port.
    pub(super) fn has_name(&self, name: &str) -> bool {
        name.trim() == self.device || name.trim() == self.to_string()
    }

    fn get_state_name(&self) -> &'static str {
        match self.attributes.state {
            IBV_PORT_ACTIVE if self.gids.is_empty() => "active, but has no GID",
            IBV_PORT_ACTIVE => "active",
            IBV_PORT_INIT | IBV_PORT_ARMED => "waiting for a subnet manager",
            _ => "down",
        }
    }

    /// The rate by which ports are compared. Any hardware beats a software device.
    pub(super) fn get_effective_rate(&self) -> u32 {
        if self.is_software { 0 } else { self.rate_gbps }
    }
}

/// `device:port`.
impl fmt::Display for Port {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.device, self.number)
    }
}

/// An entry of the library's device list.
struct ListedDevice<'a> {
    library: &'a Library,
    device: *mut ibv_device,
    name: String,
    sysfs_path: PathBuf,
}

impl ListedDevice<'_> {
    fn open(&self) -> Result<Owned<ibv_context>> {
        // SAFETY: `for_each_device` frees the list only after its callback. A context outlives it.
        unsafe {
            let context = (self.library.ibv_open_device)(self.device);
            Owned::new(context, self.library.ibv_close_device, format_args!("open {}", self.name))
        }
    }
}

fn for_each_device(library: &Library, mut callback: impl FnMut(&ListedDevice)) {
    let mut count = 0;
    // SAFETY: the list has `count` devices, and is freed after its last use.
    unsafe {
        let list = (library.ibv_get_device_list)(&mut count);
        if list.is_null() {
            return;
        }
        for &device in std::slice::from_raw_parts(list, count as usize) {
            // The others, such as iWARP and EFA, need a connection manager or have no connections.
            if (*device).transport_type == IBV_TRANSPORT_IB {
                let name = c_str_to_string((*device).name.as_ptr());
                let sysfs_path = c_str_to_string((*device).ibdev_path.as_ptr()).into();
                callback(&ListedDevice { library, device, name, sysfs_path });
            }
        }
        (library.ibv_free_device_list)(list);
    }
}

pub(super) fn open_device(library: &Library, name: &str) -> Result<Owned<ibv_context>> {
    let mut context = None;
    for_each_device(library, |device| {
        if device.name == name {
            context = Some(device.open());
        }
    });
    context.unwrap_or_else(|| {
        let message = format_args!("verbs device {name} no longer exists");
        Err(Error::new(ErrorKind::Unavailable, message))
    })
}

/// The partition keys that `port` may use; with `required`, those of its partition.
pub(super) fn query_pkeys(
    library: &Library,
    context: &Owned<ibv_context>,
    port: &Port,
    required: Option<u16>,
) -> Result<Vec<Pkey>> {
    if port.gids.iter().all(|gid| gid.kind != Kind::InfiniBand) {
        return Ok(vec![DEFAULT_PKEY]);
    }
    let table = (0..port.attributes.pkey_tbl_len).filter_map(|index| {
        let mut value = 0;
        // SAFETY: the device is open.
        let code = unsafe {
            (library.ibv_query_pkey)(context.as_ptr(), port.number, index.into(), &mut value)
        };
        (code == 0).then(|| Pkey { index, value: u16::from_be(value) })
    });
    partition::list_pkeys(table, required, &port.to_string())
}

pub(super) fn query_device(
    library: &Library,
    context: &Owned<ibv_context>,
) -> Result<ibv_device_attr> {
    let mut attributes = ibv_device_attr::default();
    // SAFETY: the device is open.
    let code = unsafe { (library.ibv_query_device)(context.as_ptr(), &mut attributes) };
    check_errno(code, "query a device").map(|()| attributes)
}

/// The active ports and their GIDs that `settings` allows. It fails if there is none.
pub(super) fn list_active_ports(library: &Library, settings: &RdmaSettings) -> Result<Vec<Port>> {
    let (mut ports, mut failure) = (Vec::new(), None);
    for_each_device(library, |device| match query_ports(device) {
        Ok(device_ports) => ports.extend(device_ports),
        Err(error) => failure = Some(error),
    });
    let states: Vec<_> =
        ports.iter().map(|port| format!("{port} is {}", port.get_state_name())).collect();
    let states = states.join(", ");
    ports.retain(|port| port.attributes.state == IBV_PORT_ACTIVE && !port.gids.is_empty());
    if ports.is_empty() {
        let separator = if states.is_empty() { "" } else { ": " };
        let message = format!("this node has no active InfiniBand or RoCE port{separator}{states}");
        return Err(failure.unwrap_or_else(|| Error::new(ErrorKind::Unavailable, message)));
    }
    let table = super::gids::format_table(ports.iter().flat_map(|port| &port.gids));
    ports.retain_mut(|port| {
        port.gids.retain(|gid| settings.gid.is_none_or(|index| index == gid.index));
        !port.gids.is_empty()
            && settings.port.is_none_or(|number| number == port.number)
            && settings
                .device
                .as_ref()
                .is_none_or(|names| names.split(',').any(|name| port.has_name(name)))
    });
    if ports.is_empty() {
        let values = [
            settings.device.as_ref().map(|names| format!("FARSIDE_VERBS_DEVICE={names}")),
            settings.port.map(|number| format!("FARSIDE_VERBS_PORT={number}")),
            settings.gid.map(|index| format!("FARSIDE_VERBS_GID={index}")),
        ];
        let values = values.into_iter().flatten().collect::<Vec<_>>().join(" and ");
        let message = format!(
            "no active port matches {values}: {states}. The active GIDs are {table} \
             (device/port/index/kind/address/prefix)"
        );
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    Ok(ports)
}

/// Every port, active or not, for `farside info`.
pub(crate) fn list_devices() -> Result<Vec<DeviceInfo>> {
    let (library, mut devices) = (load_library()?, Vec::new());
    let describe = |port: Port| {
        let state = if port.attributes.state == IBV_PORT_ACTIVE { "active" } else { "down" };
        let attributes = vec![
            ("port", port.number.to_string()),
            ("state", state.into()),
            ("rate", format!("{} Gb/s", port.rate_gbps)),
            ("mtu", (128 << port.attributes.active_mtu).to_string()),
            ("gids", super::gids::format_table(&port.gids)),
        ];
        DeviceInfo { name: port.device, facts: attributes }
    };
    for_each_device(library, |device| match query_ports(device) {
        Ok(device_ports) => devices.extend(device_ports.into_iter().map(describe)),
        Err(error) => devices.push(DeviceInfo {
            name: device.name.clone(),
            facts: vec![("error", error.to_string())],
        }),
    });
    Ok(devices)
}

fn query_ports(listed: &ListedDevice) -> Result<Vec<Port>> {
    let ListedDevice { library, name: device, sysfs_path, .. } = listed;
    let context = listed.open()?;
    let ibv_device_attr { phys_port_cnt, vendor_id, .. } = query_device(library, &context)?;
    let driver = fs::read_link(sysfs_path.join("device/driver")).unwrap_or_default();
    let is_software = SOFTWARE_VENDOR_IDS.contains(&vendor_id)
        || SOFTWARE_DRIVERS.iter().any(|name| driver.ends_with(name));
    let mut ports = Vec::new();
    for number in 1..=phys_port_cnt {
        let mut attributes = ibv_port_attr::default();
        // SAFETY: the device is open. Later versions have added fields, which some write here too.
        let code = unsafe {
            let mut padded = [attributes; 4];
            let code = (library.ibv_query_port)(context.as_ptr(), number, padded.as_mut_ptr());
            attributes = padded[0];
            code
        };
        check_errno(code, format_args!("query port {number} of {device}"))?;
        ports.push(Port {
            device: device.clone(),
            sysfs_path: sysfs_path.clone(),
            number,
            attributes,
            gids: Vec::new(),
            rate_gbps: read_rate(sysfs_path, number).unwrap_or_else(|| decode_rate(&attributes)),
            is_software,
            ignores_inline_flag: driver.ends_with("mana") || device.starts_with("mana"),
            traffic_class: read_traffic_class(sysfs_path, number),
        });
    }
    let capacity =
        ports.iter().map(|port| port.attributes.gid_tbl_len as usize).sum::<usize>().max(1);
    let mut entries = vec![ibv_gid_entry::default(); capacity];
    // SAFETY: `entries` has `capacity` entries of `size` bytes.
    let entry_count = unsafe {
        let size = size_of::<ibv_gid_entry>();
        (library._ibv_query_gid_table)(context.as_ptr(), entries.as_mut_ptr(), capacity, 0, size)
    };
    check_errno(entry_count.min(0) as c_int, format_args!("read the GIDs of {device}"))?;
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    for entry in &entries[..entry_count as usize] {
        // SAFETY: any bytes are a GID.
        let address = Ipv6Addr::from(unsafe { entry.gid.raw });
        // An unused InfiniBand entry has the subnet prefix, and an interface ID of zero.
        if address.to_bits() as u64 == 0 {
            continue;
        }
        let kind = match entry.gid_type {
            IBV_GID_TYPE_ROCE_V2 => Kind::RoceV2,
            IBV_GID_TYPE_ROCE_V1 => Kind::RoceV1,
            _ => Kind::InfiniBand,
        };
        let prefix = interfaces.iter().find_map(|interface| match &interface.addr {
            IfAddr::V4(ipv4) if IpAddr::V4(ipv4.ip) == address.to_canonical() => {
                Some(96 + ipv4.prefixlen)
            }
            IfAddr::V6(ipv6) if ipv6.ip == address => Some(ipv6.prefixlen),
            _ => None,
        });
        let port = ports.iter_mut().find(|port| u32::from(port.number) == entry.port_num);
        if let (Some(port), Ok(index)) = (port, u8::try_from(entry.gid_index)) {
            let prefix =
                prefix.unwrap_or(if address.to_ipv4_mapped().is_some() { 128 } else { 64 });
            let device = device.to_owned();
            port.gids.push(Gid { device, port: port.number, index, kind, address, prefix });
        }
    }
    Ok(ports)
}

/// Reads a rate such as `800 Gb/sec (4X XDR)`. `ibv_query_port` reports faster lanes as NDR.
fn read_rate(sysfs_path: &Path, port: u8) -> Option<u32> {
    let text = fs::read_to_string(sysfs_path.join(format!("ports/{port}/rate"))).ok()?;
    text.split([' ', '.']).next()?.parse().ok()
}

/// The rate in Gb/s, roughly.
fn decode_rate(attributes: &ibv_port_attr) -> u32 {
    let decode_bit = |code: u8, values: &[u32]| values.get(code.trailing_zeros() as usize).copied();
    let lanes = decode_bit(attributes.active_width, &[1, 4, 8, 12, 2]);
    let speed = decode_bit(attributes.active_speed, &[2, 5, 10, 10, 14, 25, 50, 100]);
    lanes.unwrap_or(1) * speed.unwrap_or(1)
}

/// Only NVIDIA's out-of-tree driver has this file.
fn read_traffic_class(sysfs_path: &Path, port: u8) -> Option<u8> {
    let text = fs::read_to_string(sysfs_path.join(format!("tc/{port}/traffic_class"))).ok()?;
    text.lines().next()?.strip_prefix("Global tclass=")?.trim().parse().ok()
}
