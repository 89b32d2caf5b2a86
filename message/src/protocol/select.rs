//! The candidates for each transfer, as pure functions: [`list_send_protocols`] at the sender, and
//! [`list_rndv_schemes`] at the rank that gets the other end's rendezvous descriptor.
//!
//! The first entry of a list is the prior, which is used until an [estimator](super::estimator)
//! has found a faster one. The limits of lists with several entries are powers of two, so such a
//! list is the same throughout a size class.

use std::ops::Range;

use farside_core::{Arena, SourceBuffer};
use farside_transport::RouteCapabilities;

use crate::protocol::credit::CreditAccount;

/// Above this length, one copy through a mapping is usually faster than two copies through a ring.
const MAPPED_EAGER_LIMIT: usize = 8 << 10;
/// Up to these lengths, the frames of a rendezvous cost more than the copy that it saves: from
/// library memory, and from the heap, where it also needs a system call.
const ALWAYS_EAGER_LIBRARY_LEN: usize = 4 << 10;
const ALWAYS_EAGER_HEAP_LEN: usize = 16 << 10;
/// The longest message that is sent eagerly within a node, if that is measured to be faster.
const MAX_MEASURED_EAGER_LEN: usize = 128 << 10;
/// The eager limit of shared memory in a small job. Rings shrink as the job grows, but the receiver
/// still buffers a message of up to this length.
const LOCAL_BUFFERED_LIMIT: usize = 32 << 10;
/// Up to this length, a second CPU saves less time than the extra frames cost.
const MAX_UNSPLIT_LEN: usize = 8 << 10;
/// Up to these lengths, the ring is usually faster than cross-memory attach for data that is
/// rewritten and read. In two-way traffic each CPU makes two copies, so that length is lower.
const MAX_ONE_WAY_PIPELINE_PRIOR_LEN: usize = 512 << 10;
const MAX_TWO_WAY_PIPELINE_PRIOR_LEN: usize = 128 << 10;
const CACHE_LINE_LEN: usize = 64;

/// When a send completes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SendMode {
    /// When its buffer may be reused.
    Nonblocking,
    /// As `Nonblocking`, and the caller waits for that immediately.
    Blocking,
    /// When, in addition, a receive has matched it.
    Synchronous,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SendProtocol {
    /// One `EAGER` frame, which consumes credit.
    Eager,
    /// An eager message to the sending rank itself, which is matched without a frame.
    SelfCopy,
    /// One `EAGER_SYNC` frame, which saves a synchronous send one round trip.
    EagerSync,
    /// An `RTS` frame. If `is_bufferable`, the receiver may request the data before a match.
    Rendezvous { is_bufferable: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum BufferKind {
    /// Contiguous memory that peers cannot map.
    Heap,
    /// Contiguous library memory, which peers on this node can map.
    Library,
    Noncontiguous,
}

impl BufferKind {
    /// `data` is `None` if the buffer is noncontiguous.
    #[inline]
    pub(crate) fn classify(arena: &Arena, data: Option<SourceBuffer>) -> Self {
        match data {
            Some(data) if arena.contains(data.as_span()) => Self::Library,
            Some(_) => Self::Heap,
            None => Self::Noncontiguous,
        }
    }
}

/// The sender's view of the receiver.
#[derive(Clone, Copy)]
pub(crate) struct SendRoute<'a> {
    pub(crate) capabilities: &'a RouteCapabilities,
    pub(crate) credit: &'a CreditAccount,
    pub(crate) is_self: bool,
}

impl SendRoute<'_> {
    /// Whether `Eager` is the only candidate. This is the guard of the send fast path.
    #[inline]
    pub(crate) fn is_eager(
        self,
        len: usize,
        mode: SendMode,
        get_kind: impl Fn() -> BufferKind,
    ) -> bool {
        self.fits_eager(len)
            && !self.may_copy_directly(len, get_kind)
            && !self.is_self
            && mode != SendMode::Synchronous
    }

    #[inline]
    pub(crate) fn fits_eager(self, len: usize) -> bool {
        len <= self.capabilities.eager_limit && self.credit.covers(len)
    }

    /// Whether a rendezvous with a single copy could be faster than an eager message.
    #[inline]
    fn may_copy_directly(self, len: usize, get_kind: impl Fn() -> BufferKind) -> bool {
        len > ALWAYS_EAGER_LIBRARY_LEN
            && self.capabilities.has_shared_memory
            && match get_kind() {
                BufferKind::Library => true,
                BufferKind::Heap => len > ALWAYS_EAGER_HEAP_LEN,
                BufferKind::Noncontiguous => false,
            }
    }

    /// Whether either protocol could be the faster one for a message of `len` bytes.
    fn is_eager_measured(self, len: usize, kind: BufferKind) -> bool {
        let RouteCapabilities { max_payload, eager_limit, has_shared_memory, rdma, .. } =
            *self.capabilities;
        if has_shared_memory {
            len <= max_payload.min(MAX_MEASURED_EAGER_LEN).max(eager_limit)
                && self.may_copy_directly(len, || kind)
        } else {
            // A rendezvous costs a round trip, and saves a copy only if the receive is posted late.
            rdma.is_none() && len <= max_payload && kind != BufferKind::Noncontiguous
        }
    }

    /// Whether a standard send of `len` bytes completes without a matching receive,
    /// provided that the receiver has capacity for it.
    pub(crate) fn is_bufferable(self, len: usize) -> bool {
        len <= self.capabilities.eager_limit
            || (self.capabilities.has_shared_memory && !self.is_self && len <= LOCAL_BUFFERED_LIMIT)
    }
}

