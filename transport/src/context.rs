//! The state of a rank that its transports need.

use std::sync::{Arc, OnceLock};

use farside_core::{AsymmetricFence, CpuSet, EventFd, Logger, read_node_id};
use tracing::Dispatch;

use crate::shm::SharedWakeupFlags;
use crate::sync::Ordering::Relaxed;
use crate::{Arena, HostTable, NetworkSettings, Rank, Result};

/// The parameters of a [`RankContext`].
#[derive(Clone, Default)]
pub struct RankConfig {
    /// The interfaces and ports on which the rank listens.
    pub network: NetworkSettings,
    /// The preferred NUMA node of the rank's shared memory.
    pub numa_node: Option<u32>,
    /// Receives the rank's `tracing` events, in place of the application's subscriber.
    pub log: Option<Dispatch>,
}

/// The state that one rank's transports and engine share.
///
/// A custom transport needs only `rank`, `size`, `arena` and `node_id`. The other fields and the
/// setters serve the engine and the built-in transports.
pub struct RankContext {
    /// This rank.
    pub rank: Rank,
    /// The number of ranks in the job.
    pub size: usize,
    /// This rank's library memory.
    pub arena: Arc<Arena>,
    /// The `membarrier` fences of this process.
    pub fences: AsymmetricFence,
    /// Wakes the progress thread while it sleeps on the transports' file descriptors.
    pub event_fd: EventFd,
    /// Identifies the node: it is equal on all ranks that run under one kernel.
    pub node_id: String,
    /// The IP addresses of the job's hosts.
    pub host_table: HostTable,
    /// 32 hexadecimal digits that identify the job. They are set after the first address exchange.
    pub job_id: OnceLock<String>,
    pub(crate) wakeup_flags: SharedWakeupFlags,
    /// Delivers the rank's `tracing` events.
    pub logger: Logger,
    lower_rank_cpus: OnceLock<Vec<CpuSet>>,
}

impl RankContext {
    /// Creates the context of `rank` in a job of `size` ranks.
    ///
    /// # Errors
    /// [`ErrorKind::System`](crate::ErrorKind::System) if a system call fails, and
    /// [`ErrorKind::InvalidInput`](crate::ErrorKind::InvalidInput) if `config` selects no
    /// interface.
    pub fn new(rank: Rank, size: usize, config: RankConfig) -> Result<Arc<Self>> {
        let node_id = read_node_id()?;
        Ok(Arc::new(Self {
            rank,
            size,
            arena: Arena::new(config.numa_node),
            fences: AsymmetricFence::register(),
            event_fd: EventFd::new()?,
            host_table: HostTable::new(&config.network, &node_id)?,
            node_id,
            job_id: OnceLock::new(),
            wakeup_flags: SharedWakeupFlags::create()?,
            logger: Logger::new(config.log),
            lower_rank_cpus: OnceLock::new(),
        }))
    }

    /// Records the CPU affinity of each lower rank on this node, by which the ranks divide the
    /// node's network adapters. Only the first call has an effect.
    pub fn set_lower_rank_cpus(&self, cpus: Vec<CpuSet>) {
        let _ = self.lower_rank_cpus.set(cpus);
    }

    pub(crate) fn get_lower_rank_cpus(&self) -> &[CpuSet] {
        self.lower_rank_cpus.get().map_or(&[], Vec::as_slice)
    }

    /// Runs `body`, during which local peers can verify without a system call that this process is
    /// alive. That speeds up their cross-memory attach. Only the first call has this effect.
    pub fn hold_liveness_lock(&self, body: impl FnOnce()) {
        self.wakeup_flags.liveness().hold_lock_during(body);
    }

    /// Tells local peers whether a thread of this rank is polling in a wait.
    #[inline]
    pub fn set_polling(&self, is_polling: bool) {
        self.wakeup_flags.is_polling.store(is_polling, Relaxed);
    }

    /// Whether a thread of this rank is polling in a wait.
    pub fn is_polling(&self) -> bool {
        self.wakeup_flags.is_polling.load(Relaxed)
    }

    /// Tells local peers whether a reply from this rank would need a wake-up of its progress
    /// thread.
    pub fn set_not_polling(&self, is_not_polling: bool) {
        self.wakeup_flags.is_not_polling.store(is_not_polling, Relaxed);
    }
}
