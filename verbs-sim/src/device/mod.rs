//! All adapters and the fabric between them.

mod commands;
mod completion;
mod dma;
mod memory;
mod monitor;
mod queue_pair;
mod send_queue;
mod server;
mod transfer;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io::{self, PipeWriter, Write};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use rustix::process::{Pid, Signal, getpid, pidfd_send_signal};

use self::completion::{CompletionQueue, ReceiveQueue};
pub use self::dma::check_pinning;
use self::dma::{AddressSpace, StagingPipe};
use self::memory::{PostedWrite, Region};
use self::queue_pair::QueuePair;
pub use self::server::Server;
use crate::monitor::Counts;
use crate::profile::Profile;
use crate::protocol::{Event, Handle};
use crate::ring::Arena;
use crate::topology::{Adapter, Port};

/// A device that a process has opened.
struct Context {
    pid: Pid,
    pidfd: OwnedFd,
    adapter: Adapter,
    arena: Arena,
    /// Rings are allocated upward, and their space is not reused.
    arena_used_len: usize,
    event_pipe: PipeWriter,
    address_space: AddressSpace,
    posted_writes: Vec<PostedWrite>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum ObjectKind {
    ProtectionDomain,
    MemoryRegion,
    CompletionChannel,
    CompletionQueue,
    SharedReceiveQueue,
    QueuePair,
}

/// What all verbs objects have in common.
struct Object {
    kind: ObjectKind,
    context: Handle,
    /// The objects that must outlive this one.
    parents: Vec<Handle>,
    child_count: usize,
    pinned_bytes: u64,
}

#[derive(Default)]
struct AdapterState {
    queue_pair_by_number: FxHashMap<u32, Handle>,
    created_queue_pair_count: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    QueuePair(Handle),
    /// The posted writes of this context become visible.
    PostedWrites(Handle),
}

struct Device {
    profile: Profile,
    rng: fastrand::Rng,
    last_handle: Handle,
    contexts: FxHashMap<Handle, Context>,
    objects: FxHashMap<Handle, Object>,
    regions: FxHashMap<Handle, Region>,
    channels: FxHashMap<Handle, PipeWriter>,
    completion_queues: FxHashMap<Handle, CompletionQueue>,
    /// A queue pair's own receive queue has the handle of the queue pair.
    receive_queues: FxHashMap<Handle, ReceiveQueue>,
    queue_pairs: FxHashMap<Handle, QueuePair>,
    adapters: FxHashMap<Adapter, AdapterState>,
    /// The ports whose state is the opposite of the profile's.
    toggled_ports: FxHashSet<Port>,
    timers: BinaryHeap<Reverse<(Instant, Timer)>>,
    staging_pipe: StagingPipe,
    counts: FxHashMap<Pid, Counts>,
    memlock_overrides: FxHashMap<Pid, u64>,
    violations: Vec<String>,
}

impl Device {
    fn new(profile: Profile, seed: u64) -> io::Result<Self> {
        Ok(Self {
            profile,
            rng: fastrand::Rng::with_seed(seed),
            last_handle: 0,
            contexts: FxHashMap::default(),
            objects: FxHashMap::default(),
            regions: FxHashMap::default(),
            channels: FxHashMap::default(),
            completion_queues: FxHashMap::default(),
            receive_queues: FxHashMap::default(),
            queue_pairs: FxHashMap::default(),
            adapters: FxHashMap::default(),
            toggled_ports: FxHashSet::default(),
            timers: BinaryHeap::new(),
            staging_pipe: StagingPipe::new()?,
            counts: FxHashMap::default(),
            memlock_overrides: FxHashMap::default(),
            violations: Vec::new(),
        })
    }

    fn allocate_handle(&mut self) -> Handle {
        self.last_handle += 1;
        self.last_handle
    }

    fn get_context(&mut self, context: Handle) -> &mut Context {
        self.contexts.get_mut(&context).expect("objects are destroyed with their context")
    }

    fn get_queue_pair(&mut self, queue_pair: Handle) -> &mut QueuePair {
        self.queue_pairs.get_mut(&queue_pair).expect("the queue pair exists")
    }

    /// Returns the counts of the process that owns `context`.
    fn get_counts(&mut self, context: Handle) -> &mut Counts {
        self.counts.entry(self.contexts[&context].pid).or_default()
    }

    fn is_port_up(&self, port: Port) -> bool {
        self.profile.down_ports.contains(&(port.adapter.device, port.number))
            == self.toggled_ports.contains(&port)
    }

    /// Draws a delay that is nonzero once in about `period` calls. Rarely it exceeds the time for
    /// which a rank spins before it sleeps.
    fn draw_delay(&mut self, period: u32) -> Duration {
        Duration::from_micros(match self.rng.u32(..64 * period) {
            _ if !self.profile.has_delays => 0,
            0 => self.rng.u64(300..2000),
            1..64 => self.rng.u64(10..100),
            _ => 0,
        })
    }

    fn raise_event(&mut self, context: Handle, event: Event) {
        // The write fails if the process has exited, or leaves thousands of events unread.
        let _ = self.get_context(context).event_pipe.write(bytemuck::bytes_of(&event));
    }

    /// Records a misuse of verbs by the owner of `context`, and aborts that process.
    fn report_violation(&mut self, context: Handle, description: &str) {
        if self.profile.is_lenient {
            return;
        }
        let rank = self.get_counts(context).rank;
        let Context { pid, pidfd, adapter, .. } = &self.contexts[&context];
        let name = adapter.get_name(&self.profile);
        self.violations.push(format!("verbs violation by rank {rank} on {name}: {description}"));
        // The device's own tests call the library in this process.
        if *pid != getpid() {
            // The signal fails if the process has already exited.
            let _ = pidfd_send_signal(pidfd, Signal::ABORT);
        }
    }

    /// Runs the timers that have expired, and returns the deadline of the next.
    fn run_timers(&mut self) -> Option<Instant> {
        let now = Instant::now();
        loop {
            let &Reverse((deadline, timer)) = self.timers.peek()?;
            if deadline > now {
                return Some(deadline);
            }
            self.timers.pop();
            match timer {
                Timer::QueuePair(queue_pair) => self.on_queue_pair_timer(queue_pair, deadline),
                Timer::PostedWrites(context) if self.contexts.contains_key(&context) => {
                    self.flush_posted_writes(context);
                }
                Timer::PostedWrites(_) => {}
            }
        }
    }

    fn into_result(self) -> Result<Vec<Counts>, String> {
        if !self.violations.is_empty() {
            return Err(self.violations.join("\n"));
        }
        let mut counts: Vec<_> = self.counts.into_values().collect();
        counts.sort_by_key(|counts| counts.rank);
        Ok(counts)
    }
}