/// Lists the ways to send `len` bytes. `EAGER_SYNC` needs no credit, but is used only while less
/// than `sync_limit` is unreceived.
#[inline]
pub(crate) fn list_send_protocols(
    route: SendRoute,
    len: usize,
    mode: SendMode,
    kind: BufferKind,
    sync_limit: usize,
) -> &'static [SendProtocol] {
    use SendProtocol::{Eager, EagerSync, Rendezvous, SelfCopy};
    const BUFFERABLE: SendProtocol = Rendezvous { is_bufferable: true };
    const UNBUFFERABLE: SendProtocol = Rendezvous { is_bufferable: false };

    if route.is_eager(len, mode, || kind) {
        return &[Eager];
    }
    if mode == SendMode::Synchronous {
        let is_eager_sync = !route.is_self
            && len <= route.capabilities.eager_limit.min(MAPPED_EAGER_LIMIT)
            && route.credit.unreceived_cost() < sync_limit
            && kind != BufferKind::Noncontiguous;
        return if is_eager_sync { &[EagerSync] } else { &[UNBUFFERABLE] };
    }
    let is_bufferable = route.is_bufferable(len);
    // A rank that is blocked in a send cannot post the receive, so a rendezvous would deadlock.
    if route.is_self && (mode == SendMode::Blocking || (is_bufferable && route.fits_eager(len))) {
        return &[SelfCopy];
    }
    let may_be_eager =
        !route.is_self && route.credit.covers(len) && route.is_eager_measured(len, kind);
    match (is_bufferable, may_be_eager) {
        (true, true) if kind == BufferKind::Library && len > MAPPED_EAGER_LIMIT => {
            &[BUFFERABLE, Eager]
        }
        (true, true) => &[Eager, BUFFERABLE],
        (true, false) => &[BUFFERABLE],
        (false, true) => &[UNBUFFERABLE, Eager],
        (false, false) => &[UNBUFFERABLE],
    }
}

/// Which rank transfers the bytes of a rendezvous.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RndvScheme {
    /// This rank, by RDMA, a mapping or cross-memory attach.
    LocalCopy,
    /// The peer, by a mapping or cross-memory attach.
    PeerCopy,
    /// Each rank copies one half, by a mapping or cross-memory attach.
    SplitCopy,
    /// The source sends `DATA` frames.
    Pipeline,
}

