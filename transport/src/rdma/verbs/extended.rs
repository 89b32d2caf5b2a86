//! The verbs for on-demand paging. They are not exported symbols, but inline functions that call
//! through `struct verbs_context`, which ends with the `ibv_context` and grows at its start.

use std::ptr;

use super::library::Owned;
use super::sys::*;
use crate::Span;

/// The positions of fields of `verbs_context`, in words before the `ibv_context`.
const SIZE_OFFSET: usize = 1;
const QUERY_DEVICE_EX_OFFSET: usize = 13;
const ADVISE_MR_OFFSET: usize = 39;

const IBV_ODP_SUPPORT: u64 = 1;
const IBV_ODP_SUPPORT_WRITE: u32 = 1 << 2;
const IBV_ODP_SUPPORT_READ: u32 = 1 << 3;
const IBV_ADVISE_MR_ADVICE_PREFETCH: c_uint = 0;
const IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE: c_uint = 1;
const IBV_ADVISE_MR_FLAG_FLUSH: u32 = 1;

/// The start of `ibv_device_attr_ex`. A provider fills in only as many bytes as it is given.
#[derive(Default)]
#[repr(C)]
struct ExtendedAttributes {
    orig_attr: ibv_device_attr,
    comp_mask: u32,
    general_odp_caps: u64,
    /// For RC, UC and UD queue pairs.
    transport_odp_caps: [u32; 3],
}

type QueryDeviceEx =
    unsafe extern "C" fn(*mut ibv_context, *const c_void, *mut ExtendedAttributes, usize) -> c_int;
type AdviseMr = unsafe extern "C" fn(*mut ibv_pd, c_uint, u32, *mut ibv_sge, u32) -> c_int;

/// Returns the function at `offset`, unless the library is too old to have it.
///
/// # Safety
/// `F` must be the type of the function pointer at `offset`.
unsafe fn get_function<F>(context: &Owned<ibv_context>, offset: usize) -> Option<F> {
    let words = context.as_ptr().cast::<usize>();
    // SAFETY: the context is open. If `abi_compat` is all ones, it is the end of a `verbs_context`
    // of `sz` bytes.
    unsafe {
        let has_field = (*context.as_ptr()).abi_compat.addr() == usize::MAX
            && words.sub(SIZE_OFFSET).read()
                >= size_of::<ibv_context>() + offset * size_of::<usize>();
        has_field.then(|| words.sub(offset).cast::<Option<F>>().read())?
    }
}

/// Whether reliable queue pairs can read and write regions with `IBV_ACCESS_ON_DEMAND`.
pub(super) fn has_on_demand_paging(context: &Owned<ibv_context>) -> bool {
    const REQUIRED: u32 = IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_WRITE;
    let mut attributes = ExtendedAttributes::default();
    // SAFETY: the type is that of `query_device_ex`, and the size is that of `attributes`.
    let code = unsafe {
        get_function::<QueryDeviceEx>(context, QUERY_DEVICE_EX_OFFSET).map(|query| {
            query(context.as_ptr(), ptr::null(), &mut attributes, size_of::<ExtendedAttributes>())
        })
    };
    code == Some(0)
        && attributes.general_odp_caps & IBV_ODP_SUPPORT != 0
        && attributes.transport_odp_caps[0] & REQUIRED == REQUIRED
}

/// Maps the pages of an on-demand region into the device, which is faster than a fault for each.
/// A failure only leaves those faults.
pub(super) fn prefetch_region(
    context: &Owned<ibv_context>,
    domain: &Owned<ibv_pd>,
    span: Span,
    lkey: u32,
    is_writable: bool,
) {
    let advice = match is_writable {
        true => IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE,
        false => IBV_ADVISE_MR_ADVICE_PREFETCH,
    };
    let mut segment =
        ibv_sge { addr: span.address(), length: span.len().min(1 << 31) as u32, lkey };
    // SAFETY: the type is that of `advise_mr`, and the kernel checks the segment.
    unsafe {
        if let Some(advise) = get_function::<AdviseMr>(context, ADVISE_MR_OFFSET) {
            advise(domain.as_ptr(), advice, IBV_ADVISE_MR_FLAG_FLUSH, &mut segment, 1);
        }
    }
}
