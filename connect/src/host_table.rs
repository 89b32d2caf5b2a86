//! The IP addresses of the job's hosts, and the order in which to try them.
//!
//! A host here is a network namespace: ranks that share one connect over loopback.

use std::cmp::Reverse;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::OnceLock;

use if_addrs::IfAddr;
use ipnet::IpNet;
use rustc_hash::FxHashMap;

use crate::tcp_listener::{create_listener, listen_on_free_port};
use crate::{Interfaces, NetworkSettings, OwnedSocket, Ports};
use farside_core::get_limit_hint;
use farside_core::read_namespace_id;
use farside_core::{Context, Error, ErrorKind, Rank, Result};

/// A node of a container platform may have hundreds of addresses, most of them on one interface.
const MAX_ADDRESSES: usize = 16;
const MAX_PER_INTERFACE: usize = 4;

/// The addresses of this host and of the job's other hosts.
pub struct HostTable {
    /// The id of this network namespace.
    pub id: String,
    ports: Option<Ports>,
    /// The addresses that are sent to other hosts, each with its interface name.
    advertised: Vec<(String, IpNet)>,
    /// All addresses of this host. They cannot reach a remote host that has them too.
    local_addresses: Vec<IpAddr>,
    /// By host id.
    remote_hosts: OnceLock<FxHashMap<String, RemoteHost>>,
}

struct RemoteHost {
    /// In order of preference.
    addresses: Vec<IpAddr>,
    /// The address at which a handshake has succeeded.
    confirmed_address: OnceLock<IpAddr>,
}

impl HostTable {
    /// Lists this host's interfaces, and selects the addresses to advertise.
    pub fn new(settings: &NetworkSettings, node_id: &str) -> Result<Self> {
        let interfaces = match if_addrs::get_if_addrs() {
            // A sandbox may deny netlink, and a single-host job needs no addresses.
            Err(cause) if settings.interfaces.is_none() && get_limit_hint(&cause).is_empty() => {
                Vec::new()
            }
            result => result.context("list the network interfaces")?,
        };
        let get_subnet = |address: &IfAddr| match address {
            IfAddr::V4(address) => IpNet::new(address.ip.into(), address.prefixlen),
            IfAddr::V6(address) => IpNet::new(address.ip.into(), address.prefixlen),
        };
        let up_interfaces = interfaces.iter().filter(|interface| interface.is_oper_up());
        let subnets: Vec<_> = up_interfaces
            .filter_map(|interface| {
                Some((interface.name.clone(), get_subnet(&interface.addr).ok()?))
            })
            .collect();
        let local_addresses = interfaces.iter().map(|interface| interface.ip()).collect();
        let advertised = select_addresses(subnets, settings.interfaces.as_ref())?;
        Ok(Self {
            id: read_namespace_id(node_id),
            ports: settings.ports.clone(),
            advertised,
            local_addresses,
            remote_hosts: OnceLock::new(),
        })
    }

    /// The addresses that are sent to other hosts, each with its interface name and prefix length.
    pub fn advertised_addresses(&self) -> impl Iterator<Item = (&str, String)> {
        self.advertised.iter().map(|(name, subnet)| (name.as_str(), subnet.to_string()))
    }

    /// This host's id and addresses, for the other ranks' [`HostTable::import_addresses`].
    pub fn format_addresses(&self) -> String {
        self.advertised.iter().fold(self.id.clone(), |address_list, (_, subnet)| {
            format!("{address_list}+{}", subnet.addr())
        })
    }

