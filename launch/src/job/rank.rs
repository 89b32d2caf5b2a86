use std::io::{self, IsTerminal};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, Command, Stdio};

use farside_core::{Context, CpuSet, Result, get_initial_descriptor_limit};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{
    Pid, Resource, Signal, WaitId, WaitIdOptions, getpid, getppid, kill_process,
    set_parent_process_death_signal, setrlimit, waitid,
};

use super::output::Destination;
use super::process_group::ProcessGroup;
use super::stream::Stream;
use crate::bootstrap::environment::OVERRIDING_VARIABLES;

/// The index of the PMI socket among a rank's streams, after standard output and error.
pub(super) const PMI: usize = 2;
/// A longer request is split, so that memory stays bounded.
const MAX_PMI_REQUEST_LEN: usize = 1 << 20;

/// A running rank. It is killed and reaped when dropped.
pub(super) struct RankProcess {
    pub(super) child: Child,
    pub(super) streams: [Stream; 3],
    /// Bytes from the PMI socket that are not yet a complete line.
    pmi_input: Vec<u8>,
    pub(super) is_running: bool,
}

impl RankProcess {
    pub(super) fn spawn(
        mut command: Command,
        (rank, size): (usize, usize),
        group: &mut ProcessGroup,
        cpus: Option<CpuSet>,
        destination: &Destination,
    ) -> Result<Self> {
        let (launcher_socket, rank_socket) = UnixStream::pair().context("create a socket")?;
        let stdin = match rank {
            // Only the terminal's foreground group may read it.
            0 if io::stdin().is_terminal() => Stdio::piped(),
            0 => Stdio::inherit(),
            _ => Stdio::null(),
        };
        for name in OVERRIDING_VARIABLES {
            command.env_remove(name);
        }
        command
            .env("PMI_FD", rank_socket.as_raw_fd().to_string())
            .env("PMI_RANK", rank.to_string())
            .env("PMI_SIZE", size.to_string())
            .process_group(group.id().as_raw_pid())
            .stdin(stdin);
        let [stdout, stderr] = destination.redirect(&mut command, rank)?;
        let (launcher, descriptor_limit) = (getpid(), get_initial_descriptor_limit());
        let prepare = move || {
            // Also reaches a rank that leaves the group.
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() != Some(launcher) {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            cpus.as_ref().map_or(Ok(()), CpuSet::set_affinity)?;
            // The launcher's raised limit is not for the rank, which may use `select`.
            descriptor_limit.map_or(Ok(()), |limit| setrlimit(Resource::Nofile, limit))?;
            Ok(fcntl_setfd(&rank_socket, FdFlags::empty())?)
        };
        // SAFETY: the closure only makes system calls.
        let spawned = unsafe { command.pre_exec(prepare) }.spawn();
        let mut child = spawned.context(format_args!("start {:?}", command.get_program()))?;
        group.add_rank(rank, Pid::from_child(&child));
        if let Some(stdin) = child.stdin.take() {
            std::thread::Builder::new()
                .spawn(|| forward_terminal(stdin))
                .context(farside_core::thread::SPAWN_ACTION)?;
        }
        let streams = [stdout, stderr, Stream::new(launcher_socket)?];
        Ok(Self { child, streams, pmi_input: Vec::new(), is_running: true })
    }

    /// Appends `bytes` from the PMI socket, and returns the request lines that are now complete.
    pub(super) fn take_pmi_requests(&mut self, bytes: &[u8]) -> String {
        self.pmi_input.extend_from_slice(bytes);
        let complete_len = match self.pmi_input.iter().rposition(|&byte| byte == b'\n') {
            Some(index) => index + 1,
            None if self.pmi_input.len() < MAX_PMI_REQUEST_LEN && !bytes.is_empty() => 0,
            None => self.pmi_input.len(),
        };
        String::from_utf8_lossy(self.pmi_input.drain(..complete_len).as_slice()).into_owned()
    }

    /// Closes an output stream whose destination has failed, so that the rank's next write fails
    /// too.
    pub(super) fn break_output(&mut self, stream: usize) {
        // A write to a closed pipe raises this signal, but one to a closed pseudo-terminal does
        // not.
        if self.is_running && self.streams[stream].is_pty() {
            let _ = kill_process(Pid::from_child(&self.child), Signal::PIPE);
        }
        self.streams[stream] = Stream::default();
    }

    /// Whether the process has exited. This does not reap it.
    pub(super) fn has_exited(&self) -> Result<bool> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = waitid(WaitId::Pid(Pid::from_child(&self.child)), options);
        Ok(status.context("wait for a rank")?.is_some())
    }
}

impl Drop for RankProcess {
    fn drop(&mut self) {
        // Both do nothing if it has been reaped.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn forward_terminal(mut rank_stdin: ChildStdin) {
    // In the background, a read then fails instead of stopping the whole launcher.
    // SAFETY: `signals` is initialized before it is read.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigemptyset(&mut signals);
        libc::sigaddset(&mut signals, libc::SIGTTIN);
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
    }
    // On an error too, the rank sees the end of its input.
    let _ = io::copy(&mut io::stdin(), &mut rank_stdin);
}
