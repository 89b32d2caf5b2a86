//! Settings, from the [`Builder`](crate::Builder) or else from the environment.

mod values;
mod variables;

use std::io;
use std::num::NonZeroU32;
use std::time::Duration;

use farside_transport::{NetworkSettings, RankConfig, RdmaSettings};
use tracing::Dispatch;
use tracing::level_filters::LevelFilter;
pub use values::Timeout;
pub(crate) use values::{BoolSetting, PathSetting, TransportList};
use values::{PartitionKey, RankList};
pub use variables::Setting;
use variables::Variables;

use crate::{Builtin, Error, ErrorKind, Result, Role};

const VERBS_MTUS: [u32; 5] = [256, 512, 1024, 2048, 4096];
const DEFAULT_UNEXPECTED_MIB: u32 = 64;
const DEFAULT_START_SECONDS: u32 = 120;
/// A rank that only receives a failure notification waits as long again for its own connection.
const DEFAULT_SILENCE_SECONDS: u32 = 15;

#[derive(Clone, Default)]
pub(crate) struct Settings {
    pub(crate) transports: Option<TransportList>,
    pub(crate) faults: Option<u64>,
    pub(crate) fast_paths: Option<BoolSetting>,
    pub(crate) rdma: RdmaSettings,
    pub(crate) network: NetworkSettings,
    pub(crate) unexpected_mib: Option<NonZeroU32>,
    pub(crate) start_seconds: Option<NonZeroU32>,
    pub(crate) silence_seconds: Option<NonZeroU32>,
    pub(crate) timeout: Option<Timeout>,
    pub(crate) trace: Option<PathSetting>,
    pub(crate) role: Role,
    probe: Option<BoolSetting>,
    stats: Option<BoolSetting>,
    log: Option<LevelFilter>,
    suspend: Option<RankList>,
}

impl Settings {
    /// Fills the unset settings from the environment. Also returns the list of all settings.
    pub(crate) fn merge_environment(self) -> Result<(Self, Vec<Setting>)> {
        const AUTOMATIC: &str = "automatic";
        let rdma = self.rdma;
        let mut variables = Variables::default();
        let settings = Self {
            transports: variables.read(self.transports, "FARSIDE_TRANSPORT", AUTOMATIC)?,
            network: NetworkSettings {
                interfaces: variables.read(
                    self.network.interfaces,
                    "FARSIDE_INTERFACE",
                    AUTOMATIC,
                )?,
                ports: variables.read(self.network.ports, "FARSIDE_PORTS", "any")?,
            },
            unexpected_mib: variables.read(
                self.unexpected_mib,
                "FARSIDE_UNEXPECTED_MIB",
                DEFAULT_UNEXPECTED_MIB,
            )?,
            start_seconds: variables.read(
                self.start_seconds,
                "FARSIDE_START_SECONDS",
                DEFAULT_START_SECONDS,
            )?,
            silence_seconds: variables.read(
                self.silence_seconds,
                "FARSIDE_SILENCE_SECONDS",
                DEFAULT_SILENCE_SECONDS,
            )?,
            probe: variables.read(self.probe, "FARSIDE_PROBE", BoolSetting(true))?,
            timeout: variables.read(self.timeout, "FARSIDE_TIMEOUT", "none")?,
            stats: variables.read(self.stats, "FARSIDE_STATS", BoolSetting(false))?,
            trace: variables.read(self.trace, "FARSIDE_TRACE", "none")?,
            role: self.role,
            log: variables.read(self.log, "FARSIDE_LOG", LevelFilter::OFF)?,
            suspend: variables.read(self.suspend, "FARSIDE_SUSPEND", "none")?,
            faults: variables.read(self.faults, "FARSIDE_FAULTS", "none")?,
            fast_paths: variables.read(self.fast_paths, "FARSIDE_FAST_PATHS", BoolSetting(true))?,
            rdma: RdmaSettings {
                device: variables.read(rdma.device, "FARSIDE_VERBS_DEVICE", AUTOMATIC)?,
                port: variables.read_in_range(
                    rdma.port,
                    "FARSIDE_VERBS_PORT",
                    AUTOMATIC,
                    1..=255,
                )?,
                gid: variables.read_in_range(rdma.gid, "FARSIDE_VERBS_GID", AUTOMATIC, 0..=255)?,
                mtu: variables.read(rdma.mtu, "FARSIDE_VERBS_MTU", AUTOMATIC)?,
                pkey: variables
                    .read(rdma.pkey.map(PartitionKey), "FARSIDE_VERBS_PKEY", AUTOMATIC)?
                    .map(|pkey| pkey.0),
                service_level: variables.read_in_range(
                    rdma.service_level,
                    "FARSIDE_VERBS_SL",
                    0,
                    0..=15,
                )?,
                traffic_class: variables.read_in_range(
                    rdma.traffic_class,
                    "FARSIDE_VERBS_TRAFFIC_CLASS",
                    AUTOMATIC,
                    0..=255,
                )?,
                rails: variables.read_in_range(rdma.rails, "FARSIDE_VERBS_RAILS", 2, 1..=2)?,
                provider: variables.read(rdma.provider, "FARSIDE_FABRIC_PROVIDER", AUTOMATIC)?,
                domain: variables.read(rdma.domain, "FARSIDE_FABRIC_DOMAIN", AUTOMATIC)?,
                sockets: variables.read(rdma.sockets, "FARSIDE_RDMA_SOCKETS", AUTOMATIC)?,
                cache_mib: variables.read(rdma.cache_mib, "FARSIDE_RDMA_CACHE_MIB", AUTOMATIC)?,
                nearest: rdma.nearest,
            },
        };
        if let Some(mtu) = settings.rdma.mtu.filter(|mtu| !VERBS_MTUS.contains(mtu)) {
            let message = format!("FARSIDE_VERBS_MTU must be one of {VERBS_MTUS:?}, not {mtu}");
            return Err(Error::invalid_input(message));
        }
        // The bootstrap reads these itself.
        variables.read::<BoolSetting>(None, "FARSIDE_KEEP_GOING", 0)?;
        for name in farside_launch::TCP_BOOTSTRAP_VARIABLES {
            variables.read::<String>(None, name, "none")?;
        }
        Ok((settings, variables.reject_unknown_variables()?))
    }

