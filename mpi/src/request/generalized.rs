//! Generalized requests, which the application completes.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use farside::Completer;

use super::{Operation, Slot};
use crate::abi::*;
use crate::environment::get_library;
use crate::error::check_callback;
use crate::object::lock;

pub(crate) struct Generalized {
    query: Grequest_query_function,
    free: Grequest_free_function,
    cancel: Grequest_cancel_function,
    extra_state: Out<Void>,
    is_freed: AtomicBool,
}

/// Keyed by request handle. The entries are outside the slot, because another thread may be waiting
/// on the request or may have freed it.
static INCOMPLETE: Mutex<BTreeMap<usize, (Completer, Arc<Generalized>)>> =
    Mutex::new(BTreeMap::new());

impl Generalized {
    pub(super) fn query(&self) -> Result<Status> {
        let mut status = Status::EMPTY;
        if let Some(query) = self.query {
            // SAFETY: `MPI_Grequest_start` received `query` together with `extra_state`.
            check_callback(run_callback(|| unsafe {
                query(self.extra_state, Out::from_mut(&mut status))
            })?)?;
        }
        Ok(status)
    }

    pub(super) fn free(&self) -> Result<()> {
        self.is_freed.store(true, Ordering::Relaxed);
        let Some(free) = self.free else { return Ok(()) };
        // SAFETY: `MPI_Grequest_start` received `free` together with `extra_state`.
        check_callback(run_callback(|| unsafe { free(self.extra_state) })?)
    }

    pub(super) fn cancel(&self, request: Request) -> Result<()> {
        let is_complete = !lock(&INCOMPLETE).contains_key(&request.0);
        let Some(cancel) = self.cancel else { return Ok(()) };
        // SAFETY: `MPI_Grequest_start` received `cancel` together with `extra_state`.
        check_callback(run_callback(|| unsafe { cancel(self.extra_state, is_complete.into()) })?)
    }

    /// For `MPI_Request_free`. Returns whether to destroy the slot; if not, `MPI_Grequest_complete`
    /// does.
    pub(super) fn release(&self, request: Request) -> Result<bool> {
        let incomplete = lock(&INCOMPLETE);
        self.is_freed.store(true, Ordering::Relaxed);
        if incomplete.contains_key(&request.0) {
            return Ok(false);
        }
        drop(incomplete);
        self.free().map(|()| true)
    }
}

calls! {
    fn Grequest_start(query: Grequest_query_function, free: Grequest_free_function, cancel: Grequest_cancel_function, extra_state: Out<Void>, result: Out<Request>) [] {
        let callbacks = Arc::new(Generalized { query, free, cancel, extra_state, is_freed: false.into() });
        let (request, completer) = get_library()?.world.external_request();
        let handle = Slot::new_generalized(Operation::Generalized(request, Arc::clone(&callbacks)), Arc::clone(&callbacks));
        lock(&INCOMPLETE).insert(handle.0, (completer, callbacks));
        result.write(handle)?
    }
    fn Grequest_complete(request: Request) [] {
        let mut incomplete = lock(&INCOMPLETE);
        let (completer, callbacks) = incomplete.remove(&request.0).ok_or_else(|| mpi_error(ERR_REQUEST, format_args!("request {:#x} is not an incomplete generalized request", request.0)))?;
        let is_freed = callbacks.is_freed.load(Ordering::Relaxed);
        drop((incomplete, completer));
        if is_freed {
            Slot::destroy(request);
            callbacks.free()?;
        }
    }
}
