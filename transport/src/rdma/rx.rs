//! The receive path: completions become events. Packets are reordered by sequence number, and
//! their frames are returned in place.

use std::ops::Range;

use super::close::RemoteCloseState;
use super::connection::State;
use super::credit::MAX_WINDOW;
use super::packet::{self, Item, PacketHeader};
use super::pool::{Rx, Slot};
use super::{Completion, Device, RdmaTransport};
use crate::{Error, Event, Frame, Rank};

/// Exceeds any window together with the packets that need no credit.
const MAX_EARLY_PACKETS: usize = 4 * MAX_WINDOW;

/// A packet that has overtaken an earlier one. It is copied out of its slot: if such packets could
/// occupy all slots, the earlier ones would never arrive.
pub(super) struct EarlyPacket {
    pub(super) header: PacketHeader,
    items: Box<[u8]>,
}

/// A received packet, in a slot of the receive pool.
pub(super) struct Packet {
    slot: Slot<Rx>,
    peer: Rank,
    header: PacketHeader,
    /// The bytes of the items that have not been read.
    remaining: Range<usize>,
    /// Whether the packet consumed one of the sender's credits, as any packet with frames does.
    uses_credit: bool,
}

impl<D: Device> RdmaTransport<D> {
    #[inline]
    pub(super) fn next_event(&mut self) -> Option<Event<'_>> {
        let mut polled = false;
        loop {
            if let Some(event) = self.events.pop_front() {
                return Some(event);
            }
            if self.current_packet.is_some() {
                if let Some((header, payload)) = self.read_next_item() {
                    let packet = self.current_packet.as_ref()?;
                    let bytes = self.resources.receive_queue.pool.get_bytes(&packet.slot);
                    return Some(Event::Frame(Frame::new(
                        packet.peer,
                        &bytes[header],
                        &bytes[payload],
                    )));
                }
                // A device poll may be a system call, which would delay the replies to those
                // frames.
                polled |= self.is_coalescing();
            } else if let Some(completion) = self.completions.pop_front() {
                self.handle_completion(completion);
            } else if std::mem::replace(&mut polled, true) {
                return None;
            } else {
                self.poll_device();
            }
        }
    }

    #[inline]
    fn poll_device(&mut self) {
        // Slots must be reposted before their credits are returned.
        self.resources.post_receives();
        while let Some(peer) = self.credit_return_queue.pop() {
            self.with_send_queue(peer, |send_queue, _| send_queue.credits.record_reposted_slot());
        }
        if !self.busy_peers.is_empty() {
            self.progress_sends(false);
        }
        if !self.connecting_peers.is_empty() {
            self.advance_setups();
        }
        if !self.closing_peers.is_empty() {
            self.remove_drained_connections();
        }
        if self.resources.device.poll(&mut self.completions) && !self.closing_peers.is_empty() {
            self.count_draining_poll();
        }
        if self.audit.is_some() && self.completions.is_empty() {
            self.progress_audit();
        }
    }

    fn is_coalescing(&self) -> bool {
        let mut connections =
            self.busy_peers.iter().filter_map(|peer| self.connections[peer.index()].as_deref());
        connections.any(|connection| connection.send_queue.is_coalescing())
    }

    #[inline]
    fn handle_completion(&mut self, completion: Completion) {
        self.had_completions = true;
        match completion {
            Completion::Received(wr_id, len, sender) => {
                // SAFETY: the device reports each posted receive once, and `completion` is
                // consumed.
                let slot = unsafe { self.resources.receive_queue.pool.reclaim(wr_id) };
                self.on_received(slot, len as usize, sender)
            }
            Completion::Done(wr_id) => self.on_work_done(wr_id),
            Completion::Message(peer, message) => {
                self.with_send_queue(peer, |send_queue, _| {
                    send_queue.queue_device_message(message)
                });
            }
            Completion::PacketLost(error) => self.on_packet_lost(error),
            Completion::Error(peer, error) => self.on_device_error(peer, error),
        }
    }

    #[inline]
    fn on_work_done(&mut self, wr_id: u32) {
        let peer = self.resources.in_flight[wr_id as usize].peer;
        let connection = self.connections[peer.index()].as_deref_mut();
        // A failed request is preceded by an error, which starts to close the connection.
        let has_succeeded =
            connection.as_ref().is_some_and(|connection| connection.closing.is_none());
        let transfer_key = self.resources.retire_work(wr_id, has_succeeded);
        let Some(connection) = connection else { return };
        let Some(transfer_key) = transfer_key else {
            connection.send_queue.pending_packets -= 1;
            return;
        };
        connection.send_queue.pending_fragments -= 1;
        connection.record_peer_activity();
        connection.record_reply();
        if has_succeeded
            && let Some(work_id) = self.resources.remove_transfer_if_complete(transfer_key)
        {
            self.events.push_back(Event::Completed(work_id));
        }
    }

    #[cold]
    fn on_device_error(&mut self, peer: Option<Rank>, error: Error) {
        match peer {
            Some(peer) => self.fail_link(peer, error),
            None => {
                for peer in self.open_peers.clone() {
                    self.fail_connection(peer, &error);
                    // A failed device delivers nothing more, so there is nothing to drain.
                    self.close_connection(peer, &error, RemoteCloseState::Unreachable);
                }
            }
        }
    }

    #[inline]
    fn on_received(&mut self, slot: Slot<Rx>, len: usize, reported_sender: Option<Rank>) {
        let bytes =
            self.resources.receive_queue.pool.get_bytes(&slot).get(..len).unwrap_or_default();
        let has_sender = !self.resources.limits.reports_sender;
        let identified = packet::read_header(bytes, has_sender).and_then(|(header, sender)| {
            let peer = sender.map(|sender| sender.rank).or(reported_sender)?;
            let connection = self.connections.get_mut(peer.index())?.as_deref_mut()?;
            let is_authentic =
                sender.is_none_or(|sender| sender.connection_token == connection.connection_token);
            (is_authentic && connection.state != State::Init).then_some((header, peer, connection))
        });
        let Some((header, peer, connection)) = identified else {
            return self.resources.receive_queue.pool.release(slot);
        };
        let remaining = packet::get_header_len(has_sender)..len;
        self.resources.receive_queue.record_packet(peer);
        if header.sequence == connection.expected_sequence {
            return self.start_reading(slot, peer, header, remaining);
        }
        let items = self.resources.receive_queue.pool.get_bytes(&slot)[remaining].into();
        connection.reorder_buffer.push(EarlyPacket { header, items });
        self.resources.receive_queue.pool.release(slot);
        if connection.reorder_buffer.len() > MAX_EARLY_PACKETS {
            let sequence = connection.expected_sequence;
            connection.reorder_buffer.clear();
            self.fail_connection(
                peer,
                format_args!(
                    "protocol error: over {MAX_EARLY_PACKETS} packets have overtaken packet {sequence}"
                ),
            );
        } else if header.has_flag(PacketHeader::AUDIT) {
            self.on_early_audit_packet(peer, header);
        }
    }

    /// Makes the packet with `header` current. `remaining` is the range of its items in `slot`.
    #[inline]
    fn start_reading(
        &mut self,
        slot: Slot<Rx>,
        peer: Rank,
        header: PacketHeader,
        remaining: Range<usize>,
    ) {
        let packet = Packet { slot, peer, header, uses_credit: !remaining.is_empty(), remaining };
        let connection = self.connections[peer.index()]
            .as_deref_mut()
            .expect("`on_received` has found the connection");
        let is_first = !std::mem::replace(&mut connection.received_first_packet, true);
        connection.expected_sequence = connection.expected_sequence.wrapping_add(1);
        let credits = &mut connection.send_queue.credits;
        credits.add_returned_credits(header.credits);
        let has_request = header.get_window() != credits.send_window()
            || header.has_flag(
                PacketHeader::WINDOW_FULL | PacketHeader::SHRINK_ACK | PacketHeader::AUDIT,
            );
        if packet.uses_credit {
            self.resources.credit_pool.record_packet(credits);
            connection.record_reply();
        }
        connection.record_peer_activity();
        self.current_packet = Some(packet);
        if is_first {
            self.mark_ready_to_send(peer);
            self.resources.device.on_first_packet(peer);
        }
        if has_request {
            self.update_windows(peer, header);
            if header.has_flag(PacketHeader::AUDIT) {
                self.on_audit_packet(peer, header);
            }
        }
    }

    #[cold]
    fn update_windows(&mut self, peer: Rank, header: PacketHeader) {
        let result = self.with_send_queue(peer, |send_queue, resources| {
            if send_queue.credits.set_send_window(header.get_window()) {
                send_queue.queue_flags(PacketHeader::SHRINK_ACK);
            }
            let (pool, credits) = (&mut resources.credit_pool, &mut send_queue.credits);
            if header.has_flag(PacketHeader::SHRINK_ACK) {
                pool.finish_reclaim(peer, credits);
            }
            let is_full = header.has_flag(PacketHeader::WINDOW_FULL);
            let borrowers = if is_full { pool.grow_window(peer, credits) } else { Vec::new() };
            (borrowers, credits.receive_window())
        });
        let (borrowers, full_window) = result.unwrap_or_default();
        for borrower in borrowers {
            self.with_send_queue(borrower, |send_queue, resources| {
                resources.credit_pool.reclaim_loan(&mut send_queue.credits, full_window)
            });
        }
        self.resources.post_committed_receives();
    }

    /// Advances in the current packet. Returns the ranges of the header and the payload if the next
    /// item is a frame; `None` after a packed rkey, or at the end of the packet.
    #[inline]
    fn read_next_item(&mut self) -> Option<(Range<usize>, Range<usize>)> {
        let packet = self.current_packet.as_mut()?;
        let (peer, Range { start, end }) = (packet.peer, packet.remaining.clone());
        if start == end {
            self.finish_reading(peer);
            return None;
        }
        let bytes = &self.resources.receive_queue.pool.get_bytes(&packet.slot)[..end];
        let item = packet::read_item(bytes, start);
        packet.remaining.start = item.as_ref().map_or(end, |item| item.payload.end);
        match item {
            Some(Item { header: Some(header), payload }) => {
                self.get_connection(peer)?.send_queue.counters.bytes_copied += payload.len() as u64;
                return Some((header, payload));
            }
            Some(Item { header: None, payload }) => {
                if let Err(error) = self.resources.device.import_rkey(peer, &bytes[payload]) {
                    self.fail_connection(peer, error);
                }
            }
            None => self.fail_connection(
                peer,
                format_args!(
                    "protocol error: invalid frame length at offset {start} of a {end}-byte packet"
                ),
            ),
        }
        None
    }

    #[inline(never)]
    fn finish_reading(&mut self, peer: Rank) {
        let Packet { slot, header, uses_credit, .. } =
            self.current_packet.take().expect("a packet is being read");
        self.credit_return_queue.extend(uses_credit.then_some(peer));
        let connection =
            self.get_connection(peer).expect("a connection outlives its current packet");
        let next = connection
            .reorder_buffer
            .iter()
            .position(|buffered| buffered.header.sequence == connection.expected_sequence);
        match next.map(|index| connection.reorder_buffer.swap_remove(index)) {
            Some(EarlyPacket { header, items }) => {
                self.resources.receive_queue.pool.get_bytes_mut(&slot)[..items.len()]
                    .copy_from_slice(&items);
                self.start_reading(slot, peer, header, 0..items.len());
            }
            None => self.resources.receive_queue.pool.release(slot),
        }
        if header.has_flag(PacketHeader::LAST) {
            self.close_connection(peer, "the peer has finalized", RemoteCloseState::Active);
        }
    }
}
