//! Control messages between local peers, on their Unix socket: set-up, segments and wake-ups.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recv, recvmsg, sendmsg,
};
use socket2::Socket;

use super::cma::Identity;

const ANCILLARY_BUFFER_LEN: usize = rustix::cmsg_space!(ScmRights(2));
/// The maximum length of the text in a `Delayed` message, in bytes.
const MAX_TEXT_LEN: usize = 400;

pub(super) enum ControlMessage {
    Wakeup,
    /// The first message. It carries the sender's wake-up flags and, from the lower rank, the
    /// rings.
    Setup {
        asymmetric: bool,
        identity: Identity,
    },
    /// The sender has mapped the memory that the receiver's `Setup` carried.
    Ready,
    /// The sender cannot complete the set-up yet, because of this error.
    Delayed(String),
    /// Carries the segment with this index in the sender's arena.
    OwnedSegment(u8),
    /// Carries the segment with this id, which any rank may own, for the receiver's arena to
    /// import.
    SharedSegment(u64),
}

pub(super) enum RecvResult {
    Message(ControlMessage, Vec<OwnedFd>),
    WouldBlock,
    Closed,
}

pub(super) fn send_control_message(
    socket: &Socket,
    message: ControlMessage,
    files: &[BorrowedFd],
) -> rustix::io::Result<()> {
    let words = match message {
        ControlMessage::Wakeup => [0; 4],
        ControlMessage::Setup { asymmetric, identity } => {
            let [address, nonce] = bytemuck::cast(identity);
            [1, asymmetric.into(), address, nonce]
        }
        ControlMessage::OwnedSegment(index) => [2, index.into(), 0, 0],
        ControlMessage::SharedSegment(id) => [3, id, 0, 0],
        ControlMessage::Ready => [4, 0, 0, 0],
        ControlMessage::Delayed(_) => [5, 0, 0, 0],
    };
    let text = match &message {
        ControlMessage::Delayed(text) => &text.as_bytes()[..text.len().min(MAX_TEXT_LEN)],
        _ => &[],
    };
    let mut ancillary_buffer = [MaybeUninit::uninit(); ANCILLARY_BUFFER_LEN];
    let mut control = SendAncillaryBuffer::new(&mut ancillary_buffer);
    if !files.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(files));
    }
    let parts = [IoSlice::new(bytemuck::bytes_of(&words)), IoSlice::new(text)];
    retry_on_intr(|| sendmsg(socket, &parts, &mut control, SendFlags::NOSIGNAL)).map(drop)
}

/// A message's file descriptors are missing if this process has reached its descriptor limit.
pub(super) fn recv_control_message(socket: &Socket) -> RecvResult {
    recv_with_flags(socket, RecvFlags::empty())
}

/// [`recv_control_message`], but the message stays queued until [`discard_control_message`].
pub(super) fn peek_control_message(socket: &Socket) -> RecvResult {
    recv_with_flags(socket, RecvFlags::PEEK)
}

pub(super) fn discard_control_message(socket: &Socket) {
    // With no ancillary buffer, the kernel closes the message's file descriptors.
    while let Err(Errno::INTR | Errno::CONNRESET) = recv(socket, &mut [0u8], RecvFlags::empty()) {}
}

fn recv_with_flags(socket: &Socket, flags: RecvFlags) -> RecvResult {
    let mut kind = [0; 8];
    match recv(socket, &mut kind, RecvFlags::PEEK) {
        Err(Errno::AGAIN) => return RecvResult::WouldBlock,
        // A `Wakeup`, whose latency matters, carries no file descriptor.
        Ok(_) if kind == [0; 8] => {}
        // The kernel discards passed descriptors that exceed the limit.
        _ => farside_core::reserve_descriptor_headroom(),
    }
    let (mut words, mut text) = ([0u64; 4], [0; MAX_TEXT_LEN]);
    let mut ancillary_buffer = [MaybeUninit::uninit(); ANCILLARY_BUFFER_LEN];
    let mut control = RecvAncillaryBuffer::new(&mut ancillary_buffer);
    let received = loop {
        let parts =
            &mut [IoSliceMut::new(bytemuck::bytes_of_mut(&mut words)), IoSliceMut::new(&mut text)];
        match recvmsg(socket, parts, &mut control, flags | RecvFlags::CMSG_CLOEXEC) {
            // A reset is reported once, ahead of the messages that are still queued.
            Err(Errno::INTR | Errno::CONNRESET) => {}
            Err(Errno::AGAIN | Errno::NOMEM | Errno::NOBUFS) => return RecvResult::WouldBlock,
            Err(_) => return RecvResult::Closed,
            Ok(received) => break received.bytes,
        }
    };
    let Some(text_len) = received.checked_sub(size_of_val(&words)) else {
        return RecvResult::Closed;
    };
    let message = match words {
        [0, ..] => ControlMessage::Wakeup,
        [1, flag, identity @ ..] => {
            ControlMessage::Setup { asymmetric: flag != 0, identity: bytemuck::cast(identity) }
        }
        [2, index @ ..256, ..] => ControlMessage::OwnedSegment(index as u8),
        [3, id, ..] => ControlMessage::SharedSegment(id),
        [4, ..] => ControlMessage::Ready,
        [5, ..] => ControlMessage::Delayed(String::from_utf8_lossy(&text[..text_len]).into()),
        _ => return RecvResult::Closed,
    };
    let files = control.drain().flat_map(|ancillary| match ancillary {
        RecvAncillaryMessage::ScmRights(files) => files.collect(),
        _ => Vec::new(),
    });
    RecvResult::Message(message, files.collect())
}
