//! The [`Transport`] trait: connections, frames and waiting.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::{
    DestinationBuffer, Error, Frame, Rank, Rdma, Result, Secret, SharedMemory, SourceBuffer, WorkId,
};

/// The maximum length of a frame's header, in bytes.
pub const MAX_HEADER: usize = 56;

/// The minimum value of [`Capabilities::max_payload`].
pub const MIN_PAYLOAD: usize = 1024;

/// Writes a frame's whole payload into the buffer that it is given. UCX calls this bcopy.
pub type PackFn<'a> = &'a dyn Fn(DestinationBuffer<'_>);

/// Ordered, reliable delivery of [`Frame`]s to peers.
///
/// Frames are enough for all of Farside. A transport that can also access a peer's memory
/// implements [`Rdma`] or [`SharedMemory`] in addition.
///
/// The engine calls these methods under its lock, from one thread at a time, but not always from
/// the same thread. Only `start` may block, and no method may call back into Farside. A panic in a
/// method aborts the process.
///
/// # Safety
/// The implementation must keep two rules that the borrow checker cannot enforce:
///
/// - The bytes of a [`Frame`] stay valid and unchanged until the next `poll`, or until the
///   transport is dropped. The engine calls other methods meanwhile, such as `send` and
///   `disconnect`. Storing the frame in a field that only `poll` modifies is enough.
/// - A buffer passed to `recv_payload_into`, [`Rdma::read`] or [`Rdma::write`] is not accessed, by
///   the transport or by its device, after [`Event::PayloadReceived`] or [`Event::Completed`] for
///   that buffer, after [`Event::Disconnected`] for that peer, or after the transport is dropped.
pub unsafe trait Transport: Send {
    /// Returns the transport's name and size limits. They must not change after `start`.
    fn capabilities(&self) -> Capabilities;

    /// Returns the address at which peers connect to this rank: printable ASCII with no space, `=`,
    /// `;` or `@`.
    fn address(&self) -> String;

    /// Whether the peer that published `address` is reachable. Both ends must give the same answer.
    fn is_reachable(&self, address: &str) -> bool;

    /// Starts to accept connections from the peers that are routed over this transport.
    ///
    /// It is called once, and only if there is such a peer.
    ///
    /// # Errors
    /// Any error fails the initialization of this rank.
    fn start(&mut self, peers: PeerAddresses) -> Result<()>;

    /// Starts to connect to `peer`. [`Event::Connected`] or [`Event::Disconnected`] follows,
    /// possibly after [`Event::ConnectDelayed`]. Both ends may call it at the same time.
    fn connect(&mut self, peer: Rank);

    /// Asks for [`Event::Disconnected`] as soon as `peer` exits, or at once if it has. Only a
    /// transport that does not watch all its connections needs to implement it. The engine calls it
    /// for a few neighbors, for ranks that are reported as failed, and for peers that it waits for
    /// while either side finalizes. `peer` need not be connected yet.
    fn monitor_peer(&mut self, _peer: Rank) {}

    /// Closes the connection to `peer` after a protocol error. [`Event::Disconnected`] follows.
    fn disconnect(&mut self, peer: Rank, reason: Error);

    /// Sends one frame, completely or not at all. If `peer` is not connected, it returns
    /// [`SendStatus::WouldBlock`].
    ///
    /// # Panics
    /// It may panic if `header` is longer than [`MAX_HEADER`], or `payload` than
    /// [`Capabilities::max_payload`].
    fn send(
        &mut self,
        peer: Rank,
        header: &[u8],
        payload: SourceBuffer<'_>,
        hint: SendHint,
    ) -> SendStatus;

    /// Like [`send`](Transport::send), with a payload of `len` bytes that `pack` writes.
    ///
    /// The default packs into a temporary buffer. A transport avoids that copy by passing its own
    /// send buffer to `pack`.
    fn send_packed(
        &mut self,
        peer: Rank,
        header: &[u8],
        len: usize,
        pack: PackFn,
        hint: SendHint,
    ) -> SendStatus {
        let mut payload = vec![0u8; len];
        pack(payload.as_mut_slice().into());
        self.send(peer, header, payload.as_slice().into(), hint)
    }

    /// Returns the maximum payload of [`send_by_reference`](Transport::send_by_reference), if that
    /// is available. It is from [`MIN_PAYLOAD`] to [`Capabilities::max_payload`].
    fn get_max_referenced_payload(&self) -> Option<usize> {
        None
    }

    /// Like [`send`](Transport::send), but the kernel may read the payload's pages until the peer has
    /// received them. If they change before that, both ends' operations have failed. After `None`,
    /// the engine calls `send`.
    fn send_by_reference(
        &mut self,
        _peer: Rank,
        _header: &[u8],
        _payload: SourceBuffer<'_>,
    ) -> Option<SendStatus> {
        None
    }

    /// Transmits what was [`SendStatus::Buffered`]. Returns whether nothing remains buffered; until
    /// then the engine calls it again.
    fn flush(&mut self) -> bool {
        true
    }

    /// Returns the next event, if there is one.
    fn poll(&mut self) -> Option<Event<'_>>;

    /// Sets the `destination` of the [remaining payload](Frame::remaining_len) of the frame just
    /// polled, which has exactly that length. [`Event::PayloadReceived`] follows, before any later
    /// frame from `peer`.
    ///
    /// # Panics
    /// The default panics. It suits a transport that returns only complete frames.
    fn recv_payload_into(&mut self, peer: Rank, destination: DestinationBuffer<'static>) {
        panic!(
            "the {} transport returned a frame from {peer} with {} bytes remaining, but does not implement recv_payload_into",
            self.capabilities().name,
            destination.len()
        );
    }

    /// Returns a file descriptor that is readable whenever `progress_control` has work.
    fn control_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Does the infrequent work that needs system calls, such as handshakes and detecting a peer's
    /// exit. The next `poll` returns the resulting events.
    fn progress_control(&mut self) {}

    /// Returns a file descriptor that, after `arm`, becomes readable when `poll` may have an event
    /// or a blocked `send` may succeed.
    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Prepares for the progress thread to sleep on `control_fd` and `event_fd`, and returns for
    /// how long it may. It is called before each sleep. Any other method may be called while armed.
    fn arm(&mut self) -> WaitTimeout;

    /// Undoes `arm`: from now on the transport is polled.
    fn disarm(&mut self) {}

    /// Makes the `control_fd` of `peer` readable, so that its progress thread polls without waiting
    /// for its next sample. Returns whether it has. The engine calls it when a reply is late, and
    /// not again until the peer has responded.
    fn wake_peer(&mut self, _peer: Rank) -> bool {
        false
    }

    /// Stops accepting connections and sending. Returns whether all sent frames will arrive even if
    /// the transport is dropped now. Until then the engine keeps polling, and calls it again.
    fn poll_shutdown(&mut self) -> bool;

    /// Returns the names and values of what the connection to `peer` uses, such as its device, for
    /// diagnosis. They should be equal on nodes that are configured alike.
    fn describe_connection(&mut self, _peer: Rank) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    /// Returns the transport's RDMA interface. The result must be `Some` either always or never.
    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        None
    }

    /// Returns the transport's shared-memory interface. The result must be `Some` either always or
    /// never, and not if `rdma` is.
    fn shared_memory(&mut self) -> Option<&mut dyn SharedMemory> {
        None
    }
}

