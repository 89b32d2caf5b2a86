use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use farside::{Address, Builder, Epoch, Layout, Op, Result, Source, Tag, Window, World};

use crate::echo::{EchoBootstrap, EchoTransport};

/// Element counts on both sides of the eager limit and of the maximum payload.
const LENGTHS: [usize; 4] = [0, 8, 100, 300];
const WORD_COUNT: usize = 400;

/// Runs messages and window operations with a peer whose frames are mutated as `input` specifies.
///
/// # Panics
/// Also if an operation fails although no frame was mutated.
pub fn fuzz_frames(input: &[u8]) {
    let (program, mutations) = input.split_at(input.len().min(4));
    let (mutations, is_mutating) = (mutations.to_vec(), Arc::new(AtomicBool::new(false)));
    let (is_unmutated, mutation_flag) = (mutations.is_empty(), Arc::clone(&is_mutating));
    let builder = Builder::new().transports([]).custom_transport(move |_| {
        Ok(Box::new(EchoTransport::new(&mutations, Arc::clone(&mutation_flag))))
    });
    let world = builder.join(Box::new(EchoBootstrap)).unwrap();
    let window = world.dynamic_window().unwrap();
    let region = window.attach(vec![0u64; WORD_COUNT]).unwrap();
    let remote_address = to_remote_address(region.address());
    is_mutating.store(!is_unmutated, Relaxed);
    for &step in program {
        let len = LENGTHS[usize::from(step >> 6)];
        let result = match step & 32 {
            0 => exchange_messages(&world, step % 8, len),
            _ => run_epoch(&window, step % 32, len, remote_address),
        };
        assert!(result.is_ok() || !is_unmutated, "step {step}: {result:?}");
    }
    drop(region.detach());
}

/// Returns the same address on rank 1.
fn to_remote_address(address: Address) -> Address {
    let [raw_address, _]: [u64; 2] = bytemuck::cast(address);
    bytemuck::cast([raw_address, 1])
}

fn exchange_messages(world: &World, kind: u8, len: usize) -> Result<()> {
    let (data, strided) = (vec![7u64; len], Layout::strided::<u64>(len / 2, 1, 2)?);
    let send = match kind {
        0 => world.issend(data.clone(), 1, 0),
        1 => world.isend_segments(data.clone(), &strided, 1, 0),
        2 => return world.allreduce(&mut data.clone(), Op::Sum),
        6 => {
            world.issend(data.clone(), 1, 1)?.cancel();
            world.irecv(data, 1, 1)?.cancel();
            return Ok(());
        }
        _ => world.isend(data.clone(), 1, 0),
    }?;
    match kind {
        3 => drop(world.recv_vec::<u64>(1, 0)?),
        4 => drop(
            world.probe(Source::Any, Tag::Any).and_then(|_| world.recv(&mut data.clone(), 1, 0))?,
        ),
        5 => drop(world.recv_segments(
            &mut vec![0u64; 2 * len],
            &Layout::strided::<u64>(len, 1, 2)?,
            1,
            0,
        )?),

        _ => drop(world.recv(&mut data.clone(), Source::Any, 0)?),
    }
    Ok(send.wait().map(drop)?)
}

fn run_epoch(window: &Window, kind: u8, len: usize, address: Address) -> Result<()> {
    let epoch = if kind & 16 == 0 { window.lock_shared(1) } else { window.lock_exclusive(1) }?;
    run_rma_operation(&epoch, kind % 16, &mut vec![1; len], address)?;
    epoch.unlock()
}

fn run_rma_operation(epoch: &Epoch, kind: u8, data: &mut [u64], address: Address) -> Result<()> {
    let (contiguous, strided) = (
        Layout::strided::<u64>(data.len() / 2, 1, 1)?,
        Layout::strided::<u64>(data.len() / 2, 1, 2)?,
    );
    match kind {
        0 | 1 => epoch.put(data, address),
        2 | 3 => epoch.get(data, address),
        4 => epoch.fetch_add(1u64, address).map(drop),
        5 => epoch.compare_and_swap(0u32, 1, address).map(drop),
        6 => epoch.accumulate(data, Op::Max, address),
        7 => epoch.get_accumulate(&vec![2; data.len()], data, Op::Sum, address),
        8 => epoch.put_segments(data, &contiguous, (address, &strided)),
        9 => epoch.get_segments(data, &strided, (address, &strided)),
        10 => epoch.put_notify(data, address, 3),
        _ => epoch
            .put(data, address)
            .and_then(|()| epoch.flush())
            .and_then(|()| epoch.get(data, address)),
    }
}
