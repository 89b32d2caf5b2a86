//! The data path: execution of work requests, retries and completions.

use std::cmp::Reverse;
use std::io;
use std::time::{Duration, Instant};

use super::memory::Extent;
use super::queue_pair::{QueuePair, get_state_name};
use super::send_queue::{Entry, Phase};
use super::{Device, Timer};
use crate::monitor::PortCounts;
use crate::protocol::{CompletionEntry, Event, Handle, Segment, WorkRequest, get_total_len};
use crate::sys::*;
use crate::topology::{self, FULL_MEMBER_BIT, Port};

/// ACK timeouts are this many times shorter than on hardware.
const TIMEOUT_DIVISOR: u32 = 16;
const INFINITE_RNR_RETRY: u8 = 7;

/// Why a step of a work request did not succeed.
enum StepError {
    /// No queue pair accepts the packet.
    Lost,
    /// The responder has not reached RTR yet.
    ResponderNotConnected,
    /// The responder has no receive. The value is its `min_rnr_timer`.
    ReceiverNotReady(u8),
    /// A violation that the requester detects.
    Local(ibv_wc_status, String),
    /// A violation that this responder detects. It fails both queue pairs.
    Remote(Handle, ibv_wc_status, String),
}

fn decode_rnr_timer(code: u8) -> Duration {
    Duration::from_micros(match code {
        0 => 655_360,
        1 => 10,
        _ => (10 + 5 * u64::from(code % 2)) << (code / 2),
    })
}

fn get_opcode_name(opcode: ibv_wr_opcode) -> &'static str {
    match opcode {
        IBV_WR_RDMA_READ => "RDMA read",
        IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => "RDMA write",
        _ => "send",
    }
}

impl Device {
    pub(super) fn get_port_counts(&mut self, context: Handle, port: Port) -> &mut PortCounts {
        &mut self.get_counts(context).ports[usize::from(port.adapter.device)]
            [usize::from(port.number - 1)]
    }

    pub(super) fn post_send(&mut self, handle: Handle, mut payload: &[u8]) {
        let (QueuePair { context, attributes, .. }, now) =
            (&self.queue_pairs[&handle], Instant::now());
        let (context, state) = (*context, attributes.qp_state);
        if state < IBV_QPS_RTS {
            let description = format!("ibv_post_send in the state {}", get_state_name(state));
            return self.report_violation(context, &description);
        }
        while let Some(bytes) = payload.split_off(..size_of::<WorkRequest>()) {
            let request: WorkRequest = bytemuck::pod_read_unaligned(bytes);
            let inline_data = (request.flags & IBV_SEND_INLINE != 0).then(|| {
                payload.split_off(..get_total_len(&request.segments) as usize).unwrap().into()
            });
            let deadline = now + self.draw_delay(8);
            self.get_queue_pair(handle).send_queue.push(request, inline_data, deadline);
        }
        if state == IBV_QPS_ERR {
            self.fail_queue_pair(handle, IBV_WC_WR_FLUSH_ERR);
        }
        self.run_queue_pair(handle, now);
    }

    pub(super) fn on_queue_pair_timer(&mut self, handle: Handle, deadline: Instant) {
        let queue_pair = self.queue_pairs.get_mut(&handle);
        if queue_pair.is_some_and(|queue_pair| {
            queue_pair.timer_deadline.take_if(|current| *current == deadline).is_some()
        }) {
            self.run_queue_pair(handle, Instant::now());
        }
    }

    fn set_timer(&mut self, handle: Handle, deadline: Instant) {
        let timer_deadline = &mut self.get_queue_pair(handle).timer_deadline;
        if timer_deadline.is_none_or(|current| deadline < current) {
            *timer_deadline = Some(deadline);
            self.timers.push(Reverse((deadline, Timer::QueuePair(handle))));
        }
    }

