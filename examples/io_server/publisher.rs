//! A client's ring buffers, which hold its output until the server has fetched it.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use farside::{Buffer, Raw, Region, Request, Result};

use crate::protocol::{
    Block, CLIENT, Channel, DESCRIPTOR_TAG, Descriptor, REPORT_TAG, Report, SERVER, SETUP_TAG,
};

/// The length of the first ring, in words. Each later ring is at least twice as long.
const INITIAL_RING_LEN: usize = 2 << 10;
/// A client whose ring has this many words and is full waits for the server.
const MAX_RING_LEN: usize = 256 << 10;

pub struct Publisher {
    pub channel: Channel,
    /// New parts go to the last ring. Earlier rings are detached once they are drained.
    rings: VecDeque<Ring>,
    control: Region<Buffer<Report>>,
    /// Completes when the server has put a new report.
    notification: Request<Raw>,
    /// The last report that was read.
    report: Report,
    /// Time spent waiting for locks, sends and the server.
    pub blocked_time: Duration,
    pub attached_count: u64,
    pub detached_count: u64,
}

struct Ring {
    region: Region<Buffer<u64>>,
    /// The index of the next word to write.
    head: usize,
    /// The lengths of the blocks that are not freed, oldest first.
    blocks: VecDeque<usize>,
}

impl Publisher {
    pub fn new(channel: Channel) -> Result<Self> {
        let control = channel.control.attach(channel.communicator.alloc(1)?)?;
        channel.communicator.send(&[control.address()], SERVER, SETUP_TAG)?;
        Ok(Self {
            rings: VecDeque::from([Ring::attach(&channel, INITIAL_RING_LEN)?]),
            control,
            notification: channel.control.inotification(SERVER, REPORT_TAG)?,
            report: Report::default(),
            blocked_time: Duration::ZERO,
            attached_count: 1,
            detached_count: 0,
            channel,
        })
    }

    /// Stores this client's part of an event, and sends its descriptor to the server.
    pub fn publish(&mut self, event_index: u64, sender_count: usize, part: &[u64]) -> Result<()> {
        let blocks = self.store(part)?;
        self.send(Descriptor { event_index, sender_count, blocks })
    }

    /// Copies `part` into a ring.
    pub fn store(&mut self, part: &[u64]) -> Result<[Block; 2]> {
        self.reserve(part.len())?;
        let epoch = measure_time(&mut self.blocked_time, || self.channel.data.lock_shared(CLIENT))?;
        let ring = self.get_current_ring();
        let (first, second) = part.split_at(part.len().min(ring.region.len() - ring.head));
        let blocks = [ring.append(first)?, ring.append(second)?];
        epoch.unlock()?;
        Ok(blocks)
    }

    /// Waits until the server has fetched all parts.
    pub fn drain(&mut self) -> Result<()> {
        self.wait_until(|publisher| publisher.get_current_ring().blocks.is_empty())
    }

    /// Sends the last descriptor, and waits until the server has assembled all parts.
    pub fn finalize(&mut self) -> Result<()> {
        self.send(Descriptor::default())?;
        self.wait_until(|publisher| publisher.report.finalized != 0)
    }

    /// Reads the report in the control window, which the caller must have locked.
    pub fn read_report(&self) -> Result<Report> {
        let mut report = [Report::default()];
        self.control.read(0, &mut report)?;
        Ok(report[0])
    }

    fn send(&mut self, descriptor: Descriptor) -> Result<()> {
        measure_time(&mut self.blocked_time, || {
            self.channel.communicator.send(&[descriptor], SERVER, DESCRIPTOR_TAG)
        })
    }

    fn reserve(&mut self, word_count: usize) -> Result<()> {
        while self.notification.test() {
            self.receive_report()?;
        }
        let ring = self.get_current_ring();
        if ring.free_len() < word_count && ring.region.len() < MAX_RING_LEN {
            let len = word_count.next_power_of_two().max(2 * ring.region.len());
            self.rings.push_back(Ring::attach(&self.channel, len)?);
            self.attached_count += 1;
        }
        self.wait_until(|publisher| publisher.get_current_ring().free_len() >= word_count)
    }

    fn wait_until(&mut self, is_done: impl Fn(&mut Self) -> bool) -> Result<()> {
        while !is_done(self) {
            self.receive_report()?;
        }
        Ok(())
    }

    /// Waits for a report, releases the blocks that it frees, and detaches drained rings.
    fn receive_report(&mut self) -> Result<()> {
        let next = self.channel.control.inotification(SERVER, REPORT_TAG)?;
        let epoch = measure_time(&mut self.blocked_time, || {
            mem::replace(&mut self.notification, next).wait()?;
            self.channel.control.lock_shared(CLIENT)
        })?;
        let report = self.read_report()?;
        epoch.unlock()?;

        let mut freed = report.freed_count - mem::replace(&mut self.report, report).freed_count;
        for ring in &mut self.rings {
            freed -= ring.blocks.drain(..freed.min(ring.blocks.len())).len();
        }
        while self.rings.len() > 1 && self.rings[0].blocks.is_empty() {
            self.rings.pop_front().expect("rings.len() > 1").region.detach();
            self.detached_count += 1;
        }
        Ok(())
    }

    fn get_current_ring(&mut self) -> &mut Ring {
        self.rings.back_mut().expect("the last ring is never detached")
    }
}

impl Ring {
    fn attach(channel: &Channel, len: usize) -> Result<Self> {
        let region = channel.data.attach(channel.communicator.alloc(len)?)?;
        Ok(Self { region, head: 0, blocks: VecDeque::new() })
    }

    fn free_len(&self) -> usize {
        self.region.len() - self.blocks.iter().sum::<usize>()
    }

    /// `words` must fit before the ring's end.
    fn append(&mut self, words: &[u64]) -> Result<Block> {
        if words.is_empty() {
            return Ok(Block::default());
        }
        let address = self.region.address().offset::<u64>(self.head)?;
        self.region.write(self.head, words)?;
        self.head = (self.head + words.len()) % self.region.len();
        self.blocks.push_back(words.len());
        Ok(Block { address, len: words.len() })
    }
}

fn measure_time<R>(total: &mut Duration, operation: impl FnOnce() -> R) -> R {
    let start = Instant::now();
    let result = operation();
    *total += start.elapsed();
    result
}
