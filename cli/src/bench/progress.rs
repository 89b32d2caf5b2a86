//! The progress events of a sweep's rank 0, and the progress bar that shows them.

use std::io::{self, Write};

use farside::{Context, Result};
use farside_bench::Results;
use indicatif::{ProgressBar, ProgressStyle};
use serde::{Deserialize, Serialize};

use crate::print;

const STEPS_PER_SWEEP: u64 = 1000;

#[derive(Serialize, Deserialize)]
pub(super) enum Event {
    /// The completed fraction of the sweep, and the label of the next measurement.
    Step(f64, String),
    Done(Results),
}

/// Accepts events directly, or as lines of JSON through `Write`.
pub(super) struct Progress {
    bar: ProgressBar,
    sweeps_done: u64,
    results: Option<Results>,
    line: Vec<u8>,
}

impl Event {
    /// Without `progress`, the event is printed as JSON for the parent process.
    pub(super) fn report_to(self, progress: Option<&mut Progress>) -> Result<()> {
        let Some(progress) = progress else {
            return print(serde_json::to_string(&self).context("write JSON")? + "\n");
        };
        progress.handle_event(self);
        Ok(())
    }
}

impl Progress {
    pub(super) fn new(sweeps: usize) -> Self {
        let style = ProgressStyle::with_template("{bar:30} {percent:>3}% {elapsed:>4} {wide_msg}");
        let bar = ProgressBar::new(sweeps as u64 * STEPS_PER_SWEEP)
            .with_style(style.expect("the template is valid"));
        Self { bar, sweeps_done: 0, results: None, line: Vec::new() }
    }

    fn handle_event(&mut self, event: Event) {
        match event {
            Event::Step(fraction, label) => {
                self.bar.set_position(
                    ((self.sweeps_done as f64 + fraction) * STEPS_PER_SWEEP as f64) as u64,
                );
                self.bar.set_message(label);
            }
            Event::Done(new_results) => {
                self.sweeps_done += 1;
                match &mut self.results {
                    Some(results) => results.extend(new_results),
                    None => self.results = Some(new_results),
                }
            }
        }
    }

    /// Returns the results of the completed sweeps.
    pub(super) fn finish(self) -> Option<Results> {
        self.bar.finish_and_clear();
        self.results
    }
}

impl Write for Progress {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend_from_slice(part);
            if part.ends_with(b"\n") {
                let line = std::mem::take(&mut self.line);
                match serde_json::from_slice(&line) {
                    Ok(event) => self.handle_event(event),
                    // A driver's library may print too.
                    Err(_) => self.bar.suspend(|| io::stderr().write_all(&line))?,
                }
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
