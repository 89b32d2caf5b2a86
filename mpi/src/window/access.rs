//! Puts, gets and atomic operations. The standard requires their local buffers to stay valid and
//! untouched until the operation completes locally.

use farside::{Address, Epoch, Receipt, ScalarKind, Span};

use super::accumulate::fetch;
use super::target::{LocalBuffer, StartResult, Target, truncate_to};
use crate::abi::*;
use crate::request::{publish_immediate, publish_without_status};

/// A put up to this length is copied, and blocks if too many are outstanding, which bounds memory.
const MAX_BLOCKING_PUT_LEN: usize = 1024;

impl Target {
    fn put(self, (address, count, datatype): LocalBuffer) -> StartResult {
        let data = datatype.locate(address, count)?;
        let Some(location) = self.locate(self.datatype.get_committed()?, Some(data.len()))? else {
            return Ok(None);
        };
        match (data.contiguous(), &location.layout) {
            (Some(span), None) => put_span((location.epoch, span, location.address)),
            // SAFETY: the origin buffer is valid and unchanged until the put completes.
            _ => Ok(Some(unsafe {
                location.epoch.rput_segments_raw(data, location.target_buffer())
            }?)),
        }
    }

    fn get(self, (address, count, datatype): LocalBuffer) -> StartResult {
        let Some(location) = self.locate(self.datatype.get_committed()?, None)? else {
            return Ok(None);
        };
        let destination = truncate_to(datatype.locate(address, count)?, location.len)?;
        match (destination.contiguous(), &location.layout) {
            (Some(span), None) => get_span((location.epoch, span, location.address)),
            // SAFETY: the origin buffer is valid and untouched until the get completes.
            _ => Ok(Some(unsafe {
                location.epoch.rget_segments_raw(destination, location.target_buffer())
            }?)),
        }
    }
}

#[inline(always)]
fn put_span((epoch, data, target): (&Epoch, Span, Address)) -> StartResult {
    if data.len() <= MAX_BLOCKING_PUT_LEN {
        // SAFETY: the origin buffer is valid and unchanged until the put completes.
        unsafe { epoch.put_raw(data, target) }?;
        return Ok(None);
    }
    // SAFETY: the origin buffer is valid and unchanged until the put completes.
    Ok(Some(unsafe { epoch.rput_raw(data, target) }?))
}

/// [`put_span`] for a call without a request.
#[inline(always)]
fn put_span_deferred((epoch, data, target): (&Epoch, Span, Address)) -> Result<()> {
    #[inline(never)]
    fn put_large(epoch: &Epoch, data: Span, target: Address) -> Result<()> {
        // SAFETY: the origin buffer is valid and unchanged until the next flush.
        Ok(unsafe { epoch.put_deferred_raw(data, target) }?)
    }

    if data.len() > MAX_BLOCKING_PUT_LEN {
        return put_large(epoch, data, target);
    }
    put_span((epoch, data, target)).map(drop)
}

#[inline(always)]
fn get_span_deferred((epoch, destination, target): (&Epoch, Span, Address)) -> Result<()> {
    // SAFETY: the origin buffer is valid and untouched until the next flush.
    Ok(unsafe { epoch.get_deferred_raw(destination, target) }?)
}

#[inline(always)]
fn get_span((epoch, destination, target): (&Epoch, Span, Address)) -> StartResult {
    // SAFETY: the origin buffer is valid and untouched until the get completes.
    Ok(Some(unsafe { epoch.rget_raw(destination, target) }?))
}

#[inline(always)]
fn publish_rma_request(win: Win, started: StartResult, result: Out<Request>) -> Result<()> {
    match started? {
        Some(request) => publish_without_status(win.0, (request, Receipt::default()), result),
        None => publish_immediate(result),
    }
}

