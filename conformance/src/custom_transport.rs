//! The properties of the custom transport under test, for cases whose expectations depend on them.

use std::ops::RangeInclusive;
use std::sync::OnceLock;

use farside::transport::Transport;

/// Cases rely on messages up to the lower bound being eager, and on those above the upper bound
/// using rendezvous.
const SUPPORTED_EAGER_LIMITS: RangeInclusive<usize> = 8 << 10..=256 << 10;

static PROPERTIES: OnceLock<Properties> = OnceLock::new();

#[derive(Clone, Copy)]
pub struct Properties {
    pub eager_limit: usize,
    pub has_shared_memory: bool,
}

/// Records the properties of `transport`. Panics if the cases do not support its eager limit.
pub fn record_properties(transport: &mut dyn Transport) {
    let eager_limit = transport.capabilities().eager_limit;
    assert!(
        SUPPORTED_EAGER_LIMITS.contains(&eager_limit),
        "the transport's eager_limit is {eager_limit}; the conformance suite needs one in \
         {SUPPORTED_EAGER_LIMITS:?}"
    );
    let has_shared_memory = transport.shared_memory().is_some();
    PROPERTIES.get_or_init(|| Properties { eager_limit, has_shared_memory });
}

/// Returns `None` if the job uses built-in transports.
pub fn get_properties() -> Option<Properties> {
    PROPERTIES.get().copied()
}
