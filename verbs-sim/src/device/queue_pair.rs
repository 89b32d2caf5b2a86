//! Reliable queue pairs and their state machine.
//!
//! | State | Receives packets | `ibv_post_send` | Next |
//! |---|---|---|---|
//! | RESET | No | Violation | INIT |
//! | INIT | No | Violation | INIT, RTR |
//! | RTR | Yes | Violation | RTS |
//! | RTS | Yes | Executed | RTS |
//! | ERR | No | Flushed | |
//!
//! Every state may also change to RESET or ERR. SQD is not simulated.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use super::commands::{Failure, Result, require};
use super::completion::ReceiveQueue;
use super::send_queue::{Phase, SendQueue};
use super::{Device, ObjectKind};
use crate::profile::Profile;
use crate::protocol::{CompletionEntry, Event, Handle, NEEDS_FLUSH, QueuePairParameters, Reply};
use crate::sys::*;
use crate::topology::{self, Adapter, MAX_QP_WR, MAX_RD_ATOMIC, MAX_SGE, Port};

/// Each adapter starts here, so that a number alone does not identify a queue pair.
const FIRST_QP_NUM: u32 = 0x100;

pub struct QueuePair {
    pub context: Handle,
    pub adapter: Adapter,
    pub number: u32,
    pub parameters: QueuePairParameters,
    pub attributes: ibv_qp_attr,
    /// Where `attributes.ah_attr` leads, if anywhere.
    pub destination: Option<Port>,
    pub receive_queue: Handle,
    pub send_queue: SendQueue,
    /// Receives whose data has arrived, and the times at which their completions do.
    pub delayed_completions: VecDeque<(Instant, CompletionEntry)>,
    /// The deadline of the only entry in `Device::timers` that is not obsolete.
    pub timer_deadline: Option<Instant>,
}

impl QueuePair {
    pub fn get_port(&self) -> Port {
        self.adapter.get_port(self.attributes.port_num)
    }
}

/// The size of the queues as mlx5 allocates them.
fn get_pinned_bytes(capacities: &ibv_qp_cap) -> u64 {
    // The control segment, and those of the largest operation, which binds a memory window.
    const SEND_OVERHEAD: u32 = 192;
    let data_len =
        (16 * capacities.max_send_sge).max((4 + capacities.max_inline_data).next_multiple_of(16));
    let get_queue_len = |entry_count: u32, entry_len: u32| match entry_count {
        0 => 0,
        _ => (u64::from(entry_count) * u64::from(entry_len)).next_power_of_two(),
    };
    get_queue_len(capacities.max_send_wr, (SEND_OVERHEAD + data_len).next_multiple_of(64))
        + get_queue_len(
            capacities.max_recv_wr,
            (16 * capacities.max_recv_sge.max(1)).next_power_of_two(),
        )
}

/// Returns the required and the optional attributes of a transition, if it is valid.
fn get_transition_masks(from: ibv_qp_state, to: ibv_qp_state) -> Option<(u32, u32)> {
    let init_mask = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    let rtr_mask = IBV_QP_AV
        | IBV_QP_PATH_MTU
        | IBV_QP_DEST_QPN
        | IBV_QP_RQ_PSN
        | IBV_QP_MAX_DEST_RD_ATOMIC
        | IBV_QP_MIN_RNR_TIMER;
    let rts_mask = IBV_QP_SQ_PSN
        | IBV_QP_TIMEOUT
        | IBV_QP_RETRY_CNT
        | IBV_QP_RNR_RETRY
        | IBV_QP_MAX_QP_RD_ATOMIC;
    let optional_rts_mask = IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER;
    Some(match (from, to) {
        (_, IBV_QPS_RESET) | (IBV_QPS_INIT.., IBV_QPS_ERR) => (0, 0),
        (IBV_QPS_RESET, IBV_QPS_INIT) => (init_mask, 0),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (0, init_mask),
        (IBV_QPS_INIT, IBV_QPS_RTR) => (rtr_mask, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX),
        (IBV_QPS_RTR, IBV_QPS_RTS) => (rts_mask, optional_rts_mask),
        (IBV_QPS_RTS, IBV_QPS_RTS) => (0, optional_rts_mask),
        _ => return None,
    })
}

pub fn get_state_name(state: ibv_qp_state) -> &'static str {
    ["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"].get(state as usize).unwrap_or(&"unknown")
}

