//! Makes the tcp provider behave like a [`Profile`], by replacing entries in its ops tables. No
//! software provider has those requirements.
//!
//! It checks descriptors, overwrites contexts, randomly returns `FI_EAGAIN`, reverses each batch of
//! completions, and reports the error entries that a test asks for.

#![expect(unsafe_op_in_unsafe_fn, reason = "each function forwards its pointer arguments")]

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::ffi::CStr;
use std::mem::{replace, swap};
use std::ops::Range;
use std::ptr;

use super::super::environment::Platform;
use super::super::extensions::*;
use super::super::library::{Library, load_library};
use super::super::sys::*;
use super::profile::{EFA_MTU, Profile};

const RAW_KEY_LEN: usize = 24;
const AVAILABLE: isize = -(FI_EAVAIL as isize);
const AGAIN: isize = -(FI_EAGAIN as isize);

#[derive(Default)]
pub(super) struct State {
    /// The provider's original ops tables.
    fabric: fi_ops_fabric,
    domain: fi_ops_domain,
    registration: fi_ops_mr,
    domain_fid: fi_ops,
    region_fid: fi_ops,
    queue: fi_ops_cq,
    messages: fi_ops_msg,
    rma: fi_ops_rma,
    endpoint_fid: fi_ops,
    endpoint: fi_ops_ep,
    event_queue: fi_ops_eq,
    pub(super) profile: Profile,
    /// The real attributes of each `fi_info`, by the address of its `fabric_attr`.
    real_attributes: HashMap<usize, Attributes>,
    /// The `FI_*` variables at initialization, and when a domain was opened.
    pub(super) variables: HashMap<String, String>,
    /// In the order of opening, which is by rank.
    pub(super) endpoints: Vec<EndpointState>,
    uses_descriptors: bool,
    /// The RDMA reads and writes whose buffer cxi would have had to map.
    pub(super) implicit_mapping_count: usize,
    /// By address, which is also the descriptor.
    pub(super) regions: HashMap<usize, Region>,
    pub(super) mapped: HashMap<u64, u64>,
    pub(super) map_count: u64,
    random: fastrand::Rng,
}

/// The attributes of an `fi_info` that a profile replaces.
#[derive(Clone, Copy)]
struct Attributes {
    names: [*mut c_char; 2],
    mr_mode: c_int,
    mr_key_size: usize,
    queue_lens: [usize; 2],
}

