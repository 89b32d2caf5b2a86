//! Accumulates and get-accumulates.

use farside_core::{Layout, Result};
use farside_message::{Failed, Kept, Op, RecvBuffer, Request, Scalar, SendBuffer};

use super::buffers::WriteOp;
use super::epoch::Epoch;
use super::noncontiguous::Place;
use crate::atomic_op::{AtomicOp, ResultBuffer};
use crate::element_op::ElementOp;

impl Epoch {
    /// Atomically combines each element of `data` into the corresponding element at `destination`.
    /// It completes as [`put`](Epoch::put) does.
    ///
    /// # Errors
    /// `InvalidInput` if `op` is not defined for `T`, or if the layout of `destination` does not
    /// select whole elements with the total size of `data`. Also the [access errors](Epoch#errors).
    ///
    /// # Examples
    /// ```
    /// use farside::{FixedWindow, Op};
    ///
    /// farside::local(3, |world| {
    ///     let window = FixedWindow::create(&world, vec![0u32; 2])?;
    ///     let epoch = window.lock_shared(0)?;
    ///     epoch.accumulate(&[1u32, 10], Op::Sum, window.address(0)?)?;
    ///     epoch.unlock()?;
    ///     let sums = window.free()?;
    ///     assert_eq!(sums, if world.rank() == 0 { [3, 30] } else { [0, 0] });
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[doc(alias = "MPI_Accumulate")]
    #[inline]
    pub fn accumulate<'a, T: Scalar>(
        &self,
        data: &[T],
        op: Op,
        destination: impl Into<Place<'a>>,
    ) -> Result<()> {
        let destination = destination.into();
        if let ([operand], None) = (data, destination.layout) {
            op.check(T::KIND)?;
            let atomic_op = AtomicOp::new(op, *operand);
            return self.start_atomic_deferred(atomic_op, destination.address, ResultBuffer::NONE);
        }
        let element_op = ElementOp::new_atomic(op, T::KIND, false);
        self.write_blocking(
            bytemuck::cast_slice(data),
            WriteOp::Vector(element_op, None, destination),
        )
    }

    /// [`accumulate`](Epoch::accumulate) for the part of `data` that `layout` selects.
    ///
    /// # Errors
    /// As for `accumulate`, and `InvalidInput` if `layout` extends beyond `data` or splits an
    /// element.
    pub fn accumulate_segments<'a, T: Scalar>(
        &self,
        data: &[T],
        layout: &Layout,
        op: Op,
        destination: impl Into<Place<'a>>,
    ) -> Result<()> {
        let element_op = ElementOp::new_atomic(op, T::KIND, false);
        let write_op = WriteOp::Vector(element_op, Some(layout), destination.into());
        self.write_blocking(bytemuck::cast_slice(data), write_op)
    }

    /// The nonblocking form of [`accumulate`](Epoch::accumulate).
    ///
    /// # Errors
    /// As for `accumulate`, from the call or from its request. Both return `data` with the error.
    ///
    /// # Cancel safety
    /// As for [`rput`](Epoch::rput): the operation still happens if the request is dropped.
    #[doc(alias = "MPI_Raccumulate")]
    pub fn raccumulate<'a, B: SendBuffer<Element: Scalar>>(
        &self,
        data: B,
        op: Op,
        destination: impl Into<Place<'a>>,
    ) -> Result<Request<B>, Failed<B>> {
        let element_op = ElementOp::new_atomic(op, B::Element::KIND, false);
        self.write_owned(data, WriteOp::Vector(element_op, None, destination.into()))
    }

    /// The nonblocking form of [`accumulate_segments`](Epoch::accumulate_segments).
    ///
    /// # Errors
    /// As for `accumulate_segments`, from the call or from its request. Both return `data` with the
    /// error.
    ///
    /// # Cancel safety
    /// As for [`rput`](Epoch::rput): the operation still happens if the request is dropped.
    pub fn raccumulate_segments<'a, B: SendBuffer<Element: Scalar>>(
        &self,
        data: B,
        layout: &Layout,
        op: Op,
        destination: impl Into<Place<'a>>,
    ) -> Result<Request<B>, Failed<B>> {
        let element_op = ElementOp::new_atomic(op, B::Element::KIND, false);
        self.write_owned(data, WriteOp::Vector(element_op, Some(layout), destination.into()))
    }

    /// [`accumulate`](Epoch::accumulate) that also stores the target's previous elements in
    /// `previous`, and blocks until it has. With [`Op::NoOp`], `data` is ignored.
    ///
    /// # Errors
    /// As for `accumulate`, and `InvalidInput` if `data` and `previous` differ in length.
    #[doc(alias = "MPI_Get_accumulate")]
    pub fn get_accumulate<'a, T: Scalar>(
        &self,
        data: &[T],
        previous: &mut [T],
        op: Op,
        target: impl Into<Place<'a>>,
    ) -> Result<()> {
        let element_op = ElementOp::new_atomic(op, T::KIND, true);
        let (data, previous) = (bytemuck::cast_slice(data), bytemuck::cast_slice_mut(previous));
        self.get_accumulate_blocking(data, previous, element_op, target.into())
    }

    /// The nonblocking form of [`get_accumulate`](Epoch::get_accumulate).
    ///
    /// # Errors
    /// As for `get_accumulate`, from the call or from its request. Both return the buffers with the
    /// error.
    ///
    /// # Cancel safety
    /// Not cancel safe. If the request is dropped the update still happens, and the fetched value
    /// is lost.
    #[doc(alias = "MPI_Rget_accumulate")]
    #[expect(
        clippy::type_complexity,
        reason = "the request and error types of any operation, for two buffers"
    )]
    pub fn rget_accumulate<
        'a,
        S: SendBuffer<Element: Scalar>,
        R: RecvBuffer<Element = S::Element>,
    >(
        &self,
        data: S,
        previous: R,
        op: Op,
        target: impl Into<Place<'a>>,
    ) -> Result<Request<Kept<(S, R)>>, Failed<(S, R)>> {
        let element_op = ElementOp::new_atomic(op, S::Element::KIND, true);
        self.get_accumulate_owned((data, previous), element_op, target.into())
    }
}
