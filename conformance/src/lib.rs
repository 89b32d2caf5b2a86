//! Farside's conformance suite, as a library that can test a transport from another crate.
//!
//! Each case checks messages, collectives or windows through Farside's public API, in new processes
//! and with a two-minute timeout. Add a test with `harness = false` whose `main` runs a [`Suite`]:
//!
//! ```no_run
//! use std::process::ExitCode;
//!
//! use farside::transport::Tcp;
//! use farside_conformance::Suite;
//!
//! fn main() -> ExitCode {
//!     // Your transport's name and constructor go here.
//!     let suite = Suite::new("tcp", |context| Ok(Box::new(Tcp::open(context)?)));
//!     suite.run(std::env::args().skip(1))
//! }
//! ```
//!
//! | Variable | Effect |
//! |---|---|
//! | `CONFORMANCE_SCALE` | Divides iteration counts and the largest sizes. The default is 10. |
//! | `CONFORMANCE_SEED` | Seeds the fault injector and the random programs. The default is 1. |
//! | `CONFORMANCE_GROUPS` | Comma-separated groups; `transport` is those that depend most on it. |
//! | `CONFORMANCE_SETUPS` | The comma-separated setups of [`Suite::builtin`]. |
//!
//! Cases that are slow, need gigabytes or create a namespace run only with `--include-ignored`.

mod case;
mod cases;
mod custom_transport;
mod setup;
#[doc(hidden)]
pub mod simulator;
mod suite;
pub mod support;

use case::{Case, Needs, case};
pub use suite::Suite;
