//! The [`Device`] trait over one or two rails.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use farside_core::{CpuSet, log};
use rustix::event::epoll::EventFlags;

use super::adapter::{Adapter, Traffic};
use super::discovery::{self, Port};
use super::gids::{self, Gid};
use super::library::load_library;
use super::path::{EndpointAddress, PathSettings, Retries};
use super::port_selection;
use super::rail::Rail;
use super::striping::{self, MIN_STRIPED_LEN, SecondRail};
use super::sys::*;
use crate::connect::Epoll;
use crate::rdma::locality::Locality;
use crate::rdma::{
    Completion, Device, Limits, Link, MAX_PACKET_LEN, MIN_PINNED_LEN, MemoryRegion, RegionAccess,
    WorkRequest,
};
use crate::{Context, Error, Rank, RankContext, RdmaSettings, Result, Span, WaitTimeout};

/// Bounds the address, which every rank receives from every node.
const MAX_ADVERTISED_GIDS: usize = 12;

pub(crate) struct Verbs {
    first_rail: Rail,
    /// The port for `second_rail`, until its first use opens it.
    second_port: Option<Port>,
    second_rail: Option<Box<SecondRail>>,
    /// Set by `start` if there may be a second rail.
    descriptors: Option<Descriptors>,
    /// Why `start` did not select a nearer or less used port.
    loopback_failure: Option<String>,
    /// Names the entries of `FARSIDE_VERBS_DEVICE` that match no usable port. They are no error,
    /// because one list may serve nodes with different devices.
    unmatched_devices: Option<String>,
    /// The usable ports, the fastest first.
    ports: Vec<Port>,
    advertised: Vec<Gid>,
    preferred_devices: Vec<String>,
    allows_second_rail: bool,
    fork_status: ibv_fork_status,
    context: Arc<RankContext>,
}

/// The file descriptors of both rails, merged for `event_fd` and `control_fd`.
struct Descriptors {
    completions: Epoll,
    async_events: Epoll,
}

impl Descriptors {
    fn add_adapter(&self, adapter: &Adapter) -> Result<()> {
        self.completions.add(adapter.completion_queue.channel_fd(), 0, EventFlags::IN)?;
        self.async_events.add(adapter.async_event_fd(), 0, EventFlags::IN)
    }

    fn remove_adapter(&self, adapter: &Adapter) {
        self.completions.remove(adapter.completion_queue.channel_fd());
        self.async_events.remove(adapter.async_event_fd());
    }
}

impl Verbs {
    pub(crate) fn open(context: &Arc<RankContext>, settings: &RdmaSettings) -> Result<Self> {
        let path_settings = PathSettings::new(settings)?;
        if let Some(count @ (0 | 3..)) = settings.rails {
            let message = format_args!("FARSIDE_VERBS_RAILS must be 1 or 2, not {count}");
            return Err(Error::invalid_input(message));
        }
        let library = load_library()?;
        let (mut ports, mut adapter) = (discovery::list_active_ports(library, settings)?, None);
        ports.sort_by_key(|port| Reverse(port.get_effective_rate()));
        // Do not advertise a port that cannot be opened. The first one stays open at its final
        // size, so that the transport's trial of locked memory includes its queues.
        ports.retain_mut(|port| {
            let has_adapter = matches!(adapter, Some(Ok(_)));
            let rank_count = if has_adapter { 1 } else { context.size };
            let opened = Adapter::open(library, port, path_settings, Traffic::All { rank_count });
            let is_usable = opened.is_ok();
            if !has_adapter {
                adapter = Some(opened);
            }
            is_usable
        });
        let adapter = adapter.expect("`list_active_ports` returns at least one port")?;
        let mut advertised: Vec<_> = ports.iter().flat_map(|port| port.gids.clone()).collect();
        advertised.sort_by_key(|gid| Reverse(gid.get_class()));
        advertised.truncate(MAX_ADVERTISED_GIDS);
        let names = settings.device.iter().flat_map(|names| names.split(','));
        let unmatched: Vec<_> =
            names.filter(|name| !ports.iter().any(|port| port.has_name(name))).collect();
        let unmatched_devices = (!unmatched.is_empty()).then(|| {
            format!("no usable port matches {} in FARSIDE_VERBS_DEVICE", unmatched.join(","))
        });
        if let Some(message) = &unmatched_devices {
            log!(context, WARN, "{message}");
        }
        let fork_status = library.get_fork_status();
        if fork_status == IBV_FORK_DISABLED {
            log!(
                context,
                WARN,
                "ibv_fork_init failed, because the program had already used verbs; set \
                 RDMAV_FORK_SAFE=1 if it calls fork"
            );
        }
        Ok(Self {
            first_rail: Rail::new(adapter, context.size),
            second_port: None,
            second_rail: None,
            descriptors: None,
            loopback_failure: None,
            unmatched_devices,
            ports,
            advertised,
            preferred_devices: settings.nearest.clone(),
            allows_second_rail: settings.rails != Some(1),
            fork_status,
            context: Arc::clone(context),
        })
    }

