//! The named tests.

use std::str::FromStr;

use farside::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::Memory;
use crate::workload::{WORKLOADS, Workload};

/// How the time of an operation is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Metric {
    Time,
    Bandwidth,
    Rate,
    /// The fraction of a transfer's time that overlaps with computation.
    Overlap,
}

/// The name, workload and metric of each default test.
const DEFAULT_TESTS: [(&str, &str, Metric); 13] = [
    ("latency", "pingpong", Metric::Time),
    ("bandwidth", "stream", Metric::Bandwidth),
    ("two_way_bandwidth", "exchange", Metric::Bandwidth),
    ("message_rate", "stream", Metric::Rate),
    ("put", "put_flush", Metric::Time),
    ("put_bandwidth", "put_stream", Metric::Bandwidth),
    ("get", "rget", Metric::Time),
    ("get_bandwidth", "get_stream", Metric::Bandwidth),
    ("fetch_add", "fetch_add", Metric::Time),
    ("accumulate", "accumulate", Metric::Time),
    ("lock", "lock_put", Metric::Time),
    ("attach", "attach_get", Metric::Time),
    ("overlap", "overlap", Metric::Overlap),
];
const HEAP_SUFFIX: &str = "_heap";

/// A workload and its metric. With the suffix `_heap` on its name, it runs on heap memory only.
#[derive(Clone, Copy)]
pub struct Test {
    pub(crate) name: &'static str,
    pub(crate) workload: &'static Workload,
    pub(crate) metric: Metric,
    pub(crate) memory: Option<Memory>,
}

impl Test {
    /// Returns the tests of a full sweep.
    pub fn list_defaults() -> impl Iterator<Item = Self> {
        DEFAULT_TESTS.into_iter().map(|(name, workload, metric)| {
            let workload = WORKLOADS
                .iter()
                .find(|listed| listed.name == workload)
                .expect("each default test names a workload");
            Self { name, workload, metric, memory: None }
        })
    }

    /// Returns a test for each workload, under the workload's name, with time as its metric.
    pub fn list_workloads() -> impl Iterator<Item = Self> {
        WORKLOADS.iter().map(|workload| Self {
            name: workload.name,
            workload,
            metric: Metric::Time,
            memory: None,
        })
    }

    /// The name, without the `_heap` suffix.
    pub fn name(&self) -> &'static str {
        self.name
    }
}

impl FromStr for Test {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.to_ascii_lowercase().replace('-', "_");
        let base = name.strip_suffix(HEAP_SUFFIX).unwrap_or(&name);
        let test = Self::list_defaults()
            .chain(Self::list_workloads())
            .find(|test| test.name == base)
            .ok_or_else(|| {
                let others = Self::list_workloads().filter(|test| {
                    Self::list_defaults().all(|default_test| default_test.name != test.name)
                });
                let known: Vec<_> =
                    Self::list_defaults().chain(others).map(|test| test.name).collect();
                Error::invalid_input(format_args!(
                    "there is no test {text:?}; choose among {}",
                    known.join(", ")
                ))
            })?;
        Ok(Self { memory: (base != name).then_some(Memory::Heap), ..test })
    }
}
