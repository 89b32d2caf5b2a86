//! The calls into Farside, on contiguous buffers. Each is written once for the blocking and the
//! nonblocking form, and serves both the fast paths and the plans.

use farside::raw::{CollectiveSignature, GroupScope, Unmanaged, forget_buffers};
use farside::{Communicator, Reduction, Segments, Span};
use smallvec::SmallVec;

use crate::abi::*;
use crate::error::MpiError;
use crate::operation::Reducer;
use crate::request::Operation;

/// One length in bytes per rank.
pub(super) type Lens = SmallVec<usize, 8>;

/// Runs after a collective has succeeded. It owns the buffers that are not the application's.
pub(super) trait CompletionCallback: FnOnce() -> Result<()> + 'static {}

impl<F: FnOnce() -> Result<()> + 'static> CompletionCallback for F {}

/// A blocking collective does not match a nonblocking one.
pub(super) trait Form {
    /// What the call into Farside returns.
    type Started;
    type Output;

    /// Passes `state` to either `run` or `start`.
    fn select<S, E: Into<MpiError>>(
        state: S,
        run: impl FnOnce(S) -> farside::Result<()>,
        start: impl FnOnce(S) -> std::result::Result<farside::Request<()>, E>,
    ) -> Result<Self::Started>;

    /// Has `finish` run once the collective has succeeded. `convert_error` applies to the error of
    /// a request.
    fn add_callback(
        started: Self::Started,
        finish: impl CompletionCallback,
        convert_error: impl FnOnce(MpiError) -> MpiError + 'static,
    ) -> Result<Self::Output>;
}

pub(super) struct Blocking;

pub(super) struct Nonblocking;

impl Form for Blocking {
    type Started = ();
    type Output = ();

    #[inline(always)]
    fn select<S, E: Into<MpiError>>(
        state: S,
        run: impl FnOnce(S) -> farside::Result<()>,
        _: impl FnOnce(S) -> std::result::Result<farside::Request<()>, E>,
    ) -> Result<()> {
        Ok(run(state)?)
    }

    fn add_callback(
        (): (),
        finish: impl CompletionCallback,
        _: impl FnOnce(MpiError) -> MpiError + 'static,
    ) -> Result<()> {
        finish()
    }
}

impl Form for Nonblocking {
    type Started = farside::Request<()>;
    type Output = Operation;

    #[inline(always)]
    fn select<S, E: Into<MpiError>>(
        state: S,
        _: impl FnOnce(S) -> farside::Result<()>,
        start: impl FnOnce(S) -> std::result::Result<farside::Request<()>, E>,
    ) -> Result<Self::Started> {
        start(state).map_err(E::into)
    }

    fn add_callback(
        request: Self::Started,
        finish: impl CompletionCallback,
        convert_error: impl FnOnce(MpiError) -> MpiError + 'static,
    ) -> Result<Operation> {
        Ok(Operation::then_or_else(request, |()| finish(), convert_error))
    }
}

/// A buffer that stays valid until its collective is complete, and is disjoint from the others.
#[derive(Clone, Copy)]
pub(super) struct Bytes(Span);

impl Bytes {
    pub(super) const EMPTY: Self = Self(Span::EMPTY);

    /// # Safety
    /// `span` must not be null, and must be the application's buffer for the collective, or belong
    /// to its [`CompletionCallback`].
    #[inline]
    pub(super) unsafe fn new(span: Span) -> Self {
        Self(span)
    }

    #[inline]
    pub(super) fn span(self) -> Span {
        self.0
    }

    #[inline]
    fn as_slice<'call>(self) -> &'call [u8] {
        // SAFETY: the standard forbids the application to modify its buffers during a collective.
        unsafe { self.0.bytes() }
    }

    #[inline]
    fn as_mut_slice<'call>(self) -> &'call mut [u8] {
        // SAFETY: the application's buffers are disjoint, and it does not access them meanwhile.
        unsafe { std::slice::from_raw_parts_mut(self.0.start(), self.0.len()) }
    }

