//! The engine's state for one peer.

use farside_transport::RouteCapabilities;

use crate::engine::connection::Connection;
use crate::engine::counters::Counters;
use crate::engine::partial_frame::PartialFrame;
use crate::engine::send_queue::SendQueue;
use crate::engine::wakeup_timer::WakeupTimer;
use crate::failure::shutdown::Shutdown;
use crate::matching::sequence::MessageSequences;
use crate::protocol::credit::CreditAccount;

pub(crate) struct Peer {
    pub(crate) connection: Connection,
    pub(crate) wakeup_timer: WakeupTimer,
    pub(crate) credit: CreditAccount,
    pub(crate) capabilities: RouteCapabilities,
    pub(crate) counters: Counters,
    pub(crate) sequences: MessageSequences,
    pub(crate) send_queue: SendQueue,
    /// Set while the transport is receiving the rest of a frame from the peer.
    pub(crate) partial_frame: Option<PartialFrame>,
}

impl Peer {
    pub(crate) fn new(capabilities: RouteCapabilities, credit: CreditAccount) -> Self {
        Self {
            connection: Connection::default(),
            wakeup_timer: WakeupTimer::default(),
            credit,
            capabilities,
            counters: Counters::default(),
            sequences: MessageSequences::default(),
            send_queue: SendQueue::default(),
            partial_frame: None,
        }
    }

    /// Whether new operations with the peer can start without connecting first.
    #[inline]
    pub(crate) fn is_usable(&self, shutdown: &Shutdown) -> bool {
        self.connection.is_open() && shutdown.is_open()
    }
}
