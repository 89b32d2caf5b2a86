use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;
use rustix::event::epoll::EventFlags;

use super::audit::Audit;
use super::close::RemoteCloseState;
use super::connection::{Connection, State};
use super::oob::{CONNECTOR_TOKEN, OobChannels, WAKEUP_TOKEN};
use super::packet::MAX_OVERHEAD;
use super::resources::DeviceResources;
use super::rma::LocalBuffer;
use super::rx::Packet;
use super::tx::{LastPacket, SendQueue};
use super::wakeup::OobWaker;
use super::{Completion, Device, RdmaSettings, RegionAccess, wakeup};
use crate::connect::Epoll;
use crate::{
    AccessFlags, Capabilities, DestinationBuffer, DeviceCounters, Error, Event, MAX_HEADER, PackFn,
    PeerAddresses, Rank, RankContext, Rdma, RdmaThresholds, RemoteKey, Result, RmaStatus, SendHint,
    SendStatus, SourceBuffer, Span, Transport, WaitTimeout, WorkId,
};

/// Epoll tokens, beside those of `oob`.
const FREE_NOTIFIER_TOKEN: u64 = WAKEUP_TOKEN - 1;
const DEVICE_TOKEN: u64 = WAKEUP_TOKEN - 2;

pub(crate) struct RdmaTransport<D> {
    pub(super) rank: Rank,
    /// Dropped before `oob`, whose closed sockets tell peers that the device has stopped.
    pub(super) resources: DeviceResources<D>,
    /// Indexed by rank.
    pub(super) connections: Vec<Option<Box<Connection>>>,
    pub(super) open_peers: FxHashSet<Rank>,
    /// The peers whose connection needs `progress_sends`.
    pub(super) busy_peers: Vec<Rank>,
    pub(super) closing_peers: Vec<Rank>,
    /// The peers whose setup has a step that is retried at each poll.
    pub(super) connecting_peers: Vec<Rank>,
    pub(super) audit: Option<Box<Audit>>,
    pub(super) keepalive_timeout: Duration,
    pub(super) closed_counters: Vec<(Rank, DeviceCounters)>,
    pub(super) completions: VecDeque<Completion>,
    pub(super) current_packet: Option<Packet>,
    /// The sender of each packet whose slot waits to be reposted.
    pub(super) credit_return_queue: Vec<Rank>,
    pub(super) events: VecDeque<Event<'static>>,
    /// Whether anything has completed since the last `arm`, so that a blocked send may succeed.
    pub(super) had_completions: bool,
    /// When `arm` last found `had_completions` set, or work in flight.
    last_activity_time: Instant,
    pub(super) oob: OobChannels,
    epoll: Arc<Epoll>,
}

impl<D: Device> RdmaTransport<D> {
    pub(crate) fn open(
        context: &Arc<RankContext>,
        device: D,
        settings: &RdmaSettings,
    ) -> Result<Self> {
        let resources = DeviceResources::new(device, context, settings)?;
        let epoll = Arc::new(Epoll::new()?);
        let oob = OobChannels::open(context, Arc::clone(&epoll), settings.sockets)?;
        epoll.add(
            &resources.mr_cache.free_notifier.event_fd,
            FREE_NOTIFIER_TOKEN,
            EventFlags::IN,
        )?;
        Ok(Self {
            rank: context.rank,
            resources,
            connections: Rank::iter_all(context.size).map(|_| None).collect(),
            open_peers: FxHashSet::default(),
            busy_peers: Vec::new(),
            closing_peers: Vec::new(),
            connecting_peers: Vec::new(),
            audit: None,
            keepalive_timeout: Duration::ZERO,
            closed_counters: Vec::new(),
            completions: VecDeque::new(),
            current_packet: None,
            credit_return_queue: Vec::new(),
            events: VecDeque::new(),
            had_completions: false,
            last_activity_time: Instant::now(),
            oob,
            epoll,
        })
    }

    #[inline]
    pub(super) fn get_connection(&mut self, peer: Rank) -> Option<&mut Connection> {
        self.connections[peer.index()].as_deref_mut()
    }

