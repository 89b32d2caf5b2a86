//! An open endpoint, with the objects that it needs.

use std::os::fd::{BorrowedFd, RawFd};
use std::ptr;
use std::sync::Arc;

use super::event_queue::EventQueue;
use super::extensions::*;
use super::fid::{Fid, call};
use super::library::Library;
use super::providers::Info;
use super::sys::*;
use crate::{Result, WaitTimeout};

/// Bounds the length of the transmit and the receive queue, which opx reports as `SIZE_MAX`.
pub(super) const MAX_QUEUE_LEN: usize = 1 << 16;

/// The fields are dropped in order, each object before its parents.
pub(super) struct Endpoint {
    pub(super) endpoint: Fid<fid_ep>,
    pub(super) completion_queue: Fid<fid_cq>,
    pub(super) event_queue: Option<EventQueue>,
    address_vector: Fid<fid_av>,
    pub(super) domain: Arc<Domain>,
    pub(super) info: Info,
    pub(super) library: &'static Library,
    /// The wait object of the completion queue, if the provider has one.
    wait_fd: Option<RawFd>,
    /// Whether an RDMA read or write needs a local descriptor, or is faster with one.
    pub(super) uses_descriptors: bool,
    /// The longest send, and the longest RDMA read or write.
    pub(super) max_send_len: usize,
    pub(super) max_rma_len: usize,
}

pub(super) struct Domain {
    pub(super) domain: Fid<fid_domain>,
    fabric: Fid<fid_fabric>,
}

// SAFETY: the `Arc` only extends the domain's lifetime; all calls come through one `Fabric`.
unsafe impl Sync for Domain {}

impl Endpoint {
    pub(super) fn open(library: &'static Library, info: Info, rank_count: usize) -> Result<Self> {
        let (raw, null, provider) = (info.as_ptr(), ptr::null_mut(), info.get_provider_name());
        let (domain_attributes, endpoint_attributes, transmit, receive) = info.attributes();
        // SAFETY: each object is opened from parents that are open, and begins with a `fid`.
        unsafe {
            let fabric = Fid::open(library, "open the fabric", |object| {
                (library.fi_fabric)((*raw).fabric_attr, object, null)
            })?;
            let domain = Fid::open(library, "open the domain", |object| {
                call!((*fabric.as_ptr()).ops, domain(fabric.as_ptr(), raw, object, null))
            })?;
            let uses_descriptors = info.has_mr_mode(FI_MR_LOCAL)
                || (provider == "cxi" && enable_cxi_descriptors(&domain));
            let event_queue =
                (provider == "efa").then(|| EventQueue::open(library, &fabric)).transpose()?;
            let ops = (*domain.as_ptr()).ops;
            let mut attributes = fi_av_attr {
                type_: domain_attributes.av_type,
                count: rank_count,
                ..Default::default()
            };
            let address_vector = Fid::open(library, "create an address vector", |object| {
                call!(ops, av_open(domain.as_ptr(), &mut attributes, object, null))
            })?;
            let open_queue = |wait_obj| {
                let size = transmit.size.min(MAX_QUEUE_LEN) + receive.size.min(MAX_QUEUE_LEN);
                let format = FI_CQ_FORMAT_MSG;
                let mut attributes = fi_cq_attr { size, format, wait_obj, ..Default::default() };
                Fid::open(library, "create a completion queue", |object| {
                    call!(ops, cq_open(domain.as_ptr(), &mut attributes, object, null))
                })
            };
            let mut fd: c_int = -1;
            // Software providers are 20% slower with a wait object, and some keep it readable.
            let waitable = info
                .requires_pinning()
                .then(|| open_queue(FI_WAIT_FD).ok())
                .flatten()
                .filter(|object| object.control(FI_GETWAIT, &mut fd) == 0);
            let wait_fd = waitable.is_some().then_some(fd);
            let completion_queue = waitable.map_or_else(|| open_queue(FI_WAIT_NONE), Ok)?;
            let endpoint = Fid::open(library, "create an endpoint", |object| {
                call!(ops, endpoint(domain.as_ptr(), raw, object, null))
            })?;
            library.check(endpoint.bind(&address_vector, 0), "bind the address vector")?;
            library.check(
                endpoint.bind(&completion_queue, FI_TRANSMIT | FI_RECV),
                "bind the completion queue",
            )?;
            if let Some(event_queue) = &event_queue {
                library.check(endpoint.bind(&event_queue.queue, 0), "bind the event queue")?;
            }
            library.check(endpoint.enable(), "enable the endpoint")?;
            // The `max_msg_size` of efa-direct is that of an RDMA read, and a send is one packet.
            let get_max_len = |option| match info.is_efa_direct() {
                true => get_option(&endpoint, option)
                    .ok_or_else(|| library.make_error(ENOPROTOOPT, "read a maximum size")),
                false => Ok(endpoint_attributes.max_msg_size),
            };
            Ok(Self {
                max_send_len: get_max_len(FI_OPT_MAX_MSG_SIZE)?,
                max_rma_len: get_max_len(FI_OPT_MAX_RMA_SIZE)?,
                endpoint,
                completion_queue,
                event_queue,
                address_vector,
                domain: Arc::new(Domain { domain, fabric }),
                info,
                library,
                wait_fd,
                uses_descriptors,
            })
        }
    }

