//! Non-blocking connection set-up: dialing, accepting, and choosing between simultaneous dials.
//!
//! | State of a [`ConnectionId`] | Stored in | Next |
//! |---|---|---|
//! | Idle | | Dialing, on `dial`. Accepting, on the peer's `Hello`. |
//! | Dialing | `dials`, and `handshakes` for each open attempt | Responded, on a valid `Challenge`. Completed, if every address has failed. |
//! | Responded | As Dialing, with one attempt | Completed, on `Ack`. Dialing, if the attempt fails. |
//! | Accepting | `handshakes` | Completed, on a valid `Response`; but Withheld if this end has Responded and has the lower rank |
//! | Withheld | `handshakes` | Completed, with this end's dial, or with the peer's if that fails |
//! | Completed | `completed` | Deferred, on `defer`. Idle, on `forget`. |
//! | Deferred | `deferred` | Completed, after a backoff delay |

mod deferred;
mod dial;
mod listener;
mod pending_handshake;
#[cfg(test)]
mod tests;
mod timer;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use deferred::DeferredConnections;
pub use dial::is_unreachable;
use dial::{Dial, DialAction};
use farside_core::{Context, Error, ErrorKind, Rank, Result, reserve_descriptor_headroom};
use listener::{AcceptResult, LISTENER_TOKEN, Listener};
use pending_handshake::{HandshakeTable, Origin, PendingHandshake};
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::event::epoll::EventFlags;
use socket2::{SockAddr, Socket, Type};
use timer::Timer;

use crate::backoff::MIN_DELAY;
use crate::handshake::Step;
use crate::{Epoll, Handshake, OwnedSocket, Secret};

const TIMER_TOKEN: u64 = LISTENER_TOKEN - 1;

/// The pending handshakes that are allowed beyond three for each rank. Above that the oldest
/// unauthenticated client is evicted, so that such clients cannot exhaust the file descriptors.
const MAX_UNAUTHENTICATED: usize = 64;

/// The ranks that may connect, and the addresses at which they listen.
pub trait AddressTable: Send {
    /// The number of ranks.
    fn rank_count(&self) -> usize;

    /// Whether `peer`, which may be any number, is allowed to connect.
    fn contains(&self, peer: Rank) -> bool;

    /// The addresses of `peer`, in order of preference.
    fn get_addresses(&self, peer: Rank) -> Vec<SockAddr>;

    /// Called when `peer` has authenticated at `address`.
    fn confirm_address(&self, _peer: Rank, _address: &SockAddr) {}
}

/// Identifies one of the connections to a peer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ConnectionId {
    /// The rank at the other end.
    pub peer: Rank,
    /// Distinguishes the connections to one peer. The transport assigns the values.
    pub channel: u32,
}

impl ConnectionId {
    /// The channel of a peer's first connection.
    pub const DATA: u32 = 0;
}

impl From<Rank> for ConnectionId {
    fn from(peer: Rank) -> Self {
        Self { peer, channel: Self::DATA }
    }
}

/// What [`Connector::progress`] reports for a connection.
pub enum ConnectOutcome {
    /// Both ends are authenticated.
    Connected(OwnedSocket),
    /// One end lacks resources. The dial continues.
    Delayed(Error),
    /// Every address of the peer has failed.
    Failed(Error),
}

/// Establishes at most one authenticated connection for each [`ConnectionId`], without blocking.
pub struct Connector {
    rank: Rank,
    socket_type: Type,
    job: Option<Job>,
    keepalive_timeout: Option<Duration>,
    epoll: Epoll,
    timer: Timer,
    listener: Option<Listener>,
    handshakes: HandshakeTable,
    dials: FxHashMap<ConnectionId, Dial>,
    completed: FxHashSet<ConnectionId>,
    deferred: DeferredConnections,
    outcomes: Vec<(ConnectionId, ConnectOutcome)>,
    is_closed: bool,
    has_authentication_failure: bool,
    /// Why a client was last rejected before its handshake.
    accept_error: Option<Error>,
    is_out_of_descriptors: bool,
}

struct Job {
    secret: Secret,
    address_table: Box<dyn AddressTable>,
}

impl Connector {
    /// A connector for `rank` that dials with `socket_type`. `listener` must be listening already.
    pub fn new(rank: Rank, socket_type: Type, listener: Option<OwnedSocket>) -> Result<Self> {
        let (timer, epoll) = (Timer::new()?, Epoll::new()?);
        epoll.add(&timer, TIMER_TOKEN, EventFlags::IN)?;
        Ok(Self {
            rank,
            socket_type,
            job: None,
            keepalive_timeout: None,
            listener: listener.map(|socket| Listener::new(socket, &epoll)).transpose()?,
            epoll,
            timer,
            handshakes: HandshakeTable::default(),
            dials: FxHashMap::default(),
            completed: FxHashSet::default(),
            deferred: DeferredConnections::default(),
            outcomes: Vec::new(),
            is_closed: false,
            has_authentication_failure: false,
            accept_error: None,
            is_out_of_descriptors: false,
        })
    }

