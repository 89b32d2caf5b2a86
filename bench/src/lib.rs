//! The benchmarks and the trace replay behind `farside bench` and `farside replay`. They use only
//! Farside's public API.

#![deny(unsafe_code)]

mod comparison;
mod harness;
mod html_report;
mod replay;
mod results;
mod sweep;
mod test;
mod text;
mod units;
mod workload;

pub use comparison::Comparison;
pub use replay::{Summary, Trace, replay};
pub use results::Results;
pub use sweep::Sweep;
pub use test::Test;
pub use workload::Memory;

/// The largest size. It keeps every allocated multiple of a size from overflowing.
const MAX_BYTES: usize = 1 << 40;
