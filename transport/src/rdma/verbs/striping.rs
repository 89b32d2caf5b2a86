//! The second rail, which carries the second half of large RDMA reads and writes.
//!
//! A region's keys for the second rail are the high 32 bits of its `lkey` and of `remote.key[0]`, or
//! zero. The first large request that has both starts to connect the rail to its peer, by messages
//! on the first rail. Until the link is `Active`, whole requests use the first rail.
//!
//! | `LinkState` | Meaning | Next |
//! |---|---|---|
//! | None | No queue pair | `Created`, by a large request or the peer's `address` |
//! | `Created` | `address` was sent | `Connected`, by the peer's `address` |
//! | `Connected` | `ready` was sent | `Probing`, by the peer's `ready` |
//! | `Probing` | A one-byte read tests the path | `Active`, when it completes |
//! | `Active` | Requests are split | |
//! | `Closed` | After any error, or the peer's `close`. The queue pair is destroyed, and `close` was sent. | |
//!
//! Closing reposts the incomplete halves on the first rail; both buffers stay valid until the
//! request is reported. Writes wait for the peer's `close`: while its queue pair exists, a delayed
//! packet of the old write could overwrite newer data.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use farside_core::log;
use rustc_hash::FxHashMap;

use super::adapter::{Adapter, is_on_demand};
use super::path::EndpointAddress;
use super::rail::{PROBE_FLAG, Rail};
use crate::rdma::{Completion, MemoryRegion, Opcode, RegionAccess, WorkRequest, get_memlock_limit};
use crate::{Error, ErrorKind, Rank, RankContext, RemoteKey, Result, Span};

/// At 200 Gb/s, splitting this length saves 5 µs, which is well above the cost of a second request.
pub(super) const MIN_STRIPED_LEN: usize = 256 << 10;
/// The first half is a multiple of the largest MTU.
const SPLIT_ALIGNMENT: usize = 4096;
/// The port's `max_qp` also serves the first rails of other ranks, which have no alternative.
const MAX_LINKS: usize = 64;
/// Connecting to an unreachable RoCE address blocks for a second, so no further link is created
/// once this many more have failed than succeeded.
const MAX_EXCESS_FAILURES: usize = 2;
/// The kernel counts a page against `RLIMIT_MEMLOCK` once for each registration. This rail takes at
/// most one part in this many, which leaves the rest for the registrations that are required.
const MEMLOCK_DIVISOR: usize = 4;

#[derive(Clone, Copy, PartialEq)]
enum LinkState {
    Created,
    /// Holds the key of the byte to read at the peer.
    Connected(RemoteKey),
    Probing,
    Active,
    Closed,
}

/// A request that was split. Both halves have its `wr_id`.
struct Stripe {
    peer: Rank,
    incomplete_halves: u8,
    /// The second half with the keys of the first rail, until the second has completed it or it is reposted.
    second_half: Option<WorkRequest>,
}

pub(super) struct SecondRail {
    pub(super) rail: Rail,
    links: FxHashMap<Rank, LinkState>,
    /// How many links have become `Active`, and how many have failed before that.
    success_count: usize,
    failure_count: usize,
    /// The id and pinned length of each region of this rail, by the id on the first. `None` if the
    /// registration failed.
    regions: FxHashMap<usize, Option<(usize, usize)>>,
    /// How many more bytes this rail may pin.
    available_len: usize,
    stripes: FxHashMap<u32, Stripe>,
    /// Second halves that the first rail has not accepted yet.
    reposts: Vec<(Rank, WorkRequest)>,
    /// Messages for `handle_message` at a peer, which the next `poll` reports.
    messages: Vec<(Rank, String)>,
    /// The buffer for this rail's completions.
    completions: VecDeque<Completion>,
    /// Whether the device has had a fatal error.
    pub(super) has_failed: bool,
    context: Arc<RankContext>,
}

