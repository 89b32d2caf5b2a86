//! Creating, splitting and merging intercommunicators.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::*;
use crate::communicator::{Communicator, InnerCommunicator, publish_communicator};
use crate::environment::get_library;

/// Set in the tags with which the library creates communicators, and in no application tag.
const INTERNAL_TAG_BIT: u32 = 1 << 31;

/// The first `first_group_len` of `ranks` form one group, and the others the second.
fn from_groups(ranks: farside::Communicator, first_group_len: usize) -> Communicator {
    let mut groups = [0..first_group_len, first_group_len..ranks.size()];
    if ranks.rank() >= first_group_len {
        groups.reverse();
    }
    let [local, remote] = groups;
    Communicator::new(InnerCommunicator::Owned(ranks), local, remote)
}

/// A number that no other call in the job gets, until its low 31 bits wrap around.
fn create_unique_id() -> Result<usize> {
    static CALL_COUNT: AtomicUsize = AtomicUsize::new(0);
    let world = &get_library()?.world;
    Ok(CALL_COUNT.fetch_add(1, Relaxed).wrapping_mul(world.size()).wrapping_add(world.rank()))
}

/// Runs on the two leaders. Returns the id of this call, and the remote group's world ranks.
fn exchange_groups(
    local_ranks: &[usize],
    bridge: Comm,
    remote_leader: Int,
    tag: u32,
) -> Result<(usize, Vec<usize>)> {
    let bridge = bridge.get()?;
    let leaders = [bridge.inner.rank(), bridge.resolve_rank(remote_leader, ERR_RANK)?];
    // A private communicator separates this from the application's messages. Its descending order
    // separates it from those that `create_intercommunicator` creates with tags of the same range.
    let leaders = [leaders[0].max(leaders[1]), leaders[0].min(leaders[1])];
    let pair = bridge.inner.subset(&leaders, INTERNAL_TAG_BIT | tag)?;
    let local_id = create_unique_id()?;
    let sent = pair.isend([local_ranks, &[local_id]].concat(), 1 - pair.rank(), 0)?;
    let mut remote_ranks = pair.recv_vec::<usize>(1 - pair.rank(), 0)?.0;
    sent.wait()?;
    let remote_id = remote_ranks.pop().expect("the remote leader appends its id");
    Ok((local_id.max(remote_id), remote_ranks))
}

fn create_intercommunicator(
    comm: &Communicator,
    leader: Int,
    bridge: Comm,
    remote_leader: Int,
    tag: Int,
) -> Result<Communicator> {
    let (ranks, leader, local_ranks) = (
        comm.require_intra()?,
        comm.resolve_rank(leader, ERR_RANK)?,
        comm.list_members(&comm.local)?.0,
    );
    let exchanged = (ranks.rank() == leader)
        .then(|| {
            exchange_groups(&local_ranks, bridge, remote_leader, tag.to_usize(ERR_TAG)? as u32)
        })
        .transpose();
    // An empty group signals that the leader has failed.
    let (id, mut remote_ranks) = exchanged.clone().ok().flatten().unwrap_or_default();
    let mut header = [remote_ranks.len(), id];
    ranks.broadcast(&mut header, leader)?;
    remote_ranks.resize(header[0], 0);
    ranks.broadcast(&mut remote_ranks, leader)?;
    exchanged?;
    if remote_ranks.is_empty() {
        return Err(mpi_error(
            ERR_OTHER,
            format_args!(
                "the local leader, rank {leader}, failed to exchange groups with the remote leader"
            ),
        ));
    }
    let groups = if local_ranks[0] < remote_ranks[0] {
        [local_ranks, remote_ranks]
    } else {
        [remote_ranks, local_ranks]
    };
    // The program's tag is unique only on `bridge`, so concurrent calls may share it and their
    // groups.
    let tag = INTERNAL_TAG_BIT | header[1] as u32;
    Ok(from_groups(get_library()?.world.subset(&groups.concat(), tag)?, groups[0].len()))
}

pub(crate) fn split(
    parent: &Communicator,
    color: Option<u32>,
    key: Int,
) -> Result<Option<Communicator>> {
    let is_second = parent.local.start > 0;
    let Some(ranks) =
        parent.inner.split(color, i64::from(is_second) << 33 | (i64::from(key) + (1 << 31)))?
    else {
        return Ok(None);
    };
    let mut first_group_len = [usize::from(!is_second)];
    ranks.allreduce(&mut first_group_len, farside::Op::Sum)?;
    Ok((1..ranks.size())
        .contains(&first_group_len[0])
        .then(|| from_groups(ranks, first_group_len[0])))
}

calls! {
    fn Intercomm_create(comm: Comm, leader: Int, bridge: Comm, remote_leader: Int, tag: Int, result: Out<Comm>) [comm] {
        publish_communicator(comm, Some(create_intercommunicator(comm.get()?, leader, bridge, remote_leader, tag)?), result)?
    }
    fn Intercomm_merge(comm: Comm, high: Int, result: Out<Comm>) [comm] {
        let both = comm.get()?.require_inter()?;
        publish_communicator(comm, both.inner.split(Some(0), (high != 0).into())?.map(Communicator::new_intra), result)?
    }
}
