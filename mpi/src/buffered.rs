//! Buffered sends. The copies are on the heap; an attached buffer only limits their total size.

use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::time::Duration;

use farside::{ErrorKind, Receipt, Segments};

use crate::abi::*;
use crate::communicator::Communicator;
use crate::datatype::packing::Packed;
use crate::error::MpiError;
use crate::handler::NO_OWNER;
use crate::object::lock;
use crate::request::{Operation, publish_request};

/// How long a flush waits for a connection that lacks resources.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct AttachedBuffer(Arc<Mutex<Option<Buffer>>>);

struct Buffer {
    address: usize,
    size: usize,
    /// The pending sends with their lengths, whose sum is `used_bytes`.
    sends: Vec<(usize, farside::Request<Packed>)>,
    used_bytes: usize,
}

static PROCESS_BUFFER: LazyLock<AttachedBuffer> = LazyLock::new(AttachedBuffer::default);
/// The buffers that have been attached, to the process or to a communicator that is not freed.
static ALL_BUFFERS: Mutex<Vec<Weak<Mutex<Option<Buffer>>>>> = Mutex::new(Vec::new());

pub(crate) fn send(
    comm: &Communicator,
    data: &Segments,
    destination: usize,
    tag: u32,
) -> Result<Receipt> {
    let mut attached = Some(lock(&comm.buffer.0))
        .filter(|buffer| buffer.is_some())
        .unwrap_or_else(|| lock(&PROCESS_BUFFER.0));
    let buffer = attached.as_mut().ok_or_else(|| {
        mpi_error(ERR_BUFFER, "no buffer is attached; call MPI_Buffer_attach first")
    })?;
    let fits = |buffer: &Buffer| {
        buffer.address == BUFFER_AUTOMATIC || buffer.used_bytes + data.len() <= buffer.size
    };
    // The scan is amortized: it runs only when `sends` would have to grow.
    if !buffer.sends.is_empty() && (!fits(buffer) || buffer.sends.len() == buffer.sends.capacity())
    {
        comm.inner.progress();
        buffer.used_bytes -= buffer
            .sends
            .extract_if(.., |send| send.1.has_ended())
            .map(|send| send.0)
            .sum::<usize>();
        buffer.sends.reserve(buffer.sends.len());
    }
    if !fits(buffer) {
        return Err(mpi_error(
            ERR_BUFFER,
            format_args!(
                "{} bytes do not fit the attached buffer, of whose {} bytes {} are in use",
                data.len(),
                buffer.size,
                buffer.used_bytes
            ),
        ));
    }
    let (request, message_id) =
        comm.inner.isend_recallable(Packed::copy_from(data)?, destination, tag)?;
    if request.mark_buffered() {
        buffer.sends.push((data.len(), request));
        buffer.used_bytes += data.len();
    } else if !request.was_immediate() {
        request.wait().map_err(farside::Error::from)?;
    }
    Ok(message_id)
}

/// [`AttachedBuffer::flush_before_free`] for every buffer.
pub(crate) fn flush_all_buffers() -> Result<()> {
    let buffers: Vec<_> = lock(&ALL_BUFFERS).iter().filter_map(Weak::upgrade).collect();
    buffers.into_iter().try_for_each(|buffer| AttachedBuffer(buffer).flush_before_free())
}

/// Whether a send has failed because its connection has lacked resources for `CONNECT_TIMEOUT`.
fn is_connect_timeout(error: &farside::Error) -> bool {
    matches!(error.kind(), ErrorKind::System | ErrorKind::OutOfMemory)
}

fn convert_send_error(error: farside::Error) -> MpiError {
    if !is_connect_timeout(&error) {
        return error.into();
    }
    let message =
        format_args!("a buffered send is lost, after {CONNECT_TIMEOUT:?} of retries: {error}");
    mpi_error(ERR_OTHER, message)
}

