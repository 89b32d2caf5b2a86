//! Executes the actions of a trace.

use std::hint::black_box;
use std::thread;
use std::time::Duration;

use farside::{Error, Reduction, Result, Role, Segments, Source, Span, World};
use farside_message::simgrid::{
    Action, CollectiveCall, RecvArgs, RequestKey, ResultScope, SendArgs,
};

use super::requests::{PendingRequest, Requests, allocate_zeroed};
use crate::harness::spin_for;

pub(super) struct Replayer<'a> {
    world: &'a World,
    roles: Vec<Role>,
    has_live_ranks: bool,
    flops_per_second: f64,
    /// The source of every send.
    zeros: &'static [u8],
    /// The destination of every collective.
    recv_buffer: Vec<u8>,
    requests: Requests,
}

/// Traces do not record the reduction operation. This one has the memory traffic of any other.
struct Sum {
    element_size: usize,
}

impl Reduction<u8> for Sum {
    fn reduce(&mut self, input: &[u8], inout: &mut [u8]) {
        inout.iter_mut().zip(input).for_each(|(sum, &byte)| *sum = sum.wrapping_add(byte));
    }

    fn unit(&self) -> usize {
        self.element_size
    }
}

impl<'a> Replayer<'a> {
    /// `sent` and `received` are the largest [buffer lengths](Action::get_buffer_lens) in the trace.
    pub(super) fn new(
        world: &'a World,
        (sent, received): (usize, usize),
        flops_per_second: f64,
    ) -> Result<Self> {
        let roles = (0..world.size()).map(|rank| world.role(rank)).collect::<Result<Vec<_>>>()?;
        let mut zeros = allocate_zeroed(sent)?;
        if roles.iter().any(|&role| role != Role::Hollow) {
            // Unwritten pages all map the zero page, which would be unrealistically fast to read.
            zeros.fill(black_box(0));
        }
        Ok(Self {
            world,
            has_live_ranks: roles.contains(&Role::Live),
            roles,
            flops_per_second,
            zeros: zeros.leak(),
            recv_buffer: allocate_zeroed(received)?,
            requests: Requests::default(),
        })
    }

    /// Whether `action` may be waiting for a live rank.
    pub(super) fn may_await_live_rank(&self, action: &Action) -> bool {
        let is_live = |rank: usize| self.roles.get(rank).is_none_or(|&role| role == Role::Live);
        let sends_to_live_rank = |send: &SendArgs| is_live(send.to);
        let receives_from_live_rank =
            |receive: &RecvArgs| !matches!(receive.from, Source::Rank(rank) if !is_live(rank));
        let involves_live_rank =
            |&[from, to, _]: &RequestKey| is_live(from as usize) || is_live(to as usize);
        self.has_live_ranks
            && match action {
                Action::Send(outgoing, _) => sends_to_live_rank(outgoing),
                Action::Receive(incoming, _) => receives_from_live_rank(incoming),
                Action::SendReceive(first, second) => {
                    first.iter().any(sends_to_live_rank)
                        || second.iter().any(receives_from_live_rank)
                }
                Action::Wait(key) => involves_live_rank(key),
                Action::WaitAll => self.requests.keys().any(involves_live_rank),
                _ => true,
            }
    }

    pub(super) fn execute(&mut self, action: &Action) -> Result<()> {
        match *action {
            Action::NoOp => Ok(()),
            Action::Compute(flops) => self.compute(flops),
            Action::Sleep(time) => {
                thread::sleep(time);
                Ok(())
            }
            // A self-send is guaranteed to be buffered only if it is blocking.
            Action::Send(SendArgs { to, tag, len }, None)
                if to == self.world.rank() || !self.omits_payload(to) =>
            {
                self.world.send(
                    &self.zeros[..if self.omits_payload(to) { 0 } else { len }],
                    to,
                    tag,
                )
            }
            Action::Send(outgoing, key) => {
                self.start_send(outgoing).and_then(|request| self.store_or_wait(request, key))
            }
            Action::Receive(incoming, key) => {
                self.start_receive(incoming).and_then(|request| self.store_or_wait(request, key))
            }
            Action::SendReceive(outgoing, incoming) => {
                let sending = outgoing.map(|send| self.start_send(send)).transpose()?;
                let receiving = incoming.map(|receive| self.start_receive(receive)).transpose()?;
                [sending, receiving]
                    .into_iter()
                    .flatten()
                    .try_for_each(|request| self.requests.complete(request))
            }
            Action::Test(key) => self.requests.test(key),
            Action::Wait(key) => self.requests.wait(key),
            Action::WaitAll => self.requests.wait_all(),
            Action::Collective(ref collective, flops) => {
                self.run_collective(collective)?;
                self.compute(flops)
            }
        }
    }

