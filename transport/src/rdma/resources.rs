//! The device, and the resources that all connections share.

use std::time::{Duration, Instant};

use slab::Slab;

use super::credit::{CreditPool, MAX_WINDOW};
use super::mr_cache::MrCache;
use super::packet;
use super::pool::{Pool, Slot, Tx};
use super::receive_queue::{MIN_START_SLOTS, ReceiveQueue, count_receive_slots};
use super::rma::{Fragment, Transfer};
use super::{Device, Limits, RdmaSettings};
use crate::{ErrorKind, Rank, RankContext, Result};

/// The number of send slots that are registered at a time.
const SLOTS_PER_BLOCK: usize = 32;
/// A peer may hold this many send slots for each one that is free, so it cannot starve the others.
const HELD_SLOTS_PER_FREE_SLOT: usize = 4;
/// The send pool grows beyond this only after it has been empty for `STALL_TIME`, which means that
/// stopped peers hold its slots.
const MAX_SEND_SLOTS: usize = MAX_WINDOW + MAX_WINDOW / HELD_SLOTS_PER_FREE_SLOT;
const STALL_TIME: Duration = Duration::from_millis(50);
const GROWTH_RETRY_POLLS: u64 = 4096;

pub(super) struct DeviceResources<D> {
    /// Declared first, so that it is dropped before the memory that it may access.
    pub(super) device: D,
    pub(super) limits: Limits,
    pub(super) mr_cache: MrCache,
    pub(super) send_pool: Pool<Tx>,
    pub(super) receive_queue: ReceiveQueue,
    pub(super) credit_pool: CreditPool,
    /// After `send_pool` failed to grow: the `poll_count` at which to retry.
    next_growth_poll: u64,
    /// Since when `send_pool` has been empty at its maximum size.
    exhaustion_time: Option<Instant>,
    /// Whether `take_send_slot` has found `send_pool` empty since the last `take_needs_polling`.
    was_send_pool_empty: bool,
    /// The incomplete work requests, by `wr_id`.
    pub(super) in_flight: Slab<InFlightWork>,
    pub(super) transfers: Slab<Transfer>,
    pub(super) poll_count: u64,
}

pub(super) struct InFlightWork {
    pub(super) peer: Rank,
    /// The packet or bounce buffer, which the device may access until the request completes.
    pub(super) slot: Option<Slot<Tx>>,
    /// Set for an RDMA read or write, until its peer is removed.
    pub(super) fragment: Option<Fragment>,
}

impl<D: Device> DeviceResources<D> {
    /// Fails unless the device can pin all that `start` and the first connections need. Another
    /// transport can still be selected now, whereas a failure of `start` is fatal.
    pub(super) fn new(
        mut device: D,
        context: &RankContext,
        settings: &RdmaSettings,
    ) -> Result<Self> {
        let (limits, mut trial_pool) = (device.limits(), Pool::<Tx>::new());
        trial_pool.grow(&mut device, SLOTS_PER_BLOCK + MIN_START_SLOTS)?;
        trial_pool.deregister(&mut device);
        Ok(Self {
            limits,
            device,
            mr_cache: MrCache::new(&context.arena, settings.cache_mib)?,
            send_pool: Pool::new(),
            receive_queue: ReceiveQueue::new(),
            credit_pool: CreditPool::default(),
            next_growth_poll: 0,
            exhaustion_time: None,
            was_send_pool_empty: false,
            in_flight: Slab::new(),
            transfers: Slab::new(),
            poll_count: 0,
        })
    }

    /// `addresses` are the distinct device addresses of the `peer_count` peers.
    pub(super) fn start(&mut self, addresses: &[&str], peer_count: usize) -> Result<()> {
        let slot_count = count_receive_slots(&self.limits, peer_count);
        self.device.start(addresses, slot_count)?;
        self.limits = self.device.limits();
        self.send_pool.grow(&mut self.device, SLOTS_PER_BLOCK)?;
        self.credit_pool = self.receive_queue.start(&mut self.device, slot_count, peer_count)?;
        Ok(())
    }

    /// [`Device::create_endpoint`], with the receive slots that the endpoint needs.
    pub(super) fn create_endpoint(&mut self, peer: Rank) -> Result<String> {
        self.retry_after_eviction(|Self { receive_queue, device, credit_pool, .. }| {
            receive_queue.reserve_slots(device, credit_pool.peer_count() + 1)?;
            device.create_endpoint(peer)
        })
    }

