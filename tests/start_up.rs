//! Ranks as threads, and initialization settings.

use farside::transport::{FaultInjector, Tcp};
use farside::{Bootstrap, Builder, Builtin, Error, ErrorKind, RdmaSettings, Result, World};
use farside_launch::ThreadBootstrap;

fn exchange_and_get_route(world: World) -> Result<&'static str> {
    let (peer, mut received) = (1 - world.rank(), [9]);
    world.send(&[world.rank()], peer, 0)?;
    world.recv(&mut received, peer, 0)?;
    assert_eq!(received, [peer]);
    world.route(peer)
}

#[test]
fn process_without_launcher_is_singleton() {
    let world = farside::init().unwrap();
    assert_eq!((world.rank(), world.size(), world.route(0).unwrap()), (0, 1, "self"));
}

#[test]
fn local_ranks_default_to_shared_memory() {
    assert_eq!(farside::local(2, exchange_and_get_route).unwrap(), ["shm"; 2]);
    let tcp = Builder::new().transport(Builtin::Tcp);
    assert_eq!(tcp.local(2, exchange_and_get_route).unwrap(), ["tcp"; 2]);
}

#[test]
fn custom_transport_is_preferred() {
    let custom = Builder::new().custom_transport(|context| {
        Ok(Box::new(FaultInjector::new(Box::new(Tcp::open(context)?), 1)))
    });
    assert_eq!(custom.local(2, exchange_and_get_route).unwrap(), ["tcp"; 2]);
}

#[test]
fn invalid_verbs_settings_fail_with_any_transport() {
    for (settings, expected) in [
        (
            RdmaSettings { service_level: Some(16), ..Default::default() },
            "_SL must be from 0 to 15",
        ),
        (RdmaSettings { mtu: Some(1500), ..Default::default() }, "FARSIDE_VERBS_MTU must be"),
    ] {
        let error = Builder::new().rdma(settings).local(1, |_| Ok(())).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn forcing_unavailable_transport_fails() {
    let (device, provider) = (Some("nothing".into()), Some("nothing".into()));
    let missing = Builder::new().rdma(RdmaSettings { device, provider, ..Default::default() });
    for transport in [Builtin::Verbs, Builtin::Fabric] {
        let error = missing.clone().transport(transport).local(2, |_| Ok(())).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(
            error
                .to_string()
                .starts_with(&format!("the {} transport is unavailable", transport.name()))
        );
    }
}

#[test]
#[ignore = "needs libfabric"]
fn software_provider_has_lowest_priority() {
    let software = Builder::new()
        .rdma(RdmaSettings { provider: Some("tcp;ofi_rxm".into()), ..Default::default() });
    let get_route = |transports: [Builtin; 2]| {
        software.clone().transports(transports).local(2, exchange_and_get_route).unwrap()
    };
    assert_eq!(get_route([Builtin::Fabric, Builtin::Shm]), ["shm"; 2]);
    assert_eq!(get_route([Builtin::Fabric, Builtin::Tcp]), ["tcp"; 2]);

    // Ranks 0 and 1 need libfabric to reach rank 2, and still prefer TCP between themselves.
    let get_routes = |rank: ThreadBootstrap| {
        let transports =
            [Builtin::Fabric, Builtin::Tcp].into_iter().take(if rank.rank() < 2 { 2 } else { 1 });
        let world = software.clone().transports(transports).join(Box::new(rank)).unwrap();
        world.barrier().unwrap();
        [0, 1, 2].map(|peer| world.route(peer).unwrap())
    };
    let routes: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = ThreadBootstrap::create_job(3)
            .into_iter()
            .map(|rank| scope.spawn(|| get_routes(rank)))
            .collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(
        routes,
        [["self", "tcp", "fabric"], ["tcp", "self", "fabric"], ["fabric", "fabric", "self"]]
    );
}

#[test]
fn local_returns_root_cause_error() {
    let cause = || Error::new(ErrorKind::InvalidInput, "the cause");
    let failed =
        farside::local(4, |world| if world.rank() == 3 { Err(cause()) } else { world.barrier() });
    assert_eq!(failed.unwrap_err().to_string(), "the cause");
    assert_eq!(farside::local(0, |_| Ok(())).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
#[should_panic(expected = "in rank 1")]
fn local_propagates_rank_panic() {
    let _ =
        farside::local(
            3,
            |world| if world.rank() == 1 { panic!("in rank 1") } else { world.barrier() },
        );
}

#[test]
fn more_local_ranks_than_lock_slots_and_ready_bits() {
    const RANK_COUNT: usize = 70;
    let totals = farside::local(RANK_COUNT, |world| {
        let window = world.dynamic_window()?;
        let region = window.attach(world.alloc::<usize>(1)?)?;
        let (mut address, mut total) = ([region.address()], [0usize]);
        match world.rank() {
            0 => (1..RANK_COUNT).try_for_each(|rank| world.send(&address, rank, 0))?,
            _ => world.recv(&mut address, 0, 0).map(drop)?,
        }
        for _ in 0..5 {
            let epoch = window.lock_exclusive(0)?;
            epoch.get(&mut total, address[0])?;
            epoch.put(&[total[0] + 1], address[0])?;
            epoch.unlock()?;
        }
        window.free()?;
        Ok(region.detach()[0])
    });
    assert_eq!(totals.unwrap()[0], 5 * RANK_COUNT);
}

#[test]
fn init_times_out_if_rank_is_missing() {
    let mut ranks = ThreadBootstrap::create_job(2);
    let builder = Builder::new().start_seconds(1.try_into().unwrap());
    assert_eq!(builder.join(Box::new(ranks.remove(0))).unwrap_err().kind(), ErrorKind::TimedOut);
}
