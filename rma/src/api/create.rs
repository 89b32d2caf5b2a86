//! Collective creation of the three kinds of window.
//!
//! The future of a [`Collective`] must run to completion, because the engine accesses buffers
//! inside it. So the futures here are private: each public function passes its own to
//! [`run_blocking`] or [`spawn_request`], according to its [`ExecutionMode`].

use std::sync::OnceLock;

use bytemuck::{Pod, Zeroable};
use farside_core::{Buffer, Error, ErrorKind, Result};
use farside_message::service::{
    Collective, CommunicatorExt, ExecutionMode, MaybeDangling, run_blocking, try_take_buffer,
};
use farside_message::{Communicator, Failed, Produced, RecvBuffer, Request};

use super::control::ControlMessage;
use super::fixed::{FixedWindow, RankBuffer};
use super::region::Region;
use super::shared::SharedWindow;
use super::window::Window;
use crate::service::RmaEngineRef;

impl Window {
    /// Creates a window with nothing attached. Collective.
    ///
    /// # Errors
    /// The [collective errors](Window#errors).
    #[doc(alias = "MPI_Win_create_dynamic")]
    #[inline(always)]
    pub fn dynamic(communicator: &Communicator) -> Result<Self> {
        run_blocking(Self::create_async(communicator, ExecutionMode::Blocking))
    }

    /// The nonblocking form of [`dynamic`](Window::dynamic). Its request has the same errors.
    ///
    /// # Cancel safety
    /// Not cancel safe. If the request is dropped the collective runs on, and this rank drops the
    /// new window.
    pub fn idynamic(communicator: &Communicator) -> Request<Produced<Self>> {
        spawn_request(communicator, Self::create_async(communicator, ExecutionMode::Task))
    }

    #[inline(always)]
    fn create_async(
        communicator: &Communicator,
        mode: ExecutionMode,
    ) -> impl Future<Output = Result<Self>> + use<> {
        // SAFETY: this module runs the future to completion in `mode`.
        let (rma, collective) =
            (RmaEngineRef::new(communicator), unsafe { Collective::new(communicator, mode) });
        async {
            let (rma, communicator) = (rma?, collective.into_dup().await?);
            let key =
                rma.with_locked(|engine, service| service.create_window(engine, &communicator));
            Ok(Self { communicator, control_channel: OnceLock::new(), rma, key, is_freed: false })
        }
    }
}

impl<B: RecvBuffer> FixedWindow<B> {
    /// Creates a window over each rank's `buffer`, which may be empty. Collective.
    /// [`Epoch`](super::Epoch) has an example.
    ///
    /// # Errors
    /// The [collective errors](Window#errors), with which `buffer` is returned.
    #[doc(alias = "MPI_Win_create")]
    pub fn create(communicator: &Communicator, buffer: B) -> Result<Self, Failed<B>> {
        run_blocking(Self::create_async(communicator, buffer, ExecutionMode::Blocking))
    }

    /// The nonblocking form of [`create`](FixedWindow::create). Its request has the same errors.
    ///
    /// # Cancel safety
    /// Not cancel safe. If the request is dropped the collective runs on, and this rank drops the
    /// new window.
    pub fn icreate(communicator: &Communicator, buffer: B) -> Request<Produced<Self, Failed<B>>> {
        spawn_request(communicator, Self::create_async(communicator, buffer, ExecutionMode::Task))
    }

    fn create_async(
        communicator: &Communicator,
        buffer: B,
        mode: ExecutionMode,
    ) -> impl Future<Output = Result<Self, Failed<B>>> + use<B> {
        let window = Window::create_async(communicator, mode);
        async move {
            let window = match window.await {
                Ok(window) => window,
                Err(error) => return Err(Failed { error, buffer }),
            };
            let region = window.attach(buffer);
            let region = region.map_err(|failed| (failed.error, failed.buffer));
            match Self::exchange_addresses(window, region, mode).await {
                Ok(fixed) => Ok(fixed),
                Err((error, Ok(buffer) | Err(buffer))) => Err(Failed { error, buffer }),
            }
        }
    }
}

impl<T: Pod + Send + Sync> FixedWindow<Buffer<T>> {
    /// Creates a window over `len` zeroed elements of library memory on each rank. Ranks on the
    /// same node access such memory with loads and stores. Collective.
    ///
    /// # Errors
    /// `OutOfMemory` if the allocation fails, and the [collective errors](Window#errors).
    #[doc(alias = "MPI_Win_allocate")]
    pub fn allocate(communicator: &Communicator, len: usize) -> Result<Self> {
        run_blocking(Self::allocate_async(communicator, len, ExecutionMode::Blocking))
    }

    /// The nonblocking form of [`allocate`](FixedWindow::allocate). Its request has the same
    /// errors.
    ///
    /// # Cancel safety
    /// Not cancel safe. If the request is dropped the collective runs on, and this rank drops the
    /// new window.
    pub fn iallocate(communicator: &Communicator, len: usize) -> Request<Produced<Self>> {
        spawn_request(communicator, Self::allocate_async(communicator, len, ExecutionMode::Task))
    }

    fn allocate_async(
        communicator: &Communicator,
        len: usize,
        mode: ExecutionMode,
    ) -> impl Future<Output = Result<Self>> + use<T> {
        let (window, buffer) = (Window::create_async(communicator, mode), communicator.alloc(len));
        async move {
            let window = window.await?;
            let region = buffer.and_then(|buffer| Ok(window.attach(buffer)?));
            Self::exchange_addresses(window, region.map_err(|error| (error, ())), mode)
                .await
                .map_err(|failure| failure.0)
        }
    }
}

