//! The address of a queue pair, and the parameters of the path to it.

use std::fmt;
use std::net::Ipv6Addr;
use std::time::Duration;

use super::discovery::Port;
use super::gids::{self, Gid, Kind};
use super::partition::{self, Pkey};
use super::sys::*;
use crate::{Error, ErrorKind, RdmaSettings, Result};

/// DSCP 26 with ECN, which RoCE networks conventionally map to their lossless priority.
const ROCE_V2_TRAFFIC_CLASS: u8 = 106;

/// The settings that apply to each connection.
#[derive(Clone, Copy)]
pub(super) struct PathSettings {
    max_mtu: ibv_mtu,
    pub(super) pkey: Option<u16>,
    service_level: u8,
    traffic_class: Option<u8>,
    pub(super) retries: Retries,
}

/// The `timeout` and `retry_cnt` of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Retries {
    /// A packet is retransmitted after 4.096 µs × 2^`ack_timeout`.
    pub(super) ack_timeout: u8,
    pub(super) count: u8,
}

/// What a peer needs to connect to a queue pair.
pub(super) struct EndpointAddress {
    pub(super) qp_num: u32,
    pub(super) initial_psn: u32,
    pub(super) lid: u16,
    pub(super) mtu: ibv_mtu,
    pub(super) needs_grh: bool,
    /// How many RDMA reads it accepts at a time.
    pub(super) max_reads: u8,
    pub(super) pkeys: Vec<u16>,
    pub(super) gids: Vec<Gid>,
}

/// The route from a local port to a queue pair.
#[derive(Clone, Copy)]
pub(super) struct Path {
    pub(super) address_vector: ibv_ah_attr,
    pub(super) pkey: Pkey,
    pub(super) mtu: ibv_mtu,
    kind: Kind,
}

impl PathSettings {
    pub(super) fn new(settings: &RdmaSettings) -> Result<Self> {
        let service_level = settings.service_level.unwrap_or(0);
        if service_level > 15 {
            return Err(Error::invalid_input(format_args!(
                "FARSIDE_VERBS_SL must be from 0 to 15, not {service_level}"
            )));
        }
        Ok(Self {
            max_mtu: settings.mtu.map(encode_mtu).transpose()?.unwrap_or(IBV_MTU_4096),
            pkey: settings.pkey,
            service_level,
            traffic_class: settings.traffic_class,
            retries: Retries::LOOPBACK,
        })
    }

    pub(super) fn get_mtu(&self, port: &Port) -> ibv_mtu {
        port.attributes.active_mtu.min(self.max_mtu)
    }
}

fn encode_mtu(bytes: u32) -> Result<ibv_mtu> {
    (IBV_MTU_256..=IBV_MTU_4096).find(|code| 128 << code == bytes).ok_or_else(|| {
        Error::invalid_input(format_args!(
            "FARSIDE_VERBS_MTU must be 256, 512, 1024, 2048 or 4096, not {bytes}"
        ))
    })
}

impl Retries {
    /// Two attempts of 67 ms, for a test between two ports of this node.
    pub(super) const LOOPBACK: Self = Self { ack_timeout: 14, count: 1 };

    /// The longest retries that nominally end within `timeout`, up to 30 s. Soft-RoCE treats the
    /// conventional `retry_cnt` of 7 as infinite, so it is 6.
    pub(super) fn from_timeout(timeout: Duration) -> Self {
        const COUNT: u8 = 6;
        /// Each lost last packet costs one timeout, which is 4.3 s with this value.
        const MAX_ACK_TIMEOUT: u32 = 20;
        let units = timeout.as_nanos() / (4096 * (u128::from(COUNT) + 1));
        // An `ack_timeout` of 0 would disable the timer.
        Self { ack_timeout: units.max(2).ilog2().min(MAX_ACK_TIMEOUT) as u8, count: COUNT }
    }
}

impl EndpointAddress {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let mut fields = text.split(' ');
        let mut parse_fields = || {
            Some(Self {
                qp_num: fields.next()?.parse().ok()?,
                initial_psn: fields.next()?.parse().ok()?,
                lid: fields.next()?.parse().ok()?,
                mtu: fields.next()?.parse().ok()?,
                needs_grh: fields.next()?.parse().ok()?,
                max_reads: fields.next()?.parse().ok()?,
                pkeys: partition::parse_pkeys(fields.next()?)?,
                gids: gids::parse_table(fields.next()?),
            })
        };
        parse_fields().ok_or_else(|| {
            Error::new(ErrorKind::Protocol, format_args!("malformed queue pair address {text:?}"))
        })
    }
}

