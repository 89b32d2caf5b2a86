//! The start-up probe, which tests connections before the engine uses them.
//!
//! Each side sends one frame of several MTUs, so that a wrong MTU shows too, and
//! acknowledges the other's with an empty frame. It polls until that acknowledgment has arrived,
//! because a provider may need progress to transmit.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{Route, Router};
use crate::{Error, ErrorKind, Event, Rank, SendHint, SendStatus, Transport, WaitTimeout};

/// Longer than the largest MTU of any device.
const MAX_DATA_LEN: usize = 16 << 10;

/// How long a lack of resources may last. Nothing is likely to release any during start-up.
const MAX_DELAY: Duration = Duration::from_secs(1);

/// The result of [`Router::probe`] for one peer.
#[derive(Debug)]
pub enum ProbeResult {
    /// Both frames of the peer have arrived, so the engine can take over the connection.
    Complete,
    /// Nothing shows a fault of the path: the peer has not joined the probe, or its data has
    /// arrived but its acknowledgment has not.
    Inconclusive,
    /// The peer's data has not arrived intact.
    Failed(Error),
}

/// The state of the probe of one peer.
struct PeerProbe {
    peer: Rank,
    deadline: Instant,
    is_connected: bool,
    /// Both count the data frame and then the acknowledgment.
    sent_count: usize,
    received_count: usize,
    /// The last `ConnectDelayed`.
    delay: Option<Error>,
    failure: Option<Error>,
}

impl Router {
    /// Connects to each of `peers`, which must all do the same with this rank, and exchanges frames
    /// with them. A peer has `connect_timeout` to connect and then `timeout` to respond, but all
    /// waits end at `deadline`. All peers must be routed over network transports.
    ///
    /// The events of complete connections are consumed. Unless all results on all ranks are
    /// complete, the router must be [discarded](Router::discard).
    pub fn probe(
        mut self,
        peers: &[Rank],
        [connect_timeout, timeout]: [Duration; 2],
        deadline: Option<Instant>,
    ) -> (Self, Vec<ProbeResult>) {
        let get_deadline =
            |timeout| deadline.into_iter().fold(Instant::now() + timeout, Instant::min);
        let mut probes: Vec<_> =
            peers.iter().map(|&peer| PeerProbe::new(peer, get_deadline(connect_timeout))).collect();
        let routes = &self.routes;
        let is_probed =
            |index| peers.iter().any(|peer| routes[peer.index()] == Route::Dynamic(index));
        let indices: Vec<_> =
            (0..self.dynamic_transports.len() as u8).filter(|&index| is_probed(index)).collect();
        let pattern: Vec<_> = (0..MAX_DATA_LEN).map(|index| (index % 251) as u8).collect();
        peers.iter().for_each(|&peer| self.connect(peer));
        loop {
            let mut is_flushed = true;
            for &index in &indices {
                let transport = &mut *self.dynamic_transports[usize::from(index)];
                let data = &pattern[..transport.capabilities().max_payload.min(MAX_DATA_LEN)];
                transport.progress_control();
                while let Some(event) = transport.poll() {
                    handle_event(&mut probes, event, data, || get_deadline(timeout));
                }
                let is_routed = |probe: &&mut PeerProbe| {
                    self.routes[probe.peer.index()] == Route::Dynamic(index)
                };
                probes.iter_mut().filter(is_routed).for_each(|probe| probe.send(transport, data));
                is_flushed &= transport.flush();
            }
            let is_pending = |probe: &&PeerProbe| {
                probe.failure.is_none() && !(probe.is_complete() && is_flushed)
            };
            let deadline = probes.iter().filter(is_pending).map(|probe| probe.deadline).max();
            match deadline.filter(|&deadline| Instant::now() < deadline) {
                Some(deadline) => self.wait_for_events(&indices, deadline),
                None => break,
            }
        }
        (self, probes.into_iter().map(|probe| probe.into_result(timeout)).collect())
    }