    /// Selects the ports of the first and the second rail, for peers with the GID tables `peers`.
    fn select_ports(&mut self, peers: &[Vec<Gid>]) -> Result<(Port, Option<Port>)> {
        let candidates =
            port_selection::list_candidates(&self.ports, peers, &self.preferred_devices);
        if let [port] = candidates[..] {
            return Ok((port.clone(), None));
        }
        let cpus = CpuSet::read_affinity().context("read this thread's CPU affinity")?;
        let read_locality = |port: &&Port| match self.preferred_devices.is_empty() {
            true => Locality::read(&port.sysfs_path),
            false if self.preferred_devices.contains(&port.device) => Locality::default(),
            false => Locality::from_cpus(&[]),
        };
        let localities: Vec<_> = candidates.iter().map(read_locality).collect();
        let Adapter { library, settings, .. } = self.first_rail.adapter;
        let reaches_reference = |index: usize| {
            let (port, reference) = (candidates[index], candidates[0]);
            let result = port_selection::test_loopback(library, settings, port, reference);
            let Err(error) = result else { return true };
            log!(self.context, INFO, "{port} does not reach {reference}: {error}");
            self.loopback_failure = Some(format!(
                "{port} does not reach {reference}, so it can serve only as a second rail, to \
                 peers whose second rail it reaches; if both are on one RoCE network, set the \
                 accept_local sysctl"
            ));
            false
        };
        let lower_rank_cpus = self.context.get_lower_rank_cpus();
        let first = port_selection::select_first_port(
            &localities,
            &cpus,
            lower_rank_cpus,
            reaches_reference,
        );
        let second = port_selection::select_second_port(&localities, &cpus, first)
            .map(|index| candidates[index])
            .filter(|port| port.attributes.max_msg_sz >= candidates[first].attributes.max_msg_sz);
        Ok((candidates[first].clone(), second.filter(|_| self.allows_second_rail).cloned()))
    }

    /// Returns the second rail, and opens it at the first call.
    fn get_second_rail(&mut self) -> Option<&mut SecondRail> {
        if let (Some(port), Some(descriptors)) = (self.second_port.take(), &self.descriptors) {
            let Adapter { library, settings, .. } = self.first_rail.adapter;
            let opened = Adapter::open(library, &port, settings, Traffic::RmaOnly)
                .and_then(|adapter| descriptors.add_adapter(&adapter).map(|()| adapter));
            match opened {
                Ok(adapter) => {
                    self.second_rail = Some(Box::new(SecondRail::new(adapter, &self.context)))
                }
                Err(error) => log!(self.context, INFO, "transfers do not use {port}: {error}"),
            }
        }
        self.second_rail.as_deref_mut()
    }

    /// Returns the second rail, if its file descriptors are of use. Those of a device that was
    /// removed are readable forever, so this stops watching them after a fatal error.
    fn get_watched_second_rail(&mut self) -> Option<&mut Rail> {
        let second_rail = self.second_rail.as_deref_mut()?;
        if second_rail.has_failed {
            self.descriptors.as_ref()?.remove_adapter(&second_rail.rail.adapter);
            return None;
        }
        Some(&mut second_rail.rail)
    }
}

