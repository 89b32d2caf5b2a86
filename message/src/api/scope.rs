//! Non-blocking operations on borrowed buffers.
//!
//! Every pending operation is registered with its scope, and [`ScopeGuard`] waits for all of them
//! before `scope` returns or unwinds. So a buffer that is borrowed for `'scope` is valid until its
//! operation completes.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use farside_core::{Error, Layout, Result};

use super::request_set::{GetOperation, OpRef, Pending};
use super::{Canceller, Communicator, MaybeDangling, Source, Status, Tag};
use crate::engine::{OpId, OpResult, StartResult, StartState};
use crate::protocol::{Cancellation, SendMode};
use crate::runtime::EngineRef;

const INITIAL_CAPACITY: usize = 64;

/// Starts operations on borrowed buffers. See [`Communicator::scope`].
pub struct Scope<'scope, 'env: 'scope> {
    communicator: &'env Communicator,
    /// The operations whose results have not been taken. A [`Scoped`] has only a key into them.
    pending: &'scope RefCell<PendingOperations>,
    invariant: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

/// A request of a [`Scope`], which borrows `B`. Whether it is waited for, dropped or forgotten,
/// the scope waits for the operation.
#[doc(alias = "ScopedRequest")]
pub struct Scoped<'scope, B> {
    communicator: &'scope Communicator,
    pending: &'scope RefCell<PendingOperations>,
    /// The result if the operation succeeded immediately, and otherwise its key in `pending`.
    state: Result<OpResult, usize>,
    buffer: MaybeDangling<B>,
}

impl Communicator {
    /// Runs `body`, which may start operations on borrowed buffers, and then waits for all of them.
    ///
    /// # Errors
    /// The error of `body`, or else the first error that no [`Scoped::wait`] has returned. After an
    /// error or a panic, the operations that have not matched are cancelled.
    ///
    /// # Examples
    /// ```
    /// farside::local(2, |world| {
    ///     let peer = 1 - world.rank();
    ///     let (data, mut buffer) = ([world.rank(); 4], [0; 4]);
    ///     world.scope(|scope| {
    ///         scope.irecv(&mut buffer, peer, 0)?;
    ///         scope.isend(&data, peer, 0)?;
    ///         Ok(())
    ///     })?;
    ///     assert_eq!(buffer, [peer; 4]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[inline]
    pub fn scope<'env, R>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        let guard = ScopeGuard { communicator: self, pending: RefCell::default() };
        let pending = &guard.pending;
        let value = body(&Scope { communicator: self, pending, invariant: PhantomData })?;
        guard.wait_for_all()?;
        Ok(value)
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Starts to send `data`.
    ///
    /// # Errors
    /// As for [`Communicator::send`].
    #[doc(alias = "MPI_Isend")]
    #[inline(always)]
    pub fn isend<T: Pod>(
        &self,
        data: &'scope [T],
        to: usize,
        tag: u32,
    ) -> Result<Scoped<'scope, &'scope [T]>> {
        self.start_send(data, None, to, tag, SendMode::Nonblocking)
    }

    /// Starts to send `data` in synchronous mode: it completes only after a receive has matched it.
    ///
    /// # Errors
    /// As for [`Communicator::send`].
    #[doc(alias = "MPI_Issend")]
    pub fn issend<T: Pod>(
        &self,
        data: &'scope [T],
        to: usize,
        tag: u32,
    ) -> Result<Scoped<'scope, &'scope [T]>> {
        self.start_send(data, None, to, tag, SendMode::Synchronous)
    }

    /// Starts to send the part of `data` that `layout` selects.
    ///
    /// # Errors
    /// As for [`Communicator::send_segments`].
    pub fn isend_segments<T: Pod>(
        &self,
        data: &'scope [T],
        layout: &Layout,
        to: usize,
        tag: u32,
    ) -> Result<Scoped<'scope, &'scope [T]>> {
        self.start_send(data, Some(layout), to, tag, SendMode::Nonblocking)
    }

    /// Starts to receive into `buffer`.
    ///
    /// # Errors
    /// As for [`Communicator::recv`].
    #[doc(alias = "MPI_Irecv")]
    #[inline(always)]
    pub fn irecv<T: Pod>(
        &self,
        buffer: &'scope mut [T],
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Scoped<'scope, &'scope mut [T]>> {
        self.start_recv(buffer, None, from.into(), tag.into())
    }

    /// Starts to receive into the part of `buffer` that `layout` selects.
    ///
    /// # Errors
    /// As for [`Communicator::recv_segments`].
    pub fn irecv_segments<T: Pod>(
        &self,
        buffer: &'scope mut [T],
        layout: &Layout,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Scoped<'scope, &'scope mut [T]>> {
        self.start_recv(buffer, Some(layout), from.into(), tag.into())
    }

    #[inline]
    pub(super) fn communicator(&self) -> &Communicator {
        self.communicator
    }

    /// The operation fails unless its length is a multiple of `element_size`.
    #[inline(always)]
    pub(super) fn register_operation<B>(
        &self,
        mut started: StartResult,
        buffer: MaybeDangling<B>,
        element_size: usize,
    ) -> Scoped<'scope, B> {
        if let StartState::Completed(op_result) = started.state()
            && let Err(error) = Status::from(op_result).check_elements(element_size)
        {
            started = self
                .communicator
                .engine_ref()
                .with_locked(|state| state.engine.start_failed(error));
        }
        let state = match started.state() {
            StartState::Completed(op_result) => Ok(op_result),
            StartState::Pending(id) => {
                Err(self.pending.borrow_mut().insert(Entry { id, element_size }))
            }
        };
        Scoped { communicator: self.communicator, pending: self.pending, state, buffer }
    }
}

impl EngineRef {
    /// Registers with `scope` the operation that `start` starts on this engine. The scope waits for
    /// it before the borrows in `buffer` end.
    ///
    /// # Errors
    /// `InvalidInput` if `scope` belongs to another engine, or the error of `start`.
    #[inline]
    pub fn start_in_scope<'scope, B: 'scope>(
        &self,
        scope: &Scope<'scope, '_>,
        buffer: B,
        start: impl FnOnce(&mut B) -> Result<StartResult>,
    ) -> Result<Scoped<'scope, B>> {
        if !Arc::ptr_eq(self.rank_context(), scope.communicator.engine_ref().rank_context()) {
            return Err(Error::invalid_input(
                "the scope and the window belong to different worlds",
            ));
        }
        let mut borrowed = MaybeDangling::new(buffer);
        Ok(scope.register_operation(start(borrowed.get_mut())?, borrowed, 1))
    }
}

