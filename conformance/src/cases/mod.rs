//! The cases, in one module per group.

mod access_order;
mod accumulates;
mod active_target;
mod atomics;
mod cancel;
mod collectives;
mod communicators;
mod counters;
mod credit;
mod device_faults;
mod devices;
mod exhaustion;
mod fast_paths;
mod finalize;
mod flow_control;
mod huge;
mod layouts;
mod leaked_handles;
mod library_memory;
mod locks;
mod matching;
mod messages;
mod mismatches;
mod model;
mod partition;
mod peer_exit;
mod pending_operations;
mod pinning;
mod ports;
mod probes;
mod progress;
mod rails;
mod recovery;
mod regions;
mod registration_cache;
mod requests;
mod requeue;
mod restricted_system;
mod scale;
mod schemes;
mod shared_heap;
mod system_limits;
mod verbs;
mod weak_epochs;
mod windows;
mod zero_copy;

use std::env;

use crate::Case;

/// A module's name, and its cases.
pub type Group = (&'static str, &'static [Case]);

macro_rules! groups {
    ($($module:ident),* $(,)?) => { &[$((stringify!($module), $module::CASES)),*] };
}

/// In `CONFORMANCE_GROUPS`, this name stands for all `TRANSPORT_GROUPS`.
const TRANSPORT_ALIAS: &str = "transport";

/// The groups whose results depend most on the device or provider.
const TRANSPORT_GROUPS: &[Group] = groups![
    messages,
    layouts,
    windows,
    access_order,
    model,
    progress,
    peer_exit,
    recovery,
    exhaustion,
    pinning,
    registration_cache,
    devices,
    device_faults,
    ports,
    verbs,
    rails,
    huge,
];

/// The groups that test logic above the transports.
const PROTOCOL_GROUPS: &[Group] = groups![
    matching,
    requests,
    probes,
    cancel,
    requeue,
    schemes,
    zero_copy,
    library_memory,
    shared_heap,
    communicators,
    collectives,
    mismatches,
    regions,
    locks,
    atomics,
    accumulates,
    active_target,
    weak_epochs,
    pending_operations,
    counters,
    fast_paths,
    leaked_handles,
    finalize,
    flow_control,
    credit,
    scale,
    restricted_system,
    system_limits,
    partition,
];

/// Returns the groups that `CONFORMANCE_GROUPS` names, or all if it is unset or empty.
pub fn select_groups() -> Vec<Group> {
    let mut groups = [TRANSPORT_GROUPS, PROTOCOL_GROUPS].concat();
    let setting = env::var("CONFORMANCE_GROUPS").unwrap_or_default();
    if setting.is_empty() {
        return groups;
    }
    let valid_names: Vec<_> = groups.iter().map(|(name, _)| *name).collect();
    let mut names = Vec::new();
    for name in setting.split(',') {
        match name {
            TRANSPORT_ALIAS => names.extend(TRANSPORT_GROUPS.iter().map(|(name, _)| *name)),
            _ if valid_names.contains(&name) => names.push(name),
            _ => panic!(
                "CONFORMANCE_GROUPS has the unknown group {name:?}; use {TRANSPORT_ALIAS:?} or \
                 {valid_names:?}"
            ),
        }
    }
    groups.retain(|(name, _)| names.contains(name));
    groups
}
