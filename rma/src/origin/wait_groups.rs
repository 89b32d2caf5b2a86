//! Pending synchronization calls. Each is a wait group, whose members are the origins or
//! messages that it waits for.

use farside_core::{Error, Result};
use farside_message::service::{Engine, OpId};
use slab::Slab;

#[derive(Default)]
pub(crate) struct WaitGroups(Slab<WaitGroup>);

struct WaitGroup {
    /// The operation that the caller waits for.
    id: OpId,
    member_count: usize,
    /// The first error of any member.
    error: Option<Error>,
}

impl WaitGroups {
    /// Returns a new wait group's key and operation. The creator is its first member, so that it
    /// cannot complete while members are being added.
    pub(crate) fn create(&mut self, engine: &mut Engine) -> (usize, OpId) {
        let id = engine.start_internal(None);
        (self.0.insert(WaitGroup { id, member_count: 1, error: None }), id)
    }

    pub(crate) fn add_member(&mut self, key: usize) {
        self.0[key].member_count += 1;
    }

    #[inline]
    pub(super) fn has_failed(&self, key: usize) -> bool {
        self.0[key].error.is_some()
    }

    #[inline]
    pub(crate) fn record_error(&mut self, key: usize, error: Option<Error>) {
        if let Some(error) = error {
            std::hint::cold_path();
            self.0[key].error.get_or_insert(error);
        }
    }

    /// Completes the group's operation if this was its last member.
    #[inline]
    pub(crate) fn complete_member(&mut self, engine: &mut Engine, key: usize, result: Result<()>) {
        self.record_error(key, result.err());
        self.0[key].member_count -= 1;
        if self.0[key].member_count == 0 {
            let WaitGroup { id, error, .. } = self.0.remove(key);
            engine.complete(id, error.map_or(Ok(0), Err));
        }
    }
}
