use std::fmt;

use bytemuck::Pod;
use farside_core::{Buffer, DestinationSegments, Error, ErrorKind, Result};

use super::{RecvBuffer, Request, Status};
use crate::engine::{OpResult, StartResult};
use crate::protocol::{DroppedReceive, OnDrop};
use crate::runtime::{EngineRef, ExecutionMode, run_blocking};

/// A message that a matched probe has removed from matching, so that no other receive can match
/// it. Dropping it discards the message, and its send succeeds.
#[doc(alias = "MPI_Message")]
#[must_use = "a dropped message is discarded"]
pub struct Message {
    pub(super) engine_ref: EngineRef,
    /// Its key in the engine's table of matched messages.
    key: usize,
    pub(super) status: Status,
}

impl Message {
    #[inline]
    pub(super) fn new(engine_ref: EngineRef, key: usize, outcome: OpResult) -> Self {
        Self { engine_ref, key, status: outcome.into() }
    }

    pub(super) async fn wait_for_match(
        mut self,
        mode: ExecutionMode,
        probe: StartResult,
    ) -> Result<Self> {
        self.status = mode.wait(&self.engine_ref, probe).await?.into();
        Ok(self)
    }

    /// The message's source, tag and length.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Receives the message into `buffer`.
    ///
    /// # Errors
    /// As for [`Communicator::recv`](super::Communicator::recv).
    #[doc(alias = "MPI_Mrecv")]
    pub fn recv<T: Pod>(self, buffer: &mut [T]) -> Result<Status> {
        run_blocking(self.recv_into(ExecutionMode::Blocking, buffer))?
            .check_elements(size_of::<T>())
    }

    /// [`recv`](Message::recv) without blocking.
    ///
    /// # Errors
    /// The request fails as [`recv`](Message::recv) does.
    ///
    /// # Cancel safety
    /// As for [`Communicator::irecv`](super::Communicator::irecv): if the request is dropped, the
    /// message returns to the communicator, where any receive can match it.
    #[doc(alias = "MPI_Imrecv")]
    pub fn irecv<B: RecvBuffer>(self, buffer: B) -> Request<B> {
        self.create_recv_request(buffer)
    }

    /// Receives the message into a new vector.
    ///
    /// # Errors
    /// As for [`Communicator::recv_vec`](super::Communicator::recv_vec).
    pub fn into_vec<T: Pod>(self) -> Result<(Vec<T>, Status)> {
        let (elements, status) = run_blocking(self.recv_new_vec(ExecutionMode::Blocking))?;
        Ok((elements, status.check_elements(size_of::<T>())?))
    }

    /// Receives the message into library memory.
    ///
    /// # Errors
    /// As for [`Communicator::recv_buffer`](super::Communicator::recv_buffer).
    pub fn into_buffer<T: Pod>(self) -> Result<(Buffer<T>, Status)> {
        let (buffer, status) = run_blocking(self.recv_new_buffer(ExecutionMode::Blocking))?;
        Ok((buffer, status.check_elements(size_of::<T>())?))
    }

    pub(super) fn try_take_buffer<T: Pod>(self) -> Result<Buffer<T>, Self> {
        self.engine_ref
            .with_locked(|state| state.engine.import_matched_buffer(self.key))
            .ok_or(self)
    }

    /// Returns the message to matching, in the position of the receive that was `dropped`.
    pub(super) fn requeue(self, dropped: &DroppedReceive) {
        self.engine_ref.with_locked(|state| {
            state.engine.complete_requeue_of_matched_message(dropped, self.key)
        });
    }

    fn take_requeued_storage<S: 'static>(&self) -> Option<S> {
        self.engine_ref.with_locked(|state| state.engine.take_requeued_storage(self.key))
    }

    /// A partial last element is padded with zeros, so that a dropped request still has the whole
    /// message.
    pub(super) async fn recv_new_vec<T: Pod>(
        self,
        mode: ExecutionMode,
    ) -> Result<(Vec<T>, Status)> {
        if let Some(elements) = self.take_requeued_storage() {
            return Ok((elements, self.status));
        }
        let mut elements = bytemuck::allocation::try_zeroed_vec(self.get_element_count::<T>())
            .map_err(|()| {
                let message =
                    format_args!("cannot allocate {} bytes for a message", self.status.bytes);
                Error::new(ErrorKind::OutOfMemory, message)
            })?;
        let status = self.recv_into(mode, &mut elements).await?;
        Ok((elements, status))
    }

    pub(super) async fn recv_new_buffer<T: Pod>(
        self,
        mode: ExecutionMode,
    ) -> Result<(Buffer<T>, Status)> {
        let status = self.status;
        if let Some(buffer) = self.take_requeued_storage() {
            return Ok((buffer, status));
        }
        let message = match self.try_take_buffer() {
            Ok(buffer) => return Ok((buffer, status)),
            Err(message) => message,
        };
        let mut buffer =
            message.engine_ref.rank_context().arena.alloc(message.get_element_count::<T>())?;
        message.recv_into(mode, &mut buffer).await?;
        Ok((buffer, status))
    }

    fn get_element_count<T>(&self) -> usize {
        self.status.bytes.div_ceil(size_of::<T>().max(1))
    }

    /// Call it at most once.
    #[inline]
    pub(super) fn start_recv(
        &self,
        destination: DestinationSegments<'static>,
        on_drop: OnDrop,
    ) -> StartResult {
        self.engine_ref
            .with_locked(|state| state.engine.start_matched_recv(self.key, destination, on_drop))
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        self.engine_ref.owner_process().run_destructor(|| {
            self.engine_ref.with_locked(|state| state.engine.discard_matched_message(self.key));
        });
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Message").field(&self.status).finish()
    }
}
