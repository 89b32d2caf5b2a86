//! The RDMA transport, over a verbs or libfabric [`Device`].
//!
//! Frames travel in *packets*: sends from a registered slot to one that the receiver has posted.
//! Credits divide a fixed number of those slots among the peers. Gets and puts are RDMA reads and
//! writes. An out-of-band (OOB) TCP socket authenticates the peer, carries the endpoint addresses,
//! and by closing reports that the peer has exited. Only a bounded number of these stay open.

mod audit;
mod close;
mod connection;
mod credit;
#[expect(unsafe_code, reason = "declares unsafe methods that post buffers")]
mod device;
#[expect(unsafe_code, reason = "calls libfabric")]
pub(crate) mod fabric;
mod locality;
mod mr_cache;
mod oob;
mod packet;
#[expect(unsafe_code, reason = "owns the registered buffers")]
mod pool;
mod receive_queue;
mod resources;
mod rma;
#[expect(unsafe_code, reason = "reclaims the slot of a completed receive")]
mod rx;
mod settings;
#[expect(unsafe_code, reason = "implements the unsafe traits")]
mod transport;
#[expect(unsafe_code, reason = "posts work requests")]
mod tx;
#[expect(unsafe_code, reason = "calls libibverbs")]
pub(crate) mod verbs;
mod wakeup;
mod wireup;

pub use device::Link;
pub(crate) use device::{
    Completion, Device, Limits, MAX_PACKET_LEN, MIN_PINNED_LEN, MemoryRegion, Opcode, RegionAccess,
    WorkRequest, device_error, get_memlock_limit,
};
pub use settings::RdmaSettings;
pub(crate) use transport::RdmaTransport;
