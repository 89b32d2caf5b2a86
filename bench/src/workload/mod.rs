//! The workloads, on Farside's safe public API. Each writes a marker into the data that it
//! transfers, and fails if the marker does not arrive. A function's name is the workload's name.

mod memory;
mod messages;
mod validation;
mod windows;

use std::fmt;

use farside::{Buffer, Result};
use serde::{Deserialize, Serialize};

use crate::MAX_BYTES;
use crate::harness::{Run, Timing};

/// The kind of memory of buffers and regions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Memory {
    /// From `World::alloc`.
    Library,
    /// A `Vec`.
    Heap,
}

impl fmt::Display for Memory {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(if *self == Self::Heap { "heap" } else { "library" })
    }
}

pub(crate) struct Workload {
    pub(crate) name: &'static str,
    /// Indexed by [`Memory`]; `None` if the workload does not support that kind.
    variants: [Option<WorkloadFn>; 2],
    /// Sizes must be multiples of this.
    pub(crate) element_size: usize,
    /// The largest size of a sweep without explicit sizes, and the largest supported size.
    pub(crate) default_max_bytes: usize,
    pub(crate) max_bytes: usize,
}

type WorkloadFn = fn(Run) -> Result<Timing>;

macro_rules! workloads {
    ($($module:ident::$name:ident $(<$memory:ident>)?, $element_size:expr, $default_max_bytes:expr, $max_bytes:expr;)*) => {
        pub(crate) const WORKLOADS: &[Workload] = &[$(Workload {
            name: stringify!($name),
            variants: workloads!($module::$name $($memory)?),
            element_size: $element_size,
            default_max_bytes: $default_max_bytes,
            max_bytes: $max_bytes,
        }),*];
    };
    ($module:ident::$name:ident M) => { [Some($module::$name::<Buffer<u8>>), Some($module::$name::<Vec<u8>>)] };
    ($module:ident::$name:ident) => { [Some($module::$name), None] };
}

const LARGE_BYTES: usize = 64 << 20;

workloads! {
    messages::pingpong<M>, 1, LARGE_BYTES, MAX_BYTES;
    messages::echo<M>, 8, LARGE_BYTES, MAX_BYTES;
    messages::handover, 8, LARGE_BYTES, MAX_BYTES;
    messages::stream<M>, 1, LARGE_BYTES, MAX_BYTES;
    messages::exchange<M>, 1, LARGE_BYTES, MAX_BYTES;
    messages::overlap<M>, 1, LARGE_BYTES, MAX_BYTES;
    messages::deep_match<M>, 8, 8, 8;
    messages::halo<M>, 1, LARGE_BYTES, MAX_BYTES;
    messages::alltoall<M>, 1, 1 << 20, MAX_BYTES;
    windows::put_flush<M>, 1, LARGE_BYTES, MAX_BYTES;
    windows::lock_put<M>, 1, LARGE_BYTES, MAX_BYTES;
    windows::rget<M>, 1, LARGE_BYTES, MAX_BYTES;
    windows::put_stream<M>, 1, LARGE_BYTES, MAX_BYTES;
    windows::get_stream<M>, 1, LARGE_BYTES, MAX_BYTES;
    windows::rget_regions<M>, 1, 64 << 10, 1 << 20;
    windows::fetch_add<M>, 8, 8, 8;
    windows::accumulate<M>, 8, LARGE_BYTES, MAX_BYTES;
    windows::attach_get<M>, 1, LARGE_BYTES, MAX_BYTES;
    windows::pull<M>, 8, 4 << 20, MAX_BYTES;
    windows::pull_busy<M>, 8, 4 << 20, MAX_BYTES;
    windows::create_window, 8, 8, 8;
}

impl Workload {
    pub(crate) fn supports_size(&self, bytes: usize) -> bool {
        (1..=self.max_bytes).contains(&bytes) && bytes.is_multiple_of(self.element_size)
    }

    pub(crate) fn supports_memory(&self, memory: Memory) -> bool {
        self.variants[memory as usize].is_some()
    }

    /// Collective.
    pub(crate) fn measure(&self, memory: Memory, run: Run) -> Result<Timing> {
        self.variants[memory as usize].expect("a sweep selects only supported memory")(run)
    }
}
