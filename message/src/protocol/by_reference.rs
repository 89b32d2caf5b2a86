//! `DATA` frames whose payloads the transport sends from the source's own pages.
//!
//! The kernel reads those pages until the peer has received them, even if the send fails and its
//! buffer is reused. So neither end may complete before the source knows that they have been read.
//! The source therefore sends a range in this order:
//!
//! 1. Most of it by reference.
//! 2. An `RNDV_GET_REQUEST` without an rkey for a few withheld bytes. The reply is a `CTS`.
//! 3. The tail by copy, which hides that round trip.
//! 4. On the `CTS`, the withheld bytes, which complete both ends.

use farside_core::Rank;

use crate::engine::Engine;
use crate::engine::send_queue::{PayloadMode, PipelinedSend};
use crate::engine::wire::{self, RndvDescriptor};
use crate::protocol::estimator_table::Decision;

/// One cache line, so that the tail keeps its alignment.
const WITHHELD_LEN: usize = 64;
/// With the withheld bytes. Receiving it takes about a round trip within a data center.
const TAIL_LEN: usize = 128 << 10;
/// Below this length, the extra frames cost more than the copy that they save.
const MIN_LEN: usize = 512 << 10;

impl Engine {
    /// Enqueues the contiguous `send`, by reference if that is faster.
    pub(super) fn enqueue_contiguous_send(&mut self, peer: Rank, send: PipelinedSend) {
        let mode = self.select_payload_mode(peer, &send);
        if mode != PayloadMode::ByReference {
            return self.enqueue_pipelined_send(peer, PipelinedSend { mode, ..send });
        }
        let tail_start = send.range.end - TAIL_LEN;
        let (head, tail) =
            (send.range.start..tail_start, tail_start + WITHHELD_LEN..send.range.end);
        self.operations.get_transfer(send.local_id).stop_bytes(WITHHELD_LEN);
        for (range, mode) in [(head, PayloadMode::ByReference), (tail, PayloadMode::Copied)] {
            self.enqueue_pipelined_send(peer, PipelinedSend { range, mode, ..send });
        }
    }

    fn select_payload_mode(&mut self, peer: Rank, send: &PipelinedSend) -> PayloadMode {
        let len = send.range.len();
        if len == WITHHELD_LEN && send.range.start > 0 {
            return PayloadMode::Withheld;
        }
        if len <= MIN_LEN || self.router.get_max_referenced_payload(peer).is_none() {
            return PayloadMode::Copied;
        }
        // Queued sends together exceed the caches. With a copy, two CPUs share the cache misses.
        let is_backlogged = self.peers[peer.index()].send_queue.is_scheduled();
        let modes = match is_backlogged {
            true => [PayloadMode::Copied, PayloadMode::ByReference],
            false => [PayloadMode::ByReference, PayloadMode::Copied],
        };
        let decision = Decision::PayloadMode { is_backlogged };
        let (mode, timed_class) = self.select_scheme(peer, len, &modes, decision);
        self.time_transfer(Some(send.local_id), timed_class);
        mode
    }

    /// Offers the bytes that follow `send`, whose last frame has been sent by reference.
    pub(crate) fn offer_withheld_bytes(&mut self, peer: Rank, send: &PipelinedSend) {
        let descriptor = RndvDescriptor::without_rkey(send.local_id.0, WITHHELD_LEN);
        let (kind, offset) = (wire::RNDV_GET_REQUEST, send.range.end);
        self.send_transfer_request(peer, kind, send.remote_id, offset, descriptor);
    }
}
