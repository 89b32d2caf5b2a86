//! All matching state of a rank: the queues, and the indexes that must stay consistent with them.

use std::any::Any;
use std::num::NonZeroU64;

use farside_core::{DestinationBuffer, Error, Rank, RemoteKey, Result, SourceBuffer, Span};
use rustc_hash::FxHashMap;
use slab::Slab;

use crate::engine::result::{OpId, OpResult};
use crate::engine::wire::RndvDescriptor;
use crate::matching::buffer_pool::BufferPool;
use crate::matching::in_flight::{InFlightMessages, Location};
use crate::matching::message::{INLINE_CAPACITY, MessageBody, RtsPayload, UnexpectedMessage};
use crate::matching::posted::PostedQueue;
use crate::matching::sequence::{MessageIndex, Receipt};
use crate::matching::unexpected::UnexpectedQueue;
use crate::matching::{Envelope, Pattern};

/// The message that a requeueable receive has matched.
#[derive(Clone, Copy)]
pub(crate) struct MatchRecord {
    pub(crate) envelope: Envelope,
    pub(crate) arrival_sequence: u64,
    pub(crate) peer: Rank,
    pub(crate) len: usize,
    /// The receive's buffer, if that is contiguous and holds the whole message.
    pub(crate) buffer: Option<Span>,
}

/// What a requeueable receive must give back if it is dropped.
#[derive(Clone, Copy)]
pub(crate) enum RequeueRecord {
    Match(MatchRecord),
    /// A rank's failure, which receives from any source report only once.
    FailureReport {
        context: u64,
        report: usize,
    },
}

/// The state of an in-flight message after it has got its data.
pub(crate) enum CompletedMessage {
    /// It is in the unexpected queue, with this key.
    Queued(u32),
    /// The caller must deliver it to this receive.
    Reserved(OpId, Envelope, UnexpectedMessage),
    /// It is in the slot of a matched probe.
    MatchedProbe,
    Discarded(MessageBody),
}

#[derive(Default)]
pub(crate) struct Matcher {
    posted_recvs: PostedQueue,
    posted_probes: PostedQueue,
    unexpected: UnexpectedQueue<UnexpectedMessage>,
    /// One slot per matched probe, which holds its message from the match until the receive.
    matched: Slab<Option<(Envelope, UnexpectedMessage)>>,
    /// The key of each RTS in `unexpected`, by sender and the sender's operation id.
    rts_keys: FxHashMap<(Rank, u32), u32>,
    message_index: MessageIndex,
    in_flight: InFlightMessages,
    /// Indexed by operation id. An entry is valid only while that operation is requeueable.
    requeue_records: Vec<Option<RequeueRecord>>,
    buffer_pool: BufferPool,
}

/// Posted receives and probes.
impl Matcher {
    #[inline]
    pub(crate) fn has_posted_recvs(&self) -> bool {
        !self.posted_recvs.is_empty()
    }

    #[inline]
    pub(crate) fn has_posted_probes(&self) -> bool {
        !self.posted_probes.is_empty()
    }

    /// Whether the next message is likely to match a posted receive.
    #[inline]
    pub(crate) fn expects_messages(&self) -> bool {
        self.posted_recvs.has_linear_entries() && self.unexpected.is_empty()
    }

    #[inline]
    pub(crate) fn post_recv(&mut self, pattern: Pattern, id: OpId) {
        self.posted_recvs.push(pattern, id.0);
    }

    pub(crate) fn post_probe(&mut self, pattern: Pattern, id: OpId) {
        self.posted_probes.push(pattern, id.0);
    }

    /// Removes the earliest posted receive that accepts `envelope`.
    #[inline(always)]
    pub(crate) fn take_posted_recv(&mut self, envelope: &Envelope) -> Option<OpId> {
        self.posted_recvs.take(envelope).map(OpId)
    }

    #[inline]
    pub(crate) fn take_posted_probe(&mut self, envelope: &Envelope) -> Option<OpId> {
        self.posted_probes.take(envelope).map(OpId)
    }

    fn get_posted_queue(&mut self, is_probe: bool) -> &mut PostedQueue {
        if is_probe { &mut self.posted_probes } else { &mut self.posted_recvs }
    }

    pub(crate) fn remove_posted(&mut self, id: OpId, is_probe: bool) {
        self.get_posted_queue(is_probe).remove(id.0);
    }

