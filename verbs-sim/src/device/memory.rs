//! Memory regions, the checks of their keys, and the ordering of writes to them.

use std::cmp::Reverse;
use std::io;
use std::time::{Duration, Instant};

use super::commands::{Failure, Result, require};
use super::dma::Backing;
use super::{Device, ObjectKind, Timer};
use crate::protocol::{Handle, Reply, Segment, get_lkey, get_rkey};
use crate::sys::*;

/// How many bytes at the end of an RDMA write may become visible after its ACK, and how much later.
const POSTED_WRITE_LEN: usize = 256;
const POSTED_WRITE_DELAY: Duration = Duration::from_millis(2);

pub struct Region {
    context: Handle,
    domain: Handle,
    address: u64,
    len: u64,
    /// The address by which work requests refer to the first byte.
    iova: u64,
    access: u32,
    backing: Backing,
}

/// Bytes of a region that a work request may access.
#[derive(Clone, Copy)]
pub struct Extent {
    region: Handle,
    address: u64,
    len: usize,
}

/// Data that the device has acknowledged, but that has not crossed PCIe yet.
pub struct PostedWrite {
    extent: Extent,
    bytes: Vec<u8>,
}

impl Device {
    pub(super) fn register_region(
        &mut self,
        domain: Handle,
        address: u64,
        len: u64,
        iova: u64,
        access: u32,
        buffer_indices: &[u8],
    ) -> Result<Reply> {
        let (context, has_flag) = (self.objects[&domain].context, |flags| access & flags != 0);
        require!(len > 0, "ibv_reg_mr: length is 0");
        require!(
            has_flag(IBV_ACCESS_LOCAL_WRITE)
                || !has_flag(IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC),
            "ibv_reg_mr: access {access:#x} has remote write access without IBV_ACCESS_LOCAL_WRITE"
        );
        let is_on_demand = has_flag(IBV_ACCESS_ON_DEMAND);
        if is_on_demand && !self.profile.has_odp {
            return Err(Failure::Errno(libc::EOPNOTSUPP));
        }
        if self.get_counts(context).live_registrations >= self.profile.max_mr.into() {
            return Err(Failure::Errno(libc::ENOMEM));
        }
        let backing = if is_on_demand || self.profile.is_unpinned {
            Backing::OnDemand
        } else if buffer_indices.is_empty() {
            let bytes = self.contexts[&context].address_space.read_bytes(address, len as usize)?;
            Backing::Snapshot { start: address, bytes }
        } else {
            Backing::Pinned {
                start: address,
                buffer_indices: bytemuck::pod_collect_to_vec(buffer_indices),
            }
        };
        let page_offset = address % rustix::param::page_size() as u64;
        let pinned_bytes = if is_on_demand { 0 } else { page_offset + len };
        let handle =
            self.create_object(ObjectKind::MemoryRegion, context, &[domain], pinned_bytes)?;
        self.regions
            .insert(handle, Region { context, domain, address, len, iova, access, backing });
        let counts = self.get_counts(context);
        counts.registrations += 1;
        counts.live_registrations += 1;
        counts.relaxed_registrations += u64::from(has_flag(IBV_ACCESS_RELAXED_ORDERING));
        counts.on_demand_registrations += u64::from(is_on_demand);
        Ok(Reply { handle, ..Reply::default() })
    }

    /// Checks all of `segments` for `access`, and returns their `len` bytes from `offset` on.
    /// An `access` of 0 is a local read.
    pub(super) fn translate_segments(
        &self,
        domain: Handle,
        segments: &[Segment],
        access: u32,
        (mut offset, mut len): (u64, u64),
    ) -> std::result::Result<Vec<Extent>, String> {
        let mut extents = Vec::new();
        for segment in segments.iter().filter(|segment| segment.len > 0) {
            let Extent { region, address, .. } = self.translate_segment(domain, segment, access)?;
            let skipped_len = offset.min(segment.len.into());
            let extent_len = len.min(u64::from(segment.len) - skipped_len);
            if extent_len > 0 {
                extents.push(Extent {
                    region,
                    address: address + skipped_len,
                    len: extent_len as usize,
                });
            }
            (offset, len) = (offset - skipped_len, len - extent_len);
        }
        Ok(extents)
    }

