//! Creates a rank's engine, world communicator and progress thread, and owns them.

use std::fs::File;
use std::hash::Hash;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use farside_core::{CpuSet, Error, Rank, Result, read_cpu_quota};
use farside_transport::{RankContext, Router};

use crate::api::Communicator;
use crate::engine::Engine;
use crate::engine::async_progress::{AsyncProgress, ProgressHints};
use crate::engine::service::{ActiveMessageHandler, State};
use crate::engine::wire::MAX_RANKS;
use crate::failure::shutdown::ExitReason;
use crate::group::Group;
use crate::runtime::{EngineRef, Monitor, ProgressThread};
use crate::trace::simgrid::TraceWriter;
use crate::trace::{ReplayMode, Role};

/// The job's CPUs and ranks on this node.
#[derive(Clone)]
pub struct Placement {
    /// The CPUs on which any of the node's ranks may run.
    pub cpus: CpuSet,
    /// The number of ranks on the node.
    pub rank_count: usize,
    /// How many of them are in this rank's cgroup, and so share its CPU quota.
    pub cgroup_rank_count: usize,
}

impl Placement {
    fn get_ranks_per_cpu(&self) -> u32 {
        (self.rank_count as u32).div_ceil(self.cpus.count().max(1))
    }

    /// Whether the kernel would throttle the ranks of this cgroup if they all spun.
    fn exceeds_cpu_quota(&self) -> bool {
        self.cgroup_rank_count > 1
            && read_cpu_quota(&self.cpus)
                .is_some_and(|quota| self.cgroup_rank_count > quota as usize)
    }
}

/// A rank's running engine. Dropping it finalizes the rank.
pub struct Runtime {
    world: Communicator,
    progress_thread: Mutex<Option<ProgressThread>>,
}

impl Runtime {
    /// Starts the engine and its progress thread. `unexpected_limit` bounds the bytes of unreceived
    /// messages that a rank buffers, and must be the same on all ranks. `router` has already
    /// reported its connections to `connected_peers`.
    pub fn start(
        rank_context: Arc<RankContext>,
        mut router: Router,
        connected_peers: &[Rank],
        handler: Box<dyn ActiveMessageHandler>,
        placement: &Placement,
        unexpected_limit: usize,
    ) -> Result<Self> {
        if rank_context.size > MAX_RANKS {
            return Err(Error::invalid_input(format_args!(
                "the job has {} ranks, but at most {MAX_RANKS} are supported",
                rank_context.size
            )));
        }
        let (file_descriptors, world_group) =
            (router.clone_fds()?, Group::for_job(rank_context.rank, rank_context.size));
        let hints = Arc::new(ProgressHints::default());
        let ranks_per_cpu = placement.get_ranks_per_cpu();
        let async_progress = AsyncProgress::new(Arc::clone(&hints), ranks_per_cpu > 1);
        let mut engine = Engine::new(rank_context, router, async_progress, unexpected_limit);
        engine.monitor_neighbors();
        connected_peers.iter().for_each(|&peer| engine.on_connected(peer));
        let world = Communicator::new(EngineRef::new(State::new(engine, handler)), world_group, 0);
        if placement.exceeds_cpu_quota() {
            world.engine_ref().enable_idle_sleep();
        }
        // The world must exist first, since a message for an unknown context would be discarded.
        let (engine_ref, cpus) = (world.engine_ref().clone(), placement.cpus.clone());
        let thread =
            ProgressThread::spawn(engine_ref, hints, file_descriptors, cpus, ranks_per_cpu)?;
        let progress_thread = Mutex::new(Some(thread));
        Ok(Self { world, progress_thread })
    }

    /// Finalizes the rank, and returns once every send has been delivered or rejected. Later calls
    /// return immediately.
    pub fn finalize(&self) {
        // The progress thread holds duplicates of the transports' file descriptors, so it exits first.
        drop(self.take_progress_thread());
        let reason = if thread::panicking() { ExitReason::Panicked } else { ExitReason::Success };
        self.world.engine_ref().finalize(reason);
    }

    /// Whether this is a copy in a forked child, which must not act as the rank.
    pub fn is_in_forked_child(&self) -> bool {
        !self.world.engine_ref().owner_process().is_current()
    }

    fn take_progress_thread(&self) -> Option<ProgressThread> {
        self.progress_thread.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    /// Sets each rank's replay role for the world's collectives. Call it before the first one.
    pub fn set_roles(&mut self, roles: &[Role]) {
        self.world.replay_mode = ReplayMode::from_roles(roles);
    }

    /// Sets whether any rank records a trace. All ranks must pass the same value, before the first
    /// collective.
    pub fn set_job_traced(&mut self, is_traced: bool) {
        self.world.group.set_job_traced(is_traced);
    }

    /// Sets a key for each rank, which is equal for ranks on the same node, and whether TCP is the
    /// only network. All ranks must pass the same values, before the first collective.
    pub fn set_nodes(&mut self, node_keys: impl Iterator<Item = impl Hash + Eq>, uses_tcp: bool) {
        self.world.group.set_nodes(&node_keys.collect::<Vec<_>>(), uses_tcp);
    }

    /// As [`Engine::disable_fast_paths`].
    pub fn disable_fast_paths(&self) {
        self.world.engine_ref().with_locked(|state| state.engine.disable_fast_paths());
    }

    /// Writes a trace of this rank's messages to `file`, until [`Monitor::stop_trace`].
    pub fn start_trace(&self, file: File) {
        let engine_ref = self.world.engine_ref();
        engine_ref.start_trace(Box::new(TraceWriter::new(engine_ref.rank_context().rank, file)));
    }

    /// Returns a view of the engine that other threads can keep.
    pub fn create_monitor(&self) -> Monitor {
        Monitor(self.world.engine_ref().clone())
    }

    /// The communicator of all ranks.
    #[inline]
    pub fn world(&self) -> &Communicator {
        &self.world
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        if self.is_in_forked_child() {
            // The progress thread does not exist in this process, so it cannot be joined.
            return std::mem::forget(self.take_progress_thread());
        }
        self.finalize();
    }
}
