//! Reduce, allreduce, the scans and reduce-scatter.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use farside_core::Result;

use super::start::{StartedRequest, box_task};
use crate::api::{Communicator, RecvBuffer, SendBuffer};
use crate::collective::{Blocks, Collective, Operands};
use crate::engine::OpResult;
use crate::engine::task::{TaskFuture, TaskThreads};
use crate::reduce_op::Reduction;
use crate::runtime::{ExecutionMode, run_blocking};
use crate::signature::ResultScope;
use crate::signature::{CollectiveKind, CollectiveSignature};
use crate::trace::{CollectiveCall, to_byte_lens};

impl Communicator {
    /// Replaces the `data` of `root` with the reduction of all ranks' `data` by `op`, in rank
    /// order. The other ranks' `data` is unchanged.
    ///
    /// # Errors
    /// `InvalidInput` if `root` is out of range or `op` does not support `T`, or a [collective
    /// error](crate::Communicator#collective-errors).
    #[doc(alias = "MPI_Reduce")]
    pub fn reduce<T: Pod>(&self, data: &mut [T], op: impl Reduction<T>, root: usize) -> Result<()> {
        self.reduce_operands(Operands::in_place(data), op, root)
    }

    /// [`reduce`](Communicator::reduce) that writes to `result` and leaves `data` unchanged. Only
    /// `root` needs a `result`.
    ///
    /// # Errors
    /// As for [`reduce`](Communicator::reduce), and `InvalidInput` if the root's `result` and
    /// `data` differ in length.
    #[doc(alias = "MPI_Reduce")]
    pub fn reduce_into<T: Pod>(
        &self,
        data: &[T],
        result: &mut [T],
        op: impl Reduction<T>,
        root: usize,
    ) -> Result<()> {
        self.reduce_operands(Operands { input: Some(data), result }, op, root)
    }

    fn reduce_operands<T: Pod>(
        &self,
        operands: Operands<T>,
        op: impl Reduction<T>,
        root: usize,
    ) -> Result<()> {
        self.run_reduction(
            ResultScope::Root(root),
            operands,
            op,
            #[inline(always)]
            |collective, operands, op| run_blocking(collective.reduce(operands, op, root)),
        )
    }

    /// [`reduce`](Communicator::reduce) without blocking. `op` may run on any thread.
    ///
    /// # Errors
    /// As for [`reduce`](Communicator::reduce). The error has the buffer.
    ///
    /// # Cancel safety
    /// Not cancel safe: the collective continues if the request is dropped. See
    /// [`Communicator::ibarrier`].
    #[doc(alias = "MPI_Ireduce")]
    pub fn ireduce<B: RecvBuffer<Element: Send + Sync>>(
        &self,
        data: B,
        op: impl Reduction<B::Element> + Send + 'static,
        root: usize,
    ) -> StartedRequest<B> {
        self.spawn_in_place(data, op, |operands, op| self.create_reduce_task(operands, op, root))
    }

    /// [`reduce_into`](Communicator::reduce_into) without blocking. `op` may run on any thread.
    ///
    /// # Errors
    /// As for [`reduce_into`](Communicator::reduce_into). The error has the buffers.
    ///
    /// # Cancel safety
    /// Not cancel safe: the collective continues if the request is dropped. See
    /// [`Communicator::ibarrier`].
    #[doc(alias = "MPI_Ireduce")]
    pub fn ireduce_into<
        S: SendBuffer<Element: Send + Sync>,
        R: RecvBuffer<Element = S::Element>,
    >(
        &self,
        data: S,
        result: R,
        op: impl Reduction<S::Element> + Send + 'static,
        root: usize,
    ) -> StartedRequest<(S, R)> {
        self.spawn_with_buffers((data, result), TaskThreads::for_reduction(&op), |data, result| {
            self.create_reduce_task(Operands::from_bytes(data, result), op, root)
        })
    }

    fn create_reduce_task<T: Pod + Send + Sync>(
        &self,
        operands: Operands<'static, T>,
        op: impl Reduction<T> + Send + 'static,
        root: usize,
    ) -> Result<TaskFuture> {
        self.create_reduction_task(
            ResultScope::Root(root),
            operands,
            op,
            #[inline(always)]
            move |mut collective, operands, op| async move {
                collective.reduce(operands, op, root).await;
                collective.take_task_result()
            },
        )
    }

