//! `farside-verbs-sim PROFILE COMMAND...` runs a command on the simulated device.

use std::env;
use std::error::Error;
use std::process::{Command, ExitCode};

use farside_verbs_sim::Simulator;

fn run_command() -> Result<ExitCode, Box<dyn Error>> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [profile, program, arguments @ ..] = &arguments[..] else {
        return Err("usage: [VERBS_SIM_SEED=N] farside-verbs-sim PROFILE COMMAND...".into());
    };
    let seed = env::var("VERBS_SIM_SEED").map_or(Ok(1), |seed| seed.parse())?;
    let simulator = Simulator::start(profile, seed)?;
    let status = Command::new(program).args(arguments).envs(simulator.get_environment()).status();
    simulator.finish()?;
    let status = status.map_err(|error| format!("cannot run {program}: {error}"))?;
    Ok(status.code().map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)))
}

fn main() -> ExitCode {
    run_command().unwrap_or_else(|error| {
        eprintln!("{error}");
        ExitCode::FAILURE
    })
}
