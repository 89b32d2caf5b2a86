//! Opens the transports of a rank, before it knows which of them its peers need.

use std::str::FromStr;
use std::sync::Arc;

use crate::rdma::fabric::Fabric;
use crate::rdma::verbs::Verbs;
use crate::rdma::{Device, Link, RdmaTransport};
use crate::{
    Error, ErrorKind, FaultInjector, RankContext, RdmaSettings, Result, Shm, Tcp, Transport,
};

/// A built-in transport, which users select by name.
#[doc(alias = "TransportKind")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Builtin {
    /// Shared memory, between ranks on one node.
    Shm,
    /// InfiniBand verbs.
    Verbs,
    /// libfabric.
    Fabric,
    /// TCP.
    Tcp,
}

/// Which of libfabric's providers may be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProviderFilter {
    /// Providers that run only on their own kind of network adapter.
    Hardware,
    /// All other providers, which may run on sockets or shared memory.
    Software,
    /// All providers, hardware first.
    Any,
}

/// An adapter port, a libfabric domain or a network interface that a transport could use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    /// The name by which settings select the device.
    pub name: String,
    /// The device's attributes, as names and values.
    #[doc(alias = "attributes")]
    pub facts: Vec<(&'static str, String)>,
}

impl Builtin {
    /// All built-in transports, in order of preference.
    pub const ALL: [Self; 4] = [Self::Shm, Self::Verbs, Self::Fabric, Self::Tcp];

    /// The name that [`FromStr`] parses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Verbs => "verbs",
            Self::Fabric => "fabric",
            Self::Tcp => "tcp",
        }
    }
}

impl FromStr for Builtin {
    type Err = Error;

    /// # Errors
    /// `InvalidInput` if `name` is not the name of a built-in transport.
    fn from_str(name: &str) -> Result<Self> {
        Self::ALL
            .into_iter()
            .find(|builtin| builtin.name().eq_ignore_ascii_case(name.trim()))
            .ok_or_else(|| {
                let known_names = Self::ALL.map(Self::name).join(", ");
                let message =
                    format_args!("there is no transport {name:?}; choose one of {known_names}");
                Error::new(ErrorKind::InvalidInput, message)
            })
    }
}

/// Lists this node's devices for `builtin`, whether they are usable or not.
pub fn list_devices(builtin: Builtin, context: &RankContext) -> Vec<DeviceInfo> {
    let describe_interface = |(name, address): (&str, _)| DeviceInfo {
        name: name.into(),
        facts: vec![("address", address)],
    };
    match builtin {
        Builtin::Shm => Vec::new(),
        Builtin::Verbs => crate::rdma::verbs::list_devices().unwrap_or_default(),
        Builtin::Fabric => crate::rdma::fabric::list_devices().unwrap_or_default(),
        Builtin::Tcp => context.host_table.advertised_addresses().map(describe_interface).collect(),
    }
}

/// An open transport that peers may be routed over.
pub enum OpenTransport {
    /// Shared memory, dispatched statically.
    Shm {
        /// The transport.
        transport: Box<Shm>,
        /// The seed of its fault injector, if it has one.
        fault_seed: Option<u64>,
    },
    /// Any other transport. A virtual call is negligible beside a network's latency.
    Dynamic(Box<dyn Transport>),
}

impl OpenTransport {
    /// Opens `builtin`. For verbs and libfabric it also returns the device's link.
    ///
    /// # Errors
    /// [`ErrorKind::Unavailable`] if the node has no library or device for it.
    pub fn open_builtin(
        builtin: Builtin,
        context: &Arc<RankContext>,
        settings: &RdmaSettings,
        provider_filter: ProviderFilter,
    ) -> Result<(Self, Option<Link>)> {
        let opened = match builtin {
            Builtin::Shm => Shm::open(context)
                .map(|shm| (Self::Shm { transport: Box::new(shm), fault_seed: None }, None)),
            Builtin::Tcp => Tcp::open(context).map(|tcp| (Self::from_dynamic(tcp), None)),
            Builtin::Verbs => Verbs::open(context, settings)
                .and_then(|device| Self::open_rdma(context, device, settings)),
            Builtin::Fabric => Fabric::open(context, settings, provider_filter)
                .and_then(|device| Self::open_rdma(context, device, settings)),
        };
        opened.map_err(|cause| {
            let message = format_args!("the {} transport is unavailable: {cause}", builtin.name());
            cause.with_message(cause.kind(), message)
        })
    }

    fn open_rdma(
        context: &Arc<RankContext>,
        device: impl Device + 'static,
        settings: &RdmaSettings,
    ) -> Result<(Self, Option<Link>)> {
        let link = device.get_link();
        Ok((Self::from_dynamic(RdmaTransport::open(context, device, settings)?), Some(link)))
    }

    /// Wraps an application's transport, after checking that its name and address are valid.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] if either has a character that an address list cannot carry.
    pub fn from_custom(transport: Box<dyn Transport>) -> Result<Self> {
        let (name, address) = (transport.capabilities().name, transport.address());
        if is_valid_address(name) && is_valid_address(&address) {
            return Ok(Self::Dynamic(transport));
        }
        Err(Error::invalid_input(format_args!(
            "the transport {name:?} has the address {address:?}; both must be printable ASCII with no space, `=`, `;` or `@`"
        )))
    }

    fn from_dynamic(transport: impl Transport + 'static) -> Self {
        Self::Dynamic(Box::new(transport))
    }

    /// Returns the same transport behind a [`FaultInjector`].
    pub fn with_faults(self, seed: u64) -> Self {
        match self {
            Self::Shm { transport, .. } => Self::Shm { transport, fault_seed: Some(seed) },
            Self::Dynamic(transport) => Self::from_dynamic(FaultInjector::new(transport, seed)),
        }
    }

    /// Returns `name@address`. A rank's address list for [`Router::new`](crate::Router::new) is
    /// these entries, joined by `;`.
    pub fn format_address(&mut self) -> String {
        format!("{}@{}", self.name(), self.as_transport().address())
    }

    fn name(&mut self) -> &'static str {
        self.as_transport().capabilities().name
    }

    /// Whether the transport can reach the rank that published `address_list`.
    pub fn is_reachable(&mut self, address_list: &str) -> bool {
        let name = self.name();
        parse_addresses(address_list)
            .any(|entry| entry.0 == name && self.as_transport().is_reachable(entry.1))
    }

    pub(crate) fn as_transport(&mut self) -> &mut dyn Transport {
        match self {
            Self::Shm { transport, .. } => &mut **transport,
            Self::Dynamic(transport) => &mut **transport,
        }
    }
}

/// Splits `address_list` into pairs of transport name and address.
pub fn parse_addresses(address_list: &str) -> impl Iterator<Item = (&str, &str)> {
    address_list.split(';').filter_map(|entry| entry.split_once('@'))
}

fn is_valid_address(text: &str) -> bool {
    text.chars().all(|character| character.is_ascii_graphic() && !"=;@".contains(character))
}

#[cfg(test)]
mod tests {
    #[test]
    fn address_rejects_separators_and_non_ascii_characters() {
        assert!(["", "host:5000/a,b"].into_iter().all(super::is_valid_address));
        assert!(
            !["host 5000", "a=b", "a;b", "a@b", "a\n", "é"]
                .into_iter()
                .any(super::is_valid_address)
        );
    }
}
