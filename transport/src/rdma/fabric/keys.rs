//! Registrations and their keys, under each bit of `mr_mode`.
//!
//! A raw key (`FI_MR_RAW`) may have any length, so it is sent as a packed rkey: the region's id,
//! followed by the base address and the key's bytes. The id alone releases the key.

use std::ptr;

use farside_core::generate_random_bytes;
use rustc_hash::FxHashMap;
use slab::Slab;

use super::endpoint::Endpoint;
use super::fid::{Fid, call};
use super::sys::*;
use crate::rdma::{MemoryRegion, RegionAccess};
use crate::{Error, ErrorKind, Rank, RemoteKey, Result, Span};

/// A short key that is chosen at random may be in use already.
const MAX_KEY_ATTEMPTS: usize = 8;

#[derive(Default)]
pub(super) struct Keys {
    /// Each region, with its base address and raw key under `FI_MR_RAW`.
    regions: Slab<(Fid<fid_mr>, Option<Vec<u8>>)>,
    /// The mapped key and reference count of each imported raw key, by peer and region id.
    mapped: FxHashMap<(Rank, u64), (u64, usize)>,
}

impl Keys {
    pub(super) fn register(
        &mut self,
        endpoint: &Endpoint,
        span: Span,
        region_access: RegionAccess,
    ) -> Result<MemoryRegion> {
        let (library, info, id) = (endpoint.library, &endpoint.info, self.regions.vacant_key());
        // `FI_READ` allows the destination of an RDMA read, and `FI_WRITE` the source of a write.
        let access = match region_access {
            RegionAccess::Local | RegionAccess::OnDemandLocal => {
                FI_SEND | FI_RECV | FI_READ | FI_WRITE
            }
            RegionAccess::ReadOnly | RegionAccess::OnDemandReadOnly => FI_WRITE | FI_REMOTE_READ,
            RegionAccess::RemoteRead => FI_READ | FI_WRITE | FI_REMOTE_READ,
            RegionAccess::RemoteWrite => FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE,
        };
        // Random, since only the key protects the memory from an unauthenticated client.
        let unused_bits = 64 - 8 * info.attributes().0.mr_key_size.clamp(1, 8);
        let keys: [u64; MAX_KEY_ATTEMPTS] = if info.has_mr_mode(FI_MR_PROV_KEY) {
            [0; MAX_KEY_ATTEMPTS]
        } else {
            bytemuck::cast(generate_random_bytes::<{ 8 * MAX_KEY_ATTEMPTS }>()?)
        };
        let (domain, len) = (endpoint.domain.domain.as_ptr(), span.len());
        // SAFETY: the domain is open, and registration does not access the memory.
        let region = unsafe {
            let (ops, start, null) = ((*domain).mr, span.start().cast(), ptr::null_mut());
            Fid::open(
                library,
                format_args!("register {len} bytes with {}", info.get_provider_name()),
                |object| {
                    let try_register = |key: &u64| {
                        call!(
                            ops,
                            reg(
                                domain.cast(),
                                start,
                                len,
                                access.into(),
                                0,
                                key >> unused_bits,
                                0,
                                object,
                                null
                            )
                        )
                    };
                    keys.iter()
                        .map(try_register)
                        .find(|&code| code != -(FI_ENOKEY as c_int))
                        .unwrap_or(-ENOKEY)
                },
            )?
        };
        if info.has_mr_mode(FI_MR_ENDPOINT) {
            library.check(region.bind(&endpoint.endpoint, 0), "bind memory to the endpoint")?;
            library.check(region.enable(), "enable registered memory")?;
        }
        let raw = (info.has_mr_mode(FI_MR_RAW) && region_access != RegionAccess::Local)
            .then(|| read_raw_key(endpoint, &region));
        // SAFETY: the region is open.
        let fid_mr { mem_desc, key, .. } = unsafe { *region.as_ptr() };
        self.regions.insert((region, raw.transpose()?));
        let address = if info.has_mr_mode(FI_MR_VIRT_ADDR) { span.address() } else { 0 };
        let remote = RemoteKey { address, key: [key, id as u64] };
        Ok(MemoryRegion { id, lkey: mem_desc.expose_provenance() as u64, remote })
    }