#[derive(Default)]
pub(super) struct EndpointState {
    /// The addresses of the endpoint and of the objects that are bound to it.
    objects: Vec<usize>,
    has_event_queue: bool,
    pub(super) faults: Faults,
    /// The context and the number of each unread error entry.
    errors: VecDeque<(*mut c_void, c_int)>,
    internal_errors: VecDeque<c_int>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Faults {
    pub(super) failing_inject_count: usize,
    pub(super) failing_receive_count: usize,
    /// Sends fail, and RDMA reads and writes never complete.
    pub(super) is_link_down: bool,
    pub(super) rejects_receives: bool,
}

pub(super) struct Region {
    bytes: Range<usize>,
    access: u64,
    key: u64,
    descriptor: *mut c_void,
    bound: bool,
    enabled: bool,
}

thread_local! {
    pub(super) static STATE: RefCell<State> = RefCell::default();
}

fn with_state<R>(f: impl FnOnce(&mut State) -> R) -> R {
    STATE.with_borrow_mut(f)
}

/// Saves the ops table at `$slot` in the state, and installs a copy with the given entries.
macro_rules! replace {
    ($slot:expr, $saved:ident, $table:ident { $($entry:ident: $function:ident),* }) => {{
        let original = *$slot;
        with_state(|state| state.$saved = original);
        $slot = Box::leak(Box::new($table { $($entry: Some($function),)* ..original }));
    }};
}

fn get_profile() -> Profile {
    with_state(|state| state.profile)
}

fn has_mr_mode(bits: u32) -> bool {
    get_profile().get_mr_mode() & bits != 0
}

/// Runs `f` on the state of the endpoint that is `object`, or to which `object` is bound.
fn with_endpoint<T, R>(object: *mut T, f: impl FnOnce(&mut EndpointState) -> R) -> R {
    with_state(|state| {
        let mut endpoints = state.endpoints.iter_mut().rev();
        f(endpoints.find(|endpoint| endpoint.objects.contains(&object.addr())).unwrap())
    })
}

/// Decrements `count` unless it is zero, and returns whether it has.
fn take_one(count: &mut usize) -> bool {
    replace(count, count.saturating_sub(1)) > 0
}

/// Adds an error entry without a context to the completion queue of `rank`.
pub(super) fn report_error(rank: usize, number: c_int) {
    with_state(|state| state.endpoints[rank].errors.push_back((ptr::null_mut(), number)));
}

/// Fails an internal operation of EFA.
pub(super) fn report_internal_error(rank: usize, number: c_int) {
    with_state(|state| {
        assert!(state.endpoints[rank].has_event_queue, "EFA aborts without an event queue");
        state.endpoints[rank].internal_errors.push_back(number);
    });
}

/// Resets this thread's state, and initializes the wrapper with the default variables.
pub(super) fn create_strict_library(profile: Profile) -> &'static Library {
    STATE.set(State { profile, random: fastrand::Rng::with_seed(1), ..State::default() });
    let library =
        Library { fi_getinfo: get_info, fi_fabric: open_fabric, ..*load_library(2).unwrap() };
    let has_slingshot = profile == Profile::Cxi;
    let platform = Platform { has_slingshot, has_copy_on_fork: true, requests_huge_pages: false };
    library.initialize(platform, 2).unwrap();
    Box::leak(Box::new(library))
}

/// Only a thread that has replaced the environment may call this: others would see its variables.
fn record_variables() {
    let variables = std::env::vars().filter(|(name, _)| name.starts_with("FI_"));
    with_state(|state| state.variables.extend(variables));
}

unsafe extern "C" fn get_info(
    version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    list: *mut *mut fi_info,
) -> c_int {
    let (profile, mr_mode) = (get_profile(), get_profile().get_mr_mode() as c_int);
    assert!(
        (*(*hints).domain_attr).mr_mode & mr_mode == mr_mode && (*hints).mode & FI_CONTEXT2 != 0
    );
    if CStr::from_ptr((*(*hints).fabric_attr).prov_name) == c"none" {
        record_variables();
    }
    let code = (load_library(2).unwrap().fi_getinfo)(version, node, service, flags, hints, list);
    for info in std::iter::successors((*list).as_mut(), |info| info.next.as_mut()) {
        let (provider, fabric) = profile.get_names();
        let mut attributes = Attributes {
            names: [provider, fabric].map(|name| strdup(name.as_ptr())),
            mr_mode: (*info.domain_attr).mr_mode | mr_mode,
            mr_key_size: if has_mr_mode(FI_MR_RAW) { RAW_KEY_LEN } else { 8 },
            queue_lens: match profile {
                Profile::Opx => [usize::MAX; 2],
                _ => [(*info.tx_attr).size, (*info.rx_attr).size],
            },
        };
        swap_attributes(info, &mut attributes);
        with_state(|state| state.real_attributes.insert(info.fabric_attr.addr(), attributes));
    }
    code
}

unsafe fn swap_names(fabric: *mut fi_fabric_attr, attributes: &mut Attributes) {
    swap(&mut (*fabric).prov_name, &mut attributes.names[0]);
    swap(&mut (*fabric).name, &mut attributes.names[1]);
}

unsafe fn swap_attributes(info: *mut fi_info, attributes: &mut Attributes) {
    swap_names((*info).fabric_attr, attributes);
    swap(&mut (*(*info).domain_attr).mr_mode, &mut attributes.mr_mode);
    swap(&mut (*(*info).domain_attr).mr_key_size, &mut attributes.mr_key_size);
    swap(&mut (*(*info).tx_attr).size, &mut attributes.queue_lens[0]);
    swap(&mut (*(*info).rx_attr).size, &mut attributes.queue_lens[1]);
}

