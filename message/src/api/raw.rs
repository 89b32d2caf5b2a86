//! The raw API: operations on memory that the caller keeps valid, for layers such as an MPI
//! library.

use farside_core::{DestinationSegments, Result, Segments, SourceSegments};

use super::{Communicator, Completion, Kept, MaybeDangling, Message, Raw, Request, Source, Tag};
use crate::collective::{Collective, PendingTransfers};
use crate::protocol::{OnDrop, Receipt, SendMode};
use crate::runtime::{ExecutionMode, run_blocking};
use crate::signature::{CollectiveKind, CollectiveSignature};

impl Communicator {
    /// [`isend`](Communicator::isend) from a [`Span`](farside_core::Span) or [`Segments`] that the
    /// caller manages.
    ///
    /// # Errors
    /// As for [`send`](Communicator::send).
    ///
    /// # Cancel safety
    /// As for [`isend`](Communicator::isend): the message is still sent if the request is dropped.
    ///
    /// # Safety
    /// `data` must stay readable and unchanged until the operation completes, even if the request
    /// is dropped.
    #[inline(always)]
    pub unsafe fn isend_raw(
        &self,
        data: impl Into<Segments>,
        to: usize,
        tag: u32,
    ) -> Result<Request<Raw>> {
        // SAFETY: the caller keeps `data` readable and unchanged until completion.
        let source = unsafe { SourceSegments::new(data.into()) };
        self.create_raw_send_request(source, to, tag, SendMode::Nonblocking)
    }

    /// [`issend`](Communicator::issend) from memory that the caller manages.
    ///
    /// # Errors
    /// As for [`send`](Communicator::send).
    ///
    /// # Cancel safety
    /// As for [`isend`](Communicator::isend): the message is still sent if the request is dropped.
    ///
    /// # Safety
    /// As for [`isend_raw`](Communicator::isend_raw).
    pub unsafe fn issend_raw(
        &self,
        data: impl Into<Segments>,
        to: usize,
        tag: u32,
    ) -> Result<Request<Raw>> {
        // SAFETY: the caller keeps `data` readable and unchanged until completion.
        let source = unsafe { SourceSegments::new(data.into()) };
        self.create_raw_send_request(source, to, tag, SendMode::Synchronous)
    }

    #[inline(always)]
    fn create_raw_send_request(
        &self,
        source: SourceSegments<'static>,
        to: usize,
        tag: u32,
        mode: SendMode,
    ) -> Result<Request<Raw>> {
        let started = self.start_send(source, to, tag, mode)?;
        Ok(Request::new(self.engine_ref(), started, MaybeDangling::new(Raw)))
    }

    /// [`isend_recallable`](Communicator::isend_recallable) from memory that the caller manages.
    ///
    /// # Errors
    /// As for [`send`](Communicator::send).
    ///
    /// # Cancel safety
    /// As for [`isend`](Communicator::isend): the message is still sent if the request is dropped.
    ///
    /// # Safety
    /// As for [`isend_raw`](Communicator::isend_raw).
    #[doc(alias = "isend_cancellable_raw")]
    #[inline(always)]
    pub unsafe fn isend_recallable_raw(
        &self,
        data: impl Into<Segments>,
        to: usize,
        tag: u32,
    ) -> Result<(Request<Raw>, Receipt)> {
        // SAFETY: the caller keeps `data` readable and unchanged until completion.
        let get_data = || unsafe { SourceSegments::new(data.into()) };
        let (started, receipt) = self.start_cancellable_send(get_data, to, tag)?;
        Ok((Request::new(self.engine_ref(), started, MaybeDangling::new(Raw)), receipt))
    }

