//! The `farside` command.

#![deny(unsafe_code)]

mod bench;
mod check;
mod info;
mod limits;
mod preload;
mod replay;
mod run;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use farside::{Context, Result};

/// Runs and measures Farside jobs on this node.
#[derive(Parser)]
#[command(name = "farside", version)]
enum Command {
    Run(run::Run),
    Info(info::Info),
    Bench(bench::Bench),
    Replay(replay::Replay),
    /// Prints a shell's completions: `source <(farside completions bash)`.
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Run(run) => run.execute(),
        Command::Info(info) => info.execute(),
        Command::Bench(bench) => bench.execute(),
        Command::Replay(replay) => replay.execute(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "farside", &mut script);
            print(String::from_utf8_lossy(&script)).map(|()| ExitCode::SUCCESS)
        }
    };
    result.unwrap_or_else(|error| {
        eprintln!("farside: {error}");
        ExitCode::FAILURE
    })
}

/// Writes `text` to standard output. A closed pipe is not an error.
fn print(text: impl Display) -> Result<()> {
    match io::stdout().write_all(text.to_string().as_bytes()) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(cause).context("print"),
        _ => Ok(()),
    }
}
