//! Windows with one buffer on each rank.

use std::fmt;
use std::ops::Deref;

use bytemuck::{Pod, Zeroable};
use farside_core::Result;
use farside_message::service::{CommunicatorExt, ExecutionMode, run_blocking};
use farside_message::{Failed, Produced, Request};

use super::region::Region;
use super::window::Window;
use crate::address::Address;

/// A window to which each rank has attached one buffer, whose address all ranks know. It
/// dereferences to the [`Window`]. If it is dropped, peers can access the buffer until they have
/// dropped or freed their windows.
pub struct FixedWindow<B: Send + 'static> {
    pub(super) window: Window,
    /// `Some` until the window is freed.
    pub(super) region: Option<Region<B>>,
    pub(super) rank_buffers: Vec<RankBuffer>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RankBuffer {
    pub(super) address: Address,
    pub(super) len: usize,
}

impl<B: Send + 'static> FixedWindow<B> {
    /// The address of the first element on `rank`.
    ///
    /// # Errors
    /// `InvalidInput` if the window has no such rank.
    pub fn address(&self, rank: usize) -> Result<Address> {
        Ok(self.get_rank_buffer(rank)?.address)
    }

    /// The size of the buffer on `rank`, in bytes.
    ///
    /// # Errors
    /// `InvalidInput` if the window has no such rank.
    pub fn bytes(&self, rank: usize) -> Result<usize> {
        Ok(self.get_rank_buffer(rank)?.len)
    }

    fn get_rank_buffer(&self, rank: usize) -> Result<RankBuffer> {
        self.window.communicator.group().get_member(rank).map(|_| self.rank_buffers[rank])
    }

    /// This rank's buffer.
    pub fn region(&self) -> &Region<B> {
        self.region.as_ref().expect("only `free` and `drop` take the region")
    }

    /// This rank's buffer, for writing.
    pub fn region_mut(&mut self) -> &mut Region<B> {
        self.region.as_mut().expect("only `free` and `drop` take the region")
    }

    /// Frees the window as [`Window::free`] does, and returns this rank's buffer. Collective.
    ///
    /// # Errors
    /// As for `Window::free`. The buffer is returned with the error.
    #[doc(alias = "MPI_Win_free")]
    pub fn free(mut self) -> Result<B, Failed<B>> {
        run_blocking(self.free_async(ExecutionMode::Blocking))
    }

    /// The nonblocking form of [`free`](FixedWindow::free). Its request has the same errors.
    ///
    /// # Cancel safety
    /// If the request is dropped the window is still freed, as if it had been dropped.
    pub fn ifree(mut self) -> Request<Produced<B, Failed<B>>> {
        let free_future = self.free_async(ExecutionMode::Task);
        self.window.rma.engine_ref().spawn_request(free_future)
    }

    pub(super) fn free_async(
        &mut self,
        mode: ExecutionMode,
    ) -> impl Future<Output = Result<B, Failed<B>>> + use<B> {
        let (free_future, region) = (
            self.window.free_async(mode),
            self.region.take().expect("a window is freed only once"),
        );
        async move {
            let free_result = free_future.await;
            let Ok(buffer) = mode.wait_request(region.idetach()).await;
            match free_result {
                Ok(_) => Ok(buffer),
                Err(error) => Err(Failed { error, buffer }),
            }
        }
    }
}

impl<B: Send + 'static> Drop for FixedWindow<B> {
    fn drop(&mut self) {
        self.window.rma.engine_ref().owner_process().run_destructor(|| {
            if self.region.is_some() {
                let free_future = self.free_async(ExecutionMode::Task);
                drop(self.window.rma.engine_ref().spawn_request(free_future));
            }
        });
    }
}

impl<B: Send + 'static> Deref for FixedWindow<B> {
    type Target = Window;

    fn deref(&self) -> &Window {
        &self.window
    }
}

impl<B: Send + 'static> fmt::Debug for FixedWindow<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("FixedWindow").field(&self.window).field(&self.region).finish()
    }
}
