//! Protection domains, and memory regions with their pinned pages.

use std::ops::Range;
use std::os::fd::AsRawFd;
use std::{io, mem, ptr};

use io_uring::{IoUring, Parameters};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use super::fork::ForkProtection;
use super::{
    Context, LockedContext, Result, free_if_destroyed, get_errno, lock_context, to_pointer,
};
use crate::protocol::{IoUringParameters, MAX_FIXED_BUFFER_LEN, Request, get_lkey, get_rkey};
use crate::sys::*;

/// io_uring's limit.
const FIXED_BUFFER_COUNT: u16 = 16_384;

#[repr(C)]
pub struct Region {
    pub public: ibv_mr,
    buffer_indices: Vec<u16>,
    _fork_protection: Option<ForkProtection>,
}

/// A context's io_uring, and its table of fixed buffers.
pub struct FixedBuffers {
    io_uring: IoUring,
    free_indices: Vec<u16>,
    unused_indices: Range<u16>,
}

impl FixedBuffers {
    fn new() -> io::Result<Self> {
        // io_uring limits locked memory per user, unless the ring's creator has `CAP_IPC_LOCK`. The
        // device enforces the limit itself, per process, as the RDMA core does.
        let sets = capabilities(None)?;
        let effective = sets.effective | sets.permitted & CapabilitySet::IPC_LOCK;
        set_capabilities(None, CapabilitySets { effective, ..sets })?;
        let io_uring = IoUring::new(1);
        set_capabilities(None, sets)?;
        let io_uring = io_uring?;
        io_uring.submitter().register_buffers_sparse(FIXED_BUFFER_COUNT.into())?;
        Ok(Self { io_uring, free_indices: Vec::new(), unused_indices: 0..FIXED_BUFFER_COUNT })
    }

    /// A `len` of 0 clears the entry.
    fn set_buffer(&self, index: u16, address: usize, len: usize) -> Result<()> {
        let buffer = iovec { iov_base: ptr::without_provenance_mut(address), iov_len: len };
        // SAFETY: the kernel validates the range, and only work requests access it.
        unsafe { self.io_uring.submitter().register_buffers_update(index.into(), &[buffer], None) }
            .map_err(get_errno)
    }

    fn pin_range(&mut self, range: Range<usize>) -> Result<Vec<u16>> {
        let mut indices = Vec::new();
        let result = range.clone().step_by(MAX_FIXED_BUFFER_LEN as usize).try_for_each(|start| {
            let index =
                self.free_indices.pop().or_else(|| self.unused_indices.next()).ok_or(ENOMEM)?;
            indices.push(index);
            self.set_buffer(index, start, (range.end - start).min(MAX_FIXED_BUFFER_LEN as usize))
        });
        result.inspect_err(|_| self.unpin_buffers(&indices)).map(|()| indices)
    }

    fn unpin_buffers(&mut self, indices: &[u16]) {
        for &index in indices {
            self.set_buffer(index, 0, 0).expect("a fixed buffer can be cleared");
            self.free_indices.push(index);
        }
    }
}

fn get_pages(range: &Range<usize>) -> Range<usize> {
    let page_len = rustix::param::page_size();
    range.start / page_len * page_len..range.end.next_multiple_of(page_len)
}

