//! The engine's entry points: frames, completions, progress, disconnects and finalization.

use farside_core::{Error, ErrorKind, Rank, Result};
use farside_message::service::{
    ActiveMessageHandler, Engine, OpResult, PendingReport, ProtocolError, decode_header,
};
use farside_transport::SendHint;

use super::{RmaService, WindowKey};
use crate::completion_token::CompletionToken;
use crate::origin::Origin;
use crate::wire::{self, FrameHeader, Header};

impl RmaService {
    fn find_origin(&mut self, context: u64, target: Rank) -> Option<&mut Origin> {
        self.find_origin_key(context, target).map(|key| &mut self.origins[key])
    }

    /// The origin that receives frames from `target`: the oldest, because its successors send
    /// nothing.
    fn find_origin_key(&self, context: u64, target: Rank) -> Option<usize> {
        let newest = self.windows[*self.window_by_context.get(&context)?].origins.get(&target)?;
        Some(self.find_oldest_origin(*newest))
    }

    fn handle_target_frame(
        &mut self,
        engine: &mut Engine,
        peer: Rank,
        frame_header @ (header, _): &FrameHeader,
        payload: &[u8],
    ) -> Result<(), ProtocolError> {
        let context = header.context;
        let index = match (self.window_by_context.get(&context), header.kind) {
            (Some(&index), _) => index,
            // The origin may leave the barrier that creates a window before the target does.
            (None, wire::LOCK) => self.find_or_create_window(context).index,
            // These frames get no reply, so they may arrive after the barrier that frees the
            // window.
            (None, wire::LOCK_RELEASED | wire::MARK_NESTED) => return Ok(()),
            (None, wire::UNLOCK | wire::PUT | wire::AWAIT_FENCE) if header.id == wire::NO_REPLY => {
                return Ok(());
            }
            (None, kind) => {
                let window = PendingReport::get_communicator_id(context);
                return Err(ProtocolError::new(format_args!(
                    "RMA frame of kind {kind} refers to window {window}, which does not exist"
                )));
            }
        };
        let (target, mut handler) = self.borrow_target(engine, index);
        if target.receive_frame(&mut handler, peer, frame_header, payload)? {
            self.schedule_retry(engine, WindowKey { index, context });
        }
        Ok(())
    }

    pub(super) fn progress_window(&mut self, engine: &mut Engine, key: WindowKey) {
        if self.windows.get(key.index).is_none_or(|window| window.target.is_none()) {
            return;
        }
        let (target, mut handler) = self.borrow_target(engine, key.index);
        if target.progress_deferred_frames(&mut handler) {
            self.schedule_retry(engine, key);
        }
    }

    fn schedule_retry(&mut self, engine: &mut Engine, key: WindowKey) {
        if !self.retry_windows.contains(&key) {
            self.retry_windows.push(key);
        }
        engine.schedule_progress();
    }

    fn list_window_keys(&self) -> Vec<WindowKey> {
        self.windows
            .iter()
            .map(|(index, window)| WindowKey { index, context: window.context })
            .collect()
    }
}

