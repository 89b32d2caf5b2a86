//! The launcher's end of a rank's standard output, standard error or PMI socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use farside_core::{Context, Result};
use rustix::fs::{Mode, OFlags, open};
use rustix::io::{Errno, ioctl_fionbio, read, retry_on_intr};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use rustix::termios::{OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetwinsize};

/// A non-blocking reader. The default value is closed.
#[derive(Default)]
pub(super) struct Stream {
    descriptor: Option<OwnedFd>,
    is_pty: bool,
}

impl Stream {
    pub(super) fn new(descriptor: impl Into<OwnedFd>) -> Result<Self> {
        let descriptor = descriptor.into();
        ioctl_fionbio(&descriptor, true).context("make a descriptor non-blocking")?;
        Ok(Self { descriptor: Some(descriptor), is_pty: false })
    }

    /// Returns a stream and the end that the rank writes to. With a `window_size`, they are a
    /// pseudo-terminal, if one is available; otherwise a pipe.
    pub(super) fn open_output(window_size: Option<Winsize>) -> Result<(Self, OwnedFd)> {
        if let Some(Ok((master, slave))) = window_size.map(open_pty) {
            return Ok((Self { is_pty: true, ..Self::new(master)? }, slave));
        }
        let (reader, writer) = io::pipe().context("create a pipe")?;
        Ok((Self::new(reader)?, writer.into()))
    }

    /// `None` once it is closed.
    pub(super) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.descriptor.as_ref().map(AsFd::as_fd)
    }

    pub(super) fn is_pty(&self) -> bool {
        self.is_pty
    }

    /// Reads once. Returns `None` if no data is available or the stream is closed, and an empty
    /// slice if this call reached the end and closed it.
    pub(super) fn read<'a>(&mut self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let descriptor = self.descriptor.as_ref()?;
        match retry_on_intr(|| read(descriptor, &mut *buffer)) {
            Err(Errno::AGAIN) => None,
            // A pseudo-terminal's master reports the end as `EIO`, after all data.
            Ok(0) | Err(_) => {
                *self = Self::default();
                Some(&[])
            }
            Ok(len) => Some(&buffer[..len]),
        }
    }
}

/// Returns the master and the slave, in raw mode, so that all bytes pass unchanged.
fn open_pty(window_size: Winsize) -> io::Result<(OwnedFd, OwnedFd)> {
    let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    grantpt(&master)?;
    unlockpt(&master)?;
    // Write-only like a pipe, so that a read fails where it would block for ever.
    let flags = OFlags::WRONLY | OFlags::NOCTTY | OFlags::CLOEXEC;
    let slave = open(ptsname(&master, Vec::new())?, flags, Mode::empty())?;
    let mut attributes = tcgetattr(&slave)?;
    attributes.make_raw();
    tcsetattr(&slave, OptionalActions::Now, &attributes)?;
    tcsetwinsize(&slave, window_size)?;
    Ok((master, slave))
}
