//! Communicators. An intercommunicator is one `farside::Communicator` over both groups, in
//! sequence.

use std::cell::Cell;
use std::ops::{Deref, Range};
use std::sync::{Arc, OnceLock};

use farside::{Source, Tag};

use crate::abi::*;
use crate::attribute::{self, Attributes};
use crate::buffered::AttachedBuffer;
use crate::environment::{try_get_library, try_get_world};
use crate::error::MpiError;
use crate::group::Members;
use crate::handler::{ErrorOwner, Handler};
use crate::info::Entries;
use crate::intercommunicator;
use crate::object::{HasMetadata, ObjectMetadata};
use crate::request::{self, Operation};

pub(crate) struct Communicator {
    pub(crate) inner: InnerCommunicator,
    /// The ranks of `inner` that form the local group. It equals `remote` in an intracommunicator.
    pub(crate) local: Range<usize>,
    pub(crate) remote: Range<usize>,
    pub(crate) buffer: AttachedBuffer,
    metadata: ObjectMetadata,
    hints: OnceLock<Entries>,
}

pub(crate) enum InnerCommunicator {
    World(&'static farside::Communicator),
    Owned(farside::Communicator),
    /// From `MPI_Comm_idup`. The application must not use it before that request completes.
    Pending(OnceLock<farside::Communicator>),
}

handle!(Comm: Communicator, COMM_NULL, ERR_COMM, |comm| match comm {
    COMM_WORLD => try_get_library().map(|library| &library.comm_world),
    COMM_SELF => try_get_library().map(|library| &library.comm_self),
    _ => None,
});

impl Comm {
    /// The inner communicator of an intracommunicator. The `try_` methods are for fast paths: they
    /// return `None` for anything else, and construct no error.
    #[inline(always)]
    pub(crate) fn try_intra<'call>(self) -> Option<&'call farside::Communicator> {
        if self == COMM_WORLD {
            return try_get_world();
        }
        self.try_get().filter(|comm| !comm.is_inter()).map(|comm| &*comm.inner)
    }

    #[inline(always)]
    pub(crate) fn try_resolve_peer<'call>(
        self,
        rank: Int,
        tag: Int,
    ) -> Option<(&'call farside::Communicator, usize, u32)> {
        let inner = self.try_intra()?;
        ((rank as usize) < inner.size() && tag >= 0).then_some((inner, rank as usize, tag as u32))
    }

    #[inline(always)]
    pub(crate) fn try_resolve_source<'call>(
        self,
        rank: Int,
        tag: Int,
    ) -> Option<(&'call farside::Communicator, Source, Tag)> {
        let inner = self.try_intra()?;
        Some((inner, decode_source(rank, 0, inner.size())?, decode_tag(tag)?))
    }
}

impl HasMetadata for Comm {
    fn metadata<'call>(self) -> Result<&'call ObjectMetadata> {
        Ok(&self.get()?.metadata)
    }
}

impl Deref for InnerCommunicator {
    type Target = farside::Communicator;

    #[inline]
    fn deref(&self) -> &Self::Target {
        match self {
            Self::World(inner) => inner,
            Self::Owned(inner) => inner,
            Self::Pending(inner) => {
                inner.get().expect("the request of MPI_Comm_idup must complete first")
            }
        }
    }
}

/// Decodes the source of a receive, among the `size` ranks from `first_rank`. `None` if it is
/// invalid.
#[inline]
fn decode_source(rank: Int, first_rank: usize, size: usize) -> Option<Source> {
    match rank as usize {
        rank if rank < size => Some(Source::Rank(first_rank + rank)),
        _ => (rank == ANY_SOURCE).then_some(Source::Any),
    }
}

/// Decodes the tag of a receive. `None` if it is invalid.
#[inline]
fn decode_tag(tag: Int) -> Option<Tag> {
    if tag >= 0 { Some(Tag::Exactly(tag as u32)) } else { (tag == ANY_TAG).then_some(Tag::Any) }
}

