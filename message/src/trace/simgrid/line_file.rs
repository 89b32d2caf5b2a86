//! A text file whose lines can be corrected later, so that no line has to wait in memory.
//!
//! Lines are added under the engine lock, so another thread writes them. If that thread falls more
//! than [`MAX_QUEUED_LEN`] behind, callers wait for it after they have unlocked the engine.

use std::fs::File;
use std::io;
use std::io::Write;
use std::mem::replace;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use farside_core::thread::TaskQueue;

use crate::trace::Backpressure;

const BUFFER_LEN: usize = 64 << 10;
/// The memory of queued writes above which `get_backpressure` makes callers wait.
const MAX_QUEUED_LEN: usize = 64 << 20;
/// The memory of a queued write in addition to its bytes.
const WRITE_OVERHEAD: usize = 128;
/// A stalled file system must not keep a job from aborting.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The byte range of a line in the file, without its newline.
pub(super) type LineRange = Range<u64>;

pub(super) struct LineFile {
    output: Arc<Output>,
    write_queue: Arc<TaskQueue>,
    /// Whole lines, which follow the first `submitted_len` bytes of the file.
    buffer: Vec<u8>,
    submitted_len: u64,
    max_queued_len: usize,
}

struct Output {
    file: File,
    /// The memory of the writes that are queued or in progress.
    queued_len: AtomicUsize,
    /// Nothing is written after it.
    first_error: OnceLock<io::Error>,
}

impl LineFile {
    pub(super) fn new(file: File) -> Self {
        Self {
            output: Arc::new(Output {
                file,
                queued_len: AtomicUsize::new(0),
                first_error: OnceLock::new(),
            }),
            write_queue: Arc::new(TaskQueue::new("farside trace")),
            buffer: Vec::new(),
            submitted_len: 0,
            max_queued_len: MAX_QUEUED_LEN,
        }
    }

    /// Appends `line`, padded with spaces to `width`.
    pub(super) fn push(&mut self, line: &str, width: usize) -> LineRange {
        if self.buffer.len() >= BUFFER_LEN {
            self.submit_buffer();
        }
        let start = self.end_offset();
        let _ = writeln!(self.buffer, "{line:width$}");
        start..self.end_offset() - 1
    }

    /// Overwrites the line at `range` with `line`, which must fit.
    pub(super) fn replace(&mut self, range: &LineRange, line: &str) {
        let width = (range.end - range.start) as usize;
        let line = format!("{line:width$}");
        match range.start.checked_sub(self.submitted_len) {
            Some(index) => self.buffer[index as usize..][..width].copy_from_slice(line.as_bytes()),
            None => {
                let offset = range.start;
                self.submit_write(width, move |file| file.write_all_at(line.as_bytes(), offset));
            }
        }
    }

    /// Removes the line at `range` if it is the last one and is still buffered. Returns whether it
    /// has.
    pub(super) fn remove_if_last(&mut self, range: &LineRange) -> bool {
        let index = range
            .start
            .checked_sub(self.submitted_len)
            .filter(|_| range.end + 1 == self.end_offset());
        index.map(|index| self.buffer.truncate(index as usize)).is_some()
    }

    /// Returns a wait for the queued writes, if they exceed `max_queued_len`.
    pub(super) fn get_backpressure(&self) -> Option<Backpressure> {
        if self.output.queued_len.load(Relaxed) <= self.max_queued_len {
            return None;
        }
        let write_queue = Arc::clone(&self.write_queue);
        Some(Box::new(move || {
            write_queue.flush(Duration::MAX);
        }))
    }

    /// Waits until the lines so far are written, for at most `FLUSH_TIMEOUT`.
    pub(super) fn flush(&mut self) {
        self.submit_buffer();
        self.write_queue.flush(FLUSH_TIMEOUT);
    }

