//! The target's active-message handlers. Each origin's frames are executed in the order sent.

use farside_core::Rank;
use farside_core::{DestinationBuffer, Result};
use farside_message::service::{Engine, OpId, ProtocolError, RndvDescriptor, decode_header};
use farside_transport::SendHint;
use slab::Slab;

use super::Target;
use super::leases::LeasedKey;
use super::ref_counts::{RegionRefCounts, RegionRefs};
use crate::completion_token::CompletionToken;
use crate::memory;
use crate::wire::{self, FrameHeader, Header, RegionBounds};

/// A target-side operation that outlives its frame.
pub(crate) struct TargetTransfer {
    pub(super) kind: TransferKind,
    pub(super) region_refs: RegionRefs,
}

pub(super) enum TransferKind {
    /// A rendezvous put, with the reply to send when the data has been written.
    Put { origin: Rank, reply: FrameHeader },
    /// A rendezvous get.
    Get,
    /// A revocation, with the key to deregister when the origin has replied.
    Revocation(LeasedKey),
}

impl TargetTransfer {
    /// Call it when the transfer's operation has completed. Returns the references to release.
    pub(crate) fn complete(self, engine: &mut Engine, is_success: bool) -> RegionRefs {
        match self.kind {
            TransferKind::Put { origin, reply } => complete_put(engine, origin, &reply, is_success),
            TransferKind::Get => {}
            TransferKind::Revocation(leased_key) => leased_key.deregister(engine),
        }
        self.region_refs
    }
}

/// The state outside the window that a frame handler needs.
pub(crate) struct HandlerContext<'a> {
    pub(crate) engine: &'a mut Engine,
    pub(crate) transfers: &'a mut Slab<TargetTransfer>,
    pub(crate) ref_counts: &'a mut RegionRefCounts,
}

impl HandlerContext<'_> {
    /// Keeps `transfer` until operation `id` completes.
    pub(super) fn track_transfer(&mut self, id: OpId, transfer: TargetTransfer) {
        let token = CompletionToken::Transfer(self.transfers.insert(transfer));
        self.engine.release_with_callback(id, token.pack());
    }
}

pub(super) enum FrameResult {
    Handled,
    /// The origin's later frames are deferred until its epoch lock is granted.
    LockQueued,
    /// The accumulate lock was busy, so this frame must be handled again.
    Retry,
    /// This frame must be handled again when a fence has completed or failed.
    AwaitingFence,
}

impl Target {
    /// Handles or defers a frame from `origin`. Returns whether
    /// [`progress_deferred_frames`](Target::progress_deferred_frames) must be called later.
    #[inline]
    pub(crate) fn receive_frame(
        &mut self,
        handler: &mut HandlerContext,
        origin: Rank,
        frame_header @ (header, _): &FrameHeader,
        payload: &[u8],
    ) -> Result<bool, ProtocolError> {
        if header.kind == wire::LOCK_RELEASED {
            self.grant_queued_locks(handler.engine);
        } else if header.kind == wire::MARK_NESTED {
            self.lock_queue.mark_nested(origin);
        } else if let Some(deferred) = self.deferred_frames.get_mut(&origin) {
            deferred.push_back((*frame_header, payload.into()));
        } else {
            match self.handle_frame(handler, origin, frame_header, payload)? {
                FrameResult::Handled => {}
                FrameResult::LockQueued => drop(self.deferred_frames.insert(origin, [].into())),
                FrameResult::Retry => {
                    self.deferred_frames.insert(origin, [(*frame_header, payload.into())].into());
                    self.resumable_origins.push(origin);
                }
                FrameResult::AwaitingFence => {
                    self.deferred_frames.insert(origin, [(*frame_header, payload.into())].into());
                    self.fence_waiters.push(origin);
                }
            }
        }
        Ok(!(self.resumable_origins.is_empty() && self.lock_queue.is_empty())
            && self.progress_deferred_frames(handler))
    }

