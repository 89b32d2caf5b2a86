//! Access epochs: the origin's side of post, start, complete and wait.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use farside_core::{Error, ErrorKind, Result};
use farside_message::service::{ExecutionMode, OpResult, StartResult, run_blocking};
use farside_message::{Produced, Request};

use super::active_target::open_epoch;
use super::control::{ControlChannel, ControlMessage};
use super::epoch::Epoch;
use super::window::Window;
use crate::origin::SyncKind;
use crate::service::RankList;

/// The access epoch of [`Window::start`], on ranks that have [posted](Window::post) to this one. It
/// dereferences to an [`Epoch`] on those ranks. Dropping it completes it
/// [in the background](Epoch#dropping); during a panic it fails the targets' waits instead.
#[doc(alias = "AccessEpoch")]
pub struct Access {
    epoch: Epoch,
    channel: Arc<ControlChannel>,
    /// The targets, until they have been notified of the epoch's end.
    targets: Option<RankList>,
}

impl Window {
    /// Opens an access epoch on `targets`, once each has [posted](Window::post) to this rank.
    ///
    /// # Errors
    /// `InvalidInput` if a rank in `targets` does not exist, `AlreadyLocked` if this rank has an
    /// open epoch on the window, and `PeerFailed` or `PeerLeft` if a target has exited.
    ///
    /// # Examples
    /// ```
    /// farside::local(2, |world| {
    ///     let window = farside::FixedWindow::create(&world, vec![0u8])?;
    ///     if world.rank() == 0 {
    ///         let access = window.start(&[1])?;
    ///         access.put(&[7u8], window.address(1)?)?;
    ///         access.complete()?;
    ///     } else {
    ///         window.post(&[0])?.wait()?;
    ///         let mut value = [0];
    ///         window.region().read(0, &mut value)?;
    ///         assert_eq!(value, [7]);
    ///     }
    ///     window.free()?;
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[doc(alias = "MPI_Win_start")]
    pub fn start(&self, targets: &[usize]) -> Result<Access> {
        self.start_blocking(targets, targets)
    }

    /// [`start`](Window::start) for targets that are known to be ready for the accesses. It waits
    /// for no message, so they must not call [`post`](Window::post), but only
    /// [`wait_for_origins`](Window::wait_for_origins).
    ///
    /// # Errors
    /// `InvalidInput` if a rank in `targets` does not exist, and `AlreadyLocked` if this rank has an
    /// open epoch on the window.
    ///
    /// # Examples
    /// ```
    /// farside::local(2, |world| {
    ///     let window = farside::FixedWindow::create(&world, vec![0usize])?;
    ///     let peer = 1 - world.rank();
    ///     let access = window.start_nocheck(&[peer])?;
    ///     access.put(&[world.rank()], window.address(peer)?)?;
    ///     access.complete()?;
    ///     window.wait_for_origins(&[peer])?;
    ///     assert_eq!(window.free()?, [peer]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    pub fn start_nocheck(&self, targets: &[usize]) -> Result<Access> {
        self.start_blocking(targets, &[])
    }

    fn start_blocking(&self, targets: &[usize], awaited_targets: &[usize]) -> Result<Access> {
        let (targets, channel) = (self.sort_targets(targets)?, self.control_channel());
        // Opening the epoch overlaps with the transfer of the posts.
        let epoch = match self.rma.try_clone_with(|engine, service| {
            service.open_active_target_epoch(engine, self.key, Some(&targets)).ok()
        }) {
            Some((rma, key)) => Ok(Epoch::new(rma, key)),
            None => open_epoch_slow(channel, &targets),
        };
        let channel = Arc::clone(channel);
        let posts = channel.recv_from_each(awaited_targets, ControlMessage::Post);
        Access::new(posts.and(epoch), channel, targets)
    }

    #[inline(always)]
    fn sort_targets(&self, targets: &[usize]) -> Result<RankList> {
        self.check_ranks(targets)?;
        let mut targets = RankList::from(targets);
        targets.sort_unstable();
        Ok(targets)
    }

    /// The nonblocking form of [`start`](Window::start).
    ///
    /// # Errors
    /// `InvalidInput` if a rank in `targets` does not exist. The request has the other errors of
    /// `start`.
    ///
    /// # Cancel safety
    /// Not cancel safe. If the request is dropped the epoch still opens, and is then dropped as an
    /// [`Access`].
    pub fn istart(&self, targets: &[usize]) -> Result<Request<Produced<Access>>> {
        let (targets, mode) = (self.sort_targets(targets)?, ExecutionMode::Task);
        let channel = Arc::clone(self.control_channel());
        let posts = channel.start_recv_from_each(&targets, ControlMessage::Post);
        Ok(self.rma.engine_ref().spawn_request(async move {
            let epoch = match mode.wait_all(channel.rma.engine_ref(), posts).await {
                Ok(_) => open_epoch(&channel, Some(&targets), mode).await,
                Err(error) => Err(error),
            };
            Access::new(epoch, channel, targets)
        }))
    }
}

