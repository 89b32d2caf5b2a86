//! Builds a collective's plan. Arguments that the standard ignores on a rank are not read.
//!
//! Irregular collectives, and transfers on an intercommunicator, become a `Plan::Exchange`.

use farside::raw::{
    CollectiveKind as Kind, CollectiveSignature as Signature, GroupScope, Segments,
};

use super::buffers::{BufferArgs, empty_buffer};
use super::form::{Lens, ResultScope, TransferKind};
use super::plan::{PeerBuffers, Plan};
use crate::abi::*;
use crate::communicator::Communicator;
use crate::operation::Reducer;

/// Returns the block for a rank of the remote group.
pub(super) type Blocks<'a> = &'a dyn Fn(usize) -> Result<Segments>;

enum Role {
    Root,
    Member(usize),
    /// A rank of an intercommunicator that is in the root's group, and is not the root.
    ProcNull,
}

fn get_role(comm: &Communicator, root: Int) -> Result<Role> {
    Ok(match (comm.is_inter(), root) {
        (true, ROOT) => Role::Root,
        (true, PROC_NULL) => Role::ProcNull,
        _ if comm.resolve_rank(root, ERR_ROOT)? == comm.inner.rank() => Role::Root,
        _ => Role::Member(comm.resolve_rank(root, ERR_ROOT)?),
    })
}

/// The block for each rank of the remote group, except this rank if `excludes_self` is set.
fn list_peer_buffers(
    comm: &Communicator,
    blocks: Blocks,
    excludes_self: bool,
) -> Result<PeerBuffers> {
    let ranks = comm.remote.clone().filter(|&rank| !(excludes_self && rank == comm.inner.rank()));
    let mut parts = PeerBuffers::with_capacity(comm.remote.len());
    for rank in ranks {
        parts.push((rank, blocks(rank - comm.remote.start)?));
    }
    Ok(parts)
}

fn plan_exchange(signature: Signature, sends: PeerBuffers, receives: PeerBuffers) -> Plan {
    Plan::Exchange { signature, sends, receives, is_in_place: false }
}

/// A `ProcNull` rank does not know the root, but exchanges nothing, so no rank compares its
/// signature.
fn create_rooted_signature(kind: Kind, comm: &Communicator, role: &Role) -> Signature {
    match *role {
        Role::Root => Signature::new(kind).with_root(comm.inner.rank()),
        Role::Member(root) => Signature::new(kind).with_root(root),
        Role::ProcNull => Signature::new(kind),
    }
}

/// An exchange between each rank's `local` buffer and the root's `blocks`. Only gathers send to the
/// root.
fn plan_rooted(
    kind: Kind,
    comm: &Communicator,
    root: Int,
    local: BufferArgs,
    blocks: Blocks,
) -> Result<Plan> {
    let role = get_role(comm, root)?;
    let (local, all) = match role {
        Role::Root if comm.is_inter() || local.is_in_place() => {
            (Vec::new(), list_peer_buffers(comm, blocks, true)?)
        }
        Role::Root => {
            (vec![(comm.rank(), local.locate_blocks(1)?)], list_peer_buffers(comm, blocks, false)?)
        }
        Role::Member(root) => (vec![(root, local.locate_blocks(1)?)], Vec::new()),
        Role::ProcNull => Default::default(),
    };
    let signature = create_rooted_signature(kind, comm, &role);
    Ok(match kind {
        Kind::Gather | Kind::Gatherv => plan_exchange(signature, local, all),
        _ => plan_exchange(signature, all, local),
    })
}

pub(super) fn plan_broadcast(comm: &Communicator, data: BufferArgs, root: Int) -> Result<Plan> {
    if comm.is_inter() {
        return plan_rooted(Kind::Broadcast, comm, root, data, &|_| data.locate_blocks(1));
    }
    Ok(Plan::Broadcast { data: data.locate_blocks(1)?, root: comm.resolve_rank(root, ERR_ROOT)? })
}

pub(super) fn plan_gatherv(
    comm: &Communicator,
    local: BufferArgs,
    blocks: Blocks,
    root: Int,
) -> Result<Plan> {
    plan_rooted(Kind::Gatherv, comm, root, local, blocks)
}

