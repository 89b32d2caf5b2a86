//! SimGrid's time-independent traces, one action per line. docs/replay.md has the syntax.
//!
//! The writer and the [`Parser`] share the constants in `format`, whose test checks that they
//! agree.

mod action;
mod format;
mod line_file;
mod parser;
mod writer;

pub use action::{Action, KINDS, RecvArgs, RequestKey, SendArgs};
pub use parser::{Parser, quote_input, split_rank};
pub(crate) use writer::TraceWriter;

pub use super::CollectiveCall;
pub use crate::signature::ResultScope;
