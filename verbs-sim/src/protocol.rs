//! The messages between the library and the device, on a `SOCK_SEQPACKET` socket.
//!
//! Each `Request` except `PostSend` and `FlushReceives` gets one `Reply`. An object's *handle* is
//! unique among all objects of the simulator.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};

use bytemuck::{Pod, Zeroable};
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use crate::sys::{ibv_qp_attr, ibv_qp_cap};
use crate::topology::{Adapter, MAX_SGE};

pub const SOCKET_NAME: &str = "uverbs";
/// The most bytes that may follow a `Request` in its message.
pub const MAX_PAYLOAD_LEN: usize = 32 << 10;
/// io_uring's limit on the length of a fixed buffer.
pub const MAX_FIXED_BUFFER_LEN: u64 = 1 << 30;

/// Values of a completion queue's flag.
pub const ARMED_FOR_SOLICITED: u32 = 1;
pub const ARMED_FOR_ALL: u32 = 2;
/// The value of a receive queue's flag while its queue pair is in the error state.
pub const NEEDS_FLUSH: u32 = 1;

pub type Handle = u32;
/// The bytes of an `io_uring::Parameters`, which is not `Copy`.
pub type IoUringParameters = [u64; size_of::<io_uring::Parameters>() / 8];

#[derive(Clone, Copy)]
#[repr(C)]
pub enum Request {
    /// The reply carries the arena and the pipe for asynchronous events.
    Open {
        adapter: Adapter,
        rank: u32,
    },
    Close,
    /// `Reply::value` is 1 if the port is up.
    QueryPort {
        port: u8,
    },
    /// Linux does not pass an io_uring in `SCM_RIGHTS`, so the device uses `pidfd_getfd`.
    ShareIoUring {
        fd: RawFd,
        parameters: IoUringParameters,
    },
    CreateDomain,
    /// The payload has the indices of the fixed buffers, if the library pinned the pages.
    Register {
        domain: Handle,
        address: u64,
        len: u64,
        iova: u64,
        access: u32,
        errno: i32,
    },
    /// The reply carries the pipe for completion events.
    CreateChannel,
    CreateCompletionQueue {
        capacity: u32,
        channel: Handle,
    },
    CreateSharedReceiveQueue {
        domain: Handle,
        capacity: u32,
        max_sge: u32,
    },
    SetReceiveLimit {
        queue: Handle,
        limit: u32,
    },
    /// `Reply::value` is the queue pair's number.
    CreateQueuePair(QueuePairParameters),
    ModifyQueuePair {
        queue_pair: Handle,
        mask: u32,
        attributes: ibv_qp_attr,
    },
    /// `Reply::value` is the state.
    QueryQueuePair {
        queue_pair: Handle,
    },
    /// For a queue pair, `Reply::value` is 1 if its unpolled completions are discarded.
    Destroy {
        object: Handle,
    },
    /// The payload is a series of `WorkRequest`s, each followed by its inline data.
    PostSend {
        queue_pair: Handle,
    },
    FlushReceives {
        queue_pair: Handle,
    },
    /// The payload is the description.
    ReportViolation,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct QueuePairParameters {
    pub domain: Handle,
    pub send_cq: Handle,
    pub receive_cq: Handle,
    /// 0 if the queue pair has its own receive queue.
    pub srq: Handle,
    pub capacities: ibv_qp_cap,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Reply {
    pub errno: i32,
    pub handle: Handle,
    pub value: u32,
    /// The arena offset of the object's ring.
    pub ring_offset: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Segment {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

/// Unused segments have length 0.
pub type Segments = [Segment; MAX_SGE];

pub fn get_total_len(segments: &[Segment]) -> u64 {
    segments.iter().map(|segment| u64::from(segment.len)).sum()
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct WorkRequest {
    pub wr_id: u64,
    /// The number of requests that were posted to the send queue, up to and including this one.
    pub sequence_number: u64,
    pub segments: Segments,
    pub remote_address: u64,
    pub rkey: u32,
    pub opcode: u32,
    pub flags: u32,
    pub immediate: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ReceiveRequest {
    pub wr_id: u64,
    pub segments: Segments,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct CompletionEntry {
    pub wr_id: u64,
    /// That of the `WorkRequest`, or 0 for a receive.
    pub sequence_number: u64,
    /// 0 in an entry that has been discarded.
    pub queue_pair: Handle,
    pub qp_num: u32,
    pub status: u32,
    pub opcode: u32,
    pub len: u32,
    pub immediate: u32,
    pub has_immediate: u32,
    pub is_solicited: u32,
}

/// A record in the pipe for asynchronous events, or in that of a completion channel.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Event {
    pub event_type: u32,
    /// 0 for an event of a port or of the device.
    pub object: Handle,
    pub port: u32,
}

/// The lkey of a memory region. It differs from the rkey, so that confusing them is detected.
pub fn get_lkey(region: Handle) -> u32 {
    region << 1
}

pub fn get_rkey(region: Handle) -> u32 {
    region << 1 | 1
}

/// Sends or receives a `Request` and its payload. A `Request` has padding, so it is not a slice.
fn transfer_request(
    request: *mut Request,
    payload: *mut [u8],
    system_call: impl Fn(&mut libc::msghdr) -> isize,
) -> io::Result<usize> {
    let mut parts = [
        libc::iovec { iov_base: request.cast(), iov_len: size_of::<Request>() },
        libc::iovec { iov_base: payload.cast(), iov_len: payload.len() },
    ];
    // SAFETY: `msghdr` consists of integers and pointers.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    (header.msg_iov, header.msg_iovlen) = (parts.as_mut_ptr(), 2);
    loop {
        match usize::try_from(system_call(&mut header)).map_err(|_| io::Error::last_os_error()) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

pub fn send_request(socket: BorrowedFd, request: &Request, payload: &[u8]) -> io::Result<()> {
    // SAFETY: the header points to `request` and `payload`, which `sendmsg` only reads.
    let send =
        |header: &mut _| unsafe { libc::sendmsg(socket.as_raw_fd(), header, libc::MSG_NOSIGNAL) };
    transfer_request((&raw const *request).cast_mut(), (&raw const *payload).cast_mut(), send)
        .map(drop)
}

/// Returns the request and the length of its payload, or `None` at the end of the stream. It does
/// not block.
pub fn receive_request(
    socket: BorrowedFd,
    payload: &mut [u8],
) -> io::Result<Option<(Request, usize)>> {
    let mut request = MaybeUninit::<Request>::uninit();
    // SAFETY: the header points to `request` and `payload`, which are writable.
    let receive =
        |header: &mut _| unsafe { libc::recvmsg(socket.as_raw_fd(), header, libc::MSG_DONTWAIT) };
    let len = transfer_request(request.as_mut_ptr(), payload, receive)?;
    // SAFETY: only `send_request` writes to the socket, which is in a private directory.
    Ok(len.checked_sub(size_of::<Request>()).map(|len| (unsafe { request.assume_init() }, len)))
}

pub fn send_reply(socket: BorrowedFd, reply: &Reply, fds: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(fds));
    }
    let parts = [IoSlice::new(bytemuck::bytes_of(reply))];
    retry_on_intr(|| sendmsg(socket, &parts, &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// The descriptors that exceed `RLIMIT_NOFILE` are missing from the result.
pub fn receive_reply(socket: BorrowedFd) -> io::Result<(Reply, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let (mut control, mut reply) = (RecvAncillaryBuffer::new(&mut space), Reply::default());
    let mut parts = [IoSliceMut::new(bytemuck::bytes_of_mut(&mut reply))];
    let message =
        retry_on_intr(|| recvmsg(socket, &mut parts, &mut control, RecvFlags::CMSG_CLOEXEC))?;
    if message.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            fds.extend(received);
        }
    }
    Ok((reply, fds))
}