impl fmt::Display for EndpointAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { qp_num, initial_psn, lid, mtu, needs_grh, max_reads, .. } = self;
        let pkeys = partition::format_pkeys(self.pkeys.iter().copied());
        let gids = gids::format_table(&self.gids);
        write!(
            formatter,
            "{qp_num} {initial_psn} {lid} {mtu} {needs_grh} {max_reads} {pkeys} {gids}"
        )
    }
}

impl Path {
    /// Selects the path from `port`, which has the keys `pkeys`, to `remote`.
    pub(super) fn select(
        port: &Port,
        pkeys: &[Pkey],
        settings: &PathSettings,
        remote: &EndpointAddress,
    ) -> Result<Self> {
        let (local_gid, remote_gid) =
            gids::select_pair(&port.gids, &remote.gids).ok_or_else(|| {
                let message = format!(
                    "none of the local GIDs {} can reach one of the remote GIDs {}",
                    gids::format_table(&port.gids),
                    gids::format_table(&remote.gids)
                );
                Error::new(ErrorKind::Unavailable, message)
            })?;
        let pkey = partition::select_pkey(pkeys, &remote.pkeys).ok_or_else(|| {
            let message = format!(
                "the pkeys {} of {port} and the remote pkeys {} have no common partition with a \
                 full member; check FARSIDE_VERBS_PKEY and the subnet manager's partitions",
                partition::format_pkeys(pkeys.iter().map(|pkey| pkey.value)),
                partition::format_pkeys(remote.pkeys.iter().copied())
            );
            Error::new(ErrorKind::Unavailable, message)
        })?;
        let kind = local_gid.kind;
        let default_traffic_class = match kind {
            Kind::RoceV2 => port.traffic_class.unwrap_or(ROCE_V2_TRAFFIC_CLASS),
            Kind::RoceV1 | Kind::InfiniBand => 0,
        };
        let address_vector = ibv_ah_attr {
            grh: ibv_global_route {
                dgid: ibv_gid { raw: remote_gid.address.octets() },
                sgid_index: local_gid.index,
                hop_limit: 255,
                traffic_class: settings.traffic_class.unwrap_or(default_traffic_class),
                flow_label: 0,
            },
            dlid: remote.lid,
            sl: settings.service_level,
            is_global: (kind != Kind::InfiniBand || port.needs_grh() || remote.needs_grh).into(),
            port_num: port.number,
            ..Default::default()
        };
        Ok(Self { address_vector, pkey, mtu: settings.get_mtu(port).min(remote.mtu), kind })
    }

    /// The parameters, as names and values.
    pub(super) fn describe(&self) -> [(&'static str, String); 5] {
        let ibv_ah_attr { grh, sl, .. } = self.address_vector;
        let kind = match self.kind {
            Kind::RoceV1 => "RoCE v1",
            Kind::RoceV2 => "RoCE v2",
            Kind::InfiniBand => "InfiniBand",
        };
        [
            ("gid", format!("{} ({kind})", grh.sgid_index)),
            ("mtu", (128 << self.mtu).to_string()),
            ("pkey", partition::format_pkeys([self.pkey.value])),
            ("sl", sl.to_string()),
            ("traffic class", grh.traffic_class.to_string()),
        ]
    }
}

/// The remote GID, and the index of the local one.
impl fmt::Display for Path {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ibv_global_route { dgid, sgid_index, .. } = self.address_vector.grh;
        // SAFETY: any bytes are a GID.
        let address = Ipv6Addr::from(unsafe { dgid.raw }).to_canonical();
        write!(formatter, "{address} from GID index {sgid_index}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_take_between_half_and_all_of_the_timeout() {
        for seconds in [1, 15, 16, 60] {
            let Retries { ack_timeout, count } =
                Retries::from_timeout(Duration::from_secs(seconds));
            let total_nanoseconds = (u64::from(count) + 1) * (4096 << ack_timeout);
            let bounds = seconds * 500_000_000..=seconds * 1_000_000_000;
            assert!(bounds.contains(&total_nanoseconds), "{seconds} s: {ack_timeout}");
        }
        assert_eq!(Retries::from_timeout(Duration::ZERO).ack_timeout, 1);
        assert_eq!(Retries::from_timeout(Duration::MAX).ack_timeout, 20);
    }
}
