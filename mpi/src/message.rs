//! Sends and receives.

use farside::{Segments, SendBuffer, Source, Span, Tag};

use crate::abi::*;
use crate::buffered;
use crate::communicator::Communicator;
use crate::datatype::packing::Packed;
use crate::request::{
    Operation, publish_persistent, publish_request, publish_transfer, publish_without_status,
};

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Standard,
    Synchronous,
    Buffered,
}

/// The buffer and envelope of a send or receive. The envelope is `None` for `MPI_PROC_NULL`. The
/// standard requires the buffer to stay valid and untouched until the operation completes.
#[derive(Clone)]
struct SendArgs(Segments, Option<(usize, u32)>);
#[derive(Clone)]
struct RecvArgs(Segments, Option<(Source, Tag)>);

impl SendArgs {
    #[inline]
    fn new(
        comm: Comm,
        data: In<Void>,
        count: impl Number,
        datatype: Datatype,
        (destination, tag): (Int, Int),
    ) -> Result<Self> {
        Ok(Self(
            datatype.locate(data.address(), count)?,
            comm.get()?.resolve_destination(destination, tag)?,
        ))
    }

    #[inline]
    fn start(self, comm: &Communicator, mode: Mode) -> Result<Operation> {
        let Some((destination, tag)) = self.1 else {
            return Ok(Operation::Complete(Ok(Status::FROM_PROC_NULL)));
        };
        // SAFETY: the application keeps the send buffer valid and unchanged until completion.
        Ok(unsafe {
            match mode {
                Mode::Standard => {
                    let (request, message_id) =
                        comm.inner.isend_recallable_raw(self.0, destination, tag)?;
                    Operation::Send(Some(request), message_id)
                }
                Mode::Synchronous => Operation::Transfer(
                    comm.inner.issend_raw(self.0, destination, tag)?,
                    comm.remote.start,
                ),
                Mode::Buffered => {
                    Operation::Send(None, buffered::send(comm, &self.0, destination, tag)?)
                }
            }
        })
    }

    #[inline]
    fn run(self, comm: &Communicator, mode: Mode) -> Result<()> {
        match (self.0.contiguous(), self.1, mode) {
            (Some(span), Some((destination, tag)), Mode::Standard) => {
                send(&comm.inner, span, destination, tag)
            }
            // A blocking send to oneself has to be copied.
            (None, Some((destination, tag)), Mode::Standard)
                if destination == comm.inner.rank() =>
            {
                Ok(comm.inner.send(Packed::copy_from(&self.0)?.elements(), destination, tag)?)
            }
            (None, Some((destination, tag)), Mode::Standard) => {
                // SAFETY: the send buffer is valid and unchanged during the call, which waits.
                Ok(unsafe { comm.inner.isend_raw(self.0, destination, tag) }?.wait().map(drop)?)
            }
            _ => self.start(comm, mode)?.wait().map(drop),
        }
    }

    /// Sends a copy of the data, since the receive overwrites the buffer.
    fn start_with_copy(self, comm: &Communicator) -> Result<Operation> {
        let Some((destination, tag)) = self.1 else { return Ok(Operation::COMPLETE) };
        Ok(Operation::then(
            comm.inner.isend(Packed::copy_from(&self.0)?, destination, tag)?,
            |_| Ok(()),
        ))
    }
}

impl RecvArgs {
    #[inline]
    fn new(
        comm: Comm,
        buffer: Out<Void>,
        count: impl Number,
        datatype: Datatype,
        (source, tag): (Int, Int),
    ) -> Result<Self> {
        Ok(Self(
            datatype.locate(buffer.address(), count)?,
            comm.get()?.resolve_source(source, tag)?,
        ))
    }

    #[inline]
    fn start(self, comm: &Communicator) -> Result<Operation> {
        let Some((source, tag)) = self.1 else {
            return Ok(Operation::Complete(Ok(Status::FROM_PROC_NULL)));
        };
        // SAFETY: the application keeps the receive buffer valid and untouched until completion.
        Ok(Operation::Transfer(
            unsafe { comm.inner.irecv_raw(self.0, source, tag) }?,
            comm.remote.start,
        ))
    }

    #[inline]
    fn run(self, comm: &Communicator) -> Result<Status> {
        match (self.0.contiguous(), self.1) {
            (Some(span), Some(pattern)) => receive(&comm.inner, comm.remote.start, span, pattern),
            (None, Some((source, tag))) => {
                // SAFETY: the application does not access the buffer during the call, which waits.
                let request = unsafe { comm.inner.irecv_raw(self.0, source, tag) }?;
                Status::from_result(request.wait(), comm.remote.start)
            }
            (_, None) => Ok(Status::FROM_PROC_NULL),
        }
    }

