//! The engine's tracing state.

use std::io;
use std::time::Duration;

use farside_core::{Error, ErrorKind, Result};
use rustc_hash::FxHashSet;

use super::{Backpressure, CollectiveCall, MessageInfo, TraceEvent, TraceSink};
use crate::context_id::{TrafficClass, with_class};
use crate::engine::{OpId, OpResult};
use crate::signature::NUMBER_MASK;

/// Passes events to the rank's [`TraceSink`], if it has one.
#[derive(Default)]
pub(crate) struct Tracer(Option<Box<ActiveTrace>>);

struct ActiveTrace {
    sink: Box<dyn TraceSink>,
    /// The operations of which `sink` has seen the start, but not the completion.
    pending: FxHashSet<OpId>,
    /// The receives that have matched a requeued message. The trace already has that message, as
    /// the match of the receive that was dropped.
    omitted: FxHashSet<OpId>,
    /// The number of the blocking collective that is being traced.
    collective_number: Option<u32>,
}

impl Tracer {
    pub(crate) fn start(&mut self, sink: Box<dyn TraceSink>) {
        let (pending, omitted) = Default::default();
        self.0 = Some(Box::new(ActiveTrace { sink, pending, omitted, collective_number: None }));
    }

    #[inline]
    pub(crate) fn is_enabled(&self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn record_event(&mut self, event: TraceEvent<'_>) {
        if let Some(trace) = &mut self.0 {
            trace.sink.record_event(event);
        }
    }

    /// Makes the trace show the receive `id` as cancelled.
    #[inline]
    pub(crate) fn omit_operation(&mut self, id: OpId) {
        if let Some(trace) = &mut self.0 {
            std::hint::cold_path();
            trace.omitted.insert(id);
        }
    }

    /// As [`TraceSink::get_backpressure`].
    pub(super) fn get_backpressure(&self) -> Option<Backpressure> {
        self.0.as_ref()?.sink.get_backpressure()
    }

    /// As [`TraceSink::flush`].
    pub(crate) fn flush(&mut self) {
        if let Some(trace) = &mut self.0 {
            trace.sink.flush();
        }
    }

    /// As [`TraceSink::close`].
    pub(crate) fn close(&mut self, stall_timeout: Duration, on_poll: &dyn Fn()) -> io::Result<()> {
        self.0.take().map_or(Ok(()), |trace| trace.sink.close(stall_timeout, on_poll))
    }

    pub(super) fn start_message(&mut self, id: OpId, message: MessageInfo) {
        let Some(trace) = &mut self.0 else { return };
        trace.pending.insert(id);
        trace.sink.record_event(TraceEvent::MessageStarted { id, message });
    }

    /// `id` may be any operation, also one that is not a message.
    pub(super) fn complete_operation(&mut self, id: OpId, mut result: Result<OpResult>) {
        let Some(trace) = &mut self.0 else { return };
        if trace.omitted.remove(&id) {
            result = Err(Error::new(
                ErrorKind::Cancelled,
                "the message is traced with an earlier receive",
            ));
        }
        if trace.pending.remove(&id) {
            trace.sink.record_event(TraceEvent::MessageCompleted { id, result: &result });
        }
    }

    pub(super) fn list_pending_operations(&self) -> Vec<OpId> {
        self.0.iter().flat_map(|trace| &trace.pending).copied().collect()
    }

    pub(crate) fn start_collective(&mut self, number: u32) {
        let Some(trace) = &mut self.0 else { return };
        trace.collective_number = Some(number);
        trace.sink.record_event(TraceEvent::CollectiveStarted);
    }

    pub(crate) fn complete_collective(&mut self, call: Option<CollectiveCall>) {
        let Some(trace) = &mut self.0 else { return };
        trace.collective_number = None;
        trace.sink.record_event(TraceEvent::CollectiveCompleted(call));
    }

    /// Whether `message` belongs to the collective that is being traced, whose event represents it.
    pub(super) fn is_part_of_collective(&self, message: &MessageInfo) -> bool {
        let number = self.0.as_ref().and_then(|trace| trace.collective_number);
        message.context == with_class(0, TrafficClass::Collective)
            && number
                .zip(message.tag)
                .is_some_and(|(number, tag)| (number ^ tag) & NUMBER_MASK == 0)
    }
}
