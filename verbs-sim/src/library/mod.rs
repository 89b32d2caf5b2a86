//! The functions of `libibverbs.so.1`. `build.rs` exports each `sim_NAME` as `NAME`.
//!
//! Each object is a `repr(C)` struct that begins with its public verbs struct. So the functions
//! take a reference or a `Box` where the header has a pointer, which is the same in the C ABI.

pub mod data_path;
pub mod devices;
pub mod events;
mod fork;
pub mod memory;
pub mod queues;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, MutexGuard};
use std::{io, ptr};

use rustc_hash::FxHashMap;

use self::devices::Device;
use self::memory::FixedBuffers;
use self::queues::SendQueueState;
use crate::protocol::{self, CompletionEntry, Handle, ReceiveRequest, Reply, Request};
use crate::ring::{Arena, Ring};
use crate::sys::*;

/// The error is an `errno`.
type Result<T> = std::result::Result<T, c_int>;

#[repr(C)]
pub struct Context {
    pub public: ibv_context,
    device: Box<Device>,
    socket: OwnedFd,
    event_pipe: OwnedFd,
    arena: Arena,
    /// The value of `fork::get_generation` in the process that opened the context.
    fork_generation: u32,
    /// The lock also pairs each request on `socket` with its reply.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    fixed_buffers: Option<FixedBuffers>,
    /// The objects that events refer to.
    event_sources: FxHashMap<Handle, EventSource>,
    completion_rings: FxHashMap<Handle, Ring<CompletionEntry>>,
    /// By the handle of an SRQ or a queue pair, with the maximum number of segments.
    receive_rings: FxHashMap<Handle, (Ring<ReceiveRequest>, u32)>,
    send_queues: FxHashMap<Handle, SendQueueState>,
}

struct EventSource {
    object: *mut c_void,
    unacknowledged_count: u32,
}

/// A context whose lock is held.
struct LockedContext<'a> {
    context: &'a Context,
    state: MutexGuard<'a, State>,
}

fn abort_process(description: &str) -> ! {
    eprintln!("simulated verbs device: {description}");
    std::process::abort()
}

impl Context {
    fn as_public(&self) -> *mut ibv_context {
        ptr::from_ref(self).cast_mut().cast()
    }

    fn lock(&self) -> LockedContext<'_> {
        if self.fork_generation != fork::get_generation() {
            abort_process("verbs violation: a forked child uses its parent's device context");
        }
        LockedContext { context: self, state: self.state.lock().unwrap() }
    }
}

/// Locks the context in the `context` field of a live object.
fn lock_context(context: &*mut ibv_context) -> LockedContext<'_> {
    // SAFETY: the field points to a `Context`, which verbs requires to outlive its objects.
    unsafe { &*context.cast::<Context>() }.lock()
}

impl LockedContext<'_> {
    fn send_request(&self, request: Request, payload: &[u8]) {
        protocol::send_request(self.context.socket.as_fd(), &request, payload)
            .unwrap_or_else(|error| abort_process(&format!("cannot send a request: {error}")));
    }

    fn call_with_payload(&self, request: Request, payload: &[u8]) -> Result<(Reply, Vec<OwnedFd>)> {
        self.send_request(request, payload);
        match protocol::receive_reply(self.context.socket.as_fd()) {
            Ok((reply, fds)) if reply.errno == 0 => Ok((reply, fds)),
            Ok((reply, _)) => Err(reply.errno),
            Err(error) => abort_process(&format!("cannot receive a reply: {error}")),
        }
    }

    fn call(&self, request: Request) -> Result<Reply> {
        self.call_with_payload(request, &[]).map(|(reply, _)| reply)
    }

    /// Reports a misuse, for which hardware returns `errno`.
    fn report_violation<T>(&self, errno: c_int, description: &str) -> Result<T> {
        let _ = self.call_with_payload(Request::ReportViolation, description.as_bytes());
        Err(errno)
    }

    fn destroy_object(&mut self, object: Handle) -> Result<Reply> {
        let source = self.state.event_sources.get(&object);
        if let Some(count @ 1..) = source.map(|source| source.unacknowledged_count) {
            let description = format!(
                "destroying an object with {count} unacknowledged events would block forever"
            );
            return self.report_violation(EBUSY, &description);
        }
        let reply = self.call(Request::Destroy { object })?;
        self.state.event_sources.remove(&object);
        self.state.completion_rings.remove(&object);
        self.state.receive_rings.remove(&object);
        self.state.send_queues.remove(&object);
        Ok(reply)
    }

    /// Moves `object` to the heap, and lets events refer to it.
    fn add_event_source<T>(&mut self, handle: Handle, object: T) -> *mut T {
        let object = Box::into_raw(Box::new(object));
        self.state
            .event_sources
            .insert(handle, EventSource { object: object.cast(), unacknowledged_count: 0 });
        object
    }
}

fn get_errno(error: io::Error) -> c_int {
    error.raw_os_error().unwrap_or(EIO)
}

fn set_errno(errno: c_int) {
    // SAFETY: the pointer is to this thread's `errno`.
    unsafe { *__errno_location() = errno };
}

/// Converts `result` for a function that returns an object, or null with `errno` set.
fn to_pointer<T>(result: Result<*mut T>) -> *mut T {
    result.inspect_err(|&errno| set_errno(errno)).unwrap_or(ptr::null_mut())
}

/// Converts `result` for a function that returns 0 or an `errno`.
fn to_errno<T>(result: Result<T>) -> c_int {
    result.err().unwrap_or(0)
}

/// Converts `result` for a function that returns 0, or -1 with `errno` set.
fn to_status(result: Result<()>) -> c_int {
    result.inspect_err(|&errno| set_errno(errno)).map_or(-1, |()| 0)
}

/// Frees `object` unless `result` says that it could not be destroyed.
fn free_if_destroyed<T, R>(object: Box<T>, result: Result<R>) -> c_int {
    if result.is_err() {
        std::mem::forget(object);
    }
    to_errno(result)
}
