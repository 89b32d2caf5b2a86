//! Fault injection: a wrapper that makes a transport do everything that its contract permits.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::{
    AccessFlags, Capabilities, DestinationBuffer, DeviceCounters, Error, Event, Frame, PackFn,
    PeerActivity, PeerAddresses, Rank, Rdma, RdmaThresholds, RemoteKey, Result, RmaStatus, Segment,
    SendHint, SendStatus, SharedMemory, Shm, SourceBuffer, Span, Transport, WaitTimeout, WorkId,
};

/// One in this many calls gets a fault.
const FAULT_INTERVAL: u8 = 5;
/// After a poll through the injector, the router bypasses it for up to this many polls.
const MAX_BYPASS_POLLS: u8 = 2;

/// Wraps a transport so that it randomly rejects frames, delays events, delivers payloads in two
/// parts, and declines registrations, mappings and direct copies.
///
/// All of that is permitted by the traits, so a correct program gives the same results, only later.
pub struct FaultInjector<T = Box<dyn Transport>> {
    inner: T,
    faults: FaultState,
}

struct FaultState {
    random: fastrand::Rng,
    /// Whether a send was rejected since the last `arm`. No file descriptor reports that it can be
    /// retried.
    has_rejected_send: bool,
    /// The part that was cut off the current frame.
    delayed_tail: Option<DelayedTail>,
    /// The peers whose `Event::PayloadReceived` is due.
    received_payloads: VecDeque<Rank>,
}

struct DelayedTail {
    peer: Rank,
    /// Valid until the inner transport is polled.
    bytes: Span,
    /// Whether the inner transport's frame was partial too.
    has_remaining_payload: bool,
}

impl FaultState {
    fn new(seed: u64) -> Self {
        Self {
            random: fastrand::Rng::with_seed(seed),
            has_rejected_send: false,
            delayed_tail: None,
            received_payloads: VecDeque::new(),
        }
    }

    fn should_inject(&mut self) -> bool {
        self.random.u8(..FAULT_INTERVAL) == 0
    }

    fn should_reject_send(&mut self) -> bool {
        let is_rejected = self.should_inject();
        self.has_rejected_send |= is_rejected;
        is_rejected
    }

    /// Cuts the payload of `frame` at a random offset.
    fn split_frame<'a>(&mut self, frame: Frame<'a>) -> Frame<'a> {
        let (head, tail) = frame.payload().split_at(self.random.usize(..frame.payload().len()));
        self.delayed_tail = Some(DelayedTail {
            peer: frame.peer(),
            bytes: Span::of(tail),
            has_remaining_payload: frame.remaining_len() > 0,
        });
        Frame::new(frame.peer(), frame.header(), head)
            .with_remaining_len(tail.len() + frame.remaining_len())
    }
}

impl FaultInjector {
    /// Wraps `inner`. The same `seed` gives the same sequence of random decisions.
    pub fn new(inner: Box<dyn Transport>, seed: u64) -> Self {
        Self { inner, faults: FaultState::new(seed) }
    }
}

impl FaultInjector<Shm> {
    /// Wraps `shm` by value, so that the router's fast paths still reach it statically.
    pub(crate) fn for_shm(shm: Shm, seed: u64) -> Self {
        Self { inner: shm, faults: FaultState::new(seed) }
    }

    #[inline]
    pub(crate) fn inner(&self) -> &Shm {
        &self.inner
    }

    /// Bypasses the injector. Poll the result only as often as `choose_bypass_count` allows.
    #[inline]
    pub(crate) fn inner_mut(&mut self) -> &mut Shm {
        &mut self.inner
    }

    /// Returns how many of the next polls may bypass the injector. None may while it has split a
    /// frame, since a later frame would overtake `Event::PayloadReceived`.
    pub(crate) fn choose_bypass_count(&mut self) -> u8 {
        let FaultState { random, delayed_tail, received_payloads, .. } = &mut self.faults;
        if delayed_tail.is_some() || !received_payloads.is_empty() {
            return 0;
        }
        random.u8(..=MAX_BYPASS_POLLS)
    }
}

impl AsRef<dyn Transport> for Shm {
    fn as_ref(&self) -> &(dyn Transport + 'static) {
        self
    }
}

impl AsMut<dyn Transport> for Shm {
    fn as_mut(&mut self) -> &mut (dyn Transport + 'static) {
        self
    }
}