#[cold]
#[inline(never)]
fn open_epoch_slow(channel: &ControlChannel, targets: &[usize]) -> Result<Epoch> {
    run_blocking(open_epoch(channel, Some(targets), ExecutionMode::Blocking))
}

impl Access {
    /// If opening the `epoch` has failed, it fails the waits of `targets` too.
    #[inline]
    fn new(epoch: Result<Epoch>, channel: Arc<ControlChannel>, targets: RankList) -> Result<Self> {
        let epoch = epoch.inspect_err(|error| fail_target_waits(&channel, &targets, error))?;
        Ok(Self { epoch, channel, targets: Some(targets) })
    }

    /// Blocks until every operation is complete at its target, closes the epoch, and notifies the
    /// targets. With [weak synchronization](Window::enable_weak_synchronization), puts may still be
    /// in flight.
    ///
    /// # Errors
    /// As for [`Epoch::unlock`]. The requests of the targets' [`post`](Window::post) then fail too.
    #[doc(alias = "MPI_Win_complete")]
    pub fn complete(mut self) -> Result<()> {
        let unlock = self.end_epoch();
        let (result, targets) = (self.epoch.wait(unlock), self.targets.take().unwrap_or_default());
        notify_targets(&self.channel, &targets, result)
    }

    /// The nonblocking form of [`complete`](Access::complete). Its request has the same errors.
    ///
    /// # Cancel safety
    /// If the request is dropped the epoch is still completed, but any error is lost.
    pub fn icomplete(mut self) -> Request<()> {
        let unlock = self.end_epoch();
        self.spawn_completion(unlock)
    }

    #[inline]
    fn end_epoch(&mut self) -> StartResult {
        let key = self.epoch.take_key();
        self.epoch.rma.with_locked(|engine, service| service.end_access_epoch(engine, key))
    }

    #[cold]
    fn complete_on_drop(&mut self) {
        if std::thread::panicking() {
            let error =
                Error::new(ErrorKind::Cancelled, "the origin panicked during its access epoch");
            let targets = self.targets.as_deref().unwrap_or_default();
            return fail_target_waits(&self.channel, targets, &error);
        }
        self.epoch.wait_for_writes();
        // Unlike an unlock, a flush needs no further reply. So the targets are normally notified
        // before this returns, even if the process exits next.
        let flush = self.epoch.synchronize(SyncKind::Flush);
        let unlock = self.epoch.start_unlock();
        drop(self.epoch.make_request(unlock, ()));
        drop(self.spawn_completion(flush));
    }

    fn spawn_completion(&mut self, operations: StartResult) -> Request<()> {
        let channel = Arc::clone(&self.channel);
        let targets = self.targets.take().unwrap_or_default();
        let deferral = channel.rma.engine_ref().defer_finalize();
        self.epoch.spawn(async move {
            let _deferral = deferral;
            let result =
                ExecutionMode::Task.wait(channel.rma.engine_ref(), operations).await.map(drop);
            notify_targets(&channel, &targets, result).map(|()| OpResult::NONE)
        })
    }
}

/// Sends `targets` the `result` of an epoch's operations, and returns the first error.
#[inline(always)]
fn notify_targets(channel: &ControlChannel, targets: &[usize], result: Result<()>) -> Result<()> {
    result.inspect_err(|error| fail_target_waits(channel, targets, error))?;
    let sends = targets.iter().map(|&target| channel.send(target, ControlMessage::Complete));
    sends.fold(Ok(()), Result::and)
}

/// Fails the `post` requests of `targets` with `error`, because some operations may be incomplete.
fn fail_target_waits(channel: &ControlChannel, targets: &[usize], error: &Error) {
    channel.send_error(targets.iter().copied(), ControlMessage::Complete, error);
}

impl Drop for Access {
    #[inline]
    fn drop(&mut self) {
        if self.targets.is_some() {
            self.epoch.rma.engine_ref().owner_process().run_destructor(|| self.complete_on_drop());
        }
    }
}

impl Deref for Access {
    type Target = Epoch;

    #[inline]
    fn deref(&self) -> &Epoch {
        &self.epoch
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Access").finish_non_exhaustive()
    }
}
