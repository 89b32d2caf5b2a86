//! The message protocols: eager, rendezvous, flow control, probes, cancellation, and the detection
//! of mismatched collectives.

pub(crate) mod by_reference;
pub(crate) mod cancel;
pub(crate) mod collective_error;
pub(crate) mod collective_table;
pub(crate) mod credit;
#[expect(unsafe_code, reason = "it copies to and from the memory of peers")]
mod direct;
mod eager;
mod estimator;
pub(crate) mod estimator_table;
mod flow_control;
mod measurement;
pub(crate) mod mismatch;
mod probe;
pub(crate) mod recv;
#[expect(unsafe_code, reason = "it reads and writes the operands of a pending receive")]
pub(crate) mod reducing_recv;
pub(crate) mod reject;
mod rendezvous;
#[expect(unsafe_code, reason = "it keeps and reads the buffer of a dropped receive")]
pub(crate) mod requeue;
pub(crate) mod select;
mod send;
#[cfg(test)]
mod tests;
pub(crate) mod transfer;
pub(crate) mod transfer_table;
#[expect(unsafe_code, reason = "it transfers the ownership of library buffers")]
mod zero_copy;

pub use cancel::Cancellation;
pub(crate) use recv::OnDrop;
pub(crate) use requeue::DroppedReceive;
pub(crate) use select::SendMode;

pub use crate::matching::message::RequeuedData;
pub use crate::matching::sequence::Receipt;
