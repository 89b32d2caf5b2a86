use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::IpNet;

use farside_core::{Error, ErrorKind, Result};

/// The interfaces and ports on which a rank listens. `None` selects automatically.
#[derive(Clone, Debug, Default)]
pub struct NetworkSettings {
    /// The interfaces whose addresses are sent to other hosts.
    pub interfaces: Option<Interfaces>,
    /// The port range for all TCP listeners of the rank.
    pub ports: Option<Ports>,
}

/// A comma-separated list of interface names, subnets or addresses: `eth0,10.1.0.0/16`.
#[derive(Clone, Debug)]
pub struct Interfaces(String);

/// A range of ports, such as `5000-5099`, or a single one.
#[derive(Clone, Debug)]
pub struct Ports(pub(crate) RangeInclusive<u16>);

impl Interfaces {
    pub(crate) fn contains(&self, name: &str, address: IpAddr) -> bool {
        let matches_address = |entry: &str| {
            entry.parse::<IpNet>().is_ok_and(|subnet| subnet.contains(&address))
                || entry.parse() == Ok(address)
        };
        self.0.split(',').map(str::trim).any(|entry| entry == name || matches_address(entry))
    }
}

impl FromStr for Interfaces {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(Self(text.to_owned()))
    }
}

impl fmt::Display for Interfaces {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl FromStr for Ports {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first @ 1..), Ok(last)) if first <= last => Ok(Self(first..=last)),
            _ => Err(Error::new(
                ErrorKind::InvalidInput,
                format_args!("expected ports as FIRST-LAST, from 1 to 65535, but got {text:?}"),
            )),
        }
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}", self.0.start(), self.0.end())
    }
}
