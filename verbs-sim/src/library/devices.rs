//! The device list, device contexts and queries.

use std::net::Ipv6Addr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io, mem, ptr, slice};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::{Context, Result, data_path, fork, get_errno, to_errno, to_pointer, to_status};
use crate::monitor::DIRECTORY_VARIABLE;
use crate::profile::{PROFILE_FILE_NAME, Profile};
use crate::protocol::{self, Request, SOCKET_NAME};
use crate::ring::Arena;
use crate::sys::*;
use crate::sysfs;
use crate::topology::{self, Adapter, GID_TABLE_LEN, Port};

/// Overrides the node that the profile assigns to this process.
const NODE_VARIABLE: &str = "VERBS_SIM_NODE";
/// The length of `ibv_port_attr` before `port_cap_flags2` was added.
const COMPAT_PORT_ATTR_LEN: usize = 48;

#[derive(Clone)]
#[repr(C)]
pub struct Device {
    public: ibv_device,
    directory: PathBuf,
    pub(super) profile: Profile,
    adapter: Adapter,
}

/// `verbs_context`, which precedes an `ibv_context`. These definitions are independent of the
/// generated bindings, so that they check them.
#[repr(C)]
struct ExtendedContext {
    query_port: unsafe extern "C" fn(&Context, u8, *mut u8, usize) -> c_int,
    _unsupported: [usize; 26],
    query_device_ex: unsafe extern "C" fn(&Context, *const c_void, *mut u8, usize) -> c_int,
    _older_unsupported: [usize; 11],
    size: usize,
    context: Context,
}

/// The start of `ibv_device_attr_ex`.
#[repr(C)]
struct ExtendedDeviceAttributes {
    original: ibv_device_attr,
    comp_mask: u32,
    odp_general_caps: u64,
    rc_odp_caps: u32,
}

fn read_number_variable(name: &str) -> Option<u32> {
    env::var(name).ok()?.parse().ok()
}

fn get_rank() -> u32 {
    read_number_variable("PMI_RANK").unwrap_or(0)
}

pub(super) fn read_profile(directory: &Path) -> Result<Profile> {
    let options = fs::read_to_string(directory.join(PROFILE_FILE_NAME)).map_err(get_errno)?;
    Profile::parse(&options).map_err(|_| EINVAL)
}

fn copy_string(destination: &mut [c_char], source: &[u8]) {
    assert!(source.len() < destination.len(), "a device name or path is too long");
    destination[..source.len()].copy_from_slice(bytemuck::cast_slice(source));
}

/// Returns the devices of `node`, or of this process's node.
pub fn list_devices(directory: &Path, node: Option<u32>) -> Result<Vec<Device>> {
    let profile = read_profile(directory)?;
    let node = node.or(profile.ranks_per_node.map(|count| get_rank() / count)).unwrap_or(0);
    let create_device = |(index, name): (usize, &String)| {
        let mut public = ibv_device {
            node_type: IBV_NODE_CA,
            transport_type: IBV_TRANSPORT_IB,
            ..Default::default()
        };
        copy_string(&mut public.name, name.as_bytes());
        copy_string(&mut public.dev_name, format!("uverbs{index}").as_bytes());
        copy_string(
            &mut public.ibdev_path,
            sysfs::get_device_path(directory, name).as_os_str().as_bytes(),
        );
        let adapter = Adapter { node: node as u16, device: index as u8 };
        Device { public, directory: directory.into(), profile: profile.clone(), adapter }
    };
    Ok(profile.device_names.iter().enumerate().map(create_device).collect())
}

