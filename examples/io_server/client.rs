//! A compute client's main loop.

use std::time::Instant;

use farside::{Communicator, Result};

use crate::event::{self, EVENT_COUNT};
use crate::protocol::Channel;
use crate::publisher::Publisher;
use crate::stop::StopScenario;

/// Nanoseconds blocked, nanoseconds elapsed, rings attached, and drained rings detached.
pub type Totals = [u64; 4];

pub fn run_client(world: &Communicator, has_stop_scenario: bool) -> Result<Totals> {
    let mut publisher = Publisher::new(Channel::new(world, world.rank())?)?;
    let stop = has_stop_scenario.then(|| StopScenario::new(world)).transpose()?;
    world.barrier()?;

    let (start, mut part) = (Instant::now(), Vec::new());
    for event_index in
        (0..EVENT_COUNT).filter(|&event_index| event::is_sender(world.rank(), event_index))
    {
        let sender_count =
            (1..world.size()).filter(|&rank| event::is_sender(rank, event_index)).count();
        event::compute_part(&mut part, world.rank(), event_index);
        match &stop {
            Some(stop) => stop.publish(&mut publisher, event_index, sender_count, &part)?,
            None => publisher.publish(event_index, sender_count, &part)?,
        }
    }
    publisher.finalize()?;

    let [blocked, elapsed] =
        [publisher.blocked_time, start.elapsed()].map(|time| time.as_nanos() as u64);
    let totals = [blocked, elapsed, publisher.attached_count, publisher.detached_count];
    publisher.channel.free()?;
    Ok(totals)
}
