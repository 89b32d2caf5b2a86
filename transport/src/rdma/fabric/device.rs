use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;

use socket2::{Socket, Type};

use super::cloexec::{parse_socket_address, with_cloexec};
use super::contexts::{Context, Contexts};
use super::endpoint::{Domain, Endpoint, MAX_QUEUE_LEN};
use super::environment::{Platform, with_default_variables};
use super::event_queue::EventQueue;
use super::fid::call;
use super::keys::Keys;
use super::library::{Library, load_library};
use super::providers;
use super::sys::*;
use super::tcp_peer::TcpPeer;
use super::write_flush::WriteFlusher;
use crate::rdma::{
    Completion, Device, Limits, Link, MAX_PACKET_LEN, MIN_PINNED_LEN, MemoryRegion, Opcode,
    RegionAccess, WorkRequest, device_error,
};
use crate::{
    Error, ErrorKind, ProviderFilter, Rank, RankContext, RdmaSettings, Result, Span, WaitTimeout,
};

/// An injected send is copied once more.
const MAX_INJECT_LEN: usize = 1 << 10;
const POLL_BATCH_LEN: usize = 16;

pub(crate) struct Fabric {
    /// Closed first, since its operations may refer to regions and contexts.
    endpoint: Endpoint,
    keys: Keys,
    /// Only on iWARP.
    write_flusher: Option<Box<WriteFlusher>>,
    send_contexts: Contexts,
    receive_contexts: Contexts,
    /// Closed last.
    _domain: Arc<Domain>,
    name: Vec<u8>,
    rank: Rank,
    node_id: String,
    /// Indexed by rank.
    peers: Vec<Option<Box<Peer>>>,
    /// Whether a failure of the whole endpoint has been reported.
    has_failed: bool,
    /// Such a failure, until the next poll reports it.
    failure: Option<Error>,
}

struct Peer {
    address: fi_addr_t,
    /// Only for a TCP provider.
    tcp: Option<TcpPeer>,
    /// Whether the next post may open a second connection, as it can with `sockets`.
    may_connect_again: bool,
}

impl Fabric {
    /// Opens the first provider that works.
    pub(crate) fn open(
        context: &RankContext,
        settings: &RdmaSettings,
        providers: ProviderFilter,
    ) -> Result<Self> {
        with_cloexec(|| Self::open_with(load_library(context.size)?, context, settings, providers))
    }

    pub(super) fn open_with(
        library: &'static Library,
        context: &RankContext,
        settings: &RdmaSettings,
        providers: ProviderFilter,
    ) -> Result<Self> {
        let mut infos = with_default_variables(&Platform::detect().list_verbs_defaults(), || {
            providers::list_providers(library, settings.provider.as_deref())
        })?;
        providers::sort_providers(&mut infos, &context.host_table, &settings.nearest);
        infos.retain(|info| {
            providers
                != if info.is_hardware() {
                    ProviderFilter::Software
                } else {
                    ProviderFilter::Hardware
                }
                && settings.domain.as_ref().is_none_or(|domain| *domain == info.domain())
        });
        providers::select_adapter(&mut infos, context, &settings.nearest);
        let mut failure = None;
        for info in infos {
            let provider = info.get_provider_name();
            // opx separates jobs by this key, and has one default for all.
            let job_id = context.job_id.get().filter(|_| provider == "opx");
            let defaults = Vec::from_iter(job_id.map(|job_id| ("FI_OPX_UUID", job_id.clone())));
            match with_default_variables(&defaults, || Endpoint::open(library, info, context.size))
                .and_then(|endpoint| Self::new(endpoint, context))
            {
                Ok(fabric) => return Ok(fabric),
                Err(cause) => {
                    failure.get_or_insert_with(|| {
                        cause.with_message(cause.kind(), format_args!("{provider}: {cause}"))
                    });
                }
            }
        }
        Err(failure.unwrap_or_else(|| {
            let kind = if providers == ProviderFilter::Hardware { "hardware provider" } else { "provider" };
            let provider = settings.provider.as_ref().map_or(String::new(), |name| format!(" {name:?}"));
            let domain = settings.domain.as_ref().map_or(String::new(), |name| format!(" on {name:?}"));
            let message = format_args!(
                "libfabric has no {kind}{provider}{domain} with reliable messages and RMA; see `fi_info -t FI_EP_RDM`"
            );
            Error::new(ErrorKind::Unavailable, message)
        }))
    }