    /// Drops a router that has been probed, once its connections have closed or `timeout` has
    /// passed. ofi_rxm crashes if it is closed with an unread packet.
    pub fn discard(mut self, timeout: Duration) {
        let deadline = Instant::now() + timeout;
        let mut poll_shutdown = |transport: &mut Box<dyn Transport>| {
            transport.progress_control();
            while transport.poll().is_some() {}
            transport.poll_shutdown()
        };
        while Instant::now() < deadline
            && self
                .dynamic_transports
                .iter_mut()
                .map(&mut poll_shutdown)
                .filter(|done| !done)
                .count()
                > 0
        {
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    /// Sleeps until one of the transports at `indices` may have an event, or until `deadline`.
    fn wait_for_events(&mut self, indices: &[u8], deadline: Instant) {
        let mut timeout = deadline.saturating_duration_since(Instant::now());
        for &index in indices {
            match self.dynamic_transports[usize::from(index)].arm() {
                WaitTimeout::Zero => timeout = Duration::ZERO,
                WaitTimeout::After(duration) => timeout = timeout.min(duration),
                WaitTimeout::Infinite => {}
            }
        }
        let transports = indices.iter().map(|&index| &self.dynamic_transports[usize::from(index)]);
        let fds = transports.flat_map(|transport| [transport.control_fd(), transport.event_fd()]);
        let mut entries: Vec<_> =
            fds.flatten().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        // A signal only ends the sleep early.
        let _ = poll(&mut entries, Timespec::try_from(timeout).ok().as_ref());
        indices.iter().for_each(|&index| self.dynamic_transports[usize::from(index)].disarm());
    }
}

fn handle_event(
    probes: &mut [PeerProbe],
    event: Event,
    data: &[u8],
    get_deadline: impl Fn() -> Instant,
) {
    let peer = match &event {
        Event::Frame(frame) => frame.peer(),
        Event::Connected(peer) | Event::ConnectDelayed(peer, _) | Event::Disconnected(peer, _) => {
            *peer
        }
        Event::PayloadReceived(_) | Event::Completed(_) => return,
    };
    let Some(probe) = probes.iter_mut().find(|probe| probe.peer == peer) else { return };
    match event {
        Event::Connected(_) => (probe.is_connected, probe.deadline) = (true, get_deadline()),
        Event::ConnectDelayed(_, error) => {
            probe.deadline = probe.deadline.min(Instant::now() + MAX_DELAY);
            probe.delay = Some(error);
        }
        Event::Disconnected(_, error) => drop(probe.failure.get_or_insert(error)),
        Event::Frame(frame) if frame.payload() == get_payload(probe.received_count, data) => {
            probe.received_count += 1
        }
        _ => {
            let message = format_args!("a frame of {} bytes was corrupted", data.len());
            probe.failure = Some(Error::new(ErrorKind::Protocol, message));
        }
    }
}

/// The payload of the frame with `index`.
fn get_payload(index: usize, data: &[u8]) -> &[u8] {
    if index == 0 { data } else { &[] }
}

impl PeerProbe {
    fn new(peer: Rank, deadline: Instant) -> Self {
        Self {
            peer,
            deadline,
            is_connected: false,
            sent_count: 0,
            received_count: 0,
            delay: None,
            failure: None,
        }
    }

    /// Sends the frames that are due, as far as `transport` accepts them.
    fn send(&mut self, transport: &mut dyn Transport, data: &[u8]) {
        while self.sent_count <= self.received_count.min(1) {
            let payload = get_payload(self.sent_count, data).into();
            if transport.send(self.peer, &[], payload, SendHint::Flush) == SendStatus::WouldBlock {
                return;
            }
            self.sent_count += 1;
        }
    }

    fn is_complete(&self) -> bool {
        (self.sent_count, self.received_count) == (2, 2) && self.failure.is_none()
    }

    fn into_result(self, timeout: Duration) -> ProbeResult {
        if self.is_complete() {
            return ProbeResult::Complete;
        }
        ProbeResult::Failed(match (self.failure, self.delay) {
            _ if self.received_count > 0 => return ProbeResult::Inconclusive,
            (Some(error), _) if self.is_connected => error,
            (None, _) if self.is_connected => Error::new(
                ErrorKind::TimedOut,
                format_args!("no packet arrived within {timeout:.1?}"),
            ),
            (_, Some(error)) => error,
            (Some(error), None) => error.with_message(
                error.kind(),
                format_args!("in set-up over IP (FARSIDE_INTERFACE, FARSIDE_PORTS): {error}"),
            ),
            (None, None) => return ProbeResult::Inconclusive,
        })
    }
}
