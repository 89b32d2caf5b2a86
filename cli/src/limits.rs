//! The system limits that can restrict a job.

use std::fs;

use farside::raw::has_membarrier;
use rustix::process::{PidfdFlags, Resource, Rlimit, getpid, getrlimit, pidfd_open};
use serde::Serialize;

/// The figures of "What a job uses" in docs/running.md.
const DESCRIPTORS_PER_RANK: u64 = 20;
const DESCRIPTORS_PER_PEER: u64 = 2;
/// Few jobs have ranks with more peers.
const MANY_PEERS: u64 = 30_000;

pub(crate) const LOCKED_MEMORY: &str = "locked memory (ulimit -l)";

#[derive(Serialize)]
pub(crate) struct Limit {
    pub(crate) name: &'static str,
    pub(crate) value: String,
    /// How the limit restricts a job, if it can.
    pub(crate) effect: Option<String>,
}

pub(crate) fn query_limits() -> Vec<Limit> {
    let count_peers =
        |limit: u64| limit.saturating_sub(DESCRIPTORS_PER_RANK) / DESCRIPTORS_PER_PEER;
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope")
        .map_or(0, |text| text.trim().parse().unwrap_or(0));
    vec![
        query_rlimit("descriptors (ulimit -Hn)", Resource::Nofile, "", |limit| {
            (count_peers(limit) < MANY_PEERS)
                .then(|| format!("a rank can connect to about {} peers", count_peers(limit)))
        }),
        query_rlimit(LOCKED_MEMORY, Resource::Memlock, " bytes", |_| {
            let effect = "RDMA needs a few MiB to start, and copies what it cannot register; make it \
                          unlimited, also for the launcher's daemons";
            Some(effect.into())
        }),
        query_rlimit("file size (ulimit -f)", Resource::Fsize, " bytes", |_| {
            Some("no library allocation can be larger".into())
        }),
        query_rlimit("address space (ulimit -v)", Resource::As, " bytes", |_| {
            Some("local peers' library memory counts toward it".into())
        }),
        query_rlimit("processes (ulimit -u)", Resource::Nproc, "", |limit| {
            (limit < MANY_PEERS)
                .then(|| format!("this user can run about {} ranks here", limit / 2))
        }),
        describe_system_call("membarrier", has_membarrier(), "each small message costs a fence"),
        describe_system_call(
            "pidfd_open",
            pidfd_open(getpid(), PidfdFlags::empty()).is_ok(),
            "a rank's exit is not detected while its forked child runs",
        ),
        Limit {
            name: "Yama's ptrace_scope",
            value: scope.to_string(),
            effect: (scope > 1)
                .then(|| "without cross-memory attach, large messages are slower".into()),
        },
    ]
}

fn query_rlimit(
    name: &'static str,
    resource: Resource,
    unit: &str,
    effect: impl Fn(u64) -> Option<String>,
) -> Limit {
    let Rlimit { current, maximum } = getrlimit(resource);
    // Farside raises the soft descriptor limit as needed.
    let limit = if resource == Resource::Nofile { maximum } else { current };
    Limit {
        name,
        value: limit.map_or("unlimited".into(), |limit| format!("{limit}{unit}")),
        effect: limit.and_then(effect),
    }
}

fn describe_system_call(name: &'static str, is_allowed: bool, effect: &str) -> Limit {
    Limit {
        name,
        value: if is_allowed { "allowed" } else { "denied" }.into(),
        effect: (!is_allowed).then(|| effect.into()),
    }
}