    fn new(endpoint: Endpoint, context: &RankContext) -> Result<Self> {
        let mut fabric = Self {
            _domain: Arc::clone(&endpoint.domain),
            name: endpoint.get_name()?,
            endpoint,
            keys: Keys::default(),
            write_flusher: None,
            send_contexts: Contexts::default(),
            receive_contexts: Contexts::default(),
            peers: Rank::iter_all(context.size).map(|_| None).collect(),
            rank: context.rank,
            node_id: context.node_id.clone(),
            failure: None,
            has_failed: false,
        };
        if fabric.endpoint.info.is_iwarp() {
            let write_flusher = WriteFlusher::new(&fabric.endpoint, &mut fabric.keys)?;
            fabric.write_flusher = Some(Box::new(write_flusher));
        }
        Ok(fabric)
    }

    fn get_tcp_peer(&self, peer: Rank) -> Option<&TcpPeer> {
        self.peers[peer.index()].as_ref()?.tcp.as_ref()
    }

    /// Whether the provider accepts connections on its own thread, and may then open another.
    fn is_sockets_provider(&self) -> bool {
        self.endpoint.info.get_provider_name() == "sockets"
    }

    /// # Safety
    /// As for [`Device::post`].
    #[inline]
    unsafe fn post_one(&mut self, peer: Rank, address: fi_addr_t, request: &WorkRequest) -> isize {
        let (endpoint, start, len) =
            (self.endpoint.endpoint.as_ptr(), request.local.start().cast(), request.local.len());
        let mut descriptor = ptr::with_exposed_provenance_mut(request.lkey as usize);
        // SAFETY: the caller keeps `request.local` valid until completion. With one iovec, a
        // provider copies the descriptors on the stack during the call.
        unsafe {
            let context = self.send_contexts.prepare(request.wr_id, Some(peer));
            if request.opcode == Opcode::Send {
                return call!(
                    (*endpoint).msg,
                    send(endpoint, start, len, descriptor, address, context)
                );
            }
            let key = self.keys.resolve_rkey(peer, &request.remote);
            let message = fi_msg_rma {
                msg_iov: &iovec { iov_base: start, iov_len: len },
                desc: &mut descriptor,
                iov_count: 1,
                addr: address,
                rma_iov: &fi_rma_iov { addr: request.remote.address, len, key },
                rma_iov_count: 1,
                context,
                data: 0,
            };
            match request.opcode {
                Opcode::Read => {
                    call!((*endpoint).rma, readmsg(endpoint, &message, FI_COMPLETION.into()))
                }
                _ => call!(
                    (*endpoint).rma,
                    writemsg(endpoint, &message, (FI_COMPLETION | FI_DELIVERY_COMPLETE).into())
                ),
            }
        }
    }

