//! Accumulates, and data structures built from atomic operations.

use std::fmt::Debug;

use farside::{
    Address, Epoch, ErrorKind, FixedWindow, Layout, Op, Pod, Result, Scalar, World, Zeroable,
};

use crate::support::*;
use crate::{Case, case};

pub const CASES: &[Case] = &[
    case!(every_op_is_correct_for_every_type, 2),
    case!(concurrent_accumulates_and_fetch_adds_are_atomic, 3),
    case!(ticket_lock_mixes_atomic_widths_on_one_word, 3),
    case!(concurrent_list_appends_lose_no_node, 8, slow: true),
];

fn every_op_is_correct_for_every_type(world: World) -> Result<()> {
    check_all_ops::<Heap>(&world)?;
    check_all_ops::<Library>(&world)
}

/// Checks that `op` maps `targets` and `operands` to `results`, both as a single-element and as a
/// vector operation.
fn check_op<T: Scalar + PartialEq + Debug>(
    epoch: &Epoch,
    address: Address,
    op: Op,
    [targets, operands, results]: [[T; 4]; 3],
) -> Result<()> {
    // Long enough for the SIMD loop and its remainder.
    let [targets, operands, results] = [targets, operands, results].map(|values| values.repeat(37));
    epoch.accumulate(&targets, Op::Replace, address)?;
    let single = epoch.rfetch_and_op(operands[0], op, address)?;
    let remaining = epoch.rget_accumulate(
        operands[1..].to_vec(),
        operands[1..].to_vec(),
        op,
        address.offset::<T>(1)?,
    )?;
    let mut final_values = targets.clone();
    epoch.get_accumulate(&[], &mut final_values, Op::NoOp, address)?;
    assert_eq!((single.wait()?, &remaining.wait()?.1[..]), (targets[0], &targets[1..]), "{op:?}");
    assert_eq!(final_values, results, "{op:?}");
    Ok(())
}

fn check_all_ops<M: Memory>(world: &World) -> Result<()> {
    let window = FixedWindow::create(world, M::zeroed::<u8>(world, 2000))?;
    let (epoch, address) =
        (window.lock_shared(1 - world.rank())?, window.address(1 - world.rank())?.offset::<u8>(3)?);
    macro_rules! integers {
        ($($t:ty),*) => {$({
            // The last target is -1 for a signed type, and the maximum for an unsigned one.
            let (targets, operands): ([$t; 4], [$t; 4]) = ([6, 0, 0, !0], [3, 5, 0, 2]);
            let [min, max] = if <$t>::MIN == 0 { [2, !0] } else { [!0, 2] };
            for (op, results) in Op::ALL.into_iter().zip([
                [9, 5, 0, 1], [18, 0, 0, !1], [3, 0, 0, min], [6, 5, 0, max],
                [1, 0, 0, 1], [1, 1, 0, 1], [0, 1, 0, 0],
                [2, 0, 0, 2], [7, 5, 0, !0], [5, 5, 0, !2], operands, targets,
            ]) {
                check_op(&epoch, address, op, [targets, operands, results])?;
            }
        })*};
    }
    integers!(u8, u16, u32, u64, usize, i8, i16, i32, i64, isize);
    macro_rules! floats {
        ($($t:ty),*) => {$({
            let targets: [$t; 4] = [1.5, -2.0, 0.0, 8.0];
            let operands: [$t; 4] = [2.0, 0.5, 3.0, -1.0];
            check_op(&epoch, address, Op::Sum, [targets, operands, [3.5, -1.5, 3.0, 7.0]])?;
            check_op(&epoch, address, Op::Product, [targets, operands, [3.0, -1.0, 0.0, -8.0]])?;
            check_op(&epoch, address, Op::Min, [targets, operands, [1.5, -2.0, 0.0, -1.0]])?;
            let with_nan = [2.0, 0.5, <$t>::NAN, -1.0];
            check_op(&epoch, address, Op::Max, [targets, with_nan, [2.0, 0.5, 0.0, 8.0]])?;
            assert_fails(epoch.accumulate(&targets, Op::BitOr, address), ErrorKind::InvalidInput);
            let result = epoch.fetch_and_op(targets[0], Op::LogicalOr, address);
            assert_fails(result, ErrorKind::InvalidInput);
        })*};
    }
    floats!(f32, f64);

    let (evens, odds) =
        (Layout::strided::<u16>(3, 1, 2)?, Layout::segments::<u16>([5..6, 1..2, 3..4])?);
    epoch.accumulate(&[10u16; 6], Op::Replace, address)?;
    epoch.accumulate_segments(&[1u16, 9, 2, 9, 3], &evens, Op::Sum, (address, &odds))?;
    let mut elements = [0u16; 6];
    epoch.get_accumulate(&[], &mut elements, Op::NoOp, address)?;
    assert_eq!(elements, [10, 12, 10, 13, 10, 11]);
    let unaligned_layout = Layout::strided::<u8>(2, 3, 4)?;
    assert_fails(
        epoch.accumulate(&[0u16; 3], Op::Sum, (address, &unaligned_layout)),
        ErrorKind::InvalidInput,
    );
    assert_fails(
        epoch.raccumulate(vec![0u8; 2000], Op::Sum, address)?.wait(),
        ErrorKind::BadAddress,
    );
    Ok(window.free().map(drop)?)
}