#[inline]
pub(crate) fn check_rank(rank: Int, size: usize, class: Int) -> Result<usize> {
    match rank as usize {
        rank if rank < size => Ok(rank),
        _ => Err(invalid_rank_error(rank, size, class)),
    }
}

#[cold]
fn invalid_rank_error(rank: Int, size: usize, class: Int) -> MpiError {
    mpi_error(class, format_args!("rank {rank} is out of range for a group of size {size}"))
}

impl Communicator {
    pub(crate) fn new(inner: InnerCommunicator, local: Range<usize>, remote: Range<usize>) -> Self {
        if !matches!(inner, InnerCommunicator::Pending(_)) {
            inner.separate_nonblocking_collectives();
        }
        Self {
            inner,
            local,
            remote,
            buffer: AttachedBuffer::default(),
            metadata: ObjectMetadata::default(),
            hints: OnceLock::new(),
        }
    }

    pub(crate) fn new_intra(inner: farside::Communicator) -> Self {
        let all = 0..inner.size();
        Self::new(InnerCommunicator::Owned(inner), all.clone(), all)
    }

    pub(crate) fn new_predefined(inner: InnerCommunicator, name: &str) -> Self {
        let all = 0..inner.size();
        Self { metadata: ObjectMetadata::with_name(name), ..Self::new(inner, all.clone(), all) }
    }

    #[inline]
    pub(crate) fn is_inter(&self) -> bool {
        self.local != self.remote
    }

    pub(crate) fn rank(&self) -> usize {
        self.inner.rank() - self.local.start
    }

    /// Converts a `rank` of the remote group to a rank of `inner`, or fails with `class`.
    #[inline]
    pub(crate) fn resolve_rank(&self, rank: Int, class: Int) -> Result<usize> {
        Ok(self.remote.start + check_rank(rank, self.remote.end - self.remote.start, class)?)
    }

    /// `None` for `MPI_PROC_NULL`.
    #[inline]
    pub(crate) fn resolve_destination(&self, rank: Int, tag: Int) -> Result<Option<(usize, u32)>> {
        let tag = tag.to_usize(ERR_TAG)? as u32;
        if rank == PROC_NULL {
            Ok(None)
        } else {
            Ok(Some((self.resolve_rank(rank, ERR_RANK)?, tag)))
        }
    }

    #[inline]
    pub(crate) fn resolve_source(&self, rank: Int, tag: Int) -> Result<Option<(Source, Tag)>> {
        let tag = decode_tag(tag).ok_or_else(move || negative_value_error(ERR_TAG, tag.into()))?;
        if rank == PROC_NULL {
            return Ok(None);
        }
        let size = self.remote.len();
        match decode_source(rank, self.remote.start, size) {
            Some(source) => Ok(Some((source, tag))),
            None => Err(invalid_rank_error(rank, size, ERR_RANK)),
        }
    }

    pub(crate) fn list_members(&self, ranks: &Range<usize>) -> Result<Members> {
        Members::from_world_ranks(ranks.clone().map(|rank| self.inner.job_rank(rank)))
    }

    pub(crate) fn hints(&self) -> &Entries {
        let assertions = [
            "mpi_assert_no_any_tag",
            "mpi_assert_no_any_source",
            "mpi_assert_exact_length",
            "mpi_assert_allow_overtaking",
        ];
        self.hints.get_or_init(|| Entries::from_pairs(&assertions.map(|key| (key, "false"))))
    }

    pub(crate) fn require_intra(&self) -> Result<&farside::Communicator> {
        if self.is_inter() {
            Err(mpi_error(ERR_COMM, "the call needs an intracommunicator"))
        } else {
            Ok(&self.inner)
        }
    }

    pub(crate) fn require_inter(&self) -> Result<&Self> {
        self.is_inter()
            .then_some(self)
            .ok_or_else(|| mpi_error(ERR_COMM, "the call needs an intercommunicator"))
    }

