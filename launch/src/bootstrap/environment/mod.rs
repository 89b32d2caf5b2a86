//! Detects the launcher that started this process, from the environment variables.

mod process;
mod slurm;
mod torchrun;
mod yama;

use std::env;
use std::str::FromStr;

use farside_core::{Error, ErrorKind, Result, reserve_descriptors};
use slurm::PtySession;
pub(crate) use slurm::is_slurm_pmix;

use crate::bootstrap::pmi::is_inherited;
use crate::bootstrap::pmix::PmixClient;
use crate::stdio::enable_line_buffering;
use crate::{Bootstrap, Meeting, PmiClient, ThreadBootstrap};

/// The environment variables of the TCP bootstrap.
pub const TCP_BOOTSTRAP_VARIABLES: [&str; 4] = [ADDRESS, "FARSIDE_RANK", "FARSIDE_SIZE", SECRET];
const ADDRESS: &str = "FARSIDE_ADDRESS";
const SECRET: &str = "FARSIDE_SECRET";
/// Variables that take precedence over PMI, and so must not reach the ranks of an inner job.
pub(crate) const OVERRIDING_VARIABLES: [&str; 1] = [ADDRESS];

const TCP_BOOTSTRAP_HINT: &str =
    "set FARSIDE_ADDRESS, FARSIDE_RANK, FARSIDE_SIZE and FARSIDE_SECRET";
const PMI_HINT: &str = "have the launcher serve PMI-1 on PMI_FD, or PMIx";
/// Variables that can show one process of several, each with the hint for that error.
const LAUNCHER_VARIABLES: [(&str, &str); 9] = [
    (slurm::TASK_COUNT, "use `srun --mpi=pmix` or `srun --mpi=pmi2`"),
    (
        "OMPI_COMM_WORLD_SIZE",
        "use the `mpirun` of Open MPI 3 or later, and keep its PMIX_ variables",
    ),
    ("PALS_RANKID", "set PALS_PMI=pmix for the `mpiexec` of PALS, or use `aprun --pmi=pmix`"),
    ("PMI_SIZE", PMI_HINT),
    ("PMI_ID", PMI_HINT),
    ("MV2_COMM_WORLD_SIZE", PMI_HINT),
    ("FLUX_JOB_SIZE", PMI_HINT),
    ("FARSIDE_SIZE", TCP_BOOTSTRAP_HINT),
    ("WORLD_SIZE", TCP_BOOTSTRAP_HINT),
];

/// Enough for libpmix to load and connect.
const BOOTSTRAP_DESCRIPTOR_COUNT: usize = 32;

enum Launcher {
    Tcp,
    Torchrun,
    Pmi,
    Pmix,
    Unsupported(UnsupportedLauncher),
}

/// A launcher that has started several processes, and offers neither PMI-1 nor PMIx.
#[derive(Clone, Copy)]
struct UnsupportedLauncher {
    variable: &'static str,
    min_process_count: u64,
    hint: &'static str,
}

/// Launchers nest and pass each other's variables on, so this looks for the innermost one.
fn detect_launcher() -> Option<Launcher> {
    if is_set(ADDRESS) {
        return Some(Launcher::Tcp);
    }
    let session = PtySession::find();
    let session = session.as_ref();
    // `torchrun`, `mpirun` and `srun` pass on an outer launcher's `PMI_FD`, but not its socket.
    let live_descriptor =
        parse_variable("PMI_FD").ok().filter(|&descriptor| is_inherited(descriptor));
    let has_pmi =
        is_set("PMI_FD") && !session.is_some_and(|session| session.owns_pmi(live_descriptor));
    if has_pmi && live_descriptor.is_some() {
        return Some(Launcher::Pmi);
    }
    if is_set("PMIX_RANK")
        && !session.is_some_and(PtySession::owns_pmix)
        && !torchrun::is_nested_in(&["PMIX_NAMESPACE", "PMIX_RANK"])
    {
        return Some(Launcher::Pmix);
    }
    if has_pmi && !is_set(torchrun::RUN_ID) {
        // Connecting then fails, with an error that explains why.
        return Some(Launcher::Pmi);
    }
    let unsupported = find_unsupported_launcher(session);
    if (is_set(torchrun::RUN_ID) || is_set("MASTER_ADDR") && is_set("WORLD_SIZE"))
        && !unsupported.is_some_and(|launcher| {
            torchrun::is_inherited(launcher.variable, launcher.min_process_count)
        })
    {
        return Some(Launcher::Torchrun);
    }
    unsupported.map(Launcher::Unsupported)
}

