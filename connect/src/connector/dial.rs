//! The order and timing of connection attempts to a peer's addresses, and the error if all fail.
//!
//! An unreachable address may never respond, so attempts overlap, as in RFC 8305.

use std::io::{self, ErrorKind as Cause};
use std::time::{Duration, Instant};

use socket2::SockAddr;

use crate::{Backoff, ConnectOutcome};
use farside_core::get_limit_hint;
use farside_core::{Error, ErrorKind, Rank};

const ATTEMPT_DELAY: Duration = Duration::from_millis(100);
/// A refusal may come from an unrelated host with the same address. The other attempts then get
/// time for a SYN retransmission, but not the whole keepalive timeout.
const TIMEOUT_AFTER_REFUSAL: Duration = Duration::from_millis(2500);
const NO_ROUTE_RETRY_DELAY: Duration = Duration::from_millis(250);
/// The lower bound of `Dial::silent_close_timeout`. It spans many rounds, since a reset can discard
/// the busy message of any one.
const MIN_SILENT_CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Dial {
    addresses: Vec<SockAddr>,
    tried_count: usize,
    /// The slab keys of this dial's pending handshakes.
    handshake_keys: Vec<usize>,
    /// Whether `Response` has been sent, so that the peer may already use the connection.
    has_sent_response: bool,
    /// When to call `poll_action` if no socket event occurs.
    due_time: Option<Instant>,
    failures: Vec<(SockAddr, io::Error)>,
    backoff: Backoff,
    /// Until this time a missing route counts as a temporary outage.
    deadline: Instant,
    /// The start of the consecutive rounds in which only a silent close has justified a retry.
    first_silent_close: Option<Instant>,
    /// After such rounds for this long, the listener counts as an unrelated program.
    silent_close_timeout: Duration,
}

pub(super) enum DialAction {
    Try(SockAddr),
    Wait,
    /// Every address has failed. The caller must call [`Dial::classify_failures`].
    Exhausted,
}

impl Dial {
    pub(super) fn new(addresses: Vec<SockAddr>, now: Instant, keepalive_timeout: Duration) -> Self {
        let (handshake_keys, failures) = Default::default();
        let deadline = now + keepalive_timeout;
        Self {
            addresses,
            tried_count: 0,
            handshake_keys,
            has_sent_response: false,
            due_time: Some(now),
            failures,
            backoff: Backoff::default(),
            deadline,
            first_silent_close: None,
            silent_close_timeout: keepalive_timeout.max(MIN_SILENT_CLOSE_TIMEOUT),
        }
    }

    pub(super) fn handshake_keys(&self) -> &[usize] {
        &self.handshake_keys
    }

    pub(super) fn add_handshake(&mut self, key: usize) {
        self.handshake_keys.push(key);
    }

    pub(super) fn remove_handshake(&mut self, key: usize) {
        self.handshake_keys.retain(|&known_key| known_key != key);
    }

    pub(super) fn has_sent_response(&self) -> bool {
        self.has_sent_response
    }

    /// Stops further attempts, unless the one that has sent `Response` fails.
    pub(super) fn record_response(&mut self) {
        (self.has_sent_response, self.due_time) = (true, None);
        self.first_silent_close = None;
    }

    pub(super) fn due_time(&self) -> Option<Instant> {
        self.due_time
    }

    /// Lets the pending handshakes continue with no time limit.
    pub(super) fn clear_due_time(&mut self) {
        self.due_time = None;
    }

    pub(super) fn poll_action(&mut self, now: Instant) -> DialAction {
        let is_due = self.due_time.is_some_and(|due_time| due_time <= now);
        match self.addresses.get(self.tried_count).cloned() {
            _ if self.has_sent_response => DialAction::Wait,
            Some(address) if is_due => {
                self.tried_count += 1;
                self.due_time = if self.tried_count < self.addresses.len() {
                    Some(now + ATTEMPT_DELAY)
                } else {
                    self.get_round_deadline(now)
                };
                DialAction::Try(address)
            }
            None if is_due || self.handshake_keys.is_empty() => DialAction::Exhausted,
            _ => DialAction::Wait,
        }
    }

    fn get_round_deadline(&self, now: Instant) -> Option<Instant> {
        self.failures
            .iter()
            .any(|(_, cause)| !is_unreachable(cause) && !is_unusable(cause))
            .then(|| now + TIMEOUT_AFTER_REFUSAL)
    }

    pub(super) fn record_failure(&mut self, address: SockAddr, cause: io::Error, now: Instant) {
        self.failures.push((address, cause));
        self.has_sent_response = false;
        self.due_time = if self.tried_count < self.addresses.len() {
            Some(now)
        } else {
            self.due_time.or(self.get_round_deadline(now))
        };
    }

