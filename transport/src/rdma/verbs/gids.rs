//! Selection of a port, and of a pair of GIDs, from the GID tables of both sides.

use std::cmp::Reverse;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

/// An entry in a port's GID table.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Gid {
    pub(super) device: String,
    pub(super) port: u8,
    pub(super) index: u8,
    pub(super) kind: Kind,
    pub(super) address: Ipv6Addr,
    /// How many of the address's 128 bits name its subnet.
    pub(super) prefix: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    RoceV1,
    RoceV2,
    InfiniBand,
}

const KINDS: [(Kind, &str); 3] =
    [(Kind::RoceV1, "v1"), (Kind::RoceV2, "v2"), (Kind::InfiniBand, "ib")];

/// In ascending order of preference. Only GIDs of the same kind and scope can communicate.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    LinkLocal,
    Ipv6,
    Ipv4,
}

impl Gid {
    pub(super) fn get_class(&self) -> impl Ord + use<> {
        (self.kind, self.get_scope())
    }

    fn get_scope(&self) -> Scope {
        match self.address {
            _ if self.kind == Kind::InfiniBand => Scope::Ipv6,
            address if address.to_ipv4_mapped().is_some() => Scope::Ipv4,
            address if address.is_unicast_link_local() => Scope::LinkLocal,
            _ => Scope::Ipv6,
        }
    }

    fn get_subnet(&self) -> u128 {
        self.address.to_bits() & !u128::MAX.checked_shr(self.prefix.into()).unwrap_or(0)
    }

    /// RoCE v2 is routed. InfiniBand is addressed by LID, which holds within one subnet.
    pub(super) fn can_reach(&self, other: &Self) -> bool {
        self.get_class() == other.get_class()
            && (self.kind != Kind::InfiniBand || self.is_same_subnet(other))
    }

    /// Link-local addresses do not count: every Ethernet has the same link-local subnet.
    fn is_same_subnet(&self, other: &Self) -> bool {
        self.get_class() == other.get_class()
            && self.get_scope() != Scope::LinkLocal
            && self.get_subnet() == other.get_subnet()
    }

    fn parse(text: &str) -> Option<Self> {
        let [device, port, index, kind, address, prefix] = *text.split('/').collect::<Vec<_>>()
        else {
            return None;
        };
        let (address, prefix) = match (address.parse().ok()?, prefix.parse::<u8>().ok()?) {
            (IpAddr::V4(address), prefix) => (address.to_ipv6_mapped(), prefix.checked_add(96)?),
            (IpAddr::V6(address), prefix) => (address, prefix),
        };
        let kind = KINDS.iter().find(|entry| entry.1 == kind)?.0;
        let (port, index) = (port.parse().ok()?, index.parse().ok()?);
        Some(Self { device: device.to_owned(), port, index, kind, address, prefix })
    }
}

/// `device/port/index/kind/address/prefix`.
impl fmt::Display for Gid {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, port, index, .. } = self;
        let (kind, address) = (KINDS[self.kind as usize].1, self.address.to_canonical());
        let prefix = self.prefix.saturating_sub(if address.is_ipv4() { 96 } else { 0 });
        // The device name is only displayed, and may contain separators.
        let device = device.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
        write!(formatter, "{device}/{port}/{index}/{kind}/{address}/{prefix}")
    }
}

pub(super) fn format_table<'a>(table: impl IntoIterator<Item = &'a Gid>) -> String {
    table.into_iter().map(Gid::to_string).collect::<Vec<_>>().join(",")
}

pub(super) fn parse_table(table: &str) -> Vec<Gid> {
    table.split(',').filter_map(Gid::parse).collect()
}

/// How well a local GID serves a job's peers. The fields are in descending order of importance.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Score {
    reachable_count: usize,
    is_routable: bool,
    same_subnet_count: usize,
    rate: u32,
    class: (Kind, Scope),
}