    pub(crate) fn get_posted_pattern(&mut self, id: OpId, is_probe: bool) -> Pattern {
        self.get_posted_queue(is_probe).get_pattern(id.0)
    }
}

/// Unexpected messages.
impl Matcher {
    #[inline]
    pub(crate) fn has_unexpected(&self) -> bool {
        !self.unexpected.is_empty()
    }

    pub(crate) fn iter_unexpected(&self) -> impl Iterator<Item = &(Envelope, UnexpectedMessage)> {
        self.unexpected.iter()
    }

    pub(crate) fn get_unexpected(&self, key: u32) -> &UnexpectedMessage {
        self.unexpected.get(key).expect("the message is in the unexpected queue")
    }

    /// Creates a message that has just arrived from `peer`, without a send sequence number.
    #[inline]
    pub(crate) fn create_message(&mut self, peer: Rank, body: MessageBody) -> UnexpectedMessage {
        let arrival_sequence = self.unexpected.allocate_sequence();
        UnexpectedMessage { peer, send_sequence: None, arrival_sequence, is_requeued: false, body }
    }

    /// Copies `data` into a pooled buffer.
    pub(crate) fn copy_eager_data(&mut self, data: &[u8]) -> MessageBody {
        let mut buffer = self.buffer_pool.allocate(data.len());
        SourceBuffer::from(data).append_to(&mut buffer);
        MessageBody::Heap(buffer)
    }

    /// Drops the body of a received message, and keeps its heap buffer for reuse.
    #[inline(always)]
    pub(crate) fn recycle_body(&mut self, body: MessageBody) {
        if let MessageBody::Heap(data) = body {
            self.buffer_pool.recycle(data);
        }
    }

    /// Appends `message` to the unexpected queue, and returns its key.
    pub(crate) fn push_unexpected(
        &mut self,
        envelope: Envelope,
        message: UnexpectedMessage,
    ) -> u32 {
        let (key, _) = self.unexpected.push(envelope, message);
        self.add_to_indexes(key);
        key
    }

    /// [`Matcher::push_unexpected`] for an eager message that has just arrived from `peer`.
    #[inline(always)]
    pub(crate) fn push_eager(
        &mut self,
        envelope: Envelope,
        peer: Rank,
        send_sequence: Option<NonZeroU64>,
        data: &[u8],
    ) {
        // The data is copied in place: moving a body that was just written stalls on each load.
        let empty_body = MessageBody::Inline([0; INLINE_CAPACITY], 0);
        let message = UnexpectedMessage { send_sequence, ..self.create_message(peer, empty_body) };
        let (key, message) = self.unexpected.push(envelope, message);
        match &mut message.body {
            MessageBody::Inline(inline_data, len) if data.len() <= INLINE_CAPACITY => {
                DestinationBuffer::from(&mut inline_data[..]).copy_from(data);
                *len = data.len() as u8;
            }
            body => *body = MessageBody::Heap(self.buffer_pool.allocate(data.len())),
        }
        if let MessageBody::Heap(buffer) = &mut message.body {
            SourceBuffer::from(data).append_to(buffer);
        }
        if self.message_index.is_built() {
            self.add_to_indexes(key);
        }
    }

    /// Inserts `message` at the position of its arrival sequence.
    pub(crate) fn requeue_unexpected(&mut self, envelope: Envelope, message: UnexpectedMessage) {
        let key = self.unexpected.requeue(envelope, message);
        self.add_to_indexes(key);
    }

    /// Replaces the body of the unexpected message with `key`.
    pub(crate) fn replace_body(&mut self, key: u32, body: MessageBody) {
        let message = self.unexpected.get_mut(key);
        if let MessageBody::Rts(descriptor, _) = std::mem::replace(&mut message.body, body) {
            self.rts_keys.remove(&(message.peer, descriptor.id));
        }
        self.add_to_indexes(key);
    }

    fn add_to_indexes(&mut self, key: u32) {
        let message = self.unexpected.get_mut(key);
        match &message.body {
            MessageBody::Rts(descriptor, _) => {
                self.rts_keys.insert((message.peer, descriptor.id), key);
            }
            MessageBody::InFlight(_) => {
                self.in_flight.insert(message.arrival_sequence, Location::Queued { key })
            }
            _ => {}
        }
        if let Some(id) = get_message_id(message).filter(|_| self.message_index.is_built()) {
            self.message_index.insert(id, key);
        }
    }

