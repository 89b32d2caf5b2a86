//! Farside's progress engine, tagged messages and collectives, on top of any transport.
//!
//! Applications use these types through the `farside` crate. Protocols that run inside the engine,
//! such as RMA, build on [`service`].

#![deny(unsafe_code)]

mod api;
mod collective;
mod communicator;
mod context_id;
mod engine;
mod failure;
mod group;
mod matching;
mod node_map;
mod protocol;
mod reduce_op;
mod runtime;
mod selector;
mod signature;
mod startup;
mod sync;
mod trace;

pub use api::{
    Canceller, Communicator, Completer, Completion, CompletionReader, Failed, Given, GroupScope,
    Incoming, Kept, Message, Pending, Produced, Raw, RecvBuffer, Request, Scope, Scoped,
    SendBuffer, Source, Status, Tag, Unmanaged, forget_buffers, test_all, test_any, test_some,
    try_take_result, wait_all, wait_any, wait_some,
};
pub use engine::Counters;
pub use failure::shutdown::ExitReason;
use group::Member;
pub use protocol::{Cancellation, Receipt};
pub use reduce_op::{Integer, Op, Reduction, Scalar, ScalarKind};
pub use runtime::{ExitingEngine, FinalizeDeferral, Monitor};
pub use signature::{CollectiveKind, CollectiveSignature};
pub use startup::{Placement, Runtime};
pub use trace::{Role, simgrid};

/// The interface for an active message handler: a protocol with its own frames inside the engine.
pub mod service {
    pub use crate::api::{CommunicatorExt, Complete, MaybeDangling, try_take_buffer};
    pub use crate::collective::Collective;
    pub use crate::engine::service::{ActiveMessageHandler, State};
    pub use crate::engine::{
        Engine, FIRST_ACTIVE_MESSAGE_KIND, OpGeneration, OpId, OpResult, PendingReport,
        PiggybackMessage, ProtocolError, RndvDescriptor, StartResult, StartState, decode_header,
    };
    pub use crate::group::{Group, Member};
    pub use crate::runtime::{EngineRef, ExecutionMode, OwnerProcess, run_blocking};
}
