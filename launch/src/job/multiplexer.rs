//! Merges the ranks' output into one writer, so that no line holds text of two ranks.
//!
//! Complete lines are written in the order of arrival. An incomplete line, such as a prompt or a
//! progress bar, is written after [`FLUSH_DELAY`], and is then the *open line*: its rank's further
//! bytes are written at once, and other ranks' output is held back. If the line is still open
//! [`LINE_TIMEOUT`] after its first byte and another rank has output, a newline is inserted.
//!
//! An incomplete line that ends a burst of [`MIN_BLOCK_BYTES`] may be where a block-buffered
//! writer flushed, or may be a prompt. It is held until [`HELD_FLUSH_DELAY`] after the burst, and
//! other ranks then wait [`LINE_TIMEOUT`] for its rest.
//!
//! Times are offsets on any monotonic clock. The caller should stop that clock while a write
//! blocks, because ranks cannot complete their lines then.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Write};
use std::time::Duration;

const FLUSH_DELAY: Duration = Duration::from_millis(100);
const HELD_FLUSH_DELAY: Duration = Duration::from_millis(500);
const LINE_TIMEOUT: Duration = Duration::from_secs(1);
/// Bounds one rank's incomplete line, and all complete lines that are held back.
const MAX_BUFFERED_BYTES: usize = 1 << 20;
/// This much output of one rank within [`FLUSH_DELAY`] counts as the flush of a full buffer.
const MIN_BLOCK_BYTES: usize = 4096;

pub(super) struct Multiplexer<'a> {
    writer: &'a mut dyn Write,
    is_tagged: bool,
    /// The rank whose line was written without a newline, and until when other ranks wait for it.
    open_line: Option<(usize, Duration)>,
    /// Complete lines with their ranks, and the last bytes of closed streams.
    queue: VecDeque<(usize, Vec<u8>)>,
    queued_bytes: usize,
    /// By rank.
    incomplete_lines: BTreeMap<usize, IncompleteLine>,
    /// By rank.
    bursts: BTreeMap<usize, Burst>,
}

/// A rank's latest reads. One write may arrive as several, as a pseudo-terminal returns at most
/// 4,095 bytes.
#[derive(Default)]
struct Burst {
    /// The time and length of each.
    reads: VecDeque<(Duration, usize)>,
    byte_count: usize,
}

impl Burst {
    /// Returns whether the reads of the last [`FLUSH_DELAY`] amount to [`MIN_BLOCK_BYTES`].
    fn record_read(&mut self, len: usize, now: Duration) -> bool {
        self.reads.push_back((now, len));
        self.byte_count += len;
        while let Some((_, len)) = self.reads.pop_front_if(|&mut (time, len)| {
            time + FLUSH_DELAY < now || self.byte_count - len >= MIN_BLOCK_BYTES
        }) {
            self.byte_count -= len;
        }
        self.byte_count >= MIN_BLOCK_BYTES
    }
}

struct IncompleteLine {
    start_time: Duration,
    bytes: Vec<u8>,
    /// Its flush time, if it may end at the boundary of its writer's buffer.
    held_until: Option<Duration>,
}

impl IncompleteLine {
    fn get_flush_time(&self) -> Duration {
        if self.is_full() {
            return self.start_time;
        }
        self.held_until.unwrap_or(self.start_time + FLUSH_DELAY)
    }

    /// Until when other ranks wait for its newline, once it is written.
    fn get_deadline(&self) -> Duration {
        self.held_until.unwrap_or(self.start_time) + LINE_TIMEOUT
    }

    fn is_full(&self) -> bool {
        self.bytes.len() >= MAX_BUFFERED_BYTES
    }
}

impl<'a> Multiplexer<'a> {
    pub(super) fn new(writer: &'a mut dyn Write, is_tagged: bool) -> Self {
        let (queue, incomplete_lines, bursts) = Default::default();
        Self {
            writer,
            is_tagged,
            open_line: None,
            queue,
            queued_bytes: 0,
            incomplete_lines,
            bursts,
        }
    }

    /// Whether to read more from `rank`. If not, it blocks in its write until the open line ends.
    pub(super) fn has_capacity(&self, rank: usize) -> bool {
        self.is_line_open(rank)
            || (self.queued_bytes < MAX_BUFFERED_BYTES
                && !self.incomplete_lines.get(&rank).is_some_and(IncompleteLine::is_full))
    }

