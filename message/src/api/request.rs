use std::fmt;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use farside_core::Result;

use super::lifetime::release_dropped_operation;
use super::request_set::{GetOperation, OpRef, Pending};
use super::try_take_result;
use super::{Canceller, Completion, Failed, MaybeDangling, Status};
use crate::engine::service::State;
use crate::engine::{OpId, OpResult, StartResult, StartState};
use crate::protocol::Cancellation;
use crate::runtime::{EngineRef, ExecutionMode};

const RESULT_ALREADY_TAKEN: &str = "the request's result has already been taken";

/// A non-blocking operation, which owns its buffer `P` and returns it at completion.
///
/// [`wait`](Request::wait) for it, [`test`](Request::test) it in a loop, or `.await` it on any
/// executor.
///
/// # Cancel safety
/// Awaiting `&mut request` is always cancel safe: the operation belongs to the request, not to
/// the await. Dropping the request never blocks, and the method that returned it documents the
/// effect:
///
/// - A receive consumes no message. One that it had matched goes, in order, to the next receive
///   that matches it.
/// - Any other operation continues until it completes. Its result is lost, and its buffer is
///   freed afterwards.
#[doc(alias = "MPI_Request")]
#[must_use = "a dropped receive consumes no message, and the errors of a dropped request are lost"]
pub struct Request<P: Completion> {
    started: StartResult,
    /// `Some` while the operation is in the engine's table.
    pub(super) engine_ref: Option<EngineRef>,
    /// `Some` until the result has been taken.
    buffer: Option<MaybeDangling<P>>,
    /// Whether it is a receive that fails if the message ends in a partial element.
    checks_elements: bool,
}

impl<P: Completion> Request<P> {
    #[inline(always)]
    pub(super) fn new(
        engine_ref: &EngineRef,
        started: StartResult,
        buffer: MaybeDangling<P>,
    ) -> Self {
        let engine_ref =
            if started.pending_id().is_some() { Some(engine_ref.clone()) } else { None };
        Self { started, engine_ref, buffer: Some(buffer), checks_elements: false }
    }

    /// [`new`](Request::new), or the error that prevented the operation from starting.
    #[inline(always)]
    pub(super) fn try_new(
        engine_ref: &EngineRef,
        started: Result<StartResult>,
        buffer: MaybeDangling<P>,
    ) -> Result<Self, Failed<P>> {
        match started {
            Ok(started) => Ok(Self::new(engine_ref, started, buffer)),
            Err(error) => Err(Failed { error, buffer: buffer.into_inner() }),
        }
    }

    /// [`new`](Request::new) for the operation that `start` starts, with one acquisition of the
    /// engine lock.
    #[inline(always)]
    pub(super) fn start(
        engine_ref: &EngineRef,
        start: impl FnOnce(&mut State) -> StartResult,
        buffer: MaybeDangling<P>,
    ) -> Self {
        let (started, engine_ref) = engine_ref.start_operation(start);
        Self { started, engine_ref, buffer: Some(buffer), checks_elements: false }
    }

    #[inline]
    pub(super) fn with_element_check(mut self, checks_elements: bool) -> Self {
        self.checks_elements = checks_elements;
        self
    }

    /// Returns a request for the same operation, and leaks the buffer.
    #[inline(always)]
    pub(super) fn forget_buffer(self) -> Request<()> {
        let mut request = ManuallyDrop::new(self);
        Request {
            started: std::mem::replace(
                &mut request.started,
                StartResult::completed(OpResult::NONE),
            ),
            engine_ref: request.engine_ref.take(),
            buffer: request.buffer.is_some().then(|| MaybeDangling::new(())),
            checks_elements: false,
        }
    }

    #[inline]
    pub(super) fn get_pending_operation(&self) -> Option<(&EngineRef, OpId)> {
        Some((self.engine_ref.as_ref()?, self.started.pending_id()?))
    }

    /// Makes progress without blocking, and returns whether the operation has completed. If so,
    /// [`wait`](Request::wait) returns its result immediately.
    #[doc(alias = "MPI_Test", alias = "MPI_Request_get_status")]
    #[inline]
    pub fn test(&self) -> bool {
        super::test_all(std::slice::from_ref(self))
    }

