//! The sink that writes a rank's events as SimGrid's lines.
//!
//! A message gets an `isend` or `irecv` line when it starts, and a `wait` line when its result is
//! taken. With no line between them, the two become one `send` or `recv`. A receive's line is
//! corrected to the source, tag and length that it has matched, so a replay cannot match
//! differently.

use std::collections::VecDeque;
use std::fmt::Display;
use std::fs::File;
use std::hash::BuildHasher;
use std::io;
use std::time::{Duration, Instant};

use farside_core::{Error, ErrorKind, Rank, Result};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::format::{ANY_SOURCE, ANY_TAG, format_collective};
use super::line_file::{LineFile, LineRange};
use crate::engine::{OpId, OpResult};
use crate::trace::{Backpressure, MessageInfo, TraceEvent, TraceSink};

/// The most decimal digits of a rank or a tag.
const MAX_DIGITS: usize = 10;

/// A shorter time between two calls is attributed to the library.
const MIN_COMPUTE_TIME: Duration = Duration::from_micros(1);

/// The peer and the tag of a line.
type Channel = (i64, i64);

pub(crate) struct TraceWriter {
    rank: Rank,
    file: LineFile,
    /// The messages that have started but not completed, and their lines.
    pending: FxHashMap<OpId, (MessageInfo, LineRange)>,
    /// The sends that no `wait` line has named yet, oldest first. Such a line names the oldest send
    /// of its channel, so it is delayed until that one has completed.
    unwaited_sends: FxHashMap<Channel, VecDeque<UnwaitedSend>>,
    /// When the current computation started. `None` inside a call, a wait or a collective.
    compute_start: Option<Instant>,
    /// The number of threads that are in a wait.
    waiter_count: usize,
    /// `Some` during a collective: the `wait` lines of other threads and tasks. They follow the
    /// collective's line, while their `isend` and `irecv` lines precede it. That order can always
    /// be replayed.
    deferred_waits: Option<Vec<String>>,
}

struct UnwaitedSend {
    line_offset: u64,
    is_complete: bool,
}

impl TraceSink for TraceWriter {
    fn record_event(&mut self, event: TraceEvent<'_>) {
        match event {
            TraceEvent::CallStarted => self.stop_compute_timer(),
            TraceEvent::CallCompleted => self.start_compute_timer(),
            TraceEvent::Finalized => self.write_action("finalize"),
            TraceEvent::WaitStarted => {
                self.stop_compute_timer();
                self.waiter_count += 1;
            }
            TraceEvent::WaitCompleted => {
                self.waiter_count -= 1;
                self.start_compute_timer();
            }
            TraceEvent::MessageStarted { id, message } => self.start_message(id, message),
            TraceEvent::MessageBuffered(message) => self.write_blocking_line(&message),
            TraceEvent::MessageCompleted { id, result } => self.complete_message(id, result),
            TraceEvent::CollectiveStarted => {
                self.stop_compute_timer();
                self.deferred_waits = Some(Vec::new());
            }
            TraceEvent::CollectiveCompleted(call) => {
                let line = call.map(|call| format_collective(&call, self.rank.index()));
                let waits = self.deferred_waits.take().into_iter().flatten();
                line.into_iter().chain(waits).for_each(|line| self.write_action(line));
                self.start_compute_timer();
            }
        }
    }

    fn get_backpressure(&self) -> Option<Backpressure> {
        self.file.get_backpressure()
    }

    fn flush(&mut self) {
        self.file.flush();
    }

    fn close(self: Box<Self>, stall_timeout: Duration, on_poll: &dyn Fn()) -> io::Result<()> {
        self.file.close(stall_timeout, on_poll)
    }
}

impl TraceWriter {
    pub(crate) fn new(rank: Rank, file: File) -> Self {
        let mut file = LineFile::new(file);
        file.push("# Farside trace, format 1. A flop stands for a nanosecond.", 0);
        file.push(&format!("{} init", rank.0), 0);
        let (pending, unwaited_sends) = Default::default();
        let compute_start = Some(Instant::now());
        Self {
            rank,
            file,
            pending,
            unwaited_sends,
            compute_start,
            waiter_count: 0,
            deferred_waits: None,
        }
    }

