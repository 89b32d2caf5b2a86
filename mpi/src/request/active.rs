//! An operation that has been started.

use std::sync::Arc;

use farside::{Cancellation, Canceller, Completion, Pending, Raw, Receipt, test_all};

use super::cancelled_sends;
use super::generalized::Generalized;
use crate::abi::*;
use crate::error::MpiError;

pub(crate) enum Operation {
    Complete(Result<Status>),
    /// A request, and the first rank of the remote group, which is subtracted from the source.
    Transfer(farside::Request<Raw>, usize),
    /// A send, which has no request if it is buffered.
    Send(Option<farside::Request<Raw>>, Receipt),
    /// A collective on only the application's buffers.
    Collective(farside::Request<()>),
    Composite(Box<dyn CompositeOperation>),
    Generalized(farside::Request<()>, Arc<Generalized>),
}

/// What `MPI_Cancel` does to an operation. It can be used while another thread waits for that.
#[derive(Default)]
pub(super) enum CancelAction {
    #[default]
    Ignore,
    Reject,
    Transfer(Option<Canceller>, Option<Receipt>),
}

impl CancelAction {
    pub(super) fn may_cancel_send(&self) -> bool {
        matches!(self, Self::Transfer(_, Some(_)))
    }

    pub(super) fn cancel(self) -> Result<()> {
        match self {
            Self::Ignore => Ok(()),
            Self::Reject => Err(mpi_error(
                ERR_REQUEST,
                "only the request of a single send or receive can be cancelled",
            )),
            Self::Transfer(cancel_handle, message_id) => {
                let is_too_late =
                    cancel_handle.is_none_or(|handle| handle.cancel() == Cancellation::TooLate);
                message_id.filter(|_| is_too_late).map_or(Ok(()), cancelled_sends::start_cancel)
            }
        }
    }
}

/// One or more Farside requests, and the work to do when they complete.
pub(crate) trait CompositeOperation {
    /// A request that is not complete, if there is one.
    fn find_pending(&self) -> Option<&dyn Pending>;

    fn wait(self: Box<Self>) -> Result<Status>;

    /// Lets the operation continue without anyone waiting for it.
    fn detach(self: Box<Self>);
}

struct Continuation<P: Completion, F>(farside::Request<P>, F);

impl<P: Completion<Error: Into<MpiError>>, F: FnOnce(Result<P::Output>) -> Result<()>>
    CompositeOperation for Continuation<P, F>
{
    fn find_pending(&self) -> Option<&dyn Pending> {
        (!self.0.has_ended()).then_some(&self.0)
    }

    fn wait(self: Box<Self>) -> Result<Status> {
        (self.1)(self.0.wait().map_err(Into::into)).map(|()| Status::EMPTY)
    }

    fn detach(self: Box<Self>) {
        self.0.free();
        // The closure may own memory that the request uses until it completes.
        std::mem::forget(self.1);
    }
}

/// The status is that of the last operation.
impl CompositeOperation for Vec<Operation> {
    fn find_pending(&self) -> Option<&dyn Pending> {
        self.iter().find_map(Operation::find_pending)
    }

    fn wait(self: Box<Self>) -> Result<Status> {
        let results: Vec<_> = self.into_iter().map(Operation::wait).collect();
        results.into_iter().try_fold(Status::EMPTY, |_, status| status)
    }

    fn detach(self: Box<Self>) {
        self.into_iter().for_each(Operation::detach);
    }
}

impl Operation {
    pub(crate) const COMPLETE: Self = Self::Complete(Ok(Status::EMPTY));

    /// `finish` runs in the MPI call that completes the request.
    pub(crate) fn then<P: Completion<Error: Into<MpiError>>>(
        request: farside::Request<P>,
        finish: impl FnOnce(P::Output) -> Result<()> + 'static,
    ) -> Self {
        Self::then_or_else(request, finish, |error| error)
    }

    /// [`Operation::then`], with `convert_error` applied if the request has failed.
    pub(crate) fn then_or_else<P: Completion<Error: Into<MpiError>>>(
        request: farside::Request<P>,
        finish: impl FnOnce(P::Output) -> Result<()> + 'static,
        convert_error: impl FnOnce(MpiError) -> MpiError + 'static,
    ) -> Self {
        let finish = |result: Result<_>| finish(result.map_err(convert_error)?);
        Self::Composite(Box::new(Continuation(request, finish)))
    }

    /// [`Operation::find_pending`], after making progress.
    #[inline]
    pub(crate) fn test(&self) -> Option<&dyn Pending> {
        let pending = self.find_pending()?;
        if test_all(&[pending]) { self.find_pending() } else { Some(pending) }
    }

    /// The request to wait for, or `None` if the operation is complete.
    #[inline(always)]
    pub(crate) fn find_pending(&self) -> Option<&dyn Pending> {
        match self {
            Self::Complete(_) | Self::Send(None, _) => None,
            Self::Transfer(request, _) | Self::Send(Some(request), _) => {
                (!request.has_ended()).then_some(request)
            }
            Self::Composite(operation) => operation.find_pending(),
            Self::Collective(request) | Self::Generalized(request, _) => {
                (!request.has_ended()).then_some(request)
            }
        }
    }

    #[inline(always)]
    pub(crate) fn wait(self) -> Result<Status> {
        match self {
            Self::Complete(result) => result,
            Self::Transfer(request, first_remote_rank) => {
                Status::from_result(request.wait(), first_remote_rank)
            }
            Self::Send(request, message_id) => {
                let (result, cancel_status) = (
                    request.map(farside::Request::wait),
                    cancelled_sends::wait_status(message_id, true),
                );
                Ok(if result.transpose()?.is_some_and(|status| status.cancelled) {
                    Status::CANCELLED
                } else {
                    cancel_status
                })
            }
            Self::Collective(request) => Ok(request.wait().map(|()| Status::EMPTY)?),
            Self::Composite(operation) => operation.wait(),
            Self::Generalized(request, callbacks) => {
                request.wait()?;
                let status = callbacks.query();
                callbacks.free().and(status)
            }
        }
    }

    /// The status of a complete operation, which the application can still wait for.
    pub(crate) fn get_status(&mut self) -> Result<Status> {
        if let Self::Generalized(_, callbacks) = self {
            return callbacks.query();
        }
        let result = std::mem::replace(self, Self::COMPLETE).wait();
        *self = Self::Complete(result.clone());
        result
    }

    pub(super) fn get_cancel_action(&self) -> CancelAction {
        match self {
            Self::Transfer(request, _) => CancelAction::Transfer(Some(request.canceller()), None),
            Self::Send(request, message_id) => CancelAction::Transfer(
                request.as_ref().map(farside::Request::canceller),
                Some(*message_id),
            ),
            Self::Collective(_) | Self::Composite(_) => CancelAction::Reject,
            Self::Complete(_) | Self::Generalized(..) => CancelAction::Ignore,
        }
    }

    /// Lets the operation continue without anyone waiting for it.
    pub(crate) fn detach(self) {
        match self {
            Self::Transfer(request, _) => request.free(),
            Self::Send(request, message_id) => {
                cancelled_sends::wait_status(message_id, true);
                request.into_iter().for_each(farside::Request::free);
            }
            Self::Collective(request) => request.free(),
            Self::Composite(operation) if operation.find_pending().is_some() => operation.detach(),
            Self::Composite(operation) => drop(operation.wait()),
            Self::Complete(_) | Self::Generalized(..) => {}
        }
    }
}
