//! The send path of a connection: packs frames into packets, and queues work requests.

use std::collections::VecDeque;

use super::credit::Credits;
use super::packet::{self, MAX_OVERHEAD, PacketHeader, Sender};
use super::pool::{Slot, Tx};
use super::resources::{DeviceResources, InFlightWork};
use super::{Device, Opcode, WorkRequest};
use crate::coalescing::BurstDetector;
use crate::{DestinationBuffer, DeviceCounters, Error, Rank, RemoteKey, SendHint, SendStatus};

pub(super) struct SendQueue {
    pub(super) peer: Rank,
    next_sequence: u16,
    /// Flags for the next packet, which is sent even if there is no frame for it.
    due_flags: u8,
    pub(super) sender: Sender,
    pub(super) credits: Credits,
    /// The number of packets that are queued or posted in a send slot, and not complete.
    pub(super) pending_packets: usize,
    packet: Option<OpenPacket>,
    /// Messages for `Device::import_rkey` at the peer. They are sent before any later frame.
    pub(super) packed_rkeys: VecDeque<Vec<u8>>,
    /// The keys of the transfers that have bytes without a fragment.
    pub(super) transfers: VecDeque<usize>,
    /// The number of RDMA reads and writes that are queued or posted, and not complete.
    pub(super) pending_fragments: usize,
    /// Work requests that the device has not accepted yet.
    pub(super) requests: Vec<WorkRequest>,
    /// A post is cheap, so the first four packets of a burst are not coalesced.
    pub(super) burst: BurstDetector<4>,
    pub(super) last_packet: LastPacket,
    /// The error from a failed `Device::post`.
    pub(super) failure: Option<Error>,
    pub(super) counters: DeviceCounters,
    pub(super) awaits_reply: bool,
}

struct OpenPacket {
    slot: Slot<Tx>,
    len: usize,
    /// Whether the packet coalesces a burst, and so waits for a flush.
    in_burst: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum LastPacket {
    NotDue,
    Due,
    Sent,
}

impl SendQueue {
    pub(super) fn new(source: Rank, peer: Rank, credits: Credits) -> Self {
        Self {
            peer,
            next_sequence: 0,
            due_flags: 0,
            sender: Sender { rank: source, connection_token: 0 },
            credits,
            pending_packets: 0,
            packet: None,
            packed_rkeys: VecDeque::new(),
            transfers: VecDeque::new(),
            pending_fragments: 0,
            requests: Vec::new(),
            burst: BurstDetector::default(),
            last_packet: LastPacket::NotDue,
            failure: None,
            counters: DeviceCounters::default(),
            awaits_reply: false,
        }
    }

    /// Adds a frame whose payload of `len` bytes is written by `pack`.
    #[inline]
    pub(super) fn send(
        &mut self,
        resources: &mut DeviceResources<impl Device>,
        header: &[u8],
        len: usize,
        pack: impl FnOnce(DestinationBuffer<'_>),
        hint: SendHint,
    ) -> SendStatus {
        // The last packet tells the peer that no reply will follow, so the frame can be dropped.
        if self.last_packet != LastPacket::NotDue {
            return SendStatus::Sent;
        }
        if !(self.packed_rkeys.is_empty() || self.write_packed_rkeys(resources)) {
            return SendStatus::WouldBlock;
        }
        let Some(payload) = self.reserve_item(resources, Some(header), len) else {
            return SendStatus::WouldBlock;
        };
        pack(payload.into());
        self.counters.bytes_copied += len as u64;
        let packet = self.packet.as_mut().expect("`reserve_item` has opened a packet");
        packet.in_burst = packet.in_burst
            || (hint == SendHint::Flush && self.burst.in_burst(resources.poll_count));
        // Coalescing gains little once the bytes cost more than the post.
        if (hint == SendHint::More || packet.in_burst)
            && packet.len <= resources.limits.max_packet_len / 2
        {
            return SendStatus::Buffered;
        }
        self.finish_packet(resources);
        self.post_requests(resources);
        self.burst.record_transmission(resources.poll_count);
        if self.requests.is_empty() { SendStatus::Sent } else { SendStatus::Buffered }
    }

    /// Whether frames wait for a flush.
    pub(super) fn is_coalescing(&self) -> bool {
        self.packet.is_some()
    }

    /// Whether `progress` has nothing to do.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.packet.is_none()
            && self.requests.is_empty()
            && self.transfers.is_empty()
            && self.packed_rkeys.is_empty()
            && !self.is_packet_due()
            && self.failure.is_none()
    }

    /// Queues a message for `Device::import_rkey` at the peer, unless the last packet precedes it.
    pub(super) fn queue_device_message(&mut self, message: Vec<u8>) {
        self.packed_rkeys.extend((self.last_packet == LastPacket::NotDue).then_some(message));
    }

    /// Sets `flags` in the next packet, which then needs no frame and no credit.
    pub(super) fn queue_flags(&mut self, flags: u8) {
        self.due_flags |= flags;
    }

    #[inline]
    fn is_packet_due(&self) -> bool {
        match self.last_packet {
            LastPacket::NotDue => self.credits.is_update_due() || self.due_flags != 0,
            LastPacket::Due => true,
            LastPacket::Sent => false,
        }
    }

    /// Posts what the device accepts. With `flush`, that includes the open packet.
    pub(super) fn progress(&mut self, resources: &mut DeviceResources<impl Device>, flush: bool) {
        self.write_packed_rkeys(resources);
        if flush || self.is_packet_due() {
            self.finish_packet(resources);
        }
        // A packet without frames may take the last slot, since the peer may be waiting for it.
        if self.is_packet_due() && self.open_packet(resources, 0) {
            if self.last_packet == LastPacket::Due {
                self.last_packet = LastPacket::Sent;
                self.queue_flags(PacketHeader::LAST);
            }
            self.finish_packet(resources);
        }
        self.queue_fragments(resources);
        self.post_requests(resources);
    }