/// Whether `request` is large, and both of its buffers are registered on a second rail.
#[inline]
pub(super) fn can_split(request: &WorkRequest) -> bool {
    request.local.len() >= MIN_STRIPED_LEN
        && request.lkey >> 32 != 0
        && request.remote.key[0] >> 32 != 0
}

impl SecondRail {
    pub(super) fn new(adapter: Adapter, context: &Arc<RankContext>) -> Self {
        Self {
            rail: Rail::new(adapter, context.size),
            links: FxHashMap::default(),
            success_count: 0,
            failure_count: 0,
            regions: FxHashMap::default(),
            available_len: get_memlock_limit().map_or(usize::MAX, |limit| limit / MEMLOCK_DIVISOR),
            stripes: FxHashMap::default(),
            reposts: Vec::new(),
            messages: Vec::new(),
            completions: VecDeque::new(),
            has_failed: false,
            context: Arc::clone(context),
        }
    }

    /// Adds this rail's keys to `region`, a registration of `span`. It tries once for each region.
    pub(super) fn extend_region(
        &mut self,
        region: &mut MemoryRegion,
        span: Span,
        access: RegionAccess,
    ) {
        let pinned_len = if is_on_demand(access) { 0 } else { span.len() };
        if pinned_len > self.available_len || self.regions.contains_key(&region.id) {
            return;
        }
        let adapter = &mut self.rail.adapter;
        let is_supported = !is_on_demand(access) || adapter.has_on_demand_paging;
        let second = (is_supported && !self.has_failed)
            .then(|| adapter.register(span, access).ok())
            .flatten();
        self.regions.insert(region.id, second.map(|second| (second.id, pinned_len)));
        if let Some(second) = second {
            self.available_len -= pinned_len;
            region.lkey |= second.lkey << 32;
            region.remote.key[0] |= second.remote.key[0] << 32;
        }
    }

    pub(super) fn deregister(&mut self, first_region_id: usize) {
        if let Some(Some((id, pinned_len))) = self.regions.remove(&first_region_id) {
            self.available_len += pinned_len;
            self.rail.adapter.deregister(id);
        }
    }

    /// Posts a prefix of `requests`, the large ones on both rails, and returns its length.
    ///
    /// # Safety
    /// As for [`Device::post`](crate::rdma::Device::post).
    #[inline(never)]
    pub(super) unsafe fn post(
        &mut self,
        first_rail: &mut Rail,
        peer: Rank,
        requests: &[WorkRequest],
    ) -> Result<usize> {
        for (index, &request) in requests.iter().enumerate() {
            // SAFETY: the caller keeps the buffer valid until the request is reported.
            if !unsafe { self.post_request(first_rail, peer, request) }? {
                return Ok(index);
            }
        }
        Ok(requests.len())
    }

    /// Returns whether `request` was accepted.
    ///
    /// # Safety
    /// The buffer of `request` must stay valid until it is reported.
    unsafe fn post_request(
        &mut self,
        first_rail: &mut Rail,
        peer: Rank,
        request: WorkRequest,
    ) -> Result<bool> {
        if !(can_split(&request) && self.prepare_link(peer)) {
            // SAFETY: the caller keeps the buffer valid until the request is reported.
            return Ok(unsafe { first_rail.post(peer, &[request]) }? == 1);
        }
        let first_len = (request.local.len() / 2).next_multiple_of(SPLIT_ALIGNMENT);
        let (head, tail) = request.local.split(first_len);
        // SAFETY: the request is reported only once both halves have completed.
        if unsafe { first_rail.post(peer, &[WorkRequest { local: head, ..request }]) }? == 0 {
            return Ok(false);
        }
        let half = WorkRequest { local: tail, remote: request.remote.offset(first_len), ..request };
        let mut rekeyed = half;
        rekeyed.lkey >>= 32;
        rekeyed.remote.key[0] >>= 32;
        // SAFETY: as for the first half. After an error, the queue pair is destroyed below.
        let result = unsafe { self.rail.post(peer, &[rekeyed]) };
        let is_queue_full = matches!(result, Ok(0));
        self.reposts.extend(is_queue_full.then_some((peer, half)));
        let second_half = (!is_queue_full).then_some(half);
        self.stripes.insert(request.wr_id, Stripe { peer, incomplete_halves: 2, second_half });
        if let Err(error) = result {
            self.fail_link(peer, &error);
        }
        Ok(true)
    }

