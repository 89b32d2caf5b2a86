/// The limit on the total capacity of the pooled buffers.
const MAX_POOLED_BYTES: usize = 1 << 20;

/// Recycles the heap buffers of unexpected messages. Without it the allocator would return a
/// burst's memory to the kernel, and the next burst would take page faults again.
#[derive(Default)]
pub(crate) struct BufferPool {
    /// Indexed by size class.
    free_lists: Vec<Vec<Vec<u8>>>,
    pooled_bytes: usize,
}

/// Returns the index and the capacity of the size class for `len` bytes. The capacity exceeds `len`
/// by at most an eighth or 32 bytes, or a message would use more memory than its credit covers.
#[inline]
fn get_size_class(len: usize) -> (usize, usize) {
    let last = len.saturating_sub(1);
    let shift = (last | 256).ilog2() as usize - 3;
    let unit_count = (last >> shift) + 1;
    (8 * (shift - 5) + unit_count, unit_count << shift)
}

impl BufferPool {
    /// Returns an empty buffer with capacity for `len` bytes.
    #[inline(always)]
    pub(crate) fn allocate(&mut self, len: usize) -> Vec<u8> {
        let (class, capacity) = get_size_class(len);
        let Some(mut buffer) = self.free_lists.get_mut(class).and_then(Vec::pop) else {
            return self.allocate_new(len);
        };
        self.pooled_bytes -= capacity;
        buffer.clear();
        buffer
    }

    /// Frees buffers of other classes until the new one will fit the pool.
    #[cold]
    fn allocate_new(&mut self, len: usize) -> Vec<u8> {
        let (class, capacity) = get_size_class(len);
        if capacity > MAX_POOLED_BYTES {
            return Vec::with_capacity(len);
        }
        self.free_lists.resize_with(self.free_lists.len().max(class + 1), Vec::new);
        while self.pooled_bytes + capacity > MAX_POOLED_BYTES
            && let Some(evicted) = self.free_lists.iter_mut().rev().find_map(Vec::pop)
        {
            self.pooled_bytes -= evicted.capacity();
        }
        Vec::with_capacity(capacity)
    }

    #[inline]
    pub(crate) fn recycle(&mut self, buffer: Vec<u8>) {
        let (class, capacity) = get_size_class(buffer.capacity());
        if capacity == buffer.capacity()
            && self.pooled_bytes + capacity <= MAX_POOLED_BYTES
            && let Some(free_list) = self.free_lists.get_mut(class)
        {
            self.pooled_bytes += capacity;
            free_list.push(buffer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_size_class_has_one_capacity_and_bounded_waste() {
        let mut previous = get_size_class(1);
        for len in 1..100_000 {
            let (class, capacity) = get_size_class(len);
            assert!((len..=len + (len / 8).max(32)).contains(&capacity), "length {len}");
            assert_eq!(class == previous.0, capacity == previous.1, "length {len}");
            assert!(class >= previous.0 && get_size_class(capacity) == (class, capacity));
            previous = (class, capacity);
        }
    }

    #[test]
    fn buffers_of_alternating_lengths_are_reused() {
        let mut pool = BufferPool::default();
        let allocate_and_recycle = |len| {
            let mut buffer = pool.allocate(len);
            assert!(buffer.is_empty() && buffer.capacity() >= len);
            buffer.resize(len, 2);
            pool.recycle(buffer);
            pool.pooled_bytes
        };
        assert_eq!([50, 2000, 60, 2040].map(allocate_and_recycle), [64, 2112, 2112, 2112]);
    }

    #[test]
    fn pool_is_bounded_and_evicts_for_a_new_size_class() {
        let (mut pool, len) = (BufferPool::default(), MAX_POOLED_BYTES / 4);
        let buffers = [(); 9].map(|()| pool.allocate(len));
        buffers.into_iter().for_each(|buffer| pool.recycle(buffer));
        assert_eq!(pool.pooled_bytes, MAX_POOLED_BYTES);
        let buffer = pool.allocate(64);
        pool.recycle(buffer);
        assert_eq!(pool.pooled_bytes, 3 * len + 64);
    }
}
