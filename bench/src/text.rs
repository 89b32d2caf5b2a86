//! Results as text.

use std::fmt::Write;

use farside::{Context, Result};

use crate::results::{Point, escape_control_characters};
use crate::test::Metric;
use crate::{Results, units};

impl Results {
    /// Returns a block for each test and route, with the kinds of memory side by side.
    pub fn to_table(&self) -> String {
        let mut text = self.describe_environment().join("\n") + "\n";
        for block in
            Self::group_points(&self.points, |point| (&point.test, &point.route, point.ranks))
        {
            let memories: Vec<_> = Self::group_points(block.iter().copied(), |point| point.memory)
                .iter()
                .map(|group| group[0].memory)
                .collect();
            let _ = write!(text, "\n{}\n{:>12}", format_heading(block[0]), "size");
            for memory in &memories {
                let _ = write!(text, "{:>18}{:>12}", format!("{memory} median"), "p99");
            }
            for row in Self::group_points(block, |point| point.bytes) {
                let _ = write!(text, "\n{:>12}", units::format_size(row[0].bytes));
                for &memory in &memories {
                    let point = row.iter().find(|point| point.memory == memory);
                    let (median, p99) = point
                        .map(|point| {
                            (point.format_time(point.median_ns), point.format_time(point.p99_ns))
                        })
                        .unwrap_or_default();
                    let _ = write!(text, "{median:>18}{p99:>12}");
                }
            }
            text.push('\n');
        }
        text
    }

    /// The medians in the two columns and the units of the OSU micro-benchmarks.
    pub fn to_osu(&self) -> String {
        let mut text: String =
            self.describe_environment().iter().map(|line| format!("# {line}\n")).collect();
        for block in Self::group_points(&self.points, |point| {
            (&point.test, &point.route, point.ranks, point.memory)
        }) {
            let (column, divisor) = match block[0].metric {
                Metric::Time => ("Latency (us)", 1e3),
                Metric::Bandwidth => ("Bandwidth (MB/s)", 1e6),
                Metric::Rate => ("Messages/s", 1.0),
                Metric::Overlap => ("Overlap (%)", 1.0),
            };
            let _ = writeln!(
                text,
                "\n# {}, {} memory\n{:<10}{column:>20}",
                format_heading(block[0]),
                block[0].memory,
                "# Size"
            );
            for point in block {
                let _ = writeln!(
                    text,
                    "{:<10}{:>20.4}",
                    point.bytes,
                    point.to_metric_value(point.median_ns) / divisor
                );
            }
        }
        text
    }

    /// Returns a CSV record for each point.
    pub fn to_csv(&self) -> Result<String> {
        // A spreadsheet would evaluate a field that starts like a formula.
        let escape_field = |field: &str| {
            format!(
                "{}{}",
                if field.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" },
                escape_control_characters(field)
            )
        };
        let join_field = |field: fn(&crate::results::Machine) -> &str| {
            escape_field(&self.machines.iter().map(field).collect::<Vec<_>>().join("; "))
        };
        let environment = [
            escape_field(&self.version),
            escape_field(&self.date),
            join_field(|machine| &machine.host),
            join_field(|machine| &machine.processor),
        ];
        let mut writer = csv::Writer::from_writer(Vec::new());
        let header = "test,route,memory,ranks,bytes,median,p99,unit,median_ns,p99_ns,version,date,hosts,processors";
        writer.write_record(header.split(',')).context("write CSV")?;
        for point @ Point { test, route, memory, ranks, bytes, median_ns, p99_ns, .. } in
            &self.points
        {
            let unit = match point.metric {
                Metric::Time => "ns",
                Metric::Bandwidth => "B/s",
                Metric::Rate => "1/s",
                Metric::Overlap => "%",
            };
            let values = (
                point.to_metric_value(*median_ns),
                point.to_metric_value(*p99_ns),
                unit,
                median_ns,
                p99_ns,
            );
            writer
                .serialize((
                    escape_field(test),
                    escape_field(route),
                    memory,
                    ranks,
                    bytes,
                    values,
                    &environment,
                ))
                .context("write CSV")?;
        }
        let bytes = writer.into_inner().map_err(|error| error.into_error()).context("write CSV")?;
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    /// Returns the JSON that [`load`](Results::load) reads.
    pub fn to_json(&self) -> Result<String> {
        Ok(serde_json::to_string_pretty(self).context("write JSON")? + "\n")
    }
}

fn format_heading(Point { test, route, ranks, .. }: &Point) -> String {
    escape_control_characters(&format!("{test} over {route}, {ranks} ranks"))
}
