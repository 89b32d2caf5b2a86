//! The lines of a trace file, one at a time.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};
use farside::{Context, Error, Result};

/// Large enough for the counts of an `alltoallv` among 40,000 ranks.
const MAX_LINE_LEN: usize = 1 << 20;

pub(super) struct Reader {
    path: PathBuf,
    input: BufReader<DecodeReaderBytes<File, Vec<u8>>>,
    bytes: Vec<u8>,
    line: String,
    line_number: u64,
    /// Whether the last line ended with a carriage return, which a line feed may follow.
    is_after_carriage_return: bool,
}

impl Reader {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let operation = format!("read {}", path.display());
        if !path.metadata().context(&operation)?.is_file() {
            return Err(Error::invalid_input(format_args!(
                "cannot {operation}: it is not a regular file"
            )));
        }
        let file = File::open(path).context(operation)?;
        let decoder = DecodeReaderBytesBuilder::new().utf8_passthru(true).build(file);
        Ok(Self {
            path: path.into(),
            input: BufReader::new(decoder),
            bytes: Vec::new(),
            line: String::new(),
            line_number: 0,
            is_after_carriage_return: false,
        })
    }

    /// Advances to the next line that is not blank or a comment. Returns false at end of file.
    pub(super) fn advance(&mut self) -> Result<bool> {
        while self.read_line()? {
            let text = String::from_utf8_lossy(&self.bytes);
            // Concatenated files can have a byte order mark at the start of any line.
            let text = text.trim_start_matches('\u{feff}');
            let starts_word =
                |&offset: &usize| offset == 0 || text[..offset].ends_with(char::is_whitespace);
            let comment = text.match_indices('#').map(|found| found.0).find(starts_word);
            text[..comment.unwrap_or(text.len())].trim().clone_into(&mut self.line);
            if !self.line.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn read_line(&mut self) -> Result<bool> {
        self.bytes.clear();
        self.line_number += 1;
        loop {
            let buffered =
                self.input.fill_buf().context(format_args!("read {}", self.path.display()))?;
            if std::mem::take(&mut self.is_after_carriage_return)
                && buffered.first() == Some(&b'\n')
            {
                self.input.consume(1);
                continue;
            }
            let (len, end) =
                (buffered.len(), buffered.iter().position(|byte| b"\r\n".contains(byte)));
            self.bytes.extend_from_slice(&buffered[..end.unwrap_or(len)]);
            self.is_after_carriage_return = end.is_some_and(|end| buffered[end] == b'\r');
            self.input.consume(end.map_or(len, |end| end + 1));
            if self.bytes.len() > MAX_LINE_LEN {
                return Err(
                    self.create_error(format_args!("the line is longer than {MAX_LINE_LEN} bytes"))
                );
            }
            if end.is_some() || len == 0 {
                return Ok(end.is_some() || !self.bytes.is_empty());
            }
        }
    }

    pub(super) fn line(&self) -> &str {
        &self.line
    }

    pub(super) fn line_number(&self) -> u64 {
        self.line_number
    }

    /// An error that names this file and line.
    pub(super) fn create_error(&self, cause: impl Display) -> Error {
        Error::invalid_input(format_args!("{}:{}: {cause}", self.path.display(), self.line_number))
    }
}
