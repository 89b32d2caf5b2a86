//! A collective's state on one rank: its matching key, its options, and its entries in the engine.

use std::any::Any;
use std::hash::BuildHasher;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr;

use farside_core::{Error, Result};
use rustc_hash::FxBuildHasher;

use super::schedule::Participants;
use crate::communicator::Communicator;
use crate::context_id::{TrafficClass, with_class};
use crate::engine::service::State;
use crate::group::Group;
use crate::protocol::collective_table::{ActiveKey, SequenceKey};
use crate::runtime::{EngineRef, ExecutionMode};
use crate::signature::{CollectiveKind, CollectiveSignature, MatchKey};

/// One rank's part in one collective.
pub struct Collective {
    pub(super) engine_ref: ManuallyDrop<EngineRef>,
    pub(super) group: ManuallyDrop<Group>,
    /// Its reference to the communicator's entry in the engine. If it is `None`, the collective
    /// borrows the communicator: `engine_ref` and `group` are uncounted copies, since cloning a group
    /// takes locked instructions.
    sequence: Option<SequenceKey>,
    pub(super) context: u64,
    pub(super) match_key: MatchKey,
    /// `None` for a subgroup's collective or a shrink, which are outside the communicator's order
    /// of collectives.
    pub(super) active_key: Option<ActiveKey>,
    pub(super) mode: ExecutionMode,
    /// Whether the lengths of its receives are upper bounds.
    pub(super) accepts_shorter_messages: bool,
    /// Whether an all-to-all with per-rank counts sends no message for an empty block.
    pub(super) skips_empty_blocks: bool,
    /// Whether it will start no more sends or receives.
    pub(super) is_last_step: bool,
    /// This rank's proposal for the id of a new communicator. `Drop` withdraws it.
    pub(super) proposal: Option<u64>,
    pub(super) error: Option<Error>,
    pub(super) payload_mode: PayloadMode,
    /// The payload of a panic in a user's reduction.
    pub(super) panic: Option<Box<dyn Any + Send>>,
}

/// The payload of this rank's messages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PayloadMode {
    Data,
    /// The messages are empty, and nothing is reduced.
    Omitted,
    /// The collective's error, because this rank lacks data that it would forward.
    Error,
}

impl Collective {
    /// Starts the next collective of `communicator`, on behalf of a window.
    ///
    /// # Safety
    /// Each future that it returns must be run to completion: by `run_blocking` or as a task,
    /// according to `mode`. The engine accesses the buffers that such a future borrows.
    #[inline]
    pub unsafe fn new(communicator: &Communicator, mode: ExecutionMode) -> Self {
        Self::start_next(
            communicator,
            CollectiveSignature::new(CollectiveKind::Window),
            mode,
            false,
        )
    }

    /// # Safety
    /// As for [`Collective::new`]. In blocking mode, `communicator` must also outlive the result.
    #[inline(always)]
    pub(crate) unsafe fn with_signature(
        communicator: &Communicator,
        signature: CollectiveSignature,
        mode: ExecutionMode,
    ) -> Self {
        Self::start_next(communicator, signature, mode, mode == ExecutionMode::Blocking)
    }

    #[inline(always)]
    fn start_next(
        communicator: &Communicator,
        signature: CollectiveSignature,
        mode: ExecutionMode,
        is_borrowed: bool,
    ) -> Self {
        let group = ManuallyDrop::new(match is_borrowed {
            // SAFETY: only `with_signature` borrows, and requires that `communicator` outlives the
            // result. With `is_borrowed` set, the copy is never dropped.
            true => unsafe { ptr::read(&communicator.group) },
            false => communicator.group.clone(),
        });
        let mut error = None;
        let mut collective = Self::with_context(
            communicator,
            TrafficClass::Collective,
            (group, is_borrowed),
            #[inline(always)]
            |State { engine, .. }| {
                let is_blocking = mode == ExecutionMode::Blocking;
                let (active_key, number, is_concurrent) =
                    engine.start_collective(communicator.sequence, signature, is_blocking);
                // With one rank, the order of the calls cannot matter.
                if is_concurrent && communicator.size() > 1 {
                    error = Some(create_concurrent_call_error(signature));
                }
                (signature.to_key(number, engine.rank_context().size), Some(active_key))
            },
            mode,
        );
        collective.accepts_shorter_messages = signature.accepts_shorter_messages();
        // A call that takes its address would make the caller copy the collective.
        if error.is_some() {
            (collective.error, collective.payload_mode) = (error, PayloadMode::Error);
        }
        collective
    }

    /// Starts a collective in which only `ranks` take part.
    pub(crate) fn for_subgroup(
        communicator: &Communicator,
        ranks: &[usize],
        tag: u32,
        mode: ExecutionMode,
    ) -> Result<Self> {
        // The hash separates calls that have the same tag and different ranks.
        let hash = FxBuildHasher.hash_one(ranks);
        let match_key =
            MatchKey::new(tag ^ hash as u32, hash, communicator.engine_ref().rank_context().size);
        let group = communicator.group.create_subgroup(ranks)?;
        Ok(Self::with_context(
            communicator,
            TrafficClass::GroupCreation,
            (ManuallyDrop::new(group), false),
            |_| (match_key, None),
            mode,
        ))
    }

