//! Batches: eager puts to which the target does not reply.
//!
//! | Epoch | Batched puts | A batch is completed by |
//! |---|---|---|
//! | Weakly synchronized | All | The message that ends the epoch, which follows it on the same connection |
//! | Any other | Those after `MIN_STREAM_LEN` consecutive ones | One `FLUSH` frame |
//!
//! Only a put inside a region whose bounds the target has sent is batched. So a bad address is
//! still reported by the call that ends its epoch, unless the region was detached during the epoch.
//! The whole region counts as written, so a put needs no entry in the overlap log.
//!
//! A batch is one entry of `OutstandingOps`:
//!
//! | State | Meaning | Event | Next state |
//! |---|---|---|---|
//! | Open | It is the newest entry, and accepts puts | A call must wait for it, another operation starts, or it reaches `MAX_BATCH_COST`; sends `FLUSH` | Closed |
//! | | | `complete` or a group fence finds no other entry | Removed |
//! | Closed | An ordinary frame | The reply to `FLUSH` | Removed |

use std::collections::BTreeMap;
use std::ops::Range;

use farside_core::{Error, SourceBuffer};
use farside_message::service::{Engine, StartResult};
use farside_transport::SendHint;

use super::Origin;
use super::buffer::OriginBuffer;
use super::ordering::{NO_BARRIER, Path};
use super::outstanding::{ENTRY_COST, OpKind};
use super::overlap::Footprint;
use super::select::CompletionMode;
use super::wait_groups::WaitGroups;
use crate::address::Address;
use crate::completion_token::CompletionToken;
use crate::wire::{self, Header, RegionBounds};

/// A quarter of a target's backpressure limit, so that a stream of puts has several batches in
/// flight.
const MAX_BATCH_COST: usize = 1 << 20;
/// A batch costs a `FLUSH` frame, which only a run of puts repays.
const MIN_STREAM_LEN: u64 = 4;

#[derive(Default)]
pub(super) struct Batches {
    /// Attached regions of the target, keyed by start address.
    regions: BTreeMap<u64, RegionBounds>,
    open: Option<Batch>,
    /// The sequence numbers of the latest consecutive puts that were not batched.
    unbatched_puts: Range<u64>,
    /// The error of a batched put whose epoch had already closed.
    late_error: Option<Error>,
}

struct Batch {
    /// Its sequence number in `OutstandingOps`.
    sequence: u32,
    /// The region of the last put.
    region: RegionBounds,
}

impl Batches {
    #[inline]
    pub(super) fn take_late_error(&mut self) -> Option<Error> {
        self.late_error.take()
    }

    fn find_region(&self, address: Address, len: usize) -> Option<RegionBounds> {
        let (_, region) = self.regions.range(..=address.raw()).next_back()?;
        region.contains(address, len).then_some(*region)
    }
}

impl Origin {
    /// Whether an eager put in `mode` is batched, if its region is known.
    #[inline]
    pub(super) fn prefers_batch(&self, mode: CompletionMode) -> bool {
        mode.is_local_completion() && (self.lock.is_weak() || self.is_streaming())
    }

    /// Whether the newest operations are a run of pending puts.
    #[inline]
    fn is_streaming(&self) -> bool {
        let Range { start, end } = self.batches.unbatched_puts;
        self.batches.open.is_some()
            || (end == self.outstanding.next_sequence()
                && end - start.max(self.outstanding.oldest_pending()) >= MIN_STREAM_LEN)
    }

    /// Call it after the entry of an eager put has been inserted in `outstanding`.
    #[inline]
    pub(super) fn record_unbatched_put(&mut self) {
        let (puts, end) = (&mut self.batches.unbatched_puts, self.outstanding.next_sequence());
        *puts = if puts.end == end - 1 { puts.start..end } else { end - 1..end };
    }

