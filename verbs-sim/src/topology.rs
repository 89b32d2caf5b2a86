//! The addresses and attributes of the simulated ports, all derived from the profile.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::profile::{Fabrics, MAX_DEVICES, MAX_PORTS, Profile};
use crate::sys::*;

pub const MAX_SGE: usize = 4;
pub const MAX_QP_WR: u32 = 32_768;
pub const MAX_RD_ATOMIC: u8 = 16;
pub const GID_TABLE_LEN: u8 = 8;
pub const PKEY_TABLE_LEN: u16 = 8;
pub const FULL_MEMBER_BIT: u16 = 0x8000;
const LINK_LOCAL_PREFIX: u128 = 0xfe80 << 112;

/// One device of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Adapter {
    pub node: u16,
    pub device: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Port {
    pub adapter: Adapter,
    pub number: u8,
}

/// Returns `active_width` and `active_speed_ex` for a rate in Gb/s.
pub fn encode_rate(rate: u32) -> Option<(u8, u32)> {
    const ONE_LANE: u8 = 1;
    const FOUR_LANES: u8 = 2;
    Some(match rate {
        10 => (ONE_LANE, 4),
        25 => (ONE_LANE, 32),
        40 => (FOUR_LANES, 4),
        56 => (FOUR_LANES, 16),
        100 => (FOUR_LANES, 32),
        200 => (FOUR_LANES, 64),
        400 => (FOUR_LANES, 128),
        800 => (FOUR_LANES, 256),
        _ => return None,
    })
}

impl Adapter {
    pub fn get_port(self, number: u8) -> Port {
        Port { adapter: self, number }
    }

    pub fn get_name(self, profile: &Profile) -> &str {
        &profile.device_names[usize::from(self.device)]
    }

    pub fn get_rate(self, profile: &Profile) -> u32 {
        profile.rates[usize::from(self.device).min(profile.rates.len() - 1)]
    }

    /// Returns the IEEE vendor id, the PCI vendor id and the part id that the name implies.
    pub fn get_vendor_ids(self, profile: &Profile) -> (u32, u32, u32) {
        match self.get_name(profile) {
            name if name.starts_with("hfi1") => (0x1175, 0x8086, 0x24f0),
            name if name.starts_with("qib") => (0x1175, 0x1077, 0x7322),
            name if name.starts_with("irdma") => (0x8086, 0x8086, 0x1592),
            name if name.starts_with("rxe") => (0xff_ffff, 0, 0),
            _ => (0x02c9, 0x15b3, 4123),
        }
    }

    pub fn get_fabric(self, profile: &Profile) -> u8 {
        let (node, device) = (usize::from(self.node), usize::from(self.device));
        (match profile.fabrics {
            Fabrics::Single => 0,
            Fabrics::Rails => device,
            Fabrics::Crossed => (device + node) % profile.device_names.len(),
            Fabrics::Split => node % 2,
        }) as u8
    }

    pub fn get_attributes(self, profile: &Profile) -> ibv_device_attr {
        let (vendor_id, _, vendor_part_id) = self.get_vendor_ids(profile);
        let srq_limit = |limit: u32| if profile.has_srq { limit as c_int } else { 0 };
        ibv_device_attr {
            node_guid: self.get_port(1).get_guid().to_be(),
            sys_image_guid: self.get_port(1).get_guid().to_be(),
            max_mr_size: u64::MAX,
            page_size_cap: !0xfff,
            vendor_id,
            vendor_part_id,
            max_qp: profile.max_qp as c_int,
            max_qp_wr: MAX_QP_WR as c_int,
            max_sge: MAX_SGE as c_int,
            max_sge_rd: MAX_SGE as c_int,
            max_cq: 1 << 24,
            max_cqe: profile.max_cqe as c_int,
            max_mr: profile.max_mr as c_int,
            max_pd: 1 << 23,
            max_qp_rd_atom: MAX_RD_ATOMIC.into(),
            max_qp_init_rd_atom: MAX_RD_ATOMIC.into(),
            max_res_rd_atom: 1 << 21,
            max_srq: srq_limit(1 << 23),
            max_srq_wr: srq_limit(profile.max_srq_wr),
            max_srq_sge: srq_limit(MAX_SGE as u32),
            max_pkeys: PKEY_TABLE_LEN,
            local_ca_ack_delay: 16,
            phys_port_cnt: profile.port_count,
            ..Default::default()
        }
    }
}

impl Port {
    /// The port's LID on InfiniBand, and the low bits of its GIDs. It is never 0.
    fn get_id(self) -> u16 {
        let device_index = self.adapter.node * MAX_DEVICES as u16 + u16::from(self.adapter.device);
        device_index * u16::from(MAX_PORTS) + u16::from(self.number)
    }

