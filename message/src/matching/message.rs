//! A message that has arrived, but has no receive buffer yet.

use std::any::Any;
use std::num::NonZeroU64;

use bytemuck::Pod;
use farside_core::{Buffer, BufferDescriptor, Error, Rank};

use crate::engine::wire::{self, ProtocolError, RndvDescriptor, decode_header};
use crate::matching::unexpected::Sequenced;

/// An eager message of up to this length is stored without an allocation.
pub(crate) const INLINE_CAPACITY: usize = 40;

pub(crate) struct UnexpectedMessage {
    pub(crate) peer: Rank,
    /// Its number among the messages from `peer`, if `CANCEL_SEND` can name it.
    pub(crate) send_sequence: Option<NonZeroU64>,
    /// Its number among all messages that have arrived at this rank, which is the matching order.
    pub(crate) arrival_sequence: u64,
    /// Whether a receive had matched it, and was dropped.
    pub(crate) is_requeued: bool,
    pub(crate) body: MessageBody,
}

impl Sequenced for UnexpectedMessage {
    fn get_sequence(&self) -> u64 {
        self.arrival_sequence
    }
}

pub(crate) enum MessageBody {
    /// The data and length of a small eager message. It holds credit while it is queued.
    Inline([u8; INLINE_CAPACITY], u8),
    /// The data of a larger eager message. It holds credit while it is queued.
    Heap(Vec<u8>),
    /// The data of a buffered RTS. It is charged to the flow control pool while it is queued.
    Buffered(Vec<u8>),
    /// The data that a dropped receive had received. Nothing is charged for it.
    Requeued(RequeuedData),
    /// The length of data that is still being transferred or copied.
    InFlight(usize),
    /// The data is at the sender, unless the payload has it.
    Rts(RndvDescriptor, Option<Box<RtsPayload>>),
    /// The receive that matches the message fails with this error.
    Failed(Error),
}

impl MessageBody {
    /// The length of the message in bytes.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Inline(_, len) => usize::from(*len),
            Self::Heap(data) | Self::Buffered(data) => data.len(),
            Self::Requeued(data) => data.len,
            Self::InFlight(len) => *len,
            Self::Rts(descriptor, _) => descriptor.len as usize,
            Self::Failed(_) => 0,
        }
    }

    #[inline]
    pub(crate) fn get_eager_data(&self) -> Option<&[u8]> {
        match self {
            Self::Inline(data, len) => Some(&data[..usize::from(*len)]),
            Self::Heap(data) => Some(data),
            _ => None,
        }
    }

    /// The data of an eager, buffered or requeued message.
    pub(crate) fn get_data(&self) -> Option<&[u8]> {
        match self {
            Self::Buffered(data) => Some(data),
            Self::Requeued(data) => Some(&data.storage.as_bytes()[..data.len]),
            _ => self.get_eager_data(),
        }
    }
}

/// What an RTS may carry besides its descriptor.
pub(crate) enum RtsPayload {
    /// A library buffer whose ownership the receiver may take.
    OwnedBuffer(BufferDescriptor),
    /// The message's data, from `EAGER_SYNC` or `RTS_DATA` frames.
    Data(Box<[u8]>),
}

impl RtsPayload {
    /// Decodes the `payload` of a frame whose `kind` is `RTS` or `EAGER_SYNC`.
    pub(crate) fn decode(
        kind: u32,
        descriptor: &RndvDescriptor,
        payload: &[u8],
    ) -> Result<Option<Box<Self>>, ProtocolError> {
        match (kind, payload.len() as u64) {
            (wire::RTS, 0) => Ok(None),
            (wire::RTS, _) => Ok(Some(Box::new(Self::OwnedBuffer(decode_header(payload)?)))),
            (_, len) if len == descriptor.len => Ok(Some(Box::new(Self::Data(payload.into())))),
            (_, len) => Err(ProtocolError::new(format_args!(
                "EAGER_SYNC frame has {len} bytes of data, but announces {}",
                descriptor.len
            ))),
        }
    }
}

/// Memory that holds a requeued message.
pub(crate) trait Storage: Any + Send {
    fn as_bytes(&self) -> &[u8];
}

impl<T: Pod + Send> Storage for Vec<T> {
    fn as_bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

impl<T: Pod + Send> Storage for Buffer<T> {
    fn as_bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

/// The data of a requeued message. A receive that would allocate the same type of storage takes it
/// without a copy.
pub struct RequeuedData {
    storage: Box<dyn Storage>,
    len: usize,
}

impl RequeuedData {
    /// The message is the first `len` bytes of `storage`.
    pub(crate) fn new(storage: impl Storage, len: usize) -> Self {
        Self { storage: Box::new(storage), len }
    }

    /// Whether the storage is an `S` of exactly the message's length.
    pub(crate) fn is_stored_in<S: Any>(&self) -> bool {
        (&*self.storage as &dyn Any).is::<S>() && self.storage.as_bytes().len() == self.len
    }

    pub(crate) fn into_storage<S: Any>(self) -> Option<S> {
        (self.storage as Box<dyn Any>).downcast().ok().map(|storage| *storage)
    }
}
