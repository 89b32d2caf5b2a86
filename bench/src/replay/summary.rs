//! The time and traffic of a replay, by rank and by kind of action.

use std::fmt;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use farside_message::simgrid::KINDS;
use serde::Serialize;

use crate::units::format_duration;

/// One rank's totals, in the form that is gathered.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Totals {
    pub(super) rank: u64,
    pub(super) nanoseconds: u64,
    pub(super) sent: [u64; 2],
    /// For each kind of action: the count, the nanoseconds, and the bytes sent.
    kinds: [[u64; 3]; KINDS.len()],
}

/// The result of a replay.
#[derive(Serialize)]
pub struct Summary {
    ranks: Vec<RankTotals>,
    /// Over all ranks.
    actions: Vec<KindTotals>,
}

#[derive(Serialize)]
struct RankTotals {
    rank: u64,
    nanoseconds: u64,
    /// Includes the messages of collectives.
    messages_sent: u64,
    bytes_sent: u64,
    actions: Vec<KindTotals>,
}

#[derive(Serialize)]
struct KindTotals {
    action: &'static str,
    count: u64,
    nanoseconds: u64,
    /// The bytes sent according to the trace, even if the payload was omitted.
    bytes: u64,
}

impl Totals {
    pub(super) fn record_action(&mut self, kind: usize, time: Duration, bytes: usize) {
        let [count, nanoseconds, total_bytes] = &mut self.kinds[kind];
        *count += 1;
        *nanoseconds += time.as_nanos() as u64;
        *total_bytes = total_bytes.saturating_add(bytes as u64);
    }
}

impl Summary {
    pub(super) fn from_totals(all_totals: &[Totals]) -> Self {
        let rank = |totals: &Totals| RankTotals {
            rank: totals.rank,
            nanoseconds: totals.nanoseconds,
            messages_sent: totals.sent[0],
            bytes_sent: totals.sent[1],
            actions: sum_by_kind(std::slice::from_ref(totals)),
        };
        Self { ranks: all_totals.iter().map(rank).collect(), actions: sum_by_kind(all_totals) }
    }
}

fn sum_by_kind(all_totals: &[Totals]) -> Vec<KindTotals> {
    let sum_kind = |(kind, &action)| {
        let sum = |field: usize| {
            all_totals
                .iter()
                .fold(0u64, |sum, totals| sum.saturating_add(totals.kinds[kind as usize][field]))
        };
        KindTotals { action, count: sum(0), nanoseconds: sum(1), bytes: sum(2) }
    };
    (0u8..).zip(&KINDS).map(sum_kind).filter(|totals| totals.count > 0).collect()
}

impl fmt::Display for Summary {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = |nanoseconds: u64| format_duration(nanoseconds as f64);
        writeln!(
            formatter,
            "rank        time   computing  communicating  messages sent      bytes sent"
        )?;
        for RankTotals { rank, nanoseconds, messages_sent, bytes_sent, actions } in &self.ranks {
            let format_time_spent = |is_local: bool| {
                let selected = actions
                    .iter()
                    .filter(|totals| matches!(totals.action, "compute" | "sleep") == is_local);
                time(selected.map(|totals| totals.nanoseconds).sum())
            };
            let (total, local, remote) =
                (time(*nanoseconds), format_time_spent(true), format_time_spent(false));
            writeln!(
                formatter,
                "{rank:<6}{total:>10}{local:>12}{remote:>15}{messages_sent:>15}{bytes_sent:>16}"
            )?;
        }
        writeln!(formatter, "\naction             count        time        each           bytes")?;
        self.actions.iter().try_for_each(|&KindTotals { action, count, nanoseconds, bytes }| {
            let (total, each) = (time(nanoseconds), time(nanoseconds / count));
            writeln!(formatter, "{action:<14}{count:>10}{total:>12}{each:>12}{bytes:>16}")
        })
    }
}