/// How this rank can access the peer's buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum PeerAccess {
    /// The peer's descriptor has no rkey.
    None,
    Rdma,
    /// The peer is on this node, and its buffer is library memory.
    Mapped,
    /// The peer is on this node, and its buffer is heap memory.
    CrossMemoryAttach,
}

/// What the cost of a rendezvous scheme depends on, besides the peer and the length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RndvConditions {
    pub(crate) peer_access: PeerAccess,
    /// The kind of this rank's buffer.
    pub(crate) local_kind: BufferKind,
    pub(crate) is_destination: bool,
    /// Whether this rank has also initiated a rendezvous, so that each CPU has a copy of its own.
    pub(crate) is_two_way: bool,
    /// Whether it is a [reducing receive](super::reducing_recv).
    pub(crate) is_reducing: bool,
}

/// Lists the ways to transfer `len` bytes, if the peer is polling.
pub(crate) fn list_rndv_schemes(conditions: RndvConditions, len: usize) -> &'static [RndvScheme] {
    use BufferKind::{Heap, Library, Noncontiguous};
    use PeerAccess::{CrossMemoryAttach, Mapped, Rdma};
    use RndvScheme::{LocalCopy, PeerCopy, Pipeline, SplitCopy};

    let RndvConditions { peer_access, local_kind, is_two_way, is_reducing, .. } = conditions;
    let is_small = len <= MAX_UNSPLIT_LEN;
    match (peer_access, local_kind) {
        (PeerAccess::None, _) | (CrossMemoryAttach, Noncontiguous) => &[Pipeline],
        (Rdma, _) | (Mapped, Noncontiguous) => &[LocalCopy],
        (Mapped, _) if is_small || is_reducing => &[LocalCopy],
        (Mapped, Library) if is_two_way => &[LocalCopy, SplitCopy],
        (Mapped, Library) => &[SplitCopy, LocalCopy],
        (Mapped, Heap) => &[LocalCopy, SplitCopy],
        (CrossMemoryAttach, Library) if is_small => &[PeerCopy],
        (CrossMemoryAttach, Library) => &[PeerCopy, SplitCopy],
        (CrossMemoryAttach, Heap) if is_small => &[Pipeline],
        (CrossMemoryAttach, Heap) if is_two_way && len <= MAX_TWO_WAY_PIPELINE_PRIOR_LEN => {
            &[Pipeline, LocalCopy, PeerCopy]
        }
        (CrossMemoryAttach, Heap) if is_two_way => &[LocalCopy, Pipeline, PeerCopy],
        (CrossMemoryAttach, Heap) if len <= MAX_ONE_WAY_PIPELINE_PRIOR_LEN => {
            &[Pipeline, SplitCopy, LocalCopy, PeerCopy]
        }
        (CrossMemoryAttach, Heap) => &[SplitCopy, Pipeline, LocalCopy, PeerCopy],
    }
}

/// The two parts of a transfer. Together they cover it exactly once.
#[derive(Debug, PartialEq)]
pub(crate) struct RndvRanges {
    pub(crate) local: Range<usize>,
    pub(crate) peer: Range<usize>,
}

impl RndvScheme {
    /// Divides a transfer of `len` bytes, of which this rank may be the destination.
    pub(crate) fn divide(
        self,
        len: usize,
        is_destination: bool,
        is_lower_rank: bool,
    ) -> RndvRanges {
        let half = (len / 2).next_multiple_of(CACHE_LINE_LEN).min(len);
        let (local, peer) = match self {
            Self::PeerCopy => (len..len, 0..len),
            Self::Pipeline if is_destination => (len..len, 0..len),
            Self::LocalCopy | Self::Pipeline => (0..len, 0..0),
            // A rank copies the same half in both directions, so that half stays in its cache.
            Self::SplitCopy if is_lower_rank => (0..half, half..len),
            Self::SplitCopy => (half..len, 0..half),
        };
        RndvRanges { local, peer }
    }
}

#[cfg(test)]
mod tests {
    use BufferKind::*;
    use SendMode::*;
    use SendProtocol::*;

    use super::*;
    use crate::protocol::credit::FlowControl;

