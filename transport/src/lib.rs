//! Delivers frames between ranks: the traits [`Transport`], [`Rdma`] and [`SharedMemory`], their
//! implementations, and the [`Router`] that selects one for each peer. Nothing here knows of tags,
//! windows or launchers.
//!
//! Transport authors use `farside::transport`, which exports part of this crate.

#![deny(unsafe_code)]

mod coalescing;
mod connect;
mod context;
mod factory;
#[expect(unsafe_code, reason = "implements the unsafe traits")]
mod fault_injection;
#[expect(unsafe_code, reason = "a frame stores its slices as spans")]
mod frame;
#[expect(unsafe_code, reason = "implements the unsafe traits")]
mod loopback;
mod rdma;
#[expect(unsafe_code, reason = "declares an unsafe trait")]
mod rdma_ext;
mod router;
mod shm;
#[expect(unsafe_code, reason = "declares an unsafe trait")]
mod shm_ext;
mod sync;
mod tcp;
#[expect(unsafe_code, reason = "declares an unsafe trait")]
mod transport;

pub use connect::{HostTable, Interfaces, NetworkSettings, Ports, Secret};
pub use context::{RankConfig, RankContext};
pub use factory::{
    Builtin, DeviceInfo, OpenTransport, ProviderFilter, list_devices, parse_addresses,
};
pub use farside_connect::Handshake;
use farside_core::{
    Arena, Context, DestinationBuffer, Error, ErrorKind, Rank, RemoteKey, Result, Segment,
    SourceBuffer, Span,
};
pub use fault_injection::FaultInjector;
pub use frame::{Frame, FrameGuard};
pub use rdma::fabric::has_hardware_adapter;
pub use rdma::{Link, RdmaSettings};
pub use rdma_ext::{
    AccessFlags, DeviceCounters, MAX_REGISTERED_FRAGMENTS, REGISTRATION_FRAGMENT_LEN, Rdma,
    RdmaThresholds, RmaStatus, WorkId,
};
pub use router::{ProbeResult, RouteCapabilities, Router};
pub use shm::Shm;
pub use shm_ext::{PeerActivity, SharedMemory};
pub use tcp::Tcp;
pub use transport::{
    Capabilities, Event, MAX_HEADER, MIN_PAYLOAD, PackFn, PeerAddresses, SendHint, SendStatus,
    Transport, WaitTimeout,
};
