//! What fence and access epochs have in common.

use farside_core::Result;
use farside_message::service::ExecutionMode;

use super::control::ControlChannel;
use super::epoch::Epoch;
use super::lock::open_after_unlocks;
use super::window::Window;
use crate::service::LockTargets;

impl Window {
    /// Gives this rank's later fence and access epochs MPI's semantics, which need fewer frames.
    /// It is not collective.
    ///
    /// - The epochs take no lock, so they must not overlap a conflicting lock epoch.
    /// - [`Fence::next`](super::Fence::next) and [`Access::complete`](super::Access::complete) may
    ///   return while puts are in flight. A put is complete when the target's matching fence, or
    ///   the request of its [`post`](Window::post), is.
    /// - If the target detaches a region during an epoch, a put to that region may be reported by a
    ///   later fence or `complete`.
    ///
    /// # Examples
    /// ```
    /// farside::local(2, |world| {
    ///     let window = farside::FixedWindow::create(&world, vec![0usize])?;
    ///     window.enable_weak_synchronization();
    ///     let (fence, mut value) = (window.fence()?, [0]);
    ///     fence.put(&[7usize], window.address(1 - world.rank())?)?;
    ///     fence.next()?;
    ///     window.region().read(0, &mut value)?;
    ///     assert_eq!(value, [7]);
    ///     fence.end()
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    pub fn enable_weak_synchronization(&self) {
        self.rma.with_locked(|_, service| service.enable_weak_synchronization(self.key));
    }
}

/// Opens an epoch on `targets`, which are sorted, or on all ranks.
pub(super) async fn open_epoch(
    ControlChannel { rma, window, .. }: &ControlChannel,
    targets: Option<&[usize]>,
    mode: ExecutionMode,
) -> Result<Epoch> {
    let try_open = || {
        rma.with_locked(|engine, service| {
            service.open_active_target_epoch(engine, *window, targets)
        })
    };
    let key =
        open_after_unlocks(rma, *window, LockTargets::All { flags: 0 }, mode, try_open).await?;
    Ok(Epoch::new(rma.clone(), key.with_execution_mode(mode)))
}
