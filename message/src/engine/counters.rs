use std::ops::AddAssign;
use std::time::Duration;

/// Totals of the traffic with one peer or more, the messages of collectives included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Messages sent.
    pub messages_sent: u64,
    /// Payload bytes of the messages sent.
    pub bytes_sent: u64,
    /// Messages sent by the rendezvous protocol.
    pub rendezvous_sent: u64,
    /// Messages that have arrived, matched or not.
    pub messages_received: u64,
    /// Payload bytes of the messages that have arrived.
    pub bytes_received: u64,
    /// Messages that arrived before their receive was posted.
    pub unexpected: u64,
    /// Messages that a blocking receive took directly from a shared-memory ring.
    pub fast_path_received: u64,
    /// Puts, gets and atomic operations that targeted the peer.
    pub accesses: u64,
    /// Bytes of those one-sided operations.
    pub bytes_accessed: u64,
    /// Frames of every kind that the transport accepted, except those of wake-ups.
    pub frames_sent: u64,
    /// How often this rank woke the peer's progress thread, because a reply was late.
    pub wakeups_sent: u64,
    /// Bytes that this rank's CPU copied: into and out of frames and unexpected messages, and to
    /// and from the peer's memory. RDMA, ownership transfers and TCP sends by reference do not count.
    pub bytes_copied: u64,
    /// Time spent in blocking calls that an event from the peer completed, excluding the first few
    /// microseconds of each call.
    pub waited: Duration,
}

impl Counters {
    #[inline]
    pub(crate) fn count_sent_message(&mut self, len: usize) {
        self.messages_sent += 1;
        self.bytes_sent += len as u64;
    }

    #[inline]
    pub(crate) fn count_received_message(&mut self, len: usize) {
        self.messages_received += 1;
        self.bytes_received = self.bytes_received.wrapping_add(len as u64);
    }

    /// The number of messages sent by the eager protocol.
    pub fn eager_sent(&self) -> u64 {
        self.messages_sent - self.rendezvous_sent
    }
}

impl AddAssign for Counters {
    fn add_assign(&mut self, other: Self) {
        self.messages_sent += other.messages_sent;
        self.bytes_sent += other.bytes_sent;
        self.rendezvous_sent += other.rendezvous_sent;
        self.messages_received += other.messages_received;
        self.bytes_received = self.bytes_received.wrapping_add(other.bytes_received);
        self.unexpected += other.unexpected;
        self.fast_path_received += other.fast_path_received;
        self.accesses += other.accesses;
        self.bytes_accessed += other.bytes_accessed;
        self.frames_sent += other.frames_sent;
        self.wakeups_sent += other.wakeups_sent;
        self.bytes_copied += other.bytes_copied;
        self.waited += other.waited;
    }
}
