use std::io::{self, Write};
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use farside_core::thread::spawn;
use farside_core::{Context, Error, ErrorKind, Result};
use rustix::io::{FdFlags, fcntl_setfd};

use super::{get_field, read_monotonic_clock};
use crate::bootstrap::finalize_guard::{Disconnection, FinalizeGuard};
use crate::bootstrap::line_socket::LineSocket;
use crate::bootstrap::{Bootstrap, FailureSink, timeout_error};
use crate::stdio::try_flush_c_stdout;

/// In a larger job rank 0 joins the addresses into a few long values: each `get` is a round trip.
const MAX_DIRECT_JOB_SIZE: usize = 16;
/// The first byte of each fragment of a value.
const MORE_MARKER: char = '+';
const LAST_MARKER: char = '.';
/// The length of a `put` without its value. Slurm applies `vallen_max` to the whole line.
const PUT_OVERHEAD_LEN: usize = 64;
/// For replies that depend on no other rank.
const REPLY_TIMEOUT: Duration = Duration::from_secs(120);

/// Bounds the length of a `farside_finalizing` request, so that sending it does not block.
const MAX_ANNOUNCED_FAILURES: usize = 256;

/// A PMI-1 client, for `farside run`, MPICH's `mpiexec` and `srun --mpi=pmi2`.
pub struct PmiClient {
    rank: usize,
    size: usize,
    app_number: Option<u32>,
    socket: LineSocket,
    kvs_name: String,
    /// Launchers truncate longer values without an error.
    max_value_len: usize,
    exchange_count: u32,
    has_started: bool,
    /// `Some` if the launcher is `farside run`: whether it sends failure notifications.
    reports_failures: Option<bool>,
    deadline: Option<Instant>,
    failure_thread: Option<JoinHandle<()>>,
    finalize_guard: Option<FinalizeGuard>,
}

impl PmiClient {
    /// Sends PMI `init` to the launcher at the other end of `socket`, and queries its limits.
    pub fn new(socket: OwnedFd, rank: usize, size: usize) -> Result<Self> {
        let (kvs_name, reports_failures, deadline, failure_thread, finalize_guard) =
            Default::default();
        let socket = LineSocket::new(socket);
        let mut pmi = Self {
            rank,
            size,
            app_number: None,
            socket,
            kvs_name,
            max_value_len: 0,
            exchange_count: 0,
            has_started: false,
            reports_failures,
            deadline,
            failure_thread,
            finalize_guard,
        };
        let init_reply = pmi.send_request(
            "init pmi_version=1 pmi_subversion=1",
            "response_to_init",
            REPLY_TIMEOUT,
        )?;
        pmi.reports_failures = get_field(&init_reply, "farside_tells").map(|value| value == "1");
        let remaining_ms =
            get_field(&init_reply, "farside_ms_left").and_then(|value| value.parse().ok());
        pmi.deadline = remaining_ms.and_then(|remaining_ms| {
            Instant::now().checked_add(Duration::from_millis(remaining_ms))
        });
        pmi.kvs_name = pmi.query_field("get_my_kvsname", "my_kvsname", "kvsname")?;
        let limit = pmi.query_field("get_maxes", "maxes", "vallen_max")?.parse::<usize>().ok();
        let max_value_len =
            limit.and_then(|limit| limit.checked_sub(PUT_OVERHEAD_LEN + pmi.kvs_name.len()));
        pmi.max_value_len = max_value_len
            .filter(|&max_value_len| max_value_len > 0)
            .ok_or_else(|| invalid_reply_error("vallen_max"))?;
        // Slurm answers -1.
        pmi.app_number = pmi.query_field("get_appnum", "appnum", "appnum")?.parse().ok();
        Ok(pmi)
    }

    /// Takes over an inherited socket. A process can do so only once.
    pub(crate) fn from_inherited(descriptor: RawFd, (rank, size): (usize, usize)) -> Result<Self> {
        Self::new(take_descriptor(descriptor)?, rank, size)
    }

