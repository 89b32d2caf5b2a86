//! How ranks exit, and how the others detect it.

pub(crate) mod connect_delay;
pub(crate) mod detector;
pub(crate) mod exit;
mod exit_data;
pub(crate) mod finalize;
pub(crate) mod membership;
pub(crate) mod propagation;
pub(crate) mod ring;
pub(crate) mod shutdown;
