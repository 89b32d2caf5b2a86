//! The entry points in `ibv_context_ops`: posting, polling and arming.

use std::sync::atomic::Ordering::SeqCst;
use std::{ptr, slice};

use super::{LockedContext, Result, lock_context, to_errno};
use crate::protocol::{
    ARMED_FOR_ALL, ARMED_FOR_SOLICITED, CompletionEntry, Handle, MAX_PAYLOAD_LEN, NEEDS_FLUSH,
    ReceiveRequest, Request, Segment, Segments, WorkRequest, get_total_len,
};
use crate::sys::*;

const IBV_WC_WITH_IMM: c_uint = 2;

pub fn create_ops() -> ibv_context_ops {
    ibv_context_ops {
        poll_cq: Some(poll_cq),
        req_notify_cq: Some(req_notify_cq),
        post_send: Some(post_send),
        post_recv: Some(post_recv),
        post_srq_recv: Some(post_srq_recv),
        ..Default::default()
    }
}

impl LockedContext<'_> {
    /// # Safety
    /// `list` must have `count` entries.
    unsafe fn copy_segments(
        &self,
        list: *const ibv_sge,
        count: c_int,
        max_count: u32,
    ) -> Result<Segments> {
        if count as u32 > max_count {
            return self.report_violation(
                EINVAL,
                &format!("num_sge {count} exceeds the queue's {max_count}"),
            );
        }
        let mut segments = Segments::default();
        for (index, segment) in segments.iter_mut().take(count as usize).enumerate() {
            // SAFETY: `index` is less than `count`.
            let ibv_sge { addr, length, lkey } = unsafe { *list.add(index) };
            if length == 0 {
                return self.report_violation(
                    EINVAL,
                    "a segment has length 0, which some devices read as 2 GiB",
                );
            }
            *segment = Segment { address: addr, len: length, key: lkey };
        }
        Ok(segments)
    }

    /// Appends `request` and its inline data to `payload`.
    ///
    /// # Safety
    /// The segment list of `request`, and its inline data, must be readable.
    unsafe fn encode_send(
        &mut self,
        handle: Handle,
        request: &ibv_send_wr,
        payload: &mut Vec<u8>,
    ) -> Result<()> {
        let queue = &self.state.send_queues[&handle];
        let ibv_qp_cap { max_send_wr, max_send_sge, max_inline_data, .. } = queue.capacities;
        // SAFETY: the list has `num_sge` entries.
        let segments =
            unsafe { self.copy_segments(request.sg_list, request.num_sge, max_send_sge) }?;
        let (opcode, len, is_inline) =
            (request.opcode, get_total_len(&segments), request.send_flags & IBV_SEND_INLINE != 0);
        if queue.posted_count - queue.retired_count >= max_send_wr.into() {
            return self.report_violation(
                ENOMEM,
                &format!("overflow of a send queue of {max_send_wr} entries"),
            );
        }
        if opcode > IBV_WR_RDMA_READ {
            return self.report_violation(
                EINVAL,
                &format!("ibv_post_send: opcode {opcode} is not simulated"),
            );
        }
        if is_inline && opcode == IBV_WR_RDMA_READ {
            return self.report_violation(EINVAL, "an RDMA read has IBV_SEND_INLINE");
        }
        if is_inline && len > max_inline_data.into() {
            return self.report_violation(
                ENOMEM,
                &format!("{len} bytes exceed max_inline_data {max_inline_data}"),
            );
        }
        let queue = self.state.send_queues.get_mut(&handle).unwrap();
        queue.posted_count += 1;
        // SAFETY: the members are integers. The device ignores those that the opcode does not use.
        let (rdma, immediate) = unsafe { (request.wr.rdma, request.__bindgen_anon_1.imm_data) };
        payload.extend_from_slice(bytemuck::bytes_of(&WorkRequest {
            wr_id: request.wr_id,
            sequence_number: queue.posted_count,
            segments,
            remote_address: rdma.remote_addr,
            rkey: rdma.rkey,
            opcode,
            flags: request.send_flags | if queue.signals_all { IBV_SEND_SIGNALED } else { 0 },
            immediate,
        }));
        for segment in segments.iter().filter(|segment| is_inline && segment.len > 0) {
            let start = ptr::with_exposed_provenance(segment.address as usize);
            // SAFETY: the caller's inline data is readable.
            payload
                .extend_from_slice(unsafe { slice::from_raw_parts(start, segment.len as usize) });
        }
        Ok(())
    }

    /// # Safety
    /// `request` must be null or the head of a valid list, and `bad_request` must be writable.
    unsafe fn post_receives(
        &mut self,
        handle: Handle,
        mut request: *mut ibv_recv_wr,
        bad_request: *mut *mut ibv_recv_wr,
    ) -> Result<()> {
        // SAFETY: each pointer of the list is null or valid.
        while let Some(&ibv_recv_wr { wr_id, next, sg_list, num_sge }) = unsafe { request.as_ref() }
        {
            // SAFETY: `bad_request` is writable, and the list has `num_sge` entries.
            let segments = unsafe {
                *bad_request = request;
                self.copy_segments(sg_list, num_sge, self.state.receive_rings[&handle].1)?
            };
            let (ring, _) = self.state.receive_rings.get_mut(&handle).unwrap();
            if !ring.push(ReceiveRequest { wr_id, segments }) {
                let description =
                    format!("overflow of a receive queue of {} entries", ring.get_capacity());
                return self.report_violation(ENOMEM, &description);
            }
            if ring.get_flag().load(SeqCst) == NEEDS_FLUSH {
                self.send_request(Request::FlushReceives { queue_pair: handle }, &[]);
            }
            request = next;
        }
        Ok(())
    }
}

