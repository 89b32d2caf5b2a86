//! Requests are futures: here tokio awaits them together with its timers, on one thread.
//!
//! `farside run -n 2 target/release/examples/tokio`

use std::time::Duration;

use farside::{Communicator, Context, Result};
use tokio::{runtime, select, time};

const REQUEST_TAG: u32 = 0;
const REPLY_TAG: u32 = 1;
const TICK: Duration = Duration::from_millis(5);
const TICKS_BEFORE_REQUEST: u32 = 3;

fn main() -> Result<()> {
    let world = farside::init()?;
    assert_eq!(world.size(), 2, "this example needs two ranks");
    let runtime = runtime::Builder::new_current_thread().enable_time().build();
    runtime.context("start tokio")?.block_on(async {
        if world.rank() == 0 { run_client(&world).await } else { run_server(&world).await }
    })
}

async fn run_client(world: &Communicator) -> Result<()> {
    // The receive is awaited by reference, so it survives the timeout. Dropping it would cancel it.
    let mut reply = world.irecv(vec![0u64], 1, REPLY_TAG)?;
    assert!(time::timeout(TICK, &mut reply).await.is_err(), "no request has been sent yet");

    let (mut timer, mut ticks) = (time::interval(TICK), 0);
    let (sum, _) = loop {
        select! {
            received = &mut reply => break received?,
            _ = timer.tick() => ticks += 1,
        }
        if ticks == TICKS_BEFORE_REQUEST {
            world.isend(Vec::from_iter(1..=100_000u64), 1, REQUEST_TAG)?.await?;
        }
    };
    assert_eq!(sum, [100_000 * 100_001 / 2]);
    println!("the answer {} came after one timeout and {ticks} ticks", sum[0]);
    Ok(())
}

async fn run_server(world: &Communicator) -> Result<()> {
    let (numbers, _) = world.irecv_vec::<u64>(0, REQUEST_TAG)?.await?;
    world.isend(vec![numbers.iter().sum::<u64>()], 0, REPLY_TAG)?.await?;
    Ok(())
}