    fn send_request(&mut self, request: &str, expected: &str, timeout: Duration) -> Result<String> {
        let send_result = self.socket.send_text(&format!("cmd={request}\n"));
        let reason = match send_result
            .and_then(|()| self.socket.read_line(Instant::now().checked_add(timeout)))
        {
            Ok(reply)
                if get_field(&reply, "cmd") == Some(expected)
                    && get_field(&reply, "rc").is_none_or(|rc| rc == "0") =>
            {
                return Ok(reply);
            }
            Ok(reply) => get_field(&reply, "msg")
                .map_or(format!("unexpected reply {reply:?}"), |message| message.replace('_', " ")),
            Err(cause) if cause.kind() == io::ErrorKind::TimedOut && request == "barrier_in" => {
                return Err(timeout_error(timeout));
            }
            Err(cause) => cause.to_string(),
        };
        let command = request.split(' ').next().unwrap_or(request);
        Err(Error::new(
            ErrorKind::Protocol,
            format_args!("the launcher failed PMI `{command}`: {reason}"),
        ))
    }

    fn query_field(&mut self, request: &str, expected: &str, key: &str) -> Result<String> {
        let reply = self.send_request(request, expected, REPLY_TIMEOUT)?;
        get_field(&reply, key).map(str::to_owned).ok_or_else(|| invalid_reply_error(key))
    }

    fn put_value(&mut self, name: &str, text: &str) -> Result<()> {
        let mut remaining = text;
        for fragment_index in 0.. {
            let (value, tail) = remaining
                .split_at_checked(self.max_value_len.min(remaining.len()))
                .ok_or_else(|| invalid_reply_error("value"))?;
            let marker = if tail.is_empty() { LAST_MARKER } else { MORE_MARKER };
            let request = format!(
                "put kvsname={} key=farside-{}-{name}-{fragment_index} value={marker}{value}",
                self.kvs_name, self.exchange_count
            );
            self.send_request(&request, "put_result", REPLY_TIMEOUT)?;
            remaining = tail;
            if remaining.is_empty() {
                break;
            }
        }
        Ok(())
    }

    fn get_value(&mut self, name: &str) -> Result<String> {
        let mut text = String::new();
        for fragment_index in 0.. {
            let request = format!(
                "get kvsname={} key=farside-{}-{name}-{fragment_index}",
                self.kvs_name, self.exchange_count
            );
            let value = self.query_field(&request, "get_result", "value")?;
            text += value
                .strip_prefix([MORE_MARKER, LAST_MARKER])
                .ok_or_else(|| invalid_reply_error("value"))?;
            if value.starts_with(LAST_MARKER) {
                break;
            }
        }
        Ok(text)
    }

    fn get_all_separately(&mut self) -> Result<Vec<String>> {
        (0..self.size).map(|rank| self.get_value(&rank.to_string())).collect()
    }

    fn get_all_joined(&mut self, timeout: Duration) -> Result<Vec<String>> {
        if self.rank == 0 {
            let joined: String = self
                .get_all_separately()?
                .iter()
                .map(|address| format!("{}:{address}", address.len()))
                .collect();
            self.put_value("all", &joined)?;
        }
        self.send_request("barrier_in", "barrier_out", timeout)?;
        let joined = self.get_value("all")?;
        let mut remaining = joined.as_str();
        let parse_next = |_| {
            let ((len, tail), address);
            (len, tail) = remaining.split_once(':')?;
            (address, remaining) = tail.split_at_checked(len.parse().ok()?)?;
            Some(address.to_owned())
        };
        (0..self.size)
            .map(parse_next)
            .collect::<Option<_>>()
            .ok_or_else(|| invalid_reply_error("value"))
    }
}

impl Bootstrap for PmiClient {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn allows_further_exchanges(&self) -> bool {
        true
    }

    fn exchange(&mut self, address: &str, timeout: Duration) -> Result<Vec<String>> {
        self.exchange_count += 1;
        self.put_value(&self.rank.to_string(), address)?;
        self.send_request("barrier_in", "barrier_out", timeout)?;
        if self.size <= MAX_DIRECT_JOB_SIZE {
            self.get_all_separately()
        } else {
            self.get_all_joined(timeout)
        }
    }

    fn app_number(&self) -> Option<u32> {
        self.app_number
    }

    fn announce_finalize(&self, failed_ranks: &[usize]) {
        if self.reports_failures.is_some() {
            let time_ns = read_monotonic_clock().as_nanos();
            let failed_ranks = failed_ranks.iter().take(MAX_ANNOUNCED_FAILURES);
            let list = failed_ranks.map(usize::to_string).collect::<Vec<_>>().join(",");
            let _ = self
                .socket
                .send_text(&format!("cmd=farside_finalizing time_ns={time_ns} failed={list}\n"));
        }
    }

    fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// Finalize is armed only now. After a failed start-up it would signal success to the launcher,
    /// and the other ranks would keep waiting.
    fn started(&mut self, on_failure: FailureSink) -> Result<()> {
        let mut socket = self.socket.clone_socket();
        self.has_started = true;
        match self.reports_failures {
            None => {
                let is_slurm = is_slurm_pmi2();
                self.finalize_guard = Some(FinalizeGuard::new(move |disconnection| {
                    let _ = match disconnection {
                        Disconnection::Finalize => {
                            socket.send_text("cmd=finalize\n").and_then(|()| {
                                socket.wait_until_readable(Instant::now() + REPLY_TIMEOUT)
                            })
                        }
                        // Hydra ends the job when the socket closes, with this process's status.
                        Disconnection::Failure if !is_slurm => Ok(()),
                        Disconnection::Failure => {
                            try_flush_c_stdout();
                            socket.send_text("cmd=abort exitcode=1\n")
                        }
                    };
                }))
            }
            Some(true) => {
                socket
                    .send_text("cmd=farside_watch\n")
                    .context("subscribe to the launcher's failure notifications")?;
                let read_failures = move || {
                    let lines = std::iter::from_fn(|| socket.read_line(None).ok());
                    lines
                        .filter_map(|line| get_field(&line, "failed")?.parse().ok())
                        .for_each(on_failure)
                };
                self.failure_thread = Some(spawn("farside failure", read_failures)?);
            }
            Some(false) => {}
        }
        Ok(())
    }

    fn finalize(&self) {
        match &self.finalize_guard {
            Some(finalize_guard) => finalize_guard.finalize(),
            None => drop(self.socket.send_text("cmd=finalize\n")),
        }
    }

    fn abort(&self, code: u8) {
        self.finalize_guard.iter().for_each(FinalizeGuard::disarm);
        // On the stack, since a signal handler may have interrupted `malloc`.
        let mut request = io::Cursor::new([0; 32]);
        let _ = writeln!(request, "cmd=abort exitcode={code}");
        let request = &request.get_ref()[..request.position() as usize];
        let _ = self.socket.send_text(str::from_utf8(request).unwrap_or_default());
    }
}

impl Drop for PmiClient {
    /// Hydra kills the job when a socket closes early, perhaps before the rank has printed its
    /// error. So with launchers other than `farside run`, the inherited socket stays open.
    fn drop(&mut self) {
        if self.reports_failures.is_some() {
            if self.has_started {
                let request =
                    if thread::panicking() { "cmd=farside_panicked\n" } else { "cmd=finalize\n" };
                let _ = self.socket.send_text(request);
            }
            self.socket.shut_down();
        }
        // The failure thread itself may be dropping the world, through a waker.
        let failure_thread = self
            .failure_thread
            .take()
            .filter(|handle| handle.thread().id() != thread::current().id());
        let _ = failure_thread.map(JoinHandle::join);
    }
}

/// Whether the PMI-1 server is Slurm's plugin, and not a Hydra proxy that `srun` has started.
fn is_slurm_pmi2() -> bool {
    ["PMI_JOBID", "SLURM_STEP_ID"].into_iter().all(|name| std::env::var_os(name).is_some())
}

fn invalid_reply_error(key: &str) -> Error {
    Error::new(ErrorKind::Protocol, format_args!("the launcher's PMI reply has no valid {key}"))
}

/// An inherited descriptor is never close-on-exec, so setting that flag also marks it as taken.
fn take_descriptor(descriptor: RawFd) -> Result<OwnedFd> {
    if !is_inherited(descriptor) {
        let message = format_args!(
            "PMI_FD is {descriptor}, which is not a connection to a launcher: a rank can join its job only once, and its children not at all"
        );
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    // SAFETY: `is_inherited` found `descriptor` open, the launcher passed it to this process for
    // PMI, and nothing closes it.
    let inherited = unsafe { BorrowedFd::borrow_raw(descriptor) };
    rustix::net::sockopt::socket_type(inherited)
        .context(format_args!("use PMI_FD {descriptor}"))?;
    fcntl_setfd(inherited, FdFlags::CLOEXEC).context("take over PMI_FD")?;
    std::mem::forget(farside_core::CloseOnFork::new(inherited));
    inherited.try_clone_to_owned().context("take over PMI_FD")
}

pub(crate) fn is_inherited(descriptor: RawFd) -> bool {
    // SAFETY: `F_GETFD` has no side effects, and fails for a closed descriptor.
    unsafe { libc::fcntl(descriptor, libc::F_GETFD) == 0 }
}
