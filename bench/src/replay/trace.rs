//! The files of a trace, and which of them holds a rank's lines.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use farside::{Context, Error, Result, TRACE_LIST};
use farside_message::simgrid::{Action, Parser, quote_input, split_rank};

use super::reader::Reader;

/// A time-independent trace: one file for all ranks, or one for each.
pub struct Trace {
    /// By the rank of their first lines.
    files: BTreeMap<usize, PathBuf>,
}

/// The actions of one rank.
pub(super) struct RankTrace {
    pub(super) reader: Reader,
    parser: Parser,
    rank: usize,
}

impl Trace {
    /// Each path is a trace file, a list of trace files, or a trace directory that a job recorded.
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        let mut trace = Self { files: BTreeMap::new() };
        for path in paths {
            let path = if path.is_dir() { path.join(TRACE_LIST) } else { path.clone() };
            let mut reader = read_first_line(&path)?;
            match split_rank(reader.line()) {
                Ok((rank, remaining)) if !remaining.is_empty() => trace.add(rank, path)?,
                _ => trace.add_listed(&path, &mut reader)?,
            }
        }
        Ok(trace)
    }

    fn add_listed(&mut self, list: &Path, reader: &mut Reader) -> Result<()> {
        loop {
            // SimGrid uses the working directory, which is usually the list's or its parent.
            let directory = list.parent().unwrap_or(list);
            let bases = [directory, Path::new(""), &directory.join("..")];
            let found =
                bases.iter().map(|base| base.join(reader.line())).find(|path| path.exists());
            let path = found.ok_or_else(|| {
                let line = quote_input(reader.line());
                reader.create_error(format_args!("{line} is neither `rank action ...` nor a file"))
            })?;
            let listed = read_first_line(&path)?;
            self.add(
                split_rank(listed.line()).map_err(|cause| listed.create_error(cause))?.0,
                path,
            )?;
            if !reader.advance()? {
                return Ok(());
            }
        }
    }

    fn add(&mut self, rank: usize, path: PathBuf) -> Result<()> {
        let canonicalize =
            |path: &Path| path.canonicalize().context(format_args!("read {}", path.display()));
        match self.files.insert(rank, path.clone()) {
            Some(other) if canonicalize(&other)? != canonicalize(&path)? => {
                Err(Error::invalid_input(format_args!(
                    "{} and {} both have lines of rank {rank}",
                    other.display(),
                    path.display()
                )))
            }
            _ => Ok(()),
        }
    }

    /// Returns the paths of the trace files.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.files.values().map(PathBuf::as_path)
    }

    /// Validates every line, and returns the number of ranks, which must not exceed `max_ranks`.
    pub fn check(&self, max_ranks: usize) -> Result<usize> {
        let mut is_present = Vec::new();
        self.for_each_line(|rank, _| {
            if rank >= max_ranks {
                return Err(format!(
                    "rank {rank} is too high: at most {max_ranks} ranks are started"
                ));
            }
            is_present.resize(is_present.len().max(rank + 1), false);
            is_present[rank] = true;
            Ok(())
        })?;
        if let Some(rank) = is_present.iter().position(|is_present| !is_present) {
            return Err(missing_rank_error(rank));
        }
        let size = is_present.len();
        let mut parsers: Vec<_> = (0..size).map(|rank| Parser::new(rank, size)).collect();
        self.for_each_line(|rank, text| {
            parsers
                .get_mut(rank)
                .ok_or("the file was modified while it was being read")?
                .parse(text)
                .map(drop)
        })?;
        Ok(size)
    }

    fn for_each_line(&self, mut f: impl FnMut(usize, &str) -> Result<(), String>) -> Result<()> {
        for (&first, path) in &self.files {
            let mut reader = Reader::open(path)?;
            while reader.advance()? {
                let (rank, text) = self.split_line(&reader, first)?;
                f(rank, text).map_err(|cause| reader.create_error(cause))?;
            }
        }
        Ok(())
    }

    /// Splits the current line of `reader`, the file of rank `owner`, into rank and remaining text.
    fn split_line<'a>(&self, reader: &'a Reader, owner: usize) -> Result<(usize, &'a str)> {
        match split_rank(reader.line()).map_err(|cause| reader.create_error(cause))? {
            (rank, _) if rank != owner && self.files.len() > 1 => Err(reader.create_error(format_args!(
                "this is rank {owner}'s file, not rank {rank}'s: give one file for all ranks, or one for each"
            ))),
            parts => Ok(parts),
        }
    }

    pub(super) fn get_file(&self, rank: usize) -> Result<&Path> {
        let only = self.files().next().filter(|_| self.files.len() == 1);
        only.or(self.files.get(&rank).map(PathBuf::as_path)).ok_or_else(|| missing_rank_error(rank))
    }

    pub(super) fn open_rank(&self, rank: usize, size: usize) -> Result<RankTrace> {
        let reader = Reader::open(self.get_file(rank)?)?;
        Ok(RankTrace { reader, parser: Parser::new(rank, size), rank })
    }

    /// Returns the kind and the action of the next line of `rank_trace`.
    pub(super) fn read_action(
        &self,
        rank_trace: &mut RankTrace,
    ) -> Result<Option<(usize, Action)>> {
        let RankTrace { reader, parser, rank } = rank_trace;
        while reader.advance()? {
            match self.split_line(reader, *rank)? {
                (other, _) if other != *rank => {}
                (_, text) => {
                    return parser
                        .parse(text)
                        .map(Some)
                        .map_err(|cause| reader.create_error(cause));
                }
            }
        }
        Ok(None)
    }
}

fn read_first_line(path: &Path) -> Result<Reader> {
    let mut reader = Reader::open(path)?;
    match reader.advance()? {
        true => Ok(reader),
        false => Err(Error::invalid_input(format_args!("{} has no actions", path.display()))),
    }
}

pub(super) fn missing_rank_error(rank: usize) -> farside::Error {
    Error::invalid_input(format_args!(
        "the trace has no line for rank {rank}; its ranks are those of the whole job"
    ))
}
