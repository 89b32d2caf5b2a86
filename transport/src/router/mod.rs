//! Selects a transport for each peer, and dispatches to it.
//!
//! Shared memory is called statically, and every other transport through `dyn Transport`. The
//! polling schedule is in [`poll`].

#[expect(unsafe_code, reason = "frames are bound to the `FrameGuard`")]
mod poll;
mod probe;
#[cfg(test)]
#[expect(unsafe_code, reason = "the tests act as the engine")]
mod tests;

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::Duration;

use farside_core::{Context, DestinationSegments, SourceSegments};

pub use probe::ProbeResult;

use crate::loopback::Loopback;
use crate::{
    Capabilities, DestinationBuffer, Error, ErrorKind, FaultInjector, FrameGuard, MIN_PAYLOAD,
    OpenTransport, PackFn, PeerActivity, PeerAddresses, Rank, Rdma, RdmaThresholds, Result, Secret,
    SendHint, SendStatus, SharedMemory, Shm, SourceBuffer, Transport, WaitTimeout, parse_addresses,
};

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Shm,
    /// Shared memory, through its fault injector.
    ShmWithFaults,
    Loopback,
    /// An index into `Router::dynamic_transports`.
    Dynamic(u8),
}

/// What the transport to one peer supports: its [`Capabilities`], and its optional interfaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteCapabilities {
    /// The transport's name.
    pub name: &'static str,
    /// The maximum payload of one frame, in bytes.
    pub max_payload: usize,
    /// The maximum length of an eager message. It is at most `max_payload`.
    pub eager_limit: usize,
    /// Whether [`Router::shared_memory`] returns `Some`.
    pub has_shared_memory: bool,
    /// The thresholds of [`Router::rdma`], if that returns `Some`.
    pub rdma: Option<RdmaThresholds>,
}

/// All the transports of a rank.
pub struct Router {
    /// Indexed by rank.
    routes: Vec<Route>,
    /// The injector is bypassed unless `has_shm_faults` is set.
    shm: Option<FaultInjector<Shm>>,
    has_shm_faults: bool,
    loopback: Loopback,
    dynamic_transports: Vec<Box<dyn Transport>>,
    schedule: poll::PollSchedule,
}

