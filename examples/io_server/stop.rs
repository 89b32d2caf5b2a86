//! `--stop`: shows that a stopped client does not block the server.
//!
//! 1. The first client locks both its windows, sends a descriptor, and raises `SIGSTOP`. The server
//!    cannot complete that part: its report needs the control window's exclusive lock, and over
//!    TCP its gets receive no reply either.
//! 2. The other clients wait until `/proc` shows it as stopped, and only then publish more events.
//! 3. They send it `SIGCONT` once the server has reported all those events as fetched.
//!
//! A server that blocked on the stopped client would deadlock. This mode needs no server code.

use std::time::Duration;
use std::{fs, process, thread};

use farside::{Communicator, Context, Result};
use rustix::process::{Pid, Signal, kill_process};

use crate::protocol::{CLIENT, DESCRIPTOR_TAG, Descriptor, SERVER};
use crate::publisher::Publisher;
use crate::{client_state, event};

/// The events that the running clients publish during the stop. All clients contribute to both.
const FIRST_EVENT: u64 = event::EVENT_COUNT / 2;
const LAST_EVENT: u64 = FIRST_EVENT + 12;

// No event is assembled without the stopped client, so the server must be able to buffer them all.
const _: () = assert!(
    (LAST_EVENT - FIRST_EVENT + 1) as usize * event::MAX_PART_LEN <= client_state::CAPACITY
);

/// The stopped client's rank among the clients.
const STOPPED_CLIENT: usize = 0;

pub struct StopScenario {
    clients: Communicator,
    /// The clients that keep running, or `None` on the stopped client.
    running_clients: Option<Communicator>,
    pid: Pid,
}

impl StopScenario {
    /// Collective over all clients.
    pub fn new(world: &Communicator) -> Result<Self> {
        let clients = world.subset(&Vec::from_iter(1..world.size()), 0)?;
        let running_clients = clients.split((clients.rank() != STOPPED_CLIENT).then_some(0), 0)?;
        let mut pid = [process::id() as i32];
        clients.broadcast(&mut pid, STOPPED_CLIENT)?;
        Ok(Self {
            clients,
            running_clients,
            pid: Pid::from_raw(pid[0]).expect("no process has id 0"),
        })
    }

    /// Like [`Publisher::publish`], with this client's steps of the scenario.
    pub fn publish(
        &self,
        publisher: &mut Publisher,
        event_index: u64,
        sender_count: usize,
        part: &[u64],
    ) -> Result<()> {
        match (&self.running_clients, event_index) {
            (None, FIRST_EVENT) => {
                // Incomplete earlier events would occupy the server's buffers for the other
                // clients.
                publisher.drain()?;
                let blocks = publisher.store(part)?;
                self.announce_and_stop(publisher, Descriptor { event_index, sender_count, blocks })
            }
            (Some(_), FIRST_EVENT) => {
                while !self.is_stopped()? {
                    thread::sleep(Duration::from_millis(1));
                }
                publisher.publish(event_index, sender_count, part)
            }
            (Some(running_clients), LAST_EVENT) => {
                publisher.publish(event_index, sender_count, part)?;
                publisher.drain()?;
                self.resume_stopped_client(running_clients)
            }
            _ => publisher.publish(event_index, sender_count, part),
        }
    }

    fn announce_and_stop(&self, publisher: &Publisher, descriptor: Descriptor) -> Result<()> {
        let data = publisher.channel.data.lock_shared(CLIENT)?;
        let control = publisher.channel.control.lock_shared(CLIENT)?;
        let before = publisher.read_report()?;
        // Synchronous, so that the server receives it before the other clients' next descriptors.
        publisher.channel.communicator.ssend(&[descriptor], SERVER, DESCRIPTOR_TAG)?;
        kill_process(self.pid, Signal::STOP).context("stop this client")?;
        assert!(publisher.read_report()? == before, "the report changed under the client's lock");
        control.unlock()?;
        data.unlock()
    }

    fn resume_stopped_client(&self, running_clients: &Communicator) -> Result<()> {
        running_clients.barrier()?;
        if running_clients.rank() == 0 {
            assert!(self.is_stopped()?, "another process has resumed the client");
            println!(
                "while client {} was stopped, the server fetched events {FIRST_EVENT} to {LAST_EVENT} from the others",
                self.clients.job_rank(STOPPED_CLIENT)?
            );
            kill_process(self.pid, Signal::CONT).context("continue the stopped client")?;
        }
        Ok(())
    }

    fn is_stopped(&self) -> Result<bool> {
        let path = format!("/proc/{}/status", self.pid.as_raw_nonzero());
        let status = fs::read_to_string(&path).context(format_args!("read {path}"))?;
        Ok(status.lines().any(|line| line.starts_with("State:\tT")))
    }
}