    /// Handles the deferred frames that are no longer blocked. Returns whether it must be called
    /// again.
    pub(crate) fn progress_deferred_frames(&mut self, handler: &mut HandlerContext) -> bool {
        if !self.lock_queue.is_empty() {
            self.grant_queued_locks(handler.engine);
        }
        let mut retries = Vec::new();
        while let Some(origin) = self.resumable_origins.pop() {
            let mut frames = self.deferred_frames.remove(&origin).unwrap_or_default();
            while let Some((frame_header, payload)) = frames.pop_front() {
                match self.handle_frame(handler, origin, &frame_header, &payload) {
                    Ok(FrameResult::Handled) => continue,
                    Ok(FrameResult::LockQueued) => {}
                    Ok(FrameResult::Retry) => {
                        frames.push_front((frame_header, payload));
                        retries.push(origin);
                    }
                    Ok(FrameResult::AwaitingFence) => {
                        frames.push_front((frame_header, payload));
                        self.fence_waiters.push(origin);
                    }
                    Err(protocol_error) => handler.engine.on_protocol_error(origin, protocol_error),
                }
                self.deferred_frames.insert(origin, frames);
                break;
            }
        }
        self.resumable_origins = retries;
        !self.resumable_origins.is_empty()
            || self.lock_words().is_some_and(|locks| self.lock_queue.depends_on_time(locks))
    }

    #[inline]
    fn handle_frame(
        &mut self,
        handler: &mut HandlerContext,
        origin: Rank,
        frame_header @ (header, _): &FrameHeader,
        payload: &[u8],
    ) -> Result<FrameResult, ProtocolError> {
        let engine = &mut *handler.engine;
        match header.kind {
            wire::LOCK => return Ok(self.handle_lock(engine, origin, header)),
            wire::UNLOCK => self.handle_unlock(engine, origin, header),
            wire::PUT => self.handle_put(engine, origin, frame_header, payload),
            wire::FLUSH => engine.send_header(origin, &header.make_reply(0), SendHint::More),
            wire::AWAIT_FENCE => return Ok(self.handle_await_fence(engine, origin, header)),
            wire::GET => self.handle_get(engine, origin, header)?,
            wire::ATOMIC => return self.handle_atomic(engine, origin, header, payload),
            wire::CHUNK => return self.handle_chunk(engine, origin, header, payload),
            wire::PUT_RTS | wire::GET_RTS => {
                self.handle_rts(handler, origin, frame_header, decode_header(payload)?)
            }
            kind => return Err(ProtocolError::new(format_args!("unknown RMA frame kind {kind}"))),
        }
        Ok(FrameResult::Handled)
    }

    fn handle_await_fence(
        &self,
        engine: &mut Engine,
        origin: Rank,
        header: &Header,
    ) -> FrameResult {
        if self.lock_words().is_some_and(|words| !words.has_completed_fence(header.value)) {
            if !self.has_fence_failed {
                return FrameResult::AwaitingFence;
            }
            let rejection = Header { kind: wire::NACK, value: wire::FENCE_FAILED, ..*header };
            engine.send_header(origin, &rejection, SendHint::More);
        } else if header.id != wire::NO_REPLY {
            engine.send_header(origin, &header.make_reply(0), SendHint::More);
        }
        FrameResult::Handled
    }

    #[inline]
    fn handle_put(
        &mut self,
        engine: &mut Engine,
        origin: Rank,
        (header, piggyback): &FrameHeader,
        payload: &[u8],
    ) {
        // A notified put is always an active message, so a lease would not help it.
        if piggyback.is_none() {
            self.record_access_for_lease(engine, origin, header, payload.len());
        }
        let result = self
            .resolve_access(origin, header, payload.len())
            .map(|mut destination| destination.copy_from(payload));
        if result.is_ok()
            && piggyback.is_none()
            && (header.id == wire::NO_REPLY
                || header.requests_bounds()
                    && self.try_reply_with_bounds(engine, origin, header, payload.len()))
        {
            return;
        }
        let reply = result.err().unwrap_or(header.make_reply(payload.len() as u64));
        complete_put(engine, origin, &(reply, *piggyback), result.is_ok());
    }

    /// Replies to a put of `len` bytes with the bounds of its region, unless it spans several.
    #[inline(never)]
    fn try_reply_with_bounds(
        &mut self,
        engine: &mut Engine,
        origin: Rank,
        header: &Header,
        len: usize,
    ) -> bool {
        let Some(region) = self.regions.find_region(header.address, len, header.get_generation())
        else {
            return false;
        };
        let bounds = RegionBounds {
            start: region.span.address(),
            len: region.span.len() as u64,
            generation: region.generation.0.into(),
        };
        self.bounds_recipients.insert(origin);
        let reply = header.make_reply(len as u64);
        engine.send_frame(origin, &reply, bytemuck::bytes_of(&bounds), SendHint::More);
        true
    }

