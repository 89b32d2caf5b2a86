use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use farside_core::{Context, Result};
use rustix::io::{retry_on_intr, write};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, setpgid, waitpid};

/// The processes of a job, which are killed when this is dropped or this process dies.
///
/// They are in one process group, unless a rank creates its own, as `timeout` does. The group
/// leader is a watchdog process, which kills the job when its pipe from this process closes.
pub(super) struct ProcessGroup {
    watchdog_pid: Pid,
    /// Sends the ranks' process ids to the watchdog: each record is a rank and a process id.
    watchdog_pipe: OwnedFd,
    /// The ranks that have not been reaped, so that their process ids cannot have been reused.
    ranks: Vec<Option<Pid>>,
}

impl ProcessGroup {
    pub(super) fn new(size: usize) -> Result<Self> {
        let (pipe_reader, watchdog_pipe) =
            pipe_with(PipeFlags::CLOEXEC).context("create a pipe")?;
        let mut ranks = vec![None; size];
        // SAFETY: the child makes only calls that are safe after a fork, and never returns. It
        // inherits the full signal mask, so that no signal for the group can come too early.
        let fork_result = unsafe {
            let (mut blocked_signals, mut previous_mask) = (std::mem::zeroed(), std::mem::zeroed());
            libc::sigfillset(&mut blocked_signals);
            libc::pthread_sigmask(libc::SIG_SETMASK, &blocked_signals, &mut previous_mask);
            let fork_result = libc::fork();
            if fork_result == 0 {
                run_watchdog(pipe_reader.as_raw_fd(), watchdog_pipe.as_raw_fd(), &mut ranks);
            }
            let fork_result =
                Pid::from_raw(fork_result.max(0)).ok_or_else(std::io::Error::last_os_error);
            libc::pthread_sigmask(libc::SIG_SETMASK, &previous_mask, std::ptr::null_mut());
            fork_result
        };
        let watchdog_pid = fork_result.context("start a process")?;
        setpgid(Some(watchdog_pid), Some(watchdog_pid)).context("create a process group")?;
        Ok(Self { watchdog_pid, watchdog_pipe, ranks })
    }

    /// The group id. It stays valid until this is dropped, since the watchdog is reaped only then.
    pub(super) fn id(&self) -> Pid {
        self.watchdog_pid
    }

    pub(super) fn add_rank(&mut self, rank: usize, process: Pid) {
        self.update_watchdog(rank, Some(process));
    }

    /// For a rank that has exited, before it is reaped.
    pub(super) fn remove_rank(&mut self, rank: usize) {
        signal_groups(&self.ranks[rank..=rank], Signal::KILL);
        self.update_watchdog(rank, None);
    }

    fn update_watchdog(&mut self, rank: usize, process: Option<Pid>) {
        self.ranks[rank] = process;
        let record = [rank as i32, Pid::as_raw(process)].map(i32::to_ne_bytes);
        // Fails only if the watchdog has been killed along with its group.
        let _ = retry_on_intr(|| write(&self.watchdog_pipe, record.as_flattened()));
    }

    pub(super) fn signal(&self, signal: Signal) {
        signal_groups(&[Some(self.watchdog_pid)], signal);
        self.signal_rank_groups(signal);
    }

    /// Signals the ranks that have created process groups of their own.
    pub(super) fn signal_rank_groups(&self, signal: Signal) {
        signal_groups(&self.ranks, signal);
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        let _ = retry_on_intr(|| waitpid(Some(self.watchdog_pid), WaitOptions::empty()));
    }
}

fn signal_groups(leaders: &[Option<Pid>], signal: Signal) {
    for &leader in leaders.iter().flatten() {
        // Fails if the process leads no group.
        let _ = kill_process_group(leader, signal);
    }
}

/// # Safety
/// Only for a child that has just been forked.
unsafe fn run_watchdog(pipe_reader: RawFd, watchdog_pipe: RawFd, ranks: &mut [Option<Pid>]) -> ! {
    let mut record = [0i32; 2];
    // SAFETY: the descriptors are this process's to close, and the buffer holds one record.
    unsafe {
        libc::close(watchdog_pipe);
        libc::dup2(pipe_reader, 0);
        libc::syscall(libc::SYS_close_range, 1u32, u32::MAX, 0u32);
        while libc::read(0, record.as_mut_ptr().cast(), size_of_val(&record)) > 0 {
            ranks[record[0] as usize] = Pid::from_raw(record[1]);
        }
        signal_groups(ranks, Signal::KILL);
        libc::kill(-libc::getpid(), libc::SIGKILL);
        libc::_exit(1)
    }
}
