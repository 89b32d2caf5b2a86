//! Access to the memory of another process.
//!
//! An io_uring fixed buffer pins pages as a memory region does. The rank registers the buffers with
//! a ring that it shares with the device, which reads and writes them through a pipe. So a
//! transfer reaches the pages of the time of registration, whatever is mapped at that address now.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::{mem, ptr};

use io_uring::{IoUring, Parameters, opcode, squeue, types};
use rustix::process::{Pid, Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::protocol::{IoUringParameters, MAX_FIXED_BUFFER_LEN};

/// Checks that this process may create rings whose buffers are not limited.
pub fn check_pinning() -> Result<(), String> {
    const REMEDY: &str = "add the option `unpinned`, which cannot detect a stale registration";
    let is_privileged =
        capabilities(None).is_ok_and(|sets| sets.permitted.contains(CapabilitySet::IPC_LOCK));
    if !is_privileged && getrlimit(Resource::Memlock).current.is_some() {
        return Err(format!(
            "the simulated verbs device needs CAP_IPC_LOCK or `ulimit -l unlimited`; or {REMEDY}"
        ));
    }
    IoUring::new(1).map(drop).map_err(|error| {
        format!("the simulated verbs device needs io_uring ({error}); or {REMEDY}")
    })
}

/// How the device reaches the bytes of a memory region.
pub enum Backing {
    /// Consecutive fixed buffers, each of `MAX_FIXED_BUFFER_LEN` bytes except the last.
    Pinned { start: u64, buffer_indices: Vec<u16> },
    /// A copy of read-only memory, which io_uring does not pin.
    Snapshot { start: u64, bytes: Vec<u8> },
    /// The process's current mappings.
    OnDemand,
}

/// The memory of the process that owns a context.
pub struct AddressSpace {
    memory_file: File,
    io_uring: Option<IoUring>,
}

impl AddressSpace {
    pub fn open(pid: Pid) -> io::Result<Self> {
        let path = format!("/proc/{}/mem", pid.as_raw_pid());
        Ok(Self { memory_file: File::options().read(true).write(true).open(path)?, io_uring: None })
    }

    /// Maps the ring with which the process registers its buffers.
    pub fn attach_io_uring(
        &mut self,
        fd: OwnedFd,
        parameters: IoUringParameters,
    ) -> io::Result<()> {
        // SAFETY: `fd` is an io_uring, and `parameters` has the bytes of its `Parameters`.
        let io_uring = unsafe {
            let parameters = mem::transmute::<IoUringParameters, Parameters>(parameters);
            IoUring::from_fd(fd.into_raw_fd(), parameters)
        };
        self.io_uring = Some(io_uring?);
        Ok(())
    }

    pub fn read_bytes(&self, address: u64, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.memory_file.read_exact_at(&mut bytes, address).map(|()| bytes)
    }

    /// Runs the operation that `build` returns, for each fixed buffer that the range overlaps.
    fn access_fixed_buffers(
        &mut self,
        (start, buffer_indices): (u64, &[u16]),
        (mut address, len): (u64, usize),
        build: impl Fn(*mut u8, u32, u16) -> squeue::Entry,
    ) -> io::Result<()> {
        let (io_uring, end) = (self.io_uring.as_mut().unwrap(), address + len as u64);
        while address < end {
            let index = (address - start) / MAX_FIXED_BUFFER_LEN;
            let part_len = end.min(start + (index + 1) * MAX_FIXED_BUFFER_LEN) - address;
            let pointer = ptr::without_provenance_mut(address as usize);
            let entry = build(pointer, part_len as u32, buffer_indices[index as usize]);
            // SAFETY: the entry refers to a fixed buffer, and to no memory of this process.
            unsafe { io_uring.submission().push(&entry) }.expect("the ring is idle");
            let result = loop {
                match io_uring.submit_and_wait(1) {
                    Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                    _ => {}
                }
                if let Some(completion) = io_uring.completion().next() {
                    break completion.result();
                }
            };
            if result <= 0 {
                return Err(io::Error::from_raw_os_error(-result));
            }
            address += result as u64;
        }
        Ok(())
    }
}

/// Holds the bytes that are in transit. It is empty between transfers.
pub struct StagingPipe {
    reader: PipeReader,
    writer: PipeWriter,
    max_len: usize,
}

impl StagingPipe {
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&reader, true)?;
        let capacity = rustix::pipe::fcntl_setpipe_size(&writer, 256 << 10)
            .or_else(|_| rustix::pipe::fcntl_getpipe_size(&writer))?;
        // Each segment of a request may leave part of a page unused.
        Ok(Self { reader, writer, max_len: capacity / 2 })
    }

    /// The most bytes that may be loaded before they are stored.
    pub fn get_max_len(&self) -> usize {
        self.max_len
    }

    pub fn load_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.writer.write_all(bytes)
    }

    pub fn take_bytes(&mut self, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.reader.read_exact(&mut bytes).map(|()| bytes)
    }

    /// Discards what a failed transfer has left.
    pub fn clear(&mut self) {
        // It ends with `WouldBlock`.
        let _ = self.reader.read_to_end(&mut Vec::new());
    }

    pub fn load(
        &mut self,
        space: &mut AddressSpace,
        backing: &Backing,
        address: u64,
        len: usize,
    ) -> io::Result<()> {
        match backing {
            Backing::Pinned { start, buffer_indices } => {
                let pipe = types::Fd(self.writer.as_raw_fd());
                space.access_fixed_buffers(
                    (*start, buffer_indices),
                    (address, len),
                    |pointer, len, index| {
                        opcode::WriteFixed::new(pipe, pointer, len, index).build()
                    },
                )
            }
            Backing::Snapshot { start, bytes } => {
                self.load_bytes(&bytes[(address - start) as usize..][..len])
            }
            Backing::OnDemand => self.load_bytes(&space.read_bytes(address, len)?),
        }
    }

    pub fn store(
        &mut self,
        space: &mut AddressSpace,
        backing: &Backing,
        address: u64,
        len: usize,
    ) -> io::Result<()> {
        match backing {
            Backing::Pinned { start, buffer_indices } => {
                let pipe = types::Fd(self.reader.as_raw_fd());
                space.access_fixed_buffers(
                    (*start, buffer_indices),
                    (address, len),
                    |pointer, len, index| opcode::ReadFixed::new(pipe, pointer, len, index).build(),
                )
            }
            Backing::Snapshot { .. } => unreachable!("a read-only region has no write access"),
            Backing::OnDemand => space.memory_file.write_all_at(&self.take_bytes(len)?, address),
        }
    }
}
