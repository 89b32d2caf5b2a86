//! Target addresses, and the generations that tie them to one attachment.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use farside_core::{Error, ErrorKind, Rank, Result};

/// A location in the attached memory of one rank. It is `Pod`, so it can be sent or stored in a
/// window.
///
/// The address of a region from [`attach`](crate::Window::attach) is valid only for that
/// attachment, at any offset. After the detach an access fails with [`ErrorKind::BadAddress`], even
/// if the same memory is attached again. A *raw* address, from
/// [`attach_raw`](crate::Window::attach_raw) or [`address_on`](crate::Window::address_on), accesses
/// whichever region is attached there, as in MPI.
///
/// The default, all zeros, is never attached.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Address {
    address: u64,
    /// Bits 0..32 are the rank. Bit 32 is a hint for library memory, which saves origins a lookup
    /// and is never relied on. Bits 33..64 are the generation. As one word, they are passed in a
    /// register.
    owner: u64,
}

const MAPPABLE_SHIFT: u32 = 32;
const GENERATION_SHIFT: u32 = 33;

/// Distinguishes one rank's attachments, so that an address cannot outlive its region.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Generation(pub(crate) u32);

impl Generation {
    /// The generation of raw addresses and raw regions.
    pub(crate) const RAW: Self = Self(0);
    const MAX: u32 = (u64::MAX >> GENERATION_SHIFT) as u32;

    /// Increments the counter and returns it. It wraps to 1, because 0 is [`Generation::RAW`].
    pub(crate) fn advance(&mut self) -> Self {
        self.0 = self.0 % Self::MAX + 1;
        *self
    }

    /// Whether an address of this generation may access a region of generation `region`.
    #[inline]
    pub(crate) fn matches(self, region: Self) -> bool {
        (self == region) | (self == Self::RAW)
    }
}

/// Why a target has rejected an access.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum AddressFault {
    /// The address is raw, so it identifies no region.
    NotAttached,
    /// The region of the address's generation is attached, but does not contain the bytes.
    OutOfBounds,
    /// No region of the window has the address's generation.
    Detached,
}

impl AddressFault {
    /// The inverse of `as u64`.
    pub(crate) fn from_code(code: u64) -> Self {
        let faults = [Self::OutOfBounds, Self::Detached];
        faults.into_iter().find(|&fault| fault as u64 == code).unwrap_or(Self::NotAttached)
    }

    pub(crate) fn to_error(self, target: Rank, address: u64, len: u64) -> Error {
        let reason = match self {
            Self::NotAttached => "they are not inside one region that is attached to this window",
            Self::OutOfBounds => "they exceed the bounds of the address's region",
            Self::Detached => "the address's region was detached, or belongs to another window",
        };
        let message =
            format_args!("cannot access {len} bytes at {address:#x} on {target}: {reason}");
        Error::new(ErrorKind::BadAddress, message)
    }
}

impl Address {
    #[inline]
    pub(crate) fn new(rank: u32, address: u64, is_mappable: bool, generation: Generation) -> Self {
        let owner = u64::from(generation.0) << GENERATION_SHIFT
            | u64::from(is_mappable) << MAPPABLE_SHIFT
            | u64::from(rank);
        Self { address, owner }
    }

    /// The rank, in the window, that owns the memory.
    #[inline]
    pub fn rank(self) -> usize {
        self.owner as u32 as usize
    }

    /// The address `count` elements of `T` after this one. It is not checked against the region's
    /// length.
    ///
    /// # Errors
    /// `BadAddress` if the result overflows 64 bits.
    #[doc(alias = "MPI_Aint_add")]
    #[inline]
    pub fn offset<T>(self, count: usize) -> Result<Self> {
        let bytes = count.checked_mul(size_of::<T>());
        match bytes.and_then(|bytes| self.address.checked_add(bytes as u64)) {
            Some(address) => Ok(Self { address, ..self }),
            None => Err(self.overflow_error(count)),
        }
    }

    #[cold]
    fn overflow_error(self, count: usize) -> Error {
        Error::new(
            ErrorKind::BadAddress,
            format_args!("an offset of {count} elements overflows {self:?}"),
        )
    }

    #[inline]
    pub(crate) fn with_raw(self, address: u64) -> Self {
        Self { address, ..self }
    }

    /// The virtual address in the owner's process.
    #[doc(alias = "MPI_Get_address")]
    #[inline]
    pub fn raw(self) -> u64 {
        self.address
    }

    #[inline]
    pub(crate) fn is_mappable(self) -> bool {
        self.owner >> MAPPABLE_SHIFT & 1 != 0
    }

    #[inline]
    pub(crate) fn generation(self) -> Generation {
        Generation((self.owner >> GENERATION_SHIFT) as u32)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:#x} on rank {}", self.address, self.rank())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn generation_survives_an_offset_and_wraps_past_raw() {
        let mut counter = Generation(Generation::MAX - 1);
        let address = Address::new(u32::MAX, 64, false, counter.advance());
        let address = address.offset::<u64>(2).unwrap();
        assert_eq!((address.rank(), address.raw()), (u32::MAX as usize, 80));
        assert_eq!((address.is_mappable(), address.generation()), (false, counter));
        assert_eq!(counter.advance(), Generation(1));
        assert!(Generation::RAW.matches(counter) && !counter.matches(Generation::RAW));
    }
}
