//! Buffering and flushing of the C library's standard streams.

use std::ffi::c_int;
use std::{io, ptr};

use libc::FILE;
use rustix::fs::{FileType, fstat};

unsafe extern "C" {
    static stdin: *mut FILE;
    static stdout: *mut FILE;
    fn ftrylockfile(stream: *mut FILE) -> c_int;
    fn funlockfile(stream: *mut FILE);
    // From `stdio_ext.h`, in glibc and musl.
    fn __flbf(stream: *mut FILE) -> c_int;
    fn __fbufsize(stream: *mut FILE) -> usize;
}

/// Switches `stdout` and `stdin` from full buffering to line buffering. A crash then loses no
/// complete line, and glibc flushes a prompt before it reads input.
pub(crate) fn enable_line_buffering() {
    let file_type = fstat(io::stdout()).map(|stat| FileType::from_raw_mode(stat.st_mode));
    // SAFETY: the C library initializes both streams before `main` and never frees them, and each
    // call takes the stream's lock or only reads its fields. The new buffer is leaked.
    unsafe {
        // The buffer of an unbuffered stream has one byte.
        let is_fully_buffered = |stream| __flbf(stream) == 0 && __fbufsize(stream) != 1;
        if matches!(file_type, Ok(FileType::Fifo | FileType::Socket)) && is_fully_buffered(stdout) {
            libc::fflush(stdout);
            // If it kept its buffer, glibc's `putc` would miss newlines until the next flush.
            let buffer = vec![0; libc::BUFSIZ as usize].leak();
            libc::setvbuf(stdout, buffer.as_mut_ptr(), libc::_IOLBF, buffer.len());
        }
        // Another thread may be blocked in a read, with the lock held.
        if ftrylockfile(stdin) == 0 {
            if is_fully_buffered(stdin) {
                libc::setvbuf(stdin, ptr::null_mut(), libc::_IOLBF, 0);
            }
            funlockfile(stdin);
        }
    }
}

/// Flushes C's `stdout`, unless another thread has locked it. If a signal handler has interrupted
/// `printf`, only the interrupted thread can flush.
pub fn try_flush_c_stdout() {
    // SAFETY: the C library keeps the `FILE` of `stdout` allocated, also after `fclose`.
    unsafe {
        if ftrylockfile(stdout) == 0 {
            libc::fflush(stdout);
            funlockfile(stdout);
        }
    }
}

/// Flushes all C streams. It blocks while another thread has locked one, as a read of `stdin` does.
pub fn flush_c_streams() {
    try_flush_c_stdout();
    // SAFETY: a null pointer selects all streams.
    unsafe { libc::fflush(ptr::null_mut()) };
}
