//! A rank's traffic counters, summed by transport and formatted as a table.

use crate::Counters;

/// A peer's rank, the name of its transport, and its counters.
type PeerTraffic = (usize, &'static str, Counters);

const HEADINGS: [&str; 13] = [
    "peer",
    "route",
    "sent",
    "bytes",
    "eager",
    "rendezvous",
    "received",
    "bytes",
    "unexpected",
    "accesses",
    "bytes",
    "copied",
    "waited",
];

pub(crate) fn sum_by_transport(traffic: &[PeerTraffic]) -> Vec<(&'static str, Counters)> {
    let mut totals = Vec::<(&str, Counters)>::new();
    for &(_, route, counters) in traffic {
        match totals.iter_mut().find(|total| total.0 == route) {
            Some(total) => total.1 += counters,
            None => totals.push((route, counters)),
        }
    }
    totals
}

pub(crate) fn format_table(traffic: &[PeerTraffic]) -> Vec<String> {
    let peers =
        traffic.iter().map(|(peer, route, counters)| format_row(peer.to_string(), route, counters));
    let totals = sum_by_transport(traffic)
        .into_iter()
        .map(|(route, counters)| format_row("all".into(), route, &counters));
    let rows: Vec<_> =
        [HEADINGS.map(String::from).to_vec()].into_iter().chain(peers).chain(totals).collect();
    let widths: Vec<_> = (0..HEADINGS.len())
        .map(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0))
        .collect();
    let format_line = |row: &Vec<String>| {
        row.iter()
            .zip(&widths)
            .map(|(cell, &width)| format!("{cell:>width$}"))
            .collect::<Vec<_>>()
            .join("  ")
    };
    rows.iter().map(format_line).collect()
}

fn format_row(peer: String, route: &str, counters: &Counters) -> Vec<String> {
    let counts = [
        counters.messages_sent,
        counters.bytes_sent,
        counters.eager_sent(),
        counters.rendezvous_sent,
        counters.messages_received,
        counters.bytes_received,
        counters.unexpected,
        counters.accesses,
        counters.bytes_accessed,
        counters.bytes_copied,
    ];
    let waited = format!("{:.6}s", counters.waited.as_secs_f64());
    [peer, route.into()]
        .into_iter()
        .chain(counts.map(|count| count.to_string()))
        .chain([waited])
        .collect()
}
