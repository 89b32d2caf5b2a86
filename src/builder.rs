//! The ways to join a job, and their settings.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{panic, thread};

use farside_core::Context;
use farside_launch::ThreadBootstrap;
use farside_transport::{RankContext, Transport};

use crate::diagnostics::system_info;
use crate::init::join_job;
use crate::settings::{BoolSetting, PathSetting, Settings, TransportList};
use crate::supervisor::ExitPolicy;
use crate::{
    Bootstrap, Builtin, Error, ErrorKind, NetworkSettings, RdmaSettings, Result, Role, Survey,
    Timeout, World,
};

pub(crate) type TransportFactory =
    dyn Fn(&Arc<RankContext>) -> Result<Box<dyn Transport>> + Send + Sync;

/// Joins the job in which a launcher has started this process. Without a launcher, the process is
/// rank 0 of 1.
///
/// Call it once, and if possible before starting threads, which make it milliseconds slower.
///
/// # Errors
/// - [`InvalidInput`](ErrorKind::InvalidInput) if a `FARSIDE_*` variable is unknown or malformed.
/// - [`Unavailable`](ErrorKind::Unavailable) if no transport connects two of the ranks.
/// - [`TimedOut`](ErrorKind::TimedOut) if a rank does not call it within `FARSIDE_START_SECONDS`.
/// - [`PeerFailed`](ErrorKind::PeerFailed) or [`Protocol`](ErrorKind::Protocol) if a rank exits
///   during start-up, or if it or the launcher sends invalid data.
/// - [`System`](ErrorKind::System) or [`OutOfMemory`](ErrorKind::OutOfMemory) if a system call
///   fails.
///
/// # Examples
/// ```
/// let world = farside::init()?;
/// println!("rank {} of {}", world.rank(), world.size());
/// # Ok::<(), farside::Error>(())
/// ```
#[doc(alias = "MPI_Init", alias = "MPI_Init_thread")]
pub fn init() -> Result<World> {
    Builder::new().init()
}

/// Runs `body` on `size` threads of this process, one per rank, and returns the results by rank.
///
/// # Errors
/// An error of [`init`] or of `body`. If several ranks fail, it prefers an error other than
/// `PeerFailed` and `PeerLeft`, which are consequences.
/// [`InvalidInput`](ErrorKind::InvalidInput) if `size` is zero.
///
/// # Panics
/// If `body` panics.
///
/// # Examples
/// ```
/// assert_eq!(farside::local(3, |world| Ok(world.rank()))?, [0, 1, 2]);
/// # Ok::<(), farside::Error>(())
/// ```
pub fn local<R: Send>(size: usize, body: impl Fn(World) -> Result<R> + Sync) -> Result<Vec<R>> {
    Builder::new().local(size, body)
}

/// Settings for [`init`] and [`local`]. A setting that is not set here is read from its environment
/// variable.
///
/// # Examples
/// ```
/// let builder = farside::Builder::new().transport(farside::Builtin::Shm);
/// assert_eq!(builder.local(2, |world| world.route(1 - world.rank()))?, ["shm"; 2]);
/// # Ok::<(), farside::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Builder {
    settings: Settings,
    custom_transports: Vec<Arc<TransportFactory>>,
    exit_policy: ExitPolicy,
}

impl Builder {
    /// The defaults: the fastest transport that reaches each peer.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses only this built-in transport. Start-up fails if it cannot reach every peer.
    /// Variable: `FARSIDE_TRANSPORT`.
    pub fn transport(self, transport: Builtin) -> Self {
        self.transports([transport])
    }

    /// Selects among these built-in transports only, in the default order of preference.
    /// Variable: `FARSIDE_TRANSPORT`, a comma-separated list.
    pub fn transports(mut self, transports: impl IntoIterator<Item = Builtin>) -> Self {
        self.settings.transports = Some(TransportList(transports.into_iter().collect()));
        self
    }

    /// Overrides the device selection of verbs and libfabric. Variables: `FARSIDE_VERBS_DEVICE`,
    /// `_PORT`, `_GID`, `_MTU`, `_PKEY`, `_SL`, `_TRAFFIC_CLASS` and `_RAILS`, and
    /// `FARSIDE_FABRIC_PROVIDER` and `_DOMAIN`.
    pub fn rdma(mut self, settings: RdmaSettings) -> Self {
        self.settings.rdma = settings;
        self
    }

    /// Sets the interfaces and ports on which this rank listens.
    /// Variables: `FARSIDE_INTERFACE` and `FARSIDE_PORTS`.
    pub fn network(mut self, settings: NetworkSettings) -> Self {
        self.settings.network = settings;
        self
    }