    /// Handles one error entry of the completion queue.
    #[cold]
    fn poll_error(&mut self, completions: &mut VecDeque<Completion>) {
        // Later versions have added fields, which some providers write here too.
        let (queue, mut entries) =
            (self.endpoint.completion_queue.as_ptr(), [fi_cq_err_entry::default(); 2]);
        // SAFETY: `queue` is open, and `entries` has space for one entry of any version.
        if unsafe { call!((*queue).ops, readerr(queue, entries.as_mut_ptr(), 0)) } <= 0 {
            return;
        }
        let (library, number) = (self.endpoint.library, entries[0].err.abs());
        if number == FI_EOVERRUN as c_int {
            return self.fail_endpoint(number, "read the completion queue");
        }
        // An injected send has no context, though a provider may leave an invalid pointer there.
        let context = entries[0].op_context.cast::<Context>();
        let is_known =
            self.send_contexts.contains(context) || self.receive_contexts.contains(context);
        // SAFETY: `context` is one of this device's contexts, as just checked.
        let context = is_known.then(|| unsafe { &mut *context });
        let posted = context.and_then(|context| {
            std::mem::take(&mut context.is_posted).then_some((context.wr_id, context.peer))
        });
        match posted {
            Some((wr_id, Some(peer))) => {
                self.write_flusher.iter_mut().for_each(|flusher| flusher.remove_write(wr_id));
                let error = library.make_error(number, "complete a transfer");
                completions.extend([Completion::Error(Some(peer), error), Completion::Done(wr_id)]);
            }
            Some((wr_id, None)) => completions.extend([
                Completion::Received(wr_id, 0, None),
                Completion::PacketLost(library.make_error(number, "receive a packet")),
            ]),
            None => completions
                .push_back(Completion::PacketLost(library.make_error(number, "deliver a packet"))),
        }
    }

    /// Handles the errors in the event queue. They name no peer, and most follow a peer's exit.
    #[cold]
    fn poll_event_queue(&mut self, completions: &mut VecDeque<Completion>) {
        const ACTION: &str = "complete an internal operation of the provider";
        while let Some(number) =
            self.endpoint.event_queue.as_ref().and_then(|queue| queue.read_error())
        {
            match number {
                // The provider has dropped a request, whose sender would wait forever.
                ENOMEM | ENOBUFS => self.fail_endpoint(number, ACTION),
                _ => completions.push_back(Completion::PacketLost(
                    self.endpoint.library.make_error(number, ACTION),
                )),
            }
        }
    }

    /// Makes a poll report the failure of all connections, once.
    #[cold]
    fn fail_endpoint(&mut self, number: c_int, action: &str) {
        if !std::mem::replace(&mut self.has_failed, true) {
            self.failure = Some(self.endpoint.library.make_error(number, action));
        }
    }

    /// Posts a read for each write in `completions`, in place of its completion.
    #[inline(never)]
    fn flush_writes(&mut self, completions: &mut VecDeque<Completion>) {
        let Some(mut flusher) = self.write_flusher.take() else { return };
        flusher.withhold_writes(completions);
        for _ in 0..flusher.due_reads.len() {
            let Some((peer, read)) = flusher.due_reads.pop_front() else { break };
            // A peer that has been fenced or removed has failed already.
            let result = self.peers[peer.index()].is_some().then(|| {
                // SAFETY: the read's buffer belongs to `flusher`, which outlives the endpoint.
                unsafe { self.post(peer, &[read]) }
            });
            match result {
                Some(Ok(0)) => flusher.due_reads.push_back((peer, read)),
                Some(Ok(_)) => {}
                Some(Err(error)) => completions
                    .extend([Completion::Error(Some(peer), error), Completion::Done(read.wr_id)]),
                None => completions.push_back(Completion::Done(read.wr_id)),
            }
        }
        self.write_flusher = Some(flusher);
    }
}

/// Whether a post that returned `code` may succeed later. Lack of local resources is not a failure.
fn is_transient(code: c_int) -> bool {
    matches!(-code, EAGAIN | EMFILE | ENFILE | ENOMEM | ENOBUFS)
}

