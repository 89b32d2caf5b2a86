//! Library memory: allocations that local peers can map.

#[expect(unsafe_code, reason = "it zeroes and purges blocks")]
mod arena;
mod available;
mod block;
#[expect(unsafe_code, reason = "it dereferences shared memory")]
mod buffer;
mod free_list;
mod free_notifier;
#[expect(unsafe_code, reason = "it purges free pages")]
mod heap;
#[expect(unsafe_code, reason = "it views shared memory as atomics")]
mod holders;
mod imported;
mod limits;
#[expect(unsafe_code, reason = "it calls `mmap` and `madvise`")]
mod mapping;
#[expect(unsafe_code, reason = "it zeroes and purges pages")]
mod owned;
mod ranges;
mod remote_key;
#[expect(unsafe_code, reason = "it calls `madvise`, `mbind` and `fcntl`")]
mod segment;
#[expect(unsafe_code, reason = "it is an allocator")]
pub mod shared_heap;
#[expect(unsafe_code, reason = "it replaces mappings after `fork`")]
pub(crate) mod snapshot;
#[cfg(test)]
#[expect(unsafe_code, reason = "it tests unsafe functions")]
mod tests;

pub use arena::Arena;
pub use block::BufferDescriptor;
pub use buffer::Buffer;
pub use free_notifier::FreeNotifier;
pub(crate) use limits::check_address_space_limit;
pub use mapping::Mapping;
pub use owned::MAX_SEGMENTS;
pub use remote_key::RemoteKey;
pub use segment::Segment;
