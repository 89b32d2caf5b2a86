//! Reports about a rank and its node: routes, traffic statistics and available transports.

pub(crate) mod route;
pub(crate) mod statistics;
pub(crate) mod system_info;
