//! Handlers of the frames that may need the accumulate lock: `ATOMIC` and `CHUNK`.

use farside_core::{Layout, Rank, Result, Run, Segments, SourceBuffer, Span};
use farside_message::service::{Engine, ProtocolError, decode_header};
use farside_transport::SendHint;
use smallvec::SmallVec;

use super::Target;
use super::handlers::{FrameResult, check_frame_len};
use crate::atomic_op::AtomicOp;
use crate::shared::{LockWords, OwnedAtomics, OwnerBit};
use crate::wire::{ChunkHeader, Header};

/// A parsed `CHUNK` frame. Its addresses have not been checked against the regions.
struct Chunk<'a> {
    header: ChunkHeader,
    /// The target memory that the whole vector operation spans.
    extent: Span,
    segments: Segments,
    operands: &'a [u8],
}

impl Target {
    pub(super) fn handle_atomic(
        &mut self,
        engine: &mut Engine,
        origin: Rank,
        header: &Header,
        payload: &[u8],
    ) -> Result<FrameResult, ProtocolError> {
        let atomic_op = decode_header::<AtomicOp>(payload)?;
        if !atomic_op.is_valid() {
            return Err(ProtocolError::new(format_args!(
                "ATOMIC frame has an unknown operation or type: {atomic_op:?}"
            )));
        }
        let len = atomic_op.element_size();
        let target = self.check_access(origin, header).and_then(|()| {
            let target = self.regions.resolve(header.address, len, header.get_generation());
            target.map_err(|fault| header.reject_address(header.address, len, fault))
        });
        let reply = match target {
            Ok(target) => {
                match try_with_accumulate_lock(&self.lock_words, || atomic_op.apply(target)) {
                    Some(previous) => header.make_reply(previous),
                    None => return Ok(FrameResult::Retry),
                }
            }
            Err(rejection) => rejection,
        };
        engine.send_header(origin, &reply, SendHint::More);
        Ok(FrameResult::Handled)
    }

    #[inline(never)]
    pub(super) fn handle_chunk(
        &mut self,
        engine: &mut Engine,
        origin: Rank,
        header: &Header,
        payload: &[u8],
    ) -> Result<FrameResult, ProtocolError> {
        let Some(chunk) = parse_chunk(header.address, payload) else {
            return Err(ProtocolError::new(format_args!(
                "CHUNK frame of {} bytes has an inconsistent header, run list or operand length",
                payload.len()
            )));
        };
        let ChunkHeader { element_op, is_last, .. } = chunk.header;
        let len = chunk.segments.len();
        check_frame_len(engine, origin, "CHUNK", len)?;
        let target = self.check_access(origin, header).and_then(|()| {
            self.regions
                .resolve_segments(chunk.extent, chunk.segments, header.get_generation())
                .map_err(|(span, fault)| header.reject_address(span.address(), span.len(), fault))
        });
        let mut target = match target {
            Ok(target) => target,
            Err(rejection) => {
                self.partial_accumulates.remove(&origin);
                engine.send_header(origin, &rejection, SendHint::More);
                return Ok(FrameResult::Handled);
            }
        };
        // The origin may access the memory directly once it has the reply. So a get-accumulate
        // buffers the previous values, and sends them after it has written the new ones.
        let is_get_accumulate = element_op.fetches() && element_op.has_operands();
        let mut previous = SmallVec::<u8, 128>::new();
        previous.resize(if is_get_accumulate { len } else { 0 }, 0);
        let mut execute = || {
            if is_get_accumulate {
                target.as_source().copy_to(0, previous.as_mut_slice());
            } else if element_op.fetches() {
                engine.send_data_frame(origin, header.id, target.as_source());
            }
            element_op.apply(&SourceBuffer::from(chunk.operands).into(), &mut target, 0..len);
        };
        if !element_op.is_atomic() {
            execute();
        } else if try_with_accumulate_lock(&self.lock_words, execute).is_none() {
            return Ok(FrameResult::Retry);
        }
        if element_op.is_accumulate() && is_last == 0 {
            self.partial_accumulates.insert(origin);
        } else if !self.partial_accumulates.is_empty() {
            self.partial_accumulates.remove(&origin);
        }
        if is_get_accumulate {
            engine.send_data_frame(origin, header.id, SourceBuffer::from(previous.as_slice()));
        } else if !element_op.fetches() {
            engine.send_header(origin, &header.make_reply(len as u64), SendHint::More);
        }
        Ok(FrameResult::Handled)
    }
}

#[inline]
fn try_with_accumulate_lock<R>(
    lock_words: &Option<OwnedAtomics>,
    update: impl FnOnce() -> R,
) -> Option<R> {
    let words = lock_words.as_deref().expect("`check_access` has found the lock words");
    let _guard = LockWords::new(words).try_lock_accumulate(OwnerBit::ENGINE)?;
    Some(update())
}

/// Parses the `payload` of a `CHUNK` frame whose runs are relative to `address`.
fn parse_chunk(address: u64, payload: &[u8]) -> Option<Chunk<'_>> {
    let (header, payload) = payload.split_at_checked(size_of::<ChunkHeader>())?;
    let header = bytemuck::pod_read_unaligned::<ChunkHeader>(header);
    let element_op = Some(header.element_op).filter(|element_op| element_op.is_valid())?;
    address.checked_add(header.extent)?;
    let start = std::ptr::with_exposed_provenance_mut(address as usize);
    let extent = Span::new(start, header.extent as usize);
    let (runs, operands) =
        payload.split_at_checked(header.run_count as usize * size_of::<Run>())?;
    let runs = runs.chunks(size_of::<Run>()).map(bytemuck::pod_read_unaligned::<Run>);
    let segments: Segments = match runs.clone().next() {
        None => extent.into(),
        Some(Run { offset, len, count: 1, .. }) if header.run_count == 1 => {
            extent.part(offset, len)?.into()
        }
        _ => Segments::new(extent, &Layout::from_runs(runs).ok()?).ok()?,
    };
    let expected_len = if element_op.has_operands() { segments.len() } else { 0 };
    (operands.len() == expected_len && segments.has_whole_elements(element_op.element_size()))
        .then_some(Chunk { header, extent, segments, operands })
}
