//! Detects ranks that call different collectives, independently of the algorithms.
//!
//! Messages match only if their [signatures](crate::signature) are equal, so a mismatch causes a
//! stalled wait. The waiting rank then sends its signature to the peer in a `COLLECTIVE_QUERY`. The
//! peer holds the query until its own signature differs, or it has started its last operation. Then
//! it sends a `COLLECTIVE_REPLY`, and rejects the querying rank's unreceived messages. Frames are
//! ordered, so a receive that is still posted when the reply arrives can never match, and fails.

use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use farside_core::{Error, ErrorKind, Rank};
use farside_transport::SendHint;

use crate::context_id::get_communicator_id;
use crate::engine::{Engine, wire};
use crate::matching::message::MessageBody;
use crate::matching::{Envelope, Pattern};
use crate::protocol::collective_error::{CollectiveError, encode_error};
use crate::protocol::collective_table::{
    ActiveKey, CollectiveId, CollectiveStatus, Query, SequenceKey,
};
use crate::protocol::reject::RejectReason;
use crate::signature::{CollectiveSignature, NUMBER_MASK};

/// The header of a query and of a reply. The signature is the sender's.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SignatureHeader {
    kind: u32,
    padding: u32,
    id: CollectiveId,
    signature: CollectiveSignature,
}

impl Engine {
    /// Sends `error` to `peer` instead of a message. The receive that matches `envelope` fails.
    #[cold]
    pub(crate) fn send_collective_error(&mut self, error: &Error, peer: Rank, envelope: Envelope) {
        if self.ensure_connected(peer).is_ok() {
            let payload = encode_error(error, self.rank_context.rank);
            let header = wire::TagHeader::new(wire::COLLECTIVE_ERROR, &envelope);
            self.send_frame(peer, &header, &payload, SendHint::Flush);
        }
    }

    /// Returns the collective's key and number, and whether another blocking collective is active
    /// on its communicator.
    #[inline(always)]
    pub(crate) fn start_collective(
        &mut self,
        sequence: SequenceKey,
        signature: CollectiveSignature,
        is_blocking: bool,
    ) -> (ActiveKey, u64, bool) {
        let (key, id, is_concurrent) =
            self.contexts.collectives_mut().start(sequence, signature, is_blocking);
        if self.contexts.collectives().has_held_queries() {
            self.answer_held_queries(Some(id.context));
        }
        (key, id.number, is_concurrent)
    }

    /// Fast path of [`Engine::complete_collective`]: no query to answer, no message to discard.
    #[inline(always)]
    pub(crate) fn try_complete_collective_fast(&mut self, key: ActiveKey) -> Option<()> {
        if self.contexts.collectives().has_cleanup_work() {
            return None;
        }
        self.contexts.collectives_mut().complete(key);
        Some(())
    }

    #[inline]
    pub(crate) fn complete_collective(&mut self, key: ActiveKey) {
        if self.try_complete_collective_fast(key).is_none() {
            self.complete_collective_slow(key);
        }
    }

    #[cold]
    fn complete_collective_slow(&mut self, key: ActiveKey) {
        let context = self.contexts.collectives_mut().complete(key).context;
        if self.contexts.collectives().has_held_queries() {
            self.answer_held_queries(Some(context));
        }
        if self.contexts.collectives_mut().start_stale_scan(context) {
            self.discard_stale_messages(context);
        }
    }

    /// Removes a reference to a communicator's `sequence`. The last one releases its context.
    #[inline]
    pub(crate) fn release_sequence(&mut self, sequence: SequenceKey) {
        let Some(context) = self.contexts.collectives_mut().release_sequence(sequence) else {
            return;
        };
        self.release_context(context);
        if self.contexts.collectives().has_held_queries() {
            self.answer_held_queries(Some(context));
        }
    }

    /// Sends a query for each stalled collective. Returns the time until the next call is needed.
    pub(crate) fn query_stalled_collectives(&mut self) -> Option<Duration> {
        if !self.contexts.collectives().has_active() {
            return None;
        }
        let (queries, next_scan) = self.contexts.collectives_mut().scan(Instant::now());
        if !queries.is_empty() {
            // Those collectives may have reached their last step since a query was held.
            self.answer_held_queries(None);
        }
        for Query { peer, id, signature } in queries {
            self.send_signature(wire::COLLECTIVE_QUERY, peer, id, signature);
        }
        next_scan
    }

    fn send_signature(
        &mut self,
        kind: u32,
        peer: Rank,
        id: CollectiveId,
        signature: CollectiveSignature,
    ) {
        if peer != self.rank_context.rank && self.ensure_connected(peer).is_ok() {
            self.send_header(
                peer,
                &SignatureHeader { kind, padding: 0, id, signature },
                SendHint::Flush,
            );
        }
    }

    pub(crate) fn on_collective_query(&mut self, peer: Rank, header: SignatureHeader) {
        let query = Query { peer, id: header.id, signature: header.signature };
        if !self.try_answer_query(query) {
            self.contexts.collectives_mut().hold_query(query);
        }
    }

    /// Answers the held queries for the communicator of `context`, or for all if it is `None`.
    #[cold]
    fn answer_held_queries(&mut self, context: Option<u64>) {
        let mut queries = self.contexts.collectives_mut().take_held_queries();
        queries.retain(|&query| {
            context.is_some_and(|context| {
                get_communicator_id(context) != get_communicator_id(query.id.context)
            }) || !self.try_answer_query(query)
        });
        for query in queries {
            self.contexts.collectives_mut().hold_query(query);
        }
    }

