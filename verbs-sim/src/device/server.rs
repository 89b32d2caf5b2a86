//! The event loop of the device thread. It sleeps unless a request or a timer is due.

use std::io::ErrorKind::{BrokenPipe, ConnectionReset};
use std::io::{self, PipeReader};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Instant;

use rustc_hash::FxHashMap;
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use rustix::net::{self, AddressFamily, RecvFlags, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, setrlimit};

use super::Device;
use crate::monitor::{Counts, MONITOR_SOCKET_NAME};
use crate::profile::Profile;
use crate::protocol::{self, Handle, MAX_PAYLOAD_LEN, Reply, SOCKET_NAME};

/// The epoll tokens that are not the handle of a connection.
const STOP_TOKEN: u64 = u64::MAX;
const LISTENER_TOKEN: u64 = u64::MAX - 1;
const MONITOR_LISTENER_TOKEN: u64 = u64::MAX - 2;

struct Connection {
    socket: OwnedFd,
    pid: Pid,
    is_monitor: bool,
}

pub struct Server {
    device: Device,
    epoll: OwnedFd,
    _stop_pipe: PipeReader,
    listener: OwnedFd,
    monitor_listener: OwnedFd,
    /// The handle of a library's connection is also that of its context.
    connections: FxHashMap<Handle, Connection>,
    payload: Vec<u8>,
}

fn create_listener(path: &Path, socket_type: SocketType) -> io::Result<OwnedFd> {
    let socket = net::socket_with(AddressFamily::UNIX, socket_type, SocketFlags::CLOEXEC, None)?;
    net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    net::listen(&socket, 1024)?;
    Ok(socket)
}

fn register_fd(epoll: &OwnedFd, fd: impl AsFd, token: u64) -> io::Result<()> {
    Ok(epoll::add(epoll, fd, epoll::EventData::new_u64(token), epoll::EventFlags::IN)?)
}

/// Lets this thread preempt spinning ranks, as far as the kernel and its privileges allow.
fn raise_thread_priority() {
    for nice in [0, -15] {
        let attributes = libc::sched_attr {
            size: size_of::<libc::sched_attr>() as u32,
            sched_policy: libc::SCHED_OTHER as u32,
            sched_flags: 0,
            sched_nice: nice,
            sched_priority: 0,
            // The shortest time slice, which gives the earliest deadline.
            sched_runtime: 100_000,
            sched_deadline: 0,
            sched_period: 0,
        };
        // SAFETY: the kernel only reads `attributes`.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
    }
    let _ = rustix::thread::set_current_timer_slack(1000.try_into().ok());
}

impl Server {
    /// Creates the sockets in `directory`. `run` returns once `stop_pipe` is readable.
    pub fn bind(
        directory: &Path,
        stop_pipe: PipeReader,
        profile: Profile,
        seed: u64,
    ) -> io::Result<Self> {
        // Each context takes six descriptors here.
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let listener = create_listener(&directory.join(SOCKET_NAME), SocketType::SEQPACKET)?;
        let monitor_listener =
            create_listener(&directory.join(MONITOR_SOCKET_NAME), SocketType::STREAM)?;
        register_fd(&epoll, &stop_pipe, STOP_TOKEN)?;
        register_fd(&epoll, &listener, LISTENER_TOKEN)?;
        register_fd(&epoll, &monitor_listener, MONITOR_LISTENER_TOKEN)?;
        Ok(Self {
            device: Device::new(profile, seed)?,
            epoll,
            _stop_pipe: stop_pipe,
            listener,
            monitor_listener,
            connections: FxHashMap::default(),
            payload: vec![0; MAX_PAYLOAD_LEN],
        })
    }

    pub fn run(mut self) -> Result<Vec<Counts>, String> {
        raise_thread_priority();
        self.serve().map_err(|error| format!("the simulated verbs device failed: {error}"))?;
        self.device.into_result()
    }

    fn serve(&mut self) -> io::Result<()> {
        let mut events = Vec::with_capacity(64);
        loop {
            let deadline = self.device.run_timers();
            match self.wait_for_events(&mut events, deadline) {
                Err(rustix::io::Errno::INTR) => continue,
                result => result?,
            }
            for event in events.drain(..) {
                match event.data.u64() {
                    STOP_TOKEN => return Ok(()),
                    LISTENER_TOKEN => self.accept_connection(false)?,
                    MONITOR_LISTENER_TOKEN => self.accept_connection(true)?,
                    handle => self.serve_connection(handle as Handle)?,
                }
            }
        }
    }

    fn wait_for_events(
        &self,
        events: &mut Vec<epoll::Event>,
        deadline: Option<Instant>,
    ) -> rustix::io::Result<()> {
        if let Some(deadline) = deadline {
            // The timeout of `epoll_wait` is in milliseconds, which is too coarse.
            let timeout = deadline.saturating_duration_since(Instant::now()).try_into().ok();
            if poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], timeout.as_ref())? == 0 {
                return Ok(());
            }
        }
        let timeout = deadline.map(|_| Timespec::default());
        epoll::wait(&self.epoll, spare_capacity(events), timeout.as_ref()).map(drop)
    }

    fn accept_connection(&mut self, is_monitor: bool) -> io::Result<()> {
        let listener = if is_monitor { &self.monitor_listener } else { &self.listener };
        let socket = net::accept_with(listener, SocketFlags::CLOEXEC)?;
        let (handle, pid) =
            (self.device.allocate_handle(), net::sockopt::socket_peercred(&socket)?.pid);
        register_fd(&self.epoll, &socket, handle.into())?;
        self.connections.insert(handle, Connection { socket, pid, is_monitor });
        Ok(())
    }

    fn serve_connection(&mut self, handle: Handle) -> io::Result<()> {
        let Connection { socket, pid, is_monitor } = &self.connections[&handle];
        // A reply cannot be sent to a process that has exited. The next read then ends the stream.
        if *is_monitor {
            if let Ok((len @ 1.., _)) =
                net::recv(socket, &mut self.payload[..], RecvFlags::DONTWAIT)
            {
                let reply = self.device.run_monitor_command(*pid, &self.payload[..len]);
                let _ = net::send(socket, &reply, net::SendFlags::NOSIGNAL);
            }
        } else if let Ok(Some((request, len))) =
            protocol::receive_request(socket.as_fd(), &mut self.payload)
        {
            let mut fds = Vec::new();
            let result =
                self.device.run_command(handle, *pid, request, &self.payload[..len], &mut fds);
            if let Some(reply) =
                result.unwrap_or_else(|errno| Some(Reply { errno, ..Reply::default() }))
            {
                let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
                match protocol::send_reply(socket.as_fd(), &reply, &fds) {
                    Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => {}
                    result => result?,
                }
            }
            return Ok(());
        }
        // A process that the test is starting may hold a copy of the socket until its `exec`.
        epoll::delete(&self.epoll, socket)?;
        self.connections.remove(&handle);
        self.device.close_context(handle);
        Ok(())
    }
}
