//! Accumulates and atomic operations, from the cheapest form to the most general: one scalar, an
//! array of scalars, and derived datatypes.

use farside::{Address, Epoch, Integer, Scalar, ScalarKind, Span};

use super::target::{LocalBuffer, StartResult, Target, TargetLocation, truncate_to};
use crate::abi::*;

impl Target {
    /// The fast path of an accumulate: all buffers have the same count and scalar type.
    #[inline(always)]
    fn try_accumulate_contiguous(
        self,
        (address, count, datatype): LocalBuffer,
        result: Option<LocalBuffer>,
        op: Op,
    ) -> Option<StartResult> {
        let (kind, _) = self.datatype.get_scalar()?;
        let scalar_op = op.get_predefined_op().filter(|op| op.works_on(kind))?;
        let data =
            if op == NO_OP { Span::EMPTY } else { self.try_locate(address, count, datatype)? };
        let result_buffer = match result {
            Some((address, count, datatype)) => Some(self.try_locate(address, count, datatype)?),
            None if op == NO_OP => return None,
            None => None,
        };
        let ((epoch, target), result_buffer) = (self.try_resolve()?, result_buffer.map(Into::into));
        // SAFETY: the origin and result buffers are valid and untouched until completion.
        let request = unsafe {
            epoch.raccumulate_raw(data.into(), result_buffer, (scalar_op, kind), target.into())
        };
        Some(request.map(Some).map_err(Into::into))
    }

    #[inline(never)]
    pub(super) fn accumulate(
        self,
        data: LocalBuffer,
        result: Option<LocalBuffer>,
        op: Op,
    ) -> StartResult {
        self.try_accumulate_contiguous(data, result, op)
            .unwrap_or_else(|| self.accumulate_general(data, result, op))
    }

    #[inline(never)]
    fn accumulate_general(
        self,
        data: LocalBuffer,
        result: Option<LocalBuffer>,
        op: Op,
    ) -> StartResult {
        let (kind, type_map) = self.datatype.get_committed()?.get_reduction_view()?;
        let locate_operand = |(address, count, datatype): LocalBuffer| match count
            .to_usize(ERR_COUNT)?
        {
            count if count == 0 || datatype.get_committed()?.size == 0 => Ok(Span::EMPTY.into()),
            count => match datatype.get_committed()?.get_reduction_view()? {
                (local_kind, type_map) if local_kind == kind => type_map.locate(address, count),
                _ => Err(mpi_error(
                    ERR_TYPE,
                    "the local and target datatypes have different basic types",
                )),
            },
        };
        let (scalar_op, data) = (
            op.resolve(kind)?,
            if op == NO_OP { Span::EMPTY.into() } else { locate_operand(data)? },
        );
        let Some(location) = self.locate(type_map, (op != NO_OP).then_some(data.len()))? else {
            return Ok(None);
        };
        let result_buffer =
            result.map(|result| truncate_to(locate_operand(result)?, location.len)).transpose()?;
        // SAFETY: the origin and result buffers are valid and untouched until completion.
        Ok(Some(unsafe {
            location.epoch.raccumulate_raw(data, result_buffer, scalar_op, location.target_buffer())
        }?))
    }

    /// The fast path for one scalar of at most 64 bits, which a flush completes. Returns `None` for
    /// any other case.
    #[inline(always)]
    fn try_scalar_op(
        self,
        (operand, count, datatype): (In<Void>, i64, Datatype),
        result: Option<Out<Void>>,
        op: Op,
    ) -> Option<Result<()>> {
        let (kind, _) = datatype
            .get_scalar()
            .filter(|_| (count, self.count, self.datatype) == (1, 1, datatype))?;
        let (predefined_op, (epoch, address)) = (op.get_predefined_op()?, self.try_resolve()?);
        macro_rules! by_kind {
            ($($kind:ident $type:ty),*) => { match kind {
                $(ScalarKind::$kind if predefined_op.works_on(ScalarKind::$kind) => Some(match result {
                    Some(result) => fetch_as::<$type>(epoch, address, predefined_op, operand, result),
                    None => accumulate_as::<$type>(epoch, address, predefined_op, operand),
                }),)*
                _ => None,
            } };
        }
        by_kind!(U8 u8, U16 u16, U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64, F32 f32, F64 f64)
    }

