//! The process's virtual memory areas (VMAs), from `/proc`.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;

use linux_raw_sys::general::{procmap_query, procmap_query_flags::*};
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};

/// Unlike `/proc/self`, this is not empty after the main thread has exited.
const MAPS_PATH: &str = "/proc/thread-self/maps";
const PROCMAP_QUERY: Opcode = opcode::read_write::<procmap_query>(b'f', 17);
/// The kernel formats only as many lines as a read needs.
const READ_LEN: usize = 1 << 10;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Vma {
    pub(super) range: Range<u64>,
    pub(super) is_writable: bool,
    pub(super) is_shared: bool,
    /// Also true for shared anonymous memory and hugetlb, which have an internal file.
    pub(super) has_file: bool,
}

/// An open `maps` file.
pub(super) struct VmaReader {
    file: BufReader<File>,
    line: Vec<u8>,
    line_count: usize,
}

impl Vma {
    pub(super) fn is_private_anonymous(&self) -> bool {
        !self.is_shared && !self.has_file
    }

    /// Parses `START-END PERMISSIONS OFFSET DEVICE INODE [PATH]`. A path may be any bytes.
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.utf8_chunks().next()?.valid().split_ascii_whitespace();
        let ((start, end), permissions) = (fields.next()?.split_once('-')?, fields.next()?);
        Some(Self {
            range: u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?,
            is_writable: permissions.contains('w'),
            is_shared: permissions.contains('s'),
            has_file: (fields.nth(1)?, fields.next()?) != ("00:00", "0"),
        })
    }
}

impl VmaReader {
    pub(super) fn open() -> Option<Self> {
        let file = BufReader::with_capacity(READ_LEN, File::open(MAPS_PATH).ok()?);
        Some(Self { file, line: Vec::new(), line_count: 0 })
    }

    /// The number of lines that have been read.
    pub(super) fn line_count(&self) -> usize {
        self.line_count
    }

    /// The VMAs that contain `pages`, or `None` if a page is unmapped or `predicate` rejects its VMA.
    pub(super) fn list_covering(
        &mut self,
        pages: &Range<u64>,
        predicate: impl Fn(&Vma) -> bool,
    ) -> Option<Vec<Range<u64>>> {
        let (mut ranges, mut address) = (Vec::new(), pages.start);
        while address < pages.end {
            let vma = self.query(address).or_else(|| self.find(|vma| vma.range.end > address))?;
            if vma.range.start > address || !predicate(&vma) {
                return None;
            }
            address = vma.range.end;
            ranges.push(vma.range);
        }
        Some(ranges)
    }

    /// The first VMA that ends after `address`, without a scan. It needs Linux 6.11.
    fn query(&self, address: u64) -> Option<Vma> {
        // SAFETY: a `procmap_query` has only integers. `PROCMAP_QUERY` takes one, and follows none
        // of its addresses while their sizes are zero.
        let query = unsafe {
            let mut query = procmap_query {
                size: size_of::<procmap_query>() as u64,
                query_flags: PROCMAP_QUERY_COVERING_OR_NEXT_VMA as u64,
                query_addr: address,
                ..std::mem::zeroed()
            };
            ioctl(self.file.get_ref(), Updater::<PROCMAP_QUERY, _>::new(&mut query)).ok()?;
            query
        };
        Some(Vma {
            range: query.vma_start..query.vma_end,
            is_writable: query.vma_flags & PROCMAP_QUERY_VMA_WRITABLE as u64 != 0,
            is_shared: query.vma_flags & PROCMAP_QUERY_VMA_SHARED as u64 != 0,
            has_file: (query.dev_major, query.dev_minor, query.inode) != (0, 0, 0),
        })
    }
}

/// Whether the kernel can get a reference to the page at `address`, as a device's page fault does.
/// It cannot for another device's memory. This costs far less than a search for the VMA.
pub(super) fn has_ordinary_page(address: u64) -> bool {
    // SAFETY: `FUTEX_WAKE` only looks the page up. A waiter must tolerate a spurious wake-up.
    unsafe { libc::syscall(libc::SYS_futex, address & !3, libc::FUTEX_WAKE, 0) != -1 }
}

impl Iterator for VmaReader {
    type Item = Vma;

    fn next(&mut self) -> Option<Vma> {
        self.line.clear();
        self.file.read_until(b'\n', &mut self.line).ok()?;
        self.line_count += 1;
        Vma::parse(&self.line)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_private_mapping_without_a_device_is_anonymous() {
        let parse = |line: &[u8]| Vma::parse(line).unwrap();
        let heap = parse(b"55d0a000-55d0c000 rw-p 00000000 00:00 0      [heap]\n");
        assert!(heap.is_private_anonymous() && heap.is_writable);
        assert_eq!(heap.range, 0x55d0a000..0x55d0c000);
        for line in [
            &b"1000-2000 rw-s 00000000 00:01 0      /SYSV00000000 (deleted)\n"[..],
            b"1000-2000 rw-p 00000000 00:0f 4711   /anon_hugepage (deleted)\n",
            b"1000-2000 rw-p 00001000 fe:00 12     /not utf-8: \xff\n",
        ] {
            assert!(!parse(line).is_private_anonymous());
        }
    }

    #[test]
    fn unmapped_address_has_no_ordinary_page() {
        let value = 0u8;
        assert!(has_ordinary_page((&raw const value).addr() as u64) && !has_ordinary_page(4096));
    }

    #[test]
    fn query_and_scan_agree() {
        static CONSTANT: u8 = 1;
        let address = (&raw const CONSTANT).addr() as u64;
        let mut reader = VmaReader::open().unwrap();
        let scanned = reader.find(|vma| vma.range.end > address).unwrap();
        assert!(scanned.has_file && !scanned.is_writable);
        let mut reader = VmaReader::open().unwrap();
        let ranges = reader.list_covering(&(address..address + 1), |vma| *vma == scanned);
        assert_eq!(ranges, Some(vec![scanned.range]));
        assert_eq!(VmaReader::open().unwrap().list_covering(&(0..1), |_| true), None);
    }
}