    /// Replaces every rank's `data` with the reduction of all ranks' `data` by `op`. All ranks get
    /// the same bits.
    ///
    /// # Errors
    /// `InvalidInput` if `op` does not support `T`, or a [collective
    /// error](crate::Communicator#collective-errors).
    ///
    /// # Examples
    /// ```
    /// farside::local(3, |world| {
    ///     let mut data = [world.rank() as f64, 1.0];
    ///     world.allreduce(&mut data, farside::Op::Sum)?;
    ///     assert_eq!(data, [3.0, 3.0]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[doc(alias = "MPI_Allreduce")]
    pub fn allreduce<T: Pod>(&self, data: &mut [T], op: impl Reduction<T>) -> Result<()> {
        self.allreduce_operands(Operands::in_place(data), op)
    }

    /// [`allreduce`](Communicator::allreduce) that writes to `result` and leaves `data` unchanged.
    ///
    /// # Errors
    /// As for [`allreduce`](Communicator::allreduce), and `InvalidInput` if `result` and `data`
    /// differ in length.
    #[doc(alias = "MPI_Allreduce")]
    pub fn allreduce_into<T: Pod>(
        &self,
        data: &[T],
        result: &mut [T],
        op: impl Reduction<T>,
    ) -> Result<()> {
        self.allreduce_operands(Operands { input: Some(data), result }, op)
    }

    fn allreduce_operands<T: Pod>(
        &self,
        operands: Operands<T>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        self.run_reduction(
            ResultScope::All,
            operands,
            op,
            #[inline(always)]
            |collective, operands, op| run_blocking(collective.allreduce(operands, op)),
        )
    }

    /// [`allreduce`](Communicator::allreduce) without blocking. `op` may run on any thread.
    ///
    /// # Errors
    /// As for [`allreduce`](Communicator::allreduce). The error has the buffer.
    ///
    /// # Cancel safety
    /// Not cancel safe: the collective continues if the request is dropped. See
    /// [`Communicator::ibarrier`].
    ///
    /// # Examples
    /// ```
    /// farside::local(3, |world| {
    ///     let request = world.iallreduce(vec![world.rank() as u64], farside::Op::Max)?;
    ///     assert_eq!(request.wait()?, [2]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[doc(alias = "MPI_Iallreduce")]
    pub fn iallreduce<B: RecvBuffer<Element: Send + Sync>>(
        &self,
        data: B,
        op: impl Reduction<B::Element> + Send + 'static,
    ) -> StartedRequest<B> {
        self.spawn_in_place(data, op, |operands, op| self.create_allreduce_task(operands, op))
    }

    /// [`allreduce_into`](Communicator::allreduce_into) without blocking. `op` may run on any
    /// thread.
    ///
    /// # Errors
    /// As for [`allreduce_into`](Communicator::allreduce_into). The error has the buffers.
    ///
    /// # Cancel safety
    /// Not cancel safe: the collective continues if the request is dropped. See
    /// [`Communicator::ibarrier`].
    #[doc(alias = "MPI_Iallreduce")]
    pub fn iallreduce_into<
        S: SendBuffer<Element: Send + Sync>,
        R: RecvBuffer<Element = S::Element>,
    >(
        &self,
        data: S,
        result: R,
        op: impl Reduction<S::Element> + Send + 'static,
    ) -> StartedRequest<(S, R)> {
        self.spawn_with_buffers((data, result), TaskThreads::for_reduction(&op), |data, result| {
            self.create_allreduce_task(Operands::from_bytes(data, result), op)
        })
    }

    fn create_allreduce_task<T: Pod + Send + Sync>(
        &self,
        operands: Operands<'static, T>,
        op: impl Reduction<T> + Send + 'static,
    ) -> Result<TaskFuture> {
        self.create_reduction_task(
            ResultScope::All,
            operands,
            op,
            #[inline(always)]
            |mut collective, operands, op| async move {
                collective.allreduce(operands, op).await;
                collective.take_task_result()
            },
        )
    }

    /// Replaces the `data` of rank `n` with the reduction of the `data` of ranks `0..=n`.
    ///
    /// # Errors
    /// As for [`allreduce`](Communicator::allreduce).
    #[doc(alias = "MPI_Scan")]
    pub fn scan<T: Pod>(&self, data: &mut [T], op: impl Reduction<T>) -> Result<()> {
        self.run_reduction(
            ResultScope::Inclusive,
            Operands::in_place(data),
            op,
            #[inline(always)]
            |collective, operands, op| run_blocking(collective.scan(operands.result, op, true)),
        )
    }

