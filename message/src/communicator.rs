//! The communicator: a group, a context, and a reference to the engine. `api` adds its operations.

use std::fmt;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Pod;
use farside_core::{Buffer, Result};
use farside_transport::DeviceCounters;

use crate::context_id::{TrafficClass, with_class};
use crate::engine::Counters;
use crate::group::{Group, Member};
use crate::matching::{Envelope, MatchSpec, Pattern};
use crate::protocol::collective_table::SequenceKey;
use crate::runtime::EngineRef;
use crate::selector::{Source, Tag};
use crate::trace::ReplayMode;

/// A group of ranks with its own matching context: its messages never match receives on another
/// communicator.
///
/// Messages from one rank to another that match the same receive arrive in the order sent, and
/// a message goes to the earliest posted receive that matches it. Any thread may call any
/// method, but all ranks must start a communicator's collectives in the same order.
///
/// Dropping a communicator is local, and its pending requests continue. Messages that they do
/// not receive are discarded, and a send that waits for its receive fails.
///
/// # Communication errors
/// Any operation that depends on another rank can fail with these
/// [`ErrorKind`](farside_core::ErrorKind)s. A non-blocking call returns only argument errors
/// itself; its request returns the others.
///
/// | Kind | Cause |
/// |---|---|
/// | `PeerFailed` | The peer has died or is unreachable |
/// | `PeerLeft` | The peer has finalized without taking part |
/// | `Closed` | This world is finalized, or the receiver has dropped the communicator |
/// | `OutOfMemory`, `System` | A resource limit prevents the connection to the peer |
///
/// # Collective errors
/// A collective can fail with a communication error of any of its ranks, and with these:
///
/// | Kind | Cause |
/// |---|---|
/// | `InvalidInput` | A peer has called another collective, or passed another length, root, operation or type. Or another thread is in a blocking collective on this communicator. |
/// | `Truncated` | A peer's call differs only in a greater length |
/// | `PeerAborted` | A rank that this one depends on has had an error in the collective |
///
/// A call whose arguments are rejected has not taken part. The exception is a root with a
/// buffer of the wrong length, since no other rank can detect that.
#[doc(alias = "MPI_Comm")]
pub struct Communicator {
    engine_ref: EngineRef,
    pub(crate) group: Group,
    pub(crate) context: u64,
    pub(crate) sequence: SequenceKey,
    /// The number of shrinks that this rank has started.
    shrink_count: AtomicU32,
    pub(crate) replay_mode: ReplayMode,
}

impl Communicator {
    pub(crate) fn new(engine_ref: EngineRef, group: Group, context: u64) -> Self {
        let sequence = engine_ref.with_locked(|state| {
            state.engine.acquire_context(context, &group);
            state
                .engine
                .contexts
                .collectives_mut()
                .add_sequence(with_class(context, TrafficClass::Collective))
        });
        Self {
            engine_ref,
            group,
            context,
            sequence,
            shrink_count: AtomicU32::new(0),
            replay_mode: ReplayMode::default(),
        }
    }

    /// This process's rank, from zero.
    #[doc(alias = "MPI_Comm_rank")]
    #[inline]
    pub fn rank(&self) -> usize {
        self.group.rank()
    }

    /// The number of ranks.
    #[doc(alias = "MPI_Comm_size")]
    #[inline]
    pub fn size(&self) -> usize {
        self.group.size()
    }

    /// Translates `rank` to its rank in the whole job. Errors identify peers by that rank.
    ///
    /// # Errors
    /// `InvalidInput` if `rank` is out of range.
    #[doc(alias = "MPI_Group_translate_ranks", alias = "world_rank")]
    pub fn job_rank(&self, rank: usize) -> Result<usize> {
        Ok(self.group.get_member(rank)?.peer.index())
    }

