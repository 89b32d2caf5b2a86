//! An I/O server that fetches its clients' output with one-sided gets, so that they rarely block.
//!
//! Rank 0 is the server. Each other rank computes, writes its part of each event into a local ring
//! buffer, and sends a small descriptor. The server fetches the parts when it has buffer space,
//! assembles the events in order, and reports which blocks may be overwritten.
//!
//! ```sh
//! cargo build --release --example io_server
//! farside run -n 4 target/release/examples/io_server [--stop]
//! ```
//! With `--stop`, one client is stopped temporarily while it holds the locks of its windows.

#![forbid(unsafe_code)]

mod client;
mod client_state;
mod event;
mod protocol;
mod publisher;
mod ring;
mod server;
mod stop;

use std::env;

use farside::{Error, ErrorKind, Op, Result};
use protocol::SERVER;

fn main() -> Result<()> {
    let world = farside::init()?;
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let has_stop_scenario = match &arguments[..] {
        [] if world.size() >= 2 => false,
        [flag] if flag == "--stop" && world.size() >= 3 => true,
        _ => {
            let usage = "run io_server on 2 or more ranks, or io_server --stop on 3 or more";
            return Err(Error::new(ErrorKind::InvalidInput, usage));
        }
    };
    if world.rank() != SERVER {
        return world.reduce(&mut client::run_client(&world, has_stop_scenario)?, Op::Sum, SERVER);
    }

    let statistics = server::run_server(&world)?;
    let mut totals = client::Totals::default();
    world.reduce(&mut totals, Op::Sum, SERVER)?;
    let [blocked, elapsed, attached, detached] = totals;
    println!(
        "verified {} events from {} clients over {}",
        statistics.event_count,
        world.size() - 1,
        world.route(1)?
    );
    println!(
        "rings: {attached} attached, {detached} drained and detached, {} blocks wrapped on arrival",
        statistics.wrapped_count
    );
    println!(
        "throughput: {:.0} MB/s",
        statistics.bytes as f64 / statistics.elapsed.as_secs_f64() / 1e6
    );
    println!("clients blocked: {:.1}% of their time", 100.0 * blocked as f64 / elapsed as f64);
    Ok(())
}
