//! Collectives on predefined scalar types and an intracommunicator, which need no plan. Each
//! function is a guard that returns `None` for any other case, followed by the step that the plan
//! would run, so ranks may take different paths.

use farside::raw::{CollectiveKind, CollectiveSignature};
use farside::{Communicator, Segments, Span};
use smallvec::SmallVec;

use super::buffers::{BlockArgs, BufferArgs};
use super::form::{self, Bytes, Form, Lens, ResultScope, TransferKind};
use crate::abi::*;
use crate::operation::PredefinedReducer;

type FastResult<F> = Option<Result<<F as Form>::Started>>;

/// Buffers by rank.
type PeerSpans = SmallVec<(usize, Segments), 8>;

#[inline(always)]
fn check_root(communicator: &Communicator, root: Int) -> Option<usize> {
    Some(root as usize).filter(|&root| root < communicator.size())
}

#[inline(always)]
pub(super) fn barrier<F: Form>(communicator: &Communicator) -> FastResult<F> {
    Some(form::barrier::<F>(communicator))
}

#[inline(always)]
pub(super) fn broadcast<F: Form>(
    communicator: &Communicator,
    data: BufferArgs,
    root: Int,
) -> FastResult<F> {
    let (data, root) = (data.try_locate_blocks(1)?, check_root(communicator, root)?);
    Some(form::broadcast::<F>(communicator, data, root))
}

#[inline(always)]
pub(super) fn gather<F: Form>(
    communicator: &Communicator,
    local: BufferArgs,
    all: BufferArgs,
    root: Int,
) -> FastResult<F> {
    let root = check_root(communicator, root)?;
    let buffers = [local.try_locate_blocks(1)?, locate_root_buffer(communicator, all, root)?];
    Some(form::transfer::<F>(communicator, &TransferKind::Gather(root), buffers))
}

#[inline(always)]
pub(super) fn scatter<F: Form>(
    communicator: &Communicator,
    all: BufferArgs,
    local: BufferArgs,
    root: Int,
) -> FastResult<F> {
    let root = check_root(communicator, root)?;
    let buffers = [locate_root_buffer(communicator, all, root)?, local.try_locate_blocks(1)?];
    Some(form::transfer::<F>(communicator, &TransferKind::Scatter(root), buffers))
}

#[inline(always)]
fn locate_root_buffer(communicator: &Communicator, all: BufferArgs, root: usize) -> Option<Bytes> {
    if communicator.rank() == root {
        all.try_locate_blocks(communicator.size())
    } else {
        Some(Bytes::EMPTY)
    }
}

/// `MPI_Gatherv` or `MPI_Scatterv`, according to `kind`.
#[inline(always)]
pub(super) fn exchange_with_root<F: Form>(
    communicator: &Communicator,
    kind: CollectiveKind,
    local: BufferArgs,
    blocks: BlockArgs<impl Number, impl Number>,
    root: Int,
) -> FastResult<F> {
    let (root, mut all) = (check_root(communicator, root)?, PeerSpans::new());
    let local = [(root, local.try_locate_blocks(1)?.span().into())];
    if communicator.rank() == root {
        for rank in 0..communicator.size() {
            all.push((rank, blocks.try_locate_block(rank)?.into()));
        }
    }
    let buffers =
        if kind == CollectiveKind::Gatherv { [&local[..], &all] } else { [&all[..], &local] };
    let signature = CollectiveSignature::new(kind).with_root(root);
    // SAFETY: all buffers are the application's.
    Some(unsafe { form::exchange::<F>(communicator, signature, buffers) })
}

#[inline(always)]
pub(super) fn allgather<F: Form>(
    communicator: &Communicator,
    local: BufferArgs,
    all: BufferArgs,
) -> FastResult<F> {
    let all = all.try_locate_blocks(communicator.size())?;
    if local.is_in_place() {
        return Some(form::allgather_in_place::<F>(communicator, all, None));
    }
    let buffers = [local.try_locate_blocks(1)?, all];
    Some(form::transfer::<F>(communicator, &TransferKind::Allgather, buffers))
}

