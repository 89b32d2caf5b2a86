//! Options and operations that the headers of libfabric 1.17 do not declare.

use std::ptr;

use super::fid::{Fid, call};
use super::sys::*;

const FI_OPT_ENDPOINT: c_int = 0;
/// From fi_endpoint(3). The values are `size_t`.
pub(super) const FI_OPT_MAX_MSG_SIZE: c_int = 12;
pub(super) const FI_OPT_MAX_RMA_SIZE: c_int = 14;
/// From fi_efa(7). The values are `bool`.
pub(super) const FI_OPT_EFA_EMULATED_READ: c_int = -(0xefa << 16) + 1;
pub(super) const FI_OPT_EFA_EMULATED_WRITE: c_int = -(0xefa << 16) + 2;

/// The first entries of `struct fi_cxi_dom_ops`, from fi_cxi(7).
#[repr(C)]
pub(super) struct CxiDomainOps {
    pub(super) unused: [usize; 2],
    pub(super) enable_hybrid_mr_desc: unsafe extern "C" fn(*mut fid, bool) -> c_int,
}

/// Returns the endpoint's option `name`, or `None` if the provider does not have it.
pub(super) fn get_option<T: bytemuck::Pod>(endpoint: &Fid<fid_ep>, name: c_int) -> Option<T> {
    let (mut value, mut len) = (T::zeroed(), size_of::<T>());
    // SAFETY: the endpoint is open, and `value` has `len` bytes.
    let code = unsafe {
        call!(
            (*endpoint.as_ptr()).ops,
            getopt(endpoint.as_fid(), FI_OPT_ENDPOINT, name, (&raw mut value).cast(), &mut len)
        )
    };
    (code == 0).then_some(value)
}

/// Makes cxi use the local descriptor of an RDMA read or write, where it would otherwise look up or
/// map the buffer each time. Returns whether it does. It must precede the endpoint's creation.
pub(super) fn enable_cxi_descriptors(domain: &Fid<fid_domain>) -> bool {
    let (domain, mut ops) = (domain.as_fid(), ptr::null_mut());
    // SAFETY: the domain is open. Version 3 of its extension begins with `CxiDomainOps`.
    unsafe {
        let name = c"dom_ops_v3".as_ptr();
        call!((*domain).ops, ops_open(domain, name, 0, &mut ops, ptr::null_mut())) == 0
            && ((*ops.cast::<CxiDomainOps>()).enable_hybrid_mr_desc)(domain, true) == 0
    }
}