    /// Runs `f` on the send queue for `peer`, and schedules any work that it leaves. Returns `None`
    /// if the connection cannot send.
    #[inline]
    pub(super) fn with_send_queue<R>(
        &mut self,
        peer: Rank,
        f: impl FnOnce(&mut SendQueue, &mut DeviceResources<D>) -> R,
    ) -> Option<R> {
        let connection = self.connections[peer.index()]
            .as_deref_mut()
            .filter(|connection| connection.can_send())?;
        let (previous_sends, result) = (
            connection.send_queue.counters.sends,
            f(&mut connection.send_queue, &mut self.resources),
        );
        if connection.finish_send_step(&self.oob, previous_sends) && !connection.is_busy {
            connection.is_busy = true;
            self.busy_peers.push(peer);
        }
        Some(result)
    }

    #[inline(never)]
    pub(super) fn progress_sends(&mut self, flush: bool) {
        for index in (0..self.busy_peers.len()).rev() {
            let peer = self.busy_peers[index];
            if let Some(connection) = self.connections[peer.index()]
                .as_deref_mut()
                .filter(|connection| connection.can_send())
            {
                let previous_sends = connection.send_queue.counters.sends;
                connection.send_queue.progress(&mut self.resources, flush);
                connection.is_busy = connection.finish_send_step(&self.oob, previous_sends);
                match connection.send_queue.failure.clone() {
                    Some(failure) => self.fail_link(peer, failure),
                    None if connection.is_busy => continue,
                    None => {}
                }
            }
            self.busy_peers.swap_remove(index);
        }
    }

    /// Queues the packed rkey of region `id`, if the device has one. Returns false if it has, and
    /// the connection cannot send.
    fn send_packed_rkey(&mut self, peer: Rank, id: usize, is_registered: bool) -> bool {
        let packed_rkey = self
            .resources
            .mr_cache
            .get_region(id)
            .and_then(|region| self.resources.device.pack_rkey(&region, is_registered));
        packed_rkey.is_none()
            || self
                .with_send_queue(peer, |send_queue, _| send_queue.packed_rkeys.extend(packed_rkey))
                .is_some()
    }

    #[inline]
    fn send_frame(
        &mut self,
        peer: Rank,
        header: &[u8],
        len: usize,
        pack: impl FnOnce(DestinationBuffer<'_>),
        hint: SendHint,
    ) -> SendStatus {
        assert!(header.len() <= MAX_HEADER, "a frame header has {} bytes", header.len());
        self.with_send_queue(peer, |send_queue, resources| {
            send_queue.send(resources, header, len, pack, hint)
        })
        .unwrap_or(SendStatus::WouldBlock)
    }

    fn start_transfer(
        &mut self,
        peer: Rank,
        buffer: LocalBuffer,
        remote: RemoteKey,
        work_id: WorkId,
    ) -> RmaStatus {
        if buffer.as_span().is_empty() {
            return RmaStatus::Completed;
        }
        self.with_send_queue(peer, |send_queue, resources| {
            send_queue.start_transfer(resources, buffer, remote, work_id)
        })
        .unwrap_or(RmaStatus::Unsupported)
    }
}

#[cfg(test)]
impl<D: Device> RdmaTransport<D> {
    pub(crate) fn set_keepalive_timeout(&mut self, timeout: Duration) {
        self.keepalive_timeout = timeout;
    }

    /// Simulates this rank's death for `peer`, while the device keeps running.
    pub(crate) fn shut_down_socket(&mut self, peer: Rank) {
        self.oob.shut_down_socket(peer);
    }
}

/// Splits `address` into the TCP connector's part and the device's.
fn split_address(address: &str) -> (&str, &str) {
    address.split_once('|').unwrap_or_default()
}

// SAFETY: a packet's slot is reposted only by a later poll. A transfer is reported once all its
// fragments have completed. A peer is reported disconnected only once it is fenced or drained.
unsafe impl<D: Device> Transport for RdmaTransport<D> {
    fn capabilities(&self) -> Capabilities {
        let limits = &self.resources.limits;
        let max_payload = limits.max_packet_len - MAX_OVERHEAD;
        Capabilities { name: limits.name, max_payload, eager_limit: max_payload }
    }

    fn address(&self) -> String {
        format!("{}|{}", self.oob.connector().format_address(), self.resources.device.address())
    }

