//! The monitor against the running kernel.

use std::ptr::null_mut;
use std::sync::mpsc::channel;

use libc::*;

use super::*;

const LEN: usize = 1 << 20;

/// `LEN` bytes between two inaccessible ranges, so that they are a VMA of their own.
struct Mapping(*mut c_void);

impl Mapping {
    fn new() -> Self {
        // SAFETY: the mapping is new.
        let start = unsafe { mmap(null_mut(), 3 * LEN, 0, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) };
        let mapping = Self(start.wrapping_byte_add(LEN));
        mapping.replace(MAP_PRIVATE);
        mapping
    }

    fn replace(&self, flags: c_int) {
        let flags = flags | MAP_ANONYMOUS | MAP_FIXED;
        // SAFETY: `self` owns the range, and nothing refers to it.
        assert_eq!(unsafe { mmap(self.0, LEN, PROT_READ | PROT_WRITE, flags, -1, 0) }, self.0);
    }

    fn get_span(&self, offset: usize, len: usize) -> Span {
        Span::new(self.0.cast(), LEN).part(offset, len).unwrap()
    }

    fn discard(&self, offset: usize, len: usize, advice: c_int) {
        // SAFETY: `self` owns the range, and nothing refers to it.
        assert_eq!(unsafe { madvise(self.get_span(offset, len).start().cast(), len, advice) }, 0);
    }

    /// Moves the pages to the following range, and leaves the old range mapped.
    fn move_pages(&self) {
        let flags = MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP;
        // SAFETY: `self` owns both ranges, and nothing refers to them.
        assert_ne!(unsafe { mremap(self.0, LEN, LEN, flags, self.0.byte_add(LEN)) }, MAP_FAILED);
    }

    /// Replaces the pages without an event.
    fn attach_segment(&self) {
        // SAFETY: `self` owns the range, and nothing refers to it.
        unsafe {
            let id = shmget(IPC_PRIVATE, LEN, 0o600);
            assert_eq!(
                (shmat(id, self.0, SHM_REMAP), shmctl(id, IPC_RMID, null_mut())),
                (self.0, 0)
            );
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `self` owns the range, and nothing refers to it.
        unsafe { munmap(self.0.byte_sub(LEN), 3 * LEN) };
    }
}

/// A subscription to a monitor that no other test uses.
fn subscribe() -> Subscription {
    subscribe_to(Monitor::start(get_fork_depth()).unwrap())
}

fn subscribe_to(monitor: Arc<Monitor>) -> Subscription {
    let notifier = Arc::new(FreeNotifier::new().unwrap());
    lock(&monitor.shared.subscribers).push(Arc::clone(&notifier));
    Subscription { monitor, notifier, seen_invalidation_count: 0 }
}

fn retry_while_changing<T>(mut run: impl FnMut() -> Result<T, WatchError>) -> Option<T> {
    loop {
        match run() {
            Err(WatchError::Changing) => {}
            result => return result.ok(),
        }
    }
}

fn wait_readable(fd: impl AsFd) {
    let timeout = Timespec { tv_sec: 60, tv_nsec: 0 };
    assert_eq!(rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout)), Ok(1));
}

#[test]
#[ignore = "needs userfaultfd"]
fn each_replacement_of_pages_invalidates_a_watch() {
    let changes: [fn(&Mapping); 6] = [
        |mapping| mapping.replace(MAP_PRIVATE),
        |mapping| mapping.discard(LEN / 2, 1, MADV_DONTNEED),
        |mapping| mapping.discard(0, LEN, MADV_FREE),
        Mapping::move_pages,
        Mapping::attach_segment,
        |mapping| (mapping.attach_segment(), mapping.replace(MAP_PRIVATE)).1,
    ];
    let subscription = subscribe();
    for (index, change) in changes.into_iter().enumerate() {
        let mapping = Mapping::new();
        let span = mapping.get_span(LEN / 2 - 100, 200);
        let watch = retry_while_changing(|| subscription.create_watch(span)).unwrap();
        mapping.discard(0, LEN / 4, MADV_DONTNEED);
        assert_eq!(retry_while_changing(|| watch.validate_pages(span)), Some(()), "change {index}");
        change(&mapping);
        // Another buffer registers the new VMA.
        let _other = retry_while_changing(|| subscription.create_watch(mapping.get_span(0, 1)));
        assert_eq!(retry_while_changing(|| watch.validate_pages(span)), None, "change {index}");
    }
    wait_readable(&subscription.notifier.event_fd);
}

