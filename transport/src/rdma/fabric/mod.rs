//! libfabric: one reliable-datagram endpoint for all peers.

mod cloexec;
mod contexts;
mod device;
mod endpoint;
mod environment;
mod event_queue;
mod extensions;
mod fid;
mod keys;
mod library;
mod providers;
mod sys;
mod tcp_peer;
#[cfg(test)]
mod tests;
mod write_flush;

pub(crate) use device::Fabric;
pub use providers::has_hardware_adapter;
pub(crate) use providers::list_devices;
