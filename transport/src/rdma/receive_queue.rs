//! The receive slots: how many there are, and which of them are posted.

use rustix::process::{Resource, getrlimit};

use super::credit::{CreditPool, MAX_INITIAL_WINDOW, MAX_WINDOW};
use super::packet::RESERVED_SLOTS;
use super::pool::{Pool, Rx};
use super::{Device, Limits};
use crate::{Error, ErrorKind, Rank, Result};

/// The maximum size of a shared receive queue.
pub(crate) const MAX_SHARED_RECEIVES: usize = 256;
/// The maximum number of receives on one endpoint of a device without a shared receive queue. It is
/// also the minimum size of a shared one.
pub(crate) const MAX_RECEIVES_PER_PEER: usize = MAX_INITIAL_WINDOW + RESERVED_SLOTS;
/// A shared receive queue takes at most one part in this many of `RLIMIT_MEMLOCK`.
const MEMLOCK_DIVISOR: u64 = 4;
/// As much memory as the queue pairs to the four ranks that monitor this one or that it monitors.
const QUEUE_PAIR_SLOTS: usize = 16;
/// `ReceiveQueue::start` succeeds if this many slots can be pinned.
pub(super) const MIN_START_SLOTS: usize = MAX_RECEIVES_PER_PEER + QUEUE_PAIR_SLOTS;

pub(super) struct ReceiveQueue {
    pub(super) pool: Pool<Rx>,
    mode: Mode,
}

enum Mode {
    /// Any peer's packet takes any slot, and the pool has a fixed size.
    Shared {
        /// The slots that no window needs. They stay unposted, because the device cycles through
        /// all posted slots, and so evicts them from the CPU cache.
        spare_count: usize,
    },
    /// Each endpoint has its own slots. Those of a destroyed endpoint are not reused.
    Dedicated {
        slots_per_peer: usize,
        /// One entry for each receive that is yet to be posted.
        unposted: Vec<Rank>,
    },
}

/// The size of the pool at start-up: the maximum window, and an initial one for each peer.
pub(super) fn count_receive_slots(limits: &Limits, peer_count: usize) -> usize {
    let pins_memory = limits.needs_local_registration || limits.has_hardware_rma;
    let memlock_limit = getrlimit(Resource::Memlock).current.filter(|_| pins_memory);
    let max_len = memlock_limit.map_or(usize::MAX, |limit| (limit / MEMLOCK_DIVISOR) as usize);
    (MAX_WINDOW + peer_count * MAX_INITIAL_WINDOW)
        .min(max_len / limits.max_packet_len)
        .clamp(MAX_RECEIVES_PER_PEER, MAX_SHARED_RECEIVES)
}

impl ReceiveQueue {
    pub(super) fn new() -> Self {
        Self { pool: Pool::new(), mode: Mode::Shared { spare_count: 0 } }
    }

    /// Registers `slot_count` slots, or fewer if locked memory is short. Returns their credits for
    /// `peer_count` peers.
    pub(super) fn start(
        &mut self,
        device: &mut impl Device,
        slot_count: usize,
        peer_count: usize,
    ) -> Result<CreditPool> {
        let Limits { has_shared_receive_queue, max_receives, .. } = device.limits();
        let (mut slot_count, mut headroom) = (slot_count.min(max_receives), Pool::<Rx>::new());
        headroom.grow(device, QUEUE_PAIR_SLOTS)?;
        while let Err(error) = self.pool.grow(device, slot_count) {
            if slot_count <= MAX_RECEIVES_PER_PEER {
                headroom.deregister(device);
                return Err(error);
            }
            slot_count = MAX_RECEIVES_PER_PEER.max(slot_count / 2);
        }
        headroom.deregister(device);
        let credit_pool = CreditPool::new(slot_count, peer_count, has_shared_receive_queue);
        if !has_shared_receive_queue {
            let slots_per_peer = credit_pool.initial_window() + RESERVED_SLOTS;
            self.mode = Mode::Dedicated { slots_per_peer, unposted: Vec::new() };
        }
        self.post_committed_slots(device, &credit_pool);
        Ok(credit_pool)
    }

    /// Ensures that there are slots for `endpoint_count` endpoints, including destroyed ones.
    pub(super) fn reserve_slots(
        &mut self,
        device: &mut impl Device,
        endpoint_count: usize,
    ) -> Result<()> {
        let Mode::Dedicated { slots_per_peer, .. } = self.mode else { return Ok(()) };
        let (slot_count, Limits { name, max_receives, .. }) =
            (endpoint_count * slots_per_peer, device.limits());
        if slot_count > max_receives {
            let message = format_args!(
                "the {name} device has no shared receive queue, and {endpoint_count} peers need {slot_count} receives, which exceeds its limit of {max_receives}; select another transport with FARSIDE_TRANSPORT"
            );
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        match slot_count.saturating_sub(self.pool.len()) {
            0 => Ok(()),
            count => self.pool.grow(device, count),
        }
    }

    /// Call once the endpoint for `peer` is connected.
    pub(super) fn add_endpoint(&mut self, device: &mut impl Device, peer: Rank) {
        if let Mode::Dedicated { slots_per_peer, unposted } = &mut self.mode {
            unposted.extend(std::iter::repeat_n(peer, *slots_per_peer));
        }
        self.post_slots(device);
    }

    pub(super) fn remove_endpoint(&mut self, peer: Rank) {
        if let Mode::Dedicated { unposted, .. } = &mut self.mode {
            unposted.retain(|&owner| owner != peer);
        }
    }

    /// Records that a packet from `peer` has consumed a posted receive.
    #[inline]
    pub(super) fn record_packet(&mut self, peer: Rank) {
        if let Mode::Dedicated { unposted, .. } = &mut self.mode {
            unposted.push(peer);
        }
    }

    /// Call after `credit_pool` has changed.
    pub(super) fn post_committed_slots(
        &mut self,
        device: &mut impl Device,
        credit_pool: &CreditPool,
    ) {
        if let Mode::Shared { spare_count } = &mut self.mode {
            let committed_count = credit_pool.count_committed_slots().max(MAX_RECEIVES_PER_PEER);
            *spare_count = self.pool.len().saturating_sub(committed_count);
        }
        self.post_slots(device);
    }

    /// Posts the receives that are due, until the device rejects one.
    #[inline]
    pub(super) fn post_slots(&mut self, device: &mut impl Device) {
        match &mut self.mode {
            Mode::Shared { spare_count } => {
                while self.pool.free_count() > *spare_count && self.pool.post_slot(device, None) {}
            }
            Mode::Dedicated { unposted, .. } => {
                while unposted.pop_if(|peer| self.pool.post_slot(device, Some(*peer))).is_some() {}
            }
        }
    }

    /// Whether `post_slots` has work.
    pub(super) fn has_unposted_slots(&self) -> bool {
        match &self.mode {
            Mode::Shared { spare_count } => self.pool.free_count() > *spare_count,
            Mode::Dedicated { unposted, .. } => !unposted.is_empty(),
        }
    }
}
