//! The control path: creation and destruction of objects, and locked-memory accounting.

use std::io::{self, PipeWriter};
use std::os::fd::{OwnedFd, RawFd};

use bytemuck::Pod;
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::process::{
    Pid, PidfdFlags, PidfdGetfdFlags, Resource, getrlimit, pidfd_getfd, pidfd_open,
};

use super::dma::AddressSpace;
use super::{Context, Device, Object, ObjectKind};
use crate::protocol::{Handle, IoUringParameters, Reply, Request};
use crate::ring::{ARENA_LEN, Arena, Ring};
use crate::topology::Adapter;

/// Why a command failed.
pub enum Failure {
    /// A correct program can get this `errno`.
    Errno(i32),
    /// A misuse, with the `errno` that hardware returns for it.
    Violation(i32, String),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Errno(error.raw_os_error().unwrap_or(libc::EIO))
    }
}

impl From<rustix::io::Errno> for Failure {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Errno(errno.raw_os_error())
    }
}

pub type Result<T> = std::result::Result<T, Failure>;

/// Returns a violation with `EINVAL` unless the condition holds.
macro_rules! require {
    ($condition:expr, $($description:tt)*) => {
        if !$condition {
            return Err($crate::device::commands::Failure::Violation(libc::EINVAL, format!($($description)*)));
        }
    };
}
pub(super) use require;

/// Creates a pipe that never blocks the device, and appends its read end to `fds`.
fn create_event_pipe(fds: &mut Vec<OwnedFd>) -> Result<PipeWriter> {
    let (reader, writer) = io::pipe()?;
    rustix::io::ioctl_fionbio(&writer, true)?;
    fds.push(reader.into());
    Ok(writer)
}

impl Device {
    /// Returns the reply, if `request` has one, or an `errno`. `fds` gets the reply's descriptors.
    pub(super) fn run_command(
        &mut self,
        context: Handle,
        pid: Pid,
        request: Request,
        payload: &[u8],
        fds: &mut Vec<OwnedFd>,
    ) -> std::result::Result<Option<Reply>, i32> {
        let reply_with_value = |value| Reply { value, ..Reply::default() };
        let result = match request {
            Request::PostSend { queue_pair } => {
                self.post_send(queue_pair, payload);
                return Ok(None);
            }
            Request::FlushReceives { queue_pair } => {
                self.flush_receives(queue_pair);
                return Ok(None);
            }
            Request::Open { adapter, rank } => self.open_context(context, pid, adapter, rank, fds),
            Request::Close => self.check_and_close_context(context),
            Request::QueryPort { port } => {
                let port = self.contexts[&context].adapter.get_port(port);
                Ok(reply_with_value(self.is_port_up(port).into()))
            }
            Request::ShareIoUring { fd, parameters } => {
                self.attach_io_uring(context, fd, parameters)
            }
            Request::CreateDomain => self.create_domain(context),
            Request::Register { domain, address, len, iova, access, errno } => {
                let result = match errno {
                    0 => self.register_region(domain, address, len, iova, access, payload),
                    _ => Err(Failure::Errno(errno)),
                };
                self.get_counts(context).failed_registrations += u64::from(result.is_err());
                result
            }
            Request::CreateChannel => self.create_channel(context, fds),
            Request::CreateCompletionQueue { capacity, channel } => {
                self.create_completion_queue(context, capacity, channel)
            }
            Request::CreateSharedReceiveQueue { domain, capacity, max_sge } => {
                self.create_shared_receive_queue(context, domain, capacity, max_sge)
            }
            Request::SetReceiveLimit { queue, limit } => self.set_receive_limit(queue, limit),
            Request::CreateQueuePair(parameters) => self.create_queue_pair(context, parameters),
            Request::ModifyQueuePair { queue_pair, mask, attributes } => {
                self.modify_queue_pair(queue_pair, mask, &attributes)
            }
            Request::QueryQueuePair { queue_pair } => {
                Ok(reply_with_value(self.get_queue_pair(queue_pair).attributes.qp_state))
            }
            Request::Destroy { object } => self.check_and_destroy_object(object),
            Request::ReportViolation => {
                Err(Failure::Violation(libc::EINVAL, String::from_utf8_lossy(payload).into()))
            }
        };
        result.map(Some).map_err(|failure| match failure {
            Failure::Errno(errno) => errno,
            Failure::Violation(errno, description) => {
                self.report_violation(context, &description);
                errno
            }
        })
    }