    /// For a detach: makes origins stop batching puts to the regions that they know.
    #[cold]
    pub(super) fn invalidate_bounds(&mut self, engine: &mut Engine) {
        let header = Header::new(wire::INVALIDATE_BOUNDS, 0, self.context);
        for origin in self.bounds_recipients.drain() {
            engine.send_header(origin, &header, SendHint::More);
        }
    }

    #[inline]
    fn handle_get(
        &mut self,
        engine: &mut Engine,
        origin: Rank,
        header: &Header,
    ) -> Result<(), ProtocolError> {
        let len = header.get_len();
        check_frame_len(engine, origin, "GET", len)?;
        self.record_access_for_lease(engine, origin, header, len);
        match self.resolve_access(origin, header, len) {
            Ok(data) => engine.send_data_frame(origin, header.id, data.as_source()),
            Err(rejection) => engine.send_header(origin, &rejection, SendHint::More),
        }
        Ok(())
    }

    /// Starts the rendezvous for a `PUT_RTS` or `GET_RTS`. `descriptor` is the origin's buffer.
    #[inline(never)]
    fn handle_rts(
        &mut self,
        handler: &mut HandlerContext,
        origin: Rank,
        (header, piggyback): &FrameHeader,
        descriptor: RndvDescriptor,
    ) {
        let (engine, len) = (&mut *handler.engine, descriptor.len as usize);
        if piggyback.is_none() {
            self.record_access_for_lease(engine, origin, header, len);
        }
        let is_put = header.kind == wire::PUT_RTS;
        let reply = (Header { kind: wire::REPLY, ..*header }, *piggyback);
        let acquired = self.check_access(origin, header).and_then(|()| {
            self.regions
                .acquire(header.address, len, header.get_generation(), handler.ref_counts)
                .map_err(|fault| header.reject_address(header.address, len, fault))
        });
        let (buffer, region_refs) = match acquired {
            Ok(acquired) => acquired,
            Err(rejection) => {
                // The error goes to the operation that owns the origin's buffer.
                let rejection = Header { id: descriptor.id, ..rejection };
                engine.send_header(origin, &rejection, SendHint::More);
                if is_put {
                    complete_put(engine, origin, &reply, false);
                }
                return;
            }
        };
        let (id, kind) = if is_put {
            (
                engine.start_recv_transfer(origin, descriptor, buffer),
                TransferKind::Put { origin, reply },
            )
        } else {
            (
                engine.start_send_transfer(origin, descriptor, memory::into_source(buffer)),
                TransferKind::Get,
            )
        };
        handler.track_transfer(id, TargetTransfer { kind, region_refs });
    }

    /// Returns the `NACK` for the frame `header` if the window is closed or `origin` was denied its
    /// lock.
    #[inline]
    pub(super) fn check_access(&self, origin: Rank, header: &Header) -> Result<(), Header> {
        if self.is_closed || self.lock_words.is_none() || self.denied_origins.contains(&origin) {
            let value = if self.is_closed { wire::FINALIZING } else { wire::NO_MEMORY };
            return Err(Header { kind: wire::NACK, value, ..*header });
        }
        Ok(())
    }

    /// Returns the `len` bytes that `header` addresses, or the frame that rejects the access.
    #[inline]
    fn resolve_access(
        &mut self,
        origin: Rank,
        header: &Header,
        len: usize,
    ) -> Result<DestinationBuffer<'_>, Header> {
        self.check_access(origin, header)?;
        self.regions
            .resolve(header.address, len, header.get_generation())
            .map_err(|fault| header.reject_address(header.address, len, fault))
    }
}

/// Sends the reply to a put, and delivers its notification if `is_written`.
#[inline]
fn complete_put(
    engine: &mut Engine,
    origin: Rank,
    (reply, piggyback): &FrameHeader,
    is_written: bool,
) {
    engine.send_header(origin, reply, SendHint::More);
    if let Some(piggyback) = *piggyback {
        engine.deliver_piggyback(origin, piggyback, is_written.then_some(reply.context));
    }
}

/// Fails if the `len` bytes that a frame of kind `frame_name` accesses do not fit one frame.
#[inline]
pub(super) fn check_frame_len(
    engine: &Engine,
    origin: Rank,
    frame_name: &str,
    len: usize,
) -> Result<(), ProtocolError> {
    let max_payload = engine.capabilities(origin).max_payload;
    if len <= max_payload {
        return Ok(());
    }
    Err(ProtocolError::new(format_args!(
        "{frame_name} frame accesses {len} bytes, but a frame carries at most {max_payload}"
    )))
}
