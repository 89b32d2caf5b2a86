//! Tag matching: the posted receive queue and the unexpected message queue, in MPI's order.
//!
//! Each starts as a linear FIFO queue, because the match is nearly always at the head. A search
//! that passes `LINEAR_SCAN_LIMIT` entries moves all of them into hash queues, where a search takes
//! constant time at any depth. Every hashed entry is older than every entry of the linear queue.

mod buffer_pool;
mod hash_queues;
pub(crate) mod in_flight;
pub(crate) mod matcher;
pub(crate) mod message;
mod posted;
pub(crate) mod sequence;
mod unexpected;

use farside_core::Rank;

use crate::engine::result::OpResult;

/// The number of entries that a search scans before it moves the queue into the hash queues.
const LINEAR_SCAN_LIMIT: usize = 8;

/// The matching key of a message: context, source and tag.
///
/// It is two words, like [`Pattern`], so that it stays in registers. Narrow stores followed by one
/// wide load defeat store forwarding, so the load would wait for earlier stores to a ring.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Envelope {
    pub(crate) context: u64,
    /// From the high bits down: the tag (32), the sender's rank in the communicator (24), zero (8).
    bits: u64,
}

/// The envelopes that a receive accepts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Pattern {
    context: u64,
    /// As in [`Envelope`], with zero for a wildcard field and the wildcard mask in the low byte.
    bits: u64,
}

/// The messages that a receive or probe accepts, and the ranks that could send one.
#[derive(Clone, Copy)]
pub(crate) struct MatchSpec {
    pub(crate) pattern: Pattern,
    /// The source's rank in the job, or `None` for any rank of the communicator.
    pub(crate) peer: Option<Rank>,
}

const SOURCE_MASK: u64 = 0xffff_ff00;
const TAG_MASK: u64 = u64::MAX << 32;
/// The envelope bits that are compared, indexed by wildcard mask.
const MATCH_MASKS: [u64; 4] = [SOURCE_MASK | TAG_MASK, TAG_MASK, SOURCE_MASK, 0];

impl Envelope {
    #[inline]
    pub(crate) fn new(context: u64, source: u32, tag: u32) -> Self {
        Self { context, bits: u64::from(tag) << 32 | u64::from(source << 8) }
    }

    /// The low byte of `bits` is ignored.
    #[inline]
    pub(crate) fn from_bits(context: u64, bits: u64) -> Self {
        Self { context, bits: bits & (SOURCE_MASK | TAG_MASK) }
    }

    #[inline]
    pub(crate) fn bits(self) -> u64 {
        self.bits
    }

    #[inline]
    pub(crate) fn source(self) -> u32 {
        self.bits as u32 >> 8
    }

    #[inline]
    pub(crate) fn tag(self) -> u32 {
        (self.bits >> 32) as u32
    }

    /// The status of a message of `len` bytes with this envelope.
    #[inline]
    pub(crate) fn to_result(self, len: usize) -> OpResult {
        OpResult::for_message(self.source(), self.tag(), len)
    }

    /// The pattern with `wildcard_mask` that accepts this envelope.
    #[inline]
    fn to_pattern(self, wildcard_mask: usize) -> Pattern {
        Pattern {
            context: self.context,
            bits: self.bits & MATCH_MASKS[wildcard_mask] | wildcard_mask as u64,
        }
    }
}

impl Pattern {
    /// `None` is a wildcard.
    #[inline]
    pub(crate) fn new(context: u64, source: Option<u32>, tag: Option<u32>) -> Self {
        let wildcard_mask = u64::from(source.is_none()) + 2 * u64::from(tag.is_none());
        let envelope = Envelope::new(context, source.unwrap_or(0), tag.unwrap_or(0));
        Self { context, bits: envelope.bits | wildcard_mask }
    }

    #[inline]
    pub(crate) fn context(&self) -> u64 {
        self.context
    }

    pub(crate) fn tag(&self) -> Option<u32> {
        (MATCH_MASKS[self.wildcard_mask()] & TAG_MASK != 0).then_some((self.bits >> 32) as u32)
    }

    #[inline]
    pub(crate) fn accepts(&self, envelope: &Envelope) -> bool {
        *self == envelope.to_pattern(self.wildcard_mask())
    }

