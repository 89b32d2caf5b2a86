//! Point-to-point receives into the caller's buffers.

use std::mem::ManuallyDrop;

use bytemuck::Pod;
use farside_core::{DestinationSegments, Layout, Result, Segments};

use super::{
    Communicator, Completion, Failed, MaybeDangling, RecvBuffer, Request, Source, Status, Tag,
};
use crate::engine::StartResult;
use crate::matching::MatchSpec;
use crate::protocol::OnDrop;

impl Communicator {
    /// Receives a message that matches `from` and `tag` into the start of `buffer`.
    ///
    /// # Errors
    /// - `InvalidInput` if `from` is out of range.
    /// - `Truncated` if the message is longer than `buffer`, which is filled. The message is
    ///   consumed.
    /// - `PartialElement` if its length is not a multiple of the size of `T`. The message is
    ///   consumed.
    /// - Otherwise a [communication error](crate::Communicator#communication-errors).
    ///
    /// # Examples
    /// ```
    /// farside::local(2, |world| {
    ///     if world.rank() == 0 {
    ///         world.send(&[1u32, 2], 1, 7)?;
    ///     } else {
    ///         let mut buffer = [0u32; 8];
    ///         let status = world.recv(&mut buffer, farside::Source::Any, farside::Tag::Any)?;
    ///         assert_eq!((status.source, status.tag, status.count::<u32>()), (0, 7, 2));
    ///     }
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[doc(alias = "MPI_Recv")]
    #[inline(always)]
    pub fn recv<T: Pod>(
        &self,
        buffer: &mut [T],
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Status> {
        self.recv_contiguous(buffer, self.create_match_spec(from.into(), tag.into())?)
    }

    /// [`recv`](Communicator::recv) into the part of `buffer` that `layout` selects.
    ///
    /// # Errors
    /// As for [`recv`](Communicator::recv), and `InvalidInput` if `layout` extends beyond `buffer`.
    /// A layout that selects parts of elements accepts any length.
    pub fn recv_segments<T: Pod>(
        &self,
        buffer: &mut [T],
        layout: &Layout,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Status> {
        self.recv_noncontiguous(buffer, layout, self.create_match_spec(from.into(), tag.into())?)
    }

    /// Starts to receive into the start of `buffer`. The request owns the buffer, and returns it at
    /// completion.
    ///
    /// # Errors
    /// As for [`recv`](Communicator::recv). The error has the buffer.
    ///
    /// # Cancel safety
    /// Cancel safe. If the request is dropped, a message that it had matched goes, in order, to the
    /// next receive that matches it. That does not hold for an [`Unmanaged`](super::Unmanaged)
    /// buffer, which behaves as in [`irecv_raw`](Communicator::irecv_raw).
    ///
    /// # Examples
    /// ```
    /// farside::local(2, |world| {
    ///     let peer = 1 - world.rank();
    ///     let request = world.irecv(vec![0usize; 1], peer, 0)?;
    ///     world.send(&[world.rank()], peer, 0)?;
    ///     assert_eq!(request.wait()?.0, [peer]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[doc(alias = "MPI_Irecv")]
    #[inline]
    pub fn irecv<B: RecvBuffer>(
        &self,
        buffer: B,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Request<B>, Failed<B>> {
        self.create_recv_request(buffer, None, from.into(), tag.into())
    }

    /// [`recv_segments`](Communicator::recv_segments) without blocking.
    ///
    /// # Errors
    /// As for [`recv_segments`](Communicator::recv_segments). The error has the buffer.
    ///
    /// # Cancel safety
    /// Cancel safe, as [`irecv`](Communicator::irecv) is.
    pub fn irecv_segments<B: RecvBuffer>(
        &self,
        buffer: B,
        layout: &Layout,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Request<B>, Failed<B>> {
        self.create_recv_request(buffer, Some(layout), from.into(), tag.into())
    }

    /// Sends `data` and receives into `buffer` concurrently, so that ranks which do this in a cycle
    /// cannot deadlock. If the send fails, the receive is cancelled.
    ///
    /// # Errors
    /// The error of [`send`](Communicator::send), or else that of [`recv`](Communicator::recv).
    ///
    /// # Examples
    /// ```
    /// farside::local(3, |world| {
    ///     let (next, previous) = ((world.rank() + 1) % 3, (world.rank() + 2) % 3);
    ///     let mut buffer = [0];
    ///     world.sendrecv((&[world.rank()], next, 0), (&mut buffer, previous, 0))?;
    ///     assert_eq!(buffer, [previous]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[doc(alias = "MPI_Sendrecv")]
    pub fn sendrecv<T: Pod, U: Pod>(
        &self,
        (data, to, send_tag): (&[T], usize, u32),
        (buffer, from, recv_tag): (&mut [U], impl Into<Source>, impl Into<Tag>),
    ) -> Result<Status> {
        let spec = self.create_match_spec(from.into(), recv_tag.into())?;
        self.sendrecv_slices((data, to, send_tag), (buffer, spec))?.check_elements(size_of::<U>())
    }

    /// [`sendrecv`](Communicator::sendrecv) between two parts of one buffer, such as an edge of a
    /// grid and its halo. Where the layouts overlap, the data that is sent may be old or new.
    ///
    /// # Errors
    /// As for [`sendrecv`](Communicator::sendrecv), and `InvalidInput` if a layout extends beyond
    /// `buffer`.
    pub fn sendrecv_within<T: Pod>(
        &self,
        buffer: &mut [T],
        (send_layout, to, send_tag): (&Layout, usize, u32),
        (recv_layout, from, recv_tag): (&Layout, impl Into<Source>, impl Into<Tag>),
    ) -> Result<Status> {
        let spec = self.create_match_spec(from.into(), recv_tag.into())?;
        self.sendrecv_layouts(buffer, (send_layout, to, send_tag), (recv_layout, spec))
    }

    #[inline(always)]
    pub(super) fn start_recv(
        &self,
        destination: impl Into<DestinationSegments<'static>>,
        spec: MatchSpec,
    ) -> StartResult {
        self.engine_ref().with_locked(
            #[inline(always)]
            |state| state.engine.start_traced_recv(destination, spec, OnDrop::Discard),
        )
    }

    /// Starts a receive, and returns its request, which owns `buffer`.
    #[inline(always)]
    pub(super) fn start_recv_request<P: Completion>(
        &self,
        destination: DestinationSegments<'static>,
        spec: MatchSpec,
        on_drop: OnDrop,
        buffer: MaybeDangling<P>,
    ) -> Request<P> {
        // A closure that unwinding would drop is kept in memory, with all that it captures.
        let destination = ManuallyDrop::new(destination);
        Request::start(
            self.engine_ref(),
            #[inline(always)]
            move |state| {
                state.engine.start_traced_recv(ManuallyDrop::into_inner(destination), spec, on_drop)
            },
            buffer,
        )
    }
}

/// Returns the size of which the length of a message for `destination`, a part of a buffer of
/// `T`s, must be a multiple. It is 1 if the layout selects parts of elements.
#[inline]
pub(super) fn get_element_size<T>(destination: &Segments) -> usize {
    if size_of::<T>() > 1 && destination.has_whole_elements(size_of::<T>()) {
        size_of::<T>()
    } else {
        1
    }
}
