//! The threads around the engine: its lock, waiting, the progress thread and finalization.

#[expect(unsafe_code, reason = "it stores the guard of its own mutex")]
mod biased_lock;
#[expect(unsafe_code, reason = "it is a reference-counted cell that the engine lock protects")]
mod engine_ref;
mod finalize;
mod future;
mod monitor;
mod oversubscription;
mod pending_futures;
mod progress_thread;
mod scratch_pool;
mod task;
mod thread_state;
mod wait;
mod wait_hints;

pub use engine_ref::{EngineRef, OwnerProcess};
pub use finalize::{ExitingEngine, FinalizeDeferral};
pub use monitor::Monitor;
pub(crate) use progress_thread::ProgressThread;
pub(crate) use scratch_pool::ScratchPool;
pub(crate) use task::suspend_task;
pub use task::{ExecutionMode, run_blocking};
pub(crate) use wait::Attempt;