    fn is_reachable(&self, address: &str) -> bool {
        let (connector, device) = split_address(address);
        self.oob.connector().is_reachable(connector) && self.resources.device.is_reachable(device)
    }

    fn start(&mut self, peers: PeerAddresses) -> Result<()> {
        let addresses = peers.addresses.iter().map(|address| address.as_deref().map(split_address));
        self.oob.start(&peers, addresses.clone().map(|address| Some(address?.0)));
        self.keepalive_timeout = peers.keepalive_timeout;
        let mut device_addresses: Vec<_> =
            addresses.filter_map(|address| Some(address?.1)).collect();
        let (peer_count, mut seen) = (device_addresses.len(), FxHashSet::default());
        device_addresses.retain(|&address| seen.insert(address));
        self.resources.device.set_retry_timeout(peers.keepalive_timeout);
        self.resources.start(&device_addresses, peer_count)?;
        self.resources
            .device
            .control_fd()
            .map_or(Ok(()), |fd| self.epoll.add(fd, DEVICE_TOKEN, EventFlags::IN))
    }

    fn connect(&mut self, peer: Rank) {
        self.oob.connect(peer);
    }

    fn monitor_peer(&mut self, peer: Rank) {
        self.oob.retain_socket(peer);
    }

    fn disconnect(&mut self, peer: Rank, reason: Error) {
        self.fail_connection(peer, reason);
    }

    fn send(
        &mut self,
        peer: Rank,
        header: &[u8],
        payload: SourceBuffer,
        hint: SendHint,
    ) -> SendStatus {
        self.send_frame(
            peer,
            header,
            payload.len(),
            |mut destination| destination.copy_from(payload),
            hint,
        )
    }

    fn send_packed(
        &mut self,
        peer: Rank,
        header: &[u8],
        len: usize,
        pack: PackFn,
        hint: SendHint,
    ) -> SendStatus {
        self.send_frame(peer, header, len, pack, hint)
    }

    fn flush(&mut self) -> bool {
        self.progress_sends(true);
        self.busy_peers.is_empty()
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        self.resources.poll_count += 1;
        self.next_event()
    }

    fn control_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn progress_control(&mut self) {
        for epoll_token in self.epoll.poll_ready() {
            match epoll_token {
                CONNECTOR_TOKEN => self.progress_connector(),
                WAKEUP_TOKEN => {
                    self.oob.discard_wakeups();
                    self.had_completions = true;
                }
                FREE_NOTIFIER_TOKEN => {
                    self.resources.mr_cache.evict_freed(&mut self.resources.device)
                }
                DEVICE_TOKEN => self.resources.device.progress_control(&mut self.completions),
                peer => self.progress_oob(Rank(peer as u32)),
            }
        }
    }

    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        self.resources.device.event_fd()
    }

    fn arm(&mut self) -> WaitTimeout {
        self.progress_sends(true);
        if self.had_completions
            || self
                .busy_peers
                .iter()
                .filter_map(|peer| self.connections[peer.index()].as_ref()?.waker.as_ref())
                .any(OobWaker::is_responsive)
        {
            self.last_activity_time = Instant::now();
        }
        let timeout = match self.resources.device.event_fd() {
            Some(_) => self.resources.device.arm(&mut self.completions),
            None => wakeup::get_poll_timeout(self.last_activity_time),
        };

        if std::mem::take(&mut self.had_completions)
            || self.current_packet.is_some()
            || !(self.completions.is_empty() && self.events.is_empty())
            || self.is_draining()
        {
            return WaitTimeout::Zero;
        }
        // No event announces that a device which rejected a request would now accept it.
        let is_idle = !self.resources.take_needs_polling()
            && self.audit.is_none()
            && self.busy_peers.is_empty()
            && self.closing_peers.is_empty()
            && self.connecting_peers.is_empty();
        if is_idle { timeout } else { timeout.min(WaitTimeout::POLL_INTERVAL) }
    }

    fn wake_peer(&mut self, peer: Rank) -> bool {
        self.get_connection(peer).is_some_and(|connection| connection.can_send())
            && self.oob.send_wakeup(peer)
    }

