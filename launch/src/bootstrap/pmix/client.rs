use std::ffi::CString;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use farside_core::{AsymmetricFence, Error, ErrorKind, Result};

use super::library::{Library, PMIX_RANK_WILDCARD};
use crate::bootstrap::environment::{is_keep_going, is_slurm_pmix};
use crate::bootstrap::finalize_guard::{Disconnection, FinalizeGuard};
use crate::bootstrap::{Bootstrap, FailureSink, timeout_error};

pub(crate) struct PmixClient {
    library: Library,
    size: usize,
    app_number: Option<u32>,
    exchange_count: u32,
    /// Set if PMIx was finalized at the end of start-up.
    is_detached: bool,
    finalize_guard: Option<FinalizeGuard>,
}

impl PmixClient {
    pub(crate) fn connect() -> Result<Self> {
        static HAS_CONNECTED: AtomicBool = AtomicBool::new(false);
        if HAS_CONNECTED.swap(true, Ordering::Relaxed) {
            return Err(Error::new(ErrorKind::InvalidInput, "a rank can join its job only once"));
        }
        // Registration is fast only while the process has one thread, and `PMIx_Init` starts
        // another.
        AsymmetricFence::register();
        let library = Library::connect()?;
        let size = library.get_value(PMIX_RANK_WILDCARD, c"pmix.job.size")?.parse();
        let size = size.map_err(|cause| {
            Error::new(
                ErrorKind::Protocol,
                format_args!("PMIx returned an invalid job size: {cause}"),
            )
        })?;
        let app_number = library.get_value(library.rank(), c"pmix.appnum").ok();
        let app_number = app_number.and_then(|number| number.parse().ok());
        Ok(Self {
            library,
            size,
            app_number,
            exchange_count: 0,
            is_detached: false,
            finalize_guard: None,
        })
    }
}

impl Bootstrap for PmixClient {
    fn rank(&self) -> usize {
        self.library.rank() as usize
    }

    fn size(&self) -> usize {
        self.size
    }

    fn app_number(&self) -> Option<u32> {
        self.app_number
    }

    fn allows_further_exchanges(&self) -> bool {
        true
    }

    fn exchange(&mut self, address: &str, timeout: Duration) -> Result<Vec<String>> {
        self.exchange_count += 1;
        let key =
            CString::new(format!("farside.{}", self.exchange_count)).expect("the key has no NUL");
        self.library.put_and_commit(&key, address)?;
        let status =
            self.library.start_fence().recv_timeout(timeout).map_err(|_| timeout_error(timeout))?;
        self.library.check_status(status, "wait for the other ranks")?;
        (0..self.size as u32).map(|rank| self.library.get_value(rank, &key)).collect()
    }

    /// Finalize is armed only now. After a failed start-up it would signal success to the launcher,
    /// and the other ranks would keep waiting.
    fn started(&mut self, on_failure: FailureSink) -> Result<()> {
        let library = self.library;
        // Slurm's plugin cancels the step when a client's connection closes without
        // `PMIx_Finalize`, whatever `--kill-on-bad-exit` says. It reports no failures, so nothing
        // else is lost.
        if is_slurm_pmix() && is_keep_going() {
            self.is_detached = true;
            // SAFETY: start-up is over, and `abort` checks `is_detached`.
            unsafe { library.finalize() };
            return Ok(());
        }
        library.register_failure_callback(on_failure);
        // After a failure, the launcher ends the job when the connection closes.
        self.finalize_guard = Some(FinalizeGuard::new(move |disconnection| {
            if disconnection == Disconnection::Finalize {
                // SAFETY: the rank has finalized or is exiting, so no PMIx call follows.
                unsafe { library.finalize() }
            }
        }));
        Ok(())
    }

    fn finalize(&self) {
        self.finalize_guard.iter().for_each(FinalizeGuard::finalize);
    }

    fn abort(&self, code: u8) {
        self.finalize_guard.iter().for_each(FinalizeGuard::disarm);
        // Otherwise each rank exits by itself when it is notified of the abort.
        if !self.is_detached {
            self.library.abort(code);
        }
    }
}

impl Drop for PmixClient {
    /// Unlike Slurm, Open MPI ends the job for a non-zero status also after `PMIx_Finalize`.
    fn drop(&mut self) {
        if !is_slurm_pmix() {
            self.finalize();
        }
    }
}
