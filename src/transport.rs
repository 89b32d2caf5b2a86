//! The interface for transport authors.
//!
//! A transport implements [`Transport`], and optionally [`Rdma`] or [`SharedMemory`]. It is added
//! with [`Builder::custom_transport`](crate::Builder::custom_transport). `docs/transports.md` in
//! the repository describes the contract, and `examples/outside_transport.rs` implements it.

pub use farside_core::{
    Arena, Context, DestinationBuffer, Rank, RemoteKey, Segment, SourceBuffer, Span,
};
pub use farside_transport::{
    AccessFlags, Capabilities, DeviceCounters, DeviceInfo, Event, FaultInjector, Frame, Handshake,
    Interfaces, MAX_HEADER, MIN_PAYLOAD, PackFn, PeerActivity, PeerAddresses, Ports, RankContext,
    Rdma, RdmaThresholds, RmaStatus, Secret, SendHint, SendStatus, SharedMemory, Tcp, Transport,
    WaitTimeout, WorkId,
};
