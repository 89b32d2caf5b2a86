//! Random programs of messages and one-sided operations, checked against simple models.
//!
//! `CONFORMANCE_SEED` chooses the programs.

mod accesses;
mod messages;

use accesses::AccessModel;
use farside::{Result, World};
use fastrand::Rng;
use messages::MessageModel;

use crate::support::*;
use crate::{Case, case};

pub const CASES: &[Case] = &[case!(random_programs_match_model, 3)];

const STEP_COUNT: usize = 60;

pub fn random_programs_match_model(world: World) -> Result<()> {
    let seed = get_seed();
    let communicators = [world.dup()?, world.split(Some(0), -(world.rank() as i64))?.unwrap()];
    let (mut heap, mut library) =
        (AccessModel::<Heap>::new(&world)?, AccessModel::<Library>::new(&communicators[1])?);
    for program in 0..scale_count(100) as u64 {
        let mut rng = Rng::with_seed(seed << 32 | program << 8 | world.rank() as u64);
        let mut messages = MessageModel::new(&communicators);
        let epochs = [heap.lock()?, library.lock()?];
        for _ in 0..STEP_COUNT {
            match rng.u8(..10) {
                0..7 => messages.run_step(&mut rng)?,
                7 => heap.run_step(&epochs[0], &mut rng)?,
                8 => library.run_step(&epochs[1], &mut rng)?,
                _ => world.progress(),
            }
        }
        epochs.into_iter().try_for_each(|epoch| epoch.unlock())?;
        messages.finish(&world)?;
    }
    heap.finish().and(library.finish())
}

/// Returns a random length up to `limit`: mostly small, but sometimes above each eager limit.
fn draw_length(rng: &mut Rng, limit: usize) -> usize {
    let bound = [8, 64, 64, 2000, 2000, 40_000, limit][rng.usize(..7)];
    rng.usize(..=bound.min(limit))
}
