//! Completion queues and receive queues.

use std::io::Write;
use std::sync::atomic::Ordering::SeqCst;

use super::commands::{Failure, Result, require};
use super::{Device, ObjectKind};
use crate::protocol::{
    ARMED_FOR_ALL, ARMED_FOR_SOLICITED, CompletionEntry, Event, Handle, ReceiveRequest, Reply,
};
use crate::ring::Ring;
use crate::sys::*;
use crate::topology::MAX_SGE;

/// It has exactly the requested capacity, although hardware rounds that up.
pub struct CompletionQueue {
    context: Handle,
    channel: Handle,
    ring: Ring<CompletionEntry>,
    has_overrun: bool,
}

pub struct ReceiveQueue {
    pub context: Handle,
    pub domain: Handle,
    pub ring: Ring<ReceiveRequest>,
    /// An event is raised once fewer receives than this remain.
    pub limit: usize,
}

impl Device {
    pub(super) fn create_completion_queue(
        &mut self,
        context: Handle,
        capacity: u32,
        channel: Handle,
    ) -> Result<Reply> {
        let max_cqe = self.profile.max_cqe;
        require!(
            (1..=max_cqe).contains(&capacity),
            "ibv_create_cq: cqe {capacity} is not in 1..={max_cqe}"
        );
        let ring = self.allocate_ring(context, capacity)?;
        // mlx5 rounds up to a power of two of 64-byte entries.
        let pinned_bytes = u64::from(capacity + 1).next_power_of_two() * 64;
        let handle =
            self.create_object(ObjectKind::CompletionQueue, context, &[channel], pinned_bytes)?;
        self.get_counts(context).completion_queue_entries += u64::from(capacity);
        let ring_offset = ring.get_offset() as u32;
        self.completion_queues
            .insert(handle, CompletionQueue { context, channel, ring, has_overrun: false });
        Ok(Reply { handle, ring_offset, ..Reply::default() })
    }

    pub(super) fn destroy_completion_queue(&mut self, handle: Handle) {
        let CompletionQueue { context, ring, .. } = self.completion_queues.remove(&handle).unwrap();
        self.get_counts(context).completion_queue_entries -= ring.get_capacity() as u64;
    }

    pub(super) fn push_completion(&mut self, handle: Handle, entry: CompletionEntry) {
        let context = self.completion_queues[&handle].context;
        // The write of a completion does not pass earlier writes on PCIe.
        self.flush_posted_writes(context);
        let queue = self.completion_queues.get_mut(&handle).unwrap();
        if queue.has_overrun {
            return;
        }
        if !queue.ring.push(entry) {
            queue.has_overrun = true;
            let description =
                format!("overrun of a completion queue of {} entries", queue.ring.get_capacity());
            self.raise_event(
                context,
                Event { event_type: IBV_EVENT_CQ_ERR, object: handle, port: 0 },
            );
            return self.report_violation(context, &description);
        }
        let is_solicited = entry.is_solicited != 0 || entry.status != IBV_WC_SUCCESS;
        let threshold = if is_solicited { ARMED_FOR_SOLICITED } else { ARMED_FOR_ALL };
        if queue.ring.get_flag().load(SeqCst) >= threshold {
            queue.ring.get_flag().store(0, SeqCst);
            if let Some(pipe) = self.channels.get_mut(&queue.channel) {
                // The write fails if the process has exited, or leaves thousands of events unread.
                let _ =
                    pipe.write(bytemuck::bytes_of(&Event { object: handle, ..Event::default() }));
                self.get_counts(context).completion_events += 1;
            }
        }
    }

    pub(super) fn create_shared_receive_queue(
        &mut self,
        context: Handle,
        domain: Handle,
        capacity: u32,
        max_sge: u32,
    ) -> Result<Reply> {
        if !self.profile.has_srq {
            return Err(Failure::Errno(libc::EOPNOTSUPP));
        }
        let max_srq_wr = self.profile.max_srq_wr;
        require!(
            (1..=max_srq_wr).contains(&capacity) && max_sge as usize <= MAX_SGE,
            "ibv_create_srq: max_wr {capacity} is not in 1..={max_srq_wr}, or max_sge {max_sge} exceeds {MAX_SGE}"
        );
        let ring = self.allocate_ring(context, capacity)?;
        // mlx5 doubles the queue if the device allows it. Each entry has a 16-byte header.
        let entry_count = if 2 * capacity < max_srq_wr { 2 * capacity + 1 } else { capacity + 1 };
        let entry_len = (16 + 16 * max_sge.max(1)).next_power_of_two();
        let pinned_bytes = u64::from(entry_count.next_power_of_two()) * u64::from(entry_len);
        let handle =
            self.create_object(ObjectKind::SharedReceiveQueue, context, &[domain], pinned_bytes)?;
        let ring_offset = ring.get_offset() as u32;
        self.receive_queues.insert(handle, ReceiveQueue { context, domain, ring, limit: 0 });
        Ok(Reply { handle, ring_offset, ..Reply::default() })
    }

    pub(super) fn set_receive_limit(&mut self, handle: Handle, limit: u32) -> Result<Reply> {
        let queue = self.receive_queues.get_mut(&handle).unwrap();
        let capacity = queue.ring.get_capacity();
        require!(
            limit as usize <= capacity,
            "ibv_modify_srq: srq_limit {limit} exceeds max_wr {capacity}"
        );
        queue.limit = limit as usize;
        Ok(Reply::default())
    }

    /// Consumes a receive, and returns it with the protection domain of its keys.
    pub(super) fn pop_receive(&mut self, handle: Handle) -> Option<(ReceiveRequest, Handle)> {
        let queue = self.receive_queues.get_mut(&handle)?;
        let (request, context, domain) = (queue.ring.pop()?, queue.context, queue.domain);
        if queue.ring.len() < queue.limit {
            queue.limit = 0;
            let event_type = IBV_EVENT_SRQ_LIMIT_REACHED;
            self.raise_event(context, Event { event_type, object: handle, port: 0 });
        }
        Some((request, domain))
    }
}
