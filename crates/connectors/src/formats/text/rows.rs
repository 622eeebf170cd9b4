//! Notes where each record of a morsel stands, and which could not be read.

use std::ops::Range;

use tailrace_common::Error;
use tailrace_plan::source::{BadRow, Extent};

/// Why a record cannot be read.
pub struct RecordError {
    pub error: Error,
    pub column: Option<String>,
    /// True if the record may have swallowed other records, so that skipping it would lose them in silence.
    pub fatal: bool,
}

impl From<Error> for Box<RecordError> {
    fn from(error: Error) -> Self {
        Box::new(RecordError { error, column: None, fatal: false })
    }
}

impl RecordError {
    pub fn in_column(error: Error, column: &str) -> Box<RecordError> {
        Box::new(RecordError { error, column: Some(column.into()), fatal: false })
    }

    pub fn not_utf8() -> Error {
        Error::data("the text is not valid UTF-8").hint("set the table's option encoding, such as 'windows-1252'")
    }
}

#[derive(Default)]
pub struct RowOutcomes {
    pub good: Vec<Extent>,
    pub bad: Vec<BadRow>,
    /// The number of line ends that have been passed.
    pub line: u32,
    /// True if all the morsel's bytes are valid UTF-8, so that no cell need be checked.
    pub is_utf8: bool,
}

impl RowOutcomes {
    /// Notes a record that starts on the current line.
    #[inline]
    pub fn add(&mut self, bytes: Range<usize>, outcome: Result<(), Box<RecordError>>) {
        let extent = Extent { bytes: bytes.start as u32..bytes.end as u32, line: self.line };
        match outcome {
            Ok(()) => self.good.push(extent),
            Err(flaw) => self.bad.push(BadRow {
                position: self.good.len(),
                extent,
                column: flaw.column,
                error: flaw.error,
                fatal: flaw.fatal,
            }),
        }
    }

    #[inline]
    pub fn allows(&self, text: &[u8]) -> bool {
        self.is_utf8 || std::str::from_utf8(text).is_ok()
    }
}

/// Returns the ranges of the lines of `bytes` from `start`, without their line ends.
pub fn lines(bytes: &[u8], mut start: usize, newline: u8) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let rest = bytes.get(start..).filter(|rest| !rest.is_empty())?;
        let line = &rest[..memchr::memchr(newline, rest).unwrap_or(rest.len())];
        let range = start..start + line.strip_suffix(b"\r").unwrap_or(line).len();
        start += line.len() + 1;
        Some(range)
    })
}
