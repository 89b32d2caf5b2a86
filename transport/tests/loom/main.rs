//! loom explores the interleavings of the shared-memory protocols, which are compiled here from
//! their own source with loom's primitives.

#[path = "../../src/shm/ring.rs"]
#[expect(dead_code, reason = "the models use only the protocol")]
mod ring;
#[path = "../../src/shm/wakeup.rs"]
#[expect(dead_code, reason = "the models use only the protocol")]
mod wakeup;

#[path = "../../src/shm/store_mode.rs"]
mod store_mode;

mod frames;
mod wakeup_protocol;

use std::ptr::NonNull;

use farside_core::{DestinationBuffer, SourceBuffer, Span};
use farside_transport::PackFn;
use ring::{Reader, RingMemory, SLOT_BODY_LEN, SharedTail, Slot, Writer};

mod sync {
    pub(crate) use loom::cell::UnsafeCell;
    pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU64, Ordering};

    pub(crate) use crate::AsymmetricFence;
}

/// `membarrier` guarantees that a light and a heavy fence together act as two full fences.
#[derive(Clone, Copy)]
struct AsymmetricFence;

impl AsymmetricFence {
    fn light(self) {
        loom::sync::atomic::fence(sync::Ordering::SeqCst);
    }

    fn heavy(self) {
        self.light();
    }
}

/// The memory of a ring of four slots.
struct TestRing {
    tail: SharedTail,
    slots: [Slot; 4],
    data: Vec<u8>,
}

impl TestRing {
    fn new(data_len: usize) -> Box<Self> {
        let slot = |_| Slot {
            header: sync::AtomicU64::new(0),
            body: sync::UnsafeCell::new([0; SLOT_BODY_LEN]),
        };
        Box::new(Self {
            tail: SharedTail::default(),
            slots: std::array::from_fn(slot),
            data: vec![0; data_len],
        })
    }

    /// # Safety
    /// Call it only once, and drop the writer and the reader before `self`.
    unsafe fn split(&mut self) -> (Writer, Reader) {
        let memory = RingMemory {
            tail: NonNull::from(&self.tail),
            slots: NonNull::from(&self.slots[..]),
            data: Span::of_mut(&mut self.data),
        };
        // SAFETY: the ring is zeroed, has no other ends, and outlives these two.
        unsafe { (Writer::new(memory), Reader::new(memory)) }
    }
}

/// Checks `scenario` in every interleaving with up to three preemptions.
fn check_model(scenario: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(scenario);
}

fn push_frame(writer: &mut Writer, header: u8, payload: &[u8]) -> bool {
    writer.push(&[header], payload.into())
}
