//! Flow control of packets. No I/O.
//!
//! A sender may have one *window* of packets with frames in flight. Every peer has `BASE_WINDOW`,
//! for which the receiver sets aside no slot beyond the first few peers: if more packets arrive
//! than it has slots, the device retries them. So no peer ever waits for another. The rest of a
//! window is a *loan* from the [`CreditPool`], which has a slot for each packet that it lends.
//!
//! Each packet carries the window for the opposite direction. At the receiver:
//!
//! | State of a window | Event | Next state |
//! |---|---|---|
//! | Announced | A packet has `WINDOW_FULL`, and the pool has the slots | Grown, to twice its size |
//! | | The pool lacks slots for another peer, and this one is idle or has four times its window | Shrunk |
//! | Grown | The next packet to the peer, which is due at once | Announced |
//! | Shrunk | A packet has `SHRINK_ACK`, so all later ones obey the new window | Announced; the slots return to the pool |

use super::packet::{PacketHeader, RESERVED_SLOTS};
use crate::Rank;

/// Windows are powers of two.
pub(super) const BASE_WINDOW: usize = 4;
pub(super) const MAX_WINDOW: usize = 128;
pub(super) const MAX_INITIAL_WINDOW: usize = 32;
/// The slots that a peer without a loan can occupy.
const SLOTS_PER_PEER: usize = BASE_WINDOW + RESERVED_SLOTS;
/// A peer is idle once this many packets have arrived since its last one.
const IDLE_PACKET_COUNT: u64 = 256;
/// The pool looks for loans to reclaim at most once in this many packets.
const RECLAIM_INTERVAL: u64 = 32;

/// Both directions of one connection.
pub(super) struct Credits {
    send_window: usize,
    /// The sent packets with frames whose credit has not returned.
    in_flight_count: usize,
    receive_window: usize,
    /// The slots that were reposted for the peer since the last packet to it.
    return_count: usize,
    /// Whether `receive_window` has changed since the last packet to the peer.
    is_window_changed: bool,
    /// While the window is shrunk: by how much.
    reclaimed_count: usize,
    /// `CreditPool::packet_count` at the peer's last packet with frames.
    last_packet_index: u64,
}

/// Divides a fixed number of receive slots among the peers.
#[derive(Default)]
pub(super) struct CreditPool {
    /// The slots that may be lent, and those that are.
    capacity: usize,
    lent_count: usize,
    initial_window: usize,
    /// The peers that have a loan. There are at most `capacity / BASE_WINDOW`.
    borrowers: Vec<Rank>,
    /// The number of connections that were ever opened.
    peer_count: usize,
    /// The packets with frames that have arrived from all peers.
    packet_count: u64,
    next_reclaim_index: u64,
}

impl Credits {
    pub(super) fn send_window(&self) -> usize {
        self.send_window
    }

    pub(super) fn receive_window(&self) -> usize {
        self.receive_window
    }

    /// Returns whether the window has shrunk, which the peer awaits `SHRINK_ACK` for.
    pub(super) fn set_send_window(&mut self, window: usize) -> bool {
        window < std::mem::replace(&mut self.send_window, window)
    }

    #[inline]
    pub(super) fn has_credit(&self) -> bool {
        self.in_flight_count < self.send_window
    }

    #[inline]
    pub(super) fn consume_credit(&mut self) {
        self.in_flight_count += 1;
    }

    #[inline]
    pub(super) fn add_returned_credits(&mut self, count: u8) {
        self.in_flight_count = self.in_flight_count.saturating_sub(count.into());
    }

    /// Records that the slot of one of the peer's packets with frames is posted again.
    #[inline]
    pub(super) fn record_reposted_slot(&mut self) {
        self.return_count += 1;
    }

    /// Whether a packet must be sent even if there is no frame for it.
    #[inline]
    pub(super) fn is_update_due(&self) -> bool {
        2 * self.return_count >= self.receive_window || self.is_window_changed
    }

    /// Returns the header of the next packet, which hands over the credits and the window.
    #[inline]
    pub(super) fn take_header(&mut self, sequence: u16, has_frames: bool) -> PacketHeader {
        self.is_window_changed = false;
        let is_window_full = has_frames && !self.has_credit();
        let flags = if is_window_full { PacketHeader::WINDOW_FULL } else { 0 };
        let credits = std::mem::take(&mut self.return_count) as u8;
        PacketHeader::new(sequence, credits, self.receive_window, flags)
    }

    fn get_loan(&self) -> usize {
        (self.receive_window + self.reclaimed_count).saturating_sub(BASE_WINDOW)
    }
}

