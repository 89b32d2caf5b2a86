//! A rank's access to the simulated verbs device: its counts, and fault injection.
//!
//! The device's crate, which is not published, includes this file for the message formats.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::{env, fs};

use bytemuck::{Pod, Zeroable};

/// Names the directory of the simulator's sockets.
pub const DIRECTORY_VARIABLE: &str = "VERBS_SIM_DIRECTORY";
pub const MONITOR_SOCKET_NAME: &str = "monitor";

/// What one process has requested of the device, over all its contexts.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Counts {
    /// The process's `PMI_RANK`, or 0.
    pub rank: u64,
    /// Memory regions, plus `queue_bytes`.
    pub pinned_bytes: u64,
    /// The maximum of `pinned_bytes`.
    pub peak_pinned_bytes: u64,
    /// The memory that mlx5 would pin for the live completion queues, SRQs and queue pairs.
    pub queue_bytes: u64,
    /// The queue pairs' share of `queue_bytes`.
    pub queue_pair_bytes: u64,
    /// Successful registrations, including those that have been deregistered.
    pub registrations: u64,
    /// The `registrations` with `IBV_ACCESS_RELAXED_ORDERING`.
    pub relaxed_registrations: u64,
    /// The `registrations` with `IBV_ACCESS_ON_DEMAND`.
    pub on_demand_registrations: u64,
    /// Registrations that returned an error.
    pub failed_registrations: u64,
    /// The `registrations` that have not been deregistered.
    pub live_registrations: u64,
    /// Live queue pairs.
    pub queue_pairs: u64,
    /// The total capacity of the live completion queues.
    pub completion_queue_entries: u64,
    /// Receives that are posted and not yet consumed.
    pub posted_receives: u64,
    /// Receiver-not-ready NAKs that this process's sends got.
    pub rnr_naks: u64,
    /// Requests that were lost, so that hardware would have waited for an ACK timeout.
    pub ack_timeouts: u64,
    /// Queue pairs that failed with `IBV_WC_RETRY_EXC_ERR`.
    pub retry_failures: u64,
    /// Events written to completion channels.
    pub completion_events: u64,
    /// Indexed by device, and by port number minus one.
    pub ports: [[PortCounts; 2]; 8],
}

/// The work that a process has initiated on one port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
#[allow(missing_docs, reason = "the fields count executed work requests and their bytes")]
pub struct PortCounts {
    /// Queue pairs that have reached RTR, including destroyed ones.
    pub queue_pairs: u64,
    pub sends: u64,
    pub reads: u64,
    pub writes: u64,
    pub send_bytes: u64,
    pub read_bytes: u64,
    pub write_bytes: u64,
}

/// The attributes of a live queue pair.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct QueuePairInfo {
    pub device: u32,
    pub port: u32,
    pub qp_num: u32,
    pub state: u32,
    pub dest_qp_num: u32,
    pub pkey_index: u32,
    pub service_level: u32,
    pub traffic_class: u32,
    pub is_global: u32,
    pub sgid_index: u32,
    pub hop_limit: u32,
    /// In bytes.
    pub path_mtu: u32,
    pub timeout: u32,
    pub retry_count: u32,
    pub rnr_retry: u32,
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_inline_data: u32,
}

/// A failure that the device simulates, with its asynchronous events.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// A port of the caller's node loses its link.
    PortDown { device: u32, port: u32 },
    /// The link is restored.
    PortUp { device: u32, port: u32 },
    /// The caller's queue pairs with this number enter the error state.
    QueuePairFatal { qp_num: u32 },
    /// All the caller's queue pairs on the device enter the error state.
    DeviceFatal { device: u32 },
}

/// Sends a command and its two arguments to the simulator in `directory`, and returns the reply.
pub fn query_monitor<T: Pod>(directory: &Path, command: &str, arguments: [u32; 2]) -> Vec<T> {
    let mut socket = UnixStream::connect(directory.join(MONITOR_SOCKET_NAME)).unwrap();
    let mut reply = Vec::new();
    socket.write_all(&[bytemuck::bytes_of(&arguments), command.as_bytes()].concat()).unwrap();
    socket.read_to_end(&mut reply).unwrap();
    bytemuck::pod_collect_to_vec(&reply)
}

fn query<T: Pod>(command: &str, arguments: [u32; 2]) -> Vec<T> {
    let directory = env::var_os(DIRECTORY_VARIABLE).expect("the case needs the simulated device");
    query_monitor(directory.as_ref(), command, arguments)
}

/// Whether this process runs on the simulated device.
pub fn is_active() -> bool {
    env::var_os(DIRECTORY_VARIABLE).is_some()
}

/// Returns this process's counts.
pub fn read_counts() -> Counts {
    query("read_counts", [0; 2])[0]
}

/// Returns this process's queue pairs, in order of creation.
pub fn list_queue_pairs() -> Vec<QueuePairInfo> {
    query("list_queue_pairs", [0; 2])
}

/// Returns once `fault` has taken effect.
pub fn inject_fault(fault: Fault) {
    match fault {
        Fault::PortDown { device, port } => query::<u8>("disable_port", [device, port]),
        Fault::PortUp { device, port } => query("enable_port", [device, port]),
        Fault::QueuePairFatal { qp_num } => query("fail_queue_pair", [qp_num, 0]),
        Fault::DeviceFatal { device } => query("fail_device", [device, 0]),
    };
}

/// Makes the device limit this process to `bytes` of pinned memory in place of `RLIMIT_MEMLOCK`,
/// which cannot exceed its hard limit. `None` restores that.
pub fn override_memlock_limit(bytes: Option<u64>) {
    match bytes {
        Some(bytes) => query::<u8>("override_memlock_limit", bytemuck::cast(bytes)),
        None => query("restore_memlock_limit", [0; 2]),
    };
}

/// Returns the memory that this process has pinned, on the simulated device or on a real one.
pub fn get_pinned_bytes() -> u64 {
    if is_active() {
        return read_counts().pinned_bytes;
    }
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}