/// The name and the size limits of a transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// The name in routes and error messages: printable ASCII with no space, `=`, `;` or `@`.
    pub name: &'static str,
    /// The maximum payload of one frame, in bytes. It is at least [`MIN_PAYLOAD`].
    pub max_payload: usize,
    /// Messages up to this length use the eager protocol. Larger ones use rendezvous, unless they fit
    /// one frame and eager is measured to be faster. It is at most `max_payload`.
    pub eager_limit: usize,
}

/// The peers of one transport, and how to authenticate them. libfabric calls this an address
/// vector.
pub struct PeerAddresses {
    /// The job's secret. Each connection must authenticate with it, as
    /// [`Handshake`](crate::Handshake) does.
    pub secret: Secret,
    /// Indexed by rank: the address of each peer that is routed over this transport.
    pub addresses: Vec<Option<String>>,
    /// A peer whose host has not answered for this long is disconnected.
    pub keepalive_timeout: Duration,
}

/// Whether a frame may be delayed, to be coalesced with later ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendHint {
    /// Transmit it immediately, unless it is part of a burst.
    Flush,
    /// More frames are likely to follow, as with `MSG_MORE` and `FI_MORE`.
    More,
}

/// The result of [`Transport::send`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum SendStatus {
    /// The frame was transmitted.
    Sent,
    /// The frame was copied, and needs [`Transport::flush`].
    Buffered,
    /// Nothing was accepted. The engine polls, and retries the same frame.
    WouldBlock,
}

/// The result of [`Transport::arm`]. Shorter timeouts compare as less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WaitTimeout {
    /// Do not sleep: there is work already.
    Zero,
    /// Sleep at most this long, then poll and arm again.
    After(Duration),
    /// Sleep until a file descriptor is readable.
    Infinite,
}

impl WaitTimeout {
    /// The timeout for work that makes no file descriptor readable.
    pub const POLL_INTERVAL: Self = Self::After(Duration::from_millis(1));

    /// Returns `Zero` if `has_work` is set, and otherwise `Infinite`.
    pub fn zero_if(has_work: bool) -> Self {
        if has_work { Self::Zero } else { Self::Infinite }
    }
}

/// The result of [`Transport::poll`]. Only `Frame` borrows, so the others can be queued as
/// `Event<'static>`.
#[derive(Debug)]
pub enum Event<'a> {
    /// A frame has arrived, completely or in part.
    Frame(Frame<'a>),
    /// The buffer passed to [`Transport::recv_payload_into`] for this peer is filled.
    PayloadReceived(Rank),
    /// An [`Rdma::read`] or [`Rdma::write`] has succeeded. One that fails disconnects its peer.
    Completed(WorkId),
    /// The connection to this peer is established, whichever end initiated it.
    Connected(Rank),
    /// One end lacks the resources to connect, such as file descriptors, and the transport keeps
    /// trying. It repeats while that lasts, and comes only before [`Event::Connected`]. It must not
    /// be returned once the transport accepts frames for the peer.
    ConnectDelayed(Rank, Error),
    /// The last event of this peer: it has exited, closed the connection, or become unreachable.
    Disconnected(Rank, Error),
}
