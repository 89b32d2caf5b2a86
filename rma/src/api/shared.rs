//! Windows over one allocation that all ranks map.

use std::fmt;
use std::ops::Deref;

use bytemuck::Pod;
use farside_core::{Buffer, Result, Span};
use farside_core::{DestinationBuffer, SourceBuffer};
use farside_message::Request;
use farside_message::service::{ExecutionMode, MaybeDangling, OpResult};

use super::fixed::FixedWindow;
use super::region::{read_elements, write_elements};
use super::window::Window;
use crate::address::Address;

/// A window over one allocation that all ranks map. Each rank's part directly follows that of the
/// previous rank. It dereferences to the [`Window`].
///
/// Any rank can read and write any part without an epoch. To order such accesses, call
/// [`Window::sync`] before and after a message or barrier. The memory stays mapped while any rank
/// has the window.
///
/// # Examples
/// ```
/// farside::local(2, |world| {
///     let node = world.split_shared()?;
///     let mut window = farside::SharedWindow::<u32>::allocate(&node, 1)?;
///     window.write(node.rank(), 0, &[10 + node.rank() as u32])?;
///     window.sync();
///     node.barrier()?;
///     window.sync();
///     let mut value = [0];
///     window.read(0, 0, &mut value)?;
///     assert_eq!(value, [10]);
///     window.free()
/// })?;
/// # Ok::<(), farside::Error>(())
/// ```
pub struct SharedWindow<T: Send + 'static> {
    /// The buffer of its region is the entire allocation, which is never dereferenced.
    pub(super) fixed: FixedWindow<Buffer<T>>,
    pub(super) parts: Vec<Span>,
}

impl<T: Pod + Send + Sync> SharedWindow<T> {
    /// The address of the first element of `rank`'s part, for use in epochs.
    ///
    /// # Errors
    /// `InvalidInput` if the window has no such rank.
    pub fn address(&self, rank: usize) -> Result<Address> {
        self.fixed.address(rank)
    }

    /// The mapping of `rank`'s part in this process, for the caller's own loads, stores and
    /// atomics.
    ///
    /// # Errors
    /// `InvalidInput` if the window has no such rank.
    #[doc(alias = "MPI_Win_shared_query")]
    pub fn part(&self, rank: usize) -> Result<Span> {
        self.address(rank).map(|_| self.parts[rank])
    }

    /// Like [`Region::read`](super::Region::read), from `rank`'s part.
    ///
    /// # Errors
    /// `InvalidInput` if the window has no such rank, or the range extends beyond its part.
    #[inline]
    pub fn read(&self, rank: usize, first_index: usize, destination: &mut [T]) -> Result<()> {
        // SAFETY: the window keeps every part mapped.
        read_elements(unsafe { SourceBuffer::new(self.part(rank)?) }, first_index, destination)
    }

    /// Like [`Region::write`](super::Region::write), to `rank`'s part.
    ///
    /// # Errors
    /// `InvalidInput` if the window has no such rank, or the range extends beyond its part.
    #[inline]
    pub fn write(&mut self, rank: usize, first_index: usize, source: &[T]) -> Result<()> {
        // SAFETY: the window keeps every part mapped, and no Rust reference points into one.
        write_elements(unsafe { DestinationBuffer::new(self.part(rank)?) }, first_index, source)
    }

    /// Frees the window as [`Window::free`] does. Collective.
    ///
    /// # Errors
    /// As for `Window::free`.
    #[doc(alias = "MPI_Win_free")]
    pub fn free(self) -> Result<()> {
        Ok(self.fixed.free().map(drop)?)
    }

    /// The nonblocking form of [`free`](SharedWindow::free). Its request has the same errors.
    ///
    /// # Cancel safety
    /// If the request is dropped the window is still freed, as if it had been dropped.
    pub fn ifree(mut self) -> Request<()> {
        let (rma, free_future) = (self.rma.clone(), self.fixed.free_async(ExecutionMode::Task));
        let free_future = async { Ok(free_future.await.map(|_| OpResult::NONE)?) };
        rma.engine_ref().create_request(rma.engine_ref().spawn(free_future), MaybeDangling::new(()))
    }
}

impl<T: Send + 'static> Deref for SharedWindow<T> {
    type Target = Window;

    fn deref(&self) -> &Window {
        &self.fixed
    }
}

impl<T: Send + 'static> fmt::Debug for SharedWindow<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("SharedWindow").field(&self.fixed).finish()
    }
}