    /// Sets the job's secret and addresses. It must precede `dial` and `progress`.
    pub fn start(&mut self, secret: Secret, address_table: impl AddressTable + 'static) {
        self.job = Some(Job { secret, address_table: Box::new(address_table) });
    }

    /// For TCP: makes sockets fail once the remote host has not responded for `timeout`.
    pub fn set_keepalive_timeout(&mut self, timeout: Duration) {
        self.keepalive_timeout = Some(timeout);
    }

    /// Starts to connect, unless `id` is being dialed or has completed.
    pub fn dial(&mut self, id: impl Into<ConnectionId>) {
        let id = id.into();
        if self.is_closed || self.completed.contains(&id) || self.dials.contains_key(&id) {
            return;
        }
        let addresses = self.get_job().address_table.get_addresses(id.peer);
        let timeout = self.keepalive_timeout.unwrap_or_default();
        self.dials.insert(id, Dial::new(addresses, Instant::now(), timeout));
        self.progress_dial(id);
        if !self.outcomes.is_empty() {
            // The transport calls `progress` only once the file descriptor is readable.
            self.set_timer(Instant::now());
        }
    }

    /// Advances dials and handshakes, and returns the new outcomes.
    pub fn progress(&mut self) -> Vec<(ConnectionId, ConnectOutcome)> {
        for token in self.epoll.poll_ready() {
            match token {
                LISTENER_TOKEN => self.accept_connection(),
                TIMER_TOKEN => self.on_timer(),
                key => self.progress_handshake(key as usize),
            }
        }
        std::mem::take(&mut self.outcomes)
    }

    /// Takes back a connection that the transport could not set up because of `error`. `progress`
    /// returns it again later. Returns `error` if a report is due.
    pub fn defer(&mut self, id: ConnectionId, socket: OwnedSocket, error: Error) -> Option<Error> {
        self.defer_and_notify(id, socket, error, |_, _| {})
    }

    /// [`defer`](Self::defer), which also calls `notify_peer` if a report is due.
    pub fn defer_and_notify(
        &mut self,
        id: ConnectionId,
        socket: OwnedSocket,
        error: Error,
        notify_peer: impl FnOnce(&OwnedSocket, &Error),
    ) -> Option<Error> {
        let retry = self.deferred.record_failure(id, Instant::now());
        let report =
            retry.is_report_due.then_some(error).inspect(|error| notify_peer(&socket, error));
        self.deferred.push(id, socket, retry.time);
        self.set_timer(retry.time);
        report
    }

    /// Frees the state of a completed connection. Its `id` can then complete again.
    pub fn forget(&mut self, id: ConnectionId) {
        self.completed.remove(&id);
        self.deferred.remove_backoff(id);
    }

    /// Makes the file descriptor readable at `time`, or earlier.
    pub fn set_timer(&mut self, time: Instant) {
        self.timer.set_deadline(time);
    }

    /// Closes the listener, and every socket that has not been returned to the transport.
    pub fn close(&mut self) {
        if let Some(listener) = self.listener.take() {
            listener.close(&self.epoll);
        }
        self.handshakes.clear(&self.epoll);
        self.dials.clear();
        self.deferred = DeferredConnections::default();
        self.is_closed = true;
    }

    /// Whether a client has been rejected for lack of file descriptors since the last call.
    pub fn take_is_out_of_descriptors(&mut self) -> bool {
        std::mem::take(&mut self.is_out_of_descriptors)
    }

    /// Whether a dial has failed at a listener with a different secret.
    pub(crate) fn has_authentication_failure(&self) -> bool {
        self.has_authentication_failure
    }

    /// Why a client was last rejected for lack of file descriptors.
    pub(crate) fn accept_error(&self) -> Option<&Error> {
        self.accept_error.as_ref()
    }

    fn get_job(&self) -> &Job {
        self.job.as_ref().expect("`start` has been called")
    }

    fn on_timer(&mut self) {
        self.timer.reset();
        self.listener.iter().for_each(|listener| listener.set_polled(true, &self.epoll));
        for (id, socket) in self.deferred.take_due(Instant::now()) {
            self.outcomes.push((id, ConnectOutcome::Connected(socket)));
        }
        if let Some(time) = self.deferred.find_next_retry_time() {
            self.set_timer(time);
        }
        let scheduled_ids: Vec<_> =
            self.dials.iter().filter_map(|(&id, dial)| dial.due_time().and(Some(id))).collect();
        scheduled_ids.into_iter().for_each(|id| self.progress_dial(id));
    }

