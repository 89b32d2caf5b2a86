//! What a request owns while it is pending, and what it returns at completion.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use farside_core::{Error, Result};

use super::requeue::{ReceiveOutput, Received};
use super::{MaybeDangling, Request, SendBuffer, Status};
use crate::engine::{OpId, OpResult};
use crate::runtime::EngineRef;

/// What a [`Request`] owns while it is pending, and the result that it then returns.
///
/// A buffer `B` returns `(B, Status)` or [`Failed<B>`], and `()` returns `()` or an [`Error`].
/// The trait is sealed. To use a buffer type of your own, implement [`SendBuffer`].
pub trait Completion:
    Complete<<Self as Completion>::Output, <Self as Completion>::Error> + Send + 'static
{
    /// The result of success.
    type Output;
    /// The result of failure.
    type Error;
}

/// The methods of [`Completion`]. It seals that trait, since applications cannot name it.
pub trait Complete<Output, Error>: Sized {
    /// The size of the buffer's elements, of which a received length must be a multiple.
    const ELEMENT_SIZE: usize = 1;

    /// Converts the operation's `result` to the request's.
    fn complete(self, result: Result<OpResult>) -> Result<Output, Error>;

    /// For a completed receive that allocates its buffer: takes its message or its error.
    fn take_received(&mut self) -> Option<Result<Received>> {
        None
    }
}

impl<B: SendBuffer> Completion for B {
    type Output = (B, Status);
    type Error = Failed<B>;
}

impl<B: SendBuffer> Complete<(B, Status), Failed<B>> for B {
    const ELEMENT_SIZE: usize = size_of::<B::Element>();

    #[inline(always)]
    fn complete(self, result: Result<OpResult>) -> Result<(B, Status), Failed<B>> {
        match Status::from_result(result) {
            Ok(status) => Ok((self, status)),
            Err(error) => Err(Failed { error, buffer: self }),
        }
    }
}

impl Completion for () {
    type Output = ();
    type Error = Error;
}

impl Complete<(), Error> for () {
    #[inline]
    fn complete(self, result: Result<OpResult>) -> Result<()> {
        result.map(drop)
    }
}

/// The buffer type of a request on memory that the caller manages, or on none. The request
/// returns a [`Status`].
#[doc(alias = "RawBuffer")]
pub struct Raw;

impl Completion for Raw {
    type Output = Status;
    type Error = Error;
}

impl Complete<Status, Error> for Raw {
    #[inline(always)]
    fn complete(self, result: Result<OpResult>) -> Result<Status> {
        Status::from_result(result)
    }
}

/// An error, together with the buffer that was passed to the operation. `?` converts it to an
/// [`Error`].
#[doc(alias = "BufferError")]
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct Failed<B> {
    /// The cause.
    pub error: Error,
    /// The buffer, which the operation no longer accesses.
    pub buffer: B,
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, formatter)
    }
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

/// Owns the buffers of an operation that has no status, such as a collective. Its request
/// returns them.
#[doc(alias = "Buffers")]
pub struct Kept<B>(pub(super) MaybeDangling<B>);

impl<B: Send + 'static> Completion for Kept<B> {
    type Output = B;
    type Error = Failed<B>;
}

impl<B: Send + 'static> Complete<B, Failed<B>> for Kept<B> {
    fn complete(self, result: Result<OpResult>) -> Result<B, Failed<B>> {
        match result {
            Ok(_) => Ok(self.0.into_inner()),
            Err(error) => Err(Failed { error, buffer: self.0.into_inner() }),
        }
    }
}

/// The value that an operation creates, such as a communicator. Its request returns that `T`,
/// or an `E`.
#[doc(alias = "Value")]
pub struct Produced<T, E = Error> {
    slot: Arc<Mutex<Option<Result<T, E>>>>,
    receive_hooks: Option<ReceiveHooks<T, E>>,
}

/// The methods of [`ReceiveOutput`], for a value that is the result of a receive.
pub(super) struct ReceiveHooks<T, E> {
    check_elements: fn(T) -> Result<T, E>,
    into_received: fn(Result<T, E>) -> Result<Received>,
}

impl<T: Send + 'static, E: Send + 'static> Produced<T, E> {
    /// Returns an empty value, and the task that stores the output of `future` in it.
    pub(super) fn create_task(
        receive_hooks: Option<ReceiveHooks<T, E>>,
        future: impl Future<Output = Result<T, E>> + Send + 'static,
    ) -> (Self, impl Future<Output = Result<OpResult>> + Send + 'static) {
        let slot = Arc::new(Mutex::new(None));
        let produced = Self { slot: Arc::clone(&slot), receive_hooks };
        (produced, async move {
            let result = future.await;
            *slot.lock().unwrap_or_else(PoisonError::into_inner) = Some(result);
            Ok(OpResult::NONE)
        })
    }

    fn take_result(&self) -> Option<Result<T, E>> {
        self.slot.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl<T: Send + 'static, E: Send + 'static> Completion for Produced<T, E> {
    type Output = T;
    type Error = E;
}

impl<T: Send + 'static, E: Send + 'static> Complete<T, E> for Produced<T, E> {
    fn complete(self, _: Result<OpResult>) -> Result<T, E> {
        let result = self.take_result().expect("a task stores its result unless it panics");
        match self.receive_hooks {
            Some(hooks) => result.and_then(hooks.check_elements),
            None => result,
        }
    }

    fn take_received(&mut self) -> Option<Result<Received>> {
        Some((self.receive_hooks.as_ref()?.into_received)(self.take_result()?))
    }
}

/// [`EngineRef::spawn_request`] for a receive, whose operation `id` has been started.
pub(super) fn spawn_recv_request<T: ReceiveOutput>(
    engine_ref: &EngineRef,
    id: OpId,
    future: impl Future<Output = Result<T>> + Send + 'static,
) -> Request<Produced<T>> {
    let hooks = ReceiveHooks {
        check_elements: T::check_elements,
        into_received: |result| result.map(T::into_received),
    };
    let (produced, task) = Produced::create_task(Some(hooks), future);
    Request::new(engine_ref, engine_ref.spawn_for(id, task), MaybeDangling::new(produced))
}
