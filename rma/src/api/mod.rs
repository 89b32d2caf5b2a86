//! The public types and methods.

mod access;
mod accumulate;
mod active_target;
mod atomics;
mod backpressure;
#[expect(unsafe_code, reason = "leaks a barrier that has not completed")]
mod barrier;
#[expect(
    unsafe_code,
    reason = "keeps the application's buffers valid until their operations complete"
)]
mod buffers;
mod control;
#[expect(unsafe_code, reason = "runs collectives to completion")]
mod create;
mod epoch;
mod exposure;
mod fence;
mod fixed;
mod local_lock;
mod lock;
mod noncontiguous;
mod notify;
mod put_get;
#[expect(unsafe_code, reason = "the API for memory that the caller manages")]
mod raw;
#[expect(unsafe_code, reason = "owns attached memory, which peers write concurrently")]
mod region;
#[expect(unsafe_code, reason = "accesses an allocation that all ranks map")]
mod shared;
mod window;

pub use access::Access;
pub use atomics::Fetched;
pub use epoch::Epoch;
pub use fence::Fence;
pub use fixed::FixedWindow;
pub use noncontiguous::Place;
pub use region::{Detached, RawMemory, Region};
pub use shared::SharedWindow;
pub use window::Window;