    fn start_compute_timer(&mut self) {
        let is_computing = self.deferred_waits.is_none() && self.waiter_count == 0;
        self.compute_start = is_computing.then(Instant::now);
    }

    fn stop_compute_timer(&mut self) {
        let time = self.compute_start.take().map(|start| start.elapsed());
        if let Some(time) = time.filter(|&time| time >= MIN_COMPUTE_TIME) {
            self.write_action(format_args!("compute {}", time.as_nanos()));
        }
    }

    /// Pads the line, so that any correction fits.
    fn start_message(&mut self, id: OpId, message: MessageInfo) {
        let line = self.format_line(&message, "i");
        let wildcard_count =
            usize::from(message.peer.is_none()) + usize::from(message.tag.is_none());
        // The length of a truncated receive becomes -1, which has two characters.
        let len_padding =
            message.len.map_or(2 * MAX_DIGITS, |len| usize::from(len < 10 && !message.is_send));
        let range = self.file.push(&line, line.len() + MAX_DIGITS * wildcard_count + len_padding);
        if message.is_send {
            let send = UnwaitedSend { line_offset: range.start, is_complete: false };
            self.unwaited_sends.entry(get_channel(&message)).or_default().push_back(send);
        }
        self.pending.insert(id, (message, range));
    }

    fn complete_message(&mut self, id: OpId, result: &Result<OpResult>) {
        let Some((mut message, range)) = self.pending.remove(&id) else { return };
        let is_transferred = apply_result(&mut message, result);
        let needs_wait =
            is_transferred && !(self.deferred_waits.is_none() && self.file.remove_if_last(&range));
        match (is_transferred, needs_wait) {
            (false, _) => self.file.replace(&range, "# withdrawn"),
            (true, false) => self.write_blocking_line(&message),
            (true, true) if message.is_send => {}
            (true, true) => self.file.replace(&range, &self.format_line(&message, "i")),
        }
        let (local_rank, (peer, tag)) = (i64::from(self.rank.0), get_channel(&message));
        let (wait_count, from, to) = match message.is_send {
            true => (self.complete_send((peer, tag), range.start, needs_wait), local_rank, peer),
            false => (needs_wait.into(), peer, local_rank),
        };
        for line in (0..wait_count).map(|_| format!("wait {from} {to} {tag}")) {
            match &mut self.deferred_waits {
                Some(waits) => waits.push(line),
                None => self.write_action(line),
            }
        }
    }

    /// Returns the number of `wait` lines to write for `channel`.
    fn complete_send(&mut self, channel: Channel, line_offset: u64, needs_wait: bool) -> usize {
        let sends = self.unwaited_sends.get_mut(&channel).expect("the send has started");
        let index = sends.partition_point(|send| send.line_offset < line_offset);
        sends[index].is_complete = true;
        if !needs_wait {
            sends.remove(index);
        }
        let wait_count = sends.iter().take_while(|send| send.is_complete).count();
        sends.drain(..wait_count);
        if sends.is_empty() {
            self.unwaited_sends.remove(&channel);
        }
        wait_count
    }

    fn write_blocking_line(&mut self, message: &MessageInfo) {
        self.file.push(&self.format_line(message, ""), 0);
    }

    fn write_action(&mut self, action: impl Display) {
        self.file.push(&format!("{} {action}", self.rank.0), 0);
    }

    fn format_line(&self, message: &MessageInfo, prefix: &str) -> String {
        let action = if message.is_send { "send" } else { "recv" };
        let ((peer, tag), len) = (get_channel(message), message.len.map_or(-1, |len| len as i64));
        format!("{} {prefix}{action} {peer} {tag} {len}", self.rank.0)
    }
}

/// Replaces a receive's wildcards and capacity by what it has matched. Returns whether a
/// message was transferred.
fn apply_result(message: &mut MessageInfo, result: &Result<OpResult>) -> bool {
    match result.as_ref().map_err(Error::kind) {
        Ok(_) if message.is_send => {}
        Ok(matched) => {
            let source =
                message.sources.as_ref().map(|group| group.get_job_rank(matched.rank() as usize));
            message.peer = message.peer.or(source);
            message.tag = message.tag.or(Some(matched.tag()));
            message.len = Some(message.len.unwrap_or(usize::MAX).min(matched.value as usize));
        }
        Err(ErrorKind::Truncated { .. }) => message.len = None,
        Err(_) => return false,
    }
    true
}

