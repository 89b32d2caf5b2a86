//! Zero-copy sends, which transfer the ownership of a library buffer.

use bytemuck::Pod;
use farside_core::{Buffer, ErrorKind, Result};

use super::{Communicator, CommunicatorExt, Complete, Completion, Failed, Request};
use crate::engine::OpResult;

/// Owns the buffer of an [`ihand_over`](Communicator::ihand_over). After an error its request
/// returns the buffer, unless a receiver on this node has failed, which may have forwarded it.
#[doc(alias = "OwnedSend")]
pub struct Given<T> {
    pub(super) buffer: Buffer<T>,
    /// Whether the receiver can map `buffer`, and so take its ownership.
    pub(super) is_shared: bool,
}

impl<T: Pod + Send> Completion for Given<T> {
    type Output = ();
    type Error = Failed<Option<Buffer<T>>>;
}

impl<T: Pod + Send> Complete<(), Failed<Option<Buffer<T>>>> for Given<T> {
    fn complete(self, result: Result<OpResult>) -> Result<(), Failed<Option<Buffer<T>>>> {
        let Err(error) = result else { return Ok(()) };
        let may_be_received = self.is_shared && matches!(error.kind(), ErrorKind::PeerFailed(_));
        Err(Failed { error, buffer: (!may_be_received).then_some(self.buffer) })
    }
}

impl Communicator {
    /// Sends `buffer` by transferring its ownership. If `to` is on this node and calls
    /// [`recv_buffer`](Communicator::recv_buffer), it becomes the owner and no byte is copied. For
    /// any other rank or receive, it is a normal message.
    ///
    /// It does not wait for the receive, unless the unreceived buffers for `to` exceed half of the
    /// unexpected-message limit.
    ///
    /// # Errors
    /// `InvalidInput` if `to` is out of range, or a [communication
    /// error](crate::Communicator#communication-errors). The error has the buffer, unless a failed
    /// receiver may have taken it.
    ///
    /// # Examples
    /// ```
    /// farside::local(2, |world| {
    ///     if world.rank() == 0 {
    ///         let mut buffer = world.alloc::<u8>(1 << 20)?;
    ///         buffer[9] = 7;
    ///         world.hand_over(buffer, 1, 0)?;
    ///     } else {
    ///         let (buffer, _) = world.recv_buffer::<u8>(0, 0)?;
    ///         assert_eq!((buffer.len(), buffer[9]), (1 << 20, 7));
    ///     }
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[doc(alias = "send_owned")]
    pub fn hand_over<T: Pod + Send>(
        &self,
        buffer: Buffer<T>,
        to: usize,
        tag: u32,
    ) -> Result<(), Failed<Option<Buffer<T>>>> {
        let len = buffer.span().len();
        let request = self
            .ihand_over(buffer, to, tag)
            .map_err(|Failed { error, buffer }| Failed { error, buffer: Some(buffer) })?;
        let (engine_ref, peer) = (self.engine_ref(), self.group().get_job_rank(to));
        let _ = engine_ref
            .wait(engine_ref.with_locked(|state| state.engine.start_send_budget_wait(peer, len)));
        if !request.mark_buffered() {
            return request.wait();
        }
        request.free();
        Ok(())
    }

    /// [`hand_over`](Communicator::hand_over) as a request, which completes when the buffer is
    /// delivered.
    ///
    /// # Errors
    /// As for [`hand_over`](Communicator::hand_over).
    ///
    /// # Cancel safety
    /// As for [`isend`](Communicator::isend): the message is still sent if the request is dropped.
    #[doc(alias = "isend_owned")]
    pub fn ihand_over<T: Pod + Send>(
        &self,
        buffer: Buffer<T>,
        to: usize,
        tag: u32,
    ) -> Result<Request<Given<T>>, Failed<Buffer<T>>> {
        match self.create_envelope(to, tag) {
            Ok((to, envelope)) => Ok(self.create_owned_send_request(buffer, to, envelope)),
            Err(error) => Err(Failed { error, buffer }),
        }
    }
}
