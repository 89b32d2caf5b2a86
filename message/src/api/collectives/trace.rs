//! What recording and replaying a trace add to a collective call.

use farside_core::Result;

use crate::api::Communicator;
use crate::collective::Collective;
use crate::engine::service::State;
use crate::signature::CollectiveSignature;
use crate::trace::{CollectiveCall, ReplayMode};

impl Communicator {
    /// Runs a blocking `collective`. On the communicator of the whole job, it is traced as the call
    /// that `describe` returns, and not as its messages.
    #[inline(always)]
    pub(crate) fn trace_collective(
        &self,
        describe: impl FnOnce() -> CollectiveCall,
        collective: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let is_traced = self.engine_ref().is_traced() && self.context == 0;
        if is_traced {
            self.trace_collective_start();
        }
        let result = collective();
        if is_traced {
            self.trace_collective_completion(result.is_ok().then(describe));
        }
        result
    }

    #[cold]
    fn trace_collective_start(&self) {
        self.engine_ref().with_locked(|State { engine, .. }| {
            let number = engine.contexts.collectives_mut().get_next_number(self.sequence);
            engine.tracer.start_collective(number as u32);
            engine.apply_trace_backpressure();
        });
    }

    #[cold]
    fn trace_collective_completion(&self, call: Option<CollectiveCall>) {
        self.engine_ref().with_locked(|state| state.engine.tracer.complete_collective(call));
    }
}

impl ReplayMode {
    /// Sets the options of `collective`. `signature` is the caller's, before `adapt_signature`.
    #[inline(always)]
    pub(crate) fn configure_collective(
        self,
        collective: &mut Collective,
        signature: CollectiveSignature,
    ) {
        match self {
            Self::Uniform => {}
            Self::NoPayload => collective.omit_payloads(),
            Self::Mixed { .. } => {
                // `MPI_Alltoallv` sends no empty blocks, and a replaying rank cannot know whether a
                // live one calls that or `Communicator::alltoallv`.
                collective.skip_empty_blocks();
                if signature.accepts_shorter_messages() {
                    collective.accept_shorter_messages();
                }
            }
        }
    }
}
