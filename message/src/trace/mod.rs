//! Recording traces, and taking part in their replay.
//!
//! | Module | Job |
//! |---|---|
//! | `event` | [`TraceEvent`], and the [`TraceSink`] that consumes it |
//! | `tracer` | The engine's one field for tracing: the sink, and the operations that it knows of |
//! | `hooks` | Wrappers of the engine's entry points, through which the API starts every message |
//! | [`simgrid`] | SimGrid's trace format: the sink that writes it, and its parser |
//! | `replay` | [`Role`], and what the roles of a job mean for its collectives |
//!
//! The engine itself reports only that an operation leaves its table, and that a receive has
//! matched a requeued message. The runtime reports waits, and `api::collectives` the collectives.

mod event;
mod hooks;
mod replay;
pub mod simgrid;
mod tracer;

pub use event::CollectiveCall;
pub(crate) use event::{Backpressure, MessageInfo, TraceEvent, TraceSink, to_byte_lens};
pub(crate) use replay::ReplayMode;
pub use replay::Role;
pub(crate) use tracer::Tracer;
