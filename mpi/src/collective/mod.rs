//! The collectives, each in its blocking, nonblocking and persistent form.

mod buffers;
mod fast_path;
mod form;
mod plan;
mod planning;

use buffers::{BlockArgs, BufferArgs, try_read_element};
use farside::raw::CollectiveKind;
use form::{Blocking, Nonblocking, ResultScope};
use plan::Plan;
use planning::*;

use crate::abi::*;
use crate::request::{Operation, publish_collective, publish_persistent, publish_request};

/// Declares the three forms of each collective, from its plan and its fast path.
///
/// A persistent request runs the fast path each time that it starts, unless that is marked `or_once`:
/// those read arrays of arguments, which an application may have released by then.
macro_rules! collectives {
    ($(
        [$($form:ident)+] $blocking:ident $nonblocking:ident $persistent:ident($($argument:ident: $type:ty),* $(,)?)
        |$communicator:ident| $plan:expr, $repetition:ident $fast_path:ident($($fast_argument:expr),*);
    )*) => { calls! {$(
        $($form)+ $blocking($($argument: $type,)* comm: Comm) [comm] {
            if let Some(communicator) = comm.try_intra()
                && let Some(result) = fast_path::$fast_path::<Blocking>(communicator, $($fast_argument),*)
            {
                return result;
            }
            run_slow_path(move || {
                let $communicator = comm.get()?;
                $plan.start::<Blocking>(&$communicator.inner)
            })?
        }
        $($form)+ $nonblocking($($argument: $type,)* comm: Comm, request: Out<Request>) [comm] {
            if let Some(communicator) = comm.try_intra()
                && let Some(started) = fast_path::$fast_path::<Nonblocking>(communicator, $($fast_argument),*)
            {
                return publish_collective(comm.0, started?, request);
            }
            run_slow_path(move || {
                let $communicator = comm.get()?;
                publish_request(comm.0, $plan.start::<Nonblocking>(&$communicator.inner)?, request)
            })?
        }
        $($form)+ $persistent($($argument: $type,)* comm: Comm, info: Info, request: Out<Request>) [comm] {
            let $communicator = comm.get()?;
            // Ranks may start persistent requests in different orders, so each gets a communicator.
            let (plan, duplicate, is_intra) = ($plan, $communicator.inner.dup()?, !$communicator.is_inter());
            let start = move || {
                if is_repeatable!($repetition)
                    && is_intra
                    && let Some(started) = fast_path::$fast_path::<Nonblocking>(&duplicate, $($fast_argument),*)
                {
                    return started.map(Operation::Collective);
                }
                plan.start::<Nonblocking>(&duplicate)
            };
            publish_persistent(comm.0, start, request)?
        }
    )*} };
}

macro_rules! is_repeatable {
    (or) => {
        true
    };
    (or_once) => {
        false
    };
}