    /// Whether a listener has responded that does not have the job's secret.
    pub(super) fn has_authentication_failure(&self) -> bool {
        self.failures.iter().any(|(_, cause)| cause.kind() == Cause::InvalidData)
    }

    /// Ends a round. Unless the outcome is `Failed`, another round is due later.
    pub(super) fn classify_failures(&mut self, peer: Rank, now: Instant) -> Option<ConnectOutcome> {
        let failures = std::mem::take(&mut self.failures);
        let has_failure =
            |predicate: fn(&io::Error) -> bool| failures.iter().any(|(_, cause)| predicate(cause));
        let create_error = |kind, summary| {
            let details: String =
                failures.iter().map(|(address, cause)| format_failure(address, cause)).collect();
            let error = Error::new(kind, format_args!("{summary}{details}"));
            match failures.iter().find_map(|(_, cause)| cause.raw_os_error()) {
                Some(errno) => error.with_source(io::Error::from_raw_os_error(errno)),
                None => error,
            }
        };
        self.tried_count = 0;
        // A rank sends a busy message before it closes a connection for lack of resources. No
        // unrelated program reuses the random name of a Unix socket.
        let silent_address = failures
            .iter()
            .find_map(|(address, cause)| address.as_socket().filter(|_| is_closed(cause)))
            .filter(|_| !has_failure(|cause| is_temporary(cause) && !is_closed(cause)));
        self.first_silent_close = silent_address.map(|_| self.first_silent_close.unwrap_or(now));
        let timeout = self.silent_close_timeout;
        if let Some((address, start)) = silent_address.zip(self.first_silent_close)
            && now - start >= timeout
        {
            let message = format_args!(
                "the listener at {address} has closed every connection without a handshake for {timeout:?}, so another program has that port"
            );
            return Some(ConnectOutcome::Failed(Error::new(
                ErrorKind::PeerLeft(peer.index()),
                message,
            )));
        }
        if has_failure(is_temporary)
            || (has_failure(is_unusable) && !has_failure(|cause| !is_unusable(cause)))
        {
            let retry = self.backoff.record_failure(now);
            self.due_time = Some(retry.time);
            let error = || create_error(ErrorKind::System, "no connection could be made");
            return retry.is_report_due.then(error).map(ConnectOutcome::Delayed);
        }
        let (kind, summary) = if has_failure(is_connection_refused) {
            (ErrorKind::PeerLeft(peer.index()), "the connection was refused")
        } else if self.addresses.is_empty() {
            (ErrorKind::Unavailable, "every address of its host is also an address of this host")
        } else if now < self.deadline
            && has_failure(|cause| is_unreachable(cause) && cause.kind() != Cause::TimedOut)
        {
            self.due_time = Some(now + NO_ROUTE_RETRY_DELAY);
            return None;
        } else {
            (
                ErrorKind::TimedOut,
                "its host does not answer; check the firewall, or set FARSIDE_INTERFACE",
            )
        };
        Some(ConnectOutcome::Failed(create_error(kind, summary)))
    }
}

/// Whether an end lacks resources, or the listener's backlog is full, or it closed the connection.
fn is_temporary(cause: &io::Error) -> bool {
    !is_connection_refused(cause) && !is_unreachable(cause) && !is_unusable(cause)
}

/// Whether the listener closed the connection without a busy message.
fn is_closed(cause: &io::Error) -> bool {
    matches!(cause.kind(), Cause::UnexpectedEof | Cause::ConnectionReset | Cause::BrokenPipe)
}

fn is_connection_refused(cause: &io::Error) -> bool {
    matches!(cause.kind(), Cause::ConnectionRefused | Cause::InvalidData)
}

/// Whether this host cannot use the address at all, which implies nothing about the peer.
fn is_unusable(cause: &io::Error) -> bool {
    matches!(
        cause.raw_os_error(),
        Some(libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT | libc::EACCES | libc::EPERM | libc::EINVAL)
    )
}

/// Whether `cause` means that no packet came back from the remote host.
pub fn is_unreachable(cause: &io::Error) -> bool {
    matches!(
        cause.kind(),
        Cause::TimedOut | Cause::HostUnreachable | Cause::NetworkUnreachable | Cause::NetworkDown
    )
}