    pub(super) fn deregister(&mut self, region: MemoryRegion) {
        self.regions.remove(region.id);
    }

    pub(super) fn pack_rkey(&self, region: &MemoryRegion, is_registered: bool) -> Option<Vec<u8>> {
        let raw = self.regions[region.id].1.as_deref()?;
        Some(
            [&region.remote.key[1].to_ne_bytes()[..], if is_registered { raw } else { &[] }]
                .concat(),
        )
    }

    pub(super) fn import_rkey(
        &mut self,
        endpoint: &Endpoint,
        peer: Rank,
        packed_rkey: &[u8],
    ) -> Result<()> {
        let protocol_error = || {
            Error::new(
                ErrorKind::Protocol,
                format_args!("{peer} sent an invalid packed rkey of {} bytes", packed_rkey.len()),
            )
        };
        let (id, raw) = packed_rkey.split_first_chunk().ok_or_else(protocol_error)?;
        let region_key = (peer, u64::from_ne_bytes(*id));
        match (self.mapped.get_mut(&region_key), raw.split_first_chunk()) {
            (Some((_, count)), Some(_)) => *count += 1,
            (Some((_, count @ 2..)), None) => *count -= 1,
            (Some(_), None) => self
                .mapped
                .remove(&region_key)
                .into_iter()
                .for_each(|entry| unmap_key(endpoint, entry.0)),
            (None, Some((base, raw))) => {
                let (mut raw, mut key) = (raw.to_vec(), 0);
                let mut request = fi_mr_map_raw {
                    flags: 0,
                    base_addr: u64::from_ne_bytes(*base),
                    raw_key: raw.as_mut_ptr(),
                    key_size: raw.len(),
                    key: &mut key,
                };
                // SAFETY: `FI_MAP_RAW_MR` takes a `fi_mr_map_raw`, whose pointers outlive the call.
                let code = unsafe { endpoint.domain.domain.control(FI_MAP_RAW_MR, &mut request) };
                endpoint.library.check(code, "map a raw key")?;
                self.mapped.insert(region_key, (key, 1));
            }
            (None, None) => return Err(protocol_error()),
        }
        Ok(())
    }

    /// The key to use in an RDMA read or write of `remote`.
    #[inline]
    pub(super) fn resolve_rkey(&self, peer: Rank, remote: &RemoteKey) -> u64 {
        self.mapped.get(&(peer, remote.key[1])).map_or(remote.key[0], |mapped| mapped.0)
    }

    /// Unmaps the raw keys of the peers for which `predicate` holds.
    pub(super) fn unmap_keys(&mut self, endpoint: &Endpoint, predicate: impl Fn(Rank) -> bool) {
        self.mapped
            .extract_if(|region_key, _| predicate(region_key.0))
            .for_each(|(_, (key, _))| unmap_key(endpoint, key));
    }
}

fn read_raw_key(endpoint: &Endpoint, region: &Fid<fid_mr>) -> Result<Vec<u8>> {
    let (mut base, mut len) = (0u64, endpoint.info.attributes().0.mr_key_size);
    let mut raw = vec![0; len];
    let mut request = fi_mr_raw_attr {
        flags: 0,
        base_addr: &mut base,
        raw_key: raw.as_mut_ptr(),
        key_size: &mut len,
    };
    // SAFETY: `FI_GET_RAW_MR` takes a `fi_mr_raw_attr`, and `raw` has `len` bytes.
    let code = unsafe { region.control(FI_GET_RAW_MR, &mut request) };
    endpoint.library.check(code, "read a raw key")?;
    raw.truncate(len);
    Ok([&base.to_ne_bytes()[..], &raw].concat())
}

fn unmap_key(endpoint: &Endpoint, mut key: u64) {
    // SAFETY: `FI_UNMAP_KEY` takes a pointer to the key. A failure only leaks the mapping.
    unsafe { endpoint.domain.domain.control(FI_UNMAP_KEY, &mut key) };
}
