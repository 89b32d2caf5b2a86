//! The PMI-1 wire protocol: lines of `key=value` words, over a socket that the launcher passes on.

#[expect(unsafe_code, reason = "it adopts an inherited descriptor")]
mod client;
mod server;

use std::time::Duration;

pub use client::PmiClient;
pub(crate) use client::is_inherited;
use rustix::time::{ClockId, clock_gettime};
pub(crate) use server::Event;
pub use server::Server;

/// The clock of `farside_finalizing` requests, which a launcher shares with its ranks.
pub(crate) fn read_monotonic_clock() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default()
}

/// The value of `key` in a line.
fn get_field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split_ascii_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}