    fn duplicate(
        &self,
        inner: InnerCommunicator,
        attributes: Attributes,
        info: Info,
    ) -> Result<Self> {
        let mut copy = Self::new(inner, self.local.clone(), self.remote.clone());
        copy.metadata.attributes = attributes;
        (info != INFO_NULL).then(|| copy.hints().update(info)).transpose().map(|_| copy)
    }
}

/// Writes a handle for `child`, or `MPI_COMM_NULL`. The child inherits the parent's error handler.
pub(crate) fn publish_communicator(
    parent: Comm,
    child: Option<impl Into<Arc<Communicator>>>,
    result: Out<Comm>,
) -> Result<()> {
    let child = child.map(Comm::new).inspect(|child| Handler::get(parent.0).set_on(child.0));
    result.write(child.unwrap_or(COMM_NULL))
}

fn dup(comm: Comm, info: Info, result: Out<Comm>) -> Result<()> {
    let (parent, inner) = (comm.get()?, comm.get()?.inner.dup()?);
    result.write(COMM_NULL)?;
    publish_communicator(
        comm,
        Some(parent.duplicate(
            InnerCommunicator::Owned(inner),
            attribute::copy_all(comm)?,
            info,
        )?),
        result,
    )
}

fn idup(comm: Comm, info: Info, result: Out<Comm>, request: Out<Request>) -> Result<()> {
    let child = Arc::new(comm.get()?.duplicate(
        InnerCommunicator::Pending(OnceLock::new()),
        attribute::copy_all(comm)?,
        info,
    )?);
    publish_communicator(comm, Some(Arc::clone(&child)), result)?;
    let set_inner = move |inner| {
        if let InnerCommunicator::Pending(cell) = &child.inner {
            cell.get_or_init(|| inner).separate_nonblocking_collectives();
        }
        Ok(())
    };
    request::publish_request(comm.0, Operation::then(comm.get()?.inner.idup(), set_inner), request)
}

/// `color` may be `MPI_UNDEFINED`.
fn split(parent: &Communicator, color: Int, key: Int) -> Result<Option<Communicator>> {
    let color = (color != UNDEFINED)
        .then(|| color.to_usize(ERR_ARG))
        .transpose()?
        .map(|color| color as u32);
    match parent.is_inter() {
        true => intercommunicator::split(parent, color, key),
        false => Ok(parent.inner.split(color, key.into())?.map(Communicator::new_intra)),
    }
}

fn free(variable: Out<Comm>, owner: &Cell<usize>, is_blocking: bool) -> Result<()> {
    owner.set(variable.read()?.owner());
    Comm::free_with(variable, |comm| {
        attribute::delete_all(comm)?;
        let communicator = comm.get()?;
        communicator.buffer.flush_before_free()?;
        if is_blocking {
            communicator.inner.barrier()?;
        }
        Handler::retire(comm.0);
        Ok(())
    })
}

fn list_remote_members(comm: Comm) -> Result<Members> {
    let comm = comm.get()?.require_inter()?;
    comm.list_members(&comm.remote)
}

