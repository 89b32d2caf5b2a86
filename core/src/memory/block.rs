//! A reference to an allocation, and its wire representation.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use bytemuck::{Pod, Zeroable};

use super::{Arena, Segment};
use crate::Span;

/// One of an arena's references to an allocation, which may be another rank's.
pub(super) struct Block {
    pub(super) segment: Arc<Segment>,
    pub(super) span: Span,
    arena: Arc<Arena>,
    /// Whether the allocation's holder set is known to be initialized.
    is_exported: AtomicBool,
}

/// Identifies a [`Buffer`](super::Buffer) to a local peer that takes ownership of it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BufferDescriptor {
    pub(super) segment_id: u64,
    /// The block's offset in the segment and its length, and the buffer's offset in the block.
    pub(super) block_offset: usize,
    pub(super) block_len: usize,
    pub(super) offset: usize,
}

impl Block {
    /// Takes over a reference to `span` that the heap of `arena` has counted.
    pub(super) fn new(
        arena: &Arc<Arena>,
        segment: Arc<Segment>,
        span: Span,
        is_exported: bool,
    ) -> Self {
        Self { segment, span, arena: Arc::clone(arena), is_exported: is_exported.into() }
    }

    /// Lets other ranks become holders, and describes the buffer that begins at `offset`.
    pub(super) fn export(&self, offset: usize) -> BufferDescriptor {
        let Self { segment, span, arena, is_exported } = self;
        if !is_exported.load(Acquire) {
            arena.lock_heap().export(segment, *span);
            is_exported.store(true, Release);
        }
        let block = segment.get_offset(*span);
        BufferDescriptor {
            segment_id: segment.id(),
            block_offset: block,
            block_len: span.len(),
            offset,
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.arena.release_block(&self.segment, self.span);
    }
}