    /// [`scan`](Communicator::scan) without blocking. `op` may run on any thread.
    ///
    /// # Errors
    /// As for [`allreduce`](Communicator::allreduce). The error has the buffer.
    ///
    /// # Cancel safety
    /// Not cancel safe: the collective continues if the request is dropped. See
    /// [`Communicator::ibarrier`].
    #[doc(alias = "MPI_Iscan")]
    pub fn iscan<B: RecvBuffer<Element: Send + Sync>>(
        &self,
        data: B,
        op: impl Reduction<B::Element> + Send + 'static,
    ) -> StartedRequest<B> {
        self.spawn_scan(ResultScope::Inclusive, data, op)
    }

    /// Replaces the `data` of rank `n` with the reduction of the `data` of ranks `0..n`. That of
    /// rank 0 is unchanged.
    ///
    /// # Errors
    /// As for [`allreduce`](Communicator::allreduce).
    #[doc(alias = "MPI_Exscan")]
    pub fn exscan<T: Pod>(&self, data: &mut [T], op: impl Reduction<T>) -> Result<()> {
        self.run_reduction(
            ResultScope::Exclusive,
            Operands::in_place(data),
            op,
            #[inline(always)]
            |collective, operands, op| run_blocking(collective.scan(operands.result, op, false)),
        )
    }

    /// [`exscan`](Communicator::exscan) without blocking. `op` may run on any thread.
    ///
    /// # Errors
    /// As for [`allreduce`](Communicator::allreduce). The error has the buffer.
    ///
    /// # Cancel safety
    /// Not cancel safe: the collective continues if the request is dropped. See
    /// [`Communicator::ibarrier`].
    #[doc(alias = "MPI_Iexscan")]
    pub fn iexscan<B: RecvBuffer<Element: Send + Sync>>(
        &self,
        data: B,
        op: impl Reduction<B::Element> + Send + 'static,
    ) -> StartedRequest<B> {
        self.spawn_scan(ResultScope::Exclusive, data, op)
    }

    fn spawn_scan<B: RecvBuffer<Element: Send + Sync>>(
        &self,
        scope: ResultScope,
        data: B,
        op: impl Reduction<B::Element> + Send + 'static,
    ) -> StartedRequest<B> {
        self.spawn_in_place(data, op, |operands, op| {
            self.create_reduction_task(
                scope,
                operands,
                op,
                #[inline(always)]
                move |mut collective, operands, op| async move {
                    collective.scan(operands.result, op, scope == ResultScope::Inclusive).await;
                    collective.take_task_result()
                },
            )
        })
    }

    /// Reduces all ranks' `data` by `op`, and scatters the result: rank `n` gets the next
    /// `counts[n]` elements in its `part`.
    ///
    /// # Errors
    /// As for [`allreduce`](Communicator::allreduce), and `InvalidInput` if `counts` does not have
    /// one entry per rank, or disagrees with the length of `data` or `part`.
    #[doc(alias = "MPI_Reduce_scatter")]
    pub fn reduce_scatter<T: Pod>(
        &self,
        data: &[T],
        part: &mut [T],
        counts: &[usize],
        op: impl Reduction<T>,
    ) -> Result<()> {
        self.trace_collective(
            || CollectiveCall::ReduceScatter { lens: to_byte_lens::<T>(counts) },
            #[inline(always)]
            || {
                let (mut collective, blocks) =
                    self.start_reduce_scatter(ExecutionMode::Blocking, (data, part), counts, &op)?;
                run_blocking(collective.reduce_scatter((data, part), &blocks, op));
                collective.take_result()
            },
        )
    }

    /// [`reduce_scatter`](Communicator::reduce_scatter) without blocking. `op` may run on any
    /// thread.
    ///
    /// # Errors
    /// As for [`reduce_scatter`](Communicator::reduce_scatter). The error has the buffers.
    ///
    /// # Cancel safety
    /// Not cancel safe: the collective continues if the request is dropped. See
    /// [`Communicator::ibarrier`].
    #[doc(alias = "MPI_Ireduce_scatter")]
    pub fn ireduce_scatter<
        S: SendBuffer<Element: Send + Sync>,
        R: RecvBuffer<Element = S::Element>,
    >(
        &self,
        (data, part): (S, R),
        counts: &[usize],
        op: impl Reduction<S::Element> + Send + 'static,
    ) -> StartedRequest<(S, R)> {
        self.spawn_with_buffers((data, part), TaskThreads::for_reduction(&op), |data, part| {
            let (data, part) = (cast_slice(data), cast_slice_mut(part));
            let (mut collective, blocks) =
                self.start_reduce_scatter(ExecutionMode::Task, (data, part), counts, &op)?;
            Ok(box_task(|| async move {
                collective.reduce_scatter((data, part), &blocks, op).await;
                collective.take_task_result()
            }))
        })
    }

