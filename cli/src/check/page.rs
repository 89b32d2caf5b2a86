//! Merges the findings of all ranks into one page, whose length does not depend on their number.

use std::collections::BTreeSet;
use std::fmt::Display;

use farside::Builtin;
use serde::{Deserialize, Serialize};

/// The sections beside those of the transports.
pub(super) const START_UP: &str = "Start-up";
const REPORTS: &str = "Reports";
pub(super) const LIMITS: &str = "Limits";

const MAX_VARIANT_COUNT: usize = 4;
const MAX_RANGE_COUNT: usize = 4;
const NAME_WIDTH: usize = 27;
const PAGE_WIDTH: usize = 100;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Severity {
    Information,
    Fallback,
    Failure,
}

/// One row of the page. With an empty `name`, it only records that the rank uses that route.
#[derive(Serialize, Deserialize)]
pub(super) struct Finding {
    section: String,
    name: String,
    value: String,
    severity: Severity,
}

#[derive(Serialize, Deserialize)]
pub(super) struct RankReport {
    pub(super) hostname: String,
    pub(super) findings: Vec<Finding>,
}

/// The reports, each with its rank.
#[derive(Default)]
pub(super) struct Page {
    reports: Vec<(usize, RankReport)>,
    missing_ranks: Vec<usize>,
}

/// The findings of one section and name whose values differ at most in rank numbers.
struct Variant<'a> {
    key: String,
    /// From the lowest rank.
    finding: &'a Finding,
    hostname: &'a str,
    ranks: Vec<usize>,
}

impl Finding {
    pub(super) fn new(section: &str, name: &str, value: impl Display, severity: Severity) -> Self {
        Self { section: section.into(), name: name.into(), value: value.to_string(), severity }
    }
}

impl Page {
    pub(super) fn add_report(&mut self, rank: usize, report: RankReport) {
        let index = self.reports.partition_point(|entry| entry.0 < rank);
        self.reports.insert(index, (rank, report));
    }

    /// Records the ranks below `rank_count` that have no report.
    pub(super) fn add_missing_ranks(&mut self, rank_count: usize) {
        let is_missing =
            |rank: &usize| self.reports.binary_search_by_key(rank, |entry| entry.0).is_err();
        self.missing_ranks = (0..rank_count).filter(is_missing).collect();
    }

    pub(super) fn has_passed(&self) -> bool {
        self.get_severity() < Severity::Failure
    }

    fn get_severity(&self) -> Severity {
        let findings = self.reports.iter().flat_map(|entry| &entry.1.findings);
        let missing = (!self.missing_ranks.is_empty()).then_some(Severity::Failure);
        findings
            .map(|finding| finding.severity)
            .chain(missing)
            .fold(Severity::Information, Ord::max)
    }

    /// With `is_section`, it omits the title, the limits and the result.
    pub(super) fn format(&self, is_section: bool) -> String {
        let names = [START_UP].into_iter().chain(Builtin::ALL.map(Builtin::name));
        let mut sections: String = names.map(|section| self.format_section(section)).collect();
        if !self.missing_ranks.is_empty() {
            let ranks = format_ranks(&self.missing_ranks);
            let value = format!("{ranks} exited, or could not reach rank 0 before the timeout");
            sections += &format!("\n{REPORTS}: FAILED\n{}", format_row("error", &value));
        }
        if is_section {
            return sections;
        }
        let hostnames: BTreeSet<_> = self.reports.iter().map(|entry| &entry.1.hostname).collect();
        let scope = match (&self.reports[..], self.reports.len() + self.missing_ranks.len()) {
            ([(rank, report)], 1) => format!("rank {rank} on {}", report.hostname),
            (_, rank_count) if hostnames.len() == 1 => format!("{rank_count} ranks on 1 node"),
            (_, rank_count) => format!("{rank_count} ranks on {} nodes", hostnames.len()),
        };
        let result = match self.get_severity() {
            Severity::Information => "passed. Messages and window accesses work on every route.",
            Severity::Fallback => {
                "passed, with a fallback. Messages and window accesses work, but some ranks use a \
                 slower transport than their hardware offers."
            }
            Severity::Failure => "FAILED.",
        };
        [format_title(scope), sections, self.format_limits(), format_result(result)].concat()
    }

    pub(super) fn format_limits(&self) -> String {
        self.format_section(LIMITS)
    }

