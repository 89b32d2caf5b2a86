//! Testing and waiting for several requests.
//!
//! These functions return which requests have completed. `wait` on such a request then returns its
//! buffer and result immediately. A `None` in a slice of options is skipped, like
//! `MPI_REQUEST_NULL`.

use std::thread::Thread;

use crate::engine::OpId;
use crate::runtime::{Attempt, EngineRef};

/// Bounds how long a scan holds the engine lock.
const MAX_REQUESTS_PER_LOCK: usize = 1024;

/// A [`Request`](super::Request) or [`Scoped`](super::Scoped), an `Option` of one, or a
/// reference to one. A slice of `&dyn Pending` mixes requests of different types. The trait is
/// sealed.
#[doc(alias = "Waitable")]
pub trait Pending: GetOperation {}

/// The method of [`Pending`]. It seals that trait, since applications cannot name it.
pub trait GetOperation {
    /// `None` for a null request, or for one whose result has been taken.
    fn get_operation(&self) -> Option<OpRef<'_>>;
}

/// An operation in the engine's table, or `None` for one that completed when it was started.
#[derive(Clone, Copy)]
pub struct OpRef<'a>(pub(super) Option<(&'a EngineRef, OpId)>);

impl<P: Pending> Pending for Option<P> {}

impl<P: Pending> GetOperation for Option<P> {
    #[inline]
    fn get_operation(&self) -> Option<OpRef<'_>> {
        self.as_ref()?.get_operation()
    }
}

impl<P: Pending + ?Sized> Pending for &P {}

impl<P: Pending + ?Sized> GetOperation for &P {
    #[inline]
    fn get_operation(&self) -> Option<OpRef<'_>> {
        (**self).get_operation()
    }
}

/// Makes progress without blocking. Returns the index of the first completed request.
#[doc(alias = "MPI_Testany")]
pub fn test_any(requests: &[impl Pending]) -> Option<usize> {
    make_progress(requests);
    find_completed(requests, 0, None)
}

/// Makes progress without blocking. Returns the indices of the completed requests.
#[doc(alias = "MPI_Testsome")]
pub fn test_some(requests: &[impl Pending]) -> Vec<usize> {
    make_progress(requests);
    list_completed(requests, find_completed(requests, 0, None))
}

/// Makes progress without blocking. Returns whether every request has completed.
#[doc(alias = "MPI_Testall")]
#[inline]
pub fn test_all(requests: &[impl Pending]) -> bool {
    let mut start = 0;
    while let Some(index) = find_request(requests, start, false, None) {
        if !iter_pending(&requests[index..=index]).all(|(engine_ref, id)| engine_ref.test(Some(id)))
        {
            return false;
        }
        start = index + 1;
    }
    true
}

/// Blocks until a request has completed, and returns the index of the first completed one.
/// Returns `None` if there is no request.
///
/// # Examples
/// ```
/// farside::local(1, |world| {
///     let mut requests = [1, 2].map(|tag| world.irecv(vec![0u8], 0, tag).ok());
///     world.send(&[9u8], 0, 2)?;
///     let index = farside::wait_any(&requests).unwrap();
///     assert_eq!((index, requests[index].take().unwrap().wait()?.0), (1, vec![9]));
///     Ok(())
/// })?;
/// # Ok::<(), farside::Error>(())
/// ```
#[doc(alias = "MPI_Waitany")]
pub fn wait_any(requests: &[impl Pending]) -> Option<usize> {
    if let Some(index) = find_completed(requests, 0, None) {
        return Some(index);
    }
    let (engine_ref, _) = iter_pending(requests).next()?;
    let is_one_engine = iter_pending(requests).all(|(other, _)| is_same_engine(engine_ref, other));
    let mut scanned_position = None;
    Some(engine_ref.wait_until(|parking_thread| {
        let (has_progressed, position) = poll_for_completions(engine_ref);
        let is_unchanged = scanned_position.replace(position) == Some(position) && is_one_engine;
        if is_unchanged && parking_thread.is_none() {
            return Attempt::Pending(has_progressed);
        }
        find_completed(requests, 0, parking_thread)
            .map_or(Attempt::Pending(has_progressed), Attempt::Ready)
    }))
}

/// Blocks until a request has completed, and returns the indices of all completed ones. The
/// result is empty if there is no request.
#[doc(alias = "MPI_Waitsome")]
pub fn wait_some(requests: &[impl Pending]) -> Vec<usize> {
    list_completed(requests, wait_any(requests))
}

/// Blocks until every request has completed.
#[doc(alias = "MPI_Waitall")]
pub fn wait_all(requests: &[impl Pending]) {
    for request in requests {
        wait_any(std::slice::from_ref(request));
    }
}

#[inline]
fn iter_pending(requests: &[impl Pending]) -> impl Iterator<Item = (&EngineRef, OpId)> {
    requests.iter().filter_map(|request| request.get_operation()?.0)
}

/// One poll of a wait. Returns whether it made progress, and the position of the completion log.
pub(super) fn poll_for_completions(engine_ref: &EngineRef) -> (bool, u64) {
    engine_ref.with_locked(|state| {
        state.spin_for_frame();
        (state.progress(None), state.engine.operations.completion_log().position())
    })
}

/// Returns the index of the first completed request from `start` on. The completion of a pending
/// request before it will unpark `parking_thread`.
#[inline]
pub(super) fn find_completed(
    requests: &[impl Pending],
    start: usize,
    parking_thread: Option<&Thread>,
) -> Option<usize> {
    find_request(requests, start, true, parking_thread)
}

fn list_completed(requests: &[impl Pending], first_index: Option<usize>) -> Vec<usize> {
    std::iter::successors(first_index, |index| find_completed(requests, index + 1, None)).collect()
}

/// [`find_completed`] if `expects_complete`, and otherwise the same for a pending request.
/// Consecutive requests of one engine share one acquisition of its lock.
#[inline]
fn find_request(
    requests: &[impl Pending],
    mut index: usize,
    expects_complete: bool,
    parking_thread: Option<&Thread>,
) -> Option<usize> {
    loop {
        let is_found = match requests.get(index)?.get_operation() {
            Some(OpRef(Some((engine_ref, _)))) => engine_ref.with_locked(|state| {
                for request in requests[index..].iter().take(MAX_REQUESTS_PER_LOCK) {
                    match request.get_operation() {
                        Some(OpRef(Some((other, id)))) if is_same_engine(engine_ref, other) => {
                            if state.engine.is_complete(id) == expects_complete {
                                return true;
                            }
                            if let Some(thread) = parking_thread {
                                state.engine.unpark_on_completion(id, thread);
                            }
                        }
                        Some(_) => break,
                        None => {}
                    }
                    index += 1;
                }
                false
            }),
            Some(OpRef(None)) if expects_complete => true,
            _ => {
                index += 1;
                false
            }
        };
        if is_found {
            return Some(index);
        }
    }
}

#[inline]
fn is_same_engine(left: &EngineRef, right: &EngineRef) -> bool {
    std::ptr::eq(left.rank_context(), right.rank_context())
}

fn make_progress(requests: &[impl Pending]) {
    if let Some((engine_ref, _)) = iter_pending(requests).next() {
        engine_ref.test(None);
    }
}