impl CreditPool {
    /// For `slot_count` slots and `peer_count` possible peers. Unless the slots are shared, a
    /// posted one cannot move to another peer, so nothing is lent and all windows are constant.
    pub(super) fn new(slot_count: usize, peer_count: usize, is_shared: bool) -> Self {
        let unlent_count = (peer_count * SLOTS_PER_PEER).min(slot_count * 3 / 8);
        let capacity = if is_shared { slot_count - unlent_count } else { 0 };
        let initial_window = (slot_count / peer_count).clamp(BASE_WINDOW, MAX_INITIAL_WINDOW);
        Self { capacity, initial_window: 1 << initial_window.ilog2(), ..Self::default() }
    }

    pub(super) fn initial_window(&self) -> usize {
        self.initial_window
    }

    pub(super) fn peer_count(&self) -> usize {
        self.peer_count
    }

    /// The number of packets that the peers can have in flight together.
    pub(super) fn count_committed_slots(&self) -> usize {
        self.peer_count * SLOTS_PER_PEER + self.lent_count
    }

    /// Returns the credits of a new connection. It cannot send before `Credits::set_send_window`.
    pub(super) fn add_peer(&mut self, peer: Rank) -> Credits {
        self.peer_count += 1;
        let mut window = self.initial_window;
        if self.capacity > 0 {
            window = window.min(1 << (BASE_WINDOW + self.capacity - self.lent_count).ilog2());
            self.lent_count += window - BASE_WINDOW;
            self.borrowers.extend((window > BASE_WINDOW).then_some(peer));
        }
        Credits {
            send_window: 0,
            in_flight_count: 0,
            receive_window: window,
            return_count: 0,
            is_window_changed: false,
            reclaimed_count: 0,
            last_packet_index: self.packet_count,
        }
    }

    pub(super) fn remove_peer(&mut self, peer: Rank, credits: &Credits) {
        if self.remove_borrower(peer) {
            self.lent_count -= credits.get_loan();
        }
    }

    fn remove_borrower(&mut self, peer: Rank) -> bool {
        let index = self.borrowers.iter().position(|&borrower| borrower == peer);
        index.map(|index| self.borrowers.swap_remove(index)).is_some()
    }

    /// Records the arrival of a packet with frames.
    #[inline]
    pub(super) fn record_packet(&mut self, credits: &mut Credits) {
        self.packet_count += 1;
        credits.last_packet_index = self.packet_count;
    }

    /// Handles `WINDOW_FULL`: doubles the window of `peer`, up to an equal share of the pool. If
    /// it cannot, returns the peers to pass to `reclaim_loan`.
    pub(super) fn grow_window(&mut self, peer: Rank, credits: &mut Credits) -> Vec<Rank> {
        let (window, loan) = (credits.receive_window, credits.get_loan());
        if self.capacity == 0 || window == MAX_WINDOW || credits.reclaimed_count > 0 {
            return Vec::new();
        }
        let share = self.capacity / (self.borrowers.len() + usize::from(loan == 0));
        if loan + window <= share && self.lent_count + window <= self.capacity {
            self.lent_count += window;
            self.borrowers.extend((loan == 0).then_some(peer));
            (credits.receive_window, credits.is_window_changed) = (2 * window, true);
        } else if self.packet_count >= self.next_reclaim_index {
            self.next_reclaim_index = self.packet_count + RECLAIM_INTERVAL;
            return self.borrowers.clone();
        }
        Vec::new()
    }

    /// Shrinks a borrower's window, if a peer whose `full_window` cannot grow needs the slots more.
    pub(super) fn reclaim_loan(&self, credits: &mut Credits, full_window: usize) {
        // The peer acknowledges only a window that is smaller than the last one that it has seen.
        if credits.is_window_changed || credits.reclaimed_count > 0 {
            return;
        }
        let window = match credits.receive_window {
            _ if self.packet_count - credits.last_packet_index >= IDLE_PACKET_COUNT => BASE_WINDOW,
            window if window >= 4 * full_window => window / 2,
            _ => return,
        };
        credits.reclaimed_count = credits.receive_window - window;
        (credits.receive_window, credits.is_window_changed) = (window, true);
    }

