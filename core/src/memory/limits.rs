use rustix::process::{Resource, getrlimit};

use crate::{Error, ErrorKind, Result};

const HEADROOM: u64 = 8 << 20;

/// Fails if `additional_len` more bytes would come within `HEADROOM` of `RLIMIT_AS`. A failed heap
/// allocation aborts the process, so large mappings must fail first.
pub(crate) fn check_address_space_limit(additional_len: u64) -> Result<()> {
    let Some(limit) = getrlimit(Resource::As).current else { return Ok(()) };
    let statistics = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    let page_count: u64 =
        statistics.split(' ').next().and_then(|field| field.parse().ok()).unwrap_or(0);
    if page_count * rustix::param::page_size() as u64 + HEADROOM
        <= limit.saturating_sub(additional_len)
    {
        return Ok(());
    }
    let message = format_args!(
        "cannot map {additional_len} more bytes: less than {} MiB of the {} MiB address space limit would remain; raise `ulimit -v`",
        HEADROOM >> 20,
        limit >> 20
    );
    Err(Error::new(ErrorKind::OutOfMemory, message))
}

/// The kernel's overcommit policy, as it applies to library memory.
pub(super) struct CommitPolicy {
    /// RAM plus swap.
    max_allocation_len: usize,
    is_strict: bool,
}

impl CommitPolicy {
    pub(super) fn query_system() -> Self {
        let system = rustix::system::sysinfo();
        let unit_count = system.totalram as usize + system.totalswap as usize;
        let mode = std::fs::read_to_string("/proc/sys/vm/overcommit_memory").unwrap_or_default();
        Self::new(unit_count * system.mem_unit as usize, mode.trim() == "2")
    }

    pub(super) fn new(max_allocation_len: usize, is_strict: bool) -> Self {
        Self { max_allocation_len, is_strict }
    }

    /// Whether a fault on an uncommitted page of a `memfd` can raise SIGBUS.
    pub(super) fn is_strict(&self) -> bool {
        self.is_strict
    }

    /// Applies the test that the default policy applies to `malloc`, but not to a `memfd`.
    pub(super) fn check_len(&self, len: usize) -> Result<()> {
        if len <= self.max_allocation_len {
            return Ok(());
        }
        let message = format_args!(
            "cannot allocate {len} bytes: the node has {} bytes of RAM and swap",
            self.max_allocation_len
        );
        Err(Error::new(ErrorKind::OutOfMemory, message))
    }
}
