//! Turns an authenticated socket into a channel. Every step can be repeated after a local error.
//!
//! Each end sends `Setup`, maps the memory that the peer's carries, and then sends `Ready`. The
//! channel opens once an end has both sent and received `Ready`, so no frame is written into a ring
//! that its reader cannot map.

use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use socket2::Socket;

use super::channel::Channel;
use super::cma::Identity;
use super::control::{
    ControlMessage, RecvResult, discard_control_message, peek_control_message,
    recv_control_message, send_control_message,
};
use super::layout::{RingSize, Rings, SharedWakeupFlags};
use super::wakeup::READY_BIT_COUNT;
use crate::connect::Backoff;
use crate::{Context, Error, ErrorKind, Rank, RankContext, Result};

#[derive(Default)]
pub(super) struct Setup {
    /// The lower rank creates the rings, and keeps their descriptor until it is sent.
    rings: Option<Rings>,
    rings_file: Option<OwnedFd>,
    has_sent_setup: bool,
    /// Set once the memory in the peer's `Setup` message is mapped.
    mapped: Option<(Channel, Identity)>,
    has_sent_ready: bool,
    has_received_ready: bool,
    pub(super) backoff: Backoff,
    /// Whether either end has reported a lack of resources.
    pub(super) is_delayed: bool,
}

pub(super) enum SetupStatus {
    /// Waiting for a control message from the peer.
    Pending,
    /// Like `Pending`, and the peer has reported this error.
    PeerDelayed(String),
    /// The peer has closed the socket.
    Closed,
    Complete(Box<Channel>, Identity),
}

impl Setup {
    /// Does all the steps that are possible now. After an error of a system call it can be called
    /// again.
    pub(super) fn advance(
        &mut self,
        context: &RankContext,
        (peer, socket): (Rank, &Socket),
        local_identity: Identity,
    ) -> Result<SetupStatus> {
        if !self.has_sent_setup {
            if context.rank < peer && self.rings.is_none() {
                let (rings, file) = Rings::create(RingSize::for_job(context.size), &context.arena)?;
                (self.rings, self.rings_file) = (Some(rings), Some(file));
            }
            let mut files = vec![context.wakeup_flags.file()];
            files.extend(self.rings_file.as_ref().map(AsFd::as_fd));
            let asymmetric = context.fences.is_asymmetric();
            let message = ControlMessage::Setup { asymmetric, identity: local_identity };
            if !check_sent(send_control_message(socket, message, &files))? {
                return Ok(SetupStatus::Closed);
            }
            (self.has_sent_setup, self.rings_file) = (true, None);
        }
        let mut status = SetupStatus::Pending;
        while !self.has_received_ready {
            // File descriptors that cannot be used yet would be lost, unless the message stays
            // queued.
            let is_peeked = self.mapped.is_none();
            match if is_peeked {
                peek_control_message(socket)
            } else {
                recv_control_message(socket)
            } {
                RecvResult::WouldBlock => break,
                RecvResult::Closed => return Ok(SetupStatus::Closed),
                RecvResult::Message(ControlMessage::Setup { asymmetric, identity }, files)
                    if is_peeked =>
                {
                    self.mapped =
                        Some((self.map_channel(context, peer, asymmetric, &files)?, identity));
                }
                RecvResult::Message(ControlMessage::Delayed(reason), _) => {
                    status = SetupStatus::PeerDelayed(reason)
                }
                RecvResult::Message(ControlMessage::Ready, _) if !is_peeked => {
                    self.has_received_ready = true
                }
                RecvResult::Message(..) => {
                    return Err(Error::new(
                        ErrorKind::Protocol,
                        "the peer sent a set-up message out of order",
                    ));
                }
            }
            if is_peeked {
                discard_control_message(socket);
            }
        }
        if self.mapped.is_some() && !self.has_sent_ready {
            if !check_sent(send_control_message(socket, ControlMessage::Ready, &[]))? {
                return Ok(SetupStatus::Closed);
            }
            self.has_sent_ready = true;
        }
        let complete = self.mapped.take_if(|_| self.has_received_ready);
        Ok(complete.map_or(status, |(channel, identity)| {
            SetupStatus::Complete(Box::new(channel), identity)
        }))
    }

    fn map_channel(
        &mut self,
        context: &RankContext,
        peer: Rank,
        asymmetric: bool,
        files: &[OwnedFd],
    ) -> Result<Channel> {
        if files.len() < 1 + usize::from(peer < context.rank) {
            return Err(Errno::MFILE).context("receive the peer's shared memory");
        }
        let peer_flags = SharedWakeupFlags::map_from_peer(&files[0])?;
        let rings = self
            .rings
            .take()
            .map_or_else(|| Rings::map_from_peer(&files[1], RingSize::for_job(context.size)), Ok)?;
        let (fences, ready_bit) =
            (context.fences.for_peer(asymmetric), context.rank.index() % READY_BIT_COUNT);
        Ok(Channel {
            rings,
            peer_flags,
            fences,
            ready_bit,
            payload_destination: None,
            is_blocked: false,
        })
    }
}

/// Returns false if the peer has closed the socket.
fn check_sent(result: rustix::io::Result<()>) -> Result<bool> {
    match result {
        Err(Errno::PIPE | Errno::CONNRESET) => Ok(false),
        result => result.map(|()| true).context("send shared memory to the peer"),
    }
}