    fn open_context(
        &mut self,
        handle: Handle,
        pid: Pid,
        adapter: Adapter,
        rank: u32,
        fds: &mut Vec<OwnedFd>,
    ) -> Result<Reply> {
        let arena_file = memfd_create("verbs-sim", MemfdFlags::CLOEXEC)?;
        ftruncate(&arena_file, ARENA_LEN as u64)?;
        let arena = Arena::map(&arena_file)?;
        fds.push(arena_file);
        let context = Context {
            pid,
            pidfd: pidfd_open(pid, PidfdFlags::empty())?,
            adapter,
            arena,
            arena_used_len: 0,
            event_pipe: create_event_pipe(fds)?,
            address_space: AddressSpace::open(pid)?,
            posted_writes: Vec::new(),
        };
        self.contexts.insert(handle, context);
        self.get_counts(handle).rank = rank.into();
        Ok(Reply::default())
    }

    fn check_and_close_context(&mut self, context: Handle) -> Result<Reply> {
        if let Some(object) = self.objects.values().find(|object| object.context == context) {
            let description = format!("ibv_close_device with a live {:?}", object.kind);
            self.report_violation(context, &description);
        }
        self.close_context(context);
        Ok(Reply::default())
    }

    /// Destroys all objects of `context`, as the kernel does when a process exits.
    pub(super) fn close_context(&mut self, context: Handle) {
        if !self.contexts.contains_key(&context) {
            return;
        }
        let objects = self.objects.iter().filter(|(_, object)| object.context == context);
        let mut handles: Vec<_> = objects.map(|(handle, _)| *handle).collect();
        // A child has a higher handle than its parents.
        handles.sort_unstable();
        handles.into_iter().rev().for_each(|handle| self.destroy_object(handle));
        self.contexts.remove(&context);
    }

    fn attach_io_uring(
        &mut self,
        context: Handle,
        fd: RawFd,
        parameters: IoUringParameters,
    ) -> Result<Reply> {
        let Context { pidfd, address_space, .. } = self.get_context(context);
        address_space
            .attach_io_uring(pidfd_getfd(pidfd, fd, PidfdGetfdFlags::empty())?, parameters)?;
        Ok(Reply::default())
    }

    fn create_domain(&mut self, context: Handle) -> Result<Reply> {
        let handle = self.create_object(ObjectKind::ProtectionDomain, context, &[], 0)?;
        Ok(Reply { handle, ..Reply::default() })
    }

    fn create_channel(&mut self, context: Handle, fds: &mut Vec<OwnedFd>) -> Result<Reply> {
        let pipe = create_event_pipe(fds)?;
        let handle = self.create_object(ObjectKind::CompletionChannel, context, &[], 0)?;
        self.channels.insert(handle, pipe);
        Ok(Reply { handle, ..Reply::default() })
    }

    pub(super) fn allocate_ring<T: Pod>(
        &mut self,
        context: Handle,
        capacity: u32,
    ) -> Result<Ring<T>> {
        let context = self.get_context(context);
        let offset = context.arena_used_len;
        let end = offset + Ring::<T>::get_footprint(capacity as usize);
        if end > ARENA_LEN {
            return Err(Failure::Errno(libc::ENOMEM));
        }
        context.arena_used_len = end;
        Ok(Ring::attach(&context.arena, offset, capacity as usize))
    }

