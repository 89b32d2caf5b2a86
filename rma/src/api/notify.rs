//! Notified puts, which send the target a notification once their data has been written.

use bytemuck::Pod;
use farside_core::Result;
use farside_core::SourceBuffer;
use farside_message::service::{CommunicatorExt, OpResult, StartResult};
use farside_message::{Failed, Raw, Request, SendBuffer, Source, Status, Tag};

use super::buffers::WriteOp;
use super::epoch::Epoch;
use super::window::Window;
use crate::address::Address;
use crate::origin::CompletionMode;

impl Epoch {
    /// A [`put`](Epoch::put) that also sends the target a [notification](Window::notification) with
    /// `tag` once the data has been written. A put that fails sends none.
    ///
    /// # Errors
    /// As for `put`.
    ///
    /// # Examples
    /// ```
    /// farside::local(2, |world| {
    ///     let window = farside::FixedWindow::create(&world, vec![0u8])?;
    ///     if world.rank() == 0 {
    ///         let epoch = window.lock_shared(1)?;
    ///         epoch.put_notify(&[7u8], window.address(1)?, 42)?;
    ///         epoch.unlock()?;
    ///     } else {
    ///         window.notification(0, 42)?;
    ///         let mut value = [0];
    ///         window.region().read(0, &mut value)?;
    ///         assert_eq!(value, [7]);
    ///     }
    ///     window.free()?;
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    pub fn put_notify<T: Pod>(&self, data: &[T], destination: Address, tag: u32) -> Result<()> {
        self.write_blocking(bytemuck::cast_slice(data), WriteOp::PutNotify(destination, tag))
    }

    /// The nonblocking form of [`put_notify`](Epoch::put_notify).
    ///
    /// # Errors
    /// As for [`rput`](Epoch::rput).
    ///
    /// # Cancel safety
    /// As for [`rput`](Epoch::rput): the put and its notification still happen if the request is
    /// dropped.
    pub fn rput_notify<B: SendBuffer>(
        &self,
        data: B,
        destination: Address,
        tag: u32,
    ) -> Result<Request<B>, Failed<B>> {
        self.write_owned(data, WriteOp::PutNotify(destination, tag))
    }

    /// The operation completes when both the put and its notification have.
    pub(super) fn start_put_notify(
        &self,
        mode: CompletionMode,
        source: SourceBuffer<'static>,
        address: Address,
        tag: u32,
    ) -> Result<StartResult> {
        let mut notification = None;
        let put = self.run_transfer_steps(
            mode,
            source,
            address,
            |origin, engine, source, address, completed_len| {
                let step;
                (step, notification) =
                    origin.step_put_notify(engine, mode, source, address, completed_len, tag);
                step
            },
        )?;
        let Some(notification) = notification else { return Ok(put) };
        let op_result = OpResult::new(address.rank() as u32, source.len() as u64);
        Ok(self
            .rma
            .engine_ref()
            .join(vec![put, StartResult::pending(notification)], Some(op_result)))
    }
}

impl Window {
    /// Blocks until a [notified put](Epoch::put_notify) from `source` with `tag` has been written
    /// to this rank's memory. Returns its origin and tag.
    ///
    /// Notifications are matched and flow-controlled like empty messages, in the order in which
    /// their puts complete.
    ///
    /// # Errors
    /// `InvalidInput` if the window has no rank `source`, `PeerFailed` or `PeerLeft` if the origin
    /// has died or finalized, and `Closed` if this rank has dropped the world.
    #[doc(alias = "wait_notification")]
    pub fn notification(&self, source: impl Into<Source>, tag: impl Into<Tag>) -> Result<Status> {
        self.communicator.recv::<u8>(&mut [], source, tag)
    }

    /// The nonblocking form of [`notification`](Window::notification).
    ///
    /// # Errors
    /// As for `notification`, from the call or from its request.
    ///
    /// # Cancel safety
    /// Cancel safe. If the request is dropped, a notification that it had matched goes, in order,
    /// to the next call that accepts it.
    pub fn inotification(
        &self,
        source: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Request<Raw>> {
        self.communicator.irecv_empty(source.into(), tag.into())
    }
}
