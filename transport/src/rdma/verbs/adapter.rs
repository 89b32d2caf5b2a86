//! An open port, and the objects that all of its queue pairs share.

use std::os::fd::BorrowedFd;

use farside_core::dlopen::c_str_to_string;
use memmap2::{MmapMut, MmapRaw};
use rustix::io::ioctl_fionbio;
use slab::Slab;

use super::completion_queue::CompletionQueue;
use super::discovery::{self, Port};
use super::extended;
use super::library::{Library, Owned};
use super::partition::Pkey;
use super::path::PathSettings;
use super::queue_pair::{QueuePair, SEND_QUEUE_DEPTH};
use super::sys::*;
use crate::rdma::receive_queue::{MAX_RECEIVES_PER_PEER, MAX_SHARED_RECEIVES};
use crate::rdma::{MemoryRegion, Opcode, RegionAccess, WorkRequest};
use crate::{Context, Error, ErrorKind, Rank, RemoteKey, Result, Span};

/// With this much inline data, a send fills a 256-byte work queue entry on ConnectX.
const MAX_INLINE_LEN: u32 = 220;
/// ConnectX adds one entry to a completion queue, rounds up to a power of two, and pins 64 bytes for
/// each. So these sends and the shared receives pin 256 KiB.
const MAX_SENDS: usize = 4095 - MAX_SHARED_RECEIVES;
/// Without a shared receive queue, the completion queue grows with the job, up to 1 MiB.
const MAX_UNSHARED_RECEIVES: usize = 16_383 - MAX_SENDS;
/// The reads and writes on a port that carries no packets. That pins 64 KiB.
const MAX_RMA_ONLY_SENDS: usize = 1023;

/// What an adapter's queue pairs carry.
#[derive(Clone, Copy)]
pub(super) enum Traffic {
    /// Packets, reads and writes, in a job of this size.
    All {
        rank_count: usize,
    },
    RmaOnly,
}

/// Where an adapter's receives are posted.
pub(super) enum ReceiveQueue {
    Shared(Owned<ibv_srq>),
    PerQueuePair,
    None,
}

/// An asynchronous event that must be handled.
pub(super) enum AsyncEvent {
    /// The connection to one peer has failed, or with `None` all of them.
    Failure(Option<Rank>, Error),
    /// The queue pair for this peer takes no more entries from the shared receive queue.
    LastReceiveCompleted(Rank),
}

/// The fields are dropped in order, each object before its parents.
pub(super) struct Adapter {
    regions: Slab<Owned<ibv_mr>>,
    /// One registered page: the local buffer of reads whose data is discarded, and their source.
    scratch_page: MmapRaw,
    scratch_region: MemoryRegion,
    pub(super) receive_queue: ReceiveQueue,
    pub(super) completion_queue: CompletionQueue,
    pub(super) domain: Owned<ibv_pd>,
    context: Owned<ibv_context>,
    pub(super) library: &'static Library,
    pub(super) port: Port,
    pub(super) pkeys: Vec<Pkey>,
    pub(super) settings: PathSettings,
    pub(super) attributes: ibv_device_attr,
    /// The provider's entry points for the data path.
    pub(super) ops: ibv_context_ops,
    pub(super) max_inline_len: u32,
    pub(super) has_on_demand_paging: bool,
    /// The capacity of the completion queue for receives, and for all other work requests.
    pub(super) max_receives: usize,
    pub(super) max_sends: usize,
}

