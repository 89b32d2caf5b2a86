//! The public API: communicators, requests and scopes.
//!
//! The engine takes buffers that are valid until their operation completes
//! ([`SourceBuffer`](farside_core::SourceBuffer) and
//! [`DestinationBuffer`](farside_core::DestinationBuffer)). The modules marked below establish
//! that, and all other code passes such buffers on.

#[expect(unsafe_code, reason = "defines the contracts of owned buffers")]
mod buffer;
mod cancel;
mod collectives;
mod completion;
mod completion_reader;
mod construct;
mod generalized;
#[expect(unsafe_code, reason = "keeps borrowed and owned buffers alive until completion")]
mod lifetime;
mod message;
mod probe;
#[expect(unsafe_code, reason = "the raw API, whose callers keep their buffers alive")]
mod raw;
mod recovery;
mod recv;
mod request;
mod request_set;
mod requeue;
mod scope;
mod send;
#[expect(unsafe_code, reason = "declares the contract under which a service gets the engine")]
mod service;
mod status;
mod zero_copy;

pub use buffer::{MaybeDangling, RecvBuffer, SendBuffer, Unmanaged};
pub use cancel::Canceller;
pub use collectives::GroupScope;
pub use completion::{Complete, Completion, Failed, Kept, Produced, Raw};
pub use completion_reader::CompletionReader;
pub use generalized::Completer;
pub use message::Message;
pub use probe::Incoming;
pub use raw::{forget_buffers, try_take_result};
pub use request::Request;
pub use request_set::{Pending, test_all, test_any, test_some, wait_all, wait_any, wait_some};
pub use scope::{Scope, Scoped};
pub use service::{CommunicatorExt, try_take_buffer};
pub use status::Status;
pub use zero_copy::Given;

pub use crate::communicator::Communicator;
pub use crate::selector::{Source, Tag};
