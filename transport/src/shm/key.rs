//! Decodes the keys that [`SharedMemory`](crate::SharedMemory) documents.

use farside_core::memory::MAX_SEGMENTS;

use crate::RemoteKey;

/// The segment that a key refers to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum SegmentRef {
    /// The segment with this index in the exporting rank's arena.
    Owned(usize),
    /// The segment with this id, which the exporting rank has imported.
    Imported(u64),
}

impl SegmentRef {
    /// Returns `None` for heap memory and for [`RemoteKey::NONE`].
    #[inline]
    pub(super) fn from_key(key: RemoteKey) -> Option<Self> {
        match key.key[0] as usize {
            0 => None,
            number @ ..=MAX_SEGMENTS => Some(Self::Owned(number - 1)),
            _ => (key != RemoteKey::NONE).then_some(Self::Imported(key.key[0])),
        }
    }
}

/// Returns the offset of the bytes that `key` refers to in their segment.
#[inline]
pub(super) fn get_segment_offset(key: RemoteKey) -> usize {
    key.address.wrapping_sub(key.key[1]) as usize
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Arena, Span};

    #[test]
    fn keys_of_the_arena_decode_to_segment_and_offset() {
        let arena = Arena::new(None);
        let buffer = arena.alloc::<u8>(100).unwrap();
        let key = arena.pack_remote_key(Span::of(&buffer)).offset(7);
        assert_eq!(SegmentRef::from_key(key), Some(SegmentRef::Owned(0)));
        let segment_address = arena.get_segment(0).span().address();
        assert_eq!(
            segment_address + get_segment_offset(key) as u64,
            Span::of(&buffer[7..]).address()
        );

        assert_eq!(SegmentRef::from_key(arena.pack_remote_key(Span::of(&[0u8]))), None);
        assert_eq!(SegmentRef::from_key(RemoteKey::NONE), None);
    }
}
