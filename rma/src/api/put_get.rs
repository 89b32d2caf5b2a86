//! Contiguous puts and gets.

use bytemuck::Pod;
use farside_core::Result;
use farside_core::{DestinationBuffer, SourceBuffer};
use farside_message::service::{Engine, OpResult, StartResult};
use farside_message::{Failed, RecvBuffer, Request, Scope, Scoped, SendBuffer};

use super::buffers::{ReadOp, WriteOp};
use super::epoch::Epoch;
use crate::address::Address;
use crate::origin::{CompletionMode, Origin, OriginBuffer, TransferStep};

impl Epoch {
    /// Writes `data` to `destination`, and returns once `data` may be modified.
    ///
    /// The write is complete at the target after the next flush or unlock. [`Epoch`] has an
    /// example.
    ///
    /// # Errors
    /// The [access errors](Epoch#errors). The next flush or unlock may be the first to report them.
    #[doc(alias = "MPI_Put")]
    #[inline(always)]
    pub fn put<T: Pod>(&self, data: &[T], destination: Address) -> Result<()> {
        self.put_bytes(bytemuck::cast_slice(data), destination)
    }

    #[inline]
    fn put_bytes(&self, data: &[u8], destination: Address) -> Result<()> {
        self.write_blocking(data, WriteOp::Put(destination))
    }

    /// Fills `buffer` from `source`, and blocks until the data has arrived.
    ///
    /// # Errors
    /// The [access errors](Epoch#errors).
    #[doc(alias = "MPI_Get")]
    #[inline(always)]
    pub fn get<T: Pod>(&self, buffer: &mut [T], source: Address) -> Result<()> {
        self.get_bytes(bytemuck::cast_slice_mut(buffer), source)
    }

    #[inline]
    fn get_bytes(&self, buffer: &mut [u8], source: Address) -> Result<()> {
        self.read_blocking(buffer, ReadOp::Get(source))
    }

    /// Starts writing `data` to `destination`. The request returns `data`. The write is complete at
    /// the target after the next flush or unlock.
    ///
    /// # Errors
    /// The [access errors](Epoch#errors), from the call or from its request. Both return `data`
    /// with the error.
    ///
    /// # Cancel safety
    /// If the request is dropped the operation still happens, so repeating it applies it twice. Its
    /// error goes to the next flush or unlock, and its buffer is freed afterwards.
    #[doc(alias = "MPI_Rput")]
    #[inline(always)]
    pub fn rput<B: SendBuffer>(
        &self,
        data: B,
        destination: Address,
    ) -> Result<Request<B>, Failed<B>> {
        self.write_owned(data, WriteOp::Put(destination))
    }

    /// Starts filling `buffer` from `source`. The request returns the filled buffer.
    ///
    /// # Errors
    /// The [access errors](Epoch#errors), from the call or from its request. Both return `buffer`
    /// with the error.
    ///
    /// # Examples
    /// ```
    /// farside::local(2, |world| {
    ///     let window = farside::FixedWindow::create(&world, vec![world.rank(); 8])?;
    ///     let peer = 1 - world.rank();
    ///     let epoch = window.lock_shared(peer)?;
    ///     let request = epoch.rget(vec![0usize; 8], window.address(peer)?)?;
    ///     assert_eq!(request.wait()?.0, [peer; 8]);
    ///     epoch.unlock()?;
    ///     window.free()?;
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    ///
    /// # Cancel safety
    /// Cancel safe: it changes nothing at the target. If the request is dropped, its error goes to
    /// the next flush or unlock.
    #[doc(alias = "MPI_Rget")]
    #[inline(always)]
    pub fn rget<B: RecvBuffer>(&self, buffer: B, source: Address) -> Result<Request<B>, Failed<B>> {
        self.read_owned(buffer, ReadOp::Get(source))
    }