    /// Performs the actions of the dial of `id` that are due.
    fn progress_dial(&mut self, id: ConnectionId) {
        let now = Instant::now();
        while let Some(dial) = self.dials.get_mut(&id) {
            let is_hello_sent = |&key: &usize| self.handshakes[key].step() == Step::Challenge;
            match dial.poll_action(now) {
                DialAction::Try(address) => self.start_attempt(id, address, now),
                DialAction::Wait => {
                    return dial.due_time().into_iter().for_each(|time| self.set_timer(time));
                }
                // The kernel accepts connections for a stopped peer, which responds when it
                // resumes.
                DialAction::Exhausted if dial.handshake_keys().iter().any(is_hello_sent) => {
                    return dial.clear_due_time();
                }
                DialAction::Exhausted => {
                    self.has_authentication_failure |= dial.has_authentication_failure();
                    let outcome = dial.classify_failures(id.peer, now);
                    self.cancel_attempts(id, None);
                    match outcome {
                        Some(ConnectOutcome::Failed(error)) => {
                            self.complete_connection(id, Err(error))
                        }
                        delay => self.outcomes.extend(delay.map(|delay| (id, delay))),
                    }
                }
            }
        }
    }

    fn start_attempt(&mut self, id: ConnectionId, address: SockAddr, now: Instant) {
        let result = self.open_socket(id, &address);
        let dial = self.dials.get_mut(&id).expect("only a pending dial starts an attempt");
        match result {
            Ok(key) => {
                dial.add_handshake(key);
                // Within a host, `connect` has completed already.
                if self.handshakes[key].is_connected() {
                    self.progress_handshake(key);
                }
            }
            Err(cause) => dial.record_failure(address, cause, now),
        }
    }

    fn open_socket(&mut self, id: ConnectionId, address: &SockAddr) -> io::Result<usize> {
        reserve_descriptor_headroom();
        let socket_type = self.socket_type.nonblocking();
        let socket = OwnedSocket::open(|| Socket::new(address.domain(), socket_type, None))?;
        match socket.connect(address) {
            Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => return Err(cause),
            _ => {}
        }
        Handshake::new_channel_dialer(&self.get_job().secret, self.rank, id)
            .map(|handshake| {
                PendingHandshake::new(socket, handshake, Origin::Dialed(address.clone()))
            })
            .and_then(|pending| self.insert_handshake(pending))
            .map_err(io::Error::other)
    }

    fn accept_connection(&mut self) {
        let Some(listener) = &mut self.listener else { return };
        match listener.accept_client() {
            AcceptResult::Accepted(socket, order) => {
                // After an error the socket is closed, and the client dials again.
                let key = Handshake::new_listener(&self.get_job().secret, self.rank)
                    .map(|handshake| {
                        PendingHandshake::new(socket, handshake, Origin::Accepted(order))
                    })
                    .and_then(|pending| self.insert_handshake(pending));
                let max_count = 3 * self.get_job().address_table.rank_count() + MAX_UNAUTHENTICATED;
                if self.handshakes.len() > max_count {
                    self.evict_unauthenticated();
                }
                // `Hello` has usually arrived already.
                key.into_iter().for_each(|key| self.progress_handshake(key));
            }
            AcceptResult::OutOfDescriptors { error, is_rejected } => {
                (self.accept_error, self.is_out_of_descriptors) = (Some(error), true);
                self.evict_unauthenticated();
                if !is_rejected {
                    self.pause_listener();
                }
            }
            AcceptResult::OutOfMemory => self.pause_listener(),
            AcceptResult::NoClient => {}
        }
    }

    /// A client that cannot be accepted stays in the backlog, and would keep the listener readable.
    fn pause_listener(&mut self) {
        self.listener.iter().for_each(|listener| listener.set_polled(false, &self.epoll));
        self.set_timer(Instant::now() + MIN_DELAY);
    }

    fn evict_unauthenticated(&mut self) {
        if let Some(key) = self.handshakes.find_oldest_unauthenticated() {
            self.remove_handshake(key).send_busy_message();
        }
    }

    fn insert_handshake(&mut self, pending: PendingHandshake) -> Result<usize> {
        if let Some(timeout) = self.keepalive_timeout {
            pending.enable_keepalive(timeout).context("enable TCP keepalive")?;
        }
        self.handshakes.insert(pending, &self.epoll)
    }