    /// `bucket_count` is a power of two, at least 16. Consecutive tags share a cache line.
    #[inline]
    fn get_bucket_index(&self, bucket_count: usize) -> usize {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let bits = self.bits.rotate_left(32);
        let hash = (bits >> 4)
            .wrapping_add(self.context.wrapping_mul(GOLDEN_RATIO))
            .wrapping_mul(GOLDEN_RATIO);
        ((hash >> (64 - bucket_count.ilog2())) ^ (bits & 15)) as usize
    }

    /// Bit 0 is set for any source, and bit 1 for any tag.
    #[inline]
    fn wildcard_mask(&self) -> usize {
        self.bits as usize % MATCH_MASKS.len()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::posted::PostedQueue;
    use super::unexpected::{Sequenced, UnexpectedQueue};
    use super::*;

    #[derive(Clone, Debug)]
    enum Action {
        Arrive(Envelope),
        Post(Pattern),
        CancelReceive(usize),
        CancelMessage(usize),
        RequeueMessage(usize),
    }

    impl Sequenced for u32 {
        fn get_sequence(&self) -> u64 {
            (*self).into()
        }
    }

    fn generate_action() -> impl Strategy<Value = Action> {
        let (context, source, tag) = (0..2u64, 0..3u32, 0..12u32);
        let maybe_source = prop::option::weighted(0.8, source.clone());
        let maybe_tag = prop::option::weighted(0.9, tag.clone());
        prop_oneof![
            8 => (context.clone(), source, tag)
                .prop_map(|(context, source, tag)| Action::Arrive(Envelope::new(context, source, tag))),
            8 => (context, maybe_source, maybe_tag)
                .prop_map(|(context, source, tag)| Action::Post(Pattern::new(context, source, tag))),
            1 => any::<usize>().prop_map(Action::CancelReceive),
            1 => any::<usize>().prop_map(Action::CancelMessage),
            3 => any::<usize>().prop_map(Action::RequeueMessage),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..Default::default() })]

        #[test]
        fn posted_and_unexpected_queues_match_like_a_linear_search(actions in prop::collection::vec(generate_action(), 0..300)) {
            let (mut posted, mut unexpected) = (PostedQueue::default(), UnexpectedQueue::default());
            let mut receives: Vec<(Pattern, u32)> = Vec::new();
            let mut messages: Vec<(Envelope, u32, u32)> = Vec::new();
            let mut received: Vec<(Envelope, u32)> = Vec::new();
            for (id, action) in (0u32..).zip(actions) {
                match action {
                    Action::Arrive(envelope) => {
                        let first = receives.iter().position(|entry| entry.0.accepts(&envelope));
                        let expected = first.map(|index| receives.remove(index).1);
                        prop_assert_eq!(posted.take(&envelope), expected);
                        if expected.is_none() {
                            messages.push((envelope, id, unexpected.push(envelope, id).0));
                        }
                    }
                    Action::Post(pattern) => {
                        let first = messages.iter().position(|entry| pattern.accepts(&entry.0));
                        let expected = first.map(|index| messages.remove(index)).map(|entry| (entry.0, entry.1));
                        prop_assert_eq!(unexpected.peek(&pattern).copied(), expected);
                        match unexpected.peek_oldest().copied().filter(|oldest| pattern.accepts(&oldest.0)) {
                            Some((envelope, _)) => prop_assert_eq!(Some((envelope, unexpected.pop_oldest())), expected),
                            None => prop_assert_eq!(unexpected.take(&pattern), expected),
                        }
                        received.extend(expected);
                        if expected.is_none() {
                            receives.push((pattern, id));
                            posted.push(pattern, id);
                        }
                    }
                    Action::CancelReceive(position) if !receives.is_empty() => {
                        posted.remove(receives.remove(position % receives.len()).1);
                    }
                    Action::CancelMessage(position) if !messages.is_empty() => {
                        let (_, id, key) = messages.remove(position % messages.len());
                        prop_assert_eq!(unexpected.remove(key).1, id);
                    }
                    Action::RequeueMessage(position) if !received.is_empty() => {
                        let (envelope, id) = received.remove(position % received.len());
                        let index = messages.partition_point(|entry| entry.1 < id);
                        messages.insert(index, (envelope, id, unexpected.requeue(envelope, id)));
                    }
                    _ => {}
                }
            }
        }
    }
}
