//! Point-to-point sends.

use bytemuck::{Pod, cast_slice};
use farside_core::{Layout, Result, SourceSegments};

use super::{Communicator, Failed, MaybeDangling, Raw, Request, SendBuffer};
use crate::engine::StartResult;
use crate::engine::service::State;
use crate::protocol::SendMode;

impl Communicator {
    /// Sends `data` to rank `to`, and returns when `data` may be changed. A message above the eager
    /// limit uses rendezvous, and so waits for its receive.
    ///
    /// # Errors
    /// `InvalidInput` if `to` is out of range, or a [communication
    /// error](crate::Communicator#communication-errors).
    ///
    /// # Examples
    /// ```
    /// farside::local(2, |world| {
    ///     if world.rank() == 0 {
    ///         world.send(&[1.5, 2.5], 1, 7)?;
    ///     } else {
    ///         let mut buffer = [0.0; 2];
    ///         world.recv(&mut buffer, 0, 7)?;
    ///         assert_eq!(buffer, [1.5, 2.5]);
    ///     }
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[doc(alias = "MPI_Send")]
    #[inline]
    pub fn send<T: Pod>(&self, data: &[T], to: usize, tag: u32) -> Result<()> {
        self.send_bytes(cast_slice(data), to, tag)
    }

    /// Sends `data` in synchronous mode: it returns only after a receive has matched the message.
    ///
    /// # Errors
    /// As for [`send`](Communicator::send).
    #[doc(alias = "MPI_Ssend")]
    pub fn ssend<T: Pod>(&self, data: &[T], to: usize, tag: u32) -> Result<()> {
        self.send_borrowed(data, None, to, tag, SendMode::Synchronous)
    }

    /// [`send`](Communicator::send) of the part of `data` that `layout` selects.
    ///
    /// # Errors
    /// As for [`send`](Communicator::send), and `InvalidInput` if `layout` extends beyond `data`.
    pub fn send_segments<T: Pod>(
        &self,
        data: &[T],
        layout: &Layout,
        to: usize,
        tag: u32,
    ) -> Result<()> {
        self.send_borrowed(data, Some(layout), to, tag, SendMode::Blocking)
    }

    /// Starts to send `data`. The request owns the buffer, and returns it at completion.
    ///
    /// # Errors
    /// As for [`send`](Communicator::send). The error has the buffer.
    ///
    /// # Cancel safety
    /// If the request is dropped the message is still sent, so sending it again duplicates it. To
    /// cancel it, call [`Request::cancel`] and await the request.
    ///
    /// # Examples
    /// ```
    /// farside::local(2, |world| {
    ///     let peer = 1 - world.rank();
    ///     let request = world.isend(vec![world.rank(); 100_000], peer, 0)?;
    ///     assert_eq!(world.recv_vec::<usize>(peer, 0)?.0, [peer; 100_000]);
    ///     let (buffer, _) = request.wait()?;
    ///     assert_eq!(buffer.len(), 100_000);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[doc(alias = "MPI_Isend")]
    #[inline]
    pub fn isend<B: SendBuffer>(
        &self,
        data: B,
        to: usize,
        tag: u32,
    ) -> Result<Request<B>, Failed<B>> {
        self.create_send_request(data, None, to, tag, SendMode::Nonblocking)
    }

    /// [`ssend`](Communicator::ssend) without blocking.
    ///
    /// # Errors
    /// As for [`isend`](Communicator::isend).
    ///
    /// # Cancel safety
    /// As for [`isend`](Communicator::isend): the message is still sent if the request is dropped.
    #[doc(alias = "MPI_Issend")]
    pub fn issend<B: SendBuffer>(
        &self,
        data: B,
        to: usize,
        tag: u32,
    ) -> Result<Request<B>, Failed<B>> {
        self.create_send_request(data, None, to, tag, SendMode::Synchronous)
    }

    /// [`send_segments`](Communicator::send_segments) without blocking.
    ///
    /// # Errors
    /// As for [`send_segments`](Communicator::send_segments). The error has the buffer.
    ///
    /// # Cancel safety
    /// As for [`isend`](Communicator::isend): the message is still sent if the request is dropped.
    pub fn isend_segments<B: SendBuffer>(
        &self,
        data: B,
        layout: &Layout,
        to: usize,
        tag: u32,
    ) -> Result<Request<B>, Failed<B>> {
        self.create_send_request(data, Some(layout), to, tag, SendMode::Nonblocking)
    }

    #[inline(always)]
    pub(super) fn start_send(
        &self,
        data: impl Into<SourceSegments<'static>>,
        to: usize,
        tag: u32,
        mode: SendMode,
    ) -> Result<StartResult> {
        let (to, envelope) = self.create_envelope(to, tag)?;
        Ok(self.engine_ref().with_locked(
            #[inline(always)]
            |state| state.engine.start_traced_send(data, to, envelope, mode),
        ))
    }

    /// Starts to send an empty message in place of one of `len` bytes of heap memory, for a rank
    /// that [replays a trace](crate::Role). It waits for its receive exactly if that message would.
    ///
    /// # Errors
    /// As for [`send`](Communicator::send).
    ///
    /// # Cancel safety
    /// As for [`isend`](Communicator::isend): the message is still sent if the request is dropped.
    #[doc(alias = "isend_without_payload")]
    pub fn isend_hollow(&self, len: usize, to: usize, tag: u32) -> Result<Request<Raw>> {
        let (to, envelope) = self.create_envelope(to, tag)?;
        let start =
            |state: &mut State| state.engine.start_traced_send_without_payload(len, to, envelope);
        Ok(Request::start(self.engine_ref(), start, MaybeDangling::new(Raw)))
    }
}
