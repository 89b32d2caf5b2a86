//! Reductions between two groups of a communicator's ranks.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use farside_core::{Error, Result};

use super::start::{StartedRequest, box_task};
use crate::api::{Communicator, RecvBuffer, SendBuffer};
use crate::collective::{Blocks, Collective, Operands, Receivers};
use crate::engine::task::TaskThreads;
use crate::reduce_op::Reduction;
use crate::runtime::{ExecutionMode, run_blocking};
use crate::signature::{CollectiveKind, CollectiveSignature};

/// The ranks that get the result of [`Communicator::reduce_between_groups`].
#[derive(Clone, Debug)]
pub enum GroupScope {
    /// This rank of the communicator. Its `data` and all other ranks' `result` are ignored, as are
    /// both buffers of the other ranks in its group.
    Root(usize),
    /// Every rank of both groups.
    All,
    /// Rank `n` of the caller's group gets the next `counts[n]` elements.
    Scattered(Vec<usize>),
}

impl Communicator {
    /// Reduces each group's `data` by `op`, and writes that to the `result` of the other group, as
    /// MPI's reductions on an intercommunicator do. The ranks below `first_group_len` form one
    /// group, and the others the second.
    ///
    /// # Errors
    /// As for [`allreduce`](Communicator::allreduce), and `InvalidInput` if a group is empty, or if
    /// `scope` is out of range or disagrees with the length of `data` or `result`.
    ///
    /// # Examples
    /// ```
    /// use farside::{Op, raw::GroupScope};
    ///
    /// farside::local(3, |world| {
    ///     let mut sum = [0];
    ///     world.reduce_between_groups((&[world.rank()], &mut sum), 1, &GroupScope::All, Op::Sum)?;
    ///     assert_eq!(sum, [if world.rank() == 0 { 3 } else { 0 }]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    pub fn reduce_between_groups<T: Pod>(
        &self,
        (data, result): (&[T], &mut [T]),
        first_group_len: usize,
        scope: &GroupScope,
        op: impl Reduction<T>,
    ) -> Result<()> {
        let groups = self.split_into_groups(first_group_len)?;
        let (mut collective, receivers) = self.start_group_reduction(
            ExecutionMode::Blocking,
            (data, &mut *result),
            (&groups[0], scope),
            &op,
        )?;
        let buffers = (data, cast_slice_mut(result));
        run_blocking(collective.reduce_between_groups(groups, buffers, receivers, op));
        collective.take_result()
    }

    /// [`reduce_between_groups`](Communicator::reduce_between_groups) without blocking. `op` may
    /// run on any thread.
    ///
    /// # Errors
    /// As for [`reduce_between_groups`](Communicator::reduce_between_groups). The error has the
    /// buffers.
    ///
    /// # Cancel safety
    /// Not cancel safe: the collective continues if the request is dropped. See
    /// [`Communicator::ibarrier`].
    pub fn ireduce_between_groups<
        S: SendBuffer<Element: Send + Sync>,
        R: RecvBuffer<Element = S::Element>,
    >(
        &self,
        buffers: (S, R),
        first_group_len: usize,
        scope: &GroupScope,
        op: impl Reduction<S::Element> + Send + 'static,
    ) -> StartedRequest<(S, R)> {
        self.spawn_with_buffers(buffers, TaskThreads::for_reduction(&op), |data, result| {
            let groups = self.split_into_groups(first_group_len)?;
            let data: &[S::Element] = cast_slice(data);
            let (mut collective, receivers) = self.start_group_reduction(
                ExecutionMode::Task,
                (data, cast_slice_mut(result)),
                (&groups[0], scope),
                &op,
            )?;
            Ok(box_task(|| async move {
                collective.reduce_between_groups(groups, (data, result), receivers, op).await;
                collective.take_task_result()
            }))
        })
    }

    /// Returns this rank's group, and the other one.
    fn split_into_groups(&self, first_group_len: usize) -> Result<[Range<usize>; 2]> {
        let (first, second) = (0..first_group_len, first_group_len..self.size());
        if first.is_empty() || second.is_empty() {
            return Err(Error::invalid_input(format_args!(
                "`first_group_len` is {first_group_len}, which leaves a group of the {} ranks empty",
                self.size()
            )));
        }
        Ok(if first.contains(&self.rank()) { [first, second] } else { [second, first] })
    }

    /// Checks the arguments of a reduction between groups, and starts it.
    fn start_group_reduction<T: Pod>(
        &self,
        mode: ExecutionMode,
        (data, result): (&[T], &mut [T]),
        (local, scope): (&Range<usize>, &GroupScope),
        op: &impl Reduction<T>,
    ) -> Result<(Collective, Receivers)> {
        op.check()?;
        let mut len = size_of_val(data);
        let (signature, receivers) = match *scope {
            GroupScope::Root(root) => {
                if self.group.get_member(root)?.rank as usize == self.rank() {
                    len = size_of_val(result);
                }
                let signature = CollectiveSignature::new(CollectiveKind::Reduce).with_root(root);
                (signature, Receivers::Root(root))
            }
            GroupScope::All => {
                Operands { input: Some(data), result }.check()?;
                (CollectiveSignature::new(CollectiveKind::Allreduce), Receivers::All)
            }
            GroupScope::Scattered(ref counts) => {
                let (blocks, index) =
                    (Blocks::from_counts::<T>(counts, local.len())?, self.rank() - local.start);
                blocks.check_len(0..local.len(), cast_slice(data))?;
                blocks.check_len(index..index + 1, cast_slice(result))?;
                let signature = CollectiveSignature::new(CollectiveKind::ReduceScatter);
                (signature, Receivers::Scattered(blocks))
            }
        };
        let signature = signature.with_length(len).with_reduction(op);
        Ok((self.start_data_collective(signature, mode), receivers))
    }
}
