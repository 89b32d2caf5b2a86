//! An origin's outstanding operations, numbered in the order of issue.

use std::collections::VecDeque;

use crate::atomic_op::ResultBuffer;

/// The estimated memory of one outstanding operation at both ranks, without its data, in bytes.
pub(super) const ENTRY_COST: usize = 256;

pub(super) enum OpKind {
    Lock,
    /// An active message that carries or requests this many bytes. The target completes it in its
    /// handler.
    Frame(usize),
    /// An `ATOMIC` frame, with the destination of the previous value.
    Atomic(ResultBuffer),
    /// A rendezvous, which may access memory on both ranks until it completes. The origin keeps a
    /// copy of this many bytes for it.
    Transfer(usize),
    /// A `Transfer` that has been posted as an RDMA operation.
    Rdma(usize),
    Unlock,
}

#[derive(Default)]
pub(super) struct OutstandingOps {
    /// In order of issue, starting at `first_sequence`. Completed entries are `None`; the first
    /// never is.
    entries: VecDeque<Option<OpKind>>,
    first_sequence: u64,
    /// The sequence number after that of the last entry that may use an application buffer.
    local_completion_sequence: u64,
    transfer_count: usize,
    rdma_count: usize,
    cost: usize,
}

impl OutstandingOps {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The number of entries from the oldest pending one on.
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub(super) fn has_transfers(&self) -> bool {
        self.transfer_count > 0
    }

    #[inline]
    pub(super) fn has_rdma(&self) -> bool {
        self.rdma_count > 0
    }

    /// Whether a local flush has to wait.
    #[inline]
    pub(super) fn uses_user_buffers(&self) -> bool {
        self.first_sequence < self.local_completion_sequence
    }

    /// Makes local flushes wait for all operations that have been inserted so far.
    #[inline]
    pub(super) fn record_user_buffer(&mut self) {
        self.local_completion_sequence = self.next_sequence();
    }

    /// Records that the operation `sequence`, a `Transfer`, has been posted as an RDMA operation.
    pub(super) fn mark_rdma(&mut self, sequence: u32) {
        let index = self.to_index(sequence);
        if let Some(OpKind::Transfer(len)) = self.entries[index] {
            self.entries[index] = Some(OpKind::Rdma(len));
            self.rdma_count += 1;
        }
    }

    /// Adds `cost` to the operation `sequence`, a `Frame`, and returns its total.
    #[inline]
    pub(super) fn add_cost(&mut self, sequence: u32, cost: usize) -> usize {
        let index = self.to_index(sequence);
        let Some(OpKind::Frame(total)) = &mut self.entries[index] else {
            unreachable!("an open batch is a pending frame")
        };
        *total += cost;
        self.cost += cost;
        *total
    }

    #[inline]
    fn to_index(&self, sequence: u32) -> usize {
        sequence.wrapping_sub(self.first_sequence as u32) as usize
    }

    /// Extends the low 32 bits of an outstanding operation's sequence number to all 64.
    pub(super) fn extend_sequence(&self, sequence: u32) -> u64 {
        self.first_sequence + self.to_index(sequence) as u64
    }

    pub(super) fn has_only_locks(&self) -> bool {
        self.entries.iter().flatten().all(|kind| matches!(kind, OpKind::Lock | OpKind::Unlock))
    }

    /// An estimate of the memory that the entries use at both ranks, in bytes.
    #[inline]
    pub(super) fn cost(&self) -> usize {
        self.cost
    }

    /// All entries below this sequence number are complete.
    #[inline]
    pub(super) fn oldest_pending(&self) -> u64 {
        self.first_sequence
    }

    #[inline]
    pub(super) fn next_sequence(&self) -> u64 {
        self.first_sequence + self.entries.len() as u64
    }

    /// Returns the low 32 bits of the new sequence number.
    pub(super) fn insert(&mut self, kind: OpKind) -> u32 {
        self.transfer_count += usize::from(matches!(kind, OpKind::Transfer(_)));
        self.cost += kind.get_cost();
        self.entries.push_back(Some(kind));
        (self.next_sequence() - 1) as u32
    }

    pub(super) fn remove(&mut self, sequence: u32) -> OpKind {
        let index = self.to_index(sequence);
        let kind = self.entries[index].take().expect("an operation completes only once");
        self.transfer_count -= usize::from(matches!(kind, OpKind::Transfer(_) | OpKind::Rdma(_)));
        self.rdma_count -= usize::from(matches!(kind, OpKind::Rdma(_)));
        self.cost -= kind.get_cost();
        while self.entries.front().is_some_and(Option::is_none) {
            self.entries.pop_front();
            self.first_sequence += 1;
        }
        kind
    }
}

impl OpKind {
    fn get_cost(&self) -> usize {
        match *self {
            Self::Frame(len) | Self::Transfer(len) | Self::Rdma(len) => ENTRY_COST + len,
            Self::Atomic(_) | Self::Lock | Self::Unlock => ENTRY_COST,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_complete_in_any_order_across_sequence_wraparound() {
        let start = u64::from(u32::MAX) - 1;
        let mut outstanding = OutstandingOps { first_sequence: start, ..OutstandingOps::default() };
        let [transfer, frame, lock] = [OpKind::Transfer(0), OpKind::Frame(1000), OpKind::Lock]
            .map(|kind| outstanding.insert(kind));
        assert_eq!(outstanding.cost(), 3 * ENTRY_COST + 1000);
        assert_eq!(outstanding.extend_sequence(lock), start + 2);
        assert!(matches!(outstanding.remove(lock), OpKind::Lock));
        assert_eq!(outstanding.oldest_pending(), start);
        assert!(matches!(outstanding.remove(transfer), OpKind::Transfer(0)));
        assert!(!outstanding.has_transfers());
        assert_eq!(outstanding.oldest_pending(), start + 1);
        outstanding.remove(frame);
        assert!(outstanding.is_empty());
        assert_eq!((outstanding.cost(), outstanding.oldest_pending()), (0, start + 3));
    }

    #[test]
    fn local_flush_ignores_later_operations_without_user_buffers() {
        let mut outstanding = OutstandingOps::default();
        let get = outstanding.insert(OpKind::Frame(8));
        outstanding.record_user_buffer();
        outstanding.insert(OpKind::Frame(8));
        assert!(outstanding.uses_user_buffers());
        outstanding.remove(get);
        assert!(!outstanding.uses_user_buffers() && !outstanding.is_empty());
    }
}