// SAFETY: libfabric accesses an operation's memory only until its completion, or until the endpoint
// is closed.
unsafe impl Device for Fabric {
    fn limits(&self) -> Limits {
        let info = &self.endpoint.info;
        let (_, _, transmit, receive) = info.attributes();
        let requires_pinning = info.requires_pinning();
        // ofi_rxm does not report a failed inject. Over TCP, the keepalive detects the cause.
        let can_inject = info.uses_tcp_sockets() || !info.disconnects_on_removal();
        Limits {
            name: "fabric",
            max_packet_len: MAX_PACKET_LEN.min(self.endpoint.max_send_len),
            max_inline_send: if can_inject { transmit.inject_size.min(MAX_INJECT_LEN) } else { 0 },
            max_inline_write: 0,
            // With a software provider, each completion also shows that the peer makes progress.
            max_rma_len: self.endpoint.max_rma_len.min(if requires_pinning {
                1 << 30
            } else {
                16 << 20
            }),
            reports_sender: false,
            max_receives: receive.size.min(MAX_QUEUE_LEN),
            has_shared_receive_queue: true,
            has_hardware_rma: self.endpoint.has_hardware_rma(),
            needs_local_registration: self.endpoint.uses_descriptors,
            min_registration_len: if requires_pinning { MIN_PINNED_LEN } else { 0 },
            is_fork_safe: !requires_pinning || Platform::detect().has_copy_on_fork,
            has_on_demand_paging: false,
            close_cancels_work: false,
            needs_key_per_peer: !info.can_fence(),
        }
    }

    fn get_link(&self) -> Link {
        let info = &self.endpoint.info;
        Link { rate_gbps: info.get_rate_gbps(), is_software: !info.is_hardware() }
    }

    fn describe(&self, _: Rank) -> Vec<(&'static str, String)> {
        let info = &self.endpoint.info;
        let mut attributes =
            vec![("provider", info.get_provider_name()), ("domain", info.domain())];
        attributes.extend(info.is_hardware().then(|| ("fabric", info.get_fabric_name())));
        let rate_gbps = info.get_rate_gbps();
        attributes.extend((rate_gbps > 0).then(|| ("rate", format!("{rate_gbps} Gb/s"))));
        let has_hardware_rma = self.endpoint.has_hardware_rma();
        attributes.push(("RDMA", if has_hardware_rma { "offloaded" } else { "emulated" }.into()));
        attributes
    }

    fn address(&self) -> String {
        let fi_ep_attr { protocol, protocol_version, .. } = self.endpoint.info.attributes().1;
        let provider = self
            .endpoint
            .info
            .get_provider_name()
            .replace(|character: char| !character.is_ascii_alphanumeric(), "_");
        // Endpoints of one provider reach each other only within this scope.
        let scope = match &self.endpoint.info {
            _ if provider == "shm" => &self.node_id,
            info if info.is_efa_direct() => "direct",
            info if info.is_iwarp() => "iwarp",
            _ => "",
        };
        format!("{provider}/{protocol}/{protocol_version}/{scope}")
    }

    fn is_reachable(&self, address: &str) -> bool {
        address == self.address()
    }

    fn create_endpoint(&mut self, _: Rank) -> Result<String> {
        if self.has_failed {
            return Err(Error::new(ErrorKind::System, "libfabric's endpoint has failed"));
        }
        Ok(hex::encode(&self.name))
    }

    fn connect_endpoint(&mut self, peer: Rank, endpoint_address: &str) -> Result<()> {
        let name = hex::decode(endpoint_address)
            .map_err(|cause| Error::new(ErrorKind::Protocol, cause))?;
        let address = self.endpoint.insert_address(&name)?;
        let listeners = parse_socket_address(&self.name).zip(parse_socket_address(&name));
        let tcp = listeners
            .filter(|_| self.endpoint.info.uses_tcp_sockets())
            .map(|listeners| TcpPeer::new(listeners.into(), self.rank < peer));
        let may_connect_again = self.is_sockets_provider();
        self.peers[peer.index()] = Some(Box::new(Peer { address, tcp, may_connect_again }));
        Ok(())
    }

    fn on_first_packet(&mut self, peer: Rank) {
        if self.is_sockets_provider() {
            self.get_tcp_peer(peer).into_iter().for_each(TcpPeer::adopt_all_sockets);
        }
    }

