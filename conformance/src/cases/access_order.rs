//! One origin's overlapping accesses take effect in issue order, on every path and without a flush.

use std::time::Duration;

use farside::{Address, Epoch, FixedWindow, Layout, Op, Request, Result, World};
use fastrand::Rng;

use crate::support::*;
use crate::{Case, case};

pub const CASES: &[Case] = &[
    case!(overlapping_accesses_match_sequential_model::<Heap, Heap>, 2),
    case!(overlapping_accesses_match_sequential_model::<Heap, Library>, 2),
    case!(overlapping_accesses_match_sequential_model::<Library, Heap>, 2),
    case!(overlapping_accesses_match_sequential_model::<Library, Library>, 2),
    case!(accesses_after_lock_grant_follow_earlier_accesses::<Heap>, 2),
    case!(accesses_after_lock_grant_follow_earlier_accesses::<Library>, 2),
];

const REGION_LEN: usize = 640 << 10;
/// On both sides of the thresholds for eager frames, rkey leases and split copies.
const ACCESS_LENS: [usize; 8] = [1, 8, 8, 100, 3000, 20_000, 100_000, 530_000];

/// A request, and the bytes that it must return.
type PendingGet<M> = (Request<<M as Memory>::Buffer<u8>>, Vec<u8>);

/// Issues accesses without waiting for them, and applies them to a copy of the target's memory.
struct Model<M: Memory> {
    base_address: Address,
    expected_memory: Vec<u8>,
    gets: Vec<PendingGet<M>>,
    notification_count: usize,
}

impl<M: Memory> Model<M> {
    fn issue_random_access(&mut self, world: &World, epoch: &Epoch, rng: &mut Rng) -> Result<()> {
        let len = ACCESS_LENS[rng.usize(..ACCESS_LENS.len())];
        let offset = rng.usize(..64) + rng.usize(..2) * 100_000;
        let address = self.base_address.offset::<u8>(offset)?;
        let (value, mut buffer) = (rng.u8(..), M::zeroed::<u8>(world, len));
        buffer.fill(value);
        let expected = &mut self.expected_memory[offset..offset + len];
        // Two halves in reverse order are sent as chunks, or as two transfers if they are large.
        let reversed = Layout::segments::<u8>([len / 2..len, 0..len / 2])?;
        match rng.u8(..9) {
            0 => epoch.put(&buffer, address)?,
            1 => epoch.rput(buffer, address)?.free(),
            2 => epoch.rput_segments(buffer, &reversed, (address, &reversed))?.free(),
            3 => {
                epoch.rput_notify(buffer, address, 0)?.free();
                self.notification_count += 1;
            }
            4 => epoch.raccumulate(buffer, Op::Replace, address)?.free(),
            5 if len > 1 => {
                let request =
                    epoch.rget_accumulate(buffer, vec![0u8; len], Op::Replace, address)?;
                assert!(request.wait()?.1 == expected, "a get-accumulate is out of order");
            }
            5 => {
                epoch.rfetch_add(value, address)?.free();
                expected[0] = expected[0].wrapping_add(value);
                return Ok(());
            }
            kind => {
                let get = match kind {
                    6 => epoch.rget_segments(buffer, &reversed, (address, &reversed))?,
                    _ => epoch.rget(buffer, address)?,
                };
                self.gets.push((get, expected.to_vec()));
                return Ok(());
            }
        }
        expected.fill(value);
        Ok(())
    }
}

fn overlapping_accesses_match_sequential_model<Local: Memory, Remote: Memory>(
    world: World,
) -> Result<()> {
    let mut rng = Rng::with_seed(11);
    // Rounds alternate between a target that polls and one that sleeps.
    let round_count = if get_scale() < 100 { 4 } else { 2 };
    for round in 0..round_count {
        // A new window has neither a mapping nor a lease, and gets them during its first epoch.
        let window = FixedWindow::create(&world, Remote::zeroed::<u8>(&world, REGION_LEN))?;
        if world.rank() == 1 {
            // A local origin switches to cross-memory attach while the target is not polling.
            std::thread::sleep(Duration::from_millis(round % 2 * 30));
            for _ in 0..recv_value::<usize>(&world, 0, 0)? {
                window.notification(0, 0)?;
            }
            window.free()?;
            continue;
        }
        let (base_address, expected_memory) = (window.address(1)?, vec![0; REGION_LEN]);
        let mut model =
            Model::<Local> { base_address, expected_memory, gets: vec![], notification_count: 0 };
        for _ in 0..2 {
            let epoch = window.lock_all()?;
            for _ in 0..40 {
                model.issue_random_access(&world, &epoch, &mut rng)?;
                (0..rng.u8(..3)).for_each(|_| world.progress());
            }
            epoch.unlock()?;
        }
        for (index, (get, expected)) in model.gets.into_iter().enumerate() {
            assert!(*get.wait()?.0 == *expected, "get {index} of round {round} is out of order");
        }
        let (memory, _) =
            window.lock_shared(1)?.rget(vec![0u8; REGION_LEN], base_address)?.wait()?;
        assert!(memory == model.expected_memory, "a write of round {round} is out of order");
        world.send(&[model.notification_count], 1, 0)?;
        window.free()?;
    }
    Ok(())
}

/// The target sends the grant before it executes the frames that waited for the lock.
fn accesses_after_lock_grant_follow_earlier_accesses<M: Memory>(world: World) -> Result<()> {
    const FILLER_COUNT: u64 = 1000;
    let window = FixedWindow::create(&world, M::zeroed::<u64>(&world, 4))?;
    let held_epoch = (world.rank() == 1).then(|| window.lock_exclusive(1)).transpose()?;
    world.barrier()?;
    if let Some(epoch) = held_epoch {
        recv_value::<u8>(&world, 0, 0)?;
        epoch.unlock()?;
        assert_eq!(*window.free()?, [FILLER_COUNT, 1, 3, 4]);
        return Ok(());
    }
    let (epoch, granted) = window.ilock_shared(1)?;
    let get_address = |index| window.address(1)?.offset::<u64>(index);
    (1..=FILLER_COUNT).try_for_each(|value| epoch.put(&[value], get_address(0)?))?;
    epoch.put(&[1u64], get_address(1)?)?;
    epoch.put(&[2u64], get_address(2)?)?;
    let early_get = epoch.rget(vec![9u64], get_address(3)?)?;
    world.send(&[0u8], 1, 0)?;
    granted.wait()?;
    let late_get = epoch.rget(vec![9u64], get_address(1)?)?;
    epoch.put(&[3u64], get_address(2)?)?;
    epoch.put(&[4u64], get_address(3)?)?;
    assert_eq!([early_get.wait()?.0, late_get.wait()?.0], [[0], [1]]);
    epoch.unlock()?;
    Ok(window.free().map(drop)?)
}
