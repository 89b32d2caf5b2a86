//! A pipe through which a payload reaches a socket by reference: `vmsplice` adds its pages to the
//! pipe, and `splice` moves them to the socket. The kernel reads them only when it transmits.

use std::fs::File;
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::ptr;

use farside_core::thread::with_signals_blocked;
use rustix::io::Errno;
use rustix::pipe::{
    IoSliceRaw, PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice, vmsplice,
};
use socket2::Socket;

/// The pipes of 128 ranks then take half of a user's default `pipe-user-pages-soft`.
const CAPACITY: usize = 256 << 10;

pub(super) struct Pipe {
    reader: File,
    writer: OwnedFd,
    len: usize,
}

impl Pipe {
    pub(super) fn new() -> Result<Self, Errno> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        fcntl_setpipe_size(&writer, CAPACITY)?;
        Ok(Self { reader: reader.into(), writer, len: 0 })
    }

    /// The longest payload that fits at any alignment. The capacity is counted in pages.
    pub(super) fn get_max_payload() -> usize {
        CAPACITY - rustix::param::page_size()
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Adds the pages of `payload` to this empty pipe. Fails unless the kernel accepts all.
    pub(super) fn add_pages(self, payload: &[u8]) -> Result<Self, Errno> {
        let parts = [IoSliceRaw::from_slice(payload)];
        // SAFETY: on the write end of a pipe, `vmsplice` only reads the memory of `parts`.
        let len = unsafe { vmsplice(&self.writer, &parts, SpliceFlags::NONBLOCK) }?;
        (len == payload.len()).then_some(Self { len, ..self }).ok_or(Errno::FAULT)
    }

    /// Moves as many bytes to `socket` as it accepts.
    pub(super) fn splice_to_socket(&mut self, socket: &Socket) -> io::Result<()> {
        // `splice` has no `MSG_NOSIGNAL`, and can raise `SIGPIPE` even after a partial write.
        let result = with_signals_blocked(|| {
            let result = splice(&self.reader, None, socket, None, self.len, SpliceFlags::NONBLOCK);
            if result != Ok(self.len) && result != Err(Errno::AGAIN) {
                take_pending_sigpipe();
            }
            result
        });
        self.len -=
            result.or_else(|errno| if errno == Errno::AGAIN { Ok(0) } else { Err(errno) })?;
        Ok(())
    }

    /// Appends a copy of the remaining bytes to `bytes`.
    pub(super) fn drain_into(&mut self, bytes: &mut Vec<u8>) -> io::Result<()> {
        let len = std::mem::take(&mut self.len) as u64;
        (&self.reader).take(len).read_to_end(bytes).map(drop)
    }
}

/// Returns whether the blocked `SIGPIPE` was pending.
fn take_pending_sigpipe() -> bool {
    let (mut signals, timeout) = (MaybeUninit::uninit(), libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: `sigemptyset` initializes the set before it is read, and the result is optional.
    unsafe {
        libc::sigemptyset(signals.as_mut_ptr());
        libc::sigaddset(signals.as_mut_ptr(), libc::SIGPIPE);
        libc::sigtimedwait(signals.as_ptr(), ptr::null_mut(), &timeout) == libc::SIGPIPE
    }
}

#[cfg(test)]
mod tests {
    use std::net::Shutdown;

    use socket2::{Domain, Type};

    use super::*;

    #[test]
    fn longest_payload_fits_at_any_alignment_and_can_be_read_back() {
        let memory: Vec<u8> = (0..2 * CAPACITY).map(|index| (index % 251) as u8).collect();
        for offset in [0, 1, 4095] {
            let (payload, mut copy) = (&memory[offset..][..Pipe::get_max_payload()], Vec::new());
            let mut pipe = Pipe::new().unwrap().add_pages(payload).unwrap();
            pipe.drain_into(&mut copy).unwrap();
            assert!(copy == payload && pipe.is_empty());
        }
        assert!(Pipe::new().unwrap().add_pages(&memory).is_err());
    }

    #[test]
    fn write_to_closed_socket_leaves_no_signal() {
        let (socket, _peer) = Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
        socket.shutdown(Shutdown::Write).unwrap();
        let mut pipe = Pipe::new().unwrap().add_pages(&[1]).unwrap();
        with_signals_blocked(|| {
            assert_eq!(
                pipe.splice_to_socket(&socket).unwrap_err().kind(),
                io::ErrorKind::BrokenPipe
            );
            assert!(!take_pending_sigpipe());
            assert!(rustix::io::write(&socket, &[1]).is_err() && take_pending_sigpipe());
        });
    }
}
