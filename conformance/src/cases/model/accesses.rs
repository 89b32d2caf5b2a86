//! Each rank has exclusive use of one part of every rank's window, and models its contents.

use farside::{Communicator, Epoch, FixedWindow, Layout, Op, Result};
use fastrand::Rng;

use super::draw_length;
use crate::support::*;

const WORDS_PER_RANK: usize = 12_000;

type Combine = fn(u32, u32) -> u32;

pub(super) struct AccessModel<M: Memory> {
    window: FixedWindow<M::Buffer<u32>>,
    /// The expected contents of this rank's part, indexed by target.
    expected_memory: Vec<Vec<u32>>,
}

impl<M: Memory> AccessModel<M> {
    pub(super) fn new(communicator: &Communicator) -> Result<Self> {
        let window = FixedWindow::create(
            communicator,
            M::zeroed(communicator, WORDS_PER_RANK * communicator.size()),
        )?;
        Ok(Self { window, expected_memory: vec![vec![0; WORDS_PER_RANK]; communicator.size()] })
    }

    pub(super) fn lock(&self) -> Result<Epoch> {
        self.window.lock_all()
    }

    /// Overlapping accesses take effect in order, with or without a flush between them.
    pub(super) fn run_step(&mut self, epoch: &Epoch, rng: &mut Rng) -> Result<()> {
        let (target, stride) = (rng.usize(..self.expected_memory.len()), rng.usize(1..4));
        let count = 1 + draw_length(rng, WORDS_PER_RANK / stride - 1);
        let first = rng.usize(..=WORDS_PER_RANK - count * stride);
        let address = self
            .window
            .address(target)?
            .offset::<u32>(self.window.rank() * WORDS_PER_RANK + first)?;
        let (packed, strided) =
            (Layout::strided::<u32>(1, count, 0)?, Layout::strided::<u32>(count, 1, stride)?);
        let expected = &mut self.expected_memory[target][first..];
        let before: Vec<_> = expected.iter().copied().step_by(stride).take(count).collect();
        let (data, mut fetched): (Vec<_>, _) =
            ((0..count).map(|_| rng.u32(..)).collect(), before.clone());
        let mut update_model = |count, combine: Combine| {
            expected
                .iter_mut()
                .step_by(stride)
                .zip(&data[..count])
                .for_each(|(word, &operand)| *word = combine(*word, operand));
        };
        let operations: [(Op, Combine); 4] = [
            (Op::Sum, u32::wrapping_add),
            (Op::BitXor, |a, b| a ^ b),
            (Op::Min, u32::min),
            (Op::Replace, |_, b| b),
        ];
        let (op, combine) = operations[rng.usize(..4)];
        match rng.u8(..8) {
            0 => epoch.flush()?,
            1 => epoch.flush_rank(target)?,
            _ => {}
        }
        match rng.u8(..7) {
            0 => {
                epoch.put_segments(&data, &packed, (address, &strided))?;
                update_model(count, |_, new| new);
            }
            1 => {
                fetched =
                    epoch.rget_segments(vec![0; count], &packed, (address, &strided))?.wait()?.0;
            }
            2 => epoch
                .accumulate(&data, op, (address, &strided))
                .map(|()| update_model(count, combine))?,
            3 => {
                epoch.raccumulate(data.clone(), op, (address, &strided))?.free();
                update_model(count, combine);
            }
            4 => {
                fetched.fill(0);
                epoch.get_accumulate(&data, &mut fetched, op, (address, &strided))?;
                update_model(count, combine);
            }
            5 => {
                fetched[0] = epoch.fetch_and_op(data[0], op, address)?;
                update_model(1, combine);
            }
            _ => {
                let is_match = rng.bool();
                fetched[0] =
                    epoch.compare_and_swap(before[0] ^ u32::from(!is_match), data[0], address)?;
                update_model(is_match.into(), |_, new| new);
            }
        }
        assert!(fetched == before, "{count} words at {address:?} differ from the model");
        Ok(())
    }

    pub(super) fn finish(self) -> Result<()> {
        let epoch = self.lock()?;
        for (target, expected) in self.expected_memory.iter().enumerate() {
            let address =
                self.window.address(target)?.offset::<u32>(self.window.rank() * WORDS_PER_RANK)?;
            assert!(epoch.rget(vec![0u32; WORDS_PER_RANK], address)?.wait()?.0 == *expected);
        }
        Ok(self.window.free().map(drop)?)
    }
}
