//! Selection of the transports that a rank opens.
//!
//! A rank's first address list has the address of shared memory, and only the names of the other
//! transports. Those are deferred, because they cost ports, time and pinned memory, and the
//! interfaces that they listen on depend on the job's nodes. They are opened if shared memory does
//! not connect all ranks, and a second exchange then distributes their addresses.
//!
//! An address list also has the *flags* below, from which all ranks reach the same decisions.

use std::sync::Arc;

use farside_core::log;
use farside_transport::{
    Link, OpenTransport, ProviderFilter, RankContext, has_hardware_adapter, list_devices,
    parse_addresses,
};

use super::probe::partition::Partition;
use crate::builder::TransportFactory;
use crate::diagnostics::route::{SelectionRecord, TransportMask};
use crate::settings::Settings;
use crate::{Builtin, Error, ErrorKind, Result};

/// The name under which deferred custom transports appear in an address list.
const CUSTOM: &str = "custom";
/// The rank has opened a transport that needs a probe.
const PROBE: &str = "probe";
/// The rank's settings or bootstrap rule out a probe, for the whole job.
const NO_PROBE: &str = "no-probe";
/// The rank's provider is better than its verbs port. Both ends of a pair must use the same order,
/// so this applies to the whole job.
const PREFERS_FABRIC: &str = "prefers-fabric";
/// Follows the name of a transport whose device is present, but could not be opened.
const FAILED_SUFFIX: &str = "-failed";

/// The order of preference among transports, the most preferred first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Priority {
    Custom,
    Shm,
    PreferredFabric,
    Verbs,
    HardwareFabric,
    Tcp,
    OtherFabric,
}

pub(crate) struct Selection<'a> {
    rank_context: &'a Arc<RankContext>,
    settings: &'a Settings,
    custom_transports: &'a [Arc<TransportFactory>],
    /// In the order of opening.
    open: Vec<(Priority, OpenTransport)>,
    deferred: Vec<Builtin>,
    failures: Vec<(Builtin, Error)>,
    /// The links of the open verbs and libfabric transports.
    verbs_link: Option<Link>,
    fabric_link: Option<Link>,
    allows_probe: bool,
    /// The transports whose probe has not completed, and whether it has isolated this rank.
    probed: Vec<(Builtin, bool)>,
}

impl<'a> Selection<'a> {
    pub(crate) fn new(
        rank_context: &'a Arc<RankContext>,
        settings: &'a Settings,
        custom_transports: &'a [Arc<TransportFactory>],
        allows_probe: bool,
    ) -> Result<Self> {
        let mut selection = Self {
            rank_context,
            settings,
            custom_transports,
            open: Vec::new(),
            deferred: Vec::new(),
            failures: Vec::new(),
            verbs_link: None,
            fabric_link: None,
            allows_probe,
            probed: Vec::new(),
        };
        selection.start_round()?;
        Ok(selection)
    }

    /// Opens shared memory, and defers the other transports.
    pub(crate) fn start_round(&mut self) -> Result<()> {
        let is_deferred = |&transport: &Builtin| {
            transport != Builtin::Shm
                && self.settings.allows(transport)
                && !self.probed.contains(&(transport, true))
        };
        self.deferred = Builtin::ALL.into_iter().filter(is_deferred).collect();
        (self.verbs_link, self.fabric_link) = (None, None);
        if self.settings.allows(Builtin::Shm) {
            self.try_to_open(Builtin::Shm, false)?;
        }
        Ok(())
    }

