//! Cancelling requests, and sends that have completed (`MPI_Cancel`).

use std::fmt;

use farside_core::{Result, SourceSegments};

use super::{Communicator, Failed, MaybeDangling, Raw, Request, SendBuffer};
use crate::engine::{OpGeneration, OpId, StartResult};
use crate::protocol::{Cancellation, Receipt};
use crate::runtime::EngineRef;

/// Cancels a request without a reference to it, for example while another thread waits for it.
/// It may outlive the request.
#[doc(alias = "CancelHandle")]
#[derive(Clone)]
pub struct Canceller(Option<(EngineRef, OpGeneration)>);

impl Canceller {
    pub(super) fn new(pending: Option<(&EngineRef, OpId)>) -> Self {
        Self(pending.and_then(|(engine_ref, id)| {
            Some((
                engine_ref.clone(),
                engine_ref.with_locked(|state| state.engine.get_generation(id))?,
            ))
        }))
    }

    /// Cancels the request, as [`Request::cancel`] does.
    pub fn cancel(&self) -> Cancellation {
        let Some((engine_ref, generation)) = &self.0 else { return Cancellation::TooLate };
        engine_ref.with_locked(|state| state.engine.cancel_generation(*generation))
    }
}

pub(super) fn cancel_operation(pending: Option<(&EngineRef, OpId)>) -> Cancellation {
    pending.map_or(Cancellation::TooLate, |(engine_ref, id)| {
        engine_ref.with_locked(|state| state.engine.cancel(id))
    })
}

impl fmt::Debug for Canceller {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Canceller").finish_non_exhaustive()
    }
}

impl Communicator {
    /// [`isend`](Communicator::isend) that also returns a receipt, with which
    /// [`recall`](Communicator::recall) can cancel the message even after the send has completed.
    ///
    /// # Errors
    /// As for [`isend`](Communicator::isend).
    ///
    /// # Cancel safety
    /// As for [`isend`](Communicator::isend): the message is still sent if the request is dropped.
    #[doc(alias = "isend_cancellable")]
    pub fn isend_recallable<B: SendBuffer>(
        &self,
        data: B,
        to: usize,
        tag: u32,
    ) -> Result<(Request<B>, Receipt), Failed<B>> {
        self.create_cancellable_send_request(data, to, tag)
    }

    /// Cancels the message of `receipt` if no receive has matched it. It may have been sent on any
    /// communicator of this world. The request's status has `cancelled` set if that succeeds. It
    /// completes without any call by the receiver's program.
    ///
    /// # Errors
    /// The request fails with a [communication error](crate::Communicator#communication-errors).
    ///
    /// # Cancel safety
    /// If the request is dropped the cancellation still happens, but its result is lost.
    #[doc(alias = "MPI_Cancel", alias = "cancel_send")]
    pub fn recall(&self, receipt: Receipt) -> Request<Raw> {
        Request::start(
            self.engine_ref(),
            |state| state.engine.start_cancel_send(receipt),
            MaybeDangling::new(Raw),
        )
    }

    /// `get_data` runs under the lock: segments that were created earlier would be kept in memory,
    /// to be dropped if locking panics.
    #[inline(always)]
    pub(super) fn start_cancellable_send(
        &self,
        get_data: impl FnOnce() -> SourceSegments<'static>,
        to: usize,
        tag: u32,
    ) -> Result<(StartResult, Receipt)> {
        let (to, envelope) = self.create_envelope(to, tag)?;
        Ok(self.engine_ref().with_locked(
            #[inline(always)]
            move |state| state.engine.start_traced_cancellable_send(get_data(), to, envelope),
        ))
    }
}