    /// Whether RDMA reads and writes bypass the peer's CPU.
    pub(super) fn has_hardware_rma(&self) -> bool {
        match self.info.get_provider_name().as_str() {
            // Before 1.18 it has no such options, and emulates both by default.
            "efa" => [FI_OPT_EFA_EMULATED_READ, FI_OPT_EFA_EMULATED_WRITE]
                .into_iter()
                .all(|option| get_option(&self.endpoint, option) == Some(0u8)),
            "opx" | "psm2" | "psm3" => false,
            _ => self.info.requires_pinning(),
        }
    }

    pub(super) fn get_name(&self) -> Result<Vec<u8>> {
        let (mut name, mut len) = (vec![0u8; 1024], 1024);
        // SAFETY: the endpoint is open, and `name` has `len` bytes.
        let code = unsafe {
            call!(
                (*self.endpoint.as_ptr()).cm,
                getname(self.endpoint.as_fid(), name.as_mut_ptr().cast(), &mut len)
            )
        };
        name.truncate(len);
        self.library.check(code, "read the endpoint's address").map(|()| name)
    }

    /// Inserts the `name` of another endpoint of this provider into the address vector.
    pub(super) fn insert_address(&self, name: &[u8]) -> Result<fi_addr_t> {
        // The provider derives the length from the address format. Aligned zero padding keeps it in
        // bounds if `name` is too short.
        let mut padded = vec![0u64; name.len() / 8 + 128];
        bytemuck::cast_slice_mut(&mut padded)[..name.len()].copy_from_slice(name);
        let (address_vector, mut address) = (self.address_vector.as_ptr(), 0);
        // SAFETY: `padded` holds one name, and `address` has space for one result.
        let inserted = unsafe {
            call!(
                (*address_vector).ops,
                insert(address_vector, padded.as_ptr().cast(), 1, &mut address, 0, ptr::null_mut())
            )
        };
        let code = if inserted == 0 { -EADDRNOTAVAIL } else { inserted };
        self.library
            .check(code, "insert the peer's address into the address vector")
            .map(|()| address)
    }

    /// Removes a result of `insert_address`. Nothing may be posted to `address` afterwards.
    pub(super) fn remove_address(&self, mut address: fi_addr_t) {
        let address_vector = self.address_vector.as_ptr();
        // SAFETY: the address vector is open, and `address` is one entry.
        unsafe { call!((*address_vector).ops, remove(address_vector, &mut address, 1, 0)) };
    }

    pub(super) fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the completion queue owns `fd`, and lives as long as `self`.
        self.wait_fd.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) })
    }

    pub(super) fn arm(&self) -> WaitTimeout {
        let (fabric, mut queue) = (self.domain.fabric.as_ptr(), self.completion_queue.as_fid());
        // SAFETY: the fabric and the completion queue are open.
        match unsafe { call!((*fabric).ops, trywait(fabric, &mut queue, 1)) } {
            0 => WaitTimeout::Infinite,
            code if code == -(FI_EAGAIN as c_int) => WaitTimeout::Zero,
            _ => WaitTimeout::POLL_INTERVAL,
        }
    }
}