/// Runs `open`, which must succeed, with the real provider's attributes in `info`.
unsafe fn with_real_attributes(info: *mut fi_info, open: impl FnOnce() -> c_int) {
    let mut attributes = with_state(|state| state.real_attributes[&(*info).fabric_attr.addr()]);
    swap_attributes(info, &mut attributes);
    assert_eq!(open(), 0);
    swap_attributes(info, &mut attributes);
}

unsafe extern "C" fn open_fabric(
    fabric: *mut fi_fabric_attr,
    opened: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    let mut attributes = with_state(|state| state.real_attributes[&fabric.addr()]);
    swap_names(fabric, &mut attributes);
    assert_eq!((load_library(2).unwrap().fi_fabric)(fabric, opened, context), 0);
    swap_names(fabric, &mut attributes);
    replace!(
        (**opened).ops,
        fabric,
        fi_ops_fabric { domain: open_domain, eq_open: open_event_queue }
    );
    0
}

unsafe extern "C" fn open_domain(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    opened: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    if get_profile() == Profile::Opx {
        record_variables();
    }
    let open = with_state(|state| state.fabric).domain.unwrap();
    with_real_attributes(info, || open(fabric, info, opened, context));
    replace!(
        (**opened).ops,
        domain,
        fi_ops_domain { endpoint: open_endpoint, cq_open: open_queue }
    );
    replace!((**opened).mr, registration, fi_ops_mr { reg: register });
    replace!(
        (**opened).fid.ops,
        domain_fid,
        fi_ops { control: control_domain, ops_open: open_extension }
    );
    0
}

unsafe extern "C" fn open_extension(
    _: *mut fid,
    name: *const c_char,
    _: u64,
    ops: *mut *mut c_void,
    _: *mut c_void,
) -> c_int {
    unsafe extern "C" fn enable_hybrid_mr_desc(_: *mut fid, is_enabled: bool) -> c_int {
        with_state(|state| state.uses_descriptors = is_enabled);
        0
    }
    static OPS: CxiDomainOps = CxiDomainOps { unused: [0; 2], enable_hybrid_mr_desc };
    assert!(get_profile() == Profile::Cxi && CStr::from_ptr(name) == c"dom_ops_v3");
    *ops = (&raw const OPS).cast_mut().cast();
    0
}

unsafe extern "C" fn open_endpoint(
    domain: *mut fid_domain,
    info: *mut fi_info,
    opened: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    let open = with_state(|state| state.domain).endpoint.unwrap();
    with_real_attributes(info, || open(domain, info, opened, context));
    let endpoint = EndpointState { objects: vec![(*opened).addr()], ..Default::default() };
    with_state(|state| state.endpoints.push(endpoint));
    replace!((**opened).fid.ops, endpoint_fid, fi_ops { bind: bind_endpoint });
    replace!((**opened).ops, endpoint, fi_ops_ep { getopt: get_endpoint_option });
    replace!((**opened).msg, messages, fi_ops_msg { send: send, recv: receive, inject: inject });
    replace!((**opened).rma, rma, fi_ops_rma { readmsg: read, writemsg: write });
    0
}

unsafe extern "C" fn bind_endpoint(endpoint: *mut fid, object: *mut fid, flags: u64) -> c_int {
    const FI_CLASS_EQ: usize = 13;
    let is_event_queue = (*object).fclass == FI_CLASS_EQ;
    if is_event_queue && get_profile() == Profile::Opx {
        return -ENOSYS;
    }
    with_endpoint(endpoint, |state| {
        state.objects.push(object.addr());
        state.has_event_queue |= is_event_queue;
    });
    with_state(|state| state.endpoint_fid).bind.unwrap()(endpoint, object, flags)
}