    /// [`test`](Request::test) without making progress, for scanning many requests.
    #[doc(alias = "is_complete")]
    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        self.get_pending_operation().is_none_or(
            #[inline(always)]
            |(engine_ref, id)| {
                engine_ref.with_locked(
                    #[inline(always)]
                    |state| state.engine.is_complete(id),
                )
            },
        )
    }

    /// Whether the operation succeeded within the call that started it, as an eager send does.
    /// Dropping such a request loses only its result.
    #[inline]
    pub fn was_immediate(&self) -> bool {
        self.engine_ref.is_none()
    }

    /// Blocks until the operation has completed, and returns its result.
    ///
    /// # Errors
    /// Those of the method that returned the request. If the request owns a buffer, the error has
    /// it.
    #[doc(alias = "MPI_Wait")]
    #[inline(always)]
    pub fn wait(self) -> Result<P::Output, P::Error> {
        // Every path empties the request, so the caller's fast path needs no destructor call.
        let mut request = ManuallyDrop::new(self);
        // Each path calls `complete` itself: a result that they shared would be passed through
        // memory.
        if let Some(result) = try_take_result(&mut request) {
            return result;
        }
        match (request.engine_ref.take(), request.started.pending_id()) {
            (Some(engine_ref), Some(id)) => request.complete(engine_ref.block_and_release(id)),
            (engine_ref, _) => {
                std::mem::forget(engine_ref);
                let result = request.get_immediate_result();
                request.complete(result)
            }
        }
    }

    /// Tries to cancel a receive, probe or send that has not matched. The request must still be
    /// waited for.
    ///
    /// Either the whole message is transferred or none of it. In the second case the buffer is
    /// unchanged, and the [`Status`] has `cancelled` set. A request that has no status fails with
    /// `Cancelled`.
    ///
    /// # Examples
    /// ```
    /// farside::local(1, |world| {
    ///     let request = world.irecv(vec![0u8; 8], 0, 0)?;
    ///     assert_eq!(request.cancel(), farside::Cancellation::Done);
    ///     assert!(request.wait()?.1.cancelled);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[doc(alias = "MPI_Cancel")]
    pub fn cancel(&self) -> Cancellation {
        super::cancel::cancel_operation(self.get_pending_operation())
    }

    /// Returns a handle that cancels this request, for example from another thread.
    pub fn canceller(&self) -> Canceller {
        Canceller::new(self.get_pending_operation())
    }

    /// Discards the request and its result. The operation continues, and a receive consumes its
    /// message.
    #[doc(alias = "MPI_Request_free")]
    pub fn free(mut self) {
        if let (Some(engine_ref), Some(id)) = (self.engine_ref.take(), self.started.pending_id()) {
            let buffer = Box::new(self.buffer.take());
            engine_ref.owner_process().run_destructor(|| {
                engine_ref.with_locked(|state| state.engine.release(id, Some(buffer)));
            });
        }
    }

    /// Marks a send as complete from the program's point of view, as a buffered send is. If the
    /// process exits with the world alive, the message is then delivered, whatever the exit status.
    /// Nor does the send fail while its connection lacks resources. Returns false if it has already
    /// completed.
    #[doc(alias = "MPI_Bsend")]
    pub fn mark_buffered(&self) -> bool {
        self.get_pending_operation().is_some_and(|(engine_ref, id)| {
            engine_ref.with_locked(|state| state.engine.mark_buffered(id))
        })
    }

    /// Limits how long a [buffered](Request::mark_buffered) send waits for a connection that lacks
    /// resources. Once `timeout` has elapsed, it fails as any other send does, with an error that
    /// names the limit. The timeout does not apply to the wait for a receive.
    pub fn set_connect_timeout(&self, timeout: Duration) {
        if let Some((engine_ref, id)) = self.get_pending_operation() {
            let deadline = Instant::now().checked_add(timeout);
            engine_ref.with_locked(|state| state.engine.set_connect_deadline(id, deadline));
        }
    }

    #[inline]
    fn get_immediate_result(&self) -> Result<OpResult> {
        match self.started.state() {
            StartState::Completed(op_result) => Ok(op_result),
            StartState::Pending(_) => panic!("{RESULT_ALREADY_TAKEN}"),
        }
    }

    /// Converts the `result` of an operation that is not in the engine's table, or no longer.
    #[inline(always)]
    pub(super) fn complete(&mut self, mut result: Result<OpResult>) -> Result<P::Output, P::Error> {
        drop(self.engine_ref.take());
        if P::ELEMENT_SIZE > 1 && self.checks_elements {
            result = result.and_then(
                #[inline(always)]
                |op_result| {
                    Status::from(op_result).check_elements(P::ELEMENT_SIZE).map(|_| op_result)
                },
            );
        }
        self.buffer.take().expect(RESULT_ALREADY_TAKEN).into_inner().complete(result)
    }
}

impl ExecutionMode {
    /// [`Request::wait`], as a step of a future that runs in this mode.
    pub async fn wait_request<P: Completion>(
        self,
        request: Request<P>,
    ) -> Result<P::Output, P::Error> {
        let mut request = ManuallyDrop::new(request);
        let result = match request.get_pending_operation() {
            Some((engine_ref, id)) => self.wait(engine_ref, StartResult::pending(id)).await,
            None => request.get_immediate_result(),
        };
        request.complete(result)
    }
}

impl<P: Completion> Pending for Request<P> {}

impl<P: Completion> GetOperation for Request<P> {
    #[inline]
    fn get_operation(&self) -> Option<OpRef<'_>> {
        self.buffer.as_ref().map(|_| OpRef(self.get_pending_operation()))
    }
}

// The buffer's elements are behind a pointer, so the request can move while it is pending.
impl<P: Completion> Unpin for Request<P> {}

impl<P: Completion> Future for Request<P> {
    type Output = Result<P::Output, P::Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let result = match self.get_pending_operation() {
            Some((engine_ref, id)) => ready!(engine_ref.poll(id, context.waker())),
            None => self.get_immediate_result(),
        };
        Poll::Ready(self.complete(result))
    }
}

impl<P: Completion> Drop for Request<P> {
    #[inline(always)]
    fn drop(&mut self) {
        if let (Some(engine_ref), Some(id)) = (&self.engine_ref, self.started.pending_id()) {
            release_dropped_operation(engine_ref, id, Box::new(self.buffer.take()));
        }
    }
}

impl<P: Completion> fmt::Debug for Request<P> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Request").finish_non_exhaustive()
    }
}