impl<B> Scoped<'_, B> {
    /// Makes progress without blocking, and returns whether the operation has completed.
    #[doc(alias = "MPI_Test")]
    pub fn test(&self) -> bool {
        super::test_all(std::slice::from_ref(self))
    }

    /// Tries to cancel the operation, as [`Request::cancel`](super::Request::cancel) does.
    #[doc(alias = "MPI_Cancel")]
    pub fn cancel(&self) -> Cancellation {
        super::cancel::cancel_operation(self.get_pending_operation())
    }

    /// Returns a handle that cancels this operation, for example from another thread.
    pub fn canceller(&self) -> Canceller {
        Canceller::new(self.get_pending_operation())
    }

    #[inline]
    fn get_pending_operation(&self) -> Option<(&EngineRef, OpId)> {
        let entry = self.pending.borrow().entries[self.state.err()?]?;
        Some((self.communicator.engine_ref(), entry.id))
    }

    /// Blocks until the operation has completed, and returns the borrowed buffer and the status.
    ///
    /// # Errors
    /// Those of the method that started the operation.
    #[doc(alias = "MPI_Wait")]
    #[inline]
    pub fn wait(self) -> Result<(B, Status)> {
        let status = self.state.map(Status::from).or_else(|key| {
            let entry = self.pending.borrow_mut().remove(key);
            entry.check_result(self.communicator.engine_ref().wait_for(entry.id))
        })?;
        Ok((self.buffer.into_inner(), status))
    }
}

impl<B> Pending for Scoped<'_, B> {}

impl<B> GetOperation for Scoped<'_, B> {
    fn get_operation(&self) -> Option<OpRef<'_>> {
        Some(OpRef(self.get_pending_operation()))
    }
}

/// When it is dropped, it cancels the operations that are still pending and waits for them.
struct ScopeGuard<'a> {
    communicator: &'a Communicator,
    pending: RefCell<PendingOperations>,
}

impl ScopeGuard<'_> {
    /// Stops at the first error.
    fn wait_for_all(&self) -> Result<()> {
        let (engine_ref, mut pending) = (self.communicator.engine_ref(), self.pending.borrow_mut());
        let mut entries = pending.entries.iter_mut().filter_map(Option::take);
        while let Some(first) = entries.next() {
            first.check_result(engine_ref.wait_for(first.id))?;
            // Operations tend to complete in batches, so one lock acquisition takes many results.
            let incomplete = engine_ref.with_locked(|state| {
                for entry in &mut entries {
                    let Some(result) = state.engine.take_result(entry.id) else {
                        return Ok(Some(entry));
                    };
                    entry.check_result(result)?;
                }
                Ok::<_, Error>(None)
            })?;
            incomplete
                .map(|entry| entry.check_result(engine_ref.block_on(entry.id)))
                .transpose()?;
        }
        pending.entries.clear();
        Ok(())
    }
}

impl Drop for ScopeGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        let (engine_ref, entries) =
            (self.communicator.engine_ref(), &self.pending.get_mut().entries);
        for entry in entries.iter().flatten() {
            engine_ref.with_locked(|state| state.engine.cancel(entry.id));
        }
        entries.iter().flatten().for_each(|entry| drop(engine_ref.wait_for(entry.id)));
    }
}

#[derive(Clone, Copy)]
struct Entry {
    id: OpId,
    /// The operation's length must be a multiple of it.
    element_size: usize,
}

impl Entry {
    #[inline]
    fn check_result(self, result: Result<OpResult>) -> Result<Status> {
        Status::from_result(result)?.check_elements(self.element_size)
    }
}

/// A scope's pending operations, by key.
#[derive(Default)]
struct PendingOperations {
    entries: Vec<Option<Entry>>,
    /// The keys of the entries that are `None`.
    free_keys: Vec<usize>,
}

impl PendingOperations {
    #[inline(always)]
    fn insert(&mut self, entry: Entry) -> usize {
        if let Some(key) = self.free_keys.pop() {
            self.entries[key] = Some(entry);
            return key;
        }
        if self.entries.len() == self.entries.capacity() {
            self.entries.reserve(INITIAL_CAPACITY);
        }
        self.entries.push(Some(entry));
        self.entries.len() - 1
    }

    fn remove(&mut self, key: usize) -> Entry {
        self.free_keys.push(key);
        self.entries[key].take().expect("a `Scoped` is waited for only once")
    }
}
