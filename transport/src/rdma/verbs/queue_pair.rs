//! A reliable connection to one peer, and its send queue.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::ptr;

use farside_core::generate_random_bytes;

use super::adapter::{Adapter, ReceiveQueue};
use super::library::{Owned, check_errno};
use super::path::{EndpointAddress, Path};
use super::sys::*;
use crate::rdma::receive_queue::MAX_RECEIVES_PER_PEER;
use crate::rdma::{Completion, Opcode, WorkRequest};
use crate::{Error, Rank, Result};

pub(super) const SEND_QUEUE_DEPTH: usize = 128;
/// The longest chain, and the longest run of requests without a signaled one.
const MAX_CHAIN_LEN: usize = 32;
/// A receiver with no posted slot makes the sender retry after 0.12 ms, without limit.
const RNR_TIMER: u8 = 7;
const RNR_RETRIES: u8 = 7;

pub(super) struct QueuePair {
    queue_pair: Owned<ibv_qp>,
    peer: Rank,
    initial_psn: u32,
    /// The inline limit that the provider has granted, which may be less than was requested.
    pub(super) max_inline_len: u32,
    /// The last state that was set, so that a retry of `connect` resumes there, or `IBV_QPS_ERR`
    /// after a failure.
    state: ibv_qp_state,
    /// Set by `connect`.
    path: Option<Path>,
    /// The requests that are not known to have completed, in order.
    posted: VecDeque<Posted>,
    unsignaled_count: usize,
    /// Whether it may hold an entry of the shared receive queue that has no completion yet.
    pub(super) may_hold_receive: bool,
}

struct Posted {
    /// `None` for an injected send or a flush, whose completion is not reported.
    wr_id: Option<u32>,
    is_signaled: bool,
}

impl QueuePair {
    pub(super) fn create(adapter: &Adapter, peer: Rank, max_inline_len: u32) -> Result<Self> {
        let (srq, max_receives) = match &adapter.receive_queue {
            ReceiveQueue::Shared(queue) => (queue.as_ptr(), 0),
            ReceiveQueue::PerQueuePair => (ptr::null_mut(), MAX_RECEIVES_PER_PEER as u32),
            // Some providers reject an empty receive queue.
            ReceiveQueue::None => (ptr::null_mut(), 1),
        };
        let mut attributes = ibv_qp_init_attr {
            qp_context: ptr::without_provenance_mut(peer.index()),
            send_cq: adapter.completion_queue.as_ptr(),
            recv_cq: adapter.completion_queue.as_ptr(),
            srq,
            cap: ibv_qp_cap {
                max_send_wr: SEND_QUEUE_DEPTH as u32,
                max_recv_wr: max_receives,
                max_send_sge: 1,
                max_recv_sge: max_receives.min(1),
                max_inline_data: max_inline_len,
            },
            qp_type: IBV_QPT_RC,
            sq_sig_all: 0,
        };
        // SAFETY: the adapter's objects are open.
        let created = unsafe {
            let queue_pair =
                (adapter.library.ibv_create_qp)(adapter.domain.as_ptr(), &mut attributes);
            let action = format_args!("create a queue pair on {}", adapter.port.device);
            Owned::new(queue_pair, adapter.library.ibv_destroy_qp, action)
        };
        Ok(Self {
            queue_pair: created.map_err(|error| append_limit_hint(error, adapter))?,
            peer,
            // Random, so that a late packet for an earlier queue pair with this number is rejected.
            initial_psn: u32::from_ne_bytes(generate_random_bytes()?) >> 8,
            max_inline_len: attributes.cap.max_inline_data.min(max_inline_len),
            state: IBV_QPS_RESET,
            path: None,
            posted: VecDeque::new(),
            unsignaled_count: 0,
            may_hold_receive: false,
        })
    }

    pub(super) fn qp_num(&self) -> u32 {
        // SAFETY: the queue pair is open, and its number never changes.
        unsafe { (*self.queue_pair.as_ptr()).qp_num }
    }

    pub(super) fn get_path(&self) -> Option<&Path> {
        self.path.as_ref()
    }

    pub(super) fn get_address(&self, adapter: &Adapter) -> EndpointAddress {
        EndpointAddress {
            qp_num: self.qp_num(),
            initial_psn: self.initial_psn,
            lid: adapter.port.attributes.lid,
            mtu: adapter.settings.get_mtu(&adapter.port),
            needs_grh: adapter.port.needs_grh(),
            max_reads: saturate_to_u8(adapter.attributes.max_qp_rd_atom),
            pkeys: adapter.pkeys.iter().map(|pkey| pkey.value).collect(),
            gids: adapter.port.gids.clone(),
        }
    }