    #[inline]
    fn remove_from_indexes(&mut self, message: &UnexpectedMessage) {
        match &message.body {
            MessageBody::Rts(descriptor, _) => self.remove_rts_key(message.peer, descriptor.id),
            MessageBody::InFlight(_) => drop(self.in_flight.remove(message.arrival_sequence)),
            _ => {}
        }
    }

    #[inline(never)]
    fn remove_rts_key(&mut self, peer: Rank, send_id: u32) {
        self.rts_keys.remove(&(peer, send_id));
    }

    /// The oldest unexpected message, unless finding it needs a search.
    #[inline(always)]
    pub(crate) fn peek_oldest_unexpected(&self) -> Option<&(Envelope, UnexpectedMessage)> {
        self.unexpected.peek_oldest()
    }

    /// Removes the result of [`Matcher::peek_oldest_unexpected`], which must be an eager message.
    #[inline(always)]
    pub(crate) fn discard_oldest_eager(&mut self) {
        match self.unexpected.pop_oldest().body {
            MessageBody::Heap(data) => self.buffer_pool.recycle(data),
            // An inline body owns nothing, and dropping it would cost a call.
            body => std::mem::forget(body),
        }
    }

    /// The earliest unexpected message that `pattern` accepts.
    #[inline(always)]
    pub(crate) fn peek_unexpected(
        &mut self,
        pattern: &Pattern,
    ) -> Option<&(Envelope, UnexpectedMessage)> {
        if self.unexpected.peek_oldest().is_some_and(|oldest| pattern.accepts(&oldest.0)) {
            return self.unexpected.peek_oldest();
        }
        self.unexpected.peek(pattern)
    }

    #[inline(always)]
    pub(crate) fn take_unexpected(
        &mut self,
        pattern: &Pattern,
    ) -> Option<(Envelope, UnexpectedMessage)> {
        let (envelope, message) = self.unexpected.take(pattern)?;
        self.remove_from_indexes(&message);
        Some((envelope, message))
    }

    pub(crate) fn remove_unexpected(&mut self, key: u32) -> UnexpectedMessage {
        let (_, message) = self.unexpected.remove(key);
        self.remove_from_indexes(&message);
        message
    }

    /// The key of the unexpected message with `id`.
    pub(crate) fn find_message_key(&mut self, id: Receipt) -> Option<u32> {
        if !self.message_index.is_built() {
            let messages = self.unexpected.iter_keys();
            let keys = messages.filter_map(|(key, message)| Some((get_message_id(message)?, key)));
            self.message_index.build(keys, self.unexpected.capacity());
        }
        let key = self.message_index.remove(id)?;
        (get_message_id(self.unexpected.get(key)?) == Some(id)).then_some(key)
    }

    /// The key of the unexpected RTS of `peer`'s send `send_id`.
    pub(crate) fn find_rts_key(&self, peer: Rank, send_id: u32) -> Option<u32> {
        self.rts_keys.get(&(peer, send_id)).copied()
    }

    /// The sender and send id of every unexpected RTS.
    pub(crate) fn list_unexpected_rts(&self) -> Vec<(Rank, u32)> {
        self.rts_keys.keys().copied().collect()
    }

    /// Finds the RTS of `peer`'s send `send_id` among unexpected messages and matched probes.
    pub(crate) fn find_unreceived_rts(
        &mut self,
        peer: Rank,
        send_id: u32,
    ) -> Option<(&RndvDescriptor, &mut Option<Box<RtsPayload>>)> {
        let queued = self.find_rts_key(peer, send_id).map(|key| self.unexpected.get_mut(key));
        let mut messages = queued.into_iter().chain(iter_matched(&mut self.matched));
        messages.find_map(|message| match &mut message.body {
            MessageBody::Rts(descriptor, payload)
                if message.peer == peer && descriptor.id == send_id =>
            {
                Some((&*descriptor, payload))
            }
            _ => None,
        })
    }

