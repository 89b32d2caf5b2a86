//! Where the ranks' standard output and standard error go.
//!
//! A rank's standard output is a pseudo-terminal, so that C, Python and other runtimes flush each
//! line, and lose none in a crash.

use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::process::Command;
use std::time::{Duration, Instant};

use farside_core::{Context, Result};
use rustix::fs::fstat;
use rustix::termios::{Winsize, tcgetwinsize};

use super::multiplexer::Multiplexer;
use super::stream::Stream;

/// Higher ranks get pipes, since all users of a node share `kernel.pty.max`, by default 4,096.
const MAX_PTY_RANKS: usize = 256;
const DEFAULT_WINDOW_SIZE: Winsize = Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };

/// What the launcher's own output is. The default is two unrelated writers.
#[derive(Clone, Copy, Default)]
pub(super) struct Destination {
    /// Whether standard output and standard error are the same file. A rank then has one stream for
    /// both, which keeps their order.
    is_merged: bool,
    /// Of standard output and standard error, where they are terminals.
    window_sizes: [Option<Winsize>; 2],
}

impl Destination {
    pub(super) fn inspect_stdio() -> Self {
        let (stdout, stderr) = (io::stdout(), io::stderr());
        let descriptors = [stdout.as_fd(), stderr.as_fd()];
        let [stdout_id, stderr_id] = descriptors
            .map(|descriptor| fstat(descriptor).ok().map(|stat| (stat.st_dev, stat.st_ino)));
        let read_window_size = |descriptor: BorrowedFd| {
            descriptor
                .is_terminal()
                .then(|| tcgetwinsize(descriptor).unwrap_or(DEFAULT_WINDOW_SIZE))
        };
        Self {
            is_merged: stdout_id.is_some() && stdout_id == stderr_id,
            window_sizes: descriptors.map(read_window_size),
        }
    }

    /// Redirects the output of `command`, and returns the streams of its standard output and error.
    pub(super) fn redirect(&self, command: &mut Command, rank: usize) -> Result<[Stream; 2]> {
        let open = |window_size: Option<Winsize>| {
            Stream::open_output(window_size.filter(|_| rank < MAX_PTY_RANKS))
        };
        let (stdout_stream, stdout) = open(self.window_sizes[0].or(Some(DEFAULT_WINDOW_SIZE)))?;
        let (stderr_stream, stderr) = match self.is_merged {
            true => (Stream::default(), stdout.try_clone().context("duplicate a descriptor")?),
            false => open(self.window_sizes[1])?,
        };
        if stdout_stream.is_pty() && self.window_sizes.iter().all(Option::is_none) {
            // Keeps color and cursor escape sequences out of files.
            command.env("TERM", "dumb");
        }
        command.stdout(stdout).stderr(stderr);
        Ok([stdout_stream, stderr_stream])
    }
}

/// The job's standard output and standard error, which have the stream indices 0 and 1.
pub(super) struct Output<'a> {
    /// `None` after a write error.
    multiplexers: [Option<Multiplexer<'a>>; 2],
    /// The stream that reaches the launcher's standard error.
    message_stream: usize,
    /// The origin of the multiplexers' clock. It advances by the duration of each write.
    clock_origin: Instant,
    first_error: Option<io::Error>,
}

impl<'a> Output<'a> {
    pub(super) fn new(
        writers: [&'a mut dyn Write; 2],
        destination: Destination,
        is_tagged: bool,
    ) -> Self {
        Self {
            multiplexers: writers.map(|writer| Some(Multiplexer::new(writer, is_tagged))),
            message_stream: usize::from(!destination.is_merged),
            clock_origin: Instant::now(),
            first_error: None,
        }
    }

    pub(super) fn has_capacity(&self, rank: usize, stream: usize) -> bool {
        self.multiplexers[stream].as_ref().is_none_or(|multiplexer| multiplexer.has_capacity(rank))
    }

    /// Whether a write to `stream` has failed. Its further output is discarded.
    pub(super) fn is_broken(&self, stream: usize) -> bool {
        self.multiplexers[stream].is_none()
    }

    pub(super) fn push(&mut self, rank: usize, stream: usize, bytes: &[u8]) {
        self.with_multiplexer(stream, |multiplexer, now| multiplexer.push(rank, bytes, now));
    }

    pub(super) fn close(&mut self, rank: usize, stream: usize) {
        self.multiplexers[stream].iter_mut().for_each(|multiplexer| multiplexer.close(rank));
    }

    /// When to call [`flush`](Self::flush), unless more output arrives first.
    pub(super) fn find_flush_time(&self) -> Option<Instant> {
        let times = self.multiplexers.iter().flatten().filter_map(Multiplexer::find_flush_time);
        Some(self.clock_origin + times.min()?)
    }

    pub(super) fn flush(&mut self) {
        (0..2).for_each(|stream| self.with_multiplexer(stream, Multiplexer::flush));
    }

    /// Writes `text` to standard error, on a new line.
    pub(super) fn write_message(&mut self, text: &str) {
        self.with_multiplexer(self.message_stream, |multiplexer, _| {
            multiplexer.write_message(text)
        });
    }

    /// Fails if output was lost, unless its reader had closed the pipe.
    pub(super) fn check_errors(&mut self) -> Result<()> {
        let error =
            self.first_error.take().filter(|error| error.kind() != io::ErrorKind::BrokenPipe);
        error.map_or(Ok(()), Err).context("write the job's output")
    }

    fn with_multiplexer(
        &mut self,
        stream: usize,
        operation: impl FnOnce(&mut Multiplexer<'a>, Duration) -> io::Result<()>,
    ) {
        let Some(multiplexer) = &mut self.multiplexers[stream] else { return };
        let start = Instant::now();
        if let Err(error) = operation(multiplexer, start - self.clock_origin) {
            self.multiplexers[stream] = None;
            self.first_error.get_or_insert(error);
        }
        self.clock_origin += start.elapsed();
    }
}
