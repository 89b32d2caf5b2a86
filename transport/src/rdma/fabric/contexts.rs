//! Operation contexts, which identify the work request in a completion entry.

use std::ptr::NonNull;

use super::sys::{c_void, fi_context2};
use crate::Rank;

/// Indexed by `wr_id`. A context never moves, since the provider may use it until the completion.
#[derive(Default)]
pub(super) struct Contexts(Vec<NonNull<Context>>);

#[repr(C)]
pub(super) struct Context {
    scratch: fi_context2,
    pub(super) wr_id: u32,
    /// `None` for a receive.
    pub(super) peer: Option<Rank>,
    pub(super) is_posted: bool,
}

// SAFETY: each pointer owns its context, like a `Box`.
unsafe impl Send for Contexts {}

impl Contexts {
    /// Initializes the context for `wr_id`, which must not be in use.
    #[inline]
    pub(super) fn prepare(&mut self, wr_id: u32, peer: Option<Rank>) -> *mut c_void {
        let new_context = || Context { scratch: Default::default(), wr_id, peer, is_posted: false };
        while self.0.len() <= wr_id as usize {
            self.0.push(Box::leak(Box::new(new_context())).into());
        }
        let context = self.0[wr_id as usize];
        // SAFETY: `wr_id` is not in use, so the provider does not access the context.
        unsafe { context.write(new_context()) };
        context.as_ptr().cast()
    }

    pub(super) fn contains(&self, context: *mut Context) -> bool {
        self.0.iter().any(|entry| entry.as_ptr() == context)
    }

    /// Records that the provider has accepted the request `wr_id`.
    #[inline]
    pub(super) fn mark_posted(&mut self, wr_id: u32) {
        // SAFETY: the provider uses only the scratch field.
        unsafe { (*self.0[wr_id as usize].as_ptr()).is_posted = true };
    }
}

impl Drop for Contexts {
    fn drop(&mut self) {
        // SAFETY: each pointer came from `Box::leak`, and is freed once.
        self.0.drain(..).for_each(|context| drop(unsafe { Box::from_raw(context.as_ptr()) }));
    }
}
