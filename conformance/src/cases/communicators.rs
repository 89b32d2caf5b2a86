//! Split and subset communicators, and windows on them.

use farside::{Address, ErrorKind, Result, Source, Tag, Window, World};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::support::*;
use crate::{Case, case, custom_transport};

pub const CASES: &[Case] = &[
    case!(splits_and_subsets_have_separate_ranks_and_contexts, 5),
    case!(any_source_receive_depends_only_on_its_communicator, 4, victim: Some(3)),
    case!(dropped_communicator_discards_messages, 2),
    case!(server_holds_61_windows_per_client, 65, slow: true),
];

fn splits_and_subsets_have_separate_ranks_and_contexts(world: World) -> Result<()> {
    let rank = world.rank();
    let color = (rank != 1).then_some(rank as u32 % 2);
    let (split, duplicate) = (world.isplit(color, -(rank as i64)), world.idup());
    let (split, duplicate) = (split.wait()?, duplicate.wait()?);
    let list_members = |communicator: &farside::Communicator| {
        (0..communicator.size())
            .map(|rank| communicator.job_rank(rank).unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!(
        split.as_ref().map(list_members),
        [Some(vec![4, 2, 0]), None, None, Some(vec![3])]
            [if rank.is_multiple_of(2) { 0 } else { rank }]
    );

    let node = world.split_shared()?;
    let is_on_node = |&peer: &usize| match custom_transport::get_properties() {
        Some(properties) => properties.has_shared_memory || peer == rank,
        None => matches!(world.route(peer).unwrap(), "shm" | "self"),
    };
    assert_eq!(list_members(&node), (0..5).filter(is_on_node).collect::<Vec<_>>());

    let subset = [1, 4, 2].contains(&rank).then(|| world.subset(&[1, 4, 2], 0)).transpose()?;
    let communicators: Vec<_> =
        [Some(duplicate), split, subset, Some(node)].into_iter().zip(0..).collect();
    let iter_communicators = || {
        communicators
            .iter()
            .filter_map(|(communicator, index)| Some((communicator.as_ref()?, *index)))
    };
    iter_communicators().try_for_each(|(communicator, index)| {
        communicator.send(&[index, communicator.rank()], get_neighbors(communicator).0, 0)
    })?;
    for (communicator, index) in iter_communicators().rev() {
        let (values, status) = communicator.recv_vec::<usize>(Source::Any, Tag::Any)?;
        assert_eq!(
            (values, status.source),
            (vec![index, get_neighbors(communicator).1], get_neighbors(communicator).1)
        );
        assert_fails(communicator.send(&[0u8], communicator.size(), 0), ErrorKind::InvalidInput);
    }
    for (communicator, _) in iter_communicators() {
        let (window, next) =
            (Window::idynamic(communicator).wait()?, get_neighbors(communicator).0);
        let (_region, addresses) = attach_and_allgather(communicator, &window, vec![rank])?;
        let (value, status) = window.lock_all()?.rget(vec![9usize], addresses[next])?.wait()?;
        assert_eq!(
            (addresses[next].rank(), status.source, value[0]),
            (next, next, communicator.job_rank(next)?)
        );
        window.free()?;
    }
    for invalid_ranks in [&[rank, rank][..], &[rank, 5], &[(rank + 1) % 5]] {
        assert_fails(world.subset(invalid_ranks, 0), ErrorKind::InvalidInput);
    }
    Ok(())
}

fn any_source_receive_depends_only_on_its_communicator(world: World) -> Result<()> {
    let pair = world.split(Some(world.rank() as u32 / 2), 0)?.unwrap();
    allgather(&world, 0u8)?;
    match world.rank() {
        0 => {
            let request = pair.irecv(vec![0u8], Source::Any, 0)?;
            assert_fails(world.recv(&mut [0u8], Source::Any, 0), ErrorKind::PeerFailed(3));
            pair.send(&[0u8], 1, 0)?;
            assert_eq!(request.wait()?.0, [7]);
            let last_receive = pair.irecv(vec![0u8], Source::Any, 0)?;
            drop(pair);
            assert_fails(last_receive.wait(), ErrorKind::PeerLeft(1));
        }
        1 => recv_value::<u8>(&pair, 0, 0).and_then(|_| pair.send(&[7u8], 0, 0))?,
        2 => assert_fails(pair.recv(&mut [0u8], Source::Any, 0), ErrorKind::PeerFailed(3)),
        _ => kill_self()?,
    }
    Ok(())
}

fn dropped_communicator_discards_messages(world: World) -> Result<()> {
    let (peer, data) = (1 - world.rank(), vec![0u8; 8000]);
    // At full scale, the total is twice the limit for unexpected messages.
    for _ in 0..scale_count(1000) {
        let duplicate = world.dup()?;
        (0..8).try_for_each(|_| duplicate.send(&data, peer, 0))?;
    }
    assert_eq!(world.counters(peer)?.rendezvous_sent, 0, "credit was not returned");
    for drops_first in [true, false] {
        let duplicate = world.dup()?;
        if world.rank() == 0 {
            (!drops_first).then(|| duplicate.probe(1, 0)).transpose()?;
            drop(duplicate);
            world.send(&[0u8], 1, 0)?;
        } else {
            drops_first.then(|| recv_value::<u8>(&world, 0, 0)).transpose()?;
            assert_fails(duplicate.ssend(&data, 0, 0), ErrorKind::Closed);
        }
    }
    world.barrier()
}

fn server_holds_61_windows_per_client(world: World) -> Result<()> {
    setrlimit(Resource::Nofile, Rlimit { current: Some(1024), maximum: Some(1024) }).unwrap();
    let (is_server, window_count) = (world.rank() == 0, scale_count(61));
    let mut windows = Vec::new();
    for client in (1..world.size()).filter(|&client| is_server || client == world.rank()) {
        let pair = world.subset(&[0, client], 0)?;
        for index in 0..window_count {
            let window = Window::dynamic(&pair)?;
            let mut region = window.attach(world.alloc::<usize>(1)?)?;
            region.write(0, &[client * window_count + index])?;
            let mut remote_address = [Address::default()];
            pair.sendrecv(
                (&[region.address()], 1 - pair.rank(), 0),
                (&mut remote_address, 1 - pair.rank(), 0),
            )?;
            windows.push((window, region, remote_address[0], client * window_count + index));
        }
    }
    assert_eq!(windows.len(), window_count * if is_server { world.size() - 1 } else { 1 });
    world.barrier()?;
    for (window, _, remote_address, value) in &windows {
        assert_eq!(
            window.lock_shared(remote_address.rank())?.fetch_add(1usize, *remote_address)?,
            *value
        );
    }
    for (window, region, _, value) in windows {
        window.free()?;
        assert_eq!(region.detach()[0], value + 1);
    }
    Ok(())
}