    fn format_section(&self, section: &str) -> String {
        let (mut rows, mut ranks) = (Vec::<(&str, Vec<Variant>)>::new(), Vec::new());
        for &(rank, RankReport { ref hostname, ref findings }) in &self.reports {
            for finding in findings.iter().filter(|finding| finding.section == section) {
                ranks.extend((ranks.last() != Some(&rank)).then_some(rank));
                let index =
                    rows.iter().position(|row| row.0 == finding.name).unwrap_or_else(|| {
                        rows.push((&finding.name, Vec::new()));
                        rows.len() - 1
                    });
                let (variants, key) = (&mut rows[index].1, remove_rank_numbers(&finding.value));
                // The last variant collects all further ones.
                let is_full = variants.len() > MAX_VARIANT_COUNT;
                let index = variants.iter().position(|variant| variant.key == key);
                match index.or(is_full.then_some(MAX_VARIANT_COUNT)) {
                    Some(index) => variants[index].ranks.push(rank),
                    None => variants.push(Variant { key, finding, hostname, ranks: vec![rank] }),
                }
            }
        }
        let get_severity =
            |row: &(_, Vec<Variant>)| row.1.iter().map(|variant| variant.finding.severity).max();
        rows.sort_by_key(|row| (std::cmp::Reverse(get_severity(row)), row.0 != "remedy"));
        let heading = match rows.first().and_then(get_severity) {
            None => return String::new(),
            Some(Severity::Failure) => ": FAILED".into(),
            _ if section == LIMITS => String::new(),
            Some(Severity::Fallback) => {
                format!(": works, as a fallback, for {}", format_ranks(&ranks))
            }
            Some(Severity::Information) => format!(": works for {}", format_ranks(&ranks)),
        };
        let mut text = format!("\n{section}{heading}\n");
        for (name, variants) in rows.iter().filter(|row| !row.0.is_empty()) {
            for (index, variant) in variants.iter().enumerate() {
                let is_uniform = variant.ranks.len() == ranks.len() || *name == "remedy";
                let value = variant.format(index == MAX_VARIANT_COUNT, is_uniform);
                text += &format_row(if index == 0 { name } else { "" }, &value);
            }
        }
        text
    }
}

impl Variant<'_> {
    fn format(&self, is_remainder: bool, is_uniform: bool) -> String {
        let Self { finding: Finding { value, severity, .. }, hostname, ranks, .. } = self;
        match ranks[..] {
            _ if is_remainder => format!("other values ({})", format_ranks(ranks)),
            [first] if *severity == Severity::Failure => {
                format!("rank {first} on {hostname}: {value}")
            }
            [first, ref others @ ..] if *severity == Severity::Failure => {
                format!("rank {first} on {hostname}: {value} (likewise {})", format_ranks(others))
            }
            _ if is_uniform => value.clone(),
            _ => format!("{value} ({})", format_ranks(ranks)),
        }
    }
}

pub(super) fn format_title(scope: impl Display) -> String {
    format!("Farside {}: check of {scope}\n", env!("CARGO_PKG_VERSION"))
}

pub(super) fn format_unusable(section: &str, reason: impl Display) -> String {
    format!("\n{section}: not usable\n{}", format_row("reason", &reason.to_string()))
}

pub(super) fn format_result(result: &str) -> String {
    format!("\n{}", wrap_words("Result:".into(), result))
}

fn format_row(name: &str, value: &str) -> String {
    wrap_words(format!("  {name:width$}", width = NAME_WIDTH - 1), value)
}

/// Appends the words of `text` to `prefix`, and aligns further lines with the first word.
fn wrap_words(prefix: String, text: &str) -> String {
    let (indent, mut column, mut lines) = (prefix.len(), prefix.len(), prefix);
    for word in text.split_whitespace() {
        if column > indent && column + 1 + word.len() > PAGE_WIDTH {
            lines += &format!("\n{:indent$}", "");
            column = indent;
        }
        lines += &format!(" {word}");
        column += 1 + word.len();
    }
    lines + "\n"
}

fn remove_rank_numbers(text: &str) -> String {
    text.split("rank ").map(|part| part.trim_start_matches(char::is_numeric)).collect()
}

/// Formats ascending `ranks` as in "ranks 0-3, 8 and 5 more".
fn format_ranks(ranks: &[usize]) -> String {
    let ranges = ranks.chunk_by(|left, right| left + 1 == *right).take(MAX_RANGE_COUNT);
    let format_range = |range: &[usize]| match range {
        [first, .., last] => format!("{first}-{last}"),
        _ => range[0].to_string(),
    };
    let listed = ranges.clone().map(format_range).collect::<Vec<_>>().join(", ");
    match ranks.len() - ranges.map(<[_]>::len).sum::<usize>() {
        0 if ranks.len() == 1 => format!("rank {listed}"),
        0 => format!("ranks {listed}"),
        remaining_count => format!("ranks {listed} and {remaining_count} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thousand_ranks_with_different_findings_fit_on_one_page() {
        let mut page = Page::default();
        for rank in (0..999).rev() {
            let error = format!("a message with rank {}: timed out", rank + 1);
            let mut findings = vec![
                Finding::new(
                    "verbs",
                    "device",
                    format!("mlx5_{}", rank % 8),
                    Severity::Information,
                ),
                Finding::new("verbs", "mtu", 4096, Severity::Information),
            ];
            findings.extend(
                (rank % 2 == 1).then(|| Finding::new("verbs", "error", error, Severity::Failure)),
            );
            page.add_report(rank, RankReport { hostname: format!("node{}", rank / 8), findings });
        }
        page.add_missing_ranks(1000);
        let text = page.format(false);
        assert!(!page.has_passed() && text.lines().count() < 20, "{text}");
        assert!(text.lines().all(|line| line.len() <= PAGE_WIDTH), "{text}");
        let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
        for expected in [
            "1000 ranks on 125 nodes verbs: FAILED error rank 1 on node0: a message with rank 2: timed out",
            "(likewise ranks 3, 5, 7, 9 and 494 more) device mlx5_0 (ranks 0, 8, 16, 24 and 121 more)",
            "other values (ranks 4-7, 12-15, 20-23, 28-31 and 483 more) mtu 4096 Reports",
            "rank 999 exited",
        ] {
            assert!(words.contains(expected), "no {expected:?} in {text}");
        }
    }
}