    /// Runs `allocate`, and again if it lacked locked memory that idle registrations were holding.
    fn retry_after_eviction<T>(&mut self, allocate: impl Fn(&mut Self) -> Result<T>) -> Result<T> {
        allocate(self).or_else(|error| {
            let may_succeed = error.kind() == ErrorKind::OutOfMemory
                && self.mr_cache.evict_idle(&mut self.device);
            if may_succeed { allocate(self) } else { Err(error) }
        })
    }

    /// Call after `credit_pool` has changed.
    pub(super) fn post_committed_receives(&mut self) {
        self.receive_queue.post_committed_slots(&mut self.device, &self.credit_pool);
    }

    #[inline]
    pub(super) fn post_receives(&mut self) {
        self.receive_queue.post_slots(&mut self.device);
    }

    /// Whether a receive or a send waits for a retry that no completion may trigger.
    pub(super) fn take_needs_polling(&mut self) -> bool {
        std::mem::take(&mut self.was_send_pool_empty) || self.receive_queue.has_unposted_slots()
    }

    /// The length of a packet with no frames.
    #[inline]
    pub(super) fn get_packet_header_len(&self) -> usize {
        packet::get_header_len(!self.limits.reports_sender)
    }

    /// Takes a free send slot, for a peer that already holds `held_count`.
    #[inline]
    pub(super) fn take_send_slot(&mut self, held_count: usize) -> Option<Slot<Tx>> {
        if held_count >= HELD_SLOTS_PER_FREE_SLOT * self.send_pool.free_count()
            && !self.try_grow_send_pool()
        {
            return None;
        }
        self.exhaustion_time = None;
        self.send_pool.take_slot()
    }

    #[cold]
    fn try_grow_send_pool(&mut self) -> bool {
        let is_empty = self.send_pool.free_count() == 0;
        self.was_send_pool_empty |= is_empty;
        let may_grow = self.send_pool.len() < MAX_SEND_SLOTS
            || is_empty
                && self.exhaustion_time.get_or_insert_with(Instant::now).elapsed() >= STALL_TIME;
        if !may_grow || self.poll_count < self.next_growth_poll {
            return false;
        }
        let grow =
            |Self { send_pool, device, .. }: &mut Self| send_pool.grow(device, SLOTS_PER_BLOCK);
        let has_grown = self.retry_after_eviction(grow).is_ok();
        if !has_grown {
            self.next_growth_poll = self.poll_count + GROWTH_RETRY_POLLS;
        }
        has_grown
    }

    /// Removes a work request and frees its slot. If the request is a fragment, returns the key of
    /// its transfer; with `has_succeeded`, a read's bounce buffer is first copied to its
    /// destination.
    #[inline]
    pub(super) fn retire_work(&mut self, wr_id: u32, has_succeeded: bool) -> Option<usize> {
        let InFlightWork { slot, mut fragment, .. } = self.in_flight.remove(wr_id as usize);
        if let Some(slot) = slot {
            if has_succeeded
                && let Some(Fragment { bounce_destination: Some(destination), .. }) = &mut fragment
            {
                let len = destination.len();
                destination.copy_from(&self.send_pool.get_bytes(&slot)[..len]);
            }
            self.send_pool.release(slot);
        }
        Some(self.retire_fragment(fragment?))
    }

    /// Releases everything that was posted for `peer`. Requests that the device may still execute
    /// stay in `in_flight`.
    pub(super) fn remove_peer(&mut self, peer: Rank) {
        self.device.destroy_endpoint(peer);
        self.receive_queue.remove_endpoint(peer);
        self.in_flight.retain(|_, work| {
            let is_cancelled = work.peer == peer && self.limits.close_cancels_work;
            if let Some(slot) = work.slot.take_if(|_| is_cancelled) {
                self.send_pool.release(slot);
            }
            work.fragment.take_if(|_| work.peer == peer);
            !is_cancelled
        });
        let transfers = self.transfers.iter().filter(|(_, transfer)| transfer.peer == peer);
        for key in transfers.map(|(key, _)| key).collect::<Vec<_>>() {
            self.abandon_transfer(key);
        }
    }
}