calls! {
    large fn Put(data: In<Void>, count: N, datatype: Datatype, rank: Int, displacement: Aint, target_count: N, target_type: Datatype, win: Win) [win] {
        let target = Target::new(win, (rank, displacement), target_count, target_type);
        if let Some(resolved) = target.try_resolve_contiguous(data.address(), count, datatype) {
            return put_span_deferred(resolved);
        }
        run_slow_path(move || target.release_to_flush(target.put((data.address(), count.to_i64(), datatype))))?
    }
    large fn Rput(data: In<Void>, count: N, datatype: Datatype, rank: Int, displacement: Aint, target_count: N, target_type: Datatype, win: Win, request: Out<Request>) [win] {
        let target = Target::new(win, (rank, displacement), target_count, target_type);
        if let Some(resolved) = target.try_resolve_contiguous(data.address(), count, datatype) {
            return publish_rma_request(win, put_span(resolved), request);
        }
        run_slow_path(move || publish_rma_request(win, target.put((data.address(), count.to_i64(), datatype)), request))?
    }
    large fn Get(buffer: Out<Void>, count: N, datatype: Datatype, rank: Int, displacement: Aint, target_count: N, target_type: Datatype, win: Win) [win] {
        let target = Target::new(win, (rank, displacement), target_count, target_type);
        if let Some(resolved) = target.try_resolve_contiguous(buffer.address(), count, datatype) {
            return get_span_deferred(resolved);
        }
        run_slow_path(move || target.release_to_flush(target.get((buffer.address(), count.to_i64(), datatype))))?
    }
    large fn Rget(buffer: Out<Void>, count: N, datatype: Datatype, rank: Int, displacement: Aint, target_count: N, target_type: Datatype, win: Win, request: Out<Request>) [win] {
        let target = Target::new(win, (rank, displacement), target_count, target_type);
        if let Some(resolved) = target.try_resolve_contiguous(buffer.address(), count, datatype) {
            return publish_rma_request(win, get_span(resolved), request);
        }
        run_slow_path(move || publish_rma_request(win, target.get((buffer.address(), count.to_i64(), datatype)), request))?
    }
    large fn Accumulate(data: In<Void>, count: N, datatype: Datatype, rank: Int, displacement: Aint, target_count: N, target_type: Datatype, op: Op, win: Win) [win] {
        let target = Target::new(win, (rank, displacement), target_count, target_type);
        target.release_to_flush(target.accumulate_without_fetch(data, count.to_i64(), datatype, op))?
    }
    large fn Raccumulate(
        data: In<Void>, count: N, datatype: Datatype, rank: Int, displacement: Aint, target_count: N, target_type: Datatype, op: Op, win: Win, request: Out<Request>
    ) [win] {
        let target = Target::new(win, (rank, displacement), target_count, target_type);
        publish_rma_request(win, target.accumulate_without_fetch(data, count.to_i64(), datatype, op), request)?
    }
    large fn Get_accumulate(
        data: In<Void>, count: N, datatype: Datatype, result: Out<Void>, result_count: N, result_type: Datatype,
        rank: Int, displacement: Aint, target_count: N, target_type: Datatype, op: Op, win: Win
    ) [win] {
        let target = Target::new(win, (rank, displacement), target_count, target_type);
        target.get_accumulate((data, count.to_i64(), datatype), (result, result_count.to_i64(), result_type), op)?
    }
    large fn Rget_accumulate(
        data: In<Void>, count: N, datatype: Datatype, result: Out<Void>, result_count: N, result_type: Datatype,
        rank: Int, displacement: Aint, target_count: N, target_type: Datatype, op: Op, win: Win, request: Out<Request>
    ) [win] {
        let target = Target::new(win, (rank, displacement), target_count, target_type);
        let (data, result) = ((data.address(), count.to_i64(), datatype), (result.address(), result_count.to_i64(), result_type));
        publish_rma_request(win, target.accumulate(data, Some(result), op), request)?
    }
    fn Fetch_and_op(operand: In<Void>, result: Out<Void>, datatype: Datatype, rank: Int, displacement: Aint, op: Op, win: Win) [win] {
        let target = Target::new(win, (rank, displacement), 1, datatype);
        // The common use is a counter. Signed and unsigned sums wrap identically.
        if op == SUM && matches!(datatype.get_scalar(), Some((ScalarKind::I64 | ScalarKind::U64, _))) && let Some((epoch, address)) = target.try_resolve() {
            return fetch(epoch, address, farside::Op::Sum, operand.read_as::<u64>()?, result);
        }
        run_slow_path(move || target.get_accumulate((operand, 1, datatype), (result, 1, datatype), op))?
    }
    fn Compare_and_swap(new: In<Void>, expected: In<Void>, result: Out<Void>, datatype: Datatype, rank: Int, displacement: Aint, win: Win) [win] {
        Target::new(win, (rank, displacement), 1, datatype).compare_and_swap(new, expected, result)?
    }
}