// SAFETY: a request is reported once it or a later one on its queue pair has completed, and a split
// one once both halves have. A destroyed queue pair accesses no memory.
unsafe impl Device for Verbs {
    fn limits(&self) -> Limits {
        let adapter = &self.first_rail.adapter;
        Limits {
            name: "verbs",
            max_packet_len: MAX_PACKET_LEN,
            max_inline_send: adapter.max_inline_len as usize,
            max_inline_write: adapter.max_inline_len as usize,
            max_rma_len: (adapter.port.attributes.max_msg_sz as usize).min(1 << 30),
            reports_sender: true,
            max_receives: adapter.max_receives,
            has_shared_receive_queue: adapter.has_shared_receive_queue(),
            has_hardware_rma: true,
            needs_local_registration: true,
            min_registration_len: MIN_PINNED_LEN,
            // With `IBV_FORK_ENABLED`, a child would lack the heap pages that are registered.
            is_fork_safe: self.fork_status == IBV_FORK_UNNEEDED,
            has_on_demand_paging: adapter.has_on_demand_paging,
            close_cancels_work: true,
            needs_key_per_peer: false,
        }
    }

    fn get_link(&self) -> Link {
        let Port { rate_gbps, is_software, .. } = self.first_rail.adapter.port;
        Link { rate_gbps, is_software }
    }

    fn describe(&self, peer: Rank) -> Vec<(&'static str, String)> {
        let Port { device, number, rate_gbps, .. } = &self.first_rail.adapter.port;
        let mut attributes = vec![
            ("device", device.clone()),
            ("port", number.to_string()),
            ("rate", format!("{rate_gbps} Gb/s")),
        ];
        attributes.extend(self.first_rail.get_path(peer).iter().flat_map(|path| path.describe()));
        let open_port = self.second_rail.as_ref().map(|second| &second.rail.adapter.port);
        let second_port = self.second_port.as_ref().or(open_port);
        attributes.extend(second_port.map(|port| ("second rail", port.to_string())));
        attributes.extend(self.loopback_failure.clone().map(|text| ("loopback test", text)));
        attributes.extend(self.unmatched_devices.clone().map(|text| ("warning", text)));
        attributes
    }

    fn address(&self) -> String {
        gids::format_table(&self.advertised)
    }

    fn is_reachable(&self, address: &str) -> bool {
        gids::select_pair(&self.advertised, &gids::parse_table(address)).is_some()
    }

    fn set_retry_timeout(&mut self, timeout: Duration) {
        self.first_rail.adapter.settings.retries = Retries::from_timeout(timeout);
    }

    fn start(&mut self, peers: &[&str], _receive_count: usize) -> Result<()> {
        let tables: Vec<_> = peers.iter().map(|address| gids::parse_table(address)).collect();
        let (port, second_port) = self.select_ports(&tables)?;
        let Adapter { library, settings, port: ref open_port, .. } = self.first_rail.adapter;
        if (&port.device, port.number) != (&open_port.device, open_port.number) {
            // The packet pools are not registered yet, so there is memory for both adapters.
            let rank_count = self.context.size;
            let adapter = Adapter::open(library, &port, settings, Traffic::All { rank_count })?;
            self.first_rail = Rail::new(adapter, rank_count);
        }
        if second_port.is_some() {
            let descriptors =
                Descriptors { completions: Epoll::new()?, async_events: Epoll::new()? };
            descriptors.add_adapter(&self.first_rail.adapter)?;
            (self.descriptors, self.second_port) = (Some(descriptors), second_port);
        }
        Ok(())
    }

    fn create_endpoint(&mut self, peer: Rank) -> Result<String> {
        Ok(self.first_rail.create_endpoint(peer)?.to_string())
    }

    fn connect_endpoint(&mut self, peer: Rank, endpoint_address: &str) -> Result<()> {
        self.first_rail.connect_endpoint(peer, &EndpointAddress::parse(endpoint_address)?)
    }