impl Router {
    /// Routes each peer over the first of `transports` that can reach it, starts those that have a
    /// peer, and closes the others. `address_lists` is indexed by rank. All ranks must pass their
    /// transports in the same order.
    ///
    /// # Errors
    /// [`ErrorKind::Unavailable`] if no transport reaches a peer, [`ErrorKind::InvalidInput`] if a
    /// transport's capabilities are invalid, and any error of [`Transport::start`].
    pub fn new(
        rank: Rank,
        transports: Vec<OpenTransport>,
        address_lists: &[&str],
        secret: &Secret,
        keepalive_timeout: Duration,
    ) -> Result<Self> {
        let mut routes = vec![None; address_lists.len()];
        routes[rank.index()] = Some(Route::Loopback);
        let (mut shm, mut has_shm_faults, mut dynamic_transports) = (None, false, Vec::new());
        for mut open_transport in transports {
            let route = match open_transport {
                OpenTransport::Shm { fault_seed: None, .. } => Route::Shm,
                OpenTransport::Shm { .. } => Route::ShmWithFaults,
                OpenTransport::Dynamic(_) => Route::Dynamic(dynamic_transports.len() as u8),
            };
            let transport = open_transport.as_transport();
            check_capabilities(transport)?;
            let name = transport.capabilities().name;
            let assign_route = |(address_list, peer_route): (&&str, &mut Option<Route>)| {
                let (_, address) = parse_addresses(address_list).find(|entry| entry.0 == name)?;
                (peer_route.is_none() && transport.is_reachable(address)).then(|| {
                    *peer_route = Some(route);
                    address.to_owned()
                })
            };
            let addresses: Vec<_> =
                address_lists.iter().zip(&mut routes).map(assign_route).collect();
            if addresses.iter().all(Option::is_none) {
                continue;
            }
            let secret = secret.clone();
            transport.start(PeerAddresses { secret, addresses, keepalive_timeout })?;
            match open_transport {
                OpenTransport::Shm { transport, fault_seed } => {
                    shm = Some(FaultInjector::for_shm(*transport, fault_seed.unwrap_or_default()));
                    has_shm_faults = fault_seed.is_some();
                }
                OpenTransport::Dynamic(transport) => dynamic_transports.push(transport),
            }
        }
        if let Some(peer) = routes.iter().position(Option::is_none) {
            let (local_addresses, remote_addresses) =
                (address_lists[rank.index()], address_lists[peer]);
            let message = format_args!(
                "no transport connects {rank}, which has [{local_addresses}], and rank {peer}, which has [{remote_addresses}]"
            );
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        Ok(Self {
            routes: routes.into_iter().flatten().collect(),
            schedule: poll::PollSchedule::new(has_shm_faults || !dynamic_transports.is_empty()),
            shm,
            has_shm_faults,
            loopback: Loopback::new(rank),
            dynamic_transports,
        })
    }

    /// Drops every transport except loopback. The guard proves that no frame is borrowed.
    pub fn close(&mut self, _guard: &mut FrameGuard) {
        self.routes.fill(Route::Loopback);
        (self.shm, self.has_shm_faults, self.dynamic_transports) = (None, false, Vec::new());
        self.schedule = poll::PollSchedule::new(false);
    }

    /// The result must not be polled: only `poll` and `poll_frame` hold the guard.
    fn get_transport(&mut self, peer: Rank) -> &mut dyn Transport {
        match (self.routes[peer.index()], &mut self.shm) {
            (Route::Shm, Some(shm)) => shm.inner_mut(),
            (Route::ShmWithFaults, Some(shm)) => shm,
            (Route::Dynamic(index), _) => &mut *self.dynamic_transports[usize::from(index)],
            _ => &mut self.loopback,
        }
    }

    fn iter_transports(&mut self) -> impl Iterator<Item = &mut dyn Transport> {
        let shm = self.shm.iter_mut().map(|shm| shm as &mut dyn Transport);
        let dynamic = self.dynamic_transports.iter_mut();
        shm.chain(dynamic.map(|transport| &mut **transport as &mut dyn Transport))
            .chain([&mut self.loopback as &mut dyn Transport])
    }

    /// Duplicates every [`Transport::control_fd`], and then every [`Transport::event_fd`].
    ///
    /// # Errors
    /// [`ErrorKind::System`] if the process is at its descriptor limit.
    pub fn clone_fds(&mut self) -> Result<[Vec<OwnedFd>; 2]> {
        let mut lists = [Vec::new(), Vec::new()];
        for transport in self.iter_transports() {
            for (list, fd) in lists.iter_mut().zip([transport.control_fd(), transport.event_fd()]) {
                let duplicate = fd.map(|fd| fd.try_clone_to_owned()).transpose();
                list.extend(duplicate.context("duplicate a file descriptor")?);
            }
        }
        Ok(lists)
    }

    /// Calls [`Transport::progress_control`] on every transport. The next `poll` polls them all.
    pub fn progress_control(&mut self) {
        self.schedule.expire();
        self.iter_transports().for_each(|transport| transport.progress_control());
    }

    /// Makes the next `poll` poll every transport.
    pub fn schedule_full_poll(&mut self) {
        self.schedule.expire();
    }

    /// Calls [`Transport::flush`] on every transport. Returns whether nothing remains buffered.
    pub fn flush(&mut self) -> bool {
        self.iter_transports().fold(true, |is_flushed, transport| transport.flush() & is_flushed)
    }

    /// Arms every transport, and returns the shortest timeout. The next `poll` polls them all.
    pub fn arm(&mut self) -> WaitTimeout {
        self.schedule.expire();
        let timeouts = self.iter_transports().map(|transport| transport.arm());
        timeouts.fold(WaitTimeout::Infinite, WaitTimeout::min)
    }

    /// Disarms every transport.
    pub fn disarm(&mut self) {
        self.iter_transports().for_each(|transport| transport.disarm());
    }

    /// Calls [`Transport::poll_shutdown`] on every transport. Returns whether all can be dropped.
    pub fn poll_shutdown(&mut self) -> bool {
        self.iter_transports().fold(true, |is_done, transport| transport.poll_shutdown() & is_done)
    }

    /// Returns what the transport to `peer` supports.
    pub fn get_capabilities(&mut self, peer: Rank) -> RouteCapabilities {
        let transport = self.get_transport(peer);
        let Capabilities { name, max_payload, eager_limit } = transport.capabilities();
        RouteCapabilities {
            name,
            max_payload,
            eager_limit,
            has_shared_memory: transport.shared_memory().is_some(),
            rdma: transport.rdma().map(Rdma::get_thresholds),
        }
    }

    /// Calls [`Transport::describe_connection`] on the transport to `peer`.
    pub fn describe_connection(&mut self, peer: Rank) -> Vec<(&'static str, String)> {
        self.get_transport(peer).describe_connection(peer)
    }

    /// Calls [`Transport::connect`] on the transport to `peer`.
    pub fn connect(&mut self, peer: Rank) {
        self.get_transport(peer).connect(peer);
    }

    /// Calls [`Transport::monitor_peer`] on the transport to `peer`.
    pub fn monitor_peer(&mut self, peer: Rank) {
        self.get_transport(peer).monitor_peer(peer);
    }

    /// Calls [`Transport::disconnect`] on the transport to `peer`.
    pub fn disconnect(&mut self, peer: Rank, reason: Error) {
        self.get_transport(peer).disconnect(peer, reason);
    }

    /// Calls [`Transport::send`] on the transport to `peer`.
    #[inline(always)]
    pub fn send(
        &mut self,
        peer: Rank,
        header: &[u8],
        payload: SourceBuffer<'_>,
        hint: SendHint,
    ) -> SendStatus {
        match (self.routes[peer.index()], &mut self.shm) {
            (Route::Shm, Some(shm)) => shm.inner_mut().send(peer, header, payload, hint),
            (Route::Dynamic(index), _) => {
                self.dynamic_transports[usize::from(index)].send(peer, header, payload, hint)
            }
            _ => self.send_slow(peer, header, payload, hint),
        }
    }

    #[inline(never)]
    fn send_slow(
        &mut self,
        peer: Rank,
        header: &[u8],
        payload: SourceBuffer<'_>,
        hint: SendHint,
    ) -> SendStatus {
        match (self.routes[peer.index()], &mut self.shm) {
            (Route::ShmWithFaults, Some(shm)) => shm.send(peer, header, payload, hint),
            _ => self.loopback.send(peer, header, payload, hint),
        }
    }

    /// Calls [`Transport::send_packed`] on the transport to `peer`.
    pub fn send_packed(
        &mut self,
        peer: Rank,
        header: &[u8],
        len: usize,
        pack: PackFn,
        hint: SendHint,
    ) -> SendStatus {
        match (self.routes[peer.index()], &mut self.shm) {
            (Route::Shm, Some(shm)) => shm.inner_mut().send_packed(peer, header, len, pack, hint),
            _ => self.get_transport(peer).send_packed(peer, header, len, pack, hint),
        }
    }

    /// Calls [`Transport::get_max_referenced_payload`] on the transport to `peer`.
    pub fn get_max_referenced_payload(&mut self, peer: Rank) -> Option<usize> {
        self.get_transport(peer).get_max_referenced_payload()
    }

    /// Calls [`Transport::send_by_reference`] on the transport to `peer`.
    pub fn send_by_reference(
        &mut self,
        peer: Rank,
        header: &[u8],
        payload: SourceBuffer<'_>,
    ) -> Option<SendStatus> {
        self.get_transport(peer).send_by_reference(peer, header, payload)
    }

    /// [`send_packed`](Router::send_packed) with the packed `range` of `source` as payload. Shared
    /// memory publishes it in fragments, so that `peer` unpacks while this rank packs.
    pub fn send_segments(
        &mut self,
        peer: Rank,
        header: &[u8],
        source: &SourceSegments,
        range: Range<usize>,
        hint: SendHint,
    ) -> SendStatus {
        let pack = |offset: usize, fragment: DestinationBuffer| {
            source.copy_to(range.start + offset, fragment)
        };
        match (self.routes[peer.index()], &mut self.shm) {
            (Route::Shm, Some(shm)) => {
                shm.inner_mut().send_fragments(peer, header, range.len(), pack)
            }
            _ => self.send_packed(peer, header, range.len(), &|payload| pack(0, payload), hint),
        }
    }

    /// [`recv_payload_into`](Router::recv_payload_into) for the packed `range` of `destination`.
    /// Returns false, with no effect, if the transport to `peer` needs contiguous memory.
    pub fn try_recv_payload_into_segments(
        &mut self,
        peer: Rank,
        destination: DestinationSegments<'static>,
        range: Range<usize>,
    ) -> bool {
        let (Route::Shm, Some(shm)) = (self.routes[peer.index()], &mut self.shm) else {
            return false;
        };
        shm.inner_mut().recv_payload_into_segments(peer, destination, range);
        true
    }

    /// Calls [`Transport::recv_payload_into`] on the transport to `peer`.
    pub fn recv_payload_into(&mut self, peer: Rank, destination: DestinationBuffer<'static>) {
        self.get_transport(peer).recv_payload_into(peer, destination);
    }

    /// Returns the RDMA interface of the transport to `peer`, if it has one.
    #[inline]
    pub fn rdma(&mut self, peer: Rank) -> Option<&mut dyn Rdma> {
        match self.routes[peer.index()] {
            Route::Dynamic(index) => self.dynamic_transports[usize::from(index)].rdma(),
            _ => None,
        }
    }

    /// Returns the shared-memory interface of the transport to `peer`, if it has one. The route to
    /// the rank itself has one.
    #[inline]
    pub fn shared_memory(&mut self, peer: Rank) -> Option<&mut dyn SharedMemory> {
        match (self.routes[peer.index()], &mut self.shm) {
            (Route::Shm, Some(shm)) => Some(shm.inner_mut()),
            (Route::ShmWithFaults, Some(shm)) => Some(shm),
            (Route::Dynamic(index), _) => {
                self.dynamic_transports[usize::from(index)].shared_memory()
            }
            _ => Some(&mut self.loopback),
        }
    }

    /// Whether [`Router::get_peer_activity`] returns `NotPolling`. For a peer that makes frequent
    /// calls, this avoids the cache miss on its polling flag.
    #[inline]
    pub fn is_peer_not_polling(&mut self, peer: Rank) -> bool {
        if let (Route::Shm, Some(shm)) = (self.routes[peer.index()], &mut self.shm)
            && !shm.inner_mut().has_async_progress(peer)
        {
            return false;
        }
        self.get_peer_activity(peer) == PeerActivity::NotPolling
    }

    /// Returns [`SharedMemory::get_peer_activity`], or `Unknown` without shared memory.
    #[inline]
    pub fn get_peer_activity(&mut self, peer: Rank) -> PeerActivity {
        if let (Route::Shm, Some(shm)) = (self.routes[peer.index()], &mut self.shm) {
            return shm.inner_mut().get_peer_activity(peer);
        }
        let shared_memory = self.shared_memory(peer);
        shared_memory.map_or(PeerActivity::Unknown, |memory| memory.get_peer_activity(peer))
    }

    /// Calls [`Transport::wake_peer`] on the transport to `peer`.
    pub fn wake_peer(&mut self, peer: Rank) -> bool {
        self.get_transport(peer).wake_peer(peer)
    }
}

fn check_capabilities(transport: &mut dyn Transport) -> Result<()> {
    let Capabilities { name, max_payload, eager_limit } = transport.capabilities();
    let problem = if max_payload < MIN_PAYLOAD {
        format!("max_payload is {max_payload}, but must be at least {MIN_PAYLOAD}")
    } else if eager_limit > max_payload {
        format!("eager_limit is {eager_limit}, but must be at most max_payload, {max_payload}")
    } else if transport.rdma().is_some() && transport.shared_memory().is_some() {
        "it has both Rdma and SharedMemory, but may have only one".into()
    } else {
        return Ok(());
    };
    let message = format_args!("the {name} transport has invalid capabilities: {problem}");
    Err(Error::new(ErrorKind::InvalidInput, message))
}
