//! The two forms of each collective: blocking on borrowed slices, and non-blocking on buffers that
//! a request owns.
//!
//! Both forms check their arguments and start a [`Collective`](crate::collective::Collective) in one
//! shared function. The blocking form runs the future of its algorithm on the caller's stack, and the
//! non-blocking form spawns it as a task.

mod allgather;
mod alltoall;
mod barrier;
mod groups;
mod reduce;
mod rooted;
#[expect(
    unsafe_code,
    reason = "keeps the buffers of a collective alive until its future completes"
)]
mod start;
mod trace;

pub use groups::GroupScope;