    fn remove_handshake(&mut self, key: usize) -> PendingHandshake {
        let pending = self.handshakes.remove(key, &self.epoll);
        if let Some(dial) = self.dials.get_mut(&pending.connection_id()) {
            dial.remove_handshake(key);
        }
        pending
    }

    fn progress_handshake(&mut self, key: usize) {
        // An earlier event of the same batch may have removed it.
        if !self.handshakes.contains(key) {
            return;
        }
        let result = match self.handshakes[key].dialed_address() {
            Some(_) => self.advance_dialer(key),
            None => self.advance_listener(key),
        };
        if let Err(cause) = result
            && cause.kind() != io::ErrorKind::WouldBlock
        {
            self.fail_handshake(key, cause);
        }
    }

    fn advance_dialer(&mut self, key: usize) -> io::Result<()> {
        let pending = &mut self.handshakes[key];
        if pending.step() == Step::Hello && pending.is_self_connection() {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        pending.transfer_message()?;
        let id = pending.connection_id();
        match pending.step() {
            Step::Challenge => self.handshakes.poll_for_input(key, &self.epoll),
            Step::Response => {
                pending.transfer_message()?;
                self.dials.entry(id).and_modify(Dial::record_response);
                if let Some(address) = self.handshakes[key].dialed_address() {
                    self.get_job().address_table.confirm_address(id.peer, address);
                }
                self.cancel_attempts(id, Some(key));
            }
            _ => {
                let socket = self.remove_handshake(key).into_socket();
                self.complete_connection(id, Ok(socket));
            }
        }
        Ok(())
    }

    fn advance_listener(&mut self, key: usize) -> io::Result<()> {
        let pending = &mut self.handshakes[key];
        if pending.step() == Step::Ack {
            return Err(pending.read_unexpected_input());
        }
        pending.transfer_message()?;
        let id = pending.connection_id();
        if pending.step() == Step::Challenge {
            if !self.get_job().address_table.contains(id.peer) {
                return Err(io::ErrorKind::InvalidData.into());
            }
            return self.handshakes[key].transfer_message();
        }
        if self.completed.contains(&id) {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        // If both ends have sent `Response`, the lower rank's dial wins.
        if !(self.rank < id.peer && self.dials.get(&id).is_some_and(Dial::has_sent_response)) {
            self.send_ack(key);
        }
        Ok(())
    }

    fn send_ack(&mut self, key: usize) {
        let mut pending = self.remove_handshake(key);
        if pending.transfer_message().is_ok() {
            self.complete_connection(pending.connection_id(), Ok(pending.into_socket()));
        }
    }

    fn fail_handshake(&mut self, key: usize, cause: io::Error) {
        let pending = self.remove_handshake(key);
        let (id, Some(address)) = (pending.connection_id(), pending.dialed_address()) else {
            if pending.step() <= Step::Challenge && cause.kind() == io::ErrorKind::InvalidData {
                pending.send_rejection();
            }
            return;
        };
        if let Some(dial) = self.dials.get_mut(&id) {
            dial.record_failure(address.clone(), cause, Instant::now());
            self.handshakes.find_deferred_ack(id).into_iter().for_each(|key| self.send_ack(key));
            self.progress_dial(id);
        }
    }

    fn complete_connection(&mut self, id: ConnectionId, result: Result<OwnedSocket>) {
        self.cancel_attempts(id, None);
        self.dials.remove(&id);
        if let Some(key) = self.handshakes.find_deferred_ack(id) {
            self.remove_handshake(key);
        }
        self.completed.insert(id);
        let outcome = match (result, &self.accept_error) {
            (Ok(socket), _) => ConnectOutcome::Connected(socket),
            // The peer may have exited because this rank rejected it, so the local limit is named.
            (Err(error), Some(cause)) if matches!(error.kind(), ErrorKind::PeerLeft(_)) => {
                let message = format_args!("{error}; earlier error on this rank: {cause}");
                ConnectOutcome::Failed(error.with_message(error.kind(), message))
            }
            (Err(error), _) => ConnectOutcome::Failed(error),
        };
        self.outcomes.push((id, outcome));
    }

    /// Closes the sockets of the dial of `id`, except that of `excluded_key`.
    fn cancel_attempts(&mut self, id: ConnectionId, excluded_key: Option<usize>) {
        let keys = self.dials.get(&id).map_or_default(|dial| dial.handshake_keys().to_vec());
        for key in keys.into_iter().filter(|&key| Some(key) != excluded_key) {
            self.remove_handshake(key);
        }
    }
}

impl AsFd for Connector {
    /// Readable when `progress` has work.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
