//! Counts the application's handles, so that a freed handle causes an error, not a use after free.

use std::any::{Any, TypeId};
use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::object::lock;

/// The number of freed handles whose addresses are kept from reuse.
const QUARANTINE_LEN: usize = 1024;

struct Registry {
    /// The application's references, by address and object type. The library's are not counted.
    reference_counts: FxHashMap<(usize, TypeId), usize>,
    /// Weak references, oldest first. Each keeps an allocation whose strong count can be read.
    quarantine: VecDeque<Box<dyn Any>>,
}

// SAFETY: `quarantine` holds only `Weak`s, and dropping one touches its counts alone, never the
// object.
unsafe impl Send for Registry {}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    reference_counts: FxHashMap::with_hasher(FxBuildHasher),
    quarantine: VecDeque::new(),
});

/// Stores one strong reference for the application, and returns the object's address.
pub(super) fn add_reference<T: 'static>(object: Arc<T>) -> usize {
    let address = Arc::into_raw(object).expose_provenance();
    *lock(&REGISTRY).reference_counts.entry((address, TypeId::of::<T>())).or_default() += 1;
    address
}

/// Takes back a reference that `add_reference` has stored, and quarantines the allocation. Returns
/// `None` if the application holds no reference to a `T` at `address`.
pub(super) fn take_reference<T: 'static>(address: usize) -> Option<Arc<T>> {
    let Registry { reference_counts, quarantine } = &mut *lock(&REGISTRY);
    let Entry::Occupied(mut entry) = reference_counts.entry((address, TypeId::of::<T>())) else {
        return None;
    };
    *entry.get_mut() -= 1;
    if *entry.get() == 0 {
        entry.remove();
    }
    // SAFETY: each count of the entry stands for one `Arc::<T>::into_raw` of `address`.
    let object = unsafe { Arc::<T>::from_raw(std::ptr::with_exposed_provenance(address)) };
    if quarantine.len() == QUARANTINE_LEN {
        quarantine.pop_front();
    }
    quarantine.push_back(Box::new(Arc::downgrade(&object)));
    Some(object)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reference_is_taken_once_and_only_with_its_type() {
        let object = Arc::new(7u64);
        let address = add_reference(Arc::clone(&object));
        assert_eq!(add_reference(Arc::clone(&object)), address);
        assert_eq!(take_reference::<i64>(address), None);
        for _ in 0..2 {
            assert_eq!(take_reference::<u64>(address).as_deref(), Some(&7));
        }
        assert_eq!(take_reference::<u64>(address), None);
        assert_eq!((Arc::strong_count(&object), Arc::weak_count(&object)), (1, 2));
    }
}
