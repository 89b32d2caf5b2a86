//! Scratch buffers that stay allocated between collectives.
//!
//! Freeing library memory ends its RDMA registration, so each collective would otherwise register
//! its scratch memory again.

use std::sync::{Arc, Mutex};

use farside_core::{Arena, Buffer};

const MAX_BUFFER_COUNT: usize = 4;
const MAX_TOTAL_LEN: usize = 8 << 20;

/// Oldest first. No thread waits for the lock, so a forked child cannot block on it.
#[derive(Default)]
pub(crate) struct ScratchPool(Mutex<Vec<Buffer<u8>>>);

impl ScratchPool {
    /// Returns at least `len` bytes of library memory, whose values are unspecified.
    pub(crate) fn take_buffer(&self, len: usize, arena: &Arc<Arena>) -> Option<Buffer<u8>> {
        let pooled = self.0.try_lock().ok().and_then(|mut buffers| {
            let fitting = buffers.iter().enumerate().filter(|(_, buffer)| buffer.len() >= len);
            let (index, _) = fitting.min_by_key(|(_, buffer)| buffer.len())?;
            Some(buffers.remove(index))
        });
        pooled.or_else(|| arena.alloc_unzeroed(len).ok())
    }

    /// Keeps `buffer` for `take_buffer`, in place of the oldest ones if necessary.
    pub(crate) fn return_buffer(&self, buffer: Buffer<u8>) {
        if buffer.len() <= MAX_TOTAL_LEN
            && let Ok(mut buffers) = self.0.try_lock()
        {
            buffers.push(buffer);
            while buffers.len() > MAX_BUFFER_COUNT
                || buffers.iter().map(|buffer| buffer.len()).sum::<usize>() > MAX_TOTAL_LEN
            {
                buffers.remove(0);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn smallest_fitting_buffer_is_reused_and_the_total_is_bounded() {
        let (pool, arena) = (ScratchPool::default(), Arena::new(None));
        let take_buffer = |mib: usize| pool.take_buffer(mib << 20, &arena).unwrap();
        for buffer in [4, 3, 2, 9].map(take_buffer) {
            pool.return_buffer(buffer);
        }
        assert_eq!([1, 1, 1].map(|mib| take_buffer(mib).len() >> 20), [2, 3, 1]);
    }
}
