//! Connecting on first use, and the checks that precede an operation with a peer.

use farside_core::{Rank, Result, log};
use farside_transport::RouteCapabilities;

use crate::engine::Engine;
use crate::engine::connection::closed_error;

impl Engine {
    /// The capabilities of the transport that reaches `peer`.
    #[inline]
    pub fn capabilities(&self, peer: Rank) -> &RouteCapabilities {
        &self.peers[peer.index()].capabilities
    }

    /// Fails unless new operations with `peer` can start. Connects on first use.
    #[inline(always)]
    pub fn ensure_connected(&mut self, peer: Rank) -> Result<()> {
        if self.is_usable(peer) { Ok(()) } else { self.ensure_connected_slow(peer) }
    }

    /// Whether [`Engine::ensure_connected`] would succeed without side effects.
    #[inline(always)]
    pub(crate) fn is_usable(&self, peer: Rank) -> bool {
        self.peers[peer.index()].is_usable(&self.membership.shutdown)
    }

    /// Whether `peer` is usable and in the dense part of the peer table. It makes no call.
    #[inline(always)]
    pub fn is_usable_fast(&self, peer: Rank) -> bool {
        self.peers
            .get_dense(peer.index())
            .is_some_and(|entry| entry.is_usable(&self.membership.shutdown))
    }

    #[cold]
    fn ensure_connected_slow(&mut self, peer: Rank) -> Result<()> {
        self.check_open()?;
        let connection = &mut self.peers[peer.index()].connection;
        if connection.start_connect() {
            self.router.connect(peer);
        }
        connection.get_error().cloned().map_or(Ok(()), Err)
    }

    /// Fails once this rank has started to finalize.
    #[inline]
    pub fn check_open(&self) -> Result<()> {
        if self.is_open() { Ok(()) } else { Err(closed_error()) }
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.membership.shutdown.is_open()
    }

    /// Fails if no more frames from `peer` will be handled, not even for transfers in progress.
    pub fn check_alive(&self, peer: Rank) -> Result<()> {
        self.peers[peer.index()].connection.check_alive()
    }

    pub(crate) fn on_connected(&mut self, rank: Rank) {
        let peer = &mut self.peers[rank.index()];
        peer.connection.on_connected();
        log!(self.rank_context, DEBUG, "connected to {rank} over {}", peer.capabilities.name);
        self.send_disconnect(rank);
        self.advance_monitoring();
    }
}