/// Ranks `gid` as the local GID for `peers`. All ranks choose independently, so ties are broken by
/// the subnet, on which they agree, and not by the device name.
pub(super) fn score_gid(gid: &Gid, rate: u32, peers: &[Vec<Gid>]) -> (Score, Reverse<u128>) {
    let count = |predicate: fn(&Gid, &Gid) -> bool| {
        peers.iter().filter(|table| table.iter().any(|remote| predicate(gid, remote))).count()
    };
    let score = Score {
        reachable_count: count(Gid::can_reach),
        is_routable: gid.get_scope() != Scope::LinkLocal,
        same_subnet_count: count(Gid::is_same_subnet),
        rate,
        class: (gid.kind, gid.get_scope()),
    };
    (score, Reverse(gid.get_subnet()))
}

/// Selects a local and a remote GID. It is symmetric, so both sides select the same pair.
pub(super) fn select_pair<'a>(local: &'a [Gid], remote: &'a [Gid]) -> Option<(&'a Gid, &'a Gid)> {
    let pairs = local.iter().flat_map(|local| remote.iter().map(move |remote| (local, remote)));
    pairs.filter(|(local, remote)| local.can_reach(remote)).max_by_key(|(local, remote)| {
        let (a, b) = (local.address.to_bits(), remote.address.to_bits());
        (local.kind, local.is_same_subnet(remote), local.get_scope(), Reverse((a ^ b, a.min(b))))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select_indices(local: &str, remote: &str) -> Option<(u8, u8)> {
        let (local, remote) = (parse_table(local), parse_table(remote));
        let chosen = select_pair(&local, &remote);
        assert_eq!(chosen, select_pair(&remote, &local).map(|(a, b)| (b, a)));
        chosen.map(|(local, remote)| (local.index, remote.index))
    }

    #[test]
    fn roce_v2_on_a_common_subnet_is_preferred() {
        let local =
            "a/1/0/v1/fe80::1/64,a/1/1/v2/fe80::1/64,a/1/2/v1/10.0.0.1/24,a/1/3/v2/10.0.0.1/24";
        assert_eq!(format_table(&parse_table(local)), local);
        let remote =
            "b/1/1/v2/fe80::2/64,b/1/3/v2/10.9.0.2/24,b/1/4/v1/10.0.0.2/24,b/1/5/v2/10.0.0.2/24";
        assert_eq!(select_indices(local, remote), Some((3, 5)));
        assert_eq!(select_indices(local, "b/1/1/v2/fe80::2/64,b/1/3/v2/10.9.0.2/24"), Some((3, 3)));
        assert_eq!(select_indices(local, "b/1/0/v1/fe80::2/64"), Some((0, 0)));
        assert_eq!(select_indices(local, "b/1/7/v2/fd00::2/64,b/1/0/ib/fe80::2/64"), None);
    }

    #[test]
    fn infiniband_is_limited_to_one_subnet() {
        assert_eq!(select_indices("a/1/0/ib/fe80::1/64", "b/2/0/ib/fe80::2/64"), Some((0, 0)));
        assert_eq!(select_indices("a/1/0/ib/fe80::1/64", "b/2/0/ib/fec0::2/64"), None);
    }

    #[test]
    fn rail_selection_does_not_depend_on_device_names() {
        let chosen = |local: &str, remote: &str| {
            let peers = [parse_table(remote)];
            let rate = |gid: &Gid| if gid.device == "fast" { 400 } else { 100 };
            parse_table(local)
                .into_iter()
                .max_by_key(|gid| score_gid(gid, rate(gid), &peers))
                .unwrap()
                .device
        };
        let one = "x/1/3/v2/10.1.0.1/24,y/1/3/v2/10.2.0.1/24,fast/1/0/ib/fe80::1/64";
        let other = "x/1/3/v2/10.2.0.2/24,y/1/3/v2/10.1.0.2/24,z/1/3/v2/10.0.0.2/24";
        assert_eq!([chosen(one, other), chosen(other, one), chosen(one, one)], ["x", "y", "fast"]);
    }
}