    /// Accepts output of `rank`. [`flush`](Self::flush) must follow.
    pub(super) fn push(&mut self, rank: usize, mut bytes: &[u8], now: Duration) -> io::Result<()> {
        let ends_block = self.bursts.entry(rank).or_default().record_read(bytes.len(), now);
        let is_newline = |&byte: &u8| byte == b'\n';
        if let Some((_, deadline)) = self.open_line.filter(|_| self.is_line_open(rank)) {
            let line_len = bytes.iter().position(is_newline).map_or(bytes.len(), |index| index + 1);
            self.write(rank, &bytes[..line_len], deadline)?;
            bytes = &bytes[line_len..];
        }
        if let Some(index) = bytes.iter().rposition(is_newline) {
            self.enqueue(rank, &bytes[..=index]);
            bytes = &bytes[index + 1..];
        }
        if !bytes.is_empty() {
            let new_line = IncompleteLine { start_time: now, bytes: Vec::new(), held_until: None };
            let line = self.incomplete_lines.entry(rank).or_insert(new_line);
            line.bytes.extend_from_slice(bytes);
            // A carriage return marks a progress bar, which has no newline to wait for.
            line.held_until = ends_block
                .then(|| now + HELD_FLUSH_DELAY)
                .or(line.held_until)
                .filter(|_| !bytes.contains(&b'\r'));
        }
        Ok(())
    }

    /// Records that the stream of `rank` is closed, so that no rank waits for its open line.
    pub(super) fn close(&mut self, rank: usize) {
        if self.is_line_open(rank) {
            self.open_line = Some((rank, Duration::ZERO));
        } else if self.incomplete_lines.contains_key(&rank) {
            self.enqueue(rank, &[]);
        }
    }

    /// When [`flush`](Self::flush) next has something to write.
    pub(super) fn find_flush_time(&self) -> Option<Duration> {
        let queue_time = (!self.queue.is_empty()).then_some(Duration::ZERO);
        let line_times = self.incomplete_lines.values().map(IncompleteLine::get_flush_time);
        let earliest_time = line_times.chain(queue_time).min()?;
        Some(earliest_time.max(self.open_line.map_or(Duration::ZERO, |(_, deadline)| deadline)))
    }

    /// Writes all output that is due at `now`.
    pub(super) fn flush(&mut self, now: Duration) -> io::Result<()> {
        while self.find_flush_time().is_some_and(|time| time <= now) {
            if let Some((rank, bytes)) = self.queue.pop_front() {
                self.queued_bytes -= bytes.len();
                self.write(rank, &bytes, Duration::ZERO)?;
                continue;
            }
            let lines = self.incomplete_lines.iter();
            let oldest = lines.map(|(&rank, line)| (line.get_flush_time(), rank)).min();
            let (_, rank) = oldest.expect("the flush time is that of a line");
            let line = self.incomplete_lines.remove(&rank).expect("`rank` is a key of the map");
            self.write(rank, &line.bytes, line.get_deadline())?;
        }
        self.writer.flush()
    }

    /// Writes `text` on a new line, for a message from the launcher.
    pub(super) fn write_message(&mut self, text: &str) -> io::Result<()> {
        let separator = if self.open_line.take().is_some() { "\n" } else { "" };
        write!(self.writer, "{separator}{text}")?;
        self.writer.flush()
    }

    fn is_line_open(&self, rank: usize) -> bool {
        self.open_line.is_some_and(|(open_rank, _)| open_rank == rank)
    }

    /// Queues the incomplete line of `rank`, followed by `suffix`.
    fn enqueue(&mut self, rank: usize, suffix: &[u8]) {
        let mut bytes = self.incomplete_lines.remove(&rank).map_or_default(|line| line.bytes);
        bytes.extend_from_slice(suffix);
        self.queued_bytes += bytes.len();
        self.queue.push_back((rank, bytes));
    }

