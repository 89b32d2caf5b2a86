//! Groups: lists of world ranks.

use std::sync::{Arc, LazyLock, OnceLock};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::abi::*;
use crate::environment::get_library;

#[derive(Default)]
pub(crate) struct Members(pub(crate) Vec<usize>, OnceLock<FxHashMap<usize, usize>>);

static EMPTY: LazyLock<Arc<Members>> = LazyLock::new(Arc::default);

handle!(Group: Members, GROUP_NULL, ERR_GROUP, |group| (group == GROUP_EMPTY).then_some(&*EMPTY));

impl Members {
    pub(crate) fn new(ranks: Vec<usize>) -> Self {
        Self(ranks, OnceLock::new())
    }

    /// Creates a group of the world `ranks` that `job_rank` returned, or returns the first error.
    pub(crate) fn from_world_ranks(
        ranks: impl Iterator<Item = farside::Result<usize>>,
    ) -> Result<Self> {
        Ok(Self::new(ranks.collect::<farside::Result<_>>()?))
    }

    pub(crate) fn into_handle(self) -> Group {
        if self.0.is_empty() { GROUP_EMPTY } else { Group::new(self) }
    }

    /// Maps a world rank to its rank in the group.
    fn get_rank_index(&self) -> &FxHashMap<usize, usize> {
        self.1.get_or_init(|| self.0.iter().copied().zip(0..).collect())
    }

    /// The rank in `parent` of each member.
    pub(crate) fn translate_to(&self, parent: &Self) -> Result<Vec<usize>> {
        self.0.iter().map(|&member| parent.find_rank(member)).collect()
    }

    /// The rank in this communicator's group of the world rank `member`.
    #[inline]
    pub(crate) fn find_rank(&self, member: usize) -> Result<usize> {
        if self.0.get(member) == Some(&member) {
            return Ok(member);
        }
        self.get_rank_index().get(&member).copied().ok_or_else(|| {
            mpi_error(
                ERR_GROUP,
                format_args!(
                    "the group contains world rank {member}, which is not in the communicator"
                ),
            )
        })
    }

    pub(crate) fn compare(&self, other: &Self) -> Int {
        match self.0.len() == other.0.len() {
            true if self.0 == other.0 => IDENT,
            true if self.filter_by_membership(other, false).is_empty() => SIMILAR,
            _ => UNEQUAL,
        }
    }

    /// The members that are in `other` if `is_member` is set, or else those that are not.
    fn filter_by_membership(&self, other: &Self, is_member: bool) -> Vec<usize> {
        self.0
            .iter()
            .copied()
            .filter(|member| other.get_rank_index().contains_key(member) == is_member)
            .collect()
    }

    fn get_member(&self, rank: i64) -> Result<usize> {
        self.0.get(rank as usize).copied().ok_or_else(|| {
            mpi_error(
                ERR_RANK,
                format_args!("rank {rank} is out of range for a group of size {}", self.0.len()),
            )
        })
    }

    fn select(&self, ranks: impl IntoIterator<Item = i64>, is_included: bool) -> Result<Group> {
        let mut seen = FxHashSet::default();
        let check_unique = |rank| {
            if seen.insert(rank) {
                self.get_member(rank)
            } else {
                Err(mpi_error(ERR_RANK, format_args!("rank {rank} is listed twice")))
            }
        };
        let selected = Self::new(ranks.into_iter().map(check_unique).collect::<Result<_>>()?);
        Ok(if is_included {
            selected
        } else {
            Self::new(self.filter_by_membership(&selected, false))
        }
        .into_handle())
    }
}

fn expand_ranges(count: Int, ranges: Out<[Int; 3]>) -> Result<impl Iterator<Item = i64>> {
    let ranges = ranges.cast_const().as_slice(count.to_usize(ERR_ARG)?)?;
    if ranges.iter().any(|range| range[2] == 0) {
        return Err(mpi_error(ERR_ARG, "a range has a stride of zero"));
    }
    Ok(ranges.iter().map(|range| range.map(i64::from)).flat_map(|[first, last, stride]| {
        (0..)
            .map(move |index| first + index * stride)
            .take_while(move |rank| (last - rank) * stride >= 0)
    }))
}

calls! {
    fn Group_size(group: Group, size: Out<Int>) [] { size.write(group.get()?.0.len() as Int)? }
    fn Group_rank(group: Group, rank: Out<Int>) [] {
        let world_rank = get_library()?.world.rank();
        rank.write(group.get()?.0.iter().position(|&member| member == world_rank).map_or(UNDEFINED, |rank| rank as Int))?
    }
    fn Group_translate_ranks(from: Group, count: Int, ranks: In<Int>, to: Group, results: Out<Int>) [] {
        let (from, to) = (from.get()?, to.get()?.get_rank_index());
        let translate = |&rank: &Int| match rank {
            PROC_NULL => Ok(PROC_NULL),
            _ => Ok(to.get(&from.get_member(rank.into())?).map_or(UNDEFINED, |&rank| rank as Int)),
        };
        results.write_all(ranks.as_slice(count.to_usize(ERR_ARG)?)?.iter().map(translate).collect::<Result<Vec<_>>>()?)?
    }
    fn Group_compare(first: Group, second: Group, result: Out<Int>) [] { result.write(first.get()?.compare(second.get()?))? }
    fn Group_union(first: Group, second: Group, result: Out<Group>) [] {
        result.write(Members::new([first.get()?.0.clone(), second.get()?.filter_by_membership(first.get()?, false)].concat()).into_handle())?
    }
    fn Group_intersection(first: Group, second: Group, result: Out<Group>) [] {
        result.write(Members::new(first.get()?.filter_by_membership(second.get()?, true)).into_handle())?
    }
    fn Group_difference(first: Group, second: Group, result: Out<Group>) [] {
        result.write(Members::new(first.get()?.filter_by_membership(second.get()?, false)).into_handle())?
    }
    fn Group_incl(group: Group, count: Int, ranks: In<Int>, result: Out<Group>) [] {
        result.write(group.get()?.select(ranks.read_integers(count.to_usize(ERR_ARG)?)?, true)?)?
    }
    fn Group_excl(group: Group, count: Int, ranks: In<Int>, result: Out<Group>) [] {
        result.write(group.get()?.select(ranks.read_integers(count.to_usize(ERR_ARG)?)?, false)?)?
    }
    fn Group_range_incl(group: Group, count: Int, ranges: Out<[Int; 3]>, result: Out<Group>) [] {
        result.write(group.get()?.select(expand_ranges(count, ranges)?, true)?)?
    }
    fn Group_range_excl(group: Group, count: Int, ranges: Out<[Int; 3]>, result: Out<Group>) [] {
        result.write(group.get()?.select(expand_ranges(count, ranges)?, false)?)?
    }
    fn Group_free(group: Out<Group>) [] {
        if group.read()? == GROUP_EMPTY { group.write(GROUP_NULL)? } else { Group::free(group)? }
    }
}
