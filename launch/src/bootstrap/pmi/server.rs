use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::get_field;

/// A PMI-1 server. It does no I/O: it maps request lines to reply lines.
///
/// Commands and keys that begin with `farside_` are extensions. A launcher and its ranks may be of
/// different versions, so these names are fixed.
///
/// | Extension | Sender | Meaning |
/// |---|---|---|
/// | `farside_tells` | Launcher, in `response_to_init` | 1 if it offers failure notifications |
/// | `farside_ms_left` | Launcher, in `response_to_init` | The time until the job's time limit |
/// | `farside_watch` | Rank | Subscribes to failure notifications |
/// | `farside_news` | Launcher | A failure notification |
/// | `farside_finalizing` | Rank | When it began to finalize, and the failures that it had seen |
/// | `farside_panicked` | Rank | It disconnects because of a panic |
pub struct Server {
    size: usize,
    /// By rank; missing entries are 0.
    app_numbers: Vec<u32>,
    /// Whether the job continues after a failure, so that ranks should subscribe to notifications.
    reports_failures: bool,
    deadline: Option<Instant>,
    subscribers: Vec<usize>,
    /// By rank: whether it has finalized or exited.
    is_disconnected: Vec<bool>,
    failed_ranks: Vec<usize>,
    values: HashMap<String, String>,
    in_barrier: Vec<usize>,
    /// Once this is set, every barrier fails.
    first_disconnected_rank: Option<usize>,
    /// By rank: whether it has sent `init`, and neither `finalize` nor `farside_panicked` since.
    must_finalize: Vec<bool>,
    /// From the last request.
    event: Option<Event>,
}

/// What a request means for the job, apart from its replies.
pub(crate) enum Event {
    /// The rank asks to end the job with this exit status.
    Abort(u8),
    /// The rank began to finalize or abort at `time`, and had seen `failed_ranks` fail.
    Finalizing { time: Duration, failed_ranks: Vec<usize> },
}

type Replies = Vec<(usize, String)>;

impl Server {
    /// `reports_failures` means that the job continues after a failure.
    pub fn new(size: usize, reports_failures: bool, deadline: Option<Instant>) -> Self {
        let (subscribers, failed_ranks, values, in_barrier) = Default::default();
        Self {
            size,
            app_numbers: Vec::new(),
            reports_failures,
            deadline,
            subscribers,
            is_disconnected: vec![false; size],
            failed_ranks,
            values,
            in_barrier,
            first_disconnected_rank: None,
            must_finalize: vec![false; size],
            event: None,
        }
    }

    /// Sets each rank's answer to `get_appnum`.
    pub(crate) fn with_app_numbers(self, app_numbers: Vec<u32>) -> Self {
        Self { app_numbers, ..self }
    }