    pub(crate) fn create_rank_config(&self) -> Result<RankConfig> {
        let create_subscriber = |level| {
            Dispatch::new(
                tracing_subscriber::fmt()
                    .with_max_level(level)
                    .with_writer(io::stderr)
                    .with_target(false)
                    .with_ansi(false)
                    .finish(),
            )
        };
        Ok(RankConfig {
            network: self.network.clone(),
            log: self.log.map(create_subscriber),
            #[cfg(feature = "hwloc")]
            numa_node: farside_launch::topology::find_numa_node()?,
            #[cfg(not(feature = "hwloc"))]
            numa_node: None,
        })
    }

    /// Returns the settings for opening `transport`. Finding the nearest devices is slow, so it is
    /// deferred to this call.
    pub(crate) fn resolve_rdma_settings(&self, transport: Builtin) -> Result<RdmaSettings> {
        let nearest = match transport {
            #[cfg(feature = "hwloc")]
            Builtin::Fabric if self.rdma.nearest.is_empty() => {
                farside_launch::topology::list_nearest_devices()?
            }
            Builtin::Shm | Builtin::Tcp => Vec::new(),
            _ => self.rdma.nearest.clone(),
        };
        Ok(RdmaSettings { nearest, ..self.rdma.clone() })
    }

    pub(crate) fn unexpected_mib(&self) -> u32 {
        self.unexpected_mib.map_or(DEFAULT_UNEXPECTED_MIB, NonZeroU32::get)
    }

    pub(crate) fn init_timeout(&self) -> Duration {
        Duration::from_secs(
            self.start_seconds.map_or(DEFAULT_START_SECONDS, NonZeroU32::get).into(),
        )
    }

    pub(crate) fn keepalive_timeout(&self) -> Duration {
        Duration::from_secs(
            self.silence_seconds.map_or(DEFAULT_SILENCE_SECONDS, NonZeroU32::get).into(),
        )
    }

    pub(crate) fn timeout(&self) -> Option<Duration> {
        self.timeout.map(|timeout| timeout.0)
    }

    pub(crate) fn uses_fast_paths(&self) -> bool {
        self.fast_paths.is_none_or(|fast_paths| fast_paths.0)
    }

    /// The fault injector splits frames, which the probe does not reassemble.
    pub(crate) fn allows_probe(&self) -> bool {
        self.probe.is_none_or(|probe| probe.0) && self.faults.is_none()
    }

    pub(crate) fn prints_statistics(&self) -> bool {
        self.stats.is_some_and(|stats| stats.0)
    }

    pub(crate) fn is_suspended(&self, rank: usize, size: usize) -> Result<bool> {
        let Some(RankList(ranks)) = &self.suspend else { return Ok(false) };
        match ranks.iter().flatten().find(|&&listed_rank| listed_rank >= size) {
            Some(invalid_rank) => Err(Error::new(
                ErrorKind::InvalidInput,
                format_args!(
                    "FARSIDE_SUSPEND names rank {invalid_rank}, but the job has only {size}"
                ),
            )),
            None => Ok(ranks.as_ref().is_none_or(|ranks| ranks.contains(&rank))),
        }
    }

    pub(crate) fn allows(&self, transport: Builtin) -> bool {
        self.transports.as_ref().is_none_or(|list| list.0.contains(&transport))
    }

    /// Whether only one built-in transport is allowed, so that there is no fallback.
    pub(crate) fn is_forced(&self) -> bool {
        Builtin::ALL.into_iter().filter(|&transport| self.allows(transport)).count() == 1
    }
}