    /// Returns the addresses of the open transports, the names of deferred and failed ones, and the
    /// flags.
    pub(crate) fn format_address_list(&mut self) -> String {
        let mut entries: Vec<_> =
            self.open.iter_mut().map(|(_, transport)| transport.format_address()).collect();
        let failed = self.failures.iter().map(|failure| &failure.0);
        entries.extend(self.deferred.iter().chain(failed).map(|transport| transport.name().into()));
        entries.extend(
            self.iter_unexpected_failures()
                .map(|(transport, _)| format!("{}{FAILED_SUFFIX}", transport.name())),
        );
        // On one host, a software provider uses the loopback interface.
        let may_fail = |link: Link| !link.is_software || self.rank_context.host_table.spans_hosts();
        let needs_probe = (self.verbs_link.is_some() && self.is_unprobed(Builtin::Verbs))
            || (self.fabric_link.is_some_and(may_fail) && self.is_unprobed(Builtin::Fabric));
        let links = self.fabric_link.zip(self.verbs_link);
        let flags = [
            (CUSTOM, !self.custom_transports.is_empty()),
            (PROBE, needs_probe),
            (NO_PROBE, !self.allows_probe),
            (PREFERS_FABRIC, links.is_some_and(|(fabric, verbs)| is_fabric_better(fabric, verbs))),
        ];
        entries.extend(flags.into_iter().filter(|flag| flag.1).map(|flag| flag.0.into()));
        entries.join(";")
    }

    /// Whether connections of `transport` need a probe.
    pub(crate) fn is_unprobed(&self, transport: Builtin) -> bool {
        matches!(transport, Builtin::Verbs | Builtin::Fabric)
            && self.probed.iter().all(|probed| probed.0 != transport)
    }

    /// Records that a probe of `transport` has not completed. With `is_isolated`, later rounds do
    /// not open it.
    pub(crate) fn record_probe(&mut self, transport: Builtin, is_isolated: bool) {
        log!(self.rank_context, INFO, "the probe of {} is incomplete; reopening", transport.name());
        self.probed.push((transport, is_isolated));
    }

    /// A device that is present but unusable costs performance, and the user can fix that.
    fn iter_unexpected_failures(&self) -> impl Iterator<Item = &(Builtin, Error)> {
        self.failures.iter().filter(|failure| failure.1.kind() != ErrorKind::Unavailable)
    }

    /// Returns a warning for each such transport of which this is the lowest affected rank.
    pub(crate) fn list_warnings(&self, address_lists: &[&str]) -> Vec<String> {
        let rank = self.rank_context.rank;
        let create_warning = |(transport, error): &(Builtin, Error)| {
            let flag = format!("{}{FAILED_SUFFIX}", transport.name());
            let mut ranks = list_ranks_with(address_lists, &flag);
            (ranks.next() == Some(rank.index())).then(|| match ranks.count() {
                0 => format!("{rank}: {error}"),
                count => format!("{rank} and {count} more: {error}"),
            })
        };
        self.iter_unexpected_failures().filter_map(create_warning).collect()
    }

    /// Opens each deferred transport that a peer needs. Returns whether a second exchange is
    /// needed, which is the same on all ranks.
    pub(crate) fn open_deferred_transports(&mut self, address_lists: &[&str]) -> Result<bool> {
        let mut shm = self.open.iter_mut().find(|(priority, _)| *priority == Priority::Shm);
        let mut remote_lists = address_lists.to_vec();
        remote_lists.remove(self.rank_context.rank.index());
        remote_lists.retain(|address_list| {
            !shm.as_mut().is_some_and(|(_, shm)| shm.is_reachable(address_list))
        });
        let needs_second_exchange = !remote_lists.is_empty()
            || address_lists.iter().any(|address_list| lists_transport(address_list, CUSTOM));

        for open in self.custom_transports {
            self.add(Priority::Custom, OpenTransport::from_custom(open(self.rank_context)?)?);
        }
        for transport in std::mem::take(&mut self.deferred) {
            let is_verbs_best =
                self.verbs_link.is_some_and(|link| !link.is_software && !has_hardware_adapter());
            let falls_back = |address_list: &str| {
                self.settings.allows(Builtin::Tcp)
                    && lists_transport(address_list, Builtin::Tcp.name())
            };
            // The peer may fail to open verbs, so libfabric is skipped only if TCP is a fallback.
            let is_unnecessary = |address_list: &str| {
                transport == Builtin::Fabric
                    && is_verbs_best
                    && lists_transport(address_list, Builtin::Verbs.name())
                    && falls_back(address_list)
            };
            let iter_users = || {
                remote_lists.iter().filter(|address_list| {
                    lists_transport(address_list, transport.name()) && !is_unnecessary(address_list)
                })
            };
            let can_use_tcp = iter_users().all(|address_list| falls_back(address_list));
            if iter_users().next().is_some() || self.settings.is_forced() {
                self.try_to_open(transport, can_use_tcp)?;
            }
        }
        Ok(needs_second_exchange)
    }