    /// Handles a request `line` from `rank`. Returns the reply lines, each with its destination
    /// rank.
    pub fn handle_request(&mut self, rank: usize, line: &str) -> Replies {
        let reply = match (get_field(line, "cmd"), get_field(line, "key"), get_field(line, "value"))
        {
            (Some("init"), ..) => {
                self.must_finalize[rank] = true;
                // Rounded up, so that no rank times out before the launcher's own deadline.
                let remaining_ms = self.deadline.map(|deadline| {
                    deadline.saturating_duration_since(Instant::now()).as_millis() + 1
                });
                let remaining_ms = remaining_ms.map_or(String::new(), |remaining_ms| {
                    format!(" farside_ms_left={remaining_ms}")
                });
                format!(
                    "response_to_init pmi_version=1 pmi_subversion=1 rc=0 farside_tells={}{remaining_ms}",
                    u8::from(self.reports_failures)
                )
            }
            (Some("farside_watch"), ..) if !self.subscribers.contains(&rank) => {
                self.subscribers.push(rank);
                return self
                    .failed_ranks
                    .iter()
                    .map(|&failed_rank| (rank, format_failure_notification(failed_rank)))
                    .collect();
            }
            (Some("get_maxes"), ..) => {
                "maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=65536".into()
            }
            (Some("get_appnum"), ..) => {
                format!("appnum rc=0 appnum={}", self.app_numbers.get(rank).unwrap_or(&0))
            }
            (Some("farside_finalizing"), ..) => {
                let time_ns = get_field(line, "time_ns").and_then(|time_ns| time_ns.parse().ok());
                let list = get_field(line, "failed").unwrap_or_default().split(',');
                let failed_ranks = list.filter_map(|number| number.parse().ok());
                let failed_ranks = failed_ranks.filter(|&number| number < self.size).collect();
                let time = time_ns.map_or(Duration::MAX, Duration::from_nanos);
                self.event = Some(Event::Finalizing { time, failed_ranks });
                return Vec::new();
            }
            // Its peers see it as failed. If it catches the panic, its exit status decides.
            (Some("farside_panicked"), ..) => {
                self.must_finalize[rank] = false;
                return Vec::new();
            }
            (Some("get_universe_size"), ..) => format!("universe_size rc=0 size={}", self.size),
            (Some("get_my_kvsname"), ..) => "my_kvsname rc=0 kvsname=farside".into(),
            (Some("put"), Some(key), Some(value)) => {
                self.values.insert(key.into(), value.into());
                "put_result rc=0".into()
            }
            (Some("get"), Some(key), _) => match self.values.get(key) {
                Some(value) => format!("get_result rc=0 value={value}"),
                None => "get_result rc=-1 msg=no_such_key".into(),
            },
            (Some("barrier_in"), ..) if !self.in_barrier.contains(&rank) => {
                self.in_barrier.push(rank);
                return self.release_barrier();
            }
            (Some("abort"), ..) => {
                let code = get_field(line, "exitcode").and_then(|code| code.parse::<i64>().ok());
                self.event = Some(Event::Abort(code.unwrap_or(1) as u8));
                return Vec::new();
            }
            (Some("finalize"), ..) => {
                (self.is_disconnected[rank], self.must_finalize[rank]) = (true, false);
                "finalize_ack rc=0".into()
            }
            _ => "error rc=-1 msg=unknown_request".into(),
        };
        vec![(rank, format!("cmd={reply}\n"))]
    }

    pub(crate) fn take_event(&mut self) -> Option<Event> {
        self.event.take()
    }

    /// Whether `rank` has joined the job and not finalized, so that its exit would be a failure.
    pub(crate) fn must_finalize(&self, rank: usize) -> bool {
        self.must_finalize[rank]
    }

    /// Handles the closed socket or the exit of `rank`. Returns lines as `handle_request` does.
    pub fn handle_disconnect(&mut self, rank: usize) -> Replies {
        self.first_disconnected_rank.get_or_insert(rank);
        let mut replies = self.release_barrier();
        if !std::mem::replace(&mut self.is_disconnected[rank], true) {
            self.failed_ranks.push(rank);
            replies.extend(
                self.subscribers
                    .iter()
                    .map(|&subscriber| (subscriber, format_failure_notification(rank))),
            );
        }
        replies
    }

    fn release_barrier(&mut self) -> Replies {
        let result = match self.first_disconnected_rank {
            Some(rank) => format!("rc=-1 msg=rank_{rank}_exited_during_start-up"),
            None if self.in_barrier.len() == self.size => "rc=0".into(),
            None => return Vec::new(),
        };
        self.in_barrier
            .drain(..)
            .map(|rank| (rank, format!("cmd=barrier_out {result}\n")))
            .collect()
    }
}

fn format_failure_notification(failed_rank: usize) -> String {
    format!("cmd=farside_news failed={failed_rank}\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn barrier_completes_or_fails_on_all_ranks() {
        let mut server = Server::new(2, false, None);
        server.handle_request(0, "value=v  cmd=put key=k kvsname=farside extra=1");
        assert_eq!(server.handle_request(0, "cmd=barrier_in"), []);
        assert_eq!(server.handle_request(1, "cmd=barrier_in").len(), 2);
        assert_eq!(get_field(&server.handle_request(1, "cmd=get key=k")[0].1, "value"), Some("v"));

        assert_eq!(server.handle_request(0, "cmd=barrier_in"), []);
        assert_eq!(get_field(&server.handle_disconnect(1)[0].1, "rc"), Some("-1"));
    }
}