calls! {
    fn Comm_rank(comm: Comm, rank: Out<Int>) [comm] { rank.write(comm.get()?.rank() as Int)? }
    fn Comm_size(comm: Comm, size: Out<Int>) [comm] { size.write(comm.get()?.local.len() as Int)? }
    fn Comm_group(comm: Comm, group: Out<Group>) [comm] { group.write(comm.get()?.list_members(&comm.get()?.local)?.into_handle())? }
    fn Comm_remote_group(comm: Comm, group: Out<Group>) [comm] { group.write(list_remote_members(comm)?.into_handle())? }
    fn Comm_remote_size(comm: Comm, size: Out<Int>) [comm] { size.write(list_remote_members(comm)?.0.len() as Int)? }
    fn Comm_test_inter(comm: Comm, flag: Out<Int>) [comm] { flag.write_flag(comm.get()?.is_inter())? }
    fn Comm_compare(comm: Comm, other: Comm, result: Out<Int>) [comm] {
        let (first, second) = (comm.get()?, other.get()?);
        let compare = |first_ranks, second_ranks| Ok(first.list_members(first_ranks)?.compare(&second.list_members(second_ranks)?));
        let comparison: Result<Int> = compare(&first.local, &second.local).and_then(|local| Ok(local.max(compare(&first.remote, &second.remote)?)));
        result.write(if comm == other { IDENT } else { comparison?.max(CONGRUENT) })?
    }
    fn Comm_dup(comm: Comm, result: Out<Comm>) [comm] { dup(comm, INFO_NULL, result)? }
    fn Comm_dup_with_info(comm: Comm, info: Info, result: Out<Comm>) [comm] { dup(comm, info, result)? }
    fn Comm_idup(comm: Comm, result: Out<Comm>, request: Out<Request>) [comm] { idup(comm, INFO_NULL, result, request)? }
    fn Comm_idup_with_info(comm: Comm, info: Info, result: Out<Comm>, request: Out<Request>) [comm] { idup(comm, info, result, request)? }
    fn Comm_split(comm: Comm, color: Int, key: Int, result: Out<Comm>) [comm] { publish_communicator(comm, split(comm.get()?, color, key)?, result)? }
    fn Comm_split_type(comm: Comm, kind: Int, key: Int, info: Info, result: Out<Comm>) [comm] {
        let resource = info.get_hint(b"mpi_hw_resource_type")?;
        let is_shared = kind == COMM_TYPE_SHARED || kind != UNDEFINED && resource.is_some_and(|value| value == b"mpi_shared_memory");
        let first = comm.get()?.inner.split_shared()?.job_rank(0)? as Int;
        publish_communicator(comm, split(comm.get()?, if is_shared { first } else { UNDEFINED }, key)?, result)?
    }
    fn Comm_create(comm: Comm, group: Group, result: Out<Comm>) [comm] {
        let (parent, members) = (comm.get()?, group.get()?);
        let ranks = members.translate_to(&parent.list_members(&parent.local)?)?;
        let index = ranks.iter().position(|&rank| rank == parent.rank());
        // Disjoint groups have different first members.
        let color = index.map_or(UNDEFINED, |_| if parent.is_inter() { 0 } else { ranks[0] as Int });
        publish_communicator(comm, split(parent, color, index.unwrap_or(0) as Int)?, result)?
    }
    fn Comm_create_group(comm: Comm, group: Group, tag: Int, result: Out<Comm>) [comm] {
        let (parent, all, tag) = (comm.get()?, comm.get()?.require_intra()?, tag.to_usize(ERR_TAG)? as u32);
        let ranks = group.get()?.translate_to(&parent.list_members(&parent.local)?)?;
        publish_communicator(comm, ranks.contains(&all.rank()).then(|| all.subset(&ranks, tag)).transpose()?.map(Communicator::new_intra), result)?
    }
    plain fn Comm_free(comm: Out<Comm>) [Int] { request::call_with_owner("MPI_Comm_free", |owner| free(comm, owner, false)) }
    plain fn Comm_disconnect(comm: Out<Comm>) [Int] { request::call_with_owner("MPI_Comm_disconnect", |owner| free(comm, owner, true)) }
    fn Comm_get_parent(parent: Out<Comm>) [] { parent.write(COMM_NULL)? }
    fn Topo_test(comm: Comm, kind: Out<Int>) [comm] { comm.get().and(kind.write(UNDEFINED))? }
    extension fn Comm_get_failed(comm: Comm, group: Out<Group>) [comm] {
        let inner = &comm.get()?.inner;
        group.write(Members::from_world_ranks(inner.failed().into_iter().map(|rank| inner.job_rank(rank)))?.into_handle())?
    }
    extension fn Comm_shrink(comm: Comm, result: Out<Comm>) [comm] {
        publish_communicator(comm, Some(Communicator::new_intra(comm.get()?.require_intra()?.shrink()?)), result)?
    }
}
