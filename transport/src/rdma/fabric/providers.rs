//! The providers that meet the transport's requirements, and the order in which they are tried.

use std::cmp::Reverse;
use std::ffi::CString;
use std::fs;
use std::net::IpAddr;
use std::path::Path;
use std::ptr::{self, NonNull};

use farside_core::CpuSet;
use farside_core::dlopen::c_str_to_string;

use super::cloexec::parse_socket_address;
use super::library::{Library, VERSION, duplicate_string, load_library};
use super::sys::*;
use crate::rdma::locality::{self, Locality};
use crate::{DeviceInfo, Error, ErrorKind, HostTable, RankContext, Result};

/// Providers that run only on their own kind of NIC.
const HARDWARE_PROVIDERS: [&str; 5] = ["cxi", "efa", "gni", "opx", "psm2"];

/// An owned `fi_info`: one configuration of one domain of one provider.
pub(super) struct Info {
    raw: NonNull<fi_info>,
    free: unsafe extern "C" fn(*mut fi_info),
}

// SAFETY: an `fi_info` is heap data with no thread affinity.
unsafe impl Send for Info {}

/// The configurations with reliable messages, RMA and `FI_DELIVERY_COMPLETE`, in libfabric's order.
pub(super) fn list_providers(library: &Library, provider: Option<&str>) -> Result<Vec<Info>> {
    let provider = provider.map(CString::new).transpose();
    let provider = provider.map_err(|cause| Error::new(ErrorKind::InvalidInput, cause))?;
    let (mut infos, mut next) = (Vec::new(), ptr::null_mut());
    // SAFETY: `fi_dupinfo` allocates every attribute structure, and each list is freed once.
    unsafe {
        let hints = Info::new(library, (library.fi_dupinfo)(ptr::null()))?;
        let raw = &mut *hints.as_ptr();
        raw.caps = (FI_MSG | FI_RMA).into();
        raw.mode = FI_CONTEXT | FI_CONTEXT2 | FI_ASYNC_IOV | FI_RX_CQ_DATA;
        (*raw.ep_attr).type_ = FI_EP_RDM;
        (*raw.tx_attr).op_flags = FI_DELIVERY_COMPLETE.into();
        (*raw.fabric_attr).prov_name =
            provider.as_deref().map_or(ptr::null_mut(), duplicate_string);
        let domain = &mut *raw.domain_attr;
        (domain.threading, domain.resource_mgmt) = (FI_THREAD_DOMAIN, FI_RM_ENABLED);
        domain.data_progress = FI_PROGRESS_MANUAL;
        let addressing = FI_MR_VIRT_ADDR | FI_MR_PROV_KEY | FI_MR_RAW;
        domain.mr_mode = (addressing | FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_ENDPOINT) as c_int;

        // From 1.18 on, EFA uses the RDMA of every device that has it. The structures are the same.
        let version = (library.fi_version)().min(VERSION + 1);
        let code = (library.fi_getinfo)(version, ptr::null(), ptr::null(), 0, raw, &mut next);
        if code == -(FI_ENODATA as c_int) {
            return Ok(infos);
        }
        library.check(code, "list libfabric's providers")?;
        while !next.is_null() {
            let info = next;
            next = std::mem::replace(&mut (*info).next, ptr::null_mut());
            // Only writes need `FI_DELIVERY_COMPLETE`, and they pass it themselves.
            (*(*info).tx_attr).op_flags = 0;
            infos.push(Info::new(library, info)?);
        }
    }
    Ok(infos)
}

/// Sorts hardware providers first, and each provider's domains by how likely they reach the peers.
/// Like the out-of-band sockets, a provider uses loopback if it can and the job has one node.
pub(super) fn sort_providers(infos: &mut Vec<Info>, hosts: &HostTable, nearest: &[String]) {
    let is_loopback = |info: &Info| info.address().is_some_and(|address| address.is_loopback());
    let on_loopback: Vec<_> =
        infos.iter().filter(|info| is_loopback(info)).map(Info::get_provider_name).collect();
    infos.retain(|info| {
        is_loopback(info) != hosts.spans_hosts() || !on_loopback.contains(&info.get_provider_name())
    });
    let providers: Vec<_> = infos.iter().map(Info::get_provider_name).collect();
    infos.sort_by_cached_key(|info| {
        let provider_index =
            providers.iter().position(|provider| *provider == info.get_provider_name());
        let is_near = nearest.contains(&info.get_adapter_name());
        (
            !info.is_hardware(),
            provider_index,
            Reverse((info.address().map(|address| hosts.score_address(address)), is_near)),
        )
    });
}

