//! Replays SimGrid's time-independent traces on real transports.

mod deadlock_detector;
mod reader;
#[expect(unsafe_code, reason = "only the raw alltoallw accepts parts of any length")]
mod replayer;
mod requests;
mod summary;
mod trace;

use std::io::{self, Write};
use std::sync::mpsc::channel;
use std::thread;
use std::time::Instant;

use bytemuck::Zeroable;
use deadlock_detector::{AT_END, Position, count_sent, detect_deadlock};
use farside::{Result, Role, World};
use farside_message::simgrid::Action;
use replayer::Replayer;
pub use summary::Summary;
use summary::Totals;
pub use trace::Trace;

/// Replays this rank's lines. Every rank whose role is not [`Role::Live`] must call it. The lowest
/// of those ranks returns the summary.
///
/// If an action fails or the trace deadlocks, this prints the reason and aborts the job.
pub fn replay(world: &World, trace: &Trace, flops_per_second: f64) -> Result<Option<Summary>> {
    let mut replayer = Replayer::new(world, find_max_buffer_lens(world, trace)?, flops_per_second)?;
    let replayed: Vec<_> = (0..world.size())
        .filter(|&rank| world.role(rank).is_ok_and(|role| role != Role::Live))
        .collect();
    let replay_group = world.subset(&replayed, 0)?;
    let (before, position, (running_sender, running_receiver)) =
        (count_sent(world)?, Position::new(), channel());
    let (mut totals, detector_traffic) = thread::scope(|scope| {
        let (ranks, position) = ((world, &replay_group), &position);
        let detector = scope.spawn(move || {
            unwrap_or_abort(world, detect_deadlock(ranks, trace, position, &running_receiver))
        });
        let totals = unwrap_or_abort(world, replay_actions(world, trace, &mut replayer, position));
        drop(running_sender);
        (totals, detector.join().expect("the deadlock detector does not panic"))
    });
    let after = count_sent(world)?;
    totals.sent = [0, 1].map(|index| after[index] - before[index] - detector_traffic[index]);
    let mut all_totals =
        vec![Totals::zeroed(); if replay_group.rank() == 0 { replay_group.size() } else { 0 }];
    replay_group.gather(&[totals], &mut all_totals, 0)?;
    Ok((replay_group.rank() == 0).then(|| Summary::from_totals(&all_totals)))
}

/// Validates this rank's lines. Returns the largest send length of any action, and the largest
/// receive length of a collective.
fn find_max_buffer_lens(world: &World, trace: &Trace) -> Result<(usize, usize)> {
    let (mut rank_trace, mut max_lens) = (trace.open_rank(world.rank(), world.size())?, None);
    while let Some((_, action)) = trace.read_action(&mut rank_trace)? {
        let ((sent, received), previous) =
            (action.get_buffer_lens(world.rank(), world.size()), max_lens.unwrap_or((0, 0)));
        let received = if matches!(action, Action::Collective(..)) { received } else { 0 };
        max_lens = Some((sent.max(previous.0), received.max(previous.1)));
    }
    max_lens.ok_or_else(|| trace::missing_rank_error(world.rank()))
}

fn replay_actions(
    world: &World,
    trace: &Trace,
    replayer: &mut Replayer,
    position: &Position,
) -> Result<Totals> {
    let (mut rank_trace, mut totals) =
        (trace.open_rank(world.rank(), world.size())?, Totals::zeroed());
    let mut perform = |action: &Action, line| {
        position.set(line, replayer.may_await_live_rank(action));
        replayer.execute(action)
    };
    let start = Instant::now();
    while let Some((kind, action)) = trace.read_action(&mut rank_trace)? {
        let (reader, action_start) = (&rank_trace.reader, Instant::now());
        perform(&action, reader.line_number()).map_err(|error| reader.create_error(error))?;
        totals.record_action(
            kind,
            action_start.elapsed(),
            action.get_buffer_lens(world.rank(), world.size()).0,
        );
    }
    perform(&Action::WaitAll, AT_END)?;
    (totals.rank, totals.nanoseconds) = (world.rank() as u64, start.elapsed().as_nanos() as u64);
    Ok(totals)
}

/// Aborts on an error, since the rank's other thread may be in a wait that never completes.
fn unwrap_or_abort<T>(world: &World, result: Result<T>) -> T {
    result.unwrap_or_else(|error| {
        print_diagnostic(error);
        world.abort(1)
    })
}

/// Uses a single write, so that the lines of different ranks do not interleave.
fn print_diagnostic(text: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("farside: {text}\n").as_bytes());
}
