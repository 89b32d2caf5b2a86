//! Starting jobs, and reading what they print.

use std::env;
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;

use farside_launch::Job;

pub const AS_RANK: &str = "as-rank";
pub const WATCHDOG_TIMEOUT: Duration = Duration::from_secs(60);
/// The variables of the only worker of a `torchrun`.
pub const SINGLE_TORCHRUN_WORKER: &str =
    "TORCHELASTIC_RUN_ID=x MASTER_ADDR=127.0.0.1 RANK=0 WORLD_SIZE=1";

#[derive(Debug)]
pub struct JobOutput {
    pub code: u8,
    /// Sorted.
    pub stdout_lines: Vec<String>,
    pub stderr: String,
}

/// Returns the command line of a rank that runs `program`: a name in `ranks`, and its arguments.
pub fn build_rank_argv(program: &str) -> Vec<String> {
    let executable = env::current_exe().unwrap().display().to_string();
    [executable, AS_RANK.into()].into_iter().chain(program.split(' ').map(String::from)).collect()
}

/// Like [`build_rank_argv`], but under a parent shell that sets `variables`, as `torchrun` does.
pub fn wrap_in_parent_shell(variables: &str, program: &str) -> Vec<String> {
    let shell = ["sh".into(), "-c".into(), format!(r#"{variables} "$@"; exit"#), "sh".into()];
    [shell.to_vec(), build_rank_argv(program)].concat()
}

/// Returns the command `env {prefix} {argv}`. `prefix` is a launcher, or `NAME=VALUE` pairs.
pub fn build_command(prefix: &str, argv: &[String]) -> Command {
    let mut command = Command::new("env");
    command
        .env("PATH", format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap()))
        .env("RUST_BACKTRACE", "0");
    command.args(prefix.split_whitespace()).args(argv);
    command
}

/// Returns a job with one rank of `program` for each prefix.
pub fn build_job<S: AsRef<str>>(prefixes: impl IntoIterator<Item = S>, program: &str) -> Job {
    Job::new(
        prefixes
            .into_iter()
            .map(|prefix| build_command(prefix.as_ref(), &build_rank_argv(program))),
    )
    .time_limit(WATCHDOG_TIMEOUT)
}

pub fn run_job(job: Job) -> JobOutput {
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    let status = job.run(&mut stdout, &mut stderr).unwrap();
    JobOutput::new(status.exit_code(), &stdout, &stderr)
}

/// Starts a process outside any [`Job`], with a limit of `WATCHDOG_TIMEOUT`.
pub fn spawn_with_timeout(prefix: &str, argv: &[String]) -> Child {
    let mut command =
        build_command(&format!("timeout -k 5 {} env {prefix}", WATCHDOG_TIMEOUT.as_secs()), argv);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

pub fn wait_for_output(child: Child) -> JobOutput {
    let Output { status, stdout, stderr } = child.wait_with_output().unwrap();
    JobOutput::new(status.code().unwrap_or(255) as u8, &stdout, &stderr)
}

/// Returns the sorted route lines that ranks on `hosts` print. Ranks on different hosts use
/// `remote_transport`.
pub fn format_expected_routes(hosts: &[char], remote_transport: &str) -> Vec<String> {
    let format_routes = |rank: usize| {
        let get_route = |peer: usize| {
            if peer == rank {
                "self"
            } else if hosts[peer] == hosts[rank] {
                "shm"
            } else {
                remote_transport
            }
        };
        (0..hosts.len()).map(get_route).collect::<Vec<_>>().join(" ")
    };
    let mut lines: Vec<_> =
        (0..hosts.len()).map(|rank| format!("{rank}: {}", format_routes(rank))).collect();
    lines.sort();
    lines
}

impl JobOutput {
    fn new(code: u8, stdout: &[u8], stderr: &[u8]) -> Self {
        let mut lines: Vec<_> = String::from_utf8_lossy(stdout).lines().map(String::from).collect();
        lines.sort();
        Self { code, stdout_lines: lines, stderr: String::from_utf8_lossy(stderr).into() }
    }

    #[track_caller]
    pub fn assert_printed<S: AsRef<str>>(
        &self,
        code: u8,
        lines: impl IntoIterator<Item = S>,
    ) -> &Self {
        let lines: Vec<_> = lines.into_iter().map(|line| line.as_ref().to_owned()).collect();
        assert_eq!((self.code, &self.stdout_lines), (code, &lines), "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn assert_stderr_contains(&self, text: &str) -> &Self {
        assert!(self.stderr.contains(text), "no {text:?} in:\n{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn assert_failed_with(&self, cause: &str) {
        assert!(self.code != 0 && self.stdout_lines.is_empty(), "{self:?}");
        self.assert_stderr_contains(cause);
    }
}