    fn destroy_endpoint(&mut self, peer: Rank) {
        self.first_rail.destroy_endpoint(peer);
        if let Some(second_rail) = &mut self.second_rail {
            second_rail.destroy_endpoint(peer);
        }
    }

    fn register(&mut self, span: Span, access: RegionAccess) -> Result<MemoryRegion> {
        self.first_rail.adapter.register(span, access)
    }

    fn extend_region(
        &mut self,
        region: &mut MemoryRegion,
        span: Span,
        access: RegionAccess,
        transfer_len: usize,
    ) {
        // A second registration costs more than it gains for a region that serves one transfer.
        if transfer_len >= MIN_STRIPED_LEN
            && !matches!(access, RegionAccess::Local | RegionAccess::ReadOnly)
            && let Some(second_rail) = self.get_second_rail()
        {
            second_rail.extend_region(region, span, access);
        }
    }

    fn deregister(&mut self, region: MemoryRegion) {
        self.first_rail.adapter.deregister(region.id);
        if let Some(second_rail) = &mut self.second_rail {
            second_rail.deregister(region.id);
        }
    }

    /// A peer sends messages only for a key with a second rail, so that is open.
    fn import_rkey(&mut self, peer: Rank, message: &[u8]) -> Result<()> {
        if let Some(second_rail) = &mut self.second_rail {
            second_rail.handle_message(peer, message);
        }
        Ok(())
    }

    #[inline]
    unsafe fn post_receive(
        &mut self,
        peer: Option<Rank>,
        slot: Span,
        lkey: u64,
        wr_id: u32,
    ) -> bool {
        // SAFETY: the caller keeps `slot` registered and writable until its completion.
        unsafe { self.first_rail.post_receive(peer, slot, lkey as u32, wr_id) }
    }

    #[inline]
    fn inject(&mut self, peer: Rank, packet: &[u8]) -> bool {
        self.first_rail.inject(peer, packet)
    }

    unsafe fn post(&mut self, peer: Rank, requests: &[WorkRequest]) -> Result<usize> {
        // SAFETY: the caller keeps each request's buffer valid until its completion.
        unsafe {
            match &mut self.second_rail {
                Some(second_rail) if requests.iter().any(striping::can_split) => {
                    second_rail.post(&mut self.first_rail, peer, requests)
                }
                _ => self.first_rail.post(peer, requests),
            }
        }
    }

    #[inline]
    fn poll(&mut self, completions: &mut VecDeque<Completion>) -> bool {
        match &mut self.second_rail {
            Some(second_rail) if !second_rail.is_idle() => {
                second_rail.poll(&mut self.first_rail, completions)
            }
            _ => self.first_rail.poll(completions),
        }
    }

    fn control_fd(&self) -> Option<BorrowedFd<'_>> {
        let merged = self.descriptors.as_ref().map(|merged| merged.async_events.as_fd());
        Some(merged.unwrap_or_else(|| self.first_rail.adapter.async_event_fd()))
    }

    /// The next `poll` reports the failures.
    fn progress_control(&mut self, _completions: &mut VecDeque<Completion>) {
        self.first_rail.read_async_events();
        if let Some(rail) = self.get_watched_second_rail() {
            rail.read_async_events();
        }
    }

    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        let merged = self.descriptors.as_ref().map(|merged| merged.completions.as_fd());
        Some(merged.unwrap_or_else(|| self.first_rail.adapter.completion_queue.channel_fd()))
    }

    fn arm(&mut self, completions: &mut VecDeque<Completion>) -> WaitTimeout {
        let is_armed = self.first_rail.adapter.completion_queue.arm()
            && self
                .get_watched_second_rail()
                .is_none_or(|rail| rail.adapter.completion_queue.arm());
        // A full batch may consist of first halves, which add nothing to `completions`.
        match (self.poll(completions), is_armed) {
            (false, _) => WaitTimeout::Zero,
            (true, true) => WaitTimeout::Infinite,
            (true, false) => WaitTimeout::POLL_INTERVAL,
        }
    }
}
