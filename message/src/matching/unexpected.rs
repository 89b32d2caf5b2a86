use std::collections::{BTreeMap, VecDeque};

use slab::Slab;

use super::hash_queues::HashQueues;
use super::{Envelope, LINEAR_SCAN_LIMIT, Pattern};

/// A message with an arrival sequence number from [`UnexpectedQueue::allocate_sequence`].
pub(crate) trait Sequenced {
    fn get_sequence(&self) -> u64;
}

/// Which of the queue's structures holds a message.
#[derive(Clone, Copy)]
enum Position {
    /// At this index of the linear queue.
    Linear(usize),
    Hashed,
    Requeued,
}

/// The unexpected message queue: messages that arrived before a matching receive was posted.
pub(crate) struct UnexpectedQueue<T> {
    messages: Slab<(Envelope, T)>,
    linear_queue: VecDeque<u32>,
    /// Indexed by wildcard mask. A hashed message is in one queue of each.
    hash_queues: [HashQueues; 4],
    /// The keys of messages inserted out of order, by pattern (one per wildcard mask) and sequence.
    requeued: BTreeMap<(Pattern, u64), u32>,
    last_sequence: u64,
}

impl<T> Default for UnexpectedQueue<T> {
    fn default() -> Self {
        Self {
            messages: Slab::new(),
            linear_queue: VecDeque::new(),
            hash_queues: Default::default(),
            requeued: BTreeMap::new(),
            last_sequence: 0,
        }
    }
}

impl<T: Sequenced> UnexpectedQueue<T> {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &(Envelope, T)> {
        self.messages.iter().map(|(_, message)| message)
    }

    /// The message with the `key` that [`UnexpectedQueue::push`] returned.
    pub(crate) fn get_mut(&mut self, key: u32) -> &mut T {
        &mut self.messages[key as usize].1
    }

    pub(crate) fn get(&self, key: u32) -> Option<&T> {
        self.messages.get(key as usize).map(|(_, message)| message)
    }

    pub(crate) fn iter_keys(&self) -> impl Iterator<Item = (u32, &T)> {
        self.messages.iter().map(|(key, (_, message))| (key as u32, message))
    }

    pub(crate) fn capacity(&self) -> usize {
        self.messages.capacity()
    }

    /// Returns the next arrival sequence number.
    #[inline]
    pub(crate) fn allocate_sequence(&mut self) -> u64 {
        self.last_sequence += 1;
        self.last_sequence
    }

    /// [`UnexpectedQueue::push`] for a message that may have arrived before others in the queue.
    pub(crate) fn requeue(&mut self, envelope: Envelope, message: T) -> u32 {
        let sequence = message.get_sequence();
        let key = self.messages.insert((envelope, message)) as u32;
        self.requeued.extend(
            (0..4).map(|wildcard_mask| ((envelope.to_pattern(wildcard_mask), sequence), key)),
        );
        key
    }

    /// Returns the key for [`UnexpectedQueue::remove`], and the stored message.
    #[inline(always)]
    pub(crate) fn push(&mut self, envelope: Envelope, message: T) -> (u32, &mut T) {
        let entry = self.messages.vacant_entry();
        let key = entry.key() as u32;
        let (_, message) = entry.insert((envelope, message));
        self.linear_queue.push_back(key);
        (key, message)
    }

    /// The oldest message, if all are in the linear queue.
    #[inline(always)]
    pub(crate) fn peek_oldest(&self) -> Option<&(Envelope, T)> {
        let key = self.linear_queue.front()?;
        self.messages.get(*key as usize).filter(|_| self.linear_queue.len() == self.messages.len())
    }

    /// Removes the message that [`UnexpectedQueue::peek_oldest`] has returned.
    #[inline(always)]
    pub(crate) fn pop_oldest(&mut self) -> T {
        let key = self.linear_queue.pop_front().expect("the linear queue is not empty");
        self.messages.remove(key as usize).1
    }

    /// The earliest message that `pattern` accepts.
    #[inline(never)]
    pub(crate) fn peek(&mut self, pattern: &Pattern) -> Option<&(Envelope, T)> {
        self.find_match(pattern).map(|(key, _)| &self.messages[key as usize])
    }

    /// Removes the earliest message that `pattern` accepts.
    #[inline(always)]
    pub(crate) fn take(&mut self, pattern: &Pattern) -> Option<(Envelope, T)> {
        let (key, position) = self.find_match(pattern)?;
        match position {
            Position::Linear(0) => drop(self.linear_queue.pop_front()),
            Position::Linear(index) => drop(self.linear_queue.remove(index)),
            Position::Hashed => self.remove_hashed(key),
            Position::Requeued => drop(self.remove_requeued(key)),
        }
        Some(self.messages.remove(key as usize))
    }

    #[inline(always)]
    fn find_match(&mut self, pattern: &Pattern) -> Option<(u32, Position)> {
        if self.requeued.is_empty() {
            self.find_pushed(pattern)
        } else {
            self.find_with_requeued(*pattern)
        }
    }

    #[cold]
    #[inline(never)]
    fn find_with_requeued(&mut self, pattern: Pattern) -> Option<(u32, Position)> {
        let requeued = self.requeued.range((pattern, 0)..=(pattern, u64::MAX)).next();
        let requeued = requeued.map(|(_, &key)| (key, Position::Requeued));
        let candidates = requeued.into_iter().chain(self.find_pushed(&pattern));
        candidates.min_by_key(|&(key, _)| self.messages[key as usize].1.get_sequence())
    }

    #[inline(always)]
    fn find_pushed(&mut self, pattern: &Pattern) -> Option<(u32, Position)> {
        if !self.hash_queues[0].is_empty()
            && let Some(key) = self.hash_queues[pattern.wildcard_mask()].peek(pattern)
        {
            return Some((key, Position::Hashed));
        }
        let accepted = |&key: &u32| pattern.accepts(&self.messages[key as usize].0);
        if let Some(index) = self.linear_queue.iter().take(LINEAR_SCAN_LIMIT).position(accepted) {
            return Some((self.linear_queue[index], Position::Linear(index)));
        }
        if self.linear_queue.len() <= LINEAR_SCAN_LIMIT {
            return None;
        }
        self.move_to_hash_queues();
        self.hash_queues[pattern.wildcard_mask()].peek(pattern).map(|key| (key, Position::Hashed))
    }

    /// Removes the message with `key`, which must be in the queue.
    pub(crate) fn remove(&mut self, key: u32) -> (Envelope, T) {
        if !self.remove_requeued(key) {
            self.move_to_hash_queues();
            self.remove_hashed(key);
        }
        self.messages.remove(key as usize)
    }

    /// Returns whether `key` was among the requeued messages.
    #[inline(never)]
    fn remove_requeued(&mut self, key: u32) -> bool {
        let (envelope, message) = &self.messages[key as usize];
        let sequence = message.get_sequence();
        (0..4).all(|wildcard_mask| {
            self.requeued.remove(&(envelope.to_pattern(wildcard_mask), sequence)).is_some()
        })
    }

    fn move_to_hash_queues(&mut self) {
        for key in self.linear_queue.drain(..) {
            let envelope = self.messages[key as usize].0;
            (0..4).for_each(|wildcard_mask| {
                self.hash_queues[wildcard_mask].push(envelope.to_pattern(wildcard_mask), key)
            });
        }
    }

    fn remove_hashed(&mut self, key: u32) {
        for hash_queues in &mut self.hash_queues {
            hash_queues.remove(key);
        }
    }
}
