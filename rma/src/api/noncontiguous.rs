//! Noncontiguous puts and gets, and the vector operations that they and accumulates become.

use bytemuck::Pod;
use farside_core::{DestinationBuffer, DestinationSegments, SourceBuffer, SourceSegments};
use farside_core::{Error, ErrorKind, Layout, Result, Segments, Span};
use farside_message::service::{OpResult, StartResult};
use farside_message::{Failed, RecvBuffer, Request, SendBuffer};
use smallvec::SmallVec;

use super::buffers::{ReadOp, WriteOp};
use super::epoch::Epoch;
use crate::address::Address;
use crate::element_op::ElementOp;
use crate::memory;
use crate::origin::{ArrayOp, CompletionMode, VectorOp};

/// From this length, a segment is sent as a separate put or get, which needs no packing.
const MIN_SEPARATE_SEGMENT_LEN: usize = 32 << 10;

/// The target buffer of an operation: an [`Address`], or an address and the [`Layout`] that starts
/// there.
#[doc(alias = "TargetBuffer")]
#[derive(Clone, Copy, Debug)]
pub struct Place<'a> {
    pub(super) address: Address,
    pub(super) layout: Option<&'a Layout>,
}

impl From<Address> for Place<'_> {
    fn from(address: Address) -> Self {
        Self { address, layout: None }
    }
}

impl<'a> From<(Address, &'a Layout)> for Place<'a> {
    fn from((address, layout): (Address, &'a Layout)) -> Self {
        Self { address, layout: Some(layout) }
    }
}

impl Epoch {
    /// [`put`](Epoch::put) for the part of `data` that `layout` selects. `destination` may have a
    /// layout of its own, as with MPI's origin and target datatypes.
    ///
    /// # Errors
    /// `InvalidInput` if `layout` extends beyond `data`, or if the two layouts select different
    /// numbers of bytes. Also the [access errors](Epoch#errors).
    pub fn put_segments<'a, T: Pod>(
        &self,
        data: &[T],
        layout: &Layout,
        destination: impl Into<Place<'a>>,
    ) -> Result<()> {
        let op = WriteOp::Vector(ElementOp::PUT, Some(layout), destination.into());
        self.write_blocking(bytemuck::cast_slice(data), op)
    }

    /// [`get`](Epoch::get) into the part of `buffer` that `layout` selects.
    ///
    /// # Errors
    /// As for [`put_segments`](Epoch::put_segments).
    pub fn get_segments<'a, T: Pod>(
        &self,
        buffer: &mut [T],
        layout: &Layout,
        source: impl Into<Place<'a>>,
    ) -> Result<()> {
        self.read_blocking(bytemuck::cast_slice_mut(buffer), ReadOp::Vector(layout, source.into()))
    }

    /// The nonblocking form of [`put_segments`](Epoch::put_segments).
    ///
    /// # Errors
    /// As for `put_segments`, from the call or from its request. Both return `data` with the error.
    ///
    /// # Cancel safety
    /// As for [`rput`](Epoch::rput): the operation still happens if the request is dropped.
    pub fn rput_segments<'a, B: SendBuffer>(
        &self,
        data: B,
        layout: &Layout,
        destination: impl Into<Place<'a>>,
    ) -> Result<Request<B>, Failed<B>> {
        self.write_owned(data, WriteOp::Vector(ElementOp::PUT, Some(layout), destination.into()))
    }

    /// The nonblocking form of [`get_segments`](Epoch::get_segments).
    ///
    /// # Errors
    /// As for `get_segments`, from the call or from its request. Both return `buffer` with the
    /// error.
    ///
    /// # Cancel safety
    /// Cancel safe: it changes nothing at the target. If the request is dropped, its error goes to
    /// the next flush or unlock.
    pub fn rget_segments<'a, B: RecvBuffer>(
        &self,
        buffer: B,
        layout: &Layout,
        source: impl Into<Place<'a>>,
    ) -> Result<Request<B>, Failed<B>> {
        self.read_owned(buffer, ReadOp::Vector(layout, source.into()))
    }

    /// Starts `element_op` on the elements of `target`. An unused `operands` or `result` is empty.
    #[inline(always)]
    pub(super) fn start_vector_op(
        &self,
        element_op: ElementOp,
        mode: CompletionMode,
        operands: SourceSegments<'static>,
        result: DestinationSegments<'static>,
        target: Place,
    ) -> Result<StartResult> {
        let (Some(source), None) = (operands.contiguous(), target.layout) else {
            return self.start_general_op(element_op, mode, operands, result, target);
        };
        match result.into_contiguous() {
            Ok(result) => {
                self.start_contiguous_op(element_op, mode, source, result, target.address)
            }
            Err(result) => self.start_general_op(element_op, mode, operands, result, target),
        }
    }

    #[inline(never)]
    fn start_contiguous_op(
        &self,
        element_op: ElementOp,
        mode: CompletionMode,
        operands: SourceBuffer<'static>,
        mut result: DestinationBuffer<'static>,
        address: Address,
    ) -> Result<StartResult> {
        if ArrayOp::accepts(element_op, operands.len(), result.len()) {
            let mut array_op = ArrayOp::new(element_op, operands, result, address);
            if let Some(start_result) = self.try_send_fast(
                address,
                #[inline(always)]
                |origin, engine| origin.try_array_op_fast(engine, mode, &mut array_op),
            ) {
                return Ok(start_result);
            }
            result = array_op.into_result_buffer();
        }
        self.start_general_op(element_op, mode, operands.into(), result.into(), address.into())
    }

    #[inline(never)]
    fn start_general_op(
        &self,
        element_op: ElementOp,
        mode: CompletionMode,
        operands: SourceSegments<'static>,
        result: DestinationSegments<'static>,
        target: Place,
    ) -> Result<StartResult> {
        let mut vector_op = build_vector_op(element_op, operands, result, target)?;
        if !element_op.is_atomic() && has_large_segments(&vector_op) {
            return self.start_segment_transfers(mode, vector_op);
        }
        loop {
            match self.issue_with_backpressure(mode, target.address, |origin, engine| {
                origin.step_vector_op(engine, &mut vector_op, mode)
            })? {
                Some(start_result) => return Ok(start_result),
                None => self.rma.engine_ref().yield_if_contended(),
            }
        }
    }

    /// Starts a contiguous put or get for each segment of `vector_op`, which is not atomic.
    fn start_segment_transfers(
        &self,
        mode: CompletionMode,
        vector_op: VectorOp,
    ) -> Result<StartResult> {
        let VectorOp { element_op, operands, result, target, address, .. } = vector_op;
        let mut transfers = SmallVec::<_, 1>::new();
        if element_op.fetches() {
            memory::split_destination(result, &target, |destination, remote| {
                transfers.push(self.start_get(
                    mode,
                    destination,
                    address.with_raw(remote.address()),
                ))
            });
        } else {
            memory::split_source(operands, &target, |source, remote| {
                transfers.push(self.start_put(mode, source, address.with_raw(remote.address())))
            });
        }
        if transfers.len() == 1 {
            return transfers.remove(0);
        }
        // An error must not be returned while other transfers still use the buffer.
        let start_failed = |error| self.rma.with_locked(|engine, _| engine.start_failed(error));
        let transfers = transfers.into_iter().map(|transfer| transfer.unwrap_or_else(start_failed));
        let op_result = OpResult::new(address.rank() as u32, target.len() as u64);
        Ok(self.rma.engine_ref().join(transfers.collect(), Some(op_result)))
    }
}