    /// Returns the open transports, in the job's order of preference. `first` and `last` are the
    /// address lists of the first and the last exchange.
    pub(crate) fn finish_round(
        &mut self,
        first: &[&str],
        last: &[&str],
        partitions: Vec<Partition>,
    ) -> (Vec<OpenTransport>, SelectionRecord) {
        let prefers_fabric = list_ranks_with(last, PREFERS_FABRIC).next().is_some();
        self.open.sort_by_key(|&(priority, _)| match priority {
            Priority::HardwareFabric if prefers_fabric => Priority::PreferredFabric,
            _ => priority,
        });
        let create_mask = |(first, last): (&&str, &&str)| {
            let has_opened = |transport: Builtin| {
                parse_addresses(last).any(|(name, _)| name == transport.name())
            };
            TransportMask::new(|transport| lists_transport(first, transport.name()), has_opened)
        };
        let record = SelectionRecord {
            masks: first.iter().zip(last).map(create_mask).collect(),
            failures: std::mem::take(&mut self.failures),
            partitions,
            prefers_fabric,
            prefers_tcp: self.open.iter().any(|(priority, _)| *priority == Priority::OtherFabric),
        };
        (self.open.drain(..).map(|(_, open_transport)| open_transport).collect(), record)
    }

    /// A failure is recorded, and is returned only if no other transport is allowed.
    fn try_to_open(&mut self, transport: Builtin, hardware_only: bool) -> Result<()> {
        let rdma = self.settings.resolve_rdma_settings(transport)?;
        let open = |priority, providers| {
            Ok((
                priority,
                OpenTransport::open_builtin(transport, self.rank_context, &rdma, providers)?,
            ))
        };
        let opened: Result<_> = match transport {
            Builtin::Shm => open(Priority::Shm, ProviderFilter::Any),
            Builtin::Verbs => open(Priority::Verbs, ProviderFilter::Any),
            Builtin::Tcp => open(Priority::Tcp, ProviderFilter::Any),
            Builtin::Fabric if self.settings.is_forced() => {
                open(Priority::OtherFabric, ProviderFilter::Any)
            }
            Builtin::Fabric => {
                open(Priority::HardwareFabric, ProviderFilter::Hardware).or_else(|error| {
                    if hardware_only {
                        Err(error)
                    } else {
                        open(Priority::OtherFabric, ProviderFilter::Software)
                    }
                })
            }
        };
        match opened {
            Ok((priority, (open_transport, link))) => {
                match transport {
                    Builtin::Verbs => self.verbs_link = link,
                    Builtin::Fabric => self.fabric_link = link,
                    Builtin::Shm | Builtin::Tcp => {}
                }
                if priority == Priority::HardwareFabric {
                    // Beside such an adapter, an unusable verbs port costs no performance.
                    let failures = self.failures.iter_mut();
                    for (_, error) in failures.filter(|failure| failure.0 == Builtin::Verbs) {
                        *error = error.with_message(ErrorKind::Unavailable, error.to_string());
                    }
                }
                self.add(priority, open_transport)
            }
            Err(error) if self.settings.is_forced() => {
                return Err(Error::new(ErrorKind::Unavailable, error));
            }
            Err(error) => {
                log!(self.rank_context, INFO, "{error}");
                // A port that is down counts as a present device.
                let has_port = transport == Builtin::Verbs
                    && error.kind() == ErrorKind::Unavailable
                    && !list_devices(transport, self.rank_context).is_empty();
                let kind = if has_port { ErrorKind::System } else { error.kind() };
                self.failures.push((transport, error.with_message(kind, &error)));
            }
        }
        Ok(())
    }

