//! Attached buffers: their ownership, and local access to them.

use std::convert::Infallible;
use std::fmt;
use std::sync::atomic::{Ordering, fence};

use bytemuck::Pod;
use farside_core::{DestinationBuffer, SourceBuffer};
use farside_core::{Error, ErrorKind, Result, Span};
use farside_message::service::{Complete, MaybeDangling, OpResult, StartResult};
use farside_message::{Completion, Failed, RecvBuffer, Request, SendBuffer};

use super::window::Window;
use crate::address::Address;
use crate::service::{RmaEngineRef, WindowKey};

/// A buffer that is attached to a window.
///
/// Peers may write it at any time, so it is never borrowed as a slice: its owner copies elements in
/// and out. Dropping the region detaches it, and frees the buffer once no access is in progress.
pub struct Region<B: Send + 'static> {
    rma: RmaEngineRef,
    window: WindowKey,
    span: Span,
    address: Address,
    buffer: Option<MaybeDangling<B>>,
}

/// The buffer type of a region from [`Window::attach_raw`](super::Window::attach_raw), which owns
/// nothing.
#[derive(Debug)]
pub struct RawMemory(pub(super) ());

/// The completion type of [`Region::idetach`]: its request returns the region's buffer.
pub struct Detached<B>(MaybeDangling<B>);

impl<B: Send + 'static> Completion for Detached<B> {
    type Output = B;
    type Error = Infallible;
}

impl<B: Send + 'static> Complete<B, Infallible> for Detached<B> {
    #[inline]
    fn complete(self, _: Result<OpResult>) -> Result<B, Infallible> {
        Ok(self.0.into_inner())
    }
}

impl<B: Send + 'static> Region<B> {
    pub(super) fn attach(window: &Window, buffer: B) -> Result<Self, Failed<B>>
    where
        B: RecvBuffer,
    {
        let mut buffer = MaybeDangling::new(buffer);
        // SAFETY: the span is the memory of `buffer`, which nothing else can access.
        unsafe { Self::attach_span(window, buffer.as_mut_span(), buffer, false) }
    }

    /// Attaches `span`, and keeps `buffer` until the detach has completed.
    ///
    /// # Safety
    /// `span` must stay writable, and free of Rust references, until then.
    pub(super) unsafe fn attach_span(
        window: &Window,
        span: Span,
        buffer: MaybeDangling<B>,
        is_raw: bool,
    ) -> Result<Self, Failed<B>> {
        // SAFETY: the caller keeps `span` writable until the detach has completed.
        let memory = unsafe { DestinationBuffer::new(span) };
        let generation = match window.rma.with_locked(|engine, service| {
            service.attach_region(engine, window.key, memory, is_raw)
        }) {
            Ok(generation) => generation,
            Err(error) => return Err(Failed { error, buffer: buffer.into_inner() }),
        };
        let rma = window.rma.clone();
        let is_mappable = rma.engine_ref().rank_context().arena.contains(span);
        let address = Address::new(window.rank() as u32, span.address(), is_mappable, generation);
        Ok(Self { rma, window: window.key, span, address, buffer: Some(buffer) })
    }

    pub(super) fn byte_len(&self) -> usize {
        self.span.len()
    }

    /// The address of the first element.
    #[inline]
    pub fn address(&self) -> Address {
        self.address
    }

    /// Closes the region to peers, waits for accesses in progress, and returns the buffer. Later
    /// accesses fail with [`ErrorKind::BadAddress`].
    #[doc(alias = "MPI_Win_detach")]
    pub fn detach(self) -> B {
        let Ok(buffer) = self.idetach().wait();
        buffer
    }

    /// The nonblocking form of [`detach`](Region::detach).
    ///
    /// # Cancel safety
    /// If the request is dropped the region is still detached, and its buffer is freed afterwards.
    pub fn idetach(mut self) -> Request<Detached<B>> {
        self.start_detach().expect("the buffer is taken only here and in `drop`")
    }

    fn start_detach(&mut self) -> Option<Request<Detached<B>>> {
        let buffer = self.buffer.take()?;
        let start_result = match self.span.is_empty() {
            true => StartResult::completed(OpResult::NONE),
            false => self.rma.with_locked(|engine, service| {
                service.detach_region(engine, self.window, self.address.raw())
            }),
        };
        Some(
            self.rma
                .engine_ref()
                .create_request(start_result, MaybeDangling::new(Detached(buffer))),
        )
    }
}

impl<B: SendBuffer> Region<B> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.span.len().checked_div(size_of::<B::Element>()).unwrap_or(0)
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.span.is_empty()
    }

    /// Copies the elements from `first_index` on to `destination`. Elements that a peer writes
    /// concurrently may be a mix of old and new bytes: order the two accesses with an epoch or a
    /// message.
    ///
    /// # Errors
    /// `InvalidInput` if the range extends beyond the region.
    #[inline]
    pub fn read(&self, first_index: usize, destination: &mut [B::Element]) -> Result<()> {
        // SAFETY: the region owns the buffer that contains `span`.
        read_elements(unsafe { SourceBuffer::new(self.span) }, first_index, destination)
    }

    /// Overwrites the elements from `first_index` on with `source`.
    ///
    /// # Errors
    /// `InvalidInput` if the range extends beyond the region.
    #[inline]
    pub fn write(&mut self, first_index: usize, source: &[B::Element]) -> Result<()> {
        // SAFETY: the region owns the buffer that contains `span`, which was attached as writable.
        write_elements(unsafe { DestinationBuffer::new(self.span) }, first_index, source)
    }
}

#[inline]
pub(super) fn read_elements<T: Pod>(
    memory: SourceBuffer<'_>,
    first_index: usize,
    destination: &mut [T],
) -> Result<()> {
    let offset = get_byte_offset::<T>(memory.len(), first_index, destination.len())?;
    let source = memory.split_at(offset).1.split_at(size_of_val(destination)).0;
    DestinationBuffer::from(destination).copy_from(source);
    // The fence also keeps the compiler from hoisting the copy out of a polling loop.
    fence(Ordering::Acquire);
    Ok(())
}

#[inline]
pub(super) fn write_elements<T: Pod>(
    memory: DestinationBuffer<'_>,
    first_index: usize,
    source: &[T],
) -> Result<()> {
    let offset = get_byte_offset::<T>(memory.len(), first_index, source.len())?;
    fence(Ordering::Release);
    memory.split_at(offset).1.copy_from(source);
    Ok(())
}

/// Returns the offset of element `first_index`, if `count` elements from there fit `byte_len`
/// bytes.
fn get_byte_offset<T>(byte_len: usize, first_index: usize, count: usize) -> Result<usize> {
    let end = first_index.checked_add(count).and_then(|end| end.checked_mul(size_of::<T>()));
    if end.is_some_and(|end| end <= byte_len) {
        return Ok(first_index * size_of::<T>());
    }
    let len = byte_len.checked_div(size_of::<T>()).unwrap_or(0);
    let message =
        format_args!("{count} elements from index {first_index} exceed a region of {len} elements");
    Err(Error::new(ErrorKind::InvalidInput, message))
}

impl<B: Send + 'static> Drop for Region<B> {
    fn drop(&mut self) {
        self.rma.engine_ref().owner_process().run_destructor(|| {
            drop(self.start_detach());
        });
    }
}

impl<B: Send + 'static> fmt::Debug for Region<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Region({} bytes at {:?})", self.span.len(), self.address)
    }
}
