//! The last request to a launcher that ends the job if a rank exits without finalizing.
//!
//! Hydra and Slurm ignore the exit status of a rank that has finalized. So the request is deferred
//! until the process exits, and is omitted if it fails.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::bootstrap::environment::is_keep_going;
use crate::exit::{ExitHandler, ExitRegistration, lock_with_timeout, override_exit_status};

/// How a rank's connection to its launcher ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Disconnection {
    Finalize,
    /// The launcher should end the job.
    Failure,
}

type Disconnect = Box<dyn FnMut(Disconnection) + Send>;

/// Sends the finalize request at process exit. Dropping it records that the rank has finalized.
/// A process has one launcher, and so one guard.
pub(crate) struct FinalizeGuard(Arc<State>);

struct State {
    /// The flag is set by the first call. The closure is never freed, since `exit` may have been
    /// called from a signal handler that interrupted `malloc`.
    disconnect: Mutex<(bool, Disconnect)>,
    has_finalized: AtomicBool,
    is_keep_going: bool,
}

impl FinalizeGuard {
    /// `disconnect` is called at most once.
    pub(crate) fn new(disconnect: impl FnMut(Disconnection) + Send + 'static) -> Self {
        let state = Arc::new(State::new(Box::new(disconnect), is_keep_going()));
        std::mem::forget(ExitRegistration::new(Arc::clone(&state) as _));
        Self(state)
    }

    /// Finalizes now, whatever the exit status will be.
    pub(crate) fn finalize(&self) {
        self.0.disconnect_once(Some(Disconnection::Finalize));
    }

    /// Suppresses the finalize request, because an abort must not look like an orderly exit.
    pub(crate) fn disarm(&self) {
        self.0.disconnect_once(None);
    }
}

impl Drop for FinalizeGuard {
    fn drop(&mut self) {
        self.0.has_finalized.store(true, Relaxed);
    }
}

impl State {
    fn new(disconnect: Disconnect, is_keep_going: bool) -> Self {
        Self {
            disconnect: Mutex::new((false, disconnect)),
            has_finalized: false.into(),
            is_keep_going,
        }
    }

    /// Returns whether this is the first call.
    fn disconnect_once(&self, disconnection: Option<Disconnection>) -> bool {
        let mut guard = lock_with_timeout(&self.disconnect);
        let Some((is_done @ false, disconnect)) = guard.as_deref_mut() else { return false };
        *is_done = true;
        disconnection.into_iter().for_each(disconnect);
        true
    }

    /// Returns whether this call has reported a failure.
    fn disconnect_at_exit(&self, status: u8) -> bool {
        let job_continues = status == 0 && self.has_finalized.load(Relaxed) || self.is_keep_going;
        let disconnection =
            if job_continues { Disconnection::Finalize } else { Disconnection::Failure };
        self.disconnect_once(Some(disconnection)) && !job_continues
    }
}

impl ExitHandler for State {
    fn complete_exit(&self, status: u8) {
        // Hydra and Slurm would kill the other ranks, but could report status 0 for the job.
        if self.disconnect_at_exit(status) && status == 0 {
            override_exit_status();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::Disconnection::{Failure, Finalize};
    use super::*;

    #[test]
    fn exit_finalizes_once_and_only_after_success_or_with_keep_going() {
        for (status, has_finalized, is_keep_going, expected) in [
            (0, true, false, Finalize),
            (0, false, false, Failure),
            (3, true, false, Failure),
            (3, false, true, Finalize),
        ] {
            let (sender, calls) = channel();
            let state = State::new(
                Box::new(move |disconnection| sender.send(disconnection).unwrap()),
                is_keep_going,
            );
            state.has_finalized.store(has_finalized, Relaxed);
            assert_eq!(state.disconnect_at_exit(status), expected == Failure);
            assert!(!state.disconnect_at_exit(status));
            assert_eq!(calls.try_iter().collect::<Vec<_>>(), [expected]);
        }
    }
}
