use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, FallocateFlags, MemfdFlags, Mode, OFlags, SealFlags, SeekFrom};
use rustix::io::{Errno, fcntl_dupfd_cloexec, retry_on_intr};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use super::Mapping;
use super::holders::{SegmentHeader, Slot};
use super::ranges::{RangeSet, intersect, round_inward};
use crate::generate_random_bytes;
use crate::{Context, Error, ErrorKind, Result, Span};

/// Anonymous shared memory (a `memfd`), which is freed when the last process releases it.
pub struct Segment {
    /// Random, with the top bit set. It is the same in every process.
    id: u64,
    file: OwnedFd,
    /// The device and inode of `file`.
    file_id: (u64, u64),
    mapping: Mapping,
    is_imported: bool,
    /// Whether it is an arena's view of a segment of the shared heap.
    is_borrowed: bool,
    slot: Option<Slot>,
    /// Set in a forked child, where the address range holds a snapshot and `file` is a placeholder.
    is_inherited: AtomicBool,
}

impl Segment {
    /// `len` zero bytes, which take no memory until they are committed or touched.
    pub fn create(len: usize) -> Result<Self> {
        // Sizing a file past this limit raises SIGXFSZ.
        if len > Self::query_max_len() {
            let message = format_args!(
                "cannot create {len} bytes of shared memory: that exceeds the file size limit; raise `ulimit -f`"
            );
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        crate::descriptor_limit::reserve_descriptor_headroom();
        let mut file = fs::memfd_create("farside", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
            .context("create shared memory")?;
        if file.as_raw_fd() <= libc::STDERR_FILENO {
            // Output to a closed standard stream would overwrite the segment.
            file = fcntl_dupfd_cloexec(&file, libc::STDERR_FILENO + 1)
                .context("create shared memory")?;
        }
        retry_on_intr(|| fs::ftruncate(&file, len as u64)).context("resize shared memory")?;
        // A peer's mapping must never reach past the end of the file.
        fs::fcntl_add_seals(&file, SealFlags::SHRINK).context("seal shared memory")?;
        Self::open(u64::from_ne_bytes(generate_random_bytes()?) | 1 << 63, file)
    }

    fn open(id: u64, file: OwnedFd) -> Result<Self> {
        let mapping = Mapping::from_file(&file)?;
        Ok(Self::from_parts(id, file, mapping))
    }

    fn from_parts(id: u64, file: OwnedFd, mapping: Mapping) -> Self {
        Self {
            id,
            file_id: read_file_id(&file).unwrap_or_default(),
            file,
            mapping,
            is_imported: false,
            is_borrowed: false,
            slot: None,
            is_inherited: false.into(),
        }
    }

    /// A view of the shared heap's segment `id`.
    ///
    /// # Safety
    /// `span` must map all of `file` for the life of the process. The result must never be dropped.
    pub(super) unsafe fn borrow(id: u64, file: RawFd, span: Span) -> Self {
        // SAFETY: both stay valid, and neither value is dropped.
        let (file, mapping) = unsafe { (OwnedFd::from_raw_fd(file), Mapping::from_span(span)) };
        Self { is_borrowed: true, ..Self::from_parts(id, file, mapping) }
    }

    /// Maps a segment of another arena, which a peer has sent, and claims a slot in it if possible.
    pub(super) fn import(id: u64, file: OwnedFd) -> Option<Self> {
        // A received descriptor shares the sender's open file description, and so its locks.
        let path = format!("/proc/thread-self/fd/{}", file.as_raw_fd());
        let reopened = fs::open(path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
        let is_reopened = reopened.is_ok();
        let segment = Self::open(id, reopened.unwrap_or(file)).ok()?;
        let header = SegmentHeader::from_segment(&segment)?;
        let slot = if is_reopened { header.claim_slot(&segment) } else { None };
        Some(Self { is_imported: true, slot, ..segment })
    }

    pub(super) fn is_imported(&self) -> bool {
        self.is_imported
    }

    pub(super) fn is_borrowed(&self) -> bool {
        self.is_borrowed
    }

    pub(super) fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    /// The `memfd`, unless the program has closed it. Its number may then refer to another file.
    pub(super) fn get_verified_file(&self) -> Option<BorrowedFd<'_>> {
        (read_file_id(&self.file)? == self.file_id).then(|| self.file())
    }

    pub(super) fn slot(&self) -> Option<Slot> {
        self.slot
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.is_inherited.load(Relaxed)
    }

    pub(super) fn mark_inherited(&self) {
        self.is_inherited.store(true, Relaxed);
    }

    /// The offset of `span`, which is meaningful if that lies in this segment.
    pub(super) fn get_offset(&self, span: Span) -> usize {
        span.start().addr().wrapping_sub(self.span().start().addr())
    }

    /// The offsets of the pages that lie entirely inside `block`.
    pub(super) fn get_whole_pages(&self, block: Span) -> Range<usize> {
        let offset = self.get_offset(block);
        round_inward(&(offset..offset + block.len()))
    }

    /// The `memfd`, to be sent to local peers.
    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// A random id, which is the same in every process that maps the segment.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The maximum length of a segment, which is `RLIMIT_FSIZE`.
    pub(crate) fn query_max_len() -> usize {
        getrlimit(Resource::Fsize).current.map_or(usize::MAX, |limit| limit as usize)
    }

    /// Allocates the pages on `numa_node` while it has free memory, whichever process touches them.
    pub fn prefer_numa_node(&self, numa_node: Option<u32>) {
        const MPOL_PREFERRED: usize = 1;
        const BITS: usize = usize::BITS as usize;
        let Some(node) = numa_node.map(|node| node as usize) else { return };
        let (span, mut mask) = (self.span(), vec![0usize; node / BITS + 2]);
        mask[node / BITS] = 1 << (node % BITS);
        // SAFETY: `mask` has the number of bits that is passed, and no page moves. If the call is
        // denied, the default policy applies.
        unsafe {
            libc::syscall(
                libc::SYS_mbind,
                span.start(),
                span.len(),
                MPOL_PREFERRED,
                mask.as_ptr(),
                mask.len() * BITS,
                0usize,
            )
        };
    }

    /// Allocates the pages of a range now, so that a lack of memory is an error and not SIGBUS
    /// later.
    pub fn commit(&self, offset: usize, len: usize) -> Result<()> {
        // A signal rolls back a whole `fallocate`, so under a profiler a long one might never
        // finish.
        const STEP: usize = 1 << 20;
        (offset..offset + len).step_by(STEP).try_for_each(|start| {
            let step = STEP.min(offset + len - start);
            self.fallocate(FallocateFlags::empty(), start, step)
                .context(format_args!("allocate {len} bytes of shared memory"))
        })
    }

    /// Returns `pages` to the system. They read as zeros afterwards.
    ///
    /// # Safety
    /// No thread of any process may be using those offsets.
    pub(super) unsafe fn purge(&self, pages: Range<usize>) {
        // A libfabric that another library has started may cache registrations. It intercepts
        // `madvise`, but not `fallocate`, which is needed for locked memory.
        // SAFETY: the pages are unused.
        if pages.is_empty() || unsafe { self.mapping.advise(&pages, libc::MADV_REMOVE) }.is_ok() {
            return;
        }
        let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if self.fallocate(mode, pages.start, pages.len()).is_err() {
            // SAFETY: the pages are unused.
            unsafe { self.zero(pages) };
        }
    }

    /// Removes `pages` from this process's page table, which frees them if they are a snapshot.
    ///
    /// # Safety
    /// No thread of this process may be using those offsets.
    pub(super) unsafe fn unmap_pages(&self, pages: &Range<usize>) {
        if !pages.is_empty() {
            // SAFETY: nothing depends on the contents. It fails for locked memory, which stays
            // mapped.
            let _ = unsafe { self.mapping.advise(pages, libc::MADV_DONTNEED) };
        }
    }

    /// Zeroes the bytes at `offsets`. In a long range, it skips the pages that were never touched.
    ///
    /// # Safety
    /// The caller must have exclusive access to those bytes.
    pub(super) unsafe fn zero(&self, mut offsets: Range<usize>) {
        /// Up to this length, writing takes at most a few microseconds and no system call is made.
        const MAX_UNPROBED_LEN: usize = 256 << 10;
        const MIN_STEP: usize = 16 << 10;
        let write_zeros = |offsets: Range<usize>| {
            let span = self
                .span()
                .part(offsets.start, offsets.len())
                .expect("the offsets are in the segment");
            // SAFETY: the bytes are mapped, and the caller has exclusive access to them.
            unsafe { span.start().write_bytes(0, span.len()) };
        };
        if offsets.len() <= MAX_UNPROBED_LEN {
            return write_zeros(offsets);
        }
        if self.get_verified_file().is_none() {
            let pages = round_inward(&offsets);
            // SAFETY: the caller has exclusive access to the pages.
            if unsafe { self.mapping.advise(&pages, libc::MADV_REMOVE) }.is_ok() {
                write_zeros(offsets.start..pages.start);
                offsets.start = pages.end;
            }
            return write_zeros(offsets);
        }
        // SEEK_HOLE would scan all resident pages after the range too, so the step doubles instead.
        let mut step = 0;
        while let Some(start) = self.seek_data(offsets.start).filter(|&start| start < offsets.end) {
            step = if start == offsets.start { MIN_STEP.max(2 * step) } else { MIN_STEP };
            offsets.start = offsets.end.min(start + step);
            write_zeros(start..offsets.start);
        }
    }

    /// The parts of `pages` that may be nonzero: those that are resident or in swap.
    pub(super) fn list_data_ranges(&self, pages: &RangeSet) -> Vec<Range<usize>> {
        if self.get_verified_file().is_none() {
            return pages.iter().flat_map(|pages| self.list_resident_ranges(pages)).collect();
        }
        let (mut ranges, mut data) = (Vec::new(), 0..0);
        for mut remaining in pages.iter() {
            while !remaining.is_empty() {
                if data.end <= remaining.start {
                    let Some(next_data) = self.find_data(remaining.start) else { return ranges };
                    data = next_data;
                }
                ranges.extend(Some(intersect(&data, &remaining)).filter(|part| !part.is_empty()));
                remaining.start = data.end;
            }
        }
        ranges
    }

    /// Needs no descriptor. `mincore` omits pages in swap, so with swap it returns all of `pages`.
    fn list_resident_ranges(&self, pages: Range<usize>) -> Vec<Range<usize>> {
        let has_swap = rustix::system::sysinfo().totalswap != 0;
        let Some(residency) = self.mapping.query_residency(&pages).filter(|_| !has_swap) else {
            return vec![pages];
        };
        let mut resident = RangeSet::default();
        for (start, _) in pages.step_by(page_size()).zip(residency).filter(|page| page.1) {
            resident.insert(start..start + page_size());
        }
        resident.iter().collect()
    }

    /// The first run of pages at or after `offset` that are resident or in swap.
    fn find_data(&self, offset: usize) -> Option<Range<usize>> {
        let start = self.seek_data(offset)?;
        let end = fs::seek(&self.file, SeekFrom::Hole(start as u64));
        Some(start..end.map_or(usize::MAX, |end| (end as usize).max(start + 1)))
    }

    fn seek_data(&self, offset: usize) -> Option<usize> {
        match fs::seek(&self.file, SeekFrom::Data(offset as u64)) {
            Ok(start) => Some(start as usize),
            Err(Errno::NXIO) => None,
            Err(_) => Some(offset),
        }
    }

    /// Locks the byte at `offset` for this open file description.
    pub(super) fn try_lock_byte(&self, offset: usize) -> bool {
        self.control_lock(libc::F_OFD_SETLK, libc::F_WRLCK, offset).is_some()
    }

    pub(super) fn unlock_byte(&self, offset: usize) {
        self.control_lock(libc::F_OFD_SETLK, libc::F_UNLCK, offset);
    }

    /// Whether the kernel confirms that no other open file description locks the byte at `offset`.
    pub(super) fn is_byte_unlocked(&self, offset: usize) -> bool {
        self.control_lock(libc::F_OFD_GETLK, libc::F_WRLCK, offset) == Some(libc::F_UNLCK)
    }

    /// Returns the resulting `l_type`, or `None` if `fcntl` fails.
    fn control_lock(&self, command: i32, lock_type: i32, offset: usize) -> Option<i32> {
        let mut lock = libc::flock {
            l_type: lock_type as _,
            l_whence: libc::SEEK_SET as _,
            l_start: offset as _,
            l_len: 1,
            l_pid: 0,
        };
        // SAFETY: both commands take a pointer to a `flock`, and `lock` outlives the call.
        let status = unsafe { libc::fcntl(self.file.as_raw_fd(), command, &raw mut lock) };
        (status == 0).then_some(lock.l_type.into())
    }

    fn fallocate(&self, mode: FallocateFlags, start: usize, len: usize) -> rustix::io::Result<()> {
        let file = self.get_verified_file().ok_or(Errno::BADF)?;
        retry_on_intr(|| fs::fallocate(file, mode, start as u64, len as u64))
    }

    /// The mapped bytes.
    #[inline]
    pub fn span(&self) -> Span {
        self.mapping.span()
    }

    /// Separates the file descriptor, which is needed only until it is sent, from the mapping.
    pub fn into_parts(self) -> (OwnedFd, Mapping) {
        (self.file, self.mapping)
    }
}

fn read_file_id(file: &OwnedFd) -> Option<(u64, u64)> {
    fs::fstat(file).ok().map(|status| (status.st_dev, status.st_ino))
}
