//! The owned buffers that requests and regions can hold.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;
use farside_core::{Buffer, Span};

/// An owned buffer of [`Pod`] elements that a pending operation can read.
///
/// # Safety
/// The elements must keep their address and their values for as long as the buffer is only
/// moved.
pub unsafe trait SendBuffer: Send + 'static {
    /// The type of the elements.
    type Element: Pod;

    /// The elements.
    fn elements(&self) -> &[Self::Element];
}

/// An owned buffer of [`Pod`] elements that a pending operation can write.
///
/// # Safety
/// As for [`SendBuffer`], and the buffer must have exclusive access to the elements.
pub unsafe trait RecvBuffer: SendBuffer {
    /// The elements.
    fn elements_mut(&mut self) -> &mut [Self::Element];

    /// Whether the elements stay valid for as long as the buffer exists, even after its operation
    /// has completed. If so, a dropped receive copies its message out of them and returns it to
    /// matching.
    #[inline]
    fn owns_elements(&self) -> bool {
        true
    }
}

macro_rules! buffers {
    (readable: $($readable:ty),*; writable: $($writable:ty),*) => {
        $(
            // SAFETY: the elements are behind a pointer, and cannot be changed through `&self`.
            unsafe impl<T: Pod + Send + Sync> SendBuffer for $readable {
                type Element = T;

                #[inline]
                fn elements(&self) -> &[T] {
                    self
                }
            }
        )*
        $(
            // SAFETY: each of these types has exclusive access to its elements.
            unsafe impl<T: Pod + Send + Sync> RecvBuffer for $writable {
                #[inline]
                fn elements_mut(&mut self) -> &mut [T] {
                    self
                }
            }
        )*
    };
}

buffers! {
    readable: Vec<T>, Box<[T]>, Buffer<T>, Arc<[T]>, &'static [T], &'static mut [T];
    writable: Vec<T>, Box<[T]>, Buffer<T>, &'static mut [T]
}

/// Memory that the caller manages, as the buffer of any call that takes an owned one.
#[derive(Debug)]
pub struct Unmanaged<T>(NonNull<[T]>);

impl<T> Unmanaged<T> {
    /// Wraps the `len` elements at `start`, which may be null if `len` is zero.
    ///
    /// # Safety
    /// `start` must be aligned. Until the operation that takes this buffer completes, even if its
    /// request is dropped, the elements must stay readable and unchanged; or, if the operation
    /// writes them, writable and not otherwise accessed.
    pub unsafe fn new(start: *mut T, len: usize) -> Self {
        let start = NonNull::new(start).filter(|_| len > 0).unwrap_or(NonNull::dangling());
        Self(NonNull::slice_from_raw_parts(start, len))
    }
}

// SAFETY: it represents a `&[T]` or a `&mut [T]`, and both are `Send` under these bounds.
unsafe impl<T: Send + Sync> Send for Unmanaged<T> {}

// SAFETY: the elements are behind a pointer, and `new` requires that they stay unchanged.
unsafe impl<T: Pod + Send + Sync> SendBuffer for Unmanaged<T> {
    type Element = T;

    fn elements(&self) -> &[T] {
        // SAFETY: `new` requires aligned, readable elements.
        unsafe { self.0.as_ref() }
    }
}

// SAFETY: `new` requires exclusive access to elements that an operation writes.
unsafe impl<T: Pod + Send + Sync> RecvBuffer for Unmanaged<T> {
    fn elements_mut(&mut self) -> &mut [T] {
        // SAFETY: `new` requires aligned, writable elements that nothing else accesses.
        unsafe { self.0.as_mut() }
    }

    fn owns_elements(&self) -> bool {
        false
    }
}

/// A value whose memory the engine points into. Moving a bare `Box` or `&mut` would assert to
/// the compiler that no such pointer is in use.
pub struct MaybeDangling<P>(MaybeUninit<P>);

impl<P> MaybeDangling<P> {
    /// Wraps `value`.
    #[inline]
    pub fn new(value: P) -> Self {
        Self(MaybeUninit::new(value))
    }

    /// Unwraps the value, once the engine no longer accesses it.
    #[inline]
    pub fn into_inner(self) -> P {
        // SAFETY: `new` initialized the value, and `ManuallyDrop` prevents a second drop.
        unsafe { ManuallyDrop::new(self).0.assume_init_read() }
    }

    /// The elements' bytes, for reading.
    #[inline]
    pub fn as_span(&self) -> Span
    where
        P: SendBuffer,
    {
        // SAFETY: `new` initialized the value.
        Span::of(unsafe { self.0.assume_init_ref() }.elements())
    }

    /// The elements' bytes, for writing.
    #[inline]
    pub fn as_mut_span(&mut self) -> Span
    where
        P: RecvBuffer,
    {
        Span::of_mut(self.get_mut().elements_mut())
    }

    #[inline]
    pub(super) fn get_mut(&mut self) -> &mut P {
        // SAFETY: `new` initialized the value.
        unsafe { self.0.assume_init_mut() }
    }
}

impl<P> Drop for MaybeDangling<P> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `new` initialized the value, and `into_inner` does not run this destructor.
        unsafe { self.0.assume_init_drop() };
    }
}

impl<S: SendBuffer, R: RecvBuffer> MaybeDangling<(S, R)> {
    /// The bytes of the send buffer, and those of the receive buffer.
    pub fn as_span_pair(&mut self) -> [Span; 2] {
        let (source, destination) = self.get_mut();
        [Span::of(source.elements()), Span::of_mut(destination.elements_mut())]
    }
}