    /// Allocates `len` zeroed elements of *library memory*: shared memory that the other ranks on
    /// this node can map.
    ///
    /// Between such ranks a large message then takes one copy, and RMA operations are loads and
    /// stores. Heap memory works everywhere too.
    ///
    /// # Errors
    /// `OutOfMemory` if the node or a resource limit cannot hold the allocation, and `System` if a
    /// system call fails.
    ///
    /// # Examples
    /// ```
    /// farside::local(1, |world| {
    ///     let mut buffer = world.alloc::<f64>(1024)?;
    ///     buffer[7] = 1.5;
    ///     assert_eq!(buffer.iter().sum::<f64>(), 1.5);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[doc(alias = "MPI_Alloc_mem")]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.engine_ref.rank_context().arena.alloc(len)
    }

    /// [`alloc`](Communicator::alloc) without zeroing, for a buffer that is about to be
    /// overwritten. Its elements may have the values of a freed buffer.
    ///
    /// # Errors
    /// As for [`alloc`](Communicator::alloc).
    pub fn alloc_unzeroed<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.engine_ref.rank_context().arena.alloc_unzeroed(len)
    }

    /// Makes progress on all pending operations, without blocking.
    pub fn progress(&self) {
        self.engine_ref.test(None);
    }

    /// Returns the name of the transport that reaches `rank`: `"self"`, `"shm"`, `"verbs"`,
    /// `"fabric"`, `"tcp"`, or that of a custom transport.
    ///
    /// # Errors
    /// `InvalidInput` if `rank` is out of range.
    #[doc(alias = "get_transport_name")]
    pub fn route(&self, rank: usize) -> Result<&'static str> {
        let peer = self.group.get_member(rank)?.peer;
        Ok(self.engine_ref.with_locked(|state| state.engine.capabilities(peer).name))
    }

    /// Returns the counters of this process's traffic with `rank`, over all communicators and
    /// windows.
    ///
    /// # Errors
    /// `InvalidInput` if `rank` is out of range.
    pub fn counters(&self, rank: usize) -> Result<Counters> {
        let peer = self.group.get_member(rank)?.peer;
        Ok(self.engine_ref.with_locked(|state| state.engine.read_counters(peer)))
    }

    /// Returns the RDMA device's counters for `rank`, or `None` if no RDMA transport reaches
    /// `rank`.
    ///
    /// # Errors
    /// `InvalidInput` if `rank` is out of range.
    pub fn device_counters(&self, rank: usize) -> Result<Option<DeviceCounters>> {
        let peer = self.group.get_member(rank)?.peer;
        Ok(self
            .engine_ref
            .with_locked(|state| state.engine.rdma(peer).map(|rdma| rdma.get_counters(peer))))
    }

    /// Selects MPI's ordering: from now on a blocking collective matches only blocking ones, and a
    /// non-blocking one only non-blocking ones, so ranks may interleave the two in different
    /// orders.
    ///
    /// By default the two forms match each other. All ranks must call this at the same point in the
    /// order of their collectives. It sends nothing, and derived communicators do not inherit it.
    pub fn separate_nonblocking_collectives(&self) {
        if self.replay_mode.allows_separate_orders() {
            self.engine_ref.with_locked(|state| {
                state.engine.contexts.collectives_mut().separate_nonblocking(self.sequence)
            });
        }
    }

    #[inline]
    pub(crate) fn engine_ref(&self) -> &EngineRef {
        &self.engine_ref
    }

    pub(crate) fn allocate_shrink_number(&self) -> u32 {
        self.shrink_count.fetch_add(1, Relaxed)
    }

    /// Checks the rank `to`, and returns it with the envelope of a message from this rank.
    #[inline(always)]
    pub(crate) fn create_envelope(&self, to: usize, tag: u32) -> Result<(Member, Envelope)> {
        Ok((self.group.get_member(to)?, Envelope::new(self.context, self.rank() as u32, tag)))
    }

    /// Checks the rank `from`, and returns what a receive with these arguments matches.
    #[inline(always)]
    pub(crate) fn create_match_spec(&self, from: Source, tag: Tag) -> Result<MatchSpec> {
        let source = match from {
            Source::Rank(rank) => Some(self.group.get_member(rank)?),
            Source::Any => None,
        };
        let tag = match tag {
            Tag::Exactly(tag) => Some(tag),
            Tag::Any => None,
        };
        let pattern = Pattern::new(self.context, source.map(|member| member.rank), tag);
        Ok(MatchSpec { pattern, peer: source.map(|member| member.peer) })
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.engine_ref.owner_process().run_destructor(|| {
            self.engine_ref.with_locked(|state| state.engine.release_sequence(self.sequence));
        });
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Communicator(rank {} of {})", self.rank(), self.size())
    }
}