    #[inline(always)]
    fn start_reduce_scatter<T: Pod>(
        &self,
        mode: ExecutionMode,
        (data, part): (&[T], &[T]),
        counts: &[usize],
        op: &impl Reduction<T>,
    ) -> Result<(Collective, Blocks)> {
        op.check()?;
        let blocks = Blocks::from_counts::<T>(counts, self.size())?;
        blocks.check_len(0..self.size(), cast_slice(data))?;
        blocks.check_len(self.rank()..self.rank() + 1, cast_slice(part))?;
        let signature = blocks
            .add_to_signature(CollectiveSignature::new(CollectiveKind::ReduceScatter))
            .with_reduction(op);
        Ok((self.start_data_collective(signature, mode), blocks))
    }

    /// Starts a blocking reduction, which `run_algorithm` runs.
    #[inline(always)]
    fn run_reduction<'a, T: Pod, R: Reduction<T>>(
        &self,
        scope: ResultScope,
        operands: Operands<'a, T>,
        op: R,
        run_algorithm: impl FnOnce(&mut Collective, Operands<'a, T>, R),
    ) -> Result<()> {
        let (len, element_size) = (size_of_val(operands.input()), size_of::<T>() * op.unit());
        self.trace_collective(
            move || CollectiveCall::Reduce { len, element_size, scope },
            #[inline(always)]
            || {
                let mut collective =
                    self.start_reduction(scope, &operands, &op, ExecutionMode::Blocking)?;
                match self.replay_mode.get_reducer_rank() {
                    None => run_algorithm(&mut collective, operands, op),
                    Some(rank) => {
                        run_blocking(Box::pin(collective.reduce_linear(rank, operands, op, scope)))
                    }
                }
                collective.take_result()
            },
        )
    }

    /// Spawns the future that `create_task` returns for the elements of `data`.
    fn spawn_in_place<B: RecvBuffer, R: Reduction<B::Element>>(
        &self,
        data: B,
        op: R,
        create_task: impl FnOnce(Operands<'static, B::Element>, R) -> Result<TaskFuture>,
    ) -> StartedRequest<B> {
        let threads = TaskThreads::for_reduction(&op);
        self.spawn_with_buffer(data, threads, |data| create_task(Operands::in_place(data), op))
    }

    /// The non-blocking form of [`run_reduction`](Self::run_reduction).
    #[inline(always)]
    fn create_reduction_task<T, R, F>(
        &self,
        scope: ResultScope,
        operands: Operands<'static, T>,
        op: R,
        create_future: impl FnOnce(Collective, Operands<'static, T>, R) -> F,
    ) -> Result<TaskFuture>
    where
        T: Pod + Send + Sync,
        R: Reduction<T> + Send + 'static,
        F: Future<Output = Result<OpResult>> + Send + 'static,
    {
        let mut collective = self.start_reduction(scope, &operands, &op, ExecutionMode::Task)?;
        Ok(match self.replay_mode.get_reducer_rank() {
            None => box_task(|| create_future(collective, operands, op)),
            Some(rank) => box_task(|| async move {
                collective.reduce_linear(rank, operands, op, scope).await;
                collective.take_task_result()
            }),
        })
    }

    /// Checks the arguments of a reduction, and starts it.
    #[inline(always)]
    fn start_reduction<T: Pod>(
        &self,
        scope: ResultScope,
        operands: &Operands<T>,
        op: &impl Reduction<T>,
        mode: ExecutionMode,
    ) -> Result<Collective> {
        op.check()?;
        let signature = match scope {
            // Only the root can check its `result`, so it does that while it takes part.
            ResultScope::Root(root) => self
                .group
                .get_member(root)
                .map(|_| CollectiveSignature::new(CollectiveKind::Reduce).with_root(root))?,
            ResultScope::All => {
                operands.check().map(|()| CollectiveSignature::new(CollectiveKind::Allreduce))?
            }
            ResultScope::Inclusive => CollectiveSignature::new(CollectiveKind::Scan),
            ResultScope::Exclusive => CollectiveSignature::new(CollectiveKind::Exscan),
        };
        Ok(self.start_data_collective(
            signature.with_length(size_of_val(operands.input())).with_reduction(op),
            mode,
        ))
    }
}
