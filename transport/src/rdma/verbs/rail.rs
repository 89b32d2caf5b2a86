//! One port's queue pairs, and their shares of its completion queue.
//!
//! Any request may fail, and then needs an entry in the completion queue. So the queue cannot
//! overflow if at most `Adapter::max_sends` requests are incomplete on all queue pairs together,
//! and a destroyed queue pair leaves no entries behind.

use std::collections::VecDeque;
use std::ptr;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, Timespec};

use super::adapter::{Adapter, AsyncEvent, ReceiveQueue};
use super::completion_queue::{Batch, POLL_BATCH_LEN, RECEIVE_FLAG, WorkCompletion};
use super::path::{EndpointAddress, Path};
use super::queue_pair::QueuePair;
use super::sys::*;
use crate::rdma::{Completion, WorkRequest};
use crate::{Error, Rank, RemoteKey, Result, Span};

/// Set in the `wr_id` of a probe, above the peer's rank. The transport's `wr_id`s are small indices.
pub(super) const PROBE_FLAG: u32 = 1 << 31;
/// A queue pair number has 24 bits, so this matches none.
const NO_QP_NUM: u32 = u32::MAX;
/// Hardware reports `IBV_EVENT_QP_LAST_WQE_REACHED` within microseconds.
const LAST_RECEIVE_TIMEOUT: Duration = Duration::from_millis(100);

pub(super) struct Rail {
    /// Indexed by rank. Dropped before `adapter`.
    queue_pairs: Vec<Option<Box<QueuePair>>>,
    rank_by_qp_num: FxHashMap<u32, Rank>,
    /// Caches the last lookup in `rank_by_qp_num`.
    last_sender: (u32, Option<Rank>),
    pub(super) adapter: Adapter,
    /// The number of incomplete requests on all queue pairs.
    posted_count: usize,
    /// The completions and failures that `destroy_endpoint` has read, for the next `poll`.
    deferred_entries: Vec<WorkCompletion>,
    deferred_failures: Vec<(Option<Rank>, Error)>,
    /// False for a device that has failed, or does not send `LastReceiveCompleted`.
    reports_last_receive: bool,
    has_reported_last_receive: bool,
}

impl Rail {
    pub(super) fn new(adapter: Adapter, rank_count: usize) -> Self {
        Self {
            queue_pairs: Rank::iter_all(rank_count).map(|_| None).collect(),
            rank_by_qp_num: FxHashMap::default(),
            last_sender: (NO_QP_NUM, None),
            posted_count: 0,
            deferred_entries: Vec::new(),
            deferred_failures: Vec::new(),
            reports_last_receive: !adapter.port.is_software,
            has_reported_last_receive: false,
            adapter,
        }
    }

    /// Creates the queue pair for `peer`, and returns its address.
    pub(super) fn create_endpoint(&mut self, peer: Rank) -> Result<EndpointAddress> {
        self.destroy_endpoint(peer);
        let queue_pair = QueuePair::create(&self.adapter, peer, self.adapter.max_inline_len)?;
        self.rank_by_qp_num.insert(queue_pair.qp_num(), peer);
        self.last_sender = (NO_QP_NUM, None);
        Ok(self.queue_pairs[peer.index()].insert(Box::new(queue_pair)).get_address(&self.adapter))
    }

    pub(super) fn connect_endpoint(&mut self, peer: Rank, remote: &EndpointAddress) -> Result<()> {
        let queue_pair = self.queue_pairs[peer.index()].as_mut();
        queue_pair.expect("`create_endpoint` was called").connect(&self.adapter, remote)
    }

    pub(super) fn count_queue_pairs(&self) -> usize {
        self.rank_by_qp_num.len()
    }

    pub(super) fn get_path(&self, peer: Rank) -> Option<&Path> {
        self.queue_pairs[peer.index()].as_ref()?.get_path()
    }

    /// Destroys the queue pair for `peer`. Its requests are never reported, except the receives that
    /// it has taken from the shared queue, which are reported as failed.
    pub(super) fn destroy_endpoint(&mut self, peer: Rank) {
        self.complete_shared_receives(peer);
        let Some(queue_pair) = self.queue_pairs[peer.index()].take() else { return };
        let qp_num = queue_pair.qp_num();
        self.posted_count -= queue_pair.len();
        self.rank_by_qp_num.remove(&qp_num);
        self.last_sender = (NO_QP_NUM, None);
        // Some providers delete the entries of a destroyed queue pair, and others leave them.
        self.defer_entries();
        drop(queue_pair);
        self.defer_entries();
        let is_shared = self.adapter.has_shared_receive_queue();
        self.deferred_failures.retain(|(failed_peer, _)| *failed_peer != Some(peer));
        self.deferred_entries.retain_mut(|entry| {
            if entry.qp_num != qp_num {
                return true;
            }
            (entry.qp_num, entry.received_len) = (NO_QP_NUM, 0);
            is_shared && entry.wr_id & RECEIVE_FLAG != 0
        });
    }

