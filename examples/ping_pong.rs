//! Sends a counter back and forth between ranks 0 and 1, and prints the one-way latency.
//!
//! `farside run -n 2 target/release/examples/ping_pong`

use std::time::Instant;

use farside::Result;

const ROUND_TRIPS: u64 = 10_000;
const TAG: u32 = 0;

fn main() -> Result<()> {
    let world = farside::init()?;
    assert_eq!(world.size(), 2, "ping_pong needs two ranks");
    // Ranks connect on first use, which should not be timed.
    world.barrier()?;

    let (start, mut counter) = (Instant::now(), [0u64]);
    for _ in 0..ROUND_TRIPS {
        if world.rank() == 0 {
            world.send(&counter, 1, TAG)?;
            world.recv(&mut counter, 1, TAG)?;
        } else {
            world.recv(&mut counter, 0, TAG)?;
            counter[0] += 1;
            world.send(&counter, 0, TAG)?;
        }
    }
    let latency = start.elapsed() / (2 * ROUND_TRIPS as u32);

    assert_eq!(counter, [ROUND_TRIPS]);
    if world.rank() == 0 {
        println!("{ROUND_TRIPS} round trips over {}, {latency:?} one way", world.route(1)?);
    }
    Ok(())
}
