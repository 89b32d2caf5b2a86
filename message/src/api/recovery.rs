//! Listing failed ranks, and continuing without them (as in ULFM).

use farside_core::Result;

use super::{Communicator, CommunicatorExt, MaybeDangling, Produced, Request};
use crate::collective::Collective;
use crate::runtime::{ExecutionMode, run_blocking};

impl Communicator {
    /// Returns the ranks that have failed, in ascending order. The list only grows, and is
    /// eventually the same on all survivors. No listed rank can access this rank's memory any more.
    #[doc(alias = "MPIX_Comm_get_failed", alias = "get_failed_ranks")]
    pub fn failed(&self) -> Vec<usize> {
        self.progress();
        self.engine_ref().with_locked(|state| state.engine.list_failed_ranks(self.group()))
    }

    /// Blocks until more than `known_count` ranks have [failed](Communicator::failed), and lists
    /// them.
    ///
    /// # Errors
    /// `Closed` if the world is finalized first.
    pub fn wait_for_failure(&self, known_count: usize) -> Result<Vec<usize>> {
        self.ifailure(known_count).wait().map(|()| self.failed())
    }

    /// Returns a request that completes when more than `known_count` ranks have failed. It can be
    /// cancelled.
    ///
    /// # Errors
    /// The request fails with `Cancelled` if it is cancelled, and with `Closed` if the world is
    /// finalized first.
    ///
    /// # Cancel safety
    /// Cancel safe: it consumes nothing, and a later call sees the same failures.
    #[doc(alias = "iwait_for_failure")]
    pub fn ifailure(&self, known_count: usize) -> Request<()> {
        let started = self
            .engine_ref()
            .with_locked(|state| state.engine.start_failure_wait(self.context_id(), known_count));
        Request::new(self.engine_ref(), started, MaybeDangling::new(()))
    }

    /// Creates a communicator of the ranks that have neither failed nor finalized, in their order
    /// here. Collective among those ranks, each of which exchanges messages with every other.
    ///
    /// It succeeds even if more ranks fail during the call, but such a rank may be included.
    ///
    /// # Errors
    /// `Closed` if the world is finalized, or the error of a connection that lacks resources.
    #[doc(alias = "MPIX_Comm_shrink")]
    pub fn shrink(&self) -> Result<Self> {
        run_blocking(Collective::for_shrink(self, ExecutionMode::Blocking).shrink())
    }

    /// [`shrink`](Communicator::shrink) without blocking.
    ///
    /// # Errors
    /// The request fails as [`shrink`](Communicator::shrink) does.
    ///
    /// # Cancel safety
    /// Not cancel safe. If the request is dropped the collective continues, as in
    /// [`Communicator::ibarrier`], and this rank drops the new communicator.
    #[doc(alias = "MPIX_Comm_ishrink")]
    pub fn ishrink(&self) -> Request<Produced<Self>> {
        self.engine_ref().spawn_request(Collective::for_shrink(self, ExecutionMode::Task).shrink())
    }
}
