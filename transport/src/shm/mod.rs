//! The transport within a node: rings in shared memory, mapped library memory, and cross-memory
//! attach (CMA).

mod address;
#[expect(unsafe_code, reason = "copies from the peer's ring")]
mod channel;
#[expect(unsafe_code, reason = "calls process_vm_readv and process_vm_writev")]
mod cma;
mod connection;
mod control;
mod key;
#[expect(unsafe_code, reason = "places the rings in a mapping")]
mod layout;
#[expect(unsafe_code, reason = "uses a robust mutex in shared memory")]
mod liveness;
#[expect(unsafe_code, reason = "implements SharedMemory")]
mod memory;
mod peer;
#[expect(unsafe_code, reason = "returns frames in place")]
mod poll_set;
#[expect(unsafe_code, reason = "a lock-free queue in shared memory")]
mod ring;
mod setup;
#[expect(unsafe_code, reason = "copies to a raw pointer")]
mod store_mode;
#[cfg(test)]
#[expect(unsafe_code, reason = "writes to a peer's memory")]
mod tests;
#[expect(unsafe_code, reason = "implements Transport")]
mod transport;
mod wakeup;
mod write_fence;

pub(crate) use layout::SharedWakeupFlags;
pub(crate) use ring::SLOT_BODY_LEN;
pub use transport::Shm;
