//! Selects how to access the heap memory of a polling target on this node, by measured cost. A frame
//! takes two copies on two CPUs, and CMA takes one and a system call.

use farside_message::service::{Engine, StartResult};

use super::Origin;
use super::buffer::{Direction, OriginBuffer};
use super::overlap::Footprint;
use super::select::{CompletionMode, TransferStep};
use super::shm::MAX_STEP_LEN;
use crate::address::Address;

/// Up to this length, a round trip to a polling target costs less than a system call.
const MAX_UNMEASURED_LEN: usize = 2 << 10;

#[derive(Clone, Copy, PartialEq)]
enum HeapScheme {
    ActiveMessage,
    CrossMemoryAttach,
}

impl Origin {
    /// Whether the scheme for `len` bytes of heap memory is selected by its measured cost. A longer
    /// transfer is a rendezvous, whose schemes include CMA by the origin.
    #[inline]
    pub(super) fn may_measure_scheme(&self, len: usize) -> bool {
        len > MAX_UNMEASURED_LEN && len <= MAX_STEP_LEN && self.mapping.is_some()
    }

    /// Starts a put or get of heap memory on this node with the fastest scheme.
    pub(super) fn start_measured_transfer(
        &mut self,
        engine: &mut Engine,
        mut mode: CompletionMode,
        mut buffer: OriginBuffer<'static>,
        address: Address,
    ) -> TransferStep<OriginBuffer<'static>> {
        let (direction, len) = (buffer.direction(), buffer.len());
        let schemes = [HeapScheme::ActiveMessage, HeapScheme::CrossMemoryAttach];
        let (scheme, timed_class) =
            engine.select_access_scheme(self.target, len, direction == Direction::Put, &schemes);
        let footprint = Footprint::of_transfer(direction, address, len);
        let has_conflict = scheme == HeapScheme::CrossMemoryAttach
            && self.ordering.has_conflict(footprint, self.outstanding.oldest_pending());
        // A deferred get would return no operation to time.
        if timed_class.is_some() && (direction, mode) == (Direction::Get, CompletionMode::Deferred)
        {
            mode = CompletionMode::Remote;
        }
        let start_result = if scheme == HeapScheme::CrossMemoryAttach
            && !has_conflict
            && let Some(mapping) = &mut self.mapping
            && mapping.try_copy(engine, buffer.reborrow(), address, len, |_, _| true)
        {
            self.record_counters(engine, None, len);
            StartResult::completed(self.make_result(len))
        } else if !has_conflict
            && let Some(start_result) = self.try_batch_put(engine, mode, &buffer, address)
        {
            start_result
        } else {
            self.send_transfer(engine, mode, buffer, address, 0)
        };
        engine.time_transfer(start_result.pending_id(), timed_class);
        match has_conflict {
            true => TransferStep::StartedAfterConflict(start_result),
            false => TransferStep::Started(start_result),
        }
    }
}
