//! The results of a sweep, and the JSON that stores them.

use std::fs::{self, File};
use std::io::BufReader;
use std::path::Path;
use std::time::SystemTime;

use encoding_rs_io::DecodeReaderBytesBuilder;
use farside::{Context, Error, Result, World};
use serde::{Deserialize, Serialize};

use crate::test::Metric;
use crate::{Memory, units};

const FORMAT: u64 = 1;

/// Measurements, with the version, date and machines that produced them.
#[derive(Serialize, Deserialize)]
pub struct Results {
    format: u64,
    pub(crate) version: String,
    pub(crate) date: String,
    /// The distinct machines, in rank order.
    pub(crate) machines: Vec<Machine>,
    pub(crate) points: Vec<Point>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct Machine {
    pub(crate) host: String,
    pub(crate) processor: String,
    processors: usize,
    kernel: String,
}

/// One test at one size. Times are per operation.
#[derive(Serialize, Deserialize)]
pub(crate) struct Point {
    pub(crate) test: String,
    pub(crate) metric: Metric,
    pub(crate) route: String,
    pub(crate) memory: Memory,
    pub(crate) ranks: usize,
    pub(crate) bytes: usize,
    pub(crate) median_ns: f64,
    pub(crate) p99_ns: f64,
    pub(crate) pass_medians_ns: Vec<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) alone_ns: Option<f64>,
    pub(crate) samples: usize,
    pub(crate) operations_per_sample: u64,
}

impl Results {
    pub(crate) fn new(machines: Vec<Machine>, points: Vec<Point>) -> Self {
        let date = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        Self { format: FORMAT, version: env!("CARGO_PKG_VERSION").into(), date, machines, points }
    }

    /// Reads the JSON file at `path`.
    pub fn load(path: &Path) -> Result<Self> {
        let parse_error = |cause: &dyn std::fmt::Display| {
            Error::invalid_input(format_args!(
                "{} is not a result of `farside bench`: {cause}",
                path.display()
            ))
        };
        let file = File::open(path).context(format_args!("read {}", path.display()))?;
        let text = BufReader::new(DecodeReaderBytesBuilder::new().strip_bom(true).build(file));
        let json: serde_json::Value =
            serde_json::from_reader(text).map_err(|error| parse_error(&error))?;
        if let Some(format) = json["format"].as_u64().filter(|&format| format > FORMAT) {
            let path = path.display();
            return Err(Error::invalid_input(format_args!(
                "{path} has format {format}, but this version of Farside reads only format {FORMAT}"
            )));
        }
        let results: Self = serde_json::from_value(json).map_err(|error| parse_error(&error))?;
        match results.points.iter().position(|point| !point.is_valid()) {
            Some(index) => Err(parse_error(&format_args!(
                "point {index} has a size or time that is not positive"
            ))),
            None => Ok(results),
        }
    }

    /// Adds the points of a sweep on another transport of the same machines.
    pub fn extend(&mut self, other: Self) {
        self.points.extend(other.points);
    }

    /// Returns a line with the version and date, and one line for each machine.
    pub(crate) fn describe_environment(&self) -> Vec<String> {
        let machines =
            self.machines.iter().map(|Machine { host, processor, processors, kernel }| {
                format!("{host}: {processors} x {processor}, {kernel}")
            });
        let lines =
            [format!("Farside {}, {}", self.version, self.date)].into_iter().chain(machines);
        lines.map(|line| escape_control_characters(&line)).collect()
    }

    /// The points in groups of equal `key`, in the order of their first points.
    pub(crate) fn group_points<'a, K: Eq + std::hash::Hash>(
        points: impl IntoIterator<Item = &'a Point>,
        key: impl Fn(&'a Point) -> K,
    ) -> Vec<Vec<&'a Point>> {
        let mut groups = indexmap::IndexMap::<K, Vec<_>>::new();
        points.into_iter().for_each(|point| groups.entry(key(point)).or_default().push(point));
        groups.into_values().collect()
    }
}

impl Machine {
    /// Returns the job's distinct machines on rank 0. Collective.
    pub(crate) fn gather(world: &World) -> Result<Vec<Self>> {
        let (system, cpus) =
            (rustix::system::uname(), fs::read_to_string("/proc/cpuinfo").unwrap_or_default());
        let find_values = |key| {
            cpus.lines()
                .filter_map(move |line| line.strip_prefix(key)?.split_once(':'))
                .map(|pair| pair.1.trim())
        };
        let [host, name, release, kind] =
            [system.nodename(), system.sysname(), system.release(), system.machine()]
                .map(|field| field.to_string_lossy());
        let local_machine = Self {
            host: host.into(),
            processor: find_values("model name").next().unwrap_or(&kind).into(),
            processors: find_values("processor").count(),
            kernel: format!("{name} {release}"),
        };
        world.send(&serde_json::to_vec(&local_machine).context("write JSON")?, 0, 0)?;
        let mut machines = Vec::new();
        for rank in (0..world.size()).filter(|_| world.rank() == 0) {
            let machine =
                serde_json::from_slice(&world.recv_vec(rank, 0)?.0).context("read JSON")?;
            if !machines.contains(&machine) {
                machines.push(machine);
            }
        }
        Ok(machines)
    }
}

impl Point {
    fn is_valid(&self) -> bool {
        let mut times = [&self.median_ns, &self.p99_ns]
            .into_iter()
            .chain(&self.pass_medians_ns)
            .chain(&self.alone_ns);
        self.bytes > 0
            && !self.pass_medians_ns.is_empty()
            && times.all(|time| (1e-6..1e18).contains(time))
    }

    /// Converts a time to the point's metric: nanoseconds, bytes or operations per second, or percent.
    pub(crate) fn to_metric_value(&self, nanoseconds: f64) -> f64 {
        match self.metric {
            Metric::Time => nanoseconds,
            Metric::Bandwidth => 1e9 * self.bytes as f64 / nanoseconds,
            Metric::Rate => 1e9 / nanoseconds,
            Metric::Overlap => self.alone_ns.map_or(0.0, |transfer_ns| {
                100.0 * (2.0 - nanoseconds / transfer_ns).clamp(0.0, 1.0)
            }),
        }
    }

    pub(crate) fn format_time(&self, nanoseconds: f64) -> String {
        self.metric.format_value(self.to_metric_value(nanoseconds))
    }
}

impl Metric {
    pub(crate) fn format_value(self, value: f64) -> String {
        match self {
            Self::Time => units::format_duration(value),
            Self::Bandwidth => units::format_bandwidth(value),
            Self::Rate => units::format_rate(value),
            Self::Overlap => format!("{value:.0} %"),
        }
    }
}

/// Replaces control characters, since text from a file may contain terminal escape sequences.
pub(crate) fn escape_control_characters(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}
