//! The launcher's loop: output, PMI requests, signals and exits.

use std::io::Write;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use farside_core::{Context, Result, reserve_descriptors};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use rustix::process::{Signal, getpid, kill_process};

use super::failures::FailureLog;
use super::output::{Destination, Output};
use super::process_group::ProcessGroup;
use super::rank::{PMI, RankProcess};
use super::signals::Signals;
use super::{Job, JobStatus};
use crate::bootstrap::pmi::{Event, Server, read_monotonic_clock};

/// After a failure, the other ranks get this long to exit and print their errors, before SIGTERM.
const TERM_DELAY: Duration = Duration::from_millis(200);
/// SIGTERM is postponed by up to this long while a rank that may have caused the failure still
/// runs.
const CAUSE_TIMEOUT: Duration = Duration::from_secs(1);
/// From SIGTERM to SIGKILL.
const KILL_DELAY: Duration = Duration::from_secs(2);
/// After the time limit, ranks get this long to report and abort.
const REPORT_TIMEOUT: Duration = Duration::from_secs(1);

/// For signals, the watchdog process, and the rank that is being spawned.
const BASE_DESCRIPTOR_COUNT: usize = 32;
/// Standard output, standard error and the PMI socket.
const DESCRIPTORS_PER_RANK: usize = 3;
/// Enough to empty the largest pipe, and a bound in case a daemon keeps writing to it.
const MAX_FINAL_READS: usize = 64;

struct Supervisor<'a> {
    // In the order in which they have to be dropped.
    signals: Signals,
    group: ProcessGroup,
    ranks: Vec<RankProcess>,
    output: Output<'a>,
    server: Server,

    failures: FailureLog,
    phase: Phase,
    /// When `poll` last returned. Events of one iteration count as simultaneous.
    poll_time: Duration,
    /// The result, if it is not the first failure: a timeout, or an abort under `keep_going`.
    forced_status: Option<JobStatus>,
    deadline: Option<Instant>,
    keep_going: bool,
}

#[derive(Clone, Copy)]
enum Phase {
    Running,
    /// A rank has failed or aborted. SIGTERM is due at this time, or `CAUSE_TIMEOUT` later.
    Failing(Instant),
    /// SIGTERM was sent, so that exits no longer count as failures. SIGKILL is due at this time.
    Terminating(Instant),
    Killed,
}

pub(super) fn run_job(
    job: Job,
    writers: [&mut dyn Write; 2],
    destination: Destination,
) -> Result<JobStatus> {
    let size = job.commands.len();
    reserve_descriptors(BASE_DESCRIPTOR_COUNT + DESCRIPTORS_PER_RANK * size);
    let (cpu_sets, deadline) = (
        job.binding.assign_cpus(size)?,
        job.time_limit.and_then(|limit| Instant::now().checked_add(limit)),
    );
    let mut group = ProcessGroup::new(size)?;
    let signals = Signals::install_handlers().context("catch signals")?;

    let spawn = |(rank, command): (usize, _)| {
        let cpus = cpu_sets.as_ref().map(|cpu_sets| cpu_sets[rank].clone());
        RankProcess::spawn(command, (rank, size), &mut group, cpus, &destination)
    };
    let mut supervisor = Supervisor {
        ranks: job.commands.into_iter().enumerate().map(spawn).collect::<Result<_>>()?,
        group,
        output: Output::new(writers, destination, job.tag_output),
        server: Server::new(size, job.keep_going, deadline).with_app_numbers(job.app_numbers),
        signals,
        failures: FailureLog::new(size),
        phase: Phase::Running,
        poll_time: read_monotonic_clock(),
        forced_status: None,
        deadline,
        keep_going: job.keep_going,
    };
    supervisor.signals.forward_to(supervisor.group.id()).context("catch signals")?;
    // Forwards the signals that arrived while the ranks were being spawned.
    supervisor.handle_signals(ProcessGroup::signal)?;
    while supervisor.ranks.iter().any(|rank| rank.is_running) {
        supervisor.run_iteration()?;
    }
    supervisor.finish_job()
}