/// Returns `current` with the attributes of `mask` replaced by those of `new`, which it validates.
fn merge_attributes(
    mut current: ibv_qp_attr,
    mask: u32,
    new: &ibv_qp_attr,
    adapter: Adapter,
    profile: &Profile,
) -> Result<ibv_qp_attr> {
    macro_rules! merge {
        ($($flag:ident: $field:ident in $range:expr,)*) => {$(
            if mask & $flag != 0 {
                let (name, range) = (stringify!($field), $range);
                require!(range.contains(&new.$field), "ibv_modify_qp: {name} {} is not in {range:?}", new.$field);
                current.$field = new.$field;
            }
        )*};
    }
    let pkey_count = adapter.get_port(1).get_attributes(true, profile).pkey_tbl_len;
    merge! {
        IBV_QP_STATE: qp_state in IBV_QPS_RESET..=IBV_QPS_ERR,
        IBV_QP_ACCESS_FLAGS: qp_access_flags in 0..16,
        IBV_QP_PKEY_INDEX: pkey_index in 0..pkey_count,
        IBV_QP_PORT: port_num in 1..=profile.port_count,
        IBV_QP_PATH_MTU: path_mtu in IBV_MTU_256..=topology::get_active_mtu(profile),
        IBV_QP_DEST_QPN: dest_qp_num in 0..1 << 24,
        IBV_QP_RQ_PSN: rq_psn in 0..1 << 24,
        IBV_QP_SQ_PSN: sq_psn in 0..1 << 24,
        IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic in 0..=MAX_RD_ATOMIC,
        IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic in 0..=MAX_RD_ATOMIC,
        IBV_QP_MIN_RNR_TIMER: min_rnr_timer in 0..32,
        IBV_QP_TIMEOUT: timeout in 0..32,
        IBV_QP_RETRY_CNT: retry_cnt in 0..8,
        IBV_QP_RNR_RETRY: rnr_retry in 0..8,
    }
    if mask & IBV_QP_AV != 0 {
        let ibv_ah_attr { port_num, sl, is_global, grh, .. } = new.ah_attr;
        require!(
            port_num == current.port_num,
            "ibv_modify_qp: ah_attr.port_num {port_num} is not the queue pair's port"
        );
        require!(
            sl < if profile.is_roce { 8 } else { 16 },
            "ibv_modify_qp: ah_attr.sl {sl} is out of range"
        );
        require!(
            is_global != 0 || !profile.is_roce,
            "ibv_modify_qp: RoCE requires ah_attr.is_global"
        );
        require!(
            is_global == 0 || adapter.get_port(port_num).get_gid(grh.sgid_index, profile).is_some(),
            "ibv_modify_qp: sgid_index {} is not in the GID table",
            grh.sgid_index
        );
        current.ah_attr = new.ah_attr;
    }
    Ok(current)
}

