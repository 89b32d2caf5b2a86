//! Creation and destruction of completion queues, shared receive queues and queue pairs.

use std::ptr;

use super::events::Channel;
use super::{Context, LockedContext, fork, free_if_destroyed, lock_context, to_errno, to_pointer};
use crate::protocol::{Handle, QueuePairParameters, Reply, Request};
use crate::ring::Ring;
use crate::sys::*;

const IBV_SRQ_LIMIT: c_int = 2;

/// As in mlx5, an entry is free only once its completion, or a later one, has been polled.
pub(super) struct SendQueueState {
    pub capacities: ibv_qp_cap,
    pub signals_all: bool,
    pub posted_count: u64,
    pub retired_count: u64,
}

impl LockedContext<'_> {
    fn add_receive_ring(&mut self, reply: &Reply, capacity: u32, max_sge: u32) {
        let ring = Ring::attach(&self.context.arena, reply.ring_offset as usize, capacity as usize);
        self.state.receive_rings.insert(reply.handle, (ring, max_sge));
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn sim_ibv_create_cq(
    context: &Context,
    capacity: c_int,
    cq_context: *mut c_void,
    channel: Option<&Channel>,
    _vector: c_int,
) -> *mut ibv_cq {
    let mut locked = context.lock();
    let request = Request::CreateCompletionQueue {
        capacity: capacity as u32,
        channel: channel.map_or(0, |channel| channel.handle),
    };
    to_pointer(locked.call(request).map(|Reply { handle, ring_offset, .. }| {
        fork::on_completion_queue_created();
        let ring = Ring::attach(&context.arena, ring_offset as usize, capacity as usize);
        locked.state.completion_rings.insert(handle, ring);
        let channel = channel.map_or(ptr::null(), ptr::from_ref).cast_mut().cast();
        let queue = ibv_cq {
            context: context.as_public(),
            channel,
            cq_context,
            handle,
            cqe: capacity,
            ..Default::default()
        };
        locked.add_event_source(handle, queue)
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn sim_ibv_destroy_cq(queue: Box<ibv_cq>) -> c_int {
    let result = lock_context(&queue.context).destroy_object(queue.handle);
    free_if_destroyed(queue, result.map(|_| fork::on_completion_queue_destroyed()))
}

#[unsafe(no_mangle)]
pub extern "C" fn sim_ibv_create_srq(
    domain: &ibv_pd,
    attributes: &ibv_srq_init_attr,
) -> *mut ibv_srq {
    let (mut locked, ibv_srq_attr { max_wr, max_sge, .. }) =
        (lock_context(&domain.context), attributes.attr);
    let request =
        Request::CreateSharedReceiveQueue { domain: domain.handle, capacity: max_wr, max_sge };
    to_pointer(locked.call(request).map(|reply| {
        locked.add_receive_ring(&reply, max_wr, max_sge);
        let queue = ibv_srq {
            context: domain.context,
            srq_context: attributes.srq_context,
            pd: ptr::from_ref(domain).cast_mut(),
            handle: reply.handle,
            ..Default::default()
        };
        locked.add_event_source(reply.handle, queue)
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn sim_ibv_modify_srq(
    queue: &ibv_srq,
    attributes: &ibv_srq_attr,
    mask: c_int,
) -> c_int {
    // Like mlx5, the device cannot resize the queue.
    if mask != IBV_SRQ_LIMIT {
        return EINVAL;
    }
    let request = Request::SetReceiveLimit { queue: queue.handle, limit: attributes.srq_limit };
    to_errno(lock_context(&queue.context).call(request))
}

#[unsafe(no_mangle)]
extern "C" fn sim_ibv_destroy_srq(queue: Box<ibv_srq>) -> c_int {
    let result = lock_context(&queue.context).destroy_object(queue.handle);
    free_if_destroyed(queue, result)
}

/// Returns the handles of the send CQ, the receive CQ and the SRQ. A null pointer gives 0.
///
/// # Safety
/// Each pointer must be null or point to a live object.
unsafe fn get_queue_handles(
    send: *mut ibv_cq,
    receive: *mut ibv_cq,
    srq: *mut ibv_srq,
) -> [Handle; 3] {
    // SAFETY: each pointer is null or valid.
    let handles = unsafe {
        [
            send.as_ref().map(|cq| cq.handle),
            receive.as_ref().map(|cq| cq.handle),
            srq.as_ref().map(|srq| srq.handle),
        ]
    };
    handles.map(Option::unwrap_or_default)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sim_ibv_create_qp(
    domain: &ibv_pd,
    attributes: &ibv_qp_init_attr,
) -> *mut ibv_qp {
    let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } =
        *attributes;
    let mut locked = lock_context(&domain.context);
    if qp_type != IBV_QPT_RC {
        return to_pointer(Err(EOPNOTSUPP));
    }
    if send_cq.is_null() || recv_cq.is_null() {
        return to_pointer(
            locked.report_violation(EINVAL, "ibv_create_qp: send_cq or recv_cq is null"),
        );
    }
    // SAFETY: the caller passes live queues.
    let [send, receive, shared] = unsafe { get_queue_handles(send_cq, recv_cq, srq) };
    let parameters = QueuePairParameters {
        domain: domain.handle,
        send_cq: send,
        receive_cq: receive,
        srq: shared,
        capacities: cap,
    };
    to_pointer(locked.call(Request::CreateQueuePair(parameters)).map(|reply| {
        if srq.is_null() {
            locked.add_receive_ring(&reply, cap.max_recv_wr, cap.max_recv_sge);
        }
        let send_queue = SendQueueState {
            capacities: cap,
            signals_all: sq_sig_all != 0,
            posted_count: 0,
            retired_count: 0,
        };
        locked.state.send_queues.insert(reply.handle, send_queue);
        let queue_pair = ibv_qp {
            context: domain.context,
            qp_context,
            pd: ptr::from_ref(domain).cast_mut(),
            send_cq,
            recv_cq,
            srq,
            handle: reply.handle,
            qp_num: reply.value,
            qp_type,
            ..Default::default()
        };
        locked.add_event_source(reply.handle, queue_pair)
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn sim_ibv_modify_qp(
    queue_pair: &mut ibv_qp,
    attributes: &ibv_qp_attr,
    mask: c_uint,
) -> c_int {
    let mut locked = lock_context(&queue_pair.context);
    let result = locked.call(Request::ModifyQueuePair {
        queue_pair: queue_pair.handle,
        mask,
        attributes: *attributes,
    });
    if result.is_ok() && mask & IBV_QP_STATE != 0 {
        queue_pair.state = attributes.qp_state;
        if attributes.qp_state == IBV_QPS_RESET {
            let send_queue = locked.state.send_queues.get_mut(&queue_pair.handle).unwrap();
            send_queue.retired_count = send_queue.posted_count;
        }
    }
    to_errno(result)
}

/// Reports only the state and the capacities.
#[unsafe(no_mangle)]
extern "C" fn sim_ibv_query_qp(
    queue_pair: &ibv_qp,
    attributes: &mut ibv_qp_attr,
    _mask: c_int,
    init_attributes: &mut ibv_qp_init_attr,
) -> c_int {
    let locked = lock_context(&queue_pair.context);
    let cap = locked.state.send_queues[&queue_pair.handle].capacities;
    to_errno(locked.call(Request::QueryQueuePair { queue_pair: queue_pair.handle }).map(|reply| {
        *attributes = ibv_qp_attr {
            qp_state: reply.value,
            cur_qp_state: reply.value,
            cap,
            ..Default::default()
        };
        init_attributes.cap = cap;
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn sim_ibv_destroy_qp(queue_pair: Box<ibv_qp>) -> c_int {
    let (mut locked, handle) = (lock_context(&queue_pair.context), queue_pair.handle);
    let result = locked.destroy_object(handle);
    if result.is_ok_and(|reply| reply.value != 0) {
        for ring in locked.state.completion_rings.values_mut() {
            ring.update_entries(|entry| {
                if entry.queue_pair == handle {
                    entry.queue_pair = 0;
                }
            });
        }
    }
    drop(locked);
    free_if_destroyed(queue_pair, result)
}