    /// Starts to connect to `peer`, if necessary. Returns whether the link is `Active`.
    fn prepare_link(&mut self, peer: Rank) -> bool {
        if self.accepts_new_links()
            && let Err(error) = self.create_link(peer)
        {
            self.fail_link(peer, &error);
        }
        self.links.get(&peer) == Some(&LinkState::Active)
    }

    fn accepts_new_links(&self) -> bool {
        !self.has_failed
            && self.rail.count_queue_pairs() < MAX_LINKS
            && self.failure_count < self.success_count + MAX_EXCESS_FAILURES
    }

    /// Creates the queue pair for `peer` and sends its address, unless the link has a state.
    fn create_link(&mut self, peer: Rank) -> Result<()> {
        if let Entry::Vacant(entry) = self.links.entry(peer) {
            entry.insert(LinkState::Created);
            let endpoint = self.rail.create_endpoint(peer)?;
            let RemoteKey { address, key: [rkey, _] } = self.rail.adapter.get_scratch_key();
            self.messages.push((peer, format!("address {address} {rkey} {endpoint}")));
        }
        Ok(())
    }

    /// Handles a message that `poll` has reported at `peer`.
    pub(super) fn handle_message(&mut self, peer: Rank, message: &[u8]) {
        if let Err(error) = self.advance_link(peer, &String::from_utf8_lossy(message)) {
            self.fail_link(peer, &error);
        }
    }

    fn advance_link(&mut self, peer: Rank, message: &str) -> Result<()> {
        let create_error =
            || Error::new(ErrorKind::Protocol, format_args!("unexpected rail message {message:?}"));
        let fields: Vec<_> = message.splitn(4, ' ').collect();
        match (&fields[..], self.links.get(&peer).copied()) {
            (["close"], _) => {
                self.close_link(peer);
                self.repost_halves(peer, Opcode::Write);
            }
            (_, Some(LinkState::Closed)) => {}
            (["address", ..], None) if !self.accepts_new_links() => self.close_link(peer),
            (["address", address, rkey, endpoint], None | Some(LinkState::Created)) => {
                let (Ok(address), Ok(rkey)) = (address.parse(), rkey.parse()) else {
                    return Err(create_error());
                };
                self.create_link(peer)?;
                self.rail.connect_endpoint(peer, &EndpointAddress::parse(endpoint)?)?;
                let scratch_key = RemoteKey { address, key: [rkey, 0] };
                self.links.insert(peer, LinkState::Connected(scratch_key));
                self.messages.push((peer, "ready".into()));
            }
            (["ready"], Some(LinkState::Connected(scratch_key))) => {
                self.links.insert(peer, LinkState::Probing);
                self.rail.post_probe(peer, scratch_key)?;
            }
            _ => return Err(create_error()),
        }
        Ok(())
    }

    #[cold]
    fn fail_link(&mut self, peer: Rank, error: &Error) {
        let state = self.links.get(&peer).copied();
        if state != Some(LinkState::Closed) {
            let port = &self.rail.adapter.port;
            log!(self.context, INFO, "transfers with {peer} do not use {port}: {error}");
            self.failure_count += usize::from(state != Some(LinkState::Active));
            self.close_link(peer);
        }
    }

    fn close_link(&mut self, peer: Rank) {
        if self.links.insert(peer, LinkState::Closed) != Some(LinkState::Closed) {
            self.rail.destroy_endpoint(peer);
            self.messages.push((peer, "close".into()));
            self.repost_halves(peer, Opcode::Read);
        }
    }

