//! Memory for errors that does not come from `malloc`, which a signal handler may have interrupted.

use std::cell::UnsafeCell;
use std::fmt::{self, Display, Write};
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use smallvec::SmallVec;

use crate::abi::{Exception, Int, MAX_ERROR_STRING, Status};

pub(crate) const INLINE_TEXT_LEN: usize = MAX_ERROR_STRING as usize;
/// Further errors that exist at the same time are on the heap.
const SLOT_COUNT: usize = 16;

static SLOTS: [Slot; SLOT_COUNT] = [const {
    Slot { is_used: AtomicBool::new(false), details: UnsafeCell::new(MaybeUninit::uninit()) }
}; SLOT_COUNT];

/// Text that allocates only if it is longer than `MPI_MAX_ERROR_STRING`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Text(pub(crate) SmallVec<u8, INLINE_TEXT_LEN>);

#[derive(Clone, Debug)]
pub(crate) struct Details {
    pub(crate) code: Int,
    pub(crate) explanation: Text,
    /// Of a receive that matched a message before it failed.
    pub(crate) status: Option<Status>,
    /// What a callback threw.
    pub(crate) exception: Option<Exception>,
}

/// Owns its `Details` as a `Box` does, in a static slot if one is free.
#[derive(Debug)]
pub(crate) struct DetailsBox(NonNull<Details>);

struct Slot {
    is_used: AtomicBool,
    details: UnsafeCell<MaybeUninit<Details>>,
}

// SAFETY: only the `DetailsBox` that has set `is_used` accesses `details`.
unsafe impl Sync for Slot {}
// SAFETY: a `DetailsBox` is the only owner of its `Details`, which is `Send` and `Sync`.
unsafe impl Send for DetailsBox where Details: Send {}
// SAFETY: `&DetailsBox` gives only `&Details`, and `Details` is `Sync`.
unsafe impl Sync for DetailsBox where Details: Sync {}

impl Text {
    pub(crate) fn new(value: impl Display) -> Self {
        let mut text = Self::default();
        let _ = write!(text, "{value}");
        text
    }
}

impl Write for Text {
    fn write_str(&mut self, part: &str) -> fmt::Result {
        self.0.extend(part.as_bytes());
        Ok(())
    }
}

impl Display for Text {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        String::from_utf8_lossy(&self.0).fmt(formatter)
    }
}

impl DetailsBox {
    pub(crate) fn new(details: Details) -> Self {
        Self(NonNull::from(match SLOTS.iter().find(|slot| !slot.is_used.swap(true, Acquire)) {
            // SAFETY: this call has set `is_used`, so nothing else refers to the slot.
            Some(slot) => unsafe { &mut *slot.details.get() }.write(details),
            None => Box::leak(Box::new(details)),
        }))
    }
}

impl Drop for DetailsBox {
    #[cold]
    #[inline(never)]
    fn drop(&mut self) {
        let details = self.0.as_ptr();
        match SLOTS.iter().find(|slot| slot.details.get().cast() == details) {
            Some(slot) => {
                // SAFETY: `new` has initialized the slot, and this is its only owner.
                unsafe { details.drop_in_place() };
                slot.is_used.store(false, Release);
            }
            // SAFETY: a pointer to no slot is the `Box` that `new` has leaked.
            None => drop(unsafe { Box::from_raw(details) }),
        }
    }
}

impl Clone for DetailsBox {
    fn clone(&self) -> Self {
        Self::new(Details::clone(self))
    }
}

impl Deref for DetailsBox {
    type Target = Details;

    fn deref(&self) -> &Details {
        // SAFETY: `self.0` points to an initialized `Details`, which `self` owns until its drop.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for DetailsBox {
    fn deref_mut(&mut self) -> &mut Details {
        // SAFETY: as for `deref`, and `self` is borrowed exclusively.
        unsafe { self.0.as_mut() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_beyond_the_static_slots_and_the_inline_length_keep_their_values() {
        let make_text = |code: Int| "x".repeat(20 * code as usize);
        let make_box = |code| {
            DetailsBox::new(Details {
                code,
                explanation: Text::new(make_text(code)),
                status: None,
                exception: None,
            })
        };
        for _ in 0..2 {
            let boxes: Vec<_> = (0..3 * SLOT_COUNT as Int).map(make_box).collect();
            for (code, details) in (0..).zip(boxes.clone()) {
                assert_eq!(
                    (details.code, details.explanation.to_string()),
                    (code, make_text(code))
                );
            }
        }
    }
}
