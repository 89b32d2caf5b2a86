//! What a service, such as RMA, uses of communicators and requests. Applications cannot name these
//! items.

use bytemuck::Pod;
use farside_core::{Buffer, DestinationBuffer, Error, Result, SourceBuffer};

use super::{
    Communicator, Completion, Failed, Kept, MaybeDangling, Message, Produced, Raw, Request, Source,
    Tag,
};
use crate::context_id::to_rma_context;
use crate::engine::StartResult;
use crate::engine::service::State;
use crate::group::Group;
use crate::protocol::{OnDrop, SendMode};
use crate::runtime::{EngineRef, ExecutionMode};

/// The parts of a [`Communicator`] that a service uses.
pub trait CommunicatorExt {
    /// The communicator's engine.
    ///
    /// # Safety
    /// The caller must wait for, or create requests of, only operations that it has started.
    /// Otherwise the owner of an operation could release its buffer before completion.
    unsafe fn engine(&self) -> &EngineRef;

    /// The context id, which is the same on all ranks.
    fn context_id(&self) -> u64;

    /// The communicator's ranks.
    fn group(&self) -> &Group;

    /// Creates a communicator of the same ranks in a separate context, for the service's messages.
    /// It is not collective.
    fn create_internal_communicator(&self) -> Communicator;

    /// Starts to send an empty message, and transmits it together with all buffered frames.
    fn start_empty_send(&self, to: usize, tag: u32) -> StartResult;

    /// Starts to receive an empty message. In blocking `mode` the caller must wait immediately.
    fn start_empty_recv(&self, from: usize, tag: u32, mode: ExecutionMode) -> StartResult;

    /// Sends `error` in place of a message. The receive at `to` that matches `tag` fails with it.
    fn send_failure(&self, error: &Error, to: usize, tag: u32) -> Result<()>;

    /// Starts a cancel-safe receive of an empty message.
    fn irecv_empty(&self, from: Source, tag: Tag) -> Result<Request<Raw>>;
}

impl CommunicatorExt for Communicator {
    #[inline]
    unsafe fn engine(&self) -> &EngineRef {
        self.engine_ref()
    }

    #[inline]
    fn context_id(&self) -> u64 {
        self.context
    }

    #[inline]
    fn group(&self) -> &Group {
        &self.group
    }

    fn create_internal_communicator(&self) -> Self {
        Self::new(self.engine_ref().clone(), self.group.clone(), to_rma_context(self.context))
    }

    fn start_empty_send(&self, to: usize, tag: u32) -> StartResult {
        let (to, envelope) = match self.create_envelope(to, tag) {
            Ok(address) => address,
            Err(error) => {
                return self.engine_ref().with_locked(|state| state.engine.start_failed(error));
            }
        };
        self.engine_ref().with_locked(
            #[inline(always)]
            |State { engine, .. }| {
                let (data, mode) = (SourceBuffer::EMPTY, SendMode::Nonblocking);
                let send = engine.start_traced_send(data, to, envelope, mode);
                engine.flush();
                send
            },
        )
    }

    fn start_empty_recv(&self, from: usize, tag: u32, mode: ExecutionMode) -> StartResult {
        let (destination, spec) =
            (DestinationBuffer::EMPTY, self.create_match_spec(from.into(), tag.into()));
        self.engine_ref().with_locked(|state| match (spec, mode) {
            (Ok(spec), ExecutionMode::Blocking) => {
                state.start_traced_blocking_recv(destination, spec)
            }
            (Ok(spec), ExecutionMode::Task) => {
                state.engine.start_traced_recv(destination, spec, OnDrop::Discard)
            }
            (Err(error), _) => state.engine.start_failed(error),
        })
    }

    fn send_failure(&self, error: &Error, to: usize, tag: u32) -> Result<()> {
        let (to, envelope) = self.create_envelope(to, tag)?;
        self.engine_ref()
            .with_locked(|state| state.engine.send_collective_error(error, to.peer, envelope));
        Ok(())
    }

    fn irecv_empty(&self, from: Source, tag: Tag) -> Result<Request<Raw>> {
        let (destination, spec) =
            (DestinationBuffer::EMPTY.into(), self.create_match_spec(from, tag)?);
        // SAFETY: an empty buffer is always valid.
        let on_drop = unsafe { OnDrop::requeue() };
        Ok(self.start_recv_request(destination, spec, on_drop, MaybeDangling::new(Raw)))
    }
}

impl EngineRef {
    /// Creates the request of the operation `started`, which owns `buffer`.
    #[inline]
    pub fn create_request<P: Completion>(
        &self,
        started: StartResult,
        buffer: MaybeDangling<P>,
    ) -> Request<P> {
        Request::new(self, started, buffer)
    }

    /// [`create_request`](Self::create_request), or the error in `started` together with `buffer`.
    #[inline]
    pub fn try_create_request<P: Completion>(
        &self,
        started: Result<StartResult>,
        buffer: MaybeDangling<P>,
    ) -> Result<Request<P>, Failed<P>> {
        Request::try_new(self, started, buffer)
    }

    /// [`try_create_request`](Self::try_create_request) for an operation that has no status.
    #[inline]
    pub fn try_create_kept_request<B: Send + 'static>(
        &self,
        started: Result<StartResult>,
        buffer: MaybeDangling<B>,
    ) -> Result<Request<Kept<B>>, Failed<B>> {
        Request::try_new(self, started, MaybeDangling::new(Kept(buffer)))
            .map_err(|Failed { error, buffer }| Failed { error, buffer: buffer.0.into_inner() })
    }

    /// [Spawns](Self::spawn) `future`, and returns a request for its output.
    pub fn spawn_request<T: Send + 'static, E: Send + 'static>(
        &self,
        future: impl Future<Output = Result<T, E>> + Send + 'static,
    ) -> Request<Produced<T, E>> {
        let (produced, task) = Produced::create_task(None, future);
        Request::new(self, self.spawn(task), MaybeDangling::new(produced))
    }
}

/// Takes the very buffer that the sender of `message` passed to
/// [`hand_over`](Communicator::hand_over). Returns `message` if it has no such buffer, or if
/// that is not mapped in this process.
pub fn try_take_buffer<T: Pod>(message: Message) -> Result<Buffer<T>, Message> {
    message.try_take_buffer()
}