impl Device {
    pub(super) fn create_queue_pair(
        &mut self,
        context: Handle,
        mut parameters: QueuePairParameters,
    ) -> Result<Reply> {
        let QueuePairParameters { domain, send_cq, receive_cq, srq, ref mut capacities } =
            parameters;
        if srq != 0 {
            (capacities.max_recv_wr, capacities.max_recv_sge) = (0, 0);
        }
        let ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } =
            *capacities;
        require!(
            max_send_wr.max(max_recv_wr) <= MAX_QP_WR
                && max_send_sge.max(max_recv_sge) as usize <= MAX_SGE,
            "ibv_create_qp: {max_send_wr} sends of {max_send_sge} segments or {max_recv_wr} receives of \
             {max_recv_sge} exceed max_qp_wr {MAX_QP_WR} or max_sge {MAX_SGE}"
        );
        // Verbs has no query for this limit, so a program may probe it.
        if max_inline_data > self.profile.max_inline {
            return Err(Failure::Errno(libc::EINVAL));
        }
        let adapter = self.contexts[&context].adapter;
        if self.adapters.entry(adapter).or_default().queue_pair_by_number.len()
            >= self.profile.max_qp as usize
        {
            return Err(Failure::Errno(libc::ENOMEM));
        }
        let ring = (srq == 0).then(|| self.allocate_ring(context, max_recv_wr)).transpose()?;
        let ring_offset = ring.as_ref().map_or(0, |ring| ring.get_offset() as u32);
        let parents = [domain, send_cq, receive_cq, srq];
        let handle = self.create_object(
            ObjectKind::QueuePair,
            context,
            &parents,
            get_pinned_bytes(capacities),
        )?;
        self.receive_queues
            .extend(ring.map(|ring| (handle, ReceiveQueue { context, domain, ring, limit: 0 })));
        let state = self.adapters.entry(adapter).or_default();
        let number = FIRST_QP_NUM + state.created_queue_pair_count;
        state.created_queue_pair_count += 1;
        state.queue_pair_by_number.insert(number, handle);
        let queue_pair = QueuePair {
            context,
            adapter,
            number,
            parameters,
            attributes: ibv_qp_attr::default(),
            destination: None,
            receive_queue: if srq == 0 { handle } else { srq },
            send_queue: SendQueue::default(),
            delayed_completions: VecDeque::new(),
            timer_deadline: None,
        };
        self.queue_pairs.insert(handle, queue_pair);
        self.get_counts(context).queue_pairs += 1;
        Ok(Reply { handle, value: number, ring_offset, errno: 0 })
    }

    pub(super) fn destroy_queue_pair(&mut self, handle: Handle) {
        self.deliver_delayed_completions(handle, None);
        let QueuePair { context, adapter, number, .. } = self.queue_pairs.remove(&handle).unwrap();
        self.receive_queues.remove(&handle);
        self.adapters.entry(adapter).or_default().queue_pair_by_number.remove(&number);
        self.get_counts(context).queue_pairs -= 1;
    }

    pub(super) fn modify_queue_pair(
        &mut self,
        handle: Handle,
        mask: u32,
        new: &ibv_qp_attr,
    ) -> Result<Reply> {
        let QueuePair { context, adapter, attributes, .. } = self.queue_pairs[&handle];
        let from = attributes.qp_state;
        let to = if mask & IBV_QP_STATE != 0 { new.qp_state } else { from };
        // The device may have failed the queue pair without the program's knowledge.
        if from == IBV_QPS_ERR && to != IBV_QPS_ERR && to != IBV_QPS_RESET {
            return Err(Failure::Errno(libc::EINVAL));
        }
        let transition =
            format!("ibv_modify_qp from {} to {}", get_state_name(from), get_state_name(to));
        let Some((required, optional)) = get_transition_masks(from, to) else {
            return Err(Failure::Violation(
                libc::EINVAL,
                format!("{transition} is not a valid transition"),
            ));
        };
        let (missing, excess) = (required & !mask, mask & !(required | optional | IBV_QP_STATE));
        require!(missing == 0, "{transition}: attr_mask lacks {missing:#x}");
        require!(excess == 0, "{transition}: attr_mask must not have {excess:#x}");
        let attributes = merge_attributes(attributes, mask, new, adapter, &self.profile)?;
        match to {
            IBV_QPS_ERR => self.fail_queue_pair(handle, IBV_WC_WR_FLUSH_ERR),
            IBV_QPS_RESET => self.reset_queue_pair(handle),
            _ => self.get_queue_pair(handle).attributes = attributes,
        }
        if to == IBV_QPS_RTR {
            let port = adapter.get_port(attributes.port_num);
            self.get_queue_pair(handle).destination =
                port.resolve_address(&attributes.ah_attr, &self.profile);
            self.get_port_counts(context, port).queue_pairs += 1;
        }
        Ok(Reply::default())
    }

    fn reset_queue_pair(&mut self, handle: Handle) {
        self.deliver_delayed_completions(handle, None);
        let queue_pair = self.get_queue_pair(handle);
        (queue_pair.attributes, queue_pair.send_queue) = Default::default();
        if let Some(queue) = self.receive_queues.get_mut(&handle) {
            while queue.ring.pop().is_some() {}
            queue.ring.get_flag().store(0, SeqCst);
        }
    }

    /// Enters the error state. The first request that has not been executed gets `status`.
    pub(super) fn fail_queue_pair(&mut self, handle: Handle, mut status: ibv_wc_status) {
        self.deliver_delayed_completions(handle, None);
        let queue_pair = self.get_queue_pair(handle);
        let previous_state = std::mem::replace(&mut queue_pair.attributes.qp_state, IBV_QPS_ERR);
        let (context, mut has_failed) = (queue_pair.context, false);
        for entry in queue_pair.send_queue.take_entries() {
            has_failed |= entry.phase != Phase::Executed;
            let status = if has_failed {
                std::mem::replace(&mut status, IBV_WC_WR_FLUSH_ERR)
            } else {
                IBV_WC_SUCCESS
            };
            self.complete_request(handle, &entry.request, status);
        }
        if let Some(queue) = self.receive_queues.get(&handle) {
            queue.ring.get_flag().store(NEEDS_FLUSH, SeqCst);
            self.flush_receives(handle);
        } else if previous_state != IBV_QPS_ERR {
            self.raise_event(
                context,
                Event { event_type: IBV_EVENT_QP_LAST_WQE_REACHED, object: handle, port: 0 },
            );
        }
    }

    /// Completes the receives in the queue pair's own receive queue with a flush error.
    pub(super) fn flush_receives(&mut self, handle: Handle) {
        while let Some((receive, _)) = self.pop_receive(handle) {
            self.fail_receive(handle, receive.wr_id, IBV_WC_WR_FLUSH_ERR);
        }
    }

    pub(super) fn fail_receive(&mut self, handle: Handle, wr_id: u64, status: ibv_wc_status) {
        self.deliver_delayed_completions(handle, None);
        let QueuePair { number, parameters, .. } = self.queue_pairs[&handle];
        let entry = CompletionEntry {
            wr_id,
            queue_pair: handle,
            qp_num: number,
            status,
            ..Default::default()
        };
        self.push_completion(parameters.receive_cq, entry);
    }

    /// Delivers the receive completions that are due at `now`, or all.
    pub(super) fn deliver_delayed_completions(&mut self, handle: Handle, now: Option<Instant>) {
        let receive_cq = self.get_queue_pair(handle).parameters.receive_cq;
        let is_due = |(deadline, _): &mut (Instant, _)| now.is_none_or(|now| *deadline <= now);
        while let Some((_, entry)) =
            self.get_queue_pair(handle).delayed_completions.pop_front_if(is_due)
        {
            self.push_completion(receive_cq, entry);
        }
    }
}