fn format_failure(address: &SockAddr, cause: &io::Error) -> String {
    let prefix = address.as_socket().map_or(String::new(), |address| format!("{address}: "));
    match cause.kind() {
        Cause::ConnectionRefused if prefix.is_empty() => prefix,
        Cause::InvalidData => {
            format!(" ({prefix}authentication failed: the listener has a different secret)")
        }
        kind if kind == Cause::ResourceBusy || is_closed(cause) => format!(
            " ({prefix}closed by the peer, which may have run out of file descriptors; raise its `ulimit -n`)"
        ),
        _ => format!(" ({prefix}{cause}{})", get_limit_hint(cause)),
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use super::*;

    const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(30);

    fn create_address(port: u16) -> SockAddr {
        SocketAddr::from(([127, 0, 0, 1], port)).into()
    }

    fn get_failure_kind(dial: &mut Dial, now: Instant) -> Option<ErrorKind> {
        let ConnectOutcome::Failed(error) = dial.classify_failures(Rank(4), now)? else {
            return None;
        };
        Some(error.kind())
    }

    #[test]
    fn refusal_at_one_address_does_not_cancel_a_pending_attempt() {
        let start = Instant::now();
        let mut dial =
            Dial::new(vec![create_address(1), create_address(2)], start, KEEPALIVE_TIMEOUT);
        assert!(
            matches!(dial.poll_action(start), DialAction::Try(target) if target == create_address(1))
        );
        dial.add_handshake(0);
        assert!(matches!(dial.poll_action(start), DialAction::Wait));
        assert!(
            matches!(dial.poll_action(start + ATTEMPT_DELAY), DialAction::Try(target) if target == create_address(2))
        );
        dial.record_failure(
            create_address(2),
            Cause::ConnectionRefused.into(),
            start + ATTEMPT_DELAY,
        );
        assert!(matches!(dial.poll_action(start + Duration::from_secs(2)), DialAction::Wait));
        assert!(matches!(dial.poll_action(start + Duration::from_secs(3)), DialAction::Exhausted));
        assert_eq!(get_failure_kind(&mut dial, start), Some(ErrorKind::PeerLeft(4)));
    }

    #[test]
    fn refusal_takes_precedence_over_an_unusable_address() {
        let (now, mut dial) = (
            Instant::now(),
            Dial::new(
                vec![create_address(1), create_address(2)],
                Instant::now(),
                KEEPALIVE_TIMEOUT,
            ),
        );
        dial.record_failure(
            create_address(1),
            io::Error::from_raw_os_error(libc::EADDRNOTAVAIL),
            now,
        );
        dial.record_failure(create_address(2), Cause::ConnectionRefused.into(), now);
        assert_eq!(get_failure_kind(&mut dial, now), Some(ErrorKind::PeerLeft(4)));
    }

    #[test]
    fn a_lack_of_descriptors_is_reported_and_never_fails_the_dial() {
        let start = Instant::now();
        let mut dial = Dial::new(vec![create_address(1)], start, KEEPALIVE_TIMEOUT);
        for round in 0..100 {
            let now = start + KEEPALIVE_TIMEOUT * round;
            assert!(matches!(dial.poll_action(now), DialAction::Try(_)));
            dial.record_failure(create_address(1), io::Error::from_raw_os_error(libc::EMFILE), now);
            match dial.classify_failures(Rank(4), now) {
                Some(ConnectOutcome::Delayed(error)) => {
                    assert!(error.to_string().contains("ulimit -n"));
                    assert_eq!(error.raw_os_error(), Some(libc::EMFILE));
                }
                outcome => assert!(round == 0 && outcome.is_none()),
            }
        }
    }

    #[test]
    fn missing_route_is_retried_until_the_keepalive_timeout() {
        let start = Instant::now();
        let mut dial = Dial::new(vec![create_address(1)], start, KEEPALIVE_TIMEOUT);
        let failure_kinds =
            [start, start + KEEPALIVE_TIMEOUT / 2, start + KEEPALIVE_TIMEOUT].map(|now| {
                assert!(matches!(dial.poll_action(now), DialAction::Try(_)));
                dial.record_failure(create_address(1), Cause::NetworkUnreachable.into(), now);
                assert!(matches!(dial.poll_action(now), DialAction::Exhausted));
                get_failure_kind(&mut dial, now)
            });
        assert_eq!(failure_kinds, [None, None, Some(ErrorKind::TimedOut)]);
    }

    #[test]
    fn silent_closes_fail_the_dial_unless_a_busy_message_restarts_the_timeout() {
        use Cause::{ConnectionReset, ResourceBusy, UnexpectedEof};
        let start = Instant::now();
        let mut dial = Dial::new(vec![create_address(1)], start, KEEPALIVE_TIMEOUT);
        for (seconds, cause, expected) in [
            (0, UnexpectedEof, None),
            (30, ResourceBusy, None),
            (100, ResourceBusy, None),
            (101, UnexpectedEof, None),
            (130, ConnectionReset, None),
            (131, UnexpectedEof, Some(ErrorKind::PeerLeft(4))),
        ] {
            let now = start + Duration::from_secs(seconds);
            assert!(matches!(dial.poll_action(now), DialAction::Try(_)));
            dial.record_failure(create_address(1), cause.into(), now);
            assert_eq!(get_failure_kind(&mut dial, now), expected, "after {seconds} s");
        }
    }
}
