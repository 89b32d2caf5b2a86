//! The server's ring buffer. It is split into owned fragments, so many gets can fill it
//! concurrently.

use std::collections::VecDeque;

use farside::Buffer;

pub struct Ring {
    /// The free words in allocation order: two fragments if they wrap around the end.
    free: VecDeque<Buffer<u64>>,
}

impl Ring {
    pub fn new(buffer: Buffer<u64>) -> Self {
        Self { free: VecDeque::from([buffer]) }
    }

    pub fn free_len(&self) -> usize {
        self.free.iter().map(|fragment| fragment.len()).sum()
    }

    /// Returns the next `len` free words, or fewer if the buffer ends first. Panics if none is
    /// free.
    pub fn allocate(&mut self, len: usize) -> Buffer<u64> {
        match self.free.front_mut() {
            Some(first) if first.len() > len => first.split_to(len),
            _ => self.free.pop_front().expect("allocate needs a free word"),
        }
    }

    /// Frees `fragment`, which must be the oldest allocated one.
    pub fn release(&mut self, fragment: Buffer<u64>) {
        match self.free.back_mut() {
            Some(last) if last.as_ptr_range().end == fragment.as_ptr() => {
                last.join(fragment).expect("the fragments are adjacent");
            }
            _ => self.free.push_back(fragment),
        }
    }
}