    /// Makes the queue pair for `peer` complete the shared receive that it may be filling.
    /// Destroying it would otherwise remove that slot from the pool forever.
    fn complete_shared_receives(&mut self, peer: Rank) {
        let may_hold_receive = |rail: &Self| {
            let queue_pair = rail.queue_pairs[peer.index()].as_ref();
            rail.reports_last_receive && queue_pair.is_some_and(|pair| pair.may_hold_receive)
        };
        if !may_hold_receive(self)
            || !self.queue_pairs[peer.index()]
                .as_mut()
                .is_some_and(|queue_pair| queue_pair.set_error_state(&self.adapter))
        {
            return;
        }
        let deadline = Instant::now() + LAST_RECEIVE_TIMEOUT;
        while may_hold_receive(self) {
            let time_left = deadline.saturating_duration_since(Instant::now());
            let timeout = Timespec::try_from(time_left).expect("the timeout is short");
            let event_fd = self.adapter.async_event_fd();
            let _ =
                rustix::event::poll(&mut [PollFd::new(&event_fd, PollFlags::IN)], Some(&timeout));
            self.read_async_events();
            if time_left.is_zero() {
                self.reports_last_receive &= self.has_reported_last_receive;
                return;
            }
        }
    }

    /// Moves all entries of the completion queue to `deferred_entries`.
    fn defer_entries(&mut self) {
        let mut batch = Batch::new();
        while let Some(entries) = self.adapter.completion_queue.poll(&mut batch)
            && entries.len() > 0
        {
            self.deferred_entries.extend(entries);
        }
    }

    /// Handles the asynchronous events. The next `poll` reports the failures among them.
    pub(super) fn read_async_events(&mut self) {
        while let Some(event) = self.adapter.read_async_event() {
            match event {
                AsyncEvent::Failure(peer, error) => {
                    self.reports_last_receive &= peer.is_some();
                    self.deferred_failures.push((peer, error));
                }
                AsyncEvent::LastReceiveCompleted(peer) => {
                    self.has_reported_last_receive = true;
                    if let Some(queue_pair) = &mut self.queue_pairs[peer.index()] {
                        queue_pair.may_hold_receive = false;
                    }
                }
            }
        }
    }

    /// # Safety
    /// As for [`Device::post_receive`](crate::rdma::Device::post_receive).
    #[inline]
    pub(super) unsafe fn post_receive(
        &mut self,
        peer: Option<Rank>,
        slot: Span,
        lkey: u32,
        wr_id: u32,
    ) -> bool {
        let mut segment = ibv_sge { addr: slot.address(), length: slot.len() as u32, lkey };
        let mut request = ibv_recv_wr {
            wr_id: RECEIVE_FLAG | u64::from(wr_id),
            next: ptr::null_mut(),
            sg_list: &mut segment,
            num_sge: 1,
        };
        // SAFETY: the queues are open, and the caller keeps `slot` registered and writable until
        // its completion.
        unsafe {
            if let ReceiveQueue::Shared(queue) = &self.adapter.receive_queue {
                let post = self.adapter.ops.post_srq_recv.expect("an SRQ has `post_srq_recv`");
                return post(queue.as_ptr(), &mut request, &mut ptr::null_mut()) == 0;
            }
            let queue_pair = peer.and_then(|peer| self.queue_pairs[peer.index()].as_ref());
            queue_pair.is_some_and(|pair| pair.post_receive(&self.adapter, &mut request))
        }
    }

    #[inline]
    pub(super) fn inject(&mut self, peer: Rank, packet: &[u8]) -> bool {
        let queue_pair =
            self.queue_pairs[peer.index()].as_mut().expect("`connect_endpoint` was called");
        // An unsignaled send holds its share of the completion queue until a later signaled one,
        // which may never come. So half of the queue is kept for signaled chains.
        let has_capacity = 2 * self.posted_count < self.adapter.max_sends;
        let injected = has_capacity && queue_pair.inject(&self.adapter, packet);
        self.posted_count += usize::from(injected);
        injected
    }