fn concurrent_accumulates_and_fetch_adds_are_atomic(world: World) -> Result<()> {
    race_accumulates::<Heap>(&world)?;
    race_accumulates::<Library>(&world)
}

fn race_accumulates<M: Memory>(world: &World) -> Result<()> {
    const FETCH_ADD_COUNT: usize = 50;
    let (len, round_count) = (scale_count(100_000).max(5000), scale_count(100));
    let window = FixedWindow::create(world, M::zeroed::<usize>(world, len))?;
    let (epoch, address) = (window.lock_shared(0)?, window.address(0)?);
    let (operands, get_element_index) =
        ((0..len).collect::<Vec<_>>(), |index: usize| index * 7919 % len);
    for round in 1..=round_count {
        let large_accumulate = epoch.raccumulate(operands.clone(), Op::Sum, address)?;
        let fetch_adds = (0..FETCH_ADD_COUNT).map(|index| {
            epoch.rfetch_add(1usize, address.offset::<usize>(get_element_index(index))?)
        });
        for (index, single) in fetch_adds.collect::<Result<Vec<_>>>()?.into_iter().enumerate() {
            assert!(
                single.wait()? >= round * (get_element_index(index) + 1) - 1,
                "the fetch-add overtook the accumulate"
            );
        }
        large_accumulate.wait()?;
    }
    let sums = window.free()?;
    let mut expected = operands;
    (0..FETCH_ADD_COUNT).for_each(|index| expected[get_element_index(index)] += 1);
    assert!(
        world.rank() != 0
            || sums.iter().copied().eq(expected.iter().map(|sum| 3 * round_count * sum))
    );
    Ok(())
}

fn ticket_lock_mixes_atomic_widths_on_one_word(world: World) -> Result<()> {
    run_ticket_lock::<Heap>(&world)?;
    run_ticket_lock::<Library>(&world)
}

/// Word 0 holds `now_serving` in its first half and the next ticket in its second. Word 1 is the
/// counter that the lock protects.
fn run_ticket_lock<M: Memory>(world: &World) -> Result<()> {
    let (window, round_count) =
        (FixedWindow::create(world, M::zeroed::<u64>(world, 2))?, scale_count(1000) as u64);
    let (epoch, word) = (window.lock_shared(0)?, window.address(0)?);
    for _ in 0..round_count {
        let [mut now_serving, ticket]: [u32; 2] =
            bytemuck::cast(epoch.fetch_add::<u64>(bytemuck::cast([0u32, 1]), word)?);
        while now_serving != ticket {
            window.sync();
            now_serving = epoch.fetch_and_op(0u32, Op::NoOp, word)?;
        }
        let (mut count, counter_address) = ([0u64], word.offset::<u64>(1)?);
        epoch.get(&mut count, counter_address)?;
        assert_eq!(count[0], u64::from(ticket));
        epoch.put(&[count[0] + 1], counter_address)?;
        epoch.flush()?;
        epoch.accumulate(&[1u32], Op::Sum, word)?;
    }
    let words = window.free()?;
    assert!(world.rank() != 0 || *words == [3 * round_count * (1 << 32 | 1), 3 * round_count]);
    Ok(())
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Node {
    /// The next node's rank in the top byte and its address in the other bytes, or zero.
    next: u64,
    value: usize,
}

fn concurrent_list_appends_lose_no_node(world: World) -> Result<()> {
    let (window, nodes_per_rank) = (world.dynamic_window()?, scale_count(1000));
    let (_head, heads) = attach_and_allgather(&world, &window, world.alloc::<Node>(1)?)?;
    let decode_link = |link: u64| window.address_on((link >> 56) as usize, link << 8 >> 8);
    let (epoch, mut tail, mut nodes) = (window.lock_all()?, heads[0], Vec::new());
    for index in 0..nodes_per_rank {
        let mut node = window.attach(world.alloc::<Node>(1)?)?;
        node.write(0, &[Node { next: 0, value: world.rank() * nodes_per_rank + index }])?;
        let link = (world.rank() as u64) << 56 | node.address().raw();
        while let next @ 1.. = epoch.compare_and_swap(0, link, tail)? {
            tail = decode_link(next)?;
        }
        tail = node.address();
        nodes.push(node);
    }
    world.barrier()?;
    if world.rank() == 0 {
        let (mut node, mut values) = ([Node::zeroed()], Vec::new());
        epoch.get(&mut node, heads[0])?;
        while let link @ 1.. = node[0].next {
            epoch.get(&mut node, decode_link(link)?)?;
            values.push(node[0].value);
        }
        values.sort_unstable();
        assert!(values.into_iter().eq(0..8 * nodes_per_rank));
    }
    window.free()
}
