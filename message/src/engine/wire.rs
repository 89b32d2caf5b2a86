//! Frame kinds and headers. Each header starts with its kind, and has no padding.
//!
//! The fields `id` and `value` below are those of [`ControlHeader`], which is the header of every
//! kind that names no other.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use farside_core::RemoteKey;
use farside_transport::Router;

use crate::matching::Envelope;

// Eager and rendezvous protocols.

/// A whole message: a [`TagHeader`], with the data as payload.
pub(crate) const EAGER: u32 = 0;
/// Request to send: an [`RtsHeader`]. The data stays with the sender. For a zero-copy send, the
/// payload is the `BufferDescriptor` of the buffer.
pub(crate) const RTS: u32 = 1;
/// An `RTS` with the data as payload, for a small synchronous send. `FIN` acknowledges the match.
pub(crate) const EAGER_SYNC: u32 = 12;
/// Clear to send: a [`TransferRequest`] that asks the source to write or send a range.
pub(crate) const CTS: u32 = 2;
/// A [`TransferRequest`] that asks the destination to read a range from the source's memory.
pub(crate) const RNDV_GET_REQUEST: u32 = 9;
/// The payload is the data of transfer `id` at offset `value`.
pub(crate) const DATA: u32 = 3;
/// `value` bytes of transfer `id` were copied directly, or are not needed (UCX: ATS and ATP).
pub(crate) const FIN: u32 = 4;

// Cancellation.

/// Asks the receiver to reject the RTS of send `id`, if that has not matched.
pub(crate) const CANCEL_RTS: u32 = 5;
/// The RTS of send `id` will never match. `value` is the encoded reason.
pub(crate) const REJECT: u32 = 6;
/// Cancels the message with sequence number `value`. The reply to operation `id` is `REJECT` if the
/// message had not matched, and otherwise `FIN`.
pub(crate) const CANCEL_SEND: u32 = 14;
/// The RTS of send `id` is unmatched again, so a `CANCEL_RTS` that arrived too late must be
/// repeated.
pub(crate) const REQUEUED: u32 = 19;
/// Replaces a message whose send failed while it was queued. If `id` is 1, it was an eager message
/// of `value` bytes.
pub(crate) const SKIP: u32 = 44;

// Flow control.

/// Returns or loans `value` bytes of credit.
pub(crate) const CREDIT: u32 = 7;
/// The sender had too little credit for a message of `value` bytes. The reply is `CREDIT`.
pub(crate) const LOAN_REQUEST: u32 = 15;
/// Asks for up to `value` bytes of unused credit. The reply is `LOAN_RETURN`.
pub(crate) const LOAN_RECLAIM: u32 = 16;
/// The sender gives up `value` bytes of credit.
pub(crate) const LOAN_RETURN: u32 = 17;
/// A `CTS` for an RTS that has not matched. It is ignored if `CANCEL_RTS` has been sent.
pub(crate) const BUFFERING_CTS: u32 = 18;

// Wake-ups.

/// The sender has woken the receiver's progress thread. The reply is `WAKEUP_ACK`.
pub(crate) const WAKEUP: u32 = 56;
/// `value` identifies the takeover of the progress thread that has read the `WAKEUP`, or is
/// `u64::MAX` if the application has polled. `id` is 1 if the sender has unexpected messages.
pub(crate) const WAKEUP_ACK: u32 = 57;

// Collectives.

/// Replaces a message of a collective: a [`TagHeader`], with a `CollectiveError` and an optional
/// text as payload.
pub(crate) const COLLECTIVE_ERROR: u32 = 10;
/// The sender is stalled in a collective, and asks for the receiver's signature of it.
pub(crate) const COLLECTIVE_QUERY: u32 = 32;
/// The sender will start no more operations that match the receiver's in that collective.
pub(crate) const COLLECTIVE_REPLY: u32 = 33;

// Finalization and failure detection.

/// The sender will start no more operations. `value` is its encoded `ExitReason`.
pub(crate) const DISCONNECT: u32 = 8;
/// Rank `id` is reported to have failed.
pub(crate) const FAILURE_NOTIFICATION: u32 = 11;
/// Rank `id` aborts the job with exit status `value`.
pub(crate) const ABORT: u32 = 13;
/// The payload is the data of the unmatched RTS `id` at offset `value`. The sender is exiting.
pub(crate) const RTS_DATA: u32 = 24;
/// The receiver has stored all data of RTS `id`, and can match it after the sender has exited.
pub(crate) const RTS_DATA_ACK: u32 = 25;
/// The sender is now the receiver's monitor in the monitoring ring.
pub(crate) const MONITOR: u32 = 40;
/// `value` is word `id` of the sender's bitmap of exited ranks.
pub(crate) const RING_RECORDS: u32 = 41;
/// Asks the monitor to record that the sender is finalizing.
pub(crate) const EXIT_NOTIFICATION: u32 = 42;
/// The monitor has recorded the exit, and forwarded the record to its own monitor.
pub(crate) const EXIT_ACK: u32 = 43;

