//! The transfers that test a route.
//!
//! For each of its routes, a rank is the client of one peer, and runs a server that echoes the
//! messages of any client. Only clients verify data. No collective precedes the messages, so a
//! broken link affects only the tests of its own route.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use farside::{Address, Builtin, Error, ErrorKind, Result, Source, Window, World};

use super::page::{Finding, Severity};
use super::{receive_until, spawn_sender};

/// The tag of a request to a server is its route's index in `Builtin::ALL`.
const DATA_TAG: u32 = 10;
const REPLY_TAG: u32 = 11;
const ADDRESS_REQUEST_TAG: u32 = 12;
const ADDRESS_TAG: u32 = 13;

/// In words of 8 bytes: 1 MiB, which is above every threshold for RDMA and cross-memory attach.
const LARGE_LEN: usize = 1 << 17;
/// Later rounds use cached registrations and leases, with new data.
const ROUND_COUNT: u64 = 3;
/// If one rank has fallen back, all others are its clients. The rest test only a small message.
const MAX_CLIENT_COUNT: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Memory {
    Heap,
    Library,
}

const MESSAGE_TESTS: [(&str, usize, Memory); 4] = [
    ("an 8-byte message", 1, Memory::Heap),
    ("an 8 KiB message", 1 << 10, Memory::Heap),
    ("a 1 MiB message in heap memory", LARGE_LEN, Memory::Heap),
    ("a 1 MiB message in library memory", LARGE_LEN, Memory::Library),
];
/// In the order of the addresses from `serve_window`.
const WINDOW_TESTS: [&str; 2] =
    ["a window access to heap memory", "a window access to library memory"];

static WINDOW: OnceLock<Result<Window>> = OnceLock::new();

struct Client {
    world: &'static World,
    transport: Builtin,
    peer: usize,
    /// The test that is running, or has failed.
    step: Mutex<&'static str>,
}

/// Tests each route of this rank until `deadline`. The servers keep running afterward.
pub(super) fn test_routes(world: &'static World, deadline: Instant) -> Result<Vec<Finding>> {
    let mut peers_by_route = BTreeMap::<_, Vec<_>>::new();
    for peer in (0..world.size()).filter(|&peer| peer != world.rank()) {
        peers_by_route.entry(world.route(peer)?).or_default().push(peer);
    }
    spawn_sender::<()>(|_| drop(serve_window(world)))?;
    let mut clients = Vec::new();
    for (name, peers) in peers_by_route {
        let (transport, peer) = (name.parse()?, peers[world.rank() % peers.len()]);
        spawn_sender::<()>(move |_| serve_messages(world, transport))?;
        let client =
            Arc::new(Client { world, transport, peer, step: Mutex::new("the first message") });
        let runner = Arc::clone(&client);
        clients.push((client, spawn_sender(move |sender| drop(sender.send(runner.run_tests())))?));
    }
    let mut findings = Vec::new();
    for (client, result) in clients {
        let timeout_error = || Err(Error::new(ErrorKind::TimedOut, "timed out"));
        let result = receive_until(&result, deadline).unwrap_or_else(timeout_error);
        findings.extend(client.list_findings(result)?);
    }
    Ok(findings)
}

/// A request is a length in words, and whether the buffer is library memory. The length 0 asks
/// whether the server accepts another client.
fn serve_messages(world: &World, transport: Builtin) {
    let mut client_count = 0;
    loop {
        let mut request = [0usize; 2];
        let Ok(client) = receive_request(world, &mut request, transport as u32) else { return };
        let echo = |buffer: &mut [u64]| {
            world.recv(buffer, client, DATA_TAG)?;
            world.send(buffer, client, REPLY_TAG)
        };
        let _ = match request {
            [0, _] => {
                client_count += 1;
                world.send(&[u8::from(client_count <= MAX_CLIENT_COUNT)], client, REPLY_TAG)
            }
            [len, 0] => echo(&mut vec![0; len.min(LARGE_LEN)]),
            [len, _] => world.alloc(len.min(LARGE_LEN)).and_then(|mut buffer| echo(&mut buffer)),
        };
    }
}

