//! The signals that a launcher passes on to its job.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use rustix::process::{Pid, Signal, kill_process_group};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;
use signal_hook::{SigId, low_level};

const TERMINATING_SIGNALS: [Signal; 4] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM];
const OTHER_SIGNALS: [Signal; 4] = [Signal::USR1, Signal::USR2, Signal::TSTP, Signal::CONT];

/// A launcher that has not handled a terminating signal for this long is blocked on its output.
const BLOCKED_TIMEOUT_MS: u64 = 100;
const NEVER: u64 = u64::MAX;

/// The signal handlers themselves forward each signal, since the launcher may be blocked on output.
pub(super) struct Signals {
    caught: Vec<Signal>,
    delivery: SignalDelivery<UnixStream, SignalOnly>,
    /// The arrival time of the oldest terminating signal that the launcher has not handled.
    pending_since_ms: Arc<AtomicU64>,
    actions: Vec<SigId>,
}

impl Signals {
    /// Does not forward signals yet: a rank that is being forked must not inherit the forwarding.
    pub(super) fn install_handlers() -> io::Result<Self> {
        // A signal that is ignored, as under `nohup`, stays ignored here and in the ranks.
        let caught: Vec<_> = TERMINATING_SIGNALS
            .into_iter()
            .chain(OTHER_SIGNALS)
            .filter(|&signal| !is_ignored(signal))
            .collect();
        let (read, write) = UnixStream::pair()?;
        let numbers = caught.iter().chain([&Signal::CHILD]).map(|signal| signal.as_raw());
        let delivery = SignalDelivery::with_pipe(read, write, SignalOnly, numbers)?;
        Ok(Self { caught, delivery, pending_since_ms: Arc::new(NEVER.into()), actions: Vec::new() })
    }

    /// `group` must stay valid until this is dropped.
    pub(super) fn forward_to(&mut self, group: Pid) -> io::Result<()> {
        let start = Instant::now();
        for &signal in &self.caught {
            let pending_since_ms = Arc::clone(&self.pending_since_ms);
            let forward = move || {
                let _ = kill_process_group(group, signal);
                let now = start.elapsed().as_millis() as u64;
                if TERMINATING_SIGNALS.contains(&signal)
                    && now.saturating_sub(pending_since_ms.fetch_min(now, SeqCst))
                        > BLOCKED_TIMEOUT_MS
                {
                    let _ = low_level::emulate_default_handler(signal.as_raw());
                }
            };
            // SAFETY: the action uses only an atomic and calls that are safe in a handler.
            self.actions.push(unsafe { low_level::register(signal.as_raw(), forward) }?);
        }
        Ok(())
    }

    /// The signals that have arrived since the last call, including `CHILD`.
    pub(super) fn take_pending(&mut self) -> Vec<Signal> {
        self.pending_since_ms.store(NEVER, SeqCst);
        self.delivery.pending().filter_map(Signal::from_named_raw).collect()
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.delivery.get_read().as_fd()
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        self.actions.retain(|&action| !low_level::unregister(action));
    }
}

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: this only reads the disposition, into a value for which zeros are valid.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal.as_raw(), std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