    #[inline]
    fn to_unmanaged(self) -> Unmanaged<u8> {
        // SAFETY: the buffer is valid, and is not otherwise accessed, until completion.
        unsafe { Unmanaged::new(self.0.start(), self.0.len()) }
    }
}

#[inline(always)]
pub(super) fn barrier<F: Form>(communicator: &Communicator) -> Result<F::Started> {
    F::select(communicator, Communicator::barrier, |communicator| {
        Ok::<_, farside::Error>(communicator.ibarrier())
    })
}

#[inline(always)]
pub(super) fn broadcast<F: Form>(
    communicator: &Communicator,
    data: Bytes,
    root: usize,
) -> Result<F::Started> {
    F::select(
        (),
        |()| communicator.broadcast(data.as_mut_slice(), root),
        |()| communicator.ibroadcast(data.to_unmanaged(), root).map(forget_buffers),
    )
}

pub(super) enum TransferKind {
    Gather(usize),
    Scatter(usize),
    Allgather,
    Allgatherv(Lens),
    Alltoall,
}

#[inline(always)]
pub(super) fn transfer<F: Form>(
    communicator: &Communicator,
    kind: &TransferKind,
    [input, output]: [Bytes; 2],
) -> Result<F::Started> {
    F::select(
        (),
        #[inline(always)]
        |()| {
            let (input, output) = (input.as_slice(), output.as_mut_slice());
            match kind {
                TransferKind::Gather(root) => communicator.gather(input, output, *root),
                TransferKind::Scatter(root) => communicator.scatter(input, output, *root),
                TransferKind::Allgather => communicator.allgather(input, output),
                TransferKind::Allgatherv(lens) => communicator.allgatherv(input, output, lens),
                TransferKind::Alltoall => communicator.alltoall(input, output),
            }
        },
        #[inline(always)]
        |()| {
            let (input, output) = (input.to_unmanaged(), output.to_unmanaged());
            let request = match kind {
                TransferKind::Gather(root) => communicator.igather(input, output, *root),
                TransferKind::Scatter(root) => communicator.iscatter(input, output, *root),
                TransferKind::Allgather => communicator.iallgather(input, output),
                TransferKind::Allgatherv(lens) => communicator.iallgatherv(input, output, lens),
                TransferKind::Alltoall => communicator.ialltoall(input, output),
            };
            request.map(forget_buffers)
        },
    )
}

/// An allgather with `MPI_IN_PLACE`. If `lens` is `None`, the blocks are equal.
#[inline(always)]
pub(super) fn allgather_in_place<F: Form>(
    communicator: &Communicator,
    all: Bytes,
    lens: Option<&[usize]>,
) -> Result<F::Started> {
    F::select(
        (),
        |()| match lens {
            None => communicator.allgather_in_place(all.as_mut_slice()),
            Some(lens) => communicator.allgatherv_in_place(all.as_mut_slice(), lens),
        },
        |()| {
            let request = match lens {
                None => communicator.iallgather_in_place(all.to_unmanaged()),
                Some(lens) => communicator.iallgatherv_in_place(all.to_unmanaged(), lens),
            };
            request.map(forget_buffers)
        },
    )
}

#[derive(Clone, Copy)]
pub(super) enum ResultScope {
    Root(usize),
    All,
    Inclusive,
    Exclusive,
}

impl ResultScope {
    /// Whether `rank` of an intracommunicator receives a result.
    #[inline]
    pub(super) fn includes(self, rank: usize) -> bool {
        match self {
            Self::Root(root) => rank == root,
            Self::All | Self::Inclusive => true,
            Self::Exclusive => rank > 0,
        }
    }
}

