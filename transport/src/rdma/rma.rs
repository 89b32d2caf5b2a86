//! Gets and puts, split into RDMA reads and writes of at most `Limits::max_rma_len` bytes.
//!
//! A transfer uses the caller's buffer directly if the cache has a registration for it, or it needs
//! none. Otherwise a large buffer is registered one fragment at a time, and send slots serve as
//! bounce buffers for a small one.

use super::resources::{DeviceResources, InFlightWork};
use super::tx::SendQueue;
use super::{Device, MemoryRegion, Opcode, RegionAccess, WorkRequest};
use crate::{
    DestinationBuffer, MAX_REGISTERED_FRAGMENTS, REGISTRATION_FRAGMENT_LEN, Rank, RemoteKey,
    RmaStatus, SourceBuffer, Span, WorkId,
};

/// The maximum number of RDMA reads and writes in flight on one connection.
const MAX_PENDING_FRAGMENTS: usize = 64;
/// During a burst, work requests are posted in chains of this length.
const MAX_CHAIN_LEN: usize = 16;
/// Below this length, a copy is cheaper than registering library memory or validating a heap buffer.
const SMALL_TRANSFER_LEN: usize = 4 << 10;

/// The local buffer of a put or a get, which is valid until the transfer completes.
pub(super) enum LocalBuffer {
    Source(SourceBuffer<'static>),
    Destination(DestinationBuffer<'static>),
}

/// One RDMA read or write of a transfer.
pub(super) struct Fragment {
    transfer_key: usize,
    /// The registration of this fragment alone.
    region_id: Option<usize>,
    /// For a read through a bounce buffer: where the data is copied on completion.
    pub(super) bounce_destination: Option<DestinationBuffer<'static>>,
}

/// One get or put.
pub(super) struct Transfer {
    pub(super) peer: Rank,
    work_id: WorkId,
    local: Span,
    copy_mode: CopyMode,
    /// The local bytes for which no fragment is queued yet. `remote` advances with it.
    remaining: LocalBuffer,
    remote: RemoteKey,
    /// The number of fragments that are queued or posted, and not complete.
    pending_fragments: usize,
    /// The region ids and spans of the pending fragments that have their own registration.
    fragment_registrations: Vec<(usize, Span)>,
}

#[derive(Clone, Copy)]
enum CopyMode {
    Inline,
    Unregistered,
    Registered(MemoryRegion),
    RegisteredFragments,
    BounceBuffer,
}

impl LocalBuffer {
    pub(super) fn as_span(&self) -> Span {
        match self {
            Self::Source(source) => source.as_span(),
            Self::Destination(destination) => destination.as_span(),
        }
    }

    fn get_opcode(&self) -> Opcode {
        match self {
            Self::Source(_) => Opcode::Write,
            Self::Destination(_) => Opcode::Read,
        }
    }

    fn get_access(&self) -> RegionAccess {
        match self {
            Self::Source(_) => RegionAccess::ReadOnly,
            Self::Destination(_) => RegionAccess::Local,
        }
    }

    /// Removes and returns up to `len` bytes from the start.
    fn take_prefix(&mut self, len: usize) -> Self {
        match self {
            Self::Source(source) => {
                let prefix;
                (prefix, *source) = source.split_at(len);
                Self::Source(prefix)
            }
            Self::Destination(destination) => {
                let prefix;
                (prefix, *destination) =
                    std::mem::replace(destination, DestinationBuffer::EMPTY).split_at(len);
                Self::Destination(prefix)
            }
        }
    }
}

impl<D: Device> DeviceResources<D> {
    fn select_copy_mode(&mut self, buffer: &LocalBuffer) -> CopyMode {
        let (span, access) = (buffer.as_span(), buffer.get_access());
        if buffer.get_opcode() == Opcode::Write && span.len() <= self.limits.max_inline_write {
            return CopyMode::Inline;
        }
        if !self.limits.needs_local_registration {
            return CopyMode::Unregistered;
        }
        let registration = match span.len() {
            ..SMALL_TRANSFER_LEN => self.mr_cache.acquire_existing(&mut self.device, span, access),
            _ => self.mr_cache.acquire(&mut self.device, &self.limits, span, access),
        };
        match registration {
            Some(registration) => CopyMode::Registered(registration.region),
            None if span.len() > REGISTRATION_FRAGMENT_LEN => CopyMode::RegisteredFragments,
            None => CopyMode::BounceBuffer,
        }
    }

    /// Registers the next `max_len` bytes of a transfer. `None` means that it must wait for a
    /// pending fragment, or has changed to bounce buffers.
    fn register_fragment(&mut self, transfer_key: usize, max_len: usize) -> Option<MemoryRegion> {
        let transfer = &mut self.transfers[transfer_key];
        if transfer.pending_fragments >= MAX_REGISTERED_FRAGMENTS {
            return None;
        }
        let span = transfer.remaining.as_span().split(max_len).0;
        let access = transfer.remaining.get_access();
        let registration =
            self.mr_cache.acquire_unshared(&mut self.device, &self.limits, span, access);
        match registration {
            Some(registration) => {
                transfer.fragment_registrations.push((registration.region.id, span))
            }
            None if transfer.pending_fragments == 0 => transfer.copy_mode = CopyMode::BounceBuffer,
            None => {}
        }
        Some(registration?.region)
    }

    /// Records that the device no longer accesses `fragment`, and returns the key of its transfer.
    #[inline]
    pub(super) fn retire_fragment(&mut self, fragment: Fragment) -> usize {
        let transfer = &mut self.transfers[fragment.transfer_key];
        transfer.pending_fragments -= 1;
        if let Some(region_id) = fragment.region_id {
            let registrations = &mut transfer.fragment_registrations;
            for (id, span) in registrations.extract_if(.., |(id, _)| *id == region_id) {
                self.mr_cache.release(&mut self.device, id, span);
            }
        }
        fragment.transfer_key
    }

    /// If all fragments of the transfer have completed, removes it and returns its `WorkId`.
    pub(super) fn remove_transfer_if_complete(&mut self, transfer_key: usize) -> Option<WorkId> {
        let transfer = &self.transfers[transfer_key];
        (transfer.pending_fragments == 0 && transfer.remaining.as_span().is_empty())
            .then(|| self.remove_transfer(transfer_key))
    }

    /// Drops an incomplete transfer. Unless `Limits::close_cancels_work` is set, the device may
    /// still use its registrations, which are therefore leaked.
    pub(super) fn abandon_transfer(&mut self, transfer_key: usize) {
        let transfer = &self.transfers[transfer_key];
        if transfer.pending_fragments > 0 && !self.limits.close_cancels_work {
            transfer.iter_registrations().for_each(|(id, _)| self.mr_cache.leak(id));
        }
        self.remove_transfer(transfer_key);
    }

    fn remove_transfer(&mut self, transfer_key: usize) -> WorkId {
        let transfer = self.transfers.remove(transfer_key);
        for (id, span) in transfer.iter_registrations() {
            self.mr_cache.release(&mut self.device, id, span);
        }
        transfer.work_id
    }
}

impl Transfer {
    /// The region ids and spans of the references that it holds.
    fn iter_registrations(&self) -> impl Iterator<Item = (usize, Span)> {
        let whole = match self.copy_mode {
            CopyMode::Registered(region) => Some((region.id, self.local)),
            _ => None,
        };
        whole.into_iter().chain(self.fragment_registrations.iter().copied())
    }
}

impl SendQueue {
    /// Starts a put or a get. `buffer` must not be empty.
    pub(super) fn start_transfer(
        &mut self,
        resources: &mut DeviceResources<impl Device>,
        buffer: LocalBuffer,
        remote: RemoteKey,
        work_id: WorkId,
    ) -> RmaStatus {
        let (peer, local) = (self.peer, buffer.as_span());
        let copy_mode = resources.select_copy_mode(&buffer);
        let transfer = Transfer {
            peer,
            work_id,
            local,
            copy_mode,
            remaining: buffer,
            remote,
            pending_fragments: 0,
            fragment_registrations: Vec::new(),
        };
        self.transfers.push_back(resources.transfers.insert(transfer));
        self.queue_fragments(resources);
        if local.len() >= SMALL_TRANSFER_LEN
            || self.requests.len() >= MAX_CHAIN_LEN
            || !self.burst.in_burst(resources.poll_count)
        {
            self.post_requests(resources);
            self.burst.record_transmission(resources.poll_count);
        }
        if self.requests.is_empty() && self.transfers.is_empty() {
            RmaStatus::InProgress
        } else {
            RmaStatus::Buffered
        }
    }

    pub(super) fn queue_fragments(&mut self, resources: &mut DeviceResources<impl Device>) {
        while let (Some(&transfer_key), ..MAX_PENDING_FRAGMENTS) =
            (self.transfers.front(), self.pending_fragments)
        {
            let mut copy_mode = resources.transfers[transfer_key].copy_mode;
            let (mut max_len, mut slot, mut region_id) = (resources.limits.max_rma_len, None, None);
            if matches!(copy_mode, CopyMode::RegisteredFragments) {
                max_len = max_len.min(REGISTRATION_FRAGMENT_LEN);
                let Some(region) = resources.register_fragment(transfer_key, max_len) else {
                    return;
                };
                (copy_mode, region_id) = (CopyMode::Registered(region), Some(region.id));
            }
            if matches!(copy_mode, CopyMode::BounceBuffer) {
                let Some(bounce_slot) = resources.take_send_slot(self.pending_fragments) else {
                    return;
                };
                max_len = max_len.min(resources.send_pool.get_bytes(&bounce_slot).len());
                slot = Some(bounce_slot);
            }
            let transfer = &mut resources.transfers[transfer_key];
            let (buffer, remote) = (transfer.remaining.take_prefix(max_len), transfer.remote);
            let (span, opcode) = (buffer.as_span(), buffer.get_opcode());
            transfer.remote = remote.offset(span.len());
            transfer.pending_fragments += 1;
            self.pending_fragments += 1;
            if transfer.remaining.as_span().is_empty() {
                self.transfers.pop_front();
            }

            let mut fragment = Fragment { transfer_key, region_id, bounce_destination: None };
            let (local, lkey) = match (&slot, copy_mode) {
                (Some(slot), _) => {
                    self.counters.bytes_copied += span.len() as u64;
                    match buffer {
                        LocalBuffer::Source(source) => {
                            DestinationBuffer::from(resources.send_pool.get_bytes_mut(slot))
                                .copy_from(source)
                        }
                        LocalBuffer::Destination(destination) => {
                            fragment.bounce_destination = Some(destination)
                        }
                    }
                    resources.send_pool.get_segment(slot, span.len())
                }
                (None, CopyMode::Registered(region)) => (span, region.lkey),
                (None, _) => (span, 0),
            };
            let work = InFlightWork { peer: self.peer, slot, fragment: Some(fragment) };
            let wr_id = resources.in_flight.insert(work) as u32;
            let inline = matches!(copy_mode, CopyMode::Inline);
            self.requests.push(WorkRequest { opcode, local, lkey, remote, inline, wr_id });
            // The device transfers this fragment while the next one is registered.
            if region_id.is_some() {
                self.post_requests(resources);
            }
        }
    }
}
