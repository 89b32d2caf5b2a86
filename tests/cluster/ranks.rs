//! The programs that the ranks run.

use std::process::{self, ExitCode};
use std::time::{Duration, Instant};
use std::{fs, thread};

use farside::{Address, ErrorKind, FixedWindow, Result, Source, World};
use farside_conformance::support::*;

/// `arguments` are the name of a program, and its arguments.
pub fn run_program(arguments: &[String]) -> ExitCode {
    let parse_argument = |index: usize| arguments[index].parse::<usize>().unwrap();
    let result = match arguments[0].as_str() {
        "print_routes" => farside::init().and_then(|world| print_routes(&world)),
        "print_routes_within_2_seconds" => print_routes_within_2_seconds(),
        "print_listeners" => farside::init().and_then(print_listeners),
        "print_route_explanations" => farside::init().and_then(print_route_explanations),
        "check_node_traffic" => {
            farside::init().and_then(|world| crate::node_traffic::check_node_traffic(&world))
        }
        "exit_early" => farside::init().and_then(exit_early),
        "fail_early" => fail_early(&arguments[1]),
        name @ ("kill" | "kill_and_wait") => {
            let victims: Vec<_> = (1..arguments.len()).map(parse_argument).collect();
            let delay = Duration::from_secs(if name == "kill" { 0 } else { 3 });
            farside::init().and_then(|world| kill_and_shrink(world, &victims, delay))
        }
        "app_number" => {
            farside::init().map(|world| println!("{}: {:?}", world.rank(), world.app_number()))
        }
        "finalize_early" => farside::init().and_then(finalize_early),
        "launch_with_one_pty" => crate::limits::launch_with_one_pty(),
        "print_and_crash" => farside::init().and_then(print_and_crash),
        "partition_network" => {
            farside::init().and_then(|world| crate::networks::partition_network(&world))
        }
        "deadlock" => farside::init()
            .and_then(|world| deadlock(world, arguments.get(1).map(|_| parse_argument(1) as u8))),
        "exchange_long_addresses" => exchange_long_addresses(),
        "limited" => crate::limits::run_limited(&arguments[1], parse_argument(2) as u64),
        "print_footprint" => print_footprint(),
        name => panic!("unknown rank program {name:?}"),
    };
    result.map_or_else(
        |error| (eprintln!("error: {error}"), ExitCode::FAILURE).1,
        |()| ExitCode::SUCCESS,
    )
}

/// Runs and verifies an all-to-all, a large message and a get.
pub fn exchange_data(world: &World) -> Result<()> {
    let (rank, size, (next, previous)) = (world.rank(), world.size(), get_neighbors(world));
    let mut received = vec![0; size * 128];
    world.alltoall(
        &(0..size * 128).map(|index| rank * size + index / 128).collect::<Vec<_>>(),
        &mut received,
    )?;
    assert!(received.iter().enumerate().all(|(index, &value)| value == index / 128 * size + rank));
    let (window, mut data, mut address) =
        (world.dynamic_window()?, vec![0; 100_000], [Address::default()]);
    let mut memory = world.alloc(data.len())?;
    fill_pattern(&mut memory, rank);
    world.sendrecv((&memory, next, 0), (&mut data, previous, 0))?;
    verify_pattern(&data, previous);
    let region = window.attach(memory)?;
    world.sendrecv((&[region.address()], previous, 0), (&mut address, next, 0))?;
    window.lock_shared(next)?.get(&mut data, address[0])?;
    verify_pattern(&data, next);
    window.free()
}

/// Prints the rank and its routes.
fn print_routes(world: &World) -> Result<()> {
    exchange_data(world)?;
    let routes = (0..world.size()).map(|peer| world.route(peer)).collect::<Result<Vec<_>>>()?;
    println!("{}: {}", world.rank(), routes.join(" "));
    Ok(())
}

fn print_routes_within_2_seconds() -> Result<()> {
    let (world, start) = (farside::init()?, Instant::now());
    print_routes(&world)?;
    assert!(start.elapsed() < Duration::from_secs(2));
    Ok(())
}

/// Prints the local address of each of this rank's TCP listeners, in the format of `/proc/net/tcp`.
fn print_listeners(world: World) -> Result<()> {
    exchange_data(&world)?;
    let listeners = ["tcp", "tcp6"]
        .into_iter()
        .flat_map(|table| list_process_sockets(table, 9))
        .filter(|row| row[3] == "0A");
    listeners.for_each(|row| println!("{}", row[1]));
    world.barrier()
}

fn print_route_explanations(world: World) -> Result<()> {
    if world.rank() == 0 {
        (1..world.size()).try_for_each(|peer| {
            world.explain_route(peer).map(|route| println!("{peer}: {route}"))
        })?;
    }
    world.barrier()
}

