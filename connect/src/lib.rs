//! Authenticated sockets between ranks, for the transports and the TCP bootstrap.
//!
//! This crate is internal. Transport authors use the names that `farside::transport` re-exports.

#![deny(unsafe_code)]

mod backoff;
mod bootstrap;
mod connector;
mod epoll;
mod handshake;
mod host_table;
mod secret;
mod settings;
mod tcp_listener;

pub use backoff::{Backoff, Retry};
pub use bootstrap::connect_bootstrap;
pub use connector::{AddressTable, ConnectOutcome, ConnectionId, Connector, is_unreachable};
pub use epoll::Epoll;
pub use handshake::Handshake;
pub use host_table::HostTable;
pub use secret::Secret;
pub use settings::{Interfaces, NetworkSettings, Ports};

/// The type of every listener and connection. Forked children do not inherit it, so that it closes
/// when its rank exits.
pub type OwnedSocket = farside_core::CloseOnFork<socket2::Socket>;
