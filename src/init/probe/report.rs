//! A rank's probe results, as its line in an exchange.
//!
//! The line is a comma-separated list, a semicolon, and the description of the first failure. Each
//! entry is an [`Outcome`], the index of a [`Builtin`] and the peer, as in `+117` for a complete
//! probe of rank 17 over verbs.

use farside_core::Rank;
use farside_transport::ProbeResult;

use crate::Builtin;

/// Bounds the exchange if every rank of a large job reports a failure.
const MAX_DESCRIPTION_LEN: usize = 240;

/// A [`ProbeResult`] without its error.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub(crate) enum Outcome {
    Complete = b'+',
    Inconclusive = b'?',
    Failed = b'-',
}

/// What `rank` has found for the frames from `peer`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Entry {
    pub(crate) rank: usize,
    pub(crate) peer: usize,
    pub(crate) transport: Builtin,
    pub(crate) outcome: Outcome,
}

/// Formats the results of `rank`. Only the lower rank of a pair lists a complete probe.
pub(crate) fn format_report(rank: Rank, results: &[(Rank, Builtin, ProbeResult)]) -> String {
    let (mut entries, mut description) = (Vec::new(), None);
    for (peer, transport, result) in results {
        let outcome = match result {
            ProbeResult::Complete if *peer < rank => continue,
            ProbeResult::Complete => Outcome::Complete,
            ProbeResult::Inconclusive => Outcome::Inconclusive,
            ProbeResult::Failed(error) => {
                description.get_or_insert_with(|| {
                    let system = rustix::system::uname();
                    let hostname = system.nodename().to_string_lossy();
                    format!("between {rank} on {hostname} and {peer}: {error}")
                });
                Outcome::Failed
            }
        };
        entries.push(format!("{}{}{}", outcome as u8 as char, *transport as u8, peer.0));
    }
    let encode = |character| match character {
        '=' => ':',
        '!'..='}' => character,
        _ => '~',
    };
    let description = description.unwrap_or_default();
    let description: String = description.chars().take(MAX_DESCRIPTION_LEN).map(encode).collect();
    format!("{};{description}", entries.join(","))
}

/// The valid entries of all ranks' `reports`.
pub(crate) fn parse_entries(reports: &[String]) -> impl Iterator<Item = Entry> + Clone {
    let parse_entry = |rank, text: &str| {
        let ([outcome, transport], peer) = (*text.as_bytes().first_chunk()?, text.get(2..)?);
        let outcomes = [Outcome::Complete, Outcome::Inconclusive, Outcome::Failed];
        Some(Entry {
            rank,
            peer: peer.parse().ok().filter(|&peer| peer < reports.len())?,
            transport: *Builtin::ALL.get(usize::from(transport.checked_sub(b'0')?))?,
            outcome: outcomes.into_iter().find(|&candidate| candidate as u8 == outcome)?,
        })
    };
    reports.iter().enumerate().flat_map(move |(rank, report)| {
        let entries = report.split_once(';').unwrap_or_default().0.split(',');
        entries.filter_map(move |text| parse_entry(rank, text))
    })
}

/// The description of the first failure in `report`: "between rank 1 on ... and rank 2: ...".
pub(crate) fn parse_description(report: &str) -> String {
    report.split_once(';').unwrap_or_default().1.replace('~', " ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Error, ErrorKind};

    #[test]
    fn report_round_trips_as_a_valid_exchange_line() {
        let error = Error::new(ErrorKind::TimedOut, "status=12; é".repeat(100));
        let results = [
            (Rank(0), Builtin::Verbs, ProbeResult::Complete),
            (Rank(2), Builtin::Verbs, ProbeResult::Complete),
            (Rank(3), Builtin::Fabric, ProbeResult::Failed(error)),
        ];
        let report = format_report(Rank(1), &results);
        assert!(report.chars().all(|character| character.is_ascii_graphic() && character != '='));
        assert!(report.len() < 256 && parse_description(&report).contains("rank 3: status:12; "));
        let reports = [";".into(), report, "+19,x10,+;".into(), String::new()];
        let entries = parse_entries(&reports)
            .map(|entry| (entry.rank, entry.peer, entry.transport, entry.outcome));
        assert_eq!(
            entries.collect::<Vec<_>>(),
            [(1, 2, Builtin::Verbs, Outcome::Complete), (1, 3, Builtin::Fabric, Outcome::Failed)]
        );
    }
}