    /// Records all ranks' address lists. Only the first call has an effect. If there are remote
    /// hosts, listeners that are opened afterwards are not restricted to loopback.
    pub fn import_addresses<'a>(&self, address_lists: impl Iterator<Item = &'a str>) {
        let mut hosts = FxHashMap::<String, Vec<IpAddr>>::default();
        for (id, addresses) in address_lists
            .map(|address_list| address_list.split_once('+').unwrap_or((address_list, "")))
            .filter(|entry| entry.0 != self.id)
        {
            let known = hosts.entry(id.to_owned()).or_default();
            for address in addresses.split('+').flat_map(str::parse) {
                known.extend((!known.contains(&address)).then_some(address));
            }
        }
        // Reading link speeds is slow, and a single-host job needs none.
        let speeds: Vec<_> = self
            .advertised
            .iter()
            .filter(|_| !hosts.is_empty())
            .map(|entry| read_link_speed(&entry.0))
            .collect();
        let create_remote_host = |(id, mut addresses): (String, Vec<IpAddr>)| {
            addresses.sort_by_key(|address| {
                let local_subnets = self
                    .advertised
                    .iter()
                    .zip(&speeds)
                    .filter(|(entry, _)| entry.1.contains(address));
                (is_link_local(address), Reverse(local_subnets.map(|entry| entry.1).max()))
            });
            (id, RemoteHost { addresses, confirmed_address: OnceLock::new() })
        };
        self.remote_hosts.get_or_init(|| hosts.into_iter().map(create_remote_host).collect());
    }

    /// Opens a TCP listener for `rank`: on loopback only, unless the job has other hosts.
    pub fn open_listener(&self, rank: Rank) -> Result<OwnedSocket> {
        let address = (!self.spans_hosts()).then(|| self.get_loopback_address());
        let Some(ports) = &self.ports else { return create_listener(address, 0).context("listen") };
        // The ranks of one host start their search at different ports.
        let port_count = ports.0.len();
        let candidates = ports.0.clone().cycle().skip(rank.index() % port_count).take(port_count);
        let message = format_args!(
            "all ports of FARSIDE_PORTS={ports} are taken; each rank of a host needs one for each network transport"
        );
        listen_on_free_port(address, candidates)
            .ok_or_else(|| Error::new(ErrorKind::System, message))?
            .context(format_args!("listen in FARSIDE_PORTS={ports}"))
    }

    /// Whether the job has other hosts.
    pub fn spans_hosts(&self) -> bool {
        self.iter_remote_hosts().next().is_some()
    }

    fn iter_remote_hosts(&self) -> impl Iterator<Item = &RemoteHost> {
        self.remote_hosts.get().into_iter().flat_map(|hosts| hosts.values())
    }

    fn get_remote_host(&self, id: &str) -> Option<&RemoteHost> {
        self.remote_hosts.get()?.get(id)
    }

    /// Whether host `id` can be dialed. The result is the same on both hosts.
    pub fn is_reachable(&self, id: &str) -> bool {
        id == self.id
            || !self.advertised.is_empty()
                && self.get_remote_host(id).is_some_and(|host| !host.addresses.is_empty())
    }

    /// The addresses at which to dial host `id`, in order of preference.
    pub fn get_addresses(&self, id: &str) -> Vec<IpAddr> {
        let Some(remote_host) = self.get_remote_host(id) else {
            return vec![self.get_loopback_address()];
        };
        match remote_host.confirmed_address.get() {
            Some(&confirmed_address) => vec![confirmed_address],
            None => remote_host
                .addresses
                .iter()
                .copied()
                .filter(|address| !self.local_addresses.contains(address))
                .collect(),
        }
    }

    /// Restricts later dials of host `id` to `address`. Returns whether this is the first
    /// confirmation.
    pub fn confirm_address(&self, id: &str, address: IpAddr) -> bool {
        self.get_remote_host(id)
            .is_some_and(|remote_host| remote_host.confirmed_address.set(address).is_ok())
    }

    /// `127.0.0.1`, or `::1` if this host has only that.
    fn get_loopback_address(&self) -> IpAddr {
        let [ipv4, ipv6] = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        if self.local_addresses.contains(&ipv6) && !self.local_addresses.contains(&ipv4) {
            ipv6
        } else {
            ipv4
        }
    }

    /// Ranks a local `address` for a device that can use only one. A higher score is better.
    pub fn score_address(&self, address: IpAddr) -> impl Ord + use<> {
        let subnet =
            self.advertised.iter().find(|entry| entry.1.addr() == address).map(|entry| entry.1);
        let is_unique =
            self.iter_remote_hosts().all(|remote_host| !remote_host.addresses.contains(&address));
        let is_same_subnet = |remote_host: &&RemoteHost| {
            remote_host
                .addresses
                .iter()
                .any(|address| subnet.is_some_and(|net| net.contains(address)))
        };
        (
            subnet.is_some(),
            is_unique,
            !is_link_local(&address),
            self.iter_remote_hosts().filter(is_same_subnet).count(),
        )
    }
}

