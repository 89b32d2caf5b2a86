//! The packet format: a [`PacketHeader`], a [`Sender`] unless the device reports the sender, and
//! then items. A frame is an item of a [`Prefix`], a header and a payload. On verbs an 8-byte
//! message therefore takes 32 bytes, which ConnectX delivers inside the completion entry.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::{DestinationBuffer, MAX_HEADER, Rank};

/// An upper bound on the bytes other than the payload in a packet with one frame.
pub(super) const MAX_OVERHEAD: usize = 128;
const _: () =
    assert!(size_of::<(PacketHeader, Sender)>() + size_of::<Prefix>() + MAX_HEADER <= MAX_OVERHEAD);

/// Receive slots per peer for packets that need no credit: two that only return credits (one is
/// sent for each half of the window), and the last packet.
pub(super) const RESERVED_SLOTS: usize = 3;

/// A header length that marks the item's payload as a message for `Device::import_rkey`.
const PACKED_RKEY: u32 = 0xff;

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct PacketHeader {
    pub(super) sequence: u16,
    pub(super) credits: u8,
    /// The base-2 logarithm of the window for packets to this packet's sender, and flags above it.
    pub(super) flags: u8,
}

impl PacketHeader {
    const WINDOW_MASK: u8 = 7;
    /// The connection's last packet.
    pub(super) const LAST: u8 = 1 << 3;
    /// This packet has used its sender's last credit.
    pub(super) const WINDOW_FULL: u8 = 1 << 4;
    /// The sender has seen that its window has shrunk.
    pub(super) const SHRINK_ACK: u8 = 1 << 5;
    /// The packets of an [audit](super::audit).
    pub(super) const AUDIT_REQUEST: u8 = 1 << 6;
    pub(super) const AUDIT_REPLY: u8 = 1 << 7;
    pub(super) const AUDIT: u8 = Self::AUDIT_REQUEST | Self::AUDIT_REPLY;

    /// `window` is a power of two, up to 128.
    #[inline]
    pub(super) fn new(sequence: u16, credits: u8, window: usize, flags: u8) -> Self {
        Self { sequence, credits, flags: flags | window.trailing_zeros() as u8 }
    }

    #[inline]
    pub(super) fn get_window(self) -> usize {
        1 << (self.flags & Self::WINDOW_MASK)
    }

    /// Whether any bit of `flag` is set.
    #[inline]
    pub(super) fn has_flag(self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Sender {
    pub(super) rank: Rank,
    /// Chosen at random by the receiver, since a libfabric endpoint accepts packets from anyone.
    pub(super) connection_token: u32,
}

/// The frame header's length in the low byte, and the payload's above it.
type Prefix = u32;

/// The position of a frame or a packed rkey in its packet.
#[derive(Debug, PartialEq)]
pub(super) struct Item {
    /// `None` for a packed rkey.
    pub(super) header: Option<Range<usize>>,
    /// The next item starts at its end.
    pub(super) payload: Range<usize>,
}

/// The offset of a packet's first item.
#[inline]
pub(super) fn get_header_len(has_sender: bool) -> usize {
    size_of::<PacketHeader>() + if has_sender { size_of::<Sender>() } else { 0 }
}

#[inline]
pub(super) fn write_header(packet: &mut [u8], header: PacketHeader, sender: Option<Sender>) {
    write_pod(packet, 0, header);
    if let Some(sender) = sender {
        write_pod(packet, size_of::<PacketHeader>(), sender);
    }
}

/// Returns `None` if `packet` is too short.
#[inline]
pub(super) fn read_header(
    packet: &[u8],
    has_sender: bool,
) -> Option<(PacketHeader, Option<Sender>)> {
    let sender = if has_sender { Some(read_pod(packet, size_of::<PacketHeader>())?) } else { None };
    Some((read_pod(packet, 0)?, sender))
}

#[inline]
pub(super) fn get_item_len(header: Option<&[u8]>, payload_len: usize) -> usize {
    size_of::<Prefix>() + header.map_or(0, <[u8]>::len) + payload_len
}

/// Writes the prefix and `header` of an item at the start of `destination`, and returns the space
/// for its payload.
#[inline]
pub(super) fn write_item<'a>(
    destination: &'a mut [u8],
    header: Option<&[u8]>,
    payload_len: usize,
) -> &'a mut [u8] {
    let prefix: Prefix =
        (payload_len as u32) << 8 | header.map_or(PACKED_RKEY, |header| header.len() as u32);
    write_pod(destination, 0, prefix);
    let (header, body) = (header.unwrap_or_default(), &mut destination[size_of::<Prefix>()..]);
    DestinationBuffer::from(&mut *body).copy_from(header);
    &mut body[header.len()..][..payload_len]
}

/// Reads the item at `offset`. Returns `None` if its lengths are invalid.
#[inline]
pub(super) fn read_item(packet: &[u8], offset: usize) -> Option<Item> {
    let (prefix, start): (Prefix, _) = (read_pod(packet, offset)?, offset + size_of::<Prefix>());
    let header = match prefix & 0xff {
        PACKED_RKEY => None,
        len if len as usize > MAX_HEADER => return None,
        len => Some(start..start + len as usize),
    };
    let payload_start = header.as_ref().map_or(start, |header| header.end);
    let payload = payload_start..payload_start + (prefix >> 8) as usize;
    (payload.end <= packet.len()).then_some(Item { header, payload })
}

#[inline]
fn read_pod<T: Pod>(bytes: &[u8], offset: usize) -> Option<T> {
    bytes.get(offset..offset + size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

#[inline]
fn write_pod<T: Pod>(bytes: &mut [u8], offset: usize, value: T) {
    bytes[offset..offset + size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn header_round_trips_with_and_without_sender() {
        let header = PacketHeader::new(513, 3, 128, PacketHeader::LAST);
        assert!(header.get_window() == 128 && header.has_flag(PacketHeader::LAST));
        for sender in [None, Some(Sender { rank: Rank(7), connection_token: 9 })] {
            let mut packet = vec![0; get_header_len(sender.is_some())];
            write_header(&mut packet, header, sender);
            assert_eq!(read_header(&packet, sender.is_some()), Some((header, sender)));
            assert_eq!(read_header(&packet[1..], sender.is_some()), None);
        }
    }

    #[test]
    fn frame_and_packed_rkey_round_trip() {
        let (header, mut packet) = (Some(&[1; 5][..]), [0; 337]);
        assert_eq!(get_item_len(header, 300) + get_item_len(None, 24), packet.len());
        write_item(&mut packet, header, 300).fill(2);
        write_item(&mut packet[309..], None, 24).fill(3);
        assert_eq!(read_item(&packet, 0), Some(Item { header: Some(4..9), payload: 9..309 }));
        assert_eq!(read_item(&packet, 309), Some(Item { header: None, payload: 313..337 }));
        assert!(packet[4..9] == [1; 5] && packet[9..309] == [2; 300] && packet[313..] == [3; 24]);
    }

    #[test]
    fn truncated_item_and_oversized_header_are_rejected() {
        let mut packet = [0; 309];
        write_item(&mut packet, Some(&[1; 5]), 300);
        assert!((0..packet.len()).all(|len| read_item(&packet[..len], 0).is_none()));
        write_item(&mut packet, Some(&[1; MAX_HEADER + 1]), 0);
        assert_eq!(read_item(&packet, 0), None);
    }
}
