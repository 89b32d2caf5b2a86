//! Generalized requests, which the program completes itself. They let it wait for its own events
//! together with messages.

use std::fmt;

use super::{Communicator, MaybeDangling, Request};
use crate::engine::OpId;
use crate::runtime::EngineRef;

/// Completes its [request](Communicator::external_request) when it is dropped, on any thread.
#[doc(alias = "MPI_Grequest_complete", alias = "CompletionHandle")]
pub struct Completer(EngineRef, Option<OpId>);

impl Communicator {
    /// Starts a generalized request, which completes when the [`Completer`] is dropped.
    ///
    /// # Errors
    /// The request fails with `Closed` if the world is finalized first.
    ///
    /// # Cancel safety
    /// If the request is dropped, the [`Completer`] has no effect.
    ///
    /// # Examples
    /// ```
    /// farside::local(1, |world| {
    ///     let (request, completer) = world.external_request();
    ///     std::thread::spawn(move || drop(completer));
    ///     request.wait()?;
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[doc(alias = "MPI_Grequest_start", alias = "start_generalized_request")]
    pub fn external_request(&self) -> (Request<()>, Completer) {
        let (started, id) = self.engine_ref().with_locked(|state| state.engine.start_external());
        (
            Request::new(self.engine_ref(), started, MaybeDangling::new(())),
            Completer(self.engine_ref().clone(), id),
        )
    }
}

impl Drop for Completer {
    fn drop(&mut self) {
        self.0.owner_process().run_destructor(|| {
            if let Some(id) = self.1 {
                self.0.with_locked(|state| state.engine.complete_external(id));
            }
        });
    }
}

impl fmt::Debug for Completer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Completer").finish_non_exhaustive()
    }
}
