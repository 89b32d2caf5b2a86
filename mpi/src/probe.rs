//! Probes, matched probes and matched receives.

use std::cell::Cell;

use crate::abi::*;

use crate::request::{Operation, call_with_owner, publish_request};

pub(crate) struct MatchedMessage {
    message: farside::Message,
    comm: Comm,
    first_remote_rank: usize,
}

// A message handle owns a `Box`. It is not in the registry, whose lock would slow down programs
// that create one for each message, so a stale handle is not detected.
handle!(@uncounted Message: MatchedMessage, MESSAGE_NULL, ERR_ARG, |_| None,
    fn dereference<'call>(self) -> Option<&'call MatchedMessage> {
        // SAFETY: `Message::new` created the pointer, and the standard forbids using the handle
        // after its receive.
        Some(unsafe { &*std::ptr::with_exposed_provenance(self.0) })
    }
);

impl Message {
    fn new(matched: MatchedMessage) -> Self {
        Self(Box::into_raw(Box::new(matched)).expose_provenance())
    }

    /// Takes the message, and sets `variable` to the null handle.
    fn take(variable: Out<Self>) -> Result<MatchedMessage> {
        let handle = variable.read()?;
        handle.get()?;
        variable.write(MESSAGE_NULL)?;
        // SAFETY: `get` accepts only a pointer from `new`, and the application has given it up.
        Ok(*unsafe { Box::from_raw(std::ptr::with_exposed_provenance_mut(handle.0)) })
    }
}

fn probe(
    comm: Comm,
    (source, tag): (Int, Int),
    is_blocking: bool,
    status: Out<Status>,
) -> Result<bool> {
    let comm = comm.get()?;
    let Some((source, tag)) = comm.resolve_source(source, tag)? else {
        return status.fill(Status::FROM_PROC_NULL).map(|()| true);
    };
    let found = if is_blocking {
        Some(comm.inner.probe(source, tag)?)
    } else {
        comm.inner.iprobe(source, tag)?
    };
    Ok(found
        .map(|found| status.fill(Status::from_farside(found, comm.remote.start)))
        .transpose()?
        .is_some())
}

fn matched_probe(
    comm: Comm,
    (source, tag): (Int, Int),
    is_blocking: bool,
    result: Out<Message>,
    status: Out<Status>,
) -> Result<bool> {
    let (communicator, first_remote_rank) = (&comm.get()?.inner, comm.get()?.remote.start);
    let Some((source, tag)) = comm.get()?.resolve_source(source, tag)? else {
        return status
            .fill(Status::FROM_PROC_NULL)
            .and(result.write(MESSAGE_NO_PROC))
            .map(|()| true);
    };
    let Some(message) = (if is_blocking {
        Some(communicator.mprobe(source, tag)?)
    } else {
        communicator.improbe(source, tag)?
    }) else {
        return result.write(MESSAGE_NULL).map(|()| false);
    };
    publish_message(MatchedMessage { message, comm, first_remote_rank }, result, status)
        .map(|()| true)
}

#[inline(always)]
fn publish_message(
    matched: MatchedMessage,
    result: Out<Message>,
    status: Out<Status>,
) -> Result<()> {
    status.fill(Status::from_farside(matched.message.status(), matched.first_remote_rank))?;
    result.write(Message::new(matched))
}

#[inline(always)]
fn start_matched_receive(
    buffer: Out<Void>,
    count: impl Number,
    datatype: Datatype,
    message: Out<Message>,
    owner: &Cell<usize>,
) -> Result<Operation> {
    if message.read()? == MESSAGE_NO_PROC {
        return message
            .write(MESSAGE_NULL)
            .map(|()| Operation::Complete(Ok(Status::FROM_PROC_NULL)));
    }
    owner.set(message.read()?.get()?.comm.0);
    let destination = match datatype.try_locate(buffer.address(), count) {
        Some(span) => span.into(),
        None => datatype.locate(buffer.address(), count)?,
    };
    let matched = Message::take(message)?;
    // SAFETY: the application keeps the receive buffer valid and untouched until completion.
    Ok(Operation::Transfer(
        unsafe { matched.message.irecv_raw(destination) },
        matched.first_remote_rank,
    ))
}

macro_rules! probes {
    ($($blocking:ident $nonblocking:ident: $count:ident;)*) => { calls! {
        fn Probe(source: Int, tag: Int, comm: Comm, status: Out<Status>) [comm] {
            if let Some((communicator, source, tag)) = comm.try_resolve_source(source, tag) {
                return status.fill(Status::from_farside(communicator.probe(source, tag)?, 0));
            }
            probe(comm, (source, tag), true, status)?;
        }
        fn Iprobe(source: Int, tag: Int, comm: Comm, flag: Out<Int>, status: Out<Status>) [comm] { flag.write_flag(probe(comm, (source, tag), false, status)?)? }
        fn Mprobe(source: Int, tag: Int, comm: Comm, message: Out<Message>, status: Out<Status>) [comm] {
            if let Some((communicator, source, tag)) = comm.try_resolve_source(source, tag) {
                return publish_message(MatchedMessage { message: communicator.mprobe(source, tag)?, comm, first_remote_rank: 0 }, message, status);
            }
            matched_probe(comm, (source, tag), true, message, status)?;
        }
        fn Improbe(source: Int, tag: Int, comm: Comm, flag: Out<Int>, message: Out<Message>, status: Out<Status>) [comm] {
            flag.write_flag(matched_probe(comm, (source, tag), false, message, status)?)?
        }
        $(
            plain fn $blocking(buffer: Out<Void>, count: $count, datatype: Datatype, message: Out<Message>, status: Out<Status>) [Int] {
                call_with_owner(concat!("MPI_", stringify!($blocking)), |owner| status.fill_from(start_matched_receive(buffer, count, datatype, message, owner)?.wait()))
            }
            plain fn $nonblocking(buffer: Out<Void>, count: $count, datatype: Datatype, message: Out<Message>, request: Out<Request>) [Int] {
                call_with_owner(concat!("MPI_", stringify!($nonblocking)), |owner| start_matched_receive(buffer, count, datatype, message, owner).and_then(|operation| publish_request(owner.get(), operation, request)))
            }
        )*
    } };
}

probes! {
    Mrecv Imrecv: Int;
    Mrecv_c Imrecv_c: Count;
}