    /// Sends `buffer` as part of a batch, if it is an eligible put.
    #[inline]
    pub(super) fn try_batch_put(
        &mut self,
        engine: &mut Engine,
        mode: CompletionMode,
        buffer: &OriginBuffer<'_>,
        address: Address,
    ) -> Option<StartResult> {
        let &OriginBuffer::Source(source) = buffer else { return None };
        (self.prefers_batch(mode) && self.try_send_batched_put(engine, mode, source, address))
            .then(|| StartResult::completed(self.make_result(source.len())))
    }

    fn try_send_batched_put(
        &mut self,
        engine: &mut Engine,
        mode: CompletionMode,
        source: SourceBuffer<'_>,
        address: Address,
    ) -> bool {
        let len = source.len();
        // The end of a weak epoch needs the target's engine anyway, so direct access gains nothing.
        let prefers_frame = match self.lock.is_weak() {
            true => {
                (1..=engine.capabilities(self.target).eager_limit).contains(&len)
                    && self
                        .mapping
                        .as_ref()
                        .is_none_or(|target| !target.is_likely_mappable(address))
            }
            false => {
                self.prefers_eager(engine, address, len)
                    || self.is_rdma_blocked_by_batch(engine, address, len)
            }
        };
        if !prefers_frame || !self.may_extend_batch() {
            return false;
        }
        let sequence = match &self.batches.open {
            Some(batch) if batch.region.contains(address, len) => Some(batch.sequence),
            _ => self.add_batch_region(mode, address, len),
        };
        let Some(sequence) = sequence else { return false };
        let header = Header::for_access(wire::PUT, wire::NO_REPLY, self.context, address, 0);
        engine.send_frame(self.target, &header, source, SendHint::More);
        if self.outstanding.add_cost(sequence, ENTRY_COST + len) >= MAX_BATCH_COST {
            self.close_batch(engine);
        }
        true
    }

    /// Whether an eager put of `len` bytes at `address` cannot use RDMA because it conflicts with
    /// the open batch, as when that was opened before the lock's grant.
    fn is_rdma_blocked_by_batch(&self, engine: &Engine, address: Address, len: usize) -> bool {
        self.mapping.is_none()
            && (1..=engine.capabilities(self.target).eager_limit).contains(&len)
            && self.batches.open.as_ref().is_some_and(|batch| batch.region.contains(address, len))
    }

    #[inline]
    fn may_extend_batch(&self) -> bool {
        // The target defers frames until the grant, but not the message that ends a weak epoch.
        (self.lock.is_held() || (self.is_awaiting_grant() && !self.lock.is_weak()))
            && self.is_ordered_before_messages()
            && !self.exceeds_limit()
    }

    /// Adds the known region that contains the `len` bytes at `address` to the open batch, or to a
    /// new one. Returns the batch's sequence number.
    fn add_batch_region(
        &mut self,
        mode: CompletionMode,
        address: Address,
        len: usize,
    ) -> Option<u32> {
        let region = self.batches.find_region(address, len)?;
        let sequence = self.open_batch(region);
        let footprint = Footprint::new(region.start, region.len as usize, true);
        self.record_access(footprint, Path::Frame, mode);
        Some(sequence)
    }

    /// Opens a batch unless one is open, and returns its sequence number.
    fn open_batch(&mut self, region: RegionBounds) -> u32 {
        let sequence = match &self.batches.open {
            Some(batch) => batch.sequence,
            None => self.outstanding.insert(OpKind::Frame(0)),
        };
        self.batches.open = Some(Batch { sequence, region });
        sequence
    }

