//! The [`Bootstrap`] trait, and its implementations: PMI-1, PMIx, TCP and threads.

pub(crate) mod environment;
mod finalize_guard;
mod line_socket;
pub(crate) mod pmi;
#[expect(unsafe_code, reason = "it calls a C library")]
mod pmix;
mod tcp;
mod threads;

use std::time::Duration;

use farside_connect::Secret;
use farside_core::{Error, ErrorKind, Result};
pub use tcp::Meeting;
pub use threads::ThreadBootstrap;

/// The callback through which a launcher reports a failed rank.
#[doc(alias = "FailureCallback")]
pub type FailureSink = Box<dyn Fn(usize) + Send + Sync>;

/// A rank's connection to its launcher. It is dropped once the rank has finalized.
pub trait Bootstrap: Send + Sync {
    /// This process's rank.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// An allgather of every rank's `address`, in rank order (the *modex*). All ranks call it the
    /// same number of times: once or twice, or more often with
    /// [`allows_further_exchanges`](Bootstrap::allows_further_exchanges).
    ///
    /// `address` is printable ASCII with no space or `=`, and may contain the job's secret.
    ///
    /// # Errors
    /// `TimedOut` if a rank has not called it within `timeout`. `PeerFailed` or `Protocol` if a
    /// rank or the launcher has failed.
    #[doc(alias = "allgather", alias = "modex")]
    fn exchange(&mut self, address: &str, timeout: Duration) -> Result<Vec<String>>;

    /// Whether `exchange` may be called more than twice. Without that, RDMA paths are not probed at
    /// start-up, since the ranks could not agree on the result.
    fn allows_further_exchanges(&self) -> bool {
        false
    }

    /// A secret that all ranks already share. The job's secret is then derived from it, so that the
    /// exchange need not be confidential.
    fn secret(&self) -> Option<Secret> {
        None
    }

    /// The time until the launcher's time limit. It is queried before the first exchange.
    fn time_left(&self) -> Option<Duration> {
        None
    }

    /// The index of this rank's program on the launcher's command line (`MPI_APPNUM`), if the
    /// launcher provides it.
    fn app_number(&self) -> Option<u32> {
        None
    }

    /// Called when start-up has succeeded. If the launcher reports ranks that exit without
    /// finalizing, pass each to the callback, from any thread.
    ///
    /// # Errors
    /// An error makes initialization fail.
    #[doc(alias = "on_init_complete")]
    fn started(&mut self, _on_failure: FailureSink) -> Result<()> {
        Ok(())
    }

    /// Called when this rank starts to finalize or abort, before any peer can notice.
    /// `failed_ranks` are the failures that it has seen. A launcher uses both to identify the rank
    /// that failed first.
    fn announce_finalize(&self, _failed_ranks: &[usize]) {}

    /// The rank has finalized successfully, and the launcher must be notified now: the process is
    /// exiting with status 0 and will not drop this, or it may exit without running exit handlers.
    fn finalize(&self) {}

    /// Asks the launcher to terminate all ranks, with this exit status. This process exits next.
    fn abort(&self, _code: u8) {}
}

fn timeout_error(timeout: Duration) -> Error {
    let message = format_args!(
        "the address exchange timed out after {timeout:.0?}; if a rank is only slow to start, raise FARSIDE_START_SECONDS"
    );
    Error::new(ErrorKind::TimedOut, message)
}