    /// Takes the steps that are due at `now`, and sets a timer for the next.
    fn run_queue_pair(&mut self, handle: Handle, now: Instant) {
        self.deliver_delayed_completions(handle, Some(now));
        if let Some(&(deadline, _)) = self.get_queue_pair(handle).delayed_completions.front() {
            self.set_timer(handle, deadline);
        }
        loop {
            let QueuePair { send_queue, attributes, .. } = self.get_queue_pair(handle);
            match send_queue.find_next_step(attributes.max_rd_atomic.into()) {
                Some((deadline, index)) if deadline <= now => self.run_step(handle, index, now),
                Some((deadline, _)) => return self.set_timer(handle, deadline),
                None => return,
            }
        }
    }

    fn run_step(&mut self, handle: Handle, index: usize, now: Instant) {
        let entry = self.get_queue_pair(handle).send_queue.get_entry(index).clone();
        let delay = match entry.phase {
            Phase::Executed => {
                self.complete_request(handle, &entry.request, IBV_WC_SUCCESS);
                Duration::ZERO
            }
            Phase::Queued if entry.request.opcode == IBV_WR_RDMA_READ => self.draw_delay(3),
            Phase::Queued | Phase::AwaitingResponse => match self
                .execute_fragment(handle, &entry, now)
            {
                Err(error) => return self.handle_step_error(handle, index, error),
                Ok(transferred_len) if transferred_len < get_total_len(&entry.request.segments) => {
                    // Commands, such as one that deregisters the memory, may run between fragments.
                    let entry = self.get_queue_pair(handle).send_queue.get_entry(index);
                    (entry.transferred_len, entry.deadline) = (transferred_len, Instant::now());
                    return;
                }
                Ok(len) => {
                    self.count_request(handle, entry.request.opcode, len);
                    self.draw_delay(8)
                }
            },
        };
        self.get_queue_pair(handle).send_queue.advance_entry(index, now + delay);
    }

    fn count_request(&mut self, handle: Handle, opcode: ibv_wr_opcode, len: u64) {
        let queue_pair = &self.queue_pairs[&handle];
        let counts = self.get_port_counts(queue_pair.context, queue_pair.get_port());
        let (request_count, byte_count) = match opcode {
            IBV_WR_RDMA_READ => (&mut counts.reads, &mut counts.read_bytes),
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => (&mut counts.sends, &mut counts.send_bytes),
            _ => (&mut counts.writes, &mut counts.write_bytes),
        };
        *request_count += 1;
        *byte_count += len;
    }

    pub(super) fn complete_request(
        &mut self,
        handle: Handle,
        request: &WorkRequest,
        status: ibv_wc_status,
    ) {
        if status == IBV_WC_SUCCESS && request.flags & IBV_SEND_SIGNALED == 0 {
            return;
        }
        let (opcode, len) = match request.opcode {
            IBV_WR_RDMA_READ => (IBV_WC_RDMA_READ, get_total_len(&request.segments) as u32),
            // `byte_len` is defined only for reads and receives.
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => (IBV_WC_SEND, u32::MAX),
            _ => (IBV_WC_RDMA_WRITE, u32::MAX),
        };
        let QueuePair { number, parameters, .. } = self.queue_pairs[&handle];
        let WorkRequest { wr_id, sequence_number, .. } = *request;
        let entry = CompletionEntry {
            wr_id,
            sequence_number,
            queue_pair: handle,
            qp_num: number,
            status,
            opcode,
            len,
            ..Default::default()
        };
        self.push_completion(parameters.send_cq, entry);
    }

