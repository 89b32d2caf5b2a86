//! The hardware providers that the strict wrapper imitates, from their manuals and sources.

use std::ffi::CStr;

use super::super::sys::*;

/// The longest send of efa-direct: the device's MTU.
pub(super) const EFA_MTU: usize = 8928;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Profile {
    /// Every `mr_mode` requirement at once, with raw keys of 24 bytes.
    #[default]
    Strictest,
    /// Aborts on an internal error unless an event queue is bound, and has a wait object only
    /// without its shared memory. This device emulates RDMA writes.
    Efa,
    /// As `Efa`, but with RDMA writes, and with sends of at most [`EFA_MTU`].
    EfaDirect,
    /// Ignores local descriptors unless its hybrid mode is enabled.
    Cxi,
    /// Reports queue sizes of `SIZE_MAX`, has no wait object, and refuses an event queue.
    Opx,
    /// Ignores `FI_DELIVERY_COMPLETE`, and does not report a failed inject.
    Iwarp,
}

impl Profile {
    /// The names of the provider and the fabric.
    pub(super) fn get_names(self) -> (&'static CStr, &'static CStr) {
        match self {
            Self::Strictest => (c"tcp;ofi_rxm", c"loopback"),
            Self::Efa => (c"efa", c"efa"),
            Self::EfaDirect => (c"efa", c"efa-direct"),
            Self::Cxi => (c"cxi", c"cxi"),
            Self::Opx => (c"opx", c"OPX-100"),
            Self::Iwarp => (c"verbs;ofi_rxm", c"Ethernet-iWARP"),
        }
    }

    pub(super) fn get_mr_mode(self) -> u32 {
        match self {
            Self::Strictest => FI_MR_LOCAL | FI_MR_ENDPOINT | FI_MR_RAW,
            Self::Cxi => FI_MR_ENDPOINT | FI_MR_ALLOCATED,
            _ => FI_MR_LOCAL | FI_MR_ALLOCATED,
        }
    }

    pub(super) fn is_efa(self) -> bool {
        matches!(self, Self::Efa | Self::EfaDirect)
    }
}
