//! The start-up probe of verbs and libfabric. Their addresses do not show whether a path works: two
//! fabrics may have the same subnet prefix, and a switch may drop a port's packets.
//!
//! Each rank exchanges frames with a few [`partners`], and publishes a [`report`]. If a probe has
//! failed, every rank computes the same [`partition`] from all reports.

pub(crate) mod partition;
pub(super) mod partners;
pub(super) mod report;
