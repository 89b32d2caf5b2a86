use farside_core::Result;

use crate::api::{Communicator, MaybeDangling, Request};
use crate::runtime::{ExecutionMode, run_blocking};
use crate::signature::{CollectiveKind, CollectiveSignature};
use crate::trace::CollectiveCall;

const BARRIER: CollectiveSignature = CollectiveSignature::new(CollectiveKind::Barrier);

impl Communicator {
    /// Blocks until every rank has entered the barrier.
    ///
    /// # Errors
    /// Only a [collective error](crate::Communicator#collective-errors).
    #[doc(alias = "MPI_Barrier")]
    pub fn barrier(&self) -> Result<()> {
        self.trace_collective(
            || CollectiveCall::Barrier,
            #[inline(always)]
            || {
                let mut collective = self.start_collective(BARRIER, ExecutionMode::Blocking);
                run_blocking(collective.allreduce_max(0));
                collective.take_result()
            },
        )
    }

    /// Enters a barrier. The request completes when every rank has entered it.
    ///
    /// # Errors
    /// The request fails as [`barrier`](Communicator::barrier) does.
    ///
    /// # Cancel safety
    /// Not cancel safe. If the request of a collective is dropped, this rank still takes part until
    /// the collective completes, and only the result is lost. Calling the method again starts the
    /// next collective, which the other ranks must call too. To wait again after a timeout, keep
    /// the request and await `&mut request`.
    #[doc(alias = "MPI_Ibarrier")]
    pub fn ibarrier(&self) -> Request<()> {
        let mut collective = self.start_collective(BARRIER, ExecutionMode::Task);
        let future = async move {
            collective.allreduce_max(0).await;
            collective.take_task_result()
        };
        Request::new(self.engine_ref(), self.engine_ref().spawn(future), MaybeDangling::new(()))
    }
}