    pub(super) fn connect(&mut self, adapter: &Adapter, remote: &EndpointAddress) -> Result<()> {
        let Adapter { port, pkeys, settings, .. } = adapter;
        let path = *self.path.insert(Path::select(port, pkeys, settings, remote)?);
        let max_reads = saturate_to_u8(adapter.attributes.max_qp_init_rd_atom);
        let attributes = ibv_qp_attr {
            port_num: port.number,
            pkey_index: path.pkey.index,
            qp_access_flags: IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
            ah_attr: path.address_vector,
            path_mtu: path.mtu,
            dest_qp_num: remote.qp_num,
            rq_psn: remote.initial_psn,
            sq_psn: self.initial_psn,
            max_dest_rd_atomic: saturate_to_u8(adapter.attributes.max_qp_rd_atom),
            max_rd_atomic: max_reads.min(remote.max_reads),
            min_rnr_timer: RNR_TIMER,
            rnr_retry: RNR_RETRIES,
            timeout: settings.retries.ack_timeout,
            retry_cnt: settings.retries.count,
            ..Default::default()
        };
        let rtr_mask = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        let rts_mask = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        for (qp_state, mask) in [
            (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
            (IBV_QPS_RTR, rtr_mask | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
            (IBV_QPS_RTS, rts_mask | IBV_QP_MAX_QP_RD_ATOMIC),
        ] {
            if qp_state > self.state {
                let code = self.modify(adapter, ibv_qp_attr { qp_state, ..attributes }, mask);
                check_errno(code, format_args!("connect {port} to {path}"))?;
            }
        }
        self.may_hold_receive = adapter.has_shared_receive_queue();
        Ok(())
    }

    /// Sets `attributes.qp_state` and the attributes in `mask`. Returns 0 or an error number.
    fn modify(&mut self, adapter: &Adapter, mut attributes: ibv_qp_attr, mask: c_uint) -> c_int {
        let (queue_pair, state) = (self.queue_pair.as_ptr(), attributes.qp_state);
        // SAFETY: the queue pair is open.
        let code = unsafe {
            (adapter.library.ibv_modify_qp)(queue_pair, &mut attributes, IBV_QP_STATE | mask)
        };
        if code == 0 {
            self.state = state;
        }
        code
    }

    /// Moves to the error state, which completes all requests. Returns whether that succeeded.
    pub(super) fn set_error_state(&mut self, adapter: &Adapter) -> bool {
        self.modify(adapter, ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() }, 0) == 0
    }

    /// Records that the device has moved the queue pair to the error state.
    pub(super) fn mark_failed(&mut self) {
        self.state = IBV_QPS_ERR;
    }

    /// Posts `request` to the queue pair's own receive queue. Returns whether it was accepted. A
    /// failed queue pair discards it: its immediate completion would only get it posted again.
    ///
    /// # Safety
    /// The buffer of `request` must stay registered and writable until its completion.
    pub(super) unsafe fn post_receive(&self, adapter: &Adapter, request: &mut ibv_recv_wr) -> bool {
        let post = adapter.ops.post_recv.expect("providers have `post_recv`");
        // SAFETY: the queue pair is open, and the caller keeps the buffer valid.
        self.state == IBV_QPS_ERR
            || unsafe { post(self.queue_pair.as_ptr(), request, &mut ptr::null_mut()) } == 0
    }

    /// The number of requests that are not known to have completed.
    pub(super) fn len(&self) -> usize {
        self.posted.len()
    }

    /// Posts an unsignaled inline send, unless a signaled request is due.
    #[inline]
    pub(super) fn inject(&mut self, adapter: &Adapter, packet: &[u8]) -> bool {
        if self.unsignaled_count + 1 >= MAX_CHAIN_LEN || self.posted.len() + 1 >= SEND_QUEUE_DEPTH {
            return false;
        }
        let mut segment = ibv_sge {
            addr: packet.as_ptr().expose_provenance() as u64,
            length: packet.len() as u32,
            lkey: 0,
        };
        let mut request = self.build_request(&mut segment, IBV_WR_SEND, IBV_SEND_INLINE);
        // SAFETY: `request` is on the stack, and the call copies `packet` inline.
        let posted = unsafe { self.post_send(adapter, &mut request) } == 0;
        if posted {
            self.unsignaled_count += 1;
            self.posted.push_back(Posted { wr_id: None, is_signaled: false });
        }
        posted
    }

    #[inline]
    fn build_request(
        &self,
        segment: *mut ibv_sge,
        opcode: ibv_wr_opcode,
        flags: u32,
    ) -> ibv_send_wr {
        let (wr_id, sg_list) = (self.peer.0.into(), segment);
        ibv_send_wr { wr_id, sg_list, num_sge: 1, opcode, send_flags: flags, ..Default::default() }
    }

    /// # Safety
    /// `chain` must be readable during the call, and its buffers valid until they complete.
    #[inline]
    unsafe fn post_send(&self, adapter: &Adapter, chain: *mut ibv_send_wr) -> c_int {
        let post = adapter.ops.post_send.expect("providers have `post_send`");
        // SAFETY: the queue pair is open, and the caller keeps `chain` and its buffers valid.
        unsafe { post(self.queue_pair.as_ptr(), chain, &mut ptr::null_mut()) }
    }

    /// Posts a prefix of `requests` as one chain of at most `capacity` entries, and returns the
    /// prefix's length. Only the last entry is signaled.
    ///
    /// Hardware acknowledges a write before its data has crossed the target's PCIe bus, so another
    /// adapter or a CPU could still read the old bytes. A read cannot pass earlier writes, so the
    /// chain ends with a one-byte read of its last write: the *flush*.
    ///
    /// # Safety
    /// As for [`Device::post`](crate::rdma::Device::post).
    #[inline]
    pub(super) unsafe fn post(
        &mut self,
        adapter: &Adapter,
        requests: &[WorkRequest],
        capacity: usize,
    ) -> Result<usize> {
        // One entry is kept for the flush.
        let capacity = capacity.min(SEND_QUEUE_DEPTH - self.posted.len()).saturating_sub(1);
        let requests = &requests[..requests.len().min(MAX_CHAIN_LEN).min(capacity)];
        if requests.is_empty() {
            return Ok(0);
        }
        let last_write = requests.iter().rfind(|work| work.opcode == Opcode::Write);
        let flush = last_write.filter(|_| !adapter.port.is_software).map(|write| {
            adapter.create_scratch_read(write.remote.offset(write.local.len() - 1), write.wr_id)
        });
        let mut chain = [MaybeUninit::<(ibv_send_wr, ibv_sge)>::uninit(); MAX_CHAIN_LEN + 1];
        let mut next: *mut ibv_send_wr = ptr::null_mut();
        for (work, entry) in requests.iter().chain(&flush).rev().zip(&mut chain) {
            let (addr, length) = (work.local.address(), work.local.len() as u32);
            let (request, segment) =
                entry.write((Default::default(), ibv_sge { addr, length, lkey: work.lkey as u32 }));
            let opcode = match work.opcode {
                Opcode::Send => IBV_WR_SEND,
                Opcode::Read => IBV_WR_RDMA_READ,
                Opcode::Write => IBV_WR_RDMA_WRITE,
            };
            let flags = (u32::from(work.inline) * IBV_SEND_INLINE)
                | (u32::from(next.is_null()) * IBV_SEND_SIGNALED);
            *request = ibv_send_wr { next, ..self.build_request(segment, opcode, flags) };
            request.wr.rdma.remote_addr = work.remote.address;
            request.wr.rdma.rkey = work.remote.key[0] as u32;
            next = request;
        }

        // SAFETY: the chain is on the stack, and the caller keeps its buffers valid. The target of
        // the last write stays registered until that is reported, which is after the flush.
        let code = unsafe { self.post_send(adapter, next) };
        let wr_ids = requests.iter().map(|work| Some(work.wr_id)).chain(flush.map(|_| None));
        self.posted.extend(wr_ids.map(|wr_id| Posted { wr_id, is_signaled: false }));
        self.posted.back_mut().expect("`requests` is not empty").is_signaled = true;
        self.unsignaled_count = 0;
        check_errno(code, "post a work request").map(|()| requests.len())
    }

    /// Handles the success of a signaled request, which implies that of all earlier ones.
    #[inline]
    pub(super) fn on_success(&mut self, completions: &mut VecDeque<Completion>) {
        while let Some(Posted { wr_id, is_signaled }) = self.posted.pop_front() {
            completions.extend(wr_id.map(Completion::Done));
            if is_signaled {
                return;
            }
        }
    }
}

fn saturate_to_u8(value: c_int) -> u8 {
    value.clamp(0, u8::MAX.into()) as u8
}

/// Drivers report `max_qp` with one of several error numbers, and share them with other causes.
#[cold]
fn append_limit_hint(error: Error, adapter: &Adapter) -> Error {
    let message = format_args!(
        "{error}. All processes of this node share the device's {} queue pairs (max_qp), and a \
         rank needs one for each peer that it uses: if they have run out, use fewer ranks per \
         node, or set FARSIDE_TRANSPORT=shm,tcp",
        adapter.attributes.max_qp
    );
    error.with_message(error.kind(), message)
}
