//! The report of what a rank is waiting for, which timeouts and signals print.

use std::fmt::Arguments;

use crate::context_id;

const MAX_LINES_PER_KIND: usize = 16;

/// Lines about pending work, grouped by kind. Only the first 16 of each kind are kept.
#[derive(Default)]
pub struct PendingReport {
    sections: Vec<Section>,
}

struct Section {
    kind: &'static str,
    lines: Vec<String>,
    omitted_count: usize,
}

impl PendingReport {
    /// Adds the line "`kind` `details`", which is a noun phrase.
    pub fn add(&mut self, kind: &'static str, details: Arguments) {
        let section = match self.sections.iter().position(|section| section.kind == kind) {
            Some(index) => &mut self.sections[index],
            None => self.sections.push_mut(Section { kind, lines: Vec::new(), omitted_count: 0 }),
        };
        if section.lines.len() < MAX_LINES_PER_KIND {
            section.lines.push(format!("{kind} {details}"));
        } else {
            section.omitted_count += 1;
        }
    }

    /// Returns the number that identifies a communicator or window on all of its ranks.
    pub fn get_communicator_id(context: u64) -> u64 {
        context_id::get_communicator_id(context)
    }

    pub(crate) fn into_lines(self) -> Vec<String> {
        let to_lines = |Section { lines, omitted_count, .. }| {
            let summary =
                (omitted_count > 0).then(|| format!("and {omitted_count} more of this kind"));
            lines.into_iter().chain(summary)
        };
        self.sections.into_iter().flat_map(to_lines).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_grouped_and_limited_by_kind() {
        let mut report = PendingReport::default();
        for index in 0..MAX_LINES_PER_KIND + 3 {
            report.add("send", format_args!("{index}"));
            if index == 0 {
                report.add("receive", format_args!("0"));
            }
        }
        let lines = report.into_lines();
        assert_eq!(lines[..2], ["send 0", "send 1"]);
        assert_eq!(lines[MAX_LINES_PER_KIND..], ["and 3 more of this kind", "receive 0"]);
    }
}