#[unsafe(no_mangle)]
extern "C" fn sim_ibv_get_device_list(count: Option<&mut c_int>) -> *mut Option<Box<Device>> {
    let directory = env::var_os(DIRECTORY_VARIABLE).ok_or(ENOSYS);
    let devices = directory.and_then(|directory| {
        list_devices(directory.as_ref(), read_number_variable(NODE_VARIABLE))
    });
    if let Some(count) = count {
        *count = devices.as_ref().map_or(0, Vec::len) as c_int;
    }
    to_pointer(devices.map(|devices| {
        let list: Box<[_]> = devices.into_iter().map(Box::new).map(Some).chain([None]).collect();
        Box::into_raw(list).cast()
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sim_ibv_free_device_list(list: *mut Option<Box<Device>>) {
    // SAFETY: `list` is a boxed slice from `sim_ibv_get_device_list`, which ends with `None`.
    unsafe {
        let device_count = (0..).take_while(|&index| (*list.add(index)).is_some()).count();
        drop(Box::from_raw(ptr::slice_from_raw_parts_mut(list, device_count + 1)));
    }
}

#[unsafe(no_mangle)]
extern "C" fn sim_ibv_get_device_name(device: &Device) -> *const c_char {
    device.public.name.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn sim_ibv_get_device_guid(device: &Device) -> u64 {
    device.adapter.get_attributes(&device.profile).node_guid
}

fn connect_to_device(device: &Device) -> io::Result<(OwnedFd, Arena, OwnedFd)> {
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    let address = SocketAddrUnix::new(device.directory.join(SOCKET_NAME))?;
    rustix::io::retry_on_intr(|| net::connect(&socket, &address))?;
    protocol::send_request(
        socket.as_fd(),
        &Request::Open { adapter: device.adapter, rank: get_rank() },
        &[],
    )?;
    let (reply, fds) = protocol::receive_reply(socket.as_fd())?;
    match (reply.errno, <[_; 2]>::try_from(fds)) {
        (0, Ok([arena_file, event_pipe])) => Ok((socket, Arena::map(&arena_file)?, event_pipe)),
        (0, Err(_)) => Err(io::Error::from_raw_os_error(EMFILE)),
        (errno, _) => Err(io::Error::from_raw_os_error(errno)),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn sim_ibv_open_device(device: &Device) -> *mut Context {
    fork::install_handlers();
    to_pointer(connect_to_device(device).map_err(get_errno).map(|(socket, arena, event_pipe)| {
        let mut device = Box::new(device.clone());
        let public = ibv_context {
            device: &raw mut device.public,
            ops: data_path::create_ops(),
            cmd_fd: socket.as_raw_fd(),
            async_fd: event_pipe.as_raw_fd(),
            num_comp_vectors: 1,
            // `__VERBS_ABI_IS_EXTENDED`
            abi_compat: ptr::without_provenance_mut(usize::MAX),
            ..Default::default()
        };
        let (fork_generation, state) = (fork::get_generation(), Default::default());
        let extended = Box::into_raw(Box::new(ExtendedContext {
            query_port,
            _unsupported: [0; _],
            query_device_ex,
            _older_unsupported: [0; _],
            size: mem::offset_of!(ExtendedContext, context) + size_of::<ibv_context>(),
            context: Context { public, device, socket, event_pipe, arena, fork_generation, state },
        }));
        extended.wrapping_byte_add(mem::offset_of!(ExtendedContext, context)).cast()
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sim_ibv_close_device(context: *mut Context) -> c_int {
    let extended = context.wrapping_byte_sub(mem::offset_of!(ExtendedContext, context));
    // SAFETY: `context` is from `sim_ibv_open_device`, and the caller does not use it again.
    let extended = unsafe { Box::from_raw(extended.cast::<ExtendedContext>()) };
    to_status(extended.context.lock().call(Request::Close).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn sim_ibv_query_device(
    context: &Context,
    attributes: &mut mem::MaybeUninit<ibv_device_attr>,
) -> c_int {
    attributes.write(context.device.adapter.get_attributes(&context.device.profile));
    0
}

/// Writes `value` to a caller's struct of `len` bytes, truncated or extended with zeros.
///
/// # Safety
/// `destination` must be writable for `len` bytes.
unsafe fn write_resized<T>(value: &T, destination: *mut u8, len: usize) {
    // SAFETY: neither write exceeds `len` bytes, and the read does not exceed `value`.
    unsafe {
        destination.write_bytes(0, len);
        destination.copy_from(ptr::from_ref(value).cast(), len.min(size_of::<T>()));
    }
}

unsafe extern "C" fn query_device_ex(
    context: &Context,
    _input: *const c_void,
    attributes: *mut u8,
    len: usize,
) -> c_int {
    let Device { adapter, profile, .. } = &*context.device;
    // SAFETY: the struct consists of integers. Its padding overlaps fields of the caller's.
    let mut value: ExtendedDeviceAttributes = unsafe { mem::zeroed() };
    value.original = adapter.get_attributes(profile);
    if profile.has_odp {
        // Explicit and implicit paging, for sends, receives, writes, reads and SRQ receives.
        (value.odp_general_caps, value.rc_odp_caps) = (0b11, 0b10_1111);
    }
    // SAFETY: the caller's struct has `len` bytes.
    unsafe { write_resized(&value, attributes, len) };
    0
}

fn find_port(context: &Context, number: u32) -> Result<Port> {
    let Device { adapter, profile, .. } = &*context.device;
    if (1..=profile.port_count.into()).contains(&number) {
        Ok(adapter.get_port(number as u8))
    } else {
        Err(EINVAL)
    }
}

unsafe extern "C" fn query_port(
    context: &Context,
    number: u8,
    attributes: *mut u8,
    len: usize,
) -> c_int {
    const SPEED_EX_OFFSET: usize = 52;
    to_errno(find_port(context, number.into()).and_then(|port| {
        let (profile, is_up) = (
            &context.device.profile,
            context.lock().call(Request::QueryPort { port: number })?.value != 0,
        );
        let (_, speed) = topology::encode_rate(port.adapter.get_rate(profile)).unwrap();
        // SAFETY: the caller's struct has `len` bytes.
        unsafe {
            write_resized(&port.get_attributes(is_up, profile), attributes, len);
            if len >= SPEED_EX_OFFSET + size_of::<u32>() {
                attributes.add(SPEED_EX_OFFSET).cast::<u32>().write(speed);
            }
        }
        Ok(())
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sim_ibv_query_port(
    context: &Context,
    number: u8,
    attributes: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: every version of the struct has at least this length.
    unsafe { query_port(context, number, attributes.cast(), COMPAT_PORT_ATTR_LEN) }
}

fn get_gid_entry(port: Port, index: u8, profile: &Profile) -> Option<ibv_gid_entry> {
    let (address, gid_type) = port.get_gid(index, profile)?;
    let (gid_index, port_num) = (index.into(), port.number.into());
    Some(ibv_gid_entry {
        gid: ibv_gid { raw: address.octets() },
        gid_index,
        port_num,
        gid_type,
        ndev_ifindex: 0,
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sim_ibv_query_gid_table(
    context: &Context,
    entries: *mut mem::MaybeUninit<ibv_gid_entry>,
    capacity: usize,
    flags: u32,
    entry_len: usize,
) -> isize {
    let Device { adapter, profile, .. } = &*context.device;
    let ports = (1..=profile.port_count).map(|number| adapter.get_port(number));
    let table: Vec<_> = ports
        .flat_map(|port| {
            (0..GID_TABLE_LEN).filter_map(move |index| get_gid_entry(port, index, profile))
        })
        .collect();
    if table.len() > capacity || flags != 0 || entry_len != size_of::<ibv_gid_entry>() {
        return -EINVAL as isize;
    }
    // SAFETY: the caller's array has `capacity` entries.
    unsafe { slice::from_raw_parts_mut(entries, table.len()) }.write_copy_of_slice(&table);
    table.len() as isize
}

fn find_gid_entry(context: &Context, port: u32, index: u32) -> Result<ibv_gid_entry> {
    let index = u8::try_from(index).ok().filter(|&index| index < GID_TABLE_LEN).ok_or(EINVAL)?;
    get_gid_entry(find_port(context, port)?, index, &context.device.profile).ok_or(ENODATA)
}

#[unsafe(no_mangle)]
extern "C" fn sim_ibv_query_gid_ex(
    context: &Context,
    port: u32,
    index: u32,
    entry: &mut mem::MaybeUninit<ibv_gid_entry>,
    _flags: u32,
    _entry_len: usize,
) -> c_int {
    to_errno(find_gid_entry(context, port, index).map(|value| entry.write(value)))
}

#[unsafe(no_mangle)]
pub extern "C" fn sim_ibv_query_gid(
    context: &Context,
    port: u8,
    index: c_int,
    gid: &mut ibv_gid,
) -> c_int {
    let result = match find_gid_entry(context, port.into(), index as u32) {
        Err(ENODATA) => Ok(ibv_gid { raw: Ipv6Addr::UNSPECIFIED.octets() }),
        result => result.map(|entry| entry.gid),
    };
    to_status(result.map(|value| *gid = value))
}

#[unsafe(no_mangle)]
extern "C" fn sim_ibv_query_pkey(
    context: &Context,
    port: u8,
    index: c_int,
    pkey: &mut u16,
) -> c_int {
    let value = u16::try_from(index)
        .ok()
        .and_then(|index| topology::get_pkey(index, &context.device.profile));
    to_status(
        find_port(context, port.into()).and(value.ok_or(ENOENT)).map(|value| *pkey = value.to_be()),
    )
}
