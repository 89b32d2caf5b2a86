//! Exposure epochs: the target's side of post, start, complete and wait.

use farside_core::Result;
use farside_message::Request;
use farside_message::service::MaybeDangling;

use super::control::ControlMessage;
use super::window::Window;

impl Window {
    /// Opens an exposure epoch: each of `origins` may [`start`](Window::start) an epoch on this
    /// rank. The request is `MPI_Win_wait`: it completes when all those epochs and their operations
    /// have.
    ///
    /// # Errors
    /// `InvalidInput` if a rank in `origins` does not exist. The request fails if an origin's epoch
    /// has failed, and with `PeerFailed` or `PeerLeft` if an origin has exited.
    ///
    /// # Cancel safety
    /// Not cancel safe. If the request is dropped the origins can still start their epochs, but
    /// this rank cannot learn when they have completed.
    #[doc(alias = "MPI_Win_post", alias = "MPI_Win_wait", alias = "MPI_Win_test")]
    pub fn post(&self, origins: &[usize]) -> Result<Request<()>> {
        self.announce_post(origins)?;
        self.iwait_for_origins(origins)
    }

    /// The first half of [`post`](Window::post): lets each of `origins` start an epoch on this rank.
    /// It never blocks. [`wait_for_origins`](Window::wait_for_origins) must follow, and the two
    /// together cost less than a request.
    ///
    /// # Errors
    /// `InvalidInput` if a rank in `origins` does not exist.
    ///
    /// # Examples
    /// ```
    /// farside::local(2, |world| {
    ///     let window = farside::Window::dynamic(&world)?;
    ///     let peers = [1 - world.rank()];
    ///     window.announce_post(&peers)?;
    ///     window.start(&peers)?.complete()?;
    ///     window.wait_for_origins(&peers)?;
    ///     window.free()
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    pub fn announce_post(&self, origins: &[usize]) -> Result<()> {
        self.check_ranks(origins)?;
        for &origin in origins {
            // If the origin has exited, the wait for it fails too.
            let _ = self.control_channel().send(origin, ControlMessage::Post);
        }
        Ok(())
    }

    /// Blocks until each of `origins` has completed its next access epoch on this rank. If they use
    /// [`start_nocheck`](Window::start_nocheck), no [`announce_post`](Window::announce_post)
    /// precedes it.
    ///
    /// # Errors
    /// As for [`post`](Window::post) and its request.
    #[doc(alias = "MPI_Win_wait")]
    pub fn wait_for_origins(&self, origins: &[usize]) -> Result<()> {
        self.check_ranks(origins)?;
        self.control_channel().recv_from_each(origins, ControlMessage::Complete)
    }

    /// The nonblocking form of [`wait_for_origins`](Window::wait_for_origins).
    ///
    /// # Errors
    /// As for [`post`](Window::post).
    ///
    /// # Cancel safety
    /// As for `post`.
    pub fn iwait_for_origins(&self, origins: &[usize]) -> Result<Request<()>> {
        self.check_ranks(origins)?;
        let mut receives =
            self.control_channel().start_recv_from_each(origins, ControlMessage::Complete);
        let start_result = match receives.len() {
            1 => receives.remove(0),
            _ => self.rma.with_locked(|engine, service| service.join_messages(engine, &receives)),
        };
        Ok(self.rma.engine_ref().create_request(start_result, MaybeDangling::new(())))
    }
}
