//! Which ranks still take part in the job: this one, and its peers.

use farside_core::Rank;

use crate::engine::connection::Connections;
use crate::failure::detector::{DetectorContext, FailureAction, FailureDetector};
use crate::failure::shutdown::Shutdown;

/// The detector's decisions depend on this rank's phase: a finalizing rank makes no new connection,
/// and a closing one does not treat a closed connection as a failure.
pub(crate) struct Membership {
    /// This rank's own finalization.
    pub(crate) shutdown: Shutdown,
    /// The exits of its peers.
    pub(crate) detector: FailureDetector,
}

impl Membership {
    pub(crate) fn new(rank: Rank, job_size: usize) -> Self {
        Self { shutdown: Shutdown::default(), detector: FailureDetector::new(rank, job_size) }
    }

    /// Calls `f` in this rank's current phase. Returns its result, and the actions to execute.
    pub(crate) fn run_detector<R>(
        &mut self,
        connections: &mut dyn Connections,
        f: impl FnOnce(&mut FailureDetector, &mut DetectorContext) -> R,
    ) -> (R, Vec<FailureAction>) {
        let mut context = DetectorContext::new(connections, &self.shutdown);
        (f(&mut self.detector, &mut context), context.into_actions())
    }
}
