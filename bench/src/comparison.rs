//! Compares the results of two sweeps.

use std::collections::HashMap;
use std::fmt;

use farside::{Error, Result};

use crate::results::{Point, escape_control_characters};
use crate::{Results, units};

/// The points that changed beyond noise: every pass of one sweep is slower than every pass of the
/// other, by more than a margin.
pub struct Comparison<'a> {
    sweeps: [&'a Results; 2],
    common_count: usize,
    /// The point before and after, and whether it became slower.
    changes: Vec<(&'a Point, &'a Point, bool)>,
}

impl<'a> Comparison<'a> {
    /// `margin` is a fraction, such as 0.1. Fails if the sweeps have no point in common.
    pub fn new(before: &'a Results, after: &'a Results, margin: f64) -> Result<Self> {
        let key =
            |point: &'a Point| (&point.test, &point.route, point.memory, point.ranks, point.bytes);
        let before_by_key: HashMap<_, _> =
            before.points.iter().map(|point| (key(point), point)).collect();
        let pairs: Vec<_> = after
            .points
            .iter()
            .filter_map(|new| Some((*before_by_key.get(&key(new))?, new)))
            .collect();
        if pairs.is_empty() {
            return Err(Error::invalid_input(
                "the two results have no test, route, memory and size in common",
            ));
        }
        let is_slower = |slow: &Point, fast: &Point| {
            let slowest = fast.pass_medians_ns.iter().copied().fold(0.0, f64::max);
            slow.pass_medians_ns.iter().all(|&time| time > slowest * (1.0 + margin))
        };
        let changed = pairs.iter().filter(|(old, new)| is_slower(new, old) || is_slower(old, new));
        let changes = changed.map(|&(old, new)| (old, new, is_slower(new, old))).collect();
        Ok(Self { sweeps: [before, after], common_count: pairs.len(), changes })
    }

    /// Returns the number of points that became slower.
    pub fn count_regressions(&self) -> usize {
        self.changes.iter().filter(|change| change.2).count()
    }
}

impl fmt::Display for Comparison<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, sweep) in ["before", "after"].iter().zip(self.sweeps) {
            writeln!(formatter, "{name:<8}{}", sweep.describe_environment().join("; "))?;
        }
        for &(old, new @ Point { memory, .. }, is_slower) in &self.changes {
            let [test, route] = [&new.test, &new.route].map(|text| escape_control_characters(text));
            let (size, before, after) = (
                units::format_size(new.bytes),
                old.format_time(old.median_ns),
                new.format_time(new.median_ns),
            );
            let ratio = new.median_ns / old.median_ns;
            let (factor, direction) =
                if is_slower { (ratio, "slower") } else { (1.0 / ratio, "faster") };
            writeln!(
                formatter,
                "{test:<18}{route:<7}{memory:<8}{size:>9}{before:>12} ->{after:>11}{factor:>7.2}x {direction}"
            )?;
        }
        let (slower, changed, common_count) =
            (self.count_regressions(), self.changes.len(), self.common_count);
        let unpaired_count: usize =
            self.sweeps.iter().map(|sweep| sweep.points.len().saturating_sub(common_count)).sum();
        let (faster, same) = (changed - slower, common_count - changed);
        writeln!(
            formatter,
            "{slower} slower, {faster} faster, {same} within noise, {unpaired_count} in only one of the two"
        )
    }
}
