//! The arguments of a collective that all ranks must agree on, and their encoding in envelopes.
//!
//! The signature is part of the matching key, so a message never matches a receive of a different
//! collective and a matched collective pays nothing for the check:
//!
//! | Field | Bits | Content |
//! |---|---|---|
//! | tag | 23 | The low bits of the collective's number |
//! | tag | 5 + 4 | Its kind and its operation |
//! | source | those of 24 that the job's ranks leave unused | A hash of the whole signature |

use std::fmt;
use std::hash::Hasher;

use bytemuck::{Pod, Zeroable};
use farside_core::{ErrorKind, Rank};
use rustc_hash::FxHasher;

use crate::engine::wire::MAX_RANKS;
use crate::reduce_op::{Op, Reduction, ScalarKind};

const NUMBER_BITS: u32 = 23;
/// Selects the collective's number in the tag of its messages.
pub(crate) const NUMBER_MASK: u32 = (1 << NUMBER_BITS) - 1;

const KIND_MASK: u64 = 0x1f;
const OPERATION_SHIFT: u32 = 5;
const USER_OPERATION: u64 = 0xf;
const SCALAR_SHIFT: u32 = 16;
const ROOT_SHIFT: u32 = 32;
const NO_LENGTH: u64 = u64::MAX;

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident $name:literal,)*) => {
        /// Which collective a [`CollectiveSignature`] describes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum CollectiveKind {
            $(#[doc = concat!("`", $name, "`.")] $(#[$doc])* $kind,)*
        }

        const KIND_NAMES: &[&str] = &[$($name),*];
    };
}

kinds! {
    Barrier "barrier",
    Broadcast "broadcast",
    Reduce "reduce",
    Allreduce "allreduce",
    Scan "scan",
    Exscan "exscan",
    ReduceScatter "reduce_scatter",
    Gather "gather",
    /// The lengths of its receives are upper bounds.
    Gatherv "gatherv",
    Scatter "scatter",
    /// The lengths of its receives are upper bounds.
    Scatterv "scatterv",
    Allgather "allgather",
    Allgatherv "allgatherv",
    Alltoall "alltoall",
    Alltoallv "alltoallv",
    Dup "dup",
    Split "split",
    SplitShared "split_shared",
    Window "window create, fence or free",
}

const _: () = assert!(KIND_NAMES.len() <= KIND_MASK as usize);
const _: () = assert!(Op::ALL.len() < USER_OPERATION as usize);

/// The arguments of a collective that are equal on all ranks. A rank that waits for a rank with a
/// different signature gets an error that names both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct CollectiveSignature {
    /// Kind, operation, scalar kind, and the root or the checksum of the counts. Each is stored
    /// plus one, and is zero if absent.
    bits: u64,
    length: u64,
}

impl CollectiveSignature {
    /// The signature of a collective that is no longer in the table of completed collectives.
    pub(crate) const UNKNOWN: Self = Self { bits: 0, length: NO_LENGTH };

    /// A signature with no arguments.
    #[inline]
    pub const fn new(kind: CollectiveKind) -> Self {
        Self { bits: kind as u64 + 1, length: NO_LENGTH }
    }

    /// Adds the rank of the root.
    #[inline]
    pub fn with_root(self, root: usize) -> Self {
        Self { bits: self.bits | (root as u64).wrapping_add(1) << ROOT_SHIFT, ..self }
    }

    /// Adds the operation, and the element type if the operation is built in.
    #[inline]
    pub fn with_reduction<T>(self, reduction: &impl Reduction<T>) -> Self {
        let bits = match reduction.as_builtin() {
            // Empty buffers of different types have the same type signature.
            Some((op, _)) if self.length == 0 => (op as u64 + 1) << OPERATION_SHIFT,
            Some((op, scalar)) => {
                (op as u64 + 1) << OPERATION_SHIFT | (scalar as u64 + 1) << SCALAR_SHIFT
            }
            None => USER_OPERATION << OPERATION_SHIFT,
        };
        Self { bits: self.bits | bits, ..self }
    }

    /// Adds the length in bytes. Call it before `with_reduction`, which reads the length.
    #[inline]
    pub(crate) fn with_length(self, length: usize) -> Self {
        Self { length: length as u64, ..self }
    }

    /// Adds the offsets of the ranks' blocks, the last of which is the total length.
    #[inline]
    pub(crate) fn with_offsets(self, offsets: &[usize]) -> Self {
        let mut hasher = FxHasher::default();
        offsets.iter().for_each(|&offset| hasher.write_usize(offset));
        let checksum = hasher.finish() as u32 >> 1;
        self.with_root(checksum as usize).with_length(offsets.last().copied().unwrap_or(0))
    }

    /// Removes the operation and the element type.
    #[cold]
    pub(crate) fn without_reduction(self) -> Self {
        Self { bits: self.bits & (KIND_MASK | u64::MAX << ROOT_SHIFT), ..self }
    }

    #[inline]
    fn has_kind(self, kind: CollectiveKind) -> bool {
        self.bits & KIND_MASK == kind as u64 + 1
    }

    #[inline]
    pub(crate) fn accepts_shorter_messages(self) -> bool {
        self.has_kind(CollectiveKind::Gatherv) || self.has_kind(CollectiveKind::Scatterv)
    }

    /// The kind of the error that a rank with this signature gets if its peer has `remote`.
    pub(crate) fn get_mismatch_kind(self, remote: Self) -> ErrorKind {
        match self.bits == remote.bits {
            true => get_length_error_kind(remote.length as usize, self.length as usize),
            false => ErrorKind::InvalidInput,
        }
    }

