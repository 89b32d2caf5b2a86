//! The state of the connection to one local peer, and the segments exchanged with it.

use std::net::Shutdown;
use std::os::fd::OwnedFd;

use farside_core::memory::{MAX_SEGMENTS, Mapping};
use rustc_hash::FxHashSet;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::channel::Channel;
use super::cma::Process;
use super::control::{ControlMessage, RecvResult, recv_control_message, send_control_message};
use super::key::SegmentRef;
use super::setup::Setup;
use crate::connect::OwnedSocket;

use crate::{Error, ErrorKind, Rank, RankContext, RemoteKey, Result, Segment, Span};

pub(super) struct Peer {
    /// Present from the end of the set-up until `Event::Disconnected`.
    pub(super) channel: Option<Channel>,
    pub(super) socket: OwnedSocket,
    pub(super) process: Process,
    /// Whether the peer is in `Shm::poll_set`.
    pub(super) is_in_poll_set: bool,
    /// Whether the peer has been told that its ring is polled, so that it need not set its ready
    /// bit.
    pub(super) is_polled: bool,
    /// Whether the peer has sent a frame since the last scan for idle peers.
    pub(super) is_active: bool,
    /// Why the connection was closed. It is reported once the incoming ring is drained, and the peer
    /// cannot write to this rank's memory.
    pub(super) disconnect_reason: Option<Error>,
    /// Present until `channel` is.
    pub(super) setup: Option<Box<Setup>>,
    /// One bit for each segment of this rank's arena that the peer has been sent.
    exported_segment_mask: u64,
    /// The ids of the segments that have been sent for the peer's arena to import.
    exported_segment_ids: FxHashSet<u64>,
    segments: Vec<Option<Mapping>>,
    /// Whether `segments` have been replaced by private memory.
    pub(super) are_mappings_revoked: bool,
}

impl Peer {
    pub(super) fn new(process: Process, socket: OwnedSocket) -> Self {
        Self {
            channel: None,
            process,
            socket,
            is_in_poll_set: false,
            is_polled: false,
            is_active: false,
            disconnect_reason: None,
            setup: Some(Box::default()),
            exported_segment_mask: 0,
            exported_segment_ids: FxHashSet::default(),
            segments: Vec::new(),
            are_mappings_revoked: false,
        }
    }

    pub(super) fn has_event(&self) -> bool {
        self.disconnect_reason.is_some() || self.channel.as_ref().is_some_and(Channel::has_event)
    }

    /// Closes the connection once the peer cannot write to this rank's memory, and returns whether
    /// it is closed.
    ///
    /// No system call revokes a mapping in another process, so a live peer must give its mappings
    /// up. Each end stops its own writes, and only then shuts down its sending side.
    pub(super) fn try_close(&mut self) -> bool {
        if let Some(Channel { rings, peer_flags, .. }) = &self.channel {
            let is_peer_writing = !rings.incoming_fence().revoke();
            let may_have_exited = self.process.has_exited(&self.socket) == Some(true);
            let has_peer_stopped = may_have_exited || is_socket_closed(&self.socket);
            // Without a pidfd, a live peer's shutdown also sets `may_have_exited`.
            let has_exited = may_have_exited && !peer_flags.liveness().is_held();
            let may_peer_be_alive = !has_peer_stopped || rings.outgoing_fence().is_revoked();
            // Revoking needs address space, which must not delay the report of an exit.
            if may_peer_be_alive && !self.try_revoke_mappings() && !has_exited {
                return false;
            }
            let may_peer_map =
                self.exported_segment_mask != 0 || !self.exported_segment_ids.is_empty();
            if !has_peer_stopped && (is_peer_writing || may_peer_map) {
                let _ = self.socket.shutdown(Shutdown::Write);
                return false;
            }
        }
        self.process.invalidate();
        let _ = self.socket.shutdown(Shutdown::Both);
        true
    }

    /// Ends this rank's access to the peer's segments. A window keeps pointers into them, and from
    /// now on finds an empty region table there.
    fn try_revoke_mappings(&mut self) -> bool {
        self.are_mappings_revoked = self.are_mappings_revoked
            || Mapping::make_private(&mut Vec::from_iter(self.segments.iter_mut().flatten()))
                .is_ok();
        self.are_mappings_revoked
    }

    /// Handles all queued control messages. An error means that the socket is closed.
    pub(super) fn recv_control_messages(
        &mut self,
        context: &RankContext,
        rank: Rank,
    ) -> Result<()> {
        loop {
            match recv_control_message(&self.socket) {
                RecvResult::WouldBlock => return Ok(()),
                RecvResult::Closed => return Err(peer_exit_error(rank)),
                RecvResult::Message(
                    ControlMessage::Wakeup
                    | ControlMessage::Setup { .. }
                    | ControlMessage::Ready
                    | ControlMessage::Delayed(_),
                    _,
                ) => {}
                RecvResult::Message(ControlMessage::OwnedSegment(index), files) => {
                    self.map_segment(index.into(), &files)
                }
                RecvResult::Message(ControlMessage::SharedSegment(id), files) => {
                    files.into_iter().for_each(|file| context.arena.import_segment(rank, id, file))
                }
            }
        }
    }

    /// A segment that cannot be mapped is accessed like heap memory.
    fn map_segment(&mut self, index: usize, files: &[OwnedFd]) {
        self.segments.resize_with(MAX_SEGMENTS, || None);
        if let (Some(vacant @ None), [file]) = (self.segments.get_mut(index), files) {
            *vacant = Mapping::from_file(file).ok();
        }
    }

    /// Returns the key of `span`. Its segment is sent first, so the peer has it before the key.
    #[inline]
    pub(super) fn export_memory(&mut self, context: &RankContext, span: Span) -> RemoteKey {
        let key = context.arena.pack_remote_key(span);
        match SegmentRef::from_key(key) {
            Some(SegmentRef::Owned(index)) if self.exported_segment_mask & 1 << index == 0 => {
                let file = context.arena.get_segment(index).file();
                let is_sent = send_control_message(
                    &self.socket,
                    ControlMessage::OwnedSegment(index as u8),
                    &[file],
                )
                .is_ok();
                self.exported_segment_mask |= u64::from(is_sent) << index;
            }
            Some(SegmentRef::Imported(id)) => {
                if let Some(segment) = context.arena.find_segment(id) {
                    self.export_segment(&segment);
                }
            }
            _ => {}
        }
        key
    }

    /// Sends `segment` for the peer's arena to import, once. Returns whether it has been sent.
    pub(super) fn export_segment(&mut self, segment: &Segment) -> bool {
        let id = segment.id();
        self.exported_segment_ids.contains(&id)
            || (send_control_message(
                &self.socket,
                ControlMessage::SharedSegment(id),
                &[segment.file()],
            )
            .is_ok()
                && self.exported_segment_ids.insert(id))
    }

    /// Returns the local mapping of segment `index` of the peer's arena.
    #[inline]
    pub(super) fn get_segment(&self, index: usize) -> Option<Span> {
        Some(self.segments.get(index)?.as_ref()?.span())
    }
}

pub(super) fn is_socket_closed(socket: &OwnedSocket) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
}

pub(super) fn peer_exit_error(rank: Rank) -> Error {
    Error::new(ErrorKind::PeerFailed(rank.index()), "its process has exited")
}
