//! Each rank sends, receives and cancels at random. However the races resolve, the result must be
//! one that MPI's matching rules allow.

use farside::{
    Cancellation, Communicator, ErrorKind, Incoming, Request, Result, Source, Status, Tag, World,
};
use fastrand::Rng;

use super::draw_length;
use crate::support::*;

const TAG_COUNT: u32 = 3;

fn get_max_len() -> usize {
    scale_count(300_000).max(40_000)
}

pub(super) struct MessageModel<'a> {
    communicators: &'a [Communicator; 2],
    /// Each send's communicator index, destination and request. Its index is its sequence number.
    sends: Vec<(usize, usize, Request<Vec<u8>>)>,
    receives: Vec<(Pattern, Receive)>,
}

#[derive(Clone, Copy)]
struct Pattern {
    communicator: usize,
    source: Source,
    tag: Tag,
    /// Whether it was cancelled while messages could still arrive.
    is_cancelled: bool,
}

enum Receive {
    IntoBuffer(Request<Vec<u8>>),
    Allocating(Incoming<Vec<u8>>),
    Completed(Vec<u8>, Status),
}

struct Delivery {
    communicator: usize,
    status: Status,
    sequence: usize,
}

impl Pattern {
    fn accepts(&self, Delivery { communicator, status, .. }: &Delivery) -> bool {
        self.communicator == *communicator
            && [Source::Any, status.source.into()].contains(&self.source)
            && [Tag::Any, status.tag.into()].contains(&self.tag)
    }
}

impl Receive {
    fn cancel(&self) -> Cancellation {
        match self {
            Self::IntoBuffer(request) => request.cancel(),
            Self::Allocating(request) => request.cancel(),
            Self::Completed(..) => Cancellation::TooLate,
        }
    }

    fn wait(self, communicator: usize) -> Result<Option<Delivery>> {
        let (bytes, status) = match self {
            Self::IntoBuffer(request) => request.wait()?,
            Self::Allocating(request) => match request.wait() {
                Err(error) if error.kind() == ErrorKind::Cancelled => return Ok(None),
                received => received?,
            },
            Self::Completed(bytes, status) => (bytes, status),
        };
        assert!(
            bytes[status.bytes..].iter().all(|&byte| byte == 0),
            "the receive wrote beyond its message"
        );
        Ok((!status.cancelled).then(|| {
            let sequence = usize::from(bytes[0]);
            verify_pattern(
                &bytes[1..status.bytes],
                sequence << 8 | status.source << 4 | status.tag as usize,
            );
            Delivery { communicator, status, sequence }
        }))
    }
}

impl<'a> MessageModel<'a> {
    pub(super) fn new(communicators: &'a [Communicator; 2]) -> Self {
        Self { communicators, sends: Vec::new(), receives: Vec::new() }
    }

    pub(super) fn run_step(&mut self, rng: &mut Rng) -> Result<()> {
        let communicator = rng.usize(..2);
        let endpoint = &self.communicators[communicator];
        let (peer, tag) = (rng.usize(..endpoint.size()), rng.u32(..TAG_COUNT));
        let source = if rng.u8(..3) == 0 { Source::Any } else { peer.into() };
        let recv_tag = if rng.u8(..3) == 0 { Tag::Any } else { tag.into() };
        let receive = match rng.u8(..12) {
            0..5 => {
                let (sequence, mut data) =
                    (self.sends.len(), vec![0; 1 + draw_length(rng, get_max_len())]);
                data[0] = sequence as u8;
                fill_pattern(&mut data[1..], sequence << 8 | endpoint.rank() << 4 | tag as usize);
                let send = if rng.u8(..4) == 0 {
                    endpoint.issend(data, peer, tag)
                } else {
                    endpoint.isend(data, peer, tag)
                };
                self.sends.push((communicator, peer, send?));
                None
            }
            5 | 6 => Some(Receive::IntoBuffer(endpoint.irecv(
                vec![0; 1 + get_max_len()],
                source,
                recv_tag,
            )?)),
            7 | 8 => Some(Receive::Allocating(endpoint.irecv_vec(source, recv_tag)?)),
            9 => endpoint
                .improbe(source, recv_tag)?
                .map(|message| message.into_vec())
                .transpose()?
                .map(|received| Receive::Completed(received.0, received.1)),
            10 => rng.choice(&self.sends).map(|send| send.2.cancel()).and(None),
            _ => {
                if let Some((pattern, receive)) = rng.choice(&mut self.receives) {
                    pattern.is_cancelled |= receive.cancel() == Cancellation::Done;
                }
                None
            }
        };
        let pattern = Pattern { communicator, source, tag: recv_tag, is_cancelled: false };
        self.receives.extend(receive.map(|receive| (pattern, receive)));
        Ok(())
    }

    pub(super) fn finish(mut self, world: &World) -> Result<()> {
        // Frames arrive in order, so all ranks' messages and cancellations precede this.
        allgather(world, 0u8)?;
        self.receives.iter().for_each(|(_, receive)| _ = receive.cancel());
        for (communicator, endpoint) in self.communicators.iter().enumerate() {
            while let Some(message) = endpoint.improbe(Source::Any, Tag::Any)? {
                let (bytes, status) = message.into_vec()?;
                let pattern = Pattern {
                    communicator,
                    source: status.source.into(),
                    tag: Tag::Any,
                    is_cancelled: false,
                };
                self.receives.push((pattern, Receive::Completed(bytes, status)));
            }
        }
        let results = self
            .receives
            .into_iter()
            .map(|(pattern, receive)| Ok((pattern, receive.wait(pattern.communicator)?)));
        let results = results.collect::<Result<Vec<_>>>()?;
        check_order(&results);

        // Indexed by world rank, with one bit per sequence number.
        let (mut sent, mut received) = (vec![0u64; world.size()], vec![0u64; world.size()]);
        for (sequence, (communicator, destination, send)) in self.sends.into_iter().enumerate() {
            sent[self.communicators[communicator].job_rank(destination)?] |=
                u64::from(!send.wait()?.1.cancelled) << sequence;
        }
        for Delivery { communicator, status, sequence } in
            results.iter().filter_map(|result| result.1.as_ref())
        {
            let bits = &mut received[self.communicators[*communicator].job_rank(status.source)?];
            assert_eq!(
                std::mem::replace(bits, *bits | 1 << sequence) >> sequence & 1,
                0,
                "a message was delivered twice"
            );
        }
        let mut expected = vec![0; world.size()];
        world.alltoall(&sent, &mut expected)?;
        assert_eq!(received, expected, "exactly the uncancelled sends must be delivered");
        Ok(())
    }
}

/// Checks the non-overtaking rule. `results` are in the order in which the receives were posted.
fn check_order(results: &[(Pattern, Option<Delivery>)]) {
    for (index, (pattern, delivery)) in results.iter().enumerate() {
        assert!(delivery.as_ref().is_none_or(|delivery| pattern.accepts(delivery)));
        let later_deliveries = results[index + 1..].iter().filter_map(|result| result.1.as_ref());
        for missed in
            later_deliveries.filter(|delivery| pattern.accepts(delivery) && !pattern.is_cancelled)
        {
            let delivery =
                delivery.as_ref().expect("a message skipped an earlier matching receive");
            assert!(
                delivery.status.source != missed.status.source
                    || delivery.sequence < missed.sequence,
                "a message overtook another"
            );
        }
    }
}