    /// If this rank has not finalized after `timeout`, all ranks print their pending operations and
    /// exit with status 124. Variable: `FARSIDE_TIMEOUT`.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = Some(Timeout(timeout));
        self
    }

    /// Wraps every transport in the [fault injector](crate::transport::FaultInjector), seeded with
    /// `seed`. Variable: `FARSIDE_FAULTS`.
    pub fn faults(mut self, seed: u64) -> Self {
        self.settings.faults = Some(seed);
        self
    }

    /// With `false`, every operation takes the general path in place of its fast path. Results are
    /// the same, so this is only for testing. Variable: `FARSIDE_FAST_PATHS`.
    pub fn fast_paths(mut self, is_enabled: bool) -> Self {
        self.settings.fast_paths = Some(BoolSetting(is_enabled));
        self
    }

    /// Limits the memory that a rank uses for unexpected messages. Beyond it, sends use rendezvous.
    /// The minimum over all ranks applies. Variable: `FARSIDE_UNEXPECTED_MIB`.
    pub fn unexpected_mib(mut self, mebibytes: NonZeroU32) -> Self {
        self.settings.unexpected_mib = Some(mebibytes);
        self
    }

    /// Sets how long start-up waits for the other ranks. Variable: `FARSIDE_START_SECONDS`.
    #[doc(alias = "init_timeout")]
    pub fn start_seconds(mut self, seconds: NonZeroU32) -> Self {
        self.settings.start_seconds = Some(seconds);
        self
    }

    /// Sets the keepalive timeout: how long a peer's node or link may be unreachable before the
    /// peer counts as failed. Variable: `FARSIDE_SILENCE_SECONDS`.
    #[doc(alias = "keepalive_timeout")]
    pub fn silence_seconds(mut self, seconds: NonZeroU32) -> Self {
        self.settings.silence_seconds = Some(seconds);
        self
    }

    /// Records each rank's messages and collectives in `directory`, for `farside replay`.
    /// Variable: `FARSIDE_TRACE`.
    pub fn trace(mut self, directory: impl Into<PathBuf>) -> Self {
        self.settings.trace = Some(PathSetting(directory.into()));
        self
    }

    /// Sets whether this rank runs a program or replays a trace.
    pub fn role(mut self, role: Role) -> Self {
        self.settings.role = role;
        self
    }

    /// Applies MPI's rule: a process that exits before the world is [finalized](World::finalize) or
    /// dropped has failed, even with status 0. The launcher is notified at `finalize` and not at
    /// exit, so the process may then call `exec` or `_exit`.
    pub fn require_finalize(mut self) -> Self {
        self.exit_policy = ExitPolicy::RequireFinalize;
        self
    }

    /// Adds a transport that is preferred to the built-in ones. All ranks must add their custom
    /// transports in the same order.
    pub fn custom_transport(
        mut self,
        open: impl Fn(&Arc<RankContext>) -> Result<Box<dyn Transport>> + Send + Sync + 'static,
    ) -> Self {
        self.custom_transports.push(Arc::new(open));
        self
    }

    /// [`init`] with these settings.
    ///
    /// # Errors
    /// As for [`init`].
    pub fn init(&self) -> Result<World> {
        self.join(farside_launch::create_bootstrap()?)
    }

    /// [`local`] with these settings.
    ///
    /// # Errors
    /// As for [`local`].
    pub fn local<R: Send>(
        &self,
        size: usize,
        body: impl Fn(World) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        if size == 0 {
            return Err(Error::new(ErrorKind::InvalidInput, "a job needs at least one rank"));
        }
        // Registering for `membarrier` is faster while the process has only one thread.
        farside_core::AsymmetricFence::register();
        let builder = &Self { exit_policy: ExitPolicy::Ignore, ..self.clone() };
        let (body, ranks) = (&body, ThreadBootstrap::create_job(size));
        let results: Vec<Result<R>> = thread::scope(|scope| {
            let spawn = |rank: ThreadBootstrap| {
                let thread = thread::Builder::new().name(format!("rank {}", rank.rank()));
                thread
                    .spawn_scoped(scope, move || body(builder.join(Box::new(rank))?))
                    .context(farside_core::thread::SPAWN_ACTION)
            };
            let threads: Vec<_> = ranks.into_iter().map(spawn).collect();
            let join = |handle: thread::ScopedJoinHandle<_>| {
                handle.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
            };
            threads.into_iter().map(|thread| thread.and_then(join)).collect()
        });
        let is_secondary_error = |error: &&Error| {
            matches!(error.kind(), ErrorKind::PeerFailed(_) | ErrorKind::PeerLeft(_))
        };
        match results
            .iter()
            .filter_map(|result| result.as_ref().err())
            .min_by_key(is_secondary_error)
        {
            Some(cause) => Err(cause.clone()),
            None => results.into_iter().collect(),
        }
    }

    /// Joins a job whose ranks exchange their addresses through `bootstrap`.
    ///
    /// # Errors
    /// As for [`init`], and those of `bootstrap`.
    pub fn join(&self, bootstrap: Box<dyn Bootstrap>) -> Result<World> {
        let settings = self.settings.clone().merge_environment()?.0;
        join_job(&settings, &self.custom_transports, self.exit_policy, bootstrap)
    }

    /// Tries to open every built-in transport with these settings, without joining a job.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if a `FARSIDE_*` variable is unknown or malformed.
    /// A transport that cannot be opened is reported in the [`Survey`].
    #[doc(alias = "query_system")]
    pub fn survey(&self) -> Result<Survey> {
        system_info::query_system(self.settings.clone())
    }

    /// Checks that `transport` can be opened with these settings.
    ///
    /// # Errors
    /// [`Unavailable`](ErrorKind::Unavailable) if its library or device is missing, or the error of
    /// opening it. [`InvalidInput`](ErrorKind::InvalidInput) if a setting is invalid.
    pub fn check(&self, transport: Builtin) -> Result<()> {
        system_info::check_transport(self.settings.clone(), transport)
    }
}
