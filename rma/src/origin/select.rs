//! Protocol selection for puts, gets and atomic operations.
//!
//! | Protocol | Condition | Module |
//! |---|---|---|
//! | A `PUT` frame without a reply | An eager put to a known region that is not mapped, in a stream or a weakly synchronized epoch | [`batch`](super::batch) |
//! | Loads and stores, or CMA | The target is on this node, the lock is held, and no pending access conflicts | [`shm`](super::shm) |
//! | RDMA read or write | The target has leased the region's rkey, and no pending access conflicts | [`rdma`](super::rdma) |
//! | Active message: eager up to the eager limit, or else rendezvous | Any other put, get or atomic operation | [`am`](super::am) |
//! | One `CHUNK` frame | Any other accumulate of a short array, on the fast path | [`array`](super::array) |
//! | `CHUNK` frames | Any other vector operation | [`vector`](super::vector) |
//!
//! [`measured`](super::measured) selects between CMA and an active message for larger accesses, and
//! [`fast_paths`](super::fast_paths) has the shortcuts.

use farside_core::SourceBuffer;
use farside_message::service::{Engine, Member, OpId, OpResult, StartResult};

use super::Origin;
use super::buffer::OriginBuffer;
use super::overlap::Footprint;
use super::vector::VectorOp;
use crate::address::Address;
use crate::atomic_op::{AtomicOp, ResultBuffer};

/// When an operation is reported as complete to its caller.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CompletionMode {
    /// A request that completes when the operation is complete at the target.
    Remote,
    /// A request that completes once its data has been copied; a flush waits for remote completion.
    /// Above the memory limit for pending operations, it completes with the target's reply.
    Local,
    /// A blocking call that returns once its buffer is reusable; a flush waits for remote
    /// completion. Above that limit it is throttled.
    Blocking,
    /// A put or get whose buffer is in use until a flush, so the caller gets no operation. Above
    /// that limit it is throttled.
    Deferred,
}

impl CompletionMode {
    /// Whether a put or accumulate may complete as soon as its data has been copied.
    pub(super) fn is_local_completion(self) -> bool {
        self != Self::Remote
    }

    /// Whether the call may wait for the target's engine.
    #[inline]
    pub(crate) fn may_block(self) -> bool {
        matches!(self, Self::Blocking | Self::Deferred)
    }
}

/// The result of one bounded step of a put or get.
pub(crate) enum TransferStep<B> {
    /// This many bytes were copied. The caller releases the engine lock, and continues with the
    /// returned remainder of the buffer.
    Copied(usize, B),
    Started(StartResult),
    /// The transfer has started as an active message only because it conflicts with pending ones.
    /// If the caller may block, it waits for them, or each transfer of a stream would conflict.
    StartedAfterConflict(StartResult),
}

impl Origin {
    /// Whether a put or accumulate in `mode` is reported as complete once its data has been copied.
    #[inline]
    pub(super) fn may_complete_early(&self, mode: CompletionMode) -> bool {
        mode.may_block() || (mode == CompletionMode::Local && !self.exceeds_limit())
    }

    /// Whether [`step_transfer`](Origin::step_transfer) would send `len` bytes at `address` as an
    /// eager frame.
    #[inline(always)]
    pub(super) fn prefers_eager(&self, engine: &mut Engine, address: Address, len: usize) -> bool {
        (1..=engine.capabilities(self.target).eager_limit.min(u32::MAX as usize)).contains(&len)
            && match &self.mapping {
                Some(mapping) => mapping.prefers_frame(engine, address),
                None => !self.may_prefer_rdma(engine, len),
            }
    }

    /// Whether an access of `len` bytes, at most the eager limit, uses RDMA if its region is among
    /// the leased ones.
    #[inline]
    fn may_prefer_rdma(&self, engine: &Engine, len: usize) -> bool {
        !self.leases.is_empty()
            && self.lock.is_granted()
            && engine.capabilities(self.target).rdma.is_some_and(|rdma| len >= rdma.min_rma_len)
    }

