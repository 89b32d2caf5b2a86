//! The receiving half of a connection.
//!
//! Small frames are read in batches into a buffer, and returned in place. Most of a large payload
//! is read from the socket directly into its destination.

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use socket2::Socket;

use super::{FramePrefix, MAX_PADDING, MAX_PAYLOAD};
use crate::{DestinationBuffer, Frame, MAX_HEADER, Rank, Span};

const CAPACITY: usize = 64 << 10;
/// From this payload length on, a second read costs less than a copy out of the buffer.
const LARGE_PAYLOAD_LEN: usize = 24 << 10;
/// A large frame is usually followed by another, so only this much is read beyond it.
const READ_LEN_AFTER_LARGE: usize = 512;

pub(super) enum RxEvent {
    Frame(FrameRanges),
    PayloadReceived,
}

/// The position of a frame in its `RxBuffer`, until the next `read_socket`.
pub(super) struct FrameRanges {
    header: Range<usize>,
    payload: Range<usize>,
    remaining_len: usize,
}

pub(super) struct RxBuffer {
    buffer: Box<[u8]>,
    start: usize,
    end: usize,
    /// Where the remaining payload of the current frame is written.
    pub(super) payload_destination: Option<DestinationBuffer<'static>>,
    is_after_large: bool,
}

impl RxBuffer {
    pub(super) fn new() -> Self {
        let buffer = vec![0; CAPACITY].into();
        Self { buffer, start: 0, end: 0, payload_destination: None, is_after_large: false }
    }

    /// Returns the next event in the bytes that have been read.
    #[inline(always)]
    pub(super) fn parse_event(&mut self) -> io::Result<Option<RxEvent>> {
        if self.payload_destination.is_some() {
            let filled = self.payload_destination.take_if(|destination| destination.is_empty());
            return Ok(filled.map(|_| RxEvent::PayloadReceived));
        }
        let bytes = &self.buffer[self.start..self.end];
        let Some((prefix, bytes)) = bytes.split_at_checked(size_of::<FramePrefix>()) else {
            return Ok(None);
        };
        let prefix: FramePrefix = bytemuck::pod_read_unaligned(prefix);
        let (header_len, padding_len, len) =
            (prefix.header_len as usize, prefix.padding_len as usize, prefix.payload_len as usize);
        if header_len > MAX_HEADER || padding_len > MAX_PADDING || len > MAX_PAYLOAD {
            return Err(io::Error::other(format!(
                "the peer sent a frame with invalid lengths: header {header_len}, padding {padding_len}, payload {len}"
            )));
        }
        let Some((padded_header, bytes)) = bytes.split_at_checked(header_len + padding_len) else {
            return Ok(None);
        };
        self.is_after_large = len >= LARGE_PAYLOAD_LEN;
        if bytes.len() < len && !self.is_after_large {
            return Ok(None);
        }
        let header_start = self.start + size_of::<FramePrefix>();
        let payload_start = header_start + padded_header.len();
        self.start = payload_start + len.min(bytes.len());
        Ok(Some(RxEvent::Frame(FrameRanges {
            header: header_start..header_start + header_len,
            payload: payload_start..self.start,
            remaining_len: len.saturating_sub(bytes.len()),
        })))
    }

    #[inline]
    pub(super) fn get_frame(&self, peer: Rank, ranges: FrameRanges) -> Frame<'_> {
        Frame::new(peer, &self.buffer[ranges.header], &self.buffer[ranges.payload])
            .with_remaining_len(ranges.remaining_len)
    }

    /// Reads once, after `parse_event` has returned `None`. Returns whether any bytes arrived.
    pub(super) fn read_socket(&mut self, socket: &Socket) -> io::Result<bool> {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        let limit = if self.is_after_large { READ_LEN_AFTER_LARGE } else { CAPACITY };
        let free_space = Span::of_mut(&mut self.buffer[self.end..]).split(limit).0;
        let destination =
            self.payload_destination.as_ref().map_or(Span::EMPTY, DestinationBuffer::as_span);
        // SAFETY: `destination` is a `DestinationBuffer`, and `free_space` is part of `buffer`.
        match unsafe { read_vectored(socket, destination, free_space) } {
            Ok(0) => Err(io::Error::other("its TCP connection was closed")),
            Ok(read_len) => {
                self.end += read_len.saturating_sub(destination.len());
                self.payload_destination =
                    self.payload_destination.take().map(|buffer| buffer.split_at(read_len).1);
                Ok(true)
            }
            Err(cause) => match cause.kind() {
                io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted => Ok(false),
                _ => Err(cause),
            },
        }
    }
}

/// Takes spans, not slices: the destination may be window memory that others are reading.
///
/// # Safety
/// Both spans must be writable.
unsafe fn read_vectored(socket: &Socket, first: Span, second: Span) -> io::Result<usize> {
    let parts = [first, second]
        .map(|span| libc::iovec { iov_base: span.start().cast(), iov_len: span.len() });
    // SAFETY: both spans are writable for their lengths, and `parts` has two entries.
    let read_len = unsafe {
        match first.is_empty() {
            true => libc::recv(socket.as_raw_fd(), parts[1].iov_base, parts[1].iov_len, 0),
            false => libc::readv(socket.as_raw_fd(), parts.as_ptr(), 2),
        }
    };
    usize::try_from(read_len).map_err(|_| io::Error::last_os_error())
}