    /// Moves `packed_rkeys` into packets. Returns whether all were written.
    fn write_packed_rkeys(&mut self, resources: &mut DeviceResources<impl Device>) -> bool {
        // No packet may follow the last one.
        if self.last_packet == LastPacket::Sent {
            self.packed_rkeys.clear();
        }
        while let Some(packed_rkey) = self.packed_rkeys.pop_front() {
            let Some(destination) = self.reserve_item(resources, None, packed_rkey.len()) else {
                self.packed_rkeys.push_front(packed_rkey);
                return false;
            };
            destination.copy_from_slice(&packed_rkey);
        }
        true
    }

    /// Appends a frame to the open packet, or a packed rkey if `header` is `None`. Returns the
    /// space for its payload, or `None` without a credit or a slot.
    #[inline]
    fn reserve_item<'a>(
        &mut self,
        resources: &'a mut DeviceResources<impl Device>,
        header: Option<&[u8]>,
        len: usize,
    ) -> Option<&'a mut [u8]> {
        let max_packet_len = resources.limits.max_packet_len;
        assert!(
            len <= max_packet_len - MAX_OVERHEAD,
            "a payload of {len} bytes exceeds `max_payload`"
        );
        let item_len = packet::get_item_len(header, len);
        if self.packet.as_ref().is_some_and(|packet| packet.len + item_len > max_packet_len) {
            self.finish_packet(resources);
            self.post_requests(resources);
        }
        if self.packet.is_none() {
            if !(self.credits.has_credit() && self.open_packet(resources, self.pending_packets)) {
                return None;
            }
            self.credits.consume_credit();
        }
        let packet = self.packet.as_mut().expect("a packet was opened above");
        let destination = &mut resources.send_pool.get_bytes_mut(&packet.slot)[packet.len..];
        packet.len += item_len;
        Some(packet::write_item(destination, header, len))
    }

    #[inline]
    fn open_packet(
        &mut self,
        resources: &mut DeviceResources<impl Device>,
        held_count: usize,
    ) -> bool {
        self.packet = resources.take_send_slot(held_count).map(|slot| OpenPacket {
            slot,
            len: resources.get_packet_header_len(),
            in_burst: false,
        });
        self.packet.is_some()
    }

    #[inline]
    fn finish_packet(&mut self, resources: &mut DeviceResources<impl Device>) {
        let Some(OpenPacket { slot, len, .. }) = self.packet.take() else { return };
        let has_frames = len > resources.get_packet_header_len();
        let mut header = self.credits.take_header(self.next_sequence, has_frames);
        header.flags |= std::mem::take(&mut self.due_flags);
        self.next_sequence = self.next_sequence.wrapping_add(1);
        self.awaits_reply |= has_frames;
        let bytes = &mut resources.send_pool.get_bytes_mut(&slot)[..len];
        packet::write_header(
            bytes,
            header,
            (!resources.limits.reports_sender).then_some(self.sender),
        );
        let inline = len <= resources.limits.max_inline_send;
        if inline
            && !header.has_flag(PacketHeader::AUDIT)
            && self.requests.is_empty()
            && resources.device.inject(self.peer, bytes)
        {
            self.counters.sends += 1;
            return resources.send_pool.release(slot);
        }
        let (local, lkey) = resources.send_pool.get_segment(&slot, len);
        self.pending_packets += 1;
        let work = InFlightWork { peer: self.peer, slot: Some(slot), fragment: None };
        let wr_id = resources.in_flight.insert(work) as u32;
        let (opcode, remote) = (Opcode::Send, RemoteKey::NONE);
        self.requests.push(WorkRequest { opcode, local, lkey, remote, inline, wr_id });
    }

    #[inline]
    pub(super) fn post_requests(&mut self, resources: &mut DeviceResources<impl Device>) {
        if self.requests.is_empty() || self.failure.is_some() {
            return;
        }
        // SAFETY: each request's buffer is a slot, which stays unused in `in_flight`, or part of a
        // `LocalBuffer`. Both are valid until the request completes.
        let posted = unsafe { resources.device.post(self.peer, &self.requests) };
        let posted = posted.unwrap_or_else(|failure| {
            self.failure = Some(failure);
            0
        });
        for request in &self.requests[..posted] {
            *match request.opcode {
                Opcode::Send => &mut self.counters.sends,
                Opcode::Read => &mut self.counters.reads,
                Opcode::Write => &mut self.counters.writes,
            } += 1;
            self.awaits_reply |= request.opcode != Opcode::Send;
        }
        if posted == self.requests.len() {
            self.requests.clear()
        } else {
            drop(self.requests.drain(..posted))
        }
    }

    /// Drops the open packet and the requests that were not posted.
    pub(super) fn drop_unposted(&mut self, resources: &mut DeviceResources<impl Device>) {
        if let Some(packet) = self.packet.take() {
            resources.send_pool.release(packet.slot);
        }
        // With `close_cancels_work`, the device may have accepted part of a chain that failed.
        let is_unposted = self.failure.is_none() || !resources.limits.close_cancels_work;
        for request in self.requests.drain(..).filter(|_| is_unposted) {
            self.pending_fragments -=
                usize::from(resources.retire_work(request.wr_id, false).is_some());
        }
    }
}
