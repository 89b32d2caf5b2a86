//! A link that drops every packet: the loopback of a network namespace that the case makes.

use std::process::Command;
use std::sync::Barrier;
use std::time::Duration;

use farside::{Builder, Builtin, ErrorKind, Result, World};

use crate::support::*;
use crate::{Case, Needs, case};

pub const CASES: &[Case] = &[
    case!(short_outage_loses_nothing_and_partition_fails_both_ranks, 1, prepare: enter_network_namespace, creates_namespace: true, needs: Needs::Shm),
];

const KEEPALIVE_SECONDS: u32 = 5;

fn enter_network_namespace(_: usize) {
    enter_namespace(libc::CLONE_NEWNET);
}

fn set_link_state(state: &str) {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap());
    assert!(
        Command::new("ip")
            .env("PATH", path)
            .args(["link", "set", "lo", state])
            .status()
            .unwrap()
            .success()
    );
}

fn short_outage_loses_nothing_and_partition_fails_both_ranks(_: World) -> Result<()> {
    set_link_state("up");
    let (barrier, builder) = (Barrier::new(2), Builder::new().transport(Builtin::Tcp));
    let switch_link = |state| {
        barrier.wait().is_leader().then(|| set_link_state(state));
        barrier.wait();
    };
    let body = |world: World| {
        let peer = 1 - world.rank();
        let start_exchange = |seed| {
            Ok::<_, farside::Error>((
                world.isend(Heap::filled(&world, 8 << 20, seed), peer, 0)?,
                world.irecv_vec::<u8>(peer, 0)?,
            ))
        };
        world.barrier()?;
        switch_link("down");
        let (send, receive) = start_exchange(1)?;
        std::thread::sleep(Duration::from_secs(2));
        switch_link("up");
        verify_pattern(&receive.wait()?.0, 1);
        send.wait()?;
        assert!(world.failed().is_empty());

        switch_link("down");
        let (start, (send, receive)) = (get_monotonic_seconds(), start_exchange(2)?);
        assert_fails(receive.wait(), ErrorKind::PeerFailed(peer));
        assert_fails(send.wait(), ErrorKind::PeerFailed(peer));
        assert!(
            get_monotonic_seconds() - start < f64::from(KEEPALIVE_SECONDS) + 2.0
                && world.failed() == [peer]
        );
        Ok(())
    };
    builder.silence_seconds(KEEPALIVE_SECONDS.try_into().unwrap()).local(2, body).map(drop)
}