    fn compute(&self, flops: f64) -> Result<()> {
        let time = Duration::try_from_secs_f64(flops / self.flops_per_second);
        time.map(spin_for)
            .map_err(|_| Error::invalid_input(format_args!("{flops:e} flops would take too long")))
    }

    fn omits_payload(&self, to: usize) -> bool {
        [to, self.world.rank()].iter().all(|&rank| self.roles[rank] == Role::Hollow)
    }

    fn store_or_wait(&mut self, request: PendingRequest, key: Option<RequestKey>) -> Result<()> {
        match key {
            Some(key) => self.requests.add(key, request),
            None => self.requests.complete(request),
        }
    }

    fn start_send(&self, SendArgs { to, tag, len }: SendArgs) -> Result<PendingRequest> {
        Ok(match self.omits_payload(to) {
            true => PendingRequest::SendWithoutPayload(self.world.isend_hollow(len, to, tag)?),
            false => PendingRequest::Send(self.world.isend(&self.zeros[..len], to, tag)?),
        })
    }

    fn start_receive(&mut self, RecvArgs { from, tag, len }: RecvArgs) -> Result<PendingRequest> {
        let Some(len) = len else {
            return self.world.irecv_vec(from, tag).map(PendingRequest::Unbounded);
        };
        Ok(PendingRequest::Receive(
            self.world.irecv(self.requests.take_buffer(len)?, from, tag)?,
            len,
        ))
    }

    fn run_collective(&mut self, collective: &CollectiveCall) -> Result<()> {
        let world = self.world;
        let (sent, received) = collective.get_buffer_lens(world.rank(), world.size());
        let (data, buffer) = (&self.zeros[..sent], &mut self.recv_buffer[..received]);
        if self.has_live_ranks {
            buffer.fill(0);
        }
        match *collective {
            CollectiveCall::Barrier => world.barrier(),
            CollectiveCall::Broadcast { root, .. } => world.broadcast(buffer, root),
            CollectiveCall::Reduce { element_size, scope, .. } => match scope {
                ResultScope::Root(root) => world.reduce(buffer, Sum { element_size }, root),
                ResultScope::All => world.allreduce(buffer, Sum { element_size }),
                ResultScope::Inclusive => world.scan(buffer, Sum { element_size }),
                ResultScope::Exclusive => world.exscan(buffer, Sum { element_size }),
            },
            CollectiveCall::Gather { root, .. } => world.gather(data, buffer, root),
            CollectiveCall::Scatter { root, .. } => world.scatter(data, buffer, root),
            CollectiveCall::Allgather { .. } => world.allgather(data, buffer),
            CollectiveCall::Allgatherv { ref lens } => world.allgatherv(data, buffer, lens),
            CollectiveCall::Alltoall { .. } => world.alltoall(data, buffer),
            CollectiveCall::Alltoallv { ref sent, ref received } => {
                world.alltoallv((data, sent), (buffer, received))
            }
            CollectiveCall::Alltoallw { ref sent, ref received } => run_alltoallw(
                world,
                (data, sent.iter().copied()),
                (buffer, received.iter().copied()),
            ),
            CollectiveCall::ReduceScatter { ref lens } => {
                world.reduce_scatter(data, buffer, lens, Sum { element_size: 1 })
            }
        }
    }
}

/// Each buffer is paired with the peer rank and length of each of its parts.
fn run_alltoallw(
    world: &World,
    (data, sent): (&[u8], impl Iterator<Item = (usize, usize)>),
    (buffer, received): (&mut [u8], impl Iterator<Item = (usize, usize)>),
) -> Result<()> {
    let (sends, receives) =
        (split_into_parts(Span::of(data), sent), split_into_parts(Span::of_mut(buffer), received));
    // SAFETY: the parts do not overlap, and `data` and `buffer` are borrowed throughout the call.
    unsafe { world.trade_raw(&sends, &receives) }
}

fn split_into_parts(
    mut remaining: Span,
    lens: impl Iterator<Item = (usize, usize)>,
) -> Vec<(usize, Segments)> {
    let split_next = |(rank, len)| {
        let part;
        (part, remaining) = remaining.split(len);
        (rank, part.into())
    };
    lens.map(split_next).collect()
}