    /// TCP providers connect at the first post, which needs a file descriptor. An empty packet
    /// exposes a lack of them before any frame is accepted.
    fn poll_connect(&mut self, peer: Rank) -> Result<bool> {
        let Some(&Peer { address, tcp: Some(ref tcp), .. }) = self.peers[peer.index()].as_deref()
        else {
            return Ok(true);
        };
        farside_core::reserve_descriptor_headroom();
        if tcp.awaits_connection() {
            // A provider does not report that it has no file descriptor to accept with.
            return Socket::new(socket2::Domain::UNIX, Type::STREAM, None)
                .map(|_| false)
                .map_err(|cause| device_error("accept the provider's connection", cause));
        }
        let endpoint = self.endpoint.endpoint.as_ptr();
        // SAFETY: the endpoint is open, and no byte is read.
        let code = unsafe {
            call!((*endpoint).msg, inject(endpoint, self.name.as_ptr().cast(), 0, address))
        } as c_int;
        if code == -(FI_EAGAIN as c_int) {
            return Ok(false);
        }
        self.endpoint.library.check(code, "connect the provider's endpoint").map(|()| true)
    }

    /// The accepting side has no other way to map a provider's TCP connection to a rank.
    fn list_connections(&self, peer: Rank) -> Option<String> {
        let address = self.get_tcp_peer(peer)?.adopt_socket();
        Some(address.map_or_default(|address| address.to_string()))
    }

    fn add_peer_connections(&mut self, peer: Rank, addresses: &str) {
        if let Some(Peer { tcp: Some(tcp), .. }) = self.peers[peer.index()].as_deref_mut() {
            tcp.add_peer_addresses(addresses.split(' ').flat_map(str::parse));
        }
    }

    fn fence(&mut self, rank: Rank) -> bool {
        let (info, Some(peer)) = (&self.endpoint.info, self.peers[rank.index()].take()) else {
            return true;
        };
        peer.tcp.iter().for_each(TcpPeer::reset);
        if info.disconnects_on_removal() {
            self.endpoint.remove_address(peer.address);
        }
        info.can_fence()
    }

    /// The address stays in the address vector: most providers do not define its removal while
    /// operations are pending.
    fn destroy_endpoint(&mut self, peer: Rank) {
        self.peers[peer.index()] = None;
        self.keys.unmap_keys(&self.endpoint, |owner| owner == peer);
    }

    fn register(&mut self, span: Span, access: RegionAccess) -> Result<MemoryRegion> {
        self.keys.register(&self.endpoint, span, access)
    }

    fn deregister(&mut self, region: MemoryRegion) {
        self.keys.deregister(region);
    }

    fn pack_rkey(&self, region: &MemoryRegion, is_registered: bool) -> Option<Vec<u8>> {
        self.keys.pack_rkey(region, is_registered)
    }

    fn import_rkey(&mut self, peer: Rank, packed_rkey: &[u8]) -> Result<()> {
        self.keys.import_rkey(&self.endpoint, peer, packed_rkey)
    }

    unsafe fn post_receive(&mut self, _: Option<Rank>, slot: Span, lkey: u64, wr_id: u32) -> bool {
        const ANY_PEER: fi_addr_t = u64::MAX;
        let (endpoint, context) =
            (self.endpoint.endpoint.as_ptr(), self.receive_contexts.prepare(wr_id, None));
        let (start, descriptor) =
            (slot.start().cast(), ptr::with_exposed_provenance_mut(lkey as usize));
        // SAFETY: the caller keeps `slot` registered and writable until its completion.
        let code = unsafe {
            call!((*endpoint).msg, recv(endpoint, start, slot.len(), descriptor, ANY_PEER, context))
        } as c_int;
        match code {
            0 => self.receive_contexts.mark_posted(wr_id),
            _ if is_transient(code) => {}
            _ => self.fail_endpoint(-code, "post a receive"),
        }
        code == 0
    }

    #[inline]
    fn inject(&mut self, rank: Rank, packet: &[u8]) -> bool {
        let Some(&Peer { address, may_connect_again: false, .. }) =
            self.peers[rank.index()].as_deref()
        else {
            return false;
        };
        let (endpoint, start) = (self.endpoint.endpoint.as_ptr(), packet.as_ptr().cast());
        // SAFETY: the endpoint is open, and the call copies `packet`.
        unsafe { call!((*endpoint).msg, inject(endpoint, start, packet.len(), address)) == 0 }
    }