    /// If `bytes` do not end with a newline, other ranks wait for that until `deadline`.
    fn write(&mut self, rank: usize, bytes: &[u8], deadline: Duration) -> io::Result<()> {
        let Some(&last_byte) = bytes.last() else { return Ok(()) };
        let is_continuation = self.is_line_open(rank);
        let interrupts_line = self.open_line.is_some() && !is_continuation;
        self.open_line = (last_byte != b'\n').then_some((rank, deadline));
        if interrupts_line {
            self.writer.write_all(b"\n")?;
        }
        if !self.is_tagged {
            return self.writer.write_all(bytes);
        }
        let tag = format!("[{rank}] ");
        let lines = bytes.split_inclusive(|&byte| byte == b'\n');
        let parts = lines.flat_map(|line| [tag.as_bytes(), line]).skip(is_continuation.into());
        self.writer.write_all(&parts.collect::<Vec<_>>().concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each event is a time in milliseconds, a rank, and its output; `None` ends the rank's stream.
    fn multiplex(is_tagged: bool, events: &[(u64, usize, Option<&str>)]) -> String {
        let mut output = Vec::new();
        let mut multiplexer = Multiplexer::new(&mut output, is_tagged);
        for &(milliseconds, rank, text) in events {
            let now = Duration::from_millis(milliseconds);
            match text {
                Some(text) => multiplexer.push(rank, text.as_bytes(), now).unwrap(),
                None => multiplexer.close(rank),
            }
            multiplexer.flush(now).unwrap();
        }
        String::from_utf8(output).unwrap()
    }

    #[test]
    fn incomplete_line_is_written_after_flush_delay_and_continues_immediately() {
        let events =
            [(0, 0, Some("10%\r")), (99, 1, Some("")), (100, 1, Some("")), (101, 0, Some("20%\r"))];
        let outputs = [2, 3, 4].map(|count| multiplex(true, &events[..count]));
        assert_eq!(outputs, ["", "[0] 10%\r", "[0] 10%\r20%\r"]);
    }

    #[test]
    fn other_ranks_wait_for_an_open_line_and_keep_their_order() {
        let events = [
            (0, 0, Some("a")),
            (200, 2, Some("")),
            (300, 2, Some("c\n")),
            (400, 1, Some("b\n")),
            (999, 0, Some("a\nd\n")),
        ];
        assert_eq!(multiplex(false, &events[..4]), "a");
        assert_eq!(multiplex(false, &events), "aa\nc\nb\nd\n");
    }

    #[test]
    fn open_lines_are_terminated_after_the_line_timeout() {
        let events = [
            (0, 0, Some("a")),
            (0, 1, Some("b")),
            (0, 2, Some("c")),
            (500, 0, Some("")),
            (1000, 0, Some("")),
            (1001, 0, Some("d\n")),
        ];
        assert_eq!(multiplex(true, &events[..4]), "[0] a");
        assert_eq!(multiplex(true, &events), "[0] a\n[1] b\n[2] c\n[0] d\n");
    }

    #[test]
    fn a_line_at_a_buffer_boundary_is_held_and_does_not_delay_other_ranks() {
        let block = "x".repeat(MIN_BLOCK_BYTES - 2) + "\n";
        for (remainder, expected) in [(Some("a\n"), "b\naaa\n"), (None, "b\naa")] {
            let events = [
                (0, 0, Some(&*block)),
                (1, 0, Some("a")),
                (200, 0, Some("a")),
                (300, 1, Some("b\n")),
                (400, 0, remainder),
            ];
            assert_eq!(multiplex(false, &events).strip_prefix(&block), Some(expected));
        }
    }

    #[test]
    fn prompt_that_ends_a_burst_is_written_after_the_held_flush_delay() {
        let block = "x".repeat(MIN_BLOCK_BYTES) + "\n";
        let events = [
            (0, 0, Some(&*block)),
            (1, 0, Some("name: ")),
            (500, 1, Some("")),
            (501, 1, Some("")),
            (1500, 1, Some("b\n")),
            (1501, 1, Some("")),
        ];
        let outputs =
            [3, 4, 5, 6].map(|count| multiplex(false, &events[..count]).split_off(block.len()));
        assert_eq!(outputs, ["", "name: ", "name: ", "name: \nb\n"]);
    }

    #[test]
    fn a_later_prompt_and_a_progress_bar_are_not_held_after_a_burst() {
        let block = "x".repeat(MIN_BLOCK_BYTES) + "\n";
        for (milliseconds, text) in [(101, "name: "), (0, "\r10%")] {
            let events = [(0, 0, Some(&*block)), (milliseconds, 0, Some(text)), (300, 1, Some(""))];
            assert_eq!(multiplex(false, &events).strip_prefix(&block), Some(text));
        }
    }

    #[test]
    fn closed_stream_does_not_delay_other_ranks() {
        let events = [(0, 0, Some("a")), (200, 1, Some("b")), (200, 1, None), (201, 0, None)];
        assert_eq!(multiplex(false, &events), "a\nb");
    }

    #[test]
    fn output_that_is_held_back_is_bounded() {
        let mut output = Vec::new();
        let mut multiplexer = Multiplexer::new(&mut output, false);
        multiplexer.push(0, &vec![b'a'; MAX_BUFFERED_BYTES], Duration::ZERO).unwrap();
        multiplexer.flush(Duration::ZERO).unwrap();
        multiplexer.push(1, &vec![b'\n'; MAX_BUFFERED_BYTES], Duration::ZERO).unwrap();
        multiplexer.flush(Duration::ZERO).unwrap();
        assert_eq!([0, 1].map(|rank| multiplexer.has_capacity(rank)), [true, false]);
        assert_eq!(multiplexer.find_flush_time(), Some(HELD_FLUSH_DELAY + LINE_TIMEOUT));
        multiplexer.flush(HELD_FLUSH_DELAY + LINE_TIMEOUT).unwrap();
        assert!(multiplexer.has_capacity(1));
    }
}
