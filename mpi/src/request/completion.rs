//! `MPI_Wait`, `MPI_Test` and `MPI_Request_get_status`, and their forms for arrays.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use farside::Pending;
use farside::raw::CompletionReader;

use super::scan_cache::{ScanCache, with_cache};
use super::{Slot, call_with_owner, cancelled_sends};
use crate::abi::*;
use crate::environment::get_library;

/// The index at which the last `MPI_Testall` found a pending request. The next one starts there, so
/// that a polling loop does not check the complete requests again. Any value is correct.
static TESTALL_START: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy, PartialEq)]
enum WaitMode {
    Wait,
    Test,
    /// Like `Test`, but does not complete the requests.
    GetStatus,
}

/// An array of request handles that the application has passed.
#[derive(Clone, Copy)]
struct RequestSet<'a> {
    requests: Out<Request>,
    len: usize,
    mode: WaitMode,
    owner: &'a Cell<usize>,
}

/// Runs `body` for the MPI function `name` on `count` requests.
#[inline(always)]
fn with_request_set(
    name: &str,
    mode: WaitMode,
    (count, requests): (Int, Out<Request>),
    body: impl FnOnce(RequestSet) -> Result<()>,
) -> Int {
    call_with_owner(
        name,
        #[inline(always)]
        |owner| body(RequestSet { requests, len: count.to_usize(ERR_COUNT)?, mode, owner }),
    )
}

