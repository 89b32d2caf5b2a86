use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, io};

use clap::Args;
use farside::{Builder, Context, Error, Result, Role};
use farside_bench::{Trace, replay};
use farside_launch::is_launched;

use crate::print;
use crate::run::{MAX_RANKS, TransportChoice, launch_self};

/// Replays a SimGrid time-independent trace, and reports the time of each rank and action.
///
/// It starts as many ranks as the trace has. As the program of a launcher it replays the lines of
/// its own rank, beside live programs: `farside run -n 1 ./server : -n 4 farside replay TRACE`.
#[derive(Args)]
pub(crate) struct Replay {
    /// One file for all ranks, one for each, a list of files, or a directory written by
    /// FARSIDE_TRACE.
    #[arg(required = true, value_name = "TRACE")]
    traces: Vec<PathBuf>,
    /// The flops per second of `compute`; `inf` skips it.
    #[arg(long, value_name = "FLOPS", default_value = "1e9", value_parser = parse_speed)]
    speed: f64,
    /// Between replayed ranks, keep matching and protocol, but move no payload and reduce nothing.
    #[arg(long)]
    no_payload: bool,
    #[command(flatten)]
    transport: TransportChoice,
    /// Print JSON.
    #[arg(long)]
    json: bool,
}

fn parse_speed(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|&speed| speed > 0.0)
        .ok_or("the speed must be a positive number, such as 2.5e9")
}

impl Replay {
    pub(crate) fn execute(self) -> Result<ExitCode> {
        let (trace, transport) = (Trace::open(&self.traces)?, self.transport.transport);
        check_trace_not_overwritten(&trace)?;
        if !is_launched() {
            return launch_self(trace.check(MAX_RANKS)?, transport, None, &mut io::stdout());
        }
        let builder =
            Builder::new().role(if self.no_payload { Role::Hollow } else { Role::Replayed });
        let world = transport.into_iter().fold(builder, Builder::transport).init()?;
        match replay(&world, &trace, self.speed)? {
            Some(summary) if self.json => {
                print(serde_json::to_string_pretty(&summary).context("write JSON")? + "\n")?
            }
            Some(summary) => print(summary)?,
            None => {}
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn check_trace_not_overwritten(trace: &Trace) -> Result<()> {
    let directory =
        env::var_os("FARSIDE_TRACE").and_then(|value| Path::new(&value).canonicalize().ok());
    let is_inside =
        |file: &&Path| file.canonicalize().is_ok_and(|path| path.parent() == directory.as_deref());
    trace.files().find(is_inside).map_or(Ok(()), |file| {
        Err(Error::invalid_input(format_args!(
            "FARSIDE_TRACE names the directory of {}, which recording would overwrite; unset it, or name another directory",
            file.display()
        )))
    })
}