    fn add(&mut self, priority: Priority, open_transport: OpenTransport) {
        let open_transport = match self.settings.faults {
            Some(seed) => {
                open_transport.with_faults(seed ^ u64::from(self.rank_context.rank.0) << 32)
            }
            None => open_transport,
        };
        self.open.push((priority, open_transport));
    }
}

/// A provider that reports no rate wins, since a node's special adapter is its main network.
fn is_fabric_better(fabric: Link, verbs: Link) -> bool {
    !fabric.is_software
        && (verbs.is_software || fabric.rate_gbps == 0 || fabric.rate_gbps > verbs.rate_gbps)
}

/// The ranks that take part in the probe.
pub(crate) fn list_probe_participants(address_lists: &[&str]) -> Vec<usize> {
    match list_ranks_with(address_lists, NO_PROBE).next() {
        Some(_) => Vec::new(),
        None => list_ranks_with(address_lists, PROBE).collect(),
    }
}

/// Returns `address_list` without the address of `transport`.
pub(crate) fn remove_transport(address_list: &str, transport: Builtin) -> String {
    let entries = address_list.split(';').filter(|entry| !lists_transport(entry, transport.name()));
    entries.collect::<Vec<_>>().join(";")
}

/// The ranks whose address list has `flag`.
fn list_ranks_with(address_lists: &[&str], flag: &str) -> impl Iterator<Item = usize> {
    (0..address_lists.len()).filter(move |&rank| lists_transport(address_lists[rank], flag))
}

/// Whether the ranks have opened TCP, and no other transport but shared memory.
pub(crate) fn uses_only_tcp(address_lists: &[&str]) -> bool {
    let addresses = address_lists.iter().flat_map(|address_list| parse_addresses(address_list));
    let mut networks = addresses.filter(|address| address.0 != Builtin::Shm.name()).peekable();
    networks.peek().is_some() && networks.all(|address| address.0 == Builtin::Tcp.name())
}

/// Whether `address_list` has the transport `name`, with or without an address.
fn lists_transport(address_list: &str, name: &str) -> bool {
    address_list.split(';').any(|entry| entry.split('@').next() == Some(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hardware_provider_outranks_software_driven_or_slower_port() {
        let hardware = |rate_gbps| Link { rate_gbps, is_software: false };
        let software = |rate_gbps| Link { rate_gbps, is_software: true };
        // opx and hfi1; cxi and a management port; a provider without a rate.
        assert!(is_fabric_better(hardware(100), software(100)));
        assert!(is_fabric_better(hardware(200), hardware(25)));
        assert!(is_fabric_better(hardware(0), hardware(25)));
        assert!(!is_fabric_better(hardware(100), hardware(100)));
        assert!(!is_fabric_better(software(400), software(10)));
    }

    #[test]
    fn one_rank_makes_the_job_prefer_its_provider() {
        let context = RankContext::new(farside_core::Rank(0), 2, Default::default()).unwrap();
        let settings = Settings::default();
        let list_order = |peer_list| {
            // Shared memory stands in for verbs, and TCP for the provider.
            let mut selection = Selection::new(&context, &settings, &[], true).unwrap();
            selection.try_to_open(Builtin::Tcp, false).unwrap();
            (selection.open[0].0, selection.open[1].0) =
                (Priority::Verbs, Priority::HardwareFabric);
            let lists = ["", peer_list];
            let transports = selection.finish_round(&lists, &lists, Vec::new()).0.into_iter();
            transports.map(|mut open| open.format_address()[..3].to_owned()).collect::<Vec<_>>()
        };
        assert_eq!(list_order("probe"), ["shm", "tcp"]);
        assert_eq!(list_order("probe;prefers-fabric"), ["tcp", "shm"]);
    }

    #[test]
    fn one_rank_disables_the_probe_for_the_job() {
        assert_eq!(list_probe_participants(&["verbs@a;probe", "tcp@b", "probe"]), [0, 2]);
        assert!(list_probe_participants(&["probe", "no-probe", "probe"]).is_empty());
    }
}
