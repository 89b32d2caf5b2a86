//! The state that a target keeps in library memory, and that origins on its node map.

mod activity;
#[expect(unsafe_code, reason = "views library memory as atomic words")]
mod atomics;
mod lock_word;
mod region_table;

pub(crate) use activity::Activity;
pub(crate) use atomics::{OwnedAtomics, SharedAtomics};
pub(crate) use lock_word::{
    Contention, LocalWaiter, LockWords, MAX_LOCK_SLOTS, OwnerBit, SPIN_COUNT,
};
pub(crate) use region_table::{RegionEntry, RegionTable, RegionTableWriter};