impl RequestSet<'_> {
    /// `None` if the request is null or inactive, or has no slot.
    #[inline(always)]
    fn find_active_slot<'call>(self, index: usize) -> Result<Option<&'call Slot>> {
        Ok(Slot::find_active(self.requests.element(index).read()?)?.map(|(slot, _)| slot))
    }

    /// Waits for request `index` if necessary, and writes its `status`.
    #[inline(always)]
    fn finish(self, index: usize, status: Out<Status>) -> Result<()> {
        let variable = self.requests.element(index);
        let handle = variable.read()?;
        if self.mode != WaitMode::GetStatus {
            if handle.is_trivially_complete() {
                return variable.write(REQUEST_NULL).and_then(|()| status.fill(Status::EMPTY));
            }
            if let Some(slot) = Slot::from_handle(handle)?
                && let Some((request, first_remote_rank)) = slot.as_plain_transfer()
                && let Some(completed) = farside::raw::try_take_result(request)
            {
                let completed = Status::from_farside(completed?, first_remote_rank);
                Slot::destroy(handle);
                return variable.write(REQUEST_NULL).and_then(|()| status.fill(completed));
            }
        }
        run_slow_path(move || status.fill_from(self.finish_slow(index)))
    }

    fn finish_slow(self, index: usize) -> Result<Status> {
        let variable = self.requests.element(index);
        let handle = variable.read()?;
        if let Some(message_id) = handle.message_id() {
            let is_last = self.mode != WaitMode::GetStatus;
            is_last.then(|| variable.write(REQUEST_NULL)).transpose()?;
            return Ok(cancelled_sends::wait_status(message_id, is_last));
        }
        let Some(slot) = self.find_active_slot(index)? else { return Ok(Status::EMPTY) };
        let owner = slot.owner;
        if self.mode != WaitMode::GetStatus
            && let Some((request, first_remote_rank)) = slot.as_plain_transfer()
        {
            // SAFETY: `destroy` does not drop the request. Taking it would copy a whole
            // `Operation`.
            let request = unsafe { std::ptr::read(request) };
            Slot::destroy(handle);
            variable.write(REQUEST_NULL).expect("`variable` was read above");
            return Status::from_result(
                request.wait().inspect_err(|_| self.owner.set(owner)),
                first_remote_rank,
            );
        }
        slot.disable_cancel();
        let result = match (self.mode, slot.operation()) {
            (WaitMode::GetStatus, Some(operation)) => operation.get_status(),
            (_, operation) => {
                let result = match operation.take() {
                    Some(operation) => operation.wait(),
                    None => Ok(Status::EMPTY),
                };
                if !slot.is_persistent() {
                    Slot::destroy(handle);
                    variable.write(REQUEST_NULL)?;
                }
                result
            }
        };
        result.inspect_err(|_| self.owner.set(owner))
    }

    /// Calls `on_complete` with the index of each complete request, until it returns false. Returns
    /// whether there was one.
    #[inline(always)]
    fn scan_requests(
        self,
        cache: &mut ScanCache,
        on_complete: &mut impl FnMut(usize) -> Result<bool>,
    ) -> Result<bool> {
        let handles = self.requests.cast_const().as_slice(self.len)?;
        let (mut start, mut is_found) = (0, false);
        while let Some(index) = cache.find_changed(bytemuck::cast_slice(handles), start) {
            let handle = handles[index];
            start = index + 1;
            let pending = match Slot::find_active(handle)? {
                Some((_, operation)) => operation.find_pending(),
                None if handle.is_immediate() => None,
                None if handle == REQUEST_NULL => {
                    cache.set_null(index);
                    continue;
                }
                // Starting an inactive request does not change its handle, so it is not cached.
                None => continue,
            };
            if let Some(id) = pending.and_then(CompletionReader::get_operation_id) {
                cache.set_pending(index, handle.0, id);
                continue;
            }
            is_found = true;
            if !on_complete(index)? {
                break;
            }
        }
        Ok(is_found)
    }

    /// [`scan_requests`](Self::scan_requests) that makes progress, and in a wait repeats until a
    /// request is complete. Returns whether any request is active.
    fn find_completed(self, mut on_complete: impl FnMut(usize) -> Result<bool>) -> Result<bool> {
        let world = &get_library()?.world;
        with_cache(self.requests.address(), |cache| {
            let mut has_progressed = false;
            loop {
                if !cache.apply_completions(world, self.len) && has_progressed {
                    if self.mode != WaitMode::Wait {
                        break;
                    }
                    // The wait has ended, so a request is complete although the log lists none.
                    cache.invalidate_all();
                }
                let is_found = self.scan_requests(cache, &mut on_complete)?;
                if is_found && cache.has_pending() && !has_progressed {
                    cache.reader().progress_without_yield(world);
                }
                if is_found || !cache.has_pending() {
                    return Ok(is_found);
                }
                match self.mode {
                    WaitMode::Wait => {
                        cache.reader().wait_for_completion(world, || self.list_pending())
                    }
                    _ if has_progressed => break,
                    _ => world.progress(),
                }
                has_progressed = true;
            }
            Ok(true)
        })
    }

    /// A scan must have validated the handles.
    #[cold]
    fn list_pending<'call>(self) -> Vec<&'call dyn Pending> {
        let slots = (0..self.len).filter_map(|index| self.find_active_slot(index).ok()?);
        slots.filter_map(|slot| slot.operation().as_ref()?.find_pending()).collect()
    }

    /// Returns the first of `indices` whose request is still pending after making progress.
    #[inline(always)]
    fn find_pending(self, indices: impl Iterator<Item = usize>) -> Result<Option<usize>> {
        for index in indices {
            if self
                .find_active_slot(index)?
                .and_then(|slot| slot.operation().as_ref()?.test())
                .is_some()
            {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }

    /// Writes each request's error to its status, and then fails with `MPI_ERR_IN_STATUS`.
    #[inline(always)]
    fn finish_each(
        self,
        indices: impl Iterator<Item = usize>,
        statuses: Out<Status>,
    ) -> Result<()> {
        let mut failure = None;
        for (status_index, index) in indices.enumerate() {
            let (status, mut code) = (statuses.element(status_index), SUCCESS);
            if let Err(error) = self.finish(index, status) {
                code = error.code();
                status.fill(error.get_status().unwrap_or(Status::EMPTY))?;
                failure.get_or_insert(error);
            }
            status.fill_error(code)?;
        }
        failure.map_or(Ok(()), |cause| Err(cause.with_code(ERR_IN_STATUS)))
    }

    /// Specializes the loop for `MPI_STATUSES_IGNORE`, where it is much shorter.
    #[inline(always)]
    fn finish_all(self, statuses: Out<Status>) -> Result<()> {
        match statuses.address() {
            STATUSES_IGNORE => self.finish_each(0..self.len, Out::null()),
            _ => self.finish_each(0..self.len, statuses),
        }
    }

    #[inline(always)]
    fn complete_one(self, flag: Out<Int>, status: Out<Status>) -> Result<()> {
        let is_complete = self.find_pending(0..1)?.is_none();
        flag.write_flag(is_complete)?;
        if is_complete { self.finish(0, status) } else { Ok(()) }
    }

    fn complete_all(self, flag: Out<Int>, statuses: Out<Status>) -> Result<()> {
        let start = TESTALL_START.load(Relaxed).min(self.len);
        let pending_index = match self.find_pending(start..self.len)? {
            None => self.find_pending(0..start)?,
            found => found,
        };
        if pending_index.unwrap_or(0) != start {
            TESTALL_START.store(pending_index.unwrap_or(0), Relaxed);
        }
        flag.write_flag(pending_index.is_none())?;
        if pending_index.is_none() { self.finish_all(statuses) } else { Ok(()) }
    }

    fn complete_any(self, index: Out<Int>, flag: Out<Int>, status: Out<Status>) -> Result<()> {
        let mut first = None;
        let is_active = self.find_completed(|index| {
            first = Some(index);
            Ok(false)
        })?;
        index
            .write(first.map_or(UNDEFINED, |index| index as Int))
            .and(flag.write_flag(!is_active || first.is_some()))?;
        match first {
            Some(first) => self.finish(first, status),
            None if is_active => Ok(()),
            None => status.fill(Status::EMPTY),
        }
    }

    fn complete_some(
        self,
        count: Out<Int>,
        indices: Out<Int>,
        statuses: Out<Status>,
    ) -> Result<()> {
        let mut completed_count = 0;
        let is_active = self.find_completed(|index| {
            completed_count += 1;
            indices.element(completed_count - 1).write(index as Int).map(|()| true)
        })?;
        count.write(if is_active { completed_count as Int } else { UNDEFINED })?;
        let completed = indices.cast_const().as_slice(completed_count)?;
        self.finish_each(completed.iter().map(|&index| index as usize), statuses)
    }
}

#[inline(never)]
fn wait(request: Out<Request>, status: Out<Status>) -> Int {
    with_request_set(
        "MPI_Wait",
        WaitMode::Wait,
        (1, request),
        #[inline(always)]
        |set| set.finish(0, status),
    )
}

calls! {
    plain fn Wait(request: Out<Request>, status: Out<Status>) [Int] {
        // This path needs no stack frame.
        if request.try_read().is_some_and(Request::is_trivially_complete) && status.address() == STATUS_IGNORE && request.write(REQUEST_NULL).is_ok() {
            return SUCCESS;
        }
        wait(request, status)
    }
    plain fn Waitall(count: Int, requests: Out<Request>, statuses: Out<Status>) [Int] {
        with_request_set("MPI_Waitall", WaitMode::Wait, (count, requests), #[inline(always)] |set| set.finish_all(statuses))
    }
    plain fn Waitany(count: Int, requests: Out<Request>, index: Out<Int>, status: Out<Status>) [Int] {
        with_request_set("MPI_Waitany", WaitMode::Wait, (count, requests), |set| set.complete_any(index, Out::from_mut(&mut 0), status))
    }
    plain fn Waitsome(count: Int, requests: Out<Request>, completed: Out<Int>, indices: Out<Int>, statuses: Out<Status>) [Int] {
        with_request_set("MPI_Waitsome", WaitMode::Wait, (count, requests), |set| set.complete_some(completed, indices, statuses))
    }
    plain fn Test(request: Out<Request>, flag: Out<Int>, status: Out<Status>) [Int] {
        with_request_set("MPI_Test", WaitMode::Test, (1, request), |set| set.complete_one(flag, status))
    }
    plain fn Testall(count: Int, requests: Out<Request>, flag: Out<Int>, statuses: Out<Status>) [Int] {
        with_request_set("MPI_Testall", WaitMode::Test, (count, requests), |set| set.complete_all(flag, statuses))
    }
    plain fn Testany(count: Int, requests: Out<Request>, index: Out<Int>, flag: Out<Int>, status: Out<Status>) [Int] {
        with_request_set("MPI_Testany", WaitMode::Test, (count, requests), |set| set.complete_any(index, flag, status))
    }
    plain fn Testsome(count: Int, requests: Out<Request>, completed: Out<Int>, indices: Out<Int>, statuses: Out<Status>) [Int] {
        with_request_set("MPI_Testsome", WaitMode::Test, (count, requests), |set| set.complete_some(completed, indices, statuses))
    }
    plain fn Request_get_status(request: Request, flag: Out<Int>, status: Out<Status>) [Int] {
        with_request_set("MPI_Request_get_status", WaitMode::GetStatus, (1, Out::from_mut(&mut { request })), |set| set.complete_one(flag, status))
    }
    plain fn Request_get_status_all(count: Int, requests: In<Request>, flag: Out<Int>, statuses: Out<Status>) [Int] {
        with_request_set("MPI_Request_get_status_all", WaitMode::GetStatus, (count, requests.cast_mut()), |set| set.complete_all(flag, statuses))
    }
    plain fn Request_get_status_any(count: Int, requests: In<Request>, index: Out<Int>, flag: Out<Int>, status: Out<Status>) [Int] {
        with_request_set("MPI_Request_get_status_any", WaitMode::GetStatus, (count, requests.cast_mut()), |set| set.complete_any(index, flag, status))
    }
    plain fn Request_get_status_some(count: Int, requests: In<Request>, completed: Out<Int>, indices: Out<Int>, statuses: Out<Status>) [Int] {
        with_request_set("MPI_Request_get_status_some", WaitMode::GetStatus, (count, requests.cast_mut()), |set| set.complete_some(completed, indices, statuses))
    }
}