    /// Removes the rkey from every unreceived RTS of `peer`, which has failed and may have freed
    /// its buffers. A receive then sends `CTS`, and gets the data only if that is still valid.
    pub(crate) fn invalidate_rkeys(&mut self, peer: Rank) {
        let invalidate = |message: &mut UnexpectedMessage| match &mut message.body {
            MessageBody::Rts(descriptor, _) if message.peer == peer => {
                descriptor.rkey = RemoteKey::NONE
            }
            _ => {}
        };
        self.rts_keys.values().for_each(|&key| invalidate(self.unexpected.get_mut(key)));
        iter_matched(&mut self.matched).for_each(invalidate);
    }
}

/// The messages of matched probes.
impl Matcher {
    /// Returns the key of a new empty slot.
    pub(crate) fn add_matched_slot(&mut self) -> usize {
        self.matched.insert(None)
    }

    /// Moves the oldest unexpected message to a new slot, if it is eager and `pattern` accepts it.
    /// Returns the slot's key, and the message's sender and status.
    #[inline(always)]
    pub(crate) fn try_match_oldest_eager(
        &mut self,
        pattern: &Pattern,
    ) -> Option<(usize, Rank, OpResult)> {
        let &(envelope, ref message) =
            self.unexpected.peek_oldest().filter(|oldest| pattern.accepts(&oldest.0))?;
        let (sender, len) = (message.peer, message.body.get_eager_data()?.len());
        let key = self.matched.insert(Some((envelope, self.unexpected.pop_oldest())));
        Some((key, sender, envelope.to_result(len)))
    }

    /// Frees slot `key`, and returns the message that it still has.
    pub(crate) fn remove_matched_slot(&mut self, key: usize) -> Option<UnexpectedMessage> {
        let (_, message) = self.matched.remove(key)?;
        if matches!(message.body, MessageBody::InFlight(_)) {
            self.in_flight.remove(message.arrival_sequence);
        }
        Some(message)
    }

    pub(crate) fn set_matched(
        &mut self,
        key: usize,
        envelope: Envelope,
        message: UnexpectedMessage,
    ) {
        self.matched[key] = Some((envelope, message));
    }

    /// Stores the `data` of an eager message that was received for slot `key`.
    pub(crate) fn set_matched_data(&mut self, key: usize, data: Result<Vec<u8>>) {
        if let Some(Some((_, message))) = self.matched.get_mut(key) {
            message.body = data.map_or_else(MessageBody::Failed, MessageBody::Heap);
        }
    }

    pub(crate) fn get_matched(&self, key: usize) -> Option<&UnexpectedMessage> {
        self.matched[key].as_ref().map(|(_, message)| message)
    }

    /// Takes the message out of slot `key`, which must have one.
    pub(crate) fn take_matched(&mut self, key: usize) -> (Envelope, UnexpectedMessage) {
        self.matched[key].take().expect("the matched probe has succeeded")
    }

    /// Takes the message of slot `key` without a copy, if a dropped receive has left it in an `S`.
    pub(crate) fn take_requeued_storage<S: Any>(&mut self, key: usize) -> Option<S> {
        let (_, message) = self.matched[key].take_if(|(_, message)| {
            matches!(&message.body, MessageBody::Requeued(data) if data.is_stored_in::<S>())
        })?;
        let MessageBody::Requeued(data) = message.body else { return None };
        data.into_storage()
    }

    /// Replaces each RTS that a matched probe holds by `error`. Returns their senders and send ids.
    pub(crate) fn fail_matched_rts(&mut self, error: &Error) -> Vec<(Rank, u32)> {
        let fail = |message: &mut UnexpectedMessage| {
            let MessageBody::Rts(descriptor, _) = message.body else { return None };
            message.body = MessageBody::Failed(error.clone());
            Some((message.peer, descriptor.id))
        };
        iter_matched(&mut self.matched).filter_map(fail).collect()
    }
}

/// [In-flight](super::in_flight) messages.
impl Matcher {
    pub(crate) fn get_in_flight_location(&self, arrival_sequence: u64) -> Option<&Location> {
        self.in_flight.get(arrival_sequence)
    }

    pub(crate) fn reserve_message(
        &mut self,
        id: OpId,
        envelope: Envelope,
        message: UnexpectedMessage,
    ) {
        self.in_flight.insert(message.arrival_sequence, Location::Reserved(id, envelope, message));
    }

