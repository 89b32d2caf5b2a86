//! Finalizing a rank whose process exits while its world is alive.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use farside_launch::ExitHandler;
use farside_message::ExitReason;

use super::{Phase, SupervisorState};

/// How long an exit waits without progress for peers, which may be stopped.
const PEER_TIMEOUT: Duration = Duration::from_secs(5);
/// How long an exit waits without progress for the file system that holds the trace.
const TRACE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the program's other threads stay blocked afterwards. The process normally exits
/// sooner, but a later destructor that calls the library must not hang.
const LOCK_HOLD_PERIOD: Duration = Duration::from_secs(2);
/// After this long without a heartbeat of the supervisor thread, the exit proceeds without it.
const SUPERVISOR_TIMEOUT: Duration = Duration::from_secs(3);

/// What it means if the process exits while the world is alive.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum ExitPolicy {
    /// With status 0 the rank has finalized, and otherwise it has failed.
    #[default]
    UseStatus,
    /// The rank has failed, whatever the status.
    RequireFinalize,
    /// No exit handler is registered: all ranks are threads of this process.
    Ignore,
}

impl ExitHandler for SupervisorState {
    fn start_exit(&self, status: u8) {
        self.request_phase(Phase::Exiting(status));
    }

    fn complete_exit(&self, _: u8) {
        let is_finalizing = || matches!(self.phase.load(), Phase::Finalizing | Phase::Exiting(_));
        self.wait_for_supervisor(SUPERVISOR_TIMEOUT, || !is_finalizing());
        if let Some(status) = self.phase.load().abort_status() {
            self.wait_for_abort(status);
        }
    }
}

impl SupervisorState {
    pub(super) fn finalize_at_exit(&self, status: u8) {
        let is_success = status == 0 && self.exit_policy != ExitPolicy::RequireFinalize;
        let warn = |message: String| self.print_lines((self.size > 1).then_some(message));
        let release_exiting_thread = || {
            if is_success {
                self.with_bootstrap(|bootstrap| bootstrap.finalize());
            }
            self.phase.set_finalized();
        };
        if status == 0 && !is_success {
            warn("exited without calling MPI_Finalize or World::finalize, and has failed".into());
        }
        if self.is_engine_interrupted.load(SeqCst) {
            warn("exited in a signal handler that interrupted a call; messages that it had not yet transmitted are lost".into());
            return release_exiting_thread();
        }
        self.monitor.lock_for_exit(|mut engine| {
            self.with_bootstrap(|bootstrap| bootstrap.announce_finalize(&engine.get_failed_ranks()));
            let reason = if is_success { ExitReason::Success } else { ExitReason::Exited(status) };
            if !engine.finalize(reason, PEER_TIMEOUT, || self.send_heartbeat()) {
                warn(format!(
                    "exited after {PEER_TIMEOUT:?} without a response from a peer, which may lose its last messages; finalize first to wait without a timeout"
                ));
            }
            self.print_lines(engine.take_loss_warnings());
            let trace_result = engine.stop_trace(reason, TRACE_TIMEOUT, || self.send_heartbeat());
            self.print_summary(trace_result, || engine.collect_traffic());
            release_exiting_thread();
            thread::sleep(LOCK_HOLD_PERIOD);
        });
    }
}
