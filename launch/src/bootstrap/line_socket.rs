//! Lines of text over a socket, with a deadline.

use std::io::{self, BufRead, BufReader, Read};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use farside_core::CloseOnFork;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use socket2::Socket;

const MAX_LINE_LEN: u64 = 1 << 20;

pub(crate) struct LineSocket(BufReader<DeadlineReader>);

/// Uses `poll` with a deadline, because `SO_RCVTIMEO` would restart after each signal.
struct DeadlineReader {
    socket: Arc<CloseOnFork<Socket>>,
    deadline: Option<Instant>,
}

impl LineSocket {
    pub(crate) fn new(socket: impl Into<OwnedFd>) -> Self {
        let socket = Arc::new(CloseOnFork::new(socket.into().into()));
        Self(BufReader::new(DeadlineReader { socket, deadline: None }))
    }

    /// Another reader and writer of the same socket, without this one's buffered input.
    pub(crate) fn clone_socket(&self) -> Self {
        Self(BufReader::new(DeadlineReader {
            socket: Arc::clone(&self.0.get_ref().socket),
            deadline: None,
        }))
    }

    /// Sends with no deadline: for a short `text`, or a peer that is known to be reading.
    pub(crate) fn send_text(&self, text: &str) -> io::Result<()> {
        self.send_with_deadline(text, None)
    }

    pub(crate) fn send_with_deadline(
        &self,
        text: &str,
        deadline: Option<Instant>,
    ) -> io::Result<()> {
        let (socket, mut remaining) = (&self.0.get_ref().socket, text.as_bytes());
        while !remaining.is_empty() {
            match socket.send_with_flags(remaining, libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                    wait_for_events(socket, PollFlags::OUT, deadline)?
                }
                result => remaining = &remaining[result?..],
            }
        }
        Ok(())
    }

    /// Returns the next line without its newline.
    pub(crate) fn read_line(&mut self, deadline: Option<Instant>) -> io::Result<String> {
        self.0.get_mut().deadline = deadline;
        let mut line = String::new();
        self.0.by_ref().take(MAX_LINE_LEN).read_line(&mut line)?;
        match line.pop() {
            Some('\n') => Ok(line),
            _ => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed")),
        }
    }

    /// Waits for a reply whose text does not matter, without allocating.
    pub(crate) fn wait_until_readable(&self, deadline: Instant) -> io::Result<()> {
        wait_for_events(&self.0.get_ref().socket, PollFlags::IN, Some(deadline))
    }

    pub(crate) fn shut_down(&self) {
        let _ = self.0.get_ref().socket.shutdown(Shutdown::Both);
    }
}

impl Read for DeadlineReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        wait_for_events(&self.socket, PollFlags::IN, self.deadline)?;
        (&**self.socket).read(buffer)
    }
}

fn wait_for_events(
    socket: &Socket,
    events: PollFlags,
    deadline: Option<Instant>,
) -> io::Result<()> {
    let ready = retry_on_intr(|| {
        let timeout = deadline.and_then(|deadline| {
            Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok()
        });
        poll(&mut [PollFd::new(socket, events)], timeout.as_ref())
    });
    if ready? == 0 { Err(io::ErrorKind::TimedOut.into()) } else { Ok(()) }
}
