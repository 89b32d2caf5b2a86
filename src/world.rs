use std::fmt;
use std::ops::Deref;

use farside_message::Runtime;

use crate::diagnostics::route::SelectionRecord;
use crate::diagnostics::statistics;
use crate::supervisor::Supervisor;
use crate::{Communicator, Counters, Result, Role, Route, Window};

/// This process's membership of a job. It dereferences to the [`Communicator`] of all ranks.
///
/// Dropping it [finalizes](World::finalize). If the process exits with the world alive, as it does
/// from a `static` or through [`std::process::exit`], its completed sends are still delivered. With
/// status 0 the rank counts as finalized, and with any other as failed.
#[doc(alias = "MPI_COMM_WORLD")]
pub struct World {
    runtime: Runtime,
    selection_record: SelectionRecord,
    /// Indexed by rank. Ranks beyond its end are `Role::Live`.
    roles: Box<[Role]>,
    supervisor: Supervisor,
}

impl World {
    pub(crate) fn new(
        runtime: Runtime,
        supervisor: Supervisor,
        selection_record: SelectionRecord,
        roles: Box<[Role]>,
    ) -> Self {
        Self { runtime, selection_record, roles, supervisor }
    }

    /// Returns the [role](crate::Builder::role) of `rank`.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `rank` is out of range.
    pub fn role(&self, rank: usize) -> Result<Role> {
        Ok(self.roles.get(self.job_rank(rank)?).copied().unwrap_or_default())
    }

    /// The index of this rank's program on the launcher's command line: 1 for the clients of
    /// `farside run -n 1 ./server : -n 4 ./client`. `None` if the launcher does not provide it.
    #[doc(alias = "MPI_APPNUM")]
    pub fn app_number(&self) -> Option<u32> {
        self.supervisor.app_number()
    }

    /// Returns the transport that reaches `rank`, and why no faster one does.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `rank` is out of range.
    pub fn explain_route(&self, rank: usize) -> Result<Route> {
        let transport = self.route(rank)?;
        let passed_over = self.selection_record.list_rejected(self.rank(), rank, transport);
        Ok(Route {
            transport,
            is_fallback: self.selection_record.is_fallback(self.rank(), rank, &passed_over),
            passed_over,
            attributes: self.supervisor.monitor().describe_connection(rank),
        })
    }

    /// The sum of the [`counters`](Communicator::counters) for each transport that has had traffic.
    pub fn counters_by_transport(&self) -> Vec<(&'static str, Counters)> {
        statistics::sum_by_transport(&self.supervisor.monitor().collect_traffic())
    }

    /// Lists this rank's pending operations, unexpected messages, and held or requested locks, one
    /// per line.
    #[doc(alias = "list_pending_operations")]
    pub fn pending(&self) -> Vec<String> {
        self.supervisor.monitor().list_pending()
    }

    /// Whether a thread of this rank is parked in a wait while no data is in transfer.
    pub fn is_stalled(&self) -> bool {
        self.supervisor.monitor().is_stalled()
    }

    /// Leaves the job, without a barrier. Unmatched receives are cancelled, and the call returns
    /// once every message that this rank sent is delivered or rejected. Operations of peers that
    /// depend on this rank fail with [`PeerLeft`](crate::ErrorKind::PeerLeft).
    ///
    /// Operations that other threads are waiting for, and later ones, fail with
    /// [`Closed`](crate::ErrorKind::Closed). A second call has no effect, nor has one where the
    /// world is not [accessible](World::is_accessible).
    ///
    /// # Examples
    /// ```
    /// static WORLD: std::sync::OnceLock<farside::World> = std::sync::OnceLock::new();
    /// let world = WORLD.get_or_init(|| farside::init().unwrap());
    /// world.finalize();
    /// assert_eq!(world.send(&[1u8], 0, 0).unwrap_err().kind(), farside::ErrorKind::Closed);
    /// ```
    #[doc(alias = "MPI_Finalize")]
    pub fn finalize(&self) {
        if self.is_accessible() {
            self.supervisor.finalize(|| self.runtime.finalize());
        }
    }

    /// False in a forked child, and in a signal handler that has interrupted this thread while it
    /// holds the engine lock. There only [`abort`](World::abort) and `finalize` may be called.
    pub fn is_accessible(&self) -> bool {
        !self.runtime.is_in_forked_child()
            && !self.supervisor.monitor().is_locked_by_current_thread()
    }

    /// Terminates the whole job with exit status `code`, also under `--keep-going`. First every
    /// rank prints its [`pending`](World::pending) operations. No exit handler runs.
    ///
    /// It may be called from a signal handler and from an exit handler. After `finalize` and in a
    /// forked child, it is [`abort_process`](World::abort_process).
    #[doc(alias = "MPI_Abort")]
    pub fn abort(&self, code: u8) -> ! {
        if self.runtime.is_in_forked_child() {
            Self::abort_process(code)
        }
        self.supervisor.abort(code)
    }

    /// [`abort`](World::abort) without a world: flushes C's streams and terminates only this
    /// process, which the launcher treats as any other exit with status `code`.
    pub fn abort_process(code: u8) -> ! {
        farside_launch::exit_after(code, farside_launch::flush_c_streams)
    }

    /// Creates a [`Window`] of all ranks, with no memory attached. Collective.
    ///
    /// # Errors
    /// As for [`Window::dynamic`].
    #[doc(alias = "MPI_Win_create_dynamic")]
    pub fn dynamic_window(&self) -> Result<Window> {
        Window::dynamic(self)
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.finalize();
    }
}

impl Deref for World {
    type Target = Communicator;

    #[inline]
    fn deref(&self) -> &Communicator {
        self.runtime.world()
    }
}

impl fmt::Debug for World {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "World(rank {} of {})", self.rank(), self.size())
    }
}
