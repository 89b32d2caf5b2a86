//! Start-up: the exchange of addresses, and the choice of routes.

mod address_exchange;
pub(crate) mod probe;
mod rank_info;
mod routing;
mod selection;
mod trace_files;

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Instant;

use farside_core::{Context, CpuSet, Rank, log, read_cgroup_id, reserve_descriptors};
use farside_message::Runtime;
use farside_rma::RmaService;
use farside_transport::{RankContext, Secret};
use rank_info::RankInfo;
use routing::{Job, Routes};
use selection::Selection;
pub use trace_files::TRACE_LIST;

use crate::builder::TransportFactory;

use crate::settings::Settings;
use crate::supervisor::{ExitPolicy, Supervisor};
use crate::{Bootstrap, Error, ErrorKind, Result, Role, World};

/// File descriptors to reserve at start-up. The transports reserve more as they need them, but a
/// libfabric provider opens its sockets without doing so.
const BASE_DESCRIPTOR_COUNT: usize = 64;
const DESCRIPTORS_PER_PEER: usize = 3;

pub(crate) fn join_job(
    settings: &Settings,
    custom_transports: &[Arc<TransportFactory>],
    exit_policy: ExitPolicy,
    mut bootstrap: Box<dyn Bootstrap>,
) -> Result<World> {
    let (rank, size, start) = (bootstrap.rank(), bootstrap.size(), Instant::now());
    if rank >= size {
        return Err(Error::new(
            ErrorKind::InvalidInput,
            format_args!(
                "the bootstrap reports rank {rank}, which is out of range for a job of {size} ranks"
            ),
        ));
    }
    reserve_descriptors(BASE_DESCRIPTOR_COUNT + DESCRIPTORS_PER_PEER * size);
    let is_suspended = settings.is_suspended(rank, size)?;
    let timeout = settings.timeout().into_iter().chain(bootstrap.time_left()).min();
    let deadline = timeout.and_then(|timeout| start.checked_add(timeout));
    let trace = settings
        .trace
        .as_ref()
        .map(|directory| trace_files::create_trace_file(&directory.0, rank, size))
        .transpose()?;
    let secret = bootstrap.secret();
    let allows_further_exchanges = bootstrap.allows_further_exchanges();
    let allows_probe = settings.allows_probe() && allows_further_exchanges;
    let mut exchange = |line: &str| {
        let time_left = deadline
            .map(|deadline| deadline.saturating_duration_since(Instant::now()))
            .filter(|&time_left| time_left < settings.init_timeout());
        rank_info::allgather_lines(
            &mut *bootstrap,
            line,
            time_left.unwrap_or(settings.init_timeout()),
        )
        .map_err(|error| match (error.kind(), time_left) {
            (ErrorKind::TimedOut, Some(_)) => {
                Error::new(error.kind(), "the job ran out of time before all ranks had joined")
            }
            _ => error,
        })
    };

    let context = RankContext::new(Rank(rank as u32), size, settings.create_rank_config()?)?;
    let mut selection = Selection::new(&context, settings, custom_transports, allows_probe)?;
    let local_info = RankInfo {
        unexpected_mib: settings.unexpected_mib(),
        role: settings.role,
        is_traced: trace.is_some(),
        secret: &if rank == 0 { Secret::generate()?.to_hex() } else { String::new() },
        node_id: &context.node_id,
        host_addresses: &context.host_table.format_addresses(),
        cpus: &rank_info::format_cpu_mask(
            &CpuSet::read_affinity().context("read this thread's CPU affinity")?,
        ),
        cgroup_id: read_cgroup_id(),
        transports: &selection.format_address_list(),
    };
    let lines = exchange(&local_info.to_string())?;
    let infos = RankInfo::parse_all(&lines)?;
    context.set_lower_rank_cpus(local_info.list_neighbor_cpus(&infos[..rank]));
    context.host_table.import_addresses(infos.iter().map(|info| info.host_addresses));
    let generated_secret: Secret = infos[0].secret.parse()?;
    let secret = secret.map_or(generated_secret.clone(), |launcher_secret| {
        launcher_secret.combine_with(&generated_secret)
    });
    let job_id = secret.combine_with(&Secret::from_passphrase("job id")).to_hex();
    context.job_id.get_or_init(|| job_id[..32].to_owned());
    let job = Job {
        rank: context.rank,
        settings,
        secret,
        deadline,
        allows_further_exchanges,
        hosts: &infos.iter().map(RankInfo::get_host_id).collect::<Vec<_>>(),
        first_address_lists: &infos.iter().map(|info| info.transports).collect::<Vec<_>>(),
    };
    let Routes { router, connected_peers, record: selection_record, uses_only_tcp } =
        job.establish_routes(selection, exchange)?;
    if is_suspended {
        wait_for_debugger(context.rank)?;
    }
    let unexpected_mib =
        infos.iter().fold(u32::MAX, |minimum, info| info.unexpected_mib.min(minimum));
    let (service, placement) = (Box::<RmaService>::default(), local_info.compute_placement(&infos));
    let mut runtime = Runtime::start(
        Arc::clone(&context),
        router,
        &connected_peers,
        service,
        &placement,
        (unexpected_mib as usize) << 20,
    )?;
    if !settings.uses_fast_paths() {
        runtime.disable_fast_paths();
    }
    let mut roles: Vec<_> = infos.iter().map(|info| info.role).collect();
    runtime.set_roles(&roles);
    runtime.set_job_traced(infos.iter().any(|info| info.is_traced));
    runtime.set_nodes(infos.iter().map(RankInfo::get_node_key), uses_only_tcp);
    roles.truncate(roles.iter().rposition(|&role| role != Role::Live).map_or(0, |last| last + 1));
    trace.into_iter().for_each(|file| runtime.start_trace(file));
    log!(
        context,
        INFO,
        "joined a job of {size} ranks, {} of them on this node, in {:.1?}",
        placement.rank_count,
        start.elapsed()
    );
    let supervisor = Supervisor::new(
        runtime.create_monitor(),
        bootstrap,
        deadline,
        exit_policy,
        settings.prints_statistics(),
    )?;
    Ok(World::new(runtime, supervisor, selection_record, roles.into()))
}

/// Called after the address exchange, so that the other ranks wait without a timeout.
fn wait_for_debugger(rank: Rank) -> Result<()> {
    let (pid, system) = (std::process::id(), rustix::system::uname());
    let hostname = system.nodename().to_string_lossy();
    let line = format!(
        "farside: {rank} is suspended as pid {pid} on {hostname}; attach with `gdb -p {pid}`, or resume it with `kill -CONT {pid}`\n"
    );
    farside_launch::wait_for_debugger(|| drop(io::stderr().write_all(line.as_bytes())))
}
