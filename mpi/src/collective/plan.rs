//! A collective with validated arguments, which can be run any number of times.

use std::convert::identity;

use farside::raw::{CollectiveSignature, GroupScope};
use farside::{Communicator, Segments};

use super::form::{self, Bytes, CompletionCallback, Form, Lens, ResultScope, TransferKind};
use crate::abi::*;
use crate::datatype::packing::Packed;
use crate::operation::Reducer;

/// Buffers by rank in the underlying communicator, which spans both groups of an intercommunicator.
pub(super) type PeerBuffers = Vec<(usize, Segments)>;

pub(super) enum Plan {
    Barrier,
    Broadcast {
        data: Segments,
        root: usize,
    },
    /// With `is_in_place`, `input` lies inside `output`; for a scatter, the reverse.
    Transfer {
        kind: TransferKind,
        input: Segments,
        output: Segments,
        is_in_place: bool,
    },
    /// If `output` is `None`, this rank only contributes.
    Reduce {
        scope: ResultScope,
        input: Segments,
        output: Option<Segments>,
        reducer: Reducer,
    },
    /// `lens` has the length of each rank's result.
    ReduceScatter {
        input: Segments,
        output: Segments,
        lens: Lens,
        reducer: Reducer,
        is_in_place: bool,
    },
    Exchange {
        signature: CollectiveSignature,
        sends: PeerBuffers,
        receives: PeerBuffers,
        is_in_place: bool,
    },
    /// A reduction on an intercommunicator.
    ReduceBetweenGroups {
        first_group_len: usize,
        scope: GroupScope,
        input: Segments,
        output: Segments,
        reducer: Reducer,
    },
}

impl Plan {
    pub(super) fn start<F: Form>(&self, communicator: &Communicator) -> Result<F::Output> {
        match self {
            Self::Barrier => {
                F::add_callback(form::barrier::<F>(communicator)?, || Ok(()), identity)
            }
            &Self::Broadcast { ref data, root } => {
                let ([_, data], finish) = match root == communicator.rank() {
                    true => borrow_buffers(None, Packed::for_reading(data)?),
                    false => borrow_buffers(None, Packed::for_writing(data, None)?),
                };
                F::add_callback(form::broadcast::<F>(communicator, data, root)?, finish, identity)
            }
            Self::Transfer { kind, input, output, is_in_place } => {
                let (input, output) = match (kind, is_in_place) {
                    (TransferKind::Scatter(_), true) => {
                        (Packed::for_reading(input)?, Packed::allocate(output.len())?)
                    }
                    (_, true) => (Packed::copy_from(input)?, Packed::for_writing(output, None)?),
                    _ => (Packed::for_reading(input)?, Packed::for_writing(output, None)?),
                };
                let (buffers, finish) = borrow_buffers(Some(input), output);
                F::add_callback(form::transfer::<F>(communicator, kind, buffers)?, finish, identity)
            }
            Self::Reduce { scope, input, output, reducer } => {
                let (buffers, finish) = match output {
                    None => borrow_buffers(None, Packed::for_reading(input)?),
                    Some(output) if input.contiguous().is_some() => borrow_buffers(
                        Some(Packed::for_reading(input)?),
                        Packed::for_writing(output, None)?,
                    ),
                    Some(output) => borrow_buffers(None, Packed::for_writing(output, Some(input))?),
                };
                let started = form::reduce::<F>(communicator, *scope, buffers, reducer.clone())?;
                F::add_callback(started, finish, reducer.create_error_converter())
            }
            Self::ReduceScatter { input, output, lens, reducer, is_in_place } => {
                let input = match is_in_place {
                    true => Packed::copy_from(input)?,
                    false => Packed::for_reading(input)?,
                };
                let (buffers, finish) =
                    borrow_buffers(Some(input), Packed::for_writing(output, None)?);
                let started =
                    form::reduce_scatter::<F>(communicator, lens, buffers, reducer.clone())?;
                F::add_callback(started, finish, reducer.create_error_converter())
            }
            Self::Exchange { signature, sends, receives, is_in_place } => {
                let copies = sends
                    .iter()
                    .take_while(|_| *is_in_place)
                    .map(|(_, data)| Packed::copy_from(data))
                    .collect::<Result<Vec<_>>>()?;
                let copied_sends: PeerBuffers = sends
                    .iter()
                    .zip(&copies)
                    .map(|((destination, _), copy)| (*destination, copy.span().into()))
                    .collect();
                let sends = if *is_in_place { &copied_sends } else { sends };
                // SAFETY: each buffer is the application's, or one of `copies`.
                let started =
                    unsafe { form::exchange::<F>(communicator, *signature, [sends, receives]) }?;
                let finish = || {
                    drop(copies);
                    Ok(())
                };
                F::add_callback(started, finish, identity)
            }
            Self::ReduceBetweenGroups { first_group_len, scope, input, output, reducer } => {
                // The standard does not allow `MPI_IN_PLACE` here, but it has an obvious meaning.
                let input = match input.memory().start() == output.memory().start() {
                    true => Packed::copy_from(input)?,
                    false => Packed::for_reading(input)?,
                };
                let (buffers, finish) =
                    borrow_buffers(Some(input), Packed::for_writing(output, None)?);
                let groups = (*first_group_len, scope);
                let started = form::reduce_between_groups::<F>(
                    communicator,
                    groups,
                    buffers,
                    reducer.clone(),
                )?;
                F::add_callback(started, finish, reducer.create_error_converter())
            }
        }
    }
}

/// Returns the bytes of `input` and `output`, and the function that owns both and writes `output`
/// back. Without an `input`, the bytes of `output` are returned twice.
fn borrow_buffers(input: Option<Packed>, output: Packed) -> ([Bytes; 2], impl CompletionCallback) {
    let spans = [input.as_ref().unwrap_or(&output).span(), output.span()];
    let finish = || {
        drop(input);
        output.finish()
    };
    // SAFETY: each span is the application's buffer, or a copy that `finish` owns.
    (spans.map(|span| unsafe { Bytes::new(span) }), finish)
}