    #[inline(always)]
    pub(super) fn accumulate_without_fetch(
        self,
        data: In<Void>,
        count: i64,
        datatype: Datatype,
        op: Op,
    ) -> StartResult {
        match self.try_scalar_op((data, count, datatype), None, op) {
            Some(result) => result.map(|()| None),
            None => self.accumulate((data.address(), count, datatype), None, op),
        }
    }

    /// A get-accumulate without a request.
    #[inline(always)]
    pub(super) fn get_accumulate(
        self,
        (data, count, datatype): (In<Void>, i64, Datatype),
        (result, result_count, result_type): (Out<Void>, i64, Datatype),
        op: Op,
    ) -> Result<()> {
        // `MPI_NO_OP` ignores the origin buffer.
        let operand = if op == NO_OP { (data, 1, result_type) } else { (data, count, datatype) };
        if (result_count, result_type) == (1, self.datatype)
            && let Some(fetched) = self.try_scalar_op(operand, Some(result), op)
        {
            return fetched;
        }
        let result = (result.address(), result_count, result_type);
        self.release_to_flush(self.accumulate((data.address(), count, datatype), Some(result), op))
    }

    #[inline(always)]
    pub(super) fn compare_and_swap(
        self,
        new: In<Void>,
        expected: In<Void>,
        result: Out<Void>,
    ) -> Result<()> {
        let integer =
            self.datatype.get_scalar().filter(|&(kind, _)| farside::Op::BitAnd.works_on(kind));
        let (epoch, address, len) = match integer.zip(self.try_resolve()) {
            Some(((_, len), (epoch, address))) => (epoch, address, len),
            None => match self.locate_integer()? {
                Some(TargetLocation { epoch, address, len, .. }) => (epoch, address, len),
                None => return Ok(()),
            },
        };
        macro_rules! by_width {
            ($($type:ty),*) => { match len {
                $(len if len == size_of::<$type>() => swap_as::<$type>(epoch, address, expected.read_as()?, new.read_as()?, result),)*
                _ => Err(mpi_error(ERR_TYPE, "compare-and-swap needs a predefined datatype")),
            } };
        }
        by_width!(u8, u16, u32, u64)
    }

    #[cold]
    fn locate_integer<'call>(self) -> Result<Option<TargetLocation<'call>>> {
        let (kind, type_map) = self.datatype.get()?.get_reduction_view()?;
        BAND.resolve(kind)
            .map_err(|_| mpi_error(ERR_TYPE, "compare-and-swap needs an integer datatype"))?;
        self.locate(type_map, None)
    }
}

/// A separate function, so that its arguments are passed in registers.
#[inline(never)]
fn fetch_as<T: Scalar>(
    epoch: &Epoch,
    address: Address,
    op: farside::Op,
    operand: In<Void>,
    result: Out<Void>,
) -> Result<()> {
    fetch(epoch, address, op, read_operand::<T>(op, operand)?, result)
}

#[inline(always)]
pub(super) fn fetch<T: Scalar>(
    epoch: &Epoch,
    address: Address,
    op: farside::Op,
    operand: T,
    result: Out<Void>,
) -> Result<()> {
    let result_buffer = result.cast_non_null()?;
    // SAFETY: the result buffer holds one `T`, and is valid and untouched until the next flush.
    Ok(unsafe { epoch.fetch_and_op_raw(operand, result_buffer, op, address) }?)
}

#[inline]
fn swap_as<T: Integer>(
    epoch: &Epoch,
    address: Address,
    expected: T,
    new: T,
    result: Out<Void>,
) -> Result<()> {
    let result_buffer = result.cast_non_null()?;
    // SAFETY: the result buffer holds one `T`, and is valid and untouched until the next flush.
    Ok(unsafe { epoch.compare_and_swap_raw(expected, new, result_buffer, address) }?)
}

#[inline(never)]
fn accumulate_as<T: Scalar>(
    epoch: &Epoch,
    address: Address,
    op: farside::Op,
    operand: In<Void>,
) -> Result<()> {
    Ok(epoch.accumulate(&[read_operand::<T>(op, operand)?], op, address)?)
}

#[inline]
fn read_operand<T: Scalar>(op: farside::Op, operand: In<Void>) -> Result<T> {
    if op == farside::Op::NoOp { Ok(T::zeroed()) } else { operand.read_as() }
}
