//! Prints and stores benchmark results.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use farside::{Context, Error, Result};
use farside_bench::Results;

use crate::print;

#[derive(Args)]
pub(super) struct Output {
    /// What to print.
    #[arg(long, ignore_case = true, value_enum, default_value_t = Format::Table)]
    format: Format,
    /// Also store the results as JSON, for `compare` and `show`.
    #[arg(long, value_name = "FILE.json")]
    save: Option<PathBuf>,
    /// Also write an HTML report with plots.
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Table,
    /// The two columns of the OSU micro-benchmarks.
    Osu,
    Csv,
    Json,
}

impl Output {
    /// Fails if an output file cannot be written. It leaves every file unchanged.
    pub(super) fn check_paths(&self) -> Result<()> {
        if self.save.is_some() && self.save == self.report {
            return Err(Error::invalid_input("--save and --report name the same file"));
        }
        self.save.iter().chain(&self.report).try_for_each(|path| {
            let is_new = fs::symlink_metadata(path).is_err();
            let opened = File::options().append(true).create(true).open(path);
            let result = opened.and_then(|_| if is_new { fs::remove_file(path) } else { Ok(()) });
            result.context(format_args!("write {}", path.display()))
        })
    }

    /// Fails if the report would overwrite `input`.
    pub(super) fn check_input_not_overwritten(&self, input: &Path) -> Result<()> {
        let canonicalize = |path: &Path| fs::canonicalize(path).ok();
        match self.report.as_deref().and_then(canonicalize) {
            report @ Some(_) if report == canonicalize(input) => {
                Err(Error::invalid_input("--report would overwrite the input file"))
            }
            _ => Ok(()),
        }
    }

    /// Writes every output, even if an earlier one fails.
    pub(super) fn write(&self, results: &Results) -> Result<()> {
        let store = |path: &Option<PathBuf>, text: fn(&Results) -> Result<String>| {
            path.iter().try_for_each(|path| {
                fs::write(path, text(results)?).context(format_args!("write {}", path.display()))
            })
        };
        let stored = store(&self.report, Results::to_html).and(store(&self.save, Results::to_json));
        print(match self.format {
            Format::Table => results.to_table(),
            Format::Osu => results.to_osu(),
            Format::Csv => results.to_csv()?,
            Format::Json => results.to_json()?,
        })
        .and(stored)
    }
}