    /// Orders this origin's later accesses after the target's completion of fence `number`. The
    /// request counts as a write of all memory, so they follow it as frames.
    pub(crate) fn await_fence(&mut self, engine: &mut Engine, number: u64) {
        let lock_words = self.mapping.as_ref().map(|target| target.lock_words());
        if lock_words.is_some_and(|words| words.has_completed_fence(number))
            || engine.check_alive(self.target).is_err()
        {
            return;
        }
        let id = if self.lock.is_weak() && self.may_extend_batch() {
            self.open_batch(RegionBounds::default());
            wire::NO_REPLY
        } else {
            self.track_reply(engine, OpKind::Frame(0)).to_bits()
        };
        let header = Header { value: number, ..Header::new(wire::AWAIT_FENCE, id, self.context) };
        let barrier = self.ordering.has_queued().then_some(NO_BARRIER);
        self.send_or_enqueue(engine, barrier, (header, None), SourceBuffer::EMPTY);
        self.record_access(
            Footprint::new(0, usize::MAX, true),
            Path::Frame,
            CompletionMode::Remote,
        );
    }

    /// Makes the target acknowledge the open batch, if any. Call it before any wait for
    /// `outstanding`, and before any other entry is inserted there.
    #[inline]
    pub(super) fn close_batch(&mut self, engine: &mut Engine) {
        if self.batches.open.is_some() {
            self.send_flush(engine);
        }
    }

    #[cold]
    fn send_flush(&mut self, engine: &mut Engine) {
        let Some(Batch { sequence, .. }) = self.batches.open.take() else { return };
        let id = engine.start_internal(Some(self.target));
        engine.release_with_callback(id, CompletionToken::Outstanding(self.key, sequence).pack());
        if let Err(error) = engine.check_alive(self.target) {
            return engine.complete(id, Err(error));
        }
        let header = Header::new(wire::FLUSH, id.to_bits(), self.context);
        engine.send_header(self.target, &header, SendHint::More);
        engine.expect_reply(self.target);
    }

    /// Whether the target receives all outstanding operations before a message that is sent now.
    #[inline]
    fn is_ordered_before_messages(&self) -> bool {
        self.rank != self.origin_rank
            && !self.outstanding.has_transfers()
            && !self.ordering.has_queued()
    }

    /// Whether a fence of two ranks may send its message while operations are outstanding. The
    /// target must have no direct access to this rank's memory: its next epoch could overtake the
    /// replies to gets. Without a mapping, this rank also cannot make it defer a frame.
    pub(crate) fn may_send_fence_early(&self, engine: &Engine) -> bool {
        let capabilities = engine.capabilities(self.target);
        !capabilities.has_shared_memory
            && capabilities.rdma.is_none()
            && self.is_ordered_before_messages()
    }

    /// Whether a flush would wait only for the open batch of a weakly synchronized epoch, and has
    /// no error to report.
    #[inline]
    pub(crate) fn has_only_weak_batch(&self) -> bool {
        self.batches.open.is_some()
            && self.lock.is_weak()
            && self.outstanding.len() == 1
            && !self.has_unreported_error()
    }

    /// Treats such a batch as complete, and returns whether there was one. The caller then sends the
    /// target a message, and does not wait for it. So this declines if that message would be queued,
    /// and be left to the progress thread.
    #[inline]
    pub(crate) fn try_remove_open_batch(&mut self, engine: &Engine) -> bool {
        let is_removable = self.has_only_weak_batch() && !engine.has_queued_frames();
        let batch = self.batches.open.take_if(|_| is_removable);
        batch.map(|batch| self.outstanding.remove(batch.sequence)).is_some()
    }

    pub(crate) fn on_region_bounds(&mut self, region: RegionBounds) {
        self.batches.regions.insert(region.start, region);
    }

    /// Handles an `INVALIDATE_BOUNDS` frame.
    pub(crate) fn invalidate_region_bounds(&mut self) {
        self.batches.regions.clear();
        if let Some(batch) = &mut self.batches.open {
            batch.region = RegionBounds::default();
        }
    }

    /// Handles the target's rejection of a batched put.
    pub(crate) fn on_batch_error(&mut self, wait_groups: &mut WaitGroups, error: Error) {
        if self.is_busy() {
            self.record_unreported_error(wait_groups, self.outstanding.oldest_pending(), &error);
        } else {
            self.batches.late_error.get_or_insert(error);
        }
    }
}
