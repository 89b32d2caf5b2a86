//! Polling many requests at a cost that depends only on the number of completions.

use super::request_set::{find_completed, poll_for_completions};
use super::{Communicator, Pending};
use crate::runtime::Attempt;

/// Reports which of a rank's operations have completed, for a layer that keeps its own index of
/// requests, as `MPI_Testany` needs. The `communicator` arguments must all belong to one world.
///
/// # Examples
/// ```
/// use farside::raw::CompletionReader;
///
/// farside::local(1, |world| {
///     let (mut reader, request) = (CompletionReader::default(), world.irecv(vec![0u8], 0, 0)?);
///     let id = CompletionReader::get_operation_id(&request).unwrap();
///     reader.read_ids(&world);
///     world.send(&[1u8], 0, 0)?;
///     assert!(reader.read_ids(&world).is_some_and(|ids| ids.contains(&id)));
///     Ok(())
/// })?;
/// # Ok::<(), farside::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct CompletionReader {
    position: u64,
    ids: Vec<u32>,
}

impl CompletionReader {
    /// Returns the id of the operation of `request`, or `None` if it needed none. Ids are below the
    /// peak number of operations, and are reused.
    #[inline]
    pub fn get_operation_id(request: &(impl Pending + ?Sized)) -> Option<u32> {
        Some(request.get_operation()?.0?.1.to_bits())
    }

    /// Returns the ids of the operations that have completed since the last call, or `None` if
    /// there were too many to list. It makes no progress.
    pub fn read_ids(&mut self, communicator: &Communicator) -> Option<&[u32]> {
        self.ids.clear();
        communicator.engine_ref().with_locked(|state| {
            let log = state.engine.operations.completion_log();
            let start = std::mem::replace(&mut self.position, log.position());
            log.iter_since(start).map(|ids| self.ids.extend(ids))
        })?;
        Some(&self.ids)
    }

    /// [`Communicator::progress`] for a caller that has other work, and so must not yield its CPU.
    pub fn progress_without_yield(&self, communicator: &Communicator) {
        communicator.engine_ref().with_locked(|state| state.progress_once());
    }

    /// Blocks until an operation has completed since the last [`read_ids`](Self::read_ids).
    /// Before the thread parks it calls `list_requests`, and then only those requests wake it.
    pub fn wait_for_completion<P: Pending>(
        &self,
        communicator: &Communicator,
        mut list_requests: impl FnMut() -> Vec<P>,
    ) {
        let engine_ref = communicator.engine_ref();
        engine_ref.wait_until(|parking_thread| {
            // A request that completes before it is listed has changed the position.
            let requests = parking_thread.map_or_else(Vec::new, |_| list_requests());
            let (has_progressed, position) = poll_for_completions(engine_ref);
            if position != self.position || find_completed(&requests, 0, parking_thread).is_some() {
                return Attempt::Ready(());
            }
            Attempt::Pending(has_progressed)
        });
    }
}