    fn handle_step_error(&mut self, handle: Handle, index: usize, error: StepError) {
        let is_black_hole = self.profile.is_black_hole;
        let QueuePair { context, attributes, ref mut send_queue, .. } =
            *self.get_queue_pair(handle);
        let entry = send_queue.get_entry(index);
        let opcode_name = get_opcode_name(entry.request.opcode);
        match error {
            StepError::Lost | StepError::ResponderNotConnected => {
                // A responder that is still connecting gets as much time as on hardware.
                let factor = if matches!(error, StepError::Lost) { 1 } else { TIMEOUT_DIVISOR };
                let max_timeout_count = (u32::from(attributes.retry_cnt) + 1) * factor;
                if attributes.timeout != 0
                    && !is_black_hole
                    && entry.timeout_count >= max_timeout_count
                {
                    self.get_counts(context).retry_failures += 1;
                    return self.fail_queue_pair(handle, IBV_WC_RETRY_EXC_ERR);
                }
                let timeout = Duration::from_nanos(4096 << attributes.timeout) / TIMEOUT_DIVISOR;
                entry.timeout_count += 1;
                entry.deadline = Instant::now() + timeout.max(Duration::from_millis(1));
                self.get_counts(context).ack_timeouts += 1;
            }
            StepError::ReceiverNotReady(timer) => {
                entry.rnr_count += 1;
                // The backoff saves CPU time while a receiver is stopped.
                let backoff = Duration::from_micros(100) * entry.rnr_count.min(100);
                entry.deadline = Instant::now() + decode_rnr_timer(timer).max(backoff);
                if attributes.rnr_retry != INFINITE_RNR_RETRY
                    && entry.rnr_count > attributes.rnr_retry.into()
                {
                    self.fail_queue_pair(handle, IBV_WC_RNR_RETRY_EXC_ERR);
                }
                self.get_counts(context).rnr_naks += 1;
            }
            StepError::Local(status, reason) => {
                self.report_violation(context, &format!("{opcode_name}: {reason}"));
                self.fail_queue_pair(handle, status);
            }
            StepError::Remote(responder, status, reason) => {
                let responder_context = self.queue_pairs[&responder].context;
                let rank = self.get_counts(responder_context).rank;
                self.report_violation(
                    context,
                    &format!("{opcode_name} failed at rank {rank}: {reason}"),
                );
                self.fail_queue_pair(handle, status);
                let event_type = match status {
                    IBV_WC_REM_ACCESS_ERR => IBV_EVENT_QP_ACCESS_ERR,
                    IBV_WC_REM_INV_REQ_ERR => IBV_EVENT_QP_REQ_ERR,
                    _ => IBV_EVENT_QP_FATAL,
                };
                self.raise_event(
                    responder_context,
                    Event { event_type, object: responder, port: 0 },
                );
                self.fail_queue_pair(responder, IBV_WC_WR_FLUSH_ERR);
            }
        }
    }

    /// Returns the queue pair that accepts the packets of `handle`, and whose ACKs return.
    fn find_responder(&self, handle: Handle) -> Result<Handle, StepError> {
        let requester = &self.queue_pairs[&handle];
        let destination = requester.destination.ok_or(StepError::Lost)?;
        let adapter = self.adapters.get(&destination.adapter).ok_or(StepError::Lost)?;
        let responder_handle = *adapter
            .queue_pair_by_number
            .get(&requester.attributes.dest_qp_num)
            .ok_or(StepError::Lost)?;
        let responder = &self.queue_pairs[&responder_handle];
        let (local, remote) = (&requester.attributes, &responder.attributes);
        if remote.qp_state < IBV_QPS_RTR {
            return Err(StepError::ResponderNotConnected);
        }
        let [local_pkey, remote_pkey] =
            [local, remote].map(|side| topology::get_pkey(side.pkey_index, &self.profile).unwrap());
        let is_connected = remote.qp_state != IBV_QPS_ERR
            && responder.get_port() == destination
            && responder.destination == Some(requester.get_port())
            && self.is_port_up(destination)
            && self.is_port_up(requester.get_port())
            && remote.dest_qp_num == requester.number
            && remote.rq_psn == local.sq_psn
            && (local_pkey ^ remote_pkey) & !FULL_MEMBER_BIT == 0
            && (local_pkey | remote_pkey) & FULL_MEMBER_BIT != 0
            && (!self.profile.is_roce
                || local.ah_attr.grh.sgid_index == remote.ah_attr.grh.sgid_index);
        if !is_connected {
            return Err(StepError::Lost);
        }
        let reason = if local.path_mtu != remote.path_mtu {
            format!(
                "path_mtu is {} here and {} there",
                128 << local.path_mtu,
                128 << remote.path_mtu
            )
        } else if local.max_rd_atomic > remote.max_dest_rd_atomic {
            format!(
                "max_rd_atomic {} exceeds its max_dest_rd_atomic {}",
                local.max_rd_atomic, remote.max_dest_rd_atomic
            )
        } else {
            return Ok(responder_handle);
        };
        Err(StepError::Remote(responder_handle, IBV_WC_REM_INV_REQ_ERR, reason))
    }

