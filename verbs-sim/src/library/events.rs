//! Completion channels, asynchronous events, and the names of statuses and events.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};

use super::{
    Context, LockedContext, Result, free_if_destroyed, lock_context, to_pointer, to_status,
};
use crate::protocol::{Event, Handle, Request};
use crate::sys::*;

#[repr(C)]
pub struct Channel {
    pub public: ibv_comp_channel,
    pub(super) handle: Handle,
    pipe: OwnedFd,
}

/// Reads the next event whose object still exists. The object is null for a port or a device.
fn read_event(context: &*mut ibv_context, pipe: &OwnedFd) -> Result<(Event, *mut c_void)> {
    loop {
        let mut event = Event::default();
        match rustix::io::read(pipe, bytemuck::bytes_of_mut(&mut event)) {
            Err(errno) => return Err(errno.raw_os_error()),
            Ok(0) => return Err(EIO),
            Ok(_) if event.object == 0 => return Ok((event, std::ptr::null_mut())),
            Ok(_) => {}
        }
        if let Some(source) = lock_context(context).state.event_sources.get_mut(&event.object) {
            source.unacknowledged_count += 1;
            return Ok((event, source.object));
        }
    }
}

impl LockedContext<'_> {
    fn acknowledge_events(&mut self, object: Handle, count: u32) {
        let source = self.state.event_sources.get_mut(&object).unwrap();
        match source.unacknowledged_count.checked_sub(count) {
            Some(remaining_count) => source.unacknowledged_count = remaining_count,
            None => drop(
                self.report_violation::<()>(EINVAL, "more events are acknowledged than were read"),
            ),
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn sim_ibv_create_comp_channel(context: &Context) -> *mut Channel {
    let mut locked = context.lock();
    to_pointer(locked.call_with_payload(Request::CreateChannel, &[]).and_then(
        |(reply, mut fds)| {
            let Some(pipe) = fds.pop() else {
                return locked.destroy_object(reply.handle).and(Err(EMFILE));
            };
            let public =
                ibv_comp_channel { context: context.as_public(), fd: pipe.as_raw_fd(), refcnt: 0 };
            Ok(Box::into_raw(Box::new(Channel { public, handle: reply.handle, pipe })))
        },
    ))
}

#[unsafe(no_mangle)]
extern "C" fn sim_ibv_destroy_comp_channel(channel: Box<Channel>) -> c_int {
    let result = lock_context(&channel.public.context).destroy_object(channel.handle);
    free_if_destroyed(channel, result)
}

#[unsafe(no_mangle)]
pub extern "C" fn sim_ibv_get_cq_event(
    channel: &Channel,
    queue: &mut *mut ibv_cq,
    cq_context: &mut *mut c_void,
) -> c_int {
    to_status(read_event(&channel.public.context, &channel.pipe).map(|(_, object)| {
        *queue = object.cast();
        // SAFETY: a queue with an unacknowledged event cannot be destroyed.
        *cq_context = unsafe { (**queue).cq_context };
    }))
}

#[unsafe(no_mangle)]
extern "C" fn sim_ibv_ack_cq_events(queue: &ibv_cq, count: c_uint) {
    lock_context(&queue.context).acknowledge_events(queue.handle, count);
}

#[unsafe(no_mangle)]
pub extern "C" fn sim_ibv_get_async_event(
    context: &Context,
    output: &mut MaybeUninit<ibv_async_event>,
) -> c_int {
    to_status(read_event(&context.as_public(), &context.event_pipe).map(|(event, object)| {
        let output =
            output.write(ibv_async_event { event_type: event.event_type, ..Default::default() });
        match event.object {
            0 => output.element.port_num = event.port as c_int,
            // The pointers of the union are all at offset 0.
            _ => output.element.qp = object.cast(),
        }
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sim_ibv_ack_async_event(event: &ibv_async_event) {
    // SAFETY: `event_type` selects the member, whose object cannot be destroyed before this call.
    let (context, handle) = unsafe {
        match event.event_type {
            IBV_EVENT_DEVICE_FATAL | IBV_EVENT_PORT_ACTIVE | IBV_EVENT_PORT_ERR => return,
            IBV_EVENT_CQ_ERR => ((*event.element.cq).context, (*event.element.cq).handle),
            IBV_EVENT_SRQ_LIMIT_REACHED => {
                ((*event.element.srq).context, (*event.element.srq).handle)
            }
            _ => ((*event.element.qp).context, (*event.element.qp).handle),
        }
    };
    lock_context(&context).acknowledge_events(handle, 1);
}

#[unsafe(no_mangle)]
extern "C" fn sim_ibv_wc_status_str(status: ibv_wc_status) -> *const c_char {
    CStr::as_ptr(match status {
        IBV_WC_SUCCESS => c"success",
        IBV_WC_LOC_LEN_ERR => c"local length error",
        IBV_WC_LOC_QP_OP_ERR => c"local QP operation error",
        IBV_WC_LOC_PROT_ERR => c"local protection error",
        IBV_WC_WR_FLUSH_ERR => c"Work Request Flushed Error",
        IBV_WC_REM_INV_REQ_ERR => c"remote invalid request error",
        IBV_WC_REM_ACCESS_ERR => c"remote access error",
        IBV_WC_REM_OP_ERR => c"remote operation error",
        IBV_WC_RETRY_EXC_ERR => c"transport retry counter exceeded",
        IBV_WC_RNR_RETRY_EXC_ERR => c"RNR retry counter exceeded",
        _ => c"unknown",
    })
}

#[unsafe(no_mangle)]
extern "C" fn sim_ibv_event_type_str(event_type: ibv_event_type) -> *const c_char {
    CStr::as_ptr(match event_type {
        IBV_EVENT_CQ_ERR => c"CQ error",
        IBV_EVENT_QP_FATAL => c"local work queue catastrophic error",
        IBV_EVENT_QP_REQ_ERR => c"invalid request local work queue error",
        IBV_EVENT_QP_ACCESS_ERR => c"local access violation work queue error",
        IBV_EVENT_DEVICE_FATAL => c"local catastrophic error",
        IBV_EVENT_PORT_ACTIVE => c"port active",
        IBV_EVENT_PORT_ERR => c"port error",
        IBV_EVENT_SRQ_LIMIT_REACHED => c"SRQ limit reached",
        IBV_EVENT_QP_LAST_WQE_REACHED => c"last WQE reached",
        _ => c"unknown",
    })
}
