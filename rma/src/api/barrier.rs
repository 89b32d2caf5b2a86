//! A window's barriers, as futures that are safe to drop.
//!
//! The engine accesses buffers inside the future of a [`Collective`]. A blocking one completes in
//! its first poll, and a task's is leaked unless it completes.

use std::mem::ManuallyDrop;

use farside_core::Result;
use farside_message::Communicator;
use farside_message::service::{Collective, ExecutionMode};

use crate::batch_matrix::BatchMatrix;

/// Enters the next collective of `communicator`, which is a barrier.
#[inline(always)]
pub(super) fn start_barrier(
    communicator: &Communicator,
    mode: ExecutionMode,
) -> impl Future<Output = Result<()>> + use<> {
    // SAFETY: its future completes in the first poll, or is leaked unless it completes.
    let collective = unsafe { Collective::new(communicator, mode) };
    async move {
        match mode {
            ExecutionMode::Blocking => collective.barrier().await,
            ExecutionMode::Task => leak_unless_completed(collective.barrier()).await,
        }
    }
}

/// [`start_barrier`] that also returns the union of all ranks' `matrix`.
#[inline(always)]
pub(super) fn start_fence_barrier(
    communicator: &Communicator,
    mut matrix: BatchMatrix,
    mode: ExecutionMode,
) -> impl Future<Output = Result<BatchMatrix>> + use<> {
    // SAFETY: its future completes in the first poll, or is leaked with `matrix` unless it
    // completes.
    let collective = unsafe { Collective::new(communicator, mode) };
    let barrier = async move {
        collective.barrier_with_bits(matrix.as_mut_words()).await?;
        Ok(matrix)
    };
    async move {
        match mode {
            ExecutionMode::Blocking => barrier.await,
            ExecutionMode::Task => leak_unless_completed(barrier).await,
        }
    }
}

fn leak_unless_completed<F: Future>(future: F) -> impl Future<Output = F::Output> {
    let mut future = ManuallyDrop::new(Box::pin(future));
    async move {
        let output = future.as_mut().await;
        drop(ManuallyDrop::into_inner(future));
        output
    }
}
