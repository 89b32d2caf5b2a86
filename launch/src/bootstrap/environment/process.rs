//! Other processes' initial environments. They show which launcher set a variable, and which only
//! passed it on.

use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::{env, fs};

pub(super) struct Process {
    pub(super) pid: u32,
    /// `NAME=VALUE` entries, each followed by a NUL.
    environment: Vec<u8>,
}

impl Process {
    /// `None` if there is no such process, or it belongs to another user.
    pub(super) fn open(pid: u32) -> Option<Self> {
        Some(Self { pid, environment: fs::read(format!("/proc/{pid}/environ")).ok()? })
    }

    /// This process's parent, its parent, and so on, as far as they can be read.
    pub(super) fn list_ancestors() -> impl Iterator<Item = Self> {
        std::iter::successors(Self::open(std::os::unix::process::parent_id()), |child| {
            Self::open(child.read_parent_pid()?)
        })
    }

    pub(super) fn read_parent_pid(&self) -> Option<u32> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid)).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    }

    /// Whether it was started with the value that `name` has here. Unset equals unset.
    pub(super) fn has_same_variable(&self, name: &str) -> bool {
        let mut entries = self.environment.split(|&byte| byte == 0);
        let value =
            entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
        value == env::var_os(name).as_deref().map(OsStrExt::as_bytes)
    }

    /// The path of a file descriptor, or for a socket `socket:[INODE]`.
    pub(super) fn read_descriptor_target(&self, descriptor: RawFd) -> Option<PathBuf> {
        fs::read_link(format!("/proc/{}/fd/{descriptor}", self.pid)).ok()
    }

    /// Whether it is a shell that was given neither a script nor a command.
    pub(super) fn is_interactive_shell(&self) -> bool {
        let command = fs::read_to_string(format!("/proc/{}/cmdline", self.pid)).unwrap_or_default();
        let mut arguments = command.split_terminator('\0');
        arguments.next().is_some_and(|program| program.ends_with("sh"))
            && arguments.all(|argument| argument.starts_with('-'))
    }
}
