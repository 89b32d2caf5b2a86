//! The order in which a queue pair executes and completes its work requests.
//!
//! | Phase | Meaning | Next |
//! |---|---|---|
//! | `Queued` | Not yet transmitted in full | `AwaitingResponse` for an RDMA read, else `Executed` |
//! | `AwaitingResponse` | The responder has not read all the data. Later requests may pass it. | `Executed` |
//! | `Executed` | It waits for its ACK, and for all earlier requests | Removed |

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use crate::protocol::WorkRequest;
use crate::sys::{IBV_SEND_FENCE, IBV_WR_RDMA_READ};

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Queued,
    AwaitingResponse,
    Executed,
}

#[derive(Clone)]
pub struct Entry {
    pub request: WorkRequest,
    pub inline_data: Option<Arc<[u8]>>,
    pub phase: Phase,
    /// The earliest time of the next step.
    pub deadline: Instant,
    pub transferred_len: u64,
    pub timeout_count: u32,
    pub rnr_count: u32,
}

#[derive(Default)]
pub struct SendQueue {
    entries: VecDeque<Entry>,
    /// The index of the first `Queued` entry.
    queued_index: usize,
    /// The sequence numbers of the entries in `AwaitingResponse`.
    outstanding_reads: VecDeque<u64>,
}

impl SendQueue {
    pub fn push(
        &mut self,
        request: WorkRequest,
        inline_data: Option<Arc<[u8]>>,
        deadline: Instant,
    ) {
        let phase = Phase::Queued;
        self.entries.push_back(Entry {
            request,
            inline_data,
            phase,
            deadline,
            transferred_len: 0,
            timeout_count: 0,
            rnr_count: 0,
        });
    }

    pub fn get_entry(&mut self, index: usize) -> &mut Entry {
        &mut self.entries[index]
    }

    /// Returns the deadline and the index of the entry that takes the next step.
    pub fn find_next_step(&self, max_reads: usize) -> Option<(Instant, usize)> {
        let first = self.entries.front()?;
        let can_start = |Entry { request, .. }: &Entry| match self.outstanding_reads.len() {
            0 => true,
            _ if request.flags & IBV_SEND_FENCE != 0 => false,
            read_count => request.opcode != IBV_WR_RDMA_READ || read_count < max_reads,
        };
        let indices = [
            (first.phase == Phase::Executed).then_some(0),
            self.outstanding_reads
                .front()
                .map(|read| (read - first.request.sequence_number) as usize),
            self.entries.get(self.queued_index).is_some_and(can_start).then_some(self.queued_index),
        ];
        indices.into_iter().flatten().map(|index| (self.entries[index].deadline, index)).min()
    }

    /// Moves the entry that `find_next_step` returned to its next phase, or removes it.
    pub fn advance_entry(&mut self, index: usize, deadline: Instant) {
        let entry = &mut self.entries[index];
        entry.deadline = deadline;
        match entry.phase {
            Phase::Queued => {
                self.queued_index += 1;
                entry.phase = Phase::Executed;
                if entry.request.opcode == IBV_WR_RDMA_READ {
                    entry.phase = Phase::AwaitingResponse;
                    self.outstanding_reads.push_back(entry.request.sequence_number);
                }
            }
            Phase::AwaitingResponse => {
                entry.phase = Phase::Executed;
                self.outstanding_reads.pop_front();
            }
            Phase::Executed => {
                self.entries.pop_front();
                self.queued_index -= 1;
            }
        }
    }

    pub fn take_entries(&mut self) -> VecDeque<Entry> {
        std::mem::take(self).entries
    }
}