    pub(crate) fn remove_reservation(&mut self, id: OpId) -> Option<(Envelope, UnexpectedMessage)> {
        self.in_flight.remove_reservation(id)
    }

    /// Records that slot `key` holds the in-flight message with `arrival_sequence`.
    pub(crate) fn set_in_flight_slot(&mut self, arrival_sequence: u64, key: usize) {
        self.in_flight.insert(arrival_sequence, Location::MatchedProbe { key });
    }

    /// Gives the in-flight message with `arrival_sequence` its final `body`.
    pub(crate) fn complete_in_flight(
        &mut self,
        arrival_sequence: u64,
        body: MessageBody,
    ) -> CompletedMessage {
        match self.in_flight.remove(arrival_sequence) {
            Some(Location::Queued { key }) => {
                self.replace_body(key, body);
                CompletedMessage::Queued(key)
            }
            Some(Location::Reserved(id, envelope, message)) => {
                CompletedMessage::Reserved(id, envelope, UnexpectedMessage { body, ..message })
            }
            Some(Location::MatchedProbe { key }) => {
                let (_, message) = self.matched[key].as_mut().expect("the slot has the message");
                message.body = body;
                CompletedMessage::MatchedProbe
            }
            None => CompletedMessage::Discarded(body),
        }
    }
}

/// The records of requeueable receives.
impl Matcher {
    /// Must precede the other calls for each requeueable operation `id`.
    #[inline]
    pub(crate) fn clear_requeue_record(&mut self, id: OpId) {
        match self.requeue_records.get_mut(id.0 as usize) {
            Some(record) => *record = None,
            None => self.grow_requeue_records(id),
        }
    }

    #[cold]
    fn grow_requeue_records(&mut self, id: OpId) {
        self.requeue_records.resize(id.0 as usize + 1, None);
    }

    #[inline]
    pub(crate) fn set_requeue_record(&mut self, id: OpId, record: RequeueRecord) {
        self.requeue_records[id.0 as usize] = Some(record);
    }

    /// Records that receive `id` has matched `message`.
    pub(crate) fn record_match(
        &mut self,
        id: OpId,
        envelope: Envelope,
        message: &UnexpectedMessage,
        buffer: Option<Span>,
    ) {
        let (arrival_sequence, peer, len) =
            (message.arrival_sequence, message.peer, message.body.len());
        let record = MatchRecord { envelope, arrival_sequence, peer, len, buffer };
        self.set_requeue_record(id, RequeueRecord::Match(record));
    }

    /// Records that receive `id` has matched an eager message of `len` bytes as that arrived.
    #[inline]
    pub(crate) fn record_eager_match(
        &mut self,
        id: OpId,
        envelope: Envelope,
        peer: Rank,
        len: usize,
        buffer: Span,
    ) {
        let arrival_sequence = self.unexpected.allocate_sequence();
        let record = MatchRecord { envelope, arrival_sequence, peer, len, buffer: Some(buffer) };
        self.set_requeue_record(id, RequeueRecord::Match(record));
    }

    pub(crate) fn take_requeue_record(&mut self, id: OpId) -> Option<RequeueRecord> {
        self.requeue_records[id.0 as usize].take()
    }
}

fn get_message_id(message: &UnexpectedMessage) -> Option<Receipt> {
    message.send_sequence.map(|sequence| Receipt::new(message.peer, sequence.get()))
}