/// Rank 1 calls `exit(0)`, and the other ranks continue for 500 ms.
fn exit_early(world: World) -> Result<()> {
    if world.rank() == 1 {
        (0..world.size())
            .filter(|&rank| rank != 1)
            .try_for_each(|rank| recv_value::<u8>(&world, rank, 0).map(drop))?;
        process::exit(0);
    }
    world.send(&[0u8], 1, 0)?;
    assert_fails(recv_value::<u8>(&world, 1, 0), ErrorKind::PeerLeft(1));
    thread::sleep(Duration::from_millis(500));
    println!("{} continued", world.rank());
    Ok(())
}

/// Rank 1 fails as `mode` says. The others make no call that could fail, and wait to be killed, unless
/// `FARSIDE_KEEP_GOING` is set.
fn fail_early(mode: &str) -> Result<()> {
    let builder = farside::Builder::new();
    let world = if mode == "unfinalized" { builder.require_finalize() } else { builder }.init()?;
    world.barrier()?;
    match (world.rank(), mode) {
        (1, "unfinalized") => process::exit(0),
        (1, "exit") => process::exit(3),
        (1, _) => return world.send(&[0u8], world.size(), 0),
        _ => {}
    }
    let is_keep_going = std::env::var_os("FARSIDE_KEEP_GOING").is_some();
    thread::sleep(Duration::from_secs(if is_keep_going { 2 } else { 30 }));
    println!("{} continued", world.rank());
    Ok(())
}

/// The `victims` are killed before any communication. After `delay` the survivors shrink, and print
/// their new ranks.
fn kill_and_shrink(world: World, victims: &[usize], delay: Duration) -> Result<()> {
    if victims.contains(&world.rank()) {
        return kill_self();
    }
    assert_eq!(world.wait_for_failure(victims.len() - 1)?, victims);
    thread::sleep(delay);
    let survivors = world.shrink()?;
    survivors.barrier()?;
    println!("{} of {}", survivors.rank(), survivors.size());
    Ok(())
}

/// Prints through C's `stdout`, without a flush.
fn print_and_crash(world: World) -> Result<()> {
    // SAFETY: the argument is a C string.
    unsafe { libc::puts(c"printed before the crash".as_ptr()) };
    // The barrier may fail once another rank is killed. Returning the error would flush the line.
    let _ = world.barrier();
    kill_self()
}

/// Rank 1 finalizes early, which fails the others' barrier, and exits with status 5 after they do.
fn finalize_early(world: World) -> Result<()> {
    if world.rank() == 1 {
        drop(world);
        thread::sleep(Duration::from_millis(100));
        process::exit(5);
    }
    world.barrier()
}

/// Three ranks wait for each other. With a `code`, rank 0 then aborts.
fn deadlock(world: World, code: Option<u8>) -> Result<()> {
    let window = FixedWindow::create(&world, vec![0u8; 8])?;
    let held_epoch = (world.rank() == 0).then(|| window.lock_exclusive(2)).transpose()?;
    held_epoch.iter().try_for_each(|epoch| epoch.acquire())?;
    world.barrier()?;
    match world.rank() {
        0 => {
            while !["1048576 bytes", "tag 4"]
                .iter()
                .all(|text| world.pending().concat().contains(text))
            {
                thread::sleep(Duration::from_millis(5));
            }
            let request = world.irecv(vec![0u64], Source::Any, 5)?;
            thread::sleep(Duration::from_millis(100));
            if let Some(code) = code {
                world.abort(code);
            }
            request.wait().map(drop)?
        }
        1 => world.send(&vec![0u8; 1 << 20], 0, 3)?,
        _ => {
            let (_epoch, _granted) = window.ilock_shared(2)?;
            world.send(&[1u32], 0, 4)?;
            world.barrier()?
        }
    }
    panic!("the ranks should have deadlocked")
}

fn exchange_long_addresses() -> Result<()> {
    let create_address = |rank: usize| format!("{rank}:;,@|/+.").repeat(300 + rank);
    let mut bootstrap = farside_launch::create_bootstrap()?;
    for _ in 0..2 {
        let addresses =
            bootstrap.exchange(&create_address(bootstrap.rank()), crate::jobs::WATCHDOG_TIMEOUT)?;
        assert!(addresses == (0..bootstrap.size()).map(create_address).collect::<Vec<_>>());
    }
    println!("intact");
    bootstrap.started(Box::new(drop))
}

/// Prints this rank's file descriptor count, shared mapping count and KiB of private memory, after
/// one exchange with its ring neighbors.
fn print_footprint() -> Result<()> {
    let world = farside::init()?;
    let ((next, previous), mut token) = (get_neighbors(&world), [0u8]);
    let mut pass_token = || world.sendrecv((&[0u8], next, 0), (&mut token, previous, 0));
    let wildcard = world.irecv(vec![0u8], Source::Any, 1)?;
    pass_token()?;
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let read_kib = |name| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .unwrap()
            .trim()
            .trim_end_matches(" kB")
    };
    let mapping_count =
        fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:farside").count();
    let line = format!(
        "{} {mapping_count} {}",
        fs::read_dir("/proc/self/fd").unwrap().count(),
        read_kib("RssAnon:")
    );
    wildcard.cancel();
    // No rank finalizes, which would make others connect, until all have measured.
    world.barrier()?;
    println!("{line}");
    Ok(())
}
