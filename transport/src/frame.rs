//! A received frame, borrowed in place from its transport.

use std::marker::PhantomData;

use crate::{Event, Rank, Span};

/// A received frame: a header of up to [`MAX_HEADER`](crate::MAX_HEADER) bytes, and a payload.
///
/// A transport may return a frame before its whole payload has arrived. The engine then calls
/// [`Transport::recv_payload_into`](crate::Transport::recv_payload_into) before the next poll, so a
/// large payload needs no intermediate copy.
///
/// # Examples
/// ```
/// # use farside_core::Rank;
/// # use farside_transport::Frame;
///
/// let frame = Frame::new(Rank(1), b"header", b"pay").with_remaining_len(4);
/// assert_eq!((frame.payload(), frame.total_len()), (&b"pay"[..], 7));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    peer: Rank,
    // With slices, `Option<Frame>` would test a pointer for null on the receive fast path.
    header: Span,
    payload: Span,
    remaining_len: usize,
    bytes: PhantomData<&'a [u8]>,
}

impl<'a> Frame<'a> {
    /// Creates a complete frame from `peer`.
    #[inline]
    pub fn new(peer: Rank, header: &'a [u8], payload: &'a [u8]) -> Self {
        // SAFETY: both spans are borrowed for `'a`.
        unsafe { Self::from_spans(peer, Span::of(header), Span::of(payload)) }
    }

    /// # Safety
    /// `header` and `payload` must stay readable and unchanged for `'a`.
    #[inline]
    pub(crate) unsafe fn from_spans(peer: Rank, header: Span, payload: Span) -> Self {
        Self { peer, header, payload, remaining_len: 0, bytes: PhantomData }
    }

    /// Marks the frame as partial: `remaining_len` more payload bytes follow.
    #[inline]
    #[must_use]
    pub fn with_remaining_len(self, remaining_len: usize) -> Self {
        Self { remaining_len, ..self }
    }

    /// The rank that sent the frame.
    #[inline]
    pub fn peer(&self) -> Rank {
        self.peer
    }

    /// The whole header.
    #[inline]
    pub fn header(&self) -> &'a [u8] {
        // SAFETY: the constructors require the span to stay readable and unchanged for `'a`.
        unsafe { self.header.bytes() }
    }

    /// The part of the payload that has arrived.
    #[inline]
    pub fn payload(&self) -> &'a [u8] {
        // SAFETY: the constructors require the span to stay readable and unchanged for `'a`.
        unsafe { self.payload.bytes() }
    }

    /// The number of payload bytes that have not arrived yet.
    #[inline]
    pub fn remaining_len(&self) -> usize {
        self.remaining_len
    }

    /// The length of the whole payload, including the bytes that have not arrived yet.
    #[inline]
    pub fn total_len(&self) -> usize {
        self.payload.len() + self.remaining_len
    }
}

/// The exclusive right to poll a [`Router`](crate::Router). It has no size.
///
/// A frame from the router borrows the guard instead of the router. So the engine can send and
/// change its own state while it holds a frame, but it cannot poll again or close the router.
///
/// ```compile_fail,E0499
/// # use farside_transport::{FrameGuard, Router};
/// fn poll_twice(router: &mut Router, guard: &mut FrameGuard) {
///     let first_frame = router.poll_frame(guard);
///     router.poll_frame(guard);
///     assert!(first_frame.is_some());
/// }
/// ```
pub struct FrameGuard(());

impl FrameGuard {
    /// Creates the guard of one router.
    ///
    /// # Safety
    /// No other guard may be passed to that router, and the router must not be dropped or probed
    /// while a frame borrows this guard.
    pub unsafe fn new() -> Self {
        Self(())
    }
}

impl Frame<'_> {
    /// Detaches the frame from the borrow of its transport.
    ///
    /// # Safety
    /// That transport must be neither polled nor dropped during `'b`.
    #[inline]
    pub(crate) unsafe fn detach<'b>(self) -> Frame<'b> {
        let Self { peer, header, payload, remaining_len, .. } = self;
        Frame { peer, header, payload, remaining_len, bytes: PhantomData }
    }
}

impl Event<'_> {
    /// Detaches the event from the borrow of its transport.
    ///
    /// # Safety
    /// That transport must be neither polled nor dropped during `'b`.
    #[inline]
    pub(crate) unsafe fn detach<'b>(self) -> Event<'b> {
        // SAFETY: only the lifetime changes, and `Transport` keeps a frame valid until the next
        // poll.
        unsafe { std::mem::transmute::<Self, Event<'b>>(self) }
    }
}
