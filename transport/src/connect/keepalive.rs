//! The state of a TCP socket's keepalive probes.

use std::os::fd::AsRawFd;

use socket2::Socket;

/// Whether the peer's host has yet to answer a keepalive probe. No wake-up is sent then: Linux
/// suspends the probes while data is unacknowledged, and counts `TCP_USER_TIMEOUT` from that data's
/// first transmission, so a wake-up would postpone the timeout.
pub(crate) fn has_unanswered_probe(socket: &Socket) -> bool {
    const TCPI_PROBES_OFFSET: usize = std::mem::offset_of!(libc::tcp_info, tcpi_probes);
    let mut info = [0u8; TCPI_PROBES_OFFSET + 1];
    let (fd, mut len) = (socket.as_raw_fd(), info.len() as libc::socklen_t);
    // SAFETY: `info` is writable for `len` bytes, to which the kernel truncates `tcp_info`.
    unsafe {
        libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &mut len)
    };
    info[TCPI_PROBES_OFFSET] > 0
}