pub(super) fn plan_scatterv(
    comm: &Communicator,
    blocks: Blocks,
    local: BufferArgs,
    root: Int,
) -> Result<Plan> {
    plan_rooted(Kind::Scatterv, comm, root, local, blocks)
}

/// Returns this rank's block, the root's whole buffer (empty elsewhere), and whether it is in
/// place.
fn locate_local_and_root_buffers(
    comm: &Communicator,
    local: BufferArgs,
    all: BufferArgs,
    is_root: bool,
) -> Result<(Segments, Segments, bool)> {
    let is_in_place = is_root && local.is_in_place();
    let part = if is_in_place { all.locate_block(comm.rank()) } else { local.locate_blocks(1) }?;
    Ok((
        part,
        if is_root { all.locate_blocks(comm.remote.len())? } else { empty_buffer() },
        is_in_place,
    ))
}

pub(super) fn plan_gather(
    comm: &Communicator,
    local: BufferArgs,
    all: BufferArgs,
    root: Int,
) -> Result<Plan> {
    if comm.is_inter() {
        return plan_rooted(Kind::Gather, comm, root, local, &|index| all.locate_block(index));
    }
    let root = comm.resolve_rank(root, ERR_ROOT)?;
    let (input, output, is_in_place) =
        locate_local_and_root_buffers(comm, local, all, root == comm.rank())?;
    Ok(Plan::Transfer { kind: TransferKind::Gather(root), input, output, is_in_place })
}

pub(super) fn plan_scatter(
    comm: &Communicator,
    all: BufferArgs,
    local: BufferArgs,
    root: Int,
) -> Result<Plan> {
    if comm.is_inter() {
        return plan_rooted(Kind::Scatter, comm, root, local, &|index| all.locate_block(index));
    }
    let root = comm.resolve_rank(root, ERR_ROOT)?;
    let (output, input, is_in_place) =
        locate_local_and_root_buffers(comm, local, all, root == comm.rank())?;
    Ok(Plan::Transfer { kind: TransferKind::Scatter(root), input, output, is_in_place })
}

pub(super) fn plan_allgather(
    comm: &Communicator,
    local: BufferArgs,
    all: BufferArgs,
) -> Result<Plan> {
    if comm.is_inter() {
        return plan_allgatherv(comm, local, &|index| all.locate_block(index));
    }
    let (input, output, is_in_place) = locate_local_and_root_buffers(comm, local, all, true)?;
    Ok(Plan::Transfer { kind: TransferKind::Allgather, input, output, is_in_place })
}

pub(super) fn plan_allgatherv(
    comm: &Communicator,
    local: BufferArgs,
    blocks: Blocks,
) -> Result<Plan> {
    let input = if local.is_in_place() { blocks(comm.rank()) } else { local.locate_blocks(1) }?;
    let receives = list_peer_buffers(comm, blocks, false)?;
    if comm.is_inter() {
        let sends = list_peer_buffers(comm, &|_| Ok(input.clone()), false)?;
        return Ok(plan_exchange(Signature::new(Kind::Allgatherv), sends, receives));
    }
    let lens = receives.iter().map(|(_, block)| block.len()).collect();
    Ok(Plan::Transfer {
        kind: TransferKind::Allgatherv(lens),
        input,
        output: Segments::concat(receives.iter().map(|(_, block)| block))?,
        is_in_place: local.is_in_place(),
    })
}

pub(super) fn plan_alltoall(
    comm: &Communicator,
    data: BufferArgs,
    buffer: BufferArgs,
) -> Result<Plan> {
    if comm.is_inter() {
        return plan_alltoallv(comm, Some(&|index| data.locate_block(index)), &|index| {
            buffer.locate_block(index)
        });
    }
    let (is_in_place, output) = (data.is_in_place(), buffer.locate_blocks(comm.remote.len())?);
    Ok(Plan::Transfer {
        kind: TransferKind::Alltoall,
        input: if is_in_place { output.clone() } else { data.locate_blocks(comm.remote.len())? },
        output,
        is_in_place,
    })
}

/// If `sent` is `None`, the exchange is in place.
pub(super) fn plan_alltoallv(
    comm: &Communicator,
    sent: Option<Blocks>,
    received: Blocks,
) -> Result<Plan> {
    let is_in_place = sent.is_none();
    let list_nonempty = |blocks| {
        list_peer_buffers(comm, blocks, is_in_place).map(|mut buffers| {
            buffers.retain(|part| !part.1.is_empty());
            buffers
        })
    };
    Ok(Plan::Exchange {
        signature: Signature::new(Kind::Alltoallv),
        sends: list_nonempty(sent.unwrap_or(received))?,
        receives: list_nonempty(received)?,
        is_in_place,
    })
}