unsafe extern "C" fn get_endpoint_option(
    _: *mut fid,
    _: c_int,
    name: c_int,
    value: *mut c_void,
    len: *mut usize,
) -> c_int {
    match (name, *len) {
        _ if !get_profile().is_efa() => return -ENOPROTOOPT,
        (FI_OPT_MAX_MSG_SIZE, 8) => *value.cast() = EFA_MTU,
        (FI_OPT_MAX_RMA_SIZE, 8) => *value.cast() = 1usize << 30,
        (FI_OPT_EFA_EMULATED_READ, 1) => *value.cast() = false,
        (FI_OPT_EFA_EMULATED_WRITE, 1) => *value.cast() = get_profile() == Profile::Efa,
        _ => return -ENOPROTOOPT,
    }
    0
}

unsafe extern "C" fn open_event_queue(
    fabric: *mut fid_fabric,
    attributes: *mut fi_eq_attr,
    opened: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    let open = with_state(|state| state.fabric).eq_open.unwrap();
    assert_eq!(open(fabric, attributes, opened, context), 0);
    replace!(
        (**opened).ops,
        event_queue,
        fi_ops_eq { read: read_event, readerr: read_event_error }
    );
    0
}

unsafe extern "C" fn read_event(
    queue: *mut fid_eq,
    _: *mut u32,
    _: *mut c_void,
    _: usize,
    _: u64,
) -> isize {
    if with_endpoint(queue, |state| state.internal_errors.is_empty()) { AGAIN } else { AVAILABLE }
}

unsafe extern "C" fn read_event_error(
    queue: *mut fid_eq,
    entry: *mut fi_eq_err_entry,
    _: u64,
) -> isize {
    (*entry).err = with_endpoint(queue, |state| state.internal_errors.pop_front()).unwrap();
    size_of::<fi_eq_err_entry>() as isize
}

unsafe extern "C" fn open_queue(
    domain: *mut fid_domain,
    attributes: *mut fi_cq_attr,
    opened: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    assert!((*attributes).size <= 1 << 20);
    let has_shm = with_state(|state| {
        state.variables.get("FI_EFA_ENABLE_SHM_TRANSFER").is_none_or(|value| value != "0")
    });
    let lacks_wait_object = get_profile() == Profile::Opx || (get_profile().is_efa() && has_shm);
    if (*attributes).wait_obj == FI_WAIT_FD && lacks_wait_object {
        return -ENOSYS;
    }
    assert_eq!(
        with_state(|state| state.domain).cq_open.unwrap()(domain, attributes, opened, context),
        0
    );
    replace!((**opened).ops, queue, fi_ops_cq { read: read_queue, readerr: read_error });
    0
}

unsafe extern "C" fn read_queue(
    queue: *mut fid_cq,
    entries: *mut c_void,
    capacity: usize,
) -> isize {
    let (has_errors, fails_receives) = with_endpoint(queue, |state| {
        (!state.errors.is_empty(), state.faults.failing_receive_count > 0)
    });
    if has_errors {
        return AVAILABLE;
    }
    let capacity = if fails_receives { 1 } else { capacity };
    let count = with_state(|state| state.queue).read.unwrap()(queue, entries, capacity);
    let entries =
        std::slice::from_raw_parts_mut(entries.cast::<fi_cq_msg_entry>(), count.max(0) as usize);
    entries.reverse();
    with_endpoint(queue, |state| match entries {
        [entry]
            if entry.flags & u64::from(FI_RECV) != 0
                && take_one(&mut state.faults.failing_receive_count) =>
        {
            state.errors.push_back((entry.op_context, EIO));
            AVAILABLE
        }
        _ => count,
    })
}

unsafe extern "C" fn read_error(
    queue: *mut fid_cq,
    entry: *mut fi_cq_err_entry,
    flags: u64,
) -> isize {
    match with_endpoint(queue, |state| state.errors.pop_front()) {
        Some((op_context, err)) => *entry = fi_cq_err_entry { op_context, err, ..*entry },
        None => return with_state(|state| state.queue).readerr.unwrap()(queue, entry, flags),
    }
    1
}