    /// [`irecv`](Communicator::irecv) into a [`Span`](farside_core::Span) or [`Segments`] that the
    /// caller manages. The message may have any length that fits.
    ///
    /// # Errors
    /// As for [`recv`](Communicator::recv), but never `PartialElement`.
    ///
    /// # Cancel safety
    /// Not cancel safe. A dropped request is cancelled if it has not matched. Otherwise its message
    /// is written to `destination`, and no other receive gets it.
    ///
    /// # Safety
    /// `destination` must stay writable, and must not be accessed otherwise, until the operation
    /// completes, even if the request is dropped.
    #[inline(always)]
    pub unsafe fn irecv_raw(
        &self,
        destination: impl Into<Segments>,
        from: Source,
        tag: Tag,
    ) -> Result<Request<Raw>> {
        // SAFETY: the caller grants exclusive access to `destination` until completion.
        let destination = unsafe { DestinationSegments::new(destination.into()) };
        let spec = self.create_match_spec(from, tag)?;
        Ok(self.start_recv_request(destination, spec, OnDrop::Discard, MaybeDangling::new(Raw)))
    }

    /// The most general collective: each rank sends to some ranks, and receives from some. Each
    /// entry is a peer's rank and a buffer. Every send needs a receive of the same length at its
    /// peer. All ranks call it, also those with empty lists.
    ///
    /// # Errors
    /// `InvalidInput` if a rank is out of range, or a [collective
    /// error](crate::Communicator#collective-errors).
    ///
    /// # Safety
    /// During the call, the buffers of `sends` must stay readable and unchanged. Those of
    /// `receives` must stay writable, and must not be accessed otherwise.
    #[doc(
        alias = "MPI_Alltoallw",
        alias = "MPI_Gatherv",
        alias = "MPI_Scatterv",
        alias = "alltoallw_raw"
    )]
    pub unsafe fn trade_raw(
        &self,
        sends: &[(usize, Segments)],
        receives: &[(usize, Segments)],
    ) -> Result<()> {
        // SAFETY: the caller keeps `sends` and `receives` valid during the call.
        unsafe { self.exchange_raw(ALLTOALLV, sends, receives) }
    }

    /// [`trade_raw`](Communicator::trade_raw) without blocking.
    ///
    /// # Errors
    /// As for [`trade_raw`](Communicator::trade_raw).
    ///
    /// # Cancel safety
    /// Not cancel safe: the collective continues if the request is dropped. See
    /// [`Communicator::ibarrier`].
    ///
    /// # Safety
    /// As for [`trade_raw`](Communicator::trade_raw), until the collective completes, even if the
    /// request is dropped.
    #[doc(alias = "MPI_Ialltoallw", alias = "ialltoallw_raw")]
    pub unsafe fn itrade_raw(
        &self,
        sends: &[(usize, Segments)],
        receives: &[(usize, Segments)],
    ) -> Result<Request<()>> {
        // SAFETY: the caller keeps `sends` and `receives` valid until completion.
        unsafe { self.iexchange_raw(ALLTOALLV, sends, receives) }
    }

    /// [`trade_raw`](Communicator::trade_raw) that implements the collective `signature`.
    ///
    /// # Errors
    /// As for [`trade_raw`](Communicator::trade_raw). It fails if a rank that this one exchanges
    /// data with passes another signature.
    ///
    /// # Safety
    /// As for [`trade_raw`](Communicator::trade_raw).
    pub unsafe fn exchange_raw(
        &self,
        signature: CollectiveSignature,
        sends: &[(usize, Segments)],
        receives: &[(usize, Segments)],
    ) -> Result<()> {
        let mut collective =
            self.start_exchange(signature, ExecutionMode::Blocking, sends, receives)?;
        let mut pending = PendingTransfers::new();
        // SAFETY: the caller keeps the buffers valid during the call, which waits for `pending`.
        unsafe { collective.start_exchange(&mut pending, sends, receives) };
        run_blocking(collective.wait_transfers(&mut pending));
        collective.take_result()
    }

    /// [`exchange_raw`](Communicator::exchange_raw) without blocking.
    ///
    /// # Errors
    /// As for [`exchange_raw`](Communicator::exchange_raw).
    ///
    /// # Cancel safety
    /// Not cancel safe: the collective continues if the request is dropped. See
    /// [`Communicator::ibarrier`].
    ///
    /// # Safety
    /// As for [`itrade_raw`](Communicator::itrade_raw).
    pub unsafe fn iexchange_raw(
        &self,
        signature: CollectiveSignature,
        sends: &[(usize, Segments)],
        receives: &[(usize, Segments)],
    ) -> Result<Request<()>> {
        let mut collective =
            self.start_exchange(signature, ExecutionMode::Task, sends, receives)?;
        let mut pending = PendingTransfers::new();
        // SAFETY: the caller keeps the buffers valid until the task has waited for `pending`.
        unsafe { collective.start_exchange(&mut pending, sends, receives) };
        let started = self.engine_ref().spawn(async move {
            collective.wait_transfers(&mut pending).await;
            collective.take_task_result()
        });
        Ok(Request::new(self.engine_ref(), started, MaybeDangling::new(())))
    }

    #[inline(always)]
    fn start_exchange(
        &self,
        signature: CollectiveSignature,
        mode: ExecutionMode,
        sends: &[(usize, Segments)],
        receives: &[(usize, Segments)],
    ) -> Result<Collective> {
        sends
            .iter()
            .chain(receives)
            .try_for_each(|(rank, _)| self.group.get_member(*rank).map(drop))?;
        Ok(self.start_data_collective(signature, mode))
    }
}

