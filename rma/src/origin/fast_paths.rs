//! The fast paths of an access: a guard, `can_access_fast`, and the loads and stores. If those fail,
//! a second guard, `can_send_fast`, leads to one frame.

use farside_core::{DestinationBuffer, SourceBuffer};
use farside_message::service::{Engine, OpResult, StartResult};

use super::Origin;
use super::array::ArrayOp;
use super::buffer::OriginBuffer;
use super::select::CompletionMode;
use super::shm::{MIN_SPLIT_COPY_LEN, MappedTarget};
use crate::address::Address;
use crate::atomic_op::{AtomicOp, ResultBuffer};

impl Origin {
    /// The guard of the fast paths. With no outstanding operation there can be no conflict. It
    /// needs no connection check: a failed target sets `error`, and a finalized one has an empty
    /// region table.
    #[inline]
    fn can_access_fast(&self) -> bool {
        !self.is_unflushed()
            && self.lock.is_held()
            && self.mapping.as_ref().is_some_and(MappedTarget::is_cached_region_mapped)
    }

    /// The fast path of a put or get: completes it if it is small and its region is mapped.
    #[inline(always)]
    pub(crate) fn try_transfer_fast(
        &mut self,
        engine: &mut Engine,
        buffer: OriginBuffer<'_>,
        address: Address,
    ) -> Option<OpResult> {
        let len = buffer.len();
        if !self.can_access_fast()
            || len >= MIN_SPLIT_COPY_LEN
            || !self.mapping.as_mut()?.try_copy(engine, buffer, address, len, |_, _| false)
        {
            return None;
        }
        self.record_counters(engine, Some(len), len);
        Some(self.make_result(len))
    }

    /// The fast path of an atomic operation.
    #[inline(always)]
    pub(crate) fn try_atomic_fast(
        &mut self,
        engine: &mut Engine,
        atomic_op: AtomicOp,
        address: Address,
    ) -> Option<OpResult> {
        if self.can_access_fast() { self.try_atomic_shm(engine, atomic_op, address) } else { None }
    }

    /// The guard of the fast paths that send a frame: no access can be queued, throttled or refused.
    #[inline]
    fn can_send_fast(&self, engine: &Engine) -> bool {
        self.lock.is_held()
            && !self.outstanding.has_transfers()
            && !self.ordering.has_queued()
            && !self.exceeds_limit()
            && engine.is_usable_fast(self.target)
    }

    /// The fast path of a put that is sent as an eager frame.
    #[inline(always)]
    pub(crate) fn try_send_put_fast(
        &mut self,
        engine: &mut Engine,
        mode: CompletionMode,
        source: SourceBuffer<'static>,
        address: Address,
    ) -> Option<StartResult> {
        if !self.can_send_fast(engine) || self.may_measure_scheme(source.len()) {
            return None;
        }
        let buffer = OriginBuffer::Source(source);
        let start_result = if let Some(batched) = self.try_batch_put(engine, mode, &buffer, address)
        {
            batched
        } else if self.prefers_eager(engine, address, source.len()) {
            self.send_eager_put(engine, mode, source, address, None, None)
        } else {
            return None;
        };
        self.record_counters(engine, Some(source.len()), 0);
        Some(start_result)
    }

    /// The fast path of a get that is sent as an eager frame. If it succeeds, it takes `destination`.
    #[inline(always)]
    pub(crate) fn try_send_get_fast(
        &mut self,
        engine: &mut Engine,
        mode: CompletionMode,
        destination: &mut DestinationBuffer<'static>,
        address: Address,
    ) -> Option<StartResult> {
        let len = destination.len();
        if !self.can_send_fast(engine)
            || self.may_measure_scheme(len)
            || !self.prefers_eager(engine, address, len)
        {
            return None;
        }
        let destination = std::mem::replace(destination, DestinationBuffer::EMPTY);
        let start_result = self.send_eager_get(engine, mode, destination, address, 0, None);
        self.record_counters(engine, Some(len), 0);
        Some(start_result)
    }

    /// The fast path of an atomic operation that is sent as a frame. If it succeeds, it takes
    /// `result_buffer`.
    #[inline(always)]
    pub(crate) fn try_send_atomic_fast(
        &mut self,
        engine: &mut Engine,
        mode: CompletionMode,
        atomic_op: &AtomicOp,
        address: Address,
        result_buffer: &mut ResultBuffer,
    ) -> Option<StartResult> {
        if !self.can_send_fast(engine)
            || self.mapping.as_ref().is_some_and(|mapping| mapping.may_map_atomic(address))
        {
            return None;
        }
        let result_buffer = std::mem::replace(result_buffer, ResultBuffer::NONE);
        let start_result = self.send_atomic(engine, mode, *atomic_op, address, result_buffer);
        self.record_counters(engine, Some(atomic_op.element_size()), 0);
        Some(start_result)
    }

    /// The fast paths of an accumulate of a short array: through the mapping, or as one frame.
    #[inline(always)]
    pub(crate) fn try_array_op_fast(
        &mut self,
        engine: &mut Engine,
        mode: CompletionMode,
        array_op: &mut ArrayOp<'_>,
    ) -> Option<StartResult> {
        let (address, len) = (array_op.address, array_op.len);
        if self.mapping.as_ref().is_some_and(|mapping| mapping.may_map_atomic(address)) {
            if self.is_unflushed() || !self.lock.is_held() {
                return None;
            }
            self.mapping.as_mut()?.try_array_op(engine, array_op)?;
            self.record_counters(engine, Some(len), len);
            return Some(StartResult::completed(self.make_result(len)));
        }
        if !self.can_send_fast(engine) {
            return None;
        }
        let start_result = self.try_send_array_op(engine, mode, array_op)?;
        self.record_counters(engine, Some(len), 0);
        Some(start_result)
    }
}