unsafe extern "C" fn inject(
    endpoint: *mut fid_ep,
    start: *const c_void,
    len: usize,
    destination: fi_addr_t,
) -> isize {
    let is_reported = get_profile() != Profile::Iwarp;
    let has_failed = with_endpoint(endpoint, |EndpointState { faults, errors, .. }| {
        let has_failed = faults.is_link_down || take_one(&mut faults.failing_inject_count);
        errors.extend((has_failed && is_reported).then_some((ptr::null_mut(), EHOSTUNREACH)));
        has_failed
    });
    match has_failed {
        true => 0,
        false => {
            with_state(|state| state.messages).inject.unwrap()(endpoint, start, len, destination)
        }
    }
}

fn is_link_down(endpoint: *mut fid_ep) -> bool {
    with_endpoint(endpoint, |state| state.faults.is_link_down)
}

unsafe extern "C" fn register(
    domain: *mut fid,
    start: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    opened: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let register = with_state(|state| state.registration).reg.unwrap();
    assert_eq!(register(domain, start, len, access, offset, key, flags, opened, context), 0);
    let (region, bytes) = (*opened, start.addr()..start.addr() + len);
    let (key, enabled) = ((*region).key, !has_mr_mode(FI_MR_ENDPOINT));
    if has_mr_mode(FI_MR_RAW) {
        (*region).key = u64::MAX;
    }
    let descriptor = replace(&mut (*region).mem_desc, region.cast());
    with_state(|state| {
        state
            .regions
            .insert(region.addr(), Region { bytes, access, key, descriptor, bound: false, enabled })
    });
    replace!(
        (*region).fid.ops,
        region_fid,
        fi_ops { bind: bind_region, control: control_region, close: close_region }
    );
    0
}

unsafe extern "C" fn bind_region(region: *mut fid, _: *mut fid, _: u64) -> c_int {
    with_state(|state| state.regions.get_mut(&region.addr()).unwrap().bound = true);
    0
}

unsafe extern "C" fn control_region(
    region: *mut fid,
    command: c_int,
    argument: *mut c_void,
) -> c_int {
    with_state(|state| {
        let region = state.regions.get_mut(&region.addr()).unwrap();
        if command == FI_ENABLE as c_int {
            region.enabled = region.bound;
        } else {
            let request = *argument.cast::<fi_mr_raw_attr>();
            assert!(
                command == FI_GET_RAW_MR as c_int
                    && region.enabled
                    && *request.key_size >= RAW_KEY_LEN
            );
            (*request.base_addr, *request.key_size) = (region.bytes.start as u64, RAW_KEY_LEN);
            request.raw_key.cast::<[u64; 3]>().write_unaligned([
                region.bytes.start as u64,
                0,
                region.key,
            ]);
        }
    });
    0
}

unsafe extern "C" fn close_region(region: *mut fid) -> c_int {
    with_state(|state| state.regions.remove(&region.addr())).unwrap();
    with_state(|state| state.region_fid).close.unwrap()(region)
}

unsafe extern "C" fn control_domain(_: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    if command == FI_UNMAP_KEY as c_int {
        with_state(|state| state.mapped.remove(&*argument.cast())).unwrap();
        return 0;
    }
    let request = *argument.cast::<fi_mr_map_raw>();
    let [base, _, key] = request.raw_key.cast::<[u64; 3]>().read_unaligned();
    assert_eq!(
        (command, request.key_size, request.base_addr),
        (FI_MAP_RAW_MR as c_int, RAW_KEY_LEN, base)
    );
    with_state(|state| {
        state.map_count += 1;
        *request.key = state.map_count;
        state.mapped.insert(state.map_count, key);
    });
    0
}

