//! The options that select the simulated hardware. `docs/testing.md` describes them.

use std::str::FromStr;

/// The file in the simulator's directory from which the library reads the options.
pub const PROFILE_FILE_NAME: &str = "profile";
pub const MAX_DEVICES: usize = 8;
pub const MAX_PORTS: u8 = 2;

/// Which devices are connected to each other.
#[derive(Clone, Copy, Default)]
pub enum Fabrics {
    #[default]
    Single,
    /// Devices with the same index.
    Rails,
    /// As `Rails`, but each node's devices are rotated by the node's index.
    Crossed,
    /// All devices of even nodes, and all devices of odd nodes.
    Split,
}

#[derive(Clone, Default)]
pub struct Profile {
    pub device_names: Vec<String>,
    /// In Gb/s, by device. The last entry applies to the remaining devices.
    pub rates: Vec<u32>,
    pub port_count: u8,
    pub numa_node_count: usize,
    pub ranks_per_node: Option<u32>,
    pub fabrics: Fabrics,
    /// Pairs of a device index and a port number.
    pub down_ports: Vec<(u8, u8)>,
    pub is_roce: bool,
    pub requires_grh: bool,
    pub has_limited_pkey: bool,
    pub has_srq: bool,
    pub has_odp: bool,
    pub has_copy_on_fork: bool,
    pub has_late_visibility: bool,
    pub has_delays: bool,
    /// Lost packets are retransmitted forever.
    pub is_black_hole: bool,
    pub is_lenient: bool,
    pub is_unpinned: bool,
    pub max_qp: u32,
    pub max_cqe: u32,
    pub max_srq_wr: u32,
    pub max_mr: u32,
    pub max_inline: u32,
    pub max_message_len: u32,
    pub traffic_class: Option<u8>,
    pub mtu: Option<u32>,
    /// The limit of a process that has not changed its `RLIMIT_MEMLOCK`.
    pub memlock: Option<u64>,
}

fn parse_number<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok()
}

impl Profile {
    pub fn parse(options: &str) -> Result<Self, String> {
        // The limits of a ConnectX-6, except `max_mr`.
        let mut profile = Self {
            device_names: vec!["mlx5_0".into()],
            rates: vec![200],
            port_count: 1,
            numa_node_count: 1,
            has_srq: true,
            has_copy_on_fork: true,
            has_delays: true,
            max_qp: 131_072,
            max_cqe: 4_194_303,
            max_srq_wr: 32_767,
            max_mr: 16_000,
            max_inline: 828,
            max_message_len: 1 << 30,
            ..Self::default()
        };
        for option in options.split_whitespace() {
            if profile.apply_option(option).is_none() || !profile.is_valid() {
                return Err(format!("the simulated verbs device has no option {option:?}"));
            }
        }
        Ok(profile)
    }

    fn apply_option(&mut self, option: &str) -> Option<()> {
        match option.split_once('=').unwrap_or((option, "")) {
            ("roce", "") => self.is_roce = true,
            ("grh_required", "") => self.requires_grh = true,
            ("limited_pkey", "") => self.has_limited_pkey = true,
            ("no_srq", "") => self.has_srq = false,
            ("odp", "") => self.has_odp = true,
            ("no_copy_on_fork", "") => self.has_copy_on_fork = false,
            ("late_visibility", "") => self.has_late_visibility = true,
            ("no_delays", "") => self.has_delays = false,
            ("black_hole", "") => self.is_black_hole = true,
            ("lenient", "") => self.is_lenient = true,
            ("unpinned", "") => self.is_unpinned = true,
            ("fabrics", "rails") => self.fabrics = Fabrics::Rails,
            ("fabrics", "crossed") => self.fabrics = Fabrics::Crossed,
            ("fabrics", "split") => self.fabrics = Fabrics::Split,
            ("devices", count) => {
                let indices = 0..parse_number::<u8>(count)?;
                self.device_names = indices.map(|index| format!("mlx5_{index}")).collect();
            }
            ("names", names) => self.device_names = names.split(',').map(String::from).collect(),
            ("rates", rates) => {
                self.rates = rates.split(',').map(parse_number).collect::<Option<_>>()?;
            }
            ("down_ports", ports) => {
                for port in ports.split(',') {
                    let (device, number) = port.split_once(':')?;
                    self.down_ports.push((parse_number(device)?, parse_number(number)?));
                }
            }
            ("ports", count) => self.port_count = parse_number(count)?,
            ("numa_nodes", count) => self.numa_node_count = parse_number(count)?,
            ("ranks_per_node", count) => self.ranks_per_node = Some(parse_number(count)?),
            ("max_qp", count) => self.max_qp = parse_number(count)?,
            ("max_cqe", count) => self.max_cqe = parse_number(count)?,
            ("max_srq_wr", count) => self.max_srq_wr = parse_number(count)?,
            ("max_mr", count) => self.max_mr = parse_number(count)?,
            ("max_inline", len) => self.max_inline = parse_number(len)?,
            ("max_msg", len) => self.max_message_len = parse_number(len)?,
            ("traffic_class", value) => self.traffic_class = Some(parse_number(value)?),
            ("mtu", len) => self.mtu = Some(parse_number(len)?),
            ("memlock", bytes) => self.memlock = Some(parse_number(bytes)?),
            _ => return None,
        }
        Some(())
    }

    fn is_valid(&self) -> bool {
        self.device_names.len() <= MAX_DEVICES
            && (1..=MAX_PORTS).contains(&self.port_count)
            && self.numa_node_count > 0
            && self.ranks_per_node != Some(0)
            && self.mtu.is_none_or(|mtu| [256, 512, 1024, 2048, 4096].contains(&mtu))
            && self.rates.iter().all(|&rate| crate::topology::encode_rate(rate).is_some())
    }
}
