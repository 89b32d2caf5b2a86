//! A simulated InfiniBand and RoCE device, on which the unmodified library runs in tests.
//!
//! | Part | Runs in | Role |
//! |---|---|---|
//! | `library` | Each rank, as `libibverbs.so.1` | Pins memory, posts work requests and polls completions |
//! | `device` | One thread of the test | All adapters and the fabric: owns every object, checks every request, and moves the data |
//!
//! A device context is a socket to that thread, plus shared memory for the receive and completion
//! queues. No lock is shared between processes, so a rank may be stopped or killed at any
//! instruction. `docs/testing.md` lists the profile options and the checks.

mod device;
mod library;
#[path = "../../conformance/src/simulator.rs"]
#[expect(dead_code, reason = "the functions are for ranks")]
mod monitor;
mod profile;
mod protocol;
mod ring;
mod simulator;
#[path = "../../transport/src/rdma/verbs/sys.rs"]
mod sys;
mod sysfs;
#[cfg(test)]
mod tests;
mod topology;

pub use monitor::{Counts, PortCounts};
pub use simulator::Simulator;