    /// Waits for `send` even if the receive fails.
    fn run_with_send(self, comm: &Communicator, send: Operation) -> Result<Status> {
        let received = self.run(comm);
        send.wait().and(received)
    }

    fn start_with_send(self, comm: &Communicator, send: Operation) -> Operation {
        Operation::Composite(Box::new(vec![
            send,
            self.start(comm).unwrap_or_else(|error| Operation::Complete(Err(error))),
        ]))
    }
}

/// A blocking standard-mode send of `span`, which is the current call's buffer.
#[inline(always)]
fn send(
    communicator: &farside::Communicator,
    span: Span,
    destination: usize,
    tag: u32,
) -> Result<()> {
    // SAFETY: the application keeps the send buffer valid and unchanged during the call.
    Ok(communicator.send(unsafe { span.bytes() }, destination, tag)?)
}

/// A blocking receive into `span`, which is the current call's buffer.
/// `first_remote_rank` is subtracted from the status's source.
#[inline(always)]
fn receive(
    communicator: &farside::Communicator,
    first_remote_rank: usize,
    span: Span,
    (source, tag): (Source, Tag),
) -> Result<Status> {
    // SAFETY: the application does not access the buffer during the call, and a span is never null.
    let buffer = unsafe { std::slice::from_raw_parts_mut(span.start(), span.len()) };
    Status::from_result(communicator.recv(buffer, source, tag), first_remote_rank)
}

#[inline(always)]
fn post_receive(
    comm: Comm,
    communicator: &farside::Communicator,
    span: Span,
    (source, tag): (Source, Tag),
    request: Out<Request>,
) -> Result<()> {
    // SAFETY: the application keeps the receive buffer valid and untouched until completion.
    publish_transfer(comm.0, unsafe { communicator.irecv_raw(span, source, tag) }?, request)
}

