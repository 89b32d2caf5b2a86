//! The record of transport selection at start-up, which explains each peer's route.

use std::fmt;

use crate::init::probe::partition::Partition;
use crate::{Builtin, Error, ErrorKind};

/// The transport that reaches a peer, and why no faster one does.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The transport's name, as [`route`](crate::Communicator::route) returns it.
    pub transport: &'static str,
    /// The transports of higher priority, each with the reason why it was rejected.
    #[doc(alias = "rejected")]
    pub passed_over: Vec<(Builtin, String)>,
    /// Whether this rank has a device for one of those, which failed or does not reach the peer.
    pub is_fallback: bool,
    /// The names and values of what the connection uses, such as its device, port and MTU. It is
    /// empty until the first traffic has connected the peer.
    pub attributes: Vec<(&'static str, String)>,
}

pub(crate) struct SelectionRecord {
    /// Indexed by rank.
    pub(crate) masks: Box<[TransportMask]>,
    /// The transports that this rank failed to open, and their errors.
    pub(crate) failures: Vec<(Builtin, Error)>,
    /// Whether TCP has a higher priority than this rank's libfabric provider.
    pub(crate) prefers_tcp: bool,
    /// Whether a hardware provider has a higher priority than verbs.
    pub(crate) prefers_fabric: bool,
    /// One for each transport whose probe has failed.
    pub(crate) partitions: Vec<Partition>,
}

/// Bits 0 to 3: the built-in transports that a rank's settings allow. Bits 4 to 7: those it opened.
#[derive(Clone, Copy)]
pub(crate) struct TransportMask(u8);

impl TransportMask {
    pub(crate) fn new(
        allows: impl Fn(Builtin) -> bool,
        has_opened: impl Fn(Builtin) -> bool,
    ) -> Self {
        Self(
            Builtin::ALL
                .map(|transport| {
                    (u8::from(allows(transport)) | u8::from(has_opened(transport)) << 4)
                        << transport as u8
                })
                .iter()
                .sum(),
        )
    }

    fn allows(self, transport: Builtin) -> bool {
        self.0 >> transport as u8 & 1 == 1
    }

    fn has_opened(self, transport: Builtin) -> bool {
        Self(self.0 >> 4).allows(transport)
    }
}

impl SelectionRecord {
    /// The transports that have a higher priority than `transport`, and why they do not reach `peer`.
    pub(crate) fn list_rejected(
        &self,
        rank: usize,
        peer: usize,
        transport: &str,
    ) -> Vec<(Builtin, String)> {
        let preferred_count =
            Builtin::ALL.iter().position(|builtin| builtin.name() == transport).unwrap_or(0);
        let promoted = match Builtin::ALL[preferred_count] {
            Builtin::Fabric if self.prefers_tcp => Some(Builtin::Tcp),
            Builtin::Verbs if self.prefers_fabric => Some(Builtin::Fabric),
            _ => None,
        };
        let is_verbs_outranked = transport == Builtin::Fabric.name() && self.prefers_fabric;
        let describe = |rejected: Builtin| match rejected {
            Builtin::Verbs if is_verbs_outranked && self.masks[rank].has_opened(rejected) => {
                "its port is software-driven, or slower than libfabric's adapter".into()
            }
            _ => self.describe_rejection(rank, peer, rejected),
        };
        let preferred = Builtin::ALL[..preferred_count].iter().copied().chain(promoted);
        preferred.map(|rejected| (rejected, describe(rejected))).collect()
    }

    /// See [`Route::is_fallback`]. `rejected` is the result of `list_rejected`.
    pub(crate) fn is_fallback(
        &self,
        rank: usize,
        peer: usize,
        rejected: &[(Builtin, String)],
    ) -> bool {
        let has_failed = |transport: Builtin| {
            let mut errors = self.failures.iter().filter(|failure| failure.0 == transport);
            let is_expected = match transport {
                Builtin::Verbs => self.prefers_fabric,
                Builtin::Fabric => self.prefers_tcp,
                Builtin::Shm | Builtin::Tcp => true,
            };
            errors.any(|failure| failure.1.kind() != ErrorKind::Unavailable)
                || self.find_partition(rank, peer, transport).is_some()
                || (self.masks[rank].has_opened(transport) && !is_expected)
        };
        rejected
            .iter()
            .any(|&(transport, _)| self.masks[peer].allows(transport) && has_failed(transport))
    }

    /// The failed probe that keeps `transport` from connecting the two ranks.
    fn find_partition(&self, rank: usize, peer: usize, transport: Builtin) -> Option<&Partition> {
        let mut partitions = self.partitions.iter();
        partitions
            .find(|partition| partition.transport == transport && !partition.connects(rank, peer))
    }

    fn describe_rejection(&self, rank: usize, peer: usize, transport: Builtin) -> String {
        if let Some(endpoint) =
            [rank, peer].into_iter().find(|&endpoint| !self.masks[endpoint].allows(transport))
        {
            return format!("FARSIDE_TRANSPORT of rank {endpoint} excludes it");
        }
        match (self.failures.iter().find(|failure| failure.0 == transport), transport) {
            (Some((_, error)), _) => error.to_string(),
            _ if let Some(partition) = self.find_partition(rank, peer, transport) => {
                partition.describe_failure()
            }
            _ if !self.masks[peer].has_opened(transport) => {
                format!(
                    "rank {peer} has not opened it; `farside info` on its node shows the reason"
                )
            }
            (_, Builtin::Shm) => format!("rank {peer} has another host, network namespace or user"),
            (_, Builtin::Verbs) => format!("no GID of rank {rank} can reach a GID of rank {peer}"),
            (_, Builtin::Tcp) => {
                format!("no IP address of rank {rank} can reach an address of rank {peer}")
            }
            _ => format!("ranks {rank} and {peer} have no hardware provider in common"),
        }
    }

    /// Appends `failures` and `partitions` to `error`, which reports that no transport connects two ranks.
    pub(crate) fn append_failures(&self, error: Error) -> Error {
        let failures = self.failures.iter().map(|(_, failure)| format!("; {failure}"));
        let partitions = self.partitions.iter().map(|partition| format!("; {partition}"));
        let failures: String = failures.chain(partitions).collect();
        Error::new(error.kind(), format_args!("{error}{failures}"))
    }
}

impl fmt::Display for Route {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.transport)?;
        self.passed_over.iter().try_for_each(|(transport, reason)| {
            write!(formatter, "; not {}: {reason}", transport.name())
        })
    }
}
