//! Farside's one-sided communication (RMA): dynamic windows, as an active-message handler of the
//! message engine. Applications use these types through the `farside` crate.
//!
//! An origin on the target's node maps the target's lock word and region table, and accesses its
//! memory without the target's help. Other accesses use RDMA with a leased rkey, or are sent as
//! active messages, which the target's engine executes.

#![deny(unsafe_code)]

mod address;
mod api;
mod atomic_op;
mod batch_matrix;
mod completion_token;
mod element_op;
#[expect(unsafe_code, reason = "loads and stores through buffers that peers access concurrently")]
mod memory;
mod origin;
mod service;
mod shared;
mod target;
mod wire;

pub use address::Address;
pub use api::{
    Access, Detached, Epoch, Fence, Fetched, FixedWindow, Place, RawMemory, Region, SharedWindow,
    Window,
};

pub use service::RmaService;