fn find_unsupported_launcher(session: Option<&PtySession>) -> Option<UnsupportedLauncher> {
    LAUNCHER_VARIABLES.into_iter().find_map(|(variable, hint)| {
        let value = parse_variable::<u32>(variable).ok().map(u64::from)?;
        let min_process_count = match variable {
            "PMI_ID" => (value + 1).max(2),
            // PALS itself sets no job size. Without one, other nodes may have ranks.
            "PALS_RANKID" => {
                let size = parse_variable("PMI_SIZE")
                    .or_else(|_| parse_variable(slurm::TASK_COUNT))
                    .unwrap_or(2);
                (value + 1).max(size).max(parse_variable("PALS_LOCAL_SIZE").unwrap_or(1))
            }
            _ => value,
        };
        (min_process_count > 1 && !session.is_some_and(|session| session.owns_variable(variable)))
            .then_some(UnsupportedLauncher { variable, min_process_count, hint })
    })
}

/// Whether this process is a rank that some launcher has started.
pub fn is_launched() -> bool {
    detect_launcher().is_some()
}

/// Whether the user asked a launcher other than `farside run` to let the other ranks outlive a
/// failed one. `srun` does not pass its `--kill-on-bad-exit` option on, so only variables count.
pub(crate) fn is_keep_going() -> bool {
    match read_variable("FARSIDE_KEEP_GOING") {
        Some(value) => ["1", "true", "yes", "on"].contains(&value.to_ascii_lowercase().as_str()),
        None => read_variable("SLURM_KILL_BAD_EXIT").is_some_and(|value| value == "0"),
    }
}

/// Connects to the launcher that started this process. Without one, the job has a single rank.
pub fn create_bootstrap() -> Result<Box<dyn Bootstrap>> {
    reserve_descriptors(BOOTSTRAP_DESCRIPTOR_COUNT);
    match detect_launcher() {
        None => Ok(create_singleton()),
        Some(Launcher::Tcp) => {
            let names = match is_set(TCP_BOOTSTRAP_VARIABLES[1]) || !is_set("RANK") {
                true => (TCP_BOOTSTRAP_VARIABLES[1], TCP_BOOTSTRAP_VARIABLES[2]),
                false => ("RANK", "WORLD_SIZE"),
            };
            let [address, secret] =
                [ADDRESS, SECRET].map(|name| read_variable(name).unwrap_or_default());
            create_tcp_bootstrap(read_rank_and_size(names.0, names.1)?, |rank, size| {
                Meeting::new(&address, rank, size, &secret)
            })
        }
        Some(Launcher::Torchrun) => {
            // Without a run id, the variables may have been set in a shell, which is no launcher.
            if is_set(torchrun::RUN_ID) {
                yama::allow_launcher_tree(&[torchrun::RUN_ID, "RANK"]);
            }
            let rank_and_size = read_rank_and_size("RANK", "WORLD_SIZE")?;
            create_tcp_bootstrap(rank_and_size, torchrun::create_torchrun_bootstrap)
        }
        Some(Launcher::Pmi) => {
            enable_line_buffering();
            yama::allow_launcher_tree(&["PMI_FD", "PMI_RANK", "PMI_SIZE"]);
            Ok(Box::new(PmiClient::from_inherited(
                parse_variable("PMI_FD")?,
                read_rank_and_size("PMI_RANK", "PMI_SIZE")?,
            )?))
        }
        Some(Launcher::Pmix) => {
            enable_line_buffering();
            yama::allow_launcher_tree(&["PMIX_NAMESPACE", "PMIX_RANK"]);
            Ok(Box::new(PmixClient::connect()?))
        }
        Some(Launcher::Unsupported(UnsupportedLauncher { variable, hint, .. })) => Err(Error::new(
            ErrorKind::Unavailable,
            format_args!(
                "{variable} shows that this process is one of several, but their launcher provides neither PMI-1 nor PMIx: {hint}"
            ),
        )),
    }
}

fn create_singleton() -> Box<dyn Bootstrap> {
    Box::new(ThreadBootstrap::create_job(1).remove(0))
}

fn create_tcp_bootstrap(
    (rank, size): (usize, usize),
    create_bootstrap_for: impl FnOnce(usize, usize) -> Result<Meeting>,
) -> Result<Box<dyn Bootstrap>> {
    if size == 1 {
        return Ok(create_singleton());
    }
    Ok(Box::new(create_bootstrap_for(rank, size)?))
}

fn read_rank_and_size(rank_name: &str, size_name: &str) -> Result<(usize, usize)> {
    let (rank, size) = (parse_variable::<u32>(rank_name)?, parse_variable::<u32>(size_name)?);
    if rank >= size {
        let message = format_args!("{rank_name} is {rank}, but {size_name} is only {size}");
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    Ok((rank as usize, size as usize))
}

fn is_set(name: &str) -> bool {
    read_variable(name).is_some()
}

/// An empty variable counts as unset.
fn read_variable(name: &str) -> Option<String> {
    env::var_os(name)
        .map(|value| value.to_string_lossy().trim().to_owned())
        .filter(|value| !value.is_empty())
}

fn parse_variable<T: FromStr>(name: &str) -> Result<T> {
    let value = read_variable(name).unwrap_or_default();
    value.parse().map_err(|_| {
        Error::new(
            ErrorKind::InvalidInput,
            format_args!("{name} should be a number, but is {value:?}"),
        )
    })
}
