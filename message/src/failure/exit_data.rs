//! The data of unmatched sends that an exiting rank pushes to their receivers. No I/O.

use std::collections::VecDeque;

use farside_core::Rank;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::engine::result::OpId;
use crate::engine::wire::ProtocolError;

#[derive(Default)]
pub(crate) struct ExitData {
    /// By receiver: the sends whose data is still to be pushed, each with its next offset.
    unsent: FxHashMap<Rank, VecDeque<(OpId, usize)>>,
    /// The sends for which `RTS_DATA_ACK` has not arrived.
    unacknowledged: FxHashSet<OpId>,
    /// By sender: the id of the RTS whose data is arriving, and the bytes so far.
    partial_data: FxHashMap<Rank, (u32, Vec<u8>)>,
}

impl ExitData {
    pub(crate) fn add_send(&mut self, receiver: Rank, id: OpId) {
        self.unsent.entry(receiver).or_default().push_back((id, 0));
        self.unacknowledged.insert(id);
    }

    /// Returns the ranks to which data is still to be pushed.
    pub(crate) fn list_receivers(&self) -> Vec<Rank> {
        self.unsent.iter().filter(|(_, sends)| !sends.is_empty()).map(|(&rank, _)| rank).collect()
    }

    /// Returns the oldest send to `receiver`, and the offset of its next frame.
    pub(crate) fn pop_unsent(&mut self, receiver: Rank) -> Option<(OpId, usize)> {
        self.unsent.get_mut(&receiver)?.pop_front()
    }

    /// Puts back a send that was popped, since a receiver reassembles only one at a time.
    pub(crate) fn resume_send(&mut self, receiver: Rank, id: OpId, offset: usize) {
        self.unsent.entry(receiver).or_default().push_front((id, offset));
    }

    pub(crate) fn abandon_unsent(&mut self) {
        self.unsent.clear();
    }

    pub(crate) fn acknowledge(&mut self, id: OpId) {
        self.unacknowledged.remove(&id);
    }

    pub(crate) fn is_unacknowledged(&self, id: OpId) -> bool {
        self.unacknowledged.contains(&id)
    }

    /// Appends the `payload` of an `RTS_DATA` frame for RTS `id` of `total_len` bytes. Returns the
    /// message's data once it is complete.
    pub(crate) fn append_fragment(
        &mut self,
        sender: Rank,
        (id, total_len): (u32, u64),
        offset: u64,
        payload: &[u8],
    ) -> Result<Option<Vec<u8>>, ProtocolError> {
        let mut data = match self.partial_data.remove(&sender) {
            Some((partial_id, data)) if partial_id == id => data,
            _ => Vec::new(),
        };
        if offset.saturating_add(payload.len() as u64) > total_len {
            return Err(ProtocolError::new(format_args!(
                "RTS_DATA frame has {} bytes at offset {offset} of a message of {total_len} bytes",
                payload.len()
            )));
        }
        // After a failed allocation the later frames are dropped too, and the sender times out.
        if offset != data.len() as u64
            || data.try_reserve_exact((total_len - offset) as usize).is_err()
        {
            return Ok(None);
        }
        data.extend_from_slice(payload);
        if data.len() as u64 == total_len {
            return Ok(Some(data));
        }
        self.partial_data.insert(sender, (id, data));
        Ok(None)
    }

    /// Drops the incomplete data from `sender`.
    pub(crate) fn discard_fragments(&mut self, sender: Rank) {
        self.partial_data.remove(&sender);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEER: Rank = Rank(1);

    #[test]
    fn partly_sent_message_continues_before_the_next() {
        let mut data = ExitData::default();
        data.add_send(PEER, OpId(7));
        data.add_send(PEER, OpId(8));
        assert_eq!(data.pop_unsent(PEER), Some((OpId(7), 0)));
        data.resume_send(PEER, OpId(7), 100);
        assert_eq!(data.list_receivers(), [PEER]);
        let sends = [PEER; 3].map(|peer| data.pop_unsent(peer));
        assert_eq!(sends, [Some((OpId(7), 100)), Some((OpId(8), 0)), None]);
        data.acknowledge(OpId(7));
        assert_eq!([7, 8].map(|id| data.is_unacknowledged(OpId(id))), [false, true]);
    }

    #[test]
    fn only_consecutive_fragments_of_one_message_are_reassembled() {
        let mut data = ExitData::default();
        let mut append =
            |id, offset, payload: &[u8]| data.append_fragment(PEER, (id, 4), offset, payload).ok();
        assert_eq!(append(1, 0, b"xx"), Some(None));
        assert_eq!(append(2, 2, b"yy"), Some(None));
        assert_eq!(append(3, 0, b"ab"), Some(None));
        assert_eq!(append(3, 2, b"cd"), Some(Some(b"abcd".to_vec())));
        assert_eq!(append(4, 2, b"abc"), None, "the fragment exceeds the message");
    }
}