    /// A peer closes its socket once it has read the last packet, and so all earlier ones.
    fn poll_shutdown(&mut self) -> bool {
        let peers_with_socket = self.oob.progress_shutdown();
        if self.events.is_empty() {
            for peer in peers_with_socket {
                if self.get_connection(peer).is_some_and(|connection| {
                    connection.state != State::ReadyToSend && connection.setup.is_delayed
                }) {
                    self.close_connection(
                        peer,
                        "this rank has finalized",
                        RemoteCloseState::Active,
                    );
                }
                self.with_send_queue(peer, |send_queue, _| {
                    if send_queue.last_packet == LastPacket::NotDue {
                        send_queue.last_packet = LastPacket::Due;
                    }
                });
            }
            self.progress_sends(true);
        }
        self.events.is_empty() && self.open_peers.is_empty()
    }

    fn describe_connection(&mut self, peer: Rank) -> Vec<(&'static str, String)> {
        if !self.get_connection(peer).is_some_and(|connection| connection.can_send()) {
            return Vec::new();
        }
        let DeviceResources { device, mr_cache, limits, .. } = &mut self.resources;
        let mut attributes = device.describe(peer);
        attributes.push(("registration cache", mr_cache.describe(limits)));
        attributes
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        Some(self)
    }
}

// SAFETY: a peer is reported disconnected only once its endpoint is destroyed or drained.
unsafe impl<D: Device> Rdma for RdmaTransport<D> {
    fn get_thresholds(&mut self) -> RdmaThresholds {
        let limits = &self.resources.limits;
        RdmaThresholds {
            min_rma_len: limits.min_rma_len(),
            min_registration_len: limits.min_registration_len.min(limits.min_heap_rma_len()),
        }
    }

    fn get_counters(&mut self, peer: Rank) -> DeviceCounters {
        let counters = match &self.connections[peer.index()] {
            Some(connection) => Some(DeviceCounters {
                send_window: connection.send_queue.credits.send_window() as u64,
                ..connection.send_queue.counters
            }),
            None => self.closed_counters.iter().find(|entry| entry.0 == peer).map(|entry| entry.1),
        };
        let registrations = self.resources.mr_cache.registration_count;
        DeviceCounters { registrations, ..counters.unwrap_or_default() }
    }

    fn register_memory(
        &mut self,
        peer: Rank,
        span: Span,
        access: AccessFlags,
    ) -> Option<RemoteKey> {
        // Frames are faster at this size, and thousands of pending sends then hold no registration.
        if span.len() < self.resources.limits.min_rma_len().max(1) {
            return None;
        }
        let DeviceResources { mr_cache, device, limits, .. } = &mut self.resources;
        let registration = match access {
            AccessFlags::Read => mr_cache.acquire(device, limits, span, RegionAccess::ReadOnly),
            AccessFlags::ReadWrite if limits.needs_key_per_peer => {
                mr_cache.acquire_unshared(device, limits, span, RegionAccess::RemoteWrite)
            }
            AccessFlags::ReadWrite => {
                mr_cache.acquire(device, limits, span, RegionAccess::RemoteWrite)
            }
        }?;
        if !self.send_packed_rkey(peer, registration.region.id, true) {
            self.resources.mr_cache.release(
                &mut self.resources.device,
                registration.region.id,
                span,
            );
            return None;
        }
        Some(registration.remote)
    }

    fn deregister_memory(&mut self, peer: Rank, span: Span, remote: RemoteKey) {
        let id = remote.key[1] as usize;
        self.send_packed_rkey(peer, id, false);
        self.resources.mr_cache.release(&mut self.resources.device, id, span);
    }

    fn read(
        &mut self,
        peer: Rank,
        destination: DestinationBuffer<'static>,
        source: RemoteKey,
        work_id: WorkId,
    ) -> RmaStatus {
        self.start_transfer(peer, LocalBuffer::Destination(destination), source, work_id)
    }

    unsafe fn write(
        &mut self,
        peer: Rank,
        source: SourceBuffer<'static>,
        destination: RemoteKey,
        work_id: WorkId,
    ) -> RmaStatus {
        self.start_transfer(peer, LocalBuffer::Source(source), destination, work_id)
    }
}