fn select_addresses(
    subnets: Vec<(String, IpNet)>,
    filter: Option<&Interfaces>,
) -> Result<Vec<(String, IpNet)>> {
    let is_included = |(name, subnet): &&(String, IpNet)| {
        filter.is_none_or(|filter| filter.contains(name, subnet.addr()))
    };
    if let (Some(filter), None) = (filter, subnets.iter().find(is_included)) {
        let descriptions: Vec<_> =
            subnets.iter().map(|(name, subnet)| format!("{name} {subnet}")).collect();
        let message = format_args!(
            "no interface that is up matches FARSIDE_INTERFACE={filter}; there are {}",
            descriptions.join(", ")
        );
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    let mut selected = Vec::<(String, IpNet)>::new();
    for entry @ (name, subnet) in subnets.iter().filter(is_included) {
        // An IPv6 link-local address is unusable without the remote host's interface index.
        let is_local = subnet.addr().is_loopback()
            || matches!(subnet.addr(), IpAddr::V6(address) if address.is_unicast_link_local());
        let siblings = selected.iter().filter(|entry| {
            entry.0 == *name && entry.1.addr().is_ipv4() == subnet.addr().is_ipv4()
        });
        if !is_local && siblings.count() < MAX_PER_INTERFACE && selected.len() < MAX_ADDRESSES {
            selected.push(entry.clone());
        }
    }
    Ok(selected)
}

fn is_link_local(address: &IpAddr) -> bool {
    matches!(address, IpAddr::V4(address) if address.is_link_local())
}

/// In Mb/s, or zero.
fn read_link_speed(interface: &str) -> u32 {
    fs::read_to_string(format!("/sys/class/net/{interface}/speed"))
        .map_or(0, |text| text.trim().parse().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_interfaces() -> Vec<(String, IpNet)> {
        let entries =
            ["lo 127.0.0.1/8", "docker0 172.17.0.1/16", "eth0 10.0.0.1/24", "eth0 fe80::1/64"];
        entries
            .map(|entry| entry.split_once(' ').unwrap())
            .map(|(name, net)| (name.into(), net.parse().unwrap()))
            .into()
    }

    #[test]
    fn same_subnet_addresses_come_first_and_local_ones_are_excluded() {
        let (advertised, local_addresses) = (
            select_addresses(create_interfaces(), None).unwrap(),
            create_interfaces().iter().map(|entry| entry.1.addr()).collect(),
        );
        let host_table = HostTable {
            id: "a".into(),
            ports: None,
            advertised,
            local_addresses,
            remote_hosts: OnceLock::new(),
        };
        assert_eq!(host_table.format_addresses(), "a+172.17.0.1+10.0.0.1");
        host_table.import_addresses(
            ["a+10.0.0.1", "b+169.254.0.2+172.17.0.1+10.9.0.2", "b+10.0.0.2", "c"].into_iter(),
        );
        let format_addresses =
            |id| host_table.get_addresses(id).iter().map(IpAddr::to_string).collect::<Vec<_>>();
        assert_eq!(format_addresses("b"), ["10.0.0.2", "10.9.0.2", "169.254.0.2"]);
        assert!(
            host_table.confirm_address("b", "10.9.0.2".parse().unwrap())
                && !host_table.is_reachable("c")
        );
        assert_eq!([format_addresses("a"), format_addresses("b")], [["127.0.0.1"], ["10.9.0.2"]]);
        assert!(
            host_table.score_address("10.0.0.1".parse().unwrap())
                > host_table.score_address("172.17.0.1".parse().unwrap())
        );
    }

    #[test]
    fn interfaces_are_chosen_by_name_subnet_or_address() {
        for filter in ["eth0", "wlan0, 10.0.0.0/8", "10.0.0.1"] {
            assert_eq!(
                select_addresses(create_interfaces(), Some(&filter.parse().unwrap())).unwrap(),
                create_interfaces()[2..3]
            );
        }
        let error =
            select_addresses(create_interfaces(), Some(&"eth1".parse().unwrap())).unwrap_err();
        assert!(error.to_string().contains("eth1; there are lo 127.0.0.1/8, docker0"));
    }
}