#[inline]
fn build_vector_op(
    element_op: ElementOp,
    operands: SourceSegments<'static>,
    result: DestinationSegments<'static>,
    Place { address, layout }: Place,
) -> Result<VectorOp> {
    element_op.check_supported()?;
    let len = element_op.select_len(operands.len(), result.len());
    let extent = layout.map_or(len, Layout::extent);
    address.offset::<u8>(extent)?;
    let memory = Span::new(std::ptr::without_provenance_mut(address.raw() as usize), extent);
    let target = layout.map_or(Ok(memory.into()), |layout| Segments::new(memory, layout))?;
    check_segments(&target, "target", len, element_op.element_size())?;
    if element_op.has_operands() {
        check_segments(operands.as_segments(), "data", len, element_op.element_size())?;
    }
    let address = address.with_raw(target.memory().address());
    Ok(VectorOp {
        element_op,
        operands,
        result,
        target,
        address,
        completed_len: 0,
        is_published: false,
    })
}

/// Whether a put or get is contiguous at both ranks, or its segments are worth separate transfers.
fn has_large_segments(vector_op: &VectorOp) -> bool {
    let VectorOp { element_op, operands, result, target, .. } = vector_op;
    let local = if element_op.fetches() { result.as_segments() } else { operands.as_segments() };
    (local.contiguous().is_some() && target.contiguous().is_some())
        || (local.len() >= MIN_SEPARATE_SEGMENT_LEN
            && local.mean_segment_len().min(target.mean_segment_len()) >= MIN_SEPARATE_SEGMENT_LEN)
}

#[inline]
fn check_segments(
    segments: &Segments,
    description: &str,
    len: usize,
    element_size: usize,
) -> Result<()> {
    if segments.len() == len && segments.has_whole_elements(element_size) {
        return Ok(());
    }
    Err(invalid_segments_error(segments.len(), description, len, element_size))
}

#[cold]
fn invalid_segments_error(
    actual_len: usize,
    description: &str,
    len: usize,
    element_size: usize,
) -> Error {
    let message = if actual_len == len {
        format!("a segment of the {description} splits an element of {element_size} bytes")
    } else {
        format!("the {description} has {actual_len} bytes, but the operation transfers {len}")
    };
    Error::new(ErrorKind::InvalidInput, message)
}
