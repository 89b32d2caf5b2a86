//! Two engines in one thread, connected by a mock transport that logs its frames.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use farside_core::{DestinationBuffer, Error, ErrorKind, Rank, Result, SourceBuffer, Span};
use farside_transport::{
    Capabilities, Event, Frame, OpenTransport, PeerAddresses, RankConfig, RankContext, Router,
    Secret, SendHint, SendStatus, Transport, WaitTimeout,
};

use crate::engine::async_progress::AsyncProgress;
use crate::engine::result::{OpId, OpResult, StartResult, StartState};
use crate::engine::service::{ActiveMessageHandler, State};
use crate::engine::wire::{self, ProtocolError};
use crate::engine::{Engine, PendingReport};
use crate::group::{Group, Member};
use crate::matching::{Envelope, MatchSpec, Pattern};
use crate::protocol::recv::OnDrop;
use crate::protocol::select::SendMode;

pub(super) const EAGER_LIMIT: usize = 1024;
pub(super) const MAX_PAYLOAD: usize = 2048;
/// Gives each peer 4 KiB of initial credit, and up to 12 KiB of the pool.
const UNEXPECTED_LIMIT: usize = 32 << 10;
pub(super) const RECEIVER: Member = Member { peer: Rank(1), rank: 1 };

#[derive(Default)]
pub(super) struct Network {
    /// The header and payload of each undelivered frame, by destination.
    queues: [VecDeque<(Vec<u8>, Vec<u8>)>; 2],
    /// The kind of each frame that was sent.
    log: Vec<u32>,
    /// Makes `send` return `WouldBlock`.
    pub(super) is_blocked: bool,
    /// Delivers each payload in two parts.
    pub(super) splits_payloads: bool,
}

struct MockTransport {
    rank: Rank,
    network: Arc<Mutex<Network>>,
    current_frame: (Vec<u8>, Vec<u8>),
    events: VecDeque<Event<'static>>,
}

// SAFETY: a frame borrows `current_frame`, which only `poll` changes, and no buffer is kept.
unsafe impl Transport for MockTransport {
    fn capabilities(&self) -> Capabilities {
        Capabilities { name: "mock", max_payload: MAX_PAYLOAD, eager_limit: EAGER_LIMIT }
    }

    fn address(&self) -> String {
        "mock".into()
    }

    fn is_reachable(&self, _: &str) -> bool {
        true
    }

    fn start(&mut self, _: PeerAddresses) -> Result<()> {
        self.events.push_back(Event::Connected(Rank(1 - self.rank.0)));
        Ok(())
    }

    fn connect(&mut self, _: Rank) {}

    fn disconnect(&mut self, peer: Rank, reason: Error) {
        self.events.push_back(Event::Disconnected(peer, reason));
    }

    fn send(
        &mut self,
        peer: Rank,
        header: &[u8],
        payload: SourceBuffer,
        _: SendHint,
    ) -> SendStatus {
        let mut network = self.network.lock().unwrap();
        if network.is_blocked {
            return SendStatus::WouldBlock;
        }
        network.log.extend(wire::get_frame_kind(header));
        network.queues[peer.index()].push_back((header.to_vec(), payload.to_vec()));
        SendStatus::Sent
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        if let Some(event) = self.events.pop_front() {
            return Some(event);
        }
        let mut network = self.network.lock().unwrap();
        self.current_frame = network.queues[self.rank.index()].pop_front()?;
        let (header, payload) = &self.current_frame;
        let remaining_len = if network.splits_payloads { payload.len() / 2 } else { 0 };
        let head = &payload[..payload.len() - remaining_len];
        Some(Event::Frame(
            Frame::new(Rank(1 - self.rank.0), header, head).with_remaining_len(remaining_len),
        ))
    }

    fn recv_payload_into(&mut self, peer: Rank, mut destination: DestinationBuffer<'static>) {
        let payload = &self.current_frame.1;
        destination.copy_from(&payload[payload.len() - destination.len()..]);
        self.events.push_front(Event::PayloadReceived(peer));
    }

    fn arm(&mut self) -> WaitTimeout {
        WaitTimeout::Zero
    }

    fn poll_shutdown(&mut self) -> bool {
        true
    }
}

struct NoHandler;

// SAFETY: `NoHandler` starts and completes no operation.
unsafe impl ActiveMessageHandler for NoHandler {
    fn on_frame(
        &mut self,
        _: &mut Engine,
        _: Rank,
        _: &[u8],
        _: &[u8],
    ) -> Result<(), ProtocolError> {
        Err(ProtocolError::new("unexpected active message"))
    }
    fn on_completion(&mut self, _: &mut Engine, _: u64, _: Result<OpResult>, _: bool) {}
    fn on_peer_closed(&mut self, _: &mut Engine, _: Rank, _: &Error) {}
    fn progress(&mut self, _: &mut Engine) {}
    fn list_pending(&self, _: &mut PendingReport) {}
    fn finalize(&mut self, _: &mut Engine) {}
}

