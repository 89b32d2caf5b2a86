//! The algorithms of the collectives. Each is a method of [`Collective`] that returns a future, in
//! the file of its name. Small groups use [`direct`] messages. In larger ones, reductions and
//! broadcasts take their peers from a [`schedule`], and gathers and scatters from a [`tree`].
//!
//! A rank that fails to receive a message still runs all its remaining steps, and sends the error
//! in place of its data. So no rank hangs, and every rank that depends on the missing data gets an
//! error.
//!
//! The direct form of a collective is an `#[inline(always)]` async block, since that attribute on an
//! `async fn` does not apply to its body. The other forms are boxed, which keeps its future small.
//!
//! An algorithm may choose its messages by anything in the
//! [`CollectiveSignature`](crate::CollectiveSignature), and needs no mismatch check: it only has to
//! send and receive through the methods in `transfer`.

#![expect(clippy::manual_async_fn, reason = "only an async block can be forced inline")]

mod allgather;
mod allreduce;
mod alltoall;
mod barrier;
mod bcast;
mod blocks;
mod construct;
mod direct;
mod errors;
mod gather;
mod halving;
mod operands;
mod reduce;
mod reduce_groups;
mod reduce_linear;
mod reduce_scatter;
mod scan;
mod schedule;
mod scratch;
mod segments;
mod shrink;
#[expect(
    unsafe_code,
    reason = "declares that futures run to completion, and borrows a communicator"
)]
mod state;
#[expect(unsafe_code, reason = "keeps the buffers of a step borrowed until its transfers complete")]
mod transfer;
mod tree;
mod write_back;

pub(crate) use blocks::Blocks;
pub(crate) use operands::Operands;
pub(crate) use reduce_groups::Receivers;
pub use state::Collective;
pub(crate) use transfer::PendingTransfers;

/// Yields the powers of two below `size`, in ascending order.
#[inline]
fn iter_distances(size: usize) -> impl Iterator<Item = usize> {
    let mut next = 1;
    std::iter::from_fn(move || {
        let distance = next;
        next *= 2;
        (distance < size).then_some(distance)
    })
}

/// Returns `rank % size` without a division. `rank` must be less than `2 * size`.
#[inline]
fn wrap_rank(rank: usize, size: usize) -> usize {
    rank.checked_sub(size).unwrap_or(rank)
}
