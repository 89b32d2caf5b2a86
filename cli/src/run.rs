use std::ffi::OsString;
use std::io::Write;
use std::process::{Command, ExitCode};
use std::{env, io, iter};

use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use clap::{Args, Parser, ValueEnum};
use farside::{Builder, Builtin, Context, Error, Result, Timeout};
use farside_launch::{Binding, Job, JobStatus};

use crate::preload::list_preload_variables;

/// More processes than this on one node are assumed to be a typing error.
pub(crate) const MAX_RANKS: usize = 4096;

/// Runs programs as the ranks of one job: `-n 1 ./server : -n 4 ./client`.
///
/// Output appears as on a terminal, without mixing ranks' lines, and signals go to all ranks.
/// The first rank to fail terminates the job, and determines its exit status.
#[derive(Args)]
pub(crate) struct Run {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    programs: Program,
}

#[derive(Args, Default)]
struct Options {
    /// Let the other ranks continue after one has failed. The job still gets its exit status.
    #[arg(long)]
    keep_going: bool,
    /// Prefix each line of output with its rank.
    #[arg(long)]
    tag_output: bool,
    /// After this long, such as 30s or 5m, print each rank's pending operations, and terminate the
    /// job.
    #[arg(long, value_name = "TIME")]
    timeout: Option<Timeout>,
    /// What to bind each rank to [default: an equal share of the CPUs, if there are enough]
    #[arg(long, ignore_case = true)]
    bind_to: Option<BindTo>,
    /// Serve the ranks' large `malloc` allocations from memory that ranks on the node can map.
    #[arg(long)]
    shared_heap: bool,
    #[command(flatten)]
    transport: TransportChoice,
}

#[derive(Parser)]
#[command(name = "farside run ... :", no_binary_name = true, about = None, long_about = None)]
struct Program {
    /// The number of ranks.
    #[arg(short = 'n', long, value_name = "N", value_parser = create_rank_count_parser())]
    ranks: usize,
    /// The program, and its arguments. After a lone `:` come `-n` and another program.
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

#[derive(Args, Clone, Copy, Default)]
pub(crate) struct TransportChoice {
    /// Use only this transport, as FARSIDE_TRANSPORT does [default: the fastest for each peer]
    #[arg(
        long,
        ignore_case = true,
        value_parser = PossibleValuesParser::new(Builtin::ALL.map(Builtin::name)).try_map(|name| name.parse::<Builtin>())
    )]
    pub(crate) transport: Option<Builtin>,
}

#[derive(Clone, Copy, ValueEnum)]
enum BindTo {
    Core,
    L3,
    Numa,
    None,
}

pub(crate) fn create_rank_count_parser() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=MAX_RANKS as u64)
}

impl Run {
    pub(crate) fn execute(self) -> Result<ExitCode> {
        let Program { ranks, command } = self.programs;
        let mut parts = command.split(|word| word == ":");
        let first = Program { ranks, command: parts.next().unwrap_or_default().to_vec() };
        self.options.launch(
            &[first].into_iter().chain(parts.map(Program::parse_from)).collect::<Vec<_>>(),
            Job::run_with_stdio,
        )
    }
}

/// Runs the current command line as the ranks of a job, with `option` added after its subcommand.
pub(crate) fn launch_self(
    ranks: usize,
    transport: Option<Builtin>,
    option: Option<&str>,
    output: &mut dyn Write,
) -> Result<ExitCode> {
    let mut command: Vec<_> = env::args_os().collect();
    command[0] = env::current_exe().context("find the path of this executable")?.into();
    command.splice(2..2, option.map(OsString::from));
    let options = Options { transport: TransportChoice { transport }, ..Options::default() };
    options.launch(&[Program { ranks, command }], |job| job.run(output, &mut io::stderr()))
}

impl Options {
    fn launch(
        &self,
        programs: &[Program],
        run_job: impl FnOnce(Job) -> Result<JobStatus>,
    ) -> Result<ExitCode> {
        let (size, transport) =
            (programs.iter().map(|program| program.ranks).sum::<usize>(), self.transport.transport);
        if size > MAX_RANKS || programs[0].command.is_empty() {
            let message = format_args!(
                "a job needs a program before each `:`, and at most {MAX_RANKS} ranks"
            );
            return Err(Error::invalid_input(message));
        }
        if let Some(transport @ (Builtin::Verbs | Builtin::Fabric)) = transport {
            // One error here is clearer than one from each rank.
            Builder::new().check(transport)?;
        }
        let preload_variables = self.shared_heap.then(list_preload_variables).transpose()?;
        let build_command = |words: &[OsString]| {
            let mut command = Command::new(&words[0]);
            command
                .args(&words[1..])
                .envs(preload_variables.iter().flatten().cloned())
                .envs(transport.map(|transport| ("FARSIDE_TRANSPORT", transport.name())));
            command
        };
        let binding = match self.bind_to {
            None => Binding::Even,
            Some(BindTo::Core) => Binding::Core,
            Some(BindTo::L3) => Binding::L3,
            Some(BindTo::Numa) => Binding::Numa,
            Some(BindTo::None) => Binding::None,
        };
        let job = Job::new(
            programs
                .iter()
                .flat_map(|program| (0..program.ranks).map(|_| build_command(&program.command))),
        );
        let app_numbers = (0..).zip(programs);
        let job = job.app_numbers(
            app_numbers.flat_map(|(number, program)| iter::repeat_n(number, program.ranks)),
        );
        let job = job.keep_going(self.keep_going).tag_output(self.tag_output).bind_to(binding);
        let job = self.timeout.into_iter().fold(job, |job, Timeout(limit)| job.time_limit(limit));
        let status = run_job(job)?;
        if status != JobStatus::Success {
            eprintln!("farside: {status}");
        }
        Ok(status.exit_code().into())
    }
}