    /// Transfers a whole send, or the next fragment of an RDMA read or write. Returns the total
    /// number of bytes transferred.
    fn execute_fragment(
        &mut self,
        handle: Handle,
        entry: &Entry,
        now: Instant,
    ) -> Result<u64, StepError> {
        let (request, offset) = (&entry.request, entry.transferred_len);
        let (total_len, max_len) = (get_total_len(&request.segments), self.profile.max_message_len);
        if total_len > max_len.into() {
            let reason = format!("{total_len} bytes exceed max_msg_sz {max_len}");
            return Err(StepError::Local(IBV_WC_LOC_LEN_ERR, reason));
        }
        if request.opcode == IBV_WR_RDMA_READ
            && self.queue_pairs[&handle].attributes.max_rd_atomic == 0
        {
            return Err(StepError::Local(IBV_WC_LOC_QP_OP_ERR, "max_rd_atomic is 0".into()));
        }
        let len = (total_len - offset).min(self.staging_pipe.get_max_len() as u64);
        // The requester reads its data before it finds that the responder is unreachable.
        let local = self.translate_local(handle, entry, (offset, len))?;
        let responder = self.find_responder(handle)?;
        if matches!(request.opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM) {
            return self.execute_send(handle, responder, entry, now).map(|()| total_len);
        }
        let is_last = offset + len == total_len;
        let remote = self.translate_remote(responder, request, (offset, len))?;
        if request.opcode == IBV_WR_RDMA_READ {
            self.flush_posted_writes(self.queue_pairs[&responder].context);
            self.flush_posted_writes(self.queue_pairs[&handle].context);
            let result = self.load_extents(&remote).and_then(|()| self.store_extents(&local));
            return self.check_dma(result).map(|()| offset + len);
        }
        let receive = (is_last && request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
            .then(|| {
                self.pop_receive(self.queue_pairs[&responder].receive_queue)
                    .ok_or_else(|| self.create_rnr_error(responder))
            })
            .transpose()?;
        if let [remote] = remote[..] {
            self.order_write(&remote);
            let result = self.load_source(handle, entry, &local, (offset, len)).and_then(|()| {
                if is_last {
                    self.store_or_post_write(remote)
                } else {
                    self.store_extents(&[remote])
                }
            });
            self.check_dma(result)?;
        }
        if let Some((receive, _)) = receive {
            self.complete_receive(responder, receive.wr_id, request, now);
        }
        Ok(offset + len)
    }

    fn execute_send(
        &mut self,
        handle: Handle,
        responder: Handle,
        entry: &Entry,
        now: Instant,
    ) -> Result<(), StepError> {
        let QueuePair { receive_queue, context, .. } = self.queue_pairs[&responder];
        let (receive, domain) =
            self.pop_receive(receive_queue).ok_or_else(|| self.create_rnr_error(responder))?;
        let (total_len, capacity) =
            (get_total_len(&entry.request.segments), get_total_len(&receive.segments));
        if total_len > capacity {
            self.fail_receive(responder, receive.wr_id, IBV_WC_LOC_LEN_ERR);
            let reason = format!("{total_len} bytes exceed the receive of {capacity} bytes");
            return Err(StepError::Remote(responder, IBV_WC_REM_INV_REQ_ERR, reason));
        }
        self.flush_posted_writes(context);
        let max_len = self.staging_pipe.get_max_len();
        for offset in (0..total_len).step_by(max_len) {
            let range = (offset, (total_len - offset).min(max_len as u64));
            let local = self.translate_local(handle, entry, range)?;
            let remote =
                self.translate_segments(domain, &receive.segments, IBV_ACCESS_LOCAL_WRITE, range);
            let remote = remote.map_err(|reason| {
                self.fail_receive(responder, receive.wr_id, IBV_WC_LOC_PROT_ERR);
                StepError::Remote(responder, IBV_WC_REM_OP_ERR, format!("the receive's {reason}"))
            })?;
            let result = self
                .load_source(handle, entry, &local, range)
                .and_then(|()| self.store_extents(&remote));
            self.check_dma(result)?;
        }
        self.complete_receive(responder, receive.wr_id, &entry.request, now);
        Ok(())
    }

    fn create_rnr_error(&self, responder: Handle) -> StepError {
        StepError::ReceiverNotReady(self.queue_pairs[&responder].attributes.min_rnr_timer)
    }

    fn translate_local(
        &self,
        handle: Handle,
        entry: &Entry,
        range: (u64, u64),
    ) -> Result<Vec<Extent>, StepError> {
        let segments = if entry.inline_data.is_some() { &[][..] } else { &entry.request.segments };
        let access =
            if entry.request.opcode == IBV_WR_RDMA_READ { IBV_ACCESS_LOCAL_WRITE } else { 0 };
        self.translate_segments(
            self.queue_pairs[&handle].parameters.domain,
            segments,
            access,
            range,
        )
        .map_err(|reason| StepError::Local(IBV_WC_LOC_PROT_ERR, reason))
    }

    fn translate_remote(
        &self,
        responder: Handle,
        request: &WorkRequest,
        range: (u64, u64),
    ) -> Result<Vec<Extent>, StepError> {
        let access = if request.opcode == IBV_WR_RDMA_READ {
            IBV_ACCESS_REMOTE_READ
        } else {
            IBV_ACCESS_REMOTE_WRITE
        };
        let QueuePair { attributes, parameters, .. } = &self.queue_pairs[&responder];
        if attributes.qp_access_flags & access == 0 {
            let reason =
                format!("qp_access_flags {:#x} lack {access:#x}", attributes.qp_access_flags);
            return Err(StepError::Remote(responder, IBV_WC_REM_INV_REQ_ERR, reason));
        }
        let len = get_total_len(&request.segments) as u32;
        let segment = Segment { address: request.remote_address, len, key: request.rkey };
        self.translate_segments(parameters.domain, &[segment], access, range)
            .map_err(|reason| StepError::Remote(responder, IBV_WC_REM_ACCESS_ERR, reason))
    }

    /// Loads the data of a send or an RDMA write into the staging pipe.
    fn load_source(
        &mut self,
        handle: Handle,
        entry: &Entry,
        extents: &[Extent],
        (offset, len): (u64, u64),
    ) -> io::Result<()> {
        if let Some(bytes) = &entry.inline_data {
            return self.staging_pipe.load_bytes(&bytes[offset as usize..][..len as usize]);
        }
        self.flush_posted_writes(self.queue_pairs[&handle].context);
        self.load_extents(extents)
    }

    /// Only an access to an on-demand region can fail.
    fn check_dma(&mut self, result: io::Result<()>) -> Result<(), StepError> {
        result.map_err(|error| {
            self.staging_pipe.clear();
            match error.kind() {
                // The process has exited.
                io::ErrorKind::UnexpectedEof | io::ErrorKind::WriteZero => StepError::Lost,
                _ => StepError::Local(
                    IBV_WC_LOC_PROT_ERR,
                    format!("the memory is not mapped: {error}"),
                ),
            }
        })
    }

    fn complete_receive(
        &mut self,
        responder: Handle,
        wr_id: u64,
        request: &WorkRequest,
        now: Instant,
    ) {
        let deadline = now + self.draw_delay(8);
        let queue_pair = self.get_queue_pair(responder);
        let is_write = request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
        let entry = CompletionEntry {
            wr_id,
            sequence_number: 0,
            queue_pair: responder,
            qp_num: queue_pair.number,
            status: IBV_WC_SUCCESS,
            opcode: if is_write { IBV_WC_RECV_RDMA_WITH_IMM } else { IBV_WC_RECV },
            len: get_total_len(&request.segments) as u32,
            immediate: request.immediate,
            has_immediate: (request.opcode != IBV_WR_SEND).into(),
            is_solicited: request.flags & IBV_SEND_SOLICITED,
        };
        queue_pair.delayed_completions.push_back((deadline, entry));
        self.deliver_delayed_completions(responder, Some(now));
        if let Some(&(deadline, _)) = self.get_queue_pair(responder).delayed_completions.front() {
            self.set_timer(responder, deadline);
        }
    }
}
