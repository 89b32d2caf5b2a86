//! Makes one origin's conflicting accesses take effect in the order of issue, whichever path each
//! takes.
//!
//! | Earlier pending access | A later access that conflicts with it |
//! |---|---|
//! | Through a mapping or by cross-memory attach | None is pending: they complete within their call |
//! | [`Path::Frame`] | Is sent as a frame too, behind the earlier one if that is still queued |
//! | [`Path::Transfer`] | Is queued here until the earlier one has completed |
//!
//! The queue is FIFO. It also holds vector operations that wait for their chunks' flow control, and
//! the atomic operations behind them. Accesses without a conflict bypass it.

use std::collections::VecDeque;

use farside_core::SourceBuffer;
use farside_message::service::{Engine, OpGeneration, PiggybackMessage};

use super::Origin;
use super::am::Transfer;
use super::overlap::{Footprint, PendingAccesses};
use super::select::CompletionMode;
use crate::wire::{self, FrameHeader, Header};

/// How a pending access reaches the target's memory.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Path {
    /// As an active message. The target executes one origin's frames in order.
    Frame,
    /// By rendezvous or RDMA. The bytes are copied in no defined order with respect to other
    /// accesses.
    Transfer,
}

/// The sequence number below which all operations must be complete before a queued item is sent.
pub(super) type Barrier = u64;
pub(super) const NO_BARRIER: Barrier = 0;

pub(super) enum Queued {
    Frame(FrameHeader, Box<[u8]>),
    /// A rendezvous. Its operations reject frames from the target until the RTS is sent.
    Rts(Transfer, OpGeneration, Option<PiggybackMessage>),
    /// The key of a pending vector operation.
    Vector(usize),
}

#[derive(Default)]
pub(super) struct Ordering {
    frames: PendingAccesses,
    transfers: PendingAccesses,
    queue: VecDeque<(Barrier, Queued)>,
}

impl Ordering {
    #[inline]
    pub(super) fn has_queued(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Whether an access must not go directly to the target's memory, by mapping, cross-memory
    /// attach or RDMA.
    #[inline]
    pub(super) fn has_conflict(&mut self, footprint: Footprint, oldest_pending: u64) -> bool {
        self.transfers.find_conflict(footprint, oldest_pending).is_some()
            || self.frames.find_conflict(footprint, oldest_pending).is_some()
    }

    pub(super) fn enqueue(&mut self, barrier: Barrier, item: Queued) {
        self.queue.push_back((barrier, item));
    }

    #[cold]
    fn enqueue_copy(&mut self, barrier: Barrier, frame_header: FrameHeader, payload: SourceBuffer) {
        self.enqueue(barrier, Queued::Frame(frame_header, payload.to_vec().into()));
    }

    /// For an origin that has a predecessor, and whose queue therefore starts with its `LOCK`
    /// frame: sets that frame's `NESTED` flag.
    pub(super) fn mark_queued_lock_nested(&mut self) {
        if let Some((_, Queued::Frame((header @ Header { kind: wire::LOCK, .. }, _), _))) =
            self.queue.front_mut()
        {
            header.value |= wire::NESTED;
        }
    }
}

impl Origin {
    /// Returns the barrier of an access that is about to be sent, if it must be queued.
    #[inline]
    pub(super) fn find_barrier(&mut self, footprint: Footprint) -> Option<Barrier> {
        self.find_transfer_barrier(footprint).or_else(|| {
            let oldest_pending = self.outstanding.oldest_pending();
            let is_behind_queue = self.ordering.has_queued()
                && (self.predecessor.is_some()
                    || self.ordering.frames.find_conflict(footprint, oldest_pending).is_some());
            is_behind_queue.then_some(NO_BARRIER)
        })
    }

    /// [`find_barrier`](Origin::find_barrier) for an access that never bypasses the queue.
    #[inline]
    pub(super) fn find_transfer_barrier(&mut self, footprint: Footprint) -> Option<Barrier> {
        self.ordering.transfers.find_conflict(footprint, self.outstanding.oldest_pending())
    }

    /// Call it after all entries of the access have been inserted in `outstanding`.
    #[inline]
    pub(super) fn record_access(&mut self, footprint: Footprint, path: Path, mode: CompletionMode) {
        let accesses = match path {
            Path::Frame => &mut self.ordering.frames,
            Path::Transfer => &mut self.ordering.transfers,
        };
        accesses.record(
            footprint,
            self.outstanding.next_sequence(),
            self.outstanding.oldest_pending(),
        );
        if footprint.is_write {
            self.backpressure.record_write(self.outstanding.next_sequence(), mode);
        }
    }

    /// Sends a frame, or queues a copy of it if there is a `barrier`.
    #[inline(always)]
    pub(super) fn send_or_enqueue(
        &mut self,
        engine: &mut Engine,
        barrier: Option<Barrier>,
        frame_header: FrameHeader,
        payload: SourceBuffer<'_>,
    ) {
        match barrier {
            None => self.send_frame(engine, frame_header, payload),
            Some(barrier) => self.ordering.enqueue_copy(barrier, frame_header, payload),
        }
    }

    /// Sends queued items until one has to wait.
    pub(super) fn send_queued(&mut self, engine: &mut Engine) {
        if self.predecessor.is_some() {
            return;
        }
        let oldest_pending = self.outstanding.oldest_pending();
        while let Some((barrier, item)) =
            self.ordering.queue.pop_front_if(|(barrier, _)| *barrier <= oldest_pending)
        {
            match item {
                Queued::Frame(frame_header, payload) => {
                    self.send_frame(engine, frame_header, payload[..].into())
                }
                // If the target is disconnected or its connection is delayed, the engine fails the
                // operation and may reuse its id.
                Queued::Rts(_, generation, _)
                    if !engine.is_generation_pending(generation)
                        || engine.check_alive(self.target).is_err() => {}
                Queued::Rts(transfer, _, piggyback) => {
                    transfer.set_peer_visible(engine, true);
                    self.send_rts(engine, &transfer, piggyback, false);
                }
                Queued::Vector(key) => {
                    if !self.send_chunks(engine, key) {
                        return self.ordering.queue.push_front((barrier, item));
                    }
                }
            }
            engine.expect_reply(self.target);
        }
    }
}