/// Moves the domain of this rank's adapter to the front, if the first provider is `cxi` or `efa`.
/// All their adapters are on one network, so the ranks of a node can divide them. If `nearest`
/// names some of them, only those are used.
pub(super) fn select_adapter(infos: &mut [Info], context: &RankContext, nearest: &[String]) {
    let Some(first) = infos.first() else { return };
    let class_path = match first.get_provider_name().as_str() {
        "cxi" => Path::new("/sys/class/cxi"),
        "efa" => Path::new("/sys/class/infiniband"),
        _ => return,
    };
    let get_kind = |info: &Info| {
        (
            info.get_provider_name(),
            info.get_fabric_name(),
            nearest.contains(&info.get_adapter_name()),
        )
    };
    let mut adapters = Vec::new();
    for (index, info) in
        infos.iter().enumerate().filter(|entry| get_kind(entry.1) == get_kind(first))
    {
        let name = info.get_adapter_name();
        if adapters.iter().all(|(_, other_name, _)| *other_name != name) {
            adapters.push((index, name.clone(), Locality::read(&class_path.join(name))));
        }
    }
    let localities: Vec<_> = adapters.iter().map(|adapter| &adapter.2).collect();
    let cpus = CpuSet::read_affinity().unwrap_or_default();
    let selected = locality::select_nearest(&localities, &cpus, context.get_lower_rank_cpus());
    infos[..=adapters[selected].0].rotate_right(1);
}

/// Whether this node has an adapter for one of libfabric's hardware providers. It reads only sysfs,
/// since loading libfabric takes a tenth of a second or more.
pub fn has_hardware_adapter() -> bool {
    let drivers = ["efa", "hfi1"];
    let has_bound_device = |driver| {
        let entries = fs::read_dir(Path::new("/sys/bus/pci/drivers").join(driver));
        // A device's entry is its PCI address.
        let mut names = entries.into_iter().flatten().flatten().map(|entry| entry.file_name());
        names.any(|name| name.as_encoded_bytes().contains(&b':'))
    };
    ["/sys/class/cxi/cxi0", "/dev/kgni0"].into_iter().any(|path| Path::new(path).exists())
        || drivers.into_iter().any(has_bound_device)
}

/// For `farside info`.
pub(crate) fn list_devices() -> Result<Vec<DeviceInfo>> {
    let describe = |info: &Info| {
        let kind = if info.is_hardware() { "hardware" } else { "software" };
        let mut attributes = vec![("domain", info.domain()), ("kind", kind.into())];
        attributes.extend(info.address().map(|address| ("address", address.to_string())));
        DeviceInfo { name: info.get_provider_name(), facts: attributes }
    };
    let mut devices = Vec::new();
    for device in list_providers(load_library(1)?, None)?.iter().map(describe) {
        devices.extend((!devices.contains(&device)).then_some(device));
    }
    Ok(devices)
}

impl Info {
    fn new(library: &Library, raw: *mut fi_info) -> Result<Self> {
        let raw =
            NonNull::new(raw).ok_or_else(|| library.make_error(ENOMEM, "describe a provider"))?;
        Ok(Self { raw, free: library.fi_freeinfo })
    }

    pub(super) fn as_ptr(&self) -> *mut fi_info {
        self.raw.as_ptr()
    }

    pub(super) fn attributes(&self) -> (fi_domain_attr, fi_ep_attr, fi_tx_attr, fi_rx_attr) {
        // SAFETY: every `fi_info` from libfabric has all attribute structures.
        unsafe {
            let raw = *self.as_ptr();
            (*raw.domain_attr, *raw.ep_attr, *raw.tx_attr, *raw.rx_attr)
        }
    }

