use std::fmt;
use std::process::ExitCode;

use clap::Args;
use farside::{Builder, Context, Result, Timeout, TransportInfo};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::check::run_check;
use crate::limits::{Limit, query_limits};

/// Shows which transports this node can use and why, its limits, and every setting.
#[derive(Args)]
pub(crate) struct Info {
    /// Print JSON.
    #[arg(long)]
    json: bool,
    /// Move and verify data on each route, and report what works and what fell back.
    ///
    /// Under a launcher it tests that job's ranks. Alone it starts two ranks on each transport.
    #[arg(long, conflicts_with = "json")]
    check: bool,
    /// The time limit for the transfers of --check, such as 30s or 5m.
    #[arg(long, requires = "check", default_value = "30s")]
    timeout: Timeout,
    /// Print only the routes, for the page of a parent process.
    #[arg(long, requires = "check", hide = true)]
    section: bool,
}

#[derive(Serialize)]
struct InfoReport {
    version: &'static str,
    hwloc: bool,
    transports: Vec<Transport>,
    limits: Vec<Limit>,
    settings: Vec<Setting>,
}

#[derive(Serialize)]
struct Transport {
    name: &'static str,
    usable: bool,
    reason: Option<String>,
    devices: Vec<Map<String, Value>>,
}

#[derive(Serialize)]
struct Setting {
    name: &'static str,
    value: String,
    default: bool,
}

impl Info {
    pub(crate) fn execute(self) -> Result<ExitCode> {
        if self.check {
            return run_check(self.timeout.0, self.section);
        }
        let system_info = Builder::new().survey()?;
        let convert_setting = |setting: farside::Setting| Setting {
            name: setting.name,
            value: setting.value,
            default: setting.is_default,
        };
        let report = InfoReport {
            version: env!("CARGO_PKG_VERSION"),
            hwloc: cfg!(feature = "hwloc"),
            limits: query_limits(),
            transports: system_info.transports.into_iter().map(Transport::from).collect(),
            settings: system_info.settings.into_iter().map(convert_setting).collect(),
        };
        let text = if self.json {
            serde_json::to_string_pretty(&report).context("write JSON")? + "\n"
        } else {
            report.to_string()
        };
        crate::print(text).map(|()| ExitCode::SUCCESS)
    }
}

impl From<TransportInfo> for Transport {
    fn from(info: TransportInfo) -> Self {
        let convert_device = |device: farside::transport::DeviceInfo| {
            [("name", device.name)]
                .into_iter()
                .chain(device.facts)
                .map(|(key, value)| (key.into(), value.into()))
                .collect()
        };
        Self {
            name: info.transport.name(),
            usable: info.obstacle.is_none(),
            reason: info.obstacle.map(|error| error.to_string()),
            devices: info.devices.into_iter().map(convert_device).collect(),
        }
    }
}

impl fmt::Display for InfoReport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            formatter,
            "Farside {}, {} hwloc\n\nTransports",
            self.version,
            if self.hwloc { "with" } else { "without" }
        )?;
        for Transport { name, reason, devices, .. } in &self.transports {
            writeln!(
                formatter,
                "  {name:8}{}",
                reason.as_ref().map_or("usable".into(), |reason| format!("not usable: {reason}"))
            )?;
            for device in devices {
                let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
                let attributes: Vec<_> = device
                    .iter()
                    .skip(1)
                    .map(|(key, value)| format!("{key} {}", text(value)))
                    .collect();
                writeln!(
                    formatter,
                    "          {}: {}",
                    text(&device["name"]),
                    attributes.join(", ")
                )?;
            }
        }
        writeln!(formatter, "\nLimits")?;
        for Limit { name, value, effect } in &self.limits {
            writeln!(
                formatter,
                "  {name:28}{value}{}",
                effect.as_ref().map_or(String::new(), |effect| format!(": {effect}"))
            )?;
        }
        writeln!(formatter, "\nSettings")?;
        let mut settings = self.settings.iter();
        settings.try_for_each(|Setting { name, value, default }| {
            writeln!(formatter, "  {name:28}{value}{}", if *default { " (default)" } else { "" })
        })
    }
}
