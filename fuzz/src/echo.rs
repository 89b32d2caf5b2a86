//! A transport that echoes each frame for rank 1 as a frame from rank 1, with mutations.
//!
//! A program that treats both ranks alike thus receives frames that are valid in every protocol
//! state, and the fuzzer's input only has to select the mutations.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arbitrary::Unstructured;
use farside::transport::{
    Capabilities, DestinationBuffer, Event, Frame, MAX_HEADER, PeerAddresses, Rank, SendHint,
    SendStatus, SourceBuffer, Transport, WaitTimeout,
};
use farside::{Bootstrap, Error, ErrorKind, Result};

const PEER: Rank = Rank(1);
const MAX_PAYLOAD: usize = 1024;
/// The frame kinds whose header has the source rank in the bytes after the kind.
const TAGGED_FRAME_KINDS: [u8; 4] = [0, 1, 10, 12];
/// After this many empty polls, the program is waiting for a frame that was mutated.
const MAX_IDLE_POLLS: u32 = 100;

pub(crate) struct EchoBootstrap;

impl Bootstrap for EchoBootstrap {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        2
    }

    fn exchange(&mut self, address: &str, _: Duration) -> Result<Vec<String>> {
        Ok(vec![address.into(); 2])
    }
}

#[derive(Default)]
pub(crate) struct EchoTransport {
    /// The remaining fuzzer input, and whether the program has enabled mutation.
    pub(crate) mutations: VecDeque<u8>,
    pub(crate) is_mutating: Arc<AtomicBool>,
    frames: VecDeque<[Vec<u8>; 2]>,
    current_frame: [Vec<u8>; 2],
    /// The length of the current payload's undelivered tail, and its destination.
    remaining_len: usize,
    payload_destination: Option<DestinationBuffer<'static>>,
    idle_poll_count: u32,
    is_disconnected: bool,
}

impl EchoTransport {
    pub(crate) fn new(mutations: &[u8], is_mutating: Arc<AtomicBool>) -> Self {
        Self { mutations: mutations.to_vec().into(), is_mutating, ..Self::default() }
    }

    fn mutate_frame(&mut self, frame: &mut [Vec<u8>; 2]) -> arbitrary::Result<()> {
        let mut input = Unstructured::new(self.mutations.make_contiguous());
        let (mutation_kind, part) = (input.arbitrary::<u8>()?, usize::from(input.ratio(1, 4)?));
        let offset = usize::from(input.arbitrary::<u8>()?) % frame[part].len().max(1);
        match mutation_kind {
            1 | 2 => frame[part]
                .iter_mut()
                .skip(offset)
                .zip(input.bytes(if mutation_kind == 1 { 1 } else { 8 }).unwrap_or_default())
                .for_each(|(destination, source)| *destination = *source),
            3 => frame[part].resize(input.int_in_range(0..=[MAX_HEADER, MAX_PAYLOAD][part])?, 0),
            4 => self.frames.insert(offset.min(self.frames.len()), frame.clone()),
            5 => self.frames.front_mut().into_iter().for_each(|next| std::mem::swap(next, frame)),
            6 => self.remaining_len = offset.min(frame[1].len()),
            _ => {}
        }
        let unused_len = input.len();
        self.mutations.drain(..self.mutations.len() - unused_len);
        Ok(())
    }
}

// SAFETY: only `poll` modifies `current_frame`, and it fills `payload_destination` before any other
// event.
unsafe impl Transport for EchoTransport {
    fn capabilities(&self) -> Capabilities {
        Capabilities { name: "echo", max_payload: MAX_PAYLOAD, eager_limit: 256 }
    }

    fn address(&self) -> String {
        String::new()
    }

    fn is_reachable(&self, _: &str) -> bool {
        true
    }

    fn start(&mut self, _: PeerAddresses) -> Result<()> {
        Ok(())
    }

    fn connect(&mut self, _: Rank) {}

    fn disconnect(&mut self, _: Rank, _: Error) {
        self.idle_poll_count = MAX_IDLE_POLLS;
    }

    fn send(&mut self, _: Rank, header: &[u8], payload: SourceBuffer, _: SendHint) -> SendStatus {
        let mut header = header.to_vec();
        header[1] |= u8::from(TAGGED_FRAME_KINDS.contains(&header[0]));
        self.frames.push_back([header, payload.to_vec()]);
        SendStatus::Sent
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        if let Some(mut destination) = self.payload_destination.take() {
            let payload = &self.current_frame[1];
            destination
                .copy_from(&payload[payload.len() - std::mem::take(&mut self.remaining_len)..]);
            return Some(Event::PayloadReceived(PEER));
        }
        let Some(mut frame) =
            self.frames.pop_front().filter(|_| self.idle_poll_count < MAX_IDLE_POLLS)
        else {
            self.idle_poll_count += u32::from(self.is_mutating.load(Relaxed));
            let should_disconnect = self.idle_poll_count >= MAX_IDLE_POLLS
                && !std::mem::replace(&mut self.is_disconnected, true);
            return should_disconnect.then(|| {
                Event::Disconnected(
                    PEER,
                    Error::new(
                        ErrorKind::PeerFailed(1),
                        "the program waits for a frame that was mutated",
                    ),
                )
            });
        };
        if self.is_mutating.load(Relaxed) && self.mutate_frame(&mut frame).is_err() {
            self.mutations.clear();
        }
        (self.current_frame, self.idle_poll_count) = (frame, 0);
        let [header, payload] = &self.current_frame;
        let frame = Frame::new(PEER, header, &payload[..payload.len() - self.remaining_len]);
        Some(Event::Frame(frame.with_remaining_len(self.remaining_len)))
    }

    fn recv_payload_into(&mut self, _: Rank, destination: DestinationBuffer<'static>) {
        assert_eq!(destination.len(), self.remaining_len);
        self.payload_destination = Some(destination);
    }

    fn arm(&mut self) -> WaitTimeout {
        WaitTimeout::zero_if(self.is_mutating.load(Relaxed) && !self.is_disconnected)
    }

    fn poll_shutdown(&mut self) -> bool {
        true
    }
}
