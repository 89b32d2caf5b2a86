//! Pointer arguments of MPI functions.
//!
//! The invariant of both types is the one that the standard imposes on the C caller: a pointer is
//! null, or valid during the call for as many elements as the call accesses.

use std::ffi::CStr;
use std::slice;

use farside::Pod;

use super::*;

/// `const T *`.
#[repr(transparent)]
pub(crate) struct In<T>(*const T);

/// `T *`.
#[repr(transparent)]
pub(crate) struct Out<T>(*mut T);

macro_rules! pointer_types {
    ($($name:ident),*) => {$(
        impl<T> Clone for $name<T> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<T> Copy for $name<T> {}

        // SAFETY: the standard requires the application to order its threads' accesses to a buffer.
        unsafe impl<T> Send for $name<T> {}
        // SAFETY: as for `Send`.
        unsafe impl<T> Sync for $name<T> {}

        impl<T> $name<T> {
            #[inline]
            pub(crate) fn address(self) -> usize {
                self.0.expose_provenance()
            }
        }
    )*};
}

pointer_types!(In, Out);

#[cold]
fn null_pointer_error() -> crate::error::MpiError {
    mpi_error(ERR_ARG, "an argument is a null pointer")
}

impl<T: Copy> In<T> {
    #[inline(always)]
    pub(crate) fn read(self) -> Result<T> {
        // SAFETY: a non-null pointer argument is valid for reading one `T`.
        unsafe { self.0.as_ref() }.copied().ok_or_else(null_pointer_error)
    }

    /// For code that is shared with calls that write. The result must not be written through.
    pub(crate) fn cast_mut(self) -> Out<T> {
        Out(self.0.cast_mut())
    }

    /// The slice is valid during the MPI call.
    #[inline(always)]
    pub(crate) fn as_slice<'call>(self, len: usize) -> Result<&'call [T]> {
        match len {
            0 => Ok(&[]),
            _ if self.0.is_null() => Err(null_pointer_error()),
            // SAFETY: a non-null array argument has the `len` elements that the call specifies.
            _ => Ok(unsafe { slice::from_raw_parts(self.0, len) }),
        }
    }
}

impl<T: Number> In<T> {
    pub(crate) fn read_integers(self, len: usize) -> Result<Vec<i64>> {
        Ok(self.as_slice(len)?.iter().map(|number| number.to_i64()).collect())
    }
}

impl In<Void> {
    #[inline(always)]
    pub(crate) fn read_as<T: Pod>(self) -> Result<T> {
        // SAFETY: a non-null buffer argument holds one element of the call's datatype, `T`.
        (!self.0.is_null())
            .then(|| unsafe { self.0.cast::<T>().read_unaligned() })
            .ok_or_else(null_pointer_error)
    }
}

impl In<Char> {
    pub(crate) fn read_string(self) -> Result<Vec<u8>> {
        self.read()?;
        // SAFETY: a string argument is NUL-terminated, and `read` has checked for null.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_bytes().to_vec())
    }
}

impl<T> Out<T> {
    pub(crate) const fn null() -> Self {
        Self(std::ptr::null_mut())
    }

    /// A pointer to `value` for a callback, which must not retain it.
    pub(crate) fn from_mut(value: &mut T) -> Self {
        Self(value)
    }

    #[inline]
    pub(crate) fn cast_const(self) -> In<T> {
        In(self.0)
    }

    #[inline(always)]
    pub(crate) fn write(self, value: T) -> Result<()> {
        // SAFETY: a non-null output argument is valid for writing one `T`.
        (!self.0.is_null()).then(|| unsafe { self.0.write(value) }).ok_or_else(null_pointer_error)
    }

    /// The pointer to element `index` of an array, or null if `self` is null.
    #[inline]
    pub(crate) fn element(self, index: usize) -> Self {
        if self.0.is_null() { self } else { Self(self.0.wrapping_add(index)) }
    }

    pub(crate) fn write_all(self, values: impl IntoIterator<Item = T>) -> Result<()> {
        values
            .into_iter()
            .enumerate()
            .try_for_each(|(index, value)| self.element(index).write(value))
    }
}

impl<T: Copy> Out<T> {
    #[inline(always)]
    pub(crate) fn read(self) -> Result<T> {
        self.cast_const().read()
    }

    /// [`read`](Self::read) for fast paths, which must not construct an error.
    #[inline]
    pub(crate) fn try_read(self) -> Option<T> {
        // SAFETY: a non-null pointer argument is valid for reading one `T`.
        unsafe { self.0.as_ref() }.copied()
    }
}

impl Out<Int> {
    #[inline]
    pub(crate) fn write_flag(self, value: bool) -> Result<()> {
        self.write(value.into())
    }
}

impl Out<Void> {
    /// A `void *` to pass to a callback.
    pub(crate) fn from_address(address: usize) -> Self {
        Self(std::ptr::with_exposed_provenance_mut(address))
    }

    /// For a `void *` that is really a `void **`.
    pub(crate) fn write_pointer(self, address: usize) -> Result<()> {
        // SAFETY: the standard specifies that this argument points to a `void *`.
        self.cast_non_null::<usize>().map(|pointer| unsafe { pointer.write_unaligned(address) })
    }

    #[inline(always)]
    pub(crate) fn cast_non_null<T>(self) -> Result<*mut T> {
        (!self.0.is_null()).then(|| self.0.cast()).ok_or_else(null_pointer_error)
    }
}

impl Out<Char> {
    /// Writes `text` and a NUL, truncated to `capacity` bytes. Returns the length without the NUL.
    pub(crate) fn write_string(self, text: &[u8], capacity: Int) -> Result<Int> {
        let text = &text[..text.len().min(capacity.max(1) as usize - 1)];
        self.write_all(text.iter().chain(&[0]).map(|&byte| byte as Char))
            .map(|()| text.len() as Int)
    }
}
