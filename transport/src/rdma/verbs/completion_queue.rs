//! A completion queue, and the channel on which a thread sleeps for it.

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr;

use rustix::io::ioctl_fionbio;

use super::library::{Library, Owned};
use super::sys::*;
use crate::{Context, Result};

pub(super) const POLL_BATCH_LEN: usize = 16;

/// The fields are dropped in order, the queue before its channel.
pub(super) struct CompletionQueue {
    queue: Owned<ibv_cq>,
    channel: Owned<ibv_comp_channel>,
    library: &'static Library,
    poll_cq: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    req_notify_cq: unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int,
}

/// The fields of `ibv_wc` that are used.
#[derive(Clone, Copy)]
pub(super) struct WorkCompletion {
    pub(super) wr_id: u64,
    pub(super) status: ibv_wc_status,
    pub(super) qp_num: u32,
    /// The length of a successful receive. Otherwise 0.
    pub(super) received_len: u32,
}

/// Set in the `wr_id` of a receive, above the slot index. Other requests have their peer's rank.
pub(super) const RECEIVE_FLAG: u64 = 1 << 32;

/// The buffer for [`CompletionQueue::poll`].
pub(super) struct Batch([MaybeUninit<ibv_wc>; POLL_BATCH_LEN]);

impl Batch {
    #[inline]
    pub(super) fn new() -> Self {
        Self([const { MaybeUninit::uninit() }; POLL_BATCH_LEN])
    }
}

impl CompletionQueue {
    /// Creates a queue for at least `capacity` entries. It must be dropped before `context`.
    pub(super) fn create(
        library: &'static Library,
        context: &Owned<ibv_context>,
        capacity: usize,
    ) -> Result<Self> {
        let context = context.as_ptr();
        // SAFETY: each object is created from open parents, and paired with its own destructor.
        let created = unsafe {
            let channel = Owned::new(
                (library.ibv_create_comp_channel)(context),
                library.ibv_destroy_comp_channel,
                "create a completion channel",
            )?;
            let entry_count = capacity as c_int;
            let queue = Owned::new(
                (library.ibv_create_cq)(context, entry_count, ptr::null_mut(), channel.as_ptr(), 0),
                library.ibv_destroy_cq,
                format_args!("create a completion queue of {capacity} entries"),
            )?;
            let poll_cq = (*context).ops.poll_cq.expect("providers have `poll_cq`");
            let req_notify_cq =
                (*context).ops.req_notify_cq.expect("providers have `req_notify_cq`");
            Self { queue, channel, library, poll_cq, req_notify_cq }
        };
        ioctl_fionbio(created.channel_fd(), true)
            .context("set O_NONBLOCK on a completion channel")?;
        Ok(created)
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_cq {
        self.queue.as_ptr()
    }

    /// Removes up to `POLL_BATCH_LEN` entries. Returns `None` if the queue has failed.
    #[inline]
    pub(super) fn poll<'a>(
        &self,
        batch: &'a mut Batch,
    ) -> Option<impl ExactSizeIterator<Item = WorkCompletion> + use<'a>> {
        let entries = batch.0.as_mut_ptr().cast();
        // SAFETY: `entries` has space for `POLL_BATCH_LEN` entries.
        let count = unsafe { (self.poll_cq)(self.as_ptr(), POLL_BATCH_LEN as c_int, entries) };
        let polled = batch.0[..usize::try_from(count).ok()?].iter().map(MaybeUninit::as_ptr);
        // SAFETY: the provider has set `wr_id`, `status` and `qp_num`, and `byte_len` for a
        // successful receive.
        Some(polled.map(|entry| unsafe {
            let (wr_id, status, qp_num) = ((*entry).wr_id, (*entry).status, (*entry).qp_num);
            let has_len = wr_id & RECEIVE_FLAG != 0 && status == IBV_WC_SUCCESS;
            let received_len = if has_len { (*entry).byte_len } else { 0 };
            WorkCompletion { wr_id, status, qp_num, received_len }
        }))
    }

    /// Readable once the armed queue has an entry.
    pub(super) fn channel_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns the descriptor.
        unsafe { BorrowedFd::borrow_raw((*self.channel.as_ptr()).fd) }
    }

    /// Drains the channel, and requests a notification for the next completion. Returns whether
    /// that succeeded.
    pub(super) fn arm(&self) -> bool {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel and the queue are open, and each event is acknowledged once.
        unsafe {
            while (self.library.ibv_get_cq_event)(self.channel.as_ptr(), &mut queue, &mut context)
                == 0
            {
                (self.library.ibv_ack_cq_events)(queue, 1);
            }
            (self.req_notify_cq)(self.as_ptr(), 0) == 0
        }
    }
}
