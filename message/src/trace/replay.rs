//! Jobs in which some ranks replay a trace. A trace has no data and names no reduction operation,
//! so the collectives of the whole job must do without them.

use crate::signature::{CollectiveKind, CollectiveSignature};

/// Whether a rank runs a program or replays a trace. `Builder::role` sets it, and all ranks
/// know it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// It runs a program.
    #[default]
    Live,
    /// It replays a trace, and so does not know the program's reduction operations. If the job has
    /// live ranks, the lowest of them computes the reductions of the whole job.
    Replayed,
    /// As `Replayed`. If all ranks have this role, the collectives of the whole job send their
    /// messages without payload, and reduce nothing.
    #[doc(alias = "NoPayload")]
    Hollow,
}

/// What the roles of a communicator's ranks mean for its collectives.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum ReplayMode {
    /// All ranks are live, or all replay with payloads.
    #[default]
    Uniform,
    /// Some ranks are live, and `reducer_rank` is the lowest of them.
    Mixed { reducer_rank: usize },
    /// All ranks are [`Role::Hollow`].
    NoPayload,
}

impl ReplayMode {
    pub(crate) fn from_roles(roles: &[Role]) -> Self {
        let all_are = |expected| roles.iter().all(|&role| role == expected);
        match roles.iter().position(|&role| role == Role::Live) {
            Some(reducer_rank) if !all_are(Role::Live) => Self::Mixed { reducer_rank },
            None if all_are(Role::Hollow) => Self::NoPayload,
            _ => Self::Uniform,
        }
    }

    /// The rank that must compute all reductions, because the others may not know the operation.
    #[inline]
    pub(crate) fn get_reducer_rank(self) -> Option<usize> {
        match self {
            Self::Mixed { reducer_rank } => Some(reducer_rank),
            Self::Uniform | Self::NoPayload => None,
        }
    }

    /// Whether blocking and non-blocking collectives may have separate orders. A trace has only
    /// blocking collectives, which live ranks may match with either form.
    pub(crate) fn allows_separate_orders(self) -> bool {
        !matches!(self, Self::Mixed { .. })
    }

    /// Removes from `signature` what a replaying rank cannot know: a trace names no operation, and
    /// its `gatherv` and `scatterv` are replayed as `alltoallv`.
    #[inline]
    pub(crate) fn adapt_signature(self, signature: CollectiveSignature) -> CollectiveSignature {
        match self {
            Self::Uniform | Self::NoPayload => signature,
            Self::Mixed { .. } if signature.accepts_shorter_messages() => {
                CollectiveSignature::new(CollectiveKind::Alltoallv)
            }
            Self::Mixed { .. } => signature.without_reduction(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Role::*;
    use super::*;
    use crate::Op;

    #[test]
    fn mode_is_mixed_only_if_some_but_not_all_ranks_are_live() {
        assert_eq!(ReplayMode::from_roles(&[Live, Live]), ReplayMode::Uniform);
        assert_eq!(ReplayMode::from_roles(&[Replayed, Hollow]), ReplayMode::Uniform);
        assert_eq!(ReplayMode::from_roles(&[Hollow, Hollow]), ReplayMode::NoPayload);
        assert_eq!(ReplayMode::from_roles(&[Hollow, Live, Live]).get_reducer_rank(), Some(1));
    }

    #[test]
    fn mixed_job_matches_signatures_without_their_operation() {
        let mode = ReplayMode::Mixed { reducer_rank: 0 };
        let reduce = CollectiveSignature::new(CollectiveKind::Reduce).with_length(8).with_root(1);
        let sum = reduce.with_reduction::<f64>(&Op::Sum);
        assert_eq!(mode.adapt_signature(sum), reduce);
        assert_eq!(ReplayMode::Uniform.adapt_signature(sum), sum);
        let gatherv = CollectiveSignature::new(CollectiveKind::Gatherv).with_root(1);
        assert_eq!(mode.adapt_signature(gatherv).to_string(), "alltoallv");
    }
}