impl Adapter {
    pub(super) fn open(
        library: &'static Library,
        port: &Port,
        settings: PathSettings,
        traffic: Traffic,
    ) -> Result<Self> {
        let context = discovery::open_device(library, &port.device)?;
        let attributes = discovery::query_device(library, &context)?;
        let pkeys = discovery::query_pkeys(library, &context, port, settings.pkey)?;
        // SAFETY: the context is open, and the domain is paired with its destructor.
        let (domain, ops) = unsafe {
            let domain = (library.ibv_alloc_pd)(context.as_ptr());
            let domain = Owned::new(domain, library.ibv_dealloc_pd, "create a protection domain")?;
            (domain, (*context.as_ptr()).ops)
        };
        let max_entries = attributes.max_cqe as usize;
        let (receive_queue, max_receives, max_sends) = match traffic {
            Traffic::RmaOnly => (ReceiveQueue::None, 0, MAX_RMA_ONLY_SENDS),
            Traffic::All { rank_count } => {
                let max_sends = (rank_count * SEND_QUEUE_DEPTH).min(MAX_SENDS);
                let shared_count =
                    MAX_SHARED_RECEIVES.min(attributes.max_srq_wr as usize).min(max_entries / 2);
                match create_shared_receive_queue(library, &domain, shared_count)? {
                    Some(queue) => (ReceiveQueue::Shared(queue), shared_count, max_sends),
                    None => {
                        let count = (rank_count * MAX_RECEIVES_PER_PEER)
                            .min(MAX_UNSHARED_RECEIVES)
                            .min(max_entries / 4 * 3);
                        (ReceiveQueue::PerQueuePair, count, max_sends)
                    }
                }
            }
        };
        let max_sends = max_sends.min(max_entries - max_receives);
        let completion_queue =
            CompletionQueue::create(library, &context, max_receives + max_sends)?;
        let mut adapter = Self {
            regions: Slab::new(),
            scratch_page: MmapMut::map_anon(1).context("map a page")?.into(),
            scratch_region: MemoryRegion { id: 0, lkey: 0, remote: RemoteKey::NONE },
            receive_queue,
            completion_queue,
            domain,
            has_on_demand_paging: extended::has_on_demand_paging(&context),
            context,
            library,
            port: port.clone(),
            pkeys,
            settings,
            attributes,
            ops,
            max_inline_len: 0,
            max_receives,
            max_sends,
        };
        ioctl_fionbio(adapter.async_event_fd(), true)
            .context("set O_NONBLOCK on a verbs context")?;
        adapter.scratch_region =
            adapter.register(adapter.get_scratch(), RegionAccess::RemoteRead)?;
        if let Traffic::All { .. } = traffic {
            adapter.max_inline_len = adapter.find_max_inline_len()?;
        }
        Ok(adapter)
    }

    pub(super) fn has_shared_receive_queue(&self) -> bool {
        matches!(self.receive_queue, ReceiveQueue::Shared(_))
    }

    /// Verbs has no query for the inline limit. Some providers reduce a request that is too large,
    /// and for those that reject it this bisects.
    fn find_max_inline_len(&self) -> Result<u32> {
        let try_create =
            |len| QueuePair::create(self, Rank(0), len).map(|created| created.max_inline_len);
        let requested_len = if self.port.ignores_inline_flag { 0 } else { MAX_INLINE_LEN };
        if let Ok(granted_len) = try_create(requested_len) {
            return Ok(granted_len);
        }
        try_create(0)?;
        let (mut accepted, mut rejected) = (0, requested_len);
        while rejected - accepted > 1 {
            let len = accepted.midpoint(rejected);
            *(if try_create(len).is_ok() { &mut accepted } else { &mut rejected }) = len;
        }
        try_create(accepted)
    }

    pub(super) fn register(&mut self, span: Span, access: RegionAccess) -> Result<MemoryRegion> {
        let rights = match access {
            RegionAccess::Local | RegionAccess::OnDemandLocal => IBV_ACCESS_LOCAL_WRITE,
            RegionAccess::ReadOnly | RegionAccess::OnDemandReadOnly => IBV_ACCESS_REMOTE_READ,
            RegionAccess::RemoteRead => IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ,
            RegionAccess::RemoteWrite => {
                IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE
            }
        };
        // `ibv_reg_mr_iova2` drops `IBV_ACCESS_RELAXED_ORDERING` where the kernel does not know it.
        let flags = rights
            | (u32::from(access != RegionAccess::RemoteWrite) * IBV_ACCESS_RELAXED_ORDERING)
            | (u32::from(is_on_demand(access)) * IBV_ACCESS_ON_DEMAND);
        let (id, address, len) = (self.regions.vacant_key(), span.address(), span.len());
        // SAFETY: the kernel checks the range, and a region's keys never change.
        let ibv_mr { lkey, rkey, .. } = unsafe {
            let (domain, start) = (self.domain.as_ptr(), span.start().cast());
            let region = (self.library.ibv_reg_mr_iova2)(domain, start, len, address, flags);
            let action = format_args!("register {len} bytes with {}", self.port.device);
            self.regions.insert(Owned::new(region, self.library.ibv_dereg_mr, action)?);
            *region
        };
        if is_on_demand(access) {
            let is_writable = rights & IBV_ACCESS_LOCAL_WRITE != 0;
            extended::prefetch_region(&self.context, &self.domain, span, lkey, is_writable);
        }
        let remote = RemoteKey { address, key: [rkey.into(), id as u64] };
        Ok(MemoryRegion { id, lkey: lkey.into(), remote })
    }