// SAFETY: `T` is `Box<dyn Transport>` or `Shm`, which keep the rules, and `delayed_tail` is copied
// within `recv_payload_into`.
unsafe impl<T: AsRef<dyn Transport> + AsMut<dyn Transport> + Send> Transport for FaultInjector<T> {
    fn capabilities(&self) -> Capabilities {
        self.inner.as_ref().capabilities()
    }

    fn address(&self) -> String {
        self.inner.as_ref().address()
    }

    fn is_reachable(&self, address: &str) -> bool {
        self.inner.as_ref().is_reachable(address)
    }

    fn start(&mut self, peers: PeerAddresses) -> Result<()> {
        self.inner.as_mut().start(peers)
    }

    fn connect(&mut self, peer: Rank) {
        self.inner.as_mut().connect(peer);
    }

    fn disconnect(&mut self, peer: Rank, reason: Error) {
        self.inner.as_mut().disconnect(peer, reason);
    }

    fn send(
        &mut self,
        peer: Rank,
        header: &[u8],
        payload: SourceBuffer<'_>,
        hint: SendHint,
    ) -> SendStatus {
        if self.faults.should_reject_send() {
            return SendStatus::WouldBlock;
        }
        self.inner.as_mut().send(peer, header, payload, hint)
    }

    fn send_packed(
        &mut self,
        peer: Rank,
        header: &[u8],
        len: usize,
        pack: PackFn,
        hint: SendHint,
    ) -> SendStatus {
        if self.faults.should_reject_send() {
            return SendStatus::WouldBlock;
        }
        self.inner.as_mut().send_packed(peer, header, len, pack, hint)
    }

    fn get_max_referenced_payload(&self) -> Option<usize> {
        self.inner.as_ref().get_max_referenced_payload()
    }

    fn send_by_reference(
        &mut self,
        peer: Rank,
        header: &[u8],
        payload: SourceBuffer<'_>,
    ) -> Option<SendStatus> {
        if self.faults.should_reject_send() {
            return Some(SendStatus::WouldBlock);
        }
        self.inner.as_mut().send_by_reference(peer, header, payload)
    }

    fn flush(&mut self) -> bool {
        self.inner.as_mut().flush()
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        self.faults.delayed_tail = None;
        if self.faults.should_inject() {
            return None;
        }
        if let Some(peer) = self.faults.received_payloads.pop_front() {
            return Some(Event::PayloadReceived(peer));
        }
        match self.inner.as_mut().poll()? {
            Event::Frame(frame) if !frame.payload().is_empty() && self.faults.should_inject() => {
                Some(Event::Frame(self.faults.split_frame(frame)))
            }
            event => Some(event),
        }
    }

    fn recv_payload_into(&mut self, peer: Rank, mut destination: DestinationBuffer<'static>) {
        if let Some(tail) = self.faults.delayed_tail.take_if(|tail| tail.peer == peer) {
            // SAFETY: `poll` clears `delayed_tail`, and no poll bypasses the injector while it is
            // set, so the inner transport's frame is still valid.
            destination.copy_from(unsafe { SourceBuffer::new(tail.bytes) });
            if !tail.has_remaining_payload {
                return self.faults.received_payloads.push_back(peer);
            }
            destination = destination.split_at(tail.bytes.len()).1;
        }
        self.inner.as_mut().recv_payload_into(peer, destination);
    }

    fn control_fd(&self) -> Option<BorrowedFd<'_>> {
        self.inner.as_ref().control_fd()
    }

    fn progress_control(&mut self) {
        self.inner.as_mut().progress_control();
    }

    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        self.inner.as_ref().event_fd()
    }

    fn arm(&mut self) -> WaitTimeout {
        let has_work = std::mem::take(&mut self.faults.has_rejected_send)
            || !self.faults.received_payloads.is_empty();
        self.inner.as_mut().arm().min(WaitTimeout::zero_if(has_work))
    }

    fn disarm(&mut self) {
        self.inner.as_mut().disarm();
    }

    fn monitor_peer(&mut self, peer: Rank) {
        self.inner.as_mut().monitor_peer(peer);
    }

    fn describe_connection(&mut self, peer: Rank) -> Vec<(&'static str, String)> {
        self.inner.as_mut().describe_connection(peer)
    }

    fn wake_peer(&mut self, peer: Rank) -> bool {
        self.inner.as_mut().wake_peer(peer)
    }

    fn poll_shutdown(&mut self) -> bool {
        self.inner.as_mut().poll_shutdown()
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        self.inner.as_mut().rdma()?;
        Some(self)
    }

    fn shared_memory(&mut self) -> Option<&mut dyn SharedMemory> {
        self.inner.as_mut().shared_memory()?;
        Some(self)
    }
}