/// The reduction is in place if `input` and `output` are the same buffer. On a rank that gets no
/// result they must be, and the buffer is only read.
#[inline(always)]
pub(super) fn reduce<F: Form>(
    communicator: &Communicator,
    scope: ResultScope,
    [input, output]: [Bytes; 2],
    reducer: impl Reduction<u8> + Send + 'static,
) -> Result<F::Started> {
    let root = match scope {
        _ if input.0.start() == output.0.start() => {
            return reduce_in_place::<F>(communicator, scope, output, reducer);
        }
        ResultScope::Root(root) => Some(root),
        ResultScope::All => None,
        ResultScope::Inclusive | ResultScope::Exclusive => {
            output.as_mut_slice().copy_from_slice(input.as_slice());
            return reduce_in_place::<F>(communicator, scope, output, reducer);
        }
    };
    F::select(
        reducer,
        #[inline(always)]
        |reducer| {
            let (input, output) = (input.as_slice(), output.as_mut_slice());
            match root {
                Some(root) => communicator.reduce_into(input, output, reducer, root),
                None => communicator.allreduce_into(input, output, reducer),
            }
        },
        #[inline(always)]
        |reducer| {
            let (input, output) = (input.to_unmanaged(), output.to_unmanaged());
            let request = match root {
                Some(root) => communicator.ireduce_into(input, output, reducer, root),
                None => communicator.iallreduce_into(input, output, reducer),
            };
            request.map(forget_buffers)
        },
    )
}

#[inline(always)]
fn reduce_in_place<F: Form>(
    communicator: &Communicator,
    scope: ResultScope,
    data: Bytes,
    reducer: impl Reduction<u8> + Send + 'static,
) -> Result<F::Started> {
    F::select(
        reducer,
        #[inline(always)]
        |reducer| match scope {
            ResultScope::Root(root) => communicator.reduce(data.as_mut_slice(), reducer, root),
            ResultScope::All => communicator.allreduce(data.as_mut_slice(), reducer),
            ResultScope::Inclusive => communicator.scan(data.as_mut_slice(), reducer),
            ResultScope::Exclusive => communicator.exscan(data.as_mut_slice(), reducer),
        },
        #[inline(always)]
        |reducer| {
            let request = match scope {
                ResultScope::Root(root) => communicator.ireduce(data.to_unmanaged(), reducer, root),
                ResultScope::All => communicator.iallreduce(data.to_unmanaged(), reducer),
                ResultScope::Inclusive => communicator.iscan(data.to_unmanaged(), reducer),
                ResultScope::Exclusive => communicator.iexscan(data.to_unmanaged(), reducer),
            };
            request.map(forget_buffers)
        },
    )
}

/// `lens` has the length of each rank's result.
#[inline(always)]
pub(super) fn reduce_scatter<F: Form>(
    communicator: &Communicator,
    lens: &[usize],
    [input, output]: [Bytes; 2],
    reducer: impl Reduction<u8> + Send + 'static,
) -> Result<F::Started> {
    F::select(
        reducer,
        |op| communicator.reduce_scatter(input.as_slice(), output.as_mut_slice(), lens, op),
        |op| {
            let buffers = (input.to_unmanaged(), output.to_unmanaged());
            communicator.ireduce_scatter(buffers, lens, op).map(forget_buffers)
        },
    )
}

pub(super) fn reduce_between_groups<F: Form>(
    communicator: &Communicator,
    (first_group_len, scope): (usize, &GroupScope),
    [input, output]: [Bytes; 2],
    reducer: Reducer,
) -> Result<F::Started> {
    F::select(
        reducer,
        |reducer| {
            let buffers = (input.as_slice(), output.as_mut_slice());
            communicator.reduce_between_groups(buffers, first_group_len, scope, reducer)
        },
        |reducer| {
            let buffers = (input.to_unmanaged(), output.to_unmanaged());
            communicator
                .ireduce_between_groups(buffers, first_group_len, scope, reducer)
                .map(forget_buffers)
        },
    )
}

/// # Safety
/// Each buffer must be the application's for this collective, or belong to its
/// [`CompletionCallback`].
#[inline(always)]
pub(super) unsafe fn exchange<F: Form>(
    communicator: &Communicator,
    signature: CollectiveSignature,
    [sends, receives]: [&[(usize, Segments)]; 2],
) -> Result<F::Started> {
    F::select(
        (),
        // SAFETY: both kinds of buffer are valid during the call.
        |()| unsafe { communicator.exchange_raw(signature, sends, receives) },
        // SAFETY: both kinds of buffer are valid until the request completes.
        |()| unsafe { communicator.iexchange_raw(signature, sends, receives) },
    )
}