// SAFETY: the service completes only operations that it has started, and only after the peer's
// reply or when no access to their memory is in progress.
#[expect(unsafe_code, reason = "the engine trusts its handler with operation ids")]
unsafe impl ActiveMessageHandler for RmaService {
    fn on_frame(
        &mut self,
        engine: &mut Engine,
        peer: Rank,
        header: &[u8],
        payload: &[u8],
    ) -> Result<(), ProtocolError> {
        let frame_header @ (header, _) = wire::decode_frame_header(header)?;
        match header.kind {
            wire::REPLY => {
                if !payload.is_empty()
                    && let Some(origin) = self.find_origin(header.context, peer)
                {
                    origin.on_region_bounds(decode_header(payload)?);
                }
                match engine.try_take_callback(peer, header.id) {
                    Some(token) => {
                        self.on_completion(engine, token, Ok(OpResult::new(0, header.value)), true)
                    }
                    None => engine.complete_from_peer(peer, header.id, Ok(header.value))?,
                }
            }
            wire::BAD_ADDRESS | wire::NACK if header.id == wire::NO_REPLY => {
                if let Some(key) = self.find_origin_key(header.context, peer) {
                    self.origins[key].on_batch_error(&mut self.wait_groups, header.to_error(peer));
                    self.record_if_unflushed(key);
                }
            }
            wire::BAD_ADDRESS | wire::NACK => {
                engine.complete_from_peer(peer, header.id, Err(header.to_error(peer)))?
            }
            wire::MAP_INFO => {
                let keys = decode_header(payload)?;
                if let Some(origin) = self.find_origin(header.context, peer) {
                    origin.on_map_info(engine, &keys);
                }
            }
            wire::LEASE => {
                let remote_key = decode_header(payload)?;
                if let Some(origin) = self.find_origin(header.context, peer) {
                    origin.on_lease(&header, remote_key);
                }
            }
            wire::INVALIDATE_BOUNDS => {
                if let Some(origin) = self.find_origin(header.context, peer) {
                    origin.invalidate_region_bounds();
                }
            }
            wire::LOCK_QUEUED => {
                if let Some(key) = self.find_origin_key(header.context, peer) {
                    self.on_lock_queued(engine, key);
                }
            }
            wire::POISON => {
                if let Some(key) = self.find_origin_key(header.context, peer) {
                    self.origins[key].on_poison(header.value);
                    self.record_if_unflushed(key);
                }
            }
            wire::REVOKE_KEY => match self.find_origin(header.context, peer) {
                Some(origin) => origin.on_revoke_key(engine, &header),
                None => engine.send_header(
                    peer,
                    &Header { kind: wire::REPLY, ..header },
                    SendHint::More,
                ),
            },
            _ => return self.handle_target_frame(engine, peer, &frame_header, payload),
        }
        Ok(())
    }

    fn on_completion(
        &mut self,
        engine: &mut Engine,
        token: u64,
        result: Result<OpResult>,
        is_released: bool,
    ) {
        match CompletionToken::unpack(token) {
            CompletionToken::Outstanding(key, sequence) => {
                self.origins[key].on_operation_completed(
                    engine,
                    &mut self.wait_groups,
                    sequence,
                    result,
                    is_released,
                );
                self.record_if_closed(engine, key);
            }
            CompletionToken::Transfer(key) => self.complete_transfer(engine, key, result.is_ok()),
            CompletionToken::Chunk(key, chunk) => {
                self.origins[key].on_chunk_completed(engine, chunk, result)
            }
            CompletionToken::WaitGroup(key) => {
                self.wait_groups.complete_member(engine, key, result.map(drop))
            }
        }
    }

    fn on_peer_closed(&mut self, engine: &mut Engine, peer: Rank, error: &Error) {
        for key in self.list_window_keys() {
            let window = &mut self.windows[key.index];
            if let Some(target) = &mut window.target {
                target.remove_origin(
                    engine,
                    peer,
                    matches!(error.kind(), ErrorKind::PeerFailed(_)),
                );
            }
            // Data written to a failed rank is lost, even if the writes succeeded.
            if let (Some(&origin), ErrorKind::PeerFailed(_)) =
                (window.origins.get(&peer), error.kind())
            {
                self.origins[origin].error = Some(error.clone());
                self.record_if_unflushed(origin);
            }
            self.progress_window(engine, key);
            self.remove_if_unused(engine, key);
        }
    }

    fn progress(&mut self, engine: &mut Engine) {
        for key in std::mem::take(&mut self.retry_windows) {
            self.progress_window(engine, key);
        }
        self.progress_detaches(engine);
    }

    fn list_pending(&self, report: &mut PendingReport) {
        self.origins.iter().for_each(|(_, origin)| origin.list_pending(report));
        let targets = self.windows.iter().filter_map(|(_, window)| window.target.as_ref());
        targets.for_each(|target| target.list_pending(report));
        for detach in self.awaiting_transfers.values().flatten().chain(&self.awaiting_hazards) {
            let window = PendingReport::get_communicator_id(detach.window.context);
            report
                .add("detaches", format_args!("a region that is being accessed, window {window}"));
        }
    }

    fn finalize(&mut self, engine: &mut Engine) {
        self.is_closed = true;
        for key in self.list_window_keys() {
            self.end_epochs(engine, key.index);
            self.detach_all_regions(engine, key);
        }
    }
}
