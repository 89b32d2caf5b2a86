//! Finds the connection that has lost a packet, after an error that names no peer. libfabric reports
//! a failed inject without its destination, and a failed receive without its source.
//!
//! In a *round*, this rank sends an `AUDIT_REQUEST` packet to each peer, which sends an
//! `AUDIT_REPLY`. Neither is injected, so on a broken link one of them fails with the peer's name.
//! Otherwise one of them arrives behind the gap in the sequence numbers.
//!
//! | [`Condition`] | Starts when | If it still holds after the keepalive timeout |
//! |---|---|---|
//! | `Gap` | An audit packet arrives out of order | The connection fails |
//! | `LastPacketSent` | An audit packet is due, but must not follow the last packet | The connection fails |
//! | `Closing` | The connection fails, and so may never drain | The peer counts as unreachable |
//!
//! A peer that does not reply may be stopped in a debugger. So its connection fails only if errors
//! keep occurring for the whole timeout, as they do when every receive fails.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::close::RemoteCloseState;
use super::packet::PacketHeader;
use super::tx::LastPacket;
use super::{Device, RdmaTransport};
use crate::{Error, Rank};

/// A peer's exit causes a burst of errors. So rounds are a fraction of the keepalive timeout apart.
const ROUNDS_PER_TIMEOUT: u32 = 16;

#[derive(Clone, Copy, PartialEq)]
enum Condition {
    /// The packet with this sequence number waits for an earlier one.
    Gap(u16),
    LastPacketSent,
    Closing,
}

/// It exists only while a round or a condition is pending.
#[derive(Default)]
pub(super) struct Audit {
    /// The last error, until a round has started for it.
    pending_error: Option<Error>,
    last_round_time: Option<Instant>,
    /// The peers that could not be sent their request yet.
    due_peers: Vec<Rank>,
    /// The time of each peer's oldest unanswered request, in the current series of rounds.
    request_times: FxHashMap<Rank, Instant>,
    conditions: Vec<(Rank, Condition, Instant)>,
}

impl<D: Device> RdmaTransport<D> {
    #[cold]
    pub(super) fn on_packet_lost(&mut self, error: Error) {
        self.audit.get_or_insert_default().pending_error = Some(error);
    }

    /// Handles a packet with an audit flag, once all earlier packets have arrived.
    #[cold]
    pub(super) fn on_audit_packet(&mut self, peer: Rank, header: PacketHeader) {
        if let Some(audit) = &mut self.audit {
            audit.request_times.remove(&peer);
        }
        if header.has_flag(PacketHeader::AUDIT_REQUEST) {
            self.send_audit_packet(peer, PacketHeader::AUDIT_REPLY);
        }
    }

    #[cold]
    pub(super) fn on_early_audit_packet(&mut self, peer: Rank, header: PacketHeader) {
        self.add_condition(peer, Condition::Gap(header.sequence));
    }

    /// Posts a packet that needs no reply. It fails if the link is broken, but not if `peer` is
    /// only stopped.
    pub(super) fn check_link(&mut self, peer: Rank) {
        self.send_audit_packet(peer, PacketHeader::AUDIT_REPLY);
    }

    /// Closes a connection whose link has failed, although `peer` may be alive.
    pub(super) fn fail_link(&mut self, peer: Rank, reason: impl std::fmt::Display) {
        self.fail_connection(peer, reason);
        self.add_condition(peer, Condition::Closing);
    }

    /// Every completion must have been handled.
    #[cold]
    pub(super) fn progress_audit(&mut self) {
        let Some(mut audit) = self.audit.take() else { return };
        let (now, timeout) = (Instant::now(), self.keepalive_timeout);
        let (interval, mut failures) = (timeout / ROUNDS_PER_TIMEOUT, Vec::new());
        let idle_time = audit.last_round_time.map_or(Duration::MAX, |time| now - time);
        if idle_time >= timeout / 2 {
            audit.last_round_time = None;
            audit.request_times.clear();
        }
        if idle_time >= interval
            && let Some(error) = audit.pending_error.take()
        {
            audit.last_round_time = Some(now);
            audit.due_peers = self.open_peers.iter().copied().collect();
            for &peer in &audit.due_peers {
                if now - *audit.request_times.entry(peer).or_insert(now) >= timeout {
                    failures.push((peer, format!("{error}, repeatedly for {timeout:.0?}")));
                }
            }
        }
        audit.conditions.retain(|&(peer, condition, start_time)| {
            let holds = self.is_condition_true(peer, condition);
            match condition {
                _ if !holds || now - start_time < timeout => return holds,
                Condition::Closing => {
                    self.close_connection(peer, "", RemoteCloseState::Unreachable)
                }
                _ => failures.push((peer, "the device has lost a packet".into())),
            }
            false
        });
        let mut due_peers = std::mem::take(&mut audit.due_peers);
        self.audit = Some(audit);
        failures.into_iter().for_each(|(peer, reason)| self.fail_link(peer, reason));
        due_peers.retain(|&peer| !self.send_audit_packet(peer, PacketHeader::AUDIT_REQUEST));
        self.audit.take_if(|audit| {
            audit.due_peers = due_peers;
            audit.last_round_time.is_none()
                && audit.due_peers.is_empty()
                && audit.conditions.is_empty()
        });
    }

    /// Returns false if the connection is still being set up.
    fn send_audit_packet(&mut self, peer: Rank, flag: u8) -> bool {
        let last_packet = self.with_send_queue(peer, |send_queue, _| {
            send_queue.queue_flags(flag);
            send_queue.last_packet
        });
        if last_packet == Some(LastPacket::Sent) {
            self.add_condition(peer, Condition::LastPacketSent);
        }
        last_packet.is_some()
            || self.get_connection(peer).is_none_or(|connection| connection.closing.is_some())
    }

    fn add_condition(&mut self, peer: Rank, condition: Condition) {
        let conditions = &mut self.audit.get_or_insert_default().conditions;
        if conditions.iter().all(|entry| (entry.0, entry.1) != (peer, condition)) {
            conditions.push((peer, condition, Instant::now()));
        }
    }

    fn is_condition_true(&mut self, peer: Rank, condition: Condition) -> bool {
        let Some(connection) = self.get_connection(peer) else { return false };
        match condition {
            Condition::Closing => true,
            _ if connection.closing.is_some() => false,
            Condition::LastPacketSent => true,
            Condition::Gap(sequence) => {
                connection.reorder_buffer.iter().any(|packet| packet.header.sequence == sequence)
            }
        }
    }
}