impl AttachedBuffer {
    fn attach(&self, buffer: Out<Void>, size: impl Number) -> Result<()> {
        let size = if buffer.address() == BUFFER_AUTOMATIC { 0 } else { size.to_usize(ERR_ARG)? };
        match &mut *lock(&self.0) {
            Some(_) => return Err(mpi_error(ERR_BUFFER, "a buffer is already attached")),
            vacant => {
                *vacant = Some(Buffer {
                    address: buffer.address(),
                    size,
                    sends: Vec::new(),
                    used_bytes: 0,
                })
            }
        }
        let (mut buffers, attached) = (lock(&ALL_BUFFERS), Arc::downgrade(&self.0));
        buffers.retain(|buffer| buffer.strong_count() > 0 && !buffer.ptr_eq(&attached));
        buffers.push(attached);
        Ok(())
    }

    fn detach<N: Number>(&self, address: Out<Void>, size: Out<N>) -> Result<()> {
        let flushed = self.flush();
        let (start, len) =
            lock(&self.0).take().map_or((0, 0), |buffer| (buffer.address, buffer.size));
        address.write_pointer(start).and(size.write(N::from_or_undefined(len as i64))).and(flushed)
    }

    /// Takes the pending sends, and starts their `CONNECT_TIMEOUT`.
    fn take_sends(&self) -> Vec<farside::Request<Packed>> {
        let sends = lock(&self.0).as_mut().map_or_default(|buffer| {
            buffer.used_bytes = 0;
            std::mem::take(&mut buffer.sends)
        });
        let requests = sends.into_iter().map(|(_, request)| request);
        requests.inspect(|request| request.set_connect_timeout(CONNECT_TIMEOUT)).collect()
    }

    fn start_flush(&self) -> Operation {
        let sends = self.take_sends().into_iter().map(|send| Operation::then(send, |_| Ok(())));
        Operation::Composite(Box::new(sends.collect::<Vec<_>>()))
    }

    /// Waits for all pending sends, and returns the first error that `is_reported` accepts.
    fn wait_for_sends(&self, is_reported: fn(&farside::Error) -> bool) -> Result<()> {
        let mut first_error = None;
        for send in self.take_sends() {
            let error = send.wait().err().map(farside::Error::from).filter(is_reported);
            first_error = first_error.or(error);
        }
        first_error.map_or(Ok(()), |error| Err(convert_send_error(error)))
    }

    fn flush(&self) -> Result<()> {
        self.wait_for_sends(|_| true)
    }

    /// For `MPI_Finalize` and `MPI_Comm_free`, which must succeed after a receiver has failed. It
    /// fails only if a live receiver would wait forever for its message.
    pub(crate) fn flush_before_free(&self) -> Result<()> {
        self.wait_for_sends(is_connect_timeout)
    }
}

calls! {
    large fn Buffer_attach(buffer: Out<Void>, size: N) [] { PROCESS_BUFFER.attach(buffer, size)? }
    large fn Buffer_detach(address: Out<Void>, size: Out<N>) [] { PROCESS_BUFFER.detach(address, size)? }
    fn Buffer_flush() [] { PROCESS_BUFFER.flush()? }
    fn Buffer_iflush(request: Out<Request>) [] { publish_request(NO_OWNER, PROCESS_BUFFER.start_flush(), request)? }
    large fn Comm_attach_buffer(comm: Comm, buffer: Out<Void>, size: N) [comm] { comm.get()?.buffer.attach(buffer, size)? }
    large fn Comm_detach_buffer(comm: Comm, address: Out<Void>, size: Out<N>) [comm] { comm.get()?.buffer.detach(address, size)? }
    fn Comm_flush_buffer(comm: Comm) [comm] { comm.get()?.buffer.flush()? }
    fn Comm_iflush_buffer(comm: Comm, request: Out<Request>) [comm] { publish_request(comm.0, comm.get()?.buffer.start_flush(), request)? }
}
