//! Per-peer message sequence numbers, by which `CANCEL_SEND` names a message.
//!
//! No frame carries a sequence number. Frames arrive in order, so both ranks count the `EAGER`,
//! `RTS`, `EAGER_SYNC` and `SKIP` frames.

use std::num::NonZeroU64;

use farside_core::Rank;
use rustc_hash::FxHashMap;

use crate::engine::wire::MAX_RANKS;

const RANK_BITS: u32 = MAX_RANKS.ilog2();
/// A [`Receipt`] holds a sequence number modulo this.
const SEQUENCE_MODULUS: u64 = 1 << (63 - RANK_BITS);

/// Whether a message has a sequence number.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sequencing {
    Counted,
    /// A piggybacked message, which may be sent later than it is created, or a collective's error.
    NotCounted,
}

/// The sequence numbers of the last message to and from one peer. The first message has number 1.
#[derive(Default)]
pub(crate) struct MessageSequences {
    send_sequence: u64,
    recv_sequence: u64,
}

impl MessageSequences {
    #[inline]
    pub(crate) fn send_sequence(&self) -> u64 {
        self.send_sequence
    }

    #[inline]
    pub(crate) fn count_sent(&mut self, sequencing: Sequencing) {
        self.send_sequence += u64::from(sequencing == Sequencing::Counted);
    }

    /// Returns the message's sequence number, if it has one.
    #[inline]
    pub(crate) fn count_received(&mut self, sequencing: Sequencing) -> Option<NonZeroU64> {
        if sequencing == Sequencing::NotCounted {
            return None;
        }
        self.recv_sequence += 1;
        NonZeroU64::new(self.recv_sequence)
    }
}

/// A message id, for [`recall`](crate::Communicator::recall). The default identifies no message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[doc(alias = "MessageId")]
pub struct Receipt(u64);

impl Receipt {
    /// Identifies message `sequence` to or from `peer`.
    #[inline]
    pub(crate) fn new(peer: Rank, sequence: u64) -> Self {
        Self((sequence % SEQUENCE_MODULUS) << RANK_BITS | u64::from(peer.0))
    }

    pub(crate) fn peer(self) -> Rank {
        Rank((self.0 % MAX_RANKS as u64) as u32)
    }

    /// Zero if it identifies no message.
    pub(crate) fn sequence(self) -> u64 {
        self.0 >> RANK_BITS
    }

    /// The id as an integer below 2^63.
    #[inline]
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// The inverse of [`to_bits`](Receipt::to_bits).
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

/// The keys of unexpected messages by message id.
///
/// The first `CANCEL_SEND` builds it, so it costs other programs nothing. Entries are not removed
/// when their messages are received. Instead the whole index is dropped after a bounded number of
/// inserts.
#[derive(Default)]
pub(crate) struct MessageIndex {
    keys: Option<FxHashMap<Receipt, u32>>,
    remaining_inserts: usize,
}

impl MessageIndex {
    #[inline]
    pub(crate) fn is_built(&self) -> bool {
        self.keys.is_some()
    }

    /// Building scans the `queue_capacity` slots of the queue, which as many inserts amortize.
    pub(crate) fn build(
        &mut self,
        keys: impl Iterator<Item = (Receipt, u32)>,
        queue_capacity: usize,
    ) {
        (self.keys, self.remaining_inserts) = (Some(keys.collect()), queue_capacity);
    }

    #[cold]
    pub(crate) fn insert(&mut self, id: Receipt, key: u32) {
        match (&mut self.keys, self.remaining_inserts.checked_sub(1)) {
            (Some(keys), Some(remaining_inserts)) => {
                keys.insert(id, key);
                self.remaining_inserts = remaining_inserts;
            }
            _ => self.keys = None,
        }
    }

    /// The returned key may be stale.
    pub(crate) fn remove(&mut self, id: Receipt) -> Option<u32> {
        self.keys.as_mut()?.remove(&id)
    }
}

#[cfg(test)]
mod tests {
    use super::Sequencing::*;
    use super::*;

    #[test]
    fn uncounted_messages_do_not_shift_sequence_numbers() {
        let (mut sender, mut receiver) = (MessageSequences::default(), MessageSequences::default());
        let received = [Counted, NotCounted, Counted].map(|sequencing| {
            sender.count_sent(sequencing);
            receiver.count_received(sequencing).map(NonZeroU64::get)
        });
        assert_eq!((received, sender.send_sequence()), ([Some(1), None, Some(2)], 2));
    }

    #[test]
    fn receipt_holds_any_rank_and_a_wrapped_sequence_in_63_bits() {
        let peer = Rank(MAX_RANKS as u32 - 1);
        let receipt = Receipt::new(peer, 2 * SEQUENCE_MODULUS - 1);
        assert_eq!((receipt.peer(), receipt.sequence()), (peer, SEQUENCE_MODULUS - 1));
        assert_eq!(receipt.to_bits(), u64::MAX >> 1);
    }

    #[test]
    fn index_is_dropped_after_as_many_inserts_as_the_queue_has_slots() {
        let mut index = MessageIndex::default();
        index.build(std::iter::empty(), 1);
        index.insert(Receipt::new(Rank(1), 1), 5);
        assert_eq!(index.remove(Receipt::new(Rank(1), 1)), Some(5));
        index.insert(Receipt::new(Rank(1), 2), 6);
        assert!(!index.is_built());
    }
}
