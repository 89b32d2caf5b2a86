//! From the first exchange to a router whose paths have been probed.
//!
//! A round exchanges the addresses of the open transports, creates the router, and probes it. If
//! every probe completes, the engine takes over its connections. Otherwise all ranks discard the
//! router, and start another round without the failed paths. That is slow, but no half-open
//! connection survives it. A transport is probed only until it has failed once, or twice if the
//! results are inconsistent, since one passing fault would then affect the whole job.

use std::borrow::Cow;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use farside_core::Rank;
use farside_transport::{Router, Secret};

use super::address_exchange::allgather_address_lists;
use super::probe::partition::Partition;
use super::probe::partners::list_partners;
use super::probe::report::{Outcome, format_report, parse_entries};
use super::selection::{self, Selection};
use crate::diagnostics::route::SelectionRecord;
use crate::settings::Settings;
use crate::{Builtin, Error, ErrorKind, Result};

/// How long a discarded router waits for its working connections to close.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(1);

/// What a rank knows after the first exchange. The slices are indexed by rank.
pub(super) struct Job<'a> {
    pub(super) rank: Rank,
    pub(super) settings: &'a Settings,
    pub(super) secret: Secret,
    pub(super) deadline: Option<Instant>,
    pub(super) allows_further_exchanges: bool,
    pub(super) hosts: &'a [&'a str],
    pub(super) first_address_lists: &'a [&'a str],
}

pub(super) struct Routes {
    pub(super) router: Router,
    /// The peers whose `Connected` event the probe has consumed.
    pub(super) connected_peers: Vec<Rank>,
    pub(super) record: SelectionRecord,
    pub(super) uses_only_tcp: bool,
}

impl Job<'_> {
    /// `exchange` is an allgather of one line.
    pub(super) fn establish_routes(
        &self,
        mut selection: Selection,
        mut exchange: impl FnMut(&str) -> Result<Vec<String>>,
    ) -> Result<Routes> {
        let (mut partitions, mut retried_transports) = (Vec::new(), Vec::new());
        let mut is_first_round = true;
        loop {
            let lines = selection
                .open_deferred_transports(self.first_address_lists)?
                .then(|| self.exchange_addresses(&selection.format_address_list(), &mut exchange))
                .transpose()?;
            let address_lists = lines.as_ref().map_or_else(
                || self.first_address_lists.to_vec(),
                |lines| lines.iter().map(String::as_str).collect(),
            );
            if std::mem::take(&mut is_first_round) {
                selection.list_warnings(&address_lists).iter().for_each(print_warning);
            }
            let (transports, record) =
                selection.finish_round(self.first_address_lists, &address_lists, partitions);
            let usable_lists = self.remove_failed_paths(&address_lists, &record.partitions);
            let usable_lists: Vec<_> = usable_lists.iter().map(|list| &**list).collect();
            let keepalive_timeout = self.settings.keepalive_timeout();
            let router =
                Router::new(self.rank, transports, &usable_lists, &self.secret, keepalive_timeout)
                    .map_err(|error| record.append_failures(error))?;
            let uses_only_tcp = selection::uses_only_tcp(&address_lists);
            let participants = selection::list_probe_participants(&address_lists);
            if participants.len() < 2 {
                return Ok(Routes { router, connected_peers: Vec::new(), record, uses_only_tcp });
            }

            let (router, connected_peers, report) = self.probe(router, &participants, &selection);
            let reports = exchange(&report)?;
            let mut failed_transports = Vec::new();
            for entry in parse_entries(&reports).filter(|entry| entry.outcome != Outcome::Complete)
            {
                if !failed_transports.contains(&entry.transport) {
                    failed_transports.push(entry.transport);
                }
            }
            if failed_transports.is_empty() {
                return Ok(Routes { router, connected_peers, record, uses_only_tcp });
            }
            router.discard(DISCARD_TIMEOUT);
            partitions = record.partitions;
            for transport in failed_transports {
                let partition = Partition::compute(transport, &reports, self.hosts);
                if partition.as_ref().is_some_and(|partition| partition.is_inconsistent)
                    && !retried_transports.contains(&transport)
                {
                    retried_transports.push(transport);
                    continue;
                }
                partition.iter().try_for_each(|partition| self.report_partition(partition))?;
                let rank = self.rank.index();
                let is_isolated =
                    partition.as_ref().is_some_and(|partition| !partition.connects(rank, rank));
                selection.record_probe(transport, is_isolated);
                partitions.extend(partition);
            }
            selection.start_round()?;
        }
    }

    fn exchange_addresses(
        &self,
        address_list: &str,
        exchange: impl FnMut(&str) -> Result<Vec<String>>,
    ) -> Result<Vec<String>> {
        let rank = self.rank.index();
        let is_first_on_host = !self.hosts[..rank].contains(&self.hosts[rank]);
        let sends_template = is_first_on_host || !self.allows_further_exchanges;
        allgather_address_lists(
            address_list,
            rank,
            self.first_address_lists,
            sends_template,
            exchange,
        )
    }

    /// Probes this rank's partners. Returns the router, those peers, and the report.
    fn probe(
        &self,
        mut router: Router,
        participants: &[usize],
        selection: &Selection,
    ) -> (Router, Vec<Rank>, String) {
        let participants = participants.iter().map(|&rank| (rank, self.hosts[rank]));
        let get_probed_route = |peer: usize| {
            let peer = Rank(peer as u32);
            let transport = router.get_capabilities(peer).name.parse().ok()?;
            selection.is_unprobed(transport).then_some((peer, transport))
        };
        let partners = list_partners(self.rank.index(), participants);
        let (peers, transports): (Vec<_>, Vec<_>) =
            partners.into_iter().filter_map(get_probed_route).unzip();
        // The other ranks wait in the next exchange meanwhile. A peer may be late for the connection
        // because its own start-up is slow, but it is polling once it has connected.
        let init_timeout = self.settings.init_timeout();
        let timeouts = [init_timeout / 2, self.settings.keepalive_timeout().min(init_timeout / 4)];
        let (router, results) = router.probe(&peers, timeouts, self.deadline);
        let results = peers.iter().zip(transports).zip(results);
        let results: Vec<_> =
            results.map(|((&peer, transport), result)| (peer, transport, result)).collect();
        (router, peers, format_report(self.rank, &results))
    }

    /// Fails if there is no other transport. Otherwise rank 0 prints a warning.
    fn report_partition(&self, partition: &Partition) -> Result<()> {
        let is_fallback = |transport: Builtin| {
            ![Builtin::Shm, partition.transport].contains(&transport)
                && self.settings.allows(transport)
        };
        if self.settings.allows(partition.transport) && !Builtin::ALL.into_iter().any(is_fallback) {
            let message = format_args!("{partition}. FARSIDE_TRANSPORT allows no other network.");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        if self.rank == Rank(0) {
            print_warning(format_args!("{partition}. Falling back to a slower transport."));
        }
        Ok(())
    }

    /// Removes each transport from the lists of the peers that it does not connect to this rank.
    fn remove_failed_paths<'a>(
        &self,
        address_lists: &[&'a str],
        partitions: &[Partition],
    ) -> Vec<Cow<'a, str>> {
        let filter_list = |(peer, &address_list): (usize, &&'a str)| {
            let failed =
                partitions.iter().filter(|partition| !partition.connects(self.rank.index(), peer));
            failed.fold(Cow::from(address_list), |address_list, partition| {
                selection::remove_transport(&address_list, partition.transport).into()
            })
        };
        address_lists.iter().enumerate().map(filter_list).collect()
    }
}

fn print_warning(text: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("farside: {text}\n").as_bytes());
}
