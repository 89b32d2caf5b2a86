use std::collections::VecDeque;

use super::hash_queues::HashQueues;
use super::{Envelope, LINEAR_SCAN_LIMIT, Pattern};

/// The posted receive queue: the ids of receives that have not matched.
#[derive(Default)]
pub(crate) struct PostedQueue {
    linear_queue: VecDeque<(Pattern, u32)>,
    hash_queues: HashQueues,
    /// The posting order of each hashed receive, indexed by id.
    post_orders: Vec<u64>,
    last_post_order: u64,
    /// The number of hashed receives per wildcard mask, so that unused masks are not looked up.
    hashed_counts: [usize; 4],
}

impl PostedQueue {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.linear_queue.is_empty() && self.hash_queues.is_empty()
    }

    #[inline]
    pub(crate) fn push(&mut self, pattern: Pattern, id: u32) {
        self.linear_queue.push_back((pattern, id));
    }

    /// Removes the earliest receive that accepts `envelope`.
    #[inline(always)]
    pub(crate) fn take(&mut self, envelope: &Envelope) -> Option<u32> {
        if self.hash_queues.is_empty() {
            if self.linear_queue.front()?.0.accepts(envelope) {
                return self.linear_queue.pop_front().map(|(_, id)| id);
            }
            if self.linear_queue.len() == 1 {
                return None;
            }
        } else if let Some(id) = self.take_exact(envelope) {
            return Some(id);
        }
        self.search_slow(*envelope)
    }

    #[inline(never)]
    fn search_slow(&mut self, envelope: Envelope) -> Option<u32> {
        let envelope = &envelope;
        if self.has_hashed_wildcards()
            && let Some(id) = self.take_hashed(envelope)
        {
            return Some(id);
        }
        if let Some(index) = self
            .linear_queue
            .iter()
            .take(LINEAR_SCAN_LIMIT)
            .position(|entry| entry.0.accepts(envelope))
        {
            return self.linear_queue.remove(index).map(|(_, id)| id);
        }
        if self.linear_queue.len() <= LINEAR_SCAN_LIMIT {
            return None;
        }
        self.move_to_hash_queues();
        self.take_hashed(envelope)
    }

    /// `take_hashed` with one lookup. Returns `None` if a hashed receive has a wildcard.
    #[inline]
    fn take_exact(&mut self, envelope: &Envelope) -> Option<u32> {
        if self.has_hashed_wildcards() {
            return None;
        }
        let id = self.hash_queues.pop(&envelope.to_pattern(0))?;
        self.hashed_counts[0] -= 1;
        Some(id)
    }

    #[inline]
    fn has_hashed_wildcards(&self) -> bool {
        self.hashed_counts[1] | self.hashed_counts[2] | self.hashed_counts[3] != 0
    }

    fn take_hashed(&mut self, envelope: &Envelope) -> Option<u32> {
        let mut earliest: Option<u32> = None;
        for wildcard_mask in (0..4).filter(|&wildcard_mask| self.hashed_counts[wildcard_mask] > 0) {
            if let Some(id) = self.hash_queues.peek(&envelope.to_pattern(wildcard_mask))
                && earliest.is_none_or(|other| {
                    self.post_orders[id as usize] < self.post_orders[other as usize]
                })
            {
                earliest = Some(id);
            }
        }
        self.remove_hashed(earliest?);
        earliest
    }

    #[inline]
    pub(crate) fn has_linear_entries(&self) -> bool {
        !self.linear_queue.is_empty()
    }

    /// The pattern of receive `id`, which must be in the queue.
    pub(crate) fn get_pattern(&mut self, id: u32) -> Pattern {
        self.move_to_hash_queues();
        self.hash_queues.pattern(id)
    }

    /// Removes receive `id`, which must be in the queue.
    pub(crate) fn remove(&mut self, id: u32) {
        match self.linear_queue.iter().rev().take(LINEAR_SCAN_LIMIT).position(|entry| entry.1 == id)
        {
            Some(from_end) => {
                self.linear_queue.remove(self.linear_queue.len() - 1 - from_end);
            }
            None => {
                self.move_to_hash_queues();
                self.remove_hashed(id);
            }
        }
    }

    fn move_to_hash_queues(&mut self) {
        for (pattern, id) in self.linear_queue.drain(..) {
            if self.post_orders.len() <= id as usize {
                self.post_orders.resize(id as usize + 1, 0);
            }
            self.last_post_order += 1;
            self.post_orders[id as usize] = self.last_post_order;
            self.hashed_counts[pattern.wildcard_mask()] += 1;
            self.hash_queues.push(pattern, id);
        }
    }

    #[inline]
    fn remove_hashed(&mut self, id: u32) {
        self.hashed_counts[self.hash_queues.remove(id).wildcard_mask()] -= 1;
    }
}