    /// [`rput`](Epoch::rput) from a buffer that `scope` borrows.
    ///
    /// # Errors
    /// The [access errors](Epoch#errors), from the call or from its request.
    ///
    /// # Cancel safety
    /// If the request is dropped the put still happens, and `scope` waits for it.
    pub fn rput_in<'scope, T: Pod>(
        &self,
        scope: &Scope<'scope, '_>,
        data: &'scope [T],
        destination: Address,
    ) -> Result<Scoped<'scope, &'scope [T]>> {
        self.write_scoped(scope, data, WriteOp::Put(destination))
    }

    /// [`rget`](Epoch::rget) into a buffer that `scope` borrows.
    ///
    /// # Errors
    /// The [access errors](Epoch#errors), from the call or from its request.
    ///
    /// # Cancel safety
    /// If the request is dropped the get still happens, and `scope` waits for it.
    pub fn rget_in<'scope, T: Pod>(
        &self,
        scope: &Scope<'scope, '_>,
        buffer: &'scope mut [T],
        source: Address,
    ) -> Result<Scoped<'scope, &'scope mut [T]>> {
        self.read_scoped(scope, buffer, ReadOp::Get(source))
    }

    #[inline(always)]
    pub(super) fn start_put(
        &self,
        mode: CompletionMode,
        source: SourceBuffer<'static>,
        address: Address,
    ) -> Result<StartResult> {
        if let Some(op_result) = self.try_transfer_fast(OriginBuffer::Source(source), address) {
            return Ok(StartResult::completed(op_result));
        }
        std::hint::cold_path();
        self.start_put_slow(mode, source, address)
    }

    #[inline(always)]
    pub(super) fn start_get(
        &self,
        mode: CompletionMode,
        mut destination: DestinationBuffer<'static>,
        address: Address,
    ) -> Result<StartResult> {
        let buffer = OriginBuffer::Destination(destination.reborrow());
        if let Some(op_result) = self.try_transfer_fast(buffer, address) {
            return Ok(StartResult::completed(op_result));
        }
        std::hint::cold_path();
        self.start_get_slow(mode, destination, address)
    }

    #[inline(always)]
    fn try_transfer_fast(&self, buffer: OriginBuffer<'_>, address: Address) -> Option<OpResult> {
        self.try_with_origin_fast(
            address,
            #[inline(always)]
            |origin, engine| origin.try_transfer_fast(engine, buffer, address),
        )
    }

    /// Takes `source` in registers. An `OriginBuffer` would be stored before the fast path's guard.
    #[inline(never)]
    fn start_put_slow(
        &self,
        mode: CompletionMode,
        source: SourceBuffer<'static>,
        address: Address,
    ) -> Result<StartResult> {
        self.try_send_fast(
            address,
            #[inline(always)]
            |origin, engine| origin.try_send_put_fast(engine, mode, source, address),
        )
        .map_or_else(|| self.start_transfer_slow(mode, OriginBuffer::Source(source), address), Ok)
    }

    #[inline(never)]
    fn start_get_slow(
        &self,
        mode: CompletionMode,
        mut destination: DestinationBuffer<'static>,
        address: Address,
    ) -> Result<StartResult> {
        self.try_send_fast(
            address,
            #[inline(always)]
            |origin, engine| origin.try_send_get_fast(engine, mode, &mut destination, address),
        )
        .map_or_else(
            || self.start_transfer_slow(mode, OriginBuffer::Destination(destination), address),
            Ok,
        )
    }

    #[inline(never)]
    fn start_transfer_slow(
        &self,
        mode: CompletionMode,
        buffer: OriginBuffer<'static>,
        address: Address,
    ) -> Result<StartResult> {
        self.run_transfer_steps(
            mode,
            buffer,
            address,
            |origin, engine, buffer, address, completed_len| {
                origin.step_transfer(engine, mode, buffer, address, completed_len)
            },
        )
    }

    /// Calls `step` with the remainder of `buffer`, its address, and the number of bytes before it,
    /// until the transfer has started or completed. Other threads can take the engine lock between
    /// steps.
    #[inline]
    pub(super) fn run_transfer_steps<B>(
        &self,
        mode: CompletionMode,
        mut buffer: B,
        start: Address,
        mut step: impl FnMut(&mut Origin, &mut Engine, B, Address, usize) -> TransferStep<B>,
    ) -> Result<StartResult> {
        let mut completed_len = 0;
        loop {
            let address = start.offset::<u8>(completed_len)?;
            match self.issue_with_backpressure(mode, address, |origin, engine| {
                step(origin, engine, buffer, address, completed_len)
            })? {
                TransferStep::Started(start_result) => return Ok(start_result),
                TransferStep::StartedAfterConflict(start_result) => {
                    if mode.may_block() {
                        self.wait_for_pending_operations(address.rank());
                    }
                    return Ok(start_result);
                }
                TransferStep::Copied(copied_len, remaining) => {
                    completed_len += copied_len;
                    buffer = remaining;
                }
            }
            self.rma.engine_ref().yield_if_contended();
        }
    }
}
