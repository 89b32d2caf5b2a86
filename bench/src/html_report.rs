//! Results as a self-contained HTML page of plots.

use std::error::Error;
use std::fmt::Write;

use farside::Result;
use html_escape::encode_text;
use plotters::prelude::*;

use crate::results::{Point, escape_control_characters};
use crate::test::Metric;
use crate::{Memory, Results, units};

/// The Okabe-Ito palette, which is safe for color-blind readers. Each route has one color.
const COLORS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];
const FONT: &str = "sans-serif";
const STYLE: &str = "body{font:15px/1.4 sans-serif;color:#222;background:#fff;margin:2em auto;max-width:90em;padding:0 1em}\
main{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(34em,100%),1fr));gap:1.5em}\
svg{width:100%;height:auto}pre{overflow:auto}";

impl Results {
    /// Returns a page with a plot for each test, followed by the [table](Results::to_table).
    pub fn to_html(&self) -> Result<String> {
        let mut html = format!(
            "<!DOCTYPE html>\n<html lang=en>\n<meta charset=utf-8>\n\
             <meta name=viewport content='width=device-width'>\n\
             <title>Farside benchmarks</title>\n<style>{STYLE}</style>\n<h1>Farside benchmarks</h1>\n\
             <p>{}\n<p>Lines are medians: solid for library memory, dashed for heap memory. \
             Shading reaches to the 99th percentile of the time.\n<main>\n",
            encode_text(&self.describe_environment().join("\n")).replace('\n', "<br>")
        );
        let routes: Vec<_> = Self::group_points(&self.points, |point| &point.route)
            .iter()
            .map(|point| &*point[0].route)
            .collect();
        for points in Self::group_points(&self.points, |point| &point.test) {
            html += &draw_plot(&points, &routes).map_err(|error| {
                farside::Error::invalid_input(format_args!("cannot draw a plot: {error}"))
            })?;
        }
        let table = encode_text(&self.to_table()).into_owned();
        let _ = write!(
            html,
            "</main>\n<details><summary>All figures</summary><pre>{table}</pre></details>\n</html>\n"
        );
        Ok(html)
    }
}

/// Returns an SVG plot. The x axis is log2 of the size; the y axis is log10, or linear for percent.
fn draw_plot(points: &[&Point], routes: &[&str]) -> Result<String, Box<dyn Error>> {
    let (metric, mut svg) = (points[0].metric, String::new());
    let is_linear = metric == Metric::Overlap;
    let to_coordinates = |point: &Point, time| {
        let value = point.to_metric_value(time);
        ((point.bytes as f64).log2(), if is_linear { value } else { value.max(1e-9).log10() })
    };
    let coordinates: Vec<_> = points
        .iter()
        .flat_map(|point| {
            [to_coordinates(point, point.median_ns), to_coordinates(point, point.p99_ns)]
        })
        .collect();
    let get_bounds = |select: fn(&(f64, f64)) -> f64| {
        let (min, max) = coordinates
            .iter()
            .map(select)
            .fold((f64::MAX, f64::MIN), |(min, max), value| (value.min(min), value.max(max)));
        (min.floor(), max.ceil().max(min.floor() + 1.0))
    };
    let (x_bounds, y_bounds) = (
        get_bounds(|pair| pair.0),
        if is_linear { (0.0, 100.0) } else { get_bounds(|pair| pair.1) },
    );
    let axis = |(min, max): (f64, f64), step: usize| {
        let ticks = (min as i32..=max as i32).step_by(step).map(f64::from).collect();
        Axis { range: min..max, ticks }
    };

    let area = SVGBackend::with_string(&mut svg, (640, 400)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(escape_control_characters(&points[0].test).replace('_', " "), (FONT, 22))
        .margin(10)
        .margin_right(30)
        .x_label_area_size(28)
        .y_label_area_size(80)
        .build_cartesian_2d(
            axis(x_bounds, ((x_bounds.1 - x_bounds.0) / 7.0).ceil() as usize),
            axis(y_bounds, if is_linear { 25 } else { 1 }),
        )?;
    chart
        .configure_mesh()
        .label_style((FONT, 16))
        .bold_line_style(BLACK.mix(0.12))
        .light_line_style(TRANSPARENT)
        .x_label_formatter(&|power| units::format_size(power.exp2() as usize))
        .y_label_formatter(&|&y| {
            metric
                .format_value(if is_linear { y } else { 10f64.powf(y) })
                .replace(".00 ", " ")
                .replace(".0 ", " ")
        })
        .draw()?;
    for line in Results::group_points(points.iter().copied(), |point| (&point.route, point.memory))
    {
        let Point { route, memory, .. } = line[0];
        let color =
            COLORS[routes.iter().position(|name| name == route).unwrap_or(0) % COLORS.len()];
        let medians: Vec<_> =
            line.iter().map(|point| to_coordinates(point, point.median_ns)).collect();
        let tail = line.iter().rev().map(|point| to_coordinates(point, point.p99_ns));
        chart.draw_series([Polygon::new(
            [medians.clone(), tail.collect()].concat(),
            color.mix(0.1),
        )])?;
        let (stroke, is_heap) = (color.stroke_width(2), *memory == Memory::Heap);
        let dot = if is_heap { color.stroke_width(1) } else { color.filled() };
        chart.draw_series(medians.iter().map(|&median| Circle::new(median, 3, dot)))?;
        let series = match is_heap {
            true => chart.draw_series(DashedLineSeries::new(medians, 6, 4, stroke)),
            false => chart.draw_series(LineSeries::new(medians, stroke)),
        };
        series?.label(escape_control_characters(&format!("{route}, {memory}"))).legend(
            move |position| {
                let dash = |from, to| PathElement::new([(from, 0), (to, 0)], stroke);
                EmptyElement::at(position) + dash(0, if is_heap { 7 } else { 12 }) + dash(12, 19)
            },
        );
    }
    let corner = match metric {
        Metric::Time => SeriesLabelPosition::UpperLeft,
        Metric::Bandwidth => SeriesLabelPosition::LowerRight,
        Metric::Rate | Metric::Overlap => SeriesLabelPosition::UpperRight,
    };
    chart
        .configure_series_labels()
        .position(corner)
        .label_font((FONT, 16))
        .background_style(WHITE.mix(0.7))
        .draw()?;
    area.present()?;
    drop((chart, area));
    Ok(svg)
}

/// A linear axis with explicit tick positions.
struct Axis {
    range: std::ops::Range<f64>,
    ticks: Vec<f64>,
}

impl Ranged for Axis {
    type FormatOption = plotters::coord::ranged1d::DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, limits: (i32, i32)) -> i32 {
        plotters::coord::types::RangedCoordf64::from(self.range()).map(value, limits)
    }

    fn key_points<H: plotters::coord::ranged1d::KeyPointHint>(&self, _: H) -> Vec<f64> {
        self.ticks.clone()
    }

    fn range(&self) -> std::ops::Range<f64> {
        self.range.clone()
    }
}
