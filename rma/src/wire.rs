//! The wire format of RMA frames. Every frame starts with a [`Header`]. In a notified put, the
//! envelope of the notification follows it.

use bytemuck::{Pod, Zeroable};
use farside_core::Result;
use farside_core::{Error, ErrorKind, Rank, RemoteKey};
use farside_message::service::{
    FIRST_ACTIVE_MESSAGE_KIND as FIRST, PiggybackMessage, ProtocolError, decode_header,
};

use crate::address::{Address, AddressFault, Generation};
use crate::element_op::ElementOp;

/// Requests the epoch lock; `value` holds the lock flags below. The `REPLY` is the grant, and its
/// `value` is the lock's poison. The target defers the origin's later frames until the grant.
pub(crate) const LOCK: u32 = FIRST;
/// Releases the lock that `LOCK` acquired; `value` is 1 if a panic ended the epoch. The target
/// replies unless `id` is [`NO_REPLY`].
pub(crate) const UNLOCK: u32 = FIRST + 1;
/// A local origin has cleared its bit in the lock word, and found the `QUEUED` bit set.
pub(crate) const LOCK_RELEASED: u32 = FIRST + 2;
/// An eager put. The payload is the data, and the reply's `value` is its length. If `id` is
/// [`NO_REPLY`], the target replies only with an error.
pub(crate) const PUT: u32 = FIRST + 3;
/// A rendezvous put. The payload describes the origin's source buffer. The target replies when the
/// data has been written.
pub(crate) const PUT_RTS: u32 = FIRST + 4;
/// An eager get of [`Header::get_len`] bytes, which the target returns in one data frame.
pub(crate) const GET: u32 = FIRST + 5;
/// A rendezvous get. The payload describes the origin's destination buffer.
pub(crate) const GET_RTS: u32 = FIRST + 6;
/// The payload is an [`AtomicOp`](crate::atomic_op::AtomicOp). The reply's `value` is the previous
/// value.
pub(crate) const ATOMIC: u32 = FIRST + 7;
/// Completes operation `id` with `value`. After [`REQUEST_BOUNDS`] the payload may be a
/// [`RegionBounds`].
pub(crate) const REPLY: u32 = FIRST + 8;
/// Fails operation `id`: the bytes at `address` are not attached. `value` holds an [`AddressFault`]
/// in its top two bits, and their length below.
pub(crate) const BAD_ADDRESS: u32 = FIRST + 9;
/// Fails operation `id`. `value` is [`FINALIZING`], [`NO_MEMORY`], [`LOCK_BUSY`] or
/// [`FENCE_FAILED`].
pub(crate) const NACK: u32 = FIRST + 10;
/// Answers [`REQUEST_MAPPING`]. The payload is a [`SharedStateKeys`].
pub(crate) const MAP_INFO: u32 = FIRST + 11;
/// Adds the [`NESTED`] flag to the sender's queued `LOCK`.
pub(crate) const MARK_NESTED: u32 = FIRST + 12;

/// The payload is the rkey of the region of `value` bytes at `address`, whose generation is `id`.
pub(crate) const LEASE: u32 = FIRST + 13;
/// Revokes the rkey of the region at `address`. The origin replies once no RDMA operation uses it.
pub(crate) const REVOKE_KEY: u32 = FIRST + 14;

/// One fragment of a vector operation. The payload is a [`ChunkHeader`], its runs, and any
/// operands. The runs' offsets are relative to `address`. Without runs it covers its whole extent.
pub(crate) const CHUNK: u32 = FIRST + 15;
/// Tells the lock's current holders that a rank failed during an accumulate. `value` is the poison.
pub(crate) const POISON: u32 = FIRST + 16;
/// The receiver's `LOCK` is queued behind another rank's epoch. The grant follows later.
pub(crate) const LOCK_QUEUED: u32 = FIRST + 17;
/// The target replies when it has executed all earlier frames of the sender.
pub(crate) const FLUSH: u32 = FIRST + 18;
/// The sender has detached a region, so all [`RegionBounds`] that it has sent are invalid.
pub(crate) const INVALIDATE_BOUNDS: u32 = FIRST + 19;
/// The target defers the sender's later frames until it has completed all fences up to number
/// `value`. It then replies, unless `id` is [`NO_REPLY`]. If one has failed, it sends a `NACK`.
pub(crate) const AWAIT_FENCE: u32 = FIRST + 20;

// The fields in the `value` of a `BAD_ADDRESS`.
const FAULT_SHIFT: u32 = 62;
const MAX_REJECTED_LEN: u64 = (1 << FAULT_SHIFT) - 1;

// Reasons in the `value` of a `NACK`.
pub(crate) const FINALIZING: u64 = 0;
pub(crate) const NO_MEMORY: u64 = 1;
pub(crate) const LOCK_BUSY: u64 = 2;
pub(crate) const FENCE_FAILED: u64 = 3;

// Flags in the `value` of a `LOCK`.
pub(crate) const EXCLUSIVE: u64 = 1;
/// The origin is on the target's node, and requests a `MAP_INFO` frame.
pub(crate) const REQUEST_MAPPING: u64 = 2;
/// The origin has an epoch on another target of the window.
pub(crate) const NESTED: u64 = 4;
/// The target replies [`LOCK_BUSY`] instead of queuing the request.
pub(crate) const TRY: u64 = 8;
/// The epoch takes no lock. The target only registers the origin, and no `UNLOCK` follows.
pub(crate) const NOCHECK: u64 = 16;
/// With [`NOCHECK`]: a weakly synchronized active-target epoch, which a message completes.
pub(crate) const WEAK: u64 = 32;

