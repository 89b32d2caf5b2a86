//! Microbenchmarks of Farside's components: `cargo bench -p farside-bench`.

use std::hint::black_box;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, Throughput};
use farside::{Builder, Builtin, Result, Source, Tag, World};

const STOP: u32 = u32::MAX;

/// Runs `measure` as rank 0. Rank 1 answers each message with tag 1, until it is stopped.
fn run_on_pair(measure: impl FnOnce(&World) -> Result<()> + Send) {
    let measure = Mutex::new(Some(measure));
    let rank = |world: World| {
        let mut buffer = vec![0u8; 1 << 16];
        while world.rank() == 1 {
            match world.recv(&mut buffer, 0, Tag::Any)? {
                status if status.tag == STOP => return Ok(()),
                status if status.tag == 1 => world.send(&buffer[..status.bytes], 0, 1)?,
                _ => {}
            }
        }
        measure.lock().unwrap().take().unwrap()(&world)?;
        world.send::<u8>(&[], 1, STOP)
    };
    Builder::new().transport(Builtin::Shm).local(2, rank).unwrap();
}

/// Matches a self-send against `depth` other posted receives or unexpected messages.
fn bench_matching(criterion: &mut Criterion) {
    let (world, mut group) = (farside::init().unwrap(), criterion.benchmark_group("matching"));
    for depth in [0, 64, 4096] {
        let posted: Vec<_> =
            (1..=depth).map(|tag| world.irecv(vec![0u64], 0, tag).unwrap()).collect();
        for (name, source) in [("posted", Source::Rank(0)), ("posted_any_source", Source::Any)] {
            let mut buffer = Some(vec![0u64]);
            group.bench_function(BenchmarkId::new(name, depth), |bencher| {
                bencher.iter(|| {
                    let request = world.irecv(buffer.take().unwrap(), source, 0).unwrap();
                    world.send(&[7u64], 0, 0).unwrap();
                    buffer = Some(request.wait().unwrap().0);
                });
            });
        }
        drop(posted);
        let communicator = world.dup().unwrap();
        (1..=depth).for_each(|tag| communicator.send(&[7u64], 0, tag).unwrap());
        group.bench_function(BenchmarkId::new("unexpected", depth), |bencher| {
            bencher.iter(|| {
                communicator
                    .send(&[7u64], 0, 0)
                    .and_then(|()| communicator.recv(&mut [0u64], 0, 0))
                    .unwrap()
            });
        });
    }
}

/// Frames stream through a shared-memory ring to another thread.
fn bench_rings(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("rings");
    for bytes in [8, 256, 4096] {
        let (data, group) = (vec![1u8; bytes], group.throughput(Throughput::Bytes(bytes as u64)));
        group.bench_function(BenchmarkId::from_parameter(bytes), |bencher| {
            bencher.iter_custom(|count| time_on_pair(count, |world| world.send(&data, 1, 0)));
        });
    }
}

fn bench_ping_pong(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("ping_pong");
    for bytes in [8, 1024, 65536] {
        let mut data = vec![1u8; bytes];
        let mut round_trip = |world: &World| {
            world.send(&data, 1, 1)?;
            world.recv(&mut data, 1, 1).map(drop)
        };
        group.bench_function(BenchmarkId::from_parameter(bytes), |bencher| {
            bencher.iter_custom(|count| time_on_pair(count, &mut round_trip));
        });
    }
}

/// A round trip with a blocking wait, or with an await on tokio beside tasks that stay pending.
fn bench_futures(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("futures");
    let start_round_trip = |world: &World, buffer: Vec<u8>| {
        world.send(&buffer, 1, 1).unwrap();
        world.irecv(buffer, 1, 1).unwrap()
    };
    group.bench_function("wait", |bencher| {
        bencher.iter_custom(|count| {
            time_batch_on_pair(count, |world, count| {
                (0..count).try_fold(vec![0; 8], |buffer, _| {
                    start_round_trip(world, buffer).wait().map(|result| result.0)
                })?;
                Ok(())
            })
        });
    });
    for idle_task_count in [0, 1000] {
        group.bench_function(BenchmarkId::new("await", idle_task_count), |bencher| {
            bencher.iter_custom(|count| {
                let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
                let mut tags = 2..2 + idle_task_count;
                time_batch_on_pair(count, |world, count| {
                    for tag in &mut tags {
                        runtime.spawn(world.irecv(vec![0u8], 1, tag)?);
                    }
                    runtime.block_on(async {
                        let mut buffer = vec![0; 8];
                        for _ in 0..count {
                            buffer = start_round_trip(world, buffer).await?.0;
                        }
                        Ok(())
                    })
                })
            });
        });
    }
}

fn time_on_pair(count: u64, mut step: impl FnMut(&World) -> Result<()> + Send) -> Duration {
    time_batch_on_pair(count, |world, count| (0..count).try_for_each(|_| step(world)))
}

fn time_batch_on_pair(
    count: u64,
    mut batch: impl FnMut(&World, u64) -> Result<()> + Send,
) -> Duration {
    let mut time = Duration::ZERO;
    run_on_pair(|world| {
        // The warm-up connects, and biases the engine lock to this thread.
        batch(world, 1000)?;
        let start = Instant::now();
        batch(world, count)?;
        time = start.elapsed();
        Ok(())
    });
    time
}

/// Allocates and frees library memory while other allocations are live.
fn bench_allocator(criterion: &mut Criterion) {
    let (world, mut group) = (farside::init().unwrap(), criterion.benchmark_group("allocator"));
    let _others: Vec<_> = (1..1000).map(|len| world.alloc::<u64>(len).unwrap()).collect();
    for bytes in [64, 4096, 1 << 20] {
        group.bench_function(BenchmarkId::from_parameter(bytes), |bencher| {
            bencher.iter(|| world.alloc::<u8>(black_box(bytes)).unwrap());
        });
    }
}

/// Each get targets a different one of `count` regions.
fn bench_region_lookup(criterion: &mut Criterion) {
    let (world, mut group) = (farside::init().unwrap(), criterion.benchmark_group("region_lookup"));
    for count in [1, 1000, 100_000] {
        let window = world.dynamic_window().unwrap();
        let regions: Vec<_> =
            (0..count).map(|_| window.attach(world.alloc::<u64>(8).unwrap()).unwrap()).collect();
        let (addresses, mut index): (Vec<_>, _) =
            (regions.iter().map(|region| region.address()).collect(), 0);
        let epoch = window.lock_shared(0).unwrap();
        group.bench_function(BenchmarkId::from_parameter(count), |bencher| {
            bencher.iter(|| {
                index = (index + 7919) % count;
                epoch.get(black_box(&mut [0u64]), addresses[index]).unwrap();
            });
        });
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    for part in [
        bench_matching,
        bench_rings,
        bench_ping_pong,
        bench_futures,
        bench_allocator,
        bench_region_lookup,
    ] {
        part(&mut criterion);
    }
    criterion.final_summary();
}