/// Returns the sender. A receive from any source fails once after a rank has failed, which must not
/// affect the clients of other routes.
fn receive_request(world: &World, request: &mut [usize], tag: u32) -> Result<usize> {
    let mut failure_count = 0;
    loop {
        match world.recv(request, Source::Any, tag) {
            Err(_) if failure_count < world.failed().len() => failure_count += 1,
            result => return result.map(|status| status.source),
        }
    }
}

/// Creates the window, and sends the addresses of this rank's regions to each client that asks.
fn serve_window(world: &World) -> Result<()> {
    let window = WINDOW.get_or_init(|| world.dynamic_window()).as_ref().map_err(Error::clone)?;
    let heap = window.attach(vec![0u64; LARGE_LEN])?;
    let library = window.attach(world.alloc::<u64>(LARGE_LEN)?)?;
    loop {
        let client = receive_request(world, &mut [], ADDRESS_REQUEST_TAG)?;
        world.send(&[heap.address(), library.address()], client, ADDRESS_TAG)?;
    }
}

impl Client {
    /// Returns whether the server has accepted this client.
    fn run_tests(&self) -> Result<bool> {
        let (world, peer, mut is_accepted) = (self.world, self.peer, [0u8]);
        let request = (&[0usize; 2][..], peer, self.transport as u32);
        world.sendrecv(request, (&mut is_accepted, peer, REPLY_TAG))?;
        if is_accepted == [0] {
            return Ok(false);
        }
        for (step, len, memory) in MESSAGE_TESTS {
            self.set_step(step);
            for round in 0..ROUND_COUNT {
                world.send(&[len, memory as usize], peer, self.transport as u32)?;
                match memory {
                    Memory::Heap => self.test_echo(&mut vec![0; len], round)?,
                    Memory::Library => self.test_echo(&mut world.alloc(len)?, round)?,
                }
            }
        }
        self.set_step("waiting for all ranks to create a window, after correct messages");
        let window = WINDOW.wait().as_ref().map_err(Error::clone)?;
        let mut addresses = [Address::default(); 2];
        let request = (&[0u8; 0][..], peer, ADDRESS_REQUEST_TAG);
        world.sendrecv(request, (&mut addresses, peer, ADDRESS_TAG))?;
        for (step, address) in WINDOW_TESTS.into_iter().zip(addresses) {
            self.set_step(step);
            (0..ROUND_COUNT).try_for_each(|round| self.test_accesses(window, address, round))?;
        }
        Ok(true)
    }

    fn set_step(&self, step: &'static str) {
        *self.step.lock().expect("no holder panics") = step;
    }

    fn test_echo(&self, buffer: &mut [u64], round: u64) -> Result<()> {
        let pattern = self.generate_pattern(buffer.len(), round);
        buffer.copy_from_slice(&pattern);
        self.world.send(buffer, self.peer, DATA_TAG)?;
        buffer.fill(0);
        self.world.recv(buffer, self.peer, REPLY_TAG)?;
        verify_data(buffer, &pattern)
    }

    /// Puts and gets 8 bytes and 1 MiB, and adds atomically to the first word.
    fn test_accesses(&self, window: &Window, address: Address, round: u64) -> Result<()> {
        let epoch = window.lock_exclusive(self.peer)?;
        for len in [LARGE_LEN, 1] {
            let (mut pattern, mut copy) = (self.generate_pattern(len, round), vec![0; len]);
            epoch.put(&pattern, address)?;
            epoch.flush()?;
            verify_data(&[epoch.fetch_add(1u64, address)?], &pattern[..1])?;
            pattern[0] = pattern[0].wrapping_add(1);
            epoch.get(&mut copy, address)?;
            verify_data(&copy, &pattern)?;
        }
        epoch.unlock()
    }

