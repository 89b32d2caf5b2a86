//! The test harness: it lists the cases, starts a job for each, and runs that job's ranks.

use std::env;
use std::ffi::OsString;
use std::iter;
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::time::{Duration, Instant};

use farside::transport::{RankContext, Transport};
use farside::{Builder, Result, World};
use farside_launch::{Job, JobStatus};
use libtest_mimic::{Arguments, Failed, Trial};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::setup::Setup;
use crate::support::{PASSED_LINE, get_seed};
use crate::{Case, Needs, cases, custom_transport};

/// Set in a rank's process, to the name of its test.
const TEST_NAME_VARIABLE: &str = "CONFORMANCE_CASE";
const WATCHDOG_TIMEOUT: Duration = Duration::from_secs(120);
/// The report gives the duration of the cases that take this long.
const MIN_REPORTED_DURATION: Duration = Duration::from_secs(2);
const SIGKILL_EXIT_CODE: u8 = 128 + 9;

/// Environment variables for the ranks.
type Environment<'a> = &'a [(&'static str, OsString)];
/// Starts the simulated verbs device with these options and this seed, and runs a job on it.
type SimulateFn = fn(&str, u64, &mut dyn FnMut(Environment)) -> Result<(), String>;

/// The conformance cases, and the transports to run them on.
#[must_use = "call `run` to run the cases"]
pub struct Suite {
    builder: Builder,
    /// `None` for the built-in transports.
    custom_transport_name: Option<&'static str>,
    has_thread_ranks: bool,
    simulate: SimulateFn,
}

/// One case in one setup.
struct Test {
    name: String,
    setup: Setup,
    case: Case,
}

impl Suite {
    /// Creates the suite for the transport that `open` returns, as for
    /// [`Builder::custom_transport`].
    ///
    /// `name` is the name in the transport's capabilities; every rank asserts that it reaches all
    /// peers by that transport. Each case runs as `NAME::GROUP::CASE::N_ranks`, and again behind
    /// the fault injector as `faulty_NAME::GROUP::CASE::N_ranks`.
    ///
    /// The transport must connect any number of ranks on one node, and have an eager limit from
    /// 8 KiB to 256 KiB.
    pub fn new(
        name: &'static str,
        open: impl Fn(&Arc<RankContext>) -> Result<Box<dyn Transport>> + Send + Sync + 'static,
    ) -> Self {
        let builder = Builder::new().custom_transport(move |context| {
            let mut transport = open(context)?;
            custom_transport::record_properties(&mut *transport);
            Ok(transport)
        });
        Self { builder, custom_transport_name: Some(name), ..Self::builtin() }
    }

    /// Creates the suite for Farside's own transports, in the setups that `CONFORMANCE_SETUPS`
    /// names.
    pub fn builtin() -> Self {
        Self {
            builder: Builder::new(),
            custom_transport_name: None,
            has_thread_ranks: false,
            simulate: |_, _, _| Err("only Farside's repository has the simulated device".into()),
        }
    }

    /// Provides the simulated verbs device, which is not published and so is no dependency.
    #[doc(hidden)]
    pub fn with_simulator(self, simulate: SimulateFn) -> Self {
        Self { simulate, ..self }
    }

    /// Runs each case's ranks as threads of one new process, for a transport that cannot connect
    /// processes. Cases that kill, stop, fork or measure a rank's process are left out.
    ///
    /// # Panics
    /// If the suite is [`builtin`](Self::builtin).
    pub fn ranks_as_threads(self) -> Self {
        assert!(self.custom_transport_name.is_some(), "ranks_as_threads needs a custom transport");
        Self { has_thread_ranks: true, ..self }
    }

    /// Runs the cases, prints a report like libtest's, and returns the status to exit with.
    ///
    /// `arguments` are libtest's, without the program name: a filter, `--list`, `--include-ignored`
    /// and so on.
    ///
    /// Ranks are started by executing this program again with the same command line. So `main` must
    /// reach this call in those processes too, before it starts a thread.
    ///
    /// # Panics
    /// If a `CONFORMANCE_*` variable is invalid.
    pub fn run(self, arguments: impl IntoIterator<Item = String>) -> ExitCode {
        let mut tests = self.list_tests().into_iter();
        if let Ok(name) = env::var(TEST_NAME_VARIABLE) {
            let test = tests.find(|test| test.name == name);
            let test = test.unwrap_or_else(|| panic!("{TEST_NAME_VARIABLE} is unknown: {name}"));
            self.run_ranks(&test).unwrap();
            return ExitCode::SUCCESS;
        }
        let mut arguments = Arguments::from_iter(iter::once("conformance".into()).chain(arguments));
        // Waiting ranks spin, so by default one case runs at a time.
        arguments.test_threads.get_or_insert(1);
        let create_trial = |test: Test| {
            let is_ignored = test.case.slow || test.case.creates_namespace;
            let process_count = if self.has_thread_ranks { 1 } else { test.case.rank_count };
            Trial::test(test.name.clone(), move || test.run(process_count, self.simulate))
                .with_ignored_flag(is_ignored)
        };
        libtest_mimic::run(&arguments, tests.map(create_trial).collect()).exit_code()
    }

    fn list_tests(&self) -> Vec<Test> {
        let setups = match self.custom_transport_name {
            Some(name) if self.has_thread_ranks => Setup::list_custom(name, Needs::Nothing),
            Some(name) => Setup::list_custom(name, Needs::Processes),
            None => Setup::select_builtin(),
        };
        let mut tests = Vec::new();
        for (group_name, cases) in cases::select_groups() {
            for case in cases {
                for setup in setups.iter().filter(|setup| setup.includes(case)) {
                    let case = case.scale_rank_count();
                    let name = case.format_test_name(&setup.name, group_name);
                    tests.push(Test { name, setup: setup.clone(), case });
                }
            }
        }
        tests
    }

    /// Runs the ranks of `test` that belong to this process.
    fn run_ranks(&self, test: &Test) -> Result<()> {
        // With `CAP_IPC_LOCK`, the cases' `RLIMIT_MEMLOCK` would have no effect.
        let mut capability_sets = capabilities(None).unwrap();
        capability_sets.effective.remove(CapabilitySet::IPC_LOCK);
        set_capabilities(None, capability_sets).unwrap();
        if let Some((prepare, _)) = test.case.prepare {
            prepare(env::var("PMI_RANK").unwrap().parse().unwrap());
        }
        if self.has_thread_ranks {
            self.builder.local(test.case.rank_count, |world| test.run_rank(world)).map(drop)
        } else {
            test.run_rank(self.builder.init()?)
        }
    }
}

impl Test {
    /// Runs the job, on a new simulated device if the setup has one.
    fn run(&self, process_count: usize, simulate: SimulateFn) -> Result<(), Failed> {
        let Some(options) = self.setup.get_device_options(&self.case) else {
            return self.run_job(process_count, &[]);
        };
        let mut result = Ok(());
        let mut run_job =
            |environment: Environment| result = self.run_job(process_count, environment);
        let Err(violations) = simulate(&options, get_seed(), &mut run_job) else { return result };
        let output = result.as_ref().err().and_then(Failed::message).unwrap_or_default();
        Err(format!("{violations}\n{output}").into())
    }

    /// Starts `process_count` copies of this program, and checks that every surviving rank passes.
    fn run_job(&self, process_count: usize, environment: Environment) -> Result<(), Failed> {
        let Self { name, setup, case } = self;
        let program = env::current_exe()?;
        let fault_seed = if setup.has_faults { get_seed().to_string() } else { String::new() };
        let create_command = |rank| {
            let mut command = Command::new(&program);
            command
                .args(env::args_os().skip(1))
                .envs(environment.iter().cloned())
                .env(TEST_NAME_VARIABLE, name)
                .env("FARSIDE_TRANSPORT", setup.get_transport_setting(case, rank))
                .env("FARSIDE_FAULTS", &fault_seed);
            if !setup.has_fast_paths {
                command.env("FARSIDE_FAST_PATHS", "0");
            }
            command
        };
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let job = Job::new((0..process_count).map(create_command));
        let job = job.keep_going(case.victim.is_some()).time_limit(WATCHDOG_TIMEOUT);
        let start = Instant::now();
        let status = job.run(&mut stdout, &mut stderr)?;
        if start.elapsed() >= MIN_REPORTED_DURATION {
            print!("({:.0?}) ", start.elapsed());
        }
        let (stdout, stderr) = (String::from_utf8_lossy(&stdout), String::from_utf8_lossy(&stderr));
        let is_expected_status = match (status, case.victim) {
            (JobStatus::Failed(rank, _), Some(victim)) => {
                rank == victim && status.exit_code() == SIGKILL_EXIT_CODE
            }
            (status, victim) => status == JobStatus::Success && victim.is_none(),
        };
        let expected_count = case.rank_count - usize::from(case.victim.is_some());
        let passed_count = stdout.lines().filter(|line| *line == PASSED_LINE).count();
        if is_expected_status && passed_count == expected_count {
            return Ok(());
        }
        let summary = format!("{status}; {passed_count} of {expected_count} ranks passed");
        Err(format!("{summary}\n{stdout}{stderr}").into())
    }

    fn run_rank(&self, world: World) -> Result<()> {
        assert_eq!(world.size(), self.case.rank_count);
        for peer in (0..world.size()).filter(|_| !self.case.may_fall_back) {
            let expected = self.setup.get_expected_route(world.rank(), peer);
            assert_eq!(world.route(peer)?, expected, "wrong transport to rank {peer}");
        }
        (self.case.body)(world)?;
        println!("{PASSED_LINE}");
        Ok(())
    }
}
