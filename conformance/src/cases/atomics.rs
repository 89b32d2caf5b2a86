//! Fetch-and-add and compare-and-swap.

use farside::{Result, World};

use crate::support::*;
use crate::{Case, case};

pub const CASES: &[Case] = &[
    case!(concurrent_fetch_adds_return_unique_values::<Heap>, 3),
    case!(concurrent_fetch_adds_return_unique_values::<Library>, 3),
    case!(concurrent_fetch_adds_return_unique_values::<Library>, 2),
    case!(compare_and_swap_has_one_winner::<Heap>, 3),
    case!(compare_and_swap_has_one_winner::<Library>, 3),
    case!(narrow_atomics_wrap_and_preserve_adjacent_bytes::<Heap>, 2),
    case!(narrow_atomics_wrap_and_preserve_adjacent_bytes::<Library>, 2),
];

fn concurrent_fetch_adds_return_unique_values<M: Memory>(world: World) -> Result<()> {
    let adds_per_rank = 100 * scale_count(1000);
    let window = world.dynamic_window()?;
    let (region, addresses) = attach_and_allgather(&world, &window, M::zeroed::<usize>(&world, 1))?;
    let (epoch, mut fetched) = (window.lock_shared(0)?, Vec::new());
    for _ in 0..adds_per_rank / 100 {
        let batch =
            (0..100).map(|_| epoch.rfetch_add(1usize, addresses[0])).collect::<Result<Vec<_>>>()?;
        batch
            .into_iter()
            .try_for_each(|request| request.wait().map(|value| fetched.push(value)))?;
    }
    assert!(fetched.is_sorted(), "one origin's atomic operations take effect in order");
    window.free()?;
    if world.rank() > 0 {
        return world.send(&fetched, 0, 0);
    }
    fetched.resize(adds_per_rank * world.size(), 0);
    for (rank, remote_values) in fetched.chunks_mut(adds_per_rank).enumerate().skip(1) {
        world.recv(remote_values, rank, 0)?;
    }
    fetched.sort_unstable();
    assert!(fetched.into_iter().eq(0..adds_per_rank * world.size()));
    assert_eq!(*region.detach(), [adds_per_rank * world.size()]);
    Ok(())
}

fn compare_and_swap_has_one_winner<M: Memory>(world: World) -> Result<()> {
    let word_count = scale_count(2000);
    let (window, local_id) = (world.dynamic_window()?, world.rank() as u32 + 1);
    let (_region, addresses) =
        attach_and_allgather(&world, &window, M::zeroed::<u32>(&world, word_count))?;
    let (epoch, mut winners) = (window.lock_shared(0)?, Vec::new());
    for word in 0..word_count {
        let previous = epoch.compare_and_swap(0, local_id, addresses[0].offset::<u32>(word)?)?;
        winners.push(if previous == 0 { local_id } else { previous });
    }
    world.barrier()?;
    assert!(epoch.rget(vec![0u32; word_count], addresses[0])?.wait()?.0 == winners);
    window.free()
}

fn narrow_atomics_wrap_and_preserve_adjacent_bytes<M: Memory>(world: World) -> Result<()> {
    let (window, peer) = (world.dynamic_window()?, 1 - world.rank());
    let (region, addresses) = attach_and_allgather(&world, &window, M::zeroed::<u8>(&world, 16))?;
    let (epoch, get_address) =
        (window.lock_shared(peer)?, |offset| addresses[peer].offset::<u8>(offset));
    assert_eq!(epoch.fetch_add(200u8, get_address(0)?)?, 0);
    assert_eq!(epoch.fetch_add(100u8, get_address(0)?)?, 200);
    assert_eq!(epoch.fetch_add(-1i16, get_address(1)?)?, 0);
    assert_eq!(epoch.compare_and_swap(-1i16, -2, get_address(1)?)?, -1);
    assert_eq!(epoch.compare_and_swap(-1i16, 5, get_address(1)?)?, -2);
    assert_eq!(epoch.fetch_add(i64::MIN, get_address(7)?)?, 0);
    window.free()?;
    let mut expected = [0; 16];
    expected[0] = 44;
    expected[1..3].copy_from_slice(&(-2i16).to_ne_bytes());
    expected[7..15].copy_from_slice(&i64::MIN.to_ne_bytes());
    assert_eq!(*region.detach(), expected);
    Ok(())
}