/// A flag in the `value` of a `PUT`: the origin requests the bounds of the accessed region.
pub(crate) const REQUEST_BOUNDS: u32 = 1;
/// The `id` of a frame that needs no reply.
pub(crate) const NO_REPLY: u32 = u32::MAX;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    pub(crate) kind: u32,
    /// The id of the origin's operation.
    pub(crate) id: u32,
    pub(crate) context: u64,
    pub(crate) address: u64,
    pub(crate) value: u64,
}

impl Header {
    #[inline]
    pub(crate) fn new(kind: u32, id: u32, context: u64) -> Self {
        Self { kind, id, context, address: 0, value: 0 }
    }

    /// The header of a put, get, atomic operation or chunk. `value` holds the generation of
    /// `address` in its upper half. Its lower half is `len` in a `GET`, and flags in a `PUT`.
    #[inline]
    pub(crate) fn for_access(kind: u32, id: u32, context: u64, address: Address, len: u32) -> Self {
        let value = u64::from(address.generation().0) << u32::BITS | u64::from(len);
        Self { kind, id, context, address: address.raw(), value }
    }

    #[inline]
    pub(crate) fn get_generation(&self) -> Generation {
        Generation((self.value >> u32::BITS) as u32)
    }

    #[inline]
    pub(crate) fn get_len(&self) -> usize {
        self.value as u32 as usize
    }

    #[inline]
    pub(crate) fn requests_bounds(&self) -> bool {
        self.value as u32 & REQUEST_BOUNDS != 0
    }

    /// The `REPLY` that completes this frame's operation with `value`.
    #[inline]
    pub(crate) fn make_reply(&self, value: u64) -> Self {
        Self { kind: REPLY, value, ..*self }
    }

    /// The `BAD_ADDRESS` reply to this frame, for the `len` bytes at `address`.
    pub(crate) fn reject_address(&self, address: u64, len: usize, fault: AddressFault) -> Self {
        let value = (fault as u64) << FAULT_SHIFT | (len as u64).min(MAX_REJECTED_LEN);
        Self { kind: BAD_ADDRESS, address, value, ..*self }
    }

    /// Converts a `BAD_ADDRESS` or `NACK` frame from `target` to an error.
    pub(crate) fn to_error(self, target: Rank) -> Error {
        let Self { address, value, .. } = self;
        match self.kind {
            BAD_ADDRESS => AddressFault::from_code(value >> FAULT_SHIFT).to_error(
                target,
                address,
                value & MAX_REJECTED_LEN,
            ),
            _ if value == LOCK_BUSY => lock_busy_error(target),
            _ if value == FENCE_FAILED => Error::new(
                ErrorKind::PeerAborted(target.index()),
                format_args!("a fence failed on {target}, so earlier puts to it may be incomplete"),
            ),
            _ if value == NO_MEMORY => Error::new(
                ErrorKind::OutOfMemory,
                format_args!("{target} cannot allocate library memory for the window's lock"),
            ),
            _ => Error::new(
                ErrorKind::PeerLeft(target.index()),
                format_args!("{target} has finalized, and its windows are closed"),
            ),
        }
    }
}

/// The error of a [`TRY`] lock on `target` that would have to wait.
pub(crate) fn lock_busy_error(target: Rank) -> Error {
    let message = format_args!("another rank holds or awaits the window's lock on {target}");
    Error::new(ErrorKind::WouldBlock, message)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct NotifiedHeader {
    pub(crate) header: Header,
    pub(crate) piggyback: PiggybackMessage,
}

/// A frame's header and, for a notified put, the message to deliver once the data is written.
pub(crate) type FrameHeader = (Header, Option<PiggybackMessage>);

#[inline]
pub(crate) fn decode_frame_header(bytes: &[u8]) -> Result<FrameHeader, ProtocolError> {
    decode_header(bytes).map(|header| (header, None)).or_else(|_| {
        decode_header(bytes).map(|NotifiedHeader { header, piggyback }| (header, Some(piggyback)))
    })
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ChunkHeader {
    pub(crate) element_op: ElementOp,
    pub(crate) run_count: u16,
    /// 1 in the last chunk of a vector operation.
    pub(crate) is_last: u16,
    /// The number of bytes from the frame's `address` to the end of the operation's highest
    /// segment.
    pub(crate) extent: u64,
}

/// The addresses of an attached region. The default contains none.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct RegionBounds {
    pub(crate) start: u64,
    pub(crate) len: u64,
    pub(crate) generation: u64,
}

impl RegionBounds {
    /// Whether the target accepts an access of `len` bytes at `address` as part of this region.
    #[inline]
    pub(crate) fn contains(&self, address: Address, len: usize) -> bool {
        let offset = address.raw().wrapping_sub(self.start);
        offset < self.len
            && len as u64 <= self.len - offset
            && address.generation().matches(Generation(self.generation as u32))
    }
}

/// The keys with which a local origin maps a window's shared state. The target sends them again
/// when it reallocates the region table.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SharedStateKeys {
    pub(crate) lock_words: RemoteKey,
    pub(crate) activity: RemoteKey,
    pub(crate) region_table: RemoteKey,
    pub(crate) capacity: u64,
    pub(crate) lock_slot: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bounds_contain_only_accesses_of_their_region_and_generation() {
        let bounds = RegionBounds { start: 100, len: 8, generation: 5 };
        for (address, len, generation, is_contained) in [
            (100, 8, 5, true),
            (107, 1, 0, true),
            (100, 8, 4, false),
            (99, 2, 5, false),
            (101, 8, 5, false),
            (108, 0, 5, false),
            (101, usize::MAX, 5, false),
        ] {
            let address = Address::new(0, address, false, Generation(generation));
            assert_eq!(bounds.contains(address, len), is_contained, "{len} bytes at {address:?}");
            assert!(!RegionBounds::default().contains(address, len));
        }
    }
}
