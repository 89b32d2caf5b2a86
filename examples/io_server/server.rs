//! The server's event loop, which assembles events from its clients' parts.

use std::thread;
use std::time::{Duration, Instant};

use farside::{Communicator, Result};

use crate::client_state::ClientState;
use crate::event::{self, EVENT_COUNT};
use crate::protocol::Channel;

#[derive(Default)]
pub struct Statistics {
    /// The number of assembled events, which is also the index of the next one.
    pub event_count: u64,
    pub bytes: usize,
    pub wrapped_count: usize,
    pub elapsed: Duration,
}

pub fn run_server(world: &Communicator) -> Result<Statistics> {
    let connect_client = |client| ClientState::new(Channel::new(world, client)?);
    let mut client_states = (1..world.size()).map(connect_client).collect::<Result<Vec<_>>>()?;
    world.barrier()?;

    let (start, mut statistics) = (Instant::now(), Statistics::default());
    while !client_states.iter().all(ClientState::is_finalized) {
        let mut is_busy = false;
        for client_state in &mut client_states {
            is_busy |= client_state.progress()?;
        }
        while let Some(bytes) = assemble_event(&mut client_states, statistics.event_count) {
            statistics.event_count += 1;
            statistics.bytes += bytes;
            is_busy = true;
        }
        if !is_busy {
            // A client may need this core.
            thread::yield_now();
        }
    }
    statistics.elapsed = start.elapsed();
    assert_eq!(statistics.event_count, EVENT_COUNT);

    for client_state in client_states {
        statistics.wrapped_count += client_state.wrapped_count;
        client_state.channel.free()?;
    }
    Ok(statistics)
}

/// Verifies event `event_index` and returns its size in bytes, if all its parts have been fetched.
/// A real server would write it to a file.
fn assemble_event(client_states: &mut [ClientState], event_index: u64) -> Option<usize> {
    let find_descriptor = |client_state: &ClientState| {
        client_state
            .peek_oldest()
            .filter(|descriptor| descriptor.event_index == event_index)
            .copied()
    };
    let sender_count = client_states.iter().find_map(find_descriptor)?.sender_count;
    if client_states.iter().filter_map(find_descriptor).count() < sender_count {
        return None;
    }
    let mut bytes = 0;
    for (client, client_state) in (1..).zip(client_states) {
        let Some(descriptor) = find_descriptor(client_state) else { continue };
        let is_intact = client_state.consume(|fragments| {
            event::is_intact(
                fragments.iter().flat_map(|fragment| fragment.iter().copied()),
                client,
                event_index,
            )
        });
        assert!(is_intact, "client {client}'s part of event {event_index} is corrupted");
        bytes += descriptor.word_count() * size_of::<u64>();
    }
    Some(bytes)
}
