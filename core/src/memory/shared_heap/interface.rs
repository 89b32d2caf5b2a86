//! How arenas reach a shared heap. The preload library has its own copy of this crate, so the
//! interface has the C ABI. A change to it needs a new `PRELOAD_SYMBOL`.

use std::ffi::{CStr, c_void};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use super::HEAP;
use crate::Span;
use crate::memory::{FreeNotifier, MAX_SEGMENTS, Segment};

/// The preload library's `extern "C" fn() -> &'static HeapInterface`, which also enables its heap.
const PRELOAD_SYMBOL: &CStr = c"farside_enable_shared_heap_1";

/// The interface of this copy's [`HEAP`].
pub static LOCAL_INTERFACE: HeapInterface =
    HeapInterface { describe_segment, subscribe: subscribe_to_block };

/// The global allocator's heap, and the preload library's.
static HEAPS: [ConnectedHeap; 2] = [const { ConnectedHeap::new() }; 2];
static HAS_HEAP: AtomicBool = AtomicBool::new(false);

/// The functions that a shared heap offers to arenas.
#[repr(C)]
pub struct HeapInterface {
    /// Describes the segment that contains all of `span`, if it can be sent to peers.
    describe_segment: extern "C" fn(span: RawSpan, description: &mut SegmentDescription) -> bool,
    /// Returns the allocation that contains all of `span`, or an empty span.
    subscribe: extern "C" fn(span: RawSpan, subscriber: Subscriber) -> RawSpan,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct RawSpan {
    address: usize,
    len: usize,
}

impl From<Span> for RawSpan {
    fn from(span: Span) -> Self {
        Self { address: span.start().expose_provenance(), len: span.len() }
    }
}

impl From<RawSpan> for Span {
    fn from(span: RawSpan) -> Self {
        Self::new(std::ptr::with_exposed_provenance_mut(span.address), span.len)
    }
}

#[derive(Default)]
#[repr(C)]
struct SegmentDescription {
    index: usize,
    id: u64,
    span: RawSpan,
    file: RawFd,
}

/// A `Weak<FreeNotifier>` of any copy of this crate.
#[repr(C)]
pub(super) struct Subscriber {
    notifier: *const c_void,
    /// Consumes `notifier`, and reports `address` to it unless that is zero.
    release: unsafe extern "C" fn(notifier: *const c_void, address: usize),
}

// SAFETY: `Weak<FreeNotifier>` is `Send`.
unsafe impl Send for Subscriber {}

impl Subscriber {
    fn new(notifier: &Arc<FreeNotifier>) -> Self {
        unsafe extern "C" fn release(notifier: *const c_void, address: usize) {
            // SAFETY: the pointer is from `into_raw` below, and is released once.
            let notifier = unsafe { Weak::<FreeNotifier>::from_raw(notifier.cast()) };
            if address != 0
                && let Some(notifier) = notifier.upgrade()
            {
                notifier.push(address as u64);
            }
        }
        Self { notifier: Arc::downgrade(notifier).into_raw().cast(), release }
    }

    /// Reports that the allocation at `address` is freed.
    pub(super) fn notify(self, address: usize) {
        let subscriber = ManuallyDrop::new(self);
        // SAFETY: `subscriber` is not dropped, so this is the only release.
        super::lock::without_cancellation(|| unsafe {
            (subscriber.release)(subscriber.notifier, address)
        });
    }
}

impl PartialEq for Subscriber {
    fn eq(&self, other: &Self) -> bool {
        self.notifier == other.notifier
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        // SAFETY: `notify` has not been called, so this is the only release.
        unsafe { (self.release)(self.notifier, 0) };
    }
}

extern "C" fn describe_segment(span: RawSpan, description: &mut SegmentDescription) -> bool {
    let span = Span::from(span);
    if HEAP.is_shared(span.start())
        && let Some((index, _)) = HEAP.segments.locate_span(span)
        && let segment = HEAP.segments.get(index)
        && let Some(file) = segment.get_verified_file()
    {
        let (id, span, file) = (segment.id(), segment.span().into(), file.as_raw_fd());
        *description = SegmentDescription { index, id, span, file };
        return true;
    }
    false
}

extern "C" fn subscribe_to_block(span: RawSpan, subscriber: Subscriber) -> RawSpan {
    let span = Span::from(span);
    let subscribe = || HEAP.with_table(|table| table.subscribe_to_free(span, subscriber))?;
    HEAP.is_shared(span.start()).then(subscribe).flatten().map(RawSpan::from).unwrap_or_default()
}

struct ConnectedHeap {
    interface: OnceLock<Option<&'static HeapInterface>>,
    /// The views of its segments, by its indices.
    segments: [OnceLock<Arc<Segment>>; MAX_SEGMENTS],
}

impl ConnectedHeap {
    const fn new() -> Self {
        Self { interface: OnceLock::new(), segments: [const { OnceLock::new() }; MAX_SEGMENTS] }
    }

    fn connect(&self, find_interface: impl FnOnce() -> Option<&'static HeapInterface>) {
        if self.interface.get_or_init(find_interface).is_some() {
            HAS_HEAP.store(true, Relaxed);
        }
    }

    fn get_interface(&self) -> Option<&'static HeapInterface> {
        *self.interface.get()?
    }

    fn find_segment(&'static self, span: Span) -> Option<&'static Arc<Segment>> {
        let mut description = SegmentDescription::default();
        (self.get_interface()?.describe_segment)(span.into(), &mut description).then(|| {
            let SegmentDescription { index, id, span, file } = description;
            // SAFETY: a heap never unmaps a segment, and `self` is never dropped.
            let borrow = || Arc::new(unsafe { Segment::borrow(id, file, span.into()) });
            self.segments[index].get_or_init(borrow)
        })
    }
}

pub(super) fn publish_local_heap() {
    HEAPS[0].connect(|| Some(&LOCAL_INTERFACE));
}

pub(in crate::memory) fn connect_preloaded_heap() {
    // SAFETY: the symbol has this type. `dlerror` clears the error of a failed search.
    HEAPS[1].connect(|| unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, PRELOAD_SYMBOL.as_ptr());
        libc::dlerror();
        let enable: Option<extern "C" fn() -> &'static HeapInterface> = std::mem::transmute(symbol);
        enable.map(|enable| enable())
    });
}

#[inline]
pub(in crate::memory) fn has_heap() -> bool {
    HAS_HEAP.load(Relaxed)
}

/// A view of the shared heap's segment that contains all of `span`.
pub(in crate::memory) fn find_segment(span: Span) -> Option<&'static Arc<Segment>> {
    HEAPS.iter().find_map(|heap| heap.find_segment(span))
}

/// The allocation that contains all of `span`. `notifier` is notified when it is freed or resized.
pub(in crate::memory) fn subscribe_to_free(
    span: Span,
    notifier: &Arc<FreeNotifier>,
) -> Option<Span> {
    let interfaces = HEAPS.iter().filter_map(ConnectedHeap::get_interface);
    let subscribe = |heap: &HeapInterface| (heap.subscribe)(span.into(), Subscriber::new(notifier));
    interfaces.map(subscribe).map(Span::from).find(|allocation| !allocation.is_empty())
}