    /// Moves the incomplete second halves with `opcode` to the first rail.
    fn repost_halves(&mut self, peer: Rank, opcode: Opcode) {
        for stripe in self.stripes.values_mut().filter(|stripe| stripe.peer == peer) {
            let half = stripe.second_half.take_if(|half| half.opcode == opcode);
            self.reposts.extend(half.map(|half| (peer, half)));
        }
    }

    /// Destroys the queue pair for `peer`, and forgets its requests.
    pub(super) fn destroy_endpoint(&mut self, peer: Rank) {
        self.links.remove(&peer);
        self.rail.destroy_endpoint(peer);
        self.stripes.retain(|_, stripe| stripe.peer != peer);
        self.reposts.retain(|(other, _)| *other != peer);
        self.messages.retain(|(other, _)| *other != peer);
    }

    /// Whether `poll` has nothing to do but poll the first rail.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.stripes.is_empty() && self.messages.is_empty() && self.rail.is_idle()
    }

    /// Polls both rails. Returns whether both completion queues are now empty.
    #[inline(never)]
    pub(super) fn poll(
        &mut self,
        first_rail: &mut Rail,
        completions: &mut VecDeque<Completion>,
    ) -> bool {
        let is_second_empty = self.rail.is_idle() || self.rail.poll(&mut self.completions);
        while let Some(completion) = self.completions.pop_front() {
            self.handle_completion(completion, completions);
        }
        let messages = self.messages.drain(..);
        completions.extend(messages.map(|(peer, text)| Completion::Message(peer, text.into())));

        let is_first_empty = first_rail.poll(&mut self.completions);
        while let Some(completion) = self.completions.pop_front() {
            if !matches!(completion, Completion::Done(wr_id) if !self.complete_half(wr_id)) {
                completions.push_back(completion);
            }
        }
        self.reposts.retain(|&(peer, half)| {
            // SAFETY: the request is not reported, so its buffer is valid, until `half` completes.
            let result = unsafe { first_rail.post(peer, &[half]) };
            let is_queue_full = matches!(result, Ok(0));
            completions.extend(result.err().map(|error| Completion::Error(Some(peer), error)));
            is_queue_full
        });
        is_first_empty && is_second_empty
    }

    /// Handles a completion of this rail.
    fn handle_completion(&mut self, completion: Completion, output: &mut VecDeque<Completion>) {
        match completion {
            Completion::Done(wr_id) if wr_id & PROBE_FLAG != 0 => {
                let state = self.links.get_mut(&Rank(wr_id & !PROBE_FLAG));
                if let Some(state @ LinkState::Probing) = state {
                    *state = LinkState::Active;
                    self.success_count += 1;
                }
            }
            Completion::Done(wr_id) => {
                // An earlier error in the same batch may have reposted the half.
                let half = self.stripes.get_mut(&wr_id).and_then(|entry| entry.second_half.take());
                if half.is_some() && self.complete_half(wr_id) {
                    output.push_back(completion);
                }
            }
            Completion::Error(Some(peer), error) => self.fail_link(peer, &error),
            Completion::Error(None, error) => {
                self.has_failed = true;
                for peer in self.links.keys().copied().collect::<Vec<_>>() {
                    self.fail_link(peer, &error);
                }
            }
            _ => unreachable!("the second rail has no receives, and `Rail` sends no messages"),
        }
    }

    /// Counts a completion with `wr_id`. Returns whether the whole request has now completed.
    fn complete_half(&mut self, wr_id: u32) -> bool {
        let Entry::Occupied(mut entry) = self.stripes.entry(wr_id) else { return true };
        entry.get_mut().incomplete_halves -= 1;
        let is_complete = entry.get().incomplete_halves == 0;
        if is_complete {
            entry.remove();
        }
        is_complete
    }
}
