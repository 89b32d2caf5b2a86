//! `farside bench`.

mod output;
mod progress;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use clap::{Args, Subcommand};
use farside::{Builder, Builtin, Error, Result};
use farside_bench::{Comparison, Memory, Results, Sweep, Test};
use farside_launch::is_launched;
use output::Output;
use progress::{Event, Progress};

use crate::print;
use crate::run::{create_rank_count_parser, launch_self};

const ALL: &str = "all";
const PLAIN_BYTES: usize = 8;

/// Measures latency and bandwidth over a range of sizes.
///
/// It starts its own ranks, or runs as the program of a launcher to measure between nodes. Ranks 0
/// and 1 do the work.
#[derive(Args)]
#[command(after_help = format_test_list(), args_conflicts_with_subcommands = true)]
pub(crate) struct Bench {
    #[command(subcommand)]
    results_command: Option<ResultsCommand>,
    /// What to measure [default: the standard tests]
    #[arg(value_name = "TEST", value_delimiter = ',')]
    tests: Vec<Test>,
    /// Sizes, and ranges that double: 8,100,4K..1M [default: 1..64M]
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = parse_sizes)]
    bytes: Vec<Vec<usize>>,
    /// Measure only on this kind of memory.
    #[arg(long, ignore_case = true, value_parser = PossibleValuesParser::new(["library", "heap"]).map(parse_memory))]
    memory: Option<Memory>,
    /// Use only this transport, or each usable one in turn [default: the fastest]
    #[arg(long, ignore_case = true, value_parser = PossibleValuesParser::new(Builtin::ALL.map(Builtin::name).into_iter().chain([ALL])))]
    transport: Option<String>,
    /// The number of processes to start.
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = create_rank_count_parser())]
    ranks: usize,
    /// How often to measure everything. `compare` treats the spread of the passes as noise.
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = RangedU64ValueParser::<usize>::new().range(1..=100))]
    passes: usize,
    #[command(flatten)]
    output: Output,
    /// Time one test at one size [default: 8] as the C baseline does, and print only the
    /// nanoseconds.
    #[arg(long, requires = "tests", conflicts_with_all = ["Output", "passes"])]
    plain: bool,
    /// Marks the ranks that this command has started: rank 0 prints progress events for it to read.
    #[arg(long, hide = true)]
    events_over: Option<String>,
}

#[derive(Subcommand)]
enum ResultsCommand {
    /// Shows what has changed beyond noise. The exit status is 1 if anything has become slower.
    Compare {
        before: PathBuf,
        after: PathBuf,
        /// By how many percent every pass must differ from every pass of the other run.
        #[arg(long, value_name = "PERCENT", default_value_t = 10)]
        margin: u16,
    },
    /// Prints or plots stored results.
    Show {
        results: PathBuf,
        #[command(flatten)]
        output: Output,
    },
}

// If this is inlined into the option definitions, the optimizer takes minutes.
#[inline(never)]
fn format_test_list() -> String {
    let join_names = |tests: &mut dyn Iterator<Item = Test>| {
        tests.map(|test| test.name()).collect::<Vec<_>>().join(", ")
    };
    format!(
        "Standard tests: {}.\nWorkloads, shown as time per operation: {}.\nWith _heap after its name, a test runs on heap memory only.",
        join_names(&mut Test::list_defaults()),
        join_names(&mut Test::list_workloads())
    )
}

fn parse_memory(name: String) -> Memory {
    if name.eq_ignore_ascii_case("heap") { Memory::Heap } else { Memory::Library }
}

fn parse_sizes(text: &str) -> Result<Vec<usize>, String> {
    let parse_one = |text: &str| {
        parse_size::Config::new()
            .with_binary()
            .parse_size(text.trim())
            .map_err(|error| error.to_string())
    };
    let (first, last) = text.split_once("..").unwrap_or((text, text));
    let (first, last) = (parse_one(first)? as usize, parse_one(last)? as usize);
    if first == 0 || first > last {
        return Err("a size must be at least 1, and a range must be ascending".into());
    }
    Ok(std::iter::successors(Some(first), |size| size.checked_mul(2))
        .take_while(|&size| size <= last)
        .collect())
}