    /// # Safety
    /// As for [`Device::post`](crate::rdma::Device::post).
    #[inline]
    pub(super) unsafe fn post(&mut self, peer: Rank, requests: &[WorkRequest]) -> Result<usize> {
        let queue_pair =
            self.queue_pairs[peer.index()].as_mut().expect("`connect_endpoint` was called");
        let mut posted = 0;
        while posted < requests.len() {
            let capacity = self.adapter.max_sends - self.posted_count;
            let previous_len = queue_pair.len();
            // SAFETY: the caller keeps each request's buffer valid until its completion.
            let accepted = unsafe { queue_pair.post(&self.adapter, &requests[posted..], capacity) };
            self.posted_count += queue_pair.len() - previous_len;
            match accepted? {
                0 => break,
                accepted => posted += accepted,
            }
        }
        Ok(posted)
    }

    /// Tests the path to `peer` by reading the byte at `remote`.
    pub(super) fn post_probe(&mut self, peer: Rank, remote: RemoteKey) -> Result<()> {
        let probe = self.adapter.create_scratch_read(remote, PROBE_FLAG | peer.0);
        // SAFETY: the local buffer belongs to the adapter, which outlives the queue pair.
        match unsafe { self.post(peer, &[probe]) }? {
            0 => Err(self.adapter.create_error("the completion queue is full")),
            _ => Ok(()),
        }
    }

    /// Whether `poll` has nothing to report but receives.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.posted_count == 0 && !self.has_deferred_completions()
    }

    #[inline]
    fn has_deferred_completions(&self) -> bool {
        !(self.deferred_entries.is_empty() && self.deferred_failures.is_empty())
    }

    /// Appends a batch to `completions`. Returns whether the completion queue is now empty.
    #[inline]
    pub(super) fn poll(&mut self, completions: &mut VecDeque<Completion>) -> bool {
        if self.has_deferred_completions() {
            self.report_deferred_completions(completions);
        }
        let mut batch = Batch::new();
        let Some(entries) = self.adapter.completion_queue.poll(&mut batch) else {
            let error = self.adapter.create_error("ibv_poll_cq failed");
            completions.push_back(Completion::Error(None, error));
            return true;
        };
        let is_empty = entries.len() < POLL_BATCH_LEN;
        for entry in entries {
            self.report_entry(entry, completions);
        }
        is_empty
    }

    #[cold]
    fn report_deferred_completions(&mut self, completions: &mut VecDeque<Completion>) {
        for entry in std::mem::take(&mut self.deferred_entries) {
            self.report_entry(entry, completions);
        }
        let failures = self.deferred_failures.drain(..);
        completions.extend(failures.map(|(peer, error)| Completion::Error(peer, error)));
    }

    #[inline]
    fn report_entry(&mut self, entry: WorkCompletion, completions: &mut VecDeque<Completion>) {
        let WorkCompletion { wr_id, status, qp_num, received_len } = entry;
        if status != IBV_WC_SUCCESS {
            self.report_failure(entry, completions);
        }
        if wr_id & RECEIVE_FLAG != 0 {
            let sender = self.find_peer(qp_num);
            completions.push_back(Completion::Received(wr_id as u32, received_len, sender));
        } else if status == IBV_WC_SUCCESS
            && let Some(queue_pair) = &mut self.queue_pairs[wr_id as usize]
        {
            self.posted_count -= queue_pair.len();
            queue_pair.on_success(completions);
            self.posted_count += queue_pair.len();
        }
    }

    /// Any failed request, also a receive, has put its queue pair in the error state.
    #[cold]
    fn report_failure(&mut self, entry: WorkCompletion, completions: &mut VecDeque<Completion>) {
        if let Some(peer) = self.find_peer(entry.qp_num)
            && let Some(queue_pair) = &mut self.queue_pairs[peer.index()]
        {
            queue_pair.mark_failed();
            let error = self.adapter.create_status_error(entry.status);
            completions.push_back(Completion::Error(Some(peer), error));
        }
    }

    #[inline]
    fn find_peer(&mut self, qp_num: u32) -> Option<Rank> {
        if self.last_sender.0 != qp_num {
            self.last_sender = (qp_num, self.rank_by_qp_num.get(&qp_num).copied());
        }
        self.last_sender.1
    }
}
