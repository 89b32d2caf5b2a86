//! Detects whether the replayed ranks have finished or are deadlocked.
//!
//! A thread on each rank reports to the lowest replayed rank, but only once its rank has finished or
//! has been parked in one action for an interval. So a running replay is not disturbed. Two equal
//! sets of reports mean that no rank has sent anything for an interval, and that all are blocked.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use farside::{Communicator, Counters, Error, Result, World};
use farside_message::simgrid::quote_input;

use super::reader::Reader;
use super::trace::Trace;

const INTERVAL: Duration = Duration::from_millis(500);
/// After this many intervals, a stall that may be a wait for a live rank is reported once.
const INTERVALS_BEFORE_WARNING: u32 = 20;
const TAG: u32 = 0;

/// The line number that a rank is replaying, or one of the constants below.
pub(super) struct Position(AtomicU64);

/// A flag: the rank may be waiting for a live rank, whose state is unknown.
const UNCERTAIN: u64 = 1 << 62;
/// The rank is waiting for the requests that remain after its last line.
pub(super) const AT_END: u64 = UNCERTAIN - 1;
const FINISHED: u64 = 1 << 63;

impl Position {
    pub(super) fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub(super) fn set(&self, line: u64, may_await_live_rank: bool) {
        self.0.store(if may_await_live_rank { line | UNCERTAIN } else { line }, Relaxed);
    }
}

/// Returns the number of messages and of bytes that this rank has sent.
pub(super) fn count_sent(world: &World) -> Result<[u64; 2]> {
    let mut total = Counters::default();
    (0..world.size())
        .try_for_each(|rank| world.counters(rank).map(|counters| total += counters))?;
    Ok([total.messages_sent, total.bytes_sent])
}

/// Runs until every rank of `replay_group` has dropped the sender of `running`. Returns the number
/// of messages and of bytes that this function sent.
pub(super) fn detect_deadlock(
    (world, replay_group): (&World, &Communicator),
    trace: &Trace,
    position: &Position,
    running: &Receiver<()>,
) -> Result<[u64; 2]> {
    let (mut message_count, mut previous_reports, mut repeat_count) = (0, Vec::new(), 0);
    loop {
        let line = position.0.load(Relaxed);
        let is_running = running.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout);
        if is_running && (line != position.0.load(Relaxed) || !world.is_stalled()) {
            continue;
        }
        // A report and a reply both consist of two words.
        let mut reports =
            vec![[if is_running { line } else { FINISHED }, count_sent(world)?[0] - message_count]];
        if replay_group.rank() > 0 {
            replay_group.send(&reports, 0, TAG)?;
            replay_group.recv(&mut reports, 0, TAG)?;
            message_count += 1;
        } else {
            reports.resize(replay_group.size(), [0; 2]);
            (1..replay_group.size())
                .try_for_each(|rank| replay_group.recv(&mut reports[rank], rank, TAG).map(drop))?;
            repeat_count = if reports == previous_reports { repeat_count + 1 } else { 0 };
            if repeat_count > 0 && reports.iter().all(|report| report[0] & UNCERTAIN == 0) {
                return Err(Error::invalid_input(describe_stall(
                    "the trace cannot finish:",
                    replay_group,
                    trace,
                    &reports,
                )?));
            } else if repeat_count == INTERVALS_BEFORE_WARNING {
                super::print_diagnostic(describe_stall(
                    "the replay is stalled, and may be waiting for a live rank:",
                    replay_group,
                    trace,
                    &reports,
                )?);
            }
            let slowest = reports.iter().min().expect("`reports` includes this rank's");
            (1..replay_group.size()).try_for_each(|rank| replay_group.send(slowest, rank, TAG))?;
            message_count += replay_group.size() as u64 - 1;
        }
        if reports.iter().all(|report| report[0] == FINISHED) {
            return Ok([message_count, message_count * size_of_val(&reports[0]) as u64]);
        }
        previous_reports = reports;
    }
}

fn describe_stall(
    heading: &str,
    replay_group: &Communicator,
    trace: &Trace,
    reports: &[[u64; 2]],
) -> Result<String> {
    let mut text = String::from(heading);
    for (member, &[line, _]) in reports.iter().enumerate().filter(|entry| entry.1[0] != FINISHED) {
        let (rank, line) = (replay_group.job_rank(member)?, line & !UNCERTAIN);
        let location = if line == AT_END {
            "after its last line, for requests that are left".into()
        } else {
            let mut reader = Reader::open(trace.get_file(rank)?)?;
            while reader.line_number() < line && reader.advance()? {}
            format!("at {}", reader.create_error(quote_input(reader.line())))
        };
        text += &format!("\n  rank {rank} waits {location}");
    }
    let finished = reports.iter().filter(|report| report[0] == FINISHED).count();
    Ok(format!("{text}\n  {finished} of {} replayed ranks have finished", reports.len()))
}