impl Supervisor<'_> {
    fn run_iteration(&mut self) -> Result<()> {
        let readable_streams = self.wait_for_events()?;
        self.poll_time = read_monotonic_clock();
        for (rank, stream) in readable_streams {
            self.read_stream(rank, stream);
        }
        self.handle_signals(ProcessGroup::signal_rank_groups)?;
        if self.find_signal_time().is_some_and(|time| time <= Instant::now()) {
            self.send_next_signal();
        }
        self.output.flush();
        Ok(())
    }

    /// When the ranks are due for SIGTERM or SIGKILL.
    fn find_signal_time(&self) -> Option<Instant> {
        match self.phase {
            Phase::Running => self.deadline.map(|deadline| deadline + REPORT_TIMEOUT),
            Phase::Failing(time) => {
                let is_cause_pending = self.forced_status != Some(JobStatus::TimedOut)
                    && self.failures.list_earlier_exits().any(|rank| self.ranks[rank].is_running);
                Some(if is_cause_pending { time + CAUSE_TIMEOUT } else { time })
            }
            Phase::Terminating(time) => Some(time),
            Phase::Killed => None,
        }
    }

    fn send_next_signal(&mut self) {
        if let Phase::Running = self.phase {
            self.forced_status = Some(JobStatus::TimedOut);
        }
        let signal;
        (signal, self.phase) = match self.phase {
            Phase::Terminating(_) => (Signal::KILL, Phase::Killed),
            _ => (Signal::TERM, Phase::Terminating(Instant::now() + KILL_DELAY)),
        };
        self.group.signal(signal);
    }

    fn handle_signals(&mut self, forward: fn(&ProcessGroup, Signal)) -> Result<()> {
        for signal in self.signals.take_pending() {
            match signal {
                Signal::CHILD => self.reap_ranks()?,
                _ => forward(&self.group, signal),
            }
            if signal == Signal::TSTP {
                kill_process(getpid(), Signal::STOP).context("stop")?;
            }
        }
        Ok(())
    }

    /// Blocks until an event or a timeout, and returns the readable streams as (rank, index).
    fn wait_for_events(&self) -> Result<Vec<(usize, usize)>> {
        let (mut stream_ids, mut sources) = (Vec::new(), Vec::new());
        for (rank, RankProcess { streams, .. }) in self.ranks.iter().enumerate() {
            for (index, stream) in streams.iter().enumerate() {
                if let Some(descriptor) = stream.descriptor()
                    && (index == PMI || self.output.has_capacity(rank, index))
                {
                    stream_ids.push((rank, index));
                    sources.push(descriptor);
                }
            }
        }
        sources.push(self.signals.as_fd());
        let mut polled: Vec<_> =
            sources.iter().map(|source| PollFd::new(source, PollFlags::IN)).collect();
        let wake_time =
            self.find_signal_time().into_iter().chain(self.output.find_flush_time()).min();
        let timeout = wake_time.map(|time| time.saturating_duration_since(Instant::now()));
        match poll(
            &mut polled,
            timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref(),
        ) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(cause) => return Err(cause).context("wait for the ranks"),
        }
        let ready =
            stream_ids.into_iter().zip(&polled).filter(|(_, entry)| !entry.revents().is_empty());
        Ok(ready.map(|(stream_id, _)| stream_id).collect())
    }

    /// Returns whether there was anything to read.
    fn read_stream(&mut self, rank: usize, stream: usize) -> bool {
        let mut buffer = [0; 1 << 16];
        let Some(bytes) = self.ranks[rank].streams[stream].read(&mut buffer) else { return false };
        match stream {
            PMI => self.serve_pmi(rank, bytes),
            _ if bytes.is_empty() => self.output.close(rank, stream),
            _ if self.output.is_broken(stream) => self.ranks[rank].break_output(stream),
            _ => self.output.push(rank, stream, bytes),
        }
        true
    }

    fn drain_stream(&mut self, rank: usize, stream: usize) {
        (0..MAX_FINAL_READS).take_while(|_| self.read_stream(rank, stream)).count();
    }

    /// `bytes` are empty at the end of the stream.
    fn serve_pmi(&mut self, rank: usize, bytes: &[u8]) {
        for line in self.ranks[rank].take_pmi_requests(bytes).lines() {
            let replies = self.server.handle_request(rank, line);
            self.send_replies(replies);
            match self.server.take_event() {
                Some(Event::Abort(code)) => {
                    self.record_failure(rank, JobStatus::Aborted(rank, code))
                }
                Some(Event::Finalizing { time, failed_ranks }) => {
                    // A rank in a time namespace has another clock.
                    let time = time.min(read_monotonic_clock());
                    self.failures.record_finalize(rank, time, &failed_ranks);
                }
                None => {}
            }
        }
        if bytes.is_empty() {
            self.handle_disconnect(rank);
        }
    }

    fn handle_disconnect(&mut self, rank: usize) {
        self.failures.record_exit_time(rank, self.poll_time);
        let replies = self.server.handle_disconnect(rank);
        self.send_replies(replies);
    }

    fn send_replies(&self, replies: Vec<(usize, String)>) {
        for (rank, line) in replies {
            if let Some(socket) = self.ranks[rank].streams[PMI].descriptor() {
                // Requests and replies alternate, and notifications are short, so this cannot
                // block.
                let _ = send(socket, line.as_bytes(), SendFlags::NOSIGNAL);
            }
        }
    }

    fn reap_ranks(&mut self) -> Result<()> {
        for index in 0..self.ranks.len() {
            let rank = &mut self.ranks[index];
            if rank.is_running && rank.has_exited()? {
                self.group.remove_rank(index);
                let status = rank.child.wait().context("wait for a rank")?;
                rank.is_running = false;
                // Its last requests may be `finalize` or `abort`.
                self.drain_stream(index, PMI);
                self.handle_disconnect(index);
                if !status.success() || self.server.must_finalize(index) {
                    self.record_failure(index, JobStatus::Failed(index, status));
                }
            }
        }
        Ok(())
    }

    fn record_failure(&mut self, rank: usize, job_status: JobStatus) {
        if matches!(self.phase, Phase::Terminating(_) | Phase::Killed) {
            return;
        }
        let is_abort = matches!(job_status, JobStatus::Aborted(..));
        let is_first = self.failures.find_first_failure().is_none();
        self.failures.record_exit_time(rank, self.poll_time);
        self.failures.record_failure(rank, job_status);
        if !matches!(self.phase, Phase::Running) {
            return;
        }
        // At the time limit ranks abort, and those that are still starting exit with an error.
        if self.is_past_deadline()
            && (is_first || job_status.exit_code() == JobStatus::TIMEOUT_EXIT_CODE)
        {
            self.forced_status = Some(JobStatus::TimedOut);
        } else if is_abort && self.keep_going {
            self.forced_status.get_or_insert(job_status);
        }
        if is_abort {
            self.phase = Phase::Failing(Instant::now());
        } else if !self.keep_going && !self.is_past_deadline() {
            self.phase = Phase::Failing(Instant::now() + TERM_DELAY);
        }
    }

    fn is_past_deadline(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= Instant::now())
    }

    fn finish_job(mut self) -> Result<JobStatus> {
        self.group.signal(Signal::KILL);
        for rank in 0..self.ranks.len() {
            for stream in 0..PMI {
                self.drain_stream(rank, stream);
                self.output.close(rank, stream);
            }
        }
        self.output.flush();
        let first_failure = self.failures.find_first_failure().map(|(_, job_status)| job_status);
        let job_status = self.forced_status.or(first_failure).unwrap_or(JobStatus::Success);
        // The caller reports `job_status`, on a new line.
        match (first_failure, job_status) {
            (_, JobStatus::Success) => {}
            (Some(cause @ JobStatus::Failed(..)), JobStatus::Aborted(..)) => {
                self.output.write_message(&format!("farside: {cause}\n"));
            }
            _ => self.output.write_message(""),
        }
        self.output.check_errors().map(|()| job_status)
    }
}