    unsafe fn post(&mut self, rank: Rank, requests: &[WorkRequest]) -> Result<usize> {
        let address =
            self.peers[rank.index()].as_ref().expect("`connect_endpoint` was called").address;
        let mut posted = 0;
        for request in requests {
            // SAFETY: the caller keeps each request's buffer valid until its completion.
            match unsafe { self.post_one(rank, address, request) } as c_int {
                0 => {
                    self.send_contexts.mark_posted(request.wr_id);
                    posted += 1;
                }
                code if is_transient(code) || posted > 0 => break,
                code => return Err(self.endpoint.library.make_error(-code, "post a transfer")),
            }
        }
        if let Some(flusher) = &mut self.write_flusher {
            flusher.add_writes(rank, &requests[..posted]);
        }
        if let Some(peer) = &mut self.peers[rank.index()]
            && posted > 0
            && std::mem::take(&mut peer.may_connect_again)
        {
            peer.tcp.iter().for_each(TcpPeer::adopt_all_sockets);
        }
        Ok(posted)
    }

    #[inline]
    fn poll(&mut self, completions: &mut VecDeque<Completion>) -> bool {
        let queue = self.endpoint.completion_queue.as_ptr();
        let mut batch = [MaybeUninit::<fi_cq_msg_entry>::uninit(); POLL_BATCH_LEN];
        // SAFETY: `batch` has space for `POLL_BATCH_LEN` entries of the queue's format.
        let read =
            unsafe { call!((*queue).ops, read(queue, batch.as_mut_ptr().cast(), POLL_BATCH_LEN)) }
                as c_int;
        match read {
            count @ 0.. => completions.extend(batch[..count as usize].iter().filter_map(|entry| {
                // SAFETY: the provider has set `op_context` to null or a posted `Context`, and
                // `len` for a receive.
                unsafe {
                    let context = (*entry.as_ptr()).op_context.cast::<Context>().as_mut()?;
                    context.is_posted = false;
                    Some(match context.peer {
                        None => {
                            Completion::Received(context.wr_id, (*entry.as_ptr()).len as u32, None)
                        }
                        Some(_) => Completion::Done(context.wr_id),
                    })
                }
            })),
            code if code == -(FI_EAGAIN as c_int) || code == -EINTR => {}
            code if code == -(FI_EAVAIL as c_int) => self.poll_error(completions),
            code => self.fail_endpoint(-code, "read the completion queue"),
        }
        if self.write_flusher.is_some() {
            self.flush_writes(completions);
        }
        if self.endpoint.event_queue.as_mut().is_some_and(EventQueue::count_poll) {
            self.poll_event_queue(completions);
        }
        if self.has_failed {
            completions.extend(self.failure.take().map(|error| Completion::Error(None, error)));
        }
        read < POLL_BATCH_LEN as c_int
    }

    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        self.endpoint.event_fd()
    }

    fn arm(&mut self, completions: &mut VecDeque<Completion>) -> WaitTimeout {
        let has_due_reads =
            self.write_flusher.as_ref().is_some_and(|flusher| !flusher.due_reads.is_empty());
        let timeout = self.endpoint.arm();
        // The provider writes events only during calls on the completion queue.
        self.poll_event_queue(completions);
        match self.has_failed {
            true => WaitTimeout::POLL_INTERVAL,
            false if has_due_reads => timeout.min(WaitTimeout::POLL_INTERVAL),
            false => timeout,
        }
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        self.keys.unmap_keys(&self.endpoint, |_| true);
        // An endpoint cannot be closed while regions are bound to it.
        if self.endpoint.info.has_mr_mode(FI_MR_ENDPOINT) {
            self.keys = Keys::default();
        }
    }
}