/// Applies only if the blocks are adjacent and in rank order.
#[inline(always)]
pub(super) fn allgatherv<F: Form>(
    communicator: &Communicator,
    local: BufferArgs,
    blocks: BlockArgs<impl Number, impl Number>,
) -> FastResult<F> {
    let (mut all, mut lens) = (Span::EMPTY, Lens::new());
    for rank in 0..communicator.size() {
        let block = blocks.try_locate_block(rank)?;
        if all.is_empty() {
            all = block;
        } else if block.is_empty() || block.start() == all.start().wrapping_add(all.len()) {
            all = Span::new(all.start(), all.len() + block.len());
        } else {
            return None;
        }
        lens.push(block.len());
    }
    // SAFETY: `all` consists of the application's blocks, none of which is at a null pointer.
    let all = unsafe { Bytes::new(all) };
    if local.is_in_place() {
        return Some(form::allgather_in_place::<F>(communicator, all, Some(&lens)));
    }
    let buffers = [local.try_locate_blocks(1)?, all];
    Some(form::transfer::<F>(communicator, &TransferKind::Allgatherv(lens), buffers))
}

#[inline(always)]
pub(super) fn alltoall<F: Form>(
    communicator: &Communicator,
    data: BufferArgs,
    buffer: BufferArgs,
) -> FastResult<F> {
    let size = communicator.size();
    let buffers = [data.try_locate_blocks(size)?, buffer.try_locate_blocks(size)?];
    Some(form::transfer::<F>(communicator, &TransferKind::Alltoall, buffers))
}

/// `MPI_Alltoallv` and `MPI_Alltoallw`.
#[inline(always)]
pub(super) fn alltoallv<F: Form>(
    communicator: &Communicator,
    sent: BlockArgs<impl Number, impl Number>,
    received: BlockArgs<impl Number, impl Number>,
) -> FastResult<F> {
    let (mut sends, mut receives) = (PeerSpans::new(), PeerSpans::new());
    let (rank, size) = (communicator.rank(), communicator.size());
    // Each rank starts with a different peer, which avoids incast.
    for peer in (rank..rank + size).map(|peer| peer.checked_sub(size).unwrap_or(peer)) {
        let (data, buffer) = (sent.try_locate_block(peer)?, received.try_locate_block(peer)?);
        if !data.is_empty() {
            sends.push((peer, data.into()));
        }
        if !buffer.is_empty() {
            receives.push((peer, buffer.into()));
        }
    }
    let signature = CollectiveSignature::new(CollectiveKind::Alltoallv);
    // SAFETY: all buffers are the application's.
    Some(unsafe { form::exchange::<F>(communicator, signature, [&sends, &receives]) })
}

/// `result` is the address of the receive buffer.
#[inline(always)]
pub(super) fn reduce<F: Form>(
    communicator: &Communicator,
    data: BufferArgs,
    result: usize,
    op: Op,
    scope: ResultScope,
) -> FastResult<F> {
    let reducer = PredefinedReducer::try_new(op, data.2)?;
    if matches!(scope, ResultScope::Root(root) if root >= communicator.size()) {
        return None;
    }
    let has_result = scope.includes(communicator.rank());
    let output =
        if has_result { BufferArgs(result, data.1, data.2) } else { data }.try_locate_blocks(1)?;
    let input = if data.is_in_place() { output } else { data.try_locate_blocks(1)? };
    Some(form::reduce::<F>(communicator, scope, [input, output], reducer))
}

#[inline(always)]
pub(super) fn reduce_scatter<F: Form>(
    communicator: &Communicator,
    (data, result, datatype): (usize, usize, Datatype),
    get_count: impl Fn(usize) -> Option<i64>,
    op: Op,
) -> FastResult<F> {
    let (reducer, width) = (PredefinedReducer::try_new(op, datatype)?, datatype.get_scalar()?.1);
    let (mut lens, mut total_len) = (Lens::new(), 0);
    for rank in 0..communicator.size() {
        let len = u32::try_from(get_count(rank)?).ok()? as usize * width;
        lens.push(len);
        total_len += len;
    }
    let data = BufferArgs(data, total_len as i64, BYTE).try_locate_blocks(1)?;
    let part = BufferArgs(result, lens[communicator.rank()] as i64, BYTE).try_locate_blocks(1)?;
    Some(form::reduce_scatter::<F>(communicator, &lens, [data, part], reducer))
}