    pub(super) fn deregister(&mut self, region_id: usize) {
        self.regions.remove(region_id);
    }

    fn get_scratch(&self) -> Span {
        Span::new(self.scratch_page.as_mut_ptr(), 1)
    }

    /// The key of a byte that a peer may read, to test its path to this port.
    pub(super) fn get_scratch_key(&self) -> RemoteKey {
        self.scratch_region.remote
    }

    /// An RDMA read of the byte at `remote`, whose data is discarded. Its local buffer is valid as
    /// long as the adapter.
    #[inline]
    pub(super) fn create_scratch_read(&self, remote: RemoteKey, wr_id: u32) -> WorkRequest {
        let (local, lkey) = (self.get_scratch(), self.scratch_region.lkey);
        WorkRequest { opcode: Opcode::Read, local, lkey, remote, inline: false, wr_id }
    }

    /// Readable while there is an asynchronous event.
    pub(super) fn async_event_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context owns the descriptor.
        unsafe { BorrowedFd::borrow_raw((*self.context.as_ptr()).async_fd) }
    }

    /// A port that goes down fails no connection: it may be back before the retries are exhausted.
    pub(super) fn read_async_event(&self) -> Option<AsyncEvent> {
        let mut event = ibv_async_event::default();
        // SAFETY: `event_type` selects the member of `element`, which is read before the event is
        // acknowledged. `ibv_event_type_str` returns a static string.
        unsafe {
            while (self.library.ibv_get_async_event)(self.context.as_ptr(), &mut event) == 0 {
                let get_peer = || Rank((*event.element.qp).qp_context.addr() as u32);
                let create_error = || {
                    let description = (self.library.ibv_event_type_str)(event.event_type);
                    self.create_error(&c_str_to_string(description))
                };
                let result = match event.event_type {
                    IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                        Some(AsyncEvent::Failure(Some(get_peer()), create_error()))
                    }
                    IBV_EVENT_DEVICE_FATAL | IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR => {
                        Some(AsyncEvent::Failure(None, create_error()))
                    }
                    IBV_EVENT_QP_LAST_WQE_REACHED => {
                        Some(AsyncEvent::LastReceiveCompleted(get_peer()))
                    }
                    _ => None,
                };
                (self.library.ibv_ack_async_event)(&mut event);
                if result.is_some() {
                    return result;
                }
            }
        }
        None
    }

    pub(super) fn create_error(&self, description: &str) -> Error {
        Error::new(ErrorKind::System, format_args!("{} reports: {description}", self.port.device))
    }

    #[cold]
    pub(super) fn create_status_error(&self, status: ibv_wc_status) -> Error {
        // SAFETY: `ibv_wc_status_str` returns a static string for any value.
        self.create_error(&unsafe { c_str_to_string((self.library.ibv_wc_status_str)(status)) })
    }
}

pub(super) fn is_on_demand(access: RegionAccess) -> bool {
    matches!(access, RegionAccess::OnDemandReadOnly | RegionAccess::OnDemandLocal)
}

/// Returns `None` if the device or its provider has no shared receive queues.
fn create_shared_receive_queue(
    library: &Library,
    domain: &Owned<ibv_pd>,
    capacity: usize,
) -> Result<Option<Owned<ibv_srq>>> {
    if capacity == 0 {
        return Ok(None);
    }
    let mut attributes = ibv_srq_init_attr::default();
    (attributes.attr.max_wr, attributes.attr.max_sge) = (capacity as u32, 1);
    // SAFETY: the domain is open, and the queue is paired with its destructor.
    let created = unsafe {
        let queue = (library.ibv_create_srq)(domain.as_ptr(), &mut attributes);
        Owned::new(queue, library.ibv_destroy_srq, "create a shared receive queue")
    };
    match created {
        Err(error) if matches!(error.raw_os_error(), Some(EOPNOTSUPP | ENOSYS)) => Ok(None),
        created => created.map(Some),
    }
}
