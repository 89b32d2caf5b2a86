//! Atomic operations on one scalar.

use std::marker::PhantomData;

use farside_core::{Error, Result};
use farside_message::service::{Complete, OpResult, StartResult};
use farside_message::{Completion, Integer, Op, Request, Scalar};

use super::epoch::Epoch;
use crate::address::Address;
use crate::atomic_op::{AtomicOp, ResultBuffer, from_bits};
use crate::origin::CompletionMode;

/// The completion type of an atomic operation: its request returns the previous value, a `T`.
pub struct Fetched<T>(PhantomData<T>);

impl<T: Scalar> Completion for Fetched<T> {
    type Output = T;
    type Error = Error;
}

impl<T: Scalar> Complete<T, Error> for Fetched<T> {
    #[inline]
    fn complete(self, result: Result<OpResult>) -> Result<T> {
        result.map(|op_result| from_bits(op_result.value))
    }
}

impl Epoch {
    /// Atomically combines `operand` into the scalar at `address`, and returns the previous value.
    ///
    /// # Errors
    /// `InvalidInput` if `op` is not defined for `T`, and the [access errors](Epoch#errors).
    #[doc(alias = "MPI_Fetch_and_op")]
    #[inline(always)]
    pub fn fetch_and_op<T: Scalar>(&self, operand: T, op: Op, address: Address) -> Result<T> {
        self.rfetch_and_op(operand, op, address)?.wait()
    }

    /// The nonblocking form of [`fetch_and_op`](Epoch::fetch_and_op).
    ///
    /// # Errors
    /// As for `fetch_and_op`, from the call or from its request.
    ///
    /// # Cancel safety
    /// Not cancel safe. If the request is dropped the update still happens, and the fetched value
    /// is lost.
    #[inline(always)]
    pub fn rfetch_and_op<T: Scalar>(
        &self,
        operand: T,
        op: Op,
        address: Address,
    ) -> Result<Request<Fetched<T>>> {
        op.check(T::KIND)?;
        self.start_atomic(AtomicOp::new(op, operand), address)
    }

    /// Atomically adds `value` to the scalar at `address`, and returns the previous value.
    ///
    /// # Errors
    /// The [access errors](Epoch#errors).
    ///
    /// # Examples
    /// ```
    /// let mut tickets = farside::local(3, |world| {
    ///     let window = farside::FixedWindow::create(&world, vec![0u64])?;
    ///     let epoch = window.lock_shared(0)?;
    ///     let ticket = epoch.fetch_add(1u64, window.address(0)?)?;
    ///     epoch.unlock()?;
    ///     window.free()?;
    ///     Ok(ticket)
    /// })?;
    /// tickets.sort();
    /// assert_eq!(tickets, [0, 1, 2]);
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[inline]
    pub fn fetch_add<T: Scalar>(&self, value: T, address: Address) -> Result<T> {
        self.rfetch_add(value, address)?.wait()
    }

    /// The nonblocking form of [`fetch_add`](Epoch::fetch_add).
    ///
    /// # Errors
    /// As for `fetch_add`, from the call or from its request.
    ///
    /// # Cancel safety
    /// Not cancel safe. If the request is dropped the update still happens, and the fetched value
    /// is lost.
    #[inline(always)]
    pub fn rfetch_add<T: Scalar>(&self, value: T, address: Address) -> Result<Request<Fetched<T>>> {
        self.rfetch_and_op(value, Op::Sum, address)
    }

    /// Atomically replaces the integer at `address` with `new` if it equals `expected`. Returns the
    /// previous value.
    ///
    /// # Errors
    /// The [access errors](Epoch#errors).
    #[doc(alias = "MPI_Compare_and_swap")]
    #[inline]
    pub fn compare_and_swap<T: Integer>(&self, expected: T, new: T, address: Address) -> Result<T> {
        self.rcompare_and_swap(expected, new, address)?.wait()
    }

    /// The nonblocking form of [`compare_and_swap`](Epoch::compare_and_swap).
    ///
    /// # Errors
    /// As for `compare_and_swap`, from the call or from its request.
    ///
    /// # Cancel safety
    /// Not cancel safe. If the request is dropped the update still happens, and the fetched value
    /// is lost.
    #[inline(always)]
    pub fn rcompare_and_swap<T: Integer>(
        &self,
        expected: T,
        new: T,
        address: Address,
    ) -> Result<Request<Fetched<T>>> {
        self.start_atomic(AtomicOp::compare_and_swap(expected, new), address)
    }

    #[inline(always)]
    fn start_atomic<T: Scalar>(
        &self,
        atomic_op: AtomicOp,
        address: Address,
    ) -> Result<Request<Fetched<T>>> {
        // The braces copy `atomic_op`, so that it is stored to memory only on the slow path.
        let start_result = match self.try_atomic_fast(atomic_op, address) {
            Some(op_result) => StartResult::completed(op_result),
            None => self.start_atomic_slow(
                CompletionMode::Remote,
                &{ atomic_op },
                address,
                ResultBuffer::NONE,
            )?,
        };
        Ok(self.make_request(start_result, Fetched(PhantomData)))
    }

    /// Starts `atomic_op` without a request. A flush or unlock waits for its completion.
    #[inline(always)]
    pub(super) fn start_atomic_deferred(
        &self,
        atomic_op: AtomicOp,
        address: Address,
        result_buffer: ResultBuffer,
    ) -> Result<()> {
        let Some(op_result) = self.try_atomic_fast(atomic_op, address) else {
            return self
                .start_atomic_slow(CompletionMode::Blocking, &{ atomic_op }, address, result_buffer)
                .map(drop);
        };
        result_buffer.write(op_result.value);
        Ok(())
    }

    #[inline(always)]
    fn try_atomic_fast(&self, atomic_op: AtomicOp, address: Address) -> Option<OpResult> {
        self.try_with_origin_fast(
            address,
            #[inline(always)]
            |origin, engine| origin.try_atomic_fast(engine, atomic_op, address),
        )
    }

    #[cold]
    #[inline(never)]
    fn start_atomic_slow(
        &self,
        mode: CompletionMode,
        atomic_op: &AtomicOp,
        address: Address,
        mut result_buffer: ResultBuffer,
    ) -> Result<StartResult> {
        if let Some(start_result) = self.try_send_fast(
            address,
            #[inline(always)]
            |origin, engine| {
                origin.try_send_atomic_fast(engine, mode, atomic_op, address, &mut result_buffer)
            },
        ) {
            return Ok(start_result);
        }
        self.issue_with_backpressure(mode, address, |origin, engine| {
            origin.start_atomic(engine, mode, *atomic_op, address, result_buffer)
        })
    }
}