/// A trace has only one communicator, so the context and tag of any other are hashed to a tag
/// from 2^30 on.
fn get_channel(message: &MessageInfo) -> Channel {
    let map_tag = |tag| match message.context {
        0 => i64::from(tag),
        context => (FxBuildHasher.hash_one((context, tag)) % (1 << 30) + (1 << 30)) as i64,
    };
    (message.peer.map_or(ANY_SOURCE, |peer| peer.0.into()), message.tag.map_or(ANY_TAG, map_tag))
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;

    use super::*;
    use crate::group::Group;
    use crate::trace::CollectiveCall;

    /// Returns the lines of rank 0 between `init` and `finalize`, without those of computations.
    fn write_trace<'a>(events: impl IntoIterator<Item = TraceEvent<'a>>) -> Vec<String> {
        let (reader, pipe) = io::pipe().unwrap();
        let mut writer = Box::new(TraceWriter::new(Rank(0), OwnedFd::from(pipe).into()));
        events.into_iter().for_each(|event| writer.record_event(event));
        writer.record_event(TraceEvent::Finalized);
        writer.close(Duration::MAX, &|| {}).unwrap();
        let text = io::read_to_string(reader).unwrap();
        let lines = text.lines().skip(2).take_while(|&line| line != "0 finalize");
        lines.filter(|line| !line.contains("compute")).map(|line| line.trim_end().into()).collect()
    }

    fn start_send(id: u32, len: usize) -> TraceEvent<'static> {
        let (peer, tag, len) = (Some(Rank(1)), Some(7), Some(len));
        let message = MessageInfo { is_send: true, peer, context: 0, tag, len, sources: None };
        TraceEvent::MessageStarted { id: OpId(id), message }
    }

    fn start_wildcard_recv(id: u32) -> TraceEvent<'static> {
        let (len, sources) = (Some(100), Some(Group::for_job(Rank(0), 3)));
        let message =
            MessageInfo { is_send: false, peer: None, context: 0, tag: None, len, sources };
        TraceEvent::MessageStarted { id: OpId(id), message }
    }

    fn complete_message(id: u32, result: &Result<OpResult>) -> TraceEvent<'_> {
        TraceEvent::MessageCompleted { id: OpId(id), result }
    }

    #[test]
    fn receive_line_is_corrected_and_adjacent_completion_makes_a_blocking_line() {
        let (sent, matched) = (Ok(OpResult::NONE), Ok(OpResult::for_message(2, 9, 5)));
        let lines = write_trace([
            start_wildcard_recv(0),
            start_send(1, 8),
            complete_message(1, &sent),
            complete_message(0, &matched),
        ]);
        assert_eq!(lines, ["0 irecv 2 9 5", "0 send 1 7 8", "0 wait 2 0 9"]);
    }

    #[test]
    fn wait_line_is_delayed_until_the_oldest_send_of_its_channel_completes() {
        let (sent, cancelled) = (Ok(OpResult::NONE), Err(Error::new(ErrorKind::Cancelled, "test")));
        let lines = write_trace([
            start_send(0, 1),
            start_send(1, 2),
            start_wildcard_recv(2),
            complete_message(1, &sent),
            complete_message(2, &cancelled),
            start_send(3, 3),
            complete_message(0, &sent),
        ]);
        assert_eq!(
            lines,
            [
                "0 isend 1 7 1",
                "0 isend 1 7 2",
                "# withdrawn",
                "0 isend 1 7 3",
                "0 wait 0 1 7",
                "0 wait 0 1 7"
            ]
        );
    }

    #[test]
    fn wait_during_a_collective_follows_its_line() {
        let sent = Ok(OpResult::NONE);
        let lines = write_trace([
            start_send(0, 8),
            TraceEvent::CollectiveStarted,
            complete_message(0, &sent),
            TraceEvent::CollectiveCompleted(Some(CollectiveCall::Barrier)),
        ]);
        assert_eq!(lines, ["0 isend 1 7 8", "0 barrier", "0 wait 0 1 7"]);
    }
}
