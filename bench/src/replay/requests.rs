//! The requests of a replayed rank, and the scratch buffers that they receive into.

use std::collections::{HashMap, VecDeque};

use farside::{Error, ErrorKind, Incoming, Raw, Request, Result, Status};
use farside_message::simgrid::RequestKey;

pub(super) enum PendingRequest {
    Send(Request<&'static [u8]>),
    SendWithoutPayload(Request<Raw>),
    /// Includes the maximum length that the trace expects.
    Receive(Request<Vec<u8>>, usize),
    /// A receive of any length.
    Unbounded(Incoming<Vec<u8>>),
}

/// A trace may never wait for its requests. Beyond this many per key, completed ones are freed.
const MAX_UNTESTED_REQUESTS: usize = 256;

/// The requests of one key.
#[derive(Default)]
struct Queue {
    /// How many of the oldest requests completed before a `wait` referred to them.
    completed_count: usize,
    pending: VecDeque<PendingRequest>,
}

#[derive(Default)]
pub(super) struct Requests {
    /// No queue is empty.
    by_key: HashMap<RequestKey, Queue>,
    /// Indexed by log2 of the buffer length, which is a power of two.
    free_buffers: HashMap<u32, Vec<Vec<u8>>>,
}

impl PendingRequest {
    fn test(&self) -> bool {
        match self {
            Self::Send(request) => request.test(),
            Self::SendWithoutPayload(request) => request.test(),
            Self::Receive(request, _) => request.test(),
            Self::Unbounded(request) => request.test(),
        }
    }
}

impl Requests {
    /// Returns a buffer of at least `len` bytes.
    pub(super) fn take_buffer(&mut self, len: usize) -> Result<Vec<u8>> {
        let len = len.next_power_of_two();
        self.free_buffers
            .get_mut(&len.ilog2())
            .and_then(Vec::pop)
            .map_or_else(|| allocate_zeroed(len), Ok)
    }

    pub(super) fn add(&mut self, key: RequestKey, request: PendingRequest) -> Result<()> {
        let pending = &mut self.by_key.entry(key).or_default().pending;
        pending.push_back(request);
        if pending.len() > MAX_UNTESTED_REQUESTS { self.test(key) } else { Ok(()) }
    }

    /// As in SimGrid, waiting for an unknown `key` is not an error.
    pub(super) fn wait(&mut self, key: RequestKey) -> Result<()> {
        let Some(Queue { completed_count, pending }) = self.by_key.get_mut(&key) else {
            return Ok(());
        };
        let oldest = if *completed_count == 0 { pending.pop_front() } else { None };
        *completed_count = completed_count.saturating_sub(1);
        if *completed_count == 0 && pending.is_empty() {
            self.by_key.remove(&key);
        }
        oldest.map_or(Ok(()), |request| self.complete(request))
    }

    pub(super) fn test(&mut self, key: RequestKey) -> Result<()> {
        while let Some(Queue { completed_count, pending }) = self.by_key.get_mut(&key)
            && pending.front().is_some_and(PendingRequest::test)
            && let Some(request) = pending.pop_front()
        {
            *completed_count += 1;
            self.complete(request)?;
        }
        Ok(())
    }

    pub(super) fn wait_all(&mut self) -> Result<()> {
        let mut all =
            std::mem::take(&mut self.by_key).into_values().flat_map(|queue| queue.pending);
        all.try_for_each(|request| self.complete(request))
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &RequestKey> {
        self.by_key.keys()
    }

    pub(super) fn complete(&mut self, request: PendingRequest) -> Result<()> {
        match request {
            PendingRequest::Send(request) => Ok(request.wait().map(drop)?),
            PendingRequest::SendWithoutPayload(request) => request.wait().map(drop),
            PendingRequest::Unbounded(request) => request.wait().map(drop),
            PendingRequest::Receive(request, max_len) => {
                let (buffer, Status { source, bytes, .. }) = request.wait()?;
                self.free_buffers.entry(buffer.len().ilog2()).or_default().push(buffer);
                if bytes <= max_len {
                    return Ok(());
                }
                let cause =
                    format_args!("rank {source} has sent {bytes} bytes to a receive of {max_len}");
                Err(Error::new(ErrorKind::Truncated { message: bytes, buffer: max_len }, cause))
            }
        }
    }
}

/// Allocates `len` zeros, whose pages become resident only when written.
pub(super) fn allocate_zeroed(len: usize) -> Result<Vec<u8>> {
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| {
        Error::new(ErrorKind::OutOfMemory, format_args!("cannot allocate {len} bytes"))
    })
}