    fn from_id(id: u16, profile: &Profile) -> Option<Self> {
        let (index, port_count) = (id.checked_sub(1)?, u16::from(MAX_PORTS));
        let (device_index, number) = (index / port_count, (index % port_count) as u8 + 1);
        let (node, device) = (device_index / MAX_DEVICES as u16, device_index % MAX_DEVICES as u16);
        (usize::from(device) < profile.device_names.len() && number <= profile.port_count)
            .then_some(Adapter { node, device: device as u8 }.get_port(number))
    }

    pub fn get_guid(self) -> u64 {
        0x0002_c903_0000_0000 | u64::from(self.get_id())
    }

    /// Returns the entry that `ibv_query_gid_table` reports, if any.
    pub fn get_gid(self, index: u8, profile: &Profile) -> Option<(Ipv6Addr, ibv_gid_type)> {
        let link_local = Ipv6Addr::from_bits(LINK_LOCAL_PREFIX | u128::from(self.get_guid()));
        let [high, low] = self.get_id().to_be_bytes();
        let ipv4 = Ipv4Addr::new(10, self.adapter.get_fabric(profile), high, low).to_ipv6_mapped();
        Some(match (profile.is_roce, index) {
            (false, 0) => (link_local, IBV_GID_TYPE_IB),
            // An unassigned entry has the subnet prefix, so the kernel does not omit it.
            (false, 1..GID_TABLE_LEN) => (Ipv6Addr::from_bits(LINK_LOCAL_PREFIX), IBV_GID_TYPE_IB),
            (true, 0) => (link_local, IBV_GID_TYPE_ROCE_V1),
            (true, 1) => (link_local, IBV_GID_TYPE_ROCE_V2),
            (true, 2) => (ipv4, IBV_GID_TYPE_ROCE_V1),
            (true, 3) => (ipv4, IBV_GID_TYPE_ROCE_V2),
            _ => return None,
        })
    }

    pub fn get_attributes(self, is_up: bool, profile: &Profile) -> ibv_port_attr {
        let (active_width, speed) = encode_rate(self.adapter.get_rate(profile)).unwrap();
        let link_layer =
            if profile.is_roce { IBV_LINK_LAYER_ETHERNET } else { IBV_LINK_LAYER_INFINIBAND };
        let requires_grh = profile.requires_grh || profile.is_roce;
        ibv_port_attr {
            state: if is_up { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
            max_mtu: IBV_MTU_4096,
            active_mtu: get_active_mtu(profile),
            gid_tbl_len: GID_TABLE_LEN.into(),
            max_msg_sz: profile.max_message_len,
            pkey_tbl_len: if profile.is_roce { 1 } else { PKEY_TABLE_LEN },
            lid: if profile.is_roce { 0 } else { self.get_id() },
            active_width,
            // The kernel reports NDR here for faster links.
            active_speed: speed.min(128) as u8,
            // LinkUp, or Polling.
            phys_state: if is_up { 5 } else { 2 },
            link_layer: link_layer as u8,
            flags: if requires_grh { IB_UVERBS_QPF_GRH_REQUIRED as u8 } else { 0 },
            ..Default::default()
        }
    }

    /// Returns the port that accepts the packets which this one sends to `address`.
    pub fn resolve_address(self, address: &ibv_ah_attr, profile: &Profile) -> Option<Self> {
        // SAFETY: both members of the union are plain bytes.
        let gid = Ipv6Addr::from(unsafe { address.grh.dgid.raw });
        let id = if profile.is_roce { gid.to_bits() as u16 } else { address.dlid };
        let (destination, index) = (Self::from_id(id, profile)?, address.grh.sgid_index);
        let is_accepted = if address.is_global == 0 {
            !profile.requires_grh && !profile.is_roce
        } else {
            // Both tables have the same layout, so equal indices mean the same address family.
            destination.get_gid(index, profile)?.0 == gid
                && gid.to_bits() != LINK_LOCAL_PREFIX
                && (address.grh.hop_limit > 0 || !profile.is_roce)
        };
        (is_accepted && destination.adapter.get_fabric(profile) == self.adapter.get_fabric(profile))
            .then_some(destination)
    }
}

pub fn get_active_mtu(profile: &Profile) -> ibv_mtu {
    profile.mtu.unwrap_or(if profile.is_roce { 1024 } else { 4096 }).ilog2() - 7
}

/// Returns `None` if `index` is outside the table, and 0 for an unused entry.
pub fn get_pkey(index: u16, profile: &Profile) -> Option<u16> {
    match (index, profile.has_limited_pkey) {
        (1.., _) if profile.is_roce => None,
        (0, false) => Some(0xffff),
        (0, true) => Some(0x7fff),
        (1, true) => Some(0x8001),
        _ => (index < PKEY_TABLE_LEN).then_some(0),
    }
}