    const EAGER_LIMIT: usize = 16 << 10;
    const SYNC_LIMIT: usize = 1 << 20;
    const BUFFERABLE: SendProtocol = Rendezvous { is_bufferable: true };
    const UNBUFFERABLE: SendProtocol = Rendezvous { is_bufferable: false };

    struct Receiver {
        capabilities: RouteCapabilities,
        credit: CreditAccount,
        is_self: bool,
    }

    impl Receiver {
        fn new(has_shared_memory: bool, is_self: bool) -> Self {
            let capabilities = RouteCapabilities {
                name: "test",
                max_payload: MAX_MEASURED_EAGER_LEN,
                eager_limit: EAGER_LIMIT,
                has_shared_memory,
                rdma: None,
            };
            Self { capabilities, credit: FlowControl::new(64 << 20, 2).create_account(), is_self }
        }

        /// Returns the prior.
        fn select(&self, len: usize, mode: SendMode, kind: BufferKind) -> SendProtocol {
            self.list(len, mode, kind)[0]
        }

        fn list(&self, len: usize, mode: SendMode, kind: BufferKind) -> &[SendProtocol] {
            let Self { capabilities, credit, is_self } = self;
            let route = SendRoute { capabilities, credit, is_self: *is_self };
            list_send_protocols(route, len, mode, kind, SYNC_LIMIT)
        }
    }

    #[test]
    fn standard_send_is_eager_up_to_the_eager_limit() {
        let receiver = Receiver::new(false, false);
        for kind in [Heap, Library, Noncontiguous] {
            assert_eq!(receiver.select(EAGER_LIMIT, Blocking, kind), Eager);
            assert_eq!(receiver.select(EAGER_LIMIT + 1, Nonblocking, kind), UNBUFFERABLE);
        }
    }

    #[test]
    fn send_without_credit_is_a_bufferable_rendezvous() {
        let mut receiver = Receiver::new(false, false);
        receiver.credit.take_unused(usize::MAX);
        assert_eq!(receiver.select(0, Blocking, Heap), BUFFERABLE);
    }

    #[test]
    fn shared_memory_maps_large_library_buffers_and_buffers_medium_messages() {
        let receiver = Receiver::new(true, false);
        assert_eq!(receiver.select(MAPPED_EAGER_LIMIT, Blocking, Library), Eager);
        assert_eq!(receiver.select(MAPPED_EAGER_LIMIT + 1, Blocking, Library), BUFFERABLE);
        assert_eq!(receiver.select(MAPPED_EAGER_LIMIT + 1, Blocking, Heap), Eager);
        assert_eq!(receiver.select(LOCAL_BUFFERED_LIMIT + 1, Blocking, Heap), UNBUFFERABLE);
        let mut receiver = receiver;
        receiver.capabilities.max_payload = EAGER_LIMIT;
        assert_eq!(receiver.list(LOCAL_BUFFERED_LIMIT, Blocking, Heap), [BUFFERABLE]);
    }

    #[test]
    fn every_candidate_within_the_eager_limit_completes_without_a_receive() {
        let receiver = Receiver::new(true, false);
        assert_eq!(receiver.list(ALWAYS_EAGER_LIBRARY_LEN, Blocking, Library), [Eager]);
        assert_eq!(receiver.list(MAPPED_EAGER_LIMIT, Blocking, Library), [Eager, BUFFERABLE]);
        assert_eq!(receiver.list(ALWAYS_EAGER_HEAP_LEN, Blocking, Heap), [Eager]);
        assert_eq!(receiver.list(LOCAL_BUFFERED_LIMIT, Blocking, Heap), [Eager, BUFFERABLE]);
        assert_eq!(receiver.list(LOCAL_BUFFERED_LIMIT, Blocking, Library), [BUFFERABLE, Eager]);
    }

