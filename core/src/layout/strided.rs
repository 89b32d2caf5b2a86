use super::Run;

/// `count` elements of `len` packed bytes each, at a constant signed distance. Unlike a [`Run`],
/// it can describe decreasing offsets.
#[derive(Clone, Copy)]
pub(super) struct Strided {
    /// The offset of the first element in packed order, which is the highest if `stride < 0`.
    pub(super) offset: usize,
    pub(super) len: usize,
    pub(super) count: usize,
    /// Has no meaning if `count <= 1`.
    pub(super) stride: isize,
}

impl Strided {
    pub(super) const EMPTY: Self = Self { offset: 0, len: 0, count: 0, stride: 0 };

    #[inline]
    pub(super) fn single(offset: usize, len: usize) -> Self {
        Self { offset, len, count: 1, stride: 0 }
    }

    #[inline]
    pub(super) fn packed_len(self) -> usize {
        self.len * self.count
    }

    /// Wraps, because `index == count` may lie outside the address space.
    #[inline]
    pub(super) fn offset_of(self, index: usize) -> usize {
        self.offset.wrapping_add(index.wrapping_mul(self.stride.cast_unsigned()))
    }

    /// Returns the highest element offset, or `None` if an offset is negative or overflows.
    pub(super) fn get_max_offset(self) -> Option<usize> {
        let distance = self.count.checked_sub(1)?.checked_mul(self.stride.unsigned_abs())?;
        if self.stride < 0 {
            (distance <= self.offset).then_some(self.offset)
        } else {
            self.offset.checked_add(distance)
        }
    }

    /// Returns how many whole elements fit in `limit` packed bytes.
    #[inline]
    pub(super) fn count_within(self, limit: usize) -> usize {
        if self.packed_len() <= limit { self.count } else { limit / self.len }
    }

    /// Removes and returns the first `count` elements.
    #[inline]
    pub(super) fn take_head(&mut self, count: usize) -> Self {
        let head = Self { count, ..*self };
        (self.offset, self.count) = (self.offset_of(count), self.count - count);
        head
    }

    /// Appends an element at `offset` if that keeps the stride constant.
    pub(super) fn try_append(&mut self, offset: usize) -> bool {
        match offset.checked_signed_diff(self.offset_of(self.count - 1)) {
            Some(stride) if self.count == 1 || stride == self.stride => {
                (self.count, self.stride) = (self.count + 1, stride);
                true
            }
            _ => false,
        }
    }

    /// Returns contiguous blocks of `len <= self.len` bytes that start at the same byte: all of
    /// `self` if the lengths are equal, and otherwise as many as fit in its first block.
    #[inline]
    pub(super) fn split_blocks(self, len: usize) -> Self {
        if self.len == len {
            self
        } else {
            Self { len, count: self.len / len, stride: len.cast_signed(), ..self }
        }
    }

    /// Removes and returns the longest prefix that a [`Run`] can describe.
    #[inline]
    pub(super) fn take_run(&mut self) -> Run {
        match usize::try_from(self.stride) {
            Ok(stride) if self.count > 1 => {
                let Self { offset, len, count, .. } = self.take_head(self.count);
                Run { offset, len, count, stride }
            }
            _ => Run::single(self.take_head(1).offset, self.len),
        }
    }
}