    /// The words differ by index, length, round and rank.
    fn generate_pattern(&self, len: usize, round: u64) -> Vec<u64> {
        let seed = ((self.world.rank() as u64) << 40 | round << 32) + len as u64;
        (seed..).take(len).map(|value| value.wrapping_mul(0x9e37_79b9_7f4a_7c15)).collect()
    }

    /// `result` is that of `run_tests`.
    fn list_findings(&self, result: Result<bool>) -> Result<Vec<Finding>> {
        let (route, peer) = (self.world.explain_route(self.peer)?, self.peer);
        let mut findings = Vec::new();
        let mut add = |name: &str, value: String, severity| {
            findings.push(Finding::new(route.transport, name, value, severity))
        };
        if let Err(error) = &result {
            let step = self.step.lock().expect("no holder panics");
            add("error", format!("{step} with rank {peer}: {error}"), Severity::Failure);
            add("remedy", get_remedy(self.transport).into(), Severity::Information);
        }
        let severity = if route.is_fallback { Severity::Fallback } else { Severity::Information };
        for (transport, reason) in &route.passed_over {
            // Ranks on different nodes are the normal case, and an exclusion is the user's own.
            if !reason.starts_with("FARSIDE_TRANSPORT")
                && (*transport != Builtin::Shm || !reason.contains("another host"))
            {
                add(&format!("not {}", transport.name()), reason.clone(), severity);
            }
        }
        for (name, value) in route.attributes.iter().cloned() {
            add(name, value, Severity::Information);
        }
        if let (Ok(true), Some(counters)) = (&result, self.world.device_counters(peer)?) {
            let value = match counters.reads + counters.writes {
                0 => "copied, because no buffer could be registered; raise `ulimit -l`",
                _ => "by RDMA read or write",
            };
            add("large transfers", value.into(), Severity::Information);
        }
        findings.push(Finding::new(route.transport, "", "", Severity::Information));
        Ok(findings)
    }
}

fn verify_data(actual: &[u64], expected: &[u64]) -> Result<()> {
    if actual == expected {
        return Ok(());
    }
    let index = actual.iter().zip(expected).take_while(|(left, right)| left == right).count();
    let (offset, actual, expected) = (8 * index, actual[index], expected[index]);
    let message =
        format_args!("wrong data at offset {offset}: {actual:#018x}, expected {expected:#018x}");
    Err(Error::new(ErrorKind::Protocol, message))
}

fn get_remedy(transport: Builtin) -> &'static str {
    match transport {
        Builtin::Shm => "FARSIDE_TRANSPORT=tcp avoids shared memory.",
        Builtin::Verbs => {
            "Test these nodes with `ib_send_bw` and `ib_read_bw`. Try another FARSIDE_VERBS_DEVICE \
             or FARSIDE_VERBS_GID, or FARSIDE_VERBS_MTU=1024. FARSIDE_TRANSPORT=shm,tcp avoids RDMA."
        }
        Builtin::Fabric => {
            "Test these nodes with `fi_pingpong`, and rerun with FI_LOG_LEVEL=warn. Try another \
             FARSIDE_FABRIC_PROVIDER or FARSIDE_FABRIC_DOMAIN. FARSIDE_TRANSPORT=shm,tcp avoids RDMA."
        }
        Builtin::Tcp => {
            "Check the firewall, and select a network with FARSIDE_INTERFACE and open ports with \
             FARSIDE_PORTS."
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn wrong_data_is_reported_with_its_offset() {
        assert!(super::verify_data(&[1, 2], &[1, 2]).is_ok());
        let error = super::verify_data(&[1, 2, 3], &[1, 2, 4]).unwrap_err().to_string();
        assert!(error.starts_with("wrong data at offset 16: 0x0000000000000003"), "{error}");
    }
}
