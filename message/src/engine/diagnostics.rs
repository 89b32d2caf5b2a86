//! The traffic counters, and the report of pending operations, unexpected messages and backlogs.

use std::time::Duration;

use farside_core::Rank;

use crate::context_id::{self, TrafficClass};
use crate::engine::Engine;
use crate::engine::counters::Counters;
use crate::engine::operation::{OpState, RecvTarget};
use crate::engine::report::PendingReport;
use crate::engine::service::State;
use crate::group::Group;
use crate::protocol::transfer::TransferPhase;

impl State {
    pub(crate) fn list_pending(&mut self) -> Vec<String> {
        let mut report = PendingReport::default();
        self.engine.list_pending(&mut report);
        self.handler.list_pending(&mut report);
        report.into_lines()
    }
}

impl Engine {
    /// The traffic counters of `peer`.
    #[inline]
    pub fn counters(&mut self, peer: Rank) -> &mut Counters {
        &mut self.peers[peer.index()].counters
    }

    /// Reads the counters of `peer` without creating a peer table entry.
    pub(crate) fn read_counters(&self, peer: Rank) -> Counters {
        self.peers[peer.index()].counters
    }

    pub(crate) fn record_wait_time(&mut self, waited: Duration) {
        self.counters(self.peers.last_active()).waited += waited;
    }

    /// Returns the rank, transport name and counters of each peer that had any traffic.
    pub(crate) fn collect_traffic(&self) -> Vec<(usize, &'static str, Counters)> {
        let read_entry = |peer: Rank| {
            let counters = self.read_counters(peer);
            let operation_count =
                counters.messages_sent + counters.messages_received + counters.accesses;
            (operation_count + counters.bytes_copied > 0)
                .then(|| (peer.index(), self.capabilities(peer).name, counters))
        };
        Rank::iter_all(self.rank_context.size).filter_map(read_entry).collect()
    }

    pub(crate) fn list_failed_job_ranks(&self) -> Vec<usize> {
        self.list_failed_ranks(&Group::for_job(self.rank_context.rank, self.rank_context.size))
    }

    fn list_pending(&mut self, report: &mut PendingReport) {
        for id in self.operations.list_pending_ids(|_| true) {
            let pattern = self.get_posted_pattern(id);
            let label = pattern.map(|pattern| format_label(pattern.context(), pattern.tag()));
            let (operation, label) = (&self.operations[id], label.unwrap_or_default());
            let peer = operation.peer().map_or("any rank".into(), |peer| peer.to_string());
            let mut add_receive = |len: usize| {
                report.add(
                    "posted receive",
                    format_args!("of up to {len} bytes from {peer}, {label}"),
                )
            };
            match operation.state() {
                OpState::PostedRecv(buffer) => add_receive(buffer.len()),
                OpState::PostedGeneralRecv(RecvTarget::Buffer(segments)) => {
                    add_receive(segments.len())
                }
                OpState::PostedGeneralRecv(RecvTarget::MatchedProbe { .. }) => {
                    report.add("posted receive", format_args!("of any length from {peer}, {label}"))
                }
                OpState::PostedProbe => {
                    report.add("posted probe", format_args!("for a message from {peer}, {label}"))
                }
                OpState::FailureWait => report.add("wait", format_args!("for a rank to fail")),
                OpState::Transfer(transfer) => {
                    let (len, remaining) = (transfer.len(), transfer.remaining_len());
                    if let TransferPhase::RtsSent { context } = transfer.phase() {
                        let label = format_label(context.into(), Some(operation.result().tag()));
                        report.add(
                            "unmatched send",
                            format_args!("of {len} bytes to {peer}, {label}"),
                        );
                    } else {
                        report.add(
                            "transfer",
                            format_args!("with {peer}: {remaining} of {len} bytes remain"),
                        );
                    }
                }
                _ => {}
            }
        }
        for (envelope, message) in self.matching.iter_unexpected() {
            let (len, label) =
                (message.body.len(), format_label(envelope.context, Some(envelope.tag())));
            report.add(
                "unexpected message",
                format_args!("of {len} bytes from {}, {label}", message.peer),
            );
        }
        for rank in self.peers.list_active_ranks() {
            let peer = &self.peers[rank.index()];
            if peer.send_queue.has_frames() {
                let status = if peer.connection.was_connected() {
                    "is full"
                } else {
                    "is not yet established"
                };
                report.add(
                    "backlog",
                    format_args!(
                        "of {} frames for {rank}: the {} connection {status}",
                        peer.send_queue.frame_count(),
                        peer.capabilities.name
                    ),
                );
            }
            if let Some(error) = peer.connection.get_error() {
                report.add("disconnected peer:", format_args!("{error}"));
            }
        }
    }
}

fn format_label(context: u64, tag: Option<u32>) -> String {
    let class = context_id::get_class(context);
    let description = match tag {
        None => "any tag".into(),
        _ if class == TrafficClass::Recovery => "in a shrink".into(),
        _ if context_id::is_rma_context(context) => "for a window".into(),
        Some(tag) if class == TrafficClass::PointToPoint => format!("tag {tag}"),
        _ => "in a collective".into(),
    };
    match context_id::get_communicator_id(context) {
        0 => description,
        id => format!("{description}, communicator {id}"),
    }
}