    fn translate_segment(
        &self,
        domain: Handle,
        &Segment { address, len, key }: &Segment,
        access: u32,
    ) -> std::result::Result<Extent, String> {
        let handle = key >> 1;
        let (key_name, expected_key) = match access {
            0 | IBV_ACCESS_LOCAL_WRITE => ("lkey", get_lkey(handle)),
            _ => ("rkey", get_rkey(handle)),
        };
        let reason = match self.regions.get(&handle).filter(|_| key == expected_key) {
            None => "is not registered".into(),
            Some(region) if region.domain != domain => {
                "belongs to another protection domain".into()
            }
            Some(region) if region.access & access != access => {
                format!("has the access flags {:#x}, which lack {access:#x}", region.access)
            }
            Some(region) => match address.checked_sub(region.iova) {
                Some(offset) if offset.saturating_add(len.into()) <= region.len => {
                    return Ok(Extent {
                        region: handle,
                        address: region.address + offset,
                        len: len as usize,
                    });
                }
                _ => format!("covers only {} bytes at {:#x}", region.len, region.iova),
            },
        };
        Err(format!("{key_name} {key:#x} for {len} bytes at {address:#x} {reason}"))
    }

    /// Reads `extents` into the staging pipe. On PCIe a read does not pass earlier writes.
    pub(super) fn load_extents(&mut self, extents: &[Extent]) -> io::Result<()> {
        extents.iter().try_for_each(|&Extent { region, address, len }| {
            let Region { context, backing, .. } = &self.regions[&region];
            let space = &mut self.contexts.get_mut(context).unwrap().address_space;
            self.staging_pipe.load(space, backing, address, len)
        })
    }

    /// Writes the contents of the staging pipe to `extents`.
    pub(super) fn store_extents(&mut self, extents: &[Extent]) -> io::Result<()> {
        extents.iter().try_for_each(|&Extent { region, address, len }| {
            let Region { context, backing, .. } = &self.regions[&region];
            let space = &mut self.contexts.get_mut(context).unwrap().address_space;
            self.staging_pipe.store(space, backing, address, len)
        })
    }

    /// As `store_extents` for the end of an RDMA write, whose last bytes may become visible later.
    pub(super) fn store_or_post_write(&mut self, extent: Extent) -> io::Result<()> {
        let Region { context, access, .. } = self.regions[&extent.region];
        if access & IBV_ACCESS_RELAXED_ORDERING == 0 && !self.profile.has_late_visibility {
            return self.store_extents(&[extent]);
        }
        let stored_len = extent.len.saturating_sub(POSTED_WRITE_LEN);
        self.store_extents(&[Extent { len: stored_len, ..extent }])?;
        let extent = Extent {
            address: extent.address + stored_len as u64,
            len: extent.len - stored_len,
            ..extent
        };
        let bytes = self.staging_pipe.take_bytes(extent.len)?;
        let posted_writes = &mut self.get_context(context).posted_writes;
        posted_writes.push(PostedWrite { extent, bytes });
        if posted_writes.len() == 1 {
            self.timers
                .push(Reverse((Instant::now() + POSTED_WRITE_DELAY, Timer::PostedWrites(context))));
        }
        Ok(())
    }

    /// Flushes the posted writes that an RDMA write to `extent` may not pass.
    pub(super) fn order_write(&mut self, extent: &Extent) {
        let Region { context, access, .. } = self.regions[&extent.region];
        let overlaps = |PostedWrite { extent: posted, .. }: &PostedWrite| {
            posted.address < extent.address + extent.len as u64
                && extent.address < posted.address + posted.len as u64
        };
        if access & IBV_ACCESS_RELAXED_ORDERING == 0
            || self.contexts[&context].posted_writes.iter().any(overlaps)
        {
            self.flush_posted_writes(context);
        }
    }

    /// The staging pipe must be empty.
    pub(super) fn flush_posted_writes(&mut self, context: Handle) {
        for PostedWrite { extent, bytes } in
            std::mem::take(&mut self.get_context(context).posted_writes)
        {
            // An on-demand region may have been unmapped, or its process may have exited.
            if self
                .staging_pipe
                .load_bytes(&bytes)
                .and_then(|()| self.store_extents(&[extent]))
                .is_err()
            {
                self.staging_pipe.clear();
            }
        }
    }
}
