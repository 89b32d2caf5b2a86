//! InfiniBand verbs, for InfiniBand and RoCE.
//!
//! A *rail* is one local port, with a reliable queue pair for each peer and one completion queue.
//! The first rail carries all packets. A second rail takes half of each large read or write.

mod adapter;
mod completion_queue;
mod device;
mod discovery;
mod extended;
mod gids;
mod library;
mod partition;
mod path;
mod port_selection;
mod queue_pair;
mod rail;
mod striping;
mod sys;

pub(crate) use device::Verbs;
pub(crate) use discovery::list_devices;
