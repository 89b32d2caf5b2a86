//! The layout of the wake-up flags and the rings in their segments. Their initial state is all
//! zeros.

use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;

use farside_core::Arena;
use farside_core::memory::Mapping;

use super::liveness::LivenessLock;
use super::ring::{Reader, RingMemory, SharedTail, Slot, Writer};
use super::wakeup::{RingFlags, WakeupFlags};
use super::write_fence::WriteFence;
use crate::{Error, ErrorKind, Result, Segment, Span};

/// What a rank shares with all its local peers.
#[repr(C)]
struct RankPage {
    wakeup_flags: WakeupFlags,
    liveness: LivenessLock,
}

/// The mapped wake-up flags and liveness lock of a rank, with their file descriptor if they are
/// this rank's.
pub(crate) struct SharedWakeupFlags(Mapping, Option<OwnedFd>);

impl SharedWakeupFlags {
    pub(crate) fn create() -> Result<Self> {
        let (file, mapping) = Segment::create(size_of::<RankPage>())?.into_parts();
        Ok(Self(mapping, Some(file)))
    }

    pub(super) fn map_from_peer(file: &OwnedFd) -> Result<Self> {
        Ok(Self(map_exactly(file, size_of::<RankPage>())?, None))
    }

    pub(super) fn file(&self) -> BorrowedFd<'_> {
        self.1.as_ref().expect("only a rank's own flags are sent to peers").as_fd()
    }

    pub(crate) fn liveness(&self) -> &LivenessLock {
        &self.page().liveness
    }

    #[inline]
    fn page(&self) -> &RankPage {
        // SAFETY: the mapping is page-aligned and has the size of `RankPage`, whose fields are
        // valid as zeros and have interior mutability.
        unsafe { &*self.0.span().start().cast() }
    }
}

impl Deref for SharedWakeupFlags {
    type Target = WakeupFlags;

    #[inline]
    fn deref(&self) -> &WakeupFlags {
        &self.page().wakeup_flags
    }
}

fn map_exactly(file: &OwnedFd, len: usize) -> Result<Mapping> {
    let mapping = Mapping::from_file(file)?;
    if mapping.span().len() != len {
        let actual_len = mapping.span().len();
        let message =
            format_args!("the peer's shared memory has {actual_len} bytes instead of {len}");
        return Err(Error::new(ErrorKind::Protocol, message));
    }
    Ok(mapping)
}

/// The size of a ring. It depends only on the job's size, so all ranks agree on it.
#[derive(Clone, Copy)]
pub(super) struct RingSize {
    slot_count: usize,
    data_len: usize,
}

#[repr(C, align(4096))]
struct RingControl {
    consumed: SharedTail,
    flags: RingFlags,
    /// Guards the ring's writer's access to its reader's memory.
    write_fence: WriteFence,
}

impl RingSize {
    /// Rings shrink as the job grows, since a rank may have one for every peer. The largest exceeds
    /// a core's private cache: a line that has left the reader's cache is a seventh faster to
    /// rewrite.
    pub(super) fn for_job(size: usize) -> Self {
        let data_len = ((4 << 20) / size.next_power_of_two()).clamp(32 << 10, 1 << 20);
        Self { slot_count: (data_len / 512).min(512), data_len }
    }

    pub(super) fn max_payload(self) -> usize {
        (self.data_len / 4).min(128 << 10)
    }

    fn ring_len(self) -> usize {
        size_of::<RingControl>() + self.slot_count * size_of::<Slot>() + self.data_len
    }
}

/// One end of the two rings between a pair of ranks.
pub(super) struct Rings {
    pub(super) writer: Writer,
    pub(super) reader: Reader,
    outgoing: NonNull<RingControl>,
    incoming: NonNull<RingControl>,
    _mapping: Mapping,
}

// SAFETY: the pointers refer to atomics in `_mapping`, which moves with them.
unsafe impl Send for Rings {}

impl Rings {
    /// Creates the lower rank's end, and the file descriptor that the higher rank maps.
    pub(super) fn create(ring_size: RingSize, arena: &Arena) -> Result<(Self, OwnedFd)> {
        let segment = Segment::create(2 * ring_size.ring_len())?;
        segment.prefer_numa_node(arena.numa_node);
        // This would be half of a connection's cost, and small messages never use the data ring.
        if arena.needs_commit() {
            segment.commit(0, 2 * ring_size.ring_len())?;
        }
        let (file, mapping) = segment.into_parts();
        Ok((Self::from_mapping(mapping, ring_size, [0, 1]), file))
    }

    /// Maps the higher rank's end.
    pub(super) fn map_from_peer(file: &OwnedFd, ring_size: RingSize) -> Result<Self> {
        Ok(Self::from_mapping(map_exactly(file, 2 * ring_size.ring_len())?, ring_size, [1, 0]))
    }

    fn from_mapping(mapping: Mapping, ring_size: RingSize, ring_indices: [usize; 2]) -> Self {
        let base = NonNull::new(mapping.span().start()).expect("a mapping is never at zero");
        // SAFETY: the mapping holds two rings, each with a control block, slots and data, all
        // aligned.
        let [(outgoing_memory, outgoing), (incoming_memory, incoming)] =
            ring_indices.map(|index| unsafe {
                let control = base.add(index * ring_size.ring_len()).cast::<RingControl>();
                let slots = control.add(1).cast::<Slot>();
                let memory = RingMemory {
                    tail: NonNull::from(&control.as_ref().consumed),
                    slots: NonNull::slice_from_raw_parts(slots, ring_size.slot_count),
                    data: Span::new(
                        slots.add(ring_size.slot_count).as_ptr().cast(),
                        ring_size.data_len,
                    ),
                };
                (memory, control)
            });
        // SAFETY: the peer uses the opposite ends, and `mapping` is stored with these two.
        let (writer, reader) =
            unsafe { (Writer::new(outgoing_memory), Reader::new(incoming_memory)) };
        Self { writer, reader, outgoing, incoming, _mapping: mapping }
    }

    #[inline]
    pub(super) fn outgoing(&self) -> &RingFlags {
        // SAFETY: `outgoing` points into `_mapping`, which lives as long as `self`.
        unsafe { &self.outgoing.as_ref().flags }
    }

    pub(super) fn incoming(&self) -> &RingFlags {
        // SAFETY: `incoming` points into `_mapping`, which lives as long as `self`.
        unsafe { &self.incoming.as_ref().flags }
    }

    /// Guards this rank's writes to the peer's memory.
    pub(super) fn outgoing_fence(&self) -> &WriteFence {
        // SAFETY: `outgoing` points into `_mapping`, which lives as long as `self`.
        unsafe { &self.outgoing.as_ref().write_fence }
    }

    /// Guards the peer's writes to this rank's memory.
    pub(super) fn incoming_fence(&self) -> &WriteFence {
        // SAFETY: `incoming` points into `_mapping`, which lives as long as `self`.
        unsafe { &self.incoming.as_ref().write_fence }
    }
}