/// The monitor has no thread, so each change takes effect while its event stays unread.
#[test]
#[ignore = "needs userfaultfd"]
fn watch_is_not_trusted_while_any_event_is_unread() {
    let mappings = [(); 3].map(|()| Mapping::new());
    let spans = mappings.each_ref().map(|mapping| mapping.get_span(0, LEN));
    let subscription = subscribe_to(Arc::new(Monitor::new(get_fork_depth()).unwrap()));
    let watches = spans.map(|span| subscription.create_watch(span).unwrap());
    let check_all = || [0, 1, 2].map(|index| watches[index].validate_pages(spans[index]).err());
    let ((sender, completions), shared) = (channel(), &subscription.monitor.shared);
    for span in [spans[0], spans[1]] {
        let sender = sender.clone();
        let borrow_mapping = move || std::mem::ManuallyDrop::new(Mapping(span.start().cast()));
        std::thread::spawn(move || (borrow_mapping().replace(MAP_PRIVATE), sender.send(())));
        while !is_unregistered(span) {
            yield_now();
        }
    }
    assert_eq!(check_all(), [Some(WatchError::Changing); 3]);
    // The completion of one change must not hide the other.
    wait_readable(&shared.userfaultfd);
    rustix::io::read(&shared.userfaultfd, &mut [0; 32]).unwrap();
    completions.recv().unwrap();
    assert_eq!(check_all(), [Some(WatchError::Changing); 3]);
    wait_readable(&shared.userfaultfd);
    assert!(shared.apply_events());
    completions.recv().unwrap();
    assert_eq!(check_all(), [Some(WatchError::Invalid), Some(WatchError::Invalid), None]);
}

/// Whether another userfaultfd could register `span`.
fn is_unregistered(span: Span) -> bool {
    Userfaultfd::open().unwrap().unregister(&get_pages(span)).is_ok()
}

#[test]
#[ignore = "needs userfaultfd"]
fn shared_memory_and_another_userfaultfds_memory_are_not_watched() {
    let (shared, foreign) = (Mapping::new(), Mapping::new());
    let (subscription, userfaultfd) = (subscribe(), Userfaultfd::open().unwrap());
    shared.replace(MAP_SHARED);
    userfaultfd.register(&get_pages(foreign.get_span(0, LEN))).unwrap();
    for mapping in [&shared, &foreign] {
        assert_eq!(
            subscription.create_watch(mapping.get_span(0, LEN)).err(),
            Some(WatchError::Invalid)
        );
    }
    drop(subscription);
    assert!(!is_unregistered(foreign.get_span(0, LEN)));
    userfaultfd.unregister(&get_pages(foreign.get_span(0, LEN))).unwrap();
}

#[test]
#[ignore = "needs userfaultfd"]
fn watched_vma_serves_system_calls_and_is_released_with_the_monitor() {
    let (subscription, mapping) = (subscribe(), Mapping::new());
    let watch = subscription.create_watch(mapping.get_span(LEN / 2, 1)).unwrap();
    // SAFETY: the mapping has `LEN` writable bytes, none of which has been touched.
    assert_eq!(unsafe { getrandom(mapping.0, 256, 0) }, 256);
    // As in a child from a raw `clone`.
    let _copy = subscription.monitor.shared.userfaultfd.as_fd().try_clone_to_owned().unwrap();
    assert!(!is_unregistered(mapping.get_span(0, 1)));
    drop((watch, subscription));
    assert!(is_unregistered(mapping.get_span(0, LEN)));
}
