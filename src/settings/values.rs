//! The types of structured settings, with their parsing and formatting.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use crate::{Builtin, Error, Result};

/// The built-in transports that a rank may use.
#[derive(Clone)]
pub(crate) struct TransportList(pub(crate) Vec<Builtin>);

/// A list of ranks, or `None` for all ranks.
#[derive(Clone)]
pub(crate) struct RankList(pub(super) Option<Vec<usize>>);

#[derive(Clone, Copy)]
pub(crate) struct BoolSetting(pub(crate) bool);

/// An InfiniBand partition key, in hexadecimal as the subnet manager's tools print it.
#[derive(Clone, Copy)]
pub(crate) struct PartitionKey(pub(super) u16);

/// A duration such as `30s`, `5m` or `1h 30m`. A number without a unit means seconds.
#[derive(Clone, Copy, Debug)]
pub struct Timeout(pub Duration);

impl FromStr for TransportList {
    type Err = Error;

    fn from_str(names: &str) -> Result<Self> {
        names.split(',').map(str::parse).collect::<Result<_>>().map(Self)
    }
}

impl fmt::Display for TransportList {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().map(|transport| transport.name()).collect::<Vec<_>>().join(",").fmt(formatter)
    }
}

impl FromStr for RankList {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let ranks = || text.split(',').map(|rank| rank.trim().parse()).collect::<Result<_, _>>();
        (!text.eq_ignore_ascii_case("all"))
            .then(ranks)
            .transpose()
            .map(Self)
            .map_err(|_| Error::invalid_input("expected a comma-separated list of ranks, or `all`"))
    }
}

impl fmt::Display for RankList {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list =
            |ranks: &Vec<usize>| ranks.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        self.0.as_ref().map_or("all".into(), list).fmt(formatter)
    }
}

impl FromStr for BoolSetting {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "1" | "true" | "yes" | "on" => Ok(Self(true)),
            "0" | "false" | "no" | "off" => Ok(Self(false)),
            _ => Err(Error::invalid_input("expected 1 or 0")),
        }
    }
}

impl fmt::Display for BoolSetting {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        u8::from(self.0).fmt(formatter)
    }
}

impl FromStr for PartitionKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        u16::from_str_radix(text.strip_prefix("0x").unwrap_or(text), 16).map(Self).map_err(|_| {
            Error::invalid_input("expected up to 4 hexadecimal digits, such as 0x8001")
        })
    }
}

impl fmt::Display for PartitionKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:#06x}", self.0)
    }
}

impl FromStr for Timeout {
    type Err = Error;

    /// # Errors
    /// `InvalidInput` if `text` is not a duration, or is zero.
    fn from_str(text: &str) -> Result<Self> {
        let unit = if text.ends_with(|last: char| last.is_ascii_digit()) { "s" } else { "" };
        match humantime::parse_duration(&format!("{}{unit}", text.to_ascii_lowercase())) {
            Ok(Duration::ZERO) => Err(Error::invalid_input("a timeout must be greater than zero")),
            parsed => parsed.map(Self).map_err(|cause| {
                Error::invalid_input(format_args!("{cause}; expected a duration such as 30s or 5m"))
            }),
        }
    }
}

impl fmt::Display for Timeout {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(formatter)
    }
}

#[derive(Clone)]
pub(crate) struct PathSetting(pub(crate) PathBuf);

impl FromStr for PathSetting {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(Self(text.into()))
    }
}

impl fmt::Display for PathSetting {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(formatter)
    }
}
