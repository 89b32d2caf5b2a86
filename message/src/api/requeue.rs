//! What a dropped request has received, which `lifetime` returns to matching.

use bytemuck::Pod;
use farside_core::{Buffer, Result};

use super::{Completion, MaybeDangling, Message, Status};
use crate::protocol::RequeuedData;

/// The message of a completed receive that allocates its buffer, or of a matched probe.
pub enum Received {
    Data(RequeuedData),
    Matched(Message),
}

/// The output of such a receive or probe.
pub(super) trait ReceiveOutput: Sized + Send + 'static {
    /// Fails if the message ends in a partial element.
    fn check_elements(self) -> Result<Self>;

    fn into_received(self) -> Received;
}

impl ReceiveOutput for Message {
    fn check_elements(self) -> Result<Self> {
        Ok(self)
    }

    fn into_received(self) -> Received {
        Received::Matched(self)
    }
}

macro_rules! impl_receive_output {
    ($($storage:ty),*) => {$(
        impl<T: Pod + Send> ReceiveOutput for ($storage, Status) {
            fn check_elements(self) -> Result<Self> {
                self.1.check_elements(size_of::<T>()).map(|_| self)
            }

            fn into_received(self) -> Received {
                Received::Data(RequeuedData::new(self.0, self.1.bytes))
            }
        }
    )*};
}

impl_receive_output!(Vec<T>, Buffer<T>);

/// The buffer of a dropped request, with its type erased.
pub(super) trait DroppedBuffer: Send {
    /// Call it only after the operation has completed.
    fn take_received(&mut self) -> Option<Result<Received>>;
}

impl<P: Completion> DroppedBuffer for Option<MaybeDangling<P>> {
    fn take_received(&mut self) -> Option<Result<Received>> {
        self.as_mut()?.get_mut().take_received()
    }
}
