//! `MPI_Pack` and `MPI_Unpack`, and contiguous views for calls that need them.

use farside::{RecvBuffer, Segments, SendBuffer, Span};

use crate::abi::*;

/// A contiguous view of a buffer: the buffer itself if it is contiguous, or else a packed copy. The
/// buffer must outlive the view.
pub(crate) struct Packed {
    span: Span,
    _copy: Vec<u8>,
    /// Where `finish` writes the copy.
    write_back: Option<Segments>,
}

impl Packed {
    pub(crate) fn allocate(len: usize) -> Result<Self> {
        let mut copy = bytemuck::allocation::try_zeroed_vec(len)
            .map_err(|()| mpi_error(ERR_NO_MEM, format_args!("cannot allocate {len} bytes")))?;
        Ok(Self { span: Span::of_mut(&mut copy), _copy: copy, write_back: None })
    }

    /// Always copies, so that the result does not depend on `data`.
    pub(crate) fn copy_from(data: &Segments) -> Result<Self> {
        Self::allocate(data.len()).inspect(|packed| copy_segments(data, &packed.span.into()))
    }

    pub(crate) fn for_reading(data: &Segments) -> Result<Self> {
        data.contiguous().map_or_else(
            || Self::copy_from(data),
            |span| Ok(Self { span, _copy: Vec::new(), write_back: None }),
        )
    }

    /// A view that `finish` writes to `data`. It is initialized from `initial`, if that is given.
    pub(crate) fn for_writing(data: &Segments, initial: Option<&Segments>) -> Result<Self> {
        let packed = match data.contiguous() {
            Some(_) => Self::for_reading(data)?,
            None => Self { write_back: Some(data.clone()), ..Self::allocate(data.len())? },
        };
        initial
            .filter(|initial| initial.memory().start() != packed.span.start())
            .inspect(|initial| copy_segments(initial, &packed.span.into()));
        Ok(packed)
    }

    pub(crate) fn span(&self) -> Span {
        self.span
    }

    pub(crate) fn finish(self) -> Result<()> {
        self.write_back.inspect(|write_back| copy_segments(&self.span.into(), write_back));
        Ok(())
    }
}

// SAFETY: `span` is in `_copy` or in the application's buffer, and neither moves with `self`. The
// standard forbids the application to modify that buffer until the operation completes.
unsafe impl SendBuffer for Packed {
    type Element = u8;

    fn elements(&self) -> &[u8] {
        // SAFETY: `span` is in `_copy`, or in a buffer that outlives `self`.
        unsafe { self.span.bytes() }
    }
}

// SAFETY: as for `SendBuffer`; the application may not read the buffer either.
unsafe impl RecvBuffer for Packed {
    fn elements_mut(&mut self) -> &mut [u8] {
        // SAFETY: `span` is in `_copy`, or in a buffer that outlives `self`. It is never null.
        unsafe { std::slice::from_raw_parts_mut(self.span.start(), self.span.len()) }
    }
}

/// Copies the shorter length. Each buffer belongs to the current MPI call or to the library.
pub(crate) fn copy_segments(source: &Segments, destination: &Segments) {
    // SAFETY: the standard requires the application's buffers to be valid and disjoint.
    unsafe { source.copy_to(destination, 0..source.len().min(destination.len())) }
}

/// Returns the `len` bytes of a packed buffer at `position`, and advances `position`.
fn advance_position<N: Number>(
    buffer: usize,
    size: N,
    position: Out<N>,
    len: usize,
) -> Result<Segments> {
    let start = position.read()?.to_usize(ERR_ARG)?;
    let end = start
        .checked_add(len)
        .filter(|&end| i64::try_from(end).is_ok_and(|end| end <= size.to_i64()))
        .ok_or_else(|| {
            let size = size.to_i64();
            mpi_error(
                ERR_TRUNCATE,
                format_args!("{len} bytes at position {start} exceed the packed size {size}"),
            )
        })?;
    position.write(N::from_checked(end as i64)?)?;
    BYTE.locate(buffer + start, len as i64)
}

calls! {
    large fn Pack(data: In<Void>, count: N, datatype: Datatype, packed: Out<Void>, size: N, position: Out<N>, comm: Comm) [comm] {
        let data = datatype.locate(data.address(), count)?;
        copy_segments(&data, &advance_position(packed.address(), size, position, data.len())?)
    }
    large fn Unpack(packed: In<Void>, size: N, position: Out<N>, data: Out<Void>, count: N, datatype: Datatype, comm: Comm) [comm] {
        let data = datatype.locate(data.address(), count)?;
        copy_segments(&advance_position(packed.address(), size, position, data.len())?, &data)
    }
    large fn Pack_size(count: N, datatype: Datatype, comm: Comm, size: Out<N>) [comm] {
        let bytes = (count.to_usize(ERR_COUNT)? as i64).checked_mul(datatype.get()?.size as i64);
        size.write(N::from_or_undefined(bytes.unwrap_or(UNDEFINED.into())))?
    }
}