const ALLTOALLV: CollectiveSignature = CollectiveSignature::new(CollectiveKind::Alltoallv);

impl Message {
    /// [`irecv`](Message::irecv) into memory that the caller manages.
    ///
    /// # Errors
    /// The request fails as that of [`Communicator::irecv_raw`] does.
    ///
    /// # Cancel safety
    /// Not cancel safe. If the request is dropped, the message is still written to `destination`.
    ///
    /// # Safety
    /// As for [`Communicator::irecv_raw`].
    pub unsafe fn irecv_raw(self, destination: impl Into<Segments>) -> Request<Raw> {
        // SAFETY: the caller grants exclusive access to `destination` until completion.
        let destination = unsafe { DestinationSegments::new(destination.into()) };
        Request::new(
            &self.engine_ref,
            self.start_recv(destination, OnDrop::Discard),
            MaybeDangling::new(Raw),
        )
    }
}

/// Converts the request of a collective on [`Unmanaged`](crate::Unmanaged) buffers to one that
/// returns no buffers, so that the requests of all collectives have one type. Any other buffers are
/// leaked.
///
/// # Examples
/// ```
/// use farside::raw::{Unmanaged, forget_buffers};
///
/// farside::local(2, |world| {
///     let mut value = world.rank();
///     // SAFETY: `value` outlives the wait, and is not accessed before that returns.
///     let buffer = unsafe { Unmanaged::new(&raw mut value, 1) };
///     forget_buffers(world.ibroadcast(buffer, 1)?).wait()?;
///     assert_eq!(value, 1);
///     Ok(())
/// })?;
/// # Ok::<(), farside::Error>(())
/// ```
#[inline]
pub fn forget_buffers<B: Send + 'static>(request: Request<Kept<B>>) -> Request<()> {
    request.forget_buffer()
}

/// The fast path of [`Request::wait`], for a request that is stored in place. It makes no
/// progress and never blocks.
///
/// If it returns `Some`, the operation has completed and `request` is spent: it holds no
/// resource, need not be dropped, and must not be waited for again. `None` leaves `request`
/// unchanged. That does not imply that the operation is pending, so fall back to `wait` or
/// `test`.
///
/// # Errors
/// An operation that failed in the engine yields `None`. `Some(Err(_))` is an error that
/// [`Request::wait`] would return for a completed operation.
#[inline(always)]
pub fn try_take_result<P: Completion>(
    request: &mut Request<P>,
) -> Option<Result<P::Output, P::Error>> {
    let (engine_ref, id) = request.get_pending_operation()?;
    // SAFETY: on success the next statement forgets the reference, whose count this has released.
    let op_result = unsafe {
        engine_ref.try_release_with(
            #[inline(always)]
            |state| state.engine.try_take_success(id),
        )
    }?;
    std::mem::forget(request.engine_ref.take());
    Some(request.complete(Ok(op_result)))
}