fn iter_matched(
    slots: &mut Slab<Option<(Envelope, UnexpectedMessage)>>,
) -> impl Iterator<Item = &mut UnexpectedMessage> {
    slots.iter_mut().filter_map(|(_, slot)| slot.as_mut().map(|(_, message)| message))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEER: Rank = Rank(1);

    fn create_envelope() -> Envelope {
        Envelope::new(0, 1, 7)
    }

    fn take_next(matcher: &mut Matcher) -> UnexpectedMessage {
        matcher.take_unexpected(&Pattern::new(0, None, None)).unwrap().1
    }

    fn push_message(matcher: &mut Matcher, send_sequence: u64, body: MessageBody) -> u32 {
        let mut message = matcher.create_message(PEER, body);
        message.send_sequence = NonZeroU64::new(send_sequence);
        matcher.push_unexpected(create_envelope(), message)
    }

    fn create_rts(send_id: u32) -> MessageBody {
        let mut descriptor = RndvDescriptor::without_rkey(send_id, 100);
        descriptor.rkey = RemoteKey { address: 64, key: [1, 1] };
        MessageBody::Rts(descriptor, None)
    }

    #[test]
    fn eager_data_is_stored_inline_up_to_the_capacity() {
        let mut matcher = Matcher::default();
        for len in [0, INLINE_CAPACITY, INLINE_CAPACITY + 1] {
            matcher.push_eager(create_envelope(), PEER, None, &vec![3; len]);
            let body = take_next(&mut matcher).body;
            assert_eq!(matches!(body, MessageBody::Inline(..)), len <= INLINE_CAPACITY);
            assert_eq!(body.get_eager_data(), Some(&vec![3; len][..]));
        }
    }

    #[test]
    fn rts_is_indexed_until_it_is_matched_or_buffered() {
        let mut matcher = Matcher::default();
        let keys = [10, 11].map(|send_id| push_message(&mut matcher, 0, create_rts(send_id)));
        assert_eq!([10, 11].map(|send_id| matcher.find_rts_key(PEER, send_id)), keys.map(Some));
        take_next(&mut matcher);
        matcher.replace_body(keys[1], MessageBody::InFlight(100));
        assert_eq!(matcher.list_unexpected_rts(), []);
    }

    #[test]
    fn message_id_does_not_find_a_later_message_with_the_same_key() {
        let mut matcher = Matcher::default();
        let key = push_message(&mut matcher, 1, MessageBody::Heap(vec![]));
        assert_eq!(matcher.find_message_key(Receipt::new(PEER, 2)), None);
        take_next(&mut matcher);
        assert_eq!(push_message(&mut matcher, 2, MessageBody::Heap(vec![])), key);
        assert_eq!(matcher.find_message_key(Receipt::new(PEER, 1)), None);
        assert_eq!(matcher.find_message_key(Receipt::new(PEER, 2)), Some(key));
    }

    #[test]
    fn requeued_message_precedes_later_arrivals_and_gets_its_data_in_the_queue() {
        let mut matcher = Matcher::default();
        let dropped = matcher.create_message(PEER, MessageBody::InFlight(1));
        let sequence = dropped.arrival_sequence;
        push_message(&mut matcher, 0, MessageBody::Heap(vec![2]));
        matcher.requeue_unexpected(create_envelope(), dropped);
        let completed = matcher.complete_in_flight(sequence, MessageBody::Buffered(vec![1]));
        assert!(matches!(completed, CompletedMessage::Queued(_)));
        assert_eq!(take_next(&mut matcher).body.get_data(), Some(&[1][..]));
    }

    #[test]
    fn in_flight_data_goes_to_the_reserving_receive_or_is_discarded() {
        let mut matcher = Matcher::default();
        let [reserved, discarded] = [0, 1].map(|_| {
            push_message(&mut matcher, 0, MessageBody::InFlight(0));
            take_next(&mut matcher)
        });
        let sequence = reserved.arrival_sequence;
        matcher.reserve_message(OpId(4), create_envelope(), reserved);
        let completed = matcher.complete_in_flight(sequence, MessageBody::Buffered(vec![]));
        assert!(matches!(completed, CompletedMessage::Reserved(OpId(4), ..)));
        assert!(matcher.remove_reservation(OpId(4)).is_none());
        let completed =
            matcher.complete_in_flight(discarded.arrival_sequence, MessageBody::Buffered(vec![]));
        assert!(matches!(completed, CompletedMessage::Discarded(_)));
    }

    #[test]
    fn invalidate_rkeys_covers_unexpected_messages_and_matched_probes() {
        let mut matcher = Matcher::default();
        for send_id in [10, 11] {
            push_message(&mut matcher, 0, create_rts(send_id));
        }
        let (key, message) = (matcher.add_matched_slot(), take_next(&mut matcher));
        matcher.set_matched(key, create_envelope(), message);
        for (peer, is_invalidated) in [(Rank(2), false), (PEER, true)] {
            matcher.invalidate_rkeys(peer);
            for send_id in [10, 11] {
                let (descriptor, _) = matcher.find_unreceived_rts(PEER, send_id).unwrap();
                assert_eq!(descriptor.rkey == RemoteKey::NONE, is_invalidated);
            }
        }
    }
}
