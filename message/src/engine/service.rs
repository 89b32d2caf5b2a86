//! The interface for a protocol that runs inside the engine, such as RMA.

use std::any::Any;

use farside_core::{Error, Rank, Result};
use farside_transport::FrameGuard;

use crate::engine::Engine;
use crate::engine::report::PendingReport;
use crate::engine::result::OpResult;
use crate::engine::wire::ProtocolError;

/// A protocol with its own frames. It runs under the engine lock, on the thread that makes progress.
///
/// # Safety
/// It may complete, release or modify only the operations that it has started, and may complete one
/// only when nothing accesses that operation's memory any more. Each `RndvDescriptor` that it
/// passes to the engine must come from the peer's [`Engine::pack_descriptor`], since the engine
/// reads or writes the memory of its rkey.
pub unsafe trait ActiveMessageHandler: Any + Send {
    /// Handles a complete frame whose kind is at least
    /// [`FIRST_ACTIVE_MESSAGE_KIND`](crate::engine::wire::FIRST_ACTIVE_MESSAGE_KIND).
    ///
    /// # Errors
    /// If the frame is malformed. The engine then disconnects `peer`.
    fn on_frame(
        &mut self,
        engine: &mut Engine,
        peer: Rank,
        header: &[u8],
        payload: &[u8],
    ) -> Result<(), ProtocolError>;

    /// Called when an operation for which [`Engine::set_completion_callback`] has set `token` is
    /// complete. If `is_released`, no request receives `result`.
    fn on_completion(
        &mut self,
        engine: &mut Engine,
        token: u64,
        result: Result<OpResult>,
        is_released: bool,
    );

    /// Called after the connection to `peer` has closed, and its operations have failed with `error`.
    fn on_peer_closed(&mut self, engine: &mut Engine, peer: Rank, error: &Error);

    /// Called once in the next progress call after [`Engine::schedule_progress`].
    fn progress(&mut self, engine: &mut Engine);

    /// Adds the locks that the handler holds, and what it waits for, to `report`.
    fn list_pending(&self, report: &mut PendingReport);

    /// Called when this rank starts to finalize. Progress continues until all operations complete.
    fn finalize(&mut self, engine: &mut Engine);
}

/// The engine and its active message handler, which a rank's lock protects.
pub struct State {
    pub(crate) engine: Engine,
    pub(crate) handler: Box<dyn ActiveMessageHandler>,
    /// Outside the engine, so that code which handles a frame cannot poll.
    pub(crate) frame_guard: FrameGuard,
}

impl State {
    pub(crate) fn new(engine: Engine, handler: Box<dyn ActiveMessageHandler>) -> Self {
        // SAFETY: this is the only guard of the engine's router, and it is dropped with the engine.
        Self { engine, handler, frame_guard: unsafe { FrameGuard::new() } }
    }

    /// Returns the engine and the handler, without the virtual call of a checked downcast.
    ///
    /// # Safety
    /// The handler must be an `H`, which
    /// [`EngineRef::has_handler`](crate::service::EngineRef::has_handler) checks.
    #[inline]
    pub unsafe fn split<H: ActiveMessageHandler>(&mut self) -> (&mut Engine, &mut H) {
        // SAFETY: the box holds an `H`, and `self` is borrowed mutably for the result's lifetime.
        (&mut self.engine, unsafe { &mut *(&raw mut *self.handler).cast::<H>() })
    }
}