impl<T: AsMut<dyn Transport>> FaultInjector<T> {
    /// Returns the inner transport, or `None` to inject a fault.
    fn get_inner_unless_fault(&mut self) -> Option<&mut (dyn Transport + 'static)> {
        (!self.faults.should_inject()).then(|| self.inner.as_mut())
    }
}

// SAFETY: each method declines, or forwards to the inner transport with the same arguments.
unsafe impl<T: AsMut<dyn Transport>> Rdma for FaultInjector<T> {
    fn get_thresholds(&mut self) -> RdmaThresholds {
        self.inner.as_mut().rdma().expect("the inner transport has RDMA").get_thresholds()
    }

    fn register_memory(
        &mut self,
        peer: Rank,
        span: Span,
        access: AccessFlags,
    ) -> Option<RemoteKey> {
        self.get_inner_unless_fault()?.rdma()?.register_memory(peer, span, access)
    }

    fn deregister_memory(&mut self, peer: Rank, span: Span, key: RemoteKey) {
        if let Some(rdma) = self.inner.as_mut().rdma() {
            rdma.deregister_memory(peer, span, key);
        }
    }

    fn read(
        &mut self,
        peer: Rank,
        destination: DestinationBuffer<'static>,
        source: RemoteKey,
        work_id: WorkId,
    ) -> RmaStatus {
        let rdma = self.get_inner_unless_fault().and_then(Transport::rdma);
        rdma.map_or(RmaStatus::Unsupported, |rdma| rdma.read(peer, destination, source, work_id))
    }

    unsafe fn write(
        &mut self,
        peer: Rank,
        source: SourceBuffer<'static>,
        destination: RemoteKey,
        work_id: WorkId,
    ) -> RmaStatus {
        match self.get_inner_unless_fault().and_then(Transport::rdma) {
            // SAFETY: `peer` keeps `destination` registered until the write completes.
            Some(rdma) => unsafe { rdma.write(peer, source, destination, work_id) },
            None => RmaStatus::Unsupported,
        }
    }

    fn get_counters(&mut self, peer: Rank) -> DeviceCounters {
        self.inner.as_mut().rdma().map(|rdma| rdma.get_counters(peer)).unwrap_or_default()
    }
}

// SAFETY: each method declines, or forwards to the inner transport with the same arguments.
unsafe impl<T: AsMut<dyn Transport>> SharedMemory for FaultInjector<T> {
    fn export_memory(&mut self, peer: Rank, span: Span) -> Option<RemoteKey> {
        self.inner.as_mut().shared_memory()?.export_memory(peer, span)
    }

    fn export_segment(&mut self, peer: Rank, segment: &Arc<Segment>) -> bool {
        let shared_memory = self.inner.as_mut().shared_memory();
        shared_memory.is_some_and(|shared_memory| shared_memory.export_segment(peer, segment))
    }

    fn map_memory(&mut self, peer: Rank, key: RemoteKey, len: usize) -> Option<NonNull<u8>> {
        self.get_inner_unless_fault()?.shared_memory()?.map_memory(peer, key, len)
    }

    fn copy_from(
        &mut self,
        peer: Rank,
        destination: DestinationBuffer<'_>,
        source: RemoteKey,
    ) -> bool {
        let shared_memory = self.get_inner_unless_fault().and_then(Transport::shared_memory);
        shared_memory.is_some_and(|memory| memory.copy_from(peer, destination, source))
    }

    unsafe fn copy_to(
        &mut self,
        peer: Rank,
        source: SourceBuffer<'_>,
        destination: RemoteKey,
    ) -> bool {
        let shared_memory = self.get_inner_unless_fault().and_then(Transport::shared_memory);
        // SAFETY: `peer` keeps `destination` writable during the call.
        shared_memory.is_some_and(|memory| unsafe { memory.copy_to(peer, source, destination) })
    }

    fn write_mapped(&mut self, peer: Rank, write: &mut dyn FnMut()) -> bool {
        let shared_memory = self.inner.as_mut().shared_memory();
        shared_memory.is_some_and(|shared_memory| shared_memory.write_mapped(peer, write))
    }

    fn revoke_writes(&mut self, peer: Rank) {
        if let Some(shared_memory) = self.inner.as_mut().shared_memory() {
            shared_memory.revoke_writes(peer);
        }
    }

    fn get_peer_activity(&mut self, peer: Rank) -> PeerActivity {
        let shared_memory = self.inner.as_mut().shared_memory();
        shared_memory.map_or(PeerActivity::Unknown, |memory| memory.get_peer_activity(peer))
    }
}