    /// Waits until all lines are written and the file is closed, or until no write has completed
    /// for `stall_timeout`. Calls `on_poll` every `POLL_INTERVAL`.
    pub(super) fn close(mut self, stall_timeout: Duration, on_poll: &dyn Fn()) -> io::Result<()> {
        self.submit_buffer();
        let wait_for_tasks = |get_queued_len: &dyn Fn() -> usize| {
            // It counts polls and reads no clock, so that a stopped process causes no timeout.
            let (mut queued_len, mut idle_time) = (get_queued_len(), Duration::ZERO);
            while !self.write_queue.flush(POLL_INTERVAL) {
                on_poll();
                let has_progressed = replace(&mut queued_len, get_queued_len()) != queued_len;
                idle_time = if has_progressed { Duration::ZERO } else { idle_time + POLL_INTERVAL };
                if idle_time >= stall_timeout {
                    let message = format!("the file system made no progress for {stall_timeout:?}");
                    return Err(io::Error::new(io::ErrorKind::TimedOut, message));
                }
            }
            Ok(())
        };
        wait_for_tasks(&|| self.output.queued_len.load(Relaxed))?;
        let Some(Output { file, first_error, .. }) = Arc::into_inner(self.output) else {
            return Ok(());
        };
        // On NFS, `close` blocks until the cached writes have reached the server.
        self.write_queue.push(move || drop(file));
        let close_result = wait_for_tasks(&|| 0);
        first_error.into_inner().map_or(close_result, Err)
    }

    fn submit_buffer(&mut self) {
        self.submitted_len = self.end_offset();
        let mut bytes = std::mem::take(&mut self.buffer);
        bytes.shrink_to_fit();
        self.submit_write(bytes.len(), move |mut file| file.write_all(&bytes));
    }

    /// Queues `write`, which owns `len` bytes. Never blocks.
    fn submit_write(
        &mut self,
        len: usize,
        write: impl FnOnce(&File) -> io::Result<()> + Send + 'static,
    ) {
        let cost = len + WRITE_OVERHEAD;
        self.output.queued_len.fetch_add(cost, Relaxed);
        let output = Arc::clone(&self.output);
        self.write_queue.push(move || {
            if output.first_error.get().is_none()
                && let Err(error) = write(&output.file)
            {
                output.first_error.get_or_init(|| error);
            }
            output.queued_len.fetch_sub(cost, Relaxed);
        });
    }

    fn end_offset(&self) -> u64 {
        self.submitted_len + self.buffer.len() as u64
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;

    use super::*;

    #[test]
    fn blocked_file_causes_backpressure_and_loses_no_line() {
        // 4 MB: more than `max_queued_len` plus the capacity of a pipe with any page size.
        let expected: Vec<_> = (0..4000).map(|index| format!("{index:0999}")).collect();
        let (reader, writer) = io::pipe().unwrap();
        let mut file = LineFile::new(OwnedFd::from(writer).into());
        file.max_queued_len = 1 << 20;
        assert!(file.get_backpressure().is_none());
        for line in &expected {
            file.push(line, 0);
        }
        let wait_for_writes = file.get_backpressure().expect("the pipe has no reader yet");
        let reader = std::thread::spawn(|| io::read_to_string(reader).unwrap());
        wait_for_writes();
        assert_eq!(file.output.queued_len.load(Relaxed), 0);
        assert!(file.get_backpressure().is_none());
        file.close(Duration::MAX, &|| {}).unwrap();
        assert!(reader.join().unwrap().lines().eq(&expected));
    }

    /// Returns a file with `line_count` lines of 1,000 bytes, and the pipe that it blocks on.
    fn create_blocked_file(line_count: usize) -> (LineFile, io::PipeReader) {
        let (reader, writer) = io::pipe().unwrap();
        let mut file = LineFile::new(OwnedFd::from(writer).into());
        for _ in 0..line_count {
            file.push("", 999);
        }
        (file, reader)
    }

    #[test]
    fn close_calls_on_poll_while_it_waits_and_loses_no_line() {
        let (file, reader) = create_blocked_file(4000);
        let (poll_sender, poll_receiver) = std::sync::mpsc::channel();
        let reader = std::thread::spawn(move || {
            poll_receiver.recv().unwrap();
            io::read_to_string(reader).unwrap()
        });
        file.close(Duration::MAX, &|| _ = poll_sender.send(())).unwrap();
        assert_eq!(reader.join().unwrap().lines().count(), 4000);
    }

    #[test]
    fn close_fails_after_the_stall_timeout() {
        let (file, _reader) = create_blocked_file(4000);
        let error = file.close(2 * POLL_INTERVAL, &|| {}).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::TimedOut);
    }
}