macro_rules! messages {
    ($($mode:ident: $blocking:ident $nonblocking:ident $persistent:ident;)*) => { calls! {
        $(
            large fn $blocking(data: In<Void>, count: N, datatype: Datatype, destination: Int, tag: Int, comm: Comm) [comm] {
                if Mode::$mode == Mode::Standard && let Some(data) = datatype.try_locate(data.address(), count) && let Some((communicator, destination, tag)) = comm.try_resolve_peer(destination, tag) {
                    return send(communicator, data, destination, tag);
                }
                run_slow_path(move || SendArgs::new(comm, data, count, datatype, (destination, tag))?.run(comm.get()?, Mode::$mode))?
            }
            large fn $nonblocking(data: In<Void>, count: N, datatype: Datatype, destination: Int, tag: Int, comm: Comm, request: Out<Request>) [comm] {
                if Mode::$mode == Mode::Standard && let Some(data) = datatype.try_locate(data.address(), count) && let Some((communicator, destination, tag)) = comm.try_resolve_peer(destination, tag) {
                    // SAFETY: the send buffer is valid and unchanged until completion.
                    return publish_without_status(comm.0, unsafe { communicator.isend_recallable_raw(data, destination, tag) }?, request);
                }
                run_slow_path(move || publish_request(comm.0, SendArgs::new(comm, data, count, datatype, (destination, tag))?.start(comm.get()?, Mode::$mode)?, request))?
            }
            large fn $persistent(data: In<Void>, count: N, datatype: Datatype, destination: Int, tag: Int, comm: Comm, request: Out<Request>) [comm] {
                let (message, communicator) = (SendArgs::new(comm, data, count, datatype, (destination, tag))?, comm.clone_arc()?);
                publish_persistent(comm.0, move || message.clone().start(&communicator, Mode::$mode), request)?
            }
        )*
        large fn Recv(buffer: Out<Void>, count: N, datatype: Datatype, source: Int, tag: Int, comm: Comm, status: Out<Status>) [comm] {
            if let Some(span) = datatype.try_locate(buffer.address(), count) && let Some((communicator, source, tag)) = comm.try_resolve_source(source, tag) {
                return status.fill_from(receive(communicator, 0, span, (source, tag)));
            }
            run_slow_path(move || status.fill_from(RecvArgs::new(comm, buffer, count, datatype, (source, tag))?.run(comm.get()?)))?
        }
        large fn Irecv(buffer: Out<Void>, count: N, datatype: Datatype, source: Int, tag: Int, comm: Comm, request: Out<Request>) [comm] {
            if let Some(span) = datatype.try_locate(buffer.address(), count) && let Some((communicator, source, tag)) = comm.try_resolve_peer(source, tag) {
                return post_receive(comm, communicator, span, (source.into(), tag.into()), request);
            }
            // Checking for wildcards above would make the fast path 14% slower.
            run_slow_path(move || match (datatype.try_locate(buffer.address(), count), comm.try_resolve_source(source, tag)) {
                (Some(span), Some((communicator, source, tag))) => post_receive(comm, communicator, span, (source, tag), request),
                _ => publish_request(comm.0, RecvArgs::new(comm, buffer, count, datatype, (source, tag))?.start(comm.get()?)?, request),
            })?
        }
        large fn Recv_init(buffer: Out<Void>, count: N, datatype: Datatype, source: Int, tag: Int, comm: Comm, request: Out<Request>) [comm] {
            let (message, communicator) = (RecvArgs::new(comm, buffer, count, datatype, (source, tag))?, comm.clone_arc()?);
            publish_persistent(comm.0, move || message.clone().start(&communicator), request)?
        }
        large fn Sendrecv(
            data: In<Void>, send_count: N, send_type: Datatype, destination: Int, send_tag: Int,
            buffer: Out<Void>, count: N, datatype: Datatype, source: Int, tag: Int, comm: Comm, status: Out<Status>,
        ) [comm] {
            if let (Some(data), Some(span)) = (send_type.try_locate(data.address(), send_count), datatype.try_locate(buffer.address(), count))
                && let (Some((communicator, destination, send_tag)), Some((_, source, tag))) = (comm.try_resolve_peer(destination, send_tag), comm.try_resolve_source(source, tag))
            {
                // SAFETY: the send buffer is valid during the call, which waits for the send.
                let send = unsafe { communicator.isend_raw(data, destination, send_tag) }?;
                let received = receive(communicator, 0, span, (source, tag));
                send.wait()?;
                return status.fill_from(received);
            }
            run_slow_path(move || {
                let (communicator, recv_args) = (comm.get()?, RecvArgs::new(comm, buffer, count, datatype, (source, tag))?);
                let send = SendArgs::new(comm, data, send_count, send_type, (destination, send_tag))?.start(communicator, Mode::Standard)?;
                status.fill_from(recv_args.run_with_send(communicator, send))
            })?
        }
        large fn Isendrecv(
            data: In<Void>, send_count: N, send_type: Datatype, destination: Int, send_tag: Int,
            buffer: Out<Void>, count: N, datatype: Datatype, source: Int, tag: Int, comm: Comm, request: Out<Request>,
        ) [comm] {
            let (communicator, recv_args) = (comm.get()?, RecvArgs::new(comm, buffer, count, datatype, (source, tag))?);
            let send = SendArgs::new(comm, data, send_count, send_type, (destination, send_tag))?.start(communicator, Mode::Standard)?;
            publish_request(comm.0, recv_args.start_with_send(communicator, send), request)?
        }
        large fn Sendrecv_replace(
            buffer: Out<Void>, count: N, datatype: Datatype, destination: Int, send_tag: Int, source: Int, tag: Int, comm: Comm, status: Out<Status>,
        ) [comm] {
            let (communicator, recv_args) = (comm.get()?, RecvArgs::new(comm, buffer, count, datatype, (source, tag))?);
            let send = SendArgs(recv_args.0.clone(), communicator.resolve_destination(destination, send_tag)?).start_with_copy(communicator)?;
            status.fill_from(recv_args.run_with_send(communicator, send))?
        }
        large fn Isendrecv_replace(
            buffer: Out<Void>, count: N, datatype: Datatype, destination: Int, send_tag: Int, source: Int, tag: Int, comm: Comm, request: Out<Request>,
        ) [comm] {
            let (communicator, recv_args) = (comm.get()?, RecvArgs::new(comm, buffer, count, datatype, (source, tag))?);
            let send = SendArgs(recv_args.0.clone(), communicator.resolve_destination(destination, send_tag)?).start_with_copy(communicator)?;
            publish_request(comm.0, recv_args.start_with_send(communicator, send), request)?
        }
    } };
}

messages! {
    Standard: Send Isend Send_init;
    Standard: Rsend Irsend Rsend_init;
    Synchronous: Ssend Issend Ssend_init;
    Buffered: Bsend Ibsend Bsend_init;
}