    #[test]
    fn eager_is_a_candidate_beyond_the_eager_limit_only_with_credit_and_in_one_frame() {
        const LEN: usize = MAX_MEASURED_EAGER_LEN;
        let mut receiver = Receiver::new(true, false);
        assert_eq!(receiver.list(LEN, Blocking, Heap), [UNBUFFERABLE, Eager]);
        assert_eq!(receiver.list(LEN + 1, Blocking, Heap), [UNBUFFERABLE]);
        assert_eq!(receiver.list(LEN, Synchronous, Heap), [UNBUFFERABLE]);
        assert_eq!(Receiver::new(false, false).list(LEN, Blocking, Heap), [UNBUFFERABLE, Eager]);
        assert_eq!(Receiver::new(false, false).list(LEN + 1, Blocking, Heap), [UNBUFFERABLE]);
        receiver.credit.take_unused(usize::MAX);
        assert_eq!(receiver.list(LEN, Blocking, Heap), [UNBUFFERABLE]);
    }

    #[test]
    fn synchronous_send_carries_its_data_only_if_small_contiguous_and_within_the_limit() {
        let mut receiver = Receiver::new(true, false);
        assert_eq!(receiver.select(MAPPED_EAGER_LIMIT, Synchronous, Heap), EagerSync);
        assert_eq!(receiver.select(MAPPED_EAGER_LIMIT + 1, Synchronous, Heap), UNBUFFERABLE);
        assert_eq!(receiver.select(8, Synchronous, Noncontiguous), UNBUFFERABLE);
        receiver.credit.add_unreceived_cost(SYNC_LIMIT);
        assert_eq!(receiver.select(8, Synchronous, Heap), UNBUFFERABLE);
    }

    #[test]
    fn blocking_send_to_self_is_copied_at_any_length() {
        let receiver = Receiver::new(true, true);
        assert_eq!(receiver.select(1 << 30, Blocking, Library), SelfCopy);
        assert_eq!(receiver.select(EAGER_LIMIT, Nonblocking, Heap), SelfCopy);
        assert_eq!(receiver.select(EAGER_LIMIT + 1, Nonblocking, Heap), UNBUFFERABLE);
        assert_eq!(receiver.select(0, Synchronous, Heap), UNBUFFERABLE);
    }

    #[test]
    fn rendezvous_candidates_are_possible_with_both_buffers() {
        use RndvScheme::*;
        let list = |peer_access, local_kind, is_two_way| {
            let conditions = RndvConditions {
                peer_access,
                local_kind,
                is_destination: true,
                is_two_way,
                is_reducing: false,
            };
            list_rndv_schemes(conditions, 1 << 20)
        };
        for is_two_way in [false, true] {
            for kind in [Heap, Library, Noncontiguous] {
                assert_eq!(list(PeerAccess::None, kind, is_two_way), [Pipeline]);
                assert_eq!(list(PeerAccess::Rdma, kind, is_two_way), [LocalCopy]);
            }
            assert_eq!(list(PeerAccess::Mapped, Noncontiguous, is_two_way), [LocalCopy]);
            assert_eq!(list(PeerAccess::CrossMemoryAttach, Noncontiguous, is_two_way), [Pipeline]);
            assert!(list(PeerAccess::CrossMemoryAttach, Heap, is_two_way).contains(&Pipeline));
        }
        let priors =
            [false, true].map(|is_two_way| list(PeerAccess::Mapped, Library, is_two_way)[0]);
        assert_eq!(priors, [SplitCopy, LocalCopy]);
    }

    #[test]
    fn split_copy_gives_each_rank_the_same_aligned_half_in_both_directions() {
        for is_destination in [false, true] {
            let divide = |is_lower| RndvScheme::SplitCopy.divide(10_000, is_destination, is_lower);
            assert_eq!(divide(true), RndvRanges { local: 0..5056, peer: 5056..10_000 });
            assert_eq!(divide(false), RndvRanges { local: 5056..10_000, peer: 0..5056 });
        }
    }

    #[test]
    fn pipeline_assigns_all_bytes_to_the_source() {
        assert_eq!(RndvScheme::Pipeline.divide(9, false, true).local, 0..9);
        assert_eq!(RndvScheme::Pipeline.divide(9, true, true).peer, 0..9);
    }
}