/// Checks a request's buffer against its region, and returns the provider's descriptor for it.
/// Randomly returns `None`, for `FI_EAGAIN`.
unsafe fn check_request(
    buffer: iovec,
    descriptor: *mut c_void,
    access: u32,
    context: *mut c_void,
) -> Option<*mut c_void> {
    context.cast::<fi_context2>().write_bytes(0xee, 1);
    with_state(|state| {
        let is_rma = access & (FI_READ | FI_WRITE) != 0;
        if state.profile == Profile::Cxi
            && is_rma
            && (descriptor.is_null() || !state.uses_descriptors)
        {
            state.implicit_mapping_count += 1;
            return Some(ptr::null_mut());
        }
        let (region, start) = (&state.regions[&descriptor.addr()], buffer.iov_base.addr());
        assert!(region.enabled && region.access & u64::from(access) != 0);
        assert!(region.bytes.start <= start && start + buffer.iov_len <= region.bytes.end);
        (state.random.u8(..4) > 0).then_some(region.descriptor)
    })
}

unsafe extern "C" fn send(
    endpoint: *mut fid_ep,
    start: *const c_void,
    len: usize,
    descriptor: *mut c_void,
    destination: fi_addr_t,
    context: *mut c_void,
) -> isize {
    assert!(get_profile() != Profile::EfaDirect || len <= EFA_MTU);
    if is_link_down(endpoint) {
        with_endpoint(endpoint, |state| state.errors.push_back((context, EHOSTUNREACH)));
        return 0;
    }
    check_request(iovec { iov_base: start.cast_mut(), iov_len: len }, descriptor, FI_SEND, context)
        .map_or(AGAIN, |original_descriptor| {
            with_state(|state| state.messages).send.unwrap()(
                endpoint,
                start,
                len,
                original_descriptor,
                destination,
                context,
            )
        })
}

unsafe extern "C" fn receive(
    endpoint: *mut fid_ep,
    start: *mut c_void,
    len: usize,
    descriptor: *mut c_void,
    source: fi_addr_t,
    context: *mut c_void,
) -> isize {
    if with_endpoint(endpoint, |state| state.faults.rejects_receives) {
        return -EINVAL as isize;
    }
    check_request(iovec { iov_base: start, iov_len: len }, descriptor, FI_RECV, context).map_or(
        AGAIN,
        |original_descriptor| {
            with_state(|state| state.messages).recv.unwrap()(
                endpoint,
                start,
                len,
                original_descriptor,
                source,
                context,
            )
        },
    )
}

unsafe fn post_rma(
    endpoint: *mut fid_ep,
    message: fi_msg_rma,
    access: u32,
    post: impl FnOnce(&fi_msg_rma) -> isize,
) -> isize {
    if is_link_down(endpoint) {
        return 0;
    }
    let mut remote = *message.rma_iov;
    if has_mr_mode(FI_MR_RAW) {
        remote.key = with_state(|state| state.mapped[&remote.key]);
    }
    check_request(*message.msg_iov, *message.desc, access, message.context).map_or(
        AGAIN,
        |mut original_descriptor| {
            post(&fi_msg_rma { desc: &mut original_descriptor, rma_iov: &remote, ..message })
        },
    )
}

unsafe extern "C" fn read(endpoint: *mut fid_ep, message: *const fi_msg_rma, flags: u64) -> isize {
    post_rma(endpoint, *message, FI_READ, |message| {
        with_state(|state| state.rma).readmsg.unwrap()(endpoint, message, flags)
    })
}

unsafe extern "C" fn write(endpoint: *mut fid_ep, message: *const fi_msg_rma, flags: u64) -> isize {
    assert_ne!(flags & u64::from(FI_DELIVERY_COMPLETE), 0);
    let ignored_flags = if get_profile() == Profile::Iwarp { FI_DELIVERY_COMPLETE } else { 0 };
    let flags = flags & !u64::from(ignored_flags);
    post_rma(endpoint, *message, FI_WRITE, |message| {
        with_state(|state| state.rma).writemsg.unwrap()(endpoint, message, flags)
    })
}