    /// A test cannot always raise its hard limit, so the inherited one stands for the profile's.
    fn get_memlock_limit(&self, pid: Pid) -> u64 {
        if let Some(&limit) = self.memlock_overrides.get(&pid) {
            return limit;
        }
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: `limit` is writable. It is unchanged if the process has exited.
        unsafe {
            libc::prlimit(pid.as_raw_pid(), libc::RLIMIT_MEMLOCK, std::ptr::null(), &mut limit)
        };
        if limit.rlim_cur == getrlimit(Resource::Memlock).current.unwrap_or(libc::RLIM_INFINITY) {
            self.profile.memlock.unwrap_or(u64::MAX)
        } else {
            limit.rlim_cur
        }
    }

    /// Allocates a handle, and charges `pinned_bytes` to the process. A parent of 0 is ignored.
    pub(super) fn create_object(
        &mut self,
        kind: ObjectKind,
        context: Handle,
        parents: &[Handle],
        pinned_bytes: u64,
    ) -> Result<Handle> {
        let parents: Vec<_> = parents.iter().copied().filter(|&parent| parent != 0).collect();
        require!(
            parents.iter().all(|parent| self
                .objects
                .get(parent)
                .is_some_and(|parent| parent.context == context)),
            "a new {kind:?} refers to an object that is destroyed or belongs to another context"
        );
        let pinned_bytes = pinned_bytes.next_multiple_of(rustix::param::page_size() as u64);
        let limit = self.get_memlock_limit(self.contexts[&context].pid);
        let counts = self.get_counts(context);
        if pinned_bytes > 0 && counts.pinned_bytes + pinned_bytes > limit {
            return Err(Failure::Errno(libc::ENOMEM));
        }
        counts.pinned_bytes += pinned_bytes;
        counts.peak_pinned_bytes = counts.peak_pinned_bytes.max(counts.pinned_bytes);
        if kind != ObjectKind::MemoryRegion {
            counts.queue_bytes += pinned_bytes;
        }
        if kind == ObjectKind::QueuePair {
            counts.queue_pair_bytes += pinned_bytes;
        }
        parents.iter().for_each(|parent| self.objects.get_mut(parent).unwrap().child_count += 1);
        let handle = self.allocate_handle();
        self.objects
            .insert(handle, Object { kind, context, parents, child_count: 0, pinned_bytes });
        Ok(handle)
    }

    fn check_and_destroy_object(&mut self, handle: Handle) -> Result<Reply> {
        let Some(&Object { kind, child_count, .. }) = self.objects.get(&handle) else {
            return Err(Failure::Violation(libc::EINVAL, "an object is destroyed twice".into()));
        };
        if child_count > 0 {
            let description = format!("a {kind:?} is destroyed while {child_count} objects use it");
            return Err(Failure::Violation(libc::EBUSY, description));
        }
        self.destroy_object(handle);
        // mlx5 discards the completions of a destroyed queue pair, and rxe does not.
        Ok(Reply { value: self.rng.bool().into(), ..Reply::default() })
    }

    fn destroy_object(&mut self, handle: Handle) {
        let Object { kind, context, parents, pinned_bytes, .. } =
            self.objects.remove(&handle).unwrap();
        self.flush_posted_writes(context);
        parents.iter().for_each(|parent| self.objects.get_mut(parent).unwrap().child_count -= 1);
        let counts = self.get_counts(context);
        counts.pinned_bytes -= pinned_bytes;
        if kind != ObjectKind::MemoryRegion {
            counts.queue_bytes -= pinned_bytes;
        }
        match kind {
            ObjectKind::ProtectionDomain => {}
            ObjectKind::MemoryRegion => {
                counts.live_registrations -= 1;
                self.regions.remove(&handle);
            }
            ObjectKind::CompletionChannel => drop(self.channels.remove(&handle)),
            ObjectKind::CompletionQueue => self.destroy_completion_queue(handle),
            ObjectKind::SharedReceiveQueue => drop(self.receive_queues.remove(&handle)),
            ObjectKind::QueuePair => {
                counts.queue_pair_bytes -= pinned_bytes;
                self.destroy_queue_pair(handle);
            }
        }
    }
}