    /// Handles `SHRINK_ACK`.
    pub(super) fn finish_reclaim(&mut self, peer: Rank, credits: &mut Credits) {
        self.lent_count -= std::mem::take(&mut credits.reclaimed_count);
        if credits.get_loan() == 0 {
            self.remove_borrower(peer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLOT_COUNT: usize = 256;

    /// One receiver. For each peer it has the receiver's credits, and then the sender's.
    struct Model {
        pool: CreditPool,
        peers: Vec<[Credits; 2]>,
    }

    impl Model {
        fn new(peer_count: usize) -> Self {
            let mut pool = CreditPool::new(SLOT_COUNT, peer_count, true);
            let connect = |rank| {
                let (receiver, mut sender) = (
                    pool.add_peer(rank),
                    CreditPool::new(SLOT_COUNT, peer_count, false).add_peer(rank),
                );
                sender.set_send_window(receiver.receive_window());
                [receiver, sender]
            };
            let peers = Rank::iter_all(peer_count).map(connect).collect();
            Self { pool, peers }
        }

        /// Each of `senders` uses all its credits, and the receiver reads the packets. All peers
        /// but `stopped` then read the receiver's update.
        fn run_rounds(&mut self, count: usize, senders: &[usize], stopped: Option<usize>) {
            for _ in 0..count {
                senders.iter().for_each(|&index| self.send_window(index));
                for (index, [receiver, sender]) in self.peers.iter_mut().enumerate() {
                    if Some(index) != stopped && receiver.is_update_due() {
                        let header = receiver.take_header(0, false);
                        sender.add_returned_credits(header.credits);
                        if sender.set_send_window(header.get_window()) {
                            self.pool.finish_reclaim(Rank(index as u32), receiver);
                        }
                    }
                }
                let loans = self.peers.iter().map(|[_, sender]| sender.send_window - BASE_WINDOW);
                assert!(loans.sum::<usize>() <= self.pool.lent_count);
                assert!(self.pool.lent_count <= self.pool.capacity);
            }
        }

        fn send_window(&mut self, index: usize) {
            assert!(self.peers[index][1].has_credit(), "peer {index} is starved");
            while let [receiver, sender] = &mut self.peers[index]
                && sender.has_credit()
            {
                sender.consume_credit();
                self.pool.record_packet(receiver);
                receiver.record_reposted_slot();
                if sender.take_header(0, true).has_flag(PacketHeader::WINDOW_FULL) {
                    let window = receiver.receive_window();
                    for borrower in self.pool.grow_window(Rank(index as u32), receiver) {
                        self.pool.reclaim_loan(&mut self.peers[borrower.index()][0], window);
                    }
                }
            }
        }

        fn get_window(&self, index: usize) -> usize {
            self.peers[index][1].send_window()
        }
    }

    #[test]
    fn busy_peer_gets_the_maximum_window_after_all_peers_were_active() {
        for peer_count in [1, 8, 1000] {
            let (mut model, all): (_, Vec<_>) = (Model::new(peer_count), (0..peer_count).collect());
            model.run_rounds(5, &all, None);
            model.run_rounds(100, &[peer_count - 1], None);
            assert_eq!(model.get_window(peer_count - 1), MAX_WINDOW, "{peer_count} peers");
        }
    }

    #[test]
    fn busy_peers_converge_to_equal_windows() {
        let mut model = Model::new(100);
        model.run_rounds(10, &[0], None);
        model.run_rounds(20, &[0, 1], None);
        assert_eq!([0, 1].map(|index| model.get_window(index)), [64; 2]);
        model.run_rounds(20, &[0, 1, 2, 3], None);
        assert!((0..4).all(|index| (16..=64).contains(&model.get_window(index))));
    }

    #[test]
    fn stopped_borrower_blocks_no_peer_and_releases_its_slots_on_removal() {
        let mut model = Model::new(100);
        model.run_rounds(10, &[0], None);
        model.run_rounds(100, &[1], Some(0));
        assert_eq!([0, 1].map(|index| model.get_window(index)), [MAX_WINDOW, 32]);
        model.pool.remove_peer(Rank(0), &model.peers[0][0]);
        model.peers[0][1].set_send_window(BASE_WINDOW);
        model.run_rounds(5, &[1], Some(0));
        assert_eq!(model.get_window(1), MAX_WINDOW);
    }

    #[test]
    fn window_is_constant_without_shared_slots() {
        for (peer_count, expected) in [(1, 32), (10, 16), (1000, 4)] {
            let mut pool = CreditPool::new(SLOT_COUNT, peer_count, false);
            let mut credits = pool.add_peer(Rank(1));
            assert!(pool.grow_window(Rank(1), &mut credits).is_empty());
            assert_eq!((credits.receive_window(), credits.is_update_due()), (expected, false));
            pool.remove_peer(Rank(1), &credits);
        }
    }
}
