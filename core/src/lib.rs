//! The types and utilities that all of Farside's crates share: errors, ranks, raw slices, layouts,
//! library memory, and wrappers of Linux system calls.
//!
//! This crate is internal. Applications use the names that `farside` re-exports.

#![deny(unsafe_code)]

#[expect(unsafe_code, reason = "it copies through raw pointers")]
pub mod copy;
mod cpu_quota;
#[expect(unsafe_code, reason = "it calls `sched_getaffinity`")]
mod cpu_set;
#[expect(unsafe_code, reason = "it calls `poll`")]
mod descriptor_limit;
#[expect(unsafe_code, reason = "it loads C libraries")]
pub mod dlopen;
mod error;
mod eventfd;
#[expect(unsafe_code, reason = "it installs `fork` handlers")]
mod fork;
mod layout;
mod log;
mod membarrier;
pub mod memory;
mod node_id;
#[expect(unsafe_code, reason = "it copies through raw pointers")]
mod operation_buffer;
#[expect(unsafe_code, reason = "it has inline assembly")]
pub mod prefetch;
mod random;
mod rank;
#[expect(unsafe_code, reason = "it copies through raw pointers")]
mod span;
#[expect(unsafe_code, reason = "it sets signal masks")]
pub mod thread;

pub use cpu_quota::{read_cgroup_id, read_cpu_quota};
pub use cpu_set::CpuSet;
pub use descriptor_limit::{
    get_initial_descriptor_limit, reserve_descriptor_headroom, reserve_descriptors,
};
pub use error::{Context, Error, ErrorKind, Result, get_limit_hint};
pub use eventfd::EventFd;
pub use fork::{CloseOnFork, get_fork_depth};
pub use layout::{Layout, LayoutPart, Pairs, Run, Segments};
pub use log::Logger;
pub use membarrier::AsymmetricFence;
pub use memory::shared_heap::SharedHeap;
pub use memory::{Arena, Buffer, BufferDescriptor, RemoteKey, Segment};
pub use node_id::{read_namespace_id, read_node_id};
pub use operation_buffer::{DestinationBuffer, DestinationSegments, SourceBuffer, SourceSegments};
pub use random::generate_random_bytes;
pub use rank::Rank;
pub use span::Span;
// For the expansion of `log!`.
pub use tracing;