    /// Performs one step of a put or get. `buffer` and `address` are those of the bytes that remain
    /// after `completed_len`.
    #[inline]
    pub(crate) fn step_transfer(
        &mut self,
        engine: &mut Engine,
        mode: CompletionMode,
        buffer: OriginBuffer<'static>,
        address: Address,
        completed_len: usize,
    ) -> TransferStep<OriginBuffer<'static>> {
        let mut step = self.select_and_step(engine, mode, buffer, address, completed_len);
        // Under the same lock, so that an error cannot precede the release and be discarded.
        if mode == CompletionMode::Deferred
            && let TransferStep::Started(started) | TransferStep::StartedAfterConflict(started) =
                &mut step
            && let Some(id) = started.pending_id()
        {
            engine.release(id, None);
            *started = StartResult::completed(OpResult::NONE);
        }
        step
    }

    #[inline]
    fn select_and_step(
        &mut self,
        engine: &mut Engine,
        mode: CompletionMode,
        mut buffer: OriginBuffer<'static>,
        address: Address,
        completed_len: usize,
    ) -> TransferStep<OriginBuffer<'static>> {
        let len = buffer.len();
        if completed_len == 0 {
            self.record_counters(engine, Some(len), 0);
            if self.may_measure_scheme(len)
                && self.lock.is_held()
                && self.mapping.as_ref().is_some_and(|target| target.prefers_frame(engine, address))
            {
                return self.start_measured_transfer(engine, mode, buffer, address);
            }
            if let Some(start_result) = self.try_batch_put(engine, mode, &buffer, address) {
                return TransferStep::Started(start_result);
            }
        }
        let copied_len = self.try_transfer_shm(engine, buffer.reborrow(), address);
        TransferStep::Started(if copied_len == len {
            StartResult::completed(self.make_result(completed_len + len))
        } else if copied_len > 0 {
            return TransferStep::Copied(copied_len, buffer.split_at(copied_len).1);
        } else if self.can_use_rdma(engine, &buffer, address) {
            self.start_rdma(engine, mode, buffer, address)
        } else {
            self.send_transfer(engine, mode, buffer, address, completed_len)
        })
    }

    pub(super) fn send_transfer(
        &mut self,
        engine: &mut Engine,
        mode: CompletionMode,
        buffer: OriginBuffer<'static>,
        address: Address,
        completed_len: usize,
    ) -> StartResult {
        match buffer {
            OriginBuffer::Source(source) => {
                self.send_put(engine, mode, source, address, completed_len, None)
            }
            OriginBuffer::Destination(destination) => {
                self.send_get(engine, mode, destination, address, completed_len)
            }
        }
    }

    /// Returns the number of bytes from the start of `buffer` that it has copied.
    #[inline]
    fn try_transfer_shm(
        &mut self,
        engine: &mut Engine,
        buffer: OriginBuffer<'_>,
        address: Address,
    ) -> usize {
        let footprint = Footprint::of_transfer(buffer.direction(), address, buffer.len());
        let has_conflict =
            || self.ordering.has_conflict(footprint, self.outstanding.oldest_pending());
        let copied_len = match &mut self.mapping {
            Some(mapping) if self.lock.is_held() => {
                mapping.try_transfer(engine, buffer, address, has_conflict)
            }
            _ => 0,
        };
        self.record_counters(engine, None, copied_len);
        copied_len
    }

    /// Performs one step of a notified put, as [`step_transfer`](Origin::step_transfer) does. The
    /// last step sends the notification, and also returns its operation if that is pending.
    pub(crate) fn step_put_notify(
        &mut self,
        engine: &mut Engine,
        mode: CompletionMode,
        source: SourceBuffer<'static>,
        address: Address,
        completed_len: usize,
        tag: u32,
    ) -> (TransferStep<SourceBuffer<'static>>, Option<OpId>) {
        let target = Member { peer: self.target, rank: self.rank };
        let source_and_tag = (self.origin_rank, tag);

        self.record_counters(engine, (completed_len == 0).then_some(source.len()), 0);
        let copied_len = self.try_transfer_shm(engine, OriginBuffer::Source(source), address);
        let (put, notification) = if copied_len == source.len() {
            let is_blocking = mode == CompletionMode::Blocking;
            let notification =
                engine.send_empty_message(target, self.context, source_and_tag, is_blocking);
            (StartResult::completed(self.make_result(completed_len + copied_len)), notification)
        } else if copied_len > 0 {
            return (TransferStep::Copied(copied_len, source.split_at(copied_len).1), None);
        } else {
            let (piggyback, notification) =
                engine.piggyback_message(target, self.context, source_and_tag);
            (
                self.send_put(engine, mode, source, address, completed_len, Some(piggyback)),
                notification,
            )
        };
        (TransferStep::Started(put), notification.pending_id())
    }

    /// Performs one step of `vector_op`. On `None` the caller releases the engine lock and calls
    /// again.
    pub(crate) fn step_vector_op(
        &mut self,
        engine: &mut Engine,
        vector_op: &mut VectorOp,
        mode: CompletionMode,
    ) -> Option<StartResult> {
        let (previous_len, len) = (vector_op.completed_len, vector_op.target.len());
        // One origin's atomic operations take effect in order, so they must not bypass pending
        // frames.
        if (self.outstanding.is_empty() || !vector_op.element_op.is_atomic())
            && self.lock.is_held()
            && let Some(mapping) = &mut self.mapping
        {
            let footprint = vector_op.get_footprint();
            let has_conflict = || {
                !self.outstanding.is_empty()
                    && self.ordering.has_conflict(footprint, self.outstanding.oldest_pending())
            };
            mapping.execute_vector_op(engine, vector_op, has_conflict);
        }
        let copied_len = vector_op.completed_len - previous_len;
        self.record_counters(engine, (previous_len == 0).then_some(len), copied_len);
        if vector_op.completed_len == len {
            return Some(StartResult::completed(self.make_result(len)));
        }
        (copied_len == 0).then(|| self.send_vector_op(engine, vector_op.take(), mode))
    }

    /// Starts an atomic operation. Its result has the previous value, which `result_buffer` also
    /// receives.
    #[inline]
    pub(crate) fn start_atomic(
        &mut self,
        engine: &mut Engine,
        mode: CompletionMode,
        atomic_op: AtomicOp,
        address: Address,
        result_buffer: ResultBuffer,
    ) -> StartResult {
        // One origin's atomic operations take effect in order, so they must not bypass pending
        // frames.
        if self.outstanding.is_empty()
            && self.lock.is_held()
            && let Some(op_result) = self.try_atomic_shm(engine, atomic_op, address)
        {
            result_buffer.write(op_result.value);
            return StartResult::completed(op_result);
        }
        self.record_counters(engine, Some(atomic_op.element_size()), 0);
        self.send_atomic(engine, mode, atomic_op, address, result_buffer)
    }

    #[inline(always)]
    pub(super) fn try_atomic_shm(
        &mut self,
        engine: &mut Engine,
        atomic_op: AtomicOp,
        address: Address,
    ) -> Option<OpResult> {
        let previous = self.mapping.as_mut()?.try_atomic(engine, &atomic_op, address)?;
        self.record_counters(engine, Some(atomic_op.element_size()), 0);
        Some(self.make_value_result(previous))
    }

    /// `started_len` is the length of an operation that has not been counted yet.
    #[inline(always)]
    pub(super) fn record_counters(
        &self,
        engine: &mut Engine,
        started_len: Option<usize>,
        copied_len: usize,
    ) {
        let counters = engine.counters(self.target);
        counters.accesses += u64::from(started_len.is_some());
        counters.bytes_accessed += started_len.unwrap_or(0) as u64;
        counters.bytes_copied += copied_len as u64;
    }
}
