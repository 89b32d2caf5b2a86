//! Defaults for libfabric's environment variables, which have no equivalent in its API.

use std::env;
use std::ffi::{CString, c_char};
use std::path::Path;
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, PoisonError};

use crate::rdma::MAX_PACKET_LEN;

/// From this version on, Linux copies pinned pages for a child, and the parent keeps its own.
const COPY_ON_FORK_VERSION: [u32; 2] = [5, 12];

/// A variable's name and value.
pub(super) type Variable = (&'static str, String);

/// The properties of the node and the process on which the defaults depend.
#[derive(Clone, Copy)]
pub(super) struct Platform {
    pub(super) has_slingshot: bool,
    pub(super) has_copy_on_fork: bool,
    /// EFA aborts, or fails to open, if it has both huge pages and rdma-core's fork support.
    pub(super) requests_huge_pages: bool,
}

impl Platform {
    pub(super) fn detect() -> Self {
        let system = rustix::system::uname();
        let release = system.release().to_string_lossy();
        let kernel = release.split(['.', '-']).map_while(|part| part.parse::<u32>().ok());
        let is_enabled = |value: String| {
            ["1", "on", "yes", "true"].iter().any(|word| value.eq_ignore_ascii_case(word))
        };
        Self {
            has_slingshot: Path::new("/sys/class/cxi").exists(),
            has_copy_on_fork: kernel.ge(COPY_ON_FORK_VERSION),
            requests_huge_pages: env::var("FI_EFA_USE_HUGE_PAGE").is_ok_and(is_enabled)
                || env::var_os("RDMAV_HUGEPAGES_SAFE").is_some(),
        }
    }

    /// The variables that libfabric reads when it is initialized, for a job of `rank_count` ranks.
    pub(super) fn list_library_defaults(self, rank_count: usize) -> Vec<Variable> {
        let mut defaults = vec![
            // ofi_rxm sizes a queue for this many peers, and fails if the device cannot hold it.
            ("FI_UNIVERSE_SIZE", rank_count.max(2)),
            // The eager limit of ofi_rxm.
            ("FI_OFI_RXM_BUFFER_SIZE", MAX_PACKET_LEN),
            // With it, ofi_rxm closes a peer's connection when its address is removed: a fence.
            ("FI_AV_REMOVE_CLEANUP", 1),
            // EFA has no wait object while it also polls its own shared memory.
            ("FI_EFA_ENABLE_SHM_TRANSFER", 0),
        ];
        // Otherwise EFA aborts in `fork`, unless rdma-core reports copy-on-fork.
        defaults.extend((!self.requests_huge_pages).then_some(("FI_EFA_FORK_SAFE", 1)));
        // libfabric's registration cache would hook `munmap`, and keep closed keys valid. cxi maps
        // every packet through that cache, so there only the keys are uncached. An optimized region
        // does not compare keys, so a late write could reach its successor. Match events would also
        // invalidate keys, but abort a target that does not poll for a few hundred accesses.
        defaults.extend_from_slice(if self.has_slingshot {
            &[("FI_CXI_PROV_KEY_CACHE", 0), ("FI_CXI_OPTIMIZED_MRS", 0)]
        } else {
            &[("FI_MR_CACHE_MAX_COUNT", 0)]
        });
        let defaults = defaults.into_iter().map(|(name, value)| (name, value.to_string()));
        defaults.chain(self.list_verbs_defaults()).collect()
    }

    /// The variables that rdma-core reads when a provider first lists its devices.
    pub(super) fn list_verbs_defaults(self) -> Vec<Variable> {
        let needs_fork_support = !self.has_copy_on_fork && !self.requests_huge_pages;
        Vec::from_iter(needs_fork_support.then(|| ("RDMAV_FORK_SAFE", "1".into())))
    }
}

/// Runs `body` with `defaults` in the environment, except those that the user has set. Calls must
/// not be nested.
///
/// `setenv` may free the list that another thread is reading. This swaps in a copy, and leaks it.
pub(super) fn with_default_variables<R>(defaults: &[Variable], body: impl FnOnce() -> R) -> R {
    unsafe extern "C" {
        static environ: AtomicPtr<*const c_char>;
    }
    /// Ranks may be threads, and one must not restore the copy of another.
    static LOCK: Mutex<()> = Mutex::new(());
    if defaults.is_empty() {
        return body();
    }
    let _guard = LOCK.lock().unwrap_or_else(PoisonError::into_inner);
    let unset = defaults.iter().filter(|(name, _)| env::var_os(name).is_none());
    let entries = unset.flat_map(|(name, value)| CString::new(format!("{name}={value}")));
    let mut copy: Vec<_> = entries.map(|entry| entry.into_raw().cast_const()).collect();
    // SAFETY: `environ` is null or null-terminated. Code that modifies it must already ensure that
    // no other thread reads it meanwhile.
    unsafe {
        let original = environ.load(SeqCst);
        let inherited =
            (0..).map_while(|index| (!original.is_null()).then(|| *original.add(index)));
        copy.extend(inherited.take_while(|entry| !entry.is_null()).chain([ptr::null()]));
        let copy = copy.leak().as_mut_ptr();
        environ.store(copy, SeqCst);
        let result = body();
        // If a provider has set variables of its own, it needs them to stay.
        let _ = environ.compare_exchange(copy, original, SeqCst, SeqCst);
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLATFORM: Platform =
        Platform { has_slingshot: false, has_copy_on_fork: true, requests_huge_pages: false };

    fn format_defaults(platform: Platform, pattern: &str) -> String {
        let defaults = platform.list_library_defaults(2).into_iter();
        let matching = defaults.filter(|(name, _)| name.contains(pattern));
        matching.map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn fork_support_is_requested_unless_huge_pages_are() {
        assert_eq!(format_defaults(PLATFORM, "FORK"), "FI_EFA_FORK_SAFE=1");
        let old_kernel = Platform { has_copy_on_fork: false, ..PLATFORM };
        assert_eq!(format_defaults(old_kernel, "FORK"), "FI_EFA_FORK_SAFE=1 RDMAV_FORK_SAFE=1");
        let huge_pages = Platform { requests_huge_pages: true, ..old_kernel };
        assert_eq!(format_defaults(huge_pages, "FORK"), "");
    }

    #[test]
    fn only_slingshot_keeps_the_registration_cache() {
        assert_eq!(format_defaults(PLATFORM, "CACHE"), "FI_MR_CACHE_MAX_COUNT=0");
        let slingshot = Platform { has_slingshot: true, ..PLATFORM };
        assert_eq!(format_defaults(slingshot, "CACHE"), "FI_CXI_PROV_KEY_CACHE=0");
    }
}
