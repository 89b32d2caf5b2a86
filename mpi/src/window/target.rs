//! Resolves the target arguments of an access to an epoch, an address and a layout.

use std::borrow::Cow;

use farside::{Address, Epoch, Layout, Place, Raw, Segments, Span};

use crate::abi::*;
use crate::datatype::TypeMap;

/// `None` if the operation no longer needs its buffers.
pub(super) type StartResult = Result<Option<farside::Request<Raw>>>;

/// An address, a count and a datatype.
pub(super) type LocalBuffer = (usize, i64, Datatype);

/// The arguments that describe the target buffer.
#[derive(Clone, Copy)]
pub(super) struct Target {
    win: Win,
    rank: Int,
    displacement: Aint,
    pub(super) count: i64,
    pub(super) datatype: Datatype,
}

pub(super) struct TargetLocation<'call> {
    pub(super) epoch: &'call Epoch,
    pub(super) address: Address,
    pub(super) len: usize,
    pub(super) layout: Option<Cow<'call, Layout>>,
}

impl TargetLocation<'_> {
    pub(super) fn target_buffer(&self) -> Place<'_> {
        self.layout.as_deref().map_or(self.address.into(), |layout| (self.address, layout).into())
    }
}

/// The first `len` bytes of `data`. Fails if it is shorter.
#[inline]
pub(super) fn truncate_to(data: Segments, len: usize) -> Result<Segments> {
    match data.len() {
        capacity if capacity == len => Ok(data),
        capacity if capacity > len => Ok(data.slice(0..len)),
        capacity => Err(mpi_error(
            ERR_TRUNCATE,
            format_args!("{len} bytes exceed the local buffer of {capacity} bytes"),
        )),
    }
}

impl Target {
    #[inline]
    pub(super) fn new(
        win: Win,
        (rank, displacement): (Int, Aint),
        count: impl Number,
        datatype: Datatype,
    ) -> Self {
        Self { win, rank, displacement, count: count.to_i64(), datatype }
    }

    /// Locates the target buffer, or its first `limit` bytes. `None` if there is nothing to
    /// transfer.
    #[inline]
    pub(super) fn locate<'call>(
        self,
        type_map: &'call TypeMap,
        limit: Option<usize>,
    ) -> Result<Option<TargetLocation<'call>>> {
        let (window, count) = (self.win.get()?, self.count.to_usize(ERR_COUNT)?);
        let Some(rank) = window.resolve_target(self.rank)? else { return Ok(None) };
        let ((epoch, member), target_len) =
            (window.epochs.get_epoch(rank)?, type_map.add_size(0, count)?);
        let len = limit.unwrap_or(target_len);
        let (offset, layout) = match len {
            0 => return Ok(None),
            _ if len > target_len => {
                return Err(mpi_error(
                    ERR_TRUNCATE,
                    format_args!("{len} bytes exceed the target buffer of {target_len} bytes"),
                ));
            }
            _ if type_map.is_dense(count) => (type_map.true_lower, None),
            _ if count == 1 && len == target_len => {
                (type_map.true_lower, Some(Cow::Borrowed(&type_map.layout)))
            }
            _ => {
                let repeated = type_map.repeat(count)?;
                (repeated.true_lower, Some(Cow::Owned(repeated.layout.slice(0..len))))
            }
        };
        Ok(Some(TargetLocation {
            epoch,
            address: window.resolve_address(member, self.displacement, offset)?,
            len,
            layout,
        }))
    }

    /// The fast path, which stays in registers: both buffers have the same count and scalar type.
    #[inline(always)]
    pub(super) fn try_resolve_contiguous<'call>(
        self,
        address: usize,
        count: impl Number,
        datatype: Datatype,
    ) -> Option<(&'call Epoch, Span, Address)> {
        let span = self.try_locate(address, count, datatype)?;
        self.try_resolve().map(|(epoch, start)| (epoch, span, start))
    }

    /// A local buffer that is not empty, and has the target's count and scalar type.
    #[inline(always)]
    pub(super) fn try_locate(
        self,
        address: usize,
        count: impl Number,
        datatype: Datatype,
    ) -> Option<Span> {
        if count.to_i64() != self.count || datatype != self.datatype {
            return None;
        }
        datatype.try_locate_nonempty(address, count)
    }

    /// `None` for `MPI_PROC_NULL`, a negative displacement, or any error.
    #[inline(always)]
    pub(super) fn try_resolve<'call>(self) -> Option<(&'call Epoch, Address)> {
        let (epoch, member) = self.win.try_get()?.epochs.find_epoch(self.rank as usize)?;
        let offset =
            usize::try_from(self.displacement).ok()?.checked_mul(member.displacement_unit)?;
        Some((epoch, member.base.offset::<u8>(offset).ok()?))
    }

    /// Leaves the operation to the next flush, which also reports its error.
    #[inline(always)]
    pub(super) fn release_to_flush(self, started: StartResult) -> Result<()> {
        match started? {
            // An immediate request owns nothing, and dropping it would cost a call.
            Some(request) if request.was_immediate() => std::mem::forget(request),
            Some(request) => return release_and_throttle(request, self.win, self.rank),
            None => {}
        }
        Ok(())
    }
}

/// The application has no request to wait for, so only backpressure bounds its pending operations.
#[cold]
#[inline(never)]
fn release_and_throttle(request: farside::Request<Raw>, win: Win, rank: Int) -> Result<()> {
    request.free();
    win.get()?.epochs.get_epoch(rank as usize)?.0.apply_backpressure(rank as usize);
    Ok(())
}