    fn try_answer_query(&mut self, Query { peer, id, signature: remote }: Query) -> bool {
        // After a rank has failed, operations are skipped. `peer` detects that failure itself.
        if self.check_collective(id.context).is_err() {
            return true;
        }
        let local = match self.contexts.collectives_mut().get_status(id) {
            CollectiveStatus::AllStarted(local) => local,
            CollectiveStatus::Running(local) if local != remote => local,
            CollectiveStatus::NoCommunicator if self.is_dropped_without_failure(id.context) => {
                CollectiveSignature::UNKNOWN
            }
            CollectiveStatus::NoCommunicator
            | CollectiveStatus::NotStarted
            | CollectiveStatus::Running(_) => return false,
        };
        self.send_signature(wire::COLLECTIVE_REPLY, peer, id, local);
        let envelope = self.create_envelope(peer, id, remote);
        self.reject_messages(envelope);
        if local != remote && local != CollectiveSignature::UNKNOWN {
            self.contexts.collectives_mut().record_failure(id);
            self.fail_receives_from(peer, id, remote);
        }
        true
    }

    /// After a communicator is dropped, it is unknown whether a failed rank was a member.
    fn is_dropped_without_failure(&mut self, context: u64) -> bool {
        !self.membership.detector.has_failures() && self.get_reject_reason(context).is_some()
    }

    pub(crate) fn on_collective_reply(&mut self, peer: Rank, header: SignatureHeader) {
        self.fail_receives_from(peer, header.id, header.signature);
    }

    /// Fails the receives of collective `id` from `peer`, which has the signature `remote` and will
    /// send nothing more that matches this rank's signature.
    fn fail_receives_from(&mut self, peer: Rank, id: CollectiveId, remote: CollectiveSignature) {
        let local_rank = self.rank_context.rank;
        let Some(active) = self.contexts.collectives_mut().find_active(id) else { return };
        let local = active.signature;
        if remote != local && remote != CollectiveSignature::UNKNOWN {
            active
                .mismatch
                .get_or_insert_with(|| describe_mismatch((local_rank, local), (peer, remote)));
        }
        let envelope = self.create_envelope(peer, id, local);
        while let Some(receive) = self.matching.take_posted_recv(&envelope) {
            self.fail_operation(receive, CollectiveError::unmatched(peer).to_error());
        }
    }

    fn create_envelope(
        &self,
        sender: Rank,
        id: CollectiveId,
        signature: CollectiveSignature,
    ) -> Envelope {
        let key = signature.to_key(id.number, self.rank_context.size);
        Envelope::new(id.context, key.get_source(sender), key.tag)
    }

    fn reject_messages(&mut self, envelope: Envelope) {
        let pattern = Pattern::new(envelope.context, Some(envelope.source()), Some(envelope.tag()));
        self.discard_unexpected(
            &pattern,
            RejectReason::CollectiveError(CollectiveError::unmatched(self.rank_context.rank)),
        );
    }

    /// Returns the mismatch that caused the `error` of a send or receive, or else `error`.
    #[cold]
    pub(crate) fn explain_collective_error(&mut self, key: ActiveKey, error: Error) -> Error {
        if matches!(error.kind(), ErrorKind::PeerFailed(_)) {
            return error;
        }
        let active = self.contexts.collectives_mut().get_active(key);
        let (id, local, mismatch) = (active.id, active.signature, active.mismatch.clone());
        self.contexts.collectives_mut().record_failure(id);
        match mismatch {
            Some(mismatch) => mismatch,
            // The error's text already has the cause that the other rank detected.
            None if matches!(error.kind(), ErrorKind::PeerAborted(_)) => error,
            None => self.find_mismatched_message(id, local).unwrap_or(error),
        }
    }

    /// Describes an unexpected message of collective `id` whose signature is not `local`. It is the
    /// only evidence if the peer has exited or has forgotten its signature.
    fn find_mismatched_message(
        &self,
        id: CollectiveId,
        local: CollectiveSignature,
    ) -> Option<Error> {
        let (envelope, message) = self.matching.iter_unexpected().find(|(envelope, message)| {
            envelope.context == id.context
                && (envelope.tag() ^ id.number as u32) & NUMBER_MASK == 0
                && *envelope != self.create_envelope(message.peer, id, local)
        })?;
        Some(Error::invalid_input(format_args!(
            "mismatched collectives: {} called {local}, but {} sent {} bytes for a call of {} with other arguments; {MISMATCH_HINT}",
            self.rank_context.rank,
            message.peer,
            message.body.len(),
            CollectiveSignature::from_tag(envelope.tag()),
        )))
    }

    /// Releases the credit of eager messages that a mismatch has left unreceived. An RTS stays
    /// queued until its sender's query arrives, so that the reply reports the cause to the sender.
    #[cold]
    fn discard_stale_messages(&mut self, context: u64) {
        if !self.matching.has_unexpected() {
            return;
        }
        let collectives = self.contexts.collectives_mut();
        let (rendezvous, eager): (Vec<_>, Vec<_>) = self
            .matching
            .iter_unexpected()
            .filter(|(envelope, _)| {
                envelope.context == context && collectives.is_stale(context, envelope.tag())
            })
            .map(|(envelope, message)| (*envelope, matches!(message.body, MessageBody::Rts(..))))
            .partition(|entry| entry.1);
        for (envelope, _) in
            eager.into_iter().filter(|entry| !rendezvous.contains(&(entry.0, true)))
        {
            self.reject_messages(envelope);
        }
    }
}

const MISMATCH_HINT: &str = "all ranks must call a communicator's collectives in the same order, with the same length, type, operation and root";

fn describe_mismatch(
    (local_rank, local): (Rank, CollectiveSignature),
    (peer, remote): (Rank, CollectiveSignature),
) -> Error {
    Error::new(
        local.get_mismatch_kind(remote),
        format_args!(
            "mismatched collectives: {local_rank} called {local}, but {peer} called {remote}; {MISMATCH_HINT}"
        ),
    )
}