/// The arguments that all reductions have.
pub(super) struct Operands {
    input: usize,
    output: usize,
    datatype: Datatype,
    op: Op,
}

impl Operands {
    pub(super) fn new(data: In<Void>, buffer: Out<Void>, datatype: Datatype, op: Op) -> Self {
        Self {
            input: if data.address() == IN_PLACE { buffer.address() } else { data.address() },
            output: buffer.address(),
            datatype,
            op,
        }
    }

    /// If `root` is `None`, plans an allreduce.
    pub(super) fn plan_reduce(
        self,
        comm: &Communicator,
        count: impl Number,
        root: Option<Int>,
    ) -> Result<Plan> {
        let role = root.map(|root| get_role(comm, root)).transpose()?;
        if let Some(Role::ProcNull) = role {
            return Ok(plan_exchange(Signature::new(Kind::Reduce), Vec::new(), Vec::new()));
        }
        let (reducer, range) =
            (Reducer::new(self.op, self.datatype)?, (0, count.to_usize(ERR_COUNT)?));
        let input = || reducer.locate(self.input, range, self.datatype);
        let output = (!matches!(role, Some(Role::Member(_))))
            .then(|| reducer.locate(self.output, range, self.datatype))
            .transpose()?;
        if !comm.is_inter() {
            return Ok(Plan::Reduce {
                scope: root.map_or(ResultScope::All, |root| ResultScope::Root(root as usize)),
                input: input()?,
                output,
                reducer,
            });
        }
        let (scope, input) = match role {
            Some(Role::Member(root)) => (GroupScope::Root(root), input()?),
            Some(_) => (GroupScope::Root(comm.inner.rank()), empty_buffer()),
            None => (GroupScope::All, input()?),
        };
        Ok(plan_between_groups(comm, scope, [input, output.unwrap_or_else(empty_buffer)], reducer))
    }

    pub(super) fn plan_scan(
        self,
        comm: &Communicator,
        count: impl Number,
        scope: ResultScope,
    ) -> Result<Plan> {
        let (reducer, range) =
            (Reducer::new(self.op, self.datatype)?, (0, count.to_usize(ERR_COUNT)?));
        let has_result = scope.includes(comm.require_intra()?.rank());
        let output =
            has_result.then(|| reducer.locate(self.output, range, self.datatype)).transpose()?;
        Ok(Plan::Reduce {
            scope,
            input: reducer.locate(self.input, range, self.datatype)?,
            output,
            reducer,
        })
    }

    /// `counts` are those of this rank's group.
    pub(super) fn plan_reduce_scatter(self, comm: &Communicator, counts: &[i64]) -> Result<Plan> {
        let (reducer, mut end) = (Reducer::new(self.op, self.datatype)?, 0);
        let next_block = |count: &i64| {
            count.to_usize(ERR_COUNT).map(|count| (end, count)).inspect(|block| end += block.1)
        };
        let blocks = counts.iter().map(next_block).collect::<Result<Vec<_>>>()?;
        let output = reducer.locate(self.output, (0, blocks[comm.rank()].1), self.datatype)?;
        let get_len = |&block| {
            reducer.locate(self.input, block, self.datatype).map(|segments| segments.len())
        };
        let input = reducer.locate(self.input, (0, end), self.datatype)?;
        let lens: Lens = blocks.iter().map(get_len).collect::<Result<_>>()?;
        if comm.is_inter() {
            let scope = GroupScope::Scattered(lens.to_vec());
            return Ok(plan_between_groups(comm, scope, [input, output], reducer));
        }
        let is_in_place = self.input == self.output;
        Ok(Plan::ReduceScatter { input, output, lens, reducer, is_in_place })
    }
}

fn plan_between_groups(
    comm: &Communicator,
    scope: GroupScope,
    [input, output]: [Segments; 2],
    reducer: Reducer,
) -> Plan {
    let first_group_len = comm.local.start.max(comm.remote.start);
    Plan::ReduceBetweenGroups { first_group_len, scope, input, output, reducer }
}
