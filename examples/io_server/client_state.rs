//! The server's state for one client.
//!
//! Nothing in [`ClientState::progress`] blocks. It locks, issues its accesses and unlocks without
//! waiting for the grant, and calls `wait` only on requests that have tested complete.

use std::collections::VecDeque;

use farside::{Address, Buffer, Request, Result, test_all};

use crate::protocol::{CLIENT, Channel, DESCRIPTOR_TAG, Descriptor, REPORT_TAG, Report, SETUP_TAG};
use crate::ring::Ring;

/// The maximum number of words that the server buffers for each client.
pub const CAPACITY: usize = 256 << 10;

pub struct ClientState {
    pub channel: Channel,
    ring: Ring,
    /// `None` after the client's last descriptor.
    receive: Option<Request<Vec<Descriptor>>>,
    /// A part moves from `announced` through `pending_fetch` to `fetched`.
    announced: VecDeque<Descriptor>,
    pending_fetch: Option<Fetch>,
    fetched: VecDeque<(Descriptor, Vec<Buffer<u64>>)>,
    /// The address of the client's [`Report`].
    control: Address,
    freed_count: usize,
    /// The last report that was started. `pending_report` has its put and unlock until they
    /// complete.
    last_report: Report,
    pending_report: Option<(Request<Vec<Report>>, Request<()>)>,
    /// The number of blocks that were split at the end of the ring.
    pub wrapped_count: usize,
}

/// One shared epoch, with the gets of each part that it fetches.
struct Fetch {
    parts: Vec<(Descriptor, Vec<Request<Buffer<u64>>>)>,
    unlock: Request<()>,
}

impl ClientState {
    pub fn new(channel: Channel) -> Result<Self> {
        let mut control = [Address::default()];
        channel.communicator.recv(&mut control, CLIENT, SETUP_TAG)?;
        Ok(Self {
            ring: Ring::new(channel.communicator.alloc(CAPACITY)?),
            receive: Some(channel.communicator.irecv(
                vec![Descriptor::default()],
                CLIENT,
                DESCRIPTOR_TAG,
            )?),
            announced: VecDeque::new(),
            pending_fetch: None,
            fetched: VecDeque::new(),
            control: control[0],
            freed_count: 0,
            last_report: Report::default(),
            pending_report: None,
            wrapped_count: 0,
            channel,
        })
    }

    /// Advances all pending work without blocking. Returns whether anything progressed.
    pub fn progress(&mut self) -> Result<bool> {
        let has_fetch_progress =
            self.receive_descriptors()? | self.start_fetch()? | self.complete_fetch()?;
        Ok(has_fetch_progress | self.complete_report()? | self.start_report()?)
    }

    /// The descriptor of the oldest part that is fetched but not yet assembled.
    pub fn peek_oldest(&self) -> Option<&Descriptor> {
        self.fetched.front().map(|(descriptor, _)| descriptor)
    }

    /// Passes the fragments of the oldest part to `read`, and then returns them to the ring.
    pub fn consume<R>(&mut self, read: impl FnOnce(&[Buffer<u64>]) -> R) -> R {
        let (_, fragments) = self.fetched.pop_front().expect("consume needs a fetched part");
        let result = read(&fragments);
        fragments.into_iter().for_each(|fragment| self.ring.release(fragment));
        result
    }

    /// Whether the report that all parts are assembled has been written to the client.
    pub fn is_finalized(&self) -> bool {
        self.last_report.finalized != 0 && self.pending_report.is_none()
    }

    fn receive_descriptors(&mut self) -> Result<bool> {
        let mut has_received = false;
        while let Some(receive) = self.receive.take_if(|receive| receive.test()) {
            let (buffer, _) = receive.wait()?;
            if buffer[0].word_count() > 0 {
                self.announced.push_back(buffer[0]);
                self.receive =
                    Some(self.channel.communicator.irecv(buffer, CLIENT, DESCRIPTOR_TAG)?);
            }
            has_received = true;
        }
        Ok(has_received)
    }

    /// Starts to fetch as many announced parts as fit into the ring.
    fn start_fetch(&mut self) -> Result<bool> {
        if self.pending_fetch.is_some() || !self.has_space_for_next() {
            return Ok(false);
        }
        let (epoch, grant) = self.channel.data.ilock_shared(CLIENT)?;
        // The gets are queued until the lock is granted, and the unlock reports any error.
        grant.free();
        let mut parts = Vec::new();
        while self.has_space_for_next() {
            let (descriptor, mut gets) =
                (self.announced.pop_front().expect("has_space_for_next checked it"), Vec::new());
            for block in descriptor.blocks() {
                let head = self.ring.allocate(block.len);
                let head_len = head.len();
                gets.push(epoch.rget(head, block.address)?);
                if head_len < block.len {
                    let tail = self.ring.allocate(block.len - head_len);
                    gets.push(epoch.rget(tail, block.address.offset::<u64>(head_len)?)?);
                    self.wrapped_count += 1;
                }
            }
            parts.push((descriptor, gets));
        }
        self.pending_fetch = Some(Fetch { parts, unlock: epoch.iunlock() });
        Ok(true)
    }

    fn has_space_for_next(&self) -> bool {
        self.announced
            .front()
            .is_some_and(|descriptor| descriptor.word_count() <= self.ring.free_len())
    }

    fn complete_fetch(&mut self) -> Result<bool> {
        let is_complete = |fetch: &mut Fetch| {
            fetch.unlock.test() && fetch.parts.iter().all(|(_, gets)| test_all(gets))
        };
        let Some(Fetch { parts, unlock }) = self.pending_fetch.take_if(is_complete) else {
            return Ok(false);
        };
        unlock.wait()?;
        for (descriptor, gets) in parts {
            let fragments = gets.into_iter().map(|get| Ok(get.wait()?.0)).collect::<Result<_>>()?;
            self.fetched.push_back((descriptor, fragments));
            self.freed_count += descriptor.blocks().count();
        }
        Ok(true)
    }

    /// Reports are cumulative, so a client that holds its lock delays only one.
    fn start_report(&mut self) -> Result<bool> {
        let is_drained =
            self.announced.is_empty() && self.pending_fetch.is_none() && self.fetched.is_empty();
        let finalized = usize::from(self.receive.is_none() && is_drained);
        let report = Report { freed_count: self.freed_count, finalized };
        if self.pending_report.is_some() || report == self.last_report {
            return Ok(false);
        }
        let (epoch, grant) = self.channel.control.ilock_exclusive(CLIENT)?;
        grant.free();
        // The notification lets a client sleep while its ring is full.
        let put = epoch.rput_notify(vec![report], self.control, REPORT_TAG)?;
        (self.last_report, self.pending_report) = (report, Some((put, epoch.iunlock())));
        Ok(true)
    }

    fn complete_report(&mut self) -> Result<bool> {
        let completed = self.pending_report.take_if(|(put, unlock)| put.test() && unlock.test());
        let Some((put, unlock)) = completed else { return Ok(false) };
        put.wait()?;
        unlock.wait()?;
        Ok(true)
    }
}
