use std::hash::Hash;
use std::sync::Arc;

use farside_core::{Error, Rank, Result};

use crate::node_map::NodeMap;

/// The ranks of a communicator, and this process's rank among them.
#[derive(Clone)]
pub struct Group {
    rank: u32,
    size: usize,
    /// `None` if the group is the whole job, in rank order.
    peers: Option<Arc<Peers>>,
    nodes: Option<Arc<NodeMap>>,
    interconnect: Interconnect,
    is_job_traced: bool,
}

/// The slowest transport among a group's ranks. It is equal on all of them.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Interconnect {
    /// All ranks are on one node.
    Local,
    /// RDMA, or a custom transport.
    Network,
    /// Each message costs a system call.
    Tcp,
}

struct Peers {
    by_rank: Box<[Rank]>,
    sorted: Box<[Rank]>,
}

/// One rank of a group.
#[derive(Clone, Copy)]
pub struct Member {
    /// Its rank in the job.
    pub peer: Rank,
    /// Its rank in the group.
    pub rank: u32,
}

impl Group {
    pub(crate) fn for_job(rank: Rank, size: usize) -> Self {
        Self {
            rank: rank.0,
            size,
            peers: None,
            nodes: None,
            interconnect: Interconnect::Network,
            is_job_traced: false,
        }
    }

    /// `node_keys` has one key per rank, which is equal for the ranks of a node.
    pub(crate) fn set_nodes(&mut self, node_keys: &[impl Hash + Eq], uses_tcp: bool) {
        self.nodes = NodeMap::new(node_keys.iter()).map(Arc::new);
        self.interconnect = if uses_tcp {
            Interconnect::Tcp
        } else if node_keys.iter().all(|key| *key == node_keys[0]) {
            Interconnect::Local
        } else {
            Interconnect::Network
        };
    }

    pub(crate) fn set_job_traced(&mut self, is_traced: bool) {
        self.is_job_traced = is_traced;
    }

    /// Whether any rank of the job records a trace. It is equal on all of them.
    pub(crate) fn is_job_traced(&self) -> bool {
        self.is_job_traced
    }

    #[inline]
    pub(crate) fn interconnect(&self) -> Interconnect {
        self.interconnect
    }

    /// `None` if there is only one node, or only one rank on each.
    #[inline]
    pub(crate) fn nodes(&self) -> Option<&Arc<NodeMap>> {
        self.nodes.as_ref()
    }

    /// Returns the group of `ranks`, in that order. They must be distinct, and include this
    /// process.
    pub(crate) fn create_subgroup(&self, ranks: &[usize]) -> Result<Self> {
        let peers = ranks.iter().map(|&rank| Ok(self.get_member(rank)?.peer));
        let by_rank: Box<[_]> = peers.collect::<Result<_>>()?;
        let mut sorted = by_rank.clone();
        sorted.sort_unstable();
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(Error::invalid_input(format_args!(
                "`ranks` lists {} of the job twice",
                pair[0]
            )));
        }
        let Some(rank) = ranks.iter().position(|&rank| rank == self.rank()) else {
            return Err(Error::invalid_input(format_args!(
                "`ranks` does not include the calling rank {}",
                self.rank
            )));
        };
        let nodes = self
            .nodes()
            .and_then(|nodes| NodeMap::new(ranks.iter().map(|&rank| nodes.locate_rank(rank).0)));
        let is_one_node = self.nodes().is_some_and(|nodes| {
            ranks.iter().all(|&rank| nodes.locate_rank(rank).0 == nodes.locate_rank(ranks[0]).0)
        });
        Ok(Self {
            rank: rank as u32,
            size: ranks.len(),
            peers: Some(Arc::new(Peers { by_rank, sorted })),
            nodes: nodes.map(Arc::new),
            interconnect: if is_one_node { Interconnect::Local } else { self.interconnect },
            is_job_traced: self.is_job_traced,
        })
    }

    /// This process's rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank as usize
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// Returns the member with `rank`, or an `InvalidInput` error if `rank` is out of range.
    #[inline(always)]
    pub fn get_member(&self, rank: usize) -> Result<Member> {
        if rank < self.size {
            Ok(Member { peer: self.get_job_rank(rank), rank: rank as u32 })
        } else {
            Err(self.create_invalid_rank_error(rank))
        }
    }

    /// Translates `rank`, which must be in range, to a rank of the job.
    #[inline]
    pub fn get_job_rank(&self, rank: usize) -> Rank {
        self.peers.as_ref().map_or(Rank(rank as u32), |peers| peers.by_rank[rank])
    }

    pub(crate) fn contains(&self, peer: Rank) -> bool {
        self.peers.as_ref().is_none_or(|peers| peers.sorted.binary_search(&peer).is_ok())
    }

    #[cold]
    fn create_invalid_rank_error(&self, rank: usize) -> Error {
        Error::invalid_input(format_args!(
            "there is no rank {rank}: ranks go from 0 to {}",
            self.size - 1
        ))
    }
}