    /// Starts a collective that continues when ranks have failed.
    pub(crate) fn for_shrink(communicator: &Communicator, mode: ExecutionMode) -> Self {
        let match_key = MatchKey::new(
            communicator.allocate_shrink_number(),
            0,
            communicator.engine_ref().rank_context().size,
        );
        let group = (ManuallyDrop::new(communicator.group.clone()), false);
        Self::with_context(communicator, TrafficClass::Recovery, group, |_| (match_key, None), mode)
    }

    /// If `is_borrowed`, `group` is an uncounted copy, and the result borrows the engine too.
    #[inline(always)]
    fn with_context(
        communicator: &Communicator,
        class: TrafficClass,
        (group, is_borrowed): (ManuallyDrop<Group>, bool),
        create_keys: impl FnOnce(&mut State) -> (MatchKey, Option<ActiveKey>),
        mode: ExecutionMode,
    ) -> Self {
        let context = with_class(communicator.context, class);
        let engine_ref = communicator.engine_ref();
        let (engine_ref, (match_key, active_key)) = if is_borrowed {
            let keys = engine_ref.with_locked(create_keys);
            // SAFETY: `communicator` outlives a borrowing collective, which never drops the copy.
            (unsafe { ptr::read(engine_ref) }, keys)
        } else {
            engine_ref.clone_with(
                #[inline(always)]
                |state| {
                    state.engine.contexts.collectives_mut().acquire_sequence(communicator.sequence);
                    create_keys(state)
                },
            )
        };
        Self {
            engine_ref: ManuallyDrop::new(engine_ref),
            group,
            sequence: (!is_borrowed).then_some(communicator.sequence),
            context,
            match_key,
            active_key,
            mode,
            accepts_shorter_messages: false,
            is_last_step: false,
            proposal: None,
            error: None,
            payload_mode: PayloadMode::Data,
            skips_empty_blocks: false,
            panic: None,
        }
    }

    /// Makes the lengths of its receives upper bounds.
    #[inline]
    pub(crate) fn accept_shorter_messages(&mut self) {
        self.accepts_shorter_messages = true;
    }

    /// Makes an all-to-all with per-rank counts send no message for an empty block.
    #[inline]
    pub(crate) fn skip_empty_blocks(&mut self) {
        self.skips_empty_blocks = true;
    }

    /// Makes it send empty messages in place of its data, and reduce nothing.
    #[inline]
    pub(crate) fn omit_payloads(&mut self) {
        if self.payload_mode == PayloadMode::Data {
            self.payload_mode = PayloadMode::Omitted;
        }
    }

    #[inline]
    pub(super) fn get_rank_and_size(&self) -> (usize, usize) {
        (self.group.rank(), self.group.size())
    }

    /// Returns `ranks` by node if they are the whole group, and that has several ranks on a node and
    /// several nodes. Unless `may_reorder`, each node's ranks must also be consecutive.
    #[inline(always)]
    pub(super) fn select_participants(
        &self,
        ranks: Range<usize>,
        may_reorder: impl FnOnce() -> bool,
    ) -> Participants<'_> {
        match self.group.nodes() {
            Some(nodes)
                if ranks.len() == self.group.size()
                    && (nodes.is_in_rank_order() || may_reorder()) =>
            {
                Participants::Nodes(nodes)
            }
            _ => Participants::Range(ranks),
        }
    }
}

#[cold]
fn create_concurrent_call_error(signature: CollectiveSignature) -> Error {
    Error::invalid_input(format_args!(
        "{signature} was called during another blocking collective on the same communicator, so their order is undefined; give each thread its own communicator from `dup`"
    ))
}

impl Drop for Collective {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn release_state(collective: &mut Collective) {
            let Collective { proposal, sequence, active_key, .. } = *collective;
            collective.engine_ref.with_locked(|State { engine, .. }| {
                proposal.into_iter().for_each(|proposal| engine.withdraw_proposal(proposal));
                active_key.into_iter().for_each(|key| engine.complete_collective(key));
                sequence.into_iter().for_each(|sequence| engine.release_sequence(sequence));
            });
            if sequence.is_some() {
                // SAFETY: `collective` owns both fields, and is being dropped.
                unsafe {
                    ManuallyDrop::drop(&mut collective.group);
                    ManuallyDrop::drop(&mut collective.engine_ref);
                }
            }
        }

        if let (None, Some(key), None) = (self.sequence, self.active_key, self.proposal)
            && let Some(()) = self.engine_ref.try_with_biased(
                #[inline(always)]
                |state| state.engine.try_complete_collective_fast(key),
            )
        {
            return;
        }
        release_state(self);
    }
}