collectives! {
    [fn] Barrier Ibarrier Barrier_init() |communicator| Plan::Barrier, or barrier();
    [large fn] Bcast Ibcast Bcast_init(buffer: Out<Void>, count: N, datatype: Datatype, root: Int)
        |communicator| plan_broadcast(communicator, BufferArgs::new(buffer.address(), count, datatype), root)?,
        or broadcast(BufferArgs::new(buffer.address(), count, datatype), root);
    [large fn] Gather Igather Gather_init(data: In<Void>, send_count: N, send_type: Datatype, buffer: Out<Void>, count: N, datatype: Datatype, root: Int)
        |communicator| plan_gather(communicator, BufferArgs::new(data.address(), send_count, send_type), BufferArgs::new(buffer.address(), count, datatype), root)?,
        or gather(BufferArgs::new(data.address(), send_count, send_type), BufferArgs::new(buffer.address(), count, datatype), root);
    [large fn] Gatherv Igatherv Gatherv_init(
        data: In<Void>, send_count: N, send_type: Datatype, buffer: Out<Void>, counts: In<N>, displacements: In<D>, datatype: Datatype, root: Int,
    ) |communicator| plan_gatherv(communicator, BufferArgs::new(data.address(), send_count, send_type), &BlockArgs::new(buffer.address(), counts, displacements, datatype).to_locator(), root)?,
        or_once exchange_with_root(CollectiveKind::Gatherv, BufferArgs::new(data.address(), send_count, send_type), BlockArgs::new(buffer.address(), counts, displacements, datatype), root);
    [large fn] Scatter Iscatter Scatter_init(data: In<Void>, send_count: N, send_type: Datatype, buffer: Out<Void>, count: N, datatype: Datatype, root: Int)
        |communicator| plan_scatter(communicator, BufferArgs::new(data.address(), send_count, send_type), BufferArgs::new(buffer.address(), count, datatype), root)?,
        or scatter(BufferArgs::new(data.address(), send_count, send_type), BufferArgs::new(buffer.address(), count, datatype), root);
    [large fn] Scatterv Iscatterv Scatterv_init(
        data: In<Void>, send_counts: In<N>, displacements: In<D>, send_type: Datatype, buffer: Out<Void>, count: N, datatype: Datatype, root: Int,
    ) |communicator| plan_scatterv(communicator, &BlockArgs::new(data.address(), send_counts, displacements, send_type).to_locator(), BufferArgs::new(buffer.address(), count, datatype), root)?,
        or_once exchange_with_root(CollectiveKind::Scatterv, BufferArgs::new(buffer.address(), count, datatype), BlockArgs::new(data.address(), send_counts, displacements, send_type), root);
    [large fn] Allgather Iallgather Allgather_init(data: In<Void>, send_count: N, send_type: Datatype, buffer: Out<Void>, count: N, datatype: Datatype)
        |communicator| plan_allgather(communicator, BufferArgs::new(data.address(), send_count, send_type), BufferArgs::new(buffer.address(), count, datatype))?,
        or allgather(BufferArgs::new(data.address(), send_count, send_type), BufferArgs::new(buffer.address(), count, datatype));
    [large fn] Allgatherv Iallgatherv Allgatherv_init(
        data: In<Void>, send_count: N, send_type: Datatype, buffer: Out<Void>, counts: In<N>, displacements: In<D>, datatype: Datatype,
    ) |communicator| plan_allgatherv(communicator, BufferArgs::new(data.address(), send_count, send_type), &BlockArgs::new(buffer.address(), counts, displacements, datatype).to_locator())?,
        or_once allgatherv(BufferArgs::new(data.address(), send_count, send_type), BlockArgs::new(buffer.address(), counts, displacements, datatype));
    [large fn] Alltoall Ialltoall Alltoall_init(data: In<Void>, send_count: N, send_type: Datatype, buffer: Out<Void>, count: N, datatype: Datatype)
        |communicator| plan_alltoall(communicator, BufferArgs::new(data.address(), send_count, send_type), BufferArgs::new(buffer.address(), count, datatype))?,
        or alltoall(BufferArgs::new(data.address(), send_count, send_type), BufferArgs::new(buffer.address(), count, datatype));
    [large fn] Alltoallv Ialltoallv Alltoallv_init(
        data: In<Void>, send_counts: In<N>, send_displacements: In<D>, send_type: Datatype, buffer: Out<Void>, counts: In<N>, displacements: In<D>, datatype: Datatype,
    ) |communicator| plan_alltoallv(
        communicator,
        (data.address() != IN_PLACE).then_some(&BlockArgs::new(data.address(), send_counts, send_displacements, send_type).to_locator()),
        &BlockArgs::new(buffer.address(), counts, displacements, datatype).to_locator(),
    )?, or_once alltoallv(BlockArgs::new(data.address(), send_counts, send_displacements, send_type), BlockArgs::new(buffer.address(), counts, displacements, datatype));
    [large fn] Alltoallw Ialltoallw Alltoallw_init(
        data: In<Void>, send_counts: In<N>, send_displacements: In<D>, send_types: In<Datatype>, buffer: Out<Void>, counts: In<N>, displacements: In<D>, types: In<Datatype>,
    ) |communicator| plan_alltoallv(
        communicator,
        (data.address() != IN_PLACE).then_some(&BlockArgs::with_types(data.address(), send_counts, send_displacements, send_types).to_locator()),
        &BlockArgs::with_types(buffer.address(), counts, displacements, types).to_locator(),
    )?, or_once alltoallv(BlockArgs::with_types(data.address(), send_counts, send_displacements, send_types), BlockArgs::with_types(buffer.address(), counts, displacements, types));
    [large fn] Reduce Ireduce Reduce_init(data: In<Void>, buffer: Out<Void>, count: N, datatype: Datatype, op: Op, root: Int)
        |communicator| Operands::new(data, buffer, datatype, op).plan_reduce(communicator, count, Some(root))?,
        or reduce(BufferArgs::new(data.address(), count, datatype), buffer.address(), op, ResultScope::Root(root as usize));
    [large fn] Allreduce Iallreduce Allreduce_init(data: In<Void>, buffer: Out<Void>, count: N, datatype: Datatype, op: Op)
        |communicator| Operands::new(data, buffer, datatype, op).plan_reduce(communicator, count, None)?,
        or reduce(BufferArgs::new(data.address(), count, datatype), buffer.address(), op, ResultScope::All);
    [large fn] Scan Iscan Scan_init(data: In<Void>, buffer: Out<Void>, count: N, datatype: Datatype, op: Op)
        |communicator| Operands::new(data, buffer, datatype, op).plan_scan(communicator, count, ResultScope::Inclusive)?,
        or reduce(BufferArgs::new(data.address(), count, datatype), buffer.address(), op, ResultScope::Inclusive);
    [large fn] Exscan Iexscan Exscan_init(data: In<Void>, buffer: Out<Void>, count: N, datatype: Datatype, op: Op)
        |communicator| Operands::new(data, buffer, datatype, op).plan_scan(communicator, count, ResultScope::Exclusive)?,
        or reduce(BufferArgs::new(data.address(), count, datatype), buffer.address(), op, ResultScope::Exclusive);
    [large fn] Reduce_scatter Ireduce_scatter Reduce_scatter_init(data: In<Void>, buffer: Out<Void>, counts: In<N>, datatype: Datatype, op: Op)
        |communicator| Operands::new(data, buffer, datatype, op).plan_reduce_scatter(communicator, &counts.read_integers(communicator.local.len())?)?,
        or_once reduce_scatter((data.address(), buffer.address(), datatype), |rank| try_read_element(counts, rank).map(Number::to_i64), op);
    [large fn] Reduce_scatter_block Ireduce_scatter_block Reduce_scatter_block_init(data: In<Void>, buffer: Out<Void>, count: N, datatype: Datatype, op: Op)
        |communicator| Operands::new(data, buffer, datatype, op).plan_reduce_scatter(communicator, &vec![count.to_i64(); communicator.local.len()])?,
        or reduce_scatter((data.address(), buffer.address(), datatype), |_| Some(count.to_i64()), op);
}
