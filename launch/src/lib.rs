//! Process launch, and the bootstraps through which ranks exchange their addresses: PMI-1, PMIx,
//! TCP and threads.

#![deny(unsafe_code)]

mod bootstrap;
mod debugger;
#[expect(unsafe_code, reason = "it registers an exit handler")]
mod exit;
mod job;
#[expect(unsafe_code, reason = "it calls C's stdio")]
mod stdio;
#[cfg(feature = "hwloc")]
pub mod topology;

pub use bootstrap::environment::{TCP_BOOTSTRAP_VARIABLES, create_bootstrap, is_launched};
pub use bootstrap::pmi::{PmiClient, Server as PmiServer};
pub use bootstrap::{Bootstrap, FailureSink, Meeting, ThreadBootstrap};
pub use debugger::wait_for_debugger;
pub use exit::{ExitHandler, ExitRegistration, exit_after};
pub use job::{Binding, Job, JobStatus};
pub use stdio::{flush_c_streams, try_flush_c_stdout};
