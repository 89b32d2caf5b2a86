//! Connection setup (wireup), and the handling of out-of-band messages.

use std::time::Instant;

use super::close::RemoteCloseState;
use super::connection::{Connection, State};
use super::oob::{OobMessage, RedialFailure};
use super::tx::SendQueue;
use super::wakeup::OobWaker;
use super::{Device, RdmaTransport};
use crate::connect::{
    Backoff, ConnectionId, OwnedSocket, generate_random_bytes, peer_delay_error,
    push_connected_event, report_connect_outcome,
};
use crate::{ErrorKind, Event, Rank};

/// The state of a connection before `ReadyToSend`.
#[derive(Default)]
pub(super) struct Setup {
    /// From the peer's `Hello`, until `Device::connect_endpoint` has succeeded.
    endpoint_address: Option<String>,
    is_peer_ready: bool,
    backoff: Backoff,
    retry_time: Option<Instant>,
    /// Whether either side has reported a lack of resources.
    pub(super) is_delayed: bool,
}

impl<D: Device> RdmaTransport<D> {
    pub(super) fn progress_connector(&mut self) {
        for (id, outcome) in self.oob.progress_connector() {
            if id.channel != ConnectionId::DATA {
                // The peer may have dialed right after its `Release`.
                self.progress_oob(id.peer);
                match self.oob.finish_redial(id, outcome) {
                    Some(RedialFailure::Lost(loss)) => self.on_channel_lost(id.peer, loss),
                    Some(RedialFailure::Unanswered) => self.check_link(id.peer),
                    None => {}
                }
            } else if let Some(socket) = report_connect_outcome(&mut self.events, id.peer, outcome)
            {
                self.start_wireup(id.peer, socket);
            }
        }
    }

    fn start_wireup(&mut self, peer: Rank, socket: OwnedSocket) {
        let create_endpoint = || {
            let connection_token = u32::from_ne_bytes(generate_random_bytes()?);
            Ok((connection_token, self.resources.create_endpoint(peer)?))
        };
        let (connection_token, endpoint_address) =
            match self.oob.add_channel(peer, socket, create_endpoint) {
                Ok(created) => created,
                Err(report) => {
                    return self
                        .events
                        .extend(report.map(|error| Event::ConnectDelayed(peer, error)));
                }
            };
        let credits = self.resources.credit_pool.add_peer(peer);
        self.resources.post_committed_receives();
        self.oob.send_message(
            peer,
            OobMessage::Hello(connection_token, credits.receive_window() as u8, endpoint_address),
        );
        self.connections[peer.index()] = Some(Box::new(Connection {
            state: State::Init,
            setup: Setup::default(),
            send_queue: SendQueue::new(self.rank, peer, credits),
            waker: self.resources.device.event_fd().is_none().then(OobWaker::new),
            is_busy: false,
            connection_token,
            expected_sequence: 0,
            reorder_buffer: Vec::new(),
            received_first_packet: false,
            closing: None,
        }));
        self.open_peers.insert(peer);
    }

    /// Handles the messages on the out-of-band socket of `peer`.
    pub(super) fn progress_oob(&mut self, peer: Rank) {
        self.had_completions = true;
        while let Some(result) = self.oob.recv_message(peer)
            && let Some(connection) = self.connections[peer.index()].as_deref_mut()
        {
            match (result, connection.state) {
                (Err(loss), _) => self.on_channel_lost(peer, loss),
                (Ok(OobMessage::Drained), _) => self.close_connection(
                    peer,
                    "the peer closed the connection",
                    RemoteCloseState::Drained,
                ),
                (Ok(OobMessage::Wakeup), _) => {}
                (Ok(OobMessage::Connections(addresses)), _) => {
                    self.resources.device.add_peer_connections(peer, &addresses)
                }
                (Ok(_), _) if connection.closing.is_some() => {}
                (
                    Ok(OobMessage::Hello(connection_token, window, endpoint_address)),
                    State::Init,
                ) => {
                    connection.send_queue.sender.connection_token = connection_token;
                    connection.send_queue.credits.set_send_window(window.into());
                    connection.setup.endpoint_address = Some(endpoint_address);
                    self.advance_setup(peer);
                }
                (Ok(OobMessage::Ready | OobMessage::Delayed(_)), State::ReadyToSend) => {}
                (Ok(OobMessage::Ready), _) => {
                    connection.setup.is_peer_ready = true;
                    self.advance_setup(peer);
                }
                (Ok(OobMessage::Delayed(reason)), _) => {
                    connection.setup.is_delayed = true;
                    self.events.push_back(Event::ConnectDelayed(peer, peer_delay_error(&reason)));
                }
                (Ok(OobMessage::Failed(reason)), _) => self.close_connection(
                    peer,
                    format_args!("the peer closed the connection: {reason}"),
                    RemoteCloseState::Active,
                ),
                (Ok(_), _) => self.fail_connection(
                    peer,
                    "protocol error: a second `hello` on the out-of-band socket",
                ),
            }
        }
    }

    #[cold]
    pub(super) fn advance_setups(&mut self) {
        std::mem::take(&mut self.connecting_peers)
            .into_iter()
            .for_each(|peer| self.advance_setup(peer));
    }

    /// Runs the setup steps that the peer's messages allow. `peer` stays in `connecting_peers`
    /// while a step must be retried.
    fn advance_setup(&mut self, peer: Rank) {
        let connection = self.connections[peer.index()].as_deref_mut();
        let Some(connection) = connection.filter(|connection| {
            connection.state != State::ReadyToSend && connection.closing.is_none()
        }) else {
            return;
        };
        let (setup, device, now) =
            (&mut connection.setup, &mut self.resources.device, Instant::now());
        let result = match &setup.endpoint_address {
            _ if setup.retry_time.is_some_and(|time| now < time) => Ok(false),
            Some(endpoint_address) => match device.connect_endpoint(peer, endpoint_address) {
                Ok(()) => {
                    (setup.endpoint_address, connection.state) = (None, State::ReadyToReceive);
                    self.resources.receive_queue.add_endpoint(device, peer);
                    self.oob.send_message(peer, OobMessage::Ready);
                    return self.advance_setup(peer);
                }
                Err(error) if error.kind() == ErrorKind::OutOfMemory => Err(error),
                Err(error) => return self.fail_connection(peer, error),
            },
            None if setup.is_peer_ready && connection.state == State::ReadyToReceive => {
                device.poll_connect(peer)
            }
            None => return,
        };
        match result {
            Ok(true) => return self.mark_ready_to_send(peer),
            Ok(false) => {}
            Err(error) => {
                let retry = setup.backoff.record_failure(now);
                setup.retry_time = Some(retry.time);
                if retry.is_report_due {
                    setup.is_delayed = true;
                    self.oob.send_message(peer, OobMessage::Delayed(error.to_string()));
                    self.events.push_back(Event::ConnectDelayed(peer, error));
                }
            }
        }
        if !self.connecting_peers.contains(&peer) {
            self.connecting_peers.push(peer);
        }
    }

    /// Called once the device has connected, which a packet from `peer` also shows.
    pub(super) fn mark_ready_to_send(&mut self, peer: Rank) {
        let connection = self.connections[peer.index()].as_deref_mut();
        if let Some(connection) =
            connection.filter(|connection| connection.state == State::ReadyToReceive)
        {
            connection.state = State::ReadyToSend;
            if let Some(addresses) = self.resources.device.list_connections(peer) {
                self.oob.send_message(peer, OobMessage::Connections(addresses));
            }
            self.oob.finish_wireup(peer);
            push_connected_event(&mut self.events, peer);
        }
    }
}