impl<B: Send + 'static> FixedWindow<B> {
    /// Allgathers the address of each rank's `region`, or fails all ranks if one has none. An error
    /// is returned with the detached buffer, or with the `E` that was passed instead of a region.
    async fn exchange_addresses<E>(
        window: Window,
        region: Result<Region<B>, (Error, E)>,
        mode: ExecutionMode,
    ) -> Result<Self, (Error, Result<B, E>)> {
        // SAFETY: this module runs the future to completion in `mode`.
        let mut collective =
            unsafe { Collective::new(&window.control_channel().communicator, mode) };
        let local_buffer = match &region {
            Ok(region) => RankBuffer { address: region.address(), len: region.byte_len() },
            Err((error, _)) => {
                collective.set_error(error.clone());
                RankBuffer::zeroed()
            }
        };
        let rank_buffers = collective.allgather_value(local_buffer).await;
        match (collective.finish(), region) {
            (Ok(()), Ok(region)) => Ok(Self { window, region: Some(region), rank_buffers }),
            (_, Err((error, fallback))) => Err((error, Err(fallback))),
            (Err(error), Ok(region)) => {
                let Ok(buffer) = mode.wait_request(region.idetach()).await;
                Err((error, Ok(buffer)))
            }
        }
    }
}

impl<T: Pod + Send + Sync> SharedWindow<T> {
    /// Creates a window with `len` zeroed elements for this rank. Collective, among ranks that
    /// share memory, as those of [`Communicator::split_shared`] do.
    ///
    /// # Errors
    /// `OutOfMemory` if rank 0 cannot allocate the memory, `Unavailable` if this rank cannot map
    /// it, and the [collective errors](Window#errors).
    #[doc(alias = "MPI_Win_allocate_shared")]
    pub fn allocate(communicator: &Communicator, len: usize) -> Result<Self> {
        run_blocking(Self::allocate_async(
            Window::create_async(communicator, ExecutionMode::Blocking),
            len,
            ExecutionMode::Blocking,
        ))
    }

    /// The nonblocking form of [`allocate`](SharedWindow::allocate). Its request has the same
    /// errors.
    ///
    /// # Cancel safety
    /// Not cancel safe. If the request is dropped the collective runs on, and this rank drops the
    /// new window.
    pub fn iallocate(communicator: &Communicator, len: usize) -> Request<Produced<Self>> {
        let window = Window::create_async(communicator, ExecutionMode::Task);
        spawn_request(communicator, Self::allocate_async(window, len, ExecutionMode::Task))
    }

    async fn allocate_async(
        window: impl Future<Output = Result<Window>>,
        len: usize,
        mode: ExecutionMode,
    ) -> Result<Self> {
        let window = window.await?;
        let channel = window.control_channel();
        let communicator = &channel.communicator;
        // SAFETY: this module runs the future to completion in `mode`.
        let mut collective = unsafe { Collective::new(communicator, mode) };
        let lens = collective.allgather_value(len).await;
        let total_len = lens.iter().fold(0usize, |total_len, &len| total_len.saturating_add(len));
        let arena = &window.rma.engine_ref().rank_context().arena;
        let root_allocation = (communicator.rank() == 0).then(|| {
            arena.alloc_shared::<T>(total_len).map_err(|error| collective.set_error(error)).ok()
        });
        let allocation = match collective.barrier().await {
            Ok(()) => broadcast_allocation(communicator, root_allocation.flatten(), mode).await,
            Err(error) => {
                // The barrier may have succeeded on other ranks, which then wait for the
                // allocation.
                if communicator.rank() == 0 {
                    channel.send_error(1..communicator.size(), ControlMessage::Allocation, &error);
                }
                Err(error)
            }
        };
        let mut parts = Vec::new();
        let region = allocation.and_then(|allocation| {
            let mut remaining = allocation.span();
            for len in lens {
                let (part, tail) = remaining.split(len * size_of::<T>());
                parts.push(part);
                remaining = tail;
            }
            let (part, allocation) = (parts[communicator.rank()], MaybeDangling::new(allocation));
            // SAFETY: `part` is inside `allocation`, which no rank dereferences.
            Ok(unsafe { Region::attach_span(&window, part, allocation, false) }?)
        });
        let fixed =
            FixedWindow::exchange_addresses(window, region.map_err(|error| (error, ())), mode)
                .await;
        Ok(Self { fixed: fixed.map_err(|failure| failure.0)?, parts })
    }
}

/// Gives every rank a reference to `root_allocation`, which is `Some` on rank 0.
async fn broadcast_allocation<T: Pod + Send>(
    communicator: &Communicator,
    root_allocation: Option<Buffer<T>>,
    mode: ExecutionMode,
) -> Result<Buffer<T>> {
    let tag = ControlMessage::Allocation.to_tag();
    let Some(allocation) = root_allocation else {
        return try_take_buffer(mode.wait_request(communicator.rmprobe(0, tag)?).await?).map_err(|_| {
            let message = format_args!(
                "rank {} cannot map the memory of rank 0: allocate a shared window on a communicator from `split_shared`",
                communicator.rank()
            );
            Error::new(ErrorKind::Unavailable, message)
        });
    };
    for rank in 1..communicator.size() {
        // SAFETY: no rank dereferences its alias; they all access the memory through spans.
        communicator.ihand_over(unsafe { allocation.alias() }, rank, tag)?.free();
    }
    Ok(allocation)
}

/// Runs `future` as a task on the engine of `communicator`.
fn spawn_request<T: Send + 'static, E: Send + 'static>(
    communicator: &Communicator,
    future: impl Future<Output = Result<T, E>> + Send + 'static,
) -> Request<Produced<T, E>> {
    // SAFETY: the request is for the task that this call starts.
    (unsafe { communicator.engine() }).spawn_request(future)
}
