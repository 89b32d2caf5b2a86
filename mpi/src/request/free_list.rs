//! Freed request slots. They save most requests an allocation, and keep a stale handle readable: a
//! freed slot has neither an operation nor cold fields, unlike any slot in use.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};

use super::Slot;

pub(super) type SlotMemory = Box<MaybeUninit<Slot>>;

/// The number of freed slots that each thread keeps under `MPI_THREAD_MULTIPLE`.
const THREAD_CACHE_LEN: usize = 256;

/// A list linked through `owner`. Its length is bounded by the peak number of pending requests.
static HEAD: AtomicPtr<Slot> = AtomicPtr::new(ptr::null_mut());
/// False under `MPI_THREAD_MULTIPLE`, so that `HEAD` stays null.
static IS_ENABLED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Used instead of `HEAD` under `MPI_THREAD_MULTIPLE`. Oldest first.
    static THREAD_CACHE: RefCell<VecDeque<Box<Slot>>> = const { RefCell::new(VecDeque::new()) };
}

/// Only for thread levels at which the application serializes its calls.
pub(crate) fn enable_free_list() {
    IS_ENABLED.store(true, Relaxed);
}

#[inline(always)]
pub(super) fn pop() -> Option<SlotMemory> {
    let head = HEAD.load(Relaxed);
    if head.is_null() {
        return None;
    }
    // SAFETY: `push` created `head` from a `Box` whose slot owns nothing, and calls are serialized.
    unsafe {
        HEAD.store(ptr::with_exposed_provenance_mut((*head).owner), Relaxed);
        Some(Box::from_raw(head.cast()))
    }
}

/// `slot` must have no operation and no cold fields.
#[inline(always)]
pub(super) fn push(mut slot: Box<Slot>) {
    if !IS_ENABLED.load(Relaxed) {
        return push_to_thread_cache(slot);
    }
    slot.owner = HEAD.load(Relaxed).expose_provenance();
    HEAD.store(Box::into_raw(slot), Relaxed);
}

#[inline(never)]
fn push_to_thread_cache(slot: Box<Slot>) {
    // In an exit handler the cache may be destroyed already, and the slot is then freed.
    let _ = THREAD_CACHE.try_with(|cache| {
        let mut cache = cache.borrow_mut();
        if cache.len() == THREAD_CACHE_LEN {
            cache.pop_front();
        }
        cache.push_back(slot);
    });
}