/// Frames of this kind and above, up to 255, go to the active message handler.
pub const FIRST_ACTIVE_MESSAGE_KIND: u32 = 64;

/// An envelope has 24 bits for its source rank.
pub(crate) const MAX_RANKS: usize = 1 << 24;

/// The kind of the frame with `header`: the low byte of its first word.
#[inline]
pub(crate) fn get_frame_kind(header: &[u8]) -> Option<u32> {
    header.first_chunk().map(|word| u32::from_ne_bytes(*word) & 0xff)
}

/// A frame kind and a message's envelope.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct TagHeader {
    /// [`Envelope::bits`], with the kind in the low byte.
    bits: u64,
    context: u64,
}

/// The longest eager message whose frame [`Router::poll_small_frame`] can return.
pub(crate) const MAX_SMALL_MESSAGE_LEN: usize =
    Router::MAX_SMALL_FRAME_LEN - size_of::<TagHeader>();

impl TagHeader {
    #[inline]
    pub(crate) fn new(kind: u32, envelope: &Envelope) -> Self {
        Self { bits: envelope.bits() | u64::from(kind), context: envelope.context }
    }

    #[inline]
    pub(crate) fn kind(self) -> u32 {
        self.bits as u32 & 0xff
    }

    #[inline]
    pub(crate) fn envelope(self) -> Envelope {
        Envelope::from_bits(self.context, self.bits)
    }
}

/// An empty message that is carried inside an active message.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PiggybackMessage {
    pub(crate) source: u32,
    pub(crate) tag: u32,
    /// Nonzero if the sender had no credit, so that the message is an RTS.
    pub(crate) is_rts: u32,
    /// The sender's operation, if `is_rts` is set.
    pub(crate) send_id: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct RtsHeader {
    pub(crate) tag_header: TagHeader,
    pub(crate) descriptor: RndvDescriptor,
}

/// Describes one end of a rendezvous transfer to the other end.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RndvDescriptor {
    /// The operation's id at the describing rank.
    pub id: u32,
    /// Nonzero if that rank is about to wait for the operation, and so will poll.
    pub(crate) is_blocking: u8,
    /// Nonzero if the buffer is noncontiguous.
    pub(crate) is_noncontiguous: u8,
    /// Nonzero for a message whose send may complete before it matches.
    pub(crate) is_bufferable: u16,
    /// The length in bytes.
    pub len: u64,
    /// `RemoteKey::NONE` unless the peer may access the buffer directly.
    pub(crate) rkey: RemoteKey,
}

impl RndvDescriptor {
    pub(crate) fn without_rkey(id: u32, len: usize) -> Self {
        Self { id, len: len as u64, rkey: RemoteKey::NONE, ..Self::zeroed() }
    }
}

/// Asks the peer to transfer `descriptor.len` bytes of its operation `id`, from `offset` on.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct TransferRequest {
    pub(crate) kind: u32,
    pub(crate) id: u32,
    pub(crate) offset: u64,
    /// The same range at the requesting rank.
    pub(crate) descriptor: RndvDescriptor,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ControlHeader {
    pub(crate) kind: u32,
    pub(crate) id: u32,
    pub(crate) value: u64,
}

/// Describes a frame that no correct peer sends. The engine disconnects the sender.
#[derive(Clone, Debug)]
pub struct ProtocolError(Box<str>);

impl ProtocolError {
    /// `description` names the frame and its invalid values.
    #[cold]
    #[inline(never)]
    pub fn new(description: impl fmt::Display) -> Self {
        Self(description.to_string().into())
    }
}

impl fmt::Display for ProtocolError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// Reads an `H` from `header`.
///
/// # Errors
/// If `header` is not exactly as long as an `H`.
#[inline]
pub fn decode_header<H: Pod>(header: &[u8]) -> Result<H, ProtocolError> {
    bytemuck::try_pod_read_unaligned(header)
        .map_err(|_| header_length_error(header.len(), size_of::<H>()))
}

#[cold]
#[inline(never)]
fn header_length_error(len: usize, expected_len: usize) -> ProtocolError {
    ProtocolError::new(format_args!("frame header has {len} bytes, expected {expected_len}"))
}