impl Bench {
    pub(crate) fn execute(self) -> Result<ExitCode> {
        match &self.results_command {
            Some(ResultsCommand::Compare { before, after, margin }) => {
                let (before, after) = (Results::load(before)?, Results::load(after)?);
                let comparison = Comparison::new(&before, &after, f64::from(*margin) / 100.0)?;
                print(&comparison)?;
                return Ok(u8::from(comparison.count_regressions() > 0).into());
            }
            Some(ResultsCommand::Show { results, output }) => {
                let loaded = Results::load(results)?;
                output.check_paths().and_then(|()| output.check_input_not_overwritten(results))?;
                output.write(&loaded)?
            }
            None if is_launched() => self.run_rank()?,
            None => return self.launch(),
        }
        Ok(ExitCode::SUCCESS)
    }

    fn build_sweep(&self) -> Result<Sweep> {
        let tests = if self.tests.is_empty() {
            Test::list_defaults().collect()
        } else {
            self.tests.clone()
        };
        let mut sweep =
            Sweep { tests, sizes: self.bytes.concat(), memory: self.memory, passes: self.passes };
        if self.plain
            && (sweep.tests.len() > 1 || sweep.sizes.len() > 1 || self.selects_all_transports())
        {
            return Err(Error::invalid_input("--plain takes one test, one size and one transport"));
        }
        if self.plain && sweep.sizes.is_empty() {
            sweep.sizes.push(PLAIN_BYTES);
        }
        Ok(sweep)
    }

    fn selects_all_transports(&self) -> bool {
        self.transport.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(ALL))
    }

    fn launch(&self) -> Result<ExitCode> {
        self.build_sweep()?.check(self.ranks)?;
        self.output.check_paths()?;
        let transports: Vec<_> = if self.selects_all_transports() {
            let (usable, unusable): (Vec<_>, _) = Builder::new()
                .survey()?
                .transports
                .into_iter()
                .partition(|info| info.obstacle.is_none());
            if usable.is_empty() {
                let errors = unusable.iter().flat_map(|info| &info.obstacle);
                let errors: String = errors.map(|error| format!("; {error}")).collect();
                return Err(Error::invalid_input(format_args!("no transport is usable{errors}")));
            }
            usable.iter().map(|info| Some(info.transport)).collect()
        } else {
            vec![self.transport.as_deref().map(str::parse).transpose()?]
        };
        if self.plain {
            return launch_self(self.ranks, transports[0], None, &mut io::stdout());
        }
        let (mut progress, mut code) = (Progress::new(transports.len()), ExitCode::SUCCESS);
        for transport in transports {
            let events = format!("--events-over={}", transport.map_or("", Builtin::name));
            match launch_self(self.ranks, transport, Some(&events), &mut progress)? {
                ExitCode::SUCCESS => {}
                failure => code = failure,
            }
        }
        // The results of the other transports are written even if one has failed.
        progress.finish().iter().try_for_each(|results| self.output.write(results))?;
        Ok(code)
    }

    fn run_rank(&self) -> Result<()> {
        let transport = self
            .events_over
            .as_deref()
            .or(self.transport.as_deref())
            .filter(|name| !name.is_empty());
        if transport.is_some_and(|name| name.eq_ignore_ascii_case(ALL)) {
            return Err(Error::invalid_input(
                "--transport all does not work under a launcher; run one job for each transport",
            ));
        }
        let transport = transport.map(str::parse).transpose()?;
        let (sweep, world) = (
            self.build_sweep()?,
            transport.into_iter().fold(Builder::new(), Builder::transport).init()?,
        );
        if self.plain {
            let time = sweep.time_first_case(&world)?;
            return if world.rank() == 0 { print(format_args!("{time:.1}\n")) } else { Ok(()) };
        }
        if world.rank() > 0 {
            return sweep.run(&world, |_, _| Ok(())).map(drop);
        }
        self.output.check_paths()?;
        let mut progress = self.events_over.is_none().then(|| Progress::new(1));
        let mut report_event = |event: Event| event.report_to(progress.as_mut());
        let results = sweep
            .run(&world, |fraction, label| report_event(Event::Step(fraction, label.into())))?;
        report_event(Event::Done(results))?;
        progress
            .and_then(Progress::finish)
            .iter()
            .try_for_each(|results| self.output.write(results))
    }
}