    pub(super) fn get_provider_name(&self) -> String {
        // SAFETY: `fabric_attr` is set, and `prov_name` is a C string that `self` owns.
        unsafe { c_str_to_string((*(*self.as_ptr()).fabric_attr).prov_name) }
    }

    pub(super) fn domain(&self) -> String {
        // SAFETY: the domain's `name` is a C string that `self` owns.
        unsafe { c_str_to_string(self.attributes().0.name) }
    }

    /// The domain's name without a suffix such as `-rdm`.
    fn get_adapter_name(&self) -> String {
        self.domain().split('-').next().unwrap_or_default().into()
    }

    pub(super) fn get_fabric_name(&self) -> String {
        // SAFETY: `fabric_attr` is set, and `name` is a C string that `self` owns.
        unsafe { c_str_to_string((*(*self.as_ptr()).fabric_attr).name) }
    }

    /// Whether it drives an adapter that the verbs transport cannot use, or only slowly.
    pub(super) fn is_hardware(&self) -> bool {
        HARDWARE_PROVIDERS.contains(&self.get_provider_name().as_str())
            || (self.is_iwarp() && !self.is_soft_iwarp())
    }

    /// siw runs on the kernel's TCP, so it is slower than the TCP transport.
    fn is_soft_iwarp(&self) -> bool {
        let path = Path::new("/sys/class/infiniband").join(self.domain()).join("node_desc");
        fs::read_to_string(path).is_ok_and(|description| description.starts_with("Software iWARP"))
    }

    pub(super) fn is_iwarp(&self) -> bool {
        self.get_fabric_name() == "Ethernet-iWARP"
    }

    /// Whether it is the fabric of `efa` that passes each operation straight to the device.
    pub(super) fn is_efa_direct(&self) -> bool {
        self.get_fabric_name() == "efa-direct"
    }

    /// The link's rate, or zero if the provider does not report it.
    pub(super) fn get_rate_gbps(&self) -> u32 {
        // SAFETY: `nic` and its `link_attr` are null, or owned by `self`.
        let link = unsafe { (*self.as_ptr()).nic.as_ref().and_then(|nic| nic.link_attr.as_ref()) };
        link.map_or(0, |link| (link.speed / 1_000_000_000) as u32)
    }

    /// Whether its connections are TCP sockets of this process.
    pub(super) fn uses_tcp_sockets(&self) -> bool {
        matches!(self.get_provider_name().split(';').next(), Some("tcp" | "net" | "sockets"))
    }

    /// Whether the removal of an address closes its connection, given `FI_AV_REMOVE_CLEANUP`.
    pub(super) fn disconnects_on_removal(&self) -> bool {
        self.get_provider_name().ends_with(";ofi_rxm")
    }

    /// Whether one peer's transfers can be stopped. With `shm` they stop when its process exits.
    pub(super) fn can_fence(&self) -> bool {
        self.uses_tcp_sockets()
            || self.disconnects_on_removal()
            || self.get_provider_name() == "shm"
    }

    /// Whether registration pins memory for a device.
    pub(super) fn requires_pinning(&self) -> bool {
        self.has_mr_mode(FI_MR_LOCAL | FI_MR_ALLOCATED)
    }

    /// Whether `mr_mode` has any of `bits`.
    pub(super) fn has_mr_mode(&self, bits: u32) -> bool {
        self.attributes().0.mr_mode as u32 & bits != 0
    }

    fn address(&self) -> Option<IpAddr> {
        // SAFETY: a non-null `src_addr` has `src_addrlen` bytes.
        let bytes = unsafe {
            let fi_info { src_addr, src_addrlen, .. } = *self.as_ptr();
            std::slice::from_raw_parts(NonNull::new(src_addr)?.as_ptr().cast(), src_addrlen)
        };
        parse_socket_address(bytes).map(|address| address.ip())
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: `raw` is a list of one entry, and `free` is from the library that allocated it.
        unsafe { (self.free)(self.as_ptr()) };
    }
}
