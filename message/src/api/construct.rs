//! Communicator constructors.

use farside_core::Result;

use super::{Communicator, Produced, Request};
use crate::collective::Collective;
use crate::runtime::{ExecutionMode, run_blocking};
use crate::signature::{CollectiveKind, CollectiveSignature};

const DUP: CollectiveSignature = CollectiveSignature::new(CollectiveKind::Dup);

const SPLIT: CollectiveSignature = CollectiveSignature::new(CollectiveKind::Split);

const SPLIT_SHARED: CollectiveSignature = CollectiveSignature::new(CollectiveKind::SplitShared);

impl Communicator {
    /// Creates a communicator of the same ranks with a new context, so that its messages never
    /// match those of this one. Collective.
    ///
    /// # Errors
    /// Only a [collective error](crate::Communicator#collective-errors).
    ///
    /// # Examples
    /// ```
    /// farside::local(2, |world| {
    ///     let library = world.dup()?;
    ///     assert_eq!((library.rank(), library.size()), (world.rank(), 2));
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[doc(alias = "MPI_Comm_dup")]
    pub fn dup(&self) -> Result<Self> {
        run_blocking(self.start_collective(DUP, ExecutionMode::Blocking).into_dup())
    }

    /// [`dup`](Communicator::dup) without blocking.
    ///
    /// # Errors
    /// The request fails as [`dup`](Communicator::dup) does.
    ///
    /// # Cancel safety
    /// Not cancel safe. If the request is dropped the collective continues, as in
    /// [`Communicator::ibarrier`], and this rank drops the new communicator.
    #[doc(alias = "MPI_Comm_idup")]
    pub fn idup(&self) -> Request<Produced<Self>> {
        self.engine_ref().spawn_request(self.start_collective(DUP, ExecutionMode::Task).into_dup())
    }

    /// Creates a communicator of the ranks that pass the same `color`, ordered by `key` and then by
    /// their rank here. A rank that passes no color gets `None`. Collective.
    ///
    /// # Errors
    /// Only a [collective error](crate::Communicator#collective-errors).
    ///
    /// # Examples
    /// ```
    /// farside::local(4, |world| {
    ///     let row = world.split(Some(world.rank() as u32 / 2), 0)?.unwrap();
    ///     assert_eq!((row.rank(), row.size()), (world.rank() % 2, 2));
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[doc(alias = "MPI_Comm_split")]
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Self>> {
        run_blocking(self.start_collective(SPLIT, ExecutionMode::Blocking).into_split(color, key))
    }

    /// [`split`](Communicator::split) without blocking.
    ///
    /// # Errors
    /// The request fails as [`split`](Communicator::split) does.
    ///
    /// # Cancel safety
    /// Not cancel safe. If the request is dropped the collective continues, as in
    /// [`Communicator::ibarrier`], and this rank drops the new communicator.
    pub fn isplit(&self, color: Option<u32>, key: i64) -> Request<Produced<Option<Self>>> {
        self.engine_ref()
            .spawn_request(self.start_collective(SPLIT, ExecutionMode::Task).into_split(color, key))
    }

    /// Creates a communicator of the ranks that share memory with this one, in their order here.
    /// Collective.
    ///
    /// # Errors
    /// Only a [collective error](crate::Communicator#collective-errors).
    #[doc(alias = "MPI_Comm_split_type")]
    pub fn split_shared(&self) -> Result<Self> {
        run_blocking(
            self.start_collective(SPLIT_SHARED, ExecutionMode::Blocking).into_shared_split(),
        )
    }

    /// [`split_shared`](Communicator::split_shared) without blocking.
    ///
    /// # Errors
    /// The request fails as [`split_shared`](Communicator::split_shared) does.
    ///
    /// # Cancel safety
    /// Not cancel safe. If the request is dropped the collective continues, as in
    /// [`Communicator::ibarrier`], and this rank drops the new communicator.
    pub fn isplit_shared(&self) -> Request<Produced<Self>> {
        self.engine_ref().spawn_request(
            self.start_collective(SPLIT_SHARED, ExecutionMode::Task).into_shared_split(),
        )
    }

    /// Creates a communicator of `ranks`, in that order. Only those ranks take part, each with the
    /// same `ranks` and `tag`.
    ///
    /// Concurrent calls with the same `ranks` need different tags. The tag does not conflict with
    /// those of messages.
    ///
    /// # Errors
    /// `InvalidInput` if a rank is out of range or listed twice, or if this rank is not listed.
    /// Otherwise a [communication error](crate::Communicator#communication-errors).
    #[doc(alias = "MPI_Comm_create_group", alias = "create_group")]
    pub fn subset(&self, ranks: &[usize], tag: u32) -> Result<Self> {
        run_blocking(
            Collective::for_subgroup(self, ranks, tag, ExecutionMode::Blocking)?.into_dup(),
        )
    }

    /// [`subset`](Communicator::subset) without blocking.
    ///
    /// # Errors
    /// As for [`subset`](Communicator::subset).
    ///
    /// # Cancel safety
    /// Not cancel safe. If the request is dropped the collective continues, as in
    /// [`Communicator::ibarrier`], and this rank drops the new communicator.
    pub fn isubset(&self, ranks: &[usize], tag: u32) -> Result<Request<Produced<Self>>> {
        let collective = Collective::for_subgroup(self, ranks, tag, ExecutionMode::Task)?;
        Ok(self.engine_ref().spawn_request(collective.into_dup()))
    }
}