impl LockedContext<'_> {
    fn create_domain(&mut self) -> Result<ibv_pd> {
        if self.state.fixed_buffers.is_none() && !self.context.device.profile.is_unpinned {
            let buffers = FixedBuffers::new().map_err(get_errno)?;
            let (fd, parameters) =
                (buffers.io_uring.as_raw_fd(), buffers.io_uring.params().clone());
            // SAFETY: `Parameters` wraps a kernel struct of integers without padding.
            let parameters = unsafe { mem::transmute::<Parameters, IoUringParameters>(parameters) };
            self.call(Request::ShareIoUring { fd, parameters })?;
            self.state.fixed_buffers = Some(buffers);
        }
        let handle = self.call(Request::CreateDomain)?.handle;
        Ok(ibv_pd { context: self.context.as_public(), handle })
    }

    /// Returns the fixed buffers of `range`, or none if its pages are valid but cannot be pinned.
    fn pin_range(&mut self, range: Range<usize>, is_writable: bool) -> Result<Vec<u16>> {
        match self.state.fixed_buffers.as_mut().map(|buffers| buffers.pin_range(range.clone())) {
            None => {}
            Some(Err(EFAULT)) if !is_writable => {}
            Some(result) => return result,
        }
        let (pages, advice) =
            (get_pages(&range), if is_writable { MADV_POPULATE_WRITE } else { MADV_POPULATE_READ });
        // SAFETY: this advice only faults pages in.
        match unsafe { madvise(ptr::without_provenance_mut(pages.start), pages.len(), advice) } {
            0 => Ok(Vec::new()),
            _ => Err(EFAULT),
        }
    }

    fn unpin_buffers(&mut self, indices: &[u16]) {
        if let Some(buffers) = &mut self.state.fixed_buffers {
            buffers.unpin_buffers(indices);
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn sim_ibv_alloc_pd(context: &Context) -> *mut ibv_pd {
    to_pointer(context.lock().create_domain().map(Box::new).map(Box::into_raw))
}

#[unsafe(no_mangle)]
pub extern "C" fn sim_ibv_dealloc_pd(domain: Box<ibv_pd>) -> c_int {
    let result = lock_context(&domain.context).destroy_object(domain.handle);
    free_if_destroyed(domain, result)
}

#[unsafe(no_mangle)]
pub extern "C" fn sim_ibv_reg_mr(
    domain: &ibv_pd,
    address: *mut c_void,
    len: usize,
    access: c_uint,
) -> *mut Region {
    sim_ibv_reg_mr_iova2(domain, address, len, address.addr() as u64, access)
}

#[unsafe(no_mangle)]
extern "C" fn sim_ibv_reg_mr_iova2(
    domain: &ibv_pd,
    start: *mut c_void,
    len: usize,
    iova: u64,
    access: c_uint,
) -> *mut Region {
    let mut locked = lock_context(&domain.context);
    let (range, is_on_demand) =
        (start.addr()..start.addr().wrapping_add(len), access & IBV_ACCESS_ON_DEMAND != 0);
    let pin_result = match is_on_demand {
        true => Ok(Vec::new()),
        false => locked.pin_range(range.clone(), access & IBV_ACCESS_LOCAL_WRITE != 0),
    };
    // The device counts the failures too.
    let (errno, buffer_indices) =
        pin_result.map_or_else(|errno| (errno, Vec::new()), |indices| (0, indices));
    let request = Request::Register {
        domain: domain.handle,
        address: range.start as u64,
        len: len as u64,
        iova,
        access,
        errno,
    };
    let result = locked.call_with_payload(request, bytemuck::cast_slice(&buffer_indices));
    to_pointer(result.inspect_err(|_| locked.unpin_buffers(&buffer_indices)).map(|(reply, _)| {
        let public = ibv_mr {
            context: domain.context,
            pd: ptr::from_ref(domain).cast_mut(),
            addr: start,
            length: len,
            handle: reply.handle,
            lkey: get_lkey(reply.handle),
            rkey: get_rkey(reply.handle),
        };
        let _fork_protection =
            (!is_on_demand).then(|| ForkProtection::new(get_pages(&range))).flatten();
        Box::into_raw(Box::new(Region { public, buffer_indices, _fork_protection }))
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn sim_ibv_dereg_mr(region: Box<Region>) -> c_int {
    let mut locked = lock_context(&region.public.context);
    let result = locked
        .destroy_object(region.public.handle)
        .map(|_| locked.unpin_buffers(&region.buffer_indices));
    drop(locked);
    free_if_destroyed(region, result)
}