    /// The matching key of collective `number` in a job of `job_size` ranks.
    #[inline]
    pub(crate) fn to_key(self, number: u64, job_size: usize) -> MatchKey {
        // Odd constants with evenly spread bits: nearby inputs differ in the top bits of the
        // product.
        let hash = (self.length.wrapping_mul(0x9e37_79b9_7f4a_7c15))
            .wrapping_add(self.bits.wrapping_mul(0xd6e8_feb8_6659_fd93));
        let tag = (self.bits as u32) << NUMBER_BITS | number as u32 & NUMBER_MASK;
        MatchKey::new(tag, hash, job_size)
    }

    /// The kind and the operation, which are all that a message's `tag` has of its signature.
    pub(crate) fn from_tag(tag: u32) -> Self {
        Self { bits: (tag >> NUMBER_BITS).into(), length: NO_LENGTH }
    }
}

impl fmt::Display for CollectiveSignature {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let get_field =
            |shift: u32, mask: u64| ((self.bits >> shift & mask) as usize).checked_sub(1);
        let name = get_field(0, KIND_MASK).and_then(|kind| KIND_NAMES.get(kind));
        let operation = get_field(OPERATION_SHIFT, USER_OPERATION).map(|index| {
            Op::ALL.get(index).map_or("user-defined operation".into(), |op| format!("{op:?}"))
        });
        let scalar = get_field(SCALAR_SHIFT, 0xff).and_then(|index| ScalarKind::ALL.get(index));
        let has_counts = self.has_kind(CollectiveKind::Allgatherv)
            || self.has_kind(CollectiveKind::ReduceScatter);
        let arguments = [
            (self.length != NO_LENGTH).then(|| format!("{} bytes", self.length)),
            scalar.map(|scalar| format!("{scalar:?}")),
            operation,
            get_field(ROOT_SHIFT, u64::MAX).map(|value| match has_counts {
                true => format!("checksum of counts {value:#x}"),
                false => format!("root {value}"),
            }),
        ];
        formatter.write_str(name.unwrap_or(&"an unknown collective"))?;
        match arguments.into_iter().flatten().collect::<Vec<_>>().join(", ") {
            arguments if arguments.is_empty() => Ok(()),
            arguments => write!(formatter, "({arguments})"),
        }
    }
}

pub(crate) fn get_length_error_kind(message: usize, buffer: usize) -> ErrorKind {
    if message > buffer {
        ErrorKind::Truncated { message, buffer }
    } else {
        ErrorKind::InvalidInput
    }
}

/// What the envelopes of one collective have in common, apart from their context.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct MatchKey {
    pub(crate) tag: u32,
    source_bits: u32,
}

impl MatchKey {
    /// Keeps as many of the top bits of `hash` as a source field has above the job's ranks.
    #[inline]
    pub(crate) fn new(tag: u32, hash: u64, job_size: usize) -> Self {
        let top_bits = (hash >> (u64::BITS - MAX_RANKS.ilog2())) as u32;
        Self { tag, source_bits: top_bits & (job_size.next_power_of_two() as u32).wrapping_neg() }
    }

    /// The source field of a message from `sender`.
    #[inline]
    pub(crate) fn get_source(self, sender: Rank) -> u32 {
        self.source_bits | sender.0
    }
}

/// The ranks that get a result of a reduction, and the ranks whose data that result includes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ResultScope {
    /// Reduce: this rank gets the reduction of all ranks.
    Root(usize),
    /// Allreduce: every rank gets the reduction of all ranks.
    All,
    /// Scan: rank `n` gets the reduction of ranks `0..=n`.
    Inclusive,
    /// Exscan: rank `n` gets the reduction of ranks `0..n`, and rank 0 nothing.
    Exclusive,
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::CollectiveKind::*;
    use super::*;

    fn create_reduce(length: usize, root: usize) -> CollectiveSignature {
        let signature = CollectiveSignature::new(Reduce).with_length(length).with_root(root);
        signature.with_reduction::<f64>(&Op::Max)
    }

    #[test]
    fn display_names_every_argument() {
        assert_eq!(create_reduce(16, 0).to_string(), "reduce(16 bytes, F64, Max, root 0)");
        assert_eq!(CollectiveSignature::new(Barrier).to_string(), "barrier");
        let user_defined =
            CollectiveSignature::new(Scan).with_reduction(&|_: &[u8], _: &mut [u8]| {});
        assert_eq!(user_defined.to_string(), "scan(user-defined operation)");
        let tag = create_reduce(16, 0).to_key(u64::MAX, 2).tag;
        assert_eq!(CollectiveSignature::from_tag(tag).to_string(), "reduce(Max)");
    }

    #[test]
    fn nearby_lengths_and_roots_have_distinct_keys() {
        let get_source =
            |signature: CollectiveSignature| signature.to_key(0, 256).get_source(Rank(0));
        let by_length: HashSet<_> =
            (1..=4096).map(|count| get_source(create_reduce(8 * count, 0))).collect();
        let by_root: HashSet<_> = (0..256).map(|root| get_source(create_reduce(8, root))).collect();
        assert_eq!((by_length.len(), by_root.len()), (4096, 256));
    }

    #[test]
    fn the_hash_leaves_the_bits_of_every_rank_clear() {
        for job_size in [1, 2, 3, 256, 257, MAX_RANKS] {
            let source = MatchKey::new(0, u64::MAX, job_size).get_source(Rank(0)) as usize;
            assert_eq!(source, MAX_RANKS - job_size.next_power_of_two());
        }
    }
}
