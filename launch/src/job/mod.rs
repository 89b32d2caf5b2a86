//! Starts ranks on this node, and supervises them until they exit.

mod binding;
mod failures;
mod multiplexer;
mod output;
#[expect(unsafe_code, reason = "it forks")]
mod process_group;
#[expect(unsafe_code, reason = "it runs code between fork and exec")]
mod rank;
#[expect(unsafe_code, reason = "it installs signal handlers")]
mod signals;
mod stream;
mod supervisor;

use std::fmt;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::time::Duration;

pub use binding::Binding;
use farside_core::Result;
use output::Destination;

/// Processes to run as the ranks of one job, with a PMI-1 server for their address exchange.
///
/// Rank 0 gets the standard input. No rank outlives the job, even if the caller is killed; nor does
/// a child that stays in its rank's process group.
pub struct Job {
    commands: Vec<Command>,
    app_numbers: Vec<u32>,
    keep_going: bool,
    tag_output: bool,
    binding: Binding,
    time_limit: Option<Duration>,
}

/// The result of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobStatus {
    /// Every rank exited with status zero.
    Success,
    /// This rank was the first to fail. A status of zero means that it had joined the job, and
    /// exited without finalizing.
    Failed(usize, ExitStatus),
    /// This rank aborted the job, with this exit status.
    Aborted(usize, u8),
    /// The time limit passed.
    TimedOut,
}

impl Job {
    /// A job with one rank for each command.
    pub fn new(commands: impl IntoIterator<Item = Command>) -> Self {
        Self {
            commands: commands.into_iter().collect(),
            app_numbers: Vec::new(),
            keep_going: false,
            tag_output: false,
            binding: Binding::default(),
            time_limit: None,
        }
    }

    /// Sets each rank's `MPI_APPNUM`, in rank order. The default is 0.
    pub fn app_numbers(self, app_numbers: impl IntoIterator<Item = u32>) -> Self {
        Self { app_numbers: app_numbers.into_iter().collect(), ..self }
    }

    /// Lets the other ranks continue after one has failed. By default they are terminated.
    pub fn keep_going(self, keep_going: bool) -> Self {
        Self { keep_going, ..self }
    }

    /// Prefixes each line of output with its rank.
    pub fn tag_output(self, tag_output: bool) -> Self {
        Self { tag_output, ..self }
    }

    /// Sets the CPU binding of the ranks.
    pub fn bind_to(self, binding: Binding) -> Self {
        Self { binding, ..self }
    }

    /// Terminates the job after `limit`. Ranks first report their pending operations.
    pub fn time_limit(self, limit: Duration) -> Self {
        Self { time_limit: Some(limit), ..self }
    }

    /// Runs the job, and writes its output as it appears. No line holds text of two ranks.
    ///
    /// From here on this process catches the signals that it forwards: hangup, interrupt, quit,
    /// terminate, the two user signals, stop from a terminal, and continue; unless it ignores them.
    pub fn run(self, stdout: &mut dyn Write, stderr: &mut dyn Write) -> Result<JobStatus> {
        supervisor::run_job(self, [stdout, stderr], Destination::default())
    }

    /// Like [`run`](Self::run), with this process's standard output and standard error. Ranks get
    /// the terminal's window size, and if both are one file, the order of a rank's writes to them
    /// is kept.
    pub fn run_with_stdio(self) -> Result<JobStatus> {
        supervisor::run_job(
            self,
            [&mut io::stdout(), &mut io::stderr()],
            Destination::inspect_stdio(),
        )
    }
}

impl JobStatus {
    /// The exit status of a job that has exceeded its time limit, as under `timeout`.
    pub const TIMEOUT_EXIT_CODE: u8 = 124;

    /// The exit status as a shell would report it: 128 plus the number for a signal.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Success => 0,
            Self::Failed(_, status) => status
                .code()
                .or(status.signal().map(|number| 128 + number))
                .map_or(1, |number| number.max(1) as u8),
            Self::Aborted(_, code) => code,
            Self::TimedOut => Self::TIMEOUT_EXIT_CODE,
        }
    }
}

impl fmt::Display for JobStatus {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Success => write!(formatter, "every rank succeeded"),
            Self::Failed(rank, status) if status.success() => write!(
                formatter,
                "rank {rank} exited with status 0 without finalizing: call MPI_Finalize before exit"
            ),
            Self::Failed(rank, status) => write!(formatter, "rank {rank} ended with {status}"),
            Self::Aborted(rank, code) => {
                write!(formatter, "rank {rank} aborted the job with status {code}")
            }
            Self::TimedOut => write!(formatter, "the job ran out of time"),
        }
    }
}
