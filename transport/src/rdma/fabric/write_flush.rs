//! Remote completion of RDMA writes on iWARP.
//!
//! There a write completes once TCP has accepted it, also with `FI_DELIVERY_COMPLETE`. A read is
//! answered only after the earlier writes of its connection have been placed (RFC 5040, section
//! 5.5). So a write's completion is withheld, and its `wr_id` is reused to read its last byte.
//!
//! | State of a write | Stored in | Next |
//! |---|---|---|
//! | Posted | `reads` | Completed, on its `Done` |
//! | Completed | `due_reads` | Flushing, once the provider accepts the read |
//! | Flushing | | The read's `Done` is reported as the write's |

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::endpoint::Endpoint;
use super::keys::Keys;
use crate::rdma::{Completion, Opcode, RegionAccess, WorkRequest};
use crate::{Rank, Result, Span};

pub(super) struct WriteFlusher {
    /// The destination of all reads. Only the device accesses it.
    scratch: Span,
    _scratch_owner: Vec<u8>,
    lkey: u64,
    /// By `wr_id`: the peer, and the read that flushes that write.
    reads: FxHashMap<u32, (Rank, WorkRequest)>,
    pub(super) due_reads: VecDeque<(Rank, WorkRequest)>,
}

// SAFETY: the spans refer to `_scratch_owner`, whose bytes no thread accesses.
unsafe impl Send for WriteFlusher {}

impl WriteFlusher {
    /// The result must be dropped after `endpoint` and `keys`.
    pub(super) fn new(endpoint: &Endpoint, keys: &mut Keys) -> Result<Self> {
        let mut owner = vec![0u8];
        let scratch = Span::of_mut(&mut owner);
        let lkey = keys.register(endpoint, scratch, RegionAccess::Local)?.lkey;
        let (reads, due_reads) = Default::default();
        Ok(Self { scratch, _scratch_owner: owner, lkey, reads, due_reads })
    }

    /// Records the writes among `requests`, which have been posted to `peer`.
    pub(super) fn add_writes(&mut self, peer: Rank, requests: &[WorkRequest]) {
        for write in requests.iter().filter(|request| request.opcode == Opcode::Write) {
            let remote = write.remote.offset(write.local.len() - 1);
            let (opcode, local, lkey) = (Opcode::Read, self.scratch, self.lkey);
            let read = WorkRequest { opcode, local, lkey, remote, ..*write };
            self.reads.insert(write.wr_id, (peer, read));
        }
    }

    /// Removes the completions of writes from `completions`, and makes their reads due.
    pub(super) fn withhold_writes(&mut self, completions: &mut VecDeque<Completion>) {
        completions.retain(|completion| {
            let Completion::Done(wr_id) = completion else { return true };
            self.reads.remove(wr_id).map(|read| self.due_reads.push_back(read)).is_none()
        });
    }

    /// Lets the completion of a write that has failed pass, without a read.
    pub(super) fn remove_write(&mut self, wr_id: u32) {
        self.reads.remove(&wr_id);
    }
}