/// Rank 0 sends, and rank 1 receives.
pub(super) struct Job {
    pub(super) sender: State,
    pub(super) receiver: State,
    network: Arc<Mutex<Network>>,
    /// The buffers of all operations. They are dropped after the engines.
    buffers: Vec<Vec<u8>>,
}

pub(super) struct PendingRecv {
    pub(super) started: StartResult,
    buffer_index: usize,
}

pub(super) fn create_data(len: usize, tag: u32) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8 ^ tag as u8).collect()
}

pub(super) fn create_spec(tag: u32) -> MatchSpec {
    MatchSpec { pattern: Pattern::new(0, Some(0), Some(tag)), peer: Some(Rank(0)) }
}

/// The length or the error kind of the operation that has `started`, if it is complete.
pub(super) fn take_len(
    state: &mut State,
    started: &StartResult,
) -> Option<Result<usize, ErrorKind>> {
    let result = match started.state() {
        StartState::Completed(result) => Ok(result),
        StartState::Pending(id) => state.engine.take_result(id)?,
    };
    Some(result.map(|result| result.value as usize).map_err(|error| error.kind()))
}

pub(super) fn get_id(started: &StartResult) -> OpId {
    started.pending_id().expect("the operation is in the table")
}

impl Job {
    pub(super) fn new() -> Self {
        let (network, secret) = (Arc::default(), Secret::generate().unwrap());
        let [sender, receiver] = [Rank(0), Rank(1)].map(|rank| {
            let (current_frame, events) = Default::default();
            let transport =
                MockTransport { rank, network: Arc::clone(&network), current_frame, events };
            let mut transport = OpenTransport::from_custom(Box::new(transport)).unwrap();
            let address = transport.format_address();
            let router =
                Router::new(rank, vec![transport], &[&address, &address], &secret, Duration::MAX);
            let context = RankContext::new(rank, 2, RankConfig::default()).unwrap();
            let async_progress = AsyncProgress::new(Arc::default(), false);
            let mut engine =
                Engine::new(context, router.unwrap(), async_progress, UNEXPECTED_LIMIT);
            engine.acquire_context(0, &Group::for_job(rank, 2));
            State::new(engine, Box::new(NoHandler))
        });
        let mut job = Self { sender, receiver, network, buffers: Vec::new() };
        job.run();
        job
    }

    pub(super) fn network(&self) -> MutexGuard<'_, Network> {
        self.network.lock().unwrap()
    }

    /// Makes progress until both ranks are idle. Returns the kinds of the frames since the last
    /// call.
    pub(super) fn run(&mut self) -> Vec<u32> {
        while self.receiver.progress(None) | self.sender.progress(None) {}
        std::mem::take(&mut self.network().log)
    }

    pub(super) fn create_source(&mut self, len: usize, tag: u32) -> SourceBuffer<'static> {
        let data = self.buffers.push_mut(create_data(len, tag));
        // SAFETY: the buffer outlives the engines, and is never written.
        unsafe { SourceBuffer::new(Span::of(data)) }
    }

    pub(super) fn start_send(&mut self, len: usize, tag: u32, mode: SendMode) -> StartResult {
        let data = self.create_source(len, tag);
        self.sender.engine.start_send(data, RECEIVER, Envelope::new(0, 0, tag), mode)
    }

    pub(super) fn start_recv(&mut self, capacity: usize, tag: u32, on_drop: OnDrop) -> PendingRecv {
        let buffer = self.buffers.push_mut(vec![0; capacity]);
        // SAFETY: the buffer outlives the engines, and is read only after the receive has
        // completed.
        let destination = unsafe { DestinationBuffer::new(Span::of_mut(buffer)) };
        let started = self.receiver.engine.start_recv(destination, create_spec(tag), on_drop);
        PendingRecv { started, buffer_index: self.buffers.len() - 1 }
    }

    /// Asserts that `recv` has completed with `expected`, and has filled its buffer with the data
    /// of `tag`.
    #[track_caller]
    pub(super) fn assert_received(
        &mut self,
        recv: PendingRecv,
        tag: u32,
        expected: Result<usize, ErrorKind>,
    ) {
        assert_eq!(take_len(&mut self.receiver, &recv.started), Some(expected));
        let buffer = &self.buffers[recv.buffer_index];
        assert!(*buffer == create_data(buffer.len(), tag), "the data of tag {tag} differs");
    }

    /// Receives the message with `tag` and `len` bytes. Returns the kinds of the frames since the
    /// last run.
    #[track_caller]
    pub(super) fn recv(&mut self, len: usize, tag: u32) -> Vec<u32> {
        let recv = self.start_recv(len, tag, OnDrop::Discard);
        let frames = self.run();
        self.assert_received(recv, tag, Ok(len));
        frames
    }
}
