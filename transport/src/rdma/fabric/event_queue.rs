//! The event queue, to which EFA reports the errors of its internal operations, such as the
//! target's side of an emulated read. Without one it aborts the process.

use std::ptr;

use super::fid::{Fid, call};
use super::library::Library;
use super::sys::*;
use crate::Result;

/// A read takes a mutex, and the queue is almost always empty.
const POLL_INTERVAL: u8 = 64;

pub(super) struct EventQueue {
    pub(super) queue: Fid<fid_eq>,
    poll_count: u8,
}

impl EventQueue {
    pub(super) fn open(library: &Library, fabric: &Fid<fid_fabric>) -> Result<Self> {
        let mut attributes = fi_eq_attr { wait_obj: FI_WAIT_NONE, ..Default::default() };
        let fabric = fabric.as_ptr();
        // SAFETY: the fabric is open, and an event queue begins with a `fid`.
        let queue = unsafe {
            Fid::open(library, "create an event queue", |object| {
                call!((*fabric).ops, eq_open(fabric, &mut attributes, object, ptr::null_mut()))
            })?
        };
        Ok(Self { queue, poll_count: 0 })
    }

    /// Counts a poll of the completion queue, and returns whether this queue should be read too.
    #[inline]
    pub(super) fn count_poll(&mut self) -> bool {
        self.poll_count = (self.poll_count + 1) % POLL_INTERVAL;
        self.poll_count == 0
    }

    /// Removes the next error entry, and returns its error number. Other events are discarded.
    pub(super) fn read_error(&self) -> Option<c_int> {
        let (queue, mut event, mut entry) = (self.queue.as_ptr(), 0, fi_eq_err_entry::default());
        // SAFETY: `queue` is open, and each call writes at most one `fi_eq_err_entry`.
        unsafe {
            loop {
                let (buffer, len) = ((&raw mut entry).cast(), size_of::<fi_eq_err_entry>());
                match call!((*queue).ops, read(queue, &mut event, buffer, len, 0)) as c_int {
                    1.. => {}
                    code if code == -(FI_EAVAIL as c_int) => break,
                    _ => return None,
                }
            }
            entry = fi_eq_err_entry::default();
            // EFA reports some errors with a negative number.
            (call!((*queue).ops, readerr(queue, &mut entry, 0)) > 0).then(|| entry.err.abs())
        }
    }
}
