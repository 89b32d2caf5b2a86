//! The sending half of a connection.
//!
//! A `send` call costs microseconds whatever its length, so the frames of a burst are coalesced:
//! the first is transmitted immediately, and those close behind it wait for a flush.

use std::io::{self, IoSlice};
use std::net::Shutdown;

use socket2::Socket;

use super::FramePrefix;
use super::pipe::Pipe;
use crate::coalescing::BurstDetector;
use crate::{PackFn, SendHint, SendStatus};

/// With this many bytes coalesced, the fixed cost of a `send` call no longer matters.
const MAX_COALESCED_LEN: usize = 48 << 10;
/// Copying this many bytes costs less than a vectored send.
const MAX_COPIED_LEN: usize = 2 << 10;

#[derive(Default)]
pub(super) struct TxBuffer {
    bytes: Vec<u8>,
    sent_len: usize,
    /// Its payload follows `bytes`. An empty pipe may be moved to another connection.
    pub(super) pipe: Option<Pipe>,
    /// Whether the socket has rejected part of `bytes` or `pipe`.
    is_blocked: bool,
    burst: BurstDetector<1>,
}

impl TxBuffer {
    /// Whether there are buffered frames that have not been passed to the socket yet.
    pub(super) fn is_coalescing(&self) -> bool {
        !self.is_empty() && !self.is_blocked
    }

    fn is_empty(&self) -> bool {
        self.bytes.is_empty() && !self.has_piped_payload()
    }

    fn has_piped_payload(&self) -> bool {
        self.pipe.as_ref().is_some_and(|pipe| !pipe.is_empty())
    }

    pub(super) fn send(
        &mut self,
        socket: &Socket,
        [header, payload]: [&[u8]; 2],
        hint: SendHint,
        poll_count: u64,
    ) -> SendStatus {
        if !self.try_unblock(socket) {
            return SendStatus::WouldBlock;
        }

        let in_burst = self.is_in_burst(hint, poll_count);
        let payload_offset = self.bytes.len() + size_of::<FramePrefix>() + header.len();
        let is_copied = payload_offset + payload.len()
            < if in_burst { MAX_COALESCED_LEN } else { MAX_COPIED_LEN };
        let padding = if is_copied { 0 } else { compute_padding(payload_offset, payload) };
        self.append_header(header, padding, payload.len());
        if !is_copied {
            return self.transmit_frame(socket, payload, poll_count);
        }
        self.bytes.extend_from_slice(payload);
        if in_burst { SendStatus::Buffered } else { self.transmit_frame(socket, &[], poll_count) }
    }

    pub(super) fn send_packed(
        &mut self,
        socket: &Socket,
        header: &[u8],
        (len, pack): (usize, PackFn),
        hint: SendHint,
        poll_count: u64,
    ) -> SendStatus {
        if !self.try_unblock(socket) {
            return SendStatus::WouldBlock;
        }
        let in_burst = self.is_in_burst(hint, poll_count);
        self.append_header(header, 0, len);
        let start = self.bytes.len();
        self.bytes.resize(start + len, 0);
        pack((&mut self.bytes[start..]).into());
        if in_burst && self.bytes.len() < MAX_COALESCED_LEN {
            SendStatus::Buffered
        } else {
            self.transmit_frame(socket, &[], poll_count)
        }
    }

    /// Sends a frame whose payload is in `pipe`, after `try_unblock` has succeeded.
    pub(super) fn send_piped(
        &mut self,
        socket: &Socket,
        header: &[u8],
        pipe: Pipe,
        poll_count: u64,
    ) -> SendStatus {
        self.append_header(header, 0, pipe.len());
        self.pipe = Some(pipe);
        self.transmit_frame(socket, &[], poll_count)
    }

    /// Returns whether a frame can be accepted: the socket has taken all bytes that it had rejected.
    #[inline]
    pub(super) fn try_unblock(&mut self, socket: &Socket) -> bool {
        !self.is_blocked || self.flush(socket)
    }

    fn is_in_burst(&self, hint: SendHint, poll_count: u64) -> bool {
        hint == SendHint::More || !self.is_empty() || self.burst.in_burst(poll_count)
    }

    #[inline]
    fn append_header(&mut self, header: &[u8], padding: usize, payload_len: usize) {
        let prefix = FramePrefix {
            header_len: header.len() as u16,
            padding_len: padding as u16,
            payload_len: payload_len as u32,
        };
        self.bytes.extend_from_slice(bytemuck::bytes_of(&prefix));
        self.bytes.extend_from_slice(header);
        self.bytes.resize(self.bytes.len() + padding, 0);
    }

    fn transmit_frame(&mut self, socket: &Socket, tail: &[u8], poll_count: u64) -> SendStatus {
        self.transmit(socket, tail);
        self.burst.record_transmission(poll_count);
        if self.is_blocked { SendStatus::Buffered } else { SendStatus::Sent }
    }

    /// Returns whether all buffered bytes have been transmitted.
    pub(super) fn flush(&mut self, socket: &Socket) -> bool {
        if !self.is_empty() {
            self.transmit(socket, &[]);
        }
        !self.is_blocked
    }

    /// Frees the capacity that a large frame needed, if the buffer is empty.
    pub(super) fn trim(&mut self) {
        if self.is_empty() {
            self.bytes.shrink_to(2 * MAX_COALESCED_LEN);
        }
    }

    /// Writes the buffered bytes, and then `tail` or the pipe's payload.
    fn transmit(&mut self, socket: &Socket, tail: &[u8]) {
        if !self.bytes.is_empty() {
            self.write_bytes(socket, tail);
        }
        if let Some(pipe) = &mut self.pipe
            && !pipe.is_empty()
            && self.bytes.is_empty()
            // If `splice` is denied, `write_bytes` sends a copy. After `EPIPE` it fails too.
            && pipe.splice_to_socket(socket).or_else(|_| pipe.drain_into(&mut self.bytes)).is_err()
        {
            let _ = socket.shutdown(Shutdown::Both);
        }
        self.is_blocked = !self.is_empty();
    }

    /// Writes the buffered bytes and then `tail`, and buffers what the socket does not accept.
    fn write_bytes(&mut self, socket: &Socket, tail: &[u8]) {
        let buffered = &self.bytes[self.sent_len..];
        let written_len = if tail.is_empty() {
            let more_flag = if self.has_piped_payload() { libc::MSG_MORE } else { 0 };
            socket.send_with_flags(buffered, libc::MSG_NOSIGNAL | more_flag)
        } else {
            let parts = [IoSlice::new(buffered), IoSlice::new(tail)];
            socket.send_vectored_with_flags(&parts, libc::MSG_NOSIGNAL)
        };
        let written_len = written_len.unwrap_or_else(|cause| match cause.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted => 0,
            // No byte may follow lost ones. The receiving half reports the error last.
            _ => {
                let _ = socket.shutdown(Shutdown::Both);
                buffered.len() + tail.len()
            }
        });
        let tail_written_len = written_len.saturating_sub(buffered.len());
        self.sent_len += written_len - tail_written_len;
        if self.sent_len == self.bytes.len() {
            self.bytes.clear();
            self.sent_len = 0;
        }
        self.bytes.extend_from_slice(&tail[tail_written_len..]);
    }
}

/// Gives the payload the same alignment in the kernel's buffer as here, at least one cache line
/// further into its page. Otherwise the kernel's `rep movsb` copy is slow on AMD Zen.
fn compute_padding(payload_offset: usize, payload: &[u8]) -> usize {
    64 + payload.as_ptr().addr().wrapping_sub(payload_offset) % 64
}
