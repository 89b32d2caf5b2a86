//! SimGrid's numbers for wildcards and datatypes, and the lines of collectives.

use crate::signature::ResultScope;
use crate::trace::CollectiveCall;

/// Constants of SimGrid's `smpi.h`. SimGrid records an unknown source as `UNDEFINED`.
pub(super) const ANY_SOURCE: i64 = -555;
pub(super) const UNDEFINED: i64 = -333;
pub(super) const PROC_NULL: i64 = -666;
pub(super) const ANY_TAG: i64 = -444;
/// Also denotes a derived datatype.
pub(super) const NULL_DATATYPE: i64 = -1;

/// The size in bytes of each datatype on 64-bit Linux, by its number in SimGrid's
/// `smpi_datatype.cpp`.
#[rustfmt::skip]
pub(super) const DATATYPE_SIZES: [u8; 60] = [
    8, 4, 1, 2, 8, 4, 1, 8, 1, 1,
    2, 4, 8, 8, 16, 4, 1, 1, 2, 4,
    8, 1, 2, 4, 8, 8, 16, 32, 8, 8,
    8, 16, 16, 8, 8, 8, 16, 16, 4, 4,
    8, 16, 8, 16, 16, 4, 2, 4, 8, 16,
    32, 1, 8, 16, 32, 0, 0, 1, 8, 8,
];

/// Formats `call`, as made by `rank`, without the rank in front.
pub(super) fn format_collective(call: &CollectiveCall, rank: usize) -> String {
    let join = |lens: &[usize]| lens.iter().map(usize::to_string).collect::<Vec<_>>().join(" ");
    match call {
        CollectiveCall::Barrier => "barrier".into(),
        CollectiveCall::Broadcast { len, root } => format!("bcast {len} {root}"),
        &CollectiveCall::Reduce { len, element_size, scope } => {
            format_reduction(len, element_size, scope)
        }
        CollectiveCall::ReduceScatter { lens } => format!("reducescatter {} 0", join(lens)),
        CollectiveCall::Gather { len, root } => format!("gather {len} {len} {root}"),
        CollectiveCall::Scatter { len, root } => format!("scatter {len} {len} {root}"),
        CollectiveCall::Allgather { len } => format!("allgather {len} {len}"),
        CollectiveCall::Allgatherv { lens } => format!("allgatherv {} {}", lens[rank], join(lens)),
        CollectiveCall::Alltoall { len } => format!("alltoall {len} {len}"),
        CollectiveCall::Alltoallv { sent, received } => {
            let [sent_len, received_len] = [sent, received].map(|lens| lens.iter().sum::<usize>());
            format!("alltoallv {sent_len} {} {received_len} {}", join(sent), join(received))
        }
        CollectiveCall::Alltoallw { .. } => unreachable!("`Alltoallw` is traced as its messages"),
    }
}

fn format_reduction(len: usize, element_size: usize, scope: ResultScope) -> String {
    // The unsigned integers, a complex double, and a byte.
    let datatype = match element_size {
        2 => 22,
        4 => 23,
        8 => 24,
        16 => 26,
        _ => 6,
    };
    let count = len / usize::from(DATATYPE_SIZES[datatype]);
    match scope {
        ResultScope::Root(root) => format!("reduce {count} 0 {root} {datatype}"),
        ResultScope::All => format!("allreduce {count} 0 {datatype}"),
        ResultScope::Inclusive => format!("scan {count} 0 {datatype}"),
        ResultScope::Exclusive => format!("exscan {count} 0 {datatype}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::simgrid::{Action, Parser};

    #[test]
    fn formatted_collectives_parse_to_the_same_call() {
        use CollectiveCall::*;
        let reduce = |element_size, scope| Reduce { len: 48, element_size, scope };
        for (call, expected_line) in [
            (Barrier, "barrier"),
            (Broadcast { len: 5, root: 2 }, "bcast 5 2"),
            (reduce(2, ResultScope::Root(2)), "reduce 24 0 2 22"),
            (reduce(4, ResultScope::All), "allreduce 12 0 23"),
            (reduce(8, ResultScope::Inclusive), "scan 6 0 24"),
            (reduce(16, ResultScope::Exclusive), "exscan 3 0 26"),
            (reduce(1, ResultScope::All), "allreduce 48 0 6"),
            (ReduceScatter { lens: vec![1, 2, 3] }, "reducescatter 1 2 3 0"),
            (Gather { len: 4, root: 1 }, "gather 4 4 1"),
            (Scatter { len: 4, root: 0 }, "scatter 4 4 0"),
            (Allgather { len: 4 }, "allgather 4 4"),
            (Allgatherv { lens: vec![1, 2, 3] }, "allgatherv 2 1 2 3"),
            (Alltoall { len: 4 }, "alltoall 4 4"),
            (
                Alltoallv { sent: vec![1, 2, 3], received: vec![4, 2, 6] },
                "alltoallv 6 1 2 3 12 4 2 6",
            ),
        ] {
            assert_eq!(format_collective(&call, 1), expected_line);
            let (_, action) = Parser::new(1, 3).parse(expected_line).unwrap();
            assert_eq!(action, Action::Collective(call, 0.0));
        }
    }
}