unsafe extern "C" fn post_send(
    queue_pair: *mut ibv_qp,
    mut request: *mut ibv_send_wr,
    bad_request: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller passes a live queue pair.
    let ibv_qp { context, handle, .. } = unsafe { &*queue_pair };
    let (mut locked, mut payload) = (lock_context(context), Vec::new());
    let mut result = Ok(());
    while !request.is_null() && result.is_ok() {
        // SAFETY: the caller passes a valid list, and a writable `bad_request`.
        unsafe {
            result = locked
                .encode_send(*handle, &*request, &mut payload)
                .inspect_err(|_| *bad_request = request);
            request = (*request).next;
        }
        if request.is_null() || result.is_err() || payload.len() > MAX_PAYLOAD_LEN / 2 {
            locked.send_request(Request::PostSend { queue_pair: *handle }, &payload);
            payload.clear();
        }
    }
    to_errno(result)
}

unsafe extern "C" fn post_recv(
    queue_pair: *mut ibv_qp,
    request: *mut ibv_recv_wr,
    bad_request: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller passes a live queue pair.
    let ibv_qp { context, handle, srq, state, .. } = unsafe { &*queue_pair };
    let mut locked = lock_context(context);
    if !srq.is_null() || *state == IBV_QPS_RESET {
        let description = "ibv_post_recv on a queue pair that has an SRQ or is in the state RESET";
        return to_errno(locked.report_violation::<()>(EINVAL, description));
    }
    // SAFETY: the caller passes a valid list, and a writable `bad_request`.
    to_errno(unsafe { locked.post_receives(*handle, request, bad_request) })
}

unsafe extern "C" fn post_srq_recv(
    queue: *mut ibv_srq,
    request: *mut ibv_recv_wr,
    bad_request: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller passes a live queue, a valid list, and a writable `bad_request`.
    to_errno(unsafe {
        lock_context(&(*queue).context).post_receives((*queue).handle, request, bad_request)
    })
}

/// The fields that the specification leaves undefined get values that no program expects.
fn convert_completion(entry: &CompletionEntry) -> ibv_wc {
    let is_success = entry.status == IBV_WC_SUCCESS;
    let mut completion = ibv_wc {
        wr_id: entry.wr_id,
        status: entry.status,
        opcode: if is_success { entry.opcode } else { u32::MAX },
        byte_len: if is_success { entry.len } else { u32::MAX },
        qp_num: entry.qp_num,
        src_qp: u32::MAX,
        wc_flags: entry.has_immediate * IBV_WC_WITH_IMM,
        ..Default::default()
    };
    completion.__bindgen_anon_1.imm_data =
        if entry.has_immediate != 0 { entry.immediate } else { u32::MAX };
    completion
}

unsafe extern "C" fn poll_cq(
    queue: *mut ibv_cq,
    capacity: c_int,
    completions: *mut ibv_wc,
) -> c_int {
    // SAFETY: the caller passes a live queue.
    let ibv_cq { context, handle, .. } = unsafe { &*queue };
    let state = &mut *lock_context(context).state;
    let (ring, mut count) = (state.completion_rings.get_mut(handle).unwrap(), 0);
    while count < capacity
        && let Some(entry) = ring.pop()
    {
        if let Some(send_queue) = state.send_queues.get_mut(&entry.queue_pair) {
            send_queue.retired_count = send_queue.retired_count.max(entry.sequence_number);
        }
        if entry.queue_pair != 0 {
            // SAFETY: `completions` has `capacity` entries.
            unsafe { completions.add(count as usize).write(convert_completion(&entry)) };
            count += 1;
        }
    }
    count
}

/// Completions that are already in the queue raise no event.
unsafe extern "C" fn req_notify_cq(queue: *mut ibv_cq, is_solicited_only: c_int) -> c_int {
    // SAFETY: the caller passes a live queue.
    let ibv_cq { context, handle, .. } = unsafe { &*queue };
    let level = if is_solicited_only != 0 { ARMED_FOR_SOLICITED } else { ARMED_FOR_ALL };
    lock_context(context).state.completion_rings[handle].get_flag().fetch_max(level, SeqCst);
    0
}
