//! Recording the errors of a collective, and returning its result.

use std::panic::resume_unwind;

use farside_core::{Error, ErrorKind, Result};

use super::Collective;
use super::state::PayloadMode;
use super::transfer::Transfer;
use crate::engine::OpResult;
use crate::protocol::collective_error::CollectiveError;
use crate::runtime::ExecutionMode;
use crate::signature::{CollectiveSignature, get_length_error_kind};

impl Collective {
    /// Fails the collective on this rank, and on every rank that receives from it from now on.
    #[cold]
    pub fn set_error(&mut self, error: Error) {
        self.payload_mode = PayloadMode::Error;
        self.set_local_error(error);
    }

    /// Fails the collective on this rank only. The most severe error is kept.
    #[cold]
    pub(super) fn set_local_error(&mut self, error: Error) {
        let classify =
            |error: &Error| CollectiveError::from_error(error, self.engine_ref.rank_context().rank);
        if self
            .error
            .as_ref()
            .is_none_or(|previous| classify(&error).is_more_severe(classify(previous)))
        {
            self.error = Some(error);
        }
    }

    /// Completes the collective, and returns its result on this rank.
    #[inline(always)]
    pub fn finish(mut self) -> Result<()> {
        self.take_result()
    }

    /// [`Collective::finish`] that does not move `self`, and leaves the completion to `Drop`. A
    /// blocking call resumes the panic of a user's reduction here, when no transfer is pending.
    #[inline(always)]
    pub(crate) fn take_result(&mut self) -> Result<()> {
        if self.error.is_none() { Ok(()) } else { self.take_failure() }
    }

    /// [`Collective::take_result`] as the output of a task.
    #[inline(always)]
    pub(crate) fn take_task_result(&mut self) -> Result<OpResult> {
        self.take_result().map(|()| OpResult::NONE)
    }

    #[cold]
    fn take_failure(&mut self) -> Result<()> {
        match self.panic.take() {
            Some(panic) if self.mode == ExecutionMode::Blocking => resume_unwind(panic),
            _ => self.error.take().map_or(Ok(()), Err),
        }
    }

    /// Fails the collective if `transfer` has failed, or has received an unexpected length.
    #[inline(always)]
    pub(super) fn record_result(&mut self, result: Result<OpResult>, transfer: Transfer) {
        match (result, transfer) {
            (Ok(op_result), Transfer::Receive { from, len })
                if op_result.value as usize != len
                    && self.payload_mode != PayloadMode::Omitted
                    && !self.accepts_shorter_messages =>
            {
                self.reject_length(from, op_result.value as usize, len)
            }
            (Ok(_), _) => {}
            (Err(error), _) => self.record_error(error, transfer),
        }
    }

    #[cold]
    fn record_error(&mut self, error: Error, transfer: Transfer) {
        if let (ErrorKind::Truncated { message, .. }, Transfer::Receive { from, len }) =
            (error.kind(), transfer)
        {
            return self.reject_length(from, message, len);
        }
        let error = match self.active_key {
            Some(key) => self
                .engine_ref
                .with_locked(|state| state.engine.explain_collective_error(key, error)),
            None => error,
        };
        match transfer {
            Transfer::Send { .. } => self.set_local_error(error),
            Transfer::Receive { .. } => self.set_error(error),
        }
    }

    #[cold]
    pub(super) fn reject_length(&mut self, from: usize, sent: usize, expected: usize) {
        let (sender, receiver) =
            (self.group.get_job_rank(from), self.engine_ref.rank_context().rank);
        let name = self.active_key.map_or("a collective".into(), |_| {
            CollectiveSignature::from_tag(self.match_key.tag).to_string()
        });
        self.set_error(Error::new(
            get_length_error_kind(sent, expected),
            format_args!(
                "mismatched lengths in {name}: {sender} sent {sent} bytes, but {receiver} expected {expected}; the two ranks must pass the same counts for each other"
            ),
        ));
    }
}
