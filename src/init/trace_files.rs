//! The files of a trace directory.

use std::fs::{self, File};
use std::path::Path;

use farside_core::Context;

use crate::Result;

/// The name of the file that lists the ranks' files in a [trace](crate::Builder::trace) directory.
pub const TRACE_LIST: &str = "list.txt";

pub(crate) fn create_trace_file(directory: &Path, rank: usize, size: usize) -> Result<File> {
    let name = |rank| format!("rank-{rank}.txt");
    let create_files = || {
        fs::create_dir_all(directory)?;
        if rank == 0 {
            let list: String = (0..size).map(|rank| name(rank) + "\n").collect();
            fs::write(directory.join(TRACE_LIST), list)?;
        }
        File::create(directory.join(name(rank)))
    };
    create_files().context(format_args!("write a trace in {} (FARSIDE_TRACE)", directory.display()))
}
